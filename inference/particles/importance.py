"""Importance sampling from the prior: filters of one particle, which are never resampled."""

import math

import numpy as np

from ...runtime.operations import logsumexp
from ..statistics.weight_diagnostics import compute_relative_ess
from .engine import FilterEngine, WeightedPopulation, build_zero_weight_error

_BARRIER_BATCH_SIZE = 32


def run_importance(engine: FilterEngine, particle_count: int, rng: np.random.Generator) -> WeightedPopulation:
    statics = engine.draw_statics(particle_count, rng)
    filters = engine.create_filters(statics, 1, rng)
    passed_count = 0
    log_weights = np.where(filters.log_prior > -np.inf, 0.0, -np.inf)
    while (log_mean_weights := filters.advance_barriers(_BARRIER_BATCH_SIZE)).size:
        cumulative_log_weights = log_weights[:, None] + np.cumsum(log_mean_weights, axis=1)
        if (is_all_zero := cumulative_log_weights.max(axis=0) == -np.inf).any():
            raise build_zero_weight_error(engine.format_barrier(passed_count + int(is_all_zero.argmax())))
        log_weights = cumulative_log_weights[:, -1]
        passed_count = passed_count + log_mean_weights.shape[1]
    # A particle of weight zero may hold values that the model cannot run on.
    rows = np.where(log_weights > -np.inf, np.arange(particle_count), log_weights.argmax())
    blocks = engine.build_site_draws(statics[rows], filters.select_rows(rows).draw_paths(), int(rng.integers(2**62)))
    evidence = (
        float(logsumexp(log_weights)) - math.log(particle_count),
        math.sqrt(max(1 / compute_relative_ess(log_weights) - 1, 0) / particle_count),
    )
    return WeightedPopulation(blocks, log_weights, evidence)
