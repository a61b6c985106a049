"""Models whose executions are weighted at different program points."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample

from ..accuracy import assert_mean
from .interpreted.reference_values import assert_unbiased, infer_repeatedly, make_opaque, until_heads

pytestmark = pytest.mark.filterwarnings("ignore:.*the earliest values of")
SCALE = 1e5
Y = SCALE * np.array([0.5, 1.2, -0.3, 0.8, 1.9, 0.2, -1.0, 0.4])
NORMAL, LAPLACE = stats.norm.logpdf(Y, 0, SCALE), stats.laplace.logpdf(Y, 0, SCALE)


@model
def either_noise(y, has_factor):
    for t in range(len(y)):
        if sample(("z", t), dist.Bernoulli(0.5)):
            observe(("y", t), dist.Normal(0, SCALE), y[t])
        elif has_factor:
            factor(("y", t), -abs(y[t]) / SCALE - np.log(2 * SCALE))
        else:
            observe(("y", t), dist.Laplace(0, SCALE), y[t])


@pytest.mark.parametrize("has_factor", [False, True])
def test_branches_of_one_iteration_share_barrier(has_factor):
    post = sg.infer(either_noise(Y, has_factor), "smc", seed=1)
    assert post.plan.native and len(post.history) == len(Y)
    assert post.log_evidence == pytest.approx(np.sum(np.logaddexp(NORMAL, LAPLACE) - np.log(2)))


@model
def two_eras(y):
    at = sample("at", dist.DiscreteUniform(0, len(y)))
    for t in range(at):
        observe(("y", t), dist.Normal(0, SCALE), y[t])
    for t in range(at, len(y)):
        observe(("y", t), dist.Laplace(0, SCALE), y[t])


def test_statics_that_select_loops_are_resampled_only_at_end():
    log_joints = [NORMAL[:at].sum() + LAPLACE[at:].sum() - np.log(9) for at in range(9)]
    post = sg.infer(two_eras(Y), "smc", seed=1)
    assert len(post.history) == 1
    assert post.log_evidence == pytest.approx(logsumexp(log_joints), abs=5 * post.log_evidence_error)


@pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")
@pytest.mark.parametrize("method", ["smc", "batched-smc", "cascade"])
@pytest.mark.parametrize("offset", [-20, 20])
def test_constant_reward_changes_only_evidence(method, offset):
    def step(state):
        return state[0] + 1, sample(dist.Bernoulli(0.3))

    program = sg.steer((0, 0), step, done=lambda state: state[1], reward=lambda _: offset, max_steps=4)
    posts = infer_repeatedly(program, method, run_count=20, particles=40, workers=1)
    assert np.std([post.log_evidence for post in posts]) < 0.3
    assert_unbiased(posts, offset, lambda state: state[0], (1 - 0.7**4) / 0.3)


@model
def rewarded():
    n = 0
    while n < 3 and make_opaque(sample(("on", n), dist.Bernoulli(0.5))):
        factor(("step", n), 0.0, barrier=True)
        n += 1
    factor("pay", 15.0)
    deterministic("n", n)


@pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")
def test_pgibbs_preserves_longer_executions():
    post = sg.infer(rewarded(), "pgibbs", seed=1, chains=2, draws=200, warmup=10, particles=6)
    assert_mean(post.chains("n"), 0.875)


@pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")
@pytest.mark.parametrize("method", ["batched-smc", "cascade"])
def test_asynchronous_smc_terminates_when_last_barrier_has_lowest_weight(method):
    post = sg.infer(until_heads(), method, seed=1, particles=100, workers=1)
    assert len(post.history) < 50


@model
def far_off(y):
    mu = sample("mu", dist.Normal(0, 1))
    for t in range(3):
        observe(("y", t), dist.Normal(mu, 0.1), y)


@pytest.mark.parametrize("method", ["batched-smc", "cascade"])
def test_asynchronous_smc_warning_names_low_ess_barrier(method):
    with pytest.warns(sg.InferenceWarning, match=r"the weights at `y\[0\]`"):
        sg.infer(far_off(20.0), method, seed=1, particles=200)


@model
def with_a_forecast(y):
    mu = sample("mu", dist.Normal(0, 1))
    observe("y", dist.Normal(make_opaque(mu), 1), y)
    deterministic("next", mu + 1)


def test_smc2_moves_execute_sites_after_last_barrier():
    post = sg.infer(with_a_forecast(1.0), "smc2", seed=1, particles=50)
    assert not np.ma.is_masked(post["next"]) and np.allclose(post["next"], post["mu"] + 1)


@model
def bounded(y):
    top = sample("top", dist.Exponential(1))
    for t in range(len(y)):
        observe(("y", t), dist.Uniform(0, top), y[t])


def test_pmmh_initializes_when_data_exclude_most_of_prior():
    expect = stats.expon(9).expect
    post = sg.infer(bounded([9.0, 1.0]), "pmmh", seed=1)
    assert_mean(post.chains("top"), expect(lambda top: 1 / top) / expect(lambda top: top**-2))


def test_smc2_warns_when_particles_are_too_few_to_move():
    with pytest.warns(sg.InferenceWarning, match="need 10 particles"):
        assert len(sg.infer(two_eras(Y), "smc", seed=1, particles=1).particles) == 1
    with pytest.raises(sg.Error, match="genealogy"):
        sg.infer(two_eras(Y), "smc", chains=2, genealogy=True)


@model
def stopping(y):
    seen = 0
    for t in range(len(y)):
        if sample(("stops", t), dist.Bernoulli(0.2)):
            break
        observe(("y", t), dist.Normal(0, SCALE), y[t])
        seen += 1
    factor("rest", -13.0 * (len(y) - deterministic("seen", seen)))


def test_smc_handles_factor_that_compensates_for_skipped_observations():
    seen = np.arange(9)
    log_joints = np.append(0, np.cumsum(NORMAL)) - 13 * (8 - seen) + seen * np.log(0.8) + np.log(0.2) * (seen < 8)
    post = sg.infer(stopping(Y), "smc", seed=1)
    assert post.log_evidence == pytest.approx(logsumexp(log_joints), abs=5 * post.log_evidence_error)
    assert post.distinct_count("seen") == 9
