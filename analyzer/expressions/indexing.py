"""numpy's indexing rules, as a map from the coordinates of the result to positions in the source."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...runtime import operations as op
from ...runtime.operations import Shape
from . import algebra
from .evaluator import evaluate_data, sort_axes
from .nodes import Const, Expr
from .tensor import (
    TENSOR_RULES,
    Tensor,
    TensorLike,
    UnsupportedError,
    as_tensor,
    build_coordinates,
    compute_broadcast_shape,
)


class IndexResult(NamedTuple):
    shape: Shape
    positions: list[Expr]
    """The source indices for the element at `build_coordinates(shape)`. They are always in range."""
    is_view: bool
    out_of_bounds: Expr
    """The condition under which numpy raises IndexError."""


def wrap_negative_index(position: Expr, size: algebra.Operand) -> Expr:
    """Convert a negative `position`, which counts from the end, to `position + size`."""
    # Each branch is clipped to the range in which it is taken, so that its bounds can prove the result in range.
    from_end = algebra.add(algebra.apply_operation(op.minimum, position, -1), size)
    return algebra.where(algebra.less(position, 0), from_end, algebra.apply_operation(op.maximum, position, 0))


def resolve_index(shape: Shape, key: object, guard: Expr = algebra.TRUE) -> IndexResult:
    """The elements that `key` selects from an array of `shape`, valid wherever `guard` is true."""
    components = normalize_key(key, shape)
    index_arrays = [component for component in components if isinstance(component, Tensor)]
    advanced_shape = compute_broadcast_shape(index_arrays)
    # The advanced dimensions replace the index arrays if those are adjacent, and otherwise come first.
    advanced_indices = [
        component_index for component_index, component in enumerate(components) if isinstance(component, Tensor)
    ]
    are_adjacent = bool(advanced_indices) and advanced_indices[-1] - advanced_indices[0] < len(advanced_indices)
    sizes = iter(shape)
    sized_components = [
        (component, 1 if component is None or component is ... else next(sizes)) for component in components
    ]
    slice_ranges = {
        n: _resolve_slice(component, size, guard)
        for n, (component, size) in enumerate(sized_components)
        if isinstance(component, slice)
    }
    lengths = {
        n: slice_ranges[n][2] if n in slice_ranges else 1
        for n, component in enumerate(components)
        if component is None or n in slice_ranges
    }
    advanced_start = sum(n < advanced_indices[0] for n in lengths) if are_adjacent else 0
    result_shape = (*list(lengths.values())[:advanced_start], *advanced_shape, *list(lengths.values())[advanced_start:])
    result_coordinates = build_coordinates(result_shape)
    slice_coordinates = dict(
        zip(
            lengths,
            result_coordinates[:advanced_start] + result_coordinates[advanced_start + len(advanced_shape) :],
            strict=True,
        )
    )

    positions = []
    out_of_bounds = algebra.FALSE
    for component_index, (component, size) in enumerate(sized_components):
        if isinstance(component, slice):
            slice_start, step, _ = slice_ranges[component_index]
            positions.append(
                algebra.clamp_index(
                    algebra.add(slice_start, algebra.multiply(step, slice_coordinates[component_index])), size
                )
            )
        elif isinstance(component, Tensor):
            array_coordinates = zip(
                result_coordinates[advanced_start + len(advanced_shape) - component.ndim :],
                component.shape,
                strict=False,
            )
            position = wrap_negative_index(
                component.get_element([algebra.ZERO if n == 1 else coordinate for coordinate, n in array_coordinates]),
                size,
            )
            if algebra.is_in_range(position, size) is algebra.FALSE and 0 not in result_shape:
                raise IndexError(f"index {component} is out of bounds for an axis of size {size}")
            out_of_bounds = algebra.logical_or(out_of_bounds, algebra.logical_not(algebra.is_in_range(position, size)))
            positions.append(algebra.clamp_index(position, size))
    return IndexResult(result_shape, positions, all(not component.ndim for component in index_arrays), out_of_bounds)


def _index_tensor(tensor: Tensor, key: object) -> Tensor:
    result = resolve_index(tensor.shape, key)
    return Tensor(result.shape, tensor.get_element(result.positions))


TENSOR_RULES[Tensor.__getitem__] = _index_tensor


def normalize_key(key: object, shape: Shape) -> list[TensorLike]:
    """Expand `key` to one component per dimension, with masks as index arrays. None and `...` remain as markers."""
    components: list[TensorLike] = []
    for component in key if type(key) is tuple else (key,):
        if component is None or component is ... or isinstance(component, slice):
            components.append(component)
        elif (tensor := as_tensor(component)).kind == "bool":
            if not tensor.is_known or not tensor.ndim:
                raise UnsupportedError("a mask that is not known in advance")
            components += [as_tensor(positions) for positions in np.nonzero(tensor.compute_value())]
        elif tensor.kind == "int" or not tensor.size:
            components.append(tensor.as_kind("int"))
        else:
            raise IndexError("an index must be an integer")
    omitted_count = len(shape) - sum(component is not None and component is not ... for component in components)
    if omitted_count < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    ellipsis_index = next((index for index, component in enumerate(components) if component is ...), len(components))
    return [*components[:ellipsis_index], *[slice(None)] * omitted_count, *components[ellipsis_index:]]


def _resolve_slice(key_slice: slice, size: int, guard: Expr) -> tuple[Expr, int, int]:
    """The start, step and length of `key_slice`. Its endpoints may vary with a loop, if its length is constant."""
    endpoints: Sequence[TensorLike] = [
        endpoint.compute_value() if isinstance(endpoint, Tensor) and endpoint.is_known else endpoint
        for endpoint in (key_slice.start, key_slice.stop)
    ]
    step = 1 if key_slice.step is None else operator.index(key_slice.step)
    if not any(isinstance(endpoint, Tensor) for endpoint in endpoints):
        indices = range(size)[endpoints[0] : endpoints[1] : step]
        return algebra.as_expression(indices.start), step, len(indices)
    if step > 0:
        start, stop = (
            as_tensor(default if endpoint is None else endpoint).body
            for endpoint, default in zip(endpoints, (0, size), strict=True)
        )
        length = algebra.subtract(stop, start)
        is_clipped = algebra.logical_and(guard, algebra.logical_or(algebra.less(start, 0), algebra.less(size, stop)))
        if isinstance(length, Const) and length.detail >= 0 and is_always_false(is_clipped):
            return start, step, len(range(0, int(length.detail), step))
    raise UnsupportedError("a slice whose length is not known in advance")


def is_always_false(condition: Expr) -> bool:
    """Whether the data prove `condition` false at every position along its axes."""
    if not condition.is_data or any(axis.size is None for axis in condition.axes):
        return False
    return not evaluate_data(condition, sort_axes(condition.axes)).any()
