"""Distributions that are built from other distributions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from .. import operations as op
from ..array_types import Operand
from ..errors import Error
from ..operations import Shape
from ..supports import (
    BoundedSupport,
    ClippedInterval,
    Increasing,
    Integers,
    Interval,
    Support,
    extended,
    is_exactly,
    snap_interval_bound,
)
from .base import (
    CompositeDistribution,
    Distribution,
    ParameterRequirement,
    Rng,
    declare_parameter,
    get_trailing_axes,
    register_family,
)
from .bounded import BoundedDistribution
from .discrete import Categorical
from .positive import MIN_NORMAL_FLOAT


def _get_scalar_support(wrapper: Distribution, distribution: Distribution) -> BoundedSupport:
    if (
        not isinstance(distribution.support, BoundedSupport)
        or distribution.event_shape
        or distribution.support.event_ndim
    ):
        raise Error(f"{type(wrapper).__name__} needs a scalar distribution, not {type(distribution).__name__}")
    return distribution.support


def _compute_outer_bounds(support: BoundedSupport, keepdims: Any) -> tuple[Operand, Operand]:
    """The smallest lower bound and the largest upper bound of `support` along their last axis."""
    low = support.low
    high = support.high
    return (
        np.min(low, axis=-1, keepdims=keepdims) if np.ndim(low) else low,
        np.max(high, axis=-1, keepdims=keepdims) if np.ndim(high) else high,
    )


def _compute_log_difference(larger: Operand, smaller: Operand) -> Operand:
    """log(e^larger − e^smaller), where both may be −inf and rounding may have swapped them."""
    return op.where(smaller == -math.inf, larger, larger + op.log1mexp(op.minimum(smaller - larger, 0.0)))


class RangeRestrictedDistribution(CompositeDistribution, BoundedDistribution):
    """A family that restricts the distribution `d` to the range from `low` to `high`."""

    d: Distribution

    def _restrict_support(self, interval_type: type[Interval]) -> BoundedSupport:
        base_support = _get_scalar_support(self, self.d)
        low = op.maximum(base_support.low, self.low)
        high = op.minimum(base_support.high, self.high)
        return Integers(op.ceil(low), op.floor(high)) if base_support.is_discrete else interval_type(low, high)

    def _get_preceding_point(self, x: Operand) -> Operand:
        """The point at which the survival function of `d` equals P(X ≥ x)."""
        support = self.d.support
        if support.has_bijection:
            return x
        return op.ceil(x) - 1 if support.is_discrete else x * (1 - op.sign(x) * math.ulp(1.0)) - MIN_NORMAL_FLOAT


@register_family
class Truncated(RangeRestrictedDistribution):
    """`d` given that it lies from `low` to `high`, both included."""

    d: Distribution
    low: Operand = declare_parameter(extended, default=None)
    high: Operand = declare_parameter(extended, default=None)

    @property
    def support(self) -> BoundedSupport:
        return self._restrict_support(Interval if self.d.support.has_bijection else ClippedInterval)

    def is_in_support(self, x: Operand) -> Operand:
        return super().is_in_support(x) & self.d.is_in_support(x)

    def _compute_log_mass(self, start: Operand, end: Operand) -> Operand:
        """log P(start < X ≤ end) under `d`, from whichever tail is the smaller."""
        if is_exactly(start, -math.inf):
            return self.d.compute_extended_log_tails(end)[0]
        log_cdf_start, log_sf_start = self.d.compute_extended_log_tails(start)
        if is_exactly(end, math.inf):
            return log_sf_start
        log_cdf_end, log_sf_end = self.d.compute_extended_log_tails(end)
        from_cdf = _compute_log_difference(log_cdf_end, log_cdf_start)
        from_sf = _compute_log_difference(log_sf_start, log_sf_end)
        return op.where(log_cdf_start < log_sf_start, from_cdf, from_sf)

    def compute_log_normalizer(self) -> Operand:
        return self._compute_log_mass(self._get_preceding_point(self.low), self.high)

    def iter_requirements(self) -> Iterator[ParameterRequirement]:
        yield from super().iter_requirements()
        yield ParameterRequirement(
            "low", self.low, self.compute_log_normalizer() > -math.inf, "the start of a range with positive probability"
        )

    def log_density(self, x: Operand) -> Operand:
        return self.d.log_density(x) - self.compute_log_normalizer()

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        log_normalizer = self.compute_log_normalizer()
        return self._compute_log_mass(self._get_preceding_point(self.low), x) - log_normalizer, self._compute_log_mass(
            x, self.high
        ) - log_normalizer

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        x = self.d.draw_samples(rng, shape)
        for _ in range(8):
            if (is_inside := self.is_in_support(x)).all():
                return x
            x = np.where(is_inside, x, self.d.draw_samples(rng, shape))
        return np.where(self.is_in_support(x), x, self._compute_quantile(np.log(rng.random(shape))))

    def _compute_quantile(self, log_probability: Operand) -> Operand:
        """Bisection over the doubles in their order as integers, which ends in 64 steps at any scale."""

        def reflect_negative_bits(bits: Operand) -> Operand:
            return np.where(bits < 0, np.iinfo(np.int64).min - bits, bits)

        infinity_bits = np.float64(math.inf).view(np.int64)
        low = np.full(np.shape(log_probability), -infinity_bits)
        high = np.full(np.shape(log_probability), infinity_bits)
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            is_upper_bound = (
                self.compute_extended_log_tails(reflect_negative_bits(middle).view(np.float64))[0] >= log_probability
            )
            low = np.where(is_upper_bound, low, middle)
            high = np.where(is_upper_bound, middle, high)
        return reflect_negative_bits(high).view(np.float64)


@register_family
class Censored(RangeRestrictedDistribution):
    """`d` clipped to `low` and `high`: a value at a bound scores the whole tail's mass."""

    d: Distribution
    low: Operand = declare_parameter(extended, default=None)
    high: Operand = declare_parameter(extended, default=None)

    @property
    def support(self) -> BoundedSupport:
        return self._restrict_support(ClippedInterval)

    def iter_requirements(self) -> Iterator[ParameterRequirement]:
        yield from super().iter_requirements()
        if self.d.support.is_discrete:
            for name, bound in (("low", self.low), ("high", self.high)):
                yield ParameterRequirement(name, bound, op.floor(bound) == bound, "an integer")

    def is_in_support(self, x: Operand) -> Operand:
        low, high = self._snap_bounds(x)
        return (x >= low) & (x <= high) & (self.d.is_in_support(x) | (x == low) | (x == high))

    def _snap_bounds(self, x: Operand) -> tuple[Operand, ...]:
        """`low` and `high`, equal to `x` wherever they differ from it only by rounding to float32 or float16."""
        is_continuous = not self.d.support.is_discrete
        return tuple(
            snap_interval_bound(bound, x, self.low, self.high)
            if is_continuous and not any(is_exactly(bound, exact) for exact in (0, -math.inf, math.inf))
            else bound
            for bound in (self.low, self.high)
        )

    def log_density(self, x: Operand) -> Operand:
        at_low = self.d.compute_extended_log_tails(self.low)[0]
        at_high = self.d.compute_extended_log_tails(self._get_preceding_point(self.high))[1]
        if self.d.support.is_discrete:  # equal bounds take both tails
            at_low = op.where(self.low == self.high, 0.0, at_low)
        low, high = self._snap_bounds(x)
        return op.where(x == low, at_low, op.where(x == high, at_high, self.d.log_density(x)))

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        return self.d.compute_extended_log_tails(x)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return np.clip(self.d.draw_samples(rng, shape), self.low, self.high)


@register_family
class Ordered(CompositeDistribution):
    """`d` with the site's last axis restricted to increasing order, and not renormalised."""

    d: Distribution

    @property
    def support(self) -> Increasing:
        if not _get_scalar_support(self, self.d).has_bijection:
            raise Error(f"Ordered needs a continuous distribution, not {type(self.d).__name__}")
        return Increasing(*_compute_outer_bounds(_get_scalar_support(self, self.d), keepdims=True))

    @property
    def is_normalized(self) -> bool:
        return False

    def resolve_batch_shape(self, shape: int | Sequence[int] | None) -> Shape:
        if not (batch_shape := super().resolve_batch_shape(shape)):
            raise Error("Ordered needs an axis to order: give the site a shape")
        return batch_shape

    def get_scored_shape(self, shape: Shape) -> Shape:
        if not shape:
            raise Error("Ordered needs an axis to order, but the value is a scalar")
        return super().get_scored_shape(shape)

    def is_in_support(self, x: Operand) -> Operand:
        return self.d.is_in_support(x) & np.expand_dims(self.support.contains(x), -1)

    def log_density(self, x: Operand) -> Operand:
        return self.d.log_density(x)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        x = self.d.draw_samples(rng, shape)
        if self.batch_shape[-1:] in ((), (1,)):  # the entries are exchangeable
            return np.sort(x, axis=-1)
        for _ in range(10_000):
            if (is_inside := self.is_in_support(x)).all():
                return x
            x = np.where(is_inside, x, self.d.draw_samples(rng, shape))
        raise Error("this Ordered cannot be drawn from: rejection sampling found no increasing draw in 10,000 tries")


@register_family
class MixtureSameFamily(CompositeDistribution):
    """A mixture over the last batch axis of `component_distribution`, with Categorical weights."""

    mixing_distribution: Distribution
    component_distribution: Distribution

    def _get_mixing_categorical(self) -> Categorical:
        if not isinstance(self.mixing_distribution, Categorical):
            raise Error("the mixing_distribution of MixtureSameFamily must be a Categorical")
        return self.mixing_distribution

    @property
    def event_shape(self) -> Shape:
        return self.component_distribution.event_shape

    @property
    def is_normalized(self) -> bool:
        return self.component_distribution.is_normalized

    @property
    def support(self) -> Support:
        component_support = self.component_distribution.support
        if (
            isinstance(component_support, BoundedSupport)
            and not component_support.event_ndim
            and (np.ndim(component_support.low) or np.ndim(component_support.high))
        ):
            return type(component_support)(*_compute_outer_bounds(component_support, keepdims=False))
        return component_support

    def _get_argument_batch_shape(self, name: str, value: Any) -> Shape:
        if name == "mixing_distribution":
            return self._get_mixing_categorical().batch_shape
        shape = value.batch_shape
        weight_count = self._get_mixing_categorical().category_count
        if shape[-1:] != (weight_count,):
            raise Error(f"MixtureSameFamily has {weight_count} weights, but its components have batch shape {shape}")
        return tuple(shape[:-1])

    def iter_requirements(self) -> Iterator[ParameterRequirement]:
        yield from self.mixing_distribution.iter_requirements()
        for requirement in self.component_distribution.iter_requirements():
            yield (
                requirement._replace(is_satisfied=np.all(requirement.is_satisfied, axis=-1))
                if np.ndim(requirement.is_satisfied)
                else requirement
            )

    def stack_distributions(self, distributions: Sequence[Self], batch_ndim: int) -> Self:
        return type(self)(
            self.mixing_distribution.stack_distributions(
                [mixture.mixing_distribution for mixture in distributions], batch_ndim
            ),
            self.component_distribution.stack_distributions(
                [mixture.component_distribution for mixture in distributions], batch_ndim + 1
            ),
        )

    def _add_component_axis(self, x: Operand) -> Operand:
        return np.expand_dims(x, -1 - len(self.event_shape))

    def is_in_support(self, x: Operand) -> Operand:
        return np.any(self.component_distribution.is_in_support(self._add_component_axis(x)), axis=-1)

    def log_density(self, x: Operand) -> Operand:
        components = self.component_distribution
        x = self._add_component_axis(x)
        return self._marginalize_components(op.where(components.is_in_support(x), components.log_density(x), -math.inf))

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        log_cdf, log_sf = self.component_distribution.compute_extended_log_tails(self._add_component_axis(x))
        return self._marginalize_components(log_cdf), self._marginalize_components(log_sf)

    def _marginalize_components(self, component_log_probs: Operand) -> Operand:
        return op.logsumexp(self._get_mixing_categorical().compute_log_masses() + component_log_probs, axis=-1)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        component_draws = self.component_distribution.draw_samples(
            rng, (*shape, self._get_mixing_categorical().category_count)
        )
        selected_indices = np.expand_dims(
            self._get_mixing_categorical().draw_samples(rng, shape), get_trailing_axes(1 + len(self.event_shape))
        )
        component_indices = np.arange(self._get_mixing_categorical().category_count).reshape(
            -1, *[1] * len(self.event_shape)
        )
        return np.sum(op.where(component_indices == selected_indices, component_draws, 0), axis=len(shape))
