"""Dispatches calls: enters a function with source, applies a pure one, and records any other as unknown."""

import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst
import numpy as np

from ...runtime import sites, steering
from ...runtime.distributions import FAMILIES
from ...runtime.hooks import create_hooks
from ...runtime.model import Model
from ..expressions.nodes import ONE_OF, OpaqueExpr, UserFunctionLabel, traverse_postorder
from ..expressions.scipy_rules import MATH_DOMAIN_ERRORS
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError
from ..model_ir import UnsupportedCause
from . import purity, rng_calls
from .abstract_values import (
    MAX_ENUMERATED_OPTION_COUNT,
    SYMBOLIC_TYPES,
    UNBOUND,
    BoundMethod,
    Closure,
    PhiValue,
    is_pandas,
)
from .assignment import UnknownStarArgs, unpack_starred
from .attributes import call_method, get_attribute
from .builtins import BUILTIN_RULES, PURE_BUILTINS
from .classes import construct_instance
from .expressions import as_dict
from .functions import (
    MAX_CALL_DEPTH,
    KeywordArguments,
    build_closure,
    enter_closure,
    enter_python_function,
    find_referenced_names,
    get_referenced_values,
    walk_with_unknown_caller,
)
from .heap import is_mutable
from .interpreter import ExternalName, ForeignObject, Walker, register_visitor
from .propagation import find_missing
from .pure_calls import apply_pure, check_side_effects_reachable, tabulate_call
from .site_recorder import SiteRecorder, make_distribution
from .source import Definition, iter_nodes

SITE_FUNCTIONS = (sites.sample, sites.observe, sites.factor, sites.deterministic)


@register_visitor(cst.Call)
def _walk_call(walker: Walker, node: cst.Call) -> Any:
    function = _evaluate_callee(walker, node.func)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for argument in node.args:
        with walker.override_state(
            consumed_node=argument.value if argument.star or _is_exhausted_by(function, argument.value) else None
        ):
            value = walker.evaluate_node(argument.value)
        if argument.keyword:
            kwargs[argument.keyword.value] = value
        elif argument.star == "**":
            keywords = walker.try_operation([value], functools.partial(as_dict, walker, value))
            args += [UnknownStarArgs(keywords.body, keywords.referents)] if isinstance(keywords, OpaqueValue) else []
            kwargs |= {} if isinstance(keywords, OpaqueValue) else keywords
        else:
            args += unpack_starred(walker, value) if argument.star else [value]
    return dispatch_call(walker, function, args, kwargs)


def _evaluate_callee(walker: Walker, node: cst.BaseExpression) -> Any:
    """The methods of a dialect are looked up only for a call, because `data.log` may also be a column."""
    if walker.dialect is None or not isinstance(node, cst.Attribute):
        return walker.evaluate_node(node)
    owner = walker.evaluate_node(node.value)
    name = node.attr.value
    method = walker.dialect.get_method(walker, owner, name)
    return walker.try_operation([owner], lambda: get_attribute(walker, owner, name)) if method is UNBOUND else method


def _is_exhausted_by(function: Any, argument: cst.BaseExpression) -> bool:
    """`any` and `all` short-circuit, which matters only if computing an item involves a call or an assignment."""
    if function is any or function is all:
        return isinstance(argument, cst.GeneratorExp) and not any(iter_nodes(argument.elt, cst.Call, cst.NamedExpr))
    if isinstance(function, BoundMethod):
        return function.name in ("join", "extend", "update")
    return any(
        function is consumer
        for consumer in (sum, list, tuple, set, dict, sorted, min, max, math.fsum, math.prod, np.fromiter)
    )


@register_visitor(Callable)
def dispatch_call(walker: Walker, function: Any, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    operands = [function, *args, *kwargs.values()]
    if isinstance(function, ForeignObject):
        result = walker.try_operation(operands, lambda: _call_dialect_rule(walker, function, args, kwargs))
        if result is not UNBOUND:
            return result
    match function:
        case _ if any(isinstance(arg, UnknownStarArgs) for arg in args) and not (
            _is_pure(function) or _as_closure(walker, function)
        ):
            return _record_unknown_call(walker, function, args, kwargs)
        case Closure(node=key) | ExternalName(dotted=key) if key in walker.registry.declared_pure:
            return _call_declared_pure(walker, function, args, kwargs)
        case Closure() if (
            walker.dialect and walker.is_discarded and _is_script_scope(walker)
        ):  # such as `main()`, which is slow to walk
            return mark_escaped(walker, [*operands, *_get_captured_state(walker, function)])
        case Closure():
            return enter_closure(walker, function, args, kwargs)
        case ExternalName():
            return _record_unknown_call(walker, function, args, kwargs)
        case Model():
            walker.registry.lines_by_file = function.source | walker.registry.lines_by_file
            if walker.binds_model:
                inputs = {f"argument {position}": value for position, value in enumerate(args, 1)} | dict(kwargs)
                data = {name: value for name, value in inputs.items() if not isinstance(value, SYMBOLIC_TYPES)}
                walker.set_hooks(create_hooks(function.function, data, True, function.source))
                walker.binds_model = False
            return dispatch_call(walker, function.function, args, kwargs)
        case functools.partial():
            return dispatch_call(walker, function.func, [*function.args, *args], {**function.keywords, **kwargs})
        case PhiValue() if len(function.options) <= MAX_ENUMERATED_OPTION_COUNT:
            return walker.walk_each_option(function, lambda option: dispatch_call(walker, option, args, kwargs))
        case BoundMethod() if not kwargs.get("inplace") and (method := _get_propagating_method(walker, function)):
            return walker.try_operation(
                operands, functools.partial(apply_pure, walker, method, [function.receiver, *args], kwargs)
            )
        case BoundMethod():
            mutated = [function.receiver] if function.name in purity.WRITING_METHODS or "out" in kwargs else []
            return walker.try_operation(operands, lambda: call_method(walker, function, args, kwargs), mutated=mutated)
        case types.MethodWrapperType() if function.__qualname__ == "object.__init__":
            return None
        case OpaqueValue():
            return _call_opaque(walker, function, args, kwargs)
        case _ if any(function is site for site in SITE_FUNCTIONS):
            return _call_site(walker, function, args, kwargs)
        case _ if function is steering.steer or function is steering.run_steered_process:
            return walker.record_unsupported(
                UnsupportedCause.STEERING, operands, may_have_side_effects=True, reason="random"
            )
        case type() if function in FAMILIES.values():
            return walker.try_operation(operands, lambda: make_distribution(walker, function, args, kwargs))
        case type() if function in purity.REARRANGING_ITERATORS and not walker.policy.has_concrete_inputs:
            return OpaqueValue(walker.heap.collect_dependencies(*operands), operands[1:])
        case _ if _is_pure_with_callback(function, operands[1:]):
            return _call_with_callback(walker, function, args, kwargs)
        case _ if rule := _find_in_table(BUILTIN_RULES, function):
            mutated = list(args[:1]) if purity.is_in_place_function(function) else []
            return walker.try_operation(operands, lambda: rule(walker, *args, **kwargs), mutated=mutated)
        case _ if _is_pure(function) and not purity.has_output_argument(function, args, kwargs):
            return walker.try_operation(operands, lambda: _call_pure(walker, function, args, kwargs))
    return _call_python_object(walker, function, args, kwargs)


def _get_propagating_method(walker: Walker, method: BoundMethod) -> Callable[..., Any] | None:
    """Return the replacement for a `method` of data that could convert a missing entry to a number, or None."""
    if walker.hooks is None or (rule := walker.hooks.get_method_rule(method.name)) is None:
        return None
    receiver = walker.heap.get_contents(method.receiver)
    if isinstance(receiver, Tensor):
        return rule if receiver.body.is_data and find_missing(walker, receiver) is not None else None
    is_data = isinstance(receiver, np.ndarray | np.generic) or is_pandas(receiver)
    return rule if is_data and walker.hooks.propagation.find_missing(receiver) is not None else None


def _call_dialect_rule(walker: Walker, function: ForeignObject, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    """An unsupported use of a rule becomes an unknown call, so that no site is silently lost."""
    try:
        return function.walk_call(walker, args, kwargs)
    except UnsupportedError:
        return UNBOUND


def _call_site(walker: Walker, function: Any, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    """A site that cannot be recorded is listed as unknown, so that it is not silently lost."""
    operands = [*args, *kwargs.values()]
    site_count = len(walker.records.sites)
    unknown_count = len(walker.records.unknown)
    with sites.activate_handler(SiteRecorder(walker)):
        result = walker.try_operation(operands, lambda: function(*args, **kwargs))
    if len(walker.records.sites) > site_count or any(
        entry.reason == "error" for entry in walker.records.unknown[unknown_count:]
    ):
        return result
    return walker.record_unsupported("the arguments of this site", operands, may_have_side_effects=True)


def _is_pure_with_callback(function: Any, arguments: Sequence[Any]) -> bool:
    """Return whether `function` is pure itself, but a callback in `arguments` may have side effects."""
    takes_functions = any(function is builtin for builtin in (map, functools.reduce, min, max)) or (
        _is_pure(function)
        and not purity.is_declared_pure(function)
        and function not in (type, callable, hasattr, str, repr)
    )
    return takes_functions and any(
        isinstance(value, Closure | Model | BoundMethod | functools.partial | types.FunctionType | types.MethodType)
        and not _is_pure(value)
        for value in arguments
    )


def _call_with_callback(walker: Walker, function: Any, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    """The callback escapes unless the walker can enter every call of it."""
    checkpoint = walker.create_checkpoint()
    rule = _find_in_table(BUILTIN_RULES, function)
    if (
        function is map
        and walker.control.node is not walker.control.consumed_node
        and isinstance(args[0], Closure)
        and not _is_top_level(args[0])
    ):
        result = _record_unknown_call(walker, function, args, kwargs)  # `map` is lazy, so variables may change first
        return OpaqueValue(result.body, [result, args[0].frame])
    with contextlib.suppress(Exception):
        result = rule(walker, *args, **kwargs) if rule else apply_pure(walker, function, args, kwargs)
        if function is functools.reduce or not isinstance(result, OpaqueValue):
            return result
    walker.restore_checkpoint(checkpoint)
    return _record_unknown_call(walker, function, args, kwargs)


def _find_in_table(table: Any, function: Any) -> Any:
    try:
        return function in table and (table[function] if isinstance(table, dict) else True)
    except TypeError:  # it cannot be hashed
        return None


def _is_pure(function: Any) -> bool:
    return bool(_find_in_table(PURE_BUILTINS, function)) or purity.is_pure(function)


def _call_pure(walker: Walker, function: Any, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    if purity.is_declared_pure(function) and inspect.isfunction(function):
        return _call_declared_pure(walker, function, args, kwargs)
    if (test_outside_domain := _find_in_table(MATH_DOMAIN_ERRORS, function)) and args and isinstance(args[0], Tensor):
        walker.record_raise_condition(test_outside_domain(args[0]).body)
    return apply_pure(walker, function, args, kwargs)


def _call_declared_pure(walker: Walker, function: Any, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    """Enter a function declared pure, to obtain its expression. Unsupported code inside it has no side effects."""
    checkpoint = walker.create_checkpoint()
    if not isinstance(function, ExternalName):
        result = (enter_closure if isinstance(function, Closure) else enter_python_function)(
            walker, function, args, kwargs
        )
        if not walker.get_records_since(checkpoint).unknown:
            return result
        walker.restore_checkpoint(checkpoint)
    if walker.policy.has_concrete_inputs and inspect.isfunction(function):
        return walker.try_operation([*args, *kwargs.values()], lambda: apply_pure(walker, function, args, kwargs))
    name = getattr(function, "dotted", None) or getattr(function, "name", None) or function.__name__
    return OpaqueValue(
        OpaqueExpr(UserFunctionLabel(name), *map(walker.heap.to_expression, (*args, *kwargs.values()))),
        [*args, *kwargs.values()],
    )


def _call_python_object(walker: Walker, function: Any, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    """User code is walked, and is executed only if that fails. Library code is only executed."""
    target = function
    bound_args = list(args)
    if isinstance(function, types.MethodType):
        target = function.__func__
        bound_args = [function.__self__, *args]
    elif not inspect.isroutine(function) and not inspect.isclass(function):
        target = inspect.getattr_static(type(function), "__call__", None)
        bound_args = [function, *args]
    if isinstance(target, Model | Closure):
        return dispatch_call(walker, target, bound_args, kwargs)
    if inspect.isclass(function) and (instance := construct_instance(walker, function, args, kwargs)) is not UNBOUND:
        return instance
    can_enter = inspect.isfunction(target) and not purity.is_library(target)
    checkpoint = walker.create_checkpoint()
    if can_enter:
        result = enter_python_function(walker, target, bound_args, kwargs)
        if (
            not walker.policy.has_concrete_inputs
            or not walker.get_records_since(checkpoint).unknown
            or walker.get_records_since(checkpoint).sites
        ):
            return result
        walked_state = walker.create_checkpoint(), walker.get_records_since(checkpoint)
        walker.restore_checkpoint(checkpoint)
    try:
        return _evaluate_concretely(walker, function, args, kwargs)
    except UnsupportedError:
        if not can_enter:
            return _record_unknown_call(walker, function, args, kwargs)
    walker.heap = walked_state[0].heap
    walker.guard = walked_state[0].guard
    walker.records.extend_lists(walked_state[1])
    return result


def _evaluate_concretely(walker: Walker, function: Any, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    """Execute a call that depends only on data, once, during the walk."""
    if (
        _is_frame_introspection(function)
        or not walker.policy.has_concrete_inputs
        or any(isinstance(reached, Closure) for reached in walker.heap.iter_reachable(function, args, kwargs))
    ):
        raise UnsupportedError("a function that escapes to unknown code")
    check_side_effects_reachable(
        walker, [*args, *kwargs.values()], has_effects=not purity.is_safe_to_speculate(function)
    )

    def run_call(*operands: Any) -> Any:
        return purity.run_if_deterministic(
            walker.hooks.resolve_callee(operands[0]) if walker.hooks else operands[0],
            operands[1 : len(args) + 1],
            dict(zip(kwargs, operands[len(args) + 1 :], strict=True)),
        )

    values = [function, *args, *kwargs.values()]
    try:
        concrete_values = [walker.heap.to_concrete(value) for value in values]
    except UnsupportedError:
        return tabulate_call(walker, run_call, values)
    return walker.heap.register_new_objects(run_call(*concrete_values), concrete_values)


def _call_opaque(walker: Walker, function: OpaqueValue, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    """Classify a method of an opaque value by its name, on the assumption that the value is an array or a list."""
    name = function.body.detail if isinstance(function.body, OpaqueExpr) else None
    name = name[1:] if isinstance(name, str) and name.startswith(".") else None
    operands = [function, *args, *kwargs.values()]
    # An input may be any object, so only the most common methods are assumed not to store a latent argument.
    receives_latent = (
        walker.heap.collect_dependencies(*operands[1:]).depends_on_latent and not function.body.depends_on_latent
    )
    is_read_only = name in purity.READING_METHODS and (
        not receives_latent or name in ("dot", "clip", "take", "log_prob")
    )
    has_callback = any(isinstance(reached, Closure) for reached in walker.heap.iter_reachable(*operands[1:]))
    if rng_calls.is_random(function):
        return _record_unknown_call(walker, function, args, kwargs)
    if is_read_only and not has_callback and "out" not in kwargs and "inplace" not in kwargs:
        expressions = [function.body.args[0], *(walker.heap.to_expression(value) for value in operands[1:])]
        return OpaqueValue(OpaqueExpr(name, *expressions), operands if name in purity.ALIASING_METHODS else [])
    if name in purity.CONTAINER_METHODS and not has_callback:
        compares_items = name in ("sort", "remove")  # the new order depends on the items
        entries = walker.heap.collect_dependencies(
            *operands[not compares_items :], label=ONE_OF if name in ("append", "extend") else name
        )
        walker.heap.invalidate_objects(function.referents, entries, operands[1:], deep=False)
        return OpaqueValue(walker.heap.collect_dependencies(*operands), operands)
    return _record_unknown_call(walker, function, args, kwargs)


def _record_unknown_call(walker: Walker, function: Any, args: Sequence[Any], kwargs: KeywordArguments) -> OpaqueValue:
    """The call reads all its arguments, may mutate them, and may call any function among them any number of times."""
    operands = [function, *args, *kwargs.values()]
    if _is_frame_introspection(function) and not (function is vars and args):
        operands += walker.get_local_values()
    operands, closures = walk_callback_arguments(walker, function, operands)
    if rng_calls.is_random(function):
        return rng_calls.record_random_call(walker, function, get_callee_text(walker), operands)
    return mark_escaped(walker, operands, closures)


def get_callee_text(walker: Walker) -> str:
    return walker.get_source_text(walker.control.node.func) if isinstance(walker.control.node, cst.Call) else "it"


def mark_escaped(walker: Walker, operands: Sequence[Any], closures: Sequence[Closure] = ()) -> OpaqueValue:
    """Record that `operands` escape into the current call, and return its opaque result."""
    callee = get_callee_text(walker)
    message = f"what `{callee}` does with `{closures[0].name}`" if closures else f"the call of `{callee}`"
    return walker.record_unsupported(
        message, operands, may_have_side_effects=True, reason="closure" if closures else "call"
    )


def walk_callback_arguments(walker: Walker, function: Any, operands: Sequence[Any]) -> tuple[list[Any], list[Closure]]:
    """Walk the callbacks among `operands`. Return the values that the call may access, and the walked callbacks."""
    reachable_values = (
        []
        if _is_script_scope(walker)
        else [reached for reached in walker.heap.iter_reachable(*operands) if reached is not function]
    )
    callbacks = [closure for reached in reachable_values if (closure := _as_closure(walker, reached))]
    closures = [closure for closure in callbacks if _should_enter_callback(walker, closure)]
    accessible_values = [*operands, *(value for closure in callbacks for value in _get_captured_state(walker, closure))]
    if closures:
        with walker.override_state(opaque_caller=_get_dotted_name(function)):
            accessible_values = walk_with_unknown_caller(walker, closures, accessible_values)
    return accessible_values, closures


def _is_script_scope(walker: Walker) -> bool:
    """Return whether the walker is at the top level of a module, outside any model."""
    return walker.control.frame.is_module and not walker.control.handlers


def _get_captured_state(walker: Walker, closure: Closure) -> list[Any]:
    return [value for value in get_referenced_values(walker, closure) if is_mutable(value) or isinstance(value, Tensor)]


def _get_dotted_name(function: Any) -> str:
    """A method of an opaque value is named after the imported name that the value was derived from."""
    if isinstance(function, OpaqueValue) and not hasattr(function, "dotted"):
        leaves = [node.detail for node in traverse_postorder([function.body]) if not node.args]
        origins = [name for name in leaves if isinstance(name, str) and all(map(str.isidentifier, name.split(".")))]
        origin = next((name for name in reversed(origins) if "." in name), "")
        return origin + (str(function.body.detail) if str(function.body.detail).startswith(".") else "")
    qualified_name = (
        f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', type(function).__name__)}"
    )
    return str(getattr(function, "dotted", qualified_name))


def _is_frame_introspection(function: Any) -> bool:
    return any(function is builtin for builtin in (eval, exec, locals, globals, vars))


def _as_closure(walker: Walker, value: Any) -> Closure | None:
    """Return the closure of `value` if it is a user's function with source, and otherwise None."""
    value = value.function if isinstance(value, Model) else value
    if inspect.isfunction(value) and not purity.is_library(value):
        with contextlib.suppress(UnsupportedError):
            value = build_closure(walker, value)
    return value if isinstance(value, Closure) else None


def _should_enter_callback(walker: Walker, closure: Closure) -> bool:
    """A top-level function cannot access the variables of the model, so it matters only if it may reach a site."""
    if (
        walker.budget.is_exhausted
        or len(walker.control.call_stack) >= MAX_CALL_DEPTH
        or any(node is closure.node for node, _ in walker.control.call_stack)
    ):
        return False
    return not _is_top_level(closure) or _may_reach_sites(walker, closure, set())


def _is_top_level(closure: Closure) -> bool:
    frame = closure.frame.parent if closure.frame.is_class and closure.frame.parent else closure.frame
    return frame.is_module or (frame.serial < 0 and not frame.closure)


def _may_reach_sites(walker: Walker, closure: Closure, visited: set[Definition]) -> bool:
    visited.add(closure.node)
    values = [walker.resolve_external(value) for value in get_referenced_values(walker, closure)]
    if any(
        site.__name__ in find_referenced_names(closure.node) or any(value is site for value in values)
        for site in SITE_FUNCTIONS
    ):
        return True
    callees = (_as_closure(walker, value) for value in values)
    return any(
        callee and callee.node not in visited and _may_reach_sites(walker, callee, visited) for callee in callees
    )
