"""The `match` statement, as a chain of tests."""

import functools
from collections.abc import Sequence
from typing import Any

import libcst as cst

from ..expressions import algebra
from ..expressions.nodes import Expr, OpaqueExpr
from ..expressions.tensor import OpaqueValue
from .abstract_values import as_scalar
from .expressions import compare_values
from .interpreter import Walker, register_visitor
from .pure_calls import evaluate_truth
from .source import iter_nodes


@register_visitor(cst.Match)
def _walk_match(walker: Walker, node: cst.Match) -> None:
    subject = walker.evaluate_node(node.subject)

    def try_cases(cases: Sequence[cst.MatchCase]) -> None:
        if cases:
            case, test = cases[0], _match_pattern(walker, cases[0].pattern, subject)
            if (guard := case.guard) is not None:
                result = walker.walk_branches(
                    test, lambda: as_scalar(evaluate_truth(walker, walker.evaluate_node(guard))), lambda: False
                )
                test = evaluate_truth(walker, result)
            walker.walk_branches(test, lambda: walker.run_statements([case.body]), lambda: try_cases(cases[1:]))

    try_cases(node.cases)


def _match_pattern(walker: Walker, pattern: cst.CSTNode, subject: Any) -> Expr:
    """Bind the names of `pattern`, and return the condition under which `subject` matches it."""
    match pattern:
        case cst.MatchValue() | cst.MatchSingleton():
            operator_type, value = (
                cst.Equal if isinstance(pattern, cst.MatchValue) else cst.Is,
                walker.evaluate_node(pattern.value),
            )
            return evaluate_truth(
                walker,
                walker.try_operation([subject, value], lambda: compare_values(walker, operator_type, subject, value)),
            )
        case cst.MatchAs():
            if pattern.name is not None:
                walker.bind_name(pattern.name.value, subject)
            return algebra.TRUE if pattern.pattern is None else _match_pattern(walker, pattern.pattern, subject)
        case cst.MatchOr() if not _find_capture_names(pattern):
            return algebra.logical_or(
                *(_match_pattern(walker, element.pattern, subject) for element in pattern.patterns)
            )
        case cst.MatchList() | cst.MatchTuple() if isinstance(items := walker.heap.get_contents(subject), list | tuple):
            subpatterns = [
                element.value for element in pattern.patterns if isinstance(element, cst.MatchSequenceElement)
            ]
            if len(subpatterns) == len(pattern.patterns):
                has_same_length = len(subpatterns) == len(items)
                return algebra.logical_and(
                    has_same_length,
                    *map(
                        functools.partial(_match_pattern, walker),
                        subpatterns if has_same_length else [],
                        items,
                        strict=False,
                    ),
                )
    values = [walker.evaluate_node(value_pattern.value) for value_pattern in iter_nodes(pattern, cst.MatchValue)]
    captured_value: OpaqueValue = walker.record_unsupported("this pattern", [subject, *values])
    for name in _find_capture_names(pattern):
        walker.bind_name(name, captured_value)
    return algebra.cast_expression(OpaqueExpr(walker.get_source_text(pattern), captured_value.body), "bool")


def _find_capture_names(pattern: cst.CSTNode) -> list[str]:
    names = [capture.rest for capture in iter_nodes(pattern, cst.MatchMapping)]
    names += [capture.name for capture in iter_nodes(pattern, cst.MatchAs)]
    names += [capture.name for capture in iter_nodes(pattern, cst.MatchStar)]
    return [name.value for name in names if name is not None]
