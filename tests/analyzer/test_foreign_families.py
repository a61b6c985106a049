"""Tests that each distribution signature translates to the log density that its library computes."""

import ast
from pathlib import Path

import numpy as np
import pytest

import sitegraph as sg
from sitegraph.analyzer.dialects import distribution_signatures
from sitegraph.analyzer.expressions.tensor import Tensor

LINES = Path(__file__).with_name("foreign_densities.txt").read_text("utf-8").splitlines()
CASES = [line.split(" | ") for line in LINES[1:]]


def analyze_distribution(library, call):
    if library.startswith("pymc"):
        named_call = call.replace("(", "('x', ", 1)
        text = f"import {library} as pm\nfrom numpy import array\nwith pm.Model():\n    pm.{named_call}"
    else:
        array_import = "jax.numpy import array" if library == "numpyro" else "torch import tensor as array"
        imports = f"from {library} import sample, distributions as dist\nfrom {array_import}\n"
        text = f"{imports}def m():\n    sample('x', dist.{call})"
    walk = sg.analyze(text).model_ir
    return walk.sites[0], walk


def compute_log_density(library, call, value):
    site, walk = analyze_distribution(library, call)
    assert not walk.unknown
    result = site.dist.log_prob(np.array(value, float))
    return float(result.compute_value() if isinstance(result, Tensor) else result)


@pytest.mark.parametrize(("library", "call", "value", "expected"), CASES, ids=[" ".join(case[:2]) for case in CASES])
def test_log_density_matches_library_reference(library, call, value, expected):
    assert compute_log_density(library, call, ast.literal_eval(value)) == pytest.approx(
        float(expected), rel=1e-5, abs=1e-6
    )


@pytest.mark.parametrize("library", ["numpyro", "pyro", "pymc"])
def test_signature_table_is_fully_covered_by_cases(library):
    assert {call.partition("(")[0] for case_library, call, _, _ in CASES if case_library == library} == set(
        getattr(distribution_signatures, library.upper())
    )


@pytest.mark.parametrize(
    ("pymc3_call", "pymc_call"),
    [
        ("Normal(1, sd=2)", "Normal(1, 2)"),
        ("StudentT(3, 1, 2)", "StudentT(3, 1, lam=2)"),
        ("TruncatedNormal(1, 2, None, 0, 3)", "TruncatedNormal(1, 2, lower=0, upper=3)"),
        ("ZeroInflatedPoisson(0.3, theta=2)", "ZeroInflatedPoisson(0.3, mu=2)"),
        ("Gumbel()", "Gumbel(0, 1)"),
    ],
)
def test_pymc3_signature_matches_pymc_equivalent(pymc3_call, pymc_call):
    assert compute_log_density("pymc3", pymc3_call, 1) == compute_log_density("pymc", pymc_call, 1)


def test_mixture_stacks_component_list_of_one_family():
    component_list = "[pm.Poisson.dist(1), pm.Poisson.dist(4)]"
    batched_component = "pm.Poisson.dist([1, 4])"
    list_density, batched_density = (
        compute_log_density("pymc", f"Mixture([0.3, 0.7], {components})", 2)
        for components in (component_list, batched_component)
    )
    assert list_density == pytest.approx(batched_density)


@pytest.mark.parametrize(
    ("library", "call", "message"),
    [
        ("pymc", "Normal(0, scale=1)", "Normal has no argument `scale`; it takes mu, sigma, tau"),
        ("pymc", "Normal(0, sd=1)", "it is `sigma` now"),
        ("pymc", "Normal(0, 1, tau=1)", "one of sigma, tau"),
        ("pyro", "Normal(0.0)", "missing a required argument: 'scale'"),
        ("pyro", "Bernoulli(0.5, logits=0.0)", "exactly one of probs, logits"),
        ("numpyro", "Categorical()", "exactly one of probs, logits"),
        ("numpyro", "Exponential(1.0, 2.0)", "too many positional arguments"),
    ],
)
def test_invalid_call_records_failure_and_site(library, call, message):
    site, walk = analyze_distribution(library, call)
    assert (site.name, [failure.category for failure in walk.failures]) == ("x", ["call"])
    assert message in str(walk.failures[0].error)


@pytest.mark.parametrize(
    ("library", "call"),
    [
        ("pymc", "Geometric(0.3)"),  # Its support starts at 1.
        ("pymc", "MvNormal([0, 0], chol=array([[1, 2], [0, 1]]), lower=False)"),
        ("pymc", "Normal(0, 1, transform=pm.distributions.transforms.log)"),
        ("pymc", "Mixture([0.5, 0.5], [pm.Normal.dist(), pm.Flat.dist()])"),
        ("numpyro", "VonMises(0.0, 1.0)"),
        ("numpyro", "Normal(*settings())"),
        ("pyro", "Stable(1.5, 0.0, whatever=1)"),
    ],
)
def test_distribution_without_exact_equivalent_has_unknown_family(library, call):
    site, walk = analyze_distribution(library, call)
    assert (site.support, site.source_text.family) == (None, call.partition("(")[0])
    assert not walk.failures
