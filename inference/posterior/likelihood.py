"""The log-likelihood of each observed element, conditional on a draw's latents except its local label."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...analyzer.expressions.evaluator import evaluate_data
from ...analyzer.expressions.tensor import UnsupportedError
from ...runtime.array_types import NumpyArray
from ...runtime.distributions.base import get_trailing_axes
from ...runtime.draws import Draws, SiteDraws, get_draw_values, stack_draws
from ...runtime.errors import Error
from ...runtime.execution import get_recorded_values
from ...runtime.sites import Address, get_site_name
from ...runtime.trace import Trace
from ..base.errors import CompilationError
from ..compiler.passes.stable_logs import stabilize_logs
from ..density.batch_evaluation import BatchEvaluator
from ..density.comparison import LOG_LIKELIHOOD_TOLERANCE, matches_reference
from ..density.draw_reconstruction import check_draw_memory
from ..rewrites.log_joint import build_pointwise_log_prob, get_scored_value
from ..statistics.scalar_components import ScalarComponents, iter_scalar_components
from .marginal_log_likelihood import MAX_OBSERVATIONS_PER_LABEL, marginalize_local_labels
from .particles import DrawExecutions


class LogLikelihood(Draws):
    """Indexed like a posterior, by observed site; missing entries are masked. As an array it is (draw, entry)."""

    warning: str | None = None
    """Why these terms are unreliable for leave-one-out estimates, or None."""
    data: NumpyArray
    """The observed values, sorted."""

    def iter_components(self) -> Iterator[ScalarComponents]:
        return (
            components
            for site_blocks in self.blocks.values()
            for block in site_blocks
            for components in iter_scalar_components(block)
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        columns = [np.ma.filled(components.get_values(1), np.nan)[:, 0].T for components in self.iter_components()]
        return np.concatenate([np.zeros((self.count, 0)), *columns], axis=1, dtype=dtype)


def compute_log_likelihood(runs: DrawExecutions) -> LogLikelihood:
    trace = runs.get_trace(0)
    if not (first_terms := _compute_trace_terms(trace)):
        raise Error("the model has no observed site, so it has no log-likelihood; a `factor` does not count as one")
    try:
        batch_result = _compute_batch_terms(runs.batch, runs.draws, first_terms) if runs.batch else None
    except CompilationError, UnsupportedError:
        batch_result = None
    for address, values in (get_draw_values(batch_result[0], 0) if batch_result else first_terms).items():
        if np.isnan(np.ma.filled(values, 0.0)).any():
            raise trace.entries[address].build_error(
                "it has an invalid parameter, or reads a missing value that has no draws"
            )
    blocks, summed_names = batch_result or (
        stack_draws([_compute_trace_terms(runs.get_trace(draw)) for draw in range(runs.draws.count)]),
        set(),
    )
    terms = LogLikelihood(blocks, runs.draws.count)
    terms.data = np.sort(
        np.concatenate(
            [
                np.ma.compressed(block.values)
                for site_blocks in get_observed_data(trace).blocks.values()
                for block in site_blocks
            ]
        )
    )
    label_counts = Counter[str]()
    for address, visit in trace.entries.items():
        if (
            visit.kind == "latent"
            and visit.dist
            and visit.dist.support.is_discrete
            and get_site_name(address) not in summed_names
        ):
            label_counts[get_site_name(address)] += np.size(visit.value)
    if not summed_names and label_counts.total() >= max(
        sum(map(np.size, first_terms.values())) / MAX_OBSERVATIONS_PER_LABEL, 2
    ):
        name = label_counts.most_common(1)[0][0]
        terms.warning = f"each entry is scored given `{name}`, which it may almost determine, so elpd may be too high"
    return terms


def get_observed_data(trace: Trace) -> Draws:
    """Return the observed values of `trace` as one draw, with the missing elements masked."""
    observed_visits = {address: visit for address, visit in trace.entries.items() if visit.kind == "observed"}
    values = get_recorded_values(trace, observed=True)
    data = {
        site_address: values[site_address]
        if site_visit.missing_mask is None
        else np.ma.array(site_visit.value, mask=site_visit.missing_mask)
        for site_address, site_visit in observed_visits.items()
    }
    return Draws(stack_draws([data]), 1)


def _compute_trace_terms(trace: Trace) -> dict[Address, NumpyArray]:
    terms_by_address = {}
    for address, visit in trace.entries.items():
        if visit.kind == "observed" and (distribution := visit.dist) is not None:
            terms = distribution.log_prob(visit.value)
            missing_mask = (
                False
                if visit.missing_mask is None
                else np.any(visit.missing_mask, axis=get_trailing_axes(len(distribution.event_shape)))
            )
            if not np.all(missing_mask):
                terms_by_address[address] = np.ma.array(terms, mask=missing_mask) if np.any(missing_mask) else terms
    return terms_by_address


def _compute_batch_terms(
    run: BatchEvaluator, draws: Draws, first_terms: dict[Address, NumpyArray]
) -> tuple[list[SiteDraws], set[str]] | None:
    """Return the log-likelihood blocks and the names of the summed-out labels.

    Return None if the first draw's terms differ from `first_terms`, which come from reference execution.
    """
    sites = [site for site in run.sites if site.kind == "observed"]
    check_draw_memory(draws.count, sites)
    outputs = [build_pointwise_log_prob(site) for site in sites]

    def build_blocks(columns: Sequence[NumpyArray]) -> list[SiteDraws]:
        blocks = []
        for site, (_, axes), terms in zip(sites, outputs, columns, strict=True):
            unscored = ~evaluate_data(get_scored_value(site, False)[1], axes)
            blocks += run.build_site_draws(
                site,
                terms if site.missing_mask is None else np.ma.array(terms, mask=np.broadcast_to(unscored, terms.shape)),
            )
        return blocks

    if not _matches_reference_terms(
        get_draw_values(build_blocks(run.evaluate_at_draws(outputs, Draws(draws.select_draws([0]), 1))), 0), first_terms
    ):
        return None
    bodies = stabilize_logs([body for body, _ in outputs], run.model_ir.sites)
    outputs = [(body, axes) for body, (_, axes) in zip(bodies, outputs, strict=True)]
    columns, summed_names = marginalize_local_labels(run, outputs, draws) or (
        run.evaluate_at_draws(outputs, draws),
        set(),
    )
    return build_blocks(columns), summed_names


def _matches_reference_terms(actual: dict[Address, NumpyArray], reference: dict[Address, NumpyArray]) -> bool:
    def flatten_values(values: Sequence[NumpyArray]) -> NumpyArray:
        return np.concatenate([np.zeros(0), *(np.ma.filled(value, np.nan).ravel() for value in values)])

    return actual.keys() == reference.keys() and matches_reference(
        flatten_values([actual[address] for address in reference]),
        flatten_values(list(reference.values())),
        LOG_LIKELIHOOD_TOLERANCE,
    )
