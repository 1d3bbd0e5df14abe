"""Designs from formulas. These objects have no counts, so every error precedes reading them."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from sc_ddboost._inputs.condition_design import ConditionSpecification
from sc_ddboost._inputs.formula import Formula
from sc_ddboost._inputs.formula_design import FormulaSpecification


@pytest.fixture
def study():
    """12 donors in 4 arms, with 3 visits of 20 cells each."""
    donor, visit = np.divmod(np.arange(720) // 20, 3)
    obs = {
        "donor": [f"d{index}" for index in donor],
        "arm": np.array(["A", "AB", "B", "vehicle"])[donor % 4],
        "disease": np.array(["COVID-19", "normal"])[donor // 6],
        "age": 20.0 + 5 * donor + donor % 2,
        "visit": np.array(["pre", "week 1", "week 2"])[visit],
        "day": 7 * visit,
        "percent.mt": np.random.default_rng(0).random(720),
    }
    return ad.AnnData(obs=pd.DataFrame(obs).rename(index=str))


def build_design(adata, design, contrast=None, sample_key="donor", **options):
    formula = Formula.parse(design)
    return FormulaSpecification(
        adata=adata, formula=formula, contrast=contrast, sample_key=sample_key, **options
    ).build_design()


def estimate_contrast(labeled, response, index=0):
    """Return the least-squares estimate of a comparison from a response for each sample."""
    comparison = labeled.design.comparisons[index]
    matrix = np.column_stack([comparison.tested, comparison.nuisance])
    return np.linalg.lstsq(matrix, np.asarray(response, float))[0][: comparison.tested.shape[1]]


def test_slope_is_per_unit(study):
    labeled = build_design(study, "~ disease + age", "age")
    samples = labeled.sample_variables
    assert estimate_contrast(labeled, 0.3 * samples["age"] + (samples["disease"] == "normal")) == pytest.approx([0.3])
    assert labeled.groups == ["lower age", "age"]
    assert labeled.design.n_samples == 12


def test_control_is_the_reference_unless_another_is_given(study):
    assert build_design(study, "~ disease").groups == ["normal", "COVID-19"]
    for reference in ("COVID-19", {"disease": "COVID-19"}):
        labeled = build_design(study, "~ disease", reference=reference)
        assert labeled.groups == ["COVID-19", "normal"]
        assert estimate_contrast(labeled, labeled.sample_variables["disease"] == "normal") == pytest.approx([1])


def test_only_a_plain_difference_is_named_after_its_level(study):
    assert build_design(study, "~ disease", "2 * disease[T.COVID-19]").groups == ["normal", "2 * disease[T.COVID-19]"]


def test_constant_factor_is_ignored(study):
    study.obs["tissue"] = "blood"
    (comparison,) = build_design(study, "~ tissue + age", "age", reference={"tissue": "blood"}).design.comparisons
    assert comparison.matrix.shape == (12, 2)


def test_fallback_reference_is_announced(study, log):
    study.obs["sex"] = np.where(study.obs["arm"].isin(["A", "B"]), "F", "M")
    build_design(study, "~ sex * visit", "sex:visit")
    assert "Using 'F' as the reference of 'sex'" in log.text


def test_linear_combinations(study):
    contrast = {"synergy": "arm[T.AB] - arm[T.A] - arm[T.B]", "mean": "(arm[T.A] + `arm[T.B]`) / 2", "any": "arm"}
    labeled = build_design(study, "~ arm", contrast)
    response = labeled.sample_variables["arm"].astype(str).map({"vehicle": 1, "A": 2, "B": 4, "AB": 12})
    assert labeled.groups[1:] == list(contrast)
    for index, expected in enumerate([[7], [2], [1, 11, 3]]):
        assert estimate_contrast(labeled, response, index) == pytest.approx(expected)
    for comparison in labeled.design.comparisons:
        assert pd.Series(comparison.is_treatment).groupby(labeled.design.group).nunique().max() == 1


def test_names_with_spaces_and_operators(study):
    study.obs = study.obs.rename(columns={"visit": "time point"})
    contrast = "disease[T.COVID-19]:time point[T.week 2] - disease[T.COVID-19]:time point[T.week 1]"
    labeled = build_design(study, "~ disease * `time point`", {"late": contrast})
    samples = labeled.sample_variables
    response = (samples["disease"] == "COVID-19") & (samples["time point"] == "week 2")
    assert estimate_contrast(labeled, response) == pytest.approx([1])


@pytest.mark.parametrize(
    ("design", "contrast", "n_tested", "n_samples"),
    [
        ("~ disease * visit", "visit:disease", 2, 36),
        ("~ day", "day", 1, 36),
        ("~ C(day)", "day", 2, 36),
        ("~ bs(age, df=3)", "bs(age,df=3)", 3, 12),
        ("~ cr(age, df=2, constraints='center')", "age", 2, 12),
        ("~ np.log(age) + disease", "age", 1, 12),
        ("~ 0 + arm", "arm[A] - arm[B], arm[AB] - arm[B]", 2, 12),
        ("~ donor + visit", "visit", 2, 36),
    ],
)
def test_terms(study, design, contrast, n_tested, n_samples):
    (comparison,) = build_design(study, design, contrast).design.comparisons
    assert comparison.tested.shape == (n_samples, n_tested)


def test_repeated_samples_do_not_add_degrees_of_freedom_between_donors(study):
    study = study[(study.obs["donor"] != "d0") | (study.obs["visit"] == "pre")]
    (comparison,) = build_design(study, "~ visit + disease", "disease").design.comparisons
    assert (len(comparison.samples), comparison.has_donor_effect, comparison.residual_df) == (34, True, 10)


@pytest.mark.parametrize("sample_key", ["donor", False])
def test_short_form_equals_its_formula(study, sample_key):
    formula = build_design(study, "~ visit + percent.mt + disease", "disease", sample_key).design
    short = (
        ConditionSpecification(
            adata=study, condition_key="disease", covariates=["visit", "percent.mt"], sample_key=sample_key
        )
        .build_design()
        .design
    )
    assert formula.n_samples == (36 if sample_key else 6)
    np.testing.assert_array_equal(formula.cell_covariates[:, 0], study.obs["percent.mt"])
    for name in ("sample", "group", "donor", "cell_covariates"):
        np.testing.assert_array_equal(getattr(formula, name), getattr(short, name))
    first, second = (design.comparisons[0].nuisance for design in (formula, short))
    np.testing.assert_allclose(first @ first.T, second @ second.T, atol=1e-10)


def test_integer_counts_are_a_cell_covariate(study):
    study.obs["n_genes"] = np.resize(np.arange(25), study.n_obs)
    design = build_design(study, "~ n_genes + disease", "disease", sample_key=False).design
    assert (design.n_samples, design.cell_covariates.shape) == (2, (720, 1))


def test_missing_values_exclude_cells(study):
    study.obs.loc[study.obs["donor"] == "d3", "age"] = np.nan
    labeled = build_design(study, "~ age")
    assert labeled.warnings == ["Excluding 60 cells with a missing value in 'age'."]
    np.testing.assert_array_equal(labeled.design.sample < 0, study.obs["donor"] == "d3")


@pytest.mark.parametrize(
    ("design", "contrast", "message"),
    [
        ("~ day + visit", "day", "'day', 'visit' are confounded"),
        ("~ donor + disease", "disease", "Remove 'donor' from `design`"),
        ("~ cr(age, df=3)", "age", "constraints='center'"),
        ("~ disease * C(age)", "disease", "rank-deficient"),
        ("~ C(age)", "age", "0 residual degrees of freedom.*'age'"),
        ("~ 0 + arm", "arm", "not a difference"),
        ("~ percent.mt", "percent.mt", "varies from cell to cell"),
        ("~ percent.mt", {"double": "2 * percent.mt"}, "varies from cell to cell"),
        ("~ agee", "agee", "Did you mean 'age'"),
        ("~ age + arm", "agee", "Did you mean 'age'"),
        ("~ arm", {"x": "arm[T.vehicle]"}, r"coefficients are 'Intercept', 'arm\[T.A\]'"),
        ("~ arm", {"x": "arm[T.A] * arm[T.B]"}, "linear combination"),
        ("~ arm", {"x": "arm[T.A] - 1"}, "without a constant"),
        ("~ age + arm", None, r"must be a term of `design` \('age', 'arm'\)"),
        ("~ log(day)", "day", "NaN or infinite"),
        ("~ log(arm)", "arm", "Cannot evaluate"),
        ("~ age + (1 | donor)", "age", "`sample_key` gives the random effect"),
        ("y ~ age", "age", "right-hand side"),
        ("~ 1", None, "names no column"),
        ("~ age.cumsum()", "age", "not supported"),
        ("~ age + print(age)", "age", "not supported"),
    ],
)
def test_invalid_design_raises(study, design, contrast, message):
    with pytest.raises(ValueError, match=message):
        build_design(study, design, contrast)


def test_undeclared_donors_raise(study):
    with pytest.raises(ValueError, match="sample_key='donor'"):
        build_design(study, "~ age", sample_key=None)


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        (None, {}, "`condition_key`, or a formula"),
        ("~ condition", {}, "formula as `design`"),
        ("condition", {"design": "~ condition"}, "exclude each other"),
        (None, {"design": "~ condition", "covariates": "subtype"}, "exclude each other"),
        ("condition", {"contrast": "condition"}, "needs a formula"),
        (None, {"design": "~ condition", "model": "paper"}, "does not support"),
    ],
)
def test_conflicting_options_raise(adata, assert_rejected, key, options, message):
    assert_rejected(adata, message, key=key, **options)
