"""Interpreted conditional SMC, with ancestor sampling by one Metropolis-Hastings step (Lindsten et al. 2014)."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....runtime.errors import InferenceError
from ....runtime.sites import Address
from ....runtime.trace import Trace
from ...base.particle_settings import ParticleSettings
from ...statistics.resampling import draw_parent_indices
from .handlers import PopulationConfig
from .particle import ModelParticle, Particle
from .schedulers import ParticleScheduler
from .synchronous_smc import SynchronousPopulation, create_offspring
from .trace_segments import Segment, score_segments

_SETTINGS = ParticleSettings()


class _ReferenceParticle(ModelParticle):
    """Follows the precomputed segments of the reference path. Its copies are ordinary particles."""

    def __init__(self, config: PopulationConfig, statics: Mapping[Address, Any], states: Mapping[Address, Any]) -> None:
        super().__init__(config, statics)
        self._path_values = {**states, **statics}
        self._future = self._replay_future(None, None) or []

    def _replay_future(self, last_segment: Segment | None, template: Sequence[Segment] | None) -> list[Segment] | None:
        """Return the segments after `last_segment`, or None at zero density or on a mismatch with `template`."""
        runner = ModelParticle(self.config, self._path_values)
        future = list[Segment]()
        runner.last_segment = last_segment
        while not runner.is_finished:
            runner.advance_segment(0)
            future.append(runner.segment)
            if template and (
                len(future) > len(template)
                or _get_latent_addresses(future[-1]) != _get_latent_addresses(template[len(future) - 1])
            ):
                return None
        return None if future[-1].zero_density_cause or (template and len(future) < len(template)) else future

    def _run_next_segment(self, seed: int) -> Segment:
        if not self._future:
            raise InferenceError("particle Gibbs cannot start from statics at which its path has density zero")
        return self._future.pop(0)

    def copy(self, rng: np.random.Generator) -> ModelParticle:  # type: ignore[override]
        clone = ModelParticle(self.config, self.fixed_values)
        clone.last_segment = self.last_segment
        return clone

    def try_ancestor(self, other: Particle, rng: np.random.Generator) -> bool:
        if self.is_finished or other.is_finished or other.last_segment is self.last_segment:
            return False
        future = self._replay_future(other.last_segment, self._future)
        if future and _compute_log_density(future) - _compute_log_density(self._future) > -rng.standard_exponential():
            self.last_segment = other.last_segment
            self._future = future
        return self.last_segment is other.last_segment


def _get_latent_addresses(segment: Segment) -> set[Address]:
    return {visit.address for visit in segment.visits if visit.is_latent}


def _compute_log_density(segments: Sequence[Segment]) -> float:
    return Trace({visit.address: visit for segment in segments for visit in segment.visits}).log_density()


def draw_conditional_path(
    config: PopulationConfig,
    statics: Mapping[Address, Any],
    states: Mapping[Address, Any],
    particle_count: int,
    scheduler: ParticleScheduler,
    rng: np.random.Generator,
) -> Segment:
    """Draw a path conditional on the reference path `states`, and return its last segment."""
    reference = _ReferenceParticle(config, statics, states)
    others = [ModelParticle(config, statics) for _ in range(particle_count - 1)]
    population = SynchronousPopulation([reference, *others], scheduler, _SETTINGS, rng)
    while active_indices := population.get_active_indices():
        if population.stages and (groups := population.build_groups()).needs_resampling(_SETTINGS.threshold):
            log_offspring_counts = groups.compute_log_offspring_counts()
            (proposed,) = draw_parent_indices(population.log_weights, 1, "multinomial", rng)
            parents = draw_parent_indices(log_offspring_counts, particle_count - 1, "multinomial", rng).tolist()
            particles: list[Particle] = [reference.copy(rng), *population.particles[1:]]
            ancestors = [proposed if reference.try_ancestor(particles[proposed], rng) else 0, *parents]
            population.particles = [reference, *create_offspring(particles, parents, scheduler, rng)]
            population.log_weights = population.log_weights[ancestors] - log_offspring_counts[ancestors]
            active_indices = population.get_active_indices()
        scheduler.advance_particles(active_particles := [population.particles[index] for index in active_indices], rng)
        score_segments([particle.segment for particle in active_particles], Counter())
        population.update_weights(active_indices)
    if population.log_evidence == -math.inf:
        raise InferenceError("particle Gibbs cannot start from statics at which its path has density zero")
    return population.particles[int(draw_parent_indices(population.log_weights, 1, "systematic", rng)[0])].segment
