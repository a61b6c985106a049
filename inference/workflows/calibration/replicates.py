"""One calibration replicate: simulates latents and data, fits the data, and ranks the true values among the draws."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ....runtime.array_types import NumpyArray
from ....runtime.draws import get_draw_values, stack_draws
from ....runtime.errors import Error
from ....runtime.execution import PriorHandler, SubstituteHandler, get_recorded_values
from ....runtime.model import Program
from ....runtime.sites import Address, format_address
from ....runtime.trace import Trace
from ...infer import infer_quietly
from ...statistics.scalar_components import iter_scalar_components

Rebuild = Callable[[Mapping[Address, NumpyArray]], Program]
LOG_LIKELIHOOD = "(log likelihood)"
_MAX_DRAW_COUNT = 63
_MIN_THINNING = 10
_MAX_ATTEMPT_COUNT = 1000


class Replicate(NamedTuple):
    ranks: dict[str, float]
    """The fractional rank of each quantity, which is uniform on (0, 1) if the posterior is correct."""
    problem: str | None = None
    """The first warning of `infer` or, if `ranks` is empty, its error."""


def draw_prior_trace(program: Program, seed: int) -> tuple[Trace, list[int]]:
    """Return a prior trace of `program` with nonzero density, and the generator seed that reproduces it."""
    for attempt in range(_MAX_ATTEMPT_COUNT):
        if not (
            trace := PriorHandler(program, np.random.default_rng([seed, 1, attempt])).execute_program()
        ).zero_density_cause:
            break
    if trace.zero_density_cause:
        raise trace.zero_density_cause
    for entry in trace.entries.values():
        if entry.kind == "factor":
            raise entry.build_error("a factor has no data to simulate, so this model cannot be calibrated")
    return trace, [seed, 1, attempt]


def _flatten_random_values(trace: Trace) -> NumpyArray:
    return np.concatenate(
        [np.zeros(0), *(np.ravel(entry.value) for entry in trace.entries.values() if entry.dist is not None)]
    )


def _simulate_data(program: Program, rebuild: Rebuild, seed: int) -> tuple[Program, dict[Address, NumpyArray]]:
    """Simulate data, and substitute them into `program`.

    A model may read earlier observations from its inputs, so the simulation is iterated to a fixed point.
    """
    trace, prior_seed = draw_prior_trace(program, seed)
    stable_index = -1
    while True:
        program = rebuild(get_recorded_values(trace, observed=True))
        new_trace = PriorHandler(program, np.random.default_rng(prior_seed)).execute_program()
        old_values = _flatten_random_values(trace)
        new_values = _flatten_random_values(new_trace)
        if np.array_equal(old_values, new_values):
            return program, get_recorded_values(trace, observed=True)
        first_difference = np.append(old_values[: len(new_values)] != new_values[: len(old_values)], True).argmax()
        if first_difference <= stable_index:
            random_entries = [entry for entry in new_trace.entries.values() if entry.dist is not None]
            ends = itertools.accumulate(np.size(entry.value) for entry in random_entries)
            entry = next(
                (entry for entry, end in zip(random_entries, ends, strict=True) if end > first_difference),
                random_entries[-1],
            )
            raise entry.build_error(
                "its distribution depends on data generated from it, so this model cannot be simulated"
            )
        trace = new_trace
        stable_index = int(first_difference)


def _verify_substitution(program: Program, true_values: Mapping[Address, NumpyArray]) -> Trace:
    trace = SubstituteHandler(program, true_values).execute_program()
    for address, entry in trace.entries.items():
        if entry.kind == "observed" and not np.allclose(entry.value, true_values[address], rtol=1e-9, atol=1e-12):
            raise entry.build_error(
                "its simulated value could not be substituted into the inputs; "
                f"pass a function such as `rebuild=lambda draw: model(..., draw[{format_address(address)!r}])`"
            )
    return trace


def _compute_log_likelihood(trace: Trace) -> float:
    """A posterior that ignores the data has uniform ranks in every latent, but not in this (Modrák et al. 2023)."""
    if trace.log_density() == -math.inf:
        return -math.inf
    return sum(
        entry.log_prob for entry in trace.entries.values() if entry.kind == "observed" and entry.missing_mask is None
    )


def run_replicate(program: Program, rebuild: Rebuild, seed: int, options: Mapping[str, Any]) -> Replicate:
    program, true_values = _simulate_data(program, rebuild, seed)
    trace = _verify_substitution(program, true_values)
    try:
        posterior = infer_quietly(program, seed=seed, progress=False, **options)
    except Error as error:
        return Replicate({}, str(error))
    draw_count = min(max(posterior.count // _MIN_THINNING, 1), _MAX_DRAW_COUNT)
    blocks = [*itertools.chain(*posterior.blocks.values())]
    rows = [get_draw_values(blocks, int((index + 0.5) * posterior.count / draw_count)) for index in range(draw_count)]
    true_latents = {
        address: true_values[address]
        for address, entry in trace.entries.items()
        if entry.kind in ("latent", "deterministic")
    }
    draws = [true_latents | {LOG_LIKELIHOOD: _compute_log_likelihood(trace)}]
    for row in rows:
        draw_values = {address: value for address, value in row.items() if address in true_latents}
        draws.append(
            draw_values | {LOG_LIKELIHOOD: _compute_log_likelihood(SubstituteHandler(program, row).execute_program())}
        )
    return Replicate(_compute_ranks(draws, np.random.default_rng([seed, 2])), next(iter(posterior.problems), None))


def _compute_ranks(draws: list[dict[Address, NumpyArray | float]], rng: np.random.Generator) -> dict[str, float]:
    """Rank `draws[0]` among the `draws` that contain each quantity. Ties, up to rounding, are broken at random."""
    ranks: dict[str, float] = {}
    for component in (component for block in stack_draws(draws) for component in iter_scalar_components(block)):
        values = np.ma.filled(component.get_values(1)[:, 0], np.nan)
        is_tied = np.isclose(values, values[:, :1], rtol=1e-11, atol=0)
        below_count = ((values < values[:, :1]) & ~is_tied).sum(axis=1)
        is_present = ~np.isnan(values)
        fractions = (below_count + rng.random(len(values)) * is_tied.sum(axis=1)) / np.maximum(
            is_present.sum(axis=1), 1
        )
        ranks |= {
            format_address(key): float(fraction)
            for key, fraction, has_true_value in zip(component.get_keys(), fractions, is_present[:, 0], strict=True)
            if has_true_value
        }
    return ranks
