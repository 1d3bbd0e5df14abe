"""`Comparison.strata` against the analysis of variance of the same design."""

import numpy as np
import pytest

from sc_ddboost._stats.design import MIN_STRATUM_FRACTION, TYPICAL_DONOR_RATIO, Comparison


def build_comparison(condition, donor, *covariates):
    matrix = np.column_stack([condition, np.ones(len(donor)), *covariates]).astype(float)
    return Comparison.from_contrast(matrix, np.eye(matrix.shape[1])[:1], np.array(donor), replicated=True)


@pytest.mark.parametrize(
    ("condition", "donor", "expected_df"),
    [
        pytest.param([0, 0, 0, 1, 1, 1, 1], range(7), 5, id="two-sample t-test"),
        pytest.param([0, 1] * 5, np.repeat(range(5), 2), 4, id="paired t-test"),
        pytest.param([0] * 9 + [1] * 9, np.repeat(range(6), 3), 4, id="technical replicates"),
        pytest.param([0, 1], [0, 1], 0, id="no replicates"),
    ],
)
def test_classical_designs_have_their_degrees_of_freedom(condition, donor, expected_df):
    assert build_comparison(condition, donor).residual_df == pytest.approx(expected_df)


@pytest.mark.parametrize("n_pairs", [3, 4, 8])
def test_strata_equal_dense_projections(n_pairs):
    rng = np.random.default_rng(n_pairs)
    donor = np.append(np.repeat(range(n_pairs), 2), n_pairs + np.arange(14))
    condition, age = np.arange(len(donor)) % 2, rng.normal(size=donor.max() + 1)[donor]
    comparison = build_comparison(condition, donor, age)
    matrix, indicators = np.column_stack([condition, np.ones(len(donor)), age]), np.eye(donor.max() + 1)[donor]
    within_df = len(donor) - np.linalg.matrix_rank(np.hstack([matrix, indicators]))
    np.testing.assert_array_equal(comparison.strata.degrees_of_freedom, [within_df, len(donor) - 3 - within_df])

    covariance = np.eye(len(donor)) + TYPICAL_DONOR_RATIO * indicators @ indicators.T
    whitened = np.linalg.solve(covariance, matrix).T
    weights = np.linalg.solve(whitened @ matrix, whitened)[0]
    within_weights = weights - indicators @ np.linalg.lstsq(indicators, weights)[0]
    fraction = within_weights @ within_weights / (weights @ covariance @ weights)
    assert MIN_STRATUM_FRACTION < fraction < 1 - MIN_STRATUM_FRACTION
    np.testing.assert_allclose(comparison.strata.fractions, [fraction, 1 - fraction])
    satterthwaite = 1 / (fraction**2 / within_df + (1 - fraction) ** 2 / (len(donor) - 3 - within_df))
    assert comparison.residual_df == pytest.approx(satterthwaite)
