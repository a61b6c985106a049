"""Expands arithmetic into a polynomial whose coefficients are data, so that terms cancel exactly."""

import math
from collections.abc import Callable, Iterable

from ....analyzer.expressions import algebra
from ....analyzer.expressions.algebra import add, apply_operation, is_apply, is_const, multiply
from ....analyzer.expressions.nodes import Apply, Expr
from ....runtime import operations as op
from .value_ranges import Range

type Polynomial = dict[tuple[Expr, ...], Expr]
"""The coefficient of each product of factors."""
type RangeFunction = Callable[[Expr], Range]

_MAX_TERM_COUNT = 12
_MAX_NODE_COUNT = 64
_ONE = algebra.as_expression(1.0)


class ExpansionLimitError(Exception):
    """The expansion exceeds `_MAX_TERM_COUNT` terms, or visits more than `_MAX_NODE_COUNT` nodes."""


def _collect_terms(terms: Iterable[tuple[Iterable[Expr], Expr]], get_range: RangeFunction) -> Polynomial:
    """Adds equal terms. Coefficients that cancel to rounding, as in 1 − 0.7 − 0.3, cancel exactly."""
    collected: Polynomial = {}
    for factors, weight in terms:
        key = tuple(sorted(factors, key=lambda factor: factor.serial))
        if key in collected:
            total = add(collected[key], weight)
            tolerance = multiply(4 * math.ulp(1.0), apply_operation(op.absolute, weight))
            weight = algebra.where(algebra.less(apply_operation(op.absolute, total), tolerance), 0.0, total)
        collected[key] = weight
    if len(collected) > _MAX_TERM_COUNT:
        raise ExpansionLimitError
    return {factors: weight for factors, weight in collected.items() if get_range(weight) != (0, 0)}


def substitute_factor(terms: Polynomial, factor: Expr, value: int, get_range: RangeFunction) -> Polynomial:
    """`terms` with `factor` set to `value`, which is 0 or 1."""
    remaining_terms = ((factors, weight) for factors, weight in terms.items() if value or factor not in factors)
    return _collect_terms(
        (([f for f in factors if f is not factor], weight) for factors, weight in remaining_terms), get_range
    )


def _convert_to_probabilities(x: Expr) -> Expr | None:
    """`x` in terms of exp, expit and the normal CDF, with one representation for both p and 1 − p."""
    u = x.args[0]
    if x.detail is op.expm1:
        return add(apply_operation(op.exp, u), -1.0)
    if x.detail is op.tanh:
        return add(multiply(2.0, apply_operation(op.expit, multiply(2.0, u))), -1.0)
    if x.detail is op.erf:
        return add(apply_operation(op.erfc, apply_operation(op.negative, u)), -1.0)
    if x.detail is op.erfc:
        return multiply(2.0, multiply(0.5, x))
    if x.detail is op.expit and is_apply(u, op.negative):
        return algebra.subtract(1.0, apply_operation(op.expit, u.args[0]))
    if x.detail is op.divide and x.args[1].is_data:
        return multiply(apply_operation(op.divide, 1.0, x.args[1]), u)
    return None


def expand_polynomial(root: Expr, get_range: RangeFunction) -> Polynomial:
    """Expand `root`. Squares and normal CDFs, 0.5 · erfc(u), are treated as atomic factors."""
    budget = iter(range(_MAX_NODE_COUNT))

    def expand_node(x: Expr) -> Polynomial:
        if next(budget, None) is None:
            raise ExpansionLimitError
        if x.is_data:
            return {(): x}
        if not isinstance(x, Apply):
            return {(x,): _ONE}
        a = x.args[0]
        b = x.args[-1]
        if x.detail is op.negative:
            return {factors: apply_operation(op.negative, weight) for factors, weight in expand_node(a).items()}
        if x.detail in (op.add, op.subtract):
            second = expand_node(b if x.detail is op.add else apply_operation(op.negative, b))
            return _collect_terms([*expand_node(a).items(), *second.items()], get_range)
        if x.detail is op.multiply and a is not b and not (is_const(a, 0.5) and is_apply(b, op.erfc)):
            left = expand_node(a).items()
            right = expand_node(b).items()
            return _collect_terms(((f + g, multiply(v, w)) for f, v in left for g, w in right), get_range)
        converted = _convert_to_probabilities(x)
        return expand_node(converted) if converted else {(x,): _ONE}

    return expand_node(root)
