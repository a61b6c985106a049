"""Runs tempered SMC on a model that is not compiled. Each chain is an independent run."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...runtime.draws import stack_draws
from ...runtime.errors import Error
from ...runtime.execution import get_recorded_values
from ...runtime.sites import Address, get_site_name
from ...runtime.trace import Trace
from ..base.events import Event
from ..base.messages import Code
from ..parallel.executors import map_tasks
from ..particles.interpreted.handlers import PopulationConfig
from ..particles.interpreted.tempering_kernel import TraceKernel
from ..planning.decisions import build_sampled_decision
from ..planning.plan import ExecutablePlan
from ..posterior.result import InferenceResult
from ..samplers.bridge_sampling import Evidence, pool_evidence_estimates
from ..samplers.tempering import TemperingSummary, check_distinct_particles, run_tempering
from ..samplers.trace_proposals import ChainContext
from ..statistics.convergence import check_convergence, is_continuous_scalar
from ..statistics.weight_diagnostics import get_min_weight_ess
from .attempt import Report
from .interpreted_smc import build_population_config
from .run_context import RunContext

_MIN_RELATIVE_ESS = 0.5
_MIN_PARTICLE_COUNT = 200


class _LatentTraits(NamedTuple):
    is_continuous: bool
    is_normalized: bool


class _TemperingRun(NamedTuple):
    draws: list[dict[Address, Any]]
    traces: list[Trace]
    """Empty if each execution can be reproduced from its draws."""
    summary: TemperingSummary
    distinct_count: int
    undefined_counts: Counter[str]
    latents: dict[str, _LatentTraits]


def run_interpreted_tempering(job: RunContext, plan: ExecutablePlan) -> Report:
    assert plan.obstacle is not None
    if job.init is not None:
        raise Error(f"`init` is not a valid option for tempering that starts from the prior, since {plan.obstacle}")
    particle_count = job.settings.particles or max(job.draws, _MIN_PARTICLE_COUNT)
    is_remote = job.executor is not None and not job.executor.shares_memory
    run_population = partial(_run_population, build_population_config(job, plan), particle_count, job.draws, is_remote)
    job.workers.start_stage("tempering", job.chains)
    runs = map_tasks(job.executor, run_population, job.spawn_generators(job.chains), job.workers)
    blocks = stack_draws([draw for run in runs for draw in run.draws])
    latents = {name: traits for run in runs for name, traits in run.latents.items()}
    continuous_names = [name for name, traits in latents.items() if traits.is_continuous]
    problems = list(check_convergence(blocks, job.chains, continuous_names, job.workers).problems)
    problems += check_distinct_particles((run.distinct_count for run in runs), particle_count)
    if (ess := min(run.summary.min_ess for run in runs)) < get_min_weight_ess(particle_count):
        problems.append(Event(Code.LOW_STAGE_ESS, stage="one temperature", ess=ess, particle_count=particle_count))
    evidence = Evidence(pool_evidence_estimates([run.summary.log_evidence for run in runs]))
    for name, traits in latents.items():
        if not traits.is_normalized:
            evidence = Evidence(f"the prior of `{name}` is improper or not normalised")
    plan = replace(plan, decisions=dict.fromkeys(latents, build_sampled_decision(plan.obstacle)) | dict(plan.decisions))
    stage_count = max(run.summary.stage_count for run in runs)
    statistics = Event(Code.TEMPERING_STATISTICS, particle_count=particle_count, stage_count=stage_count)
    undefined_counts = sum((run.undefined_counts for run in runs), Counter[str]())
    traces = [trace for run in runs for trace in run.traces]
    result = InferenceResult(plan, blocks, (), undefined_counts, evidence=evidence, traces=traces or None)
    return Report(problems, lambda: result, [Event(Code.INTERPRETED_PARTICLES), statistics])


def _run_population(
    config: PopulationConfig, particle_count: int, draw_count: int, is_remote: bool, rng: np.random.Generator
) -> _TemperingRun:
    context = ChainContext(config.program, rng, config.is_unread)
    seed = int(rng.integers(2**63))  # It is drawn in every case, so that the draws do not depend on the executor.
    if is_remote:
        config.reseed_user_generators(seed)
    kernel = TraceKernel(context, particle_count)
    summary = run_tempering(kernel, _MIN_RELATIVE_ESS, rng)
    latents = {
        get_site_name(visit.address): _LatentTraits(
            is_continuous_scalar(visit.dist), bool(visit.dist and visit.dist.is_normalized)
        )
        for state in kernel.states
        for visit in state.latent_entries
    }
    traces = [kernel.states[index].trace for index in rng.permutation(particle_count)[:draw_count]]
    has_continuous_latent = any(traits.is_continuous for traits in latents.values())
    return _TemperingRun(
        list(map(get_recorded_values, traces)),
        traces if config.may_be_nondeterministic else [],
        summary,
        len(set(kernel.states)) if has_continuous_latent else particle_count,
        sum((chain.undefined_counts for chain in kernel.chains), Counter[str]()),
        latents,
    )
