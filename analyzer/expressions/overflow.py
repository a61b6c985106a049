"""Estimates the range of integer expressions, to find where 64-bit arithmetic could differ from reference execution.

Python integers never overflow, and numpy integers wrap. Expressions use int64, and float64 for powers, products and
running sums. Unlike `Expr.bounds`, these ranges are not proofs: an integer without a bound is assumed to stay within a
limit, and a recurrence is evaluated only at the ends and the middle of its state's range.
"""

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence

from ...runtime import linalg
from ...runtime import operations as op
from .intervals import Bounds, compute_integer_bounds, join_bounds, multiply_bounds
from .nodes import (
    Apply,
    Call,
    Const,
    Expr,
    Gather,
    Index,
    Latent,
    LoopState,
    MaterializedArray,
    Reduce,
    Scan,
    ScanOutput,
    Scatter,
    ScatterAdd,
    count_elements,
    traverse_postorder,
)

MAX_EXACT_FLOAT = 2.0**53
MAX_INTEGER = 2.0**62
"""Native code converts no larger float to an integer."""
_MAX_EXACT_COMBINATORIAL = 2.0**30
"""`factorial` and `comb` are computed from `gammaln`, whose rounding error reaches the last digit of larger results."""
_ASSUMED_COUNT_LIMIT = 2.0**16
_MAX_SIMULATED_STEP_COUNT = 96
_MAX_SPLIT_READ_COUNT = 3
_COMBINATORIAL = (op.factorial, op.comb)
_DIGIT_SENSITIVE = (op.remainder, op.floor_divide, op.equal)

type Estimate = Bounds | None
"""None for a real number, as opposed to an integer that is held in a float."""

_estimates: weakref.WeakKeyDictionary[Expr, Estimate] = weakref.WeakKeyDictionary()


def estimate_range(root: Expr) -> Estimate:
    for node in traverse_postorder([root], _get_operands, lambda node: node not in _estimates):
        _estimates[node] = _estimate_node(node, [_estimates[operand] for operand in _get_operands(node)])
    return _estimates[root]


def estimate_magnitude(node: Expr) -> float:
    """The largest absolute value of an integer-valued `node`, or 0 if it is not integer-valued."""
    return _get_magnitude(estimate_range(node))


def is_python_integer(root: Expr, *, any_axis: bool = False) -> bool:
    """Whether it is built from scalar discrete latents, loop counters and constants, which are all Python integers.

    With `any_axis`, `root` may be an array of such integers.
    """
    for node in traverse_postorder([root], lambda node: node.args if isinstance(node, Apply | Reduce) else ()):
        match node:
            case Gather(array=Latent() as latent) if latent.kind == "int" and len(latent.shape) == latent.loop_ndim:
                continue
            case Index() if any_axis or not node.detail.is_dimension:
                continue
        if not isinstance(node, Apply | Reduce | Const):
            return False
    return True


def is_exponential_real(root: Expr) -> bool:
    """Whether it is a real number computed from an exponential or a power, whose `int` may exceed int64."""
    if root.is_opaque or estimate_range(root) is not None:
        return False
    nodes = traverse_postorder([root], predicate=lambda node: isinstance(node, Apply) and node.kind == "float")
    return any(node.detail in (op.exp, op.power) for node in nodes)


def has_small_divisor(node: Expr) -> bool:
    """Whether it is a floor division that keeps the relative error of a large dividend small."""
    return node.detail is op.floor_divide and isinstance(node.args[1], Const) and abs(node.args[1].detail) < 2**20


def find_overflow(roots: Iterable[Expr]) -> Expr | None:
    """The first node below `roots` whose value may differ from that of exact or wrapping integer arithmetic."""
    return next(filter(_may_overflow, traverse_postorder(roots)), None)


def _may_overflow(node: Expr) -> bool:
    if node.is_opaque or node.free_loop_states:
        return False
    if (
        isinstance(node, Apply)
        and node.detail in _DIGIT_SENSITIVE
        and not has_small_divisor(node)
        and node.args[0].kind == "float"
    ):
        return any(
            _is_inexact_integer(arg) for arg in node.args if node.detail is not op.equal or not isinstance(arg, Const)
        )
    if isinstance(node, Apply) and node.detail in _COMBINATORIAL:
        return estimate_magnitude(node) == math.inf
    if node.kind != "int" or not isinstance(node, Apply | Reduce | ScanOutput):
        return False
    return estimate_magnitude(node) > MAX_INTEGER or (node.detail is op.to_int and _is_inexact_integer(node.args[0]))


def _is_inexact_integer(root: Expr) -> bool:
    if estimate_range(root) is None:
        return False
    operations = [node for node in traverse_postorder([root], _get_operands) if isinstance(node, Apply)]
    return estimate_magnitude(root) > MAX_EXACT_FLOAT or any(
        node.detail in _COMBINATORIAL and estimate_magnitude(node) > _MAX_EXACT_COMBINATORIAL for node in operations
    )


def _get_magnitude(estimate: Estimate) -> float:
    return max(-estimate[0], estimate[1]) if estimate else 0.0


def _get_operands(node: Expr) -> Sequence[Expr]:
    if node.kind == "bool" or node.is_opaque:
        return ()
    if isinstance(node, Gather | MaterializedArray | Reduce | ScatterAdd) or (
        isinstance(node, Call) and node.detail is linalg.cumsum
    ):
        return node.args[:1]
    return node.args if isinstance(node, Apply | Scatter) else ()


def _estimate_node(node: Expr, operands: Sequence[Estimate]) -> Estimate:
    if isinstance(node, Const):
        return (float(node.detail),) * 2 if float(node.detail).is_integer() else None
    estimate = _estimate_state(node) if isinstance(node, ScanOutput) else None
    if operands and None not in operands:
        estimate = _combine_operands(node, *operands)  # type: ignore[arg-type]
    if node.kind == "float" or estimate is not None:
        return estimate
    low, high = node.bounds
    return (
        min(high, 0) - _ASSUMED_COUNT_LIMIT if low == -math.inf else float(low),
        max(low, 0) + _ASSUMED_COUNT_LIMIT if high == math.inf else float(high),
    )


def _combine_operands(node: Expr, *operands: Bounds) -> Estimate:
    match node:
        case Apply():
            return _apply_operation(node.detail, operands)
        case Reduce(detail=("sum", axes)) | ScatterAdd(detail=axes):
            return multiply_bounds(operands[0], (1, min(count_elements(axes), MAX_INTEGER)))
        case Call():
            return multiply_bounds(operands[0], (1, node.shape[-1] or _ASSUMED_COUNT_LIMIT))
        case Scatter():
            return sum(min(low, 0) for low, _ in operands), sum(max(high, 0) for _, high in operands)
    return operands[0]


def _apply_operation(operation: op.Operation, operands: Sequence[Bounds]) -> Estimate:
    if bounds := compute_integer_bounds(operation, operands):
        return float(bounds[0]), float(bounds[1])
    a = operands[0]
    b = operands[-1]
    magnitude = _get_magnitude(a)
    match operation:
        case op.remainder:
            return min(b[0] + 1, 0), max(b[1] - 1, 0)
        case op.floor_divide:
            return -magnitude, magnitude
        case op.power if b[0] >= 0:
            max_magnitude = _exponentiate(b[1] * math.log(magnitude)) if magnitude > 1 else 1.0
            return 0 if a[0] >= 0 else -max_magnitude, max_magnitude
        case op.factorial:
            return 1, _exponentiate(math.lgamma(min(max(a[1], 0), MAX_INTEGER) + 1))
        case op.comb:
            n = min(max(a[1], 0), MAX_INTEGER)
            k = min(max(n // 2, b[0]), max(b[1], 0), n)
            return 0, _exponentiate(math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1))
    return None


def _exponentiate(logarithm: float) -> float:
    return float(round(math.exp(logarithm))) if logarithm < 709 else math.inf


def _estimate_state(scan_output: ScanOutput) -> Estimate:
    """Simulates the first steps of the scan on ranges, and extrapolates their growth to the remaining steps."""
    scan = scan_output.args[0]
    assert isinstance(scan, Scan)
    states: dict[Expr, Estimate] = dict.fromkeys(scan.states, (0.0, 0.0))
    for state, write in scan.initial_writes:
        states[state] = _join_ranges([states[state], estimate_range(write)])
    step_count = scan.axis.size or int(_ASSUMED_COUNT_LIMIT)
    magnitudes = []
    for _ in range(min(step_count, _MAX_SIMULATED_STEP_COUNT)):
        previous_states = dict(states)
        for state, write in scan.step_writes:
            states[state] = _join_ranges([states[state], _estimate_step(scan, write.args[0], previous_states)])
        magnitudes.append(_get_magnitude(states[scan_output.detail]))
        if states == previous_states or magnitudes[-1] == math.inf or states[scan_output.detail] is None:
            return states[scan_output.detail]
    if step_count <= _MAX_SIMULATED_STEP_COUNT or not (midpoint_magnitude := magnitudes[len(magnitudes) // 2 - 1]):
        return states[scan_output.detail]
    ratio = magnitudes[-1] / midpoint_magnitude
    # Doubling the step count multiplies a polynomial of degree d by 2**d. Faster growth than quartic is exponential.
    doublings = step_count / len(magnitudes)
    exponent = math.log2(doublings) if ratio <= 17 else 2 * (doublings - 1)
    return multiply_bounds(states[scan_output.detail] or (0, 0), (1, _exponentiate(exponent * math.log(ratio))))


def _estimate_step(scan: Scan, body: Expr, states: Mapping[Expr, Estimate]) -> Estimate:
    """Gives each read of a state single values in turn: on ranges, `z * a + (1 - z) * b` would grow without limit."""
    nodes = traverse_postorder([body], _get_operands, scan.depends_on_state)
    reads = [node for node in nodes if isinstance(node, Gather) and node.array in states]
    cases = [_split_range(states[read.array]) for read in reads[:_MAX_SPLIT_READ_COUNT]]
    results = []
    for case in itertools.product(*cases):
        values: dict[Expr, Estimate] = {**states, **dict(zip(reads, case, strict=False))}
        for node in nodes:
            if node not in values and not isinstance(node, LoopState):
                operands = [values[arg] if arg in values else estimate_range(arg) for arg in _get_operands(node)]
                values[node] = _estimate_node(node, operands)
        results.append(values[body] if body in values else estimate_range(body))
    return _join_ranges(results)


def _split_range(estimate: Estimate) -> list[Estimate]:
    if estimate is None or _get_magnitude(estimate) == math.inf:
        return [estimate]
    return [(point, point) for point in {*estimate, (estimate[0] + estimate[1]) // 2}]


def _join_ranges(estimates: Sequence[Estimate]) -> Estimate:
    ranges = [estimate for estimate in estimates if estimate is not None]
    return join_bounds(*ranges) if len(ranges) == len(estimates) else None
