"""The primitives and distributions of NumPyro and Pyro."""

from typing import Any

from ...runtime import distributions as dist
from ...runtime.sites import SiteKind
from ..expressions.nodes import OpaqueExpr
from ..expressions.tensor import OpaqueValue
from ..walker.abstract_values import UNBOUND
from ..walker.interpreter import ExternalName, ForeignObject, Walker
from .distribution_signatures import NUMPYRO, PYRO
from .distributions import ForeignDistribution, build_unknown_distribution, get_known_shape, translate_distribution
from .registry import ForeignCall, PureObject, create_pure_object, register_call_rule
from .sites import add_site

PRIMITIVE_MODULE_PATTERN = (
    r"(numpyro(\.primitives)?|pyro(\.primitives|\.contrib\.(funsor|minipyro))?|(pyroapi|pyro\.generic)\.pyro)"
)
_NON_FAMILY_LOOKAHEAD = r"(?!\.(transforms|constraints|util|flows|kl)\.)"
_PACKAGE_PATTERN = r"(numpyro(\.contrib\.tfp)?|pyro(\.generic)?|pyroapi|torch)"
DISTRIBUTION_MODULE_PATTERN = rf"{_PACKAGE_PATTERN}\.distributions{_NON_FAMILY_LOOKAHEAD}(\.[a-z_]+)*"
_BOUNDS_BY_CONSTRAINT = {
    "real": (None, None),
    "real_vector": (None, None),
    "positive": (0.0, None),
    "unit_interval": (0.0, 1.0),
}


@register_call_rule(rf"{PRIMITIVE_MODULE_PATTERN}\.sample", is_model_primitive=True)
def _walk_sample(call: ForeignCall) -> Any:
    positional_names = "name fn obs rng_key sample_shape infer obs_mask" if call.package == "numpyro" else "name fn"
    walker = call.walker
    arguments = call.bind_arguments(positional_names)
    argument_nodes = call.get_argument_nodes(positional_names)
    if call.has_unknown_arguments or not {"name", "fn"} <= set(arguments):
        return UNBOUND
    foreign_dist = arguments["fn"]
    if isinstance(foreign_dist, ForeignDistribution):
        foreign_dist = foreign_dist.apply_mask(walker, arguments.get("obs_mask"))
        if "sample_shape" in arguments:
            foreign_dist = foreign_dist.expand_batch(walker, arguments["sample_shape"], prepend=True)
        if _is_enumerated(walker, arguments.get("infer")):  # Enumeration adds axes, which the model may index.
            foreign_dist = foreign_dist.replace_fields(walker, batch_shape=None)
    source_nodes = {"name": argument_nodes.get("name"), "distribution": argument_nodes.get("fn")}
    return add_site(call, "latent", arguments["name"], foreign_dist, arguments.get("obs"), source_nodes)


def _is_enumerated(walker: Walker, infer: Any) -> bool:
    settings = walker.heap.get_contents(infer)
    return settings is not None and (not isinstance(settings, dict) or settings.get("enumerate") is not None)


def _register_value_site(kind: SiteKind, keyword: str) -> None:
    @register_call_rule(rf"{PRIMITIVE_MODULE_PATTERN}\.{kind}", is_model_primitive=True)
    def walk_value_site(call: ForeignCall) -> Any:
        arguments = call.bind_arguments(f"name {keyword}")
        argument_nodes = call.get_argument_nodes(f"name {keyword}")
        if call.has_unknown_arguments or not {"name", keyword} <= set(arguments):
            return UNBOUND
        source_nodes = {"name": argument_nodes.get("name"), "value": argument_nodes.get(keyword)}
        return add_site(call, kind, arguments["name"], None, arguments[keyword], source_nodes)


_register_value_site("factor", "log_factor")
_register_value_site("deterministic", "value")


@register_call_rule(rf"{PRIMITIVE_MODULE_PATTERN}\.(param|mutable)", r"pyro\.nn(\.module)?\.PyroParam")
def _walk_param(call: ForeignCall) -> OpaqueValue:
    """Return an opaque value: an optimiser updates the parameter, so its initial value is irrelevant."""
    name = call.bind_arguments("name").get("name")
    return OpaqueValue(OpaqueExpr(name if isinstance(name, str) else "param"))


@register_call_rule(rf"{PRIMITIVE_MODULE_PATTERN}\.module", r"numpyro\.contrib\.module\.(flax|haiku|nnx|eqx)_module")
def _walk_module(call: ForeignCall) -> Any:
    """Walk the registration of a network's parameters. NumPyro's variant returns the network's apply function."""
    return (
        PureObject(call.walker, call.qualified_name)
        if call.package == "numpyro"
        else call.bind_arguments("name nn_module").get("nn_module")
    )


@register_call_rule(rf"{PRIMITIVE_MODULE_PATTERN}\.subsample", r"(numpyro|pyro)\.(ops|contrib)\.indexing\.Vindex")
def _walk_element_selection(call: ForeignCall) -> Any:
    return OpaqueValue(call.walker.heap.to_expression(call.operands[0]))


class _PyroSampleAttribute(ForeignObject):
    """`PyroSample(prior)`: an attribute that is a site when it is first read."""

    def __init__(self, call: ForeignCall) -> None:
        super().__init__(call.walker.heap.collect_dependencies(*call.operands))
        self._call = call

    def bind_to_owner(self, walker: Walker, owner: Any, name: str) -> Any:
        prior = self._call.operands[0]
        foreign_dist = prior if isinstance(prior, OpaqueValue) else walker.call_function(prior, [owner], {})
        # The site name in a nested module is prefixed with the unknown name of its parent.
        with walker.override_state(handlers=(*walker.control.handlers, None)):
            value = add_site(self._call, "latent", name, foreign_dist, None, {})
        walker.heap.set_slot(owner, name, value)
        return value


register_call_rule(r"pyro\.nn(\.module)?\.PyroSample")(_PyroSampleAttribute)


@register_call_rule(rf"{DISTRIBUTION_MODULE_PATTERN}\.[A-Z]\w*")
def _walk_distribution(call: ForeignCall) -> Any:
    walker = call.walker
    name = call.name
    if name.endswith("Transform") or name == "Constraint":
        return create_pure_object(call)
    if name == "ImproperUniform":
        return _walk_improper_uniform(call)
    if name == "Independent" and len(call.operands) == 2 and isinstance(call.operands[0], ForeignDistribution):
        return call.operands[0].to_event(walker, call.operands[1])
    if name == "TransformedDistribution":
        return build_unknown_distribution(call).replace_fields(walker, has_custom_transform=True)
    table = {} if ".tfp." in call.qualified_name else NUMPYRO if call.package == "numpyro" else PYRO
    if (signature := table.get(name)) is None:
        return build_unknown_distribution(call)
    # Most families also accept `validate_args` as the last positional argument.
    args = call.args[:-1] if call.args and isinstance(call.args[-1], bool) else call.args
    options = {keyword: value for keyword, value in call.kwargs.items() if keyword != "validate_args"}
    foreign_dist = translate_distribution(
        call._replace(args=args, kwargs=options), signature, call.get_argument_nodes(signature.parameter_names)
    )
    # With validation disabled, values outside the support may be intended, so the site is treated as masked.
    return foreign_dist.apply_mask(walker, 1.0) if call.kwargs.get("validate_args") is False else foreign_dist


def _walk_improper_uniform(call: ForeignCall) -> ForeignDistribution:
    walker = call.walker
    arguments = call.bind_arguments("support batch_shape event_shape")
    foreign_dist = build_unknown_distribution(call)
    support = arguments.get("support")
    bounds = _BOUNDS_BY_CONSTRAINT.get(support.dotted.rpartition(".")[2]) if isinstance(support, ExternalName) else None
    batch_shape, event_shape = (get_known_shape(walker, arguments.get(name)) for name in ("batch_shape", "event_shape"))
    if bounds is None or batch_shape is None or event_shape is None:
        return foreign_dist.replace_fields(walker, has_custom_transform=bounds is None)
    return (
        ForeignDistribution(walker, dist.Flat(*bounds), foreign_dist.source_text)
        .expand_batch(walker, batch_shape + event_shape)
        .to_event(walker, len(event_shape))
    )
