"""Degenerate inputs give finite results without a numerical warning."""

import numpy as np
import pytest

import sc_ddboost as sdd
from sc_ddboost.datasets import simulate_dd

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DESIGNS = {
    "cells": {},
    "donors": {"n_donors": 3},
    "pairs": {"n_donors": 2, "paired": True},
    "groups": {"n_groups": 4},
}


@pytest.fixture(params=DESIGNS)
def design(request):
    return DESIGNS[request.param]


@pytest.fixture
def adata(design):
    adata = simulate_dd(600, 130, n_subtypes=3, depth=600, **design)
    adata.X = adata.X.toarray()
    return adata


def fit_and_check(adata, **options):
    sdd.tl.ddboost(adata, "condition", subtype_key="subtype", sample_key="donor" in adata.obs and "donor", **options)
    genes = sdd.get.dd_genes(adata)
    assert len(genes) > 0
    numbers = genes.select_dtypes("number").drop(columns="log2fc_raw")  # which is infinite for a mean of 0
    assert [name for name in numbers if not np.isfinite(numbers[name]).all()] == []
    assert genes.filter(regex="^prob|lfsr|fdr").stack().between(0, 1).all()
    assert np.isfinite(sdd.get.subtype_effects(adata).select_dtypes("number")).all(axis=None)
    assert sdd.get.composition(adata)[["prob", "prob_any"]].stack().between(0, 1).all()
    return genes


@pytest.mark.parametrize("n_genes", [1, 2, 3])
def test_few_genes(adata, n_genes):
    genes = fit_and_check(adata[:, np.argsort(-adata.X.sum(0))[:n_genes]].copy(), size_factor_key="size_factor")
    assert genes.index.nunique() == n_genes


def test_few_cells(design):
    genes = fit_and_check(
        simulate_dd(25 if "n_groups" in design else 20, 130, n_subtypes=2, composition=0, expression=0, **design)
    )
    assert genes["is_dd"].sum() <= 1


@pytest.mark.parametrize("index", [0, -1])
def test_a_subtype_of_one_cell(adata, index):
    adata.obs["subtype"] = adata.obs["subtype"].cat.add_categories("single")
    adata.obs.loc[adata.obs_names[index], "subtype"] = "single"
    fit_and_check(adata)
    assert sdd.get.dd_genes(adata, subtype="single").empty


@pytest.mark.parametrize("index", [0, -1])
def test_a_subtype_absent_from_a_condition(adata, index):
    marker = adata.X.sum(0).argmax()
    adata.X[adata.obs["subtype"] != "type3", marker] = 0
    is_removed = (adata.obs["subtype"] == "type3") & (adata.obs["condition"] == adata.obs["condition"].iloc[index])
    fit_and_check(adata := adata[~is_removed].copy())
    assert sdd.get.dd_genes(adata, subtype="type3", group=adata.obs["condition"].iloc[-1]).empty
    gene = sdd.get.dd_genes(adata, group=adata.obs["condition"].iloc[-1]).loc[adata.var_names[marker]]
    assert gene["prob_composition"] > 0.5
    assert gene["log2fc"] * (-1 if index else 1) > 0.5


def test_genes_unexpressed_in_some_conditions(adata):
    condition = adata.obs["condition"]
    switched_on, switched_off, unexpressed = np.argsort(-adata.X.sum(0))[10:13]
    adata.X[condition != condition.iloc[-1], switched_on] = 0
    adata.X[condition != "control", switched_off] = adata.X[:, unexpressed] = 0
    assert adata.var_names[unexpressed] not in fit_and_check(adata).index
    genes = sdd.get.dd_genes(adata, group=condition.iloc[-1]).loc[adata.var_names[[switched_on, switched_off]]]
    assert (genes["prob"] > 0.8).all()
    assert (genes["log2fc"] * [1, -1] > 4).all()


def test_a_constant_gene_and_a_gene_with_one_count(adata):
    adata.X[:, 0], adata.X[:, 1] = 1, np.arange(adata.n_obs) == 0
    assert not fit_and_check(adata).loc[["gene2"], "is_dd"].any()


def test_tpm(adata):
    rates = adata.X / np.random.default_rng(0).lognormal(7, 0.7, adata.n_vars)
    adata.X = rates / rates.sum(1, keepdims=True) * 1e6
    fit_and_check(adata)


@pytest.mark.parametrize("n_cells", [200, 1000])
@pytest.mark.parametrize("paired", [False, True])
def test_a_hundred_donors(n_cells, paired):
    adata = simulate_dd(n_cells, 130, n_subtypes=3, n_donors=100, paired=paired, composition=0, expression=0)
    assert fit_and_check(adata)["is_dd"].sum() <= 1
