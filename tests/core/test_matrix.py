"""Data on disk, in Dask arrays and on a cluster give the result of data in memory."""

import os
from functools import partial

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from scipy import sparse

import sc_ddboost as sdd
from sc_ddboost._core import matrix


@pytest.fixture(scope="module")
def simulated():
    return sdd.datasets.simulate_dd(2500, 200, n_subtypes=3, depth_ratio=1.5)


def fit_ddboost(adata):
    sdd.tl.ddboost(adata, "condition")
    return sdd.get.dd_genes(adata), adata.obs["ddboost_subtype"].to_numpy()


@pytest.fixture(scope="module")
def expected(simulated):
    return fit_ddboost(simulated.copy())


def assert_same(actual, expected):
    pd.testing.assert_frame_equal(actual[0], expected[0], atol=1e-9)
    np.testing.assert_array_equal(actual[1], expected[1])


def convert_storage(adata, storage, layout, directory):
    adata = adata.copy()
    adata.X = layout(adata.X.toarray())
    if storage == "dask":
        adata.X = da.from_array(adata.X, chunks=(300, 120), asarray=False)
        return adata
    if storage == "lazy":
        adata.write_zarr(directory / "cells.zarr")
        return ad.experimental.read_lazy(directory / "cells.zarr")
    adata.write_h5ad(directory / "cells.h5ad")
    return ad.read_h5ad(directory / "cells.h5ad", backed="r")


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
@pytest.mark.parametrize("storage", ["backed", "lazy", "dask"])
def test_same_result_in_chunks(simulated, expected, storage, layout, tmp_path, monkeypatch):
    adata = convert_storage(simulated, storage, layout, tmp_path)
    row_counts, as_chunk = [], matrix.as_chunk
    monkeypatch.setattr(matrix, "CHUNK_ENTRIES", 200 * 400)
    monkeypatch.setattr(matrix, "as_chunk", lambda rows: row_counts.append(rows.shape[0]) or as_chunk(rows))
    assert_same(fit_ddboost(adata), expected)
    assert 0 < max(row_counts) < adata.n_obs / 2
    sdd.tl.subtypes(adata, "condition", key_added="alone")
    assert len(adata.obs["alone_subtype"].cat.categories) == 3


def test_backed_calls_that_could_not_store_raise(simulated, tmp_path):
    adata = convert_storage(simulated, "backed", sparse.csr_matrix, tmp_path)
    with pytest.raises(ValueError, match="copy=False"):
        sdd.tl.ddboost(adata, "condition", copy=True)
    with pytest.raises(ValueError, match="to_memory"):
        sdd.tl.ddboost(adata[::2], "condition")


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.mark.parametrize("storage", ["backed", "lazy", "dask"])
def test_on_a_cluster(simulated, expected, client, storage, tmp_path):
    adata = convert_storage(simulated, storage, sparse.csr_matrix, tmp_path)

    def count_tasks():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    before = count_tasks()
    with client.as_current():
        assert_same(fit_ddboost(adata), expected)
    assert count_tasks() - before >= 12


def test_the_task_of_a_killed_worker_is_retried(simulated, expected, client, tmp_path, monkeypatch):
    def exit_once(marker, *arguments, **options):
        from sc_ddboost._core.totals import _add_totals

        if not marker.exists():
            marker.write_text(str(os.getpid()))
            os._exit(1)
        return _add_totals(*arguments, **options)

    monkeypatch.setattr("sc_ddboost._core.totals._add_totals", partial(exit_once, tmp_path / "died"))
    with client.as_current():
        assert_same(fit_ddboost(convert_storage(simulated, "dask", sparse.csr_matrix, tmp_path)), expected)
    assert int((tmp_path / "died").read_text()) != os.getpid()
