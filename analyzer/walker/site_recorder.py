"""Records the sites and builds the distributions that the walker reaches."""

import functools
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import libcst as cst
import numpy as np

from ...runtime import operations as op
from ...runtime.distributions import Distribution
from ...runtime.errors import Location
from ...runtime.execution import check_observed_shape
from ...runtime.missing_data import as_observed_array
from ...runtime.operations import Kind, Shape
from ...runtime.sites import Dims, SiteKind, build_default_site_name, validate_address
from ...runtime.supports import Integers
from ..expressions import algebra
from ..expressions.indexing import is_always_false
from ..expressions.nodes import Expr, Latent, allocate_serial
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor
from ..model_ir import InvalidArgumentsError, SiteNode, SiteSourceText, get_support, is_opaque
from .abstract_values import MAX_ENUMERATED_OPTION_COUNT, SYMBOLIC_TYPES, PhiValue, unwrap_constant
from .heap import try_concretize
from .interpreter import Walker
from .propagation import build_missing_mask

_get_signature: Any = functools.cache(inspect.signature)


def bind_distribution_arguments(
    family: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a call of `family` by name, without defaults."""
    try:
        return dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        unknown_names = [name for name in kwargs if name not in signature.parameters]
        problem = f"has no argument `{unknown_names[0]}`" if unknown_names else f"cannot be called like this ({error})"
        raise InvalidArgumentsError(
            f"{family} {problem}; it takes {', '.join(signature.parameters) or 'no parameters'}"
        ) from None


def make_distribution(
    walker: Walker, family: type[Distribution], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    arguments = dict(zip(family.field_names, args, strict=False)) | dict(kwargs)
    bind_distribution_arguments(family.__name__, _get_signature(family), args, kwargs)
    if (
        family.exclusive_parameters
        and sum(arguments.get(name) is not None for name in family.exclusive_parameters) != 1
    ):
        raise InvalidArgumentsError(f"{family.__name__} takes exactly one of {', '.join(family.exclusive_parameters)}")
    for name, value in arguments.items():
        if isinstance(value, PhiValue) and any(isinstance(option, Distribution) for option in value.options):
            return walker.walk_each_option(
                value, functools.partial(_make_with_argument, walker, family, arguments, name)
            )
    distribution = family(
        **{
            name: as_parameter(walker, value)
            if name in family.declared_parameters
            else _as_concrete_argument(walker, value)
            for name, value in arguments.items()
        }
    )
    if walker.control.node is not None:
        walker.registry.distribution_texts[id(distribution)] = (
            distribution,
            walker.get_source_text(walker.control.node),
            _get_argument_texts(walker, family),
        )
    return distribution


def _make_with_argument(
    walker: Walker, family: type[Distribution], arguments: Mapping[str, Any], name: str, value: Any
) -> Any:
    return make_distribution(walker, family, [], {**arguments, name: value})


def _get_argument_texts(walker: Walker, family: type[Distribution]) -> dict[str, str]:
    arguments = walker.control.node.args if isinstance(walker.control.node, cst.Call) else ()
    names = [
        argument.keyword.value if argument.keyword else name
        for argument, name in zip(arguments, family.field_names, strict=False)
    ]
    has_no_unpacking = not any(argument.star for argument in arguments)
    return {
        name: walker.get_source_text(argument.value)
        for name, argument in zip(names, arguments, strict=False)
        if has_no_unpacking
    }


def as_parameter(walker: Walker, value: Any) -> Any:
    """Convert `value` to a float tensor, an opaque value or concrete numbers."""
    numeric_value = walker.try_operation([value], lambda: _as_tensor_if_symbolic(walker, value))
    return numeric_value.as_kind("float") if isinstance(numeric_value, Tensor) else numeric_value


def _as_tensor_if_symbolic(walker: Walker, value: Any) -> Any:
    numeric_value = walker.heap.to_numeric(value)
    symbolic_values = [
        reached for reached in walker.heap.iter_reachable(numeric_value) if isinstance(reached, SYMBOLIC_TYPES)
    ]
    if isinstance(numeric_value, OpaqueValue) or not symbolic_values:
        return numeric_value
    return (
        OpaqueValue(walker.heap.collect_dependencies(numeric_value))
        if any(isinstance(reached, OpaqueValue) for reached in symbolic_values)
        else as_tensor(numeric_value)
    )


def _as_concrete_argument(walker: Walker, value: Any) -> Any:
    return (
        value
        if isinstance(value, Distribution)
        else walker.try_operation([value], lambda: walker.heap.to_concrete(value))
    )


class SiteRecorder:
    """The site handler during a walk."""

    def __init__(self, walker: Walker) -> None:
        self.walker = walker

    def sample(self, name: Any, distribution: Any, shape: Any, dims: Dims, location: Location) -> Any:
        walker = self.walker
        if isinstance(distribution, PhiValue) and len(distribution.options) <= MAX_ENUMERATED_OPTION_COUNT:
            return walker.walk_each_option(
                distribution, lambda option: self.sample(name, option, shape, dims, location)
            )
        distribution, size = self._validate_distribution(distribution), _as_concrete_argument(walker, shape)
        full_shape = None
        if not is_opaque(distribution) and not isinstance(size, OpaqueValue):
            full_shape = walker.try_operation(
                [distribution], lambda: distribution.resolve_batch_shape(size) + distribution.event_shape
            )
            if isinstance(full_shape, OpaqueValue):
                distribution = full_shape
                full_shape = None
        if full_shape and walker.policy.is_too_large(math.prod(full_shape)):
            full_shape = None
        latent = self._create_latent(name, full_shape, distribution)
        value = self._read_latent(latent, full_shape)
        self._record_site(
            name, "latent", distribution, value, latent, size=size.body if isinstance(size, OpaqueValue) else None
        )
        return Tensor(value.shape, value.body) if isinstance(value, Tensor) else OpaqueValue(value.body)

    def observe(self, name: Any, distribution: Any, value: Any, dims: Dims, location: Location) -> Any:
        walker = self.walker
        if isinstance(distribution, PhiValue) and len(distribution.options) <= MAX_ENUMERATED_OPTION_COUNT:
            return walker.walk_each_option(
                distribution, lambda option: self.observe(name, option, value, dims, location)
            )
        distribution, observed = self._validate_distribution(distribution), self._as_site_value(value, observed=True)
        if walker.policy.resample_observations and isinstance(observed, Tensor) and not is_opaque(distribution):
            return self.sample(
                name,
                distribution,
                distribution.get_scored_shape(observed.shape) if observed.shape else None,
                dims,
                location,
            )
        if (
            isinstance(observed, OpaqueValue)
            or is_opaque(distribution)
            or (observed.body.is_opaque and not walker.policy.has_concrete_inputs)
        ):
            batch_shape = (
                ()
                if is_opaque(distribution)
                else walker.try_operation([distribution], lambda: distribution.batch_shape)
            )
            self._record_site(
                name, "observed", batch_shape if isinstance(batch_shape, OpaqueValue) else distribution, observed
            )
            return value
        if walker.policy.has_concrete_inputs:
            walker.try_operation([distribution], functools.partial(check_observed_shape, distribution, observed.shape))
        missing_mask = build_missing_mask(observed.body)
        is_complete = is_always_false(algebra.logical_and(missing_mask, walker.guard if walker.guard.is_data else True))
        observed_shape = observed.shape
        batch = walker.try_operation(
            [distribution],
            lambda: (
                distribution.get_scored_shape(observed_shape)
                if observed_shape or is_complete
                else distribution.batch_shape
            ),
        )
        if is_complete or isinstance(batch, OpaqueValue):
            self._record_site(name, "observed", batch if isinstance(batch, OpaqueValue) else distribution, observed)
            is_float_scalar = (
                isinstance(value, float | Tensor) and not observed.shape and as_tensor(value).kind == "float"
            )
            return (
                unwrap_constant(observed.as_kind("int"))
                if walker.hooks and is_float_scalar and distribution.support.is_discrete
                else value
            )
        shape = batch + distribution.event_shape
        latent = self._create_latent(name, shape, distribution)
        observed = Tensor(shape, observed.body)
        self._record_site(name, "observed", distribution, observed, latent, Tensor(shape, missing_mask))
        filled = op.where(Tensor(shape, missing_mask), self._read_latent(latent, shape), observed).as_kind(latent.kind)
        # An observed value outside the support has zero density, so it may be clamped. That proves indices in range.
        for clamp, bound in zip((op.maximum, op.minimum), latent.bounds, strict=True):
            filled = clamp(filled, bound) if math.isfinite(bound) else filled
        return unwrap_constant(filled)

    def factor(self, name: Any, log_weight: Any, location: Location, barrier: Any = False) -> None:
        # Resampling is valid at any factor, so a barrier in some iterations may be a barrier in all.
        self._record_site(
            name,
            "factor",
            None,
            self._as_site_value(log_weight),
            barrier=isinstance(barrier, SYMBOLIC_TYPES) or barrier,
        )

    def deterministic(self, name: Any, value: Any, dims: Dims, location: Location) -> None:
        self._record_site(name, "deterministic", None, self._as_site_value(value))

    def _as_site_value(self, value: Any, observed: bool = False) -> Tensor | OpaqueValue:
        def convert_value() -> Tensor | OpaqueValue:
            self.walker.policy.check_value_size(value)
            if observed and not any(
                isinstance(reached, SYMBOLIC_TYPES) for reached in self.walker.heap.iter_reachable(value)
            ):
                return as_tensor(as_observed_array(self.walker.heap.to_concrete(value)))
            numeric_value = _as_tensor_if_symbolic(self.walker, value)
            return numeric_value if isinstance(numeric_value, OpaqueValue) else as_tensor(numeric_value)

        tensor: Tensor | OpaqueValue = self.walker.try_operation([value], convert_value)
        return tensor.as_kind("float") if observed and isinstance(tensor, Tensor) else tensor

    def _validate_distribution(self, distribution: Any) -> Any:
        if isinstance(distribution, Distribution):
            return distribution
        if not isinstance(distribution, SYMBOLIC_TYPES):
            raise TypeError("this is not a distribution")
        return self.walker.record_unsupported("a distribution that varies", [distribution])

    def _get_site_name(self, name: Any) -> str:
        first = name[0] if isinstance(name, tuple) and name else name
        if isinstance(first, str):
            return first
        if first is None or not isinstance(self.walker.control.node, cst.Call):
            return build_default_site_name(self.walker.location)
        return format_name_template(self.walker, self.walker.control.node.args[0].value)

    def _build_source_text(self, name: Any, distribution: Any) -> SiteSourceText:
        walker = self.walker
        argument_nodes = (
            [argument.value for argument in walker.control.node.args]
            if isinstance(walker.control.node, cst.Call)
            else []
        )
        address_node = argument_nodes.pop(0) if name is not None and argument_nodes else None
        address = (
            tuple(walker.get_source_text(element.value) for element in address_node.elements)
            if isinstance(address_node, cst.Tuple)
            else ()
        )
        subject = walker.get_source_text(argument_nodes[0]) if argument_nodes else "…"
        _, subject, arguments = walker.registry.distribution_texts.get(id(distribution), (distribution, subject, {}))
        return SiteSourceText(address, subject, arguments)

    def _create_latent(self, name: Any, shape: Shape | None, distribution: Any) -> Latent:
        support = get_support(distribution)
        kind: Kind = "int" if support is not None and support.is_discrete else "float"
        latent = Latent(
            self._get_site_name(name), (*(axis.size for axis in self.walker.control.axes), *(shape or ())), kind
        )
        latent.loop_ndim = len(self.walker.control.axes)
        if isinstance(support, Integers):
            low, high = (try_concretize(bound) for bound in (support.low, support.high))
            latent.bounds = tuple(  # type: ignore[assignment]
                default
                if isinstance(bound, Tensor | OpaqueValue) or not np.isfinite(bound).all()
                else int(reduce_bound(bound))
                for bound, reduce_bound, default in ((low, np.min, -np.inf), (high, np.max, np.inf))
            )
        return latent

    def _read_latent(self, latent: Latent, shape: Shape | None) -> Tensor | OpaqueValue:
        value = Tensor.from_array(latent, *map(algebra.build_index, self.walker.control.axes))
        return OpaqueValue(value.body) if shape is None else value

    def _record_site(
        self,
        name: Any,
        kind: SiteKind,
        distribution: Any,
        value: Tensor | OpaqueValue,
        latent: Latent | None = None,
        missing_mask: Tensor | None = None,
        size: Expr | None = None,
        barrier: object = False,
    ) -> None:
        walker = self.walker
        key = (
            None
            if name is None
            else tuple(map(self._convert_address_component, name if isinstance(name, tuple) else (name,)))
        )
        if key is not None and not any(isinstance(component, SYMBOLIC_TYPES) for component in key):
            validate_address(key)
        elif key and not isinstance(key[0], str | PhiValue | OpaqueValue):
            raise TypeError("a site's name must be a string")
        control = walker.control
        site = SiteNode(
            name=self._get_site_name(name),
            kind=kind,
            location=walker.location,
            key=key,
            dist=distribution,
            value=value,
            latent_variable=latent,
            missing_mask=missing_mask,
            guard=walker.guard,
            axes=control.axes,
            loops=control.loops,
            iterations=control.iterations[: len(control.loops)],
            serial=allocate_serial(),
            source_text=self._build_source_text(name, distribution),
            is_discarded=walker.is_discarded,
            size=size,
            column=walker.column,
            opaque_caller=control.opaque_caller,
            barrier=bool(barrier),
        )
        walker.records.sites.append(site)

    def _convert_address_component(self, component: Any) -> Any:
        try:
            return self.walker.heap.to_concrete(component)
        except UnsupportedError:
            is_simple = isinstance(component, PhiValue | OpaqueValue) or (
                isinstance(component, Tensor) and not component.ndim
            )
            return (
                component
                if is_simple
                else self.walker.record_unsupported("an address with a component that varies", [component])
            )


def format_name_template(walker: Walker, node: cst.BaseExpression) -> str:
    """Return the template of a site name that varies: `x_{t}`, for that f-string and for `"x_{}".format(t)`."""
    node = node.elements[0].value if isinstance(node, cst.Tuple) and node.elements else node
    text = walker.get_source_text(node)
    match node:
        case cst.FormattedString():
            return text[len(node.start) : -len(node.end)]
        case cst.Call(func=cst.Attribute(value=cst.SimpleString() as template, attr=cst.Name(value="format"))):
            fields = (f"{{{walker.get_source_text(argument.value)}}}" for argument in node.args)
            return re.sub(r"\{\}", lambda _: next(fields, "{}"), template.raw_value)
        case cst.BinaryOperation(left=cst.SimpleString() as prefix, operator=cst.Add()):
            return f"{prefix.raw_value}{{{walker.get_source_text(node.right)}}}"
    return text
