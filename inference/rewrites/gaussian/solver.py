"""Evaluates a symbolically factorized block: as an expression of its factors, and as a sampler."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....analyzer.expressions.nodes import Array, Call, Data, MaterializedArray
from ....analyzer.expressions.tensor import Tensor, get_dimension_axes
from ....runtime.array_types import NumpyArray
from ....runtime.operations import NativeForm, Routine
from ...compiler.simd_layout import MAX_SIMD_SCRATCH_SIZE, allocate_aligned, pack_simd, unpack_simd
from .symbolic_factorization import SymbolicFactorization

_MIN_SIMD_POINT_COUNT = 8
_SOLVER_FUNCTION_TYPE = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 9)


class BlockDraws(NamedTuple):
    log_determinant: NumpyArray
    """NaN where the precision matrix is numerically singular."""
    min_pivot_ratio: NumpyArray
    """The smallest ratio of a pivot to the terms that it was computed from."""
    squared_distance: NumpyArray
    columns: NumpyArray
    """The variables, in the order of the layout's `permutation`."""


@dataclass(frozen=True, eq=False)
class BlockSolver:
    layout: SymbolicFactorization
    group_count: int

    def build_integral(self, factors: Array) -> Call:
        """Return the array of log |det Q| followed by each group's minimum sum of squares."""
        program = Data(self.layout.program)
        gradient = Routine(
            "integrate_slopes",
            self._compute_gradient,
            ndim=1,
            adjoints=lambda *_: (),
            native=NativeForm("differentiate_gaussian_integral", scratch_size=lambda *_: self.layout.scratch_size),
            nanoseconds=3 * self.layout.cost_ns,
        )

        def build_adjoints(adjoint: Tensor, _: Tensor, program_arg: Tensor, factors_arg: Tensor) -> Sequence[Tensor]:
            tables = (
                MaterializedArray(get_dimension_axes(tensor.shape), tensor.body) for tensor in (adjoint, factors_arg)
            )
            return program_arg, Tensor.from_array(Call(gradient, program, *tables))

        integrate = Routine(
            "integrate",
            self._compute_integral,
            ndim=1,
            adjoints=build_adjoints,
            native=NativeForm(
                "integrate_gaussian", "integrate_gaussian_simd", scratch_size=lambda *_: self.layout.scratch_size
            ),
            result_shape=lambda *_: (1 + self.group_count,),
            nanoseconds=self.layout.cost_ns,
        )
        return Call(integrate, program, factors)

    def _compute_integral(self, _: NumpyArray, factors: NumpyArray) -> NumpyArray:
        return self._solve_batch("INTEGRATE", factors, factors, 1 + self.group_count)

    def _compute_gradient(self, _: NumpyArray, adjoint: NumpyArray, factors: NumpyArray) -> NumpyArray:
        return self._solve_batch("DIFFERENTIATE", factors, adjoint, factors.shape[-1])

    def draw_samples(self, factors: NumpyArray, noise: NumpyArray) -> BlockDraws:
        """`factors` and `noise` have a row for each point. Points that share their factors share one factorization."""
        result_width = 3 + len(self.layout.permutation)
        if factors.strides[0]:
            rows = self._solve_batch("DRAW", factors, noise, result_width)
        else:
            rows = self._solve_batch("DRAW", factors[0], noise.ravel(), len(noise) * result_width, len(noise)).reshape(
                -1, result_width
            )
        return BlockDraws(rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3:])

    def _solve_batch(
        self, mode: str, factors: NumpyArray, operand: NumpyArray, result_width: int, draw_count: int = 1
    ) -> NumpyArray:
        shares_input = operand is factors
        batch_shape = np.broadcast_shapes(factors.shape[:-1], operand.shape[:-1])
        factors, operand = (
            (
                array if array.shape[:-1] == batch_shape else np.broadcast_to(array, (*batch_shape, array.shape[-1]))
            ).reshape(math.prod(batch_shape), -1)
            for array in (factors, operand)
        )
        operand = factors if shares_input else operand
        if (
            mode == "DIFFERENTIATE"
            or len(factors) < _MIN_SIMD_POINT_COUNT
            or self.layout.scratch_size > MAX_SIMD_SCRATCH_SIZE
        ):
            return self._call_kernel(mode, factors, operand, result_width, draw_count).reshape(
                *batch_shape, result_width
            )
        packed_factors = pack_simd(factors)
        results: NumpyArray = unpack_simd(
            self._call_kernel(
                mode, packed_factors, packed_factors if operand is factors else pack_simd(operand), result_width
            ),
            len(factors),
        )
        if (is_failed := np.isnan(results[:, 0])).any():
            results[is_failed] = self._call_kernel(mode, factors[is_failed], operand[is_failed], result_width)
        return results.reshape(*batch_shape, result_width)

    def _call_kernel(
        self, mode: str, factors: NumpyArray, operand: NumpyArray, result_width: int, draw_count: int = 1
    ) -> NumpyArray:
        """The arrays have the shape (point, element), or (group, element, lane) for SIMD."""
        from ...compiler.kernels import least_squares  # it imports numba

        lane_shape = factors.shape[2:]
        factors = np.ascontiguousarray(factors)
        operand = np.ascontiguousarray(operand)
        results: NumpyArray = allocate_aligned(len(factors), result_width, *lane_shape)
        scratch = allocate_aligned(self.layout.scratch_size, *lane_shape)
        if mode == "DIFFERENTIATE":
            results[:] = 0.0
        strides = np.array([factors.shape[1], operand.shape[1], result_width], np.int64)
        arrays = (self.layout.program, factors, operand, results, scratch, strides)
        *pointers, strides_pointer = (array.ctypes.data for array in arrays)
        solve = _SOLVER_FUNCTION_TYPE(least_squares.load_solver(bool(lane_shape)).address)
        solve(getattr(least_squares, mode), *pointers, len(factors), strides_pointer, draw_count)
        return results
