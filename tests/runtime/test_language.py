"""Addresses, inputs, `simulate` and `log_density`."""

import math
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample
from sitegraph.inference.parallel.serialization import deserialize_call, serialize_call

Y, SIGMA = [2.0, -1.0, 0.5, 3.0, 1.0], [1.0, 2.0, 1.5, 1.0, 3.0]


@model
def schools(y, sigma):
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    for j in range(len(y)):
        theta = sample(("theta", j), dist.Normal(mu, tau))
        observe(("y", j), dist.Normal(theta, sigma[j]), y[j])
    return mu


@model
def schools_vectorized(y, sigma):
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    theta = sample("theta", dist.Normal(mu, tau), shape=len(y))
    observe("y", dist.Normal(theta, sigma), y)
    return mu


def undecorated(y):
    observe("y", dist.Normal(), y)


parametrize_models = pytest.mark.parametrize("variant", [schools, schools_vectorized], ids=repr)


@parametrize_models
@pytest.mark.parametrize("container", [list, tuple, np.array, np.ma.array, pd.Series])
@pytest.mark.parametrize("size", [2, 5], ids=["scored one by one", "scored together"])
def test_log_density_is_the_log_joint(variant, container, size):
    theta, y, sigma = np.linspace(0, 1, size), Y[:size], SIGMA[:size]
    expected = stats.norm.logpdf(0.3, 0, 5) + stats.halfcauchy.logpdf(2, 0, 5)
    expected += np.sum(stats.norm.logpdf(theta, 0.3, 2) + stats.norm.logpdf(y, theta, sigma))
    program = variant(container(y), container(sigma))
    assert sg.log_density(program, {"mu": 0.3, "tau": 2, "theta": theta}) == approx(expected)


def test_full_address_overrides_stacked_value():
    program, rest = schools(Y[:2], SIGMA[:2]), {"mu": 0, "tau": 1}
    expected = sg.log_density(program, rest | {"theta": [0.5, 2]})
    assert sg.log_density(program, rest | {"theta": [0.5, 9], ("theta", 1): 2}) == expected


@parametrize_models
@pytest.mark.parametrize(("tau", "sigma"), [(-1, SIGMA), (0, SIGMA), (1, [-1.0] * 5)])
def test_log_density_is_minus_infinity_outside_support_or_domain(variant, tau, sigma):
    assert sg.log_density(variant(Y, sigma), {"mu": 0, "tau": tau, "theta": Y}) == -math.inf


@pytest.mark.parametrize(
    "compute",
    [lambda x: math.exp(-x), lambda x: np.linalg.cholesky([[x]])[0, 0], np.sqrt],
    ids=["exp", "cholesky", "sqrt"],
)
def test_numerical_failure_has_density_zero(compute):
    @model
    def fragile():
        observe("y", dist.Normal(compute(sample("x", dist.Normal()))), 0)

    assert sg.log_density(fragile(), {"x": -1000}) == -math.inf


def test_latent_outside_support_stops_execution():
    @model
    def indexed():
        return [1, 2][sample("k", dist.Bernoulli(0.5))]

    assert sg.log_density(indexed(), {"k": 1}) == approx(math.log(0.5))
    assert sg.log_density(indexed(), {"k": 7}) == -math.inf


def test_factors_add_and_deterministics_do_not():
    @model
    def weighted():
        factor("w", deterministic("d", [1.0, 2.0]))
        factor(-0.5)

    assert sg.log_density(weighted(), {}) == 2.5


def test_addresses_determine_draw_names_and_shapes():
    @model
    def named():
        for i in range(2):
            sample(f"a_{i}", dist.Normal())
            sample(("b", i), dist.Normal())
            sample(dist.Normal(), 3)
        sample(("c",), dist.Normal())

    draws = sg.simulate(named(), 4, seed=0)
    unnamed = f"test_language.py:{named.function.__code__.co_firstlineno + 5}"
    shapes = {name: draws[name].shape for name in draws}
    assert shapes == {"a_0": (4,), "a_1": (4,), "b": (4, 2), unnamed: (4, 2, 3), "c": (4,)}


def test_submodel_runs_inline():
    @model
    def outer():
        return deterministic("twice", 2 * schools(Y, SIGMA))

    draws = sg.simulate(outer(), 3, seed=0)
    assert list(draws["twice"]) == list(2 * draws["mu"]) == draws.values


def test_binding_runs_nothing():
    @model
    def failing(a, b=2):
        raise AssertionError

    program = failing(1)
    assert program.model is failing and program.args == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    "data",
    [[1.0], np.ones(1), {0: 1.0}, pd.Series([1.0]), [1.0, threading.Lock()], {0: 1.0, "module": np}],
    ids=["list", "array", "dict", "series", "list with a lock", "dict with a module"],
)
def test_inputs_are_copied(data):
    @model
    def writer(x):
        x[0] += 1
        return x[0]

    program = writer(data)
    data[0] = 10.0
    assert sg.simulate(program, 2, seed=0).values == [2, 2] and data[0] == 10


def test_input_copies_preserve_types_and_aliasing():
    @model
    def reader(frame, items, same):
        return frame.loc["b", "x"], items * 2, items is same

    items = [1]
    assert sg.simulate(reader(pd.DataFrame({"x": [1, 2]}, ["a", "b"]), items, items)).values == [(2, [1, 1], True)]


def test_site_is_unaffected_by_later_write():
    @model
    def writer():
        loc, y = np.zeros(2), np.zeros(2)
        x = sample("x", dist.Normal(loc))
        observe("y", dist.Normal(loc), y)
        loc[:], x[:], y[:] = 5, 7, 9

    assert sg.log_density(writer(), {"x": [0, 0]}) == approx(4 * stats.norm.logpdf(0))


def test_simulate_redraws_observations():
    @model
    def counts(y):
        rate = sample("rate", dist.Gamma(4, 2))
        deterministic("total", observe("y", dist.Poisson(rate), y).sum())

    draws = sg.simulate(counts([99, 99, 99]), 1000, seed=0)
    assert draws["y"].dtype == np.int64 and (draws["y"].sum(axis=1) == draws["total"]).all()
    # The total has mean 6 and variance 15; five standard errors give a false alarm once in a million.
    assert abs(draws["total"].mean() - 6) < 5 * math.sqrt(15 / 1000)


@parametrize_models
def test_seed_determines_draws(variant):
    first, again, other = (sg.simulate(variant(Y, SIGMA), 3, seed=seed)["theta"] for seed in (1, 1, 2))
    assert first.shape == (3, 5) and (first == again).all() and (first != other).all()


def test_simulate_counts_runs_with_an_invalid_parameter():
    @model
    def signed_scale():
        sample("x", dist.Normal(0, sample("scale", dist.Normal())))

    draws = sg.simulate(signed_scale(), 40, seed=0)
    assert (draws["scale"] > 0).all() and draws.rejected > 0


def test_models_and_programs_pickle():
    assert pickle.loads(pickle.dumps(schools)) is schools
    program = pickle.loads(pickle.dumps(model(undecorated)(np.array([0, np.nan]))))
    assert sg.log_density(program, {}) == approx(stats.norm.logpdf(0))


def test_model_decorator_supports_methods():
    class Study:
        centre = 2.0

        @model
        def fit(self, y):
            observe("y", dist.Normal(self.centre), y)

    assert sg.log_density(Study().fit(2.0), {}) == approx(stats.norm.logpdf(0))


def test_model_annotations_are_not_evaluated():
    @model
    def typed(y: Series) -> None:  # noqa: F821
        observe("y", dist.Normal(), y)

    program, _ = deserialize_call(serialize_call(typed(0.0))[0])
    assert sg.log_density(program, {}) == approx(stats.norm.logpdf(0))
