"""The stable logs of random arithmetic equal the logs as written, at points where nothing saturates."""

import numpy as np
import pytest

import sitegraph.analyzer.walker  # noqa: F401 (registers the numpy rules of tensors)
from sitegraph.analyzer.expressions.evaluator import Evaluator
from sitegraph.analyzer.expressions.nodes import Latent
from sitegraph.analyzer.expressions.tensor import Tensor, as_tensor, get_dimension_axes
from sitegraph.inference.compiler.passes.stable_logs import LogRewriter
from sitegraph.runtime import operations as op

LATENT = Latent("x", (2, 3))
UNARY = [op.exp, op.expit, op.tanh, op.erf, op.expm1, lambda u: 0.5 * op.erfc(u), lambda u: op.exp(-op.exp(u))]
BINARY = [
    op.add,
    op.subtract,
    op.multiply,
    op.divide,
    lambda a, b: 1 - a,
    lambda a, b: 1 - a * b,
    lambda a, b: a / (a + b),
    lambda a, b: a + (1 - a) * b,
    lambda a, b: a * a,
    lambda a, b: a**5,
    lambda a, b: a / np.sum(a),
    lambda a, b: op.where(np.array([True, False, True]), a, b),
    lambda a, b: a[np.array([2, 2, 0])],
    lambda a, b: op.exp(op.log_softmax(a, axis=-1)),
]
CONSTANTS = [0.5, 1.0, -2.0, 0.3, np.array([0.0, 0.4, 1.0]), np.array([-1.0, 0.5, 2.0])]


def build_expression(rng, depth):
    if not depth:
        return UNARY[rng.integers(len(UNARY))](
            Tensor.from_array(LATENT)[int(rng.integers(2))] * float(rng.choice([1, -1]))
        )
    a, b = build_expression(rng, depth - 1), build_expression(rng, rng.integers(depth))
    if rng.random() < 0.3:
        return BINARY[rng.integers(4)](*(CONSTANTS[rng.integers(len(CONSTANTS))], a)[:: rng.choice([1, -1])])
    return BINARY[rng.integers(len(BINARY))](a, b)


@pytest.mark.parametrize("seed", range(5))
def test_rewritten_log_keeps_its_value(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        x = build_expression(rng, rng.integers(1, 4))
        bodies = [as_tensor(value).body for value in (x, op.log(x), op.log1p(-x))]
        outputs = [(body, get_dimension_axes((3,))) for body in (bodies[0], *LogRewriter([]).rewrite_logs(bodies[1:]))]
        values, log, log_complement = Evaluator(outputs, [LATENT])([rng.uniform(-1, 1, (4, 2, 3))], 4)
        for argument, actual in ((values, log), (1 - values, log_complement)):
            is_accurate = (abs(argument) > 1e-6) & (abs(argument) < 1e6)
            with np.errstate(invalid="ignore"):
                expected = np.log(argument[is_accurate])
            np.testing.assert_allclose(actual[is_accurate], expected, atol=1e-7, err_msg=repr(bodies[0]))
