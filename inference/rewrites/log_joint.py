"""The log joint density as a sum of terms, each of which belongs to a site.

Rewrites eliminate latents from it in turn.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.evaluator import evaluate_data, sort_axes
from ...analyzer.expressions.nodes import Axis, Expr, Latent, MaterializedArray, count_elements, find_latents
from ...analyzer.expressions.tensor import OpaqueValue, Tensor, UnsupportedError, as_tensor, get_dimension_axes
from ...analyzer.model_ir import ModelIR, RaiseCondition, SiteNode, iter_expressions
from ...analyzer.walker.propagation import build_missing_mask
from ...runtime import operations as op
from ...runtime import supports
from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution
from ...runtime.distributions.base import ParameterRequirement, get_trailing_axes
from ...runtime.errors import Error
from ...runtime.execution import has_partially_missing_event
from ..base.compilability import check_integer_overflow, check_static_support, check_unsupported_constructs
from ..base.errors import CompilationError
from ..base.events import Event
from ..compiler.passes.simplify import simplify_expressions

UNBOUNDED_DOMAINS = (supports.real, supports.extended)
ExpressionOverAxes = tuple[Expr, Sequence[Axis]]
"""An expression, and the axes over which it is evaluated."""


class LogDensityTerm(NamedTuple):
    """`body`, summed over `axes`."""

    site: SiteNode
    body: Expr
    axes: Sequence[Axis]
    role: Literal["formula", "requirement", "rewritten"] = "rewritten"


class ConditionalSampler(NamedTuple):
    """Draws eliminated latents, conditional on those that were eliminated later or remain in the density."""

    latents: Sequence[Latent]
    inputs: Sequence[ExpressionOverAxes]
    draw: Callable[[Sequence[NumpyArray], int, np.random.Generator], tuple[list[NumpyArray], float]]
    """Maps (values of `inputs`, point count, generator) to each latent's draws and the first draw's log density."""
    exceeds_truncation: Callable[[list[NumpyArray]], bool] | None = None
    """For a truncated support: whether the omitted values have non-negligible mass at these values of `inputs`."""


class Decision(NamedTuple):
    """The treatment of one latent site, and the reason for it."""

    treatment: Literal["collapsed", "summed", "sampled"]
    reason: Event
    """Without sites, so that equal decisions compare equal."""
    is_undetermined: bool = False
    """Whether `treatment` is only a guess from the source, because the data decide whether the site is conjugate."""


@dataclass(frozen=True, eq=False)
class LogJoint:
    walk: ModelIR
    remaining_latents: Mapping[Latent, SiteNode]
    """The latents that are not eliminated, and the observed sites whose missing values are read."""
    terms: Sequence[LogDensityTerm]
    faults: Sequence[RaiseCondition]
    conditional_samplers: Sequence[ConditionalSampler] = ()
    """In order of elimination."""
    decisions: Mapping[SiteNode, Decision] = field(default_factory=dict)
    events: Sequence[Event] = ()
    """The events of rewrites that eliminate no latent."""
    hoisted_guards: Mapping[SiteNode, Expr] = field(default_factory=dict)
    """The original guard of each latent that was hoisted out of a branch."""

    @cached_property
    def sites(self) -> list[SiteNode]:
        """The sites that still have a term in the density, in execution order."""
        return sorted({term.site for term in self.terms}, key=lambda site: site.serial)

    @cached_property
    def unmodified_sites(self) -> set[SiteNode]:
        """The sites whose density no rewrite has modified."""
        return {term.site for term in self.terms if term.role == "formula"}

    @property
    def noneliminable_latents(self) -> dict[Latent, str]:
        return find_noneliminable_latents(self.faults, self.sites)

    def eliminate_sites(
        self,
        sites: Iterable[SiteNode],
        terms: Sequence[LogDensityTerm],
        decision: Decision,
        *conditional_samplers: ConditionalSampler,
    ) -> LogJoint:
        eliminated = dict.fromkeys(sites, decision)
        return replace(
            self,
            remaining_latents={
                latent: site for latent, site in self.remaining_latents.items() if site not in eliminated
            },
            terms=terms,
            conditional_samplers=(*self.conditional_samplers, *conditional_samplers),
            decisions={**self.decisions, **eliminated},
        )

    def record_sampled_sites(self, reasons: Mapping[SiteNode, Event]) -> LogJoint:
        sampled_decisions = {site: Decision("sampled", reason) for site, reason in reasons.items()}
        return replace(self, decisions={**self.decisions, **sampled_decisions})


def get_latent_dependencies(body: Expr) -> frozenset[Latent]:
    """Return the latents that `body` reads. The result is cached on the node, since every rewrite needs it."""
    if "reads" not in vars(body):
        vars(body)["reads"] = frozenset(find_latents(body))
    return vars(body)["reads"]  # type: ignore[no-any-return]


def get_placeholder_value(latent: Latent) -> float:
    """Return a valid value for the elements of `latent` that are never used."""
    return 0.5 if latent.kind == "float" else int(np.clip(0, *latent.bounds))


def simplify_with_supports(body: Expr, latents: Mapping[Latent, SiteNode]) -> Expr:
    """Simplify `body` with the constant support bounds of `latents`.

    The result is valid only for proofs about `body`.
    """
    if body.is_opaque or body.free_loop_states or count_elements(body.axes) == math.inf:
        return body
    constrained_latents = {}
    for latent in get_latent_dependencies(body):
        if (site := latents.get(latent)) is None or not isinstance(site.value, Tensor) or None in latent.shape:
            continue
        if isinstance(site.support, supports.Interval) and not list(
            iter_expressions(list(vars(site.support).values()))
        ):
            value = as_tensor(
                site.support.constrain(Tensor.from_array(latent, *map(algebra.build_index, site.axes)))[0]
            )
            constrained_latents[latent] = MaterializedArray(
                (*site.axes, *get_dimension_axes(site.value.shape)), value.body
            )
    return simplify_expressions(algebra.replace_arrays([body], constrained_latents))[0]


def find_possible_faults(walk: ModelIR) -> list[RaiseCondition]:
    """Return the faults of `walk` that the supports do not exclude: `math.sqrt` of a positive latent cannot raise."""
    latents = {
        site.latent_variable: site for site in walk.sites if site.kind == "latent" and site.latent_variable is not None
    }
    return [
        fault
        for fault in walk.raise_conditions
        if simplify_with_supports(fault.condition, latents) is not algebra.FALSE
    ]


def find_noneliminable_latents(faults: Iterable[RaiseCondition], sites: Iterable[SiteNode]) -> dict[Latent, str]:
    """Return the latents that affect the density through a bound or a fault, each with the reason."""
    reasons = {}
    for site in sites:
        bounds = (
            list(vars(site.support).values())
            if site.latent_variable is not None and site.support and site.support.has_bijection
            else []
        )
        for latent in find_latents(*iter_expressions(bounds)):
            reasons[latent] = f"line {site.line} makes it a bound of `{site.name}`"
    for fault in faults:
        reasons |= dict.fromkeys(
            get_latent_dependencies(fault.condition), f"it decides whether line {fault.location.line} raises an error"
        )
    return reasons


def build_log_joint(walk: ModelIR) -> LogJoint:
    check_unsupported_constructs(walk)
    latents = {
        site.latent_variable: site
        for site in walk.sites
        if site.latent_variable is not None and _has_latent_elements(walk, site)
    }
    terms: list[LogDensityTerm] = []
    for site in latents.values():
        check_static_support(site)
    for site in walk.sites:
        check_integer_overflow(*site.inputs, location=site.location)
        if site.kind == "observed" and site.missing_mask is None and _imputes_in_place(site):
            raise CompilationError(
                f"`{site.name}` imputes its missing values in place", site.location, unrolling_helps=True
            )
        try:
            terms += build_site_terms(site, site.latent_variable in latents) if site.kind != "deterministic" else ()
        except (UnsupportedError, Error) as error:
            raise CompilationError(f"the density of `{site.name}` has no expression: {error}", site.location) from None
    return LogJoint(walk, latents, terms, find_possible_faults(walk))


def _imputes_in_place(site: SiteNode) -> bool:
    """Whether `site` has the form `y[t] = observe(…, y[t])` with missing values.

    The walker reads the value there before it knows which elements the loop has written.
    """
    missing_mask = algebra.logical_and(build_missing_mask(site.value.body), site.guard if site.guard.is_data else True)
    return missing_mask.is_data and bool(evaluate_data(missing_mask, sort_axes(missing_mask.axes)).any())


def _has_latent_elements(walk: ModelIR, site: SiteNode) -> bool:
    if site.kind == "latent" or not walk.is_imputation_unused(site):
        return True
    assert site.missing_mask is not None and isinstance(site.dist, Distribution)
    if not site.missing_mask.body.is_data or not (site.dist.event_shape or site.dist.support.event_ndim):
        return False
    try:
        return has_partially_missing_event(
            site.dist, evaluate_data(site.missing_mask.body, (*site.axes, *get_dimension_axes(site.missing_mask.shape)))
        )
    except Error as error:
        raise CompilationError(str(error), site.location) from None


def get_imputed_value(site: SiteNode) -> Tensor | OpaqueValue:
    """Return the value of `site`, with each missing element replaced by its latent."""
    if site.missing_mask is None or site.latent_variable is None:
        return site.value
    return op.where(  # type: ignore[no-any-return]
        site.missing_mask, Tensor.from_array(site.latent_variable, *map(algebra.build_index, site.axes)), site.value
    )


def get_unconstrained_axes(site: SiteNode) -> tuple[Axis, ...]:
    assert isinstance(site.dist, Distribution) and isinstance(site.value, Tensor)
    return (*site.axes, *get_dimension_axes(site.dist.support.get_unconstrained_shape(site.value.shape)))


def build_existence_mask(site: SiteNode) -> Expr:
    """Return the mask of the elements of the site's latent array that an execution draws."""
    if site.missing_mask is None or not isinstance(site.dist, Distribution):
        return site.guard
    event_axes = get_trailing_axes(site.dist.support.event_ndim)
    return algebra.logical_and(site.guard, as_tensor(np.any(site.missing_mask, axis=event_axes, keepdims=True)).body)


def get_scored_value(site: SiteNode, has_latent_elements: bool) -> tuple[Tensor, Expr]:
    """Return the value that `site` scores, and the mask of the batch elements that contribute to the density."""
    value = get_imputed_value(site) if has_latent_elements else site.value
    scored_mask = site.guard
    assert isinstance(value, Tensor)
    if site.missing_mask is not None and not has_latent_elements:
        assert isinstance(site.dist, Distribution)
        scored_mask = algebra.logical_and(
            scored_mask, as_tensor(~np.any(site.missing_mask, axis=get_trailing_axes(len(site.dist.event_shape)))).body
        )
    return value.as_kind("float"), scored_mask


def build_pointwise_log_prob(site: SiteNode) -> ExpressionOverAxes:
    """Return the log probability of each batch element of `site`, with 0 where it is not scored."""
    assert isinstance(site.dist, Distribution)
    value, scored_mask = get_scored_value(site, False)
    log_prob = as_tensor(site.dist.log_prob(value)).body
    return algebra.where(scored_mask, log_prob, 0.0), (
        *site.axes,
        *get_dimension_axes(site.dist.get_scored_shape(value.shape)),
    )


def build_site_terms(site: SiteNode, has_latent_elements: bool) -> list[LogDensityTerm]:
    distribution = site.dist
    (value, scored_mask) = get_scored_value(site, has_latent_elements)
    if not isinstance(distribution, Distribution):
        return [
            LogDensityTerm(
                site,
                algebra.where(scored_mask, value.body, 0.0),
                (*site.axes, *get_dimension_axes(value.shape)),
                "formula",
            )
        ]
    axes = (*site.axes, *get_dimension_axes(distribution.get_scored_shape(value.shape)))
    with np.errstate(all="ignore"):
        log_density = as_tensor(distribution.log_density(value))
        # A continuous latent lies in its support by construction, unless the family overrides `is_in_support`.
        if (
            site.kind != "latent"
            or distribution.support.is_discrete
            or type(distribution).is_in_support is not Distribution.is_in_support
        ):
            log_density = op.where(distribution.is_in_support(value), log_density, -math.inf)
    return [
        LogDensityTerm(site, algebra.where(scored_mask, log_density.body, 0.0), axes, "formula"),
        *iter_constraint_terms(site, distribution, scored_mask, axes),
    ]


def iter_constraint_terms(
    site: SiteNode, distribution: Distribution, scored_mask: Expr, axes: Sequence[Axis]
) -> Iterator[LogDensityTerm]:
    """Yield terms that are NaN where a parameter is outside its domain.

    Unbounded parameters need none, since a NaN or infinite location already makes the log density non-finite.
    """
    with np.errstate(all="ignore"):
        constraints = [
            requirement
            for requirement in distribution.iter_requirements()
            if requirement.expected_domain not in UNBOUNDED_DOMAINS
        ]
    return (term for requirement in constraints for term in iter_violation_terms(site, requirement, scored_mask, axes))


def iter_violation_terms(
    site: SiteNode, requirement: ParameterRequirement, scored_mask: Expr, axes: Sequence[Axis]
) -> Iterator[LogDensityTerm]:
    is_violated = algebra.logical_and(scored_mask, algebra.logical_not(as_tensor(requirement.is_satisfied).body))
    if is_violated is not algebra.FALSE:
        violation_axes = [axis for axis in axes if axis in is_violated.axes]
        yield LogDensityTerm(site, algebra.where(is_violated, math.nan, 0.0), violation_axes, "requirement")
