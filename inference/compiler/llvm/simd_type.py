"""A numba SIMD vector type, with one lane for each of several points.

A recurrence or a sparse factorization cannot be vectorized along its data, but can be across points. The same source
compiles for one point and for `SIMD_WIDTH` points if it uses `select` and `is_any_lane_true` instead of branching on
values.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types

from ..simd_layout import SIMD_WIDTH
from .numba_internals import templates
from .operators import INTEGER, OPERATORS, REAL, SCALAR_TYPES, OperatorLowering, convert_value

_numba: Any = extending


class SimdVectorType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")

    def unify(self, context: Any, other: Any) -> Any:
        return promote_vector_types(self, other)


def get_element_type(numba_type: Any) -> Any:
    if isinstance(numba_type, SimdVectorType):
        return numba_type.element
    return next((scalar_type for scalar_type in SCALAR_TYPES if isinstance(numba_type, type(scalar_type))), None)


def promote_vector_types(*numba_types: Any, min_type: Any = types.boolean) -> Any:
    """Return the common vector type of `numba_types`, or None if none is a vector or one is not numeric."""
    elements = [get_element_type(numba_type) for numba_type in numba_types]
    if None in elements or not any(isinstance(numba_type, SimdVectorType) for numba_type in numba_types):
        return None
    return SimdVectorType(max([min_type, *elements], key=SCALAR_TYPES.index))


def match_vector_width(numba_type: Any, element: Any) -> Any:
    """Return a vector of `element` if `numba_type` is a vector, and otherwise `element`."""
    return SimdVectorType(element) if isinstance(numba_type, SimdVectorType) else element


class _VectorModel(_numba.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: SimdVectorType) -> None:
        super().__init__(
            manager, numba_type, ir.VectorType(manager.lookup(numba_type.element).get_value_type(), SIMD_WIDTH)
        )


def _cast_to_vector(context: Any, builder: Any, source_type: Any, target_type: SimdVectorType, value: Any) -> Any:
    value = (
        value
        if isinstance(source_type, SimdVectorType)
        else context.cast(builder, value, source_type, target_type.element)
    )
    return convert_value(builder, value, context.get_value_type(target_type))


def _register_operator(function: Any, operator: OperatorLowering) -> None:
    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, args: Any, options: Any) -> Any:
            operand_type = (
                promote_vector_types(*args, min_type=operator.min_type) if len(args) == operator.arity else None
            )
            return operand_type and (SimdVectorType(operator.result_type) if operator.result_type else operand_type)(
                *[operand_type] * operator.arity
            )

    templates.infer_global(function)(Template)
    _numba.lower_builtin(function, *[SimdVectorType] * operator.arity)(
        lambda _, builder, __, args: operator.build(builder, *args)
    )


class _VectorAttributes(templates.AttributeTemplate):
    key = SimdVectorType

    def resolve_real(self, numba_type: SimdVectorType) -> SimdVectorType:
        return numba_type


def _register_vector_type() -> None:
    _numba.register_model(SimdVectorType)(_VectorModel)
    for source in (SimdVectorType, types.Boolean, types.Integer, types.Float):
        _numba.lower_cast(source, SimdVectorType)(_cast_to_vector)
    templates.infer_getattr(_VectorAttributes)
    _numba.lower_getattr(SimdVectorType, "real")(lambda context, builder, numba_type, value: value)
    for function, operator in OPERATORS.items():
        _register_operator(function, operator)
    integer_vector_type = ir.VectorType(ir.IntType(64), SIMD_WIDTH)
    _register_operator(
        int, OperatorLowering(1, lambda builder, x: convert_value(builder, x, integer_vector_type), REAL, INTEGER)
    )


_register_vector_type()
