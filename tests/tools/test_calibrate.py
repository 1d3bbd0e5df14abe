"""Null comparisons from permuted labels and from control guides."""

from itertools import islice

import numpy as np
import pandas as pd
import pytest

import sc_ddboost as sdd
from sc_ddboost._inputs.condition_design import ConditionSpecification
from sc_ddboost._inputs.formula import Formula
from sc_ddboost._inputs.formula_design import FormulaSpecification
from sc_ddboost._inputs.null_designs import iterate_control_designs, iterate_permuted_designs


def list_permutations(adata, design, contrast, sample_key="donor"):
    specification = FormulaSpecification(
        adata=adata, formula=Formula.parse(design), contrast=contrast, sample_key=sample_key
    )
    designs = islice(iterate_permuted_designs(specification, np.random.default_rng(0)), 12)
    return [permuted.adata.obs.astype({"arm": str, "visit": str}) for permuted in designs]


def test_pairs_are_swapped_within_donors(trial):
    permutations = list_permutations(trial, "~ visit", "visit")
    assert len({tuple(obs["visit"]) for obs in permutations}) == 12
    for obs in permutations:
        assert (obs.groupby(["donor", "visit"]).size() == 50).all()
        assert 0.3 < (obs["visit"] == trial.obs["visit"]).mean() < 0.7


def test_interaction_permutes_donors_within_strata(trial):
    adata = trial.copy()
    adata.obs["site"] = np.where(adata.obs["age"] < 35, "x", "y")
    permutations = list_permutations(adata, "~ site + visit * arm", "visit:arm")
    assert len(permutations) == 12
    for obs in permutations:
        assert (obs["visit"] == adata.obs["visit"]).all()
        assert (obs["arm"] != adata.obs["arm"]).any()
        assert (obs.groupby("donor")["arm"].nunique() == 1).all()
        np.testing.assert_array_equal(*(pd.crosstab(table["site"], table["arm"]) for table in (obs, adata.obs)))


def test_permutations_are_distinct_from_each_other_and_from_the_labels(trial):
    assert len(list_permutations(trial[trial.obs["age"] < 50], "~ arm", "arm")) == 9


def test_control_sets_hold_whole_control_guides(screen):
    specification = ConditionSpecification(adata=screen, condition_key="target", sample_key="guide")
    null_design = next(iterate_control_designs(specification, screen.obs["guide"].array, np.random.default_rng(0)))
    labels = null_design.adata.obs["target"]
    np.testing.assert_array_equal(labels.notna(), screen.obs["target"] == "non-targeting")
    assert sorted(screen.obs["guide"].groupby(labels).nunique()) == [2, 2, 2, 2, 8]


@pytest.mark.parametrize(
    "options", [{"condition_key": "visit"}, {"design": "~ visit + age", "contrast": "age"}], ids=["pairs", "slope"]
)
def test_permuted_samples_have_few_genes(trial, options):
    adata = sdd.tl.ddboost(trial, sample_key="donor", subtype_key="subtype", copy=True, **options)
    genes = sdd.get.dd_genes(adata)
    sdd.tl.calibrate(adata, n_permutations=4)
    table = sdd.get.calibration(adata)
    assert table.attrs == {"null": "samples", "n_null_comparisons": 4}
    assert table.loc[0.05, "n_dd_observed"] == genes["is_dd"].sum() >= 18
    assert table.loc[0.05, "n_dd_null"] <= 1
    pd.testing.assert_frame_equal(sdd.get.dd_genes(adata), genes)


def test_control_guides_reveal_pseudoreplication(screen, simulate_counts):
    adata = simulate_counts(screen.obs.assign(donor=screen.obs["guide"]))
    del adata.obs["donor"]
    false_counts = []
    for sample_key in (False, "guide"):
        sdd.tl.ddboost(adata, "target", sample_key=sample_key, subtype_key="subtype")
        sdd.tl.calibrate(adata, controls="guide", n_permutations=2)
        false_counts.append(sdd.get.calibration(adata).loc[0.05, "n_dd_null"])
    assert false_counts[0] > 2 > 0.5 > false_counts[1]


@pytest.fixture(scope="module")
def calibrated(screen):
    adata = sdd.tl.ddboost(screen, "target", subtype_key="subtype", fdr=0.03, copy=True)
    return sdd.tl.calibrate(adata, copy=True)


def test_table_and_plot_after_reloading(calibrated, reload):
    adata = reload(calibrated)
    table = sdd.get.calibration(adata)
    pd.testing.assert_frame_equal(table, sdd.get.calibration(calibrated))
    assert table.attrs == {"null": "cells", "n_null_comparisons": 20}
    ax = sdd.pl.calibration(adata, show=False)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines[:2]], table[["n_dd_observed", "n_dd_null"]].T)
    assert ax.get_title().endswith("at 3% FDR")


def test_new_fit_removes_the_calibration(calibrated):
    adata = sdd.tl.ddboost(calibrated, "target", groups="A", subtype_key="subtype", copy=True)
    with pytest.raises(ValueError, match=r"Run `sc_ddboost\.tl\.calibrate`"):
        sdd.get.calibration(adata)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controls": "non-targeting"}, "column of `.obs` with the guides"),
        ({"controls": "target"}, "at least 2 guides"),
        ({"n_permutations": 0}, "`n_permutations` must be an integer"),
    ],
)
def test_invalid_options_raise(calibrated, options, message):
    with pytest.raises(ValueError, match=message):
        sdd.tl.calibrate(calibrated, **options)
