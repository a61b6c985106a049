"""Lists every product of a factorization, for `kernels.least_squares` to run on SIMD batches of points.

Q is a sum of constants times monomials in the factors, so the rows need not be read again for each point. An entry of L
D is then its few terms of Q minus products of entries in earlier columns.
"""

from typing import NamedTuple

import numpy as np

from ....runtime.array_types import NumpyArray

MAX_PRODUCT_COUNT = 10**6
"""Above this count, reading the unrolled program costs more than it saves."""


class UnrolledFactorization(NamedTuple):
    monomials: NumpyArray
    """Three consecutive factor indices for each monomial."""
    starts: NumpyArray
    """For each entry of L D, and one past the last: the offsets of its terms and of its products."""
    terms: NumpyArray
    """For each term, a monomial index and the bits of its constant."""
    products: NumpyArray
    """For each product, the indices of an entry of L and an entry of L D."""


def find_pairs_within_groups(groups: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """Return all pairs of indices at which the sorted array `groups` has equal values."""
    counts = np.bincount(groups)[groups]
    offsets = np.repeat(np.searchsorted(groups, groups) + counts - np.cumsum(counts), counts)
    return np.repeat(np.arange(len(groups)), counts), np.arange(len(offsets)) + offsets


def unroll_factorization(
    rows: NumpyArray,
    columns: NumpyArray,
    factors: NumpyArray,
    data: NumpyArray,
    weights: NumpyArray,
    starts: NumpyArray,
    row_indices: NumpyArray,
    variable_count: int,
) -> UnrolledFactorization | None:
    """Return None above `MAX_PRODUCT_COUNT`.

    `rows`, `columns`, `factors` and `data` describe the design matrix's entries in row order. `starts` and
    `row_indices` are the pattern of L.
    """
    size, entry_columns = len(starts) - 1, np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    if max(np.sum(np.bincount(rows) ** 2.0), np.sum(np.diff(starts) ** 2.0)) > MAX_PRODUCT_COUNT:
        return None

    def find_entry_indices(left: NumpyArray, right: NumpyArray) -> NumpyArray:
        return np.asarray(np.searchsorted(entry_columns * size + row_indices, left * size + right))

    left_indices, right_indices = find_pairs_within_groups(rows)
    left_indices, right_indices = (
        indices[columns[left_indices] <= columns[right_indices]] for indices in (left_indices, right_indices)
    )
    distinct_factors, factors = np.unique(factors, return_inverse=True)
    low = np.minimum(factors[left_indices], factors[right_indices])
    high = np.maximum(factors[left_indices], factors[right_indices])
    factor_count = len(distinct_factors)
    codes, monomials = np.unique(
        (weights[rows[left_indices]] * factor_count + low) * factor_count + high, return_inverse=True
    )
    keys, key_indices = np.unique(
        find_entry_indices(columns[left_indices], columns[right_indices]) * len(codes) + monomials, return_inverse=True
    )
    constants = np.bincount(key_indices, data[left_indices] * data[right_indices], len(keys)).astype(float)
    term_entries, monomials = np.divmod(keys, max(len(codes), 1))

    off_diagonal = np.flatnonzero((entry_columns < variable_count) & (row_indices > entry_columns))
    left_indices, right_indices = (
        off_diagonal[indices] for indices in find_pairs_within_groups(entry_columns[off_diagonal])
    )
    left_indices, right_indices = (indices[left_indices <= right_indices] for indices in (left_indices, right_indices))
    order = np.argsort(
        targets := find_entry_indices(row_indices[left_indices], row_indices[right_indices]), kind="stable"
    )
    entry_indices = np.arange(len(row_indices) + 1)
    return UnrolledFactorization(
        np.column_stack(
            [
                codes // factor_count**2,
                distinct_factors[codes // factor_count % factor_count],
                distinct_factors[codes % factor_count],
            ]
        ).ravel(),
        np.column_stack(
            [np.searchsorted(term_entries, entry_indices), np.searchsorted(targets[order], entry_indices)]
        ).ravel(),
        np.column_stack([monomials, constants.view(np.int64)]).ravel(),
        np.column_stack([left_indices[order], right_indices[order]]).ravel(),
    )
