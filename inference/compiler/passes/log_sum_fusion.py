"""Rewrites long sums of logs as logs of products, which need one log for hundreds of terms.

Each term is split into a cheap addend and a factor in [1, 2]. The absolute error, which is what matters in a log
density, remains that of the sum.
"""

from collections.abc import Sequence

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.algebra import apply_operation, is_apply
from ....analyzer.expressions.nodes import Const, Expr, Reduce, traverse_postorder
from ....runtime import operations as op

PRODUCT_BLOCK_SIZE = 256
_MAX_FACTOR_COUNT = 3
"""A product of `PRODUCT_BLOCK_SIZE` terms with `_MAX_FACTOR_COUNT` factors each cannot overflow."""
_MIN_AXIS_LENGTH = 32
LOG_OF_FACTOR = op.Operation("log", np.log, "log({})", None, "float")
"""A log that, as the whole body of a sum, is emitted as a running product of its arguments."""
_MANTISSA = op.Operation("mantissa", lambda x: 2 * np.frexp(x)[0], "mantissa({})", None, "float")
_LOG_SCALE = op.Operation("log_scale", lambda x: np.log(x / _MANTISSA(x)), "log_scale({})", None, "float")
_ONE = algebra.as_expression(1.0)


def fuse_log_sums(roots: Sequence[Expr], other_roots: Sequence[Expr] = ()) -> list[Expr]:
    """Fuse the logs in `roots`, the terms of a log density, except those that `other_roots` require anyway."""
    shared_nodes = set(traverse_postorder(other_roots))
    replacements = dict[Expr, Expr]()
    for node in traverse_postorder(roots, _get_addends):
        is_sum = isinstance(node, Reduce) and node.detail[0] == "sum" and node not in shared_nodes
        if is_sum and max(map(len, reduced_axes := node.detail[1])) >= _MIN_AXIS_LENGTH:
            addend, factor, factor_count = _split_log_term(node.args[0], shared_nodes)
            if 0 < factor_count <= _MAX_FACTOR_COUNT and factor.axes == reduced_axes:
                replacements[node] = algebra.add(
                    algebra.reduce_sum(addend, reduced_axes),
                    algebra.reduce_sum(apply_operation(LOG_OF_FACTOR, factor), reduced_axes),
                )
    return (
        algebra.rewrite_expressions(roots, lambda *_: None, get_children=_get_addends, cache=replacements)
        if replacements
        else list(roots)
    )


def _get_addends(node: Expr) -> Sequence[Expr]:
    """Return the addends of `node`, unless a large weight would amplify the rounding error of factors near 1."""
    is_scaled = is_apply(node, op.multiply) and any(
        isinstance(arg, Const) and abs(arg.detail) < 100 for arg in node.args
    )
    return (
        node.args
        if is_scaled or any(is_apply(node, operation) for operation in (op.add, op.subtract, op.negative))
        else ()
    )


def _split_log_term(term: Expr, shared_nodes: set[Expr], max_depth: int = 12) -> tuple[Expr, Expr, int]:
    """Return (a, f, n) such that `term` = a + log f and f ≤ 2ⁿ."""
    if term in shared_nodes or not term.depends_on_latent or not max_depth:
        return term, _ONE, 0
    if is_apply(term, op.log):
        return apply_operation(_LOG_SCALE, *term.args), apply_operation(_MANTISSA, *term.args), 1
    if is_apply(term, op.softplus):
        return apply_operation(op.maximum, *term.args, 0.0), _build_softplus_factor(*term.args), 1
    if is_apply(term, op.logaddexp):
        difference = algebra.where(algebra.equal(*term.args), 0.0, algebra.subtract(*term.args))
        return apply_operation(op.maximum, *term.args), _build_softplus_factor(difference), 1
    if is_apply(term, op.add) or is_apply(term, op.where):
        (a, f, m), (b, g, n) = (_split_log_term(arg, shared_nodes, max_depth - 1) for arg in term.args[-2:])
        if term.detail is op.add:
            return algebra.add(a, b), algebra.multiply(f, g), m + n
        return algebra.where(term.args[0], a, b), algebra.where(term.args[0], f, g), max(m, n)
    return term, _ONE, 0


def _build_softplus_factor(x: Expr) -> Expr:
    """Return 1 + exp(−|x|)."""
    return algebra.add(1.0, apply_operation(op.exp, apply_operation(op.negative, apply_operation(op.absolute, x))))
