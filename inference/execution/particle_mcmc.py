"""What PMMH and particle Gibbs share: the pilot run, `init`, the chains, and their report."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.errors import Error
from ...runtime.execution import look_up_address, validate_value_shape
from ...runtime.sites import format_address, get_site_name
from ..base.events import Event
from ..base.messages import Code
from ..parallel.executors import map_tasks
from ..particles.compiled.engine import CompiledEngine
from ..particles.engine import FilterEngine
from ..particles.particle_mcmc import ChainSamples
from ..particles.smc2 import run_pilot, run_pilot_around
from ..particles.static_parameters import LikelihoodEstimator, StaticSpace
from ..posterior.result import InferenceResult
from ..samplers.bridge_sampling import Evidence
from ..samplers.student_t_mixture import StudentTMixture
from ..statistics.convergence import check_convergence
from ..statistics.resampling import draw_parent_indices
from .attempt import Attempt, Report, Retry
from .particle_engines import (
    build_compiled_engine,
    build_interpreted_engine,
    build_particle_report,
    check_static_dimension,
    describe_engine,
)
from .run_context import DEFAULT_WARMUP, RunContext

_NO_EVIDENCE = Evidence(
    "the draws of particle MCMC are pooled from filters at many values of the statics, and each filter was kept for "
    "its high estimate; use 'smc' or 'smc2'"
)
_FIRST_RUN_SECONDS = 20.0
_WARMUP_SECONDS = 10.0
"""The first thinning interval and the default warm-up are at most what fits in these times."""
_MIN_WARMUP = 100


class PilotResult(NamedTuple):
    scoring: LikelihoodEstimator
    proposal: StudentTMixture | None
    """None without static parameters."""
    starts: NumpyArray
    """The unconstrained static parameters of each chain."""
    draw_paths: Callable[[], NumpyArray]
    has_surrogate_prior: bool


class TunedSampler(NamedTuple):
    draw: Callable[[int], list[ChainSamples]]
    """Continues every chain, with the given thinning interval."""
    scoring: LikelihoodEstimator
    thinning: int
    step_seconds: float
    advice: Event | None = None
    """Added to any problems."""


def run_particle_mcmc(
    context: RunContext,
    attempt: Attempt,
    tune_sampler: Callable[[RunContext, PilotResult], TunedSampler],
    *,
    collapse: bool,
    check_engine: Callable[[CompiledEngine], None] = lambda engine: None,
) -> Report:
    """`attempt.state` is the `TunedSampler` of a retry."""
    (rng,) = context.spawn_generators(1)
    sampler: TunedSampler | None = attempt.state
    if sampler is None:
        if compiled_engine := build_compiled_engine(context, attempt, collapse=collapse):
            check_engine(compiled_engine)
        engine: FilterEngine = compiled_engine or build_interpreted_engine(context, attempt.plan)
        check_static_dimension(attempt.plan.method, engine)
        sampler = tune_sampler(context, _run_pilot(context, engine, rng))
        affordable_interval = int(_FIRST_RUN_SECONDS / (sampler.step_seconds * context.chains * context.draws))
        sampler = sampler._replace(thinning=min(sampler.thinning, max(affordable_interval, 1)))
    engine = sampler.scoring.engine
    chains = sampler.draw(sampler.thinning)
    plan = describe_engine(attempt.plan, engine)
    values = sampler.scoring.space.constrain_values(np.concatenate([chain.unconstrained_values for chain in chains]))[0]
    blocks = engine.build_site_draws(
        values, np.concatenate([chain.paths for chain in chains]), int(rng.integers(2**62))
    )
    sampled_names = {name for name, decision in plan.decisions.items() if decision.treatment != "collapsed"}
    continuous_names = {get_site_name(static.address) for static in engine.statics if not static.support.is_discrete}
    checked_blocks = [block for block in blocks if block.name in sampled_names or not engine.is_compiled]
    verdict = check_convergence(checked_blocks, context.chains, continuous_names, context.workers)
    problems = [*verdict.problems, *([sampler.advice] if verdict.problems and sampler.advice else [])]
    result = InferenceResult(plan, blocks, problems, engine.undefined_counts, evidence=_NO_EVIDENCE)

    def plan_retry(budget_seconds: float) -> Retry | None:
        seconds = sampler.step_seconds * context.chains * context.draws
        factor = int(np.clip(math.ceil(1.5 * verdict.ess_shortfall), 2, 10))
        interval = min(sampler.thinning * factor, int(budget_seconds / seconds))
        if not verdict.problems or interval < 1.5 * sampler.thinning:
            return None
        return Retry(f"thinning interval {interval}", sampler._replace(thinning=interval), interval * seconds)

    events = [
        Event(Code.FILTER_SIZE, particle_count=sampler.scoring.particle_count),
        Event(Code.THINNING, interval=sampler.thinning),
    ]
    return replace(
        build_particle_report(context, attempt, result), events=events, r_hat=verdict.r_hat, plan_retry=plan_retry
    )


def _run_pilot(context: RunContext, engine: FilterEngine, rng: np.random.Generator) -> PilotResult:
    space = StaticSpace(engine.statics)
    init_values = _read_static_init(context, engine)
    center = _apply_static_init(space, np.zeros((1, space.dimension)), init_values, rng)[0]
    try:
        engine.draw_statics(1, rng)
    except Error:
        run = run_pilot_around(center, engine, context.settings, rng)
    else:
        run = run_pilot(engine, context.settings, rng, center if context.init else None)
    particles = run.particles.select_rows(
        rng.permutation(draw_parent_indices(run.log_weights, context.chains, "systematic", rng))
    )
    starts = _apply_static_init(space, particles.unconstrained_values, init_values, rng)
    return PilotResult(
        run.estimator,
        run.fit_proposal() if space.dimension else None,
        starts,
        particles.filters.draw_paths,
        run.has_surrogate_prior,
    )


def choose_warmup(context: RunContext, step_seconds: float) -> int:
    """Chains start from the pilot's posterior, so a warm-up that would take long can be short."""
    affordable_count = int(
        np.clip(_WARMUP_SECONDS / (step_seconds * context.chains + 1e-9), _MIN_WARMUP, DEFAULT_WARMUP)
    )
    return affordable_count if context.warmup is None else context.warmup


def _read_static_init(context: RunContext, engine: FilterEngine) -> list[Any]:
    """Return the value that `init` gives each static parameter of `engine`, or None."""
    init = context.init or {}
    known = {key for static in engine.statics for key in (static.address, get_site_name(static.address))}
    if unknown_keys := [key for key in init if key not in known]:
        raise Error(
            f"`init` has a value for `{format_address(unknown_keys[0])}`, but particle MCMC starts only statics"
        )
    values = []
    for address, shape, support in engine.statics:
        try:
            values.append(
                None if (value := look_up_address(init, address)) is None else validate_value_shape(value, shape)
            )
            if value is not None and not np.all(support.contains(values[-1])):
                raise Error(f"it must be {support}")
        except (Error, TypeError, ValueError) as error:
            raise Error(f"init does not fit `{format_address(address)}`: {error}") from None
    return values


def _apply_static_init(
    space: StaticSpace, points: NumpyArray, init_values: list[NumpyArray | None], rng: np.random.Generator
) -> NumpyArray:
    if all(value is None for value in init_values):
        return points
    values = space.constrain_values(points)[0]
    start = 0
    for static, value in zip(space.statics, init_values, strict=True):
        stop = start + math.prod(static.shape)
        values[:, start:stop] = values[:, start:stop] if value is None else np.ravel(value)
        start = stop
    return space.unconstrain_values(values, rng)


def run_chains(
    context: RunContext,
    stage: str,
    chains: Sequence[Callable[[np.random.SeedSequence], ChainSamples]],
    *,
    on_threads: bool = False,
) -> list[ChainSamples]:
    """Call each of `chains` with a seed. `on_threads` suits chains whose filters do not use the thread pool."""
    calls = [partial(chain, seed) for chain, seed in zip(chains, context.seeds.spawn(context.chains), strict=True)]
    if on_threads and context.executor is None:
        return context.workers.map_with_progress(stage, operator.call, calls)
    context.workers.start_stage(stage, context.chains)
    return map_tasks(context.executor, operator.call, calls, context.workers)
