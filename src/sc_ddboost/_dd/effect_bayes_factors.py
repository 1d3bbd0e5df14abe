"""The Bayes factors of the components of :mod:`.effect_prior`. The last axis of each array is the genes."""

import numpy as np

from .._core.numerics import inlined, kernel, log, rough_exp

#: An effect of the scale δ is ±δ with this coefficient of variation. No mass at zero keeps the null identifiable.
EFFECT_CV = 0.3


@inlined
def _split_log_bayes_factor(score: float, information: float, scale: float) -> tuple[float, float]:
    """Return the terms of the log Bayes factor of an effect near `scale` that are even and odd in its sign."""
    prior_variance = (EFFECT_CV * scale) ** 2
    shrinkage = 1 / (1 + prior_variance * information)
    even = (log(shrinkage) + (score * score * prior_variance - scale * scale * information) * shrinkage) / 2
    return even, scale * score * shrinkage


@kernel
def _fill_bayes_factors(factors: np.ndarray, score: np.ndarray, information: np.ndarray, scales: np.ndarray) -> None:
    """Fill `factors` (scales by signs by effects) with log Bayes factors: of each sign, or of both in one row."""
    for index, scale in enumerate(scales):
        if factors.shape[1] == 2:
            for g in range(len(score)):
                even, odd = _split_log_bayes_factor(score[g], information[g], scale)
                factors[index, 0, g], factors[index, 1, g] = even + odd, even - odd
        else:
            for g in range(len(score)):
                even, odd = _split_log_bayes_factor(score[g], information[g], scale)
                factors[index, 0, g] = even + abs(odd) + log((1 + rough_exp(-2 * abs(odd))) / 2)


def compute_bayes_factors(
    score: np.ndarray, information: np.ndarray, scales: tuple[float, ...], *, by_sign: bool = False
) -> np.ndarray:
    """Return the log Bayes factors of an effect of either sign, with the scales on a new first axis.

    With `by_sign`, each scale has a row for a positive effect, and one for a negative effect.
    """
    factors = np.empty((len(scales), 1 + by_sign, score.size))
    _fill_bayes_factors(
        factors, *(np.ascontiguousarray(x, float).ravel() for x in (score, information)), np.array(scales)
    )
    return factors.reshape(-1, *score.shape)


@kernel
def compute_scores(
    estimate: np.ndarray, variance: np.ndarray, shared_variance: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return the score and the information of an effect along each of `directions` (rows by subtypes).

    The covariance of a gene's estimates is ``diag(variance) + shared_variance 11ᵀ``.
    """
    n_subtypes, n_genes = estimate.shape
    results, total, weighted_sum = np.zeros((2, len(directions), n_genes)), np.zeros(n_genes), np.zeros(n_genes)
    for k in range(n_subtypes):
        for g in range(n_genes):
            precision = 1 / variance[k, g]
            total[g] += precision
            weighted_sum[g] += precision * estimate[k, g]
    for row in range(len(directions)):
        score, information, overlap = results[0, row], results[1, row], np.zeros(n_genes)
        for k in range(n_subtypes):
            loading = directions[row, k]
            for g in range(n_genes if loading else 0):
                weight = loading / variance[k, g]
                score[g] += weight * estimate[k, g]
                information[g] += weight * loading
                overlap[g] += weight
        for g in range(n_genes):
            shrinkage = overlap[g] * shared_variance[g] / (1 + shared_variance[g] * total[g])
            score[g] -= shrinkage * weighted_sum[g]
            information[g] -= shrinkage * overlap[g]
    return results


@kernel
def _compute_deviation_likelihood(estimate: np.ndarray, variance: np.ndarray, effect_variance: float) -> np.ndarray:
    """Return the log likelihood of independent effects with `effect_variance` about any common one."""
    n_genes = estimate.shape[1]
    total, weighted_sum, result = np.full(n_genes, 1e-12), np.zeros(n_genes), np.zeros(n_genes)
    for k in range(len(estimate)):
        for g in range(n_genes):
            precision = 1 / (variance[k, g] + effect_variance)
            total[g] += precision
            weighted_sum[g] += precision * estimate[k, g]
            result[g] += precision * estimate[k, g] ** 2 - log(precision if precision > 0 else 1.0)
    for g in range(n_genes):
        result[g] = (weighted_sum[g] ** 2 / total[g] - result[g] - log(total[g])) / 2
    return result


@kernel
def compute_heterogeneous_bayes_factors(
    estimate: np.ndarray, variance: np.ndarray, score: np.ndarray, information: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Return, by scale, the log Bayes factor of a normal shared effect about which the subtypes' effects vary.

    `score` and `information` are those of the shared effect.
    """
    factors, null = np.empty((len(scales), len(score))), _compute_deviation_likelihood(estimate, variance, 0.0)
    for index, scale in enumerate(scales):
        deviations = _compute_deviation_likelihood(estimate, variance, scale**2 / 2)
        for g in range(len(score)):
            variance_ratio = 1 + scale**2 * information[g]
            factors[index, g] = (
                ((score[g] * scale) ** 2 / variance_ratio - log(variance_ratio)) / 2 + deviations[g] - null[g]
            )
    return factors


@kernel
def average_exponentials(log_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the log of the weighted sum of the exponentials of the rows of `log_values`."""
    maximum, total = np.full(log_values.shape[1], -np.inf), np.zeros(log_values.shape[1])
    for row in range(len(weights)):
        for g in range(len(total)):
            maximum[g] = max(maximum[g], log_values[row, g])
    for row, weight in enumerate(weights):
        for g in range(len(total)):
            total[g] += weight * rough_exp(log_values[row, g] - maximum[g])
    for g in range(len(total)):
        total[g] = log(total[g]) + maximum[g]
    return total
