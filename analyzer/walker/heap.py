"""The mutable state of a walk: the variables, and the contents of every object that has been written to.

No Python object is ever mutated. A write stores new contents under the object's identity, so that aliases see it, and a
branch or a loop can copy and restore the whole state.
"""

import functools
import math
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...runtime.distributions import Distribution
from ...runtime.missing_data import as_observed_array
from ...runtime.model import Model
from ..expressions import algebra
from ..expressions.nodes import ONE_OF, Expr, OpaqueExpr, allocate_serial, build_one_of
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor, build_coordinates, get_expression
from ..model_ir import UnsupportedCause
from .abstract_values import (
    LIST_AXIS,
    NUMBER_TYPES,
    SYMBOLIC_TYPES,
    UNBOUND,
    AliasGuards,
    BoundMethod,
    Closure,
    Frame,
    ImmutableOpaque,
    PhiValue,
    Snapshot,
    SymbolicList,
    SymbolicSequence,
    View,
    as_scalar,
    is_pandas,
    rebuild_tuple,
)
from .purity import is_library
from .resource_limits import Budget

SlotKey = tuple[int, str | None]
"""An object's identity, with the name of a variable or attribute, or None for its contents."""
_VISITS_PER_ITEM = 200
"""Building the expression of one item costs about as much as this many visits."""
_REFERENCES_PER_VISIT = 8
"""Skipping a visited object costs far less than a visit, but the number of references may be quadratic."""
_PRIMITIVE_TYPES = frozenset({int, float, bool, str, type(None), np.float64, np.int64})
_IMMUTABLE_TYPES = (
    *NUMBER_TYPES,
    str,
    bytes,
    range,
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
)


def get_base_array(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def is_array(value: object) -> bool:
    return isinstance(value, View | Snapshot | np.ndarray) or (isinstance(value, Tensor) and value.ndim > 0)


def has_only_primitives(items: Iterable[Any]) -> bool:
    """A fast test that avoids visiting each item of a long list of numbers."""
    return _PRIMITIVE_TYPES.issuperset(map(type, items))


class Heap:
    def __init__(self, budget: Budget) -> None:
        """Copies of a heap have their own `slots`, and share the other tables and `budget`."""
        self.budget = budget
        self.slots: dict[SlotKey, Any] = {}
        self.owners: dict[int, Any] = {}
        """Keeps objects alive, so that their identities are not reused."""
        self._creation_serials: dict[int, int] = {}
        self._slot_names: dict[int, dict[str | None, None]] = {}
        self.journal: list[SlotKey] = []
        """Every write so far, on any path."""
        self._write_summaries: dict[frozenset[int], tuple[Expr | None, object]] = {}

    def copy(self) -> Heap:
        clone = object.__new__(Heap)
        vars(clone).update(vars(self))
        clone.slots = dict(self.slots)
        clone._write_summaries = {}
        return clone

    def get_slot(self, owner: object, name: str | None = None, default: Any = UNBOUND) -> Any:
        return self.slots.get((id(owner), name), default)

    def set_slot(self, owner: object, name: str | None, value: Any) -> None:
        self.owners[id(owner)] = owner
        self.slots[id(owner), name] = value
        self._slot_names.setdefault(id(owner), {})[name] = None
        self.journal.append((id(owner), name))
        if not isinstance(owner, Frame) or owner.is_captured:
            self._write_summaries.clear()

    def drop_slots(self, owner: object) -> None:
        for name in self._slot_names.get(id(owner), ()):
            self.slots.pop((id(owner), name), None)

    def get_slot_or_initial(self, key: SlotKey) -> Any:
        """Return the value of the slot `key`, or the value in the Python object if the slot was never written."""
        if key in self.slots:
            return self.slots[key]
        owner = self.owners[key[0]]
        name = key[1]
        if name is None or isinstance(owner, Frame):
            return owner if name is None else UNBOUND
        return (owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})).get(name, UNBOUND)

    def register_object(self, value: Any) -> Any:
        """Record that the walk has just created `value`, and return it."""
        self.owners[id(value)], self._creation_serials[id(value)] = value, allocate_serial()
        return value

    def is_created_after(self, value: object, serial: int) -> bool:
        value = get_base_array(value) if isinstance(value, np.ndarray) else value
        return (
            value.serial
            if isinstance(value, Tensor | OpaqueValue | Frame)
            else self._creation_serials.get(id(value), -1)
        ) > serial

    def register_new_objects(self, result: Any, sources: Any) -> Any:
        """Register the objects that a concrete call created: those reachable from `result` but not from `sources`."""
        existing_ids = {id(reached) for reached in self.iter_reachable(sources)}
        for reached in self.iter_reachable(result):
            if id(reached) not in existing_ids and id(reached) not in self.owners and is_mutable(reached):
                self.register_object(reached)
        return result

    def as_view(self, array: Any) -> View:
        """Return a writable `array` as a view of the base array that owns its memory."""
        if isinstance(array, View):
            return array
        if isinstance(array, Snapshot) or (isinstance(array, np.ndarray) and not array.flags.writeable):
            raise UnsupportedError(UnsupportedCause.SHARED_MEMORY_WRITE)
        base = get_base_array(array) if isinstance(array, np.ndarray) else array
        indices = build_coordinates(array.shape)
        if base is array:
            return View(base, array.shape, tuple(indices))
        if not base.flags.forc or base.dtype != array.dtype:
            raise UnsupportedError("a view with an unusual memory layout")
        offset = algebra.as_expression((array.ctypes.data - base.ctypes.data) // base.itemsize)
        for position, stride in zip(indices, array.strides, strict=True):
            offset = algebra.add(offset, algebra.multiply(stride // base.itemsize, position))
        order = 1 if base.flags.c_contiguous else -1
        return View(base, array.shape, tuple(algebra.unravel_index(offset, base.shape[::order])[::order]))

    def is_unaliased(self, array: Any) -> bool:
        """Return whether `array` owns its memory and is reachable from at most one variable."""
        if not isinstance(array, Tensor) and not (isinstance(array, np.ndarray) and array.base is None):
            return False
        variable_keys = [
            key for key, value in self.slots.items() if value is array and isinstance(self.owners[key[0]], Frame)
        ]
        other_values = [value for key, value in self.slots.items() if key not in variable_keys[:1]]
        is_created_by_walk = isinstance(array, Tensor) or id(array) in self._creation_serials
        return is_created_by_walk and not any(reached is array for reached in self.iter_reachable(*other_values))

    def get_alias_guards(self, *values: Any) -> AliasGuards:
        guards: list[tuple[object, object]] = []
        for value in values:
            if isinstance(value, Snapshot):
                guards += value.alias_guards
            elif is_array(value):
                base = value.base if isinstance(value, View) else value
                base = get_base_array(base) if isinstance(base, np.ndarray) else base
                guards.append((base, self.get_slot(base)))
        return tuple(guards)

    def get_contents(self, value: Any) -> Any:
        """Return the current contents of `value`, for reading only: the result has no identity in the heap."""
        if type(value) in _PRIMITIVE_TYPES:
            return value
        if isinstance(value, OpaqueValue):
            return self._get_opaque_contents(value)
        if isinstance(value, np.ndarray) and (base := get_base_array(value)) is not value and self._is_written(base):
            value = self.as_view(value.view() if value.flags.writeable else _as_writeable_view(value))
        if isinstance(value, View):
            base_contents = self.get_slot(value.base, default=value.base)
            if isinstance(base_contents, OpaqueValue):
                return base_contents
            return Tensor(value.shape, as_tensor(base_contents).get_element(value.positions))
        contents = self.get_slot(value, default=value)
        if isinstance(contents, Snapshot | SymbolicList):
            if any(self.get_slot(base) is not expected_contents for base, expected_contents in contents.alias_guards):
                raise UnsupportedError("an array that changed after it was stored or reshaped")
            return contents.contents if isinstance(contents, Snapshot) else contents
        return contents

    def _get_opaque_contents(self, value: OpaqueValue) -> OpaqueValue:
        """`value` may be a view of the objects that it references, so its contents include later writes to them."""
        contents: OpaqueValue = self.get_slot(value, default=value)
        references = value.referents if contents is value else (*value.referents, *contents.referents)
        writes = self.summarize_writes(references) if references else None
        if writes is None or writes is contents.applied_writes:
            return contents
        return OpaqueValue(build_one_of(contents.body, writes), value.referents, value.deferred_reason)

    def summarize_writes(self, roots: Sequence[Any]) -> Expr | None:
        """Return an expression for any entry of the written objects reachable from `roots`, or None."""
        key = frozenset(map(id, roots))
        if key not in self._write_summaries:
            written_objects = [
                candidate
                for candidate in self.iter_reachable(*roots)
                if id(candidate) in self._slot_names and self.get_slot_values(candidate)
            ]
            bodies = [
                reached.body
                for reached in self.iter_reachable(*written_objects)
                if isinstance(reached, Tensor | OpaqueValue)
            ]
            self._write_summaries[key] = build_one_of(*bodies) if bodies else None, roots
        return self._write_summaries[key][0]

    def _is_written(self, value: object) -> bool:
        return (id(value), None) in self.slots

    def to_numeric(self, value: Any) -> Any:
        """Convert `value` to an argument for the numpy rules, recursively. Symbolic lists become tensors."""
        match value := self.get_contents(value):
            case SymbolicList() if isinstance(length := try_concretize(as_scalar(value.length)), int):
                shape = (length, *value.item.shape)
                return Tensor(shape, algebra.substitute_axes(value.item.body, {LIST_AXIS: build_coordinates(shape)[0]}))
            case SymbolicSequence() if isinstance(length := try_concretize(value.length), int):
                self.budget.reserve_visits(length * _VISITS_PER_ITEM)
                return [self.to_numeric(value.get_item(position)) for position in range(length)]
            case SymbolicList() | SymbolicSequence() if (
                dependencies := self.collect_dependencies(value)
            ).is_opaque and _has_unknown_length(value):
                return OpaqueValue(dependencies)
            case SymbolicList() | SymbolicSequence():
                raise UnsupportedError("a list whose length varies")
            case PhiValue():
                return self._stack_options(value)
            case list() | tuple() if not has_only_primitives(value):
                self.budget.reserve_visits(len(value))
                return [*map(self.to_numeric, value)] if isinstance(value, list) else tuple(map(self.to_numeric, value))
            case range():
                self.budget.reserve_visits(abs(value.stop - value.start) // abs(value.step))
            case slice():
                return slice(*map(self.to_numeric, (value.start, value.stop, value.step)))
        return value.to_numpy() if is_pandas(value) and hasattr(value, "to_numpy") else value

    def _stack_options(self, choice: PhiValue) -> Tensor:
        options = [
            math.nan if option is None or option is np.ma.masked else self.to_numeric(option)
            for option in choice.options
        ]
        options = [as_observed_array(option) if isinstance(option, np.ma.MaskedArray) else option for option in options]
        try:
            return as_tensor(options)[Tensor((), choice.position)]
        except ValueError, TypeError:
            raise UnsupportedError("a value whose type or shape varies") from None

    def to_concrete(self, value: Any) -> Any:
        """Return the concrete Python object that `value` currently represents, or raise `UnsupportedError`."""
        match value := self.get_contents(value):
            case Tensor() if value.is_known:
                return value.compute_value()
            case SymbolicList() | SymbolicSequence():
                items = self.to_concrete(self.to_numeric(value))
                return items.tolist() if isinstance(items, np.ndarray) and items.ndim == 1 else list(items)
            case PhiValue() if Tensor((), value.position).is_known:
                return self.to_concrete(value.options[Tensor((), value.position).compute_value()])
            case BoundMethod():
                return getattr(self.to_concrete(value.receiver), value.name)
            case _ if isinstance(value, SYMBOLIC_TYPES):
                raise UnsupportedError("a value that is not known in advance")
            case list() | tuple() if not has_only_primitives(value):
                self.budget.reserve_visits(len(value))
                items = [self.to_concrete(item) for item in value]
                return items if isinstance(value, list) else rebuild_tuple(value, items)
            case dict() if type(value) is dict:
                self.budget.reserve_visits(len(value))
                return {key: self.to_concrete(item) for key, item in value.items()}
            case slice():
                return slice(*map(self.to_concrete, (value.start, value.stop, value.step)))
            case Closure() | np.ndarray():
                return value
        if not isinstance(value, _IMMUTABLE_TYPES) and any(
            self._has_changed(reached) for reached in self.iter_reachable(value)
        ):
            raise UnsupportedError("an object that holds a value that is not known in advance")
        return value

    def _has_changed(self, value: Any) -> bool:
        return isinstance(value, SYMBOLIC_TYPES) or (id(value) in self.owners and bool(self.get_slot_values(value)))

    def get_slot_values(self, owner: object) -> list[Any]:
        keys = ((id(owner), name) for name in self._slot_names.get(id(owner), ()))
        return [self.slots[key] for key in keys if key in self.slots]

    def _get_references(self, value: Any) -> Iterable[Any]:
        contents = self.get_slot(value, default=value)
        attributes = [
            self.slots[key]
            for name in self._slot_names.get(id(value), ())
            if name and (key := (id(value), name)) in self.slots
        ]
        if contents is value:
            return [*self.get_children(value), *attributes]
        # The contents have no identity, so only their expression is reachable.
        expressions = [Tensor((), contents.body)] if isinstance(contents, Tensor | OpaqueValue) else []
        return [
            *expressions,
            *self.get_children(contents),
            *attributes,
            *(value.referents if isinstance(value, OpaqueValue) else ()),
        ]

    def get_children(self, value: Any) -> Iterable[Any]:
        """Return the objects that `value`, an object or its contents, references directly."""
        match value:
            case list() | tuple() | set() | frozenset() | deque():
                return () if has_only_primitives(value) else value
            case dict():
                return value.values()
            case np.ndarray():
                return [get_base_array(value)]
            case OpaqueValue():
                return value.referents
            case View():
                return [value.base]
            case Snapshot():
                return [value.contents, *(base for base, _ in value.alias_guards)]
            case SymbolicList():
                return [value.item, Tensor((), value.length), *(base for base, _ in value.alias_guards)]
            case PhiValue():
                return [value.options, Tensor((), value.position)]
            case SymbolicSequence():
                return [value.length, *value.sources]
            case BoundMethod():
                return [value.receiver]
            case slice():
                return [value.start, value.stop, value.step]
            case types.MethodType() | types.BuiltinMethodType():
                return [value.__self__]
            case functools.partial():
                return [value.func, *value.args, *value.keywords.values()]
            case Frame():
                return [value.parent]
            case Tensor() | Closure():
                return ()
        if isinstance(value, _IMMUTABLE_TYPES) or is_pandas(value):
            return ()
        return getattr(value, "__dict__", {}).values()

    def iter_reachable(self, *values: Any) -> Iterator[Any]:
        """Yield `values` and every object that is currently reachable from them, except primitives."""
        visited: dict[int, Any] = {}
        pending = list(values)
        while pending:
            if type(value := pending.pop()) not in _PRIMITIVE_TYPES and id(value) not in visited:
                visited[id(value)] = value
                yield value
                pending_count = len(pending)
                pending += self._get_references(value)
                self.budget.charge_visits(1 + (len(pending) - pending_count) / _REFERENCES_PER_VISIT)

    def collect_dependencies(self, *values: Any, label: str = "…") -> Expr:
        """Return an opaque expression that depends on everything that `values` depend on."""
        bodies = {
            reached.body: None for reached in self.iter_reachable(*values) if isinstance(reached, Tensor | OpaqueValue)
        }
        return OpaqueExpr(label, *bodies)

    def to_expression(self, value: Any) -> Expr:
        """Return the expression of `value`, or an opaque expression with its dependencies if it has none."""
        try:
            current = self.get_contents(value)
        except UnsupportedError:
            return self.collect_dependencies(value)
        if isinstance(current, slice) or (
            isinstance(current, tuple) and not any(isinstance(item, tuple) for item in current)
        ):
            items = current if isinstance(current, tuple) else (current.start, current.stop, current.step)
            return OpaqueExpr("()" if isinstance(current, tuple) else ":", *map(self.to_expression, items))
        has_expression = isinstance(current, Tensor | OpaqueValue | np.ndarray) or type(current) in _PRIMITIVE_TYPES
        return get_expression(current) if has_expression else self.collect_dependencies(value)

    def summarize_entries(self, value: Any) -> Expr:
        """Return an expression for an arbitrary entry of `value`, which is an object or its contents."""
        return (
            self.collect_dependencies(value, label=ONE_OF)
            if isinstance(value, list | SymbolicList)
            else self.to_expression(value)
        )

    def invalidate_objects(
        self, values: Iterable[Any], new_entries: Expr, new_references: Iterable[Any] = (), *, deep: bool = True
    ) -> None:
        """Make the objects in `values` opaque. They may now contain `new_entries` and `new_references`.

        Unless `deep`, the objects that they reference stay valid. An opaque value may alias any object that it was
        derived from, so those are always invalidated.
        """
        values = list(values)
        if not deep:
            possible_aliases = [
                candidate.referents if isinstance(candidate, OpaqueValue) else candidate
                for candidate in values
                if isinstance(candidate, (OpaqueValue, View, Snapshot, PhiValue))
            ]
            values = [
                *(
                    get_base_array(candidate) if isinstance(candidate, np.ndarray) else candidate
                    for candidate in values
                ),
                *self.iter_reachable(*possible_aliases),
            ]
        added_references = list(new_references)
        for value in {id(value): value for value in (self.iter_reachable(*values) if deep else values)}.values():
            if is_mutable(value) and (not isinstance(value, np.ndarray) or value is get_base_array(value)):
                old_contents = self.get_slot(value, default=value)
                children = (
                    []
                    if old_contents is value and isinstance(value, OpaqueValue)
                    else list(self.get_children(old_contents))
                )
                old_entries = [
                    child.body
                    for child in (old_contents, *children)
                    if isinstance(child, Tensor | OpaqueValue) and (child is old_contents or _is_number(child))
                ]
                references = {
                    id(reference): reference
                    for reference in (*children, *added_references)
                    if reference is not value and not _is_number(reference) and type(reference) not in _PRIMITIVE_TYPES
                }
                self.set_slot(
                    value, None, OpaqueValue(build_one_of(*old_entries, new_entries), list(references.values()))
                )


def _is_number(value: Any) -> bool:
    return isinstance(value, NUMBER_TYPES) or (isinstance(value, Tensor) and not value.ndim)


def is_mutable(value: Any) -> bool:
    """Return whether writes to `value` are stored under its own identity. A view uses that of its base."""
    if isinstance(value, list | dict | set | deque | bytearray | np.ndarray | OpaqueValue | Tensor):
        is_root = not isinstance(value, OpaqueValue) or value.is_root
        return not _is_number(value) and not isinstance(value, ImmutableOpaque) and is_root
    immutable_types = (
        *SYMBOLIC_TYPES,
        *_IMMUTABLE_TYPES,
        Distribution,
        Closure,
        Frame,
        functools.partial,
        np.ufunc,
        tuple,
        Model,
        type(UNBOUND),
    )
    return (
        hasattr(value, "__dict__")
        and not isinstance(value, immutable_types)
        and not (callable(value) and is_library(value))
    )


def _as_writeable_view(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    view = array.view()
    view.flags.writeable = True
    return view


def _has_unknown_length(value: SymbolicList | SymbolicSequence) -> bool:
    length = value.length if isinstance(value, SymbolicList) else get_expression(value.length)
    return length.is_opaque or length.depends_on_latent


def try_concretize(value: Any) -> Any:
    return value.compute_value() if isinstance(value, Tensor) and value.is_known else value
