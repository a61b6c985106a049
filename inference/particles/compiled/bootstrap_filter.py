"""SMC on a model without static parameters: one filter, which stores only the ancestry of its particles."""

import math

import numpy as np

from ....runtime.array_types import NumpyArray
from ...compiler.kernels.counter_rng import GOLDEN_GAMMA
from ...parallel.thread_pool import ThreadPool
from ...statistics.smc_history import SmcHistory
from ...statistics.weight_diagnostics import check_barrier_ess
from ..engine import WeightedPopulation, build_zero_weight_error
from .ancestry import Ancestry
from .engine import CompiledEngine
from .filters import FilterRunner
from .kernel_abi import CHUNK_SIZE, Scratch

_MAX_UNPRUNED_COUNT = 2**22
"""The number of parent indices that may accumulate before the tree is pruned."""
_BLOCK_GENERATION_COUNT = 8


class _ResamplingRecorder:
    def __init__(self, particle_count: int, barrier_count: int, genealogy: bool, workers: ThreadPool) -> None:
        self.ancestry = Ancestry(particle_count)
        self.variance = 0.0
        self._particle_count = particle_count
        self._workers = workers
        self.ancestors = np.tile(np.arange(particle_count, dtype=np.int32), (barrier_count, 1)) if genealogy else None
        self._unpruned_count = 0
        self._block_ancestors = np.arange(particle_count, dtype=np.int32)
        self._block_age = 0

    def __call__(self, resampling_log: NumpyArray, passed_barrier_count: int) -> None:
        if self.ancestors is not None:
            self.ancestors[resampling_log[:, 0]] = resampling_log[:, 1:]
        for row in resampling_log:
            self._block_ancestors = self._block_ancestors.take(row[1:])
            self._block_age += 1
            if self._block_age == _BLOCK_GENERATION_COUNT:
                self.accumulate_variance(None)
        self.ancestry.append_generations(resampling_log.copy())
        self._unpruned_count += resampling_log.size
        if self._unpruned_count > _MAX_UNPRUNED_COUNT:
            self.ancestry.prune_extinct_lineages()
            self._unpruned_count = 0
        self._workers.progress.counters[0, 0] = passed_barrier_count
        self._workers.progress.update_display()

    def accumulate_variance(self, weights: NumpyArray | None) -> None:
        """Add the log evidence variance implied by the descendant weights of each ancestor (Chan and Lai 2013).

        The ancestors are reset every `_BLOCK_GENERATION_COUNT` generations, since a long run coalesces to only one.
        """
        fractions = np.bincount(self._block_ancestors, weights) / (
            self._particle_count if weights is None else weights.sum()
        )
        self.variance += max(float(fractions @ fractions) - 1 / self._particle_count, 0.0)
        self._block_ancestors = np.arange(self._particle_count, dtype=np.int32)
        self._block_age = 0


def run_filter(engine: CompiledEngine, particle_count: int, rng: np.random.Generator) -> WeightedPopulation:
    runner = engine.runner
    filter_program = engine.filter_program
    no_statics = np.zeros((1, 0))
    runner.workers.start_stage("filtering", runner.barrier_count)
    filters = engine.create_filters(no_statics, particle_count, rng)
    results = list[NumpyArray]()
    recorder = _ResamplingRecorder(particle_count, runner.barrier_count, runner.settings.genealogy, runner.workers)
    seed = filters.seeds[:, 0]
    runner.run_batches(
        lambda scratch, rows: results.extend(
            filters.advance_rows(scratch, rows, seed, 0, runner.barrier_count, recorder)
        ),
        1,
        1,
        0,
    )
    ((log_mean_weights,), (ess_values,)) = results
    log_weights = filters.log_weights[0]
    ancestry = recorder.ancestry
    if log_mean_weights[-1] == -math.inf:
        raise build_zero_weight_error(engine.format_barrier(int(np.argmax(log_mean_weights == -math.inf))))
    recorder.accumulate_variance(np.exp(log_weights - log_weights.max()))
    ends = [barrier + 2 for barrier in (*ancestry.barriers, runner.barrier_count - 1)]

    def build_paths(workers: ThreadPool, particles: NumpyArray | None = None) -> NumpyArray:
        particles = np.arange(particle_count) if particles is None else particles
        table = np.empty((len(particles), runner.kernel_arguments.column_count))
        replay_runner = FilterRunner(filter_program, runner.settings, workers)

        def replay_rows(scratch: Scratch, rows: range) -> None:
            base_keys = seed + ancestry.trace_lineages(particles[rows]) * GOLDEN_GAMMA
            table[rows.start : rows.stop] = replay_runner.replay_paths(
                np.zeros((len(rows), 0)), base_keys, ends, scratch
            ).T

        replay_runner.run_batches(
            replay_rows, len(particles), 2 * CHUNK_SIZE, runner.visits_per_barrier * runner.barrier_count
        )
        return table

    reconstructor = engine.reconstructor.marginalized if filter_program.enumerated else engine.reconstructor
    for candidate in (engine.reconstructor, reconstructor):
        if not candidate.is_verified:
            candidate.verify_path(build_paths(runner.workers, log_weights.argmax(keepdims=True))[0], runner)
    resampled = np.isin(np.arange(runner.barrier_count), ancestry.barriers)
    return WeightedPopulation(
        reconstructor.build_lazy_site_draws(build_paths, particle_count, int(rng.integers(2**62)), runner.workers),
        log_weights,
        (float(log_mean_weights.sum()), math.sqrt(recorder.variance)),
        SmcHistory(
            ess_values,
            resampled,
            log_mean_weights,
            lambda index: filter_program.locate_barrier(index)[0],
            recorder.ancestors,
        ),
        ancestry.find_root_ancestors() if reconstructor.joint.remaining_latents else None,
        list(dict.fromkeys(site.name for site in reconstructor.joint.remaining_latents.values())),
        check_barrier_ess(ess_values, particle_count, engine.format_barrier),
    )
