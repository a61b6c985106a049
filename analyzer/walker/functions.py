"""Defines and enters the functions whose source is available."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import libcst as cst
import numpy as np

from ...runtime.model import read_source_lines
from ..expressions import algebra
from ..expressions.nodes import OpaqueExpr
from ..expressions.tensor import OpaqueValue, UnsupportedError
from . import resource_limits
from .abstract_values import Closure, Frame
from .assignment import UnknownStarArgs
from .comprehensions import record_lazy_generator
from .containers import create_list
from .control_state import Exits
from .interpreter import Walker, register_visitor
from .loops import walk_unbounded_loop
from .policies import SourceOnlyPolicy
from .source import Definition, find_definition, iter_nodes

MAX_CALL_DEPTH = 24
KeywordArguments = Mapping[str, Any]


def get_referenced_values(walker: Walker, closure: Closure) -> list[Any]:
    """Return the values of the enclosing scopes that `closure` may reference."""
    parameters = get_parameter_names(closure)
    return [
        walker.lookup_in_frame(closure.frame, name)
        for name in find_referenced_names(closure.node)
        if name not in parameters
    ]


@functools.lru_cache(maxsize=1024)
def find_referenced_names(node: Definition) -> list[str]:
    return list({name.value: None for name in iter_nodes(node.body, cst.Name)})


def walk_with_unknown_caller(walker: Walker, closures: Sequence[Closure], arguments: Sequence[Any]) -> list[Any]:
    """Walk any number of calls of `closures`, on any values reachable from `arguments`.

    Return all the values that the calls may access.
    """
    operands, results = (
        [*arguments, *(value for closure in closures for value in get_referenced_values(walker, closure))],
        create_list(walker, []),
    )

    def walk_callback(closure: Closure, opaque_argument: OpaqueValue) -> None:
        with walker.override_state(yielded_items=results):
            result = _walk_function_body(walker, closure, dict.fromkeys(get_parameter_names(closure), opaque_argument))
        walker.heap.invalidate_objects([results], walker.heap.collect_dependencies(result), [result], deep=False)

    def walk_callbacks() -> None:
        for closure in closures:
            opaque_argument = OpaqueValue(walker.heap.collect_dependencies(*operands, results), operands)
            walker.walk_branches(
                algebra.cast_expression(opaque_argument.body, "bool"),
                functools.partial(walk_callback, closure, opaque_argument),
                lambda: None,
            )

    walk_unbounded_loop(walker, walk_callbacks)
    return [*operands, results]


def _summarize_recursion(walker: Walker, closure: Closure, operands: Sequence[Any]) -> OpaqueValue:
    """Walk all deeper calls of `closure` at once, on opaque arguments."""
    operands = [*operands, *walker.get_local_values(), *get_referenced_values(walker, closure)]
    if closure.node not in walker.control.recursive_functions and not walker.budget.is_exhausted:
        with walker.override_state(recursive_functions=(*walker.control.recursive_functions, closure.node)):
            operands = walk_with_unknown_caller(walker, [closure], operands)
    return walker.record_unsupported(
        f"the recursion of `{closure.name}`", operands, may_have_side_effects=True, reason="recursion"
    )


def enter_with_unknown_inputs(
    walker: Walker, closure: Closure, known_inputs: KeywordArguments, *, use_defaults: bool
) -> Any:
    """Walk `closure` on inputs that are opaque, except for `known_inputs` and, with `use_defaults`, the defaults."""
    names = get_parameter_names(closure)
    inputs = {**(closure.defaults if use_defaults else {}), **known_inputs}
    walker.control.yielded_items = create_list(walker, [])
    sizes = [value.size for value in known_inputs.values() if isinstance(value, np.ndarray)]
    walker.policy = SourceOnlyPolicy(max(resource_limits.MAX_ARRAY_SIZE, 100 * max(sizes, default=0)))
    return _walk_function_body(
        walker, closure, {name: inputs[name] if name in inputs else OpaqueValue(OpaqueExpr(name)) for name in names}
    )


def get_parameter_names(closure: Closure) -> list[str]:
    return [parameter.name.value for parameter, _ in _list_parameters(closure.node)]


def enter_python_function(
    walker: Walker, function: types.FunctionType, args: Sequence[Any], kwargs: KeywordArguments
) -> Any:
    try:
        closure = build_closure(walker, function)
    except UnsupportedError as error:
        return walker.record_unsupported(
            str(error), [*args, *kwargs.values()], may_have_side_effects=True, reason="source"
        )
    return enter_closure(walker, closure, args, kwargs)


def build_closure(walker: Walker, function: types.FunctionType) -> Closure:
    code = function.__code__
    if code.co_filename not in walker.registry.lines_by_file:
        walker.registry.lines_by_file[code.co_filename] = read_source_lines(function.__code__, function.__globals__)
    node, source = find_definition(code, walker.registry.lines_by_file[code.co_filename])
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)) | (
        function.__kwdefaults__ or {}
    )
    scope = Frame(source, None, function.__globals__, captured, serial=-1)
    return Closure(code.co_name, node, scope, defaults, functools.partial(run_callback, walker))


@register_visitor(cst.Lambda)
def define_function(walker: Walker, node: Definition) -> Closure:
    defaults = {
        parameter.name.value: walker.evaluate_node(parameter.default)
        for parameter, _ in _list_parameters(node)
        if parameter.default
    }
    frame: Frame | None = walker.control.frame
    while frame is not None:
        frame.is_captured = True
        frame = frame.parent
    name = node.name.value if isinstance(node, cst.FunctionDef) else "lambda"
    return Closure(name, node, walker.control.frame, defaults, functools.partial(run_callback, walker))


def run_callback(walker: Walker, closure: Closure, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    checkpoint = walker.create_checkpoint()
    try:
        return walker.heap.to_concrete(enter_closure(walker, closure, args, kwargs))
    except UnsupportedError:
        walker.restore_checkpoint(checkpoint)
        raise


def _list_parameters(node: Definition) -> list[tuple[cst.Param, Any]]:
    kinds = inspect.Parameter
    signature = node.params
    groups = (
        (signature.posonly_params, kinds.POSITIONAL_ONLY),
        (signature.params, kinds.POSITIONAL_OR_KEYWORD),
        ([signature.star_arg] if isinstance(signature.star_arg, cst.Param) else [], kinds.VAR_POSITIONAL),
        (signature.kwonly_params, kinds.KEYWORD_ONLY),
        ([signature.star_kwarg] if signature.star_kwarg else [], kinds.VAR_KEYWORD),
    )
    return [(parameter, kind) for group, kind in groups for parameter in group]


def enter_closure(walker: Walker, closure: Closure, args: Sequence[Any], kwargs: KeywordArguments) -> Any:
    def bind_arguments() -> dict[str, Any]:
        parameters = [
            inspect.Parameter(
                parameter.name.value, kind, default=closure.defaults.get(parameter.name.value, inspect.Parameter.empty)
            )
            for parameter, kind in _list_parameters(closure.node)
        ]
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        variadic = [parameter.name for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD]
        return dict(bound.arguments) | {name: walker.heap.register_object(bound.arguments[name]) for name in variadic}

    operands = [*args, *kwargs.values()]
    entry_guards = [guard for node, guard in walker.control.call_stack if node is closure.node]
    if len(walker.control.call_stack) >= MAX_CALL_DEPTH:
        walker.registry.overflowed_functions.add(closure.node)
        return walker.record_unsupported(
            f"the recursion of `{closure.name}`",
            [*operands, *walker.get_local_values(), *get_referenced_values(walker, closure)],
            may_have_side_effects=True,
            reason="recursion",
        )
    if any(guard is not walker.guard or closure.node in walker.registry.overflowed_functions for guard in entry_guards):
        return _summarize_recursion(walker, closure, operands)
    if walker.budget.is_exhausted:
        return walker.record_unsupported(
            f"`{closure.name}`, because the step limit is exceeded",
            [*operands, closure.frame],
            may_have_side_effects=True,
            reason="budget",
        )
    is_spread = any(isinstance(arg, UnknownStarArgs) for arg in args)
    variables = (
        OpaqueValue(walker.heap.collect_dependencies(*operands), operands)
        if is_spread
        else walker.try_operation(operands, bind_arguments)
    )
    if isinstance(variables, OpaqueValue):
        variables = dict.fromkeys(get_parameter_names(closure), variables)
    if not _is_generator(closure.node):
        return _walk_function_body(walker, closure, variables)
    is_consumed = walker.control.node is walker.control.consumed_node
    site_count = len(walker.records.sites)
    with walker.override_state(yielded_items=create_list(walker, [])):
        _walk_function_body(walker, closure, variables)
        items = walker.control.yielded_items
    return (
        items
        if is_consumed
        else record_lazy_generator(
            walker, (items, *operands), f"when `{closure.name}` runs", len(walker.records.sites) > site_count
        )
    )


@functools.lru_cache(maxsize=1024)
def _is_generator(node: Definition) -> bool:
    pending: list[cst.CSTNode] = [node.body]
    while pending:
        if isinstance(child := pending.pop(), cst.Yield):
            return True
        pending += () if isinstance(child, cst.FunctionDef | cst.Lambda) else child.children
    return False


def _walk_function_body(walker: Walker, closure: Closure, variables: Mapping[str, Any]) -> Any:
    node, frame = closure.node, Frame(closure.frame.source, closure.frame, closure.frame.module)
    entry_guard = walker.guard
    walker.registry.entered_functions.add(node)
    walk_body: Callable[[], Any] = (
        (lambda: walker.evaluate_node(node.body))
        if isinstance(node, cst.Lambda)
        else (lambda: walker.run_statements([node.body]))
    )
    with walker.override_state(
        frame=frame,
        exits=Exits(),
        call_stack=(*walker.control.call_stack, (node, walker.guard)),
        node=node,
        statement=None,
        consumed_node=None,
    ):
        for name, value in variables.items():
            walker.bind_name(name, value)
        final_path = walker.walk_path(walk_body)
        result = walker.join_paths([*walker.control.exits.returns, final_path], entry_guard, is_exhaustive=True)
    if not frame.is_captured:
        walker.heap.drop_slots(frame)
    return result
