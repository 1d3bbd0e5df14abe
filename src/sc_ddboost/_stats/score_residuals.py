"""Poisson-lognormal residuals: the derivatives of a count's log-likelihood in its log mean.

Nearly all counts are small integers, so their derivatives are interpolated in a table of the integral.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numba import njit

from .poisson_lognormal import FOURTH, SHIFT, THIRD, VARIANCE, integrate_counts

#: The table's range of counts, log means and log variances. Its step keeps the error under 0.5%.
N_TABULATED_COUNTS = 32
LOG_MEAN_RANGE = (-16.0, 8.0)
LOG_VARIANCE_RANGE = (-5.5, 3.5)
GRID_STEP = 0.125


class ScoreResiduals(NamedTuple):
    """Derivatives of the log-likelihood, genes by cells. `a` is the log mean and `t` the log variance."""

    #: d/da: the posterior mean of the cell's latent deviation, divided by the latent variance.
    score: np.ndarray
    #: -d²/da²: the observed information on the latent expression.
    information: np.ndarray
    #: -d²/da dt.
    coupling: np.ndarray
    #: d/dt and -d²/dt², summed over cells: genes by 2.
    variance_sums: np.ndarray


def _compute_derivatives(counts: np.ndarray, log_mean: np.ndarray, log_variance: np.ndarray) -> np.ndarray:
    """Stack the score, information and coupling, then d/dt and -d²/dt², along a last axis."""
    s = np.exp(log_variance, dtype=np.float64)
    moments = integrate_counts(counts, log_mean, s)
    score, information = moments[SHIFT] / s, (s - moments[VARIANCE]) / s**2
    third, fourth = moments[THIRD] / s**3, (moments[FOURTH] - 3 * moments[VARIANCE] ** 2) / s**4
    # The likelihood obeys the heat equation, so each d/ds is half of a second derivative in a.
    variance_score = s * (score**2 - information) / 2
    coupling = s * (score * information - third / 2)
    curvature = variance_score - s * score * coupling + s**2 * (fourth / 4 + (score * third + information**2) / 2)
    return np.stack([score, information, coupling, variance_score, -curvature], axis=-1).astype(np.float32)


@cache
def _build_table() -> np.ndarray:
    log_variance, log_mean = (
        np.arange(low, high + 1.5 * GRID_STEP, GRID_STEP) for low, high in (LOG_VARIANCE_RANGE, LOG_MEAN_RANGE)
    )
    return _compute_derivatives(np.arange(N_TABULATED_COUNTS)[:, None], log_mean, log_variance[:, None, None])


@njit(cache=True, nogil=True, fastmath=True)
def _interpolate_derivatives(
    table: np.ndarray, counts: np.ndarray, log_mean: np.ndarray, log_variance: np.ndarray, out: ScoreResiduals
) -> np.ndarray:
    """Fill `out` from `table`, and return the flat indices of the entries outside the table's range."""
    n_genes, n_cells = counts.shape
    outside_indices, n_outside = np.empty(counts.size, np.int64), 0
    n_means, width = table.shape[2:]
    flat = table.reshape(len(table), -1)
    rows = np.empty(flat.shape[1], np.float32)
    for g in range(n_genes):
        variance_index = (log_variance[g] - LOG_VARIANCE_RANGE[0]) / GRID_STEP
        below, above, fraction = (
            flat[int(variance_index)],
            flat[int(variance_index) + 1],
            np.float32(variance_index - int(variance_index)),
        )
        max_count = np.float32(0)
        for i in range(n_cells):
            max_count = max(max_count, counts[g, i])
        for k in range((int(np.minimum(max_count, N_TABULATED_COUNTS - 1)) + 1) * n_means * width):
            rows[k] = below[k] + fraction * (above[k] - below[k])
        slope = curvature = 0.0
        for i in range(n_cells):
            x, a = counts[g, i], max(log_mean[g, i], np.float32(LOG_MEAN_RANGE[0]))
            if x >= N_TABULATED_COUNTS or x != np.floor(x) or a > LOG_MEAN_RANGE[1]:
                outside_indices[n_outside] = g * n_cells + i
                n_outside += 1
                continue
            position = (a - np.float32(LOG_MEAN_RANGE[0])) * np.float32(1 / GRID_STEP)
            upper = position - np.floor(position)
            lower = np.float32(1) - upper
            entry = rows[np.uint32((np.int32(x) * n_means + np.int32(position)) * width) :]
            out.score[g, i] = lower * entry[0] + upper * entry[5]
            out.information[g, i] = lower * entry[1] + upper * entry[6]
            out.coupling[g, i] = lower * entry[2] + upper * entry[7]
            slope += lower * entry[3] + upper * entry[8]
            curvature += lower * entry[4] + upper * entry[9]
        out.variance_sums[g, 0], out.variance_sums[g, 1] = slope, curvature
    return outside_indices[:n_outside]


def compute_score_residuals(counts: np.ndarray, log_mean: np.ndarray, log_variance: np.ndarray) -> ScoreResiduals:
    """Differentiate the log-likelihood of float32 counts, genes by cells, given each gene's log variance."""
    counts, log_variance = np.ascontiguousarray(counts), np.clip(log_variance, *LOG_VARIANCE_RANGE)
    score, information, coupling = np.empty((3, *counts.shape), np.float32)
    out = ScoreResiduals(score, information, coupling, np.empty((len(counts), 2)))
    outside_indices = _interpolate_derivatives(_build_table(), counts, log_mean, log_variance, out)
    if len(outside_indices):
        gene = outside_indices // counts.shape[1]
        exact = _compute_derivatives(counts.take(outside_indices), log_mean.take(outside_indices), log_variance[gene]).T
        for array, values in zip(out[:3], exact, strict=False):
            array.put(outside_indices, values)
        for sums, values in zip(out.variance_sums.T, exact[3:], strict=True):
            sums += np.bincount(gene, values, len(counts))
    return out
