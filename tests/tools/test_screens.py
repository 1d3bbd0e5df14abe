"""Comparisons with the rest, guides as replicates, batches, and the table of groups."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import sc_ddboost as sdd
from sc_ddboost._inputs.condition_design import ConditionSpecification


def fit(adata, *args, **options):
    return sdd.tl.ddboost(adata, *args, **{"subtype_key": "subtype", "copy": True, **options})


def list_genes(adata, group=None):
    return {int(name[1:]) for name in sdd.get.dd_genes(adata, group=group, fdr=0.05).index}


def assert_finds(adata, group, expected):
    genes = list_genes(adata, group)
    assert len(genes & set(expected)) >= 0.9 * len(expected)
    assert len(genes - set(expected)) <= 4


def test_rest_pools_all_other_cells(screen):
    result = fit(screen, "target", reference="rest")
    assert list(result.uns["ddboost"]["groups"]) == ["A", "B", "C", "D", "non-targeting"]
    pooled = screen.copy()
    pooled.obs["target"] = np.where(pooled.obs["target"] == "A", "A", "others")
    expected = sdd.get.dd_genes(fit(pooled, "target", reference="others")).sort_index()
    for adata in (result, fit(screen, "target", reference="rest", groups="A")):
        actual = sdd.get.dd_genes(adata, group="A").sort_index()
        assert actual.attrs["reference"] == "rest"
        np.testing.assert_allclose(actual["log2fc"][:20], expected["log2fc"][:20], atol=0.1)
        np.testing.assert_allclose(actual["mean_reference"], expected["mean_reference"], rtol=0.03)


def test_rest_follows_renamed_groups(screen):
    adata = fit(screen, "target", reference="rest", sample_key="guide")
    adata.obs["target"] = adata.obs["target"].cat.rename_categories({"A": "STAT1"})
    assert set(range(20)) <= list_genes(adata, "STAT1")


def test_a_level_named_rest_is_the_reference(screen):
    adata = screen.copy()
    adata.obs["target"] = adata.obs["target"].cat.rename_categories({"non-targeting": "rest"})
    assert list(fit(adata, "target", reference="rest").uns["ddboost"]["groups"]) == list("ABCD")


def test_thousands_of_groups_are_accepted():
    adata = ad.AnnData(obs=pd.DataFrame({"target": np.arange(15_005) // 5}).rename(index=str))
    specification = ConditionSpecification(adata=adata, condition_key="target", reference=0, sample_key=False)
    assert len(specification.build_design().design.comparisons) == 3000


def test_guides_crossed_with_batches(screen):
    adata = fit(screen, "target", sample_key="guide", covariates=["batch"])
    assert len(adata.uns["ddboost"]["samples"]["name"]) == 24 * 3
    assert_finds(adata, "A", range(20))
    table = sdd.get.groups(adata)
    assert set(table.index[:2]) == {"A", "B"}
    assert (table["n_cells"] == 120).all()
    assert list(table.loc[list("ABCD"), "fdr"] < 0.05) == [True, True, False, False]
    assert table.loc["A", "n_up"] + table.loc["A", "n_down"] == table.loc["A", "n_dd"] == len(list_genes(adata, "A"))
    assert table.loc[["A", "B"], "effect_size"].tolist() == pytest.approx(np.sqrt(20) * np.array([1.5, 1]), rel=0.15)


@pytest.fixture(scope="module")
def batched(simulate_counts):
    """The condition changes genes 0-19. Batches, which are numbered and unbalanced, change genes 20-39."""
    rng = np.random.default_rng(0)
    is_treated = np.arange(1200) % 2
    batch = np.where(rng.random(1200) < 0.1 + 0.7 * is_treated, 2, rng.choice([1, 3], 1200))
    obs = pd.DataFrame({"condition": np.array(["ctrl", "stim"])[is_treated], "seq_batch": batch})
    return simulate_counts(obs, is_treated, batch == 2)


def test_associated_batch_is_adjusted_for(batched):
    adjusted = fit(batched, "condition")
    assert list(adjusted.uns["ddboost"]["params"]["batch_keys"]) == ["seq_batch"]
    assert_finds(adjusted, None, range(20))
    assert_finds(fit(batched, "condition", covariates=[]), None, range(40))


def test_formula_must_include_an_associated_batch(batched):
    with pytest.raises(ValueError, match=r"'seq_batch'.*Add it to `design`"):
        fit(batched, design="~ condition")
    assert_finds(fit(batched, design="~ C(seq_batch) + condition", contrast="condition"), None, range(20))


@pytest.mark.parametrize("batch", [np.arange(1200) % 2, np.arange(1200) // 600], ids=["confounded", "balanced"])
def test_other_batches_are_not_added(batched, batch):
    adata = batched.copy()
    adata.obs["seq_batch"] = batch
    assert list(fit(adata, "condition").uns["ddboost"]["params"]["batch_keys"]) == []


def test_group_with_its_own_batch_is_excluded(screen):
    adata = screen.copy()
    adata.obs["batch"] = np.where(adata.obs["target"] == "D", 3, adata.obs["batch"])
    assert list(fit(adata, "target").uns["ddboost"]["groups"]) == list("ABC")
    with pytest.raises(ValueError, match=r"'batch'.*confounded with the condition for 'D'"):
        fit(adata, "target", groups=["A", "D"])


def test_real_screen_does_not_list_the_genes_of_its_batches(real_data):
    adata = real_data("jin_perturbseq")
    options = {"groups": ["Asxl3", "Cul3", "Satb2", "Stard9"], "subtype_key": "cell_type"}
    unadjusted, adjusted = (
        sdd.get.groups(fit(adata, "target", covariates=covariates, **options))["n_dd"].sum()
        for covariates in ([], None)
    )
    assert unadjusted > 100
    assert adjusted < 0.1 * unadjusted


def test_a_shared_reference_is_stored_once():
    adata = sdd.datasets.simulate_dd(1200, 200, n_groups=3, n_subtypes=2)
    sdd.tl.ddboost(adata, "condition", subtype_key="subtype")
    stored = adata.uns["ddboost"]
    assert len(stored["posterior"]["mean_reference"]) == len(stored["by_subtype"]["expressing_reference"]) == 1
    reference = adata[adata.obs["condition"] == stored["reference"]]
    for group in stored["groups"]:
        genes = sdd.get.dd_genes(adata, group=group, subtype=(subtype := stored["subtypes"][0]))
        counts = reference[reference.obs["subtype"] == subtype, genes.index].X.toarray()
        np.testing.assert_allclose(genes["expressing_reference"], (counts > 0).mean(0), rtol=1e-6)
