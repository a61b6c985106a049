"""Tensor rules for numpy's reductions and linear algebra."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...runtime import linalg
from ...runtime import operations as op
from ...runtime.operations import Shape
from . import algebra
from .intervals import may_be_nan
from .nodes import Axis, Expr, LoopState, Scatter
from .numpy_rules import (
    broadcast_to,
    clip,
    convert_arguments,
    ensure_min_ndim,
    full_like,
    moveaxis,
    register_tensor_rule,
    reshape,
    take,
    transpose,
)
from .recurrence import Recurrence, solve_recurrences
from .tensor import (
    Tensor,
    TensorLike,
    UnsupportedError,
    as_tensor,
    build_coordinates,
    compute_broadcast_shape,
    get_dimension_axes,
)

AxisSelection = int | Sequence[int] | None


# Reductions


def _build_reduction_rule(combine: Callable[[Expr, list[Axis]], Expr]) -> Callable[..., Tensor]:
    def reduce_tensor(a: TensorLike, axis: AxisSelection = None, *, keepdims: bool = False) -> Tensor:
        tensor = as_tensor(a)
        reduced_dimensions = normalize_axis_tuple(range(tensor.ndim) if axis is None else axis, tensor.ndim)
        shape = tuple(
            1 if dimension in reduced_dimensions else size
            for dimension, size in enumerate(tensor.shape)
            if keepdims or dimension not in reduced_dimensions
        )
        reduced_axes = {
            dimension: _get_reduction_axis(tensor.shape[dimension], dimension - tensor.ndim, tensor)
            for dimension in reduced_dimensions
        }
        output_coordinates = (
            coordinate
            for dimension, coordinate in enumerate(build_coordinates(shape))
            if not (keepdims and dimension in reduced_dimensions)
        )
        body = tensor.get_element(
            [
                algebra.build_index(reduced_axes[dimension]) if dimension in reduced_axes else next(output_coordinates)
                for dimension in range(tensor.ndim)
            ]
        )
        return Tensor(shape, combine(body, list(reduced_axes.values())))

    return reduce_tensor


def _get_reduction_axis(size: int, role: int, *operands: Tensor) -> Axis:
    """Return an axis to reduce over, distinct from the axes of the reductions inside `operands`."""
    return Axis.get_shared("k", size, ("bound", role, max(operand.body.reduction_depth for operand in operands)))


def _reduce_max(body: Expr, axes: list[Axis]) -> Expr:
    if not all(map(len, axes)):
        raise ValueError("an empty array has no maximum or minimum")
    return _reduce_any(body, axes) if body.kind == "bool" else algebra.reduce_max(body, axes)


def _reduce_min(body: Expr, axes: list[Axis]) -> Expr:
    return algebra.cast_expression(algebra.subtract(0, _reduce_max(algebra.subtract(0, body), axes)), body.kind)


def _reduce_any(body: Expr, axes: list[Axis]) -> Expr:
    return algebra.less(0, algebra.reduce_sum(algebra.cast_expression(body, "bool"), axes))


_sum = register_tensor_rule(np.sum)(_build_reduction_rule(algebra.reduce_sum))
_max = register_tensor_rule(np.max, np.amax)(_build_reduction_rule(_reduce_max))
register_tensor_rule(np.min, np.amin)(_build_reduction_rule(_reduce_min))
_any = register_tensor_rule(np.any)(_build_reduction_rule(_reduce_any))
register_tensor_rule(np.all)(
    _build_reduction_rule(lambda body, axes: algebra.logical_not(_reduce_any(algebra.logical_not(body), axes)))
)
register_tensor_rule(np.count_nonzero)(lambda a, axis=None: _sum(a.as_kind("bool"), axis))
register_tensor_rule(np.nansum)(lambda a, axis=None: _sum(op.where(op.isnan(a), 0, a), axis))
register_tensor_rule(np.trace)(lambda a: _sum(np.diagonal(a), -1))
register_tensor_rule(np.logaddexp.reduce)(lambda a, axis=0, keepdims=False: op.logsumexp(as_tensor(a), axis, keepdims))


@register_tensor_rule(np.mean)
def _mean(a: TensorLike, axis: AxisSelection = None, *, keepdims: bool = False, ddof: int = 0) -> TensorLike:
    total = _sum(a, axis, keepdims=keepdims)
    return total / max(as_tensor(a).size // max(total.size, 1) - ddof, 0)


@register_tensor_rule(np.var)
def _var(a: TensorLike, axis: AxisSelection = None, *, ddof: int = 0, keepdims: bool = False) -> TensorLike:
    return _mean((as_tensor(a) - _mean(a, axis, keepdims=True)) ** 2, axis, keepdims=keepdims, ddof=ddof)


register_tensor_rule(np.std)(lambda a, *args, **options: op.sqrt(_var(a, *args, **options)))


@register_tensor_rule(np.average)
def _average(a: TensorLike, *, weights: TensorLike = None) -> TensorLike:
    if weights is not None and as_tensor(weights).shape != as_tensor(a).shape:
        raise UnsupportedError("`average` with weights of another shape")
    return _mean(a) if weights is None else _sum(as_tensor(a).as_kind("float") * weights) / _sum(weights)


@register_tensor_rule(np.argmax)
def _argmax(a: TensorLike, axis: int | None = None) -> TensorLike:
    x = reshape(a, -1) if axis is None else moveaxis(as_tensor(a), axis, -1)
    is_largest = x == _max(x, -1, keepdims=True)
    if may_be_nan(x.body):  # numpy returns the first NaN, and no element equals a NaN maximum.
        is_largest = is_largest | op.isnan(x)
    return np.min(op.where(is_largest, np.arange(x.shape[-1]), x.shape[-1] - 1), -1)


register_tensor_rule(np.argmin)(lambda a, axis=None: _argmax(op.negative(as_tensor(a)), axis))


def _build_cumulative_rule(accumulate_last_axis: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def accumulate_tensor(a: TensorLike, axis: int | None = None) -> Tensor:
        x = reshape(a, -1) if axis is None else moveaxis(as_tensor(a), axis, -1)
        return moveaxis(accumulate_last_axis(x).as_kind(algebra.promote_kinds(x.kind, "int")), -1, axis or 0)

    return accumulate_tensor


def _compute_cumulative_product(x: Tensor) -> Tensor:
    step_axis = Axis("t", x.shape[-1])
    batch_shape = x.shape[:-1]
    t = algebra.build_index(step_axis)
    batch_indices = build_coordinates(batch_shape)
    loop_axes = x.body.axes - set(get_dimension_axes(x.shape))
    products = LoopState.create_in_loop([*loop_axes, step_axis], "product", (step_axis.size, *batch_shape), "float")
    previous_product = algebra.where(
        algebra.less(0, t), algebra.read_element(products, [algebra.subtract(t, 1), *batch_indices]), 1.0
    )
    solutions = solve_recurrences(
        step_axis,
        {
            products: Recurrence(
                get_dimension_axes(batch_shape), algebra.multiply(previous_product, x.get_element([*batch_indices, t]))
            )
        },
    )
    return moveaxis(Tensor.from_array(solutions[products]), 0, -1)


register_tensor_rule(np.cumsum)(_build_cumulative_rule(linalg.cumsum))
_cumprod = register_tensor_rule(np.cumprod)(_build_cumulative_rule(_compute_cumulative_product))


@register_tensor_rule(np.prod)
def _prod(a: TensorLike, axis: int | None = None) -> Tensor:
    return take(_cumprod(a, axis), -1, axis) if as_tensor(a).size else full_like(_sum(a, axis), 1)


def scatter_add(shape: Shape, positions: Sequence[Expr], values: Tensor) -> Tensor:
    """Zeros of `shape`, with each of `values` added at its `positions`. Repeated positions accumulate."""
    return Tensor.from_array(
        Scatter(shape, algebra.build_scatter_add(values.body, positions, shape, get_dimension_axes(values.shape)))
    )


@register_tensor_rule(np.bincount)
def _bincount(x: TensorLike, weights: TensorLike = None, minlength: int = 0) -> Tensor:
    groups = as_tensor(x)
    if not groups.is_known and not groups.body.bounds[1] < minlength:
        raise UnsupportedError("`bincount` of groups that are not known in advance")
    size = len(np.bincount(groups.compute_value(), minlength=minlength)) if groups.is_known else minlength
    return scatter_add(
        (size,), [groups.body], broadcast_to(1 if weights is None else op.to_float(weights), groups.shape)
    )


# Linear algebra


def _sum_products(products: Tensor, axis: AxisSelection) -> Tensor:
    """A contraction keeps the dtype of its operands, so that of booleans is a logical OR."""
    return (_any if products.kind == "bool" else _sum)(products, axis)


@register_tensor_rule(np.matmul)
def _matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    a = as_tensor(x1)
    b = as_tensor(x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if a.ndim == 1 or b.ndim == 1:
        return _sum_products(a[:, None] * b, -2) if b.ndim > 1 else _sum_products(a * b, -1)
    return _sum_products(a[..., :, :, None] * b[..., None, :, :], -2)


@register_tensor_rule(np.dot)
def _dot(a: TensorLike, b: TensorLike) -> TensorLike:
    a = as_tensor(a)
    b = as_tensor(b)
    if b.ndim > 2:
        raise UnsupportedError("`dot` with more than two axes")
    return _matmul(a, b) if a.ndim and b.ndim else a * b


register_tensor_rule(np.inner)(lambda a, b: _dot(a, transpose(b)))
register_tensor_rule(np.vecdot)(convert_arguments(lambda a, b: _sum_products(a * b, -1)))
register_tensor_rule(np.outer)(lambda a, b: reshape(a, (-1, 1)) * reshape(b, -1))
for _ufunc in (np.add, np.subtract, np.multiply):
    register_tensor_rule(_ufunc.outer)(
        convert_arguments(lambda a, b, ufunc=_ufunc: ufunc(reshape(a, a.shape + (1,) * b.ndim), b))
    )


@register_tensor_rule(np.einsum)
def _einsum(subscripts: str, *operands: TensorLike, optimize: Any = False) -> Tensor:
    tensors = [as_tensor(operand) for operand in operands]
    input_subscripts, arrow, output_subscripts = subscripts.replace(" ", "").partition("->")
    if "." in subscripts:
        raise UnsupportedError("`einsum` with an ellipsis")
    terms = input_subscripts.split(",")
    output_subscripts = (
        output_subscripts
        if arrow
        else "".join(sorted(c for c in set(input_subscripts) - {","} if input_subscripts.count(c) == 1))
    )
    letters = output_subscripts + "".join(sorted(set(input_subscripts) - set(output_subscripts + ",")))
    factors = []
    for term, tensor in zip(terms, tensors, strict=True):
        shape = tuple(dict(zip(term, tensor.shape, strict=True)).get(letter, 1) for letter in letters)
        factors.append(
            tensor.rearrange_elements(shape, lambda indices, term=term: [indices[letters.index(c)] for c in term])  # type: ignore[misc]
        )
    return _sum_products(
        functools.reduce(operator.mul, factors), range(len(output_subscripts), len(compute_broadcast_shape(factors)))
    )


def as_square_matrix(a: TensorLike) -> Tensor:
    matrix = as_tensor(a)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"a matrix of shape {matrix.shape} is not square")
    return matrix


def solve_system(routine: Callable[[TensorLike, TensorLike], TensorLike], a: TensorLike, b: TensorLike) -> TensorLike:
    matrix = as_square_matrix(a)
    right_hand_side = as_tensor(b)
    if right_hand_side.shape[max(-2, -right_hand_side.ndim)] != matrix.shape[-1]:
        raise ValueError(f"cannot solve a system of shapes {matrix.shape} and {right_hand_side.shape}")
    return (
        routine(matrix, right_hand_side[:, None])[..., 0]
        if right_hand_side.ndim == 1
        else routine(matrix, right_hand_side)
    )


register_tensor_rule(np.linalg.cholesky)(lambda a: linalg.cholesky(as_square_matrix(a)))
register_tensor_rule(np.linalg.solve)(functools.partial(solve_system, linalg.solve))
register_tensor_rule(np.linalg.inv)(lambda a: linalg.solve(as_square_matrix(a), np.eye(as_square_matrix(a).shape[-1])))
register_tensor_rule(np.linalg.slogdet)(lambda a: linalg.slogdet(as_square_matrix(a)))
register_tensor_rule(np.linalg.det)(lambda a: (parts := linalg.slogdet(as_square_matrix(a)))[0] * op.exp(parts[1]))
register_tensor_rule(np.linalg.norm)(
    lambda x, *, axis=None, keepdims=False: op.sqrt(_sum(op.to_float(as_tensor(x)) ** 2, axis, keepdims=keepdims))
)


@register_tensor_rule(np.kron)
def _kron(a: TensorLike, b: TensorLike) -> Tensor:
    ndim = max(as_tensor(a).ndim, as_tensor(b).ndim)
    a = ensure_min_ndim(a, ndim)
    b = ensure_min_ndim(b, ndim)
    interleaved = reshape(a, [n for size in a.shape for n in (size, 1)]) * reshape(
        b, [n for size in b.shape for n in (1, size)]
    )
    return reshape(interleaved, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


@register_tensor_rule(np.polyval)
def _polyval(p: TensorLike, x: TensorLike) -> TensorLike:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, as_tensor(p), full_like(x, 0))


def _is_sorted_before(a: Tensor, b: Tensor, *, or_equal: bool = False) -> TensorLike:
    """numpy's sort order, in which NaN comes last."""
    result = a <= b if or_equal else a < b
    if may_be_nan(b.body):
        return result | (op.isnan(b) if or_equal else op.isnan(b) & ~op.isnan(a))
    return result


@register_tensor_rule(np.searchsorted)
def _searchsorted(a: TensorLike, v: TensorLike, side: str = "left") -> Tensor:
    keys = as_tensor(a)
    if keys.is_known and _is_sorted_before(keys[1:], keys[:-1]).compute_value().any():
        raise UnsupportedError("a search in an array that is not sorted")
    return _sum(_is_sorted_before(keys, as_tensor(v)[..., None], or_equal=side != "left"), -1)


@register_tensor_rule(np.interp)
def _interp(x: TensorLike, xp: TensorLike, fp: TensorLike) -> TensorLike:
    knots = as_tensor(xp).as_kind("float")
    values = as_tensor(fp).as_kind("float")
    if len(knots) < 2 or (knots.is_known and not (np.diff(knots.compute_value()) > 0).all()):
        raise UnsupportedError("`interp` without two or more strictly increasing points")
    left = clip(_searchsorted(knots, x, "right") - 1, 0, len(knots) - 2)
    fraction = clip((x - knots[left]) / (knots[left + 1] - knots[left]), 0.0, 1.0)
    if may_be_nan(values.body):  # an infinite value must not reach a point at which its weight is 0
        return op.times(1 - fraction, values[left]) + op.times(fraction, values[left + 1]) + 0 * fraction
    return values[left] + fraction * (values[left + 1] - values[left])


@register_tensor_rule(np.convolve)
def _convolve(a: TensorLike, v: TensorLike, mode: str = "full") -> Tensor:
    short, long = sorted((ensure_min_ndim(a, 1), ensure_min_ndim(v, 1)), key=len)
    m = len(short)
    n = len(long)
    first, count = {"full": (0, n + m - 1), "same": ((m - 1) // 2, n), "valid": (m - 1, n - m + 1)}[mode]
    lags = np.arange(first, first + count)[:, None] - np.arange(m)
    return _sum_products(op.where((lags >= 0) & (lags < n), long[np.clip(lags, 0, n - 1)] * short, False), -1)


@register_tensor_rule(np.sort)
def _sort(a: TensorLike, axis: int = -1) -> Tensor:
    x = moveaxis(as_tensor(a), axis, -1)
    elements = x[..., :, None]
    others = x[..., None, :]
    indices = np.arange(x.shape[-1])
    ranks = _sum(
        op.where(
            indices < indices[:, None],
            _is_sorted_before(others, elements, or_equal=True),
            _is_sorted_before(others, elements),
        ),
        -1,
    )
    return moveaxis(_sum(op.where(ranks[..., None, :] == indices[:, None], others, 0), -1).as_kind(x.kind), -1, axis)
