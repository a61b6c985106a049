"""The conjugacy that is predicted from the source, against the planner's with data and against the analyzer's table."""

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import dist
from sitegraph.analyzer.conjugacy import find_conjugacies
from sitegraph.inference.planning.planner import build_plan_from_walk

SOURCE = """\
import numpy as np
from sitegraph import dist, factor, model, observe, sample
@model
def fitted(y, t, group):
    x = sample("x", dist.{prior})
    {statement}
"""
INPUTS = {"y": np.ones(3), "t": np.array([0.5, 1.0, 2.0]), "group": np.array([0, 1, 1])}
LINKS = {
    "Gamma(2, 1)": ["x", "t * x", "1 / x", "t * x**-0.5", "x + t"],
    "InverseGamma(2, 1)": ["x", "t / x", "np.sqrt(x)"],
    "Beta(2, 2)": ["x", "1 - x", "x / 2"],
    "Dirichlet(np.ones(3))": ["x", "x[::-1]"],
}
# Valid values for the parameters that do not read the latent.
DEFAULT_ARGUMENTS = {"total_count": "3", "low": "0", "high": "5", "gate": "0.5", "cutpoints": "np.array([0.0, 1.0])"}
SCALAR_FAMILIES = [
    family
    for name in sg.tables.SUPPORTS
    if (family := getattr(dist, name)).declared_parameters
    and set(family.field_names) == family.declared_parameters.keys()
    and not any(parameter.event_ndim for name, parameter in family.declared_parameters.items() if name != "cutpoints")
]
DISCRETE_FAMILIES = [dist.Bernoulli, dist.Binomial, dist.BetaBinomial, dist.DiscreteUniform, dist.Geometric]
DISCRETE_FAMILIES += [dist.NegativeBinomial2, dist.OrderedLogistic, dist.Poisson, dist.ZeroInflatedPoisson]


def build_statements(prior):
    """Yield an observation for each child family, parameter and link."""
    for link in LINKS[prior]:
        if prior.startswith("Dirichlet"):
            for parameter in ("probs", "logits"):
                yield f'observe("y", dist.Categorical({parameter}={link}), group)'
                yield f'observe("y", dist.Multinomial(3, {parameter}={link}), y)'
            yield f'observe("y", dist.Dirichlet({link}), y / 3)'
            continue
        for family in SCALAR_FAMILIES:
            for parameter in (name for name in family.declared_parameters if name != "cutpoints"):
                others = set(family.declared_parameters) - set(family.exclusive_parameters[1:]) - {parameter}
                others -= set(family.exclusive_parameters) if parameter in family.exclusive_parameters else set()
                arguments = [f"{name}={DEFAULT_ARGUMENTS.get(name, 0.75)}" for name in sorted(others)]
                value = "group" if family in DISCRETE_FAMILIES else "y * 0.8"
                yield f'observe("y", dist.{family.__name__}({", ".join([f"{parameter}={link}", *arguments])}), {value})'


def decide_treatments(prior, statement, module_from):
    """Return the decision on `x` from the source, its treatment with data, and whether the table lists it."""
    source = SOURCE.format(prior=prior, statement=statement)
    graph = sg.analyze(source)
    predicted = build_plan_from_walk(graph.model_ir).decisions["x"]
    actual = sg.plan(module_from(source).fitted(**INPUTS)).decisions["x"]
    return predicted, actual.treatment, any(pair.prior == "x" for pair in find_conjugacies(graph.model_ir))


@pytest.mark.parametrize("prior", LINKS)
def test_prediction_matches_planner_for_every_family_and_parameter(prior, module_from):
    mismatches = []
    collapsed_count = 0
    for statement in build_statements(prior):
        predicted, actual, is_in_table = decide_treatments(prior, statement, module_from)
        collapsed_count += actual == "collapsed"
        if predicted.treatment != actual or predicted.is_undetermined or (is_in_table and actual != "collapsed"):
            mismatches.append((statement, predicted, actual, is_in_table))
    assert not mismatches, "\n".join(map(str, mismatches))
    assert collapsed_count >= 2


@pytest.mark.parametrize(
    ("statement", "expected_treatment", "is_undetermined"),
    [
        ('factor("f", -2 * x)', "collapsed", False),
        ('factor("f", 2 * x)', "sampled", False),
        ('factor("f", -x * x * t[0])', "sampled", False),
        ('factor("f", -x[group] * t)', "collapsed", True),
        ('factor("f", np.sum(y * np.log(x[group]) - x[group] * t))', "collapsed", True),
        ('for i in range(len(t)): factor(("f", i), -x[group[i]] * t[i])', "collapsed", True),
        ('factor("f", x[group] * t)', "sampled", True),
        ('observe("y", dist.LogNormal(0, x[group] ** -0.5), y)', "collapsed", False),
        ('observe("y", dist.Poisson(x[group] + x[1 - group]), y)', "sampled", False),
        ('observe("y", dist.Poisson(np.sum(x[group] * t)), y)', "sampled", False),
        ('observe("y", dist.Poisson(np.cumsum(x[group])), y)', "sampled", True),
        ('observe("y", dist.Poisson(x[0] if x[0] > 1 else 2 * x[0]), y)', "sampled", False),
    ],
)
def test_prediction_handles_factors_and_unknown_shapes(statement, expected_treatment, is_undetermined, module_from):
    predicted, actual, _ = decide_treatments("Gamma(2, 1), shape=2", statement, module_from)
    assert predicted.treatment == actual == expected_treatment
    assert predicted.is_undetermined == is_undetermined
