"""Passes a foreign site through the active effect handlers and records it in the site graph."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, override

import libcst as cst

from ...runtime.distributions import Distribution
from ...runtime.sites import SiteKind
from ..expressions.nodes import Expr, OpaqueExpr, allocate_serial
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor
from ..model_ir import SiteSourceText, is_opaque
from ..walker.abstract_values import MAX_ENUMERATED_OPTION_COUNT, UNBOUND, PhiValue
from ..walker.interpreter import ForeignObject, Walker
from ..walker.site_recorder import SiteRecorder, format_name_template
from .distributions import ForeignDistribution, broadcast_distribution
from .registry import ForeignCall


@dataclass
class SiteMessage:
    """The mutable description of a site that handlers process, like a message in Pyro and NumPyro."""

    name: Any
    display_name: str
    """The name, or its source text if the name is unknown."""
    foreign_dist: ForeignDistribution | None
    value: Any
    """None for a latent."""
    opaque_caller: str | None
    indices: list[Any] = field(default_factory=list)
    """The components of the address after the name."""
    weight: Expr | None = None
    plates: list[tuple[str, int | None]] = field(default_factory=list)
    model: object = None

    def add_prefix(self, walker: Walker, prefix: Any, divider: Any) -> None:
        components = prefix, divider, self.name
        self.display_name = (
            "".join(component if isinstance(component, str) else "{…}" for component in (prefix, divider))
            + self.display_name
        )
        self.name = (
            self.display_name
            if all(isinstance(component, str) for component in components)
            else OpaqueValue(walker.heap.collect_dependencies(*components))
        )

    def make_address_opaque(self, walker: Walker) -> None:
        """Append a unique opaque index to the address, because sites with this name may belong to different traces."""
        self.indices.append(OpaqueValue(OpaqueExpr(f"context {allocate_serial()}", *walker.control.iterations)))


class EffectHandler(ForeignObject):
    """A context that processes the enclosed sites. Calling it with a function wraps the function in the context."""

    def __init__(
        self, walker: Walker, process_site: Callable[[SiteMessage], None] = lambda site: None, *dependencies: Any
    ) -> None:
        super().__init__(walker.heap.collect_dependencies(*dependencies, label="handler"))
        self.process_site = process_site

    def walk_with_block(self, walker: Walker, body: Callable[[Any], None]) -> Any:
        with walker.override_state(handlers=(*walker.control.handlers, self)):
            return body(OpaqueValue(self.body))

    def walk_call(self, walker: Walker, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return WrappedFunction(walker, self, args[0]) if len(args) == 1 else UNBOUND


class WrappedFunction(ForeignObject):
    def __init__(self, walker: Walker, handler: EffectHandler, function: Any) -> None:
        super().__init__(walker.heap.collect_dependencies(handler, function), [function])
        self.handler = handler
        self.function = function

    def walk_call(self, walker: Walker, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        with walker.override_state(handlers=(*walker.control.handlers, self.handler)):
            return walker.call_function(self.function, args, options)


def create_iteration_handler(walker: Walker, *iterations: Any) -> EffectHandler:
    """Return a handler that prepends `iterations` to the address indices of each site, leaving its name unchanged."""

    def prepend_indices(site: SiteMessage) -> None:
        site.indices[:0] = iterations

    return EffectHandler(walker, prepend_indices)


class _ForeignSiteRecorder(SiteRecorder):
    def __init__(self, walker: Walker, display_name: str, source_text: SiteSourceText) -> None:
        super().__init__(walker)
        self.display_name = display_name
        self.source_text = source_text

    @override
    def _get_site_name(self, name: Any) -> str:
        return self.display_name

    @override
    def _build_source_text(self, name: Any, distribution: Any) -> SiteSourceText:
        indices = ("t" if isinstance(component, Tensor) else "…" for component in name[1:])
        return replace(self.source_text, address=(self.display_name, *indices))


def add_site(
    call: ForeignCall, kind: SiteKind, name: Any, foreign_dist: Any, value: Any, source_nodes: Mapping[str, Any]
) -> Any:
    """Apply the active handlers to a site, record it, and return its value. A latent with a `value` is observed.

    `source_nodes` has the syntax nodes of the "name", and of the "distribution" or "value".
    """
    walker = call.walker
    for index, operand in enumerate(operands := (name, foreign_dist, value)):
        if (
            isinstance(operand, PhiValue)
            and len(operand.options) <= MAX_ENUMERATED_OPTION_COUNT
            and (index < 2 or _has_none_option(operand))
        ):
            before = operands[:index]
            after = operands[index + 1 :]
            return walker.walk_each_option(
                operand,
                lambda option: add_site(call, kind, *before, option, *after, source_nodes),  # type: ignore[call-arg]  # noqa: B023
            )
    node = source_nodes.get("distribution" if kind == "latent" else "value")
    source_text = SiteSourceText((), walker.get_source_text(node) if node else "…", {})
    if kind == "latent" and not isinstance(foreign_dist, ForeignDistribution):
        foreign_dist = ForeignDistribution(
            walker, OpaqueValue(walker.heap.collect_dependencies(foreign_dist)), source_text
        )
    if foreign_dist is not None:
        source_text = (
            replace(foreign_dist.source_text, subject=source_text.subject)
            if isinstance(node, cst.Call)
            else foreign_dist.source_text
        )
    if not isinstance(name, str):
        name = name if isinstance(name, OpaqueValue) else OpaqueValue(walker.heap.collect_dependencies(name))
    site = SiteMessage(
        name,
        _get_display_name(walker, name, source_nodes.get("name")),
        foreign_dist,
        value,
        walker.control.opaque_caller,
        weight=getattr(foreign_dist, "weight", None),
    )
    for handler in reversed(walker.control.handlers):
        handler.process_site(site) if isinstance(handler, EffectHandler) else site.make_address_opaque(walker)
    first_index = len(walker.records.sites)
    result = _record_site(walker, kind, site, _ForeignSiteRecorder(walker, site.display_name, source_text))
    walker.records.sites[first_index:] = [
        replace(
            recorded_site,
            weight=site.weight,
            plates=tuple(site.plates[::-1]),
            opaque_caller=site.opaque_caller,
            has_custom_transform=foreign_dist is not None and foreign_dist.has_custom_transform,
        )
        for recorded_site in walker.records.sites[first_index:]
    ]
    return result


def _has_none_option(choice: PhiValue) -> bool:
    return any(option is None for option in choice.options)


def _get_display_name(walker: Walker, name: Any, node: cst.BaseExpression | None) -> str:
    if isinstance(name, str):
        return name
    # The label of an f-string value is its source text, even if it was stored in a variable.
    f_string_match = re.fullmatch(r"f(['\"])(.*)\1", str(name.body.detail))
    return (
        f_string_match[2]
        if f_string_match
        else format_name_template(walker, node)
        if node
        else f"line {walker.location.line}"
    )


def _record_site(walker: Walker, kind: SiteKind, site: SiteMessage, recorder: SiteRecorder) -> Any:
    address = (site.name, *site.indices)
    value = site.value
    foreign_dist = site.foreign_dist
    if isinstance(walker.heap.get_contents(value), dict):  # PyMC3's `DensityDist` observes a dict.
        value = OpaqueValue(walker.heap.collect_dependencies(value))
    if foreign_dist is None:
        if kind == "factor":
            recorder.factor(address, value, walker.location)
        else:
            recorder.deterministic(address, value, None, walker.location)
        return site.value
    if value is not None:
        return recorder.observe(
            address, _broadcast_for_observation(walker, foreign_dist, value), value, None, walker.location
        )
    has_unknown_shape = foreign_dist.batch_shape is None and (
        foreign_dist.shape_dependencies is not None or not is_opaque(foreign_dist.distribution)
    )
    return recorder.sample(
        address,
        foreign_dist.distribution,
        OpaqueValue(foreign_dist.shape_dependencies or OpaqueExpr("size"))
        if has_unknown_shape
        else foreign_dist.batch_shape,
        None,
        walker.location,
    )


def _broadcast_for_observation(walker: Walker, foreign_dist: ForeignDistribution, value: Any) -> Any:
    """Return the distribution that scores `value`, broadcast along the plate axes that `value` lacks."""
    if foreign_dist.batch_shape is None or not isinstance(foreign_dist.distribution, Distribution):
        return foreign_dist.distribution
    try:
        shape = as_tensor(walker.heap.to_numeric(value)).shape
    except UnsupportedError, ValueError:
        return foreign_dist.distribution
    return (
        foreign_dist.distribution
        if shape[: len(shape) - len(foreign_dist.distribution.event_shape)] == foreign_dist.batch_shape
        else broadcast_distribution(foreign_dist.distribution, foreign_dist.batch_shape)
    )
