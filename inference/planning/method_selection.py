"""The first choice of method. `fallback_policy.py` makes the later ones."""

from dataclasses import dataclass, replace
from functools import partial

from ...analyzer.model_ir import ModelIR
from ..base.errors import CompilationError
from ..base.events import Event
from ..base.messages import Code
from ..base.method_traits import MethodName, MethodTraits
from ..base.particle_settings import MAX_STATIC_DIMENSION
from ..compiler.passes.cost import estimate_numpy_cost, estimate_routine_cost, has_sequential_steps
from ..density.density import build_density
from ..rewrites.noncentering import build_noncentered_weights
from .decisions import build_sampled_decisions
from .plan import ExecutablePlan, summarize_decisions

MAX_INDEPENDENCE_DIMENSION = 60
"""Above this, one fitted distribution is seldom near enough to the posterior."""
_COMPILATION_THRESHOLD = 5000
"""By `estimate_numpy_cost`. Where NumPy's `exp` does not vectorise, the points of a run then take half as long as
compiling.
"""
_MIN_CHAIN_LENGTH = 20
"""Steps. The states of a shorter chain are few enough for single-site updates."""


@dataclass(frozen=True)
class PlanOptions:
    method: MethodTraits | None = None
    """None for "auto"."""
    collapse: bool = True
    has_nuts_options: bool = False
    has_init: bool = False
    noncenter_blocks: bool = False
    """Whether Gaussian blocks are solved in non-centred form."""
    interprets: bool = False
    """Whether compilation has been given up."""

    @property
    def is_unconstrained(self) -> bool:
        """Whether no option restricts the choice of method."""
        return self.method is None and not self.has_nuts_options and not self.has_init

    @property
    def allows_noncentering(self) -> bool:
        return (self.collapse and not self.has_init) or (self.method is not None and self.method.always_noncenters)


def select_sampler(plan: ExecutablePlan, options: PlanOptions) -> ExecutablePlan:
    """Give `plan`, whose density has latents left, its method and backend."""
    density = plan.density
    assert density is not None
    method = MethodName.NUTS.value
    uses_gradient = True
    if density.discrete_updates:
        reason = Event(Code.NUTS_DISCRETE, dimension=len(density.discrete_updates.colors))
    elif options.method is not None:
        method = options.method.name
        uses_gradient = options.method.uses_gradient
        reason = Event(Code.METHOD_REQUESTED, method=method)
    elif options.has_nuts_options:
        reason = Event(Code.NUTS_OPTIONS)
    elif density.size > MAX_INDEPENDENCE_DIMENSION:
        reason = Event(Code.NUTS_DIMENSION, dimension=density.size, limit=MAX_INDEPENDENCE_DIMENSION)
    else:
        method = MethodName.INDEPENDENCE.value
        uses_gradient = False
        reason = Event(Code.INDEPENDENCE, dimension=density.size, limit=MAX_INDEPENDENCE_DIMENSION)
    plan = replace(plan, method=method).append_events(reason)
    if uses_gradient:
        return switch_to_gradient_sampler(plan, method, noncenter=options.allows_noncentering)
    if has_sequential_steps(density.total):
        return replace(plan, native=True).append_events(Event(Code.BACKEND_SEQUENTIAL))
    cost = estimate_numpy_cost(density.total) - estimate_routine_cost(density.total)
    is_native = cost > _COMPILATION_THRESHOLD
    backend = Event(Code.BACKEND_NATIVE if is_native else Code.BACKEND_NUMPY, cost=cost, limit=_COMPILATION_THRESHOLD)
    return replace(plan, native=is_native).append_events(backend)


def switch_to_gradient_sampler(plan: ExecutablePlan, method: str, *, noncenter: bool) -> ExecutablePlan:
    """With `noncenter`, hierarchies start non-centred, from where the warm-up of NUTS adapts their centring."""
    density = plan.density
    assert density is not None
    plan = replace(plan, method=method, native=True)
    if not noncenter or density.centering or not (centring := build_noncentered_weights(density.joint)):
        return plan
    try:
        density = density.memo.get("non-centred", partial(build_density, density.joint, centring))
    except CompilationError:  # sites that read one another's earlier values
        return plan
    return replace(plan, density=density).append_events(Event(Code.NONCENTERED, [site.name for site in centring]))


def build_trace_mh_plan(walk: ModelIR, obstacle: Event) -> ExecutablePlan:
    decisions = build_sampled_decisions(walk, obstacle)
    escaped = {name: decision for name, decision in decisions.items() if decision.reason.code is Code.ESCAPED}
    events = (obstacle, *summarize_decisions(escaped), Event(Code.TRACE_MH))
    return ExecutablePlan(walk=walk, method=MethodName.MH.value, events=events, decisions=decisions, obstacle=obstacle)


def build_particle_plan(plan: ExecutablePlan, collapse: bool, *, is_fallback: bool) -> ExecutablePlan | None:
    """Return a particle method in place of `plan`, if the model has a chain of states that suits one.

    Metropolis updates beside NUTS run first, unless a recurrence ties each state to all later ones.
    """
    walk = plan.walk
    density = plan.density
    states = _find_chained_states(walk)
    if density is not None and not (is_fallback and density.discrete_updates):
        states &= {leaf.name for leaf in density.joint.remaining_latents if leaf.kind == "int"}
    if not states:
        return None
    from ..particles.compiled.filter_compiler import compile_filter  # few models need the filter's compiler

    try:
        design = compile_filter(walk, collapse)
    except CompilationError:
        design = None
    if (
        design
        and sum(len(design.timeline.visits[static]) * static.width for static in design.statics) > MAX_STATIC_DIMENSION
    ):
        design = None
    if density is not None and (design is None or (design.has_finite_memory and not is_fallback)):
        return None
    method = MethodName.SMC
    if design is not None:
        suits_gibbs = design.has_finite_memory and design.can_score_inactive_latents and not design.statics
        method = MethodName.PGIBBS if suits_gibbs else MethodName.PMMH
    cause = Event(Code.STATE_CHAIN, sorted(states))
    return ExecutablePlan(
        walk=walk,
        method=method.value,
        native=design is not None,
        events=(*filter(None, [plan.obstacle]), cause),
        decisions=build_sampled_decisions(walk, cause),
        obstacle=plan.obstacle,
    )


def _find_chained_states(walk: ModelIR) -> set[str]:
    """Return the latents that a long loop with barriers carries from one step to the next."""
    loops = {loop for site in walk.sites if site.kind == "observed" or site.barrier for loop in site.loops}
    carried_names = {name for loop in loops if (loop.count or 0) >= _MIN_CHAIN_LENGTH for name in loop.carried}
    return carried_names.intersection(site.name for site in walk.sites if site.kind == "latent")
