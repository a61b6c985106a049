"""`maximize_evidence` against optima that are known in closed form or found by scipy."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import optimize, special, stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample

RNG = np.random.default_rng(0)
Y = RNG.normal(3, 2, 40)
OPTIMUM = [Y.mean(), math.sqrt(Y.var() - 1)]


@model
def groups(y, noise, mu, tau):
    for j in range(len(y)):
        observe(("y", j), dist.Normal(sample(("theta", j), dist.Normal(mu, tau)), noise), y[j])


@pytest.mark.parametrize(
    ("start", "get_parameters"),
    [
        ({"mu": 0, "log_tau": 0.0}, lambda p: (p["mu"], math.exp(p["log_tau"]))),
        ([0, 0.01], lambda p: p),
        ({"both": np.array([[5.0], [4.0]])}, lambda p: p["both"][:, 0]),
    ],
    ids=["dict", "list from the edge", "array"],
)
def test_maximize_evidence_uses_exact_gradient(start, get_parameters):
    fit = sg.maximize_evidence(lambda p: groups(Y, 1.0, *get_parameters(p)), start)
    assert (fit.gradient, fit.converged, type(fit.params)) == ("exact", True, type(start))
    np.testing.assert_allclose(get_parameters(fit.params), OPTIMUM, atol=1e-3)
    for params, log_evidence in fit.history[::50]:
        mu, tau = get_parameters(params)
        assert log_evidence == pytest.approx(stats.norm.logpdf(Y, mu, math.hypot(1, tau)).sum())


def test_conjugate_model_matches_scipy_optimum():
    @model
    def rates(k, a, b):
        observe("k", dist.Binomial(20, sample("p", dist.Beta(a, b), shape=len(k))), k)

    k = RNG.binomial(20, RNG.beta(2, 5, 60))
    fit = sg.maximize_evidence(lambda p: rates(k, *np.exp(p)), np.zeros(2), steps=300, rate=0.1)
    optimum = optimize.minimize(lambda p: -stats.betabinom.logpmf(k, 20, *np.exp(p)).sum(), [0, 0])
    assert fit.gradient == "exact" and len(fit.history) == 301
    np.testing.assert_allclose([*fit.params, fit.log_evidence], [*optimum.x, -optimum.fun], atol=1e-3)


def test_state_space_model_with_missing_values_matches_kalman_optimum():
    @model
    def drift(y, phi, q, r):
        x = 0.0
        for t in range(len(y)):
            x = sample(("x", t), dist.Normal(phi * x, q))
            observe(("y", t), dist.Normal(x, r), y[t])

    def compute_negative_log_evidence(p):
        mean = variance = total = 0.0
        for observation in y:
            mean = p[0] * mean
            variance = p[0] ** 2 * variance + p[1] ** 2
            if not np.isnan(observation):
                innovation_variance = variance + p[2] ** 2
                total += 0.5 * (
                    math.log(2 * math.pi * innovation_variance) + (observation - mean) ** 2 / innovation_variance
                )
                mean = mean + variance / innovation_variance * (observation - mean)
                variance = variance - variance**2 / innovation_variance
        return total

    y = np.convolve(RNG.normal(0, 0.5, 300), 0.9 ** np.arange(300))[:300] + RNG.normal(0, 0.3, 300)
    y[[3, 50]] = np.nan
    fit = sg.maximize_evidence(lambda p: drift(y, **p), {"phi": 0, "q": 1, "r": 1})
    optimum = optimize.minimize(compute_negative_log_evidence, [0.5, 0.5, 0.5])
    np.testing.assert_allclose(list(fit.params.values()), np.abs(optimum.x), atol=1e-3)


def test_boundary_parameter_stays_in_domain_while_others_converge():
    fit = sg.maximize_evidence(lambda p: groups(Y, 5.0, *p), [-3, 0.3], steps=300, rate=0.2)
    assert all(params[1] > 0 and math.isfinite(value) for params, value in fit.history)
    np.testing.assert_allclose(fit.params, [Y.mean(), 0], atol=2e-3)


def test_unsupported_builder_falls_back_to_finite_differences():
    def build_program(p):
        return groups(Y[:5], 1.0, stats.norm.ppf(special.expit(p), loc=3), 1.0)

    fit = sg.maximize_evidence(build_program, 0.0, steps=50, rate=0.1)
    assert "differences of the exact evidence" in fit.gradient and "ppf" in fit.gradient
    assert stats.norm.ppf(special.expit(fit.params), loc=3) == pytest.approx(Y[:5].mean(), abs=0.01)


@model
def counts(k, mu):
    observe("k", dist.Poisson(np.exp(sample("z", dist.Normal(mu, 0.5)))), k)


def test_estimated_evidence_uses_finite_differences_on_any_executor():
    def run_maximization(**options):
        return sg.maximize_evidence(lambda p: counts([4, 7], p), 1.0, rate=0.1, seed=1, draws=200, **options)

    z, fit = np.linspace(-3, 6, 2001), run_maximization(steps=30)
    likelihood = stats.poisson.pmf([[4], [7]], np.exp(z)).prod(axis=0)
    optimum = optimize.minimize_scalar(lambda mu: -stats.norm.pdf(z, mu, 0.5) @ likelihood, bounds=(0, 3)).x
    assert "estimated" in fit.gradient and fit.params == pytest.approx(
        optimum, abs=0.06
    )  # a tenth of its standard error
    with ThreadPoolExecutor(2) as pool:
        assert run_maximization(steps=3, executor=pool).history == run_maximization(steps=3).history


def test_maximize_evidence_reports_nonconvergence():
    def build_program(mu):
        return groups(Y, 1.0, mu, 1.0)

    assert not sg.maximize_evidence(build_program, -10.0, steps=20).converged
    with pytest.warns(sg.InferenceWarning, match="params did not converge in 2000 steps"):
        sg.maximize_evidence(build_program, -1000.0, rate=0.05)


@pytest.mark.parametrize(("unit", "start"), [(1, (-1000.0, 1.0)), (1000, (0.0, 1.0)), (1000, (1e4, 1e4))])
def test_default_rate_reaches_distant_optimum(unit, start):
    fit = sg.maximize_evidence(lambda p: groups(unit * Y, unit, *p), start)
    assert fit.converged and np.divide(fit.params, unit) == pytest.approx(OPTIMUM, abs=0.01)


@pytest.mark.parametrize(
    ("build_program", "params", "options", "message"),
    [
        (lambda p: groups(Y, 1.0, 0, p), -1.0, {}, "scale"),
        (lambda p: groups, 1.0, {}, "`build` must return a program"),
        (lambda p: counts([1], p), {"a": "1"}, {}, r"params\['a'\] must be a real number"),
        (lambda p: counts([1], p), np.array([0, np.nan]), {}, r"params\[1\] must be finite"),
        (lambda p: counts([1], p), {}, {}, "at least one number"),
        (lambda p: counts([1], p), 1.0, {"rate": 0}, "`rate` must be a positive number"),
        (lambda p: counts([1], p), 1.0, {"method": "mh", "draws": 10, "warmup": 10}, "there is no log evidence"),
    ],
)
def test_maximize_evidence_rejects_invalid_input(build_program, params, options, message):
    with pytest.raises(sg.Error, match=message):
        sg.maximize_evidence(build_program, params, **options)


@model
def drifting(y, drift):
    x = 0.0
    for t in range(len(y)):
        x = sample(("x", t), dist.Normal(x + drift, 1))
        observe(("y", t), dist.Normal(x, 1), y[t])


def test_filter_evidence_is_maximized_without_path_degeneracy_warning():
    times = np.arange(1.0, 41)
    covariance = np.minimum.outer(times, times) + np.eye(40)
    y = np.random.default_rng(1).multivariate_normal(0.5 * times, covariance)
    weights = np.linalg.solve(covariance, times)
    options = {"method": "smc", "particles": 400, "collapse": False, "seed": 1}
    fit = sg.maximize_evidence(lambda p: drifting(y, p), 0.0, steps=40, rate=0.1, **options)
    assert fit.params == pytest.approx(weights @ y / (weights @ times), abs=0.08)  # half of its standard error
