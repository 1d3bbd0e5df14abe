"""Non-RNA features, genes that an outer join filled with zeros, and repeated cells take no part in any tool."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sc_ddboost as sdd


def compute_subtypes(adata):
    return sdd.tl.subtypes(adata, "condition", copy=True).obs[["ddboost_subtype"]]


def compute_network(adata):
    return sdd.get.network(sdd.tl.schirm_network(adata, adata.var_names[:5], copy=True))


def compute_regression(adata):
    target, regulator = adata.var_names[np.argsort(-adata.X[:, :50].sum(0).A1)[:2]]
    return sdd.get.schirm(sdd.tl.schirm(adata, target, [regulator], method="laplace", copy=True))


@pytest.fixture(params=["ddboost", "subtypes", "network", "regression"])
def compute_table(request, compute_gene_table):
    tools = {"subtypes": compute_subtypes, "network": compute_network, "regression": compute_regression}
    return tools.get(request.param, compute_gene_table)


def zero_genes(adata, cell_mask, genes):
    counts = adata.X.toarray()
    counts[np.ix_(cell_mask, genes)] = 0
    adata.X = sparse.csr_matrix(counts)


def test_other_feature_types_are_excluded(adata, compute_table, log):
    expected = compute_table(adata)
    depth = np.where(adata.obs["condition"] == "treated", 200, 20)[:, None]
    antibodies = ad.AnnData(sparse.csr_matrix(np.random.default_rng(0).poisson(depth, (600, 20))), adata.obs[[]])
    parts = {"Gene Expression": adata, "Antibody Capture": antibodies}
    combined = ad.concat(parts, axis=1, label="feature_types", merge="first")
    pd.testing.assert_frame_equal(compute_table(combined), expected, atol=1e-4)
    assert "20 'Antibody Capture'" in log.text


def test_gene_biotypes_are_not_feature_types(adata, compute_gene_table):
    expected = compute_gene_table(adata)
    adata.var["feature_type"] = np.resize(["protein_coding", "lncRNA"], adata.n_vars)
    pd.testing.assert_frame_equal(compute_gene_table(adata), expected)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_genes_that_a_batch_lacks_are_excluded(adata, compute_table, log):
    adata.obs["batch"] = adata.obs["condition"]
    adata.X[-1] = 1  # a gene that the batch lacks by chance would be excluded too
    expected = compute_table(adata[:, :250].copy())
    zero_genes(adata, adata.obs["condition"] == "treated", np.arange(250, 300))
    pd.testing.assert_frame_equal(compute_table(adata), expected, atol=1e-4)
    assert "outer join" in log.text


def test_samples_that_were_filtered_separately_give_no_false_genes(compute_gene_table, log):
    adata = sdd.datasets.simulate_dd(1200, 2000, depth=300, composition=0, expression=0)
    is_treated = adata.obs["condition"] == "treated"
    parts = [adata[~is_treated], adata[is_treated][::3]]
    parts = [part[:, part.X.getnnz(0) >= 10] for part in parts]
    table = compute_gene_table(ad.concat(parts, join="outer"))
    assert set(table.index) == set(parts[0].var_names) & set(parts[1].var_names)
    assert table["is_dd"].sum() <= 1
    assert "outer join" in log.text


def test_on_off_genes_are_called(adata, compute_gene_table):
    genes = np.argsort(-adata.X.sum(0).A1)[20:32]
    zero_genes(adata, adata.obs["condition"] == "treated", genes)
    assert compute_gene_table(adata).loc[adata.var_names[genes], "is_dd"].all()


def test_the_measured_column_replaces_the_detection(adata, compute_gene_table):
    zero_genes(adata, adata.obs["condition"] == "treated", np.arange(250, 300))
    adata.var["measured_in_all_samples"] = np.arange(adata.n_vars) > 0
    assert set(compute_gene_table(adata).index) == set(adata.var_names[1:])


def test_repeated_cells_count_once(adata, log):
    combined = ad.concat([adata, adata[::2]], index_unique="-")
    combined.obs["is_primary_data"] = np.arange(combined.n_obs) < adata.n_obs
    sdd.tl.ddboost(combined, "condition", subtype_key="subtype")
    np.testing.assert_array_equal(combined.obs["ddboost_subtype"].notna(), combined.obs["is_primary_data"])
    assert "300 repeated cells" in log.text
    assert "no counts" not in log.text
    combined.obs["is_primary_data"] = False
    sdd.tl.ddboost(combined, "condition", subtype_key="subtype")
    assert combined.obs["ddboost_subtype"].notna().all()
