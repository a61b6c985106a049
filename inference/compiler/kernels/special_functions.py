"""Elementary and special functions for generated kernels.

Calls to libm's `exp` and `log` prevent vectorization, so these are branch-free polynomials that LLVM inlines. They are
accurate to a few ulps, and preserve infinities and NaN.
"""

import math
from math import inf, nan
from typing import Any

from numba import types

from .intrinsics import from_bits, jit_ordered_inline, maximum, rint, select, to_bits


@jit_ordered_inline
def fill_buffer(pointer: Any, count: int, value: float) -> None:
    for i in range(count):
        pointer[i] = value


@jit_ordered_inline
def truncate(x: float) -> int:
    """Convert `x` to an integer, or to 0 if it is NaN or out of range.

    That conversion is undefined in LLVM, which could then remove the clamp on an index.
    """
    return int(select(abs(x) < 2.0**62, x, 0))


@jit_ordered_inline
def sign(x: float) -> float:
    return select(x > 0, 1, select(x < 0, -1, x))


@jit_ordered_inline
def floor_divide(a: float, b: float) -> float:
    return a // b


@jit_ordered_inline
def remainder(a: float, b: float) -> float:
    return a % b


@jit_ordered_inline
def power(a: float, b: float) -> Any:
    return a**b


@jit_ordered_inline
def snap_bound(bound: float, x: float) -> float:
    """Return `bound` unchanged: a compiled argument depends on a latent, which is never stored in float32."""
    return bound


_LOG2 = math.log(2)
_LOG2_HIGH = 0.6931471803691238
_LOG2_LOW = 1.9082149292705877e-10
_ROUNDING_OFFSET = 1.5 * 2.0**52
"""Adding this rounds to an integer, and leaves that integer in the low bits."""
_EXP_COEFFICIENTS = tuple(1 / math.factorial(k) for k in range(14))
_ATANH_COEFFICIENTS = tuple(2 / (2 * k + 1) for k in range(11))
_SIN_COEFFICIENTS = tuple((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11))


@jit_ordered_inline
def _evaluate_degree_10(c: tuple[float, ...], x: float) -> float:
    """Evaluate the polynomial `c` at `x` by Estrin's scheme, whose dependency chain is a third of Horner's."""
    x2 = x * x
    x4 = x2 * x2
    low = c[0] + c[1] * x + (c[2] + c[3] * x) * x2
    middle = c[4] + c[5] * x + (c[6] + c[7] * x) * x2
    return low + (middle + (c[8] + c[9] * x + c[10] * x2) * x4) * x4


_EXP_TAIL = _EXP_COEFFICIENTS[2:13]


@jit_ordered_inline
def exp(x: float) -> float:
    x = select(x < -746.0, -746.0, select(x > 710.0, 710.0, x))
    shifted = x * (1 / _LOG2) + _ROUNDING_OFFSET
    n = shifted - _ROUNDING_OFFSET
    r = x - n * _LOG2_HIGH - n * _LOG2_LOW
    # 2ⁿ is split into two factors, so that results near the limits of the range underflow and overflow correctly.
    exponent = to_bits(shifted) - to_bits(_ROUNDING_OFFSET)
    half_exponent = exponent >> 1
    exp_r = 1.0 + (r + r * r * _evaluate_degree_10(_EXP_TAIL, r))
    return exp_r * from_bits((half_exponent + 1023) << 52) * from_bits((exponent - half_exponent + 1023) << 52)


@jit_ordered_inline
def expm1(x: float) -> float:
    """The series of `exp` without its first term near 0. A call of libm would keep the loop from vectorising."""
    return select(abs(x) < 0.3, x + x * x * _evaluate_degree_10(_EXP_TAIL, x), exp(x) - 1.0)


@jit_ordered_inline
def _log_near_one(excess: float, total: float) -> float:
    """log((total + excess) / (total − excess)) = 2 atanh(excess / total), for ratios up to 0.172."""
    s = excess / total
    return s * _evaluate_degree_10(_ATANH_COEFFICIENTS, s * s)


@jit_ordered_inline
def log(x: float) -> float:
    is_subnormal = x < 2.0**-1022
    raw_bits = _to_normalized_bits(x)
    exponent = (raw_bits - to_bits(math.sqrt(0.5))) >> 52
    mantissa = from_bits(raw_bits - (exponent << 52))
    n = from_bits(to_bits(_ROUNDING_OFFSET) + exponent) - _ROUNDING_OFFSET - select(is_subnormal, 54.0, 0.0)
    result = n * _LOG2_HIGH + (n * _LOG2_LOW + _log_near_one(mantissa - 1.0, mantissa + 1.0))
    return select(x > 0.0, select(x < inf, result, inf), select(x == 0.0, -inf, nan))


@jit_ordered_inline
def _to_normalized_bits(x: float) -> int:
    return to_bits(select(x < 2.0**-1022, x * 2.0**54, x))


@jit_ordered_inline
def mantissa(x: float) -> float:
    """Return the significand of `x`, which is in [1, 2) for every input."""
    return from_bits(_to_normalized_bits(x) & (2**52 - 1) | to_bits(1.0))


@jit_ordered_inline
def log_scale(x: float) -> float:
    """log(x) − log(mantissa(x))."""
    n = (
        from_bits(to_bits(_ROUNDING_OFFSET) + (_to_normalized_bits(x) >> 52))
        - _ROUNDING_OFFSET
        - select(x < 2.0**-1022, 1077.0, 1023.0)
    )
    return select(x > 0.0, select(x < inf, n * _LOG2, inf), select(x == 0.0, -inf, nan))


@jit_ordered_inline
def log1p(x: float) -> float:
    u = 1.0 + x
    return log(u) + select((u > 0.0) & (u < inf), (x - (u - 1.0)) / u, 0.0)


@jit_ordered_inline
def softplus(x: float) -> float:
    e = exp(-abs(x))
    is_large = e > 0.41421356
    tail = _log_near_one(select(is_large, e - 1.0, e), select(is_large, e + 3.0, e + 2.0)) + select(
        is_large, _LOG2, 0.0
    )
    return select(x > 0.0, x, 0.0) + tail


@jit_ordered_inline
def expit(x: float) -> float:
    e = exp(-abs(x))  # as in `softplus`, so that a loop with both computes it once
    return select(x > 0.0, 1.0, e) / (1.0 + e)


@jit_ordered_inline
def logaddexp(a: float, b: float) -> float:
    return maximum(a, b) + softplus(select(a == b, 0.0, -abs(a - b)))


@jit_ordered_inline
def _sin_pi(r: float) -> float:
    """sin(π r) for |r| ≤ 1/2."""
    return r * _evaluate_degree_10(_SIN_COEFFICIENTS, r * r)


@jit_ordered_inline
def _shift_gamma_argument(x: float) -> tuple[float, float, float]:
    """Shift `x` up by 10 if it is below 10. Return the new x, ∏ (x + k) and Σ 1 / (x + k) over the shift."""
    u = x * (x + 9.0)
    a = u + 8.0
    b = u + 14.0
    c = u + 18.0
    d = u + 20.0
    product = u * (a * b) * (c * d)
    derivative = (2.0 * x + 9.0) * ((a * b) * (c * d) + u * ((a + b) * (c * d) + (a * b) * (c + d)))
    is_small = x < 10.0
    return select(is_small, x + 10.0, x), select(is_small, product, 1.0), select(is_small, derivative / product, 0.0)


@jit_ordered_inline
def gammaln(x: float) -> float:
    is_reflected = x < 0.0
    y, product, _ = _shift_gamma_argument(select(is_reflected, 1.0 - x, x))
    w = 1.0 / (y * y)
    series = (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w * (1 / 1680 - w * (1 / 1188 - w * 691 / 360360))))) / y
    stirling = (y - 0.5) * (log(y) - 1.0) + (0.5 * math.log(2 * math.pi) - 0.5) + series
    correction = log(product * select(is_reflected, math.pi / abs(_sin_pi(x - rint(x))), 1.0))
    return select(is_reflected, correction - stirling, stirling - correction)


@jit_ordered_inline
def psi(x: float) -> float:
    is_reflected = x < 0.0
    r = x - rint(x)
    y, _, reciprocal_sum = _shift_gamma_argument(select(is_reflected, 1.0 - x, x))
    w = 1.0 / (y * y)
    series = w * (1 / 12 - w * (1 / 120 - w * (1 / 252 - w * (1 / 240 - w * (1 / 132 - w * 691 / 32760)))))
    return (
        log(y)
        - 0.5 / y
        - series
        - reciprocal_sum
        - select(is_reflected, math.pi * _sin_pi(0.5 - abs(r)) / _sin_pi(r), 0.0)
    )


def _declare_scipy_function(name: str, arity: int) -> Any:
    """Declare the Cython function `name` of scipy, which `external_symbols` binds. Its last argument must be 0."""
    return types.ExternalFunction(f"sitegraph_{name}", types.float64(*[types.float64] * arity, types.int32))


special_log_ndtr = _declare_scipy_function("log_ndtr", 1)
special_ndtri = _declare_scipy_function("ndtri", 1)
special_gammainc = _declare_scipy_function("gammainc", 2)
special_gammaincc = _declare_scipy_function("gammaincc", 2)
special_betainc = _declare_scipy_function("betainc", 3)
special_betaincc = _declare_scipy_function("betaincc", 3)
