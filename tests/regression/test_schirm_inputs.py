"""Every input representation gives the same result, or an error that names the cause."""

import subprocess
import sys

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

import sc_ddboost as sdd
from sc_ddboost._core.matrix import CountMatrix
from sc_ddboost._regression import pipeline as fitting


@pytest.fixture
def expected_table(adata, fit_target):
    return fit_target(adata.copy(), covariates="cell_type")


def log_transform(view):
    adata = view.copy()
    sc.pp.log1p(adata)
    return adata


def assert_close(table, expected):
    np.testing.assert_allclose(table[["mean", "sd"]], expected[["mean", "sd"]], atol=1e-3)


@pytest.fixture
def assert_raises_without_mutation(fit_target):
    def check(adata, match, *args, **options):
        with pytest.raises(ValueError, match=match):
            fit_target(adata, *args, **options)
        assert "schirm" not in adata.uns

    return check


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("kind", [np.array, sparse.csr_matrix, sparse.csc_matrix, sparse.csr_array, sparse.csc_array])
def test_any_container_and_type(adata, fit_target, kind, dtype):
    counts = adata.X.toarray().clip(max=127)
    adata.X = counts
    other = ad.AnnData(kind(counts.astype(dtype)), obs=adata.obs, var=adata.var)
    pd.testing.assert_frame_equal(fit_target(other), fit_target(adata), check_exact=True)


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, lambda x: x.toarray()])
@pytest.mark.parametrize("storage", ["backed", "lazy", "dask"])
def test_data_on_disk_or_in_dask(adata, fit_target, expected_table, tmp_path, storage, layout):
    adata.X = layout(adata.X)
    if storage == "backed":
        adata.write_h5ad(tmp_path / "a.h5ad")
        adata = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    elif storage == "lazy":
        adata.write_zarr(tmp_path / "a.zarr")
        adata = ad.experimental.read_lazy(tmp_path / "a.zarr")
    else:
        adata.X = da.from_array(adata.X, chunks=(70, -1), asarray=False)
    before = type(adata.X)
    pd.testing.assert_frame_equal(fit_target(adata, covariates="cell_type"), expected_table, check_exact=True)
    assert type(adata.X) is before


def test_order_of_cells_and_of_levels(adata, fit_target):
    adata.obs["batch"] = pd.Categorical(np.resize([*"aaabbc"], adata.n_obs))
    shuffled = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    shuffled.obs["batch"] = shuffled.obs["batch"].cat.reorder_categories([*"cab"])
    assert_close(*(fit_target(a, covariates=["cell_type", "batch"]) for a in (shuffled, adata)))


@pytest.mark.parametrize("scale", [False, True])
def test_logged_or_scaled_values_raise_and_name_count_layer(
    adata, fit_target, expected_table, assert_raises_without_mutation, scale
):
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    if scale:
        adata.X = sc.pp.scale(adata.X.toarray())
    assert_raises_without_mutation(adata, f"{'negative' if scale else 'log-transformed'}.*layer='counts'")
    pd.testing.assert_frame_equal(fit_target(adata, covariates="cell_type", layer="counts"), expected_table)


def test_fractional_counts_are_not_rounded(adata, fit_target, expected_table):
    adata.X.data += np.random.default_rng(0).uniform(-0.3, 0.3, adata.X.nnz).astype(np.float32)
    difference = (fit_target(adata, covariates="cell_type")["mean"] - expected_table["mean"]).abs().max()
    assert 1e-3 < difference < 0.15


@pytest.mark.parametrize("unit", ["TPM", "FPKM"])
def test_tpm_and_fpkm_raise(assert_raises_without_mutation, unit):
    adata = sdd.datasets.simulate_schirm(n_background=500)
    counts = adata.X.toarray()
    per_length = counts / np.random.default_rng(0).lognormal(0.5, 0.7, adata.n_vars)
    adata.X = 1e6 * per_length / (per_length if unit == "TPM" else counts).sum(1, keepdims=True)
    assert_raises_without_mutation(adata, "TPM, FPKM.*needs counts")


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinite"), (-1, "negative")])
def test_non_finite_or_negative_values_raise(adata, assert_raises_without_mutation, value, cause):
    adata.X.data[-1] = value
    assert_raises_without_mutation(adata, cause)


def test_raw_is_never_chosen_implicitly(adata, fit_target, expected_table):
    adata.raw = log_transform(adata[:, 2:])
    pd.testing.assert_frame_equal(fit_target(adata, covariates="cell_type"), expected_table)


@pytest.mark.parametrize("backed", [None, "r"])
def test_counts_in_raw_with_symbols_in_a_column(adata, fit_target, expected_table, tmp_path, backed):
    adata.var["feature_name"] = adata.var_names
    adata.var_names = [f"ENSG{i}" for i in range(adata.n_vars)]
    adata.raw = adata.copy()
    log_transform(adata[:, 2:30]).write_h5ad(tmp_path / "a.h5ad")
    adata = ad.read_h5ad(tmp_path / "a.h5ad", backed=backed)
    pd.testing.assert_frame_equal(
        fit_target(adata, covariates="cell_type", use_raw=True, gene_symbols="feature_name"), expected_table
    )


def test_gene_subset_warns_and_uses_user_size_factors(adata, fit_target, monkeypatch):
    warnings = []
    monkeypatch.setattr(sdd._log, "warning", warnings.append)
    adata.obs["total"] = adata.X.toarray().sum(1)  # on a scale of its own
    adata.raw = adata.copy()
    options = {"covariates": "cell_type", "adjust_confounders": False}
    assert_close(fit_target(adata[:, :4].copy(), size_factor_key="total", **options), fit_target(adata, **options))
    assert "4 genes" in warnings[0]


@pytest.mark.parametrize("levels", [(3, 7), (False, True), ("b", "a"), (0.0, 1.0)])
def test_covariates_of_any_type(adata, fit_target, expected_table, levels):
    adata.obs["group"] = np.array(levels)[adata.obs["cell_type"].cat.codes]
    before = adata.obs.copy()
    assert_close(fit_target(adata, covariates="group"), expected_table)
    pd.testing.assert_frame_equal(adata.obs, before)


def test_a_control_level_is_the_reference(adata, fit_target):
    adata.obs["disease"] = adata.obs["cell_type"].cat.rename_categories(["COVID-19", "normal"])
    fit_target(adata, covariates="disease")
    table = sdd.get.schirm(adata, covariates=True)
    assert (table.index[0], table["reference"].iloc[0]) == ("disease[COVID-19]", "normal")


def test_cells_with_missing_covariate_or_no_counts_are_excluded(adata, fit_target, monkeypatch):
    warnings = []
    monkeypatch.setattr(sdd._log, "warning", warnings.append)
    adata.X = adata.X.toarray()
    adata.X[:3] = 0
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.set_categories(["empty", "type1", "type2", "unused"])
    adata.obs.loc[adata.obs_names[:3], "cell_type"] = "empty"
    adata.obs.loc[adata.obs_names[3:10], "cell_type"] = np.nan
    assert_close(fit_target(adata, covariates="cell_type"), fit_target(adata[10:].copy(), covariates="cell_type"))
    assert "10 cells" in warnings[0]


def test_singleton_level_and_unexpressed_gene_give_finite_effects(adata, fit_target):
    adata.X = adata.X.toarray()
    adata.X[adata.obs["cell_type"] == "type2", 3] = 0
    adata.obs["batch"] = ["lone"] + ["main"] * (adata.n_obs - 1)
    assert np.isfinite(fit_target(adata, covariates=["cell_type", "batch"])[["mean", "sd"]]).all(axis=None)
    effect = sdd.get.schirm(adata, covariates=True).loc["cell_type[type2]"].iloc[0]
    assert -15 < effect["lower"] < effect["upper"] < -2


def test_a_constant_covariate_changes_nothing(adata, fit_target):
    adata.obs = adata.obs.assign(batch="one", dose=2.5)
    pd.testing.assert_frame_equal(fit_target(adata, covariates=["batch", "dose"]), fit_target(adata))


def test_a_collinear_covariate_changes_nothing(adata, fit_target):
    adata.obs["cluster"] = adata.obs["cell_type"].astype(str) + np.resize([*"ab"], adata.n_obs)
    adata.obs["age"] = np.arange(adata.n_obs)
    expected = fit_target(adata, covariates=["age", "cluster"])
    pd.testing.assert_frame_equal(fit_target(adata, covariates=["cell_type", "age", "cluster"]), expected)


def test_unexpressed_gene_raises_only_if_requested(adata, fit_target, assert_raises_without_mutation):
    adata.X = adata.X.toarray()
    adata.X[:, 2] = 0
    assert_raises_without_mutation(adata, "no counts of 'R3'")
    assert_raises_without_mutation(adata, "no counts of 'R3'", "R3", ["R1"])
    assert np.isfinite(fit_target(adata, regulators=["R1", "R2"], model="paper")["mean"]).all()


@pytest.mark.parametrize("model", ["full", "paper"])
def test_tiny_panels_and_few_cells(adata, fit_target, assert_raises_without_mutation, model):
    assert_raises_without_mutation(adata[:, ["target"]].copy(), "empty", regulators=[], model=model)
    assert_raises_without_mutation(adata[:5].copy(), "Too few cells: 5", model=model)
    pair = adata[:20, ["R1", "target"]].copy()
    assert np.isfinite(fit_target(pair, regulators="R1", size_factor_key="size_factor", model=model)["sd"]).all()
    assert np.isfinite(fit_target(adata[:20, :30].copy(), model=model)["sd"]).all()


def test_a_panel_of_only_the_genes_of_the_fit_needs_size_factors(adata, assert_raises_without_mutation):
    assert_raises_without_mutation(adata[:, :4].copy(), "size_factor_key")


def test_duplicate_names_raise_only_if_requested(adata, fit_target, expected_table, assert_raises_without_mutation):
    adata.var_names = [*adata.var_names[:-2], "twin", "twin"]
    assert_raises_without_mutation(adata, "Several genes are named 'twin'", regulators=["twin"])
    pd.testing.assert_frame_equal(
        fit_target(adata, regulators=["R1", "R2", "R1", "R3"], covariates="cell_type"), expected_table
    )


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_view_does_not_mutate_parent(adata, fit_target):
    before = fit_target(adata)
    view = adata[:100]
    fit_target(view, "R1", ["R2"])
    assert not fit_target(view).equals(before)
    pd.testing.assert_frame_equal(sdd.get.schirm(adata), before)


def test_failed_fit_preserves_earlier_result(adata, fit_target, monkeypatch):
    before = fit_target(adata)
    monkeypatch.setattr(fitting, "fit_laplace", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit_target(adata, regulators=["R1"])
    pd.testing.assert_frame_equal(sdd.get.schirm(adata), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "targte"}, "Did you mean 'target'"),
        ({"regulators": ["r1"]}, "Did you mean 'R1'"),
        ({"covariates": "celltype"}, "Did you mean 'cell_type'"),
        ({"regulators": ["R1", "target"]}, "among its own regulators"),
        ({"regulators": [f"G{j + 1}" for j in range(51)]}, "limit is 50.*schirm_network"),
        ({"model": "paper", "covariates": "cell_type"}, "does not support `covariates`"),
        ({"model": "ful"}, "Did you mean 'full'"),
        ({"method": "NUTS"}, "Did you mean 'nuts'"),
        ({"chains": 1}, "at least 2"),
        ({"priors": {"alpha_sd": 1}}, "Only `model='paper'`"),
        ({"priors": {"beta_sd": 0}}, "must be positive"),
    ],
)
def test_invalid_options_raise_before_counts_are_read(
    adata, assert_raises_without_mutation, monkeypatch, options, message
):
    monkeypatch.delattr(CountMatrix, "reduce_chunks")
    assert_raises_without_mutation(adata, message, **options)


def test_too_many_effects_raise(adata, assert_raises_without_mutation):
    adata.obs["guide"] = pd.Categorical(np.arange(adata.n_obs) % 100)
    assert_raises_without_mutation(
        adata, "limit is 2000.*Merge levels", regulators=adata.var_names[4:30], covariates="guide"
    )


def test_script_needs_no_main_guard_and_does_not_import_pymc(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, sc_ddboost as sdd\n"
        "adata = sdd.datasets.simulate_schirm(n_background=50)\n"
        "sdd.tl.schirm(adata, 'target', ['R1'], method='laplace', n_jobs=2)\n"
        "sdd.tl.schirm(adata, 'target', ['R1'], model='paper', n_jobs=2)\n"
        "print('pymc' in sys.modules, sdd.get.schirm(adata).index[0])\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "R1"]
