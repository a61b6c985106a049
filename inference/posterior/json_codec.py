"""Steered states and world descriptors as JSON. Nothing is pickled, so opening a file runs no code."""

import json
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...analyzer.walker.purity import is_library
from ...runtime.array_types import NumpyArray

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque, bytes, bytearray)}


class ObjectEncoder:
    def __init__(self) -> None:
        self.lossy_type_names: set[str] = set()
        """The names of the types that were encoded only as their `repr`."""
        self._active_ids: set[int] = set()

    def __call__(self, value: Any) -> NumpyArray:
        """Encode `value` as an array of JSON bytes."""
        return np.frombuffer(json.dumps(self._encode_value(value), separators=(",", ":")).encode(), np.uint8)

    def _encode_value(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) in self._active_ids:  # a reference cycle
            return self._encode_as_repr(value)
        self._active_ids.add(id(value))
        encoded = self._encode_container(value)
        self._active_ids.remove(id(value))
        return encoded

    def _encode_container(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._encode_value, value))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufUO" and not np.ma.is_masked(value):
            return {"array": [self._encode_value(value.ravel().tolist()), value.dtype.str, value.shape]}
        if isinstance(value, Mapping):
            return {"dict": [[self._encode_value(key), self._encode_value(item)] for key, item in value.items()]}
        if name := next(
            (name for name, collection_type in _COLLECTIONS.items() if isinstance(value, collection_type)), None
        ):
            return {name: list(map(self._encode_value, value))}
        if isinstance(value, SimpleNamespace) or not is_library(type(value)):
            state = object.__getstate__(value)
            state_dicts = state if isinstance(state, tuple) else (state,)
            return {
                "object": [
                    [key, self._encode_value(item)]
                    for state_dict in state_dicts
                    for key, item in (state_dict or {}).items()
                ]
            }
        return self._encode_as_repr(value)

    def _encode_as_repr(self, value: Any) -> str:
        self.lossy_type_names.add(type(value).__name__)
        return repr(value)


def decode_objects(stored: NumpyArray) -> Any:
    """Decode the JSON bytes in `stored`. An instance of a user's class becomes a namespace with its attributes."""
    return json.loads(stored.astype(np.uint8).tobytes(), object_hook=_decode_tagged_object)


def _decode_tagged_object(tagged: dict[str, Any]) -> Any:
    ((tag, items),) = tagged.items()
    if tag == "array":
        elements, dtype, shape = items
        return np.fromiter(elements, dtype, len(elements)).reshape(shape)
    if tag == "object":
        return _HashableNamespace(**dict(items))
    return dict(items) if tag == "dict" else _COLLECTIONS[tag](items)


class _HashableNamespace(SimpleNamespace):
    """A namespace that can be a dict key, like the instance that it replaces."""

    __hash__ = object.__hash__  # type: ignore[assignment]
