"""The integral that replaces a Gaussian block: its terms of the density, and the block's conditional sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np

from ....analyzer.expressions.nodes import Array, Latent
from ....analyzer.expressions.tensor import Tensor, get_dimension_axes
from ....analyzer.model_ir import SiteNode
from ....runtime import operations as op
from ....runtime.array_types import NumpyArray
from ....runtime.errors import Error
from ...base.errors import PrecisionLossError
from ..log_joint import ConditionalSampler, LogDensityTerm
from .solver import BlockSolver

_CRITICAL_PIVOT_RATIO = 1e-24
_MAX_CRITICAL_DRAW_FRACTION = 0.003
"""The kernel fails slightly below this pivot ratio. If many draws are this close, some mass lies beyond the limit."""
_SINGULAR_PIVOT_RATIO = 1e-25


@dataclass(frozen=True, eq=False)
class GaussianIntegral:
    solver: BlockSolver
    factors: Array
    precisions: Tensor
    groups: NumpyArray
    """For each variable, the index of the element of `precisions` that scales it."""
    variable_indices: Mapping[Latent, NumpyArray]
    observation_row_mask: NumpyArray | None
    """1 for each row that is not a constraint; None if the block has no constraints."""
    weight_factor_indices: NumpyArray
    """The indices of the factors that are the precisions of those rows."""
    flat_latents: Sequence[Latent]
    """The members that have flat priors."""
    column_norms: NumpyArray
    """The Euclidean norm of each variable's column."""

    @cached_property
    def dimension(self) -> int:
        return sum(int((indices >= 0).sum()) for indices in self.variable_indices.values())

    def build_terms(self, site: SiteNode) -> list[LogDensityTerm]:
        result = Tensor.from_array(self.solver.build_integral(self.factors))
        group_sizes = np.bincount(self.groups[: self.dimension], minlength=self.precisions.size)
        group_terms = -0.5 * (self.precisions * result[1:] + group_sizes * op.log(self.precisions))
        shared_term = self.dimension * op.LOG_SQRT_2PI - 0.5 * result[0]
        return [
            LogDensityTerm(site, shared_term.body, ()),
            LogDensityTerm(site, group_terms.body, get_dimension_axes(self.precisions.shape)),
        ]

    @property
    def conditional_sampler(self) -> ConditionalSampler:
        inputs = [(self.factors, ()), (self.precisions.body, get_dimension_axes(self.precisions.shape))]
        return ConditionalSampler(list(self.variable_indices), inputs, self._draw_samples)

    def _draw_samples(
        self, values: Sequence[NumpyArray], point_count: int, rng: np.random.Generator
    ) -> tuple[list[NumpyArray], float]:
        factors, precisions = values
        noise = rng.standard_normal(
            (point_count, len(self.groups if self.observation_row_mask is None else self.observation_row_mask))
        )
        # A block with constraints has one group, and one without has a standard normal for each variable.
        variable_precisions = precisions[:, self.groups[: self.dimension]] if self.precisions.size > 1 else precisions
        first_noise = noise[:1].copy()
        if self.observation_row_mask is not None or self.precisions.body.depends_on_latent:
            noise *= (1.0 if self.observation_row_mask is None else self.observation_row_mask) / np.sqrt(
                variable_precisions
            )
        draws = self.solver.draw_samples(factors, noise)
        squared_distance = (
            first_noise[0] @ first_noise[0]
            if self.precisions.size > 1
            else draws.squared_distance[0] * variable_precisions[0, 0]
        )
        log_density = 0.5 * (
            draws.log_determinant[0] + self.dimension * np.log(variable_precisions[0]).mean() - squared_distance
        )
        critical_draw_count = np.sum(draws.min_pivot_ratio < _CRITICAL_PIVOT_RATIO) * self.factors.depends_on_latent
        if np.isnan(draws.log_determinant).any() or critical_draw_count > max(
            _MAX_CRITICAL_DRAW_FRACTION * point_count, 1
        ):
            self._raise_singular_error(factors[np.argmin(draws.min_pivot_ratio)], first_noise)
        members = [
            draws.columns.take(self.solver.layout.permutation[indices], axis=1)
            for indices in self.variable_indices.values()
        ]
        return members, log_density - self.dimension * op.LOG_SQRT_2PI

    def _raise_singular_error(self, factors: NumpyArray, noise: NumpyArray) -> NoReturn:
        """Raise the error for a failed factorization at `factors`.

        With unit precisions a block can only be structurally singular, and a draw then shows which latents are
        unidentified.
        """
        unit_weight_factors = factors.copy()
        unit_weight_factors[self.weight_factor_indices] = 1.0
        draws = self.solver.draw_samples(unit_weight_factors[None].copy(), noise)
        if (
            self.flat_latents
            and np.isfinite(unit_weight_factors).all()
            and draws.min_pivot_ratio[0] < _SINGULAR_PIVOT_RATIO
        ):
            magnitudes = np.abs(draws.columns[0, self.solver.layout.permutation]) * np.where(
                self.column_norms > 0, self.column_norms, 1.0
            )
            unidentified_names = [
                latent.name
                for latent in self.flat_latents
                if magnitudes[self.variable_indices[latent]].max(initial=0) > 1e-4 * magnitudes.max()
            ]
            if unidentified_names:
                names = " and ".join(f"`{name}`" for name in dict.fromkeys(unidentified_names))
                raise Error(
                    f"the posterior is improper: neither the data nor a flat prior determines {names}; "
                    "use a proper prior, or drop a predictor that is collinear with the others"
                )
        raise PrecisionLossError(
            "a Gaussian block loses all precision, or has an invalid parameter, at some of the draws"
        )
