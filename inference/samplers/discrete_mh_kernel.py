"""Metropolis updates of the discrete coordinates at the end of a point, applied between NUTS transitions."""

import math
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ..compiler.kernel_abi import Workspace, evaluate_log_density
from ..compiler.kernels.intrinsics import jit_nogil
from ..rewrites.markov_blankets import DiscreteUpdatePlan

_MAX_COLOR_COUNT_FOR_TWO_SWEEPS = 8
"""Up to this number of colors, a second sweep is cheap relative to a NUTS transition."""


class DiscreteSchedule(NamedTuple):
    order: NumpyArray
    """The indices of the discrete coordinates, sorted by color."""
    color_offsets: NumpyArray
    """The offset of each color in `order`, followed by the length of `order`."""
    low: NumpyArray
    high: NumpyArray
    step_widths: NumpyArray


def build_discrete_schedule(update_plan: DiscreteUpdatePlan | None) -> DiscreteSchedule | None:
    """Return None if there are no discrete updates, so that NUTS is compiled without them."""
    if update_plan is None:
        return None
    colors, low, high = update_plan[1:]
    order = np.argsort(colors, kind="stable")
    color_offsets = np.append(np.flatnonzero(np.diff(colors[order], prepend=-1)), len(order))
    return DiscreteSchedule(
        order, color_offsets, np.ascontiguousarray(low), np.ascontiguousarray(high), np.full(len(order), 5.0)
    )


@jit_nogil
def run_discrete_sweep(
    workspace: Workspace,
    schedule: DiscreteSchedule,
    rng: np.random.Generator,
    point: NumpyArray,
    gradient: NumpyArray,
    trial_point: NumpyArray,
    trial_gradient: NumpyArray,
    current_log_density: float,
) -> float:
    """Update `point` and `gradient` in place, and return the new log density.

    `trial_point` and `trial_gradient` are scratch buffers. For a discrete coordinate, the gradient element holds the
    log density of its Markov blanket.
    """
    order, color_offsets, low, high, widths = schedule
    discrete_offset = len(point) - len(order)
    is_stale = False
    for update_index in range(
        (2 if len(color_offsets) <= _MAX_COLOR_COUNT_FOR_TWO_SWEEPS else 1) * (len(color_offsets) - 1)
    ):
        begin = color_offsets[update_index % (len(color_offsets) - 1)]
        end = color_offsets[update_index % (len(color_offsets) - 1) + 1]
        for i in range(len(point)):
            trial_point[i] = point[i]
        for k in order[begin:end]:
            span = high[k] - low[k]
            move_selector = rng.random()
            if move_selector < 0.05:  # Two binary coordinates that always flipped would never change parity.
                continue
            if span < 3 or (span < 1e15 and move_selector < 0.5):
                candidate = low[k] + math.floor(rng.random() * span)
                candidate += candidate >= point[discrete_offset + k]
            else:
                step_length = (
                    1.0 if move_selector > 0.85 else 1.0 + math.floor(-widths[k] * math.log(1.0 - rng.random()))
                )
                candidate = point[discrete_offset + k] + (step_length if rng.random() < 0.5 else -step_length)
            trial_point[discrete_offset + k] = (
                candidate if low[k] <= candidate <= high[k] else point[discrete_offset + k]
            )
        is_single_element = end - begin == 1
        if is_stale:
            current_log_density = evaluate_log_density(workspace, point, gradient, not is_single_element)
        elif not is_single_element and update_index > 0:
            evaluate_log_density(workspace, point, gradient, True)
        trial_log_density = evaluate_log_density(workspace, trial_point, trial_gradient, not is_single_element)
        for k in order[begin:end]:
            if math.log(1.0 - rng.random()) < (
                trial_log_density - current_log_density
                if is_single_element
                else trial_gradient[discrete_offset + k] - gradient[discrete_offset + k]
            ):
                point[discrete_offset + k] = trial_point[discrete_offset + k]
                current_log_density = trial_log_density
        is_stale = not is_single_element
    # A joint move of two coordinates can preserve a constraint, such as a known total, that single moves violate.
    if len(order) > 1:
        current_log_density = (
            evaluate_log_density(workspace, point, gradient, False) if is_stale else current_log_density
        )
        for i in range(len(point)):
            trial_point[i] = point[i]
        k = int(rng.random() * len(order))
        for _ in range(2):
            k = (k + 1 + int(rng.random() * (len(order) - 1))) % len(order)
            trial_point[discrete_offset + k] += 1.0 if rng.random() < 0.5 else -1.0
            current_log_density = (
                current_log_density if low[k] <= trial_point[discrete_offset + k] <= high[k] else math.inf
            )
        if (
            math.log(1.0 - rng.random())
            < evaluate_log_density(workspace, trial_point, trial_gradient, False) - current_log_density
        ):
            for i in range(discrete_offset, len(point)):
                point[i] = trial_point[i]
    return evaluate_log_density(workspace, point, gradient, True)
