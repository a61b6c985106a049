"""Prepares Metropolis steps for the discrete latents that are not summed out.

Variables of the same color share no term of the density, so they are updated simultaneously, each accepted or rejected
by its Markov blanket.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.nodes import Axis, Data, Expr, Latent, Scatter
from ...analyzer.expressions.tensor import Tensor, UnsupportedError, as_tensor, get_dimension_axes
from ...runtime.array_types import NumpyArray
from ...runtime.operations import Shape
from ..base.errors import CompilationError
from ..base.walks import count_site_elements
from .discrete.factor_tables import TermScope, find_term_scope
from .discrete.variable_elimination import assign_variable_indices
from .log_joint import LogDensityTerm, LogJoint, get_latent_dependencies

MAX_DISCRETE_VALUE = 2**52
MAX_COLOR_COUNT = 2000


class DiscreteUpdatePlan(NamedTuple):
    blankets: Sequence[Expr]
    """For each discrete site, an array with the sum of the terms that read each of its elements."""
    colors: NumpyArray
    low: NumpyArray
    high: NumpyArray


def build_discrete_update_plan(joint: LogJoint, shapes: Sequence[Shape]) -> DiscreteUpdatePlan | None:
    """Return None if `joint` has no discrete latent. `shapes` are the unconstrained shapes of the discrete sites."""
    if not (sites := {latent: site for latent, site in joint.remaining_latents.items() if latent.kind == "int"}):
        return None
    for latent, reason in joint.noneliminable_latents.items():
        if latent in sites:
            raise CompilationError(f"`{latent.name}` is discrete, and {reason}", sites[latent].location)
    variable_indices, value_counts = assign_variable_indices(sites)
    blanket_sums, colors = build_markov_blankets(joint.terms, variable_indices, len(value_counts))
    if colors is None:
        site = max(sites.values(), key=count_site_elements)
        raise CompilationError(f"more than {MAX_COLOR_COUNT} elements of `{site.name}` share one term", site.location)
    offsets = np.cumsum([0, *map(math.prod, shapes)])
    blankets = []
    for shape, start, stop in zip(shapes, offsets, offsets[1:], strict=False):
        site_blankets = as_tensor(np.reshape(blanket_sums[int(start) : int(stop)], shape))
        axes = get_dimension_axes(shape)
        blankets.append(
            Scatter(
                shape,
                algebra.build_scatter_add(
                    site_blankets.body, [algebra.build_index(axis) for axis in axes], shape, axes
                ),
            )
        )
    low, high = (np.repeat([float(latent.bounds[side]) for latent in sites], np.diff(offsets)) for side in (0, 1))
    return DiscreteUpdatePlan(blankets, colors, *np.clip([low, high], -MAX_DISCRETE_VALUE, MAX_DISCRETE_VALUE))


def build_markov_blankets(
    terms: Sequence[LogDensityTerm], variable_indices: Mapping[Latent, NumpyArray], variable_count: int
) -> tuple[Tensor, NumpyArray | None]:
    """Return the sum of the terms that read each variable, and their colors (None above `MAX_COLOR_COUNT`)."""
    scopes = []
    for term in (term for term in terms if not get_latent_dependencies(term.body).isdisjoint(variable_indices)):
        try:
            scopes.append(find_term_scope(term.body, term.axes, variable_indices))
        except UnsupportedError, RecursionError:  # the term may read any element of its latents
            variables_read = np.concatenate(
                [
                    indices.ravel()
                    for latent, indices in variable_indices.items()
                    if latent in get_latent_dependencies(term.body)
                ]
            )
            scopes.append(TermScope(algebra.reduce_sum(term.body, term.axes), (), variables_read[None], {}, ()))
    blanket_sums = Tensor.from_array(
        Scatter((variable_count + 1,), *(_scatter_term_to_variables(scope, variable_count) for scope in scopes))
    )
    return blanket_sums, _color_variables([scope.variables for scope in scopes], variable_count)


def _scatter_term_to_variables(scope: TermScope, variable_count: int) -> Expr:
    axes = (*scope.axes, Axis("slot", scope.variables.shape[1]))
    indices = np.where(scope.variables >= 0, scope.variables, variable_count).reshape(tuple(map(len, axes)))
    index = algebra.read_element(Data(indices), [algebra.build_index(axis) for axis in axes])
    return algebra.build_scatter_add(algebra.cast_expression(scope.body, "float"), [index], (variable_count + 1,), axes)


def _color_variables(conflict_tables: Sequence[NumpyArray], variable_count: int) -> NumpyArray | None:
    """Color the variables greedily.

    Each row of a table in `conflict_tables` lists variables whose colors must differ.
    """
    color_sets_by_variable: list[list[set[int]]] = [[] for _ in range(variable_count)]
    for rows in (rows for rows in conflict_tables if rows.shape[1] > 1):
        for row in np.unique(rows, axis=0).tolist():
            row_colors: set[int] = set()
            for variable in (variable for variable in row if variable >= 0):
                color_sets_by_variable[variable].append(row_colors)
    colors = np.zeros(variable_count, np.int64)
    for variable, color_sets in enumerate(color_sets_by_variable):
        if color_sets:
            used_colors = set().union(*color_sets)
            colors[variable] = color = next(color for color in range(variable_count) if color not in used_colors)
            if color >= MAX_COLOR_COUNT:
                return None
            for color_set in color_sets:
                color_set.add(color)
    return colors
