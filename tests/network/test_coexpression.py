"""Latent co-expression against the simulated correlations, and on real cells."""

import numpy as np
import pytest

import sc_ddboost as sdd


def simulate_correlated_genes(rng, n_cells, n_genes=200):
    """Return latent expression with three sparse factors, and its correlation matrix."""
    loadings = rng.normal(0, 0.45, (3, n_genes)) * (rng.random((3, n_genes)) < 0.3)
    covariance = loadings.T @ loadings + 0.2 * np.eye(n_genes)
    sd = np.sqrt(np.diag(covariance))
    latent = rng.normal(size=(n_cells, 3)) @ loadings + rng.normal(0, np.sqrt(0.2), (n_cells, n_genes))
    return latent, covariance / np.outer(sd, sd), sd


def get_indices(edges):
    return tuple(edges[end].str[1:].astype(int).to_numpy() for end in ("regulator", "target"))


@pytest.mark.parametrize(
    ("n_cells", "mean_count", "min_correlation"), [(1500, 0.3, 0.1), (1500, 5, 0), (12000, 2, 0.3)]
)
def test_fdr_and_effects_are_calibrated(sample_counts, n_cells, mean_count, min_correlation):
    rng = np.random.default_rng(0)
    latent, correlation, sd = simulate_correlated_genes(rng, n_cells)
    adata = sample_counts(latent, rng, mean_count)
    options = {"min_correlation": min_correlation, "size_factor_key": "size_factor"}
    sdd.tl.schirm_network(adata, adata.var_names[:60], **options)
    edges = sdd.get.network(adata, fdr=0.05)
    regulator, target = get_indices(edges)
    truth = correlation[regulator, target]
    is_true = truth * np.sign(edges["mean"]) > min_correlation
    assert 1 - is_true.mean() < 0.06
    assert is_true.sum() > 0.25 * (np.abs(correlation[:60]) > max(min_correlation, 0.1)).sum()
    assert np.median((edges["correlation"] / truth)[is_true]) == pytest.approx(1, abs=0.15)
    slope = truth * sd[target] / sd[regulator]
    assert (abs(edges["mean"] - slope) < 2 * edges["sd"])[is_true].mean() > 0.85


def test_a_dominant_gene_does_not_correlate_the_others_through_the_size_factors(sample_counts):
    rng = np.random.default_rng(0)
    latent = rng.normal(0, 0.4, (3000, 300))
    latent[:, -1] = 5.5 + rng.normal(0, 0.6, 3000)
    adata = sample_counts(latent, rng)
    sdd.tl.schirm_network(adata, adata.var_names[:40], adata.var_names[:-1])
    assert sdd.get.network(adata, fdr=0.05).empty


def test_a_change_of_correlation_is_found_and_a_change_of_mean_or_depth_is_not(sample_counts):
    rng = np.random.default_rng(0)
    latent, correlation, sd = simulate_correlated_genes(rng, 8000)
    is_treated = np.arange(8000) % 2 == 1
    latent[is_treated, :10] *= -1
    latent[is_treated] += rng.normal(-0.5, 0.5, 200)
    adata = sample_counts(latent, rng, condition=np.where(is_treated, "treated", "control"))
    sdd.tl.schirm_network(adata, adata.var_names[:40], condition_key="condition", size_factor_key="size_factor")
    edges = sdd.get.network(adata, change_fdr=0.05)
    regulator, target = get_indices(edges)
    slope = correlation[regulator, target] * sd[target] / sd[regulator]
    change = -2 * slope * ((regulator < 10) != (target < 10))
    assert len(edges) > 200
    assert (change * edges["change"] <= 0).mean() < 0.05
    assert (abs(edges["change"] - change) < 2 * edges["change_sd"]).mean() > 0.85
    assert np.corrcoef(edges["mean_reference"], slope)[0, 1] > 0.95


def test_the_order_of_the_genes_does_not_change_the_strata(monkeypatch):
    monkeypatch.setattr("sc_ddboost._network.coexpression.MAX_FITTED_ESTIMATES", 500)
    monkeypatch.setattr("sc_ddboost._network.coexpression.MIN_STRATUM_PAIRS", 1000)
    adata = sdd.datasets.simulate_network(1000, n_regulators=20, n_targets=180, mean_count=2)
    tables = []
    for order in (slice(None), slice(None, None, -1)):
        result = sdd.tl.schirm_network(adata[:, order].copy(), adata.var_names[:20][order], copy=True)
        tables.append(sdd.get.network(result).query("prob > 0.3").set_index(["regulator", "target"])["prob"])
    assert len(tables[0]) > 200
    assert tables[0].index.is_unique
    assert tables[0].sub(tables[1], fill_value=0.3).abs().max() < 0.01


def test_interferon_edges_are_found_in_real_cells_and_not_in_permuted_genes(real_data, permute_within_depth):
    adata = real_data("kang_pbmc")
    adata = adata[:, np.argsort(-np.ravel(adata.X.sum(0)))[:1500]].copy()
    regulators = adata.var_names[::20].union(["IRF7"])
    permuted = sdd.tl.schirm_network(permute_within_depth(adata), regulators, copy=True)
    assert len(sdd.get.network(permuted, fdr=0.05)) <= 3
    sdd.tl.schirm_network(adata, regulators, covariates=["condition", "cell_type"])
    assert "ISG15" in set(sdd.get.network(adata, fdr=0.05).query("regulator == 'IRF7' and mean > 0")["target"])
