"""Rewrites log(x) and log(1 − x) so that they stay accurate where x rounds to 0 or 1, or overflows.

Every rule is an identity of real numbers, and gives NaN where the argument of the log is negative. The rules apply
before latents are replaced by their unconstrained parameters, so a density without a saturating function is unchanged.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, reduce
from typing import NamedTuple

from ....analyzer.expressions import algebra
from ....analyzer.expressions.algebra import add, apply_operation, is_apply, is_const, less, multiply, subtract, where
from ....analyzer.expressions.nodes import (
    Apply,
    Axis,
    Expr,
    Gather,
    Latent,
    MaterializedArray,
    Reduce,
    Scatter,
    ScatterAdd,
)
from ....analyzer.expressions.tensor import Tensor, as_tensor
from ....analyzer.model_ir import SiteNode
from ....runtime import operations as op
from .polynomials import ExpansionLimitError, Polynomial, expand_polynomial, substitute_factor
from .simplify import simplify_expressions
from .value_ranges import RangeAnalysis

_SATURATING = {op.exp, op.expm1, op.expit, op.tanh, op.erf, op.erfc, op.power, op.gammainc, op.gammaincc}
_ARITHMETIC = {op.add, op.subtract, op.negative, op.multiply, op.times, op.divide, op.sqrt, op.where}
_LOG_EPSILON = -37.0
"""Below this u, 1 − exp(−exp(u)) equals exp(u) to rounding."""
_LOG_HALF = -math.log(2)


class SymmetricCdf(NamedTuple):
    """F(`argument`), where `link` is `expit` for the logistic F and `erfc` for the normal one."""

    link: op.Operation | None
    """None for the constants 0 and 1, which are any F at an infinite argument."""
    argument: Expr

    def compute_log(self) -> Expr:
        if self.link is op.erfc:
            return apply_operation(op.log_ndtr, self.argument)
        return _negate(apply_operation(op.softplus, _negate(self.argument)))

    def complement(self) -> SymmetricCdf:
        return SymmetricCdf(self.link, _negate(self.argument))


def stabilize_logs(roots: Sequence[Expr], sites: Iterable[SiteNode]) -> list[Expr]:
    """Simplified `roots` with stable logs. `sites` give the supports of the latents in `roots`."""
    return simplify_expressions(LogRewriter(sites).rewrite_logs(roots))


def _negate(x: Expr) -> Expr:
    return apply_operation(op.negative, x)


def _log1mexp(x: Expr) -> Expr:
    return as_tensor(op.log1mexp(Tensor((), x))).body


def _subtract_logs(larger: Expr, smaller: Expr) -> Expr:
    """log(exp(larger) − exp(smaller))."""
    return where(algebra.equal(smaller, -math.inf), larger, add(larger, _log1mexp(subtract(smaller, larger))))


def _add_logs(a: Expr, b: Expr) -> Expr:
    if is_const(a, -math.inf) or is_const(b, -math.inf):
        return b if is_const(a, -math.inf) else a
    if is_const(a, 0) or is_const(b, 0):
        return apply_operation(op.softplus, add(a, b))
    return apply_operation(op.logaddexp, a, b)


def _sum_logs(body: Expr, axes: frozenset[Axis]) -> Expr:
    """log Σ exp(body), in the form of `operations.logsumexp`."""
    maximum = algebra.reduce_max(body, axes)
    shift = where(less(apply_operation(op.absolute, maximum), math.inf), apply_operation(op.rint, maximum), 0.0)
    return add(apply_operation(op.log, algebra.reduce_sum(apply_operation(op.exp, subtract(body, shift)), axes)), shift)


def _is_sum(x: Expr) -> bool:
    return isinstance(x, Reduce) and x.detail[0] == "sum"


def _is_shift(x: Expr) -> bool:
    """Whether `x` is the rounded maximum that `operations.logsumexp` subtracts."""
    if table := _get_table(x):
        return _is_shift(table.args[0])
    return is_apply(x, op.where) and is_apply(x.args[1], op.rint)


def _is_shifted_sum(x: Expr) -> bool:
    """Whether `x` is the sum inside `operations.logsumexp`, which is already stable."""
    if not (_is_sum(x) and is_apply(x.args[0], op.exp) and is_apply(exponent := x.args[0].args[0], op.subtract)):
        return False
    return _is_shift(exponent.args[1])


def _get_table(x: Expr) -> MaterializedArray | None:
    return x.array if isinstance(x, Gather) and isinstance(x.array, MaterializedArray) else None


def _replace_table_body(x: Expr, body: Expr) -> Expr:
    """The same read as `x`, from a table of `body`."""
    return algebra.read_element(MaterializedArray(x.args[0].detail, body), x.args[1:])


def _split_logsumexp(x: Expr) -> tuple[Expr, Expr] | None:
    """For `x` = logsumexp(v): max(v), and the logsumexp of the entries that are more than 1 below it."""
    if is_apply(x, op.add) and is_apply(x.args[0], op.log) and _is_shift(x.args[1]):
        return _split_logsumexp(x.args[0].args[0])
    if (table := _get_table(x)) and (decomposition := _split_logsumexp(table.args[0])):
        return _replace_table_body(x, decomposition[0]), _replace_table_body(x, decomposition[1])
    if not _is_shifted_sum(x):
        return None
    elements = x.args[0].args[0].args[0]
    axes = x.detail[1]
    maximum = algebra.reduce_max(elements, axes)
    return maximum, _sum_logs(where(less(elements, subtract(maximum, 1.0)), elements, -math.inf), axes)


def _log_softmax_complement(exponent: Expr) -> Expr | None:
    """For `exponent` = a − logsumexp(v). Where a dominates v, the complement is the sum of the other entries."""
    if not (is_apply(exponent, op.subtract) and (decomposition := _split_logsumexp(exponent.args[1]))):
        return None
    element, log_total = exponent.args
    maximum, log_others = decomposition
    is_maximum = apply_operation(
        op.less_equal,
        apply_operation(op.absolute, subtract(element, maximum)),
        multiply(1e-13, apply_operation(op.absolute, maximum)),
    )
    return where(
        algebra.logical_and(is_maximum, less(-0.1, exponent)), subtract(log_others, log_total), _log1mexp(exponent)
    )


class LogRewriter:
    def __init__(self, sites: Iterable[SiteNode]) -> None:
        self._get_range = RangeAnalysis(sites).get_range
        self._cache: dict[Expr, Expr] = {}
        self.rewritten_logs: set[Expr] = set()
        """The original `log` and `log1p` nodes that a rule has replaced."""
        self._can_saturate = cache(self._check_saturation)
        self._match_cdf = cache(self._find_cdf)
        self._log = cache(self._build_log)
        self._log_complement = cache(self._build_log_complement)

    def rewrite_logs(self, roots: Sequence[Expr]) -> list[Expr]:
        return algebra.rewrite_expressions(roots, self._rewrite_node, lambda node: not node.is_data, cache=self._cache)

    def _rewrite_node(self, original: Expr, args: Sequence[Expr]) -> Expr:
        node = algebra.rebuild_node(original, args)
        if not isinstance(node, Apply) or node.is_opaque:
            return node
        with suppress(RecursionError):  # an unrolled recurrence of hundreds of steps stays as written
            if node.detail in (op.log, op.log1p):
                if (stable := self._rewrite_log(node)) is not node:
                    self.rewritten_logs.add(original)
                return stable
            return self._rewrite_value(original, node) or node
        return node

    def _rewrite_log(self, node: Expr) -> Expr:
        x = node.args[0]
        if not self._can_saturate(x):
            return node
        if node.detail is op.log:
            return self._log(x)
        if self._get_range(x).low < 0:
            return self._log_complement(_negate(x))
        return apply_operation(op.softplus, self._log(x)) if self._is_exponential(x) else node

    def _rewrite_value(self, original: Expr, node: Expr) -> Expr | None:
        """Rewrites the values that round to an invalid parameter: ∞ / ∞, or 0 where it must be positive."""
        a = node.args[0]
        b = node.args[-1]
        if is_apply(original, op.where) and is_apply(condition := original.args[0], op.less):
            exponent = condition.args[1]
            if is_const(condition.args[0], _LOG_HALF) and original is _log1mexp(exponent):  # both branches are stable
                return _log1mexp(self._cache.get(exponent, exponent))
        if node.detail is op.subtract and is_const(a, 1) and is_apply(b, op.expit):
            return apply_operation(op.expit, _negate(b.args[0]))
        if node.detail is op.less and is_const(a, 0) and self._can_saturate(b) and self._get_range(b).high <= 1:
            return None if self._is_exponential(b) or is_apply(b, op.expit) else less(-math.inf, self._log(b))
        if node.detail is op.divide and self._can_saturate(b) and self._is_exponential(a):
            if is_apply(b, op.add) and a in b.args and self._is_exponential(other := b.args[b.args[0] is a]):
                return apply_operation(op.expit, subtract(self._log(a), self._log(other)))
            if not a.is_data and self._is_exponential_sum(b) and not self._is_exponential(b):
                return apply_operation(op.exp, subtract(self._log(a), self._log(b)))
        return None

    def _check_saturation(self, x: Expr) -> bool:
        """Whether `x` is arithmetic on the result of a saturating function."""
        if x.is_data or x.kind != "float" or _is_shifted_sum(x):
            return False
        if isinstance(x, Apply):
            return x.detail in _SATURATING or (x.detail in _ARITHMETIC and any(map(self._can_saturate, x.args)))
        if isinstance(x, Gather | MaterializedArray | ScatterAdd) or _is_sum(x):
            return self._can_saturate(x.args[0])
        return isinstance(x, Scatter) and any(map(self._can_saturate, x.args))

    def _is_exponential(self, x: Expr) -> bool:
        """Whether `x` is a product of exponentials and non-negative data, so that its log needs no call of `log`."""
        if x.is_data:
            return self._get_range(x).low >= 0
        if is_apply(x, op.multiply) or is_apply(x, op.divide):
            return all(map(self._is_exponential, x.args))
        return self._is_exponential(table.args[0]) if (table := _get_table(x)) else is_apply(x, op.exp)

    def _is_exponential_sum(self, x: Expr) -> bool:
        if not x.is_data and (_is_sum(x) or is_apply(x, op.add)):
            return all(map(self._is_exponential_sum, x.args))
        return self._is_exponential_sum(table.args[0]) if (table := _get_table(x)) else self._is_exponential(x)

    def _is_safely_positive(self, x: Expr) -> bool:
        """Whether `x`, which is non-negative, rounds to 0 only if a latent rounds to the end of its support."""
        if self._get_range(x).low > 0:
            return True
        if is_apply(x, op.add) and all(self._get_range(arg).low >= 0 for arg in x.args):
            return any(map(self._is_safely_positive, x.args))
        if is_apply(x, op.multiply) or is_apply(x, op.divide):
            return all(map(self._is_safely_positive, x.args))
        return isinstance(x, Gather) and isinstance(x.array, Latent) and x.kind == "float"

    def _find_cdf(self, x: Expr) -> SymmetricCdf | None:
        if is_const(x, 0) or is_const(x, 1):
            return SymmetricCdf(None, algebra.as_expression(math.inf if x.detail else -math.inf))
        if not self._can_saturate(x):
            return None
        if is_apply(x, op.expit):
            return SymmetricCdf(op.expit, x.args[0])
        if is_apply(x, op.multiply) and is_const(x.args[0], 0.5) and is_apply(x.args[1], op.erfc):
            return SymmetricCdf(op.erfc, multiply(-math.sqrt(2), x.args[1].args[0]))
        if is_apply(x, op.subtract) and is_const(x.args[0], 1) and (cdf := self._match_cdf(x.args[1])):
            return cdf.complement()
        if (table := _get_table(x)) and (cdf := self._match_cdf(table.args[0])):
            return SymmetricCdf(cdf.link, _replace_table_body(x, cdf.argument))
        if is_apply(x, op.where) and (pair := self._match_cdf_pair(*x.args[1:])):
            link, a, b = pair
            if a is _negate(b):
                return SymmetricCdf(link, multiply(where(x.args[0], 1.0, -1.0), a))
            return SymmetricCdf(link, where(x.args[0], a, b))
        return None

    def _match_cdf_pair(self, a: Expr, b: Expr) -> tuple[op.Operation, Expr, Expr] | None:
        """The link and both arguments, if `a` and `b` are values of the same CDF."""
        first = self._match_cdf(a)
        second = self._match_cdf(b)
        if first and second and (link := first.link or second.link) and second.link in (link, None):
            return link, first.argument, second.argument
        return None

    def _map_elements(self, x: Expr, function: Callable[[Expr], Expr]) -> Expr | None:
        """`function` of `x`, applied before the selection, if `x` only selects among other values."""
        if is_apply(x, op.where):
            return where(x.args[0], function(x.args[1]), function(x.args[2]))
        if table := _get_table(x):
            return _replace_table_body(x, function(table.args[0]))
        if isinstance(x, Gather) and isinstance(array := x.array, Scatter):

            def build_scatter(convert: Callable[[Expr], Expr]) -> Scatter:
                return Scatter(
                    array.detail, *(ScatterAdd(put.detail, convert(put.args[0]), *put.args[1:]) for put in array.args)
                )

            counts = build_scatter(lambda _: algebra.as_expression(1.0))
            indices = [algebra.build_index(Axis("entry", size)) for size in array.shape]
            if counts.is_data and self._get_range(Gather(None, counts, *indices)).high <= 1:
                is_written = less(0.0, algebra.read_element(counts, x.indices))
                return where(
                    is_written,
                    algebra.read_element(build_scatter(function), x.indices),
                    function(algebra.as_expression(0.0)),
                )
        return None

    def _build_log(self, x: Expr) -> Expr:
        unstabilized = apply_operation(op.log, x)
        if not self._can_saturate(x):
            is_complement = is_apply(x, op.subtract) and is_const(x.args[0], 1)
            return apply_operation(op.log1p, _negate(x.args[1])) if is_complement else unstabilized
        if is_apply(x, op.exp):
            return x.args[0]
        if cdf := self._match_cdf(x):
            return cdf.compute_log()
        if selected := self._map_elements(x, self._log):
            return selected
        if isinstance(x, Gather):
            return unstabilized
        if is_apply(x, op.subtract) and is_const(x.args[0], 1):
            return self._log_complement(x.args[1])
        a = x.args[0]
        b = x.args[-1]
        is_non_negative = [self._get_range(arg).low >= 0 for arg in (a, b)]
        if x.detail in (op.multiply, op.times, op.divide):
            if all(is_non_negative) or any(is_apply(arg, op.exp) or is_apply(arg, op.expit) for arg in x.args):
                return (subtract if x.detail is op.divide else add)(self._log(a), self._log(b))
        elif x.detail in (op.power, op.sqrt) and is_non_negative[0]:
            return apply_operation(op.times, b if x.detail is op.power else 0.5, self._log(a))
        elif (_is_sum(x) or x.detail is op.add) and all(is_non_negative):
            if self._is_safely_positive(x) and not self._is_exponential_sum(x):
                return unstabilized
            return _sum_logs(self._log(a), x.detail[1]) if _is_sum(x) else _add_logs(self._log(a), self._log(b))
        return (self._get_range(x).low <= 0 and self._expand_log(x)) or unstabilized

    def _build_log_complement(self, x: Expr) -> Expr:
        unstabilized = apply_operation(op.log1p, _negate(x))
        if not self._can_saturate(x) or self._get_range(x).high < 1:
            return unstabilized
        if cdf := self._match_cdf(x):
            return cdf.complement().compute_log()
        if selected := self._map_elements(x, self._log_complement):
            return selected
        if is_apply(x, op.subtract) and is_const(x.args[0], 1):
            return self._log(x.args[1])
        if x.detail in (op.gammainc, op.gammaincc):
            return apply_operation(
                op.log, apply_operation(op.gammaincc if x.detail is op.gammainc else op.gammainc, *x.args)
            )
        is_power = is_apply(x, op.power) or is_apply(x, op.sqrt) or (is_apply(x, op.multiply) and len({*x.args}) == 1)
        if is_apply(x, op.exp) or (is_power and self._get_range(x.args[0]).low >= 0):
            exponent = self._log(x)
            if log_hazard := self._match_log_hazard(exponent):
                return where(less(log_hazard, _LOG_EPSILON), log_hazard, _log1mexp(exponent))
            return _log_softmax_complement(exponent) or _log1mexp(exponent)
        return self._expand_log(subtract(1.0, x)) or unstabilized

    def _match_log_hazard(self, exponent: Expr) -> Expr | None:
        """log(−`exponent`), if the exponent has an exponential factor that can underflow."""
        if is_apply(exponent, op.negative) and self._is_exponential(exponent.args[0]):
            return self._log(exponent.args[0])
        if is_apply(exponent, op.multiply):
            for a, b in (exponent.args, exponent.args[::-1]):
                hazard = multiply(_negate(a), b)
                if self._is_exponential(hazard):
                    return self._log(hazard)
        return None

    def _expand_log(self, x: Expr) -> Expr | None:
        """log(`x`) from its expansion as a polynomial: a sum of non-negative terms, or one difference."""
        try:
            terms = expand_polynomial(x, self._get_range)
        except ExpansionLimitError:
            return None
        if list(terms.values()) == [algebra.as_expression(1.0)] and list(terms) == [(x,)]:
            return None
        if len(terms) == 2 and () in terms and add(*terms.values()) is algebra.as_expression(0.0):
            (factors,) = (factors for factors in terms if factors)
            if len(factors) == 1 and terms[()].detail > 0:
                if x is subtract(1.0, factors[0]):  # `_build_log_complement` has no rule for this factor
                    return None
                return add(self._log(terms[()]), self._log_complement(factors[0]))
        return self._log_polynomial(terms) or self._log_difference(terms)

    def _log_polynomial(self, terms: Polynomial) -> Expr | None:
        """Splits on a probability p, as f(p) = (1 − p) f(0) + p f(1), until no term is negative."""
        if any(self._get_range(factor).low < 0 for factors in terms for factor in factors):
            return None
        negative = [factors for factors, weight in terms.items() if self._get_range(weight).low < 0]
        if not negative:
            logs = (reduce(add, map(self._log, (weight, *factors))) for factors, weight in terms.items())
            return reduce(_add_logs, logs, algebra.as_expression(-math.inf))
        if () in negative:
            return None
        counts = Counter(factor for factors in negative for factor in factors)
        for p, _ in counts.most_common():
            if self._get_range(p).is_probability and all(factors.count(p) <= 1 for factors in terms):
                at_one = self._log_polynomial(substitute_factor(terms, p, 1, self._get_range))
                at_zero = at_one and self._log_polynomial(substitute_factor(terms, p, 0, self._get_range))
                if not (at_zero and at_one):
                    return None
                branches = [(at_zero, self._log_complement), (at_one, self._log)]
                logs = (
                    add(log_value, log_weight(p))
                    for log_value, log_weight in branches
                    if not is_const(log_value, -math.inf)
                )
                return reduce(_add_logs, logs, algebra.as_expression(-math.inf))
        return None

    def _log_difference(self, terms: Polynomial) -> Expr | None:
        """log(w c a − w c b), for a constant w and common factors c."""
        if len(terms) != 2 or add(*terms.values()) is not algebra.as_expression(0.0):
            return None
        first, second = sorted(terms, key=lambda factors: -terms[factors].detail)
        if not first or not second or any(self._get_range(factor).low < 0 for factor in (*first, *second)):
            return None
        common = Counter(first) & Counter(second)
        a, b = (
            reduce(multiply, (Counter(term_factors) - common).elements(), algebra.as_expression(1.0))
            for term_factors in (first, second)
        )
        if pair := self._match_cdf_pair(a, b):
            link, upper, lower = pair
            is_right = less(_negate(lower), upper)  # the left tail is accurate, so the right one is reflected
            bounds = where(is_right, _negate(lower), upper), where(is_right, _negate(upper), lower)
            difference = _subtract_logs(*(SymmetricCdf(link, bound).compute_log() for bound in bounds))
        else:
            difference = _subtract_logs(self._log(a), self._log(b))
            if not is_apply(b, op.exp) and self._get_range(a).high <= 1:
                complement_difference = _subtract_logs(self._log_complement(b), self._log_complement(a))
                difference = where(less(self._log(b), _LOG_HALF), difference, complement_difference)
        return reduce(add, map(self._log, (terms[first], *common.elements())), difference)
