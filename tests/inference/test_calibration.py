"""`calibrate` passes correct posteriors, detects incorrect ones, and substitutes simulated data into the inputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample
from sitegraph.inference.workflows.calibration import replicates
from sitegraph.inference.workflows.calibration.calibrate import compute_rank_statistics

FAST_OPTIONS = {"seed": 1, "chains": 1, "draws": 150}


@model
def location(y, noise=1.0, shift=0.0):
    mu = sample("mu", dist.Normal(0, 1))
    observe("y", dist.Normal(mu + shift, noise), y)


def test_calibrate_passes_correct_posterior_on_any_executor():
    result = sg.calibrate(location([0, 0, 0]), 40, **FAST_OPTIONS)
    assert result.passed and list(result) == ["mu", "(log likelihood)"] and "passed: p =" in str(result)
    with ThreadPoolExecutor(2) as pool:
        shorter = sg.calibrate(location([0, 0, 0]), 10, executor=pool, **FAST_OPTIONS)
    np.testing.assert_array_equal(shorter.ranks["mu"], result.ranks["mu"][:10])
    assert sorted(axes.get_title()[:2] for axes in result.plot().axes) == ["(l", "mu"]


@pytest.mark.parametrize(
    ("misspecification", "quantity", "column"),
    [
        ({"shift": 1.0}, "mu", "too_low"),
        ({"noise": 0.3}, "mu", "too_narrow"),
        ({"noise": 1e6}, "(log likelihood)", "too_low"),
    ],
    ids=["biased", "overconfident", "ignores the data"],
)
def test_calibrate_detects_incorrect_posterior(misspecification, quantity, column, monkeypatch):
    monkeypatch.setattr(
        replicates,
        "infer_quietly",
        lambda program, **options: sg.infer(location(program.args["y"], **misspecification), **options),
    )
    result = sg.calibrate(location(np.zeros(4)), 40, **FAST_OPTIONS)
    assert not result.passed and result[quantity][column] > 3 and f"`{quantity}`" in result.problems[0]


def test_rank_statistics_keep_significance_level():
    rejection_count = sum(
        compute_rank_statistics(ranks)["p_value"] < 0.1 for ranks in np.random.default_rng(0).random((400, 15))
    )
    assert 10 < rejection_count < stats.binom.isf(0.001, 400, 0.1)


@model
def lagged(y):
    observe("y", dist.Normal(sample("phi", dist.Normal(0, 0.5)) * y[:-1], 1), y[1:])


@model
def switching(states):
    stay = sample("stay", dist.Beta(2, 2), shape=2)
    for t in range(1, len(states)):
        observe(("same", t), dist.Bernoulli(stay[states[t - 1]]), states[t])


@model
def tabular(table, extra):
    mu = sample("mu", dist.Normal(0, 1))
    observe("y", dist.Normal(mu * table["x"], 1), table["y"])
    for n, row in enumerate(extra["rows"]):
        observe(("row", n), dist.Normal(mu, 1), row)


@pytest.mark.parametrize(
    "program",
    [
        lagged(np.ones(6)),
        switching([0, 1, 1, 0, 0, 1]),
        tabular(pd.DataFrame({"x": [1, 2, 3], "y": [0, np.nan, 0]}), {"rows": [[0, 0], [None, 0, 0]], "name": "a"}),
    ],
    ids=["autoregression", "data as indices", "tables, ragged lists and missing values"],
)
def test_calibrate_substitutes_simulated_data(program):
    assert sg.calibrate(program, 25, **FAST_OPTIONS).passed


def test_calibrate_requires_rebuild_for_transformed_data():
    @model
    def log_transformed(y):
        observe("log_y", dist.Normal(sample("mu", dist.Normal(0, 1)), 1), np.log(y))

    with pytest.raises(sg.Error, match=r"site `log_y`: its simulated value could not be substituted.*rebuild="):
        sg.calibrate(log_transformed(np.ones(3)), **FAST_OPTIONS)
    assert sg.calibrate(
        log_transformed(np.ones(3)), 20, rebuild=lambda draw: log_transformed(np.exp(draw["log_y"])), **FAST_OPTIONS
    ).passed


def test_calibrate_rejects_non_generative_model():
    @model
    def data_dependent_prior(y):
        observe("y", dist.Normal(sample("mu", dist.Normal(np.mean(y) / 2, 1)), 1), y)

    @model
    def weighted():
        factor("tilt", sample("x", dist.Normal(0, 1)))

    with pytest.raises(sg.Error, match="site `mu`: its distribution depends on data generated from it"):
        sg.calibrate(data_dependent_prior(np.ones(3)), **FAST_OPTIONS)
    with pytest.raises(sg.Error, match="site `tilt`: a factor has no data to simulate"):
        sg.calibrate(weighted(), **FAST_OPTIONS)
