"""Direct edges: the FDR and power on simulated networks, and no edges under null hypotheses."""

import numpy as np
import pandas as pd
import pytest

import sc_ddboost as sdd
from sc_ddboost._network import pipeline

DEFAULT_SCENARIO = {"n_cells": 3000, "n_regulators": 40, "n_targets": 300, "mean_count": 1}


def get_true_values(table, edges):
    """Return each edge's entry in a regulators-by-genes table."""
    return table.to_numpy()[table.index.get_indexer(edges["regulator"]), table.columns.get_indexer(edges["target"])]


def fit_significant_edges(adata, regulators, **options):
    sdd.tl.schirm_network(adata, regulators, **options)
    return sdd.get.network(adata, kind="direct", fdr=0.05)


@pytest.mark.parametrize(
    "scenario",
    [
        {"n_cell_types": 1},
        {"n_cell_types": 6},
        {"cell_type_sd": 0.15},
        {"gradient_sd": 0.3},
        {"condition_sd": 0.5, "depth_ratio": 0.4},
        {"n_regulators": 5},
        {"mean_count": 50},
        {"n_cells": 30000},
    ],
    ids=str,
)
def test_fdr_holds_with_unannotated_structure(scenario):
    adata = sdd.datasets.simulate_network(**DEFAULT_SCENARIO | scenario)
    beta = adata.varm["beta"].T
    edges = fit_significant_edges(adata, beta.index, targets=beta.columns[len(beta) :])
    truth = get_true_values(beta, edges)
    assert (truth == 0).mean() < 0.08
    assert (truth != 0).sum() > 0.3 * (beta != 0).to_numpy().sum()
    real, truth = edges[truth != 0], truth[truth != 0]
    assert (np.sign(real["mean"]) == np.sign(truth)).mean() > 0.995
    assert (abs(real["mean"] - truth) < 1.96 * real["sd"]).mean() > 0.85


@pytest.mark.parametrize("seed", [0, 3])
def test_a_gradient_that_one_of_few_regulators_follows_gives_no_edges(seed):
    adata = sdd.datasets.simulate_network(4000, n_regulators=10, n_targets=300, mean_count=1, gradient_sd=0.3, rng=seed)
    beta = adata.varm["beta"].T
    truth = get_true_values(beta, fit_significant_edges(adata, beta.index, targets=beta.columns[10:]))
    assert (truth == 0).mean() < 0.08
    assert (truth != 0).sum() > 0.4 * np.count_nonzero(beta)


def test_weakly_expressed_regulators_do_not_replace_the_true_parents():
    adata = sdd.datasets.simulate_network(n_cells=15000, n_regulators=400, n_targets=400, mean_count=0.1)
    beta = adata.varm["beta"].T
    edges = fit_significant_edges(adata, beta.index)
    assert len(edges) > 100
    assert (get_true_values(beta, edges) == 0).mean() < 0.08


def test_a_regulator_of_half_the_genes_is_not_adjusted_away():
    adata = sdd.datasets.simulate_network(**DEFAULT_SCENARIO, hub_fraction=0.5)
    beta = adata.varm["beta"].T
    regulators = beta.index[beta.iloc[0, :40] == 0]
    edges = fit_significant_edges(adata, regulators, targets=beta.columns[40:]).query("regulator == 'r0'")
    assert (get_true_values(beta, edges) != 0).sum() > 0.6 * (beta.iloc[0, 40:] != 0).sum()


def test_regulators_are_targets_too_but_never_their_own():
    adata = sdd.datasets.simulate_network(
        n_regulators=12, n_targets=200, mean_count=2, n_programs=0, cascade_fraction=1
    )
    beta = adata.varm["beta"].T
    edges = fit_significant_edges(adata, beta.index).query("target in @beta.index and prob > 0.9")
    regulator_edges = beta[beta.index]
    assert len(edges) >= 4
    assert (get_true_values(regulator_edges + regulator_edges.T, edges) == 0).sum() == 0
    assert sdd.get.network(adata, kind="direct").query("regulator == target").empty


def test_permuted_counts_give_no_edges(permute_within_depth):
    adata = sdd.datasets.simulate_network(**DEFAULT_SCENARIO)
    beta = adata.varm["beta"].T
    assert fit_significant_edges(permute_within_depth(adata), beta.index).empty


def test_two_rare_genes_in_the_same_cell_make_no_edge(small):
    counts = small.X.toarray()
    counts[:, [0, 20]] = 0
    counts[7, [0, 20]] = 9
    small.X = counts
    assert fit_significant_edges(small, small.var_names[:8]).query("regulator == 'r0'").empty


def test_coefficients_agree_with_tl_schirm():
    adata = sdd.datasets.simulate_network(**DEFAULT_SCENARIO | {"n_cells": 1500})
    beta = adata.varm["beta"].T
    edges = fit_significant_edges(adata, beta.index, covariates="cell_type")
    shortlist, is_confirmed = sdd.get.network(adata, kind="direct").query("prob > 0.05"), []
    for target in edges["target"].drop_duplicates().sample(6, random_state=0):
        candidates = list(shortlist.query("target == @target")["regulator"][:6])
        sdd.tl.schirm(adata, target, candidates, covariates=["cell_type"], method="laplace")
        target_edges = edges.query("target == @target")
        refit = sdd.get.schirm(adata, target).loc[target_edges["regulator"]]
        is_confirmed += list(abs(refit["mean"].to_numpy() - target_edges["mean"]) < 2 * refit["sd"].to_numpy())
    assert np.mean(is_confirmed) >= 0.9


@pytest.mark.parametrize("scenario", [{}, {"condition_sd": 0.7, "depth_ratio": 0.4}], ids=str)
def test_an_unchanged_network_gives_no_changed_edge(scenario):
    adata = sdd.datasets.simulate_network(**DEFAULT_SCENARIO | scenario)
    beta = adata.varm["beta"].T
    assert len(fit_significant_edges(adata, beta.index, condition_key="condition")) > 300
    assert sdd.get.network(adata, kind="direct", change_fdr=0.05).empty


def test_simulated_changes_are_found_with_their_size():
    adata = sdd.datasets.simulate_network(**DEFAULT_SCENARIO | {"n_cells": 8000, "mean_count": 2}, n_changed=45)
    beta = adata.varm["beta"].T
    change = adata.varm["change"].T
    fit_significant_edges(adata, beta.index, condition_key="condition")
    edges = sdd.get.network(adata, kind="direct", change_fdr=0.05)
    truth, before = get_true_values(change, edges), get_true_values(beta, edges)
    assert (truth != 0).sum() >= 30
    assert (truth == 0).mean() < 0.1
    assert (abs(edges["change"] - truth) < 2 * edges["change_sd"]).mean() > 0.8
    assert np.corrcoef(edges["mean_reference"], before)[0, 1] > 0.9
    reversed_edges = edges[(truth == -2 * before) & (before != 0)]
    assert len(reversed_edges) >= 12
    assert (reversed_edges["fdr"] <= 0.05).all()


def test_swapping_the_conditions_flips_the_changes(fitted):
    before = sdd.get.network(fitted, kind="direct", change_fdr=0.2)
    fit_significant_edges(fitted, fitted.var_names[:8], condition_key="condition", reference="treated")
    both = before.merge(sdd.get.network(fitted, kind="direct"), on=["regulator", "target"])
    assert len(both) == len(before) > 0
    np.testing.assert_allclose(both["change_x"], -both["change_y"], atol=2e-3)
    np.testing.assert_allclose(both["change_prob_x"], both["change_prob_y"], atol=2e-3)


def test_edges_do_not_depend_on_other_targets_or_on_the_number_of_passes(small, monkeypatch):
    monkeypatch.setattr(pipeline, "N_TRAINING_GENES", 15)

    def fit_three_targets(**options):
        sdd.tl.schirm_network(small, small.var_names[:8], **options)
        table = sdd.get.network(small, kind="direct").query("target in ['t50', 't7', 'r2']").drop(columns="fdr")
        return table.sort_values(["target", "regulator"], ignore_index=True)

    expected = fit_three_targets()
    pd.testing.assert_frame_equal(fit_three_targets(targets=["t50", "t7", "r2"]), expected, atol=1e-3)
    monkeypatch.setattr(pipeline, "PASS_PAIRS", 1)
    pd.testing.assert_frame_equal(fit_three_targets(), expected, atol=1e-3)


def test_permuted_genes_and_random_splits_of_real_cells_give_no_edges(real_data, permute_within_depth):
    adata = real_data("pbmc4k")
    adata = adata[:, np.argsort(-np.asarray(adata.X.sum(0)).ravel())[:1500]].copy()
    regulators = adata.var_names[::15]
    assert fit_significant_edges(permute_within_depth(adata), regulators).empty
    adata.obs["half"] = np.random.default_rng(0).integers(2, size=adata.n_obs)
    fit_significant_edges(adata, regulators, condition_key="half")
    assert len(sdd.get.network(adata, fdr=0.05)) > 1000
    assert sdd.get.network(adata, change_fdr=0.05).empty
    assert sdd.get.network(adata, kind="direct", change_fdr=0.05).empty


def test_deep_reads_split_at_random_give_no_changed_edge(real_data):
    adata = real_data("buettner_cellcycle")
    adata.obs["half"] = np.random.default_rng(0).integers(2, size=adata.n_obs)
    fit_significant_edges(adata, adata.var_names[::40], covariates="phase", condition_key="half")
    assert sdd.get.network(adata, kind="direct", change_fdr=0.05).empty


@pytest.mark.parametrize("seed", range(3))
def test_regulators_that_follow_a_program_get_no_edges(sample_counts, seed):
    """The regulators with the least specific variance are almost entirely predicted by the others."""
    rng = np.random.default_rng(seed)
    loadings = rng.choice([-0.3, 0, 0.3], 400, p=[0.1, 0.8, 0.1])
    latent = np.outer(rng.normal(size=2000), loadings) + rng.normal(size=(2000, 400)) * rng.uniform(0.1, 0.4, 400)
    adata = sample_counts(latent, rng, mean_count=rng.lognormal(0.3, 1.2, 400))
    assert len(fit_significant_edges(adata, adata.var_names[:60])) <= 3
    assert len(sdd.get.network(adata, fdr=0.05)) > 100


@pytest.mark.parametrize(("specific_sd", "is_driver"), [(0.0, True), (0.7, False)])
def test_a_lone_regulator_must_explain_the_covariance_of_its_targets(sample_counts, specific_sd, is_driver):
    rng = np.random.default_rng(0)
    program, latent = rng.normal(0, 0.5, 3000), rng.normal(0, 0.5, (3000, 200))
    latent[:, 0] = program + specific_sd * rng.normal(size=3000)
    latent[:, 20:50] += program[:, None]
    adata = sample_counts(latent, rng)
    edges = fit_significant_edges(adata, adata.var_names[:20], size_factor_key="size_factor")
    assert (edges["regulator"] == "g0").sum() == pytest.approx(30 * is_driver, abs=3)


def test_a_weakly_expressed_factor_does_not_take_the_edges_of_its_correlates(real_data):
    """CREBZF correlates with FOS by chance, and ZNF90 follows the ribosomal program."""
    adata = real_data("pbmc4k")
    is_detected = np.ravel((adata.X > 0).mean(0)) > 0.05
    factors = adata.var_names[is_detected & adata.var_names.str.match("ZNF|FOS|JUN|CREB|KLF|ATF|NR4A")]
    fit_significant_edges(adata, factors, targets=["DUSP1", "RPS16", "RPL13", "RPL15"], covariates="cell_type")
    direct = sdd.get.network(adata, kind="direct")
    assert not direct.query("regulator == 'CREBZF' and prob > 0.5").size
    assert ("FOS", "DUSP1") in sdd.get.network(adata, fdr=0.05).set_index(["regulator", "target"]).index
