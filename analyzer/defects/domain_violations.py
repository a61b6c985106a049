"""Finds parameters outside their domains and observations outside their supports."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ...runtime import operations as op
from ...runtime.distributions import Distribution, MixtureSameFamily
from ...runtime.distributions.base import get_trailing_axes
from ...runtime.distributions.bounded import BoundedDistribution
from ...runtime.missing_data import MISSING_CODE_HINT
from ...runtime.supports import BoundedSupport, Integers, Interval, Support
from ..affine_forms import is_site_element
from ..expressions import algebra
from ..expressions.nodes import Const, Expr
from ..expressions.tensor import OpaqueValue, Tensor, as_tensor, get_expression
from ..interval_analysis import IntervalAnalysis
from ..model_ir import ModelIR, SiteNode
from .defect import (
    Defect,
    Parameter,
    ParameterValue,
    describe_first_element,
    get_family_name,
    is_empty,
    is_satisfiable,
    iter_parameters,
)


def _as_known_tensor(value: ParameterValue) -> Tensor | None:
    return None if isinstance(value, OpaqueValue) or not (tensor := as_tensor(value)).body.is_data else tensor


def _describe_first_violation(value: Tensor, domain: Support, site: SiteNode, is_scored: Tensor) -> str | None:
    """Describe the first element of `value` that is outside `domain` where `is_scored` holds, or return None.

    NaN is skipped: it is missing data, or an error that reference execution reports in more detail.
    """
    is_nan = (
        np.any(op.isnan(value), axis=get_trailing_axes(domain.event_ndim)) if domain.event_ndim else op.isnan(value)
    )
    is_invalid = ~as_tensor(domain.contains(value)) & ~is_nan & is_scored
    return describe_first_element(value, is_invalid, site.axes, domain.event_ndim)


def find_invalid_parameters(walk: ModelIR) -> Iterator[Defect]:
    ranges = IntervalAnalysis(walk)
    for site in walk.sites:
        for parameter in iter_parameters(site):
            if (
                not site.is_masked
                and not is_empty(site)
                and (violation := _find_domain_violation(parameter, site, walk, ranges))
            ):
                expected, actual = violation
                message = f"the {parameter.library_name} of `{site.name}` must be {expected}, but {actual}"
                help_text = f"check the order and the meaning of the arguments of {get_family_name(site)}"
                yield Defect(site, message, help_text, highlight_text=parameter.source_text)
                break


def _get_scored_mask(site: SiteNode, value: Expr, walk: ModelIR) -> Tensor | None:
    """Return a mask of the elements at which the parameter `value` is certainly scored, or None.

    Under an unknown guard, only a parameter that is constant across iterations qualifies.
    """
    if site.guard.is_data:
        is_scored = Tensor((), site.guard)
    elif walk.has_concrete_inputs or not value.axes.isdisjoint(site.axes):
        return None
    else:
        is_scored = Tensor((), algebra.TRUE)
    if site.missing_mask is None:
        return is_scored
    is_aligned = _is_elementwise(site.dist)
    return is_scored & ~site.missing_mask if is_aligned and site.missing_mask.body.is_data else None


def _is_elementwise(distribution: object) -> bool:
    """Return whether each element of each parameter of `distribution` applies to one element of the value."""
    if not isinstance(distribution, Distribution):
        return True
    has_scalar_parameters = not isinstance(distribution, MixtureSameFamily) and not any(
        declaration.event_ndim for declaration in distribution.declared_parameters.values()
    )
    return (
        has_scalar_parameters
        and not distribution.event_shape
        and all(map(_is_elementwise, distribution.arguments.values()))
    )


def _find_domain_violation(
    parameter: Parameter, site: SiteNode, walk: ModelIR, ranges: IntervalAnalysis
) -> tuple[object, str] | None:
    """Return the expected domain of `parameter` and a description of its actual value, or None if it may be valid."""
    distribution = parameter.owner
    body = get_expression(parameter.value)
    domain = distribution.declared_parameters[parameter.name].domain
    is_scored = _get_scored_mask(site, body, walk)
    if is_scored is None or not is_satisfiable(is_scored.body):
        return None
    known_value = _as_known_tensor(parameter.value)
    if known_value is not None and (element := _describe_first_violation(known_value, domain, site, is_scored)):
        return domain, f"is {element}"
    if (
        isinstance(body, Const) and math.isnan(body.detail) and not walk.has_concrete_inputs
    ):  # From a negative precision, say.
        return domain, "is NaN"
    if (
        isinstance(distribution, BoundedDistribution)
        and parameter.name == "high"
        and (violation := _find_inverted_bounds(distribution, site, is_scored, ranges))
    ):
        return violation
    if (
        known_value is not None
        or not isinstance(domain, BoundedSupport)
        or (domain.low, domain.high) == (-math.inf, math.inf)
    ):
        return None
    low, high = ranges.get_bounds(body)
    if high < domain.low or (high == domain.low and getattr(domain, "open_low", False)):
        return domain, f"is at most {high + 0:g}"
    if low > domain.high:
        return domain, f"is at least {low:g}"
    # The other libraries round a non-integer count, or extend the density formula to it.
    is_continuous = is_site_element(body) and body.kind == "float" and _is_continuous_latent(body, walk)
    if domain.is_discrete and is_continuous and (walk.dialect == "sitegraph" or 0 <= low <= high <= 1):
        return domain, "is a continuous latent"
    return None


def _is_continuous_latent(element: Expr, walk: ModelIR) -> bool:
    return any(
        site.latent_variable in element.args and site.support and site.support.has_bijection for site in walk.sites
    )


def _find_inverted_bounds(
    distribution: BoundedDistribution, site: SiteNode, is_scored: Tensor, ranges: IntervalAnalysis
) -> tuple[str, str] | None:
    allows_equal = site.support is None or site.support.is_discrete or distribution is not site.dist
    low_name = site.source_text.names.get("low", "low")
    expected = f"at least its {low_name}" if allows_equal else f"above its {low_name}"
    if (low := _as_known_tensor(distribution.low)) is not None and (
        high := _as_known_tensor(distribution.high)
    ) is not None:
        is_inverted = (high < low if allows_equal else high <= low) & is_scored
        element = describe_first_element(high, is_inverted, site.axes)
        return (
            (expected, f"is {element}, against {describe_first_element(low, is_inverted, site.axes)}")
            if element
            else None
        )
    min_low = ranges.get_bounds(distribution.low)[0]
    max_high = ranges.get_bounds(distribution.high)[1]
    return (expected, f"is at most {max_high:g}, against at least {min_low:g}") if max_high < min_low else None


def find_observations_outside_support(walk: ModelIR) -> Iterator[Defect]:
    """Yield a defect for each observation outside its support.

    A site whose guard depends on a latent is skipped: there such a value only gives that branch zero probability, as in
    a zero-inflated model.
    """
    ranges = IntervalAnalysis(walk)
    for site in walk.sites:
        if (
            site.kind != "observed"
            or site.is_masked
            or is_empty(site)
            or site.support is None
            or not site.guard.is_data
        ):
            continue
        value = _as_known_tensor(site.value)
        support = _widen_support(site.support, ranges)
        if value is None or value.ndim < support.event_ndim:
            continue
        try:
            element = _describe_first_violation(value, support, site, Tensor((), site.guard))
        except ValueError:  # A shape mismatch, which another check reports.
            continue
        if element:
            message = f"the value {element} is outside the support of `{site.name}`, which is {support}"
            is_missing_code = support.is_discrete and element.split()[0] == "-1"
            help_text = MISSING_CODE_HINT if is_missing_code else _suggest_fix(support)
            yield Defect(site, message, help_text, f"`{site.name}` has the family {get_family_name(site)}")


def _widen_support(support: Support, ranges: IntervalAnalysis) -> Support:
    """Return a superset of `support` over all values of the latents and of the unknown inputs."""
    if not isinstance(support, BoundedSupport):
        return support
    bounds = (support.low, support.high)
    low, high = (
        bound if _as_known_tensor(bound) is not None else ranges.get_bounds(bound)[side]
        for side, bound in enumerate(bounds)
    )
    return dataclasses.replace(support, low=low, high=high)


def _suggest_fix(support: Support) -> str:
    if isinstance(support, Integers):
        return "check the encoding of the data, and mark missing values as missing instead of using a sentinel value"
    return f"correct the data, or use a family that allows the value{', or censor it' * isinstance(support, Interval)}"
