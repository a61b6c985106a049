"""SMC on an engine: one filter, or a population of static parameters with a filter each."""

from functools import partial

from ..base.events import Event
from ..base.messages import Code
from ..particles.compiled.bootstrap_filter import run_filter
from ..particles.compiled.engine import CompiledEngine
from ..particles.engine import FilterEngine
from ..particles.smc2 import choose_particle_count, run_pilot, run_smc2_population
from ..particles.static_parameters import LikelihoodEstimator, StaticSpace
from ..planning.plan import ExecutablePlan
from ..posterior.result import InferenceResult
from .particle_engines import DEFAULT_PARTICLE_COUNT, check_static_dimension, describe_engine, run_populations
from .run_context import RunContext


def run_filters(context: RunContext, plan: ExecutablePlan, engine: FilterEngine) -> InferenceResult:
    check_static_dimension(plan.method, engine)
    plan = describe_engine(plan, engine)
    settings = context.settings
    space = StaticSpace(engine.statics)
    if not space.dimension and isinstance(engine, CompiledEngine):
        return run_populations(
            context, plan, engine, partial(run_filter, engine, settings.particles or DEFAULT_PARTICLE_COUNT)
        )
    if engine.has_states:
        scoring = run_pilot(engine, settings, context.spawn_generators(1)[0]).estimator
        plan = plan.append_events(Event(Code.NESTED_FILTERS, particle_count=scoring.particle_count))
    else:
        scoring = LikelihoodEstimator(engine, space, 1)
        plan = plan.append_events(Event(Code.EXACT_LIKELIHOOD))
    return run_populations(
        context,
        plan,
        engine,
        partial(run_smc2_population, scoring, settings.particles or choose_particle_count(scoring), settings),
    )
