"""The particle cascade, in which each particle branches as it reaches a barrier and none waits for another."""

from ..base.method_traits import MethodTraits
from ..execution.attempt import Attempt, Method, Report
from ..execution.interpreted_smc import run_interpreted_smc
from ..execution.particle_engines import build_particle_report
from ..execution.run_context import RunContext
from ..particles.interpreted.asynchronous_smc import CascadeSampler


def run_cascade(context: RunContext, attempt: Attempt) -> Report:
    return build_particle_report(
        context, attempt, run_interpreted_smc(context, attempt.plan, asynchronous_sampler=CascadeSampler)
    )


METHOD = Method(MethodTraits("cascade"), ("particles", "world", "workers"), run_cascade)
