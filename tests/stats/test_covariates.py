import numpy as np

from sc_ddboost._stats.covariates import standardize_covariates


def test_indicators_keep_their_zeros_and_continuous_columns_are_z_scores():
    age = np.array([1e9, 1e9 + 1, 1e9 + 5, 1e9 + 2])
    result = standardize_covariates(np.column_stack([[3, 7, 7, 3], np.full(4, 0.1), age]))
    np.testing.assert_array_equal(result.column_indices, [0, 2])
    np.testing.assert_allclose(result.values, np.column_stack([[0, 1, 1, 0], (age - age.mean()) / age.std()]))
    np.testing.assert_allclose(result.scale, [4, age.std()])


def test_a_factor_is_retained_in_preference_to_one_that_groups_its_levels():
    donor = np.arange(12) % 4
    covariates = np.column_stack([donor >= 2, donor[:, None] == [1, 2, 3]]).astype(float)
    keys = np.array(["batch", "donor", "donor", "donor"])
    np.testing.assert_array_equal(standardize_covariates(covariates, keys).column_indices, [1, 2, 3])
    np.testing.assert_array_equal(standardize_covariates(covariates).column_indices, [0, 1, 2])


def test_a_covariate_in_other_units_is_dropped():
    celsius = np.random.default_rng(0).normal(37, 1, 50)
    result = standardize_covariates(np.column_stack([celsius, 1.8 * celsius + 32]))
    np.testing.assert_array_equal(result.column_indices, [0])
