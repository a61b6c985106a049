"""Rules for the built-in functions that have no numpy rule, such as those that create, measure or reduce sequences."""

import builtins
import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import libcst as cst
import numpy as np

from ...runtime import operations as op
from ...runtime.model import model
from ..expressions import algebra
from ..expressions.evaluator import evaluate_data, sort_axes
from ..expressions.intervals import may_be_nan
from ..expressions.nodes import ITEM, Axis, OpaqueExpr, count_elements
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor
from .abstract_values import (
    LIST_AXIS,
    SYMBOLIC_TYPES,
    Closure,
    PhiValue,
    SymbolicList,
    SymbolicSequence,
    unwrap_constant,
)
from .attributes import get_attribute
from .containers import as_sequence, create_list, get_item, iter_items, write_array
from .dtypes import make_python_boolean
from .expressions import apply_binary_operator, as_dict
from .heap import is_array, try_concretize
from .interpreter import ExternalName, Walker
from .pure_calls import apply_pure, evaluate_truth, get_length
from .purity import pure

BUILTIN_RULES: dict[Any, Callable[..., Any]] = {}
PURE_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in (
        *("abs", "pow", "divmod", "str", "repr", "format", "chr", "ord", "sorted", "set", "frozenset", "complex"),
        *("type", "callable", "hasattr", "issubclass", "bin", "hex", "bytes"),
    )
)
_MAX_UNROLLED_TERM_COUNT = 8


def register_builtin(*functions: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda rule: BUILTIN_RULES.update(dict.fromkeys(functions, rule))


register_builtin(len)(get_length)
register_builtin(print)(lambda walker, *args, **kwargs: None)
register_builtin(slice)(lambda walker, *args: slice(*args))
register_builtin(bool)(lambda walker, value=False: make_python_boolean(evaluate_truth(walker, value)))
register_builtin(operator.getitem)(get_item)
register_builtin(np.add.at)(functools.partial(write_array, accumulate=True))
# The contents of np.empty are arbitrary, so zeros are valid, and they keep the walk deterministic.
register_builtin(np.empty)(lambda walker, *args, **kwargs: apply_pure(walker, np.zeros, args, kwargs))
register_builtin(np.empty_like)(lambda walker, *args, **kwargs: apply_pure(walker, np.zeros_like, args, kwargs))


@register_builtin(np.fill_diagonal)
def _call_fill_diagonal(walker: Walker, array: Any, value: Any) -> None:
    indices = np.arange(min(walker.heap.as_view(array).shape))
    write_array(walker, array, (indices, indices), value)


def _register_conversion(function: type, convert: Callable[[Any], Any]) -> None:
    def apply_tensor_rule(value: Any) -> Any:
        return convert(value if isinstance(value, OpaqueValue) else np.reshape(as_tensor(value), ()))

    register_builtin(function)(lambda walker, *args: apply_pure(walker, function, args, rule=apply_tensor_rule))


_register_conversion(float, op.to_float)
_register_conversion(np.float64, op.to_float)
_register_conversion(int, op.to_int)
_register_conversion(np.int64, op.to_int)


@register_builtin(round)
def _call_round(walker: Walker, *args: Any) -> Any:
    return apply_pure(
        walker,
        round,
        args,
        rule=lambda value, digit_count=None: (
            op.to_int(op.rint(value)) if digit_count is None else np.round(value, digit_count)
        ),
    )


@register_builtin(getattr)
def _call_getattr(walker: Walker, owner: Any, name: Any, *default: Any) -> Any:
    try:
        return get_attribute(walker, owner, walker.heap.to_concrete(name))
    except AttributeError:
        (value,) = default
        return value


@register_builtin(super)
def _call_super(walker: Walker, *args: Any) -> Any:
    """Return Python's `super`, with the class and the instance that it would take from the calling method."""
    if args:
        return super(*args)
    method = cst.ensure_type(walker.control.call_stack[-1][0], cst.FunctionDef)
    instance = walker.lookup_name((*method.params.posonly_params, *method.params.params)[0].name.value)
    defining_classes = (
        base for base in type(instance).__mro__ if getattr(vars(base).get(method.name.value), "node", None) is method
    )
    if not isinstance(owner := next(defining_classes, walker.lookup_name("__class__")), type) or not isinstance(
        instance, owner
    ):
        return walker.record_unsupported("this use of `super`", walker.get_local_values(), may_have_side_effects=True)
    return super(owner, instance)


@register_builtin(isinstance)
def _call_isinstance(walker: Walker, value: Any, classes: Any) -> Any:
    if isinstance(value, PhiValue):
        return apply_pure(walker, isinstance, [value, classes])
    if is_array(value) and not isinstance(value, np.ndarray):
        return issubclass(np.ndarray, walker.heap.to_concrete(classes))
    if isinstance(value, Tensor) and value.kind == "float":
        return issubclass(np.float64, walker.heap.to_concrete(classes))
    if isinstance(value, SYMBOLIC_TYPES):
        raise UnsupportedError("the type of a value that is not known in advance")
    return isinstance(value, walker.heap.to_concrete(classes))


@register_builtin(range)
def _call_range(walker: Walker, *args: Any) -> Any:
    bounds = [try_concretize(walker.heap.to_numeric(arg)) for arg in args]
    if not any(isinstance(bound, Tensor | OpaqueValue) for bound in bounds):
        return range(*bounds)
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = op.to_int(stop - start if isinstance(step, int) and step == 1 else -((start - stop) // step))
    return SymbolicSequence(
        unwrap_constant(op.maximum(count, 0)), lambda position: unwrap_constant(start + step * position), tuple(bounds)
    )


@register_builtin(zip)
def _call_zip(walker: Walker, *iterables: Any, strict: bool = False) -> SymbolicSequence:
    columns = [as_sequence(walker, iterable) for iterable in iterables]
    count = functools.reduce(op.minimum, [column.length for column in columns]) if columns else 0
    count = int(count) if isinstance(count, np.integer) else unwrap_constant(count)
    return SymbolicSequence(count, lambda position: tuple(column.get_item(position) for column in columns), iterables)


@register_builtin(enumerate)
def _call_enumerate(walker: Walker, iterable: Any, start: Any = 0) -> SymbolicSequence:
    items = as_sequence(walker, iterable)
    return SymbolicSequence(
        items.length, lambda position: (unwrap_constant(position + start), items.get_item(position)), (iterable, start)
    )


@register_builtin(reversed)
def _call_reversed(walker: Walker, iterable: Any) -> SymbolicSequence:
    items = as_sequence(walker, iterable)
    return SymbolicSequence(
        items.length, lambda position: items.get_item(unwrap_constant(items.length - 1 - position)), (iterable,)
    )


@register_builtin(map)
def _call_map(walker: Walker, function: Any, *iterables: Any, strict: bool = False) -> Any:
    return create_list(
        walker,
        [walker.call_function(function, row, {}) for row in iter_items(walker, BUILTIN_RULES[zip](walker, *iterables))],
    )


@register_builtin(functools.reduce)
def _call_reduce(walker: Walker, function: Any, iterable: Any, *initial: Any) -> Any:
    return functools.reduce(
        lambda accumulator, item: walker.call_function(function, [accumulator, item], {}),
        iter_items(walker, iterable),
        *initial,
    )


@register_builtin(functools.partial)
def _call_partial(walker: Walker, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not callable(function):
        raise UnsupportedError("`partial` of this function")
    return functools.partial(function, *args, **kwargs)


@register_builtin(list)
def _call_list(walker: Walker, iterable: Any = ()) -> Any:
    current = walker.heap.get_contents(iterable)
    if isinstance(current, Tensor) and len(current) > _MAX_UNROLLED_TERM_COUNT:
        return get_item(walker, as_sequence(walker, iterable), slice(None))
    return create_list(
        walker, current if isinstance(current, list | SymbolicList) else list(iter_items(walker, iterable))
    )


register_builtin(tuple)(lambda walker, iterable=(): tuple(iter_items(walker, iterable)))


@register_builtin(dict)
def _call_dict(walker: Walker, pairs: Any = (), /, **items: Any) -> Any:
    if isinstance(walker.heap.get_contents(pairs), dict):
        return walker.heap.register_object(as_dict(walker, pairs) | items)
    rows = (tuple(iter_items(walker, pair)) for pair in iter_items(walker, pairs))
    return walker.heap.register_object({walker.heap.to_concrete(key): value for key, value in rows} | items)


@register_builtin(sum)
def _call_sum(walker: Walker, iterable: Any, start: Any = 0) -> Any:
    current = walker.heap.get_contents(iterable)
    if isinstance(current, list | tuple) and (
        len(current) <= _MAX_UNROLLED_TERM_COUNT or not walker.heap.collect_dependencies(current).is_data
    ):
        return functools.reduce(
            lambda total, term: apply_binary_operator(walker, operator.add, total, term), current, start
        )
    if isinstance(current, SymbolicList) and not isinstance(get_length(walker, iterable), int):
        if current.length.is_opaque:
            return apply_binary_operator(
                walker,
                operator.add,
                start,
                OpaqueValue(OpaqueExpr("sum", OpaqueExpr(ITEM, current.item.body, current.length))),
            )
        return apply_binary_operator(walker, operator.add, start, _sum_variable_length_list(current))
    return apply_pure(walker, sum, [iterable, start], rule=_sum_tensor)


def _sum_tensor(terms: Any, start: Any) -> Any:
    if isinstance(start, Tensor | np.generic | np.ndarray) and as_tensor(start).kind == "bool":
        raise UnsupportedError("a `sum` that starts from a boolean")
    return start + np.sum(_as_tensor_unless_opaque(terms), axis=0)


def _sum_variable_length_list(symbolic_list: SymbolicList) -> Any:
    size = symbolic_list.length
    max_length = (
        int(evaluate_data(size, sort_axes(size.axes)).max())
        if size.is_data and count_elements(size.axes) < 2**31
        else size.bounds[1]
    )
    if not max_length < 2**31:
        raise UnsupportedError("a list whose length depends on a latent")
    axis = Axis("n", int(max_length))
    term = algebra.substitute_axes(symbolic_list.item.body, {LIST_AXIS: algebra.build_index(axis)})
    return Tensor(
        symbolic_list.item.shape,
        algebra.reduce_sum(algebra.where(algebra.less(algebra.build_index(axis), size), term, 0), [axis]),
    )


def _as_tensor_unless_opaque(value: Any) -> Any:
    return (
        value
        if isinstance(value, OpaqueValue) or any(isinstance(item, OpaqueValue) for item in _get_sequence_items(value))
        else as_tensor(value)
    )


def _get_sequence_items(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else ()


def _replace_nan(item: Any, replacement: Any) -> Any:
    """`max` and `min` keep their first item unless a later one compares greater or less, which a NaN never does."""
    if not isinstance(item, Tensor) or item.body.is_opaque or not may_be_nan(item.body):
        return item
    return op.where(op.isnan(item), replacement, item)


def _register_reduction(function: Callable[..., Any], reduce_array: Callable[..., Any]) -> None:
    def apply_tensor_rule(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise UnsupportedError(f"`{function.__name__}` with a key or a default")
        if len(args) > 1:
            pairwise = np.maximum if function is max else np.minimum
            return functools.reduce(
                lambda best, item: pairwise(best, _replace_nan(item, best)), map(_as_tensor_unless_opaque, args)
            )
        items = _as_tensor_unless_opaque(args[0])
        if isinstance(items, Tensor) and items.ndim != 1:
            raise UnsupportedError(f"`{function.__name__}` of something other than a sequence of numbers")
        skips_nan = function in (max, min) and isinstance(items, Tensor) and items.size
        return reduce_array(_replace_nan(items, items[0]) if skips_nan else items, axis=0)

    def call_reduction(walker: Walker, *args: Any, **kwargs: Any) -> Any:
        return apply_pure(walker, function, args, kwargs, rule=apply_tensor_rule)

    register_builtin(function)(call_reduction)


_register_reduction(max, np.max)
_register_reduction(min, np.min)
_register_reduction(any, np.any)
_register_reduction(all, np.all)


for _wrapper in (staticmethod, classmethod, property):
    register_builtin(_wrapper)(lambda walker, function, wrapper=_wrapper: wrapper(function))
register_builtin(functools.wraps)(lambda walker, wrapped: _return_unchanged)
register_builtin(collections.defaultdict)(
    lambda walker, factory=None: walker.heap.register_object(collections.defaultdict(factory))
)


@register_builtin(collections.namedtuple)
def _call_namedtuple(walker: Walker, *args: Any, **kwargs: Any) -> Any:
    """`namedtuple` validates that the fields are identifiers before it generates code from them."""
    return collections.namedtuple(*walker.heap.to_concrete(args), **walker.heap.to_concrete(kwargs) | {"module": ""})


def _return_unchanged(function: Any) -> Any:
    return function


register_builtin(_return_unchanged)(lambda walker, function: function)


@register_builtin(model)
def _call_model_decorator(walker: Walker, function: Any = None, *, expect: Any = None) -> Any:
    """Record the model. When it is called from another model, it behaves as the undecorated `function`."""
    if function is None:
        return functools.partial(model, expect=expect)
    name = (
        walker.control.node.name.value
        if isinstance(walker.control.node, cst.FunctionDef)
        else getattr(function, "name", "model")
    )
    walker.registry.models.append(
        (f"{walker.control.class_name}.{name}".strip("."), function, walker.heap.get_contents(expect))
    )
    return function


@register_builtin(pure)
def _call_pure_decorator(walker: Walker, function: Any) -> Any:
    if isinstance(function, ExternalName | Closure):
        walker.registry.declared_pure.add(function.dotted if isinstance(function, ExternalName) else function.node)
    return function
