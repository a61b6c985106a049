"""The value and gradient of each rule for a numpy, scipy or `math` function, against reference execution."""

import pytest

import sitegraph as sg
from sitegraph.inference.density.target import NumpyTarget

from .test_random_models import assert_matches_reference

TEMPLATE = """
import math
import numpy as np, scipy.linalg as sl, scipy.special as sp, scipy.stats as st
from sitegraph import *

@model
def f():
    x, v, m = (sample(name, dist.Normal(0, 1), shape=shape) for name, shape in [("x", ()), ("v", 3), ("m", (2, 3))])
    p, s, g = sp.expit(x), m.T @ m + np.eye(3), np.array([2, 0, 2, 1])
    factor("f", np.sum(np.sin(deterministic("r", {}))))
"""
FORMULAS = [
    *(
        f"np.{name}(v)"
        for name in ("exp", "expm1", "tanh", "arctan", "abs", "square", "cbrt", "exp2", "floor", "trunc")
    ),
    *(f"np.{name}(p)" for name in ("log", "log2", "log10", "log1p", "sqrt", "arcsin", "arctanh", "reciprocal")),
    *(
        f"np.{name}(m, v)"
        for name in ("maximum", "hypot", "logaddexp", "arctan2", "remainder", "inner", "outer", "kron")
    ),
    *(f"np.{name}(m, axis=1)" for name in ("sum", "mean", "std", "min", "prod", "argmin", "cumsum", "cumprod", "sort")),
    *(f"np.{name}(m)" for name in ("ravel", "flip", "tril", "triu", "diff", "diag", "trace", "var", "linalg.norm")),
    *(f"np.{name}([v, 2 * v])" for name in ("stack", "vstack", "hstack", "column_stack", "concatenate")),
    *(f"np.linalg.{name}(s)" for name in ("cholesky", "inv", "det")),
    *(
        f"sp.{name}(p)"
        for name in ("logit", "ndtr", "ndtri", "gammaln", "psi", "erf", "gamma", "log_expit", "log_ndtr")
    ),
    *(f"sp.{name}(m, axis=0)" for name in ("logsumexp", "softmax", "log_softmax")),
    *(f"math.{name}(p)" for name in ("log", "sqrt", "acos", "lgamma", "erfc", "ceil")),
    *("np.clip(v, -0.5, p)", "np.where(m > 0, v, x)", "np.select([v > 1, v > 0], [x, v], 2)", "np.round(v, 1)"),
    *("np.roll(m, 1, 1)", "np.tile(v, 2)", "np.repeat(v, [1, 0, 2])", "np.pad(v, 1, 'edge')", "np.delete(v, 1)"),
    *("np.append(v, x)", "np.take(m, g, axis=1)", "m[::-1, g]", "m[None, ..., 1:]", "m.reshape(3, 2)", "m.flat[4]"),
    *("np.einsum('ij,j->i', m, v)", "np.convolve(v, m[0], 'same')", "np.polyval(v, m)", "np.bincount(g[:3], v)"),
    *("np.interp(v, [-1, 0, 2], m[0])", "np.linspace(x, 1, 4)", "np.average(v, weights=[1, 2, p])", "np.full(2, x)"),
    *("np.linalg.solve(s, v)", "sl.solve_triangular(s, v)", "sl.cho_solve(sl.cho_factor(s), v)", "sl.cholesky(s)"),
    *("st.norm.cdf(v, x, p)", "st.norm.logpdf(m, v, p)", "st.logistic.logsf(v, scale=p)", "st.logistic(1, 2).pdf(v)"),
    *("sp.xlogy(x, p)", "sp.betaln(p, 2)", "math.log(p, 3)", "math.fsum(v)", "max(v)", "min(x, p)", "sum(m)"),
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_rule_matches_reference_value_and_gradient(formula, module_from):
    program = module_from(TEMPLATE.format(formula)).f()
    plan = sg.plan(program, collapse=False)
    assert plan.density is not None, plan.obstacle
    assert_matches_reference(program, plan.density, NumpyTarget(plan.density))
