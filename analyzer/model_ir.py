"""The intermediate representation that the walker builds and the compiler consumes. `graph.py` is its public view."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..runtime.distributions import Distribution
from ..runtime.errors import Error, Location
from ..runtime.sites import SiteKind
from ..runtime.supports import Integers, Support
from .expressions.nodes import Axis, Expr, Latent, allocate_serial, find_latents, traverse_postorder
from .expressions.nodes import OpaqueExpr as UnknownValue
from .expressions.tensor import OpaqueValue, Tensor, UnsupportedError
from .libraries import Library

UnsupportedReason = Literal[
    "call", "closure", "random", "recursion", "source", "statement", "budget", "error", "expression"
]


class UnsupportedCause(StrEnum):
    """The unsupported constructs that later stages handle specially. Each value is the message of the record."""

    STEERING = "the steps of `steer`"
    UNSTABLE_LOOP_TYPE = "a variable whose type or shape changes from one iteration to the next"
    SHARED_MEMORY_WRITE = "a write to an array that may share its memory with another"


@dataclass(frozen=True)
class UnsupportedConstruct:
    """A construct that the walker could not analyze."""

    reason: UnsupportedReason
    location: Location
    text: str
    """The source text of the construct."""
    message: str
    """A noun phrase that names the construct, for use in a diagnostic."""
    may_have_side_effects: bool
    """Whether it may have side effects or contain sites. If not, only its value lacks an expression."""
    reached_by: frozenset[str] = frozenset()
    """The latents that escape into it."""
    cause: UnsupportedCause | None = None

    @property
    def line(self) -> int:
        return self.location.line


class IndexAccess(NamedTuple):
    index: Expr  # type: ignore[assignment]
    """The index as written, so a negative one counts from the end."""
    size: int
    array: Expr


@dataclass(frozen=True)
class RaiseCondition:
    """Reference execution raises an exception where `condition` is true."""

    location: Location
    condition: Expr
    column: int = 0
    index: IndexAccess | None = None
    """The access that may be out of range, if that is the cause."""


class InvalidArgumentsError(TypeError):
    """The arguments are invalid for the distribution. The message is shown to users."""


@dataclass(frozen=True)
class FailedOperation:
    """An operation that raises whenever it is reached, which is where `guard` is true."""

    location: Location
    column: int
    guard: Expr
    error: Exception
    result: Expr = field(default_factory=lambda: UnknownValue(f"failure {allocate_serial()}"))
    """Every value computed from the failed operation depends on this node."""

    @property
    def category(self) -> Literal["call", "shape", "index", "other"]:
        if isinstance(self.error, InvalidArgumentsError):
            return "call"
        if isinstance(self.error, IndexError) and re.search("out of bounds|too many indices", str(self.error)):
            return "index"
        return "shape" if is_shape_error(self.error) else "other"


def is_shape_error(error: Exception) -> bool:
    return isinstance(error, ValueError | Error) and bool(re.search("shape|broadcast", str(error)))


@dataclass(frozen=True)
class StochasticBranch:
    """An `if`, `while` or conditional expression whose test reads a latent."""

    location: Location
    column: int
    condition: Expr


@dataclass(frozen=True)
class UntrackedRandomCall:
    """The label of the value of a random call that is not a site."""

    location: Location
    column: int
    text: str
    is_seeded: bool
    """Whether the model creates the generator from a constant seed, so that every execution draws the same value."""

    def __str__(self) -> str:
        return "random"


def find_untracked_random_calls(*expressions: Expr) -> list[UntrackedRandomCall]:
    nodes = traverse_postorder(expressions, predicate=lambda node: node.is_opaque)
    return list(dict.fromkeys(node.detail for node in nodes if isinstance(node.detail, UntrackedRandomCall)))


@dataclass(eq=False)
class Loop:
    """A loop or comprehension of the source."""

    location: Location
    column: int
    bindings: tuple[str, ...]
    header: str
    sites: list[str] = field(default_factory=list)
    carried: list[str] = field(default_factory=list)
    """The sites of one iteration that a later iteration's sites read, or are controlled by."""
    count: int | None = None
    """The maximum iteration count, if it is known."""

    @property
    def line(self) -> int:
        return self.location.line

    @property
    def kind(self) -> Literal["plate", "sequential"]:
        return "sequential" if self.carried else "plate"


@dataclass(frozen=True)
class SiteSourceText:
    """The source text of a site's components."""

    address: tuple[str, ...]
    subject: str
    """The distribution, or the value if the site has no distribution."""
    arguments: Mapping[str, str]
    """Keyed by sitegraph's parameter names, in every dialect."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The dialect's keyword for each of sitegraph's parameter names."""
    family: str | None = None
    """The dialect's name for the family."""


@dataclass(frozen=True, eq=False)
class SiteNode:
    """One site call in the IR. It represents a site at each combination of `axes` where `guard` is true."""

    name: str
    kind: SiteKind
    location: Location
    key: tuple[Any, ...] | None
    """The name and indices of its address, which may vary along the axes. None for an unnamed site."""
    dist: Distribution | OpaqueValue | None
    value: Tensor | OpaqueValue
    latent_variable: Latent | None
    """The variable for a latent's value, or for the missing values of an observation."""
    missing_mask: Tensor | None
    """The mask of an observation's missing values, or None if it has none."""
    guard: Expr
    axes: tuple[Axis, ...]
    loops: tuple[Loop, ...]
    iterations: tuple[Expr, ...]
    """The iteration index of each of `loops`."""
    serial: int
    source_text: SiteSourceText
    is_discarded: bool
    """Whether the source discards the call's return value."""
    size: Expr | None = None
    """The dependencies of a latent's shape, if the shape is unknown."""
    column: int = 0
    opaque_caller: str | None = None
    """The dotted name of the unanalyzed function that received the site's enclosing function as a callback."""
    barrier: bool = False
    """Whether it is a `factor` at which SMC may resample."""
    weight: Expr | None = None
    """The product of the masks and scales on its log density, if it has any."""
    plates: tuple[tuple[str, int | None], ...] = ()
    """The name and size of each enclosing `plate` context."""
    has_custom_transform: bool = False
    """Whether it has a user-specified transform, which may narrow its support."""

    @property
    def is_masked(self) -> bool:
        return self.weight is not None

    @property
    def line(self) -> int:
        return self.location.line

    @property
    def address_parts(self) -> list[Expr]:
        return list(iter_expressions(self.key or ()))

    @property
    def inputs(self) -> list[Expr]:
        """The expressions that the site depends on, excluding `guard`."""
        value_source = self.size if self.kind == "latent" else self.value.body
        return [
            *(expression for expression in (value_source, self.weight) if expression is not None),
            *iter_expressions(self.dist),
            *self.address_parts,
        ]

    @cached_property
    def support(self) -> Support | None:
        return get_support(self.dist)


def get_support(distribution: object) -> Support | None:
    if not isinstance(distribution, Distribution):
        return None
    try:
        return distribution.support
    except UnsupportedError, Error, AttributeError, TypeError:  # it depends on a size that is not known
        return (
            Integers(0, OpaqueValue(UnknownValue("size")))
            if type(distribution).__name__ in ("Categorical", "OrderedLogistic")
            else None
        )


def is_opaque(value: Any) -> bool:
    """Whether the type or shape of a value, or of one of a distribution's arguments, is not known."""
    return (
        any(map(is_opaque, value.arguments.values()))
        if isinstance(value, Distribution)
        else isinstance(value, OpaqueValue)
    )


def iter_expressions(value: Any) -> Iterator[Expr]:
    if isinstance(value, Distribution | list | tuple):
        for expression in value.arguments.values() if isinstance(value, Distribution) else value:
            yield from iter_expressions(expression)
    elif isinstance(value, Tensor | OpaqueValue):
        yield value.body
    elif isinstance(position := getattr(value, "position", None), Expr):
        yield position


def get_read_site_names(*expressions: Expr) -> frozenset[str]:
    return frozenset(latent.name for latent in find_latents(*expressions))


@dataclass(frozen=True, eq=False)
class ModelIR:
    model: str
    location: Location
    sites: tuple[SiteNode, ...]
    loops: tuple[Loop, ...]
    unknown: tuple[UnsupportedConstruct, ...]
    raise_conditions: tuple[RaiseCondition, ...]
    result: Expr
    """An expression with the dependencies of the model's return value."""
    has_concrete_inputs: bool
    """Whether the walker had the concrete inputs and could run calls on them, which compilation requires."""
    sources: Mapping[str, list[str]]
    """The lines of each file that was read."""
    data_names: Mapping[int, str]
    """Maps the `id` of each known array to the first variable that referred to it."""
    failures: tuple[FailedOperation, ...] = ()
    branches: tuple[StochasticBranch, ...] = ()
    dialect: Library = "sitegraph"
    is_guide: bool = False
    expect: Mapping[str, Any] = field(default_factory=dict)
    """The treatments that `@model(expect=…)` pins."""
    unread_inputs: tuple[str, ...] = ()

    @property
    def is_static_graph(self) -> bool:
        """Whether the source runs once to build a graph, as opposed to once per draw."""
        return self.dialect == "pymc"

    @cached_property
    def _used_latents(self) -> set[Latent]:
        expressions = [expression for site in self.sites for expression in (*site.inputs, site.guard)]
        return set(find_latents(self.result, *expressions, *(fault.condition for fault in self.raise_conditions)))

    def is_imputation_unused(self, site: SiteNode) -> bool:
        """Whether it is certain that nothing reads the imputed missing values of the observation `site`."""
        return site.is_discarded or (
            not self.unknown and site.latent_variable is not None and site.latent_variable not in self._used_latents
        )
