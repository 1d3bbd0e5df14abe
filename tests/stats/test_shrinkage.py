"""Posteriors against numerical integration over the effect, under the weights that were fitted."""

import numpy as np
import pytest
from scipy import stats

from sc_ddboost._stats import shrinkage
from sc_ddboost._stats.shrinkage import Predictor

PRIOR_SDS = np.array([0.7, 1.5, 3.0])
#: Midpoints, so that 0 and `min_effect` lie between grid points.
STEP = 0.01
GRID = np.arange(-20, 20, STEP) + STEP / 2


def record_weights(monkeypatch, name):
    weights, fit_weights = [], getattr(shrinkage, name)
    monkeypatch.setattr(shrinkage, name, lambda *args: weights.append(fit_weights(*args)) or weights[-1])
    return weights


def assert_matches_density(posterior, index, null_mass, density, compute_error):
    """`density` is that of the nonzero effects on `GRID`. `compute_error` takes the effects times their mean's sign."""
    mass = density * STEP
    mean = np.average(GRID, weights=mass)
    expected = [
        null_mass / (null_mass + mass.sum()),
        mean,
        np.average((GRID - mean) ** 2, weights=mass),
        np.average(compute_error(GRID * np.sign(mean)), weights=mass),
    ]
    actual = [posterior.local_fdr, posterior.nonnull_mean, posterior.nonnull_variance, posterior.sign_error]
    np.testing.assert_allclose([values[index] for values in actual], expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("min_effect", [0.0, 0.5])
def test_posterior_without_a_predictor(monkeypatch, min_effect):
    rng, recorded = np.random.default_rng(0), record_weights(monkeypatch, "fit_mixture_weights")
    sd = rng.uniform(0.5, 1.5, 500)
    estimate = rng.normal(rng.normal(0, 2, 500) * (rng.random(500) < 0.5), sd)
    posterior = shrinkage.fit_normal_mixture(estimate, sd**2, PRIOR_SDS, min_effect=min_effect)
    (weights,) = recorded
    prior = stats.norm.pdf(GRID[:, None], 0, PRIOR_SDS) @ weights[1:]
    for index in range(20):
        error = stats.norm(estimate[index], sd[index])
        null_mass, density = weights[0] * error.pdf(0), prior * error.pdf(GRID)
        assert_matches_density(posterior, index, null_mass, density, lambda effect: effect < min_effect)


def simulate_predictor(rng, n_genes, correlation):
    """Return effects, z-scores and a predictor. The two errors have the covariance 0.3."""
    effect = rng.normal(0, 1.5, n_genes)
    errors = rng.multivariate_normal([0, 0], [[1, 0.3], [0.3, 0.8]], n_genes).T
    value = correlation * effect + np.sqrt(1 - correlation**2) * rng.normal(0, 1.5, n_genes) + errors[1]
    return effect, effect + errors[0], Predictor(value, np.full(n_genes, 0.8), np.full(n_genes, 0.3))


def fit_posterior(z_score, predictor, scale=1.0, sign_variance=0.0):
    options = {"predictor": predictor, "null_fraction": 0.01, "sign_variance": sign_variance}
    return shrinkage.fit_stratified_mixture(z_score, PRIOR_SDS, scale * np.ones_like(z_score), [], **options)


def test_posterior_with_a_predictor(monkeypatch):
    rng, recorded = np.random.default_rng(0), record_weights(monkeypatch, "fit_stratified_weights")
    _, z_score, predictor = simulate_predictor(rng, 300, 0.7)
    scales = rng.uniform(0.7, 1.3, 300)
    posterior = fit_posterior(z_score, predictor, scales, sign_variance=0.2)
    null_weights, nonnull_weights = np.split(recorded[0][0], [len(shrinkage.NULL_PREDICTOR_SDS)])
    components = [(sd, 0, 0) for sd in PRIOR_SDS]
    components += [(sd, r, shrinkage.PREDICTOR_CORRELATION) for sd in PRIOR_SDS for r in shrinkage.PREDICTOR_RATIOS]

    def compute_likelihood(index, effect, predictor_mean, predictor_sd):
        errors = np.column_stack([z_score[index] - effect, predictor.value[index] - predictor_mean])
        return stats.multivariate_normal.pdf(errors, cov=[[1, 0.3], [0.3, 0.8 + predictor_sd**2]])

    for index, scale in enumerate(scales[:12]):
        null_mass = null_weights @ [compute_likelihood(index, 0, 0, sd * scale) for sd in shrinkage.NULL_PREDICTOR_SDS]
        density = nonnull_weights @ [
            stats.norm.pdf(GRID, 0, sd * scale)
            * compute_likelihood(index, GRID, rho * ratio * GRID, sd * scale * ratio * np.sqrt(1 - rho**2))
            for sd, ratio, rho in components
        ]
        assert_matches_density(posterior, index, null_mass, density, stats.norm(0, np.sqrt(0.2)).sf)


def compute_error_ratio(effect, z_score, predictor):
    errors = [np.mean((fit_posterior(z_score, side).mean - effect) ** 2) for side in (predictor, None)]
    return errors[0] / errors[1]


def test_an_informative_predictor_reduces_the_error():
    assert compute_error_ratio(*simulate_predictor(np.random.default_rng(0), 4000, 0.95)) < 0.9


def test_a_predictor_of_pure_noise_does_not_raise_the_error():
    effect, error, value = np.random.default_rng(0).normal(size=(3, 4000)) * [[1.5], [1], [1]]
    assert compute_error_ratio(effect, effect + error, Predictor(value, np.ones(4000), np.zeros(4000))) < 1.01
