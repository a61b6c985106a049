"""Visitors for Python's expressions, except calls and comprehensions."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst
import numpy as np

from ...runtime import operations as op
from ...runtime.propagation import restore_dtype
from ..expressions import algebra
from ..expressions.nodes import Apply, Gather, Latent, OpaqueExpr
from ..expressions.tensor import OpaqueValue, Tensor, as_tensor
from .abstract_values import LIST_AXIS, NUMBER_TYPES, SYMBOLIC_TYPES, UNBOUND, PhiValue, SymbolicList
from .assignment import UnknownStarArgs, evaluate_key, unpack_starred
from .attributes import get_attribute
from .containers import create_list, get_item, iter_items
from .dtypes import make_python_boolean
from .interpreter import ExternalName, Walker, register_visitor
from .pure_calls import apply_pure, evaluate_truth
from .resource_limits import SizeLimitError
from .source import iter_nodes
from .symbolic_lists import as_symbolic_list

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    **{"Add": operator.add, "Subtract": operator.sub, "Multiply": operator.mul, "Divide": operator.truediv},
    **{"FloorDivide": operator.floordiv, "Modulo": operator.mod, "Power": operator.pow},
    **{"BitAnd": operator.and_, "BitOr": operator.or_, "BitXor": operator.xor, "MatrixMultiply": operator.matmul},
    **{"LeftShift": operator.lshift, "RightShift": operator.rshift},
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    **{cst.LessThan: operator.lt, cst.LessThanEqual: operator.le, cst.Equal: operator.eq},
    **{cst.GreaterThan: operator.gt, cst.GreaterThanEqual: operator.ge, cst.NotEqual: operator.ne},
}
_UNARY: dict[type, Callable[[Any], Any]] = {
    cst.Minus: operator.neg,
    cst.Plus: operator.pos,
    cst.BitInvert: operator.invert,
}
_CONSTANTS = {"True": True, "False": False, "None": None}


def get_operator(node: cst.BaseBinaryOp | cst.BaseAugOp) -> Callable[[Any, Any], Any]:
    return _ARITHMETIC[type(node).__name__.removesuffix("Assign")]


@register_visitor(cst.Integer, cst.Float, cst.Imaginary, cst.SimpleString)
def _walk_literal(walker: Walker, node: cst.Integer | cst.Float | cst.Imaginary | cst.SimpleString) -> Any:
    return node.evaluated_value


@register_visitor(cst.Ellipsis)
def _walk_ellipsis(walker: Walker, node: cst.Ellipsis) -> Any:
    return ...


@register_visitor(cst.Name)
def _walk_name(walker: Walker, node: cst.Name) -> Any:
    if node.value in _CONSTANTS:
        return _CONSTANTS[node.value]
    if (value := walker.resolve_external(walker.lookup_name(node.value))) is UNBOUND:
        return walker.raise_or_record(f"`{node.value}` is not defined")
    contents = walker.heap.get_slot(value, default=value)
    if isinstance(contents, OpaqueValue) and contents.deferred_reason:
        walker.add_unsupported_record(contents.deferred_reason, "expression", may_have_side_effects=False)
    return value


def _concatenate_strings(*fragments: Any) -> Any:
    return fragments[0][:0].join(fragments)


def _join_strings(walker: Walker, fragments: Sequence[Any]) -> Any:
    text = walker.try_operation(fragments, lambda: apply_pure(walker, _concatenate_strings, fragments or [""]))
    return (
        OpaqueValue(OpaqueExpr(walker.get_source_text(walker.control.node), text.body))
        if isinstance(text, OpaqueValue) and walker.control.node
        else text
    )


@register_visitor(cst.ConcatenatedString)
def _walk_concatenated_string(walker: Walker, node: cst.ConcatenatedString) -> Any:
    return _join_strings(walker, [walker.evaluate_node(node.left), walker.evaluate_node(node.right)])


@register_visitor(cst.FormattedString)
def _walk_formatted_string(walker: Walker, node: cst.FormattedString) -> Any:
    def evaluate_fragment(fragment: cst.BaseFormattedStringContent) -> Any:
        if isinstance(fragment, cst.FormattedStringText):
            return ast.literal_eval(
                f"{node.start.lower().replace('f', '')}{fragment.value} {node.end}".replace("{{", "{").replace(
                    "}}", "}"
                )
            )[:-1]
        assert isinstance(fragment, cst.FormattedStringExpression)
        value, spec = (
            walker.evaluate_node(fragment.expression),
            _join_strings(walker, [evaluate_fragment(inner) for inner in fragment.format_spec or ()]),
        )
        convert = {"r": repr, "s": str, "a": ascii}.get(
            fragment.conversion or ("r" if fragment.equal and not spec else "")
        )
        prefix = (
            walker.get_source_text(fragment.expression)
            + walker.control.frame.source.module.code_for_node(fragment.equal)
            if fragment.equal
            else ""
        )

        def _format_field(value: Any, spec: str) -> str:
            return prefix + format(convert(value) if convert else value, spec)

        return walker.try_operation([value, spec], lambda: apply_pure(walker, _format_field, [value, spec]))

    return _join_strings(walker, [evaluate_fragment(fragment) for fragment in node.parts])


@register_visitor(cst.TemplatedString)
def _walk_template_string(walker: Walker, node: cst.TemplatedString) -> Any:
    """A template string stores its values without formatting them."""
    fields = list(iter_nodes(node, cst.TemplatedStringExpression))
    nested_fields = {
        nested_field for field in fields for nested_field in iter_nodes(field.expression, cst.TemplatedStringExpression)
    }
    values = [walker.evaluate_node(field.expression) for field in fields if field not in nested_fields]
    return OpaqueValue(walker.heap.collect_dependencies(values), values)


@register_visitor(cst.Tuple, cst.List, cst.Set)
def _walk_display(walker: Walker, node: cst.Tuple | cst.List | cst.Set) -> Any:
    items = []
    for element in node.elements:
        value = walker.evaluate_node(element.value)
        items += unpack_starred(walker, value) if isinstance(element, cst.StarredElement) else [value]
    if any(isinstance(item, UnknownStarArgs) for item in items):
        return OpaqueValue(walker.heap.collect_dependencies(items), items)
    if isinstance(node, cst.Set):
        return walker.try_operation(items, lambda: apply_pure(walker, set, [items]))
    return tuple(items) if isinstance(node, cst.Tuple) else create_list(walker, items)


@register_visitor(cst.Dict)
def _walk_dict(walker: Walker, node: cst.Dict) -> Any:
    pairs = [
        (
            walker.evaluate_node(element.key) if isinstance(element, cst.DictElement) else UNBOUND,
            walker.evaluate_node(element.value),
        )
        for element in node.elements
    ]

    def build_dict() -> Any:
        result: dict[Any, Any] = {}
        for key, value in pairs:
            result.update(as_dict(walker, value) if key is UNBOUND else {walker.heap.to_concrete(key): value})
        return walker.heap.register_object(result)

    return walker.try_operation(pairs, build_dict)


def as_dict(walker: Walker, value: Any) -> dict[Any, Any]:
    current = walker.heap.get_contents(value)
    return dict(current if isinstance(current, dict) else walker.heap.to_concrete(value))


@register_visitor(cst.Subscript)
def _walk_subscript(walker: Walker, node: cst.Subscript) -> Any:
    container, key = walker.evaluate_node(node.value), evaluate_key(walker, node)
    item = walker.try_operation([container, key], lambda: get_item(walker, container, key))
    restored = restore_dtype(item, container) if walker.hooks and walker.heap.get_contents(item) is item else item
    return item if restored is item else walker.heap.register_object(restored)


@register_visitor(cst.Attribute)
def _walk_attribute(walker: Walker, node: cst.Attribute) -> Any:
    owner = walker.evaluate_node(node.value)
    return walker.try_operation([owner], lambda: get_attribute(walker, owner, node.attr.value))


@register_visitor(cst.BinaryOperation)
def _walk_binary_operation(walker: Walker, node: cst.BinaryOperation) -> Any:
    # A long sum is left-nested. Walking it iteratively keeps the recursion depth independent of its length.
    chain = [node]
    while isinstance(chain[-1].left, cst.BinaryOperation):
        chain.append(chain[-1].left)
    value = walker.evaluate_node(chain[-1].left)
    for operation in reversed(chain):
        value = apply_binary_operator(
            walker, get_operator(operation.operator), value, walker.evaluate_node(operation.right)
        )
    return value


def apply_binary_operator(walker: Walker, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    return walker.try_operation([left, right], lambda: _apply_sequence_arithmetic(walker, function, left, right))


def _apply_sequence_arithmetic(walker: Walker, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """`+` concatenates sequences and `*` repeats them, whatever their items are."""
    left_contents = walker.heap.get_contents(left)
    right_contents = walker.heap.get_contents(right)
    if walker.policy.is_too_large(
        sum(len(side) for side in (left_contents, right_contents) if isinstance(side, list | tuple))
    ):
        raise SizeLimitError
    if (
        function is operator.add
        and isinstance(left_contents, list | SymbolicList)
        and isinstance(right_contents, list | SymbolicList)
    ):
        if isinstance(left_contents, list) and isinstance(right_contents, list):
            return create_list(walker, left_contents + right_contents)
        second = as_symbolic_list(
            walker.heap, right_contents, item_template=as_symbolic_list(walker.heap, left_contents).item
        )
        first = as_symbolic_list(walker.heap, left_contents, item_template=second.item)
        index = algebra.build_index(LIST_AXIS)
        second_item = algebra.substitute_axes(second.item.body, {LIST_AXIS: algebra.subtract(index, first.length)})
        item = Tensor(first.item.shape, algebra.where(algebra.less(index, first.length), first.item.body, second_item))
        return create_list(
            walker,
            SymbolicList(algebra.add(first.length, second.length), item, first.alias_guards + second.alias_guards),
        )
    if function is operator.add and isinstance(left_contents, tuple) and isinstance(right_contents, tuple):
        return left_contents + right_contents
    for sequence, count in ((left_contents, right_contents), (right_contents, left_contents)):
        if function is operator.mul and isinstance(sequence, list | tuple | SymbolicList) and _is_integer_scalar(count):
            items = list(iter_items(walker, sequence))
            count = walker.heap.to_concrete(count)
            if walker.policy.is_too_large(len(items) * count):
                raise SizeLimitError
            repeated = items * count
            return tuple(repeated) if isinstance(sequence, tuple) else create_list(walker, repeated)
    return apply_pure(walker, function, [left, right])


def _is_integer_scalar(value: Any) -> bool:
    return isinstance(value, int | np.integer) or (
        isinstance(value, Tensor) and not value.ndim and value.kind != "float"
    )


@register_visitor(cst.UnaryOperation)
def _walk_unary_operation(walker: Walker, node: cst.UnaryOperation) -> Any:
    value = walker.evaluate_node(node.expression)
    if isinstance(node.operator, cst.Not):
        return make_python_boolean(algebra.logical_not(evaluate_truth(walker, value)))
    return walker.try_operation([value], lambda: apply_pure(walker, _UNARY[type(node.operator)], [value]))


@register_visitor(cst.BooleanOperation)
def _walk_boolean_operation(walker: Walker, node: cst.BooleanOperation) -> Any:
    return _walk_short_circuit(
        walker,
        walker.evaluate_node(node.left),
        isinstance(node.operator, cst.And),
        lambda: walker.evaluate_node(node.right),
    )


def _walk_short_circuit(walker: Walker, left: Any, continue_if: bool, evaluate_right: Callable[[], Any]) -> Any:
    test = evaluate_truth(walker, left)
    short_circuit_value = (not continue_if) if isinstance(left, Tensor) and left.kind == "bool" else left
    return walker.walk_branches(
        test if continue_if else algebra.logical_not(test), evaluate_right, lambda: short_circuit_value
    )


@register_visitor(cst.IfExp)
def _walk_conditional(walker: Walker, node: cst.IfExp) -> Any:
    test = walker.record_branch(evaluate_truth(walker, walker.evaluate_node(node.test)))
    return walker.walk_branches(
        test, lambda: walker.evaluate_node(node.body), lambda: walker.evaluate_node(node.orelse)
    )


@register_visitor(cst.NamedExpr)
def _walk_named_expression(walker: Walker, node: cst.NamedExpr) -> Any:
    frame = walker.control.frame
    value = walker.evaluate_node(node.value)
    while frame.is_comprehension and frame.parent:
        frame = frame.parent
    walker.bind_name(cst.ensure_type(node.target, cst.Name).value, value, frame)
    return value


@register_visitor(cst.Comparison)
def _walk_comparison(walker: Walker, node: cst.Comparison) -> Any:
    def compare_chain(left: Any, comparisons: Sequence[cst.ComparisonTarget]) -> Any:
        right = walker.evaluate_node(comparisons[0].comparator)
        result = walker.try_operation(
            [left, right], lambda: compare_values(walker, type(comparisons[0].operator), left, right)
        )
        return (
            _walk_short_circuit(walker, result, True, lambda: compare_chain(right, comparisons[1:]))
            if comparisons[1:]
            else result
        )

    return compare_chain(walker.evaluate_node(node.left), node.comparisons)


def compare_values(walker: Walker, operator_type: type, left: Any, right: Any) -> Any:
    if operator_type in (cst.IsNot, cst.NotIn):
        return make_python_boolean(
            algebra.logical_not(
                evaluate_truth(
                    walker, compare_values(walker, cst.Is if operator_type is cst.IsNot else cst.In, left, right)
                )
            )
        )
    if operator_type is cst.In:
        return _test_membership(walker, right, left)
    if operator_type is cst.Is:
        if isinstance(left, PhiValue) or isinstance(right, PhiValue):
            return apply_pure(walker, operator.is_, [left, right], rule=_compare_identity)
        return _compare_identity(left, right)
    left_contents = walker.heap.get_contents(left)
    right_contents = walker.heap.get_contents(right)
    if operator_type in (cst.Equal, cst.NotEqual) and any(
        isinstance(side, Tensor) and (other_side is None or isinstance(other_side, str))
        for side, other_side in ((left_contents, right_contents), (right_contents, left_contents))
    ):
        return operator_type is cst.NotEqual
    if all(isinstance(side, list | tuple | SymbolicList) for side in (left_contents, right_contents)):
        return _COMPARISONS[operator_type](walker.heap.to_concrete(left), walker.heap.to_concrete(right))
    return apply_pure(walker, _COMPARISONS[operator_type], [left, right])


def _compare_identity(left: Any, right: Any) -> Any:
    """A tensor is never None, but may be True or False. An opaque input may be any object."""
    symbolic_sides = [
        side for side in (left, right) if isinstance(side, OpaqueValue) or (isinstance(side, Tensor) and not side.ndim)
    ]
    if not symbolic_sides or left is right or ((left is None or right is None) and not may_be_none(symbolic_sides[0])):
        return left is right
    return OpaqueValue(OpaqueExpr("is", *(side.body for side in symbolic_sides)))


def may_be_none(value: Any) -> bool:
    """A latent and the result of arithmetic are numeric, even if their shapes are unknown."""
    if type(value) is not OpaqueValue:
        return value is None or isinstance(value, PhiValue | ExternalName | UnknownStarArgs)
    is_latent = isinstance(value.body, Gather) and isinstance(value.body.array, Latent)
    return not is_latent and (not isinstance(value.body, Apply) or algebra.is_apply(value.body, op.where))


def _test_membership(walker: Walker, container: Any, item: Any) -> Any:
    current = walker.heap.get_contents(container)
    if isinstance(current, dict) and not isinstance(item, SYMBOLIC_TYPES):
        return walker.heap.to_concrete(item) in current

    def apply_tensor_rule(candidates: Any, value: Any) -> Any:
        items = list(candidates) if isinstance(candidates, set | frozenset | dict) else candidates
        if (
            isinstance(items, OpaqueValue)
            or isinstance(value, OpaqueValue)
            or not isinstance(value, (*NUMBER_TYPES, Tensor))
        ):
            return OpaqueValue(walker.heap.collect_dependencies(items, value, label="in"))
        return np.any(as_tensor(items) == value)

    return apply_pure(walker, operator.contains, [container, item], rule=apply_tensor_rule)


@register_visitor(cst.Await, cst.StarredElement)
def _walk_await_or_star(walker: Walker, node: cst.Await | cst.StarredElement) -> Any:
    value = walker.evaluate_node(node.expression if isinstance(node, cst.Await) else node.value)
    return (
        walker.record_unsupported("the code that runs during this `await`", [value], may_have_side_effects=True)
        if isinstance(node, cst.Await)
        else value
    )
