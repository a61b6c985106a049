"""Finds the static latents of an interpreted model: the analysis gives candidates, and pilot runs their addresses.

Every choice gives the correct posterior. The choice affects only efficiency.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ....analyzer.model_ir import ModelIR
from ....runtime.sites import Address, get_site_name
from ....runtime.supports import BoundedSupport, Support
from ....runtime.trace import Trace, TraceEntry
from ...samplers.trace_proposals import ChainContext, draw_fresh_value
from .handlers import PopulationConfig, is_equivalent
from .rejuvenation import PartialReplay

_PILOT_BARRIER_COUNT = 12
_MAX_BARRIER_COUNT = 10**5
_ATTEMPTS_PER_RUN = 7
_REDRAW_COUNT = 4


def build_static_predicate(walk: ModelIR) -> Callable[[TraceEntry], bool]:
    """The predicate accepts unconditional latents outside all loops with a barrier, and latents absent from `walk`."""
    barrier_loops = {loop for site in walk.sites if site.kind == "observed" or site.barrier for loop in site.loops}
    static_locations = {
        site.location
        for site in walk.sites
        if site.kind == "latent" and not site.guard.depends_on_latent and barrier_loops.isdisjoint(site.loops)
    }
    excluded_locations = {site.location for site in walk.sites} - static_locations
    return lambda visit: visit.kind == "latent" and visit.location not in excluded_locations


class StaticDetector:
    """Inspects up to `run_count` executions from the prior, each truncated after `_PILOT_BARRIER_COUNT` barriers."""

    def __init__(self, config: PopulationConfig, walk: ModelIR, run_count: int) -> None:
        self._config = config
        self._walk = walk
        self._context = ChainContext(config.program, np.random.default_rng(0), config.is_unread)
        attempts = (self._run_pilot(Trace(), _PILOT_BARRIER_COUNT) for _ in range(_ATTEMPTS_PER_RUN * run_count))
        self._runs = list(itertools.islice((run for run in attempts if not run.trace.zero_density_cause), run_count))
        self._runs.sort(key=lambda run: -len(run.barriers))

    def _run_pilot(self, old: Trace, barrier_count: int) -> PartialReplay:
        (run := PartialReplay(self._context, old, {}, barrier_count)).execute_program()
        return run

    def find_statics(self) -> list[TraceEntry]:
        """Return the trace entries of the static parameters in the longest pilot run."""
        if not self._runs:
            return []
        is_proposed = build_static_predicate(self._walk)
        may_vary = self._config.may_be_nondeterministic
        later_locations = {visit.location for run in self._runs for visit in _split_visits(run, 1)[1] if may_vary}

        def is_in_every_run(visit: TraceEntry) -> bool:
            others = (run.trace.entries.get(visit.address) for run in self._runs)
            return all(other and other.shape == visit.shape for other in others)

        candidates = [
            visit
            for visit in _split_visits(self._runs[0], 1)[0]
            if is_proposed(visit) and visit.location not in later_locations
        ]
        candidates = list(filter(is_in_every_run, candidates))
        # The prior of a static parameter may depend on earlier candidates, so only trailing ones can be removed.
        while candidates:
            last_site_visits = [
                visit for visit in candidates if get_site_name(visit.address) == get_site_name(candidates[-1].address)
            ]
            if self._affects_late_barriers(last_site_visits):
                break
            candidates = candidates[
                : -len(last_site_visits) if last_site_visits == candidates[-len(last_site_visits) :] else -1
            ]
        return candidates

    def _affects_late_barriers(self, visits: Sequence[TraceEntry]) -> bool:
        """This excludes a Markov chain's initial state, which precedes the loop but affects only its first steps."""
        pilot = self._runs[0]
        rng = self._context.rng
        if len(pilot.barriers) < _PILOT_BARRIER_COUNT // 2:
            return True
        pilot.trace.log_density()
        late_visits = _split_visits(pilot, len(pilot.barriers) // 3)[1]
        batch_shapes = {visit.address: visit.get_scored_shape() for visit in visits}
        edits = dict.fromkeys(
            batch_shapes,
            lambda old, distribution: (draw_fresh_value(old, distribution, batch_shapes[old.address], rng), 0.0),
        )
        for _ in range(_REDRAW_COUNT):
            trace = PartialReplay(self._context, pilot.trace, edits, _PILOT_BARRIER_COUNT).execute_program()
            trace.log_density()
            if any(
                visit.address not in trace.entries or trace.entries[visit.address].log_prob != visit.log_prob
                for visit in late_visits
            ):
                return True
        return False

    def find_leading_statics(self) -> list[TraceEntry]:
        """Return the static parameters that precede every other latent, so that their prior depends on no other."""
        statics = set(self.find_statics())

        def is_static(visit: TraceEntry) -> bool:
            assert visit.dist is not None
            support = visit.dist.support
            return visit in statics and (support.has_bijection or (support.is_discrete and not support.event_ndim))

        latent_visits = (visit for run in self._runs[:1] for visit in run.trace.entries.values() if visit.is_latent)
        return list(itertools.takewhile(is_static, latent_visits))

    def get_static_values(self, statics: Sequence[TraceEntry]) -> list[dict[Address, Any]]:
        return [{visit.address: run.trace.entries[visit.address].value for visit in statics} for run in self._runs]

    def get_constant_support(self, visit: TraceEntry) -> Support:
        """Return the support of `visit`, without any bounds that may depend on a latent."""
        assert visit.dist is not None
        support = visit.dist.support
        sites = [site for site in self._walk.sites if site.location == visit.location]
        is_first = visit is next(other for other in self._runs[0].trace.entries.values() if other.is_latent)
        has_constant_inputs = sites and not any(
            expression.depends_on_latent or expression.is_opaque for site in sites for expression in site.inputs
        )
        if (
            is_first
            or has_constant_inputs
            or isinstance(type(visit.dist).support, Support)
            or not isinstance(support, BoundedSupport)
        ):
            return support
        return replace(support, low=-math.inf, high=math.inf)

    def has_states(self, statics: Sequence[TraceEntry]) -> bool:
        addresses = {visit.address for visit in statics}
        locations = {visit.location for visit in statics}
        visits = (visit for run in (*self._runs, self._complete_run) for visit in run.trace.entries.values())
        latent_sites = (
            site
            for site in self._walk.sites
            if site.latent_variable and not (site.missing_mask and self._walk.is_imputation_unused(site))
        )
        return any(visit.is_latent and visit.address not in addresses for visit in visits) or any(
            site.location not in locations for site in latent_sites
        )

    def count_sites_per_run(self) -> int:
        return max(len(run.trace.entries) for run in (*self._runs, self._complete_run))

    @cached_property
    def _complete_run(self) -> PartialReplay:
        return self._run_pilot(self._runs[0].trace if self._runs else Trace(), _MAX_BARRIER_COUNT)

    def check_determinism(self) -> None:
        for run in (*self._runs[:3], self._complete_run) if self._config.may_be_nondeterministic else ():
            replayed_visits = self._run_pilot(run.trace, run.barrier_limit).trace.entries
            for visit in run.trace.entries.values():
                other = replayed_visits.get(visit.address)
                if (
                    other is None
                    or not is_equivalent(other.dist, visit.dist)
                    or not is_equivalent(other.value, visit.value)
                ):
                    raise visit.build_error(
                        "this method replays the model at the same draws, but here it has randomness or state "
                        "outside its sites; draw with `sample`, or use 'smc' or 'tempered'"
                    )


def _split_visits(run: PartialReplay, barrier_count: int) -> tuple[list[TraceEntry], list[TraceEntry]]:
    visits = list(run.trace.entries.values())
    split_index = (
        visits.index(run.barriers[barrier_count - 1]) + 1 if len(run.barriers) >= barrier_count else len(visits)
    )
    return visits[:split_index], visits[split_index:]
