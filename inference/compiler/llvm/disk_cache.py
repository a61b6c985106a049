"""Caches compiled code in numba's cache directory, and tolerates corrupt files and read-only directories.

numba's cache files have no checksum, share an index that is subject to races between processes, and are not invalidated
by edits to a callee's file.
"""

import contextlib
import functools
import hashlib
import linecache
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from ...base.atomic_write import write_atomically
from ...parallel.progress import print_notice
from .numba_internals import CFunc, FunctionCache, rtsys, serialize

_CHECKSUM_SIZE = hashlib.sha256().digest_size

# Every module with a kernel imports this one first. Kernels use LLVM intrinsics and pointers, and cannot run as
# Python. numba reads this setting while it compiles, too, so it cannot be restored after the imports.
vars(numba.config)["DISABLE_JIT"] = 0


@functools.cache
def _hash_module_source(module_name: str) -> bytes:
    """Hash the source of `module_name` and, recursively, of the modules whose compiled functions it imports."""
    namespace = vars(sys.modules[module_name])
    compiled = (value for value in list(namespace.values()) if type(value).__module__.startswith("numba."))
    callee_modules = {str(getattr(value, "__module__", "")) for value in compiled} - {module_name}
    callee_hashes = b"".join(
        _hash_module_source(callee_module)
        for callee_module in sorted(callee_modules)
        if callee_module.startswith("sitegraph.")
    )
    return hashlib.sha256("".join(linecache.getlines(namespace["__file__"])).encode() + callee_hashes).digest()


class CacheFiles:
    """Stores one file per signature and CPU. The checksum covers `source_hash`, so a stale file counts as corrupt."""

    def __init__(self, stem: Path, source_hash: bytes) -> None:
        self._stem = stem
        self._source_hash = source_hash + numba.__version__.encode()

    def _get_path(self, key: object) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")

    def _compute_checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._source_hash + content).digest()

    def load(self, key: object) -> Any:
        try:
            stored = self._get_path(key).read_bytes()
        except OSError:
            return None
        if stored[:_CHECKSUM_SIZE] != self._compute_checksum(content := stored[_CHECKSUM_SIZE:]):
            return None
        stored_key, compiled = pickle.loads(content)
        return compiled if stored_key == key else None

    def save(self, key: object, compiled: object) -> None:
        """Write `compiled` under `key`. An `OSError` is ignored, since it costs only a recompilation."""
        path = self._get_path(key)
        content = serialize.dumps((key, compiled))
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as file:
                file.write(self._compute_checksum(content) + content)


class _ChecksummedCache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)  # type: ignore[no-untyped-call]
        self._cache_file: Any = CacheFiles(
            Path(self.cache_path) / self._impl.filename_base, _hash_module_source(function.__module__)
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load from the cache without numba's import of its compiler and scipy, which takes ten times as long."""
        rtsys.initialize(target_context)
        if (compiled := self._load_overload(sig, target_context)) is None:  # type: ignore[no-untyped-call]
            print_notice("sitegraph is compiling its samplers. That takes some seconds, once after installation.")
        return compiled

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # numba first probes the directory with a temporary file
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


def enable_disk_cache[Compiled](compiled: Compiled) -> Compiled:
    """Attach the checksummed cache to `compiled`, a numba function that has not been compiled yet."""
    with contextlib.suppress(RuntimeError):  # no cache directory is writable
        vars(compiled)["_cache"] = _ChecksummedCache(vars(compiled)["__wrapped__"])
    return compiled


def compile_cached_cfunc(signature: Any, function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` immediately, as `numba.cfunc` does, or load it from the cache."""
    compiled = enable_disk_cache(
        CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy", **options})
    )
    compiled.compile()
    return compiled
