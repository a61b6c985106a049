"""Applies a pure function: by executing it if the arguments are concrete, and otherwise by building its expression."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime import operations as op
from ..expressions import algebra
from ..expressions.evaluator import evaluate_data, sort_axes
from ..expressions.nodes import Expr, OpaqueExpr, count_elements
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor, call_rule, get_dimension_axes
from . import dtypes, purity, resource_limits
from .abstract_values import (
    MAX_ENUMERATED_OPTION_COUNT,
    SYMBOLIC_TYPES,
    PhiValue,
    Snapshot,
    SymbolicList,
    SymbolicSequence,
    unwrap_constant,
)
from .heap import get_base_array, is_array, is_mutable, try_concretize
from .interpreter import Walker
from .propagation import drops_nan, find_missing, propagate
from .symbolic_lists import select_option

_MAX_TABULATED_COUNT = 10**7
_UFUNCS: dict[Any, np.ufunc] = {
    **{operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply, operator.truediv: np.divide},
    **{operator.floordiv: np.floor_divide, operator.mod: np.remainder, operator.pow: np.power, pow: np.power},
    **{operator.matmul: np.matmul, operator.neg: np.negative, operator.pos: np.positive, abs: np.absolute},
    **{operator.and_: np.bitwise_and, operator.or_: np.bitwise_or, operator.xor: np.bitwise_xor},
    **{operator.lt: np.less, operator.le: np.less_equal, operator.gt: np.greater, operator.ge: np.greater_equal},
    **{operator.eq: np.equal, operator.ne: np.not_equal, operator.invert: np.invert},
}
_VIEW_FUNCTIONS = frozenset(
    getattr(np, name)
    for name in (
        *("asarray", "ascontiguousarray", "reshape", "ravel", "squeeze", "expand_dims", "transpose", "swapaxes"),
        *("moveaxis", "broadcast_to", "atleast_1d", "atleast_2d", "flip", "flipud", "fliplr", "diag", "diagonal"),
        *("split", "array_split", "hsplit", "vsplit", "asanyarray", "asfortranarray", "atleast_3d", "real", "rot90"),
    )
)


def check_side_effects_reachable(walker: Walker, arguments: Sequence[Any], *, has_effects: bool = False) -> None:
    """Raise `UnsupportedError` if a call may have side effects and the data do not prove that it is reached.

    A call has the side effects of any user function among its `arguments`.
    """
    callbacks = (argument for argument in arguments if inspect.isfunction(argument) or inspect.ismethod(argument))
    if not has_effects and all(
        purity.is_library(function) or purity.is_declared_pure(function) for function in callbacks
    ):
        return
    guard = walker.guard
    if (
        not guard.is_data
        or count_elements(guard.axes) > _MAX_TABULATED_COUNT
        or not evaluate_data(guard, sort_axes(guard.axes)).any()
    ):
        raise UnsupportedError("a call that may have side effects, on a path that may be unreachable")


def apply_pure(
    walker: Walker,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    rule: Callable[..., Any] | None = None,
) -> Any:
    """Return `function(*args, **kwargs)`. `rule` implements it on tensors if the table of numpy rules does not."""
    ufunc = _UFUNCS.get(function) if isinstance(function, types.BuiltinFunctionType) else None
    if ufunc and any(isinstance(arg, Tensor) for arg in args) and dtypes.is_python_arithmetic_on_booleans(ufunc, args):
        return apply_pure(walker, *dtypes.convert_booleans(function, args))
    values = [*args, *(kwargs or {}).values()]
    positional_count = len(args)
    keyword_names = list(kwargs or {})

    propagation_rule = walker.hooks.get_rule(function) if walker.hooks else None
    concrete_function = propagation_rule or function

    def invoke_with(target: Callable[..., Any], flat_args: Sequence[Any]) -> Any:
        return target(
            *flat_args[:positional_count], **dict(zip(keyword_names, flat_args[positional_count:], strict=True))
        )

    def apply_tensor_rule(*flat_args: Any, **keywords: Any) -> Any:
        return rule(*flat_args, **keywords) if rule else call_rule(_UFUNCS.get(function, function), flat_args, keywords)

    def check_limits(flat_args: Sequence[Any]) -> None:
        walker.policy.check_call_size(
            function, flat_args[:positional_count], dict(zip(keyword_names, flat_args[positional_count:], strict=True))
        )

    def apply_concretely() -> Any:
        concrete_values = [walker.heap.to_concrete(value) for value in values]
        check_side_effects_reachable(walker, concrete_values)
        if not walker.policy.can_fold(function):
            return OpaqueValue(
                OpaqueExpr(getattr(function, "__name__", "call"), *map(walker.heap.to_expression, values)), values
            )
        check_limits(concrete_values)
        with np.errstate(all="ignore"):
            return _register_result(walker, invoke_with(concrete_function, concrete_values), concrete_values, values)

    def apply_symbolically() -> Any:
        numeric_values = [walker.heap.to_numeric(value) for value in values]
        if not walker.policy.has_concrete_inputs and not any(
            isinstance(reached, OpaqueValue) for reached in walker.heap.iter_reachable(numeric_values)
        ):
            check_limits(numeric_values)
        build_result = functools.partial(invoke_with, apply_tensor_rule, numeric_values)
        raw_result = (
            propagate(walker, function, values, build_result)
            if propagation_rule and drops_nan(function)
            else build_result()
        )
        result = _copy_result(raw_result, values)
        if isinstance(result, Tensor) and not any(raw_result is numeric_value for numeric_value in numeric_values):
            result.reference_type = raw_result.reference_type
        operands = [_get_operand(walker, arg) for arg in args]
        if function is np.diff:  # what it prepends or appends becomes an array, and may widen the result
            operands = [[operands[0], *(value for name, value in (kwargs or {}).items() if name.endswith("pend"))]]
        result = unwrap_constant(dtypes.apply_result_type(result, function, ufunc, operands, walker.hooks))
        may_alias = function in _VIEW_FUNCTIONS and is_array(result) and is_array(values[0])
        if function in _VIEW_FUNCTIONS and isinstance(result, OpaqueValue):
            return OpaqueValue(result.body, values[:1])
        return Snapshot(result, walker.heap.get_alias_guards(values[0])) if may_alias else result

    def apply_recursively(*flat_args: Any, **keywords: Any) -> Any:
        return apply_pure(walker, function, flat_args, keywords, rule)

    def apply_per_option() -> Any:
        enumerable_indices = [
            index
            for index, value in enumerate(values)
            if isinstance(value, PhiValue) and len(value.options) <= MAX_ENUMERATED_OPTION_COUNT
        ]
        if not enumerable_indices:
            raise UnsupportedError("")
        return walker.walk_each_option(
            values[enumerable_indices[0]],
            lambda option: invoke_with(
                apply_recursively, [*values[: enumerable_indices[0]], option, *values[enumerable_indices[0] + 1 :]]
            ),
        )

    def apply_per_iteration() -> Any:
        return tabulate_call(walker, lambda *flat_args: invoke_with(concrete_function, flat_args), values)

    if any(isinstance(value, PhiValue) for value in values):
        return _try_strategies(apply_per_iteration, apply_per_option, apply_symbolically)
    if any(isinstance(walker.heap.get_contents(value), Tensor | OpaqueValue) for value in values):
        return _try_strategies(apply_symbolically, apply_concretely, apply_per_iteration, reported_index=0)
    return _try_strategies(apply_concretely, apply_symbolically, apply_per_iteration, reported_index=1)


def _get_operand(walker: Walker, value: Any) -> Any:
    """Return the current items of a list. An array is returned unchanged, because its contents lack its dtype."""
    return walker.heap.get_contents(value) if isinstance(value, list) else value


def _try_strategies(*strategies: Callable[[], Any], reported_index: int = -1) -> Any:
    errors = []
    for strategy in strategies:
        try:
            return strategy()
        except resource_limits.SizeLimitError:
            raise
        except UnsupportedError as error:
            errors.append(error)
    raise errors[reported_index]


def _copy_result(result: Any, operands: Sequence[Any]) -> Any:
    """Give `result` a new identity, because a rule may have returned its argument."""
    if isinstance(result, tuple):
        return tuple(unwrap_constant(_copy_result(item, operands)) for item in result)
    if isinstance(result, OpaqueValue):
        return OpaqueValue(result.body, [operand for operand in operands if isinstance(operand, list | tuple | dict)])
    return Tensor(result.shape, result.body) if isinstance(result, Tensor) else result


def _register_result(walker: Walker, result: Any, concrete_values: Sequence[Any], values: Sequence[Any]) -> Any:
    """Register the `result` of a concrete call as a new object, unless it shares memory with an argument."""
    if isinstance(result, np.ndarray):
        for concrete_value, value in zip(concrete_values, values, strict=True):
            if isinstance(concrete_value, np.ndarray) and get_base_array(concrete_value) is get_base_array(result):
                return result if concrete_value is value else Snapshot(result, walker.heap.get_alias_guards(value))
    return (
        walker.heap.register_new_objects(result, concrete_values)
        if is_mutable(result) or isinstance(result, tuple)
        else result
    )


def tabulate_call(walker: Walker, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Call `function` once per loop iteration, for `values` that depend only on the data and the loop variables."""
    symbolic_values = [
        reached for reached in walker.heap.iter_reachable(*values) if isinstance(reached, Tensor | OpaqueValue)
    ]
    axes = sort_axes(
        {
            axis
            for reached in symbolic_values
            for axis in reached.body.axes
            if axis in walker.control.axes and axis.size is not None
        }
    )
    if (
        not walker.policy.has_concrete_inputs
        or not axes
        or count_elements(axes) > _MAX_TABULATED_COUNT
        or not all(reached.body.is_data for reached in symbolic_values)
    ):
        raise UnsupportedError("this operation on a value that is not known in advance")
    shape = tuple(map(len, axes))
    getters = [_build_value_getter(walker, value, axes) for value in values]
    data_guard = (
        walker.guard
        if walker.guard.is_data and count_elements(walker.guard.axes) < _MAX_TABULATED_COUNT
        else algebra.TRUE
    )
    other_axes = sort_axes(data_guard.axes - set(axes))
    active = evaluate_data(data_guard, (*other_axes, *axes)).any(axis=tuple(range(len(other_axes))))
    results: dict[int, Any] = {}
    for index in np.flatnonzero(active).tolist():
        try:
            with np.errstate(all="ignore"):
                results[index] = function(*(getter(index) for getter in getters))
        except Exception:
            raise UnsupportedError("an operation that fails in some iterations") from None
    if not results:
        raise UnsupportedError("an operation that no iteration reaches")
    filler = next(iter(results.values()))
    position = algebra.ravel_index([algebra.build_index(axis) for axis in axes], shape)
    options = [results.get(index, filler) for index in range(active.size)]
    return select_option(walker.heap, walker.heap.register_new_objects(options, values), position)


def _build_value_getter(walker: Walker, value: Any, axes: Sequence[Any]) -> Callable[[int], Any]:
    """Return a function from the flat iteration index over `axes` to the concrete `value`."""
    current = walker.heap.get_contents(value)
    if isinstance(current, Tensor) and current.body.axes <= {*axes, *get_dimension_axes(current.shape)}:
        table = evaluate_data(current.body, (*axes, *get_dimension_axes(current.shape))).reshape(
            int(count_elements(axes)), *current.shape
        )
        if isinstance(dtype := dtypes.get_reference_type(value), np.dtype) and current.kind != "float":
            return table.astype(dtype).__getitem__  # type: ignore[no-any-return]
        return (table if current.shape or current.kind == "float" else table.tolist()).__getitem__  # type: ignore[no-any-return]
    if isinstance(current, PhiValue):
        get_position, options = (
            _build_value_getter(walker, Tensor((), current.position), axes),
            walker.heap.to_concrete(list(current.options)),
        )
        return lambda index: options[get_position(index)]
    try:
        concrete_value = walker.heap.to_concrete(value)
    except UnsupportedError:
        if not isinstance(current, tuple | list | slice):
            raise
        getters = [
            _build_value_getter(walker, item, axes)
            for item in ((current.start, current.stop, current.step) if isinstance(current, slice) else current)
        ]
        build_container = (
            (lambda items: slice(*items))
            if isinstance(current, slice)
            else list
            if isinstance(current, list)
            else tuple
        )
        return lambda index: build_container([getter(index) for getter in getters])
    return lambda _: concrete_value


def get_length(walker: Walker, value: Any) -> Any:
    match current := walker.heap.get_contents(value):
        case SymbolicList():
            return try_concretize(unwrap_constant(Tensor((), current.length)))
        case SymbolicSequence():
            return try_concretize(current.length)
        case OpaqueValue():
            # Writes to an array's entries do not change its length, but a list may have grown.
            return OpaqueValue(OpaqueExpr("len", current.body))
        case PhiValue():
            return apply_pure(walker, len, [current], rule=len)
    return len(current)


def evaluate_truth(walker: Walker, value: Any) -> Expr:
    """Return the expression of `bool(value)`."""

    def evaluate_test() -> Any:
        match current := walker.heap.get_contents(value):
            case OpaqueValue():
                return current
            # Reference execution either skips a missing test or raises.
            case Tensor(size=1) | float() if walker.hooks and (missing := find_missing(walker, current)) is not None:
                return try_concretize(Tensor((), op.where(missing, 0.0, current).body))
            case Tensor() if current.size == 1:
                return try_concretize(Tensor((), current.body))
            case SymbolicList():
                return get_length(walker, value)
            case PhiValue():
                return apply_pure(walker, bool, [current], rule=lambda tensor: tensor)
            case Tensor() | SymbolicSequence():
                raise UnsupportedError("the truth value of a sequence")
        return True if isinstance(current, SYMBOLIC_TYPES) else bool(current)

    result = walker.try_operation([value], evaluate_test)
    return algebra.cast_expression(result.body if isinstance(result, OpaqueValue) else as_tensor(result).body, "bool")
