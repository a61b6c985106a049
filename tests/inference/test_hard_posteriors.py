"""Posteriors that may end in a warning, but never in a wrong answer without one."""

import numpy as np
import pytest
from scipy.special import ndtr

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample
from sitegraph.inference.base.messages import Code

from .accuracy import assert_mean, get_problem_codes, infer_capturing_warnings


@model
def banana():
    root = sample("root", dist.Normal(0, 1))
    sample("x", dist.Normal(root * root, 0.2))


@model
def funnel():
    x = sample("x", dist.Normal(0, 3))
    sample("z", dist.Normal(0, np.exp(x / 2)), shape=2)


@model
def eight_modes():
    observe("y", dist.Normal(np.sin(sample("x", dist.Uniform(0, 8 * np.pi))), 0.05), 0.5)


@model
def two_peaks(low, high, second, width):
    x = sample("x", dist.Uniform(low, high))
    factor("peaks", np.logaddexp(-0.5 * x**2, -0.5 * ((x - second) / width) ** 2 - np.log(width)))


@model
def two_peaks_on_a_flat_prior():
    x = sample("x", dist.Flat())
    factor("peaks", np.logaddexp(-0.5 * x**2, -0.5 * (x - 60) ** 2))


@model
def mass_at_both_ends():
    sample("x", dist.Beta(0.02, 0.02))


@model
def step(start, height):
    x = sample("x", dist.Normal(0, 1))
    factor("step", height if x > start else 0.0)


@model
def hole():
    x = sample("x", dist.Normal(0, 1))
    factor("hole", -np.inf if -1 < x < 1.5 else 0.0)


# A program, a threshold, and the mass of `x` above it.
HARD_CASES = {
    "banana": (banana(), 4.0, 0.04584),
    "funnel": (funnel(), -4.5, ndtr(1.5)),
    "eight modes": (eight_modes(), 4 * np.pi, 0.5),
    "narrow second peak": (two_peaks(-10.0, 10.0, 4.0, 0.02), 3.8, 0.5),
    "distant second peak": (two_peaks_on_a_flat_prior(), 30, 0.5),
    "mass at both ends": (mass_at_both_ends(), 0.5, 0.5),
    "step": (step(3.0, 6.0), 3, 1 / (1 + ndtr(3) / ndtr(-3) / np.exp(6))),
    "hole": (hole(), 0, ndtr(-1.5) / (ndtr(-1.5) + ndtr(-1))),
}


CASES_THAT_MAY_WARN = {"banana", "funnel"}
"""Without the rewrites, their curvature varies too much for one step size."""


@pytest.mark.parametrize("collapse", [True, False])
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_posterior_matches_reference(case, collapse):
    program, threshold, mass = HARD_CASES[case]
    post, warned = infer_capturing_warnings(program, seed=1, collapse=collapse)
    if warned:
        assert case in CASES_THAT_MAY_WARN and not collapse, post.problems
        assert Code.DIVERGENCES in get_problem_codes(post) and "`x`" in post.problems[0]
    else:
        assert_mean(post.chains("x") > threshold, mass)


@model
def separated():
    observe("y", dist.Bernoulli(logits=sample("x", dist.Flat())), 1)


@model
def ridge():
    observe("y", dist.Normal(sample("x", dist.Flat()) + sample("z", dist.Flat()), 1), 1.0)


@model
def peak_on_a_plateau():
    x = sample("x", dist.Flat())
    factor("plateau", np.logaddexp(-x * x / 2, -12.0))


@pytest.mark.parametrize("improper", [separated, ridge, peak_on_a_plateau])
def test_improper_posterior_warns_at_top_of_summary(improper):
    with pytest.warns(sg.InferenceWarning, match="`x`"):
        post = sg.infer(improper(), seed=1, draws=200, collapse=False)
    assert str(post.summary()).startswith("warning: ")


def test_nuts_warns_of_separated_modes():
    with pytest.warns(sg.InferenceWarning, match="`x`"):
        sg.infer(two_peaks(-100.0, 100.0, 50.0, 1.0), "nuts", seed=1)


def test_divergences_are_counted():
    with pytest.warns(sg.InferenceWarning, match="diverged"):
        assert sg.infer(funnel(), "nuts", seed=1, collapse=False).divergences > 0


def test_step_halving_samples_mild_funnel():
    @model
    def mild():
        sample("z", dist.Normal(0, np.exp(sample("x", dist.Normal(0, 1.5)) / 2)), shape=2)

    post, _ = infer_capturing_warnings(mild(), "nuts", seed=1, draws=20_000, collapse=False)
    assert post.divergences < 5  # whole steps give hundreds
    assert_mean(post.chains("x") < -3.75, ndtr(-2.5))
    assert_mean(post.chains("x") ** 2, 1.5**2)


def test_initialization_avoids_extreme_gradients_of_long_random_walk():
    @model
    def walk(y):
        scale, level = sample("scale", dist.HalfNormal(1)), sample("first", dist.Normal(0, 3))
        for t in range(len(y)):
            level = sample(("level", t), dist.Normal(level, scale))
            observe(("y", t), dist.Poisson(np.exp(level)), y[t])

    rng = np.random.default_rng(0)
    program = walk(rng.poisson(np.exp(2 + np.cumsum(rng.normal(0, 0.1, 300)))))
    for seed in range(6):
        post, _ = infer_capturing_warnings(program, "nuts", seed=seed, draws=20, warmup=60)
        assert (post.chains("scale") < 0.3).all()


def test_disconnected_support_is_covered():
    for seed in range(8):
        assert_mean(sg.infer(hole(), seed=seed).chains("x") > 0, HARD_CASES["hole"][2])


def test_disconnected_flat_regions_are_covered():
    @model
    def mirrored():
        size = abs(sample("x", dist.Uniform(-10, 10)))
        observe("y", dist.Uniform(size - 0.2, size + 0.2), 6.0)

    for seed in range(12):
        assert_mean(sg.infer(mirrored(), seed=seed).chains("x") > 0, 0.5)


@model
def rasch(answers):
    difficulty = sample("difficulty", dist.Normal(0, 100), shape=answers.shape[1])
    spread = sample("spread", dist.HalfNormal(100))
    ability = sample("ability", dist.Normal(0, 1), shape=len(answers))
    observe("answers", dist.Bernoulli(logits=spread * ability[:, None] - difficulty), answers)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_high_dimensional_ridge_counts_as_one_mode(seed):
    rng = np.random.default_rng(0)
    answers = rng.logistic(size=(1000, 5)) < rng.normal(size=(1000, 1)) + np.linspace(0, 2.5, 5)
    assert not sg.infer(rasch(answers.astype(int)), seed=seed).problems


@model
def root_beside_counts(counts):
    root = sample("root", dist.Normal(0, 3))
    observe("square", dist.Normal(root * root, 0.3), 4.0)
    observe("counts", dist.Poisson(np.exp(sample("rate", dist.Normal(0, 1), shape=len(counts)))), counts)


def test_high_dimensional_bimodality_warns():
    with pytest.warns(sg.InferenceWarning, match="`root`"):
        post = sg.infer(root_beside_counts(np.arange(300) % 3), seed=1)
    assert any("2 modes" in reason for reason in post.plan.reasons)
