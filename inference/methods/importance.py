"""Importance sampling from the prior."""

from functools import partial

from ..base.method_traits import MethodTraits
from ..execution.attempt import Attempt, Method, Report
from ..execution.interpreted_smc import run_interpreted_smc
from ..execution.particle_engines import (
    DEFAULT_PARTICLE_COUNT,
    build_compiled_engine,
    build_particle_report,
    describe_engine,
    run_populations,
)
from ..execution.run_context import RunContext
from ..particles.importance import run_importance


def run_importance_sampling(context: RunContext, attempt: Attempt) -> Report:
    if engine := build_compiled_engine(context, attempt, collapse=attempt.options.collapse):
        run_population = partial(run_importance, engine, context.settings.particles or DEFAULT_PARTICLE_COUNT)
        result = run_populations(context, describe_engine(attempt.plan, engine), engine, run_population)
    else:
        result = run_interpreted_smc(context, attempt.plan, has_barriers=False)
    return build_particle_report(context, attempt, result)


METHOD = Method(MethodTraits("importance"), ("particles", "world", "workers"), run_importance_sampling)
