"""Posteriors with mass that a sampler does not find by itself. Each must come out right, without a warning."""

import numpy as np
import pytest
from scipy import special, stats

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample
from sitegraph.inference.base.messages import Code

from .accuracy import assert_mean, assert_no_plan_fallback, get_event_codes, get_problem_codes, infer_capturing_warnings

TIMES, SIZES = np.array([1, 2, 3, 4, 5, 7]), np.array([5.7, 8.5, 9.7, 10.2, 9.8, 10.3])


@model
def saturation(prior_scale):
    top, log_rate = sample("top", dist.Normal(0, 100)), sample("log_rate", dist.Normal(0, prior_scale))
    observe("y", dist.Normal(top * (1 - np.exp(-np.exp(log_rate) * TIMES)), 1.0), SIZES)


def integrate_plateau_mass(prior_scale):
    log_rates = np.concatenate([np.linspace(-30, 10, 8001), np.linspace(10, 8 * prior_scale, 8001)[1:]])
    curves = 1 - np.exp(-np.exp(np.minimum(log_rates, 10))[:, None] * TIMES)
    precisions = (curves**2).sum(axis=1) + 1e-4
    log_densities = (curves @ SIZES) ** 2 / precisions / 2 - np.log(precisions) / 2
    masses = special.softmax(log_densities + stats.norm.logpdf(log_rates, 0, prior_scale)) * np.gradient(log_rates)
    return masses[log_rates > 3].sum() / masses.sum()


@pytest.mark.parametrize("collapse", [True, False])
@pytest.mark.parametrize("prior_scale", [30, 100, 3000])
def test_likelihood_plateau_gets_its_mass(prior_scale, collapse):
    post = sg.infer(saturation(prior_scale), seed=1, collapse=collapse)
    assert_mean(post.chains("log_rate") > 3, integrate_plateau_mass(prior_scale))


def test_named_method_warns_of_missed_plateau():
    post, _ = infer_capturing_warnings(saturation(100), "independence", seed=1)
    assert Code.MISSED_MASS in get_problem_codes(post)


@model
def spike_and_slab(y, weight, center, width):
    prior = dist.MixtureSameFamily(
        dist.Categorical([weight, 1 - weight]), dist.Normal(np.array([center, 0.0]), np.array([width, 2.0]))
    )
    observe("y", dist.StudentT(5, sample("effect", prior, shape=len(y)), 1.0), y)


@pytest.mark.parametrize(
    ("count", "weight", "center", "width"), [(1, 0.5, 0, 1e-5), (3, 0.1, 1.3, 1e-4), (12, 0.5, 0, 1e-3)]
)
def test_prior_spikes_get_their_mass(count, weight, center, width):
    y, grid = np.linspace(0.5, 4, count), np.linspace(-15, 15, 6001)
    slab = (1 - weight) * stats.t.pdf(y[:, None] - grid, 5) @ stats.norm.pdf(grid, 0, 2) * (grid[1] - grid[0])
    spike = weight * stats.t.pdf(y - center, 5)
    post = sg.infer(spike_and_slab(y, weight, center, width), seed=1)
    slab_near_center = (1 - weight) * stats.t.pdf(y - center, 5) * stats.norm.pdf(center, 0, 2) * 10 * width
    assert_mean(np.abs(post.chains("effect") - center) < 5 * width, (spike + slab_near_center) / (spike + slab))
    assert post.log_evidence == pytest.approx(np.log(spike + slab).sum(), abs=0.02 + 4 * post.log_evidence_error)


@model
def signal_over_background(counts):
    background = sample("background", dist.Gamma(300, 100))
    observe("counts", dist.Poisson(sample("signal", dist.Gamma(0.001, 0.001)) + background), counts)


def test_vague_gamma_prior_keeps_mode_and_plateau():
    counts, signals, backgrounds = np.array([7, 6, 8]), np.geomspace(1e-6, 40, 4001), np.linspace(2, 4.2, 221)
    rates = np.append(0.0, signals)[:, None] + backgrounds
    likelihoods = np.exp(counts.sum() * np.log(rates) - 3 * rates) @ stats.gamma.pdf(backgrounds, 300, scale=0.01)
    masses = likelihoods * np.diff(stats.gamma.cdf([0, *signals, 41], 0.001, scale=1000))
    post = sg.infer(signal_over_background(counts), seed=1)
    assert_mean(post.chains("signal") > 0.5, masses[1:][signals > 0.5].sum() / masses.sum())


@model
def count_with_far_mode(y):
    count = sample("count", dist.Poisson(sample("rate", dist.LogNormal(2.3, 0.5))))
    observe("y", dist.Normal(count, sample("sigma", dist.HalfCauchy(5))), y)


@pytest.mark.parametrize("center", [500, 9000])
def test_count_mode_beyond_truncation_is_found(center):
    """The rate's prior costs at most 93 nats there, against a gain of over 140 in the likelihood."""
    post, _ = infer_capturing_warnings(count_with_far_mode(center + np.tile([-4, 0, 4], 10)), seed=1)
    assert np.abs(post["count"] - center).max() < 8


@model
def late_threshold(log_weight):
    count = 10
    for t in range(25):
        count = sample(("count", t), dist.Poisson(0.8 * count + 2))
        observe(("y", t), dist.Poisson(0.1 * count + 0.1), 1)
    factor("late", log_weight * np.where(count > 45, 1.0, 0.0))
    deterministic("final_count", count)


@pytest.mark.parametrize("method", ["smc", "importance"])
def test_filter_reports_mass_behind_threshold(method):
    post, _ = infer_capturing_warnings(late_threshold(25.0), method, seed=1)
    assert Code.MISSED_MASS in get_problem_codes(post)
    assert post.log_evidence_error == np.inf


def test_filter_ignores_threshold_without_mass():
    """By the forward algorithm, this weight gives the region about 1e-6 of the mass."""
    post, _ = infer_capturing_warnings(late_threshold(3.0), "smc", seed=1)
    assert Code.MISSED_MASS not in get_problem_codes(post)


@model
def scale_with_flat_log_prior():
    scale = sample("scale", dist.HalfNormal(1))
    factor("jeffreys", -np.log(scale))
    observe("y", dist.Normal(0, 1 + scale), 2.0)


@model
def probability_with_haldane_prior(successes):
    probability = sample("probability", dist.Flat(0, 1))
    factor("haldane", -np.log(probability) - np.log1p(-probability))
    observe("y", dist.Binomial(5, probability), successes)


@pytest.mark.parametrize(
    "program", [scale_with_flat_log_prior(), probability_with_haldane_prior(0), probability_with_haldane_prior(5)]
)
def test_improper_density_is_detected_at_either_end(program):
    post, _ = infer_capturing_warnings(program, seed=1, draws=100)
    assert Code.IMPROPER in get_problem_codes(post)


@model
def robust_regression(x, y):
    slope, noise = sample("slope", dist.Normal(0, 5), shape=x.shape[1]), sample("noise", dist.HalfNormal(2))
    observe("y", dist.StudentT(4, x @ slope, noise), y)


def test_correlated_posterior_causes_no_fallback():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 1)) + 0.05 * rng.normal(size=(80, 4))
    program = robust_regression(x, rng.normal(x.sum(axis=1)))
    for seed in range(20):
        post = sg.infer(program, seed=seed)
        assert_no_plan_fallback(post)
        assert Code.METHOD_FALLBACK not in get_event_codes(post), post.plan


@model
def walk_with_final_bonus(threshold, bonus):
    position = 0.0
    for t in range(30):
        position = sample(("position", t), dist.Normal(position, 1))
    factor("bonus", bonus if position > threshold else 0.0)


@pytest.mark.parametrize(("threshold", "bonus"), [(22, 12.0), (35, 22.0)])
def test_threshold_on_correlated_states_gets_its_mass(threshold, bonus):
    odds = np.exp(bonus) * stats.norm.sf(threshold, 0, 30**0.5) / stats.norm.cdf(threshold, 0, 30**0.5)
    post = sg.infer(walk_with_final_bonus(threshold, bonus), seed=1)
    assert_mean(post.chains(("position", 29)) > threshold, odds / (1 + odds))


@model
def alarm_on_total():
    total = deterministic("total", sample("loss", dist.Normal(0, 1), shape=20).sum())
    observe("alarm", dist.Bernoulli(np.where(total > 18, 0.99, 2e-5)), 1)


def test_threshold_on_sum_gets_its_mass():
    odds = 0.99 / 2e-5 * stats.norm.sf(18, 0, 20**0.5) / stats.norm.cdf(18, 0, 20**0.5)
    assert_mean(sg.infer(alarm_on_total(), seed=1).chains("total") > 18, odds / (1 + odds))


@model
def accumulated_damage(failure_probability):
    total = 0
    for t in range(40):
        total = total + sample(("hit", t), dist.Bernoulli(0.1))
        observe(("y", t), dist.Normal(0, 1), 0.0)
    observe("failed", dist.Bernoulli(0.9 if total >= 14 else failure_probability), 1)


@pytest.mark.parametrize(("failure_probability", "has_mass"), [(1e-5, True), (0.3, False)])
def test_filter_reports_uncrossed_threshold_on_discrete_sum(failure_probability, has_mass):
    """The binomial tail is 1.9e-5, so the region has 63% of the mass in the first case and 0.006% in the second."""
    post, _ = infer_capturing_warnings(accumulated_damage(failure_probability), "smc", seed=1)
    assert (Code.UNCROSSED_THRESHOLD in get_problem_codes(post)) == has_mass
