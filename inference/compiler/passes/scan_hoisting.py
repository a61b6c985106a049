"""Hoists computation out of the steps of a scan, which are sequential and cannot be vectorized.

A step that is affine in the state, as every step of an adjoint is, becomes one product and one sum for each element
that it reads. Its coefficients are then computed for all steps at once, outside the scan.
"""

from collections.abc import Sequence
from functools import reduce

from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Apply, Expr, Scan, traverse_postorder
from ....runtime import operations as op
from .simplify import fold_constants

_AffineForm = dict[Expr | None, Expr]
"""The coefficient of each state-dependent term. The key None holds the state-independent offset."""


def hoist_scan_coefficients(roots: Sequence[Expr]) -> list[Expr]:
    def hoist_coefficients(node: Expr, args: Sequence[Expr]) -> Expr | None:
        if not isinstance(node, Scan):
            return None
        scan = algebra.rebuild_node(node, args)
        assert isinstance(scan, Scan)
        values = {put: _collect_state_terms(put.args[0], scan) for _, put in scan.step_writes}
        puts = [algebra.rebuild_node(put, [values.get(put, put.args[0]), *put.args[1:]]) for put in scan.args]
        hoisted = algebra.rebuild_node(scan, puts)
        return hoisted if isinstance(hoisted, Scan) and len(hoisted.body) < len(scan.body) else scan

    has_scan = any(isinstance(node, Scan) for node in traverse_postorder(roots))
    return fold_constants(algebra.rewrite_expressions(roots, hoist_coefficients)) if has_scan else list(roots)


def _collect_state_terms(value: Expr, scan: Scan) -> Expr:
    if value.kind != "float" or not scan.depends_on_state(value):
        return value
    forms: dict[Expr, _AffineForm] = {}
    for node in traverse_postorder(
        [value], lambda node: node.args if isinstance(node, Apply) else (), scan.depends_on_state
    ):
        operand_forms = [forms.get(arg, {None: arg}) for arg in node.args]
        forms[node] = (
            isinstance(node, Apply) and node.kind == "float" and _combine_affine_forms(node, operand_forms)
        ) or {node: algebra.as_expression(1.0)}
    terms = (
        coefficient if state_term is None else algebra.apply_operation(op.times, state_term, coefficient)
        for state_term, coefficient in forms[value].items()
    )
    hoisted = reduce(algebra.add, terms)
    return hoisted if hoisted.axes == value.axes else value


def _combine_affine_forms(node: Apply, operand_forms: Sequence[_AffineForm]) -> _AffineForm | None:
    """Return the form of `node` from its `operand_forms`, or None if it is not affine in the state-dependent ones."""
    operation = node.detail
    is_invariant = [list(form) == [None] for form in operand_forms]
    zero = algebra.as_expression(0.0)
    if operation in (op.add, op.subtract, op.negative):
        keys = dict.fromkeys(key for form in operand_forms for key in form)
        return {
            key: algebra.apply_operation(operation, *(form.get(key, zero) for form in operand_forms)) for key in keys
        }
    if operation is op.where and is_invariant[0]:
        return {
            key: algebra.where(node.args[0], *(form.get(key, zero) for form in operand_forms[1:]))
            for key in operand_forms[1] | operand_forms[2]
        }
    if operation in (op.multiply, op.times, op.divide) and is_invariant[1]:
        return {
            key: algebra.apply_operation(operation, coefficient, node.args[1])
            for key, coefficient in operand_forms[0].items()
        }
    if operation in (op.multiply, op.times) and is_invariant[0]:
        return {
            key: algebra.apply_operation(operation, node.args[0], coefficient)
            for key, coefficient in operand_forms[1].items()
        }
    return None
