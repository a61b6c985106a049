"""The registry that maps the qualified names of foreign functions to the rules that interpret their calls."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import libcst as cst

from ..expressions.nodes import OpaqueExpr
from ..expressions.tensor import OpaqueValue
from ..walker import purity
from ..walker.abstract_values import UNBOUND, Closure
from ..walker.assignment import UnknownStarArgs
from ..walker.calls import mark_escaped, walk_callback_arguments
from ..walker.interpreter import ForeignObject, Walker


class ForeignCall(NamedTuple):
    walker: Walker
    function: ForeignObject
    qualified_name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.qualified_name.rpartition(".")[2]

    @property
    def package(self) -> str:
        return self.qualified_name.partition(".")[0]

    @property
    def operands(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    @property
    def has_unknown_arguments(self) -> bool:
        """Whether the call unpacks unknown arguments with `*` or `**`."""
        return any(isinstance(arg, UnknownStarArgs) for arg in self.args)

    def bind_arguments(self, positional_names: str) -> dict[str, Any]:
        """Return the non-None arguments by name, given the space-separated `positional_names`."""
        arguments = dict(zip(positional_names.split(), self.args, strict=False)) | dict(self.kwargs)
        return {name: value for name, value in arguments.items() if value is not None}

    def get_argument_nodes(self, positional_names: str) -> dict[str, cst.BaseExpression]:
        """Return the syntax node of each argument by name; empty if some have none, as with a `partial`."""
        nodes = self.walker.control.node.args if isinstance(self.walker.control.node, cst.Call) else ()
        if len(nodes) != len(self.operands) or any(node.star for node in nodes):
            return {}
        positional_nodes = zip(
            positional_names.split(), (node.value for node in nodes if not node.keyword), strict=False
        )
        return dict(positional_nodes) | {node.keyword.value: node.value for node in nodes if node.keyword}


CallRule = Callable[[ForeignCall], Any]


class RuleEntry(NamedTuple):
    pattern: str
    rule: CallRule
    is_model_primitive: bool
    """Whether a function that makes this call is a model or a submodel."""


_ENTRIES: list[RuleEntry] = []


def register_call_rule[RuleType: CallRule](
    *patterns: str, is_model_primitive: bool = False
) -> Callable[[RuleType], RuleType]:
    """Register a rule for the qualified names that match any of `patterns`. No name may match two rules."""

    def add_entries(rule: RuleType) -> RuleType:
        _ENTRIES.extend(RuleEntry(pattern, rule, is_model_primitive) for pattern in patterns)
        return rule

    return add_entries


@functools.lru_cache(maxsize=4096)
def find_rule_entry(qualified_name: str) -> RuleEntry | None:
    return next((entry for entry in _ENTRIES if re.fullmatch(entry.pattern, qualified_name)), None)


class RuleFunction(ForeignObject):
    """A callable that a rule has created, such as a bound method. `bound_args` precede the arguments of each call."""

    def __init__(self, walker: Walker, dotted: str, rule: CallRule, *bound_args: Any) -> None:
        super().__init__(walker.heap.collect_dependencies(*bound_args, label=dotted))
        self.dotted = dotted
        self.rule = rule
        self.bound_args = bound_args

    def walk_call(self, walker: Walker, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return self.rule(ForeignCall(walker, self, self.dotted, [*self.bound_args, *args], options))


def walk_pure_call(call: ForeignCall) -> OpaqueValue:
    """Return an opaque value that depends on the arguments of `call`, which mutates nothing.

    A function among the arguments may still contain sites, which are then recorded as hidden.
    """
    walker = call.walker
    initial_site_count = len(walker.records.sites)
    escaped_values, closures = walk_callback_arguments(walker, call.function, [call.function, *call.operands])
    if len(walker.records.sites) > initial_site_count:
        return mark_escaped(walker, escaped_values, closures)
    if len(escaped_values) > 1 + len(call.operands):
        return OpaqueValue(walker.heap.collect_dependencies(*escaped_values, label=call.name))
    callee_dependencies = call.function.body.args if isinstance(call.function, PureObject) else ()
    return OpaqueValue(OpaqueExpr(call.name, *callee_dependencies, *map(walker.heap.to_expression, call.operands)))


class PureObject(ForeignObject):
    """An object without sites, such as a network layer or a transform. Its attributes and calls are pure too."""

    def __init__(self, walker: Walker, dotted: str, *dependencies: Any) -> None:
        functions = [value for value in walker.heap.iter_reachable(*dependencies) if isinstance(value, Closure)]
        super().__init__(walker.heap.collect_dependencies(*dependencies, label=dotted.rpartition(".")[2]), functions)
        self.dotted = dotted

    def get_attribute(self, walker: Walker, name: str) -> Any:
        return PureObject(walker, f"{self.dotted}.{name}", self)

    def walk_call(self, walker: Walker, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return (
            UNBOUND if purity.is_random(self) else walk_pure_call(ForeignCall(walker, self, self.dotted, args, options))
        )


def create_pure_object(call: ForeignCall) -> PureObject:
    return PureObject(call.walker, call.qualified_name, *call.operands)
