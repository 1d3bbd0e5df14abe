import numpy as np
import pandas as pd
import pytest

from sc_ddboost._inputs.condition_design import ConditionSpecification


def build_design(adata, **options):
    return ConditionSpecification(
        adata=adata, condition_key="condition", subtype_key="subtype", **options
    ).build_design()


@pytest.fixture
def donors(adata):
    return np.resize(["d1", "d2", "d3"], adata.n_obs)


@pytest.fixture
def samples(adata, donors):
    return adata.obs["condition"].to_numpy(str) + donors


@pytest.mark.parametrize("name", ["mouse", "Subject", "patient_id", "SampleID", "donor.id", "library", "animalid"])
def test_a_replicate_column_is_recognised_by_name(adata, donors, name, assert_rejected):
    adata.obs[name] = donors
    assert_rejected(adata, f"pseudoreplication.*sample_key='{name}'")


@pytest.mark.parametrize("name", ["GSM", "batch", "sample_origin"])
def test_a_replicate_column_is_recognised_by_nesting(adata, samples, name, assert_rejected):
    adata.obs[name] = samples
    assert_rejected(adata, f"sample_key='{name}'")


def test_cell_properties_are_not_replicates(adata, donors, samples):
    adata.obs["donor_sex"] = np.resize(["F", "M"], adata.n_obs)
    adata.obs["library_size"] = adata.X.sum(1).A1
    adata.obs["guide"] = samples
    adata.obs["lineage.stim"] = adata.obs["subtype"].astype(str) + adata.obs["condition"].astype(str)
    adata.obs["barcode"] = adata.obs_names
    adata.obs["hits"] = [[donor] for donor in donors]
    assert not build_design(adata).design.replicated


def test_samples_of_one_donor_are_not_independent(adata, donors, samples, assert_rejected):
    adata.obs = adata.obs.assign(patient=donors, visit=samples, library=samples + np.resize(["a", "b"], adata.n_obs))
    assert_rejected(adata, "Pass `sample_key='patient'`", sample_key="library")
    assert_rejected(adata, "Pass `sample_key='patient'`", sample_key="visit")
    assert build_design(adata, sample_key="visit", covariates=["patient"]).design.n_samples == 6
    adata.obs["patient"] = samples
    assert build_design(adata, sample_key="visit").design.n_samples == 6


@pytest.mark.parametrize("placeholder", ["unknown", "pooled", "na", "<NA>", "nan", "Doublet"])
def test_a_placeholder_is_not_a_donor(adata, donors, placeholder):
    adata.obs["donor"] = np.where(donors == "d2", placeholder, donors)
    labeled = build_design(adata, sample_key="donor")
    assert sorted(labeled.samples) == ["d1", "d1", "d3", "d3"]
    np.testing.assert_array_equal(labeled.design.sample < 0, donors == "d2")
    assert labeled.warnings[0].startswith("Excluding 200 cells with no label in 'donor'")


def test_surrounding_spaces_do_not_break_pairs(adata, donors, compute_gene_table):
    adata.obs["donor"] = donors
    expected = compute_gene_table(adata, sample_key="donor")
    adata.obs["donor"] = donors + np.where(adata.obs["condition"] == "treated", " ", "")
    pd.testing.assert_frame_equal(compute_gene_table(adata, sample_key="donor"), expected)


def test_composed_and_decomposed_accents_are_one_label(adata):
    adata.obs["donor"] = np.resize(["Zo\u00eb", "Zoe\u0308", "Max"], adata.n_obs)
    assert build_design(adata, sample_key="donor").samples == ["Max", "Zo\u00eb"] * 2


def test_labels_that_differ_in_case_are_rejected(adata, assert_rejected):
    adata.obs["donor"] = np.resize(["d1", "D1", "d2"], adata.n_obs)
    assert_rejected(adata, "'D1', 'd1'.*letter case", sample_key="donor")


@pytest.mark.parametrize("sample_key", ["donor", None])
def test_a_continuous_condition_is_rejected(adata, sample_key, assert_rejected):
    adata.obs["donor"] = np.arange(adata.n_obs) % 8
    adata.obs["age"] = np.array([23, 31, 31, 44, 52, 58, 63, 70])[adata.obs["donor"]]
    assert_rejected(adata, "one value per sample.*`design='~ age'`", key="age", sample_key=sample_key)


def test_a_replicated_dose_series_is_accepted(adata):
    adata.obs["mouse"] = np.arange(adata.n_obs) % 12
    adata.obs["condition"] = adata.obs["mouse"] // 2 * 0.5
    assert build_design(adata, sample_key="mouse").groups == ["0", "0.5", "1", "1.5", "2", "2.5"]


@pytest.mark.parametrize("sample_key", ["donor", False])
def test_a_cell_level_covariate_never_defines_samples(adata, donors, sample_key):
    adata.obs = adata.obs.assign(donor=donors, mito=np.random.default_rng(0).random(adata.n_obs))
    adjusted, plain = (build_design(adata, sample_key=sample_key, covariates=keys).design for keys in (["mito"], []))
    np.testing.assert_array_equal(adjusted.sample, plain.sample)
    np.testing.assert_array_equal(adjusted.cell_covariates, adata.obs[["mito"]])
