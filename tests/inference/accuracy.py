"""Compares draws with exact values.

A mean may be 4.5 Monte Carlo standard errors from the exact value. A correct sampler fails one comparison with
probability 7e-6, so the few hundred in this directory fail for about 1 random stream in 500.
"""

import warnings

import numpy as np
from arviz_stats.base import array_stats

import sitegraph as sg
from sitegraph.inference.base.messages import Code
from sitegraph.inference.density.draw_reconstruction import DrawReconstructor
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool

MAX_STANDARD_ERROR_COUNT = 4.5
UNFIT_PLAN_CODES = {Code.REWRITES_DISABLED, Code.COMPILATION_DISABLED}


def assert_mean(chains, expected):
    """`chains` is (chain, draw, ...). The standard error is ArviZ's, so it does not rest on the code under test."""
    values = np.asarray(chains, float)
    error = array_stats.mcse(values, chain_axis=0, draw_axis=1, method="mean")
    mean = values.mean(axis=(0, 1))
    assert np.all(np.abs(mean - expected) <= MAX_STANDARD_ERROR_COUNT * error), f"{mean} ± {error} is not {expected}"


def assert_quantiles_match(chains, distribution):
    """Compare the mass below three quantiles of `distribution`, which exist even if its moments do not."""
    for probability in (0.1, 0.5, 0.9):
        assert_mean(chains <= distribution.ppf(probability), probability)


def infer_capturing_warnings(program, *args, **options):
    """The posterior, and whether it came with a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sg.InferenceWarning)
        post = sg.infer(program, *args, **options)
    return post, any(issubclass(warning.category, sg.InferenceWarning) for warning in caught)


def assert_marginalization_identity(program, points=2):
    """log p(θ, x, y) = log p(θ, y) + log p(x | θ, y), for the x that the plan reconstructs. Returns the plan."""
    plan = sg.plan(program)
    assert plan.density is not None, plan.obstacle
    recording, target = DrawReconstructor(plan.density), NumpyTarget(plan.density)
    with ThreadPool() as workers:
        for point in np.random.default_rng(0).uniform(-1, 1, (points, plan.density.size)):
            marginal = target.compute_log_densities(point[None], workers)[0] - recording.compute_log_jacobian(point)
            joint = sg.log_density(program, recording.reconstruct_values(point, workers))
            np.testing.assert_allclose(marginal + recording.compute_log_conditional(point), joint, rtol=1e-9, atol=1e-8)
    return plan


def infer_without_fallback(program, *args, **options):
    """Infer, and fail on a fallback, which would hide a faulty rewrite behind a correct posterior."""
    post = sg.infer(program, *args, seed=1, **options)
    assert_no_plan_fallback(post)
    return post


def get_event_codes(post):
    return {event.code for event in post.plan.events}


def get_problem_codes(post):
    return {problem.code for problem in post._result.problems}


def assert_no_plan_fallback(post):
    """Neither the rewrites nor compilation were disabled during the run."""
    assert get_event_codes(post).isdisjoint(UNFIT_PLAN_CODES), post.plan
