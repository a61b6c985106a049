"""Random small models, each written as loops and as arrays, against dense algebra, quadrature and enumeration."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample

from .accuracy import MAX_STANDARD_ERROR_COUNT, assert_mean, infer_without_fallback

ROW_COUNT, GROUP_COUNT = 6, 3


def generate_config(seed):
    """`scale` is a Gamma precision that scales every site, or only the effects, or nothing."""
    rng = np.random.default_rng(seed)
    y = rng.normal(size=ROW_COUNT) * 2
    y[rng.random(ROW_COUNT) < 0.15] = np.nan
    return SimpleNamespace(
        y=y,
        x=rng.normal(size=ROW_COUNT).round(),
        group=rng.integers(GROUP_COUNT, size=ROW_COUNT),
        noise=rng.uniform(0.5, 1.5, ROW_COUNT),
        keep=float(rng.choice([1.0, 0.6])),
        scale=["all", "effects", "none"][seed % 3],
        centred=bool(seed // 3 % 2),
        has_switch=bool(rng.random() < 0.5),
    )


def sample_scales_and_switch(config):
    s = sample("precision", dist.Gamma(3, 2)) ** -0.5 if config.scale != "none" else 1.0
    return s, s if config.scale == "all" else 1.0, sample("on", dist.Bernoulli(0.4)) if config.has_switch else 1


@model
def as_arrays(config):
    s, common, on = sample_scales_and_switch(config)
    mu, slope = sample("mu", dist.Normal(1, 2 * common)), sample("slope", dist.Normal(0, common))
    lags = np.subtract.outer(np.arange(ROW_COUNT), np.arange(ROW_COUNT))
    if config.centred:
        effect = sample("effect", dist.Normal(mu, s), shape=GROUP_COUNT)
    else:
        effect = mu + 0.7 * sample("effect", dist.Normal(0, s), shape=GROUP_COUNT)
    steps = sample("step", dist.Normal(0, 0.5 * s), shape=ROW_COUNT)
    level = np.cumsum(steps) if config.keep == 1 else np.tril(config.keep ** abs(lags)) @ steps
    observe("y", dist.Normal(effect[config.group] + on * slope * config.x + level, common * config.noise), config.y)


@model
def as_loops(config):
    s, common, on = sample_scales_and_switch(config)
    mu, slope = sample("mu", dist.Normal(1, 2 * common)), sample("slope", dist.Normal(0, common))
    effect, level = [], 0.0
    for j in range(GROUP_COUNT):
        if config.centred:
            effect.append(sample(("effect", j), dist.Normal(mu, s)))
        else:
            effect.append(mu + 0.7 * sample(("effect", j), dist.Normal(0, s)))
    for t in range(ROW_COUNT):
        level = config.keep * level + sample(("step", t), dist.Normal(0, 0.5 * s))
        observe(
            ("y", t),
            dist.Normal(effect[config.group[t]] + on * slope * config.x[t] + level, common * config.noise[t]),
            config.y[t],
        )


def compute_conditional_moments(config, precision, on):
    """log p(y), and the first two moments of (log precision, on, mu, slope, effects, steps), given the first two."""
    s, size = precision**-0.5, 2 + GROUP_COUNT + ROW_COUNT
    common = s if config.scale == "all" else 1.0
    root, mean = np.diag([2 * common, common, *[s] * GROUP_COUNT, *[0.5 * s] * ROW_COUNT]), np.eye(size)[0]
    if config.centred:
        root[2 : 2 + GROUP_COUNT, 0], mean[2 : 2 + GROUP_COUNT] = 2 * common, 1.0
    lags = np.subtract.outer(np.arange(ROW_COUNT), np.arange(ROW_COUNT))
    members = np.eye(GROUP_COUNT)[config.group] * (1 if config.centred else 0.7)
    is_observed = ~np.isnan(config.y)
    a = np.column_stack(
        [np.full(ROW_COUNT, not config.centred), on * config.x, members, np.tril(config.keep ** abs(lags))]
    )[is_observed]
    prior = root @ root.T
    covariance = a @ prior @ a.T + np.diag((common * config.noise[is_observed]) ** 2)
    gain = np.linalg.solve(covariance, a @ prior).T
    first_moment = np.concatenate([[np.log(precision), on], mean + gain @ (config.y[is_observed] - a @ mean)])
    second_moment = np.outer(first_moment, first_moment) + np.pad(prior - gain @ a @ prior, (2, 0))
    return stats.multivariate_normal(a @ mean, covariance).logpdf(config.y[is_observed]), first_moment, second_moment


def compute_posterior_moments(config):
    logs = np.linspace(-9, 5, 141) if config.scale != "none" else np.zeros(1)
    widths = stats.gamma(3, scale=0.5).logpdf(np.exp(logs)) + logs + np.log(0.1) if len(logs) > 1 else [0.0]
    switches = {0: 0.6, 1: 0.4} if config.has_switch else {1: 1.0}
    cells = [
        (log_width + np.log(p), *compute_conditional_moments(config, np.exp(u), on))
        for u, log_width in zip(logs, widths, strict=True)
        for on, p in switches.items()
    ]
    priors, likelihoods, first_moments, second_moments = map(np.array, zip(*cells, strict=True))
    weights = special.softmax(priors + likelihoods)
    return special.logsumexp(priors + likelihoods), weights @ first_moments, np.tensordot(weights, second_moments, 1)


@pytest.mark.parametrize("seed", range(12))
def test_collapsed_plan_equals_brute_force_for_loops_and_arrays(seed):
    config = generate_config(seed)
    log_evidence, first_moment, second_moment = compute_posterior_moments(config)
    plans = [sg.plan(formulation(config)) for formulation in (as_arrays, as_loops)]
    treatments = [{name: plan.treatment(name) for name in plan.latents} for plan in plans]
    assert treatments[0] == treatments[1] and plans[0].method == plans[1].method
    assert (plans[0].method == "exact") == (config.scale != "effects")
    assert {plan_treatments[name] for plan_treatments in treatments for name in ("mu", "slope", "effect", "step")} <= {
        "exact",
        "collapsed",
    }
    for formulation in (as_arrays, as_loops):
        post = infer_without_fallback(formulation(config))
        assert abs(post.log_evidence - log_evidence) <= MAX_STANDARD_ERROR_COUNT * post.log_evidence_error + 1e-7
        ones = np.ones((4, 1000))
        precision, on = (post.chains(name) if name in post else ones for name in ("precision", "on"))
        draws = np.dstack([np.log(precision), on, *(post.chains(name) for name in ("mu", "slope", "effect", "step"))])
        # Random projections of the latents, and their squares, test every joint moment without hundreds of comparisons.
        projections = np.random.default_rng(seed).normal(size=(len(first_moment), 3))
        assert_mean(draws @ projections, first_moment @ projections)
        assert_mean(
            (draws @ projections - first_moment @ projections) ** 2,
            np.diag(projections.T @ (second_moment - np.outer(first_moment, first_moment)) @ projections),
        )
