"""Discrete latents that are truncated, or sampled by Metropolis steps within NUTS."""

import numpy as np
import pytest
from scipy import special, stats

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample

from .accuracy import assert_mean, assert_quantiles_match, infer_capturing_warnings, infer_without_fallback

OBSERVED_COUNTS = np.array([3, 0, 40, 7])


@model
def thinned(times):
    rate = sample("rate", dist.Gamma(4, 0.5 / times))
    observe(
        "seen", dist.Binomial(sample("n", dist.Poisson(rate * np.array([1, 1, 6, 1]))), 0.6), times * OBSERVED_COUNTS
    )


def assert_thinned(post, times):
    rate = stats.gamma(4 + times * OBSERVED_COUNTS.sum(), scale=1 / (0.5 / times + 9 * 0.6))
    assert post["n"].dtype == np.int64
    assert_quantiles_match(post.chains("rate"), rate)
    assert_mean(post.chains("n"), times * OBSERVED_COUNTS + 0.4 * rate.mean() * np.array([1, 1, 6, 1]))


def test_discrete_mh_samples_unbounded_counts_within_nuts():
    assert_thinned(post := infer_without_fallback(thinned(1), "nuts"), 1)
    with pytest.raises(sg.Error, match="`n` is discrete"):
        _ = post.log_evidence


@pytest.mark.parametrize(
    ("times", "expected_reason"),
    [(1, "truncated to 256 values"), (10, "truncated to 1024 values"), (100, "is sampled")],
)
def test_unbounded_counts_are_summed_over_sufficient_truncation(times, expected_reason):
    assert_thinned(post := infer_without_fallback(thinned(times)), times)
    assert expected_reason in post.plan.why("n")


def test_possibly_bimodal_count_is_not_truncated():
    @model
    def folded():
        observe("y", dist.Normal(abs(sample("n", dist.Poisson(590)) - 300), 1), 290.0)

    post, _ = infer_capturing_warnings(folded(), seed=1, draws=200)
    assert post.plan.treatment("n") == "sampled"


def test_large_joint_support_is_sampled_while_other_sites_collapse():
    @model
    def counted():
        total = deterministic("total", sample("z", dist.Bernoulli(0.5), shape=24).sum())
        observe("y", dist.Normal(total + sample("shift", dist.Normal(0, 0.8)), 0.6), 7.0)

    post, totals = infer_without_fallback(counted()), np.arange(25)
    assert (post.plan.treatment("z"), post.plan.treatment("shift")) == ("sampled", "collapsed")
    assert "not summed out" in post.plan.why("z")
    mean = special.softmax(stats.binom(24, 0.5).logpmf(totals) + stats.norm(totals).logpdf(7)) @ totals
    assert_mean(post.chains("total"), mean)
    assert_mean(post.chains("shift"), 0.64 * (7 - mean))


def test_markov_chain_of_counts_is_updated_by_color():
    @model
    def wandering():
        count = 2
        for t in range(4):
            count = sample(("count", t), dist.Poisson(1 + 0.5 * count))
        observe("y", dist.Normal(count, 1), 5.0)

    values = np.arange(40)
    move = stats.poisson(1 + 0.5 * values[:, None]).pmf(values)
    weights = (move @ move)[2] * (move @ move @ stats.norm(values).pdf(5))
    assert_mean(infer_without_fallback(wandering()).chains("count")[..., 1], weights @ values / weights.sum())


def test_counts_with_known_total_move_jointly():
    @model
    def split():
        parts = sample("parts", dist.Poisson(np.array([1.0, 2.0])))
        factor("total", 0.0 if parts.sum() == 3 else -np.inf)

    assert_mean(infer_without_fallback(split()).chains("parts")[..., 0], 1.0)
