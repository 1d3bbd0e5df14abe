"""The weighted sums of :mod:`.variance_components`, over samples and over subtypes.

Arrays are samples by responses, or samples by subtypes by genes. A missing value is finite, and has infinite variance.
"""

from typing import NamedTuple

import numpy as np

from .._core.numerics import divide, kernel


class RandomEffects(NamedTuple):
    """The variances of the samples' and the donors' effects. Without a donor effect, each sample is a donor."""

    sample_variances: np.ndarray
    donor_variance: float
    #: The samples of donor d are ``samples[starts[d] : starts[d + 1]]``.
    starts: np.ndarray
    samples: np.ndarray


@kernel
def sum_contrast(weights: np.ndarray, value: np.ndarray, variance: np.ndarray, effects: RandomEffects) -> np.ndarray:
    """Return the weighted sum of `value` over the samples, its sampling variance and its biological variance."""
    sums, by_donor = np.zeros((3, value.shape[1])), np.empty(value.shape[1])
    estimate, sampling, biological = sums[0], sums[1], sums[2]
    for donor in range(len(effects.starts) - 1):
        by_donor[:] = 0
        for s in effects.samples[effects.starts[donor] : effects.starts[donor + 1]]:
            sample_variance = effects.sample_variances[s]
            for g in range(len(by_donor)):
                weight, noise = weights[s, g], variance[s, g]
                estimate[g] += weight * value[s, g]
                sampling[g] += weight * weight * (noise if noise < np.inf else 0.0)
                biological[g] += weight * weight * sample_variance
                by_donor[g] += weight
        for g in range(len(by_donor)):
            biological[g] += effects.donor_variance * by_donor[g] ** 2
    return sums


@kernel
def standardize_residuals(
    residual: np.ndarray, variance: np.ndarray, effects: RandomEffects
) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardized residuals and their biological fractions.

    The last rows are the donors' means. If a donor has several samples, each sample's deviation comes first.
    """
    (n_samples, n_responses), n_donors = residual.shape, len(effects.starts) - 1
    n_within = n_samples if n_donors < n_samples else 0
    rows, fractions = np.empty((n_within + n_donors, n_responses)), np.empty((n_within + n_donors, n_responses))
    total, mean, mean_variance = np.empty(n_responses), np.empty(n_responses), np.empty(n_responses)
    for donor in range(n_donors):
        samples = effects.samples[effects.starts[donor] : effects.starts[donor + 1]]
        total[:], mean[:], mean_variance[:] = 0, 0, 0
        for s in samples:
            sample_variance = effects.sample_variances[s]
            for g in range(n_responses):
                precision = 1 / (variance[s, g] + sample_variance)
                total[g] += precision
                mean[g] += precision * residual[s, g]
                mean_variance[g] += precision * precision * sample_variance
        for g in range(n_responses):
            inverse, precision = divide(1.0, total[g]), total[g] / (1 + effects.donor_variance * total[g])
            mean[g], total[g] = mean[g] * inverse, inverse
            rows[n_within + donor, g] = mean[g] * np.sqrt(precision)
            fractions[n_within + donor, g] = precision * (effects.donor_variance + mean_variance[g] * inverse * inverse)
        for s in samples[:n_within]:
            sample_variance = effects.sample_variances[s]
            for g in range(n_responses):
                precision = 1 / (variance[s, g] + sample_variance)
                rows[s, g] = (residual[s, g] - mean[g]) * np.sqrt(precision)
                fractions[s, g] = precision * sample_variance * (1 - precision * total[g])
    return rows, fractions


@kernel
def pool_rows(rows: np.ndarray, fractions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sums of the squared `rows` and of the `fractions`. `weights` is two by rows by subtypes.

    `rows` is scaled in place by the roots of its weights.
    """
    sums = np.zeros((2, rows.shape[1], rows.shape[2]))
    for row in range(len(rows)):
        for k in range(rows.shape[1]):
            scale, weight = np.sqrt(weights[0, row, k]), weights[1, row, k]
            for g in range(rows.shape[2]):
                rows[row, k, g] *= scale
                sums[0, k, g] += rows[row, k, g] ** 2
                sums[1, k, g] += weight * fractions[row, k, g]
    return sums


@kernel
def correct_for_leverage(residual: np.ndarray, leverage: np.ndarray) -> None:
    """Restore in place the variance of residuals from a mean in which their own values had the weight `leverage`."""
    for s in range(len(residual)):
        for g in range(residual.shape[1]):
            residual[s, g] /= np.sqrt(max(1 - leverage[s, g], 1e-3))


@kernel
def compute_subtype_weights(variance: np.ndarray, sample_variances: np.ndarray) -> np.ndarray:
    """Return the precisions, normalized over the subtypes."""
    weights, total = np.empty(variance.shape), np.empty(variance.shape[2])
    for s, sample_variance in enumerate(sample_variances):
        total[:] = 0
        for k in range(variance.shape[1]):
            for g in range(len(total)):
                weights[s, k, g] = 1 / (variance[s, k, g] + sample_variance)
                total[g] += weights[s, k, g]
        for g in range(len(total)):
            total[g] = divide(1.0, total[g])
        for k in range(variance.shape[1]):
            for g in range(len(total)):
                weights[s, k, g] *= total[g]
    return weights


@kernel
def sum_subtypes(values: np.ndarray, weights: np.ndarray, is_variance: bool) -> np.ndarray:
    """Return the weighted sum over the subtypes, which keep an axis. Variances take the squared weights."""
    sums = np.zeros((len(values), 1, values.shape[2]))
    for s in range(len(values)):
        for k in range(values.shape[1]):
            for g in range(values.shape[2]):
                weight, value = weights[s, k, g], values[s, k, g]
                sums[s, 0, g] += (weight * weight if is_variance else weight) * (value if weight > 0 else 0.0)
    return sums
