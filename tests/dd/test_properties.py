"""Invariants of the results, on seeded random designs."""

import numpy as np
import pandas as pd
import pytest

import sc_ddboost as sdd

CAUSES = ["prob_composition", "prob_expression", "prob_shape"]
PROBABILITIES = ["prob", "fdr", *CAUSES]
FOLD_CHANGES = ["log2fc", "log2fc_composition", "log2fc_expression"]
DESIGNS = [
    ({"n_subtypes": 1}, {}),
    ({"n_subtypes": 7, "shape": 0.05}, {}),
    ({"n_subtypes": 14}, {}),
    ({"n_subtypes": 4}, {"model": "paper"}),
    ({"n_subtypes": 3, "n_donors": 3}, {"sample_key": "donor"}),
    ({"n_subtypes": 6, "n_donors": 4, "paired": True}, {"sample_key": "donor"}),
]


@pytest.fixture(scope="module", params=range(len(DESIGNS)))
def case(request):
    simulated, options = DESIGNS[request.param]
    adata = sdd.datasets.simulate_dd(900, 250, expression=0.1, rng=request.param, **simulated)

    def fit_genes(adata, **overrides):
        result = sdd.tl.ddboost(adata, "condition", subtype_key="subtype", copy=True, **options, **overrides)
        return sdd.get.dd_genes(result)

    return adata, fit_genes, fit_genes(adata)


def test_posteriors_are_probabilities(case):
    *_, genes = case
    assert np.isfinite(genes.select_dtypes("number").drop(columns="log2fc_raw", errors="ignore")).all(axis=None)
    assert genes[PROBABILITIES].stack().between(0, 1).all()
    np.testing.assert_allclose(1 - genes["prob"], (1 - genes[CAUSES]).prod(axis=1), atol=1e-12)


def test_the_table_is_ranked_without_ties(case):
    *_, genes = case
    assert genes.get("lfsr", 1 - genes["prob"]).is_monotonic_increasing
    assert (np.diff(genes["fdr"]) > -1e-12).all()
    assert genes["is_dd"].is_monotonic_decreasing
    assert genes.loc[genes["is_dd"], "score"].abs().is_unique
    assert (np.sign(genes["score"]) * genes["log2fc"] >= 0).all()


def test_swapping_the_conditions_flips_the_fold_changes(case):
    adata, fit_genes, genes = case
    swapped = fit_genes(adata, reference="treated").loc[genes.index]
    np.testing.assert_allclose(swapped[CAUSES[2]], genes[CAUSES[2]], atol=1e-5)
    np.testing.assert_allclose(swapped["log2fc"], -genes["log2fc"], atol=1e-5)
    # `prob_composition`, and what follows from it, is symmetric only to about 3e-4.
    np.testing.assert_allclose(swapped[["prob", *CAUSES]], genes[["prob", *CAUSES]], atol=1e-3)
    np.testing.assert_allclose(swapped[FOLD_CHANGES], -genes[FOLD_CHANGES], atol=1e-3)


def test_order_and_names_do_not_matter(case):
    adata, fit_genes, genes = case
    rng = np.random.default_rng(0)
    other = adata[rng.permutation(adata.n_obs), rng.permutation(adata.n_vars)].copy()
    for key in {"subtype", "donor"} & set(other.obs):
        levels = other.obs[key].cat.categories
        other.obs[key] = other.obs[key].astype(str).map(dict(zip(levels, rng.permutation(len(levels)), strict=True)))
    other.obs["condition"] = other.obs["condition"].cat.reorder_categories(["treated", "control"])
    columns = PROBABILITIES + FOLD_CHANGES
    np.testing.assert_allclose(fit_genes(other).loc[genes.index, columns], genes[columns], atol=1e-5)


@pytest.mark.parametrize("options", [{"sample_key": "donor"}, {"sample_key": False, "model": "paper", "n_draws": 3}])
def test_results_do_not_depend_on_n_jobs(options):
    adata = sdd.datasets.simulate_dd(2200, 150, n_subtypes=3, n_donors=2, depth_ratio=1.5)
    one, two = (sdd.tl.ddboost(adata, "condition", n_subtypes=4, n_jobs=n, copy=True, **options) for n in (1, 2))
    pd.testing.assert_frame_equal(one.var, two.var, check_exact=True)
    pd.testing.assert_frame_equal(one.obs, two.obs, check_exact=True)
