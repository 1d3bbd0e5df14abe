import pandas as pd
import pytest

from sc_ddboost._inputs import choose_reference


@pytest.mark.parametrize(
    "levels",
    [
        ("pre", "post"),
        ("before", "after"),
        ("young", "old"),
        ("WT_1", "KO_1"),
        ("saline", "LPS"),
        ("pre-treatment", "post-treatment"),
        ("nonsmoker", "smoker"),
        ("unvaccinated", "vaccinated"),
        ("normal", "pre-eclampsia"),
        ("WT_saline", "KO_saline", "WT_LPS", "KO_LPS"),
        ("NT", "WT1", "GATA1"),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_the_baseline_is_the_reference(levels, step):
    assert choose_reference(pd.Categorical(levels, sorted(levels)[::step]), None, "condition") == levels[0]


def test_a_gene_name_is_not_a_baseline():
    with pytest.raises(ValueError, match="`reference`"):
        choose_reference(pd.Categorical(["WT1", "GATA1", "TP53"]), None, "target")


def test_only_an_inferred_reference_is_announced(log):
    choose_reference(pd.Categorical(["control", "drug"]), None, "arm")
    choose_reference(pd.Categorical(["x", "y"]), "y", "arm")
    assert not log.records
    choose_reference(pd.Categorical(["x", "y"]), None, "arm")
    assert [record.levelname for record in log.records] == ["WARNING"]
    assert "'x' as the reference of 'arm': a positive change means higher in 'y'" in log.text
