"""The gene tables of `tl.ddboost`, and their storage."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import sc_ddboost as sdd


@pytest.fixture(scope="module")
def screen():
    adata = sdd.datasets.simulate_dd(3000, 300, depth=1500, n_subtypes=3, n_groups=2, expression=0.1, shape=0.1)
    return sdd.tl.ddboost(adata, "condition", subtype_key="subtype", copy=True)


def compute_running_mean(error_rates):
    rates = error_rates.to_numpy()
    return [rates[rates <= rate].mean() for rate in rates]


@pytest.mark.parametrize("fdr_scope", ["group", "all"])
@pytest.mark.parametrize("require_direction", [True, False])
def test_fdr_is_the_running_mean_of_the_error_rate_within_its_scope(screen, require_direction, fdr_scope):
    options = {"require_direction": require_direction, "fdr_scope": fdr_scope}
    genes = sdd.get.dd_genes(screen, **options)
    rates = genes["lfsr"] if require_direction else 1 - genes["prob"]
    scope = genes["group"].to_numpy() if fdr_scope == "group" else np.zeros(len(genes))
    np.testing.assert_allclose(genes["fdr"], rates.groupby(scope).transform(compute_running_mean), atol=1e-12)
    np.testing.assert_array_equal(genes["is_dd"], (genes["fdr"] <= 0.05) & (rates <= 0.5))
    assert rates.groupby(genes["group"].to_numpy()).is_monotonic_increasing.all()
    expected = genes[(genes["group"] == "treated2") & (genes["fdr"] <= 0.01) & (rates <= 0.5)].drop(columns="group")
    assert len(expected) > 10
    pd.testing.assert_frame_equal(sdd.get.dd_genes(screen, group="treated2", fdr=0.01, **options), expected)


def test_lfsr_adds_sign_errors_to_the_local_fdr(screen):
    genes = sdd.get.dd_genes(screen)
    sign_error = genes["lfsr"] - (1 - genes["prob"])
    assert sign_error.min() > -1e-6
    assert sign_error.max() > 0.01


def test_an_unknown_fdr_scope_raises(screen):
    with pytest.raises((KeyError, ValueError), match="fdr_scope"):
        sdd.get.dd_genes(screen, fdr_scope="global")


def test_means_and_raw_fold_change_follow_from_the_normalized_counts(screen):
    genes = sdd.get.dd_genes(screen, group="treated2")
    means = {}
    for column, condition in [("mean_reference", "control"), ("mean_group", "treated2")]:
        cells = screen[screen.obs["condition"] == condition, genes.index]
        subtype = cells.obs["subtype"]
        rates = (
            cells.to_df().groupby(subtype).sum().div(cells.obs["ddboost_size_factor"].groupby(subtype).sum(), axis=0)
        )
        means[column] = subtype.value_counts(normalize=True) @ rates
        np.testing.assert_allclose(genes[column], means[column], rtol=1e-4)
    np.testing.assert_allclose(genes["log2fc_raw"], np.log2(means["mean_group"] / means["mean_reference"]), atol=1e-4)


def test_subtype_effects_stack_the_tables_of_the_subtypes(screen):
    effects = sdd.get.subtype_effects(screen)
    assert effects.groupby(["group", "subtype"]).ngroups == 6
    assert effects.groupby("group")["specific_prob"].is_monotonic_decreasing.all()
    for (group, subtype), table in effects.groupby(["group", "subtype"]):
        expected = sdd.get.dd_genes(screen, group=group, subtype=subtype).sort_index()
        pd.testing.assert_frame_equal(table.set_index("gene").sort_index()[expected.columns], expected)


def test_the_published_model_reproduces_the_released_table(fixtures):
    saved = ad.read_h5ad(fixtures / "format_1.h5ad")
    options = {name: saved.uns["paper"]["params"][name] for name in ("model", "n_draws", "n_subtypes", "sample_key")}
    adata = ad.AnnData(saved.X, saved.obs[["condition"]], saved.var[[]])
    sdd.tl.ddboost(adata, "condition", **options)
    np.testing.assert_array_equal(adata.obs["ddboost_subtype"], saved.obs["paper_subtype"])
    expected = sdd.get.dd_genes(saved, key="paper")
    actual = sdd.get.dd_genes(adata).loc[expected.index, expected.columns]
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(ValueError, match="paper"):
        sdd.get.subtype_effects(adata)


@pytest.mark.parametrize("changes", [{"composition": 0, "expression": 0}, {"n_groups": 2, "n_donors": 2}])
def test_results_and_special_characters_round_trip(reload, changes):
    adata = sdd.datasets.simulate_dd(600, 120, n_subtypes=2, **changes)
    adata.var_names = ["=A1", "HLA/B é", *adata.var_names[2:]]
    adata.obs["subtype"] = adata.obs["subtype"].cat.rename_categories(["NK/T cell", "=Mø"])
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories(lambda name: name.replace("treated", "+/- é"))
    sdd.tl.ddboost(adata, "condition", subtype_key="subtype", sample_key="donor" if "n_donors" in changes else None)
    saved = reload(adata)
    for get_table, options in [
        (sdd.get.dd_genes, {}),
        (sdd.get.dd_genes, {"require_direction": False, "fdr_scope": "all"}),
        (sdd.get.dd_genes, {"fdr": 0.01, "min_log2fc": 0.5}),
        (sdd.get.dd_genes, {"subtype": "NK/T cell"}),
        (sdd.get.subtype_effects, {}),
        (sdd.get.composition, {}),
        (sdd.get.diagnostics, {}),
    ]:
        pd.testing.assert_frame_equal(get_table(saved, **options), get_table(adata, **options))
    pd.testing.assert_frame_equal(sdd.get.dd_genes(saved[:50, ::-2]), sdd.get.dd_genes(adata))
