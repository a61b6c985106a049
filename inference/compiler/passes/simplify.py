"""Simplifies a density for repeated evaluation: folds data-only subexpressions, and splits sums.

Unlike those in `algebra`, these rewrites are identities of real numbers. They may change rounding, usually reducing it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.algebra import apply_operation, is_apply, is_const
from ....analyzer.expressions.evaluator import Evaluator, sort_axes
from ....analyzer.expressions.nodes import (
    Apply,
    Array,
    Axis,
    Call,
    Const,
    Data,
    Expr,
    Gather,
    Index,
    MaterializedArray,
    Reduce,
    Scan,
    ScatterAdd,
    traverse_postorder,
)
from ....runtime import linalg
from ....runtime import operations as op
from ....runtime.array_types import NumpyArray


def simplify_expressions(roots: Sequence[Expr]) -> list[Expr]:
    return fold_constants(
        algebra.rewrite_expressions(fold_constants(roots), _simplify_node, lambda node: not node.is_data)
    )


def is_affine(node: Expr) -> bool:
    """Whether `node` is an integer that is an affine function of the axis indices."""
    return node.kind == "int" and all(isinstance(term, Index) for term in algebra.decompose_integer_sum(node)[0])


def fold_constants(roots: Sequence[Expr]) -> list[Expr]:
    """Replace each maximal data-only subexpression of `roots` by its values, stored in loop order."""

    def is_foldable(node: Expr) -> bool:
        return node.is_data and not isinstance(node, Array | ScatterAdd | Scan)

    def is_folded(node: Expr) -> bool:
        if isinstance(node, Gather) and isinstance(node.array, Data):
            return node.indices == tuple(map(Index, sort_axes(node.axes))) and node.array.shape == tuple(
                map(len, sort_axes(node.axes))
            )
        return isinstance(node, Const) or is_affine(node)

    def get_children(node: Expr) -> Sequence[Expr]:
        return () if is_foldable(node) else node.args

    foldable_nodes = [
        node for node in traverse_postorder(roots, get_children) if is_foldable(node) and not is_folded(node)
    ]
    if not foldable_nodes:
        return list(roots)
    values = Evaluator([(node, sort_axes(node.axes)) for node in foldable_nodes])()
    replacements = {
        node: _build_data_expression(value[0], sort_axes(node.axes))
        for node, value in zip(foldable_nodes, values, strict=True)
    }
    return algebra.rewrite_expressions(roots, lambda node, _: replacements.get(node), get_children=get_children)


def _build_data_expression(values: NumpyArray, axes: Sequence[Axis]) -> Expr:
    if not values.size:
        return algebra.as_expression(values.dtype.type(0))
    if not axes or (values.flat[0] == values.flat[-1] and (values == values.flat[0]).all()):
        return algebra.as_expression(values.flat[0])
    for axis_index in range(len(axes) if len(axes) > 1 else 0):
        slices = np.moveaxis(values, axis_index, 0)
        if (slices[0] == slices[-1]).all() and (slices == slices[0]).all():
            return _build_data_expression(slices[0], [*axes[:axis_index], *axes[axis_index + 1 :]])
    if values.dtype.kind == "i" and len(axes) == 1 and (np.diff(values) == values[1] - values[0]).all():
        return algebra.add(algebra.multiply(int(values[1] - values[0]), Index(axes[0])), int(values[0]))
    return algebra.read_element(Data(np.ascontiguousarray(values)), [algebra.build_index(axis) for axis in axes])


def _simplify_node(node: Expr, args: Sequence[Expr]) -> Expr:
    node = algebra.rebuild_node(node, args)
    if isinstance(node, Reduce) and node.detail[0] == "sum" and node.kind == "float":
        return _split_sum(node.args[0], node.detail[1])
    rule = _RULES.get(node.detail) if isinstance(node, Apply) else None
    return (rule and rule(*node.args)) or node


def _match_expit_complement(x: Expr) -> Expr | None:
    """Return u if `x` is 1 − expit(u)."""
    return (
        x.args[1].args[0]
        if is_apply(x, op.subtract) and is_const(x.args[0], 1) and is_apply(x.args[1], op.expit)
        else None
    )


def _log_expit(u: Expr) -> Expr:
    return apply_operation(op.negative, apply_operation(op.softplus, apply_operation(op.negative, u)))


def _simplify_log(x: Expr) -> Expr | None:
    """Simplify log(`x`), so that it stays finite where `x` rounds to a bound of its support."""
    if is_apply(x, op.exp):
        return x.args[0]
    if is_apply(x, op.expit):
        return _log_expit(x.args[0])
    if (u := _match_expit_complement(x)) is not None:
        return _log_expit(apply_operation(op.negative, u))
    if (
        is_apply(x, op.where)
        and is_apply(x.args[1], op.expit)
        and (u := _match_expit_complement(x.args[2])) is x.args[1].args[0]
    ):
        return _log_expit(algebra.multiply(algebra.where(x.args[0], 1.0, -1.0), u))
    return None


def _simplify_log1p(x: Expr) -> Expr | None:
    if is_apply(x, op.negative) and is_apply(x.args[0], op.expit):
        return _log_expit(apply_operation(op.negative, x.args[0].args[0]))
    return apply_operation(op.softplus, x.args[0]) if is_apply(x, op.exp) else None


def _simplify_divide(a: Expr, b: Expr) -> Expr | None:
    if is_const(a, 1) and is_apply(b, op.add):
        for one, power in (b.args, b.args[::-1]):
            if is_const(one, 1) and is_apply(power, op.exp):
                return apply_operation(op.expit, apply_operation(op.negative, power.args[0]))
    # Dividing is several times slower than multiplying, so a divisor is inverted outside the loop.
    return (
        algebra.multiply(a, apply_operation(op.divide, 1, b))
        if b.axes < a.axes and not is_apply(a, op.to_float)
        else None
    )


def _simplify_power(base: Expr, exponent: Expr) -> Expr | None:
    if isinstance(exponent, Const) and exponent.detail in (3, 4):
        square = algebra.multiply(base, base)
        return algebra.multiply(square, base if exponent.detail == 3 else square)
    if _is_positive(base):
        return apply_operation(
            op.exp, apply_operation(op.times, exponent, _simplify_log(base) or apply_operation(op.log, base))
        )
    return None


_POSITIVITY_PRESERVING = dict.fromkeys((op.add, op.multiply, op.divide, op.sqrt, op.to_float), slice(None)) | {
    op.power: slice(1),
    op.where: slice(1, None),
}
"""The operations whose result is positive if the selected arguments are."""


def _is_positive(x: Expr, max_depth: int = 6) -> bool:
    if isinstance(x, Gather) and isinstance(x.array, Data):
        return bool((x.array.values > 0).all())
    if isinstance(x, Gather) and isinstance(x.array, MaterializedArray):
        return _is_positive(x.array.args[0], max_depth - 1)
    if max_depth > 0 and isinstance(x, Apply) and x.detail in _POSITIVITY_PRESERVING:
        return all(_is_positive(arg, max_depth - 1) for arg in x.args[_POSITIVITY_PRESERVING[x.detail]])
    return is_apply(x, op.exp) or is_apply(x, op.expit) or (isinstance(x, Const) and x.detail > 0)


_TOTAL_FUNCTIONS = {
    op.add,
    op.subtract,
    op.multiply,
    op.times,
    op.negative,
    op.absolute,
    op.maximum,
    op.minimum,
    op.where,
}
_TOTAL_FUNCTIONS |= {
    op.to_float,
    op.exp,
    op.expit,
    op.softplus,
    op.logaddexp,
    op.tanh,
    op.sin,
    op.cos,
    op.arctan,
    op.erf,
}
_POSITIVE_ARGUMENT_INDICES = {op.log: 0, op.log1p: 0, op.sqrt: 0, op.power: 0, op.gammaln: 0, op.divide: 1}
_PARTIAL_FUNCTIONS = {op.log, op.log1p, op.sqrt, op.power, op.arcsin, op.arccos, op.arccosh, op.arctanh, op.ndtri}


def is_finite(x: Expr) -> bool:
    """Whether `x` is finite for all values of the latents, barring overflow."""

    def preserves_finiteness(node: Expr) -> bool:
        if isinstance(node, Const | Data):
            return bool(np.isfinite(node.values if isinstance(node, Data) else node.detail).all())
        if isinstance(node, Apply) and node.detail not in _TOTAL_FUNCTIONS:
            return node.detail in _POSITIVE_ARGUMENT_INDICES and _is_positive(
                node.args[_POSITIVE_ARGUMENT_INDICES[node.detail]]
            )
        return not node.is_opaque and not (isinstance(node, Call) and node.detail is not linalg.cumsum)

    return all(map(preserves_finiteness, traverse_postorder([x], predicate=lambda node: node.kind == "float")))


def _may_leave_domain(*roots: Expr) -> bool:
    """Whether some value of the latents may make a function in `roots` NaN, with which every comparison is false."""
    nodes = traverse_postorder(roots, predicate=lambda node: node.depends_on_latent)
    return any(
        isinstance(node, Apply)
        and node.depends_on_latent
        and node.detail in _PARTIAL_FUNCTIONS
        and not (node.detail in _POSITIVE_ARGUMENT_INDICES and _is_positive(node.args[0]))
        and not (node.detail is op.power and isinstance(node.args[1], Const) and node.args[1].detail % 1 == 0)
        for node in nodes
    )


def _simplify_less(a: Expr, b: Expr) -> Expr | None:
    is_proved = (is_const(a, 0) and _is_positive(b)) or (
        is_const(b, math.inf) and a.depends_on_latent and _is_positive(a)
    )
    if is_proved or (is_const(b, 1) and is_apply(a, op.expit)):
        return None if _may_leave_domain(a, b) else algebra.TRUE
    return _simplify_equal(a, b) if is_const(b, 0) else None


def _simplify_less_equal(a: Expr, b: Expr) -> Expr | None:
    low, high = (
        x.args[0].bounds if is_apply(x, op.to_float) else (x.detail,) * 2 if isinstance(x, Const) else None
        for x in (a, b)
    )
    return algebra.TRUE if low and high and low[1] <= high[0] else _simplify_less(a, b)


def _simplify_equal(a: Expr, b: Expr) -> Expr | None:
    return algebra.FALSE if is_const(b, 0) and _is_positive(a) else None


def _simplify_remainder(a: Expr, b: Expr) -> Expr | None:
    return algebra.as_expression(0.0) if is_const(b, 1) and is_apply(a, op.to_float) else None


_RULES: dict[op.Operation, Callable[..., Expr | None]] = {
    op.log: _simplify_log,
    op.log1p: _simplify_log1p,
    op.divide: _simplify_divide,
    op.power: _simplify_power,
    op.less: _simplify_less,
    op.less_equal: _simplify_less_equal,
    op.equal: _simplify_equal,
    op.remainder: _simplify_remainder,
    op.snap_bound: lambda bound, _: bound,
}


def _split_sum(body: Expr, reduced_axes: frozenset[Axis]) -> Expr:
    """Sum each addend of `body` over its axes only, and factor out the terms independent of `reduced_axes`."""
    addends: defaultdict[tuple[Expr, frozenset[Axis], bool], list[Expr]] = defaultdict(list)
    pending = [(body, algebra.as_expression(1.0))]
    budget = 32
    while pending:
        term, weight = pending.pop()
        budget -= 1
        is_splittable = (
            budget > 0 and isinstance(term, Apply) and not term.axes.isdisjoint(reduced_axes) and not term.is_data
        )
        invariant_args = [arg for arg in term.args if arg.axes.isdisjoint(reduced_axes)]
        if is_splittable and term.detail is op.negative:
            pending.append((term.args[0], apply_operation(op.negative, weight)))
        elif is_splittable and term.detail in (op.add, op.subtract) and not term.args[0].free_loop_states:
            pending += [
                (term.args[0], weight),
                (term.args[1], weight if term.detail is op.add else apply_operation(op.negative, weight)),
            ]
        elif is_splittable and term.detail is op.multiply and invariant_args:
            pending.append((term.args[term.args[0] is invariant_args[0]], algebra.multiply(weight, invariant_args[0])))
        else:
            addends[weight, term.axes, term.is_data].append(term)
    total = algebra.as_expression(0.0)
    for (weight, *_), terms in addends.items():
        total = algebra.add(
            total, algebra.multiply(weight, algebra.reduce_sum(reduce(algebra.add, terms), reduced_axes))
        )
    return total
