"""Sums an observation's local label, a discrete latent of its own, out of its log-likelihood.

Conditional on its label, a well-separated observation has a high likelihood in every draw, and leave-one-out estimates
are too optimistic: the draws never contain the labels that it could have once it is left out. Each element is therefore
scored conditional on all latents except that label.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.nodes import Expr
from ...analyzer.expressions.tensor import UnsupportedError
from ...runtime.array_types import NumpyArray
from ...runtime.draws import Draws
from ...runtime.operations import logsumexp
from ..base.walks import count_site_elements
from ..compiler.passes.stable_logs import LogRewriter
from ..density.batch_evaluation import BatchEvaluator, LatentValues, as_evaluator_output
from ..rewrites.discrete.factor_tables import find_term_scope
from ..rewrites.discrete.variable_elimination import assign_variable_indices, count_support_values, find_finite_sites
from ..rewrites.log_joint import ExpressionOverAxes, build_log_joint
from ..rewrites.markov_blankets import build_markov_blankets

MAX_OBSERVATIONS_PER_LABEL = 10
"""Labels count as local if there is at least one for this many observed elements."""
_MAX_PASS_COUNT = 100
_LOG_DENSITY_FLOOR = -1e7
"""Replaces a log density of −inf, which could not be subtracted again."""


def marginalize_local_labels(
    run: BatchEvaluator, terms: Sequence[ExpressionOverAxes], draws: Draws
) -> tuple[list[NumpyArray], set[str]] | None:
    """Return the marginal values of `terms` and the names of the summed-out sites.

    Return None if there are no local labels, or if they need more than `_MAX_PASS_COUNT` evaluations.
    """
    joint = build_log_joint(run.model_ir)
    min_label_count = max(sum(np.prod([*map(len, axes)]) for _, axes in terms) / MAX_OBSERVATIONS_PER_LABEL, 2)
    label_sites = {
        latent: site
        for latent, site in find_finite_sites(joint).items()
        if site.kind == "latent" and latent not in joint.noneliminable_latents
    }
    if not label_sites or sum(map(count_site_elements, label_sites.values())) < min_label_count:
        return None
    variable_indices, value_counts = assign_variable_indices(label_sites)
    bodies = LogRewriter(run.model_ir.sites).rewrite_logs([joint_term.body for joint_term in joint.terms])
    joint_terms = [
        joint_term._replace(body=_clamp_to_floor(body)) for joint_term, body in zip(joint.terms, bodies, strict=True)
    ]
    blankets, colors = build_markov_blankets(joint_terms, variable_indices, len(value_counts))
    if colors is None or (colors.max() + 1) * max(value_counts) > _MAX_PASS_COUNT:
        return None
    try:
        scopes = [find_term_scope(*term, variable_indices) for term in terms]
    except UnsupportedError, RecursionError:
        return None
    # An element that reads several labels is assigned to the last one.
    label_indices = [
        np.broadcast_to(scope.variables.max(axis=1).reshape(scope.shape), [*map(len, scope_term[1])])
        for scope, scope_term in zip(scopes, terms, strict=True)
    ]
    colors, sizes = np.append(colors, -1), np.array([*value_counts, 0])

    def marginalize_batch(
        evaluate: Callable[[LatentValues, int], list[NumpyArray]], latent_values: LatentValues, draw_count: int
    ) -> list[NumpyArray]:
        marginals = [
            np.where(values > _LOG_DENSITY_FLOOR, values, -np.inf) for values in evaluate(latent_values, draw_count)[1:]
        ]
        for color in range(colors.max() + 1):
            passes = []
            for value in range(max(value_counts)):
                assigned_values = {
                    latent: np.where(
                        colors[indices] == color,
                        min(value, int(count_support_values(latent)) - 1) + int(latent.bounds[0]),
                        latent_values[latent],
                    )
                    for latent, indices in variable_indices.items()
                }
                blanket, *scores = evaluate(latent_values | assigned_values, draw_count)
                passes.append((np.where(value < sizes, blanket, -np.inf), scores))
            for term_index, label_index in enumerate(label_indices):
                log_joint = np.stack([blanket[:, label_index] for blanket, _ in passes])
                log_joint_without_term = log_joint - np.stack([scores[term_index] for _, scores in passes])
                np.copyto(
                    marginals[term_index],
                    logsumexp(log_joint, 0) - logsumexp(log_joint_without_term, 0),
                    where=colors[label_index] == color,
                )
        return marginals

    outputs = [as_evaluator_output(blankets), *((_clamp_to_floor(body), axes) for body, axes in terms)]
    return run.evaluate_at_draws(outputs, draws, marginalize_batch), {site.name for site in label_sites.values()}


def _clamp_to_floor(body: Expr) -> Expr:
    return algebra.where(algebra.less(_LOG_DENSITY_FLOOR, body), body, _LOG_DENSITY_FLOOR)
