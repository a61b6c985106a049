"""The engine for PMMH, particle Gibbs and SMC² on a model that is not compiled."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from ....analyzer.model_ir import ModelIR
from ....runtime.array_types import NumpyArray
from ....runtime.distributions import Distribution
from ....runtime.draws import SiteDraws, stack_draws
from ....runtime.errors import Error
from ....runtime.execution import ExecutionInterrupt, ZeroDensityError, get_recorded_values
from ....runtime.operations import Shape
from ....runtime.sites import Address, format_address
from ....runtime.trace import Trace, TraceEntry
from ...base.particle_settings import ParticleSettings
from ...parallel.thread_pool import ThreadPool
from ...statistics.resampling import draw_parent_indices
from ..engine import StaticParameter
from .conditional_smc import draw_conditional_path
from .handlers import NondeterministicReplayError, PopulationConfig, SegmentHandler
from .particle import create_particles
from .schedulers import ParticleScheduler
from .static_detection import StaticDetector
from .synchronous_smc import SynchronousPopulation, check_replay
from .trace_segments import Segment, build_trace, format_site, score_segments

_SITE_SECONDS = 2e-5
_REPLAYED_SITE_SECONDS = 4e-7
_MAX_SUSPENDED_COUNT = 500


class LatentPath(NamedTuple):
    states: Mapping[Address, Any]
    statics: NumpyArray
    draw: Mapping[Address, Any]
    """Every value that an execution records at `states` and `statics`."""


class _StaticPriorHandler(SegmentHandler):
    """Stops the execution after the last static parameter."""

    def choose_value(self, visit: TraceEntry, distribution: Distribution, batch: Shape) -> Any:
        if visit.address not in self.config.statics:
            raise _build_not_static_error(self.config, self.trace)
        return super().choose_value(visit, distribution, batch)

    def sample(self, *args: Any) -> Any:
        value = super().sample(*args)
        if self.trace.entries.keys() >= self.config.statics:
            self.is_complete = True
            raise ExecutionInterrupt(Error(), fatal=False)
        return value

    def compute_log_prior(self, seed: int) -> float:
        self.is_complete = not self.config.statics
        if not self.is_complete and not self.run_segment(seed).zero_density_cause:
            raise _build_not_static_error(self.config, self.trace)
        latent_visits = {address: visit for address, visit in self.trace.entries.items() if visit.kind == "latent"}
        return Trace(latent_visits).log_density() if self.is_complete else -math.inf


def _build_not_static_error(config: PopulationConfig, trace: Trace) -> Error:
    missing_label = min(map(format_address, config.statics - trace.entries.keys()))
    return Error(f"this method treats `{missing_label}` as a static parameter, but some executions skip it; use 'smc'")


class _FixedPathHandler(SegmentHandler):
    missing_entry: TraceEntry | None = None

    def choose_value(self, visit: TraceEntry, distribution: Distribution, batch: Shape) -> Any:
        if visit.address not in self.fixed_values:
            self.missing_entry = visit
            raise ZeroDensityError("the path has no value for this site")
        return super().choose_value(visit, distribution, batch)


class InterpretedEngine:
    is_compiled = False
    has_finite_memory = True
    has_aligned_barriers = True

    def __init__(
        self, config: PopulationConfig, walk: ModelIR, settings: ParticleSettings, workers: ThreadPool
    ) -> None:
        detector = StaticDetector(config, walk, 30)
        detector.check_determinism()
        self._static_visits = detector.find_leading_statics()
        self.statics: Sequence[StaticParameter] = [
            StaticParameter(visit.address, visit.shape, detector.get_constant_support(visit))
            for visit in self._static_visits
        ]
        self.config = replace(config, statics=frozenset(visit.address for visit in self._static_visits))
        self.has_states = detector.has_states(self._static_visits)
        self._site_count = detector.count_sites_per_run()
        self.settings = replace(settings, genealogy=False)
        self.workers = workers
        self.undefined_counts = Counter[str]()
        self.barrier_entries: dict[int, TraceEntry] = {}
        """The first barrier that any particle reached at each index."""
        self.config = replace(
            self.config, allows_interleaving=self._can_interleave(detector.get_static_values(self._static_visits)[:8])
        )

    def _can_interleave(self, statics: Sequence[Mapping[Address, Any]]) -> bool:
        rng = np.random.default_rng(0)
        scheduler = ParticleScheduler(self.workers)
        particles = [particle for values in statics for particle in create_particles(self.config, 1, values)]
        population = SynchronousPopulation(particles, scheduler, self.settings, rng)
        while population.get_active_indices():
            population.advance_particles()
        try:
            check_replay(particles, scheduler, rng)
        except NondeterministicReplayError:
            return False
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "workers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, workers=ThreadPool())

    def _unflatten_statics(self, row: NumpyArray) -> dict[Address, Any]:
        arrays = np.split(row, np.cumsum([math.prod(static.shape) for static in self.statics], dtype=int))
        return {
            static.address: array.reshape(static.shape)[()] for static, array in zip(self.statics, arrays, strict=False)
        }

    def draw_statics(self, count: int, rng: np.random.Generator) -> NumpyArray:
        rows = []
        for seed in rng.integers(2**63, size=count).tolist():
            (run := _StaticPriorHandler(self.config, {})).compute_log_prior(seed)
            # After a draw that leaves a parameter invalid, the density is zero whatever the rest are.
            values = [run.trace.entries.get(visit.address, visit).value for visit in self._static_visits]
            rows.append(np.concatenate([np.zeros(0), *map(np.ravel, values)]))
        return np.array(rows)

    def create_filters(self, statics: NumpyArray, particle_count: int, rng: np.random.Generator) -> InterpretedFilters:
        fixed_values = list(map(self._unflatten_statics, statics))
        scheduler = ParticleScheduler(self.workers)
        log_prior = np.array([_StaticPriorHandler(self.config, values).compute_log_prior(0) for values in fixed_values])
        populations = [
            SynchronousPopulation(create_particles(self.config, particle_count, values), scheduler, self.settings, rng)
            for values in fixed_values
        ]
        for index in np.flatnonzero(log_prior == -math.inf):
            populations[index].log_weights[:] = populations[index].log_evidence = -math.inf
        return InterpretedFilters(self, statics.copy(), populations, log_prior, rng)

    def build_path(self, statics: NumpyArray, last_segment: Segment) -> LatentPath:
        trace = build_trace(last_segment)
        static_addresses = self.config.statics
        states = {
            address: visit.value
            for address, visit in trace.entries.items()
            if visit.is_latent and address not in static_addresses
        }
        return LatentPath(states, statics.copy(), get_recorded_values(trace))

    def run_conditional_smc(
        self, statics: NumpyArray, paths: NumpyArray, particle_count: int, rng: np.random.Generator
    ) -> NumpyArray:
        last_segments = (
            draw_conditional_path(
                self.config,
                self._unflatten_statics(row),
                path.states,
                particle_count,
                ParticleScheduler(self.workers),
                rng,
            )
            for row, path in zip(statics, paths, strict=True)
        )
        return _to_object_array(
            [self.build_path(row, last_segment) for row, last_segment in zip(statics, last_segments, strict=True)]
        )

    def _replay_path(self, row: NumpyArray, path: LatentPath) -> Trace | None:
        """Return the trace at the statics in `row`, or None unless it samples exactly the latents of `path`."""
        fixed_values = {**path.states, **self._unflatten_statics(row)}
        (run := _FixedPathHandler(self.config, fixed_values)).run_segment(0)
        if not self.has_states and (run.missing_entry or path.states):
            raise Error("only rare executions have non-static latents, which particle Gibbs would miss; use 'pmmh'")
        return run.trace if sum(visit.is_latent for visit in run.trace.entries.values()) == len(fixed_values) else None

    def compute_log_joint(self, statics: NumpyArray, paths: NumpyArray) -> NumpyArray:
        traces = map(self._replay_path, statics, paths, strict=False)
        return np.array([-math.inf if trace is None else trace.log_density() for trace in traces])

    def build_site_draws(self, statics: NumpyArray, paths: NumpyArray, seed: int) -> list[SiteDraws]:
        def get_draw(row: NumpyArray, path: LatentPath) -> Mapping[Address, Any]:
            return (
                path.draw
                if np.array_equal(row, path.statics)
                else get_recorded_values(self._replay_path(row, path) or Trace())
            )

        return stack_draws(list(map(get_draw, statics, paths, strict=False)))

    def estimate_filter_seconds(self, particle_count: int) -> float:
        return (
            particle_count
            * self._site_count
            * (_SITE_SECONDS + _REPLAYED_SITE_SECONDS * self._site_count * (particle_count > 1))
        )

    def get_barrier_address(self, index: int) -> Address:
        return self.barrier_entries[index].address if index in self.barrier_entries else "end"

    def format_barrier(self, index: int) -> str:
        return format_site(self.barrier_entries.get(index))


def _to_object_array(items: Sequence[Any]) -> NumpyArray:
    return np.fromiter(items, object, len(items))


class InterpretedFilters:
    def __init__(
        self,
        engine: InterpretedEngine,
        statics: NumpyArray,
        populations: list[SynchronousPopulation],
        log_prior: NumpyArray,
        rng: np.random.Generator,
    ) -> None:
        self.engine = engine
        self.statics = statics
        self.populations = populations
        self.log_prior = log_prior
        self.rng = rng
        self.passed_barrier_count = 0

    def advance_barriers(self, barrier_count: int | None = None) -> NumpyArray:
        # Advance in batches, since each suspended execution holds a stack.
        batch_size = max(_MAX_SUSPENDED_COUNT // max(map(len, self.populations), default=1), 1)
        batches = [
            self._advance_populations(self.populations[start : start + batch_size], barrier_count)
            for start in range(0, len(self.populations), batch_size)
        ]
        width = max((batch.shape[1] for batch in batches), default=0)
        width = barrier_count if barrier_count and not self.passed_barrier_count else width
        self.passed_barrier_count += width
        log_mean_weights = np.concatenate(
            [np.zeros((0, width)), *(np.pad(batch, [(0, 0), (0, width - batch.shape[1])]) for batch in batches)]
        )
        is_all_zero = np.array([population.log_evidence == -math.inf for population in self.populations], bool)
        log_mean_weights[is_all_zero, -1:] = -math.inf
        return log_mean_weights

    def _advance_populations(
        self, populations: Sequence[SynchronousPopulation], barrier_count: int | None
    ) -> NumpyArray:
        columns: list[list[float]] = []
        while len(columns) != barrier_count:
            for population in populations:
                population.resample_if_needed()
            active_indices = [population.get_active_indices() for population in populations]
            active_particles = [
                population.particles[index]
                for population, indices in zip(populations, active_indices, strict=True)
                for index in indices
            ]
            if not active_particles:
                break
            populations[0].scheduler.advance_particles(active_particles, self.rng)
            score_segments(
                segments := [particle.segment for particle in active_particles], self.engine.undefined_counts
            )
            column = [
                population.update_weights(indices) if indices else 0.0
                for population, indices in zip(populations, active_indices, strict=True)
            ]
            if barrier := next((segment.barrier for segment in segments if segment.barrier), None):
                self.engine.barrier_entries.setdefault(self.passed_barrier_count + len(columns), barrier)
            if barrier or any(segment.log_weight for segment in segments):
                columns.append(column)
        return np.reshape(columns, (len(columns), len(populations))).T

    def select_rows(self, indices: NumpyArray) -> Self:
        clone = copy.copy(self)
        clone.statics = self.statics[indices]
        clone.log_prior = self.log_prior[indices]
        clone.populations = [self.populations[pick].copy() for pick in indices]
        return clone

    def replace_rows(self, rows: NumpyArray, others: Self) -> None:
        self.statics[rows] = others.statics
        self.log_prior[rows] = others.log_prior
        for row, population in zip(rows, others.populations, strict=True):
            self.populations[row] = population

    def draw_paths(self) -> NumpyArray:
        def draw_path(row: NumpyArray, population: SynchronousPopulation) -> LatentPath:
            if population.log_evidence == -math.inf:
                return LatentPath({}, row, {})
            (index,) = draw_parent_indices(population.log_weights, 1, "systematic", self.rng)
            return self.engine.build_path(row, population.particles[index].segment)

        return _to_object_array(list(map(draw_path, self.statics, self.populations, strict=False)))
