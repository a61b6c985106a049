"""Tracks the type that a symbolic value has in reference execution, where it changes the result of arithmetic.

An expression has only three dtypes, but `True + True` is 2 in Python and True in numpy, and an int8 wraps at 127.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...runtime.hooks import Hooks
from ..expressions import overflow
from ..expressions.nodes import Expr, Gather, Latent
from ..expressions.numpy_rules import wrap_integers
from ..expressions.tensor import PYTHON, ReferenceType, Tensor, UnsupportedError, as_tensor
from .abstract_values import Snapshot, SymbolicList, View, unwrap_constant

_UFUNCS_DIFFERING_ON_BOOLEANS = frozenset((np.add, np.subtract, np.negative, np.positive, np.invert))
_INTEGER_ON_PYTHON_BOOLEANS = _UFUNCS_DIFFERING_ON_BOOLEANS | {np.multiply, np.absolute, np.power}
_ARITHMETIC = frozenset(
    (
        *(np.dot, np.inner, np.outer, np.einsum, np.kron, np.convolve, np.polyval, np.clip, np.where, np.append),
        *(np.add.outer, np.subtract.outer, np.multiply.outer),
    )
)
"""The functions other than ufuncs that compute in the common dtype of their arguments."""
_PYTHON_FOLDS = frozenset((sum, math.prod, max, min))
_MAX_INSPECTED_ITEMS = 64
_WIDENING_FUNCTIONS = frozenset(
    (
        *(np.sum, np.nansum, np.prod, np.cumsum, np.cumprod, np.trace, np.count_nonzero, np.bincount),
        *(np.argmax, np.argmin, np.searchsorted, np.int64),
    )
)


def get_reference_type(value: Any) -> ReferenceType:
    match value:
        case np.ndarray() | np.generic():
            return value.dtype
        case int() | float():
            return PYTHON
        case View():
            return get_reference_type(value.base)
        case Snapshot():
            return get_reference_type(value.contents)
        case SymbolicList():
            return value.item.reference_type
        case Tensor() if value.reference_type is not None:
            return value.reference_type
        case Tensor() if value.ndim:
            return value.dtype
        case Tensor(body=Gather(array=Latent(kind="float"))):
            return value.dtype
        case Tensor(kind="int") if overflow.is_python_integer(value.body):
            return PYTHON
    return None


def set_reference_type(value: Tensor, reference_type: ReferenceType) -> Tensor:
    """Mutate and return `value`, which must be a new object."""
    value.reference_type = reference_type
    return value


def make_python_boolean(test: Expr) -> Any:
    return unwrap_constant(set_reference_type(Tensor((), test), PYTHON))


def join_reference_types(values: Sequence[Any]) -> ReferenceType:
    """Return the reference type that all of `values` share, or None."""
    types = {str(reference_type): reference_type for reference_type in map(get_reference_type, values)}
    return types.popitem()[1] if len(types) == 1 else None


def is_python_arithmetic_on_booleans(ufunc: Any, operands: Sequence[Any]) -> bool:
    """Return whether the operator that corresponds to `ufunc` treats `operands` as the integers 0 and 1."""
    if ufunc not in _INTEGER_ON_PYTHON_BOOLEANS or not all(map(_is_boolean_scalar, operands)):
        return False
    types = [get_reference_type(operand) for operand in operands]
    if any(isinstance(reference_type, np.dtype) for reference_type in types):
        return False
    is_certain = all(map(_is_python_type, types))
    if not is_certain and ufunc in _UFUNCS_DIFFERING_ON_BOOLEANS:
        raise UnsupportedError("arithmetic on a boolean that may be Python's or numpy's, which give different results")
    return is_certain


def _is_boolean_scalar(value: Any) -> bool:
    return isinstance(value, bool | np.bool_) or (isinstance(value, Tensor) and not value.ndim and value.kind == "bool")


def convert_booleans(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """Return the equivalent function and operands on integers, for Python booleans. `~x` is `-1 - x`."""
    integers = [
        set_reference_type(operand.as_kind("int"), PYTHON) if isinstance(operand, Tensor) else int(operand)
        for operand in operands
    ]
    return (operator.sub, [-1, *integers]) if function is operator.invert else (function, integers)


def apply_result_type(result: Any, function: Any, ufunc: Any, arguments: Sequence[Any], hooks: Hooks | None) -> Any:
    """Record the type of `function(*arguments)` on its new tensor `result`, and wrap narrow integers.

    `ufunc` is the numpy equivalent of `function` if that is a Python operator, and otherwise None.
    """
    if not isinstance(result, Tensor) or result.reference_type is not None:  # a rule that takes a dtype sets it
        return result
    is_python_operation = ufunc is not None or function in _PYTHON_FOLDS
    if not is_python_operation and getattr(function, "__module__", None) in ("builtins", "math"):
        return set_reference_type(result, PYTHON)
    is_widened = hooks is not None and hooks.widens_operands(function)
    function = ufunc or function
    is_arithmetic = isinstance(function, np.ufunc) or function in _ARITHMETIC or function in _PYTHON_FOLDS
    types = _get_operand_types(arguments if is_arithmetic else arguments[:1], in_array=function not in _PYTHON_FOLDS)
    dtypes = [reference_type for reference_type in types if isinstance(reference_type, np.dtype)]
    if function in (max, min) and not result.ndim and len(set(map(str, types))) > 1:
        return result
    if is_python_operation and not dtypes and not result.ndim:
        return set_reference_type(result, PYTHON if all(map(_is_python_type, types)) else None)
    dtype = np.result_type(*dtypes) if dtypes else result.dtype
    is_certain = all(reference_type is not None for reference_type in types)
    if dtype.itemsize == 1 and is_certain and result.kind == "float" and _has_half_precision_loop(function):
        raise UnsupportedError(f"`{function.__name__}` of {dtype}, which numpy computes in float16")
    if function in (np.multiply, np.power) and result.kind == "int" and _resembles_large_python_integer(result):
        raise UnsupportedError("arithmetic that may overflow int64")
    if dtype.kind not in "iu" or dtype == np.int64 or is_widened or function in _WIDENING_FUNCTIONS:
        return set_reference_type(result, result.dtype)
    if result.kind == "int":
        wrapped = wrap_integers(result, dtype)
        if wrapped.body is result.body or is_certain:
            return wrapped
    elif function is not np.power or any(as_tensor(argument).kind == "float" for argument in arguments):
        return set_reference_type(result, result.dtype)
    raise UnsupportedError(f"arithmetic that may overflow {dtype}")


def _get_operand_types(arguments: Sequence[Any], *, in_array: bool) -> list[ReferenceType]:
    """With `in_array`, a sequence is converted to an array, in which a Python number gets a 64-bit dtype."""
    types: list[ReferenceType] = []
    for argument in arguments:
        if isinstance(argument, list | tuple | range):
            items = _get_operand_types(argument[:_MAX_INSPECTED_ITEMS], in_array=in_array)
            types += [np.dtype(np.int64) if in_array and _is_python_type(item) else item for item in items]
        elif argument is not None and not isinstance(argument, str):
            types.append(get_reference_type(argument))
    return types


def _resembles_large_python_integer(tensor: Tensor) -> bool:
    """numpy wraps `np.array([k]) ** 10`, but its entry has the expression of `k ** 10`, which is computed in floats."""
    is_large = overflow.estimate_magnitude(tensor.body) > overflow.MAX_INTEGER
    return is_large and overflow.is_python_integer(tensor.body, any_axis=True)


def _is_python_type(reference_type: ReferenceType) -> bool:
    return reference_type is PYTHON


def _has_half_precision_loop(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return function.types[0].startswith("e") and function is not np.divide
    return function == np.logaddexp.reduce or getattr(function, "__name__", "") in (
        "softmax",
        "log_softmax",
        "softplus",
    )
