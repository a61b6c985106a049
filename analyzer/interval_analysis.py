"""Bounds on real expressions for the lint rules, from the supports of the latents and the extremes of the data.

The bounds are closed and contain every value. They may be wider than the true range, so they can prove that a parameter
is always inside its domain or always outside it, but never that it is sometimes outside.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..runtime.supports import BoundedSupport, Simplex, Support
from .expressions.intervals import (
    DOMAIN_MINIMA,
    NON_NEGATIVE,
    UNBOUNDED,
    Bounds,
    compute_real_bounds,
    multiply_bounds,
    normalize_bounds,
)
from .expressions.nodes import (
    ITEM,
    Apply,
    Const,
    Data,
    Expr,
    Gather,
    Latent,
    MaterializedArray,
    OpaqueExpr,
    Reduce,
    count_elements,
    traverse_postorder,
)
from .expressions.tensor import get_expression
from .model_ir import ModelIR


class IntervalAnalysis:
    def __init__(self, model_ir: ModelIR) -> None:
        self._supports = {
            site.latent_variable: site.support for site in model_ir.sites if site.latent_variable is not None
        }
        self._bounds: dict[Expr, Bounds] = {}

    def get_bounds(self, value: object) -> Bounds:
        root = value if isinstance(value, Expr) else get_expression(value)
        for node in traverse_postorder([root], _get_operands, lambda node: node not in self._bounds):
            self._bounds[node] = UNBOUNDED  # The support of a site in a loop may read that same site.
            operands = [self._bounds[operand] for operand in _get_operands(node)]
            self._bounds[node] = normalize_bounds(*self._compute_bounds(node, operands))
        return self._bounds[root]

    def get_support_bounds(self, support: Support | None) -> Bounds:
        if isinstance(support, BoundedSupport):
            return self.get_bounds(support.low)[0], self.get_bounds(support.high)[1]
        return (0, 1) if isinstance(support, Simplex) else UNBOUNDED

    def _compute_bounds(self, node: Expr, operands: Sequence[Bounds]) -> Bounds:
        match node:
            case Const():
                return node.detail, node.detail
            case Latent():
                return self.get_support_bounds(self._supports.get(node))
            case Data() if node.kind == "float" and node.values.size:
                return np.fmin.reduce(node.values, axis=None), np.fmax.reduce(node.values, axis=None)
            case Apply() if operands[0][0] < DOMAIN_MINIMA.get(node.detail, -math.inf):
                return UNBOUNDED  # The result may be NaN, which is outside every domain.
            case Apply() if node.kind == "float" or (node.is_opaque and node.kind == "int"):
                return compute_real_bounds(node, operands)
            case Reduce(detail=("sum", reduced_axes)):
                term_count = count_elements(reduced_axes)
                return multiply_bounds(operands[0], (term_count, term_count) if term_count < math.inf else NON_NEGATIVE)
            case Gather() | MaterializedArray() | Reduce() | OpaqueExpr() if operands:
                return operands[0]
        return node.bounds


def _get_operands(node: Expr) -> Sequence[Expr]:
    if isinstance(node, Gather | MaterializedArray | Reduce) or (isinstance(node, OpaqueExpr) and node.detail == ITEM):
        return node.args[:1]
    return node.args if isinstance(node, Apply) else ()
