"""Selects the latents of the Gaussian blocks. It needs no data, so planning from the source alone uses it too."""

from collections.abc import Collection, Mapping, Sequence

from ....analyzer.affine_forms import find_affine_form
from ....analyzer.expressions.nodes import Expr, Latent, find_latents
from ....analyzer.expressions.tensor import get_expression
from ....analyzer.model_ir import SiteNode, iter_expressions
from ....runtime import distributions as dist
from ....runtime.supports import is_exactly
from ...base.events import Event
from ...base.messages import Code
from ...base.walks import count_site_elements
from ..log_joint import get_imputed_value, get_latent_dependencies

GAUSSIAN_FAMILIES = (dist.Normal, dist.MultivariateNormal, dist.GaussianRandomWalk, dist.ZeroSumNormal)


def is_flat(site: SiteNode) -> bool:
    distribution = site.dist
    return (
        isinstance(distribution, dist.Flat)
        and is_exactly(-distribution.low, float("inf"))
        and is_exactly(distribution.high, float("inf"))
    )


def is_gaussian(site: SiteNode) -> bool:
    """Whether the log density of `site` is the square of an expression that is affine in its value and its mean."""
    is_log_of_data = (
        isinstance(site.dist, dist.LogNormal) and site.kind == "observed" and not site.value.body.depends_on_latent
    )
    if isinstance(site.dist, dist.ZeroSumNormal):
        return site.kind == "latent"
    return isinstance(site.dist, GAUSSIAN_FAMILIES) or (is_log_of_data and site.missing_mask is None)


def get_value_and_mean(site: SiteNode, has_latent_elements: bool) -> list[Expr]:
    value = get_imputed_value(site) if has_latent_elements else site.value
    return [value.body, get_expression(getattr(site.dist, "loc", 0.0))]


def select_block_members(
    latent_sites: Mapping[Latent, SiteNode],
    sites: Sequence[SiteNode],
    unmodified_sites: Collection[SiteNode],
    excluded: Mapping[Latent, str],
    blocking_reasons: Mapping[Latent, str],
) -> tuple[list[list[SiteNode]], dict[SiteNode, Event]]:
    """Return the members of each block, and the reason why each other candidate is excluded.

    The latents in `excluded` cannot be members. No site of a block may read a latent in `blocking_reasons`.
    """
    candidates = {
        latent: site
        for latent, site in latent_sites.items()
        if (isinstance(site.dist, GAUSSIAN_FAMILIES) and is_gaussian(site)) or is_flat(site)
    }
    exclusion_reasons = {latent: reason for latent, reason in excluded.items() if latent in candidates}
    affine_expressions: dict[SiteNode, list[Expr]] = {}

    def exclude_latents(latents: Collection[Latent], reason: str) -> None:
        exclusion_reasons.update(
            {latent: reason for latent in latents if latent in candidates and latent not in exclusion_reasons}
        )

    for site in sites:
        description = f"`{site.name}` (line {site.line})"
        exclude_latents(get_latent_dependencies(site.guard), f"it decides whether {description} runs")
        if site not in unmodified_sites or not is_gaussian(site):
            reason = f"{description} reads it, and is {'a factor' if site.dist is None else 'not Normal'}"
            reason = f"another latent of {description} is collapsed instead" if is_gaussian(site) else reason
            exclude_latents(
                find_latents(*site.inputs, *([] if site in unmodified_sites else [site.value.body])), reason
            )
            continue
        affine_expressions[site] = get_value_and_mean(site, site.latent_variable in latent_sites)
        scale_parameters = [value for name, value in site.dist.arguments.items() if name != "loc"]  # type: ignore[union-attr]
        exclude_latents(
            find_latents(*iter_expressions(scale_parameters), *site.address_parts),
            f"it is in the scale of {description}",
        )
        for latent in sorted(
            set(find_latents(*site.inputs, site.guard)).intersection(blocking_reasons),
            key=lambda blocking_latent: blocking_latent.serial,
        ):
            exclude_latents(find_latents(*affine_expressions[site]), blocking_reasons[latent].format(line=site.line))

    for site, site_expressions in affine_expressions.items():
        read_candidates = [
            latent
            for latent in find_latents(*site_expressions)
            if latent in candidates and latent not in exclusion_reasons
        ]
        if not _is_affine(site_expressions, read_candidates):
            affine_latents: list[Latent] = []
            for latent in sorted(
                read_candidates, key=lambda latent: (-count_site_elements(candidates[latent]), latent.serial)
            ):
                if _is_affine(site_expressions, [*affine_latents, latent]):
                    affine_latents.append(latent)
                else:
                    qualifier = (
                        "together with " + ", ".join(f"`{other.name}`" for other in affine_latents)
                        if _is_affine(site_expressions, [latent])
                        else ""
                    )
                    exclude_latents(
                        [latent],
                        f"the mean of `{site.name}` (line {site.line}) is not affine in it {qualifier}".strip(),
                    )

    # Integrating out the mean of a sampled site would couple its elements and prevent its non-centering.
    while sampled_sites := [
        site
        for site in affine_expressions
        if site.latent_variable in exclusion_reasons
        and any(
            latent in candidates and latent not in exclusion_reasons
            for latent in find_latents(*affine_expressions[site])
        )
    ]:
        for site in sampled_sites:
            exclude_latents(
                find_latents(*affine_expressions[site]),
                f"it is in the mean of `{site.name}` (line {site.line}), which is sampled",
            )

    blocks = {latent: [latent] for latent in candidates if latent not in exclusion_reasons}
    for site_expressions in affine_expressions.values():
        groups = {id(blocks[latent]): blocks[latent] for latent in find_latents(*site_expressions) if latent in blocks}
        largest_group = max(groups.values(), key=len, default=[])
        for latent in [latent for group in groups.values() if group is not largest_group for latent in group]:
            largest_group.append(latent)
            blocks[latent] = largest_group
    distinct_groups = {id(group): sorted(group, key=lambda latent: latent.serial) for group in blocks.values()}
    reasons = {
        candidates[latent]: Event(Code.NOT_COLLAPSED, cause=reason) for latent, reason in exclusion_reasons.items()
    }
    return [[candidates[latent] for latent in group] for group in distinct_groups.values()], reasons


def _is_affine(expressions: Sequence[Expr], latents: Collection[Latent]) -> bool:
    return not latents or all(find_affine_form(expression, set(latents)) is not None for expression in expressions)
