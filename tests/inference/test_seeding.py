"""Seeds, threads and initial values."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import dist, model, observe, sample

pytestmark = pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")  # the runs are short
METHODS = ["exact", "independence", "nuts", "mh"]


@model
def location(y):
    observe("y", dist.Normal(sample("x", dist.Normal(0, 1)), 1), y)


def draw_location_samples(method, seed=1, **options):
    return sg.infer(location(np.linspace(0, 1, 50)), method, seed=seed, draws=30, **options)["x"]


@pytest.mark.parametrize("method", METHODS)
def test_draws_depend_on_the_seed_and_not_on_the_cores(method, monkeypatch):
    def draw_with_core_count(count, seed):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)), raising=False)
        return draw_location_samples(method, seed)

    first = draw_with_core_count(1, seed=1)
    np.testing.assert_array_equal(draw_with_core_count(3, seed=1), first)
    assert not np.array_equal(draw_with_core_count(1, seed=2), first)
    assert len(np.unique(first.reshape(4, -1), axis=0)) == 4, "each chain has its own random numbers"


def test_concurrent_inference_matches_sequential():
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(draw_location_samples, METHODS * 2))
    np.testing.assert_array_equal(results, [draw_location_samples(method) for method in METHODS] * 2)


@pytest.mark.parametrize("method", ["auto", "mh"])
def test_init_reaches_narrow_support(method):
    @model
    def needle():
        x = sample("x", dist.Normal(0, 1))
        observe("y", dist.Uniform(x - 1e-6, x + 1e-6), 7.25)

    post = sg.infer(needle(), method, seed=1, draws=30, init={"x": 7.25})
    np.testing.assert_allclose(post["x"], 7.25, atol=1e-6)
