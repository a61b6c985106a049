"""Finds the models of a source file, in any supported library, and walks them without importing or running it."""

import ast
import inspect
import itertools
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import libcst as cst

from ..runtime.errors import Error
from .dialects import ForeignDialect
from .dialects.pymc import PymcModel
from .dialects.sites import WrappedFunction
from .discovery import FunctionDefinition, ModuleIndex, find_local_names
from .expressions.nodes import OpaqueExpr
from .expressions.tensor import OpaqueValue
from .libraries import has_library_import
from .model_ir import ModelIR, find_untracked_random_calls, get_read_site_names
from .pruning import prune_source
from .walker import SourceFile, check_input_names
from .walker.abstract_values import Closure, Frame
from .walker.classes import SourceDefinedObject
from .walker.functions import define_function, enter_with_unknown_inputs
from .walker.interpreter import ForeignObject, Walker
from .walker.modules import check_syntax, read_source
from .walker.records import WalkRecords
from .walker.source import iter_statements

KnownInputs = Mapping[str, Any]


@dataclass(frozen=True)
class DiscoveredModel:
    name: str
    """Unique in its file: `model`, `Class.method`, `outer.inner`, or `model@42` for a redefinition at line 42."""
    line: int
    parameters: Sequence[str]
    required_parameters: Sequence[str]
    """The parameters without a default."""
    _walk: Callable[[KnownInputs | None], ModelIR]

    @cached_property
    def _source_only_walk(self) -> ModelIR:
        return replace(self._walk(None), model=self.name)

    def walk_model(self, known: KnownInputs | None = None) -> ModelIR:
        """Walk the model with the `known` inputs and the defaults of the others.

        If `known` is None, all are unknown.
        """
        return self._source_only_walk if known is None else replace(self._walk(known), model=self.name)


def find_models(file: str, text: str | None = None) -> list[DiscoveredModel]:
    """Return the models of `file` in source order, excluding functions that are only submodels of other models."""
    return _ModelLoader(file, text).models


def find_model(file: str, name: str, text: str | None = None) -> DiscoveredModel:
    """Return the model `name` of `file`, or the function of that name if there is no such model."""
    loader = _ModelLoader(file, text, should_prune=False)
    if matches := [model for model in loader.models if model.name == name]:
        return matches[0]
    if definitions := [
        definition for definition in loader.module_index.definitions if definition.name == name and definition.library
    ]:
        return next(loader.load_foreign_models(definitions[-1], keep_empty=True))
    if function := loader.source.find_function(name):
        return loader.load_native_model(name, function, None)
    raise Error(f"{file} has no model `{name}`; it has {', '.join(model.name for model in loader.models) or 'none'}")


def walk_snippet(text: str, known: KnownInputs) -> ModelIR:
    """Walk the last model in `text`, or its last function if it has no model. sitegraph imports may be omitted."""
    loader = _ModelLoader("<source>", text)
    if loader.module_index.library and (
        models := [model for model in loader.models if not model.walk_model().is_guide]
    ):
        return models[-1].walk_model(known or None)
    source = SourceFile(loader.file, text, with_default_imports=True)
    if not (candidates := [model[:2] for model in source.models] or list(source.iter_top_level_functions())):
        raise Error("the source text defines no function")
    return source.walk_closure(*candidates[-1], known)


def walk_foreign_function(function: Callable[..., Any], known: KnownInputs) -> ModelIR | None:
    """Walk `function` from its source file if it is a model of another library. Otherwise return None."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    text = "".join(linecache.getlines(code.co_filename)) if code else ""
    if code is None or not has_library_import(text):
        return None
    loader = _ModelLoader(code.co_filename, text, should_prune=False)
    for definition in loader.module_index.definitions:
        first_line = min(node.lineno for node in (definition.node, *definition.node.decorator_list))
        if definition.library and (definition.node.name, first_line) == (code.co_name, code.co_firstlineno):
            return next(loader.load_foreign_models(definition, keep_empty=True)).walk_model(known or None)
    return None


class _ModelLoader:
    def __init__(self, file: str, text: str | None, *, should_prune: bool = True) -> None:
        self.should_prune = should_prune
        self.file = file
        self.text = read_source(Path(file)) if text is None else text
        self.module_index = ModuleIndex(check_syntax(file, self.text))

    @cached_property
    def source(self) -> SourceFile:
        library = self.module_index.library
        text = (
            prune_source(self.text, self.module_index)
            if library and self.should_prune and not self.module_index.uses_sitegraph
            else self.text
        )
        source = SourceFile(
            self.file, text, dialect=ForeignDialect(library, self.module_index.sets_data) if library else None
        )
        source.walker.registry.lines_by_file[self.file] = self.text.split("\n")
        return source

    @cached_property
    def models(self) -> list[DiscoveredModel]:
        models = []
        if self.module_index.library:
            models += self._load_top_level_blocks() + self._load_foreign_functions()
        if self.module_index.uses_sitegraph or not has_library_import(self.text):  # `model` may be re-exported.
            models += [
                self.load_native_model(*model) for model in {model[0]: model for model in self.source.models}.values()
            ]
        models_by_name: dict[str, DiscoveredModel] = {}
        for model in sorted(models, key=lambda model: model.line):
            name = f"{model.name}@{model.line}" if model.name in models_by_name else model.name
            models_by_name[name] = replace(model, name=name)
        return list(models_by_name.values())

    def load_native_model(self, name: str, function: Any, expect: Any) -> DiscoveredModel:
        is_in_file = isinstance(function, Closure) and function.frame.source.file == self.file
        line = function.frame.source.get_location(function.node).line if is_in_file else 0
        unused_inputs = (
            definition.unused_inputs for definition in self.module_index.definitions if definition.node.lineno == line
        )
        unused_names = next(unused_inputs, ())
        expected_treatments = expect if isinstance(expect, dict) else {}

        def walk_model(known: KnownInputs | None) -> ModelIR:
            walk = self.source.walk_closure(name, function, known or {}, use_defaults=known is not None)
            return replace(walk, unread_inputs=unused_names, expect=expected_treatments)

        return DiscoveredModel(name, line, *self.source.get_parameter_names(function), walk_model)

    def _load_top_level_blocks(self) -> list[DiscoveredModel]:
        walker = self.source.walker
        records = self.source.top_level_records
        walks = {
            block: _build_block_walk(walker, records, block, None)
            for block in _get_unique_blocks(records)
            if block.is_top_level
        }
        return [
            DiscoveredModel(block.variable_name or "model", block.location.line, (), (), lambda known, walk=walk: walk)  # type: ignore[misc]
            for block, walk in walks.items()
            if walk.sites
        ]

    def _load_foreign_functions(self) -> list[DiscoveredModel]:
        """Return the foreign model functions.

        Callers are walked first, which identifies their callees as submodels.
        """
        candidates = [
            definition for definition in self.module_index.definitions if self.module_index.is_model(definition)
        ]
        called_names = {name for definition in candidates for name in definition.called_names - {definition.node.name}}
        top_level_callees = set(self.source.walker.registry.entered_functions)
        walked_callees = set[cst.CSTNode]()
        models: list[DiscoveredModel] = []
        for definition in sorted(
            candidates, key=lambda candidate: (candidate.node.name in called_names, -candidate.node.lineno)
        ):
            node = self._get_cst_node(definition.node)
            is_submodel = node in walked_callees or (node in top_level_callees and definition.library == "pymc")
            if (
                not is_submodel
                or definition.creates_pymc_model
                or definition.node.name in self.module_index.inference_argument_names
            ):
                self.source.walker.registry.entered_functions.clear()
                models += self.load_foreign_models(definition)
                walked_callees |= self.source.walker.registry.entered_functions
        return models

    def load_foreign_models(
        self, definition: FunctionDefinition, keep_empty: bool = False
    ) -> Iterator[DiscoveredModel]:
        """Yield the model of `definition`, or one for each `pm.Model` if it creates several."""
        walks = self._walk_definition(definition, None)
        signature = definition.node.args
        receiver_count = int(_is_method(definition))
        positional = [argument.arg for argument in (*signature.posonlyargs, *signature.args)]
        parameters = [*positional[receiver_count:], *(argument.arg for argument in signature.kwonlyargs)]
        required = positional[receiver_count : len(positional) - len(signature.defaults)]
        required += [
            argument.arg
            for argument, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
            if default is None
        ]

        def walk_with_inputs(source_only_walk: ModelIR, known: KnownInputs | None) -> ModelIR:
            if known is None:
                return source_only_walk
            check_input_names(definition.name, parameters, known)
            walks_with_inputs = self._walk_definition(definition, known)
            return next(
                (candidate for candidate in walks_with_inputs if candidate.location == source_only_walk.location),
                replace(source_only_walk, sites=()),
            )

        for candidate in walks:
            if candidate.sites or candidate.unknown or keep_empty:
                name = definition.name if len(walks) == 1 else f"{definition.name}.{candidate.model}"
                yield DiscoveredModel(
                    name, candidate.location.line, parameters, required, partial(walk_with_inputs, candidate)
                )

    def _walk_definition(self, definition: FunctionDefinition, known: KnownInputs | None) -> list[ModelIR]:
        assert definition.library
        walker = self.source.reset_walker(ForeignDialect(definition.library, self.module_index.sets_data))
        with self._override_globals(definition):
            closure, receiver_inputs = self._build_closure(walker, definition)
            handlers = _get_decorator_handlers(walker, closure)
            walker.records = WalkRecords()
            walker.registry.entered_functions = set()
            walker.budget.reset_counters()
            walker.start_location = closure.frame.source.get_location(closure.node)
            inputs = {**(known or {}), **receiver_inputs}
            with walker.override_state(handlers=handlers):
                result = walker.walk_path(
                    lambda: enter_with_unknown_inputs(walker, closure, inputs, use_defaults=known is not None)
                ).value
        blocks = _get_unique_blocks(walker.records)
        walks = [_build_block_walk(walker, walker.records, block, result) for block in blocks] or [
            _drop_irrelevant_random_calls(walker.build_model_ir("", result))
        ]
        return [
            replace(
                walk,
                location=walk.location if len(walks) > 1 else walker.start_location,
                dialect=definition.library,
                is_guide=self.module_index.is_guide(definition),
                unread_inputs=self.module_index.find_unused_inputs(definition),
            )
            for walk in walks
        ]

    @contextmanager
    def _override_globals(self, definition: FunctionDefinition) -> Iterator[None]:
        mutable_globals = {name: OpaqueValue(OpaqueExpr(name)) for name in self.module_index.mutated_globals}
        with self.source.restore_globals_at(self.module_index.find_first_use_line(definition), mutable_globals):
            yield

    @cached_property
    def _cst_nodes_by_line(self) -> dict[int, Any]:
        source = self.source.frame.source
        node_types = (cst.FunctionDef, cst.ClassDef)
        return {
            source.get_location(node).line: node
            for node in iter_statements(source.module, nested=True)
            if isinstance(node, node_types)
        }

    def _get_cst_node(self, node: ast.stmt) -> Any:
        return self._cst_nodes_by_line[node.lineno]

    def _build_closure(self, walker: Walker, definition: FunctionDefinition) -> tuple[Closure, dict[str, Any]]:
        """Return the undecorated function of `definition` and its `self` input.

        Enclosing local variables are opaque.
        """
        frame = self.source.frame
        receiver_inputs = {}
        for scope in definition.enclosing_scopes:
            if not isinstance(scope, ast.ClassDef):
                variables = {name: OpaqueValue(OpaqueExpr(name)) for name in find_local_names(scope)}
                frame = Frame(frame.source, frame, frame.module, variables)
                node_types = (cst.FunctionDef, cst.ClassDef, cst.Import, cst.ImportFrom)
                with walker.override_state(frame=frame), walker.budget.limit_steps(0):  # Skips the decorators.
                    for node in iter_statements(self._get_cst_node(scope), nested=False):
                        if isinstance(node, node_types):
                            walker.walk_path(partial(walker.run_statements, [node]))
        with walker.override_state(frame=frame):
            if _is_method(definition):
                receiver_inputs[definition.inputs[0]] = self._build_instance(
                    walker, walker.lookup_name(definition.enclosing_scopes[-1].name)
                )
            return define_function(walker, self._get_cst_node(definition.node)), receiver_inputs

    def _build_instance(self, walker: Walker, cls: Any) -> Any:
        """Return an instance of `cls` after `__init__` with unknown arguments.

        Attributes mutated elsewhere are opaque.
        """
        if not (isinstance(cls, type) and issubclass(cls, SourceDefinedObject)):
            return OpaqueValue(OpaqueExpr("self"))
        instance = walker.heap.register_object(object.__new__(cls))
        vars(instance)["_is_open"] = True
        if isinstance(init := getattr(cls, "__init__", None), Closure):
            self_parameter = next(iter(init.node.params.params), None)
            walker.walk_path(
                lambda: enter_with_unknown_inputs(
                    walker, init, {self_parameter.name.value: instance} if self_parameter else {}, use_defaults=False
                )
            )
        for name in (*self.module_index.mutated_attributes, *cls._fields):
            if not isinstance(getattr(cls, name, None), Closure | property):
                walker.heap.set_slot(instance, name, OpaqueValue(OpaqueExpr(name)))
        return instance


def _get_decorator_handlers(walker: Walker, closure: Closure) -> tuple[Any, ...]:
    """Return the decorators of `closure` that are effect handlers. Others are assumed not to change the model."""
    with walker.override_state(frame=closure.frame), walker.budget.limit_steps(0):
        decorators = [walker.evaluate_node(node.decorator) for node in getattr(closure.node, "decorators", ())]
        results = [
            walker.call_function(decorator, [closure], {})
            for decorator in decorators
            if isinstance(decorator, ForeignObject)
        ]
    return tuple(result.handler for result in results if isinstance(result, WrappedFunction))


def _is_method(definition: FunctionDefinition) -> bool:
    is_bound = not any(
        getattr(node, "id", "") in ("staticmethod", "classmethod") for node in definition.node.decorator_list
    )
    return (
        is_bound
        and bool(definition.inputs)
        and any(isinstance(node, ast.ClassDef) for node in definition.enclosing_scopes[-1:])
    )


def _get_unique_blocks(records: WalkRecords) -> list[PymcModel]:
    """Return one model for each `pm.Model()` call in the source, even if a loop executes it repeatedly."""
    by_location = {block.location: block for block, _, _ in records.blocks[::-1] if isinstance(block, PymcModel)}
    return list(by_location.values())[::-1]


def _build_block_walk(walker: Walker, records: WalkRecords, block: PymcModel, result: Any) -> ModelIR:
    """Build the walk of `block` from the `records` inside its `with` statements.

    Unsupported code between those statements is included if the block's latents escape into it.
    """
    spans = [(start, end) for model, start, end in records.blocks if model is block]
    block_records = WalkRecords(
        **{
            name: [item for start, end in spans for item in items[start[name] : end[name]]]
            for name, items in vars(records).items()
        }
    )
    names = {site.name for site in block_records.sites}
    for (_, end), (start, _) in itertools.pairwise(spans):
        for index in range(end["unknown"], start["unknown"]):
            if names & get_read_site_names(records.escaping[index]):
                block_records.unknown.append(records.unknown[index])
                block_records.escaping.append(records.escaping[index])
    enclosing_loops = [loop for site in block_records.sites for loop in site.loops if loop not in block_records.loops]
    block_records.loops[:0] = dict.fromkeys(enclosing_loops)
    walk = walker.build_model_ir(block.variable_name or "model", result, block_records)
    return _drop_irrelevant_random_calls(replace(walk, location=block.location, dialect="pymc"))


def _drop_irrelevant_random_calls(walk: ModelIR) -> ModelIR:
    """Remove from `walk` the random calls that run only once or that no site depends on, such as initial values."""
    site_inputs = (
        [] if walk.is_static_graph else [expression for site in walk.sites for expression in (*site.inputs, site.guard)]
    )
    used_locations = {random_call.location for random_call in find_untracked_random_calls(*site_inputs)}
    relevant_constructs = (
        construct
        for construct in walk.unknown
        if construct.reason != "random" or construct.location in used_locations or construct.reached_by
    )
    return replace(walk, unknown=tuple(relevant_constructs))
