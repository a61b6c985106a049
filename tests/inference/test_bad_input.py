import re

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import dist, model, observe, sample


@model
def regression(x, y, noise=1.0):
    slope = sample("slope", dist.Normal(0, 1))
    observe("y", dist.Normal(slope * x, noise), y)


@model
def counts(y):
    rate = sample("rate", dist.Gamma(2, 1))
    observe("y", dist.Poisson(rate), y)


@model
def groups(group):
    effects = sample("effects", dist.Normal(0, 1), shape=3)
    observe("y", dist.Normal(effects[group], 1), np.zeros(len(group)))


@model
def repeats(names):
    for name in names:
        sample(("y", name), dist.Normal(0, 1))


@model
def impossible():
    top = sample("top", dist.Uniform(0, 1))
    observe("y", dist.Uniform(0, top), 2.5)


X = np.array([1.0, 2.0, 3.0])
FAULTS = {
    "invalid parameter": (regression(X, X, -1.5), "-1.5"),
    "NaN predictor": (regression(np.array([1, np.nan, 2]), X), "`x` has NaN at index 1"),
    "shapes": (regression(X, X[:2]), "(2,)"),
    "negative count": (counts(np.array([1, -2])), "-2 at index 1"),
    "fractional count": (counts(np.array([1, 2.5])), "2.5 at index 1"),
    "index too large": (groups(np.array([0, 7])), "index 7"),
    "index too small": (groups(np.array([0, -4])), "index -4"),
    "repeated address": (repeats([4, 5, 4]), "y[4]"),
    "no start": (impossible(), "2.5"),
}


@pytest.mark.parametrize("method", ["auto", "mh"])
@pytest.mark.parametrize("fault", FAULTS)
def test_error_names_site_line_and_value(fault, method):
    program, value = FAULTS[fault]
    with pytest.raises(sg.Error) as caught:
        sg.infer(program, method, seed=1)
    line = program.model.function.__code__.co_firstlineno + 3
    assert re.search(rf"test_bad_input.py:{line}: site `y", str(caught.value))
    assert value in str(caught.value)


def test_native_code_does_not_read_out_of_bounds():
    with pytest.raises(sg.Error, match="index 1000000000"):
        sg.infer(groups(np.array([0, 10**9])), "nuts", seed=1)


def test_exception_on_rare_branch_stops_inference():
    @model
    def fussy():
        if sample("x", dist.Normal(0, 1)) > 2.5:
            raise ValueError("too large")

    with pytest.raises(sg.Error, match="too large"):
        sg.infer(fussy(), seed=1)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"method": "gibs"}, "gibs"),
        ({"method": ["nuts"]}, "method"),
        ({"seed": -1}, "seed"),
        ({"chains": 0}, "chains"),
        ({"draws": 2.5}, "draws"),
        ({"draws": 10**10}, "draws"),
        ({"warmup": -1}, "warmup"),
        ({"target_accept": 1.0}, "target_accept"),
        ({"method": "nuts", "particles": 10}, "particles"),
        ({"method": "mh", "target_accept": 0.9}, "target_accept"),
        ({"method": "independence", "warmup": 10}, "warmup"),
        ({"init": [1.0]}, "init"),
        ({"init": {"rate": -1.5}}, "-1.5"),
        ({"init": {"rate": -1.5}, "method": "mh"}, "-1.5"),
        ({"init": {"rate": [1, 2]}}, "(2,)"),
        ({"init": {"rat": 1.0}}, "`rat`"),
    ],
    ids=str,
)
def test_invalid_option_raises_error(options, expected_message):
    with pytest.raises(sg.Error, match=re.escape(expected_message)):
        sg.infer(counts(np.array([1, 2])), **options)


@pytest.mark.parametrize("method", ["independence", "tempered", "exact"])
def test_unbounded_count_requires_nuts(method):
    @model
    def discrete():
        observe("y", dist.Normal(sample("k", dist.Poisson(3)), 1), 2.0)

    with pytest.raises(sg.Error, match=r"`k` is sampled.*Poisson"):
        sg.infer(discrete(), method)


def test_model_without_data_raises_error():
    with pytest.raises(sg.Error, match="with its data"):
        sg.infer(counts)
