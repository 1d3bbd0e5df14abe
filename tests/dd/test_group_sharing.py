import numpy as np

from sc_ddboost._dd.group_sharing import N_FOLDS, PENALTY, compute_ridge_predictions


def fit_zero_sum_ridge(features, response, penalty):
    ones = np.ones((len(features), 1))
    lagrangian = np.block([[features @ features.T + penalty * np.eye(len(features)), ones], [ones.T, 0]])
    return np.linalg.solve(lagrangian, np.append(features @ response, 0))[:-1]


def test_predictions_equal_cross_validated_ridge_regression_with_zero_sum_coefficients():
    rng, n_groups, n_genes = np.random.default_rng(0), 6, 203
    values = rng.normal(size=(n_groups, n_genes)) + np.outer([2, 2, 1, 0, 0, -1], rng.normal(size=n_genes))
    others, folds = rng.normal(size=(2, n_genes)), np.arange(n_genes) % N_FOLDS
    predictions, other_predictions, norms = compute_ridge_predictions(values, others, folds)
    expected_norms = np.zeros(n_groups + len(others))
    for row, fold in np.ndindex(len(expected_norms), N_FOLDS):
        features, response = values[np.arange(n_groups) != row], np.vstack([values, others])[row]
        coefficients = fit_zero_sum_ridge(features[:, folds != fold], response[folds != fold], PENALTY * n_genes)
        actual = np.vstack([predictions, other_predictions])[row, folds == fold]
        np.testing.assert_allclose(actual, coefficients @ features[:, folds == fold], atol=1e-5)
        expected_norms[row] += coefficients @ coefficients / N_FOLDS
    np.testing.assert_allclose(norms, expected_norms[:n_groups], rtol=1e-6)
