"""Regulon edges: the co-expression of each target with each regulon's activity, without the target's own term."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._core.executor import Executor
from .coexpression import find_coexpression_edges
from .contrasts import build_contrasts, group_by_contrast
from .edges import Edges, TargetBatch
from .moments import PassSums, ResidualMoments
from .regulons import PriorNetwork, Regulons


def find_regulon_edges(
    regulons: Regulons,
    prior: PriorNetwork,
    sums: PassSums,
    genes: np.ndarray,
    target_indices: np.ndarray,
    min_correlation: float,
    executor: Executor,
) -> Iterator[Edges]:
    """Yield the edges to the rows of `sums`, which are `genes`. Each needs an active regulon and a plausible sign."""
    activities = [*map(_build_activity_moments, regulons.squares, sums.conditions, strict=True)]
    coefficients = regulons.coefficients[:, genes].T.toarray()
    conditions = [_remove_own_terms(*pair, coefficients) for pair in zip(sums.conditions, activities, strict=True)]
    sources = group_by_contrast(activities)
    contrasts = build_contrasts(sources, replace(sums, conditions=conditions), executor)
    is_self = genes[:, None] == prior.source_genes
    targets = TargetBatch(contrasts, np.where(is_self.any(1), is_self.argmax(1), -1), target_indices)
    majority_sign, minority_odds = _summarize_signs(prior)
    order = np.argsort(target_indices)
    for edges in find_coexpression_edges(sources, targets, np.zeros(prior.n_regulons), min_correlation, executor):
        rows = order[np.searchsorted(target_indices, edges.target, sorter=order)]
        is_known = coefficients[rows, edges.regulator] * edges.mean > 0
        # In real data, genes that oppose an activating regulon follow other programs, and are rarely repressed targets.
        sign_factor = np.where(is_known | (majority_sign[edges.regulator] * edges.mean > 0), 1, minority_odds)
        prob_active = regulons.prob[edges.regulator].astype(np.float32)
        change_prob = None if edges.change_prob is None else edges.change_prob * prob_active[:, None]
        yield replace(edges, prob=(edges.prob * prob_active * sign_factor).astype(np.float32), change_prob=change_prob)


def _summarize_signs(prior: PriorNetwork) -> tuple[np.ndarray, float]:
    """Return the sign of most of each regulon's edges, and the odds of the less frequent sign in the whole prior."""
    signs = prior.weights.sign()
    mean_sign = signs.data.mean()
    return np.where(signs.sum(1) + mean_sign / 2 < 0, -1, 1), (1 - abs(mean_sign)) / (1 + abs(mean_sign))


def _build_activity_moments(squares: np.ndarray, genes: ResidualMoments) -> ResidualMoments:
    """Represent activities as genes that are measured without noise, in the cells of `genes`."""
    counts, no_pairs = np.full(len(squares), genes.degrees_of_freedom[0]), np.empty((len(squares), 0), np.float32)
    return ResidualMoments(
        degrees_of_freedom=counts,
        squares=squares,
        information=counts,
        signal=squares,
        information_squares=counts,
        signal_variance=np.zeros(len(squares)),
        cross=no_pairs,
        cross_squares=no_pairs,
        overlap=no_pairs,
    )


def _remove_own_terms(
    targets: ResidualMoments, activities: ResidualMoments, coefficients: np.ndarray
) -> ResidualMoments:
    """Remove each target from the activities that it is part of. `coefficients` is targets by regulons."""
    own_term = coefficients * targets.squares[:, None]
    remaining_variance = 1 - coefficients * (2 * targets.cross - own_term) / activities.squares
    cross = (targets.cross - own_term) / np.sqrt(np.maximum(remaining_variance, 0.05))
    return replace(targets, cross=cross.astype(np.float32))
