"""The marginal likelihood of a block of cells that share a gene's mean.

Counts are negative binomial with size r s, and q = r / (r + mean) has a Beta(a, b) prior in each block. In the arrays
here, `total` and `shape` are blocks by genes and hold the summed counts and summed sizes; `a` and `b` are by gene.
"""

import math

import numpy as np

from .._core.numerics import inlined, kernel, log

#: Arguments are shifted up by this much, where three terms of Stirling's series are exact to 1e-8.
SHIFT = 4


@inlined
def _sum_stirling_series(inverse: float) -> float:
    square = inverse * inverse
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260)))


@inlined
def _compute_rising_factorial(x: float) -> float:
    """Return Γ(x + SHIFT) / Γ(x)."""
    product = x * (x + 3)
    return product * (product + 2)


@inlined
def log_beta(a: float, b: float) -> float:
    """Return the log beta function to 1e-7, in vectorizable arithmetic with few divisions and logarithms."""
    x, y, z = a + SHIFT, b + SHIFT, a + b + SHIFT
    inverse = 1 / (x * y * z)
    inverse_z = inverse * x * y
    series = (
        _sum_stirling_series(inverse * y * z) + _sum_stirling_series(inverse * x * z) - _sum_stirling_series(inverse_z)
    )
    factor = z ** (SHIFT - 1) * math.sqrt(z) * _compute_rising_factorial(a + b)
    factor /= _compute_rising_factorial(a) * _compute_rising_factorial(b)
    leading = (x - 0.5) * log(x * inverse_z) + (y - 0.5) * log(y * inverse_z)
    return leading + series + log(factor) + (math.log(2 * math.pi) / 2 - SHIFT)


@kernel
def compute_block_likelihood(total: np.ndarray, shape: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the log marginal likelihoods, up to a term that is constant across patterns."""
    prior, likelihood = np.empty(len(a)), np.empty(total.shape)
    for g in range(len(a)):
        prior[g] = log_beta(a[g], b[g])
    for block in range(len(total)):
        for g in range(len(a)):
            likelihood[block, g] = log_beta(a[g] + shape[block, g], b[g] + total[block, g]) - prior[g]
    return likelihood


@kernel
def compute_center_derivatives(total: np.ndarray, shape: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the slope and curvature of the log likelihoods in the prior's center, up to a common scale."""
    derivatives = np.empty((2, *total.shape))
    for block in range(len(total)):
        slope, curvature = derivatives[0, block], derivatives[1, block]
        for g in range(len(a)):
            posterior_a, posterior_b = a[g] + shape[block, g], b[g] + total[block, g]
            first, second = a[g] * posterior_a, b[g] * posterior_b
            inverse = 1 / (first * second)
            slope[g] = log((posterior_b * a[g]) ** 2 * inverse)
            curvature[g] = (total[block, g] * first + shape[block, g] * second) * inverse
    return derivatives
