"""Probabilities that round to 0 or 1 in reference execution, against mpmath."""

import math
from types import SimpleNamespace

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample
from sitegraph.inference.density.native_target import NativeTarget
from sitegraph.inference.density.rounding import RoundingCheck, find_saturated_site
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool
from sitegraph.runtime.execution import SubstituteHandler

from .accuracy import assert_mean, infer_without_fallback

NUMPY = SimpleNamespace(
    exp=np.exp,
    expm1=np.expm1,
    tanh=np.tanh,
    expit=special.expit,
    ndtr=special.ndtr,
    erf=special.erf,
    erfc=special.erfc,
    softmax=special.softmax,
    array=np.array,
)
MPMATH = SimpleNamespace(
    exp=mp.exp,
    expm1=mp.expm1,
    tanh=mp.tanh,
    expit=lambda x: 1 / (1 + mp.exp(-x)),
    ndtr=mp.ncdf,
    erf=mp.erf,
    erfc=mp.erfc,
    softmax=lambda values: [mp.exp(value) / sum(map(mp.exp, values)) for value in values],
    array=list,
)


def compute_probability(name, library, x):
    if name == "expit":
        return library.expit(20 * x)
    if name == "ndtr":
        return library.ndtr(x)
    if name == "survival":
        return 1 - library.ndtr(x)
    if name == "erf":
        return 0.5 * (1 + library.erf(x))
    if name == "erfc":
        return library.erfc(x) / 2
    if name == "reciprocal":
        return 1 / (1 + library.exp(-20 * x))
    if name == "ratio":
        return library.exp(20 * x) / (1 + library.exp(20 * x))
    if name == "cloglog":
        return 1 - library.exp(-library.exp(x / 7))
    if name == "expm1":
        return -library.expm1(-3 * library.exp(x / 8))
    if name == "any_of_five":
        return 1 - (1 - library.expit(2 * x)) ** 5
    if name == "any_of_three":
        return 1 - (1 - library.expit(2 * x)) ** 3
    if name == "any_of_two":
        return 1 - (1 - library.expit(2 * x)) ** 2
    if name == "tanh":
        return (library.tanh(x) + 1) / 2
    if name == "softmax":
        return library.softmax(library.array([2 * x, 0.0, 1.0]))[0]
    if name == "guessing":
        return 0.25 + 0.75 * library.expit(2 * x)
    if name == "product":
        return library.expit(2 * x) * library.ndtr(x)
    if name == "mixture":
        return library.expit(x / 40) * library.ndtr(x) + (1 - library.expit(x / 40)) * library.expit(3 * x)
    if name == "probit_interval":
        return library.ndtr(x + 1) - library.ndtr(x)
    if name == "logit_interval":
        return library.expit(2 * x + 1) - library.expit(2 * x)
    return library.exp(-library.exp(x / 7)) - library.exp(-2 * library.exp(x / 7))


NAMES = """expit ndtr survival erf erfc reciprocal ratio cloglog expm1 any_of_five any_of_three any_of_two tanh softmax
guessing product mixture probit_interval logit_interval survival_interval""".split()  # noqa: SIM905


@model
def trials(name, likelihood):
    x = sample("x", dist.Flat())
    p = compute_probability(name, NUMPY, x)
    if likelihood == "bernoulli":
        observe("y", dist.Bernoulli(p), np.array([1, 0, 0]))
    elif likelihood == "geometric":
        observe("y", dist.Geometric(p), 2)
    else:
        factor("y", np.log(p) + 2 * np.log(1 - p))


def compute_exact_log_density(name, x):
    p = compute_probability(name, MPMATH, x)
    return mp.log(p) + 2 * mp.log(1 - p)


@pytest.mark.parametrize("likelihood", ["bernoulli", "geometric", "factor"])
@pytest.mark.parametrize("name", NAMES)
def test_compiled_density_is_the_real_number_density(name, likelihood):
    program = trials(name, likelihood)
    points = [-40.0, -7.9, -0.3, 0.0, 1.7, 7.9, 18.0, 40.0]
    with ThreadPool() as thread_pool:
        values, gradients = NumpyTarget(sg.plan(program).density).compute_gradients(
            np.array(points)[:, None], thread_pool
        )
    check = RoundingCheck(program)
    for x, value, gradient in zip(points, values, gradients[:, 0], strict=True):
        with mp.workdps(800):
            step = mp.mpf(10) ** -20
            expected = compute_exact_log_density(name, mp.mpf(x))
            expected_gradient = (compute_exact_log_density(name, x + step) - expected) / step
        assert value == pytest.approx(float(expected), rel=1e-10), x
        assert gradient == pytest.approx(float(expected_gradient), rel=1e-7, abs=1e-9), x
        trace = SubstituteHandler(program, {"x": x}).execute_program()
        assert check.explains_difference(trace, value), x
        assert not check.explains_difference(trace, value + 0.01), x


@model
def dose_response(offset, cutoff=math.inf):
    slope = sample("slope", dist.Normal(0, 5))
    observe("y", dist.Bernoulli(special.expit(slope * np.array([0.5, 40.0]) + offset)), np.array([1, 0]))
    factor("limit", np.where(slope > cutoff, -np.inf, 0.0))


@pytest.mark.parametrize(("offset", "cutoff", "expected"), [(0, 9, True), (0.001, 9, False), (0, 1, False)])
def test_saturated_element_does_not_hide_other_mismatch(offset, cutoff, expected):
    compiled = dist.Normal(0, 5).log_prob(2.0) + special.log_expit(1.0) + special.log_expit(-80.0)
    trace = SubstituteHandler(dose_response(offset, cutoff), {"slope": 2.0}).execute_program()
    assert trace.log_density() == -math.inf
    assert RoundingCheck(dose_response(0, 9)).explains_difference(trace, compiled) is expected


DOSE, TRIALS, SUCCESSES = np.array([-1.0, 1.0, 40.0]), np.array([500, 500, 1]), np.array([91, 409, 0])


@model
def outlier(form):
    slope = sample("slope", dist.Normal(0, 5))
    logits = np.stack([slope * DOSE, np.zeros(3)], axis=1)
    if form == "expit":
        observe("y", dist.Binomial(TRIALS, special.expit(slope * DOSE)), SUCCESSES)
    elif form == "softmax":
        observe("y", dist.Binomial(TRIALS, special.softmax(logits, axis=1)[:, 0]), SUCCESSES)
    elif form == "summed":
        is_flipped = sample("is_flipped", dist.Bernoulli(1e-300))
        p = special.expit(slope * DOSE)
        observe("y", dist.Binomial(TRIALS, np.where(is_flipped, 1 - p, p)), SUCCESSES)
    else:
        weights = np.exp(logits + 700)
        counts = np.column_stack([SUCCESSES, TRIALS - SUCCESSES])
        observe("y", dist.Multinomial(TRIALS, weights / weights.sum(axis=1, keepdims=True)), counts)


@pytest.mark.parametrize("form", ["expit", "softmax", "summed", "normalized"])
def test_saturated_outlier_does_not_truncate_the_posterior(form):
    grid = np.linspace(0.5, 2, 1001)
    logits = grid[:, None] * DOSE
    terms = SUCCESSES * special.log_expit(logits) + (TRIALS - SUCCESSES) * special.log_expit(-logits)
    post = infer_without_fallback(outlier(form), draws=300)
    assert_mean(post.chains("slope"), special.softmax(terms.sum(axis=1) - grid**2 / 50) @ grid)
    np.testing.assert_allclose(np.asarray(post.log_likelihood())[:, 2], -40 * np.asarray(post["slope"]), atol=1e-6)


CUTPOINTS, PREDICTOR = np.array([-0.5, 0.5]), np.array([-1.0, 1.0, 30.0, -30.0, 30.0, -30.0])
CATEGORY = np.array([0, 1, 1, 1, 0, 2])


@model
def ordinal_probit(form):
    slope = sample("slope", dist.Flat())
    cdf = special.ndtr(CUTPOINTS - slope * PREDICTOR[:, None])
    if form == "diff":
        probs = np.diff(cdf, prepend=0, append=1, axis=1)
    elif form == "remainder":
        probs = np.column_stack([cdf[:, 0], 1 - cdf[:, 0] - (1 - cdf[:, 1]), 1 - cdf[:, 1]])
    else:
        probs = np.zeros((6, 3))
        probs[:, 0], probs[:, 1], probs[:, 2] = cdf[:, 0], cdf[:, 1] - cdf[:, 0], 1 - cdf[:, 1]
    observe("y", dist.Categorical(probs), CATEGORY)


@pytest.mark.parametrize(
    ("form", "backend"),
    [("diff", NumpyTarget), ("diff", NativeTarget), ("remainder", NumpyTarget), ("assigned", NumpyTarget)],
)
def test_ordinal_probit_is_accurate_in_both_tails(form, backend):
    def compute_log_density(slope):
        edges = [-mp.inf, *CUTPOINTS, mp.inf]
        pairs = zip(PREDICTOR, CATEGORY, strict=True)
        return sum(mp.log(mp.ncdf(edges[k + 1] - slope * x) - mp.ncdf(edges[k] - slope * x)) for x, k in pairs)

    with mp.workdps(500):
        expected = compute_log_density(mp.mpf(1.5))
        derivative = mp.diff(compute_log_density, 1.5, h=mp.mpf(10) ** -20)
    with ThreadPool() as thread_pool:
        values, gradients = backend(sg.plan(ordinal_probit(form)).density).compute_gradients(
            np.array([[1.5]]), thread_pool
        )
    np.testing.assert_allclose([values[0], gradients[0, 0]], [float(expected), float(derivative)], rtol=1e-9)


@pytest.mark.parametrize("likelihood", ["bernoulli", "geometric", "factor"])
@pytest.mark.parametrize(("x", "expected"), [(0.5, None), (-2.0, None), (1.75, "y")])
def test_saturated_site_is_found_only_near_cancellation(likelihood, x, expected):
    trace = SubstituteHandler(single_failure(likelihood), {"x": x}).execute_program()
    assert find_saturated_site(trace) == expected


@model
def single_failure(likelihood):
    p = special.expit(20 * sample("x", dist.Flat()))
    if likelihood == "factor":
        factor("y", np.array([np.log(p), np.log(1 - p)]))
    else:
        observe("y", dist.Geometric(p) if likelihood == "geometric" else dist.Bernoulli(p), np.array([0, 1]))


@model
def saturated_behind_opaque_call():
    slope = float(repr(float(sample("slope", dist.Normal(0, 5)))))
    observe("y", dist.Binomial(np.array([500, 1]), special.expit(slope * np.array([1.0, 40.0]))), np.array([409, 0]))


def test_interpreted_run_reports_saturated_probability():
    with pytest.warns(sg.InferenceWarning, match="`y` rounds to 0 or 1"):
        assert sg.infer(saturated_behind_opaque_call(), seed=1, draws=200).plan.method == "mh"
