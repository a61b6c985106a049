"""The linear preconditioner of NUTS, which makes the posterior approximately isotropic: diagonal, low-rank or dense.

It is fitted to draws and their gradients by minimising the Fisher divergence from a standard normal
(Seyboldt, Carlson and Carpenter 2026), which is exact for a Gaussian from as few draws as it has dimensions.
"""

from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray

_MAX_ALWAYS_DENSE_DIMENSION = 24
_MAX_FULL_FIT_DIMENSION = 200
_MAX_CANDIDATE_DIRECTION_COUNT = 12
_MIN_DRAW_COUNT_FOR_RESCALING = 50
_MAX_RESCALING_FACTOR = 3.0


class Metric(NamedTuple):
    """x = scales · (z + Σₖ stretches[k] (directions[k] · z) directions[k]), with orthonormal directions."""

    scales: NumpyArray
    directions: NumpyArray
    scale_increments: NumpyArray

    def __str__(self) -> str:
        rank, dimension = self.directions.shape
        return "diagonal" if not rank or dimension == 1 else "dense" if rank == dimension else f"rank-{rank}"


def build_diagonal_metric(scales: NumpyArray) -> Metric:
    return Metric(np.ascontiguousarray(scales), np.zeros((0, len(scales))), np.zeros(0))


def from_covariance_root(root: NumpyArray) -> Metric:
    scales = np.sqrt(np.sum(root**2, axis=1))
    directions, singular_values, _ = np.linalg.svd(root / scales[:, None])
    return _build_low_rank_metric(scales, directions.T, singular_values**2)


def fit_metric(draws: NumpyArray, gradients: NumpyArray, previous_metric: Metric) -> Metric:
    """Fit a metric to `draws` and `gradients`, both of shape (chain, draw, dimension).

    Each chain is centered separately, since the chains may not have mixed yet. A hierarchical scale has large gradients
    and also a large variance, so the Fisher fit underestimates its scale and it mixes slowest. With enough draws, the
    scales are therefore increased to the marginal standard deviations.
    """
    dimension = draws.shape[-1]
    centered_draws, centered_gradients = (
        (values - values.mean(axis=1, keepdims=True)).reshape(-1, dimension) for values in (draws, gradients)
    )
    metric = _minimize_fisher_divergence(centered_draws, centered_gradients, previous_metric)
    if draws.shape[1] < _MIN_DRAW_COUNT_FOR_RESCALING:
        return metric
    marginal_scales = metric.scales * np.sqrt(1 + ((1 + metric.scale_increments) ** 2 - 1) @ metric.directions**2)
    return metric._replace(
        scales=metric.scales
        * np.clip(np.nan_to_num(centered_draws.std(axis=0) / marginal_scales, nan=1), 1, _MAX_RESCALING_FACTOR)
    )


def _minimize_fisher_divergence(
    centered_draws: NumpyArray, centered_gradients: NumpyArray, previous_metric: Metric
) -> Metric:
    dimension = centered_draws.shape[1]
    scales = (
        np.sum(centered_draws * centered_draws, axis=0) / np.sum(centered_gradients * centered_gradients, axis=0)
    ) ** 0.25
    # Where the gradient is constant, use the standard deviation of the draws.
    scales = np.where(scales < np.inf, scales, centered_draws.std(axis=0))
    scales = np.where((scales > 0) & (scales < np.inf), scales, previous_metric.scales)
    centered_draws = centered_draws / scales
    centered_gradients = centered_gradients * scales
    if (
        dimension == 1
        or not np.isfinite(np.sum(centered_draws * centered_draws) + np.sum(centered_gradients * centered_gradients))
        or len(centered_draws) < 40
    ):
        return build_diagonal_metric(scales)
    if dimension <= min(_MAX_FULL_FIT_DIMENSION, len(centered_draws) / 3):
        basis = np.eye(dimension)
    else:
        # The directions and their variances are estimated from disjoint draws, to avoid overfitting.
        training_count = min(len(centered_draws) // 2, 200)
        basis = np.linalg.qr(
            np.concatenate(
                [
                    _find_principal_directions(centered_draws[:training_count]),
                    _find_principal_directions(centered_gradients[:training_count]),
                ]
            ).T
        )[0].T
        centered_draws = centered_draws[training_count:]
        centered_gradients = centered_gradients[training_count:]
    centered_draws = centered_draws @ basis.T
    centered_gradients = centered_gradients @ basis.T
    ridge = 1e-9 * np.eye(len(basis))
    root, inverse_root = _compute_matrix_powers(
        centered_gradients.T @ centered_gradients / len(centered_gradients) + ridge, 0.5, -0.5
    )
    (middle,) = _compute_matrix_powers(
        root @ (centered_draws.T @ centered_draws / len(centered_draws) + ridge) @ root, 0.5
    )
    variances, eigenvectors = np.linalg.eigh(inverse_root @ middle @ inverse_root)
    return _build_low_rank_metric(scales, eigenvectors.T @ basis, np.clip(variances, 1e-10, 1e10))


def _find_principal_directions(rows: NumpyArray) -> NumpyArray:
    return np.asarray(
        np.linalg.eigh(rows @ rows.T)[1][:, -min(_MAX_CANDIDATE_DIRECTION_COUNT, len(rows) // 6) :].T @ rows
    )


def _compute_matrix_powers(matrix: NumpyArray, *exponents: float) -> list[NumpyArray]:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    eigenvalues = np.maximum(eigenvalues, 1e-16 * eigenvalues[-1])
    return [(eigenvectors * eigenvalues**exponent) @ eigenvectors.T for exponent in exponents]


def _build_low_rank_metric(scales: NumpyArray, directions: NumpyArray, variances: NumpyArray) -> Metric:
    """In high dimensions, drop the directions whose variance is near 1: each costs two passes per leapfrog step."""
    is_retained = (np.abs(np.log(variances)) > np.log(2)) | (len(scales) <= _MAX_ALWAYS_DENSE_DIMENSION)
    return Metric(
        np.ascontiguousarray(scales), np.ascontiguousarray(directions[is_retained]), np.sqrt(variances[is_retained]) - 1
    )
