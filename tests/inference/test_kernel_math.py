import numpy as np
import pytest
from numba import njit
from scipy import special

from sitegraph.inference.compiler.kernels import special_functions

MIN_SUBNORMAL = np.finfo(float).smallest_subnormal
MAGNITUDES = np.concatenate(
    [
        np.geomspace(1e-300, 1e300, 2001),
        np.linspace(0, 40, 4001),
        np.linspace(700, 750, 501),
        1 + np.geomspace(1e-16, 0.1, 50),
        1 - np.geomspace(1e-16, 0.1, 50),
        [MIN_SUBNORMAL, 1e-310, np.finfo(float).tiny, np.finfo(float).max, np.inf, np.nan],
    ]
)
POINTS = np.concatenate([MAGNITUDES, -MAGNITUDES])


def evaluate_kernel(name, x):
    function = getattr(special_functions, name)

    @njit(error_model="numpy", fastmath={"contract", "reassoc"})  # as in a kernel
    def map_function(x, result):
        for i in range(len(x)):
            result[i] = function(x[i])

    map_function(x, result := np.empty_like(x))
    return result


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("exp", np.exp),
        ("log", np.log),
        ("log1p", np.log1p),
        ("expm1", np.expm1),
        ("softplus", lambda x: np.logaddexp(0, x)),
        ("expit", lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))),  # scipy's flushes subnormals
    ],
)
def test_elementary_functions_are_within_a_few_ulps(name, reference):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_kernel(name, POINTS), reference(POINTS), rtol=2e-15, atol=2 * MIN_SUBNORMAL)


@pytest.mark.parametrize("name", ["gammaln", "psi"])
def test_gamma_functions_match_scipy(name):
    """Both have zeros, where only the absolute error can be small."""
    x = np.concatenate([MAGNITUDES[~(MAGNITUDES < 1e-300)], -np.arange(0.125, 40, 0.25)])
    np.testing.assert_allclose(evaluate_kernel(name, x), getattr(special, name)(x), rtol=1e-13, atol=2e-14)


def test_gamma_functions_handle_poles_and_subnormals():
    x = np.array([0.0, -1.0, -7.0, MIN_SUBNORMAL, 1e-310])
    np.testing.assert_allclose(evaluate_kernel("gammaln", x), [np.inf] * 3 + list(-np.log(x[3:])), rtol=1e-13)
    assert not np.isfinite(evaluate_kernel("psi", x)).any()
