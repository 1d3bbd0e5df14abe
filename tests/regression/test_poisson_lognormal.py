import numpy as np
import pytest
from scipy import special, stats

from sc_ddboost._core import numerics as simd
from sc_ddboost._stats.poisson_lognormal import integrate_counts


def integrate_on_grid(x, a, s):
    """The five results, from two very fine grids: one to find the mass, one to sum it."""
    t = np.linspace(-150, 40, 40_001)
    for _ in range(2):
        log_p = x * t - np.exp(t) + stats.norm.logpdf(t, a, np.sqrt(s))
        support = np.flatnonzero(log_p > log_p.max() - 60)
        grid, t = t, np.linspace(t[max(support[0] - 1, 0)], t[min(support[-1] + 1, len(t) - 1)], 4001)
    p = special.softmax(log_p)
    mean = p @ grid
    return [
        special.logsumexp(log_p) + np.log(grid[1] - grid[0]),
        mean - a,
        *(p @ (grid - mean) ** k for k in (2, 3, 4)),
    ]


@pytest.mark.parametrize("s", [1e-3, 0.05, 0.3, 1, 4, 15, 60])
@pytest.mark.parametrize("x", [0, 0.4, 1, 3, 20, 500, 200_000])
def test_agrees_with_brute_force(x, s):
    for a in (-12, -4, -1, 0, 2, 7):
        actual, exact = integrate_counts(x, a, s), integrate_on_grid(x, a, s)
        sd = np.sqrt(exact[2])
        errors = np.abs(actual - exact) / [1, sd, sd**2, sd**3, sd**4]
        np.testing.assert_array_less(errors, [2e-5, 1e-4, 3e-4, 2e-3, 1e-2])


def test_probabilities_sum_to_one_and_have_the_lognormal_mean():
    x = np.arange(3000)
    p = np.exp(integrate_counts(x, 1.0, 0.8)[0] - special.gammaln(x + 1))
    np.testing.assert_allclose([p.sum(), p @ x], [1, np.exp(1.4)], rtol=1e-5)


def test_a_result_does_not_depend_on_its_neighbours():
    rng = np.random.default_rng(0)
    x, a, s = rng.poisson(2, 77), rng.normal(size=77), rng.lognormal(0, 2, 77)
    np.testing.assert_array_equal(
        integrate_counts(x, a, s).T, [integrate_counts(*one) for one in zip(x, a, s, strict=True)]
    )


def test_elementary_functions():
    x = np.random.default_rng(0).uniform(-1, 1, 300) * np.geomspace(1e-6, 700, 300)
    np.testing.assert_allclose([simd.exp(v) for v in x], np.exp(x), rtol=1e-15)
    np.testing.assert_allclose([simd.rough_exp(v) for v in x], np.exp(x), rtol=1e-8)
    np.testing.assert_allclose([simd.log(v) for v in np.exp(x)], np.log(np.exp(x)), rtol=1e-15)
