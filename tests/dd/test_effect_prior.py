"""The components' likelihoods against dense multivariate normal densities."""

import numpy as np
import pytest
from scipy import stats

from sc_ddboost._dd.effect_bayes_factors import EFFECT_CV
from sc_ddboost._dd.effect_prior import EffectPrior, SubtypeEffects, learn_patterns


def build_effects(estimate, variance, shared_variance):
    precision = (1 / variance).sum(0)
    mean = (estimate / variance).sum(0) / precision
    return SubtypeEffects(
        estimate, variance, shared_variance, np.ones_like(variance), mean, 1 / precision + shared_variance
    )


@pytest.mark.parametrize("shared_variance", [0.0, 0.05])
@pytest.mark.parametrize("missing_subtype", [None, 2])
def test_likelihoods_are_multivariate_normal_densities(shared_variance, missing_subtype):
    rng, scales = np.random.default_rng(0), (0.3, 0.8)
    estimate, variance = rng.normal(0, 0.4, (4, 6)), rng.uniform(0.03, 0.2, (4, 6))
    is_observed = np.arange(4) != missing_subtype
    estimate[~is_observed], variance[~is_observed] = 0, np.inf
    pattern, subtype_weights = np.array([1, -0.5, 0.2, 0]), np.array([0.4, 0.3, 0.2, 0.1])
    prior = EffectPrior(scales, pattern[None], subtype_weights, np.empty(0))
    actual = prior.compute_likelihood(build_effects(estimate, variance, np.full(6, shared_variance)))

    def compute_density(gene, mean, covariance):
        covariance = (np.diag(variance[:, gene]) + shared_variance + covariance)[np.ix_(is_observed, is_observed)]
        return stats.multivariate_normal.pdf((estimate[:, gene] - mean)[is_observed], cov=covariance)

    def compute_directional(gene, effect):
        return compute_density(gene, effect, EFFECT_CV**2 * np.outer(effect, effect))

    def compute_symmetric(gene, effect):
        return (compute_directional(gene, effect) + compute_directional(gene, -effect)) / 2

    def compute_heterogeneous(gene, scale):
        """The model evaluates the precision-weighted mean and the deviations from it as independent factors."""
        mean_sd = np.sqrt(1 / (1 / variance[:, gene]).sum() + shared_variance)
        mean = np.average(estimate[:, gene], weights=1 / variance[:, gene])
        by_mean = stats.norm.pdf(mean, 0, np.hypot(mean_sd, scale)) / stats.norm.pdf(mean, 0, mean_sd)
        differences = np.diff(np.eye(is_observed.sum()), axis=0)
        densities = [
            stats.multivariate_normal.pdf(
                differences @ estimate[is_observed, gene],
                cov=differences * (variance[is_observed, gene] + extra_variance) @ differences.T,
            )
            for extra_variance in (scale**2 / 2, 0)
        ]
        return compute_density(gene, 0, 0) * by_mean * densities[0] / densities[1]

    for gene, row in enumerate(actual):
        expected = [compute_density(gene, 0, 0)]
        expected += [compute_directional(gene, np.full(4, sign * scale)) for scale in scales for sign in (1, -1)]
        expected += [compute_heterogeneous(gene, scale) for scale in scales]
        expected += [
            subtype_weights @ [compute_symmetric(gene, scale * unit) for unit in np.eye(4)] for scale in scales
        ]
        expected += [compute_symmetric(gene, scale * pattern) for scale in scales]
        np.testing.assert_allclose(row, np.array(expected) / max(expected), rtol=1e-4)


def test_the_leading_pattern_is_the_simulated_one():
    rng, expected = np.random.default_rng(0), np.array([1, 1, 0, -0.5])
    estimate = np.outer(expected, rng.normal(0, 1, 300)) + rng.normal(0, 0.1, (4, 300))
    pattern = learn_patterns(build_effects(estimate, np.full((4, 300), 0.01), np.zeros(300)))[0]
    np.testing.assert_allclose(pattern * np.sign(pattern[0]), expected, atol=0.06)
