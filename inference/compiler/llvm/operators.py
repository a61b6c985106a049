"""Lowers Python's operators and conversions to LLVM instructions, for scalars and SIMD vectors."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from ..simd_layout import SIMD_WIDTH
from .numba_internals import cgutils

SCALAR_TYPES = BOOLEAN, INTEGER, REAL = types.boolean, types.int64, types.float64


class OperatorLowering(NamedTuple):
    arity: int
    build: Callable[..., Any]
    """Emits the instruction, given the IR builder and the operands converted to their common type."""
    min_type: Any
    """The narrowest common type of the operands."""
    result_type: Any = None
    """The element type of the result, or None for the common type of the operands."""


def _get_llvm_element_type(llvm_type: Any) -> Any:
    return llvm_type.element if isinstance(llvm_type, ir.VectorType) else llvm_type


def _is_float(x: Any) -> bool:
    return isinstance(_get_llvm_element_type(x.type), ir.DoubleType)


def convert_value(builder: Any, value: Any, target_type: Any) -> Any:
    """Convert `value` to the LLVM type `target_type`. A scalar is broadcast to all lanes of a vector type."""
    if value.type == target_type:
        return value
    if isinstance(target_type, ir.VectorType) and not isinstance(value.type, ir.VectorType):
        first_lane = builder.insert_element(
            target_type(None), convert_value(builder, value, target_type.element), ir.IntType(32)(0)
        )
        return builder.shuffle_vector(first_lane, target_type(None), ir.VectorType(ir.IntType(32), SIMD_WIDTH)(None))
    if _get_llvm_element_type(target_type) == ir.IntType(1):
        return _build_comparison("!=")(builder, value, value.type(None))
    if _is_float(value):
        return builder.fptosi(value, target_type)
    is_boolean = _get_llvm_element_type(value.type) == ir.IntType(1)
    if isinstance(_get_llvm_element_type(target_type), ir.DoubleType):
        return (builder.uitofp if is_boolean else builder.sitofp)(value, target_type)
    return (builder.zext if is_boolean else builder.trunc)(value, target_type)


def call_llvm_intrinsic(builder: Any, name: str, *args: Any) -> Any:
    """Call the LLVM intrinsic `name` on `args`, which are doubles or vectors of doubles."""
    llvm_type = args[0].type
    name += f".v{SIMD_WIDTH}f64" if isinstance(llvm_type, ir.VectorType) else ".f64"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(llvm_type, [llvm_type] * len(args)), name), args
    )


def _build_arithmetic(name: str) -> Callable[..., Any]:
    # Indices do not overflow, and the `nsw` flag helps LLVM to vectorize loops.
    return lambda builder, a, b: (
        getattr(builder, f"f{name}")(a, b)
        if _is_float(a)
        else getattr(builder, name)(a, b, flags=["nsw"] * isinstance(a.type, ir.IntType))
    )


def _build_bitwise(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b)


def _build_comparison(symbol: str) -> Callable[..., Any]:
    float_instruction = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return lambda builder, a, b: getattr(builder, float_instruction if _is_float(a) else "icmp_signed")(symbol, a, b)


def _emit_negation(builder: Any, x: Any) -> Any:
    return builder.fneg(x) if _is_float(x) else builder.sub(x.type(None), x)


def _emit_absolute_value(builder: Any, x: Any) -> Any:
    if _is_float(x):
        return call_llvm_intrinsic(builder, "llvm.fabs", x)
    return builder.select(builder.icmp_signed("<", x, x.type(None)), _emit_negation(builder, x), x)


_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_BITWISE = {"and_": "and_", "or_": "or_", "lshift": "shl", "rshift": "ashr"}
OPERATORS: dict[Any, OperatorLowering] = {
    **{
        getattr(operator, in_place + name): OperatorLowering(2, _build_arithmetic(name), INTEGER)
        for name in ("add", "sub", "mul")
        for in_place in ("", "i")
    },
    **dict.fromkeys((operator.truediv, operator.itruediv), OperatorLowering(2, _build_arithmetic("div"), REAL)),
    **{
        getattr(operator, name): OperatorLowering(2, _build_comparison(sign), INTEGER, BOOLEAN)
        for name, sign in _COMPARISONS.items()
    },
    **{
        getattr(operator, name): OperatorLowering(2, _build_bitwise(opcode), BOOLEAN)
        for name, opcode in _BITWISE.items()
    },
    operator.not_: OperatorLowering(
        1, lambda builder, x: _build_comparison("==")(builder, x, x.type(None)), BOOLEAN, BOOLEAN
    ),
    operator.neg: OperatorLowering(1, _emit_negation, INTEGER),
    abs: OperatorLowering(1, _emit_absolute_value, INTEGER),
    float: OperatorLowering(1, lambda _, x: x, REAL),
    math.sqrt: OperatorLowering(1, lambda builder, x: call_llvm_intrinsic(builder, "llvm.sqrt", x), REAL),
    math.isnan: OperatorLowering(1, lambda builder, x: builder.fcmp_unordered("uno", x, x), REAL, BOOLEAN),
}
