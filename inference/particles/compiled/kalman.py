"""Marginalizes linear-Gaussian latents with one mean and covariance in each particle (Chen and Liu 2000).

Every site is processed one element at a time, given its previous elements, so that no step inverts a matrix.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ....analyzer.affine_forms import find_dependent_nodes
from ....analyzer.expressions import algebra
from ....analyzer.expressions.affine_operations import is_affine_operation
from ....analyzer.expressions.nodes import Axis, Expr, Gather, Latent, Reduce
from ....analyzer.expressions.tensor import Tensor, UnsupportedError, as_tensor, get_dimension_axes
from ....analyzer.model_ir import SiteNode
from ....runtime import distributions as dist
from ....runtime import linalg
from ....runtime import operations as op
from ...rewrites.log_joint import get_latent_dependencies, get_scored_value
from ...rewrites.table_inlining import inline_tables
from .filter_ir import Effects, FilterInstruction, Write
from .liveness import RingBuffer

MAX_STATE_DIMENSION = 40
"""The limit on the length of the mean. The cost of a step is quadratic in that length, for each particle."""


class Equation(NamedTuple):
    """One scalar is Normal(`mean`, `scale`). For an observation, that scalar is the constant 0."""

    mean: Expr
    scale: Expr
    is_scored: Expr = algebra.TRUE
    log_jacobian: Expr = algebra.as_expression(0.0)


def build_equations(
    instructions: Sequence[FilterInstruction], members: Collection[Latent]
) -> tuple[list[FilterInstruction], dict[FilterInstruction, Equation]]:
    """Return new instructions, and an equation for each that writes or reads `members` or a recurrence of them."""
    gaussian = set(members)
    count = 0
    while len(gaussian) > count:
        count = len(gaussian)
        gaussian |= {
            candidate.leaf
            for candidate in instructions
            if candidate.leaf and candidate.recurrence and get_latent_dependencies(candidate.recurrence.body) & gaussian
        }
    new_instructions = []
    equations = {}
    for instruction in instructions:
        site = instruction.site
        recurrence = instruction.recurrence
        if recurrence is not None and instruction.leaf in gaussian:
            element_axes = recurrence.element_axes
            equation = Equation(recurrence.body, algebra.as_expression(0.0))
        elif site is not None and (
            instruction.leaf in gaussian
            or any(get_latent_dependencies(expression) & gaussian for expression in site.inputs)
        ):
            element_axes, equation = _build_equation(site)
        else:
            new_instructions.append(instruction)
            continue
        new_axes = {axis: Axis(axis.name, axis.size) for axis in element_axes}
        indices = {axis: algebra.build_index(new_axis) for axis, new_axis in new_axes.items()}
        new_instructions.append(replace(instruction, element_axes=tuple(new_axes.values())))
        expressions = (
            inline_tables(algebra.substitute_axes(expression, indices), (), gaussian)[0] for expression in equation
        )
        equations[new_instructions[-1]] = Equation(*expressions)
    return new_instructions, equations


def _build_equation(site: SiteNode) -> tuple[tuple[Axis, ...], Equation]:
    distribution: Any = site.dist
    x, scored = get_scored_value(site, False)
    log_jacobian = as_tensor(0.0)
    shape = distribution.get_scored_shape(x.shape) + distribution.event_shape
    mean = distribution.loc
    if isinstance(distribution, dist.LogNormal):
        x, log_jacobian = op.log(x), -op.log(x)
    if isinstance(distribution, dist.MultivariateNormal):
        if site.missing_mask is not None:
            scored = (~site.missing_mask).body
        identity = np.eye(size := shape[-1])
        lower = (
            distribution.compute_cholesky_factor()
            if distribution.precision_matrix is None
            else linalg.cholesky(linalg.solve(distribution.precision_matrix, identity))
        )
        scale = linalg.get_diagonal(lower)
        # The entries before one shift its mean by their own residuals, with these weights.
        weights = as_tensor(-scale[..., None] * linalg.solve_lower(lower, identity))
        is_earlier = Tensor(
            (size, size), algebra.less(*map(algebra.build_index, get_dimension_axes((size, size))[::-1]))
        )
        mean = mean + np.sum(op.where(is_earlier, weights * (x - mean)[..., None, :], 0.0), axis=-1)
    else:
        scale = distribution.scale
    mean = as_tensor(mean if site.kind == "latent" else mean - x)
    scale = as_tensor(scale)
    valid = op.where((scale > 0) & (scale < math.inf), log_jacobian, math.nan)
    return get_dimension_axes(shape), Equation(mean.as_kind("float").body, scale.body, scored, valid.body)


class KalmanState:
    def __init__(self, rings: Mapping[Latent, RingBuffer]) -> None:
        """`rings` give the index of each Gaussian variable in the mean."""
        self.rings = rings
        size = max(ring.stop for ring in rings.values())
        if size > MAX_STATE_DIMENSION:
            raise UnsupportedError(f"the Kalman state dimension {size} exceeds {MAX_STATE_DIMENSION}")
        self.mean = Latent("mean", (size,))
        self.covariance = Latent("covariance", (size, size))
        self._row = Axis("k", size)
        self._column = Axis("l", size)

    def build_effects(self, instruction: FilterInstruction, equation: Equation) -> Effects:
        row = self._row
        column = self._column
        k = algebra.build_index(row)
        l = algebra.build_index(column)  # noqa: E741

        def transpose_vector(vector: Tensor) -> Tensor:
            return _as_scalar(algebra.substitute_axes(vector.body, {row: l}))

        def multiply_by_coefficients(matrix: Tensor) -> Tensor:
            return _as_scalar(algebra.reduce_sum(op.times(matrix, transpose_vector(coefficients)).body, [column]))

        mean = _as_scalar(algebra.read_element(self.mean, [k]))
        covariance = _as_scalar(algebra.read_element(self.covariance, [k, l]))
        expected = self._evaluate_at_mean(equation.mean)
        coefficients = self._build_coefficients(equation.mean)
        noise_variance = _as_scalar(equation.scale) ** 2
        cross_covariance = multiply_by_coefficients(covariance)
        variance = _as_scalar(algebra.reduce_sum(op.times(coefficients, cross_covariance).body, [row])) + noise_variance
        log_weight = _as_scalar(equation.log_jacobian)
        scored = _as_scalar(equation.is_scored)
        if instruction.leaf is not None:
            slot = self.rings[instruction.leaf].build_slot_index(
                [algebra.build_index(axis) for axis in instruction.axes]
            )
            in_row = _as_scalar(algebra.equal(k, slot))
            in_column = _as_scalar(algebra.equal(l, slot))
            new_mean = op.where(in_row, expected, mean)
            new_row = op.where(in_column, variance, transpose_vector(cross_covariance))
            new_covariance = op.where(in_row, new_row, op.where(in_column, cross_covariance, covariance))
        else:
            gain = cross_covariance / variance
            # Joseph's form, which keeps its precision under a vague prior.
            partial_update = covariance - gain * transpose_vector(cross_covariance)
            updated_covariance = partial_update + (
                noise_variance * gain - multiply_by_coefficients(partial_update)
            ) * transpose_vector(gain)
            new_mean = op.where(scored, mean - gain * expected, mean)
            new_covariance = op.where(scored, updated_covariance, covariance)
            log_weight = log_weight - 0.5 * (expected * expected / variance + op.log(variance)) - op.LOG_SQRT_2PI
        writes = [Write(self.mean, [row], new_mean.body), Write(self.covariance, [row, column], new_covariance.body)]
        return Effects(writes, op.where(scored, log_weight, 0.0).body)

    def _evaluate_at_mean(self, body: Expr) -> Tensor:
        def replace_read(node: Expr, args: Sequence[Expr]) -> Expr | None:
            ring = self.rings.get(node.array) if isinstance(node, Gather) and isinstance(node.array, Latent) else None
            return None if ring is None else algebra.read_element(self.mean, [ring.build_slot_index(args[1:])])

        return _as_scalar(algebra.rewrite_expressions([body], replace_read, lambda node: node.depends_on_latent)[0])

    def _build_coefficients(self, body: Expr) -> Tensor:
        """Return the derivative of `body` by each slot. Unlike a finite difference, it is exact at a large offset."""
        derivatives: dict[Expr, Expr] = {}
        for node in find_dependent_nodes([body], self.rings):
            is_dependent = [arg in derivatives for arg in node.args]
            coefficients = [derivatives.get(arg, algebra.as_expression(0.0)) for arg in node.args]
            if isinstance(node, Latent):
                continue
            if isinstance(node, Gather) and node.array in self.rings and not any(is_dependent):
                slot = self.rings[node.array].build_slot_index(node.indices)  # type: ignore[index]
                derivatives[node] = algebra.where(algebra.equal(algebra.build_index(self._row), slot), 1.0, 0.0)
            elif isinstance(node, Reduce) and node.detail[0] == "sum":
                derivatives[node] = algebra.reduce_sum(coefficients[0], node.detail[1])
            elif not is_affine_operation(node, is_dependent):
                raise UnsupportedError("a mean is not an affine function of its Gaussian latents")
            elif node.detail in (op.multiply, op.times):
                derivatives[node] = algebra.apply_operation(op.times, *(derivatives.get(arg, arg) for arg in node.args))
            elif node.detail is op.divide:
                derivatives[node] = algebra.apply_operation(
                    op.times, coefficients[0], algebra.apply_operation(op.divide, 1.0, node.args[1])
                )
            elif node.detail is op.where:
                derivatives[node] = algebra.where(node.args[0], *coefficients[1:])
            else:
                derivatives[node] = algebra.apply_operation(node.detail, *coefficients)
        return _as_scalar(derivatives.get(body, algebra.as_expression(0.0)))


def _as_scalar(body: Expr) -> Tensor:
    return Tensor((), body)
