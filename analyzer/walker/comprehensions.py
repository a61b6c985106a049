"""Comprehensions and generators. A generator is evaluated eagerly, into a list."""

from collections.abc import Sequence
from typing import Any

import libcst as cst

from .abstract_values import BoundMethod, Frame
from .attributes import call_method
from .containers import append_item, create_list, set_item
from .interpreter import Walker, register_visitor
from .loops import walk_for_clause
from .pure_calls import apply_pure, evaluate_truth


@register_visitor(cst.ListComp, cst.GeneratorExp, cst.SetComp, cst.DictComp)
def _walk_comprehension(walker: Walker, node: cst.ListComp | cst.GeneratorExp | cst.SetComp | cst.DictComp) -> Any:
    """A generator expression is evaluated eagerly, which is correct only if it is exhausted immediately."""
    result = walker.heap.register_object({}) if isinstance(node, cst.DictComp) else create_list(walker, [])
    site_count = len(walker.records.sites)
    is_consumed = node is walker.control.consumed_node

    def add_element() -> None:
        if isinstance(node, cst.DictComp):
            key, value = walker.evaluate_node(node.key), walker.evaluate_node(node.value)
            walker.try_operation([result, key, value], lambda: set_item(walker, result, key, value), mutated=[result])
        else:
            value = walker.evaluate_node(node.elt)
            walker.try_operation([result, value], lambda: append_item(walker, result, value), mutated=[result])

    def walk_clause(clause: cst.CompFor, iterable: Any) -> None:
        def walk_filters(tests: Sequence[cst.CompIf]) -> None:
            if tests:
                walker.walk_branches(
                    evaluate_truth(walker, walker.evaluate_node(tests[0].test)),
                    lambda: walk_filters(tests[1:]),
                    lambda: None,
                )
            elif clause.inner_for_in:
                walk_clause(clause.inner_for_in, walker.evaluate_node(clause.inner_for_in.iter))
            else:
                add_element()

        walk_for_clause(walker, clause, iterable, lambda: walk_filters(clause.ifs))

    iterable = walker.evaluate_node(node.for_in.iter)
    with walker.override_state(
        frame=Frame(
            walker.control.frame.source, walker.control.frame, walker.control.frame.module, is_comprehension=True
        )
    ):
        walk_clause(node.for_in, iterable)
    if isinstance(node, cst.GeneratorExp) and not is_consumed:
        return record_lazy_generator(walker, result, "when this generator runs", len(walker.records.sites) > site_count)
    return (
        walker.try_operation([result], lambda: apply_pure(walker, set, [result]))
        if isinstance(node, cst.SetComp)
        else result
    )


def record_lazy_generator(walker: Walker, items: Any, message: str, has_sites: bool) -> Any:
    """Return the opaque items of a generator that may run later or partially, and so see later values of its scope."""
    frame: Frame | None = walker.control.frame
    while frame is not None:
        frame.is_captured = True
        frame = frame.parent
    return walker.record_unsupported(message, [items, walker.control.frame], may_have_side_effects=has_sites)


@register_visitor(cst.Yield)
def _walk_yield(walker: Walker, node: cst.Yield) -> Any:
    if isinstance(node.value, cst.From):
        iterable = walker.evaluate_node(node.value.item)
        walker.try_operation(
            [walker.control.yielded_items, iterable],
            lambda: call_method(walker, BoundMethod(walker.control.yielded_items, "extend"), [iterable], {}),
            mutated=[walker.control.yielded_items],
        )
    else:
        value = node.value and walker.evaluate_node(node.value)
        walker.try_operation(
            [walker.control.yielded_items, value],
            lambda: append_item(walker, walker.control.yielded_items, value),
            mutated=[walker.control.yielded_items],
        )
    return (
        None
        if isinstance(walker.control.statement, cst.Expr)
        else walker.record_unsupported("what is sent to this generator", [], may_have_side_effects=True)
    )
