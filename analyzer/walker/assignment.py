"""Assignment to names, items, attributes and unpacking patterns."""

import functools
import inspect
from typing import Any

import libcst as cst
import numpy as np

from ...runtime.missing_data import MISSING
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError
from .abstract_values import SYMBOLIC_TYPES, is_pandas
from .containers import as_sequence, create_list, iter_items, set_item
from .heap import is_array, try_concretize
from .interpreter import ExternalName, Walker


def evaluate_key(walker: Walker, node: cst.Subscript) -> Any:
    return evaluate_keys(walker, node)[0]


def evaluate_keys(walker: Walker, node: cst.Subscript) -> tuple[Any, Any]:
    """Return the key of `node`, and a key for the entries at which its mask is missing, or None if there are none."""
    key = _evaluate_slice(walker, node)
    if walker.hooks is None:
        return key, None
    components = [_get_known_array(walker, component) for component in (key if type(key) is tuple else (key,))]
    keys = walker.try_operation(
        [key], functools.partial(walker.hooks.split_key, tuple(components) if type(key) is tuple else components[0])
    )
    return (keys, None) if isinstance(keys, OpaqueValue) else keys


def _get_known_array(walker: Walker, value: Any) -> Any:
    current = walker.heap.get_contents(value)
    if isinstance(current, Tensor) and current.kind == "float":
        return current.compute_value() if current.is_known else value
    return current if isinstance(current, np.ndarray) and current.dtype.kind == "f" else value


def store_missing(walker: Walker, container: Any, key: Any) -> None:
    """Complete a write through a mask with missing entries, by storing a missing value at `key`."""
    if key is not None:
        walker.try_operation([container, key], lambda: set_item(walker, container, key, MISSING), mutated=[container])


def _evaluate_slice(walker: Walker, node: cst.Subscript) -> Any:
    components: list[Any] = []
    for element in node.slice:
        if isinstance(component := element.slice, cst.Slice):
            components.append(
                slice(
                    *(
                        bound and walker.evaluate_node(bound)
                        for bound in (component.lower, component.upper, component.step)
                    )
                )
            )
        elif isinstance(component, cst.Index):
            value = walker.evaluate_node(component.value)
            components += unpack_starred(walker, value) if component.star else [value]
    is_single = len(node.slice) == 1 and not isinstance(node.slice[0].comma, cst.Comma)
    return components[0] if is_single and not getattr(node.slice[0].slice, "star", None) else tuple(components)


class UnknownStarArgs(OpaqueValue):
    """An unknown number of items, from unpacking an opaque value."""


def unpack_starred(walker: Walker, value: Any) -> list[Any]:
    """Return the items of `*value`."""
    items = walker.try_operation([value], lambda: list(iter_items(walker, value)))
    return [UnknownStarArgs(items.body, items.referents)] if isinstance(items, OpaqueValue) else items


def assign_target(walker: Walker, target: cst.CSTNode, value: Any) -> None:
    match target:
        case cst.Name():
            walker.bind_name(target.value, value)
        case cst.Subscript():
            container, (key, missing_key) = walker.evaluate_node(target.value), evaluate_keys(walker, target)
            walker.try_operation(
                [container, key, value], lambda: set_item(walker, container, key, value), mutated=[container]
            )
            store_missing(walker, container, missing_key)
        case cst.Attribute():
            owner = walker.evaluate_node(target.value)
            walker.try_operation(
                [owner, value], lambda: set_attribute(walker, owner, target.attr.value, value), mutated=[owner]
            )
        case cst.Tuple() | cst.List():
            _assign_sequence(walker, target, value)
        case _:
            walker.record_unsupported("this assignment", [value], may_have_side_effects=True)


def set_attribute(walker: Walker, owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, ExternalName):  # a global of another module, which that module's functions read too
        module_namespace = walker.resolve_external(ExternalName(f"{owner.dotted}.__dict__", owner.importer))
        table, key = (
            (module_namespace, name)
            if isinstance(module_namespace, dict)
            else (walker.registry.modules_by_file, f"{owner.dotted}.{name}")
        )
        walker.heap.set_slot(table, key, value)
        return
    cls: Any = type(owner)
    has_custom_setter = cls.__setattr__ is not object.__setattr__ or hasattr(getattr(cls, name, None), "fset")
    if isinstance(walker.heap.get_contents(owner), SYMBOLIC_TYPES) or is_array(owner) or is_pandas(owner):
        raise UnsupportedError("a write to this attribute")
    if (
        has_custom_setter
        and not hasattr(owner, "__dataclass_fields__")
        and type(owner).__module__ not in ("types", "builtins")
    ):
        raise UnsupportedError("a write that its class intercepts")
    walker.heap.set_slot(vars(owner) if inspect.ismodule(owner) else owner, name, value)


def _assign_sequence(walker: Walker, pattern: cst.Tuple | cst.List, value: Any) -> None:
    target_count = len(pattern.elements)
    star_index = next(
        (index for index, element in enumerate(pattern.elements) if isinstance(element, cst.StarredElement)), None
    )

    def split_items() -> list[Any]:
        items = as_sequence(walker, value)
        if isinstance(try_concretize(items.length), Tensor | OpaqueValue) and star_index is None:
            return [items.get_item(position) for position in range(target_count)]
        values = list(iter_items(walker, value))
        if star_index is not None and len(values) >= target_count - 1:
            stop = len(values) - (target_count - 1 - star_index)
            values[star_index:stop] = [create_list(walker, values[star_index:stop])]
        if len(values) != target_count:
            raise ValueError("the number of values does not match")
        return values

    values = walker.try_operation([value], split_items)
    for index, element in enumerate(pattern.elements):
        assign_target(walker, element.value, values if isinstance(values, OpaqueValue) else values[index])
