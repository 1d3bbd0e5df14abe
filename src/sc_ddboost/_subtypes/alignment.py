"""Batch integration of an embedding, so that clusters do not split by sample."""

import numpy as np
from harmonypy import run_harmony

#: Cells per Harmony cluster, and the maximum cluster count. Smaller clusters would overcorrect distinct subtypes.
CELLS_PER_CLUSTER, MAX_CLUSTERS = 100, 30


def align_samples(scores: np.ndarray, sample: np.ndarray, seed: int, n_jobs: int) -> np.ndarray:
    """Run Harmony on `scores`. Return them unchanged with fewer than 2 components, clusters or samples."""
    n_clusters = min(len(scores) // CELLS_PER_CLUSTER, MAX_CLUSTERS)
    if min(n_clusters, scores.shape[1]) < 2 or not np.ptp(sample):
        return scores
    options = {"nclust": n_clusters, "verbose": False, "random_state": seed, "ncores": n_jobs}
    return np.asarray(run_harmony(scores, {"sample": sample}, "sample", **options).Z_corr, np.float32)
