"""Subtype inference from counts, or from the user's embedding or distances."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist, squareform

from .._stats.cells import Cells
from .._stats.pca import MAX_COMPONENTS
from .alignment import align_samples
from .clustering import CELLS_PER_SUBTYPE, Clusterings, cluster_cells, embed_distances
from .embedding import embed_cells
from .medoids import (
    LANDMARKS,
    MAX_PUBLISHED_SUBTYPES,
    Medoids,
    PublishedMedoids,
    fit_weight_shape,
    select_published_subtype_count,
)
from .published_distance import compute_published_distance

PUBLISHED_DRAWS, FULL_DRAWS = 50, 10
#: The minimum mean silhouette of well-separated clusters.
MIN_SILHOUETTE = 0.6
#: The minimum number of components when the user sets the subtype count.
FORCED_COMPONENTS = 2


@dataclass(frozen=True)
class ClusteringOptions:
    """Parameters of subtype inference. `points` and `distance` cover the cells in the design."""

    published: bool
    n_subtypes: int | None = None
    n_draws: int | None = None
    clusterer: Any = None
    points: np.ndarray | None = None
    distance: np.ndarray | None = None


def infer_subtypes(
    cells: Cells, options: ClusteringOptions, rng: np.random.Generator
) -> tuple[Clusterings, np.ndarray | None]:
    """Cluster the cells. Return the clusterings, and the embedding if one was computed."""
    executor, n_draws = cells.counts.executor.local, options.n_draws
    if options.published:
        method = _build_published_medoids(cells, options)
        # Each additional subtype multiplies the pattern count by about 5, so the diagnostics stop at K + 1.
        max_subtypes = min((method.n_subtypes or 0) + 1, MAX_PUBLISHED_SUBTYPES - 1, len(method.distance))
        return cluster_cells(method, PUBLISHED_DRAWS if n_draws is None else n_draws, max_subtypes, rng, executor), None
    n_subtypes, points, embedding = options.n_subtypes, options.points, None
    if options.distance is not None:
        points = embed_distances(options.distance, rng)
    if points is None:
        is_forced = options.clusterer is not None or (n_subtypes or 1) > 1
        points = embed_cells(cells, FORCED_COMPONENTS * is_forced, rng)
        if cells.design.replicated:
            points = align_samples(
                points, cells.design.sample[cells.is_used], int(rng.integers(2**31)), executor.n_jobs
            )
        embedding = points
    if n_subtypes is None and options.clusterer is None:
        max_subtypes = max(min(MAX_COMPONENTS + 1, len(points) // CELLS_PER_SUBTYPE), 1)
        # K subtypes span K - 1 components. A user's embedding has no noise threshold, so K also uses the counts.
        components = (embed_cells(cells, 0, rng) if embedding is None else embedding).shape[1]
        n_subtypes = max(
            min(components + 1, max_subtypes),
            _count_separated_clusters(points, max_subtypes, rng) if embedding is None else 1,
        )
    medoids = Medoids(points, n_subtypes, options.clusterer)
    return cluster_cells(medoids, FULL_DRAWS if n_draws is None else n_draws, len(points), rng, executor), embedding


def _build_published_medoids(cells: Cells, options: ClusteringOptions) -> PublishedMedoids:
    if options.distance is not None:
        distance = options.distance
    elif options.points is not None:
        distance = squareform(pdist(options.points))
    else:
        normalized = cells.counts.select(cells.is_used).toarray()
        normalized /= cells.size_factor[cells.is_used, None]
        distance = compute_published_distance(normalized, cells.counts.executor.local)
    n_subtypes = options.n_subtypes
    if n_subtypes is None and options.clusterer is None:
        n_subtypes = select_published_subtype_count(distance)
    return PublishedMedoids(distance, n_subtypes, fit_weight_shape(distance), options.clusterer)


def _count_separated_clusters(points: np.ndarray, max_subtypes: int, rng: np.random.Generator) -> int:
    """Return the K with the highest mean silhouette, or 1 if none exceeds `MIN_SILHOUETTE`."""
    from sklearn.metrics import silhouette_score  # slow to import

    points = points[rng.permutation(len(points))[:LANDMARKS]]
    distance = squareform(pdist(points))
    labels = [Medoids(points, k).draw_labels(rng) for k in range(2, max_subtypes + 1)]
    scores = [silhouette_score(distance, z, metric="precomputed") if z.any() else -1 for z in labels]
    return 1 + int(np.argmax([MIN_SILHOUETTE, *scores]))
