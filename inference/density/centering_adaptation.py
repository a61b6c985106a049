"""Selects centering weights from draws, and converts points between centerings."""

from collections.abc import Iterator

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution, LogNormal
from ..rewrites.noncentering import CenteringWeights, build_noncentered_weights, has_shared_weight, to_noncentered
from .density import Density, DensityVariable

_WEIGHT_GRID = np.linspace(0, 1, 6)
_MAX_ELEMENT_COUNT = 5 * 10**6


def fit_centering(density: Density, points: NumpyArray) -> tuple[CenteringWeights, float]:
    """Return the centering under which `points` are closest to independent normals, and its reduction of the loss.

    The weight c minimizes the KL divergence from a diagonal normal fit: the log standard deviation of the
    reparameterized value u, plus its log Jacobian.
    """
    centering = {}
    gain = 0.0
    for variable, distribution, x in _iter_reparameterizable(density, points):
        grid = _WEIGHT_GRID[[0, -1]] if (is_shared := has_shared_weight(variable.site)) else _WEIGHT_GRID
        losses = np.array([_compute_loss(distribution, x, c) for c in grid])
        scores = losses.sum(axis=tuple(range(1, losses.ndim)), keepdims=True) if is_shared else losses
        best_weights = np.broadcast_to(grid[scores.argmin(axis=0)], x.shape[1:])
        current_weights = 1.0 if variable.centering is None else variable.centering
        gain += float(
            np.nan_to_num(
                _compute_loss(distribution, x, current_weights) - _compute_loss(distribution, x, best_weights)
            ).sum()
        )
        if not (is_shared and best_weights.all()):
            centering[variable.site] = best_weights
    return centering, gain


def reparameterize_points(centering: CenteringWeights, density: Density, points: NumpyArray) -> NumpyArray:
    """Convert `points` of `density` to points of the density with `centering`."""
    flat_points = points.reshape(-1, density.size)
    new_points = flat_points.copy()
    for variable, distribution, x in _iter_reparameterizable(density, flat_points):
        new_points[:, variable.start : variable.stop] = to_noncentered(
            distribution, x, centering.get(variable.site, 1.0)
        )[0].reshape(len(x), -1)
    return new_points.reshape(points.shape)


def _iter_reparameterizable(
    density: Density, points: NumpyArray
) -> Iterator[tuple[DensityVariable, Distribution, NumpyArray]]:
    """Yield each variable that can be non-centered, with its distribution and its values (logs for a LogNormal)."""
    sites = build_noncentered_weights(density.joint)
    for variable in (variable for variable in density.variables if variable.site in sites):
        distribution = density.evaluate_distribution(variable, points)
        x = density.evaluate_site_value(variable, points)
        yield variable, distribution, np.log(x) if isinstance(distribution, LogNormal) else x


def _compute_loss(distribution: Distribution, x: NumpyArray, c: NumpyArray | float) -> NumpyArray:
    u, log_jacobian = to_noncentered(distribution, x, c)
    loss: NumpyArray = np.log(u.std(axis=0)) + np.broadcast_to(log_jacobian, u.shape).mean(axis=0)
    return np.nan_to_num(loss, nan=np.inf)


def thin_points(points: NumpyArray) -> NumpyArray:
    """Thin `points`, of shape (chain, draw, dimension), for `fit_centering`. The last draw is always included."""
    chain_count, draw_count, dimension = points.shape
    step = max(draw_count // 200, chain_count * draw_count * dimension // _MAX_ELEMENT_COUNT, 1)
    return points[:, (draw_count - 1) % step :: step]
