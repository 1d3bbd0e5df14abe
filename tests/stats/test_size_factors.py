import numpy as np
import pytest

from sc_ddboost._stats.size_factors import estimate_common_shift, estimate_normalization_factors


@pytest.fixture(params=[0.2, 0.4])
def fold_change(request):
    return np.where(np.arange(1000) < 1000 * request.param, np.random.default_rng(1).uniform(1.5, 3, 1000), 1)


def test_normalization_factor_ignores_upregulated_genes(fold_change):
    rng = np.random.default_rng(0)
    expected = rng.lognormal(6, 1, (1, 1000))
    total = rng.poisson(0.8 * expected * fold_change)
    assert estimate_normalization_factors(total, expected, np.zeros_like(expected))[0] == pytest.approx(0.8, rel=0.01)


def test_common_shift_ignores_upregulated_genes(fold_change):
    rng = np.random.default_rng(0)
    sd = rng.uniform(0.03, 0.15, 1000)
    assert estimate_common_shift(rng.normal(np.log(fold_change) - 0.2, sd), sd**2) == pytest.approx(-0.2, abs=0.015)
