"""The choice between the short form of a design and a formula, and the default adjustment for batches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anndata import AnnData

from .. import _log
from .batches import find_associated_batches
from .condition_design import ConditionSpecification
from .design import DesignSpecification
from .formula import Contrast, Formula
from .formula_design import FormulaSpecification
from .names import format_names


def build_specification(
    adata: AnnData,
    *,
    condition_key: str | None,
    design: str | None,
    contrast: Contrast | None,
    groups: object,
    reference: object,
    sample_key: str | bool | None,
    covariates: str | Sequence[str] | None,
    subtype_key: str | None,
    published: bool,
) -> DesignSpecification:
    """Check that the options of `tl.ddboost` describe one estimable design that the model supports."""
    keys = [covariates] if isinstance(covariates, str) else [] if covariates is None else list(covariates)
    if published and (sample_key or keys or design is not None):
        raise ValueError(
            '`model="paper"` does not support replicates, `covariates` or `design`. Use `model="full"`, or only '
            "`condition_key` with `sample_key=False`."
        )
    shared: dict[str, Any] = {"adata": adata, "sample_key": sample_key, "subtype_key": subtype_key}
    if design is not None:
        for name, value in {"condition_key": condition_key, "groups": groups, "covariates": keys or None}.items():
            if value is not None:
                raise ValueError(
                    f"`{name}` and `design` exclude each other. Put all variables in the formula, and select what to "
                    "test with `contrast`."
                )
        formula = FormulaSpecification(formula=Formula.parse(design), contrast=contrast, reference=reference, **shared)
        if batch_keys := _list_adjustable_batches(formula):
            raise ValueError(
                f"{_describe_batches(batch_keys)} Add it to `design`, inside C() if its labels are numbers. If it is "
                "not a batch, rename it."
            )
        return formula
    if contrast is not None:
        raise ValueError("`contrast` needs a formula in `design`. With `condition_key`, use `groups` and `reference`.")
    if condition_key is None or (str(condition_key).lstrip().startswith("~") and condition_key not in adata.obs):
        raise ValueError("Pass a column of `.obs` as `condition_key`, or a formula as `design`.")
    specification = ConditionSpecification(
        condition_key=condition_key, groups=groups, reference=reference, covariates=keys, **shared
    )
    if not (batch_keys := _list_adjustable_batches(specification)):
        return specification
    if published or (covariates is not None and not keys):
        _log.warning(f"{_describe_batches(batch_keys)} The results include its effects.")
        return specification
    return _adjust_for_batches(specification, batch_keys)


def _describe_batches(keys: list[str]) -> str:
    return f"{format_names(keys)} in `.obs` appears to be a batch, and is associated with the condition."


def _list_adjustable_batches(specification: ConditionSpecification | FormulaSpecification) -> list[str]:
    """List the batch columns that bias the design and can be adjusted for, and warn of those that cannot."""
    batches = find_associated_batches(specification)
    if confounded := [name for name, is_confounded in batches.items() if is_confounded]:
        _log.warning(
            f"The batch {format_names(confounded)} is confounded with the condition, so its effects are included."
        )
    return [name for name in batches if name not in confounded]


def _adjust_for_batches(specification: ConditionSpecification, keys: list[str]) -> ConditionSpecification:
    adjusted = replace(specification, batch_keys=keys)
    cause = _describe_batches(keys)
    remedy = "If it is not a batch, rename it, or pass `covariates=[]`."
    try:
        adjusted.annotated_design  # noqa: B018
    except ValueError as error:
        raise ValueError(f"{cause} Adjusting for it fails. {error} {remedy}") from None
    _log.warning(f"{cause} Adjusting for it. {remedy}")
    return adjusted
