"""The collapsed log posteriors against finite differences and brute-force integrals."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from sc_ddboost._core.executor import Executor
from sc_ddboost._regression import laplace
from sc_ddboost._regression.design import EFFECT_SD, build_covariate_basis
from sc_ddboost._regression.full_model import FullPosterior
from sc_ddboost._regression.model import RegressionData
from sc_ddboost._regression.propagation import initialize_sites, run_expectation_propagation
from sc_ddboost._regression.published_model import PublishedPosterior

PRIORS = {"beta_sd": 0.7, "beta0_sd": 2.0, "log_mu_mean": -1.0, "log_mu_sd": 1.5, "alpha_sd": 0.2}


def simulate_data(m, log_mean=0.5, n=150):
    rng = np.random.default_rng(m)
    log_size_factors = rng.normal(0, 0.4, n)
    counts = rng.poisson(np.exp(log_mean + log_size_factors + rng.normal(0, 0.5, (m + 1, n)) + rng.normal(0, 0.4, n)))
    covariates = np.column_stack([rng.integers(2, size=n), rng.normal(size=n)])
    confounders = np.eye(3)[np.arange(n) % 3]
    return RegressionData(
        counts.astype(float), log_size_factors, covariates, np.array(["batch", "age"]), PRIORS, confounders, 0.05
    )


def differentiate_centrally(function, theta, step):
    return np.array([(function(theta + e) - function(theta - e)) / (2 * step) for e in step * np.eye(len(theta))])


@pytest.mark.parametrize("model", [PublishedPosterior, FullPosterior])
@pytest.mark.parametrize(("m", "log_mean"), [(1, 0.5), (4, -2), (4, 0.5), (3, 8)])
def test_derivatives_match_finite_differences(model, m, log_mean):
    posterior = model(simulate_data(m, log_mean))
    theta = posterior.guess_mode()[0]
    theta += np.random.default_rng(0).normal(0, 0.2, len(theta))
    hessian, gradient = posterior.compute_hessian(theta, Executor(2)), posterior(theta)[1]
    np.testing.assert_allclose(
        gradient, differentiate_centrally(lambda x: posterior(x)[0], theta, 1e-3), rtol=1e-3, atol=5e-3
    )
    scale = np.sqrt(np.abs(np.outer(*2 * [np.diag(hessian)])))
    np.testing.assert_allclose(
        hessian / scale, differentiate_centrally(lambda x: posterior(x)[1], theta, 0.01) / scale, atol=0.01
    )


@pytest.mark.parametrize("counts", [(0, 0, 0), (0, 3, 1), (7, 0, 2), (4, 6, 9)])
def test_propagation_matches_a_brute_force_integral(counts):
    covariance = np.array([[0.5, 0.3, -0.2], [0.3, 0.8, 0.1], [-0.2, 0.1, 0.4]])
    mean, x = np.array([0.3, -0.5, 0.8]), np.array(counts, float)
    axis = np.linspace(-5, 5, 51)
    grid = np.array(list(itertools.product(axis, repeat=3)))
    log_p = stats.multivariate_normal(cov=covariance).logpdf(grid) + (x * (grid + mean) - np.exp(grid + mean)).sum(1)
    p = special.softmax(log_p)

    precision = np.linalg.inv(covariance)
    value, scatter, shift = run_expectation_propagation(
        x[:, None], mean[:, None], precision, initialize_sites(x[:, None]), 1e-12
    )
    exact = special.logsumexp(log_p) + 3 * np.log(axis[1] - axis[0])
    assert value + np.linalg.slogdet(precision)[1] / 2 == pytest.approx(exact, abs=2e-3)
    np.testing.assert_allclose(shift[:, 0], p @ grid, atol=2e-3)
    np.testing.assert_allclose(scatter, (grid.T * p) @ grid, atol=5e-3)


def test_curvature_is_accurate_at_low_counts():
    posterior = FullPosterior(simulate_data(3, log_mean=-4.5, n=3000))
    gaussian = laplace.fit_laplace(posterior, Executor())
    exact = np.linalg.inv(-differentiate_centrally(lambda x: posterior(x)[1], gaussian.mean, 0.03))
    np.testing.assert_allclose(np.linalg.norm(gaussian.root, axis=1), np.sqrt(np.diag(exact)), rtol=0.02)


def test_log_density_is_maximal_at_mode():
    posterior, rng = FullPosterior(simulate_data(6, n=800)), np.random.default_rng(0)
    gaussian = laplace.fit_laplace(posterior, Executor())
    density = posterior.compute_sampling_density
    points = gaussian.transform(rng.standard_t(1, (1, 150, len(gaussian.mean))) * 5)[0]
    points[:50, 12] = np.linspace(-70, -20, 50)  # the target's log variance, where rounding takes over
    values = np.array([density(point)[0] for point in points])
    assert np.nanmax(values) < density(gaussian.mean)[0]


def test_covariate_basis_preserves_effects_and_has_exchangeable_prior():
    rng = np.random.default_rng(0)
    age = rng.normal(50, 10, 90)
    covariates = np.column_stack([np.eye(3)[rng.integers(3, size=90)][:, 1:], age])
    design = build_covariate_basis(covariates, np.array(["type", "type", "age"]))
    np.testing.assert_allclose(design.columns, design.to_effects @ (covariates - covariates.mean(0)).T, atol=1e-10)
    np.testing.assert_allclose(np.cov(design.columns, bias=True), np.eye(3), atol=1e-10)
    root = design.to_effects.T * design.prior_sd
    np.testing.assert_allclose(root @ root.T / EFFECT_SD**2, [[2, 1, 0], [1, 2, 0], [0, 0, 1 / age.var()]], atol=1e-10)
