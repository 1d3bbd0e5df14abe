"""NUTS against Stan, against the plain PyMC model, and when it goes wrong."""

import json

import anndata as ad
import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor
import pytest
from numba.core import event

import sc_ddboost as sdd
from sc_ddboost._regression import full_model as full
from sc_ddboost._regression import nuts
from sc_ddboost._regression import pipeline as fitting


@pytest.fixture(autouse=True)
def no_c_compiler():
    with pytensor.config.change_flags(cxx=""):
        yield


@pytest.mark.parametrize("name", ["demo_m6", "lowcount_m4", "m12"])
def test_the_published_model_has_stans_posterior(fixtures, name):
    case = json.loads((fixtures / f"stan_{name}.json").read_text())
    adata = ad.AnnData(np.column_stack([case["x"], case["y"]]))
    adata.obs["size"] = case["c"]
    *regulators, target = adata.var_names
    sdd.tl.schirm(adata, target, regulators, model="paper", priors=case["priors"], size_factor_key="size", n_jobs=2)
    draws = sdd.get.posterior(adata).posterior
    for variable in ("beta0", "beta", "log_mu", "alpha"):
        exact, collapsed = case["posterior"][variable], draws[variable].to_numpy()
        np.testing.assert_allclose(
            (collapsed.mean((0, 1)) - exact["mean"]) / exact["sd"], 0, atol=0.15, err_msg=variable
        )
        np.testing.assert_allclose(collapsed.std((0, 1)), exact["sd"], rtol=0.1, err_msg=variable)
    table, exact = sdd.get.schirm(adata), case["posterior"]["beta"]
    np.testing.assert_allclose(table["prob_positive"], exact["p_pos"], atol=0.04)
    np.testing.assert_allclose((table["lower"] - exact["q025"]) / exact["sd"], 0, atol=0.35)
    np.testing.assert_allclose((table["upper"] - exact["q975"]) / exact["sd"], 0, atol=0.35)


@pytest.mark.parametrize("options", [{"model": "paper"}, {"covariates": "cell_type"}], ids=["paper", "full"])
def test_collapsing_keeps_the_posterior_of_the_plain_model(adata, fit_target, options):
    adata = adata[:60].copy()  # few enough for the priors to matter
    fit_target(adata, method="nuts", draws=1000, priors={"beta_sd": 0.8, "beta0_sd": 2}, n_jobs=2, **options)
    collapsed = sdd.get.posterior(adata).posterior
    compiled = nutpie.compile_pymc_model(sdd.get.schirm_model(adata))
    plain = nutpie.sample(compiled, draws=2000, chains=2, seed=0, progress_bar=False).posterior
    assert {"beta0", "beta", "log_mu", "alpha"} <= set(collapsed.data_vars)
    for name in collapsed.data_vars:
        actual, exact = collapsed[name].to_numpy(), plain[name].to_numpy()
        sd = exact.std((0, 1))
        np.testing.assert_allclose((actual.mean((0, 1)) - exact.mean((0, 1))) / sd, 0, atol=0.17, err_msg=name)
        np.testing.assert_allclose(actual.std((0, 1)), sd, rtol=0.15, err_msg=name)


def test_the_plain_model_serves_predictive_checks(adata, fit_target):
    fit_target(adata, covariates="cell_type", draws=10)
    model, mode = sdd.get.schirm_model(adata), {"compile_kwargs": {"mode": "FAST_COMPILE"}, "random_seed": 0}
    simulated = pm.sample_posterior_predictive(sdd.get.posterior(adata), model, progressbar=False, **mode)
    means = simulated.posterior_predictive["counts"].mean(["chain", "draw", "cell"])
    np.testing.assert_allclose(means, adata.X[:, :4].toarray().mean(0), rtol=0.15)
    prior = pm.sample_prior_predictive(400, model, **mode).prior
    lkj_variance = 1 / (2 * full.LKJ_SHAPE + 2)
    np.testing.assert_allclose(prior["correlation"].var(["chain", "draw"]), lkj_variance, rtol=0.2)


def test_the_plain_model_does_not_round_fractional_counts(adata, fit_target):
    densities = []
    for added in (0.2, 0.4):
        adata.layers["fractional"] = adata.X.copy()
        adata.layers["fractional"].data += added
        fit_target(adata, regulators="R1", layer="fractional", size_factor_key="size_factor")
        model = sdd.get.schirm_model(adata)
        densities.append(model.compile_logp(mode="FAST_COMPILE")(model.initial_point()))
    assert np.isfinite(densities).all()
    assert abs(densities[0] - densities[1]) > 1


def test_threads_do_not_change_the_draws_and_seeds_do(adata, fit_target):
    options = {"method": "nuts", "model": "paper", "draws": 400}
    first = fit_target(adata, n_jobs=1, **options)
    pd.testing.assert_frame_equal(first, fit_target(adata, n_jobs=2, **options), check_exact=True)
    assert not first.equals(fit_target(adata, rng=1, **options))


@pytest.mark.parametrize("model", ["full", "paper"])
def test_sampling_compiles_nothing_for_another_number_of_regulators(adata, fit_target, model):
    fit_target(adata, model=model)
    with event.install_recorder("numba:compile") as recorder:
        table = fit_target(adata[:150].copy(), "R1", ["target", "R2"], method="nuts", model=model, draws=400)
    assert not recorder.buffer
    assert table["ess"].min() >= 400


def test_short_run_is_extended_and_matches_arviz_summary(adata, fit_target):
    table = fit_target(adata, method="nuts", model="paper", draws=20, chains=2)
    assert adata.uns["schirm"]["fits"]["0"]["params"]["draws"] > 20
    assert table["ess"].min() >= 400
    assert table["r_hat"].max() <= 1.01
    summary = az.summary(sdd.get.posterior(adata), var_names=["beta"], round_to=5)
    assert list(summary.index) == ["beta[R1]", "beta[R2]", "beta[R3]"]
    np.testing.assert_allclose(summary[["mean", "ess_bulk"]], table[["mean", "ess"]], rtol=0.01)


@pytest.mark.parametrize("failure", ["R-hat", "effective sample size", "diverged"])
def test_a_fit_that_never_converges_is_an_error(adata, fit_target, monkeypatch, failure):
    lengths = []

    def run_unconverged_chains(posterior, guess, *, draws, chains, **_):
        lengths.append(draws)
        rng = np.random.default_rng(0)
        z = rng.normal(size=(chains, draws, len(guess.mean)))
        z[0] += failure == "R-hat"
        z = z.cumsum(1) if failure == "effective sample size" else z
        return guess.transform(z), rng.random((chains, draws)) < 0.05 * (failure == "diverged")

    monkeypatch.setattr(nuts, "run_chains", run_unconverged_chains)
    with pytest.raises(RuntimeError, match=f"not converged.*{failure}.*Remove nearly collinear"):
        fit_target(adata, method="nuts", model="paper", draws=1000)
    assert lengths == [1000, 1000, 2000, 4000]
    assert "schirm" not in adata.uns


def test_an_interrupt_stops_the_sampler_and_stores_nothing(adata, fit_target, monkeypatch):
    cancelled = []

    class Interrupted:
        def wait(self):
            raise KeyboardInterrupt

        def cancel(self):
            cancelled.append(True)

    monkeypatch.setattr(nutpie, "sample", lambda *args, **kwargs: Interrupted())
    with pytest.raises(KeyboardInterrupt):
        fit_target(adata, method="nuts", model="paper")
    assert cancelled
    assert "schirm" not in adata.uns


@pytest.mark.parametrize(("limit", "method"), [(800, "nuts"), (799, "laplace")])
def test_auto_samples_up_to_a_size(adata, fit_target, monkeypatch, limit, method):
    monkeypatch.setitem(fitting.MAX_SAMPLED_SIZE, "paper", limit)
    table = fit_target(adata, method="auto", model="paper", draws=400)
    assert adata.uns["schirm"]["fits"]["0"]["params"]["method"] == method
    assert table[["r_hat", "ess"]].isna().all(axis=None) == (method == "laplace")
