"""Metropolis-Hastings proposals over traces (after Wingate, Stuhlmüller and Goodman 2011).

A proposal edits some sites and runs the model again. Every other site keeps its value if it had one of the same kind,
and is drawn afresh if not. The acceptance ratio counts the fresh draws, and the ones that the reverse move would make.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...runtime.array_types import Operand
from ...runtime.distributions import Distribution
from ...runtime.distributions.base import get_trailing_axes
from ...runtime.errors import Error
from ...runtime.execution import ExecutionHandler, ZeroDensityError, draw_prior, has_partially_missing_event
from ...runtime.model import Program
from ...runtime.operations import Shape
from ...runtime.sites import Address
from ...runtime.supports import CountVectors, Integers
from ...runtime.trace import Trace, TraceEntry
from .line_budget import LineBudget
from .tail_guard import TailGuard

SiteEdit = Callable[[TraceEntry, Distribution], tuple[Operand, float]]
"""From the old visit and the new distribution: the new value, and the log of reverse over forward density."""


class ChainContext(NamedTuple):
    program: Program
    rng: np.random.Generator
    is_unread: Callable[[TraceEntry], bool]
    """Whether the model never reads the missing values of an observation."""


def _can_draw_from_prior(visit: TraceEntry, distribution: Distribution) -> bool:
    return distribution.is_normalized and not (
        visit.missing_mask is not None
        and distribution.event_shape
        and has_partially_missing_event(distribution, visit.missing_mask)
    )


def build_latent_mask(visit: TraceEntry, free_shape: Shape) -> Operand:
    """Return a mask of the latent unconstrained elements: all of them, or those of an observation's missing values."""
    assert visit.dist is not None
    if visit.missing_mask is None:
        return np.ones(free_shape, bool)
    return np.broadcast_to(
        np.any(visit.missing_mask, axis=get_trailing_axes(visit.dist.support.event_ndim), keepdims=True), free_shape
    )


def constrain_site_value(
    visit: TraceEntry, distribution: Distribution, unconstrained_value: Operand
) -> tuple[Operand, float]:
    value, terms = distribution.support.constrain(unconstrained_value)
    if visit.missing_mask is not None and np.ndim(terms):
        terms = np.where(
            np.any(visit.missing_mask, axis=tuple(range(np.ndim(terms), visit.missing_mask.ndim))), terms, 0.0
        )
    return value, float(np.sum(terms))


def draw_fresh_value(visit: TraceEntry, distribution: Distribution, batch: Shape, rng: np.random.Generator) -> Operand:
    """Draw from the prior or, if it has no sampler, from a standard Cauchy in the unconstrained space."""
    if _can_draw_from_prior(visit, distribution):
        return draw_prior(distribution, rng, batch)
    return distribution.support.constrain(
        rng.standard_cauchy(distribution.support.get_unconstrained_shape(batch + distribution.event_shape))
    )[0]


def compute_fresh_log_density(visit: TraceEntry) -> float:
    """Return the log density of `visit.value` under `draw_fresh_value`."""
    distribution = visit.dist
    assert distribution is not None
    if not _can_draw_from_prior(visit, distribution):
        unconstrained_value = distribution.support.unconstrain(visit.value)
        terms = -np.log1p(np.square(unconstrained_value)) - math.log(math.pi)
        return (
            float(np.sum(terms, where=build_latent_mask(visit, np.shape(unconstrained_value))))
            - constrain_site_value(visit, distribution, unconstrained_value)[1]
        )
    if visit.missing_mask is None:
        return visit.log_prob
    return float(
        np.sum(
            distribution.log_prob(visit.value),
            where=np.any(visit.missing_mask, axis=get_trailing_axes(len(distribution.event_shape))),
        )
    )


class ProposalHandler(ExecutionHandler):
    def __init__(
        self, context: ChainContext, old: Trace, edits: Mapping[Address, SiteEdit], *, refresh: bool = False
    ) -> None:
        """With `refresh`, a site whose distribution has changed is drawn afresh, which moves a chain as a whole."""
        super().__init__(context.program)
        self.context = context
        self.old_trace = old
        self.edits = edits
        self.refresh = refresh
        self.reused_addresses: set[Address] = set()
        self.log_ratio = 0.0
        self.guard: TailGuard | None = None
        self.budget = LineBudget()
        self.suspects: dict[Address, Operand] = {}
        """The edited values for which `guard` required a line budget."""

    def execute_program(self) -> Trace:
        with self.budget:
            return super().execute_program()

    def _handle_exception(self, error: Exception) -> None:
        """Under a line budget, exhausting the stack or the memory counts as exceeding the budget."""
        if self.budget.is_started and isinstance(error, RecursionError | MemoryError):
            self.budget.is_exceeded = True
            self.trace.zero_density_cause = Error(f"the run raised {type(error).__name__}")
        else:
            super()._handle_exception(error)

    def should_impute(self, visit: TraceEntry) -> bool:
        return not self.context.is_unread(visit)

    def choose_value(self, visit: TraceEntry, distribution: Distribution, batch: Shape) -> Operand:
        old = self.old_trace.entries.get(visit.address)
        edit = self.edits.get(visit.address)
        if old is None or not _has_same_base_measure(old, visit, distribution, batch):
            if edit:
                raise ZeroDensityError("the support or the shape of the edited site has changed")
            return draw_fresh_value(visit, distribution, batch, self.context.rng)
        assert old.dist is not None
        if self.refresh and not edit and not distribution.is_equal_to(old.dist):
            return draw_fresh_value(visit, distribution, batch, self.context.rng)
        self.reused_addresses.add(visit.address)
        if not edit:
            return old.value
        if distribution.is_normalized and (problem := distribution.describe_invalid_parameter()):
            raise ZeroDensityError(problem)
        value, log_ratio = edit(old, distribution)
        self.log_ratio += log_ratio
        if self.guard is not None and self.guard.check_value(old, distribution, value, log_ratio):
            self.suspects[visit.address], self.budget.max_lines = value, self.guard.max_lines
            self.budget.start()
        return value

    def compute_log_proposal_ratio(self) -> float:
        """The log of reverse over forward density, once the new trace has been scored."""
        if not self.reused_addresses.issuperset(self.edits):
            return -math.inf
        log_reverse_density, log_forward_density = (
            sum(
                compute_fresh_log_density(visit)
                for address, visit in trace.entries.items()
                if visit.is_latent and address not in self.reused_addresses
            )
            for trace in (self.old_trace, self.trace)
        )
        return self.log_ratio + log_reverse_density - log_forward_density


def _has_same_base_measure(old: TraceEntry, new: TraceEntry, distribution: Distribution, batch: Shape) -> bool:
    """Whether the two densities are with respect to one measure. The answer is the same in both directions."""
    if (
        not old.is_latent
        or old.dist is None
        or old.shape != batch + distribution.event_shape
        or not np.array_equal(old.missing_mask, new.missing_mask)
    ):
        return False
    old_support = old.dist.support
    new_support = distribution.support
    # The atoms of a censored latent move with its bounds.
    return type(old_support) is type(new_support) and (
        new_support.has_bijection or new_support.is_discrete or distribution.is_equal_to(old.dist)
    )


def count_latent_elements(visit: TraceEntry) -> int:
    return max(int(np.size(visit.value) if visit.missing_mask is None else visit.missing_mask.sum()), 1)


def _choose_random_index(mask: Operand, rng: np.random.Generator) -> tuple[int, ...]:
    indices = np.flatnonzero(mask)
    return (
        tuple(np.unravel_index(indices[rng.integers(len(indices))], mask.shape)) if mask.ndim and len(indices) else ()
    )


def build_prior_redraw_edit(rng: np.random.Generator) -> SiteEdit:
    """Draws one entry of the batch from its prior."""

    def apply_edit(old: TraceEntry, distribution: Distribution) -> tuple[Operand, float]:
        assert old.dist is not None
        if not (_can_draw_from_prior(old, distribution) and _can_draw_from_prior(old, old.dist)):
            raise ZeroDensityError("this prior cannot be drawn from")
        event_axes = get_trailing_axes(len(distribution.event_shape))
        movable = np.any(np.ones(old.shape, bool) if old.missing_mask is None else old.missing_mask, axis=event_axes)
        index = _choose_random_index(movable, rng)
        value = np.array(old.value)
        value[index] = np.asarray(distribution.draw_samples(rng, movable.shape))[index]
        reverse, forward = (
            np.broadcast_to(prior.log_prob(site_value), movable.shape)[index]
            for prior, site_value in ((old.dist, old.value), (distribution, value))
        )
        return value, float(reverse - forward)

    return apply_edit


def build_random_walk_edit(rng: np.random.Generator, step: float) -> SiteEdit:
    """Return a symmetric step of one unconstrained or integer element, or a transfer between two category counts."""

    def apply_edit(old: TraceEntry, distribution: Distribution) -> tuple[Operand, float]:
        assert old.dist is not None
        support = distribution.support
        noise = step * rng.standard_normal()
        if not support.is_discrete:
            unconstrained_value = np.array(old.dist.support.unconstrain(old.value))
            old_log_jacobian = constrain_site_value(old, old.dist, unconstrained_value)[1]
            unconstrained_value[_choose_random_index(build_latent_mask(old, unconstrained_value.shape), rng)] += noise
            value, new_log_jacobian = constrain_site_value(old, distribution, unconstrained_value)
            return value, new_log_jacobian - old_log_jacobian
        value = np.array(old.value)
        jump = math.copysign(1 + math.floor(abs(noise)), noise)
        index: Any = _choose_random_index(
            np.ones(old.shape, bool) if old.missing_mask is None else old.missing_mask, rng
        )
        value[index] += jump
        if isinstance(support, CountVectors):
            value[(*index[:-1], rng.integers(old.shape[-1]))] -= jump
        elif isinstance(support, Integers) and distribution.is_equal_to(old.dist):  # A finite range wraps around.
            low, high = (np.broadcast_to(end, old.shape)[index] for end in (support.low, support.high))
            value[index] = low + (value[index] - low) % (high - low + 1) if high - low < math.inf else value[index]
        return value, 0.0

    return apply_edit
