"""Checks of the model's assumptions."""

import numpy as np

from .._subtypes.clustering import Clusterings, compute_adjusted_rand_index
from .dispersion import SubtypeMoments

#: The quantiles of a subtype's size factors that represent all its cells.
SIZE_FACTOR_QUANTILES = (np.arange(6) + 0.5) / 6
#: A subtype's own dispersion needs this many cells, and this mean count.
MIN_CELLS, MIN_MEAN = 20, 0.5


def compute_gene_diagnostics(
    moments: SubtypeMoments, size_factor: np.ndarray, labels: np.ndarray
) -> dict[str, np.ndarray]:
    """Compare each gene's zeros with the negative binomial's, and its dispersion across the subtypes."""
    dispersion, n_cells = moments.dispersion, moments.n_cells
    zeros = np.zeros(len(dispersion))
    for k, total in enumerate(moments.total):
        sizes = np.quantile(size_factor[labels == k], SIZE_FACTOR_QUANTILES)
        means = np.outer(sizes / sizes.mean(), total / n_cells[k])
        zeros += n_cells[k] * np.exp(-np.log1p(dispersion * means) / dispersion).mean(0)
    is_measured = (n_cells >= MIN_CELLS) & (moments.mean >= MIN_MEAN)
    by_subtype = np.clip(moments.subtype_dispersion, 0, n_cells)
    is_compared = np.where(is_measured.sum(0) > 1, 1, np.nan)
    return {
        "mean": moments.total.sum(0) / n_cells.sum(),
        "dispersion": dispersion,
        "zeros_observed": 1 - moments.n_detected.sum(0) / n_cells.sum(),
        "zeros_expected": zeros / n_cells.sum(),
        "dispersion_lowest": by_subtype.min(0, where=is_measured, initial=by_subtype.max()) * is_compared,
        "dispersion_highest": by_subtype.max(0, where=is_measured, initial=0) * is_compared,
    }


def compute_clustering_agreement(clusterings: Clusterings) -> np.ndarray:
    """Return each randomized clustering's adjusted Rand index with the subtypes."""
    return np.array([compute_adjusted_rand_index(clusterings.labels, draw) for draw in clusterings.draws])
