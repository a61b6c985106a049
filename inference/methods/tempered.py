"""Tempered SMC. Each chain is a run of its own, so that R-hat compares independent answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.errors import InferenceError
from ..base.events import Event
from ..base.messages import Code
from ..base.method_traits import MethodTraits
from ..compiler.passes.cost import estimate_gradient_cost
from ..density.target import Target
from ..execution.attempt import Attempt, Method, Report, Retry
from ..execution.failure_evidence import FailureEvidence, PointSet
from ..execution.interpreted_tempering import run_interpreted_tempering
from ..execution.mode_survey import Survey
from ..execution.run_context import DEFAULT_WARMUP, RunContext
from ..execution.sampling_context import SamplingContext, get_sampling_context
from ..parallel.thread_pool import ThreadPool
from ..samplers.bridge_sampling import pool_evidence_estimates
from ..samplers.initialization import draw_prior_points
from ..samplers.nuts import NutsSampler
from ..samplers.remote_evaluation import map_target_tasks
from ..samplers.student_t_mixture import StudentTComponent, StudentTMixture, build_mixture_at_modes
from ..samplers.tempered_smc import MIN_SWEEP_COUNT, HamiltonianKernel, TemperedPopulation
from ..samplers.tempering import check_distinct_particles
from ..samplers.trace_mh import estimate_covariance_root

_MIN_PARTICLE_COUNT = 1000
_RETRY_FACTOR = 5
_PROBE_DRAW_COUNT = 500
_PROBE_TARGET_ACCEPT = 0.8
_MAX_PROBE_DIVERGENCE_COUNT = 2
_MAX_SAMPLE_COMPONENT_COUNT = 12
_MAX_REGION_COUNT = 4
_MAX_PARTIAL_MODE_COUNT = 16
"""Of a search that is incomplete, and so cannot give every mode a component anyway."""
_GRADIENT_COUNT_PER_STAGE = 18
_FINAL_GRADIENT_COUNT = 36


class _Settings(NamedTuple):
    particle_count: int
    uses_jumps: bool


def run_tempered(context: RunContext, attempt: Attempt) -> Report:
    """`attempt.state` is the `_Settings` of a retry."""
    if attempt.plan.density is None:
        return run_interpreted_tempering(context, attempt.plan)
    model = get_sampling_context(context, attempt)
    evidence = attempt.evidence
    survey = model.get_survey(attempt)
    first_count = context.settings.particles or max(context.draws, _MIN_PARTICLE_COUNT)
    settings = attempt.state or _Settings(first_count, evidence.needs_coordinate_jumps)
    count, uses_jumps = settings
    region_samples = evidence.get_region_samples(model.density)
    reference = _build_reference(survey, [*region_samples, *evidence.get_chain_samples(model.density)])
    if not np.isfinite(
        model.target.compute_log_densities(reference.draw_points(context.spawn_generators(1)[0], 200), context.workers)
    ).any():
        raise InferenceError("tempering found no particle with a positive density; use 'nuts' or 'mh'")
    model.target.pop_undefined_counts()
    runs = _run_populations(model, reference, settings, evidence)
    points = np.stack([run.points[: context.draws] for run in runs])
    verdict = model.check_convergence(points)
    # Coordinate jumps pass between the combinations of spikes, which are too many for the mode search to list.
    is_search_needed = not (uses_jumps and evidence.is_multiscale)
    problems = [p for p in survey.problems if is_search_needed or p.code is not Code.MODE_SEARCH_INCOMPLETE]
    problems += verdict.problems
    problems += check_distinct_particles((len(np.unique(run.points[:, 0])) for run in runs), count)
    stage_count = max(run.stage_count for run in runs)
    sweep_count = max(run.sweep_count for run in runs)
    if not all(run.is_stationary for run in runs):
        problems.append(Event(Code.NOT_STATIONARY, sweep_count=sweep_count))
    evaluation_count = context.chains * count * _count_evaluations(model, stage_count, sweep_count)
    report = model.build_report(
        attempt,
        points,
        verdict,
        problems,
        evaluation_count,
        anchors=PointSet(model.density, survey.optima),
        checks_chains=False,
        # The jumps reach mass that the temperatures did not weigh, so the evidence is left to bridge sampling.
        log_evidence=pool_evidence_estimates([run.log_evidence for run in runs])
        if len(runs) > 1 and not uses_jumps
        else None,
    )
    needs_jumps = not uses_jumps and evidence.merge_evidence(report.evidence).needs_coordinate_jumps
    # NUTS diverges at any spike or plateau, so there it cannot tell whether a funnel was missed.
    if (
        not uses_jumps
        and (count_diverged := _count_probe_divergences(model, points[:, 0])) > _MAX_PROBE_DIVERGENCE_COUNT
    ):
        report = replace(report, problems=[*report.problems, Event(Code.PROBE_DIVERGENCES, count=count_diverged)])
    seconds_per_evaluation = 1e-9 * (estimate_gradient_cost(model.density.total) + 50 * model.density.size)

    def plan_retry(budget_seconds: float) -> Retry | None:
        if needs_jumps:
            jump_count = context.chains * count * _count_evaluations(model, stage_count, 2 * MIN_SWEEP_COUNT)
            return Retry("coordinate jumps", _Settings(count, True), jump_count * seconds_per_evaluation, False)
        if count > first_count or all(problem.code is Code.PROBE_DIVERGENCES for problem in report.problems):
            return None
        larger = _Settings(_RETRY_FACTOR * count, uses_jumps)
        return Retry(
            f"{larger.particle_count} particles", larger, _RETRY_FACTOR * evaluation_count * seconds_per_evaluation
        )

    events = [*survey.events, Event(Code.TEMPERING_STATISTICS, particle_count=count, stage_count=stage_count)]
    events += [Event(Code.COORDINATE_SWEEPS, sweep_count=sweep_count)] * uses_jumps
    return replace(report, events=events, seconds=evaluation_count * seconds_per_evaluation, plan_retry=plan_retry)


def _count_evaluations(model: SamplingContext, stage_count: int, sweep_count: int) -> int:
    """Return the approximate count for one particle."""
    return _GRADIENT_COUNT_PER_STAGE * stage_count + _FINAL_GRADIENT_COUNT + sweep_count * (2 * model.density.size + 10)


def _build_reference(survey: Survey, samples: Sequence[NumpyArray]) -> StudentTMixture:
    """Return a mixture with a component for each mode, and for each of the `samples` that earlier attempts left."""
    if survey.modes and all(mode.scale is not None for mode in survey.modes):
        reference = build_mixture_at_modes(
            survey.modes[: _MAX_PARTIAL_MODE_COUNT if survey.problems else None], extra_weight=0.3, defensive_weight=0.2
        )
    else:
        spread = np.diag(2 * survey.starts.std(axis=0) + 1)
        reference = StudentTMixture([StudentTComponent(1.0, survey.starts.mean(axis=0), spread, 4.0)])
    samples = samples[:_MAX_SAMPLE_COMPONENT_COUNT]
    components = [
        StudentTComponent(
            1 / len(samples), sample.mean(axis=0), estimate_covariance_root(sample - sample.mean(axis=0)), 4.0
        )
        for sample in samples
    ]
    return StudentTMixture([*reference.main_components, *components], defensive_weight=0.2) if components else reference


def _run_populations(
    model: SamplingContext, reference: StudentTMixture, settings: _Settings, evidence: FailureEvidence
) -> list[TemperedPopulation]:
    context = model.run_context
    anchors = evidence.get_suspect_points(model.density)[:_MAX_REGION_COUNT]
    grids = [missed.region.grid for source, missed in evidence.regions if source is model.density][:_MAX_REGION_COUNT]
    prior_draws = draw_prior_points(model.density, context.spawn_generators(1)[0]) if settings.uses_jumps else None

    def run_population(target: Target, rng: np.random.Generator, workers: ThreadPool) -> TemperedPopulation:
        kernel = HamiltonianKernel(target, reference, settings.particle_count, rng, workers)
        population = kernel.draw_population()
        return (
            population
            if prior_draws is None
            else kernel.equilibrate_population(population, prior_draws, anchors, grids)
        )

    rngs = context.spawn_generators(context.chains)
    context.workers.start_stage("tempering", len(rngs))
    return map_target_tasks(context.executor, model.target, run_population, rngs, context.workers)


def _count_probe_divergences(model: SamplingContext, starts: NumpyArray) -> int:
    """Particles that never enter a funnel's neck show no sign of it, whereas NUTS from `starts` diverges there."""
    count = 0
    for start, rng in zip(starts, model.run_context.spawn_generators(len(starts)), strict=True):
        sampler = NutsSampler(model.target, start[None], (), [rng], model.workers)  # type: ignore[arg-type]
        sampler.run_warmup(DEFAULT_WARMUP, _PROBE_TARGET_ACCEPT)
        count += int(sampler.draw_samples(_PROBE_DRAW_COUNT, 1).diverged.sum())
    return count


METHOD = Method(
    # Its moves cannot enter a funnel.
    MethodTraits("tempered", uses_density=True, uses_gradient=True, moves_discrete=False, always_noncenters=True),
    ("draws", "init", "particles"),
    run_tempered,
    draws_are_particles=True,
)
