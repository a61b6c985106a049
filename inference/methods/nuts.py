"""The No-U-Turn sampler, with Metropolis updates of discrete coordinates between its transitions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...runtime.array_types import NumpyArray
from ..base.errors import CompilationError
from ..base.events import Event
from ..base.messages import Code
from ..base.method_traits import MethodTraits
from ..compiler.passes.cost import estimate_gradient_cost
from ..density.centering_adaptation import fit_centering, reparameterize_points, thin_points
from ..density.density import Density, build_density
from ..density.native_target import NativeTarget
from ..execution.attempt import Attempt, Method, Report, Retry
from ..execution.failure_evidence import PointSet
from ..execution.run_context import DEFAULT_WARMUP, RunContext
from ..execution.sampling_context import SamplingContext, get_sampling_context
from ..rewrites.noncentering import build_noncentered_weights
from ..samplers.lbfgs import ascend_to_log_density
from ..samplers.mode_search import Mode
from ..samplers.nuts import NutsSampler, NutsSamples
from ..statistics.convergence import ConvergenceReport

DEFAULT_TARGET_ACCEPT = 0.8
_MAX_THINNING = 16
_PILOT_FRACTION = 0.3
_MIN_PILOT_ITERATION_COUNT = 30
_MIN_CENTERING_GAIN = 0.5
"""In nats. A centring that gains less is not worth starting the metric afresh."""
_DOMINANT_MASS = 0.8
"""The chains restart in a missed region that has at least this fraction of the mass."""


@dataclass(frozen=True)
class _State:
    """What a retry continues from."""

    model: SamplingContext
    sampler: NutsSampler
    warmup: int
    target_accept: float
    thinning: int = 1
    may_recenter: bool = False
    may_restart: bool = True

    def lengthen_run(self, verdict: ConvergenceReport, diverges: bool) -> _State:
        factor = (
            math.ceil(1.5 * verdict.ess_shortfall)
            if verdict.ess_shortfall > 1
            else 1
            if diverges and not verdict.problems
            else 2
        )
        higher_accept = max(self.target_accept, 0.95 if self.target_accept < 0.95 else 0.995)
        return replace(
            self,
            warmup=2 * max(self.warmup, DEFAULT_WARMUP),
            target_accept=higher_accept if diverges else self.target_accept,
            thinning=min(self.thinning * min(factor, 4), _MAX_THINNING),
            may_recenter=False,
        )


def run_nuts(context: RunContext, attempt: Attempt) -> Report:
    """`attempt.state` is the `_State` of a retry."""
    first_model = get_sampling_context(context, attempt)
    survey = first_model.get_survey(attempt)
    state, events = (attempt.state, []) if attempt.state else _start_chains(first_model, attempt)
    model = state.model
    sampler = state.sampler
    first_count = sampler.gradient_count
    sampler.run_warmup(state.warmup, state.target_accept)
    model.target.pop_undefined_counts()
    samples = sampler.draw_samples(context.draws, state.thinning)
    verdict = model.check_convergence(samples.points)
    # Even one divergence marks a region that the chains cannot enter, and the others may just never have tried.
    diverges = bool(samples.diverged.any())
    problems = [
        *survey.problems,
        *([_build_divergence_problem(model.density, samples)] if diverges else []),
        *verdict.problems,
    ]
    comparable_points = samples.points
    if model is not first_model:
        comparable_points = reparameterize_points(
            first_model.density.centering, model.density, thin_points(samples.points)
        )
    problems += filter(None, [_check_mode_coverage(first_model.density, survey.modes, comparable_points)])
    gradient_count = sampler.gradient_count - first_count
    report = model.build_report(
        attempt,
        samples.points,
        verdict,
        problems,
        gradient_count,
        anchors=PointSet(first_model.density, survey.optima),
        diverging=samples.diverged.astype(np.int64),
    )
    seconds = 1e-9 * gradient_count * (estimate_gradient_cost(model.density.total) + 20 * model.density.size + 300)

    def plan_retry(budget_seconds: float) -> Retry:
        missed = max((missed for _, missed in report.evidence.regions), key=lambda missed: missed.mass, default=None)
        if state.may_restart and missed is not None and missed.mass > _DOMINANT_MASS:
            restarted = _create_sampler(model, np.resize(missed.points, sampler.positions.shape), ())
            return Retry(
                "chains that start in that region", replace(state, sampler=restarted, may_restart=False), seconds, False
            )
        if state.may_recenter and (recentered := _adapt_centering(model, samples.points)):
            new_model, positions, weights = recentered
            new_state = replace(
                state, model=new_model, sampler=_create_sampler(new_model, positions, ()), may_recenter=False
            )
            return Retry(f"centring weights {weights}", new_state, seconds, is_longer_run=False)
        longer = state.lengthen_run(verdict, diverges)
        change = f"{longer.warmup} more warm-up iterations, target_accept={longer.target_accept:g}"
        growth = 2 * (1 + diverges) * longer.thinning / state.thinning
        return Retry(f"{change} and thinning interval {longer.thinning}", longer, growth * seconds)

    statistics = Event(
        Code.NUTS_STATISTICS,
        metric=str(sampler.metric),
        step_size=np.median(sampler.step_sizes),
        gradient_count=sampler.gradient_count,
    )
    return replace(report, events=[*survey.events, *events, statistics], seconds=seconds, plan_retry=plan_retry)


def _start_chains(model: SamplingContext, attempt: Attempt) -> tuple[_State, list[Event]]:
    """Place the chains. Where hierarchies can be recentred, a first part of the warm-up selects their weights."""
    context = model.run_context
    survey = model.get_survey(attempt)
    sampler = _create_sampler(
        model, _select_chain_starts(model, survey.starts, survey.modes, context.spawn_generators(1)[0]), survey.modes
    )
    warmup = DEFAULT_WARMUP if context.warmup is None else context.warmup
    may_recenter = attempt.options.collapse and bool(build_noncentered_weights(model.density.joint))
    state = _State(model, sampler, warmup, context.target_accept or DEFAULT_TARGET_ACCEPT, may_recenter=may_recenter)
    if not may_recenter or (pilot_count := round(_PILOT_FRACTION * warmup)) < _MIN_PILOT_ITERATION_COUNT:
        return state, []
    state = replace(state, warmup=warmup - pilot_count)
    if not (recentered := _adapt_centering(model, sampler.run_warmup(pilot_count, state.target_accept))):
        return state, []
    model, positions, weights = recentered
    state = replace(state, model=model, sampler=_create_sampler(model, positions, ()))
    return state, [Event(Code.CENTERING_ADAPTED, weights=weights)]


def _create_sampler(model: SamplingContext, positions: NumpyArray, modes: Sequence[Mode]) -> NutsSampler:
    assert isinstance(model.target, NativeTarget)
    context = model.run_context
    return NutsSampler(
        model.target, positions, modes, context.spawn_generators(context.chains), model.workers, context.executor
    )


def _select_chain_starts(
    model: SamplingContext, starts: NumpyArray, modes: Sequence[Mode], rng: np.random.Generator
) -> NumpyArray:
    """Spread the chains over `modes` in turn, so that R-hat fails if they do not pass between them."""
    chains = model.run_context.chains
    max_depth = 10 + 3 * model.density.size
    if len(modes) < 2 and (model.run_context.init is not None or model.density.discrete_updates):
        return starts[:chains]
    if not modes or (len(modes) < 2 and modes[0].scale is None):
        # A start with a very large gradient would distort the mass matrix that the chains share.
        max_log_density = max(
            [*model.target.compute_log_densities(starts, model.workers), *(mode.log_density for mode in modes)]
        )
        points = ascend_to_log_density(model.target, starts, max_log_density - max_depth, model.workers)
        log_densities = np.minimum(
            model.target.compute_log_densities(points, model.workers), max_log_density - max_depth
        )
        order = np.argsort(-log_densities, kind="stable")
        return np.resize(
            points[order[log_densities[order] >= log_densities.max() - 10 * max_depth]], starts[:chains].shape
        )
    chain_modes = [modes[chain % len(modes)] for chain in range(chains)]
    centers = np.array([mode.point for mode in chain_modes])
    log_densities = np.array([mode.log_density for mode in chain_modes])
    points = np.where(
        np.isfinite(model.target.compute_gradients(centers, model.workers)[0])[:, None], centers, starts[:chains]
    )
    for spread in (0.01, 0.3, 1.5):
        noise = zip(chain_modes, spread * rng.standard_normal(centers.shape), strict=True)
        perturbed = centers + np.array([0.1 * z if mode.scale is None else mode.scale @ z for mode, z in noise])
        depths = log_densities - model.target.compute_gradients(perturbed, model.workers)[0]
        points = np.where((depths < max_depth)[:, None], perturbed, points)
    return points


def _adapt_centering(model: SamplingContext, points: NumpyArray) -> tuple[SamplingContext, NumpyArray, str] | None:
    """Return `model` under the centring that `points` suggest, the chains' positions in it, and its description."""
    points = thin_points(points)
    centering, gain = fit_centering(model.density, points.reshape(-1, model.density.size))
    if not gain > _MIN_CENTERING_GAIN:
        return None
    try:
        recentered = SamplingContext(model.run_context, build_density(model.density.joint, centering), native=True)
    except CompilationError:  # sites that read one another's earlier values
        return None
    positions = reparameterize_points(centering, model.density, points[:, -1])
    if not np.isfinite(recentered.target.compute_gradients(positions, model.workers)[0]).all():
        return None
    weights = {site.name: np.mean(centering.get(site, 1.0)) for site in build_noncentered_weights(model.density.joint)}
    return recentered, positions, ", ".join(f"`{name}` {weight:.0%}" for name, weight in list(weights.items())[:6])


def _build_divergence_problem(density: Density, samples: NutsSamples) -> Event:
    draws = samples.points.reshape(-1, density.size)
    is_divergent = samples.diverged.ravel() > 0
    shift = np.nan_to_num(np.abs(draws[is_divergent].mean(axis=0) - draws.mean(axis=0)) / draws.std(axis=0))
    count = int(samples.diverged.sum())
    return Event(Code.DIVERGENCES, _rank_sites(density, shift), count=count)


def _rank_sites(density: Density, scores: NumpyArray) -> list[str]:
    """Return the two sites whose coordinates have the highest `scores`."""
    variables = sorted(density.variables, key=lambda v: -np.nan_to_num(scores[v.start : v.stop]).max(initial=0))
    return [variable.site.name for variable in variables[:2]]


def _check_mode_coverage(density: Density, modes: Sequence[Mode], points: NumpyArray) -> Event | None:
    if len(modes) > len(points):
        return Event(Code.TOO_MANY_MODES, mode_count=len(modes), chain_count=len(points))
    if (mode := _find_unvisited_mode(modes, points)) is None:
        return None
    distances = np.abs(mode.point - points.mean(axis=(0, 1))) / points.std(axis=(0, 1))
    return Event(Code.MISSED_MODE, _rank_sites(density, distances))


def _find_unvisited_mode(modes: Sequence[Mode], points: NumpyArray) -> Mode | None:
    """Return a heavy mode with none of `points` near it. If warm-up moves all chains to one mode, R-hat passes."""
    draws = np.concatenate(points)
    if len(modes) == 1 and draws.shape[1] > 3:  # the peak of a hierarchy often lies far from its mass
        return None
    heavy = (mode for mode in modes if mode.scale is not None and mode.log_mass > modes[0].log_mass - 3)
    return next((mode for mode in heavy if mode.compute_log_density_drop(draws).min() > 2 + 2 * draws.shape[1]), None)


METHOD = Method(
    MethodTraits("nuts", uses_density=True, uses_gradient=True, runs_interpreted=False),
    ("draws", "warmup", "init", "target_accept"),
    run_nuts,
)
