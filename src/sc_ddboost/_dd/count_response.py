"""Counts as observations of the linear mixed model: relative to a null fit, on a Box-Cox scale."""

from dataclasses import dataclass, replace

import numpy as np

from .._core.numerics import divide, inlined, kernel, log, rough_exp
from .sample_sums import sum_subtypes
from .variance_components import ContrastFit, MixedModel, Observations

#: In the fit of the nuisance terms, the largest step on the log scale, and the least factor of the step after it.
MAX_LOG_STEP, MIN_STEP_FACTOR = 5.0, 0.2


@dataclass(frozen=True)
class CountObservations(Observations):
    """Counts relative to their expectation under the null hypothesis."""

    ratio: np.ndarray
    #: The variance of `ratio` about its own value: under the model, and as observed among the cells.
    modeled_variance: np.ndarray
    observed_variance: np.ndarray
    #: The part of `variance` that comes from counting molecules.
    poisson_variance: np.ndarray

    def average_subtypes(self, weights: np.ndarray) -> CountObservations:
        """Average over the subtypes with normalized `weights`."""
        level = super().average_subtypes(weights)
        variances = (sum_subtypes(values, weights, True) for values in self._get_variances())
        return CountObservations(level.value, level.variance, sum_subtypes(self.ratio, weights, False), *variances)

    def _get_variances(self) -> tuple[np.ndarray, ...]:
        return self.modeled_variance, self.observed_variance, self.poisson_variance

    def complete_fit(self, fit: ContrastFit, contrast_weights: np.ndarray) -> ContrastFit:
        """Pool the samples by the sign of their weights, and compare the two sums as Poisson counts."""
        arrays = contrast_weights, self.ratio, self.variance, *self._get_variances()
        summaries = _compare_pooled_counts(_sum_by_sign(*(values.reshape(len(values), -1) for values in arrays)))
        log_fold_change, wald_variance, inflation, skewness_factor = summaries.reshape(4, *fit.estimate.shape)
        return replace(
            fit,
            sampling_variance=fit.sampling_variance * inflation,
            skewness_factor=skewness_factor,
            log_fold_change=log_fold_change,
            wald_variance=np.maximum(wald_variance, fit.sampling_variance),
        )


@kernel
def _sum_by_sign(
    weights: np.ndarray,
    ratio: np.ndarray,
    variance: np.ndarray,
    modeled: np.ndarray,
    observed: np.ndarray,
    poisson: np.ndarray,
) -> np.ndarray:
    """Return, by sign of the weights, the sum of the absolute weights and the weighted sum of each other argument."""
    sums = np.zeros((2, 6, weights.shape[1]))
    for sample in range(len(weights)):
        for sign_index in range(2):
            for g in range(weights.shape[1]):
                weight = max((2 * sign_index - 1) * weights[sample, g], 0.0)
                sums[sign_index, 0, g] += weight
                sums[sign_index, 1, g] += weight * ratio[sample, g]
                sums[sign_index, 2, g] += weight * weight * min(variance[sample, g], 1e300)
                sums[sign_index, 3, g] += weight * weight * modeled[sample, g]
                sums[sign_index, 4, g] += weight * weight * observed[sample, g]
                sums[sign_index, 5, g] += weight * weight * poisson[sample, g]
    return sums


@kernel
def _compare_pooled_counts(sums: np.ndarray) -> np.ndarray:
    """Return the log fold change, its Wald variance, Welch's inflation, and Pearson's statistic over the deviance."""
    n = sums.shape[2]
    means, events, summaries = np.empty((2, n)), np.empty((2, n)), np.zeros((4, n))
    pooled, deviance = np.empty(n), np.zeros(n)
    for sign_index in range(2):
        for g in range(n):
            weight = sums[sign_index, 0, g]
            means[sign_index, g], events[sign_index, g] = (
                sums[sign_index, 1, g] / weight,
                weight * weight / sums[sign_index, 2, g],
            )
    for g in range(n):
        pooled[g] = (means[0, g] * events[0, g] + means[1, g] * events[1, g]) / (events[0, g] + events[1, g]) + 1e-300
    for sign_index in range(2):
        for g in range(n):
            weight, mean = sums[sign_index, 0, g], means[sign_index, g]
            inverse = sums[sign_index, 5, g] / (weight * weight + 0.5 * sums[sign_index, 5, g])
            smoothed = mean + 0.5 * inverse  # half a molecule
            summaries[0, g] += (2 * sign_index - 1) * weight * log(smoothed)
            summaries[1, g] += (sums[sign_index, 4, g] + 0.5 * (weight * inverse) ** 2) / smoothed**2
            deviance[g] += 2 * events[sign_index, g] * mean * log(mean / pooled[g] + 1e-300)
    for g in range(n):
        inverse_events = 1 / events[0, g] + 1 / events[1, g]
        pearson = (means[1, g] - means[0, g]) ** 2 / (pooled[g] * inverse_events)
        factor = (pearson + 1e-3) / (deviance[g] + 1e-3)
        williams = 1 + (inverse_events - 1 / (events[0, g] + events[1, g])) / 4
        summaries[2, g] = max((sums[0, 4, g] + sums[1, 4, g]) / (sums[0, 3, g] + sums[1, 3, g] + 1e-300), 1.0)
        summaries[3, g] = max(factor, min(factor * williams, 1.0))
    for g in range(n):
        if min(sums[0, 2, g], sums[1, 2, g]) <= 0:
            summaries[0, g], summaries[1, g], summaries[2, g], summaries[3, g] = 0, 0, 1, 1
    return summaries


@kernel
def _match_total(expected: np.ndarray, total: np.ndarray) -> None:
    """Scale each column of `expected` in place, so that it sums to `total`."""
    factor = np.zeros(len(total))
    for s in range(len(expected)):
        for g in range(len(total)):
            factor[g] += expected[s, g]
    for g in range(len(total)):
        factor[g] = divide(total[g], factor[g])
    for s in range(len(expected)):
        for g in range(len(total)):
            expected[s, g] *= factor[g]


@inlined
def _apply_box_cox(ratio: float, variance: float, biological_variance: float) -> float:
    """Transform `ratio`, with the biological fraction of its variance as the parameter."""
    inverse_parameter = 1 + min(max(variance, 1e-9), 1e6) / biological_variance
    return log(1 + (ratio - 1) / inverse_parameter) * inverse_parameter


@kernel
def _linearize(
    count: np.ndarray, expected: np.ndarray, poisson_factor: np.ndarray, excess: np.ndarray, biological_variance: float
) -> np.ndarray:
    """Return the smoothed ratios on the Box-Cox scale, and their variances."""
    results = np.empty((2, len(count)))
    for i in range(len(count)):
        inverse = 1 / (expected[i] + 0.5)
        variance = poisson_factor[i] * inverse + excess[i]
        results[0, i] = _apply_box_cox((count[i] + 0.5) * inverse, variance, biological_variance)
        results[1, i] = variance if expected[i] > 0 else np.inf
    return results


@kernel
def _apply_step(expected: np.ndarray, step: np.ndarray, is_logarithmic: bool) -> None:
    for i in range(len(step)):
        log_step = min(max(step[i], -MAX_LOG_STEP), MAX_LOG_STEP)
        expected[i] *= rough_exp(log_step) if is_logarithmic else max(1 + step[i], MIN_STEP_FACTOR)


@kernel
def _transform_counts(
    count: np.ndarray,
    expected: np.ndarray,
    poisson_factor: np.ndarray,
    excess: np.ndarray,
    observed_variance: np.ndarray,
    biological_variance: float,
) -> np.ndarray:
    """Return the fields of :class:`CountObservations`, as rows."""
    results = np.empty((6, len(count)))
    value, variance, ratio, modeled, observed = results[0], results[1], results[2], results[3], results[4]
    for i in range(len(count)):
        inverse = divide(1.0, expected[i])
        relative, poisson_variance = count[i] * inverse, poisson_factor[i] * inverse
        total_variance = poisson_variance + excess[i]
        value[i], ratio[i], variance[i] = relative - 1, relative, total_variance if inverse > 0 else np.inf
        modeled[i] = relative * (poisson_variance + excess[i] * relative)
        observed[i], results[5, i] = observed_variance[i] * inverse * inverse, poisson_variance
    if biological_variance:
        for i in range(len(count)):
            value[i] = _apply_box_cox(ratio[i], variance[i], biological_variance)
    return results


@dataclass(frozen=True)
class CountResponse:
    """Counts with the variance ``poisson_factor μ + excess μ²``: samples by subtypes by genes, or broadcastable."""

    count: np.ndarray
    #: Proportional to the mean under the null, before the nuisance terms. It is 0 for a missing value.
    offset: np.ndarray
    poisson_factor: np.ndarray | float
    excess: np.ndarray
    #: The variance of `count` that its own cells show.
    observed_variance: np.ndarray

    def _flatten(self, values: np.ndarray | float) -> np.ndarray:
        shape = self.count.shape
        return np.ravel(np.asarray(values, float) if np.shape(values) == shape else np.full(shape, values, float))

    def observe(self, model: MixedModel) -> CountObservations:
        """Express the counts relative to their fit under the nuisance terms alone, on a Box-Cox scale.

        The scale is linear where cell sampling dominates, and logarithmic where samples differ by more than that. Its
        bias is then the same for small and large samples, which neither pure scale achieves.
        """
        shape, nuisance = self.count.shape, model.comparison.nuisance
        count, *variance_terms = map(self._flatten, (self.count, self.poisson_factor, self.excess))
        expected, total = np.full(shape, self.offset, float).reshape(shape[0], -1), count.reshape(shape[0], -1).sum(0)
        _match_total(expected, total)
        biological = float(model.sample_variance + model.donor_variance)
        # The log scale converges fastest, but it underestimates the mean of small or skewed samples.
        for box_cox_variance in (np.inf, max(biological, 1e-5)) * (nuisance.shape[1] > 1):
            value, variance = _linearize(count, expected.ravel(), *variance_terms, box_cox_variance).reshape(
                2, *expected.shape
            )
            _apply_step(
                expected.ravel(), model.regress(nuisance, value, variance).fitted.ravel(), box_cox_variance == np.inf
            )
            _match_total(expected, total)
        observed = self._flatten(self.observed_variance)
        results = _transform_counts(count, expected.ravel(), *variance_terms, observed, biological)
        return CountObservations(*results.reshape(-1, *shape))
