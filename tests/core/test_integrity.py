import anndata as ad
import h5py
import numpy as np
import pytest
import zarr
from scipy import sparse

import sc_ddboost as sdd
from sc_ddboost._cli.main import main


@pytest.fixture
def adata():
    return sdd.datasets.simulate_dd(200, 100, n_subtypes=2)


READERS = {
    "memory": ad.read_h5ad,
    "backed": lambda path: ad.read_h5ad(path, backed="r"),
    "lazy": ad.experimental.read_lazy,
}


@pytest.mark.parametrize("storage", READERS)
@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("index", [-1, 200, 2**30])
def test_an_index_out_of_range_is_rejected(adata, tmp_path, storage, layout, index):
    adata.X = adata.X.asformat(layout)
    adata.write_h5ad(tmp_path / "data.h5ad")
    with h5py.File(tmp_path / "data.h5ad", "r+") as file:
        file["X/indices"][500] = index
    with pytest.raises(ValueError, match=f"invalid (row|column) index {index}"):
        sdd.tl.ddboost(READERS[storage](tmp_path / "data.h5ad"), "condition")


def test_an_invalid_index_pointer_is_rejected(adata):
    adata.X.indptr[5] = 2**30
    with pytest.raises(ValueError, match="`indptr`"):
        sdd.tl.schirm_network(adata, adata.var_names[:5])


def write_incomplete_store(adata, path, array_name):
    adata.X = adata.X.toarray() if array_name == "X" else sparse.csr_matrix(adata.X)
    adata.write_zarr(path)
    root = zarr.open_group(path, mode="r+", use_consolidated=False)
    values, attributes = root[array_name][...], dict(root[array_name].attrs)
    chunks = (len(values) // 4, *values.shape[1:])
    root.create_array(array_name, data=values, chunks=chunks, attributes=attributes, overwrite=True)
    zarr.consolidate_metadata(path)
    (path / array_name / "c" / "/".join(["1"] + ["0"] * (values.ndim - 1))).unlink()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("array_name", ["X", "X/data", "X/indices"])
def test_a_zarr_store_that_lacks_a_chunk_is_rejected(adata, tmp_path, array_name, capsys):
    path = tmp_path / "data.zarr"
    write_incomplete_store(adata, path, array_name)
    with pytest.raises(ValueError, match="lacks a chunk"):
        sdd.tl.ddboost(ad.experimental.read_lazy(path), "condition")
    assert main(["run", str(path), "--condition", "condition", "-o", str(tmp_path / "out")]) == 1
    assert "lacks a chunk" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_indices_that_were_loaded_from_a_missing_chunk_are_rejected(adata, tmp_path):
    write_incomplete_store(adata, tmp_path / "data.zarr", "X/indices")
    loaded = ad.read_zarr(tmp_path / "data.zarr")
    assert np.count_nonzero(loaded.X.indices == 0) > loaded.n_obs
    with pytest.raises(ValueError, match="Zarr chunk is missing"):
        sdd.tl.ddboost(loaded, "condition")
