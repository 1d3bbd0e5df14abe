import anndata as ad
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import sc_ddboost as sdd


@pytest.mark.parametrize("kind", ["coexpression", "direct", "regulon"])
def test_edges_are_ranked_and_fdr_is_the_cumulative_mean_local_fdr(fitted_with_prior, kind):
    edges = sdd.get.network(fitted_with_prior, kind=kind)
    assert list(edges.columns[:6]) == ["regulator", "target", "mean", "sd", "prob", "fdr"]
    assert edges["prob"].is_monotonic_decreasing
    for prob, fdr in (("prob", "fdr"), ("change_prob", "change_fdr")):
        expected = [(1 - edges.loc[edges[prob] >= level, prob]).mean() for level in edges[prob]]
        np.testing.assert_allclose(edges[fdr], expected, atol=1e-5)
    pd.testing.assert_frame_equal(sdd.get.network(fitted_with_prior, kind=kind, fdr=0.05), edges[edges["fdr"] <= 0.05])
    changed = sdd.get.network(fitted_with_prior, kind=kind, change_fdr=0.3)
    assert len(changed) == (edges["change_fdr"] <= 0.3).sum() > 0
    assert changed["change_prob"].is_monotonic_decreasing


def test_results_survive_saving_subsetting_and_special_characters(small, reload):
    small.var_names = ["=A1", "HLA/é x", "_r$2$", *small.var_names[3:]]
    small.obs["condition"] = small.obs["condition"].cat.rename_categories({"treated": "IFN/β 6 h"})
    sdd.tl.schirm_network(
        small, [*small.var_names[:8], "absent/one"], condition_key="condition", covariates="cell_type"
    )
    edges, ranking = sdd.get.network(small), sdd.get.regulators(small, ["t0", "t1"])
    assert {"=A1", "HLA/é x", "_r$2$"} <= set(edges["regulator"])
    for other in (reload(small), small[::-2, ::-3], reload(small[:5, 20:])):
        pd.testing.assert_frame_equal(sdd.get.network(other, group="IFN/β 6 h"), edges)
        pd.testing.assert_frame_equal(sdd.get.regulators(other, ["t0", "t1"]), ranking)
        assert (
            sdd.pl.network(other, "=A1", show=False).get_title() == sdd.pl.network(small, "=A1", show=False).get_title()
        )


@pytest.mark.parametrize("condition_key", [None, "condition"])
def test_an_empty_result_can_be_saved_read_and_drawn(small, reload, condition_key):
    prior = pd.DataFrame({"source": "unmeasured", "target": small.var_names[:10]})
    sdd.tl.schirm_network(small, prior=prior, condition_key=condition_key)
    other = reload(small)
    assert sdd.get.network(other).empty
    assert list(sdd.get.network(other, fdr=0.05)) == list(sdd.get.network(small))
    assert not sdd.get.regulators(other, "t0", kind="direct")[["explained", "n_targets"]].to_numpy().any()
    assert sdd.pl.network(other, show=False).get_title() == "No co-expression edges\nat an FDR of 5%"


def test_several_conditions_are_each_compared_with_the_reference():
    small = sdd.datasets.simulate_network(n_cells=4000, n_regulators=8, n_targets=100, mean_count=3, n_changed=12)
    sham = (small.obs["condition"] == "control") & (np.arange(small.n_obs) % 2 == 0)
    small.obs["arm"] = np.where(sham, "inert", small.obs["condition"])
    sdd.tl.schirm_network(small, small.var_names[:8], condition_key="arm")
    all_groups, treated = sdd.get.network(small), sdd.get.network(small, group="treated")
    pd.testing.assert_frame_equal(all_groups.query("group == 'treated'").reset_index(drop=True), treated)
    assert len(all_groups) == 2 * len(treated)
    assert set(sdd.get.network(small, change_fdr=0.05)["group"]) == {"treated"}
    with pytest.raises(ValueError, match="Choose one with `group`"):
        sdd.pl.network(small, changed=True)


def test_the_table_goes_into_networkx(fitted):
    edges = sdd.get.network(fitted, fdr=0.05)
    graph = nx.from_pandas_edgelist(edges, "regulator", "target", edge_attr=True, create_using=nx.DiGraph)
    assert graph.number_of_edges() == len(edges)
    assert graph.edges[edges["regulator"][0], edges["target"][0]]["mean"] == edges["mean"][0]


@pytest.mark.parametrize("kind", ["coexpression", "direct"])
def test_the_driver_of_a_gene_set_is_ranked_first(kind):
    adata = sdd.datasets.simulate_network(n_cells=2000, n_regulators=20, n_targets=200, mean_count=3)
    beta = adata.varm["beta"].T
    sdd.tl.schirm_network(adata, beta.index)
    genes = list(beta.columns[beta.loc["r5"] != 0])
    table = sdd.get.regulators(adata, [*genes, "not measured"], kind=kind)
    edges = sdd.get.network(adata, kind=kind).query("regulator == 'r5' and target in @genes")
    significant, best = edges.query("fdr <= 0.05"), table.iloc[0]
    assert best.name == "r5"
    assert best["is_specific"]
    assert best["explained"] == pytest.approx((edges["prob"] * edges["explained"]).sum() / len(genes), rel=1e-4)
    assert best["explained"] > 5 * best["explained_elsewhere"]
    assert (best["n_targets"], best["n_negative"]) == (len(significant), (significant["mean"] < 0).sum())
    assert best["targets"] == ", ".join(significant["target"])


def test_random_gene_sets_have_no_specific_regulator_even_if_highly_expressed(warnings):
    adata = sdd.datasets.simulate_network(1500, n_regulators=10, n_targets=700, hub_fraction=0.5, mean_count=0.3)
    sdd.tl.schirm_network(adata, adata.var_names[:10])
    weights, rng = np.sqrt(np.ravel(adata.X.mean(0))), np.random.default_rng(0)
    gene_sets = [rng.choice(adata.var_names, 100, replace=False, p=weights / weights.sum()) for _ in range(40)]
    n_null = sum(not sdd.get.regulators(adata, genes)["is_specific"].any() for genes in gene_sets)
    assert n_null >= 37
    assert sum("No regulator is specific" in message for message in warnings) == n_null


def test_regulons_and_activities_survive_saving(fitted_with_prior, reload):
    other = reload(fitted_with_prior)
    for get_table in (
        sdd.get.regulons,
        lambda adata: sdd.get.network(adata, kind="regulon"),
        lambda adata: sdd.get.regulators(adata, ["t0", "t1"]),
    ):
        pd.testing.assert_frame_equal(get_table(other), get_table(fitted_with_prior))
    key = "schirm_network_activity"
    assert other.obsm[key].to_dict() == fitted_with_prior.obsm[key].to_dict()


def test_a_result_of_format_1_has_only_direct_edges(fixtures):
    saved = ad.read_h5ad(fixtures / "format_1.h5ad")
    pd.testing.assert_frame_equal(sdd.get.network(saved), sdd.get.network(saved, kind="direct"))
    assert sdd.get.regulators(saved, saved.var_names[:20])["explained"].is_monotonic_decreasing
    with pytest.raises(ValueError, match="an earlier version wrote"):
        sdd.get.network(saved, kind="coexpression")


def test_invalid_arguments_raise(small, fitted):
    sdd.tl.schirm_network(fitted, "r0", key_added="plain")
    for call, message in [
        (lambda: sdd.get.network(small), "Run `sc_ddboost.tl.schirm_network` first"),
        (lambda: sdd.get.network(fitted, kind="co-expression"), "Did you mean 'coexpression'"),
        (lambda: sdd.get.network(fitted, kind="regulon"), "with `prior`"),
        (lambda: sdd.get.regulons(fitted), "with `prior`"),
        (lambda: sdd.get.network(fitted, fdr=5), "between 0 and 1"),
        (lambda: sdd.get.network(fitted, group="treatd"), "Did you mean 'treated'"),
        (lambda: sdd.get.network(fitted, change_fdr=0.05, key="plain"), "`condition_key`"),
        (lambda: sdd.get.regulators(fitted, ["T10"]), "Did you mean 't10'"),
        (lambda: sdd.get.regulators(fitted, []), "is empty"),
        (lambda: sdd.pl.network(fitted, "R1"), "Did you mean 'r1'"),
        (lambda: sdd.pl.network(fitted, group="treated"), "`changed=True`"),
        (lambda: sdd.pl.network(fitted, n_edges=0), "at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
