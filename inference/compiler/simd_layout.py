"""Array alignment and SIMD packing for native code. This module does not import numba."""

import math

import numpy as np

from ...runtime.array_types import NumpyArray

SIMD_WIDTH = 8
"""The number of lanes in a SIMD vector. Each lane evaluates one point."""
MAX_SIMD_SCRATCH_SIZE = 2**19
"""The limit on scratch elements per point. Above it the scalar kernel runs, to bound memory use."""


def allocate_aligned(*shape: int) -> NumpyArray:
    """Return an uninitialized array aligned to a cache line, as SIMD vectors require."""
    storage = np.empty((size := math.prod(shape)) + 8)
    start = -storage.ctypes.data % 64 // 8
    return storage[start : start + size].reshape(shape)


def pack_simd(rows: NumpyArray) -> NumpyArray:
    """Return `rows` with the shape (group, column, lane). The last row pads the unused lanes."""
    full_group_count, remainder = divmod(len(rows), SIMD_WIDTH)
    groups = allocate_aligned(full_group_count + bool(remainder), rows.shape[1], SIMD_WIDTH)
    groups[:full_group_count] = (
        rows[: full_group_count * SIMD_WIDTH].reshape(full_group_count, SIMD_WIDTH, rows.shape[1]).mT
    )
    if remainder:
        groups[full_group_count] = rows[
            np.minimum(np.arange(full_group_count * SIMD_WIDTH, len(groups) * SIMD_WIDTH), len(rows) - 1)
        ].T
    return groups


def unpack_simd(groups: NumpyArray, row_count: int) -> NumpyArray:
    """Invert `pack_simd`, and return the first `row_count` rows."""
    return groups.mT.reshape(-1, groups.shape[1])[:row_count]
