"""Merging of clusters that are one subtype in two conditions. Their split is a response, not a change of abundance."""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri

from .._core.numerics import divide_or_default

#: A cluster is specific to a condition if its proportion there is this many times that in the other.
SPECIFICITY_RATIO = 5.0
#: It also needs this many cells in that condition, and an imbalance that is significant at this level.
MIN_CELLS, SIGNIFICANCE_LEVEL = 5, 1e-3
#: The dispersion of the variance-stabilizing transform under which profiles are compared.
PROFILE_DISPERSION = 1 / 3


def split_labels_by_condition(labels: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return the label 2k for the reference's cells of cluster k, and 2k + 1 for the others. -1 stays negative."""
    return 2 * labels + (group > 0)[:, None]


def may_need_merging(n_cells: np.ndarray) -> bool:
    """Test whether some comparison has a cluster specific to each condition. `n_cells` is groups by clusters."""
    by_comparison = np.stack(np.broadcast_arrays(n_cells[0], n_cells[1:]), 1)
    return bool(_find_specific_clusters(by_comparison).any(2).all(1).any())


def find_merge_targets(totals: np.ndarray, exposure: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """Return the subtype of each cluster.

    Parameters
    ----------
    totals
        The counts under :func:`split_labels_by_condition`, by genes.
    exposure, n_cells
        The sums of the size factors, and the cells: groups, with the reference first, by clusters.
    """
    n_clusters = n_cells.shape[1]
    totals = np.pad(totals, [(0, 1), (0, 0)])[: 2 * n_clusters].reshape(n_clusters, 2, -1).swapaxes(0, 1)
    means = divide_or_default(totals, np.array([exposure[0], exposure[1:].sum(0)])[..., None])
    reference, treated = np.arcsinh(np.sqrt(PROFILE_DISPERSION * means))
    distance = (reference**2).sum(1)[:, None] + (treated**2).sum(1) - 2 * reference @ treated.T
    return merge_condition_specific_clusters(distance, n_cells)


def merge_condition_specific_clusters(distance: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """Merge the clusters that are specific to opposite conditions and are mutual nearest neighbors.

    `distance` compares each cluster's cells in the reference (rows) with each cluster's other cells (columns). Every
    such distance includes the response, so a cluster that holds both conditions does not appear closer than a
    counterpart. Merging continues while a merged cluster is still specific to a condition.
    """
    is_linked = np.eye(len(distance), dtype=bool)
    for row in n_cells[1:]:
        is_merged = np.eye(len(distance), dtype=bool)
        while (members := _find_next_merge(distance, np.array([n_cells[0], row]), is_merged)) is not None:
            is_merged[np.ix_(members, members)] = True
        is_linked |= is_merged
    return connected_components(is_linked)[1]


def _find_specific_clusters(n_cells: np.ndarray) -> np.ndarray:
    """Return whether each cluster (the last axis) is specific to each condition (the axis before it)."""
    fractions = n_cells.sum(-1, keepdims=True) / n_cells.sum((-2, -1), keepdims=True)
    proportions, expected = n_cells / fractions, fractions * n_cells.sum(-2, keepdims=True)
    is_significant = np.abs(n_cells - expected) > ndtri(1 - SIGNIFICANCE_LEVEL) * np.sqrt(expected * (1 - fractions))
    return (proportions > SPECIFICITY_RATIO * np.flip(proportions, -2)) & (n_cells >= MIN_CELLS) & is_significant


def _find_next_merge(distance: np.ndarray, n_cells: np.ndarray, is_merged: np.ndarray) -> np.ndarray | None:
    """Return the members of the closest two sets of clusters that are to be merged."""
    is_reference, is_treated = _find_specific_clusters(n_cells)
    has_reference, has_treated = (n_cells >= MIN_CELLS) & ~np.array([is_treated, is_reference])
    if not (has_reference.any() and has_treated.any()):
        return None
    distance = np.where(
        is_reference[:, None], np.where(has_treated, distance, np.inf), np.where(has_reference, distance.T, np.inf)
    )
    clusters, nearest = np.arange(len(distance)), distance.argmin(1)
    is_opposed = (is_reference & is_treated[nearest]) | (is_treated & is_reference[nearest])
    # One condition may have split a subtype further: its other parts are merged while that reduces the imbalance.
    imbalance = (n_cells[0] / n_cells[0].sum() - n_cells[1] / n_cells[1].sum()) @ is_merged
    is_balancing = (is_merged.sum(1)[nearest] > 1) & (
        np.abs(imbalance + imbalance[nearest]) < np.abs(imbalance[nearest])
    )
    candidates = np.flatnonzero(
        is_opposed & ((nearest[nearest] == clusters) | is_balancing) & ~is_merged[clusters, nearest]
    )
    if not len(candidates):
        return None
    closest = candidates[distance[candidates, nearest[candidates]].argmin()]
    return np.flatnonzero(is_merged[closest] | is_merged[nearest[closest]])
