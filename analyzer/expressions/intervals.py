"""Interval arithmetic, and the test for which real expressions can be NaN.

The analyses that propagate bounds through a graph differ in what they know of its leaves, and share these operations.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...runtime import operations as op
from ...runtime.operations import Kind, Operation
from .nodes import Apply, Const, Data, Expr, Gather, Latent, MaterializedArray, Reduce, traverse_postorder

Bounds = tuple[float, float]
"""A closed interval, as (low, high)."""
UNBOUNDED: Bounds = (-math.inf, math.inf)
NON_NEGATIVE: Bounds = (0.0, math.inf)
UNIT_INTERVAL: Bounds = (0.0, 1.0)

CODOMAINS: dict[Operation, Bounds] = {
    **dict.fromkeys((op.expit, op.gammainc, op.gammaincc, op.betainc), UNIT_INTERVAL),
    **dict.fromkeys((op.absolute, op.softplus), NON_NEGATIVE),
    **dict.fromkeys((op.sin, op.cos, op.tanh, op.erf), (-1.0, 1.0)),
    op.erfc: (0.0, 2.0),
    op.log_ndtr: (-math.inf, 0.0),
}
"""The bounds of an operation's result over all of its arguments."""
DOMAIN_MINIMA: dict[Operation, float] = {op.sqrt: 0.0, op.log: 0.0, op.log1p: -1.0}
"""The argument below which an increasing operation gives NaN."""
_IDENTITIES_ON_INTEGERS = frozenset((op.to_int, op.to_float, op.rint, op.floor, op.ceil))
_INCREASING = frozenset(
    (
        *(op.exp, op.expm1, op.expit, op.softplus, op.tanh, op.arctan, op.sinh, op.arcsinh, *DOMAIN_MINIMA),
        *(op.floor, op.ceil, op.rint, op.sign, op.to_float, op.logaddexp),
    )
)


def join_bounds(*intervals: Bounds) -> Bounds:
    """The smallest interval that contains all of `intervals`."""
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def multiply_bounds(a: Bounds, b: Bounds) -> Bounds:
    """An infinite endpoint is a limit that no value reaches, so its product with 0 is 0."""
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _bound_absolute_value(a: Bounds) -> Bounds:
    return max(a[0], -a[1], 0), max(-a[0], a[1])


_ARITHMETIC: dict[Operation, Callable[..., Bounds]] = {
    op.add: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    op.subtract: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    op.negative: lambda a: (-a[1], -a[0]),
    op.multiply: multiply_bounds,
    op.absolute: _bound_absolute_value,
    op.maximum: lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    op.minimum: lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    op.where: lambda _, a, b: join_bounds(a, b),
}
"""The rules that are the same for integers and reals. They keep endpoints that are Python integers exact."""


def compute_integer_bounds(operation: Operation, operands: Sequence[Bounds]) -> Bounds | None:
    """Bounds on `operation` of integer `operands` in unbounded precision, or None if there is no rule."""
    if rule := _ARITHMETIC.get(operation):
        return rule(*operands)
    a, b = operands[0], operands[-1]
    if operation in _IDENTITIES_ON_INTEGERS:
        return a
    if operation is op.sign:
        return -1, 1
    if operation is op.remainder and b[0] > 0:
        return 0, b[1] - 1
    if operation is op.floor_divide and b[0] > 0:
        quotients = [x if math.isinf(x) else x // y for x in a for y in b]
        return min(quotients), max(quotients)
    return None


def compute_real_bounds(node: Apply, operands: Sequence[Bounds]) -> Bounds:
    """Bounds on the values of `node` that are not NaN, from the bounds `operands` of its arguments."""
    with np.errstate(all="ignore"):
        return normalize_bounds(*_apply_real_rule(node, operands))


def normalize_bounds(low: float, high: float) -> Bounds:
    """The interval with float endpoints, or `UNBOUNDED` if it is empty or an endpoint is NaN."""
    return (float(low), float(high)) if low <= high else UNBOUNDED


def _apply_real_rule(node: Apply, operands: Sequence[Bounds]) -> Bounds:
    operation = op.multiply if node.detail is op.times else node.detail
    a, b = operands[0], operands[-1]
    if operation is op.multiply and node.args[0] is node.args[1]:
        return multiply_bounds(_bound_absolute_value(a), _bound_absolute_value(a))
    if rule := _ARITHMETIC.get(operation):
        return rule(*operands)
    if operation in _INCREASING:
        low, high = operation.compute(*np.maximum(operands, DOMAIN_MINIMA.get(operation, -math.inf)))
        return low, high
    if operation is op.divide and b[0] >= 0 and b[1] > 0:
        return multiply_bounds(a, (1 / b[1], 1 / b[0] if b[0] else math.inf))
    if operation is op.power and a[0] >= 0:
        corners = np.power.outer(np.abs(a, dtype=float), b)  # `abs` clears the sign of -0.0
        return corners.min(), corners.max()
    if operation is op.power and b[0] == b[1] and b[0] % 2 != 1:
        return NON_NEGATIVE
    return CODOMAINS.get(operation, UNBOUNDED)


def compute_proved_bounds(operation: Operation, args: Sequence[Expr], kind: Kind) -> Bounds:
    """The proved `Expr.bounds` of `operation` on `args`, in 64-bit arithmetic."""
    if kind != "int":
        return (0, 1) if kind == "bool" else UNBOUNDED
    if operation is op.absolute and args[0].bounds[0] == -math.inf:  # the absolute value of -2**63 is negative
        return UNBOUNDED
    bounds = compute_integer_bounds(operation, [arg.bounds for arg in args]) or UNBOUNDED
    # A result that may wrap around in 64 bits has no bounds.
    return UNBOUNDED if any(2**62 < abs(endpoint) < math.inf for endpoint in bounds) else bounds


_NAN_FREE = frozenset(
    (
        *(op.add, op.subtract, op.multiply, op.negative, op.absolute, op.maximum, op.minimum, op.where, op.to_float),
        *(op.exp, op.expm1, op.expit, op.softplus, op.tanh, op.sin, op.cos, op.arctan, op.erf, op.erfc),
        *(op.floor, op.ceil, op.rint, op.sign),
    )
)
"""The operations that give a finite result on finite arguments, short of overflow."""


def may_be_nan(root: Expr) -> bool:
    """False only if `root` is finite at all values of the latents, short of overflow."""

    def is_finite(node: Expr) -> bool:
        if isinstance(node, Const | Data):
            return bool(np.isfinite(node.values if isinstance(node, Data) else node.detail).all())
        if isinstance(node, Apply) and node.detail is op.divide:
            return isinstance(node.args[1], Const) and node.args[1].detail != 0
        return (
            node.detail in _NAN_FREE
            if isinstance(node, Apply)
            else isinstance(node, Gather | MaterializedArray | Reduce | Latent)
        )

    return not all(map(is_finite, traverse_postorder([root], predicate=lambda node: node.kind == "float")))
