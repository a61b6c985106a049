"""Batches of compiled filters. Each filter is a pure function of its statics and its seeds, so it can be replayed."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from ....runtime.array_types import NumpyArray
from ...base.errors import DensityMismatchError
from ...base.particle_settings import RESAMPLING_SCHEMES, ParticleSettings
from ...compiler.jit import compile_function
from ...compiler.kernels.counter_rng import GOLDEN_GAMMA
from ...parallel.thread_pool import ThreadPool
from . import kernels
from .ancestry import Ancestry
from .filter_compiler import FilterProgram
from .kernel_abi import CHUNK_SIZE, COLUMN, INACTIVE_FLAG, WIDTH, FilterKernelArguments, PathTable, Scratch

_BATCH_PARTICLE_COUNT = 8 * CHUNK_SIZE
"""The particle count of the filters that pass their barriers together, so that their state stays in the cache."""
_MAX_VISITS_PER_CALL = 10**7
_MIN_THREADED_VISIT_COUNT = 10**5
"""Visits are counted per particle. Ctrl-C is handled between native calls."""


class FilterRunner:
    """A loaded filter kernel, with the settings and threads of one call of `infer`."""

    def __init__(self, filter_program: FilterProgram, settings: ParticleSettings, workers: ThreadPool) -> None:
        self.filter_program = filter_program
        self.settings = settings
        self.workers = workers
        kernel = filter_program.kernel
        visits = filter_program.visits
        starts = filter_program.timeline.segment_starts
        column_count, max_width = (
            int(values.max(initial=0)) for values in (visits[:, COLUMN] + visits[:, WIDTH], visits[:, WIDTH])
        )
        arrays = kernel.reals, kernel.ints, visits, starts, filter_program.combination_counts
        sizes = (
            filter_program.slot_count,
            column_count,
            2 * len(filter_program.instructions),
            max_width,
            kernel.work_size,
        )
        self.kernel_arguments = FilterKernelArguments(compile_function(kernel.function), *arrays, *sizes)
        self.barrier_count = len(starts) - 2
        self.visits_per_barrier = (
            max(int(np.diff(starts) @ (filter_program.combination_counts + (filter_program.combination_counts > 1))), 1)
            / self.barrier_count
        )
        """The mean number of visits that one particle makes per barrier."""
        self.undefined_counts = Counter[str]()

    def run_batches(
        self, process_batch: Callable[[Scratch, range], None], item_count: int, batch_size: int, visits_per_item: float
    ) -> None:
        """Call `process_batch` on ranges that cover `item_count` items. `visits_per_item` decides on threads."""

        def run_batch(start: int) -> NumpyArray:
            scratch = self.kernel_arguments.allocate_scratch()
            scratch.control[INACTIVE_FLAG] = self.filter_program.can_score_inactive_latents
            process_batch(scratch, range(start, min(start + batch_size, item_count)))
            return scratch.undefined_counts

        starts = range(0, item_count, batch_size)
        batch_counts = (
            self.workers.map(run_batch, starts)
            if item_count * visits_per_item > _MIN_THREADED_VISIT_COUNT
            else list(map(run_batch, starts))
        )
        for stage in np.flatnonzero(undefined_counts := np.sum(batch_counts, axis=0)):
            if (instruction := self.filter_program.instructions[int(stage) // 2]).fault is not None:
                raise DensityMismatchError(f"some particles make {instruction.name} raise an exception")
            self.undefined_counts[instruction.name] += int(undefined_counts[stage])

    def replay_paths(
        self, statics: NumpyArray, base_keys: NumpyArray, ends: Sequence[int], scratch: Scratch
    ) -> NumpyArray:
        """Return paths as (column, lineage). Row i of `base_keys` applies to the segments before `ends[i]`."""
        table = np.zeros((self.kernel_arguments.column_count, len(statics)))
        state = np.zeros((self.kernel_arguments.slot_count, len(statics)))
        table[: statics.shape[1]] = statics.T
        path_table = PathTable(table, statics.shape[1], True)
        kernels.replay_lineages(
            self.kernel_arguments, scratch, state, base_keys, np.array(ends), path_table, np.arange(len(statics))
        )
        scratch.undefined_counts[:] = 0  # These were counted in the original run.
        return table

    def score_paths(self, paths: NumpyArray, *, active_only: bool = False) -> NumpyArray:
        """Return the log joint of each of `paths`. `active_only` omits the latents that its execution skips."""
        log_joints = np.empty(len(paths))

        def score_rows(scratch: Scratch, rows: range) -> None:
            scratch.control[INACTIVE_FLAG] &= not active_only
            path_table = PathTable(paths[rows].T.copy(), paths.shape[1], False)
            table_indices = np.arange(len(rows))
            state = np.zeros((self.kernel_arguments.slot_count, len(rows)))
            ends = np.array([self.barrier_count + 1])
            log_joints[rows] = kernels.replay_lineages(
                self.kernel_arguments, scratch, state, table_indices[None], ends, path_table, table_indices
            ).sum(axis=0)

        self.run_batches(score_rows, len(paths), CHUNK_SIZE, len(self.kernel_arguments.visits))
        return log_joints


class CompiledFilters:
    def __init__(
        self, runner: FilterRunner, statics: NumpyArray, particle_count: int, rng: np.random.Generator
    ) -> None:
        self.runner = runner
        self.statics = statics.copy()
        self._rng = rng
        self.seeds = self._draw_seeds(len(statics))
        self.seed_barriers = [0]
        """Filter i takes the seed `seeds[i, j]` from barrier `seed_barriers[j]` on."""
        self.passed_barrier_count = 0
        arguments = runner.kernel_arguments
        filter_count = len(statics)
        state = np.zeros((arguments.slot_count, filter_count))
        scores = np.zeros((2, filter_count))
        table_indices = np.arange(filter_count)
        path_table = PathTable(statics.T.copy(), statics.shape[1], False)

        def load_statics(scratch: Scratch, _: range) -> None:
            scores[:] = kernels.replay_lineages(
                arguments, scratch, state, table_indices[None], np.array([1]), path_table, table_indices
            )

        runner.run_batches(load_statics, filter_count, max(filter_count, 1), 0)
        self.log_prior = scores.sum(axis=0)
        self.state = np.repeat(state[:, :, None], particle_count, axis=2)
        self.log_weights = np.repeat(np.where(self.log_prior > -np.inf, 0.0, -np.inf)[:, None], particle_count, axis=1)

    def _draw_seeds(self, count: int) -> NumpyArray:
        return self._rng.integers(-(2**63), 2**63, (count, 1))

    def advance_barriers(self, barrier_count: int | None = None) -> NumpyArray:
        runner = self.runner
        filter_count, particle_count = self.log_weights.shape
        stop = (
            runner.barrier_count
            if barrier_count is None
            else min(self.passed_barrier_count + barrier_count, runner.barrier_count)
        )
        log_mean_weights = np.empty((filter_count, stop - self.passed_barrier_count))

        def advance_batch(scratch: Scratch, rows: range) -> None:
            log_mean_weights[rows] = self.advance_rows(
                scratch, rows, self.seeds[:, -1], self.passed_barrier_count, stop
            )[0]

        runner.run_batches(
            advance_batch,
            filter_count,
            max(_BATCH_PARTICLE_COUNT // particle_count, 1),
            particle_count * runner.visits_per_barrier * (stop - self.passed_barrier_count),
        )
        self.passed_barrier_count = stop
        return log_mean_weights

    def advance_rows(
        self,
        scratch: Scratch,
        rows: range,
        seeds: NumpyArray,
        start: int,
        stop: int,
        on_resampling: Callable[[NumpyArray, int], None] | None = None,
    ) -> tuple[NumpyArray, NumpyArray]:
        """Return the log mean weights and the ESS of the filters in `rows`, from barrier `start` to `stop`.

        `on_resampling` receives the resampling log and the barrier reached after each native call.
        """
        runner = self.runner
        particle_count = self.log_weights.shape[1]
        state = self.state.reshape(len(self.state), -1)
        results = np.zeros((stop - start, len(rows), 2))
        options = float(runner.settings.threshold), RESAMPLING_SCHEMES.index(runner.settings.resampling)
        filter_arrays = (
            state,
            rows.start * particle_count,
            self.log_weights[rows.start : rows.stop],
            seeds[rows.start : rows.stop].copy(),
        )
        max_barrier_count = max(int(_MAX_VISITS_PER_CALL / (len(rows) * particle_count * runner.visits_per_barrier)), 1)
        first_barrier = start
        while start < stop and not runner.workers.stop_flag[0]:
            end = min(start + max_barrier_count, stop)
            resampling_log = np.empty((end - start if on_resampling else 0, len(rows) * particle_count + 1), np.int32)
            logged_count = kernels.advance_filters(
                runner.kernel_arguments,
                scratch,
                *filter_arrays,
                start,
                *options,
                results[start - first_barrier : end - first_barrier],
                resampling_log,
            )
            start = end
            if on_resampling:
                on_resampling(resampling_log[:logged_count], end)
        return results[:, :, 0].T, results[:, :, 1].T

    def select_rows(self, indices: NumpyArray) -> Self:
        selected = copy.copy(self)
        selected.statics = self.statics[indices]
        selected.log_prior = self.log_prior[indices]
        selected.state = np.take(self.state, indices, axis=1)
        selected.log_weights = self.log_weights[indices]
        selected.seeds = self.seeds[indices]
        selected.seed_barriers = self.seed_barriers
        if self.passed_barrier_count < self.runner.barrier_count:
            selected.seeds = np.concatenate([selected.seeds, self._draw_seeds(len(indices))], axis=1)
            selected.seed_barriers = [*self.seed_barriers, self.passed_barrier_count]
        return selected

    def replace_rows(self, rows: NumpyArray, others: Self) -> None:
        self.statics[rows] = others.statics
        self.log_prior[rows] = others.log_prior
        self.state[:, rows] = others.state
        self.log_weights[rows] = others.log_weights
        seeded_at = sorted({*self.seed_barriers, *others.seed_barriers})
        self.seeds, other_seeds = (
            filters.seeds[:, np.searchsorted(filters.seed_barriers, seeded_at, "right") - 1]
            for filters in (self, others)
        )
        self.seeds[rows] = other_seeds
        self.seed_barriers = seeded_at

    def draw_paths(self) -> NumpyArray:
        runner = self.runner
        filter_count, particle_count = self.log_weights.shape
        gumbel_noise = self._rng.gumbel(size=self.log_weights.shape)
        particle_indices = np.argmax(self.log_weights + gumbel_noise, axis=1)
        paths = np.empty((filter_count, runner.kernel_arguments.column_count))

        def reconstruct_rows(scratch: Scratch, rows: range) -> None:
            ancestry = Ancestry(len(rows) * particle_count)
            seeds = self.seeds[rows]
            if particle_count > 1:
                replayed = CompiledFilters(runner, self.statics[rows], particle_count, np.random.default_rng(0))
                stops = [*self.seed_barriers[1:], runner.barrier_count]
                for epoch_seeds, start, stop in zip(seeds.T, self.seed_barriers, stops, strict=True):
                    replayed.advance_rows(
                        scratch,
                        range(len(rows)),
                        epoch_seeds,
                        start,
                        stop,
                        lambda resampling_log, _: ancestry.append_generations(resampling_log),
                    )
            lineages = (
                ancestry.trace_lineages(np.arange(len(rows)) * particle_count + particle_indices[rows]) % particle_count
            )
            starts = sorted({*self.seed_barriers, *(barrier + 1 for barrier in ancestry.barriers)})
            generations = np.searchsorted(ancestry.barriers, starts)
            epochs = np.searchsorted(self.seed_barriers, starts, "right")
            base_keys = seeds.T[epochs - 1] + lineages[generations] * GOLDEN_GAMMA
            ends = [start + 1 for start in (*starts[1:], runner.barrier_count)]
            paths[rows] = runner.replay_paths(self.statics[rows], base_keys, ends, scratch).T

        if runner.kernel_arguments.column_count == self.statics.shape[1]:
            return self.statics.copy()
        runner.run_batches(
            reconstruct_rows,
            filter_count,
            max(_BATCH_PARTICLE_COUNT // particle_count, 1),
            particle_count * runner.visits_per_barrier * runner.barrier_count,
        )
        return paths
