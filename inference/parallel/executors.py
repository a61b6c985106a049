"""Runs calls on the user's `executor=`: any `concurrent.futures.Executor`, or a Dask client.

A call may run twice, if its worker dies, and on a thread pool it shares its arguments with the caller. So it should
depend on its arguments alone, and return whatever it changes.
"""

import concurrent.futures as futures
import contextlib
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...runtime.errors import Error, InferenceError
from ...runtime.sites import activate_handler
from . import serialization
from .blas import limit_blas_threads
from .thread_pool import ThreadPool


class Executor:
    """Wraps the user's executor, and never shuts it down."""

    def __init__(self, executor: Any) -> None:
        self._client = executor if hasattr(executor, "get_executor") and not isinstance(executor, type) else None
        # Dask would otherwise take two equal calls for one.
        self._pool = executor if self._client is None else executor.get_executor(pure=False)
        if not isinstance(self._pool, futures.Executor):
            raise Error(f"executor must be a concurrent.futures.Executor or a Dask client, not {executor!r}")
        if isinstance(self._pool, getattr(futures, "InterpreterPoolExecutor", ())):
            raise Error(
                "executor cannot be an InterpreterPoolExecutor, because numpy does not support subinterpreters; "
                "use a ProcessPoolExecutor"
            )

    @property
    def shares_memory(self) -> bool:
        return isinstance(self._pool, futures.ThreadPoolExecutor)

    @property
    def worker_count(self) -> int:
        """The number of calls that can run concurrently, as reported by the executor. No draw may depend on it."""
        if self._client is not None:
            return max(sum(self._client.nthreads().values()), 1)
        return int(getattr(self._pool, "_max_workers", None) or os.process_cpu_count() or 1)

    def submit[Result](self, function: Callable[..., Result], *args: Any) -> futures.Future[Result]:
        """Call `function` with `args` on the executor. Cancelling the returned future cancels the task.

        Closures, lambdas and models from a script or a notebook can all be serialized.
        """
        if self.shares_memory:
            return self._submit_to_pool(_call_function, function, args)
        payload, originals = serialization.serialize_call((function, args))
        remote_future = self._submit_to_pool(_call_serialized, payload)
        future = futures.Future[Result]()

        def forward_result(_: object) -> None:
            with contextlib.suppress(futures.InvalidStateError):  # the caller has cancelled it
                try:
                    future.set_result(_read_result(remote_future, originals))
                except BaseException as error:
                    future.set_exception(error)

        def forward_cancellation(_: object) -> None:
            if future.cancelled():
                future.set_running_or_notify_cancel()  # `wait` counts it as done only after this
                remote_future.cancel()

        future.add_done_callback(forward_cancellation)
        remote_future.add_done_callback(forward_result)
        return future

    def _submit_to_pool[Result](self, function: Callable[..., Result], *args: Any) -> futures.Future[Result]:
        try:
            return self._pool.submit(function, *args)  # type: ignore[no-any-return]
        except Exception as error:
            raise InferenceError(f"the executor rejected a task: {error}") from error

    def map[Result](
        self,
        function: Callable[[Any], Result],
        items: Iterable[Any],
        workers: ThreadPool | None = None,
        steps_per_item: int = 1,
    ) -> list[Result]:
        """Return the results in order. An exception cancels the remaining items.

        Each finished item adds `steps_per_item` to the progress bar of `workers`.
        """
        submitted: list[futures.Future[Result]] = []
        try:
            submitted.extend(self.submit(function, item) for item in items)
            running = set(submitted)
            while running:
                finished, running = futures.wait(running, timeout=0.1, return_when=futures.FIRST_EXCEPTION)
                for future in filter(finished.__contains__, submitted) if finished else ():
                    future.result()
                if workers is not None:
                    workers.progress.add_steps(steps_per_item * len(finished))
            return [future.result() for future in submitted]
        finally:
            for future in submitted:
                future.cancel()


def as_executor(executor: object) -> Executor | None:
    return executor if executor is None or isinstance(executor, Executor) else Executor(executor)


def map_tasks[Item, Result](
    executor: Executor | None,
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: ThreadPool | None = None,
) -> list[Result]:
    """Map `function` over `items` on `executor`, or sequentially if it is None. Each item is one step of progress."""
    if executor is not None:
        return executor.map(function, items, workers)
    results = []
    for item in items:
        results.append(function(item))
        if workers is not None:
            workers.progress.add_steps()
    return results


def map_tasks_with_pool[Item, Result](
    executor: Executor | None,
    function: Callable[[Item, ThreadPool], Result],
    items: Iterable[Item],
    workers: ThreadPool,
    steps_per_item: int = 1,
) -> list[Result]:
    """Like `map_tasks`, for a `function` that takes a thread pool and reports its progress to it.

    Without an `executor` it receives `workers`. Otherwise it receives a new pool without a progress bar, and each
    finished item adds `steps_per_item` to the progress bar of `workers`.
    """
    if executor is None:
        return [function(item, workers) for item in items]

    def run_task(item: Item) -> Result:
        with ThreadPool() as task_workers:
            return function(item, task_workers)

    return executor.map(run_task, items, workers, steps_per_item)


def _call_function[Result](function: Callable[..., Result], args: Sequence[Any]) -> Result:
    """Call `function` with the BLAS limit and the NumPy error state that `ThreadPool` sets in the calling thread."""
    with limit_blas_threads(), np.errstate(all="ignore"), activate_handler(None):
        return function(*args)


def _call_serialized(payload: bytes) -> bytes:
    """Return the serialized pair (result, exception), so that anything the executor raises is its own failure."""
    copies: list[Any] = []
    try:
        call, copies = serialization.deserialize_call(payload)
        result = _call_function(*call)
        try:
            return serialization.serialize_result((result, None), copies)
        except Exception as error:
            raise Error(f"a result cannot be pickled to be returned from the executor: {error}") from error
    except Exception as error:
        if not isinstance(error, Error):
            error.add_note("On a worker of the executor:\n" + "".join(traceback.format_tb(error.__traceback__)))
        try:
            serialization.deserialize_result(response := serialization.serialize_result((None, error), copies), copies)
        except Exception:
            return serialization.serialize_result((None, Error("".join(traceback.format_exception(error)))), ())
        return response


def _read_result(remote_future: futures.Future[bytes], originals: Sequence[Any]) -> Any:
    try:
        payload = remote_future.result()
    except Exception as error:
        raise InferenceError(f"the executor lost a task: {type(error).__name__}: {error}") from error
    result, exception = serialization.deserialize_result(payload, originals)
    if exception is not None:
        raise exception
    return result
