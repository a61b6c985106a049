import pickle

import numpy as np
import pytest
from arviz_stats.base import array_stats

import sitegraph as sg
from sitegraph import deterministic, dist, model, observe, sample


@model
def sites(y):
    mu = sample("mu", dist.Normal(0, 1))
    grid = sample("grid", dist.Normal(0, 1), shape=(2, 3))
    for j in (0, 1, 3):
        sample(("theta", j), dist.Normal(10 * j, 1))
    deterministic("total", mu + grid.sum())
    observe("y", dist.Normal(mu, 1), y)


@pytest.fixture(scope="module")
def post():
    return sg.infer(sites(np.array([1.0, np.nan, 2.0])), seed=1, chains=3, draws=500)


def test_posterior_row_is_one_joint_draw(post):
    assert post["mu"].shape == (1500,) and post["grid"].shape == (1500, 2, 3)
    np.testing.assert_allclose(post["total"], post["mu"] + post["grid"].sum(axis=(1, 2)), atol=1e-12)


def test_tuple_addresses_stack_with_absent_indices_masked(post):
    np.testing.assert_array_equal(post["theta"].count(axis=0), [1500, 1500, 0, 1500])
    np.testing.assert_array_equal(post["theta", 3], post["theta"][:, 3])
    np.testing.assert_array_equal(post["grid", 1, 2], post["grid"][:, 1, 2])


def test_draws_are_ordered_by_chain(post):
    assert post.chains("grid").shape == (3, 500, 2, 3)
    np.testing.assert_array_equal(post.chains(("theta", 3))[1], post["theta", 3][500:1000])


@pytest.mark.parametrize("key", ["nu", "y", ("theta", 2), ("grid", 2), ("mu", 0), 0, ()], ids=str)
def test_lookup_rejects_unknown_site(post, key):
    for read in (post.__getitem__, post.chains, post.summary):
        with pytest.raises(sg.Error, match=r"is no site|no run reached the site"):
            read(key)


def test_summary_cells_match_numpy_and_arviz(post):
    x = post.chains("grid")[..., 1, 2]
    expected = {
        "mean": x.mean(),
        "sd": x.std(ddof=1),
        "2.5%": np.quantile(x, 0.025),
        "50%": np.median(x),
        "97.5%": np.quantile(x, 0.975),
        "r_hat": array_stats.rhat(x),
        "ess_bulk": array_stats.ess(x, method="bulk"),
        "mcse": array_stats.mcse(x, method="mean"),
        "chains": 3,
        "draws": 500,
    }
    row = post.summary()["grid", 1, 2]
    for column, value in expected.items():
        assert row[column] == pytest.approx(float(value), rel=1e-9), column


def test_summary_selects_one_site(post):
    assert list(post.summary("theta")) == ["theta[0]", "theta[1]", "theta[3]"]
    assert list(post.summary(("theta", 3))) == ["theta[3]"]


def test_summary_text_has_rows_and_notes(post):
    text = str(post.summary())
    for phrase in ("r_hat", "grid[1, 2]", "total", "3 chains of 500 draws", "`y` has 1 missing"):
        assert phrase in text
    assert "warning" not in text


def test_plan_reports_treatment_by_site(post):
    assert post.plan.treatment("mu") == "exact"
    with pytest.raises(sg.Error, match="nu"):
        post.plan.treatment("nu")


def test_summary_prints_single_draw_after_warning():
    with pytest.warns(sg.InferenceWarning, match="too few"):
        single = sg.infer(sites(np.ones(2)), "independence", seed=1, chains=1, draws=1)
    assert "1 chain of 1" in str(single.summary())


def test_posterior_round_trips_through_pickle(post):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(post))["grid"], post["grid"])
