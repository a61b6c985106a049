"""Independence Metropolis-Hastings: all proposals are drawn ahead from one fitted distribution, and scored in a batch.

It is exact MCMC, and needs no gradient once the modes are known. It can miss a tail without showing it in R-hat,
so its importance weights are examined too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.operations import log_softmax, logsumexp
from ..base.events import Event
from ..base.messages import Code
from ..statistics.weight_diagnostics import compute_relative_ess
from .mode_search import Mode
from .student_t_mixture import StudentTComponent, StudentTMixture, build_mixture_at_modes

_EXCELLENT_RELATIVE_ESS = 0.97
_GOOD_RELATIVE_ESS = 0.75
_MIN_RELATIVE_ESS = 0.25
_MIN_REFIT_RELATIVE_ESS = 0.01
"""The `_RELATIVE_ESS` limits apply to the ESS of the importance weights, divided by the number of proposals."""
_MAX_REFIT_COUNT = 4
_MAX_PROPOSALS_PER_DRAW = 12
_MAX_SPLIT_DIMENSION = 10
_MAX_SPLIT_COUNT = 3
_LARGE_PILOT_SIZE = 1500
_MAX_PILOT_SIZE = 4000
_PILOT_BUDGET_NS = 4 * 10**7
_MAX_FIRST_REFIT_DIMENSION = 20
"""In higher dimensions, a fit to the small first pilot sample would be mostly noise."""
_MAX_PROBLEM_POINT_COUNT = 3
_MAX_PARETO_K = 0.7
_DRAW_OVERHEAD_IN_PROPOSALS = 3.0
"""The cost of a draw apart from its proposals, in units of the cost of one proposal."""
BatchLogDensity = Callable[[NumpyArray], NumpyArray]
"""Maps an array of points to their log densities."""


class ImportanceSample(NamedTuple):
    points: NumpyArray
    log_densities: NumpyArray
    log_proposal_densities: NumpyArray
    """The log density of each point under the proposal that drew it."""

    @property
    def log_weights(self) -> NumpyArray:
        return self.log_densities - self.log_proposal_densities

    def select_highest_weight_points(self) -> NumpyArray:
        """Return the few points with the largest importance weights."""
        return self.points[np.argsort(-self.log_weights)[:_MAX_PROBLEM_POINT_COUNT]]


@dataclass(frozen=True, eq=False)
class ProposalFit:
    proposal: StudentTMixture
    pilot: ImportanceSample
    relative_ess: float
    problem: Event | None
    """The diagnostic that `proposal` failed, if any."""
    problem_points: NumpyArray = field(default_factory=lambda: np.empty((0, 0)))
    """With a `problem`: the points that caused it."""

    @cached_property
    def rejection_envelope(self) -> tuple[float, float]:
        """The log weight below which proposals are thinned by rejection, and the acceptance rate of that step."""
        pilot = self.pilot
        log_weights = pilot.log_densities - self.proposal.log_density(pilot.points)
        log_mean = float(logsumexp(pilot.log_weights)) - math.log(len(log_weights))
        masses = np.exp(log_softmax(pilot.log_weights))
        weights = np.exp(np.maximum(log_weights - log_mean, -700.0))
        envelope_ratios = np.geomspace(1.0, _MAX_PROPOSALS_PER_DRAW, 30)[:, None]
        acceptance_rates = np.minimum(1 / envelope_ratios, 1 / weights) @ masses
        # A chain stays at a point for about weight / envelope steps.
        autocorrelation_times = 1 + 2 * np.maximum(weights / envelope_ratios - 1, 0.0) @ masses
        best_index = np.argmin((_DRAW_OVERHEAD_IN_PROPOSALS + 1 / acceptance_rates) * autocorrelation_times)
        return log_mean + math.log(envelope_ratios[best_index, 0]), float(acceptance_rates[best_index])


class IndependenceSamples(NamedTuple):
    points: NumpyArray
    """As (chain, draw, dimension)."""
    proposed: ImportanceSample
    problem: Event | None


def build_importance_sample(
    evaluate_log_density: BatchLogDensity, proposal: StudentTMixture, points: NumpyArray
) -> ImportanceSample:
    return ImportanceSample(points, evaluate_log_density(points), proposal.log_density(points))


def fit_proposal(
    evaluate_log_density: BatchLogDensity, point_cost_ns: int, modes: Sequence[Mode], rng: np.random.Generator
) -> ProposalFit:
    """Fit a proposal, starting from the Laplace approximations at `modes`."""
    dimension = len(modes[0].point)
    pilot_size = 400
    best_proposal = proposal = build_mixture_at_modes(modes, extra_weight=0.02)
    best_relative_ess = 0.0
    for attempt in range(_MAX_REFIT_COUNT + 1):
        pilot = build_importance_sample(evaluate_log_density, proposal, proposal.draw_points(rng, pilot_size))
        relative_ess = compute_relative_ess(pilot.log_weights)
        # The first round is too small to be compared with the later ones, which see more of the tails.
        if relative_ess > best_relative_ess or attempt == 1:
            best_proposal = proposal
            best_relative_ess = relative_ess
        is_degenerate = not relative_ess > _MIN_REFIT_RELATIVE_ESS * (dimension > 3)
        is_large = dimension > _MAX_FIRST_REFIT_DIMENSION
        if (
            relative_ess > (_GOOD_RELATIVE_ESS if attempt < 2 - is_large else 0.5)
            or is_degenerate
            or attempt == _MAX_REFIT_COUNT
        ):
            break
        if attempt or not is_large:
            proposal = refit_proposal(proposal, pilot, should_split=attempt > 0)
        pilot_size = max(_LARGE_PILOT_SIZE, (4 if is_large else 8) * dimension * dimension)
    if not best_relative_ess >= _MIN_RELATIVE_ESS:
        problem = Event(Code.LOW_PROPOSAL_ESS, relative_ess=best_relative_ess, limit=_MIN_RELATIVE_ESS)
        return ProposalFit(best_proposal, pilot, best_relative_ess, problem, pilot.select_highest_weight_points())
    if len(tail_points := _find_tail_points(evaluate_log_density, best_proposal, pilot)):
        return ProposalFit(best_proposal, pilot, best_relative_ess, Event(Code.HEAVY_TAIL), tail_points)
    refined_fit = _refine_fit(
        evaluate_log_density,
        ProposalFit(best_proposal, pilot, best_relative_ess, None),
        _PILOT_BUDGET_NS // point_cost_ns,
        rng,
    )
    return (
        ProposalFit(best_proposal, pilot, best_relative_ess, None)
        if len(_find_tail_points(evaluate_log_density, refined_fit.proposal, refined_fit.pilot))
        else refined_fit
    )


def _refine_fit(
    evaluate_log_density: BatchLogDensity, fit: ProposalFit, max_pilot_size: int, rng: np.random.Generator
) -> ProposalFit:
    """Refine `fit`, whose defensive components waste a fifth of the proposals.

    The candidates are compared on a pilot sample of at most `max_pilot_size` points that covers the tails.
    """
    dimension = fit.pilot.points.shape[1]
    pilot = fit.pilot
    if max_pilot_size > len(pilot.points) and dimension <= _MAX_SPLIT_DIMENSION:
        wide_proposal = StudentTMixture(fit.proposal.main_components, defensive_weight=0.4)
        pilot = build_importance_sample(
            evaluate_log_density, wide_proposal, wide_proposal.draw_points(rng, min(max_pilot_size, _MAX_PILOT_SIZE))
        )
    log_weights = pilot.log_weights

    def evaluate_proposal(proposal: StudentTMixture) -> ProposalFit:
        log_proposal_densities = proposal.log_density(pilot.points)
        log_relative_ess = 2 * logsumexp(log_weights) - logsumexp(log_proposal_densities - pilot.log_proposal_densities)
        return ProposalFit(
            proposal,
            pilot,
            np.exp(log_relative_ess - logsumexp(log_weights + pilot.log_densities - log_proposal_densities)),
            None,
        )

    def refine_proposal(
        components: Sequence[StudentTComponent], df: float, defensive_weight: float, iteration_count: int
    ) -> ProposalFit:
        proposal = StudentTMixture([replace(component, df=df) for component in components], defensive_weight)
        for _ in range(iteration_count):
            proposal = proposal.refine_components(pilot.points, log_weights, pilot.log_proposal_densities)
        return evaluate_proposal(proposal)

    fits = [
        evaluate_proposal(fit.proposal),
        refine_proposal(fit.proposal.main_components, 40.0 + 20 * dimension, 0.04, 3),
    ]
    for _ in range(
        _MAX_SPLIT_COUNT if dimension <= _MAX_SPLIT_DIMENSION and len(pilot.points) >= _LARGE_PILOT_SIZE else 0
    ):
        if (best_fit := max(fits, key=lambda fit: fit.relative_ess)).relative_ess > _EXCELLENT_RELATIVE_ESS:
            break
        split_proposal = fits[-1].proposal.split_largest_component(pilot.points, np.exp(log_softmax(log_weights)))
        fits.append(
            refine_proposal(
                split_proposal.main_components, 20.0, float(np.clip(1.5 * (1 - best_fit.relative_ess), 0.04, 0.2)), 6
            )
        )
    return max(fits, key=lambda fit: fit.relative_ess)


def refit_proposal(
    proposal: StudentTMixture, sample: ImportanceSample, *, should_split: bool = True
) -> StudentTMixture:
    weights = np.exp(sample.log_weights - sample.log_weights.max())
    dimension = sample.points.shape[1]
    # Clipping the largest weights keeps one point from deciding the fit.
    weights = np.minimum(weights, np.sort(weights)[-int(math.sqrt(min(len(weights), 1500)) / 4)] + 1e-300)
    if should_split and dimension <= _MAX_SPLIT_DIMENSION:
        proposal = proposal.split_largest_component(sample.points, weights)
    return proposal.refit_components(sample.points, weights, max(dimension, 4.0))


def _find_tail_points(
    evaluate_log_density: BatchLogDensity, proposal: StudentTMixture, pilot: ImportanceSample
) -> NumpyArray:
    """Return the probes far out along each coordinate that have mass which `proposal` lacks, heaviest first."""
    component = max(proposal.main_components, key=lambda component: component.weight)
    dimension = pilot.points.shape[1]
    radii = np.array([10.0, 30.0, 100.0, -10.0, -30.0, -100.0])[:, None, None]
    covariance = component.scale @ component.scale.T
    probes = (component.center + radii * covariance / np.sqrt(covariance.diagonal())[:, None]).reshape(-1, dimension)
    center_log_density, *probe_log_densities = evaluate_log_density(np.concatenate([component.center[None], probes]))
    log_mass = np.array(probe_log_densities) - center_log_density + np.log(np.abs(radii)).repeat(dimension)
    excess = np.array(probe_log_densities) - proposal.log_density(probes) - np.median(pilot.log_weights)
    uncovered_indices = np.flatnonzero((log_mass > math.log(3e-3)) & (excess > math.log(20)))
    return np.asarray(probes[uncovered_indices[np.argsort(-log_mass[uncovered_indices])[:_MAX_PROBLEM_POINT_COUNT]]])


def run_independence_chains(
    evaluate_log_density: BatchLogDensity, fit: ProposalFit, chain_count: int, draw_count: int, rng: np.random.Generator
) -> IndependenceSamples:
    """A rejection sampling chain (Tierney 1994), whose draws are nearly independent.

    Rejection equalizes the weights up to the envelope, and Metropolis-Hastings corrects for those above it.
    """
    (log_envelope, acceptance_rate) = fit.rejection_envelope
    required_count = chain_count * draw_count
    pilot = fit.pilot
    batches = list[ImportanceSample]()
    is_accepted = np.zeros(0, bool)
    while (remaining_count := required_count - int(is_accepted.sum())) > 0:
        count = math.ceil(
            (1.02 * remaining_count + 3 * math.sqrt(remaining_count))
            / max(acceptance_rate, 0.5 / _MAX_PROPOSALS_PER_DRAW)
        )
        batches.append(
            batch := build_importance_sample(evaluate_log_density, fit.proposal, fit.proposal.draw_points(rng, count))
        )
        is_accepted = np.concatenate([is_accepted, batch.log_weights + rng.standard_exponential(count) > log_envelope])
        if len(is_accepted) > 4 * _MAX_PROPOSALS_PER_DRAW * (
            required_count + 100
        ):  # Unrepresentative pilot; `_check_weights` reports it.
            log_envelope = -math.inf
            is_accepted = np.ones(len(is_accepted), bool)
    proposed = ImportanceSample(*map(np.concatenate, zip(*batches, strict=True)))
    # Each chain starts from an importance resample of the pilot, so it needs no warm-up.
    start_indices = rng.choice(len(pilot.points), chain_count, p=np.exp(log_softmax(pilot.log_weights)))
    start_log_weights = pilot.log_densities[start_indices] - fit.proposal.log_density(pilot.points[start_indices])
    proposal_indices = np.flatnonzero(is_accepted)[:required_count].reshape(chain_count, draw_count)
    path = _compute_chain_indices(
        np.maximum(np.column_stack([start_log_weights, proposed.log_weights[proposal_indices]]), log_envelope), rng
    )
    point_indices = np.column_stack([np.arange(-chain_count, 0), proposal_indices]).ravel()[path[:, 1:]]
    points = np.take(np.concatenate([proposed.points, pilot.points[start_indices]]), point_indices, axis=0)
    return IndependenceSamples(points, proposed, _check_weights(proposed.log_weights))


def _compute_chain_indices(log_weights: NumpyArray, rng: np.random.Generator) -> NumpyArray:
    """Return the flat index of each chain's state after each step. Column 0 of `log_weights` holds the starts."""
    thresholds = log_weights + rng.standard_exponential(log_weights.shape)
    thresholds[:, 0] = np.inf
    flat_log_weights = log_weights.ravel()
    thresholds = np.append(thresholds, np.inf)
    path = np.arange(log_weights.size)
    step = 0
    for current_index in np.flatnonzero(thresholds[1:] <= flat_log_weights).tolist():
        if current_index >= step:
            step = current_index + 1
            while thresholds[step] <= flat_log_weights[current_index]:
                path[step], step = current_index, step + 1
    return path.reshape(log_weights.shape)


def _check_weights(log_weights: NumpyArray) -> Event | None:
    weights = np.exp(log_weights - log_weights.max())
    # The largest weight, over the mean, is the longest expected holding time at a proposed point.
    max_holding_time = 1 / weights.mean()
    if not max_holding_time <= max(len(weights) / 100, 10):
        return Event(Code.DOMINANT_WEIGHT, fraction=1 / weights.sum())
    if max_holding_time > 10 and (k := estimate_pareto_k(weights)) > _MAX_PARETO_K:
        return Event(Code.HIGH_PARETO_K, k=k, limit=_MAX_PARETO_K)
    return None


def estimate_pareto_k(weights: NumpyArray) -> float:
    """The shape of a generalised Pareto tail (Zhang and Stephens 2009), as in Vehtari et al. (2024)."""
    count = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    tail_weights = np.sort(weights)[-count - 1 :]
    excess = tail_weights[1:] - tail_weights[0]
    grid_size = 30 + int(math.sqrt(count))
    theta = 1 / excess[-1] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (
        3 * excess[int(count / 4 + 0.5) - 1]
    )
    shapes = np.log1p(-theta[:, None] * excess).mean(axis=1)
    profile = count * (np.log(-theta / shapes) - shapes - 1)
    grid_weights = np.exp(profile - profile.max())
    k = np.log1p(-(grid_weights @ theta / grid_weights.sum()) * excess).mean()
    return float((count * k + 5) / (count + 10))
