"""An embedding of the cells that is invariant to condition and sequencing depth."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from .._core.executor import Executor, single_blas_thread
from .._core.matrix import Chunk, as_chunk
from .._core.numerics import divide_or_default
from .._core.totals import Totals
from .._stats.cells import Cells
from .._stats.design import Design
from .._stats.pca import principal_axes
from .._stats.size_factors import select_highest_mean_genes
from .condition_effects import (
    FALSE_POSITIVE_RATE,
    LENIENT_THRESHOLDS,
    MIN_RESPONDING_FRACTION,
    STRICT_THRESHOLDS,
    ResponseThresholds,
    find_responding_genes,
    find_shared_basis,
)
from .residuals import PearsonResiduals, Thinning, compute_gene_moments

#: The maximum size of the dense training matrix (64 MB), and the number of genes that it retains for large inputs.
TRAINING_ENTRIES, TRAINING_GENES = 16_000_000, 3000
#: A gene's residuals have half their full weight at this mean count, taken over the cells that express it.
HALF_WEIGHT_MEAN = 2.0
#: For the selected genes, that mean is the inverse dispersion of the top expression decile, clipped to this range.
DISPERSION_RANGE = (0.05, 1.0)
#: The least expressed genes, which together hold this fraction of the weight, are excluded.
NEGLIGIBLE_WEIGHT = 0.03
#: The minimum effective number of cells that express a gene.
MIN_CELLS = 3
#: No group is thinned because of a difference in depth of less than this many standard errors.
THINNING_Z = 2.0


def _compute_gene_weights(
    total: np.ndarray, squares: np.ndarray, n_cells: int, half_weight_mean: float = HALF_WEIGHT_MEAN
) -> np.ndarray:
    """Return each gene's Fisher information per cell about its log mean, scaled to saturate at 1."""
    expressed = np.maximum(divide_or_default(squares, total) - 1, total / n_cells)
    return expressed / (expressed + half_weight_mean) * (divide_or_default(total**2, squares) >= MIN_CELLS)


def _select_genes(totals: Totals, n_cells: int) -> np.ndarray:
    weight = _compute_gene_weights(totals.gene, totals.gene_squares, len(totals.cell))
    order = np.argsort(-weight, kind="stable")
    n_required = np.searchsorted(weight[order].cumsum(), (1 - NEGLIGIBLE_WEIGHT) * weight.sum()) + 1
    return np.sort(order[: min(n_required, max(TRAINING_GENES, TRAINING_ENTRIES // n_cells))])


def _compute_keep_probabilities(size_factor: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return per-cell probabilities that downsample each group to the lowest depth, if it differs significantly."""
    is_used = group >= 0
    log_size_factor, cells = np.log(size_factor[is_used]), np.bincount(group[is_used])
    mean = np.bincount(group[is_used], log_size_factor) / cells
    error = THINNING_Z * np.std(log_size_factor - mean[group[is_used]]) / np.sqrt(cells)
    shallowest = np.argmin(mean + error)
    log_ratio = mean - mean[shallowest]
    return np.append(np.where(log_ratio > np.hypot(error, error[shallowest]), np.exp(-log_ratio), 1), 1)[group]


def _sample_cells(group: np.ndarray, n_cells: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of `n_cells` sampled cells. Small groups are oversampled, so that their effects are detected."""
    indices = np.flatnonzero(group >= 0)
    order = np.argsort(rng.exponential(1, len(indices)) * np.sqrt(np.bincount(group[indices]))[group[indices]])
    return np.isin(np.arange(len(group)), indices[order[:n_cells]])


def _read_sampled_cells(
    chunk: Chunk, _: np.ndarray, is_sampled: np.ndarray, *per_cell: np.ndarray, thinning: Thinning
) -> tuple:
    return thinning.read_chunk(chunk.select_rows(is_sampled), *(values[is_sampled] for values in per_cell))


def _project_chunk(
    chunk: Chunk,
    _: np.ndarray,
    *per_cell: np.ndarray,
    thinning: Thinning,
    residuals: PearsonResiduals,
    axes: np.ndarray,
) -> np.ndarray:
    return residuals.project(*thinning.read_chunk(chunk, *per_cell), axes).astype(np.float32)


def _fit_residuals(counts: sparse.csr_array, size_factor: np.ndarray) -> PearsonResiduals:
    """Fit Pearson residuals, scaled so that each gene's variance equals its weight."""
    total, squares, scaled_squares = compute_gene_moments(as_chunk(counts), size_factor)
    mean = total / size_factor.sum()
    variance = (scaled_squares - mean * total) / len(size_factor)
    top = select_highest_mean_genes(mean, max(len(mean) // 10, 1))
    dispersion = np.median(divide_or_default(variance[top] - mean[top], mean[top] ** 2 * size_factor.mean()))
    weight = _compute_gene_weights(total, squares, len(size_factor), 1 / np.clip(dispersion, *DISPERSION_RANGE))
    return PearsonResiduals(mean, np.sqrt(divide_or_default(weight, variance * (variance > 1e-9 * mean))))


def _center_within_samples(residuals: np.ndarray, sqrt_size_factor: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Center the residuals within each sample, and normalize each cell to unit length."""
    membership = sparse.csr_array((sqrt_size_factor.astype(np.float32), (np.arange(len(sqrt_size_factor)), sample)))
    centered = membership @ divide_or_default(membership.T @ residuals, membership.power(2).sum(0)[:, None]).astype(
        np.float32
    )
    np.subtract(residuals, centered, out=centered)
    centered *= divide_or_default(1.0, np.sqrt(np.einsum("ij,ij->i", centered, centered))).astype(np.float32)[:, None]
    return centered


def _fit_axes(
    residuals: np.ndarray,
    size_factor: np.ndarray,
    design: Design,
    min_components: int,
    rng: np.random.Generator,
    executor: Executor,
) -> np.ndarray:
    """Fit PCA loadings, and refit them without the genes that respond to the condition."""
    sqrt_size_factor = np.sqrt(size_factor)
    centered = _center_within_samples(residuals, sqrt_size_factor, design.sample)

    def remove_condition_effects(axes: np.ndarray, thresholds: ResponseThresholds) -> np.ndarray:
        basis = find_shared_basis(residuals @ axes / sqrt_size_factor[:, None], design.cell_group, thresholds, rng)
        return (axes @ basis).astype(np.float32)

    def find_responding(axes: np.ndarray) -> np.ndarray:
        return find_responding_genes(residuals, residuals @ axes / sqrt_size_factor[:, None], sqrt_size_factor, design)

    axes, thresholds = (
        remove_condition_effects(principal_axes(centered, rng, executor, min_components), STRICT_THRESHOLDS),
        STRICT_THRESHOLDS,
    )
    if (genes := find_responding(axes)).mean() > MIN_RESPONDING_FRACTION:
        genes, thresholds = find_responding(remove_condition_effects(axes, LENIENT_THRESHOLDS)), LENIENT_THRESHOLDS
    if genes.sum() <= FALSE_POSITIVE_RATE * len(genes):
        return axes
    centered[:, genes] = 0
    return remove_condition_effects(principal_axes(centered, rng, executor, min_components), thresholds)


@single_blas_thread()
def embed_cells(cells: Cells, min_components: int, rng: np.random.Generator) -> np.ndarray:
    """Return the embedding of the cells in the design: cells by components, possibly with 0 components.

    At least `min_components` components are fitted, even below the noise threshold.
    """
    counts, design, size_factor = cells.counts, cells.design, cells.size_factor
    is_used = cells.is_used
    genes = _select_genes(cells.totals, is_used.sum())
    column = np.full(counts.shape[1], -1, np.int32)
    column[genes] = np.arange(len(genes))
    thinning = Thinning(cells.gene_weights, column)
    keys = rng.integers(2**64, size=len(size_factor), dtype=np.uint64)
    per_cell = size_factor, _compute_keep_probabilities(size_factor, design.cell_group), keys

    is_sampled = _sample_cells(design.cell_group, TRAINING_ENTRIES // max(len(genes), TRAINING_GENES // 3), rng)
    _, parts = counts.reduce_chunks(
        partial(_read_sampled_cells, thinning=thinning), (0,), is_sampled, *per_cell, label="sampling cells"
    )
    training = sparse.vstack([rows for rows, _ in parts], format="csr")
    training_size_factor = np.concatenate([size_factors for _, size_factors in parts])
    residuals = _fit_residuals(training, training_size_factor)
    training_design = replace(design, sample=design.sample[is_sampled])
    to_dense = residuals.to_dense(training, training_size_factor)
    axes = _fit_axes(to_dense, training_size_factor, training_design, min_components, rng, counts.executor.local)
    if not axes.shape[1]:
        return np.zeros((is_used.sum(), 0), np.float32)

    project = partial(_project_chunk, thinning=thinning, residuals=residuals, axes=axes)
    return np.concatenate(counts.reduce_chunks(project, (0,), *per_cell, label="embedding")[1])[is_used]
