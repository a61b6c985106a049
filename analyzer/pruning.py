"""Blanks the top-level statements that no model depends on, such as a notebook's sampling and plotting code."""

import ast
import builtins
import itertools
from collections.abc import Iterator

from .discovery import SCOPE_NODE_TYPES, ModuleIndex, find_local_names
from .walker import purity

_NON_MUTATING_PACKAGES = frozenset(
    {"numpy", "scipy", "pandas", "jax", "torch", "matplotlib", "seaborn", "arviz", "numpyro", "pyro", "pymc", "pymc3"}
)


def _find_names(node: ast.AST, context: type[ast.expr_context] = ast.Load) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name) and isinstance(child.ctx, context)}


def _find_aliased_names(node: ast.AST) -> set[str]:
    """Return the variables whose objects the value of `node` may alias, belong to or contain."""
    match node:
        case ast.Name():
            return {node.id}
        case ast.Attribute() | ast.Subscript() | ast.Starred():
            return _find_aliased_names(node.value)
        case ast.List() | ast.Tuple() | ast.Dict() | ast.IfExp():
            return set().union(*map(_find_aliased_names, ast.iter_child_nodes(node)))
    return set()


class _Statement:
    def __init__(self, node: ast.stmt, module_index: ModuleIndex) -> None:
        self.node = node
        descendants = list(ast.walk(node))
        definitions = [child for child in descendants if isinstance(child, (*SCOPE_NODE_TYPES, ast.Lambda))]
        local_names = find_local_names(node) if isinstance(node, ast.FunctionDef) else set()
        self.read_names = _find_names(node) - local_names
        self.deferred_reads = self.read_names if definitions else set()
        """The globals that a function reads when it is called, rather than when it is defined."""
        self.mutated_names = (
            set().union(*(names for child in descendants for names in _iter_mutated_names(child, module_index)))
            - local_names
        )
        self.assigned_names = (
            {node.name}
            if isinstance(node, SCOPE_NODE_TYPES)
            else _find_names(node, ast.Store) | _find_names(node, ast.Del)
        )
        self.assigned_names |= {child.name for child in definitions if not isinstance(child, ast.Lambda)}
        self.killed_names = (
            self.assigned_names if isinstance(node, ast.Assign) and not _has_inner_binding(descendants) else set()
        )
        has_import = not isinstance(node, SCOPE_NODE_TYPES) and any(
            isinstance(child, ast.Import | ast.ImportFrom) for child in descendants
        )
        self.is_required = has_import or any(map(module_index.may_add_sites, descendants))


def _has_inner_binding(descendants: list[ast.AST]) -> bool:
    return any(isinstance(child, ast.comprehension | ast.NamedExpr) for child in descendants)


def _iter_mutated_names(node: ast.AST, module_index: ModuleIndex) -> Iterator[set[str]]:
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            yield _find_aliased_names(node.value)
        case ast.AugAssign():
            yield _find_aliased_names(node.target)
        case ast.Call(func=function):
            qualified_name = module_index.get_qualified_name(function)
            name = getattr(function, "attr", getattr(function, "id", ""))
            is_mutating = name in (*purity.IN_PLACE_FUNCTION_NAMES, "shuffle", "setattr") or any(
                keyword.arg == "out" for keyword in node.keywords
            )
            is_method = isinstance(function, ast.Attribute) and qualified_name.startswith(".")
            if is_method and (
                name in purity.CONTAINER_METHODS or name.endswith("_") or name.startswith(("add", "set"))
            ):
                yield _find_aliased_names(function)
            is_known = (
                is_method or hasattr(builtins, name) or qualified_name.partition(".")[0] in _NON_MUTATING_PACKAGES
            )
            if is_mutating or not is_known:
                yield from map(_find_aliased_names, (*node.args, *(keyword.value for keyword in node.keywords)))


def prune_source(text: str, module_index: ModuleIndex) -> str:
    """Return `text` with the statements that cannot affect its models blanked. Line numbers are preserved."""
    statements = [_Statement(node, module_index) for node in module_index.tree.body]
    for previous, following in itertools.pairwise(statements):
        if previous.node.end_lineno == following.node.lineno:  # Only entire lines can be blanked.
            previous.is_required = following.is_required = True
    aliases: dict[str, set[str]] = {}
    for node in module_index.nodes:
        if isinstance(node, ast.Assign | ast.For):
            value, targets = (node.value, node.targets) if isinstance(node, ast.Assign) else (node.iter, [node.target])
            for name in set().union(*map(_find_aliased_names, targets)):
                aliases.setdefault(name, set()).update(_find_aliased_names(value))
    effects = {
        statement.node.name: statement.mutated_names
        for statement in statements
        if isinstance(statement.node, SCOPE_NODE_TYPES)
    }
    for statement in statements:
        statement.mutated_names = (
            set()
            if isinstance(statement.node, SCOPE_NODE_TYPES)
            else _compute_mutation_closure(statement, aliases, effects)
        )
    always_live_names: set[str] = set()
    while (
        not (
            deferred_names := set().union(
                *(statement.deferred_reads for statement in _iter_live_statements(statements, always_live_names))
            )
        )
        <= always_live_names
    ):
        always_live_names |= deferred_names
    live_statements = set(_iter_live_statements(statements, always_live_names))
    dropped_lines = {
        line_number
        for statement in statements
        if statement not in live_statements
        for line_number in _get_line_range(statement.node)
    }
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return "\n".join("" if line_number in dropped_lines else line for line_number, line in enumerate(lines, 1))


def _compute_mutation_closure(
    statement: _Statement, aliases: dict[str, set[str]], effects: dict[str, set[str]]
) -> set[str]:
    """Return every name that `statement` may mutate, including through called functions (`effects`) and `aliases`."""
    mutated_names = statement.mutated_names.union(*(effects.get(name, ()) for name in statement.read_names))
    while new_names := set().union(*(aliases.get(name, ()) for name in mutated_names)) - mutated_names:
        mutated_names |= new_names
    return mutated_names


def _iter_live_statements(statements: list[_Statement], always_live_names: set[str]) -> Iterator[_Statement]:
    """Yield the required `statements` in reverse order, by backward liveness analysis."""
    live_names = set(always_live_names)
    for statement in reversed(statements):
        if statement.is_required or not live_names.isdisjoint(statement.assigned_names | statement.mutated_names):
            live_names = (
                (live_names - statement.killed_names)
                | statement.read_names
                | statement.mutated_names
                | always_live_names
            )
            yield statement


def _get_line_range(node: ast.stmt) -> range:
    first = min(child.lineno for child in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or first) + 1)
