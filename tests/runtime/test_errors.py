"""Bad input gives an `sg.Error` with the site, the line and the offending value."""

import inspect

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import dist, model, observe, sample


@model
def regression(x, y, scale=1.0):
    slope = sample("slope", dist.Normal())
    observe("y", dist.Normal(slope * x, scale), y)  # error line


@model
def counts(y):
    slope = sample("slope", dist.Exponential())
    for i in range(len(y)):
        observe(("y", i), dist.Poisson(slope), y[i])  # error line


@model
def grouped(group, y):
    effect = sample("slope", dist.Normal()) * np.ones(2)
    observe("y", dist.Normal(effect[group]), y)  # error line


@model
def repeated():
    for _ in range(2):
        sample("slope", dist.Normal())  # error line


@model
def shape_mismatch():
    sample("slope", dist.Normal(np.zeros(3)), shape=2)  # error line


@model
def stopping(y):
    observe("y", dist.Normal(np.zeros(2)), y)  # error line
    sample("slope", dist.Uniform(5, 6))


@model
def non_square_cholesky():
    lower = np.linalg.cholesky(sample("slope", dist.Normal()) * np.ones((2, 3)))  # error line
    observe("y", dist.Normal(lower), 0)


@model
def bounded(top):
    sample("slope", dist.Uniform(0, top))  # error line


@model
def one_site(name, distribution):
    sample(name, distribution)  # error line


@model
def overspecified():
    observe("y", dist.Bernoulli(0.5, logits=0.0), 1)  # error line


def run_inference(program):
    sg.infer(program, seed=0, chains=1, draws=10)


def evaluate_log_density(program):
    sg.log_density(program, {"slope": 1.0})


def run_simulation(program):
    sg.simulate(program, seed=0)


X, X_WITH_NAN = np.array([1.0, 2.0, 3.0]), np.array([1.0, np.nan, 3.0])
ALL_RUNNERS = (run_inference, evaluate_log_density, run_simulation)
ERROR_CASES = {
    "invalid parameter": (
        regression(X, X, [1, 1, -2]),
        (run_inference, run_simulation),
        ["`y`", "scale", "-2 at index 2"],
    ),
    "negative count": (counts([1, 2, -3, 4]), (run_inference,), ["`y[2]`", "-3 is outside the support of Poisson"]),
    "fractional count": (counts([1, 2.5]), (run_inference,), ["`y[1]`", "2.5 is outside the support of Poisson"]),
    "NaN predictor": (regression(X_WITH_NAN, X), ALL_RUNNERS, ["`y`", "NaN at index 1", "input `x`"]),
    "masked predictor": (
        regression(np.ma.masked_invalid(X_WITH_NAN), X),
        ALL_RUNNERS,
        ["`y`", "NaN at index 1", "input `x`"],
    ),
    "NaN bound": (bounded(np.nan), ALL_RUNNERS, ["`slope`", "high", "NaN", "input `top`"]),
    "value shape": (regression(X, X[:2]), ALL_RUNNERS, ["`y`", "(2,)", "(3,)"]),
    "parameter shapes": (regression(X, X, [1, 1]), ALL_RUNNERS, ["`y`", "loc (3,) and scale (2,)"]),
    "site shape": (shape_mismatch(), ALL_RUNNERS, ["`slope`", "(3,)", "(2,)"]),
    "shape before a stop": (stopping(X), ALL_RUNNERS, ["`y`", "(3,)", "(2,)"]),
    "matrix shape": (non_square_cholesky(), ALL_RUNNERS, ["`slope`", "square"]),
    "index": (
        grouped(np.array([0, 1, 5]), X),
        ALL_RUNNERS,
        ["`y`", "index 5 is out of bounds", "effect has shape (2,)"],
    ),
    "text": (regression(X, ["a", "b", "c"]), ALL_RUNNERS, ["`y`", "not numeric", "'a'"]),
    "bad arguments": (overspecified(), ALL_RUNNERS, ["`y`", "exactly one of probs, logits"]),
    "repeated address": (repeated(), ALL_RUNNERS, ["`slope`", "already reached", "put the index in the name"]),
    "bad name": (one_site(3, dist.Normal()), ALL_RUNNERS, ["a site's name is a string", "not 3"]),
    "unhashable name": (one_site(("x", [1]), dist.Normal()), ALL_RUNNERS, ["('x', [1])"]),
    "no distribution": (one_site("x", 3.5), ALL_RUNNERS, ["`x`", "expected a distribution", "3.5"]),
    "improper prior": (one_site("x", dist.Flat()), (run_simulation,), ["`x`", "cannot be drawn from"]),
    "no value": (one_site("x", dist.Normal()), (evaluate_log_density,), ["`x`", "no value was given"]),
    "given shape": (one_site("slope", dist.Normal([0, 0])), (evaluate_log_density,), ["`slope`", "shape (), not (2,)"]),
}


@pytest.mark.parametrize(
    ("program", "run", "parts"),
    [
        pytest.param(program, run, parts, id=f"{name}-{run.__name__}")
        for name, (program, runs, parts) in ERROR_CASES.items()
        for run in runs
    ],
)
def test_error_names_site_line_and_value(program, run, parts):
    lines, start = inspect.getsourcelines(program.model.function)
    line_number, line = next((n, line.strip()) for n, line in enumerate(lines, start) if "# error line" in line)
    with pytest.raises(sg.Error) as caught:
        run(program)
    headline, excerpt = str(caught.value).split("\n")
    assert f"test_errors.py:{line_number}: " in headline and excerpt.endswith(line)
    assert [phrase for phrase in parts if phrase not in headline] == [], headline


def test_model_cannot_catch_site_error():
    @model
    def catching():
        for _ in range(2):
            try:
                sample("x", dist.Normal())
            except Exception:
                continue

    with pytest.raises(sg.Error, match="already reached"):
        run_simulation(catching())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sample("x", dist.Normal()), "not inside a running model"),
        (lambda: counts(), "cannot bind the model `counts`"),
        (lambda: model(3), "decorates a function"),
        (lambda: sg.simulate(counts), r"write simulate\(counts\(...\)\)"),
        (lambda: sg.simulate(counts([1]), 0), "`n` must be an integer >= 1"),
        (lambda: sg.simulate(counts([1]), seed=-1), "`seed` must be an integer >= 0"),
        (lambda: sg.log_density(counts([1]), [1.0]), "values by site name"),
        (lambda: sg.log_density(counts([1]), {"slope": np.nan}), "site `slope`: the value given for it is NaN"),
        (lambda: sg.log_density(one_site(("x", -1), dist.Normal()), {"x": [0.0]}), "no value was given"),
    ],
)
def test_misuse_is_an_error(call, message):
    with pytest.raises(sg.Error, match=message):
        call()
