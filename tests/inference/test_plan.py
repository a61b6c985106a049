"""Treatments and their reasons, with the data and from the source alone."""

import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph.inference.planning.planner import build_plan_from_walk

from .accuracy import assert_quantiles_match

HEADER = """\
import numpy as np
from scipy.optimize import brentq
from sitegraph import dist, factor, model, observe, sample
@model
def fitted(x, y, group):
"""
INPUTS = {"x": np.linspace(1, 2, 30), "y": np.arange(30) % 4, "group": np.arange(30) % 3}
# The body, which starts on line 6; and for some sites, the treatment and a substring of the reason.
CASES = {
    "hierarchy": (
        """
    mu, tau = sample("mu", dist.Normal(0, 1)), sample("tau", dist.HalfNormal(1))
    observe("y", dist.Normal(sample("a", dist.Normal(mu, tau), shape=3)[group], 1), y)""",
        {
            "mu": ("collapsed", "Gaussian block"),
            "a": ("collapsed", ""),
            "tau": ("sampled", "HalfNormal prior (line 6)"),
        },
    ),
    "other likelihood": (
        """
    a = sample("a", dist.Normal(sample("mu", dist.Normal(0, 1)), 1), shape=3)
    observe("y", dist.Poisson(np.exp(a[group])), y)""",
        {"a": ("sampled", "`y` (line 7) reads it, and is not Normal"), "mu": ("sampled", "the mean of `a` (line 6)")},
    ),
    "product": (
        """
    a, b = sample("a", dist.Normal(0, 1)), sample("b", dist.Normal(0, 1), shape=3)
    observe("y", dist.Normal(a * b[group], 1), y)""",
        {"b": ("collapsed", ""), "a": ("sampled", "(line 7) is not affine in it together with `b`")},
    ),
    "chained": (
        """
    v = sample("v", dist.InverseGamma(2, 1))
    observe("y", dist.Normal(sample("b", dist.Normal(0, np.sqrt(v))) * x, np.sqrt(v)), y)""",
        {"v": ("exact", "conjugate InverseGamma"), "b": ("exact", "")},
    ),
    "not chained": (
        """
    v = sample("v", dist.InverseGamma(2, 1))
    observe("y", dist.Normal(sample("b", dist.Normal(0, 1)) * x, np.sqrt(v)), y)""",
        {"v": ("sampled", "line 7"), "b": ("collapsed", "")},
    ),
    "two levels of gamma": (
        """
    rate = sample("rate", dist.Gamma(2, sample("b", dist.Gamma(1, 1))), shape=3)
    observe("y", dist.Poisson(rate[group] * x), y)""",
        {"rate": ("collapsed", "conjugate Gamma"), "b": ("sampled", "`rate`")},
    ),
    "mixture": (
        """
    z = sample("z", dist.Bernoulli(sample("p", dist.Beta(1, 1))), shape=len(y))
    observe("y", dist.Normal(sample("m", dist.Normal(0, 1), shape=2)[z], 1), y)""",
        {"z": ("summed", "summed out"), "p": ("sampled", "`z` on line 6"), "m": ("sampled", "`z` on line 7")},
    ),
    "forecast": (
        """
    b = sample("b", dist.Normal(0, 1))
    observe("y", dist.Normal(b * x, 1), y)
    sample("next", dist.StudentT(4, 3 * b, 1))""",
        {"next": ("exact", "drawn forward"), "b": ("exact", "")},
    ),
    "escape": (
        """
    mu = sample("mu", dist.Normal(0, 1))
    observe("y", dist.Normal(brentq(lambda r: r - mu, -99, 99), 1), y)""",
        {"mu": ("sampled", "line 7")},
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("has_data", [True, False])
def test_plan_gives_treatment_and_reason_for_each_site(case, has_data, module_from):
    body, expected = CASES[case]
    text = HEADER + body.lstrip("\n")
    plan = sg.plan(module_from(text).fitted(**INPUTS)) if has_data else build_plan_from_walk(sg.analyze(text).model_ir)
    for name, (treatment, phrase) in expected.items():
        assert plan.treatment(name) == treatment, plan
        assert phrase in plan.why(name)


@pytest.fixture
def program(module_from):
    return lambda case: module_from(HEADER + CASES[case][0].lstrip("\n")).fitted(**INPUTS)


def test_exact_method_error_gives_reason(program):
    with pytest.raises(sg.Error, match=r"no exact plan: `tau` .*line 6"):
        sg.infer(program("hierarchy"), "exact")


def test_collapse_false_samples_every_latent(program):
    plan = sg.plan(program("mixture"), collapse=False)
    assert {plan.treatment(name) for name in plan.latents} == {"sampled"}


@pytest.mark.parametrize("options", [{"method": "nuts"}, {"warmup": 300}, {"init": {"b": 0.5}}], ids=str)
def test_requested_sampler_overrides_exact_plan(program, options):
    assert sg.infer(program("chained"), seed=1, **options).plan.treatment("b") == "sampled"


def test_gaussian_rewrite_skips_block_over_cost_budget(module_from):
    body = """    b = sample("b", dist.Normal(0, 1), shape=x.shape[1])
    observe("y", dist.Normal(x @ b, sample("s", dist.HalfNormal(1))), y)"""
    x = np.random.default_rng(0).normal(size=(700, 600))
    assert "slower" in sg.plan(module_from(HEADER + body).fitted(x, x[:, 0], None)).why("b")


def test_missing_values_imputed_in_place_are_latents(module_from):
    body = """    for t in range(1, len(y)):
        y[t] = observe(("y", t), dist.Normal(y[t - 1], 1), y[t])"""
    post = sg.infer(module_from(HEADER + body).fitted(None, np.array([0, np.nan, 4.0]), None), seed=1)
    assert_quantiles_match(post.chains(("y", 1)), stats.norm(2, 0.5**0.5))


def test_power_that_could_overflow_is_not_compiled(module_from):
    body = """    factor("f", -1e-30 * 10 ** sample("k", dist.Poisson(12)))"""
    assert "no bound" in str(sg.plan(module_from(HEADER + body).fitted(None, None, None)).obstacle)
