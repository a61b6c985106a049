"""Compiles a generated function to machine code, which is cached in memory and on disk."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import platformdirs

from .codegen.syntax_tree import Function
from .kernels.external_symbols import bind_external_symbols
from .llvm.disk_cache import CacheFiles
from .llvm.numba_internals import cpu_target, global_compiler_lock
from .lowering import lower_to_llvm

_addresses: dict[str, int] = {}
"""The address of each compiled function, by its source. Guarded by `global_compiler_lock`."""


def get_cache_directory() -> Path:
    return Path(os.environ.get("SITEGRAPH_CACHE") or platformdirs.user_cache_dir("sitegraph"))


def compile_function(function: Function) -> int:
    """Compile `function`, or load it from a cache, and return its address."""
    with global_compiler_lock:
        if function.source not in _addresses:
            _addresses[function.source] = _load_or_compile(function)
        return _addresses[function.source]


def _load_or_compile(function: Function) -> int:
    bind_external_symbols(function.call_counts)
    symbol = f"sitegraph_kernel_{hashlib.sha256(function.source.encode() + _read_compiler_source()).hexdigest()[:24]}"
    context: Any = cpu_target.target_context
    cache_files = CacheFiles(get_cache_directory() / symbol, symbol.encode())
    cpu_key = context.codegen().magic_tuple()
    if (serialized := cache_files.load(cpu_key)) is not None:
        library = context.codegen().unserialize_library(serialized)
    else:
        library = lower_to_llvm(function, symbol, context)
        cache_files.save(cpu_key, library.serialize_using_object_code())
    return int(library.get_pointer_to_function(symbol))


@functools.cache
def _read_compiler_source() -> bytes:
    """Return the text of the modules that determine the machine code of a given source."""
    directory = Path(__file__).parent
    patterns = ("lowering.py", "simd_layout.py", "llvm/*.py", "kernels/*.py")
    return b"".join(path.read_bytes() for pattern in patterns for path in sorted(directory.glob(pattern)))
