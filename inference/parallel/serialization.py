"""Pickles a call for another process, including the user's code, and pickles its result.

The user's modules are pickled by value, in their current state: a worker may lack them, or hold other values of their
globals. Their source text is included, since the walker reads it and errors quote it.
"""

import annotationlib
import copyreg
import io
import linecache
import pickle
import sys
import threading
import types
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import cloudpickle

from ...analyzer.walker.purity import is_declared_pure, pure
from ...runtime.errors import Error
from ...runtime.model import Model, Program, read_source_lines
from ...runtime.sources import is_installed

_MODEL_ATTRIBUTES = ("function", "expect", "source", "__name__", "__qualname__", "__module__", "__doc__", "__wrapped__")
_registry_lock = threading.RLock()


def _is_user_module(module: Any) -> bool:
    file = getattr(module, "__file__", None) or ""
    is_sitegraph = module.__name__.partition(".")[0] == "sitegraph"
    return file.endswith(".py") and not is_sitegraph and not is_installed(file)


def _resolve_annotations(function: types.FunctionType) -> None:
    """Replace unresolvable annotations by strings: cloudpickle evaluates them, and fails on type-checking imports."""
    try:
        annotationlib.get_annotations(function)
    except NameError:
        function.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, by_value: ExitStack | None) -> None:
        super().__init__(file)
        self._by_value = by_value
        self.sources: dict[str, list[str]] = {}
        self.originals: list[Any] = []
        """The objects that the result may refer to, which must be returned by identity and not as copies."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType) and not self.sources.get(value.co_filename):
            self.sources[value.co_filename] = read_source_lines(value)
        if isinstance(value, types.FunctionType | type | Model | Program) or (
            callable(value) and is_declared_pure(value)
        ):
            self.originals.append(value)
        if isinstance(value, types.FunctionType):
            _resolve_annotations(value)
        if isinstance(value, Model):
            self.sources.update(value.source)
            state = {name: value for name, value in vars(value).items() if name in _MODEL_ATTRIBUTES}
            return copyreg.__newobj__, (Model,), state  # type: ignore[attr-defined]
        if isinstance(value, types.FunctionType | type):
            self._send_by_value(sys.modules.get(value.__module__))
        elif isinstance(value, types.ModuleType):
            self._send_by_value(sys.modules.get(value.__name__))
        return super().reducer_override(value)

    def _send_by_value(self, module: types.ModuleType | None) -> None:
        if self._by_value is None or module is None or not _is_user_module(module):
            return
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._by_value.callback(cloudpickle.unregister_pickle_by_value, module)


def _pickle_call(call: object, by_value: ExitStack | None) -> tuple[bytes, list[Any]]:
    pickler = _CallPickler(file := io.BytesIO(), by_value)
    pickler.dump(call)
    originals = list(pickler.originals)
    pickler.dump((originals, [value for value in originals if is_declared_pure(value)], dict(pickler.sources)))
    return file.getvalue(), originals


def serialize_call(call: object) -> tuple[bytes, list[Any]]:
    """Return the pickled `call`, and the originals that `deserialize_result` needs."""
    try:
        with _registry_lock, ExitStack() as by_value:
            return _pickle_call(call, by_value)
    except Exception:
        pass  # a module that holds a lock or a connection must be imported where it is used
    try:
        return _pickle_call(call, None)
    except Exception as error:
        raise Error(f"the model or its inputs cannot be pickled for the executor's workers: {error}") from error


def deserialize_call(payload: bytes) -> tuple[Any, list[Any]]:
    """Return the call in `payload`, and the copies of its originals."""
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    try:
        call = unpickler.load()
        (copies, declared, sources) = unpickler.load()
    except (ImportError, AttributeError) as error:
        raise Error(f"a worker of the executor cannot import a dependency of the model: {error}") from error
    for function in declared:
        pure(function)
    for file, lines in sources.items():
        if lines and linecache.getlines(file) != lines:
            linecache.cache[file] = (0, None, lines, file)  # Without an mtime, it is not checked against the disk.
    return call, copies


def serialize_result(result: object, copies: Sequence[Any]) -> bytes:
    indices = {id(copy): index for index, copy in enumerate(copies)}

    class ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            return indices.get(id(value))

    ResultPickler(file := io.BytesIO()).dump(result)
    return file.getvalue()


def deserialize_result(payload: bytes, originals: Sequence[Any]) -> Any:
    class ResultUnpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return originals[index]

    return ResultUnpickler(io.BytesIO(payload)).load()
