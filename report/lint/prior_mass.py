"""Estimates the prior probability that an expression is outside an interval, by Monte Carlo with a fixed seed.

Interval analysis is too coarse: it loses the dependence between `p` and `1 - p`, and treats `Normal(10, 0.1)` as
unbounded. The draws are divided among scenarios, each with different values for the unknown inputs, and the estimate
must hold in all of them.
"""

import copy
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from ...analyzer.defects.defect import ParameterValue, get_opaque_label
from ...analyzer.expressions.nodes import (
    DTYPES,
    ITEM,
    Apply,
    Axis,
    Const,
    Data,
    Expr,
    Gather,
    Index,
    Latent,
    MaterializedArray,
    OpaqueExpr,
    Reduce,
    count_elements,
    traverse_postorder,
)
from ...analyzer.expressions.tensor import OpaqueValue, UnsupportedError, as_tensor, get_dimension_axes, get_expression
from ...analyzer.model_ir import ModelIR, SiteNode
from ...runtime import operations as op
from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution, Flat, MixtureSameFamily, Ordered
from ...runtime.errors import Error
from ...runtime.operations import Shape

MIN_REPORTED_PRIOR_MASS = 0.005
_DRAW_COUNT = 2000
_SCENARIO_COUNT = 40
_MAX_TERM_COUNT = 32
_MAX_ELEMENT_COUNT = 100
_UNKNOWN_INPUT_VALUES = (1e-3, 0.5, 1e3, -1.0, 1e-3, 30.0)
_LARGE_INPUT_VALUE = 1e6
"""The value of every unknown input in scenario 0, where the coefficients of covariates dominate all other terms."""
_ELEMENT_PRESERVING_OPERATIONS = frozenset(
    {ITEM, ".T", "array", "asarray", "copy", "reshape", "ravel", "flatten", "squeeze", "expand_dims", "broadcast_to"}
)


class _UndeterminedError(Exception):
    pass


class _SelfDependencyError(_UndeterminedError):
    pass


def estimate_mass_outside(walk: ModelIR, body: Expr, guard: Expr, low: float, high: float) -> float:
    """Return a lower estimate of the prior probability that `guard` holds and `body` is outside [`low`, `high`].

    The estimate is 0 if `walk` does not determine the probability.
    """
    has_unknowns = body.is_opaque or any(
        site.latent_variable and site.support and _has_unknown_inputs(site) for site in walk.sites
    )
    prior = _PriorDraws(walk, _SCENARIO_COUNT if has_unknowns else 1)
    evaluator = _Evaluator(prior, {}, ())
    try:
        with np.errstate(all="ignore"):
            values = evaluator.evaluate_node(body)
            is_active = evaluator.evaluate_node(guard) != 0 if guard.depends_on_latent else True
    except _UndeterminedError, UnsupportedError, Error, ValueError, RecursionError:
        return 0.0
    is_valid = prior.is_valid.reshape(-1, _DRAW_COUNT)

    def compute_fraction(event: NumpyArray) -> NumpyArray:
        event_counts = ((event & is_active).reshape(-1, _DRAW_COUNT) & is_valid).sum(axis=1)
        return np.asarray(event_counts / np.maximum(is_valid.sum(axis=1), 1))

    is_usable = is_valid.mean(axis=1) > 0.25
    outside_fractions = compute_fraction(~((values >= low) & (values <= high)))[is_usable]
    min_fraction = float(outside_fractions.min()) if 4 * len(outside_fractions) > len(is_usable) else 0.0
    # An unknown covariate times a coefficient of either sign exceeds any bound, unless the covariate is near 0.
    two_sided_fraction = (
        min(
            compute_fraction(values < -math.sqrt(_LARGE_INPUT_VALUE))[0],
            compute_fraction(values > math.sqrt(_LARGE_INPUT_VALUE))[0],
        )
        if body.is_opaque
        else 0.0
    )
    return max(min_fraction, float(two_sided_fraction))


def _has_unknown_inputs(site: SiteNode) -> bool:
    return any(expression.is_opaque for expression in site.inputs) or any(axis.size is None for axis in site.axes)


class _PriorDraws:
    """The prior draws that all subexpressions share."""

    def __init__(self, walk: ModelIR, scenario_count: int) -> None:
        self.sites = {site.latent_variable: site for site in walk.sites if site.kind == "latent"}
        self.rng = np.random.default_rng(0)
        self.scenario_count = scenario_count
        self.is_valid = np.ones(scenario_count * _DRAW_COUNT, bool)
        """For each draw, whether every sampled prior had valid parameters."""
        self.element_draws: dict[Hashable, NumpyArray] = {}
        self.input_draws: dict[Expr, NumpyArray] = {}

    def draw_input(self, node: Expr) -> NumpyArray:
        if node not in self.input_draws:
            values = self.rng.choice(_UNKNOWN_INPUT_VALUES, self.scenario_count)
            values[: len(_UNKNOWN_INPUT_VALUES) + 1] = (_LARGE_INPUT_VALUE, *_UNKNOWN_INPUT_VALUES)[
                : self.scenario_count
            ]
            self.input_draws[node] = np.repeat(values < 1 if node.kind == "bool" else values, _DRAW_COUNT)
        return self.input_draws[node]

    def draw_index(self, node: Index) -> NumpyArray:
        if node.detail.size is None:
            return abs(self.draw_input(node)).astype(int)
        if node not in self.input_draws:
            self.input_draws[node] = self.rng.integers(node.detail.size, size=self.is_valid.size)
        return self.input_draws[node]


class _Evaluator:
    """Evaluates expressions at fixed indices along the bound axes, and at random indices along the others."""

    def __init__(
        self, prior: _PriorDraws, axis_indices: Mapping[Axis, NumpyArray | int], pending_latents: tuple[Latent, ...]
    ) -> None:
        self.prior = prior
        self.axis_indices = axis_indices
        self.pending_latents = pending_latents
        self._values: dict[Expr, NumpyArray] = {}

    def evaluate_node(self, node: Expr) -> NumpyArray:
        if node not in self._values:
            self._values[node] = np.broadcast_to(self._compute_node(node), self.prior.is_valid.shape)
        return self._values[node]

    def _bind_indices(self, axes: tuple[Axis, ...], indices: Iterable[NumpyArray | int]) -> _Evaluator:
        return _Evaluator(
            self.prior, {**self.axis_indices, **dict(zip(axes, indices, strict=True))}, self.pending_latents
        )

    def _compute_node(self, node: Expr) -> ArrayLike:
        if node.is_opaque and not node.depends_on_latent and (not isinstance(node, Apply) or node.kind == "bool"):
            values = self.prior.draw_input(node)
            is_large_scenario = np.arange(values.size) < _DRAW_COUNT
            return (
                np.where(is_large_scenario, math.nan, values)
                if self.pending_latents and node.kind != "bool"
                else values
            )
        match node:
            case Const():
                return node.detail
            case Index():
                return (
                    self.axis_indices[node.detail] if node.detail in self.axis_indices else self.prior.draw_index(node)
                )
            case Apply() if node.detail is op.where:
                return self._evaluate_conditional(*node.args)
            case Apply():
                return np.asarray(node.detail.compute(*map(self.evaluate_node, node.args)))
            case Gather(array=Data() as data):
                return np.asarray(data.values[tuple(map(self.evaluate_node, node.indices))])
            case Gather(array=MaterializedArray() as table):
                return self._bind_indices(table.detail, map(self.evaluate_node, node.indices)).evaluate_node(
                    table.args[0]
                )
            case Gather(array=Latent() as latent):
                return self._draw_element(latent, [self.evaluate_node(index) for index in node.indices])
            case Reduce(detail=("sum", reduced_axes)) if count_elements(reduced_axes) <= _MAX_TERM_COUNT:
                axes = tuple(sorted(reduced_axes, key=lambda axis: axis.serial))
                return sum(
                    self._bind_indices(axes, indices).evaluate_node(node.args[0])
                    for indices in itertools.product(*(range(len(axis)) for axis in axes))
                )
            case OpaqueExpr(detail=label) if label in _ELEMENT_PRESERVING_OPERATIONS:
                return self.evaluate_node(node.args[0])
            case (
                OpaqueExpr(detail="sum", args=(Apply(detail=op.multiply, args=(left, right)), *_))
                | OpaqueExpr(detail="matmul" | "dot", args=(left, right))
            ) if left.depends_on_latent != right.depends_on_latent:
                return self.evaluate_node(left) * self.evaluate_node(right)  # One term approximates the whole sum.
        raise _UndeterminedError

    def _evaluate_conditional(self, condition: Expr, *branches: Expr) -> NumpyArray:
        """Select between `branches` by `condition`. A Markov chain uses its initial step: the non-recursive branch."""
        values = []
        for branch in branches:
            try:
                values.append(self.evaluate_node(branch))
            except _SelfDependencyError:
                if branch is branches[-1] and not values:
                    raise
        return np.where(self.evaluate_node(condition), *values) if len(values) == 2 else values[0]

    def _draw_element(self, latent: Latent, indices: list[NumpyArray]) -> NumpyArray:
        site = self.prior.sites.get(latent)
        prior = self.prior
        if latent in self.pending_latents:
            raise _SelfDependencyError
        if site is None or site.has_custom_transform or site.is_masked or len(prior.element_draws) > _MAX_ELEMENT_COUNT:
            raise _UndeterminedError
        event_shape = _get_event_shape(site)
        batch_indices = indices[: len(indices) - len(event_shape)]
        event_indices = indices[len(indices) - len(event_shape) :]
        if (key := (latent, *(index.tobytes() for index in batch_indices))) not in prior.element_draws:
            evaluator = _Evaluator(
                prior, dict(zip(site.axes, batch_indices, strict=False)), (*self.pending_latents, latent)
            )
            distribution = evaluator._evaluate_distribution(site.dist, batch_indices[latent.loop_ndim :])
            for requirement in distribution.iter_requirements():
                prior.is_valid &= requirement.is_satisfied
            prior.element_draws[key] = np.zeros(prior.is_valid.shape + event_shape, DTYPES[latent.kind])
            prior.element_draws[key][prior.is_valid] = _draw_samples(
                _filter_draws(distribution, prior.is_valid), prior.rng, int(prior.is_valid.sum())
            )
        return np.asarray(prior.element_draws[key][np.arange(prior.is_valid.size), *event_indices])

    def _evaluate_distribution(self, distribution: object, indices: list[NumpyArray]) -> Distribution:
        """Return a copy of `distribution` for the element at `indices`.

        Each parameter has one value for each draw, unless it is a known vector.
        """
        if not isinstance(distribution, Distribution) or isinstance(distribution, Ordered | MixtureSameFamily):
            raise _UndeterminedError
        clone = copy.copy(distribution)
        for name, value in distribution.arguments.items():
            if isinstance(value, Distribution):
                setattr(clone, name, self._evaluate_distribution(value, indices))
            elif name in _get_scalar_parameter_names(distribution):
                # An unknown scale only widens a prior. Any other unknown parameter can shift it arbitrarily.
                if name != "scale" and any(
                    isinstance(node, OpaqueExpr) and not node.depends_on_latent for node in _find_value_nodes(value)
                ):
                    raise _UndeterminedError
                setattr(clone, name, self._evaluate_element(value, indices) * 1.0)
            elif name in distribution.declared_parameters:
                if (
                    not (tensor := as_tensor(value)).is_known
                    or tensor.ndim != distribution.declared_parameters[name].event_ndim
                ):
                    raise _UndeterminedError
                setattr(clone, name, tensor.compute_value())
        return clone

    def _evaluate_element(self, value: ParameterValue, indices: list[NumpyArray]) -> NumpyArray:
        body = get_expression(value)
        shape = getattr(value, "shape", ())
        if len(shape) > len(indices) and any(axis.is_dimension for axis in body.axes):
            raise _UndeterminedError  # The index of the element is unknown.
        axes = get_dimension_axes(shape)[max(len(shape) - len(indices), 0) :]
        return self._bind_indices(axes, indices[len(indices) - len(axes) :]).evaluate_node(body)


def _get_event_shape(site: SiteNode) -> Shape:
    """Return the shape of the elements of `site` that are drawn jointly."""
    distribution = site.dist
    if not isinstance(distribution, Distribution) or any(
        isinstance(value, OpaqueValue) and name not in _get_scalar_parameter_names(distribution)
        for name, value in distribution.arguments.items()
    ):
        raise _UndeterminedError
    if (event_shape := distribution.event_shape) and (
        isinstance(site.value, OpaqueValue) or math.prod(event_shape) > _MAX_ELEMENT_COUNT
    ):
        raise _UndeterminedError
    return event_shape


def _get_scalar_parameter_names(distribution: Distribution) -> list[str]:
    return [
        name
        for name in distribution.arguments
        if name in distribution.declared_parameters and not distribution.declared_parameters[name].event_ndim
    ]


def _find_value_nodes(value: ParameterValue) -> list[Expr]:
    """Return the nodes of `value`, excluding those that serve only as indices."""
    return traverse_postorder(
        [get_expression(value)], lambda node: node.args[: 1 if get_opaque_label(node) == ITEM else None]
    )


def _filter_draws(distribution: Distribution, mask: NumpyArray) -> Distribution:
    clone = copy.copy(distribution)
    vars(clone).update({name: getattr(distribution, name)[mask] for name in _get_scalar_parameter_names(distribution)})
    vars(clone).update(
        {
            name: _filter_draws(value, mask)
            for name, value in distribution.arguments.items()
            if isinstance(value, Distribution)
        }
    )
    return clone


def _draw_samples(distribution: Distribution, rng: np.random.Generator, count: int) -> NumpyArray:
    if isinstance(distribution, Flat):  # Any distribution that is wide across the support suffices.
        return np.asarray(distribution.support.constrain(rng.normal(0, 10, count))[0])
    return np.asarray(distribution.draw_samples(rng, (count,)))
