"""The genes, cells and covariates of `tl.schirm`, as validated arrays."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _log
from .._regression.jackknife import MIN_SAMPLES
from .._regression.pipeline import MAX_EFFECTS, MAX_REGULATORS
from .._stats.covariates import standardize_covariates
from .annotations import DONOR_PLACEHOLDERS, encode_covariates, is_continuous, read_categorical, read_column
from .matrix import Expression
from .names import find_names
from .reference import infer_reference

#: With fewer cells, the posterior is the prior. Each covariate column requires one more.
MIN_CELLS = 10
#: If the genes of a fit hold a larger fraction of all counts, the totals do not measure the sequencing depth.
MAX_FRACTION_OF_TOTAL = 0.5


@dataclass(frozen=True)
class RegressionInputs:
    """The arrays of a regression. All except `size_factors` cover the included cells only."""

    #: Genes by cells, with the target last.
    counts: np.ndarray
    #: For all cells, on any scale. Excluded cells have zero.
    size_factors: np.ndarray
    #: Cells by columns, and for each column the variable that it encodes.
    covariates: np.ndarray
    covariate_keys: np.ndarray
    #: The reference level of each covariate column, by its name. It is empty for a continuous covariate.
    reference_levels: dict[str, str]
    #: Each cell's sample index, or `None` if cells are the replicates.
    samples: np.ndarray | None


def find_regression_genes(expression: Expression, target: str, regulators: str | Iterable[str]) -> np.ndarray:
    """Return the indices of the distinct regulators, and then of the target."""
    if not isinstance(target, str):
        raise TypeError("`target` must be the name of one gene. Call again for each, or use `tl.schirm_network`.")
    target_index = find_names(target, expression.genes)[0]
    regulator_indices = pd.unique(find_names(regulators, expression.genes))
    if target_index in regulator_indices:
        raise ValueError(f"The target {target!r} is among its own regulators. Remove it from `regulators`.")
    if len(regulator_indices) == 0:
        raise ValueError("`regulators` is empty. Name at least one gene besides the target.")
    if len(regulator_indices) > MAX_REGULATORS:
        raise ValueError(
            f"There are {len(regulator_indices)} regulators, and the limit is {MAX_REGULATORS}. "
            "Screen them with `tl.schirm_network`, and then fit its top-ranked candidates here."
        )
    return np.append(regulator_indices, target_index)


def read_regression_inputs(
    expression: Expression, genes: np.ndarray, keys: list[str], sample_key: str | None, *, use_other_totals: bool
) -> RegressionInputs:
    """Read the counts of `genes`, and the covariates `keys`.

    With `use_other_totals`, the default size factors are the totals of the other genes instead of all genes.
    """
    adata = expression.adata
    cell_mask = encode_covariates(adata, keys).notna().all(axis=1).to_numpy(copy=True)
    if sample_key is not None:
        sample_codes = read_categorical(adata, sample_key, DONOR_PLACEHOLDERS).codes
        cell_mask &= sample_codes >= 0
        _check_sample_count(sample_codes[cell_mask], sample_key)

    expression.require_counts()
    _check_totals(expression, genes)
    counts = expression.counts.select(genes=genes).toarray().T.astype(np.float64)
    size_factors = expression.size_factors
    if use_other_totals and expression.user_size_factors is None:
        other_totals = expression.totals.cell - counts.sum(0)
        has_other_counts = other_totals > 1e-6 * expression.totals.cell  # fractional counts leave rounding error
        size_factors = np.where(has_other_counts & (size_factors > 0), other_totals, 0)
    cell_mask &= size_factors > 0
    if not cell_mask.all():
        _log.warning(
            f"Excluding {np.sum(~cell_mask)} cells with a size factor of zero, or a missing covariate or sample label."
        )

    table, references = _encode_included_covariates(adata, keys, cell_mask)
    samples = None
    n_columns = table.shape[1]
    if sample_key is not None:
        samples = np.unique(sample_codes[cell_mask], return_inverse=True)[1]
        n_columns += _check_sample_count(samples, sample_key)
    _check_dimensions(int(cell_mask.sum()), len(genes), n_columns)
    counts = counts[:, cell_mask]
    if len(unexpressed := expression.genes[genes[~counts.any(1)]]):
        names = ", ".join(map(repr, unexpressed))
        raise ValueError(f"There are no counts of {names} in these cells. Use expressed genes.")
    return RegressionInputs(
        counts=counts,
        size_factors=np.where(cell_mask, size_factors, 0),
        covariates=table.to_numpy(),
        covariate_keys=table.columns.get_level_values("key").to_numpy(dtype=object),
        reference_levels={name: references.get(key, "") for key, name in table.columns},
        samples=samples,
    )


def _encode_included_covariates(
    adata: AnnData, keys: list[str], cell_mask: np.ndarray
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the linearly independent covariate columns, and the reference level of each categorical covariate."""
    included = AnnData(shape=(int(cell_mask.sum()), 0))
    references = {}
    for key in keys:
        values = read_column(adata.obs, key)
        if is_continuous(values):
            included.obs[key] = values.array[cell_mask]
            continue
        labels = read_categorical(adata, key)[cell_mask].remove_unused_categories()
        levels = list(labels.categories)
        if (reference := infer_reference(labels)) is not None:
            levels.insert(0, levels.pop(levels.index(reference)))
        included.obs[key] = labels.reorder_categories(levels)
        references[key] = "".join(levels[:1])
    table = encode_covariates(included, keys)
    if cell_mask.any():
        column_keys = table.columns.get_level_values("key").to_numpy(dtype=object)
        table = table.iloc[:, standardize_covariates(table.to_numpy(), column_keys).column_indices]
    for key in keys:
        if key not in table.columns.get_level_values("key"):
            _log.warning(f"The covariate {key!r} is constant, or collinear with the other `covariates`. Excluding it.")
    return table, references


def _check_sample_count(sample_codes: np.ndarray, sample_key: str) -> int:
    if (n_samples := len(np.unique(sample_codes))) < MIN_SAMPLES:
        raise ValueError(
            f"`sample_key={sample_key!r}` has {n_samples} samples; at least {MIN_SAMPLES} are required. "
            "Pass it in `covariates` instead, for a result that describes these samples only."
        )
    return n_samples


def _check_totals(expression: Expression, genes: np.ndarray) -> None:
    fraction = expression.totals.gene[genes].sum() / expression.totals.gene.sum()
    if expression.user_size_factors is None and fraction > MAX_FRACTION_OF_TOTAL:
        raise ValueError(
            f"Cannot estimate size factors: the target and regulators hold {fraction:.0%} of all counts, and the limit "
            f"is {MAX_FRACTION_OF_TOTAL:.0%}. Keep all genes in the matrix, or pass library sizes as `size_factor_key`."
        )


def _check_dimensions(n_cells: int, n_genes: int, n_columns: int) -> None:
    if n_cells < MIN_CELLS + n_columns:
        raise ValueError(
            f"Too few cells: {n_cells} can be used, and the fit needs {MIN_CELLS} and one more for each of its "
            f"{n_columns} covariate columns and samples."
        )
    if n_genes * n_columns > MAX_EFFECTS:
        raise ValueError(
            f"{n_genes} genes and {n_columns} covariate columns and samples make {n_genes * n_columns} effects, and "
            f"the limit is {MAX_EFFECTS}. Merge levels of `covariates` or `sample_key`, or use fewer `regulators`."
        )
