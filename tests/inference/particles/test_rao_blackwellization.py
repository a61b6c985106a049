import itertools

import numpy as np
import pytest
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp

import sitegraph as sg
from sitegraph import dist, model, observe, sample

from .reference_values import assert_runs_agree, run_forward_backward

Y = np.array([0.3, 1.1, np.nan, 2.4, 1.9, 3.5, 2.8, 4.6])
IS_OBSERVED = ~np.isnan(Y)


def solve_gaussian(mean, covariance, noise, y=Y):
    """For y = x + noise: the log evidence, and the posterior mean and variance of x."""
    observed = ~np.isnan(y)
    total = covariance[observed][:, observed] + np.diag(np.broadcast_to(noise, y.shape)[observed] ** 2)
    gain = np.linalg.solve(total, covariance[observed]).T
    log_evidence = stats.multivariate_normal(mean[observed], total).logpdf(y[observed])
    return log_evidence, mean + gain @ (y - mean)[observed], np.diag(covariance - gain @ covariance[observed])


@model
def level_with_drift(y, centred):
    drift = sample("drift", dist.Normal(0, 2))
    x = sample("start", dist.Normal(1, 1000))
    for t in range(len(y)):
        if centred:
            x = sample(("step", t), dist.Normal(x + drift, 0.5))
        else:
            x += drift + 0.5 * sample(("step", t), dist.Normal(0, 1))
        observe(("y", t), dist.Normal(sg.deterministic(("x", t), x), 0.7), y[t])


@pytest.mark.parametrize("centred", [True, False])
def test_kalman_marginalization_gives_exact_posterior(centred):
    t = np.arange(1.0, len(Y) + 1)
    log_evidence, mean, variance = solve_gaussian(1 + 0 * t, 1e6 + 4 * np.outer(t, t) + np.minimum.outer(t, t) / 4, 0.7)
    post = sg.infer(level_with_drift(Y, centred), "smc", seed=1)
    assert post.log_evidence == pytest.approx(log_evidence, abs=1e-7) and post.plan.treatment("step") == "collapsed"
    assert post.distinct_count("drift") == post.distinct_count(("x", 0)) == 4000
    assert np.all(np.abs(post["x"].mean(axis=0) - mean) < 4.5 * np.sqrt(variance / 4000))
    np.testing.assert_allclose(post["x"].var(axis=0), variance, rtol=4.5 * np.sqrt(2 / 4000))


@model
def tracked(y, transitions, process_noise, noise):
    x = np.zeros(2)
    for t in range(len(y)):
        x = sample(("x", t), dist.MultivariateNormal(transitions @ x, process_noise))
        observe(("y", t), dist.MultivariateNormal(x, precision_matrix=np.linalg.inv(noise)), y[t])


def test_vector_states_match_kalman_filter():
    transitions, process_noise, noise = np.array(
        [[[1, 1], [-0.2, 0.9]], [[0.5, 0.2], [0.2, 0.3]], [[1, -0.4], [-0.4, 0.6]]]
    )
    y = np.random.default_rng(0).normal(size=(9, 2))
    mean = np.zeros(2)
    covariance = np.zeros((2, 2))
    expected = 0.0
    for observed in y:
        mean = transitions @ mean
        covariance = transitions @ covariance @ transitions.T + process_noise
        expected += stats.multivariate_normal(mean, covariance + noise).logpdf(observed)
        gain = covariance @ np.linalg.inv(covariance + noise)
        mean = mean + gain @ (observed - mean)
        covariance = covariance - gain @ covariance
    post = sg.infer(tracked(y, transitions, process_noise, noise), "smc", seed=1)
    assert post.log_evidence == pytest.approx(expected, abs=1e-9)
    assert np.all(np.abs(post["x", 8].mean(axis=0) - mean) < 4.5 * np.sqrt(np.diag(covariance) / 4000))


@model
def outliers(y):
    probability = sample("probability", dist.Beta(1, 3))
    x = 0.0
    for t in range(len(y)):
        x = sample(("x", t), dist.Normal(x, 0.5))
        is_outlier = sample(("outlier", t), dist.Bernoulli(probability))
        observe(("y", t), dist.Normal(x, 3.0 if is_outlier else 0.3), y[t])


def test_filter_combines_kalman_conjugacy_and_enumeration():
    t = np.arange(1.0, len(Y) + 1)
    patterns = np.array(list(itertools.product([0, 1], repeat=len(Y))))
    solutions = [solve_gaussian(0 * t, np.minimum.outer(t, t) / 4, np.where(pattern, 3.0, 0.3)) for pattern in patterns]
    outlier_counts = patterns.sum(axis=1)
    log_evidences = (
        np.array([solution[0] for solution in solutions])
        + betaln(1 + outlier_counts, 3 + len(Y) - outlier_counts)
        - betaln(1, 3)
    )
    probabilities = np.exp(log_evidences - logsumexp(log_evidences))
    means = {
        "x": probabilities @ [solution[1] for solution in solutions],
        "outlier": probabilities @ patterns,
        "probability": probabilities @ (1 + outlier_counts) / 12,
    }
    post = assert_runs_agree(outliers(Y), logsumexp(log_evidences), means, particles=2000)
    assert [post.plan.treatment(name) for name in ("x", "probability", "outlier")] == [
        "collapsed",
        "collapsed",
        "summed",
    ]
    assert post.distinct_count("probability") == 2000


TRANSITIONS = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.3, 0.1, 0.6]])


@model
def hidden(y):
    z = 0
    for t in range(len(y)):
        z = sample(("z", t), dist.Categorical(TRANSITIONS[z]))
        observe(("y", t), dist.Normal(2.0 * z, 1.0), y[t])


@pytest.mark.parametrize("collapse", [True, False])
def test_hidden_markov_model_matches_forward_algorithm(collapse):
    likelihoods = np.nan_to_num(stats.norm.pdf(Y[:, None], [0, 2, 4]), nan=1.0)
    log_evidence, smoothed = run_forward_backward(TRANSITIONS[0], TRANSITIONS, likelihoods)
    post = assert_runs_agree(hidden(Y), log_evidence, {"z": smoothed @ [0, 1, 2]}, particles=1000, collapse=collapse)
    assert post.plan.treatment("z") == ("summed" if collapse else "sampled")


def test_summed_states_do_not_degenerate_in_long_sequence():
    y = np.tile(Y[IS_OBSERVED], 60)
    _, smoothed = run_forward_backward(TRANSITIONS[0], TRANSITIONS, stats.norm.pdf(y[:, None], [0, 2, 4]))
    post = sg.infer(hidden(y), "smc", seed=1, particles=1000)
    assert np.all(np.abs(post.query("z").mean - smoothed @ [0, 1, 2]) < 4.5 * 0.7 / np.sqrt(post.ess))


@model
def rates(groups, y):
    rate = sample("rate", dist.Gamma(2, 0.5), shape=2)
    for i in range(len(y)):
        observe(("y", i), dist.Poisson(3 * rate[groups[i]]), y[i])


def test_conjugate_marginalization_gives_exact_posterior():
    groups = np.array([0, 1, 1, 0, 1, 1])
    y = np.array([4, 20, 17, 7, 25, 19])
    shapes = 2 + np.bincount(groups, y)
    posterior_rates = 0.5 + 3 * np.bincount(groups)
    expected = np.sum(gammaln(shapes) - shapes * np.log(posterior_rates) + 2 * np.log(0.5)) + np.sum(
        y * np.log(3) - gammaln(y + 1)
    )
    post = sg.infer(rates(groups, y), "smc", seed=1)
    assert post.log_evidence == pytest.approx(expected, abs=1e-9)
    assert stats.kstest(post["rate"][:, 1], stats.gamma(shapes[1], 0, 1 / posterior_rates[1]).cdf).pvalue > 1e-5


@model
def arrivals(y):
    rate = sample("rate", dist.Gamma(3, 1))
    for t in range(len(y)):
        observe(("y", t), dist.Binomial(sample(("n", t), dist.Poisson(rate)), 0.6), y[t])


def test_conjugate_marginalization_supports_latent_child():
    y = np.array([2, 0, 3, 1, 4, 2])  # thinning leaves y ~ Poisson(0.6 rate)
    shape = 3 + y.sum()
    posterior_rate = 1 + 0.6 * len(y)
    expected = gammaln(shape) - gammaln(3) - shape * np.log(posterior_rate) + np.sum(y * np.log(0.6) - gammaln(y + 1))
    post = assert_runs_agree(
        arrivals(y), expected, {"rate": shape / posterior_rate, "n": y + 0.4 * shape / posterior_rate}, particles=2000
    )
    assert post.plan.treatment("rate") == "collapsed"
