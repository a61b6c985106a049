"""Comparisons of latents that no draw crosses. The density may be far higher on their other side."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.evaluator import Evaluator, sort_axes
from ...analyzer.expressions.nodes import Expr, count_elements, find_latents, traverse_postorder
from ...analyzer.model_ir import ModelIR
from ...runtime import operations as op
from ...runtime.array_types import NumpyArray
from ..base.events import Event
from ..base.messages import Code
from ..density.density import Density
from ..samplers.coordinate_grid import CoordinateGrid, build_projection_grid

_MAX_THRESHOLD_COUNT = 4
_MAX_COMPARISON_SIZE = 100
_TAIL_RATE = 1.5
_MIN_UNCROSSED_MASS = 0.02


class ThresholdSurvey(NamedTuple):
    grids: list[CoordinateGrid]
    """Along the margins of the nearest comparisons that continuous coordinates decide."""
    problems: list[Event]
    """For comparisons that many discrete coordinates decide, which no grid can cross."""


def survey_thresholds(density: Density, draws: NumpyArray) -> ThresholdSurvey:
    """Examine the comparisons in `density` that `draws`, which is (draw, dimension), seldom or never cross."""
    comparisons = density.memo.get("comparisons", partial(_find_comparisons, density))
    if not comparisons or density.size < 2:
        return ThresholdSurvey([], [])
    outputs = [(algebra.apply_operation(op.subtract, *node.args), sort_axes(node.axes)) for node in comparisons]
    evaluator = density.memo.get("comparison margins", partial(Evaluator, outputs, density.latent_variables))
    groups = [group.reshape(len(draws), -1) for group in evaluator(density.split_points(draws), len(draws))]
    owners = np.repeat(np.arange(len(groups)), [group.shape[1] for group in groups])
    margins = np.concatenate(groups, axis=1)
    scores = np.nan_to_num(np.abs(margins.mean(axis=0)) / margins.std(axis=0), nan=np.inf, posinf=np.inf)
    survey = ThresholdSurvey([], [])
    for column in [column for column in np.argsort(scores) if 2 < scores[column] < np.inf][:_MAX_THRESHOLD_COUNT]:
        can_regress = 1 < density.continuous_size <= len(draws) / 4
        if grid := build_projection_grid(draws, margins[:, column], density.continuous_size) if can_regress else None:
            survey.grids.append(grid)
        elif density.discrete_updates and not (node := comparisons[owners[column]]).axes:
            survey.problems.extend(_check_uncrossed_threshold(density, node, draws, margins[:, column], scores[column]))
    return survey


def _check_uncrossed_threshold(
    density: Density, comparison: Expr, draws: NumpyArray, margins: NumpyArray, score: float
) -> list[Event]:
    """Return a problem if the other side of `comparison`, `score` standard deviations away, may hold relevant mass.

    Its probability is taken as that of an exponential tail, and weighted by the gain in density from crossing.
    """
    outcomes = margins < 0 if algebra.is_apply(comparison, op.less) else margins <= 0
    correlations = np.nan_to_num((margins - margins.mean()) @ draws / (len(draws) * margins.std() * draws.std(axis=0)))
    if outcomes.any() != outcomes.all() or np.abs(correlations).max() > 0.99:  # a scan covers a single coordinate
        return []
    (crossed,) = algebra.replace_arrays([density.total], {comparison: algebra.as_expression(not outcomes[0])})
    evaluator = Evaluator([(density.total, ()), (crossed, ())], density.latent_variables)
    log_densities, crossed_log_densities = evaluator(density.split_points(draws), len(draws))
    gain = float(np.median(crossed_log_densities - log_densities))
    if not gain + min(-math.log(len(draws)), -_TAIL_RATE * score) > math.log(_MIN_UNCROSSED_MASS):
        return []
    return [Event(Code.UNCROSSED_THRESHOLD, [leaf.name for leaf in find_latents(comparison)], gain=gain)]


def _find_comparisons(density: Density) -> Sequence[Expr]:
    """Return the first comparisons of latents in `density` that have few elements and lie outside any scan."""
    return [
        node
        for node in traverse_postorder([density.total], predicate=lambda node: node.depends_on_latent)
        if node.depends_on_latent and not node.free_loop_states and count_elements(node.axes) <= _MAX_COMPARISON_SIZE
        if algebra.is_apply(node, op.less) or algebra.is_apply(node, op.less_equal)
    ][:_MAX_COMPARISON_SIZE]


def has_hidden_weights(walk: ModelIR) -> bool:
    """Whether a `factor` reads a latent, or an observation depends on a comparison of one."""
    for site in walk.sites:
        expressions = [site.value.body, site.guard, *site.inputs] if site.kind in ("factor", "observed") else []
        nodes = traverse_postorder(expressions, predicate=lambda node: node.depends_on_latent)
        if any(node.depends_on_latent and (site.kind == "factor" or node.kind == "bool") for node in nodes):
            return True
    return False
