"""Families on the integers."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from .. import operations as op
from ..array_types import Operand
from ..operations import Shape, Symbolic, log_rising
from ..supports import (
    Increasing,
    Integers,
    Interval,
    binary,
    extended,
    integers,
    non_negative,
    non_negative_integers,
    positive,
    probability,
    real,
    simplex,
)
from .base import Distribution, ParameterRequirement, Rng, declare_parameter, register_family
from .bounded import BoundedDistribution
from .special_functions import compute_beta_log_tails, compute_gamma_log_tails


def log_factorial(k: Operand) -> Operand:
    return op.gammaln(k + 1)


def log_choose(n: Operand, k: Operand) -> Operand:
    smaller = op.minimum(k, n - k)
    return log_rising(n - smaller + 1, smaller) - log_factorial(smaller)


def _compute_log_tails_from_masses(log_masses: Operand, k: Operand) -> tuple[Operand, Operand]:
    """log P(X ≤ k) and log P(X > k), from `log_masses`, whose last axis indexes the values 0, 1, …."""
    is_at_most_k = np.arange(np.shape(log_masses)[-1]) <= np.expand_dims(k, -1)
    return (
        op.logsumexp(op.where(is_at_most_k, log_masses, -math.inf), axis=-1),
        op.logsumexp(op.where(is_at_most_k, -math.inf, log_masses), axis=-1),
    )


def _gather_last_axis(table: Operand, k: Operand) -> Operand:
    """table[..., k], with the leading axes of `table` broadcast against `k`."""
    k = op.to_int(op.minimum(op.maximum(op.where(op.isnan(k), 0, k), 0), np.shape(table)[-1] - 1))
    if isinstance(k, Symbolic):  # numpy cannot index by a symbol
        table = np.asarray(table, like=cast(Operand, k))
    return table[(*np.indices(np.shape(table)[:-1], sparse=True), k)]


class BinaryTrialDistribution(Distribution):
    """A family whose success probability is given as `probs` or as `logits`."""

    probs: Operand
    logits: Operand
    exclusive_parameters = ("probs", "logits")

    def compute_probabilities(self) -> tuple[Operand, Operand]:
        """The probabilities of success and of failure."""
        return (self.probs, 1 - self.probs) if self.logits is None else (op.expit(self.logits), op.expit(-self.logits))


@register_family
class Bernoulli(BinaryTrialDistribution):
    """One trial: 1 for success."""

    probs: Operand = declare_parameter(probability, default=None)
    logits: Operand = declare_parameter(extended, default=None)
    support = binary

    def log_density(self, x: Operand) -> Operand:
        if self.logits is None:
            return op.log(op.where(x == 1, *self.compute_probabilities()))
        return -op.softplus((1 - 2 * x) * self.logits)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return self.log_density(0), self.log_density(1)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.random(shape) < self.compute_probabilities()[0]


@register_family
class Binomial(BinaryTrialDistribution):
    """Successes in `total_count` trials."""

    total_count: Operand = declare_parameter(non_negative_integers, default=1)
    probs: Operand = declare_parameter(probability, default=None)
    logits: Operand = declare_parameter(extended, default=None)

    @property
    def support(self) -> Integers:
        return Integers(0, self.total_count)

    def log_density(self, x: Operand) -> Operand:
        n = self.total_count
        if self.logits is None:
            return log_choose(n, x) + op.xlogy(x, self.probs) + op.xlog1py(n - x, -self.probs)
        return log_choose(n, x) - op.times(x, op.softplus(-self.logits)) - op.times(n - x, op.softplus(self.logits))

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return compute_beta_log_tails(x + 1, self.total_count - x, *self.compute_probabilities())[::-1]

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.binomial(op.to_int(self.total_count), self.compute_probabilities()[0], shape)


class CategoryDistribution(Distribution):
    """A family over the categories 0, 1, …, whose probabilities are given as `probs` or as `logits`."""

    probs: Operand
    logits: Operand
    exclusive_parameters = ("probs", "logits")

    def iter_requirements(self) -> Iterator[ParameterRequirement]:
        yield from super().iter_requirements()
        if self.logits is not None:
            yield ParameterRequirement(
                "logits", self.logits, abs(np.max(self.logits, axis=-1)) < math.inf, "a vector with a finite maximum"
            )

    def compute_log_masses(self) -> Operand:
        return op.log(self.probs) if self.logits is None else op.log_softmax(self.logits, axis=-1)

    @property
    def category_count(self) -> int:
        return int(np.shape(self.probs if self.logits is None else self.logits)[-1])


@register_family
class Categorical(CategoryDistribution):
    """One of the categories along the last axis, counted from 0."""

    probs: Operand = declare_parameter(simplex, default=None)
    logits: Operand = declare_parameter(extended, default=None, event_ndim=1)

    @property
    def support(self) -> Integers:
        return Integers(0, self.category_count - 1)

    def log_density(self, x: Operand) -> Operand:
        return _gather_last_axis(self.compute_log_masses(), x)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return _compute_log_tails_from_masses(self.compute_log_masses(), x)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        cumulative_masses = np.cumsum(np.exp(self.compute_log_masses()), axis=-1)
        return np.sum(cumulative_masses <= rng.random((*shape, 1)) * cumulative_masses[..., -1:], axis=-1)


@register_family
class DiscreteUniform(BoundedDistribution):
    """Equal probabilities from `low` to `high`, both included."""

    low: Operand = declare_parameter(integers, default=0)
    high: Operand = declare_parameter(integers, default=1)

    @property
    def support(self) -> Integers:
        return Integers(self.low, self.high)

    def log_density(self, x: Operand) -> Operand:
        return -op.log(self.high - self.low + 1)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return op.log(x - self.low + 1) + self.log_density(x), op.log(self.high - x) + self.log_density(x)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.integers(op.to_int(self.low), op.to_int(self.high), shape, endpoint=True)


@register_family
class Poisson(Distribution):
    """A count with mean `rate`."""

    rate: Operand = declare_parameter(non_negative)
    support = non_negative_integers

    def log_density(self, x: Operand) -> Operand:
        return op.xlogy(x, self.rate) - self.rate - log_factorial(x)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return compute_gamma_log_tails(x + 1, self.rate)[::-1]

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.poisson(np.minimum(self.rate, 1e18), shape)  # beyond this the count overflows


@register_family
class Geometric(Distribution):
    """Failures before the first success."""

    probs: Operand = declare_parameter(Interval(0.0, 1.0, open_low=True))
    support = non_negative_integers

    def log_density(self, x: Operand) -> Operand:
        return op.xlog1py(x, -self.probs) + op.log(self.probs)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        log_survival = (x + 1) * op.log1p(-self.probs)
        return op.log1mexp(log_survival), log_survival

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.geometric(self.probs, shape) - 1


@register_family
class NegativeBinomial2(Distribution):
    """A count with variance mean + mean² / concentration."""

    mean: Operand = declare_parameter(non_negative)
    concentration: Operand = declare_parameter(positive)
    support = non_negative_integers

    def log_density(self, x: Operand) -> Operand:
        mean = self.mean
        r = self.concentration
        return log_rising(r, x) - log_factorial(x) + op.xlogy(x, mean) - x * op.log(r) - (x + r) * op.log1p(mean / r)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        mean = self.mean
        r = self.concentration
        return compute_beta_log_tails(r, x + 1, r / (r + mean), mean / (r + mean))

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return Poisson(rng.standard_gamma(self.concentration, shape) * self.mean / self.concentration).draw_samples(
            rng, shape
        )


@register_family
class BetaBinomial(Distribution):
    """A Binomial whose probability is drawn from Beta(concentration1, concentration0)."""

    concentration1: Operand = declare_parameter(positive)
    concentration0: Operand = declare_parameter(positive)
    total_count: Operand = declare_parameter(non_negative_integers, default=1)

    @property
    def support(self) -> Integers:
        return Integers(0, self.total_count)

    def log_density(self, x: Operand) -> Operand:
        a = self.concentration1
        b = self.concentration0
        n = self.total_count
        return log_choose(n, x) + log_rising(a, x) + log_rising(b, n - x) - log_rising(a + b, n)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        expanded = BetaBinomial(*(np.expand_dims(value, -1) for value in self.arguments.values()))
        max_count = np.max(op.where(non_negative_integers.contains(self.total_count), self.total_count, 0))
        return _compute_log_tails_from_masses(expanded.log_prob(np.arange(int(max_count) + 1)), x)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.binomial(op.to_int(self.total_count), rng.beta(self.concentration1, self.concentration0, shape))


@register_family
class ZeroInflatedPoisson(Distribution):
    """Zero with probability `gate`, and otherwise a Poisson(rate)."""

    gate: Operand = declare_parameter(probability)
    rate: Operand = declare_parameter(non_negative, default=1.0)
    support = non_negative_integers

    def log_density(self, x: Operand) -> Operand:
        poisson_log_mass = op.log1p(-self.gate) + Poisson(self.rate).log_density(x)
        return op.where(x == 0, op.logaddexp(op.log(self.gate), poisson_log_mass), poisson_log_mass)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        log_cdf, log_sf = Poisson(self.rate).compute_log_tails(x)
        return op.logaddexp(op.log(self.gate), op.log1p(-self.gate) + log_cdf), op.log1p(-self.gate) + log_sf

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return (rng.random(shape) >= self.gate) * Poisson(self.rate).draw_samples(rng, shape)


@register_family
class OrderedLogistic(Distribution):
    """How many `cutpoints` lie below `predictor` plus logistic noise."""

    predictor: Operand = declare_parameter(real)
    cutpoints: Operand = declare_parameter(Increasing())

    @property
    def support(self) -> Integers:
        return Integers(0, np.shape(self.cutpoints)[-1])

    def log_density(self, x: Operand) -> Operand:
        # σ(b) − σ(a) = σ(b) σ(−a) (1 − exp(a − b)), which does not cancel.
        cutpoints = self.cutpoints
        is_first = x == 0
        is_last = x == self.support.high
        log_width_terms = (
            op.log1mexp(cutpoints[..., :-1] - cutpoints[..., 1:]) if np.shape(cutpoints)[-1] > 1 else cutpoints
        )
        return (
            op.where(is_last, 0.0, op.log_expit(_gather_last_axis(cutpoints, x) - self.predictor))
            + op.where(is_first, 0.0, op.log_expit(self.predictor - _gather_last_axis(cutpoints, x - 1)))
            + op.where(is_first | is_last, 0.0, _gather_last_axis(log_width_terms, x - 1))
        )

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        margin = _gather_last_axis(self.cutpoints, x) - self.predictor
        return op.log_expit(margin), op.log_expit(-margin)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return np.sum(self.cutpoints < np.expand_dims(rng.logistic(self.predictor, 1.0, shape), -1), axis=-1)
