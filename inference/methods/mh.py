"""Metropolis-Hastings over traces, with one interpreted run of the model for each step."""

import math
from dataclasses import replace

import numpy as np

from ...runtime.draws import stack_draws
from ...runtime.execution import SubstituteHandler
from ...runtime.sites import get_site_name
from ..base.events import Event
from ..base.messages import Code
from ..base.method_traits import MethodTraits
from ..density.rounding import check_saturation
from ..execution.attempt import Attempt, Method, Report, Retry
from ..execution.prior_runs import build_chain_contexts, validate_init
from ..execution.run_context import DEFAULT_WARMUP, RunContext
from ..planning.decisions import build_sampled_decision
from ..posterior.result import InferenceResult
from ..samplers.trace_mh import TraceSampler
from ..statistics.convergence import check_convergence, is_continuous_scalar

_SECONDS_PER_SITE = 7.5e-6
_FIRST_RUN_SECONDS = 19.0
"""The first thinning interval is at most what fits in this time."""
_MAX_EDGE_FRACTION = 0.005
_SATURATION_CHECK_COUNT = 100


def run_trace_mh(context: RunContext, attempt: Attempt) -> Report:
    """`attempt.state` is the sampler and its new thinning interval."""
    plan = attempt.plan
    warmup = DEFAULT_WARMUP if context.warmup is None else context.warmup

    def estimate_seconds(interval: int) -> float:
        return _SECONDS_PER_SITE * sampler.run_cost * context.chains * (context.draws + warmup) * interval

    if attempt.state is None:
        if context.init is not None:
            validate_init(context, plan.walk)
        sampler = TraceSampler(
            build_chain_contexts(context, plan.walk, context.chains), context.init, context.workers, context.executor
        )
        thinning = max(
            min(math.ceil(2 * sampler.mean_element_count + 1), int(_FIRST_RUN_SECONDS / estimate_seconds(1))), 1
        )
    else:
        sampler, thinning = attempt.state
    sampler.run_warmup(warmup, thinning)
    runs, rejected = sampler.draw_samples(context.draws, thinning)
    blocks = stack_draws(runs)
    latents = [visit for chain in sampler.chains for visit in chain.state.latent_entries]
    verdict = check_convergence(
        blocks,
        context.chains,
        {get_site_name(v.address) for v in latents if is_continuous_scalar(v.dist)},
        context.workers,
    )
    visits = [visit for chain in sampler.chains for visit in chain.state.trace.entries.values()]
    derived_names = {get_site_name(visit.address) for visit in visits if visit.kind == "deterministic"}
    decision = build_sampled_decision(plan.events[0])
    decisions = {block.name: decision for block in blocks if block.name not in derived_names} | dict(plan.decisions)
    edge_sites = [name for name, count in sampler.boundary_counts.items() if count > _MAX_EDGE_FRACTION * len(runs)]
    edge_problems = [Event(Code.FLOAT_RANGE, edge_sites)] * bool(edge_sites)

    def build_result() -> InferenceResult:
        checked_runs = runs[:: max(len(runs) // _SATURATION_CHECK_COUNT, 1)]
        problems = [
            *edge_problems,
            *check_saturation(SubstituteHandler(context.program, run).execute_program() for run in checked_runs),
        ]
        return InferenceResult(replace(plan, decisions=decisions), blocks, problems, rejected)

    def plan_retry(budget_seconds: float) -> Retry | None:
        factor = int(np.clip(math.ceil(2 * verdict.ess_shortfall), 2, 8))
        interval = min(thinning * factor, int(budget_seconds / estimate_seconds(1)))
        if interval < 1.5 * thinning:
            return None
        change = f"another warm-up and thinning interval {interval}"
        return Retry(change, (sampler, interval), estimate_seconds(interval))

    events = [Event(Code.THINNING, interval=thinning)]
    return Report(verdict.problems, build_result, events, r_hat=verdict.r_hat, plan_retry=plan_retry)


METHOD = Method(MethodTraits("mh"), ("draws", "warmup", "init"), run_trace_mh)
