"""Identifies the functions of a file that are models of another library, from the names that they call.

It uses the `ast` module, which parses much faster than libcst, so a file without models is cheap to skip.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from .dialects import get_model_library
from .libraries import PACKAGES, Library

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
SCOPE_NODE_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MODEL_NAME_PATTERN = re.compile(r"(?!(test|run|fit|train|make|build|get|plot|check)_)(\w*_)?(model|guide)\w*")
_JAX_TRANSFORM_PATTERN = re.compile(r"jax\.(lax\.|vmap|pmap)")
_INFERENCE_API_PATTERN = re.compile(r"pyro\b.*\.(infer\b|render_model|einstein|nested_sampling)")


@dataclass(eq=False)
class FunctionDefinition:
    node: FunctionNode
    enclosing_scopes: tuple[FunctionNode | ast.ClassDef, ...]
    """The enclosing functions and classes, outermost first."""
    library: Library | None = None
    """The library of its sites or, if it has none, of the functions that it calls."""
    has_sites: bool = False
    creates_pymc_model: bool = False
    """Whether it calls `pm.Model`."""
    called_names: set[str] = field(default_factory=set)
    """The unqualified name of each callee."""
    transformed_names: set[str] = field(default_factory=set)
    """The unqualified name of each function that it passes to a JAX transformation."""

    @property
    def name(self) -> str:
        return ".".join(node.name for node in (*self.enclosing_scopes, self.node))

    @property
    def inputs(self) -> list[str]:
        signature = self.node.args
        return [argument.arg for argument in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs)]

    @cached_property
    def unused_inputs(self) -> tuple[str, ...]:
        used_names = {
            node.id for statement in self.node.body for node in ast.walk(statement) if isinstance(node, ast.Name)
        }
        return (
            ()
            if used_names & {"locals", "vars", "eval"}
            else tuple(name for name in self.inputs if name not in used_names)
        )


def _iter_scope_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes in the body of `scope`, including nested definitions but not their bodies."""
    pending: list[ast.AST] = list(getattr(scope, "body", ()))[::-1]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, SCOPE_NODE_TYPES):
            pending += list(ast.iter_child_nodes(node))[::-1]


def find_local_names(scope: ast.AST) -> set[str]:
    """Return the local variables of `scope`, except those that a definition or an import binds."""
    assigned_names = {
        node.id
        for node in _iter_scope_nodes(scope)
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
    }
    return assigned_names | {
        node.arg for node in ast.walk(getattr(scope, "args", ast.Pass())) if isinstance(node, ast.arg)
    }


def _get_unqualified_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _is_variant_pair(first: FunctionDefinition, second: FunctionDefinition) -> bool:
    """Return whether two functions have the same inputs and numbered names, such as `model_1` and `model_2`."""
    stems = {re.sub(r"\d+", "", definition.node.name) for definition in (first, second)}
    return len(stems) == 1 and first.node.name != second.node.name and first.inputs == second.inputs


class ModuleIndex:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.nodes = list(ast.walk(tree))
        self._imported_names: dict[str, str] = {}
        self._star_imported_modules: list[str] = []
        for node in self.nodes:
            self._record_import(node)
        self.definitions = list(self._iter_definitions(tree, ()))
        self.has_top_level_pymc_model = any(self._is_pymc_model_call(node) for node in _iter_scope_nodes(tree))
        """Whether module-level code creates a PyMC model."""
        names_with_sites = {candidate.node.name for candidate in self.definitions if candidate.has_sites}
        for definition in self.definitions:
            definition.has_sites |= not names_with_sites.isdisjoint(definition.transformed_names)
        while resolved := [
            (candidate, library)
            for candidate in self.definitions
            if not candidate.library and (library := self._get_callee_library(candidate))
        ]:
            for definition, library in resolved:
                definition.library = library

    def _record_import(self, node: ast.AST) -> None:
        match node:
            case ast.Import():
                for alias in node.names:
                    module_name = alias.name if alias.asname else alias.name.partition(".")[0]
                    self._imported_names[alias.asname or module_name] = module_name
            case ast.ImportFrom(module=str(module), level=0):
                self._star_imported_modules += [module for alias in node.names if alias.name == "*"]
                self._imported_names |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in node.names}
            case ast.Assign(targets=[ast.Name() as name], value=ast.Attribute() as value):
                if (qualified_name := self.get_qualified_name(value)).partition(".")[0] in PACKAGES:
                    self._imported_names[name.id] = qualified_name

    def get_qualified_name(self, node: ast.AST) -> str:
        suffix = ""
        while isinstance(node, ast.Attribute):
            suffix = f".{node.attr}{suffix}"
            node = node.value
        if not isinstance(node, ast.Name):
            return suffix
        star_imports = (
            qualified_name
            for module_name in self._star_imported_modules
            if get_model_library(qualified_name := f"{module_name}.{node.id}")
        )
        return (self._imported_names.get(node.id) or next(star_imports, "")) + suffix

    def _is_pymc_model_call(self, node: ast.AST) -> bool:
        qualified_name = self.get_qualified_name(node.func) if isinstance(node, ast.Call) else ""
        return qualified_name.endswith(".Model") and get_model_library(qualified_name) == "pymc"

    def _get_call_library(self, call: ast.Call) -> Library | None:
        library = get_model_library(self.get_qualified_name(call.func))
        if library != "pymc" or self._is_pymc_model_call(call):
            return library
        name_argument = next(
            iter([*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "name")]), None
        )
        return None if name_argument is None or isinstance(name_argument, ast.List) else library  # E.g. `pm.NUTS([x])`.

    def may_add_sites(self, node: ast.AST) -> bool:
        """Return whether `node` is a function with sites, creates a PyMC model, or may re-enter one."""
        if isinstance(node, ast.With):
            return self.library == "pymc" and any(not isinstance(item.context_expr, ast.Call) for item in node.items)
        return self._is_pymc_model_call(node) or node in self._nodes_with_sites

    @cached_property
    def _nodes_with_sites(self) -> set[ast.AST]:
        return {definition.node for definition in self.definitions if definition.has_sites or self.is_model(definition)}

    def _iter_definitions(
        self, scope: ast.AST, enclosing_scopes: tuple[FunctionNode | ast.ClassDef, ...]
    ) -> Iterator[FunctionDefinition]:
        nodes = list(_iter_scope_nodes(scope))
        if isinstance(scope, FunctionNode):
            calls = [node for node in nodes if isinstance(node, ast.Call)]
            library = next(filter(None, map(self._get_call_library, calls)), None)
            called_names = {_get_unqualified_name(call.func) for call in calls}
            transformed_names = {
                _get_unqualified_name(argument)
                for call in calls
                if _JAX_TRANSFORM_PATTERN.match(self.get_qualified_name(call.func))
                for argument in call.args
            }
            creates_model = any(map(self._is_pymc_model_call, calls))
            yield FunctionDefinition(
                scope,
                enclosing_scopes,
                library,
                bool(library),
                creates_model,
                called_names | transformed_names,
                transformed_names,
            )
        for node in nodes:
            if isinstance(node, SCOPE_NODE_TYPES):
                yield from self._iter_definitions(
                    node, (*enclosing_scopes, scope) if isinstance(scope, SCOPE_NODE_TYPES) else ()
                )

    def _get_callee_library(self, caller: FunctionDefinition) -> Library | None:
        """Return the library of a submodel that `caller` calls.

        A callee that creates a PyMC model is not a submodel.
        """
        submodels = (callee for callee in self.definitions if callee.library and not callee.creates_pymc_model)
        return next((callee.library for callee in submodels if callee.node.name in caller.called_names), None)

    @cached_property
    def library(self) -> Library | None:
        """The library whose array semantics apply at module level. None if the file has no foreign model."""
        return (
            "pymc"
            if self.has_top_level_pymc_model
            else next((definition.library for definition in self.definitions if definition.library), None)
        )

    @cached_property
    def uses_sitegraph(self) -> bool:
        return any(qualified_name.partition(".")[0] == "sitegraph" for qualified_name in self._imported_names.values())

    @cached_property
    def inference_argument_names(self) -> set[str]:
        """The names that are passed to a library's inference API, such as the model argument of a sampler."""
        calls = [
            node
            for node in self.nodes
            if isinstance(node, ast.Call) and _INFERENCE_API_PATTERN.search(self.get_qualified_name(node.func))
        ]
        keyword_values = [
            argument.value for call in calls for argument in call.keywords if argument.arg in ("model", "guide")
        ]
        return set(
            map(_get_unqualified_name, (*keyword_values, *(argument for call in calls for argument in call.args[:2])))
        )

    def is_model(self, definition: FunctionDefinition) -> bool:
        """Return whether `definition` may be a model.

        A function without sites of its own may be a driver script, so it must be named or used as a model.
        """
        name = definition.node.name
        enclosing_models = [
            other for other in self.definitions if other.node in definition.enclosing_scopes and other.has_sites
        ]
        has_model_name = name in self.inference_argument_names or bool(_MODEL_NAME_PATTERN.fullmatch(name))
        return definition.library is not None and not enclosing_models and (definition.has_sites or has_model_name)

    def is_guide(self, definition: FunctionDefinition) -> bool:
        return "guide" in definition.name.lower() or definition.node.name in self._guide_names

    @cached_property
    def _guide_names(self) -> set[str]:
        calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        keyword_values = [argument.value for call in calls for argument in call.keywords if argument.arg == "guide"]
        positional_values = [
            argument
            for call in calls
            if _get_unqualified_name(call.func) in ("SVI", "CSIS")
            for argument in call.args[1:2]
        ]
        return set(map(_get_unqualified_name, (*keyword_values, *positional_values)))

    def find_unused_inputs(self, definition: FunctionDefinition) -> tuple[str, ...]:
        """Return the unused inputs of `definition`, except those that a guide, a variant or a base class requires."""
        bases = [
            base
            for scope in definition.enclosing_scopes[-1:]
            if isinstance(scope, ast.ClassDef)
            for base in scope.bases
        ]
        if any(_get_unqualified_name(base) not in ("object", "Module", "PyroModule") for base in bases):
            return ()
        related_definitions = [
            other
            for other in self.definitions
            if (other.library and self.is_guide(other)) or _is_variant_pair(other, definition)
        ]
        used_names = {name for other in related_definitions for name in other.inputs if name not in other.unused_inputs}
        return tuple(name for name in definition.unused_inputs if name not in used_names)

    def find_first_use_line(self, definition: FunctionDefinition) -> float:
        """Return the line where module-level code first uses or redefines `definition`, or infinity.

        A notebook may reassign the globals that it reads after that line.
        """
        outermost = (*definition.enclosing_scopes, definition.node)[0]
        for statement in self.tree.body:
            if statement.lineno > outermost.lineno:
                nodes = [statement] if isinstance(statement, SCOPE_NODE_TYPES) else ast.walk(statement)
                if any(getattr(node, "id", getattr(node, "name", None)) == outermost.name for node in nodes):
                    return statement.lineno
        return float("inf")

    @cached_property
    def sets_data(self) -> bool:
        return any(_get_unqualified_name(node) in ("set_data", "set_value") for node in self.nodes)

    @cached_property
    def mutated_globals(self) -> set[str]:
        return {name for node in self.nodes if isinstance(node, ast.Global) for name in node.names}

    @cached_property
    def mutated_attributes(self) -> set[str]:
        """The attributes that are assigned or mutated outside any `__init__`."""
        initializer_node_ids = {
            id(node)
            for definition in self.definitions
            if definition.node.name == "__init__"
            for node in ast.walk(definition.node)
        }
        changed = set()
        for node in (node for node in self.nodes if id(node) not in initializer_node_ids):
            match node:
                case (
                    ast.Attribute(attr=name, ctx=ast.Store())
                    | ast.Subscript(value=ast.Attribute(attr=name), ctx=ast.Store())
                    | ast.Attribute(value=ast.Attribute(attr=name), attr="append" | "extend" | "update" | "add")
                ):
                    changed.add(name)
        return changed
