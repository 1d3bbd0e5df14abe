"""False discovery rates from posterior probabilities."""

import numpy as np


def compute_cumulative_fdr(local_fdr: np.ndarray) -> np.ndarray:
    """Return the mean local FDR of the smallest set of top-ranked entries that includes each entry.

    Tied entries enter together, so the result does not depend on their order. NaN stays NaN.
    """
    result = np.full(local_fdr.shape, np.nan)
    tested = ~np.isnan(local_fdr)
    values, inverse, counts = np.unique(local_fdr[tested], return_inverse=True, return_counts=True)
    result[tested] = (np.cumsum(values * counts) / np.cumsum(counts))[inverse]
    return result


def select_significant_genes(local_fdr: np.ndarray, *, target_fdr: float) -> np.ndarray:
    """Return a mask of genes with cumulative FDR <= `target_fdr` and `local_fdr` <= 0.5."""
    is_selected = local_fdr <= 0.5
    is_selected[is_selected] = compute_cumulative_fdr(local_fdr[is_selected]) <= target_fdr
    return is_selected
