"""Size factors of cells, and the normalization of pseudobulk samples and of contrasts."""

from functools import partial

import numpy as np
from numba import njit

from .._core.matrix import Chunk, CountMatrix
from .._core.numerics import kernel, reducing_kernel
from .._core.order_statistics import compute_median, select_rank

#: A gene's weight in a cell's total halves at this mean count, so that a few genes cannot hold most of it.
HALF_WEIGHT_MEAN = 2.0
#: The number of most highly expressed genes that determine a normalization factor.
NORMALIZATION_GENES = 2000
#: Tukey's biweight gives no weight to a gene that is this many standard deviations from the mode.
BIWEIGHT_LIMIT = 4.0
#: Below this expected count, a gene's ratio is too skewed for the biweight.
MIN_EXPECTED_COUNT = 3.0
#: The prior sd of a log normalization factor.
FACTOR_SD = 0.1
#: The median of a squared standard normal.
MEDIAN_SQUARE = 0.4549
MODE_ITERATIONS = 8
#: In normalised data, this quantile of a cell's values stands for one molecule, within this factor of the median.
UNIT_QUANTILE, UNIT_RANGE = 0.2, 20.0


def compute_gene_weights(gene_means: np.ndarray) -> np.ndarray:
    """Weights of the genes in a cell's total."""
    return 1 / (1 + gene_means / HALF_WEIGHT_MEAN)


def _weigh(chunk: Chunk, _: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _weighted_totals(chunk, weights)


@njit(cache=True, nogil=True, fastmath=True)
def _weighted_totals(chunk: Chunk, weights: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(chunk.indptr) - 1)
    for i in range(len(totals)):
        total = 0.0
        for j in range(np.uint32(chunk.indptr[i]), np.uint32(chunk.indptr[i + 1])):
            total += chunk.data[j] * weights[np.uint32(chunk.indices[j])]
        totals[i] = total
    return totals


def compute_weighted_totals(counts: CountMatrix, weights: np.ndarray) -> np.ndarray:
    """Sum each cell's counts with these gene weights."""
    return np.concatenate(counts.reduce_chunks(partial(_weigh, weights=weights), (0,), label="size factors")[1])


def _low_values(chunk: Chunk, _: np.ndarray) -> np.ndarray:
    rows = (row[row > 0] for row in np.split(chunk.data, chunk.indptr[1:-1]))
    return np.array([np.partition(row, k := int(UNIT_QUANTILE * len(row)))[k] if len(row) else np.nan for row in rows])


def estimate_molecule_values(counts: CountMatrix) -> np.ndarray:
    """Guess what one molecule is worth in each cell of normalised data: that tells how deeply the cell was read."""
    units = np.concatenate(counts.reduce_chunks(_low_values, (0,), label="depths")[1]).astype(float)
    typical = np.nanmedian(units)
    return np.clip(np.nan_to_num(units, nan=typical), typical / UNIT_RANGE, typical * UNIT_RANGE)


def select_highest_mean_genes(mean: np.ndarray, n_genes: int) -> np.ndarray:
    """Find the positions of about `n_genes` genes with the highest means. Tied genes stay together."""
    return _select_highest(np.ascontiguousarray(mean, float), int(n_genes))


@kernel
def _select_highest(values: np.ndarray, count: int) -> np.ndarray:
    bound = select_rank(values.copy(), len(values) - count) if 0 < count < len(values) else -np.inf
    indices, n_selected = np.empty(len(values), np.int64), np.uint64(0)
    for index in range(len(values)):
        indices[n_selected] = index
        n_selected += np.uint64(values[index] >= bound)
    return indices[:n_selected]


@reducing_kernel
def _find_mode(values: np.ndarray, variance: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mode of the values, by mean shift from the median, and the precision of each value in it."""
    n = len(values)
    center, weights, excesses = compute_median(values.copy()), np.empty(n), np.empty(n)
    for _ in range(MODE_ITERATIONS):
        n_below = 0
        for g in range(n):  # the values below the center fill `excesses` from the front, and the others from the back
            is_below = values[g] < center
            index = np.uint64(n_below if is_below else n - 1 - g + n_below)
            excesses[index] = (values[g] - center) ** 2 / MEDIAN_SQUARE - variance[g]
            n_below += is_below
        # Genes that change one way widen one side of the mode, so the narrower side gives the between-gene variance.
        excess = compute_median(excesses[:n_below]) if 0 < n_below < n else 0.0
        if excess > 0:
            excess = min(excess, compute_median(excesses[n_below:]))
        excess, weighted_sum, total = max(excess, 0.0), 0.0, FACTOR_SD**-2
        for g in range(n):
            precision = 1 / (variance[g] + excess)
            weights[g] = max(1 - (values[g] - center) ** 2 * precision / BIWEIGHT_LIMIT**2, 0.0) ** 2 * precision
            weighted_sum += weights[g] * values[g]
            total += weights[g]
        center = weighted_sum / total
    return center, weights


def estimate_common_shift(estimate: np.ndarray, variance: np.ndarray) -> float:
    """Return the log fold change that the unchanged genes share: the mode of the most precise estimates."""
    return _estimate_common_shift(np.ascontiguousarray(estimate, float), np.ascontiguousarray(variance, float))


@kernel
def _estimate_common_shift(estimate: np.ndarray, variance: np.ndarray) -> float:
    genes, n = _select_highest(-variance, np.int64(NORMALIZATION_GENES)), 0
    values, variances = np.empty(len(genes)), np.empty(len(genes))
    for g in genes:
        values[n], variances[n] = estimate[g], variance[g]
        n += variance[g] < 1 / MIN_EXPECTED_COUNT
    return _find_mode(values[:n], variances[:n])[0] if n else 0.0


def estimate_normalization_factors(total: np.ndarray, expected: np.ndarray, excess_variance: np.ndarray) -> np.ndarray:
    """Return, for each row, the ratio of `total` to `expected` that its unchanged genes share.

    All arguments are rows by genes. `excess_variance` is the squared coefficient of variation beyond the Poisson's.
    """
    factors = np.ones(len(total))
    for row in range(len(total)):
        if (genes := expected[row] >= MIN_EXPECTED_COUNT).any():
            count, mean, excess = total[row, genes], expected[row, genes], excess_variance[row, genes]
            weights = _find_mode(np.log((count + 0.5) / mean) + excess / 2, 1 / mean + excess)[1]
            factors[row] = (weights @ (count / mean) + FACTOR_SD**-2) / (weights.sum() + FACTOR_SD**-2)
    return factors
