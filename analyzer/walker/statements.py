"""Visitors for Python's statements, except loops."""

import contextlib
import operator
import sys
from collections.abc import Sequence
from typing import Any

import libcst as cst
import numpy as np

from ...runtime.propagation import is_partial_mask
from ..expressions import algebra
from ..expressions.nodes import Expr, OpaqueExpr
from ..expressions.tensor import OpaqueValue, Tensor, as_tensor
from .abstract_values import MAX_ENUMERATED_OPTION_COUNT, UNBOUND, BoundMethod, Frame, PhiValue, SymbolicList
from .assignment import assign_target, evaluate_key, evaluate_keys, set_attribute, store_missing
from .attributes import call_method, get_attribute
from .containers import get_item, mutate_contents, set_item
from .expressions import apply_binary_operator, get_operator
from .functions import define_function
from .heap import is_array, is_mutable
from .interpreter import Checkpoint, ForeignObject, PathRaised, Walker, register_visitor
from .pure_calls import evaluate_truth


@register_visitor(cst.SimpleStatementLine, cst.SimpleStatementSuite, cst.IndentedBlock)
def _walk_block(walker: Walker, node: cst.SimpleStatementLine | cst.SimpleStatementSuite | cst.IndentedBlock) -> None:
    walker.run_statements(node.body)


@register_visitor(cst.Pass, cst.TypeAlias)
def _skip_statement(walker: Walker, node: cst.Pass | cst.TypeAlias) -> None:
    pass


@register_visitor(cst.Expr)
def _walk_expression_statement(walker: Walker, node: cst.Expr) -> None:
    walker.evaluate_node(node.value)


@register_visitor(cst.Assign)
def _walk_assignment(walker: Walker, node: cst.Assign) -> None:
    with walker.override_state(
        consumed_node=node.value if isinstance(node.targets[0].target, cst.Tuple | cst.List) else None
    ):
        value = walker.evaluate_node(node.value)
    for target in node.targets:
        assign_target(walker, target.target, value)


@register_visitor(cst.AnnAssign)
def _walk_annotated_assignment(walker: Walker, node: cst.AnnAssign) -> None:
    if node.value is not None:
        assign_target(walker, node.target, walker.evaluate_node(node.value))


@register_visitor(cst.AugAssign)
def _walk_augmented_assignment(walker: Walker, node: cst.AugAssign) -> None:
    def compute_update(old_value: Any) -> Any:
        return _apply_in_place(walker, get_operator(node.operator), old_value, walker.evaluate_node(node.value))

    match target := node.target:
        case cst.Subscript():
            container, (key, missing_key) = walker.evaluate_node(target.value), evaluate_keys(walker, target)
            new_value = compute_update(walker.try_operation([container, key], lambda: get_item(walker, container, key)))
            walker.try_operation(
                [container, key, new_value], lambda: set_item(walker, container, key, new_value), mutated=[container]
            )
            store_missing(walker, container, missing_key)
        case cst.Attribute():
            owner = walker.evaluate_node(target.value)
            name = target.attr.value
            new_value = compute_update(walker.try_operation([owner], lambda: get_attribute(walker, owner, name)))
            walker.try_operation(
                [owner, new_value], lambda: set_attribute(walker, owner, name, new_value), mutated=[owner]
            )
        case _:
            assign_target(walker, target, compute_update(walker.evaluate_node(target)))


def _apply_in_place(walker: Walker, function: Any, old_value: Any, operand: Any) -> Any:
    """An array or a list is mutated, which all its aliases see. A number is replaced."""
    if isinstance(old_value, list) and function is operator.add:
        walker.try_operation(
            [old_value, operand],
            lambda: call_method(walker, BoundMethod(old_value, "extend"), [operand], {}),
            mutated=[old_value],
        )
        return old_value
    new_value = apply_binary_operator(walker, function, old_value, operand)
    if walker.dialect and walker.dialect.library != "pyro" and not isinstance(old_value, list | dict | set):
        return new_value  # the arrays of JAX and PyTensor are immutable
    if walker.hooks and function in (operator.and_, operator.or_, operator.xor) and is_partial_mask(new_value):
        return new_value  # a boolean array cannot store it
    if is_array(old_value):
        walker.try_operation(
            [old_value, new_value], lambda: _overwrite_array(walker, old_value, new_value), mutated=[old_value]
        )
        return old_value
    if isinstance(old_value, list | dict | set):
        walker.heap.set_slot(old_value, None, walker.heap.get_contents(new_value))
        return old_value
    if isinstance(old_value, OpaqueValue):  # it may be mutable or immutable
        entries = walker.heap.to_expression(new_value)
        walker.heap.invalidate_objects(
            [old_value], entries, [operand] if isinstance(operand, list | tuple) else [], deep=False
        )
        return OpaqueValue(entries, [old_value])
    if is_mutable(old_value):  # an object such as a pandas Series
        walker.record_unsupported("an update of this object in place", [old_value, operand], mutated=[old_value])
        return old_value
    return new_value


def _overwrite_array(walker: Walker, array: Any, new_value: Any) -> None:
    old_contents = walker.heap.get_contents(array)
    new_contents = walker.heap.to_numeric(new_value)
    if not isinstance(old_contents, OpaqueValue) and not isinstance(new_contents, OpaqueValue):
        if not np.can_cast(as_tensor(new_contents).dtype, as_tensor(old_contents).dtype, "same_kind"):
            raise TypeError("the result does not fit the array's type")
        if as_tensor(new_contents).shape != as_tensor(old_contents).shape:
            raise ValueError("the result does not fit the array's shape")
    set_item(walker, array, ..., new_value)


@register_visitor(cst.If)
def _walk_if(walker: Walker, node: cst.If) -> None:
    else_body = [] if node.orelse is None else [node.orelse.body if isinstance(node.orelse, cst.Else) else node.orelse]
    walker.walk_branches(
        walker.record_branch(evaluate_truth(walker, walker.evaluate_node(node.test))),
        lambda: walker.run_statements([node.body]),
        lambda: walker.run_statements(else_body),
    )


@register_visitor(cst.Return)
def _walk_return(walker: Walker, node: cst.Return) -> None:
    value = node.value and walker.evaluate_node(node.value)
    walker.suspend_path(walker.control.exits.returns, value)


@register_visitor(cst.Raise)
def _walk_raise(walker: Walker, node: cst.Raise) -> None:
    if walker.control.in_try and node.exc is not None:  # a handler may read what the exception carries
        walker.records.computed.append(walker.heap.collect_dependencies(*walker.get_local_values()))
    raise PathRaised


@register_visitor(cst.Assert)
def _walk_assert(walker: Walker, node: cst.Assert) -> None:
    walker.record_raise_condition(algebra.logical_not(evaluate_truth(walker, walker.evaluate_node(node.test))))


@register_visitor(cst.Del)
def _walk_del(walker: Walker, node: cst.Del) -> None:
    def delete_target(target: cst.BaseExpression) -> None:
        if isinstance(target, cst.Tuple | cst.List):
            for element in target.elements:
                delete_target(element.value)
        elif isinstance(target, cst.Subscript):
            owner, key = walker.evaluate_node(target.value), evaluate_key(walker, target)
            walker.try_operation([owner, key], lambda: _delete_item(walker, owner, key), mutated=[owner])
        else:
            assign_target(walker, target, UNBOUND)

    delete_target(node.target)


def _delete_item(walker: Walker, owner: Any, key: Any) -> None:
    if isinstance(walker.heap.get_contents(owner), OpaqueValue | SymbolicList | Tensor):
        walker.heap.to_concrete(owner)
    mutate_contents(walker, owner, lambda contents: operator.delitem(contents, walker.heap.to_concrete(key)))


@register_visitor(cst.FunctionDef)
def _walk_function_definition(walker: Walker, node: cst.FunctionDef) -> None:
    decorators = [walker.evaluate_node(decorator.decorator) for decorator in node.decorators]
    function: Any = define_function(walker, node)
    for decorator in reversed(decorators):
        function = walker.call_function(decorator, [function], {})
    walker.bind_name(node.name.value, function)


@register_visitor(cst.Global, cst.Nonlocal)
def _walk_scope_declaration(walker: Walker, node: cst.Global | cst.Nonlocal) -> None:
    for name in (item.name.value for item in node.names):
        owner: Frame | None = walker.control.frame.parent
        while owner and owner.parent and walker.heap.get_slot(owner, name) is UNBOUND:
            owner = owner.parent
        walker.control.frame.outer_names[name] = walker.control.frame.module if isinstance(node, cst.Global) else owner


@register_visitor(cst.With)
def _walk_with(walker: Walker, node: cst.With, start_index: int = 0, suppresses: bool = False) -> None:
    """Enter the context managers from `start_index` on, and walk the body."""
    if start_index == len(node.items):
        equivalent_try = cst.Try(node.body, [cst.ExceptHandler(cst.SimpleStatementSuite([cst.Pass()]))])
        return _walk_try(walker, equivalent_try) if suppresses else walker.run_statements([node.body])
    item = node.items[start_index]
    manager_factory = walker.evaluate_node(item.item.func) if isinstance(item.item, cst.Call) else None

    def walk_body(bound_value: Any) -> None:
        if item.asname:
            assign_target(walker, item.asname.name, bound_value)
        _walk_with(walker, node, start_index + 1, suppresses or manager_factory is contextlib.suppress)

    def enter_manager(manager: Any) -> None:
        if isinstance(manager, PhiValue) and len(manager.options) <= MAX_ENUMERATED_OPTION_COUNT and walker.dialect:
            walker.walk_each_option(manager, enter_manager)
        elif not isinstance(manager, ForeignObject) or manager.walk_with_block(walker, walk_body) is UNBOUND:
            bound_value = walker.record_unsupported("this context manager", [manager], may_have_side_effects=True)
            with walker.override_state(handlers=(*walker.control.handlers, bound_value)):
                walk_body(bound_value)

    transparent_managers = (
        np.errstate,
        contextlib.nullcontext,
        getattr(sys.modules.get("warnings"), "catch_warnings", None),
    )
    is_transparent = (
        manager_factory is not None
        and any(manager_factory is manager for manager in transparent_managers)
        and not item.asname
    )
    return walk_body(None) if is_transparent else enter_manager(walker.evaluate_node(item.item))


@register_visitor(cst.Try, cst.TryStar)
def _walk_try(walker: Walker, node: cst.Try | cst.TryStar) -> None:
    def walk_else() -> None:
        walker.run_statements([node.orelse.body] if node.orelse else [])

    checkpoint = walker.create_checkpoint()
    with walker.override_state(in_try=walker.control.in_try or bool(node.handlers)):
        body_path = walker.walk_path(lambda: walker.run_statements([node.body]))
    raise_dependencies = [
        *walker.get_records_since(checkpoint).computed,
        *(fault.condition for fault in walker.get_records_since(checkpoint).faults),
    ]
    if node.handlers and (body_path.heap is None or raise_dependencies or walker.get_records_since(checkpoint).unknown):
        _walk_possible_exception(walker, node, checkpoint, OpaqueExpr("raises", *raise_dependencies))
    elif body_path.heap is None:
        raise PathRaised
    else:
        walk_else()
    if node.finalbody:
        _walk_finally(walker, node.finalbody, checkpoint)


def _walk_possible_exception(walker: Walker, node: cst.Try | cst.TryStar, checkpoint: Checkpoint, raises: Expr) -> None:
    """The handlers start from a state in which each slot that the body writes may hold any value that it computed."""
    written_slots = [
        (walker.heap.owners[owner], name)
        for owner, name in dict.fromkeys(walker.heap.journal[checkpoint.journal_length :])
    ]
    walker.restore_checkpoint(checkpoint)
    walker.add_unsupported_record("whether this `try` catches an exception", "statement", True, raises)

    def walk_completed() -> None:
        with walker.override_state(in_try=True):
            walker.run_statements([node.body])
        walker.run_statements([node.orelse.body] if node.orelse else [])

    def walk_interrupted() -> None:
        intermediate_value = OpaqueValue(
            OpaqueExpr("raises", raises, *(site.value.body for site in walker.get_records_since(checkpoint).sites))
        )
        for owner, name in written_slots:
            if name is None:
                walker.heap.invalidate_objects([owner], intermediate_value.body, deep=False)
            else:
                old_value = walker.heap.get_slot_or_initial((id(owner), name))
                walker.heap.set_slot(
                    owner,
                    name,
                    OpaqueValue(walker.heap.collect_dependencies(old_value, intermediate_value), [old_value]),
                )
        _walk_handlers(walker, node.handlers, intermediate_value)

    walker.walk_branches(algebra.logical_not(algebra.cast_expression(raises, "bool")), walk_completed, walk_interrupted)


def _walk_finally(walker: Walker, clause: cst.Finally, checkpoint: Checkpoint) -> None:
    """The `clause` also runs on the paths that jumped out of the `try` since `checkpoint`."""
    current_state = walker.guard, walker.heap
    for pending_paths, start_index in zip(vars(walker.control.exits).values(), checkpoint.exit_counts, strict=True):
        for index, path in list(enumerate(pending_paths))[start_index:]:
            walker.guard = path.guard
            walker.heap = path.heap
            pending_paths[index] = walker.walk_path(lambda: walker.run_statements([clause.body]))._replace(
                value=path.value, fork_serial=path.fork_serial, end_serial=path.end_serial
            )
    walker.guard, walker.heap = current_state
    walker.run_statements([clause.body])


def _walk_handlers(
    walker: Walker, handlers: Sequence[cst.ExceptHandler | cst.ExceptStarHandler], error: OpaqueValue
) -> None:
    def walk_first_handler() -> None:
        if handlers[0].name:
            assign_target(walker, handlers[0].name.name, error)
        walker.run_statements([handlers[0].body])

    if handlers[1:]:
        walker.walk_branches(
            algebra.cast_expression(OpaqueExpr(len(handlers), error.body), "bool"),
            walk_first_handler,
            lambda: _walk_handlers(walker, handlers[1:], error),
        )
    else:
        walk_first_handler()
