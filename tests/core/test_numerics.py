import numpy as np
import pytest
from scipy.special import ndtr

from sc_ddboost._core.numerics import normal_cdf, rough_exp
from sc_ddboost._core.order_statistics import compute_median, select_rank


@pytest.mark.parametrize(("dtype", "limit", "tolerance"), [(np.float32, 12, 2e-5), (np.float64, 36, 2e-7)])
def test_normal_cdf_has_a_small_relative_error_in_the_tail(dtype, limit, tolerance):
    z_scores = np.linspace(-limit, limit, 1001, dtype=dtype)
    np.testing.assert_allclose([normal_cdf(z) for z in z_scores], ndtr(z_scores.astype(float)), rtol=tolerance)


def test_float32_exponential_is_exact_to_rounding():
    values = np.linspace(-87, 87, 1001, dtype=np.float32)
    np.testing.assert_allclose([rough_exp(x) for x in values], np.exp(values.astype(float)), rtol=3e-7)


@pytest.mark.parametrize("size", [1, 2, 7, 200])
@pytest.mark.parametrize("n_distinct", [1, 3, 10**6])
def test_order_statistics_equal_those_of_a_sort(size, n_distinct):
    values = np.random.default_rng(0).integers(n_distinct, size=size).astype(float)
    assert compute_median(values.copy()) == np.median(values)
    values[1::5], values[2::7] = np.inf, -np.inf
    np.testing.assert_array_equal([select_rank(values.copy(), rank) for rank in range(size)], np.sort(values))
