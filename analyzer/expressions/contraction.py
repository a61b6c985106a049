"""numpy operations on arrays whose leading dimensions are named by axes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...runtime.array_types import NumpyArray
from .nodes import Axis


def build_aligner(source_axes: Sequence[Axis], target_axes: Sequence[Axis]) -> Callable[[NumpyArray], NumpyArray]:
    """Build a function that maps leading dimensions from `source_axes` to `target_axes`; new axes have length 1."""
    order = [source_axes.index(axis) for axis in target_axes if axis in source_axes]
    key = (*(slice(None) if axis in source_axes else None for axis in target_axes), ...)
    if order == sorted(order):
        return lambda value: value[key]
    return lambda value: value.transpose(*order, *range(len(order), value.ndim))[key]


def build_contraction(
    left: Sequence[Axis],
    right: Sequence[Axis],
    output_axes: Sequence[Axis],
    product: Callable[[NumpyArray, NumpyArray], NumpyArray],
) -> Callable[[NumpyArray, NumpyArray], NumpyArray]:
    """Build a batched matrix product that sums the `product` of two arrays over the axes not in `output_axes`."""
    reduced_axes = [axis for axis in dict.fromkeys([*left, *right]) if axis not in output_axes]
    inner_axes = [axis for axis in reduced_axes if axis in left and axis in right]
    batch_axes = [axis for axis in output_axes if axis in left and axis in right]
    row_axes = [a for a in output_axes if a not in right]
    column_axes = [a for a in output_axes if a not in left]
    as_left_matrices = _build_matrix_reshaper(left, batch_axes, row_axes, inner_axes)
    as_right_matrices = _build_matrix_reshaper(right, batch_axes, inner_axes, column_axes)
    align_output = build_aligner(batch_axes + row_axes + column_axes, output_axes)
    broadcast_left, broadcast_right = (
        build_aligner(left, [*output_axes, *reduced_axes]),
        build_aligner(right, [*output_axes, *reduced_axes]),
    )

    def contract_arrays(a: NumpyArray, b: NumpyArray) -> NumpyArray:
        sizes = dict(zip([*left, *right], np.shape(a) + np.shape(b), strict=True))
        x = as_left_matrices(np.asarray(a))
        y = as_right_matrices(np.asarray(b))
        result = x @ y if row_axes or column_axes else np.einsum("bik,bkj->bij", x, y)
        if product is not np.multiply and np.isnan(result).any():  # `times` defines 0 * inf = 0; matmul gives NaN.
            return product(broadcast_left(a), broadcast_right(b)).sum(tuple(range(-len(reduced_axes), 0)))
        return align_output(result.reshape([sizes[axis] for axis in batch_axes + row_axes + column_axes]))

    return contract_arrays


def _build_matrix_reshaper(source_axes: Sequence[Axis], *groups: list[Axis]) -> Callable[[NumpyArray], NumpyArray]:
    target_axes = [axis for group in groups for axis in group]
    summed_dimensions = tuple(dimension for dimension, axis in enumerate(source_axes) if axis not in target_axes)
    align = build_aligner([axis for axis in source_axes if axis in target_axes], target_axes)
    batch_end = len(groups[0])
    row_end = len(groups[0]) + len(groups[1])

    def reshape_array(value: NumpyArray) -> NumpyArray:
        value = align(value.sum(summed_dimensions) if summed_dimensions else value)
        shape = value.shape
        return value.reshape(
            math.prod(shape[:batch_end]), math.prod(shape[batch_end:row_end]), math.prod(shape[row_end:])
        )

    return reshape_array


def find_last_match(keys: NumpyArray, query: NumpyArray, limit: NumpyArray) -> NumpyArray:
    """For each query, the last position below its limit at which `keys[..., position]` equals it, or −1."""
    *batch_shape, length = keys.shape
    key_stride = int(max(keys.max(initial=0), np.max(query, initial=0))) + 2
    batch_offsets = np.arange(math.prod(batch_shape)).reshape(batch_shape) * key_stride + 1
    sorted_codes = np.sort(((batch_offsets[..., None] + keys) * length + np.arange(length)).ravel())
    query_keys = batch_offsets + np.maximum(query, -1)
    match_indices = np.searchsorted(sorted_codes, query_keys * length + np.clip(limit, 0, length)) - 1
    key, position = np.divmod(sorted_codes[match_indices], length)
    return np.where((match_indices >= 0) & (key == query_keys), position, -1)
