"""Interpreted SMC, in which all particles wait at each barrier and are resampled if their ESS is low."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....runtime.array_types import NumpyArray
from ....runtime.errors import InferenceError
from ....runtime.missing_data import annotate_missing_inputs
from ....runtime.model import Program
from ....runtime.trace import TraceEntry
from ...base.particle_settings import ParticleSettings
from ...statistics.weight_diagnostics import compute_weight_ess, estimate_log_evidence_variance
from ..engine import build_zero_weight_error
from .grouped_resampling import ResamplingGroups, get_group_key
from .particle import Particle
from .schedulers import ParticleScheduler
from .trace_segments import Segment, find_zero_weight_cause, format_site, score_segments

_MIN_BLOCK_ANCESTOR_ESS = 10


@dataclass
class StageRecord:
    """One row of the history."""

    barrier: TraceEntry | None
    ess: float
    log_mean_weight: float
    resampled: bool = False
    ancestors: NumpyArray | None = None
    arrival_count: int | None = None
    """The number of particles that reached the barrier, in an asynchronous method."""


def create_offspring(
    particles: Sequence[Particle], parents: Sequence[int], scheduler: ParticleScheduler, rng: np.random.Generator
) -> list[Particle]:
    """Return a particle for each of `parents`. A parent's first child is the parent itself; the rest are copies."""
    unused = dict(enumerate(particles))
    children = [unused.pop(parent) if parent in unused else particles[parent].copy(rng) for parent in parents]
    for particle in unused.values():
        scheduler.discard_particle(particle)
    return children


def check_replay(particles: Sequence[Particle], scheduler: ParticleScheduler, rng: np.random.Generator) -> None:
    """Raise `NondeterministicReplayError` if a replay of a few finished `particles` diverges, as with shared state."""
    finished = [
        particle
        for particle in particles
        if particle.is_suspendable and particle.is_finished and not particle.segment.zero_density_cause
    ]
    scheduler.advance_particles([particle.copy(rng) for particle in dict.fromkeys(finished[:1] + finished[-2:])], rng)


def build_population_failure_error(segments: Sequence[Segment], program: Program) -> InferenceError:
    """Describe the failure of whichever of `segments` passed the most sites."""
    _, visit, cause = max(map(find_zero_weight_cause, segments), key=lambda result: result[0])
    error = build_zero_weight_error(format_site(visit))
    return (
        InferenceError(f"{error}\nin one of them: {annotate_missing_inputs(cause, program.args)}") if cause else error
    )


class SynchronousPopulation:
    """The nth barrier of one particle is matched with the nth of another. A finished particle keeps its weight."""

    def __init__(
        self,
        particles: list[Particle],
        scheduler: ParticleScheduler,
        settings: ParticleSettings,
        rng: np.random.Generator,
    ) -> None:
        self.particles = particles
        self.scheduler = scheduler
        self.settings = settings
        self.rng = rng
        self.log_weights = np.zeros(len(particles))
        """The mean of the weights estimates the evidence so far."""
        self.root_ancestors = self._block_ancestors = np.arange(len(particles))
        self._completed_block_variance = 0.0
        self.stages: list[StageRecord] = []
        self.undefined_counts = Counter[str]()
        self.log_evidence = 0.0
        self.zero_weight_segments: list[Segment] = []
        """The last segments, if they left every particle with weight zero."""

    @property
    def log_evidence_variance(self) -> float:
        return self._completed_block_variance + estimate_log_evidence_variance(
            self.log_weights, self._block_ancestors, len(self)
        )

    def get_active_indices(self) -> list[int]:
        positive_indices = np.flatnonzero(self.log_weights > -math.inf).tolist()
        return [index for index in positive_indices if not self.particles[index].is_finished]

    def advance_particles(self) -> None:
        """Advance the active particles to their next barrier. Sites after the last barrier count towards it."""
        active_indices = self.get_active_indices()
        self.scheduler.advance_particles(
            active_particles := [self.particles[index] for index in active_indices], self.rng
        )
        score_segments([particle.segment for particle in active_particles], self.undefined_counts)
        self.update_weights(active_indices)

    def update_weights(self, active_indices: Sequence[int]) -> float:
        """Add the weights of the scored segments at `active_indices`, and return the increment of the log evidence."""
        segments = [self.particles[index].segment for index in active_indices]
        self.log_weights[active_indices] += [segment.log_weight for segment in segments]
        if self.log_weights.max() == -math.inf:
            self.zero_weight_segments = segments
            self.log_evidence = -math.inf
            return -math.inf
        previous_log_evidence = self.log_evidence
        self.log_evidence = float(np.logaddexp.reduce(self.log_weights)) - math.log(len(self))
        if (barrier := find_most_common_barrier(segments)) or not self.stages:
            self.stages.append(StageRecord(barrier, self.build_groups().ess, 0.0))
        self.stages[-1].log_mean_weight += self.log_evidence - previous_log_evidence
        return self.log_evidence - previous_log_evidence

    def __len__(self) -> int:
        return len(self.particles)

    def build_groups(self) -> ResamplingGroups:
        return ResamplingGroups(
            self.log_weights,
            [particle.last_segment and get_group_key(particle.last_segment) for particle in self.particles],
        )

    def resample_if_needed(self) -> NumpyArray | None:
        """Return the parent indices, or None if the particles were not resampled."""
        if (
            not self.stages
            or not self.get_active_indices()
            or not (groups := self.build_groups()).needs_resampling(self.settings.threshold)
        ):
            return None
        parents, log_weights = groups.draw_parents(self.settings.resampling, self.rng)
        # A long run coalesces to one ancestor, so the evidence's variance is summed over blocks that have several.
        if compute_weight_ess(self.log_weights, self._block_ancestors) < _MIN_BLOCK_ANCESTOR_ESS:
            self._completed_block_variance = self.log_evidence_variance
            self._block_ancestors = np.arange(len(self))
        else:
            self._block_ancestors = self._block_ancestors[parents]
        self.particles = create_offspring(self.particles, parents.tolist(), self.scheduler, self.rng)
        self.log_weights = log_weights
        self.root_ancestors = self.root_ancestors[parents]
        self.stages[-1].resampled = True
        self.stages[-1].ancestors = parents if self.settings.genealogy else None
        return parents

    def copy(self) -> SynchronousPopulation:
        clone = copy.copy(self)
        clone.particles = [particle.copy(self.rng) for particle in self.particles]
        clone.log_weights = self.log_weights.copy()
        clone.stages = [*self.stages[:-1], *map(copy.copy, self.stages[-1:])]
        return clone


def find_most_common_barrier(segments: Sequence[Segment]) -> TraceEntry | None:
    barriers = [segment.barrier for segment in segments if segment.barrier is not None]
    counts = Counter(visit.address for visit in barriers)
    return max(barriers, key=lambda visit: counts[visit.address], default=None)
