"""Latent co-expression: each pair's correlation without Poisson sampling noise, under adaptive shrinkage."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .._core.executor import Executor
from .._stats.shrinkage import MAX_FITTED_ESTIMATES, ShrinkagePosterior, fit_normal_mixture
from .edges import MIN_PROB, Edges, TargetBatch
from .moments import LINEARIZATION_ERROR, RESOLUTION, ResidualMoments

#: The prior sds of a latent correlation that is not zero.
PRIOR_SDS = np.array([0.025, 0.05, 0.1, 0.2, 0.4, 0.8])
#: An edge that is more probably false than true is stored only if its z-score reaches this.
MIN_STORED_Z_SCORE = 2.0
#: The maximum number of strata of sources, and the minimum number of pairs in each.
MAX_STRATA, MIN_STRATUM_PAIRS = 8, 20_000


class _Stratum(NamedTuple):
    """The pairs that share a prior."""

    sources: Sequence[Sequence[ResidualMoments]]
    source_indices: np.ndarray
    size_factor_variance: np.ndarray
    targets: TargetBatch


def find_coexpression_edges(
    sources: Sequence[Sequence[ResidualMoments]],
    targets: TargetBatch,
    size_factor_variance: np.ndarray,
    min_correlation: float,
    executor: Executor,
) -> Iterator[Edges]:
    """Test each pair of a source and a target for a latent correlation, or a change, beyond `min_correlation`.

    `sources` are the moments of the regulators or of the regulon activities, nested like `targets.contrasts`.
    """
    target_order = np.argsort(-targets.contrasts[0][0].reliability, kind="stable")
    tasks = []
    for columns in _stratify_sources(sources[0][0].reliability, len(target_order)):
        # Interleaved subsets of the targets, each small enough for all its pairs to be fitted.
        n_subsets = -(-len(target_order) // max((MAX_FITTED_ESTIMATES - 1) // len(columns), 1))
        tasks += [(target_order[start::n_subsets], columns) for start in range(n_subsets)]

    def select_pairs(task: tuple[np.ndarray, np.ndarray]) -> _Stratum:
        rows, columns = task
        selected = [[each[columns] for each in contrast] for contrast in sources]
        return _Stratum(selected, columns, size_factor_variance[columns], targets.select_pairs(rows, columns))

    return executor.map(partial(_shrink_stratum, min_correlation), tasks, "co-expression", select_pairs)


def _stratify_sources(reliability: np.ndarray, n_targets: int) -> list[np.ndarray]:
    """Split the sources into strata of similar `reliability`, each of which gets its own prior.

    A weakly expressed regulator that correlates with a large program by chance would otherwise borrow the prior of the
    well-measured ones, and get many false edges at once.
    """
    n_strata = int(np.clip(len(reliability) * n_targets // MIN_STRATUM_PAIRS, 1, MAX_STRATA))
    stratum = np.searchsorted(np.sort(reliability), reliability) * n_strata // len(reliability)
    return [np.flatnonzero(stratum == code) for code in np.unique(stratum)]


def _shrink_stratum(min_correlation: float, stratum: _Stratum) -> Edges:
    sources, source_indices, size_factor_variance, batch = stratum
    (pooled_sources,), (pooled_targets,) = sources[0], batch.contrasts[0]
    is_tested = batch.self_index[:, None] != source_indices
    target, source = np.nonzero(is_tested)
    # A slope is this multiple of the pooled latent correlation.
    scale = np.sqrt(pooled_targets.latent_variance[target] / pooled_sources.latent_variance[source])

    def estimate_slopes(sources: ResidualMoments, targets: ResidualMoments) -> tuple[np.ndarray, np.ndarray]:
        covariance, variance = targets.estimate_latent_covariance(sources)
        slope = covariance / sources.latent_variance
        slope_variance = variance / sources.latent_variance**2 + size_factor_variance
        return slope[is_tested] / scale, slope_variance[is_tested] / scale**2 + RESOLUTION**2

    def shrink(estimate: np.ndarray, variance: np.ndarray) -> tuple[ShrinkagePosterior, np.ndarray]:
        posterior = fit_normal_mixture(estimate, variance, PRIOR_SDS, min_effect=min_correlation)
        is_suggestive = (estimate**2 >= MIN_STORED_Z_SCORE**2 * variance) & (posterior.lfsr <= 1 - MIN_PROB)
        return posterior, is_suggestive | (posterior.lfsr <= 0.5)

    pooled, is_stored = shrink(*estimate_slopes(pooled_sources, pooled_targets))
    change_columns = []
    for paired_sources, paired_targets in zip(sources[1:], batch.contrasts[1:], strict=True):
        slopes, variances = np.stack([*map(estimate_slopes, paired_sources, paired_targets, strict=True)], axis=1)
        # An error in a source's latent variance rescales its slopes in that condition.
        scale_variance = LINEARIZATION_ERROR**2 + np.sum([each.scale_variance for each in paired_sources], axis=0)
        common_slope = np.average(slopes, axis=0, weights=1 / variances)
        change, is_changed = shrink(slopes[1] - slopes[0], variances.sum(0) + scale_variance[source] * common_slope**2)
        reference, _ = shrink(slopes[0], variances[0])
        is_stored |= is_changed
        change_columns.append([reference.mean * scale, change.mean * scale, change.sd * scale, 1 - change.lfsr])

    correlation = np.clip(pooled.mean, -1, 1)
    sd = np.sqrt(pooled.sd**2 + correlation**2 * pooled_sources.scale_variance[source]) * scale
    columns = [
        source_indices[source],
        batch.target_indices[target],
        correlation * scale,
        sd,
        1 - pooled.lfsr,
        correlation**2,
    ]
    is_stored &= columns[1] >= 0
    changes = np.stack(change_columns, axis=-1) if change_columns else ()
    return Edges.from_columns(*(column[is_stored] for column in (*columns, *changes)))
