"""A term of the density as a table over the values of the finite latents that each of its elements reads.

The data determine which elements are read, so a mixture's plate, a chain of any order and a global switch are all
factors over indexed variables.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.evaluator import evaluate_data
from ....analyzer.expressions.nodes import (
    Axis,
    Data,
    Expr,
    Gather,
    Latent,
    count_elements,
)
from ....analyzer.expressions.tensor import UnsupportedError
from ....runtime.array_types import NumpyArray
from ..table_inlining import find_read_conditions, inline_tables

MAX_TABLE_WIDTH = 2**14
MAX_TABLE_ELEMENT_COUNT = 4 * 10**6
"""The limits on the joint values of one table's variables, and on the elements of all tables."""
TABLE_LIMIT_MESSAGE = f"more than {MAX_TABLE_WIDTH} joint values would have to be enumerated in one table"
_ABSENT = np.iinfo(np.int64).max


class FactorTable(NamedTuple):
    table: Expr
    """Over `assignment_axis` and `axes`."""
    assignment_axis: Axis
    axes: tuple[Axis, ...]
    variables: NumpyArray
    """(entry, slot): the variable in each slot, or −1."""
    widths: tuple[int, ...]
    """The number of values of each slot. The last slot varies fastest."""


class TermScope(NamedTuple):
    """The discrete variables that each element of a term reads."""

    body: Expr
    """The term, summed over the axes along which its variables do not change."""
    axes: tuple[Axis, ...]
    variables: NumpyArray
    """(entry, slot): the variable in each slot, or −1."""
    slots: Mapping[Gather, Expr]
    """The slot that each read of a latent takes its value from."""
    shape: tuple[int, ...]
    """The size along each axis of the original term, or 1 for an axis that was summed."""


def find_term_scope(body: Expr, term_axes: Sequence[Axis], variable_indices: Mapping[Latent, NumpyArray]) -> TermScope:
    """`variable_indices` has the variable of each element of a latent, or −1."""
    body, fresh_axes = inline_tables(body, term_axes, variable_indices)
    reads = find_read_conditions(body, variable_indices)
    if not all(index.is_data for read in reads for index in read.indices):
        raise UnsupportedError("one finite latent indexes another")
    axes = tuple(axis for axis in fresh_axes if any(axis in read.axes for read in reads))
    inner_axes = {read: tuple(sorted(read.axes - set(axes), key=lambda axis: axis.serial)) for read in reads}
    if sum(count_elements((*axes, *read_item)) for read_item in inner_axes.values()) > 8 * MAX_TABLE_ELEMENT_COUNT:
        raise UnsupportedError(TABLE_LIMIT_MESSAGE)
    columns = [
        _find_variables_read(read, condition, axes, inner_axes[read], variable_indices)
        for read, condition in reads.items()
    ]
    variables, slot_indices = _assign_slots(
        np.concatenate([np.full((int(count_elements(axes)), 1), _ABSENT), *columns], axis=1)
    )
    slots = {}
    for read, read_item in zip(
        reads, np.split(slot_indices, np.cumsum([1] + [column.shape[1] for column in columns]), 1)[1:], strict=False
    ):
        read_axes = (*axes, *inner_axes[read])
        slots[read] = algebra.read_element(
            Data(read_item.reshape(tuple(map(len, read_axes)))), [algebra.build_index(axis) for axis in read_axes]
        )
    return TermScope(
        algebra.reduce_sum(body, set(fresh_axes) - set(axes)),
        axes,
        variables,
        slots,
        tuple(len(axis) if axis in axes else 1 for axis in fresh_axes),
    )


def build_factor_table(
    body: Expr, term_axes: Sequence[Axis], variable_indices: Mapping[Latent, NumpyArray], value_counts: NumpyArray
) -> FactorTable:
    """`value_counts` has each variable's number of values."""
    body, axes, variables, slots, _ = find_term_scope(body, term_axes, variable_indices)
    widths = tuple(np.where(variables >= 0, value_counts[variables], 1).max(axis=0, initial=1).tolist())
    if math.prod(widths) > MAX_TABLE_WIDTH or math.prod(widths) * len(variables) > MAX_TABLE_ELEMENT_COUNT:
        raise UnsupportedError(TABLE_LIMIT_MESSAGE)

    assignment_axis = Axis("value", math.prod(widths))
    assignments = Data(np.stack(np.unravel_index(np.arange(len(assignment_axis)), widths), axis=1))
    values: dict[Expr, Expr] = {}
    for read, slot in slots.items():
        low = int(read.bounds[0])
        value_count = int(min(read.bounds[1] - read.bounds[0] + 1, MAX_TABLE_WIDTH))
        # Other bounds were derived from the latent's bounds, so a wider slot is clamped to them.
        offset = algebra.clamp_index(
            algebra.read_element(assignments, [algebra.build_index(assignment_axis), slot]), value_count
        )
        values[read] = algebra.add(offset, low)
    (table,) = algebra.rewrite_expressions([body], lambda *_: None, lambda node: node.depends_on_latent, cache=values)
    return FactorTable(table, assignment_axis, axes, variables, widths)


def _find_variables_read(
    read: Gather,
    condition: Expr,
    axes: Sequence[Axis],
    inner_axes: Sequence[Axis],
    variable_indices: Mapping[Latent, NumpyArray],
) -> NumpyArray:
    assert isinstance(read.array, Latent)
    read_axes = (*axes, *inner_axes)
    shape = (int(count_elements(axes)), int(count_elements(inner_axes)))
    variables = evaluate_data(
        algebra.read_element(Data(variable_indices[read.array]), read.indices), read_axes
    ).reshape(shape)
    is_used = evaluate_data(algebra.reduce_max(condition, condition.axes - set(read_axes)), read_axes).reshape(shape)
    return np.where(is_used & (variables >= 0), variables, _ABSENT)


def _assign_slots(variables_read: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """Return each row's distinct variables, padded with −1, and the slot among those of each input element."""
    order = np.argsort(variables_read, axis=1, kind="stable")
    ordered = np.take_along_axis(variables_read, order, axis=1)
    is_present = ordered != _ABSENT
    ranks = np.where(is_present, np.cumsum(np.diff(ordered, axis=1, prepend=-1) != 0, axis=1) - 1, 0)
    variables = np.full((len(variables_read), ranks.max(initial=0) + 1), -1)
    slots = np.empty_like(ranks)
    variables[np.nonzero(is_present)[0], ranks[is_present]] = ordered[is_present]
    np.put_along_axis(slots, order, ranks, axis=1)
    return variables, slots
