"""K-medoids on original and on randomized distances."""

from dataclasses import dataclass
from typing import Any

import kmedoids
import numpy as np
import scipy
from scipy.spatial.distance import pdist, squareform
from sklearn.base import clone

#: The shape of the random weights. Its likelihood has no maximum on typical data, so this bounds it.
MAX_WEIGHT_SHAPE = 100.0
#: The number of cells that are clustered. The others are assigned to the nearest centroid.
LANDMARKS = 1000
#: The published method tries this range of K.
MIN_PUBLISHED_SUBTYPES, MAX_PUBLISHED_SUBTYPES = 2, 9


def randomize_distances(distance: np.ndarray, shape: float, rng: np.random.Generator) -> np.ndarray:
    """Divide each distance by the sum of its two cells' gamma weights, which has mean 1."""
    weight = rng.gamma(shape / 2, 1 / shape, len(distance))
    return distance / np.add.outer(weight, weight)


def fit_weight_shape(distance: np.ndarray) -> float:
    """Fit the paper's gamma-over-gamma model to the distances, and return the sum of its two shapes."""
    values = squareform(distance, checks=False)
    values = np.quantile(values[values > 0], np.linspace(0, 1, 2002)[1:-1]) if values.any() else np.ones(1)
    values = values / values.mean()

    def compute_loss(log_parameters: np.ndarray) -> float:
        first, second, scale = np.exp(log_parameters)
        return -scipy.stats.betaprime.logpdf(values, first, second, scale=scale).mean()

    bounds = [(-3, np.log(MAX_WEIGHT_SHAPE))] * 2 + [(-10, 10)]
    return min(
        float(np.exp(scipy.optimize.minimize(compute_loss, [2.0, 2.0, 0.0], bounds=bounds).x[:2]).sum()),
        MAX_WEIGHT_SHAPE,
    )


def compute_validity_score(distance: np.ndarray, n_subtypes: int) -> float:
    """Divide the mean distance to a medoid, after PAM's build phase, by that between medoids after its swaps."""
    built = kmedoids.pam_build(distance, n_subtypes)
    medoids = kmedoids.fastpam1(distance, built.medoids).medoids
    return float(built.loss / len(distance) / max(distance[np.ix_(medoids, medoids)].mean(), 1e-300))


def select_published_subtype_count(distance: np.ndarray) -> int:
    """Return the smallest K with a validity score below 1."""
    maximum = min(MAX_PUBLISHED_SUBTYPES, len(distance))
    return next((k for k in range(MIN_PUBLISHED_SUBTYPES, maximum) if compute_validity_score(distance, k) < 1), maximum)


def _cluster_with_estimator(
    clusterer: Any, distance: np.ndarray, n_subtypes: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Fit a copy of the user's estimator. Its label -1, for noise, becomes a cluster like any other."""
    estimator = clone(clusterer)
    parameters = estimator.get_params()
    if n_subtypes is not None and "n_clusters" in parameters:
        estimator.set_params(n_clusters=n_subtypes)
    if parameters.get("random_state", 0) is None:
        estimator.set_params(random_state=int(rng.integers(2**31)))
    return np.unique(estimator.fit_predict(distance), return_inverse=True)[1]


@dataclass(frozen=True)
class PublishedMedoids:
    """PAM on the distances between all cells."""

    distance: np.ndarray
    #: If `None`, `clusterer` determines the cluster count.
    n_subtypes: int | None
    shape: float
    clusterer: Any = None

    def draw_labels(self, rng: np.random.Generator, *, randomized: bool = False) -> np.ndarray:
        """Label the cells."""
        distance = randomize_distances(self.distance, self.shape, rng) if randomized else self.distance
        if self.clusterer is not None:
            return _cluster_with_estimator(self.clusterer, distance, self.n_subtypes, rng)
        return np.unique(kmedoids.fastpam1(distance, self.n_subtypes, init="build").labels, return_inverse=True)[1]


@dataclass(frozen=True)
class Medoids:
    """FasterPAM on landmark cells of an embedding, followed by assignment of all cells to the nearest centroid."""

    points: np.ndarray
    n_subtypes: int | None
    clusterer: Any = None
    n_landmarks: int = LANDMARKS

    def draw_labels(self, rng: np.random.Generator, *, randomized: bool = False) -> np.ndarray:
        """Label the cells."""
        if self.n_subtypes == 1 or not self.points.shape[1]:
            return np.zeros(len(self.points), int)
        landmark_indices = np.sort(rng.choice(len(self.points), min(self.n_landmarks, len(self.points)), replace=False))
        landmarks = self.points[landmark_indices]
        distance = squareform(pdist(landmarks))
        if randomized:
            distance = randomize_distances(distance, MAX_WEIGHT_SHAPE, rng)
        if self.clusterer is not None:
            landmark_labels = _cluster_with_estimator(self.clusterer, distance, self.n_subtypes, rng)
        else:  # squared distances give small, distant subtypes a medoid
            start = rng.choice(len(landmark_indices), self.n_subtypes, replace=False)
            landmark_labels = kmedoids.fasterpam(distance**2, start, n_cpu=1).labels
        centroids = np.array([landmarks[landmark_labels == k].mean(0) for k in np.unique(landmark_labels)])
        labels = (self.points @ centroids.T - (centroids**2).sum(1) / 2).argmax(1)
        if self.clusterer is not None:
            labels[landmark_indices] = landmark_labels
        return (np.cumsum(np.bincount(labels) > 0) - 1)[labels]
