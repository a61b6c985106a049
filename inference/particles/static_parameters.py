"""Static parameters as unconstrained points, the filters that score them, and Metropolis-Hastings steps on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...runtime.array_types import NumpyArray
from ..samplers.student_t_mixture import StudentTMixture
from .engine import FilterBatch, FilterEngine, StaticParameter


class StaticSpace:
    """An integer k is represented by all reals that round to k, so that one kernel also moves discrete parameters."""

    def __init__(self, statics: Sequence[StaticParameter]) -> None:
        self.statics = statics
        self._shapes = [static.support.get_unconstrained_shape(static.shape) for static in statics]
        self.dimension = sum(map(math.prod, self._shapes))

    def unconstrain_values(self, values: NumpyArray, rng: np.random.Generator) -> NumpyArray:
        arrays = [
            array + rng.uniform(-0.5, 0.5, array.shape)
            if static.support.is_discrete
            else static.support.unconstrain(array)
            for static, array in zip(self.statics, _split_columns(values, [s.shape for s in self.statics]), strict=True)
        ]
        return np.nan_to_num(
            _join_columns(arrays, len(values)), posinf=40.0, neginf=-700.0
        )  # a draw may round to its bound

    def constrain_values(self, points: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
        """Return the constrained values of `points`, and the log Jacobian of each row."""
        arrays = []
        log_jacobian = np.zeros(len(points))
        for static, array in zip(self.statics, _split_columns(points, self._shapes), strict=True):
            value, terms = (np.rint(array), 0.0) if static.support.is_discrete else static.support.constrain(array)
            arrays.append(value)
            log_jacobian += np.reshape(terms, (len(points), -1)).sum(axis=1) if np.ndim(terms) else terms
        return _join_columns(arrays, len(points)), log_jacobian


def _split_columns(rows: NumpyArray, shapes: Sequence[tuple[int, ...]]) -> list[NumpyArray]:
    arrays = np.split(rows, np.cumsum([math.prod(shape) for shape in shapes], dtype=int), axis=1)
    return [array.reshape(len(rows), *shape) for array, shape in zip(arrays, shapes, strict=False)]


def _join_columns(arrays: Sequence[NumpyArray], count: int) -> NumpyArray:
    return np.concatenate([np.zeros((count, 0)), *(array.reshape(count, -1) for array in arrays)], axis=1)


@dataclass(frozen=True, eq=False)
class LikelihoodEstimator:
    """Estimates the likelihood at each point with a filter of `particle_count` particles."""

    engine: FilterEngine
    space: StaticSpace
    particle_count: int
    surrogate_prior: StudentTMixture | None = None
    """Replaces a prior that cannot be sampled, during the search for a starting point."""

    def evaluate_points(
        self, points: NumpyArray, barrier_count: int | None, rng: np.random.Generator
    ) -> ParameterParticles:
        values, log_jacobian = self.space.constrain_values(points)
        filters = self.engine.create_filters(values, self.particle_count, rng)
        log_prior = np.where(filters.log_prior > -np.inf, filters.log_prior + log_jacobian, -np.inf)
        if self.surrogate_prior is not None:
            log_prior = np.where(log_prior > -np.inf, self.surrogate_prior.log_density(points), -np.inf)
        log_mean_weights = np.concatenate([np.zeros((len(points), 1)), filters.advance_barriers(barrier_count)], axis=1)
        last_column = -1 if self.engine.has_aligned_barriers else 0
        return ParameterParticles(
            points,
            filters,
            log_prior + log_mean_weights[:, :last_column].sum(axis=1),
            log_mean_weights[:, last_column:].sum(axis=1),
        )


@dataclass(eq=False)
class ParameterParticles:
    unconstrained_values: NumpyArray
    filters: FilterBatch
    previous_log_target: NumpyArray
    """The log prior, plus the estimated log likelihood of all barriers but the last."""
    last_log_likelihood: NumpyArray
    """The estimated log likelihood of the last barrier."""

    def compute_log_target(self, inverse_temperature: float = 1.0) -> NumpyArray:
        return self.previous_log_target + inverse_temperature * self.last_log_likelihood

    def select_rows(self, indices: NumpyArray) -> ParameterParticles:
        return ParameterParticles(
            self.unconstrained_values[indices],
            self.filters.select_rows(indices),
            self.previous_log_target[indices],
            self.last_log_likelihood[indices],
        )

    def replace_rows(self, rows: NumpyArray, others: Self) -> None:
        self.unconstrained_values[rows] = others.unconstrained_values
        self.previous_log_target[rows] = others.previous_log_target
        self.last_log_likelihood[rows] = others.last_log_likelihood
        self.filters.replace_rows(rows, others.filters)


def propose_random_walk(
    points: NumpyArray, proposal: StudentTMixture, step_scale: float, rng: np.random.Generator
) -> NumpyArray:
    """Add Gaussian steps shaped like one component of `proposal`, of random length to suit modes of any width."""
    component = proposal.main_components[
        rng.choice(len(proposal.main_components), p=[component.weight for component in proposal.main_components])
    ]
    lengths = step_scale * 2.38 / math.sqrt(points.shape[1]) * np.exp(rng.uniform(-1.0, 0.5, (len(points), 1)))
    return np.asarray(points + lengths * rng.standard_normal(points.shape) @ component.scale.T)


def draw_acceptances(log_acceptance: NumpyArray, rng: np.random.Generator) -> NumpyArray:
    return log_acceptance > -rng.standard_exponential(np.shape(log_acceptance))
