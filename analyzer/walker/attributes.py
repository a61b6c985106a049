"""Attributes, and the methods of arrays, lists and dicts."""

import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

import libcst as cst
import numpy as np

from ...runtime.distributions import Distribution
from ..expressions.nodes import OpaqueExpr
from ..expressions.numpy_rules import reshape
from ..expressions.tensor import PYTHON, TENSOR_RULES, OpaqueValue, Tensor, UnsupportedError, as_tensor, call_rule
from . import resource_limits
from .abstract_values import (
    MAX_ENUMERATED_OPTION_COUNT,
    NUMBER_TYPES,
    UNBOUND,
    BoundMethod,
    PhiValue,
    SymbolicList,
    SymbolicSequence,
    is_pandas,
    unwrap_constant,
)
from .classes import BASE_INIT_ARGUMENTS, SourceDefinedObject
from .containers import append_item, create_list, get_item, iter_items, mutate_contents, write_array
from .dtypes import set_reference_type
from .heap import is_array
from .interpreter import ExternalName, ForeignObject, Walker
from .pure_calls import apply_pure
from .purity import WRITING_METHODS, materialize_iterator

_PURE_RECEIVERS = (*NUMBER_TYPES, str, bytes, tuple, range, frozenset, np.ndarray, Tensor)
_ARRAY_METHODS: dict[str, Any] = {"flatten": np.ravel, "to_numpy": np.asarray}


def get_attribute(walker: Walker, owner: Any, name: str) -> Any:
    written = walker.heap.get_slot(vars(owner) if inspect.ismodule(owner) else owner, name)
    if written is not UNBOUND and walker.heap.get_slot(owner) is UNBOUND:
        return written.bind_to_owner(walker, owner, name) if isinstance(written, ForeignObject) else written
    if isinstance(owner, ForeignObject) and (value := owner.get_attribute(walker, name)) is not UNBOUND:
        return value
    if walker.dialect and (value := walker.dialect.get_attribute(walker, owner, name)) is not UNBOUND:
        return value
    if isinstance(owner, ExternalName):
        dotted = f"{owner.dotted}.{name}"
        return walker.heap.get_slot(
            walker.registry.modules_by_file, dotted, walker.resolve_external(ExternalName(dotted, owner.importer))
        )
    current = walker.heap.get_contents(owner)
    if not walker.policy.has_concrete_inputs and name.startswith("__") and name not in ("__init__", "__name__"):
        raise UnsupportedError("a special attribute")
    if isinstance(current, OpaqueValue):
        is_shape_query = name in ("shape", "ndim", "size") and isinstance(owner, OpaqueValue)
        dependencies = current.body if written is UNBOUND else walker.heap.collect_dependencies(owner)
        return OpaqueValue(OpaqueExpr(f".{name}", dependencies), [] if is_shape_query else [owner])
    if isinstance(current, PhiValue):
        if len(current.options) <= MAX_ENUMERATED_OPTION_COUNT:
            return walker.walk_each_option(current, lambda option: get_attribute(walker, option, name))
        return (
            BoundMethod(current, name)
            if callable(getattr(current.options[0], name))
            else apply_pure(walker, getattr, [current, name])
        )
    if name == "flat" and is_array(current):
        return apply_pure(walker, np.ravel, [owner])
    if isinstance(current, Tensor):
        if name in ("T", "mT"):
            return apply_pure(walker, np.transpose if name == "T" else np.matrix_transpose, [owner])
        if name in ("shape", "ndim", "size", "dtype"):
            return getattr(current, name)
        return owner if name in ("values", "real") else BoundMethod(owner, name)
    if isinstance(current, SymbolicList | SymbolicSequence):
        return BoundMethod(owner, name)
    descriptor = inspect.getattr_static(type(current), name, None)
    if isinstance(descriptor, property) and descriptor.fget and not _is_library_instance(current):
        return walker.call_function(descriptor.fget, [owner], {})
    if inspect.isclass(current) and (written := _find_class_attribute(walker, current, name)) is not UNBOUND:
        return written
    if isinstance(current, SourceDefinedObject) and current._is_open and not hasattr(current, name):
        return OpaqueValue(
            OpaqueExpr(
                name, *walker.heap.collect_dependencies(walker.heap.get_slot(current, BASE_INIT_ARGUMENTS, None)).args
            ),
            [owner],
        )
    value = (
        getattr(current, name)
        if (written := _find_class_attribute(walker, type(current), name)) is UNBOUND
        else written
    )
    has_rules = isinstance(current, (*_PURE_RECEIVERS, list, dict, set, Distribution)) or is_pandas(current)
    is_method = isinstance(value, types.BuiltinMethodType | types.MethodType)
    return (
        BoundMethod(owner, name)
        if is_method and has_rules and (_is_library_instance(current) or name in dir(tuple))
        else value
    )


def _find_class_attribute(walker: Walker, cls: type, name: str) -> Any:
    return next((value for base in cls.__mro__ if (value := walker.heap.get_slot(base, name)) is not UNBOUND), UNBOUND)


def _is_library_instance(value: object) -> bool:
    return not isinstance(value, SourceDefinedObject) and type(value).__module__.partition(".")[0] in (
        "builtins",
        "collections",
        "numpy",
        "pandas",
        "scipy",
        "sitegraph",
    )


def call_method(walker: Walker, method: BoundMethod, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    receiver = method.receiver
    name = method.name
    current = walker.heap.get_contents(receiver)
    if isinstance(current, list | SymbolicList | dict | set):
        return _call_container_method(walker, receiver, current, name, args, kwargs)
    if name == "fill" and is_array(receiver):
        return write_array(walker, receiver, ..., *args)
    if (
        (name in WRITING_METHODS and not (is_pandas(current) and name == "add"))
        or "out" in kwargs
        or kwargs.get("inplace")
    ):
        raise UnsupportedError(f"`{name}`, which changes its object or is random")

    if not walker.policy.has_concrete_inputs and isinstance(current, np.ndarray):
        current = as_tensor(current)  # the method then uses its numpy function and that function's size limits

    def _invoke_method(owner: Any, *positional: Any, **keywords: Any) -> Any:
        if not walker.policy.has_concrete_inputs and not isinstance(owner, str | tuple | Distribution):
            raise UnsupportedError(f"the method `{name}`")
        result = getattr(owner, name)(*positional, **keywords)
        return materialize_iterator(result) if hasattr(result, "__next__") else result

    if isinstance(current, Distribution):
        if any(isinstance(reached, OpaqueValue) for reached in walker.heap.iter_reachable(current, args)):
            return OpaqueValue(walker.heap.collect_dependencies(current, args, kwargs, label=name))
        return apply_pure(walker, _invoke_method, [receiver, *args], kwargs, rule=_invoke_method)
    if isinstance(current, Tensor | np.ndarray) and not isinstance(current, np.ma.MaskedArray):
        if name in ("reshape", "transpose") and len(args) > 1:
            args = [tuple(args)]
        if name == "tolist" and isinstance(current, Tensor):
            return get_item(
                walker,
                SymbolicSequence(len(current), lambda position: get_item(walker, receiver, position), (receiver,)),
                slice(None),
            )
        if name == "item" and isinstance(current, Tensor):
            if args:
                raise UnsupportedError("`item` with an index")
            return unwrap_constant(set_reference_type(reshape(current, ()), PYTHON))
        if (
            isinstance(current, Tensor)
            and name != "flatten"
            and (function := _ARRAY_METHODS.get(name) or getattr(np, name, None))
        ):
            return apply_pure(walker, function, [receiver, *args], kwargs)

    def apply_tensor_rule(*positional: Any, **keywords: Any) -> Any:
        function = _ARRAY_METHODS.get(name) or getattr(np, name, None)
        if function not in TENSOR_RULES or (is_pandas(current) and name != "dot"):
            raise UnsupportedError(f"the method `{name}` with a value that is not known in advance")
        return call_rule(function, positional, keywords)

    return apply_pure(walker, _invoke_method, [receiver, *args], kwargs, rule=apply_tensor_rule)


def _is_assigned_to_name(walker: Walker) -> bool:
    statement = walker.control.statement
    return (
        isinstance(statement, cst.Assign)
        and statement.value is walker.control.node
        and isinstance(statement.targets[0].target, cst.Name)
    )


def _call_container_method(
    walker: Walker, owner: Any, current: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if name == "append":
        return append_item(walker, owner, *args)
    if name == "extend":
        items = list(iter_items(walker, *args))
        if isinstance(current, list):
            if len(current) + len(items) > walker.policy.max_array_size:
                raise resource_limits.SizeLimitError
            return mutate_contents(walker, owner, lambda contents: contents.extend(items))
        for item in items:
            append_item(walker, owner, item)
        return None
    if isinstance(current, SymbolicList):
        if name == "copy":
            return create_list(walker, current)
        walker.heap.set_slot(owner, None, current := list(iter_items(walker, owner)))
    if name in ("keys", "values", "items"):
        if _is_assigned_to_name(walker):
            raise UnsupportedError("a dictionary view that is assigned to a variable")
        return create_list(walker, list(getattr(current, name)()))
    if name == "copy":
        return walker.heap.register_object(current.copy())
    if name == "get" and isinstance(args[0], Tensor | PhiValue):
        return apply_pure(walker, dict.get, [owner, *args])
    # These methods do not inspect the items, so only their first argument, a key, must be concrete.
    if name in ("get", "pop", "insert", "setdefault", "reverse", "clear", "popitem", "update"):
        key_args = (
            [walker.heap.get_contents(args[0]) if name == "update" else walker.heap.to_concrete(args[0])]
            if args
            else []
        )
        if name == "update" and not all(isinstance(source, dict | list | tuple | set) for source in key_args):
            raise UnsupportedError("an update from this object")
        if name == "get":
            return current.get(*key_args, *args[1:])
        return mutate_contents(walker, owner, lambda contents: getattr(contents, name)(*key_args, *args[1:], **kwargs))
    if name in WRITING_METHODS:
        walker.heap.to_concrete(owner)
        positional, keywords = walker.heap.to_concrete(list(args)), walker.heap.to_concrete(dict(kwargs))
        walker.policy.check_call_size(sorted, [current, positional], keywords)
        return mutate_contents(walker, owner, lambda contents: getattr(contents, name)(*positional, **keywords))
    return apply_pure(walker, getattr(type(current), name), [owner, *args], kwargs)
