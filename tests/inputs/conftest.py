import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import sc_ddboost as sdd


@pytest.fixture(scope="module")
def original():
    adata = sdd.datasets.simulate_dd(600, 300, n_subtypes=3, expression=0.1, rng=1)
    adata.X.data = np.minimum(adata.X.data, 127)
    return ad.AnnData(adata.X, adata.obs[["condition", "subtype"]], adata.var[["dd"]])


@pytest.fixture
def adata(original):
    return original.copy()


@pytest.fixture
def log(caplog):
    logger = sc.settings._root_logger
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def assert_rejected():
    """Assert that a call raises `ValueError` and does not modify the AnnData."""

    def check(adata, match, tool=sdd.tl.ddboost, key="condition", **options):
        before = adata.copy()
        with pytest.raises(ValueError, match=match):
            tool(adata, key, **options)
        pd.testing.assert_frame_equal(adata.obs, before.obs)
        pd.testing.assert_frame_equal(adata.var, before.var)
        assert (set(adata.uns), set(adata.obsm)) == (set(before.uns), set(before.obsm))

    return check


@pytest.fixture(scope="session")
def compute_gene_table():
    """Fit `tl.ddboost` to a copy, with the annotated subtypes, and return its genes sorted by name."""

    def compute(adata, **options):
        result = sdd.tl.ddboost(adata, "condition", subtype_key="subtype", copy=True, **options)
        return sdd.get.dd_genes(result).sort_index()

    return compute
