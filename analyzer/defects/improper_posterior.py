"""Finds latents whose posterior cannot be normalised."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ...runtime.distributions import Distribution, Flat
from ...runtime.supports import is_exactly
from ..expressions.nodes import Latent
from ..model_ir import ModelIR, SiteNode
from .defect import Defect, find_dependent_sites, find_escaped_latents, is_empty, is_satisfiable, is_scored


def is_unbounded_flat(site: SiteNode) -> bool:
    distribution = site.dist
    return (
        site.kind == "latent"
        and isinstance(distribution, Flat)
        and (is_exactly(distribution.low, -math.inf) or is_exactly(distribution.high, math.inf))
    )


def find_improper_latents(walk: ModelIR) -> Iterator[Defect]:
    flat_sites = [site for site in walk.sites if is_unbounded_flat(site) and not site.is_masked and not is_empty(site)]
    # A function without observations may be a submodel, to which other code adds the likelihood.
    is_complete_model = (
        walk.has_concrete_inputs
        or any(map(is_scored, walk.sites))
        or (walk.dialect == "sitegraph" and not walk.result.depends_on_latent)
    )
    if not flat_sites or not is_complete_model or walk.is_guide:
        return
    children = find_dependent_sites(walk)
    escaped_names = find_escaped_latents(walk)
    for site in flat_sites:
        descendants = _find_descendants(site, children)
        is_reachable = is_satisfiable(site.guard) if walk.has_concrete_inputs else True
        if is_reachable and all(
            descendant.name not in escaped_names and (descendant is site or _is_normalised(descendant))
            for descendant in descendants
        ):
            message = f"`{site.name}` has a flat, unbounded prior, and no observation or factor depends on it"
            yield Defect(site, message, f"give `{site.name}` a proper prior, or use it in the likelihood")


def _find_descendants(site: SiteNode, children: Mapping[Latent, Sequence[SiteNode]]) -> set[SiteNode]:
    visited = {site}
    pending = [site]
    while pending:
        latent = pending.pop().latent_variable
        unvisited = set(children[latent] if latent is not None else ()) - visited
        visited |= unvisited
        pending += unvisited
    return visited


def _is_normalised(site: SiteNode) -> bool:
    """Return whether marginalizing `site` leaves the distribution of its parents unchanged."""
    if site.kind == "latent":
        return isinstance(site.dist, Distribution) and site.dist.is_normalized and not site.is_masked
    return site.kind == "deterministic"
