"""The progress bar of a run, and messages that are printed only where a progress bar may be shown."""

import functools
import math
import sys
import time
from typing import Any, Self

import numpy as np

_DISPLAY_DELAY_SECONDS = 1.5
"""Under `progress=None`, a run that ends within this time shows no progress bar."""
_COUNTER_STRIDE = 16
"""The length of a row of `counters`, which keeps the counters of different threads on different cache lines."""

_enabled_bars: set[ProgressBar] = set()
"""The progress bars of the active runs that may be displayed."""


def print_notice(message: str) -> None:
    """Print `message` at most once per process, and only if an active run may show its progress."""
    if _enabled_bars:
        _write_once(message)


@functools.cache
def _write_once(message: str) -> None:
    from tqdm.auto import tqdm

    tqdm.write(message, sys.stderr)


class ProgressBar:
    def __init__(self, is_enabled: bool | None) -> None:
        """If `is_enabled` is None, the bar appears after a delay, and only in a terminal or a notebook."""
        if is_enabled is None:
            is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            delay_seconds = _DISPLAY_DELAY_SECONDS if is_interactive else math.inf
        else:
            delay_seconds = 0.0 if is_enabled else math.inf
        self._display_time = time.monotonic() + delay_seconds
        self._bar: Any = None
        self.reset("starting", 1)

    def __enter__(self) -> Self:
        if self._display_time < math.inf:
            _enabled_bars.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _enabled_bars.discard(self)
        if self._bar is not None:
            self._bar.close()

    def reset(self, stage: str, step_count: int, counter_count: int = 1) -> None:
        """Start a `stage` of `step_count` steps. Each native thread counts its steps in one row of `counters`."""
        self.stage = stage
        self._step_count = step_count
        self.counters = np.zeros((counter_count, _COUNTER_STRIDE), np.int64)
        if self._bar is not None:
            self._bar.set_description(stage, refresh=False)
            self._bar.reset(step_count)

    def add_steps(self, step_count: int = 1) -> None:
        """Count steps and update the display. Call it only on the thread that started the run."""
        self.counters[0, 0] += step_count
        self.update_display()

    def update_display(self) -> None:
        if time.monotonic() < self._display_time:
            return
        if self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=self.stage, total=self._step_count, leave=False)
        self._bar.update(min(int(self.counters.sum()), self._step_count) - self._bar.n)
