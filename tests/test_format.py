"""Results that a release saved keep opening, with the values that they had."""

import anndata as ad
import matplotlib.pyplot as plt
import pandas as pd
import pytest

import sc_ddboost as sdd


@pytest.fixture
def saved(fixtures):
    return ad.read_h5ad(fixtures / "format_1.h5ad")


TABLES = {
    "genes": lambda adata: sdd.get.dd_genes(adata),
    "genes_in_subtype": lambda adata: sdd.get.dd_genes(adata, subtype="0"),
    "composition": lambda adata: sdd.get.composition(adata),
    "diagnostics": lambda adata: sdd.get.diagnostics(adata),
    "paper": lambda adata: sdd.get.dd_genes(adata, key="paper"),
    "groups": lambda adata: sdd.get.dd_genes(adata, key="groups"),
    "schirm": lambda adata: sdd.get.schirm(adata, "gene1"),
    "schirm_paper": lambda adata: sdd.get.schirm(adata, "gene2"),
    "network": lambda adata: sdd.get.network(adata),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_are_those_that_were_saved(saved, name):
    expected = saved.uns["expected"][name]
    found = TABLES[name](saved).reset_index()[expected.columns]
    assert len(expected) > 0
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), check_dtype=False, check_column_type=False)


def test_draws_and_rankings_open(saved):
    draws = sdd.get.posterior(saved, "gene2")["posterior"]["beta"]
    assert draws.mean(("chain", "draw")).to_numpy() == pytest.approx(sdd.get.schirm(saved, "gene2")["mean"], abs=1e-4)
    assert len(sdd.get.regulators(saved, list(saved.var_names))) > 0


@pytest.mark.parametrize("name", sdd.pl.__all__)
def test_plots_draw(saved, name):
    if name == "calibration":
        saved = sdd.tl.calibrate(saved, n_permutations=1, copy=True)
    getattr(sdd.pl, name)(saved, show=False, **{"key": "groups"} if name == "groups" else {})
    assert any(ax.has_data() for ax in plt.gcf().axes)


def test_a_newer_format_is_refused(saved):
    saved.uns["ddboost"]["format_version"] = 3
    with pytest.raises(ValueError, match="newer sc_ddboost"):
        sdd.get.dd_genes(saved)
