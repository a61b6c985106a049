"""The test cases of every distribution. The shared suite runs on each, and a new family needs one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import special, stats

from sitegraph import dist

from . import reference_distributions as references
from .reference_distributions import (
    INF,
    ReferenceDistribution,
    build_censored,
    build_mixture,
    build_truncated,
    from_scipy,
)


@dataclass(frozen=True)
class FamilyCase:
    name: str
    factory: Callable
    parameters: dict
    """The suite varies those that are floats, and leaves integers alone."""
    reference: ReferenceDistribution
    inside: Sequence
    outside: Sequence
    invalid: dict
    """Each entry alone makes the distribution invalid."""
    marginals: Sequence = field(default=(), kw_only=True)
    """Pairs of a statistic of the draws and its distribution function, for a reference without a CDF."""
    is_drawable: bool = field(default=True, kw_only=True)

    def build_distribution(self, **changes):
        return self.factory(**self.parameters | changes)

    @property
    def directions(self):
        """For each continuous parameter, a small step that keeps it valid."""
        steps = {}
        for name, value in self.parameters.items():
            if (value := np.asarray(value)).dtype.kind == "f":
                step = 0.02 * np.where(np.isfinite(value), value, 0) / (1 + np.indices(value.shape).sum(axis=0))
                steps[name] = step - value * step.sum() if name == "probs" and value.ndim else step
        return steps


def build_case(family, parameters, reference, inside, outside, invalid, variant="", **options):
    reference = reference if isinstance(reference, ReferenceDistribution) else from_scipy(reference)
    return FamilyCase(
        f"{family.__name__} {variant}".strip(), family, parameters, reference, inside, outside, invalid, **options
    )


def build_restricted_case(wrapper, variant, family, parameters, reference, bounds, inside, outside, invalid):
    def build_distribution(low=None, high=None, **base_parameters):
        return wrapper(family(**base_parameters), low, high)

    reference = {dist.Truncated: build_truncated, dist.Censored: build_censored}[wrapper](
        reference if isinstance(reference, ReferenceDistribution) else from_scipy(reference), **bounds
    )
    name = f"{wrapper.__name__} {family.__name__} {variant}"
    return FamilyCase(name, build_distribution, parameters | bounds, reference, inside, outside, invalid)


def build_truncated_normal(loc, low, high):
    return dist.Truncated(dist.Normal(loc, 1), low, high)


def build_truncated_censored(loc):
    return dist.Truncated(dist.Censored(dist.Normal(loc, 1), 0), 0, 2)


def build_ordered_normal(loc, scale):
    return dist.Ordered(dist.Normal(loc, scale))


def build_ordered_exponential(rate):
    return dist.Ordered(dist.Exponential(rate))


def build_ordered_uniform(low, high):
    return dist.Ordered(dist.Uniform(low, high))


def create_mixture_factory(family):
    def build_distribution(probs=None, logits=None, **base_parameters):
        return dist.MixtureSameFamily(dist.Categorical(probs, logits), family(**base_parameters))

    return build_distribution


def create_column_getter(i):
    return lambda x: x[:, i]


LOC_SCALE, BAD_LOC_SCALE = {"loc": 0.5, "scale": 2.0}, {"loc": INF, "scale": 0.0}
REALS, POSITIVES, COUNTS, NOT_COUNTS = (
    [-9.0, -1.0, 0.5, 0.6, 14.0],
    [0.01, 0.7, 3.0, 12.0],
    [0, 1, 4, 11],
    [-1, 0.5, INF],
)
PROBS, LOGITS = [0.2, 0.5, 0.3], [0.3, -1.0, 2.0]
MEAN, COVARIANCE = np.array([1.0, -2.0, 0.5]), np.array([[2.0, 0.6, -0.4], [0.6, 1.0, 0.2], [-0.4, 0.2, 1.5]])
VECTORS = [[0.3, -1.0, 2.0], [1.0, -2.5, 0.0]]
SKEWED = np.array([[1, 0.5, 0], [0, 1, 0], [0, 0, 1]])
CORRELATIONS = [np.linalg.cholesky([[1, r, -0.3], [r, 1, 0.1], [-0.3, 0.1, 1]]) for r in (0.6, -0.2)]
WALK = 1.5**2 * np.minimum.outer([1, 2, 3], [1, 2, 3])
NORMAL, POISSON = references.build_normal(0.5, 2.0), references.build_poisson(3.5)
T, C = dist.Truncated, dist.Censored

# fmt: off
CASES = [
    build_case(dist.Normal, LOC_SCALE, NORMAL, [*REALS, -90.0, 90.0], [INF, -INF], BAD_LOC_SCALE),
    build_case(dist.StudentT, {"df": 3.5} | LOC_SCALE, stats.t(3.5, 0.5, 2), [*REALS, 0.5001], [INF], {"df": 0.0}),
    build_case(dist.StudentT, {"df": 2e6}, stats.t(2e6), [-3.0, 0.2], [INF], {"df": -1.0}, "nearly normal"),
    build_case(dist.StudentT, {"df": 400.0}, references.build_student_t(400.0), [-300.0, 1.0, 300.0], [INF], {},
        "far tails"),
    build_case(dist.Cauchy, LOC_SCALE, stats.cauchy(0.5, 2), [*REALS, 1e6], [INF], BAD_LOC_SCALE),
    build_case(dist.Laplace, LOC_SCALE, stats.laplace(0.5, 2), [-90.0, 0.0, 1.0, 90.0], [INF], BAD_LOC_SCALE),
    build_case(dist.Logistic, LOC_SCALE, stats.logistic(0.5, 2), [*REALS, 200.0], [INF], BAD_LOC_SCALE),
    build_case(dist.Gumbel, LOC_SCALE, stats.gumbel_r(0.5, 2), REALS, [INF, -INF], BAD_LOC_SCALE),
    build_case(dist.Gumbel, {"scale": 1.0}, references.build_gumbel(), [-7.0, 39.0, 900.0], [INF], {}, "far tails"),
    build_case(dist.HalfNormal, {"scale": 2.0}, stats.halfnorm(0, 2), [0.0, *POSITIVES], [-0.1, INF], {"scale": -1.0}),
    build_case(dist.HalfCauchy, {"scale": 2.0}, stats.halfcauchy(0, 2), [0.0, *POSITIVES], [-0.1], {"scale": 0.0}),
    build_case(dist.LogNormal, LOC_SCALE, stats.lognorm(2, 0, math.exp(0.5)), POSITIVES, [0.0, -1.0], BAD_LOC_SCALE),
    build_case(dist.Exponential, {"rate": 2.0}, stats.expon(0, 0.5), [0.0, *POSITIVES], [-0.1], {"rate": 0.0}),
    build_case(dist.Gamma, {"concentration": 2.5, "rate": 2.0}, stats.gamma(2.5, 0, 0.5), POSITIVES, [0.0, -1.0],
        {"concentration": 0.0, "rate": -1.0}),
    build_case(dist.Gamma, {"concentration": 300.5}, references.build_gamma(300.5), [0.5, 12.0, 290.0, 1500.0, 9000.0],
        [INF],
        {},
        "far tails"),
    build_case(dist.InverseGamma, {"concentration": 2.5, "rate": 2.0}, stats.invgamma(2.5, 0, 2), POSITIVES,
        [0.0, -1.0],
        {"concentration": 0.0, "rate": -1.0}),
    build_case(dist.Chi2, {"df": 3.0}, stats.chi2(3), POSITIVES, [-1.0], {"df": 0.0}),
    build_case(dist.Weibull, {"scale": 2.0, "concentration": 1.5}, stats.weibull_min(1.5, 0, 2), [1e-30, *POSITIVES],
        [-1.0],
        {"scale": 0.0, "concentration": 0.0}),
    build_case(dist.Pareto, {"scale": 2.0, "alpha": 3.0}, stats.pareto(3, 0, 2), [2.2, 50.0], [1.9, -1.0],
        {"alpha": 0.0}),
    build_case(dist.Uniform, {"low": -1.0, "high": 3.0}, stats.uniform(-1, 4), [-0.5, 2.5], [-1.1, 3.1],
        {"low": 3.0, "high": INF}),
    build_case(dist.Beta, {"concentration1": 0.7, "concentration0": 3.0}, stats.beta(0.7, 3), [1e-9, 0.3, 0.999],
        [0.0, 1.0],
        {"concentration1": 0.0, "concentration0": -1.0}),
    build_case(dist.Flat, {}, ReferenceDistribution(lambda x: 1), REALS, [INF], {}, is_drawable=False),
    build_case(dist.Flat, {"low": 1.0}, ReferenceDistribution(lambda x: 1), [1.5, 1e9], [0.9, INF], {"low": INF},
        "above",
        is_drawable=False),
    build_case(dist.Flat, {"low": [0.5, -INF], "high": [INF, 2.0]}, ReferenceDistribution(lambda x: [1, 1]),
        [[1.0, 1.0]], [[INF, -INF]],
        {},
        "mixed bounds", is_drawable=False),
    build_case(dist.Flat, {"low": -1.0, "high": 3.0}, ReferenceDistribution(lambda x: 1), [0.0, 2.0], [3.1],
        {"high": -2.0}, "between",
        marginals=[(np.asarray, stats.uniform(-1, 4).cdf)]),

    build_case(dist.Bernoulli, {"probs": 0.3}, stats.bernoulli(0.3), [0, 1], [-1, 0.5, 2], {"probs": 1.1}, "probs"),
    build_case(dist.Bernoulli, {"logits": 0.8}, stats.bernoulli(special.expit(0.8)), [0, 1], [2], {}, "logits"),
    build_case(dist.Binomial, {"total_count": 11, "probs": 0.3}, stats.binom(11, 0.3), COUNTS, [*NOT_COUNTS, 12],
        {"total_count": 2.5, "probs": -0.1}, "probs"),
    build_case(dist.Binomial, {"total_count": 11, "logits": 0.8}, stats.binom(11, special.expit(0.8)), COUNTS, [12],
        {"total_count": -1}, "logits"),
    build_case(dist.Binomial, {"total_count": 400, "probs": 0.01}, references.build_binomial(400, 0.01), [3, 220, 390],
        [401],
        {},
        "far tail"),
    build_case(dist.Categorical, {"probs": PROBS}, references.from_masses(PROBS), [0, 1, 2], [*NOT_COUNTS, 3],
        {"probs": [0.5, 0.5, 0.5]}, "probs"),
    build_case(dist.Categorical, {"logits": LOGITS}, references.from_masses(special.softmax(LOGITS)), [0, 1, 2], [3],
        {"logits": [-INF] * 3}, "logits"),
    build_case(dist.DiscreteUniform, {"low": -2, "high": 4}, stats.randint(-2, 5), [-2, 0, 4], [-3, 0.5, 5],
        {"low": 0.5, "high": -3}),
    build_case(dist.Poisson, {"rate": 3.5}, POISSON, [*COUNTS, 300], NOT_COUNTS, {"rate": -1.0}),
    build_case(dist.Poisson, {"rate": 2000.0}, references.build_poisson(2000), [0, 300, 2000], [-1], {}, "large"),
    build_case(dist.Geometric, {"probs": 0.3}, stats.geom(0.3, -1), COUNTS, NOT_COUNTS, {"probs": 0.0}),
    build_case(dist.NegativeBinomial2, {"mean": 3.0, "concentration": 1.5}, stats.nbinom(1.5, 1 / 3), COUNTS,
        NOT_COUNTS,
        {"mean": -1.0, "concentration": 0.0}),
    build_case(dist.NegativeBinomial2, {"mean": 5.0, "concentration": 2e5},
        references.build_negative_binomial(5, 200_000),
        COUNTS, [-1],
        {}, "nearly Poisson"),
    build_case(dist.BetaBinomial, {"concentration1": 0.7, "concentration0": 2.0, "total_count": 11},
        stats.betabinom(11, 0.7, 2), COUNTS, [*NOT_COUNTS, 12], {"concentration1": 0.0, "total_count": -1}),
    build_case(dist.ZeroInflatedPoisson, {"gate": 0.3, "rate": 3.5},
        build_mixture([0.3, 0.7], from_scipy(stats.randint(0, 1)), POISSON),
        COUNTS, NOT_COUNTS, {"gate": 1.5, "rate": -1.0}),
    build_case(dist.OrderedLogistic, {"predictor": 0.4, "cutpoints": [-1.0, 0.5, 2.0]},
        references.build_ordered_logistic(0.4, [-1, 0.5, 2]),
        [0, 1, 2, 3], [-1, 4], {"cutpoints": [0.0, -1.0, 2.0], "predictor": INF}),
    build_case(dist.OrderedLogistic, {"predictor": 0.4, "cutpoints": [1.0]},
        references.build_ordered_logistic(0.4, [1]),
        [0, 1], [2],
        {}, "one cutpoint"),

    build_case(dist.Dirichlet, {"concentration": [0.6, 2.0, 3.0]}, stats.dirichlet([0.6, 2, 3]),
        [PROBS, [0.9, 0.09, 0.01]],
        [[0.5, 0.5, 0.5], [-0.1, 0.6, 0.5]], {"concentration": [1.0, 0.0, 1.0]},
        marginals=[(create_column_getter(0), stats.beta(0.6, 5).cdf),
        (create_column_getter(2), stats.beta(3, 2.6).cdf)]),
    *(
        build_case(dist.MultivariateNormal, {"loc": MEAN, name: matrix},
            references.build_multivariate_normal(MEAN, COVARIANCE), VECTORS,
        [[INF, 0.0, 0.0]], {name: invalid}, name,
        marginals=[(lambda x, w=w: x @ w, stats.norm(MEAN @ w, math.sqrt(w @ COVARIANCE @ w)).cdf)
        for w in np.array([[1, 0, 0], [1, 1, 0], [1, -1, -1]])])
        for name, matrix, invalid in [
        ("covariance_matrix", COVARIANCE, SKEWED),
        ("precision_matrix", np.linalg.inv(COVARIANCE), -COVARIANCE),
        ("scale_tril", np.linalg.cholesky(COVARIANCE), SKEWED),
        ]
    ),
    build_case(dist.MultivariateNormal, {"covariance_matrix": COVARIANCE},
        references.build_multivariate_normal(None, COVARIANCE),
        VECTORS, [], {},
        "centred", marginals=[(create_column_getter(1), stats.norm.cdf)]),
    build_case(dist.LKJCholesky, {"dimension": 3, "concentration": 1.7}, references.build_lkj_3x3(1.7), CORRELATIONS,
        [2 * np.eye(3), CORRELATIONS[0].T], {"concentration": 0.0},
        marginals=[(lambda x, i=i, j=j: np.sum(x[:, i] * x[:, j], axis=-1), stats.beta(2.2, 2.2, -1, 2).cdf)
        for i, j in [(1, 0), (2, 0), (2, 1)]]),
    *(
        build_case(dist.Multinomial, {"total_count": 6, name: value}, stats.multinomial(6, PROBS),
        [[1, 3, 2], [0, 6, 0]],
        [[1, 1, 1], [-1, 4, 3], [0.5, 2.5, 3]], {name: invalid, "total_count": -1}, name,
        marginals=[(create_column_getter(0), stats.binom(6, 0.2).cdf),
        (create_column_getter(2), stats.binom(6, 0.3).cdf)])
        for name, value, invalid in [("probs", PROBS, [0.5, 0.6, -0.1]), ("logits", np.log(PROBS) + 2, [0.0, INF, 0.0])]
    ),
    build_case(dist.GaussianRandomWalk, {"scale": 1.5, "num_steps": 3},
        references.build_multivariate_normal(None, WALK), VECTORS,
        [[0.0, INF, 0.0]], {"scale": 0.0}, marginals=[(create_column_getter(2),
        stats.norm(0, 1.5 * math.sqrt(3)).cdf)]),
    build_case(dist.ZeroSumNormal, {"scale": 1.5, "event_shape": (3,)}, references.build_zero_sum_normal(1.5, [3]),
        [[1.0, -3.0, 2.0], [0.0, 0.0, 0.0]], [[1.0, 1.0, 1.0]], {"scale": 0.0},
        marginals=[(create_column_getter(i), stats.norm(0, 1.5 * math.sqrt(2 / 3)).cdf) for i in (0, 2)]),
    build_case(dist.ZeroSumNormal, {"scale": 1.5, "event_shape": (2, 3)}, references.build_zero_sum_normal(1.5, [2, 3]),
        [[[1.0, -3.0, 2.0], [-1.0, 3.0, -2.0]]], [[[1.0, -3.0, 2.0], [1.0, -3.0, 2.0]]], {"scale": 0.0}, "matrix",
        marginals=[(lambda x: x[:, 1, 2], stats.norm(0, 1.5 * math.sqrt(1 / 3)).cdf)]),

    build_restricted_case(T, "above", dist.Normal, LOC_SCALE, NORMAL, {"low": 1.0}, [1.2, 9.0], [0.9], {"scale": -1.0}),
    build_restricted_case(T, "below", dist.Normal, LOC_SCALE, NORMAL, {"high": 1.0}, [-9.0, 0.8], [1.1],
        {"high": -INF}),
    build_restricted_case(T, "between", dist.Normal, LOC_SCALE, NORMAL, {"low": -1.0, "high": 2.0}, [-0.9, 1.5],
        [-2.0, 3.0],
        {"low": 2.0}),
    build_restricted_case(T, "far above", dist.Normal, LOC_SCALE, NORMAL, {"low": 100}, [100.0, 100.03, 101.0], [99.0],
        {}),
    build_restricted_case(T, "far below", dist.Normal, LOC_SCALE, NORMAL, {"low": -101, "high": -100},
        [-100.5, -100.02], [0.0], {}),
    build_restricted_case(T, "above", dist.Cauchy, LOC_SCALE, stats.cauchy(0.5, 2), {"low": 0}, POSITIVES, [-1.0], {}),
    build_restricted_case(T, "above", dist.StudentT, {"df": 3.0, "scale": 2.0}, stats.t(3, 0, 2), {"low": 0}, POSITIVES,
        [-1.0], {}),
    build_restricted_case(T, "between", dist.Gamma, {"concentration": 2.5}, references.build_gamma(2.5),
        {"low": 0, "high": 4.0}, [0.1, 3.0],
        [0.0, 5.0], {"high": -1.0}),
    build_restricted_case(T, "far above", dist.Gamma, {"concentration": 2.5}, references.build_gamma(2.5), {"low": 900},
        [900.5, 903.0], [5.0],
        {}),
    build_restricted_case(T, "below", dist.Exponential, {"rate": 2.0}, stats.expon(0, 0.5), {"high": 1.0}, [0.0, 0.8],
        [-1.0, 2.0],
        {"high": -1.0}),
    build_restricted_case(T, "above", dist.Poisson, {"rate": 3.5}, POISSON, {"low": 1}, [1, 2, 9], [0, 1.5],
        {"rate": 0.0}),
    build_restricted_case(T, "between", dist.Poisson, {"rate": 3.5}, POISSON, {"low": 2, "high": 5}, [2, 3, 5], [1, 6],
        {"low": 6}),
    build_restricted_case(T, "far above", dist.Poisson, {"rate": 3.5}, POISSON, {"low": 300}, [300, 301], [299], {}),
    build_restricted_case(T, "below", dist.Binomial, {"total_count": 11, "probs": 0.3}, stats.binom(11, 0.3),
        {"high": 4}, [0, 2, 4],
        [5], {"high": -1}),
    FamilyCase("Truncated mixed bounds", build_truncated_normal,
        {"loc": [0.5] * 4, "low": [-INF, -1.0, -INF, 1.0], "high": [INF, INF, 1.0, 2.0]},
        references.build_elementwise(*(build_truncated(references.build_normal(0.5, 1), *ends)
        for ends in [(-INF, INF), (-1, INF), (-INF, 1), (1, 2)])),
        [[0.0, 0.0, 0.0, 1.5], [-3.0, 3.0, -3.0, 1.1]], [[INF, -2.0, 2.0, 0.0]], {}),
    FamilyCase("Truncated at an atom", build_truncated_censored, {"loc": 0.5},
        build_truncated(build_censored(references.build_normal(0.5, 1), 0), high=2),
        [0.0, 1.0], [-1.0, 3.0], {}),
    build_restricted_case(C, "below", dist.Normal, LOC_SCALE, NORMAL, {"low": 0}, [0.0, 3.0], [-0.1], {"scale": 0.0}),
    build_restricted_case(C, "above", dist.Weibull, {"scale": 2.0, "concentration": 1.5}, stats.weibull_min(1.5, 0, 2),
        {"high": 3},
        [0.5, 3.0], [-1.0, 3.1], {"scale": 0.0}),
    build_restricted_case(C, "both", dist.Normal, LOC_SCALE, NORMAL, {"low": -1, "high": 2}, [-1.0, 0.0, 2.0],
        [-2.0, 3.0],
        {"low": 3}),
    build_restricted_case(C, "far", dist.Normal, LOC_SCALE, NORMAL, {"low": -100, "high": 100}, [-100.0, 0.0, 100.0],
        [101.0], {}),
    build_restricted_case(C, "both", dist.Poisson, {"rate": 3.5}, POISSON, {"low": 2, "high": 5}, [2, 3, 5],
        [1, 2.5, 6],
        {"high": 5.5}),
    build_restricted_case(C, "far", dist.Poisson, {"rate": 3.5}, POISSON, {"high": 300}, [0, 300], [301],
        {"rate": -1.0}),
    build_restricted_case(C, "above", dist.NegativeBinomial2, {"mean": 3.0, "concentration": 1.5},
        stats.nbinom(1.5, 1 / 3),
        {"high": 5}, [0, 5], [6], {}),

    FamilyCase("Ordered Normal", build_ordered_normal, {"loc": [1.0, 0.5], "scale": [1.0, 2.0]},
        references.drop_cdf(references.build_elementwise(references.build_normal(1, 1), NORMAL)),
        [[-1.0, 0.0], [2.0, 2.1]],
        [[1.0, 0.0], [1.0, 1.0]], {"scale": [-1.0, -1.0]},
        marginals=[(lambda x: x[:, 1] - x[:, 0], stats.truncnorm(0.5 / math.sqrt(5), INF, -0.5, math.sqrt(5)).cdf)]),
    FamilyCase("Ordered Exponential", build_ordered_exponential, {"rate": [2.0] * 3},
        ReferenceDistribution(stats.expon(0, 0.5).pdf),
        [[0.1, 0.5, 2.0]],
        [[-1.0, 0.5, 2.0], [0.5, 0.1, 2.0]], {}, marginals=[(create_column_getter(0), stats.expon(0, 1 / 6).cdf)]),
    FamilyCase("Ordered Uniform", build_ordered_uniform, {"low": [-1] * 3, "high": [3] * 3},
        ReferenceDistribution(stats.uniform(-1, 4).pdf),
        [[0.1, 0.5, 2.0]], [[0.1, 0.5, 4.0]], {}, marginals=[(create_column_getter(1), stats.beta(2, 2, -1, 4).cdf)]),
    FamilyCase("Mixture of Normal", create_mixture_factory(dist.Normal),
        {"probs": [0.3, 0.7], "loc": [-2.0, 0.5], "scale": [1.0, 2.0]},
        build_mixture([0.3, 0.7], references.build_normal(-2, 1), NORMAL), [*REALS, 200.0], [INF],
        {"probs": [0.3, 0.3], "scale": [1.0, 0.0]}),
    FamilyCase("Mixture of Poisson", create_mixture_factory(dist.Poisson),
        {"logits": np.log([0.3, 0.7]), "rate": [0.5, 3.5]},
        build_mixture([0.3, 0.7], references.build_poisson(0.5), POISSON), COUNTS, NOT_COUNTS, {"rate": [1.0, -1.0]}),
    FamilyCase("Mixture of Uniform", create_mixture_factory(dist.Uniform),
        {"probs": [0.3, 0.7], "low": [-1.0, 0.5], "high": [1.0, 4.5]},
        build_mixture([0.3, 0.7], from_scipy(stats.uniform(-1, 2)), from_scipy(stats.uniform(0.5, 4))),
        [-0.5, 0.7, 3.0],
        [-2.0, 5.0], {"high": [1.0, 0.0]}),
    FamilyCase("Mixture of vectors", create_mixture_factory(dist.MultivariateNormal),
        {"probs": [0.3, 0.7], "loc": [MEAN, -MEAN], "covariance_matrix": [COVARIANCE, WALK]},
        references.drop_cdf(build_mixture([0.3, 0.7], references.build_multivariate_normal(MEAN, COVARIANCE),
        references.build_multivariate_normal(-MEAN, WALK))), VECTORS,
        [], {"covariance_matrix": [COVARIANCE, -WALK]},
        marginals=[(create_column_getter(1), lambda x: 0.3 * stats.norm.cdf(x, -2) + 0.7 * stats.norm.cdf(x, 2,
        math.sqrt(4.5)))]),
]


def build_censored_poisson(rate, low=None, high=None):
    return dist.Censored(dist.Poisson(rate), low, high)


def build_truncated_binomial(probs):
    return dist.Truncated(dist.Binomial(5, probs), 0, 3)


EDGE_CASES = [
    # A family, parameters on the edge of their domain, a value, and its log density.
    (dist.Bernoulli, {"probs": 0.0}, 0, 0.0),
    (dist.Bernoulli, {"probs": 0.0}, 1, -INF),
    (dist.Bernoulli, {"probs": 1.0}, 1, 0.0),
    (dist.Bernoulli, {"logits": INF}, 1, 0.0),
    (dist.Bernoulli, {"logits": -INF}, 1, -INF),
    (dist.Bernoulli, {"logits": 800.0}, 0, -800.0),
    (dist.Binomial, {"total_count": 5, "probs": 0.0}, 0, 0.0),
    (dist.Binomial, {"total_count": 5, "probs": 1.0}, 5, 0.0),
    (dist.Binomial, {"total_count": 5, "probs": 1.0}, 4, -INF),
    (dist.Binomial, {"total_count": 5, "probs": 0.5}, 6, -INF),
    (dist.Binomial, {"total_count": 0, "probs": 0.5}, 0, 0.0),
    (dist.Binomial, {"total_count": 5, "logits": -INF}, 0, 0.0),
    (dist.Poisson, {"rate": 0.0}, 0, 0.0),
    (dist.Poisson, {"rate": 0.0}, 2, -INF),
    (dist.Geometric, {"probs": 1.0}, 0, 0.0),
    (dist.NegativeBinomial2, {"mean": 0.0, "concentration": 2.0}, 0, 0.0),
    (dist.BetaBinomial, {"concentration1": 1.0, "concentration0": 2.0, "total_count": 0}, 0, 0.0),
    (dist.ZeroInflatedPoisson, {"gate": 0.0, "rate": 2.0}, 0, -2.0),
    (dist.ZeroInflatedPoisson, {"gate": 1.0, "rate": 2.0}, 0, 0.0),
    (dist.ZeroInflatedPoisson, {"gate": 1.0, "rate": 2.0}, 1, -INF),
    (dist.Categorical, {"probs": [0.0, 1.0]}, 1, 0.0),
    (dist.Categorical, {"probs": [0.0, 1.0]}, 0, -INF),
    (dist.Categorical, {"logits": [-INF, 1.0]}, 1, 0.0),
    (dist.Multinomial, {"total_count": 3, "probs": [0.0, 1.0]}, [0, 3], 0.0),
    (dist.Multinomial, {"total_count": 3, "logits": [-INF, 1.0]}, [0, 3], 0.0),
    (dist.OrderedLogistic, {"predictor": 900.0, "cutpoints": [0.0, 1.0]}, 0, -900.0),
    (dist.Dirichlet, {"concentration": [1, 1]}, [0.0, 1.0], 0.0),
    (dist.Laplace, {"loc": 1.0, "scale": 0.5}, 1.0, 0.0),
    (dist.Logistic, {"loc": 0.0}, -900.0, -900.0),
    (dist.Uniform, {"low": 0.0, "high": 1.0}, 1.0, 0.0),
    (dist.Pareto, {"scale": 1.0, "alpha": 1.0}, 1.0, 0.0),
    (build_censored_poisson, {"rate": 0.0, "low": 1}, 1, 0.0),
    (build_censored_poisson, {"rate": 0.0, "high": 3}, 0, 0.0),
    (build_censored_poisson, {"rate": 2.0, "low": 3, "high": 3}, 3, 0.0),
    (build_truncated_binomial, {"probs": 0.0}, 0, 0.0),
    (create_mixture_factory(dist.Poisson), {"probs": [0.0, 1.0], "rate": [1.0, 2.0]}, 0, -2.0),
]
# fmt: on
