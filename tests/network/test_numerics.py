"""Each numeric step against a slow, independent calculation."""

from itertools import product

import numpy as np
import pytest
from scipy import optimize, sparse, stats
from scipy.special import logsumexp, softmax

import sc_ddboost as sdd
from sc_ddboost._core.executor import Executor
from sc_ddboost._core.matrix import CountMatrix
from sc_ddboost._network import susie
from sc_ddboost._network.factor_model import fit_factor_model
from sc_ddboost._network.likelihood import Likelihood
from sc_ddboost._network.moments import CellDesign, accumulate_moments
from sc_ddboost._stats.latent_clusters import find_latent_clusters
from sc_ddboost._stats.null_model import fit_null_model
from sc_ddboost._stats.score_residuals import compute_score_residuals


def compute_log_likelihood(x, a, log_variance, nodes=801):
    """The Poisson-lognormal log probability, by brute force."""
    z = np.linspace(-8, 8, nodes)
    t = np.asarray(a)[..., None] + np.exp(log_variance / 2) * z
    return logsumexp(np.asarray(x)[..., None] * t - np.exp(t) - z**2 / 2, axis=-1)


@pytest.mark.parametrize("log_variance", [-3.03, -1.3, 0.77])
@pytest.mark.parametrize(
    ("x", "a"), [(0, -4.1), (0, 1.3), (1, -2.2), (5, 0.7), (31, 3.0), (32, 3.0), (2.5, 0.2), (900, 6.5)]
)
def test_residuals_are_derivatives_of_the_likelihood(x, a, log_variance):
    step = 1e-3 * np.array([-1, 0, 1])
    f = np.array([[compute_log_likelihood(x, a + da, log_variance + dt, 20001) for dt in step] for da in step])
    expected = [
        (f[2, 1] - f[0, 1]) / 2e-3,
        -np.diff(f[:, 1], 2)[0] / 1e-6,
        -(f[2, 2] - f[2, 0] - f[0, 2] + f[0, 0]) / 4e-6,
        (f[1, 2] - f[1, 0]) / 2e-3,
        -np.diff(f[1], 2)[0] / 1e-6,
    ]
    terms = compute_score_residuals(np.float32([[x]]), np.float32([[a]]), np.array([log_variance]))
    np.testing.assert_allclose(np.concatenate([each.ravel() for each in terms]), expected, rtol=0.02, atol=0.012)


def sum_moments(counts, design, log_size, n_regulators, null_model):
    zeros, genes = np.zeros(len(design), int), np.arange(counts.shape[1])
    cells, no_activities = CellDesign(zeros, design, log_size), np.empty((len(design), 0), np.float32)
    return accumulate_moments(
        CountMatrix(counts), cells, genes, n_regulators, [null_model], zeros, no_activities
    ).conditions


@pytest.fixture(scope="module")
def problem():
    adata = sdd.datasets.simulate_network(
        n_cells=2500, n_regulators=20, n_targets=30, mean_count=3, n_programs=2, rng=1
    )
    design = np.column_stack([np.ones(adata.n_obs), adata.obs["cell_type"] == "type1"]).astype(np.float32)
    log_size, genes = np.log(adata.obs["size_factor"].to_numpy(np.float32)), np.arange(adata.n_vars)
    counts = sparse.csr_array(adata.X)
    null_model = fit_null_model(counts.T.tocsr(), genes, design, log_size, Executor())
    (moments,) = sum_moments(counts, design, log_size, 20, null_model)
    score = null_model.compute_residuals(counts.toarray().T, design, log_size).score.T.astype(float)
    score -= design @ np.linalg.lstsq(design, score)[0]
    return counts, design, log_size, null_model, moments, score / score.std(0)


@pytest.mark.parametrize("gene", [0, 25])
def test_null_model_is_the_posterior_mode(problem, gene):
    counts, design, log_size, null_model, *_ = problem
    x = counts[:, [gene]].toarray().ravel()

    def compute_loss(p):
        mean = design @ p[:2]
        return (mean.var() + (p[2] - np.log(0.25)) ** 2) / 2 - compute_log_likelihood(
            x, mean + log_size, p[2], 201
        ).sum()

    best = optimize.minimize(compute_loss, [np.log(x.mean()), 0, -1], method="BFGS", tol=1e-2).x
    np.testing.assert_allclose([*null_model.coefficients[gene], null_model.log_variance[gene]], best, atol=0.03)


def test_moments_summed_in_chunks_are_the_correlations_of_the_residuals(problem):
    *_, moments, score = problem
    np.testing.assert_allclose(moments.compute_correlation(moments[:20]), np.corrcoef(score.T)[:, :20], atol=1e-4)


@pytest.mark.parametrize(("target", "self_index"), [(3, 3), (27, -1)])
def test_likelihood_is_a_regression_on_features_that_leave_the_target_out(problem, target, self_index):
    *_, moments, score = problem
    regulators = fit_factor_model(moments[:20], np.zeros(20))
    assert regulators.n_factors == 2
    direct = np.array([[0.02, 0.005], [0.005, 0.01]])
    likelihood = Likelihood(regulators, moments[[target]], np.array([self_index]), direct)

    inputs, y, n = score[:, :20].copy(), score[:, target], len(score)
    if self_index >= 0:
        others, covariance = np.arange(20) != self_index, np.linalg.inv(regulators.precision)
        inputs[:, self_index] = inputs[:, others] @ np.linalg.solve(
            covariance[others][:, others], covariance[others, self_index]
        )
        direct = direct + np.eye(2)
    levels, factors = np.split(inputs @ regulators.features.T, [20], axis=1)
    levels = levels * likelihood.slope
    ridge = np.linalg.inv(factors.T @ factors + np.linalg.inv(direct * moments.reliability[target]))

    def remove_factors(values):
        return values - factors @ (ridge @ (factors.T @ values))

    beta = np.random.default_rng(0).normal(0, 0.3, (1, 20)).astype(np.float32)
    residual = likelihood.subtract_effects(beta, np.array([0]))[0] * likelihood.slope
    np.testing.assert_allclose(residual[0], levels.T @ remove_factors(y - levels @ beta[0]) / n, atol=2e-4)
    np.testing.assert_allclose(likelihood.diagonal[0], (levels * remove_factors(levels)).mean(0), atol=2e-4)


def test_innovation_scores_are_regressions_on_all_other_regulators_and_factors(problem):
    *_, moments, score = problem
    regulators = fit_factor_model(moments[:20], np.zeros(20))
    likelihood = Likelihood(regulators, moments[[27]], np.array([-1]), np.eye(2))
    observed_score, information = likelihood.score_innovations(np.zeros((1, 20), np.float32))
    levels, factors = np.split(score[:, :20] @ regulators.features.T, [20], axis=1)
    innovations = score[:, :20] @ regulators.precision
    innovations -= factors @ np.linalg.lstsq(factors, innovations)[0]
    expected = score[:, 27] @ innovations / (levels * likelihood.slope * innovations).sum(0)
    np.testing.assert_allclose((observed_score / information)[0], expected, atol=0.01)


def test_without_factors_no_empty_axis_reaches_einsum(small, monkeypatch):
    einsum, sizes = np.einsum, []

    def record_einsum(subscripts, *operands, **options):
        sizes.extend(operand.size for operand in operands)
        return einsum(subscripts, *operands, **options)

    monkeypatch.setattr(np, "einsum", record_einsum)
    sdd.tl.schirm_network(small, small.var_names[:8])
    assert small.uns["schirm_network"]["n_factors"] == 0
    assert min(sizes) > 0


def test_bayes_factors_of_two_conditions_are_ratios_of_normal_densities():
    estimate, sd, v = np.array([0.6, 0.2]), np.array([0.1, 0.2]), susie.EFFECT_VARIANCE
    score, information = (estimate / sd**2)[:, None, None], (1 / sd**2)[:, None, None]
    evidence, mean = susie._compute_paired_evidence(score, information, np.array([0.04]))
    difference_variance = 0.04 * (score.sum() / (information.sum() + 1 / v)) ** 2 / 4
    for kind, prior in enumerate([v + difference_variance * np.array([[1, -1], [-1, 1]]), v * np.eye(2)]):
        total = prior + np.diag(sd**2)
        expected = stats.multivariate_normal(cov=total).logpdf(estimate) - stats.norm(0, sd).logpdf(estimate).sum()
        assert evidence[kind].item() == pytest.approx(expected)
        np.testing.assert_allclose(mean[kind].ravel(), prior @ np.linalg.solve(total, estimate))


def test_probabilities_are_near_those_of_enumerating_every_model():
    adata = sdd.datasets.simulate_network(
        n_cells=400, n_regulators=6, n_targets=80, mean_count=1, n_programs=0, n_cell_types=1, rng=2
    )
    design, log_size = np.ones((400, 1), np.float32), np.log(adata.obs["size_factor"].to_numpy(np.float32))
    counts, genes = sparse.csr_array(adata.X), np.arange(adata.n_vars)
    null_model = fit_null_model(counts.T.tocsr(), genes, design, log_size, Executor())
    (moments,) = sum_moments(counts, design, log_size, 6, null_model)
    regulators = fit_factor_model(moments[:6], np.zeros(6))
    likelihood = Likelihood(regulators, moments[6:], np.full(80, -1), np.eye(0))
    effects = susie.fit_effects([likelihood], np.full((1, 6), 0.2))

    weight, _ = likelihood.compute_weights(effects.beta[0], np.arange(80))
    models, exact = np.array(list(product([0, 1], repeat=6))), []
    for w, slope, covariance in zip(weight, likelihood.slope, likelihood.level_covariance, strict=True):
        gram, log_posterior = regulators.gram * np.sqrt(np.outer(w * slope, w * slope)), []
        for model in models:
            precision, score = 4 * np.eye(6) + gram * np.outer(model, model), w * covariance * model
            fit = score @ np.linalg.solve(precision, score) - np.linalg.slogdet(precision / 4)[1]
            log_posterior.append(fit / 2 + model.sum() * np.log(0.2 / 0.8))
        exact.append(softmax(log_posterior) @ models)
    assert np.abs(effects.prob[0] - exact).mean() < 0.03
    assert (effects.prob[0] - exact).max() < 0.15


@pytest.mark.parametrize(("n_cell_types", "hub_fraction"), [(1, 0.0), (1, 0.8), (2, 0.0), (5, 0.0)])
def test_latent_clusters_are_cell_types_and_never_a_regulator(n_cell_types, hub_fraction):
    adata = sdd.datasets.simulate_network(
        n_cells=1500,
        n_regulators=30,
        n_targets=300,
        n_cell_types=n_cell_types,
        cell_type_sd=0.8,
        hub_fraction=hub_fraction,
        rng=3,
    )
    counts, size = sparse.csr_array(adata.X), adata.obs["size_factor"].to_numpy()
    subsample = np.arange(1500) < 1000
    group = find_latent_clusters(CountMatrix(counts), size, np.ones((1500, 1), np.float32), subsample, counts[:1000])
    table = stats.contingency.crosstab(group, adata.obs["cell_type"].cat.codes).count
    assert table.max(1).sum() > 0.98 * 1500
    assert n_cell_types <= len(table) <= 2 * n_cell_types - 1
