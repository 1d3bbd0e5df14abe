"""The tool that measures the error rate of a fit on the user's own data."""

from collections.abc import Iterator
from itertools import islice
from typing import Literal

import numpy as np
from anndata import AnnData

from .. import _log
from .._dd.pipeline import fit_differential_distribution
from .._inputs import read_categorical
from .._inputs.condition_design import ConditionSpecification
from .._inputs.design import DesignSpecification
from .._inputs.formula_design import FormulaSpecification
from .._inputs.null_designs import N_CANDIDATES, iterate_control_designs, iterate_permuted_designs
from .._inputs.validation import check_integer, is_published, read_cells
from .._results.calibration import TARGET_FDRS, CalibrationResult, count_genes_by_fdr, name_calibration
from .._results.ddboost_assembly import build_result
from .._results.parameters import CountSource, restore_specification
from .._results.renaming import read_ddboost_result
from .._results.storage import check_writable, write_results
from ._fitting import build_annotated_clusterings, build_model

#: By default, fits are repeated until there are this many null comparisons.
NULL_COMPARISONS = 20


def calibrate(
    adata: AnnData,
    *,
    controls: str | None = None,
    n_permutations: int | None = None,
    key: str = "ddboost",
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Repeat a fit with labels that have no effect, and count the genes that are significant all the same.

    With `sample_key`, the tested variable is permuted within each donor that has several of its values, and otherwise
    among the donors that share their categorical covariates. Permutations that resemble the true labels are skipped.
    Without `sample_key` cells are permuted, which checks the count model but cannot reveal variation between samples.
    The subtypes of the fit are kept. Each permutation takes as long as a fit with `subtype_key`.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`, and the counts and columns that it used.
    controls
        For a screen, the column of `.obs` with the guides. Sets of the reference's guides, each of the size of a
        typical group, are then compared with its other guides, in place of permuting labels.
    n_permutations
        The number of fits, if that many distinct ones exist. By default, as many as give 20 null comparisons.
    key
        The `key_added` of the fit.
    rng, n_jobs, copy
        As in :func:`~sc_ddboost.tl.ddboost`.

    Returns
    -------
    The copy if `copy=True`, else `None`. Sets `.uns["ddboost_calibration"]`, which :func:`~sc_ddboost.get.calibration`
    and :func:`~sc_ddboost.pl.calibration` read. A new fit under `key` removes it.
    """
    check_writable(adata, key, copy=copy)
    check_integer("n_permutations", n_permutations, 1, N_CANDIDATES)
    result, generator = read_ddboost_result(adata, key), np.random.default_rng(rng)
    specification = restore_specification(adata, result, key)
    null_designs = _iterate_null_designs(adata, specification, controls, generator)
    expression = CountSource.from_result(result).read(adata, n_jobs)
    expression.design = specification.annotated_design.design
    mask = expression.var.index.isin(result.genes.var_name)
    target_fdrs = np.union1d(TARGET_FDRS, result.params["fdr"])

    start = _log.info("Fitting null comparisons")
    null_counts: list[np.ndarray] = []
    for null_design in islice(null_designs, n_permutations):
        cells, labeled = read_cells(expression, null_design, is_logged=False)
        model = build_model(cells, generator, published=is_published(result.params["model"]))
        fit = fit_differential_distribution(cells, build_annotated_clusterings(labeled), model)
        null_counts.extend(count_genes_by_fdr(build_result(fit, labeled, expression, mask, result.params), target_fdrs))
        if n_permutations is None and len(null_counts) >= NULL_COMPARISONS:
            break
    if not null_counts:
        raise ValueError(
            "The design has too few samples, within its pairs and strata, for an estimable null comparison that "
            "differs from the true labels."
        )
    null: Literal["samples", "cells", "controls"] = "samples" if specification.sample_key else "cells"
    calibration = CalibrationResult(
        null=null if controls is None else "controls",
        fdr=result.params["fdr"],
        target_fdrs=target_fdrs,
        observed_counts=count_genes_by_fdr(result, target_fdrs),
        null_counts=np.array(null_counts),
    )
    _log.info(f"    {len(null_counts)} null comparisons", time=start)
    return write_results(adata, copy=copy, uns={name_calibration(key): calibration.to_uns()})


def _iterate_null_designs(
    adata: AnnData,
    specification: ConditionSpecification | FormulaSpecification,
    controls: str | None,
    rng: np.random.Generator,
) -> Iterator[DesignSpecification]:
    if controls is None:
        return iterate_permuted_designs(specification, rng)
    if not isinstance(specification, ConditionSpecification) or specification.is_against_rest:
        raise ValueError("`controls` needs a fit with `condition_key` whose `reference` is the control level.")
    if not isinstance(controls, str) or controls not in adata.obs.columns:
        raise ValueError(
            f"`controls` must be the column of `.obs` with the guides, not their labels; got {controls!r}."
        )
    return iterate_control_designs(specification, read_categorical(adata, controls), rng)
