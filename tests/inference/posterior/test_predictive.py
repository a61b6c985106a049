"""Predictive draws against closed forms, both from the compiled model and by interpreted execution."""

import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import deterministic, dist, model, observe, sample

from ..accuracy import assert_quantiles_match


def assert_draws_match(values, distribution):
    assert_quantiles_match(np.reshape(values, (4, -1)), distribution)


def fit_program(program):
    return sg.infer(program, seed=1, draws=300)


@model
def groups(y):
    mu = sample("mu", dist.Normal(0, 1))
    for j in range(len(y)):
        observe(("y", j), dist.Normal(sample(("theta", j), dist.Normal(mu, 1)), 1), y[j])
    return mu + 1


@model
def walk(y):
    level = 0.0
    for t in range(len(y)):
        level = sample(("level", t), dist.Normal(level, 1))
        observe(("y", t), dist.Normal(level, 0.5), y[t])


def test_simulate_matches_prior(engine):
    runs = sg.simulate(groups([0.0, 0.0]), 1200, seed=1)
    assert_draws_match(runs["y"][:, 0] + runs["y"][:, 1], stats.norm(0, 8**0.5))
    np.testing.assert_allclose(runs.values, runs["mu"] + 1)


def test_predictive_holds_latents_and_draws_new_groups_from_prior(engine):
    post = fit_program(groups([3.0, 0.0]))
    runs = post.predictive(program=groups([np.nan] * 3))
    np.testing.assert_array_equal(runs["theta"][:, :2], post["theta"])
    assert_draws_match(runs["y"][:, 0] - post["theta", 0], stats.norm())
    assert_draws_match(runs["y"][:, 2], stats.norm(0.75, 2.5**0.5))


def test_predictive_continues_chain(engine):
    post = fit_program(walk([1.0, 2.0, 2.5]))
    runs = post.predictive(program=walk([None] * 7))
    assert_draws_match(runs["y", 6] - post["level", 2], stats.norm(0, 4.25**0.5))
    assert_draws_match(runs["level", 5] - runs["level", 4], stats.norm())


def test_observe_returns_predictive_draw(engine):
    @model
    def autoregression(y):
        drift, last = sample("drift", dist.Normal(0, 1)), 0.0
        for t in range(len(y)):
            last = observe(("y", t), dist.Normal(last + drift, 1), y[t])
        deterministic("last", last)

    post = fit_program(autoregression([10.0, 20.0, 30.0]))
    runs = post.predictive()
    assert_draws_match(runs["last"] - 3 * post["drift"], stats.norm(0, 3**0.5))


def test_intervention_redraws_downstream_sites_unless_held(engine):
    post = fit_program(groups([3.0, 0.0]))
    assert_draws_match(post.predictive(interventions={"mu": 50})["y"][:, 1], stats.norm(50, 2**0.5))
    held = post.predictive(interventions={"mu": 50}, hold="theta")
    np.testing.assert_array_equal(held["theta"], post["theta"])
    one = post.predictive(interventions={("theta", 0): -9.0})
    assert (
        (one["theta", 0] == -9).all()
        and (one["theta", 1] == post["theta", 1]).all()
        and (one["mu"] == post["mu"]).all()
    )


def test_intervention_in_chain_changes_only_later_steps(engine):
    post = fit_program(walk([1.0, 2.0, 2.5, 2.0]))
    runs = post.predictive(interventions={("level", 1): 100.0})
    np.testing.assert_array_equal(runs["level", 0], post["level", 0])
    assert_draws_match(runs["level", 3], stats.norm(100, 2**0.5))


def test_intervention_may_leave_prior_support(engine):
    @model
    def effect(y):
        observe("y", dist.Normal(sample("size", dist.Gamma(2, 1)), 1), y)

    assert_draws_match(fit_program(effect(1.0)).predictive(interventions={"size": -3})["y"], stats.norm(-3))


def test_predictive_is_reproducible_by_seed():
    post = fit_program(groups([3.0, 0.0]))
    first, repeated, other = (post.predictive(100, seed=seed)["y"] for seed in (1, 1, 2))
    assert first.shape == (100, 2) and (first == repeated).all() and (first != other).all()


@model
def vectorised(y):
    observe("y", dist.Poisson(y + sample("theta", dist.Gamma(2, 1), shape=len(y))), np.ones(len(y)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"program": vectorised(np.ones(3))}, r"`theta`.*shape \(2,\).*shape \(3,\)"),
        ({"program": vectorised(np.array([0, -1e3]))}, r"`y`.*rate"),
        ({"interventions": {"thetta": 1}}, "`thetta`"),
        ({"interventions": {"theta": np.ones(3)}}, r"`theta`.*\(3,\)"),
        ({"interventions": {"y": 1}, "hold": ["nu"]}, "`nu`"),
        ({"hold": ("theta", 1)}, r"`theta\[1\]`.*whole"),
    ],
    ids=["shape", "invalid", "unknown site", "intervention's shape", "unknown held site", "held entry"],
)
def test_predictive_errors_name_the_mismatched_site(options, message):
    with pytest.raises(sg.Error, match=message):
        fit_program(vectorised(np.ones(2))).predictive(**options)


def test_predictive_rejects_looped_site_redefined_as_vector():
    with pytest.raises(sg.Error, match=r"`theta`.*more indices"):
        fit_program(groups([3.0, 0.0])).predictive(program=vectorised(np.ones(2)))


def test_predictive_holds_ragged_site_without_padding():
    @model
    def ragged():
        return sample("x", dist.Normal(0, 1), shape=1 + sample("n", dist.Bernoulli(0.5))).sum()

    post = fit_program(ragged())
    np.testing.assert_allclose(post.predictive().values, post["x"].sum(axis=1))
