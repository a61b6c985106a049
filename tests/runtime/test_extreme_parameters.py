"""Log tails and log densities at extreme parameters, against mpmath; and float32 data on a bound."""

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool


def compute_student_log_density(df, x):
    return -mp.log(mp.beta(df / 2, 0.5)) - mp.log(df) / 2 - (df + 1) / 2 * mp.log1p(x * x / df)


def compute_gamma_log_density(a, x):
    return (a - 1) * mp.log(x) - x - mp.loggamma(a)


def compute_beta_log_density(a, b, x):
    return (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - mp.log(mp.beta(a, b))


def compute_negative_binomial_log_mass(mean, r, k):
    return mp.log(mp.rf(r, k) / mp.factorial(k)) + k * mp.log(mean / (mean + r)) - r * mp.log1p(mean / r)


def compute_binomial_log_mass(n, p, k):
    return mp.log(mp.binomial(n, k)) + k * mp.log(p) + (n - k) * mp.log1p(-p)


def compute_beta_binomial_log_mass(a, b, n, k):
    return mp.log(mp.binomial(n, k) * mp.beta(a + k, b + n - k) / mp.beta(a, b))


def integrate_log_tail(log_density, x, end):
    """The log of the integral from `x` to `end`, on panels that grow from the density's decay length at `x`."""
    step = mp.sign(end - x) / abs(mp.diff(log_density, x, h=abs(x) * mp.mpf(10) ** -15))
    edges = [x + step * multiple for multiple in (0, 1, 4, 16, 64) if abs(step * multiple) < abs(end - x)]
    peak = log_density(x)
    return peak + mp.log(abs(mp.quad(lambda t: mp.exp(log_density(t) - peak), [*edges, end], maxdegree=4)))


TAILS = [
    *(
        (dist.StudentT, compute_student_log_density, [df], x, -mp.inf)
        for df in (4, 1e6, 1e11, 1e17)
        for x in (-0.01, -2, -30, -200)
    ),
    *(
        (dist.Gamma, compute_gamma_log_density, [a], a + z * a**0.5, mp.inf)
        for a in (3, 1e4, 1e8, 1e14)
        for z in (2, 6, 20, 600)
    ),
    *(
        (dist.Gamma, compute_gamma_log_density, [a], a - z * a**0.5, 0)
        for a in (1e4, 1.9e5, 2.1e5, 1e8, 1e14)
        for z in (2, 5, 20, 60)
    ),
    *((dist.Beta, compute_beta_log_density, [2, b], z / b, 1) for b in (1e4, 1e9, 1e17) for z in (4, 50, 2000)),
    *((dist.Beta, compute_beta_log_density, [a, a], 0.5 - z / a**0.5, 0) for a in (1e4, 1e9) for z in (1, 5, 20)),
]


@pytest.mark.parametrize(("family", "log_density", "parameters", "x", "end"), TAILS)
def test_log_tail_matches_quadrature(family, log_density, parameters, x, end):
    with mp.workdps(40):
        expected = integrate_log_tail(lambda t: log_density(*map(mp.mpf, parameters), t), mp.mpf(x), end)
    d = family(*parameters)
    assert (d.log_cdf(x) if end < x else d.log_sf(x)) == pytest.approx(float(expected), rel=1e-6)


COUNTS = [
    *(
        (dist.NegativeBinomial2, compute_negative_binomial_log_mass, [mean, r])
        for mean in (4, 900)
        for r in (1e-9, 1e7, 1e18)
    ),
    (dist.NegativeBinomial2, compute_negative_binomial_log_mass, [1e18, 2]),
    *((dist.Binomial, compute_binomial_log_mass, [n, mean / n]) for mean in (4, 900) for n in (1e6, 1e12, 1e15)),
    *((dist.BetaBinomial, compute_beta_binomial_log_mass, [a, 2 * a, 12]) for a in (1e-12, 1e6, 1e18)),
]


@pytest.mark.parametrize(("family", "log_mass", "parameters"), COUNTS)
def test_log_mass_and_log_cdf_of_count(family, log_mass, parameters):
    with mp.workdps(60):
        expected = [log_mass(*map(mp.mpf, parameters), k) for k in range(4)]
        log_cdf = mp.log(sum(map(mp.exp, expected)))
    d = family(*parameters)
    np.testing.assert_allclose(d.log_prob(np.arange(4)), np.array(expected, float), rtol=1e-7, atol=1e-8)
    assert d.log_cdf(3) == pytest.approx(float(log_cdf), rel=1e-7, abs=1e-8)


@model
def censored(values, low, high, in_loop):
    location = sample("location", dist.Flat())
    if in_loop:
        for i in range(len(values)):
            observe(("y", i), dist.Censored(dist.Normal(location, 1), low[i], high), values[i])
    else:
        observe("y", dist.Censored(dist.Normal(location, 1), low, high), values)


def assert_log_density(program, location, expected, tolerance):
    with ThreadPool() as workers:
        (compiled,) = NumpyTarget(sg.plan(program, collapse=False).density).compute_log_densities(
            np.array([[location]]), workers
        )
    assert sg.log_density(program, {"location": location}) == pytest.approx(expected, abs=tolerance)
    assert compiled == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("layout", ["array", "loop", "series"])
@pytest.mark.parametrize(
    ("data_type", "bound_type"),
    [(np.float32, np.float64), (np.float64, np.float32), (np.float16, np.float64), (np.float32, np.float16)],
)
def test_rounded_value_at_bound_is_censored(data_type, bound_type, layout):
    values, low = np.array([0.1, 0.7, 0.102, 1.3] * 5, data_type), np.array([0.1, 0.7, 0.1, 0.1] * 5, bound_type)
    expected = 5 * (stats.norm.logcdf([0.1, 0.7]).sum() + stats.norm.logpdf(0.102) + stats.norm.logsf(1.3))
    program = censored(pd.Series(values) if layout == "series" else values, low, bound_type(1.3), layout == "loop")
    assert_log_density(program, 0.0, expected, 0.01)


@pytest.mark.parametrize(("low", "x"), [(1.7e9, 1.7e9 + 30), (1.7e9 - 30, 1.7e9), (0.4999, 0.5), (0.1, 0.1 + 1e-9)])
def test_float64_value_near_bound_is_not_censored(low, x):
    assert_log_density(censored(np.array([x]), low, None, False), x, stats.norm.logpdf(0), 1e-9)


@pytest.mark.parametrize("d", [dist.Uniform(0.7, 1.1), dist.Truncated(dist.Normal(), 0.7, 1.1), dist.Pareto(0.7, 2)])
def test_float32_value_at_bound_is_in_support(d):
    np.testing.assert_allclose(d.log_prob(np.float32([0.7, 1.1])), d.log_prob([0.7, 1.1]), atol=1e-6)
    assert d.log_prob(np.float32(0.69999)) == -np.inf


@pytest.mark.parametrize("x", [7.25, float(np.float32(7.3))])
@pytest.mark.parametrize("offset", [-1.5e-6, 1.5e-6])
@pytest.mark.parametrize("wrapper", [None, dist.Truncated, dist.Censored])
def test_rounding_tolerance_does_not_widen_a_narrow_interval(wrapper, offset, x):
    bounds = x + offset - 1e-6, x + offset + 1e-6
    distribution = wrapper(dist.Normal(7, 1), *bounds) if wrapper else dist.Uniform(*bounds)
    assert distribution.log_prob(x) == -np.inf


def test_multiple_of_one_sixteenth_is_not_snapped_to_a_bound():
    assert dist.Uniform(7.2500005, 9).log_prob(7.25) == -np.inf


def test_large_float32_value_at_bound_is_censored():
    distribution = dist.Censored(dist.Normal(6e5, 1), low=600000.1)
    assert distribution.log_prob(np.float32(600000.1)) == pytest.approx(stats.norm.logcdf(0.1))


def test_float32_value_at_constant_bound_beside_a_latent_bound():
    @model
    def uniform(y):
        observe("y", dist.Uniform(0.7, 2 + np.exp(sample("location", dist.Flat()))), y)

    assert_log_density(uniform(np.float32([0.7, 1.1])), 0.0, -2 * np.log(2.3), 1e-9)
