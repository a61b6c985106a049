"""Conditional SMC with ancestor sampling (Lindsten, Jordan and Schön 2014). The last particle is the reference."""

import math

import numpy as np

from ....runtime.array_types import NumpyArray
from ...compiler.kernels.counter_rng import GOLDEN_GAMMA, derive_key
from ...compiler.kernels.intrinsics import jit_internal, jit_nogil
from ...statistics.resampling import MULTINOMIAL, fill_parent_indices
from .kernel_abi import COLUMN, WIDTH, FilterKernelArguments, PathTable, Scratch
from .kernels import exponentiate_weights, find_max_log_weight, gather_parent_states, run_segment

_MAX_LOOKAHEAD = 8
"""If `horizon` exceeds this many barriers, ancestors are sampled less often, so that the cost stays the same."""


@jit_internal
def _draw_parents(log_weights: NumpyArray, weights: NumpyArray, parents: NumpyArray, key: int) -> None:
    exponentiate_weights(log_weights, find_max_log_weight(log_weights), weights)
    fill_parent_indices(weights, parents, MULTINOMIAL, key)


@jit_nogil
def run_conditional_sweep(
    arguments: FilterKernelArguments,
    scratch: Scratch,
    path: NumpyArray,
    static_count: int,
    particle_count: int,
    horizon: int,
    seed: int,
) -> None:
    """Overwrite `path`, whose first `static_count` columns are statics, by a path drawn conditional on it."""
    barrier_count = len(arguments.segment_starts) - 2
    reference_index = particle_count - 1
    state = np.zeros((arguments.slot_count, particle_count))
    table = np.empty((arguments.column_count, particle_count))
    log_weights = np.zeros(particle_count)
    weights = np.zeros(particle_count)
    fixed_log_densities = np.zeros(particle_count)
    parents = np.empty((barrier_count, particle_count), np.int64)
    indices = np.arange(particle_count)
    base_keys = seed + indices * GOLDEN_GAMMA
    zeros = indices * 0
    reference = PathTable(path.reshape(-1, 1), arguments.column_count, False)
    recorded = PathTable(table, static_count, True)
    for column in range(len(path)):
        table[column, reference_index] = path[column]
    run_segment(arguments, scratch, 0, state, 0, base_keys, log_weights, fixed_log_densities, reference, zeros)
    for barrier in range(barrier_count):
        log_weights[:] = 0.0
        run_segment(
            arguments,
            scratch,
            barrier + 1,
            state,
            0,
            base_keys,
            log_weights[:reference_index],
            fixed_log_densities,
            recorded,
            indices,
        )
        run_segment(
            arguments,
            scratch,
            barrier + 1,
            state,
            reference_index,
            base_keys,
            log_weights[reference_index:],
            fixed_log_densities,
            reference,
            zeros,
        )
        key = derive_key(derive_key(seed, -2), barrier)
        barrier_parents = parents[barrier]
        if not find_max_log_weight(log_weights) > -math.inf:
            return
        if barrier == barrier_count - 1:
            _draw_parents(log_weights, weights, barrier_parents[:1], key)
            break
        _draw_parents(log_weights, weights, barrier_parents[:reference_index], key)
        barrier_parents[reference_index] = reference_index
        if barrier % (1 + (horizon - 1) // _MAX_LOOKAHEAD if horizon else 1) == 0:
            trial_state = state.copy()
            ancestor_log_weights = log_weights.copy()
            for later_barrier in range(barrier + 1, min(barrier + 1 + horizon, barrier_count)):
                run_segment(
                    arguments,
                    scratch,
                    later_barrier + 1,
                    trial_state,
                    0,
                    base_keys,
                    ancestor_log_weights,
                    ancestor_log_weights,
                    reference,
                    zeros,
                )
            if find_max_log_weight(ancestor_log_weights) > -math.inf:
                _draw_parents(ancestor_log_weights, weights, barrier_parents[reference_index:], derive_key(key, -3))
        gather_parent_states(state, 0, barrier_parents, weights)
    index = 0
    for barrier in range(barrier_count - 1, -1, -1):
        index = parents[barrier, index]
        for visit in arguments.visits[arguments.segment_starts[barrier + 1] : arguments.segment_starts[barrier + 2]]:
            for column in range(visit[COLUMN], visit[COLUMN] + visit[WIDTH]):
                path[column] = table[column, index]
