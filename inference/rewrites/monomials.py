"""Expands an expression in the powers and logs of one positive latent, which proves conjugacy.

The coefficients of the expansion do not read the latent. Any other expression raises `ExpansionError`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

from ...analyzer.affine_forms import find_dependent_nodes
from ...analyzer.expressions import algebra
from ...analyzer.expressions.algebra import apply_operation, is_const
from ...analyzer.expressions.evaluator import evaluate_data
from ...analyzer.expressions.nodes import Apply, Axis, Const, Expr, Gather, Index, Latent, Reduce
from ...runtime import operations as op

LatentDomain = Literal["positive", "unit", "simplex"]
LOG = "log x"
LOG_COMPLEMENT = "log(1 − x)"
_MAX_CASE_COUNT = 64
_MAX_TERM_COUNT = 2000


class ExpansionError(Exception):
    pass


class Statistic(NamedTuple):
    """A power or a log of one element of the latent. Its product with its coefficient is summed over `summed_axes`."""

    kind: float | str
    read: Gather
    summed_axes: frozenset[Axis] = frozenset()


Expansion = dict[Statistic | None, Expr]
"""The coefficient of each statistic. The key None holds the term that does not read the latent."""
PiecewiseExpansion = list[tuple[Mapping[Expr, bool], Expansion]]
"""An expansion for each combination of outcomes of some tests."""
_ZERO, _ONE = algebra.as_expression(0.0), algebra.as_expression(1.0)


def expand_expression(body: Expr, latent: Latent, domain: LatentDomain) -> Expansion:
    """Expand `body`, which must be a result of `inline_tables`, in `latent`, whose values lie in `domain`."""
    return _merge_cases(_expand_by_case(body, latent, domain))


def match_monomial(body: Expr, latent: Latent) -> tuple[Expr, float, Expr]:
    """Return (c, k, flat index) such that `body` is c · xᵏ for the element x of `latent` at that index."""
    coefficient = _ZERO
    flat_index = algebra.ZERO
    powers = set()
    for tests, terms in _expand_by_case(body, latent, "positive"):
        statistic, case_coefficient = _as_monomial(terms)
        powers.add(float(statistic.kind))
        coefficient = algebra.where(_build_condition(tests), case_coefficient, coefficient)
        case_index = algebra.ravel_index(statistic.read.indices, latent.shape)  # type: ignore[arg-type]
        flat_index = algebra.where(_build_condition(tests), case_index, flat_index)
    if len(powers) != 1:
        raise ExpansionError
    return coefficient, powers.pop(), flat_index


def _expand_by_case(body: Expr, latent: Latent, domain: LatentDomain) -> PiecewiseExpansion:
    node_cases: dict[Expr, PiecewiseExpansion] = {}

    def get_cases(node: Expr) -> PiecewiseExpansion:
        return node_cases.get(node) or [({}, {None: node})]

    for node in find_dependent_nodes([body], [latent]):
        if node is latent:
            node_cases[node] = []
        elif (
            isinstance(node, Gather) and node.array is latent and not any(index in node_cases for index in node.indices)
        ):
            node_cases[node] = [({}, {Statistic(1.0, node): _ONE})]
        elif isinstance(node, Reduce):
            node_cases[node] = [({}, _reduce_expansion(node, _merge_cases(get_cases(node.args[0])), domain))]
        elif algebra.is_apply(node, op.where):
            test = _as_constant(_merge_cases(get_cases(node.args[0])))
            node_cases[node] = [
                case
                for outcome in (True, False)
                for case in _combine_cases(
                    _build_branch_case(test, outcome), get_cases(node.args[2 - outcome]), _select_second
                )
            ]
        elif isinstance(node, Apply) and len(node.args) == 2:
            node_cases[node] = _combine_cases(
                get_cases(node.args[0]), get_cases(node.args[1]), partial(_apply_operation, node.detail, domain)
            )
        elif isinstance(node, Apply) and len(node.args) == 1:
            node_cases[node] = [
                (tests, _apply_operation(node.detail, domain, terms)) for tests, terms in get_cases(node.args[0])
            ]
        else:
            raise ExpansionError
        if len(node_cases[node]) > 1 and all(terms.keys() <= {None} for _, terms in node_cases[node]):
            node_cases[node] = [
                ({}, {None: algebra.cast_expression(_as_constant(_merge_cases(node_cases[node])), node.kind)})
            ]
        if (
            len(node_cases[node]) > _MAX_CASE_COUNT
            or sum(len(terms) for _, terms in node_cases[node]) > _MAX_TERM_COUNT
        ):
            raise ExpansionError
    return get_cases(body)


def _select_second(_: Expansion, second: Expansion) -> Expansion:
    return second


def _build_branch_case(test: Expr, outcome: bool) -> PiecewiseExpansion:
    if isinstance(test, Const):
        return [({}, {})] if bool(test.detail) == outcome else []
    return [({test: outcome}, {})]


def _combine_cases(
    left: PiecewiseExpansion, right: PiecewiseExpansion, combine: Callable[[Expansion, Expansion], Expansion]
) -> PiecewiseExpansion:
    return [
        ({**left_tests, **right_tests}, combine(left_terms, right_terms))
        for left_tests, left_terms in left
        for right_tests, right_terms in right
        if all(right_tests.get(test, outcome) == outcome for test, outcome in left_tests.items())
    ]


def _build_condition(tests: Mapping[Expr, bool]) -> Expr:
    return algebra.logical_and(*(test if outcome else algebra.logical_not(test) for test, outcome in tests.items()))


def _merge_cases(cases: PiecewiseExpansion) -> Expansion:
    if len(cases) == 1:
        return cases[0][1]
    result: Expansion = {}
    for tests, terms in cases:
        for statistic, coefficient in terms.items():
            result[statistic] = algebra.where(
                _build_condition(tests),
                coefficient,
                result.get(statistic, algebra.cast_expression(0, coefficient.kind)),
            )
    return result


def _as_constant(terms: Expansion) -> Expr:
    if terms.keys() - {None}:
        raise ExpansionError
    return terms.get(None, _ZERO)


def _as_monomial(terms: Expansion) -> tuple[Statistic, Expr]:
    """Return the only term of `terms`, which must have the form c · xᵏ."""
    (statistic, coefficient), *others = terms.items() or [(None, _ZERO)]
    if others or statistic is None or isinstance(statistic.kind, str) or statistic.summed_axes:
        raise ExpansionError
    return statistic, coefficient


def _add_expansions(*expansions: Expansion) -> Expansion:
    result: Expansion = {}
    for terms in expansions:
        for statistic, coefficient in terms.items():
            result[statistic] = algebra.add(result[statistic], coefficient) if statistic in result else coefficient
    return {statistic: coefficient for statistic, coefficient in result.items() if not is_const(coefficient, 0)}


def _reduce_expansion(node: Reduce, terms: Expansion, domain: LatentDomain) -> Expansion:
    reduction, reduced_axes = node.detail
    if reduction != "sum":
        return {None: algebra.reduce_max(_as_constant(terms), reduced_axes)}
    expansions: list[Expansion] = []
    for statistic, coefficient in terms.items():
        if statistic is None:
            expansions.append({None: algebra.reduce_sum(coefficient, reduced_axes)})
        elif (
            domain == "simplex"
            and (simplex_axis := _find_simplex_sum_axis(statistic, reduced_axes))
            and simplex_axis not in coefficient.axes
        ):
            expansions.append(
                {None: algebra.reduce_sum(coefficient, (reduced_axes | statistic.summed_axes) - {simplex_axis})}
            )
        else:
            total = algebra.reduce_sum(coefficient, reduced_axes - statistic.read.axes)
            total = algebra.as_expression(evaluate_data(total)) if total.is_data and not total.axes else total
            expansions.append(
                {statistic._replace(summed_axes=statistic.summed_axes | (reduced_axes & statistic.read.axes)): total}
            )
    return _add_expansions(*expansions)


def _find_simplex_sum_axis(statistic: Statistic, reduced_axes: frozenset[Axis]) -> Axis | None:
    """Return the axis in `reduced_axes` along which `statistic` covers each element of a row exactly once."""
    *leading_indices, last_index = statistic.read.indices
    if statistic.kind == 1 and isinstance(last_index, Index) and last_index.detail in reduced_axes:
        covers_row = last_index.detail.size == statistic.read.array.shape[-1]
        return (
            last_index.detail
            if covers_row and not any(last_index.detail in index.axes for index in leading_indices)
            else None
        )
    return None


def _apply_operation(operation: op.Operation, domain: LatentDomain, *args: Expansion) -> Expansion:
    if all(terms.keys() <= {None} for terms in args):
        return {None: apply_operation(operation, *map(_as_constant, args))}
    left = args[0]
    right = args[-1]
    if operation is op.negative:
        return {statistic: apply_operation(operation, coefficient) for statistic, coefficient in left.items()}
    if operation in (op.add, op.subtract):
        return _add_expansions(left, right if operation is op.add else _apply_operation(op.negative, domain, right))
    if operation in (op.multiply, op.times):
        return _multiply_expansions(operation, left, right)
    if operation is op.divide:
        if right.keys() <= {None}:
            return {
                statistic: apply_operation(operation, coefficient, _as_constant(right))
                for statistic, coefficient in left.items()
            }
        return _multiply_expansions(op.multiply, left, _raise_to_power(right, -1.0))
    if operation is op.sqrt:
        return _raise_to_power(left, 0.5)
    if operation is op.power and isinstance(exponent := _as_constant(right), Const):
        return _raise_to_power(left, float(exponent.detail))
    if operation in (op.log, op.log1p):
        return _expand_log(left if operation is op.log else _add_expansions({None: _ONE}, left))
    if operation in (op.less, op.less_equal):
        return {None: _evaluate_comparison(operation, domain, args)}
    raise ExpansionError


def _multiply_expansions(operation: op.Operation, a: Expansion, b: Expansion) -> Expansion:
    def multiply_statistics(left: Statistic | None, right: Statistic | None) -> Statistic | None:
        if left is None or right is None:
            return left or right
        power = float(_as_monomial({left: _ONE})[0].kind) + float(_as_monomial({right: _ONE})[0].kind)
        if left.read is not right.read:
            raise ExpansionError
        return Statistic(power, left.read) if power else None

    return _add_expansions(
        *({multiply_statistics(k, m): apply_operation(operation, c, d)} for k, c in a.items() for m, d in b.items())
    )


def _raise_to_power(terms: Expansion, power: float) -> Expansion:
    statistic, coefficient = _as_monomial(terms)
    return {statistic._replace(kind=float(statistic.kind) * power): apply_operation(op.power, coefficient, power)}


def _expand_log(terms: Expansion) -> Expansion:
    dependent_terms: Expansion = {
        term_key: coefficient for term_key, coefficient in terms.items() if term_key is not None
    }
    statistic, coefficient = _as_monomial(dependent_terms)
    if None not in terms:
        return _add_expansions(
            {
                None: apply_operation(op.log, coefficient),
                statistic._replace(kind=LOG): algebra.as_expression(statistic.kind),
            }
        )
    if statistic.kind == 1 and is_const(terms[None], 1) and is_const(coefficient, -1):
        return {statistic._replace(kind=LOG_COMPLEMENT): _ONE}
    raise ExpansionError


def _evaluate_comparison(operation: op.Operation, domain: LatentDomain, args: Sequence[Expansion]) -> Expr:
    """Evaluate a comparison, which must have the same outcome for every value of the latent in `domain`."""
    latent_side = next(index for index, terms in enumerate(args) if terms.keys() - {None})
    bound = _as_constant(args[1 - latent_side])
    terms = args[latent_side]
    statistic, coefficient = _as_monomial(
        {term_key: term_coefficient for term_key, term_coefficient in terms.items() if term_key is not None}
    )

    def compare_at(x: float) -> Expr:
        value = algebra.add(terms.get(None, _ZERO), algebra.multiply(coefficient, x ** float(statistic.kind)))
        return apply_operation(operation, *[value, bound][:: -1 if latent_side else 1])

    if None not in terms and isinstance(bound, Const) and abs(bound.detail) in (0, math.inf):
        return compare_at(1.0)
    endpoint_results = {compare_at(2.0**-52), compare_at(1 - 2.0**-52)}
    if (
        domain != "positive"
        and statistic.kind == 1
        and len(endpoint_results) == 1
        and isinstance(result := endpoint_results.pop(), Const)
    ):
        return result
    raise ExpansionError
