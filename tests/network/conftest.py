import anndata as ad
import numpy as np
import pytest
from scipy import sparse

import sc_ddboost as sdd


@pytest.fixture(scope="session")
def small_source():
    return sdd.datasets.simulate_network(1200, n_regulators=8, n_targets=52, mean_count=2, n_programs=0, n_changed=12)


@pytest.fixture
def small(small_source):
    """Counts of the regulators r0 to r7 and the targets t0 to t51, in two conditions and two cell types."""
    return small_source.copy()


@pytest.fixture(scope="session")
def fitted_source(small_source):
    return sdd.tl.schirm_network(small_source, small_source.var_names[:8], condition_key="condition", copy=True)


@pytest.fixture
def fitted(fitted_source):
    return fitted_source.copy()


@pytest.fixture(scope="session")
def small_prior(small_source):
    """The true edges of `small`, as a prior network."""
    edges = small_source.varm["beta"].rename_axis(index="target", columns="source").stack()
    return np.sign(edges[edges != 0]).rename("weight").reset_index()


@pytest.fixture(scope="session")
def fitted_with_prior(small_source, small_prior):
    """A fit with every option. Do not modify it."""
    adata = small_source.copy()
    adata.obs["donor"] = np.arange(adata.n_obs) % 4
    sdd.tl.schirm_network(adata, prior=small_prior, condition_key="condition", sample_key="donor")
    return adata


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr("sc_ddboost._log.warning", messages.append)
    return messages


@pytest.fixture(scope="session")
def permute_within_depth():
    """A function that permutes each gene's counts independently across cells of similar depth."""

    def permute(adata):
        rng, counts = np.random.default_rng(0), adata.X.toarray()
        for cells in np.array_split(np.argsort(counts.sum(1)), 40):
            counts[cells] = rng.permuted(counts[cells], axis=0)
        return ad.AnnData(sparse.csr_matrix(counts), obs=adata.obs[[]], var=adata.var[[]])

    return permute


@pytest.fixture(scope="session")
def sample_counts():
    """A function from latent log expression (cells by genes) to counts of the genes g0, g1, ..."""

    def sample(latent, rng, mean_count=2.0, **obs):
        size_factors = rng.lognormal(0, 0.3, len(latent))
        counts = sparse.csr_matrix(rng.poisson(mean_count * size_factors[:, None] * np.exp(latent)), dtype=np.float32)
        adata = ad.AnnData(counts, obs={"size_factor": size_factors, **obs})
        adata.var_names = [f"g{index}" for index in range(adata.n_vars)]
        return adata

    return sample
