"""A method is one module of `inference/methods/`."""

import sys

import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample
from sitegraph.inference import methods

from .accuracy import assert_quantiles_match

GRID_METHOD = """
from functools import partial

import numpy as np
from scipy.special import softmax

from ..base.method_traits import MethodTraits
from ..execution.attempt import Method, Report
from ..execution.sampling_context import get_sampling_context


def run_grid(context, attempt):
    sampling, grid = get_sampling_context(context, attempt), np.linspace(-10, 10, 1999)[:, None]
    probabilities = softmax(sampling.target.compute_log_densities(grid, context.workers))
    points = context.spawn_generators(1)[0].choice(grid, (context.chains, context.draws), p=probabilities)
    return Report([], partial(sampling.build_result, attempt.plan, points, {}))


METHOD = Method(MethodTraits("fine-grid", uses_density=True, runs_interpreted=False), ("draws",), run_grid)
"""


@model
def location():
    observe("y", dist.Normal(sample("x", dist.Normal(0, 1)), 1), 2.0)


@pytest.fixture
def grid_method(tmp_path, monkeypatch):
    (tmp_path / "fine_grid.py").write_text(GRID_METHOD, encoding="utf-8")
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    methods.list_method_names.cache_clear()
    yield "fine-grid"
    methods.list_method_names.cache_clear()
    sys.modules.pop(f"{methods.__name__}.fine_grid", None)


def test_new_module_is_planned_validated_and_run(grid_method):
    post = sg.infer(location(), grid_method, seed=1)
    assert post.plan.method == grid_method
    assert_quantiles_match(post.chains("x"), stats.norm(1, 0.5**0.5))
    with pytest.raises(sg.Error, match="`warmup` is not a valid option for method='fine-grid'"):
        sg.infer(location(), grid_method, warmup=10)


@pytest.mark.parametrize("name", methods.list_method_names())
def test_method_declares_the_name_of_its_module(name):
    assert methods.get_method(name).traits.name == name
