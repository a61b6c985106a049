"""Classes and their instances. An instance is an empty Python object whose attributes are stored in the heap."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import libcst as cst

from ..expressions.tensor import OpaqueValue
from . import purity
from .abstract_values import UNBOUND, Closure, Frame
from .interpreter import ForeignObject, Walker, register_visitor

_SUPPORTED_SPECIAL_METHODS = frozenset({"__init__", "__post_init__", "__call__"})
"""The special methods that the walker calls explicitly. Python would call any other implicitly."""
BASE_INIT_ARGUMENTS = "…"
"""The attribute that stores the arguments of an `__init__` without source."""


class SourceDefinedObject:
    """The base of the classes that the walker builds from source."""

    _fields: tuple[str, ...] = ()
    """The field names of a dataclass or named tuple."""
    _is_open = False
    """Whether it may have attributes that the walker has not seen, such as those of a library's base class."""


@register_visitor(cst.ClassDef)
def _walk_class_definition(walker: Walker, node: cst.ClassDef) -> None:
    decorators = [
        walker.evaluate_node(
            decorator.decorator.func if isinstance(decorator.decorator, cst.Call) else decorator.decorator
        )
        for decorator in node.decorators
    ]
    bases = [walker.evaluate_node(base.value) for base in (*node.bases, *node.keywords)]
    frame = Frame(walker.control.frame.source, walker.control.frame, walker.control.frame.module, is_class=True)
    with walker.override_state(frame=frame, class_name=node.name.value):
        walker.run_statements([node.body])
    members = {name: value for (owner, name), value in walker.heap.slots.items() if owner == id(frame) and name}
    walker.heap.drop_slots(frame)
    for base in [base for base in bases if walker.dialect and isinstance(base, ForeignObject)]:
        assert walker.dialect
        if (subclass := walker.dialect.create_subclass(walker, node.name.value, base, members)) is not UNBOUND:
            return walker.bind_name(node.name.value, subclass)
        bases = [other for other in bases if other is not base]
        members["_is_open"] = True
    parents = [base for base in bases if inspect.isclass(base) and issubclass(base, SourceDefinedObject)]
    is_tuple = any(base is typing.NamedTuple for base in bases)
    has_supported_bases = (
        len(parents) + is_tuple + sum(base is object for base in bases) == len(bases) and len(parents) < 2
    )
    has_special_methods = any(
        name.startswith("__") and name.endswith("__") and name not in _SUPPORTED_SPECIAL_METHODS for name in members
    )
    if (
        not has_supported_bases
        or has_special_methods
        or is_tuple
        or any(decorator is not dataclasses.dataclass for decorator in decorators)
    ):
        references = [*members.values(), *bases]
        return walker.bind_name(
            node.name.value,
            OpaqueValue(walker.heap.collect_dependencies(*references, label=node.name.value), references),
        )
    if decorators:
        statements = [
            statement
            for line in node.body.body
            for statement in (line.body if isinstance(line, cst.SimpleStatementLine) else [line])
        ]
        field_names = [
            statement.target.value
            for statement in statements
            if isinstance(statement, cst.AnnAssign) and isinstance(statement.target, cst.Name)
        ]
        members["_fields"] = tuple(dict.fromkeys([*(parents[0]._fields if parents else ()), *field_names]))
    return walker.bind_name(
        node.name.value, type(node.name.value, tuple(parents) or (SourceDefinedObject,), members | {"__module__": ""})
    )


def construct_instance(walker: Walker, cls: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Instantiate an ordinary class, named tuple, dataclass or namespace. Return UNBOUND for any other `cls`."""
    operands = [*args, *kwargs.values()]
    if cls is types.SimpleNamespace or (
        issubclass(cls, tuple) and hasattr(cls, "_make") and not purity.is_library(cls)
    ):
        return walker.try_operation(operands, lambda: walker.heap.register_object(cls(*args, **kwargs)))
    if purity.is_library(cls) or inspect.getattr_static(cls, "__new__") is not object.__new__ or type(cls) is not type:
        return UNBOUND
    instance = walker.heap.register_object(object.__new__(cls))
    init = inspect.getattr_static(cls, "__init__")
    is_generated = (
        inspect.isfunction(init) and dataclasses.is_dataclass(cls) and init.__code__.co_filename == "<string>"
    )
    if is_generated or (issubclass(cls, SourceDefinedObject) and cls._fields and not isinstance(init, Closure)):
        fields = dataclasses.fields(cls) if is_generated else ()
        field_values = dict(zip([field.name for field in fields] or cls._fields, args, strict=False)) | dict(kwargs)  # type: ignore[attr-defined]
        for field in fields:
            if field.name not in field_values and field.default_factory is not dataclasses.MISSING:
                field_values[field.name] = walker.call_function(field.default_factory, [], {})
        for name, value in field_values.items():
            walker.heap.set_slot(instance, name, value)
        if post_init := inspect.getattr_static(cls, "__post_init__", None):
            walker.call_function(post_init, [instance], {})
    elif init is not object.__init__:
        walker.call_function(init, [instance, *args], kwargs)
    elif operands:
        walker.heap.set_slot(instance, BASE_INIT_ARGUMENTS, tuple(operands))
    return instance
