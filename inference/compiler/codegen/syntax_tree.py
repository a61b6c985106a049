"""The syntax tree of a generated function. Emitters build it, `lowering` compiles it, and it prints as Python."""

import ast
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

type Expression = Literal | Name | Subscript | Operator | FunctionCall | Parenthesized
type Statement = Assign | FunctionCall | For | If | Return


class Literal(NamedTuple):
    value: bool | int | float


class Name(NamedTuple):
    """A parameter, a local variable or an imported constant."""

    identifier: str


class Subscript(NamedTuple):
    pointer: Name
    offset: Expression


class Operator(NamedTuple):
    """A unary or binary operator; `symbol` is as in Python."""

    symbol: str
    operands: tuple[Expression, ...]


class FunctionCall(NamedTuple):
    """`function` is a built-in or imported name, which may be dotted."""

    function: str
    operands: tuple[Expression, ...]


class Parenthesized(NamedTuple):
    """Affects only the printed source."""

    operand: Expression


class Assign(NamedTuple):
    """An augmented assignment if `symbol` is that of a binary operator."""

    target: Name | Subscript
    value: Expression
    symbol: str = ""


class For(NamedTuple):
    """`limits` are the arguments of `range`. The step, if given, is -1."""

    variable: Name
    limits: tuple[Expression, ...]
    body: Sequence[Statement]


class If(NamedTuple):
    condition: Expression
    body: Sequence[Statement]


class Return(NamedTuple):
    value: Expression


@dataclass(frozen=True, eq=False)
class Function:
    """A generated module with one function, `log_density`."""

    docstring: str
    imports: Mapping[str, Sequence[str]]
    """The names imported from each module; `["*"]` for all."""
    parameters: Sequence[Name]
    body: Sequence[Statement]

    @functools.cached_property
    def source(self) -> str:
        """The module as Python. It is the key of the compilation caches."""
        imports = [f"from {module} import {', '.join(names)}" for module, names in self.imports.items()]
        signature = f"def log_density({', '.join(map(format_expression, self.parameters))}):"
        return "\n".join([f'"""{self.docstring}"""', "", *imports, "", "", signature, *_format_block(self.body), ""])

    @functools.cached_property
    def call_counts(self) -> Counter[str]:
        """The number of call sites of each function."""
        return Counter(node.function for node in walk_tree(self.body) if isinstance(node, FunctionCall))


# Construction


def _as_expression(operand: Expression | int) -> Expression:
    return Literal(operand) if isinstance(operand, int) else operand


def build_call(function: str, *operands: Expression | int) -> FunctionCall:
    return FunctionCall(function, tuple(map(_as_expression, operands)))


def build_binary(left: Expression | int, symbol: str, right: Expression | int) -> Operator:
    return Operator(symbol, (_as_expression(left), _as_expression(right)))


def strip_parentheses(expression: Expression) -> Expression:
    return expression.operand if isinstance(expression, Parenthesized) else expression


def instantiate_template(template: str, operands: Sequence[Expression]) -> Expression:
    """Substitute `operands` for the `{}` placeholders of `template`, which is an `Operation.native`."""
    is_call, build = _parse_template(template, len(operands))
    return build(list(map(strip_parentheses, operands))) if is_call else Parenthesized(build(operands))


type _Builder = Callable[[Sequence[Expression]], Expression]
_SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.RShift: ">>",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.USub: "-",
    ast.Not: "not",
}


@functools.cache
def _parse_template(template: str, operand_count: int) -> tuple[bool, _Builder]:
    """Return whether `template` is a function call, and a function from its operands to its tree."""
    placeholders = [f"_{index}" for index in range(operand_count)]

    def convert_children(
        node_class: type[Operator | FunctionCall], label: str, children: Sequence[ast.expr]
    ) -> _Builder:
        builders = list(map(convert_node, children))
        return lambda operands: node_class(label, tuple([build(operands) for build in builders]))

    def convert_node(node: ast.expr) -> _Builder:
        match node:
            case ast.Name(id=identifier) if identifier in placeholders:
                index = placeholders.index(identifier)
                return lambda operands: operands[index]
            case ast.Name(id=identifier):
                return lambda _: Name(identifier)
            case ast.Constant(value=int() | float() as value):
                return lambda _: Literal(value)
            case ast.Call(func=function, args=args, keywords=[]):
                return convert_children(FunctionCall, ast.unparse(function), args)
            case ast.UnaryOp(op=unary, operand=operand) if type(unary) in _SYMBOLS:
                return convert_children(Operator, _SYMBOLS[type(unary)], [operand])
            case ast.BinOp(left, binary, right) | ast.Compare(left, [binary], [right]) if type(binary) in _SYMBOLS:
                return convert_children(Operator, _SYMBOLS[type(binary)], [left, right])
        raise ValueError(f"unsupported syntax `{ast.unparse(node)}` in the native template {template!r}")

    root = ast.parse(template.format(*placeholders), mode="eval").body
    return isinstance(root, ast.Call), convert_node(root)


# Traversal


def walk_tree(roots: Iterable[Statement | Expression]) -> Iterator[Statement | Expression]:
    """Yield `roots` and all their descendants, in no particular order."""
    stack = list(roots)
    while stack:
        yield (node := stack.pop())
        match node:
            case Name() | Literal():
                pass
            case Operator() | FunctionCall():
                stack += node.operands
            case Parenthesized() | Subscript() | Return():
                stack += node
            case Assign():
                stack += (node.target, node.value)
            case For():
                stack += (*node.limits, *node.body)
            case If():
                stack += (node.condition, *node.body)


def walk_statements(statements: Iterable[Statement]) -> Iterator[Statement]:
    """Yield `statements` and those nested in them: one for each printed line."""
    for statement in statements:
        yield statement
        if isinstance(statement, For | If):
            yield from walk_statements(statement.body)


def replace_calls(statements: Iterable[Statement], rule: Callable[[FunctionCall], Expression]) -> list[Statement]:
    """Copy `statements`, with `rule(call)` in place of each call whose value is used."""

    def copy_expressions(expressions: Iterable[Expression]) -> tuple[Expression, ...]:
        return tuple(map(copy_expression, expressions))

    def copy_access(access: Name | Subscript) -> Name | Subscript:
        return access if isinstance(access, Name) else Subscript(access.pointer, copy_expression(access.offset))

    def copy_expression(expression: Expression) -> Expression:
        match expression:
            case Literal():
                return expression
            case Name() | Subscript():
                return copy_access(expression)
            case Operator(symbol, operands):
                return Operator(symbol, copy_expressions(operands))
            case FunctionCall(function, operands):
                return rule(FunctionCall(function, copy_expressions(operands)))
            case Parenthesized(operand):
                return Parenthesized(copy_expression(operand))

    def copy_statement(statement: Statement) -> Statement:
        match statement:
            case Assign(target, value, symbol):
                return Assign(copy_access(target), copy_expression(value), symbol)
            case FunctionCall(function, operands):
                return FunctionCall(function, copy_expressions(operands))
            case For(variable, limits, body):
                return For(variable, copy_expressions(limits), replace_calls(body, rule))
            case If(condition, body):
                return If(copy_expression(condition), replace_calls(body, rule))
            case Return(value):
                return Return(copy_expression(value))

    return list(map(copy_statement, statements))


# Printing


def format_expression(expression: Expression) -> str:
    match expression:
        case Name():
            return expression.identifier
        case Parenthesized():
            return f"({format_expression(expression.operand)})"
        case Subscript():
            return f"{expression.pointer.identifier}[{format_expression(expression.offset)}]"
        case Literal():
            return repr(expression.value)
        case FunctionCall():
            return f"{expression.function}({', '.join(map(format_expression, expression.operands))})"
        case Operator(symbol, (left, right)):
            return f"{_format_operand(left, symbol)} {symbol} {_format_operand(right, symbol)}"
        case Operator(symbol, (operand,)):
            return f"{'not ' if symbol == 'not' else symbol}{_format_operand(operand, '')}"
    raise TypeError(f"cannot print the expression {expression!r}")


def _format_operand(operand: Expression, parent_symbol: str) -> str:
    """Parenthesize a nested operator, except a product in a sum, so that the source parses as the tree."""
    text = format_expression(operand)
    if isinstance(operand, Operator):
        return text if operand.symbol == "*" and parent_symbol in ("+", "-") else f"({text})"
    return f"({text})" if isinstance(operand, Literal) and text.startswith("-") else text


def _format_block(statements: Iterable[Statement], indent: str = "    ") -> Iterator[str]:
    for statement in statements:
        match statement:
            case Assign(target, value, symbol):
                yield f"{indent}{format_expression(target)} {symbol}= {format_expression(value)}"
            case FunctionCall():
                yield indent + format_expression(statement)
            case For(variable, limits, body):
                yield f"{indent}for {variable.identifier} in range({', '.join(map(format_expression, limits))}):"
                yield from _format_block(body, indent + "    ")
            case If(condition, body):
                yield f"{indent}if {format_expression(condition)}:"
                yield from _format_block(body, indent + "    ")
            case Return(value):
                yield f"{indent}return {format_expression(value)}"
            case _:
                raise TypeError(f"cannot print the statement {statement!r}")
