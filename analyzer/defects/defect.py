"""The `Defect` record, and the queries on a `ModelIR` that several checks share."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ...runtime import operations as op
from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution
from ...runtime.distributions.base import describe_entry
from ...runtime.errors import Location
from ..expressions import algebra
from ..expressions.evaluator import evaluate_data
from ..expressions.nodes import Axis, Expr, Latent, OpaqueExpr, count_elements, find_latents, traverse_postorder
from ..expressions.tensor import OpaqueValue, Tensor, get_dimension_axes
from ..model_ir import ModelIR, SiteNode

_MAX_EVALUATED_ELEMENT_COUNT = 10**8

type ParameterValue = Tensor | OpaqueValue | NumpyArray | float


class Located(Protocol):
    @property
    def location(self) -> Location: ...
    @property
    def column(self) -> int: ...


class SourcePosition(NamedTuple):
    location: Location
    column: int = 0


@dataclass(frozen=True)
class Defect:
    position: Located
    message: str
    help: str = ""
    note: str = ""
    highlight_text: str = ""
    """The source text to highlight, if it is only a fragment of the call."""

    @property
    def site(self) -> SiteNode | None:
        return self.position if isinstance(self.position, SiteNode) else None


def format_relative_location(target: Located, origin: Located) -> str:
    """Return the location of `target` as text, omitting the file if `origin` is in the same one."""
    is_same_file = target.location.file == origin.location.file
    return f"on line {target.location.line}" if is_same_file else f"at {target.location}"


class Parameter(NamedTuple):
    """A parameter of a site's distribution, or of a distribution nested in it."""

    owner: Distribution
    name: str
    value: ParameterValue
    library_name: str
    """The name of the parameter in the model's library."""
    source_text: str


def iter_parameters(site: SiteNode) -> Iterator[Parameter]:
    def iter_nested(distribution: object, prefix: str) -> Iterator[Parameter]:
        if not isinstance(distribution, Distribution):
            return
        for name, value in distribution.arguments.items():
            if name in distribution.declared_parameters:
                library_name = site.source_text.names.get(prefix + name, name)
                source_text = site.source_text.arguments.get(prefix + name, "")
                yield Parameter(distribution, name, value, library_name, source_text)
            yield from iter_nested(value, f"{prefix}{name}.")

    return iter_nested(site.dist, "")


def get_family_name(site: SiteNode) -> str:
    return site.source_text.family or type(site.dist).__name__


def get_opaque_label(node: Expr) -> Hashable:
    """Return the operation that produced the opaque `node`, or None if `node` is not opaque."""
    return node.detail if isinstance(node, OpaqueExpr) else None


def split_conjuncts(guard: Expr) -> set[Expr]:
    def get_operands(node: Expr) -> Sequence[Expr]:
        return node.args if algebra.is_apply(node, op.logical_and) else ()

    return {node for node in traverse_postorder([guard], get_operands) if not get_operands(node)} - {algebra.TRUE}


def can_evaluate(node: Expr) -> bool:
    return node.is_data and count_elements(node.axes) <= _MAX_EVALUATED_ELEMENT_COUNT


def is_satisfiable(condition: Expr) -> bool:
    """Return whether the data prove that `condition` holds for at least one element."""
    return can_evaluate(condition) and bool(evaluate_data(condition, tuple(condition.axes)).any())


def describe_first_element(value: Tensor, mask: Tensor, loop_axes: Sequence[Axis], event_ndim: int = 0) -> str | None:
    """Describe the first element of `value` at which the data prove `mask` true, or return None.

    The reported index starts with the iterations of `loop_axes`.
    """
    if not is_satisfiable(mask.body):
        return None
    loop_axes = [axis for axis in loop_axes if axis in mask.body.axes | value.body.axes]
    padded_shape = (1,) * (mask.ndim + event_ndim - value.ndim) + value.shape
    values = evaluate_data(value.body, (*loop_axes, *get_dimension_axes(padded_shape)))
    mask_values = evaluate_data(mask.body, (*loop_axes, *get_dimension_axes(mask.shape)))
    return " ".join(describe_entry(np.asarray(values, float), mask_values, event_ndim).split())


def find_dependent_sites(walk: ModelIR) -> dict[Latent, list[SiteNode]]:
    """Map each latent to the sites that have a data dependency or a control dependency on it."""
    dependents: dict[Latent, list[SiteNode]] = {
        site.latent_variable: [] for site in walk.sites if site.latent_variable is not None
    }
    for site in walk.sites:
        for latent in find_latents(*site.inputs, site.guard):
            dependents.setdefault(latent, []).append(site)
    return dependents


def find_escaped_latents(walk: ModelIR) -> frozenset[str]:
    """Return the names of the latents that unanalyzed code may read."""
    if any(construct.reason in ("budget", "recursion", "source", "error") for construct in walk.unknown):
        return frozenset(site.name for site in walk.sites)
    return frozenset().union(*(construct.reached_by for construct in walk.unknown))


def is_empty(site: SiteNode) -> bool:
    """Return whether `site` has no elements, as for a group without rows."""
    return any(
        0 in getattr(operand, "shape", ())
        for operand in (site.value, *(parameter.value for parameter in iter_parameters(site)))
    )


def is_scored(site: SiteNode) -> bool:
    return site.kind in ("observed", "factor")
