"""What precedes sampling a compiled density: starting points, a search for its modes, and a check of its tails."""

from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ..base.events import Event
from ..base.messages import Code
from ..density.target import Target
from ..density.verification import DensityVerifier
from ..parallel.thread_pool import ThreadPool
from ..samplers.initialization import draw_initial_points, find_starting_points, select_distant_points, set_site_values
from ..samplers.local_search import maximize_mixed
from ..samplers.mode_search import Mode, find_modes
from ..samplers.tail_probes import find_improper_sites
from .attempt import Attempt
from .prior_runs import validate_init
from .run_context import RunContext

_NEGLIGIBLE_LOG_MASS = 10.0


class Survey(NamedTuple):
    starts: NumpyArray
    """More than there are chains. With `init`, the first ones have its values."""
    modes: list[Mode]
    """Heaviest first. A density with discrete coordinates has none."""
    optima: NumpyArray
    """The points near which the draws are checked for missing mass."""
    events: list[Event]
    problems: list[Event]


def survey_density(context: RunContext, attempt: Attempt, checker: DensityVerifier) -> Survey:
    """It also compares the density with reference execution at the best point, and may raise `DensityMismatchError`."""
    target, workers, (rng,) = checker.target, context.workers, context.spawn_generators(1)
    starts = _draw_starts(context, attempt, checker, rng)
    modes = list[Mode]()
    events = list[Event]()
    problems = list[Event]()
    if target.density.discrete_updates:
        optima = find_discrete_optima(target, starts, workers)
    else:
        search = find_modes(
            target,
            np.concatenate([starts, attempt.evidence.get_suspect_points(target.density)]),
            lambda count: find_starting_points(target, count, rng, workers)[0],
            lambda count: draw_initial_points(target.density, count, rng),
            workers,
        )
        modes = search.modes
        # The single peak of a hierarchy often lies far from its mass.
        is_informative = len(modes) > 1 or target.size <= 3
        optima = np.reshape([mode.point for mode in modes if is_informative], (-1, target.size))
        events += [Event(Code.MODES_FOUND, mode_count=len(modes), start_count=search.start_count)] * (len(modes) > 1)
        problems += [Event(Code.MODE_SEARCH_INCOMPLETE, mode_count=len(modes))] * (not search.is_complete)
    candidates = np.array([*(mode.point for mode in modes[:1]), *starts])
    best = candidates[target.compute_log_densities(candidates, workers).argmax()]
    checker.check_truncation(best[None])
    checker.verify_log_density(best)
    if improper_sites := find_improper_sites(target, best, workers):
        problems.insert(0, Event(Code.IMPROPER, improper_sites))
    return Survey(starts, modes, optima, events, problems)


def find_discrete_optima(target: Target, starts: NumpyArray, workers: ThreadPool) -> NumpyArray:
    """Return the local optima from `starts` whose mass is not negligible beside the best one's, heaviest first."""
    points, log_masses = maximize_mixed(target, starts, workers)
    order = np.argsort(-log_masses)
    points = points[order[log_masses[order] > log_masses.max() - _NEGLIGIBLE_LOG_MASS]]
    _, distinct_rows = np.unique(points[:, target.density.continuous_size :], axis=0, return_index=True)
    return np.take(points, np.sort(distinct_rows), axis=0)


def _draw_starts(
    context: RunContext, attempt: Attempt, checker: DensityVerifier, rng: np.random.Generator
) -> NumpyArray:
    target = checker.target
    count = 2 * context.chains + 4
    has_discrete = target.density.discrete_updates is not None
    starts, first = find_starting_points(target, count * (3 if has_discrete else 1), rng, context.workers)
    starts = select_distant_points(starts, count) if has_discrete and len(starts) else starts
    if context.init is None:
        return starts if len(starts) else checker.raise_initialization_error(first)
    others = starts if len(starts) else np.tile(first, (count, 1))
    initial = set_site_values(
        checker.reconstructor, others[: context.chains], validate_init(context, attempt.plan.walk)
    )
    is_usable = np.isfinite(target.compute_gradients(initial, context.workers)[0])
    if not is_usable.any():
        checker.raise_initialization_error(initial[0])
    return np.concatenate([np.resize(initial[is_usable], initial.shape), starts[context.chains :]])
