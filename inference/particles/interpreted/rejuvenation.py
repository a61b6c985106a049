"""Metropolis-Hastings moves of a population of traces, fitted to the population itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ....runtime.array_types import NumpyArray
from ....runtime.errors import Error, Location
from ....runtime.execution import STEER_REPLAY_MESSAGE, ExecutionInterrupt
from ....runtime.sites import Address, Dims
from ....runtime.trace import Trace, TraceEntry
from ...samplers.student_t_mixture import StudentTComponent, StudentTMixture
from ...samplers.trace_mh import (
    MAX_BLOCK_DIMENSION,
    BlockProposal,
    TraceChain,
    TraceState,
    estimate_covariance_root,
    get_unconstrained_shape,
)
from ...samplers.trace_proposals import (
    ChainContext,
    ProposalHandler,
    SiteEdit,
    build_prior_redraw_edit,
    build_random_walk_edit,
)
from ...statistics.weight_diagnostics import compute_weight_ess
from .handlers import PopulationConfig
from .synchronous_smc import SynchronousPopulation
from .trace_segments import Segment, build_trace

GROUP_COUNT = 8
"""Each group has its own chain, so the draws do not depend on how many groups move concurrently."""
_MAX_SWEEP_COUNT = 10
_TARGET_CORRELATION = 0.4
_MIN_CORRELATION_DECREASE = 0.08
_INTERVAL_GROWTH_FACTOR = 1.5
_MIN_POINTS_PER_SPLIT = 25


class PartialReplay(ProposalHandler):
    """A replay that stops after `barrier_limit` barriers."""

    def __init__(
        self, context: ChainContext, old: Trace, edits: Mapping[Address, SiteEdit], barrier_count: int
    ) -> None:
        super().__init__(context, old, edits)
        self.barriers: list[TraceEntry] = []
        self.barrier_limit = barrier_count
        self._barrier_snapshot: Any = None

    @property
    def has_ended(self) -> bool:
        """Whether the model returned before it reached `barrier_limit`. It is valid only after execution."""
        return len(self.barriers) < self.barrier_limit

    def execute_program(self) -> Trace:
        trace = super().execute_program()
        if not self.has_ended:  # the model's `except` and `finally` clauses may have gone on to other sites
            visits, self.unnamed_site_counts, self.reused_addresses, self.log_ratio = self._barrier_snapshot
            self.trace = trace = Trace(visits)
        return trace

    def run_step_once(self, step: Callable[[], Any], location: Location) -> Any:
        raise ExecutionInterrupt(Error(STEER_REPLAY_MESSAGE), fatal=False)

    def _pass_barrier(self) -> None:
        if len(self.barriers) == self.barrier_limit - 1:
            self._barrier_snapshot = (
                dict(self.trace.entries),
                dict(self.unnamed_site_counts),
                set(self.reused_addresses),
                self.log_ratio,
            )
        if len(self.barriers) < self.barrier_limit:
            self.barriers.append(next(reversed(self.trace.entries.values())))
        if len(self.barriers) == self.barrier_limit:
            raise ExecutionInterrupt(Error(), fatal=False)

    def observe(self, name: Any, distribution: Any, value: Any, dims: Dims, location: Location) -> Any:
        result = super().observe(name, distribution, value, dims, location)
        self._pass_barrier()
        return result

    def factor(self, name: Any, log_weight: Any, location: Location, barrier: bool) -> None:
        super().factor(name, log_weight, location, barrier)
        if barrier:
            self._pass_barrier()


def fit_block_proposals(
    states: Sequence[TraceState], groups: NumpyArray, addresses: Sequence[Address]
) -> Sequence[BlockProposal | None]:
    """Return proposals for the even and the odd `groups`, each fitted to the other half to keep the moves valid."""
    first_visits = states[0].trace.entries
    shapes = {
        address: shape
        for address in addresses
        if (shape := get_unconstrained_shape(first_visits[address])) is not None and 0 not in shape
    }
    for state in dict.fromkeys(states):
        visits = state.trace.entries
        shapes = {
            address: shape
            for address, shape in shapes.items()
            if address in visits and get_unconstrained_shape(visits[address]) == shape
        }
    if not 0 < (dimension := sum(map(math.prod, shapes.values()))) <= MAX_BLOCK_DIMENSION:
        return None, None
    flattened = {state: BlockProposal.flatten_trace(state.trace, shapes) for state in dict.fromkeys(states)}
    points = np.array([flattened[state] for state in states])
    proposals = list[BlockProposal | None]()
    is_finite = np.isfinite(points).all(axis=1)
    for parity in (0, 1):
        training_points = points[is_finite & (groups % 2 != parity)]
        training_points = (
            training_points if len(np.unique(training_points[:, 0])) > dimension + 2 else points[is_finite]
        )
        if not len(training_points):
            return None, None
        covariance_factor = estimate_covariance_root(training_points - training_points.mean(axis=0))
        proposal = StudentTMixture(
            [StudentTComponent(1.0, training_points.mean(axis=0), covariance_factor, 6.0 + dimension)]
        )
        weights = np.ones(len(training_points))
        for _ in range(min(len(np.unique(training_points[:, 0])) // (_MIN_POINTS_PER_SPLIT * dimension**2), 3)):
            proposal = proposal.split_largest_component(training_points, weights).refit_components(
                training_points, weights, 6.0 + dimension, rounds=6
            )
        proposals.append(BlockProposal(shapes, proposal, covariance_factor))
    return proposals


def sweep_states(
    chains: list[Any],
    states: Sequence[TraceState],
    groups: NumpyArray,
    move_chain: Callable[[Any, int], None],
    map_function: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]],
) -> list[TraceState]:
    """Apply `move_chain` to each of `states` in the chain of its group. `map_function` may operate on copies."""

    def move_group(task: tuple[int, TraceChain, list[TraceState]]) -> tuple[TraceChain, list[TraceState]]:
        group, chain, group_items = task
        moved_states = []
        for chain.state in group_items:
            move_chain(chain, group)
            moved_states.append(chain.state)
        return chain, [None if new is old else new for new, old in zip(moved_states, group_items, strict=True)]  # type: ignore[misc]

    members = [np.flatnonzero(groups == group).tolist() for group in range(len(chains))]
    tasks = [
        (group, chains[group], [states[index] for index in group_items]) for group, group_items in enumerate(members)
    ]
    states = list(states)
    for group, (chains[group], moved_states) in enumerate(map_function(move_group, tasks)):
        for index, state in zip(members[group], moved_states, strict=True):
            states[index] = state or states[index]
    return states


def compute_jump_probability(chains: Sequence[TraceChain]) -> float:
    accepted_count, proposal_count = np.sum([chain.independence_counts for chain in chains], axis=0)
    return float(np.clip(3 * (accepted_count + 1) / (proposal_count + 3), 0.1, 0.9))


class _StaticChain(TraceChain):
    barrier_count = 0

    def build_replay(self, old: Trace, edits: Mapping[Address, SiteEdit], refresh: bool) -> ProposalHandler:
        self._run = PartialReplay(self.context, old, edits, self.barrier_count)
        return self._run

    def build_state(self, trace: Trace) -> TraceState:
        run = self._run
        visits = list(trace.entries.values())
        state = _SegmentState(trace, trace.log_density())
        barrier = None if run.has_ended else run.barriers[-1]
        state.segment = Segment(visits, visits, 0, run.unnamed_site_counts, barrier, run.has_ended, trace.value)
        del self._run
        return state

    def move_statics(
        self, proposal: BlockProposal | None, jump_probability: float, other_addresses: Sequence[Address]
    ) -> None:
        if proposal:
            self.move_block(proposal, self.rng.random() < jump_probability, is_adapting=True)
        if other_addresses:
            address = other_addresses[int(self.rng.integers(len(other_addresses)))]
            visit = self.state.trace.entries.get(address)
            support = visit.dist.support if visit and visit.dist else None
            if self.rng.random() < 0.5 or not (support and (support.has_bijection or support.is_discrete)):
                self.try_move({address: build_prior_redraw_edit(self.rng)})
            else:
                self.adapt_step_size(
                    address, self.try_move({address: build_random_walk_edit(self.rng, self.step_sizes[address])}), 0.4
                )


class _SegmentState(TraceState):
    segment: Segment
    """The whole trace, as one segment."""


class StaticRejuvenator:
    """Resample-move (Gilks and Berzuini 2001). A move replays all past barriers, so later moves are less frequent."""

    def __init__(self, config: PopulationConfig, statics: Sequence[Address], population: SynchronousPopulation) -> None:
        self.statics = statics
        self.population = population
        self.pass_count = 0
        self.families = np.arange(len(population))
        """Particles with the same family index have equal or nearly equal static parameters."""
        self._config = config
        self._last_move_barrier = 0
        self._chains = list[_StaticChain]()
        self.has_states = False
        """Whether the particles have sampled any latent besides `statics`."""

    def rejuvenate_particles(self, parents: NumpyArray) -> None:
        population = self.population
        self.families = self.families[parents]
        barrier_count = len(population.stages)
        particle_count = len(population)
        is_depleted = (
            not self.has_states and compute_weight_ess(np.zeros(particle_count), self.families) < particle_count / 4
        )
        if barrier_count < _INTERVAL_GROWTH_FACTOR * self._last_move_barrier and not is_depleted:
            return
        last_segments = [particle.segment for particle in population.particles]
        traces = {segment: build_trace(segment) for segment in dict.fromkeys(last_segments)}
        if any(visit.is_object for trace in traces.values() for visit in trace.entries.values()):
            return  # a move would take the steps of `steer` again
        self._last_move_barrier = barrier_count
        self.pass_count += 1
        states_by_segment = {segment: TraceState(trace, trace.log_density()) for segment, trace in traces.items()}
        old_states = [states_by_segment[segment] for segment in last_segments]
        statics = set(self.statics)
        self.has_states = any(
            visit.address not in statics for state in states_by_segment.values() for visit in state.latent_entries
        )
        new_states, has_mixed = self._move_states(old_states, barrier_count)
        for index, (particle, state) in enumerate(zip(population.particles, new_states, strict=True)):
            if isinstance(state, _SegmentState):
                population.scheduler.discard_particle(particle)
                particle.last_segment = state.segment
                if has_mixed:
                    self.families[index] = self.pass_count * particle_count + index
        if has_mixed:
            self.families = np.unique(self.families, return_inverse=True)[1]

    def _move_states(self, initial_states: list[TraceState], barrier_count: int) -> tuple[list[TraceState], bool]:
        """Sweep until the statics' rank correlation with `initial_states` is low or stops falling.

        Return the new states, and whether they have mixed.
        """
        population = self.population
        common_addresses = [
            address
            for address in self.statics
            if all(address in state.trace.entries for state in dict.fromkeys(initial_states))
        ]
        groups = np.unique(self.families, return_inverse=True)[1] % GROUP_COUNT
        proposals = fit_block_proposals(initial_states, groups, common_addresses)
        other_addresses = [
            address for address in common_addresses if not proposals[0] or address not in proposals[0].shapes
        ]
        self._chains = self._chains or [
            _StaticChain(ChainContext(self._config.program, rng, self._config.is_unread), initial_states[0])
            for rng in population.rng.spawn(GROUP_COUNT)
        ]
        for chain in self._chains:
            chain.barrier_count = barrier_count
            chain.has_fixed_addresses = False
            chain.reset_adaptation()
        states = initial_states
        initial_ranks = _compute_standardized_ranks(initial_states, common_addresses)
        correlations = [1.0, 1.0]
        while len(correlations) < _MAX_SWEEP_COUNT + 2:

            def move_chain(
                chain: _StaticChain, group: int, jump_probability: float = compute_jump_probability(self._chains)
            ) -> None:
                chain.move_statics(proposals[group % 2], jump_probability, other_addresses)

            states = sweep_states(self._chains, states, groups, move_chain, population.scheduler.map)
            correlations.append(
                float(
                    np.max(
                        np.mean(initial_ranks * _compute_standardized_ranks(states, common_addresses), axis=0),
                        initial=0.0,
                    )
                )
            )
            has_stalled = (
                self.has_states
                and len(correlations) > 3
                and correlations[-3] - correlations[-1] < 2 * _MIN_CORRELATION_DECREASE
            )
            if correlations[-1] < _TARGET_CORRELATION or has_stalled:
                break
        for chain in self._chains:
            population.undefined_counts += chain.undefined_counts
            chain.undefined_counts.clear()
        return states, correlations[-1] < 2 * _TARGET_CORRELATION


def _compute_standardized_ranks(states: Sequence[TraceState], addresses: Sequence[Address]) -> NumpyArray:
    """Return an array of shape (particle, element), whose mean products are rank correlations."""
    columns = []
    for address in addresses:
        values = [visit.value if (visit := state.trace.entries.get(address)) else 0.0 for state in states]
        has_equal_shapes = len(set(map(np.shape, values))) == 1 and np.size(values[0])
        columns += (
            list(np.reshape(values, (len(states), -1)).T[:MAX_BLOCK_DIMENSION])
            if has_equal_shapes
            else [list(map(np.sum, values))]
        )
    ranks = np.array([np.searchsorted(np.sort(column), column) for column in columns]).reshape(-1, len(states)).T
    return np.asarray((ranks - ranks.mean(axis=0)) / np.maximum(ranks.std(axis=0), 1e-9))
