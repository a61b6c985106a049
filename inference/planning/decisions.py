"""The decisions of a plan, by site name."""

from collections.abc import Iterable, Mapping

from ...analyzer.model_ir import ModelIR, SiteNode
from ..base.events import Event
from ..base.messages import Code
from ..rewrites.log_joint import Decision
from .plan import TREATMENTS


def build_sampled_decision(cause: Event) -> Decision:
    return Decision("sampled", Event(Code.SAMPLED, cause=cause))


def build_sampled_decisions(walk: ModelIR, cause: Event) -> dict[str, Decision]:
    """Mark every latent of `walk` as sampled: because of `cause`, or because it escapes into unknown code."""
    decisions = {site.name: build_sampled_decision(cause) for site in walk.sites if site.kind == "latent"}
    for unknown in reversed(walk.unknown):
        reason = Event(Code.ESCAPED, location=unknown.location, construct=unknown.message)
        decisions |= {name: Decision("sampled", reason) for name in unknown.reached_by if name in decisions}
    return decisions


def group_decisions_by_name(
    sites: Iterable[SiteNode], site_decisions: Mapping[SiteNode, Decision], *, collapse: bool = True
) -> dict[str, Decision]:
    """Sites without an entry in `site_decisions` are sampled. A name whose sites differ gets the last of TREATMENTS."""
    by_serial = {site.serial: decision for site, decision in site_decisions.items()}
    decisions: dict[str, Decision] = {}
    for site in sites:
        if site.serial in by_serial:
            decision = by_serial[site.serial]
        elif collapse:
            family = type(site.dist).__name__
            decision = Decision("sampled", Event(Code.NO_REWRITE, location=site.location, family=family))
        else:
            decision = build_sampled_decision(Event(Code.COLLAPSE_DISABLED))
        candidates = decisions.get(site.name, decision), decision
        decisions[site.name] = max(candidates, key=lambda candidate: TREATMENTS.index(candidate.treatment))
    return decisions
