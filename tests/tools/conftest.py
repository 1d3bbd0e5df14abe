import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse


@pytest.fixture(scope="session")
def simulate_counts():
    """Draw 200 genes for the cells of `obs`. Each of `effects` adds its log2 fold change by cell to 20 genes."""

    def simulate(obs, *effects, seed=0):
        rng = np.random.default_rng(seed)
        subtype = rng.integers(2, size=len(obs))
        log2_mean = rng.normal(1.5, 1, 200) + rng.normal(0, 0.5, (2, 200))[subtype]
        if "donor" in obs:
            donor, names = pd.factorize(obs["donor"])
            log2_mean += rng.normal(0, 0.15, (len(names), 200))[donor]
        for index, effect in enumerate(effects):
            log2_mean[:, 20 * index : 20 * index + 20] += np.outer(effect, np.resize([1, -1], 20))
        counts = sparse.csr_matrix(rng.poisson(rng.gamma(5, 2**log2_mean / 5)).astype(np.float32))
        obs = obs.assign(subtype=np.array(["T", "B"])[subtype]).rename(index=str)
        return ad.AnnData(counts, obs, pd.DataFrame(index=[f"g{index:03}" for index in range(200)]))

    return simulate


@pytest.fixture(scope="session")
def trial(simulate_counts):
    """12 donors with 2 visits. Genes 0-19 change with age, 20-39 at the second visit, and 40-59 then under the drug."""
    donor, visit = np.divmod(np.arange(1200) // 50, 2)
    obs = pd.DataFrame(
        {
            "donor": [f"d{index}" for index in donor],
            "arm": np.array(["drug", "placebo"])[donor % 2],
            "age": 20.0 + 5 * donor,
            "visit": np.array(["baseline", "week 2"])[visit],
        }
    )
    return simulate_counts(obs, 0.03 * (obs["age"] - 50), visit, visit * (obs["arm"] == "drug"))


@pytest.fixture(scope="session")
def screen(simulate_counts):
    """Control guides, and 4 targets with 2 guides each, in 3 batches. A changes genes 0-19, and B genes 20-39."""
    guide, cell = np.divmod(np.arange(1440), 60)
    target = np.array(["A", "B", "C", "D", *["non-targeting"] * 8])[guide // 2]
    obs = pd.DataFrame({"target": target, "guide": [f"sg{index}" for index in guide], "batch": cell % 3})
    return simulate_counts(obs.astype("category"), 1.5 * (target == "A"), 1.0 * (target == "B"))
