"""Widens narrow integer inputs, and finds the data that need instrumented execution."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .missing_data import is_pandas_instance

_SCALAR_TYPES = frozenset({int, float, bool, str, type(None), np.float64, np.int64})


def is_narrow_integer(value: Any) -> bool:
    """Whether `value` is an array, scalar or Series of an integer dtype other than int64, whose values fit in
    int64.
    """
    if not isinstance(value, np.ndarray | np.integer) and not is_pandas_instance(value, "Series"):
        return False
    dtype = value.dtype
    if dtype.kind not in "iu" or (dtype.kind == "i" and dtype.itemsize == 8):
        return False
    return dtype.itemsize < 8 or not (value >= 2**63).any()


def widen_integer(value: Any) -> Any:
    if not is_narrow_integer(value):
        return value
    return value.astype(np.int64 if isinstance(value.dtype, np.dtype) else "Int64")


def widen_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """Freshly copied `inputs`, with int64 for narrow integers. Containers are modified in place."""
    memo: dict[int, tuple[Any, Any]] = {}

    def widen_value(value: Any) -> Any:
        if type(value) in _SCALAR_TYPES:
            return value
        if id(value) in memo:
            return memo[id(value)][1]
        memo[id(value)] = value, widen_integer(value)
        if type(value) is list:
            value[:] = map(widen_value, value)
        elif type(value) is tuple:
            memo[id(value)] = value, tuple(map(widen_value, value))
        elif type(value) is dict:
            value.update({key: widen_value(item) for key, item in value.items()})
        elif is_pandas_instance(value, "DataFrame"):
            for index in range(value.shape[1]):
                if is_narrow_integer(column := value.iloc[:, index]):
                    value.isetitem(index, widen_integer(column))
        return memo[id(value)][1]

    return {name: widen_value(value) for name, value in inputs.items()}


def iter_columns(value: Any, depth: int = 4) -> Iterator[Any]:
    """The arrays, Series, numpy scalars and flat sequences that `value` is or holds."""
    if is_pandas_instance(value, "DataFrame"):
        yield from (column for _, column in value.items())
    elif (
        isinstance(value, np.ndarray | np.generic)
        or is_pandas_instance(value, "Series", "Categorical")
        or (isinstance(value, list | tuple) and _SCALAR_TYPES.issuperset(map(type, value)))
    ):
        yield value
    elif depth and not callable(value) and not isinstance(value, type(np)):
        attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for item in value if isinstance(value, list | tuple) else attributes.values():
            yield from iter_columns(item, depth - 1)


def has_missing_code(column: Any) -> bool:
    """Whether `column` holds integers whose minimum is -1, as the codes of a categorical with a missing label do."""
    if isinstance(column, list | tuple):
        return all(type(item) in (int, np.int64) for item in column) and min(column, default=0) == -1
    return bool(column.ndim and column.size and column.dtype.kind == "i" and (column.min() == -1) is np.True_)


def has_nonpositive_integer(column: Any) -> bool:
    """Whether `column` holds integers, of which one is not a valid 1-based code."""
    if isinstance(column, list | tuple):
        return all(type(item) in (int, np.int64) for item in column) and min(column, default=1) < 1
    return bool(column.ndim and column.size and column.dtype.kind in "iu" and (column.min() < 1) is np.True_)


def is_column_vector(value: Any) -> bool:
    """Whether `value` is an array or a DataFrame of shape (N, 1) with N > 1."""
    is_array = isinstance(value, np.ndarray) or is_pandas_instance(value, "DataFrame")
    return is_array and value.shape[1:] == (1,) and len(value) > 1


def find_nullable_types(column: Any) -> tuple[type, ...]:
    """The types that a None in `column` stands for."""
    if not isinstance(column, list | tuple) and column.dtype != object:
        return ()
    types = set(map(type, np.asarray(column, object).flat))
    return () if type(None) not in types else (str,) if str in types else (int, float, np.number)
