"""Batched SMC and the particle cascade, in which no particle waits for the slowest.

Both are unbiased, even where a step's duration depends on its outcome. Think of each outcome and duration as drawn
when its step starts. The sum over all particles of weight times expected weight to come is then a martingale: a step
keeps it on average, and so does any branching that keeps each particle's own expected weight, however that branching
was chosen. So a batch is left with its own total weight and no other, and no step that has started is ever abandoned.
"""

import heapq
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...base.particle_settings import ParticleSettings
from .grouped_resampling import ResamplingGroups, get_group_key
from .particle import Particle
from .schedulers import ParticleScheduler
from .synchronous_smc import StageRecord, create_offspring, find_most_common_barrier
from .trace_segments import Segment, score_segments

_BRANCHING_TOLERANCE = 1.6
"""A particle within this factor of the mean is unchanged: a copy costs a replay, a removal an ancestor."""
_MIN_GROUP_SURVIVAL = 0.5
"""The expected fraction of a group at one barrier that survives, whatever its weight relative to other groups."""


class WeightedParticle(NamedTuple):
    particle: Particle
    log_weight: float
    root_ancestor: int
    stage: int
    """The number of segments that it has run."""


@dataclass
class _StageState:
    """The particles that have arrived at one stage."""

    log_weights: list[float] = field(default_factory=list)
    group_keys: list[Hashable] = field(default_factory=list)
    group_totals: dict[Hashable, tuple[float, int]] = field(default_factory=dict)
    """The log total weight and the particle count of each group."""
    log_total: float = -math.inf
    log_finished_total: float = -math.inf
    segments: list[Segment] = field(default_factory=list)
    """The first few segments that ended at a barrier, which determine the stage's address."""
    waiting: list[WeightedParticle] = field(default_factory=list)
    resampled: bool = False


class AsynchronousSampler:
    """Schedules the particles of the earliest stage first, and those of one stage in random order."""

    def __init__(
        self,
        particles: list[Particle],
        scheduler: ParticleScheduler,
        settings: ParticleSettings,
        rng: np.random.Generator,
    ) -> None:
        self.scheduler = scheduler
        self.settings = settings
        self.rng = rng
        self.initial_count = len(particles)
        self.finished: list[WeightedParticle] = []
        self.undefined_counts = Counter[str]()
        self.zero_weight_segments: list[Segment] = []
        """The segment that got weight zero at the latest stage at which any did."""
        self._zero_weight_stage = 0
        self._stage_states: list[_StageState] = []
        self._ready: list[tuple[int, float, WeightedParticle]] = []
        self._stage_counts = Counter[int]()
        """By stage: how many particles are waiting there, are ready, or are running towards the next."""
        for index, particle in enumerate(particles):
            self._enqueue_member(WeightedParticle(particle, 0.0, index, 0))

    def _enqueue_member(self, member: WeightedParticle) -> None:
        self._stage_counts[member.stage] += 1
        heapq.heappush(self._ready, (member.stage, self.rng.random(), member))

    def _leave_stage(self, stage: int) -> None:
        self._stage_counts[stage] -= 1
        if not self._stage_counts[stage]:
            del self._stage_counts[stage]

    def run_particles(self) -> None:
        running: dict[Particle, WeightedParticle] = {}
        while self._ready or running:
            while self._ready and len(running) < self.scheduler.max_pending_count:
                member = heapq.heappop(self._ready)[2]
                running[member.particle] = member
                self.scheduler.submit_particles([member.particle], self.rng)
            (particle,) = self.scheduler.receive_particles()
            self._record_arrival(running.pop(particle))

    def _record_arrival(self, member: WeightedParticle) -> None:
        score_segments([segment := member.particle.segment], self.undefined_counts)
        self._leave_stage(member.stage)
        self._stage_states += [_StageState() for _ in range(member.stage + 1 - len(self._stage_states))]
        stage_state = self._stage_states[member.stage]
        member = member._replace(log_weight=member.log_weight + segment.log_weight, stage=member.stage + 1)
        stage_state.log_weights.append(member.log_weight)
        stage_state.group_keys.append(group_key := get_group_key(segment))
        log_total, count = stage_state.group_totals.get(group_key, (-math.inf, 0))
        stage_state.group_totals[group_key] = np.logaddexp(log_total, member.log_weight), count + 1
        stage_state.log_total = np.logaddexp(stage_state.log_total, member.log_weight)
        stage_state.segments += [segment] * (segment.barrier is not None and len(stage_state.segments) < 16)
        if member.log_weight == -math.inf and member.stage >= self._zero_weight_stage:
            self.zero_weight_segments = [segment]
            self._zero_weight_stage = member.stage
        if segment.is_last and not segment.zero_density_cause:
            self.scheduler.discard_particle(member.particle)
            self.finished.append(member)
            stage_state.log_finished_total = np.logaddexp(stage_state.log_finished_total, member.log_weight)
            self.scheduler.workers.progress.add_steps()
        else:
            self._handle_barrier(member, stage_state)
        self._release_ready_batches()

    def _handle_barrier(self, member: WeightedParticle, stage_state: _StageState) -> None:
        raise NotImplementedError

    def _release_ready_batches(self) -> None:
        pass

    def build_stage_records(self) -> list[StageRecord]:
        records = list[StageRecord]()
        previous_log_total = math.log(self.initial_count)
        log_finished = -math.inf
        for stage_state in self._stage_states:
            log_total = float(np.logaddexp(stage_state.log_total, log_finished))
            log_finished = np.logaddexp(stage_state.log_finished_total, log_finished)
            if stage_state.segments or not records:
                ess = (
                    ResamplingGroups(np.array(stage_state.log_weights), stage_state.group_keys).ess
                    if stage_state.log_total > -math.inf
                    else 0.0
                )
                records.append(
                    StageRecord(
                        find_most_common_barrier(stage_state.segments),
                        ess,
                        0.0,
                        stage_state.resampled,
                        arrival_count=len(stage_state.group_keys),
                    )
                )
            records[-1].log_mean_weight = records[-1].log_mean_weight + log_total - previous_log_total
            previous_log_total = log_total
        return records


class BatchedSmcSampler(AsynchronousSampler):
    """Resamples the particles at a barrier, once they fill a batch or are no fewer than those pending."""

    def _handle_barrier(self, member: WeightedParticle, stage_state: _StageState) -> None:
        stage_state.waiting.append(member)
        self._stage_counts[member.stage] += 1

    def _release_ready_batches(self) -> None:
        batch_size = self.settings.batch or max(self.initial_count // 4, 2)
        pending_count = 0
        for stage in sorted(self._stage_counts):
            stage_state = self._stage_states[stage - 1] if stage else _StageState()
            if stage_state.waiting and len(stage_state.waiting) >= min(batch_size, pending_count):
                self._release_batch(stage_state, pending_count)
            pending_count += self._stage_counts[stage]

    def _release_batch(self, stage_state: _StageState, pending_count: int) -> None:
        batch = stage_state.waiting
        log_weights = np.array([member.log_weight for member in stage_state.waiting])
        if log_weights.max() == -math.inf and pending_count:
            return  # They will be replaced by copies of later arrivals.
        stage_state.waiting = []
        for member in batch:
            self._leave_stage(member.stage)
        if log_weights.max() == -math.inf:
            create_offspring([member.particle for member in batch], [], self.scheduler, self.rng)
            return
        groups = ResamplingGroups(log_weights, [get_group_key(member.particle.segment) for member in batch])
        if log_weights.min() == -math.inf or groups.needs_resampling(self.settings.threshold):
            parents, child_log_weights = groups.draw_parents(self.settings.resampling, self.rng)
            stage_state.resampled = True
            children = create_offspring(
                [member.particle for member in batch], parents.tolist(), self.scheduler, self.rng
            )
            triples = zip(parents, children, child_log_weights.tolist(), strict=True)
            batch = [
                batch[parent]._replace(particle=child, log_weight=log_weight) for parent, child, log_weight in triples
            ]
        for member in batch:
            self._enqueue_member(member)


class CascadeSampler(AsynchronousSampler):
    """Branches each particle on arrival, by its weight relative to the mean of earlier arrivals (Paige et al. 2014).

    The paper stabilizes the population size by rounding. That is insufficient if particles of high weight always arrive
    first or last, so the offspring count is also scaled by the ratio of the initial to the current size.
    """

    def _handle_barrier(self, member: WeightedParticle, stage_state: _StageState) -> None:
        active_count = self._stage_counts.total()
        child_count = 0
        log_weight = member.log_weight
        if log_weight > -math.inf:
            size_correction = min(max((self.initial_count - len(self.finished)) / (active_count + 1), 0.5), 2.0)
            group_log_total, group_size = stage_state.group_totals[get_group_key(member.particle.segment)]
            relative_weight = math.exp(log_weight - stage_state.log_total) * len(stage_state.log_weights)
            expected_count = (
                max(relative_weight, _MIN_GROUP_SURVIVAL * math.exp(log_weight - group_log_total) * group_size)
                * size_correction
            )
            expected_count = 1.0 if 1 / _BRANCHING_TOLERANCE < expected_count < _BRANCHING_TOLERANCE else expected_count
            expected_count = min(
                max(expected_count, not active_count and not self.finished),
                max(2 * self.initial_count - active_count, 1),
            )
            child_count = int(expected_count + self.rng.random())
            log_weight -= math.log(child_count if expected_count >= 1 else expected_count) if child_count else 0.0
        stage_state.resampled |= child_count != 1
        for child in create_offspring([member.particle], [0] * child_count, self.scheduler, self.rng):
            self._enqueue_member(member._replace(particle=child, log_weight=log_weight))
