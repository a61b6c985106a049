"""Imports. A source-only walk imports only allow-listed libraries, and parses the user's modules as text."""

import ast
import functools
import importlib
import inspect
import sys
import tokenize
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import libcst as cst
from libcst.helpers import get_full_name_for_node

from ...runtime.errors import Error, Location
from ..expressions import algebra, scipy_rules
from ..expressions.nodes import OpaqueExpr
from ..expressions.tensor import OpaqueValue, UnsupportedError
from . import resource_limits
from .abstract_values import SYMBOLIC_TYPES, UNBOUND, Closure, Frame
from .classes import SourceDefinedObject
from .heap import Heap
from .interpreter import ExternalName, ForeignObject, Walker, register_visitor
from .records import WalkRecords
from .rng_calls import RngLabel, get_rng_label
from .source import MAX_SOURCE_BYTES, Source, compile_source, iter_nodes, iter_statements

_IMPORTABLE_MODULES = frozenset(
    {"math", "numpy", "numpy.linalg", "numpy.random", "scipy.special", "scipy.linalg", "sitegraph", "sitegraph.dist"}
    | {
        "collections",
        "contextlib",
        "dataclasses",
        "functools",
        "itertools",
        "operator",
        "random",
        "types",
        "typing",
        "warnings",
    }
)
_MAX_MODULE_COUNT = 50
_MAX_SCRIPT_STATEMENT_STEPS = 100
"""The step limit of each top-level statement around another library's models, most of which are unrelated to them."""


def read_source(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise Error(f"{path}: the file is larger than {MAX_SOURCE_BYTES:,} bytes")
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise Error(f"{path}: cannot read the file: {getattr(error, 'strerror', None) or error}") from None


def check_syntax(file: str, text: str) -> ast.Module:
    """Check `text` with Python's compiler, because libcst accepts a slightly different grammar."""
    if len(text) > MAX_SOURCE_BYTES:
        raise Error(f"{file}: there are more than {MAX_SOURCE_BYTES:,} bytes of source")
    try:
        return compile_source(text, file)[0]
    except SyntaxError as error:
        excerpt = f"\n  {error.lineno} | {error.text.strip()[:200]}" if error.text else ""
        raise Error(f"{Location(file, error.lineno or 1)}: syntax error: {error.msg}{excerpt}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise Error(f"{file}: cannot parse the file: {error}") from None


class ModuleWalk(NamedTuple):
    module: types.ModuleType
    records: WalkRecords
    history: list[tuple[int, str, Any]]
    """Each assignment to a global: the line of its top-level statement, the name and the value."""


def run_module(
    walker: Walker, name: str, file: str, text: str, initial_globals: Mapping[str, Any] | None = None
) -> ModuleWalk:
    """Walk the top level of a module. `text` must have passed `check_syntax`."""
    try:
        source = Source.parse(file, text)
    except UnsupportedError as error:
        raise Error(f"{file}: cannot follow {error}") from None
    module = types.ModuleType(name)
    vars(module).update(initial_globals or {})
    if walker.dialect and name == "__model__":  # a script's models, and their data, are often under `if __name__ == …`
        module.__name__ = "__main__"
    walker.registry.lines_by_file[file] = text.split("\n")
    frame = walker.registry.frames_by_file[file] = Frame(source, None, vars(module), is_module=True)
    walker.registry.modules_by_file[file] = module
    budget = resource_limits.Budget(walker.budget.max_step_count // 10 + len(source.module.body))
    start_serial = budget.start_serial
    module_walk = ModuleWalk(module, WalkRecords(), [])
    model_count = len(walker.registry.models)
    with walker.isolate_state(frame, budget, module_walk.records):
        for statement in source.module.body:
            walker.guard = algebra.TRUE
            if walker.dialect and any(
                isinstance(node, cst.With) for node in (statement, *iter_statements(statement, nested=False))
            ):
                walker.budget.reset_counters()  # it may be a model
                walker.budget.max_step_count = resource_limits.MAX_SOURCE_STEP_COUNT
            elif walker.dialect:
                walker.budget.reset_counters()
                walker.budget.max_step_count = _MAX_SCRIPT_STATEMENT_STEPS
            walker.walk_path(functools.partial(walker.run_statements, [statement]))
            module_walk.history.extend(
                (source.get_location(statement).line, *binding) for binding in _publish_globals(walker, vars(module))
            )
        _commit_writes(walker.heap, start_serial, module_walk)
    if name != "__model__":  # the models of an imported module are not models of the analyzed file
        del walker.registry.models[model_count:]
    return module_walk


def _publish_globals(walker: Walker, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Move the module's variables from the heap, which branches and loops copy, to `namespace`, and yield them."""
    heap = walker.heap
    for key in [key for key in heap.slots if key[0] == id(namespace)]:
        name = str(key[1])
        value = heap.slots.pop(key)
        if value is UNBOUND:
            namespace.pop(name, None)
        else:
            namespace[name] = (
                _create_named_opaque(name, value) if walker.dialect and _is_unknown_data(heap, value) else value
            )
            yield name, namespace[name]
    for key, contents in list(heap.slots.items()) if walker.dialect else ():
        if _is_unknown_data(heap, heap.owners[key[0]]) and not heap.collect_dependencies(contents).depends_on_latent:
            del heap.slots[key]


def _is_unknown_data(heap: Heap, value: Any) -> bool:
    """The derivation of such a value is irrelevant to the models, and would grow with the length of the script."""
    return type(value) is OpaqueValue and not heap.collect_dependencies(value).depends_on_latent


def _create_named_opaque(name: str, value: Any) -> OpaqueValue:
    held_values = value.referents if isinstance(value, OpaqueValue) else ()
    label = RngLabel(is_seeded=False) if get_rng_label(value) else name
    return OpaqueValue(OpaqueExpr(label), [reference for reference in held_values if isinstance(reference, Closure)])


def _commit_writes(heap: Heap, start_serial: int, module_walk: ModuleWalk) -> None:
    """Apply the writes in `heap` to the objects created since `start_serial`. Other written objects become opaque."""
    uncommitted_ids = set()
    for (identity, name), value in heap.slots.items():
        owner = heap.owners[identity]
        if isinstance(owner, Frame) and name:
            owner.closure = {**owner.closure, name: value}
        elif name and (
            isinstance(owner, SourceDefinedObject)
            or (inspect.isclass(owner) and issubclass(owner, SourceDefinedObject))
        ):
            setattr(owner, name, value) if not name.startswith("__") else uncommitted_ids.add(identity)
        elif (
            not name
            and heap.is_created_after(owner, start_serial)
            and type(owner) is type(value)
            and isinstance(owner, list | dict)
        ):
            owner.clear()
            owner.extend(value) if isinstance(owner, list) else owner.update(value)
        else:
            uncommitted_ids.add(identity)

    def get_committed_value(name: str, value: Any) -> Any:
        if isinstance(value, ForeignObject) and not value.body.depends_on_latent:
            return value
        is_uncommitted = isinstance(value, SYMBOLIC_TYPES) or any(
            id(reached) in uncommitted_ids for reached in heap.iter_reachable(value)
        )
        return _create_named_opaque(name, value) if is_uncommitted else value

    vars(module_walk.module).update(
        {name: get_committed_value(name, value) for name, value in vars(module_walk.module).items()}
    )
    module_walk.history[:] = [
        (line, name, get_committed_value(name, value)) for line, name, value in module_walk.history
    ]


def _find_user_file(importer: str, dotted_name: str, level: int) -> Path | None:
    if not Path(importer).is_file():
        return None
    directories = list(Path(importer).absolute().parents)
    # Search the file's directory, as for a script, the parent of its outermost package, and the working directory.
    package_parents = [directory for directory in directories if not (directory / "__init__.py").is_file()][:1]
    for root in directories[level - 1 : level] if level else [directories[0], *package_parents, Path.cwd()]:
        path = root.joinpath(*dotted_name.split("."))
        for candidate in (path / "__init__.py", path.parent / f"{path.name}.py"):
            if candidate.is_file():
                return candidate
    return None


def _load_module(walker: Walker, importer: str, dotted_name: str, level: int) -> types.ModuleType | None:
    if not level and dotted_name in _IMPORTABLE_MODULES:
        module = importlib.import_module(dotted_name)
        scipy_rules.register_imported_modules()
        return module
    if not level and dotted_name.partition(".")[0] in (*sys.stdlib_module_names, "numpy", "scipy", "sitegraph"):
        return None
    if (
        (path := _find_user_file(importer, dotted_name, level)) is None
        or str(path) in walker.registry.modules_by_file
        or len(walker.registry.modules_by_file) > _MAX_MODULE_COUNT
    ):
        return walker.registry.modules_by_file.get(str(path))
    try:
        check_syntax(str(path), text := read_source(path))
        return run_module(walker, dotted_name, str(path), text).module
    except Error:
        return None


@register_visitor(ExternalName)
def _resolve_external_name(walker: Walker, name: ExternalName, depth: int = 0) -> Any:
    """Return the value of a dotted `name`. A module is loaded lazily, when one of its names is used.

    A user's module stays an external name, because it may have submodules that it does not import itself.
    """
    if walker.dialect and (value := walker.dialect.resolve_name(name)) is not UNBOUND:
        return value
    level = len(name.dotted) - len(name.dotted.lstrip("."))
    owner, _, attribute_name = name.dotted[level:].rpartition(".")
    if not level and name.dotted in _IMPORTABLE_MODULES:
        return _load_module(walker, name.importer, name.dotted, 0)
    module = _load_module(walker, name.importer, owner, level) if owner or level else None
    if module is None or attribute_name.startswith("__"):
        return vars(module) if module is not None and attribute_name == "__dict__" else name
    value = walker.heap.get_slot(vars(module), attribute_name, getattr(module, attribute_name, name))
    return (
        _resolve_external_name(walker, value, depth + 1)
        if isinstance(value, ExternalName) and value is not name and depth < 8
        else value
    )


@register_visitor(cst.Import, cst.ImportFrom)
def _walk_import(walker: Walker, node: cst.Import | cst.ImportFrom) -> None:
    if walker.policy.has_concrete_inputs:  # the model would import it too
        names: dict[str, Any] = {}
        package = {key: walker.control.frame.module.get(key) for key in ("__package__", "__name__")}
        walker.try_operation(
            [], lambda: exec(walker.control.frame.source.module.code_for_node(node).rstrip("; "), package, names)
        )
        scipy_rules.register_imported_modules()
    else:
        names = dict(_iter_imported_names(walker, node))
    for name, value in names.items():
        walker.bind_name(name, value)


def _iter_imported_names(walker: Walker, node: cst.Import | cst.ImportFrom) -> Iterator[tuple[str, Any]]:
    file = walker.control.frame.source.file
    if isinstance(node, cst.Import):
        for alias in node.names:
            dotted_name = alias.evaluated_name if alias.asname else alias.evaluated_name.partition(".")[0]
            yield alias.evaluated_alias or dotted_name, ExternalName(dotted_name, file)
        return
    module_name = (node.module and get_full_name_for_node(node.module)) or ""
    dots = "." * len(node.relative)
    if not isinstance(node.names, cst.ImportStar):
        for alias in node.names:
            yield (
                alias.evaluated_alias or alias.evaluated_name,
                ExternalName(dots + f"{module_name}.{alias.evaluated_name}".lstrip("."), file),
            )
    elif walker.dialect and walker.dialect.resolve_name(ExternalName(module_name, file)) is not UNBOUND:
        used_names = {name.value for name in iter_nodes(walker.control.frame.source.module, cst.Name)}
        for name in sorted(
            name
            for name in used_names
            if walker.lookup_name(name) is UNBOUND and walker.dialect.is_exported(f"{module_name}.{name}")
        ):
            yield name, ExternalName(f"{module_name}.{name}", file)
    elif (module := _load_module(walker, file, module_name, len(dots))) is None:
        yield "*", OpaqueValue(OpaqueExpr(module_name))
    else:
        public_names = getattr(module, "__all__", None)
        for name in (
            public_names
            if isinstance(public_names, list | tuple)
            else [name for name in vars(module) if name[0] != "_"]
        ):
            yield str(name), ExternalName(dots + f"{module_name}.{name}".lstrip("."), file)
