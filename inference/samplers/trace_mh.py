"""Adaptive Metropolis-Hastings over traces. It supports any model, at the cost of one interpreted run per step.

Most steps change one element. The continuous sites that occur in every run also move as a block, by a random walk or by
an independence proposal fitted during warm-up. A few steps propose a new trace from the prior, which makes the chain
irreducible.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runtime.array_types import Operand
from ...runtime.distributions import Distribution
from ...runtime.execution import SubstituteHandler, draw_prior, get_recorded_values
from ...runtime.operations import Shape
from ...runtime.sites import Address, get_site_name
from ...runtime.trace import Trace, TraceEntry
from ..density.verification import build_initialization_error, is_near_support_bound
from ..parallel.executors import Executor, map_tasks_with_pool
from ..parallel.thread_pool import ThreadPool
from .line_budget import LineBudget
from .student_t_mixture import StudentTComponent, StudentTMixture
from .tail_guard import MAX_LOG_PRIOR_DROP, MIN_LINE_BUDGET, TailGuard
from .trace_proposals import (
    ChainContext,
    ProposalHandler,
    SiteEdit,
    build_prior_redraw_edit,
    build_random_walk_edit,
    constrain_site_value,
    count_latent_elements,
)

_WARMUP_WINDOW_FRACTIONS = (0.2, 0.15, 0.25, 0.4)
MAX_BLOCK_DIMENSION = 200
_MAX_START_ATTEMPT_COUNT = 3000
_START_COUNT_PER_CHAIN = 20
_RUN_OVERHEAD_IN_SITES = 12
"""The fixed cost of a run, in units of the cost of one site."""


@dataclass(eq=False)
class TraceState:
    trace: Trace
    log_density: float

    def __post_init__(self) -> None:
        self.latent_entries = [
            visit for visit in self.trace.entries.values() if visit.is_latent and np.size(visit.value)
        ]
        self.cumulative_element_counts = np.cumsum([count_latent_elements(visit) for visit in self.latent_entries])
        self.element_count = int(self.cumulative_element_counts[-1]) if self.latent_entries else 0

    @property
    def latent_addresses(self) -> frozenset[Address]:
        return frozenset(visit.address for visit in self.latent_entries)


@dataclass(frozen=True)
class BlockProposal:
    """The sites that move as a block, and a distribution fitted to their unconstrained values."""

    shapes: Mapping[Address, Shape]
    proposal: StudentTMixture
    covariance_root: Operand

    @staticmethod
    def flatten_trace(trace: Trace, shapes: Mapping[Address, Shape]) -> Operand | None:
        visits = [trace.entries.get(address) for address in shapes]
        if any(
            visit is None or get_unconstrained_shape(visit) != shape
            for visit, shape in zip(visits, shapes.values(), strict=True)
        ):
            return None
        return np.concatenate(
            [np.ravel(entry.dist.support.unconstrain(entry.value)) for entry in visits if entry and entry.dist]
        )

    def build_edits(self, old_point: Operand, new_point: Operand) -> dict[Address, SiteEdit]:
        def build_edit(old_values: Operand, new_values: Operand) -> SiteEdit:
            def apply_edit(visit: TraceEntry, distribution: Distribution) -> tuple[Operand, float]:
                assert visit.dist is not None
                value, log_jacobian = constrain_site_value(visit, distribution, new_values)
                return value, log_jacobian - constrain_site_value(visit, visit.dist, old_values)[1]

            return apply_edit

        edits = {}
        start = 0
        for address, shape in self.shapes.items():
            site_slice = slice(start, start := start + math.prod(shape))
            edits[address] = build_edit(old_point[site_slice].reshape(shape), new_point[site_slice].reshape(shape))
        return edits


def get_unconstrained_shape(visit: TraceEntry) -> Shape | None:
    has_bijection = visit.kind == "latent" and visit.dist is not None and visit.dist.support.has_bijection
    return visit.dist.support.get_unconstrained_shape(visit.shape) if has_bijection and visit.dist else None


class TraceChain:
    def __init__(self, context: ChainContext, state: TraceState) -> None:
        self.context = context
        self.rng = context.rng
        self.state = state
        self.step_sizes: defaultdict[object, float] = defaultdict(lambda: 1.0)
        self.adaptation_counts: Counter[object] = Counter()
        self.undefined_counts: Counter[str] = Counter()
        self.independence_counts = [0, 0]
        """The numbers of accepted and of attempted independence proposals."""
        self.has_fixed_addresses = True
        """True in the first warm-up window, when a branch with a narrow mode still has a lower density than others."""
        self._pending_proposals: list[tuple[Operand, float]] = []
        self._guard = TailGuard()

    def build_replay(self, old: Trace, edits: Mapping[Address, SiteEdit], refresh: bool) -> ProposalHandler:
        return ProposalHandler(self.context, old, edits, refresh=refresh)

    def build_state(self, trace: Trace) -> TraceState:
        """Pair `trace` with its log density under the chain's stationary distribution."""
        return TraceState(trace, trace.log_density())

    def try_move(
        self,
        edits: Mapping[Address, SiteEdit],
        log_ratio: float = 0.0,
        *,
        refresh: bool = False,
        selected_element_count: int = 0,
        old_trace: Trace | None = None,
    ) -> bool:
        run = self.build_replay(old_trace or self.state.trace, edits, refresh)
        run.guard = self._guard
        state = self.build_state(trace := run.execute_program())
        if run.budget.is_exceeded:
            self._guard.record_overrun(run.suspects, self._count_lines())
            return False
        if run.suspects and not trace.zero_density_cause:
            self._guard.record_completion(run.suspects)
        if state.log_density == -math.inf:
            if undefined := trace.find_undefined_site():
                self.undefined_counts[get_site_name(undefined.address)] += 1
            return False
        run.old_trace = self.state.trace
        if self.has_fixed_addresses and state.latent_addresses != self.state.latent_addresses:
            return False
        log_ratio += state.log_density - self.state.log_density + run.compute_log_proposal_ratio()
        if selected_element_count:  # Elements are selected uniformly, and their number may differ in the new trace.
            log_ratio += selected_element_count * math.log(self.state.element_count / max(state.element_count, 1))
        if accepted := log_ratio > -self.rng.standard_exponential():
            self.state = state
        return bool(accepted)

    def _count_lines(self) -> int:
        """The number of lines that the model executes at the current state."""
        run = self.build_replay(self.state.trace, {}, False)
        with LineBudget() as counter:
            counter.start()
            run.execute_program()
        return counter.line_count

    def adapt_step_size(self, key: object, accepted: bool, target_acceptance: float) -> None:
        self.adaptation_counts[key] += 1
        self.step_sizes[key] = min(
            self.step_sizes[key]
            * math.exp(2 * (accepted - target_acceptance) / math.sqrt(self.adaptation_counts[key])),
            1e15,
        )

    def run_step(
        self,
        block_proposal: BlockProposal | None,
        block_probability: float,
        independence_probability: float,
        is_adapting: bool,
    ) -> None:
        rng = self.rng
        if block_proposal and rng.random() < block_probability:
            self.move_block(block_proposal, rng.random() < independence_probability, is_adapting)
        elif rng.random() < 0.05 or not self.state.latent_entries:
            self.try_move({}, old_trace=Trace())
        else:
            # A move of two elements can preserve a constraint that single moves violate.
            self._move_elements(2 if rng.random() < 0.1 else 1, is_adapting)

    def _move_elements(self, element_count: int, adapting: bool) -> None:
        rng = self.rng
        edits = {}
        walk_address = None
        for element_index in rng.integers(self.state.element_count, size=element_count):
            visit = self.state.latent_entries[
                int(np.searchsorted(self.state.cumulative_element_counts, element_index, "right"))
            ]
            assert visit.dist is not None
            if rng.random() < 0.3 or not (visit.dist.support.has_bijection or visit.dist.support.is_discrete):
                edits[visit.address] = build_prior_redraw_edit(rng)
            else:
                # One step in five has a random log-normal scale, for sites whose scale varies.
                walk_address = visit.address
                scale_factor = 1.0 if rng.random() < 0.8 else math.exp(2 * rng.standard_normal())
                edits[walk_address] = build_random_walk_edit(rng, self.step_sizes[walk_address] * scale_factor)
        accepted = self.try_move(edits, refresh=rng.random() < 0.2, selected_element_count=element_count)
        if adapting and walk_address is not None and element_count == 1:
            self.adapt_step_size(walk_address, accepted, 0.4)

    def move_block(self, block_proposal: BlockProposal, is_independence_move: bool, is_adapting: bool) -> None:
        if (old_point := block_proposal.flatten_trace(self.state.trace, block_proposal.shapes)) is None:
            return
        if is_independence_move:
            if not self._pending_proposals:
                points = block_proposal.proposal.draw_points(self.rng, 256)
                self._pending_proposals = list(
                    zip(points, block_proposal.proposal.log_density(points).tolist(), strict=True)
                )
            new_point, log_forward = self._pending_proposals.pop()
            self.independence_counts[0] += self.try_move(
                block_proposal.build_edits(old_point, new_point),
                block_proposal.proposal.log_density(old_point[None])[0] - log_forward,
            )
            self.independence_counts[1] += 1
            return
        new_point = old_point + self.step_sizes[None] * 2.38 / math.sqrt(
            len(old_point)
        ) * block_proposal.covariance_root @ self.rng.standard_normal(len(old_point))
        accepted = self.try_move(block_proposal.build_edits(old_point, new_point))
        if is_adapting:
            self.adapt_step_size(None, accepted, 0.25)

    def reset_adaptation(self) -> None:
        self._pending_proposals = []
        self.independence_counts = [0, 0]
        self.adaptation_counts = Counter({key: min(count, 20) for key, count in self.adaptation_counts.items()})


class TraceSampler:
    def __init__(
        self,
        contexts: Sequence[ChainContext],
        init: Mapping[Any, Operand] | None,
        workers: ThreadPool,
        executor: Executor | None = None,
    ) -> None:
        self.workers = workers
        self.executor = executor
        self.chains: list[TraceChain] = []
        for context in contexts:
            address_set_counts = Counter(chain.state.latent_addresses for chain in self.chains)
            self.chains.append(TraceChain(context, _find_initial_state(context, init or {}, address_set_counts)))
        self.boundary_counts = Counter[str]()
        """For each site, the number of the last draws that were within rounding error of a bound."""
        self._block_proposal: BlockProposal | None = None
        self._block_probability = 0.0
        self._independence_probability = 0.5
        self.mean_element_count = float(np.mean([chain.state.element_count for chain in self.chains]))
        """The mean number of latent elements in a trace."""

    @property
    def run_cost(self) -> float:
        return _RUN_OVERHEAD_IN_SITES + float(np.mean([len(chain.state.trace.entries) for chain in self.chains]))

    def _run_chains(
        self, count: int, thinning: int, extract_sample: Callable[[TraceState], Any], adapting: bool
    ) -> list[list[Any]]:
        moves = self._block_proposal, self._block_probability, self._independence_probability, adapting

        def run_chain(chain: TraceChain, workers: ThreadPool) -> tuple[TraceChain, list[Any]]:
            samples = []
            for _ in range(count):
                for _ in range(thinning):
                    chain.run_step(*moves)
                samples.append(extract_sample(chain.state))
                workers.progress.add_steps()
            return chain, samples

        runs = map_tasks_with_pool(self.executor, run_chain, self.chains, self.workers, count)
        self.chains = [chain for chain, _ in runs]
        return [samples for _, samples in runs]

    def run_warmup(self, iterations: int, thinning: int) -> None:
        self.workers.start_stage("warming up", iterations * len(self.chains))
        for window_index, fraction in enumerate(_WARMUP_WINDOW_FRACTIONS):
            states = self._run_chains(round(fraction * iterations), thinning, _extract_adaptation_sample, adapting=True)
            for chain in self.chains:
                chain.has_fixed_addresses = False
            accepted, tried = np.sum([chain.independence_counts for chain in self.chains], axis=0)
            self._independence_probability = float(np.clip(4 * (accepted + 1) / (tried + 8), 0.1, 0.8))
            if window_index < len(_WARMUP_WINDOW_FRACTIONS) - 1 and len(states[0]) >= 10:
                self._fit_block_proposal([chain[len(chain) // 3 :] for chain in states])

    def _fit_block_proposal(self, chains: list[list[tuple[int, dict[Address, Operand]]]]) -> None:
        rows = [unconstrained_values for chain in chains for _, unconstrained_values in chain]
        self.mean_element_count = float(np.mean([element_count for chain in chains for element_count, _ in chain]))
        shapes = {
            address: value.shape
            for address, value in rows[0].items()
            if all(address in row and row[address].shape == value.shape for row in rows)
        }
        dimension = sum(map(math.prod, shapes.values()))
        if not 0 < dimension <= MAX_BLOCK_DIMENSION:
            return
        points = np.array([np.concatenate([row[address].ravel() for address in shapes]) for row in rows]).reshape(
            len(chains), -1, dimension
        )
        if not np.isfinite(points).all():
            return
        centers = points.mean(axis=1)
        pooled_points = points.reshape(-1, dimension)
        root = estimate_covariance_root((points - centers[:, None]).reshape(-1, dimension))
        # A component for each chain lets the others visit a mode that only one has found.
        components = [
            StudentTComponent(
                len(chains),
                pooled_points.mean(axis=0),
                estimate_covariance_root(pooled_points - pooled_points.mean(axis=0)),
                4.0 + dimension,
            )
        ]
        distant_centers = [
            center
            for center in centers
            if np.sum(np.linalg.solve(root, center - components[0].center) ** 2) > dimension
        ]
        self._block_proposal = BlockProposal(
            shapes,
            StudentTMixture(
                components + [StudentTComponent(1, center, root, 4.0 + dimension) for center in distant_centers]
            ),
            root,
        )
        self._block_probability = 0.8 * min(dimension / max(self.mean_element_count, 1), 1) if dimension < 30 else 0.4
        for chain in self.chains:
            chain.reset_adaptation()

    def draw_samples(self, draws: int, thinning: int) -> tuple[list[dict[Address, Operand]], Counter[str]]:
        """The draws, chain after chain, and how many proposals had an undefined density at each site."""
        self.workers.start_stage("sampling", draws * len(self.chains))
        for chain in self.chains:
            chain.undefined_counts.clear()
        samples = [draw for chain in self._run_chains(draws, thinning, _extract_draw, adapting=False) for draw in chain]
        self.boundary_counts = Counter(name for _, names in samples for name in names)
        return [run for run, _ in samples], sum((chain.undefined_counts for chain in self.chains), Counter())


def _extract_draw(state: TraceState) -> tuple[dict[Address, Operand], list[str]]:
    return get_recorded_values(state.trace), [
        get_site_name(visit.address) for visit in state.latent_entries if is_near_support_bound(visit, 1e-13)
    ]


def _extract_adaptation_sample(state: TraceState) -> tuple[int, dict[Address, Operand]]:
    continuous_entries = (
        (visit for visit in state.latent_entries if get_unconstrained_shape(visit) is not None)
        if state.element_count < 10 * MAX_BLOCK_DIMENSION
        else ()
    )
    return state.element_count, {
        entry.address: np.asarray(entry.dist.support.unconstrain(entry.value))
        for entry in continuous_entries
        if entry.dist
    }


def estimate_covariance_root(centered_points: Operand) -> Operand:
    scales = np.where(centered_points.std(axis=0) > 0, centered_points.std(axis=0), 1e-3)
    z = centered_points / scales
    ridge = min(0.5, 1e-6 + (z.shape[1] / len(z)) ** 2)
    return scales[:, None] * np.linalg.cholesky((1 - ridge) * z.T @ z / len(z) + ridge * np.eye(z.shape[1]))


class _InitializationHandler(ProposalHandler):
    """Takes the values in `init`. Other latents are drawn from the prior, or near zero if `near_zero`."""

    def __init__(self, context: ChainContext, init: Mapping[Any, Operand], near_zero: bool, max_lines: int) -> None:
        super().__init__(context, Trace(), {})
        self.substitution = SubstituteHandler(context.program, init)
        self.near_zero = near_zero
        self.budget.max_lines = max_lines

    def choose_value(self, visit: TraceEntry, distribution: Distribution, batch: Shape) -> Operand:
        if self.substitution.look_up_value(visit.address) is not None:
            return self.substitution.choose_value(visit, distribution, batch)
        if self.near_zero and distribution.support.has_bijection:
            unconstrained_value = self.context.rng.uniform(
                -2, 2, distribution.support.get_unconstrained_shape(batch + distribution.event_shape)
            )
            value = distribution.support.constrain(unconstrained_value)[0]
            if not self.budget.is_started and _is_in_prior_tail(distribution, batch, value):
                self.budget.start()
            return value
        return super().choose_value(visit, distribution, batch)


def _is_in_prior_tail(distribution: Distribution, batch: Shape, value: Operand) -> bool:
    """Whether the log density of `value` is far below that of a draw from `distribution`."""
    if not distribution.is_normalized or distribution.describe_invalid_parameter():
        return False
    reference = draw_prior(distribution, np.random.default_rng(0), batch)
    return bool(np.sum(distribution.log_prob(value)) < np.sum(distribution.log_prob(reference)) - MAX_LOG_PRIOR_DROP)


def draw_initial_trace(
    context: ChainContext, init: Mapping[Any, Operand], near_zero: bool, max_lines: int = MIN_LINE_BUDGET
) -> Trace:
    """A `near_zero` start in the prior's tail that executes more than `max_lines` lines is replaced by a prior draw."""
    trace = (run := _InitializationHandler(context, init, near_zero, max_lines)).execute_program()
    return draw_initial_trace(context, init, near_zero=False) if run.budget.is_exceeded else trace


def _find_initial_state(
    context: ChainContext, init: Mapping[Any, Operand], address_set_counts: Counter[frozenset[Address]]
) -> TraceState:
    """Return the best of several initial states, so that the search covers more modes than there are chains.

    The address set with the lowest count in `address_set_counts` is preferred, so that R-hat detects chains that cannot
    move between address sets.
    """
    states: list[TraceState] = []
    first_trace = None
    site_count = 0
    for attempt in range(_MAX_START_ATTEMPT_COUNT):
        near_zero = attempt % 4 == 3 or (attempt > 8 and attempt % 2 == 1)
        # An expensive model may have no start with a positive density other than one near zero.
        trace = draw_initial_trace(context, init, near_zero, MIN_LINE_BUDGET * (1 if states else 1 + attempt))
        first_trace = first_trace or trace
        site_count = site_count + len(trace.entries)
        if (log_density := trace.log_density()) > -math.inf:
            states.append(TraceState(trace, log_density))
        if len(states) == _START_COUNT_PER_CHAIN or site_count > (20_000 if states else 400_000):
            break
    if not states:
        assert first_trace is not None
        raise build_initialization_error(first_trace, context.program)
    return max(states, key=lambda state: (-address_set_counts[state.latent_addresses], state.log_density))
