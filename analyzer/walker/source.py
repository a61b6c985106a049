"""Finds the syntax tree of a function object, and verifies that it matches the function's bytecode."""

import ast
import dis
import functools
import sys
import threading
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from ...runtime.errors import Location
from ..expressions.tensor import UnsupportedError

Definition = cst.FunctionDef | cst.Lambda
MAX_SOURCE_BYTES = 2 * 10**6
_MAX_NESTING_DEPTH = 2500
_RECURSION_LIMIT = 15_000
_settings_lock = threading.RLock()


@contextmanager
def _raise_recursion_limit() -> Iterator[None]:
    """libcst uses a few stack frames per term of a sum. `_MAX_NESTING_DEPTH` bounds the number of terms."""
    with _settings_lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


@contextmanager
def _ignore_syntax_warnings() -> Iterator[None]:
    """Warning filters are process-wide. Without the lock, two threads could leave this filter installed."""
    with _settings_lock, warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        yield


def compile_source(text: str, file: str = "") -> tuple[ast.Module, types.CodeType]:
    with _ignore_syntax_warnings():
        code = compile(text, file, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return ast.parse(text, file), code


def _check_parser_limits(text: str, line_offset: int) -> None:
    """libcst's parser recurses in native code, where a stack overflow terminates the process."""
    if len(text) > MAX_SOURCE_BYTES:
        raise UnsupportedError(f"more than {MAX_SOURCE_BYTES:,} bytes of source")
    if len(text) <= _MAX_NESTING_DEPTH:
        return
    with _ignore_syntax_warnings():
        pending: list[tuple[ast.AST, int]] = [(ast.parse(text), 0)]
    while pending:
        node, depth = pending.pop()
        match node:  # these are flat in `ast` but nested in libcst
            case ast.BoolOp(values=operands):
                depth += len(operands)
            case ast.alias(name=str(name)) | ast.ImportFrom(module=str(name)):
                depth += 1 + name.count(".")
            case _:
                depth += 1
        if depth > _MAX_NESTING_DEPTH and (line := getattr(node, "lineno", None)):
            raise UnsupportedError(f"line {line + line_offset}, which is nested more than {_MAX_NESTING_DEPTH:,} deep")
        pending += ((child, depth) for child in ast.iter_child_nodes(node))


def iter_nodes[Node: cst.CSTNode](root: cst.CSTNode, *node_types: type[Node]) -> Iterator[Node]:
    """Yield the nodes of `node_types` in source order. `libcst.matchers` would recurse, and is slow to import."""
    pending = [root]
    while pending:
        if isinstance(node := pending.pop(), node_types):
            yield node
        pending += reversed(node.children)


def iter_statements(scope: cst.CSTNode, *, nested: bool) -> Iterator[cst.CSTNode]:
    """Yield the statements of `scope` at any depth, without visiting expressions.

    With `nested`, those inside its functions and classes are included.
    """
    for name in ("body", "handlers", "cases", "orelse", "finalbody"):
        children = getattr(scope, name, None)
        for child in children if isinstance(children, Sequence) else [children] if children else []:
            yield child
            if nested or not isinstance(child, cst.FunctionDef | cst.ClassDef):
                yield from iter_statements(child, nested=nested)


def _normalize_statements(text: str) -> str:
    """Rewrite the simple statements of `text` in a form that libcst accepts, preserving the line numbers."""
    lines = text.encode().split(b"\n")
    simple_statements = [
        node
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.stmt) and not {"body", "cases"} & {*node._fields}
    ]
    for node in sorted(simple_statements, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if isinstance(node, ast.AnnAssign):
            node.simple = 1
        first_line = node.lineno - 1
        last_line = (node.end_lineno or node.lineno) - 1
        line = (
            lines[first_line][: node.col_offset] + ast.unparse(node).encode() + lines[last_line][node.end_col_offset :]
        )
        lines[first_line : last_line + 1] = [line] + [b""] * (last_line - first_line)
    return b"\n".join(lines).decode()


@dataclass(frozen=True, eq=False)
class Source:
    """A parsed fragment of a file."""

    file: str
    module: cst.Module
    positions: Mapping[cst.CSTNode, CodeRange]
    line_offset: int
    _texts: dict[cst.CSTNode, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, file: str, text: str, line_offset: int = 0) -> Source:
        try:
            _check_parser_limits(text, line_offset)
            try:
                module = cst.parse_module(text)
            except cst.ParserSyntaxError, cst.CSTValidationError:
                module = cst.parse_module(_normalize_statements(text))
            with _raise_recursion_limit():
                # The public `resolve_placeholders` adds an idle pass over the tree, which doubles the time.
                positions: Any = PositionProvider()._gen(MetadataWrapper(module, unsafe_skip_copy=True))
        except cst.ParserSyntaxError as error:
            raise UnsupportedError(
                f"syntax near line {error.raw_line + line_offset} that libcst does not read"
            ) from None
        except cst.CSTValidationError, SyntaxError, RecursionError:
            raise UnsupportedError("source that libcst does not read") from None
        return cls(file, module, positions, line_offset)

    def get_location(self, node: cst.CSTNode) -> Location:
        return Location(self.file, self.positions[node].start.line + self.line_offset)

    def get_column(self, node: cst.CSTNode) -> int:
        return self.positions[node].start.column

    def get_text(self, node: cst.CSTNode) -> str:
        if node not in self._texts:
            with _raise_recursion_limit():
                code = self.module.code_for_node(node)
            if "#" in code and "\n" in code:
                for comment in iter_nodes(node, cst.Comment):
                    code = code.replace(comment.value + "\n", "\n", 1)
            self._texts[node] = " ".join(code.split())
        return self._texts[node]


def find_definition(code: types.CodeType, lines: list[str]) -> tuple[Definition, Source]:
    if not lines:
        raise UnsupportedError(f"`{code.co_name}`, whose source is not available")
    return _find_definition_cached(code, code.co_filename, "".join(lines))


@functools.lru_cache(maxsize=256)
def _find_definition_cached(code: types.CodeType, file: str, text: str) -> tuple[Definition, Source]:
    for node, candidate_code in _index_functions(text).get((code.co_name, code.co_firstlineno), []):
        if _summarize_bytecode(candidate_code, node) == _summarize_bytecode(code, node):
            segment = ast.get_source_segment(text, node)
            indent = text.split("\n")[node.lineno - 1][: node.col_offset]
            # A wrapper line lets an indented definition, or a lambda inside brackets, parse unchanged.
            if isinstance(node, ast.Lambda):
                source = Source.parse(file, f"(\n{segment})\n", node.lineno - 2)
                return next(iter_nodes(source.module, cst.Lambda)), source
            source = Source.parse(file, f"{'if 1:' if indent else ''}\n{indent}{segment}\n", node.lineno - 2)
            return next(iter_nodes(source.module, cst.FunctionDef)), source
    raise UnsupportedError(f"`{code.co_name}`, whose file has changed since it was imported")


_Candidates = dict[tuple[str, int], list[tuple[ast.FunctionDef | ast.Lambda, types.CodeType]]]


@functools.lru_cache(maxsize=32)
def _index_functions(text: str) -> _Candidates:
    """Return the functions of `text` by name and first line, each with the code object that it compiles to."""
    try:
        with _raise_recursion_limit():
            tree, module_code = compile_source(text)
    except SyntaxError, ValueError, RecursionError:
        return {}
    codes: dict[tuple[str, int], list[types.CodeType]] = {}
    for code in iter_code_objects(module_code):
        codes.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    candidates: _Candidates = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first_line = min(
                [node, *getattr(node, "decorator_list", [])], key=lambda candidate: candidate.lineno
            ).lineno
            key = getattr(node, "name", "<lambda>"), first_line
            matching_codes = [
                code for code in codes.get(key, []) if len(codes[key]) == 1 or _is_inside_node(code, node)
            ]
            candidates.setdefault(key, []).extend((node, code) for code in matching_codes[:1])
    return candidates


def _is_inside_node(code: types.CodeType, node: ast.FunctionDef | ast.Lambda) -> bool:
    """Distinguish the lambdas of one line by the source positions of their instructions."""
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
    first = (node.lineno, node.col_offset)
    last = (node.end_lineno or 0, node.end_col_offset or 0)
    return all(first < start < last for start in starts)


def iter_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iter_code_objects(constant)


def _summarize_bytecode(code: types.CodeType, node: ast.AST) -> list[object]:
    """Return the names, constants and operators of `code`, in order.

    The exact instructions depend on how the file was compiled: notebooks compile cell by cell, and test runners rewrite
    `assert`.
    """
    assert_lines = {
        line
        for child in ast.walk(node)
        if isinstance(child, ast.Assert)
        for line in range(child.lineno, (child.end_lineno or 0) + 1)
    }
    significant_opcodes = {
        *dis.hasconst,
        *dis.hasname,
        *dis.hasfree,
        *dis.hascompare,
        *map(dis.opmap.get, ("BINARY_OP", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")),
    }
    return [
        instruction.opname if instruction.opname.startswith("UNARY") else repr(instruction.argval)
        for inner_code in iter_code_objects(code)
        for instruction in dis.get_instructions(inner_code)
        if (
            instruction.opcode in significant_opcodes
            or instruction.opname.startswith("UNARY")
            or (instruction.opcode in dis.haslocal and instruction.opname != "MAKE_CELL")
        )
        and not isinstance(instruction.argval, types.CodeType | frozenset | None)
        and instruction.positions
        and instruction.positions.lineno not in assert_lines
    ]
