"""Arithmetic that is generic over floats and double-doubles, which have about 31 digits (Dekker 1971).

A double-double is stored as a complex number: the real part is its value, and the imaginary part the rounding error.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from ..llvm.disk_cache import enable_disk_cache

_njit: Any = numba.njit
_overload: Any = overload
# Reordering or contracting these sums would cancel the rounding errors that they compute.
_jit_strict = _njit(fastmath=False, forceinline=True, error_model="numpy", no_cpython_wrapper=True)


def _type_fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prototype = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()] * 3)
        return builder.call(builder.module.declare_intrinsic("llvm.fma", [ir.DoubleType()], prototype), args)

    return types.float64(types.float64, types.float64, types.float64), lower_call


_fma: Any = intrinsic(_type_fma)


def _multiply_add_pairs(a: complex, b: complex, c: complex) -> complex:
    product = a.real * b.real
    total = product + c.real
    rounded_addend = total - product
    error = (product - (total - rounded_addend)) + (c.real - rounded_addend)
    error += _fma(a.real, b.real, -product) + (a.real * b.imag + a.imag * b.real + c.imag)
    value = total + error
    return complex(value, error - (value - total))


_compiled_multiply_add_pairs = enable_disk_cache(_jit_strict(_multiply_add_pairs))


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """Return `a` · `b` + `c`, in the highest precision among the operands."""
    return a * b + c


def _multiply_add_promoted(a: Any, b: Any, c: Any) -> Any:
    return _compiled_multiply_add_pairs(complex(a), complex(b), complex(c))


def _select_implementation(a: Any, b: Any, c: Any) -> Any:
    return _multiply_add_promoted if types.complex128 in (a, b, c) else multiply_add


_overload(multiply_add, jit_options={"fastmath": {"contract", "reassoc"}, "forceinline": True})(_select_implementation)
