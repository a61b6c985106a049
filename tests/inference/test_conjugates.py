"""Conjugate latents, and similar non-conjugate ones, against quadrature over reference execution."""

import math

import numpy as np
import pytest
from scipy import special, stats

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample
from sitegraph.analyzer.expressions.evaluator import evaluate_data

from .accuracy import assert_marginalization_identity, assert_mean, assert_quantiles_match, infer_without_fallback

Y, K, SUCCESSES = (
    np.ma.masked_invalid([0.5, 1.4, np.nan, 2.2]),
    np.ma.masked_invalid([2, 0, np.nan, 5]),
    np.array([1, 0, 1, 1]),
)
W = np.array([1.0, 0.0, 3.0, 2.5])
GAMMA, BETA = dist.Gamma(2.5, 1.5), dist.Beta(2, 3)

# The prior of x, and a function that adds its children.
CONJUGATE = {
    "exposures": (GAMMA, lambda x: observe("y", dist.Poisson(W * x / 2), K)),
    "two kinds of children": (
        dist.Exponential(2),
        lambda x: (observe("y", dist.Exponential(3 * x), Y), observe("z", dist.Gamma(2.0, x), Y)),
    ),
    "a branch": (dist.Chi2(3), lambda x: observe("y", dist.Poisson(np.where(SUCCESSES, x, 2.0)), K)),
    "precision": (GAMMA, lambda x: observe("y", dist.Normal(1, 2 / math.sqrt(3 * x)), Y)),
    "precision of logs": (GAMMA, lambda x: observe("y", dist.LogNormal(0, x**-0.5), Y)),
    "variance": (dist.InverseGamma(3, 2), lambda x: observe("y", dist.Normal(1, np.sqrt(x * (W + 1))), Y)),
    "mean waiting time": (dist.InverseGamma(3, 2), lambda x: observe("y", dist.Exponential(1 / x), Y)),
    "survivors": (GAMMA, lambda x: factor("alive", -x * W)),
    "complement": (BETA, lambda x: observe("y", dist.Bernoulli(np.where(W > 1, 1 - x, x)), SUCCESSES)),
    "binomial": (dist.Uniform(0, 1), lambda x: observe("y", dist.Binomial(6, 1 - x), K)),
    "geometric": (BETA, lambda x: observe("y", dist.Geometric(x), K)),
    "two categories": (BETA, lambda x: observe("y", dist.Categorical([x, 1 - x]), SUCCESSES)),
}
NON_CONJUGATE = {
    "shifted rate": (GAMMA, lambda x: observe("y", dist.Poisson(x + 1), K)),
    "squared rate": (GAMMA, lambda x: observe("y", dist.Poisson(x * x), K)),
    "scale": (GAMMA, lambda x: observe("y", dist.Normal(0, x), Y)),
    "halved": (BETA, lambda x: observe("y", dist.Bernoulli(x / 2), SUCCESSES)),
    "rate as a probability": (GAMMA, lambda x: observe("y", dist.Bernoulli(x), 1)),
    "probability as a rate": (BETA, lambda x: observe("y", dist.Poisson(x), K)),
    "threshold": (GAMMA, lambda x: observe("y", dist.Poisson(x if x > 1 else 2 * x), K)),
    "infinite integral": (GAMMA, lambda x: factor("f", 2 * x * sample("on", dist.Bernoulli(0.5)))),
    "upper end": (GAMMA, lambda x: observe("y", dist.Uniform(0, x), 0.5)),
    "bound of a latent": (GAMMA, lambda x: factor("f", -sample("u", dist.Uniform(0, x)))),
    "half the range": (dist.Uniform(0, 0.5), lambda x: observe("y", dist.Bernoulli(x), SUCCESSES)),
}


@model
def single_latent(prior, add_children):
    add_children(sample("x", prior))


@pytest.mark.parametrize("case", CONJUGATE)
def test_conjugate_latent_matches_quadrature(case):
    program, unconstrained = single_latent(*CONJUGATE[case]), np.linspace(-14, 14, 281)
    grid, log_widths = CONJUGATE[case][0].support.constrain(unconstrained)
    log_densities = np.array([sg.log_density(program, {"x": x}) for x in grid]) + log_widths + np.log(0.1)
    post = infer_without_fallback(program)
    assert post.plan.method == "exact", post.plan
    assert post.log_evidence == pytest.approx(special.logsumexp(log_densities), abs=1e-7)
    for power in (1, 2):
        assert_mean(np.log(post.chains("x")) ** power, special.softmax(log_densities) @ np.log(grid) ** power)


@pytest.mark.parametrize("case", NON_CONJUGATE)
def test_non_conjugate_latent_is_sampled(case):
    assert sg.plan(single_latent(*NON_CONJUGATE[case])).treatment("x") == "sampled"


def test_dirichlet_counts_transitions_by_row():
    path = np.array([0, 1, 1, 2, 0, 1, 1, 1])

    @model
    def chain():
        moves = sample("moves", dist.Dirichlet(np.array([1.0, 2.0, 3.0])), shape=3)
        for t in range(1, len(path)):
            observe(("path", t), dist.Categorical(moves[path[t - 1]]), path[t])
        observe("more", dist.Multinomial(3, moves[2]), np.array([0, 1, 2]))

    post = infer_without_fallback(chain())
    assert post.plan.method == "exact"
    assert_quantiles_match(post.chains("moves")[..., 1, 1], stats.beta(5, 5))
    assert_quantiles_match(post.chains("moves")[..., 2, 0], stats.beta(2, 8))


@pytest.mark.parametrize("formulation", ["entries", "matrix"])
def test_normal_inverse_gamma_regression_is_exact(formulation):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 2)), rng.normal(size=30)

    @model
    def regression():
        variance = sample("variance", dist.InverseGamma(3, 2))
        if formulation == "entries":
            b = sample("b", dist.Normal(0, 2 * np.sqrt(variance)), shape=2)
        else:
            b = sample("b", dist.MultivariateNormal(np.zeros(2), variance * np.eye(2) * 4))
        observe("y", dist.Normal(x @ b, np.sqrt(variance)), y)

    post, inverse = infer_without_fallback(regression()), np.linalg.inv(x.T @ x + np.eye(2) / 4)
    mean, rate = inverse @ x.T @ y, 2 + (y @ y - y @ x @ inverse @ x.T @ y) / 2
    assert post.plan.method == "exact"
    assert post.log_evidence == pytest.approx(
        stats.multivariate_t(None, 2 / 3 * (np.eye(30) + 4 * x @ x.T), 6).logpdf(y)
    )
    assert_quantiles_match(post.chains("variance"), stats.invgamma(18, scale=rate))
    assert_quantiles_match(
        (post.chains("b")[..., 0] - mean[0]) / np.sqrt(post.chains("variance") * inverse[0, 0]), stats.norm()
    )


def test_grouped_normal_gamma_is_exact():
    y, group = np.array([0.1, 2.0, 1.1, -3.0, 2.4]), np.array([0, 2, 2, 0, 2])

    @model
    def groups():
        precision = sample("precision", dist.Gamma(2, 3), shape=3)
        observe("y", dist.Normal(sample("mean", dist.Normal(0, precision**-0.5))[group], precision[group] ** -0.5), y)

    exact = [stats.multivariate_t(None, 1.5 * (np.eye(n) + 1), 4).logpdf(y[group == j]) for j, n in ((0, 2), (2, 3))]
    post = infer_without_fallback(groups())
    assert post.log_evidence == pytest.approx(sum(exact))
    assert_quantiles_match(post.chains("mean")[..., 1], stats.t(4, scale=1.5**0.5))


def test_conjugate_integral_keeps_precision_for_narrow_prior():
    plan = sg.plan(single_latent(dist.Beta(1e11, 3e11), lambda x: observe("y", dist.Binomial(6, x), K)))
    assert evaluate_data(plan.density.total) == pytest.approx(stats.binom(6, 0.25).logpmf([2, 0, 5]).sum(), abs=1e-8)


def test_groups_collapse_under_sampled_parameters():
    @model
    def frailty():
        shape, slope = sample("shape", dist.Exponential(0.2)), sample("slope", dist.Normal(0, 1))
        observe("y", dist.Exponential(sample("w", dist.Gamma(shape, shape), shape=3)[SUCCESSES] * np.exp(slope * W)), Y)

    plan = assert_marginalization_identity(frailty())
    assert [plan.treatment(name) for name in ("shape", "slope", "w")] == ["sampled", "sampled", "collapsed"]


def test_barren_nodes_are_drawn_forward():
    @model
    def forecast():
        rate = sample("rate", GAMMA)
        observe("y", dist.Poisson(rate), K)
        deterministic("kept", sample("thinned", dist.Binomial(sample("next", dist.Poisson(2 * rate)), 0.5)))

    post = infer_without_fallback(forecast())
    assert post.plan.method == "exact" and post["next"].dtype == np.int64
    assert_mean(post.chains("kept") == 0, stats.nbinom(9.5, 4.5 / 5.5).pmf(0))


@pytest.mark.parametrize("forecast", [dist.Poisson, lambda x: dist.Normal(np.log(x), 1)])
def test_barren_node_keeps_parameter_constraint(forecast):
    post = infer_without_fallback(single_latent(dist.Normal(0, 1), lambda x: sample("next", forecast(x))))
    assert_quantiles_match(post.chains("x"), stats.halfnorm())
