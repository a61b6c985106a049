"""The bijections from unconstrained space onto supports."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from sitegraph.runtime import supports
from sitegraph.runtime.supports import CorrelationCholesky, Increasing, Interval, ZeroSum

INF = math.inf
LOWS, HIGHS = np.array([-INF, -1.0, -INF, 2.0]), np.array([INF, INF, 3.0, 5.0])

# A support, the shape of a value, and the coordinates in which its densities are stated.
CONTINUOUS_SUPPORTS = {
    "real": (supports.real, (3,), np.ravel),
    "positive": (supports.positive, (2, 2), np.ravel),
    "scalar": (supports.probability, (), np.ravel),
    "below": (Interval(high=2.0), (3,), np.ravel),
    "between": (Interval(-1.0, 3.0), (3,), np.ravel),
    "mixed bounds": (Interval(LOWS, HIGHS), (2, 4), np.ravel),
    "simplex": (supports.simplex, (2, 4), lambda x: x[..., :-1].ravel()),
    "zero sum": (ZeroSum(), (2, 4), lambda x: (x @ linalg.null_space(np.ones((1, 4)))).ravel()),
    "zero sum matrix": (
        ZeroSum(2),
        (3, 3),
        lambda x: (linalg.helmert(3) @ x @ linalg.helmert(3).T).ravel(),
    ),
    "increasing": (Increasing(), (2, 3), np.ravel),
    "increasing above": (Increasing(1.0), (3,), np.ravel),
    "increasing below": (Increasing(high=1.0), (3,), np.ravel),
    "increasing between": (Increasing(-1.0, 3.0), (2, 3), np.ravel),
    "increasing mixed bounds": (Increasing(LOWS[:, None], HIGHS[:, None]), (4, 3), np.ravel),
    "correlation": (CorrelationCholesky(), (2, 4, 4), lambda x: x[..., *np.tril_indices(4, -1)].ravel()),
}
parametrize_supports = pytest.mark.parametrize(
    ("support", "shape", "coordinates"), CONTINUOUS_SUPPORTS.values(), ids=CONTINUOUS_SUPPORTS
)


@pytest.fixture(autouse=True)
def ignore_floating_point_errors():
    with np.errstate(all="ignore"):
        yield


@parametrize_supports
def test_unconstrain_inverts_constrain(support, shape, coordinates):
    unconstrained = np.random.default_rng(0).normal(size=(20, *support.get_unconstrained_shape(shape)))
    value, _ = support.constrain(unconstrained)
    assert value.shape == (20, *shape) and support.contains(value).all()
    assert_allclose(support.unconstrain(value), unconstrained, atol=1e-9)


@parametrize_supports
def test_log_jacobian_matches_finite_differences(support, shape, coordinates):
    unconstrained = np.random.default_rng(0).normal(size=support.get_unconstrained_shape(shape))
    steps = 1e-6 * np.eye(unconstrained.size).reshape(unconstrained.size, *unconstrained.shape)
    rows = [
        coordinates(support.constrain(unconstrained + h)[0] - support.constrain(unconstrained - h)[0]) / 2e-6
        for h in steps
    ]
    assert_allclose(np.sum(support.constrain(unconstrained)[1]), np.linalg.slogdet(rows)[1], atol=1e-6)


@parametrize_supports
def test_nan_and_infinity_are_outside(support, shape, coordinates):
    for number in (np.nan, INF, -INF):
        assert not support.contains(np.full(shape, number)).any()


@pytest.mark.parametrize(
    ("support", "inside", "text"),
    [
        (supports.positive, [0, 0, 1, 1, 1], "positive"),
        (supports.non_negative, [0, 1, 1, 1, 1], "non-negative"),
        (supports.probability, [0, 1, 1, 1, 0], "in [0, 1]"),
        (supports.open_unit, [0, 0, 1, 0, 0], "in (0, 1)"),
        (supports.integers, [1, 1, 0, 1, 1], "an integer"),
        (supports.non_negative_integers, [0, 1, 0, 1, 1], "an integer from 0"),
        (supports.binary, [0, 1, 0, 1, 0], "an integer in 0..1"),
    ],
)
def test_support_membership_at_bounds(support, inside, text):
    assert_array_equal(support.contains(np.array([-1, 0, 0.5, 1, 2])), inside)
    assert str(support) == text
