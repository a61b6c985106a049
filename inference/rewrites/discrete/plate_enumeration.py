"""Sums out conditionally independent discrete latents, as in a mixture, by vectorized array arithmetic."""

import math
from collections.abc import Sequence

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Expr, Latent, Scatter
from ....analyzer.expressions.tensor import Tensor, as_tensor, build_coordinates, get_dimension_axes
from ....runtime import operations as op
from ....runtime.array_types import NumpyArray, Operand
from ..log_joint import ConditionalSampler, ExpressionOverAxes
from .factor_tables import FactorTable


def are_independent(variable_indices: NumpyArray, factors: Sequence[FactorTable]) -> bool:
    """Whether each element of `factors` reads at most one variable, and that variable is in `variable_indices`."""
    low = variable_indices[variable_indices >= 0].min()
    high = variable_indices.max()
    return all(
        len(factor.widths) == 1
        and np.all((factor.variables < 0) | ((factor.variables >= low) & (factor.variables <= high)))
        for factor in factors
    )


def enumerate_plate(
    latent: Latent, variable_indices: NumpyArray, factors: Sequence[FactorTable], value_count: int
) -> tuple[list[ExpressionOverAxes], ConditionalSampler]:
    """Sum out `latent`, whose variables are `variable_indices`. Return the new terms and its sampler."""
    first_variable = int(variable_indices[variable_indices >= 0].min())
    lowest_value = int(latent.bounds[0])
    shape = (value_count, int(variable_indices.max()) - first_variable + 1)
    total = algebra.as_expression(0.0)
    scatter_adds = []
    terms = list[ExpressionOverAxes]()
    for factor in factors:
        variables = factor.variables[:, 0] - first_variable
        table = algebra.cast_expression(factor.table, "float")
        if len(factor.axes) <= 1 and np.array_equal(variables, np.arange(shape[1])):
            substitution = dict(zip((factor.assignment_axis, *factor.axes), build_coordinates(shape), strict=False))
            total = algebra.add(total, algebra.substitute_axes(table, substitution))
            continue
        variable_index = _as_factor_expression(factor, variables)
        is_read = algebra.less(-1, variable_index)
        indices = [algebra.build_index(factor.assignment_axis), variable_index]
        scatter_adds.append(
            algebra.build_scatter_add(
                algebra.where(is_read, table, 0.0), indices, shape, (factor.assignment_axis, *factor.axes)
            )
        )
        constant_entry = algebra.substitute_axes(table, {factor.assignment_axis: algebra.ZERO})
        terms.append((algebra.where(is_read, 0.0, constant_entry), factor.axes))
    log_masses: Operand = Tensor(shape, total) + (
        Tensor.from_array(Scatter(shape, *scatter_adds)) if scatter_adds else 0.0
    )
    # A value at which a parameter is invalid has weight zero, and must not make the sum NaN.
    log_masses = op.where(log_masses < math.inf, log_masses, -math.inf)
    log_totals = op.logaddexp(log_masses[0], log_masses[1]) if shape[0] == 2 else op.logsumexp(log_masses, axis=0)
    terms.append((log_totals.body, get_dimension_axes(shape[1:])))
    masses = op.exp(log_masses - np.max(log_masses, axis=0))

    def draw_samples(
        values: Sequence[NumpyArray], point_count: int, rng: np.random.Generator
    ) -> tuple[list[NumpyArray], float]:
        cumulative_masses = (
            np.cumsum(values[0], axis=1) if shape[0] > shape[1] else _compute_cumulative_masses(values[0])
        )
        samples = np.sum(
            cumulative_masses[:, :-1] <= rng.random((point_count, 1, shape[1])) * cumulative_masses[:, -1:], axis=1
        )
        probabilities = np.take_along_axis(values[0][:1], samples[:1, None], axis=1) / cumulative_masses[:1, -1:]
        samples = (
            samples
            if variable_indices.size == shape[1]
            else samples[:, np.maximum(variable_indices - first_variable, 0)]
        )
        return [samples.reshape(point_count, *variable_indices.shape) + lowest_value], np.log(probabilities).sum()

    return terms, ConditionalSampler([latent], [(masses.body, get_dimension_axes(shape))], draw_samples)


def _as_factor_expression(factor: FactorTable, values: NumpyArray) -> Expr:
    return as_tensor(values.reshape(tuple(map(len, factor.axes)))).get_element(
        [algebra.build_index(axis) for axis in factor.axes]
    )


def _compute_cumulative_masses(masses: NumpyArray) -> NumpyArray:
    """Accumulate `masses` along axis 1. `np.cumsum` does not vectorize across a short axis."""
    cumulative_masses = masses.copy()
    for value in range(1, masses.shape[1]):
        cumulative_masses[:, value] += cumulative_masses[:, value - 1]
    return cumulative_masses
