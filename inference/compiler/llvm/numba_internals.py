"""The only module that imports from `numba.core`, which is private. Check these names at each upgrade of numba."""

from numba.core import cgutils, fastmathpass, serialize
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu_options import FastMathOptions
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.runtime.nrt import rtsys
from numba.core.typing import templates

__all__ = [
    "CFunc",
    "Dispatcher",
    "FastMathOptions",
    "FunctionCache",
    "cgutils",
    "cpu_target",
    "fastmathpass",
    "global_compiler_lock",
    "rtsys",
    "serialize",
    "templates",
]
