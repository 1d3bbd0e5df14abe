"""The published model: independent regulators, and one dispersion for all genes.

``theta`` is ``(g0, beta, log_mu, log alpha)``. With ``s = log(1 + alpha)`` and ``a = log_mu - s / 2``, the target's
mean log rate ``g0 = beta0 + beta . a`` replaces ``beta0``, which is strongly correlated with ``beta``.

The regulators' latent rates are integrated out one by one. Given their counts, the target's log rate is taken as
Gaussian, with its exact mean and variance. That is the only approximation.
"""

import numpy as np

from .._core.executor import Executor
from .._core.numerics import dot, kernel
from .._stats.poisson_lognormal import LOG_Z, N_MOMENTS, SHIFT, VARIANCE, integrate_counts_into
from .laplace import differentiate
from .model import RegressionData, convert_for_kernels

PRIOR_NAMES = ("beta_sd", "beta0_sd", "log_mu_mean", "log_mu_sd", "alpha_sd")
_STEP = 1e-4  # of finite differences: small beside any posterior sd's curvature, large beside quadrature error


@kernel
def compute_log_posterior(
    theta: np.ndarray, counts: np.ndarray, log_size_factors: np.ndarray, priors: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the log density and its gradient. `priors` are in the order of `PRIOR_NAMES`."""
    m, n = len(counts) - 1, len(log_size_factors)
    beta_sd, beta0_sd, log_mu_mean, log_mu_sd, alpha_sd = priors[0], priors[1], priors[2], priors[3], priors[4]
    beta, log_mu, alpha = theta[1 : 1 + m], theta[1 + m : -1], np.exp(theta[-1])
    s = np.log1p(alpha)

    moments = np.empty((m + 1, N_MOMENTS, n))
    mean, variance, ones = np.empty(n), np.full(n, s), np.ones(n)
    target_mean, target_variance = log_size_factors + theta[0], np.full(n, s)
    beta0 = theta[0]
    for j in range(m):
        a, b = log_mu[j] - s / 2, beta[j]
        beta0 -= b * a
        for i in range(n):
            mean[i] = a + log_size_factors[i]
        integrate_counts_into(counts[j], mean, variance, moments[j])
        for i in range(n):
            target_mean[i] += b * moments[j, SHIFT, i]
            target_variance[i] += b * b * moments[j, VARIANCE, i]
    integrate_counts_into(counts[m], target_mean, target_variance, moments[m])

    # The derivatives of the target's log-likelihood by its mean and by its variance.
    mean_gradient, variance_gradient = np.empty(n), np.empty(n)
    for i in range(n):
        mean_gradient[i] = moments[m, SHIFT, i] / target_variance[i]
        variance_gradient[i] = (
            mean_gradient[i] ** 2 + (moments[m, VARIANCE, i] / target_variance[i] - 1) / target_variance[i]
        ) / 2

    gradient = np.empty(len(theta))
    beta0_gradient = -beta0 / beta0_sd**2
    value = dot(moments[m, LOG_Z], ones) + beta0 * beta0_gradient / 2 - (alpha / alpha_sd) ** 2 / 2 + theta[-1]
    gradient[0] = dot(mean_gradient, ones) + beta0_gradient
    s_gradient = dot(variance_gradient, ones)
    terms = np.empty((3, n))
    for j in range(m):
        b, gene = beta[j], moments[j]
        for i in range(n):
            d, v, k3, k4 = gene[1, i], gene[2, i], gene[3, i], gene[4, i]
            first, second = mean_gradient[i] * b, variance_gradient[i] * b * b
            terms[0, i] = mean_gradient[i] * d + 2 * b * variance_gradient[i] * v
            terms[1, i] = d + first * (v - s) + second * k3
            terms[2, i] = d * d + v - s + first * (k3 + 2 * d * v) + second * (k4 - v * v + 2 * d * k3)
        a_gradient = dot(terms[1], ones) / s - beta0_gradient * b
        deviation = (log_mu[j] - log_mu_mean) / log_mu_sd
        value += dot(gene[LOG_Z], ones) - (b / beta_sd) ** 2 / 2 - deviation**2 / 2
        gradient[1 + j] = dot(terms[0], ones) - b / beta_sd**2 - beta0_gradient * (log_mu[j] - s / 2)
        gradient[1 + m + j] = a_gradient - deviation / log_mu_sd
        s_gradient += dot(terms[2], ones) / (2 * s * s) - a_gradient / 2
    gradient[-1] = s_gradient * alpha / (1 + alpha) - (alpha / alpha_sd) ** 2 + 1
    return value, gradient


class PublishedPosterior:
    """The posterior of the published model. See `Posterior` for the methods."""

    def __init__(self, data: RegressionData) -> None:
        self.data = data
        self.beta = slice(1, 1 + data.n_regulators)
        priors = np.array([data.priors[name] for name in PRIOR_NAMES])
        self._arrays = convert_for_kernels(data.counts, data.log_size_factors, priors)

    def guess_mode(self) -> tuple[np.ndarray, np.ndarray]:
        log_mean, variances = self.data.estimate_moments()
        m, n, s = self.data.n_regulators, len(self.data.log_size_factors), np.median(variances)
        total_variance = s + np.exp(-log_mean)
        theta = np.r_[log_mean[m] - s / 2, np.zeros(m), log_mean[:m], np.log(np.expm1(s))]
        information = (
            n
            * np.r_[
                1 / total_variance[m],
                s**2 / (total_variance[:m] * total_variance[m]),
                1 / total_variance[:m],
                ((s / total_variance) ** 2).sum() / 2,
            ]
        )
        return theta, 1 / np.sqrt(information + 1)

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        return compute_log_posterior(theta, *self._arrays)

    def compute_hessian(self, theta: np.ndarray, executor: Executor) -> np.ndarray:
        return differentiate(lambda point: self(point)[1], theta, range(len(theta)), _STEP, executor)

    def compute_sampling_density(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        return self(theta)

    def extract_variables(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        beta, log_mu, alpha = theta[..., self.beta], theta[..., self.beta.stop : -1], np.exp(theta[..., -1])
        beta0 = theta[..., 0] - (beta * (log_mu - np.log1p(alpha)[..., None] / 2)).sum(-1)
        return {"beta0": beta0, "beta": beta, "log_mu": log_mu, "alpha": alpha}
