"""The trace sampler on discrete models and those whose structure varies, against enumeration."""

import itertools

import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample

from .accuracy import assert_mean, infer_capturing_warnings


def infer_with_trace_mh(program):
    post = sg.infer(program, seed=1, draws=300, collapse=False)
    assert post.plan.method == "mh"
    return post


@pytest.mark.parametrize("method", ["auto", "mh"])
def test_hidden_markov_chain_matches_enumeration(method):
    @model
    def hidden(y):
        state = 0
        for t in range(len(y)):
            state = sample(("z", t), dist.Bernoulli(0.8 if state else 0.3))
            observe(("y", t), dist.Normal(state, 1), y[t])

    y, paths = np.array([0.9, -0.4, 1.5]), np.array(list(itertools.product([0, 1], repeat=3)))
    chances = np.where(np.pad(paths, ((0, 0), (1, 0)))[:, :-1], 0.8, 0.3)
    weights = (stats.bernoulli.pmf(paths, chances) * stats.norm.pdf(y, paths)).prod(axis=1)
    post = sg.infer(hidden(y), method, seed=1, draws=300)
    assert post["z"].dtype.kind == "i"
    assert_mean(post.chains("z"), weights @ paths / weights.sum())


def test_unbounded_count_matches_enumeration():
    @model
    def thinned():
        observe("seen", dist.Binomial(sample("n", dist.Poisson(10)), 0.3), 3)

    n = sg.infer(thinned(), "mh", seed=1, draws=300).chains("n")
    assert_mean(n, 10)
    assert_mean((n - 10) ** 2, 7)


@pytest.mark.parametrize("method", ["auto", "mh"])
def test_constrained_sites_move_jointly(method):
    @model
    def twins():
        a, b = sample("a", dist.Bernoulli(0.5)), sample("b", dist.Bernoulli(0.3))
        factor("same", 0.0 if a == b else -np.inf)

    post, _ = infer_capturing_warnings(twins(), method, seed=1, draws=300)  # without remedies, ESS may be low
    assert post.summary()["a"]["ess_bulk"] > 100
    assert_mean(post.chains("a"), 0.3)


def test_conditional_site_matches_exact_posterior():
    @model
    def maybe():
        effect = sample("effect", dist.Normal(0, 2)) if sample("on", dist.Bernoulli(0.5)) else 0.0
        observe("y", dist.Normal(effect, 1), 2.0)

    on, off = stats.norm.pdf(2, 0, [np.sqrt(5), 1])
    post = infer_with_trace_mh(maybe())
    np.testing.assert_array_equal(post["effect"].mask, post["on"] == 0)
    assert_mean(post.chains("on"), on / (on + off))
    assert_mean(post.chains("effect").filled(0), 1.6 * on / (on + off))


def test_varying_support_matches_exact_posterior():
    @model
    def switch():
        sample("x", dist.Normal(-3, 1) if sample("which", dist.Bernoulli(0.3)) else dist.Gamma(2, 1))

    post = infer_with_trace_mh(switch())
    assert_mean(post.chains("which"), 0.3)
    assert_mean(post.chains("x"), 0.3 * -3 + 0.7 * 2)


def test_varying_shape_matches_exact_posterior():
    @model
    def terms():
        x = sample("x", dist.Normal(0, 1), shape=sample("k", dist.DiscreteUniform(1, 3)))
        observe("y", dist.Normal(x.sum(), 1), 3.0)

    k = np.arange(1, 4)
    weights = stats.norm.pdf(3, 0, np.sqrt(k + 1))
    post = infer_with_trace_mh(terms())
    np.testing.assert_array_equal(post["x"].count(axis=1), post["k"])
    assert_mean(post.chains("k"), weights @ k / weights.sum())


def failures(depth):
    return 0 if sample(("stop", depth), dist.Bernoulli(0.4)) else 1 + failures(depth + 1)


def test_recursive_model_matches_exact_posterior():
    @model
    def geometric():
        observe("y", dist.Normal(deterministic("n", failures(0)), 1), 2.0)

    n = np.arange(50)
    weights = 0.6**n * stats.norm.pdf(2, n)
    assert_mean(infer_with_trace_mh(geometric()).chains("n"), weights @ n / weights.sum())


def test_unsupported_call_matches_exact_posterior():
    @model
    def opaque():
        x = sample("x", dist.Normal(0, 1))
        observe("y", dist.Normal(eval("2 * x", {"x": x}), 1), 2.0)

    assert_mean(infer_with_trace_mh(opaque()).chains("x"), 0.8)


def test_model_without_latents_runs():
    @model
    def fixed():
        deterministic("twice", 2 * observe("y", dist.Normal(0, 1), 1.5))

    assert (sg.infer(fixed(), seed=1, draws=10)["twice"] == 3).all()


def test_zero_probability_value_is_never_executed():
    @model
    def padded():
        k = sample("k", dist.Categorical(np.array([0.5, 0.5, 0.0])))
        observe("y", dist.Normal(np.array([-1.0, 1.0])[k], 1), 0.0)

    assert_mean(sg.infer(padded(), seed=1, draws=300).chains("k"), 0.5)


def test_branch_with_narrow_mode_is_found_or_reported():
    @model
    def needle():
        mean = sample("mean", dist.Normal(0, 1000)) if sample("k", dist.Bernoulli(0.5)) else 0.0
        observe("y", dist.Normal(mean, 0.001), 0.007)

    with pytest.warns(sg.InferenceWarning, match="`k`"):
        post = sg.infer(needle(), seed=1, draws=100, collapse=False)
    assert post["k"].mean() > 0.2
    solved = sg.infer(needle(), seed=1)
    assert solved.log_evidence == pytest.approx(np.log(stats.norm.pdf(0.007, 0, [1000, 0.001]).mean()))
    assert solved["k"].mean() > 0.99
