"""Families on a half-line."""

import math

import numpy as np

from .. import operations as op
from ..array_types import Operand
from ..operations import Shape
from ..supports import Interval, non_negative, positive, real
from .base import Distribution, Rng, declare_parameter, register_family
from .real import Gumbel, Normal
from .special_functions import compute_gamma_log_tails

MIN_NORMAL_FLOAT = np.finfo(float).tiny
"""Draws are kept above this, since one that underflows to zero would leave the support."""


def _compute_gamma_log_density(x: Operand, concentration: Operand, rate: Operand) -> Operand:
    return concentration * op.log(rate) + (concentration - 1) * op.log(x) - rate * x - op.gammaln(concentration)


def _from_log_survival(log_survival: Operand) -> tuple[Operand, Operand]:
    return op.log1mexp(log_survival), log_survival


@register_family
class HalfNormal(Distribution):
    """The absolute value of a Normal(0, scale)."""

    scale: Operand = declare_parameter(positive, default=1.0)
    support = non_negative

    def log_density(self, x: Operand) -> Operand:
        return Normal(0.0, self.scale).log_density(x) + math.log(2)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        z = x / self.scale
        return op.log(op.erf(z / math.sqrt(2))), op.log_ndtr(-z) + math.log(2)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return self.scale * np.abs(rng.standard_normal(shape))


@register_family
class HalfCauchy(Distribution):
    """The absolute value of a Cauchy(0, scale)."""

    scale: Operand = declare_parameter(positive, default=1.0)
    support = non_negative

    def log_density(self, x: Operand) -> Operand:
        return math.log(2 / math.pi) - op.log(self.scale) - op.log1p((x / self.scale) ** 2)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return op.log(2 / math.pi * op.arctan2(x, self.scale)), op.log(2 / math.pi * op.arctan2(self.scale, x))

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return self.scale * np.abs(rng.standard_cauchy(shape))


@register_family
class LogNormal(Distribution):
    """The exponential of a Normal(loc, scale)."""

    loc: Operand = declare_parameter(real, default=0.0)
    scale: Operand = declare_parameter(positive, default=1.0)
    support = positive

    def log_density(self, x: Operand) -> Operand:
        return Normal(self.loc, self.scale).log_density(op.log(x)) - op.log(x)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return Normal(self.loc, self.scale).compute_log_tails(op.log(x))

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.lognormal(self.loc, self.scale, shape)


@register_family
class Exponential(Distribution):
    """A waiting time with mean 1 / rate."""

    rate: Operand = declare_parameter(positive, default=1.0)
    support = non_negative

    def log_density(self, x: Operand) -> Operand:
        return op.log(self.rate) - self.rate * x

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return _from_log_survival(-self.rate * x)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.standard_exponential(shape) / self.rate


@register_family
class Gamma(Distribution):
    """Mean concentration / rate."""

    concentration: Operand = declare_parameter(positive)
    rate: Operand = declare_parameter(positive, default=1.0)
    support = positive

    def log_density(self, x: Operand) -> Operand:
        return _compute_gamma_log_density(x, self.concentration, self.rate)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return compute_gamma_log_tails(self.concentration, self.rate * x)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return np.maximum(rng.standard_gamma(self.concentration, shape) / self.rate, MIN_NORMAL_FLOAT)


@register_family
class InverseGamma(Distribution):
    """The reciprocal of a Gamma(concentration, rate)."""

    concentration: Operand = declare_parameter(positive)
    rate: Operand = declare_parameter(positive, default=1.0)
    support = positive

    def log_density(self, x: Operand) -> Operand:
        a = self.concentration
        b = self.rate
        return a * op.log(b) - (a + 1) * op.log(x) - b / x - op.gammaln(a)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return compute_gamma_log_tails(self.concentration, self.rate / x)[::-1]

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return 1 / Gamma(self.concentration, self.rate).draw_samples(rng, shape)


@register_family
class Chi2(Distribution):
    """A Gamma(df / 2, 1 / 2)."""

    df: Operand = declare_parameter(positive)
    support = positive

    def log_density(self, x: Operand) -> Operand:
        return _compute_gamma_log_density(x, self.df / 2, 0.5)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return compute_gamma_log_tails(self.df / 2, x / 2)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return Gamma(self.df / 2, 0.5).draw_samples(rng, shape)


@register_family
class Weibull(Distribution):
    """Survival exp(−(x / scale) ** concentration)."""

    scale: Operand = declare_parameter(positive)
    concentration: Operand = declare_parameter(positive)
    support = positive

    def _compute_log_cumulative_hazard(self, x: Operand) -> Operand:
        return self.concentration * (op.log(x) - op.log(self.scale))

    def log_density(self, x: Operand) -> Operand:
        log_hazard = self._compute_log_cumulative_hazard(x)
        return op.log(self.concentration) - op.log(x) + log_hazard - op.exp(log_hazard)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return Gumbel().compute_standard_log_tails(-self._compute_log_cumulative_hazard(x))[::-1]

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return np.maximum(self.scale * rng.weibull(self.concentration, shape), MIN_NORMAL_FLOAT)


@register_family
class Pareto(Distribution):
    """Survival (scale / x) ** alpha, from `scale` upwards."""

    scale: Operand = declare_parameter(positive)
    alpha: Operand = declare_parameter(positive)

    @property
    def support(self) -> Interval:
        return Interval(self.scale)

    def log_density(self, x: Operand) -> Operand:
        return op.log(self.alpha) + self.alpha * op.log(self.scale) - (self.alpha + 1) * op.log(x)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return _from_log_survival(self.alpha * op.log(self.scale / x))

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return self.scale * np.exp(rng.standard_exponential(shape) / self.alpha)
