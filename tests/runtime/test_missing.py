"""Missing data, and NaNs that are not."""

import math
import platform

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample

INCOMPLETE_INPUTS = {
    "nan in a list": [1.0, math.nan, 3.0],
    "None in a list": [1, None, 3],
    "None in a tuple": (1, None, 3),
    "array": np.array([1, np.nan, 3]),
    "float32": np.array([1, np.nan, 3], np.float32),
    "float16": np.array([1, np.nan, 3], np.float16),
    "objects": np.array([1, None, 3]),
    "masked": np.ma.array([1, 2, 3], mask=[0, 1, 0]),
    "series": pd.Series([1, np.nan, 3]),
    "Int64 series": pd.Series([1, pd.NA, 3], dtype="Int64"),
    "Float64 series": pd.Series([1, pd.NA, 3], dtype="Float64"),
    "pd.NA in a list": [1, pd.NA, 3],
}
PRESENT_LOG_DENSITY = stats.norm.logpdf([1, 3]).sum()


@model
def vectorized(y):
    observe("y", dist.Normal(), y)


@model
def looped(y):
    for i in range(len(y)):
        observe(("y", i), dist.Normal(), y[i])


@model
def log_transformed(y):
    observe("y", dist.Normal(), np.log(y))


@model
def chained(y):
    seen = observe("y", dist.Normal(), y)
    observe("z", dist.Normal(seen), np.zeros(3))


@pytest.mark.parametrize("y", INCOMPLETE_INPUTS.values(), ids=INCOMPLETE_INPUTS)
@pytest.mark.parametrize("variant", [vectorized, looped], ids=repr)
def test_missing_value_is_unscored_and_simulated(variant, y):
    assert sg.log_density(variant(y), {}) == approx(PRESENT_LOG_DENSITY)
    assert np.isfinite(sg.simulate(variant(y), 2, seed=0)["y"]).sum() == 6


def test_missing_value_in_frame_or_dict_is_unscored():
    @model
    def column(data):
        observe("y", dist.Normal(), data["y"])

    for data in (pd.DataFrame({"name": list("abc"), "y": [1, np.nan, 3]}), {"y": [1, None, 3]}):
        assert sg.log_density(column(data), {}) == approx(PRESENT_LOG_DENSITY)


def test_explicit_nan_is_missing():
    @model
    def sentinel(y):
        observe("y", dist.Normal(), np.where(y == -99, np.nan, y))

    assert sg.log_density(sentinel(np.array([1, -99, 3])), {}) == approx(PRESENT_LOG_DENSITY)


def test_arithmetic_propagates_missing_value():
    assert sg.log_density(log_transformed(np.exp([1, np.nan, 3])), {}) == approx(PRESENT_LOG_DENSITY)


@pytest.mark.parametrize("first", [1.0, np.nan])
@pytest.mark.parametrize("run", [lambda program: sg.log_density(program, {}), sg.infer], ids=["log_density", "infer"])
def test_computed_nan_is_an_error(first, run):
    with pytest.raises(sg.Error, match=r"site `y`: the value is NaN at index 2, which was computed"):
        run(log_transformed(np.array([first, 2.0, -3.0])))


def test_missing_entry_with_given_value_is_latent():
    expected = 2 * stats.norm.logpdf([1, 0.5, 3]).sum()
    assert sg.log_density(chained([1, None, 3]), {"y": [0, 0.5, 0]}) == approx(expected)


@pytest.mark.parametrize("kind", ["nan in a list", "None in a list", "array", "masked", "series"])
def test_missing_entry_that_is_read_needs_value(kind):
    with pytest.raises(sg.Error, match=r"site `z`: the loc of Normal is NaN at index 1.*input `y`"):
        sg.log_density(chained(INCOMPLETE_INPUTS[kind]), {})


def test_missing_predictor_of_missing_observation_is_ignored():
    @model
    def regression(x, y):
        observe("y", dist.Normal(0 * x), y)

    assert sg.log_density(regression(INCOMPLETE_INPUTS["array"], INCOMPLETE_INPUTS["array"]), {}) == approx(
        PRESENT_LOG_DENSITY
    )


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="other processors produce NaNs with the bits of np.nan"
)
def test_missing_predictor_is_detected_after_payload_loss():
    @model
    def squashed(x):
        observe("y", dist.Normal(np.tanh(x)), np.zeros(3))

    with pytest.raises(sg.Error, match=r"site `y`: the loc of Normal is NaN at index 1.*input `x`"):
        sg.log_density(squashed(INCOMPLETE_INPUTS["array"]), {})


def test_zero_density_is_not_an_error_with_unrelated_missing_values():
    @model
    def root(y):
        observe("y", dist.Normal(np.sqrt(sample("x", dist.Normal()))), y)

    assert sg.log_density(root(INCOMPLETE_INPUTS["array"]), {"x": -1}) == -math.inf


@pytest.mark.parametrize("kind", ["array", "masked"])
def test_missing_value_in_factor_is_an_error(kind):
    @model
    def weighted(w):
        factor("w", w)

    with pytest.raises(sg.Error, match="site `w`: the log weight is NaN at index 1"):
        sg.log_density(weighted(INCOMPLETE_INPUTS[kind]), {})


def test_partially_missing_vector_is_latent_or_an_error():
    @model
    def vectors(distribution, y):
        observe("y", distribution, y)

    gaussian = dist.MultivariateNormal(0, np.eye(2))
    assert sg.log_density(vectors(gaussian, [[1, 3], [None, None]]), {}) == approx(PRESENT_LOG_DENSITY)
    assert sg.log_density(vectors(gaussian, [1, None]), {"y": [0, 3]}) == approx(PRESENT_LOG_DENSITY)
    with pytest.raises(sg.Error, match="site `y`: no value was given"):
        sg.log_density(vectors(gaussian, [1, None]), {})
    with pytest.raises(sg.Error, match="site `y`: part of one Dirichlet value is missing"):
        sg.log_density(vectors(dist.Dirichlet([1, 1, 1]), [0.2, None, None]), {})
