"""Unannotated cell types and error in the size factors must not appear as regulation."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sc_ddboost as sdd
from sc_ddboost._core.executor import Executor
from sc_ddboost._regression import confounders
from sc_ddboost._regression.background import estimate_background_correlation

REGULATORS = ["R1", "R2", "R3"]


def simulate_counts(log_rates, rng, **obs):
    """The first four genes are `REGULATORS` and the target."""
    size_factors = rng.lognormal(0, 0.4, len(log_rates))
    adata = ad.AnnData(rng.poisson(size_factors[:, None] * np.exp(log_rates)))
    adata.var_names = [*REGULATORS, "target", *(f"G{index}" for index in range(adata.n_vars - 4))]
    adata.obs = adata.obs.assign(size_factor=size_factors, **obs)
    return adata


def simulate_hidden_state(state, rng, **obs):
    """Only R1 acts on the target. `state` shifts the target, R2, R3 and the other genes."""
    log_rates = rng.normal(1, 0.4, (len(state), 150))
    log_rates[:, 3] += 0.7 * (log_rates[:, 0] - 1)
    log_rates += np.outer(state, np.r_[0, 0.6, -0.6, 0.6, rng.normal(0, 0.5, 146)])
    return simulate_counts(log_rates, rng, **obs)


@pytest.mark.parametrize("is_discrete", [True, False], ids=["cell types", "continuous state"])
def test_hidden_state_is_adjusted_for(fit_target, is_discrete):
    rng = np.random.default_rng(0)
    adata = simulate_hidden_state(rng.choice([-1, 1], 1500) if is_discrete else rng.normal(size=1500), rng)
    table = fit_target(adata)
    assert adata.uns["schirm"]["fits"]["0"]["params"]["n_latent_clusters"] == 1 + is_discrete
    assert (np.abs(table["mean"] - [0.7, 0, 0]) < 3 * table["sd"]).all()
    assert table["sd"].max() < 0.15
    assert (fit_target(adata, adjust_confounders=False)["score"] > 0.975).all()


def test_cells_outside_the_subsample_are_adjusted_in_any_order(fit_target, monkeypatch):
    monkeypatch.setattr(confounders, "MAX_SUBSAMPLE_CELLS", 300)
    rng = np.random.default_rng(1)
    adata = simulate_hidden_state(rng.normal(size=1200), rng)
    table = fit_target(adata)
    assert (np.abs(table["mean"] - [0.7, 0, 0]) < 3 * table["sd"]).all()
    pd.testing.assert_frame_equal(fit_target(adata[rng.permutation(adata.n_obs)].copy()), table, atol=2e-3)


def test_noisy_totals_of_a_small_panel_create_no_dependence(fit_target):
    rng = np.random.default_rng(0)
    adata = simulate_counts(rng.normal(np.r_[[1.5] * 4, [0.5] * 16], 0.3, (20_000, 20)), rng)
    table = fit_target(adata)
    assert (table["mean"].abs() < 3 * table["sd"]).all()
    assert table["sd"].max() < 0.03
    assert (fit_target(adata, adjust_confounders=False)["score"] > 0.975).all()


def test_size_factor_variance_matches_regression_on_true_size_factors():
    rng = np.random.default_rng(0)
    adata = simulate_counts(rng.normal(rng.normal(0.5, 1, 40), 0.5, (20_000, 40)), rng)
    totals = adata.X.sum(1)
    residual_sum = np.polyfit(np.log(totals), np.log(adata.obs["size_factor"]), 1, w=totals**0.5, full=True)[1][0]
    actual = confounders.estimate_size_factor_variance(
        sparse.csr_array(adata.X), np.ones((adata.n_obs, 1)), np.empty((adata.n_obs, 0))
    )
    assert actual == pytest.approx(residual_sum / totals.sum(), rel=0.15)


def test_effect_of_a_random_label_has_nominal_coverage(fit_target):
    """The confounders explain most of the target's variance, but their chance imbalance is still an error."""
    rng = np.random.default_rng(0)
    adata = simulate_hidden_state(2 * rng.normal(size=200), rng)
    z_scores = []
    for _ in range(40):
        adata.obs["label"] = rng.choice(["control", "guide"], adata.n_obs)
        fit_target(adata, regulators="R1", covariates="label", size_factor_key="size_factor")
        total = sdd.get.schirm(adata, covariates=True).iloc[0]
        z_scores.append(total["mean"] / total["sd"])
    assert 0.7 < np.std(z_scores) < 1.3


@pytest.mark.parametrize("loading_sd", [0.0, 0.3])
def test_background_correlation_matches_that_of_a_weak_program(loading_sd):
    """Each gene's correlation with the program is its loading, and that of the target is 0.5."""
    rng = np.random.default_rng(0)
    loadings = np.r_[0.5, np.clip(rng.normal(0, loading_sd, 200), -0.9, 0.9)]
    latent = np.outer(rng.normal(size=2000), loadings) + np.sqrt(1 - loadings**2) * rng.normal(size=(2000, 201))
    counts = rng.poisson(np.exp(1 + 0.5 * latent)).astype(np.float32)
    actual = estimate_background_correlation(
        counts[:, 0], sparse.csr_array(counts[:, 1:]), np.ones((2000, 1)), np.zeros(2000), Executor()
    )
    assert actual == pytest.approx(0.5 * loading_sd, abs=0.02)


def test_the_most_highly_expressed_housekeeping_genes_do_not_regulate_lyz(real_data, fit_target):
    adata = real_data("pbmc4k").copy()
    table = fit_target(adata, "LYZ", ["ACTB", "B2M", "MALAT1", "UBC"], draws=1000)
    assert (table["mean"].abs() < 2.5 * table["sd"]).all()
    np.testing.assert_allclose(sdd.get.posterior(adata).posterior["beta"].std(("chain", "draw")), table["sd"], rtol=0.1)


def test_housekeeping_genes_do_not_regulate_isg15(real_data, fit_target):
    regulators = ["IRF7", "ACTB", "GAPDH", "RPL13A", "RPS18", "EEF1A1"]
    table = fit_target(real_data("kang_pbmc"), "ISG15", regulators, covariates="condition")
    assert list(table.index[table["score"] > 0.975]) == ["IRF7"]


def test_markers_of_other_cell_types_do_not_regulate_lyz(real_data, fit_target):
    table = fit_target(real_data("pbmc4k"), "LYZ", ["CD79A", "CD3E", "NKG7", "IL7R"])
    assert table["score"].max() < 0.975
