"""Schedulers that advance particles on the calling thread, on other threads, or in the processes of an executor."""

import math
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

import numpy as np

from ...parallel.executors import Executor
from ...parallel.thread_pool import ThreadPool
from .particle import Particle

_MIN_PINNED_THREAD_LIMIT = 256
_TASKS_PER_WORKER = 4


class ParticleScheduler:
    """The base class advances particles synchronously, on the calling thread."""

    max_pending_count = 1
    """The number of submitted tasks that can usefully be pending at once."""

    def __init__(self, workers: ThreadPool) -> None:
        self.workers = workers
        self.pending_count = 0
        self._completed = queue.SimpleQueue[Callable[[], Sequence[Particle]]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        pass

    def submit_particles(self, particles: Sequence[Particle], rng: np.random.Generator) -> None:
        """Start one task that advances `particles` sequentially."""
        self.pending_count += 1
        self._start_task(particles, rng.integers(2**63, size=len(particles)).tolist())

    def _start_task(self, particles: Sequence[Particle], seeds: Sequence[int]) -> None:
        _advance_particles(particles, seeds)
        self._completed.put(lambda: particles)

    def receive_particles(self) -> Sequence[Particle]:
        """Wait for the first task to finish, and return its particles."""
        while True:
            self.workers.progress.update_display()
            try:
                collect_particles = self._completed.get(timeout=0.1)
            except queue.Empty:
                continue
            self.pending_count -= 1
            return collect_particles()

    def _choose_task_size(self, particles: Sequence[Particle]) -> int:
        return 64

    def advance_particles(self, particles: Sequence[Particle], rng: np.random.Generator) -> None:
        task_size = self._choose_task_size(particles)
        for start in range(0, len(particles), task_size):
            if self.pending_count >= self.max_pending_count:
                self.receive_particles()
            self.submit_particles(particles[start : start + task_size], rng)
        while self.pending_count:
            self.receive_particles()

    def discard_particle(self, particle: Particle) -> None:
        particle.release_execution()

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return list(map(function, items))


def _advance_particles(particles: Sequence[Particle], seeds: Sequence[int]) -> Sequence[Particle]:
    for particle, seed in zip(particles, seeds, strict=True):
        particle.advance_segment(seed)
    return particles


class _ExecutorScheduler(ParticleScheduler):
    def __init__(self, workers: ThreadPool, executor: Executor, max_pending_count: int) -> None:
        super().__init__(workers)
        self.executor = executor
        self.max_pending_count = max_pending_count
        self._futures: set[Future[Any]] = set()

    def _track_future[Result](self, future: Future[Result], on_result: Callable[[Result], Sequence[Particle]]) -> None:
        def collect_particles() -> Sequence[Particle]:
            self._futures.remove(future)
            return on_result(future.result())

        self._futures.add(future)
        future.add_done_callback(lambda _: self._completed.put(collect_particles))

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        running = [future for future in self._futures if not future.cancel()]
        if exception_type is not KeyboardInterrupt:
            wait(running)

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self.executor.map(function, items)


class ThreadScheduler(_ExecutorScheduler):
    """A greenlet cannot change threads, so a suspended particle is pinned to one, shared only if threads run out."""

    def __init__(self, workers: ThreadPool, executor: Executor | None, max_pending_count: int) -> None:
        self._private_pool = None if executor else ThreadPoolExecutor(max_pending_count, "sitegraph")
        super().__init__(workers, executor or Executor(self._private_pool), max_pending_count)
        self._pinned_threads: dict[Particle, ThreadPoolExecutor] = {}
        self._thread_loads: dict[ThreadPoolExecutor, int] = {}

    def _choose_task_size(self, particles: Sequence[Particle]) -> int:
        return 1

    def _get_pinned_thread(self, particle: Particle) -> ThreadPoolExecutor:
        if particle not in self._pinned_threads:
            pinned_thread = min(self._thread_loads, key=self._thread_loads.__getitem__, default=None)
            if pinned_thread is None or (
                self._thread_loads[pinned_thread]
                and len(self._thread_loads) < max(_MIN_PINNED_THREAD_LIMIT, 2 * self.max_pending_count)
            ):
                pinned_thread = ThreadPoolExecutor(1, "sitegraph")
            self._pinned_threads[particle] = pinned_thread
            self._thread_loads[pinned_thread] = self._thread_loads.get(pinned_thread, 0) + 1
        return self._pinned_threads[particle]

    def _start_task(self, particles: Sequence[Particle], seeds: Sequence[int]) -> None:
        pinned_thread = self._get_pinned_thread(particles[0]) if particles[0].is_suspendable else None
        if self._private_pool:
            future = (pinned_thread or self._private_pool).submit(_advance_particles, particles, seeds)
        elif pinned_thread:
            future = self.executor.submit(lambda: pinned_thread.submit(_advance_particles, particles, seeds).result())
        else:
            future = self.executor.submit(_advance_particles, particles, seeds)
        self._track_future(future, lambda advanced: advanced)

    def discard_particle(self, particle: Particle) -> None:
        if pinned_thread := self._pinned_threads.pop(particle, None):
            self._thread_loads[pinned_thread] -= 1
            if not particle.is_finished:
                pinned_thread.submit(list.clear, particle.release_execution())

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        super().__exit__(exception_type)
        for particle in list(self._pinned_threads):
            self.discard_particle(particle)
        for pool in filter(None, (*self._thread_loads, self._private_pool)):
            pool.shutdown(wait=exception_type is not KeyboardInterrupt)


class ProcessScheduler(_ExecutorScheduler):
    """Workers keep no suspended execution: each task replays a model's segments, or receives a steered state."""

    def _choose_task_size(self, particles: Sequence[Particle]) -> int:
        return max(math.ceil(len(particles) / (_TASKS_PER_WORKER * self.max_pending_count)), 1)

    def _start_task(self, particles: Sequence[Particle], seeds: Sequence[int]) -> None:
        def merge_particles(advanced: Sequence[Particle]) -> Sequence[Particle]:
            for particle, clone in zip(particles, advanced, strict=True):
                particle.merge_remote_state(clone)
            return particles

        self._track_future(
            self.executor.submit(
                _advance_remote_particles, [particle.to_transferable() for particle in particles], seeds
            ),
            merge_particles,
        )


def _advance_remote_particles(particles: Sequence[Particle], seeds: Sequence[int]) -> Sequence[Particle]:
    """Seed the user's generators too: they arrive in the same state with every task, and in every forked worker."""
    config = particles[0].config.attach_user_generators()
    for particle, seed in zip(particles, seeds, strict=True):
        particle.config = config
        particle.advance_segment(seed)
        particle.release_execution()
        particle.segment.previous = None
        del particle.config
    return particles


def create_scheduler(workers: ThreadPool, executor: Executor | None, thread_count: int | None) -> ParticleScheduler:
    if executor is not None and not executor.shares_memory:
        return ProcessScheduler(workers, executor, thread_count or executor.worker_count)
    if executor is None and (thread_count or 1) == 1:
        return ParticleScheduler(workers)
    return ThreadScheduler(workers, executor, thread_count or (executor.worker_count if executor else 1))
