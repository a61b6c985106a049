"""The `@model` decorator, and the `Program` that a call of a model returns."""

import annotationlib
import copy
import functools
import inspect
import linecache
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from . import missing_data
from .errors import Error
from .hooks import Hooks, create_hooks, list_reachable_data
from .inputs import is_column_vector, iter_columns, widen_inputs
from .sites import active_handler


def read_source_lines(code: types.CodeType, module_globals: dict[str, Any] | None = None) -> list[str]:
    """The current lines of the file of `code`; empty if it has no file, as under `exec`."""
    linecache.checkcache(file := code.co_filename)
    if lines := linecache.getlines(file, module_globals):
        return lines
    # The REPL and `python -c` store their source separately, where `inspect` finds it by the same private call.
    lines = getattr(linecache, "_getlines_from_code", lambda _: [])(code)
    if lines and file != "<string>":  # which is also the file of whatever `exec` runs
        linecache.cache[file] = (0, None, lines, file)  # so that errors quote it
    return lines


def get_signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """The signature of `function`. Annotations are not evaluated, as they may name what only a type checker
    imports.
    """
    return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=annotationlib.Format.STRING)


class Model:
    """A model function. Calling it binds data and runs nothing, except inside a running model."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any], expect: Mapping[str, str] | None = None) -> None:
        if not callable(function):
            raise Error(f"@model decorates a function, not {function!r}")
        functools.update_wrapper(self, function)
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.function = function
        self.expect = dict(expect or {})
        # Taken now, because the file may be edited while the old code still runs.
        inner = inspect.unwrap(function)
        self.source: dict[str, list[str]] = {}
        if inspect.isfunction(inner):
            self.source[inner.__code__.co_filename] = read_source_lines(inner.__code__, inner.__globals__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_handler.get() is not None:
            return self.function(*args, **kwargs)
        try:
            bound = get_signature(self.function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise Error(f"cannot bind the model `{self.__name__}`: {error}") from None
        bound.apply_defaults()
        inputs, has_unmarked = missing_data.mark_missing_inputs(widen_inputs(_copy_inputs(bound.arguments)))
        functions = self.function, *filter(callable, inputs.values())
        return Program(
            self, inputs, bound.signature, has_unmarked or any(map(missing_data.has_nan_reference, functions))
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name if the model has replaced its function, as a decorator does; otherwise by its function."""
        name = getattr(self, "__qualname__", "")
        owner: object = sys.modules.get(self.__module__)
        for attribute in name.split("."):
            owner = getattr(owner, attribute, None)
        return name if owner is self else (Model, (self.function, self.expect))

    def __repr__(self) -> str:
        return f"<model {self.__name__}>"


@overload
def model(function: Callable[..., Any], /) -> Model: ...
@overload
def model(*, expect: Mapping[str, str] | None = None) -> Callable[[Callable[..., Any]], Model]: ...
def model(function: Callable[..., Any] | None = None, /, *, expect: Mapping[str, str] | None = None) -> Any:
    """Marks a function as a model."""
    return functools.partial(Model, expect=expect) if function is None else Model(function, expect)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A model with its data."""

    model: Model
    args: Mapping[str, Any]
    """The program's own copy of the inputs, by parameter name."""
    signature: inspect.Signature
    unmarked_nan_is_missing: bool
    world: Any = None
    """The object that `world()` copies for each run."""

    @functools.cached_property
    def has_column_vector(self) -> bool:
        """Whether some data that the model can reach have shape (N, 1)."""
        values = [value for _, value in list_reachable_data(self.model.function, self.args)]
        return any(is_column_vector(array) for value in values for array in (value, *iter_columns(value)))

    @functools.cached_property
    def hooks(self) -> Hooks | None:
        """The hooks of instrumented execution; None if the data need no instrumentation."""
        return create_hooks(self.model.function, self.args, self.unmarked_nan_is_missing, self.model.source)

    def get_function(self) -> Callable[..., Any]:
        """The function that reference execution calls."""
        return self.hooks.resolve_callee(self.model.function) if self.hooks else self.model.function

    def bind_arguments(self, *, fresh: bool) -> inspect.BoundArguments:
        """The inputs as call arguments. If `fresh`, they are copies that the model may modify."""
        return inspect.BoundArguments(self.signature, _copy_inputs(self.args) if fresh else dict(self.args))

    def __repr__(self) -> str:
        return f"<program {self.model.__name__}({', '.join(self.args)})>"


def as_program(candidate: object, caller: str) -> Program:
    if isinstance(candidate, Program):
        return candidate
    if isinstance(candidate, Model):
        raise Error(f"{caller} needs a model with its data: write {caller}({candidate.__name__}(...))")
    raise Error(f"{caller} needs the result of calling a @model, not {type(candidate).__name__}")


def _copy_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    memo: dict[int, Any] = {}

    def copy_value(value: Any) -> Any:
        if value is None or type(value) in (int, float, bool, str):
            return value
        if type(value) is list and all(type(item) in (int, float) for item in value):
            return memo.setdefault(id(value), value.copy())
        if type(value) is np.ndarray and value.dtype != object:
            return memo.setdefault(id(value), value.copy(order="K"))
        try:
            return copy.deepcopy(value, memo)
        except TypeError, copy.Error:  # a module, a lock, an open file: it is shared, not copied
            memo.clear()  # it holds incomplete copies
        if type(value) is dict:
            return {key: copy_value(item) for key, item in value.items()}
        return type(value)(map(copy_value, value)) if type(value) in (list, tuple) else value

    return {name: copy_value(value) for name, value in inputs.items()}
