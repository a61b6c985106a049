"""Sets of values: the support of a distribution or the domain of a parameter.

A continuous support also has a bijection from the unconstrained space in which samplers work.
Its bounds may be symbolic, so that they can depend on other sites.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from . import linalg
from . import operations as op
from .array_types import Operand
from .operations import Shape, Symbolic

SUM_TOLERANCE = 1e-5
"""The largest accepted deviation of the sum of a simplex from 1. It admits float32 inputs."""


class Support:
    is_discrete: ClassVar[bool] = False
    has_bijection: ClassVar[bool] = True
    """Whether `constrain` exists and its image has probability 1."""
    event_ndim: ClassVar[int] = 0
    """The number of trailing axes that `contains` reduces."""

    def contains(self, x: Operand) -> Operand:
        raise NotImplementedError

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        """The shape of the unconstrained representation of a value of shape `shape`."""
        return shape

    def constrain(self, unconstrained: Operand) -> tuple[Any, Operand]:
        """The value, of the same type as `unconstrained`, and terms that sum to the log Jacobian determinant."""
        raise NotImplementedError

    def unconstrain(self, x: Operand) -> Operand:
        raise NotImplementedError


def _format_bound(bound: Operand) -> str:
    return "…" if isinstance(bound, Symbolic) or np.size(bound) != 1 else f"{np.asarray(bound).item():g}"


def is_exactly(bound: Operand, number: float) -> bool:
    """Whether `bound` is a concrete scalar equal to `number`."""
    return isinstance(bound, (float, int)) and bound == number


def can_be_rounded(bound: Operand) -> bool:
    """False if `bound` is one infinite number or multiple of 1/16, which float32 data at that bound equal exactly."""
    return not isinstance(bound, (float, int)) or (math.isfinite(bound) and 16 * bound % 1 != 0)


def snap_interval_bound(bound: Operand, x: Operand, low: Operand, high: Operand) -> Operand:
    """`op.snap_bound`, except where it would move `bound` by more than a thousandth of the width `high - low`."""
    snapped = op.snap_bound(bound, x)
    if snapped is bound or is_exactly(low, -math.inf) or is_exactly(high, math.inf):
        return snapped
    with np.errstate(invalid="ignore"):  # an infinite `bound` gives NaN, which selects `bound`
        return op.where(abs(snapped - bound) <= 1e-3 * (high - low), snapped, bound)


def _select_branch(condition: Operand, if_true: Callable[[], Operand], if_false: Callable[[], Operand]) -> Operand:
    """`where` over tuples. If `condition` is a concrete boolean, only the selected branch is evaluated."""
    if isinstance(condition, bool | np.bool_):
        return if_true() if condition else if_false()
    return tuple(
        op.where(condition, true_value, false_value)
        for true_value, false_value in zip(if_true(), if_false(), strict=True)
    )


@dataclass(frozen=True, eq=False)
class BoundedSupport(Support):
    low: Operand = -math.inf
    high: Operand = math.inf

    def select_by_bounds(
        self,
        both: Callable[[], Operand],
        low_only: Callable[[], Operand],
        high_only: Callable[[], Operand],
        neither: Callable[[], Operand],
    ) -> Operand:
        """Selects, for each entry, the result of the function that matches which bounds are finite."""
        has_high = self.high < math.inf
        return _select_branch(
            self.low > -math.inf,
            lambda: _select_branch(has_high, both, low_only),
            lambda: _select_branch(has_high, high_only, neither),
        )


@dataclass(frozen=True, eq=False)
class Interval(BoundedSupport):
    open_low: bool = False
    open_high: bool = False

    def contains(self, x: Operand) -> Operand:
        is_above_low = x > self.low if self.open_low or is_exactly(self.low, -math.inf) else x >= self.low
        is_below_high = x < self.high if self.open_high or is_exactly(self.high, math.inf) else x <= self.high
        if is_above_low is not np.True_ and not self.open_low and can_be_rounded(self.low):
            is_above_low = (
                x >= snap_interval_bound(self.low, x, self.low, self.high)
                if isinstance(is_above_low, Symbolic) or not np.all(is_above_low)
                else is_above_low
            )
        if is_below_high is not np.True_ and not self.open_high and can_be_rounded(self.high):
            is_below_high = (
                x <= snap_interval_bound(self.high, x, self.low, self.high)
                if isinstance(is_below_high, Symbolic) or not np.all(is_below_high)
                else is_below_high
            )
        if isinstance(self.low, np.ndarray) or isinstance(self.high, np.ndarray):  # some of the bounds may be infinite
            return is_above_low & is_below_high & (abs(x) < math.inf)
        return is_above_low & is_below_high

    def constrain(self, unconstrained: Operand) -> tuple[Any, Operand]:
        low = self.low
        high = self.high
        value, log_jacobian = self.select_by_bounds(
            lambda: (
                low + (high - low) * op.expit(unconstrained),
                op.log(high - low) + unconstrained - 2 * op.softplus(unconstrained),
            ),
            lambda: (low + op.exp(unconstrained), unconstrained),
            lambda: (high - op.exp(unconstrained), unconstrained),
            lambda: (unconstrained, 0.0),
        )
        return value, log_jacobian

    def unconstrain(self, x: Operand) -> Operand:
        return self.select_by_bounds(
            lambda: (op.log(x - self.low) - op.log(self.high - x),),
            lambda: (op.log(x - self.low),),
            lambda: (op.log(self.high - x),),
            lambda: (x,),
        )[0]

    def __str__(self) -> str:
        if is_exactly(self.high, math.inf) and is_exactly(self.low, -math.inf):
            return "real"
        if is_exactly(self.high, math.inf) and is_exactly(self.low, 0):
            return "positive" if self.open_low else "non-negative"
        left = "(" if self.open_low or is_exactly(self.low, -math.inf) else "["
        right = ")" if self.open_high or is_exactly(self.high, math.inf) else "]"
        return f"in {left}{_format_bound(self.low)}, {_format_bound(self.high)}{right}"


@dataclass(frozen=True, eq=False)
class ClippedInterval(Interval):
    """An interval with point masses at its bounds, so that it has no bijection from the reals."""

    has_bijection: ClassVar[bool] = False


@dataclass(frozen=True, eq=False)
class Integers(BoundedSupport):
    is_discrete: ClassVar[bool] = True
    has_bijection: ClassVar[bool] = False

    def contains(self, x: Operand) -> Operand:
        return (x >= self.low) & (x <= self.high) & (x % 1 == 0)

    def __str__(self) -> str:
        if is_exactly(self.high, math.inf):
            return "an integer" + ("" if is_exactly(self.low, -math.inf) else f" from {_format_bound(self.low)}")
        return f"an integer in {_format_bound(self.low)}..{_format_bound(self.high)}"


class ExtendedReals(Support):
    """The reals with both infinities, as for logits and bounds."""

    def contains(self, x: Operand) -> Operand:
        return ~op.isnan(x)

    def __str__(self) -> str:
        return "a number"


@dataclass(frozen=True, eq=False)
class CountVectors(Support):
    total: Operand
    is_discrete: ClassVar[bool] = True
    has_bijection: ClassVar[bool] = False
    event_ndim: ClassVar[int] = 1

    def contains(self, x: Operand) -> Operand:
        return np.all(non_negative_integers.contains(x), axis=-1) & (np.sum(x, axis=-1) == self.total)

    def __str__(self) -> str:
        return f"counts that sum to {_format_bound(self.total)}"


def _add_zero_sum_entry(unconstrained: Operand) -> Operand:
    """A Householder reflection: an isometry from n − 1 dimensions onto the n-vectors that sum to zero."""
    n = np.shape(unconstrained)[-1] + 1
    total = np.sum(unconstrained, axis=-1, keepdims=True)
    return np.concatenate([unconstrained - total / (n + math.sqrt(n)), -total / math.sqrt(n)], axis=-1)


def _drop_zero_sum_entry(x: Operand) -> Operand:
    return x[..., :-1] - x[..., -1:] / (1 + math.sqrt(np.shape(x)[-1]))


@dataclass(frozen=True)
class ZeroSum(Support):
    event_ndim: int = field(default=1)  # type: ignore[misc]

    def contains(self, x: Operand) -> Operand:
        axes = tuple(range(-self.event_ndim, 0))
        excess = sum(np.sum(abs(np.sum(x, axis=axis, keepdims=True)), axis=axes) for axis in axes)
        return excess < SUM_TOLERANCE * (1 + np.sum(abs(x), axis=axes))

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        return shape[: -self.event_ndim] + tuple(n - 1 for n in shape[-self.event_ndim :])

    def constrain(self, unconstrained: Operand) -> tuple[Any, Operand]:
        return self._apply_along_event_axes(_add_zero_sum_entry, unconstrained), 0.0

    def unconstrain(self, x: Operand) -> Operand:
        return self._apply_along_event_axes(_drop_zero_sum_entry, x)

    def _apply_along_event_axes(self, function: Callable[[Operand], Operand], x: Operand) -> Operand:
        for axis in range(-self.event_ndim, 0):
            x = np.swapaxes(function(np.swapaxes(x, axis, -1)), axis, -1)
        return x

    def __str__(self) -> str:
        return "summing to zero"


class Simplex(Support):
    event_ndim: ClassVar[int] = 1

    def contains(self, x: Operand) -> Operand:
        return np.all(x >= 0, axis=-1) & (abs(np.sum(x, axis=-1) - 1) <= SUM_TOLERANCE)

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, unconstrained: Operand) -> tuple[Any, Operand]:
        """The inverse isometric log-ratio transform, which treats all entries alike."""
        log_values = op.log_softmax(_add_zero_sum_entry(unconstrained), axis=-1)
        return op.exp(log_values), np.sum(log_values, axis=-1) + 0.5 * math.log(np.shape(log_values)[-1])

    def unconstrain(self, x: Operand) -> Operand:
        log_values = op.log(x)
        return _drop_zero_sum_entry(log_values - np.mean(log_values, axis=-1, keepdims=True))

    def __str__(self) -> str:
        return "a simplex (non-negative, summing to 1)"


@dataclass(frozen=True, eq=False)
class Increasing(BoundedSupport):
    """Increasing along the last axis. The bounds do not vary along it."""

    event_ndim: ClassVar[int] = 1

    def contains(self, x: Operand) -> Operand:
        is_increasing = np.all(x[..., 1:] > x[..., :-1], axis=-1)
        return is_increasing & np.all(Interval(self.low, self.high).contains(x), axis=-1)

    def constrain(self, unconstrained: Operand) -> tuple[Any, Operand]:
        low, high, size = self.low, self.high, np.shape(unconstrained)[-1]
        increments, is_after_first = op.exp(unconstrained), np.arange(size) > 0

        def constrain_between_bounds() -> tuple[Operand, Operand]:
            total = 1 + np.sum(increments, axis=-1, keepdims=True)
            log_jacobian = unconstrained + op.log(high - low) - (size + 1) / size * op.log(total)
            return low + (high - low) * linalg.cumsum(increments) / total, log_jacobian

        value, log_jacobian = self.select_by_bounds(
            constrain_between_bounds,
            lambda: (low + linalg.cumsum(increments), unconstrained),
            lambda: (high - linalg.cumsum(increments)[..., ::-1], unconstrained),
            lambda: (
                linalg.cumsum(op.where(is_after_first, increments, unconstrained)),
                op.where(is_after_first, unconstrained, 0.0),
            ),
        )
        return value, log_jacobian

    def unconstrain(self, x: Operand) -> Operand:
        return self.select_by_bounds(
            lambda: (op.log(np.diff(x - self.low, prepend=0) / (self.high - x[..., -1:])),),
            lambda: (op.log(np.diff(x - self.low, prepend=0)),),
            lambda: (op.log(np.diff(self.high - x[..., ::-1], prepend=0)),),
            lambda: (np.concatenate([x[..., :1], op.log(np.diff(x))], axis=-1),),
        )[0]

    def __str__(self) -> str:
        return f"increasing and {Interval(self.low, self.high)}"


class LowerTriangular(Support):
    event_ndim: ClassVar[int] = 2

    def contains(self, x: Operand) -> Operand:
        lower_mask = np.tri(np.shape(x)[-1], dtype=bool)
        is_triangular = np.all(op.where(lower_mask, abs(x) < math.inf, x == 0), axis=(-2, -1))
        return is_triangular & np.all(linalg.get_diagonal(x) > 0, axis=-1)

    def __str__(self) -> str:
        return "lower triangular with a positive diagonal"


class CorrelationCholesky(LowerTriangular):
    def contains(self, x: Operand) -> Operand:
        return super().contains(x) & np.all(abs(np.sum(x * x, axis=-1) - 1) <= SUM_TOLERANCE, axis=-1)

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)

    def constrain(self, unconstrained: Operand) -> tuple[Any, Operand]:
        """Each entry is the fraction tanh(`unconstrained`) of the remaining norm of its row."""
        size = (1 + math.isqrt(1 + 8 * np.shape(unconstrained)[-1])) // 2
        lower_mask = np.tri(size, k=-1, dtype=bool)
        angle = op.where(
            lower_mask, unconstrained[..., np.maximum(np.cumsum(lower_mask).reshape(size, size) - 1, 0)], 0.0
        )
        log_remaining_fraction = op.where(
            lower_mask, 2 * (math.log(2) - angle - op.softplus(-2 * angle)), 0.0
        )  # log(1 − tanh²)
        log_remaining_norm = 0.5 * (linalg.cumsum(log_remaining_fraction) - log_remaining_fraction)
        return (op.tanh(angle) + np.eye(size)) * op.exp(log_remaining_norm), op.where(
            lower_mask, log_remaining_fraction + log_remaining_norm, 0.0
        )

    def unconstrain(self, x: Operand) -> Operand:
        remaining_norm = op.sqrt(linalg.cumsum(x[..., ::-1] ** 2)[..., ::-1])
        rows, columns = np.tril_indices(np.shape(x)[-1], -1)
        return op.arctanh(x[..., rows, columns] / remaining_norm[..., rows, columns])

    def __str__(self) -> str:
        return "the Cholesky factor of a correlation matrix"


class PositiveDefinite(Support):
    event_ndim: ClassVar[int] = 2

    def contains(self, x: Operand) -> Operand:
        variances = linalg.get_diagonal(x)
        tolerance = SUM_TOLERANCE * (variances[..., :, None] + variances[..., None, :])
        is_symmetric = np.all(abs(x - linalg.transpose_matrix(x)) <= tolerance, axis=(-2, -1))
        return is_symmetric & np.all(linalg.get_diagonal(linalg.cholesky(x)) > 0, axis=-1)

    def __str__(self) -> str:
        return "symmetric and positive definite"


real = Interval()
extended = ExtendedReals()
positive = Interval(0.0, open_low=True)
non_negative = Interval(0.0)
probability = Interval(0.0, 1.0)
open_unit = Interval(0.0, 1.0, open_low=True, open_high=True)
integers = Integers()
non_negative_integers = Integers(0)
binary = Integers(0, 1)
simplex = Simplex()
