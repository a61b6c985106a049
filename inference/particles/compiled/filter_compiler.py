"""Compiles an analyzed model to a filter: which latents are marginalized, drawn or enumerated, in which slots."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ....analyzer.addresses import compute_addresses, get_active_iterations, has_known_address
from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Expr, Latent, find_latents
from ....analyzer.expressions.tensor import UnsupportedError
from ....analyzer.model_ir import ModelIR, SiteNode
from ....runtime.array_types import NumpyArray
from ....runtime.errors import Error
from ....runtime.sites import Address
from ...base.errors import CompilationError
from ...compiler.codegen.emitter import Kernel
from ...rewrites.barren_nodes import iter_remaining_constraints
from ...rewrites.discrete.variable_elimination import count_support_values
from ...rewrites.log_joint import LogJoint, build_log_joint
from .emit import emit_filter_kernel
from .filter_ir import Effects, FilterInstruction, build_instructions, is_in_barrier_loop, iter_site_instructions
from .kalman import KalmanState
from .kernel_abi import COLUMN, MIN_VALUE, OUTPUT_SLOT, PERIOD, POSITIONS, STAGE, VALUE_COUNT, WIDTH
from .liveness import RingBuffer, Timeline, allocate_ring_buffers
from .rao_blackwellization import MarginalizationPlan, marginalize_conjugates, marginalize_gaussians

MAX_COMBINATION_COUNT = 32
"""The limit on joint values of the latents enumerated between two barriers. Each costs one run of that segment."""
_MAX_STATE_LIFETIME = 8
"""A latent that is read for at most this many barriers is an initial state, and not a static parameter."""


@dataclass(frozen=True, eq=False)
class FilterProgram:
    joint: LogJoint
    """Its free latents are in the order of a path's columns, the statics first."""
    timeline: Timeline
    statics: Sequence[FilterInstruction]
    enumerated: Sequence[FilterInstruction]
    kernel: Kernel
    visits: NumpyArray
    combination_counts: NumpyArray
    slot_count: int
    horizon: int
    """The number of barriers for which a particle's non-static latents affect later sites."""
    can_score_inactive_latents: bool
    """Whether a fixed path has a density even for the latents that its execution skips."""

    @property
    def has_finite_memory(self) -> bool:
        return self.horizon < len(self.timeline.segment_starts)

    @cached_property
    def instructions(self) -> list[FilterInstruction]:
        """Instruction i has the stages 2i and 2i + 1."""
        return list(self.timeline.visits)

    @cached_property
    def columns(self) -> dict[Latent, slice]:
        return _assign_columns(self.joint, self.timeline)

    @cached_property
    def _addresses(self) -> dict[SiteNode, dict[int, Address]]:
        sites = [site for site in self.joint.walk.sites if has_known_address(site)]
        groups_by_site = compute_addresses({site: get_active_iterations(site) for site in sites})
        return {
            site: {
                row: address
                for group in groups
                for address, row in zip(group.list_addresses(), group.iterations.tolist(), strict=True)
            }
            for site, groups in groups_by_site.items()
        }

    def locate_barrier(self, index: int) -> tuple[Address, int]:
        """Return the address and the source line of the barrier at `index`."""
        if not len(self.timeline.barriers):
            return "the end of the model", self.joint.walk.location.line
        visit = self.visits[self.timeline.barriers[index]]
        instruction = self.instructions[int(visit[STAGE]) // 2]
        site = next(site for site in self.joint.walk.sites if site.serial == instruction.sort_key)
        row = np.ravel_multi_index(visit[POSITIONS:][: len(site.axes)], [*map(len, site.axes)]) if site.axes else 0
        return self._addresses.get(site, {}).get(int(row), site.name), site.line


def compile_filter(walk: ModelIR, collapse: bool) -> FilterProgram:
    """A latent that only some executions reach is drawn in all of them, and is masked afterwards."""
    sites = [
        replace(site, guard=algebra.TRUE) if site.kind == "latent" and site.guard.depends_on_latent else site
        for site in walk.sites
    ]
    guards = {unguarded: site.guard for unguarded, site in zip(sites, walk.sites, strict=True) if unguarded is not site}
    joint = replace(build_log_joint(replace(walk, sites=tuple(sites))), hoisted_guards=guards)
    strategies: list[Callable[[MarginalizationPlan], MarginalizationPlan]] = [
        lambda plan: marginalize_conjugates(marginalize_gaussians(plan)),
        marginalize_conjugates,
    ]
    try:
        base_plan = MarginalizationPlan(joint, build_instructions(joint, guards), {}, {})
        for marginalize in strategies * collapse:
            try:
                return _build_filter_program(marginalize(base_plan), collapse)
            except UnsupportedError:
                pass
        return _build_filter_program(base_plan, collapse)
    except (UnsupportedError, Error, RecursionError) as error:
        raise CompilationError(f"a step of the filter has no symbolic form: {error}", walk.location) from None


def _build_filter_program(plan: MarginalizationPlan, collapse: bool) -> FilterProgram:
    instructions = plan.instructions
    equations = plan.equations
    latents = plan.joint.remaining_latents
    fixed_effects = {
        instruction: plan.build_fixed_effects(instruction)
        for instruction in instructions
        if instruction not in equations
    }
    bodies = {
        instruction: list(equations[instruction]) if instruction in equations else fixed_effects[instruction].bodies
        for instruction in instructions
    }
    last_reads = (timeline := Timeline(instructions)).find_last_reads(bodies)
    if statics := _find_statics(plan, timeline, last_reads):
        last_reads = (timeline := Timeline(instructions, statics)).find_last_reads(bodies)
    if branching_latents := timeline.branching_latents.difference(instruction.leaf for instruction in statics):
        cause = (
            f"`{min(leaf.name for leaf in branching_latents)}` is not static, and selects between loops of observations"
        )
        raise CompilationError(cause, plan.joint.walk.location)
    states = [instruction for instruction in instructions if instruction.leaf in latents and instruction not in statics]
    joint = replace(
        plan.joint,
        remaining_latents={
            candidate.leaf: latents[candidate.leaf] for candidate in (*statics, *states) if candidate.leaf is not None
        },
    )
    rings = allocate_ring_buffers(
        timeline,
        {
            instruction: visit_indices
            for instruction, visit_indices in last_reads.items()
            if instruction not in equations
        },
    )
    marginal_variables = [leaf for conjugate in dict.fromkeys(plan.conjugates.values()) for leaf in conjugate.variables]
    if equations:
        kalman = KalmanState(
            allocate_ring_buffers(
                timeline,
                {
                    instruction: visit_indices
                    for instruction, visit_indices in last_reads.items()
                    if instruction in equations
                },
            )
        )
        fixed_effects |= {
            instruction: kalman.build_effects(instruction, equation) for instruction, equation in equations.items()
        }
        marginal_variables += [kalman.mean, kalman.covariance]
    slots, slot_count = _assign_slots(rings, marginal_variables)
    can_score_inactive_latents = not any(
        any(iter_remaining_constraints(site, latents)) for site in joint.hoisted_guards
    )
    enumerated, periods, combinations = _select_enumerated(
        [candidate for candidate in states if collapse and _is_enumerable(candidate, can_score_inactive_latents)],
        timeline,
    )
    stages: dict[int, tuple[FilterInstruction, Effects]] = {}
    for index, instruction in enumerate(instructions):
        stages[2 * index + (instruction.leaf in latents)] = instruction, fixed_effects[instruction]
        if instruction in states and instruction not in enumerated:
            stages[2 * index] = instruction, plan.build_draw_effects(instruction)
    visits = _build_visit_table(timeline, _assign_columns(joint, timeline), rings)
    for instruction in enumerated:
        assert instruction.leaf is not None
        visit_indices = timeline.visits[instruction]
        visits[visit_indices, VALUE_COUNT] = count_support_values(instruction.leaf)
        visits[visit_indices, MIN_VALUE] = instruction.leaf.bounds[0]
        visits[visit_indices, PERIOD] = periods[visit_indices]
    spans = [
        timeline.find_segments(last_reads[candidate]) - timeline.find_segments(timeline.visits[candidate])
        for candidate in states
    ]
    has_finite_memory = not any(instruction.recurrence for instruction in instructions)
    horizon = (
        max((int(span.max(initial=0)) for span in spans), default=0)
        if has_finite_memory
        else len(timeline.segment_starts)
    )
    kernel = emit_filter_kernel(stages, slots)
    return FilterProgram(
        joint,
        timeline,
        statics,
        enumerated,
        kernel,
        visits,
        combinations,
        slot_count,
        horizon,
        can_score_inactive_latents,
    )


def _find_statics(
    plan: MarginalizationPlan, timeline: Timeline, last_reads: Mapping[FilterInstruction, NumpyArray]
) -> list[FilterInstruction]:
    """Return the long-lived latents that can be drawn first, and the latents that their priors depend on."""
    parents: dict[FilterInstruction, set[FilterInstruction]] = {}
    owners: dict[Latent | None, FilterInstruction] = {}
    for instruction, site in iter_site_instructions(plan.instructions):
        dependencies = find_latents(*site.inputs)
        is_movable = site.support is not None and (site.support.has_bijection or site.support.is_discrete)
        is_sampled = (
            site.kind == "latent"
            and instruction.leaf in plan.joint.remaining_latents
            and not site.guard.depends_on_latent
        )
        if (
            is_sampled
            and is_movable
            and not is_in_barrier_loop(instruction, plan.instructions)
            and owners.keys() >= set(dependencies)
        ):
            parents[instruction] = {instruction}.union(*(parents[owners[leaf]] for leaf in dependencies))
            owners[instruction.leaf] = instruction
    min_lifetime = min(_MAX_STATE_LIFETIME, len(timeline.barriers) // 2)
    long_lived_groups = [
        parents[candidate]
        for candidate in parents
        if timeline.find_segments(last_reads[candidate]).max(initial=0) > min_lifetime
    ]
    return [instruction for instruction in parents if any(instruction in group for group in long_lived_groups)]


def _is_enumerable(instruction: FilterInstruction, can_score_inactive_latents: bool) -> bool:
    site = instruction.site
    leaf = instruction.leaf
    assert site is not None and leaf is not None
    is_scalar_integer = site.kind == "latent" and leaf.kind == "int" and instruction.width == 1
    return (
        is_scalar_integer
        and 2 <= count_support_values(leaf) <= MAX_COMBINATION_COUNT
        and (can_score_inactive_latents or not site.guard.depends_on_latent)
    )


def _select_enumerated(
    candidates: Sequence[FilterInstruction], timeline: Timeline
) -> tuple[list[FilterInstruction], NumpyArray, NumpyArray]:
    """Return `candidates` within `MAX_COMBINATION_COUNT`, each visit's period and each segment's combination count."""
    selected = list[FilterInstruction]()
    bits = np.zeros(timeline.visit_count)
    segments = timeline.find_segments(np.arange(timeline.visit_count))
    for instruction in candidates:
        assert instruction.leaf is not None
        new_bits = bits.copy()
        new_bits[timeline.visits[instruction]] = math.log2(count_support_values(instruction.leaf))
        if np.bincount(segments, new_bits).max(initial=0) <= math.log2(MAX_COMBINATION_COUNT) + 1e-6:
            selected = [*selected, instruction]
            bits = new_bits
    cumulative_bits = np.concatenate([[0.0], np.cumsum(bits)])
    periods = cumulative_bits[:-1] - cumulative_bits[timeline.segment_starts[segments]]
    combinations = np.diff(cumulative_bits[timeline.segment_starts])
    return selected, np.rint(2**periods).astype(np.int64), np.rint(2**combinations).astype(np.int64)


def _assign_columns(joint: LogJoint, timeline: Timeline) -> dict[Latent, slice]:
    sizes = {
        instruction.leaf: len(visit_indices) * instruction.width
        for instruction, visit_indices in timeline.visits.items()
    }
    ends = np.cumsum([sizes[leaf] for leaf in joint.remaining_latents], dtype=int).tolist()
    return {leaf: slice(end - sizes[leaf], end) for leaf, end in zip(joint.remaining_latents, ends, strict=True)}


def _assign_slots(
    rings: Mapping[Latent, RingBuffer], marginal_variables: Sequence[Latent]
) -> tuple[dict[Latent, Callable[[Sequence[Expr]], Expr]], int]:
    def build_slot_index(start: int, shape: Sequence[int], indices: Sequence[Expr]) -> Expr:
        return algebra.add(start, algebra.ravel_index(indices, shape))

    slots: dict[Latent, Callable[[Sequence[Expr]], Expr]] = {
        leaf: ring.build_slot_index for leaf, ring in rings.items()
    }
    slot_count = max((ring.stop for ring in rings.values()), default=0)
    for leaf in marginal_variables:
        shape = [length or 0 for length in leaf.shape]
        slots[leaf] = partial(build_slot_index, slot_count, shape)
        slot_count = slot_count + math.prod(shape)
    return slots, max(slot_count, 1)


def _build_visit_table(
    timeline: Timeline, columns: Mapping[Latent, slice], rings: Mapping[Latent, RingBuffer]
) -> NumpyArray:
    depth = max((len(instruction.axes) for instruction in timeline.visits), default=0)
    visits = np.zeros((timeline.visit_count, POSITIONS + depth), np.int64)
    visits[:, COLUMN] = -1
    for index, (instruction, visit_indices) in enumerate(timeline.visits.items()):
        visits[visit_indices, STAGE] = 2 * index
        visits[visit_indices, POSITIONS : POSITIONS + len(instruction.axes)] = timeline.positions[instruction]
        if instruction.leaf is not None and instruction.leaf in rings:
            ring = rings[instruction.leaf]
            rows = np.arange(len(visit_indices))
            visits[visit_indices, OUTPUT_SLOT] = (
                ring.start + ring.row_indices[timeline.active_masks[instruction]] * instruction.width
            )
            if instruction.leaf in columns:
                visits[visit_indices, COLUMN] = columns[instruction.leaf].start + rows * instruction.width
                visits[visit_indices, WIDTH] = instruction.width
    return visits
