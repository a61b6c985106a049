"""Eliminates barren nodes: latents that no other term reads.

They integrate to one, and are drawn from their priors later.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.evaluator import evaluate_data
from ...analyzer.expressions.nodes import DTYPES, Latent, find_latents
from ...analyzer.expressions.tensor import Tensor, as_tensor, get_dimension_axes
from ...analyzer.model_ir import SiteNode
from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution
from ..base.errors import DensityMismatchError
from ..base.events import Event
from ..base.messages import Code
from ..compiler.passes.simplify import is_finite
from .log_joint import (
    UNBOUNDED_DOMAINS,
    ConditionalSampler,
    Decision,
    ExpressionOverAxes,
    LogDensityTerm,
    LogJoint,
    get_latent_dependencies,
    get_placeholder_value,
    iter_violation_terms,
    simplify_with_supports,
)


def eliminate_barren_nodes(joint: LogJoint) -> LogJoint:
    while barren_sites := _find_barren_sites(joint):
        for site in barren_sites:
            assert isinstance(site.dist, Distribution)
            terms = [
                *(term for term in joint.terms if term.site is not site),
                *iter_remaining_constraints(site, joint.remaining_latents),
            ]
            joint = joint.eliminate_sites(
                [site], terms, build_barren_decision(site), build_conditional_sampler(site, site.dist)
            )
    return joint


def iter_remaining_constraints(site: SiteNode, latents: Mapping[Latent, SiteNode]) -> Iterator[LogDensityTerm]:
    """Yield the constraint terms that remain after `site` is eliminated.

    A parameter that can leave its domain, or be NaN, still excludes some values of the `latents` that it reads.
    """
    assert isinstance(site.dist, Distribution) and isinstance(site.value, Tensor)
    axes = (*site.axes, *get_dimension_axes(site.dist.get_scored_shape(site.value.shape)))
    with np.errstate(all="ignore"):
        constraints = list(site.dist.iter_requirements())
    for requirement in constraints:
        if requirement.expected_domain not in UNBOUNDED_DOMAINS or not is_finite(
            simplify_with_supports(as_tensor(requirement.value).body, latents)
        ):
            terms = iter_violation_terms(site, requirement, site.guard, axes)
            yield from (term for term in terms if not algebra.is_const(simplify_with_supports(term.body, latents), 0))


def build_barren_decision(site: SiteNode) -> Decision:
    reason = Event(Code.DRAWN_FORWARD)
    return Decision("summed" if site.latent_variable and site.latent_variable.kind == "int" else "collapsed", reason)


def _find_barren_sites(joint: LogJoint) -> list[SiteNode]:
    reader_counts = Counter(
        latent
        for term in joint.terms
        for latent in get_latent_dependencies(term.body)
        if latent is not term.site.latent_variable
    ) + Counter(joint.noneliminable_latents.keys())
    return [
        site
        for latent, site in joint.remaining_latents.items()
        if not reader_counts[latent] and can_sample_forward(site)
    ]


def can_sample_forward(site: SiteNode) -> bool:
    """Whether `site` can be drawn in one call: its prior is proper and does not read its earlier values."""
    is_proper = site.kind == "latent" and isinstance(site.dist, Distribution) and site.dist.is_normalized
    return is_proper and site.latent_variable not in find_latents(*site.inputs)


def iter_symbolic_parameters(
    site: SiteNode, distribution: Distribution, batch_ndim: int | None = None
) -> Iterator[ExpressionOverAxes]:
    """Yield the symbolic parameters of `distribution`, each over the loop, batch and event axes."""
    assert isinstance(site.value, Tensor)
    batch_ndim = site.value.ndim - len(distribution.event_shape) if batch_ndim is None else batch_ndim
    for name, value in distribution.arguments.items():
        if isinstance(value, Distribution):
            yield from iter_symbolic_parameters(site, value, batch_ndim + (name == "component_distribution"))
        elif isinstance(value, Tensor):
            shape = (1,) * (batch_ndim + distribution.declared_parameters[name].event_ndim - value.ndim) + value.shape
            yield value.body, (*site.axes, *get_dimension_axes(shape))


def substitute_parameters(distribution: Distribution, values: Iterator[NumpyArray]) -> Distribution:
    """Copy `distribution` with its symbolic parameters replaced by `values`, in the order of
    `iter_symbolic_parameters`.
    """
    substituted = copy.copy(distribution)
    for name, value in distribution.arguments.items():
        if isinstance(value, Distribution | Tensor):
            setattr(
                substituted, name, next(values) if isinstance(value, Tensor) else substitute_parameters(value, values)
            )
    return substituted


def build_conditional_sampler(site: SiteNode, distribution: Distribution) -> ConditionalSampler:
    """Build a sampler that draws `site` from `distribution`, in the iterations where the site is active."""
    latent = site.latent_variable
    active_mask = evaluate_data(site.guard, site.axes)
    assert latent is not None and isinstance(site.value, Tensor)
    shape = site.value.shape
    batch_shape = shape[: len(shape) - len(distribution.event_shape)]

    def draw_samples(
        values: Sequence[NumpyArray], point_count: int, rng: np.random.Generator
    ) -> tuple[list[NumpyArray], float]:
        conditional = substitute_parameters(distribution, (value[:, active_mask] for value in values))
        try:
            active_samples = conditional.draw_samples(rng, (point_count, int(active_mask.sum()), *batch_shape))
        except (ValueError, OverflowError) as error:
            raise DensityMismatchError(
                f"`{site.name}` cannot be drawn from its conditional distribution: {error}"
            ) from None
        samples = np.full((point_count, *active_mask.shape, *shape), get_placeholder_value(latent), DTYPES[latent.kind])
        samples[:, active_mask] = active_samples
        first_log_density = substitute_parameters(
            distribution, (value[:1, active_mask] for value in values)
        ).log_density(np.asarray(active_samples[:1], float))
        return [samples], float(np.broadcast_to(first_log_density, (1, int(active_mask.sum()), *batch_shape)).sum())

    return ConditionalSampler([latent], list(iter_symbolic_parameters(site, distribution)), draw_samples)
