"""The effect handlers, plates and control flow primitives of NumPyro, Pyro and JAX."""

import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..expressions import algebra
from ..expressions.nodes import OpaqueExpr
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError
from ..walker.abstract_values import UNBOUND, Closure, Frame, SymbolicSequence, rebuild_tuple, unwrap_constant
from ..walker.calls import mark_escaped
from ..walker.containers import append_item, create_list, get_item
from ..walker.heap import try_concretize
from ..walker.interpreter import Walker
from ..walker.loops import walk_library_loop
from ..walker.pure_calls import apply_pure, evaluate_truth, get_length
from .distributions import ForeignDistribution, get_known_shape, multiply_weight
from .pyro import PRIMITIVE_MODULE_PATTERN
from .registry import ForeignCall, RuleFunction, create_pure_object, register_call_rule
from .sites import EffectHandler, SiteMessage, WrappedFunction, add_site, create_iteration_handler

_HANDLER_MODULE_PATTERN = (
    r"(numpyro\.handlers|pyro(\.poutine(\.handlers)?|\.contrib\.funsor\.handlers)?|(pyroapi|pyro\.generic)\.handlers)"
)


class Plate(EffectHandler):
    """A handler that adds a batch axis to the enclosed sites, at the negative index `dim`."""

    def __init__(self, walker: Walker, name: Any, size: Any, dim: Any, is_subsampled: bool) -> None:
        super().__init__(walker, lambda site: self._process_site(walker, site), size)
        shape = get_known_shape(walker, size)
        self.label = name if isinstance(name, str) else "…"
        self.size = size
        self.known_size = shape[0] if shape else None
        self.dim = dim
        self.is_subsampled = is_subsampled
        self.indices = OpaqueValue(OpaqueExpr(self.label, self.body))
        self.iterable = (
            SymbolicSequence(size, self.indices.__getitem__)
            if is_subsampled
            else walker.call_function(range, [size], {})
        )

    def assign_dim(self, walker: Walker) -> Plate:
        """Return this plate with `dim` set, by default to the rightmost axis that no active plate uses."""
        if self.dim is not None:
            return self
        used_dims = [plate.dim for plate in walker.control.handlers if isinstance(plate, Plate)]
        is_known = all(isinstance(dim, int) for dim in used_dims)
        dim = max(set(range(-len(used_dims) - 1, 0)) - set(used_dims)) if is_known else OpaqueValue(OpaqueExpr("dim"))
        return Plate(walker, self.label, self.size, dim, self.is_subsampled)

    def walk_with_block(self, walker: Walker, body: Callable[[Any], None]) -> Any:
        has_concrete_indices = (
            self.known_size is not None and self.known_size <= walker.policy.max_array_size and not self.is_subsampled
        )
        with walker.override_state(handlers=(*walker.control.handlers, self.assign_dim(walker))):
            return body(
                walker.heap.register_object(np.arange(self.known_size or 0))
                if has_concrete_indices
                else OpaqueValue(self.indices.body)
            )

    def _process_site(self, walker: Walker, site: SiteMessage) -> None:
        site.plates.append((self.label, self.known_size))
        if self.is_subsampled:
            site.weight = multiply_weight(walker, site.weight, OpaqueValue(OpaqueExpr("subsample")))
        if (foreign_dist := site.foreign_dist) is not None:
            has_valid_dim = isinstance(self.dim, int) and -32 < self.dim < 0
            shape = (self.size, *[1] * (-self.dim - 1)) if has_valid_dim else OpaqueValue(self.body)
            expanded = walker.try_operation([foreign_dist], lambda: foreign_dist.expand_batch(walker, shape))
            site.foreign_dist = (
                expanded
                if isinstance(expanded, ForeignDistribution)
                else foreign_dist.replace_fields(walker, distribution=expanded, batch_shape=None)
            )


@register_call_rule(rf"{PRIMITIVE_MODULE_PATTERN}\.(plate|iarange|irange)")
def _create_plate(call: ForeignCall) -> Plate:
    walker = call.walker
    is_numpyro = call.package == "numpyro"
    arguments = call.bind_arguments(
        "name size subsample_size dim" if is_numpyro else "name size subsample_size subsample dim"
    )
    size = arguments.get("subsample_size", arguments.get("size", OpaqueValue(OpaqueExpr("size"))))
    if "subsample" in arguments or call.has_unknown_arguments:
        size = OpaqueValue(walker.heap.collect_dependencies(*call.operands))
    plate = Plate(
        walker,
        arguments.get("name"),
        size,
        arguments.get("dim"),
        bool({"subsample", "subsample_size"} & set(arguments)),
    )
    return plate.assign_dim(walker) if is_numpyro else plate  # Pyro assigns `dim` on entry.


@register_call_rule(rf"{PRIMITIVE_MODULE_PATTERN}\.plate_stack")
def _create_plate_stack(call: ForeignCall) -> Plate:
    size = OpaqueValue(call.walker.heap.collect_dependencies(*call.operands))
    return Plate(call.walker, call.bind_arguments("prefix").get("prefix"), size, OpaqueValue(OpaqueExpr("dim")), False)


def build_forecasting_members(walker: Walker) -> dict[str, Any]:
    """Return the members that a subclass of Pyro's `ForecastingModel` inherits.

    `predict` scores the residual, the data minus `prediction`, under `noise_dist`.
    """

    def walk_predict(call: ForeignCall) -> None:
        arguments = call.bind_arguments("noise_dist prediction")
        residual = call.walker.call_function(
            operator.sub, [OpaqueValue(OpaqueExpr("data")), arguments["prediction"]], {}
        )
        add_site(call, "latent", "residual", arguments["noise_dist"], residual, {})

    return {
        "time_plate": Plate(walker, "time", OpaqueValue(OpaqueExpr("duration")), -1, False),
        "predict": RuleFunction(walker, "predict", walk_predict),
    }


def _register_handler(
    patterns: str, positional_names: str
) -> Callable[[Callable[[ForeignCall, Mapping[str, Any], SiteMessage], None]], None]:
    """Register a handler for the names in `patterns`. Its optional first argument is the function to wrap."""

    def register_callback(process_site: Callable[[ForeignCall, Mapping[str, Any], SiteMessage], None]) -> None:
        @register_call_rule(patterns)
        def create_handler(call: ForeignCall) -> Any:
            arguments = call.bind_arguments(f"fn {positional_names}")
            handler = EffectHandler(call.walker, lambda site: process_site(call, arguments, site))
            # The library reads the arguments, so the handler depends on them.
            call.walker.heap.set_slot(
                handler, "arguments", OpaqueValue(call.walker.heap.collect_dependencies(arguments))
            )
            return WrappedFunction(call.walker, handler, arguments["fn"]) if "fn" in arguments else handler

    return register_callback


@_register_handler(rf"{_HANDLER_MODULE_PATTERN}\.(mask|scale)", "factor")
def _apply_weight(call: ForeignCall, arguments: Mapping[str, Any], site: SiteMessage) -> None:
    site.weight = multiply_weight(call.walker, site.weight, arguments.get("factor", arguments.get(call.name)))


@_register_handler(
    rf"{_HANDLER_MODULE_PATTERN}\.scope|pyro\.contrib\.autoname(\.\w+)?\.(scope|name_count|autoname)", "prefix divider"
)
def _apply_scope(call: ForeignCall, arguments: Mapping[str, Any], site: SiteMessage) -> None:
    # Pyro's variant appends a counter to repeated names.
    if "hide_types" in arguments or "prefix" not in arguments or call.package != "numpyro":
        site.make_address_opaque(call.walker)
    if "prefix" in arguments:
        site.add_prefix(
            call.walker, arguments["prefix"], arguments.get("divider", "/") if call.package == "numpyro" else "/"
        )


@_register_handler(rf"{_HANDLER_MODULE_PATTERN}\.condition", "data")
def _apply_condition(call: ForeignCall, arguments: Mapping[str, Any], site: SiteMessage) -> None:
    walker = call.walker
    data = walker.heap.get_contents(arguments.get("data"))
    if not isinstance(data, dict) or not isinstance(site.name, str):
        walker.add_unsupported_record("which sites `condition` observes", "statement", may_have_side_effects=True)
    elif site.foreign_dist is not None and data.get(site.name) is not None:
        # Inside a scan, the data have a row for each step, or only for the first steps.
        site.value = OpaqueValue(walker.heap.collect_dependencies(data[site.name])) if site.indices else data[site.name]


@_register_handler(rf"{_HANDLER_MODULE_PATTERN}\.(block|seed|trace|replay|substitute|do|lift|uncondition|collapse)", "")
def _apply_unsupported_handler(call: ForeignCall, arguments: Mapping[str, Any], site: SiteMessage) -> None:
    call.walker.add_unsupported_record(f"what `{call.name}` does to this site", "statement", may_have_side_effects=True)
    site.make_address_opaque(call.walker)
    site.opaque_caller = None  # These handlers are the supported way to use sites under a JAX transformation.


@_register_handler(
    rf"{_HANDLER_MODULE_PATTERN}\.(reparam|infer_config|enum|broadcast)|(numpyro\.contrib\.funsor|pyro(api)?\.infer(\.enum)?)\.config_enumerate",
    "",
)
def _apply_inference_hint(call: ForeignCall, arguments: Mapping[str, Any], site: SiteMessage) -> None:
    """Leave `site` unchanged: these handlers affect the inference algorithm but not the model's distribution."""


@register_call_rule(
    r"torch\.(no_grad|enable_grad)", r"pyro\.util\.ignore_jit_warnings", r"(numpyro|pyro)\.validation_enabled"
)
def _create_noop_handler(call: ForeignCall) -> EffectHandler:
    return EffectHandler(call.walker)


@register_call_rule(
    rf"({_HANDLER_MODULE_PATTERN}|pyro\.contrib\.funsor|pyroapi\.pyro|numpyro\.contrib\.funsor)\.markov"
)
def _walk_markov(call: ForeignCall) -> Any:
    return call.bind_arguments("fn").get("fn", EffectHandler(call.walker))


register_call_rule(r"jax\.(vmap|pmap|grad|value_and_grad|jacfwd|jacrev|jacobian|hessian|checkpoint)")(
    create_pure_object
)


@register_call_rule(r"jax\.jit", r"torch\.jit\.script")
def _walk_jit(call: ForeignCall) -> Any:
    return call.args[0] if call.args else EffectHandler(call.walker)


def _register_control_flow(name: str) -> Callable[[Callable[[ForeignCall], Any]], None]:
    """Register the primitive `name`. NumPyro's variant records the sites of its callbacks; JAX's hides them."""

    def register_variants(rule: Callable[[ForeignCall], Any]) -> None:
        register_call_rule(rf"numpyro\.contrib\.control_flow(\.{name})?\.{name}", is_model_primitive=True)(rule)

        @register_call_rule(rf"jax\.lax\.{name}")
        def walk_jax_variant(call: ForeignCall) -> Any:
            walker = call.walker
            initial_site_count = len(walker.records.sites)
            with walker.override_state(opaque_caller=call.qualified_name):
                result = rule(call)
            if len(walker.records.sites) > initial_site_count:
                mark_escaped(walker, [result], [value for value in call.operands if isinstance(value, Closure)])
            return result

    return register_variants


@_register_control_flow("cond")
def _walk_cond(call: ForeignCall) -> Any:
    walker = call.walker
    arguments = call.bind_arguments("pred true_fun false_fun")
    if call.has_unknown_arguments or not {"pred", "true_fun", "false_fun"} <= set(arguments):
        return UNBOUND
    operands = [*call.args[3:], *(value for name, value in call.kwargs.items() if name == "operand")]
    branches = [
        lambda branch_name=branch_name: walker.call_function(arguments[branch_name], operands, {})
        for branch_name in ("true_fun", "false_fun")
    ]
    return walker.walk_branches(evaluate_truth(walker, arguments["pred"]), *branches)


def _map_leaves(walker: Walker, tree: Any, transform: Callable[[Any], Any]) -> Any:
    current_value = walker.heap.get_contents(tree)
    if isinstance(current_value, dict):
        return walker.heap.register_object(
            {key: _map_leaves(walker, child, transform) for key, child in current_value.items()}
        )
    if isinstance(current_value, list | tuple):
        children = [_map_leaves(walker, child, transform) for child in current_value]
        return (
            create_list(walker, children) if isinstance(current_value, list) else rebuild_tuple(current_value, children)
        )
    return None if current_value is None else transform(tree)


@_register_control_flow("scan")
def _walk_scan(call: ForeignCall) -> Any:
    walker = call.walker
    arguments = call.bind_arguments("f init xs length reverse")
    if call.has_unknown_arguments or "f" not in arguments:
        return UNBOUND
    lengths = [arguments["length"]] if "length" in arguments else []
    _map_leaves(walker, arguments.get("xs"), lambda leaf: lengths.append(get_length(walker, leaf)))
    step_count = try_concretize(walker.heap.to_numeric(lengths[0])) if lengths else OpaqueValue(OpaqueExpr("length"))
    state = Frame(walker.control.frame.source, None, {})
    outputs = create_list(walker, [])
    is_reversed = evaluate_truth(walker, arguments.get("reverse", False))
    walker.heap.set_slot(state, "carry", arguments.get("init"))

    def walk_step(iteration: Any) -> None:
        index = walker.walk_branches(
            is_reversed, lambda: unwrap_constant(step_count - 1 - iteration), lambda: iteration
        )
        row = _map_leaves(
            walker,
            arguments.get("xs"),
            lambda leaf: walker.try_operation([leaf, index], lambda: get_item(walker, leaf, index)),
        )
        with walker.override_state(handlers=(*walker.control.handlers, create_iteration_handler(walker, iteration))):
            pair = walker.call_function(arguments["f"], [walker.heap.get_slot(state, "carry"), row], {})
        walker.heap.set_slot(state, "carry", walker.try_operation([pair], lambda: get_item(walker, pair, 0)))
        output = walker.try_operation([pair], lambda: get_item(walker, pair, 1))
        if output is not None:
            is_numeric = isinstance(output, Tensor | OpaqueValue | np.ndarray | float | int)
            output = output if is_numeric else OpaqueValue(walker.heap.collect_dependencies(output))
            walker.try_operation([outputs, output], lambda: append_item(walker, outputs, output), mutated=[outputs])

    walk_library_loop(walker, f"scan of {getattr(arguments['f'], 'name', 'a function')}", step_count, walk_step)
    if is_reversed is algebra.FALSE and walker.heap.get_slot(outputs) is not UNBOUND:
        with contextlib.suppress(UnsupportedError, ValueError):
            return walker.heap.get_slot(state, "carry"), apply_pure(walker, np.array, [outputs])
    return walker.heap.get_slot(state, "carry"), OpaqueValue(walker.heap.summarize_entries(outputs))
