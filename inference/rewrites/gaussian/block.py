"""Collapses Gaussian blocks.

Conditional on the other latents, a block is one Gaussian with a sparse precision matrix.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.evaluator import evaluate_data
from ....analyzer.expressions.nodes import Expr, Latent, MaterializedArray, find_latents
from ....analyzer.expressions.tensor import Tensor, UnsupportedError, as_tensor, get_dimension_axes
from ....analyzer.model_ir import SiteNode, iter_expressions
from ....runtime import distributions as dist
from ....runtime import operations as op
from ....runtime.array_types import Operand
from ....runtime.distributions.base import get_trailing_axes
from ...base.events import Event
from ...base.messages import Code
from ...compiler.passes.cost import estimate_numpy_cost
from ..log_joint import (
    ConditionalSampler,
    Decision,
    LogDensityTerm,
    LogJoint,
    build_existence_mask,
    get_latent_dependencies,
    get_unconstrained_axes,
    iter_constraint_terms,
)
from ..noncentering import transform_standard_normal
from .block_selection import get_value_and_mean, is_flat, is_gaussian, select_block_members
from .common_scale import CommonScale, find_common_scale
from .design_matrix import CONSTANT_COLUMN, DesignMatrixBuilder
from .integral import GaussianIntegral
from .residuals import Residuals, build_residuals, extract_amplitude
from .solver import BlockSolver
from .sufficient_statistics import compress_rows
from .symbolic_factorization import FactorizationCostError, collect_sparse_entries, factorize_symbolically

_MIN_PER_POINT_BUDGET_NS = 3e5
_ONE_TIME_BUDGET_NS = 1e10
"""The budgets for a factorization that is repeated at every point, and for one that all points share."""
_SAVED_GRADIENT_COUNT = 40
"""The approximate number of NUTS gradients of the uncollapsed model that one collapsed evaluation replaces."""
_MAX_INVERTED_DIMENSION = 8
_MAX_WHITENED_DIMENSION = 64


class _BlockRejectedError(Exception):
    def __init__(self, sites: Iterable[SiteNode], reason: str) -> None:
        self.reasons = {site.latent_variable: reason for site in sites if site.latent_variable is not None}


def collapse_gaussians(
    joint: LogJoint, blocking_reasons: Mapping[Latent, str], repeat_count: float, noncenter_blocks: bool
) -> LogJoint:
    """Integrate out the Gaussian blocks of `joint`. No site of a block may read a latent in `blocking_reasons`.

    A block that reads a finite latent is solved `repeat_count` times. With `noncenter_blocks`, the members are
    non-centered, which is accurate for any small prior scale but not for any small observation noise.
    """
    excluded = dict(joint.noneliminable_latents)
    while True:
        blocks, reasons = select_block_members(
            joint.remaining_latents, joint.sites, joint.unmodified_sites, excluded, blocking_reasons
        )
        excluded_count = len(excluded)
        for members in blocks:
            try:
                joint = _collapse_block(joint, members, repeat_count, noncenter_blocks)
            except _BlockRejectedError as error:
                excluded |= error.reasons
        if len(excluded) == excluded_count:
            return joint.record_sampled_sites(reasons)


def _collapse_block(
    joint: LogJoint, members: Sequence[SiteNode], repeat_count: float, noncenter_blocks: bool
) -> LogJoint:
    member_sites = {site.latent_variable: site for site in members if site.latent_variable is not None}
    sites = [
        site
        for site in joint.sites
        if is_gaussian(site)
        and any(
            not get_latent_dependencies(expression).isdisjoint(member_sites)
            for expression in get_value_and_mean(site, site.latent_variable in joint.remaining_latents)
        )
    ]
    try:
        with np.errstate(all="ignore"):
            residuals, standardized_latents, member_samplers = _build_block_residuals(
                joint, sites, member_sites, noncenter_blocks
            )
            integral = _build_integral(
                residuals,
                {standardized_latents.get(latent, latent): member for latent, member in member_sites.items()},
                joint,
                repeat_count,
            )
    except (UnsupportedError, RecursionError) as error:
        reason = str(error) if isinstance(error, UnsupportedError) else "a mean in its block is nested too deeply"
        raise _BlockRejectedError(members, reason) from None
    replaced_sites = {*sites, *members}
    terms = [term for term in joint.terms if term.site not in replaced_sites]
    terms += [term for site_residuals in residuals for term in site_residuals.terms]
    terms += integral.build_terms(max(members, key=lambda site: site.serial))
    decision = Decision("collapsed", Event(Code.GAUSSIAN_BLOCK, dimension=integral.dimension))
    return joint.eliminate_sites(members, terms, decision, *member_samplers[::-1], integral.conditional_sampler)


def _build_block_residuals(
    joint: LogJoint, sites: Sequence[SiteNode], members: Mapping[Latent, SiteNode], noncenter_blocks: bool
) -> tuple[list[Residuals], dict[Latent, Latent], list[ConditionalSampler]]:
    """Return the residuals of `sites`, each standardized member's latent u, and the samplers that map u back.

    A high-dimensional correlated vector is always written as loc + L u, since inverting its covariance would lose
    precision. A zero-sum vector is written in its independent unconstrained coordinates u.
    """
    residuals = []
    standardized_latents = {}
    member_samplers = []
    tables: dict[Latent, Expr] = {}
    for site in sites:
        distribution = site.dist
        latent = site.latent_variable
        scale: Operand = 1.0
        is_high_dimensional = (
            isinstance(distribution, dist.MultivariateNormal) and distribution.event_shape[0] > _MAX_INVERTED_DIMENSION
        )
        if isinstance(distribution, dist.MultivariateNormal) and not noncenter_blocks:
            distribution, scale = extract_amplitude(distribution, joint.remaining_latents)
        is_standardized = isinstance(distribution, dist.ZeroSumNormal) or (
            (is_high_dimensional or noncenter_blocks) and _can_standardize(site, members)
        )
        if latent is None or latent not in members or not is_standardized:
            if isinstance(distribution, dist.MultivariateNormal) and _is_costly_to_invert(distribution):
                raise UnsupportedError(f"inverting the matrix of `{site.name}` (line {site.line}) would cost too much")
            residuals.append(build_residuals(site, joint.remaining_latents))
            continue
        assert isinstance(distribution, dist.Normal | dist.MultivariateNormal | dist.ZeroSumNormal)
        axes = get_unconstrained_axes(site)
        standardized_latents[latent] = Latent(latent.name, tuple(map(len, axes)))
        u = Tensor.from_array(standardized_latents[latent], *map(algebra.build_index, site.axes))
        if isinstance(distribution, dist.ZeroSumNormal):
            (x, log_jacobian_terms) = distribution.support.constrain(u)
            scale = np.expand_dims(distribution.scale, get_trailing_axes(len(distribution.event_shape)))
        else:
            x, log_jacobian_terms = (
                (distribution.loc + distribution.scale * u, op.log(distribution.scale))
                if isinstance(distribution, dist.Normal)
                else transform_standard_normal(distribution, u)
            )
        value_axes = (*site.axes, *get_dimension_axes(x.shape))
        terms = [
            LogDensityTerm(site, algebra.where(site.guard, as_tensor(-op.log(scale) - op.LOG_SQRT_2PI).body, 0.0), axes)
        ]
        terms += iter_constraint_terms(
            site, distribution, site.guard, (*site.axes, *get_dimension_axes(distribution.get_scored_shape(x.shape)))
        )
        residuals.append(Residuals(site, u.body, as_tensor(scale).body, site.guard, axes, terms))
        tables[latent] = MaterializedArray(value_axes, algebra.replace_arrays([x.body], tables)[0])
        log_jacobian = algebra.reduce_sum(algebra.where(site.guard, as_tensor(log_jacobian_terms).body, 0.0), axes)
        member_samplers.append(
            ConditionalSampler(
                [latent], [(x.body, value_axes), (log_jacobian, ())], lambda values, *_: ([values[0]], -values[1][0])
            )
        )
    bodies = algebra.replace_arrays([site_residuals.body for site_residuals in residuals], tables)
    return (
        [site_residuals._replace(body=body) for site_residuals, body in zip(residuals, bodies, strict=True)],
        standardized_latents,
        member_samplers,
    )


def _can_standardize(site: SiteNode, members: Mapping[Latent, SiteNode]) -> bool:
    """Whether `site` is loc + L u for an available factor L and a loc that reads only earlier `members`."""
    is_normal = isinstance(site.dist, dist.Normal | dist.MultivariateNormal)
    reads_later_member = any(
        members[latent].serial >= site.serial for latent in find_latents(*site.inputs) if latent in members
    )
    return (
        is_normal
        and site.kind == "latent"
        and not reads_later_member
        and getattr(site.dist, "precision_matrix", None) is None
    )


def _is_costly_to_invert(distribution: dist.MultivariateNormal) -> bool:
    return distribution.event_shape[0] > _MAX_WHITENED_DIMENSION and any(
        expression.depends_on_latent for expression in iter_expressions([*distribution.arguments.values()][1:])
    )


def _build_integral(
    residuals: Sequence[Residuals], members: Mapping[Latent, SiteNode], joint: LogJoint, repeat_count: float
) -> GaussianIntegral:
    """The keys of `members` are the latents that `residuals` read."""
    existence_masks = {
        latent: evaluate_data(build_existence_mask(site), get_unconstrained_axes(site))
        for latent, site in members.items()
    }
    unit_scaling = CommonScale(as_tensor(np.ones(1)), residuals, [algebra.ZERO] * len(residuals))
    for scaling in filter(None, [find_common_scale(residuals, joint.remaining_latents), unit_scaling]):
        builder = DesignMatrixBuilder(existence_masks)
        rows = [
            compressed_rows
            for pair in zip(*scaling[1:], strict=True)
            for compressed_rows in compress_rows(builder.build_rows(*pair))
        ]
        entries = collect_sparse_entries([*rows, *builder.constraints])
        is_variable = entries.variables != CONSTANT_COLUMN
        groups = np.zeros(builder.size, np.int64)
        groups[entries.variables[is_variable]] = entries.groups[entries.rows[is_variable]]
        are_groups_disjoint = (
            groups[entries.variables[is_variable]] == entries.groups[entries.rows[is_variable]]
        ).all()
        if are_groups_disjoint and (not builder.multiplier_pairs or scaling.precisions.size == 1):
            break
    factors = builder.factors.build_vector()
    flat_sites = {latent: site for latent, site in members.items() if is_flat(site)}
    if flat_sites and any(latent.kind == "int" for latent in get_latent_dependencies(factors)):
        raise _BlockRejectedError(
            flat_sites.values(), "under some value of a discrete latent, its flat prior might have no finite integral"
        )
    member_latents = {site.latent_variable for site in members.values()}
    original_cost_ns = sum(
        estimate_numpy_cost(term.body)
        for term in joint.terms
        if not get_latent_dependencies(term.body).isdisjoint(member_latents)
    )
    budget_ns = _compute_budget_ns(
        factors, min(3 * len(entries.data) + estimate_numpy_cost(factors), 3 * original_cost_ns), repeat_count
    )
    try:
        layout = factorize_symbolically(
            entries,
            builder.size,
            scaling.precisions.size * (scaling is not unit_scaling),
            builder.multiplier_pairs,
            budget_ns,
        )
    except FactorizationCostError as error:
        offending_sites = [
            site for latent, site in members.items() if (builder.variable_indices[latent] == error.args[0]).any()
        ]
        raise _BlockRejectedError(
            offending_sites or members.values(), "solving its block would be slower than sampling it"
        ) from None
    observation_row_count = sum(len(row_set.weights) for row_set in rows)
    return GaussianIntegral(
        BlockSolver(layout, scaling.precisions.size),
        factors,
        scaling.precisions,
        groups,
        builder.variable_indices,
        (np.arange(len(entries.weights)) < observation_row_count).astype(float) if builder.multiplier_pairs else None,
        np.unique(entries.weights[:observation_row_count]),
        list(flat_sites),
        np.sqrt(np.bincount(entries.variables[is_variable], entries.data[is_variable] ** 2, builder.size)),
    )


def _compute_budget_ns(factors: Expr, gradient_cost_ns: float, repeat_count: float) -> float:
    """Return the largest cost of one factorization at which collapsing is no slower than sampling.

    `gradient_cost_ns` is the cost of one gradient of the uncollapsed density.
    """
    kinds = {latent.kind for latent in get_latent_dependencies(factors)}
    if "float" not in kinds:
        return _ONE_TIME_BUDGET_NS / (repeat_count if kinds else 1)
    if "int" in kinds and repeat_count > 1:  # summing alone leaves a density that is cheap, and seldom hard to sample
        return _MIN_PER_POINT_BUDGET_NS / 6 / repeat_count
    return max(_MIN_PER_POINT_BUDGET_NS, _SAVED_GRADIENT_COUNT * gradient_cost_ns)
