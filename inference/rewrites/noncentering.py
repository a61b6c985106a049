"""Partial non-centering, which removes the funnel of a hierarchical model (Papaspiliopoulos, Roberts and Sköld 2007).

A site with a location and a scale is sampled as u, where x = loc + scale^(1 − c) · (u − c · loc). An element with c = 1
is centered, which suits informative data; one with c = 0 is standardized, which suits weak data. All elements of a
correlated vector or of a chain share one weight, 0 or 1.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.evaluator import evaluate_data, sort_axes
from ...analyzer.expressions.nodes import (
    Array,
    Axis,
    Data,
    Expr,
    LoopState,
    MaterializedArray,
    Scan,
    ScanOutput,
    find_latents,
)
from ...analyzer.expressions.tensor import Tensor, UnsupportedError, get_dimension_axes
from ...analyzer.model_ir import SiteNode, iter_expressions
from ...runtime import linalg
from ...runtime import operations as op
from ...runtime.array_types import NumpyArray, Operand
from ...runtime.distributions import GaussianRandomWalk, LogNormal, MultivariateNormal, Normal
from ...runtime.distributions.real import LocationScale
from .log_joint import LogJoint, get_unconstrained_axes
from .table_inlining import find_read_conditions, inline_tables

CenteringWeights = Mapping[SiteNode, NumpyArray]
"""The weight c of each element, by site, over the site's loop axes and then its shape."""


def can_noncenter(site: SiteNode) -> bool:
    """Whether `site` has a location-scale prior whose scale reads continuous latents, which may form a funnel."""
    distribution = site.dist
    if site.kind != "latent" or not isinstance(
        distribution, LocationScale | LogNormal | MultivariateNormal | GaussianRandomWalk
    ):
        return False
    scale_parameters = [value for name, value in distribution.arguments.items() if name not in ("loc", "df")]
    return any(expression.depends_on_latent for expression in iter_expressions(scale_parameters)) and all(
        latent.kind == "float" for latent in find_latents(*site.inputs)
    )


def build_noncentered_weights(joint: LogJoint) -> CenteringWeights:
    """Return c = 0 for every eligible site.

    Sampling starts from this form, whose chains cannot stall at a small scale.
    """
    weights = {}
    for site in (
        site for site in joint.remaining_latents.values() if site in joint.unmodified_sites and can_noncenter(site)
    ):
        try:
            _find_time_axis(site)
        except UnsupportedError:
            continue
        if evaluate_data(site.guard, site.axes).all():
            weights[site] = np.zeros(tuple(map(len, get_unconstrained_axes(site))))
    return weights


def has_shared_weight(site: SiteNode) -> bool:
    """Whether all elements of `site` must have the same weight, 0 or 1."""
    return bool(getattr(site.dist, "event_shape", ())) or site.latent_variable in find_latents(*site.inputs)


def transform_standard_normal(distribution: MultivariateNormal, u: Operand) -> tuple[Operand, Operand]:
    """Return x for a standard normal `u`, and the terms of the log Jacobian."""
    cholesky_factor = np.tri(distribution.event_shape[0]) * distribution.compute_cholesky_factor()
    log_diagonal = op.log(linalg.get_diagonal(cholesky_factor))
    if distribution.precision_matrix is not None:
        return distribution.loc + linalg.solve_upper(linalg.transpose_matrix(cholesky_factor), u[..., None])[
            ..., 0
        ], -log_diagonal
    return distribution.loc + np.sum(cholesky_factor * u[..., None, :], axis=-1), log_diagonal


class NoncenteredValue(NamedTuple):
    """`log_jacobian` and `log_density` are arrays of terms to be summed."""

    value: Operand
    """x, or its log for a LogNormal."""
    log_jacobian: Operand
    log_density: Operand
    """The log density of u. Computing it from x would cost more and lose precision at a small scale."""


def from_noncentered(site: SiteNode, u: Tensor, weights: NumpyArray, start: int) -> NoncenteredValue:
    """Transform `u` to the value of `site`.

    `start` is the index of the first coordinate of `u` in the sampler's point.
    """
    distribution: Any = site.dist
    if isinstance(distribution, MultivariateNormal):
        return NoncenteredValue(*transform_standard_normal(distribution, u), Normal().compute_standard_log_density(u))
    if isinstance(distribution, GaussianRandomWalk):
        scale = np.expand_dims(distribution.scale, -1)
        return NoncenteredValue(scale * np.cumsum(u, axis=-1), op.log(scale), Normal().compute_standard_log_density(u))
    standard_distribution = Normal() if isinstance(distribution, LogNormal) else distribution
    if has_shared_weight(site):
        return NoncenteredValue(
            distribution.loc + distribution.scale * u,
            op.log(distribution.scale),
            standard_distribution.compute_standard_log_density(u),
        )
    # The weights are all distinct, so that c is not constant-folded and the compiled code is valid for any other c.
    perturbed_weights = weights + np.linspace(1e-15 * (start % 500 + 1), 1e-12, weights.size).reshape(weights.shape)
    c = Tensor(
        u.shape,
        algebra.read_element(
            Data(perturbed_weights), [algebra.build_index(axis) for axis in get_unconstrained_axes(site)]
        ),
    )
    weighted_log_scale = c * op.log(distribution.scale)
    z = (u - c * distribution.loc) * op.exp(-weighted_log_scale)
    return NoncenteredValue(
        distribution.loc + distribution.scale * z,
        op.log(distribution.scale) - weighted_log_scale,
        standard_distribution.compute_standard_log_density(z) - weighted_log_scale,
    )


def to_noncentered(distribution: Any, x: NumpyArray, c: NumpyArray | float) -> tuple[NumpyArray, NumpyArray]:
    """Invert `from_noncentered` on concrete arrays: return u and the terms of the log Jacobian."""
    if not distribution.event_shape:
        return c * distribution.loc + (x - distribution.loc) * distribution.scale ** (c - 1), (1 - c) * np.log(
            distribution.scale
        )
    if np.all(c):
        return x, np.zeros(x.shape)
    if isinstance(distribution, GaussianRandomWalk):
        return distribution.compute_increments(x) / distribution.scale[..., None], np.log(distribution.scale)[..., None]
    cholesky_factor = distribution.compute_cholesky_factor()
    residual = (x - distribution.loc)[..., None]
    log_diagonal = np.log(linalg.get_diagonal(cholesky_factor))
    if distribution.precision_matrix is not None:
        return (linalg.transpose_matrix(cholesky_factor) @ residual)[..., 0], -log_diagonal
    return linalg.solve_lower(cholesky_factor, residual)[..., 0], log_diagonal


def _find_time_axis(site: SiteNode) -> Axis | None:
    """Return the loop axis along which `site` reads only its earlier values, or None if it reads none."""
    assert site.latent_variable is not None
    if site.latent_variable not in find_latents(*site.inputs):
        return None
    assert isinstance(site.value, Tensor)
    candidate_axes = dict(enumerate(site.axes))
    for expression in iter_expressions(site.dist):
        body, fresh_axes = inline_tables(expression, site.axes, [site.latent_variable])
        for read, condition in find_read_conditions(body, [site.latent_variable]).items():
            for axis_index in list(candidate_axes):
                reads_future = algebra.logical_and(
                    condition,
                    algebra.less(algebra.build_index(fresh_axes[axis_index]), algebra.add(read.indices[axis_index], 1)),
                )
                if not reads_future.is_data or evaluate_data(reads_future, sort_axes(reads_future.axes)).any():
                    del candidate_axes[axis_index]
    if not candidate_axes:
        raise UnsupportedError("it does not read its earlier values along a single loop")
    return candidate_axes[max(candidate_axes)]


def build_value_recurrence(site: SiteNode, value: Expr) -> Array:
    """Build the array of the values of `site` from `value`, which may read the earlier ones."""
    assert site.latent_variable is not None and isinstance(site.value, Tensor)
    axes = (*site.axes, *get_dimension_axes(site.value.shape))
    if (time_axis := _find_time_axis(site)) is None:
        return MaterializedArray(axes, value)
    body, fresh_axes = inline_tables(value, axes, [site.latent_variable])
    state = LoopState.create_in_loop(
        [time_axis := fresh_axes[axes.index(time_axis)]], site.name, site.latent_variable.shape, "float"
    )
    (body,) = algebra.replace_arrays([body], {site.latent_variable: state})
    scatter_add = algebra.build_scatter_add(
        body, [algebra.build_index(axis) for axis in fresh_axes], state.shape, set(fresh_axes) - {time_axis}
    )
    return ScanOutput(state, Scan((time_axis, False, (state,), ((state, True),)), scatter_add))
