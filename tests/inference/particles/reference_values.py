"""Sequential models, and their exact answers by recursions on a grid, which share no code with the filters."""

import warnings
from functools import cache

import numpy as np
from scipy import stats
from scipy.special import logsumexp

import sitegraph as sg
from sitegraph import dist, model, observe, sample

from ..accuracy import MAX_STANDARD_ERROR_COUNT, assert_no_plan_fallback, infer_capturing_warnings

RETURNS = np.random.default_rng(3).normal(size=20) * np.exp(np.sin(np.arange(20) / 3))
GRID = np.linspace(-9, 9, 241)


@model
def volatility(y, spread=None):
    spread = sample("spread", dist.Uniform(0.3, 1.5)) if spread is None else spread
    h = 0.0
    for t in range(len(y)):
        h = sample(("h", t), dist.Normal(0.8 * h, spread))
        observe(("y", t), dist.Normal(0, np.exp(h / 2)), y[t])


def run_forward_backward(start, transitions, likelihoods):
    """Return the log evidence, and each step's smoothed distribution."""
    filtered = []
    log_evidence = 0.0
    predicted = start
    for likelihood in likelihoods:
        log_evidence += np.log(predicted @ likelihood)
        filtered.append(predicted * likelihood / (predicted @ likelihood))
        predicted = filtered[-1] @ transitions
    smoothed = []
    backward_message = np.ones(len(start))
    for distribution, likelihood in zip(filtered[::-1], likelihoods[::-1], strict=True):
        smoothed.append(distribution * backward_message / (distribution @ backward_message))
        backward_message = transitions @ (likelihood * backward_message / backward_message.max())
    return log_evidence, np.array(smoothed[::-1])


@cache
def solve_volatility(spread):
    """Return the log evidence, and the posterior means of h."""
    step = GRID[1] - GRID[0]
    transitions = stats.norm.pdf(GRID, 0.8 * GRID[:, None], spread) * step
    likelihoods = stats.norm.pdf(RETURNS[:, None], 0, np.exp(GRID / 2))
    log_evidence, smoothed = run_forward_backward(stats.norm.pdf(GRID, 0, spread) * step, transitions, likelihoods)
    return log_evidence, smoothed @ GRID


def integrate_volatility():
    """Return the log evidence, and the posterior means of `map_target_tasks` and of h."""
    nodes, weights = np.polynomial.legendre.leggauss(12)
    spreads = 0.9 + 0.6 * nodes
    log_evidences, means = map(np.array, zip(*map(solve_volatility, spreads), strict=True))
    log_evidences = log_evidences + np.log(weights / 2)
    probabilities = np.exp(log_evidences - logsumexp(log_evidences))
    return logsumexp(log_evidences), probabilities @ spreads, probabilities @ means


def get_evidence_ignoring_warnings(post):
    """Small runs warn correctly, and are still unbiased."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sg.InferenceWarning)
        return post.log_evidence


def assert_runs_agree(program, log_evidence, means, method="smc", run_count=30, **options):
    """Assert that the evidence and its product with each of `means` are unbiased. Return the last posterior."""
    posts = [infer_capturing_warnings(program, method, seed=seed, **options)[0] for seed in range(run_count)]
    assert_no_plan_fallback(posts[0])
    assert posts[0].plan.native, posts[0].plan
    ratios = np.exp([get_evidence_ignoring_warnings(post) - log_evidence for post in posts])
    assert abs(ratios.mean() - 1) <= MAX_STANDARD_ERROR_COUNT * ratios.std(ddof=1) / run_count**0.5 + 1e-7
    for name, expected in means.items():
        errors = np.array(
            [ratio * (post.query(name).mean - expected) for ratio, post in zip(ratios, posts, strict=True)]
        )
        assert np.all(
            np.abs(errors.mean(axis=0)) <= MAX_STANDARD_ERROR_COUNT * errors.std(axis=0, ddof=1) / run_count**0.5
        ), name
    return posts[-1]
