"""Rejects a proposal far in the prior's tail before the model spends unbounded time or memory on it.

A latent may set a loop's length, an array's size or a recursion's depth. The prior alone cannot reject a value, since
the likelihood may outweigh it. So a value is *suspect* only if it is outside the range that the chain has visited at
its site, is not close to the current value, and lowers the log prior by more than `MAX_LOG_PRIOR_DROP`. A suspect
value runs under a line budget, and gets the ordinary Metropolis-Hastings test if the run ends within it. It is
rejected without a run if it lies beyond one that exceeded the budget, or is `_MAX_GROWTH` times larger than any visited
value: a line budget cannot interrupt a single call such as `np.arange(n)`.

Detailed balance is exact within the visited range, which only grows. The mass outside the range of n effective draws
is O(1/n), below the Monte Carlo error of O(1/√n). Moves that are close to the current value are never rejected here, so
the range grows geometrically toward a posterior in the prior's tail.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...runtime.array_types import Operand
from ...runtime.distributions import Distribution
from ...runtime.execution import ZeroDensityError
from ...runtime.sites import Address
from ...runtime.trace import TraceEntry

MAX_LOG_PRIOR_DROP = 5.0
MIN_LINE_BUDGET = 20_000
_LINE_BUDGET_FACTOR = 10
_MAX_GROWTH = 100
_MAX_RELATIVE_STEP = 0.25

type Interval = tuple[float, float]


def _get_extremes(value: Operand) -> Interval:
    return (float(value.min()), float(value.max())) if getattr(value, "ndim", 0) else (float(value), float(value))


@dataclass(slots=True)
class _SiteRange:
    """The range over all elements of one site."""

    low: float = math.inf
    high: float = -math.inf
    """The values that the chain has visited, or that have run within the line budget."""
    max_visited_magnitude: float = 0.0
    lower_limit: float = -math.inf
    upper_limit: float = math.inf
    """The nearest values that exceeded the line budget."""

    def include(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)


class TailGuard:
    """The state of one chain's guard."""

    def __init__(self) -> None:
        self.max_lines = MIN_LINE_BUDGET
        self._ranges = defaultdict[Address, _SiteRange](_SiteRange)

    def check_value(
        self, old_entry: TraceEntry, distribution: Distribution, value: Operand, log_proposal_ratio: float
    ) -> bool:
        """Whether the move from `old_entry` to `value` needs a line budget. Raises `ZeroDensityError` to reject it."""
        if 0 in old_entry.shape:
            return False
        site = self._ranges[old_entry.address]
        (old_low, old_high) = _get_extremes(old_entry.value)
        site.include(old_low, old_high)
        site.max_visited_magnitude = max(site.max_visited_magnitude, -old_low, old_high)
        low, high = _get_extremes(value)
        if site.low <= low and high <= site.high:
            return False
        if np.all(
            np.abs(value - old_entry.value)
            <= np.maximum(_MAX_RELATIVE_STEP * np.abs(old_entry.value), distribution.support.is_discrete)
        ):
            return False
        log_prior_ratio = float(np.sum(distribution.log_prob(value))) - old_entry.log_prob + log_proposal_ratio
        # `Run` itself rejects a value outside the support.
        if not log_prior_ratio < -MAX_LOG_PRIOR_DROP or not np.all(distribution.is_in_support(value)):
            return False
        if (
            max(-low, high) > _MAX_GROWTH * (1 + site.max_visited_magnitude)
            or (low < site.low and low <= site.lower_limit)
            or (high > site.high and high >= site.upper_limit)
        ):
            raise ZeroDensityError("the proposed value is too far in the tail of its prior")
        return True

    def record_completion(self, suspects: dict[Address, Operand]) -> None:
        """A run with these suspect values ended within the line budget."""
        for address, value in suspects.items():
            self._ranges[address].include(*_get_extremes(value))

    def record_overrun(self, suspects: dict[Address, Operand], current_line_count: int) -> None:
        """A run with these suspect values exceeded the budget. The current state takes `current_line_count` lines."""
        if 2 * current_line_count > self.max_lines:  # the budget was too small for this model
            self.max_lines = _LINE_BUDGET_FACTOR * current_line_count
            for site in self._ranges.values():
                site.lower_limit = -math.inf
                site.upper_limit = math.inf
        elif len(suspects) == 1:  # otherwise it is unknown which value was the cause
            ((address, value),) = suspects.items()
            site = self._ranges[address]
            (low, high) = _get_extremes(value)
            site.lower_limit = low if low < site.low else site.lower_limit
            site.upper_limit = high if high > site.high else site.upper_limit
