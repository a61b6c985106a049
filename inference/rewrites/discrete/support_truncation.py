"""Sums out unbounded counts, as in an N-mixture model, over a truncated support.

Each count must share no term with another, and be conditionally unimodal. The mass beyond the truncation is then
negligible if the mass just before it is, which inference verifies at its draws.
"""

import math

import numpy as np

from ....analyzer.affine_forms import find_affine_form
from ....analyzer.expressions.nodes import Latent
from ....analyzer.expressions.tensor import UnsupportedError
from ....analyzer.model_ir import iter_expressions
from ....runtime import distributions as dist
from ....runtime.array_types import NumpyArray
from ...base.events import Event
from ...base.messages import Code
from ...base.walks import count_site_elements
from ..log_joint import Decision, LogDensityTerm, LogJoint, get_latent_dependencies
from .factor_tables import build_factor_table
from .plate_enumeration import are_independent, enumerate_plate
from .variable_elimination import assign_variable_indices, count_support_values

TRUNCATION_WIDTHS = (64, 256, 1024, 4096)
_MAX_ELEMENT_COUNT = 2**17
_UNIMODAL_PRIORS = (dist.Poisson, dist.Geometric, dist.NegativeBinomial2)
_UNIMODAL_CHILDREN = (dist.Binomial, dist.BetaBinomial, dist.Poisson, dist.NegativeBinomial2, dist.Normal)
_MAX_RELATIVE_TAIL_MASS = 1e-7
"""The limit for each value in the last sixteenth of the truncated support, relative to the mode's mass."""


def sum_out_truncated(joint: LogJoint, width: int) -> LogJoint:
    """Sum each count over its first `width` values. Raise `UnsupportedError` if a discrete latent would remain."""
    count_sites = {latent: site for latent, site in joint.remaining_latents.items() if latent.kind == "int"}
    if width * sum(map(count_site_elements, count_sites.values())) > _MAX_ELEMENT_COUNT or not all(
        _is_unimodal(joint, count_latent) for count_latent in count_sites
    ):
        raise UnsupportedError("there are too many counts, or they may be multimodal")
    for latent, site in count_sites.items():
        variable_indices, value_counts = assign_variable_indices({latent: site})
        dependent_terms = [term for term in joint.terms if latent in get_latent_dependencies(term.body)]
        factors = [
            build_factor_table(
                site_term.body, site_term.axes, variable_indices, np.array([*[width] * len(value_counts), 1])
            )
            for site_term in dependent_terms
        ]
        if not value_counts or not are_independent(variable_indices[latent], factors):
            raise UnsupportedError("several counts share a term")
        totals, sampler = enumerate_plate(latent, variable_indices[latent], factors, width)
        terms = [term for term in joint.terms if latent not in get_latent_dependencies(term.body)]
        reason = Event(Code.SUMMED_TRUNCATED, width=width)
        joint = joint.eliminate_sites(
            [site],
            [*terms, *(LogDensityTerm(site, *total) for total in totals)],
            Decision("summed", reason),
            sampler._replace(exceeds_truncation=_exceeds_truncation),
        )
    return joint


def _is_unimodal(joint: LogJoint, latent: Latent) -> bool:
    site = joint.remaining_latents[latent]
    if (
        count_support_values(latent) < math.inf
        or type(site.dist) not in _UNIMODAL_PRIORS
        or latent in joint.noneliminable_latents
        or site.kind != "latent"
    ):
        return False
    terms = [term for term in joint.terms if latent in get_latent_dependencies(term.body)]
    other_discrete_latents = {other for other in joint.remaining_latents if other.kind == "int" and other is not latent}
    return all(
        site_term.site in joint.unmodified_sites
        and other_discrete_latents.isdisjoint(get_latent_dependencies(site_term.body))
        for site_term in terms
    ) and all(
        type(child.dist) in _UNIMODAL_CHILDREN
        and latent not in get_latent_dependencies(child.guard) | get_latent_dependencies(child.value.body)
        and all(find_affine_form(expression, {latent}) is not None for expression in iter_expressions(child.dist))
        for child in {term.site for term in terms} - {site}
    )


def _exceeds_truncation(inputs: list[NumpyArray]) -> bool:
    (masses,) = inputs
    return not (masses[:, -masses.shape[1] // 16 :] < _MAX_RELATIVE_TAIL_MASS).all()
