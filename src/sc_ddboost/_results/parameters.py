"""The stored options of `tl.ddboost`, and the inputs that they select in the current AnnData."""

from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._inputs import Expression, read_categorical, read_column, read_expression
from .._inputs.annotations import convert_to_labels, is_continuous
from .._inputs.condition_design import ConditionSpecification
from .._inputs.design import DesignSpecification
from .._inputs.formula import Formula
from .._inputs.formula_design import FormulaSpecification
from .ddboost import DDBoostResult
from .encoding import decode_contrast, encode_contrast


@dataclass(frozen=True)
class CountSource:
    """The options that select the counts, their gene names and their size factors."""

    layer: str | None
    use_raw: bool
    gene_symbols: str | None
    size_factor_key: str | None

    @classmethod
    def from_result(cls, result: DDBoostResult) -> CountSource:
        """Return the options of a fit."""
        return cls(**{name: result.params[name] for name in cls.__dataclass_fields__})

    def read(self, adata: AnnData, n_jobs: int | None) -> Expression:
        """Select the matrix."""
        return read_expression(adata, **asdict(self), n_jobs=n_jobs)


def build_params(
    specification: DesignSpecification,
    reference: str,
    source: CountSource,
    *,
    model: str,
    fdr: float,
    use_rep: str | None,
    clusterer: object,
    rng: object,
) -> dict[str, Any]:
    """Return the `params` of a fit."""
    design: dict[str, Any] = dict.fromkeys(["condition_key", "design", "contrast"])
    design |= dict.fromkeys(["covariates", "batch_keys"], np.array([], object))
    if isinstance(specification, FormulaSpecification):
        design |= {"design": specification.formula.text, "contrast": encode_contrast(specification.contrast)}
    elif isinstance(specification, ConditionSpecification):
        design |= {
            "condition_key": specification.condition_key,
            "covariates": np.array(specification.covariates, object),
            "batch_keys": np.array(specification.batch_keys, object),
        }
    return {
        **design,
        **asdict(source),
        "reference": reference,
        "sample_key": specification.sample_key,
        "subtype_key": specification.subtype_key,
        "model": model,
        "fdr": fdr,
        "use_rep": use_rep,
        "clusterer": None if clusterer is None else repr(clusterer),
        "rng": str(rng) if isinstance(rng, Integral) else None,
    }


def restore_specification(
    adata: AnnData, result: DDBoostResult, key: str
) -> ConditionSpecification | FormulaSpecification:
    """Return the design of a fit on a copy of its `.obs` columns, with its cells and subtypes."""
    params = result.params
    shared: dict[str, Any] = {"adata": adata, "sample_key": params["sample_key"] or False}
    shared["subtype_key"] = f"{key}_subtype"
    specification: ConditionSpecification | FormulaSpecification
    if (variables := result.samples.variables) is not None:
        specification = FormulaSpecification(
            formula=Formula.parse(params["design"]),
            contrast=decode_contrast(params["contrast"]),
            reference={
                name: values.cat.categories[0] for name, values in variables.items() if not is_continuous(values)
            },
            **shared,
        )
    else:
        specification = ConditionSpecification(
            condition_key=params["condition_key"],
            groups=result.group_names,
            reference=str(result.reference),
            covariates=[str(name) for name in params["covariates"]],
            batch_keys=[str(name) for name in params.get("batch_keys", ())],
            **shared,
        )
    columns = {name: read_column(adata.obs, name).array for name in specification.keys}
    for name, current_names in result.level_names.items():  # the formula and the contrast use the stored names
        stored_names = {current: stored for stored, current in current_names.items()}
        columns[name] = read_categorical(adata, name).map(lambda level, names=stored_names: names.get(level, level))
    if variables is not None:  # a coding such as `contr.poly` depends on the order of the levels
        for name in variables.select_dtypes("category"):
            labels = convert_to_labels(pd.Series(columns[name]))
            columns[name] = labels.set_categories(variables[name].cat.categories.union(labels.categories, sort=False))
    return specification.replace_columns(pd.DataFrame(columns))
