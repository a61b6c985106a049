"""Interval arithmetic encloses the values that the operations compute."""

import itertools
import math

import numpy as np
import pytest

from sitegraph.analyzer.expressions import intervals
from sitegraph.analyzer.expressions.nodes import Apply, Gather, Latent
from sitegraph.runtime import operations as op

UNARY_REAL = "exp expm1 expit softplus tanh arctan sinh arcsinh sqrt log log1p floor ceil rint sign sin cos erf erfc"
BINARY = ["add", "subtract", "multiply", "maximum", "minimum"]
OPERANDS = [Gather(None, Latent(name, ())) for name in "ab"]


def generate_cases(operation, arity, endpoints, values):
    """Yield each combination of intervals, with the results of `operation` on the `values` inside them."""
    for operands in itertools.product(itertools.combinations_with_replacement(endpoints, 2), repeat=arity):
        grids = np.meshgrid(*(values[(low <= values) & (values <= high)] for low, high in operands))
        with np.errstate(all="ignore"):
            results = operation.compute(*grids)
        if (results := results[np.isfinite(results)]).size:
            yield operands, results


@pytest.mark.parametrize(
    ("name", "arity"),
    [
        *((name, 1) for name in [*UNARY_REAL.split(), "negative", "absolute", "log_ndtr"]),
        *((name, 2) for name in [*BINARY, "times", "divide", "power", "logaddexp"]),
    ],
)
def test_real_bounds_enclose_results(name, arity):
    node = Apply(op.OPERATIONS[name], *OPERANDS[:arity])
    endpoints = [-math.inf, -3.0, -0.5, 0.0, 0.5, 1.0, 2.0, math.inf]
    bounded_count = 0
    for operands, results in generate_cases(node.detail, arity, endpoints, np.arange(-20, 21) / 4):
        low, high = intervals.compute_real_bounds(node, operands)
        assert low - 1e-12 <= results.min() <= results.max() <= high + 1e-12, operands
        bounded_count += (low, high) != intervals.UNBOUNDED
    assert bounded_count


@pytest.mark.parametrize(
    ("name", "arity"),
    [("negative", 1), ("absolute", 1), ("sign", 1), *((name, 2) for name in [*BINARY, "remainder", "floor_divide"])],
)
def test_integer_bounds_enclose_results(name, arity):
    operation = op.OPERATIONS[name]
    endpoints = [-math.inf, -7, -1, 0, 1, 3, math.inf]
    bounded_count = 0
    for operands, results in generate_cases(operation, arity, endpoints, np.arange(-20, 21)):
        if bounds := intervals.compute_integer_bounds(operation, operands):
            assert bounds[0] <= results.min() <= results.max() <= bounds[1], operands
            bounded_count += 1
    assert bounded_count


def test_real_bounds_of_square_are_non_negative():
    square = Apply(op.multiply, OPERANDS[0], OPERANDS[0])
    assert intervals.compute_real_bounds(square, [(-2, 3)] * 2) == (0, 9)
