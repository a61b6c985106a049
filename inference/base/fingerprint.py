"""Computes a cache key that two programs share only if they are equivalent.

The key covers the inputs, the code, and every object that the code references. It is conservative: a program that
references anything not known to be plain data or a pure function, such as a file, a clock or a module passed as a
value, has no key.
"""

import builtins
import collections
import dataclasses
import dis
import functools
import hashlib
import inspect
import io
import pickle
import re
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from ...analyzer.walker import purity
from ...analyzer.walker.abstract_values import is_pandas
from ...analyzer.walker.builtins import BUILTIN_RULES, PURE_BUILTINS
from ...analyzer.walker.heap import has_only_primitives
from ...runtime.model import Model, Program

_MAX_HASHED_BYTES = 2**26
"""With more data, inference takes far longer than planning, and a cache entry would use much memory."""
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_MAPPING_TYPES = (dict, collections.OrderedDict)
_PURE_CALLABLES = {
    *PURE_BUILTINS,
    *purity.REARRANGING_ITERATORS,
    object,
    super,
    tuple,
    dict,
    list,
    str,
    functools.partial,
}
_GENERATED_METHOD_PREFIXES = ("__create_fn__.", "<lambda>")
"""The qualified-name prefixes of the methods that `dataclass` and `namedtuple` generate."""
_INTROSPECTION_PATTERN = re.compile(r"__(?!(init|post_init|class|call|main)__)\w+__")
"""Matches attributes such as `__globals__` and `__subclasses__`, which reach objects that no key covers."""
_UNBOUND = object()


class _UnhashableDependencyError(Exception):
    """The program may depend on something that no key can cover."""


def compute_fingerprint(program: Program) -> Hashable | None:
    hasher = _hash_value((program.model, dict(program.args), program.unmarked_nan_is_missing))
    return (hasher.digest.digest(), tuple(hasher.identity_keys)) if hasher else None


def compute_code_digest(program: Program) -> bytes | None:
    """Hash the code and the objects that it references. Return None if they are unhashable or all from libraries."""
    hasher = _hash_value([program.model, *filter(callable, program.args.values())])
    return hasher.digest.digest() if hasher and hasher.references_user_object else None


def compute_value_digest(value: object) -> bytes | None:
    hasher = _hash_value(value)
    return hasher.digest.digest() if hasher else None


def _hash_value(value: object) -> _Hasher | None:
    hasher = _Hasher()
    try:
        hasher.add_value(value)
    except _UnhashableDependencyError, RecursionError, pickle.PicklingError:
        return None
    return hasher


class _IdentityKey:
    """Compares `value` by identity, and holds a reference so that its `id` is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and other.value is self.value


class _TablePickler(pickle.Pickler):
    """Collects the user's functions and classes, since a pickle contains only their names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.user_callables: list[object] = []

    def reducer_override(self, value: object) -> Any:
        if callable(value) and not purity.is_library(value):
            self.user_callables.append(value)
        return NotImplemented


class _Hasher:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.size = 0
        self.identity_keys: list[_IdentityKey] = []
        self.references_user_object = False
        self._visited_objects: dict[int, tuple[int, object]] = {}

    def _write_values(self, *values: object) -> None:
        self._count_bytes(len(text := pickle.dumps(values)))
        self.digest.update(text)

    def _count_bytes(self, size: int) -> None:
        self.size += size
        if self.size > _MAX_HASHED_BYTES:
            raise _UnhashableDependencyError

    def add_value(self, value: Any) -> None:
        value_type = type(value)
        if value_type in _SCALAR_TYPES or (isinstance(value, np.generic | np.dtype) and not isinstance(value, np.void)):
            return self._write_values(value)
        if (
            id(value) in self._visited_objects
        ):  # Aliasing is part of the key, since a write is visible through each alias.
            return self._write_values("again", self._visited_objects[id(value)][0])
        self._visited_objects[id(value)] = len(self._visited_objects), value
        if value_type is np.ndarray and value.dtype.kind in "biufUS":
            self._write_values(value.dtype.str, value.shape, value.strides)
            self._count_bytes(value.nbytes)
            self.digest.update(value.ravel("K").view(np.uint8).data if value.nbytes else b"")
        elif value_type is np.ndarray:
            self._add_items((str(value.dtype), value.shape), value.ravel().tolist())
        elif value_type in (list, tuple, set, frozenset):
            self._add_items(value_type.__name__, list(value))
        elif value_type in _MAPPING_TYPES:
            self._add_items(value_type.__name__, [*value, *value.values()])
        elif value_type is slice:
            self._add_items("slice", [value.start, value.stop, value.step])
        elif value_type is np.ma.MaskedArray:
            self._add_items("masked", [value.data, value.mask, value.fill_value])
        elif is_pandas(value):
            self._add_table(value)
        else:
            self._add_object(value)

    def _add_items(self, label: object, items: list[Any]) -> None:
        if has_only_primitives(items):
            return self._write_values(label, items)
        self._write_values(label, len(items))
        for item in items:
            self.add_value(item)

    def _add_table(self, table: Any) -> None:
        self._count_bytes(getattr(table, "size", 0))
        pickler = _TablePickler(file := io.BytesIO())
        try:
            pickler.dump(table)
        except TypeError, AttributeError:  # it holds an object that cannot be pickled
            raise _UnhashableDependencyError from None
        self._add_items(file.getvalue(), [*pickler.user_callables, _get_user_attributes(table)])

    def _add_identity(self, value: object) -> None:
        self._write_values(
            "pinned", _serialize_code(value) if isinstance(value, types.CodeType) else getattr(value, "__name__", "")
        )
        self.identity_keys.append(_IdentityKey(value))

    def _add_object(self, value: Any) -> None:
        value_type = type(value)
        if value_type is Model:
            self._add_items("model", [value.function, _get_user_attributes(value, "function", "source")])
        elif value_type is functools.partial:
            self._add_items("partial", [value.func, value.args, value.keywords, vars(value)])
        elif value_type is types.MethodType:
            self._add_items("method", [value.__func__, value.__self__])
        elif value_type in (staticmethod, classmethod):
            self._add_items(value_type.__name__, [value.__func__])
        elif value_type is property:
            self._add_items("property", [value.fget, value.fset])
        elif value_type is types.SimpleNamespace:
            self._add_items("namespace", [vars(value)])
        elif value_type is types.FunctionType and not purity.is_library_module(value.__globals__.get("__name__") or ""):
            self._add_function(value)
        elif isinstance(value, type) and not purity.is_library(value):
            self._add_class(value)
        elif inspect.isroutine(value) or isinstance(value, type | np.ufunc):
            if not _is_pure_callable(value):
                raise _UnhashableDependencyError
            self._add_identity(value)
        elif _is_runtime_object(value_type) or not purity.is_library(value_type):
            items = list(value) if isinstance(value, tuple) else []
            self._add_items("instance", [value_type, object.__getstate__(value), *items])
        else:
            raise _UnhashableDependencyError

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._add_identity(function)
        self._add_identity(code)
        attributes = {name: value for name, value in vars(function).items() if name != "__signature__"}
        self._add_items(purity.is_declared_pure(function), [function.__defaults__, function.__kwdefaults__, attributes])
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, attribute_path in _find_read_variables(code):
            if is_global:
                value = function.__globals__.get(name, vars(builtins).get(name, _UNBOUND))
            elif name in cells:
                value = _UNBOUND if cells[name] == types.CellType() else cells[name].cell_contents
            else:
                continue
            self.references_user_object |= not _is_library_object(value)
            for attribute in attribute_path:
                if not isinstance(value, types.ModuleType):
                    break
                value = getattr(value, attribute, _UNBOUND)
            self.add_value(value) if value is not _UNBOUND else self._write_values("unbound", name)

    def _add_class(self, value_type: type) -> None:
        self._add_identity(value_type)
        if type(value_type) is not type:
            raise _UnhashableDependencyError
        for base in value_type.__bases__:
            if purity.is_library(base) and base not in (object, tuple) and not _is_runtime_object(base):
                raise _UnhashableDependencyError  # its instances hold more than their attributes
            self.add_value(base)
        for name, member in vars(value_type).items():
            if not _is_generated(value_type, name, member):
                self._add_items(name, [member])
        for field in dataclasses.fields(value_type) if dataclasses.is_dataclass(value_type) else ():
            if field.default_factory is not dataclasses.MISSING:
                self.add_value(field.default_factory)


def _serialize_code(code: types.CodeType) -> list[object]:
    constants = (
        _serialize_code(constant) if isinstance(constant, types.CodeType) else repr(constant)
        for constant in code.co_consts
    )
    return [code.co_code, " ".join(code.co_names), *constants]


def _get_user_attributes(value: object, *excluded_names: str) -> dict[str, Any]:
    """Return the public attributes that a user may have set on the library object `value`."""
    attributes = getattr(value, "__dict__", {})
    return {name: item for name, item in attributes.items() if not name.startswith("_") and name not in excluded_names}


def _is_library_object(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return purity.is_library_module(value.__name__)
    return (inspect.isroutine(value) or isinstance(value, type | np.ufunc)) and purity.is_library(value)


def _is_runtime_object(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("sitegraph.runtime.")


def _is_pure_callable(value: Any) -> bool:
    owner = getattr(value, "__self__", None)
    if not isinstance(owner, types.ModuleType | np.ufunc | None):  # a method, whose object may change
        return False
    if isinstance(value, type) and issubclass(value, BaseException):
        return True
    if purity.is_declared_pure(
        value
    ):  # Declared purity holds within one run; the wrapped state may change between runs.
        return isinstance(value, types.BuiltinFunctionType)
    return value in _PURE_CALLABLES or value in BUILTIN_RULES or _is_runtime_object(value) or purity.is_pure(value)


def _is_generated(value_type: type, name: str, member: Any) -> bool:
    """Whether Python, `dataclass` or `namedtuple` derived `member` from the rest of the class."""
    if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
        return True
    if issubclass(value_type, tuple) and name in (*getattr(value_type, "_fields", ()), "_make", "_replace", "_asdict"):
        return True
    if name == "__annotate_func__":
        return True
    if not name.startswith("__"):
        return False
    function = inspect.unwrap(getattr(member, "__func__", member))
    if not isinstance(function, types.FunctionType):
        return not callable(member)
    code = function.__code__
    generator_files = (collections.__file__, dataclasses.__file__)
    return code.co_filename in generator_files or (
        code.co_filename == "<string>" and code.co_qualname.startswith(_GENERATED_METHOD_PREFIXES)
    )


@functools.lru_cache(maxsize=512)
def _find_read_variables(code: types.CodeType) -> list[tuple[bool, str, tuple[str, ...]]]:
    """Return (is global, name, attribute path) for each global or closure variable that `code` reads, as in
    `np.exp`.
    """
    reads: list[tuple[bool, str, tuple[str, ...]]] = []
    is_in_attribute_chain = False
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        name = instruction.argval
        is_introspection = (
            operation in ("LOAD_ATTR", "LOAD_CONST")
            and isinstance(name, str)
            and _INTROSPECTION_PATTERN.fullmatch(name)
        )
        if operation == "IMPORT_NAME" or is_introspection:
            raise _UnhashableDependencyError
        if is_in_attribute_chain and operation == "LOAD_ATTR":
            reads[-1] = (*reads[-1][:2], (*reads[-1][2], name))
        elif operation != "EXTENDED_ARG" and (
            is_in_attribute_chain := operation.startswith("LOAD")
            and operation.endswith(("GLOBAL", "GLOBALS", "NAME", "DEREF"))
        ):
            reads.append((not operation.endswith("DEREF"), name, ()))
    nested = [
        read
        for constant in code.co_consts
        if isinstance(constant, types.CodeType)
        for read in _find_read_variables(constant)
    ]
    return list(dict.fromkeys(reads + nested))
