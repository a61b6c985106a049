"""Reference densities that share no code with sitegraph. They work in mpmath, whose numbers do not underflow."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy import linalg, special, stats

INF = math.inf


class ReferenceDistribution(NamedTuple):
    density: Callable
    cdf: Callable | None = None
    sf: Callable | None = None
    discrete: bool = False


def from_scipy(frozen):
    discrete = hasattr(frozen, "pmf")
    return ReferenceDistribution(
        frozen.pmf if discrete else frozen.pdf, getattr(frozen, "cdf", None), getattr(frozen, "sf", None), discrete
    )


def compute_log(probabilities):
    return np.vectorize(lambda p: float(mp.log(p)), otypes=[float])(np.array(probabilities, dtype=object))


def build_normal(loc, scale):
    return ReferenceDistribution(
        lambda x: mp.npdf(x, loc, scale), lambda x: mp.ncdf(x, loc, scale), lambda x: mp.ncdf(-x, -loc, scale)
    )


def _compute_lower_gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def _compute_upper_gamma(a, x):
    return mp.gammainc(a, x, mp.inf, regularized=True)


def _compute_incomplete_beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def build_gamma(a):
    return ReferenceDistribution(
        lambda x: mp.mpf(x) ** (a - 1) * mp.exp(-x) / mp.gamma(a),
        lambda x: _compute_lower_gamma(a, x),
        lambda x: _compute_upper_gamma(a, x),
    )


def build_student_t(df):
    def sf(x):
        outer = _compute_incomplete_beta(df / 2, 0.5, df / (df + mp.mpf(x) ** 2)) / 2
        return outer if x > 0 else 1 - outer

    return ReferenceDistribution(lambda x: mp.exp(stats.t.logpdf(x, df)), lambda x: sf(-x), sf)


def build_gumbel():
    return ReferenceDistribution(
        lambda x: mp.exp(-x - mp.exp(-x)), lambda x: mp.exp(-mp.exp(-x)), lambda x: -mp.expm1(-mp.exp(-x))
    )


def build_poisson(rate):
    def compute_mass(k):
        return mp.mpf(rate) ** k * mp.exp(-rate) / mp.factorial(k)

    return ReferenceDistribution(
        compute_mass, lambda k: _compute_upper_gamma(k + 1, rate), lambda k: _compute_lower_gamma(k + 1, rate), True
    )


def build_binomial(n, p):
    def compute_mass(k):
        return mp.binomial(n, k) * mp.mpf(p) ** k * (1 - mp.mpf(p)) ** (n - k)

    return from_masses([compute_mass(k) for k in range(n + 1)])


def build_negative_binomial(mean, r):
    def compute_mass(k):
        with mp.workdps(40):
            p = mp.mpf(mean) / (mp.mpf(mean) + r)
            return mp.binomial(k + r - 1, k) * p**k * (1 - p) ** r

    def cdf(k):
        return mp.fsum(map(compute_mass, range(int(k) + 1)))

    return ReferenceDistribution(compute_mass, cdf, lambda k: 1 - cdf(k), True)


def from_masses(table):
    return ReferenceDistribution(
        lambda k: table[int(k)], lambda k: mp.fsum(table[: int(k) + 1]), lambda k: mp.fsum(table[int(k) + 1 :]), True
    )


def build_ordered_logistic(predictor, cutpoints):
    return from_masses(np.diff(special.expit(np.array(cutpoints) - predictor), prepend=0, append=1))


def build_truncated(reference, low=-INF, high=INF):
    def cdf(x):
        return 0 if x == -INF else 1 if x == INF else reference.cdf(x)

    def sf(x):
        return 1 if x == -INF else 0 if x == INF else reference.sf(x)

    def compute_mass_between(start, end):
        return cdf(end) - cdf(start) if cdf(start) < 0.5 else sf(start) - sf(end)

    start = np.ceil(low) - 1 if reference.discrete else low
    normalizer = compute_mass_between(start, high)
    return ReferenceDistribution(
        lambda x: reference.density(x) / normalizer,
        lambda x: compute_mass_between(start, x) / normalizer,
        lambda x: compute_mass_between(x, high) / normalizer,
        reference.discrete,
    )


def build_censored(reference, low=-INF, high=INF):
    def density(x):
        return (
            reference.cdf(low)
            if x == low
            else reference.sf(high - reference.discrete)
            if x == high
            else reference.density(x)
        )

    return ReferenceDistribution(
        density,
        lambda x: 1 if x >= high else reference.cdf(x),
        lambda x: 0 if x >= high else reference.sf(x),
        reference.discrete,
    )


def build_mixture(weights, *references):
    def mix_function(function_name):
        return lambda x: sum(
            weight * getattr(reference, function_name)(x) for weight, reference in zip(weights, references, strict=True)
        )

    return ReferenceDistribution(
        mix_function("density"), mix_function("cdf"), mix_function("sf"), references[0].discrete
    )


def build_elementwise(*references):
    def map_function(function_name):
        return lambda xs: [getattr(reference, function_name)(x) for reference, x in zip(references, xs, strict=True)]

    return ReferenceDistribution(map_function("density"), map_function("cdf"), map_function("sf"))


def drop_cdf(reference):
    return ReferenceDistribution(reference.density)


def build_multivariate_normal(mean, covariance):
    return ReferenceDistribution(stats.multivariate_normal(mean, covariance).pdf)


def build_zero_sum_normal(scale, shape):
    """Independent normals in any orthonormal basis of the arrays that sum to zero."""
    basis = np.ones((1, 1))
    for size in shape:
        basis = np.kron(basis, linalg.null_space(np.ones((1, size))))
    return ReferenceDistribution(lambda x: stats.norm(0, scale).pdf(np.ravel(x) @ basis).prod())


def build_lkj_3x3(eta):
    """The partial correlations of a 3 × 3 LKJ matrix are independent Betas stretched over (−1, 1)."""

    def density(lower):
        remaining_norm = math.sqrt(1 - lower[2][0] ** 2)
        first, second = stats.beta(eta + 0.5, eta + 0.5, -1, 2), stats.beta(eta, eta, -1, 2)
        return (
            first.pdf(lower[1][0]) * first.pdf(lower[2][0]) * second.pdf(lower[2][1] / remaining_norm) / remaining_norm
        )

    return ReferenceDistribution(density)
