"""Fits of formula designs to simulated and real counts."""

import numpy as np
import pandas as pd
import pytest

import sc_ddboost as sdd
from sc_ddboost._cli.main import main
from sc_ddboost._results.encoding import decode_contrast
from sc_ddboost._results.renaming import read_ddboost_result
from sc_ddboost.pl._comparison import PlotComparison

SIGNS = np.resize([1, -1], 20)
OPTIONS = {"sample_key": "donor", "subtype_key": "subtype"}


def fit_genes(adata, *args, **options):
    return sdd.get.dd_genes(sdd.tl.ddboost(adata, *args, copy=True, **options)).sort_index()


def assert_recovers(genes, start, effect=None):
    is_true = np.isin(np.arange(200), start + np.arange(20))
    assert genes["is_dd"][is_true].sum() >= 18
    assert genes["is_dd"][~is_true].sum() <= 4
    if effect is not None:
        assert np.median(genes["log2fc"][is_true] * SIGNS) == pytest.approx(effect, rel=0.2)


@pytest.mark.parametrize(
    ("design", "contrast", "start", "effect"),
    [
        ("~ age + arm * visit", "age", 0, 0.03),
        ("~ age + arm * visit", "visit", 20, 1),
        ("~ arm * visit", "arm:visit", 40, 1),
        ("~ bs(age, df=3) + arm * visit", "age", 0, None),
    ],
)
def test_contrast_recovers_its_genes(trial, design, contrast, start, effect):
    assert_recovers(fit_genes(trial, design=design, contrast=contrast, **OPTIONS), start, effect)


@pytest.mark.parametrize("subtype_key", ["subtype", None])
def test_short_form_equals_its_formula(trial, subtype_key):
    options = {"sample_key": "donor", "subtype_key": subtype_key}
    short = fit_genes(trial, "arm", covariates=["visit", "age"], **options)
    formula = fit_genes(trial, design="~ visit + age + arm", contrast="arm", **options)
    pd.testing.assert_frame_equal(short, formula, atol=1e-4)
    assert short.attrs == formula.attrs == {"reference": "placebo", "group": "drug"}


@pytest.fixture(scope="module")
def three_arms(simulate_counts):
    """Genes 0-19 change under A, 20-39 under B and 40-59 under C. Sex is unbalanced."""
    donor = np.arange(1400) // 100
    arm = np.array(["ctrl", "A", "B", "C"])[donor % 4]
    obs = pd.DataFrame({"donor": donor.astype(str), "arm": arm, "sex": np.where(donor % 3, "female", "male")})
    return simulate_counts(obs, *(2.0 * (arm == name) for name in "ABC"))


def test_descriptive_statistics_exclude_the_arms_that_a_contrast_does_not_involve(three_arms):
    contrast = {"B vs A": "arm[T.B] - arm[T.A]", "C": "arm[T.C]", "mean": "(arm[T.A] + arm[T.B]) / 2"}
    adata = sdd.tl.ddboost(three_arms, design="~ sex + arm", contrast=contrast, **OPTIONS, copy=True)
    arm, is_t_cell = adata.obs["arm"], adata.obs["subtype"] == "T"
    for name, (reference, group) in {
        "B vs A": ("A", ["B"]),
        "C": ("ctrl", ["C"]),
        "mean": ("ctrl", ["A", "B"]),
    }.items():
        expected = np.select([arm == reference, arm.isin(group)], [0, 1], -1)
        np.testing.assert_array_equal(PlotComparison.read(adata, "ddboost", name).read_cell_codes()[0], expected)
        genes = sdd.get.dd_genes(adata, group=name, subtype="T").sort_index()
        assert genes.attrs["reference"] == reference
        for code, side in enumerate(("reference", "group")):
            detection_rates = (adata.X[((expected == code) & is_t_cell).to_numpy()].toarray() > 0).mean(0)
            np.testing.assert_allclose(genes[f"expressing_{side}"], detection_rates, atol=1e-3)
            assert sdd.get.composition(adata, group=name)[f"cells_{side}"].sum() == (expected == code).sum()
        sdd.tl.export_rank_genes_groups(adata, group=name)
        np.testing.assert_array_equal(adata.obs["rank_genes_groups_group"].cat.codes, expected)
    raw = sdd.get.dd_genes(adata, group="B vs A").sort_index()["log2fc_raw"].to_numpy()
    np.testing.assert_allclose(np.median(raw[:60].reshape(3, 20) * SIGNS, axis=1), [-2, 2, 0], atol=0.2)
    assert np.isfinite(sdd.get.diagnostics(adata, table="samples")["weight"]).all()
    ax = sdd.pl.samples(adata, "g000", group="B vs A", show=False)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["A", "B"]


def test_a_main_effect_is_described_in_the_reference_level_of_its_interaction(trial):
    adata = sdd.tl.ddboost(trial, design="~ arm * visit", contrast="visit", **OPTIONS, copy=True)
    assert sdd.get.dd_genes(adata).sort_index()["log2fc_raw"][40:60].abs().median() < 0.2
    comparison = PlotComparison.read(adata, "ddboost", None)
    assert comparison.title == "week 2 vs baseline (placebo)"
    np.testing.assert_array_equal(comparison.read_cell_codes()[0] >= 0, adata.obs["arm"] == "placebo")


@pytest.mark.parametrize(
    ("contrast", "labels"),
    [
        ("visit", {"reference": "before", "group": "after"}),
        ({"week 2": "visit[T.week 2]"}, {"reference": "before", "group": "week 2"}),
    ],
)
def test_tables_plots_and_tools_follow_renamed_levels(trial, contrast, labels):
    fitted = sdd.tl.ddboost(trial, design="~ arm * visit", contrast=contrast, **OPTIONS, copy=True)
    adata = fitted.copy()
    adata.obs["visit"] = np.where(adata.obs["visit"] == "baseline", "before", "after")
    adata.obs["arm"] = np.where(adata.obs["arm"] == "drug", "X", "Y")
    assert sdd.get.dd_genes(adata, group=labels["group"]).attrs == labels
    assert sdd.get.diagnostics(adata, table="samples")["condition"].str.fullmatch("[XY], (before|after)").all()
    ax = sdd.pl.samples(adata, "g020", show=False)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["before", "after"]
    for data in (adata, fitted):
        sdd.tl.export_rank_genes_groups(data)
        sdd.tl.calibrate(data, n_permutations=1)
    np.testing.assert_array_equal(*(data.obs["rank_genes_groups_group"].cat.codes for data in (adata, fitted)))
    np.testing.assert_array_equal(*(data.uns["ddboost_calibration"]["null_counts"] for data in (adata, fitted)))


def test_cell_covariate_explains_the_difference(simulate_counts):
    is_treated = np.arange(1200) % 2
    stress = np.random.default_rng(1).beta(1 + 2 * is_treated, 2)
    obs = pd.DataFrame({"condition": np.array(["ctrl", "stim"])[is_treated], "stress": stress})
    adata = simulate_counts(obs, 1.5 * stress)
    assert_recovers(fit_genes(adata, "condition", subtype_key="subtype"), 0)
    assert fit_genes(adata, "condition", covariates="stress", subtype_key="subtype")["is_dd"].sum() <= 2


def test_names_survive_files(trial, reload):
    adata = trial.copy()
    adata.obs["mg/kg"] = adata.obs["age"]
    contrast = {"z/late": "visit[T.week 2]", "=dose": "10 * mg/kg"}
    sdd.tl.ddboost(adata, design="~ `mg/kg` + visit", contrast=contrast, **OPTIONS)
    del adata.obs["mg/kg"]
    reloaded = reload(adata)
    before, after = (read_ddboost_result(source, "ddboost") for source in (adata, reloaded))
    assert after.params["design"] == "~ `mg/kg` + visit"
    assert list(decode_contrast(after.params["contrast"]).items()) == list(contrast.items())
    assert after.samples.variables.to_dict() == before.samples.variables.to_dict()
    assert list(after.samples.variables) == ["mg/kg", "visit"]
    assert_recovers(sdd.get.dd_genes(reloaded, group="=dose").sort_index(), 0, 0.3)


def test_command_takes_a_formula(trial, tmp_path, capsys):
    trial.copy().write_h5ad(tmp_path / "data.h5ad")
    ages = trial.obs[["donor", "age"]].drop_duplicates().rename(columns={"age": "mg/kg"})
    ages.to_csv(tmp_path / "donors.csv", index=False)
    arguments = ["run", str(tmp_path / "data.h5ad"), "-o", str(tmp_path / "output"), "--sample", "donor"]
    arguments += ["--obs", str(tmp_path / "donors.csv"), "--subtype", "subtype", "--design", "~ `mg/kg` + visit"]
    assert main([*arguments, "--contrast", "mg/kg", "late=visit[T.week 2]"]) == 0
    assert "late vs baseline" in capsys.readouterr().out
    genes = pd.read_csv(tmp_path / "output" / "genes.csv.gz", index_col="gene")
    assert_recovers(genes[genes["group"] == "mg/kg"].sort_index(), 0, 0.03)


@pytest.fixture(scope="module")
def heart(real_data):
    adata = real_data("litvinukova_heart")
    detections = np.asarray((adata.X > 0).sum(0)).ravel()
    return adata[:, (detections >= np.sort(detections)[-800]) | adata.var_names.isin(["XIST", "UTY", "USP9Y"])].copy()


def test_heart_sex_genes(heart):
    genes = fit_genes(
        heart, design="~ site + condition", contrast="condition", sample_key="donor", subtype_key="cell_type"
    )
    assert genes.loc[["XIST", "UTY", "USP9Y"], "is_dd"].all()
    assert genes.loc["XIST", "log2fc"] < -4 < 3 < genes.loc["UTY", "log2fc"]
    assert genes["is_dd"].sum() < 20


@pytest.mark.parametrize(
    ("design", "contrast"), [("~ site + age", "age"), ("~ condition * chamber", "condition:chamber")]
)
def test_heart_has_few_age_effects_and_interactions(heart, design, contrast):
    genes = fit_genes(heart, design=design, contrast=contrast, sample_key="donor", subtype_key="cell_type")
    assert np.isfinite(genes[["lfsr", "log2fc"]]).all(axis=None)
    assert genes["is_dd"].mean() < 0.05


def test_mixture_slopes_have_the_sign_of_the_pure_lines(real_data):
    adata = real_data("tian_rnamix")[:, ::10].copy()
    fraction = adata.obs["H2228"].to_numpy()
    normalized = adata.X.toarray() / np.asarray(adata.X.sum(1))
    means = [normalized[fraction == value].mean(0) + 1e-6 for value in (0, 1)]
    expected = pd.Series(np.log2(means[1] / means[0]), adata.var_names)
    expected -= expected.median()
    mixtures = adata[(fraction > 0) & (fraction < 1)].copy()
    genes = fit_genes(mixtures, design="~ protocol + H2228", contrast="H2228", sample_key=False, n_subtypes=1)
    # No gene is equal in the three lines, so only a clear difference has a sign that every normalization shares.
    significant = genes[genes["is_dd"] & (expected[genes.index].abs() > 1)]
    assert len(significant) > 100
    assert (np.sign(significant["log2fc"]) == np.sign(expected[significant.index])).mean() > 0.95
