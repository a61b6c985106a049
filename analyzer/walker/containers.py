"""Reading and writing the items of arrays, lists and dicts, and iterating over them."""

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...runtime import operations as op
from ..expressions import algebra
from ..expressions.indexing import IndexResult, normalize_key, resolve_index, wrap_negative_index
from ..expressions.nodes import ITEM, ONE_OF, Axis, Const, Expr, OpaqueExpr, build_one_of
from ..expressions.numpy_rules import wrap_integers
from ..expressions.recurrence import ArrayWrite, find_last_write
from ..expressions.reduction_rules import scatter_add
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor, build_coordinates
from ..model_ir import IndexAccess
from .abstract_values import (
    LIST_AXIS,
    MAX_ENUMERATED_OPTION_COUNT,
    UNBOUND,
    PhiValue,
    Snapshot,
    SymbolicList,
    SymbolicSequence,
    View,
    is_pandas,
    unwrap_constant,
)
from .dtypes import get_reference_type, set_reference_type
from .heap import is_array, try_concretize
from .interpreter import ForeignObject, Walker
from .pure_calls import apply_pure, get_length, tabulate_call
from .purity import materialize_iterator
from .resource_limits import SizeLimitError
from .symbolic_lists import as_item, as_symbolic_list, get_list_alias_guards, get_list_item, select_option


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (type(value) is np.ndarray and value.dtype.kind in "biuf")


def _contains_opaque(walker: Walker, value: Any) -> bool:
    return any(isinstance(reached, OpaqueValue) for reached in walker.heap.iter_reachable(value))


def _try_concretize_key(walker: Walker, key: Any) -> tuple[bool, Any]:
    try:
        return True, walker.heap.to_concrete(key)
    except UnsupportedError:
        return False, key


def _locate_elements(walker: Walker, shape: tuple[int, ...], key: Any, entries: Expr) -> IndexResult:
    if _contains_opaque(walker, key):
        raise UnsupportedError("an index that is not known")
    selection = resolve_index(shape, key := walker.heap.to_numeric(key), walker.guard)
    if selection.out_of_bounds is not algebra.FALSE:
        components = [
            component for component in normalize_key(key, shape) if component is not None and component is not ...
        ]
        for component, size in zip(components, shape, strict=True):
            if isinstance(component, Tensor):
                walker.record_raise_condition(
                    algebra.logical_not(algebra.is_in_range(wrap_negative_index(component.body, size), size)),
                    IndexAccess(component.body, size, entries),
                )
    return selection


def _normalize_list_index(walker: Walker, sequence: Any, key: Any, size: algebra.Operand) -> Expr:
    index = as_tensor(walker.heap.to_numeric(key))
    if index.ndim or index.kind == "float":
        raise TypeError("a list index must be an integer")
    position = wrap_negative_index(algebra.cast_expression(index.body, "int"), size)
    count = size.detail if isinstance(size, Const) else size
    if (out_of_range := algebra.logical_not(algebra.is_in_range(position, size))) is not algebra.FALSE:
        walker.record_raise_condition(
            out_of_range,
            IndexAccess(index.body, count, walker.heap.summarize_entries(sequence)) if isinstance(count, int) else None,
        )
    return position


def get_item(walker: Walker, container: Any, key: Any) -> Any:
    if isinstance(container, ForeignObject) and (item := container.get_item(walker, key)) is not UNBOUND:
        return item
    current = walker.heap.get_contents(container)
    is_known, key = _try_concretize_key(walker, key)
    if isinstance(current, defaultdict) and not is_known and not isinstance(current.default_factory, type | None):
        return walker.call_function(OpaqueValue(OpaqueExpr("missing"), [container]), [current.default_factory, key], {})
    if isinstance(current, OpaqueValue) or _contains_opaque(walker, key):
        return _get_opaque_item(walker, container, key)
    if isinstance(current, PhiValue):
        if is_known and len(current.options) <= MAX_ENUMERATED_OPTION_COUNT:
            return walker.walk_each_option(current, lambda option: get_item(walker, option, key))
        return apply_pure(walker, operator.getitem, [current, key], rule=lambda table, key: table[key])
    if is_known and isinstance(current, defaultdict) and key not in current:
        set_item(walker, container, key, item := walker.call_function(current.default_factory, [], {}))
        return item
    if (
        is_known
        and not isinstance(current, Tensor | SymbolicList | SymbolicSequence)
        and not isinstance(container, Snapshot)
    ):
        if not walker.policy.has_concrete_inputs and not isinstance(current, list | tuple | dict | str | bytes | range):
            return (
                apply_pure(walker, operator.getitem, [container, key])
                if is_array(current)
                else _get_opaque_item(walker, container, key)
            )
        item = current[key]
        is_new_object = (
            isinstance(key, slice) if isinstance(current, list) else isinstance(current, np.ndarray) and is_array(item)
        )
        return walker.heap.register_object(item) if is_new_object and getattr(item, "base", None) is None else item
    if _is_numeric_array(current):
        try:
            return _get_array_item(walker, container, as_tensor(current), key)
        except UnsupportedError:
            return tabulate_call(walker, operator.getitem, [container, key])
    if isinstance(current, list | tuple | range | SymbolicList | SymbolicSequence) and not isinstance(key, PhiValue):
        return _get_sequence_item(walker, container, current, key)
    if isinstance(current, dict) and current and isinstance(key, Tensor | PhiValue):
        keys = {name: index for index, name in enumerate(current)}
        position = apply_pure(walker, operator.getitem, [keys, key], rule=_find_key_index)
        return select_option(walker.heap, list(current.values()), as_tensor(position).body)
    if is_pandas(current) and isinstance(key, Tensor) and _has_default_index(current):
        return get_item(walker, current.to_numpy(), key)
    return apply_pure(walker, operator.getitem, [container, key])


def _has_default_index(series: Any) -> bool:
    is_numeric = getattr(series, "ndim", 0) == 1 and isinstance(getattr(series, "dtype", None), np.dtype)
    return is_numeric and hasattr(series, "iloc") and np.array_equal(series.index, np.arange(len(series)))


def _find_key_index(keys: dict[Any, int], key: Tensor) -> Tensor:
    low, high = key.body.bounds
    if high - low >= len(keys) or not all(candidate in keys for candidate in range(int(low), int(high) + 1)):
        raise UnsupportedError("a dictionary key that is not known in advance")
    return as_tensor([keys[candidate] for candidate in range(int(low), int(high) + 1)])[key - int(low)]


def _get_opaque_item(walker: Walker, container: Any, key: Any) -> OpaqueValue:
    current = walker.heap.get_contents(container)
    position = walker.heap.to_expression(key)
    last_store = written.last_write if isinstance(written := walker.heap.get_slot(container), OpaqueValue) else None
    written_key, value, writes = last_store or (None, None, None)
    if written_key is position and value and writes is walker.heap.summarize_writes([container]):
        item = OpaqueValue(value, [container])
        item.applied_writes = walker.heap.summarize_writes(item.referents)
        return item
    entries = (
        walker.heap.to_expression(container)
        if isinstance(current, Tensor | OpaqueValue)
        else walker.heap.collect_dependencies(container, label=ONE_OF)
    )
    return OpaqueValue(OpaqueExpr(ITEM, entries, position), [container])


def _store_opaque_item(walker: Walker, container: Any, key: Any, value: Any) -> None:
    """Write where `key` or `container` is opaque. The write reaches every object that `container` may be a view of."""
    position = walker.heap.to_expression(key)
    entries = walker.heap.to_expression(value)
    if _is_integer_array(walker.heap.get_contents(container)):
        entries = algebra.cast_expression(entries, "int")
    walker.heap.invalidate_objects([container], OpaqueExpr(ITEM, entries, position), [value], deep=False)
    # Reading the key returns this value until the next write. An opaque key may differ on its next evaluation.
    written = walker.heap.get_slot(container)
    if (
        isinstance(written, OpaqueValue)
        and not position.is_opaque
        and not (is_array(value) or isinstance(value, list | dict))
    ):
        written.last_write = position, entries, walker.heap.summarize_writes([container])


def _is_integer_array(contents: Any) -> bool:
    """Return whether `contents` is certainly an array that truncates the values stored in it."""
    if not isinstance(contents, OpaqueValue):
        return _is_numeric_array(contents) and contents.dtype.kind != "f"
    constructors = [option for option in build_one_of(contents.body).args if option.detail in ("zeros", "ones", "full")]
    dtypes = [
        arg.args[0] if arg.detail == "dtype=" else arg for constructor in constructors for arg in constructor.args[1:]
    ]
    return any(
        isinstance(dtype.detail, str) and dtype.detail.strip("'").startswith(("int", "bool")) for dtype in dtypes
    )


def _get_array_item(walker: Walker, array: Any, current: Tensor, key: Any) -> Any:
    selection = _locate_elements(walker, current.shape, key, current.body)
    if selection.shape and selection.is_view and is_array(array):
        try:
            view = walker.heap.as_view(array)
        except UnsupportedError:
            return Snapshot(
                Tensor(selection.shape, current.get_element(selection.positions)), walker.heap.get_alias_guards(array)
            )
        return View(view.base, selection.shape, _compute_base_indices(view, selection))
    return unwrap_constant(
        set_reference_type(Tensor(selection.shape, current.get_element(selection.positions)), get_reference_type(array))
    )


def _compute_base_indices(view: View, selection: IndexResult) -> tuple[Expr, ...]:
    return tuple(Tensor(view.shape, position).get_element(selection.positions) for position in view.positions)


def _get_sequence_item(walker: Walker, sequence: Any, current: Any, key: Any) -> Any:
    if isinstance(key, slice):
        try:
            sliced = as_tensor(walker.heap.to_numeric(sequence))[walker.heap.to_numeric(key)]
        except UnsupportedError, ValueError:
            return apply_pure(walker, operator.getitem, [sequence, key])
        row = sliced.get_element(
            [algebra.clamp_index(algebra.build_index(LIST_AXIS), len(sliced)), *build_coordinates(sliced.shape[1:])]
        )
        return create_list(
            walker,
            SymbolicList(
                algebra.as_expression(len(sliced)),
                Tensor(sliced.shape[1:], row),
                current.alias_guards if isinstance(current, SymbolicList) else (),
            ),
        )
    size = get_length(walker, sequence)
    position = _normalize_list_index(
        walker, current, key, size.body if isinstance(size, Tensor | OpaqueValue) else size
    )
    if isinstance(current, SymbolicList):
        return get_list_item(current, position)
    if isinstance(current, SymbolicSequence):
        return current.get_item(unwrap_constant(Tensor((), position)))
    if not current:
        raise IndexError("the sequence is empty")
    if isinstance(current, range):
        return unwrap_constant(current.start + current.step * Tensor((), position))
    return select_option(walker.heap, current, position)


def create_list(walker: Walker, contents: Any) -> list[Any]:
    new_object: list[Any] = walker.heap.register_object(list(contents) if isinstance(contents, list | tuple) else [])
    if not isinstance(contents, list | tuple):
        walker.heap.set_slot(new_object, None, contents)
    return new_object


def set_item(walker: Walker, container: Any, key: Any, value: Any) -> None:
    current = walker.heap.get_contents(container)
    is_known, key = _try_concretize_key(walker, key)
    if (
        isinstance(current, OpaqueValue)
        or _contains_opaque(walker, key)
        or (_is_numeric_array(current) and _contains_opaque(walker, value))
    ):
        _store_opaque_item(walker, container, key, value)
    elif isinstance(current, PhiValue) and len(current.options) <= MAX_ENUMERATED_OPTION_COUNT:
        walker.walk_each_option(current, lambda option: set_item(walker, option, key, value))
    elif _is_numeric_array(current) and is_array(container):
        write_array(walker, container, key, value)
    elif isinstance(current, list | dict) and is_known:
        items = list(iter_items(walker, value)) if isinstance(key, slice) else value
        mutate_contents(walker, container, lambda contents: operator.setitem(contents, key, items))
    elif isinstance(current, list | SymbolicList) and not isinstance(key, slice):
        symbolic_list = as_symbolic_list(walker.heap, current, item_template=as_item(walker.heap, value))
        _write_list_item(
            walker,
            container,
            symbolic_list,
            _normalize_list_index(walker, symbolic_list, key, symbolic_list.length),
            value,
            symbolic_list.length,
        )
    else:
        raise UnsupportedError("this write")


def mutate_contents(walker: Walker, container: Any, mutate: Callable[[Any], Any]) -> Any:
    """Apply `mutate` to a copy of the contents of `container`, store the copy, and return the result of `mutate`."""
    contents = copy.copy(walker.heap.get_contents(container))
    result = mutate(contents)
    walker.heap.set_slot(container, None, contents)
    return result


def append_item(walker: Walker, container: Any, value: Any) -> None:
    current = walker.heap.get_contents(container)
    if isinstance(current, list):
        mutate_contents(walker, container, lambda contents: contents.append(value))
    elif isinstance(current, SymbolicList) and not _contains_opaque(walker, value):
        _write_list_item(walker, container, current, current.length, value, algebra.add(current.length, 1))
    else:
        walker.heap.invalidate_objects([container], walker.heap.to_expression(value), [value], deep=False)


def _write_list_item(
    walker: Walker, container: Any, symbolic_list: SymbolicList, position: Expr, value: Any, size: Expr
) -> None:
    item = as_item(walker.heap, value)
    if item.shape != symbolic_list.item.shape:
        raise UnsupportedError("a list whose items differ in shape")
    body = algebra.where(algebra.equal(algebra.build_index(LIST_AXIS), position), item.body, symbolic_list.item.body)
    walker.heap.set_slot(
        container,
        None,
        SymbolicList(
            size, Tensor(item.shape, body), symbolic_list.alias_guards + get_list_alias_guards(walker.heap, item, value)
        ),
    )
    walker.records.writes.append((container, ArrayWrite((), (position,))))


def write_array(walker: Walker, array: Any, key: Any, value: Any, *, accumulate: bool = False) -> None:
    """Perform `array[key] = value`, or `np.add.at(array, key, value)` if `accumulate` is true."""
    view = walker.heap.as_view(array)
    base_contents = as_tensor(walker.heap.get_contents(view.base))
    new_values = walker.heap.to_numeric(value)
    selection = _locate_elements(walker, view.shape, key, base_contents.body)
    if isinstance(new_values, OpaqueValue):
        raise UnsupportedError("a value that is not known")
    new_values = as_tensor(new_values)
    if accumulate and algebra.promote_kinds(new_values.kind, base_contents.kind) != base_contents.kind:
        raise UnsupportedError("a sum that is rounded to the array's dtype after each term")
    new_values = np.broadcast_to(
        new_values[(0,) * max(new_values.ndim - len(selection.shape), 0)], selection.shape
    ).as_kind(base_contents.kind)  # type: ignore[attr-defined]
    if isinstance(dtype := get_reference_type(view), np.dtype) and dtype.kind in "iu":
        if accumulate and dtype.itemsize < 4:
            raise UnsupportedError(f"a sum that may overflow {dtype}")
        new_values = wrap_integers(new_values, dtype)
    if not new_values.size:
        return
    positions = _compute_base_indices(view, selection)
    # The write needs separate axes, because the axes of its shape may also be those of the base array.
    axes = tuple(Axis.get_shared("w", size, ("written", index)) for index, size in enumerate(selection.shape))
    write = ArrayWrite(
        axes,
        tuple(
            Tensor(selection.shape, position).get_element([*map(algebra.build_index, axes)]) for position in positions
        ),
    )
    if accumulate:
        body = (
            op.add(
                base_contents,
                scatter_add(
                    base_contents.shape, positions, new_values.as_kind(algebra.promote_kinds(new_values.kind, "int"))
                ),
            )
            .as_kind(base_contents.kind)
            .body
        )
    else:
        is_written, sources = find_last_write(write, build_coordinates(base_contents.shape))
        body = algebra.where(
            is_written,
            new_values.get_element([*map(algebra.clamp_index, sources, selection.shape, strict=False)]),
            base_contents.body,
        )
    walker.heap.set_slot(view.base, None, Tensor(base_contents.shape, body))
    walker.records.writes.append((view.base, write))


def as_sequence(walker: Walker, value: Any) -> SymbolicSequence:
    """Convert any iterable `value` to a sequence."""
    match current := walker.heap.get_contents(value):
        case SymbolicSequence():
            return current
        case ForeignObject() if current.iterable is not None:
            return as_sequence(walker, current.iterable)
        case OpaqueValue():
            return SymbolicSequence(
                get_length(walker, value), lambda position: _get_opaque_item(walker, value, position), (value,)
            )
        case list() | tuple() | range() | str() | np.ndarray() | Tensor() | SymbolicList() | PhiValue():
            if isinstance(current, PhiValue) and not all(
                isinstance(option, list | tuple | np.ndarray | Tensor) for option in current.options
            ):
                value = apply_pure(walker, list, [current])
            return SymbolicSequence(
                get_length(walker, value), lambda position: get_item(walker, value, position), (value,)
            )
    if is_pandas(current) and getattr(current, "ndim", 0) == 1:
        return as_sequence(walker, np.asarray(current))
    if not walker.policy.has_concrete_inputs and not isinstance(current, dict | set | frozenset | bytes):
        raise UnsupportedError("the items of this object")
    if isinstance(current, Iterator):  # iterating would exhaust the original
        current = copy.deepcopy(current) if hasattr(current, "__setstate__") or hasattr(current, "__copy__") else None
        if current is None:
            raise UnsupportedError("an iterator that was created outside the model")
    return as_sequence(walker, materialize_iterator(current))


def iter_items(walker: Walker, value: Any) -> Iterator[Any]:
    """Return the items of `value`, whose length must be concrete."""
    items = as_sequence(walker, value)
    if not isinstance(count := try_concretize(items.length), int):
        raise UnsupportedError("a sequence whose length is not known in advance")
    if count > walker.budget.max_step_count:
        raise SizeLimitError
    return (items.get_item(position) for position in range(count))
