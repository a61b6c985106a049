"""Missing entries survive the operations that would turn them into data, in reference execution and when compiled."""

import math
import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import special, stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample

PRESSURE = np.array([150.0, np.nan, 162.0, 147.0, np.nan, 121.0, np.nan])
PRESENT = ~np.isnan(PRESSURE)
OUTCOME = np.array([3.0, 50.0, 4.0, 5.0, 50.0, -1.0, 50.0])
CONTAINERS = {
    "array": PRESSURE,
    "float32": PRESSURE.astype(np.float32),
    "masked": np.ma.array(np.nan_to_num(PRESSURE).astype(int), mask=~PRESENT),
    "series": pd.Series(PRESSURE),
    "Int64": pd.Series(PRESSURE).astype("Int64"),
    "Float64": pd.Series(PRESSURE).astype("Float64"),
}
LISTS = {"nan list": PRESSURE.tolist(), "None list": [None if math.isnan(x) else x for x in PRESSURE]}


def assign_through_mask(y):
    flags = np.zeros(len(y))
    flags[y > 140] = 1
    return flags


def add_through_mask(y):
    flags = np.ones(len(y))
    flags[y <= 140] -= 1
    return flags


def narrow_mask(y):
    flags = np.ones(len(y), bool)
    flags &= y > 140
    return flags


# Each gives 1 for a pressure above 140, else 0.
VECTOR_VARIANTS = {
    "comparison": lambda y: y > 140,
    "ufunc": lambda y: np.greater(y, 140),
    "invert": lambda y: ~(y <= 140),
    "and": lambda y: (y > 140) & (y < 200),
    "or": lambda y: np.logical_or(y > 140, y < 0),
    "astype": lambda y: (y > 140).astype(int),
    "product": lambda y: 1 * (y > 140),
    "where": lambda y: np.where(y > 140, 1, 0),
    "select": lambda y: np.select([y > 140], [1], 0),
    "digitize": lambda y: np.digitize(y, [140]),
    "searchsorted": lambda y: np.searchsorted([140], y),
    "floor division": lambda y: (y // 140).astype(int),
    "clip": lambda y: np.clip(y - 140, 0, 1).astype(bool),
    "heaviside": lambda y: np.heaviside(y - 140, 0),
    "tanh": lambda y: np.tanh(y - 140) > 0,
    "ndtr": lambda y: np.round(special.ndtr(y - 140)),
    "isin": lambda y: np.isin(y, [147, 150, 162]),
    "cut": lambda y: pd.cut(y, [0, 140, 200], labels=False),
    "asarray": lambda y: np.asarray(y > 140, dtype=int),
    "comprehension": lambda y: [int(entry > 140) for entry in y],
    "masked write": assign_through_mask,
    "masked update": add_through_mask,
    "in-place and": narrow_mask,
}
SCALAR_VARIANTS = {
    "comparison": lambda x: x > 140,
    "int": lambda x: int(x > 140),
    "float": lambda x: float(x > 140),
    "and": lambda x: (x > 140) & (x < 200),
    "where": lambda x: np.where(x > 140, 1, 0),
    "not equal": lambda x: x != 121,
}


@model
def prevalence(transform, y):
    observe("flag", dist.Bernoulli(sample("p", dist.Beta(1, 1))), transform(y))


@model
def prevalence_loop(transform, y):
    p = sample("p", dist.Beta(1, 1))
    for i in range(len(y)):
        observe(("flag", i), dist.Bernoulli(p), transform(y[i]))


def assert_log_density(program):
    assert sg.log_density(program, {"p": 0.3}) == approx(3 * math.log(0.3) + math.log(0.7))


def assert_exact_mean(program, name, expected):
    """An exact plan shows that the compiled model agreed with reference execution."""
    posterior = sg.infer(program, seed=1)
    assert posterior.plan.method == "exact", posterior.plan
    draws = posterior[name]
    assert np.all(np.abs(draws.mean(axis=0) - expected) < 5 * draws.std(axis=0) / math.sqrt(len(draws)))
    return posterior


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("variant", VECTOR_VARIANTS)
def test_vector_operation_keeps_missing_entries(variant, container):
    assert_log_density(prevalence(VECTOR_VARIANTS[variant], CONTAINERS[container]))


@pytest.mark.parametrize("container", CONTAINERS | LISTS)
@pytest.mark.parametrize("variant", SCALAR_VARIANTS)
def test_scalar_operation_keeps_missing_entries(variant, container):
    assert_log_density(prevalence_loop(SCALAR_VARIANTS[variant], (CONTAINERS | LISTS)[container]))


@pytest.mark.parametrize("variant", VECTOR_VARIANTS)
def test_compiled_vector_operation(variant):
    assert_exact_mean(prevalence(VECTOR_VARIANTS[variant], PRESSURE), "p", 4 / 6)


@pytest.mark.parametrize("variant", SCALAR_VARIANTS)
def test_compiled_scalar_operation(variant):
    assert_exact_mean(prevalence_loop(SCALAR_VARIANTS[variant], PRESSURE), "p", 4 / 6)


@pytest.mark.parametrize("container", CONTAINERS | LISTS)
def test_compiled_loop_over_container(container):
    assert_exact_mean(prevalence_loop(SCALAR_VARIANTS["int"], (CONTAINERS | LISTS)[container]), "p", 4 / 6)


@dataclass
class Patients:
    pressure: np.ndarray

    def flag_high(self):
        return self.pressure > 140

    @property
    def is_high(self):
        return self.pressure > 140


class Flags:
    def __init__(self, pressure):
        self.is_high = pressure > 140


def flag_high(pressure):
    if np.any(pressure < 0) or np.any(pressure > 300):
        raise ValueError(pressure)
    return pressure > 140


@pytest.mark.parametrize(
    ("transform", "data"),
    [
        (lambda data: data["y"] > 140, {"y": PRESSURE}),
        (lambda data: data.y.gt(140), pd.DataFrame({"y": PRESSURE})),
        (lambda data: data.y.between(140, 200), pd.DataFrame({"y": PRESSURE})),
        (lambda data: data.y.to_numpy() > 140, pd.DataFrame({"y": CONTAINERS["Int64"]})),
        (lambda data: data.flag_high(), Patients(PRESSURE)),
        (lambda data: data.is_high, Patients(PRESSURE)),
        (lambda data: Flags(data).is_high, PRESSURE),
        (lambda data: list(map(flag_high, data)), PRESSURE),
        (lambda data: data.map(flag_high), pd.Series(PRESSURE)),
        (lambda data: PRESSURE > 140, None),
        (lambda data: data == "high", pd.Series(["high", None, "high", "high", "low"], dtype="category")),
        (lambda data: data == "high", pd.Series(["high", None, "high", "high", "low"])),
        (lambda data: data == "high", np.array(["high", None, "high", "high", "low"])),
        (lambda data: pd.get_dummies(data)["high"], pd.Series(["high", None, "high", "high", "low"])),
    ],
)
def test_data_inside_other_objects(transform, data):
    assert_exact_mean(prevalence(transform, data), "p", 4 / 6)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda y: y[~np.isnan(y)] > 140, 4 / 6),
        (lambda y: (y > 140)[~np.isnan(y)], 4 / 6),
        (lambda y: y[y == y] > 140, 4 / 6),
        (lambda y: y[y > 0] > 140, 4 / 6),
        (lambda y: np.array([0, 1])[np.digitize(y, [140])[np.isfinite(y)]], 4 / 6),
        (lambda y: pd.Series(y).dropna() > 140, 4 / 6),
        (lambda y: [x > 140 for x in y if not math.isnan(x)], 4 / 6),
        (lambda y: np.nan_to_num(y) > 140, 4 / 9),
        (lambda y: np.where(np.isnan(y), 0, y) > 140, 4 / 9),
        (lambda y: ~np.isnan(y) & (y > 140), 4 / 9),
        (lambda y: pd.Series(y).fillna(0) > 140, 4 / 9),
        (lambda y: np.where(np.isnan(y), np.nanmean(y), y) > 140, 7 / 9),
        (lambda y: y != y, 4 / 9),
    ],
)
def test_explicit_handling_of_nan(transform, expected):
    assert_exact_mean(prevalence(transform, PRESSURE), "p", expected)


@pytest.mark.parametrize(
    "transform",
    [lambda x: 1 if x > 140 else 0, lambda x: not x > 140, lambda x: 140 < x < 200, lambda x: x > 0 and x > 140],
)
def test_branch_on_missing_value_is_an_error(transform):
    with pytest.raises(sg.Error, match=r"condition depends on a missing value .*`y`"):
        sg.infer(prevalence_loop(transform, PRESSURE), seed=1)


def test_count_of_missing_comparisons_is_an_error():
    @model
    def total(y):
        observe("count", dist.Binomial(len(y), sample("p", dist.Beta(1, 1))), (y > 140).sum())

    with pytest.raises(sg.Error, match="counts a comparison of missing data"):
        sg.infer(total(PRESSURE), seed=1)


@model
def grouped_counts(count, table):
    observe("count", dist.Poisson(sample("rate", dist.Gamma(1, 1))), count(table))


WARDS = pd.DataFrame({"y": PRESSURE, "ward": [0, 0, 0, 1, 1, 2, 2]})


@pytest.mark.parametrize("dtype", ["float64", "Float64"])
@pytest.mark.parametrize(
    "count",
    [
        lambda table: (table.y > 140).groupby(table.ward).sum(),
        lambda table: (table.y > 140).astype(int).groupby(table.ward).agg("sum"),
        lambda table: (table.y > 140).groupby(table.ward).transform("sum"),
        lambda table: table.assign(high=table.y > 140).groupby("ward")["high"].sum(),
        lambda table: table.assign(high=table.y > 140).groupby("ward").agg(count=("high", "sum")),
        lambda table: (table.y > 140).cumsum(),
    ],
)
def test_grouped_count_of_missing_comparisons_is_an_error(count, dtype):
    with pytest.raises(sg.Error, match=r"count a missing value as 0 .*`table`"):
        sg.infer(grouped_counts(count, WARDS.astype({"y": dtype})), seed=1)


def test_grouped_count_of_present_comparisons():
    program = grouped_counts(lambda table: (table.dropna().y > 140).groupby(table.ward).sum(), WARDS)
    assert_exact_mean(program, "rate", 4 / 4)


@model
def regression(predict, x, y):
    observe("y", dist.Normal(predict(sample("effect", dist.Normal(0, 10)), x), 1), y)


PREDICTORS = [
    lambda effect, x: effect * (x > 140),
    lambda effect, x: np.where(x > 140, effect, 0),
    lambda effect, x: effect * np.digitize(x, [140]),
]


@pytest.mark.parametrize("predict", [*PREDICTORS, lambda effect, x: 1.0 * (x > 140 + effect)])
def test_comparison_of_missing_predictor_is_an_error(predict):
    with pytest.raises(sg.Error, match=r"site `y`.*input `x`"):
        sg.infer(regression(predict, PRESSURE, OUTCOME), seed=1)


@pytest.mark.parametrize("predict", PREDICTORS)
def test_missing_predictor_of_missing_response_is_ignored(predict):
    assert_exact_mean(regression(predict, PRESSURE, np.where(PRESENT, OUTCOME, np.nan)), "effect", 12 / 3.01)


@pytest.mark.parametrize("function", [np.tanh, special.ndtr, stats.norm.cdf])
def test_function_that_drops_the_nan_payload(function):
    y = np.array([0.5, np.nan, -1.0])
    program = model(lambda y: observe("y", dist.Normal(), function(y)))(y)
    assert sg.log_density(program, {}) == approx(stats.norm.logpdf(function(y[[0, 2]])).sum())


def test_program_pickles_after_a_run():
    assert_log_density(program := prevalence(assign_through_mask, PRESSURE))
    assert_log_density(pickle.loads(pickle.dumps(program)))


def test_predictive_and_loo_skip_missing_entries():
    posterior = assert_exact_mean(prevalence(VECTOR_VARIANTS["comparison"], PRESSURE), "p", 4 / 6)
    assert posterior.predictive(seed=1)["flag"].shape[1:] == PRESSURE.shape
    assert posterior.loo().elpd == approx(3 * math.log(3 / 5) + math.log(1 / 5), abs=0.2)


def replace_sentinel_in_place(y):
    y = y.copy()
    y.replace(121.0, 0.0, inplace=True)
    return y > 0


@pytest.mark.parametrize(
    "transform",
    [
        lambda y: (y > 140).map({True: 1, False: 0}),
        lambda y: (y <= 140).map({True: False, False: True}),
        lambda y: (y > 140).map(pd.Series({True: 1, False: 0})),
        lambda y: (y > 140).map({True: "high", False: "low"}) == "high",
        lambda y: (y > 140).replace({True: 1, False: 0}),
        lambda y: (y <= 140).replace({True: 0, False: 1}),
        lambda y: (y <= 140).replace([True, False], [0, 1]),
        lambda y: (y > 140).replace({True: "high", False: "low"}) == "high",
        lambda y: pd.DataFrame({"y": y, "low": y <= 140}).replace({"low": {True: 0, False: 1}})["low"],
        replace_sentinel_in_place,
    ],
)
def test_boolean_keys_match_a_comparison_with_missing_entries(transform):
    assert_log_density(prevalence(transform, pd.Series(PRESSURE)))


@pytest.mark.parametrize("method", ["map", "replace"])
def test_compiled_boolean_keys(method):
    program = prevalence(lambda y: getattr(y > 140, method)({True: 1, False: 0}), pd.Series(PRESSURE))
    assert_exact_mean(program, "p", 4 / 6)


@pytest.mark.parametrize("method", ["map", "replace"])
def test_nan_key_fills_the_missing_entries_of_a_comparison(method):
    program = prevalence(lambda y: getattr(y > 140, method)({True: 1, False: 0, np.nan: 0}), pd.Series(PRESSURE))
    assert sg.log_density(program, {"p": 0.3}) == approx(3 * math.log(0.3) + 4 * math.log(0.7))


def test_replace_in_place_under_a_latent_condition():
    @model
    def corrected(y):
        y = y.copy()
        if sample("is_typo", dist.Bernoulli(0.5)):
            y.replace(3.0, 1.0, inplace=True)
        observe("y", dist.Normal(0, 2), y)

    posterior = sg.infer(corrected(pd.Series([0.0, np.nan, 3.0])), seed=1, draws=300, warmup=50)
    assert posterior["is_typo"].mean() == approx(special.expit(1), abs=0.08)


def test_inplace_method_in_latent_branch_is_not_treated_as_pure():
    @sg.model
    def maybe_masked(series):
        values = series.copy()
        if sg.sample("is_masked", sg.dist.Bernoulli(0.5)):
            values.mask(values > 2, 1.0, inplace=True)
        sg.observe("y", sg.dist.Normal(1, 1), values)

    posterior = sg.infer(maybe_masked(pd.Series([3.0, np.nan, 1.0])), seed=1, chains=2, draws=300)
    assert posterior["is_masked"].mean() == pytest.approx(1 / (1 + np.exp(-2)), abs=0.06)
