"""Intrinsics, which lower to single LLVM instructions and compile quickly, and the JIT decorators of all kernels."""

from collections.abc import Callable
from typing import Any, Protocol

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..llvm.disk_cache import enable_disk_cache
from ..llvm.numba_internals import cgutils
from ..llvm.operators import call_llvm_intrinsic
from ..llvm.simd_type import SimdVectorType, get_element_type, match_vector_width, promote_vector_types
from ..simd_layout import SIMD_WIDTH

REAL_POINTER = types.CPointer(types.float64)
INT_POINTER = types.CPointer(types.int64)
_intrinsic: Callable[[Any], Any] = intrinsic
_njit: Any = numba.njit
_OPTIONS = {"error_model": "numpy"}
# Sums may be reordered, so that they vectorise. The other fast-math flags would lose infinities and NaN.
FASTMATH_FLAGS = {"contract", "reassoc"}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def jit_ordered_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for inlining by LLVM, without reassociating its floating-point operations."""
    compiled: Function = _njit(function, forceinline=True, fastmath={"contract"}, **_NO_WRAPPERS, **_OPTIONS)
    return enable_disk_cache(compiled)


def jit_internal[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` without a Python wrapper, so that only other kernels can call it."""
    compiled: Function = _njit(function, fastmath=FASTMATH_FLAGS, **_NO_WRAPPERS, **_OPTIONS)
    return enable_disk_cache(compiled)


def jit_without_refcounts[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` without reference counting of the arrays that it slices or passes. It must not allocate."""
    compiled: Function = _njit(function, _nrt=False, fastmath=FASTMATH_FLAGS, **_NO_WRAPPERS, **_OPTIONS)
    return compiled


def jit_always_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline `function` at the numba IR level. Otherwise each call level would recompile all of its callees."""
    compiled: Function = _njit(function, inline="always")
    return compiled


def jit_nogil[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` to be called from Python, with the GIL released."""
    compiled: Function = _njit(function, nogil=True, fastmath=FASTMATH_FLAGS, **_OPTIONS)
    return enable_disk_cache(compiled)


def _define_pointer_offset(get_pointee_type: Callable[[Any], Any]) -> Any:
    """Define the intrinsic (pointer, offset), whose result points to `get_pointee_type(pointer.dtype)`."""

    def type_call(_: Any, pointer: Any, offset: Any) -> Any:
        result_type = types.CPointer(get_pointee_type(pointer.dtype))

        def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(builder.gep(args[0], [args[1]]), context.get_value_type(result_type))

        return result_type(pointer, types.int64), lower_call

    return _intrinsic(type_call)


def _define_bitcast(source_type: Any, target_type: Any) -> Any:
    def type_call(_: Any, x: Any) -> Any:
        def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(signature.return_type))

        return match_vector_width(x, target_type)(match_vector_width(x, source_type)), lower_call

    return _intrinsic(type_call)


def _define_extremum(symbol: str) -> Any:
    """Define the maximum (`symbol` is ">") or the minimum ("<") of two numbers, which propagates NaN."""

    def type_call(typing_context: Any, a: Any, b: Any) -> Any:
        operand_type = promote_vector_types(a, b) or typing_context.unify_types(types.unliteral(a), types.unliteral(b))

        def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if get_element_type(operand_type) != types.float64:
                compare = (
                    builder.icmp_unsigned if get_element_type(operand_type) == types.boolean else builder.icmp_signed
                )
                return builder.select(compare(symbol, *args), *args)
            is_nan = builder.fcmp_unordered("uno", args[0], args[0])
            return builder.select(builder.or_(builder.fcmp_ordered(symbol, *args), is_nan), *args)

        return operand_type(operand_type, operand_type), lower_call

    return _intrinsic(type_call)


def _define_unary_intrinsic(name: str) -> Any:
    def type_call(_: Any, x: Any) -> Any:
        result_type = match_vector_width(x, types.float64)
        return result_type(result_type), lambda context, builder, signature, args: call_llvm_intrinsic(
            builder, name, *args
        )

    return _intrinsic(type_call)


offset_reals = _define_pointer_offset(lambda get_pointee_type: match_vector_width(get_pointee_type, types.float64))
offset_ints = _define_pointer_offset(lambda get_pointee_type: match_vector_width(get_pointee_type, types.int64))
offset_pointer = _define_pointer_offset(lambda get_pointee_type: get_pointee_type)
offset_pairs = _define_pointer_offset(lambda _: types.complex128)
offset_vectors = _define_pointer_offset(lambda _: SimdVectorType(types.float64))
offset_scalars = _define_pointer_offset(lambda _: types.float64)
to_bits: Callable[[float], int] = _define_bitcast(types.float64, types.int64)
from_bits: Callable[[int], float] = _define_bitcast(types.int64, types.float64)
maximum: Callable[[float, float], float] = _define_extremum(">")
minimum: Callable[[float, float], float] = _define_extremum("<")
floor: Callable[[float], float] = _define_unary_intrinsic("llvm.floor")
ceil = _define_unary_intrinsic("llvm.ceil")
rint = _define_unary_intrinsic("llvm.rint")


def _type_select(typing_context: Any, condition: Any, a: Any, b: Any) -> Any:
    operand_type = promote_vector_types(condition, a, b) or typing_context.unify_types(
        types.unliteral(a), types.unliteral(b)
    )
    signature = operand_type(match_vector_width(condition, types.boolean), operand_type, operand_type)
    return signature, lambda context, builder, signature, args: builder.select(*args)


def _type_times(_: Any, a: Any, b: Any) -> Any:
    def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = args[0].type(None)
        either_is_zero = builder.or_(*(builder.fcmp_ordered("==", arg, zero) for arg in args))
        return builder.select(either_is_zero, zero, builder.fmul(*args))

    result_type = match_vector_width(promote_vector_types(a, b), types.float64)
    return result_type(result_type, result_type), lower_call


def _type_any_lane(_: Any, condition: Any) -> Any:
    def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.bitcast(args[0], ir.IntType(SIMD_WIDTH)) if isinstance(condition, SimdVectorType) else args[0]
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(match_vector_width(condition, types.boolean)), lower_call


@_intrinsic
def broadcast_lanes(_: Any, x: Any) -> Any:
    return SimdVectorType(get_element_type(x))(
        SimdVectorType(get_element_type(x))
    ), lambda context, builder, signature, args: args[0]


@_intrinsic
def clear_buffer(_: Any, pointer: Any, count: Any) -> Any:
    def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> None:
        element_size = 8 * (SIMD_WIDTH if isinstance(pointer.dtype, SimdVectorType) else 1)
        cgutils.memset(builder, args[0], builder.mul(args[1], ir.Constant(args[1].type, element_size)), 0)

    return types.void(pointer, types.int64), lower_call


def _type_logical_shift(_: Any, x: Any, bit_count: Any) -> Any:
    """Shift `x` right by `bit_count`, filling with zeros regardless of its sign."""
    return types.int64(types.int64, types.int64), lambda context, builder, signature, args: builder.lshr(*args)


shift_right_logical: Callable[[int, int], int] = _intrinsic(_type_logical_shift)


class _Select(Protocol):
    def __call__[Number: float](self, condition: bool, a: Number, b: Number, /) -> Number: ...


select: _Select = _intrinsic(_type_select)
times: Callable[[float, float], float] = _intrinsic(_type_times)
is_any_lane_true: Callable[[bool], bool] = _intrinsic(_type_any_lane)
"""Whether a condition is true in at least one lane."""
