"""A Gaussian site as independent rows: its log density is its `pieces` minus half the sum of (body / scale)²."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Axis, Expr, Latent
from ....analyzer.expressions.tensor import Tensor, as_tensor, get_dimension_axes
from ....analyzer.model_ir import SiteNode
from ....runtime import distributions as dist
from ....runtime import linalg
from ....runtime import operations as op
from ....runtime.array_types import Operand
from ..log_joint import LogDensityTerm, get_scored_value, iter_constraint_terms, simplify_with_supports

_ONE = algebra.as_expression(1.0)


class Residuals(NamedTuple):
    site: SiteNode
    body: Expr
    scale: Expr
    scored_mask: Expr
    axes: tuple[Axis, ...]
    terms: Sequence[LogDensityTerm]
    """The normalizing constant and the constraints on the parameters."""


def build_residuals(site: SiteNode, latent_sites: Mapping[Latent, SiteNode]) -> Residuals:
    distribution = site.dist
    (x, scored_mask) = get_scored_value(site, site.latent_variable in latent_sites)
    assert isinstance(distribution, dist.Distribution)
    batch_shape = distribution.get_scored_shape(x.shape)
    log_jacobian = 0.0
    if isinstance(distribution, dist.MultivariateNormal):
        distribution, scale = extract_amplitude(distribution, latent_sites)
        whitening = _build_whitening_matrix(distribution)
        body = np.sum(whitening * (x - distribution.loc)[..., None, :], axis=-1)
        log_jacobian = op.log(linalg.get_diagonal(whitening))
    elif isinstance(distribution, dist.GaussianRandomWalk):
        body = distribution.compute_increments(x)
        scale = np.expand_dims(distribution.scale, -1)
    elif isinstance(distribution, dist.LogNormal):
        body = op.log(x) - distribution.loc
        scale = distribution.scale
        log_jacobian = -op.log(x)
    else:
        assert isinstance(distribution, dist.Normal)
        body = x - distribution.loc
        scale = distribution.scale
    axes = (*site.axes, *get_dimension_axes(batch_shape + distribution.event_shape))
    row_mask = Tensor(batch_shape, scored_mask)[(..., *[None] * len(distribution.event_shape))].body
    normalizer = algebra.where(row_mask, as_tensor(log_jacobian - op.log(scale) - op.LOG_SQRT_2PI).body, 0.0)
    terms = [
        LogDensityTerm(site, normalizer, axes),
        *iter_constraint_terms(site, distribution, scored_mask, (*site.axes, *get_dimension_axes(batch_shape))),
    ]
    return Residuals(site, as_tensor(body).body, as_tensor(scale).body, row_mask, axes, terms)


def _build_whitening_matrix(distribution: dist.MultivariateNormal) -> Operand:
    """The triangular mask is multiplied in as data, so that its zeros are structural zeros."""
    size = distribution.event_shape[0]
    cholesky_factor = distribution.compute_cholesky_factor()
    if distribution.precision_matrix is not None:
        return linalg.transpose_matrix(np.tri(size) * cholesky_factor)
    return np.tri(size) * linalg.solve_lower(cholesky_factor, np.eye(size))


def extract_amplitude(
    distribution: dist.MultivariateNormal, latent_sites: Mapping[Latent, SiteNode]
) -> tuple[dist.MultivariateNormal, Operand]:
    """Factor the positive scalar latents out of the matrix of `distribution`. Return the rest and their scale."""
    name, matrix = list(distribution.arguments.items())[1]
    if not isinstance(matrix, Tensor):
        return distribution, 1.0

    def split_amplitude(node: Expr) -> tuple[Expr, Expr]:
        is_scalar = node.depends_on_latent and not any(axis.is_dimension for axis in node.axes)
        if is_scalar and simplify_with_supports(algebra.less(0.0, node), latent_sites) is algebra.TRUE:
            return node, _ONE
        if node.depends_on_latent and (algebra.is_apply(node, op.multiply) or algebra.is_apply(node, op.divide)):
            (a, m), (b, n) = map(split_amplitude, node.args)
            return algebra.apply_operation(node.detail, a, b), algebra.apply_operation(node.detail, m, n)
        return _ONE, node

    amplitude, body = split_amplitude(matrix.body)
    power = {"covariance_matrix": 0.5, "precision_matrix": -0.5, "scale_tril": 1.0}[name]
    return replace(distribution, **{name: Tensor(matrix.shape, body)}), Tensor((), amplitude) ** power
