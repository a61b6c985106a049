"""The values that a variable can hold during a walk.

A concrete value is the Python object itself, and lists, tuples and dicts may contain any value. `Tensor` and
`OpaqueValue` represent symbolic numbers. This module defines the other symbolic values.
"""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...runtime.distributions import Distribution
from ...runtime.operations import Shape
from ..expressions.nodes import Axis, Const, Expr, allocate_serial
from ..expressions.tensor import OpaqueValue, Tensor
from .source import Definition, Source

UNBOUND: Any = type("Unbound", (), {"__repr__": lambda _: "UNBOUND"})()
NUMBER_TYPES = (int, float, np.number, np.bool_)
LIST_AXIS = Axis("n", None)
"""The axis that indexes the items of a symbolic list."""

AliasGuards = tuple[tuple[object, object], ...]
"""Pairs of a base array and the contents that it had when a value was copied from it."""


@dataclass(eq=False)
class Frame:
    """A scope. Its variables are stored in the heap, so that branches and loops treat them like any other state."""

    source: Source
    parent: Frame | None
    module: Mapping[str, Any]
    closure: Mapping[str, Any] = field(default_factory=dict)
    outer_names: dict[str, object] = field(default_factory=dict)
    """The owners of the names declared `global` or `nonlocal`."""
    is_comprehension: bool = False
    is_module: bool = False
    is_class: bool = False
    is_captured: bool = False
    serial: int = field(default_factory=allocate_serial)


@dataclass(frozen=True, eq=False)
class View:
    """A view of `base`. `positions` maps the coordinates of `shape` to indices of `base`, for reads and writes."""

    base: Any
    shape: Shape
    positions: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An array that may alias others in an untracked way. A write to one in `alias_guards` invalidates it."""

    contents: Any
    alias_guards: AliasGuards


@dataclass(frozen=True, eq=False)
class SymbolicList:
    """The contents of a list of numbers or arrays that a loop built: `item` at each `LIST_AXIS` below `length`."""

    length: Expr
    item: Tensor
    alias_guards: AliasGuards = ()


@dataclass(frozen=True, eq=False)
class PhiValue:
    """The value `options[position]`, where the options are not numeric values of one shape."""

    options: Sequence[Any]
    position: Expr


@dataclass(frozen=True, eq=False)
class SymbolicSequence:
    """A lazy sequence that is defined by its length and an item getter, such as `range`, `zip` or `enumerate`."""

    length: int | Tensor | OpaqueValue
    get_item: Callable[[Any], Any]
    sources: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Closure:
    """A function whose source is available, so that the walker can enter it."""

    name: str
    node: Definition
    frame: Frame
    """The enclosing scope."""
    defaults: Mapping[str, Any]
    invoke_callback: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Let a pure library function use the closure as a callback, as `sorted` does with its key."""
        return self.invoke_callback(self, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


class ImmutableOpaque(OpaqueValue):
    """An opaque value that no write invalidates, and that keeps its identity across branches and loops."""


@dataclass(frozen=True, eq=False)
class BoundMethod:
    receiver: Any
    name: str


SYMBOLIC_TYPES = (Tensor, OpaqueValue, View, Snapshot, SymbolicList, PhiValue, SymbolicSequence, BoundMethod)


def is_pandas(value: object) -> bool:
    return "pandas" in sys.modules and type(value).__module__.startswith("pandas")


def unwrap_constant(value: Any) -> Any:
    """Return a constant scalar tensor as a concrete number, and any other `value` unchanged."""
    if isinstance(value, Tensor) and not value.shape and isinstance(value.body, Const):
        if value.kind == "bool" and isinstance(value.reference_type, np.dtype):
            return np.bool_(value.body.detail)
        return np.float64(value.body.detail) if value.kind == "float" else value.body.detail
    return value


def as_scalar(body: Expr) -> Any:
    return unwrap_constant(Tensor((), body))


def rebuild_tuple(original: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    return original._make(items) if hasattr(original, "_make") else tuple(items)


def map_expressions(
    value: Any, transform: Callable[[Expr], Expr], map_child: Callable[[Any], Any] | None = None
) -> Any:
    """Apply `transform` to each expression in `value`. `map_child` replaces the recursion into containers."""
    recurse = map_child or (lambda child: map_expressions(child, transform))
    match value:
        case Expr():
            return transform(value)
        case Tensor():
            return Tensor(value.shape, transform(value.body))
        case ImmutableOpaque() if not value.body.axes and not value.body.free_loop_states:
            return value
        case OpaqueValue():
            return OpaqueValue(transform(value.body), value.referents, value.deferred_reason)
        case SymbolicList():
            return SymbolicList(transform(value.length), map_expressions(value.item, transform), value.alias_guards)
        case PhiValue():
            is_enumerable = len(value.options) <= MAX_ENUMERATED_OPTION_COUNT
            return PhiValue(
                tuple(map(recurse, value.options)) if is_enumerable else value.options, transform(value.position)
            )
        case Closure():
            return replace(value, defaults={name: recurse(default) for name, default in value.defaults.items()})
        case BoundMethod():
            return BoundMethod(recurse(value.receiver), value.name)
        case slice():
            return slice(recurse(value.start), recurse(value.stop), recurse(value.step))
        case tuple():
            return rebuild_tuple(value, [recurse(item) for item in value])
        case Distribution():
            clone = copy.copy(value)
            vars(clone).update(
                {name: map_expressions(argument, transform) for name, argument in value.arguments.items()}
            )
            return clone
    return value


MAX_ENUMERATED_OPTION_COUNT = 8
"""A `PhiValue` with at most this many options is walked once per option. A larger one holds only concrete values."""
