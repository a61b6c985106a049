"""Finds mixtures whose posterior is invariant under a permutation of the component labels.

The test swaps components 0 and k: their likelihood expressions must be identical, except for latents that have the same
prior.
"""

from collections.abc import Iterator, Sequence

from ...analyzer.defects.defect import (
    ParameterValue,
    find_dependent_sites,
    find_escaped_latents,
    get_opaque_label,
    iter_parameters,
)
from ...analyzer.expressions import algebra
from ...analyzer.expressions.nodes import (
    ITEM,
    ONE_OF,
    Apply,
    Const,
    Expr,
    Gather,
    Latent,
    OpaqueExpr,
    traverse_postorder,
)
from ...analyzer.expressions.tensor import OpaqueValue, Tensor, as_tensor, get_dimension_axes, get_expression
from ...analyzer.model_ir import ModelIR, SiteNode
from ...runtime import operations as op
from ...runtime.distributions import (
    Bernoulli,
    Beta,
    Categorical,
    Dirichlet,
    Distribution,
    MixtureSameFamily,
    Ordered,
    Uniform,
)

_MAX_COMPARED_COMPONENT_COUNT = 8
_CONSTANT_ARRAY_FUNCTIONS = ("ones", "zeros", "ones_like", "zeros_like")
_REDUCTION_FUNCTIONS = ("len", "mean", "std", "var", "median", "min", "max")
_COLLECTION_OPERATIONS = (ONE_OF, "()", "array", "asarray", "stack")


def find_exchangeable_components(walk: ModelIR) -> Iterator[tuple[SiteNode, SiteNode]]:
    """Yield the first component latent and the mixing site of each mixture with exchangeable components."""
    mixing_sites = [site for site in walk.sites if isinstance(site.dist, Categorical | Bernoulli | MixtureSameFamily)]
    children, escaped_names = (
        (find_dependent_sites(walk), find_escaped_latents(walk)) if mixing_sites else ({}, frozenset())
    )
    for site in mixing_sites:
        swap = _LabelSwap(walk)
        if isinstance(distribution := site.dist, MixtureSameFamily):
            weights = distribution.mixing_distribution
            consumers = [other for other in mixing_sites if isinstance(other.dist, MixtureSameFamily)]
            if not isinstance(weights, Distribution):  # The mixing distribution is unknown.
                continue
            component_parameters = [parameter for parameter in iter_parameters(site) if parameter.owner is not weights]
            expressions_by_label = [
                [
                    _select_component(
                        parameter.value, parameter.owner.declared_parameters[parameter.name].event_ndim, label
                    )
                    for parameter in component_parameters
                ]
                for label in _get_label_range(weights)
            ]
        elif site.kind == "latent" and site.latent_variable is not None and isinstance(distribution, Distribution):
            weights = distribution
            consumers = [child for child in children[site.latent_variable] if child.kind != "deterministic"]
            expressions_by_label = [
                _substitute_label(
                    site.latent_variable,
                    label,
                    [expression for consumer in consumers for expression in (*consumer.inputs, consumer.guard)],
                )
                for label in _get_label_range(distribution)
            ]
            consumers = [
                consumer
                for other in mixing_sites
                if other.name == site.name and other.latent_variable
                for consumer in children[other.latent_variable]
            ]
        else:
            continue
        is_symmetric = all(
            swap.is_symmetric_pair(left, right)
            for other in expressions_by_label[1:]
            for left, right in zip(expressions_by_label[0], other, strict=True)
        )
        if not is_symmetric or not (components := list(swap.swapped_sites)) or not swap.has_symmetric_weights(weights):
            continue
        other_consumers = {
            child
            for member in swap.swapped_sites
            if member.latent_variable
            for child in children[member.latent_variable]
        } - {
            site,
            *consumers,
        }
        is_fully_analyzed = escaped_names.isdisjoint(member.name for member in (site, *swap.swapped_sites))
        if (
            is_fully_analyzed
            and all(other.kind == "deterministic" for other in other_consumers)
            and any(consumer.kind == "observed" for consumer in consumers)
        ):
            yield components[0], site


def _get_label_range(weights: Distribution) -> range:
    sizes = [value.shape[-1] for value in weights.arguments.values() if getattr(value, "shape", ())]
    return range(min(sizes[0], _MAX_COMPARED_COMPONENT_COUNT) if sizes and isinstance(weights, Categorical) else 2)


def _select_component(value: ParameterValue, event_ndim: int, label: int) -> Expr:
    if isinstance(value, OpaqueValue):
        return OpaqueExpr(ITEM, value.body, algebra.as_expression(label))
    tensor = as_tensor(value)
    axes = get_dimension_axes(tensor.shape)[: tensor.ndim - event_ndim][-1:]
    return algebra.substitute_axes(tensor.body, {axis: algebra.clamp_index(label, axis.size) for axis in axes})


def _substitute_label(indicator: Latent, label: int, roots: Sequence[Expr]) -> list[Expr]:
    def replace_indicator(node: Expr, args: Sequence[Expr]) -> Expr | None:
        is_label = (isinstance(node, Gather) and node.array is indicator) or (
            get_opaque_label(node) == ITEM and isinstance(args[0], Const) and node.args[0].depends_on_latent
        )
        return algebra.as_expression(label) if is_label else None

    return algebra.rewrite_expressions(roots, replace_indicator, lambda node: node.depends_on_latent)


class _LabelSwap:
    def __init__(self, walk: ModelIR) -> None:
        self._sites = {site.latent_variable: site for site in walk.sites if site.kind == "latent"}
        self.swapped_sites: dict[SiteNode, None] = {}
        """The latents whose elements the swap permutes, as an ordered set."""

    def _get_site(self, node: Expr) -> SiteNode | None:
        return self._sites.get(node.array) if isinstance(node, Gather) and isinstance(node.array, Latent) else None

    def is_symmetric_pair(self, left: Expr, right: Expr) -> bool:
        """Return whether `left` and `right` are identical except for latents that have the same prior."""
        if left is right:
            return True
        if (left_site := self._get_site(left)) and (right_site := self._get_site(right)):
            self.swapped_sites |= dict.fromkeys((left_site, right_site))
            return (
                _is_unordered(left_site)
                and _is_unordered(right_site)
                and _build_prior_key(left_site, left) == _build_prior_key(right_site, right)
            )
        if (
            type(left) is not type(right)
            or isinstance(left, Const)
            or not left.args
            or left.detail != right.detail
            or len(left.args) != len(right.args)
        ):
            return False
        if get_opaque_label(left) == ITEM and left.args[0] is right.args[0]:
            return self._has_exchangeable_elements(left.args[0])
        return all(map(self.is_symmetric_pair, left.args, right.args, strict=False))

    def _has_exchangeable_elements(self, vector: Expr) -> bool:
        axes = [axis for axis in vector.axes if axis.is_dimension]
        if len(axes) == 1 and not vector.is_opaque:
            elements = [
                algebra.substitute_axes(vector, {axes[0]: algebra.as_expression(label)})
                for label in range(min(len(axes[0]), _MAX_COMPARED_COMPONENT_COUNT))
            ]
            return all(self.is_symmetric_pair(elements[0], other) for other in elements[1:])
        if site := self._get_site(vector):
            if isinstance(site.value, Tensor) and not site.value.ndim and not site.axes:
                return True
            self.swapped_sites[site] = None
            inputs = [
                (get_expression(parameter.value), parameter.owner.declared_parameters[parameter.name].event_ndim)
                for parameter in iter_parameters(site)
            ]
            has_equal_parameters = all(
                self._has_equal_elements(body, event_ndim) and body.axes.isdisjoint(site.axes)
                for body, event_ndim in inputs
            )
            has_batch = not isinstance(site.dist, Dirichlet) or len(getattr(site.value, "shape", ())) > 1
            return has_equal_parameters and has_batch and _is_unordered(site)
        if isinstance(vector, OpaqueExpr) and vector.detail in _COLLECTION_OPERATIONS and vector.args:
            first, *remaining = vector.args
            return (
                all(self.is_symmetric_pair(first, other) for other in remaining)
                if remaining
                else self._has_exchangeable_elements(first)
            )
        return self._has_equal_elements(vector) or (
            isinstance(vector, Apply) and all(map(self._has_exchangeable_elements, vector.args))
        )

    def _has_equal_elements(self, body: Expr, event_ndim: int = 0) -> bool:
        """Return whether `body` is a scalar, or is constant along all axes except its last `event_ndim`."""
        if not body.is_opaque:
            has_known_shapes = all(
                isinstance(getattr(self._get_site(node), "value", None), Tensor | None)
                for node in traverse_postorder([body])
            )
            return has_known_shapes and sum(axis.is_dimension for axis in body.axes) <= event_ndim
        if isinstance(body, OpaqueExpr):
            return body.detail in _CONSTANT_ARRAY_FUNCTIONS or (
                body.detail in _REDUCTION_FUNCTIONS and len(body.args) == 1
            )
        sizes = {
            size
            for node in traverse_postorder([body])
            if get_opaque_label(node) in _CONSTANT_ARRAY_FUNCTIONS
            for size in node.args[:1]
        }
        return isinstance(body, Apply) and all(arg in sizes or self._has_equal_elements(arg) for arg in body.args)

    def has_symmetric_weights(self, weights: Distribution) -> bool:
        """Return whether the prior of the mixture `weights` is symmetric in the labels."""
        (name, value), *_ = weights.arguments.items()
        body = get_expression(value)
        if isinstance(weights, Categorical):
            if self._has_equal_elements(body):
                return True
            if (site := self._get_site(body)) and isinstance(site.dist, Dirichlet):
                self.swapped_sites[site] = None
                return self._has_equal_elements(get_expression(site.dist.concentration))
            if isinstance(value, OpaqueValue) or value.shape != (2,):
                return False
            pair = _select_component(value, 0, 0), _select_component(value, 0, 1)
            body = next(
                (
                    probability
                    for probability, complement in (pair, pair[::-1])
                    if complement is algebra.apply_operation(op.subtract, 1.0, probability)
                ),
                body,
            )
        if (site := self._get_site(body)) is None or name != "probs":
            return algebra.is_const(body, 0.5 if name == "probs" else 0)
        self.swapped_sites[site] = None
        prior_arguments = [get_expression(parameter.value) for parameter in iter_parameters(site)]
        is_unit_uniform = isinstance(site.dist, Uniform) and prior_arguments == [
            algebra.as_expression(0.0),
            algebra.as_expression(1.0),
        ]
        return is_unit_uniform or (isinstance(site.dist, Beta) and prior_arguments[0] is prior_arguments[1])


def _is_unordered(site: SiteNode) -> bool:
    return isinstance(site.dist, Distribution) and not isinstance(site.dist, Ordered) and not site.has_custom_transform


def _build_prior_key(site: SiteNode, read: Expr) -> list[object]:
    """Return a key that is equal for independent, identically distributed latent elements.

    `read` selects one of `site`.
    """
    assert isinstance(site.dist, Distribution)
    indices = read.args[1:]
    element_indices = indices[len(site.axes) :]
    batch_indices = (
        element_indices
        if isinstance(site.value, OpaqueValue)
        else element_indices[: len(element_indices) - len(site.dist.event_shape)]
    )
    prior: list[object] = [*element_indices[len(batch_indices) :]]
    for owner, name, value, *_ in iter_parameters(site):
        shape = getattr(value, "shape", ())
        axes = get_dimension_axes(shape)[: len(shape) - owner.declared_parameters[name].event_ndim]
        positions = dict(zip(site.axes, indices, strict=False)) | dict(
            zip(axes[::-1], batch_indices[::-1], strict=False)
        )
        prior.append((type(owner), name, algebra.substitute_axes(get_expression(value), positions)))
    return prior
