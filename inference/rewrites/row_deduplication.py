"""Finds the rows at which an expression is the same function of the latents, so that it is computed once for them."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.algebra import is_apply, is_const
from ...analyzer.expressions.evaluator import evaluate_data, sort_axes
from ...analyzer.expressions.nodes import (
    Apply,
    Array,
    Axis,
    Data,
    Expr,
    Gather,
    Index,
    Reduce,
    count_elements,
    traverse_postorder,
)
from ...runtime import operations as op
from ...runtime.array_types import NumpyArray
from ..compiler.passes.simplify import is_finite

_ONE = algebra.as_expression(1.0)
_MIN_ROW_COUNT = 64
_MIN_REDUCTION_RATIO = 4


class RowClasses(NamedTuple):
    body: Expr
    """The expression for each class, along `axis`."""
    axis: Axis
    class_indices: NumpyArray
    """The class index at each position along the original axes."""


def find_row_classes(body: Expr, axes: Sequence[Axis], min_reduction_ratio: int = 2) -> RowClasses | None:
    """Group the rows of `body` over `axes`.

    Return None unless there are `min_reduction_ratio` times fewer classes than rows.
    """
    row_count = int(count_elements(axes))
    code_count = 1
    codes: NumpyArray = np.zeros((), np.int64)
    for column in _iter_distinguishing_columns(body, axes):
        if column.dtype.kind == "f" or not 0 <= column.min() <= column.max() < row_count:
            column = np.unique(column, return_inverse=True)[1]
            if column.max() >= row_count // min_reduction_ratio:
                return None
        codes = codes * (int(column.max()) + 1) + column
        code_count = code_count * (int(column.max()) + 1)
        if code_count > row_count:
            codes = np.unique(codes, return_inverse=True)[1]
            if (code_count := int(np.max(codes)) + 1) > row_count // min_reduction_ratio:
                return None
    codes = np.broadcast_to(codes, row_count)
    representatives = np.full(code_count, -1)
    representatives[codes] = np.arange(row_count)
    class_indices = (np.cumsum(representatives >= 0) - 1)[codes]
    representatives = representatives[representatives >= 0]
    if len(representatives) > row_count // min_reduction_ratio:
        return None
    axis = Axis("kind", len(representatives))
    shape = tuple(map(len, axes))
    index_expressions = (
        algebra.read_element(Data(indices), [algebra.build_index(axis)])
        for indices in np.unravel_index(representatives, shape)
    )
    return RowClasses(
        algebra.substitute_axes(body, dict(zip(axes, index_expressions, strict=True))),
        axis,
        class_indices.reshape(shape),
    )


def _iter_distinguishing_columns(body: Expr, axes: Sequence[Axis]) -> Iterator[NumpyArray]:
    """Yield data columns such that two rows that are equal in all of them have the same expression."""

    def is_traversed(node: Expr) -> bool:
        binds_axis = isinstance(node, Reduce) and not node.detail[1].isdisjoint(axes)
        return not node.is_data and isinstance(node, Apply | Gather | Reduce) and not binds_axis

    nodes = traverse_postorder(
        [body],
        lambda candidate: candidate.args if is_traversed(candidate) else (),
        lambda candidate: not candidate.axes.isdisjoint(axes),
    )
    data_nodes: dict[Expr, None] = {}
    for node in nodes:
        if node.is_data and not isinstance(node, Array):
            data_nodes[node] = None
        elif not is_traversed(node):
            data_nodes |= {Index(axis): None for axis in axes if axis in node.axes}
    for data_node in sorted(
        data_nodes, key=lambda data_node: (not isinstance(data_node, Index), data_node.kind != "float")
    ):
        inner_axes = sort_axes(data_node.axes.difference(axes))
        columns = evaluate_data(data_node, (*inner_axes, *axes))
        yield from (columns[index].reshape(-1) for index in np.ndindex(columns.shape[: len(inner_axes)]))


def split_product(node: Expr, depth: int = 8) -> tuple[Expr, Expr]:
    """Return (d, f) with `node` = d · f, where d depends only on the data."""
    if node.is_data:
        return algebra.cast_expression(node, "float"), _ONE
    if depth and is_apply(node, op.negative):
        data_factor, latent_factor = split_product(node.args[0], depth - 1)
        return algebra.apply_operation(op.negative, data_factor), latent_factor
    if depth and isinstance(node, Apply) and node.detail in (op.multiply, op.times, op.divide) and node.kind == "float":
        (a, f), (b, g) = (split_product(arg, depth - 1) for arg in node.args)
        return algebra.apply_operation(node.detail, a, b), algebra.apply_operation(node.detail, f, g)
    if depth and is_apply(node, op.where) and node.args[0].is_data:
        for branch_index in (1, 2):
            if is_const(node.args[3 - branch_index], 0):
                data_factor, latent_factor = split_product(node.args[branch_index], depth - 1)
                return algebra.where(
                    node.args[0] if branch_index == 1 else algebra.logical_not(node.args[0]), data_factor, 0.0
                ), latent_factor
    return _ONE, algebra.cast_expression(node, "float")


def deduplicate_rows(roots: Sequence[Expr]) -> list[Expr]:
    """Replace each long sum in `roots` by a sum over its row classes, weighted by the totals of their data factors."""

    def rewrite_sum(node: Expr, args: Sequence[Expr]) -> Expr | None:
        if (
            not isinstance(node, Reduce)
            or node.detail[0] != "sum"
            or node.kind != "float"
            or node.axes
            or node.free_loop_states
        ):
            return None
        if count_elements(axes := sort_axes(node.detail[1])) < _MIN_ROW_COUNT:
            return None
        results = {addend: _deduplicate_sum(addend, axes) for addend in _split_addends(args[0])}
        if not any(results.values()):
            return None
        unchanged_addends = [addend for addend in _split_addends(args[0]) if results[addend] is None]
        sums = [result for addend in _split_addends(args[0]) if (result := results[addend]) is not None]
        return reduce(
            algebra.add,
            sums,
            algebra.reduce_sum(reduce(algebra.add, unchanged_addends, algebra.as_expression(0.0)), axes),
        )

    return algebra.rewrite_expressions(roots, rewrite_sum, lambda node: node.depends_on_latent)


def _split_addends(node: Expr, depth: int = 8) -> list[Expr]:
    if depth and not node.is_data and (is_apply(node, op.add) or is_apply(node, op.subtract)):
        first, second = (_split_addends(arg, depth - 1) for arg in node.args)
        return first + [
            addend if node.detail is op.add else algebra.apply_operation(op.negative, addend) for addend in second
        ]
    if depth and not node.is_data and is_apply(node, op.where) and (test := node.args[0]).is_data:
        branches = zip((test, algebra.logical_not(test)), node.args[1:], strict=True)
        return [
            algebra.where(condition, addend, 0.0)
            for condition, branch in branches
            for addend in _split_addends(branch, depth - 1)
        ]
    return [node]


def _deduplicate_sum(addend: Expr, axes: Sequence[Axis]) -> Expr | None:
    data_factor, latent_factor = split_product(addend)
    if (
        not latent_factor.depends_on_latent
        or (classes := find_row_classes(latent_factor, axes, _MIN_REDUCTION_RATIO)) is None
    ):
        return None
    weights = np.bincount(classes.class_indices.ravel(), evaluate_data(data_factor, axes).ravel())
    weight = algebra.read_element(Data(weights), [algebra.build_index(classes.axis)])
    if not weights.all() and not is_finite(latent_factor):  # 0 * NaN depends on the operation that gave the zero
        return None
    product = algebra.apply_operation(op.multiply if weights.all() else op.times, weight, classes.body)
    return algebra.reduce_sum(product, [classes.axis])
