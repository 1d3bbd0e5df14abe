"""Numba decorators and elementary functions for vectorised (SIMD) loops.

Numba calls the C library for ``exp`` and ``log``, one number at a time, and that stops a loop from being vectorised.
The versions here are plain arithmetic, so the compiler can vectorise them.
"""

import math
from typing import Any

import numpy as np
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

#: Compiles a kernel. Division must not raise, or no loop vectorises. Fused multiply-add is the only fast-math
#: option: `exp` depends on the order of its additions.
kernel: Any = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
#: Compiles a kernel that may also reorder its sums, without which a reduction does not vectorise.
reducing_kernel: Any = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
#: Compiles a scalar function for use in the loops of a kernel.
inlined: Any = njit(forceinline=True, error_model="numpy", fastmath={"contract"})

_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits of a double
_LN2 = math.log(2.0)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # log 2 in two parts; the first multiplies exactly
_LN2_SHORT = 355 / 512  # multiplies exactly in float32
_MAX_EXPONENT = 700.0  # keeps exp within the normal doubles
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(12, -1, -1))
_ROUGH_EXP_SERIES = _EXP_SERIES[-8:]
_ATANH_SERIES = tuple(2 / k for k in range(19, 0, -2))
#: The Chebyshev fit to the complementary error function of Press et al. (1992), Numerical Recipes, section 6.2.
_ERFC_SERIES = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


@intrinsic
def _bitcast_to_int(_: Any, value: Any) -> Any:
    return types.int64(types.float64), lambda ctx, b, sig, args: b.bitcast(args[0], ctx.get_value_type(types.int64))


@intrinsic
def _bitcast_to_float(_: Any, value: Any) -> Any:
    return types.float64(types.int64), lambda ctx, b, sig, args: b.bitcast(args[0], ctx.get_value_type(types.float64))


@intrinsic
def _compute_power_of_two(_: Any, exponent: Any) -> Any:
    """Build a float32 from its whole `exponent`, itself a float32, in 32-bit operations."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        integer = context.get_value_type(types.int32)
        bits = builder.shl(builder.add(builder.fptosi(arguments[0], integer), integer(127)), integer(23))
        return builder.bitcast(bits, context.get_value_type(types.float32))

    return types.float32(types.float32), build


@intrinsic(prefer_literal=True)
def stack_doubles(_: Any, size: Any) -> Any:
    """Point to a constant number of doubles on the stack, which the compiler knows to overlap no other array."""

    def build(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(types.float64), size=size.literal_value)

    return types.CPointer(types.float64)(size), build


@inlined
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    value = type(x)(coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + type(x)(coefficient)
    return value


@inlined
def _exp(series: tuple[float, ...], x: float) -> float:
    x = -_MAX_EXPONENT if x < -_MAX_EXPONENT else x
    x = _MAX_EXPONENT if x > _MAX_EXPONENT else x
    shifted = x * (1 / _LN2) + _ROUNDER
    power = shifted - _ROUNDER
    remainder = x - power * _LN2_HIGH - power * _LN2_LOW
    return _evaluate_polynomial(series, remainder) * _bitcast_to_float((_bitcast_to_int(shifted) + 1023) << 52)  # type: ignore[call-arg]


@inlined
def exp(x: float) -> float:
    """Return the exponential to a relative 1e-15, with `x` clipped to [-700, 700]."""
    return _exp(_EXP_SERIES, x)


@inlined
def rough_exp(x: Any) -> Any:
    """Return the exponential to a relative 1e-8, with `x` clipped to [-700, 700].

    A float32 is clipped to [-87, 87], and gives a float32, of which a vector holds twice as many.
    """
    if isinstance(x, np.float32):
        x = min(max(x, np.float32(-87)), np.float32(87))
        power = np.floor(x * np.float32(1 / _LN2) + np.float32(0.5))
        remainder = x - power * np.float32(_LN2_SHORT) - power * np.float32(_LN2 - _LN2_SHORT)
        return _evaluate_polynomial(_ROUGH_EXP_SERIES, remainder) * _compute_power_of_two(power)  # type: ignore[call-arg]
    return _exp(_ROUGH_EXP_SERIES, x)


@inlined
def log(x: float) -> float:
    """Return the logarithm of a positive, normal number, to a relative 1e-15."""
    power = (_bitcast_to_int(x) - _SQRT_HALF_BITS) >> 52  # type: ignore[call-arg]
    mantissa = _bitcast_to_float(_bitcast_to_int(x) - (power << 52))
    ratio = (mantissa - 1) / (mantissa + 1)
    exponent = _bitcast_to_float(_bitcast_to_int(_ROUNDER) + power) - _ROUNDER
    return exponent * _LN2 + ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio)


@inlined
def normal_cdf(z: Any) -> Any:
    """Return the standard normal distribution function in the type of `z`, to a relative 2e-7 beside its rounding."""
    one, half = type(z)(1), type(z)(0.5)
    t = one / (one + abs(z) * type(z)(math.sqrt(1 / 8)))
    tail = half * t * rough_exp(_evaluate_polynomial(_ERFC_SERIES, t) - half * z * z)
    return tail if z < 0 else one - tail


@reducing_kernel
def dot(first: Any, second: Any) -> float:
    """Return the inner product of two vectors, without BLAS, whose threads would compete with those of the sampler."""
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@inlined
def divide(numerator: float, denominator: float, otherwise: float = 0.0) -> float:
    """Divide in a kernel, giving `otherwise` where `denominator` is not positive."""
    return numerator / denominator if denominator > 0 else otherwise


def divide_or_default(numerator: np.ndarray | float, denominator: np.ndarray, otherwise: float = 0.0) -> np.ndarray:
    """Divide, giving `otherwise` where the denominator is not positive."""
    result = np.full(np.broadcast(numerator, denominator).shape, otherwise)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)
