"""Local maximisation of a density that may have discrete coordinates, from many starting points at once."""

import math
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ..density.target import Target
from ..parallel.thread_pool import ThreadPool
from .lbfgs import maximize_lbfgs

_MAX_ROUND_COUNT = 20
_MAX_CONTINUOUS_STEP_COUNT = 40
_STEP_COUNT_PER_ROUND = 10
_MAX_STEP_EXPONENT = 20
_MIN_GAIN = 0.05
_BUDGET_NS = 2e8
"""For the discrete updates, by the estimated cost of a point."""


class Optima(NamedTuple):
    points: NumpyArray
    log_masses: NumpyArray
    """The log densities, plus the log of each discrete coordinate's conditional width."""


def maximize_mixed(
    target: Target, starts: NumpyArray, workers: ThreadPool, is_free: NumpyArray | bool = True
) -> Optima:
    """Alternate discrete line searches with L-BFGS. Only coordinates that are true in `is_free` move."""
    is_free = np.broadcast_to(is_free, starts.shape)
    first = target.density.continuous_size
    updates = target.density.discrete_updates
    if updates is None:
        return Optima(*maximize_lbfgs(target, starts, workers, is_free, _MAX_CONTINUOUS_STEP_COUNT)[:2])
    is_continuous = is_free & (np.arange(target.size) < first)
    points = starts.copy()
    log_densities = target.compute_log_densities(starts, workers)
    log_widths = np.zeros((len(points), target.size - first))
    max_step = min(float((updates.high - updates.low).max()), 2.0**_MAX_STEP_EXPONENT)
    spent_ns = 0.0
    for _ in range(_MAX_ROUND_COUNT):
        previous_points = points.copy()
        previous_log_densities = log_densities
        sizes = 2.0 ** np.arange(math.floor(math.log2(max(max_step, 1))) + 1)
        steps = np.concatenate([[0.0], np.column_stack([sizes, -sizes]).ravel()])
        for colour in np.unique(updates.colors):
            if (spent_ns := spent_ns + len(points) * len(steps) * (target.cost + target.size)) > _BUDGET_NS:
                return Optima(points, target.compute_log_densities(points, workers) + log_widths.sum(axis=1))
            positions = np.flatnonzero(updates.colors == colour)
            log_widths[:, positions] = _update_colour(target, points, positions, steps, is_free, workers)
        max_step = min(max_step, 4 * np.abs(points - previous_points)[:, first:].max())
        points, log_densities, *_ = maximize_lbfgs(target, points, workers, is_continuous, _STEP_COUNT_PER_ROUND)
        if not (log_densities > previous_log_densities + _MIN_GAIN).any():
            break
        max_step = max(max_step, 4.0)
    return Optima(points, log_densities + log_widths.sum(axis=1))


def _update_colour(
    target: Target,
    points: NumpyArray,
    positions: NumpyArray,
    steps: NumpyArray,
    is_free: NumpyArray,
    workers: ThreadPool,
) -> NumpyArray:
    """Move the discrete coordinates at `positions`, which share no term, by the best of `steps`, in place.

    `steps` starts with 0, 1 and −1. Return the log widths that those three give.
    """
    updates = target.density.discrete_updates
    columns = target.density.continuous_size + positions
    assert updates is not None
    trials = np.repeat(points[:, None], len(steps), axis=1)
    moved = points[:, None, columns] + steps[:, None] * is_free[:, None, columns]
    trials[..., columns] = moved = np.clip(moved, updates.low[positions], updates.high[positions])
    # The gradient's slot of a discrete coordinate holds the log density of its Markov blanket.
    blankets = target.compute_raw_gradients(trials.reshape(-1, target.size), workers)[1].reshape(trials.shape)[
        ..., columns
    ]
    blankets = np.where(blankets < np.inf, blankets, -np.inf)
    points[:, columns] = np.take_along_axis(moved, blankets.argmax(axis=1)[:, None], axis=1)[:, 0]
    curvatures = 2 * blankets[:, 0] - blankets[:, 1] - blankets[:, 2]
    return np.where(curvatures > 1e-9, np.maximum(0.5 * np.log(2 * np.pi / curvatures), 0.0), 0.0)
