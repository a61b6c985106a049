"""Conjugate pairs and similar non-conjugate ones, affine links, and the other properties of `Facts`."""

import textwrap

import numpy as np
import pytest
import sympy

import sitegraph as sg

INPUTS = {"y": np.array([1, 0, 1]), "u": np.array([0.5, 1.5, 2.0]), "g": np.array([1, 0, 1])}
NORMAL, GAMMA, BETA = "Normal(0, 1)", "Gamma(2, 2)", "Beta(2, 2)"
NORMALS, GAMMAS = f"{NORMAL}, shape=3", f"{GAMMA}, shape=3"
PAIRS = [
    (NORMAL, "", "Normal(x, s)", "normal-mean"),
    (NORMALS, "", "Normal(x[g], s)", "normal-mean"),
    (NORMALS, "", "Normal(u @ x + s * x[g], 1)", "normal-affine"),
    (NORMALS, "", "Normal(np.cumsum(x), 1)", "normal-affine"),
    (NORMALS, "", "MultivariateNormal(2 * x, np.eye(3))", "normal-affine"),
    (NORMAL, "m = 0\nfor v in u: m = s * m + x", "Normal(m, 1)", "normal-affine"),
    (NORMAL, "", "Normal(np.where(u > s, 2 * x, 0), 1)", "normal-affine"),
    (NORMAL, "", "Normal(np.where(u > x, x, 0), 1)", None),
    (NORMAL, "", "Normal(np.clip(x * u, 0, 1), 1)", None),
    (NORMAL, "m = 1\nfor v in u: m = m * x", "Normal(m, 1)", None),
    (NORMAL, "", "Normal(x, np.exp(x))", None),
    (NORMAL, "", "Normal(np.sqrt(x) ** 2, 1)", None),
    (NORMAL, "", "Normal(x if x > 0 else 0, 1)", None),
    (NORMAL, "", "Normal(int(x), 1)", None),
    (NORMAL, "", "Normal(x // 1, 1)", None),
    (NORMAL, "", "StudentT(3, x, 1)", None),
    (NORMAL, "factor('f', -x**4)", "Normal(x, 1)", None),
    (NORMAL, "assert x > 0", "Normal(x, 1)", None),
    (NORMAL, "if x > 0: factor('f', 1.0)", "Normal(x, 1)", None),
    (NORMAL, "m = [x * v for v in u]\nm.sort()", "Normal(m[0], 1)", None),
    (NORMAL, "m = np.zeros(3, int)\nm[0] = x", "Normal(m, 1)", None),
    (NORMAL, "m = np.zeros(len(u), dtype=int)\nm[0] = x", "Normal(m, 1)", None),
    (NORMAL, "m = x * u\nm[m < 0] = 0", "Normal(m, 1)", None),
    (NORMAL, "m = x * u\nm *= m", "Normal(m, 1)", None),
    (NORMAL, "", "Normal(sum(x * v for v in u if v > x), 1)", None),
    (NORMAL, "", "Normal(len([v for v in u if v > x]), 1)", None),
    (NORMALS, "", "Normal(x[np.argmax(x)], 1)", None),
    (NORMALS, "", "Normal(x @ x, 1)", None),
    (NORMALS, "", "Normal(x.max(), 1)", None),
    (f"Ordered(dist.{NORMAL}), shape=3", "", "Normal(x, 1)", None),
    (BETA, "", "Bernoulli(x)", "beta-bernoulli"),
    ("Uniform(0, 1)", "", "Binomial(5, 1 - x)", "beta-binomial"),
    (BETA, "", "Geometric(x)", "beta-geometric"),
    ("Uniform(0, 0.5)", "", "Bernoulli(x)", None),
    (BETA, "", "Bernoulli(logits=x)", None),
    (BETA, "", "Bernoulli(x / 2)", None),
    ("Exponential(1)", "", "Poisson(x * u)", "gamma-poisson"),
    (GAMMA, "", "Poisson(np.where(u < 1, x, s))", "gamma-poisson"),
    (GAMMAS, "", "Poisson(x[g] * u / s)", "gamma-poisson"),
    (GAMMA, "", "Exponential(x)", "gamma-exponential"),
    (GAMMA, "", "Gamma(2, x)", "gamma-rate"),
    (GAMMA, "", "Normal(0, u / np.sqrt(x))", "normal-precision"),
    ("InverseGamma(2, 2)", "", "Normal(0, x**0.5)", "normal-variance"),
    (GAMMA, "", "Normal(0, 1 / x)", None),
    (GAMMA, "", "Gamma(x, 1)", None),
    (GAMMA, "", "Poisson(x + u)", None),
    (GAMMAS, "", "Poisson(x.sum())", None),
    (GAMMAS, "r = x * u", "Poisson(r[g] + r[::-1])", None),
    (GAMMA, "r = np.array([x, 1.0])", "Poisson(r[g] + r[1 - g])", None),
    ("Dirichlet(np.ones(3))", "", "Categorical(x)", "dirichlet-categorical"),
    ("Dirichlet(np.ones(3))", "", "Multinomial(2, x)", "dirichlet-multinomial"),
    ("Dirichlet(np.ones(3))", "", "Categorical(logits=x)", None),
    ("Dirichlet(np.ones(3))", "", "Categorical(x**2 / np.sum(x**2))", None),
    ("Dirichlet(np.ones(3)), shape=3", "", "Categorical(x[g, :])", "dirichlet-categorical"),
    ("Dirichlet(np.ones(3)), shape=3", "", "Categorical(x.T)", None),
    ("Dirichlet(np.ones(3)), shape=3", "", "Categorical(x[:, g[0]])", None),
]


def build_source(prior, code, child):
    return (
        "import numpy as np\nfrom sitegraph import *\n@model\ndef f(y, u, g):\n"
        f"    s = sample('s', dist.HalfNormal(1))\n    x = sample('x', dist.{prior})\n"
        f"{textwrap.indent(code, '    ')}\n    observe('y', dist.{child}, y)\n"
    )


@pytest.mark.parametrize(("prior", "code", "child", "family"), PAIRS)
def test_facts_identify_conjugate_family(prior, code, child, family, module_from):
    text = build_source(prior, code, child)
    program = module_from(text).f(**INPUTS)
    for graph_index, graph in enumerate([sg.analyze(text), sg.analyze(text, known=INPUTS), sg.specialize(program)]):
        assert {pair.prior: pair.family for pair in sg.facts(graph).conjugate}.get("x") == family, graph_index


def get_loc_argument(formula, prior=NORMAL, code=""):
    return sg.analyze(build_source(prior, code, f"Normal({formula}, 1)")).sites["y"].args["loc"]


@pytest.mark.parametrize("formula", ["x", "3 - x / 2", "(x + s) * u - 1", "-(u - 2 * x) * s + x", "s"])
def test_affine_reconstructs_formula(formula):
    a, b = sg.affine(get_loc_argument(formula).expr, "x")
    assert sympy.expand(a + b * sympy.Symbol("x") - sympy.sympify(formula)) == 0


def test_linear_requires_joint_affinity():
    assert sg.linear(get_loc_argument("2 * x - s + 1").expr, ["x", "s"]) == (1, {"x": 2, "s": -1})
    assert sg.linear(get_loc_argument("x * s").expr, ["x", "s"]) is None


def test_affine_format_shows_gather():
    assert get_loc_argument("1 - u * x[g] + s", NORMALS).expr.format_affine("x") == "-u · x[g] + 1 + s"


def test_argument_exact_names_unchanged_site():
    assert [get_loc_argument(formula).exact for formula in ("x", "float(x)", "x + 1", "x[0]")] == ["x", "x", None, None]


def test_pure_function_is_supported_and_distinct_from_numpy_function(module_from):
    text = "import sitegraph as sg\nfrom bisect import bisect\n@sg.pure\ndef copy(v): return bisect([0], v)\n"
    text += build_source(NORMAL, "", "Normal(copy(x), 1)")
    for graph in (sg.analyze(text), sg.analyze(module_from(text).f)):
        assert graph.sites["y"].reads == {"x"}
        assert not graph.unknown
        assert not sg.facts(graph).conjugate


def test_facts_report_supports_plates_blankets_and_escapes():
    facts = sg.facts("""
        def f(y, log):
            p = sample("p", dist.Beta(1, 1))
            n = sample("n", dist.Poisson(3))
            log(n)
            w = sample("w", dist.Normal(0, 1), shape=4)
            for i in range(len(y)):
                z = sample(("z", i), dist.Bernoulli(p))
                observe(("y", i), dist.Normal(w[z], 1), y[i])
    """)
    assert facts.finite == ("z",)
    assert [(plate.size, plate.sites) for plate in facts.plates] == [(4, ("w",)), (None, ("z", "y"))]
    assert facts.blankets == {"p": {"z"}, "n": set(), "w": {"y", "z"}, "z": {"p", "w", "y"}}
    assert list(facts.escapes) == ["n"]
    assert str(facts.supports["w"]) == "real"


def test_tables_list_functions_and_families():
    assert {"numpy.exp", "math.lgamma", "scipy.special.expit"} <= set(sg.tables.FUNCTIONS_WITH_EXPRESSIONS)
    assert {pair.child for pair in sg.tables.CONJUGATE_PAIRS} <= sg.tables.SUPPORTS.keys()
