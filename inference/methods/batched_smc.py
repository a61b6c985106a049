"""SMC that resamples within batches of particles as they reach a barrier, for steps of uneven duration."""

from ..base.method_traits import MethodTraits
from ..execution.attempt import RESAMPLING_OPTIONS, Attempt, Method, Report
from ..execution.interpreted_smc import run_interpreted_smc
from ..execution.particle_engines import build_particle_report
from ..execution.run_context import RunContext
from ..particles.interpreted.asynchronous_smc import BatchedSmcSampler


def run_batched_smc(context: RunContext, attempt: Attempt) -> Report:
    return build_particle_report(
        context, attempt, run_interpreted_smc(context, attempt.plan, asynchronous_sampler=BatchedSmcSampler)
    )


METHOD = Method(MethodTraits("batched-smc"), (*RESAMPLING_OPTIONS, "world", "workers", "batch"), run_batched_smc)
