"""Binds the external symbols that kernels call. A library is loaded only if a kernel requires it."""

import importlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import llvmlite.binding
from numba.extending import get_cython_function_address

_SPECIAL_PREFIX = "special_"
_requirements: dict[str, tuple[str, Callable[[], int]]] = {}


def require_symbol[Kernel: Callable[..., Any]](
    symbol: str, get_address: Callable[[], int]
) -> Callable[[Kernel], Kernel]:
    """Declare that the decorated kernel calls `symbol`, which must be bound to `get_address()`."""

    def register_kernel(kernel: Kernel) -> Kernel:
        _requirements[kernel.__name__] = symbol, get_address
        return kernel

    return register_kernel


def bind_external_symbols(kernel_names: Iterable[str]) -> None:
    """Bind the symbols that `kernel_names` require. `special_x` is the function `x` of `scipy.special`."""
    for name in kernel_names:
        if name.startswith(_SPECIAL_PREFIX):
            scipy_name = name.removeprefix(_SPECIAL_PREFIX)
            llvmlite.binding.add_symbol(f"sitegraph_{scipy_name}", _get_scipy_address(scipy_name))
        elif name in _requirements:
            symbol, get_address = _requirements[name]
            llvmlite.binding.add_symbol(symbol, get_address())


def _get_scipy_address(name: str) -> int:
    """The address of the double-precision variant of `scipy.special.cython_special.<name>`."""
    module = "scipy.special.cython_special"
    variant = next(
        exported_name
        for exported_name, capsule in importlib.import_module(module).__pyx_capi__.items()
        if re.fullmatch(rf"(__pyx_fuse_\d)?{name}", exported_name) and '"double (double' in repr(capsule)
    )
    return int(get_cython_function_address(module, variant))
