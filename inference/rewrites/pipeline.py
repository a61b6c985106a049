"""The order of the rewrites, and the choice between those that exclude each other."""

import math
from collections.abc import Callable, Mapping, Sequence

from ...analyzer.conjugacy import get_prior_family
from ...analyzer.expressions.nodes import Latent, count_elements
from ...analyzer.expressions.tensor import UnsupportedError
from ...analyzer.model_ir import SiteNode
from ..base.events import Event
from ..base.messages import Code
from ..base.walks import count_site_elements
from .barren_nodes import eliminate_barren_nodes
from .conjugate import CONJUGATE_FAMILIES, collapse_conjugates
from .discrete.variable_elimination import count_support_values, find_finite_sites, sum_out_finite_latents
from .gaussian.block import collapse_gaussians
from .gaussian.sufficient_statistics import compress_normal_observations
from .log_joint import LogJoint, get_latent_dependencies

MAX_JOINT_VALUE_COUNT = 4096
_MAX_REPEATED_ROW_COUNT = 200_000
"""A collapsed term that reads finite latents is recomputed for each of their joint values."""
_MAX_COUPLED_DISCRETE_COUNT = 200
"""Collapsing couples the discrete latents, so that the update of each element evaluates the full density."""


def apply_rewrites(joint: LogJoint, noncenter_blocks: bool = False) -> LogJoint:
    # Barren nodes are eliminated first, since one may be the only child that prevents its parents from collapsing.
    joint = eliminate_barren_nodes(joint)
    discrete_sites = {latent: site for latent, site in joint.remaining_latents.items() if latent.kind == "int"}
    row_count = sum(
        count_elements(term.axes)
        for term in joint.terms
        if not get_latent_dependencies(term.body).isdisjoint(discrete_sites)
    )
    enumerable_latents, repeat_count = select_enumerable_latents(
        find_finite_sites(joint), min(MAX_JOINT_VALUE_COUNT, _MAX_REPEATED_ROW_COUNT / max(row_count, 1))
    )
    # Summation is last, since its tables hide the expressions that the other rewrites match.
    for conditioning_latents in [enumerable_latents, []] if enumerable_latents else [enumerable_latents]:
        try:
            return sum_out_finite_latents(
                _collapse_continuous_latents(
                    joint, build_blocking_reasons(discrete_sites, conditioning_latents), repeat_count, noncenter_blocks
                )
            )
        except UnsupportedError as error:
            reason = Event(Code.NOT_SUMMED, cause=str(error))
    conditioning_latents = (
        list(discrete_sites)
        if sum(map(count_site_elements, discrete_sites.values())) <= _MAX_COUPLED_DISCRETE_COUNT
        else []
    )
    collapsed_joint = _collapse_continuous_latents(
        joint, build_blocking_reasons(discrete_sites, conditioning_latents), 1, noncenter_blocks
    )
    return collapsed_joint.record_sampled_sites(dict.fromkeys(find_finite_sites(collapsed_joint).values(), reason))


def select_enumerable_latents(sites: Mapping[Latent, SiteNode], max_value_count: float) -> tuple[list[Latent], float]:
    """Select as many of `sites` as have at most `max_value_count` joint values.

    Return them and their joint value count.
    """
    bit_counts = {
        latent: count_site_elements(site) * math.log2(count_support_values(latent)) for latent, site in sites.items()
    }
    selected = []
    total_bit_count = 0.0
    for latent in sorted(bit_counts, key=bit_counts.__getitem__):
        if total_bit_count + bit_counts[latent] <= math.log2(max_value_count) + 1e-9:
            selected.append(latent)
            total_bit_count += bit_counts[latent]
    return selected, 2**total_bit_count


def build_blocking_reasons(
    discrete_sites: Mapping[Latent, SiteNode], conditioning_latents: Sequence[Latent]
) -> dict[Latent, str]:
    """Return, for each discrete latent outside `conditioning_latents`, why a site that reads it prevents collapsing.

    `{line}` in a reason is a placeholder for that site's line.
    """
    return {
        latent: f"it shares a term with `{site.name.replace('{', '{{').replace('}', '}}')}` on line {{line}}, "
        "whose elements it would couple"
        for latent, site in discrete_sites.items()
        if latent not in conditioning_latents
    }


def _collapse_continuous_latents(
    joint: LogJoint, blocking_reasons: Mapping[Latent, str], repeat_count: float, noncenter_blocks: bool
) -> LogJoint:
    """Collapse Gaussian blocks first, since their scales may then be conjugate.

    If more conjugate elements remain than were collapsed, also try the reverse order and keep the smaller density.
    """
    steps: list[Callable[[LogJoint], LogJoint]] = [
        lambda joint: collapse_gaussians(joint, blocking_reasons, repeat_count, noncenter_blocks),
        compress_normal_observations,
        lambda joint: collapse_conjugates(joint, blocking_reasons),
    ]

    def apply_in_order(*order: int) -> LogJoint:
        result = joint
        for step_index in order:
            result = steps[step_index](result)
        return result

    gaussian_first = apply_in_order(0, 1, 2)
    remaining_conjugate_count = sum(
        count_site_elements(site)
        for site in gaussian_first.remaining_latents.values()
        if get_prior_family(site) in CONJUGATE_FAMILIES
    )
    collapsed_gaussian_count = sum(
        count_site_elements(site)
        for latent, site in joint.remaining_latents.items()
        if latent not in gaussian_first.remaining_latents and get_prior_family(site) not in CONJUGATE_FAMILIES
    )
    if not 0 < collapsed_gaussian_count < remaining_conjugate_count:
        return gaussian_first
    return min(
        gaussian_first,
        apply_in_order(2, 0, 1),
        key=lambda result: sum(map(count_site_elements, result.remaining_latents.values())),
    )
