"""Tensor rules for numpy's elementwise and reshaping functions, mostly as formulas over `runtime.operations`."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ...runtime import linalg
from ...runtime import operations as op
from ...runtime.array_types import NumpyArray
from ...runtime.operations import Shape
from . import algebra, overflow
from .intervals import may_be_nan
from .nodes import Scatter, get_dtype_kind
from .tensor import TENSOR_RULES, Tensor, TensorLike, UnsupportedError, as_tensor, build_coordinates, get_dimension_axes

_MAX_SELECTED_ARRAY_COUNT = 8
"""Up to this many arrays are concatenated by a conditional per element, whose cost is quadratic in their count."""


def register_tensor_rule[Rule: Callable[..., Any]](*functions: object) -> Callable[[Rule], Rule]:
    def register_implementation(implementation: Rule) -> Rule:
        TENSOR_RULES.update(dict.fromkeys(functions, implementation))
        return implementation

    return register_implementation


def convert_arguments(formula: Callable[..., TensorLike]) -> Callable[..., TensorLike]:
    return lambda *args: formula(*map(as_tensor, args))


# Elementwise functions


def _build_arithmetic_rule(
    operation: op.Operation, boolean_operation: op.Operation | None
) -> Callable[[Tensor, Tensor], TensorLike]:
    def apply_rule(a: Tensor, b: Tensor) -> TensorLike:
        if a.kind != "bool" or b.kind != "bool":
            return operation(a, b)
        if boolean_operation is None or (
            operation is op.add and (a.body.is_opaque or b.body.is_opaque) and not (a.ndim or b.ndim)
        ):
            raise UnsupportedError("arithmetic between two truth values, on which Python and numpy differ")
        return boolean_operation(a, b)

    return apply_rule


def _dispatch_booleans(
    formula: Callable[..., TensorLike], boolean_formula: Callable[..., TensorLike]
) -> Callable[..., TensorLike]:
    return lambda *args: (boolean_formula if all(arg.kind == "bool" for arg in args) else formula)(*args)


def _reject_booleans(*args: Tensor) -> TensorLike:
    raise UnsupportedError("this arithmetic on booleans, which numpy refuses or computes in int8")


def wrap_integers(tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """The integer `tensor` as numpy stores it in `dtype`."""
    limits = np.iinfo(dtype)
    (low, high) = (dtype != np.int64 and overflow.estimate_range(tensor.body)) or (0, 0)
    if dtype == np.uint64 and low < 0:
        raise UnsupportedError("arithmetic that may overflow uint64")
    if dtype.itemsize < 8 and not limits.min <= low <= high <= limits.max:
        tensor = op.remainder(tensor - limits.min, 2**limits.bits) + limits.min
    result = Tensor(tensor.shape, tensor.body)
    result.reference_type = dtype
    return result


def _hypot(a: Tensor, b: Tensor) -> TensorLike:
    a = a.as_kind("float")
    b = b.as_kind("float")
    length = op.sqrt(a * a + b * b)
    return op.where(np.isinf(a) | np.isinf(b), math.inf, length) if may_be_nan(a.body) or may_be_nan(b.body) else length


def _build_bitwise_rule(operation: Callable[..., TensorLike]) -> Callable[..., TensorLike]:
    def apply_rule(*args: Tensor) -> TensorLike:
        if any(arg.kind != "bool" and not arg.body.is_opaque for arg in args):
            raise UnsupportedError("bit operations on integers")
        return operation(*args)

    return apply_rule


def _power(base: Tensor, exponent: Tensor) -> TensorLike:
    if "float" in (base.kind, exponent.kind) or exponent.body.bounds[0] < 0:
        return op.power(base, exponent)
    return op.to_int(op.rint(op.power(base, exponent)))


def _build_rounding_rule(formula: Callable[[Tensor], TensorLike]) -> Callable[[Tensor], TensorLike]:
    return lambda x: formula(x) if x.kind == "float" else x


_ELEMENTWISE: dict[object, Callable[..., TensorLike]] = {
    **{getattr(np, name): o for name, o in op.OPERATIONS.items() if isinstance(getattr(np, name, None), np.ufunc)},
    np.add: _build_arithmetic_rule(op.add, op.logical_or),
    np.subtract: _build_arithmetic_rule(op.subtract, None),
    np.multiply: _build_arithmetic_rule(op.multiply, op.logical_and),
    np.maximum: _dispatch_booleans(op.maximum, op.logical_or),
    np.minimum: _dispatch_booleans(op.minimum, op.logical_and),
    np.absolute: _dispatch_booleans(op.absolute, lambda x: Tensor(x.shape, x.body)),
    np.negative: _dispatch_booleans(op.negative, _reject_booleans),
    np.power: _power,
    np.float_power: op.power,
    np.positive: lambda x: Tensor(x.shape, x.body),
    np.fabs: lambda x: abs(op.to_float(x)),
    np.square: lambda x: op.multiply(x, x),
    np.reciprocal: _dispatch_booleans(lambda x: op.to_int(1 / x) if x.kind == "int" else 1 / x, _reject_booleans),
    np.cbrt: lambda x: op.sign(x) * abs(x) ** (1 / 3),
    np.exp2: lambda x: op.exp(x * math.log(2)),
    np.log2: lambda x: op.log(x) / math.log(2),
    np.log10: lambda x: op.log(x) / math.log(10),
    np.hypot: _hypot,
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.floor: _build_rounding_rule(op.floor),
    np.ceil: _build_rounding_rule(op.ceil),
    np.trunc: _build_rounding_rule(lambda x: op.where(x < 0, op.ceil(x), op.floor(x))),
    np.heaviside: lambda x, at_zero: op.where(x == 0, at_zero, (op.sign(x) + 1) / 2),
    np.greater: lambda a, b: op.less(b, a),
    np.greater_equal: lambda a, b: op.less_equal(b, a),
    np.not_equal: lambda a, b: op.logical_not(op.equal(a, b)),
    np.logical_xor: lambda a, b: a.as_kind("bool") != b.as_kind("bool"),
    np.bitwise_and: _build_bitwise_rule(op.logical_and),
    np.bitwise_or: _build_bitwise_rule(op.logical_or),
    np.bitwise_xor: _build_bitwise_rule(operator.ne),
    np.invert: _build_bitwise_rule(op.logical_not),
    np.isfinite: lambda x: abs(x) < math.inf,
    np.isinf: lambda x: abs(x) == math.inf,
    np.where: lambda condition, a, b: op.where(condition, a, b),
}
TENSOR_RULES.update({function: convert_arguments(formula) for function, formula in _ELEMENTWISE.items()})


@register_tensor_rule(np.clip)
def clip(
    a: TensorLike, a_min: TensorLike = None, a_max: TensorLike = None, *, min: TensorLike = None, max: TensorLike = None
) -> TensorLike:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    lower_clipped = as_tensor(a) if low is None else np.maximum(as_tensor(a), low)
    return +lower_clipped if high is None else np.minimum(lower_clipped, high)


@register_tensor_rule(np.round, np.around)
def _round(a: Tensor, decimals: int = 0) -> TensorLike:
    if a.kind == "bool":
        return _reject_booleans(a)
    if decimals < 0:
        return (op.rint(a / 10.0**-decimals) * 10.0**-decimals).as_kind(a.kind)
    return op.rint(a * 10.0**decimals) / 10.0**decimals if a.kind == "float" else +a


@register_tensor_rule(np.select)
def _select(condlist: Sequence[TensorLike], choicelist: Sequence[TensorLike], default: TensorLike = 0) -> TensorLike:
    pairs = reversed(list(zip(condlist, choicelist, strict=True)))
    return functools.reduce(lambda fallback, pair: op.where(as_tensor(pair[0]), pair[1], fallback), pairs, default)


# Creation and reshaping


@register_tensor_rule(np.array, np.asarray, np.copy, np.astype)
def _array(a: TensorLike, dtype: Any = None, copy: bool | None = None) -> Tensor:
    tensor = as_tensor(a)
    if dtype is not None and np.dtype(dtype) not in (np.float64, np.int64, np.int32, np.bool_):
        raise UnsupportedError(f"an array of {np.dtype(dtype)}")
    if dtype is not None and np.dtype(dtype).kind == "i":
        return wrap_integers(tensor.as_kind("int"), np.dtype(dtype))
    return tensor.as_kind(tensor.kind if dtype is None else get_dtype_kind(np.dtype(dtype)))


def _as_shape(shape: TensorLike) -> Shape:
    return tuple(map(operator.index, shape)) if isinstance(shape, Sequence | np.ndarray) else (operator.index(shape),)


@register_tensor_rule(np.broadcast_to)
def broadcast_to(array: TensorLike, shape: TensorLike) -> Tensor:
    tensor = as_tensor(array)
    if np.broadcast_shapes(tensor.shape, _as_shape(shape)) != _as_shape(shape):
        raise ValueError(f"cannot broadcast shape {tensor.shape} to {shape}")
    return Tensor(_as_shape(shape), tensor.body)


@register_tensor_rule(np.full_like)
def full_like(a: TensorLike, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    return broadcast_to(_array(fill_value, dtype or as_tensor(a).dtype), as_tensor(a).shape)


register_tensor_rule(np.full)(lambda shape, fill_value, dtype=None: broadcast_to(_array(fill_value, dtype), shape))
register_tensor_rule(np.zeros_like, np.empty_like)(lambda a, dtype=None: full_like(a, 0, dtype))
register_tensor_rule(np.ones_like)(lambda a, dtype=None: full_like(a, 1, dtype))
register_tensor_rule(np.shape)(lambda a: as_tensor(a).shape)
register_tensor_rule(np.ndim)(lambda a: as_tensor(a).ndim)
register_tensor_rule(np.size)(lambda a: as_tensor(a).size)

register_tensor_rule(np.ascontiguousarray)(lambda a, dtype=None: ensure_min_ndim(_array(a, dtype), 1))
register_tensor_rule(np.atleast_1d)(lambda a: ensure_min_ndim(a, 1))
register_tensor_rule(np.atleast_2d)(lambda a: ensure_min_ndim(a, 2))
register_tensor_rule(np.matrix_transpose)(linalg.transpose_matrix)


@register_tensor_rule(np.linspace)
def _linspace(start: TensorLike, stop: TensorLike, num: int = 50) -> TensorLike:
    start = as_tensor(start).as_kind("float")
    stop = as_tensor(stop).as_kind("float")
    values = start + np.multiply.outer(np.linspace(0, 1, num), stop - start)
    is_last = (np.arange(num) == max(num - 1, 1)).reshape(-1, *[1] * (values.ndim - 1))
    return op.where(is_last, stop, values) if may_be_nan(values.body) else values


def ensure_min_ndim(a: TensorLike, min_ndim: int) -> Tensor:
    tensor = as_tensor(a)
    return Tensor((1,) * (min_ndim - tensor.ndim) + tensor.shape, tensor.body)


def _build_placeholder(tensor: Tensor) -> NumpyArray:
    """An array with the shape of `tensor` and no storage, on which numpy computes result shapes and raises errors."""
    return np.broadcast_to(False, tensor.shape)


@register_tensor_rule(np.reshape)
def reshape(a: TensorLike, shape: TensorLike) -> Tensor:
    tensor = as_tensor(a)
    new_shape = _build_placeholder(tensor).reshape(_as_shape(shape)).shape
    return tensor.rearrange_elements(
        new_shape, lambda indices: algebra.unravel_index(algebra.ravel_index(indices, new_shape), tensor.shape)
    )


register_tensor_rule(np.ravel)(lambda a: reshape(a, -1))
register_tensor_rule(np.squeeze)(
    lambda a, axis=None: reshape(a, np.squeeze(_build_placeholder(as_tensor(a)), axis).shape)
)
register_tensor_rule(np.expand_dims)(
    lambda a, axis: reshape(a, np.expand_dims(_build_placeholder(as_tensor(a)), axis).shape)
)


@register_tensor_rule(np.transpose)
def transpose(a: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    tensor = as_tensor(a)
    order = tuple(range(tensor.ndim))[::-1] if axes is None else normalize_axis_tuple(tuple(axes), tensor.ndim)
    shape = tuple(tensor.shape[source] for source in order)
    return tensor.rearrange_elements(
        shape, lambda indices: [indices[order.index(source)] for source in range(tensor.ndim)]
    )


@register_tensor_rule(np.swapaxes)
def _swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(a, order)


@register_tensor_rule(np.moveaxis)
def moveaxis(a: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(a.ndim))
    order.insert(normalize_axis_index(destination, a.ndim), order.pop(source))
    return transpose(a, order)


@register_tensor_rule(np.concatenate)
def _concatenate(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    tensors = [as_tensor(tensor) for tensor in arrays]
    axis = normalize_axis_index(axis, tensors[0].ndim)
    if len({tensor.shape[:axis] + tensor.shape[axis + 1 :] for tensor in tensors}) > 1:
        raise ValueError("the arrays to join differ in shape")
    end = sum(tensor.shape[axis] for tensor in tensors)
    shape = (*tensors[0].shape[:axis], end, *tensors[0].shape[axis + 1 :])
    kind = algebra.promote_kinds(*(tensor.kind for tensor in tensors))
    if len(tensors) > _MAX_SELECTED_ARRAY_COUNT and kind == "float":
        writes = []
        for tensor, start in zip(
            tensors, itertools.accumulate((tensor.shape[axis] for tensor in tensors), initial=0), strict=False
        ):
            target_indices = build_coordinates(tensor.shape)
            target_indices[axis] = algebra.add(target_indices[axis], start)
            writes.append(
                algebra.build_scatter_add(
                    tensor.as_kind(kind).body, target_indices, shape, get_dimension_axes(tensor.shape)
                )
            )
        return Tensor.from_array(Scatter(shape, *writes))
    indices = build_coordinates(shape)
    body = None
    for tensor in reversed([tensor for tensor in tensors if tensor.shape[axis]] or tensors):
        size = tensor.shape[axis]
        element = tensor.get_element(
            [
                *indices[:axis],
                algebra.clamp_index(algebra.subtract(indices[axis], end - size), size),
                *indices[axis + 1 :],
            ]
        )
        body = element if body is None else algebra.where(algebra.less(indices[axis], end), element, body)
        end = end - size
    assert body is not None
    return Tensor(shape, algebra.cast_expression(body, kind))


@register_tensor_rule(np.stack)
def _stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    if isinstance(arrays, Tensor):
        return moveaxis(arrays, 0, axis)
    return _concatenate([np.expand_dims(as_tensor(array), axis) for array in arrays], axis)


register_tensor_rule(np.vstack)(lambda tup: _concatenate([ensure_min_ndim(array, 2) for array in tup]))
register_tensor_rule(np.hstack)(
    lambda tup: _concatenate([ensure_min_ndim(array, 1) for array in tup], int(as_tensor(tup[0]).ndim > 1))
)
register_tensor_rule(np.column_stack)(
    lambda tup: _concatenate([t if t.ndim > 1 else reshape(t, (-1, 1)) for t in map(as_tensor, tup)], 1)
)


@register_tensor_rule(np.append)
def _append(arr: TensorLike, values: TensorLike, axis: int | None = None) -> Tensor:
    return _concatenate([reshape(arr, -1), reshape(values, -1)] if axis is None else [arr, values], axis or 0)


@register_tensor_rule(np.take)
def take(a: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    tensor = reshape(a, -1) if axis is None else as_tensor(a)
    positions = as_tensor(indices)
    positions = positions.as_kind("int") if positions.kind == "bool" else positions  # indices 0 and 1, not a mask
    return tensor[(*[slice(None)] * normalize_axis_index(axis or 0, tensor.ndim), positions)]


@register_tensor_rule(np.take_along_axis)
def _take_along_axis(arr: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    key: list[TensorLike] = list(np.indices(as_tensor(arr).shape, sparse=True))
    key[axis] = indices
    return as_tensor(arr)[tuple(key)]


def _build_rearrangement_rule(function: Callable[..., NumpyArray]) -> Callable[..., Tensor]:
    """Build the rule for a `function` that only rearranges elements, by applying it to an array of flat indices."""

    def rearrange_elements(a: TensorLike, *args: TensorLike, **options: TensorLike) -> Tensor:
        tensor = as_tensor(a)
        source_indices = function(np.arange(1, tensor.size + 1).reshape(tensor.shape), *args, **options)
        rearranged = reshape(tensor, -1)[np.maximum(source_indices - 1, 0)]
        return rearranged if source_indices.all() else op.where(source_indices > 0, rearranged, False)

    return rearrange_elements


for _function in (np.repeat, np.tile, np.roll, np.flip, np.flipud, np.fliplr, np.delete, np.diag, np.diagonal):
    register_tensor_rule(_function)(_build_rearrangement_rule(_function))


@register_tensor_rule(np.pad)
def _pad(array: TensorLike, pad_width: TensorLike, mode: str = "constant") -> Tensor:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise UnsupportedError(f"`pad` in the mode {mode!r}")
    return _build_rearrangement_rule(np.pad)(array, pad_width, mode)


def _mask_triangle(m: Tensor, k: int, lower: bool) -> TensorLike:
    m = broadcast_to(m, m.shape * 2) if m.ndim == 1 else m
    rows, columns = (Tensor(m.shape[-2:], position) for position in build_coordinates(m.shape[-2:]))
    return op.where(columns <= rows + k if lower else columns >= rows + k, m, False)


register_tensor_rule(np.tril)(lambda m, k=0: _mask_triangle(m, k, True))
register_tensor_rule(np.triu)(lambda m, k=0: _mask_triangle(m, k, False))


@register_tensor_rule(np.diff)
def _diff(a: TensorLike, n: int = 1, axis: int = -1, prepend: TensorLike = None, append: TensorLike = None) -> Tensor:
    if operator.index(n) <= 0:
        raise UnsupportedError("`diff` of an order below 1")
    x = moveaxis(as_tensor(a), axis, 0)

    def as_edge(value: TensorLike) -> Tensor:
        return moveaxis(as_tensor(value), axis, 0) if np.ndim(value) else broadcast_to(value, (1, *x.shape[1:]))

    x = _concatenate(
        [*([] if prepend is None else [as_edge(prepend)]), x, *([] if append is None else [as_edge(append)])]
    )
    for _ in range(n):
        x = x[1:] != x[:-1] if x.kind == "bool" else x[1:] - x[:-1]
    return moveaxis(x, 0, axis)
