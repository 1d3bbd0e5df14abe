import anndata as ad
import numpy as np
import pytest
from scipy import sparse, stats

import sc_ddboost as sdd

TARGET_FDR = 0.05


@pytest.fixture(scope="session")
def call_genes():
    """Fit in place, with the subtypes in `.obs["subtype"]` by default, and return the mask of significant genes."""

    def fit_and_select(adata, *, require_direction=True, **options):
        sdd.tl.ddboost(adata, "condition", **({"subtype_key": "subtype"} | options))
        return adata.var_names.isin(sdd.get.dd_genes(adata, fdr=TARGET_FDR, require_direction=require_direction).index)

    return fit_and_select


@pytest.fixture(scope="session")
def assert_fdr_and_power():
    """Pool (is_called, is_dd) masks. False calls may exceed the target by binomial noise, and never reach 8%."""

    def assert_pooled_rates(runs, *, min_power):
        is_called, is_dd = np.hstack([np.array(run, bool) for run in runs])
        n_calls, n_false = is_called.sum(), (is_called & ~is_dd).sum()
        assert (n_calls - n_false) / is_dd.sum() >= min_power
        assert n_false <= min(stats.binom.ppf(0.95, n_calls, TARGET_FDR), 0.08 * n_calls), f"{n_false} of {n_calls}"

    return assert_pooled_rates


@pytest.fixture(scope="session")
def thin_counts():
    """Return a copy in which each molecule of some cells is kept with a probability, which may vary by gene."""

    def sample_molecules(adata, cell_mask, probability, seed=0):
        x = sparse.csr_array(adata.X).toarray().astype(int)
        x[cell_mask] = np.random.default_rng(seed).binomial(x[cell_mask], probability)
        return ad.AnnData(x, adata.obs, adata.var)

    return sample_molecules
