"""Walks a model's source: with concrete inputs to compile it, or with unknown inputs to analyze it."""

import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import libcst as cst
import numpy as np

from ...runtime import distributions
from ...runtime.errors import Error, Location
from ...runtime.model import Model, Program, model
from ...runtime.steering import get_steered_process
from ..expressions import algebra, scipy_rules
from ..expressions.nodes import copy_arrays_on_read
from ..expressions.tensor import Tensor, UnsupportedError, as_tensor
from ..model_ir import ModelIR
from . import comprehensions, loops, patterns, resource_limits, statements  # noqa: F401  # registers visitors
from .abstract_values import Closure
from .calls import SITE_FUNCTIONS
from .functions import build_closure, enter_with_unknown_inputs, get_parameter_names, run_callback
from .heap import Heap
from .interpreter import Dialect, Walker
from .modules import run_module
from .policies import ConcretePolicy, SourceOnlyPolicy, WalkPolicy
from .records import WalkRecords
from .source import iter_nodes


def _create_walker(model: Model, policy: WalkPolicy) -> Walker:
    scipy_rules.register_imported_modules()
    code = getattr(inspect.unwrap(model.function), "__code__", None)
    return Walker(
        model.source,
        Location(code.co_filename, code.co_firstlineno) if code else Location("<unknown>", 0),
        policy,
    )


def walk_program(program: Program, *, unroll_first: bool = False) -> ModelIR:
    walker = _create_walker(program.model, ConcretePolicy(unroll_first=unroll_first))
    if process := get_steered_process(program):
        walker.start_location = process.location
    return walker.build_model_ir(program.model.__name__, _walk_model_call(walker, program))


def walk_call(
    function: Callable[..., Any], build_argument: Callable[[Any], Any], *, unroll_first: bool = False
) -> ModelIR:
    """Walk `function`, which calls a model, on the result of `build_argument`.

    `build_argument` receives a function with which it must register each container that it creates.
    """
    walker = _create_walker(caller := Model(function), ConcretePolicy(unroll_first=unroll_first))
    walker.binds_model = True
    return walker.build_model_ir(
        caller.__name__,
        walker.walk_path(
            lambda: walker.call_function(function, [build_argument(walker.heap.register_object)], {})
        ).value,
    )


def walk_with_result(program: Program, *, resample_observations: bool = False) -> tuple[ModelIR, Any]:
    """Walk `program`, and also return its result: None, a tensor, or a dict or tuple of those.

    Any other value in the result is replaced by `...`.
    """
    walker = _create_walker(program.model, ConcretePolicy(resample_observations=resample_observations))

    def convert_result(value: Any) -> Any:
        value = walker.heap.get_contents(value)
        is_numeric = isinstance(value, Tensor | int | float | np.number) or (
            type(value) is np.ndarray and value.dtype.kind in "biuf"
        )
        return (
            as_tensor(value) if is_numeric and not as_tensor(value).body.is_opaque else None if value is None else ...
        )

    result = _walk_model_call(walker, program)
    walk = walker.build_model_ir(program.model.__name__, result)
    contents = walker.heap.get_contents(result)
    if type(contents) is dict:
        return walk, {key: convert_result(value) for key, value in contents.items()}
    return walk, tuple(map(convert_result, contents)) if type(contents) is tuple else convert_result(contents)


def _walk_model_call(walker: Walker, program: Program) -> Any:
    arguments = program.bind_arguments(fresh=False)
    walker.set_hooks(program.hooks)
    with copy_arrays_on_read():
        return walker.walk_path(
            lambda: walker.call_function(program.model.function, arguments.args, arguments.kwargs)
        ).value


def walk_function(model: Model, known_inputs: Mapping[str, Any]) -> ModelIR:
    walker = _create_walker(model, SourceOnlyPolicy())
    function = inspect.unwrap(model.function)
    try:
        if not isinstance(function, types.FunctionType):
            raise UnsupportedError(f"`{model.__name__}`, which is not a Python function")
        closure = build_closure(walker, function)
    except UnsupportedError as error:
        walker.add_unsupported_record(str(error), "source", may_have_side_effects=True)
        return walker.build_model_ir(model.__name__, None)
    if function is not model.function:
        walker.add_unsupported_record("what the decorator of this model does", "call", may_have_side_effects=True)
    check_input_names(model.__name__, get_parameter_names(closure), known_inputs)
    return _walk_closure(walker, model.__name__, closure, known_inputs, use_defaults=False)


def check_input_names(model_name: str, inputs: Sequence[str], known_inputs: Mapping[str, Any]) -> None:
    if unknown_names := [name for name in known_inputs if name not in inputs]:
        raise Error(f"the model `{model_name}` has no input `{unknown_names[0]}`; it has {', '.join(inputs) or 'none'}")


def _walk_closure(
    walker: Walker, name: str, closure: Any, known_inputs: Mapping[str, Any], *, use_defaults: bool
) -> ModelIR:
    if not isinstance(closure, Closure):
        walker.add_unsupported_record("what the decorator of this model does", "call", may_have_side_effects=True)
        closure = next((value for value in walker.heap.iter_reachable(closure) if isinstance(value, Closure)), None)
    if closure is None:
        return walker.build_model_ir(name, None)
    if not walker.start_location.line:
        walker.start_location = closure.frame.source.get_location(closure.node)
    return walker.build_model_ir(
        name,
        walker.walk_path(
            lambda: enter_with_unknown_inputs(walker, closure, known_inputs, use_defaults=use_defaults)
        ).value,
    )


class SourceFile:
    """A file or snippet whose top level has been walked. Its code is never executed."""

    def __init__(
        self,
        file: str,
        text: str,
        *,
        dialect: Dialect | None = None,
        with_default_imports: bool = False,
        max_step_count: int = resource_limits.MAX_SOURCE_STEP_COUNT,
    ) -> None:
        """`text` must have passed `check_syntax`. `with_default_imports` lets a snippet omit its imports."""
        language = {site.__name__: site for site in SITE_FUNCTIONS} | {"model": model, "dist": distributions}
        walker = self.walker = Walker({}, Location(file, 0), SourceOnlyPolicy())
        walker.budget.max_step_count = max_step_count
        walker.dialect = dialect
        initial_globals = {**language, "np": np, "math": math} if with_default_imports else None
        self._module, self.top_level_records, self._history = run_module(
            walker, "__model__", file, text, initial_globals
        )
        self.file = file
        self.frame = walker.registry.frames_by_file[file]
        self.models = list(walker.registry.models)

    def iter_top_level_functions(self) -> Iterator[tuple[str, Closure]]:
        """Yield the name and closure of each top-level function, whether or not it is a model."""
        for name, value in vars(self._module).items():
            if isinstance(value, Closure) and value.frame.module is vars(self._module):
                yield name, value

    def iter_all_functions(self) -> Iterator[tuple[str, Closure]]:
        """Include methods and nested functions. The free variables of a nested function are unknown."""
        for node in iter_nodes(self.frame.source.module, cst.FunctionDef):
            yield (
                node.name.value,
                Closure(node.name.value, node, self.frame, {}, functools.partial(run_callback, self.walker)),
            )

    def find_function(self, name: str) -> Closure | None:
        function: Any = self._module
        for attribute_name in name.split("."):
            function = getattr(function, attribute_name, None)
        return function if isinstance(function, Closure) else None

    @staticmethod
    def get_parameter_names(function: Any) -> tuple[list[str], list[str]]:
        """Return the names of all parameters of `function`, and the names of the required ones."""
        if not isinstance(function, Closure):
            return [], []
        signature = function.node.params
        names = [
            parameter.name.value
            for parameter in (*signature.posonly_params, *signature.params, *signature.kwonly_params)
        ]
        return names, [name for name in names if name not in function.defaults and name != "self"]

    @contextmanager
    def restore_globals_at(self, line: float, overrides: Mapping[str, Any]) -> Iterator[None]:
        """Inside the block, give the globals the values that they had before `line`, updated by `overrides`.

        A global that is first assigned later keeps its final value.
        """
        namespace = vars(self._module)
        final_values = dict(namespace)
        namespace.update(
            {name: value for assignment_line, name, value in self._history if assignment_line < line}, **overrides
        )
        try:
            yield
        finally:
            namespace.clear()
            namespace.update(final_values)

    def reset_walker(self, dialect: Dialect | None = None) -> Walker:
        walker = self.walker
        walker.heap = Heap(walker.budget)
        walker.records = WalkRecords()
        walker.guard = algebra.TRUE
        walker.dialect = dialect
        walker.start_location = Location(self.file, 0)
        walker.budget.reset_counters()
        return walker

    def walk_closure(
        self, name: str, function: Any, known_inputs: Mapping[str, Any], *, use_defaults: bool = False
    ) -> ModelIR:
        if isinstance(function, Closure):
            check_input_names(name, get_parameter_names(function), known_inputs)
        return _walk_closure(self.reset_walker(), name, function, known_inputs, use_defaults=use_defaults)
