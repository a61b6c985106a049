"""A mixture of multivariate Student t distributions, fitted to weighted points."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.operations import log_softmax, logsumexp
from .mode_search import Mode

_CAUCHY_WEIGHT = 0.01
"""The weight of the Cauchy components, which bound the importance weights for all but the heaviest tails."""
_MAX_SPLIT_COUNT = 3
_MAX_SPLIT_DIMENSION = 10
_SCALE_FACTORS = (1.0, 1.5, 3.0)


@dataclass(frozen=True, eq=False)
class StudentTComponent:
    weight: float
    center: NumpyArray
    scale: NumpyArray
    """Any square root of the scale matrix."""
    df: float

    @cached_property
    def inverse_scale(self) -> NumpyArray:
        return np.linalg.inv(self.scale)

    @cached_property
    def log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.scale)[1])

    def compute_squared_distances(self, points: NumpyArray) -> NumpyArray:
        """Return the squared Mahalanobis distances of `points`."""
        return np.asarray(np.einsum("ij,ij->j", z := self.standardize_points(points), z))

    def standardize_points(self, points: NumpyArray) -> NumpyArray:
        """Return whitened `points` with shape (dimension, point), since numpy is slow along a short last axis."""
        return np.asarray(np.dot(self.inverse_scale, np.subtract(points.T, self.center[:, None], order="C")))

    def log_density(self, points: NumpyArray) -> NumpyArray:
        """The result includes the log of the mixture weight."""
        return self.compute_radial_log_density(self.compute_squared_distances(points))

    def compute_radial_log_density(self, distances: NumpyArray, scale_factor: float = 1.0) -> NumpyArray:
        """`distances` are squared Mahalanobis distances under `scale / scale_factor`."""
        size = len(self.center)
        df = self.df
        constant = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df * math.pi)
        constant += math.log(self.weight) - self.log_determinant
        return constant - (df + size) / 2 * np.log(1 + distances * (1 / (df * scale_factor**2)))


class StudentTMixture:
    """The main components, and wider defensive copies of them that cover the tails."""

    def __init__(self, main_components: Sequence[StudentTComponent], defensive_weight: float = 0.04) -> None:
        """`defensive_weight` is the total weight of the copies whose scale is 1.5 times larger."""
        self.defensive_weight = defensive_weight
        total_weight = sum(main_component.weight for main_component in main_components)
        self.main_components = [
            replace(main_component, weight=main_component.weight / total_weight) for main_component in main_components
        ]
        self.components = [
            replace(main_component, weight=(1 - defensive_weight - _CAUCHY_WEIGHT) * main_component.weight)
            for main_component in self.main_components
        ]
        for weight, scale_factor, df in zip(
            (defensive_weight, _CAUCHY_WEIGHT), _SCALE_FACTORS[1:], (4.0, 1.0), strict=True
        ):
            self.components += [
                StudentTComponent(weight * component.weight, component.center, scale_factor * component.scale, df)
                for component in self.main_components
            ]

    def draw_points(self, rng: np.random.Generator, count: int) -> NumpyArray:
        points = rng.standard_normal((len(self.main_components[0].center), count))
        start = 0
        for component, point_count in zip(
            self.components, rng.multinomial(count, [other.weight for other in self.components]), strict=True
        ):
            component_points = points[:, start : start + point_count]
            start = start + point_count
            component_points[:] = component.center[:, None] + np.dot(
                component.scale, component_points * np.sqrt(component.df / rng.chisquare(component.df, point_count))
            )
        return points.T[rng.permutation(count)]

    def _compute_component_log_densities(self, distances: Sequence[NumpyArray]) -> NumpyArray:
        """Return each component's log densities, from the squared `distances` to each main component."""
        combinations = zip(self.components, itertools.product(_SCALE_FACTORS, distances), strict=True)
        return np.stack(
            [
                component.compute_radial_log_density(squared_distances, scale_factor)
                for component, (scale_factor, squared_distances) in combinations
            ]
        )

    def log_density(self, points: NumpyArray) -> NumpyArray:
        return np.asarray(
            logsumexp(
                self._compute_component_log_densities(
                    [main_component.compute_squared_distances(points) for main_component in self.main_components]
                ),
                axis=0,
            )
        )

    def compute_log_responsibilities(self, points: NumpyArray) -> NumpyArray:
        """Return the log responsibilities of the main components, with shape (component, point)."""
        log_densities = np.stack([main_component.log_density(points) for main_component in self.main_components])
        return np.asarray(log_densities - logsumexp(log_densities, axis=0))

    def compute_gradient(self, points: NumpyArray) -> NumpyArray:
        standardized = [main_component.standardize_points(points) for main_component in self.main_components]
        distances = [np.einsum("ij,ij->j", z, z) for z in standardized]
        responsibilities = np.exp(log_softmax(self._compute_component_log_densities(distances), axis=0))
        dfs = np.array([component.df for component in self.components])[:, None]
        scales = np.repeat(_SCALE_FACTORS, len(self.main_components))[:, None]
        precisions = (dfs + points.shape[1]) / (dfs * scales**2 + np.tile(distances, (len(_SCALE_FACTORS), 1)))
        weights = (
            (responsibilities * precisions).reshape(len(_SCALE_FACTORS), len(self.main_components), -1).sum(axis=0)
        )
        combinations = zip(self.main_components, standardized, weights, strict=True)
        return np.asarray(
            -sum((z * weight).T @ main_component.inverse_scale for main_component, z, weight in combinations)
        )

    def refit_components(self, points: NumpyArray, weights: NumpyArray, df: float, rounds: int = 3) -> StudentTMixture:
        """Weighted EM (Cappé et al. 2008). The old fit counts as a few points, so that a new one never collapses."""
        weights = weights / weights.sum()
        dimension = points.shape[1]
        effective_count = 1 / np.sum(weights**2)
        components = [replace(main_component, df=df) for main_component in self.main_components]
        for _ in range(rounds):
            log_densities = np.stack([main_component.log_density(points) for main_component in components])
            weights_by_component = np.exp(log_densities - logsumexp(log_densities, axis=0)) * weights
            for index, (main_component, responsibilities) in enumerate(
                zip(components, weights_by_component, strict=True)
            ):
                point_weights = (
                    responsibilities * (df + dimension) / (df + main_component.compute_squared_distances(points))
                )
                prior_weight = (dimension + 2) / effective_count
                center = (point_weights @ points + prior_weight * main_component.center) / (
                    point_weights.sum() + prior_weight
                )
                # In the previous fit's whitened coordinates, even a very narrow posterior is well conditioned.
                z = (points - center) @ main_component.inverse_scale.T
                covariance = ((z.T * point_weights) @ z + prior_weight * np.eye(dimension)) / (
                    point_weights.sum() + prior_weight
                )
                components[index] = StudentTComponent(
                    responsibilities.sum() + 0.01, center, main_component.scale @ np.linalg.cholesky(covariance), df
                )
        # A posterior that needed refitting is not Gaussian, and the fit is least reliable in its tails.
        return StudentTMixture(components, defensive_weight=0.2)

    def refine_components(
        self, points: NumpyArray, log_weights: NumpyArray, log_sources: NumpyArray
    ) -> StudentTMixture:
        """A step of EM for a fit that is already close. The points were drawn with the log densities `log_sources`.

        The step is the difference between the moments that the points give the posterior and those that they give this
        proposal. Most of their noise cancels, and all of it does where the two agree.
        """
        standardized = [main_component.standardize_points(points) for main_component in self.main_components]
        distances = [np.einsum("ij,ij->j", z, z) for z in standardized]
        mixture_log_densities = logsumexp(log_densities := self._compute_component_log_densities(distances), axis=0)
        excess = np.exp(log_softmax(log_weights)) - np.exp(log_softmax(mixture_log_densities - log_sources))
        components = []
        for main_component, component, z, distance, component_log_densities in zip(
            self.main_components, self.components, standardized, distances, log_densities, strict=False
        ):
            gain = excess * np.exp(component_log_densities - mixture_log_densities) / component.weight
            point_weights = gain * (main_component.df + len(z)) / (main_component.df + distance)
            shift = z @ point_weights
            eigenvalues, eigenvectors = np.linalg.eigh((z * point_weights) @ z.T - gain.sum() * np.eye(len(z)))
            scale = main_component.scale @ eigenvectors * np.exp(0.5 * np.clip(eigenvalues, -0.7, 0.7))
            weight = main_component.weight * math.exp(min(max(gain.sum(), -0.7), 0.7))
            components.append(
                StudentTComponent(
                    weight, main_component.center + main_component.scale @ shift, scale, main_component.df
                )
            )
        return StudentTMixture(components, self.defensive_weight)

    def split_largest_component(self, points: NumpyArray, weights: NumpyArray) -> StudentTMixture:
        """Cuts the largest component in two, along the direction in which the weighted points are most skewed."""
        main_component = max(self.main_components, key=lambda main_component: main_component.weight)
        component_weights = weights * np.exp(main_component.log_density(points) - self.log_density(points))
        z = (points - main_component.center) @ main_component.inverse_scale.T
        skew = (component_weights * np.minimum(np.einsum("ij,ij->i", z, z), 10 * z.shape[1])) @ z
        step = 0.5 * main_component.scale @ skew / max(np.linalg.norm(skew), 1e-300)
        halves = [
            replace(main_component, weight=main_component.weight / 2, center=main_component.center + side * step)
            for side in (-1, 1)
        ]
        return StudentTMixture([other for other in self.main_components if other is not main_component] + halves)


def build_mixture_at_modes(
    modes: Sequence[Mode], extra_weight: float, defensive_weight: float = 0.04
) -> StudentTMixture:
    """Weight each mode by its Laplace mass relative to the first, plus `extra_weight` in case that is inaccurate."""
    df = 4.0 + 2 * len(modes[0].point)
    weights = np.exp([mode.log_mass - modes[0].log_mass for mode in modes]) + extra_weight
    components = []
    for weight, mode in zip(weights, modes, strict=True):
        assert mode.scale is not None
        components.append(StudentTComponent(weight, mode.point, mode.scale, df))
    return StudentTMixture(components, defensive_weight)


def fit_student_t_mixture(points: NumpyArray) -> StudentTMixture:
    """Fit a mixture to `points`. In high dimensions the correlations are shrunk, since most would be noise."""
    count, dimension = points.shape
    center = points.mean(axis=0)
    standard_deviations = points.std(axis=0)
    z = (points - center) / standard_deviations
    correlation = z.T @ z / count
    signal = max(np.sum(correlation**2) - dimension, 1e-300)
    shrinkage = min(dimension * (dimension - 1) / count / signal, 1.0) if dimension > _MAX_SPLIT_DIMENSION else 1e-12
    root = standard_deviations[:, None] * np.linalg.cholesky(
        (1 - shrinkage) * correlation + shrinkage * np.eye(dimension)
    )
    proposal = StudentTMixture([StudentTComponent(1.0, center, root, 4.0 + 4 * dimension)])
    weights = np.ones(count)
    for _ in range(_MAX_SPLIT_COUNT * (dimension <= _MAX_SPLIT_DIMENSION)):
        proposal = proposal.split_largest_component(points, weights).refit_components(points, weights, 10.0 + dimension)
    return proposal
