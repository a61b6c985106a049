"""Formats expressions as readable formulas."""

from collections.abc import Mapping, Sequence

from .nodes import (
    ITEM,
    ONE_OF,
    Apply,
    Call,
    Const,
    Data,
    Expr,
    Gather,
    Index,
    Leaf,
    MaterializedArray,
    OpaqueExpr,
    Reduce,
    ScanOutput,
)

_INFIX = {
    **{"logical_or": ("or", 1), "logical_and": ("and", 2)},
    **{"less": ("<", 3), "less_equal": ("<=", 3), "equal": ("==", 3), "add": ("+", 4), "subtract": ("-", 4)},
    **{"multiply": ("*", 5), "times": ("*", 5), "divide": ("/", 5), "floor_divide": ("//", 5), "remainder": ("%", 5)},
    **{"matmul": ("@", 5), "dot": ("@", 5), "power": ("**", 7)},
}
_DISPLAY_NAMES: dict[object, object] = {"()": "", ONE_OF: "one_of", "…": "unknown"}
PRODUCT_PRECEDENCE = 5
_MAX_NODE_COUNT = 60
"""A shared node is printed once for each use, so a formula is truncated after this many nodes."""


def format_expression(node: Expr, data_names: Mapping[int, str] | None = None, outer_precedence: int = 0) -> str:
    """Format `node`, in parentheses if its operator binds less tightly than `outer_precedence`.

    `data_names` maps the `id` of each data array to its variable name.
    """
    return _Printer(data_names or {}).format_node(node, outer_precedence)


Expr.formatter = format_expression


def _is_product(node: Expr) -> bool:
    return isinstance(node, Apply) and node.detail.name in ("multiply", "times", "divide")


class _Printer:
    def __init__(self, data_names: Mapping[int, str]) -> None:
        self.data_names = data_names
        self.remaining_node_count = _MAX_NODE_COUNT

    def format_list(self, args: Sequence[Expr]) -> str:
        return ", ".join(self.format_node(arg, 0) for arg in args[:6]) + (", …" if len(args) > 6 else "")

    def format_node(self, node: Expr, outer_precedence: int) -> str:
        self.remaining_node_count -= 1
        if self.remaining_node_count < 0 and node.args:
            return "…"
        name = (
            node.detail.name
            if isinstance(node, Apply | Call)
            else node.detail
            if isinstance(node, OpaqueExpr)
            else None
        )
        if name in _INFIX and len(node.args) == 2:
            return self._format_infix(node, *_INFIX[str(name)], outer_precedence)
        is_cast = name == "to_float" or (name == "to_int" and node.is_opaque)
        if is_cast or (name == ONE_OF and len(node.args) == 1):
            return self.format_node(node.args[0], outer_precedence)
        if name in ("minimum", "maximum") and node.kind == "int" and isinstance(node.args[1], Const):
            return self.format_node(node.args[0], outer_precedence)  # A clamp, which affects only unused elements.
        match node:
            case Const():
                return f"{node.detail:g}" if isinstance(node.detail, float) else str(node.detail)
            case Index():
                return node.detail.name if node.detail.equals_loop_variable else f"#{node.detail.name}"
            case ScanOutput():
                return node.detail.name
            case Leaf():
                return node.name
            case Data():
                return self.data_names.get(id(node.detail), "data")
            case Gather():
                is_entire_array = (
                    all(isinstance(i, Index) and i.detail.is_dimension for i in node.indices) and len(node.indices) < 2
                )
                return self.format_node(node.array, 8) + (
                    "" if is_entire_array else f"[{self.format_list(node.indices)}]"
                )
            case Reduce():
                axis_names = ", ".join(sorted(axis.name for axis in node.detail[1]))
                return f"{node.detail[0]}({self.format_list(node.args)} for {axis_names})"
            case MaterializedArray():
                return f"[{self.format_list(node.args)} for {', '.join(axis.name for axis in node.detail)}]"
        if name in ("negative", "logical_not"):
            symbol, precedence = ("-", 6) if name == "negative" else ("not ", 2)
            text = symbol + self.format_node(node.args[0], PRODUCT_PRECEDENCE if _is_product(node.args[0]) else 6)
            return f"({text})" if precedence < outer_precedence else text
        if name == ITEM:
            key = node.args[1]
            keys = key.args if isinstance(key, OpaqueExpr) and key.detail == "()" else [key]
            return f"{self.format_node(node.args[0], 8)}[{self.format_list(keys)}]"
        if name == ":":
            return ":".join(
                "" if endpoint.detail == "None" else self.format_node(endpoint, 0) for endpoint in node.args
            ).removesuffix(":")
        if isinstance(name, str) and name.startswith(".") and node.args:
            return self.format_node(node.args[0], 8) + name
        display_name = type(node).__name__.lower() if name is None else _DISPLAY_NAMES.get(name, name)
        return f"{display_name}({self.format_list(node.args)})" if node.args else str(display_name)

    def _format_infix(self, node: Expr, symbol: str, precedence: int, outer_precedence: int) -> str:
        left, right = node.args
        if symbol == "+" and isinstance(right, Const) and right.detail < 0:
            symbol = "-"
            right = Const(-right.detail)
        left_precedence = precedence + (symbol == "**" or precedence == 3)
        text = f"{self.format_node(left, left_precedence)} {symbol} {self.format_node(right, precedence + 1)}"
        return f"({text})" if precedence < outer_precedence else text
