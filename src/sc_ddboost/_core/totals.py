"""The first pass: totals of cells and genes, and the scale of the values."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy
from numba import njit
from scipy import sparse

from .matrix import Chunk, CountMatrix

type Scale = Literal["counts", "fractional", "normalised", "logged", "negative", "not finite"]

#: Cells with fractional values that are examined to classify their scale.
EXAMINED_CELLS = 500
#: No log of an expression value exceeds this: log2 of a million is 20.
LARGEST_LOG = 25.0
#: Counts have a variance of at least their mean. The logs of highly expressed genes have far less.
LOGGED_FANO = 0.5
#: Normalising equalises the cells' totals: their log sd is under the first bound, or under the second while
#: the cells' smallest values vary twice as much.
NORMALISED_LOG_TOTAL_SD = (0.01, 0.15)
#: Among counts, cells that detect more genes have larger values. Normalising reverses that.
NORMALISED_CORRELATION = -0.3


@dataclass(frozen=True)
class Totals:
    """Sums over a whole matrix, in float64."""

    cell: np.ndarray
    gene: np.ndarray
    gene_squares: np.ndarray
    scale: Scale
    #: Batches by genes: the number of cells in which the gene is detected. Empty unless batches were given.
    detections: np.ndarray


@njit(cache=True, nogil=True)
def _add_totals(chunk: Chunk, sums: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """Accumulate by gene, and return each cell's total, minimum and sum of fractional parts.

    The first two rows of `sums` hold each gene's sum and sum of squares, interleaved. The others count detections.
    """
    moments = sums[:2].reshape(-1, 2)
    cells = np.zeros((len(chunk.indptr) - 1, 3))
    for i in range(len(cells)):
        values = chunk.data[chunk.indptr[i] : chunk.indptr[i + 1]]
        columns = chunk.indices[chunk.indptr[i] : chunk.indptr[i + 1]]
        detections = sums[2 + batches[i]]
        total = minimum = fraction = 0.0
        for j in range(len(values)):
            x, gene = np.float64(values[j]), np.uint32(columns[j])
            moments[gene, 0] += x
            moments[gene, 1] += x * x
            if batches[i] >= 0:
                detections[gene] += x > 0
            total += x
            minimum = min(minimum, x)
            fraction += x - np.floor(x)
        cells[i, 0], cells[i, 1], cells[i, 2] = total, minimum, fraction
    return cells


def sum_counts(counts: CountMatrix, batches: np.ndarray | None = None) -> Totals:
    """Validate and total the matrix, and classify its scale. `batches` has a code for each cell, or -1."""
    batches = np.full(counts.shape[0], -1) if batches is None else batches.astype(int)
    shape = (3 + batches.max(), counts.shape[1])
    sums, rows = counts.reduce_chunks(_add_totals, shape, batches, label="totals", validate=True)
    total, minimum, fraction = np.concatenate(rows).T
    scale: Scale = "counts"
    if not np.isfinite(total).all():
        scale = "not finite"
    elif minimum.min() < 0:
        scale = "negative"
    elif fraction.any():
        examined = np.zeros(len(total), bool)
        fractional = np.flatnonzero(fraction)
        examined[fractional[:: -(-len(fractional) // EXAMINED_CELLS)]] = True
        scale = _classify_fractional_values(counts.select(examined).astype(np.float64))
    gene, gene_squares = sums[:2].reshape(-1, 2).T.copy()
    return Totals(total.copy(), gene, gene_squares, scale, sums[2:])


def _classify_fractional_values(rows: sparse.csr_array) -> Scale:
    rows.eliminate_zeros()
    if rows.data.max() < LARGEST_LOG and (_are_logs_of_multiples(rows) or _are_underdispersed(rows)):
        return "logged"
    total, detected = rows.sum(1), np.diff(rows.indptr)
    log_total_sd, smallest = np.log(total).std(), np.minimum.reduceat(rows.data, rows.indptr[:-1])
    if len(total) > 1 and log_total_sd < np.clip(np.log(smallest).std() / 2, *NORMALISED_LOG_TOTAL_SD):
        return "normalised"
    typical = np.add.reduceat(np.log(rows.data), rows.indptr[:-1]) / detected
    if np.ptp(detected) and np.ptp(typical) and len(total) > 10:
        return (
            "normalised"
            if scipy.stats.spearmanr(detected, typical).statistic < NORMALISED_CORRELATION
            else "fractional"
        )
    return "fractional"


def _are_logs_of_multiples(rows: sparse.csr_array) -> bool:
    """Whether undoing a log(1 + x) leaves whole multiples of each cell's smallest value."""
    smallest = np.repeat(np.minimum.reduceat(rows.data, rows.indptr[:-1]), np.diff(rows.indptr))
    larger = rows.data > smallest
    for base in (np.e, 2, 10):
        ratio = np.expm1(rows.data[larger] * np.log(base)) / np.expm1(smallest[larger] * np.log(base))
        ratio = ratio[ratio < 100]  # float32 cannot resolve larger multiples
        if len(ratio) > 10 and np.mean(np.abs(ratio - np.round(ratio)) < 1e-3) > 0.5:
            return True
    return False


def _are_underdispersed(rows: sparse.csr_array) -> bool:
    """Whether the nonzero values of the most highly expressed genes have a Fano factor under `LOGGED_FANO`."""
    detected = np.bincount(rows.indices, minlength=rows.shape[1])
    mean = rows.sum(0) / np.maximum(detected, 1)
    variance = rows.power(2).sum(0) / np.maximum(detected, 1) - mean**2
    top = np.argsort(-rows.sum(0))[:20]
    top = top[(mean[top] > 2) & (detected[top] > 5)]
    return len(top) > 0 and bool(np.median(variance[top] / mean[top]) < LOGGED_FANO)
