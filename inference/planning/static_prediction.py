"""Predicts the rewrites' decisions from the source alone. The data add costs, sizes and checks."""

from collections.abc import Mapping
from dataclasses import replace

from ...analyzer.conjugacy import find_conjugacies, get_prior_family
from ...analyzer.expressions.nodes import Latent, find_latents
from ...analyzer.facts import is_finite_support
from ...analyzer.model_ir import ModelIR, SiteNode, is_opaque, iter_expressions
from ..base.events import Event
from ..base.messages import Code
from ..base.walks import count_site_elements
from ..rewrites import barren_nodes, conjugate
from ..rewrites.gaussian.block_selection import is_flat, is_gaussian, select_block_members
from ..rewrites.log_joint import Decision, find_noneliminable_latents, find_possible_faults
from ..rewrites.noncentering import can_noncenter
from ..rewrites.pipeline import MAX_JOINT_VALUE_COUNT, build_blocking_reasons, select_enumerable_latents
from .static_conjugacy import predict_conjugacy


def predict_treatments(walk: ModelIR) -> dict[SiteNode, Decision]:
    """Return the predicted decision for each latent of `walk` that some rewrite considers."""
    sites = [site for site in walk.sites if site.kind != "deterministic"]
    decisions: dict[SiteNode, Decision] = {}
    faults = find_possible_faults(walk)
    latents = {site.latent_variable: site for site in sites if site.latent_variable is not None}
    while True:
        used_latents = set(
            find_latents(*(expression for site in sites for expression in (*site.inputs, site.guard)))
        ) | set(find_noneliminable_latents(faults, sites))
        if not (
            barren_sites := [
                site
                for site in sites
                if site not in decisions
                and site.latent_variable not in used_latents
                and barren_nodes.can_sample_forward(site)
            ]
        ):
            break
        decisions |= {site: barren_nodes.build_barren_decision(site) for site in barren_sites}
        sites = [site for site in sites if site not in decisions or _has_remaining_constraint(site, latents)]
    remaining_latents = {
        leaf: site for leaf, site in latents.items() if site.kind == "latent" and site not in decisions
    }
    discrete_sites = {leaf: site for leaf, site in remaining_latents.items() if leaf.kind == "int"}
    finite_latents = {
        leaf: site
        for leaf, site in discrete_sites.items()
        if is_finite_support(site.support) and not find_latents(*iter_expressions(list(vars(site.support).values())))
    }
    blocking_reasons = build_blocking_reasons(
        discrete_sites, select_enumerable_latents(finite_latents, MAX_JOINT_VALUE_COUNT)[0]
    )
    noneliminable_latents = find_noneliminable_latents(faults, sites)
    decisions |= dict.fromkeys(finite_latents.values(), Decision("summed", Event(Code.SUMMED_PREDICTED)))

    blocks, reasons = select_block_members(
        remaining_latents,
        sites,
        {site for site in sites if site not in decisions or site.latent_variable in finite_latents},
        noneliminable_latents,
        blocking_reasons,
    )
    decisions |= {site: Decision("sampled", reason) for site, reason in reasons.items()}
    decisions |= {
        site: Decision("collapsed", Event(Code.GAUSSIAN_BLOCK_PREDICTED)) for members in blocks for site in members
    }
    block_site_groups: list[set[SiteNode]] = []
    for members in blocks:
        block_latents = {site.latent_variable for site in members}
        children = {
            site for site in sites if is_gaussian(site) and not block_latents.isdisjoint(find_latents(*site.inputs))
        }
        block_site_groups.append(children | {site for site in members if not is_flat(site)})

    table_conjugate_names = {
        pair.prior for pair in find_conjugacies(replace(walk, sites=tuple(sites), raise_conditions=tuple(faults)))
    }
    collapsed_sites: set[SiteNode] = set()
    candidates = [site for site in remaining_latents.values() if get_prior_family(site) in conjugate.CONJUGATE_FAMILIES]
    for site in sorted(candidates, key=lambda site: (-count_site_elements(site), -site.serial)):
        children = {child for child in sites if site.latent_variable in find_latents(*child.inputs, child.guard)}
        obstacles = (
            [noneliminable_latents[site.latent_variable]] if site.latent_variable in noneliminable_latents else []
        )
        for child in sorted(children | {site}, key=lambda child: child.serial):
            description = f"`{child.name}` (line {child.line})"
            blocking_latents = sorted(
                set(find_latents(child.value.body, *child.inputs)).intersection(blocking_reasons),
                key=lambda latent: latent.serial,
            )
            obstacles += [blocking_reasons[leaf].format(line=child.line) for leaf in blocking_latents]
            if child in collapsed_sites or any(child in group and not group <= children for group in block_site_groups):
                obstacles.append(f"another latent of {description} is collapsed instead")
            elif can_noncenter(child) and not any(child in members for members in blocks):
                obstacles.append(f"it is a parameter of {description}, which is better non-centred")
        if any(site.name in unknown.reached_by for unknown in walk.unknown):
            obstacles.append("it escapes into code that was not analyzed")
        if obstacles:
            decisions[site] = Decision("sampled", Event(Code.NOT_COLLAPSED, cause=obstacles[0]))
        else:
            decisions[site] = predict_conjugacy(
                site, children, remaining_latents, is_in_table=site.name in table_conjugate_names
            )
        if decisions[site].treatment == "collapsed":
            collapsed_sites |= {site}
    return decisions


def _has_remaining_constraint(site: SiteNode, latents: Mapping[Latent, SiteNode]) -> bool:
    """Whether eliminating `site` leaves a constraint on `latents`.

    False for unknown inputs, which the data may prove valid.
    """
    if (
        is_opaque(site.value)
        or is_opaque(site.dist)
        or any(expression.is_opaque for expression in (*site.inputs, site.guard))
    ):
        return False
    return any(term.body.depends_on_latent for term in barren_nodes.iter_remaining_constraints(site, latents))
