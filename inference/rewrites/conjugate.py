"""Integrates out a Gamma, inverse gamma, Beta or Dirichlet latent whose children only add to its prior's statistics.

Conjugacy is proved by expanding the children's log densities, so it covers any link, any `factor` of the right form,
and the terms that earlier rewrites produced.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...analyzer.conjugacy import get_prior_family
from ...analyzer.expressions import algebra
from ...analyzer.expressions.evaluator import evaluate_data, sort_axes
from ...analyzer.expressions.nodes import Expr, Latent, Scatter, find_latents
from ...analyzer.expressions.tensor import Tensor, UnsupportedError, as_tensor, get_dimension_axes
from ...analyzer.model_ir import SiteNode
from ...runtime import distributions as dist
from ...runtime import operations as op
from ...runtime.array_types import Operand
from ...runtime.operations import log_rising
from ..base.events import Event
from ..base.messages import Code
from ..base.walks import count_site_elements
from .barren_nodes import build_conditional_sampler
from .log_joint import Decision, LogDensityTerm, LogJoint, get_latent_dependencies, simplify_with_supports
from .monomials import LOG, LOG_COMPLEMENT, Expansion, ExpansionError, LatentDomain, expand_expression
from .noncentering import can_noncenter
from .row_deduplication import split_product
from .table_inlining import inline_tables

_PosteriorUpdate = tuple[dist.Distribution, Operand]
"""The conditional distribution and the log integral, in a form that keeps its precision for a very narrow prior."""


def _log_gamma_integral(a: Operand, b: Operand, shape_increment: Operand, rate_increment: Operand) -> Operand:
    return (
        log_rising(a, shape_increment)
        - a * op.log1p(rate_increment / b)
        - op.xlogy(shape_increment, b + rate_increment)
    )


def _update_gamma(prior: Any, log_coefficient: Operand, linear_coefficient: Operand) -> _PosteriorUpdate:
    a = prior.df / 2 if isinstance(prior, dist.Chi2) else getattr(prior, "concentration", 1.0)
    b = getattr(prior, "rate", 0.5)
    return dist.Gamma(a + log_coefficient, b - linear_coefficient), _log_gamma_integral(
        a, b, log_coefficient, -linear_coefficient
    )


def _update_inverse_gamma(prior: Any, log_coefficient: Operand, reciprocal_coefficient: Operand) -> _PosteriorUpdate:
    a = prior.concentration
    b = prior.rate
    return dist.InverseGamma(a - log_coefficient, b - reciprocal_coefficient), _log_gamma_integral(
        a, b, -log_coefficient, -reciprocal_coefficient
    )


def _update_beta(prior: Any, success_count: Operand, failure_count: Operand) -> _PosteriorUpdate:
    a = getattr(prior, "concentration1", 1.0)
    b = getattr(prior, "concentration0", 1.0)
    return dist.Beta(a + success_count, b + failure_count), log_rising(a, success_count) + log_rising(
        b, failure_count
    ) - log_rising(a + b, success_count + failure_count)


def _update_dirichlet(prior: Any, counts: Operand) -> _PosteriorUpdate:
    a = prior.concentration
    log_integral = np.sum(log_rising(a, counts), axis=-1) - log_rising(np.sum(a, axis=-1), np.sum(counts, axis=-1))
    return dist.Dirichlet(a + counts), log_integral


class ConjugateFamily(NamedTuple):
    domain: LatentDomain
    statistic_signs: Mapping[float | str, int]
    """The sufficient statistics, each with the sign that a child's coefficient must have."""
    update: Callable[..., _PosteriorUpdate]
    """Takes the prior and the children's total coefficient of each statistic."""


CONJUGATE_FAMILIES: Mapping[str | None, ConjugateFamily] = {
    "Gamma": ConjugateFamily("positive", {LOG: 1, 1.0: -1}, _update_gamma),
    "InverseGamma": ConjugateFamily("positive", {LOG: -1, -1.0: -1}, _update_inverse_gamma),
    "Beta": ConjugateFamily("unit", {LOG: 1, LOG_COMPLEMENT: 1}, _update_beta),
    "Dirichlet": ConjugateFamily("simplex", {LOG: 1}, _update_dirichlet),
}


class _NotConjugateError(Exception):
    pass


def collapse_conjugates(joint: LogJoint, blocking_reasons: Mapping[Latent, str]) -> LogJoint:
    """Collapse the conjugate latents of `joint`, largest first, since collapsing one may rule out another.

    No child may read a latent in `blocking_reasons`.
    """
    sites = [site for site in joint.remaining_latents.values() if get_prior_family(site) in CONJUGATE_FAMILIES]
    noneliminable_latents = joint.noneliminable_latents if sites else {}
    for site in sorted(sites, key=lambda site: (-count_site_elements(site), -site.serial)):
        assert site.latent_variable is not None
        try:
            if site.latent_variable in noneliminable_latents:
                raise _NotConjugateError(noneliminable_latents[site.latent_variable])
            joint = _collapse_site(joint, site, site.latent_variable, blocking_reasons)
        except _NotConjugateError as error:
            joint = joint.record_sampled_sites({site: Event(Code.NOT_COLLAPSED, cause=str(error))})
    return joint


def _collapse_site(joint: LogJoint, site: SiteNode, latent: Latent, blocking_reasons: Mapping[Latent, str]) -> LogJoint:
    family_name = get_prior_family(site)
    family = CONJUGATE_FAMILIES[family_name]
    if site not in joint.unmodified_sites:
        raise _NotConjugateError("a latent that its prior reads is collapsed instead")
    if latent in find_latents(*site.inputs):
        raise _NotConjugateError(f"its prior on line {site.line} reads its own earlier values")
    terms: list[LogDensityTerm] = []
    scatter_adds: defaultdict[float | str, list[Expr]] = defaultdict(list)
    for term in joint.terms:
        is_prior = term.site is site and term.role == "formula"
        child = term.site
        if not is_prior and latent not in get_latent_dependencies(term.body):
            terms.append(term)
            continue
        for blocking_latent in get_latent_dependencies(term.body).intersection(blocking_reasons):
            raise _NotConjugateError(blocking_reasons[blocking_latent].format(line=child.line))
        if is_prior:
            continue
        if child.latent_variable in joint.remaining_latents and can_noncenter(child):
            raise _NotConjugateError(
                f"line {child.line} makes it a parameter of `{child.name}`, which is better non-centred"
            )
        try:
            remaining_terms, contributions = split_by_statistic(term, latent, family)
        except UnsupportedError:
            subject = "with `{}` integrated out, the density" if _is_collapsed(joint, child) else "the density of `{}`"
            raise _NotConjugateError(
                f"{subject.format(child.name)} (line {child.line}) is not conjugate to its {family_name}"
            ) from None
        terms += remaining_terms
        for kind, scatter_add, coefficient in contributions:
            if child.kind == "factor" and not has_sign(
                coefficient, family.statistic_signs[kind], joint.remaining_latents
            ):
                raise _NotConjugateError(
                    f"the factor `{child.name}` (line {child.line}) might make its integral infinite"
                )
            scatter_adds[kind].append(scatter_add)
    statistic_totals = (
        Tensor.from_array(Scatter(latent.shape, *scatter_adds[kind]), *map(algebra.build_index, site.axes))
        for kind in family.statistic_signs
    )
    with np.errstate(all="ignore"):
        conditional, log_integral = family.update(site.dist, *statistic_totals)
    log_integral_tensor = as_tensor(log_integral)
    terms.append(
        LogDensityTerm(
            site,
            algebra.where(site.guard, log_integral_tensor.body, 0.0),
            (*site.axes, *get_dimension_axes(log_integral_tensor.shape)),
        )
    )
    return joint.eliminate_sites(
        [site],
        terms,
        Decision("collapsed", Event(Code.CONJUGATE, family=family_name)),
        build_conditional_sampler(site, conditional),
    )


def expand_in_statistics(body: Expr, latent: Latent, family: ConjugateFamily) -> Expansion:
    """Expand `body` in the sufficient statistics of `family`. Raise `ExpansionError` if it has any other term."""
    expansion = expand_expression(body, latent, family.domain)
    if any(statistic is not None and statistic.kind not in family.statistic_signs for statistic in expansion):
        raise ExpansionError
    return expansion


def split_by_statistic(
    term: LogDensityTerm, latent: Latent, family: ConjugateFamily
) -> tuple[list[LogDensityTerm], list[tuple[float | str, Expr, Expr]]]:
    """Split `term` into terms without `latent`, and (kind, scatter-add, coefficient) for each statistic."""
    try:
        body, axes = inline_tables(term.body, term.axes, [latent])
        expansion = expand_in_statistics(body, latent, family)
    except ExpansionError, RecursionError:
        raise UnsupportedError(f"`{term.site.name}` is not conjugate to `{latent.name}`") from None
    remaining_terms = []
    contributions = list[tuple[float | str, Expr, Expr]]()
    for statistic, coefficient in expansion.items():
        if statistic is None:
            remaining_terms.append(LogDensityTerm(term.site, algebra.cast_expression(coefficient, "float"), axes))
        else:
            summed_axes = [*axes, *sorted(statistic.summed_axes, key=lambda axis: axis.serial)]
            scatter_add = algebra.build_scatter_add(
                algebra.cast_expression(coefficient, "float"), statistic.read.indices, latent.shape, summed_axes
            )
            contributions.append((statistic.kind, scatter_add, coefficient))
    return remaining_terms, contributions


def has_sign(coefficient: Expr, sign: int, latents: Mapping[Latent, SiteNode]) -> bool:
    """Whether `sign * coefficient` is provably non-negative over the supports of `latents`."""
    data_factor, latent_factor = split_product(coefficient)
    is_positive = simplify_with_supports(algebra.less(0.0, latent_factor), latents) is algebra.TRUE
    return is_positive and bool(np.all(sign * evaluate_data(data_factor, sort_axes(data_factor.axes)) >= 0))


def _is_collapsed(joint: LogJoint, site: SiteNode) -> bool:
    return site in joint.decisions and joint.decisions[site].treatment == "collapsed"
