"""How the sites of many runs stack."""

import numpy as np
import pytest

import sitegraph as sg
from sitegraph.runtime.draws import Draws, stack_draws


def build_draws(*runs):
    return Draws(stack_draws(runs), len(runs))


def test_integer_indices_stack_in_order():
    draws = build_draws({("x", i, j): 10 * i + j for j in (1, 0) for i in (0, np.int64(1))})
    assert type(draws["x"]) is np.ndarray and draws["x"].dtype == np.int64
    assert draws["x"].tolist() == [[[0, 1], [10, 11]]]
    assert draws["x", 1].tolist() == [[10, 11]] and draws["x", 1, 0].tolist() == [10]


def test_absent_indices_and_sites_are_masked():
    draws = build_draws({("x", 0): 1.0, ("x", 2): 2.0, "y": 5.0}, {("x", 2): 3.0})
    assert draws["x"].tolist() == [[1, None, 2], [None, None, 3]]
    assert draws["y"].tolist() == [5, None] and type(draws["x", 2]) is np.ndarray


def test_smaller_arrays_are_padded():
    assert build_draws({"x": np.array([1])}, {"x": np.array([2.5, 3])})["x"].tolist() == [[1, None], [2.5, 3]]
    assert build_draws({("x", 0): np.array([1]), ("x", 1): np.array([2, 3])})["x"].tolist() == [[[1, None], [2, 3]]]


def test_deterministic_site_keeps_its_mask():
    @sg.model
    def doubled(y):
        sg.deterministic("x", 2 * y)

    assert sg.simulate(doubled(np.ma.array([1, 2], mask=[0, 1])))["x"].tolist() == [[2, None]]


@pytest.mark.parametrize(
    "run",
    [{"x": np.array([[1, 2]])}, {("x", 0): np.array([1, 2])}, {("x", 0, 0): 1, ("x", 0, 1): 2}],
    ids=["vectorised", "half vectorised", "looped"],
)
def test_vectorized_and_looped_sites_are_indexed_alike(run):
    draws = build_draws(run)
    assert draws["x"].tolist() == [[[1, 2]]] and draws["x", 0].tolist() == [[1, 2]] and draws["x", 0, 1].tolist() == [2]
    with pytest.raises(sg.Error, match=r"no run reached the site `x\[0, 2\]`"):
        draws["x", 0, 2]


@pytest.mark.parametrize(
    ("index", "reason"), [("a", "not integers"), (-1, "not integers"), (0.5, "not integers"), (10**12, "too sparse")]
)
def test_indices_that_do_not_stack_are_read_one_at_a_time(index, reason):
    draws = build_draws({("x", 0): 1.0, ("x", index): 2.0})
    assert draws["x", index].tolist() == [2]
    with pytest.raises(sg.Error, match=reason):
        draws["x"]


def test_unknown_name_error_lists_sites():
    draws = build_draws({"a": 1.0, ("b", 0): 2.0})
    assert draws.keys() == ["a", "b"] and "b" in draws and "c" not in draws
    with pytest.raises(KeyError, match="there is no site `c`; the sites are a, b"):
        draws["c"]
