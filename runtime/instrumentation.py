"""Recompiles the user's functions so that their operators, calls and indices go through an object of hooks.

Python has no other way to see `y[i] > 140` on a float, or `np.where` on an ndarray. Line numbers are kept.
"""

import ast
import functools
import types
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

from .data_flow import Check, iter_checks, iter_outer_functions

_PLACEHOLDER = "<sitegraph hooks>"
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv"},
    **{ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.USub: "neg"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.Invert: "invert"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
}
_IN_PLACE_OPERATORS: dict[type, str] = {
    **{ast.BitAnd: "iand", ast.BitOr: "ior", ast.BitXor: "ixor"},
    **{ast.Add: "iadd", ast.Sub: "isub", ast.Mult: "imul"},
}


def _call_hook(name: str, node: ast.AST, *args: ast.expr) -> Any:
    call = ast.Call(ast.Attribute(ast.Constant(_PLACEHOLDER), name, ast.Load()), list(args), [])
    return ast.copy_location(call, node)


class _Instrumenter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module) -> None:
        self.checks: dict[ast.AST, dict[Check, None]] = {}
        self.is_validating = False
        """Whether the current node is in the test of an `assert`, or of an `if` that raises."""
        for function in iter_outer_functions(tree):
            for node, check in iter_checks(function):
                self.checks.setdefault(node, {})[check] = None

    def visit(self, node: ast.AST) -> Any:
        if node not in self.checks:
            return super().visit(node)
        text = ast.Constant(ast.unparse(node))
        result = super().visit(node)
        for check in sorted(self.checks[node], reverse=True):  # the subtraction first, as it replaces `result`
            operands = result.args[1:] if check.hook == "subtract_checking_shapes" else [result]
            result = _call_hook(check.hook, node, *operands, text, ast.Constant(check.variables))  # type: ignore[arg-type]
        return result

    def _call_operator_hook(self, node: ast.AST, name: str, *operands: ast.expr) -> Any:
        return _call_hook("apply_operator", node, ast.Constant(name), *operands)

    def _guard_condition(self, node: ast.expr) -> Any:
        return _call_hook("skip_missing" if self.is_validating else "check_test", node, node)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        name = _OPERATORS.get(type(node.op))
        return self._call_operator_hook(node, name, node.left, node.right) if name else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            node.operand = self._guard_condition(node.operand)
        name = None if isinstance(node.operand, ast.Constant) else _OPERATORS.get(type(node.op))
        return self._call_operator_hook(node, name, node.operand) if name else node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or type(node.op) not in _IN_PLACE_OPERATORS:
            return node
        value = self._call_operator_hook(
            node, _IN_PLACE_OPERATORS[type(node.op)], ast.Name(node.target.id, ast.Load()), node.value
        )
        return ast.copy_location(ast.Assign([node.target], value), node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        if len(node.ops) > 1:  # a chain branches on each of its comparisons
            if not self.is_validating:
                node.left, *node.comparators = map(self._guard_condition, (node.left, *node.comparators))
        elif name := _OPERATORS.get(type(node.ops[0])):
            return self._call_operator_hook(node, name, node.left, node.comparators[0])
        elif isinstance(node.ops[0], ast.In | ast.NotIn):
            is_negated = ast.Constant(isinstance(node.ops[0], ast.NotIn))
            return _call_hook("test_membership", node, node.left, node.comparators[0], is_negated)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        node.values[:-1] = map(self._guard_condition, node.values[:-1])
        return node

    def _visit_branch(self, node: ast.If | ast.IfExp | ast.While | ast.Assert) -> Any:
        was_validating = self.is_validating
        test = node.test
        node.test = ast.Constant(True)
        self.generic_visit(node)
        self.is_validating |= isinstance(node, ast.Assert) or (
            isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
        )
        node.test = self._guard_condition(self.visit(test))
        self.is_validating = was_validating
        return node

    visit_If = visit_IfExp = visit_While = visit_Assert = _visit_branch

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or node.attr.startswith("__"):  # the compiler mangles private names
            return node
        return _call_hook("get_attribute", node, node.value, ast.Constant(node.attr))

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        """A filter drops the items for which it is missing, as a mask does."""
        self.generic_visit(node)
        node.ifs = [_call_hook("skip_missing", test, test) for test in node.ifs]
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        """The call itself stays in the user's frame, which `sample` and `super` inspect."""
        self.generic_visit(node)
        node.func = _call_hook("resolve_callee", node.func, node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        node.value = _call_hook("wrap_container", node.value, node.value)
        return node

    def visit_match_case(self, node: ast.match_case) -> Any:
        pattern = node.pattern
        node.pattern = ast.MatchAs()  # a pattern's literals must stay literals
        self.generic_visit(node)
        node.pattern = pattern
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        node.subject = self._guard_condition(node.subject)
        return node


def _iter_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iter_code(constant)


def _get_signature(code: types.CodeType) -> Hashable:
    """What must agree between running code and its source. The bytecode itself depends on the rest of the module."""
    constants = frozenset(repr(constant) for constant in code.co_consts if isinstance(constant, int | float))
    return code.co_name, code.co_firstlineno, code.co_names, code.co_varnames, code.co_freevars, constants


@functools.lru_cache(maxsize=32)
def _compile_module(text: str, file: str) -> list[tuple[types.CodeType, types.CodeType]]:
    """Each code object of the module with its instrumented version."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        original = compile(tree := ast.parse(text, file), file, "exec", flags, dont_inherit=True)
        tree = ast.fix_missing_locations(_Instrumenter(tree).visit(tree))
        instrumented = compile(tree, file, "exec", flags, dont_inherit=True)
    versions: dict[Hashable, list[types.CodeType]] = {}
    for code in _iter_code(instrumented):
        versions.setdefault((code.co_qualname, code.co_firstlineno), []).append(code)
    candidates = ((code, versions.get((code.co_qualname, code.co_firstlineno))) for code in _iter_code(original))
    return [(code, matches.pop(0)) for code, matches in candidates if matches]


def _bind_hooks(code: types.CodeType, hooks: Hashable) -> types.CodeType:
    def bind_constant(constant: Any) -> Any:
        if isinstance(constant, types.CodeType):
            return _bind_hooks(constant, hooks)
        return hooks if isinstance(constant, str) and constant == _PLACEHOLDER else constant

    return code.replace(co_consts=tuple(map(bind_constant, code.co_consts)))


def instrument_code(code: types.CodeType, text: str, hooks: Hashable) -> types.CodeType | None:
    """None if `text`, the contents of its file, is not the source of `code`."""
    try:
        pairs = _compile_module(text, code.co_filename)
    except SyntaxError, ValueError, RecursionError:
        return None
    signature = _get_signature(code)
    matches = [pair for pair in pairs if pair[0].co_name == code.co_name and _get_signature(pair[0]) == signature]
    if len(matches) > 1:  # lambdas on one line
        matches = [pair for pair in matches if pair[0] == code]
    return _bind_hooks(matches[0][1], hooks) if matches else None
