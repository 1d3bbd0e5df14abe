"""Data as users keep them give the result of clean data, or a message that names the cause."""

import logging
import subprocess
import sys

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

import sc_ddboost as sdd

NUMBERS = ["prob", "fdr", "prob_composition", "prob_expression", "prob_shape", "log2fc"]


def fit_genes(adata, **options):
    sdd.tl.ddboost(adata, "condition", **{"subtype_key": "subtype", **options})
    return sdd.get.dd_genes(adata)


@pytest.fixture(scope="module")
def expected(original):
    return fit_genes(original.copy())


def assert_same(actual, expected):
    pd.testing.assert_frame_equal(actual[NUMBERS].sort_index(), expected[NUMBERS].sort_index(), atol=1e-5)


@pytest.fixture(params=["ddboost", "subtypes"])
def tool(request):
    return getattr(sdd.tl, request.param)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float32", "float64"])
@pytest.mark.parametrize(
    "container", [np.asarray, np.asfortranarray, sparse.csr_array, sparse.csc_matrix, sparse.csc_array]
)
def test_containers(adata, expected, container, dtype):
    adata.X = container(adata.X.toarray().astype(dtype))
    assert_same(fit_genes(adata), expected)


def test_explicit_zeros_and_unsorted_indices(adata, expected):
    x = adata.X.toarray()
    columns = np.tile(np.arange(adata.n_vars)[::-1], adata.n_obs)
    adata.X = sparse.csr_matrix((x[:, ::-1].ravel(), columns, np.arange(adata.n_obs + 1) * adata.n_vars))
    assert_same(fit_genes(adata), expected)
    np.testing.assert_array_equal(adata.X.indices, columns)


@pytest.mark.parametrize("transform", [sc.pp.log1p, sc.pp.scale])
def test_logged_or_scaled_values_point_to_the_counts(adata, expected, tool, transform, assert_rejected):
    adata.layers["umi"], adata.raw = adata.X.copy(), adata.copy()
    sc.pp.normalize_total(adata)
    adata.X = adata.X.toarray()
    transform(adata)
    assert_rejected(adata, r"(log-transformed|negative).*layer='umi'.*use_raw=True", tool)
    assert_same(fit_genes(adata, layer="umi"), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_non_finite_and_negative_values(adata, tool, value, assert_rejected):
    adata.X.data[-1] = value
    assert_rejected(adata, "NaN or infinite|negative", tool)


def test_fractional_counts_are_not_rounded(adata, expected):
    adata.X.data *= np.random.default_rng(0).uniform(0.9, 1.1, adata.X.nnz).astype(np.float32)
    genes = fit_genes(adata).loc[expected.index]
    assert 0 < (genes["log2fc_raw"] - expected["log2fc_raw"]).abs().median() < 0.02
    assert (genes["is_dd"] == expected["is_dd"]).mean() > 0.95


def test_counts_per_ten_thousand_give_the_result_of_the_counts(adata, expected):
    sc.pp.normalize_total(adata, target_sum=1e4)
    assert (fit_genes(adata)["prob"] - expected["prob"]).abs().mean() < 2e-3


def test_raw_is_never_chosen_implicitly(adata, expected, log):
    adata.raw = ad.AnnData(np.log1p(np.ones((adata.n_obs, 500), np.float32)), obs=adata.obs[[]])
    assert_same(fit_genes(adata), expected)
    assert "300 genes of `.X`, of the 500" in log.text


def test_cellxgene_layout(adata, expected, tmp_path):
    adata.var["feature_name"] = pd.Categorical(adata.var_names)
    adata.var_names = [f"ENSG{i:05d}" for i in range(adata.n_vars)]
    adata.raw = adata.copy()
    sc.pp.log1p(adata)
    adata[:, 200:50:-1].copy().write_h5ad(tmp_path / "atlas.h5ad")
    for backed in (None, "r"):
        atlas = ad.read_h5ad(tmp_path / "atlas.h5ad", backed=backed)
        assert_same(fit_genes(atlas, use_raw=True, gene_symbols="feature_name"), expected)
        np.testing.assert_allclose(atlas.var["ddboost_prob"], expected["prob"].reindex(atlas.var["feature_name"]))


@pytest.mark.parametrize(
    ("names", "reference"),
    [
        (("normal", "COVID-19"), None),
        ((0, 1), None),
        ((1, 0), 1),
        ((1, 0), "1"),
        ((1.0, 0.0), 1),
        ((False, True), None),
    ],
)
def test_conditions_of_any_type(adata, expected, names, reference):
    column = adata.obs["condition"] = np.where(adata.obs["condition"] == "control", *names)
    dtype = adata.obs["condition"].dtype
    actual = fit_genes(adata, reference=reference)
    assert_same(actual, expected)
    assert actual.attrs["reference"] == str(names[0]).removesuffix(".0")
    assert adata.obs["condition"].dtype == dtype
    assert list(adata.obs["condition"]) == list(column)


def test_the_contrast_is_logged(adata, log):
    before, sc.settings.verbosity = sc.settings.verbosity, 2
    log.handler.setLevel(logging.INFO)
    try:
        fit_genes(adata)
    finally:
        sc.settings.verbosity = before
    assert "'treated' with 'control'" in log.text


def test_three_levels_without_a_control_need_a_reference(adata, assert_rejected):
    adata.obs["condition"] = np.resize(["x", "y", "z"], adata.n_obs)
    assert_rejected(adata, "`reference`")
    adata.obs["condition"] = pd.Categorical(adata.obs["condition"], ["y", "z", "x"], ordered=True)
    assert fit_genes(adata).attrs["reference"] == "y"


@pytest.mark.parametrize("key", ["condition", "subtype", "donor"])
def test_cells_without_a_label_are_excluded(adata, log, key):
    adata.obs["donor"], adata.obs["size"] = pd.Categorical(np.resize(list("abc"), adata.n_obs)), adata.X.sum(1).A1
    is_missing = np.arange(adata.n_obs) % 10 == 0
    options = {"sample_key": "donor", "size_factor_key": "size"}
    without = fit_genes(adata[~is_missing].copy(), **options)
    adata.obs.loc[is_missing, key] = np.nan
    assert_same(fit_genes(adata, **options), without)
    assert f"Excluding 60 cells with no label in {key!r}" in log.text
    np.testing.assert_array_equal(adata.obs["ddboost_subtype"].isna(), is_missing)


@pytest.mark.parametrize("model", ["full", "paper"])
def test_absent_unused_and_singleton_subtypes(model):
    adata = sdd.datasets.simulate_dd(1200, 400, proportions=[[0.4, 0.3, 0.3], [0.57, 0.43, 0]], expression=0)
    adata.obs["subtype"] = adata.obs["subtype"].cat.add_categories(["unused", "alone"])
    adata.obs.loc[adata.obs_names[0], "subtype"] = "alone"
    actual, means = fit_genes(adata, model=model), np.asarray(adata.uns["truth"]["means"])
    assert np.isfinite(actual.drop(columns="log2fc_raw").select_dtypes("number")).all(axis=None)
    markers = adata.var_names[(means[2] > 3 * means[:2].max(0)) & (means[2] > 1)]
    assert len(markers) > 0
    assert actual.loc[markers, "is_dd"].all()
    assert "unused" not in sdd.get.composition(adata).index


def test_misspelt_names_get_suggestions(adata, assert_rejected):
    assert_rejected(adata, "'condition'", key="Condtion")
    assert_rejected(adata, "'subtype'", subtype_key="subtyp")
    assert_rejected(adata, "'treated'", groups="treatd")
    assert_rejected(adata, "'control'", reference="contrl")
    assert_rejected(adata, "'paper'", model="papr")
    fit_genes(adata)
    with pytest.raises(ValueError, match="'treated'"):
        sdd.get.dd_genes(adata, group="treat")


def test_designs_that_cannot_be_fitted(adata, assert_rejected):
    assert_rejected(adata[adata.obs["condition"] == "control"].copy(), "only one condition")
    adata.obs["run"] = adata.obs["condition"].cat.rename_categories(["r1", "r2"])
    assert_rejected(adata, "one sample per condition", sample_key="run")
    adata.obs["mouse"] = adata.obs["run"].astype(str) + np.resize(list("abc"), adata.n_obs)
    assert_rejected(adata, "confounded", sample_key="mouse", covariates=["run"])
    assert_rejected(adata, "replicates|sample_key", sample_key="mouse", model="paper")


@pytest.mark.parametrize("name", ["Donor", "orig.ident", "SAMPLE_ID"])
def test_a_replicate_column_must_be_named(adata, expected, name, assert_rejected):
    adata.obs[name] = adata.obs["condition"]
    assert_same(fit_genes(adata), expected)
    adata.obs[name] = np.resize([1, 2], adata.n_obs)
    assert_rejected(adata, f"sample_key='{name}'.*sample_key=False")
    assert_same(fit_genes(adata, sample_key=False), expected)


@pytest.mark.parametrize("options", [{}, {"subtype_key": None}, {"model": "paper", "subtype_key": None, "n_draws": 2}])
def test_unexpressed_genes_and_empty_cells(adata, options):
    x = adata.X.toarray()
    top = x.sum(0).argmax()
    x[adata.obs["condition"] == "treated", top] = x[:, top - 1] = x[5] = 0
    adata.X = x
    actual = fit_genes(adata, **options)
    assert np.isfinite(actual.drop(columns="log2fc_raw").select_dtypes("number")).all(axis=None)
    assert actual.loc[adata.var_names[top], "log2fc"] < -4
    assert adata.var_names[top - 1] not in actual.index
    assert np.isnan(adata.var["ddboost_prob"].iloc[top - 1])
    assert not adata.var["ddboost_is_dd"].iloc[top - 1]
    assert adata.obs["ddboost_subtype"].isna().to_numpy().nonzero()[0].tolist() == [5]


@pytest.mark.parametrize("model", ["full", "paper"])
@pytest.mark.parametrize("n_genes", [1, 2, 30])
def test_small_panels(adata, model, n_genes, assert_rejected):
    adata.obs["total"] = adata.X.sum(1).A1
    panel = adata[::4, np.argsort(-adata.X.sum(0).A1)[:n_genes]].copy()
    options = {"subtype_key": None, "model": model, "n_draws": 2}
    if n_genes < 10:
        assert_rejected(panel, "Too few genes.*size_factor_key", **options)
    assert fit_genes(panel, size_factor_key="total", **options)["prob"].between(0, 1).sum() == n_genes


@pytest.mark.parametrize("model", ["full", "paper"])
def test_few_cells(adata, model, assert_rejected):
    assert fit_genes(adata[::30].copy(), subtype_key=None, model=model, n_draws=2)["prob"].between(0, 1).all()
    assert_rejected(adata[::100].copy(), "too few cells", model=model)


def test_size_factors_are_honoured(adata):
    adata.obs["size"] = adata.X.sum(1).A1 * np.where(adata.obs["condition"] == "treated", 2, 1)
    actual = fit_genes(adata, size_factor_key="size")
    assert actual.loc[actual["is_dd"], "log2fc"].median() == pytest.approx(-1, abs=0.15)


def test_a_mask_changes_only_the_tested_genes(adata, expected):
    adata.var["chosen"] = np.arange(adata.n_vars) % 7 == 0
    actual = fit_genes(adata, mask_var="chosen")
    assert set(actual.index) == set(adata.var_names[adata.var["chosen"]]) & set(expected.index)
    np.testing.assert_allclose(actual["prob"], expected.loc[actual.index, "prob"])
    assert actual["fdr"].iloc[-1] == pytest.approx(actual["lfsr"].mean())
    assert adata.var.loc[~adata.var["chosen"], "ddboost_prob"].isna().all()


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_duplicate_gene_names(adata, expected):
    order = adata.var_names
    adata.var_names = [f"g{i // 2}" for i in range(adata.n_vars)]
    assert len(fit_genes(adata)) == len(expected)
    np.testing.assert_allclose(adata.var["ddboost_prob"], expected["prob"].reindex(order))


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_the_parent_of_a_view_is_untouched(adata, tool):
    fit_genes(adata)
    before = adata.copy()
    view = adata[:500]
    tool(view, "condition", n_subtypes=2)
    assert view.uns["ddboost"]["params"]["n_subtypes"] == 2
    pd.testing.assert_frame_equal(adata.obs, before.obs)
    pd.testing.assert_frame_equal(sdd.get.dd_genes(adata), sdd.get.dd_genes(before))
    assert not adata.obsm


def test_copy_leaves_the_input(adata, original, tool):
    result = tool(adata, "condition", copy=True, key_added="mine")
    assert "mine_subtype" in result.obs
    assert (list(adata.obs), list(adata.var), dict(adata.uns)) == (list(original.obs), list(original.var), {})


def test_a_second_run_leaves_nothing_stale(adata):
    fit_genes(adata, subtype_key=None)
    adata.uns["ddboost_subtype_colors"] = ["red"] * 3
    adata.obs["condition"] = np.resize(["control", "a", "b"], adata.n_obs)
    fit_genes(adata)
    assert (list(adata.var), list(adata.uns), list(adata.obsm)) == (["dd"], ["ddboost"], [])


def test_subtypes_feed_ddboost(adata):
    sdd.tl.subtypes(adata, "condition", n_subtypes=5)
    before = adata.obs.copy()
    fit_genes(adata, subtype_key="ddboost_subtype")
    pd.testing.assert_frame_equal(adata.obs.drop(columns="ddboost_size_factor"), before)
    assert "X_ddboost" in adata.obsm


def test_an_interrupt_changes_nothing(adata, original, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("sc_ddboost.tl._ddboost.write_results", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_genes(adata, subtype_key=None)
    assert (list(adata.obs), list(adata.var), dict(adata.uns), list(adata.obsm)) == (list(original.obs), ["dd"], {}, [])


def test_limits(adata, assert_rejected):
    assert_rejected(adata, 'limit of 9.*model="full"', model="paper", n_subtypes=10)
    adata.obs["many"] = np.arange(adata.n_obs) // 2
    assert_rejected(adata, "limit of 200", subtype_key="many")
    large = ad.AnnData(sparse.csr_matrix((12_000, 30_000), dtype=np.float32))
    for name, levels in {"condition": 2, "cell": 12_000, "unit": 6000, "guide": 1000, "type": 7}.items():
        large.obs[name] = np.arange(12_000) % levels
    assert_rejected(large, "limit of 5000", model="paper")
    assert_rejected(large, "limit is 10,000", sample_key="cell")
    assert_rejected(large, "GB.*coarser `subtype_key`", sample_key="unit", subtype_key="type")
    assert_rejected(large, "limit of 200.*`groups`", key="guide", reference="rest")


def test_representations(assert_rejected):
    adata = sdd.datasets.simulate_dd(400, 500, n_subtypes=3, depth=5000)
    sdd.tl.subtypes(adata, "condition")
    points = adata.obsm["X_mine"] = adata.obsm["X_ddboost"]
    adata.obsp["between"] = np.linalg.norm(points[:, None] - points, axis=2)
    for key in ("X_mine", "between"):
        sdd.tl.subtypes(adata, use_rep=key)
        table = pd.crosstab(adata.obs["ddboost_subtype"], adata.obs["subtype"])
        assert table.shape == (3, 3)
        assert table.max(axis=1).sum() > 0.95 * adata.n_obs
    adata.obsp["graph"] = sparse.csr_matrix(adata.obsp["between"] * (adata.obsp["between"] < 0.5))
    assert_rejected(adata, "neighbour graph", use_rep="graph")


def test_a_plain_script_works_and_does_not_load_pymc(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, sc_ddboost as sdd\n"
        "sdd.tl.ddboost(sdd.datasets.simulate_dd(200, 100), 'condition', n_jobs=2)\n"
        "print('pymc' in sys.modules)"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout == "False\n"
