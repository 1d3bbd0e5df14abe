"""The primary clustering, and the perturbed clusterings that represent its uncertainty."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import linalg

from .._core.executor import Executor, single_blas_thread
from .._core.numerics import divide_or_default
from .medoids import Medoids, PublishedMedoids

#: The minimum number of cells per subtype when the subtype count is inferred.
CELLS_PER_SUBTYPE = 10
#: Offsets from the selected subtype count at which the diagnostics repeat the clustering.
SUBTYPE_COUNT_OFFSETS = (-2, -1, 1, 2)
#: The number of landmark cells in multidimensional scaling.
MDS_LANDMARKS = 2000


@dataclass(frozen=True)
class Clusterings:
    """Consecutive zero-based cluster labels of the cells in the design."""

    labels: np.ndarray
    #: Clusterings on randomized distances. Empty for annotated subtypes.
    draws: list[np.ndarray] = field(default_factory=list)
    #: Clusterings with adjacent subtype counts.
    others: list[np.ndarray] = field(default_factory=list)


def build_contingency_table(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Count the cells that have each pair of labels."""
    n_first, n_second = int(first.max()) + 1, int(second.max()) + 1
    return np.bincount(first.astype(int) * n_second + second, minlength=n_first * n_second).reshape(n_first, n_second)


def compute_adjusted_rand_index(first: np.ndarray, second: np.ndarray) -> float:
    """Compare two clusterings from their contingency table."""
    table = build_contingency_table(first, second).astype(float)
    joint, rows, columns, pairs = ((n * (n - 1)).sum() for n in (table, table.sum(1), table.sum(0), table.sum()))
    expected = rows * columns / pairs
    return float(divide_or_default(joint - expected, (rows + columns) / 2 - expected, 1.0))


def compute_stability(labels: np.ndarray, draws: list[np.ndarray]) -> np.ndarray:
    """Return each cell's co-clustering frequency with the members of its cluster, averaged over `draws`."""
    if not draws:
        return np.ones(len(labels))
    coclustered_counts = sum(build_contingency_table(labels, draw)[labels, draw] for draw in draws)
    return coclustered_counts / np.bincount(labels)[labels] / len(draws)


def relabel_by_size(labels: np.ndarray) -> np.ndarray:
    """Relabel clusters by decreasing size, as scanpy does. Equal partitions get equal labels."""
    _, first, sizes = np.unique(labels, return_index=True, return_counts=True)
    return np.argsort(np.lexsort((first, -sizes))).astype(np.int16)[labels]


def embed_distances(distance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Embed a distance matrix by classical multidimensional scaling, in at most 50 dimensions."""
    landmarks = np.sort(rng.permutation(len(distance))[:MDS_LANDMARKS])
    squares = distance[:, landmarks] ** 2
    inner = squares[landmarks].mean(0) - squares
    inner = (inner - inner.mean(1, keepdims=True)) / 2
    values, vectors = linalg.eigh(inner[landmarks], subset_by_index=[max(len(landmarks) - 50, 0), len(landmarks) - 1])
    components = np.flatnonzero(values > 1e-9 * max(values[-1], 1e-300))[::-1]
    return inner @ vectors[:, components] / np.sqrt(values[components])


@single_blas_thread()
def cluster_cells(
    method: Medoids | PublishedMedoids, n_draws: int, max_subtypes: int, rng: np.random.Generator, executor: Executor
) -> Clusterings:
    """Cluster once unperturbed, `n_draws` times on random distances, and at adjacent K up to `max_subtypes`."""
    k = method.n_subtypes
    subtype_counts = (
        [k + offset for offset in SUBTYPE_COUNT_OFFSETS if 1 <= k + offset <= max_subtypes]
        if k and method.clusterer is None
        else []
    )
    tasks = (
        [(method, False)]
        + [(method, True)] * n_draws
        + [(replace(method, n_subtypes=count), False) for count in subtype_counts]
    )
    seeds = rng.integers(2**63, size=len(tasks))

    def run_task(index: int) -> np.ndarray:
        return relabel_by_size(
            tasks[index][0].draw_labels(np.random.default_rng(seeds[index]), randomized=tasks[index][1])
        )

    labels, *remaining = executor.map(run_task, range(len(tasks)), "clustering")
    return Clusterings(labels, remaining[:n_draws], remaining[n_draws:])
