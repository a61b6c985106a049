"""Gives the walk the semantics of `runtime/propagation.py`, so that missing entries survive in the compiled model."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...runtime import operations as op
from ...runtime.propagation import ARITHMETIC
from ..expressions import algebra
from ..expressions.indexing import is_always_false
from ..expressions.nodes import Apply, Expr, Gather, MaterializedArray, Reduce, traverse_postorder
from ..expressions.tensor import Tensor, UnsupportedError, as_tensor
from .interpreter import Walker

_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_ELEMENTWISE = (*_COMPARISONS, int, bool, round, max, min, np.int64, np.isclose, np.digitize)
_LOGICAL = (operator.and_, operator.or_, operator.xor, operator.invert)


def drops_nan(function: Any) -> bool:
    """Return whether the expression of `function`, which has a propagation rule, may be a number for a NaN operand."""
    if isinstance(function, np.ufunc):
        return not any(types.endswith("->d") for types in function.types) or function in (np.sign, np.heaviside)
    return function not in ARITHMETIC and function not in (operator.neg, operator.matmul, np.dot, np.sum, np.mean, sum)


def find_missing(walker: Walker, value: Any) -> Tensor | None:
    """Return the mask of the entries of `value` that are missing in the data, or None if the current path has none."""
    value = walker.heap.get_contents(value)
    if isinstance(value, float) or (type(value) is np.ndarray and value.dtype.kind == "f"):
        value = as_tensor(value)
    if not isinstance(value, Tensor) or not (mask := build_missing_mask(value.body)).is_data:
        return None
    return (
        None
        if is_always_false(algebra.logical_and(mask, walker.guard if walker.guard.is_data else True))
        else Tensor(value.shape, mask)
    )


def propagate(walker: Walker, function: Any, values: Sequence[Any], build_result: Callable[[], Any]) -> Any:
    """Return the result of `build_result`, with NaN wherever an operand in `values` that controls it is missing."""
    controlling_operands = values[:1] if function is np.where else values
    masks = [
        mask
        for value in controlling_operands
        if (mask := find_missing(walker, walker.heap.to_numeric(value))) is not None
    ]
    if not masks:
        return build_result()
    is_elementwise = function is np.where or function in _ELEMENTWISE or isinstance(function, np.ufunc)
    is_data = walker.heap.collect_dependencies(*values).is_data
    if is_data or not is_elementwise or function in _LOGICAL or not isinstance(result := build_result(), Tensor):
        raise UnsupportedError("this operation on missing data")  # on data alone, the caller then runs the rule itself
    for mask in masks:
        result = op.where(mask, math.nan, result.as_kind("float"))
    return result


def build_missing_mask(value: Expr) -> Expr:
    """Return the condition under which `value` takes a NaN from the data."""
    masks: dict[Expr, Expr] = {}

    def get_sources(node: Expr) -> Sequence[Expr]:
        if isinstance(node, Gather):
            return node.array.args if isinstance(node.array, MaterializedArray) and not node.is_data else ()
        return node.args if isinstance(node, Apply | Reduce) and not node.is_data else ()

    for node in traverse_postorder([value], get_sources):
        source_masks = [masks[source] for source in get_sources(node)]
        if node.kind != "float":
            masks[node] = algebra.FALSE
        elif node.is_data:
            masks[node] = algebra.apply_operation(op.isnan, node)
        elif algebra.is_apply(node, op.where):
            masks[node] = algebra.where(node.args[0], source_masks[1], source_masks[2])
        elif isinstance(node, Reduce):
            masks[node] = algebra.less(0, algebra.reduce_sum(source_masks[0], node.detail[1]))
        elif isinstance(node, Gather) and source_masks:
            masks[node] = algebra.read_element(MaterializedArray(node.array.detail, source_masks[0]), node.indices)
        else:
            masks[node] = algebra.logical_or(*source_masks)
    return masks[value]
