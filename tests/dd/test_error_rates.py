"""The FDR and the power on simulated designs, pooled over seeds."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import sc_ddboost as sdd
from sc_ddboost.datasets import simulate_dd

NULL = {"composition": 0, "expression": 0}
SEEDS = range(4)


@pytest.mark.parametrize("options", [{}, {"subtype_key": None}, {"subtype_key": None, "n_subtypes": 9}])
def test_null_at_twice_the_depth(call_genes, options):
    assert call_genes(simulate_dd(1500, 800, depth_ratio=2, **NULL), require_direction=False, **options).sum() <= 1


@pytest.mark.parametrize(("cause", "size"), [("composition", 0.6), ("expression", 0.15), ("shape", 0.1)])
def test_each_cause_is_detected_and_attributed(call_genes, assert_fdr_and_power, cause, size):
    datasets = [simulate_dd(2000, 800, depth=2000, rng=seed, **(NULL | {cause: size})) for seed in SEEDS]
    options = {"subtype_key": None, "require_direction": cause == "expression"}
    runs = [(call_genes(adata, **options), adata.var["dd"]) for adata in datasets]
    assert_fdr_and_power(runs, min_power=0.65)
    for adata, (is_called, is_dd) in zip(datasets, runs, strict=True):
        probabilities = adata.var.loc[is_called & is_dd].filter(like="ddboost_prob_")
        assert (probabilities.idxmax(axis=1) == f"ddboost_prob_{cause}").mean() > 0.9
        assert adjusted_rand_score(adata.obs["subtype"], adata.obs["ddboost_subtype"]) > 0.9


@pytest.mark.parametrize("has_larger_cells", [True, False], ids=["larger cells", "higher depth"])
def test_a_higher_library_size_is_no_change_of_shape(call_genes, assert_fdr_and_power, has_larger_cells):
    runs, is_treated, is_dd = [], np.arange(4000)[:, None] % 2, np.arange(400) < 30
    obs = pd.DataFrame({"condition": is_treated[:, 0], "subtype": "a"}, np.arange(4000).astype(str))
    for rng in map(np.random.default_rng, range(3)):
        mean, dispersion = rng.lognormal(0.5, 1, 400), rng.lognormal(-1, 0.7, 400)
        bursts = 2.0 ** (is_treated * has_larger_cells) / dispersion / np.where(is_dd & is_treated, 6, 1)
        adata = ad.AnnData(rng.poisson(rng.gamma(bursts, mean * 2**is_treated / bursts)), obs.copy())
        runs.append((call_genes(adata, require_direction=False), is_dd))
    assert_fdr_and_power(runs, min_power=0.9)


@pytest.mark.parametrize("subtype_key", [None, "leiden"])
def test_a_strong_response_splits_no_subtype(call_genes, assert_fdr_and_power, subtype_key):
    runs = []
    for seed in range(3):
        adata = simulate_dd(2000, 800, depth=2000, composition=0, expression=0.2, expression_log2fc=2.5, rng=seed)
        adata.obs["leiden"] = adata.obs["subtype"].astype(str) + " " + adata.obs["condition"].astype(str)
        runs.append((call_genes(adata, subtype_key=subtype_key), adata.var["dd"]))
        assert sdd.get.composition(adata)["prob_any"].iloc[0] < 0.5
        if subtype_key:
            assert "type1 control + type1 treated" in adata.obs["ddboost_subtype"].cat.categories
            assert len(sdd.get.dd_genes(adata, subtype="type1 treated", fdr=0.05)) > 20
    assert_fdr_and_power(runs, min_power=0.85)


def test_sixty_subtypes_with_rare_ones(call_genes, assert_fdr_and_power):
    runs = []
    for seed in range(2):
        sizes = np.geomspace(100, 1, 60) * np.random.default_rng(seed).lognormal(0, 0.6, (2, 60))
        proportions = sizes / sizes.sum(1, keepdims=True)
        adata = simulate_dd(12_000, 600, proportions=proportions, expression=0, markers=0.5, rng=seed)
        runs.append((call_genes(adata, require_direction=False), adata.var["dd"]))
    assert_fdr_and_power(runs, min_power=0.4)


@pytest.mark.parametrize(("n_donors", "paired"), [(2, False), (3, True), (100, False)])
def test_donors(call_genes, assert_fdr_and_power, n_donors, paired):
    design = {"n_subtypes": 3, "n_donors": n_donors, "paired": paired, "depth": 2000}
    null = simulate_dd(2400, 600, **design, **NULL)
    assert call_genes(null, sample_key="donor", subtype_key=None, require_direction=False).sum() <= 1
    assert len(null.obs["ddboost_subtype"].cat.categories) == 3
    changes = {"composition": 0, "expression": 0.2, "expression_log2fc": 1.5}
    datasets = (simulate_dd(2400, 600, **design, **changes, rng=seed) for seed in SEEDS)
    assert_fdr_and_power(
        ((call_genes(adata, sample_key="donor"), adata.var["dd"]) for adata in datasets), min_power=0.4
    )


def test_null_with_unequal_donors_and_an_outlier(call_genes, thin_counts):
    adata = simulate_dd(8000, 600, n_subtypes=3, n_donors=4, **NULL)
    rng, donor = np.random.default_rng(0), adata.obs["donor"].cat.codes.to_numpy()
    adata = thin_counts(adata, donor == 0, rng.beta(0.7, 0.7, adata.n_vars))
    adata = adata[rng.random(adata.n_obs) < np.array([1, 0.02, 0.05, 0.3, 0.01, 0.02, 1, 0.1])[donor]].copy()
    assert call_genes(adata, sample_key="donor", subtype_key=None, require_direction=False).sum() <= 1
    assert call_genes(adata, sample_key=False).sum() > 100


def test_pairing_adds_power_with_an_unpaired_donor(call_genes, assert_fdr_and_power):
    runs, n_unpaired_calls = [], 0
    for seed in SEEDS:
        design = {"n_subtypes": 2, "n_donors": 6, "paired": True, "donor_sd": 0.5}
        adata = simulate_dd(4000, 600, **design, composition=0, expression=0.2, rng=seed)
        adata = adata[(adata.obs["donor"].cat.codes > 0) | (adata.obs["condition"] == "control")].copy()
        unpaired = adata.copy()
        unpaired.obs["donor"] = adata.obs.groupby(["donor", "condition"]).ngroup().astype("category")
        n_unpaired_calls += call_genes(unpaired, sample_key="donor").sum()
        runs.append((call_genes(adata, sample_key="donor"), adata.var["dd"]))
    assert_fdr_and_power(runs, min_power=0.3)
    assert sum(is_called.sum() for is_called, _ in runs) > 1.5 * n_unpaired_calls


@pytest.mark.parametrize("sample_key", ["donor", False])
def test_null_with_an_unbalanced_batch(call_genes, thin_counts, sample_key):
    adata = simulate_dd(6000, 600, n_subtypes=3, n_donors=8, donor_sd=0.1 * bool(sample_key), **NULL)
    rng, donor = np.random.default_rng(0), adata.obs["donor"].cat.codes
    adata.obs["batch"] = (donor == 0) | (donor > 8)
    adata = thin_counts(adata, adata.obs["batch"], rng.choice([1, 0.25], adata.n_vars, p=[0.8, 0.2]))
    adata = adata[~(adata.obs["batch"] & (adata.obs["subtype"] == "type1") & (rng.random(adata.n_obs) < 0.7))].copy()
    options = {"sample_key": sample_key, "subtype_key": None, "require_direction": False}
    assert call_genes(adata, covariates=["batch"], **options).sum() <= 1
    assert sdd.get.composition(adata)["prob_any"].iloc[0] < 0.7
    assert call_genes(adata, covariates=[], **options).sum() > 20


def list_group_calls(adata, **options):
    return [
        (adata.var_names.isin(sdd.get.dd_genes(adata, group=group, fdr=0.05, **options).index), is_dd)
        for group, is_dd in adata.varm["dd"].items()
    ]


def test_each_group_has_its_own_significant_genes(assert_fdr_and_power):
    runs = []
    for seed in range(2):
        adata = simulate_dd(4000, 500, depth=2000, n_groups=3, composition=0, expression=0.15, rng=seed)
        adata.obs["condition"] = adata.obs["condition"].cat.add_categories("sham 2")
        adata.obs.loc[adata.obs_names[:300], "condition"] = "sham 2"
        sdd.tl.ddboost(adata, "condition", subtype_key="subtype")
        runs += list_group_calls(adata)
        assert len(sdd.get.dd_genes(adata, group="sham 2", fdr=0.05)) <= 1
    assert_fdr_and_power(runs, min_power=0.6)


@pytest.mark.parametrize("subtype_key", ["subtype", None])
def test_a_response_in_one_group_makes_no_marker_for_the_others(assert_fdr_and_power, subtype_key):
    adata = simulate_dd(6000, 800, depth=1500, n_groups=4, expression=0.1)
    adata.X = adata.X.multiply(np.arange(800) != 3).tocsr()  # with an unexpressed gene
    sdd.tl.ddboost(adata, "condition", subtype_key=subtype_key)
    assert_fdr_and_power(list_group_calls(adata, require_direction=False), min_power=0.75)


@pytest.fixture(scope="module")
def fits():
    datasets = (simulate_dd(6000, 1000, depth=2000, n_subtypes=4, expression=0.25, rng=seed) for seed in range(3))
    return [sdd.tl.ddboost(adata, "condition", subtype_key="subtype", copy=True) for adata in datasets]


def join_truth(adata, **options):
    return sdd.get.dd_genes(adata, **options).join(adata.var[["cause", "changed_in", "log2fc"]].add_prefix("true_"))


def test_intervals_cover_the_true_fold_change(fits):
    genes = pd.concat(join_truth(adata, fdr=0.05) for adata in fits)
    assert genes["true_log2fc"].between(genes["log2fc_lower"], genes["log2fc_upper"]).mean() > 0.9


def test_min_log2fc_controls_the_fdr_of_its_claim(fits, assert_fdr_and_power):
    genes = pd.concat(join_truth(adata, min_log2fc=0.7) for adata in fits)
    assert_fdr_and_power([(genes["is_dd"], genes["true_log2fc"].abs() > 0.7)], min_power=0.6)


@pytest.mark.parametrize(("cause", "other"), [("composition", "expression"), ("expression", "composition")])
def test_fold_change_components_match_the_simulated_cause(fits, cause, other):
    genes = pd.concat(join_truth(adata, fdr=0.05) for adata in fits).query(f"true_cause == '{cause}'")
    genes = genes[genes["true_log2fc"].abs() > 0.15]
    assert len(genes) > 50
    size = genes["true_log2fc"].abs().mean()
    assert (genes[f"log2fc_{cause}"] - genes["true_log2fc"]).abs().mean() < 0.25 * size
    assert genes[f"log2fc_{other}"].abs().mean() < 0.15 * size


def test_a_subtype_has_its_own_significant_genes(fits, assert_fdr_and_power):
    tables = [join_truth(adata, subtype="type2") for adata in fits]
    runs = [(genes["is_dd"], genes["true_changed_in"].isin(["all", "type2"])) for genes in tables]
    assert_fdr_and_power(runs, min_power=0.6)
    cells = fits[0][(fits[0].obs["subtype"] == "type2") & (fits[0].obs["condition"] == "treated"), tables[0].index]
    np.testing.assert_allclose(tables[0]["expressing_group"], (cells.X > 0).mean(0).A1, atol=1e-6)


def test_subtype_specific_effects_are_those_in_one_subtype(fits, assert_fdr_and_power):
    runs = []
    for adata in fits:
        genes = sdd.get.subtype_effects(adata).drop_duplicates("gene")
        runs.append((genes["specific_fdr"] <= 0.05, adata.var.loc[genes["gene"], "changed_in"].str.startswith("type")))
    assert_fdr_and_power(runs, min_power=0.4)


def test_composition_and_patterns_are_the_simulated_ones(fits):
    adata = fits[0]
    table, proportions = sdd.get.composition(adata), np.asarray(adata.uns["truth"]["proportions"])
    assert (
        pd.Series(proportions[1], table.index).between(table["lower_group"] - 0.01, table["upper_group"] + 0.01).all()
    )
    is_changed = ~np.isclose(*proportions)
    np.testing.assert_array_equal(table["prob"] > 0.5, is_changed)
    assert (table.loc[is_changed, "block"].nunique(), table["block"].nunique()) == (1, 3)
    means = np.asarray(adata.uns["truth"]["means"])
    is_marker = (means[0] > 3 * means[1]) & (np.ptp(means[1:], axis=0) == 0) & (means[1] > 0.5)
    assert adata.var.loc[is_marker, "ddboost_pattern"].mode().tolist() == ["type2 = type3 = type4 < type1"]


def test_diagnostics_detect_a_misspecified_model():
    adata = simulate_dd(1000, 300, depth=3000, n_subtypes=3)
    sdd.tl.ddboost(adata, "condition")
    assert (sdd.get.diagnostics(adata)["value"].iloc[:3] > 0.9).all()
    assert sdd.get.diagnostics(adata, table="n_subtypes").index.tolist() == [1, 2, 3, 4, 5]
    adata.X.data *= (np.random.default_rng(0).random(adata.X.nnz) < 0.5) * 20
    sdd.tl.ddboost(adata, "condition")
    assert sdd.get.diagnostics(adata).loc["negative_binomial_fit", "value"] < 0.5


@pytest.mark.parametrize("unit", ["reads", "TPM"])
def test_null_with_amplified_reads(call_genes, unit):
    rng = np.random.default_rng(0)
    molecules = rng.poisson(rng.lognormal(-1.5, 1.5, 1500) * rng.lognormal(0, 0.3, (150, 1)))
    x = rng.poisson(rng.gamma(molecules * 0.7, 200)).astype(float)
    if unit == "TPM":
        x /= rng.lognormal(7, 0.7, 1500)
        x *= 1e6 / x.sum(1, keepdims=True)
    adata = ad.AnnData(x)
    adata.obs["condition"] = np.arange(150) % 3 == 0
    assert call_genes(adata, subtype_key=None, n_subtypes=5, require_direction=False).sum() <= 1
