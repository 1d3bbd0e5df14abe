"""Equivalent inputs give the same network, and invalid inputs raise an error that names the cause."""

import subprocess
import sys

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

import sc_ddboost as sdd
from sc_ddboost._network import nuisance, pipeline

REGULATORS = [f"r{j}" for j in range(8)]


def fit_edges(adata, regulators=REGULATORS, **options):
    sdd.tl.schirm_network(adata, regulators, **{"condition_key": "condition"} | options)
    return sdd.get.network(adata)


def assert_same_edges(edges, expected, atol=0.005):
    """Compare the edges that are probable in either."""
    both = edges.merge(expected, how="outer", on=["regulator", "target"]).query("prob_x > 0.1 or prob_y > 0.1")
    assert len(both) > 30
    for column in ("prob", "mean", "sd", "change", "change_prob"):
        np.testing.assert_allclose(both[f"{column}_x"], both[f"{column}_y"], atol=atol, err_msg=column)


def assert_raises_without_mutation(adata, message, regulators=REGULATORS, **options):
    before = adata.copy()
    with pytest.raises(ValueError, match=message):
        fit_edges(adata, regulators, **options)
    assert not adata.uns.keys() - before.uns.keys()
    pd.testing.assert_frame_equal(adata.obs, before.obs)


@pytest.fixture(scope="module")
def expected(fitted_source):
    return sdd.get.network(fitted_source)


@pytest.mark.parametrize(
    ("container", "dtype"),
    [(np.array, "int16"), (np.asfortranarray, "float64"), (sparse.csc_matrix, "int64"), (sparse.csr_array, "uint16")],
)
def test_any_container_and_type(small, expected, container, dtype):
    small.X = container(small.X.toarray().astype(dtype))
    pd.testing.assert_frame_equal(fit_edges(small), expected)


def test_int8_does_not_overflow(small):
    small.X = small.X.minimum(127)
    pd.testing.assert_frame_equal(fit_edges(ad.AnnData(small.X.astype("int8"), small.obs, small.var)), fit_edges(small))


@pytest.mark.parametrize("subsample", [10_000, 600])
def test_the_order_of_cells_genes_regulators_and_categories_does_not_matter(small, monkeypatch, subsample):
    monkeypatch.setattr(nuisance, "SUBSAMPLE_CELLS", subsample)
    monkeypatch.setattr(nuisance, "MIN_SUBSAMPLE_CELLS", 100)
    rng = np.random.default_rng(0)
    permuted = small[rng.permutation(small.n_obs), rng.permutation(small.n_vars)].copy()
    for column in ("condition", "cell_type"):
        permuted.obs[column] = permuted.obs[column].cat.reorder_categories(permuted.obs[column].cat.categories[::-1])
    assert_same_edges(
        fit_edges(permuted, REGULATORS[::-1], covariates="cell_type"),
        fit_edges(small, covariates="cell_type"),
        atol=0.02,
    )


def test_threads_do_not_change_the_result(small, expected):
    pd.testing.assert_frame_equal(fit_edges(small, n_jobs=3), expected, check_exact=True)


@pytest.mark.parametrize("scaled", [False, True])
def test_transformed_values_raise_and_name_the_count_layer(small, expected, scaled):
    small.layers["counts"] = small.X.copy()
    sc.pp.normalize_total(small)
    sc.pp.log1p(small)
    if scaled:
        small.X = sc.pp.scale(small.X.toarray())
    assert_raises_without_mutation(small, "layer='counts'")
    pd.testing.assert_frame_equal(fit_edges(small, layer="counts"), expected)


def test_tpm_raises(small):
    sc.pp.normalize_total(small, target_sum=1e6)
    assert_raises_without_mutation(small, "TPM.*needs counts")


def test_fractional_counts_are_analysed_and_not_rounded(small, expected):
    small.X.data *= np.random.default_rng(0).uniform(0.97, 1.03, small.X.nnz).astype("float32")
    edges = fit_edges(small)
    assert not edges["mean"].equals(expected["mean"])
    both = expected.query("prob > 0.99").merge(edges, on=["regulator", "target"])
    np.testing.assert_allclose(both["mean_x"], both["mean_y"], atol=0.05)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinite"), (-1, "negative")])
def test_invalid_values_raise(small, value, message):
    small.X.data[5] = value
    assert_raises_without_mutation(small, message)


def test_raw_is_never_chosen_implicitly_and_its_extra_genes_are_mentioned(small, expected, warnings):
    small.raw = ad.concat([small, small], axis=1, index_unique="-")
    pd.testing.assert_frame_equal(fit_edges(small), expected)
    assert "60 genes" in warnings[0]


@pytest.mark.parametrize("backed", [None, "r"])
def test_counts_in_raw_with_symbols_in_a_column(small, expected, tmp_path, backed):
    small.var["symbol"], small.var_names = small.var_names, [f"ENSG{i:011}" for i in range(60)]
    small.raw = small.copy()
    small = small[:, 10:30].copy()
    sc.pp.log1p(small)
    assert_raises_without_mutation(small, "None of the 8 regulators.*`gene_symbols`", use_raw=True)
    small.write_h5ad(tmp_path / "a.h5ad")
    edges = fit_edges(ad.read_h5ad(tmp_path / "a.h5ad", backed=backed), use_raw=True, gene_symbols="symbol")
    pd.testing.assert_frame_equal(edges, expected)


@pytest.mark.parametrize(
    ("levels", "reference", "named"),
    [(("normal", "COVID-19"), None, "normal"), ((1, 0), "1", "1"), ((1, 0), 1, "1"), ((False, True), None, "False")],
)
def test_conditions_of_any_type(small, expected, levels, reference, named):
    small.obs["condition"] = np.where(small.obs["condition"] == "control", *levels)
    before = small.obs.copy()
    edges = fit_edges(small, reference=reference)
    assert_same_edges(edges, expected)
    assert set(edges["reference"]) == {named}
    pd.testing.assert_frame_equal(small.obs, before)


@pytest.mark.parametrize("column", ["condition", "cell_type", "size_factor", "donor"])
def test_cells_with_a_missing_value_are_excluded_and_counted(small, warnings, column):
    small.obs["donor"] = np.arange(1200.0) % 4
    options = {"covariates": "cell_type", "size_factor_key": "size_factor", "sample_key": "donor"}
    without = fit_edges(small[40:].copy(), **options)
    small.obs.loc[small.obs_names[:40], column] = 0 if column == "size_factor" else np.nan
    assert_same_edges(fit_edges(small, **options), without)
    assert "40 cells" in warnings[0]
    assert small.uns["schirm_network"]["n_cells"] == 1160


def test_degenerate_covariates_give_finite_results(small, expected):
    treated = (small.obs["condition"] == "treated").to_numpy()
    kind = np.where(treated & (np.arange(1200) < 100), "treated only", "usual")
    kind[0] = "one cell"
    small.obs["kind"] = pd.Categorical(kind, ["unused", *np.unique(kind)])
    small.obs = small.obs.assign(again=small.obs["kind"], constant=3.0, umis=small.obs["size_factor"] * 1e9)
    edges = fit_edges(small, covariates=["kind", "again", "constant", "umis"])
    assert np.isfinite(edges.select_dtypes("number").to_numpy()).all()
    assert len(edges.query("fdr <= 0.05").merge(expected.query("fdr <= 0.05"), on=["regulator", "target"])) > 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition_key": "conditon"}, "Did you mean 'condition'"),
        ({"covariates": ["Cell_type"]}, "Did you mean 'cell_type'"),
        ({"reference": "contrl"}, "Did you mean 'control'"),
        ({"targets": ["T12"]}, "Did you mean 't12'"),
        ({"regulators": ["R1"]}, "Did you mean 'r1'"),
        ({"regulators": []}, "`regulators` is empty"),
        ({"targets": []}, "`targets` is empty"),
        ({"regulators": "r1", "targets": "r1"}, "no gene is its own target"),
        ({"condition_key": None, "reference": "control"}, "needs `condition_key`"),
        ({"condition_key": "one"}, "only one condition"),
        ({"covariates": "drug"}, "'drug' is collinear"),
        ({"sample_key": "drug"}, "has 1 level in the condition 'control'"),
        ({"sample_key": "barcode"}, "limit is 150"),
        ({"min_correlation": 1.5}, "`min_correlation` must be in"),
        ({"condition_key": "many", "reference": 0}, "limit is 30"),
        ({"covariates": "barcode"}, "limit is 150"),
        ({"condition_key": "unbalanced"}, "'True' has only 5 usable cells"),
    ],
    ids=str,
)
def test_invalid_options_raise_before_the_counts_are_read(small, options, message):
    index = np.arange(1200)
    small.obs = small.obs.assign(one="a", drug=small.obs["condition"].cat.codes * 2.5, many=index % 31)
    small.obs = small.obs.assign(barcode=(index % 200).astype(str), unbalanced=index < 5)
    small.X.data[:] = np.nan
    assert_raises_without_mutation(small, message, **options)


def test_too_many_regulators_raise():
    adata = ad.AnnData(sparse.csr_array((90, 3001)), obs={"condition": ["a", "b", "control"] * 30})
    assert_raises_without_mutation(adata, "limit is 3000", adata.var_names, condition_key=None)
    assert_raises_without_mutation(adata, "limit is 2666 for 3 conditions", adata.var_names[:2700])


def test_missing_and_unexpressed_genes_are_excluded_and_counted(small, expected, warnings):
    unexpressed = ad.AnnData(sparse.csr_matrix((1200, 1), dtype="float32"), small.obs[[]], pd.DataFrame(index=["off"]))
    adata = ad.concat([small, unexpressed], axis=1, merge="first")
    pd.testing.assert_frame_equal(fit_edges(adata, ["TP53", "off", *REGULATORS, "r0", "MYC"]), expected)
    result = adata.uns["schirm_network"]
    assert list(result["missing_regulators"]) == ["TP53", "MYC"]
    assert list(result["silent_regulators"]) == list(result["silent_targets"]) == ["off"]
    assert "2 are not in the data, and 1 have no counts" in warnings[0]
    assert_raises_without_mutation(adata, "None of the regulators has any counts", ["off"])
    assert_raises_without_mutation(adata, "None of the targets has any counts", targets=["off"])


def test_genes_unexpressed_in_one_condition_have_no_changed_edges(small):
    counts = small.X.toarray()
    counts[np.ix_(small.obs["condition"] == "control", [0, 20])] = 0
    small.X = counts
    edges = fit_edges(small, size_factor_key="size_factor")
    assert np.isfinite(edges.select_dtypes("number").to_numpy()).all()
    assert (edges.query("regulator == 'r0' or target == 't12'")["change_fdr"] > 0.05).all()


@pytest.mark.parametrize("seed", range(12))
def test_degenerate_data_give_valid_tables(seed):
    rng = np.random.default_rng(seed)
    n_cells, n_genes = rng.choice([20, 45, 300]), rng.choice([3, 6, 30, 300])
    rate = rng.lognormal(rng.uniform(-1, 7), 2, n_genes) * rng.lognormal(0, rng.uniform(0, 3), (n_cells, n_genes))
    counts = rng.poisson(rate)
    counts[:, 0], counts[0], counts[:, 1] = 1, counts[0] + 1, counts[:, 2] + (np.arange(n_cells) == 0)
    adata = ad.AnnData(counts.astype("float32"), obs={"half": np.arange(n_cells) % 2})
    regulators = adata.var_names[: rng.choice([1, 3, n_genes])]
    adata.obs["donor"] = rng.choice(3, n_cells, p=[0.8, 0.19, 0.01])
    prior = (
        pd.DataFrame({"source": rng.choice(["0", "1"], 30), "target": adata.var_names[:30]}) if n_genes > 6 else None
    )
    options = {"condition_key": "half" if n_cells > 20 else None, "sample_key": "donor" if n_cells > 45 else None}
    fit_edges(adata, regulators, prior=prior, **options)
    for kind in ["coexpression", "direct"] + ["regulon"] * (prior is not None):
        edges = sdd.get.network(adata, kind=kind)
        assert np.isfinite(edges.select_dtypes("number").to_numpy()).all()
        assert edges["prob"].between(0, 1).all()
        assert (edges["sd"] > 0).all()
        assert edges["fdr"].is_monotonic_increasing


def test_too_few_genes_or_cells_raise(small):
    assert_raises_without_mutation(small[:, :1].copy(), "at least 2 genes")
    assert_raises_without_mutation(small[:, :2].copy(), "from 2 genes.*`size_factor_key`")
    assert_raises_without_mutation(small[:19].copy(), "only 19 usable cells", condition_key=None)


def test_two_genes_suffice_with_size_factors(small, fitted):
    best = sdd.get.network(fitted, kind="direct").query("change_prob < 0.1").iloc[0]
    edges = fit_edges(
        small[:, [best["regulator"], best["target"]]].copy(), size_factor_key="size_factor", covariates="cell_type"
    )
    assert edges["fdr"][0] < 0.01
    assert edges["mean"][0] == pytest.approx(best["mean"], abs=0.15)


def test_duplicate_names_raise_only_if_requested(small, expected):
    small.var["symbol"] = small.var_names.str.replace("t51", "t50")
    pd.testing.assert_frame_equal(fit_edges(small, gene_symbols="symbol"), expected.replace({"target": {"t51": "t50"}}))
    assert_raises_without_mutation(small, "Several genes are named 't50'", ["t50"], gene_symbols="symbol")


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_a_view_or_a_copy_does_not_modify_the_original(fitted, expected):
    assert not fit_edges(fitted[:600]).equals(expected)
    other = sdd.tl.schirm_network(fitted, ["r0"], copy=True)
    assert set(sdd.get.network(other)["regulator"]) == {"r0"}
    pd.testing.assert_frame_equal(sdd.get.network(fitted), expected)


def test_a_second_run_replaces_the_first(fitted):
    assert "change" not in fit_edges(fitted, condition_key=None)


def test_an_interrupt_changes_nothing(fitted, expected, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "rank_edges", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_edges(fitted, ["r0"])
    pd.testing.assert_frame_equal(sdd.get.network(fitted), expected)


def test_a_script_needs_no_main_guard(small, expected, tmp_path):
    small.write_h5ad(tmp_path / "a.h5ad")
    (tmp_path / "script.py").write_text(
        "import anndata, sc_ddboost as sdd\n"
        "adata = anndata.read_h5ad('a.h5ad')\n"
        "sdd.tl.schirm_network(adata, adata.var_names[:8], condition_key='condition', n_jobs=2)\n"
        "print(len(sdd.get.network(adata)))\n"
    )
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert int(output) == len(expected)
