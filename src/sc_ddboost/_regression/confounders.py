"""Confounders of a regression that are estimated from the other genes.

They are the sequencing depth, unannotated cell types, continuous cell states (principal components), and the error of
the size factors. The genes of the regression take no part, so that adjusting for these cannot condition on the target.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg, sparse

from .._core.matrix import Chunk, CountMatrix
from .._core.numerics import divide_or_default
from .._stats.latent_clusters import Embedding, find_latent_clusters, fit_embedding
from .._stats.pca import principal_axes
from .background import estimate_background_correlation

#: The clusters and components are fitted to at most this many cells, and then evaluated on all.
MAX_SUBSAMPLE_CELLS = 10_000


@dataclass(frozen=True)
class Confounders:
    """What the other genes reveal about the cells of a regression."""

    #: Cells by columns: the log size factor and the components, standardized, and an indicator for each cluster.
    columns: np.ndarray
    n_clusters: int
    n_components: int
    #: The variance of the log size factors' error that remains after adjusting for `columns`.
    size_factor_variance: float
    #: The sd of the target's latent correlation with other genes that remains after that adjustment.
    background_correlation: float


def estimate_confounders(
    counts: CountMatrix,
    target: np.ndarray,
    size_factors: np.ndarray,
    covariates: np.ndarray,
    sampling_keys: np.ndarray,
    *,
    size_factors_are_totals: bool,
) -> Confounders:
    """Estimate the confounders that `covariates` do not explain.

    Parameters
    ----------
    counts
        All cells by all genes, with the genes of the regression masked.
    target
        The target's counts in the included cells. They enter only `background_correlation`.
    size_factors
        For all cells. They are zero for excluded cells, and have a mean of 1 over the others.
    covariates
        Included cells by standardized columns.
    sampling_keys
        For all cells. Those with the lowest keys are fitted, so that the result does not depend on the cells' order.
    size_factors_are_totals
        Whether `size_factors` are the row sums of `counts`, whose error can then be estimated.
    """
    cell_mask = size_factors > 0
    subsample = np.flatnonzero(cell_mask)[np.argsort(sampling_keys[cell_mask], kind="stable")[:MAX_SUBSAMPLE_CELLS]]
    subsample_mask = np.isin(np.arange(len(cell_mask)), subsample)
    subsample_counts = counts.select(subsample_mask)
    size_factors = np.where(cell_mask, size_factors, 1)
    log_size_factors = np.log(size_factors)
    design = np.zeros((len(cell_mask), 1 + covariates.shape[1]), np.float32)
    design[cell_mask] = np.column_stack([np.ones(len(covariates)), covariates])

    indicators = scores = np.empty((len(cell_mask), 0), np.float32)
    size_factor_variance = background_correlation = 0.0
    if subsample_counts.count_nonzero():
        clusters = find_latent_clusters(counts, size_factors, design, subsample_mask, subsample_counts)
        if clusters.any():
            indicators = clusters[:, None] == np.arange(clusters.max() + 1)
        design = np.column_stack([design, indicators[:, 1:], log_size_factors.astype(np.float32)])
        subsample_counts = subsample_counts[np.argsort(np.argsort(subsample))]  # in the order of `subsample`
        # A fixed seed: it only starts the eigensolver and draws the noise threshold.
        compute_axes = partial(principal_axes, rng=np.random.default_rng(0), executor=counts.executor.local)
        embedding, _ = fit_embedding(subsample_counts, size_factors[subsample], design[subsample], compute_axes)
        if embedding.loadings.size:
            kernel = partial(_project_chunk, embedding)
            scores = np.vstack(counts.reduce_chunks(kernel, (0,), size_factors, design, label="components")[1])
        if size_factors_are_totals:
            size_factor_variance = estimate_size_factor_variance(
                subsample_counts, design[subsample, :-1], scores[subsample]
            )
        background_correlation = estimate_background_correlation(
            target[np.cumsum(cell_mask)[subsample] - 1],
            subsample_counts,
            np.column_stack([design, scores])[subsample],
            log_size_factors[subsample],
            counts.executor,
        )

    continuous = np.column_stack([log_size_factors, scores])[cell_mask]
    continuous = continuous[:, np.ptp(continuous, axis=0) > 0]
    columns = np.column_stack([continuous / continuous.std(0), indicators[cell_mask]])
    return Confounders(
        columns, max(indicators.shape[1], 1), scores.shape[1], size_factor_variance, background_correlation
    )


def _project_chunk(
    embedding: Embedding, chunk: Chunk, _: np.ndarray, size_factors: np.ndarray, design: np.ndarray
) -> np.ndarray:
    return embedding.project_cells(chunk.tocsr(), size_factors, design)


def estimate_size_factor_variance(counts: sparse.csr_array, design: np.ndarray, scores: np.ndarray) -> float:
    """Return the variance of a cell's true log size factor, given its log total, `design` and component `scores`.

    Each gene adds the residual variance of its fraction of the total to the error of the log total. Regressing on the
    log total removes the part of that error which the total predicts. Cells are weighted by their totals.
    """
    totals = counts.sum(1, dtype=np.float64)
    root_weights = np.sqrt(totals / totals.sum())
    basis = linalg.orth(np.column_stack([design, scores]) * root_weights[:, None], rcond=1e-5)
    n_cells, rank = basis.shape
    correction = n_cells / max(n_cells - rank, 1)

    fractions = sparse.diags_array(root_weights / totals) @ counts
    residual_variances = fractions.power(2).sum(0) - ((fractions.T @ basis) ** 2).sum(1)
    # A gene is part of its own denominator, which scales its variance by 1 - its mean fraction.
    error_variance = correction * divide_or_default(residual_variances, 1 - fractions.T @ root_weights - 1e-6).sum()
    # Each component was fitted to these fractions, and takes one of their degrees of freedom.
    degrees_of_freedom = np.count_nonzero(residual_variances) - 1
    error_variance *= degrees_of_freedom / max(degrees_of_freedom - scores.shape[1], 1)
    log_totals = root_weights * np.log(totals)
    total_variance = correction * ((log_totals - basis @ (log_totals @ basis)) ** 2).sum()
    return float(error_variance * (1 - error_variance / total_variance)) if 0 < error_variance < total_variance else 0.0
