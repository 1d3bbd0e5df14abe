import numpy as np
import pytest
from scipy import optimize, special, stats

from sc_ddboost._stats import mixture


@pytest.mark.parametrize("nonnull_fraction", [0.0, 0.1, 0.9])
def test_weights_maximize_the_penalized_likelihood(nonnull_fraction):
    rng, sds = np.random.default_rng(0), np.hypot(1, [0, 0.5, 1, 2, 4, 8])
    z_scores = rng.normal(0, np.where(rng.random(2000) < nonnull_fraction, 3, 1))
    likelihood, pseudo_counts = stats.norm.pdf(z_scores[:, None], 0, sds), np.array([10, 0.2, 0.2, 0.2, 0.2, 0.2])

    def compute_loss(weights):
        return -np.log(likelihood @ weights).sum() - pseudo_counts @ np.log(weights)

    optimum = optimize.minimize(lambda logits: compute_loss(special.softmax(logits)), np.zeros(6))
    weights = mixture.fit_mixture_weights(likelihood, pseudo_counts)
    assert weights.sum() == pytest.approx(1)
    assert compute_loss(weights) == pytest.approx(optimum.fun, abs=0.01)
    np.testing.assert_allclose(weights, special.softmax(optimum.x), atol=0.005)


def test_stratified_weights_follow_each_stratum():
    is_nonnull = np.append(np.arange(1000) < 100, np.arange(1000) < 700)
    likelihood = np.eye(2)[is_nonnull.astype(int)] + 1e-9
    weights = mixture.fit_stratified_weights(np.split(likelihood, 2), np.ones(2))
    np.testing.assert_allclose(np.array(weights)[:, 1], [0.1, 0.7], atol=0.03)


def test_capped_prior_odds_give_even_odds_to_a_gene_without_evidence():
    local_fdr = np.array([0.0] * 94 + [0.98] * 5 + [0.05])
    assert local_fdr.mean() == pytest.approx(local_fdr[-1], abs=1e-3)
    assert mixture.cap_prior_odds(local_fdr[None])[0, -1] == pytest.approx(0.5, abs=0.01)
    mostly_null = 1 - local_fdr[None] / 2 - 1e-9
    np.testing.assert_allclose(mixture.cap_prior_odds(mostly_null), mostly_null)


def test_an_outlier_does_not_supply_the_weight_of_its_own_component():
    likelihood = np.full((300, 50), 1e-6)
    likelihood[:, 0], likelihood[0, 7] = 1, 1000
    weights = mixture.fit_mixture_weights(likelihood, mixture.build_null_pseudo_counts(300, 50))
    assert mixture.compute_responsibilities(likelihood, weights)[0, 7] > 0.6
    assert mixture.compute_held_out_responsibilities(likelihood, weights, 300)[0, 7] < 0.2


@pytest.mark.parametrize("noise_sd", [0.0, 1.0])
def test_averaged_local_fdrs_follow_the_model_that_fits(noise_sd):
    """The first model is exact. The second sees the same z-scores with added noise."""
    rng = np.random.default_rng(0)
    z_scores = rng.normal(4 * (rng.random(5000) < 0.1))
    noisy = z_scores + rng.normal(0, noise_sd, 5000)
    log_bayes_factors = np.array([4 * z_scores - 8, (4 * noisy - 8) / (1 + noise_sd**2)])
    local_fdrs = 1 / (1 + np.exp(log_bayes_factors) / 9)
    assert np.abs(mixture.average_local_fdrs(local_fdrs) - local_fdrs[0]).mean() < 0.003
    assert np.abs(mixture.average_local_fdrs(local_fdrs[::-1]) - local_fdrs[0]).mean() < 0.003
