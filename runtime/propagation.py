"""Versions of the operations that would turn a missing entry into data, such as `>`, `np.where` and `astype(int)`.

A boolean or integer result with missing entries is a float array, whose NaN payload records the dtype that it stands
for. It gets that dtype back once an index has selected only present entries.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from .array_types import Operand
from .errors import Error
from .missing_data import MISSING, MISSING_BOOL, MISSING_INT, compute_missing_mask, has_payload, is_pandas_instance

type Function = Callable[..., Any]
MISSING_DATA_HINT = "drop or fill the missing entries first, or test for them with np.isnan"
_LOGICAL: dict[Any, Function] = {
    **dict.fromkeys((operator.and_, operator.iand, np.bitwise_and, np.logical_and), np.logical_and),
    **dict.fromkeys((operator.or_, operator.ior, np.bitwise_or, np.logical_or), np.logical_or),
    **dict.fromkeys((operator.xor, operator.ixor, np.bitwise_xor, np.logical_xor), np.logical_xor),
    **dict.fromkeys((operator.invert, np.invert, np.logical_not), np.logical_not),
}
_EQUALITIES = (operator.eq, operator.ne, np.equal, np.not_equal)
_NAN_AWARE_UFUNCS = (np.isnan, np.isfinite, np.isinf, np.fmax, np.fmin)
_NAN_AWARE_MATH = (math.isnan, math.isfinite, math.isinf)
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)
_CASTS = (int, bool, round, np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
_MASK_READERS = (np.nonzero, np.flatnonzero, np.argwhere, np.compress, np.extract)


@dataclass(frozen=True)
class Propagation:
    """The rules for one program. A `None` counts as missing in a comparison with an instance of `nullable_types`."""

    unmarked_nan_is_missing: bool
    nullable_types: tuple[type, ...] = ()

    def find_missing(self, value: Any) -> Operand | None:
        """A boolean mask of the missing entries of `value`, or None if there are none."""
        if isinstance(value, float | np.floating):
            mask = value != value and compute_missing_mask(np.float64(value), self.unmarked_nan_is_missing)
            return np.True_ if mask else None
        if isinstance(value, np.ma.MaskedArray):
            data_mask = self.find_missing(value.data)
            mask = np.ma.getmaskarray(value) | (data_mask is not None and data_mask)
        elif isinstance(value, np.ndarray) and value.dtype != object:
            if value.dtype.kind != "f" or not np.isnan(value).any():
                return None
            mask = compute_missing_mask(value.astype(np.float64), self.unmarked_nan_is_missing)
        elif isinstance(value, np.ndarray | list | tuple):
            try:
                entries = np.asarray(value, object)
            except ValueError, TypeError:
                return None
            mask = np.array(
                [
                    entry is None or (np.ndim(entry) == 0 and self.find_missing(entry) is not None)
                    for entry in entries.flat
                ]
            )
            mask = mask.reshape(entries.shape)
        elif is_pandas_instance(value, "Series", "DataFrame", "Categorical", "Index"):
            is_float = isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.kind == "f"
            return self.find_missing(value.to_numpy()) if is_float else _drop_empty_mask(np.asarray(value.isna()))
        else:
            return np.True_ if _is_pandas_na(value) else None
        return _drop_empty_mask(mask)

    def _find_missing_in_any(self, values: Sequence[Any]) -> Operand | None:
        masks = [mask for value in values if (mask := self.find_missing(value)) is not None]
        return reduce(np.logical_or, masks) if masks else None

    def get_rule(self, function: Any) -> Function | None:
        """The replacement for `function`, or None if it needs none."""
        try:
            rule = _RULES.get(function)
        except TypeError:  # unhashable
            return None
        if rule is None and isinstance(function, np.ufunc):
            rule = None if function.signature or function in _NAN_AWARE_UFUNCS else Propagation._apply_elementwise
        elif rule is None and (module := getattr(function, "__module__", None)) == "math":
            rule = None if function in _NAN_AWARE_MATH else Propagation._apply_to_scalars
        elif rule is None and str(module).startswith("pandas"):
            rule = _PANDAS_RULES.get(getattr(function, "__name__", ""))
        elif rule is None and str(module).startswith("scipy.stats") and not isinstance(function, type):
            rule = Propagation._restore_marks
        return rule and partial(rule, self, function)

    def get_method_rule(self, name: str) -> Function | None:
        """The replacement for a method of an array or a pandas object. Its first argument is the receiver."""
        rule = _METHOD_RULES.get(name)
        return rule and partial(rule, self, partial(_call_method, name))

    def _apply_elementwise(self, function: Function, /, *args: Any, **options: Any) -> Any:
        mask = None if "where" in options else self._find_missing_in_any(args)
        return (
            function(*args, **options)
            if mask is None
            else _mark_missing(function(*map(_as_operand, args), **options), mask)
        )

    def _apply_to_first(self, function: Function, /, *args: Any, **options: Any) -> Any:
        return _mark_missing(function(*args, **options), self.find_missing(args[0]) if args else None)

    def _restore_marks(self, function: Function, /, *args: Any, **options: Any) -> Any:
        """For a function that gives NaN for NaN, but without its payload."""
        result = function(*args, **options)
        mask = self.find_missing(args[0]) if args else None
        is_aligned = mask is not None and getattr(result, "shape", None) == mask.shape
        is_float = is_aligned and np.asarray(result).dtype.kind == "f"
        return _mark_missing(result, _drop_empty_mask(mask & np.isnan(np.asarray(result)))) if is_float else result

    def _map_entries(self, function: Function, receiver: Any, /, *args: Any, **options: Any) -> Any:
        """`map`. Booleans with missing entries are stored as floats, which pandas does not match with boolean keys."""
        if is_partial_mask(receiver):
            args = tuple(map(_convert_boolean_keys, args))
            options = {name: _convert_boolean_keys(value) for name, value in options.items()}
        return self._restore_marks(function, receiver, *args, **options)

    def replace_entries(self, receiver: Any, /, *args: Any, **options: Any) -> Any:
        """`replace_arrays`, on the booleans that the float columns of `receiver` stand for."""
        function = partial(_call_method, "replace")
        if is_pandas_instance(receiver, "DataFrame"):
            names = [name for name, column in receiver.items() if is_partial_mask(column)]
        else:
            names = [None] if is_partial_mask(receiver) else []
        if not names:
            return function(receiver, *args, **options)
        if options.get("inplace"):
            raise Error(
                "`replace` with inplace=True is unsupported for booleans with missing entries; assign its result"
            )
        if receiver.ndim == 1:
            return _convert_object_column(function(_as_object_booleans(receiver), *args, **options))
        table = receiver.copy()
        for name in names:
            table[name] = _as_object_booleans(table[name])
        table = function(table, *args, **options)
        for name in names:
            table[name] = _convert_object_column(table[name])
        return table

    def _apply_to_scalars(self, function: Function, /, *args: Any, **options: Any) -> Any:
        if options or not all(np.isscalar(arg) or arg is np.ma.masked or _is_pandas_na(arg) for arg in args):
            return function(*args, **options)
        return function(*args) if self._find_missing_in_any(args) is None else np.float64(MISSING)

    def _compare_operands(self, function: Function, left: Any, right: Any, /, *args: Any, **options: Any) -> Any:
        operands = (left, right)
        is_equality = function in _EQUALITIES
        if left is None or right is None:
            is_missing = isinstance(right if left is None else left, self.nullable_types)
            return np.float64(MISSING_BOOL) if is_missing else function(left, right, *args, **options)
        is_sequences = all(isinstance(operand, list | tuple) for operand in operands) and not isinstance(
            function, np.ufunc
        )
        if is_sequences or (mask := self._find_missing_in_any(operands)) is None:
            return function(left, right, *args, **options)
        if is_equality and (left is right or _is_same_data(left, right)):  # `y == y` is a test for NaN
            return function(left, right, *args, **options)
        return _mark_missing(function(*map(_as_operand, operands), *args, **options), mask)

    def _test_containment(self, function: Function, container: Any, item: Any) -> Any:
        is_missing = isinstance(item, float | np.floating) and self.find_missing(item) is not None
        if is_missing and isinstance(container, list | tuple | set | frozenset | range | np.ndarray):
            return np.float64(MISSING_BOOL)
        return function(container, item)

    def _apply_logical(self, function: Function, /, *args: Any, **options: Any) -> Any:
        """Three-valued logic: `False & missing` is False, and `True | missing` is True."""
        logical = _LOGICAL.get(function, function)
        if function in (operator.iand, operator.ior, operator.ixor) and type(args[0]) is np.ndarray:
            args = args[0], (_fill_missing(args[1], MISSING_BOOL) if args[0].dtype == bool else args[1])
        is_numeric = function is logical and self._find_missing_in_any(args) is not None
        if options or not (is_numeric or (any(map(_is_float, args)) and all(map(_is_truth_value, args)))):
            return function(*args, **options)
        masks = [np.False_ if (mask := self.find_missing(arg)) is None else mask for arg in args]
        truth_values = [_fill_missing(_as_operand(arg)) != 0 for arg in args]
        missing_mask = reduce(np.logical_or, masks)
        if logical in (np.logical_and, np.logical_or):
            for truth_value, mask in zip(truth_values, masks, strict=True):
                missing_mask = missing_mask & (mask | (np.asarray(truth_value) == (logical is np.logical_and)))
        return _mark_missing(logical(*truth_values), _drop_empty_mask(missing_mask))

    def _apply_arithmetic(self, function: Function, left: Any, right: Any) -> Any:
        if not (is_partial_mask(left) or is_partial_mask(right)):
            return function(left, right)
        if function in (operator.add, operator.mul) and all(_is_mask_array(operand) for operand in (left, right)):
            return self._apply_logical(np.logical_or if function is operator.add else np.logical_and, left, right)
        result = function(left, right)
        mask = self.find_missing(result) if _is_float(result) else None
        return result if mask is None else _wrap_like(result, np.where(mask, MISSING, result)[()])

    def _cast_value(self, function: Function, /, *args: Any, **options: Any) -> Any:
        if not args or (mask := self.find_missing(args[0])) is None:
            return function(*args, **options)
        value = args[0]
        if function is bool and np.ndim(value) == 0:
            return np.float64(MISSING_BOOL)
        if function is bool or isinstance(value, str):
            return function(*args, **options)
        try:
            zero_filled = np.where(mask, 0, np.asarray(value, object)).astype(np.float64)[()]
        except TypeError, ValueError:  # labels
            return function(*args, **options)
        result = function(_wrap_like(value, zero_filled), *args[1:], **options)
        if np.asarray(result).dtype.kind not in "biuf":
            return function(*args, **options)
        return _mark_missing(result, mask)

    def _convert_array(self, function: Function, /, *args: Any, **options: Any) -> Any:
        """`np.array`, `astype` and `to_numpy`, which lose missing entries by an integer dtype or by dropping a mask."""
        dtype = options.get("dtype", args[1] if len(args) > 1 else None)
        try:
            is_integral = dtype is not None and np.dtype(dtype).kind in "biu"
        except TypeError:  # a pandas dtype, which has its own missing value
            is_integral = False
        is_masked = bool(args) and isinstance(args[0], np.ma.MaskedArray)
        loses_mask = function in (np.array, np.asarray) if is_masked else is_integral
        if loses_mask and "na_value" not in options:
            return self._cast_value(function, *args, **options)
        result = function(*args, **options)
        if args and not is_masked and _is_float(result) and (not _is_float(args[0]) or dtype is not None):
            mask = self.find_missing(args[0]) if np.isnan(np.asarray(result)).any() else None
            return _mark_missing(result, mask if "na_value" not in options else None)
        return result

    def _select_where(self, function: Function, condition: Any, /, *branches: Any) -> Any:
        if not branches:
            return self._read_mask(function, condition)
        mask = self.find_missing(condition)
        branches = tuple(map(_fill_missing, branches))
        result = function(condition if mask is None else _fill_missing(_as_operand(condition)) != 0, *branches)
        return restore_dtype(_mark_missing(result, mask), *branches)

    def _select_first(self, function: Function, /, *args: Any, **options: Any) -> Any:
        """`np.select`: an entry is missing if a missing condition precedes its first true one."""
        if not args or all(self.find_missing(condition) is None for condition in args[0]):
            return function(*args, **options)
        truth_values = []
        missing_mask: Operand = np.False_
        is_unselected: Operand = np.True_
        for condition in args[0]:
            mask = np.False_ if (condition_mask := self.find_missing(condition)) is None else condition_mask
            truth_values.append(np.logical_and(np.asarray(_fill_missing(_as_operand(condition)) != 0), ~mask))
            missing_mask = missing_mask | (is_unselected & mask)
            is_unselected = is_unselected & ~truth_values[-1]
        return _mark_missing(function(truth_values, *args[1:], **options), _drop_empty_mask(missing_mask))

    def _apply_with_conditions(
        self, function: Function, value: Any, conditions: Any, /, *args: Any, **options: Any
    ) -> Any:
        """`np.piecewise`, and the `where` and `mask` methods of pandas."""
        masks = conditions if isinstance(conditions, list) and function is np.piecewise else [conditions]
        if not any(map(is_partial_mask, masks)):
            return function(value, conditions, *args, **options)
        truth_values = [mask == 1 for mask in masks]
        result = function(value, truth_values if masks is conditions else truth_values[0], *args, **options)
        return _mark_missing(result, self._find_missing_in_any(masks))

    def _search_sorted(self, function: Function, /, *args: Any, **options: Any) -> Any:
        query = args[1] if len(args) > 1 else options.get("v", options.get("value"))
        return _mark_missing(function(*args, **options), self.find_missing(query))

    def _read_mask(self, function: Function, /, *args: Any, **options: Any) -> Any:
        return function(*(arg == 1 if is_partial_mask(arg) else arg for arg in args), **options)

    def _count_truth_values(self, function: Function, /, *args: Any, **options: Any) -> Any:
        """Along an axis, a count over missing truth values is missing. A total would discard all the data."""
        args = (list(args[0]), *args[1:]) if function is sum and isinstance(args[0], Iterator) else args
        result = function(*args, **options)
        if not args or not is_partial_mask(np.asarray(args[0]) if _is_flat_list(args[0]) else args[0]):
            return result
        if np.ndim(result) == 0:
            raise Error(
                f"this counts a comparison of missing data, which is neither true nor false; {MISSING_DATA_HINT}"
            )
        return result if function is sum else self._mark_along_axis(result, args, options)

    def _mark_along_axis(self, result: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        axis = options.get(
            "axis", args[1] if len(args) > 1 else 0 if is_pandas_instance(args[0], "DataFrame") else None
        )
        mask = self.find_missing(args[0])
        assert mask is not None
        return _mark_missing(result, _drop_empty_mask(mask.any(axis=axis).reshape(np.shape(result))))

    def _find_extreme(self, function: Function, /, *args: Any, **options: Any) -> Any:
        result = function(*args, **options)
        is_affected = args and isinstance(args[0], np.ndarray) and not np.ma.isMaskedArray(args[0])
        return (
            self._mark_along_axis(result, args, options)
            if is_affected and self.find_missing(args[0]) is not None
            else result
        )

    def _reduce_truth(self, function: Function, /, *args: Any, **options: Any) -> Any:
        """`any` and `all`. Without an axis they skip missing entries, so that `(y < 0).any()` can validate data."""
        if args and function in (any, all) and isinstance(args[0], list):
            args = (np.asarray(args[0]) if _is_flat_list(args[0]) else args[0],)
        if not args or not _is_float(args[0]) or (mask := self.find_missing(args[0])) is None:
            return function(*args, **options)
        result_if_false, result_if_true = (
            function((args[0] != 0) & ~mask | (mask & fill), *args[1:], **options) for fill in (False, True)
        )
        if np.ndim(result_if_false):
            return _mark_missing(result_if_false, _drop_empty_mask(np.asarray(result_if_false != result_if_true)))
        if mask.all():
            return np.float64(MISSING_BOOL)
        return function(np.asarray(args[0])[~mask] != 0)

    def _encode_dummies(self, function: Function, /, *args: Any, **options: Any) -> Any:
        result = function(*args, **options)
        mask = self.find_missing(args[0]) if args and not options.get("dummy_na") else None
        if mask is None:
            return result
        if mask.ndim == 1:
            return _mark_missing(result, mask[:, None])
        encoded = [name for name in args[0].columns if name not in result.columns]
        if args[0][encoded].isna().to_numpy().any():
            raise Error(f"get_dummies would encode a missing label as the reference level; {MISSING_DATA_HINT}")
        return result


def _call_method(name: str, receiver: Any, /, *args: Any, **options: Any) -> Any:
    return getattr(receiver, name)(*args, **options)


def _convert_boolean_keys(mapping: Any) -> Any:
    """`mapping` with float keys for its boolean keys. Any other argument of `map` is returned unchanged."""
    is_lookup_table = isinstance(mapping, Mapping) and not hasattr(mapping, "__missing__")
    if not (is_lookup_table or is_pandas_instance(mapping, "Series")):
        return mapping
    return {float(key) if isinstance(key, bool | np.bool_) else key: value for key, value in mapping.items()}


def _as_object_booleans(column: Any) -> Any:
    """A Series for which `is_partial_mask` holds, as objects: True, False and NaN."""
    return (column == 1).astype(object).where(column.notna(), MISSING)


def _convert_object_column(column: Any) -> Any:
    """A Series of objects, in the dtype of its present entries and with its missing entries marked."""
    mask = np.asarray(column.isna())
    present = np.array(column[~mask].tolist())
    if present.dtype.kind not in "biuf":
        return column
    entries = np.zeros(len(column), present.dtype)
    entries[~mask] = present
    return _mark_missing(_wrap_like(column, entries), _drop_empty_mask(mask))


def _drop_empty_mask(mask: Operand) -> Operand | None:
    return mask if mask.any() else None


def _is_pandas_na(value: object) -> bool:
    return value is getattr(sys.modules.get("pandas"), "NA", NotImplemented)


def _is_flat_list(value: Any) -> bool:
    return type(value) is list and all(isinstance(item, float | int | np.bool_) for item in value)


def _is_float(value: Any) -> bool:
    """Whether `value` is a float, or an unmasked array, Series or DataFrame of numpy floats."""
    if isinstance(value, float | np.floating):
        return True
    if is_pandas_instance(value, "DataFrame"):
        return bool((value.dtypes == np.float64).all())
    is_array = type(value) is np.ndarray or is_pandas_instance(value, "Series")
    return is_array and isinstance(value.dtype, np.dtype) and value.dtype.kind == "f"


def _is_truth_value(value: Any) -> bool:
    entries = np.asarray(value)
    return entries.dtype == bool or (
        _is_float(value) and bool(((entries == 0) | (entries == 1) | np.isnan(entries)).all())
    )


def is_partial_mask(value: Any) -> bool:
    """Whether `value` is a float array that represents booleans, some of which are missing."""
    return _is_float(value) and has_payload(value, MISSING_BOOL) and _is_truth_value(value)


def has_missing_counts(value: Any) -> bool:
    """Whether a Series or a DataFrame has a column that stands for booleans or integers, some of which are missing."""
    if is_pandas_instance(value, "DataFrame"):
        return any(has_missing_counts(column) for _, column in value.items())
    if _is_float(value):
        return is_partial_mask(value) or has_payload(value, MISSING_INT)
    return is_pandas_instance(value, "Series") and value.dtype.kind == "b" and value.hasnans


def _is_mask_array(value: Any) -> bool:
    return np.ndim(value) > 0 and (is_partial_mask(value) or np.asarray(value).dtype == bool)


def _is_same_data(left: Any, right: Any) -> bool:
    if _is_float(left) and _is_float(right):
        return np.array_equal(left, right, equal_nan=True)
    return is_pandas_instance(left, "Series", "DataFrame") and left.equals(right)


def _as_operand(value: Any) -> Any:
    """`value`, with NaN for the markers that numpy cannot compute with."""
    if _is_pandas_na(value) or value is np.ma.masked:
        return np.float64(MISSING)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        entries = np.array(value, object)
        if not any(isinstance(entry, str) for entry in entries.flat):
            values = [MISSING if entry is None or _is_pandas_na(entry) else entry for entry in entries.flat]
            return np.array(values, np.float64).reshape(entries.shape)
    return value


def _fill_missing(value: Any, marker: float = MISSING) -> Any:
    """A masked array or a Series of a nullable dtype as floats, if it has missing entries."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.filled(value.astype(np.float64), marker)
    if is_pandas_instance(value, "Series") and value.dtype.kind in "biuf" and not _is_float(value) and value.hasnans:
        return _wrap_like(value, value.to_numpy(np.float64, na_value=marker))
    return value


def _wrap_like(original: Any, entries: Operand) -> Any:
    if is_pandas_instance(original, "Series"):
        return type(original)(entries, index=original.index, name=original.name)
    if is_pandas_instance(original, "DataFrame"):
        return type(original)(entries, index=original.index, columns=original.columns)
    return entries


def _mark_missing(result: Any, mask: Operand | None) -> Any:
    """`result`, missing wherever `mask` is true. A container with missing values of its own is returned unchanged."""
    if mask is None:
        return result
    if isinstance(result, tuple):
        return tuple(_mark_missing(item, mask) for item in result)
    if isinstance(result, np.ma.MaskedArray) and result.ndim:
        return result
    if hasattr(result, "isna") and not _is_float(result) and np.asarray(result.isna()).any():
        return result
    entries = np.asarray(result)
    if entries.dtype.kind not in "biuf":
        return _wrap_like(result, np.where(mask, np.array(None), entries)[()]) if entries.dtype.kind in "UO" else result
    if entries.dtype.kind == "f" and (compute_missing_mask(entries.astype(np.float64), False) | ~mask).all():
        return result
    marker = {"b": MISSING_BOOL, "f": MISSING}.get(entries.dtype.kind, MISSING_INT)
    return _wrap_like(result, np.where(mask, marker, entries)[()])


def restore_dtype(result: Any, *sources: Any) -> Any:
    """`result` as booleans or integers, if it has only present entries of `sources` that stand for those."""
    floats = [source for source in sources if _is_float(source)]
    if not floats or not _is_float(result):
        return result
    entries = np.asarray(result)
    if not np.isfinite(entries).all() or (entries != np.rint(entries)).any():
        return result
    if all(is_partial_mask(source) or np.asarray(source).dtype == bool for source in sources):
        return result == 1
    is_integral = all(has_payload(source, MISSING_INT) or is_partial_mask(source) for source in floats)
    return result.astype(np.int64) if is_integral and hasattr(result, "astype") else result


ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.pow)
_RULES: dict[Any, Function] = {
    **dict.fromkeys((*_ORDERINGS, *_EQUALITIES), Propagation._compare_operands),
    **dict.fromkeys(_LOGICAL, Propagation._apply_logical),
    **dict.fromkeys(ARITHMETIC, Propagation._apply_arithmetic),
    **dict.fromkeys(_CASTS, Propagation._cast_value),
    **dict.fromkeys((np.array, np.asarray, np.astype), Propagation._convert_array),
    **dict.fromkeys((np.digitize, np.isin, np.interp, np.sinc), Propagation._apply_to_first),
    **dict.fromkeys((max, min), Propagation._apply_to_scalars),
    **dict.fromkeys(_MASK_READERS, Propagation._read_mask),
    **dict.fromkeys((sum, np.sum, np.mean, np.count_nonzero), Propagation._count_truth_values),
    **dict.fromkeys((any, all, np.any, np.all), Propagation._reduce_truth),
    **dict.fromkeys((np.argmax, np.argmin), Propagation._find_extreme),
    operator.contains: Propagation._test_containment,
    np.isclose: Propagation._apply_elementwise,
    np.where: Propagation._select_where,
    np.select: Propagation._select_first,
    np.piecewise: Propagation._apply_with_conditions,
    np.searchsorted: Propagation._search_sorted,
}
_PANDAS_RULES: dict[str, Function] = {
    **dict.fromkeys(("cut", "qcut"), Propagation._restore_marks),
    "get_dummies": Propagation._encode_dummies,
}
_METHOD_RULES: dict[str, Function] = {
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne", "between"), Propagation._apply_elementwise),
    **dict.fromkeys(("astype", "to_numpy"), Propagation._convert_array),
    **dict.fromkeys(("apply", "rank"), Propagation._restore_marks),
    **dict.fromkeys(("where", "mask"), Propagation._apply_with_conditions),
    **dict.fromkeys(("sum", "mean"), Propagation._count_truth_values),
    **dict.fromkeys(("any", "all"), Propagation._reduce_truth),
    **dict.fromkeys(("argmax", "argmin"), Propagation._find_extreme),
    "map": Propagation._map_entries,
    "isin": Propagation._apply_to_first,
    "nonzero": Propagation._read_mask,
    "searchsorted": Propagation._search_sorted,
}
