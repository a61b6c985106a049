"""A bootstrap particle filter. A compiled model with static parameters runs as SMC²."""

from dataclasses import replace

from ..base.method_traits import MethodTraits
from ..base.walks import has_steering
from ..execution.attempt import RESAMPLING_OPTIONS, Attempt, Method, Report
from ..execution.filtering import run_filters
from ..execution.interpreted_smc import run_interpreted_smc
from ..execution.particle_engines import build_compiled_engine, build_particle_report
from ..execution.run_context import RunContext


def run_smc(context: RunContext, attempt: Attempt) -> Report:
    if attempt.options.method is None and not has_steering(attempt.plan.walk):  # as many draws as chains would give
        context = replace(context, settings=replace(context.settings, particles=context.chains * context.draws, runs=1))
    engine = build_compiled_engine(context, attempt, collapse=attempt.options.collapse)
    result = run_filters(context, attempt.plan, engine) if engine else run_interpreted_smc(context, attempt.plan)
    return build_particle_report(context, attempt, result)


METHOD = Method(MethodTraits("smc"), (*RESAMPLING_OPTIONS, "genealogy", "world", "workers"), run_smc)
