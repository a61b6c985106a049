"""What the particle methods share: the choice of engine, independent runs, and the report."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...runtime.errors import Error
from ..base.events import Event
from ..base.messages import Code
from ..base.particle_settings import MAX_STATIC_DIMENSION
from ..density.rounding import check_saturation
from ..parallel.executors import map_tasks
from ..particles.compiled.engine import CompiledEngine
from ..particles.compiled.filter_compiler import FilterProgram
from ..particles.engine import FilterEngine, WeightedPopulation
from ..particles.interpreted.engine import InterpretedEngine
from ..particles.static_parameters import StaticSpace
from ..planning.decisions import group_decisions_by_name
from ..planning.plan import ExecutablePlan, summarize_decisions
from ..posterior.result import InferenceResult
from ..rewrites.log_joint import Decision
from ..samplers.bridge_sampling import Evidence, find_evidence_obstacle
from ..statistics.weight_diagnostics import check_degeneracy
from .attempt import Attempt, Report
from .interpreted_smc import build_population_config
from .particle_coverage import check_particle_coverage, mark_evidence_unbounded
from .pooling import pool_results
from .run_context import RunContext

DEFAULT_PARTICLE_COUNT = 4000
_SATURATION_CHECK_COUNT = 20


def build_compiled_engine(context: RunContext, attempt: Attempt, *, collapse: bool) -> CompiledEngine | None:
    """Return None if the attempt must be interpreted. It raises `CompilationError`."""
    if attempt.options.interprets or context.settings.world is not None:
        return None
    context.workers.thread_count = min(
        context.workers.thread_count, context.settings.workers or context.workers.thread_count
    )
    return CompiledEngine(context.program, collapse, context.settings, context.workers, context.memo)


def build_interpreted_engine(context: RunContext, plan: ExecutablePlan) -> InterpretedEngine:
    return InterpretedEngine(build_population_config(context, plan), plan.walk, context.settings, context.workers)


def check_static_dimension(method: str, engine: FilterEngine) -> None:
    """Raise `Error` if `method` would have to move too many static parameters of `engine`."""
    if (dimension := StaticSpace(engine.statics).dimension) > MAX_STATIC_DIMENSION:
        raise Error(
            f"the method {method!r} would have to move {dimension} static numbers without a gradient, which works for "
            f"at most {MAX_STATIC_DIMENSION}; use 'auto', or draw each state inside the loop that observes it"
        )


def describe_engine(plan: ExecutablePlan, engine: FilterEngine) -> ExecutablePlan:
    """Return `plan` with the treatment that `engine` gives each latent."""
    if not isinstance(engine, CompiledEngine):
        return replace(plan, native=False).append_events(Event(Code.INTERPRETED_PARTICLES))
    decisions = _get_filter_decisions(engine.filter_program)
    plan = replace(plan, decisions=decisions, native=True, obstacle=None)
    return plan.append_events(
        *summarize_decisions(decisions), Event(Code.FILTER_COMPILED, dimension=engine.filter_program.slot_count)
    )


def _get_filter_decisions(design: FilterProgram) -> dict[str, Decision]:
    joint = design.joint
    latent_sites = [site for site in joint.walk.sites if site.kind == "latent"]
    decisions = dict.fromkeys(latent_sites, Decision("collapsed", Event(Code.FILTER_MARGINALIZED)))
    decisions |= dict.fromkeys(joint.remaining_latents.values(), Decision("sampled", Event(Code.FILTER_STATE)))
    for actions, decision in (
        (design.statics, Decision("sampled", Event(Code.FILTER_STATIC))),
        (design.enumerated, Decision("summed", Event(Code.FILTER_ENUMERATED))),
    ):
        decisions |= {joint.remaining_latents[action.leaf]: decision for action in actions if action.leaf is not None}
    return group_decisions_by_name(decisions, decisions)


def run_populations(
    context: RunContext,
    plan: ExecutablePlan,
    engine: FilterEngine,
    run_population: Callable[[np.random.Generator], WeightedPopulation],
) -> InferenceResult:
    """Call `run_population` once for each of `chains`, and pool the results."""
    rngs = context.spawn_generators(context.settings.runs)
    populations = map_tasks(context.executor, run_population, rngs, context.workers)
    results = [_convert_population(plan, population) for population in populations]
    result = pool_results(results, [population.evidence[0] for population in populations])
    return replace(result, rejected=engine.undefined_counts)


def _convert_population(plan: ExecutablePlan, population: WeightedPopulation) -> InferenceResult:
    blocks, log_weights, estimate, history, founders, names, problems = population
    problems = [*problems, *check_degeneracy(log_weights, founders, names or plan.latents)]
    evidence = Evidence(find_evidence_obstacle(plan.walk.sites) or estimate)
    return InferenceResult(plan, blocks, problems, evidence=evidence, log_weights=log_weights, history=history)


def build_particle_report(context: RunContext, attempt: Attempt, result: InferenceResult) -> Report:
    """Check the coverage of `result`, and move its problems to the report."""
    coverage_problems = check_particle_coverage(context, attempt, result)
    saturation_problems = []
    if result.traces is not None and result.log_weights is not None:
        heaviest_rows = np.argsort(-result.log_weights)[:_SATURATION_CHECK_COUNT]
        saturation_problems = check_saturation(result.traces[row] for row in heaviest_rows.tolist())
    final_result = replace(mark_evidence_unbounded(result) if coverage_problems else result, problems=())
    return Report([*coverage_problems, *saturation_problems, *result.problems], lambda: final_result)
