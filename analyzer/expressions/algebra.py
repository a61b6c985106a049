"""Builds and rewrites expressions. Every simplification preserves the value, including infinities and NaN."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce as fold
from typing import Any, TypeGuard

import numpy as np

from ...runtime import operations as op
from ...runtime.operations import Kind, Operation
from . import intervals, overflow
from .nodes import (
    DTYPES,
    Apply,
    Array,
    Axis,
    Const,
    Data,
    Expr,
    Gather,
    Index,
    MaterializedArray,
    Reduce,
    Scatter,
    ScatterAdd,
    count_elements,
    traverse_postorder,
)

Operand = Expr | bool | int | float
TRUE: Expr = Const(True)
FALSE: Expr = Const(False)
ZERO: Expr = Const(0)
_SMALL_INTEGERS = {value: Const(value) for value in range(-4, 33)}

_MAX_LINEAR_TERM_COUNT = 6
_LARGE_INTEGER = overflow.MAX_EXACT_FLOAT
_COMPARISONS = {op.less: operator.lt, op.less_equal: operator.le, op.equal: operator.eq}


def as_expression(value: Any) -> Expr:
    if isinstance(value, Expr):
        return value
    if type(value) is int and value in _SMALL_INTEGERS:
        return _SMALL_INTEGERS[value]
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    return Const(float(value) if isinstance(value, float) or abs(value) >= 2**63 else value)


def build_index(axis: Axis) -> Expr:
    return ZERO if axis.size == 1 else Index(axis)


def promote_kinds(*kinds: Kind) -> Kind:
    return "float" if "float" in kinds else "int" if "int" in kinds else "bool"


def cast_expression(x: Operand, kind: Kind) -> Expr:
    x = as_expression(x)
    if x.kind == kind:
        return x
    if kind == "bool":
        return logical_not(apply_operation(op.equal, x, 0))
    if kind == "float" and _is_large_python_integer(x):
        return _compute_in_floats(x)
    if kind == "float" and is_apply(x, op.to_int) and overflow.is_exponential_real(real := x.args[0]):
        return where(less(real, 0), apply_operation(op.ceil, real), apply_operation(op.floor, real))
    return _build_apply(op.to_int if kind == "int" else op.to_float, (x,), kind)


def _is_large_python_integer(x: Expr) -> bool:
    """Whether int64 may not hold the integer `x`, although reference execution and a float do."""
    if x.kind != "int" or not isinstance(x, Apply | Reduce) or max(-x.bounds[0], x.bounds[1]) < _LARGE_INTEGER:
        return False
    # An estimate for an unbounded count is low, so even the product of two of them is converted.
    return 2**31 < overflow.estimate_magnitude(x) < math.inf and overflow.is_python_integer(x)


def _compute_in_floats(root: Expr) -> Expr:
    """The large integer `root` by float operations, as far as these keep its relative error small."""

    def is_convertible(node: Expr) -> bool:
        if not _is_large_python_integer(node):
            return False
        if node.detail is op.add or isinstance(node, Reduce):
            terms = [overflow.estimate_range(arg) or intervals.UNBOUNDED for arg in node.args]
            may_cancel = min(terms)[0] < -_LARGE_INTEGER and max(high for _, high in terms) > _LARGE_INTEGER
            return not may_cancel
        stable_operations = (op.multiply, op.to_int, op.absolute, op.maximum, op.minimum, op.where)
        return node.detail in stable_operations or overflow.has_small_divisor(node)

    converted: dict[Expr, Expr] = {}

    def get_float(node: Expr) -> Expr:
        return converted.get(node) or (_build_apply(op.to_float, (node,), "float") if node.kind == "int" else node)

    for node in traverse_postorder([root], predicate=is_convertible):
        args = [get_float(arg) for arg in node.args]
        converted[node] = cast_expression(args[0], "float") if node.detail is op.to_int else rebuild_node(node, args)
    return get_float(root)


def apply_operation(operation: Operation, *operands: Operand) -> Expr:
    args = [as_expression(operand) for operand in operands]
    if operation in (op.to_int, op.to_float):
        return cast_expression(args[0], operation.kind or "float")
    if operation is op.where:
        return where(*args)
    common_kind = promote_kinds(*(arg.kind for arg in args))
    if operation in (op.logical_and, op.logical_or, op.logical_not):
        common_kind = "bool"
    elif operation.kind == "float":
        common_kind = "float"
    elif common_kind == "bool":
        common_kind = "int"
    if operation is op.isnan and common_kind != "float":
        return FALSE
    if operation in _COMPARISONS and common_kind == "int" and sum(map(_is_large_python_integer, args)) == 1:
        common_kind = "float" if min(map(overflow.estimate_magnitude, args)) < _LARGE_INTEGER else common_kind
    args = [cast_expression(arg, common_kind) for arg in args]
    if not all(isinstance(arg, Const) for arg in args):
        simplify = {"bool": _simplify_logic, "int": _simplify_integers, "float": _simplify_reals}[common_kind]
        if (result := simplify(operation, *args)) is not None:
            return result
    return _build_apply(operation, args, operation.kind or common_kind)


def _build_apply(operation: Operation, args: Sequence[Expr], kind: Kind) -> Expr:
    constants = [arg for arg in args if isinstance(arg, Const)]
    if len(constants) == len(args) and not (kind == "int" and _is_overflowing(operation, constants)):
        with np.errstate(all="ignore"):
            return as_expression(DTYPES[kind](operation.compute(*(DTYPES[arg.kind](arg.detail) for arg in constants))))
    low, high = bounds = intervals.compute_proved_bounds(operation, args, kind)
    if low == high:
        return as_expression(DTYPES[kind](low))
    node = Apply(operation, *args)
    node.kind, node.bounds = kind, bounds
    return node


def _is_overflowing(operation: Operation, constants: Sequence[Const]) -> bool:
    """Whether folding `operation` on `constants` would overflow int64.

    Such a node is left unfolded, so that it can still be computed in floats or be found by `find_overflow`.
    """
    if operation is op.to_int:
        return _LARGE_INTEGER < abs(float(constants[0].detail)) < math.inf
    values = [constant.detail for constant in constants]
    return (
        operation in (op.add, op.multiply) and abs(sum(values) if operation is op.add else math.prod(values)) >= 2**63
    )


def is_apply(node: Expr, operation: Operation) -> TypeGuard[Apply]:
    return isinstance(node, Apply) and node.detail is operation


def is_const(node: Expr, value: float) -> TypeGuard[Const]:
    return isinstance(node, Const) and node.detail == value


def _simplify_logic(operation: Operation, a: Expr, b: Expr = FALSE) -> Expr | None:
    if operation is op.logical_not:
        return a.args[0] if is_apply(a, op.logical_not) else None
    absorbing = operation is op.logical_or
    for x, y in ((a, b), (b, a)):
        if isinstance(x, Const):
            return x if x.detail == absorbing else y
        if is_apply(x, op.logical_not) and x.args[0] is y:
            return as_expression(absorbing)
    if absorbing and is_apply(a, op.logical_and) and is_apply(b, op.logical_and) and a.args[0] is b.args[0]:
        return logical_and(a.args[0], logical_or(a.args[1], b.args[1]))  # The two branches of an `if` rejoin.
    return a if a is b else None


def _simplify_reals(operation: Operation, a: Expr, b: Expr = FALSE, *_: Expr) -> Expr | None:
    if operation in (op.add, op.subtract) and is_const(b, 0):
        return a
    if operation in (op.add, op.subtract) and is_const(a, 0):
        return b if operation is op.add else apply_operation(op.negative, b)
    if operation is op.negative and is_apply(a, op.negative):
        return a.args[0]
    if operation in (op.divide, op.power) and is_const(b, 1):
        return a
    if operation is op.power and isinstance(b, Const) and b.detail in (2, 0.5, -1):
        return (
            multiply(a, a)
            if b.detail == 2
            else apply_operation(op.sqrt, a)
            if b.detail > 0
            else apply_operation(op.divide, 1, a)
        )
    if operation in (op.multiply, op.times):
        for x, y in ((a, b), (b, a)):
            if is_const(x, 1) or is_const(x, -1):
                return y if x.detail == 1 else apply_operation(op.negative, y)
            if operation is op.times and isinstance(x, Const) and math.isfinite(x.detail):
                return multiply(a, b) if x.detail else x
    return None


def decompose_integer_sum(node: Expr) -> tuple[dict[Expr, int], int]:
    """Return the integer expression `node` as ({term: coefficient}, constant)."""
    terms: dict[Expr, int] = {}
    constant = 0
    pending = [(node, 1)]
    for _ in range(4 * _MAX_LINEAR_TERM_COUNT):
        if not pending:
            return {term: weight for term, weight in terms.items() if weight}, constant
        term_node, weight = pending.pop()
        if isinstance(term_node, Const):
            constant += weight * int(term_node.detail)
        elif is_apply(term_node, op.add):
            pending += [(arg, weight) for arg in term_node.args]
        elif is_apply(term_node, op.multiply) and isinstance(term_node.args[0], Const):
            pending.append((term_node.args[1], weight * int(term_node.args[0].detail)))
        else:
            terms[term_node] = terms.get(term_node, 0) + weight
    return {node: 1}, 0


def _build_integer_sum(*weighted_nodes: tuple[Expr, int]) -> Expr:
    """Build the weighted sum in the normal form for integer sums, in which `t + 1 - 1` is `t`."""
    terms: dict[Expr, int] = {}
    constant = 0
    for node, weight in weighted_nodes:
        node_terms, node_constant = decompose_integer_sum(node)
        constant += weight * node_constant
        for term, term_weight in node_terms.items():
            terms[term] = terms.get(term, 0) + weight * term_weight
    sorted_terms = sorted(((term, weight) for term, weight in terms.items() if weight), key=lambda pair: pair[0].serial)
    summands = [
        term if weight == 1 else _build_apply(op.multiply, (as_expression(weight), term), "int")
        for term, weight in sorted_terms
    ]
    if constant or not summands:
        summands.append(as_expression(constant))
    return fold(lambda a, b: _build_apply(op.add, (a, b), "int"), summands)


def _simplify_integers(operation: Operation, a: Expr, b: Expr = ZERO) -> Expr | None:
    if operation in (op.add, op.subtract):
        return a if b is ZERO else _build_integer_sum((a, 1), (b, 1 if operation is op.add else -1))
    if operation is op.negative:
        return _build_integer_sum((a, -1))
    if operation is op.multiply and isinstance(a, Const):
        return _build_integer_sum((b, int(a.detail)))
    if operation is op.multiply and isinstance(b, Const):
        return _build_integer_sum((a, int(b.detail)))
    if operation in (op.floor_divide, op.remainder) and isinstance(b, Const) and b.detail > 0:
        terms, constant = decompose_integer_sum(a)
        quotient = _build_integer_sum(
            *((term, weight // int(b.detail)) for term, weight in terms.items() if not weight % b.detail)
        )
        remainder = _build_integer_sum(
            *((term, weight) for term, weight in terms.items() if weight % b.detail), (as_expression(constant), 1)
        )
        if remainder.bounds[0] >= 0 and remainder.bounds[1] < b.detail:
            return quotient if operation is op.floor_divide else remainder
    if operation in (op.less, op.less_equal, op.equal, op.maximum, op.minimum):
        low = a.bounds[0] - b.bounds[1]
        high = a.bounds[1] - b.bounds[0]
        if low <= 0 <= high and not isinstance(a, Const) and not isinstance(b, Const):
            low, high = subtract(a, b).bounds  # Common terms cancel.
        if operation in (op.maximum, op.minimum):
            larger, smaller = (a, b) if low >= 0 else (b, a) if high <= 0 else (None, None)
            return larger if operation is op.maximum else smaller
        endpoint_results = {_COMPARISONS[operation](endpoint, 0) for endpoint in (low, high)}
        if len(endpoint_results) == 1 and not (operation is op.equal and low < 0 < high):
            return as_expression(endpoint_results.pop())
    return None


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    condition = cast_expression(condition, "bool")
    a = as_expression(if_true)
    b = as_expression(if_false)
    if is_apply(condition, op.logical_not):
        condition, a, b = condition.args[0], b, a
    kind = promote_kinds(a.kind, b.kind)
    a = cast_expression(a.args[1] if is_apply(a, op.where) and a.args[0] is condition else a, kind)
    b = cast_expression(b.args[2] if is_apply(b, op.where) and b.args[0] is condition else b, kind)
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    if kind == "bool" and (isinstance(a, Const) or isinstance(b, Const)):
        return logical_or(logical_and(condition, a), logical_and(logical_not(condition), b))
    return _build_apply(op.where, (condition, a, b), kind)


def add(a: Operand, b: Operand) -> Expr:
    return apply_operation(op.add, a, b)


def subtract(a: Operand, b: Operand) -> Expr:
    return apply_operation(op.subtract, a, b)


def multiply(a: Operand, b: Operand) -> Expr:
    return apply_operation(op.multiply, a, b)


def less(a: Operand, b: Operand) -> Expr:
    return apply_operation(op.less, a, b)


def equal(a: Operand, b: Operand) -> Expr:
    return apply_operation(op.equal, a, b)


def logical_not(condition: Operand) -> Expr:
    return apply_operation(op.logical_not, condition)


def logical_and(*conditions: Operand) -> Expr:
    return fold(lambda a, b: apply_operation(op.logical_and, a, b), conditions, TRUE)


def logical_or(*conditions: Operand) -> Expr:
    return fold(lambda a, b: apply_operation(op.logical_or, a, b), conditions, FALSE)


def is_in_range(position: Expr, size: Operand) -> Expr:
    return logical_and(less(-1, position), less(position, size))


def clamp_index(position: Operand, size: int | None) -> Expr:
    """Clamp `position` to [0, `size`), unless its bounds prove it in range.

    The value changes only in a branch that is not taken.
    """
    position = cast_expression(position, "int")
    if size is None or 0 <= position.bounds[0] <= position.bounds[1] < size:
        return position
    return apply_operation(op.minimum, apply_operation(op.maximum, position, 0), max(size - 1, 0))


def ravel_index(positions: Sequence[Expr], shape: Sequence[int]) -> Expr:
    return fold(
        add,
        (multiply(position, math.prod(shape[dimension + 1 :])) for dimension, position in enumerate(positions)),
        ZERO,
    )


def unravel_index(position: Expr, shape: Sequence[int]) -> list[Expr]:
    strides = [max(math.prod(shape[dimension + 1 :]), 1) for dimension in range(len(shape))]
    pairs = zip(strides, shape, strict=True)
    return [
        apply_operation(op.remainder, apply_operation(op.floor_divide, position, stride), max(size, 1))
        for stride, size in pairs
    ]


def read_element(array: Array, positions: Sequence[Operand]) -> Expr:
    if 0 in array.shape:
        return cast_expression(0, array.kind)
    indices = [clamp_index(position, size) for position, size in zip(positions, array.shape, strict=True)]
    if isinstance(array, MaterializedArray):
        return substitute_axes(array.args[0], dict(zip(array.detail, indices, strict=True)))
    if isinstance(array, Data) and all(isinstance(i, Const) for i in indices):
        return as_expression(array.values[tuple(int(i.detail) for i in indices if isinstance(i, Const))])
    if isinstance(array, Scatter) and all(isinstance(i, Const) for i in indices[:1]):
        return resolve_scatter_element(array, indices) or Gather(None, array, *indices)
    return Gather(None, array, *indices)


def reduce_sum(body: Operand, axes: Iterable[Axis]) -> Expr:
    """The sum of `body` over `axes`, including any axes that `body` does not depend on."""
    body = as_expression(body)
    axes = frozenset(axes)
    body = cast_expression(body, promote_kinds(body.kind, "int"))
    if not (repeat_count := count_elements(axes - body.axes)) or not count_elements(axes):
        return cast_expression(0, body.kind)
    reduction = Reduce(("sum", axes & body.axes), body) if axes & body.axes else body
    return multiply(int(repeat_count), reduction) if repeat_count < math.inf else Reduce(("sum", axes), body)


def reduce_max(body: Expr, axes: Iterable[Axis]) -> Expr:
    reduced_axes = body.axes.intersection(axes)
    return Reduce(("max", reduced_axes), body) if reduced_axes else body


def build_scatter_add(
    value: Expr, positions: Sequence[Expr], shape: Sequence[int | None], axes: Iterable[Axis]
) -> ScatterAdd:
    """Add `value` at `positions` for each combination of `axes`. Axes that `positions` lack are summed first."""
    indices = [clamp_index(position, size) for position, size in zip(positions, shape, strict=True)]
    index_axes = frozenset(axis for axis in axes if any(axis in i.axes for i in indices))
    return ScatterAdd(
        index_axes, reduce_sum(value, set(axes) - index_axes) if set(axes) - index_axes else value, *indices
    )


def rebuild_node(node: Expr, args: Sequence[Expr]) -> Expr:
    """Build the node with the class and `detail` of `node`, on `args`."""
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    if isinstance(node, Apply):
        return apply_operation(node.detail, *args)
    if isinstance(node, Gather) and isinstance(args[0], Array):
        return read_element(args[0], args[1:])
    if isinstance(node, Reduce):
        return (reduce_sum if node.detail[0] == "sum" else reduce_max)(args[0], node.detail[1])
    return type(node)(node.detail, *args)


def rewrite_expressions(
    roots: Sequence[Expr],
    rule: Callable[[Expr, Sequence[Expr]], Expr | None],
    predicate: Callable[[Expr], object] = lambda node: True,
    get_children: Callable[[Expr], Iterable[Expr]] = lambda node: node.args,
    cache: dict[Expr, Expr] | None = None,
) -> list[Expr]:
    """Rebuild the nodes that satisfy `predicate`, from the leaves up.

    `rule(node, new_args)` returns a replacement, or None to rebuild `node` on `new_args`. The results are stored in
    `cache`.
    """
    replacements = {} if cache is None else cache
    for node in traverse_postorder(roots, get_children, lambda node: node not in replacements and predicate(node)):
        args = [replacements.get(arg, arg) for arg in node.args]
        replacement = rule(node, args)
        replacements[node] = rebuild_node(node, args) if replacement is None else replacement
    return [replacements.get(root, root) for root in roots]


def replace_arrays(roots: Sequence[Expr], arrays: Mapping[Any, Expr]) -> list[Expr]:
    """Substitute the values of `arrays` for its keys, which are latents or loop states."""
    return rewrite_expressions(
        roots, lambda node, _: arrays.get(node), lambda node: node.depends_on_latent or node.free_loop_states
    )


def substitute_axes(body: Expr, positions: Mapping[Axis, Expr], cache: dict[Expr, Expr] | None = None) -> Expr:
    """Return `body` with each axis in `positions` replaced by its index expression.

    The indices are substituted where that adds no computation. Elsewhere, as in `exp(alpha)[county]`, the subexpression
    is materialized once and indexed. Calls with equal `positions` may share `cache`.
    """
    substitutions = {
        axis: position for axis, position in positions.items() if axis in body.axes and position is not Index(axis)
    }
    if not substitutions:
        return body
    new_axes = frozenset().union(*(position.axes for position in substitutions.values()))

    def should_descend(node: Expr) -> bool:
        if isinstance(node, Array) or (
            isinstance(node, Reduce) and not node.detail[1].isdisjoint(new_axes.union(substitutions))
        ):
            return False
        if isinstance(node, Gather) or node.is_opaque:
            return True
        node_positions = [substitutions[axis] for axis in node.axes if axis in substitutions]
        old_size = count_elements(node.axes)
        new_size = count_elements(
            node.axes.difference(substitutions).union(*(position.axes for position in node_positions))
        )
        is_cheap = node.kind != "float" or all(isinstance(position, Index) for position in node_positions)
        return (is_cheap and not isinstance(node, Reduce)) or 2 * new_size <= old_size

    def build_lookup(node: Expr, extra_axes: Sequence[Axis] = (), indices: Sequence[Expr] = ()) -> Expr:
        axes = [axis for axis in substitutions if axis in node.axes and axis not in extra_axes]
        indexed_axes = zip((*(substitutions[axis] for axis in axes), *indices), (*axes, *extra_axes), strict=True)
        return Gather(
            None,
            MaterializedArray((*axes, *extra_axes), node),
            *(clamp_index(index_expression, axis.size) for index_expression, axis in indexed_axes),
        )

    def build_element_lookup(array: Array, indices: Sequence[Expr]) -> Expr:
        """Index an `array` that varies along a substituted axis, by materializing all of it."""
        node_positions = [
            Axis.get_shared("e", size, ("entry", dimension)) for dimension, size in enumerate(array.shape)
        ]
        return build_lookup(Gather(None, array, *map(build_index, node_positions)), node_positions, indices)

    def substitute_node(node: Expr, args: Sequence[Expr]) -> Expr | None:
        if isinstance(node, Index):
            return substitutions[node.detail]
        if (
            args
            and isinstance(array := args[0], Array)
            and not array.axes.isdisjoint(substitutions)
            and not isinstance(node, Array)
        ):
            if isinstance(node, Gather):
                return build_element_lookup(array, args[1:])
            key_axis = Axis("w", array.shape[0])
            return type(node)(
                node.detail,
                MaterializedArray((key_axis,), build_element_lookup(array, [build_index(key_axis)])),
                *args[1:],
            )
        return None if should_descend(node) else node if isinstance(node, Array) else build_lookup(node)

    return rewrite_expressions(
        [body],
        substitute_node,
        lambda node: not node.axes.isdisjoint(substitutions),
        lambda node: node.args if should_descend(node) else (),
        cache,
    )[0]


def resolve_scatter_element(array: Array, positions: Sequence[Expr]) -> Expr | None:
    """The element of a `Scatter` at `positions`, or None unless each write provably does or does not reach it."""
    if not isinstance(array, Scatter):
        return None
    element_sum = cast_expression(0, array.kind)
    for write in array.args:
        pairs = list(zip(write.args[1:], positions, strict=True))
        if any(isinstance(a, Const) and isinstance(b, Const) and a is not b for a, b in pairs):
            continue
        substitutions = {a.detail: b for a, b in pairs if isinstance(a, Index) and a.detail in write.detail}
        covers_array = all(
            len(a.detail) == size for (a, _), size in zip(pairs, array.shape, strict=True) if isinstance(a, Index)
        )
        constant_pairs = [(a, b) for a, b in pairs if not (isinstance(a, Index) and a.detail in substitutions)]
        if (
            not covers_array
            or len(substitutions) + len(constant_pairs) != len(pairs)
            or substitutions.keys() != write.detail
        ):
            return None
        if any(a is not b or not isinstance(a, Const) for a, b in constant_pairs):
            return None
        element = substitute_axes(write.args[0], substitutions)
        element_sum = element if is_const(element_sum, 0) else add(element_sum, element)
    return element_sum
