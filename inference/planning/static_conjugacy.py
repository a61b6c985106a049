"""Predicts conjugacy from the source alone, with the expansion that the conjugate rewrite applies to the data."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

from ...analyzer.affine_forms import find_dependent_nodes
from ...analyzer.conjugacy import get_prior_family
from ...analyzer.expressions import algebra
from ...analyzer.expressions.nodes import ITEM, Apply, Axis, Expr, Gather, Index, Latent, OpaqueExpr, find_latents
from ...analyzer.expressions.tensor import OpaqueValue, Tensor, UnsupportedError
from ...analyzer.model_ir import SiteNode, is_opaque
from ...runtime.distributions import Distribution
from ...runtime.errors import Error
from ..base.events import Event
from ..base.messages import Code
from ..rewrites.conjugate import CONJUGATE_FAMILIES, expand_in_statistics, has_sign
from ..rewrites.log_joint import Decision, build_site_terms
from ..rewrites.monomials import ExpansionError
from ..rewrites.table_inlining import inline_tables


class _UndeterminedError(Exception):
    """The expansion needs a shape or a function that the source does not give."""


def predict_conjugacy(
    site: SiteNode, children: Collection[SiteNode], latents: Mapping[Latent, SiteNode], *, is_in_table: bool
) -> Decision:
    """Predict the decision of `collapse_conjugates` on `site`, whose prior is in `CONJUGATE_FAMILIES`.

    `is_in_table` says whether `find_conjugacies` lists the site, which settles the children that cannot be expanded.
    """
    family_name = get_prior_family(site)
    undetermined_cause = None
    is_sign_assumed = False
    for child in sorted(children, key=lambda child: child.serial):
        description = f"`{child.name}` (line {child.line})"
        try:
            coefficients = _expand_child(site, child)
        except ExpansionError, UnsupportedError, RecursionError:
            return _build_sampled_decision(f"the density of {description} is not conjugate to its {family_name}")
        except _UndeterminedError:
            if not is_in_table:
                undetermined_cause = f"without the data, it is undetermined whether {description} is conjugate to it"
            continue
        for coefficient, sign in coefficients if child.kind == "factor" else ():
            example = _substitute_positive_inputs(coefficient)
            is_sign_assumed |= example is not coefficient
            if example.is_opaque or not has_sign(example, sign, latents):
                cause = f"the factor {description} might make its integral infinite"
                if example is coefficient and not example.is_opaque:
                    return _build_sampled_decision(cause)
                undetermined_cause = cause
    if undetermined_cause:
        return _build_sampled_decision(undetermined_cause, is_undetermined=True)
    return Decision("collapsed", Event(Code.CONJUGATE, family=family_name), is_undetermined=is_sign_assumed)


def _build_sampled_decision(cause: str, is_undetermined: bool = False) -> Decision:
    return Decision("sampled", Event(Code.NOT_COLLAPSED, cause=cause), is_undetermined)


def _expand_child(site: SiteNode, child: SiteNode) -> list[tuple[Expr, int]]:
    """Return the coefficient of each statistic of `site` in the log density of `child`, with its required sign."""
    assert site.latent_variable is not None
    family = CONJUGATE_FAMILIES[get_prior_family(site)]
    if child is site or site.latent_variable in find_latents(
        *child.address_parts, *filter(None, [child.size, child.weight])
    ):
        raise ExpansionError
    if isinstance(child.dist, OpaqueValue):
        raise _UndeterminedError
    distribution = child.dist and _as_scalar_batch(child.dist)
    try:
        value = child.value
        if isinstance(value, OpaqueValue):
            value = Tensor(distribution.event_shape if distribution else (), value.body)
        terms = build_site_terms(replace(child, dist=distribution, value=value), child.kind == "latent")
    except UnsupportedError, Error:
        raise _UndeterminedError from None
    coefficients = []
    for term in terms:
        body = _resolve_opaque_reads(inline_tables(term.body, term.axes, [site.latent_variable])[0], site)
        for statistic, coefficient in expand_in_statistics(body, site.latent_variable, family).items():
            if statistic is not None:
                coefficients.append((coefficient, family.statistic_signs[statistic.kind]))
    return coefficients


def _as_scalar_batch(distribution: Distribution) -> Distribution:
    """Copy `distribution` with each parameter of unknown shape as a scalar, which stands for any of its elements."""
    result = copy.copy(distribution)
    for name, value in distribution.arguments.items():
        if isinstance(value, Distribution) and name != "component_distribution":
            setattr(result, name, _as_scalar_batch(value))
        elif (
            isinstance(value, OpaqueValue)
            and name in distribution.declared_parameters
            and not distribution.declared_parameters[name].event_ndim
        ):
            setattr(result, name, Tensor((), value.body))
        elif is_opaque(value):
            raise _UndeterminedError
    return result


def _resolve_opaque_reads(body: Expr, site: SiteNode) -> Expr:
    """Move the subscripts and sums of unknown shape in `body` onto the reads of `site`, as extra indices.

    The result serves only the expansion, which needs to know which reads are the same element.
    """
    latent = site.latent_variable
    assert latent is not None
    dependent_nodes = find_dependent_nodes([body], [latent])
    is_scalar = isinstance(site.value, Tensor) and not site.value.shape

    @cache
    def resolve_node(node: Expr, subscripts: Sequence[Expr]) -> Expr:
        if node not in dependent_nodes:
            return node
        if isinstance(node, Gather) and node.array is latent:
            if (
                subscripts and get_prior_family(site) == "Dirichlet"
            ):  # whether a whole simplex is read depends on shapes
                raise _UndeterminedError
            return node if is_scalar else Gather(None, *node.args, *subscripts)
        if isinstance(node, Apply):
            return algebra.apply_operation(node.detail, *(resolve_node(argument, subscripts) for argument in node.args))
        if isinstance(node, OpaqueExpr) and not any(argument in dependent_nodes for argument in node.args[1:]):
            if node.detail == ITEM:
                return resolve_node(node.args[0], (*subscripts, node.args[1]))
            if node.detail in ("sum", "mean"):
                axis = Axis("element", 2)
                return algebra.reduce_sum(resolve_node(node.args[0], (*subscripts, Index(axis))), [axis])
        if node.is_opaque and any(
            isinstance(operand, OpaqueExpr) for operand in find_dependent_nodes([node], [latent])
        ):
            raise _UndeterminedError
        if subscripts and not is_scalar:
            raise _UndeterminedError
        return node

    return resolve_node(body, ())


def _substitute_positive_inputs(coefficient: Expr) -> Expr:
    """Replace each unknown input and each index of a loop of unknown length by 1, as for an exposure or a count."""

    def substitute_node(node: Expr, _: Sequence[Expr]) -> Expr | None:
        is_unknown = isinstance(node, OpaqueExpr) or (isinstance(node, Index) and node.detail.size is None)
        return algebra.cast_expression(1, node.kind) if is_unknown and not node.depends_on_latent else None

    return algebra.rewrite_expressions([coefficient], substitute_node)[0]
