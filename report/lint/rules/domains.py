"""Warnings about the domains and shapes of distribution arguments."""

import math
from collections.abc import Iterator

from ....analyzer.affine_forms import is_site_element
from ....analyzer.defects.defect import Defect, Parameter, format_relative_location, get_family_name, iter_parameters
from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Expr, find_latents, traverse_postorder
from ....analyzer.expressions.tensor import Tensor, get_dimension_axes, get_expression
from ....analyzer.interval_analysis import IntervalAnalysis
from ....analyzer.model_ir import ModelIR, SiteNode, is_opaque
from ....runtime.distributions import Distribution, Flat, Uniform
from ....runtime.errors import Error
from ....runtime.supports import Simplex
from ..prior_mass import MIN_REPORTED_PRIOR_MASS, estimate_mass_outside
from .registry import register_rule


@register_rule("parameter-may-leave-domain", "warning")
def check_parameter_may_leave_domain(walk: ModelIR) -> Iterator[Defect]:
    """A parameter that is outside its domain with prior probability of 0.5% or more, such as a Normal as a scale.

    The density is zero there, and samplers diverge at the boundary. A linear predictor used as a rate is another
    example. The rule does not flag a smaller probability, as for `Normal(10, 0.1)`, or one that depends on an unknown
    input. The exception is a coefficient of either sign on an unknown covariate, which is assumed to be large enough to
    violate the domain.

    ```py
    @model
    def hires(temperature, count):
        intercept = sample("intercept", dist.Normal(3, 2))
        beta = sample("beta", dist.Normal(0, 1))
        observe("count", dist.Poisson(intercept + beta * temperature), count)  # flagged
    ```

    ```py
    @model
    def hires(temperature, count):
        intercept = sample("intercept", dist.Normal(1, 1))
        beta = sample("beta", dist.Normal(0, 1))
        observe("count", dist.Poisson(np.exp(intercept + beta * temperature)), count)
    ```
    """
    ranges = IntervalAnalysis(walk)
    sites = {site.latent_variable: site for site in walk.sites}
    # A factor that compares a latent may implement a constraint on it.
    factor_nodes = traverse_postorder(
        expression for site in walk.sites if site.kind == "factor" for expression in (site.value.body, site.guard)
    )
    constrained_latents = set(find_latents(*(node for node in factor_nodes if node.kind == "bool")))
    for site in walk.sites:
        for parameter in () if site.is_masked else iter_parameters(site):
            body, (low, high), violation = _get_domain_constraint(parameter, ranges)
            latents = [sites[latent] for latent in find_latents(body) if latent in sites]
            if not latents or not constrained_latents.isdisjoint(
                latent_site.latent_variable for latent_site in latents
            ):
                continue
            min_value, max_value = ranges.get_bounds(body)
            if (min_value < low or max_value > high) and estimate_mass_outside(
                walk, body, site.guard, low, high
            ) >= MIN_REPORTED_PRIOR_MASS:
                cause = min(latents, key=lambda latent_site: ranges.get_support_bounds(latent_site.support)[0] >= low)
                yield Defect(
                    site,
                    f"the {parameter.library_name} of `{site.name}` can be {violation}",
                    _suggest_fix(parameter, body, cause, high),
                    f"`{cause.name}` has a {get_family_name(cause)} prior, {format_relative_location(cause, site)}",
                    parameter.source_text,
                )
                break


def _get_domain_constraint(parameter: Parameter, ranges: IntervalAnalysis) -> tuple[Expr, tuple[float, float], str]:
    """Return an expression for `parameter`, the interval that must contain it, and a description of a violation."""
    distribution = parameter.owner
    body = get_expression(parameter.value)
    if isinstance(distribution, Uniform | Flat) and parameter.name == "high":
        return algebra.subtract(body, get_expression(distribution.low)), (0, math.inf), "below its lower bound"
    domain = distribution.declared_parameters[parameter.name].domain
    low, high = (0, math.inf) if isinstance(domain, Simplex) else ranges.get_support_bounds(domain)
    return body, (low, high), "negative" if (low, high) == (0, math.inf) else f"outside [{low:g}, {high:g}]"


def _suggest_fix(parameter: Parameter, body: Expr, cause: SiteNode, high: float) -> str:
    if parameter.name == "high":
        return "write it as the lower bound plus a positive latent"
    if is_site_element(body):
        return f"give `{cause.name}` a {'positive prior, such as HalfNormal' if high > 1 else 'Beta prior'}"
    if parameter.name == "probs":
        return "pass it as log-odds, or through a sigmoid or softmax"
    return f"pass it through {'exp or softplus' if high > 1 else 'a sigmoid'}"


@register_rule("accidental-broadcast", "warning")
def check_accidental_broadcast(walk: ModelIR) -> Iterator[Defect]:
    """An observation that broadcasts a column `(N, 1)` against a vector `(N,)`, and so scores N² terms.

    Every value is then scored against every row's prediction. The rule requires the shapes, from the source or from
    `--data`.

    ```py
    @model
    def fuel():
        rate = sample("rate", dist.Normal(0.5, 0.5))
        litres = np.array([[2.1], [4.4], [6.2]])
        observe("litres", dist.Normal(rate * np.array([4, 9, 12]), 1), litres)  # flagged
    ```

    ```py
    @model
    def fuel():
        rate = sample("rate", dist.Normal(0.5, 0.5))
        litres = np.array([[2.1], [4.4], [6.2]])
        observe("litres", dist.Normal(rate * np.array([4, 9, 12]), 1), litres[:, 0])
    ```
    """
    for site in walk.sites:
        distribution = site.dist
        value = site.value
        if (
            site.kind != "observed"
            or not isinstance(distribution, Distribution)
            or is_opaque(distribution)
            or not isinstance(value, Tensor)
        ):
            continue
        try:
            scored_shape = distribution.get_scored_shape(value.shape)
        except Error:
            continue
        value_batch_shape = value.shape[: value.ndim - len(distribution.event_shape)]
        if site.missing_mask is not None:  # The value is already broadcast; its expression has the original axes.
            value_batch_shape = tuple(
                axis.size or 1 if axis in value.body.axes else 1 for axis in get_dimension_axes(value.shape)
            )[: len(value_batch_shape)]
        padded_shape = (1,) * (len(scored_shape) - len(value_batch_shape)) + value_batch_shape
        broadcast_sizes = {size for size, value_size in zip(scored_shape, padded_shape, strict=True) if value_size == 1}
        if sizes := (broadcast_sizes & set(value_batch_shape)) - {1}:
            value_shape = value_batch_shape + distribution.event_shape
            shapes = f"its value has shape {value_shape} and its parameters {distribution.batch_shape}"
            message = f"`{site.name}` scores each value {min(sizes)} times: {shapes}"
            yield Defect(site, message, "drop the column's last axis, as with `[:, 0]` or `.ravel()`")
