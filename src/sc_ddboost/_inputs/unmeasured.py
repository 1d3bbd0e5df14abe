"""Detection of genes that an outer join filled with zeros in some batches.

Regulation gives a continuum of fold changes, so genes that are undetected in a batch come with a comparable number that
are detected in one or two cells. A join of different gene sets, or of samples whose genes were filtered separately,
gives exact zeros without that continuum.
"""

import numpy as np

from .._core.numerics import divide_or_default

#: A gene is nearly undetected in a batch if it is detected in at least one cell and at most this many.
NEAR_ZERO_CELLS = 2
#: Expected numbers of detecting cells above which zeros are counted. A filter removes genes just above the first.
WEAK_EXPECTATION, STRONG_EXPECTATION = 5.0, 20.0
#: Fewer unexpected zeros than this can be biological: XIST, the Y chromosome and common deletions give about 20.
MIN_UNEXPECTED_ZEROS = 25
#: A join is inferred where unexpected zeros outnumber the nearly undetected genes by this factor. Between
#: the samples, conditions and cell types of public data sets that were not joined, the ratio is at most 0.8.
MIN_ZERO_EXCESS = 4.0
#: A gene that a filter removed is still tested if this multiple of the filter's threshold was expected.
MIN_SILENCING_RATIO = 10.0


def find_unmeasured_genes(detections: np.ndarray) -> np.ndarray:
    """Return a batches-by-genes mask of the zeros that are attributed to a join.

    `detections` is batches by genes: the number of cells in which each gene is detected.
    """
    gene_totals = detections.sum(0)
    batch_totals = detections.sum(1)
    relative_depths = divide_or_default(batch_totals, batch_totals.sum() - batch_totals)
    is_unmeasured = np.zeros(detections.shape, bool)
    is_joined = False
    for batch, observed in enumerate(detections):
        if not observed.any():
            continue
        expected = np.minimum((gene_totals - observed) * relative_depths[batch], observed.max())
        is_zero = (observed == 0) & (gene_totals > 0)
        is_near_zero = (observed > 0) & (observed <= NEAR_ZERO_CELLS)
        lacks_weak_genes = _has_excess_zeros(is_zero, is_near_zero, expected >= WEAK_EXPECTATION)
        lacks_strong_genes = _has_excess_zeros(is_zero, is_near_zero, expected >= STRONG_EXPECTATION)
        is_joined |= lacks_weak_genes or lacks_strong_genes
        if not is_near_zero.any() and not lacks_strong_genes:  # filtered by a minimum number of cells
            is_unmeasured[batch] = is_zero & (expected < MIN_SILENCING_RATIO * observed[observed > 0].min())
        elif lacks_weak_genes or lacks_strong_genes:
            is_unmeasured[batch] = is_zero
    return is_unmeasured & is_joined


def _has_excess_zeros(is_zero: np.ndarray, is_near_zero: np.ndarray, is_expected: np.ndarray) -> bool:
    threshold = max(MIN_UNEXPECTED_ZEROS, MIN_ZERO_EXCESS * np.count_nonzero(is_near_zero & is_expected))
    return bool(np.count_nonzero(is_zero & is_expected) >= threshold)
