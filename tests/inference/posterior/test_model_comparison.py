"""Log-likelihood, LOO, WAIC and comparison, against scipy, ArviZ and exact leave-one-out."""

import arviz_stats
import numpy as np
import pytest
from scipy import special, stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample

from .test_query import build_weighted_posterior

rng = np.random.default_rng(0)
X = rng.normal(size=30)
Y = 1 + 0.8 * X + rng.normal(size=30)


@model
def line(x, y):
    b = sample("b", dist.Normal(0, 2), shape=2)
    observe("y", dist.Normal(b[0] + b[1] * x, 1), y)


@model
def labelled(y):
    for i in range(len(y)):
        observe(("y", i), dist.Normal(2 * sample(("z", i), dist.Bernoulli(0.5)), 1), y[i])


@pytest.fixture(scope="module")
def post():
    return sg.infer(line(X, Y), seed=1)


def test_log_likelihood_has_one_term_per_observed_element(engine):
    post = sg.infer(line(X[:4], [0.5, None, 1.0, 2.0]), seed=1, draws=100)
    terms, expected = (
        post.log_likelihood(),
        stats.norm(post["b"][:, :1] + post["b"][:, 1:] * X[[0, 2, 3]]).logpdf([0.5, 1, 2]),
    )
    assert terms["y"].shape == (400, 4) and terms["y"].mask[:, 1].all()
    np.testing.assert_allclose(np.asarray(terms), expected)
    held_out = post.log_likelihood(line(X[5:7], Y[5:7]))["y"]
    np.testing.assert_allclose(held_out, stats.norm(post["b"][:, :1] + post["b"][:, 1:] * X[5:7]).logpdf(Y[5:7]))


def test_log_likelihood_sums_out_local_labels():
    y = np.array([-9.0, 0.3, np.nan, 11.0])
    post = sg.infer(labelled(y), seed=1, draws=100)
    exact = np.log(stats.norm([[0], [2]]).pdf(y[[0, 1, 3]]).mean(axis=0))
    np.testing.assert_allclose(np.asarray(post.log_likelihood()), np.tile(exact, (400, 1)))
    assert post.loo().elpd == pytest.approx(exact.sum()) == post.to_arviz()["log_likelihood"]["y"].sum() / 400


def test_loo_of_hidden_states_equals_evidence_ratio():
    """Each term has a Monte Carlo error of about 0.02."""

    @model
    def chain(y):
        z = 0
        for t in range(len(y)):
            z = sample(("z", t), dist.Bernoulli(0.8 if z else 0.3))
            observe(("y", t), dist.Normal(8 * z, 1), y[t])

    y = np.array([0.5, 7.0, 9.0, 4.0, -1.0])
    post = sg.infer(chain(y), seed=1)
    left_out = [sg.infer(chain(np.where(np.arange(5) == t, np.nan, y)), seed=1).log_evidence for t in range(5)]
    np.testing.assert_allclose(post.loo().pointwise, post.log_evidence - np.array(left_out), atol=0.08)


def test_loo_warns_of_unsummed_local_counts():
    @model
    def counted(y):
        observe("y", dist.Normal(sample("n", dist.Poisson(3), shape=len(y)), 0.1), y)

    post = sg.infer(counted(np.array([2.0, 4.0, 3.0])), seed=1)
    with pytest.warns(sg.InferenceWarning, match="given `n`"):
        post.loo()


def test_log_likelihood_of_new_data_ignores_fitted_imputations():
    @model
    def imputing(x, y):
        observe("y", dist.Normal(sample("b", dist.Normal(0, 1)) + observe("x", dist.Normal(0, 1), x), 1), y)

    with pytest.raises(sg.Error, match="missing value"):
        sg.infer(imputing([np.nan, 1.0], [50.0, 1.0]), seed=1).log_likelihood(imputing([np.nan, 1.0], [0.0, 0.0]))


def test_loo_equals_exact_leave_one_out(post):
    """Each term has a Monte Carlo error of about 0.005, and the sum one of about 0.03."""
    design = np.column_stack([np.ones(30), X])
    inverse = np.linalg.inv(np.eye(30) + 4 * design @ design.T)
    exact = stats.norm(0, inverse.diagonal() ** -0.5).logpdf(inverse @ Y / inverse.diagonal())
    actual = post.loo()
    assert actual.elpd == pytest.approx(exact.sum(), abs=0.15) and actual.pareto_k.max() < 0.7
    np.testing.assert_allclose(actual.pointwise, exact, atol=0.08)


def test_loo_equals_arviz(post):
    actual, reference = post.loo(), arviz_stats.loo(post.to_arviz(), pointwise=True)
    np.testing.assert_allclose([actual.elpd, actual.p], [reference.elpd, reference.p], rtol=1e-9)
    assert actual.se == pytest.approx(np.sqrt(30 * np.var(reference.elpd_i.values)))  # its own `se` varies by version
    np.testing.assert_allclose(actual.pareto_k, reference.pareto_k, rtol=1e-9)


def test_waic_matches_definition(post):
    terms = stats.norm(post["b"][:, :1] + post["b"][:, 1:] * X).logpdf(Y)
    expected = special.logsumexp(terms, axis=0, b=1 / 4000) - terms.var(axis=0, ddof=1)
    assert (post.waic().elpd, post.waic().se) == pytest.approx((expected.sum(), np.sqrt(30 * expected.var())))


def test_loo_warns_of_influential_element():
    with pytest.warns(sg.InferenceWarning, match=r"Pareto k.*`y\[30\]`"):
        sg.infer(line(np.append(X, 50), np.append(Y, -20)), seed=1).loo()


def test_log_likelihood_resamples_weighted_posterior():
    assert np.asarray(build_weighted_posterior().log_likelihood()).mean() == pytest.approx(
        stats.norm().logpdf(0) - 0.75, abs=0.04
    )


def test_compare_equals_arviz(post):
    fits = {"flat": sg.infer(line(0 * X, Y), seed=1), "sloped": post}
    actual, reference = sg.compare(fits), arviz_stats.compare({name: fit.to_arviz() for name, fit in fits.items()})
    assert list(actual) == ["sloped", "flat"] and "sloped" in str(actual)
    assert actual["flat"]["elpd_diff"] == pytest.approx(post.loo().elpd - fits["flat"].loo().elpd)
    # ArviZ may round what it shows.
    np.testing.assert_allclose(
        actual.to_pandas()[["dse", "weight"]], reference[["dse", "weight"]].astype(float), atol=0.05
    )


def test_compare_rejects_different_data(post):
    with pytest.warns(sg.InferenceWarning, match="different values"):
        sg.compare([post, sg.infer(line(X, Y + 1), seed=1)])
    with pytest.raises(sg.Error, match=r"30.* 29"):
        sg.compare([post, sg.infer(line(X[1:], Y[1:]), seed=1)])
