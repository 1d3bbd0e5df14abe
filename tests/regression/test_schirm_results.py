"""What a fit finds, and how it is stored and read."""

from functools import partial

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sc_ddboost as sdd


@pytest.mark.parametrize("options", [{"model": "paper"}, {}], ids=["paper", "full"])
def test_large_sample_recovers_true_parameters(fit_target, options):
    adata = sdd.datasets.simulate_schirm(8000, n_background=0, rng=1)
    table, truth = (
        fit_target(adata, regulators=adata.var_names[:6], size_factor_key="size_factor", **options),
        adata.uns["truth"],
    )
    np.testing.assert_allclose(table["mean"], truth["beta"], atol=0.16)
    draws = sdd.get.posterior(adata).posterior.mean(["chain", "draw"])
    for name, tolerance in (("beta0", 0.3), ("log_mu", 0.04), ("alpha", 0.08)):
        np.testing.assert_allclose(draws[name], truth[name], atol=tolerance)


def test_full_model_controls_false_positives_among_correlated_regulators(fit_target):
    beta, tables = np.array([0.8, 0.6, 0, 0, 0]), {"full": [], "paper": []}
    for seed in range(12):
        adata = sdd.datasets.simulate_schirm(1500, beta=beta, mu=[2] * 5, correlation=0.6, n_background=0, rng=seed)
        for model, actual in tables.items():
            table = fit_target(adata, regulators=adata.var_names[:5], size_factor_key="size_factor", model=model)
            actual.append(table.assign(beta=beta))
    full, paper = map(pd.concat, tables.values())
    assert (full.query("beta == 0")["score"] > 0.975).mean() < 0.1
    assert (full.query("beta != 0")["score"] > 0.975).mean() > 0.7
    assert full["beta"].between(full["lower"], full["upper"]).mean() > 0.9
    assert (paper.query("beta == 0")["score"] > 0.975).mean() > 0.3


def test_a_knockout_acts_on_the_target_through_its_regulator(fit_target):
    rng, n = np.random.default_rng(0), 4000
    adata = sdd.datasets.simulate_schirm(n, beta=[0], n_background=0)
    guide, dose = rng.choice(["A", "non-targeting", "B"], n), rng.normal(100, 20, n)
    regulator = 2 - 1.5 * (guide == "A") + rng.normal(0, 0.6, n)
    target = 0.8 * regulator + 0.5 * (guide == "B") + 0.01 * (dose - 100) + rng.normal(0, 0.4, n)
    adata.X = rng.poisson(np.exp(np.column_stack([regulator, target])))
    adata.obs = adata.obs.assign(guide=guide, dose=dose, size=1.0)
    fit_target(adata, regulators="R1", covariates=["guide", "dose"], size_factor_key="size")
    table = sdd.get.schirm(adata, covariates=True)
    assert list(table.index) == 2 * ["guide[A]", "guide[B]", "dose"]
    assert list(table["reference"]) == 2 * ["non-targeting", "non-targeting", ""]
    assert list(table["effect"]) == 3 * ["total"] + 3 * ["direct"]
    assert (np.abs(table["mean"] - [-1.2, 0.5, 0.01, 0, 0.5, 0.01]) < 3 * table["sd"]).all()
    assert table["sd"].max() < 0.06


@pytest.mark.parametrize("seed", range(8))
def test_table_is_consistent_and_invariant_to_regulator_order(fit_target, seed):
    rng = np.random.default_rng(seed)
    m = rng.integers(1, 6)
    shape = {"beta": rng.uniform(-0.5, 0.5, m), "mu": rng.lognormal(1, 1.5, m), "alpha": rng.lognormal(-1, 1, m + 1)}
    adata = sdd.datasets.simulate_schirm(rng.integers(40, 300), **shape, beta0=2, n_background=0, rng=seed)
    fit_target = partial(fit_target, size_factor_key="size_factor")
    table = fit_target(adata, regulators=adata.var_names[:m])
    assert list(table.columns) == ["mean", "sd", "lower", "upper", "prob_positive", "score", "r_hat", "ess"]
    np.testing.assert_allclose(table["prob_positive"], stats.norm.sf(0, table["mean"], table["sd"]))
    assert table["score"].between(0.5, 1).all()
    assert ((table["score"] > 0.975) == (table["lower"] * table["upper"] > 0)).all()
    pd.testing.assert_frame_equal(table, fit_target(adata, regulators=adata.var_names[:m][::-1])[::-1], atol=5e-3)


def test_priors_are_calibrated_from_all_genes_and_can_be_set(adata, fit_target):
    fit_target(adata, model="paper")
    means = adata.X.toarray().astype(float).mean(0)
    log_means, priors = np.log(means[means > 0]), adata.uns["schirm"]["fits"]["0"]["params"]["priors"]
    expected = {"log_mu_mean": log_means.mean(), "log_mu_sd": log_means.std()}
    assert priors == pytest.approx(expected | {"beta_sd": 1, "beta0_sd": 10, "alpha_sd": 0.15})
    assert fit_target(adata, priors={"beta_sd": 0.01})["mean"].abs().max() < 0.02


def test_refit_replaces_only_its_target(adata, fit_target):
    fit_target(adata, covariates="cell_type")
    other = fit_target(adata, "R1", ["R2"])
    refit = fit_target(adata, regulators=["R3", "R1"], model="paper")
    both = sdd.get.schirm(adata)
    assert list(zip(both["target"], both.index, strict=True)) == [("R1", "R2"), ("target", "R3"), ("target", "R1")]
    pd.testing.assert_frame_equal(both.drop(columns="target"), pd.concat([other, refit]))
    assert set(sdd.get.posterior(adata, "target").posterior.data_vars) == {"beta0", "beta", "log_mu", "alpha"}
    with pytest.raises(ValueError, match="no covariates"):
        sdd.get.schirm(adata, covariates=True)
    with pytest.raises(ValueError, match=r"several targets \(R1, target\)"):
        sdd.get.posterior(adata)
    with pytest.raises(ValueError, match="Did you mean 'target'"):
        sdd.get.schirm(adata, "Target")


def test_special_characters_survive_save_and_reload(adata, fit_target, reload):
    names = ["a/b", "=A1", "é $x$", "_HLA/DR 1"]
    adata.var_names = [*names, *adata.var_names[4:]]
    adata.obs["type"] = adata.obs["cell_type"].cat.rename_categories(["T/NK", "=B é"])
    fit_target(adata, names[3], names[:3], covariates="type", rng=2**100)
    fit_target(adata, names[0], names[1], model="paper")
    for gene in adata.var_names[4:][adata.X[:, 4:].toarray().any(0)][:10]:  # "10" sorts before "2" in a file
        fit_target(adata, gene, names[0], draws=10)
    reloaded = reload(adata)
    for covariates in (False, True):
        pd.testing.assert_frame_equal(*(sdd.get.schirm(a, covariates=covariates) for a in (reloaded, adata)))
    for target in (names[3], names[0]):
        assert sdd.get.posterior(reloaded, target).posterior.identical(sdd.get.posterior(adata, target).posterior)
        assert sdd.get.schirm_model(reloaded, target).coords == sdd.get.schirm_model(adata, target).coords
    assert sdd.pl.schirm(reloaded, kind="forest", show=False).get_title() == f"Regulators of {gene}"
    fit_target(reloaded, names[1], names[2])
    assert sdd.get.schirm(reload(reloaded))["target"].nunique() == 13


def test_tables_and_draws_are_copies(adata, fit_target):
    table = fit_target(adata)
    before = table.copy()
    table.iloc[:] = 0.0
    sdd.get.posterior(adata).posterior["alpha"].values[:] = 0
    pd.testing.assert_frame_equal(sdd.get.schirm(adata), before)
    assert sdd.get.posterior(adata).posterior["alpha"].min() > 0


def test_arviz_draws_the_trace(adata, fit_target):
    fit_target(adata)
    az.plot_trace(sdd.get.posterior(adata), var_names=["beta0"])
    draws = sdd.get.posterior(adata).posterior["beta0"][0]
    assert any(np.array_equal(line.get_ydata(), draws) for ax in plt.gcf().axes for line in ax.lines)


def test_copy_and_key_added(adata):
    result = sdd.tl.schirm(adata, "target", ["R1"], method="laplace", copy=True, key_added="other")
    assert "other" not in adata.uns
    assert result.uns["other"]["format_version"] == 2
    assert list(sdd.get.schirm(result, key="other").index) == ["R1"]
    with pytest.raises(ValueError, match="key='other'"):
        sdd.get.schirm(result)


def test_permuted_read_counts_have_nominal_false_positive_rate(real_data, fit_target):
    adata = real_data("buettner_cellcycle")
    counts, rng = adata.X.toarray(), np.random.default_rng(0)
    size = counts.sum(1) / counts.sum(1).mean()
    adata = adata[:, rng.choice(np.flatnonzero((counts > 0).mean(0) > 0.3), 200, replace=False)].copy()
    adata.X = rng.poisson(size[:, None] * rng.permuted(adata.X.toarray() / size[:, None], axis=0))
    adata.obs["size"] = size
    sets = [rng.choice(adata.var_names, 5, replace=False) for _ in range(150)]
    scores = pd.concat([fit_target(adata, genes[0], genes[1:], size_factor_key="size")["score"] for genes in sets])
    assert (scores > 0.975).mean() < 0.08


def test_simulation_has_specified_moments():
    options = {"beta": [0, 0], "mu": [20, 50], "alpha": [0.2, 0.6, 0.1], "correlation": 0.5, "n_background": 3}
    adata = sdd.datasets.simulate_schirm(40_000, **options)
    rates = adata.X[:, :2].toarray() / adata.obs[["size_factor"]].to_numpy()
    ratios = np.cov(rates.T) / np.outer([20, 50], [20, 50])
    poisson = np.mean(1 / adata.obs["size_factor"]) / np.array([20, 50])
    np.testing.assert_allclose(rates.mean(0), [20, 50], rtol=0.02)
    np.testing.assert_allclose(np.diag(ratios) - poisson, [0.2, 0.6], rtol=0.08)
    assert np.log1p(ratios[0, 1]) / np.sqrt(np.log(1.2) * np.log(1.6)) == pytest.approx(0.5, abs=0.03)
    assert list(adata.var_names) == ["R1", "R2", "target", "G1", "G2", "G3"]
