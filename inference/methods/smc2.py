"""SMC²: a population of static parameters, each with a particle filter of its own."""

from ..base.events import Event
from ..base.messages import Code
from ..base.method_traits import MethodTraits
from ..execution.attempt import RESAMPLING_OPTIONS, Attempt, Method, Report
from ..execution.filtering import run_filters
from ..execution.interpreted_smc import run_interpreted_smc
from ..execution.particle_engines import build_compiled_engine, build_interpreted_engine, build_particle_report
from ..execution.run_context import RunContext


def run_smc2(context: RunContext, attempt: Attempt) -> Report:
    plan = attempt.plan
    engine = build_compiled_engine(context, attempt, collapse=attempt.options.collapse) or build_interpreted_engine(
        context, plan
    )
    if engine.is_compiled or engine.statics:
        result = run_filters(context, plan, engine)
    else:
        result = run_interpreted_smc(context, plan.append_events(Event(Code.NO_STATIC_PARAMETERS)))
    return build_particle_report(context, attempt, result)


METHOD = Method(MethodTraits("smc2"), (*RESAMPLING_OPTIONS, "genealogy"), run_smc2)
