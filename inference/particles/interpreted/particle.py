"""Particles, which advance from barrier to barrier and can be copied at any barrier."""

import contextvars
import copy
from collections.abc import Mapping
from typing import Any, Self

import greenlet
import numpy as np

from ....runtime.sites import Address
from ....runtime.state_copying import copy_and_reseed
from ....runtime.steering import SteeringState, get_steered_process
from .handlers import PopulationConfig, SegmentHandler, SteeringStepHandler, SuspendingHandler
from .trace_segments import Segment, build_duplicate_address_error, get_lineage


class Particle:
    """The base class runs the model to completion in one segment, for importance sampling."""

    is_suspendable = False
    """Whether it suspends in a greenlet, and so must stay on one thread."""

    def __init__(self, config: PopulationConfig, fixed_values: Mapping[Address, Any] | None = None) -> None:
        self.config = config
        self.fixed_values = fixed_values or {}
        self.last_segment: Segment | None = None
        self.world: Any = None

    @property
    def segment(self) -> Segment:
        assert self.last_segment is not None
        return self.last_segment

    @property
    def is_finished(self) -> bool:
        return self.last_segment is not None and self.last_segment.is_last

    def advance_segment(self, seed: int) -> None:
        """Run the next segment, which depends only on the previous segments and `seed`, on any thread or process."""
        segment = self._run_next_segment(seed)
        segment.previous = self.last_segment
        self.last_segment = segment

    def _run_next_segment(self, seed: int) -> Segment:
        segment = (handler := SegmentHandler(self.config, self.fixed_values)).run_segment(seed)
        self.world = handler.world_copy
        return segment

    def copy(self, rng: np.random.Generator) -> Self:
        clone = object.__new__(type(self))  # several times faster than `copy.copy`
        vars(clone).update(vars(self), world=copy_and_reseed(self.world, "the world", rng))
        return clone

    def release_execution(self) -> list[object]:
        """Detach the suspended execution, which unwinds when the returned list is cleared. A replay can resume it."""
        return []

    def to_transferable(self) -> Self:
        """Return a particle with only the state that another process needs to advance it."""
        return self

    def merge_remote_state(self, advanced: Self) -> None:
        """Take the new segment and world from `advanced`, a copy that another process has advanced."""
        advanced.segment.previous = self.last_segment
        self.last_segment = advanced.segment
        self.world = advanced.world


class SteeredParticle(Particle):
    """A particle of a program from `steer`. Copying it copies only its state and its world."""

    def __init__(self, config: PopulationConfig) -> None:
        super().__init__(config)
        self.progress: SteeringState | None = None

    def _run_next_segment(self, seed: int) -> Segment:
        process = get_steered_process(self.config.program)
        assert process is not None
        self.progress = self.progress or SteeringState(process.init)
        segment = (
            handler := SteeringStepHandler(self.config, process, self.progress, self.last_segment, self.world)
        ).run_segment(seed)
        if not segment.zero_density_cause:
            progress: SteeringState = segment.value
            self.progress = progress
            segment.barrier = segment.visits[-1]
            segment.is_last = progress.is_finished
        self.world = handler.world_copy
        segment.value = self.progress.state
        for visit in self.last_segment.visits if self.last_segment else ():
            if visit.address in handler.trace.entries:
                raise build_duplicate_address_error(visit)
        return segment

    def to_transferable(self) -> Self:
        clone = copy.copy(self)
        clone.last_segment = self.last_segment and self.last_segment.copy_detached()
        return clone

    def merge_remote_state(self, advanced: Self) -> None:
        super().merge_remote_state(advanced)
        self.progress = advanced.progress


class ModelParticle(Particle):
    """Python cannot copy a suspended function, so a copy replays its segments on a new copy of the initial world."""

    is_suspendable = True

    def __init__(self, config: PopulationConfig, fixed_values: Mapping[Address, Any] | None = None) -> None:
        super().__init__(config, fixed_values)
        self._suspended: tuple[SuspendingHandler, greenlet.greenlet] | None = None
        self._past: list[Segment] | None = None

    def _run_next_segment(self, seed: int) -> Segment:
        if self._suspended is None:
            handler = SuspendingHandler(self.config, self.fixed_values, self._past or get_lineage(self.last_segment))
            self._suspended = (handler, greenlet.greenlet(handler.run_segment))
            self._past = None
            self._suspended[1].gr_context = contextvars.copy_context()
        segment: Segment = self._suspended[1].switch(seed)
        if segment.is_last:
            self.world = self._suspended[0].world_copy
            self._suspended = None
        elif not self.config.allows_interleaving:
            self.release_execution()
        return segment

    def copy(self, rng: np.random.Generator) -> Self:
        clone = super().copy(rng)
        clone._suspended = None
        return clone

    def release_execution(self) -> list[object]:
        suspended = self._suspended
        self._suspended = None
        return [suspended]

    def to_transferable(self) -> Self:
        clone = copy.copy(self)
        clone._suspended = None
        clone._past = [segment.copy_detached() for segment in get_lineage(self.last_segment)]
        clone.last_segment = None
        return clone


def create_particles(
    config: PopulationConfig, particle_count: int, fixed_values: Mapping[Address, Any] | None = None
) -> list[Particle]:
    is_steered = get_steered_process(config.program) is not None
    return [
        SteeredParticle(config) if is_steered else ModelParticle(config, fixed_values) for _ in range(particle_count)
    ]
