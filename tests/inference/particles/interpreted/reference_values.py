"""Small models that do not compile, with their exact answers."""

from unittest import mock

import numpy as np
from scipy import stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample
from sitegraph.inference.base.messages import Code
from sitegraph.inference.base.program_cache import Memo

from ...accuracy import MAX_STANDARD_ERROR_COUNT, get_event_codes

FORWARD_METHODS = ("importance", "smc", "batched-smc", "cascade")
Y = np.array([1.2, 2.1, 0.3, 1.7, 2.6])
HMM_OBSERVATIONS = [0, 0, 1, 1, 0, 1]
STAY_PROBABILITY = 0.8
EMISSION_ACCURACY = 0.85


def make_opaque(x):
    """Return `x` through `eval`, which the analysis cannot follow."""
    return eval("x")


@model
def chain(y, has_level=False):
    level = sample("level", dist.Normal(0, 1.5)) if has_level else 0.0
    x = 0.0
    for t in range(len(y)):
        x = sample(("x", t), dist.Normal(make_opaque(0.8 * x), 1))
        observe(("y", t), dist.Normal(level + x, 1), y[t])
    return x


def solve_chain(y, has_level=False):
    """Return the log evidence, and the posterior means of the level and of the states."""
    steps = np.arange(len(y))
    observed = ~np.isnan(y)
    prior_factor = np.tril(0.8 ** (steps[:, None] - steps))
    prior = prior_factor @ prior_factor.T
    level = 1.5**2 * has_level
    covariance = (prior + level + np.eye(len(y)))[np.ix_(observed, observed)]
    weighted_residuals = np.linalg.solve(covariance, y[observed])
    return (
        stats.multivariate_normal(cov=covariance).logpdf(y[observed]),
        level * weighted_residuals.sum(),
        prior[:, observed] @ weighted_residuals,
    )


@model
def hidden_markov(observed):
    def run_from(t, state):
        state = sample(("z", t), dist.Bernoulli(STAY_PROBABILITY if state else 1 - STAY_PROBABILITY))
        observe(("y", t), dist.Bernoulli(EMISSION_ACCURACY if state else 1 - EMISSION_ACCURACY), observed[t])
        return run_from(t + 1, make_opaque(state)) if t + 1 < len(observed) else state

    return run_from(0, 0)


def solve_hidden_markov(observed):
    """Return the log evidence, and the probability that the last state is 1."""
    mass = np.array([1.0, 0.0])
    for value in observed:
        mass = (
            mass
            @ [[STAY_PROBABILITY, 1 - STAY_PROBABILITY], [1 - STAY_PROBABILITY, STAY_PROBABILITY]]
            * np.where(np.arange(2) == value, EMISSION_ACCURACY, 1 - EMISSION_ACCURACY)
        )
    return np.log(mass.sum()), mass[1] / mass.sum()


@model
def until_heads():
    """Its executions reach different barriers, and different numbers of them."""
    n = 0
    while not sample(("heads", n), dist.Bernoulli(0.4)):
        sg.factor(("tails", n), 0.3, barrier=True)
        n += 1
    observe("y", dist.Normal(n, 1), 2.5)
    return n


def solve_until_heads():
    n = np.arange(100)
    mass = 0.4 * (0.6 * np.exp(0.3)) ** n * stats.norm.pdf(2.5, n)
    return np.log(mass.sum()), mass @ n / mass.sum()


def assert_unbiased(posts, log_evidence, quantity=None, mean=None):
    """Assert that, over independent `posts`, the evidence and its product with a posterior mean are unbiased."""
    ratios = np.exp([post.log_evidence - log_evidence for post in posts])
    assert_average(ratios, 1.0)
    if mean is not None:
        assert_average(
            [ratio * (post.query(quantity).mean - mean) for ratio, post in zip(ratios, posts, strict=True)], 0
        )


def assert_average(values, expected):
    mean = np.mean(values, axis=0)
    error = np.std(values, axis=0, ddof=1) / np.sqrt(len(values))
    assert np.all(np.abs(mean - expected) <= MAX_STANDARD_ERROR_COUNT * error), f"{mean} ± {error} is not {expected}"


def infer_repeatedly(program, method, run_count=30, **options):
    with mock.patch("sitegraph.inference.infer.get_program_memo", return_value=Memo()):  # All runs share one analysis.
        posts = [sg.infer(program, method, seed=seed, **{"particles": 16, **options}) for seed in range(run_count)]
    assert Code.INTERPRETED_PARTICLES in get_event_codes(posts[0])
    return posts
