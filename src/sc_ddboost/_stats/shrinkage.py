"""Adaptive shrinkage of normal estimates (Stephens 2017, Biostatistics 18:275), with optional side information.

A predictor is a second noisy measurement of each effect. The prior of (effect, predictor) is a mixture of centered
bivariate normals, as in mash (Urbut et al. 2019, Nat Genet 51:187), whose weights discount a poor predictor.
"""

from dataclasses import dataclass

import numpy as np

from .._core.numerics import kernel, normal_cdf, rough_exp
from .mixture import fit_mixture_weights, fit_stratified_weights

#: By default the pseudo-count of the null component is this fraction of the estimates. It is at least this number.
NULL_FRACTION, MIN_NULL_COUNT = 0.01, 5.0
#: :func:`fit_normal_mixture` fits the weights to at most this many estimates, and applies them in batches of that size.
MAX_FITTED_ESTIMATES = 100_000
#: The ratios of the predictor's prior sd to the effect's, and their prior correlation.
PREDICTOR_RATIOS, PREDICTOR_CORRELATION = (0.5, 1.2, 3.0), 0.8
#: Prior sds of the predictor where the effect is zero, in units of its typical standard error.
NULL_PREDICTOR_SDS = (0.0, 3.0)
#: The value, variance and covariance of a predictor without information.
NO_PREDICTOR = (0.0, 1.0, 0.0)


@dataclass(frozen=True)
class ShrinkagePosterior:
    """Posterior summaries, in the shape of the estimates."""

    #: The probability that the effect is zero.
    local_fdr: np.ndarray
    #: The mean and the variance of the effect, given that it is not zero.
    nonnull_mean: np.ndarray
    nonnull_variance: np.ndarray
    #: The probability that a nonzero effect does not pass `min_effect` in the direction of its mean.
    sign_error: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """The posterior mean."""
        return (1 - self.local_fdr) * self.nonnull_mean

    @property
    def sd(self) -> np.ndarray:
        """The posterior standard deviation."""
        return np.sqrt((1 - self.local_fdr) * (self.nonnull_variance + self.local_fdr * self.nonnull_mean**2))

    @property
    def lfsr(self) -> np.ndarray:
        """The local false sign rate: the probability of no effect or of a sign error."""
        return self.local_fdr + (1 - self.local_fdr) * self.sign_error


@dataclass(frozen=True)
class Predictor:
    """Side information for each estimate, with its error variance and its error covariance with the estimate."""

    value: np.ndarray
    variance: np.ndarray
    covariance: np.ndarray


@dataclass(frozen=True)
class _Components:
    """The likelihood and the conditional posterior under each component: components by estimates, null ones first."""

    n_null: int
    likelihood: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    def summarize(self, weights: np.ndarray, sign_variance: np.ndarray, min_effect: float = 0.0) -> np.ndarray:
        arrays = self.likelihood, self.mean, self.variance, weights.astype(np.float32), sign_variance
        return _summarize_components(*arrays, self.n_null, np.float32(min_effect))


@kernel
def _summarize_components(
    likelihood: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    weights: np.ndarray,
    sign_variance: np.ndarray,
    n_null: int,
    min_effect: np.float32,
) -> np.ndarray:
    """Return the fields of a :class:`ShrinkagePosterior`, as rows."""
    n = likelihood.shape[1]
    sums = np.zeros((5, n), np.float32)
    null, nonnull, mean, variance, sign_error = sums[0], sums[1], sums[2], sums[3], sums[4]
    for c in range(len(weights)):
        total, weight = null if c < n_null else nonnull, weights[c]
        for i in range(n):
            total[i] += weight * likelihood[c, i]
    for c in range(n_null, len(weights)):
        for i in range(n):
            mean[i] += weights[c] * likelihood[c, i] / nonnull[i] * means[c, i]
    for c in range(n_null, len(weights)):
        for i in range(n):
            responsibility, deviation = weights[c] * likelihood[c, i] / nonnull[i], means[c, i] - mean[i]
            shortfall = min_effect + (means[c, i] if mean[i] < 0 else -means[c, i])
            variance[i] += responsibility * (variances[c, i] + deviation * deviation)
            sign_error[i] += responsibility * normal_cdf(shortfall / np.sqrt(variances[c, i] + sign_variance[i]))
    summaries = np.empty((4, n))
    for i in range(n):
        summaries[0, i] = null[i] / (np.float64(null[i]) + nonnull[i])
        summaries[1, i], summaries[2, i], summaries[3, i] = mean[i], variance[i], min(sign_error[i], 1.0)
    return summaries


@kernel
def _condition_components(inputs: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Return the arrays of :class:`_Components`, for the results of :func:`_stack_inputs` and :func:`_list_priors`."""
    n = inputs.shape[1]
    estimate, noise, scale = inputs[0], inputs[1], inputs[2]
    value, error_variance, error_covariance = inputs[3], inputs[4], inputs[5]
    results = np.empty((4, len(priors), n), np.float32)
    likelihood, mean, variance, squares = results[0], results[1], results[2], results[3]
    least_squares, maximum = np.full(n, np.inf, np.float32), np.zeros(n, np.float32)
    for c in range(len(priors)):
        effect_sd, predictor_sd, correlation = priors[c, 0], priors[c, 1], priors[c, 2]
        for i in range(n):  # condition the effect and its error on the predictor, and then on the estimate
            squared_scale = scale[i] * scale[i]
            predictor_variance = predictor_sd * predictor_sd * squared_scale + error_variance[i]
            prior_covariance = correlation * effect_sd * predictor_sd * squared_scale
            precision = np.float32(1) / predictor_variance
            slope, error_slope = prior_covariance * precision, error_covariance[i] * precision
            prior_variance = effect_sd * effect_sd * squared_scale - slope * prior_covariance
            noise_variance, shared = noise[i] - error_slope * error_covariance[i], -slope * error_covariance[i]
            total_variance = prior_variance + noise_variance + shared + shared
            residual, inverse = estimate[i] - (slope + error_slope) * value[i], np.float32(1) / total_variance
            squares[c, i] = value[i] * value[i] * precision + residual * residual * inverse
            likelihood[c, i] = np.sqrt(precision * inverse)
            mean[c, i] = slope * value[i] + (prior_variance + shared) * inverse * residual
            variance[c, i] = (prior_variance * noise_variance - shared * shared) * inverse
        for i in range(n):
            least_squares[i] = min(least_squares[i], squares[c, i])
    for c in range(len(priors)):
        for i in range(n):
            likelihood[c, i] *= rough_exp(max((least_squares[i] - squares[c, i]) * np.float32(0.5), np.float32(-50)))
            maximum[i] = max(maximum[i], likelihood[c, i])
    for c in range(len(priors)):
        for i in range(n):
            likelihood[c, i] /= maximum[i]
    return results[:3]


def _stack_inputs(estimate: np.ndarray, *others: np.ndarray | float) -> np.ndarray:
    """Stack as float32 rows the estimates, their variances, the scales, the fields of a predictor, and any others."""
    inputs = np.empty((1 + len(others), len(estimate)), np.float32)
    for row, values in zip(inputs, (estimate, *others), strict=True):
        row[:] = values
    return inputs


def _list_priors(prior_sds: np.ndarray, *, has_predictor: bool) -> np.ndarray:
    """Return each component's sd of the effect, sd of the predictor, and their correlation."""
    rows = [(0.0, sd, 0.0) for sd in (NULL_PREDICTOR_SDS if has_predictor else [0.0])]
    rows += [(sd, 0.0, 0.0) for sd in prior_sds]
    if has_predictor:
        rows += [(sd, sd * ratio, PREDICTOR_CORRELATION) for sd in prior_sds for ratio in PREDICTOR_RATIOS]
    return np.array(rows, np.float32)


def _evaluate_components(inputs: np.ndarray, priors: np.ndarray) -> _Components:
    return _Components(int(np.count_nonzero(priors[:, 0] == 0)), *_condition_components(inputs, priors))


def _build_pseudo_counts(n_estimates: int, n_components: int, null_fraction: float) -> np.ndarray:
    pseudo_counts = np.full(n_components, 1 / n_components)
    pseudo_counts[0] = max(null_fraction * n_estimates, MIN_NULL_COUNT)
    return pseudo_counts


def fit_normal_mixture(
    estimate: np.ndarray, variance: np.ndarray, prior_sds: np.ndarray, *, min_effect: float = 0.0
) -> ShrinkagePosterior:
    """Fit a prior that mixes a point mass at zero with centered normals of the positive `prior_sds`.

    `estimate` and `variance` have the same shape, and are finite.
    """
    estimates, variances, priors = np.ravel(estimate), np.ravel(variance), _list_priors(prior_sds, has_predictor=False)

    def evaluate(rows: slice) -> _Components:
        return _evaluate_components(_stack_inputs(estimates[rows], variances[rows], 1.0, *NO_PREDICTOR), priors)

    likelihood = evaluate(slice(None, None, 1 + len(estimates) // MAX_FITTED_ESTIMATES)).likelihood.T
    weights = fit_mixture_weights(likelihood, _build_pseudo_counts(len(likelihood), len(priors), NULL_FRACTION))
    batches = (slice(start, start + MAX_FITTED_ESTIMATES) for start in range(0, len(estimates), MAX_FITTED_ESTIMATES))
    summaries = np.hstack(
        [evaluate(rows).summarize(weights, np.zeros(len(estimates[rows]), np.float32), min_effect) for rows in batches]
    )
    return ShrinkagePosterior(*summaries.reshape(4, *np.shape(estimate)))


def fit_stratified_mixture(
    z_score: np.ndarray,
    prior_sds: np.ndarray,
    scale: np.ndarray,
    strata: list[np.ndarray],
    *,
    predictor: Predictor | None,
    null_fraction: float,
    sign_variance: np.ndarray | float,
) -> ShrinkagePosterior:
    """Shrink z-scores under prior sds of ``prior_sds * scale``, with mixture weights that vary over the `strata`.

    The sign error is that of the effect plus normal noise with the variance `sign_variance`.
    """
    side_information = NO_PREDICTOR if predictor is None else vars(predictor).values()
    inputs = _stack_inputs(z_score, 1.0, scale, *side_information, sign_variance)
    priors, summaries = _list_priors(prior_sds, has_predictor=predictor is not None), np.empty((4, len(z_score)))
    strata = strata or [np.arange(len(z_score))]
    components = [_evaluate_components(inputs.take(rows, 1), priors) for rows in strata]
    pseudo_counts = _build_pseudo_counts(len(z_score), len(priors), null_fraction)
    weights = fit_stratified_weights([stratum.likelihood.T for stratum in components], pseudo_counts)
    for rows, stratum, stratum_weights in zip(strata, components, weights, strict=True):
        summaries[:, rows] = stratum.summarize(stratum_weights, inputs[-1].take(rows))
    return ShrinkagePosterior(*summaries)
