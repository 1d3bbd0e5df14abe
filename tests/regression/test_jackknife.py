"""Donors as replicates."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sc_ddboost as sdd
from sc_ddboost._core.executor import Executor
from sc_ddboost._regression import jackknife
from sc_ddboost._regression.full_model import FullPosterior
from sc_ddboost._regression.laplace import fit_laplace
from sc_ddboost._results.schirm import SchirmResult


def simulate_donors(slopes, cell_counts, rng, donor_sd=0.4):
    """The target depends on R1 with a slope per donor. Odd donors are treated, which has no effect."""
    donors = np.repeat(np.arange(len(slopes)), cell_counts)
    log_rates = rng.normal(0, 0.5, (len(donors), 2))
    log_rates[:, 1] += np.asarray(slopes)[donors] * log_rates[:, 0]
    log_rates += rng.normal(1.5, donor_sd, (len(slopes), 2))[donors]
    adata = ad.AnnData(rng.poisson(np.exp(log_rates)), var=pd.DataFrame(index=["R1", "target"]))
    conditions = np.where(donors % 2, "treated", "control")
    adata.obs = adata.obs.assign(donor=[f"d{donor}" for donor in donors], condition=conditions, size_factor=1.0)
    return adata


@pytest.fixture
def fit_donors(fit_target):
    def fit(adata, **options):
        return fit_target(adata, regulators="R1", size_factor_key="size_factor", **{"sample_key": "donor"} | options)

    return fit


@pytest.mark.parametrize("first_donor_cells", [1000, 10_000])
def test_edge_of_one_donor_is_not_significant(fit_donors, first_donor_cells):
    adata = simulate_donors([1.2, 0, 0, 0, 0, 0], [first_donor_cells] + [1000] * 5, np.random.default_rng(0))
    assert fit_donors(adata, sample_key=None, covariates="donor")["score"].item() > 0.99
    assert fit_donors(adata)["score"].item() < 0.95


@pytest.mark.parametrize("method", ["laplace", "nuts"])
def test_edge_of_all_donors_is_significant_with_a_t_interval(fit_donors, reload, method):
    adata = simulate_donors([0.6] * 6, 60, np.random.default_rng(0))
    row = fit_donors(adata, method=method, draws=500).loc["R1"]
    assert 0 < row["lower"] < 0.6 < row["upper"]
    np.testing.assert_allclose(row[["lower", "upper"]], stats.t.interval(0.95, 5, row["mean"], row["sd"]))
    pd.testing.assert_series_equal(sdd.get.schirm(reload(adata)).loc["R1"], row)
    interval = sdd.pl.schirm(adata, show=False)["beta"].collections[-1].get_segments()[0][:, 0]
    np.testing.assert_allclose(interval, row[["lower", "upper"]])


def test_false_positive_rates_are_nominal_for_random_slopes_and_unpaired_conditions(fit_donors):
    rng = np.random.default_rng(0)
    scores = []
    for _ in range(100):
        adata = simulate_donors(rng.normal(0, 0.4, 8), rng.integers(30, 300, 8), rng)
        score = fit_donors(adata, covariates="condition")["score"].item()
        scores.append([score, *sdd.get.schirm(adata, covariates=True)["score"]])
    assert ((np.array(scores) > 0.975).mean(0) <= 0.08).all()
    assert ((np.array(scores) > 0.75).mean(0) > 0.3).all()


def test_newton_step_matches_refitting_without_each_donor(fit_donors):
    rng = np.random.default_rng(1)
    adata = simulate_donors(rng.normal(0.5, 0.3, 6), 300, rng)
    fit_donors(adata, covariates="condition")
    posterior = FullPosterior(SchirmResult.read(adata, "schirm").get_fit(None).build_regression_data())
    donors = adata.obs["donor"].astype("category").cat.codes.to_numpy()
    theta = jackknife.fit_without_each_sample(posterior, fit_laplace(posterior, Executor()), donors, Executor())
    variables = posterior.extract_variables(theta)
    for donor in range(6):
        remaining = adata[donors != donor].copy()
        beta = fit_donors(remaining, covariates="condition", draws=1000)["mean"].item()
        assert variables["beta"][donor, 0] == pytest.approx(beta, abs=0.015)
        effect = sdd.get.schirm(remaining, covariates=True)["mean"].iloc[0]
        assert variables["effect"][donor, -1, 0] == pytest.approx(effect, abs=0.015)


def test_placeholder_donors_are_excluded_and_donor_covariate_is_redundant(fit_donors):
    adata = simulate_donors([0.5] * 5, 50, np.random.default_rng(0))
    expected = fit_donors(adata[50:].copy())
    adata.obs["donor"] = adata.obs["donor"].replace("d0", "unknown")
    pd.testing.assert_frame_equal(fit_donors(adata, covariates="donor"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sample_key": "condition"}, "has 2 samples; at least 3"), ({"model": "paper"}, "does not support")],
)
def test_unsupported_designs_raise(fit_donors, options, message):
    adata = simulate_donors([0] * 4, 20, np.random.default_rng(0))
    with pytest.raises(ValueError, match=message):
        fit_donors(adata, **options)
    assert not adata.uns
