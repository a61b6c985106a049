"""The expression graph.

A scalar node represents one value at each combination of its free `axes`. A loop variable and an array dimension are
both axes, so `for i: f(x[i])` and `f(x)` are the same expression. Array nodes also have positional dimensions, and are
accessed only through `Gather`. Data arrays are leaves, so the graph size is independent of the data size.

Nodes are interned: equal nodes are one object. Build them with the functions of `algebra.py`, which simplify and keep
indices in bounds.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.operations import Kind, Operation, Routine

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_EMPTY_SET: frozenset[Any] = frozenset()

PartialShape = tuple[int | None, ...]
"""A shape in which None is a size that is not known."""


def allocate_serial() -> int:
    """Return the next value of the counter that orders all of the analyzer's objects by creation."""
    return next(_serials)


class Axis:
    """An index that runs from 0 to `size`."""

    is_dimension = False
    """Whether the axis is an array dimension, as opposed to the axis of a loop or a reduction."""

    equals_loop_variable = True
    """False for a loop whose variable differs from the iteration index, as in `for t in range(1, n)`."""

    def __init__(self, name: str, size: int | None) -> None:
        self.name, self.size, self.serial = name, size, allocate_serial()

    @classmethod
    def get_shared(cls, name: str, size: int | None, role: Hashable) -> Axis:
        """Return the interned axis for `size` and `role`, so that equal expressions are one node."""
        key = (cls, size, role)
        axis: Axis = _interned.get(key) or _interned.setdefault(key, cls(name, size))
        return axis

    def __len__(self) -> int:
        assert self.size is not None
        return self.size

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{self.name}<{self.size}"


def count_elements(axes: Iterable[Axis]) -> float:
    """The product of the sizes of `axes`, which is infinite if a size is unknown."""
    return math.prod(math.inf if axis.size is None else axis.size for axis in axes)


class Expr:
    args: tuple[Expr, ...] = ()
    detail: Any = None
    """The data that distinguish nodes of one class with equal `args`. Each subclass declares its type."""
    axes: frozenset[Axis] = _EMPTY_SET
    free_loop_states: frozenset[LoopState] = _EMPTY_SET
    """The loop states that this node depends on and that no `Scan` binds."""
    depends_on_latent = False
    """Whether this node depends on a latent."""
    is_opaque = False
    """Whether this node depends on an opaque expression."""
    kind: Kind = "float"
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """Proved for integers and booleans. Native code relies on them in place of bounds checks."""
    reduction_depth = 0
    """The nesting depth of the reductions in this node."""
    serial: int
    formatter: ClassVar[Callable[[Expr], str]]
    """Set by `printing`, which imports the node classes."""

    def __new__(cls, detail: Any, *args: Expr) -> Self:
        key = (cls, cls._get_intern_key(detail), args)
        node: Self | None = _interned.get(key)
        if node is None:
            node = object.__new__(cls)
            node.detail, node.args, node.serial = detail, args, allocate_serial()
            for arg in args:
                node.axes, node.free_loop_states = node.axes | arg.axes, node.free_loop_states | arg.free_loop_states
                node.depends_on_latent, node.is_opaque = (
                    node.depends_on_latent or arg.depends_on_latent,
                    node.is_opaque or arg.is_opaque,
                )
                node.reduction_depth = max(node.reduction_depth, arg.reduction_depth)
            node._derive_attributes()
            return cast(Self, _interned.setdefault(key, node))
        return node

    @staticmethod
    def _get_intern_key(detail: Any) -> Hashable:
        return detail  # type: ignore[no-any-return]

    def _derive_attributes(self) -> None:
        pass

    @property
    def is_data(self) -> bool:
        """Whether the value depends only on the model's inputs."""
        return not (self.depends_on_latent or self.is_opaque or self.free_loop_states)

    def __repr__(self) -> str:
        return Expr.formatter(self)


def get_dtype_kind(dtype: np.dtype[Any]) -> Kind:
    return "bool" if dtype.kind == "b" else "int" if dtype.kind in "iu" else "float"


DTYPES: dict[Kind, Any] = {"bool": np.bool_, "int": np.int64, "float": np.float64}


class Const(Expr):
    detail: bool | int | float

    @staticmethod
    def _get_intern_key(detail: Any) -> Hashable:
        return repr(detail)  # Distinguishes 1, 1.0 and True, and makes NaN equal to itself.

    def _derive_attributes(self) -> None:
        if not isinstance(self.detail, float):
            self.kind, self.bounds = "bool" if isinstance(self.detail, bool) else "int", (self.detail, self.detail)


class Index(Expr):
    """The position along an axis."""

    detail: Axis
    kind: Kind = "int"

    def _derive_attributes(self) -> None:
        self.axes, self.bounds = frozenset([self.detail]), (0, count_elements([self.detail]) - 1)


class Apply(Expr):
    """An elementwise operation. `algebra.apply_operation` sets its kind and bounds."""

    detail: Operation


class OpaqueExpr(Expr):
    """A value that is computed from `args` by an operation without a rule. `detail` labels that operation."""

    detail: Hashable

    def _derive_attributes(self) -> None:
        self.is_opaque = True


@dataclass(frozen=True)
class UserFunctionLabel:
    """The label of a call to a user's function, which must differ from that of a numpy function of the same name."""

    name: str

    def __str__(self) -> str:
        return self.name


ITEM = "[]"
ONE_OF = "one of"
"""The opaque labels that preserve links: some elements of `args[0]`, and elements taken from any of `args`."""


def build_one_of(*options: Expr) -> OpaqueExpr:
    flattened = (
        alternative
        for option in options
        for alternative in (option.args if isinstance(option, OpaqueExpr) and option.detail == ONE_OF else [option])
    )
    return OpaqueExpr(ONE_OF, *dict.fromkeys(flattened))


class Reduce(Expr):
    """The sum or maximum of `args[0]` over some of its axes."""

    detail: tuple[Literal["sum", "max"], frozenset[Axis]]

    def _derive_attributes(self) -> None:
        (reduction, reduced_axes) = self.detail
        (body,) = self.args
        self.axes, self.reduction_depth, self.kind = self.axes - reduced_axes, self.reduction_depth + 1, body.kind
        if reduction == "max":
            self.bounds = body.bounds
        elif body.bounds[0] >= 0:
            self.bounds = (0, body.bounds[1] * count_elements(reduced_axes) if body.bounds[1] else 0)


class Array(Expr):
    shape: PartialShape = ()


class Gather(Expr):
    """The element of the array `args[0]` at the indices `args[1:]`."""

    detail: None

    def _derive_attributes(self) -> None:
        self.kind, self.bounds = self.array.kind, self.array.bounds

    @property
    def array(self) -> Array:
        return self.args[0]  # type: ignore[return-value]

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.args[1:]


class Search(Expr):
    """For `args` (keys, query, limit): the last position below `limit` whose key is `query`, or −1."""

    detail: None
    kind: Kind = "int"

    def _derive_attributes(self) -> None:
        self.bounds = (-1, math.prod(self.args[0].shape) - 1)  # type: ignore[attr-defined]


_copy_token: ContextVar[object] = ContextVar("reading", default=None)


@contextmanager
def copy_arrays_on_read() -> Iterator[None]:
    """Give each array a new `Data` node that stores a copy, since the user may modify the array later."""
    token = _copy_token.set(object())
    try:
        yield
    finally:
        _copy_token.reset(token)


class Data(Array):
    """An immutable array of known values."""

    detail: NumpyArray

    @staticmethod
    def _get_intern_key(detail: Any) -> Hashable:
        return id(detail), _copy_token.get()

    def _derive_attributes(self) -> None:
        self.shape, self.kind = self.detail.shape, get_dtype_kind(self.detail.dtype)
        if _copy_token.get():
            self.values = np.array(self.detail, DTYPES[self.kind])
        if self.kind != "float" and self.detail.size:
            self.bounds = (int(self.values.min()), int(self.values.max()))

    @cached_property
    def values(self) -> NumpyArray:
        return np.asarray(self.detail, DTYPES[self.kind])


class Leaf(Array):
    """An array that is compared by identity."""

    detail: int
    """A unique serial number, which keeps leaves from being interned as one node."""
    name: str

    def __new__(cls, name: str, shape: PartialShape, kind: Kind = "float") -> Self:
        leaf = super().__new__(cls, allocate_serial())
        leaf.name, leaf.shape, leaf.kind = name, shape, kind
        if kind == "bool":
            leaf.bounds = (0, 1)
        return leaf


class Latent(Leaf):
    """The values of one site, or a sampler's unconstrained vector.

    A site's array has one dimension for each enclosing loop (`loop_ndim` in all), followed by the site's shape.
    """

    depends_on_latent = True
    loop_ndim = 0


class LoopState(Leaf):
    """A loop-carried value within one step: a placeholder while the loop is analyzed, or the state of a `Scan`."""

    @classmethod
    def create_in_loop(cls, axes: Iterable[Axis], name: str, shape: PartialShape, kind: Kind) -> LoopState:
        state = cls(name, shape, kind)
        state.axes, state.free_loop_states = frozenset(axes), frozenset([state])
        return state


class MaterializedArray(Array):
    """`args[0]`, computed once for each combination of the axes in `detail`, which become dimensions."""

    detail: tuple[Axis, ...]

    def _derive_attributes(self) -> None:
        self.axes, self.shape = self.axes - set(self.detail), tuple(axis.size for axis in self.detail)
        self.kind, self.bounds = self.args[0].kind, self.args[0].bounds


class ScatterAdd(Expr):
    """Part of a `Scatter` or `Scan`: for each combination of the axes in `detail`, adds `args[0]` at the indices."""

    detail: frozenset[Axis]

    def _derive_attributes(self) -> None:
        self.axes, self.kind = self.axes - self.detail, self.args[0].kind


class Scatter(Array):
    """Zeros of the shape `detail`, plus its `ScatterAdd`s."""

    detail: tuple[int, ...]
    args: tuple[ScatterAdd, ...]

    def _derive_attributes(self) -> None:
        self.shape, self.kind = self.detail, self.args[0].kind if self.args else "float"


class Call(Array):
    """A routine applied to entire arrays."""

    detail: Routine

    def _derive_attributes(self) -> None:
        self.argument_shapes = [cast(Array, arg).shape for arg in self.args]
        self.shape = self.detail.result_shape(*self.argument_shapes)


class Scan(Expr):
    """Arrays that are filled step by step along an axis, where each step reads what earlier steps wrote.

    An element that a step reads is never modified afterwards, so the final arrays also record the inputs of every step.
    """

    args: tuple[ScatterAdd, ...]
    detail: tuple[Axis, bool, tuple[LoopState, ...], tuple[tuple[LoopState, bool], ...]]
    """The axis, whether it is reversed, the states, and for each `ScatterAdd` its state and whether it runs in every
    step.
    """

    def _derive_attributes(self) -> None:
        self.axis, self.is_reversed, self.states, roles = self.detail
        self.initial_writes = [
            (state, write) for (state, is_step), write in zip(roles, self.args, strict=True) if not is_step
        ]
        self.step_writes = [(state, write) for (state, is_step), write in zip(roles, self.args, strict=True) if is_step]
        self.axes = self.axes.union(*(state.axes for state in self.states)) - {self.axis}
        self.free_loop_states = self.free_loop_states - set(self.states)

    def depends_on_state(self, node: Expr) -> bool:
        return not node.free_loop_states.isdisjoint(self.states)

    @cached_property
    def body(self) -> list[Expr]:
        """The nodes that must be computed in every step, in dependency order."""
        return traverse_postorder(
            (arg for _, write in self.step_writes for arg in write.args), get_dependencies, self.depends_on_state
        )

    @cached_property
    def frontier(self) -> list[Expr]:
        """The nodes that the scan reads and that can be computed before it."""
        operands = [arg for write in self.args for arg in write.args] + [
            arg for node in self.body for arg in get_dependencies(node)
        ]
        return [node for node in dict.fromkeys(operands) if not self.depends_on_state(node)]


class ScanOutput(Array):
    """The final array of the state `detail` of the scan `args[0]`."""

    detail: LoopState

    def _derive_attributes(self) -> None:
        self.shape, self.kind, self.bounds = self.detail.shape, self.detail.kind, self.detail.bounds


def get_dependencies(node: Expr) -> Iterable[Expr]:
    """The nodes that must be computed before `node`."""
    if isinstance(node, Scan):
        return node.frontier
    return [arg for write in node.args for arg in write.args] if isinstance(node, Scatter) else node.args


def traverse_postorder(
    roots: Iterable[Expr],
    get_children: Callable[[Expr], Iterable[Expr]] = lambda node: node.args,
    predicate: Callable[[Expr], object] = lambda node: True,
) -> list[Expr]:
    """List the nodes reachable from `roots` through nodes that satisfy `predicate`, each after its children.

    The traversal is iterative, so the graph depth is not limited by the recursion limit.
    """
    order: list[Expr] = []
    visited: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in visited and predicate(node):
                visited.add(node)
                stack.append((node, iter(get_children(node))))
                break
        else:
            if (finished_node := stack.pop()[0]) is not None:
                order.append(finished_node)
    return order


def find_latents(*roots: Expr) -> list[Latent]:
    return [
        node
        for node in traverse_postorder(roots, predicate=lambda node: node.depends_on_latent)
        if isinstance(node, Latent)
    ]
