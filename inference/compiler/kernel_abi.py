"""Calls a compiled density through its address. This code is independent of the model, so it is compiled only once."""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...runtime.array_types import NumpyArray
from .kernels.intrinsics import jit_nogil


class Workspace(NamedTuple):
    """The address and the arguments of a density kernel, with the scratch memory of one thread."""

    address: int
    reals: NumpyArray
    ints: NumpyArray
    work: NumpyArray
    undefined_counts: NumpyArray
    """For each term, the number of calls in which it was the first term to be NaN or +inf."""
    fault_point: NumpyArray
    """The latest point at which a fault term was undefined."""
    fault_term_count: int
    """The number of leading terms that are faults."""


def _type_kernel_call(
    _: Any, address: Any, point: Any, gradient: Any, reals: Any, ints: Any, work: Any, wants_gradient: Any
) -> Any:
    def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arrays = zip(signature.args[1:6], args[1:6], strict=True)
        call_args = [
            *(context.make_array(array_type)(context, builder, array).data for array_type, array in arrays),
            args[6],
        ]
        function = ir.FunctionType(ir.DoubleType(), [arg.type for arg in call_args])
        return builder.call(builder.inttoptr(args[0], function.as_pointer()), call_args)

    return types.float64(types.int64, point, gradient, reals, ints, work, types.int64), lower_call


call_kernel: Any = intrinsic(_type_kernel_call)


@jit_nogil
def _count_undefined_term(
    work: NumpyArray, undefined_counts: NumpyArray, fault_point: NumpyArray, fault_term_count: int, point: NumpyArray
) -> None:
    for term in range(len(undefined_counts)):
        if not work[term] < float("inf"):
            undefined_counts[term] += 1
            for index in range(len(point) if term < fault_term_count else 0):
                fault_point[index] = point[index]
            return


@numba.njit(inline="always")
def evaluate_log_density(workspace: Workspace, point: NumpyArray, gradient: NumpyArray, wants_gradient: bool) -> float:
    """Return the log density at `point`, or −inf if the density is zero or undefined."""
    value: float = call_kernel(
        workspace.address, point, gradient, workspace.reals, workspace.ints, workspace.work, wants_gradient
    )
    if not value < float("inf"):
        _count_undefined_term(
            workspace.work, workspace.undefined_counts, workspace.fault_point, workspace.fault_term_count, point
        )
        value = -float("inf")
    return value


@jit_nogil
def evaluate_log_densities(
    workspace: Workspace, points: NumpyArray, values: NumpyArray, gradients: NumpyArray, wants_gradient: bool
) -> None:
    for row in range(len(points)):
        values[row] = evaluate_log_density(
            workspace, points[row], gradients[row if wants_gradient else 0], wants_gradient
        )


@jit_nogil
def evaluate_log_densities_simd(
    address: int, reals: NumpyArray, ints: NumpyArray, work: NumpyArray, groups: NumpyArray, values: NumpyArray
) -> None:
    for group in range(len(groups)):
        call_kernel(address, groups[group], work, reals, ints, work, False)
        for lane in range(values.shape[1]):
            values[group, lane] = work[lane]
