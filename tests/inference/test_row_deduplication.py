"""Merging of identical data rows."""

import numpy as np

import sitegraph as sg
from sitegraph import dist, model, observe, sample
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool


def test_equal_rows_are_merged():
    @model
    def survey(group, x, y):
        b = sample("b", dist.Normal(0, 1), shape=4)
        observe("y", dist.Poisson(np.exp(b[group] + b[3] * x)), y)

    rng = np.random.default_rng(0)
    y = np.where(rng.random(5000) < 0.1, np.nan, rng.poisson(2, 5000))
    program = survey(rng.integers(3, size=5000), rng.integers(2, size=5000) * 0.5, y)
    merged, unmerged = (NumpyTarget(sg.plan(program, collapse=collapse).density) for collapse in (True, False))
    assert merged.cost < unmerged.cost / 20
    with ThreadPool() as workers:
        for actual, expected in zip(
            *(t.compute_gradients(np.full((1, 4), 0.3), workers) for t in (merged, unmerged)), strict=True
        ):
            np.testing.assert_allclose(actual, expected, rtol=1e-10)
