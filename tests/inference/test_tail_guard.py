"""A latent sets the cost of a run. Sampling terminates, and still reaches a posterior in the prior's tail."""

import math
import sys

import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample

from .accuracy import assert_mean, assert_quantiles_match

MAX_COUNT = 3_000_000
"""Where an unguarded sampler would hang or exhaust the memory, these models raise."""


def count_by_loop(x):
    count = 0
    while count + 1 <= x:
        count += 1
        assert count < MAX_COUNT
    return count


def count_by_allocation(x):
    assert x < MAX_COUNT
    return len(np.arange(math.floor(x)))


def count_by_recursion(x):
    return 0 if x < 1 else 1 + count_by_recursion(x - 1)


def count_by_comprehension(x):
    return sum(1 / (MAX_COUNT - index) > 0 for index in range(int(x)))


@model
def counted(prior, count, transform=float):
    observe("y", dist.Poisson(1.0 + count(transform(sample("x", prior)))), 3)


def compute_count_mean(cdf):
    """The posterior mean of floor(x) in `counted`, by enumeration."""
    counts = np.arange(200)
    weights = (cdf(counts + 1 - 1e-9) - cdf(counts - 1e-9)) * stats.poisson.pmf(3, 1 + counts)
    return weights @ counts / weights.sum()


CASES = {
    "loop": (dist.Gamma(4, 1), stats.gamma(4), count_by_loop),
    "allocation": (dist.Gamma(4, 1), stats.gamma(4), count_by_allocation),
    "recursion": (dist.Gamma(4, 1), stats.gamma(4), count_by_recursion),
    "comprehension": (dist.LogNormal(1, 1), stats.lognorm(1, scale=math.e), count_by_comprehension),
    "heavy-tailed loop": (dist.HalfCauchy(1), stats.halfcauchy(), count_by_loop),
    "heavy-tailed allocation": (dist.HalfCauchy(1), stats.halfcauchy(), count_by_allocation),
    "large adapted step": (dist.Gamma(0.1, 0.1), stats.gamma(0.1, scale=10), count_by_loop),
    "discrete": (dist.Poisson(5), stats.poisson(5), count_by_recursion),
}


@pytest.mark.parametrize("case", CASES)
def test_latent_sets_the_cost_of_a_run(case):
    prior, reference, count = CASES[case]
    post = sg.infer(counted(prior, count), "mh", seed=1, draws=400, warmup=300)
    assert_mean(np.floor(post.chains("x")), compute_count_mean(reference.cdf))


def test_loop_length_is_exponential_in_the_latent():
    post = sg.infer(counted(dist.Normal(1, 1), count_by_loop, np.exp), "mh", seed=1, draws=400, warmup=300)
    assert_mean(np.floor(np.exp(post.chains("x"))), compute_count_mean(stats.lognorm(1, scale=math.e).cdf))


def test_tempering_moves_are_guarded():
    post = sg.infer(counted(dist.Gamma(0.1, 0.1), count_by_loop), "tempered", seed=1, draws=400)
    assert_mean(np.floor(post.chains("x")), compute_count_mean(stats.gamma(0.1, scale=10).cdf))


def test_loop_does_not_terminate_at_a_start_near_zero():
    @model
    def integration():
        step, time, step_count = sample("step", dist.Normal(5, 0.5)), 0.0, 0
        while time < 10:
            time, step_count = time + step, step_count + 1
            assert step_count < MAX_COUNT
        observe("y", dist.Bernoulli(0.9 if step_count == 2 else 0.3), 1)

    assert_mean(sg.infer(integration(), "mh", seed=1).chains("step") >= 5, 0.75)


@pytest.mark.parametrize("y", [60, 2000])
def test_posterior_far_in_the_tail_of_the_prior(y):
    @model
    def conflict():
        x = sample("x", dist.Normal(0, 1))
        count_by_loop(x / 10)
        observe("y", dist.Normal(x, 1), y)

    assert_quantiles_match(sg.infer(conflict(), "mh", seed=1).chains("x"), stats.norm(y / 2, math.sqrt(0.5)))


@pytest.mark.parametrize("line_budget", [20_000, 10], ids=["cheap model", "model above the initial budget"])
def test_isolated_mode_in_the_tail_of_the_prior(line_budget, monkeypatch):
    monkeypatch.setattr("sitegraph.inference.samplers.tail_guard.MIN_LINE_BUDGET", line_budget)

    @model
    def threshold():
        x = sample("x", dist.Exponential(1))
        count_by_loop(50 + x)
        factor("reward", 100.0 if x > 40 else 0.0)

    assert_quantiles_match(sg.infer(threshold(), "mh", seed=1).chains("x"), stats.expon(40))


@pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")  # the run is short
def test_existing_trace_function_is_restored():
    def trace_nothing(*_):
        return None

    previous = sys.gettrace()
    sys.settrace(trace_nothing)
    try:
        sg.infer(counted(dist.Gamma(4, 1), count_by_loop), "mh", seed=1, draws=10, warmup=100)
        assert sys.gettrace() is trace_nothing
    finally:
        sys.settrace(previous)
