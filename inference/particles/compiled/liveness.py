"""The order in which an execution visits its instructions, and how long a particle must store each value."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.evaluator import evaluate_data, sort_axes
from ....analyzer.expressions.nodes import Axis, Data, Expr, Latent, count_elements, find_latents
from ....runtime.array_types import NumpyArray
from ...base.errors import CompilationError
from ...rewrites.table_inlining import find_read_conditions
from .filter_ir import FilterInstruction, iter_site_instructions

MAX_VISIT_COUNT = 2 * 10**7


class Timeline:
    def __init__(self, instructions: Sequence[FilterInstruction], statics: Collection[FilterInstruction] = ()) -> None:
        """The visits of the instructions in `statics` make up segment 0. Each later segment ends at a barrier."""
        if sum(count_elements(instruction.axes) for instruction in instructions) > MAX_VISIT_COUNT:
            raise CompilationError(f"a run has more than {MAX_VISIT_COUNT:,} steps", instructions[0].location)
        self.active_masks = {
            instruction: evaluate_data(instruction.guard, instruction.axes) for instruction in instructions
        }
        positions = {instruction: np.argwhere(mask) for instruction, mask in self.active_masks.items()}
        ends = np.cumsum([len(action_positions) for action_positions in positions.values()], dtype=int)
        keys = np.zeros(
            (
                2 + 2 * max((len(instruction.axes) for instruction in instructions), default=0),
                ends[-1] if instructions else 0,
            )
        )
        for (instruction, action_positions), key_columns in zip(
            positions.items(), np.split(keys, ends[:-1], axis=1), strict=False
        ):
            # A loop's axis is made when the loop starts, so its serial orders it among the sites around it.
            steps = [
                step
                for axis, position in zip(instruction.loops, action_positions.T, strict=False)
                for step in (axis.serial, position)
            ]
            for row, key in enumerate(
                [
                    instruction not in statics,
                    *steps,
                    instruction.sort_key,
                    *action_positions.T[len(instruction.loops) :],
                ]
            ):
                key_columns[row] = key
        self.visit_count = keys.shape[1]
        visit_indices = np.argsort(np.lexsort(keys[::-1]))
        self.visits = dict(zip(instructions, np.split(visit_indices, ends[:-1]), strict=False))
        """The indices of each instruction's visits."""
        self.positions = positions
        barrier_instructions, self.branching_latents = _find_barriers(instructions)
        """The latents that select between loops of barriers."""
        barriers = [
            self.visits[instruction][
                (
                    action_positions[:, len(instruction.loops) :]
                    == [len(item) - 1 for item in instruction.element_axes]
                ).all(axis=1)
            ]
            for instruction, action_positions in positions.items()
            if instruction in barrier_instructions
        ]
        self.barriers = np.sort(np.concatenate([np.zeros(0, int), *barriers]))
        """The visit index of each barrier."""
        self.segment_starts = np.concatenate(
            [[0, sum(len(self.visits[item]) for item in statics)], self.barriers[:-1] + 1, [self.visit_count]]
        )
        """The first visit of each segment, followed by the total number of visits."""

    def find_segments(self, visits: NumpyArray) -> NumpyArray:
        return np.searchsorted(self.segment_starts[:-1], visits, side="right") - 1

    def find_last_reads(
        self, bodies: Mapping[FilterInstruction, Sequence[Expr]]
    ) -> dict[FilterInstruction, NumpyArray]:
        """For each write of a row, return the last visit whose `bodies` read that row, or itself if none does."""
        owners = {instruction.leaf: instruction for instruction in self.active_masks if instruction.leaf is not None}
        times = {instruction: np.full(mask.shape, -1) for instruction, mask in self.active_masks.items()}
        for instruction, mask in self.active_masks.items():
            times[instruction][mask] = self.visits[instruction]
        last_visits = {owner: times[owner].copy() for owner in owners.values()}
        for instruction, expressions in bodies.items():
            for owner, rows, read_times in _iter_reads(instruction, expressions, owners, times[instruction]):
                np.maximum.at(last_visits[owner].reshape(-1), rows, read_times)
        return {owner: rows[self.active_masks[owner]] for owner, rows in last_visits.items()}


def _find_barriers(instructions: Sequence[FilterInstruction]) -> tuple[set[FilterInstruction], set[Latent]]:
    """Return the instructions after which resampling is allowed, and the latents that select between barrier loops.

    Between the weights of two branches only one branch's particles have been weighted, so the barrier is deferred until
    both have been.
    """
    sites = sorted(iter_site_instructions(instructions), key=lambda pair: pair[0].sort_key)
    weighted = [
        (instruction, site.guard) for instruction, site in sites if instruction.is_barrier or site.kind == "factor"
    ]
    guarded = [(index, *pair) for index, pair in enumerate(weighted) if pair[1].depends_on_latent]
    barrier_instructions = {instruction for instruction in instructions if instruction.is_barrier}
    deferred = set[FilterInstruction]()
    branching_latents = set[Latent]()
    for (start, first, first_guard), (end, last, last_guard) in itertools.combinations(guarded, 2):
        if first_guard is last_guard or not first.is_barrier:
            continue
        between = [instruction for instruction, _ in weighted[start:end]]
        if all(instruction.loops == last.loops for instruction in between):
            deferred.update(between)
            barrier_instructions.add(last)
        elif last.is_barrier:
            branching_latents.update(find_latents(first_guard, last_guard))
    # The same holds if some particles skip a loop's barriers, and a factor after the loop may compensate for that.
    factors = [
        instruction for instruction, site in sites if site.kind == "factor" and find_latents(*site.inputs, site.guard)
    ]
    deferred_loops = {instruction.loops for instruction in deferred}
    for _, skipped, guard in guarded:
        is_compensated = any(factor.sort_key > skipped.sort_key and factor.loops != skipped.loops for factor in factors)
        if skipped.is_barrier and skipped.loops and skipped.loops not in deferred_loops and is_compensated:
            branching_latents.update(find_latents(guard))
    return barrier_instructions - deferred, branching_latents


def _iter_reads(
    instruction: FilterInstruction,
    bodies: Sequence[Expr],
    owners: Mapping[Latent, FilterInstruction],
    times: NumpyArray,
) -> Iterator[tuple[FilterInstruction, NumpyArray, NumpyArray]]:
    """Yield the instruction whose variable `bodies` read, the rows that they read, and the visits at which they do."""
    pairs = dict.fromkeys(
        (owners[read.array], read.indices[: len(owners[read.array].axes)], condition)  # type: ignore[index]
        for body in bodies
        for read, condition in find_read_conditions(body, owners).items()
    )
    for owner, indices, condition in pairs:
        sizes = [len(axis) for axis in owner.axes]
        row_indices = [
            i if i.is_data else algebra.build_index(Axis("any", size)) for i, size in zip(indices, sizes, strict=True)
        ]
        row = algebra.ravel_index(row_indices, sizes)
        axes = (*sort_axes((row.axes | condition.axes).difference(instruction.axes)), *instruction.axes)
        if count_elements(axes) > MAX_VISIT_COUNT:
            yield owner, np.arange(int(count_elements(owner.axes))), times.max(initial=-1)
        else:
            yield owner, evaluate_data(row, axes).ravel(), np.where(evaluate_data(condition, axes), times, -1).ravel()


class RingBuffer(NamedTuple):
    """The slots of one variable. A new row overwrites one that is no longer read."""

    start: int
    row_count: int
    instruction: FilterInstruction
    row_indices: NumpyArray
    """For each row of the variable, the row of the buffer that stores it."""

    @property
    def stop(self) -> int:
        return self.start + self.row_count * self.instruction.width

    def build_slot_index(self, indices: Sequence[Expr]) -> Expr:
        """Return the slot of the variable's element at `indices`."""
        assert self.instruction.leaf is not None
        outer_ndim = self.row_indices.ndim
        shape = [size or 0 for size in self.instruction.leaf.shape]
        if self.row_count == self.row_indices.size:
            return algebra.add(self.start, algebra.ravel_index(indices, shape))
        row = (
            algebra.ZERO if self.row_count == 1 else algebra.read_element(Data(self.row_indices), indices[:outer_ndim])
        )
        offset = algebra.ravel_index(indices[outer_ndim:], shape[outer_ndim:])
        return algebra.add(self.start, algebra.add(algebra.multiply(row, self.instruction.width), offset))


def allocate_ring_buffers(
    timeline: Timeline, last_reads: Mapping[FilterInstruction, NumpyArray]
) -> dict[Latent, RingBuffer]:
    """Allocate consecutively from slot 0. A visit reads before it writes, so it may reuse the slots of its inputs."""
    rings = {}
    start = 0
    for instruction, last_visits in last_reads.items():
        assert instruction.leaf is not None
        write_visits = timeline.visits[instruction]
        mask = timeline.active_masks[instruction]
        row_count = int(np.max(np.searchsorted(write_visits, last_visits) - np.arange(len(write_visits)), initial=1))
        rings[instruction.leaf] = RingBuffer(
            start, row_count, instruction, np.maximum(np.cumsum(mask) - 1, 0).reshape(mask.shape) % row_count
        )
        start = rings[instruction.leaf].stop
    return rings
