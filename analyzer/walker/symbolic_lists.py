"""Lists whose length or indices depend on a loop variable or a latent."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..expressions import algebra
from ..expressions.nodes import Expr
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor, build_coordinates
from .abstract_values import (
    LIST_AXIS,
    MAX_ENUMERATED_OPTION_COUNT,
    NUMBER_TYPES,
    AliasGuards,
    PhiValue,
    Snapshot,
    SymbolicList,
    rebuild_tuple,
    unwrap_constant,
)
from .dtypes import join_reference_types, set_reference_type
from .heap import Heap, has_only_primitives, is_array

_SHARED_ITEM_MEMORY = np.zeros(1)
"""The memory of the arrays and lists inside every `SymbolicList`, so that a write to an item invalidates its list."""


def get_list_alias_guards(heap: Heap, item: Tensor, *values: Any) -> AliasGuards:
    return heap.get_alias_guards(*values, *[_SHARED_ITEM_MEMORY][: item.ndim])


def as_item(heap: Heap, value: Any) -> Tensor:
    """Convert an item of a symbolic list: a number, an array, or a list of numbers that is not mutated later."""
    item = heap.to_numeric(value)
    if isinstance(item, OpaqueValue) or not isinstance(item, (*NUMBER_TYPES, Tensor, np.ndarray, list)):
        raise UnsupportedError("a list of things other than numbers that a loop fills")
    try:
        return as_tensor(item)
    except ValueError:
        raise UnsupportedError("a list whose items differ in shape") from None


def as_symbolic_list(
    heap: Heap, contents: list[Any] | SymbolicList, item_template: Tensor | None = None
) -> SymbolicList:
    if isinstance(contents, SymbolicList):
        return contents
    if all(item is None for item in contents):  # empty, or preallocated with None
        blank = (
            Tensor(item_template.shape, algebra.cast_expression(0, item_template.kind))
            if item_template is not None
            else as_tensor(math.nan)
        )
        return SymbolicList(algebra.as_expression(len(contents)), blank, get_list_alias_guards(heap, blank))
    filler = next(item for item in contents if item is not None)
    table = as_item(heap, [filler if item is None else item for item in contents])
    row = table.get_element(
        [algebra.clamp_index(algebra.build_index(LIST_AXIS), len(table)), *build_coordinates(table.shape[1:])]
    )
    item = Tensor(table.shape[1:], row)
    return SymbolicList(algebra.as_expression(len(contents)), item, get_list_alias_guards(heap, item, *contents))


def get_list_item(symbolic_list: SymbolicList, position: Expr) -> Any:
    item = Tensor(symbolic_list.item.shape, algebra.substitute_axes(symbolic_list.item.body, {LIST_AXIS: position}))
    return Snapshot(item, symbolic_list.alias_guards) if item.ndim else unwrap_constant(item)


def select_option(heap: Heap, options: Sequence[Any], position: Expr) -> Any:
    """Return `options[position]`, for a symbolic `position` that is in range."""
    first = options[0]
    if all(option is first for option in options):
        return first
    position = algebra.clamp_index(position, len(options))
    if all(type(option) is type(first) and len(option) == len(first) for option in options if isinstance(first, tuple)):
        if isinstance(first, tuple):
            return rebuild_tuple(
                first, [select_option(heap, column, position) for column in zip(*options, strict=True)]
            )
        if all(isinstance(option, (*NUMBER_TYPES, Tensor)) or is_array(option) for option in options):
            current = options if has_only_primitives(options) else [heap.get_contents(option) for option in options]
            is_numeric = not any(isinstance(option, OpaqueValue | np.ma.MaskedArray) for option in current)
            if is_numeric and len({getattr(option, "shape", ()) for option in current}) == 1:
                item = as_tensor(list(current))[Tensor((), position)]
                set_reference_type(item, join_reference_types(options))
                return Snapshot(item, heap.get_alias_guards(*options)) if item.ndim else unwrap_constant(item)
    if len(options) > MAX_ENUMERATED_OPTION_COUNT and not any(isinstance(option, OpaqueValue) for option in options):
        heap.to_concrete(tuple(options))  # this many options are never enumerated, so they must be concrete
    if any(isinstance(option, OpaqueValue) for option in options):
        return OpaqueValue(heap.collect_dependencies(options, Tensor((), position)), options)
    return PhiValue(tuple(options), position)
