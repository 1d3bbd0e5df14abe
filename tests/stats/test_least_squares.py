import numpy as np
import pytest

from sc_ddboost._stats.design import build_membership
from sc_ddboost._stats.least_squares import fit_least_squares

DONOR = np.array([0, 1, 2, 3, 4, 0, 1, 2, 2, 5, 6])


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    matrix = np.column_stack([np.arange(11) > 4, np.ones(11), rng.normal(size=11)])
    precision = rng.uniform(0.5, 10, (11, 4))
    precision[2, 1] = precision[[0, 5, 9], 2] = 0
    return matrix, rng.normal(size=(11, 4)), precision


@pytest.mark.parametrize("donor_variance", [0.0, 0.3, 100.0])
def test_fit_equals_dense_generalized_least_squares(problem, donor_variance):
    matrix, values, precision = problem
    fit = fit_least_squares(*problem, build_membership(DONOR) if donor_variance else None, donor_variance)
    for response, is_observed in enumerate(precision.T > 0):
        covariance = np.diag(1 / precision[is_observed, response])
        covariance += donor_variance * np.equal.outer(DONOR[is_observed], DONOR[is_observed])
        whitened = np.linalg.solve(covariance, matrix[is_observed]).T
        estimator = np.zeros(matrix.T.shape)
        estimator[:, is_observed] = np.linalg.solve(whitened @ matrix[is_observed], whitened)
        np.testing.assert_allclose(fit.contrast_weights[:, response], estimator[0], atol=1e-8)
        np.testing.assert_allclose(fit.fitted[:, response], matrix @ estimator @ values[:, response], atol=1e-8)


@pytest.mark.parametrize("missing", [slice(5), slice(5, None), slice(None)])
def test_a_contrast_without_one_condition_has_zero_weights(problem, missing):
    matrix, values, precision = problem
    precision[missing, 0] = 0
    fit = fit_least_squares(matrix, values, precision)
    np.testing.assert_allclose(fit.contrast_weights[:, 0], 0, atol=1e-9)
    assert np.isfinite(fit.fitted).all()
