"""Distinguishes missing data from a NaN that arithmetic produced.

NaNs in the inputs get a mark in their payload bits, which arithmetic propagates, so the missing entries of `np.log(y)`
are distinct from the results for negative entries. An unmarked NaN counts as missing only if it has the bits of
`np.nan` and the model's source refers to NaN or its inputs could not be marked.
"""

import contextlib
import inspect
import math
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .array_types import Operand
from .distributions.base import as_float_array, describe_entry
from .errors import Error

_MARKED_NAN_BITS = np.uint64(0x7FF8_DEAD_0000_0000)
_DEFAULT_NAN_BITS = np.float64(np.nan).view(np.uint64)
_MAGNITUDE_MASK = np.uint64(2**63 - 1)
_MARK_MASK = np.uint64(0x7FFF_FFFF_0000_0000)
MISSING = float(_MARKED_NAN_BITS.view(np.float64))
MISSING_BOOL, MISSING_INT = (float((_MARKED_NAN_BITS | np.uint64(bit)).view(np.float64)) for bit in (2**31, 2**30))
"""Missing entries of float arrays that stand for booleans and for integers."""
MISSING_CODE_HINT = "if -1 is the code of a missing category, replace it by NaN"


def has_payload(values: Operand, marker: float) -> bool:
    bits = np.asarray(values, np.float64).view(np.uint64)
    return bool(((bits & _MAGNITUDE_MASK) == np.float64(marker).view(np.uint64)).any())


def is_pandas_instance(value: object, *class_names: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, class_name) for class_name in class_names))


def has_missing_values(value: Any, depth: int = 4) -> bool:
    """Whether `value` contains NaN, None or a masked entry, within `depth` levels of containers."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return bool(np.ma.is_masked(value) or (value.dtype.kind == "f" and np.isnan(value).any()))
    if is_pandas_instance(value, "Series", "DataFrame", "Categorical"):
        return bool(np.asarray(value.isna()).any())
    if value is getattr(sys.modules.get("pandas"), "NA", NotImplemented):
        return True
    if depth == 0 or callable(value) or isinstance(value, types.ModuleType):
        return False
    if isinstance(value, list | tuple | np.ndarray):
        items = value.flat if isinstance(value, np.ndarray) else value
        return any(item is None or has_missing_values(item, depth - 1) for item in items)
    attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return any(has_missing_values(item, depth - 1) for item in attributes.values())


def mark_missing_inputs(inputs: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Marks the NaNs of freshly copied `inputs`. Also returns whether some missing value could not be marked."""
    has_unmarked = False

    def mark_value(value: Any) -> Any:
        nonlocal has_unmarked
        if value is not None and not has_missing_values(value):
            return value
        if isinstance(value, float):
            return type(value)(MISSING)
        if type(value) is np.ndarray and value.dtype in (np.float64, np.float32):
            value[np.isnan(value)] = MISSING
        elif type(value) is np.ma.MaskedArray and value.dtype == np.float64:  # for functions that drop the mask
            value.data[np.ma.getmaskarray(value) | np.isnan(value.data)] = MISSING
            has_unmarked = True
        elif type(value) is list:
            value[:] = map(mark_value, value)
        elif type(value) is tuple:
            return tuple(map(mark_value, value))
        elif type(value) is dict:
            value.update({key: mark_value(item) for key, item in value.items()})
        elif is_pandas_instance(value, "Series") and value.dtype == np.float64:
            return type(value)(mark_value(value.to_numpy(copy=True)), index=value.index, name=value.name)
        elif is_pandas_instance(value, "DataFrame"):
            for column_index in range(value.shape[1]):
                value.isetitem(column_index, mark_value(value.iloc[:, column_index]))
        else:
            has_unmarked = True
        return value

    return {name: value if value is None else mark_value(value) for name, value in inputs.items()}, has_unmarked


def iter_named_values(function: Any, visited_ids: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The code, globals and closure variables of `function` and of the user-defined functions that it references."""
    visited_ids = set() if visited_ids is None else visited_ids
    function = inspect.unwrap(getattr(function, "func", function))
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or id(function) in visited_ids:
        return
    visited_ids.add(id(function))
    yield function.__name__, function.__code__
    identifiers = dict.fromkeys(iter_code_names(function.__code__))
    named_values = [
        (identifier, function.__globals__[identifier])
        for identifier in identifiers
        if identifier in function.__globals__
    ]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    named_values += [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
    modules = [owner for _, owner in named_values if inspect.ismodule(owner) and is_user_defined(owner)]
    named_values += [(identifier, vars(owner).get(identifier)) for owner in modules for identifier in identifiers]
    for name, value in named_values:
        yield from (
            iter_named_values(value, visited_ids) if callable(value) and is_user_defined(value) else [(name, value)]
        )


def has_nan_reference(function: Any) -> bool:
    """Whether `function`, or one that it references, names NaN or reads a global with missing values."""
    return any(
        any(identifier.lower() == "nan" for identifier in iter_code_names(value))
        if isinstance(value, types.CodeType)
        else has_missing_values(value)
        for _, value in iter_named_values(function)
    )


def is_user_defined(value: object) -> bool:
    """Whether `value` is defined outside the numerical libraries, whose NaNs are computed results."""
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
    return module.partition(".")[0] not in {"numpy", "scipy", "pandas", "sitegraph", "math"}


def iter_code_names(code: types.CodeType) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iter_code_names(constant)
        elif isinstance(constant, str):
            yield constant


def as_observed_array(value: Any) -> Operand:
    """An observed value as floats, with None and masked entries as marked NaNs."""
    try:
        if isinstance(value, (float, int, np.number)):
            return as_float_array(value)
        if isinstance(value, np.ma.MaskedArray):
            return np.where(np.ma.getmaskarray(value), MISSING, as_observed_array(value.data))[()]
        if is_pandas_instance(value, "Series", "DataFrame") and np.any(value.dtypes != np.float64):
            value = value.astype(object).where(value.notna(), MISSING)
        if (array := np.asarray(value)).dtype != object:
            return as_float_array(value)
        pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
        entries = [
            MISSING if entry is None or entry is pandas_na or entry is np.ma.masked else entry for entry in array.flat
        ]
        return as_float_array(entries).reshape(array.shape)[()]
    except (TypeError, ValueError) as error:
        raise Error(f"the observed value is not numeric: {error}") from None


def compute_missing_mask(values: Operand, unmarked_nan_is_missing: bool) -> Operand:
    bits = np.asarray(values).view(np.uint64)
    return ((bits & _MARK_MASK) == _MARKED_NAN_BITS) | ((bits == _DEFAULT_NAN_BITS) & unmarked_nan_is_missing)


def can_unmarked_nan_be_missing(inputs: Mapping[str, Any]) -> bool:
    """Whether an unmarked NaN may come from `inputs`, since a few functions, such as `np.tanh`, drop the mark.

    That is evidence only where the processor's default NaN, from 0 · ∞, has other bits: on x86, but not on ARM.
    """
    return np.float64(0.0 * math.inf).view(np.uint64) != _DEFAULT_NAN_BITS and any(
        map(has_missing_values, inputs.values())
    )


def annotate_missing_inputs(error: Error, inputs: Mapping[str, Any]) -> Error:
    """Adds the missing entries of `inputs` to an `error` about a NaN, since a missing predictor is the usual cause."""
    headline, _, details = str(error).partition("\n")
    if "NaN" not in headline and "nan" not in headline:
        return error
    for name, value in inputs.items():
        if has_missing_values(value):
            with contextlib.suppress(Error):
                array = as_observed_array(value)
                headline += f"; the input `{name}` has {describe_entry(array, np.isnan(array))}"
    return Error(f"{headline}\n{details}".strip())
