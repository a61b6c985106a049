from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import sitegraph as sg
from sitegraph import dist, model, observe, sample

from ..accuracy import assert_mean, assert_quantiles_match
from .reference_values import RETURNS, assert_runs_agree, integrate_volatility, solve_volatility, volatility


def test_smc2_is_unbiased():
    log_evidence, spread, means = integrate_volatility()
    post = assert_runs_agree(volatility(RETURNS), log_evidence, {"spread": spread, "h": means}, "smc2", particles=300)
    assert post.distinct_count("spread") > 200 and len(post.history) == 20


@pytest.mark.parametrize("method", ["pmmh", "pgibbs"])
def test_particle_mcmc_matches_quadrature(method):
    _, spread, means = integrate_volatility()
    post = sg.infer(volatility(RETURNS), method, seed=1)
    assert_mean(post.chains("spread"), spread)
    assert_mean(post.chains("h"), means)
    with pytest.raises(sg.Error, match="pooled"):
        _ = post.log_evidence


@pytest.mark.parametrize(("method", "particles"), [("pmmh", 20), ("pgibbs", 3)])
def test_particle_mcmc_is_correct_with_few_particles_and_no_statics(method, particles):
    post = sg.infer(volatility(RETURNS, 0.7), method, seed=1, particles=particles)
    assert_mean(post.chains("h"), solve_volatility(0.7)[1])


@model
def change(y):
    at = sample("at", dist.DiscreteUniform(0, len(y) - 1))
    size = sample("size", dist.Laplace(0, 300))
    for t in range(len(y)):
        observe(("y", t), dist.Normal(size * (t >= at), 1), y[t])


def test_smc2_moves_discrete_and_vague_statics():
    y = np.random.default_rng(0).normal(2.0 * (np.arange(24) >= 15))
    sizes = np.linspace(-6, 10, 801)
    after = np.arange(24) >= np.arange(24)[:, None]
    log_joints = (
        stats.norm.logpdf(y, sizes[:, None, None] * after).sum(axis=2) + stats.laplace.logpdf(sizes, 0, 300)[:, None]
    )
    probabilities = np.exp(log_joints - logsumexp(log_joints))
    means = {"at": probabilities.sum(axis=0) @ np.arange(24), "size": probabilities.sum(axis=1) @ sizes}
    post = assert_runs_agree(change(y), logsumexp(log_joints) + np.log(0.02 / 24), means, run_count=12, particles=1000)
    assert post.distinct_count("size") > 600


@model
def located(y):
    mu = sample("mu", dist.Flat())
    for t in range(len(y)):
        observe(("y", t), dist.Normal(sample(("x", t), dist.Normal(mu, 1)), 1), y[t])


@pytest.mark.parametrize("method", ["pmmh", "pgibbs"])
def test_particle_mcmc_needs_no_draws_from_the_prior(method):
    post = sg.infer(located(RETURNS[:8] + 5), method, seed=1)
    assert_quantiles_match(post.chains("mu"), stats.norm(RETURNS[:8].mean() + 5, 0.5))


def test_smc_rejects_flat_prior():
    with pytest.raises(sg.Error, match=r"`mu`.*draw from the prior"):
        sg.infer(located(RETURNS), "smc")


@model
def all_at_once(y):
    h = sample("h", dist.GaussianRandomWalk(0.3, len(y)))
    observe("y", dist.Normal(0, np.exp(h / 2)), y)


def test_pmmh_suggests_auto_for_too_many_statics():
    with pytest.raises(sg.Error, match=r"200 static numbers.*use 'auto'"):
        sg.infer(all_at_once(np.tile(RETURNS, 10)), "pmmh")


@pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")
@pytest.mark.parametrize(
    "options", [{"method": "smc", "particles": 100}, {"method": "pmmh", "draws": 50, "warmup": 20}]
)
def test_particle_draws_do_not_depend_on_executor(options):
    with ThreadPoolExecutor(2) as pool, mock.patch.object(pool, "submit", wraps=pool.submit) as submit:
        local, remote = (
            sg.infer(volatility(RETURNS), seed=1, chains=2, executor=executor, **options) for executor in (None, pool)
        )
    assert submit.called
    assert np.array_equal(local["h"], remote["h"])
