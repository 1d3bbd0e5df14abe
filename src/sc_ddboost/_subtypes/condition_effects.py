"""Removal of condition effects from the embedding.

A response to the condition moves cells across cluster boundaries. That appears as differential abundance, and makes
every marker gene a false positive. The responding directions and genes are therefore excluded from clustering.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from .._core.numerics import divide_or_default, inlined, kernel
from .._stats.design import Design
from .medoids import Medoids

#: The maximum number of cells per condition in the neighbor search, and the minimum of matched cells per region.
MAX_MATCHED_CELLS, MIN_MATCHED_CELLS = 1500, 8

#: Of more groups than this, those whose mean is furthest from the reference are matched. They span the responses.
MAX_MATCHED_GROUPS = 25


class ResponseThresholds(NamedTuple):
    """Thresholds above which the mean displacement between mutual nearest neighbors is a condition effect."""

    n_neighbors: int
    #: The length of the mean displacement, in standard deviations of the displacements.
    min_effect_size: float
    #: Its squared length divided by its sampling variance.
    min_signal: float


#: Differential abundance of overlapping subtypes also causes small displacements, so the lenient thresholds apply
#: only if more than `MIN_RESPONDING_FRACTION` of the genes respond.
STRICT_THRESHOLDS = ResponseThresholds(3, 1.0, 12.0)
LENIENT_THRESHOLDS = ResponseThresholds(5, 0.6, 3.5)
MIN_RESPONDING_FRACTION = 0.01
#: The z score of the residual difference above which a gene responds, for a single comparison.
RESPONSE_Z = 3.5
#: The approximate fraction of null genes that exceed `RESPONSE_Z`.
FALSE_POSITIVE_RATE = 5e-4


@inlined
def _insert_distance(smallest: np.ndarray, column: int, distance: float) -> None:
    """Replace the largest of a sorted `column` of `smallest` by the smaller `distance`."""
    rank = len(smallest) - 1
    while rank and smallest[rank - 1, column] > distance:
        smallest[rank, column] = smallest[rank - 1, column]
        rank -= 1
    smallest[rank, column] = distance


@kernel
def _mark_mutual_neighbors(distances: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Mark the entries that are among the `n_neighbors` smallest of both their row and their column."""
    n_rows, n_columns = distances.shape
    by_row, by_column = np.full((n_neighbors, n_rows), np.inf), np.full((n_neighbors, n_columns), np.inf)
    row_bound, column_bound = by_row[n_neighbors - 1], by_column[n_neighbors - 1]
    for i in range(n_rows):
        for j in range(n_columns):
            if distances[i, j] < row_bound[i]:
                _insert_distance(by_row, i, distances[i, j])
            if distances[i, j] < column_bound[j]:
                _insert_distance(by_column, j, distances[i, j])
    is_mutual = np.empty(distances.shape, np.bool_)
    for i in range(n_rows):
        for j in range(n_columns):
            is_mutual[i, j] = distances[i, j] <= min(row_bound[i], column_bound[j])
    return is_mutual


def _find_mutual_neighbors(first: np.ndarray, second: np.ndarray, n_neighbors: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the pairs of cells that are among each other's nearest. Tied cells count together."""
    squared_distances = (
        np.column_stack([-2 * first, (first**2).sum(1), np.ones(len(first))])
        @ np.column_stack([second, np.ones(len(second)), (second**2).sum(1)]).T
    )
    return np.divmod(np.flatnonzero(_mark_mutual_neighbors(squared_distances, n_neighbors)), len(second))


def _find_response_direction(
    first: np.ndarray, second: np.ndarray, thresholds: ResponseThresholds, rng: np.random.Generator
) -> np.ndarray | None:
    """Return the direction of the most significant mean displacement, overall or in one region, or None."""
    i, j = _find_mutual_neighbors(first, second, thresholds.n_neighbors)
    if len(i) < MIN_MATCHED_CELLS:
        return None
    displacements, midpoints = second[j] - first[i], (second[j] + first[i]) / 2
    region = Medoids(
        midpoints, max(min(first.shape[1] + 1, len(i) // MIN_MATCHED_CELLS), 1), n_landmarks=300
    ).draw_labels(rng)
    max_signal, direction = thresholds.min_signal, None
    for pairs in (slice(None), *(region == np.unique(region)[:, None])):
        n, mean = min(len(np.unique(i[pairs])), len(np.unique(j[pairs]))), displacements[pairs].mean(0)
        length = np.linalg.norm(mean)
        if n < MIN_MATCHED_CELLS or length <= thresholds.min_effect_size * np.std(displacements[pairs] @ mean) / max(
            length, 1e-12
        ):
            continue
        if (signal := n * length**2 / max(displacements[pairs].var(0).sum(), 1e-12)) > max_signal:
            max_signal, direction = signal, mean / length
    return direction


def find_shared_basis(
    scores: np.ndarray, group: np.ndarray, thresholds: ResponseThresholds, rng: np.random.Generator
) -> np.ndarray:
    """Return an orthonormal basis of the subspace of `scores` in which no group is shifted from the reference."""
    basis = np.eye(scores.shape[1])
    reference, *others = (
        scores[rng.permutation(np.flatnonzero(group == g))[:MAX_MATCHED_CELLS]] for g in range(group.max() + 1)
    )
    if len(others) > MAX_MATCHED_GROUPS and len(reference):
        mean = reference.mean(0)
        others.sort(key=lambda cells: -((cells - mean).sum(0) ** 2).sum() / max(len(cells), 1))
    for cells in sorted(others[:MAX_MATCHED_GROUPS], key=len, reverse=True):
        while basis.shape[1] and min(len(reference), len(cells)) >= MIN_MATCHED_CELLS:
            if (direction := _find_response_direction(reference @ basis, cells @ basis, thresholds, rng)) is None:
                break
            basis = basis @ linalg.null_space(direction[None])
    return basis


def find_responding_genes(
    residuals: np.ndarray, scores: np.ndarray, sqrt_size_factor: np.ndarray, design: Design
) -> np.ndarray:
    """Return a mask of the genes that differ between groups after regression on `scores`.

    `design` covers the same cells as `residuals`.
    """
    basis = linalg.orth(np.column_stack([sqrt_size_factor, scores * sqrt_size_factor[:, None]])).astype(np.float32)
    fitted = basis.T @ residuals
    variance = np.maximum(np.einsum("ij,ij->j", residuals, residuals) - (fitted**2).sum(0), 0) / len(sqrt_size_factor)
    entries = sqrt_size_factor.astype(np.float32), (design.sample, np.arange(len(residuals)))
    membership = sparse.csr_array(entries, (design.n_samples, len(residuals)))
    exposure = membership @ sqrt_size_factor
    total = membership @ residuals - (membership @ basis) @ fitted
    group_exposure = design.sum_by_group(exposure)
    mean = divide_or_default(design.sum_by_group(total), group_exposure[:, None])
    if (degrees_of_freedom := np.count_nonzero(exposure) - design.n_groups) > 0 and design.replicated:
        variance = np.maximum(
            variance,
            exposure @ (divide_or_default(total, exposure[:, None]) - mean[design.group]) ** 2 / degrees_of_freedom,
        )
    information = divide_or_default(group_exposure[1:] * group_exposure[0], group_exposure[1:] + group_exposure[0])
    squares = divide_or_default((mean[1:] - mean[0]) ** 2 * information[:, None], variance)
    return (squares > RESPONSE_Z**2 + 2 * np.log(max(len(squares), 1))).any(0)
