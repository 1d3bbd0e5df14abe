"""One small data set for each correction of the default model. Each test fails if its correction is disabled."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import sc_ddboost as sdd
from sc_ddboost._dd.calibration import EmpiricalNull, calibrate_variance
from sc_ddboost._dd.count_response import CountResponse
from sc_ddboost._dd.programs import _compute_sign_log_bayes_factor
from sc_ddboost._dd.variance_components import MixedModel, Observations, fit_mixed_model
from sc_ddboost._stats.design import Comparison
from sc_ddboost.datasets import simulate_dd

NULL = {"composition": 0, "expression": 0}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def build_adata(rates, is_treated, rng, subtype="all", **columns):
    """Draw Poisson counts of `rates` (cells by genes), times random size factors."""
    obs = {"condition": np.where(is_treated, "treated", "control"), "subtype": subtype, **columns}
    counts = rng.poisson(rates * rng.lognormal(0, 0.2, (len(rates), 1)))
    return ad.AnnData(counts, pd.DataFrame(obs, np.arange(len(rates)).astype(str)))


def build_comparison(n_samples):
    """Compare the second half of the samples with the first."""
    matrix = np.column_stack([np.arange(n_samples) >= n_samples // 2, np.ones(n_samples)])
    return Comparison.from_contrast(matrix, np.eye(2)[:1], np.arange(n_samples), replicated=n_samples > 2)


@pytest.fixture(scope="module", params=[0.2, 0.4])
def upregulated(request):
    rng = np.random.default_rng(0)
    is_treated, is_dd = np.arange(600) % 2 == 1, np.arange(800) < 800 * request.param
    fold_change = np.where(np.outer(is_treated, is_dd), rng.uniform(1.5, 3, 800), 1)
    adata = build_adata(rng.lognormal(0, 1, 800) * fold_change, is_treated, rng)
    adata.var["dd"] = is_dd
    return sdd.tl.ddboost(adata, "condition", subtype_key="subtype", copy=True)


def test_mode_normalization_of_the_samples_ignores_upregulated_genes(upregulated):
    unchanged = upregulated.var_names[~upregulated.var["dd"]]
    assert abs(sdd.get.dd_genes(upregulated).loc[unchanged, "log2fc_raw"].median()) < 0.03


@pytest.mark.parametrize("upregulated", [0.2, 0.4], indirect=True)
def test_fdr_with_many_upregulated_genes(upregulated, assert_fdr_and_power):
    assert_fdr_and_power([(upregulated.var["ddboost_is_dd"], upregulated.var["dd"])], min_power=0.9)


def fit_two_counts(count, exposure, observed_variance):
    comparison = build_comparison(2)
    count, exposure, observed_variance = (np.reshape(x, (2, 1, 1)) * 1.0 for x in (count, exposure, observed_variance))
    model, response = (
        MixedModel.initialize(comparison),
        CountResponse(count, exposure, 1.0, np.zeros(1), observed_variance),
    )
    fit = model.fit_contrast(response.observe(model), [comparison])[0]
    return (fit.estimate / np.sqrt(fit.variance)).item()


@pytest.mark.parametrize(("count", "exposure"), [([900, 70], [1000, 40]), ([100, 6], [1000, 10])])
def test_skewness_factor_gives_the_signed_root_deviance(count, exposure):
    deviance = 2 * special.xlogy(count, count / (np.array(exposure) * sum(count) / sum(exposure))).sum()
    z_score = fit_two_counts(count, exposure, count)
    assert 0.88 * np.sqrt(deviance) < z_score <= 1.001 * np.sqrt(deviance)  # Williams's correction lowers it


def test_welch_inflation_follows_the_variance_of_the_smaller_condition():
    count, exposure = [900, 70], [1000, 40]
    modeled, overdispersed = fit_two_counts(count, exposure, count), fit_two_counts(count, exposure, [900, 4 * 70])
    assert overdispersed == pytest.approx(modeled / 2, rel=0.03)


def fit_sample_values(values):
    """Fit samples by genes, with a negligible sampling variance. Return the model, the fit and the residual rows."""
    comparison = build_comparison(len(values))

    def observe(genes, _):
        return Observations(values[:, None, genes], np.full_like(values[:, None, genes], 1e-3))

    model = fit_mixed_model(observe, comparison, np.arange(500))
    fit, _, rows = model.fit_contrast(observe(slice(None), model), [comparison])
    return model, fit[0], rows[:, 0]


def compute_calibrated_z_scores(values):
    _, fit, rows = fit_sample_values(values)
    null = EmpiricalNull.from_residuals(rows, fit, len(values) - 2)
    bins = [np.arange(values.shape[1])]
    return fit.estimate / np.sqrt(calibrate_variance(fit, fit.estimate, len(values) - 2, bins, null, 0.0))


def test_variance_scale_integration_gives_normal_tails(rng):
    z_scores = compute_calibrated_z_scores(rng.normal(0, 0.2 * rng.lognormal(0, 0.7, 20_000), (6, 20_000)))
    for level in (0.05, 0.005):
        assert 0.6 * level < np.mean(np.abs(z_scores) > stats.norm.isf(level / 2)) < 1.4 * level


def test_empirical_null_absorbs_a_factor_that_the_samples_share(rng):
    tail_fractions = []
    for _ in range(30):
        values = np.outer(rng.normal(size=8), rng.normal(0, 0.2, 1000)) + rng.normal(0, 0.1, (8, 1000))
        tail_fractions.append(np.mean(np.abs(compute_calibrated_z_scores(values)) > stats.norm.isf(0.005)))
    assert max(tail_fractions) < 0.03


def test_sample_multipliers_downweight_an_outlying_sample(rng):
    values = rng.normal(0, 0.15, (8, 1000)) * np.array([6, 1, 1, 1, 1, 1, 1, 1])[:, None]
    model, fit, _ = fit_sample_values(values)
    assert fit.estimate.std() < 1.15 * 0.15 * np.sqrt(1 / 3 + 1 / 4)
    assert model.multipliers[0] > 10 * model.multipliers[1:].max()


def simulate_programs(rng, n_cells, n_genes, shift, n_programs=3):
    """Return cells whose program scores have the mean `shift` (cells by programs), and the loadings."""
    loadings = rng.normal(0, 0.25, (n_programs, n_genes))
    scores = rng.normal(size=(n_cells, n_programs)) + shift
    return rng.lognormal(0, 0.8, n_genes) * np.exp(scores @ loadings), loadings


def test_chance_programs_are_removed_from_the_contrast(call_genes, assert_fdr_and_power):
    runs, donor = [], np.arange(1200) % 8
    for rng in map(np.random.default_rng, range(4)):
        rates, _ = simulate_programs(rng, 1200, 600, rng.normal(0, 0.7, (8, 3))[donor])
        is_dd = np.arange(600) < 60
        rates *= np.exp(np.outer(donor >= 4, is_dd * rng.choice([-0.5, 0.5], 600)))
        runs.append((call_genes(build_adata(rates, donor >= 4, rng, donor=donor), sample_key="donor"), is_dd))
    assert_fdr_and_power(runs, min_power=0.8)


def test_shifted_programs_predict_the_signs_of_weak_effects(rng, call_genes):
    is_treated = np.arange(160) % 2 == 1
    rates, loadings = simulate_programs(rng, 160, 1000, np.outer(is_treated, [1, 0, 0]))
    adata = build_adata(rates, is_treated, rng)
    is_called = call_genes(adata)
    is_correct = (adata.var["ddboost_log2fc"] * loadings[0] > 0)[is_called]
    assert is_correct.mean() > 0.95
    assert is_correct.sum() > 400


@pytest.mark.parametrize(("follows_programs", "expected_sign"), [(True, 1), (False, -1)])
def test_a_one_sided_change_is_evidence_of_a_shift_only_along_the_programs(rng, follows_programs, expected_sign):
    loadings, inverse_sd = rng.normal(size=(6, 2000)), rng.lognormal(0, 0.5, 2000)
    is_up = (loadings[0] if follows_programs else rng.normal(size=2000)) > 1.5
    z_score = rng.normal(size=2000) + 6 * is_up
    assert expected_sign * _compute_sign_log_bayes_factor(z_score, loadings * inverse_sd, inverse_sd) > 2


def test_scaling_the_biological_variance_gives_the_fit_under_a_larger_component(rng):
    values, comparison = rng.normal(0, 0.3, (6, 1, 50)), build_comparison(6)
    observations = Observations(values, np.tile(rng.uniform(0.01, 0.2, 50), (6, 1, 1)))
    fit, expected = (
        MixedModel(comparison, variance, 0.0, np.ones(6)).fit_contrast(observations, [comparison])[0]
        for variance in (0.04, 0.12)
    )
    for name, values in vars(fit.scale_biological_variance(3.0)).items():
        np.testing.assert_allclose(values, getattr(expected, name), rtol=1e-5, err_msg=name)


def simulate_subtype_programs(rng):
    """Return 6 donors that differ along 10 programs in each subtype, with a sparse response in one subtype."""
    donor, cell_type, role = np.arange(3600) % 6, np.arange(3600) // 1200, np.arange(800) % 60
    loadings = rng.choice([-0.4, 0.4], (10, 800)) * (role == np.arange(10)[:, None])
    scores = rng.normal(size=(3600, 10)) + rng.normal(0, 0.3, (3, 6, 10))[cell_type, donor]
    response = np.outer((donor >= 3) & (cell_type == 0), (role >= 48) * rng.choice([-0.5, 0.5], 800))
    rates = rng.lognormal(1, 0.5, 800) * np.exp(scores @ loadings + response + rng.normal(0, 0.08, (6, 800))[donor])
    adata = build_adata(rates, donor >= 3, rng, cell_type, donor=donor)
    adata.var["dd"], adata.var["in_program"] = role >= 48, role < 10
    return adata


def test_a_sparse_response_does_not_turn_chance_shifts_of_programs_into_calls(call_genes):
    """Over 10 seeds, 8% of the calls are false, and 16% if the programs predict the effects."""
    datasets = [simulate_subtype_programs(np.random.default_rng(seed)) for seed in range(10)]
    is_true = np.concatenate(
        [x.var["dd"][call_genes(x, sample_key="donor", require_direction=False)] for x in datasets]
    )
    assert is_true.mean() > 0.9
    assert is_true.sum() > 0.95 * sum(adata.var["dd"].sum() for adata in datasets)


def test_an_on_off_gene_with_heavy_tails_keeps_its_fold_change(rng, call_genes):
    is_treated = np.arange(80) % 2 == 1
    rates = np.tile(rng.lognormal(0, 1, 300), (80, 1)) * np.exp(np.outer(is_treated, rng.normal(0, 0.7, 300)))
    rates[:, 0] = is_treated * rng.gamma(0.2, 20, 80)
    adata = build_adata(rates, is_treated, rng)
    call_genes(adata)
    gene = sdd.get.dd_genes(adata).loc["0"]
    assert gene["log2fc_lower"] > 1
    assert gene["log2fc"] > 4.5


def test_a_state_in_all_cell_types_makes_no_type_marker_significant(rng, call_genes):
    is_treated, cell_type = np.arange(3000) % 2 == 1, rng.integers(3, size=3000)
    is_stressed, role = rng.random(3000) < np.where(is_treated, 0.3, 0.05), np.arange(600) % 10
    fold_change = np.where(role == cell_type[:, None], 5, 1) * np.where(np.outer(is_stressed, role == 3), 6, 1)
    adata = build_adata(rng.lognormal(0, 1, 600) * fold_change, is_treated, rng, np.where(is_stressed, 3, cell_type))
    is_called = call_genes(adata, require_direction=False)
    assert is_called[role == 3].mean() > 0.9
    assert is_called[role < 3].mean() < 0.05


def test_ambient_rna_is_no_change_of_expression(rng, call_genes):
    is_treated, cell_type, role = np.arange(3000) % 2 == 1, rng.integers(3, size=3000), np.arange(600) % 12
    rates = rng.lognormal(0, 1, 600) * np.where(role < 3, 10 * (role == cell_type[:, None]), 1)
    ambient_fraction = np.where(is_treated, 0.08, 0.02)[:, None]
    adata = build_adata(rates + ambient_fraction * (rates.mean(0) - rates), is_treated, rng, cell_type)
    assert call_genes(adata, require_direction=False).sum() <= 2
    assert len(sdd.get.dd_genes(adata, subtype=0, fdr=0.05)) <= 2


def test_a_cell_covariate_explains_its_own_effect(rng, call_genes, assert_fdr_and_power):
    is_treated, is_dd = np.arange(2000) % 2 == 1, np.arange(600) < 100
    covariate, slope = rng.normal(0.6 * is_treated), rng.normal(0, 0.25, 600) * (np.arange(600) % 3 == 0)
    log_fold_change = np.outer(covariate, slope) + np.outer(is_treated, is_dd * rng.choice([-0.6, 0.6], 600))
    adata = build_adata(rng.lognormal(0, 1, 600) * np.exp(log_fold_change), is_treated, rng, damage=covariate)
    assert_fdr_and_power([(call_genes(adata, covariates=["damage"]), is_dd)], min_power=0.9)


def test_one_erythrocyte_is_no_change_of_shape(call_genes):
    adata = simulate_dd(1000, 400, n_subtypes=1, depth=1000, shape=0.2, **NULL)
    adata.X = adata.X.toarray()
    hemoglobins = np.flatnonzero((adata.var["cause"] == "none") & (np.abs(adata.X.mean(0) - 1) < 0.9))[:10]
    adata.X[-1, hemoglobins] = 300
    call_genes(adata, size_factor_key="size_factor")
    assert adata.var["ddboost_prob_shape"].iloc[hemoglobins].max() < 0.05


def test_a_dispersion_change_of_all_genes_is_a_trend(rng, call_genes):
    is_treated = np.arange(2000) % 2 == 1
    dispersion = np.where(is_treated, 0.4, 0.25)[:, None]
    rates = rng.gamma(1 / dispersion, dispersion * rng.lognormal(1, 0.7, 500))
    assert call_genes(build_adata(rates, is_treated, rng), require_direction=False).sum() <= 2


def test_a_gene_without_evidence_is_not_significant_when_most_genes_change(rng, call_genes):
    is_treated, is_rare = np.arange(600) % 2 == 1, np.arange(600) < 20
    log_fold_change = np.outer(is_treated, rng.choice([-1, 1], 600) * rng.uniform(0.3, 1, 600) * (np.arange(600) < 540))
    adata = build_adata(rng.lognormal(0.5, 0.5, 600) * np.exp(log_fold_change), is_treated, rng)
    adata.X[:, is_rare] = np.arange(600)[:, None] // 2 == np.arange(20)  # one count in each condition
    call_genes(adata)
    assert adata.var.loc[is_rare, "ddboost_prob"].max() < 0.75


def test_clusters_are_merged_by_their_profiles_in_each_condition(rng, call_genes):
    """The response is larger than the difference of the two cell types, so pooled profiles pair the wrong clusters."""
    is_treated, is_type_b = np.arange(800) % 2 == 1, np.arange(800) >= 400
    fold_change = np.exp(np.column_stack([is_treated, is_type_b]) @ rng.normal(0, [[0.8], [0.4]], (2, 300)))
    cluster = np.where(is_type_b, "b", np.where(is_treated, "a treated", "a control"))
    adata = build_adata(rng.lognormal(0, 0.5, 300) * fold_change, is_treated, rng, cluster)
    call_genes(adata)
    assert set(adata.obs["ddboost_subtype"]) == {"a control + a treated", "b"}


@pytest.fixture(scope="module")
def screen_calls():
    """Return the calls and the truth for 16 groups, of which 6 have the same response."""
    rng = np.random.default_rng(0)
    group, is_dd = np.minimum(np.arange(1400) // 50, 16), np.arange(800) < 200
    log_fold_change = np.outer(group < 6, is_dd * rng.choice([-0.4, 0.4], 800))
    adata = build_adata(rng.lognormal(0, 0.5, 800) * np.exp(log_fold_change), group < 16, rng)
    adata.obs["condition"] = np.where(group < 16, group.astype(str), "control")
    sdd.tl.ddboost(adata, "condition", subtype_key="subtype")
    genes = sdd.get.dd_genes(adata)
    index = genes.index.astype(int)
    is_true = is_dd[index] & (genes["group"].astype(int) < 6)
    return genes["is_dd"].to_numpy(), is_true.to_numpy()


def test_groups_with_one_response_share_their_evidence(screen_calls):
    is_called, is_dd = screen_calls
    assert is_called[is_dd].mean() > 0.85
    assert is_called[~is_dd].mean() < 0.02


@pytest.mark.xfail(reason="The FDR is 0.075 with sharing across groups.")
def test_fdr_with_shared_evidence(screen_calls, assert_fdr_and_power):
    assert_fdr_and_power([screen_calls], min_power=0.85)
