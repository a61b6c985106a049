"""Factors out a latent that scales a whole block, so that it may be conjugate to the block's integral."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Expr, Latent, find_latents
from ....analyzer.expressions.tensor import Tensor, UnsupportedError
from ....analyzer.model_ir import SiteNode
from ....runtime.supports import Interval, is_exactly
from ..log_joint import get_latent_dependencies
from ..monomials import ExpansionError, match_monomial
from ..table_inlining import inline_tables
from .residuals import Residuals


class CommonScale(NamedTuple):
    """Each row's precision has one element of `precisions` as a factor, which is omitted from the factorization."""

    precisions: Tensor
    residuals: Sequence[Residuals]
    groups: Sequence[Expr]
    """For each of `residuals`, the index into `precisions`."""


def find_common_scale(residuals: Sequence[Residuals], latent_sites: Mapping[Latent, SiteNode]) -> CommonScale | None:
    shared_latents = (
        frozenset.intersection(*(get_latent_dependencies(site_residuals.scale) for site_residuals in residuals))
        if residuals
        else ()
    )
    for latent in sorted(shared_latents, key=lambda latent: latent.serial):
        support = latent_sites[latent].support if latent in latent_sites else None
        if (
            not isinstance(support, Interval)
            or not is_exactly(support.low, 0)
            or not support.has_bijection
            or latent_sites[latent].kind != "latent"
        ):
            continue
        if latent_sites[latent].guard is not algebra.TRUE or any(
            latent in find_latents(other.body, other.scored_mask) for other in residuals
        ):
            continue
        unscaled_residuals = []
        groups = []
        powers = set()
        try:
            for site_residuals in residuals:
                body, axes = inline_tables(site_residuals.scale, site_residuals.axes, [latent])
                coefficient, power, flat_index = match_monomial(body, latent)
                original_indices = dict(zip(axes, map(algebra.build_index, site_residuals.axes), strict=True))
                unscaled_residuals.append(
                    site_residuals._replace(scale=algebra.substitute_axes(coefficient, original_indices))
                )
                groups.append(algebra.substitute_axes(flat_index, original_indices))
                powers.add(power)
        except ExpansionError, UnsupportedError:
            continue
        if len(powers) == 1 and all(group.is_data for group in groups):
            return CommonScale(np.ravel(Tensor.from_array(latent)) ** (-2 * powers.pop()), unscaled_residuals, groups)
    return None
