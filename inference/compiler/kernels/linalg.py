"""The routines of `runtime.linalg` and of Gaussian blocks, on row-major pointers.

Their parameters follow `runtime.operations.NativeForm`, with its default size arguments.
"""

import math
from math import nan
from typing import Any

from numba import types

from .external_symbols import require_symbol
from .intrinsics import (
    REAL_POINTER,
    clear_buffer,
    jit_internal,
    jit_ordered_inline,
    offset_reals,
    offset_scalars,
    select,
    times,
)
from .special_functions import sign


@jit_internal
def cumsum(x: Any, result: Any, scratch: Any, row_count: int, column_count: int) -> None:
    total = 0.0
    for i in range(row_count):
        total += x[i]
        result[i] = total


@jit_internal
def cholesky(matrix: Any, lower: Any, scratch: Any, row_count: int, column_count: int) -> None:
    clear_buffer(lower, row_count * row_count)
    for i in range(row_count):
        row = offset_reals(lower, i * row_count)
        for j in range(i + 1):
            previous_row = offset_reals(lower, j * row_count)
            residual = matrix[i * row_count + j]
            for k in range(j):
                residual -= row[k] * previous_row[k]
            row[j] = residual / previous_row[j] if j < i else select(residual > 0.0, math.sqrt(residual), nan)


@jit_internal
def cholesky_adjoint(adjoint: Any, lower: Any, gradient: Any, scratch: Any, row_count: int, column_count: int) -> None:
    """Differentiate `cholesky` in reverse mode: write the adjoint of its matrix to `gradient`."""
    clear_buffer(gradient, row_count * row_count)
    for i in range(row_count):
        for j in range(i + 1):
            gradient[i * row_count + j] = adjoint[i * row_count + j]
        scratch[i] = 1.0 / lower[i * row_count + i]
    for i in range(row_count - 1, -1, -1):
        gradient_row = offset_reals(gradient, i * row_count)
        row = offset_reals(lower, i * row_count)
        gradient_row[i] *= 0.5 * scratch[i]
        _subtract_row(gradient_row, row, 2.0 * gradient_row[i], i)
        for j in range(i - 1, -1, -1):
            gradient_row[j] *= scratch[j]
            _subtract_row(gradient_row, offset_reals(lower, j * row_count), gradient_row[j], j)
        for j in range(i):
            _subtract_row(offset_reals(gradient, j * row_count), row, gradient_row[j], j + 1)


@jit_ordered_inline
def _subtract_row(target: Any, source: Any, weight: float, count: int) -> None:
    for k in range(count):
        target[k] -= weight * source[k]


@jit_internal
def solve_lower(lower: Any, right: Any, solution: Any, scratch: Any, row_count: int, column_count: int) -> None:
    for i in range(row_count):
        row = offset_reals(solution, i * column_count)
        for k in range(column_count):
            row[k] = right[i * column_count + k]
        if column_count == 1:
            partial_sum = 0.0
            for j in range(i):
                partial_sum += lower[i * row_count + j] * solution[j]
            row[0] -= partial_sum
        else:
            for j in range(i):
                _subtract_row(row, offset_reals(solution, j * column_count), lower[i * row_count + j], column_count)
        for k in range(column_count):
            row[k] /= lower[i * row_count + i]


@jit_internal
def _eliminate_rows(matrix: Any, upper: Any, right: Any, row_count: int, column_count: int) -> float:
    """Apply Gaussian elimination with row pivoting to `matrix` and `right`. Return the sign of the permutation."""
    parity = 1.0
    for k in range(row_count * row_count):
        upper[k] = matrix[k]
    for i in range(row_count):
        pivot = i
        for j in range(i + 1, row_count):
            if abs(upper[j * row_count + i]) > abs(upper[pivot * row_count + i]):
                pivot = j
        if pivot != i:
            parity = -parity
            for k in range(row_count):
                upper[i * row_count + k], upper[pivot * row_count + k] = (
                    upper[pivot * row_count + k],
                    upper[i * row_count + k],
                )
            for k in range(column_count):
                right[i * column_count + k], right[pivot * column_count + k] = (
                    right[pivot * column_count + k],
                    right[i * column_count + k],
                )
        for j in range(i + 1, row_count):
            weight = times(upper[j * row_count + i], 1.0 / upper[i * row_count + i])
            _subtract_row(
                offset_reals(upper, j * row_count + i), offset_reals(upper, i * row_count + i), weight, row_count - i
            )
            _subtract_row(
                offset_reals(right, j * column_count), offset_reals(right, i * column_count), weight, column_count
            )
    return parity


@jit_internal
def solve(matrix: Any, right: Any, solution: Any, upper: Any, row_count: int, column_count: int) -> None:
    for k in range(row_count * column_count):
        solution[k] = right[k]
    _eliminate_rows(matrix, upper, solution, row_count, column_count)
    for i in range(row_count - 1, -1, -1):
        row = offset_reals(solution, i * column_count)
        for j in range(i + 1, row_count):
            _subtract_row(row, offset_reals(solution, j * column_count), upper[i * row_count + j], column_count)
        for k in range(column_count):
            row[k] /= upper[i * row_count + i]


@jit_internal
def determinant(matrix: Any, result: Any, upper: Any, row_count: int, column_count: int) -> None:
    """Write the sign of the determinant to the first element of `result`, and add log |det| to the last."""
    clear_buffer(result, row_count * row_count)
    result[0] = _eliminate_rows(matrix, upper, result, row_count, column_count - row_count)
    for i in range(row_count):
        result[0] *= sign(upper[i * row_count + i])
        result[row_count * row_count - 1] += math.log(abs(upper[i * row_count + i]))


_SOLVER_SIGNATURE = types.float64(types.int64, *[REAL_POINTER] * 5, types.int64, REAL_POINTER, types.int64)
_least_squares: Any = types.ExternalFunction("sitegraph_least_squares", _SOLVER_SIGNATURE)
"""Called through a symbol, since numba would otherwise reoptimize the solver for each model."""
_least_squares_simd: Any = types.ExternalFunction("sitegraph_least_squares_simd", _SOLVER_SIGNATURE)


def _load_solver(is_simd: bool) -> int:
    from .least_squares import load_solver  # most models do not need it

    return int(load_solver(is_simd).address)


@require_symbol(_least_squares.symbol, lambda: _load_solver(False))
@jit_internal
def integrate_gaussian(
    program: Any, factors: Any, result: Any, scratch: Any, row_count: int, column_count: int
) -> None:
    _least_squares(0, program, factors, factors, result, scratch, 1, program, 1)


@require_symbol(_least_squares_simd.symbol, lambda: _load_solver(True))
@jit_internal
def integrate_gaussian_simd(
    program: Any, factors: Any, result: Any, scratch: Any, row_count: int, column_count: int
) -> None:
    scalar_factors = offset_scalars(factors, 0)
    _least_squares_simd(
        0, program, scalar_factors, scalar_factors, offset_scalars(result, 0), offset_scalars(scratch, 0), 1, program, 1
    )


@require_symbol(_least_squares.symbol, lambda: _load_solver(False))
@jit_internal
def differentiate_gaussian_integral(
    program: Any, adjoint: Any, factors: Any, gradient: Any, scratch: Any, row_count: int, _: int
) -> None:
    clear_buffer(gradient, row_count)
    _least_squares(1, program, factors, adjoint, gradient, scratch, 1, program, 1)
