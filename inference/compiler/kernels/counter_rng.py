"""Counter-based random variates: pure functions of a key, which vectorize and can regenerate a particle's history."""

import math

from .intrinsics import floor, from_bits, jit_internal, jit_ordered_inline, shift_right_logical, to_bits
from .special_functions import _sin_pi, log

GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIX_MULTIPLIER_1 = 0xBF58476D1CE4E5B9 - 2**64
_MIX_MULTIPLIER_2 = 0x94D049BB133111EB - 2**64
_MAX_INVERSION_MEAN = 24
"""Below this mean, inversion is faster. Transformed rejection requires a mean of at least 10."""


@jit_ordered_inline
def derive_key(key: int, index: int) -> int:
    """Return output `index` of SplitMix64 (Steele, Lea and Flood 2014), seeded with `key`."""
    z = key + (index + 1) * GOLDEN_GAMMA
    z = (z ^ shift_right_logical(z, 30)) * _MIX_MULTIPLIER_1
    z = (z ^ shift_right_logical(z, 27)) * _MIX_MULTIPLIER_2
    return z ^ shift_right_logical(z, 31)


@jit_ordered_inline
def uniform(key: int) -> float:
    """Return a uniform variate in the open interval (0, 1)."""
    return from_bits(shift_right_logical(key * _MIX_MULTIPLIER_1, 12) | to_bits(1.0)) - (1 - 2.0**-53)


@jit_ordered_inline
def arcsine(key: int) -> float:
    """Return an arcsine variate on (−1, 1): the sine of a uniform angle."""
    return _sin_pi(uniform(key) - 0.5)


@jit_ordered_inline
def normal(key: int) -> float:
    """Return a standard normal variate (Box and Muller 1958)."""
    return math.sqrt(-2.0 * log(uniform(key))) * arcsine(derive_key(key, -2))


@jit_internal
def gamma(key: int, shape: float) -> float:
    """Return a gamma variate with unit scale (Marsaglia and Tsang 2000)."""
    if not 0.0 < shape < math.inf:
        return math.nan
    d = shape + (shape < 1.0) - 1 / 3
    boost = uniform(key) ** (1.0 / shape) if shape < 1.0 else 1.0
    while True:
        key = derive_key(key, 0)
        z = normal(key)
        u = uniform(derive_key(key, 1))
        v = (1.0 + z / math.sqrt(9.0 * d)) ** 3
        if v > 0.0 and (u < 1.0 - 0.0331 * z**4 or log(u) < 0.5 * z * z + d * (1.0 - v + log(v))):
            return d * v * boost


@jit_internal
def binomial(key: int, count: float, probability: float) -> float:
    """Return a binomial variate, by inversion or transformed rejection (BTRS in Hörmann 1993)."""
    if not (0.0 <= count < math.inf and 0.0 <= probability <= 1.0):
        return math.nan
    p = min(probability, 1.0 - probability)
    odds = p / (1.0 - p)
    k = 0.0
    if count * p < _MAX_INVERSION_MEAN:
        u = uniform(key)
        mass = math.exp(count * math.log1p(-p))
        while u > mass > 0.0 and k < count:
            u = u - mass
            mass = mass * (odds * (count - k) / (k + 1.0))
            k = k + 1.0
        return k if probability <= 0.5 else count - k
    sd = math.sqrt(count * p * (1.0 - p))
    mode = floor((count + 1.0) * p)
    b = 1.15 + 2.53 * sd
    a = 0.0248 * b + 0.01 * p - 0.0873
    while True:
        key = derive_key(key, 0)
        u = uniform(key) - 0.5
        v = uniform(derive_key(key, 1))
        us = 0.5 - abs(u)
        k = floor((2.0 * a / us + b) * u + count * p + 0.5)
        if us >= 0.07 and v <= 0.92 - 4.2 / b:
            break
        if 0.0 <= k <= count and log(v * (2.83 + 5.1 / b) * sd / (a / (us * us) + b)) <= (
            (k - mode) * log(odds) - _log_factorial_ratio(mode, k) - _log_factorial_ratio(count - mode, count - k)
        ):
            break
    return k if probability <= 0.5 else count - k


@jit_internal
def _log_factorial_ratio(start: float, end: float) -> float:
    """Return log(`end`! / `start`!), avoiding cancellation for large arguments."""
    if min(start, end) < 1e6:
        return math.lgamma(end + 1.0) - math.lgamma(start + 1.0)
    return (start + 0.5) * math.log1p((end - start) / start) + (end - start) * (log(end) - 1.0)


@jit_internal
def poisson(key: int, rate: float) -> float:
    """Return a Poisson variate, by inversion or transformed rejection (PTRS in Hörmann 1993)."""
    if not 0.0 <= rate < math.inf:
        return math.nan
    if rate < _MAX_INVERSION_MEAN:
        u = uniform(key)
        mass = math.exp(-rate)
        k = 0.0
        while u > mass > 0.0:
            u = u - mass
            mass = mass * (rate / (k + 1.0))
            k = k + 1.0
        return k
    b = 0.931 + 2.53 * math.sqrt(rate)
    a = 0.02483 * b - 0.059
    while True:
        key = derive_key(key, 0)
        u = uniform(key) - 0.5
        v = uniform(derive_key(key, 1))
        us = 0.5 - abs(u)
        k = floor((2.0 * a / us + b) * u + rate + 0.43)
        if us >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2.0):
            return k
        log_pmf_at_rate = (
            rate * (log(rate) - 1.0) - math.lgamma(rate + 1.0) if rate < 1e6 else -0.5 * log(2 * math.pi * rate)
        )
        if k >= 0.0 and log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (us * us) + b)) <= (
            log_pmf_at_rate + (k - rate) * log(rate) - _log_factorial_ratio(rate, k)
        ):
            return k
