"""Which elementwise operations are affine in which arguments."""

from collections.abc import Sequence

from ...runtime import operations as op
from .nodes import Apply, Expr

_AFFINE_ARGUMENT_GROUPS: dict[op.Operation, tuple[set[int], ...]] = {
    op.add: ({0, 1},),
    op.subtract: ({0, 1},),
    op.negative: ({0},),
    op.to_float: ({0},),
    op.multiply: ({0}, {1}),
    op.times: ({0}, {1}),
    op.divide: ({0},),
    op.where: ({1, 2},),
}
"""Each operation is jointly affine in the arguments at the indices of one group, if the others are held fixed."""


def is_affine_operation(node: Expr, is_variable: Sequence[bool]) -> bool:
    """Whether `node` is an elementwise operation that is jointly affine in the arguments that `is_variable` flags."""
    groups = _AFFINE_ARGUMENT_GROUPS.get(node.detail, ()) if isinstance(node, Apply) else ()
    variable_indices = {index for index, flag in enumerate(is_variable) if flag}
    return any(variable_indices <= group for group in groups)
