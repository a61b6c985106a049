"""Unrolls short axes.

A filter or an ODE with a state of dimension 2 or 3 is otherwise hundreds of loops of that length, which are slow both
to compile and to run. Unrolled, it is straight-line code in which common subexpressions are computed once.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import (
    Array,
    Axis,
    Expr,
    Gather,
    Index,
    MaterializedArray,
    Reduce,
    Scan,
    Scatter,
    ScatterAdd,
    count_elements,
    traverse_postorder,
)
from ....runtime import operations as op

_MAX_AXIS_LENGTH = 4
_MAX_NODE_COUNT = 6000
_AxisAssignment = tuple[tuple[Axis, int], ...]
"""An index along each of some axes."""


def unroll_short_axes(roots: Sequence[Expr], excluded_axes: Sequence[Axis] = ()) -> list[Expr]:
    """Return `roots` with the short axes, except `excluded_axes`, unrolled as far as `_MAX_NODE_COUNT` allows."""
    nodes = traverse_postorder(roots)
    state_axes = {axis for node in nodes if isinstance(node, Scan) for state in node.states for axis in state.axes}
    axes = {axis for node in nodes for axis in node.axes} - state_axes.union(excluded_axes)
    for max_length in range(_MAX_AXIS_LENGTH, 1, -1):
        short_axes = frozenset(axis for axis in axes if 0 < len(axis) <= max_length)
        if sum(count_elements(node.axes & short_axes) for node in nodes) <= _MAX_NODE_COUNT:
            unroller = _Unroller(short_axes)
            for node in nodes:
                unroller.add_node(node)
            return [unroller.get_element(root, ()) for root in roots]
    return list(roots)


class _Unroller:
    def __init__(self, short_axes: frozenset[Axis]) -> None:
        self._short_axes = short_axes
        self._elements: dict[tuple[Expr, frozenset[tuple[Axis, int]]], Expr] = {}

    def _iter_assignments(self, axes: Iterable[Axis]) -> Iterator[_AxisAssignment]:
        unrolled_axes = sorted(self._short_axes.intersection(axes), key=lambda axis: axis.serial)
        return itertools.product(*([(axis, index) for index in range(len(axis))] for axis in unrolled_axes))

    def get_element(self, node: Expr, assignment: _AxisAssignment) -> Expr:
        return self._elements[node, frozenset(pair for pair in dict(assignment).items() if pair[0] in node.axes)]

    def add_node(self, node: Expr) -> None:
        if not isinstance(node, ScatterAdd):
            for assignment in self._iter_assignments(node.axes):
                self._elements[node, frozenset(assignment)] = self._build_element(node, assignment)

    def _build_element(self, node: Expr, assignment: _AxisAssignment) -> Expr:
        match node:
            case Index() if assignment:
                return algebra.as_expression(assignment[0][1])
            case Reduce():
                operation, reduced_axes = node.detail
                terms = [
                    self.get_element(node.args[0], assignment + inner_assignment)
                    for inner_assignment in self._iter_assignments(reduced_axes)
                ]
                combined = reduce(algebra.add if operation == "sum" else _build_maximum, terms)
                return (algebra.reduce_sum if operation == "sum" else algebra.reduce_max)(
                    combined, reduced_axes - self._short_axes
                )
            case MaterializedArray() if self._short_axes.intersection(node.detail):
                table_indices = [Index(axis) for axis in node.detail]
                return Scatter(
                    node.shape, *self._build_puts(node.args[0], table_indices, node.shape, node.detail, assignment)
                )
            case Scatter():
                return Scatter(
                    node.shape,
                    *(unrolled_put for put in node.args for unrolled_put in self._unroll_put(put, node, assignment)),
                )
            case Scan():
                axis, backwards, states, roles = node.detail
                pairs = zip(roles, node.args, strict=True)
                role_puts = [
                    (role, unrolled_put)
                    for role, put in pairs
                    for unrolled_put in self._unroll_put(put, role[0], assignment)
                ]
                return Scan(
                    (axis, backwards, states, tuple(role for role, _ in role_puts)), *(put for _, put in role_puts)
                )
            case Gather():
                array, *indices = (self.get_element(arg, assignment) for arg in node.args)
                assert isinstance(array, Array)
                return algebra.resolve_scatter_element(array, indices) or algebra.read_element(array, indices)
        return algebra.rebuild_node(node, [self.get_element(arg, assignment) for arg in node.args])

    def _unroll_put(self, put: Expr, target: Array, assignment: _AxisAssignment) -> Iterator[ScatterAdd]:
        return self._build_puts(put.args[0], put.args[1:], target.shape, put.detail, assignment)

    def _build_puts(
        self,
        value: Expr,
        indices: Sequence[Expr],
        shape: Sequence[int | None],
        reduced_axes: Iterable[Axis],
        assignment: _AxisAssignment,
    ) -> Iterator[ScatterAdd]:
        for inner_assignment in self._iter_assignments(reduced_axes):
            for index in indices:
                if isinstance(index, Index):  # a table's index, which may not be in the graph
                    self.add_node(index)
            element_indices = [self.get_element(index, assignment + inner_assignment) for index in indices]
            yield algebra.build_scatter_add(
                self.get_element(value, assignment + inner_assignment),
                element_indices,
                shape,
                set(reduced_axes) - self._short_axes,
            )


def _build_maximum(a: Expr, b: Expr) -> Expr:
    return algebra.apply_operation(op.maximum, a, b)
