"""Runs work on threads, while the calling thread stays free to show progress and to handle Ctrl-C."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from .blas import limit_blas_threads
from .progress import ProgressBar

# glibc returns freed memory to the system immediately, until it has seen a large block freed. Each batch's temporary
# arrays would then be paged in again, which takes as long as the arithmetic on them.
np.empty(2**21)


class ThreadPool:
    def __init__(self, progress: bool | None = False) -> None:
        self.stop_flag = np.zeros(1, np.int64)
        """Nonzero once the run is cancelled. Native loops read it between gradient evaluations."""
        self.thread_count = os.process_cpu_count() or 1
        self.progress = ProgressBar(progress)
        self._pool = ThreadPoolExecutor(self.thread_count, "sitegraph")
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(limit_blas_threads())
        self._exit_stack.enter_context(np.errstate(all="ignore"))
        self._exit_stack.enter_context(self.progress)
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self.stop_flag[0] = 1
        with self._exit_stack:
            # A thread that is compiling a sampler cannot be stopped, so it is not joined after Ctrl-C.
            self._pool.shutdown(wait=exception_type is not KeyboardInterrupt, cancel_futures=True)

    def start_stage(self, stage: str, step_count: int, counter_count: int = 1) -> None:
        """Reset the progress bar for `stage`, and limit any BLAS library that the previous stage imported."""
        limit_blas_threads.refresh_limit()
        self.progress.reset(stage, step_count, counter_count)

    def announce_stage(self, stage: str) -> None:
        """Start and display a `stage` that cannot count its steps."""
        self.start_stage(stage, 1)
        self.progress.update_display()

    def map_with_progress[Item, Result](
        self, stage: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Call `map` as a new `stage`, in which each of `items` is one step."""

        def process_item(item: Item) -> Result:
            self.progress.counters[0, 0] += 1  # An increment that is lost in a data race only delays the bar.
            return function(item)

        self.start_stage(stage, len(items))
        return self.map(process_item, items)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], *, interruptible: bool = False
    ) -> list[Result]:
        """Return the results in order. With `interruptible`, a single item runs on a thread too, so Ctrl-C works."""
        limit_blas_threads.refresh_limit()
        if len(items) < 2 and not interruptible:
            return [function(item) for item in items]
        results: list[Any] = [None] * len(items)
        queue = iter(list(enumerate(items)))

        def drain_queue() -> None:
            with np.errstate(all="ignore"):
                for index, item in queue:
                    if self.stop_flag[0]:
                        return
                    results[index] = function(item)

        running = {self._pool.submit(drain_queue) for _ in range(min(self.thread_count, len(items)))}
        while running:
            finished, running = wait(running, timeout=0.1, return_when=FIRST_EXCEPTION)
            for future in finished:
                future.result()
            self.progress.update_display()
        return results
