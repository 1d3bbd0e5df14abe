"""Counts on disk, in Dask arrays and on a cluster go through the same kernels."""

import tracemalloc

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from scipy import sparse

import sc_ddboost as sdd
from sc_ddboost._network import nuisance


@pytest.fixture
def assert_same_fit(fitted_with_prior, small_prior):
    def fit_and_compare(adata):
        sdd.tl.schirm_network(adata, prior=small_prior, condition_key="condition", sample_key="donor")
        for kind in ("coexpression", "direct", "regulon"):
            expected = sdd.get.network(fitted_with_prior, kind=kind)
            pd.testing.assert_frame_equal(sdd.get.network(adata, kind=kind), expected, atol=1e-5)
        key = "schirm_network_activity"
        np.testing.assert_allclose(adata.obsm[key], fitted_with_prior.obsm[key], atol=1e-4)

    return fit_and_compare


def store_counts(adata, storage, directory):
    adata.obs["donor"] = np.arange(adata.n_obs) % 4
    if storage == "dask":
        adata.X = da.from_array(adata.X, chunks=(500, -1), asarray=False)
        return adata
    if storage == "lazy":
        adata.write_zarr(directory / "a.zarr")
        return ad.experimental.read_lazy(directory / "a.zarr")
    adata.X = {"csr": adata.X, "csc": adata.X.tocsc(), "dense": adata.X.toarray()}[storage]
    adata.write_h5ad(directory / "a.h5ad")
    return ad.read_h5ad(directory / "a.h5ad", backed="r")


@pytest.mark.parametrize("storage", ["csr", "csc", "dense", "lazy", "dask"])
def test_backed_lazy_and_dask_counts_give_the_same_network(small, assert_same_fit, tmp_path, storage):
    assert_same_fit(store_counts(small, storage, tmp_path))


class TaskRecorder(WorkerPlugin):
    def __init__(self):
        self.finished = []

    def transition(self, key, start, finish, **_):
        if finish == "memory":
            self.finished.append(str(key))


@pytest.mark.parametrize("storage", ["csr", "dask"])
def test_passes_and_target_chunks_run_on_an_active_cluster(small, assert_same_fit, tmp_path, storage):
    adata = store_counts(small, storage, tmp_path)
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        client.register_plugin(TaskRecorder(), name="recorder")
        assert_same_fit(adata)
        finished = str(client.run(lambda dask_worker: dask_worker.plugins["recorder"].finished))
    assert "regress_chunk" in finished
    assert "shrink_stratum" in finished
    assert "reduce_span" in finished


def test_memory_does_not_grow_with_the_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr(nuisance, "SUBSAMPLE_CELLS", 2000)
    monkeypatch.setattr("sc_ddboost._core.matrix.CHUNK_ENTRIES", 2**19)
    block = sdd.datasets.simulate_network(n_cells=4000, n_regulators=8, n_targets=300)
    peaks = []
    for repeats in (3, 10):
        adata = ad.concat([block] * repeats, index_unique="-")
        size = sparse.csr_array(adata.X).data.nbytes * 2
        backed = store_counts(adata, "csr", tmp_path)
        tracemalloc.start()
        sdd.tl.schirm_network(backed, backed.var_names[:8], condition_key="condition")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        backed.file.close()
    assert peaks[1] - peaks[0] < 0.25 * size
