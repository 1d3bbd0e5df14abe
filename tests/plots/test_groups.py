"""`pl.groups` on screens in which the groups with equal effects are known."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import sc_ddboost as sdd
from sc_ddboost.pl import _groups
from sc_ddboost.pl._similarity import compute_noise_correlation

NAMES = ["control", "twin1", "other1", "opposite", "null1", "other2", "twin2", "null2"]


def fit_screen(affected_fraction, effect_sd):
    """The reference has a tenth of a group's cells, so its noise dominates every comparison."""
    rng, n_genes = np.random.default_rng(0), 400
    effects = rng.normal(0, effect_sd, (8, n_genes)) * (rng.random((8, n_genes)) < affected_fraction)
    effects[[0, 4, 7]], effects[6], effects[3] = 0, effects[1], -effects[1]
    group = np.arange(8).repeat([25] + [250] * 7)
    counts = rng.poisson(
        rng.gamma(4, 0.25, (len(group), n_genes)) * rng.lognormal(0, 1, n_genes) * np.exp(effects[group])
    )
    obs = pd.DataFrame({"target": np.array(NAMES)[group], "subtype": "all"}).rename(index=str)
    return sdd.tl.ddboost(ad.AnnData(counts, obs), "target", subtype_key="subtype", copy=True)


@pytest.fixture(scope="module")
def screen():
    return fit_screen(0.1, 1.0)


def read_heatmap(ax):
    labels = [text.get_text() for text in ax.get_yticklabels()]
    return pd.DataFrame(np.array(ax.images[0].get_array()), labels, labels)


def test_equal_effects_are_adjacent_and_similar(screen):
    similarity = read_heatmap(sdd.pl.groups(screen, show=False))
    assert similarity.loc["twin1", "twin2"] > 0.75
    assert similarity.loc["twin1", "opposite"] < -0.5
    assert abs(np.diff(similarity.index.get_indexer(["twin1", "twin2"]))) == 1


@pytest.mark.parametrize(("affected_fraction", "effect_sd"), [(0, 0), (0.1, 1.0), (1, 0.3)])
def test_noise_of_the_reference_is_not_similarity(affected_fraction, effect_sd):
    adata, unrelated = fit_screen(affected_fraction, effect_sd), ["twin1", "other1", "other2", "null1", "null2"]
    raw = sdd.get.dd_genes(adata).pivot(columns="group", values="log2fc_raw")[unrelated]
    similarity, pairs = read_heatmap(sdd.pl.groups(adata, show=False)), np.triu_indices(5, 1)
    assert raw.replace([np.inf, -np.inf], np.nan).corr().to_numpy()[pairs].mean() > 0.4
    assert abs(similarity.loc[unrelated, unrelated].to_numpy()[pairs].mean()) < 0.12


def test_noise_correlation_equals_that_of_simulated_differences():
    side, precision = np.array([[0, 1, -1, -1], [0, -1, 1, -1], [0, 0, 0, 1]]), np.array([20.0, 50, 200, 30])
    means = np.random.default_rng(0).normal(0, precision**-0.5, (50_000, 4))
    differences = [
        np.average(means, 1, precision * (row == 1)) - np.average(means, 1, precision * (row == 0)) for row in side
    ]
    np.testing.assert_allclose(compute_noise_correlation(side, precision), np.corrcoef(differences), atol=0.02)


def test_groups_are_selected_by_name_or_by_gene_count(screen):
    everything = read_heatmap(sdd.pl.groups(screen, show=False))
    named = read_heatmap(sdd.pl.groups(screen, ["twin2", "null1", "twin1"], ax=plt.subplots()[1], show=False))
    pd.testing.assert_frame_equal(named, everything.loc[named.index, named.index], atol=1e-5)
    ax = sdd.pl.groups(screen, 5, show=False)
    counts = sdd.get.dd_genes(screen).groupby("group", observed=True)["is_dd"].sum()
    assert set(read_heatmap(ax).index) == set(counts.nlargest(5).index)
    assert [int(text.get_text()) for text in ax.child_axes[0].get_yticklabels()] == list(counts[read_heatmap(ax).index])
    assert ax.get_title() == "5 of 7 groups vs control"


def test_large_screens_label_evenly_spaced_rows(screen, monkeypatch):
    labels = list(read_heatmap(sdd.pl.groups(screen, show=False)).index)
    monkeypatch.setattr(_groups, "MAX_LABELED_GROUPS", 3)
    ax = sdd.pl.groups(screen, show=False)
    assert [text.get_text() for text in ax.get_yticklabels()] == labels[::3]
    assert ax.images[0].get_array().shape == (7, 7)
