"""Finds the expressions of a function that need a check at run time, and the variables that they are computed from.

The analysis is flow-insensitive and stays within one function.
"""

import ast
import functools
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple

_CODE_TESTS = {("Lt", "0"), ("GtE", "0"), ("Eq", "-1"), ("NotEq", "-1"), ("Gt", "-1"), ("LtE", "-1")}
_ENTRY_PRESERVING_CALLS = frozenset(
    {"array", "asarray", "astype", "broadcast_to", "concatenate", "copy", "expand_dims", "flatten", "int", "list"}
    | {"ravel", "repeat", "reshape", "roll", "squeeze", "take", "tile", "to_numpy", "tolist", "transpose"}
)

_SCORING_METHODS = frozenset({"log_prob", "log_cdf", "log_sf", "logpdf", "logpmf", "logcdf", "logsf"})


class Check(NamedTuple):
    """`hook` is the method of `Hooks` that checks an expression, which is computed from `variables`."""

    hook: Literal["check_codes", "check_one_based_codes", "subtract_checking_shapes", "check_scored_shapes"]
    variables: tuple[str, ...]


class _DataFlow:
    """The assignments, loops and comparisons of one function."""

    def __init__(self, function: ast.AST) -> None:
        self.definitions: dict[str, list[ast.expr]] = {}
        self.compared_variables: set[str] = set()
        self.sign_tested_variables: set[str] = set()
        """The variables that the function compares with -1, or tests for being negative."""
        for node in ast.walk(function):
            match node:
                case ast.Assign(targets=targets, value=value):
                    for target in targets:
                        self._add_definition(target, value)
                case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                    self._add_loop_definition(target, value)
                case (
                    ast.NamedExpr(target=target, value=value) | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    self._add_definition(target, value)
                case ast.AugAssign(target=target, op=ast.Add(), value=value):
                    self._add_definition(target, ast.UnaryOp(ast.UAdd(), value))
                case ast.AugAssign(target=target, op=op, value=value):
                    self._add_definition(target, ast.BinOp(ast.Name(_format_variable(target)), op, value))
                case ast.Compare(left=left, ops=[op], comparators=[right]):
                    self.compared_variables |= {_format_variable(left), _format_variable(right)}
                    if (type(op).__name__, ast.unparse(right)) in _CODE_TESTS:
                        self.sign_tested_variables.add(_format_variable(left))

    def _add_definition(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._add_definition(*pair)
            case ast.Tuple(elts=targets) | ast.List(elts=targets), _:
                for element in targets:
                    self._add_definition(element, value)
            case _:
                self.definitions.setdefault(_format_variable(target), []).append(value)

    def _add_loop_definition(self, target: ast.expr, iterable: ast.expr) -> None:
        match target, iterable:
            case ast.Tuple(elts=targets), ast.Call(func=ast.Name(id="zip"), args=columns):
                for pair in zip(targets, columns, strict=False):
                    self._add_loop_definition(*pair)
            case ast.Tuple(elts=[_, item]), ast.Call(func=ast.Name(id="enumerate"), args=[items, *_]):
                self._add_loop_definition(item, items)
            case _:
                self._add_definition(target, iterable)

    def find_dependencies(self, root: ast.expr, *, through_arithmetic: bool) -> list[ast.expr]:
        """`root` and the expressions that its entries are copied from or, if `through_arithmetic`, computed from."""
        variables = set[str]()
        nodes = [root]
        for node in nodes:
            if (variable := _format_variable(node)) not in variables:
                variables.add(variable)
                nodes += self.definitions.get(variable, ())
            if (sources := _get_entry_sources(node)) is not None:
                nodes += sources
            elif through_arithmetic:
                nodes += [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
                nodes += [keyword.value for keyword in getattr(node, "keywords", ())]
        return nodes

    def iter_index_checks(self, index: ast.expr) -> Iterator[tuple[ast.expr, Check]]:
        for component in self._split_index(index):
            nodes = self.find_dependencies(component, through_arithmetic=True)
            is_handled = any(
                _is_negation(node) or _format_variable(node) in self.sign_tested_variables for node in nodes
            )
            if not is_handled and (variables := _get_variable_names(nodes)):
                yield component, Check("check_codes", variables)
            yield from self._iter_decrement_checks(component)

    def _split_index(self, index: ast.expr) -> list[ast.expr]:
        """The index of each axis, including the row and the column of a flattened index, `row * width + column`."""
        components = [index]
        for component in components:
            for node in self.definitions.get(component.id, ()) if isinstance(component, ast.Name) else [component]:
                components += [child for child in _get_index_components(node) if child not in components]
        return [node for node in components if not isinstance(node, ast.Starred | ast.Constant | ast.Slice | ast.Tuple)]

    def _iter_decrement_checks(self, index: ast.expr) -> Iterator[tuple[ast.expr, Check]]:
        """The expressions `codes - 1` that `index` is copied from, unless the function compares `index` or `codes`."""
        nodes = self.find_dependencies(index, through_arithmetic=False)
        for node in nodes:
            match node:
                case ast.BinOp(left=codes, op=ast.Sub(), right=ast.Constant(value=1)):
                    sources = self.find_dependencies(codes, through_arithmetic=False)
                    if self.compared_variables.isdisjoint(map(_format_variable, nodes + sources)):
                        yield index, Check("check_one_based_codes", _get_variable_names(sources))

    def iter_residual_checks(self, value: ast.expr) -> Iterator[tuple[ast.expr, Check]]:
        """The subtractions that an observed value or a log weight is computed from, unless they add an axis."""
        for node in self.find_dependencies(value, through_arithmetic=True):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
                sources = self.find_dependencies(node, through_arithmetic=True)
                if not any(map(_is_axis_insertion, sources)):
                    yield node, Check("subtract_checking_shapes", _get_variable_names(sources))

    def iter_scoring_checks(self, call: ast.Call) -> Iterator[tuple[ast.expr, Check]]:
        """The method of a `call` such as `distribution.log_prob(y)`, unless one of its operands adds an axis."""
        sources = self.find_dependencies(call, through_arithmetic=True)
        if not any(map(_is_axis_insertion, sources)):
            yield call.func, Check("check_scored_shapes", _get_variable_names(sources))


def _format_variable(node: ast.expr) -> str:
    """The same text for `df["group"]`, `df.group` and `df.group[i]`."""
    match node:
        case ast.Subscript(value=owner, slice=ast.Constant(value=str(name))) | ast.Attribute(value=owner, attr=name):
            return f"{_format_variable(owner)}.{name}"
        case ast.Subscript(value=owner):
            return _format_variable(owner)
    return ast.unparse(node)


def _get_variable_names(nodes: list[ast.expr]) -> tuple[str, ...]:
    return tuple(sorted({node.id for node in nodes if isinstance(node, ast.Name)}))


def _is_negation(node: ast.expr) -> bool:
    return isinstance(node, ast.UnaryOp | ast.BinOp) and isinstance(node.op, ast.USub | ast.Sub)


def _is_axis_insertion(node: ast.expr) -> bool:
    match node:
        case ast.Subscript(slice=ast.Tuple(elts=indices)):
            return any(ast.unparse(index).endswith(("None", "newaxis")) for index in indices)
    return False


def _is_numpy(node: ast.expr) -> bool:
    """Whether `node` is the numpy module or one of its attributes, such as `np.add`."""
    return _is_numpy(node.value) if isinstance(node, ast.Attribute) else ast.unparse(node) in ("np", "numpy")


def _get_entry_sources(node: ast.expr) -> list[ast.expr] | None:
    """The operands whose entries `node` selects or rearranges, or None if it computes new values."""
    match node:
        case ast.Attribute(attr="shape" | "size") | ast.Call(func=ast.Name(id="len")):
            return []
        case ast.Subscript(value=source) | ast.Attribute(value=source):
            return [source]
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return elements
        case ast.IfExp(body=body, orelse=orelse):
            return [body, orelse]
        case ast.Call(func=ast.Attribute(value=owner, attr="where"), args=[_, *branches]) if _is_numpy(owner):
            return branches
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=args) if name in _ENTRY_PRESERVING_CALLS:
            return args[:1] if _is_numpy(owner) else [owner]
        case ast.Call(func=ast.Name(id=name), args=args) if name in _ENTRY_PRESERVING_CALLS:
            return args[:1]
    return None


def _get_index_components(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.Tuple(elts=components) | ast.Call(func=ast.Attribute(attr="ix_"), args=components):
            return components
        case ast.BinOp(left=ast.BinOp(op=ast.Add()) as flattened, op=ast.Sub()):
            return _get_index_components(flattened)
        case (
            ast.BinOp(left=ast.BinOp(op=ast.Mult()) as product, op=ast.Add(), right=column)
            | ast.BinOp(left=column, op=ast.Add(), right=ast.BinOp(op=ast.Mult()) as product)
        ):
            return [product.left, product.right, column]
    return []


def iter_outer_functions(node: ast.AST) -> Iterator[ast.FunctionDef | ast.Lambda]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.FunctionDef | ast.Lambda) else iter_outer_functions(child)


def iter_checks(function: ast.AST) -> Iterator[tuple[ast.expr, Check]]:
    """Each expression of `function` that needs a check, with that check."""
    flow = _DataFlow(function)
    for node in ast.walk(function):
        match node:
            case ast.Subscript(slice=index):
                yield from flow.iter_index_checks(index)
            case ast.Call(func=ast.Attribute(attr="take" | "at", value=owner), args=[first, *rest]):
                yield from flow.iter_index_checks(rest[0] if _is_numpy(owner) and rest else first)
            case ast.Call(func=ast.Attribute(attr=name)) if name in _SCORING_METHODS:
                yield from flow.iter_scoring_checks(node)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in ("observe", "factor"):
                keywords = [keyword.value for keyword in node.keywords if keyword.arg in ("value", "log_weight")]
                for value in keywords or node.args[:3][-1:]:
                    yield from flow.iter_residual_checks(value)


@functools.lru_cache(maxsize=32)
def _parse_functions(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return list(iter_outer_functions(ast.parse(text)))
    except SyntaxError, ValueError, RecursionError:
        return []


@functools.lru_cache(maxsize=256)
def find_checks_at_line(text: str, line: int) -> frozenset[Check]:
    """The checks of the outermost functions of the module `text` that contain `line`, decorators included."""
    checks = set[Check]()
    for function in _parse_functions(text):
        first_line = min(node.lineno for node in (function, *getattr(function, "decorator_list", ())))
        if first_line <= line <= (function.end_lineno or line):
            try:
                checks.update(check for _, check in iter_checks(function))
            except RecursionError:  # `instrument_code` cannot instrument such a function either
                continue
    return frozenset(checks)
