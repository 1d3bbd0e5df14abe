"""Results do not depend on the caller's settings, types or execution context."""

import os
import subprocess
import sys

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from distributed import Client

import sc_ddboost as sdd
from sc_ddboost import _log
from sc_ddboost.pl._colors import get_condition_colors


def test_numpy_integers_as_options(adata, reload):
    options = {"n_subtypes": 3, "n_draws": 2, "rng": 1, "n_jobs": 1}
    expected = sdd.get.dd_genes(sdd.tl.ddboost(adata, "condition", copy=True, **options))
    sdd.tl.ddboost(adata, "condition", **{name: np.int64(value) for name, value in options.items()})
    pd.testing.assert_frame_equal(sdd.get.dd_genes(reload(adata)), expected)


def test_the_scanpy_v2_preset(adata, compute_gene_table, monkeypatch):
    expected = compute_gene_table(adata)
    monkeypatch.setattr("scanpy._settings.presets._missing_scanpy2_deps", list)  # its plots need large extras
    monkeypatch.setattr(sc.settings, "preset", sc.Preset.ScanpyV2Preview)
    pd.testing.assert_frame_equal(compute_gene_table(adata), expected)
    assert len(get_condition_colors(adata, "guide", [f"guide{index}" for index in range(30)])) == 30


def test_a_call_inside_a_dask_task(adata, compute_gene_table):
    expected = compute_gene_table(adata)
    cluster_options = {"processes": False, "n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with Client(**cluster_options) as client:
        actual = client.submit(lambda: compute_gene_table(adata), pure=False).result(timeout=120)
    pd.testing.assert_frame_equal(actual, expected)


def test_results_opened_with_read_lazy(adata, tmp_path):
    sdd.tl.ddboost(adata, "condition")
    sdd.tl.schirm_network(adata, adata.var_names[:5])
    sdd.tl.schirm(adata, adata.var_names[0], adata.var_names[1:2], method="laplace")
    adata.write_zarr(tmp_path / "result.zarr")
    lazy = ad.experimental.read_lazy(tmp_path / "result.zarr")
    for get_table in (sdd.get.dd_genes, sdd.get.composition, sdd.get.diagnostics, sdd.get.network, sdd.get.schirm):
        pd.testing.assert_frame_equal(get_table(lazy), get_table(adata))
    for plot in (sdd.pl.subtypes, sdd.pl.distributions, sdd.pl.heatmap):
        plot(lazy, show=False)
        assert any(ax.has_data() for ax in plt.gcf().axes)


@pytest.mark.parametrize(("verbosity", "expected"), [(0, []), (1, ["second"]), (2, ["first", "second"])])
def test_messages_obey_the_scanpy_verbosity(log, monkeypatch, verbosity, expected):
    monkeypatch.setattr(sc.settings, "verbosity", verbosity)
    _log.info("first", time=None)
    _log.warning("second")
    assert log.messages == expected


def test_many_groups_get_distinct_colors():
    names = [f"guide{index}" for index in range(60)]
    assert len(set(get_condition_colors(ad.AnnData(shape=(1, 1)), "guide", names))) == 60


def run_script(script, directory, **variables):
    options = {"cwd": directory, "env": os.environ | variables, "check": True, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", script], **options).stdout.split()


def test_a_fit_imports_no_plotting_library_and_has_the_scanpy_defaults(adata, tmp_path):
    adata.write_h5ad(tmp_path / "counts.h5ad")
    script = """
import sys, anndata, sc_ddboost as sdd
sdd.tl.ddboost(anndata.read_h5ad("counts.h5ad"), "condition")
print(*({"scanpy", "matplotlib.pyplot"} & set(sys.modules)), *sdd._log.get_settings())
from scanpy import settings
print(int(settings.verbosity), settings.n_jobs)
"""
    output = run_script(script, tmp_path)
    assert len(output) == 4
    assert output[:2] == output[2:]


@pytest.mark.parametrize("is_file", [False, True])
def test_scanpy_settings_from_the_environment_apply_before_its_import(tmp_path, is_file):
    if is_file:
        (tmp_path / ".env").write_text("SCANPY_N_JOBS=7")
    script = "import sc_ddboost; print(sc_ddboost._log.get_settings().n_jobs)"
    assert run_script(script, tmp_path, **({} if is_file else {"SCANPY_N_JOBS": "7"})) == ["7"]
