"""Each operation's partials and each routine's adjoints, against finite differences."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from sitegraph.runtime import linalg
from sitegraph.runtime import operations as op

UNIT, SIGNED, POSITIVE = [0.2, 0.55, 0.9], [-0.7, 0.3, 0.8], [1.3, 2.9, 7.5]
ARGUMENTS = {
    **dict.fromkeys(["sqrt", "log", "arccosh", "gammaln", "psi"], (POSITIVE,)),
    **dict.fromkeys(["add", "subtract", "multiply", "times", "divide", "remainder"], (POSITIVE, SIGNED)),
    **dict.fromkeys(["maximum", "minimum", "logaddexp", "arctan2"], (UNIT[::-1], SIGNED)),
    **dict.fromkeys(["gammainc", "gammaincc"], (POSITIVE, POSITIVE[::-1])),
    "power": (POSITIVE, SIGNED),
    "ndtri": (UNIT,),
    "log_ndtr": ([-40.0, 0.3, 5.0],),
    **dict.fromkeys(["betainc", "betaincc"], (POSITIVE, POSITIVE[::-1], UNIT)),
    "snap_bound": (POSITIVE, SIGNED),
    "where": ([True, False, True], SIGNED, UNIT),
}


@pytest.mark.parametrize("operation", [o for o in op.OPERATIONS.values() if o.partials], ids=repr)
def test_partials_match_finite_differences(operation):
    args = [np.array(arg) for arg in ARGUMENTS.get(operation.name, [SIGNED])]
    partials = operation.partials(operation(*args), *args)
    for i, (arg, partial) in enumerate(zip(args, partials, strict=True)):
        if arg.dtype != bool:
            forward_values, backward_values = (operation(*args[:i], arg + h, *args[i + 1 :]) for h in (1e-6, -1e-6))
            assert_allclose(partial + np.zeros(3), (forward_values - backward_values) / 2e-6, rtol=1e-6, atol=1e-8)


SQUARE, RIGHT = np.random.default_rng(0).normal(size=(3, 3)), np.random.default_rng(1).normal(size=(3, 2))
DEFINITE = SQUARE @ SQUARE.T + np.eye(3)
ROUTINES = {
    linalg.cumsum: [SQUARE[0]],
    linalg.cholesky: [DEFINITE],
    linalg.solve_lower: [DEFINITE, RIGHT],
    linalg.solve: [SQUARE + 2 * np.eye(3), RIGHT],
    linalg.determinant: [SQUARE],
}


def test_cases_cover_every_routine():
    public = (value for name, value in vars(linalg).items() if not name.startswith("_"))  # the others are adjoints
    assert {value for value in public if isinstance(value, op.Routine)} == set(ROUTINES)


@pytest.mark.parametrize("routine", ROUTINES, ids=repr)
def test_adjoints_match_finite_differences(routine):
    args = ROUTINES[routine]
    result = routine(*args)
    weights = np.random.default_rng(2).normal(size=result.shape)
    for i, (arg, adjoint) in enumerate(zip(args, routine.adjoints(weights, result, *args), strict=True)):
        steps = 1e-6 * np.eye(arg.size).reshape(arg.size, *arg.shape)  # a batch of them, which tests batching too
        forward_values, backward_values = (routine(*args[:i], arg + h, *args[i + 1 :]) for h in (steps, -steps))
        expected = (forward_values - backward_values).reshape(arg.size, -1) @ weights.ravel() / 2e-6
        assert_allclose(adjoint.ravel(), expected, rtol=1e-6, atol=1e-7)


def test_routines_agree_with_numpy():
    assert_allclose(linalg.solve_lower(DEFINITE, RIGHT), np.linalg.solve(np.tril(DEFINITE), RIGHT))
    assert_allclose(linalg.solve_upper(DEFINITE, RIGHT), np.linalg.solve(np.triu(DEFINITE), RIGHT))
    for matrix in (SQUARE, -SQUARE, np.array([[-2.0]])):
        assert_allclose(linalg.slogdet(matrix), np.linalg.slogdet(matrix))


def test_cholesky_failure_affects_one_batch_entry():
    valid_factor, invalid_factor = linalg.cholesky(np.stack([DEFINITE, -DEFINITE]))
    assert_allclose(valid_factor @ valid_factor.T, DEFINITE)
    assert np.isnan(invalid_factor).all()


def test_log_space_formulas_are_accurate_at_extremes():
    points = np.linspace(-800, 800, 101)
    with np.errstate(all="ignore"):
        assert_array_equal(op.times(np.array([0, 0, 2]), np.array([math.inf, math.nan, 3])), [0, 0, 6])
        assert_allclose(op.softplus(points), np.logaddexp(0, points))
        assert_allclose(op.log1mexp(np.array([-1e-20, -50])), [math.log(1e-20), -math.exp(-50)])
        assert_allclose(op.logsumexp(points), special.logsumexp(points))
        assert op.logsumexp(np.full(3, -math.inf)) == -math.inf
