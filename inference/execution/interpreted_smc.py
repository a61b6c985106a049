"""Runs importance sampling, SMC, batched SMC and the particle cascade on a model that is not compiled."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...analyzer.walker import walk_program
from ...runtime.array_types import NumpyArray
from ...runtime.draws import stack_draws
from ...runtime.errors import Error
from ...runtime.execution import get_recorded_values
from ...runtime.operations import logsumexp
from ...runtime.resource_limits import validate_integer
from ...runtime.sites import get_site_name
from ...runtime.state_copying import copy_and_reseed, get_generator_state, set_generator_state
from ...runtime.steering import get_steered_process
from ...runtime.trace import Trace, TraceEntry
from ..base.events import Event
from ..base.messages import Code
from ..base.walks import find_unread_locations
from ..parallel.executors import map_tasks_with_pool
from ..parallel.thread_pool import ThreadPool
from ..particles.interpreted.asynchronous_smc import BatchedSmcSampler, CascadeSampler
from ..particles.interpreted.handlers import NondeterministicReplayError, PopulationConfig
from ..particles.interpreted.particle import Particle, create_particles
from ..particles.interpreted.rejuvenation import StaticRejuvenator
from ..particles.interpreted.schedulers import ParticleScheduler, create_scheduler
from ..particles.interpreted.static_detection import StaticDetector, build_static_predicate
from ..particles.interpreted.synchronous_smc import (
    StageRecord,
    SynchronousPopulation,
    build_population_failure_error,
    check_replay,
)
from ..particles.interpreted.trace_segments import LazyTraces, format_site, get_lineage
from ..planning.decisions import build_sampled_decision
from ..planning.plan import ExecutablePlan, Plan
from ..posterior.result import InferenceResult
from ..samplers.bridge_sampling import Evidence
from ..statistics.smc_history import SmcHistory
from ..statistics.weight_diagnostics import (
    check_barrier_ess,
    check_degeneracy,
    estimate_log_evidence_variance,
    get_min_weight_ess,
)
from .pooling import pool_results
from .run_context import RunContext

DEFAULT_INTERPRETED_PARTICLE_COUNT = 1000
_DEFAULT_THREAD_COUNT = 32
_MAX_PARTICLE_COUNT = 10**6
_MAX_COPIED_BYTES = 10**8
"""If the copies of an input would exceed this, the particles share it, unless the model writes to it."""


class _Variant(NamedTuple):
    has_barriers: bool
    asynchronous_sampler: type[BatchedSmcSampler | CascadeSampler] | None


@dataclass
class _PopulationResult:
    particles: Sequence[Particle]
    log_weights: NumpyArray
    """The sum of the weights, divided by the initial particle count, estimates the evidence."""
    variance: float
    """The variance of the log evidence."""
    root_ancestors: NumpyArray
    """Each particle's root ancestor; or its family, if rejuvenation has moved every sampled latent."""
    stages: Sequence[StageRecord]
    undefined: Counter[str]
    is_rejuvenated: bool = False
    events: list[Event] = field(default_factory=list)


def build_population_config(job: RunContext, plan: ExecutablePlan) -> PopulationConfig:
    validate_integer("for a model that is not compiled, particles", job.settings.particles or 1, 1, _MAX_PARTICLE_COUNT)
    may_vary = job.program.world is not None or any(unknown.may_have_side_effects for unknown in plan.walk.unknown)
    return PopulationConfig(job.program, frozenset(find_unread_locations(plan.walk)), may_vary)


def run_interpreted_smc(
    job: RunContext,
    plan: ExecutablePlan,
    *,
    has_barriers: bool = True,
    asynchronous_sampler: type[BatchedSmcSampler | CascadeSampler] | None = None,
) -> InferenceResult:
    """Without `has_barriers` this is importance sampling. Without `asynchronous_sampler` it is synchronous."""
    variant = _Variant(has_barriers, asynchronous_sampler)
    if job.settings.runs == 1:
        return _run_population(job, plan, variant)[0]
    unpicklable: Any = {"workers": None, "executor": None, "memo": None, "attempt_memo": None}
    jobs = [replace(job, seeds=seeds, **unpicklable) for seeds in job.seeds.spawn(job.settings.runs)]
    is_remote = job.executor is not None and not job.executor.shares_memory
    job.workers.start_stage("sampling", len(jobs))
    runs = map_tasks_with_pool(job.executor, partial(_run_task, plan, variant, is_remote), jobs, job.workers)
    outcome = pool_results([outcome for outcome, _ in runs], [log_evidence for _, log_evidence in runs])
    return replace(outcome, plan=outcome.plan.attach_walk(plan.walk))


def _run_task(
    plan: Plan, variant: _Variant, is_remote: bool, job: RunContext, workers: ThreadPool
) -> tuple[InferenceResult, float]:
    """Run one of several populations. A pickled `plan` arrives without its analysis, which is then repeated."""
    plan = plan if isinstance(plan, ExecutablePlan) else plan.attach_walk(walk_program(job.program))
    if is_remote:
        build_population_config(job, plan).reseed_user_generators(int(job.seeds.generate_state(1)[0]))
    return _run_population(replace(job, workers=workers), plan, variant)


def _run_population(job: RunContext, plan: ExecutablePlan, variant: _Variant) -> tuple[InferenceResult, float]:
    """Return the result of one population, and its estimate of the log normalizing constant."""
    config = build_population_config(job, plan)
    particle_count = job.settings.particles or DEFAULT_INTERPRETED_PARTICLE_COUNT
    arrays = {name: value for name, value in job.program.args.items() if type(value) is np.ndarray}
    if large_input_names := [
        name
        for name, array in arrays.items()
        if array.dtype != object and array.nbytes * particle_count > _MAX_COPIED_BYTES
    ]:
        try:
            return _run_with_replay_fallback(
                job, plan, variant, replace(config, shared_inputs=frozenset(large_input_names))
            )
        except Error as error:
            if not re.search("read-?only|writ(e|able)", str(error)):
                raise
    return _run_with_replay_fallback(job, plan, variant, config)


def _run_with_replay_fallback(
    job: RunContext, plan: ExecutablePlan, variant: _Variant, config: PopulationConfig
) -> tuple[InferenceResult, float]:
    """If a replay diverges, retry on one thread with seeded user generators, and then also without interleaving."""

    def run_attempt(
        plan: ExecutablePlan, config: PopulationConfig, scheduler: ParticleScheduler
    ) -> tuple[InferenceResult, float]:
        (rng,) = job.spawn_generators(1)
        result = _run_sampler(job, plan, variant, config, scheduler, rng)
        # With parallel (slow) steps, skip the check if resampling in the second half has already replayed copies.
        if scheduler.max_pending_count == 1 or not any(
            stage.resampled for stage in result.stages[len(result.stages) // 2 + 1 :]
        ):
            check_replay(result.particles, scheduler, rng)
        return _build_result(job, plan, variant, config, result)

    # A model that was fully analyzed calls no simulator, and threads would only slow it down.
    may_be_slow = variant.asynchronous_sampler and plan.walk.unknown and not job.executor
    thread_count = job.settings.workers or (_DEFAULT_THREAD_COUNT if may_be_slow else None)
    with suppress(NondeterministicReplayError), create_scheduler(job.workers, job.executor, thread_count) as scheduler:
        return run_attempt(plan, config, scheduler)
    config = config.attach_user_generators()
    plan = plan.append_events(Event(Code.REPLAY_SERIALIZED))
    states = list(map(get_generator_state, config.user_generators))
    try:
        with suppress(NondeterministicReplayError):
            seeded_plan = plan.append_events(Event(Code.REPLAY_SEEDED))
            return run_attempt(seeded_plan, config, ParticleScheduler(job.workers))
        serial_plan = plan.append_events(Event(Code.REPLAY_RESTARTED))
        return run_attempt(serial_plan, replace(config, allows_interleaving=False), ParticleScheduler(job.workers))
    finally:
        for generator, state in zip(config.user_generators, states, strict=True):
            set_generator_state(generator, state)


def _run_sampler(
    job: RunContext,
    plan: ExecutablePlan,
    variant: _Variant,
    config: PopulationConfig,
    scheduler: ParticleScheduler,
    rng: np.random.Generator,
) -> _PopulationResult:
    particle_count = job.settings.particles or DEFAULT_INTERPRETED_PARTICLE_COUNT
    if variant.asynchronous_sampler:
        job.workers.start_stage("sampling", particle_count)
        (
            sampler := variant.asynchronous_sampler(
                create_particles(config, particle_count), scheduler, job.settings, rng
            )
        ).run_particles()
        if all(member.log_weight == -math.inf for member in sampler.finished):
            raise build_population_failure_error(sampler.zero_weight_segments, job.program)
        particles, member_log_weights, member_ancestors, _ = zip(*sampler.finished, strict=True)
        log_weights = np.array(member_log_weights)
        root_ancestors = np.array(member_ancestors)
        variance = estimate_log_evidence_variance(log_weights, root_ancestors, particle_count)
        return _PopulationResult(
            particles, log_weights, variance, root_ancestors, sampler.build_stage_records(), sampler.undefined_counts
        )
    is_smc = variant.has_barriers
    initial_particles = (
        create_particles(config, particle_count) if is_smc else [Particle(config) for _ in range(particle_count)]
    )
    population = SynchronousPopulation(initial_particles, scheduler, job.settings, rng)
    rejuvenator = None
    get_rejuvenator = cache(partial(_create_rejuvenator, plan, config, population))
    job.workers.start_stage("sampling", _estimate_barrier_count(job, plan) if is_smc else 1)
    while population.get_active_indices():
        population.advance_particles()
        job.workers.progress.add_steps()
        if (parents := population.resample_if_needed()) is not None and (rejuvenator := get_rejuvenator()):
            rejuvenator.rejuvenate_particles(parents)
    if population.zero_weight_segments:
        raise build_population_failure_error(population.zero_weight_segments, job.program)
    population_fields = (
        population.particles,
        population.log_weights,
        population.log_evidence_variance,
        population.root_ancestors,
    )
    result = _PopulationResult(*population_fields, population.stages, population.undefined_counts)
    if rejuvenator and rejuvenator.pass_count:
        result.events.append(
            Event(Code.REJUVENATED, map(get_site_name, rejuvenator.statics), barrier_count=rejuvenator.pass_count)
        )
        if not rejuvenator.has_states:
            result.root_ancestors = rejuvenator.families
            result.is_rejuvenated = True
    return result


def _estimate_barrier_count(job: RunContext, plan: ExecutablePlan) -> int:
    if process := get_steered_process(job.program):
        return process.max_steps
    barriers = [site for site in plan.walk.sites if site.kind == "observed" or site.barrier]
    return 1 + sum(math.prod(axis.size or 100 for axis in site.axes) for site in barriers)


def _create_rejuvenator(
    plan: ExecutablePlan, config: PopulationConfig, population: SynchronousPopulation
) -> StaticRejuvenator | None:
    """Return None if the model has no static parameters, or if a move would repeat side effects."""
    first_segment = get_lineage(population.particles[0].last_segment)[0]
    if (
        config.program.world is not None
        or config.user_generators
        or not any(map(build_static_predicate(plan.walk), first_segment.visits))
    ):
        return None
    statics = [visit.address for visit in StaticDetector(config, plan.walk, 3).find_statics()]
    return StaticRejuvenator(config, statics, population) if statics else None


def _build_result(
    job: RunContext, plan: ExecutablePlan, variant: _Variant, config: PopulationConfig, result: _PopulationResult
) -> tuple[InferenceResult, float]:
    particle_count = job.settings.particles or DEFAULT_INTERPRETED_PARTICLE_COUNT
    particles = list(result.particles)
    if get_steered_process(job.program) is None:
        # An aborted execution has no return value, so a complete one replaces it, with weight zero.
        heaviest = particles[result.log_weights.argmax()]
        particles = [
            particle if particle.is_finished and not particle.segment.zero_density_cause else heaviest
            for particle in particles
        ]
    traces = LazyTraces([particle.segment for particle in particles])
    draws = []
    sampled_entries = dict[str, TraceEntry]()
    for trace in traces:
        draws.append(get_recorded_values(trace))
        sampled_entries |= {
            get_site_name(address): visit
            for address, visit in trace.entries.items()
            if visit.is_latent or visit.is_object
        }
    log_evidence = float(logsumexp(result.log_weights)) - math.log(particle_count)
    evidence = Evidence((log_evidence, math.sqrt(result.variance)))
    for visit in sampled_entries.values():
        if visit.dist and not visit.dist.is_normalized and visit.kind == "latent":
            evidence = Evidence(f"the prior of {format_site(visit)} is not normalised")
    decision = build_sampled_decision(Event(Code.INTERPRETED_PARTICLES))
    decisions = {name: decision for name, visit in sampled_entries.items() if visit.is_latent} | dict(plan.decisions)
    events = (
        *plan.events,
        Event(Code.INTERPRETED_PARTICLES),
        Event(Code.FILTER_SIZE, particle_count=particle_count),
        *result.events,
    )
    outcome = InferenceResult(
        replace(plan, decisions=decisions, events=events, native=False),
        stack_draws(draws),
        _check_population(result, list(sampled_entries), particle_count),
        dict(result.undefined),
        evidence=evidence,
        log_weights=result.log_weights + math.log(len(particles) / particle_count),
        history=_build_history(result.stages, job, traces[0]) if variant.has_barriers else None,
        world_descriptors=None
        if job.program.world is None
        else [_get_world_descriptor(particle, job) for particle in particles],
        traces=traces if config.may_be_nondeterministic else None,
    )
    return outcome, log_evidence


def _check_population(result: _PopulationResult, names: Sequence[str], particle_count: int) -> list[Event]:
    if result.is_rejuvenated:  # Rejuvenation hides a collapse of the weights, but may not have corrected it.
        min_ess_stage = min(result.stages, key=lambda stage: stage.ess)
        if min_ess_stage.ess < get_min_weight_ess(particle_count):
            return [
                Event(
                    Code.MOVES_HIDE_COLLAPSE,
                    names,
                    stage=format_site(min_ess_stage.barrier),
                    ess=min_ess_stage.ess,
                    particle_count=particle_count,
                )
            ]
    stages = [stage for stage in result.stages if stage.barrier and stage.resampled]
    scaled_ess = [
        stage.ess * particle_count / min(stage.arrival_count or particle_count, particle_count) for stage in stages
    ]  # Most may have finished.
    barrier_problems = check_barrier_ess(scaled_ess, particle_count, lambda index: format_site(stages[index].barrier))
    return [*barrier_problems, *check_degeneracy(result.log_weights, result.root_ancestors, names)]


def _build_history(stages: Sequence[StageRecord], job: RunContext, trace: Trace) -> SmcHistory:
    """A model without a barrier gets one at its end, with the address of its last factor."""
    factors = [address for address, visit in trace.entries.items() if visit.kind == "factor"]
    addresses = [stage.barrier.address if stage.barrier else (factors or ["end"])[-1] for stage in stages]
    ancestors = None
    if job.settings.genealogy:
        identity = np.arange(job.settings.particles or DEFAULT_INTERPRETED_PARTICLE_COUNT)
        rows = [stage.ancestors if stage.resampled else identity for stage in stages]
        ancestors = np.array(rows, np.int64).reshape(-1, len(identity))
    columns = ([getattr(stage, name) for stage in stages] for name in ("ess", "resampled", "log_mean_weight"))
    return SmcHistory(next(columns), next(columns), next(columns), addresses.__getitem__, ancestors)


def _get_world_descriptor(particle: Particle, job: RunContext) -> Any:
    world = copy_and_reseed(job.program.world, "the world") if particle.world is None else particle.world
    return describe() if callable(describe := getattr(world, "descriptor", None)) else world
