"""Translates a foreign distribution to the equivalent sitegraph distribution, or to one of unknown family."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import libcst as cst
import numpy as np

from ...runtime.distributions import Distribution
from ...runtime.distributions.base import CompositeDistribution, as_float_array, as_shape
from ...runtime.errors import Error
from ...runtime.operations import Shape
from ..expressions import algebra
from ..expressions.nodes import Expr
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor
from ..model_ir import InvalidArgumentsError, SiteSourceText, is_opaque
from ..walker import rng_calls
from ..walker.abstract_values import BoundMethod, PhiValue
from ..walker.calls import get_callee_text
from ..walker.expressions import may_be_none
from ..walker.interpreter import ForeignObject, Walker
from ..walker.site_recorder import as_parameter, bind_distribution_arguments, make_distribution
from .registry import ForeignCall, PureObject, RuleFunction, walk_pure_call

_EXCLUSIVE_PARAMETER_PAIRS = (("probs", "logits"), ("p", "logit_p"), ("sigma", "tau"), ("sd", "tau"))
"""Pairs of parameters that are mutually exclusive in every family that has both."""


class ForeignDistribution(ForeignObject):
    """A distribution of another library, with the effects of `expand`, `to_event` and `mask`."""

    distribution: Distribution | OpaqueValue
    source_text: SiteSourceText
    batch_shape: Shape | None = None
    """The batch shape, including the axes that `to_event` has reinterpreted. None if it is unknown."""
    shape_dependencies: Expr | None = None
    """The dependencies of the shape that it was expanded to, if that shape is unknown."""
    reinterpreted_ndim: int = 0
    """The number of trailing axes of `batch_shape` that belong to the event."""
    weight: Expr | None = None
    has_custom_transform: bool = False

    def __init__(self, walker: Walker, distribution: Distribution | OpaqueValue, source_text: SiteSourceText) -> None:
        super().__init__(walker.heap.collect_dependencies(distribution, label=source_text.family or "…"))
        self.distribution = distribution
        self.source_text = source_text
        if isinstance(distribution, Distribution) and not is_opaque(distribution):
            self.batch_shape = distribution.batch_shape

    def replace_fields(self, walker: Walker, **fields: Any) -> Self:
        """Return a copy with `fields` replaced. Raise `TypeError` for a name that is not a declared field."""
        if unknown_names := fields.keys() - ForeignDistribution.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown_names))}")
        clone = copy.copy(self)
        vars(clone).update(fields)
        dependencies = (
            Tensor((), expression) for expression in (clone.shape_dependencies, clone.weight) if expression is not None
        )
        clone.body = walker.heap.collect_dependencies(clone.distribution, *dependencies)
        return clone

    def expand_batch(self, walker: Walker, shape: Any, *, prepend: bool = False) -> Self:
        """Return a copy whose batch shape is broadcast with `shape` or, if `prepend` is set, prefixed with it."""
        sizes = get_known_shape(walker, shape)
        if sizes is None or self.batch_shape is None:
            reads = walker.heap.collect_dependencies(
                shape, self.shape_dependencies and Tensor((), self.shape_dependencies)
            )
            return self.replace_fields(
                walker, batch_shape=None, shape_dependencies=self.shape_dependencies if sizes == () else reads
            )
        batch_ndim = len(self.batch_shape) - self.reinterpreted_ndim
        batch_shape = self.batch_shape[:batch_ndim]
        event_shape = self.batch_shape[batch_ndim:]
        try:
            return self.replace_fields(
                walker,
                batch_shape=(sizes + batch_shape if prepend else np.broadcast_shapes(sizes, batch_shape)) + event_shape,
            )
        except ValueError:
            raise Error(
                f"{self.source_text.family}'s batch shape {batch_shape} does not broadcast with {sizes}"
            ) from None

    def to_event(self, walker: Walker, event_ndim: Any) -> Self:
        if self.batch_shape is not None and event_ndim is None:
            return self.replace_fields(walker, reinterpreted_ndim=len(self.batch_shape))
        is_valid = (
            self.batch_shape is not None
            and isinstance(event_ndim, int)
            and 0 <= self.reinterpreted_ndim + event_ndim <= len(self.batch_shape)
        )
        return (
            self.replace_fields(walker, reinterpreted_ndim=self.reinterpreted_ndim + event_ndim)
            if is_valid
            else self.replace_fields(walker, batch_shape=None)
        )

    def apply_mask(self, walker: Walker, mask: Any) -> Self:
        return self.replace_fields(walker, weight=multiply_weight(walker, self.weight, mask))

    def get_attribute(self, walker: Walker, name: str) -> Any:
        # NumPyro's `sample` takes a key, so it is deterministic.
        if name in ("sample", "rsample") and walker.dialect and walker.dialect.library == "pyro":
            return RuleFunction(
                walker,
                name,
                lambda call: rng_calls.record_random_call(
                    walker, call.function, get_callee_text(walker), call.operands
                ),
                self,
            )
        return RuleFunction(walker, name, _METHODS[name], self) if name in _METHODS else PureObject(walker, name, self)


def _walk_log_prob(call: ForeignCall) -> Any:
    foreign_dist: ForeignDistribution = call.operands[0]
    values = call.operands[1:]
    if (
        foreign_dist.batch_shape is None
        or not isinstance(foreign_dist.distribution, Distribution)
        or foreign_dist.batch_shape != foreign_dist.distribution.batch_shape
        or foreign_dist.reinterpreted_ndim
        or foreign_dist.weight is not None
        or len(values) != 1
    ):
        return walk_pure_call(call)
    return call.walker.call_function(BoundMethod(foreign_dist.distribution, "log_prob"), values, {})


def _get_method_argument(call: ForeignCall) -> Any:
    return call.operands[1] if len(call.operands) > 1 else None


_METHODS: Mapping[str, Callable[[ForeignCall], Any]] = {
    "expand": lambda call: call.args[0].expand_batch(call.walker, _get_method_argument(call)),
    "expand_by": lambda call: call.args[0].expand_batch(call.walker, _get_method_argument(call), prepend=True),
    "to_event": lambda call: call.args[0].to_event(call.walker, _get_method_argument(call)),
    "independent": lambda call: call.args[0].to_event(call.walker, _get_method_argument(call)),
    "mask": lambda call: call.args[0].apply_mask(call.walker, _get_method_argument(call)),
    "has_rsample_": lambda call: call.args[0],
    "log_prob": _walk_log_prob,
    "logp": _walk_log_prob,
}


def multiply_weight(walker: Walker, weight: Expr | None, factor: Any) -> Expr | None:
    if factor is None or factor is True:
        return weight
    float_factor = algebra.cast_expression(walker.heap.to_expression(factor), "float")
    return float_factor if weight is None else algebra.multiply(weight, float_factor)


def get_known_shape(walker: Walker, shape: Any) -> Shape | None:
    try:
        sizes = walker.heap.to_concrete(shape)
        return as_shape(sizes.tolist() if isinstance(sizes, np.ndarray) else sizes)
    except UnsupportedError, Error:
        return None


class DistributionSignature:
    """A library's signature for a sitegraph family, and the mapping from its arguments to the family's parameters.

    In `signature`, `x?` is short for `x=None`. Each parameter of `family` comes from the argument of the same name, or
    from the first of its `sources` whose arguments were passed. A source is an argument name, a function of arguments,
    a nested `DistributionSignature`, or a constant.
    """

    def __init__(self, family: type[Distribution], signature: str, **sources: Any) -> None:
        self.family = family
        self._signature_text = signature
        self.sources = {name: sources.get(name, name) for name in family.field_names}

    @functools.cached_property
    def python_signature(self) -> inspect.Signature:
        parameters: list[inspect.Parameter] = []
        kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        for kind, group in zip(kinds, self._signature_text.split("*"), strict=False):
            for token in group.replace("?", "=None").split():
                name, _, default = token.partition("=")
                value = ast.literal_eval(default) if default else inspect.Parameter.empty
                parameters.append(inspect.Parameter(name, kind, default=value))
        return inspect.Signature(parameters)

    @property
    def parameter_names(self) -> str:
        return " ".join(self.python_signature.parameters)

    def replace_signature(self, signature: str) -> DistributionSignature:
        return DistributionSignature(self.family, signature, **self.sources)


class _Translator:
    """Builds a sitegraph distribution from one call's arguments. Raises `UnsupportedError` if none is equivalent."""

    def __init__(self, walker: Walker, argument_values: Mapping[str, Any], argument_texts: Mapping[str, str]) -> None:
        self.walker = walker
        self.argument_values = argument_values
        self.argument_texts = argument_texts
        self.used_arguments: set[str] = set()
        self.source_texts: dict[str, str] = {}
        self.library_names: dict[str, str] = {}

    def build_distribution(self, signature: DistributionSignature, prefix: str = "") -> Any:
        values = {}
        for parameter_name, sources in signature.sources.items():
            candidates = sources if isinstance(sources, tuple) else (sources,)
            source = next(
                (
                    candidate
                    for candidate in candidates
                    if set(_get_source_inputs(candidate)) <= set(self.argument_values)
                ),
                None,
            )
            if source is not None:
                values[parameter_name] = self._resolve_source(source, prefix + parameter_name)
        return make_distribution(self.walker, signature.family, [], values)

    def _resolve_source(self, source: Any, parameter_name: str) -> Any:
        if isinstance(source, DistributionSignature):
            return self.build_distribution(source, f"{parameter_name}.")
        self.used_arguments.update(inputs := _get_source_inputs(source))
        if not isinstance(source, str):
            with np.errstate(all="ignore"):
                return source(*map(self._get_numeric_argument, inputs)) if callable(source) else source
        if source == "comp_dists" and not isinstance(self.argument_values[source], ForeignDistribution):
            return _stack_components(self.walker.heap.get_contents(self.argument_values[source]))
        if isinstance(value := self.argument_values[source], ForeignDistribution):
            self.source_texts |= {
                f"{parameter_name}.{name}": text for name, text in value.source_text.arguments.items()
            }
            self.library_names |= {
                f"{parameter_name}.{name}": library_name for name, library_name in value.source_text.names.items()
            }
            return _unwrap_distribution(value)
        self.library_names[parameter_name] = source
        self.source_texts |= {parameter_name: self.argument_texts[source]} if source in self.argument_texts else {}
        return value

    def _get_numeric_argument(self, name: str) -> Any:
        value = as_float_array(as_parameter(self.walker, self.argument_values[name]))
        return as_tensor(value) if isinstance(value, np.ndarray) else value  # Defers large computations.


def _unwrap_distribution(foreign_dist: Any) -> Distribution:
    if (
        not isinstance(foreign_dist, ForeignDistribution)
        or not isinstance(foreign_dist.distribution, Distribution)
        or foreign_dist.reinterpreted_ndim
        or foreign_dist.weight is not None
    ):
        raise UnsupportedError("a nested distribution without a sitegraph equivalent")
    return (
        foreign_dist.distribution
        if foreign_dist.batch_shape is None
        else broadcast_distribution(foreign_dist.distribution, foreign_dist.batch_shape)
    )


def _stack_components(components: Any) -> Distribution:
    """Stack the mixture `components` into one distribution whose last batch axis indexes them."""
    first, *_ = distributions = [_unwrap_distribution(component) for component in components]
    layouts = {(type(distribution), *distribution.arguments) for distribution in distributions}
    if (
        len(layouts) > 1
        or any(map(is_opaque, distributions))
        or first.event_shape
        or isinstance(first, CompositeDistribution)
    ):
        raise UnsupportedError("components that differ in family")
    batch_shape = np.broadcast_shapes(*(distribution.batch_shape for distribution in distributions))
    tensors_by_name = {
        name: [as_tensor(distribution.arguments[name]) for distribution in distributions] for name in first.arguments
    }
    if any(first.declared_parameters[name].event_ndim for name in tensors_by_name):
        raise UnsupportedError("components whose parameters are vectors")
    return type(first)(
        **{
            name: np.stack([Tensor(batch_shape, tensor.body) for tensor in tensors], -1)
            for name, tensors in tensors_by_name.items()
        }
    )


def _get_source_inputs(source: Any) -> Sequence[str]:
    if isinstance(source, str):
        return [source]
    return source.__code__.co_varnames[: source.__code__.co_argcount] if callable(source) else ()


def normalise_weights(weights: Any) -> Any:
    """Divide constant `weights` by their sum, as some libraries do.

    Weights that depend on a latent are returned unchanged, which preserves their links.
    """
    is_constant = isinstance(weights, Tensor) and weights.is_known and weights.ndim
    return (weights / np.sum(weights, axis=-1, keepdims=True)).compute_value() if is_constant else weights


def broadcast_distribution(distribution: Distribution, batch_shape: Shape) -> Distribution:
    """Return `distribution` broadcast to `batch_shape`."""
    if distribution.batch_shape == batch_shape:
        return distribution
    name, value = next(
        (name, value) for name, value in distribution.arguments.items() if name in distribution.declared_parameters
    )
    clone = copy.copy(distribution)
    tensor = as_tensor(value)
    setattr(
        clone,
        name,
        Tensor(
            batch_shape + tensor.shape[tensor.ndim - distribution.declared_parameters[name].event_ndim :], tensor.body
        ),
    )
    return clone


def build_unknown_distribution(call: ForeignCall) -> ForeignDistribution:
    return ForeignDistribution(call.walker, walk_pure_call(call), _build_source_text(call))


def _build_source_text(call: ForeignCall) -> SiteSourceText:
    return SiteSourceText(
        (),
        call.walker.get_source_text(call.walker.control.node) if call.walker.control.node else call.name,
        {},
        family=call.name,
    )


def translate_distribution(
    call: ForeignCall, signature: DistributionSignature | None, argument_nodes: Mapping[str, cst.BaseExpression]
) -> ForeignDistribution:
    """Translate `call` by `signature`. `argument_nodes` maps the library's parameter names to syntax nodes."""
    if signature is None or call.has_unknown_arguments or any(map(_has_distribution_option, call.operands)):
        return build_unknown_distribution(call)
    foreign_dist = call.walker.try_operation(call.operands, lambda: _translate_call(call, signature, argument_nodes))
    return foreign_dist if isinstance(foreign_dist, ForeignDistribution) else build_unknown_distribution(call)


def _has_distribution_option(value: Any) -> bool:
    return isinstance(value, PhiValue) and any(isinstance(option, ForeignDistribution) for option in value.options)


def _translate_call(
    call: ForeignCall, signature: DistributionSignature, argument_nodes: Mapping[str, cst.BaseExpression]
) -> ForeignDistribution | None:
    walker = call.walker
    parameters = signature.python_signature.parameters
    arguments = bind_distribution_arguments(call.name, signature.python_signature, call.args, call.kwargs)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    for pair in (pair for pair in _EXCLUSIVE_PARAMETER_PAIRS if set(pair) <= set(parameters)):
        passed_count = sum(name in arguments and not may_be_none(arguments[name]) for name in pair)
        is_required = "logit" in pair[1] and not set(pair) & set(arguments)
        if passed_count > 1 or is_required:
            raise InvalidArgumentsError(
                f"{call.name} takes {'exactly ' * ('logit' in pair[1])}one of {', '.join(pair)}"
            )
    defaults = {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default not in (None, parameter.empty)
    }
    translator = _Translator(
        walker, defaults | arguments, {name: walker.get_source_text(node) for name, node in argument_nodes.items()}
    )
    try:
        distribution = translator.build_distribution(signature)
    except UnsupportedError, Error, TypeError, ValueError, AttributeError:
        return None
    if not translator.used_arguments >= set(arguments) - {"sample_method", "is_sparse", "total_count_max", "compute_p"}:
        return None
    return ForeignDistribution(
        walker,
        distribution,
        replace(_build_source_text(call), arguments=translator.source_texts, names=translator.library_names),
    )
