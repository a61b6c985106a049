"""The formulas of every distribution give the same density on symbolic tensors, and its gradient."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sitegraph as sg
from sitegraph import dist, model, observe, sample
from sitegraph.inference.density.draw_reconstruction import DrawReconstructor
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool

from .family_cases import CASES, EDGE_CASES


def shift_parameters(parameters, steps, u):
    if not steps:
        return parameters
    name, step = steps[0]
    return shift_parameters({**parameters, name: np.asarray(parameters[name]) + u[0] * step}, steps[1:], u[1:])


def build_shifted_distribution(make, parameters, steps):
    """The distribution with each continuous parameter shifted by a latent of its own."""
    u = sample("u", dist.Normal(0, 1), shape=len(steps) + 1)
    return make(**shift_parameters(parameters, list(steps.items()), u))


@model
def observing(make, parameters, steps, values):
    observe("x", build_shifted_distribution(make, parameters, steps), values)


@model
def sampling(make, parameters, steps, shape):
    sample("x", build_shifted_distribution(make, parameters, steps), shape=shape)


@pytest.fixture(scope="module")
def workers():
    with ThreadPool() as pool:
        yield pool


def build_target(program):
    plan = sg.plan(program, collapse=False)
    assert plan.density is not None, plan.obstacle
    return NumpyTarget(plan.density)


def assert_density_and_gradient_match(program, workers):
    target = build_target(program)
    point = np.random.default_rng(0).uniform(-0.5, 0.5, target.size)
    (value,), (gradient,) = target.compute_gradients(point[None], workers)
    recording = DrawReconstructor(target.density)
    expected = sg.log_density(program, recording.reconstruct_values(point, workers))
    assert np.isfinite(expected)
    assert_allclose(value - recording.compute_log_jacobian(point), expected, rtol=1e-9, atol=1e-8)
    steps = 1e-4 * np.eye(target.size)
    forward_values, backward_values = np.split(
        target.compute_log_densities(np.concatenate([point + steps, point - steps]), workers), 2
    )
    assert_allclose(gradient, (forward_values - backward_values) / 2e-4, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_observed_site_density_and_gradient_match(case, workers):
    program = observing(case.factory, case.parameters, case.directions, np.array(case.inside))
    assert_density_and_gradient_match(program, workers)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.build_distribution().support.has_bijection], ids=lambda case: case.name
)
def test_latent_site_density_and_gradient_match(case, workers):
    program = sampling(case.factory, case.parameters, case.directions, (2, *case.build_distribution().batch_shape))
    assert_density_and_gradient_match(program, workers)


@pytest.mark.parametrize(("make", "parameters", "x", "expected"), EDGE_CASES)
def test_gradient_is_finite_on_domain_boundary(make, parameters, x, expected, workers):
    """`gradients` reports −inf where a gradient is not finite, so an unchanged value shows that it is."""
    steps = {name: np.ones(np.shape(v)) for name, v in parameters.items() if np.asarray(v).dtype.kind == "f"}
    target = build_target(observing(make, parameters, steps, np.array(x)))
    values, _ = target.compute_gradients(np.zeros((1, target.size)), workers)
    assert_allclose(values, expected + target.size * dist.Normal().log_prob(0), atol=1e-9)
    assert not target.pop_undefined_counts()[0]
