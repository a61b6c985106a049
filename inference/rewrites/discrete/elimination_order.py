"""Chooses the order of elimination, and writes it as a program for `kernels.elimination`."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....analyzer.expressions.tensor import UnsupportedError
from ....runtime.array_types import NumpyArray
from .factor_tables import MAX_TABLE_ELEMENT_COUNT, MAX_TABLE_WIDTH, TABLE_LIMIT_MESSAGE, FactorTable


class _StridedTable(NamedTuple):
    """The entry for an assignment of the variables is at `start` plus each value times its stride."""

    start: int
    strides: dict[int, int]


def build_elimination_program(
    factors: Sequence[FactorTable], value_counts: Sequence[int]
) -> tuple[NumpyArray, list[int], int]:
    """Return the program, the offset of each factor in its work array, and that array's length.

    Each step eliminates the variable whose table would be smallest, which takes linear time for plates, chains and
    trees.
    """
    starts = []
    tables = []
    end = 0
    for factor in factors:
        row_count = len(factor.variables)
        widths = factor.widths
        strides = [row_count * math.prod(widths[slot + 1 :]) for slot in range(len(widths))]
        for row, variables in enumerate(factor.variables.tolist()):
            tables.append(
                _StridedTable(
                    end + row,
                    {
                        slot_variable: stride
                        for slot_variable, stride in zip(variables, strides, strict=True)
                        if slot_variable >= 0
                    },
                )
            )
        starts.append(end)
        end += row_count * len(factor.assignment_axis)
    writer = _ProgramWriter(value_counts, end)
    graph = _InteractionGraph(value_counts, tables)
    scalars = [table for table in tables if not table.strides]
    for _ in value_counts:
        variable, inputs, scope = graph.pop_cheapest_variable()
        message = writer.write_step(variable, inputs, scope)
        graph.add_table(message) if scope else scalars.append(message)
    writer.write_step(-1, scalars, [])
    return writer.to_array(), starts, writer.end


class _InteractionGraph:
    def __init__(self, value_counts: Sequence[int], tables: Sequence[_StridedTable]) -> None:
        self._log_sizes = [round(1000 * math.log2(count)) for count in value_counts]
        self._costs = list(self._log_sizes)
        self._neighbors: list[set[int]] = [set() for _ in value_counts]
        self._tables: list[dict[int, _StridedTable]] = [{} for _ in value_counts]
        self._heap: list[tuple[int, int]] = []
        for table in tables:
            self.add_table(table)

    def add_table(self, table: _StridedTable) -> None:
        for variable in table.strides:
            self._tables[variable][table.start] = table
            new_neighbors = table.strides.keys() - self._neighbors[variable] - {variable}
            self._neighbors[variable] |= new_neighbors
            self._costs[variable] += sum(self._log_sizes[other] for other in new_neighbors)
            heapq.heappush(self._heap, (self._costs[variable], variable))

    def pop_cheapest_variable(self) -> tuple[int, list[_StridedTable], list[int]]:
        """Remove the cheapest variable.

        Return it, the tables that contain it, and the other variables of those tables.
        """
        cost, variable = heapq.heappop(self._heap)
        while cost != self._costs[variable]:  # a stale heap entry
            cost, variable = heapq.heappop(self._heap)
        inputs = list(self._tables[variable].values())
        scope = sorted(self._neighbors[variable])
        self._costs[variable] = -1
        for other in scope:
            self._neighbors[other].remove(variable)
            self._costs[other] -= self._log_sizes[variable]
            for table in inputs:
                self._tables[other].pop(table.start, None)
        return variable, inputs, scope


class _ProgramWriter:
    def __init__(self, value_counts: Sequence[int], end: int) -> None:
        self.counts = value_counts
        self.end = end
        self._body: list[int] = []
        self._step_offsets: list[int] = []
        self._patterns: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
        self._element_count = 0

    def write_step(self, variable: int, inputs: Sequence[_StridedTable], scope: Sequence[int]) -> _StridedTable:
        shape = (*(self.counts[other] for other in scope), self.counts[variable] if variable >= 0 else 1)
        self._element_count += math.prod(shape)
        if math.prod(shape) > MAX_TABLE_WIDTH or self._element_count > MAX_TABLE_ELEMENT_COUNT:
            raise UnsupportedError(TABLE_LIMIT_MESSAGE)
        input_offsets = [
            (
                table.start,
                self._register_offset_pattern(
                    shape, tuple(table.strides.get(step_variable, 0) for step_variable in (*scope, variable))
                ),
            )
            for table in inputs
        ]
        strides = {other: math.prod(shape[index + 1 : -1]) for index, other in enumerate(scope)}
        message = _StridedTable(self.end, strides)
        row_count = math.prod(shape[:-1])
        self._step_offsets.append(len(self._body))
        self._body += [self.end, row_count, shape[-1], len(inputs), variable, len(scope)]
        self._body += [index for pair in (*input_offsets, *strides.items()) for index in pair]
        self.end += row_count
        return message

    def _register_offset_pattern(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
        """Return the position of the list of offsets of all joint values.

        The steps of a plate or chain share one list.
        """
        if (shape, strides) not in self._patterns:
            self._patterns[shape, strides] = len(self._body)
            self._body += np.tensordot(strides, np.indices(shape), 1).ravel().tolist()
        return self._patterns[shape, strides]

    def to_array(self) -> NumpyArray:
        return np.array([len(self._step_offsets), *self._step_offsets, *self._body], dtype=float)
