"""Particles, queries and summaries, of chains and of a weighted measure."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample
from sitegraph.inference.posterior.posterior import PosteriorOrigin
from sitegraph.inference.posterior.result import InferenceResult
from sitegraph.runtime.draws import SiteDraws, build_index_table

POSTERIOR = stats.norm(1, 0.5**0.5)


@model
def location(y):
    x = sample("x", dist.Normal(0, 1))
    observe("y", dist.Normal(x, 1), y)
    factor("constant", -1.0)
    return {"twice": deterministic("double", 2 * x), "pair": np.array([x, -x])}


def build_weighted_posterior(count=20_000):
    """Draws from the prior, weighted by the likelihood."""
    x, program = np.random.default_rng(0).normal(size=(count, 1)), location(2.0)
    blocks = [SiteDraws("x", build_index_table([()]), x), SiteDraws("double", build_index_table([()]), 2 * x)]
    outcome = InferenceResult(sg.plan(program), blocks, [], log_weights=stats.norm(x[:, 0]).logpdf(2))
    return sg.Posterior(outcome, None, count, PosteriorOrigin(program))


def test_query_accepts_site_key_and_function(engine):
    post = sg.infer(location(2.0), seed=1, draws=200)
    x = post["x"]
    assert post.query("x").mean == pytest.approx(x.mean()) and post.query("x").variance == pytest.approx(x.var())
    np.testing.assert_allclose(post.query("pair").sd, [x.std()] * 2)
    np.testing.assert_allclose(list(post.query("twice").quantiles.values()), np.quantile(2 * x, [0.025, 0.5, 0.975]))
    assert post.query(lambda result: result["twice"] > 2).mean == pytest.approx(np.mean(x > 1))
    np.testing.assert_array_equal(post.chains("twice"), 2 * post.chains("x"))
    assert post.summary(lambda result: result["pair"][1])["lambda"]["mean"] == pytest.approx(-x.mean())
    assert post.particles[7].value["twice"] == 2 * x[7]


def test_posterior_is_unaffected_by_writes_to_returned_arrays():
    post = sg.infer(location(2.0), seed=1)
    before = post.query("x").mean, post.query("pair").mean[0]
    post["x"][:], post.query("pair").samples[:], post.particles[0].value["pair"][:] = 9, 9, 9e9
    post.query(lambda result: result["pair"].fill(9) or 0)
    assert (post.query("x").mean, post.query("pair").mean[0]) == before


def test_query_error_lists_sites_and_keys():
    with pytest.raises(sg.Error, match=r"`thrice`.*x, double.*twice, pair"):
        sg.infer(location(2.0), seed=1).query("thrice")


def test_query_passes_particle_when_model_returns_none():
    @model
    def silent():
        sample("x", dist.Normal(0, 1))

    post = sg.infer(silent(), seed=1)
    assert post.query(lambda draw: draw["x"] ** 2).mean == pytest.approx(np.mean(post["x"] ** 2))


def test_particle_trace_has_every_site():
    particle = sg.infer(location(2.0), seed=1).particles[3]
    value, distribution, log_prob, observed = particle.trace["y"]
    assert (value, distribution.loc, observed) == (2.0, particle["x"], True)
    assert log_prob == pytest.approx(stats.norm(particle["x"]).logpdf(2))
    assert particle.trace["x"].log_prob == pytest.approx(stats.norm().logpdf(particle["x"]))
    assert particle.trace["constant"][1:] == (None, -1.0, False) and particle.trace["double"].value == 2 * particle["x"]


def test_weighted_posterior_matches_closed_form():
    """Each figure has a standard error under 0.02."""
    post = build_weighted_posterior()
    x, raw_weights = post.query("x").samples, np.exp(post.log_weights)
    assert post.ess == pytest.approx(
        raw_weights.sum() ** 2 / np.sum(raw_weights**2)
    ) and post.weights.sum() == pytest.approx(1)
    assert post.query("twice").mean == pytest.approx(2 * np.average(x, weights=raw_weights))
    np.testing.assert_allclose(post.query("x").quantile([0.1, 0.5, 0.9]), POSTERIOR.ppf([0.1, 0.5, 0.9]), atol=0.08)
    for draws in (post["x"], post.predict(lambda particle: particle["x"], 3000), post.predictive(3000)["x"]):
        assert (np.mean(draws), np.std(draws)) == pytest.approx((1, POSTERIOR.std()), abs=0.08)
    np.testing.assert_array_equal(post["double"], 2 * post["x"])
    row = post.summary()["x"]
    assert np.isnan(row["r_hat"]) and row["ess_bulk"] == pytest.approx(post.ess) and "particles" in str(post.summary())
    with pytest.raises(sg.Error, match="not a set of chains"):
        post.chains("x")


def test_query_conditions_on_site_existence():
    @model
    def sometimes():
        if sample("on", dist.Bernoulli(0.5)):
            return sample("x", dist.Normal(5, 1))
        return None

    post = sg.infer(sometimes(), seed=1, draws=300)
    assert post.query("x").mean == pytest.approx(post["x"].mean()) == post.query().mean


def test_thinned_and_final_states_select_draws():
    post = sg.infer(location(2.0), "nuts", seed=1, draws=500)
    np.testing.assert_array_equal(post.thinned(5).chains("twice"), post.chains("double")[:, 4::5])
    np.testing.assert_array_equal(post.final_states()["x"], post.chains("x")[:, -1])
    assert len({particle["x"] for particle in post.resample(2000)}) == post.distinct_count("x")


def test_summary_data_frame_equals_arviz():
    post = sg.infer(location(2.0), "independence", seed=1)
    frame, x = post.summary().to_pandas(), post.chains("x")
    expected = [x.mean(), x.std(ddof=1), array_stats.rhat(x), array_stats.ess(x, method="bulk"), array_stats.mcse(x)]
    np.testing.assert_allclose(
        frame.loc["x", ["mean", "sd", "r_hat", "ess_bulk", "mcse"]].astype(float), expected, 1e-9
    )


def test_summary_html_escapes_site_names():
    @model
    def hostile():
        sample("<b>", dist.Normal(0, 1))

    markup = sg.infer(hostile(), seed=1)._repr_html_()
    assert "&lt;b&gt;" in markup and "<b>" not in markup
