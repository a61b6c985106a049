"""Sparse weighted least squares: the integral of a Gaussian, its gradient, and draws from it.

The exponent is −½ Σ wᵣ (aᵣ · x)², where the last columns of x are fixed at 1. Q = Σ wᵣ aᵣ aᵣᵀ is factored as L D Lᵀ,
so the pivots of the free columns give the determinant, and those of the fixed ones the least sums of squares.
If cancellation leaves too few digits in a pivot, as with a scale near zero or data far from zero, the same code is
rerun on double-doubles. `rewrites.gaussian.symbolic_factorization` builds the program.
"""

import functools
import math
from math import inf, nan
from typing import Any

from numba import types

from ..llvm.disk_cache import compile_cached_cfunc
from .double_double import multiply_add
from .intrinsics import (
    REAL_POINTER,
    broadcast_lanes,
    is_any_lane_true,
    jit_always_inline,
    jit_internal,
    jit_ordered_inline,
    maximum,
    minimum,
    offset_ints,
    offset_pairs,
    offset_pointer,
    offset_reals,
    offset_vectors,
    select,
)
from .special_functions import log

INTEGRATE, DIFFERENTIATE, DRAW = range(3)
_MIN_FLOAT_PIVOT_RATIO = 1e-6
"""The minimum pivot ratio: the magnitude of a pivot over the sum of the magnitudes of its terms."""
_MIN_PAIR_PIVOT_RATIO = 1e-28
"""The same limit for double-doubles."""
_SUM_OF_SQUARES_FLOOR = 300.0
"""A sum of squares is added to the log density unscaled, so below this value only its absolute error matters."""
_COLUMN_COUNT, _FREE_COUNT, _ROW_COUNT, _MAX_WIDTH, _HAS_CONSTRAINTS, _IS_SCALED, _MONOMIAL_COUNT = range(7)
_COLUMN_STARTS, _ROW_INDICES, _ROW_STARTS, _ROW_COLUMNS, _WEIGHTS, _ENTRY_STARTS, _SLOTS, _FACTORS, _DATA = range(7, 16)
_MONOMIALS, _UNROLLED_STARTS, _TERMS, _PRODUCTS = range(16, 20)
"""Indices into the program's header, which holds the sizes and then the offset of each array."""


@jit_ordered_inline
def _get_array(program: Any, header_index: int) -> Any:
    return offset_ints(program, program[header_index])


@jit_ordered_inline
def _find_entry(row_indices: Any, index: int, stop: int, row: int) -> int:
    """Return the index of `row` in a column, at or after `index`. The initial guess is exact for a dense tail."""
    index = max(index, stop - 1 - (row_indices[stop - 1] - row))
    while row_indices[index] < row:
        index += 1
    return index


@jit_ordered_inline
def _add_outer_product(
    starts: Any, row_indices: Any, matrix: Any, magnitudes: Any, columns: Any, v: Any, count: int, weight: Any
) -> None:
    """Add `weight` · v vᵀ to the block at `columns`, and the magnitude of each diagonal term to `magnitudes`."""
    for a in range(count):
        index = starts[columns[a]]
        stop = starts[columns[a] + 1]
        scaled = multiply_add(weight, v[a], 0.0)
        magnitudes[columns[a]] += abs(scaled.real * v[a].real)
        if stop - index == count - a:
            column = offset_pointer(matrix, index)
            tail = offset_pointer(v, a)
            for b in range(count - a):
                column[b] = multiply_add(scaled, tail[b], column[b])
        else:
            for b in range(a, count):
                index = _find_entry(row_indices, index, stop, columns[b])
                matrix[index] = multiply_add(scaled, v[b], matrix[index])


@jit_ordered_inline
def _multiply_block(starts: Any, row_indices: Any, matrix: Any, columns: Any, v: Any, count: int, product: Any) -> Any:
    """Write the symmetric block at `columns` times `v` to `product`, and return `v` · `product`."""
    for a in range(count):
        product[a] = 0.0
    for a in range(count):
        index = starts[columns[a]]
        stop = starts[columns[a] + 1]
        v_a = v[a]
        total = multiply_add(matrix[index], v_a, product[a])
        if stop - index == count - a:
            column = offset_pointer(matrix, index + 1)
            tail = offset_pointer(v, a + 1)
            product_tail = offset_pointer(product, a + 1)
            for b in range(count - a - 1):
                total = multiply_add(column[b], tail[b], total)
                product_tail[b] = multiply_add(column[b], v_a, product_tail[b])
        else:
            for b in range(a + 1, count):
                index = _find_entry(row_indices, index, stop, columns[b])
                total = multiply_add(matrix[index], v[b], total)
                product[b] = multiply_add(matrix[index], v_a, product[b])
        product[a] = total
    quadratic_form = 0 * matrix[0].real
    for a in range(count):
        quadratic_form = multiply_add(product[a], v[a], quadratic_form)
    return quadratic_form


@jit_ordered_inline
def _load_row(program: Any, factors: Any, row: int, v: Any) -> tuple[Any, int]:
    """Write the coefficients of `row` to `v`. Return their column indices and their count."""
    starts = _get_array(program, _ROW_STARTS)
    entries = _get_array(program, _ENTRY_STARTS)
    slots = _get_array(program, _SLOTS)
    factor_indices = _get_array(program, _FACTORS)
    data = offset_reals(program, program[_DATA])
    total = 0.0
    for entry in range(entries[row], entries[row + 1]):
        total = data[entry] * factors[factor_indices[entry]] + (total if slots[entry] < 0 else 0.0)
        v[abs(slots[entry]) - 1] = total
    return offset_ints(_get_array(program, _ROW_COLUMNS), starts[row]), starts[row + 1] - starts[row]


@jit_internal
def _factorize_matrix(
    program: Any, factors: Any, matrix: Any, v: Any, magnitudes: Any, min_ratio: float
) -> tuple[float, float]:
    """Write 1 / D on the diagonal of `matrix` and L D below it. Return log |det Q| and the least pivot ratio."""
    starts = _get_array(program, _COLUMN_STARTS)
    row_indices = _get_array(program, _ROW_INDICES)
    weights = _get_array(program, _WEIGHTS)
    for index in range(starts[program[_COLUMN_COUNT]]):
        matrix[index] = 0.0
    for column in range(program[_COLUMN_COUNT]):
        magnitudes[column] = 0.0
    for row in range(program[_ROW_COUNT]):
        if is_any_lane_true(factors[weights[row]] != 0.0):
            columns, count = _load_row(program, factors, row, v)
            _add_outer_product(starts, row_indices, matrix, magnitudes, columns, v, count, factors[weights[row]])
    log_determinant = 0.0
    product = 1.0
    pivot_ratio = 1.0
    for column in range(program[_FREE_COUNT]):
        index = starts[column] + 1
        magnitude = magnitudes[column]
        pivot = matrix[index - 1]
        if is_any_lane_true(not abs(pivot.real) > pivot_ratio * magnitude):
            ratio = abs(pivot.real) / magnitude
            pivot_ratio = minimum(pivot_ratio, select(ratio < inf, ratio, 0.0))
            # Continuing with a clamped pivot lets a draw reveal the direction in which Q is singular.
            pivot = select(
                (ratio > min_ratio) & (ratio < inf), pivot, min_ratio * select(magnitude > 0.0, magnitude, 1.0)
            )
        inverse = 1.0 / pivot.real
        matrix[index - 1] = multiply_add(inverse, multiply_add(-pivot, inverse, 1.0), inverse)
        tail = offset_pointer(matrix, index)
        count = starts[column + 1] - index
        _add_outer_product(
            starts, row_indices, matrix, magnitudes, offset_ints(row_indices, index), tail, count, -matrix[index - 1]
        )
        product *= abs(pivot.real)
        if is_any_lane_true((product < 1e-50) | (product > 1e50)):
            log_determinant = log_determinant + log(product)
            product = 1.0
    log_determinant = log_determinant + log(product)
    is_double_double = min_ratio == _MIN_PAIR_PIVOT_RATIO
    # Sums scaled by a latent precision need relative accuracy, which an exact fit lacks even in double-doubles.
    for column in range(
        program[_FREE_COUNT], program[_FREE_COUNT if program[_IS_SCALED] and is_double_double else _COLUMN_COUNT]
    ):
        sum_of_squares = maximum(matrix[starts[column]].real, 0.0 if program[_IS_SCALED] else _SUM_OF_SQUARES_FLOOR)
        pivot_ratio = select(
            sum_of_squares < pivot_ratio * magnitudes[column], sum_of_squares / magnitudes[column], pivot_ratio
        )
    return log_determinant, pivot_ratio


@jit_internal
def _factorize_unrolled(program: Any, factors: Any, matrix: Any, lower: Any, monomials: Any) -> tuple[float, float]:
    """The SIMD equivalent of `_factorize_matrix` for an unrolled program, about three times as fast.

    `lower` receives L.
    """
    starts = _get_array(program, _COLUMN_STARTS)
    offsets = _get_array(program, _UNROLLED_STARTS)
    factor_indices = _get_array(program, _MONOMIALS)
    terms = _get_array(program, _TERMS)
    constants = offset_reals(program, program[_TERMS] + 1)
    products = _get_array(program, _PRODUCTS)
    for m in range(program[_MONOMIAL_COUNT]):
        monomials[m] = (
            factors[factor_indices[3 * m]] * factors[factor_indices[3 * m + 1]] * factors[factor_indices[3 * m + 2]]
        )
    zero = broadcast_lanes(0.0)
    log_determinant = zero
    product = zero + 1.0
    pivot_ratio = zero + 1.0
    for column in range(program[_COLUMN_COUNT]):
        index = starts[column]
        pivot = zero
        magnitude = zero
        for t in range(offsets[2 * index], offsets[2 * index + 2]):
            term = constants[2 * t] * monomials[terms[2 * t]]
            pivot = pivot + term
            magnitude = magnitude + abs(term)
        for t in range(offsets[2 * index + 1], offsets[2 * index + 3]):
            term = lower[products[2 * t]] * matrix[products[2 * t + 1]]
            pivot = pivot - term
            magnitude = magnitude + abs(term)
        if column >= program[_FREE_COUNT]:
            matrix[index] = pivot
            sum_of_squares = maximum(pivot, 0.0 if program[_IS_SCALED] else _SUM_OF_SQUARES_FLOOR)
            pivot_ratio = minimum(pivot_ratio, select(magnitude == 0.0, 1.0, sum_of_squares / magnitude))
            continue
        matrix[index] = inverse = 1.0 / pivot
        for entry in range(index + 1, starts[column + 1]):
            total = zero
            for t in range(offsets[2 * entry], offsets[2 * entry + 2]):
                total += constants[2 * t] * monomials[terms[2 * t]]
            for t in range(offsets[2 * entry + 1], offsets[2 * entry + 3]):
                total -= lower[products[2 * t]] * matrix[products[2 * t + 1]]
            matrix[entry] = total
            lower[entry] = total * inverse
        pivot_ratio = minimum(pivot_ratio, abs(pivot) / magnitude)
        product = product * abs(pivot)
        if is_any_lane_true((product < 1e-50) | (product > 1e50)):
            log_determinant = log_determinant + log(product)
            product = zero + 1.0
    return log_determinant + log(product), pivot_ratio


@jit_internal
def _compute_adjoints(program: Any, factors: Any, adjoint: Any, gradient: Any, matrix: Any, v: Any) -> None:
    """Add the adjoints of `factors` to `gradient`.

    The derivative by Q is a weighted sum of Q⁻¹ and x̂ x̂ᵀ, needed only on the sparsity pattern of L (Takahashi 1973).
    """
    starts = _get_array(program, _COLUMN_STARTS)
    row_indices = _get_array(program, _ROW_INDICES)
    weights = _get_array(program, _WEIGHTS)
    product = offset_pointer(v, program[_MAX_WIDTH])
    for column in range(program[_FREE_COUNT], program[_COLUMN_COUNT]):
        matrix[starts[column]] = adjoint[1 + column - program[_FREE_COUNT]]
    for column in range(program[_FREE_COUNT] - 1, -1, -1):
        index = starts[column] + 1
        inverse = matrix[starts[column]]
        count = starts[column + 1] - index
        quadratic_form = _multiply_block(
            starts, row_indices, matrix, offset_ints(row_indices, index), offset_pointer(matrix, index), count, product
        )
        for a in range(count):
            matrix[index + a] = multiply_add(-inverse, product[a], 0.0)
        matrix[index - 1] = multiply_add(inverse, multiply_add(inverse, quadratic_form, adjoint[0]), 0.0)
    entries = _get_array(program, _ENTRY_STARTS)
    slots = _get_array(program, _SLOTS)
    factor_indices = _get_array(program, _FACTORS)
    data = offset_reals(program, program[_DATA])
    for row in range(program[_ROW_COUNT]):
        if factors[weights[row]] != 0.0:
            columns, count = _load_row(program, factors, row, v)
            gradient[weights[row]] += _multiply_block(starts, row_indices, matrix, columns, v, count, product).real
            for entry in range(entries[row], entries[row + 1]):
                gradient[factor_indices[entry]] += (
                    2 * factors[weights[row]] * data[entry] * product[abs(slots[entry]) - 1].real
                )


@jit_internal
def _draw_sample(program: Any, factors: Any, noise: Any, sample: Any, matrix: Any, v: Any) -> float:
    """Write a draw x to `sample`, and return (x − x̂)ᵀ Q (x − x̂)."""
    starts = _get_array(program, _COLUMN_STARTS)
    row_indices = _get_array(program, _ROW_INDICES)
    weights = _get_array(program, _WEIGHTS)
    x = offset_pointer(v, program[_MAX_WIDTH])
    distance = 0.0
    for column in range(program[_COLUMN_COUNT]):
        x[column] = 0.0
    # Constraints make some pivots negative. Then the rows are perturbed instead (Papandreou and Yuille 2010).
    for row in range(program[_HAS_CONSTRAINTS] * program[_ROW_COUNT]):
        if is_any_lane_true((noise[row] != 0.0) & (factors[weights[row]] > 0.0)):
            columns, count = _load_row(program, factors, row, v)
            perturbation = noise[row] * math.sqrt(maximum(factors[weights[row]], 0.0))
            for a in range(count):
                x[columns[a]] = multiply_add(perturbation, v[a], x[columns[a]])
    for column in range(program[_FREE_COUNT]):
        inverse = matrix[starts[column]]
        if program[_HAS_CONSTRAINTS]:
            x[column] = multiply_add(x[column], inverse, 0.0)
            for index in range(starts[column] + 1, starts[column + 1]):
                x[row_indices[index]] = multiply_add(-x[column], matrix[index], x[row_indices[index]])
        else:
            x[column] = noise[column] * math.sqrt(inverse.real)
        distance += x[column].real * x[column].real / inverse.real
    for column in range(program[_FREE_COUNT], program[_COLUMN_COUNT]):
        x[column] = 1.0
    for column in range(program[_FREE_COUNT] - 1, -1, -1):
        total = 0 * matrix[0].real
        for index in range(starts[column] + 1, starts[column + 1]):
            total = multiply_add(matrix[index], x[row_indices[index]], total)
        x[column] = multiply_add(-matrix[starts[column]], total, x[column])
        sample[column] = x[column].real
    return distance


@jit_ordered_inline
def _write_integral(
    program: Any, matrix: Any, log_determinant: float, is_accurate: bool, fallback: float, result: Any
) -> None:
    starts = _get_array(program, _COLUMN_STARTS)
    free_count = program[_FREE_COUNT]
    result[0] = select(is_accurate, log_determinant, fallback)
    for column in range(free_count, program[_COLUMN_COUNT]):
        result[1 + column - free_count] = select(is_accurate, maximum(matrix[starts[column]].real, 0.0), 0.0)


@jit_always_inline
def _solve_point(
    mode: int,
    program: Any,
    factors: Any,
    inputs: Any,
    result: Any,
    matrix: Any,
    magnitudes: Any,
    draw_count: int,
    min_ratio: float,
) -> bool:
    """Run `mode` at one point. Return False if double-double precision is required."""
    v = offset_pointer(matrix, _get_array(program, _COLUMN_STARTS)[program[_COLUMN_COUNT]])
    free_count = program[_FREE_COUNT]
    log_determinant, pivot_ratio = _factorize_matrix(program, factors, matrix, v, magnitudes, min_ratio)
    if not pivot_ratio > min_ratio and min_ratio != _MIN_PAIR_PIVOT_RATIO:
        return False
    if mode == INTEGRATE:
        _write_integral(program, matrix, log_determinant, pivot_ratio > min_ratio, inf, result)
    elif mode == DIFFERENTIATE:
        _compute_adjoints(program, factors, inputs, result, matrix, v)
    else:
        for draw in range(draw_count):
            row = offset_reals(result, draw * (free_count + 3))
            noise = offset_reals(inputs, draw * (program[_ROW_COUNT] if program[_HAS_CONSTRAINTS] else free_count))
            row[2] = _draw_sample(program, factors, noise, offset_reals(row, 3), matrix, v)
            row[0] = log_determinant if pivot_ratio > min_ratio else nan
            row[1] = pivot_ratio
    return True


def _solve_points(
    mode: int,
    program: Any,
    factors: Any,
    inputs: Any,
    results: Any,
    scratch: Any,
    point_count: int,
    strides: Any,
    draw_count: int,
) -> float:
    """Run `mode` at `point_count` points. `strides` holds the strides of `factors`, `inputs` and `results`.

    INTEGRATE writes log |det Q| and the sums of squares. DIFFERENTIATE takes their adjoints as `inputs`, and adds the
    adjoints of `factors` to `results`. DRAW takes standard normals as `inputs`, and writes for each of `draw_count`
    draws per point: log |det Q|, the least pivot ratio, the squared Mahalanobis distance from the mean, and the draw.
    """
    program = offset_ints(program, 0)
    strides = offset_ints(strides, 0)
    matrix_offset = program[_COLUMN_COUNT]
    for point in range(point_count):
        point_factors = offset_reals(factors, point * strides[0])
        point_inputs = offset_reals(inputs, point * strides[1])
        result = offset_reals(results, point * strides[2])
        if not _solve_point(
            mode,
            program,
            point_factors,
            point_inputs,
            result,
            offset_reals(scratch, matrix_offset),
            scratch,
            draw_count,
            _MIN_FLOAT_PIVOT_RATIO,
        ):
            _solve_point(
                mode,
                program,
                point_factors,
                point_inputs,
                result,
                offset_pairs(scratch, matrix_offset),
                scratch,
                draw_count,
                _MIN_PAIR_PIVOT_RATIO,
            )
    return 0.0


def _solve_points_simd(
    mode: int,
    program: Any,
    factors: Any,
    inputs: Any,
    results: Any,
    scratch: Any,
    group_count: int,
    strides: Any,
    _: int,
) -> float:
    """Run INTEGRATE or DRAW on `group_count` SIMD groups. The first result is NaN where precision is insufficient."""
    program = offset_ints(program, 0)
    strides = offset_ints(strides, 0)
    matrix = offset_vectors(scratch, 0)
    lower = offset_reals(matrix, _get_array(program, _COLUMN_STARTS)[program[_COLUMN_COUNT]])
    v = offset_reals(lower, _get_array(program, _COLUMN_STARTS)[program[_COLUMN_COUNT]])
    for group in range(group_count):
        group_factors = offset_reals(offset_vectors(factors, 0), group * strides[0])
        result = offset_reals(offset_vectors(results, 0), group * strides[2])
        if program[_MONOMIAL_COUNT] < 0:  # the factorization is not unrolled
            log_determinant, pivot_ratio = _factorize_matrix(
                program, group_factors, matrix, v, lower, _MIN_FLOAT_PIVOT_RATIO
            )
        else:
            log_determinant, pivot_ratio = _factorize_unrolled(program, group_factors, matrix, lower, v)
        if mode == INTEGRATE:
            _write_integral(program, matrix, log_determinant, pivot_ratio > _MIN_FLOAT_PIVOT_RATIO, nan, result)
        else:
            result[2] = _draw_sample(
                program,
                group_factors,
                offset_reals(offset_vectors(inputs, 0), group * strides[1]),
                offset_reals(result, 3),
                matrix,
                v,
            )
            result[0] = select(pivot_ratio > _MIN_FLOAT_PIVOT_RATIO, log_determinant, nan)
            result[1] = pivot_ratio
    return 0.0


@functools.cache
def load_solver(is_simd: bool) -> Any:
    """Return the solver as a C function, which is compiled or loaded from the cache on first use."""
    signature = types.float64(
        types.int64,
        REAL_POINTER,
        REAL_POINTER,
        REAL_POINTER,
        REAL_POINTER,
        REAL_POINTER,
        types.int64,
        REAL_POINTER,
        types.int64,
    )
    return compile_cached_cfunc(signature, _solve_points_simd if is_simd else _solve_points)
