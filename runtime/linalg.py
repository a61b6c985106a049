"""The operations on entire vectors and matrices, each with its adjoint (Giles 2008; Murray 2016 for Cholesky)."""

from typing import Any

import numpy as np

from .array_types import Operand
from .operations import NativeForm, Routine


def transpose_matrix(matrix: Operand) -> Operand:
    return np.swapaxes(matrix, -1, -2)


def get_diagonal(matrix: Operand) -> Operand:
    indices = np.arange(np.shape(matrix)[-1])
    return matrix[..., indices, indices]


def solve_upper(upper: Operand, right: Operand) -> Operand:
    """Reversing rows and columns turns an upper triangle into a lower one."""
    return solve_lower(upper[..., ::-1, ::-1], right[..., ::-1, :])[..., ::-1, :]


def _apply_or_fill_nan(function: Any, *matrices: Operand) -> Operand:
    """Applies `function`, with NaN for each matrix on which it fails. numpy would raise for the entire batch."""
    try:
        return function(*matrices)
    except np.linalg.LinAlgError:
        batch_shape = np.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
        if not batch_shape:
            return np.full(matrices[-1].shape, np.nan)
        rows = zip(*(np.broadcast_to(matrix, batch_shape + matrix.shape[-2:]) for matrix in matrices), strict=True)
        return np.stack([_apply_or_fill_nan(function, *row) for row in rows])


def _substitute_forward(lower: Operand, right: Operand) -> Operand:
    solution = np.empty(np.broadcast_shapes(lower.shape[:-2], right.shape[:-2]) + right.shape[-2:])
    for i in range(right.shape[-2]):
        partial_sum = (lower[..., i : i + 1, :i] @ solution[..., :i, :])[..., 0, :]
        solution[..., i, :] = (right[..., i, :] - partial_sum) / lower[..., i, i : i + 1]
    return solution


def _pack_slogdet(matrix: Operand) -> Operand:
    result = np.zeros(matrix.shape)
    result[..., 0, 0], result[..., -1, -1] = np.linalg.slogdet(matrix)
    return result


def _compute_cholesky_adjoint(adjoint: Operand, lower: Operand) -> Operand:
    size = np.shape(lower)[-1]
    halved_triangle = np.tri(size) - 0.5 * np.eye(size)
    inner = halved_triangle * (transpose_matrix(lower) @ np.tril(adjoint))
    full = solve_upper(transpose_matrix(lower), transpose_matrix(solve_upper(transpose_matrix(lower), inner)))
    return halved_triangle * (full + transpose_matrix(full))


def _compute_solve_lower_adjoints(
    adjoint: Operand, solution: Operand, lower: Operand, _: Operand
) -> tuple[Operand, Operand]:
    right_adjoint = solve_upper(transpose_matrix(lower), adjoint)
    return -np.tril(right_adjoint @ transpose_matrix(solution)), right_adjoint


def _compute_solve_adjoints(
    adjoint: Operand, solution: Operand, matrix: Operand, _: Operand
) -> tuple[Operand, Operand]:
    right_adjoint = solve(transpose_matrix(matrix), adjoint)
    return -(right_adjoint @ transpose_matrix(solution)), right_adjoint


def _compute_determinant_adjoint(adjoint: Operand, _: Operand, matrix: Operand) -> tuple[Operand]:
    return (adjoint[-1, -1] * solve(transpose_matrix(matrix), np.eye(np.shape(matrix)[-1])),)


def slogdet(matrix: Operand) -> tuple[Operand, Operand]:
    """The sign of the determinant of `matrix`, and the log of its absolute value."""
    if np.shape(matrix)[-1] == 1:
        return np.sign(matrix[..., 0, 0]), np.log(abs(matrix[..., 0, 0]))
    corners = determinant(matrix)
    return np.rint(corners[..., 0, 0]), corners[..., -1, -1]


cumsum: Routine = Routine(
    "cumsum",
    lambda x: np.cumsum(x, axis=-1),
    ndim=1,
    adjoints=lambda g, *_: (cumsum(g[::-1])[::-1],),
    native=NativeForm("cumsum", simd_function="cumsum"),
)
# A separate routine, since the native algorithm needs a fifth of the operations.
_cholesky_adjoint_routine = Routine(
    "cholesky_slopes", _compute_cholesky_adjoint, 2, lambda *_: (), NativeForm("cholesky_adjoint")
)
cholesky = Routine(
    "cholesky",
    lambda a: _apply_or_fill_nan(np.linalg.cholesky, a),
    ndim=2,
    adjoints=lambda g, lower, _: (_cholesky_adjoint_routine(g, lower),),
    native=NativeForm("cholesky", simd_function="cholesky"),
)
solve_lower: Routine = Routine(
    "solve_lower",
    _substitute_forward,
    2,
    _compute_solve_lower_adjoints,
    NativeForm("solve_lower", simd_function="solve_lower"),
)
solve: Routine = Routine(
    "solve", lambda a, b: _apply_or_fill_nan(np.linalg.solve, a, b), 2, _compute_solve_adjoints, NativeForm("solve")
)
# The two results of `slogdet` are the first and last elements of a matrix with the shape of the argument.
determinant = Routine("determinant", _pack_slogdet, 2, _compute_determinant_adjoint, NativeForm("determinant"))
