"""Limits BLAS to one thread. Its threads would compete with ours, and would make sums depend on the core count."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import threadpoolctl


class _BlasLimit:
    """The limit is process-wide, so the first thread to enter sets it, and the last to exit restores the old one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._limits = ExitStack()
        self._controller: Any = None
        self._module_count = 0
        """The length of `sys.modules` when `_controller` listed the loaded libraries."""

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._rescan_libraries() or not self._user_count:
                self._apply_limit()
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._limits.close()

    def refresh_limit(self) -> None:
        """Extend an active limit to libraries imported since it was set, such as scipy with its separate BLAS."""
        with self._lock:
            if self._user_count and self._rescan_libraries():
                self._apply_limit()

    def _rescan_libraries(self) -> bool:
        """List the loaded libraries again if any module was imported, and return whether that happened."""
        if is_stale := (module_count := len(sys.modules)) != self._module_count:
            self._controller = threadpoolctl.ThreadpoolController()
            self._module_count = module_count
        return is_stale

    def _apply_limit(self) -> None:
        self._limits.enter_context(self._controller.limit(limits=1, user_api="blas"))


limit_blas_threads = _BlasLimit()
