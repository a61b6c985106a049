"""Converts loop-carried values into closed expressions.

Each carried value is a history: an array with one row per iteration, whose rows may read earlier rows. A history that
does not depend on itself, as for `level = sample(..., Normal(level, s))`, becomes a `MaterializedArray`. Only a
dependency cycle becomes a `Scan`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...runtime import operations as op
from . import algebra
from .evaluator import evaluate_data, sort_axes
from .nodes import (
    Array,
    Axis,
    Const,
    Data,
    Expr,
    Index,
    LoopState,
    MaterializedArray,
    OpaqueExpr,
    Scan,
    ScanOutput,
    Search,
    count_elements,
)


class Recurrence(NamedTuple):
    """One row of a history: `body`, as a function of the loop's axis and `axes`."""

    axes: tuple[Axis, ...]
    body: Expr


def solve_recurrences(axis: Axis, histories: Mapping[LoopState, Recurrence]) -> dict[LoopState, Array]:
    """Return the array that replaces each loop state in `histories`, for the loop along `axis`."""
    solutions: dict[LoopState, Array] = {}
    for group in _sort_strong_components(
        {state: recurrence.body.free_loop_states & histories.keys() for state, recurrence in histories.items()}
    ):
        bodies = algebra.replace_arrays([histories[state].body for state in group], solutions)
        if not any(body.free_loop_states.intersection(group) for body in bodies):
            solutions |= {
                state: MaterializedArray((axis, *histories[state].axes), body)
                for state, body in zip(group, bodies, strict=True)
            }
            continue
        if (
            len(group) == 1
            and (assigned_value := _resolve_last_assignment(axis, group[0], histories[group[0]].axes, bodies[0]))
            is not None
        ):
            solutions[group[0]] = MaterializedArray((axis, *histories[group[0]].axes), assigned_value)
            continue
        writes = [
            algebra.build_scatter_add(
                body,
                [algebra.build_index(each_axis) for each_axis in (axis, *histories[state].axes)],
                state.shape,
                histories[state].axes,
            )
            for state, body in zip(group, bodies, strict=True)
        ]
        scan = Scan((axis, False, tuple(group), tuple((state, True) for state in group)), *writes)
        solutions |= {state: ScanOutput(state, scan) for state in group}
    return solutions


def _resolve_last_assignment(axis: Axis, state: LoopState, state_axes: Sequence[Axis], body: Expr) -> Expr | None:
    """If the data decide which iterations assign `state`, return the value of the latest assignment; otherwise None."""
    previous = algebra.read_element(
        state, [algebra.subtract(algebra.build_index(axis), 1), *map(algebra.build_index, state_axes)]
    )

    def split_assignment(node: Expr) -> tuple[Expr, Expr | None] | None:
        """Return the condition under which the state is unchanged, and its new value otherwise."""
        if node is previous or state not in node.free_loop_states:
            return (algebra.TRUE, None) if node is previous else (algebra.FALSE, node)
        if not algebra.is_apply(node, op.where) or not (condition := node.args[0]).is_data:
            return None
        if (if_true := split_assignment(node.args[1])) is None or (if_false := split_assignment(node.args[2])) is None:
            return None
        value = (
            algebra.where(condition, if_true[1], if_false[1])
            if if_true[1] and if_false[1]
            else if_true[1] or if_false[1]
        )
        return algebra.where(condition, if_true[0], if_false[0]), value

    is_unchanged, value = split_assignment(body) or (algebra.TRUE, None)
    if value is None or value.free_loop_states or count_elements(is_unchanged.axes | {axis}) > 2**24:
        return None
    axes = (*sort_axes(is_unchanged.axes - {axis}), axis)
    last_assignments = np.maximum.accumulate(
        np.where(evaluate_data(is_unchanged, axes), -1, np.arange(len(axis))), axis=-1
    )
    if (last_assignments < 0).any():
        return None
    return algebra.substitute_axes(
        value,
        {axis: algebra.read_element(Data(last_assignments), [algebra.build_index(table_axis) for table_axis in axes])},
    )


def _sort_strong_components(dependencies: Mapping[LoopState, frozenset[LoopState]]) -> Iterator[list[LoopState]]:
    """The strongly connected components of the graph `dependencies`, each after those that it depends on."""
    closures = {state: {state, *direct_dependencies} for state, direct_dependencies in dependencies.items()}
    for intermediate in closures:
        for closure in closures.values():
            if intermediate in closure:
                closure |= closures[intermediate]
    groups: dict[frozenset[LoopState], list[LoopState]] = {}
    for state in sorted(closures, key=lambda state: (len(closures[state]), state.serial)):
        groups.setdefault(frozenset(closures[state]), []).append(state)
    return iter(groups.values())


def find_increment(after: Expr, before: Expr, state: LoopState) -> Expr | None:
    """Find `d` such that `after` is `before + d`, where `before` reads `state` and `d` does not."""
    if after is before:
        return algebra.cast_expression(0, before.kind)
    if after.kind == "int" and state not in (difference := algebra.subtract(after, before)).free_loop_states:
        return difference
    if algebra.is_apply(after, op.where) and state not in after.args[0].free_loop_states:
        branch_increments = [find_increment(branch, before, state) for branch in after.args[1:]]
        return (
            None
            if branch_increments[0] is None or branch_increments[1] is None
            else algebra.where(after.args[0], branch_increments[0], branch_increments[1])
        )
    if algebra.is_apply(after, op.add) or algebra.is_apply(after, op.subtract):
        accumulator, addend = (
            after.args if state in after.args[0].free_loop_states or after.detail is op.subtract else after.args[::-1]
        )
        if (
            state not in addend.free_loop_states
            and (inner_increment := find_increment(accumulator, before, state)) is not None
        ):
            return algebra.apply_operation(after.detail, inner_increment, addend)
    return None


class ArrayWrite(NamedTuple):
    """The elements of an array that one statement may modify: `positions`, for each combination of `axes`."""

    axes: tuple[Axis, ...]
    positions: tuple[Expr, ...]


def build_axis_size(axis: Axis) -> Expr:
    return (
        algebra.cast_expression(OpaqueExpr(f"len({axis.name})"), "int")
        if axis.size is None
        else algebra.as_expression(axis.size)
    )


def find_last_write(write: ArrayWrite, query: Sequence[Expr], before: Expr | None = None) -> tuple[Expr, list[Expr]]:
    """Return whether `write` sets the element at `query`, and the last combination of its axes that does.

    If `before` is given, only combinations whose first index is less than `before` count.
    """
    limits = [build_axis_size(axis) for axis in write.axes]
    if before is not None:
        limits[0] = before
    is_written, source_indices = _invert_positions(write, query, limits) or _search_positions(write, query, before)
    if is_written.is_data and not isinstance(is_written, Const) and count_elements(is_written.axes) < 2**24:
        written_mask = evaluate_data(is_written, sort_axes(is_written.axes))
        is_written = algebra.TRUE if written_mask.all() else is_written if written_mask.any() else algebra.FALSE
    return is_written, source_indices


def _invert_positions(
    write: ArrayWrite, query: Sequence[Expr], limits: Sequence[Expr]
) -> tuple[Expr, list[Expr]] | None:
    """Solve for the axes of `write`, or return None unless each position is affine in at most one of them."""
    solutions: dict[Axis, Expr] = {}
    conditions = []
    for position, query_index in zip(write.positions, query, strict=True):
        varying_axes = position.axes.intersection(write.axes)
        if not varying_axes:
            conditions.append(algebra.equal(position, query_index))
            continue
        axis = next(iter(varying_axes))
        coefficient = algebra.decompose_integer_sum(position)[0].get(Index(axis), 0)
        offset = algebra.subtract(position, algebra.multiply(coefficient, Index(axis)))
        if not coefficient or not offset.axes.isdisjoint(write.axes):
            return None
        distance = algebra.subtract(query_index, offset) if coefficient > 0 else algebra.subtract(offset, query_index)
        source = algebra.apply_operation(op.floor_divide, distance, abs(coefficient))
        conditions.append(algebra.equal(algebra.apply_operation(op.remainder, distance, abs(coefficient)), 0))
        conditions.append(algebra.equal(solutions.setdefault(axis, source), source))
    sources = [solutions.get(axis, algebra.subtract(limit, 1)) for axis, limit in zip(write.axes, limits, strict=True)]
    return algebra.logical_and(*conditions, *map(algebra.is_in_range, sources, limits, strict=False)), sources


def _search_positions(write: ArrayWrite, query: Sequence[Expr], before: Expr | None) -> tuple[Expr, list[Expr]]:
    """Look `query` up with a `Search`, which sorts the written positions once, when the program is bound."""
    if any(axis.size is None for axis in write.axes) or any(p.is_opaque for p in (*write.positions, *query)):
        match = OpaqueExpr("position", *write.positions, *query)
        return algebra.cast_expression(match, "bool"), [algebra.cast_expression(match, "int")] * len(write.axes)
    sizes = [len(axis) for axis in write.axes]
    # Positions are clamped to their array, so their bounds serve as its shape. The first size is never used.
    extents = [0] + [
        int(max(p.bounds[1], q.bounds[1])) + 1 for p, q in zip(write.positions[1:], query[1:], strict=True)
    ]
    flat_axis = Axis("w", int(count_elements(write.axes)))
    axis_indices = dict(zip(write.axes, algebra.unravel_index(algebra.build_index(flat_axis), sizes), strict=True))
    keys = MaterializedArray(
        (flat_axis,), algebra.substitute_axes(algebra.ravel_index(write.positions, extents), axis_indices)
    )
    limit = (
        algebra.as_expression(len(flat_axis))
        if before is None
        else algebra.multiply(before, len(flat_axis) // sizes[0])
    )
    match_index = Search(None, keys, algebra.ravel_index(query, extents), limit)
    return algebra.less(-1, match_index), algebra.unravel_index(algebra.clamp_index(match_index, len(flat_axis)), sizes)
