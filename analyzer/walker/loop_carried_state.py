"""The loop-carried state of a loop whose body is walked once for all iterations.

Each slot that an iteration changes gets a placeholder at the top of the body. The body is walked again until the types
of the placeholders reach a fixed point. Then each placeholder is defined as the value from the previous iteration.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...runtime import linalg
from ...runtime.operations import Kind
from ..expressions import algebra
from ..expressions.nodes import (
    ONE_OF,
    Axis,
    Call,
    Expr,
    Gather,
    LoopState,
    MaterializedArray,
    OpaqueExpr,
    build_one_of,
    find_latents,
    traverse_postorder,
)
from ..expressions.recurrence import (
    ArrayWrite,
    Recurrence,
    build_axis_size,
    find_increment,
    find_last_write,
    solve_recurrences,
)
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor, build_coordinates, get_dimension_axes
from ..model_ir import UnsupportedCause
from .abstract_values import (
    LIST_AXIS,
    UNBOUND,
    Snapshot,
    SymbolicList,
    View,
    map_expressions,
    rebuild_tuple,
    unwrap_constant,
)
from .heap import Heap, SlotKey, is_array, is_mutable
from .loop_value_types import (
    CompositeType,
    InvariantType,
    LoopValueType,
    MutableArrayType,
    MutableListType,
    NumericType,
    TopType,
    get_composite_items,
    has_same_structure,
    join_numeric_types,
)
from .symbolic_lists import as_symbolic_list


def _estimate_rebuild_cost(node: Expr) -> float:
    """Return the cost of rebuilding `node`, in visits. Rebuilding takes the union of its arguments' placeholders."""
    return 2 + len(node.args) * (1 + len(node.free_loop_states) / 32) / 2


def _promote_dtype(value_type: LoopValueType, numeric_type: NumericType) -> Kind:
    return (
        algebra.promote_kinds(numeric_type.dtype, value_type.dtype)
        if isinstance(value_type, NumericType)
        else numeric_type.dtype
    )


@dataclass
class _Carry:
    placeholder: LoopState
    entry: Tensor
    """The value before the loop. For a list, it is the item at `LIST_AXIS`."""
    end: Tensor
    owner: object = None
    """The array or list, if only its written entries are carried."""

    def read_element(self, tensor: Tensor, positions: Sequence[Expr]) -> Expr:
        if len(positions) == tensor.ndim:
            return tensor.get_element(positions)
        return algebra.substitute_axes(
            tensor.body, dict(zip((LIST_AXIS, *get_dimension_axes(tensor.shape)), positions, strict=True))
        )

    def read_previous(self, history: LoopState, iteration: Expr, indices: Sequence[Expr]) -> Expr:
        """Return the element at `indices` at the start of `iteration`."""
        return algebra.where(
            algebra.less(0, iteration),
            algebra.read_element(history, [algebra.subtract(iteration, 1), *indices]),
            self.entry.get_element(indices),
        )


class LoopCarriedState:
    def __init__(self, entry_heap: Heap, axes: tuple[Axis, ...], start_serial: int) -> None:
        self.entry_heap = entry_heap
        self.axes = axes
        self.axis = axes[-1]
        self.start_serial = start_serial
        self.slot_types: dict[SlotKey, LoopValueType] = {}
        self._body_slots: dict[SlotKey, Any] = {}

        self._carries: list[_Carry] = []
        self._end_getters: list[tuple[_Carry, Callable[[Heap], Tensor]]] = []
        self._readers: dict[Expr, Callable[[Sequence[Expr]], Expr]] = {}
        self._resolved: dict[Expr, Expr] = {}
        self._totals: dict[Expr, Expr] = {}
        self._gathered: dict[Expr, Expr] = {}
        self._last_index = algebra.subtract(build_axis_size(self.axis), 1)
        self._exported: dict[int, tuple[Any, Any]] = {}

    # Type inference

    def widen_types(self, end_heap: Heap) -> bool:
        """Widen the slot types to cover `end_heap`, the state after the body. Return whether any type changed."""
        previous_types = dict(self.slot_types)
        changed_keys = [
            key
            for key, value in end_heap.slots.items()
            if value is not self._body_slots.get(key, self.entry_heap.slots.get(key, UNBOUND))
            and not end_heap.is_created_after(end_heap.owners[key[0]], self.start_serial)
        ]
        self._written_ids = {key[0] for key in (*changed_keys, *self.slot_types) if key[1] is None}
        for key in dict.fromkeys([*self.slot_types, *changed_keys]):
            entry_value = self.entry_heap.get_slot_or_initial(key)
            end_value = end_heap.get_slot_or_initial(key)
            widen_type = self._widen_contents_type if key[1] is None else self._widen_value_type
            self.slot_types[key] = widen_type(
                self.slot_types.get(key, InvariantType(id(entry_value))), entry_value, end_value, end_heap
            )
        # Once a variable has a placeholder, writes to the array that only it referenced go to the placeholder.
        for key, value_type in list(self.slot_types.items()):
            if (
                key[1] is not None
                and isinstance(value_type, NumericType)
                and value_type.shape
                and not value_type.is_shared
            ):
                self.slot_types.pop((id(self.entry_heap.get_slot_or_initial(key)), None), None)
        return self.slot_types != previous_types

    def _widen_value_type(
        self, value_type: LoopValueType, entry_value: Any, end_value: Any, end_heap: Heap
    ) -> LoopValueType:
        if isinstance(value_type, InvariantType) and end_value is entry_value:
            return value_type
        try:
            entry_contents, end_contents = self.entry_heap.get_contents(entry_value), end_heap.get_contents(end_value)
        except UnsupportedError:
            return self._create_top_type(value_type, entry_value, end_value, end_heap)
        # An alias of an array that the loop writes to would have to reflect those writes.
        bases = [
            base for base, _ in (*self.entry_heap.get_alias_guards(entry_value), *end_heap.get_alias_guards(end_value))
        ]
        is_aliased = any(
            id(base) in self._written_ids and not (base is entry_value and self.entry_heap.is_unaliased(entry_value))
            for base in bases
        )
        if (
            isinstance(value_type, InvariantType | NumericType)
            and not is_aliased
            and (numeric_type := join_numeric_types(entry_contents, end_contents))
        ):
            is_shared = (isinstance(value_type, NumericType) and value_type.is_shared) or not (
                not numeric_type.shape
                or (self.entry_heap.is_unaliased(entry_value) and end_heap.is_unaliased(end_value))
            )
            return NumericType(numeric_type.shape, _promote_dtype(value_type, numeric_type), is_shared)
        if (
            isinstance(value_type, InvariantType | CompositeType)
            and id(entry_value) not in self._written_ids
            and id(end_value) not in self._written_ids
        ):
            return self._widen_composite_type(
                value_type, entry_contents, end_contents, end_heap
            ) or self._create_top_type(value_type, entry_value, end_value, end_heap)
        return self._create_top_type(value_type, entry_value, end_value, end_heap)

    def _widen_composite_type(
        self, value_type: LoopValueType, entry_contents: Any, end_contents: Any, end_heap: Heap
    ) -> CompositeType | None:
        if (entry_items := get_composite_items(entry_contents)) is None or not has_same_structure(
            entry_contents, end_contents
        ):
            return None
        item_types = (
            value_type.item_types
            if isinstance(value_type, CompositeType)
            else [InvariantType(id(item)) for item in entry_items]
        )
        return CompositeType(
            tuple(
                self._widen_value_type(*arguments, end_heap)
                for arguments in zip(item_types, entry_items, get_composite_items(end_contents) or (), strict=True)
            )
        )

    def _widen_contents_type(
        self, value_type: LoopValueType, entry_value: Any, end_value: Any, end_heap: Heap
    ) -> LoopValueType:
        if not isinstance(value_type, TopType) and (numeric_type := join_numeric_types(entry_value, end_value)):
            return MutableArrayType(numeric_type.shape, numeric_type.dtype)
        if isinstance(value_type, InvariantType | CompositeType) and (
            composite_type := self._widen_composite_type(value_type, entry_value, end_value, end_heap)
        ):
            return composite_type
        if (
            not isinstance(value_type, TopType)
            and isinstance(entry_value, list | SymbolicList)
            and isinstance(end_value, list | SymbolicList)
        ):
            try:
                item = as_symbolic_list(end_heap, end_value).item
                if numeric_type := join_numeric_types(
                    as_symbolic_list(self.entry_heap, entry_value, item_template=item).item, item
                ):
                    return MutableListType(numeric_type.shape, _promote_dtype(value_type, numeric_type))
            except UnsupportedError:
                pass
        return self._create_top_type(
            value_type,
            entry_value,
            tuple(end_heap.get_children(end_value)),
            end_heap,
            isinstance(end_value, OpaqueValue) and not end_value.deferred_reason,
        )

    def _create_top_type(
        self, value_type: LoopValueType, entry_value: Any, end_value: Any, end_heap: Heap, is_opaque: bool = False
    ) -> TopType:
        preexisting = [
            reached
            for reached in end_heap.iter_reachable(end_value)
            if is_mutable(reached) and not end_heap.is_created_after(reached, self.start_serial)
        ]
        end_heap.owners.update({id(reached): reached for reached in preexisting})
        if isinstance(value_type, TopType):
            return TopType(value_type.referenced_ids | set(map(id, preexisting)), value_type.was_opaque)
        was_opaque = (
            is_opaque
            or self.axis.size is None
            or any(isinstance(value, OpaqueValue) and not value.deferred_reason for value in (entry_value, end_value))
        )
        return TopType(frozenset(map(id, preexisting)), was_opaque)

    def widen_to_top(self) -> None:
        """Widen every slot to the top type, which tracks only its dependencies."""
        self.slot_types = {
            key: TopType(value_type.referenced_ids if isinstance(value_type, TopType) else frozenset(), True)
            for key, value_type in self.slot_types.items()
        }

    # Entering the body

    def build_body_heap(self) -> Heap:
        """Return the heap at the top of the body, with placeholders in the carried slots."""
        heap = self.entry_heap.copy()
        self._carries = []
        self._end_getters = []
        self._body_slots = {
            key: self._create_placeholder(
                value_type,
                self.entry_heap.get_slot_or_initial(key),
                key,
                functools.partial(Heap.get_slot_or_initial, key=key),
            )
            for key, value_type in self.slot_types.items()
        }
        heap.slots.update(self._body_slots)
        return heap

    def _add_carry(
        self, name: str, shape: Any, entry: Tensor, get_end_value: Callable[[Heap], Tensor], owner: object = None
    ) -> LoopState:
        carry = _Carry(LoopState.create_in_loop(self.axes, name, shape, entry.kind), entry, entry, owner)
        self._carries.append(carry)
        self._end_getters.append((carry, get_end_value))
        return carry.placeholder

    def _create_placeholder(
        self,
        value_type: LoopValueType,
        entry_value: Any,
        key: SlotKey,
        get_end_value: Callable[[Heap], Any],
        is_top_level: bool = True,
    ) -> Any:
        name = key[1] or "entries"
        owner = self.entry_heap.owners[key[0]]
        is_contents = is_top_level and key[1] is None

        def get_contents(heap: Heap, value: Any) -> Any:
            return value if is_contents else heap.get_contents(value)

        match value_type:
            case InvariantType():
                return entry_value
            case MutableListType():
                item_template = Tensor(value_type.shape, algebra.cast_expression(0, value_type.dtype))
                symbolic_list = as_symbolic_list(self.entry_heap, entry_value, item_template)
                size = self._add_carry(
                    "length",
                    (),
                    Tensor((), symbolic_list.length),
                    lambda end_heap: Tensor((), get_end_value(end_heap).length),
                )
                placeholder = self._add_carry(
                    name,
                    (None, *value_type.shape),
                    symbolic_list.item.as_kind(value_type.dtype),
                    lambda end_heap: get_end_value(end_heap).item,
                    owner,
                )
                return SymbolicList(
                    algebra.read_element(size, []),
                    Tensor.from_array(placeholder, algebra.build_index(LIST_AXIS)),
                    symbolic_list.alias_guards,
                )
            case NumericType():
                entry = as_tensor(get_contents(self.entry_heap, entry_value)).as_kind(value_type.dtype)
                written_owner = owner if isinstance(value_type, MutableArrayType) else None
                tensor = Tensor.from_array(
                    self._add_carry(
                        name,
                        value_type.shape,
                        entry,
                        lambda end_heap: as_tensor(get_contents(end_heap, get_end_value(end_heap))),
                        written_owner,
                    )
                )
                return Snapshot(tensor, ()) if value_type.is_shared else tensor
            case CompositeType():
                container = get_contents(self.entry_heap, entry_value)

                def get_end_item(index: int, end_heap: Heap) -> Any:
                    return (get_composite_items(get_contents(end_heap, get_end_value(end_heap))) or [])[index]

                typed_items = zip(value_type.item_types, get_composite_items(container) or (), strict=True)
                items = [
                    self._create_placeholder(item_type, item, key, functools.partial(get_end_item, index), False)
                    for index, (item_type, item) in enumerate(typed_items)
                ]
                if isinstance(container, tuple):
                    return rebuild_tuple(container, items)
                return self.entry_heap.register_object(
                    dict(zip(container, items, strict=True)) if isinstance(container, dict) else items
                )
        entry = Tensor(
            (), build_one_of(*([] if entry_value is UNBOUND else [self.entry_heap.summarize_entries(entry_value)]))
        )
        placeholder = self._add_carry(
            name,
            (),
            entry,
            lambda end_heap: Tensor((), build_one_of(end_heap.summarize_entries(get_end_value(end_heap)))),
        )
        references = [
            *(self.entry_heap.get_children(entry_value) if is_contents else [entry_value]),
            *(self.entry_heap.owners[identity] for identity in value_type.referenced_ids),
        ]
        return OpaqueValue(
            build_one_of(algebra.read_element(placeholder, [])),
            references,
            None if value_type.was_opaque else UnsupportedCause.UNSTABLE_LOOP_TYPE,
        )

    # Solving the recurrences

    def solve_placeholders(self, end_heap: Heap, writes: Sequence[tuple[object, ArrayWrite]]) -> str | None:
        """Define each placeholder. Return the message of an unsupported construct, or None."""
        self._unsupported_message: str | None = None
        for carry, get_end_value in self._end_getters:
            carry.end = get_end_value(end_heap).as_kind(carry.placeholder.kind)
        self._placeholders = frozenset(carry.placeholder for carry in self._carries)
        self._writes = {
            carry.placeholder: list(dict.fromkeys(write for owner, write in writes if owner is carry.owner))
            for carry in self._carries
        }
        partial_carries = [
            carry for carry in self._carries if carry.owner is not None and not self._is_overwritten(carry)
        ]
        full_carries = [carry for carry in self._carries if not any(carry is other for other in partial_carries)]
        while [carry for carry in full_carries if self._solve_running_sum(carry)]:
            full_carries = [carry for carry in full_carries if carry.placeholder not in self._readers]
        # Write indices may be carried too, so the state that does not depend on the written arrays is solved first.
        dependent_placeholders = {carry.placeholder for carry in partial_carries}
        while newly_dependent := {
            carry.placeholder
            for carry in full_carries
            if carry.placeholder not in dependent_placeholders
            and self.resolve_placeholders(carry.end.body).free_loop_states & dependent_placeholders
        }:
            dependent_placeholders |= newly_dependent
        self._solve_histories([carry for carry in full_carries if carry.placeholder not in dependent_placeholders], [])
        self._solve_histories(
            [carry for carry in full_carries if carry.placeholder in dependent_placeholders], partial_carries
        )
        self._partial_carries = partial_carries
        return self._unsupported_message

    def _is_overwritten(self, carry: _Carry) -> bool:
        return any(
            tuple(axis.size for axis in write.axes) == carry.placeholder.shape
            and write.positions == tuple(map(algebra.build_index, write.axes))
            for write in self._writes[carry.placeholder]
        )

    def resolve_placeholders(self, body: Expr) -> Expr:
        """Return `body` with the placeholders that are already defined replaced."""

        def replace_read(node: Expr, args: Sequence[Expr]) -> Expr | None:
            return self._readers[args[0]](args[1:]) if isinstance(node, Gather) and args[0] in self._readers else None

        return self._rewrite_with_budget(
            body, replace_read, lambda node: not node.free_loop_states.isdisjoint(self._readers), self._resolved
        )

    def _rewrite_with_budget(
        self, body: Expr, rule: Any, predicate: Callable[[Expr], object], cache: dict[Expr, Expr]
    ) -> Expr:
        """Apply `algebra.rewrite_expressions`, and charge its cost to the budget of the walk."""

        def apply_charged_rule(node: Expr, args: Sequence[Expr]) -> Any:
            self.entry_heap.budget.charge_visits(_estimate_rebuild_cost(node))
            return rule(node, args)

        return algebra.rewrite_expressions([body], apply_charged_rule, predicate, cache=cache)[0]

    def _define_placeholder(self, placeholder: LoopState, reader: Callable[[Sequence[Expr]], Expr]) -> None:
        self._readers[placeholder] = reader
        self._resolved = {}

    def _solve_running_sum(self, carry: _Carry) -> bool:
        """Solve `carry` as a sum instead of a scan, and return whether that succeeded.

        It requires that the increments do not read the loop state.
        """
        previous_value = Tensor.from_array(carry.placeholder).body
        iteration = algebra.build_index(self.axis)
        step = (
            find_increment(self.resolve_placeholders(carry.end.body), previous_value, carry.placeholder)
            if carry.placeholder.kind != "bool"
            else None
        )
        if step is None or step.free_loop_states & self._placeholders:
            return False
        if self.axis not in step.axes:
            partial_sum = algebra.multiply(step, iteration)
            total = algebra.multiply(step, build_axis_size(self.axis))
        else:
            cumulative_sums = Call(
                linalg.cumsum, MaterializedArray((self.axis,), algebra.cast_expression(step, "float"))
            )
            partial_sum = algebra.cast_expression(
                algebra.where(
                    algebra.less(0, iteration),
                    algebra.read_element(cumulative_sums, [algebra.subtract(iteration, 1)]),
                    0.0,
                ),
                step.kind,
            )
            total = algebra.reduce_sum(step, [self.axis])
        self._totals[carry.end.body] = algebra.add(carry.entry.body, total)
        self._define_placeholder(
            carry.placeholder, Tensor(carry.entry.shape, algebra.add(carry.entry.body, partial_sum)).get_element
        )
        return True

    def _create_history(self, carry: _Carry, axes: Sequence[Axis]) -> LoopState:
        return LoopState.create_in_loop(
            self.axes, carry.placeholder.name, tuple(axis.size for axis in (self.axis, *axes)), carry.placeholder.kind
        )

    def _solve_histories(self, full_carries: Sequence[_Carry], partial_carries: Sequence[_Carry]) -> None:
        iteration = algebra.build_index(self.axis)
        recurrences = {}
        readers: dict[LoopState, Callable[[Sequence[Expr]], Expr]] = {}
        for carry in full_carries:
            history = self._create_history(carry, element_axes := get_dimension_axes(carry.entry.shape))
            recurrences[history] = Recurrence(element_axes, carry.end.body)
            readers[carry.placeholder] = functools.partial(carry.read_previous, history, iteration)
        self._histories: dict[LoopState, list[tuple[ArrayWrite, LoopState]]] = {}
        for carry in partial_carries:
            self._histories[carry.placeholder] = []
            element_axes = get_dimension_axes(carry.entry.shape) if carry.placeholder.shape[0] is None else ()
            for write in self._writes[carry.placeholder]:
                positions = tuple(map(self.resolve_placeholders, write.positions))
                if any(position.free_loop_states & self._placeholders for position in positions):
                    self._unsupported_message = "a write whose position depends on earlier writes"
                    positions = tuple(
                        algebra.cast_expression(OpaqueExpr("position", position), "int") for position in positions
                    )
                history = self._create_history(carry, (*write.axes, *element_axes))
                recurrences[history] = Recurrence(
                    (*write.axes, *element_axes),
                    carry.read_element(carry.end, [*positions, *map(algebra.build_index, element_axes)]),
                )
                self._histories[carry.placeholder].append((ArrayWrite((self.axis, *write.axes), positions), history))
            readers[carry.placeholder] = functools.partial(self._read_latest_write, carry, before=iteration)
        for placeholder, reader in readers.items():
            self._define_placeholder(placeholder, reader)
        recurrences = {
            placeholder: Recurrence(axes, self.resolve_placeholders(body))
            for placeholder, (axes, body) in recurrences.items()
        }
        for recurrence in (
            recurrences.values() if self.entry_heap.budget.has_loop_quota else ()
        ):  # `solve_recurrences` traverses each one
            self.entry_heap.budget.charge_visits(
                sum(
                    map(
                        _estimate_rebuild_cost,
                        traverse_postorder(
                            [recurrence.body], predicate=lambda node: node.depends_on_latent or node.free_loop_states
                        ),
                    )
                )
                / 4
            )
        solutions = self._solutions = solve_recurrences(self.axis, recurrences)
        cache: dict[Expr, Expr] = {}

        def read_solved(reader: Callable[[Sequence[Expr]], Expr], indices: Sequence[Expr]) -> Expr:
            return self._rewrite_with_budget(
                reader(indices), lambda node, _: solutions.get(node), lambda node: node.free_loop_states, cache
            )

        for placeholder, reader in readers.items():
            self._define_placeholder(placeholder, functools.partial(read_solved, reader))

    def _read_latest_write(self, carry: _Carry, indices: Sequence[Expr], before: Expr | None) -> Expr:
        """Return the element at `indices` after the last write before iteration `before`, or its initial value."""
        value = carry.read_element(carry.entry, indices)
        write_iteration = algebra.as_expression(-1)
        for write, history in self._histories[carry.placeholder]:
            is_written, sources = find_last_write(write, indices[: len(write.positions)], before)
            is_newer = (
                algebra.logical_and(is_written, algebra.less(write_iteration, sources[0]))
                if write_iteration.bounds[1] >= 0
                else is_written
            )
            if (
                carry.placeholder.shape[0] is None
                and len(self._histories[carry.placeholder]) == 1
                and self.entry_heap.get_slot_or_initial((id(carry.owner), None)) == []
            ):
                is_newer = is_written if is_written is algebra.FALSE else algebra.TRUE  # any other item is out of range
            if is_newer is not algebra.FALSE:
                written = algebra.read_element(history, [*sources, *indices[len(write.positions) :]])
                value = algebra.where(is_newer, written, value)
                write_iteration = algebra.where(is_newer, sources[0], write_iteration)
        return value

    def find_carried_latents(self, expressions: Sequence[Expr]) -> list[Any]:
        nodes = traverse_postorder(expressions, predicate=lambda node: node.free_loop_states & self._placeholders)
        return find_latents(
            *(
                self.resolve_placeholders(node)
                for node in nodes
                if isinstance(node, Gather) and node.array in self._placeholders
            )
        )

    # Leaving the loop

    def build_exit_heap(self, end_heap: Heap) -> Heap:
        """Return the heap after the last iteration."""
        self._end_heap, self._exit_heap = end_heap, self.entry_heap.copy()
        for carry in self._partial_carries:
            is_list = carry.placeholder.shape[0] is None
            indices = [*([algebra.build_index(LIST_AXIS)] if is_list else []), *build_coordinates(carry.entry.shape)]
            contents: Any = Tensor(
                carry.entry.shape,
                algebra.replace_arrays([self._read_latest_write(carry, indices, None)], self._solutions)[0],
            )
            if is_list:
                symbolic_list = end_heap.get_slot(carry.owner)
                alias_guards = tuple(
                    guard
                    for guard in symbolic_list.alias_guards
                    if not end_heap.is_created_after(guard[0], self.start_serial)
                )
                contents = SymbolicList(self._substitute_last_iteration(symbolic_list.length), contents, alias_guards)
            self._exit_heap.set_slot(carry.owner, None, contents)
        completed_keys = {(id(carry.owner), None) for carry in self._partial_carries}
        for key, value in end_heap.slots.items():
            if value is self.entry_heap.slots.get(key, UNBOUND) or key in completed_keys:
                continue
            if key[1] is not None:
                self._exit_heap.slots[key] = self.export_value(value)
            elif not end_heap.is_created_after(end_heap.owners[key[0]], self.start_serial):
                self._exit_heap.slots[key] = self._export_contents(value)
        return self._exit_heap

    def _substitute_last_iteration(self, body: Expr) -> Expr:
        if body in self._totals:
            return self._totals[body]
        cached_count = len(self._gathered)
        result = algebra.substitute_axes(self.resolve_placeholders(body), {self.axis: self._last_index}, self._gathered)
        self.entry_heap.budget.charge_visits(2 * (len(self._gathered) - cached_count))
        return result

    def _export_contents(self, contents: Any) -> Any:
        if isinstance(contents, list):
            return [self.export_value(item) for item in contents]
        if isinstance(contents, dict):
            return {key: self.export_value(item) for key, item in contents.items()}
        if isinstance(contents, OpaqueValue):
            return OpaqueValue(
                self._substitute_last_iteration(self._end_heap.collect_dependencies(contents, label=ONE_OF)),
                self._find_preexisting_objects(contents),
                contents.deferred_reason,
            )
        return map_expressions(contents, self._substitute_last_iteration)

    def _find_preexisting_objects(self, value: Any) -> list[Any]:
        return [
            reached
            for reached in self._end_heap.iter_reachable(value)
            if is_mutable(reached) and not self._end_heap.is_created_after(reached, self.start_serial)
        ]

    def export_value(self, value: Any) -> Any:
        """Convert a `value` of the last iteration to its equivalent after the loop."""
        if id(value) not in self._exported:
            self._exported[id(value)] = value, value
            self._exported[id(value)] = self._build_exported_value(value), value
        return self._exported[id(value)][0]

    def _build_exported_value(self, value: Any) -> Any:
        end_heap = self._end_heap
        if isinstance(value, View):
            return View(
                self.export_value(value.base), value.shape, tuple(map(self._substitute_last_iteration, value.positions))
            )
        if isinstance(value, Snapshot):
            if any(end_heap.get_slot(base) is not expected_contents for base, expected_contents in value.alias_guards):
                return OpaqueValue(
                    self._substitute_last_iteration(end_heap.collect_dependencies(value)),
                    self._find_preexisting_objects(value),
                    UnsupportedCause.UNSTABLE_LOOP_TYPE,
                )
            bases = [self.export_value(base) for base, _ in value.alias_guards]
            return Snapshot(
                map_expressions(value.contents, self._substitute_last_iteration),
                self._exit_heap.get_alias_guards(*bases),
            )
        if isinstance(value, OpaqueValue) and not value.is_root:
            return OpaqueValue(
                self._substitute_last_iteration(end_heap.get_contents(value).body),
                [self.export_value(reference) for reference in value.referents],
                value.deferred_reason,
            )
        if not is_mutable(value):
            return unwrap_constant(map_expressions(value, self._substitute_last_iteration, self.export_value))
        if not end_heap.is_created_after(value, self.start_serial):
            return value
        if isinstance(value, OpaqueValue):
            return OpaqueValue(
                self._substitute_last_iteration(
                    end_heap.collect_dependencies(value, label=ONE_OF)
                    if value.referents
                    else end_heap.get_contents(value).body
                ),
                self._find_preexisting_objects(value),
                value.deferred_reason,
            )
        if not isinstance(value, list | dict | set) and not is_array(value):
            return value  # an instance, whose attributes are separate slots
        contents = self._export_contents(
            end_heap.get_contents(value) if is_array(value) else end_heap.get_slot(value, default=value)
        )
        if isinstance(contents, SymbolicList | OpaqueValue) and not is_array(value):
            self._exit_heap.set_slot(value, None, contents)
            return value
        return self._exit_heap.register_object(contents)
