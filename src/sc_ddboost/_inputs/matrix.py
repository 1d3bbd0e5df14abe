"""Selection and validation of the count matrix of an AnnData, with its gene names and size factors."""

import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from joblib import effective_n_jobs
from scipy import sparse

from .. import _log
from .._core.executor import Executor
from .._core.integrity import check_index_pointer, check_zarr_chunks, validate_block
from .._core.matrix import CountMatrix, as_chunk, is_dask_array, read_rows
from .._core.totals import Totals, sum_counts
from .._stats.design import Design
from .annotations import load_dataframe, read_column
from .exclusions import PRIMARY_DATA_COLUMN, find_other_features, find_repeated_cells
from .names import build_unknown_name_error, format_names
from .replicates import read_batch_codes
from .unmeasured import find_unmeasured_genes

#: Rows that are read to test whether another layer holds counts.
SAMPLED_CELLS = 200
#: A boolean column of `.var` that replaces the detection of outer joins.
MEASURED_COLUMN = "measured_in_all_samples"

_SCALE_DESCRIPTIONS = {
    "not finite": "holds NaN or infinite values (an outer join of dense matrices fills missing genes with NaN)",
    "negative": "holds negative values, as scaled data do",
    "logged": "holds log-transformed values",
    "normalised": "holds normalised values, such as TPM, FPKM or counts per 10,000",
}


@dataclass
class Expression:
    """The matrix that a tool's options select.

    Nothing is read until `totals` or `size_factors` is used, so make the cheap checks first. That first pass may
    exclude further genes, so use `counts` only after it.
    """

    adata: AnnData
    counts: CountMatrix
    #: `.var`, or `.raw.var`.
    var: pd.DataFrame
    #: Display names: the symbols where available, else the index of `var`. They may repeat.
    genes: pd.Index
    #: Such as ``.layers['counts']``, for messages.
    location: str
    user_size_factors: np.ndarray | None
    #: If set before the first pass, its samples and groups are the batches in which an outer join is looked for.
    design: Design | None = None
    #: Logged by the first pass, so that plots do not repeat them.
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def totals(self) -> Totals:
        """Totals of cells and genes, after validating the values and excluding the unmeasured genes."""
        batches = read_batch_codes(self.adata) if self.design is None else self.design.sample
        can_be_joined = batches is not None and batches.max() > 0 and MEASURED_COLUMN not in self.var.columns
        totals = sum_counts(self.counts, batches if can_be_joined else None)
        if totals.scale in ("not finite", "negative", "logged"):
            raise self._build_scale_error(totals.scale)
        if not totals.cell.any():
            raise ValueError(f"`{self.location}` holds no counts at all. {self._suggest_count_sources()}")
        for warning in self.warnings:
            _log.warning(warning)
        if can_be_joined and self._exclude_unmeasured_genes(totals.detections):
            totals = replace(sum_counts(self.counts), scale=totals.scale)
        return totals

    @cached_property
    def size_factors(self) -> np.ndarray:
        """The user's size factors, else each cell's total over the mean. Cells to exclude have zero."""
        totals = self.totals.cell
        factors = totals / totals[totals > 0].mean() if self.user_size_factors is None else self.user_size_factors
        if (is_repeated := find_repeated_cells(self.adata)).any():
            _log.warning(
                f"Excluding {is_repeated.sum()} repeated cells, whose `.obs[{PRIMARY_DATA_COLUMN!r}]` is false. "
                "If their primary copies are not in this object, drop that column."
            )
        return np.where(is_repeated, 0, factors)

    def require_counts(self) -> None:
        """Raise for TPM, FPKM and other normalised values, for models of Poisson noise. Fractional counts pass."""
        if self.totals.scale == "normalised":
            raise self._build_scale_error("normalised")

    def _exclude_unmeasured_genes(self, detections: np.ndarray) -> bool:
        """Mask the genes that an outer join filled with zeros, and return whether there were any."""
        is_unmeasured = find_unmeasured_genes(detections).any(0)
        if self.design is not None and self.design.n_samples > self.design.n_groups:
            group_detections = np.zeros((self.design.n_groups, detections.shape[1]))
            np.add.at(group_detections, self.design.group, detections)
            is_unmeasured |= find_unmeasured_genes(group_detections).any(0)
        if not is_unmeasured.any():
            return False
        if is_unmeasured[detections.any(0)].all():
            raise ValueError("No gene is measured in all samples, as after an outer join of different gene names.")
        _log.warning(
            f"Excluding {is_unmeasured.sum()} genes ({format_names(self.genes[is_unmeasured], 3)}) that are exactly "
            "zero in whole samples, as after an outer join of different gene sets or of separately filtered samples. "
            "To test them, concatenate the unfiltered samples. If the zeros are real, set "
            f"`.var[{MEASURED_COLUMN!r}] = True`."
        )
        gene_mask = ~is_unmeasured if self.counts.gene_mask is None else self.counts.gene_mask & ~is_unmeasured
        self.counts = replace(self.counts, gene_mask=gene_mask)
        return True

    def _build_scale_error(self, scale: str) -> ValueError:
        description = _SCALE_DESCRIPTIONS[scale]
        return ValueError(
            f"`{self.location}` {description}, and this tool needs counts. {self._suggest_count_sources()}"
        )

    def _suggest_count_sources(self) -> str:
        adata = self.adata
        sources = {f".layers[{name!r}]": (f"`layer={name!r}`", adata.layers[name]) for name in adata.layers if name}
        if adata.raw is not None:
            sources[".raw.X"] = ("`use_raw=True` (for `.raw`)", adata.raw.X)
        if adata.X is not None:
            sources[".X"] = ("neither `layer` nor `use_raw` (for `.X`)", adata.X)
        sources.pop(self.location)
        if options := [option for option, matrix in sources.values() if _holds_counts(matrix)]:
            return f"Pass {' or '.join(options)}, where there are counts."
        return "No layer, nor `.raw`, holds counts: load the raw counts, and keep them in a layer before normalising."


def _holds_counts(matrix: Any) -> bool:
    values = as_chunk(read_rows(_prepare_matrix(matrix), 0, min(SAMPLED_CELLS, matrix.shape[0]))).data
    return bool(values.any() and np.all(np.isfinite(values) & (values >= 0) & (values == np.round(values))))


def _prepare_matrix(matrix: Any) -> Any:
    """Return a matrix that is safe to slice by rows and has no duplicate entries, copying only if necessary."""
    check_zarr_chunks(matrix)
    if is_dask_array(matrix):
        # Slicing a block would silently drop its out-of-range entries.
        return matrix.map_blocks(validate_block, meta=matrix._meta) if sparse.issparse(matrix._meta) else matrix
    if not sparse.issparse(matrix):
        return matrix
    if matrix.format == "csr":
        check_index_pointer(matrix)  # the first pass checks the column indices
    else:
        validate_block(matrix)
    if matrix.format in ("csr", "csc") and (matrix.has_canonical_format or not matrix.has_sorted_indices):
        return matrix
    matrix = sparse.csr_array(matrix, dtype=np.float32, copy=True)
    matrix.sum_duplicates()
    return matrix


def _get_dask_client() -> Any:
    """Return the user's `distributed` client. Inside a task return `None`: waiting for other tasks could deadlock."""
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    with suppress(ValueError):
        distributed.get_worker()
        return None
    with suppress(ValueError):
        return distributed.default_client()
    return None


def create_executor(n_jobs: int | None) -> Executor:
    """Create an executor with scanpy's convention for `n_jobs`, and the active Dask client if there is one."""
    if n_jobs == 0:
        raise ValueError("`n_jobs` must be a number of threads, or -1 for all cores; got 0.")
    settings = _log.get_settings()
    thread_count = int(effective_n_jobs(settings.n_jobs if n_jobs is None else n_jobs))
    return Executor(thread_count, progress=settings.verbosity > 0, client=_get_dask_client())


def read_expression(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    gene_symbols: str | None = None,
    size_factor_key: str | None = None,
    n_jobs: int | None = None,
) -> Expression:
    """Select the matrix, the gene names and the size factors that the options name."""
    matrix, var, location = _select_matrix(adata, layer, use_raw)
    if matrix is None:
        raise ValueError(f"`{location}` is empty. Select the counts with `layer` or `use_raw=True`.")
    if 0 in matrix.shape:
        raise ValueError(f"`{location}` has {matrix.shape[0]} cells and {matrix.shape[1]} genes: nothing to fit.")
    is_excluded, feature_warning = find_other_features(var)
    warnings = [feature_warning] if feature_warning else []
    if MEASURED_COLUMN in var.columns:
        is_unmeasured = ~var[MEASURED_COLUMN].to_numpy(dtype=bool, na_value=False)
        is_excluded |= is_unmeasured
        if is_unmeasured.any():
            warnings.append(f"Excluding {is_unmeasured.sum()} genes whose `.var[{MEASURED_COLUMN!r}]` is false.")
    if adata.raw is not None and adata.raw.n_vars > len(var):
        warnings.append(
            f"Using the {matrix.shape[1]} genes of `{location}`, of the {adata.raw.shape[1]} in `.raw`. "
            "If `.raw` holds counts, `use_raw=True` uses them all."
        )
    gene_mask = ~is_excluded if is_excluded.any() else None
    counts = CountMatrix(_prepare_matrix(matrix), create_executor(n_jobs), gene_mask=gene_mask)
    genes = _read_gene_names(adata, var, gene_symbols)
    size_factors = _read_size_factors(adata, size_factor_key)
    return Expression(adata, counts, var, genes, location, size_factors, warnings=warnings)


def _select_matrix(adata: AnnData, layer: str | None, use_raw: bool) -> tuple[Any, pd.DataFrame, str]:
    if use_raw:
        if layer is not None:
            raise ValueError("`layer` and `use_raw` exclude each other. Pass one of them.")
        if adata.raw is None:
            raise ValueError("`use_raw=True`, but the AnnData has no `.raw`.")
        return adata.raw.X, load_dataframe(adata.raw.var), ".raw.X"
    if layer is None:
        return adata.X, load_dataframe(adata.var), ".X"
    if layer not in adata.layers:
        raise build_unknown_name_error("layer", layer, (name for name in adata.layers if name is not None))
    return adata.layers[layer], load_dataframe(adata.var), f".layers[{str(layer)!r}]"


def _read_gene_names(adata: AnnData, var: pd.DataFrame, gene_symbols: str | None) -> pd.Index:
    names = var.index.to_numpy(dtype=object)
    if gene_symbols is not None:
        if gene_symbols not in var.columns and gene_symbols in adata.var.columns:  # `.raw.var` may lack the column
            column = read_column(adata.var, gene_symbols, ".var")
            column = column[~column.index.duplicated()].reindex(var.index)
        else:
            column = read_column(var, gene_symbols, ".var")
        symbols = column.to_numpy(dtype=object, na_value="")
        names = np.where(symbols == "", names, symbols)
    return pd.Index([str(name) for name in names], dtype=object)


def _read_size_factors(adata: AnnData, key: str | None) -> np.ndarray | None:
    if key is None:
        return None
    column = read_column(adata.obs, key)
    if not pd.api.types.is_numeric_dtype(column):
        raise ValueError(f"The size factors in `.obs[{key!r}]` are not numbers.")
    factors = column.to_numpy(dtype=float, na_value=np.nan)
    if np.isinf(factors).any() or (factors < 0).any() or not (factors > 0).any():
        raise ValueError(f"The size factors in `.obs[{key!r}]` must be positive and finite, and not on a log scale.")
    return np.nan_to_num(factors)
