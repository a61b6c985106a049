"""Every sampler against posteriors in closed form."""

import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample

from .accuracy import assert_mean, assert_quantiles_match, infer_capturing_warnings, infer_without_fallback


@model
def location(y, loc=0.0, scale=1.0, noise=1.0):
    observe("y", dist.Normal(sample("x", dist.Normal(loc, scale)), noise), y)


@model
def rate(y):
    observe("y", dist.Poisson(sample("x", dist.Gamma(2, 1))), y)


@model
def coin(y):
    x = sample("x", dist.Beta(2, 3))
    for i in range(len(y)):
        observe(("y", i), dist.Bernoulli(x), y[i])


@model
def variance(y):
    observe("y", dist.Normal(0, np.sqrt(sample("x", dist.InverseGamma(3, 2)))), y)


@model
def nested_bounds():
    top = sample("top", dist.Beta(2, 1))
    sample("x", dist.Uniform(0, top))


@model
def proportions(counts):
    p = sample("p", dist.Dirichlet(np.array([1.0, 2.0, 3.0])))
    observe("counts", dist.Multinomial(10, p), counts)
    deterministic("x", p[0])


@model
def correlation():
    lower = sample("lower", dist.LKJCholesky(3, 2.0))
    deterministic("x", (lower @ lower.T)[2, 1])


@model
def referenced_missing_value(y):
    filled = observe("y", dist.Normal(sample("x", dist.Normal(0, 1)), 1), y)
    observe("z", dist.Normal(filled[0], 1), 3.0)


@model
def heavy_tails():
    sample("x", dist.StudentT(3, 1, 2))


@model
def largest_of_uniforms(y):
    observe("y", dist.Uniform(0, sample("x", dist.Pareto(1, 2))), y)


@model
def scale_that_may_be_negative():
    x = sample("x", dist.Normal(0, 1))
    observe("y", dist.Normal(0, x), 0.0)
    factor("undo", np.log(np.abs(x)))


CASES = {
    "normal": (location(np.array([1.0, 2.0, 3.0])), stats.norm(1.5, 0.5)),
    "offset": (location(1e8 + np.arange(4.0), 0.0, 1e9), stats.norm(1e8 + 1.5, 0.5)),
    "tiny": (location(np.full(3, 2e-12), 0.0, 1e-12, 1e-12), stats.norm(1.5e-12, 0.5e-12)),
    "huge": (location(np.full(3, 2e12), 0.0, 1e12, 1e12), stats.norm(1.5e12, 0.5e12)),
    "no data": (location(np.array([])), stats.norm()),
    "unread gap": (location(np.array([1.0, np.nan, 2.0, 3.0])), stats.norm(1.5, 0.5)),
    "read gap": (referenced_missing_value(np.array([np.nan])), stats.norm(1, np.sqrt(2 / 3))),
    "gamma": (rate(np.array([0, 1, 0])), stats.gamma(3, scale=1 / 4)),
    "beta": (coin([1, 1, 0, 1]), stats.beta(5, 4)),
    "inverse gamma": (variance(np.array([1.0, -2.0])), stats.invgamma(4, scale=4.5)),
    "nested bounds": (nested_bounds(), stats.beta(1, 2)),
    "simplex": (proportions(np.array([2, 3, 5])), stats.beta(3, 13)),
    "correlation": (correlation(), stats.beta(2.5, 2.5, loc=-1, scale=2)),
    "heavy tails": (heavy_tails(), stats.t(3, 1, 2)),
    "peak at a cliff": (largest_of_uniforms(np.array([2.0, 5.0, 3.0])), stats.pareto(5, scale=5)),
    "invalid half": (scale_that_may_be_negative(), stats.halfnorm()),
}
SMOOTH_CASES = ["normal", "offset", "tiny", "huge", "read gap", "gamma", "beta", "nested bounds", "simplex"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("collapse", [True, False])
def test_auto_matches_exact_posterior_without_fallback(case, collapse):
    program, distribution = CASES[case]
    post = infer_without_fallback(program, collapse=collapse)
    assert post.plan.method != "mh", post.plan
    assert_quantiles_match(post.chains("x"), distribution)


@pytest.mark.parametrize("method", ["independence", "nuts"])
@pytest.mark.parametrize("case", SMOOTH_CASES)
def test_compiled_sampler_matches_exact_posterior(case, method):
    program, distribution = CASES[case]
    options = {"target_accept": 0.95} if method == "nuts" else {}
    post = sg.infer(program, method, seed=1, collapse=False, **options)
    assert post.plan.method == method
    assert_quantiles_match(post.chains("x"), distribution)


@pytest.mark.parametrize("case", ["normal", "tiny", "read gap", "gamma", "nested bounds", "invalid half"])
def test_trace_mh_matches_exact_posterior(case):
    program, distribution = CASES[case]
    post, _ = infer_capturing_warnings(program, "mh", seed=1, draws=400)  # so short a run may be low on ESS
    assert post.summary()["x"]["ess_bulk"] > 100
    assert_quantiles_match(post.chains("x"), distribution)


@model
def regression(x, y):
    observe("y", dist.Normal(x @ sample("b", dist.Normal(0, 2), shape=x.shape[1]), 1), y)


@pytest.mark.parametrize(("size", "method"), [(4, "independence"), (70, "nuts"), (70, "exact")])
def test_correlated_regression_matches_exact_posterior(size, method):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, size)) + 2, rng.normal(size=100)
    covariance = np.linalg.inv(x.T @ x + np.eye(size) / 4)
    post = sg.infer(regression(x, y), seed=1, collapse=method == "exact")
    assert post.plan.method == method
    white = (post.chains("b") - covariance @ x.T @ y) @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    assert_mean(white[..., :4], 0)
    assert_mean((white**2).sum(axis=-1), size)


def test_ordered_draws_are_order_statistics():
    @model
    def ordered():
        sample("x", dist.Ordered(dist.Normal(0, 1)), shape=3)

    post = sg.infer(ordered(), seed=1)
    assert (np.diff(post["x"]) > 0).all()
    assert_mean(post.chains("x"), np.array([-1, 0, 1]) * 1.5 / np.sqrt(np.pi))


def test_distant_mode_gets_correct_mass():
    @model
    def mixture():
        parts = dist.Normal(np.array([0.0, 500.0]), 1.0)
        sample("x", dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), parts))

    assert_mean(sg.infer(mixture(), seed=1, collapse=False).chains("x") > 100, 0.7)


def test_variable_first_assigned_before_break_compiles():
    @model
    def first_above(levels):
        threshold = sample("threshold", dist.Normal(0, 1))
        for level in levels:
            if level > threshold:
                found = level
                break
        else:
            found = 3.0
        observe("y", dist.Normal(found, 1), 2.0)

    weights = np.diff(stats.norm.cdf([-np.inf, 0.0, 1.0, np.inf])) * np.exp(-0.5 * (np.array([0.0, 1.0, 3.0]) - 2) ** 2)
    post = sg.infer(first_above([0.0, 1.0]), seed=1)
    assert post.plan.method != "mh"
    assert_mean(post.chains("threshold") > 1, weights[2] / weights.sum())
