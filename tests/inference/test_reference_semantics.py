"""Posteriors of models in which Python's integers, booleans or NaN differ from int64 and float64 arithmetic.

The expected answers come from running the model's own formula at every value of the latent, or on a fine grid.
"""

import itertools
import math
import re

import numpy as np
import pytest
from scipy import stats

import sitegraph as sg

HEADER = """
import math
import numpy as np, scipy.special as sp
from sitegraph import *

POOLS = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 1, 0]], bool)

def log(x):
    return np.log(x * 1.0)

def iterate(step, state, count):
    for t in range(count):
        state = step(state, t)
    return state

def get_location(k):
    return {formula}

@model
def f():
    k = sample("k", {prior})
    observe("y", dist.Normal(get_location(k), {scale}), {observed})
"""
PRIORS = {
    "integer": ("dist.DiscreteUniform(2, 200)", np.arange(2, 201).tolist(), np.ones(199)),
    "count": ("dist.Poisson(30)", list(range(150)), stats.poisson.pmf(np.arange(150), 30)),
    "bits": ("dist.Bernoulli(0.5), shape=4", np.array(list(itertools.product((0, 1), repeat=4))), np.ones(16)),
    "real": ("dist.Normal(0, 1)", grid := np.linspace(-6, 6, 4000), stats.norm.pdf(grid)),
}
# The prior, the formula, the observed value and its scale.
CASES = [
    ("integer", "(k - 1) ** 10 / k**10", 0.92, 0.02),
    ("integer", "log(k * k * k * k * k * k * k * k * k * k + 1)", 48, 2),
    ("integer", "log(sum(k**j for j in range(12)))", 52, 2),
    ("integer", "k**11 // 7 / 1e24", 1.0, 0.5),
    ("integer", "1.0 if k**10 > 10**15 * 5 else 0.0", 0.0, 0.5),
    ("integer", "3**k / 4**k * 1e10", 1.0, 1.0),
    ("integer", "log(math.factorial(k // 2))", 300, 30),
    ("integer", "log(math.comb(k, 2))", 9, 0.5),
    ("integer", "sum(k / 2**t for t in range(80))", 200, 40),
    ("integer", "k * 10**17 / 1e19", 1.5, 0.3),
    ("integer", "iterate(lambda x, t: (x * 3 + k) % 101, 1, 200) + k", 150, 30),
    ("integer", "iterate(lambda x, t: max(x + k - t, 0), 0, 200) / 100", 100, 30),
    ("integer", "(np.array([10, 50, 120], np.uint8) * k)[1] + k / 2", 280, 30),
    ("integer", "(k > 50) + (k > 150) - ~(k > 100)", 4, 0.5),
    ("integer", "int(1.5**k) / 1.5**k * k", 150, 20),
    ("count", "k * (k - 1) // 2", 600, 100),
    ("count", "log(k**14 + 1)", 50, 2),
    ("bits", "np.sum(POOLS @ (k == 1))", 3, 0.5),
    ("bits", "np.einsum('ij,j', POOLS, k == 1)[1] + np.dot(k == 1, k == 1) * 1.0", 2, 0.5),
    ("bits", "np.sum(np.diff(k == 1)) + (k[0] == 1) + ((k[1] == 1) + (k[2] == 1))", 4, 0.5),
    ("bits", "np.sum(np.maximum(k == 1, POOLS[0]) + POOLS[2])", 4, 0.4),
    ("bits", "iterate(lambda z, t: z * k[t % 4] + (1 - z) * k[0], 1, 150)", 1, 0.4),
    ("real", "max(0.0, np.sqrt(k))", 0.2, 1),
    ("real", "min([2.0, np.log(k), np.sqrt(1 - k)])", 0.5, 1),
    ("real", "np.sort(np.array([np.log(k), 1.0, k]))[0]", -0.5, 1),
    ("real", "np.argmax(np.array([0.5, np.sqrt(k), k]))", 1, 0.7),
    ("real", "0.0 if np.sqrt(k) < 1 else 1.0", 1, 0.7),
    ("real", "sp.logsumexp([k, 0.0, 1.0], b=[1, -1, 1])", 1.5, 0.5),
]


@pytest.mark.filterwarnings("ignore:Bitwise inversion:DeprecationWarning")
@pytest.mark.parametrize(("prior", "formula", "observed", "scale"), CASES, ids=[c[1] for c in CASES])
def test_posterior_mean_matches_reference_execution(prior, formula, observed, scale, module_from):
    prior_text, values, prior_weights = PRIORS[prior]
    module = module_from(HEADER.format(prior=prior_text, formula=formula, observed=observed, scale=scale))
    with np.errstate(all="ignore"):
        locations = np.array([module.get_location(value) for value in values], float)
        weights = prior_weights * stats.norm.pdf(observed, locations, scale)
        mean = np.average(values, axis=0, weights=weights)
        sd = np.sqrt(np.average((np.asarray(values) - mean) ** 2, axis=0, weights=weights))
        assert sg.plan(module.f()).obstacle is None
        posterior = sg.infer(module.f(), seed=1)
    # Four standard errors at an effective sample size of 400.
    np.testing.assert_array_less(abs(posterior["k"].mean(axis=0) - mean), 4 * sd / math.sqrt(400))


LINK_MODEL = """
from scipy import stats
from scipy.stats import norm
from sitegraph import *

FROZEN = stats.norm(0, 0.5)

@model
def f():
    x = sample("x", dist.Normal({prior_mean}, 1))
    observe("y", dist.Bernoulli({link}), {observed})
"""


@pytest.mark.parametrize(
    ("link", "observed", "prior_mean", "log_likelihood"),
    [
        ("norm.cdf(x)", 0, 20, stats.norm.logsf),
        ("stats.norm.sf(1, loc=x, scale=2)", 0, 30, lambda x: stats.norm.logcdf(1, x, 2)),
        ("FROZEN.cdf(x)", 0, 25, stats.norm(0, 0.5).logsf),
        ("stats.logistic(1, 1).cdf(x)", 0, 45, stats.logistic(1, 1).logsf),
    ],
)
def test_scipy_stats_link_keeps_posterior_where_probability_rounds_to_one(
    link, observed, prior_mean, log_likelihood, module_from
):
    program = module_from(LINK_MODEL.format(link=link, observed=observed, prior_mean=prior_mean)).f()
    values = np.linspace(-10, 60, 20001)
    log_weights = stats.norm.logpdf(values, prior_mean) + log_likelihood(values)
    weights = np.exp(log_weights - log_weights.max())
    mean = np.average(values, weights=weights)
    sd = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    # Four standard errors at an effective sample size of 400.
    assert sg.infer(program, seed=1)["x"].mean() == pytest.approx(mean, abs=4 * sd / math.sqrt(400))


DECLINED = [
    ("integer", "(2**k) % 7 * k"),
    ("integer", "(1 << k) / 2.0**k * k"),
    ("integer", "(k**12 + k - (k * k) ** 6) * 1.0"),
    ("integer", "math.factorial(k) / math.factorial(k - 1)"),
    ("integer", "math.comb(k, k // 2) % 2 * 3.0"),
    ("integer", "log(iterate(lambda x, t: x * k + 1, 1, 20))"),
    ("integer", "log(iterate(lambda p, t: (p[1], p[0] + p[1]), (k, 1), 120)[0])"),
    ("integer", "log(math.prod(k + j for j in range(12)))"),
    ("integer", "float((np.array([k, 1]) ** 10)[0] > 0)"),
    ("count", "log(3**k + 1)"),
]


@pytest.mark.parametrize(("prior", "formula"), DECLINED)
def test_plan_declines_integers_beyond_64_bits(prior, formula, module_from):
    module = module_from(HEADER.format(prior=PRIORS[prior][0], formula=formula, observed=0, scale=1))
    assert re.search("64-bit|int64|lshift", str(sg.plan(module.f()).obstacle))
