"""The logs of the incomplete gamma and beta functions, which stay finite where the functions underflow.

Where they underflow, a few terms of a continued fraction are exact to rounding (Numerical Recipes, §6.2 and §6.4).
"""

import math
from collections.abc import Callable

import numpy as np

from .. import operations as op
from ..array_types import Operand
from ..operations import Symbolic

_UNDERFLOW_THRESHOLD = 1e-250
_FRACTION_DEPTH = 3
_NEAR_ONE_TOLERANCE = 1e-4
_MIN_ASYMPTOTIC_SHAPE = 2e5
"""Above this shape, `scipy.special.gammainc` loses accuracy beyond 4.5 standard deviations below the mean."""


def _compute_log_with_fallback(probability: Operand, compute_log_far_tail: Callable[[], Operand]) -> Operand:
    is_underflow = probability < _UNDERFLOW_THRESHOLD
    if isinstance(is_underflow, Symbolic) or is_underflow.any():
        return op.where(is_underflow, compute_log_far_tail(), op.log(probability))
    return op.log(probability)


def _compute_log_continued_fraction(
    a: Operand, odd: Callable[[int], Operand], even: Callable[[int], Operand]
) -> Operand:
    """log(a − odd(0) / (a + 1 + even(1) / (a + 2 − odd(1) / (a + 3 + …))))."""
    remainder = a + 2 * _FRACTION_DEPTH - odd(_FRACTION_DEPTH) / (a + 2 * _FRACTION_DEPTH + 1)
    for m in reversed(range(_FRACTION_DEPTH)):
        remainder = a + 2 * m - odd(m) / (a + 2 * m + 1 + even(m + 1) / remainder)
    return op.log(remainder)


def compute_gamma_log_tails(a: Operand, x: Operand) -> tuple[Operand, Operand]:
    """The log CDF and the log survival function of Gamma(a, 1) at `x`."""

    def compute_log_prefactor() -> Operand:
        return a * op.log(x) - x - op.gammaln(a)

    def compute_far_log_cdf() -> Operand:
        return compute_log_prefactor() - _compute_log_continued_fraction(a, lambda m: (a + m) * x, lambda m: m * x)

    def compute_far_log_sf() -> Operand:
        remainder = x - a + 2 * _FRACTION_DEPTH + 1
        for m in range(_FRACTION_DEPTH, 0, -1):
            remainder = x - a + 2 * m - 1 - m * (m - a) / remainder
        return compute_log_prefactor() - op.log(remainder)

    log_cdf = _compute_log_with_fallback(op.gammainc(a, x), compute_far_log_cdf)
    log_sf = _compute_log_with_fallback(op.gammaincc(a, x), compute_far_log_sf)
    is_large = a > _MIN_ASYMPTOTIC_SHAPE
    if not isinstance(is_large, Symbolic) and not np.any(is_large):
        return log_cdf, log_sf
    z = _compute_normal_deviate(a, x)
    return op.where(is_large, op.log_ndtr(z), log_cdf), op.where(is_large, op.log_ndtr(-z), log_sf)


def _compute_normal_deviate(a: Operand, x: Operand) -> Operand:
    """Barndorff-Nielsen's r*: Φ(r*) is the Gamma(a, 1) CDF at `x`, with relative error O(1 / a) in both tails."""
    d = (x - a) / a
    is_central = abs(d) < 1e-3
    series = 1 - d * (2 / 3 - d * (1 / 2 - d * (2 / 5 - d / 3)))
    ratio = op.where(is_central, series, 2 * (d - op.where(d < -0.5, op.log(x / a), op.log1p(d))) / d / d)
    root = d * op.sqrt(a * ratio)
    correction = op.where(is_central, (1 / 3 - d / 36) / op.sqrt(a), -0.5 * op.log(ratio) / root)
    return op.where(x > 0, root + correction, -math.inf)


def compute_beta_log_cdf(a: Operand, b: Operand, x: Operand, one_minus_x: Operand) -> Operand:
    """Near 1, `x` has lost the digits that a large `a` needs, so `one_minus_x` is used there."""
    y = one_minus_x
    is_near_one = y < _NEAR_ONE_TOLERANCE

    def compute_far_log_cdf() -> Operand:
        """The fraction of DiDonato and Morris (1992), whose terms do not cancel as `x` approaches 1."""

        def compute_denominator(m: int) -> Operand:
            last_term = (a + m) / (a + 2 * m + 1) * (a * y - b * x + 1 + m * (1 + y))
            return m + m * (b - m) * x / (a + 2 * m - 1) + last_term if m else last_term

        remainder = compute_denominator(_FRACTION_DEPTH)
        for m in range(_FRACTION_DEPTH, 0, -1):
            ratios = (a + (m - 1)) / (a + (2 * m - 1)) * ((a + b + (m - 1)) * x / (a + (2 * m - 1)))
            remainder = compute_denominator(m - 1) + ratios * m * (b - m) * x / remainder
        log_x, log_y = (op.where(q < _NEAR_ONE_TOLERANCE, op.log1p(-q), op.log(p)) for p, q in ((x, y), (y, x)))
        return a * log_x + b * log_y - op.log_beta(a, b) - op.log(remainder)

    # Both branches are evaluated, and these functions return immediately for an argument of 0.
    direct = op.betainc(a, b, op.where(is_near_one, 0.0, x))
    return _compute_log_with_fallback(
        op.where(is_near_one, op.betaincc(b, a, op.where(is_near_one, y, 0.0)), direct), compute_far_log_cdf
    )


def compute_beta_log_tails(a: Operand, b: Operand, x: Operand, one_minus_x: Operand) -> tuple[Operand, Operand]:
    """The log CDF and the log survival function of Beta(a, b) at `x`."""
    return compute_beta_log_cdf(a, b, x, one_minus_x), compute_beta_log_cdf(b, a, one_minus_x, x)
