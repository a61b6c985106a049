"""NUTS over several chains: the warm-up schedule, and threads.

The chains pause together at the end of each warm-up window and fit one metric to all their draws, so a short warm-up
does as well as a long one does for a chain alone.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ..density.native_target import NativeTarget
from ..parallel.executors import Executor
from ..parallel.thread_pool import ThreadPool
from . import mass_matrix
from .discrete_mh_kernel import build_discrete_schedule
from .mode_search import Mode
from .nuts_kernel import DIVERGENCE_COLUMN, GRADIENT_COUNT_COLUMN, run_chain
from .remote_evaluation import map_target_tasks

_WARMUP_WINDOW_FRACTIONS = np.array([0.04, 0.04, 0.07, 0.14, 0.22, 0.34, 0.15])
"""The metric is fitted after each window but the last, which adapts only the step size."""


class NutsSamples(NamedTuple):
    """Consecutive iterations of all chains. The arrays have shape (chain, draw, …)."""

    points: NumpyArray
    gradients: NumpyArray
    diverged: NumpyArray
    step_sizes: NumpyArray


class NutsSampler:
    def __init__(
        self,
        target: NativeTarget,
        starts: NumpyArray,
        modes: Sequence[Mode],
        rngs: Sequence[np.random.Generator],
        workers: ThreadPool,
        executor: Executor | None = None,
    ) -> None:
        self._map_remotely = None if executor is None else partial(map_target_tasks, executor, target)
        self.positions = starts.copy()
        self.rngs = rngs
        self.workers = workers
        self.discrete_schedule = build_discrete_schedule(target.density.discrete_updates)
        dimension = target.density.continuous_size
        self.workspaces = [target.create_workspace() for _ in rngs]
        if modes and modes[0].scale is not None:
            self.metric = mass_matrix.from_covariance_root(modes[0].scale)
        else:
            gradients = np.abs(target.compute_gradients(starts, workers)[1][:, :dimension]).mean(axis=0)
            self.metric = mass_matrix.build_diagonal_metric(np.clip(gradients, 1.0, 1e100) ** -0.5)
        self.step_sizes = np.full(len(rngs), 0.5 * target.size**-0.25)
        self.gradient_count = 0

    def _run_chains(self, draw_count: int, target_accept: float = 0.0, thinning: int = 1) -> NutsSamples:
        if self._map_remotely is not None:
            return self._run_chains_on_executor(draw_count, target_accept, thinning)
        chain_count, dimension = self.positions.shape
        points, statistics = np.empty((chain_count, draw_count, dimension)), np.zeros((chain_count, draw_count, 4))
        gradients = np.empty((chain_count, draw_count if target_accept else 0, dimension))

        def run_single_chain(chain_index: int) -> float:
            settings = float(self.step_sizes[chain_index]), float(target_accept), thinning
            results = (
                points[chain_index],
                gradients[chain_index],
                statistics[chain_index],
                self.workers.progress.counters[chain_index],
                self.workers.stop_flag,
            )
            return float(
                run_chain(
                    self.workspaces[chain_index],
                    self.metric,
                    self.discrete_schedule,
                    self.rngs[chain_index],
                    self.positions[chain_index],
                    *settings,
                    *results,
                )
            )

        step_sizes: NumpyArray = np.array(self.workers.map(run_single_chain, range(chain_count), interruptible=True))
        self.gradient_count += int(statistics[..., GRADIENT_COUNT_COLUMN].sum())
        return NutsSamples(points, gradients, statistics[..., DIVERGENCE_COLUMN], step_sizes)

    def _run_chains_on_executor(self, draw_count: int, target_accept: float, thinning: int) -> NutsSamples:
        """Send each chain to the executor as a single-chain sampler."""

        def run_task(
            target: NativeTarget, chain: NutsSampler, workers: ThreadPool
        ) -> tuple[NutsSamples, NumpyArray, Any, int]:
            chain.workspaces = [target.create_workspace()]
            chain.workers = workers
            return (
                chain._run_chains(draw_count, target_accept, thinning),
                chain.positions,
                chain.rngs[0],
                chain.gradient_count,
            )

        chains = [copy.copy(self) for _ in self.rngs]
        for chain_index, chain in enumerate(chains):
            vars(chain).update(_map_remotely=None, workspaces=None, workers=None, gradient_count=0)
            chain.positions = self.positions[[chain_index]]
            chain.step_sizes = self.step_sizes[[chain_index]]
            chain.rngs = [self.rngs[chain_index]]
        assert self._map_remotely is not None
        task_results: Any = self._map_remotely(run_task, chains, self.workers, draw_count * thinning)
        chain_samples, positions, self.rngs, gradient_counts = zip(*task_results, strict=True)
        self.positions, self.gradient_count = np.concatenate(positions), self.gradient_count + sum(gradient_counts)
        return NutsSamples(*map(np.concatenate, zip(*chain_samples, strict=True)))

    def run_warmup(self, iterations: int, target_accept: float) -> NumpyArray:
        """Adapt the metric and the step sizes, and return the points of the last two windows."""
        dimension = len(self.metric.scales)
        points = [self.positions[:, None].copy()]
        self.workers.start_stage("warming up", iterations * len(self.rngs), len(self.rngs))
        lengths = np.diff(np.round(np.cumsum(_WARMUP_WINDOW_FRACTIONS) * iterations), prepend=0).astype(int)
        for window_index, length in enumerate(lengths):
            if not length:
                continue
            samples = self._run_chains(length, target_accept)
            self.step_sizes = samples.step_sizes
            if window_index < len(lengths) - 1 and length >= 4:
                retained_slice = slice(length // 4 if window_index < 3 else 0, None)
                window_points = samples.points[:, retained_slice]
                gradients = samples.gradients[:, retained_slice]
                self.metric = (
                    mass_matrix.fit_metric(window_points[..., :dimension], gradients[..., :dimension], self.metric)
                    if dimension
                    else self.metric
                )
                if self.discrete_schedule is not None:
                    self.discrete_schedule.step_widths[:] = 1 + 2 * window_points[..., dimension:].std(axis=1).mean(
                        axis=0
                    )
            points = [*points[-1:], samples.points]
        # One step size for all is less noisy, but a chain that needs a much smaller one keeps its own.
        pooled_step_size = np.exp(np.log(self.step_sizes).mean())
        self.step_sizes = np.where(
            np.abs(np.log(self.step_sizes / pooled_step_size)) < 0.5, pooled_step_size, self.step_sizes
        )
        return np.concatenate(points, axis=1)

    def draw_samples(self, draw_count: int, thinning: int) -> NutsSamples:
        self.workers.start_stage("sampling", draw_count * thinning * len(self.rngs), len(self.rngs))
        return self._run_chains(draw_count, thinning=thinning)
