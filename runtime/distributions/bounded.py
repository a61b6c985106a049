"""Families on an interval."""

import math
from collections.abc import Iterator

import numpy as np

from .. import operations as op
from ..array_types import Operand
from ..errors import Error
from ..operations import Shape
from ..supports import BoundedSupport, Interval, extended, open_unit, positive, real
from .base import Distribution, ParameterRequirement, Rng, declare_parameter, register_family
from .positive import MIN_NORMAL_FLOAT
from .special_functions import compute_beta_log_tails


class BoundedDistribution(Distribution):
    """A family with the bounds `low` and `high`. A bound of None is infinite."""

    low: Operand
    high: Operand

    def __post_init__(self) -> None:
        self.low = -math.inf if self.low is None else self.low
        self.high = math.inf if self.high is None else self.high
        super().__post_init__()

    @property
    def support(self) -> BoundedSupport:
        return Interval(self.low, self.high)

    def iter_requirements(self) -> Iterator[ParameterRequirement]:
        yield from super().iter_requirements()
        if self.support.is_discrete:
            yield ParameterRequirement("high", self.high, self.high >= self.low, "at least `low`")
        else:
            yield ParameterRequirement("high", self.high, self.high > self.low, "greater than `low`")


@register_family
class Uniform(BoundedDistribution):
    """Equal density from `low` to `high`."""

    low: Operand = declare_parameter(real, default=0.0)
    high: Operand = declare_parameter(real, default=1.0)

    def log_density(self, x: Operand) -> Operand:
        return -op.log(self.high - self.low)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        width = self.high - self.low
        return op.log((x - self.low) / width), op.log((self.high - x) / width)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return rng.uniform(self.low, self.high, shape)


@register_family
class Flat(BoundedDistribution):
    """Log density 0 on its range: an improper or unnormalised prior."""

    low: Operand = declare_parameter(extended, default=None)
    high: Operand = declare_parameter(extended, default=None)

    @property
    def is_normalized(self) -> bool:
        return False

    def log_density(self, x: Operand) -> Operand:
        return 0.0

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        if not np.all(self.high - self.low < math.inf):
            raise Error("an unbounded Flat cannot be drawn from")
        return rng.uniform(self.low, self.high, shape)


@register_family
class Beta(Distribution):
    """Mean concentration1 / (concentration1 + concentration0)."""

    concentration1: Operand = declare_parameter(positive)
    concentration0: Operand = declare_parameter(positive)
    support = open_unit

    def log_density(self, x: Operand) -> Operand:
        a, b = self.concentration1, self.concentration0
        return (a - 1) * op.log(x) + (b - 1) * op.log1p(-x) - op.betaln(a, b)

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return compute_beta_log_tails(self.concentration1, self.concentration0, x, 1 - x)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return np.clip(rng.beta(self.concentration1, self.concentration0, shape), MIN_NORMAL_FLOAT, np.nextafter(1, 0))
