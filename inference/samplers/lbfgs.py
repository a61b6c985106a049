"""L-BFGS from many starting points, with one batch of gradients for each iteration."""

import numpy as np

from ...runtime.array_types import NumpyArray
from ..density.target import Target
from ..parallel.thread_pool import ThreadPool

_HISTORY_SIZE = 8
_MAX_STEP_COUNT = 120


def _dot(a: NumpyArray, b: NumpyArray) -> NumpyArray:
    return np.asarray(np.einsum("...i,...i->...", a, b))


def ascend_to_log_density(
    target: Target, starts: NumpyArray, target_log_density: float, workers: ThreadPool
) -> NumpyArray:
    """Maximize from each of `starts` until its log density reaches `target_log_density` or stops increasing."""
    return maximize_lbfgs(target, starts, workers, goal=target_log_density)[0]


def maximize_lbfgs(
    target: Target,
    starts: NumpyArray,
    workers: ThreadPool,
    is_free: NumpyArray | bool = True,
    step_count: int = _MAX_STEP_COUNT,
    goal: float = np.inf,
) -> tuple[NumpyArray, NumpyArray, NumpyArray, NumpyArray]:
    """Run L-BFGS with a backtracking line search, in lockstep for all `starts`.

    Only coordinates that are true in `is_free` move. Return the final points, their log densities, a mask of those that
    converged, and a mask of those whose line search stalled.
    """
    points = starts.copy()
    (log_densities, gradient) = target.compute_gradients(starts, workers)
    count = len(points)
    is_free = np.broadcast_to(is_free, points.shape)
    gradient = gradient * is_free
    step_history, gradient_change_history = np.zeros((2, count, _HISTORY_SIZE, target.size))
    scale = 1 / np.maximum(np.sqrt(_dot(gradient, gradient)), 1e-8)
    step_length = np.ones(count)
    is_converged = np.zeros(count, bool)
    is_active = np.isfinite(log_densities)
    for _ in range(step_count):
        if not len(rows := np.flatnonzero(is_active & (log_densities < goal))):
            break
        direction = _apply_inverse_hessian(
            gradient[rows], step_history[rows], gradient_change_history[rows], scale[rows]
        )
        directional_derivative = _dot(direction, gradient[rows])
        step = step_length[rows, None] * direction
        new_log_densities, new_gradient = target.compute_gradients(points[rows] + step, workers)
        new_gradient = new_gradient * is_free[rows]
        gain = new_log_densities - log_densities[rows]
        gradient_change = gradient[rows] - new_gradient
        is_accepted = gain >= 1e-4 * step_length[rows] * directional_derivative
        curvature = _dot(step, gradient_change)
        has_curvature = is_accepted & (curvature > 1e-12 * step_length[rows] * directional_derivative)
        accepted_rows = rows[is_accepted]
        updated_rows = rows[has_curvature]
        points[accepted_rows], log_densities[accepted_rows], gradient[accepted_rows] = (
            points[accepted_rows] + step[is_accepted],
            new_log_densities[is_accepted],
            new_gradient[is_accepted],
        )
        for history, newest in ((step_history, step), (gradient_change_history, gradient_change)):
            history[updated_rows] = np.concatenate([history[updated_rows, 1:], newest[has_curvature, None]], axis=1)
        scale[updated_rows] = curvature[has_curvature] / _dot(
            gradient_change[has_curvature], gradient_change[has_curvature]
        )
        step_length[rows] = np.where(has_curvature, 1.0, np.where(is_accepted, 4.0, 0.15) * step_length[rows])
        is_converged[rows] = (has_curvature & (directional_derivative < 2e-3)) | (directional_derivative < 1e-12)
        is_active[rows] = ~is_converged[rows] & (step_length[rows] > 1e-12) & (directional_derivative < np.inf)
    return points, log_densities, is_converged, step_length < 1e-6


_UPPER_TRIANGLE = np.triu(np.ones((_HISTORY_SIZE, _HISTORY_SIZE)))


def _apply_inverse_hessian(
    gradient: NumpyArray, step_history: NumpyArray, gradient_change_history: NumpyArray, scale: NumpyArray
) -> NumpyArray:
    """The inverse Hessian times the gradient, in the compact form of Byrd, Nocedal and Schnabel (1994)."""
    products = (step_history @ gradient_change_history.mT) * _UPPER_TRIANGLE
    diagonal = np.einsum("sii->si", products)
    diagonal += diagonal <= 0  # History slots that are still empty.
    inverse = np.linalg.inv(products)
    first = inverse @ (step_history @ gradient[..., None])
    residual = scale[:, None, None] * (gradient[..., None] - gradient_change_history.mT @ first)
    second = inverse.mT @ (diagonal[..., None] * first - gradient_change_history @ residual)
    return np.asarray((residual + step_history.mT @ second)[..., 0])
