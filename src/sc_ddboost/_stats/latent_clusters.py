"""Unannotated cell types and batches: clusters of cells that a density minimum separates.

A regulator with many targets also spreads the cells along an axis, but unimodally. Such an axis is not a cluster,
because adjusting for it would remove the regulator's effects.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from .._core.matrix import Chunk, CountMatrix
from .pca import compute_exact_axes

#: Clusters are searched in this many principal components of this many variable genes.
N_COMPONENTS, N_VARIABLE_GENES = 30, 1000
#: Standardized expression is clipped here, so that a few outlying cells cannot define a component.
MAX_Z_SCORE = 8.0
MAX_CLUSTERS = 32
MIN_CLUSTER_CELLS = 10
#: The minimum number of cells per searched dimension. With fewer, noise has density minima.
CELLS_PER_DIMENSION = 25
#: The search for a split starts from each of `N_STARTS` leading components, and runs `N_ITERATIONS` iterations.
N_STARTS, N_ITERATIONS = 8, 12
#: A density minimum is below this fraction of the lower mode's density, by at least this many standard errors.
MAX_DENSITY_RATIO, MIN_SPLIT_Z_SCORE = 0.6, 3.5
#: The minimum effective number of genes in a split's direction. One gene alone separates zero counts from the rest.
MIN_EFFECTIVE_GENES = 5.0


class _Split(NamedTuple):
    """Cells of cluster `parent` whose projection on `direction` exceeds `threshold` form a new cluster."""

    parent: int
    direction: np.ndarray
    threshold: float


@dataclass(frozen=True)
class Embedding:
    """Principal components of log-normalized expression, adjusted for the design."""

    genes: np.ndarray
    upper_bound: np.ndarray
    loadings: np.ndarray
    design_coefficients: np.ndarray

    def project_cells(self, counts: sparse.csr_array, size_factors: np.ndarray, design: np.ndarray) -> np.ndarray:
        values = _log_normalize(counts[:, self.genes], size_factors)
        values.data = np.minimum(values.data, self.upper_bound[values.indices])
        return values @ self.loadings - design @ self.design_coefficients


def find_latent_clusters(
    counts: CountMatrix,
    size_factors: np.ndarray,
    design: np.ndarray,
    subsample_mask: np.ndarray,
    subsample_counts: sparse.csr_array,
) -> np.ndarray:
    """Fit clusters to a subsample of the cells, and return the cluster index of every cell.

    Parameters
    ----------
    counts
        All cells by all genes. It is read once if there is more than one cluster.
    size_factors
        Positive for every cell, with a mean of 1.
    design
        Cells by columns in float32: an intercept and the known covariates. No cluster is formed along their effects.
    subsample_mask, subsample_counts
        The cells that are fitted, and ``counts.select(subsample_mask)``.
    """
    subsample = subsample_counts, size_factors[subsample_mask], design[subsample_mask]
    embedding, gene_sd = fit_embedding(*subsample, partial(compute_exact_axes, n_components=N_COMPONENTS))
    splits = _grow_tree(embedding.project_cells(*subsample), embedding.loadings * gene_sd[:, None])
    if not splits:
        return np.zeros(len(size_factors), int)
    kernel = partial(_assign_clusters, embedding, splits)
    return np.concatenate(counts.reduce_chunks(kernel, (0,), size_factors, design, label="latent clusters")[1])


def _assign_clusters(
    embedding: Embedding,
    splits: list[_Split],
    chunk: Chunk,
    _: np.ndarray,
    size_factors: np.ndarray,
    design: np.ndarray,
) -> np.ndarray:
    points = embedding.project_cells(chunk.tocsr(), size_factors, design)
    cluster = np.zeros(len(points), int)
    for child, split in enumerate(splits, start=1):
        cluster[(cluster == split.parent) & (points @ split.direction > split.threshold)] = child
    return cluster


def _log_normalize(counts: sparse.csr_array, size_factors: np.ndarray) -> sparse.csr_array:
    values = np.log1p(counts.data / np.repeat(size_factors.astype(np.float32), np.diff(counts.indptr)))
    return sparse.csr_array((values, counts.indices, counts.indptr), shape=counts.shape)


def fit_embedding(
    counts: sparse.csr_array,
    size_factors: np.ndarray,
    design: np.ndarray,
    compute_axes: Callable[[np.ndarray], np.ndarray],
) -> tuple[Embedding, np.ndarray]:
    """Return the embedding, and the sd of each of its genes. `compute_axes` maps cells by genes to loadings."""
    values = _log_normalize(counts, size_factors)
    n_cells, n_genes = counts.shape
    mean = np.bincount(values.indices, values.data, n_genes) / n_cells
    variance = np.bincount(values.indices, values.data**2, n_genes) / n_cells - mean**2
    candidates = np.flatnonzero(variance > 1e-6 * mean)
    genes = np.sort(candidates[np.argsort(-variance[candidates], kind="stable")[:N_VARIABLE_GENES]])
    sd = np.sqrt(variance[genes])
    upper_bound = (mean[genes] + MAX_Z_SCORE * sd).astype(np.float32)
    scaled = values[:, genes].toarray()
    np.minimum(scaled, upper_bound, out=scaled)
    scaled /= sd.astype(np.float32)
    coefficients = np.linalg.pinv(design.astype(float), rcond=1e-5).astype(np.float32) @ scaled
    scaled -= design @ coefficients
    axes = compute_axes(scaled)
    return Embedding(genes, upper_bound, axes / sd[:, None], coefficients @ axes), sd


def _grow_tree(points: np.ndarray, gene_loadings: np.ndarray) -> list[_Split]:
    """Split clusters breadth first, until none has a density minimum."""
    cluster = np.zeros(len(points), int)
    splits: list[_Split] = []
    queue = [0]
    while queue and len(splits) + 1 < MAX_CLUSTERS:
        parent = queue.pop(0)
        if boundary := _find_best_split(points[cluster == parent], gene_loadings):
            split = _Split(parent, *boundary)
            splits.append(split)
            cluster[(cluster == parent) & (points @ split.direction > split.threshold)] = len(splits)
            queue += [parent, len(splits)]
    return splits


def _find_best_split(points: np.ndarray, gene_loadings: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Alternate between the best threshold on an axis and the linear discriminant of the two resulting clusters."""
    centered = points - points.mean(0)
    _, singular_values, axes = linalg.svd(centered, full_matrices=False, lapack_driver="gesvd")
    numerical_rank = int((singular_values > 1e-4 * singular_values.max(initial=0)).sum())
    rank = min(len(points) // CELLS_PER_DIMENSION, numerical_rank)
    whitening = axes[:rank].T / singular_values[:rank]
    whitened = centered @ whitening
    leverage = (whitened**2).sum(1)
    best_split, best_z_score = None, MIN_SPLIT_Z_SCORE
    for axis in np.eye(rank)[:N_STARTS]:
        projection = whitened @ axis
        for _ in range(N_ITERATIONS):
            is_above = projection > _find_otsu_threshold(projection)
            axis = is_above @ whitened if is_above.any() else axis
            projection = whitened @ axis - (is_above - is_above.mean()) * leverage  # leave-one-out projection
        gene_weights = gene_loadings @ (axes[:rank].T @ (singular_values[:rank] * axis))
        if (gene_weights**2).sum() ** 2 < MIN_EFFECTIVE_GENES * (gene_weights**4).sum():
            continue
        direction = whitening @ axis
        z_score, threshold = _find_density_minimum(projection + points.mean(0) @ direction)
        if z_score > best_z_score:
            best_split, best_z_score = (direction, threshold), z_score
    return best_split


def _find_otsu_threshold(projection: np.ndarray) -> float:
    """Return the threshold that minimizes the variance within the two clusters."""
    ordered = np.sort(projection)
    n_below = np.arange(1, len(ordered))
    between_variance = np.cumsum(ordered - ordered.mean())[:-1] ** 2 / (n_below * n_below[::-1])
    between_variance[: MIN_CLUSTER_CELLS - 1] = between_variance[1 - MIN_CLUSTER_CELLS :] = -1
    index = between_variance.argmax()
    return (ordered[index] + ordered[index + 1]) / 2


def _find_density_minimum(projection: np.ndarray) -> tuple[float, float]:
    """Return the z-score and the location of the least dense window between the two clusters' medians."""
    ordered, threshold = np.sort(projection), _find_otsu_threshold(projection)
    if ordered[-1] <= threshold:
        return 0.0, threshold
    low, high = np.median(ordered[ordered <= threshold]), np.median(ordered[ordered > threshold])
    centers, half_width = np.linspace(low, high, 17), (high - low) / 8
    cell_counts = np.searchsorted(ordered, centers + half_width) - np.searchsorted(ordered, centers - half_width)
    minimum, lower_mode = cell_counts.min(), min(cell_counts[0], cell_counts[-1])
    if minimum >= MAX_DENSITY_RATIO * lower_mode:
        return 0.0, threshold
    return (lower_mode - minimum) / np.sqrt(lower_mode + minimum), centers[cell_counts == minimum].mean()
