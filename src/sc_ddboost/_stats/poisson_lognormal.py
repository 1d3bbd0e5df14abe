"""The Poisson-lognormal integral, used by every SCHiRM likelihood.

A count ``x`` is Poisson with log rate ``t ~ N(a, s)``, where ``s`` is a variance and ``a`` includes the log size
factor. The integral over ``t`` is taken by the trapezoid rule, on a grid fitted to each posterior. Unlike a
Gauss-Hermite rule of fixed order, this stays accurate for the skewed posterior of a low count under a wide prior: it
takes about 14 nodes where ``s`` is 0.25, and more only where they are needed.
"""

import math

import numpy as np
from numba import carray
from numpy.typing import ArrayLike, NDArray

from .._core.numerics import exp, kernel, log, rough_exp, stack_doubles

#: Rows of the result: ``log Z = log ∫ exp(x t - e^t) N(t; a, s) dt`` (subtract ``log x!`` for the log probability),
#: ``E[t | x] - a``, and the posterior central moments of order 2, 3 and 4.
LOG_Z, SHIFT, VARIANCE, THIRD, FOURTH = range(5)
N_MOMENTS = 5

_LOG_DENSITY_RANGE = 16.0  # the grid extends to where the log density is this far below its peak
_STEP_IN_SD = 1.1  # the widest step that integrates a Gaussian to 1e-7
_MAX_STEP = 0.7  # the widest step that integrates the factor exp(-e^t) to 1e-6
_MAX_NODES = 400  # enough for a variance of 500; bounds the time that an extreme proposal can take
_LANES = 32  # counts processed together: a few vector registers
_WORK_ROWS = 14
_WORK_SIZE = _WORK_ROWS * _LANES


@kernel
def integrate_counts_into(x: NDArray, a: NDArray, s: NDArray, out: NDArray) -> None:
    """Integrate many counts at once; callable from other Numba kernels, and allocates nothing.

    Parameters
    ----------
    x, a, s
        Counts, prior means and prior variances: one-dimensional, of one length ``n``. Counts may be fractional.
        Pass 32 or more at a time, since fewer cost as much.
    out
        Of shape ``(5, n)`` or wider. Receives the rows `LOG_Z`, `SHIFT`, `VARIANCE`, `THIRD` and `FOURTH`.
    """
    work = carray(stack_doubles(_WORK_SIZE), (_WORK_ROWS, _LANES))  # type: ignore[call-arg]
    count, mean, variance, rate, offset, node, step = work[0], work[1], work[2], work[3], work[4], work[5], work[6]
    exp_node, exp_step, n_nodes, slope, half_precision, log_peak, weight = (
        work[7], work[8], work[9], work[10], work[11], work[12], work[13]
    )  # fmt: skip
    sums = carray(stack_doubles(_WORK_SIZE), (_WORK_ROWS, _LANES))
    for start in range(0, len(x), _LANES):
        n_active = min(_LANES, len(x) - start)
        for i in range(_LANES):
            source = np.uint64(start + min(i, n_active - 1))
            count[i], mean[i], variance[i] = x[source], a[source], s[source]

        # The mode has rate w / s, where w + log w = L: Winitzki's approximation of Lambert's W, and a Newton step.
        for i in range(_LANES):
            lambert_argument = log(variance[i]) + mean[i] + variance[i] * count[i]
            tail = rough_exp(-abs(lambert_argument))
            w = max(lambert_argument, 0.0) + (tail if tail < 1e-8 else log(1 + tail))
            weight[i], slope[i] = w, lambert_argument
        for i in range(_LANES):
            w = weight[i] * (1 - log(1 + weight[i]) / (2 + weight[i]))
            rate[i] = max(w * (1 + slope[i] - log(w)) / ((1 + w) * variance[i]), 1e-290)
        for i in range(_LANES):
            mode = log(rate[i])
            offset[i], half_precision[i] = mode - mean[i], 0.5 / variance[i]
            slope[i] = count[i] - 2 * half_precision[i] * offset[i]
            log_peak[i] = count[i] * mode - rate[i] - half_precision[i] * offset[i] ** 2

        # At a distance e from the mode the log density is lower by rate (exp(e) - 1 - e) + e^2 / 2s. The ends of the
        # grid come from lower bounds on that drop, so the grid is never too narrow.
        for i in range(_LANES):
            precision = rate[i] + 2 * half_precision[i]
            gaussian_radius = math.sqrt(2 * _LOG_DENSITY_RANGE / precision)
            right = min(gaussian_radius, log(1 + gaussian_radius + _LOG_DENSITY_RANGE / rate[i]))
            damped_radius = gaussian_radius / (2 + gaussian_radius)
            log_density_drop = (rate[i] * damped_radius + half_precision[i] * gaussian_radius) * gaussian_radius
            left = gaussian_radius + (_LOG_DENSITY_RANGE - log_density_drop) / (
                rate[i] * damped_radius * (2 - damped_radius) + 2 * half_precision[i] * gaussian_radius
            )
            density = math.sqrt(precision * (1 / _STEP_IN_SD**2) + 1 / _MAX_STEP**2)
            density = min(density, _MAX_NODES / (left + right))
            node[i], step[i], n_nodes[i] = -left, 1 / density, (left + right) * density
        for i in range(_LANES):
            exp_node[i], exp_step[i] = exp(node[i]), exp(step[i])
            sums[0, i] = sums[1, i] = sums[2, i] = sums[3, i] = sums[4, i] = 0.0

        max_nodes = 0.0
        for i in range(_LANES):
            max_nodes = n_nodes[i] if n_nodes[i] > max_nodes else max_nodes
        for k in range(int(max_nodes) + 1):
            for i in range(_LANES):
                e = node[i]
                p = rough_exp(e * (slope[i] - half_precision[i] * e) - rate[i] * (exp_node[i] - 1))
                p = 0.0 if k > n_nodes[i] else p  # so that no result depends on its neighbours
                sums[0, i] += p
                sums[1, i] += p * e
                sums[2, i] += p * e * e
                sums[3, i] += p * e * e * e
                sums[4, i] += p * e * e * e * e
                node[i] = e + step[i]
                exp_node[i] *= exp_step[i]

        for i in range(_LANES):
            scale = 1 / sums[0, i]
            m1, m2, m3, m4 = sums[1, i] * scale, sums[2, i] * scale, sums[3, i] * scale, sums[4, i] * scale
            sums[LOG_Z, i] = log_peak[i] + 0.5 * log((sums[0, i] * step[i]) ** 2 * half_precision[i] * (1 / math.pi))
            sums[SHIFT, i] = offset[i] + m1
            sums[VARIANCE, i] = m2 - m1 * m1
            sums[THIRD, i] = m3 - m1 * (3 * m2 - 2 * m1 * m1)
            sums[FOURTH, i] = m4 - m1 * (4 * m3 - m1 * (6 * m2 - 3 * m1 * m1))
        for row in range(N_MOMENTS):
            for i in range(n_active):
                out[row, np.uint64(start + i)] = sums[row, i]


def integrate_counts(x: ArrayLike, a: ArrayLike, s: ArrayLike) -> NDArray[np.float64]:
    """Broadcast the arguments of `integrate_counts_into`, and return its five rows along a new first axis."""
    arrays = np.broadcast_arrays(x, a, s)
    out = np.empty((N_MOMENTS, arrays[0].size))
    integrate_counts_into(*(np.array(array, dtype=np.float64, order="C").ravel() for array in arrays), out)
    return out.reshape(N_MOMENTS, *arrays[0].shape)
