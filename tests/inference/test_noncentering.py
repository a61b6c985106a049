"""Non-centering of hierarchical models."""

import re

import numpy as np
import pytest
from scipy import stats

from sitegraph import dist, factor, model, observe, sample
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.methods import get_method
from sitegraph.inference.parallel.thread_pool import ThreadPool
from sitegraph.inference.planning.method_selection import PlanOptions
from sitegraph.inference.planning.planner import build_plan

from .accuracy import assert_quantiles_match, infer_without_fallback


def group_effects(s):
    return sample("x", dist.StudentT(5, 1.0, s), shape=4)


def positive_effects(s):
    return sample("x", dist.LogNormal(0.5, s), shape=4)


def panel_of_chains(s):
    last = []
    for j in range(2):
        x = 0.0
        for t in range(3):
            x = sample(("x", j, t), dist.Normal(0.8 * x + j, s))
        last.append(x)
    return np.array(last)


def random_walk(s):
    return sample("x", dist.GaussianRandomWalk(s, 4))


def correlated(s):
    return sample("x", dist.MultivariateNormal(1.0, s**2 * (np.eye(3) + 1)), shape=2)


def by_precision(s):
    return sample("x", dist.MultivariateNormal(1.0, precision_matrix=(np.eye(3) + 1) / s**2))


@model
def funnel(body):
    """The factor is flat for all that matters, so `s` keeps its prior, neck and all."""
    factor("far", -1e-30 * np.tanh(body(sample("s", dist.LogNormal(-1, 1.5)))))


@pytest.mark.parametrize(
    "body", [group_effects, positive_effects, panel_of_chains, random_walk, correlated, by_precision]
)
def test_funnel_is_noncentered(body):
    density = build_plan(funnel(body), PlanOptions(get_method("nuts").traits)).density
    point, steps = np.random.default_rng(0).uniform(-1, 1, density.size), 1e-5 * np.eye(density.size)
    with ThreadPool() as workers:
        values, gradients = NumpyTarget(density).compute_gradients(
            np.vstack([point, point + steps, point - steps]), workers
        )
    np.testing.assert_allclose(gradients[0], np.subtract(*np.split(values[1:], 2)) / 2e-5, atol=1e-6)
    post = infer_without_fallback(funnel(body), "nuts", target_accept=0.9)
    assert post.summary()["s"]["ess_bulk"] > 1500
    assert_quantiles_match(post.chains("s"), stats.lognorm(1.5, scale=np.exp(-1)))


def test_informative_data_restore_centering():
    @model
    def counts(y):
        effect = sample(
            "effect", dist.Normal(sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfNormal(2))), shape=70
        )
        observe("y", dist.Poisson(np.exp(effect)), y)

    post = infer_without_fallback(counts(np.exp(np.random.default_rng(0).normal(7, 1, 70)).round()))
    assert int(re.search(r"centring weights: `effect` (\d+)%", repr(post.plan))[1]) > 95
    assert post.summary()["tau"]["ess_bulk"] > 2000


def test_tempering_reaches_the_neck_of_a_funnel():
    assert_quantiles_match(
        infer_without_fallback(funnel(group_effects), "tempered").chains("s"), stats.lognorm(1.5, scale=np.exp(-1))
    )
