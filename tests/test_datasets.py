import functools
import http.server
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import stats

import sc_ddboost as sdd
from sc_ddboost.datasets import _public
from sc_ddboost.datasets._simulate_dd import _draw_rows


@pytest.mark.parametrize("mean", [0.02, 0.7, 9.5, 40.0])
@pytest.mark.parametrize("dispersion", [0.01, 0.3, 3.0])
def test_counts_are_negative_binomial(mean, dispersion):
    n = 100_000
    data, *_ = _draw_rows(
        np.array([[mean]]), np.array([dispersion]), np.zeros(n, int), np.ones(n), np.random.default_rng(0)
    )
    observed = np.bincount(data.astype(int))
    observed[0] = n - len(data)
    expected = stats.nbinom.cdf(np.arange(len(observed)), 1 / dispersion, 1 / (1 + dispersion * mean))
    assert data.min() > 0
    assert np.abs(observed.cumsum() / n - expected).max() < 2 / np.sqrt(n)


def test_ground_truth_matches_counts():
    adata = sdd.datasets.simulate_dd(40_000, 200, depth=1000, markers=0.5, expression=0.1, shape=0.1, depth_ratio=2)
    values = adata.X.toarray() / adata.obs[["size_factor"]].to_numpy()
    control, treated = np.split(values, 2)
    var = adata.var
    assert control.sum(1).mean() == pytest.approx(1000, rel=0.02)
    assert adata.X[20_000:].sum() / adata.X[:20_000].sum() == pytest.approx(2, rel=0.1)
    error = np.hypot(*(stats.sem(condition) / condition.mean(0) for condition in (control, treated)))
    assert (np.abs(np.log(treated.mean(0) / control.mean(0)) - var["log2fc"] * np.log(2)) < 4.5 * error).all()
    np.testing.assert_array_equal(var["log2fc"].abs() > 1e-9, var["cause"].isin(["composition", "expression"]))
    np.testing.assert_array_equal(var["dd"], var["cause"] != "none")
    assert list(var["cause"].value_counts()[["expression", "shape"]]) == [20, 20]
    assert np.median((treated.var(0) / control.var(0))[var["cause"] == "shape"]) > 2
    assert (var["is_marker"] & ~var["dd"]).any()
    proportions = pd.crosstab(adata.obs["condition"], adata.obs["subtype"], normalize="index")
    np.testing.assert_allclose(proportions, adata.uns["truth"]["proportions"], atol=0.015)


def test_null_has_no_dd_gene_and_is_reproducible():
    first, repeated, other = (
        sdd.datasets.simulate_dd(50, 80, composition=0, expression=0, rng=seed) for seed in (1, 1, 2)
    )
    assert not first.var["dd"].any()
    assert (first.X != repeated.X).nnz == 0 < (first.X != other.X).nnz


@pytest.mark.parametrize("paired", [False, True])
def test_donors_and_groups(paired, reload):
    adata = reload(sdd.datasets.simulate_dd(3600, 200, depth=4000, n_subtypes=1, n_donors=3, paired=paired, n_groups=2))
    cells = pd.crosstab(adata.obs["donor"], adata.obs["condition"])
    assert list(cells.columns) == ["control", "treated1", "treated2"]
    assert list((cells == 400).sum(axis=1)) == ([3] * 3 if paired else [1] * 9)
    np.testing.assert_array_equal(adata.var["dd"], adata.varm["dd"].any(axis=1))
    assert not adata.varm["dd"]["treated1"].equals(adata.varm["dd"]["treated2"])
    logs = np.log(adata.X.toarray().reshape(3, 3, 400, -1).mean(2))
    effects = logs - logs.mean(1, keepdims=True)
    assert np.sqrt(1.5) * effects.std() == pytest.approx(0.2, abs=0.03)
    assert np.corrcoef(effects[0].ravel(), effects[1].ravel())[0, 1] == pytest.approx(0.67 * paired, abs=0.15)


@pytest.mark.parametrize(
    "options",
    [{"paired": True}, {"composition": 2}, {"n_subtypes": 0}, {"depth": 0}, {"proportions": [[0.5, 0.4]] * 2}],
)
def test_invalid_settings_raise(options):
    with pytest.raises(ValueError, match=r"must|needs"):
        sdd.datasets.simulate_dd(**options)


@pytest.fixture
def http_responses(tmp_path, monkeypatch, request):
    """Map file names to the bytes that a loopback server returns in place of GitHub. The cache starts empty."""
    responses = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(responses.pop(Path(self.path).name))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(_public, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        request.addfinalizer(functools.partial(setattr, sc.settings, "datasetdir", sc.settings.datasetdir))
        sc.settings.datasetdir = tmp_path / "cache"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield responses
        server.shutdown()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "source_path"),
    [
        ("kang_pbmc", "pbmc_stim.RData"),
        ("zhao_glioblastoma", "sources/glioblastoma_example_data.rda"),
        ("replogle_crispri", "sources/replogle.h5ad"),
    ],
)
def test_loader_downloads_once_and_matches_reference(http_responses, real_data, tmp_path, name, source_path):
    expected = real_data(name)
    source = Path(os.environ["SC_DDBOOST_DATA"]) / source_path
    http_responses[source.name] = source.read_bytes()
    load_dataset = getattr(sdd.datasets, name)
    load_dataset()
    assert not http_responses  # a second request would fail
    adata = load_dataset()
    assert (adata.X != expected.X).nnz == 0
    pd.testing.assert_frame_equal(adata.var, expected.var)
    if name == "kang_pbmc":  # the reference file adds model-labelled cell types
        assert list(adata.obs["condition"]) == list(expected.obs["condition"])
    else:
        pd.testing.assert_frame_equal(adata.obs, expected.obs)
    adata.write_h5ad(tmp_path / "saved.h5ad")


def test_download_with_wrong_hash_raises_and_is_not_cached(http_responses):
    http_responses["pbmc_stim.RData"] = b"other content"
    with pytest.raises(ValueError, match="SHA256"):
        sdd.datasets.kang_pbmc()
    assert not list(sc.settings.datasetdir.iterdir())
