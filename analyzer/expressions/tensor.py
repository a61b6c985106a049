"""Symbolic arrays: an expression and a shape, with the interface of a numpy array."""

import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, Literal

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ...runtime.operations import Kind, Operation, Routine, Shape, Symbolic
from . import algebra
from .evaluator import evaluate_data
from .nodes import DTYPES, ITEM, Array, Axis, Call, Data, Expr, MaterializedArray, OpaqueExpr, allocate_serial

type Rule = Callable[..., Any]
type TensorLike = Tensor | Any
"""An argument or result of a rule: a tensor, or a number, array or sequence that `as_tensor` accepts.

mypy checks each use against the interface of `Tensor`. `Any` admits the other values, since numpy's stubs cannot
express dispatch by `__array_function__`.
"""


class RuleTable(dict[object, Rule]):
    """Maps a function to its implementation on tensors."""

    def __init__(self) -> None:
        self.method_resolvers: list[Callable[[types.MethodType], Rule | None]] = []
        """Each builds the rule for a bound method whose receiver cannot be registered ahead, or returns None."""

    def __contains__(self, function: object) -> bool:
        return super().__contains__(function) or self._resolve_method(function) is not None

    def __missing__(self, function: object) -> Rule:
        if (rule := self._resolve_method(function)) is None:
            raise KeyError(function)
        return rule

    def _resolve_method(self, function: object) -> Rule | None:
        if not isinstance(function, types.MethodType):
            return None
        return next(filter(None, (resolve(function) for resolve in self.method_resolvers)), None)


TENSOR_RULES = RuleTable()
"""The rule modules and `indexing` register their rules when the package is imported."""

PYTHON: Final = "python"
type ReferenceType = np.dtype[Any] | Literal["python"] | None
"""A value's type in reference execution: a numpy dtype, a Python number, or None if it is not known."""


class UnsupportedError(Exception):
    """An operation has no expression. The message is a noun phrase that names the unsupported construct."""


def get_dimension_axis(position: int, size: int) -> Axis:
    """Return the shared axis of the dimension at `position`, which is negative and counts from the last.

    Broadcast operands share these axes, so broadcasting needs no node.
    """
    axis = Axis.get_shared("ijlmnp"[(-position - 1) % 6], size, position)
    axis.is_dimension = True
    return axis


def get_dimension_axes(shape: Shape) -> tuple[Axis, ...]:
    return tuple(get_dimension_axis(position, size) for position, size in enumerate(shape, -len(shape)))


def build_coordinates(shape: Shape) -> list[Expr]:
    return [algebra.build_index(axis) for axis in get_dimension_axes(shape)]


class SymbolicArray(Symbolic, NDArrayOperatorsMixin):
    """Dispatches numpy's functions and Python's operators to `TENSOR_RULES`."""

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **options: Any) -> Any:
        return self.__array_function__(ufunc if method == "__call__" else getattr(ufunc, method), (), args, options)

    def __array_function__(self, function: Any, _types: Any, args: Sequence[object], options: dict[str, Any]) -> Any:
        return call_rule(function, args, options)

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise UnsupportedError("a value that must be a concrete array")

    def __bool__(self) -> bool:
        raise UnsupportedError("a test on a value that is not known")

    def __index__(self) -> int:
        raise UnsupportedError("a size that is not known in advance")


def call_rule(function: Any, args: Sequence[object], options: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", function)
    if any(isinstance(leaf, OpaqueValue) for leaf in _iter_leaves([args, list(options.values())])):
        if _is_elementwise(function, args) and not options:
            elements = (None if arg is None else Tensor((), get_expression(arg)) for arg in args)
            return OpaqueValue(TENSOR_RULES[function](*elements).body)
        keywords = [OpaqueExpr(f"{key}=", get_expression(value)) for key, value in options.items()]
        return OpaqueValue(OpaqueExpr(name, *map(get_expression, args), *keywords))
    if function not in TENSOR_RULES:
        raise UnsupportedError(f"`{name}` of a value that is not known in advance")
    try:
        return TENSOR_RULES[function](*args, **options)
    except TypeError as error:
        raise UnsupportedError(f"these arguments of `{name}`") from error


def _is_elementwise(function: Any, args: Sequence[object]) -> bool:
    if isinstance(function, np.ufunc):
        return function.signature is None and function in TENSOR_RULES and not any(arg is None for arg in args)
    return (function is np.where or function is np.clip) and len(args) == 3


def _iter_leaves(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_leaves(item)
    else:
        yield value


class OpaqueValue(SymbolicArray):
    """A value whose type or shape is unknown. `body` records its dependencies."""

    def __init__(self, body: Expr, referents: Sequence[object] = (), deferred_reason: str | None = None) -> None:
        self.body, self.serial = body, allocate_serial()
        flattened = (
            referent
            for item in referents
            for referent in (item.referents if isinstance(item, OpaqueValue) and not item.is_root else [item])
        )
        self.referents: tuple[Any, ...] = tuple(
            {
                id(referent): referent for referent in flattened if not isinstance(referent, int | float | str | None)
            }.values()
        )
        """The objects that it may be, be part of, or contain."""
        self.is_root: bool = not any(type(referent) is OpaqueValue for referent in self.referents)
        """Whether writes are recorded under this value's identity. If not, they apply to its opaque referents."""
        self.deferred_reason = deferred_reason
        """The reason why it is opaque, which is reported as an unsupported construct only if the value is used."""
        self.last_write: tuple[Expr, Expr, Expr | None] | None = None
        """The key and value of the last store into it, and the accumulated writes at that time."""
        self.applied_writes: Expr | None = None
        """The writes to its referents that `body` already accounts for."""

    def apply_primitive(self, operation: Operation | Routine, args: Sequence[object]) -> Tensor | OpaqueValue:
        bodies = [get_expression(arg) for arg in args]
        is_elementwise = isinstance(operation, Operation)
        return OpaqueValue(
            algebra.apply_operation(operation, *bodies) if is_elementwise else OpaqueExpr(operation.name, *bodies)  # type: ignore[arg-type]
        )

    def __getitem__(self, key: object) -> OpaqueValue:
        return OpaqueValue(OpaqueExpr(ITEM, self.body, get_expression(key)), [self])

    def __iter__(self) -> Iterator[object]:
        raise UnsupportedError("the items of a value that is not known")

    def __repr__(self) -> str:
        return repr(self.body)


def get_expression(value: object) -> Expr:
    """Return the expression of `value`, or an opaque expression with the same dependencies if it has none."""
    if isinstance(value, Tensor | OpaqueValue):
        return value.body
    if isinstance(value, int | float | np.number | np.bool_):
        return algebra.as_expression(value)
    if isinstance(value, list | tuple):
        return OpaqueExpr("()", *map(get_expression, value))
    if isinstance(value, slice):
        return OpaqueExpr(":", *map(get_expression, (value.start, value.stop, value.step)))
    if (
        isinstance(value, np.ndarray)
        and not isinstance(value, np.ma.MaskedArray | np.matrix)
        and value.dtype.kind in "biuf"
    ):
        return as_tensor(value).body
    if isinstance(value, type):
        return OpaqueExpr(value.__name__)
    return OpaqueExpr(repr(value) if value is None or value is ... or isinstance(value, str) else type(value).__name__)


class Tensor(SymbolicArray):
    """The array whose element at `build_coordinates(shape)` is `body`. The other axes of `body` are enclosing loops."""

    reference_type: ReferenceType = None

    def __init__(self, shape: Shape, body: Expr) -> None:
        self.shape, self.body, self.serial = tuple(shape), body, allocate_serial()

    @classmethod
    def from_array(cls, array: Array, *leading: Expr) -> Tensor:
        shape: Shape = array.shape[len(leading) :]  # type: ignore[assignment]
        return cls(shape, algebra.read_element(array, [*leading, *build_coordinates(shape)]))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> Kind:
        return self.body.kind

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(DTYPES[self.kind])  # type: ignore[no-any-return]

    @property
    def T(self) -> Tensor:
        return np.transpose(self)  # type: ignore[return-value]

    def get_element(self, positions: Sequence[Expr]) -> Expr:
        return algebra.substitute_axes(self.body, dict(zip(get_dimension_axes(self.shape), positions, strict=True)))

    def rearrange_elements(self, shape: Shape, get_source_indices: Callable[[list[Expr]], Sequence[Expr]]) -> Tensor:
        """A tensor of `shape` whose element at `indices` is this tensor's element at `get_source_indices(indices)`."""
        return Tensor(shape, self.get_element(get_source_indices(build_coordinates(shape))))

    def as_kind(self, kind: Kind) -> Tensor:
        return Tensor(self.shape, algebra.cast_expression(self.body, kind))

    @property
    def is_known(self) -> bool:
        """Whether `compute_value` can evaluate the tensor, because it reads no latent and no loop variable."""
        return self.body.is_data and self.body.axes <= set(get_dimension_axes(self.shape))

    def compute_value(self) -> Any:
        values = evaluate_data(self.body, get_dimension_axes(self.shape))
        if isinstance(self.reference_type, np.dtype) and self.kind != "float":
            return values.astype(self.reference_type)[()]
        return np.array(values) if self.shape else values[()] if self.kind == "float" else values.item()

    def apply_primitive(self, operation: Operation | Routine, args: Sequence[object]) -> Tensor | OpaqueValue:
        for arg in args:
            if isinstance(arg, OpaqueValue):
                return arg.apply_primitive(operation, args)
        tensors = [as_tensor(arg) for arg in args]
        if isinstance(operation, Routine):
            return _call_routine(operation, tensors)
        return Tensor(
            compute_broadcast_shape(tensors), algebra.apply_operation(operation, *(tensor.body for tensor in tensors))
        )

    def __getitem__(self, key: object) -> Tensor:
        result: Tensor = TENSOR_RULES[Tensor.__getitem__](self, key)
        return result

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return repr(self.body)


def compute_broadcast_shape(tensors: Sequence[Tensor]) -> Shape:
    shapes = {tensor.shape for tensor in tensors} - {()}
    return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())


def as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, int | float):
        return Tensor((), algebra.as_expression(value))
    if isinstance(value, list | tuple) and any(isinstance(leaf, Symbolic) for leaf in _iter_leaves(value)):
        return np.stack([as_tensor(item) for item in value])  # type: ignore[return-value]
    if isinstance(value, np.ma.MaskedArray | np.matrix) or not isinstance(
        value, np.ndarray | np.generic | list | tuple | range
    ):
        raise UnsupportedError(f"arithmetic between a {type(value).__name__} and a value that is not known in advance")
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise UnsupportedError(f"an array of {array.dtype} beside a value that is not known in advance")
    if array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all():
        return Tensor(array.shape, algebra.as_expression(array.flat[0]))
    return Tensor.from_array(Data(array))


def _call_routine(routine: Routine, tensors: Sequence[Tensor]) -> Tensor:
    """Apply `routine` to `tensors`. Batch dimensions become free axes of the call, as enclosing loops do."""
    core_ndim = routine.ndim
    batch_shape = np.broadcast_shapes(*(tensor.shape[:-core_ndim] for tensor in tensors))
    batch_axes = [
        Axis.get_shared("b", size, ("batch", dimension))
        for dimension, size in enumerate(batch_shape, -len(batch_shape))
    ]
    operands = []
    for tensor in tensors:
        core_axes = get_dimension_axes(tensor.shape[-core_ndim:])
        leading_shape = tensor.shape[:-core_ndim]
        batch_indices = [algebra.build_index(axis) for axis in batch_axes[len(batch_axes) - len(leading_shape) :]]
        batch_indices = [
            algebra.ZERO if size == 1 else batch_index
            for batch_index, size in zip(batch_indices, leading_shape, strict=True)
        ]
        operands.append(
            MaterializedArray(
                core_axes,
                algebra.cast_expression(
                    tensor.get_element([*batch_indices, *map(algebra.build_index, core_axes)]), "float"
                ),
            )
        )
    result = Tensor.from_array(Call(routine, *operands))
    shape = batch_shape + result.shape
    return Tensor(
        shape, algebra.substitute_axes(result.body, dict(zip(batch_axes, build_coordinates(shape), strict=False)))
    )
