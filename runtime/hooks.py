"""The hooks that instrumented code calls, in a program with missing data, invalid category codes or narrow
integers.
"""

import functools
import inspect
import itertools
import linecache
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .data_flow import find_checks_at_line
from .distributions.base import Distribution, describe_entry
from .errors import Error
from .inputs import (
    find_nullable_types,
    has_missing_code,
    has_nonpositive_integer,
    is_column_vector,
    is_narrow_integer,
    iter_columns,
    widen_integer,
)
from .instrumentation import instrument_code
from .missing_data import (
    MISSING,
    has_missing_values,
    has_nan_reference,
    is_pandas_instance,
    is_user_defined,
    iter_code_names,
    iter_named_values,
)
from .propagation import MISSING_DATA_HINT, Function, Propagation, has_missing_counts, is_partial_mask, restore_dtype
from .sources import is_installed

_METHOD_TYPES = (types.MethodType, types.BuiltinMethodType)
_LIBRARY_CALLEE_TYPES = (types.FunctionType, types.BuiltinFunctionType, np.ufunc, type, type(np.sum))
_LOGICAL_OPERATORS = frozenset({"and_", "or_", "xor", "invert", "iand", "ior", "ixor"})
_IN_PLACE_OPERATORS = (operator.iadd, operator.isub, operator.imul)
_CALLBACK_METHODS = ("map", "apply")
_AGGREGATION_METHODS = ("sum", "cumsum", "agg", "aggregate", "transform", "apply")
_NON_MISSING_SCALAR_TYPES = frozenset({int, bool, str, np.int64, np.bool_})
_WRAPPING_OPERATORS = (operator.add, operator.sub, operator.mul, operator.pow, operator.matmul, operator.neg)
_WRAPPING_FUNCTIONS = (*_WRAPPING_OPERATORS, operator.lshift, np.add, np.subtract, np.multiply, np.power, np.negative)
_WRAPPING_CALLABLES = (*_WRAPPING_FUNCTIONS, np.square, np.matmul, np.dot, np.diff, np.outer, sum)


@dataclass(frozen=True, eq=False)
class Hooks:
    propagation: Propagation
    missing_names: tuple[str, ...]
    """The inputs and globals that have missing entries."""
    code_names: tuple[str, ...]
    """The inputs and globals that hold integers whose minimum is -1."""
    nonpositive_names: tuple[str, ...]
    """Those that hold an integer below 1, and that an index of the form `codes - 1` is computed from."""
    column_vector_names: tuple[str, ...]
    """Those that hold an array of shape (N, 1), and that a residual or a log probability is computed from."""
    widens_integers: bool
    """Whether narrow integers can reach the model by other ways than the inputs that binding has widened."""
    sources: Mapping[str, list[str]]
    _instrumented: dict[types.CodeType, types.CodeType | None] = field(default_factory=dict)
    _library_callees: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """Maps the id of a callee to the callee, which this keeps alive, and its replacement."""

    def __reduce__(self) -> tuple[Any, ...]:
        names = self.missing_names, self.code_names, self.nonpositive_names, self.column_vector_names
        return Hooks, (self.propagation, *names, self.widens_integers, self.sources)

    def widens_operands(self, function: object) -> bool:
        """Whether narrow integer operands of `function` are converted to int64, so that its result cannot wrap."""
        return self.widens_integers and any(function is candidate for candidate in _WRAPPING_CALLABLES)

    def get_rule(self, function: Any) -> Function | None:
        """The replacement for a library function or an operator, or None if it needs none."""
        rule = self.propagation.get_rule(function)
        if self.widens_integers and any(function is candidate for candidate in _IN_PLACE_OPERATORS):
            return functools.partial(_update_without_wrapping, function)
        if not self.widens_operands(function):
            return rule
        return lambda *args, **options: (rule or function)(*map(widen_integer, args), **options)

    def get_method_rule(self, name: str) -> Function | None:
        """The replacement for a method of an array or a pandas object. Its first argument is the receiver."""
        rule = self.propagation.get_method_rule(name)
        return functools.partial(self._call_with_callbacks, rule) if rule and name in _CALLBACK_METHODS else rule

    def _call_with_callbacks(self, function: Function, /, *args: Any, **options: Any) -> Any:
        return function(*(self.resolve_callee(arg) if callable(arg) else arg for arg in args), **options)

    def get_attribute(self, owner: Any, name: str) -> Any:
        descriptor = getattr(type(owner), name, None)
        if type(descriptor) is property and descriptor.fget and is_user_defined(descriptor.fget):
            return self.resolve_callee(descriptor.fget)(owner)
        return getattr(owner, name)

    def _construct_instance(self, cls: Any, /, *args: Any, **options: Any) -> Any:
        instance = object.__new__(cls)
        self._instrument_function(cls.__init__)(instance, *args, **options)
        return instance

    def apply_operator(self, name: str, *operands: Any) -> Any:
        function = getattr(operator, name)
        for operand in operands:
            if type(operand) not in _NON_MISSING_SCALAR_TYPES and not (
                isinstance(operand, float) and operand == operand
            ):
                return self.resolve_callee(function)(*operands)
        return (self.resolve_callee(function) if name in _LOGICAL_OPERATORS else function)(*operands)

    def test_membership(self, item: Any, container: Any, is_negated: bool) -> Any:
        result = (self.get_rule(operator.contains) or operator.contains)(container, item)
        return not result if is_negated and isinstance(result, bool) else result

    def resolve_callee(self, function: Any) -> Any:
        """What instrumented code calls in place of `function`."""
        if (cached := self._library_callees.get(id(function))) is not None:
            return cached[1]
        if isinstance(function, types.FunctionType) and is_user_defined(function):
            return self._instrument_function(function)
        if isinstance(function, functools.partial):
            return functools.partial(self.resolve_callee(function.func), *function.args, **function.keywords)
        receiver = getattr(function, "__self__", None) if isinstance(function, _METHOD_TYPES) else None
        if type(receiver).__module__.startswith("pandas") and function.__name__ in _AGGREGATION_METHODS:
            is_grouped = not is_pandas_instance(receiver, "Series", "DataFrame")
            if is_grouped or function.__name__ == "cumsum":
                return functools.partial(self._aggregate_checking_counts, function)
        if is_pandas_instance(receiver, "Series", "DataFrame") and function.__name__ == "replace":
            # Not a method rule: the walker treats those as pure, and this accepts `inplace=True`.
            return functools.partial(self.propagation.replace_entries, receiver)
        if isinstance(receiver, np.ndarray | np.generic) or is_pandas_instance(receiver, "Series", "DataFrame"):
            rule = self.get_method_rule(function.__name__)
            return functools.partial(rule, receiver) if rule else function
        if isinstance(function, types.MethodType) and is_user_defined(function.__func__):
            return types.MethodType(self.resolve_callee(function.__func__), receiver)
        if function is map or function is np.apply_along_axis:
            return functools.partial(self._call_with_callbacks, function)
        if _is_simple_user_class(function):
            return functools.partial(self._construct_instance, function)
        if isinstance(function, np.vectorize) and function.otypes is None:
            return functools.partial(self._call_vectorized, function)
        if is_user_defined(type(function)) and isinstance(call := type(function).__call__, types.FunctionType):
            return types.MethodType(self._instrument_function(call), function)
        if type(function).__module__ == f"{__package__}.model" and hasattr(function, "function"):
            return self.resolve_callee(function.function)  # a submodel
        callee = self.get_rule(function) or function
        is_permanent = "<locals>" not in getattr(function, "__qualname__", "")
        if (
            is_permanent
            and isinstance(receiver, types.ModuleType | None)
            and isinstance(function, _LIBRARY_CALLEE_TYPES)
        ):
            self._library_callees[id(function)] = function, callee
        return callee

    def _aggregate_checking_counts(self, method: Any, /, *args: Any, **options: Any) -> Any:
        """Calls a pandas aggregation, unless it is a sum that would count missing booleans or integers as 0."""
        receiver = method.__self__
        # pandas has no public accessor for the selected columns of a group-by, a window or a resampler.
        table = getattr(receiver, "_selected_obj", receiver)
        is_sum = method.__name__.endswith("sum") or _mentions_sum([args, options])
        if is_sum and options.get("skipna", True) and has_missing_counts(table):
            raise Error(
                f"`{method.__name__}` would count a missing value as 0{self._describe_missing_inputs()}; "
                f"{MISSING_DATA_HINT}"
            )
        return method(*args, **options)

    def _call_vectorized(self, function: Any, /, *args: Any, **options: Any) -> Any:
        """The dtype of the first result would be forced on the missing ones."""
        if any(self.propagation.find_missing(arg) is not None for arg in args):
            callee = self.resolve_callee(function.pyfunc)
            results = np.vectorize(callee, [object], excluded=function.excluded, signature=function.signature)
            return np.array(results(*args, **options).tolist())
        return function(*args, **options)

    def _instrument_function(self, function: types.FunctionType) -> Callable[..., Any]:
        code = function.__code__
        if code not in self._instrumented:
            text = "" if self in code.co_consts else _read_source(code, self.sources, function.__globals__)
            self._instrumented[code] = instrument_code(code, text, self) if text else None
        if (instrumented := self._instrumented[code]) is None:
            return function
        return types.FunctionType(
            instrumented,
            function.__globals__,
            None,
            function.__defaults__,
            function.__closure__,
            function.__kwdefaults__,
        )

    def _describe_missing_inputs(self) -> str:
        names = ", ".join(f"`{name}`" for name in self.missing_names)
        return f" (there are missing entries in {names})" if names else ""

    def _is_missing_scalar(self, value: Any) -> bool:
        is_scalar = isinstance(value, float | np.floating) or value is np.ma.masked
        return is_scalar and self.propagation.find_missing(value) is not None

    def check_test(self, value: Any) -> Any:
        if self._is_missing_scalar(value):
            raise Error(
                f"this condition depends on a missing value{self._describe_missing_inputs()}; {MISSING_DATA_HINT}"
            )
        return value

    def skip_missing(self, value: Any) -> Any:
        return False if self._is_missing_scalar(value) else value

    def check_codes(self, index: Any, text: str, variables: tuple[str, ...]) -> Any:
        """Raises if `index` has a -1 that comes from the data. `index` is computed from `variables`."""
        if isinstance(index, int | np.integer):
            if index != -1:
                return index
        elif not (isinstance(index, np.ndarray | list) or is_pandas_instance(index, "Series")) or not has_missing_code(
            index
        ):
            return index
        names = [name for name in (*self.code_names, *self.missing_names) if name in variables]
        if not (names := names or list(self.code_names if np.ndim(index) else ())):
            return index
        entries = np.asarray(index)
        raise Error(
            f"the index `{text}` is {describe_entry(entries, entries == -1)}, which in `{names[0]}` is the code of a "
            "missing category, not the last one; drop those rows or give them a separate category. "
            "To count from the end, write `index % length`"
        )

    def check_one_based_codes(self, index: Any, text: str, variables: tuple[str, ...]) -> Any:
        """Raises if `index`, which is `codes - 1` for integer data among `variables`, has a negative entry."""
        names = [name for name in self.nonpositive_names if name in variables]
        if names and (entries := np.asarray(index)).dtype.kind == "i" and (entries < 0).any():
            raise Error(
                f"the index `{text}` is {describe_entry(entries, entries < 0)}, because `{names[0]}` has a code below "
                "1; drop those rows, or do not subtract 1 from 0-based codes. "
                "To count from the end, write `index % length`"
            )
        return index

    def subtract_checking_shapes(self, left: Any, right: Any, text: str, variables: tuple[str, ...]) -> Any:
        """`left - right`. Raises if it broadcasts data of shape (N, 1) against different values of shape (N,)."""
        names = [name for name in self.column_vector_names if name in variables]
        for column, row in ((left, right), (right, left)) if names else ():
            if _is_outer_broadcast(column, row):
                raise Error(
                    f"`{text}` broadcasts the shapes {left.shape} and {right.shape} to {row.shape * 2}, so each row "
                    f"would be scored {len(row)} times. Flatten `{names[0]}` with np.ravel, or if this is intended, "
                    "index the other operand with `[None, :]`"
                )
        return self.apply_operator("sub", left, right)

    def check_scored_shapes(self, method: Any, text: str, variables: tuple[str, ...]) -> Any:
        """`method`, such as a `log_prob`, wrapped to raise if it broadcasts data of shape (N, 1) against (N,)."""
        if not (names := [name for name in self.column_vector_names if name in variables]):
            return method
        owner = getattr(method, "__self__", None)
        if isinstance(owner, Distribution) and not owner.event_shape:
            parameters = list(_iter_elementwise_parameters(owner))
        elif type(owner).__module__.startswith("scipy.stats") and "multivariate" not in type(owner).__module__:
            parameters = [*getattr(owner, "args", ()), *getattr(owner, "kwds", {}).values()]
        else:
            return method

        def call_checking_shapes(*args: Any, **options: Any) -> Any:
            for column, row in itertools.permutations([*args, *options.values(), *parameters], 2):
                if _is_outer_broadcast(column, row):
                    raise Error(
                        f"`{text}` broadcasts the shapes {column.shape} and {row.shape} to {row.shape * 2}, so each "
                        f"row would be scored {len(row)} times. Flatten `{names[0]}` with np.ravel, or if this is "
                        "intended, index the other operand with `[None, :]`"
                    )
            return self.resolve_callee(method)(*args, **options)

        return call_checking_shapes

    def split_key(self, key: Any) -> tuple[Any, Any]:
        """Splits `key` into a key for the definitely selected entries, and one for those with a missing mask entry or
        None.
        """
        components = key if type(key) is tuple else (key,)
        definite_key = list(components)
        missing_key = None
        for axis, component in enumerate(components):
            if not isinstance(component, np.ndarray | float) and not is_pandas_instance(component, "Series"):
                continue
            if (mask := self.propagation.find_missing(component)) is None:
                is_integral = (
                    np.ndim(component)
                    and component.dtype.kind == "f"
                    and self.missing_names
                    and not np.any(component % 1)
                )
                definite_key[axis] = component.astype(np.int64) if is_integral else component
            elif np.ndim(component) and (is_partial_mask(component) or component.dtype.kind == "b"):
                definite_key[axis] = np.where(mask, 0, np.asarray(component, object)).astype(bool)
                missing_key = (*definite_key[:axis], mask, *components[axis + 1 :])
            else:
                position = f" at index {np.argwhere(mask)[0].tolist()}" if mask.ndim else ""
                raise Error(f"an index is missing{position}{self._describe_missing_inputs()}; {MISSING_DATA_HINT}")
        if type(key) is tuple:
            return tuple(definite_key), missing_key
        return definite_key[0], missing_key and missing_key[0]

    def wrap_container(self, container: Any) -> Any:
        is_table = type(container).__module__.startswith("pandas")
        return (
            _MissingAwareContainer(self, container)
            if is_table or isinstance(container, np.ndarray | list | tuple)
            else container
        )


def _is_outer_broadcast(column: Any, row: Any) -> bool:
    """Whether `column` has shape (N, 1), and `row` has shape (N,) and different values."""
    is_outer = is_column_vector(column) and getattr(row, "shape", None) == column.shape[:1]
    return is_outer and not np.array_equal(np.ravel(column), row)


def _iter_elementwise_parameters(distribution: Distribution) -> Iterator[Any]:
    """The arguments of `distribution` that broadcast against a value. NaNs replace one that has other axes too."""
    for name, value in distribution.arguments.items():
        is_elementwise = (
            name in distribution.declared_parameters and not distribution.declared_parameters[name].event_ndim
        )
        yield value if is_elementwise else np.broadcast_to(np.nan, distribution.batch_shape)


def _mentions_sum(argument: object) -> bool:
    """Whether an argument of `agg` or `transform` names a sum, as in `agg(count=("flag", "sum"))`."""
    if isinstance(argument, dict | list | tuple):
        return any(map(_mentions_sum, argument.values() if isinstance(argument, dict) else argument))
    if isinstance(argument, types.FunctionType):
        return "sum" in argument.__code__.co_names
    name = getattr(argument, "__name__", argument)
    return isinstance(name, str) and name in ("sum", "cumsum")


def _read_source(
    code: types.CodeType, sources: Mapping[str, list[str]], module_globals: dict[str, Any] | None = None
) -> str:
    """The text of the file of `code`; empty if it is unavailable or belongs to an installed library."""
    file = code.co_filename
    if file not in sources and is_installed(file):
        return ""
    return "".join(sources.get(file) or linecache.getlines(file, module_globals))


def _select_checked_names(
    hooks: tuple[str, ...], names: list[str], named_values: list[tuple[str, Any]], sources: Mapping[str, list[str]]
) -> tuple[str, ...]:
    """Those of `names` that reach a check by one of `hooks`, in the code objects among `named_values`."""
    variables = set[str]()
    for _, code in named_values if names else ():
        if isinstance(code, types.CodeType):
            checks = find_checks_at_line(_read_source(code, sources), code.co_firstlineno)
            variables.update(*(check.variables for check in checks if check.hook in hooks))
    return tuple(sorted(variables.intersection(names)))


def _update_without_wrapping(function: Function, target: Any, operand: Any) -> Any:
    """`target += operand`. An array must keep its identity, and so its dtype."""
    if not isinstance(target, np.ndarray):
        return function(widen_integer(target), widen_integer(operand))
    if is_narrow_integer(target):
        exact = function(widen_integer(target), widen_integer(operand))
        limits = np.iinfo(target.dtype)
        if (overflows := (exact < limits.min) | (exact > limits.max)).any():
            raise Error(f"an array of {target.dtype} cannot store {describe_entry(exact, overflows)}; use astype(int)")
        target[...] = exact
        return target
    return function(target, operand)


def _is_simple_user_class(cls: Any) -> bool:
    """Whether `cls` is a user-defined class whose constructor only runs a Python `__init__`."""
    if type(cls) is not type or not is_user_defined(cls) or any("__new__" in vars(base) for base in cls.__mro__[:-1]):
        return False
    return isinstance(inspect.getattr_static(cls, "__init__"), types.FunctionType)


@dataclass(slots=True)
class _MissingAwareContainer:
    """A mask selects no entry where it is missing, and a write through it makes those entries missing."""

    hooks: Hooks
    contents: Any

    def __getitem__(self, key: Any) -> Any:
        if type(key) in _NON_MISSING_SCALAR_TYPES:
            return self.contents[key]
        return restore_dtype(self.contents[self.hooks.split_key(key)[0]], self.contents)

    def __setitem__(self, key: Any, value: Any) -> None:
        definite_key, missing_key = (key, None) if type(key) in _NON_MISSING_SCALAR_TYPES else self.hooks.split_key(key)
        is_integral = type(self.contents) is np.ndarray and self.contents.dtype.kind in "biu"
        if is_integral and (missing_key is not None or self.hooks.propagation.find_missing(value) is not None):
            raise Error(f"an array of {self.contents.dtype} cannot store a missing value; make it an array of floats")
        self.contents[definite_key] = value
        if missing_key is not None:
            self.contents[missing_key] = MISSING

    def __delitem__(self, key: Any) -> None:
        del self.contents[key]


def list_reachable_data(function: Any, inputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return `inputs`, and the globals and closures that `function` or a callable input names."""
    functions = [function, *filter(callable, inputs.values())]
    return [*inputs.items(), *(pair for root in functions for pair in iter_named_values(root))]


def create_hooks(
    function: Any, inputs: Mapping[str, Any], unmarked_nan_is_missing: bool, sources: Mapping[str, list[str]]
) -> Hooks | None:
    """None if the data that `function` can reach need no instrumentation."""
    functions = [function, *filter(callable, inputs.values())]
    named_values = list_reachable_data(function, inputs)
    columns = [(name, column) for name, value in named_values for column in iter_columns(value)]
    missing_names = tuple({name: None for name, value in named_values if has_missing_values(value)})
    code_names = tuple({name: None for name, column in columns if has_missing_code(column)})
    reads_codes = any(
        isinstance(value, types.CodeType) and "codes" in iter_code_names(value) for _, value in named_values
    )
    widens = reads_codes or any(is_narrow_integer(column) for _, column in columns)
    nonpositive = [name for name, column in columns if has_nonpositive_integer(column)]
    column_vectors = [name for name, value in (*named_values, *columns) if is_column_vector(value)]
    nonpositive_names = _select_checked_names(("check_one_based_codes",), nonpositive, named_values, sources)
    shape_hooks = "subtract_checking_shapes", "check_scored_shapes"
    column_vector_names = _select_checked_names(shape_hooks, column_vectors, named_values, sources)
    names = missing_names, code_names, nonpositive_names, column_vector_names
    if not (any(names) or widens or any(map(has_nan_reference, functions))):
        return None
    nullable_types = tuple(
        {nullable_type: None for _, column in columns for nullable_type in find_nullable_types(column)}
    )
    return Hooks(Propagation(unmarked_nan_is_missing, nullable_types), *names, widens, sources)
