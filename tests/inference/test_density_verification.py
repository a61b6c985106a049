"""The verification of a compiled density against the reference execution."""

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import deterministic, dist, model, observe, sample
from sitegraph.analyzer.expressions import algebra
from sitegraph.inference.base.messages import Code
from sitegraph.inference.density.draw_reconstruction import DrawReconstructor
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.rewrites import log_joint

from .accuracy import assert_mean, assert_no_plan_fallback, get_event_codes


@model
def location():
    x = sample("x", dist.Normal(0, 1))
    observe("y", dist.Normal(x, 1), 2.0)
    deterministic("twice", 2 * x)


def corrupt_density(monkeypatch, error):
    right = NumpyTarget._evaluate_batch

    def wrong(self, points, wants_gradient):
        values, gradients = right(self, points, wants_gradient)
        return values + error(points[:, 0]), gradients

    monkeypatch.setattr(NumpyTarget, "_evaluate_batch", wrong)


def assert_correct_after_fallback():
    post = sg.infer(location(), seed=1, draws=200, collapse=False)
    assert post.plan.method == "mh" and Code.COMPILATION_DISABLED in get_event_codes(post)
    assert_mean(post.chains("twice"), 2)


@pytest.mark.parametrize("error", [lambda x: 1e-3, lambda x: -0.5 * (x > 2)], ids=["everywhere", "in a tail"])
def test_wrong_density_disables_compilation(monkeypatch, error):
    corrupt_density(monkeypatch, error)
    assert_correct_after_fallback()


@pytest.mark.parametrize(
    "error",
    [lambda x: np.where(x < 0.5, -np.inf, 0), lambda x: np.where(x > 2, np.nan, 0), lambda x: -30.0 * (x < 0.3)],
    ids=["zero", "undefined", "too low"],
)
def test_wrongly_excluded_region_disables_compilation(monkeypatch, error):
    """No draw lies in the region, so only a comparison elsewhere can see it."""
    corrupt_density(monkeypatch, lambda x: np.nan_to_num(error(x), nan=-np.inf, neginf=-np.inf))
    assert_correct_after_fallback()


@model
def group_size():
    size = sample("size", dist.DiscreteUniform(2, 40))
    observe("y", dist.Normal(size**2 / size, 10), 30.0)


def test_wrongly_excluded_states_disable_compilation(monkeypatch):
    """The patch stands for any fault of the walk: the compiled terms are zero above 25, where no draw goes."""
    build_terms = log_joint.build_site_terms

    def build_wrong_terms(site, is_free):
        excluded = algebra.where(algebra.less(25, site.value.body), -np.inf, 0.0)
        return [*build_terms(site, is_free), *[log_joint.LogDensityTerm(site, excluded, ())] * (site.name == "size")]

    monkeypatch.setattr(log_joint, "build_site_terms", build_wrong_terms)
    post = sg.infer(group_size(), seed=1, draws=300)
    sizes = np.arange(2, 41)
    assert Code.COMPILATION_DISABLED in get_event_codes(post)
    assert_mean(post.chains("size"), np.average(sizes, weights=np.exp(-((sizes - 30) ** 2) / 200)))


@model
def comparison_with_nan():
    x = sample("x", dist.Normal(0, 1))
    observe("y", dist.Normal(1.0 if np.exp(np.sqrt(x)) > 0 else 0.0, 1), 1.5)


def test_comparison_of_nan_is_not_simplified_to_true():
    post = sg.infer(comparison_with_nan(), seed=1)
    assert_no_plan_fallback(post)
    assert_mean(post.chains("x") > 0, 1 / (1 + np.exp(-1)))


def test_wrong_deterministic_site_triggers_fallback(monkeypatch):
    right = DrawReconstructor.reconstruct_values
    monkeypatch.setattr(DrawReconstructor, "reconstruct_values", lambda *args: right(*args) | {"twice": np.float64(99)})
    assert_correct_after_fallback()


def test_wrong_rewrite_is_disabled(monkeypatch):
    right = DrawReconstructor.compute_log_conditional
    monkeypatch.setattr(DrawReconstructor, "compute_log_conditional", lambda *args: 1.01 * right(*args))
    post = sg.infer(location(), seed=1)
    assert post.plan.treatment("x") == "sampled" and Code.REWRITES_DISABLED in get_event_codes(post)
    assert_mean(post.chains("twice"), 2)


def test_wrong_simd_density_triggers_fallback(monkeypatch):
    corrupt_density(monkeypatch, lambda x: 0.3 * x * (len(x) > 100))
    post = sg.infer(location(), seed=1, draws=200, collapse=False)
    assert post.plan.method == "mh" and "SIMD" in repr(post.plan)


def test_density_method_raises_on_mismatch(monkeypatch):
    corrupt_density(monkeypatch, lambda x: 1.0)
    with pytest.raises(sg.Error, match="reference execution"):
        sg.infer(location(), "independence", seed=1)


@model
def groups(t, y):
    effects = sample("effects", dist.Normal(0, 1), shape=3)
    observe("y", dist.StudentT(4, effects[t % 3], sample("noise", dist.Gamma(4, 4))), y)


@model
def carried(t, y):
    keep, level = sample("keep", dist.Beta(3, 3)), 0.0
    for i in range(len(y)):
        observe(("y", i), dist.Normal(level, 1), y[i])
        level = keep * level + (1 - keep) * y[i]


@model
def written_in_place(t, y):
    slope, mean = sample("slope", dist.Normal(0, 1)), np.zeros(len(y))
    for i in range(len(y)):
        mean[i] = slope * t[i] if y[i] > 0 else -slope
    observe("y", dist.Normal(deterministic("mean", mean), 1), y)


@model
def gaussian_process(t, y):
    length = sample("length", dist.LogNormal(0, 0.3))
    covariance = np.exp(-((t[:, None] - t) ** 2) / length**2) + 0.5 * np.eye(len(t))
    observe("y", dist.MultivariateNormal(np.zeros(len(t)), covariance), y)


@model
def censored(t, y):
    observe("y", dist.Censored(dist.Normal(sample("mean", dist.Normal(0, 1)), 1), low=0.0), np.maximum(y, 0))


@pytest.mark.parametrize("ordinary", [groups, carried, written_in_place, gaussian_process, censored])
def test_ordinary_models_stay_compiled(ordinary):
    post = sg.infer(ordinary(np.arange(12), np.random.default_rng(0).normal(size=12)), seed=1)
    assert post.plan.method != "mh", post.plan


@pytest.mark.parametrize("ordinary", [groups, carried, written_in_place, censored])
def test_new_data_reuse_the_kernel(ordinary):
    rng = np.random.default_rng(0)
    sources = {sg.plan(ordinary(np.arange(n), rng.normal(size=n)), collapse=False).source for n in (100, 257, 5000)}
    assert len(sources) == 1 and None not in sources
