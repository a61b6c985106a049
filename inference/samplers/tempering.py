"""The adaptive tempering loop (Del Moral, Doucet and Jasra 2006), its temperature schedule and its diagnostics."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.operations import logsumexp
from ..base.events import Event
from ..base.messages import Code
from ..statistics.weight_diagnostics import compute_relative_ess, compute_weight_ess

_MAX_STAGE_COUNT = 200
_MIN_DISTINCT_FRACTION = 0.5


class TemperingKernel(Protocol):
    """Holds equally weighted particles, which start as draws from a reference distribution."""

    def get_log_ratios(self) -> NumpyArray:
        """Return the target's log density minus the reference's, for each particle."""

    def move_particles(self, parents: NumpyArray, inverse_temperature: float) -> None:
        """Replace the particles by copies of `parents`, and apply MCMC moves at `inverse_temperature`."""


class TemperingSummary(NamedTuple):
    log_evidence: float
    stage_count: int
    """If it equals `_MAX_STAGE_COUNT`, the last stage went directly to an inverse temperature of 1."""
    min_ess: float
    """The lowest ESS of the incremental weights of any stage."""


def run_tempering(kernel: TemperingKernel, min_relative_ess: float, rng: np.random.Generator) -> TemperingSummary:
    """Raise the inverse temperature from 0 to 1, in stages whose weights keep a relative ESS of `min_relative_ess`."""
    from ..statistics.resampling import draw_parent_indices  # It imports numba.

    inverse_temperature = 0.0
    log_evidence = 0.0
    stage_ess: list[float] = []
    while inverse_temperature < 1:
        log_ratios = kernel.get_log_ratios()
        is_last_stage = len(stage_ess) + 1 >= _MAX_STAGE_COUNT
        inverse_temperature, increment = choose_next_temperature(
            inverse_temperature, log_ratios, min_relative_ess, is_last_stage=is_last_stage
        )
        log_weights = increment * log_ratios
        stage_ess.append(compute_weight_ess(log_weights))
        log_evidence += float(logsumexp(log_weights)) - math.log(len(log_weights))
        kernel.move_particles(
            draw_parent_indices(log_weights, len(log_weights), "systematic", rng), inverse_temperature
        )
    return TemperingSummary(log_evidence, len(stage_ess), min(stage_ess))


def choose_next_temperature(
    inverse_temperature: float,
    log_ratios: NumpyArray,
    min_relative_ess: float,
    log_weights: NumpyArray | float = 0.0,
    *,
    is_last_stage: bool,
) -> tuple[float, float]:
    """Return the next inverse temperature, which is exactly 1 in the last stage, and the increment that reaches it."""
    increment = remainder = 1 - inverse_temperature
    if not is_last_stage:
        increment = find_temperature_increment(log_ratios, remainder, min_relative_ess, log_weights)
    return min(inverse_temperature + increment, 1.0) if increment < remainder else 1.0, increment


def find_temperature_increment(
    log_ratios: NumpyArray, max_increment: float, min_relative_ess: float, log_weights: NumpyArray | float = 0.0
) -> float:
    """Bisect for the largest increment at which `log_weights + find_increment * log_ratios` keeps `min_relative_ess`.

    Particles of zero weight or zero density are ignored, since no increment would preserve them.
    """
    is_positive = log_ratios + log_weights > -np.inf
    previous_log_weights = np.broadcast_to(log_weights, log_ratios.shape)[is_positive]
    log_ratios = log_ratios[is_positive]

    def is_acceptable(increment: float) -> bool:
        return compute_relative_ess(previous_log_weights + increment * log_ratios) >= min_relative_ess

    if is_acceptable(max_increment):
        return max_increment
    low = 0.0
    high = max_increment
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if is_acceptable(middle) else (low, middle)
    return high


def check_distinct_particles(distinct_counts: Iterable[int], particle_count: int) -> list[Event]:
    """Report a run with few distinct particles, since R-hat and the ESS take duplicates for independent draws."""
    if (distinct_count := min(distinct_counts)) < _MIN_DISTINCT_FRACTION * particle_count:
        return [Event(Code.FEW_DISTINCT_PARTICLES, distinct_count=distinct_count, particle_count=particle_count)]
    return []
