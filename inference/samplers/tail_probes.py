"""Evaluates a density far out in its tails, to detect that it is improper or cut off by underflow."""

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Flat
from ..density.target import Target
from ..parallel.thread_pool import ThreadPool
from .initialization import has_real_support

_MAX_TAIL_PROBE_COUNT = 64
_MAX_FLAT_PROBE_COUNT = 50


_UNDERFLOW_EXPONENT = 700.0
"""`exp` leaves the range of a float a little beyond this."""


def find_improper_sites(target: Target, point: NumpyArray, workers: ThreadPool) -> list[str]:
    """Return the sites along which the density, far from `point` toward either end, has stopped falling.

    Besides a flat prior, a `factor` or an unbounded likelihood can cause that. A proper prior may fall very slowly, so
    those sites fail only if the density does not fall at all.
    """
    variables = [variable for variable in target.density.variables if variable.stop <= target.density.continuous_size]
    names = list[str]()
    probes = list[NumpyArray]()
    tolerances = list[float]()
    for variable in sorted(variables, key=lambda variable: not isinstance(variable.site.dist, Flat)):
        is_flat = isinstance(variable.site.dist, Flat)
        count = (
            _MAX_FLAT_PROBE_COUNT
            if is_flat
            else int(len(names) < _MAX_TAIL_PROBE_COUNT and not has_real_support(variable))
        )
        for index in range(variable.start, min(variable.stop, variable.start + count)):
            offsets = (
                (1 + abs(point[index])) * np.array([1e6, 1e9]) if has_real_support(variable) else np.array([12.0, 24.0])
            )
            probes.append(np.tile(point, (4, 1)))
            probes[-1][:, index] += np.concatenate([offsets, -offsets])
            names.append(variable.site.name)
            tolerances.append(1.0 if is_flat else 1e-4)
    if not names:
        return []
    near, far = np.moveaxis(target.compute_log_densities(np.concatenate(probes), workers).reshape(-1, 2, 2), 2, 0)
    is_level = (far > near - np.array(tolerances)[:, None]) & (near > -np.inf)
    return [
        name
        for name, ends, points in zip(names, is_level, probes, strict=True)
        if _stays_level(target, point, points, ends, workers)
    ]


def _stays_level(
    target: Target, point: NumpyArray, probes: NumpyArray, is_level: NumpyArray, workers: ThreadPool
) -> bool:
    """Whether the density does not fall further out either, at an end of `probes` where `is_level`.

    `point` may be a local mode, from which the density rises toward the mode of a vague prior.
    """
    for end in np.flatnonzero(is_level):
        log_densities = target.compute_log_densities(
            point + (probes[2 * end + 1] - point) * np.array([[1.0], [6.0], [12.0]]), workers
        )
        log_densities = log_densities[np.isfinite(log_densities)]
        if len(log_densities) < 2 or log_densities[-1] > log_densities[-2] - 1e-4:
            return True
    return False


def find_underflowing_sites(target: Target, draws: NumpyArray, workers: ThreadPool) -> list[str]:
    """Return the bounded sites whose `draws` reach the range of `exp`, where the density is zero just beyond it."""
    names = []
    for variable in target.density.variables:
        values = draws[:, variable.start : variable.stop]
        if has_real_support(variable) or variable.stop > target.density.continuous_size or not values.size:
            continue
        row, column = np.unravel_index(np.abs(values).argmax(), values.shape)
        if np.mean(np.abs(values[:, column]) > _UNDERFLOW_EXPONENT / 2) > 0.01:
            probe = draws[row].copy()
            probe[variable.start + column] = 1.1 * _UNDERFLOW_EXPONENT * np.sign(values[row, column])
            names += [variable.site.name] * bool(target.compute_log_densities(probe[None], workers)[0] == -np.inf)
    return names
