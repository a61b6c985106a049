"""Finds the modes of a density from many starts at once, with the Gaussian approximation at each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ..density.target import Target
from ..parallel.thread_pool import ThreadPool
from .lbfgs import maximize_lbfgs

MAX_HESSIAN_DIMENSION = 200
_MAX_NEWTON_STEP_COUNT = 25
_MAX_FAILURE_COUNT = 8
_MAX_START_COUNT = 200
_MAX_MODE_COUNT = 32
_MAX_SCREENING_DIMENSION = 3
_MAX_CROSSOVER_MODE_COUNT = 8
_MAX_CROSSOVER_MINOR_COUNT = 3
_MAX_CROSSOVER_DIMENSION = 1000
_SEARCH_BUDGET_NS = 5e7
"""Limits the start count times the cost of a point. At about 60 gradients per start, a search takes a few seconds."""
PointGenerator = Callable[[int], NumpyArray]
_MAX_LOG_MASS_DROP = 9.0
"""A mode whose log mass is this far below the best one's is left out."""
_MIN_BARRIER_NATS = 2.0
"""The minimum log density barrier between distinct modes. A chain crosses a lower barrier every few steps."""


@dataclass(frozen=True, eq=False)
class Mode:
    point: NumpyArray
    log_density: float
    scale: NumpyArray | None
    """A square root of the approximation's covariance, where the dimension allows one."""

    @cached_property
    def log_mass(self) -> float:
        return self.log_density + (0.0 if self.scale is None else float(np.linalg.slogdet(self.scale)[1]))

    def compute_log_density_drop(self, points: NumpyArray) -> NumpyArray:
        """Return the log density at the mode minus that at `points`, under the Gaussian approximation."""
        assert self.scale is not None
        return np.asarray(0.5 * np.sum(np.linalg.solve(self.scale, (points - self.point).T) ** 2, axis=0))

    def is_in_basin(self, point: NumpyArray, log_density: float) -> bool:
        """Whether `point` and its `log_density` agree with this mode's Gaussian approximation."""
        if self.scale is None:
            return abs(log_density - self.log_density) < 0.5 and bool(np.abs(point - self.point).max() < 0.5)
        drop = float(self.compute_log_density_drop(point[None])[0])
        return drop < 0.5 or abs(self.log_density - log_density - drop) < 0.1 * drop


class ModeSearchResult(NamedTuple):
    modes: list[Mode]
    """The modes with significant mass, in order of decreasing mass."""
    start_count: int
    is_complete: bool
    """False if the search was still finding new modes when it exhausted its budget."""


def find_modes(
    target: Target,
    starts: NumpyArray,
    draw_more_starts: PointGenerator,
    draw_random_points: PointGenerator,
    workers: ThreadPool,
) -> ModeSearchResult:
    """Search from `starts`, and from more points until no new significant mode appears.

    If all starts converge to one mode, the search ends. Unlike those of `draw_more_starts`, the points of
    `draw_random_points` need not have a finite density.
    """
    all_modes: list[Mode] = []
    minor_optima: list[NumpyArray] = []
    start_count = 0
    batch = starts
    while True:
        previous_modes = set(_select_significant_modes(all_modes))
        all_modes += _find_new_modes(target, batch, all_modes, workers, minor_optima)
        if not start_count and all_modes and target.size <= _MAX_SCREENING_DIMENSION:
            all_modes += _find_new_modes(
                target,
                _screen_random_points(target, all_modes, draw_random_points, workers),
                all_modes,
                workers,
                minor_optima,
            )
        while (0 if minor_optima else 1) < len(all_modes) <= 4 * _MAX_MODE_COUNT and (
            new_modes := _find_new_modes(
                target,
                _build_crossover_starts(target, all_modes, minor_optima, workers),
                all_modes,
                workers,
                minor_optima,
            )
        ):
            all_modes += new_modes
        start_count = start_count + len(batch)
        modes = _select_significant_modes(all_modes)
        if len(all_modes) > 4 * _MAX_MODE_COUNT:
            return ModeSearchResult(modes, start_count, False)
        if previous_modes.issuperset(modes) or len(all_modes) < 2:
            return ModeSearchResult(modes, start_count, True)
        if (
            3 * start_count * target.cost > _SEARCH_BUDGET_NS
            or start_count > _MAX_START_COUNT
            or len(modes) > _MAX_MODE_COUNT
        ):
            return ModeSearchResult(modes, start_count, len(modes) < 2 or start_count == len(starts))
        if not len(batch := draw_more_starts(3 * start_count)):
            return ModeSearchResult(modes, start_count, True)


def _screen_random_points(
    target: Target, modes: list[Mode], draw_random_points: PointGenerator, workers: ThreadPool
) -> NumpyArray:
    """Return the best random points whose density exceeds the approximations at `modes`.

    In low dimensions, this finds narrow modes that gradient ascent misses.
    """
    count = int(np.clip(_SEARCH_BUDGET_NS / 10 / target.cost, 100, 4000))
    log_densities = target.compute_log_densities(points := draw_random_points(count), workers)
    if 2 * np.isfinite(log_densities).sum() < count:  # Most prior draws have zero density, so draw more.
        log_densities = target.compute_log_densities(points := draw_random_points(8 * count), workers)
    expected = np.max([mode.log_density - mode.compute_log_density_drop(points) for mode in modes], axis=0)
    candidate_indices = np.flatnonzero(
        (log_densities > modes[0].log_density - _MAX_LOG_MASS_DROP) & (log_densities > expected + 3)
    )
    return points[candidate_indices[np.argsort(-log_densities[candidate_indices])[:4]]]


def _build_crossover_starts(
    target: Target, modes: list[Mode], minor_optima: list[NumpyArray], workers: ThreadPool
) -> NumpyArray:
    """Return starts that combine the highest mode with the others and with `minor_optima`, coordinate by coordinate.

    If each element of a plate is multimodal, random starts would not find the best combination.
    """
    best_mode, *other_modes = sorted(modes, key=lambda mode: -mode.log_density)[: _MAX_CROSSOVER_MODE_COUNT + 1]
    coordinates = np.arange(target.size)
    points = [mode.point for mode in (best_mode, *other_modes)]
    for _ in range(
        min(len(minor_optima), _MAX_CROSSOVER_MINOR_COUNT)
    ):  # For each coordinate, the value farthest from those so far.
        novelty = np.abs(np.array(minor_optima)[:, None] - np.array(points)).min(axis=1)
        points.append(np.array(minor_optima)[novelty.argmax(axis=0), coordinates])
    donors = np.array(points[1:])
    if (
        target.size < 2
        or target.size * target.cost * len(donors) > 20 * _SEARCH_BUDGET_NS
        or target.size > _MAX_CROSSOVER_DIMENSION
    ):
        return np.zeros((0, target.size))
    trials = np.where(np.eye(target.size, dtype=bool), donors[:, None], best_mode.point)
    gains = (
        target.compute_log_densities(trials.reshape(-1, target.size), workers).reshape(len(donors), -1)
        - best_mode.log_density
    )
    # Only a swap across a density barrier can reach a new mode.
    midpoint_log_densities = target.compute_log_densities(
        ((trials + best_mode.point) / 2).reshape(-1, target.size), workers
    ).reshape(gains.shape)
    gains = np.where(midpoint_log_densities - best_mode.log_density < np.minimum(gains, 0) - 0.5, gains, -np.inf)
    donor_indices = gains.argmax(axis=0)
    gain = gains.max(axis=0)
    if (gain > 0.5).any():
        return np.where(gain > 0.5, donors[donor_indices, coordinates], best_mode.point)[None]
    return trials[donor_indices, coordinates][gain > -_MAX_LOG_MASS_DROP][:_MAX_MODE_COUNT]


def _select_significant_modes(modes: list[Mode]) -> list[Mode]:
    ordered = sorted(modes, key=lambda mode: -mode.log_mass)
    return [mode for mode in ordered if mode.log_mass > ordered[0].log_mass - _MAX_LOG_MASS_DROP]


def _find_new_modes(
    target: Target, starts: NumpyArray, known_modes: list[Mode], workers: ThreadPool, minor_optima: list[NumpyArray]
) -> list[Mode]:
    """Return the modes reached from `starts` that are not in `known_modes`.

    Optima of negligible density are appended to `minor_optima`, since some of their coordinates may be optimal.
    """
    if not len(starts):
        return []
    points, log_densities, is_converged, is_stalled = maximize_lbfgs(target, starts, workers)
    modes = list(known_modes)
    failure_count = 0
    for rank, index in enumerate(order := np.argsort(-log_densities, kind="stable")):
        max_log_density = max((mode.log_density for mode in modes), default=-np.inf)
        if (
            failure_count == _MAX_FAILURE_COUNT
            or len(modes) > 2 * _MAX_MODE_COUNT
            or log_densities[index] < max_log_density - 5 * (_MAX_LOG_MASS_DROP + target.size)
        ):
            minor_optima += list(points[order[rank:]][is_converged[order[rank:]]])
            break
        if any(mode.is_in_basin(points[index], log_densities[index]) for mode in modes):
            continue
        if target.size > MAX_HESSIAN_DIMENSION:
            is_separated = is_converged[index] and _is_separated_from_modes(
                target, points[index], log_densities[index], modes, workers
            )
            mode = Mode(points[index], log_densities[index], None) if is_separated else None
        else:
            mode = _refine_mode_newton(target, points[index], workers)
            if mode is None and target.size <= _MAX_SCREENING_DIMENSION:
                mode = _build_nonsmooth_mode(target, points[index], is_stalled[index], workers)
        if mode and not any(other.is_in_basin(mode.point, mode.log_density) for other in modes):
            modes.append(mode)
        else:
            failure_count += 1
    return modes[len(known_modes) :]


def _is_separated_from_modes(
    target: Target, point: NumpyArray, log_density: float, modes: list[Mode], workers: ThreadPool
) -> bool:
    """Whether a density barrier separates `point` from every mode. L-BFGS stops at many points of one flat ridge."""
    fractions = np.linspace(0, 1, 9)[1:-1, None]
    return not any(
        target.compute_log_densities(point + fractions * (mode.point - point), workers).min()
        > min(log_density, mode.log_density) - _MIN_BARRIER_NATS
        for mode in modes
    )


def _refine_mode_newton(target: Target, point: NumpyArray, workers: ThreadPool) -> Mode | None:
    """Run Newton's method with a finite-difference Hessian. Return None unless it ends at a strict local maximum."""
    dimension = target.size
    widths = 1e-2 * (1 + 1e-4 * np.abs(point))
    step_lengths = np.array([4.0, 2.0, 1.0, 0.5, 0.2, 0.05, 1e-2, 1e-3])
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        steps = np.maximum(1e-3 * widths, 1e-13 * np.abs(point))
        log_densities, gradients = target.compute_gradients(
            point + np.concatenate([np.zeros((1, dimension)), np.diag(steps), -np.diag(steps)]), workers
        )
        curvature = (gradients[dimension + 1 :] - gradients[1 : dimension + 1]) / (2 * steps[:, None])
        if not np.isfinite(log_densities).all() or not np.isfinite(curvature).all() or not curvature.diagonal().all():
            return None
        widths = np.abs(curvature.diagonal()) ** -0.5
        eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2 * np.outer(widths, widths))
        scale = widths[:, None] * eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), 1e-14))
        whitened_gradient = gradients[0] @ scale
        if whitened_gradient @ whitened_gradient < 0.02:
            return (
                Mode(
                    point + scale @ whitened_gradient,
                    log_densities[0] + 0.5 * whitened_gradient @ whitened_gradient,
                    scale,
                )
                if eigenvalues[0] > 1e-13
                else None
            )
        trials = point + step_lengths[:, None] * (scale @ whitened_gradient)
        trial_log_densities = target.compute_log_densities(trials, workers)
        if trial_log_densities.max() <= log_densities[0]:
            return None
        point = trials[trial_log_densities.argmax()]
    return None


def _build_nonsmooth_mode(target: Target, point: NumpyArray, has_stalled: bool, workers: ThreadPool) -> Mode | None:
    """Approximate a mode at a discontinuity or a kink. It has no Hessian, so the gradient sets its scale."""
    (log_density,), (gradient,) = target.compute_gradients(point[None], workers)
    # With a small gradient, L-BFGS can stop just before the boundary of the support.
    probes = point + np.geomspace(1e-4, 0.1, 4)[:, None] * np.sign(gradient)
    if not has_stalled and np.isfinite(target.compute_log_densities(probes, workers)).all():
        return None
    return Mode(point, log_density, np.diag(1 / np.maximum(np.abs(gradient), 1.0)))
