"""`infer`: validates its options, builds the plan, runs the fallback policy, and warns of any problem."""

import warnings
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from ..analyzer.defects import check_defects
from ..runtime.errors import Error, InferenceWarning
from ..runtime.execution import create_seed_sequence
from ..runtime.model import Program, as_program
from ..runtime.resource_limits import translate_memory_error, validate_integer
from ..runtime.state_copying import copy_and_reseed
from .base.particle_settings import ParticleSettings
from .base.program_cache import get_program_memo
from .base.walks import get_walk, has_steering
from .density.draw_reconstruction import check_draw_memory, find_eliminated_sites
from .execution.prior_runs import check_prior_run, run_prior
from .execution.run_context import RunContext
from .fallback_policy import FallbackPolicy, check_method_fits
from .options import validate_options
from .parallel.executors import as_executor
from .parallel.thread_pool import ThreadPool
from .planning.method_selection import PlanOptions
from .planning.plan import ExecutablePlan
from .planning.planner import build_plan
from .posterior.coordinates import check_axis_labels, infer_axis_labels, validate_coords
from .posterior.posterior import Posterior, PosteriorOrigin
from .posterior.staleness_check import take_program_snapshot

_is_quiet = ContextVar("is_quiet", default=False)


def infer(
    program: Program,
    method: str = "auto",
    *,
    seed: int | None = None,
    chains: int | None = None,
    draws: int | None = None,
    warmup: int | None = None,
    init: Mapping[Any, Any] | None = None,
    target_accept: float | None = None,
    particles: int | None = None,
    resampling: str | None = None,
    threshold: float | None = None,
    genealogy: bool | None = None,
    world: object = None,
    workers: int | None = None,
    batch: int | None = None,
    collapse: bool = True,
    coords: Mapping[str, Sequence[Any]] | None = None,
    executor: object = None,
    progress: bool | None = None,
    **others: object,
) -> Posterior:
    """Draw from the posterior of `program`. The same seed gives the same draws, whatever the number of cores.

    `chains` is 4 and `draws` 1,000 by default. `init` gives starting values by site. `coords` labels the axes that
    `dims=` names, or that an input indexes.
    `progress` shows a bar always, never, or by default for a long run on a terminal or in a notebook.
    """
    if isinstance(program, list | tuple | dict):
        raise Error("infer takes one program; infer_many takes a list or a dict of them")
    program = as_program(program, "infer")
    nuts_options = {"warmup": warmup, "target_accept": target_accept}
    particle_options = {
        "particles": particles,
        "resampling": resampling,
        "threshold": threshold,
        "genealogy": genealogy,
    }
    particle_options |= {"workers": workers, "batch": batch}
    options = {"chains": chains, "draws": draws, "init": init, "world": world, **nuts_options, **particle_options}
    option_values: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    program, memo = replace(program, world=copy_and_reseed(world, "the world")), get_program_memo(program)
    is_steered = has_steering(get_walk(program, memo))
    requested_method = validate_options(
        method, {**option_values, **others, "collapse": collapse, "progress": progress}, is_steered
    )
    settings = ParticleSettings(
        **{name: option_values[name] for name in (*particle_options, "world") if name in option_values},
        runs=int(chains or 1),
    )
    particles_per_chain = particles if requested_method and requested_method.draws_are_particles else None
    chains = int(chains or 4)
    draws = int(draws or particles_per_chain or 1000)
    labels = validate_coords(coords)
    if draws > (particles_per_chain or draws):
        raise Error(f"each chain of {method!r} is one run, whose {particles} particles cannot give {draws} draws")
    has_nuts_options = not option_values.keys().isdisjoint(nuts_options)
    plan_options = PlanOptions(
        requested_method.traits if requested_method else None, bool(collapse), has_nuts_options, init is not None
    )
    seeds = create_seed_sequence(seed)
    plan = build_plan(program, plan_options, memo)
    check_method_fits(plan, plan_options)
    _check_result_size(plan, chains, draws, settings)
    with translate_memory_error(), ThreadPool(progress) as thread_pool:
        context = RunContext(
            program=program,
            chains=chains,
            draws=draws,
            warmup=warmup,
            init=init,
            target_accept=target_accept,
            seeds=seeds,
            workers=thread_pool,
            memo=memo,
            settings=settings,
            executor=as_executor(executor),
        )
        _check_defects(context, plan)
        if labels and not is_steered:  # with seeds of its own, so that labels do not change the draws
            trace = run_prior(replace(context, seeds=create_seed_sequence(0)), plan.walk)
            check_axis_labels(trace, infer_axis_labels(trace, plan.walk, program, labels), program)
        result = FallbackPolicy(context, plan, plan_options).run_attempts()
    if result.problems and not _is_quiet.get():
        message = f"the posterior may be wrong: {'; '.join(map(str, result.problems))}"
        warnings.warn(message, InferenceWarning, stacklevel=2)
    snapshot = (
        None if is_steered or world is not None else memo.get("snapshot", partial(take_program_snapshot, program))
    )
    origin = PosteriorOrigin(program, labels, int(seeds.generate_state(1)[0]), snapshot=snapshot)
    if result.log_weights is not None:
        return Posterior(result, None, len(result.log_weights), origin)
    return Posterior(result, chains, chains * draws, origin)


def infer_quietly(program: Program, method: str = "auto", **options: Any) -> Posterior:
    """Call `infer` without its warning, for callers that report `problems`. A filter would act on all threads."""
    token = _is_quiet.set(True)
    try:
        return infer(program, method, **options)
    finally:
        _is_quiet.reset(token)


def _check_defects(context: RunContext, plan: ExecutablePlan) -> None:
    try:
        context.memo.get(("defects", plan.walk), partial(check_defects, plan.walk))
    except Error as static_error:
        # If reference runs fail alike at any draws, their error is better: it has the address and the variables.
        first_error = check_prior_run(context, plan.walk)
        second_error = check_prior_run(context, plan.walk)
        raise (first_error if first_error and str(first_error) == str(second_error) else static_error) from None


def _check_result_size(plan: ExecutablePlan, chains: int, draws: int, settings: ParticleSettings) -> None:
    validate_integer("chains × draws", chains * draws, 1)
    validate_integer("chains × particles", settings.runs * (settings.particles or 1), 1)
    if plan.density:
        eliminated_sites = find_eliminated_sites(plan.density)  # they are drawn when they are asked for
        check_draw_memory(
            chains * draws, [site for site in plan.density.recorded_sites if site not in eliminated_sites]
        )
    elif plan.method == "mh":
        check_draw_memory(chains * draws, [site for site in plan.walk.sites if site.kind == "latent"])
