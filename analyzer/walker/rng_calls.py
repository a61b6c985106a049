"""Random calls that are not sites."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..expressions.nodes import OpaqueExpr
from ..expressions.tensor import OpaqueValue
from ..model_ir import UntrackedRandomCall
from . import purity
from .abstract_values import SYMBOLIC_TYPES
from .interpreter import Walker

_RNG_CONSTRUCTOR_NAMES = ("default_rng", "RandomState", "Random", "Generator")


@dataclass(frozen=True)
class RngLabel:
    """The label of an opaque random number generator."""

    is_seeded: bool

    def __str__(self) -> str:
        return "generator"


def get_rng_label(value: Any) -> RngLabel | None:
    detail = value.body.detail if isinstance(value, OpaqueValue) else None
    return detail if isinstance(detail, RngLabel) else None


def _get_receiver_label(function: Any) -> RngLabel | None:
    """Return the label of the generator that `function` is a method of, or None."""
    is_method = isinstance(function, OpaqueValue) and str(function.body.detail).startswith(".")
    return next(filter(None, map(get_rng_label, function.referents)), None) if is_method else None


def is_random(function: Any) -> bool:
    is_scipy_draw = isinstance(function, OpaqueValue) and function.body.detail == ".rvs"
    return is_scipy_draw or _get_receiver_label(function) is not None or purity.is_random(function)


def record_random_call(walker: Walker, function: Any, callee: str, operands: Sequence[Any]) -> OpaqueValue:
    """Record a random call, and return its opaque value. `operands[0]` is `function`."""
    dependencies = walker.heap.collect_dependencies(*operands)
    walker.add_unsupported_record(f"`{callee}`, whose randomness is not a site", "random", True, dependencies)
    if callee.endswith("shuffle") or walker.is_discarded:  # it works in place
        walker.heap.invalidate_objects(operands[1:], dependencies)
    if (getattr(function, "dotted", None) or getattr(function, "__name__", "")).endswith(_RNG_CONSTRUCTOR_NAMES):
        seeds = operands[1:]
        is_seeded = bool(seeds) and not any(seed is None or isinstance(seed, SYMBOLIC_TYPES) for seed in seeds)
        return OpaqueValue(OpaqueExpr(RngLabel(is_seeded), dependencies))
    owner = _get_receiver_label(function)
    return OpaqueValue(
        OpaqueExpr(
            UntrackedRandomCall(walker.location, walker.column, callee, owner is not None and owner.is_seeded),
            dependencies,
        ),
        operands[1:],
    )
