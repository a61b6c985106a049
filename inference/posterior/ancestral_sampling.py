"""Vectorized predictive sampling: each site is held, intervened on, or drawn conditional on the earlier sites."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...analyzer.addresses import get_active_iterations, get_execution_order_key, unravel_iterations
from ...analyzer.expressions import algebra
from ...analyzer.expressions.nodes import Latent, find_latents
from ...analyzer.model_ir import SiteNode
from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution
from ...runtime.draws import Draws, SiteDraws
from ...runtime.errors import Error
from ...runtime.predictive_handler import PredictivePolicy
from ..base.errors import CompilationError
from ..density.batch_evaluation import (
    BatchEvaluator,
    DrawSource,
    LatentValues,
    as_evaluator_output,
    build_batch_evaluator,
)
from ..rewrites.barren_nodes import iter_symbolic_parameters, substitute_parameters


class PredictiveBatch(NamedTuple):
    blocks: list[SiteDraws]
    results: dict[Any, NumpyArray]


class _SamplingStep(NamedTuple):
    """Draws some iterations of a site."""

    site: SiteNode
    rows: NumpyArray
    parameters: Callable[[LatentValues, int], list[NumpyArray]]
    """Evaluates the site's parameters, with the shape (draw, row, *parameter axes)."""


def sample_predictive_batch(
    run: BatchEvaluator,
    draws: Draws,
    draw_indices: NumpyArray,
    replay: PredictivePolicy,
    observed_names: set[str],
    seed: int,
) -> PredictiveBatch:
    """Sample one run for each of `draw_indices`. `run` must treat the sites in `observed_names` as latents."""
    held_values = {}
    intervened = {}
    rows_to_sample = {}
    for site in run.sites_by_latent.values():
        intervened[site] = _collect_interventions(run, site, replay)
        held_values[site] = (
            [] if site.name in observed_names else list(_iter_held_values(run, site, draws, replay, intervened[site]))
        )
        assigned_rows = np.concatenate([[*intervened[site]], *(held.iterations for held in held_values[site])])
        if len(remaining_rows := np.setdiff1d(get_active_iterations(site), assigned_rows)):
            rows_to_sample[site] = remaining_rows
    steps = list(_iter_sampling_steps(rows_to_sample))
    faults = [
        (algebra.reduce_sum(fault.condition, fault.condition.axes), ()) for fault in run.model_ir.raise_conditions
    ]
    values = [as_evaluator_output(site.value, site.axes) for site in run.sites]
    evaluate_outputs = build_batch_evaluator([*faults, *values, *map(as_evaluator_output, run.result_tensors.values())])

    def sample_batch(batch_indices: NumpyArray, start: int) -> list[NumpyArray]:
        rng = np.random.default_rng([seed, start])
        latent_values = {}
        for latent, site in run.sites_by_latent.items():
            latent_values[latent] = run.gather_latent_values(site, held_values[site], batch_indices)
            for row, value in intervened[site].items():
                _flatten_loop_axes(site, latent_values[latent])[:, row] = value
        for step in steps:
            _sample_step(step, latent_values, len(batch_indices), rng)
        columns = evaluate_outputs(latent_values, len(batch_indices))
        if any(column.any() for column in columns[: len(faults)]):
            raise CompilationError("the model raises an exception", run.model_ir.location)
        return columns[len(faults) :]

    columns = run.map_batches(sample_batch, draw_indices)
    blocks = [
        block for site, column in zip(run.sites, columns, strict=False) for block in run.build_site_draws(site, column)
    ]
    return PredictiveBatch(blocks, dict(zip(run.result_tensors, columns[len(run.sites) :], strict=True)))


def _collect_interventions(run: BatchEvaluator, site: SiteNode, replay: PredictivePolicy) -> dict[int, NumpyArray]:
    """Return the intervened values of `site`, by row."""
    values_by_row = {}
    for address_group in run.addresses[site] if replay.interventions else ():
        for address, row in zip(address_group.list_addresses(), address_group.iterations.tolist(), strict=True):
            try:
                if (value := replay.get_intervention_value(address, site.value.shape)) is not None:  # type: ignore[union-attr]
                    values_by_row[row] = value
            except Error:
                raise CompilationError("an intervention does not match the shape of its site", site.location) from None
    low, high = site.latent_variable.bounds if site.latent_variable is not None else (0, 0)
    # The walker's proofs about indices and signs assume the site's support.
    if (
        values_by_row
        and site.latent_variable
        and site.latent_variable.kind == "int"
        and not all(
            np.all((low <= intervention) & (intervention <= high) & (intervention % 1 == 0))
            for intervention in values_by_row.values()
        )
    ):
        raise CompilationError("an intervention leaves the range of its site", site.location)
    return values_by_row


def _iter_held_values(
    run: BatchEvaluator, site: SiteNode, draws: Draws, replay: PredictivePolicy, intervened: dict[int, NumpyArray]
) -> Iterator[DrawSource]:
    for rows, block, columns in run.find_draw_sources(site, draws):
        if replay.interventions:
            addresses = SiteDraws(block.name, block.indices[columns], None).get_addresses()
            is_held = np.array(
                [
                    replay.should_hold(address, True) and row not in intervened
                    for address, row in zip(addresses, rows, strict=True)
                ]
            )
            rows = rows[is_held]
            columns = columns[is_held]
        if len(rows):
            yield DrawSource(rows, block, columns)


def _iter_sampling_steps(rows_to_sample: dict[SiteNode, NumpyArray]) -> Iterator[_SamplingStep]:
    """Yield the steps in execution order.

    Sites that later iterations read are drawn row by row, and others all at once.
    """
    for _, group in itertools.groupby(rows_to_sample, key=lambda site: site.axes[:1] or site):
        sites = list(group)
        reads = {site: set(find_latents(*site.inputs)) for site in sites}
        has_feedback = any(
            other.latent_variable in reads[site] and other.serial >= site.serial for site in sites for other in sites
        )
        sequential_sites = [
            site
            for site in sites
            if has_feedback and any(site.latent_variable in site_reads for site_reads in reads.values())
        ]
        row_evaluators = {site: _build_row_evaluator(site) for site in sequential_sites}
        visits = [
            (get_execution_order_key(site, position), site, row, position)
            for site in sequential_sites
            for row, position in zip(
                rows_to_sample[site].tolist(), unravel_iterations(site, rows_to_sample[site]), strict=True
            )
        ]
        for _, site, row, position in sorted(visits, key=lambda visit: visit[0]):
            yield _SamplingStep(site, np.array([row]), row_evaluators[site](position))
        yield from (
            _build_vectorized_step(site, rows_to_sample[site]) for site in sites if site not in sequential_sites
        )


def _build_vectorized_step(site: SiteNode, rows: NumpyArray) -> _SamplingStep:
    evaluate = build_batch_evaluator(list(iter_symbolic_parameters(site, site.dist)))  # type: ignore[arg-type]
    row_selection = slice(None) if len(rows) == np.prod([*map(len, site.axes)]) else rows
    return _SamplingStep(
        site,
        rows,
        lambda latent_values, draw_count: [
            _flatten_loop_axes(site, parameter)[:, row_selection] for parameter in evaluate(latent_values, draw_count)
        ],
    )


def _build_row_evaluator(site: SiteNode) -> Callable[[Sequence[int]], Callable[[LatentValues, int], list[NumpyArray]]]:
    """Build an evaluator of the parameters of `site` at one iteration.

    The position is an input, so it is built only once.
    """
    assert isinstance(site.dist, Distribution)
    position_inputs = [Latent("position", (), "int") for _ in site.axes]
    for position_input, axis in zip(position_inputs, site.axes, strict=True):
        position_input.bounds = (0, len(axis) - 1)
    substitution = {
        axis: algebra.read_element(position_input, [])
        for axis, position_input in zip(site.axes, position_inputs, strict=True)
    }
    inputs = [
        (algebra.substitute_axes(body, substitution), axes[len(site.axes) :])
        for body, axes in iter_symbolic_parameters(site, site.dist)
    ]
    evaluate = build_batch_evaluator(inputs)

    def bind_position(position: Sequence[int]) -> Callable[[LatentValues, int], list[NumpyArray]]:
        def evaluate_parameters(latent_values: LatentValues, draw_count: int) -> list[NumpyArray]:
            position_values = {
                position_input: np.full(draw_count, step)
                for position_input, step in zip(position_inputs, position, strict=True)
            }
            return [value[:, None] for value in evaluate(latent_values | position_values, draw_count)]

        return evaluate_parameters

    return bind_position


def _flatten_loop_axes(site: SiteNode, values: NumpyArray) -> NumpyArray:
    return values.reshape(len(values), int(np.prod([*map(len, site.axes)])), *values.shape[1 + len(site.axes) :])


def _sample_step(step: _SamplingStep, latent_values: LatentValues, draw_count: int, rng: np.random.Generator) -> None:
    site: Any = step.site
    distribution = substitute_parameters(site.dist, iter(step.parameters(latent_values, draw_count)))
    batch_shape = site.value.shape[: site.value.ndim - len(distribution.event_shape)]
    try:
        _flatten_loop_axes(site, latent_values[site.latent_variable])[:, step.rows] = distribution.sample(
            rng, (draw_count, len(step.rows), *batch_shape)
        )
    except Error as error:  # reference execution reports the draw, or retries
        raise CompilationError(str(error), site.location) from None
