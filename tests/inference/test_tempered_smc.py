"""Tempered SMC on multimodal posteriors."""

import numpy as np
import pytest
from scipy import integrate, stats

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample
from sitegraph.inference.base.messages import Code

from .accuracy import assert_mean, get_problem_codes, infer_without_fallback


@model
def two_modes(extra):
    x = sample("x", dist.Normal(1.0, 3.0))
    observe("y", dist.Normal(x * x, 1.0), 16.0)
    factor("kept", 1e-30 * np.tanh(sample("others", dist.Logistic(x, 1), shape=extra)))


@pytest.mark.parametrize(("method", "extra"), [("tempered", 2), ("auto", 62)])
def test_tempering_weights_modes_by_mass(method, extra):
    low, high = (
        integrate.quad(lambda x: stats.norm(1, 3).pdf(x) * stats.norm(x * x).pdf(16), *ends, points=[sum(ends) / 2])[0]
        for ends in ((-6, -2), (2, 6))
    )
    post = infer_without_fallback(two_modes(extra), method, draws=500)
    assert post.plan.method == "tempered"
    assert_mean(post.chains("x") > 0, high / (low + high))
    assert_mean(post.chains("others")[..., 0] - post.chains("x"), 0)
    assert post.log_evidence == pytest.approx(np.log(low + high), abs=0.15)


@pytest.mark.parametrize("size", [1, 12])
def test_modes_of_label_dependent_prior_are_found(size):
    kinds = np.arange(size) % 3 == 0

    @model
    def species():
        weight = sample("weight", dist.Normal(np.array([10, 40])[sample("kind", dist.Bernoulli(0.5), shape=size)], 2))
        observe("y", dist.StudentT(4, weight, 2), np.where(kinds, 40, 10) + np.array([[-1], [1], [0], [-2]]))

    assert (infer_without_fallback(species())["kind"] == kinds).mean() > 0.999


def test_tempering_warns_of_centered_funnel():
    @model
    def hidden():
        spread = sample("spread", dist.LogNormal(0, 1.5))
        factor("prior", dist.Normal(0, spread).log_prob(sample("x", dist.Flat(), shape=6)))

    # Every run must warn. The NUTS probe reaches the neck in about half of the runs.
    codes = set()
    for seed in range(8):
        with pytest.warns(sg.InferenceWarning, match="`x"):
            codes |= get_problem_codes(sg.infer(hidden(), "tempered", seed=seed, draws=300))
    assert Code.PROBE_DIVERGENCES in codes
