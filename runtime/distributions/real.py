"""Families on the real line."""

import math

from .. import operations as op
from ..array_types import Operand
from ..operations import Shape
from ..supports import positive, real
from .base import Distribution, Rng, declare_parameter, register_family
from .special_functions import compute_beta_log_cdf


class LocationScale(Distribution):
    """A family that shifts a standard distribution by `loc` and scales it by `scale`."""

    loc: Operand
    scale: Operand
    support = real

    def compute_standard_log_density(self, z: Operand) -> Operand:
        raise NotImplementedError

    def compute_standard_log_tails(self, z: Operand) -> tuple[Operand, Operand]:
        raise NotImplementedError

    def log_density(self, x: Operand) -> Operand:
        return self.compute_standard_log_density((x - self.loc) / self.scale) - op.log(self.scale)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return self.compute_standard_log_tails((x - self.loc) / self.scale)


def _compute_symmetric_log_tails(z: Operand, log_outer_tail: Operand) -> tuple[Operand, Operand]:
    """The log CDF and the log survival function of a symmetric distribution, from the log mass beyond |z|."""
    log_complement = op.log1p(-op.exp(log_outer_tail))
    return op.where(z < 0, log_outer_tail, log_complement), op.where(z < 0, log_complement, log_outer_tail)


@register_family
class Normal(LocationScale):
    """Mean `loc` and standard deviation `scale`."""

    loc: Operand = declare_parameter(real, default=0.0)
    scale: Operand = declare_parameter(positive, default=1.0)

    def compute_standard_log_density(self, z: Operand) -> Operand:
        return -0.5 * (z * z) - op.LOG_SQRT_2PI

    def compute_standard_log_tails(self, z: Operand) -> tuple[Operand, Operand]:
        return op.log_ndtr(z), op.log_ndtr(-z)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return self.loc + self.scale * rng.standard_normal(shape)


@register_family
class StudentT(LocationScale):
    """Heavy tails, with `df` degrees of freedom."""

    df: Operand = declare_parameter(positive)
    loc: Operand = declare_parameter(real, default=0.0)
    scale: Operand = declare_parameter(positive, default=1.0)

    def compute_standard_log_density(self, z: Operand) -> Operand:
        df = self.df
        # The two log-gamma terms cancel as df grows, so an asymptotic series replaces their difference.
        exact = op.gammaln((df + 1) / 2) - op.gammaln(df / 2) - 0.5 * op.log(df / 2)
        return op.where(df < 1e5, exact, -0.25 / df) - op.LOG_SQRT_2PI - (df + 1) / 2 * op.log1p(z * z / df)

    def compute_standard_log_tails(self, z: Operand) -> tuple[Operand, Operand]:
        log_outer_tail = compute_beta_log_cdf(
            self.df / 2, 0.5, self.df / (self.df + z * z), z * z / (self.df + z * z)
        ) - math.log(2)
        # At zero the expression above has no derivative; the tangent is exact there.
        tangent = op.log(0.5 - op.where(z < 0, -z, z) * op.exp(self.compute_standard_log_density(0.0)))
        return _compute_symmetric_log_tails(z, op.where(abs(z) < 1e-4, tangent, log_outer_tail))

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return self.loc + self.scale * rng.standard_t(self.df, shape)


@register_family
class Cauchy(LocationScale):
    """Median `loc` and half-width `scale`."""

    loc: Operand = declare_parameter(real, default=0.0)
    scale: Operand = declare_parameter(positive, default=1.0)

    def compute_standard_log_density(self, z: Operand) -> Operand:
        return -op.log1p(z * z) - math.log(math.pi)

    def compute_standard_log_tails(self, z: Operand) -> tuple[Operand, Operand]:
        return op.log(op.arctan2(1.0, -z) / math.pi), op.log(op.arctan2(1.0, z) / math.pi)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return self.loc + self.scale * rng.standard_cauchy(shape)


@register_family
class Laplace(LocationScale):
    """Exponential tails on both sides of `loc`."""

    loc: Operand = declare_parameter(real, default=0.0)
    scale: Operand = declare_parameter(positive, default=1.0)

    def compute_standard_log_density(self, z: Operand) -> Operand:
        return -abs(z) - math.log(2)

    def compute_standard_log_tails(self, z: Operand) -> tuple[Operand, Operand]:
        return _compute_symmetric_log_tails(z, op.where(z < 0, z, -z) - math.log(2))

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.laplace(self.loc, self.scale, shape)


@register_family
class Logistic(LocationScale):
    """The distribution whose distribution function is the logistic curve."""

    loc: Operand = declare_parameter(real, default=0.0)
    scale: Operand = declare_parameter(positive, default=1.0)

    def compute_standard_log_density(self, z: Operand) -> Operand:
        return z - 2 * op.softplus(z)

    def compute_standard_log_tails(self, z: Operand) -> tuple[Operand, Operand]:
        return op.log_expit(z), op.log_expit(-z)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.logistic(self.loc, self.scale, shape)


@register_family
class Gumbel(LocationScale):
    """The limit distribution of a maximum, with mode `loc`."""

    loc: Operand = declare_parameter(real, default=0.0)
    scale: Operand = declare_parameter(positive, default=1.0)

    def compute_standard_log_density(self, z: Operand) -> Operand:
        return -z - op.exp(-z)

    def compute_standard_log_tails(self, z: Operand) -> tuple[Operand, Operand]:
        # For large z, exp(−z) underflows, and equals the survival function up to rounding.
        return -op.exp(-z), op.where(z > 40, -z, op.log1mexp(-op.exp(-z)))

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.gumbel(self.loc, self.scale, shape)
