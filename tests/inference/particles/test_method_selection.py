import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import deterministic, dist, model, observe, sample

from ..accuracy import assert_mean
from .reference_values import RETURNS, run_forward_backward, volatility


@model
def dying_out(y):
    alive = 40
    for t in range(len(y)):
        alive -= sample(("deaths", t), dist.Binomial(alive, 0.05))
        observe(("y", t), dist.Poisson(deterministic(("alive", t), alive) + 0.5), y[t])


def test_auto_selects_pmmh_for_count_recurrence():
    y = np.random.default_rng(0).poisson(40 * 0.93 ** np.arange(20))
    sizes = np.arange(41)
    transitions = stats.binom.pmf(sizes, sizes[:, None], 0.95)
    _, smoothed = run_forward_backward(transitions[40], transitions, stats.poisson.pmf(y[:, None], sizes + 0.5))
    post = sg.infer(dying_out(y), seed=1)
    assert sg.plan(dying_out(y)).method == post.plan.method == "pmmh"
    assert_mean(post.chains("alive"), smoothed @ sizes)
    assert sg.plan(dying_out(y[:5])).method != "pmmh"


@model
def simulated(y):
    x = 0.0
    for t in range(len(y)):
        x = sample(("x", t), dist.Normal(float(f"{x:.1f}"), 1))
        observe(("y", t), dist.Normal(x, 1), y[t])


@pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")
def test_auto_selects_smc_for_uncompiled_chain():
    post = sg.infer(simulated(RETURNS), seed=1, chains=2, draws=50)
    assert post.plan.method == "smc" and post["x"].shape == (100, 20) and len(post.history) == 20


def test_auto_selects_density_sampler_for_differentiable_chain():
    assert sg.plan(volatility(RETURNS)).method in ("independence", "nuts")
