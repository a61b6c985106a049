"""Tempered SMC on a compiled density, from a mixture around the modes to the posterior.

The particles' weights determine the mass of each mode, so no particle needs to cross from one mode to another.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ..density.target import Target
from ..parallel.thread_pool import ThreadPool
from .coordinate_grid import CoordinateGrid, apply_coordinate_jump, build_grid
from .student_t_mixture import StudentTMixture
from .tempering import run_tempering

_REGION_JUMP_COUNT = 4
"""For each sweep."""
MIN_SWEEP_COUNT = 40
_MAX_SWEEP_COUNT = 640
_SWEEP_COUNT_PER_GRID = 5
_MIN_RELATIVE_ESS = 0.8
_LEAPFROG_STEP_COUNT = 8
_TARGET_ACCEPT = 0.8
_MOVE_COUNT = 2
_FINAL_MOVE_COUNT = 6


class TemperedPopulation(NamedTuple):
    points: NumpyArray
    """Equally weighted, in random order."""
    log_evidence: float
    stage_count: int
    sweep_count: int = 0
    """The number of sweeps of coordinate jumps."""
    is_stationary: bool = True
    """False if the log density was still drifting after the last sweep."""


class _ParticleState(NamedTuple):
    points: NumpyArray
    log_densities: NumpyArray
    gradients: NumpyArray
    reference_log_densities: NumpyArray

    @property
    def log_ratios(self) -> NumpyArray:
        return self.log_densities - self.reference_log_densities

    def where(self, mask: NumpyArray, other: _ParticleState) -> _ParticleState:
        pairs = zip(self, other, strict=True)
        return _ParticleState(*(np.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old) for new, old in pairs))


class HamiltonianKernel:
    """A `TemperingKernel` that alternates independence steps from `reference` with Hamiltonian Monte Carlo."""

    def __init__(
        self,
        target: Target,
        reference: StudentTMixture,
        particle_count: int,
        rng: np.random.Generator,
        workers: ThreadPool,
    ) -> None:
        self.target = target
        self.reference = reference
        self.rng = rng
        self.workers = workers
        self.step_sizes = np.full(len(reference.main_components), 0.8 * target.size**-0.25)
        self._state = self._build_state(reference.draw_points(rng, particle_count))

    def draw_population(self) -> TemperedPopulation:
        summary = run_tempering(self, _MIN_RELATIVE_ESS, self.rng)
        return TemperedPopulation(self.rng.permutation(self._state.points), summary.log_evidence, summary.stage_count)

    def get_log_ratios(self) -> NumpyArray:
        return self._state.log_ratios

    def move_particles(self, parents: NumpyArray, inverse_temperature: float) -> None:
        self._state = _ParticleState(*(array[parents] for array in self._state))
        for _ in range(_MOVE_COUNT if inverse_temperature < 1 else _FINAL_MOVE_COUNT):
            self._state = self._apply_moves(self._state, inverse_temperature)

    def equilibrate_population(
        self,
        population: TemperedPopulation,
        prior_draws: NumpyArray,
        anchors: NumpyArray,
        region_grids: Sequence[CoordinateGrid],
    ) -> TemperedPopulation:
        """Sweep coordinate jumps over `population`, doubling their count until its mean log density stops drifting.

        The jumps pass between spikes and plateaus, whose combinations are too many for the reference to hold.
        `prior_draws` and `anchors` refine their grids. `region_grids` lead into regions that earlier draws missed.
        """
        state = self._build_state(population.points)
        sweep_count = 0
        sweep_limit = MIN_SWEEP_COUNT // 2
        evaluate = partial(self.target.compute_log_densities, thread_pool=self.workers)
        while True:
            previous_log_densities = state.log_densities
            while sweep_count < sweep_limit:
                points = state.points.copy()
                log_densities = state.log_densities.copy()
                grids = [build_grid(index, points, prior_draws, anchors) for index in range(self.target.size)]
                grids += filter(None, [grid.shear_along_draws(points, self.target.size) for grid in grids])
                for grid in [*grids, *list(region_grids) * _REGION_JUMP_COUNT] * _SWEEP_COUNT_PER_GRID:
                    apply_coordinate_jump(grid, points, log_densities, evaluate, self.rng)
                state = self._apply_moves(self._build_state(points), 1.0)
                sweep_count += _SWEEP_COUNT_PER_GRID
            drift = state.log_densities - previous_log_densities
            is_stationary = bool(abs(drift.mean()) <= 2.5 * drift.std() / math.sqrt(len(drift)))
            if (is_stationary and sweep_limit >= MIN_SWEEP_COUNT) or sweep_limit >= _MAX_SWEEP_COUNT:
                return population._replace(points=state.points, sweep_count=sweep_count, is_stationary=is_stationary)
            sweep_limit *= 2

    def _build_state(self, points: NumpyArray) -> _ParticleState:
        return _ParticleState(points, *self._evaluate_target(points), self.reference.log_density(points))

    def _evaluate_target(self, points: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
        """The acceptance step corrects for any gradient, so one that overflows must not exclude its point."""
        log_densities, gradients = self.target.compute_raw_gradients(points, self.workers)
        return log_densities, np.where(np.isfinite(gradients), gradients, 0.0)

    def _apply_moves(self, state: _ParticleState, inverse_temperature: float) -> _ParticleState:
        return self._apply_hmc_step(self._apply_independence_step(state, inverse_temperature), inverse_temperature)

    def _apply_independence_step(self, state: _ParticleState, inverse_temperature: float) -> _ParticleState:
        """Propose from `reference`, which lets a particle change its mode."""
        proposed = self._build_state(self.reference.draw_points(self.rng, len(state.points)))
        log_acceptance = inverse_temperature * (proposed.log_ratios - state.log_ratios)
        return proposed.where(log_acceptance > -self.rng.standard_exponential(len(log_acceptance)), state)

    def _apply_hmc_step(self, state: _ParticleState, beta: float) -> _ParticleState:
        """Move under target^`beta` * reference^(1 - `beta`).

        Each particle draws a component of `reference` and uses its mass matrix. The probability of that draw is part
        of the acceptance ratio.
        """
        rows = np.arange(len(state.points))
        log_responsibilities = self.reference.compute_log_responsibilities(state.points)
        assignments = np.argmax(log_responsibilities + self.rng.gumbel(size=log_responsibilities.shape), axis=0)
        step_sizes = (self.step_sizes[assignments] * self.rng.uniform(0.2, 1.3, len(rows)))[:, None]

        def apply_scales(vectors: NumpyArray, transpose: bool) -> NumpyArray:
            result = np.empty_like(vectors)
            for index, component in enumerate(self.reference.main_components):
                scale = component.scale.T if transpose else component.scale
                result[assignments == index] = vectors[assignments == index] @ scale
            return result

        def compute_force(points: NumpyArray, gradients: NumpyArray) -> NumpyArray:
            reference_gradients = (1 - beta) * self.reference.compute_gradient(points) if beta < 1 else 0.0
            return apply_scales(beta * gradients + reference_gradients, False)

        def compute_log_joint(particles: _ParticleState, momenta: NumpyArray) -> NumpyArray:
            log_assignment = self.reference.compute_log_responsibilities(particles.points)[assignments, rows]
            log_tempered = beta * particles.log_densities + (1 - beta) * particles.reference_log_densities
            log_joint: NumpyArray = log_tempered + log_assignment - 0.5 * np.sum(momenta**2, axis=1)
            return log_joint

        points = state.points
        initial_momenta = self.rng.standard_normal(points.shape)
        momenta = initial_momenta + 0.5 * step_sizes * compute_force(points, state.gradients)
        for remaining_count in range(_LEAPFROG_STEP_COUNT, 0, -1):
            points = np.nan_to_num(points + step_sizes * apply_scales(momenta, True))
            log_densities, gradients = self._evaluate_target(points)
            momenta = momenta + (1.0 if remaining_count > 1 else 0.5) * step_sizes * compute_force(points, gradients)
        proposed = _ParticleState(points, log_densities, gradients, self.reference.log_density(points))
        log_acceptance = compute_log_joint(proposed, momenta) - compute_log_joint(state, initial_momenta)
        is_accepted = log_acceptance > -self.rng.standard_exponential(len(rows))
        proposal_counts = np.bincount(assignments, minlength=len(self.step_sizes))
        accepted_counts = np.bincount(assignments, is_accepted, len(self.step_sizes))
        self.step_sizes *= np.exp(2 * (accepted_counts - _TARGET_ACCEPT * proposal_counts) / (proposal_counts + 10))
        return proposed.where(is_accepted, state)
