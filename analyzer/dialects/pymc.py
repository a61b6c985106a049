"""PyMC and PyMC3: model contexts, and the calls that add variables to them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import libcst as cst
import numpy as np

from ...runtime import distributions as dist
from ...runtime.sites import SiteKind
from ...runtime.supports import open_unit, probability, simplex
from ..expressions.nodes import OpaqueExpr
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError
from ..model_ir import InvalidArgumentsError, SiteSourceText, get_support
from ..walker.abstract_values import UNBOUND, PhiValue, as_scalar
from ..walker.interpreter import ExternalName, ForeignObject, Walker
from ..walker.pure_calls import apply_pure, get_length
from .distribution_signatures import PYMC, PYMC3
from .distributions import (
    DistributionSignature,
    ForeignDistribution,
    build_unknown_distribution,
    get_known_shape,
    translate_distribution,
)
from .registry import ForeignCall, PureObject, RuleFunction, create_pure_object, register_call_rule, walk_pure_call
from .sites import EffectHandler, SiteMessage, add_site

DISTRIBUTION_MODULE_PATTERN = r"pymc3?(\.distributions(?!\.transforms)(\.\w+)?)?"
_CORE_MODULE_PATTERN = r"pymc3?(\.(model|model\.core|data))?"
_DATA_CLASS_PATTERN = "Data|MutableData|ConstantData"
DATA_CONTAINER_PATTERN = rf"{_CORE_MODULE_PATTERN}\.({_DATA_CLASS_PATTERN})|(pytensor|aesara|theano)\.shared"
_NON_FAMILY_LOOKAHEAD = rf"(?!(Model|Deterministic|Potential|Minibatch|{_DATA_CLASS_PATTERN})\b)"
_SITE_KEYWORDS = frozenset(
    {"name", "observed", "shape", "size", "dims", "transform", "default_transform", "total_size", "model", "rng"}
    | {"initval", "testval", "dtype", "broadcastable", "defaults", "method"}
)
_SUPPORTS_BY_TRANSFORM = {
    **dict.fromkeys(("log", "log_exp_m1"), ("positive", "non-negative")),
    **dict.fromkeys(("simplex", "stick_breaking"), (str(simplex),)),
    "logodds": (str(probability), str(open_unit)),
}
"""The supports that each transform maps onto. On these it changes only the sampler's parameterization."""
_MODEL_ATTRIBUTE_PATTERN = re.compile(
    r"coords|name|dim_lengths|debug|set_data|set_dim|to_graphviz|(check|compile)_\w+|point_logps|(initial|test)_point"
)


class PymcModel(EffectHandler):
    """`pm.Model()`. A model that is created inside another one is its submodel."""

    def __init__(self, call: ForeignCall) -> None:
        walker = call.walker
        super().__init__(walker, lambda site: self._process_site(walker, site))
        arguments = call.bind_arguments("name model theano_config coords" if call.package == "pymc3" else "name coords")
        parent = call.kwargs.get("model", _get_active_model(walker))
        self.parent = parent if isinstance(parent, PymcModel) else None
        self.root: PymcModel = self.parent.root if self.parent else self
        self.prefix = arguments.get("name", "")
        self.divider = "_" if call.package == "pymc3" else "::"
        self.location = walker.location
        self.variable_name = _get_assigned_name(walker.control.statement)
        self.is_top_level = not walker.control.call_stack
        self.iterations = [as_scalar(iteration) for iteration in walker.control.iterations]
        self.dim_sizes: dict[str, Any] = self.parent.dim_sizes if self.parent else {}
        """The length of each coordinate."""
        for keyword in ("coords", "coords_mutable"):
            self._add_coords(walker, arguments.get(keyword))

    def _add_coords(self, walker: Walker, coords: Any) -> None:
        current_coords = walker.heap.get_contents(coords)
        for name, values in current_coords.items() if isinstance(current_coords, dict) else ():
            try:
                size = get_length(walker, values)
            except UnsupportedError, TypeError:
                size = None
            self.dim_sizes[name] = size if self.dim_sizes.get(name, size) is size else None

    def _process_site(self, walker: Walker, site: SiteMessage) -> None:
        if site.model is None:
            site.model = self
            model = self
            while True:
                if not isinstance(model.prefix, str) or model.prefix:
                    site.add_prefix(walker, model.prefix, model.divider)
                if model.parent is None:
                    break
                model = model.parent
            site.indices += model.iterations  # Each iteration of an enclosing loop creates a new model.

    def _is_open(self, walker: Walker) -> bool:
        return any(isinstance(other, PymcModel) and other.root is self.root for other in walker.control.handlers)

    def walk_with_block(self, walker: Walker, body: Callable[[Any], None]) -> Any:
        is_open = self._is_open(walker)
        start = walker.records.lengths
        try:
            with walker.override_state(handlers=(*walker.control.handlers, self)):
                return body(self)
        finally:  # The sites before an exception still belong to the model.
            if not is_open:
                walker.records.blocks.append((self.root, start, walker.records.lengths))
                self.root.is_top_level |= not walker.control.call_stack and len(walker.records.sites) > start["sites"]

    def get_item(self, walker: Walker, key: Any) -> Any:
        """Return the variable named `key`, or an opaque value that depends on every candidate variable."""
        blocks = [(start["sites"], end["sites"]) for model, start, end in walker.records.blocks if model is self.root]
        sites = [site for start, end in blocks for site in walker.records.sites[start:end]]
        if self._is_open(walker):
            sites += walker.records.sites[max((end["sites"] for _, _, end in walker.records.blocks), default=0) :]
        matching_sites = [site for site in sites if isinstance(key, str) and site.name == key and not site.axes]
        if len(matching_sites) == 1 and isinstance(value := matching_sites[0].value, Tensor):
            return Tensor(value.shape, value.body)
        return OpaqueValue(walker.heap.collect_dependencies(*(site.value for site in matching_sites or sites)))

    def get_attribute(self, walker: Walker, name: str) -> Any:
        if name == "add_coord":
            return RuleFunction(walker, name, self._add_coord)
        if name == "add_coords":
            return RuleFunction(walker, name, lambda call: self._add_coords(walker, call.operands[0]))
        return PureObject(walker, name) if _MODEL_ATTRIBUTE_PATTERN.fullmatch(name) else self.get_item(walker, name)

    def _add_coord(self, call: ForeignCall) -> None:
        arguments = call.bind_arguments("name values")
        if isinstance(arguments.get("name"), str):
            self._add_coords(call.walker, {arguments["name"]: arguments.get("values")})


def _get_active_model(walker: Walker) -> PymcModel | None:
    return next((handler for handler in reversed(walker.control.handlers) if isinstance(handler, PymcModel)), None)


def _get_assigned_name(statement: cst.CSTNode | None) -> str | None:
    match statement:
        case cst.With(items=[cst.WithItem(asname=cst.AsName(name=cst.Name() as name)), *_]):
            return name.value
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Name() as name), *_]):
            return name.value
    return None


register_call_rule(rf"{_CORE_MODULE_PATTERN}\.Model", is_model_primitive=True)(PymcModel)


@register_call_rule(rf"{_CORE_MODULE_PATTERN}\.modelcontext")
def _walk_modelcontext(call: ForeignCall) -> Any:
    return call.bind_arguments("model").get("model", _get_active_model(call.walker) or OpaqueValue(OpaqueExpr("model")))


@register_call_rule(DATA_CONTAINER_PATTERN)
def _walk_data_container(call: ForeignCall) -> Any:
    value = call.bind_arguments("value" if call.name == "shared" else "name value").get("value")
    return apply_pure(call.walker, np.array, [value]) if isinstance(value, list | tuple) else value


def _register_value_site(function: str, kind: SiteKind) -> None:
    @register_call_rule(rf"{_CORE_MODULE_PATTERN}\.{function}", is_model_primitive=True)
    def walk_value_site(call: ForeignCall) -> Any:
        arguments = call.bind_arguments("name var")
        argument_nodes = call.get_argument_nodes("name var")
        if not {"name", "var"} <= set(arguments):
            return UNBOUND
        source_nodes = {"name": argument_nodes.get("name"), "value": argument_nodes.get("var")}
        return add_site(call, kind, arguments["name"], None, arguments["var"], source_nodes)


_register_value_site("Potential", "factor")
_register_value_site("Deterministic", "deterministic")


def _get_signature(call: ForeignCall) -> DistributionSignature | None:
    return {"pymc": PYMC, "pymc3": PYMC3}.get(call.package, {}).get(call.name)


def _build_distribution(call: ForeignCall, skipped_arg_count: int) -> ForeignDistribution:
    """Return the distribution of `call`, whose parameters follow `skipped_arg_count` other positional arguments."""
    walker = call.walker
    signature = _get_signature(call)
    parameter_kwargs = {keyword: value for keyword, value in call.kwargs.items() if keyword not in _SITE_KEYWORDS}
    argument_nodes = (
        call.get_argument_nodes("name " * skipped_arg_count + signature.parameter_names) if signature else {}
    )
    if (
        call.package == "pymc"
        and signature
        and "sd" in parameter_kwargs
        and "sigma" in set(signature.python_signature.parameters) - set(parameter_kwargs)
    ):
        # The intent is unambiguous, so `sd` is read as `sigma` and the rest of the model is still checked.
        walker.record_failure(
            InvalidArgumentsError(f"{call.name} has no argument `sd`: it is `sigma` now, and PyMC 6 ignores `sd`")
        )
        parameter_kwargs, argument_nodes = (
            {"sigma" if keyword == "sd" else keyword: value for keyword, value in mapping.items()}
            for mapping in (parameter_kwargs, argument_nodes)
        )
    foreign_dist = translate_distribution(
        call._replace(args=call.args[skipped_arg_count:], kwargs=parameter_kwargs), signature, argument_nodes
    )
    if isinstance(walker.control.node, cst.Call):
        nodes = [
            argument
            for argument in walker.control.node.args[skipped_arg_count:]
            if not argument.keyword or argument.keyword.value not in _SITE_KEYWORDS
        ]
        texts = (
            argument.star
            + (f"{argument.keyword.value}=" if argument.keyword else "")
            + walker.get_source_text(argument.value)
            for argument in nodes
        )
        foreign_dist = foreign_dist.replace_fields(
            walker, source_text=replace(foreign_dist.source_text, subject=f"{call.name}({', '.join(texts)})")
        )
    if call.kwargs.get("observed") is not None:  # The observed data determine the shape.
        return foreign_dist
    shaped_dist = walker.try_operation([foreign_dist], lambda: _apply_shape_arguments(call, foreign_dist))
    return (
        shaped_dist
        if isinstance(shaped_dist, ForeignDistribution)
        else foreign_dist.replace_fields(walker, distribution=shaped_dist, batch_shape=None)
    )


def _apply_shape_arguments(call: ForeignCall, foreign_dist: ForeignDistribution) -> ForeignDistribution:
    """Apply the shape keywords of `call`. `size` is the batch shape; `shape` and `dims` include the event axes."""
    walker = call.walker
    arguments = call.bind_arguments("")
    if call.has_unknown_arguments:
        return foreign_dist.replace_fields(walker, batch_shape=None)
    if "size" in arguments:
        return foreign_dist.expand_batch(walker, arguments["size"])
    if "shape" not in arguments and "dims" not in arguments:
        return foreign_dist
    shape = (
        arguments["shape"]
        if "shape" in arguments
        else _get_dim_sizes(walker, walker.heap.get_contents(arguments["dims"]))
    )
    sizes = get_known_shape(walker, shape)
    if (
        sizes is None
        or foreign_dist.batch_shape is None
        or not isinstance(foreign_dist.distribution, dist.Distribution)
    ):
        return foreign_dist.expand_batch(walker, shape)
    event_shape = foreign_dist.distribution.event_shape
    if event_shape and sizes[-len(event_shape) :] != event_shape:  # The parameters broadcast along the event axes.
        return foreign_dist.replace_fields(walker, batch_shape=None)
    batch_shape = sizes[: len(sizes) - len(event_shape)]
    # PyMC3 does not check that the shapes match.
    if call.package == "pymc3" and foreign_dist.expand_batch(walker, batch_shape).batch_shape != batch_shape:
        return foreign_dist.replace_fields(walker, batch_shape=None)
    foreign_dist.distribution.resolve_batch_shape(batch_shape)
    return foreign_dist.replace_fields(walker, batch_shape=batch_shape)


def _get_dim_sizes(walker: Walker, dims: Any) -> tuple[Any, ...]:
    sizes = model.dim_sizes if (model := _get_active_model(walker)) else {}
    names = dims if isinstance(dims, list | tuple) else [dims]
    return tuple(sizes.get(name) if isinstance(name, str) else None for name in names)


def _apply_transform(walker: Walker, foreign_dist: ForeignDistribution, transform: Any) -> ForeignDistribution:
    name = transform.dotted.rpartition(".")[2] if isinstance(transform, ExternalName | PureObject) else ""
    if transform is None or str(get_support(foreign_dist.distribution)) in _SUPPORTS_BY_TRANSFORM.get(name, ()):
        return foreign_dist
    if (
        name.lower() in ("ordered", "univariate_ordered")
        and foreign_dist.batch_shape != ()
        and _can_be_ordered(foreign_dist.distribution)
    ):
        return foreign_dist.replace_fields(
            walker,
            distribution=dist.Ordered(foreign_dist.distribution),
            source_text=_nest_source_text(foreign_dist),
            has_custom_transform=True,
        )
    return foreign_dist.replace_fields(
        walker, distribution=OpaqueValue(foreign_dist.body), batch_shape=None, has_custom_transform=True
    )


def _nest_source_text(foreign_dist: ForeignDistribution) -> SiteSourceText:
    arguments, names = (
        {f"d.{parameter_name}": text for parameter_name, text in mapping.items()}
        for mapping in (foreign_dist.source_text.arguments, foreign_dist.source_text.names)
    )
    return replace(foreign_dist.source_text, arguments=arguments, names=names)


def _can_be_ordered(distribution: object) -> TypeGuard[dist.Distribution]:
    return isinstance(distribution, dist.Distribution) and get_support(dist.Ordered(distribution)) is not None


@register_call_rule(rf"{DISTRIBUTION_MODULE_PATTERN}\.{_NON_FAMILY_LOOKAHEAD}[A-Z]\w*", is_model_primitive=True)
def _walk_random_variable(call: ForeignCall) -> Any:
    """Add the random variable that `call` declares.

    Step methods and similar classes also match the pattern; their first argument is not a name.
    """
    walker = call.walker
    name = call.bind_arguments("name").get("name")
    if call.name == "Bound" and isinstance(name, ForeignObject):  # In PyMC3, `Bound` returns a family.
        return CustomFamily(walker, "Bound", *call.operands)
    if (
        not isinstance(name, str | PhiValue | OpaqueValue)
        or isinstance(name, ForeignObject)
        or walker.heap.collect_dependencies(name).depends_on_latent
    ):
        return create_pure_object(call)
    if call.has_unknown_arguments and "observed" not in call.kwargs:
        walker.add_unsupported_record("whether these arguments make it observed", "call", may_have_side_effects=True)
    foreign_dist = _build_distribution(call, skipped_arg_count=int("name" not in call.kwargs))
    for keyword in ("transform", "default_transform"):
        foreign_dist = _apply_transform(walker, foreign_dist, call.kwargs.get(keyword))
    return add_site(call, "latent", name, foreign_dist, call.kwargs.get("observed"), call.get_argument_nodes("name"))


@register_call_rule(rf"{DISTRIBUTION_MODULE_PATTERN}\.[A-Z]\w*\.dist")
def _walk_dist_method(call: ForeignCall) -> ForeignDistribution:
    return _build_distribution(
        call._replace(qualified_name=call.qualified_name.removesuffix(".dist")), skipped_arg_count=0
    )


class CustomFamily(ForeignObject):
    """A user-defined distribution family."""

    def __init__(self, walker: Walker, dotted: str, *dependencies: Any) -> None:
        super().__init__(walker.heap.collect_dependencies(*dependencies))
        self.dotted = dotted

    def walk_call(self, walker: Walker, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return _walk_random_variable(
            ForeignCall(walker, self, self.dotted, args, {**options, "of": OpaqueValue(self.body)})
        )

    def get_attribute(self, walker: Walker, name: str) -> Any:
        return RuleFunction(walker, self.dotted, build_unknown_distribution, self) if name == "dist" else UNBOUND


@register_call_rule(r"pymc3?\.logp")
def _walk_logp(call: ForeignCall) -> Any:
    foreign_dist, *values = call.operands
    return (
        call.walker.call_function(foreign_dist.get_attribute(call.walker, "logp"), values, {})
        if isinstance(foreign_dist, ForeignDistribution)
        else walk_pure_call(call)
    )


class _GaussianProcess(PureObject):
    """A Gaussian process, some of whose methods add a variable."""

    def get_attribute(self, walker: Walker, name: str) -> Any:
        if name not in ("prior", "conditional", "marginal_likelihood"):
            return super().get_attribute(walker, name)

        def walk_method(call: ForeignCall) -> Any:
            arguments = call.bind_arguments("name X y")
            observed = arguments.get("y") if name == "marginal_likelihood" else None
            foreign_dist = build_unknown_distribution(call._replace(args=[self, *call.args]))
            return add_site(
                call, "latent", arguments.get("name"), foreign_dist, observed, call.get_argument_nodes("name")
            )

        return RuleFunction(walker, name, walk_method)


register_call_rule(r"pymc3?\.gp\.(Latent|Marginal|TP|HSGP|HSGPPeriodic|LatentKron|MarginalKron)")(
    lambda call: _GaussianProcess(call.walker, call.qualified_name, *call.operands)
)
