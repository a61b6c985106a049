"""Bounds a run by the number of lines of Python that it executes. Unlike a timeout, that is reproducible."""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from ...runtime.errors import Error
from ...runtime.execution import ExecutionInterrupt

_UNCOUNTED_PACKAGES = sys.stdlib_module_names | {"sitegraph", "numpy", "scipy", "numba", "llvmlite"}
"""Their line counts depend on lazy imports and caches, and so on what the process ran before."""


class LineBudget:
    """A context manager around a run. From `start` on, it interrupts the run after `max_lines` lines.

    Tracing slows a run severalfold, so it is meant for few runs.
    """

    def __init__(self, max_lines: float = math.inf) -> None:
        self.max_lines = max_lines
        self.line_count = 0
        self.is_started = self.is_exceeded = False
        self._outer_frame: FrameType | None = None
        self._previous_tracer: Callable[..., Any] | None = None

    def __enter__(self) -> Self:
        self._outer_frame = sys._getframe(1)
        return self

    def __exit__(self, *_: object) -> None:
        self._outer_frame = None
        if self.is_started:
            sys.settrace(self._previous_tracer)

    def start(self) -> None:
        """Counts in this thread, including the frames that were entered since `__enter__`."""
        if self.is_started:
            return
        self.is_started = True
        self._previous_tracer = sys.gettrace()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outer_frame:
            frame.f_trace = self._select_tracer(frame)
            frame = frame.f_back
        sys.settrace(self._select_tracer)

    def _select_tracer(self, frame: FrameType, *_: object) -> Any:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return None if package in _UNCOUNTED_PACKAGES else self._count_line

    def _count_line(self, *_: object) -> Any:
        self.line_count += 1
        if self.line_count > self.max_lines:
            self.is_exceeded = True
            raise ExecutionInterrupt(Error(f"the run exceeded its budget of {self.max_lines:,} lines"), fatal=False)
        return self._count_line
