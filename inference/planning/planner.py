"""Builds a program's plan: applies the rewrites, builds the density, and has a method selected for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...analyzer.expressions.tensor import UnsupportedError
from ...analyzer.model_ir import ModelIR
from ...runtime.model import Program, as_program
from ..base.compilability import check_sampleable_support, check_static_compilability
from ..base.errors import CompilationError
from ..base.events import Event
from ..base.messages import Code
from ..base.method_traits import MethodName
from ..base.program_cache import Memo, get_program_memo
from ..base.walks import get_walk, has_steering
from ..density.density import Density, build_density
from ..rewrites.branch_hoisting import hoist_branch_latents
from ..rewrites.discrete.support_truncation import sum_out_truncated
from ..rewrites.discrete.variable_elimination import sum_out_finite_latents
from ..rewrites.log_joint import LogJoint, build_log_joint
from ..rewrites.pipeline import apply_rewrites
from .decisions import build_sampled_decisions, group_decisions_by_name
from .method_selection import (
    MAX_INDEPENDENCE_DIMENSION,
    PlanOptions,
    build_particle_plan,
    build_trace_mh_plan,
    select_sampler,
)
from .plan import ExecutablePlan, Plan, summarize_decisions
from .static_prediction import predict_treatments

_DEFAULT_OPTIONS = PlanOptions()


def plan(program: Program, *, collapse: bool = True) -> Plan:
    """Return the plan that `infer` would start with. It samples nothing, and does not compile `program`."""
    return build_plan(as_program(program, "plan"), PlanOptions(collapse=collapse))


def build_plan(program: Program, options: PlanOptions = _DEFAULT_OPTIONS, memo: Memo | None = None) -> ExecutablePlan:
    memo = memo or get_program_memo(program)
    walk = get_walk(program, memo)
    if options.method is None and has_steering(walk):
        return _build_plan_without_density(walk, MethodName.SMC.value, Event(Code.STEERED))
    if options.method is not None and not options.method.uses_density:
        name = options.method.name
        return _build_plan_without_density(walk, name, Event(Code.METHOD_REQUESTED, method=name))

    def build_uncached_plan() -> ExecutablePlan:
        first = build_plan_from_walk(walk, options, partial(get_walk, program, memo, unrolled=True))
        # Metropolis updates move a chain's states one at a time, and a filter moves them jointly.
        needs_metropolis = first.density is None or first.density.discrete_updates is not None
        if not options.is_unconstrained or not needs_metropolis:
            return first
        return build_particle_plan(first, options.collapse, is_fallback=False) or first

    return memo.get(options, build_uncached_plan)


def _build_plan_without_density(walk: ModelIR, method: str, cause: Event) -> ExecutablePlan:
    return ExecutablePlan(walk=walk, method=method, events=(cause,), decisions=build_sampled_decisions(walk, cause))


def build_plan_from_walk(
    walk: ModelIR, options: PlanOptions = _DEFAULT_OPTIONS, get_unrolled_walk: Callable[[], ModelIR] | None = None
) -> ExecutablePlan:
    """`get_unrolled_walk` is called if `walk` does not compile and unrolling its loops may help."""
    try:
        if not walk.has_concrete_inputs:
            return _predict_plan(walk)
        joint = _rewrite_across_branches(walk, options) or _rewrite_joint(build_log_joint(walk), options)
        density = build_density(joint, allow_deduplication=options.collapse)
    except CompilationError as error:
        if error.unrolling_helps and get_unrolled_walk:
            return build_plan_from_walk(get_unrolled_walk(), options)
        return build_trace_mh_plan(walk, Event(Code.NOT_COMPILED, location=error.location, cause=str(error)))
    return _build_plan_from_density(walk, density, options)


def build_truncated_plan(full_plan: ExecutablePlan, options: PlanOptions, width: int) -> ExecutablePlan | None:
    """Sum the unbounded counts of `full_plan` over `width` values. None unless that removes every discrete latent."""
    assert full_plan.density is not None
    joint = full_plan.density.joint

    def build_uncached_plan() -> ExecutablePlan | None:
        try:
            return _build_plan_from_density(full_plan.walk, build_density(sum_out_truncated(joint, width)), options)
        except UnsupportedError, CompilationError, RecursionError:
            return None

    return full_plan.density.memo.get(("truncated plan", width), build_uncached_plan)


def _build_plan_from_density(walk: ModelIR, density: Density, options: PlanOptions) -> ExecutablePlan:
    latent_sites = [site for site in density.recorded_sites if site.latent_variable]
    decisions = group_decisions_by_name(latent_sites, density.joint.decisions, collapse=options.collapse)
    events = (*summarize_decisions(decisions), *density.joint.events)
    exact_plan = ExecutablePlan(
        walk=walk, density=density, method=MethodName.EXACT.value, events=events, decisions=decisions
    )
    if not density.size:
        return exact_plan.append_events(Event(Code.EXACT))
    return select_sampler(exact_plan.append_events(Event(Code.DENSITY, dimension=density.continuous_size)), options)


def _rewrite_across_branches(walk: ModelIR, options: PlanOptions) -> LogJoint | None:
    """Return None unless the rewrites remove every latent that only some runs reach."""
    hoisted_walk, guards = hoist_branch_latents(walk)
    if not guards:
        return None
    joint = _rewrite_joint(replace(build_log_joint(hoisted_walk), hoisted_guards=guards), options)
    has_discrete_latent = any(leaf.kind == "int" for leaf in joint.remaining_latents)
    return None if has_discrete_latent or not guards.keys().isdisjoint(joint.remaining_latents.values()) else joint


def _rewrite_joint(original: LogJoint, options: PlanOptions) -> LogJoint:
    requires_exact_plan = options.method is not None and not options.method.is_sampler
    if options.collapse or requires_exact_plan:
        joint = apply_rewrites(original, options.noncenter_blocks)
        if joint.remaining_latents or requires_exact_plan or options.is_unconstrained:
            return joint
        original = replace(original, events=[Event(Code.EXACT_PLAN_UNUSED)])
    if options.method is not None and not options.method.moves_discrete:
        try:
            return sum_out_finite_latents(original)
        except UnsupportedError:
            pass
    return original


def _predict_plan(walk: ModelIR) -> ExecutablePlan:
    """Plan from the source alone, for a `walk` without data."""
    hoisted_walk, guards = hoist_branch_latents(walk)
    check_static_compilability(hoisted_walk)
    latent_sites = [site for site in hoisted_walk.sites if site.kind == "latent"]
    predicted = predict_treatments(hoisted_walk)
    sampled_sites = [site for site in latent_sites if site not in predicted or predicted[site].treatment == "sampled"]
    if any(site in guards for site in sampled_sites):
        check_static_compilability(walk)
    for site in sampled_sites:
        check_sampleable_support(site)
    decisions = group_decisions_by_name(latent_sites, predicted)
    events = tuple(summarize_decisions(decisions))
    exact_plan = ExecutablePlan(walk=walk, method=MethodName.EXACT.value, events=events, decisions=decisions)
    if not sampled_sites and not walk.unknown:
        return exact_plan.append_events(Event(Code.EXACT))
    sampler = Event(Code.SAMPLER_PREDICTED, limit=MAX_INDEPENDENCE_DIMENSION)
    return replace(exact_plan, method=MethodName.NUTS.value, native=True).append_events(Event(Code.COMPILABLE), sampler)
