"""The log density of a model, as an expression of unconstrained parameters."""

import graphlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.evaluator import Evaluator, evaluate_data
from ...analyzer.expressions.nodes import (
    Array,
    Expr,
    Latent,
    MaterializedArray,
    Search,
    find_latents,
    traverse_postorder,
)
from ...analyzer.expressions.tensor import Tensor, UnsupportedError, as_tensor, get_dimension_axes
from ...analyzer.model_ir import SiteNode
from ...analyzer.walker.abstract_values import map_expressions
from ...runtime import operations as op
from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution
from ...runtime.errors import Error, Location
from ...runtime.operations import Shape
from ..base.compilability import check_sampleable_support
from ..base.errors import CompilationError
from ..base.program_cache import Memo
from ..compiler.passes.gradient import build_gradient
from ..compiler.passes.simplify import fold_constants, simplify_expressions
from ..compiler.passes.stable_logs import LogRewriter
from ..rewrites.barren_nodes import iter_symbolic_parameters, substitute_parameters
from ..rewrites.log_joint import (
    ConditionalSampler,
    LogJoint,
    build_existence_mask,
    build_pointwise_log_prob,
    get_imputed_value,
    get_placeholder_value,
    get_unconstrained_axes,
)
from ..rewrites.markov_blankets import MAX_DISCRETE_VALUE, DiscreteUpdatePlan, build_discrete_update_plan
from ..rewrites.noncentering import CenteringWeights, build_value_recurrence, from_noncentered
from ..rewrites.row_deduplication import deduplicate_rows

MAX_NODE_COUNT = 20_000


@dataclass(frozen=True, eq=False)
class DensityVariable:
    """The unconstrained parameters of one site. The flattened `latent_variable` is the slice [`start`, `stop`) of a
    point.
    """

    site: SiteNode
    latent_variable: Latent
    start: int
    presence_mask: NumpyArray
    """The mask of the elements that are parameters: those that no guard excludes and that are not observed."""
    centering: NumpyArray | None

    @property
    def shape(self) -> Shape:
        return tuple(size or 0 for size in self.latent_variable.shape)

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class DensityTerm:
    """One site's contribution to the log density. A fault term is NaN where reference execution would raise."""

    name: str
    location: Location
    value: Expr
    is_fault: bool = False


@dataclass(frozen=True, eq=False)
class Density:
    joint: LogJoint
    variables: tuple[DensityVariable, ...]
    """The continuous variables, followed by the discrete ones."""
    terms: tuple[DensityTerm, ...]
    log_jacobian: Expr
    """The contribution to `terms` of the change of variables."""
    recorded_sites: tuple[SiteNode, ...]
    """The sites stored in a draw, as expressions of the unconstrained parameters and the eliminated latents."""
    conditional_samplers: tuple[ConditionalSampler, ...]
    """The samplers of the eliminated latents, in sampling order, with inputs in the same terms as `recorded_sites`."""
    discrete_updates: DiscreteUpdatePlan | None
    inactive_log_prior: Expr
    """The log prior of the latents that are sampled although their branch is inactive."""
    memo: Memo = field(default_factory=Memo, init=False)
    """Caches the values that are derived from this density alone."""

    @property
    def continuous_size(self) -> int:
        """The number of continuous dimensions."""
        return self.size - (len(self.discrete_updates.colors) if self.discrete_updates else 0)

    @property
    def size(self) -> int:
        return self.variables[-1].stop if self.variables else 0

    @property
    def centering(self) -> CenteringWeights:
        return {variable.site: variable.centering for variable in self.variables if variable.centering is not None}

    @cached_property
    def total(self) -> Expr:
        return reduce(algebra.add, (term.value for term in self.terms), algebra.as_expression(0.0))

    @cached_property
    def gradient(self) -> list[Expr]:
        """One array for each variable. For a discrete variable it is the log density of its Markov blanket."""
        blankets = self.discrete_updates.blankets if self.discrete_updates else []
        return [
            *build_gradient(self.total, self.latent_variables[: len(self.latent_variables) - len(blankets)]),
            *blankets,
        ]

    def get_site_name(self, index: int) -> str:
        """Return the name of the site to which coordinate `index` of a point belongs."""
        return next(variable.site.name for variable in self.variables if index < variable.stop)

    def split_points(self, points: NumpyArray) -> list[NumpyArray]:
        return [
            points[:, variable.start : variable.stop].reshape(len(points), *variable.latent_variable.shape)
            for variable in self.variables
        ]

    @cached_property
    def _sites_by_serial(self) -> dict[int, SiteNode]:
        return {site.serial: site for site in self.recorded_sites}

    def evaluate_distribution(
        self, variable: DensityVariable, points: NumpyArray, rng: np.random.Generator | None = None
    ) -> Distribution:
        """Return the distribution of `variable`, with concrete parameters of shape (point, *loop sizes, ...).

        Eliminated latents that it depends on get placeholder values; with `rng`, discrete ones cycle through their
        support.
        """
        site = self._sites_by_serial[variable.site.serial]
        assert isinstance(site.dist, Distribution)
        inputs = list(iter_symbolic_parameters(site, site.dist))
        eliminated_latents = [
            latent for latent in find_latents(*(body for body, _ in inputs)) if latent not in self.latent_variables
        ]
        latent_values = [
            *self.split_points(points),
            *(_draw_placeholder_values(latent, len(points), rng) for latent in eliminated_latents),
        ]
        return substitute_parameters(
            site.dist,
            iter(Evaluator(inputs, [*self.latent_variables, *eliminated_latents])(latent_values, len(points))),
        )

    def evaluate_site_value(self, variable: DensityVariable, points: NumpyArray) -> NumpyArray:
        site = self._sites_by_serial[variable.site.serial]
        return Evaluator([(site.value.body, get_unconstrained_axes(site))], self.latent_variables)(
            self.split_points(points), len(points)
        )[0]

    @property
    def latent_variables(self) -> list[Latent]:
        return [variable.latent_variable for variable in self.variables]


def build_density(
    joint: LogJoint,
    centering: CenteringWeights | None = None,
    *,
    allow_deduplication: bool = True,
    constrained_space: bool = False,
) -> Density:
    """Build the density of `joint`.

    With `constrained_space`, a point holds the constrained values of the latents, in the order of `joint.free`.
    """
    model_ir = joint.walk
    variables: list[DensityVariable] = []
    values: dict[Latent, Array] = {}
    totals: dict[SiteNode, Expr] = {}
    log_jacobian = algebra.as_expression(0.0)
    for latent, site in sorted(
        joint.remaining_latents.items(), key=lambda pair: pair[0].kind != "float" and not constrained_space
    ):
        if constrained_space:
            variable, values[latent] = _build_constrained_variable(site, latent, variables[-1].stop if variables else 0)
            variables.append(variable)
            continue
        check_sampleable_support(site)
        try:
            variables.append(_build_variable(site, variables[-1].stop if variables else 0, (centering or {}).get(site)))
            values[latent], site_log_jacobian, totals[site] = _constrain_variable(variables[-1], latent)
            log_jacobian = algebra.add(log_jacobian, site_log_jacobian)
        except (UnsupportedError, Error) as error:
            raise CompilationError(f"the density of `{site.name}` has no expression: {error}", site.location) from None
    substitute = _build_substitution(values, joint.remaining_latents)
    log_jacobian = substitute(log_jacobian)
    rewriter = LogRewriter(model_ir.sites)

    def compile_bodies(bodies: Sequence[Expr]) -> list[Expr]:
        return simplify_expressions([substitute(body) for body in rewriter.rewrite_logs(bodies)])

    for site, body, axes, role in joint.terms:
        if role != "formula" or site not in (centering or ()):
            totals[site] = algebra.add(totals.get(site, 0.0), algebra.reduce_sum(body, axes))
    terms = [
        DensityTerm(
            f"line {fault.location.line}",
            fault.location,
            algebra.where(_reduce_any(fault.condition), math.nan, 0.0),
            True,
        )
        for fault in joint.faults
    ]
    terms += [
        DensityTerm(site.name, site.location, totals[site]) for site in sorted(totals, key=lambda site: site.serial)
    ]
    bodies = compile_bodies([term.value for term in terms])
    bodies = fold_constants(deduplicate_rows(bodies)) if allow_deduplication else bodies
    terms = [
        replace(term, value=body) for term, body in zip(terms, bodies, strict=True) if not algebra.is_const(body, 0)
    ]
    check_compilable_expressions([term.value for term in terms], model_ir.location)
    samplers = []
    for sampler in reversed(joint.conditional_samplers):
        inputs = compile_bodies([body for body, _ in sampler.inputs])
        samplers.append(
            sampler._replace(inputs=[(body, axes) for body, (_, axes) in zip(inputs, sampler.inputs, strict=True)])
        )
    recorded_sites = [
        _substitute_site(replace(site, guard=joint.hoisted_guards.get(site, site.guard)), substitute)
        for site in model_ir.sites
        if site.latent_variable in joint.remaining_latents or site in joint.decisions or site.kind == "deterministic"
    ]
    shapes = [variable.shape for variable in variables if variable.site.support.is_discrete]  # type: ignore[union-attr]
    if discrete_updates := None if constrained_space else build_discrete_update_plan(joint, shapes):
        discrete_updates = discrete_updates._replace(blankets=compile_bodies(discrete_updates.blankets))
    return Density(
        joint,
        tuple(variables),
        tuple(terms),
        log_jacobian,
        tuple(recorded_sites),
        tuple(samplers),
        discrete_updates,
        substitute(_build_inactive_log_prior(joint)),
    )


def _build_inactive_log_prior(joint: LogJoint) -> Expr:
    total = algebra.as_expression(0.0)
    for site, guard in joint.hoisted_guards.items():
        body, axes = build_pointwise_log_prob(site)
        total = algebra.add(total, algebra.reduce_sum(algebra.where(guard, 0.0, body), axes))
    return total


def _draw_placeholder_values(latent: Latent, point_count: int, rng: np.random.Generator | None) -> NumpyArray:
    """Return `point_count` values of `latent`: placeholders, or labels if `rng` is given and the support is finite.

    Each even point has one label in all elements, and those labels cycle through the support. Odd points are random.
    """
    shape = (point_count, *(size or 0 for size in latent.shape))
    if rng is None or not math.isfinite(cardinality := latent.bounds[1] - latent.bounds[0] + 1):
        return np.full(shape, get_placeholder_value(latent))
    labels = rng.integers(int(cardinality), size=shape)
    labels[::2] = (rng.integers(int(cardinality)) + np.arange(len(labels[::2]))).reshape(
        -1, *[1] * len(latent.shape)
    ) % cardinality
    return labels + int(latent.bounds[0])


def _substitute_site(site: SiteNode, substitute: Callable[[Expr], Expr]) -> SiteNode:
    distribution, value = (
        map_expressions(field_value, substitute) for field_value in (site.dist, get_imputed_value(site))
    )
    return replace(site, dist=distribution, guard=substitute(site.guard), value=value)


def check_compilable_expressions(bodies: Sequence[Expr], location: Location) -> None:
    nodes = traverse_postorder(bodies)
    if len(nodes) > MAX_NODE_COUNT:
        raise CompilationError(f"its density has more than {MAX_NODE_COUNT} operations after unrolling", location)
    if any(isinstance(node, Search) for node in nodes):
        raise CompilationError("it writes to an array at indices that depend on a latent", location)


def _build_variable(site: SiteNode, start: int, centering: NumpyArray | None) -> DensityVariable:
    presence_mask = evaluate_data(build_existence_mask(site), get_unconstrained_axes(site))
    shape = presence_mask.shape if presence_mask.all() else (int(presence_mask.sum()),)
    return DensityVariable(site, Latent(site.name, shape), start, presence_mask, centering)


def _build_constrained_variable(site: SiteNode, latent: Latent, start: int) -> tuple[DensityVariable, Array]:
    assert isinstance(site.value, Tensor)
    is_active = evaluate_data(site.guard, site.axes)
    value_axes = get_dimension_axes(site.value.shape)
    variable = DensityVariable(
        site, Latent(site.name, (int(is_active.sum()), *site.value.shape)), start, is_active, None
    )
    flat_indices = np.maximum(np.cumsum(is_active).reshape(is_active.shape) - 1, 0)
    indices = [*map(algebra.build_index, site.axes)]
    row = (
        algebra.ravel_index(indices, is_active.shape)
        if is_active.all()
        else as_tensor(flat_indices).get_element(indices)
    )
    value = algebra.read_element(variable.latent_variable, [row, *map(algebra.build_index, value_axes)])
    value = algebra.cast_expression(algebra.apply_operation(op.rint, value), "int") if latent.kind == "int" else value
    return variable, MaterializedArray((*site.axes, *value_axes), value)


def _constrain_variable(variable: DensityVariable, latent: Latent) -> tuple[Array, Expr, Expr]:
    """Return the site's constrained values, the log Jacobian of the transform, and the term to add to the density.

    That term is the log Jacobian or, for a non-centered site, its entire log prior.
    """
    site = variable.site
    axes = get_unconstrained_axes(variable.site)
    assert isinstance(site.dist, Distribution) and isinstance(site.value, Tensor)
    indices = [algebra.build_index(axis) for axis in axes]
    if not variable.presence_mask.all():
        flat_indices = np.maximum(np.cumsum(variable.presence_mask).reshape(variable.presence_mask.shape) - 1, 0)
        indices = [as_tensor(flat_indices).get_element(indices)]
    unconstrained = Tensor(
        site.dist.support.get_unconstrained_shape(site.value.shape),
        algebra.read_element(variable.latent_variable, indices),
    )
    table_axes = (*site.axes, *get_dimension_axes(site.value.shape))
    if latent.kind == "int":  # clamp to the bounds from which indices were proved in range
        low, high = (int(np.clip(bound, -MAX_DISCRETE_VALUE, MAX_DISCRETE_VALUE)) for bound in latent.bounds)
        return (
            MaterializedArray(table_axes, op.minimum(op.maximum(unconstrained.as_kind("int"), low), high).body),
            algebra.as_expression(0.0),
            algebra.as_expression(0.0),
        )
    if variable.centering is not None:
        reparameterized = from_noncentered(site, unconstrained, variable.centering, variable.start)
        value, terms = map(as_tensor, site.dist.support.constrain(reparameterized.value))
        totals = (
            algebra.reduce_sum(as_tensor(log_terms).body, axes)
            for log_terms in (terms + reparameterized.log_jacobian, reparameterized.log_density)
        )
        return build_value_recurrence(site, value.body), next(totals), next(totals)
    value, terms = map(as_tensor, site.dist.support.constrain(unconstrained))
    if not site.dist.support.event_ndim:
        terms = op.where(Tensor(unconstrained.shape, build_existence_mask(site)), terms, 0.0)
    elif site.missing_mask is not None:
        raise UnsupportedError("missing values of this family")
    log_jacobian = algebra.reduce_sum(
        algebra.where(site.guard, terms.body, 0.0), (*site.axes, *get_dimension_axes(terms.shape))
    )
    return MaterializedArray(table_axes, value.body), log_jacobian, log_jacobian


def _build_substitution(values: Mapping[Latent, Array], sites: Mapping[Latent, SiteNode]) -> Callable[[Expr], Expr]:
    """Return a function that replaces latents by `values`.

    They are resolved in topological order, since the bounds of one site may depend on other sites.
    """
    dependencies = {
        latent: [other for other in find_latents(table) if other in values] for latent, table in values.items()
    }
    cache: dict[Expr, Expr] = {}

    def substitute(body: Expr) -> Expr:
        return algebra.rewrite_expressions([body], lambda *_: None, lambda node: node.depends_on_latent, cache=cache)[0]

    try:
        for latent in graphlib.TopologicalSorter(dependencies).static_order():
            cache[latent] = substitute(values[latent])
    except graphlib.CycleError as error:
        site = sites[error.args[1][0]]
        raise CompilationError(
            f"the bounds of `{site.name}` read its own earlier values", site.location, unrolling_helps=True
        ) from None
    return substitute


def _reduce_any(condition: Expr) -> Expr:
    return algebra.less(0, algebra.reduce_sum(condition, condition.axes))
