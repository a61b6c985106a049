"""Checks that a model has a density over a fixed-dimensional real vector. No check needs the data."""

from ...analyzer.expressions import algebra
from ...analyzer.expressions.nodes import Expr
from ...analyzer.expressions.overflow import find_overflow
from ...analyzer.model_ir import ModelIR, SiteNode, UnsupportedCause, is_opaque
from ...runtime.errors import Location
from .errors import CompilationError


def check_unsupported_constructs(walk: ModelIR) -> None:
    """Raise `CompilationError` if the density depends on an unsupported construct. Unused opaque values are allowed."""
    opaque_sites = [site for site in walk.sites if site.kind != "deterministic" and _has_opaque_dependency(site)]
    faults = [fault for fault in walk.raise_conditions if fault.condition.is_opaque or fault.condition is algebra.TRUE]
    if causes := [unknown for unknown in walk.unknown if unknown.may_have_side_effects] or (
        walk.unknown if opaque_sites or faults else ()
    ):
        first_cause = causes[0]
        is_unstable = first_cause.cause is UnsupportedCause.UNSTABLE_LOOP_TYPE
        raise CompilationError(
            f"the analysis cannot follow {first_cause.message}", first_cause.location, unrolling_helps=is_unstable
        )
    if opaque_sites:
        check_static_compilability(walk)  # It may raise a more specific error.
        raise CompilationError(
            f"`{opaque_sites[0].name}` depends on a value that has no expression", opaque_sites[0].location
        )
    if faults:
        raise CompilationError("the analysis cannot continue past this exception", faults[0].location)


def _has_opaque_dependency(site: SiteNode) -> bool:
    has_unknown_length = any(axis.size is None for axis in site.axes)
    return (
        has_unknown_length
        or is_opaque(site.value)
        or is_opaque(site.dist)
        or any(expression.is_opaque for expression in (*site.inputs, site.guard))
    )


def check_static_support(site: SiteNode) -> None:
    """Require that the existence and the address of `site`, a latent or a partly missing observation, are static."""
    if site.guard.depends_on_latent or (site.missing_mask is not None and site.missing_mask.body.depends_on_latent):
        raise CompilationError(f"whether {_describe_latent(site)} exists depends on a latent", site.location)
    if any(expression.depends_on_latent for expression in site.address_parts):
        raise CompilationError(f"the address of {_describe_latent(site)} depends on a latent", site.location)


def check_sampleable_support(site: SiteNode) -> None:
    """Require that a gradient sampler or a discrete step can move `site`, a latent that no rewrite eliminated."""
    if (
        (support := site.support) is not None
        and not support.has_bijection
        and (not support.is_discrete or support.event_ndim)
    ):
        kind = "a vector of counts" if support.is_discrete else "censored"
        raise CompilationError(f"{_describe_latent(site)} is {kind}", site.location)


def check_integer_overflow(*bodies: Expr, location: Location) -> None:
    if find_overflow(bodies) is not None:
        raise CompilationError("an integer has no bound that fits 64-bit arithmetic", location)


def _describe_latent(site: SiteNode) -> str:
    return f"`{site.name}`" if site.kind == "latent" else f"the missing part of `{site.name}`"


def check_static_compilability(walk: ModelIR) -> None:
    """Run the checks that hold for any data. An unsupported call on data alone passes, since `infer` evaluates it."""
    for unknown in walk.unknown:
        if unknown.may_have_side_effects and (unknown.reached_by or unknown.reason in ("random", "source")):
            raise CompilationError(f"the analysis cannot follow {unknown.message}", unknown.location)
    for site in walk.sites:
        if site.kind == "latent":
            check_static_support(site)
