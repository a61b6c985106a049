"""Decides whether rounding in reference execution accounts for a difference from the compiled log density.

The model's expressions connect the two. With their logs stabilized, they must give the compiled value. As written, with
the argument of each of those logs perturbed by a few ulps, they must enclose every term of the reference trace.
"""

import math
from collections.abc import Container, Iterable, Sequence
from functools import cached_property

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.nodes import Expr
from ...analyzer.expressions.tensor import UnsupportedError, as_tensor, get_dimension_axes
from ...analyzer.model_ir import SiteNode
from ...runtime import operations as op
from ...runtime.array_types import NumpyArray, Operand
from ...runtime.distributions import Distribution
from ...runtime.distributions.discrete import CategoryDistribution, Geometric
from ...runtime.draws import Draws, stack_draws
from ...runtime.execution import get_recorded_values
from ...runtime.model import Program
from ...runtime.sites import get_site_name
from ...runtime.trace import Trace, TraceEntry
from ..base.errors import CompilationError
from ..base.events import Event
from ..base.messages import Code
from ..compiler.passes.simplify import simplify_expressions
from ..compiler.passes.stable_logs import LogRewriter
from ..rewrites.log_joint import ExpressionOverAxes, build_log_joint, get_scored_value
from .batch_evaluation import BatchEvaluator

_TOLERANCE = 1e-7
_PERTURBATION = 8 * math.ulp(1.0)
_UNIT_ROUNDOFF = 2.0**-53
_SATURATION_THRESHOLD = 1e-13


class RoundingCheck:
    """Walks `program` on first use, so it costs nothing while the densities agree."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def explains_difference(self, trace: Trace, compiled: float) -> bool:
        """Whether `compiled` is the real-number log joint density at `trace`, which reference execution rounded."""
        if trace.zero_density_cause or not math.isfinite(compiled) or self._outputs is None:
            return False
        evaluator, outputs = self._outputs
        try:
            columns = evaluator.evaluate_at_draws(outputs, Draws(stack_draws([get_recorded_values(trace)]), 1))
        except CompilationError:
            return False
        scored, stable, *rounded = (_flatten_terms(columns[start::5]) for start in range(5))
        is_scored = scored > 0
        stable = stable[is_scored]
        reference = np.sort(_flatten_terms(_compute_reference_terms(trace)))
        if len(stable) != len(reference) or not np.isfinite(stable).all():
            return False
        if abs(stable.sum() - compiled) > _TOLERANCE * (1 + np.abs(stable).sum()):
            return False
        # If each term is within its own bounds, the sorted terms are within the sorted bounds.
        low, high = (np.sort(bound(rounded, axis=0)[is_scored]) for bound in (np.min, np.max))
        tolerance = _TOLERANCE * (1 + np.abs(np.where(np.isfinite(reference), reference, 0.0)))
        return bool(np.all((low - tolerance <= reference) & (reference <= high + tolerance)))

    @cached_property
    def _outputs(self) -> tuple[BatchEvaluator, list[ExpressionOverAxes]] | None:
        """For each site: which terms count, and their values stabilized, as written, and perturbed both ways."""
        outputs: list[ExpressionOverAxes] = []
        try:
            evaluator = BatchEvaluator(self._program)
            rewriter = LogRewriter(evaluator.model_ir.sites)
            remaining_latents = build_log_joint(evaluator.model_ir).remaining_latents
            for site in (site for site in evaluator.model_ir.sites if site.kind != "deterministic"):
                scored, (terms, axes) = _build_terms(site, remaining_latents)
                (stable,) = simplify_expressions(rewriter.rewrite_logs([terms]))
                perturbed = (_perturb_logs(terms, rewriter.rewritten_logs, sign * _PERTURBATION) for sign in (-1, 1))
                outputs += [(body, axes) for body in (scored, stable, terms, *perturbed)]
        except CompilationError, UnsupportedError:
            return None
        return evaluator, outputs


def _build_terms(site: SiteNode, remaining_latents: Container[Expr | None]) -> tuple[Expr, ExpressionOverAxes]:
    """Which log density terms of `site` are scored, and their values."""
    value, scored = get_scored_value(site, site.latent_variable in remaining_latents)
    terms = as_tensor(site.dist.log_prob(value)) if isinstance(site.dist, Distribution) else value
    return scored, (terms.body, (*site.axes, *get_dimension_axes(terms.shape)))


def _perturb_logs(body: Expr, logs: set[Expr], offset: float) -> Expr:
    """`body` with `offset` added to the argument of each of `logs` whose error is absolute, not relative."""

    def perturb_node(node: Expr, args: Sequence[Expr]) -> Expr | None:
        if node not in logs or (node.detail is op.log and args[0].detail in (op.exp, op.expit)):
            return None
        domain_start = 0.0 if node.detail is op.log else -1.0
        return algebra.apply_operation(
            node.detail, algebra.apply_operation(op.maximum, algebra.add(args[0], offset), domain_start)
        )

    return algebra.rewrite_expressions([body], perturb_node, lambda node: not node.is_data)[0]


def _flatten_terms(arrays: Iterable[NumpyArray]) -> NumpyArray:
    """One vector, with −inf for NaN and +inf, as in `Trace.log_density`."""
    values = np.concatenate([np.zeros(0), *map(np.ravel, arrays)])
    return np.where(values < math.inf, values, -math.inf)


def _compute_reference_terms(trace: Trace) -> Iterable[NumpyArray]:
    for entry in trace.entries.values():
        if entry.dist is not None:
            terms = np.asarray(entry.dist.log_prob(entry.value))
            yield terms[np.broadcast_to(entry.get_scored_mask(), terms.shape)]
        elif entry.kind == "factor":
            yield entry.value


def check_saturation(traces: Iterable[Trace]) -> list[Event]:
    """Return a problem if rounding truncates the posterior near some of `traces`, which are posterior draws."""
    names = list(filter(None, map(find_saturated_site, traces)))
    return [Event(Code.SATURATED, names)] if names else []


def find_saturated_site(trace: Trace) -> str | None:
    """The name of a site that gives its value a probability within a few hundred ulps of rounding to 0.

    A posterior draw of reference execution with such a site is adjacent to the region that rounding excludes, so the
    posterior is truncated. Rejected proposals are no evidence, as they saturate in most logistic regressions.
    """
    for entry in trace.entries.values():
        probability = _compute_outcome_probabilities(entry)
        if probability is not None and np.any(is_small := probability < _SATURATION_THRESHOLD):
            small_probabilities = np.asarray(probability)[is_small]
            # A difference of two numbers near 1 is an integer multiple of the unit roundoff.
            ulps = small_probabilities / _UNIT_ROUNDOFF
            is_cancelled = (ulps > 0.5) & (np.abs(ulps - np.rint(ulps)) < 1e-13 * ulps)
            if is_cancelled.any() or (entry.kind != "factor" and np.any(small_probabilities < np.finfo(float).tiny)):
                return get_site_name(entry.address)
    return None


def _compute_outcome_probabilities(entry: TraceEntry) -> Operand | None:
    """The `probs` of the outcomes that occurred, with 1 for the others; or the weights of a factor."""
    distribution = entry.dist
    x = entry.value
    if entry.kind == "factor":
        return np.exp(np.minimum(x, 0.0))
    if (probs := getattr(distribution, "probs", None)) is None:
        return None
    if isinstance(distribution, CategoryDistribution):
        counts = x if distribution.event_shape else np.expand_dims(x, -1) == np.arange(distribution.category_count)
        return np.where(counts > 0, probs, 1.0)
    successes, failures = (
        (x >= 0, x) if isinstance(distribution, Geometric) else (x, getattr(distribution, "total_count", 1) - x)
    )
    return np.minimum(np.where(successes > 0, probs, 1.0), np.where(failures > 0, 1 - probs, 1.0))
