"""Runs a model's stages on particles. None of this depends on the model, so it is compiled only once.

A particle's random numbers at a barrier derive from its base key, which combines its filter's seed and its index in
that filter. Its path can therefore be regenerated from its ancestors' indices, and no past value is stored.
"""

import math

import numpy as np

from ....runtime.array_types import NumpyArray
from ...compiler.kernel_abi import call_kernel
from ...compiler.kernels.counter_rng import GOLDEN_GAMMA, derive_key, uniform
from ...compiler.kernels.intrinsics import (
    floor,
    from_bits,
    jit_nogil,
    jit_ordered_inline,
    jit_without_refcounts,
    select,
    to_bits,
)
from ...compiler.kernels.special_functions import exp, logaddexp
from ...statistics.resampling import fill_parent_indices
from .kernel_abi import (
    CHUNK_SIZE,
    COLUMN,
    COUNT,
    FIRST_FIXED_VALUE,
    FIXED_DENSITY,
    INACTIVE_FLAG,
    KEYS,
    MIN_VALUE,
    OUTPUT_SLOT,
    PERIOD,
    STAGE,
    STRIDE,
    VALUE_COUNT,
    VISIT,
    WEIGHT,
    WIDTH,
    FilterKernelArguments,
    PathTable,
    Scratch,
)

_CHOICE, _SELECTED, _TOTAL, _TRIAL_WEIGHT = range(4)
"""The rows of `Scratch.enumeration_rows`."""


@jit_without_refcounts
def _add_log_terms(totals: NumpyArray, terms: NumpyArray) -> int:
    undefined_count = 0
    for i in range(len(totals)):
        undefined_count += (not terms[i] < math.inf) & (totals[i] > -math.inf)
        totals[i] += select(terms[i] < math.inf, terms[i], -math.inf)
    return undefined_count


@jit_without_refcounts
def _run_visits(
    arguments: FilterKernelArguments,
    scratch: Scratch,
    segment: int,
    state: NumpyArray,
    start: int,
    weights: NumpyArray,
    fixed_densities: NumpyArray,
    path_table: PathTable,
    table_indices: NumpyArray,
) -> None:
    """Run the visits of `segment` on `len(weights)` particles of `state`, beginning at `start`."""
    count = len(weights)
    control = scratch.control
    rows = scratch.rows
    choices = scratch.enumeration_rows[_CHOICE]
    for visit in range(arguments.segment_starts[segment], arguments.segment_starts[segment + 1]):
        for field in range(arguments.visits.shape[1]):
            control[field] = arguments.visits[visit, field] if field != INACTIVE_FLAG else control[INACTIVE_FLAG]
        control[VISIT] = visit
        control[COUNT] = count
        control[STRIDE] = state.shape[1]
        column = control[COLUMN]
        is_enumerated = control[VALUE_COUNT] > 0
        is_fixed = 0 <= column < path_table.fixed_column_count
        for element in range(control[WIDTH] * is_fixed):
            for i in range(count):
                rows[FIRST_FIXED_VALUE + element, i] = path_table.table[column + element, table_indices[i]]
        if is_enumerated and not is_fixed:
            min_value = control[MIN_VALUE]
            period = control[PERIOD]
            value_count = control[VALUE_COUNT]
            for i in range(count):
                quotient = floor((choices[i] + 0.5) / period)
                rows[FIRST_FIXED_VALUE, i] = min_value + quotient - value_count * floor((quotient + 0.5) / value_count)
        stage = control[STAGE] + (is_fixed or is_enumerated)
        call_kernel(arguments.address, state[0, start:], rows, arguments.reals, arguments.ints, scratch.work, stage)
        scratch.undefined_counts[stage] += _add_log_terms(weights, rows[WEIGHT])
        if is_fixed or is_enumerated:
            scratch.undefined_counts[stage] += _add_log_terms(
                fixed_densities if is_fixed else weights, rows[FIXED_DENSITY]
            )
        for element in range(control[WIDTH] * (path_table.is_recording and column >= path_table.fixed_column_count)):
            for i in range(count):
                path_table.table[column + element, table_indices[i]] = state[control[OUTPUT_SLOT] + element, start + i]


@jit_without_refcounts
def _enumerate_latents(
    arguments: FilterKernelArguments,
    scratch: Scratch,
    segment: int,
    state: NumpyArray,
    start: int,
    weights: NumpyArray,
    path_table: PathTable,
    table_indices: NumpyArray,
) -> None:
    """Score each combination of the enumerated latents. Store one, drawn by weight, and the log total weight."""
    count = len(weights)
    choices = scratch.enumeration_rows[_CHOICE]
    selected = scratch.enumeration_rows[_SELECTED]
    total = scratch.enumeration_rows[_TOTAL]
    trial_weights = scratch.enumeration_rows[_TRIAL_WEIGHT, :count]
    total[:] = -math.inf
    for combination in range(arguments.combination_counts[segment]):
        for slot in range(arguments.slot_count):
            source = state[slot, start:]
            copy = scratch.state_copy[slot]
            for i in range(count):
                copy[i] = source[i]
        for i in range(count):
            choices[i] = combination
            trial_weights[i] = weights[i]
        _run_visits(
            arguments,
            scratch,
            segment,
            scratch.state_copy,
            0,
            trial_weights,
            trial_weights,
            PathTable(path_table.table, path_table.fixed_column_count, False),
            table_indices,
        )
        for i in range(count):
            total[i] = logaddexp(total[i], trial_weights[i])
            u = uniform(derive_key(to_bits(scratch.rows[KEYS, i]), -1 - combination))
            selected[i] = select(u >= exp(trial_weights[i] - total[i]), selected[i], float(combination))
    for i in range(count):
        choices[i] = selected[i]


@jit_without_refcounts
def run_segment(
    arguments: FilterKernelArguments,
    scratch: Scratch,
    segment: int,
    state: NumpyArray,
    first: int,
    base_keys: NumpyArray,
    weights: NumpyArray,
    fixed_densities: NumpyArray,
    path_table: PathTable,
    table_indices: NumpyArray,
) -> None:
    """Run `segment` on the particles of `state` from `first` on. The later arrays have one entry for each."""
    keys = scratch.rows[KEYS]
    enumerates = arguments.combination_counts[segment] > 1 and path_table.fixed_column_count < arguments.column_count
    for start in range(0, len(weights), CHUNK_SIZE):
        stop = start + CHUNK_SIZE
        chunk_keys = base_keys[start:stop]
        chunk_weights = weights[start:stop]
        for i in range(len(chunk_weights)):
            keys[i] = from_bits(derive_key(chunk_keys[i], segment << 32))
        if enumerates:
            _enumerate_latents(
                arguments, scratch, segment, state, first + start, chunk_weights, path_table, table_indices[start:stop]
            )
        _run_visits(
            arguments,
            scratch,
            segment,
            state,
            first + start,
            chunk_weights,
            fixed_densities[start:stop],
            path_table,
            table_indices[start:stop],
        )
        for i in range(len(chunk_weights) * enumerates):
            chunk_weights[i] = scratch.enumeration_rows[_TOTAL, i]


@jit_ordered_inline
def _to_ordered_bits(pattern: int) -> int:
    """Map the bits of floats to integers of the same order, whose maximum vectorizes. It is its own inverse."""
    return pattern ^ ((pattern >> 63) & (2**63 - 1))


@jit_without_refcounts
def find_max_log_weight(log_weights: NumpyArray) -> float:
    maximum = _to_ordered_bits(to_bits(-math.inf))
    for i in range(len(log_weights)):
        maximum = max(maximum, _to_ordered_bits(to_bits(log_weights[i])))
    return from_bits(_to_ordered_bits(maximum))


@jit_without_refcounts
def exponentiate_weights(log_weights: NumpyArray, maximum: float, weights: NumpyArray) -> tuple[float, float]:
    """Fill `weights` with exp(`log_weights` - `maximum`). Return their sum and the sum of their squares."""
    total = 0.0
    sum_of_squares = 0.0
    for i in range(len(log_weights)):
        weights[i] = weight = exp(log_weights[i] - maximum)
        total += weight
        sum_of_squares += weight * weight
    return total, sum_of_squares


@jit_without_refcounts
def gather_parent_states(state: NumpyArray, start: int, parents: NumpyArray, buffer: NumpyArray) -> None:
    for slot in range(len(state)):
        row = state[slot, start:]
        for i in range(len(parents)):
            buffer[i] = row[np.uint64(parents[i])]
        for i in range(len(parents)):
            row[i] = buffer[i]


@jit_nogil
def advance_filters(
    arguments: FilterKernelArguments,
    scratch: Scratch,
    state: NumpyArray,
    first: int,
    log_weights: NumpyArray,
    seeds: NumpyArray,
    start: int,
    threshold: float,
    scheme: int,
    results: NumpyArray,
    resampling_log: NumpyArray,
) -> int:
    """Advance the filters whose particles begin at `first` through the barriers from `start` on.

    `log_weights` has shape (filter, particle). `results` receives the log mean weight and the ESS of each (barrier,
    filter). Unless `resampling_log` is empty, a row of it receives the barrier and then the parents of each resampling.
    Return the number of rows written.
    """
    filter_count, particle_count = log_weights.shape
    logged_count = 0
    flat_weights = log_weights.reshape(-1)
    base_keys = np.empty(len(flat_weights), np.int64)
    weights = np.empty(particle_count)
    parents = np.empty(particle_count, np.int64)
    log_means = np.zeros(filter_count)
    empty_table = PathTable(np.empty((0, 0)), 0, False)
    for row_index in range(filter_count):
        for i in range(particle_count):
            base_keys[row_index * particle_count + i] = seeds[row_index] + i * GOLDEN_GAMMA
        maximum = find_max_log_weight(log_weights[row_index])
        log_means[row_index] = maximum + math.log(
            exponentiate_weights(log_weights[row_index], maximum, weights)[0] / particle_count
        )
    for step in range(len(results)):
        barrier = start + step
        is_logged = False
        run_segment(
            arguments, scratch, barrier + 1, state, first, base_keys, flat_weights, flat_weights, empty_table, base_keys
        )
        for row_index in range(filter_count):
            maximum = flat_weights[row_index] if particle_count == 1 else find_max_log_weight(log_weights[row_index])
            if particle_count == 1 or maximum == -math.inf:
                is_positive = maximum > -math.inf
                results[step, row_index, 0] = maximum - log_means[row_index] if is_positive else maximum
                results[step, row_index, 1] = is_positive
                log_means[row_index] = maximum
                continue
            total, sum_of_squares = exponentiate_weights(log_weights[row_index], maximum, weights)
            log_mean = maximum + math.log(total / particle_count)
            ess = total * total / sum_of_squares
            results[step, row_index, 0] = log_mean - log_means[row_index]
            results[step, row_index, 1] = ess
            log_means[row_index] = log_mean
            if ess >= threshold * particle_count or barrier == len(arguments.segment_starts) - 3:
                continue
            fill_parent_indices(weights, parents, scheme, derive_key(derive_key(seeds[row_index], -2), barrier))
            gather_parent_states(state, first + row_index * particle_count, parents, weights)
            log_weights[row_index] = 0.0
            log_means[row_index] = 0.0
            if len(resampling_log):
                log_row = resampling_log[logged_count]
                for i in range(len(flat_weights) * (not is_logged and filter_count > 1)):
                    log_row[1 + i] = i
                logged_parents = log_row[1 + row_index * particle_count :]
                for i in range(particle_count):
                    logged_parents[i] = row_index * particle_count + parents[i]
                log_row[0] = barrier
                is_logged = True
        logged_count += is_logged
    return logged_count


@jit_nogil
def replay_lineages(
    arguments: FilterKernelArguments,
    scratch: Scratch,
    state: NumpyArray,
    base_keys: NumpyArray,
    ends: NumpyArray,
    path_table: PathTable,
    table_indices: NumpyArray,
) -> NumpyArray:
    """Run lineages with row i of `base_keys` up to segment `ends[i]`. Return log weights and fixed log densities."""
    count = state.shape[1]
    segment = 0
    scores = np.zeros((2, count))
    for row in range(len(ends)):
        while segment < ends[row]:
            run_segment(
                arguments,
                scratch,
                segment,
                state,
                0,
                base_keys[row],
                scores[WEIGHT],
                scores[FIXED_DENSITY],
                path_table,
                table_indices,
            )
            segment += 1
    return scores
