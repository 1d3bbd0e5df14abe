"""The multivariate Poisson-lognormal likelihood, by expectation propagation.

A cell's log rates are ``N(mean, inverse(precision))``. Each count is replaced by a Gaussian site
``exp(h t - w t^2 / 2)`` in its log rate ``t``, chosen so that the mean and variance of ``t`` are what they would be
with the true Poisson term in its place. Every inner loop runs over the cells of a block, so that it vectorises.
"""

import numpy as np

from .._core.numerics import dot, kernel, log
from .._stats.poisson_lognormal import LOG_Z, N_MOMENTS, SHIFT, VARIANCE, integrate_counts_into

_BLOCK_SIZE = 64  # cells whose covariance matrices are held at once: they stay in the processor's cache
_MAX_ITERATIONS = 60
_UNDAMPED_ITERATIONS = 6  # nearly all blocks converge by then; the rest oscillate without damping
_DAMPING = 0.6
_MIN_CAVITY_PRECISION = 1e-3  # guards against rounding where a high count holds nearly all the precision


def initialize_sites(counts: np.ndarray) -> np.ndarray:
    """Return ``h`` and ``w``, along a new first axis, from each count alone."""
    w = counts + 0.5
    return np.stack([w * np.log(w) - 0.5, w])


@kernel
def _copy_prefix(source: np.ndarray, target: np.ndarray, n: int) -> None:
    """Do ``target[:n] = source[:n]``, which Numba runs and compiles far more slowly."""
    for i in range(n):
        target[i] = source[i]


@kernel
def _invert_precisions(precision: np.ndarray, w: np.ndarray, matrix: np.ndarray, log_det: np.ndarray) -> None:
    """Fill the lower triangle of `matrix` with minus the inverse of ``precision + diag(w)``, by the sweep operator."""
    n_genes, n = w.shape
    column, scaled, inverse = np.empty((n_genes, n)), np.empty((n_genes, n)), np.empty(n)
    for a in range(n_genes):
        for b in range(a + 1):
            entry = precision[a, b]
            for i in range(n):
                matrix[a, b, i] = entry
        for i in range(n):
            matrix[a, a, i] += w[a, i]
    log_det[:] = 0.0
    for k in range(n_genes):
        for i in range(n):
            inverse[i] = 1 / matrix[k, k, i]
            log_det[i] += log(matrix[k, k, i])
        for a in range(n_genes):
            pivot_entry = matrix[max(a, k), min(a, k)]
            for i in range(n):
                column[a, i] = pivot_entry[i]
                scaled[a, i] = pivot_entry[i] = pivot_entry[i] * inverse[i]
        for a in range(n_genes):
            for b in range(a + 1):
                if k != a and k != b:
                    for i in range(n):
                        matrix[a, b, i] -= column[a, i] * scaled[b, i]
        for i in range(n):
            matrix[k, k, i] = -inverse[i]


@kernel
def _run_ep_updates(
    block: np.ndarray, precision: np.ndarray, tolerance: float, matrix: np.ndarray, scatter: np.ndarray
) -> float:
    """Update the sites of a block until convergence, add to `scatter`, and return the block's log-likelihood.

    The rows of `block` are counts, means, ``h``, ``w`` and, on return, the posterior shifts of the log rates.
    """
    _, n_genes, n = block.shape
    n_entries = n_genes * n
    flat = block.reshape(5, n_entries)
    counts, mean, h, w, shift = flat[0], flat[1], flat[2], flat[3], flat[4]
    work, tilted, log_det = np.empty((6, n_entries)), np.empty((N_MOMENTS, n_entries)), np.empty(n)
    score, variance, cavity_mean, cavity_variance, scratch, ones = work[0], work[1], work[2], work[3], work[4], work[5]
    scores, variances, shifts = score.reshape(n_genes, n), variance.reshape(n_genes, n), block[4]
    ones[:] = 1.0
    for iteration in range(_MAX_ITERATIONS):
        _invert_precisions(precision, block[3], matrix, log_det)
        for i in range(n_entries):
            score[i], shift[i] = h[i] - w[i] * mean[i], 0.0
        for a in range(n_genes):
            for b in range(n_genes):
                entry = matrix[max(a, b), min(a, b)]
                for i in range(n):
                    shifts[a, i] -= entry[i] * scores[b, i]
            for i in range(n):
                variances[a, i] = -matrix[a, a, i]
        for i in range(n_entries):
            cavity_variance[i] = 1 / max(1 / variance[i] - w[i], _MIN_CAVITY_PRECISION)
        for i in range(n_entries):
            cavity_mean[i] = mean[i] + cavity_variance[i] * (shift[i] / variance[i] - score[i])
        integrate_counts_into(counts, cavity_mean, cavity_variance, tilted)

        # Twice the Kullback-Leibler divergence of each marginal from its update, to second order.
        for i in range(n_entries):
            mean_change = cavity_mean[i] + tilted[SHIFT, i] - mean[i] - shift[i]
            scratch[i] = (mean_change**2 + (tilted[VARIANCE, i] - variance[i]) ** 2 / (2 * variance[i])) / variance[i]
        if not dot(scratch, ones) > tolerance * n:
            break
        step = 1.0 if iteration < _UNDAMPED_ITERATIONS else _DAMPING
        for i in range(n_entries):
            scratch[i] = max(1 / tilted[VARIANCE, i] - 1 / cavity_variance[i], 0.0)
        for i in range(n_entries):
            w[i] += step * (scratch[i] - w[i])
        for i in range(n_entries):
            h[i] += step * (
                scratch[i] * (cavity_mean[i] + tilted[SHIFT, i]) + tilted[SHIFT, i] / cavity_variance[i] - h[i]
            )

    for i in range(n_entries):
        ratio, cavity_shift = cavity_variance[i] / variance[i], cavity_mean[i] - mean[i]
        scratch[i] = log(ratio) + (cavity_shift**2 - ratio * shift[i] ** 2) / cavity_variance[i]
    for a in range(n_genes):
        for b in range(a + 1):
            scatter[a, b] += dot(shifts[a], shifts[b]) - dot(matrix[a, b], ones)
            scatter[b, a] = scatter[a, b]
    return dot(tilted[LOG_Z], ones) + (dot(scratch, ones) + dot(score, shift) - dot(log_det, ones)) / 2


@kernel
def run_expectation_propagation(
    counts: np.ndarray, mean: np.ndarray, precision: np.ndarray, sites: np.ndarray, tolerance: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """Integrate out the log rates of all cells.

    Parameters
    ----------
    counts, mean
        Genes by cells.
    precision
        Of a cell's log rates.
    sites
        As from `initialize_sites`; updated in place.
    tolerance
        The convergence threshold per cell, which is also the approximate error of the log-likelihood.

    Returns
    -------
    The log-likelihood, without its terms in ``log det precision`` and ``log x!``; the sum over cells of the posterior
    second moments of the log rates about `mean`; and their first moments, genes by cells.
    """
    n_genes, n_cells = counts.shape
    value, scatter, shift = 0.0, np.zeros((n_genes, n_genes)), np.empty((n_genes, n_cells))
    for start in range(0, n_cells, _BLOCK_SIZE):
        n = min(_BLOCK_SIZE, n_cells - start)
        block, matrix = np.empty((5, n_genes, n)), np.empty((n_genes, n_genes, n))
        for j in range(n_genes):
            _copy_prefix(counts[j, start:], block[0, j], n)
            _copy_prefix(mean[j, start:], block[1, j], n)
            _copy_prefix(sites[0, j, start:], block[2, j], n)
            _copy_prefix(sites[1, j, start:], block[3, j], n)
        value += _run_ep_updates(block, precision, tolerance, matrix, scatter)
        if not np.isfinite(value):  # an extreme trial point must not corrupt the sites
            break
        for j in range(n_genes):
            _copy_prefix(block[2, j], sites[0, j, start:], n)
            _copy_prefix(block[3, j], sites[1, j, start:], n)
            _copy_prefix(block[4, j], shift[j, start:], n)
    return value, scatter, shift
