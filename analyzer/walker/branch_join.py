"""Joins the heaps of two paths, as `where(test, first, second)`."""

import copy
from typing import Any

import numpy as np

from ...runtime.distributions import Distribution
from ..expressions import algebra
from ..expressions.nodes import Expr
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor
from .abstract_values import (
    NUMBER_TYPES,
    UNBOUND,
    ImmutableOpaque,
    PhiValue,
    Snapshot,
    SymbolicList,
    rebuild_tuple,
    unwrap_constant,
)
from .heap import Heap, is_array
from .symbolic_lists import as_symbolic_list


class BranchJoin:
    def __init__(self, test: Expr, first: Heap, second: Heap, fork_serial: int) -> None:
        self.test = test
        self.first = first
        self.second = second
        self.fork_serial = fork_serial
        self.heap = second.copy()
        self._merged: dict[tuple[int, int], Any] = {}
        changed_keys = [
            key
            for key in first.slots | second.slots
            if first.slots.get(key, UNBOUND) is not second.slots.get(key, UNBOUND)
        ]
        self._changed = set(changed_keys)
        # Contents are joined first, so that a joined array can record the contents that it was copied from.
        for key in sorted(changed_keys, key=lambda key: key[1] is not None):
            first_value = first.get_slot_or_initial(key)
            second_value = second.get_slot_or_initial(key)
            if first.is_created_after(first.owners[key[0]], fork_serial):  # the owner exists on one path only
                self.heap.slots[key] = first_value if key in first.slots else second_value
            else:
                self.heap.slots[key] = (
                    self._join_contents(first_value, second_value)
                    if key[1] is None
                    else self.join_values(first_value, second_value)
                )

    def join_values(self, first_value: Any, second_value: Any) -> Any:
        if (
            first_value is second_value
            or first_value is UNBOUND
            or second_value is UNBOUND
            or (type(first_value) is type(second_value) is str and first_value == second_value)
        ):
            return second_value if first_value is UNBOUND else first_value
        if (id(first_value), id(second_value)) not in self._merged:  # the memo preserves aliasing
            self._merged[id(first_value), id(second_value)] = (
                self._join_distinct_values(first_value, second_value),
                first_value,
                second_value,
            )
        return self._merged[id(first_value), id(second_value)][0]

    def _join_distinct_values(self, first_value: Any, second_value: Any) -> Any:
        if all(isinstance(side, ImmutableOpaque | PhiValue) for side in (first_value, second_value)):
            return PhiValue((second_value, first_value), algebra.cast_expression(self.test, "int"))
        if isinstance(first_value, OpaqueValue) or isinstance(second_value, OpaqueValue):
            return self._join_as_opaque(
                first_value,
                second_value,
                next(
                    (
                        side.deferred_reason
                        for side in (first_value, second_value)
                        if isinstance(side, OpaqueValue) and side.deferred_reason
                    ),
                    None,
                ),
            )
        are_new = self.first.is_created_after(first_value, self.fork_serial) and self.second.is_created_after(
            second_value, self.fork_serial
        )
        try:
            first_contents, second_contents = (
                self.first.get_contents(first_value),
                self.second.get_contents(second_value),
            )
        except UnsupportedError as error:
            return self._join_as_opaque(first_value, second_value, str(error))
        if (tensor := self._join_numeric(first_contents, second_contents)) is not None:
            may_alias = (
                is_array(first_value) and not are_new and not self._are_both_unreachable(first_value, second_value)
            )
            if (
                may_alias and as_tensor(first_contents).body is as_tensor(second_contents).body
            ):  # equal entries would lose the identity
                return PhiValue((second_value, first_value), algebra.cast_expression(self.test, "int"))
            return (
                Snapshot(tensor, self.heap.get_alias_guards(first_value, second_value))
                if may_alias
                else unwrap_constant(tensor)
            )
        if (
            type(first_contents) is type(second_contents)
            and isinstance(first_contents, tuple)
            and len(first_contents) == len(second_contents)
        ):
            return rebuild_tuple(
                first_contents, list(map(self.join_values, first_contents, second_contents, strict=False))
            )
        if (
            are_new
            and type(first_contents) is type(second_contents) is list
            and len(first_contents) == len(second_contents)
        ):
            return self.heap.register_object(list(map(self.join_values, first_contents, second_contents, strict=False)))
        if (
            type(first_contents) is type(second_contents)
            and isinstance(first_contents, Distribution)
            and first_contents.arguments.keys() == second_contents.arguments.keys()
        ):
            merged = {
                name: self.join_values(argument, second_contents.arguments[name])
                for name, argument in first_contents.arguments.items()
            }
            merged = {
                name: argument.contents if isinstance(argument, Snapshot) else argument
                for name, argument in merged.items()
            }
            if not any(isinstance(argument, PhiValue) for argument in merged.values()):
                clone = copy.copy(first_contents)
                vars(clone).update(merged)
                return clone
        return PhiValue((second_value, first_value), algebra.cast_expression(self.test, "int"))

    def _are_both_unreachable(self, first_value: Any, second_value: Any) -> bool:
        """Return whether no variable references either array after the join. In `u if test else v`, both do."""
        is_referenced = any(
            value is first_value or value is second_value
            for key, value in self.second.slots.items()
            if key not in self._changed
        )
        return not is_referenced and self.first.is_unaliased(first_value) and self.second.is_unaliased(second_value)

    def _join_numeric(self, first_contents: Any, second_contents: Any) -> Tensor | None:
        if not all(
            isinstance(side, (*NUMBER_TYPES, Tensor)) or (type(side) is np.ndarray and side.dtype.kind in "biuf")
            for side in (first_contents, second_contents)
        ):
            return None
        first_contents = as_tensor(first_contents)
        second_contents = as_tensor(second_contents)
        return (
            Tensor(first_contents.shape, algebra.where(self.test, first_contents.body, second_contents.body))
            if first_contents.shape == second_contents.shape
            else None
        )

    def _join_contents(self, first_value: Any, second_value: Any) -> Any:
        if (tensor := self._join_numeric(first_value, second_value)) is not None:
            return tensor
        if isinstance(first_value, list) and isinstance(second_value, list) and len(first_value) == len(second_value):
            return list(map(self.join_values, first_value, second_value, strict=False))
        if isinstance(first_value, dict) and isinstance(second_value, dict) and list(first_value) == list(second_value):
            return {key: self.join_values(item, second_value[key]) for key, item in first_value.items()}
        if isinstance(first_value, list | SymbolicList) and isinstance(second_value, list | SymbolicList):
            try:
                second_contents = as_symbolic_list(
                    self.second,
                    second_value,
                    item_template=as_symbolic_list(self.first, first_value).item if first_value else None,
                )
                first_contents = as_symbolic_list(self.first, first_value, item_template=second_contents.item)
            except UnsupportedError:
                pass
            else:
                if (item := self._join_numeric(first_contents.item, second_contents.item)) is not None:
                    item = (
                        second_contents.item
                        if first_contents.length is algebra.ZERO
                        else first_contents.item
                        if second_contents.length is algebra.ZERO
                        else item
                    )
                    return SymbolicList(
                        algebra.where(self.test, first_contents.length, second_contents.length),
                        item,
                        first_contents.alias_guards + second_contents.alias_guards,
                    )
        was_opaque = isinstance(first_value, OpaqueValue) or isinstance(second_value, OpaqueValue)
        entries = algebra.where(
            self.test, self.first.summarize_entries(first_value), self.second.summarize_entries(second_value)
        )
        deferred_message = None if was_opaque else "a container that two branches fill differently"
        return OpaqueValue(
            entries, [*self.first.get_children(first_value), *self.second.get_children(second_value)], deferred_message
        )

    def _join_as_opaque(self, first_value: Any, second_value: Any, deferred_message: str | None) -> OpaqueValue:
        return OpaqueValue(
            algebra.where(self.test, self.first.to_expression(first_value), self.second.to_expression(second_value)),
            [first_value, second_value],
            deferred_message,
        )
