"""The suite that every distribution shares."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sitegraph as sg
from sitegraph import dist
from sitegraph.runtime.distributions import FAMILIES

from .family_cases import CASES, EDGE_CASES
from .reference_distributions import compute_log

DRAW_COUNT = 4000
# By the Dvoretzky–Kiefer–Wolfowitz inequality, correct draws deviate this far from their CDF with
# probability below 1e-6. With fewer than 200 comparisons, the suite's false-alarm rate is under 2e-4.
MAX_CDF_DISTANCE = math.sqrt(math.log(2 / 1e-6) / (2 * DRAW_COUNT))


def parametrize_cases(predicate=lambda case: True):
    return pytest.mark.parametrize("case", [case for case in CASES if predicate(case)], ids=lambda case: case.name)


def has_tails(case):
    return case.reference.sf is not None


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=False)


def compute_cdf_distance(draws, cdf):
    probes = np.quantile(draws, np.linspace(0.02, 0.98, 25), axis=0, method="lower")
    return np.max(np.abs((draws[:, None] <= probes).mean(axis=0) - cdf(probes)))


def test_cases_cover_every_family():
    assert {type(case.build_distribution()).__name__ for case in CASES} == set(FAMILIES) <= set(dist.__dict__)
    assert len({case.name for case in CASES}) == len(CASES)


def test_cases_cover_every_parameterization():
    covered = {
        (type(case.build_distribution()), name) for case in CASES for name in case.build_distribution().arguments
    }
    assert {(family, name) for family in FAMILIES.values() for name in family.exclusive_parameters} <= covered


@parametrize_cases()
def test_log_prob_matches_reference(case):
    expected = compute_log([case.reference.density(x) for x in case.inside])
    assert_close(case.build_distribution().log_prob(case.inside), expected)
    assert_close(case.build_distribution().log_prob(case.inside[0]), expected[0])


@parametrize_cases(has_tails)
def test_log_cdf_and_log_sf_match_reference(case):
    distribution = case.build_distribution()
    assert_close(distribution.log_cdf(case.inside), compute_log([case.reference.cdf(x) for x in case.inside]))
    assert_close(distribution.log_sf(case.inside), compute_log([case.reference.sf(x) for x in case.inside]))


@parametrize_cases(has_tails)
def test_cdf_and_sf_sum_to_one(case):
    distribution = case.build_distribution()
    points = np.unique([-math.inf, -1e4, 1e4, math.inf, *np.ravel(case.inside), *np.ravel(case.outside)])[:, None]
    cdf, sf = np.exp(distribution.log_cdf(points)), np.exp(distribution.log_sf(points))
    assert_close(cdf + sf, np.ones(cdf.shape))
    assert (cdf[0] == 0).all() and (cdf[-1] == 1).all() and (np.diff(cdf, axis=0) > -1e-12).all()


@parametrize_cases(lambda case: not has_tails(case))
def test_log_cdf_raises_for_family_without_cdf(case):
    with pytest.raises(sg.Error, match="no distribution function"):
        case.build_distribution().log_cdf(case.inside[0])


@parametrize_cases()
def test_density_is_zero_outside_the_support(case):
    distribution = case.build_distribution()
    for x in case.outside:
        assert np.all(distribution.log_prob(x) == -math.inf), x
    assert np.isnan(distribution.log_prob(np.full(np.shape(case.inside[0]), np.nan))).all()


@parametrize_cases(lambda case: case.is_drawable)
def test_draws_follow_the_density(case):
    distribution, shape = case.build_distribution(), np.shape(case.inside[0])
    draws = distribution.sample(np.random.default_rng(0), (DRAW_COUNT, *distribution.batch_shape))
    assert draws.shape == (DRAW_COUNT, *shape) and draws.dtype == (
        np.int64 if distribution.support.is_discrete else np.float64
    )
    assert np.isfinite(distribution.log_prob(draws)).all()
    marginals = [(np.asarray, lambda x: np.exp(distribution.log_cdf(x)))] if has_tails(case) else case.marginals
    assert max(compute_cdf_distance(statistic(draws), cdf) for statistic, cdf in marginals) < MAX_CDF_DISTANCE
    assert np.shape(distribution.sample(np.random.default_rng(0))) == shape


def test_cdf_distance_detects_wrong_draws():
    draws = dist.Normal(0, 1.4).sample(np.random.default_rng(0), DRAW_COUNT)
    assert compute_cdf_distance(draws, lambda x: np.exp(dist.Normal().log_cdf(x))) > MAX_CDF_DISTANCE


@parametrize_cases(lambda case: not case.is_drawable)
def test_sample_raises_for_improper_family(case):
    with pytest.raises(sg.Error, match="cannot be drawn"):
        case.build_distribution().sample(np.random.default_rng(0))


@parametrize_cases()
def test_invalid_parameter_gives_nan_and_no_draws(case):
    nans = [(name, step * np.nan) for name, step in case.directions.items()]
    for name, value in [*case.invalid.items(), *nans]:
        distribution = case.build_distribution(**{name: value})
        assert np.isnan(distribution.log_prob(case.inside)).all(), name
        assert not has_tails(case) or np.isnan(distribution.log_cdf(case.inside)).all(), name
        with pytest.raises(sg.Error, match="must be"):
            distribution.sample(np.random.default_rng(0))


@parametrize_cases(lambda case: case.directions)
def test_parameters_broadcast(case):
    x = np.array(case.inside)
    for name, step in case.directions.items():
        values = [case.parameters[name] + size * step for size in (0, 1)]
        batched, unbatched = (
            case.build_distribution(**{name: values}),
            [case.build_distribution(**{name: value}) for value in values],
        )
        assert batched.batch_shape == (2, *unbatched[0].batch_shape)
        for method in ["log_prob", *["log_cdf", "log_sf"] * has_tails(case)]:
            assert_close(
                getattr(batched, method)(x[:, None]),
                np.stack([getattr(distribution, method)(x) for distribution in unbatched], axis=1),
            )
        if case.is_drawable:
            draws = batched.sample(np.random.default_rng(0), (3, *batched.batch_shape))
            assert draws.shape == (3, 2, *x.shape[1:]) and np.isfinite(batched.log_prob(draws)).all()
        with pytest.raises(sg.Error, match="broadcast"):
            batched.log_prob(np.stack([x[0]] * 3))
        with pytest.raises(sg.Error, match="broadcast"):
            batched.sample(np.random.default_rng(0), (3, *unbatched[0].batch_shape))


@parametrize_cases()
def test_stacked_log_prob_matches_components(case):
    x = np.array(case.inside)
    components = [
        case.build_distribution(**{name: case.parameters[name] + size * step for name, step in case.directions.items()})
        for size in (0, 0.5, 1)
    ]
    assert len({distribution.get_stacking_key() for distribution in components}) == 1
    assert components[0].is_equal_to(case.build_distribution()) and components[0].is_equal_to(components[1]) == (
        not case.directions
    )
    stacked = components[0].stack_distributions(components, len(components[0].get_scored_shape(x.shape)))
    assert_close(
        stacked.log_prob(np.stack([x] * 3)), np.stack([distribution.log_prob(x) for distribution in components])
    )


@pytest.mark.parametrize(("make", "parameters", "x", "expected"), EDGE_CASES)
def test_log_prob_on_domain_boundary(make, parameters, x, expected):
    distribution = make(**parameters)
    assert_close(distribution.log_prob(x), expected)
    assert np.isfinite(distribution.log_prob(distribution.sample(np.random.default_rng(0), 20))).all()


def test_truncated_tails_with_zero_mass_at_lower_bound():
    distribution = dist.Truncated(dist.Categorical([0, 0.25, 0.25, 0, 0.5]), 0, 3)
    assert_close(np.exp(distribution.log_cdf([0, 1, 2])), [0, 0.5, 1])
    assert_close(np.exp(distribution.log_sf([0, 1, 2])), [1, 0.5, 0])


@pytest.mark.parametrize(
    "distribution",
    [dist.Gamma(1e-4), dist.Beta(1e-4, 1e-4), dist.Dirichlet([1e-4] * 3), dist.Weibull(1, 0.005)],
    ids=repr,
)
def test_draws_that_underflow_stay_in_the_support(distribution):
    assert np.isfinite(distribution.log_prob(distribution.sample(np.random.default_rng(0), 200))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.Bernoulli(), "exactly one of probs, logits"),
        (lambda: dist.Bernoulli(0.5, 0.0), "exactly one of probs, logits"),
        (lambda: dist.Normal("1"), "loc of Normal is not numeric"),
        (lambda: dist.Normal(None), "loc of Normal is not numeric: it is None"),
        (lambda: dist.Categorical(0.5), "needs 1 or more axes"),
        (lambda: dist.Truncated(3.0), "must be a distribution"),
        (lambda: dist.Normal([0, 0], [1, 1, 1]).log_prob(0), r"loc \(2,\) and scale \(3,\)"),
        (lambda: dist.Normal([0, 0]).log_cdf([0, 0, 0]), "do not broadcast"),
        (lambda: dist.Dirichlet([1, 1]).log_prob([0.2, 0.3, 0.5]), r"one draw .* \(2,\)"),
        (lambda: dist.MultivariateNormal([0, 0], np.ones((2, 3))).sample(np.random.default_rng(0)), "does not match"),
        (lambda: dist.MultivariateNormal(scale_tril=[[1, 0], [np.nan, 1]]).sample(np.random.default_rng(0)), "must be"),
        (lambda: dist.Truncated(dist.Dirichlet([1, 1]), 0).log_prob(0.5), "scalar distribution"),
        (lambda: dist.Ordered(dist.Poisson(1)).log_prob([1, 2]), "continuous"),
        (lambda: dist.Ordered(dist.Normal()).sample(np.random.default_rng(0)), "an axis to order"),
        (lambda: dist.MixtureSameFamily(dist.Categorical([0.5, 0.5]), dist.Normal([0, 1, 2])).log_prob(0), "2 weights"),
        (lambda: dist.LKJCholesky(1).log_prob([[1]]), "at least 2"),
        (lambda: dist.Normal().sample(np.random.default_rng(0), -1), "non-negative integers"),
    ],
)
def test_misuse_is_an_error(call, message):
    with pytest.raises(sg.Error, match=message):
        call()
