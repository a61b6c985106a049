"""An LRU cache of the analysis and planning results of recent programs.

A cached value must not depend on the seed and must not be mutated: threads share it, and a seed gives the same draws
with a cold or a warm cache.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from ...runtime.model import Program
from .fingerprint import compute_fingerprint

MAX_CACHED_PROGRAM_COUNT = 8


class Memo:
    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get[Result](self, key: Hashable, compute_value: Callable[[], Result]) -> Result:
        """Return the value cached under `key`, computing it on a miss. Exceptions are not cached.

        `key` must identify every input of `compute_value` other than the program, and must take few distinct values.
        """
        value: Result = self._values[key] if key in self._values else self._values.setdefault(key, compute_value())
        return value


_memos: OrderedDict[Hashable, Memo] = OrderedDict()
_lock = threading.Lock()


def get_program_memo(program: Program) -> Memo:
    """Return the memo of an equal recent program, or a new one. It hashes all the data, so call it once per run."""
    if (key := compute_fingerprint(program)) is None:
        return Memo()
    with _lock:
        memo = _memos[key] = _memos.pop(key, Memo())
        if len(_memos) > MAX_CACHED_PROGRAM_COUNT:
            _memos.popitem(last=False)
    return memo


def clear_program_cache() -> None:
    with _lock:
        _memos.clear()
