"""Runs sampler tasks on an executor. Only the density's generated code and its data are serialized, not the model."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...runtime.array_types import NumpyArray
from ..density.native_target import NativeTarget
from ..density.target import Target
from ..parallel.executors import Executor, map_tasks_with_pool
from ..parallel.thread_pool import ThreadPool


def map_target_tasks[Item, Result](
    executor: Executor | None,
    target: Target,
    function: Callable[[Any, Item, ThreadPool], Result],
    items: Sequence[Item],
    workers: ThreadPool,
    steps: int = 1,
) -> list[Result]:
    """Call `function` with a target and each of `items`: with `target` itself if `executor` is None.

    An executor's tasks each get a native copy, whose counts of undefined densities are then added to `target`.
    """
    if executor is None:
        return map_tasks_with_pool(None, partial(function, target), items, workers)
    native_target = target if isinstance(target, NativeTarget) else NativeTarget(target.density)

    def run_task(item: Item, task_workers: ThreadPool) -> tuple[Result, Any]:
        return function(task_target := copy.copy(native_target), item, task_workers), task_target.undefined_counters

    task_results = map_tasks_with_pool(executor, run_task, items, workers, steps)
    target.undefined_counters += [tally for _, tallies in task_results for tally in tallies]
    return [result for result, _ in task_results]


def evaluate_on_executor(executor: Executor, target: Target, points: NumpyArray, workers: ThreadPool) -> NumpyArray:
    batches = np.array_split(points, min(executor.worker_count, len(points)))
    workers.start_stage("scoring points", len(batches))
    return np.concatenate(map_target_tasks(executor, target, NativeTarget.compute_log_densities, batches, workers))
