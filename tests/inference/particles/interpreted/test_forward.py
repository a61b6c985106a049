"""Importance sampling, SMC, batched SMC and the cascade, on models that do not compile."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special, stats

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample
from sitegraph.cli import main
from sitegraph.inference.base.messages import Code

from ...accuracy import assert_mean, get_event_codes
from . import reference_values
from .reference_values import (
    FORWARD_METHODS,
    HMM_OBSERVATIONS,
    Y,
    assert_unbiased,
    chain,
    infer_repeatedly,
    make_opaque,
)

pytestmark = pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")
Y_WITH_MISSING = np.array([1.2, np.nan, 0.3, 1.7])


@pytest.mark.parametrize("method", FORWARD_METHODS)
def test_evidence_and_posterior_are_unbiased(method):
    log_evidence, _, states = reference_values.solve_chain(Y_WITH_MISSING)
    assert_unbiased(infer_repeatedly(chain(Y_WITH_MISSING), method, workers=1), log_evidence, "x", states)
    log_evidence, mean = reference_values.solve_until_heads()
    assert_unbiased(infer_repeatedly(reference_values.until_heads(), method, workers=1), log_evidence, None, mean)


@pytest.mark.parametrize("scheme", ["systematic", "stratified", "residual", "multinomial"])
def test_smc_matches_hidden_markov_model_with_each_scheme(scheme):
    post = sg.infer(reference_values.hidden_markov(HMM_OBSERVATIONS), "smc", particles=400, resampling=scheme, seed=1)
    log_evidence, last = reference_values.solve_hidden_markov(HMM_OBSERVATIONS)
    assert abs(post.log_evidence - log_evidence) < 4.5 * post.log_evidence_error < 0.7
    assert abs(post.query().mean - last) < 4.5 * np.sqrt(last * (1 - last) / 150)


def test_history_sums_to_evidence_and_records_ancestry():
    post = sg.infer(chain(Y), "smc", particles=100, threshold=0.8, genealogy=True, seed=1)
    history = post.history
    assert history.address == [("y", t) for t in range(5)] and history[2].ess == history["ess"][2] == history[2]["ess"]
    assert history.log_mean_weight.sum() == pytest.approx(post.log_evidence)
    assert history.resampled.tolist() == (history.ess < 80).tolist()
    root_ancestors = np.arange(100)
    for barrier in history:
        root_ancestors = root_ancestors[barrier.ancestors]
    assert len(set(root_ancestors)) == post.distinct_count(("x", 0)) < 100
    with pytest.raises(sg.Error, match="genealogy=True"):
        sg.infer(chain(Y), "smc", particles=5).history["ancestors"]
    with pytest.raises(sg.Error, match="'importance' does not resample"):
        _ = sg.infer(chain(Y), "importance", particles=5).history


def test_factor_is_barrier_only_if_marked():
    @model
    def marked():
        for t in range(4):
            factor(("f", t), -(sample(("x", t), dist.Normal(0, 1)) ** 2), barrier=t % 2 == 0)

    post = sg.infer(marked(), "cascade", particles=20, seed=1)
    assert post.history.address == [("f", 0), ("f", 2)]
    assert post.history.log_mean_weight.sum() == pytest.approx(post.log_evidence)


@model
def counts(y):
    rate = sample("rate", dist.Gamma(2, 0.5))
    is_double = sample("is_double", dist.Bernoulli(0.3))
    for t in range(len(y)):
        observe(("y", t), dist.Poisson(make_opaque(rate) * (1 + is_double)), y[t])


def test_smc_rejuvenates_static_parameters():
    y = np.array([3, 6, 4, 5, 7, 2, 5, 4])
    post = sg.infer(counts(y), "smc", particles=300, seed=1)
    shape = 2 + y.sum()
    rates = 0.5 + len(y) * np.array([1, 2])
    log_joints = np.log([0.7, 0.3 * 2.0 ** y.sum()]) + special.gammaln(shape) - shape * np.log(rates)
    log_evidence = special.logsumexp(log_joints) + 2 * np.log(0.5) - special.gammaln(y + 1).sum()
    assert abs(post.log_evidence - log_evidence) < 4.5 * post.log_evidence_error < 0.7
    assert (
        abs(post.query("rate").mean - special.softmax(log_joints) @ (shape / rates)) < 4.5 * post.query("rate").sd / 10
    )
    assert post.distinct_count("rate") > 200 and Code.REJUVENATED in get_event_codes(post)


def test_smc_supports_model_that_catches_base_exception(capfd):
    @model
    def careless(y):
        level = make_opaque(sample("level", dist.Normal(0, 1)))
        for t in range(len(y)):
            try:
                observe(("y", t), dist.Normal(level, 1), y[t])
            except BaseException:
                continue
            finally:
                sg.deterministic(("t", t), t)

    post = sg.infer(careless(Y), "smc", particles=200, threshold=0.9, seed=1)
    assert (
        abs(post.log_evidence - stats.multivariate_normal(cov=np.eye(5) + 1).logpdf(Y)) < 4.5 * post.log_evidence_error
    )
    assert Code.REJUVENATED in get_event_codes(post) and not capfd.readouterr().err


def test_smc_imputes_missing_value_that_is_read():
    @model
    def lagged(y):
        last = 0.0
        for t in range(len(y)):
            last = observe(("y", t), dist.Normal(make_opaque(last), 1), y[t])

    log_evidence = stats.norm.logpdf(1.2) + stats.norm.logpdf(0.3, 1.2, 2**0.5) + stats.norm.logpdf(1.7, 0.3)
    assert_unbiased(infer_repeatedly(lagged(Y_WITH_MISSING), "smc", threshold=1), log_evidence, ("y", 1), 0.75)


@pytest.mark.parametrize("draw", [np.random.normal, lambda: random.gauss(0, 1), np.random.default_rng(0).normal])
def test_random_numbers_outside_sites_are_replayed(draw):
    def draw_noise():
        return draw()

    @model
    def simulated(y):
        x = 0.0
        for t in range(len(y)):
            x = sg.deterministic(("x", t), 0.8 * x + draw_noise())
            observe(("y", t), dist.Normal(x, 1), y[t])
        return x

    posts = infer_repeatedly(simulated(Y[:3]), "smc", 20, threshold=1)
    (log_evidence, _, states) = reference_values.solve_chain(Y[:3])
    assert_unbiased(posts, log_evidence, "x", states)
    assert [particle.value for particle in posts[0].particles] == posts[0].query(("x", 2)).samples.tolist()


SCRATCH = {}


@model
def with_a_global(y):
    SCRATCH["x"] = 0.0
    for t in range(len(y)):
        SCRATCH["x"] = sample(("x", t), dist.Normal(make_opaque(0.8 * SCRATCH["x"]), 1))
        observe(("y", t), dist.Normal(SCRATCH["x"], 1), y[t])


def test_executions_that_share_state_are_not_interleaved():
    for post in (
        sg.infer(with_a_global(Y), "smc", particles=10, threshold=0, seed=1),
        sg.infer(with_a_global(Y), "cascade", particles=10, seed=1),
    ):
        trace = post.particles[0].trace
        assert [trace["x", t + 1].dist.loc for t in range(4)] == [0.8 * trace["x", t].value for t in range(4)]
    post = sg.infer(with_a_global(Y[:2]), "pmmh", particles=4, chains=2, draws=100, warmup=10, seed=1)
    assert_mean(post.chains("x"), reference_values.solve_chain(Y[:2])[2])


def test_replay_rejects_untracked_randomness():
    @model
    def simulated():
        for t in range(3):
            observe(("y", t), dist.Normal(np.random.default_rng().normal(), 1), 0.5)

    with pytest.raises(sg.Error, match=r"site `y\[0\]`.*sg\.steer.*'importance'"):
        sg.infer(simulated(), "smc", particles=50, threshold=1)
    with pytest.raises(sg.Error, match="randomness or state"):
        sg.infer(simulated(), "pmmh")
    assert sg.infer(simulated(), "importance", particles=50).ess > 1


def test_draws_do_not_depend_on_thread_count():
    threads = threading.active_count()
    with ThreadPoolExecutor(3) as pool:
        options = ({}, {"workers": 4}, {"executor": pool})
        posts = [sg.infer(chain(Y[:3], True), "smc", particles=30, seed=1, **keywords) for keywords in options]
    assert posts[0]["x"].tolist() == posts[1]["x"].tolist() == posts[2]["x"].tolist()
    assert threading.active_count() == threads


@pytest.mark.parametrize("method", FORWARD_METHODS)
def test_errors_name_failing_site(method):
    @model
    def faulty(fault):
        for t in range(3):
            x = make_opaque(sample(("x", t), dist.Flat() if fault == "flat" else dist.Normal(0, 1)))
            observe(
                ("y", t), dist.Uniform(x - 9, x + 9), 99 if (fault, t) == ("far", 1) else [0, 0][t * (fault == "index")]
            )

    with pytest.raises(sg.InferenceError, match=r"weight zero at `y\[1\]` \(line \d+\)(.|\n)*outside the support"):
        sg.infer(faulty("far"), method, particles=10)
    with pytest.raises(sg.Error, match=r"site `x\[0\]`.*improper"):
        sg.infer(faulty("flat"), method, particles=10)
    with pytest.raises(sg.Error, match=r"test_forward.py:\d+: .*IndexError"):
        sg.infer(faulty("index"), method, particles=10)


@pytest.mark.parametrize("method", FORWARD_METHODS)
def test_invalid_parameter_gives_zero_weight(method):
    @model
    def signed():
        scale = make_opaque(sample("scale", dist.Uniform(-1, 1)))
        observe("y", dist.Bernoulli(0.5), 1)
        return sample("x", dist.Normal(0, scale))

    posts = infer_repeatedly(signed(), method, 20, particles=24, workers=1)
    assert_unbiased(posts, np.log(0.25), "scale", 0.5)
    assert posts[0].rejected["x"] and np.all(posts[0]["scale"] > 0) and np.isfinite(posts[0].query().mean)


@pytest.mark.parametrize("method", FORWARD_METHODS)
def test_degenerate_weights_cause_warning(method):
    @model
    def sharp():
        observe("y", dist.Normal(make_opaque(sample("x", dist.Normal(0, 10))), 0.01), 3.0)

    with pytest.warns(sg.InferenceWarning, match="`x`"):
        sg.infer(sharp(), method, particles=200, seed=1)


def test_large_inputs_are_shared_unless_they_are_written_to(monkeypatch):
    monkeypatch.setattr("sitegraph.inference.execution.interpreted_smc._MAX_COPIED_BYTES", 0)

    @model
    def sums(data, writes):
        if writes:
            data += 1
        observe("y", dist.Normal(make_opaque(sample("x", dist.Normal(0, 1))), 1), 0.0)
        return data.sum(), data.flags.writeable

    assert {particle.value for particle in sg.infer(sums(np.ones(3), False), "smc", particles=5).particles} == {
        (3, False)
    }
    assert {particle.value for particle in sg.infer(sums(np.ones(3), True), "smc", particles=5).particles} == {
        (6, True)
    }


def test_cli_runs_particle_method(module_from, capsys):
    module = module_from(
        "from sitegraph import *\n@model\ndef f():\n    observe(dist.Normal(sample(dist.Normal(0, 1)), 3), 0)"
    )
    assert main(["run", module.__file__, "--method", "batched-smc", "--particles", "40", "--seed", "1"]) == 0
    assert "40 weighted particles" in capsys.readouterr().out


def test_posterior_methods_support_weighted_particles(tmp_path):
    post = sg.infer(chain(Y), "smc", particles=120, threshold=0.3, genealogy=True, seed=1)
    query = post.query(("x", 4))
    row = post.summary()["x", 4]
    assert np.ptp(post.weights) > 0 and row["mean"] == pytest.approx(post.query().mean)
    assert row["50%"] == np.quantile(query.samples, 0.5, weights=post.weights, method="inverted_cdf")
    np.testing.assert_allclose(post.log_likelihood()["y"], stats.norm.logpdf(Y, post["x"]))
    np.testing.assert_array_equal(post.predictive()["x"], post["x"])
    assert np.isfinite(post.loo().elpd) and post.to_arviz()["posterior"]["x"].shape == (1, 120, 5)
    post.save(tmp_path / "post.nc")
    loaded = sg.load(tmp_path / "post.nc")
    assert loaded.history.address == post.history.address and loaded.log_evidence == post.log_evidence
    np.testing.assert_array_equal(loaded.history.ancestors, post.history.ancestors)
    np.testing.assert_array_equal(loaded["x"], post["x"])
