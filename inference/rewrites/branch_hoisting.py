"""Hoists latents out of stochastic branches. In executions that do not read such a latent, it integrates to one.

A discrete latent that selects a branch can then be summed out, with the latents of each branch collapsed. Hoisted
latents are never sampled: a branch's narrow mode would be surrounded by the flat region of its prior, where mode search
would miss it.
"""

from collections.abc import Mapping
from dataclasses import replace

from ...analyzer.expressions import algebra
from ...analyzer.expressions.nodes import Expr, Latent, find_latents
from ...analyzer.expressions.tensor import Tensor
from ...analyzer.model_ir import ModelIR, SiteNode, is_opaque
from .barren_nodes import can_sample_forward, iter_remaining_constraints


def hoist_branch_latents(walk: ModelIR) -> tuple[ModelIR, Mapping[SiteNode, Expr]]:
    """Return `walk` with each hoistable latent made unconditional, and the original guard of each hoisted site."""
    latents = {site.latent_variable: site for site in walk.sites if site.latent_variable is not None}
    guards = {}
    sites = []
    for site in walk.sites:
        hoisted_site = (
            replace(site, guard=algebra.TRUE)
            if site.guard.depends_on_latent and _has_unconditional_prior(site, latents)
            else site
        )
        if hoisted_site is not site and not any(iter_remaining_constraints(hoisted_site, latents)):
            guards[hoisted_site] = site.guard
            site = hoisted_site
        sites.append(site)
    return (replace(walk, sites=tuple(sites)) if guards else walk), guards


def _has_unconditional_prior(site: SiteNode, latents: Mapping[Latent, SiteNode]) -> bool:
    """Whether the prior of `site` is defined in every execution.

    It must not read an earlier iteration, since that index is arbitrary in an iteration that skips the site.
    """
    is_known = (
        isinstance(site.value, Tensor) and not is_opaque(site.dist) and all(axis.size is not None for axis in site.axes)
    )
    if (
        not is_known
        or any(expression.is_opaque for expression in (*site.inputs, site.guard))
        or not can_sample_forward(site)
    ):
        return False
    return all(latents[latent].serial < site.serial for latent in find_latents(*site.inputs))
