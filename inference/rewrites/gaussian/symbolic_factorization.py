"""Orders a block's variables so that its factor stays sparse, and writes the program for `kernels.least_squares`."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....runtime.array_types import NumpyArray, Operand
from .design_matrix import CONSTANT_COLUMN, DesignRows
from .unrolled_factorization import (
    MAX_PRODUCT_COUNT,
    UnrolledFactorization,
    find_pairs_within_groups,
    unroll_factorization,
)

_MAX_UNORDERED_VARIABLE_COUNT = 12
"""A block with at most this many variables needs no fill-reducing ordering."""
_MAX_FILL_COST_RATIO = 1.15


class FactorizationCostError(Exception):
    """The factorization cost exceeds the budget. `args[0]` is the index of a variable in the densest column."""


class SparseEntries(NamedTuple):
    """The nonzero entries of the design matrix, with the weight and group of each row."""

    rows: NumpyArray
    variables: NumpyArray
    factors: NumpyArray
    data: NumpyArray
    weights: NumpyArray
    groups: NumpyArray


class _Adjacency(NamedTuple):
    """Pairs of column indices, sorted by `firsts`."""

    firsts: NumpyArray
    seconds: NumpyArray


class SymbolicFactorization(NamedTuple):
    program: NumpyArray
    permutation: NumpyArray
    """The column of each variable."""
    scratch_size: int
    cost_ns: float
    """The estimated cost of one factorization."""


def collect_sparse_entries(row_sets: Sequence[DesignRows]) -> SparseEntries:
    columns = [(*np.zeros((3, 0), np.int64), np.zeros(0))]
    start = 0
    for rows in row_sets:
        for data, factors, variables in rows.slots:
            nonzero_indices = np.nonzero(data)
            indices = (np.broadcast_to(array, data.shape)[nonzero_indices] for array in (variables, factors))
            columns.append((nonzero_indices[0] + start, *indices, data[nonzero_indices]))
        start += len(rows.weights)
    weights, groups = (
        np.concatenate([np.zeros(0, np.int64), *(rows[field_index] for rows in row_sets)]) for field_index in (0, 1)
    )
    return SparseEntries(*map(np.concatenate, zip(*columns, strict=True)), weights, groups)  # type: ignore[call-arg]


def factorize_symbolically(
    entries: SparseEntries,
    variable_count: int,
    scaled_group_count: int,
    multiplier_pairs: Sequence[tuple[NumpyArray, NumpyArray]],
    budget_ns: float,
) -> SymbolicFactorization:
    """`scaled_group_count` is the number of groups that a latent scales, or 0. Raise `FactorizationCostError` above
    `budget_ns`.
    """
    group_count = max(scaled_group_count, 1)
    is_constant = entries.variables == CONSTANT_COLUMN
    unordered = np.where(is_constant, variable_count + entries.groups[entries.rows], entries.variables)
    if np.sum(np.bincount(entries.rows) ** 2.0) > 40 * budget_ns:
        raise FactorizationCostError(int(np.bincount(entries.variables[~is_constant]).argmax()))
    order = np.argsort(entries.rows, kind="stable")
    adjacency = _build_adjacency(
        entries.rows[order], unordered[order], len(entries.weights), variable_count + group_count
    )
    permutation, starts, row_indices, cost_ns = _order_variables(
        adjacency, variable_count, group_count, multiplier_pairs, budget_ns
    )

    order = np.lexsort((permutation[unordered], entries.rows))
    rows = entries.rows[order]
    columns = permutation[unordered][order]
    is_new = (np.diff(rows, prepend=-1) != 0) | (np.diff(columns, prepend=-1) != 0)
    row_starts, entry_starts = (
        np.searchsorted(row_array, np.arange(len(entries.weights) + 1)) for row_array in (rows[is_new], rows)
    )
    # A slot is counted from 1, and is negative where the entry adds to the one before it.
    slots = (np.cumsum(is_new) - row_starts[rows]) * np.where(is_new, 1, -1)
    widths = np.diff(row_starts)
    cost_ns += 15 * len(widths) + 2 * len(rows) + 0.3 * np.sum(widths**2.0)
    if cost_ns > budget_ns:
        raise FactorizationCostError(int(np.argmax(permutation[:variable_count])))
    arrays = [starts, row_indices, row_starts, columns[is_new], entries.weights, entry_starts, slots]
    factors = entries.factors[order]
    data = entries.data[order]
    unrolled = unroll_factorization(rows, columns, factors, data, entries.weights, starts, row_indices, variable_count)
    arrays += [factors, data.view(np.int64), *(unrolled or UnrolledFactorization(*np.zeros((4, 0), np.int64)))]
    max_width = int(max(widths.max(initial=1), np.diff(starts).max()))
    monomial_count = len(unrolled.monomials) // 3 if unrolled else -1
    header = [
        variable_count + group_count,
        variable_count,
        len(widths),
        max_width,
        bool(multiplier_pairs),
        bool(scaled_group_count),
        monomial_count,
    ]
    offsets = len(header) + len(arrays) + np.cumsum([0, *map(len, arrays[:-1])])
    scratch_size = (
        variable_count
        + group_count
        + 2 * (len(row_indices) + 2 * max_width + variable_count + group_count)
        + max(monomial_count, 0)
    )
    program = np.concatenate([header, offsets, *arrays], dtype=np.int64)
    return SymbolicFactorization(program, permutation[:variable_count], scratch_size, float(cost_ns))


def _build_adjacency(rows: NumpyArray, columns: NumpyArray, row_count: int, column_count: int) -> _Adjacency:
    """Return the pairs of columns that share a row. `rows` must be sorted."""
    if np.sum(np.bincount(rows) ** 2.0) <= MAX_PRODUCT_COUNT:
        left, right = find_pairs_within_groups(rows)
        return _Adjacency(*np.divmod(np.unique(columns[left] * column_count + columns[right]), column_count))
    from scipy import sparse

    pattern = sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), (row_count, column_count))
    return _Adjacency(*(pattern.T @ pattern).tocsr().nonzero())


def _order_variables(
    adjacency: _Adjacency,
    variable_count: int,
    group_count: int,
    multiplier_pairs: Sequence[tuple[NumpyArray, NumpyArray]],
    budget_ns: float,
) -> tuple[NumpyArray, NumpyArray, NumpyArray, float]:
    """Return the column of each variable, followed by the results of `_compute_fill_pattern`.

    Nested groups and chains have no fill-in when ordered by degree, which avoids importing scipy for the search. Each
    multiplier directly follows its variable, which keeps every pivot away from zero.
    """
    node_indices, variable_adjacency = (
        np.arange(variable_count),
        _Adjacency(*(indices[np.maximum(*adjacency) < variable_count] for indices in adjacency)),
    )
    for variables, multipliers in multiplier_pairs:
        node_indices[multipliers] = variables

    def build_permutation(rank: NumpyArray) -> NumpyArray:
        return np.concatenate(
            [
                np.argsort(np.lexsort((np.arange(variable_count), node_indices, rank[node_indices]))),
                variable_count + np.arange(group_count),
            ]
        )

    permutation = build_permutation(degrees := np.bincount(variable_adjacency.firsts, minlength=variable_count))
    if (
        variable_count <= _MAX_UNORDERED_VARIABLE_COUNT
        or len(variable_adjacency.firsts) == variable_count * variable_count
    ):
        return permutation, *_compute_fill_pattern(adjacency, permutation, variable_count, budget_ns)
    later_neighbor_counts = np.bincount(
        adjacency.firsts[permutation[adjacency.firsts] < permutation[adjacency.seconds]],
        minlength=variable_count + group_count,
    )
    with contextlib.suppress(FactorizationCostError):
        return permutation, *_compute_fill_pattern(
            adjacency,
            permutation,
            variable_count,
            min(budget_ns, _MAX_FILL_COST_RATIO * np.sum(_estimate_column_cost_ns(later_neighbor_counts))),
        )
    permutation = build_permutation(
        _order_by_minimum_degree(_Adjacency(*(node_indices[indices] for indices in variable_adjacency)), degrees)
    )
    return permutation, *_compute_fill_pattern(adjacency, permutation, variable_count, budget_ns)


def _order_by_minimum_degree(adjacency: _Adjacency, degrees: NumpyArray) -> NumpyArray:
    from scipy import sparse
    from scipy.sparse.linalg import spilu

    # A variable adjacent to nearly all others is last in any good order, and would make the search quadratic.
    is_hub = degrees > 10 * math.sqrt(variable_count := len(degrees))
    is_retained = ~is_hub[adjacency.firsts] & ~is_hub[adjacency.seconds]
    graph: Any = sparse.csc_array(
        (np.ones(is_retained.sum()), (adjacency.firsts[is_retained], adjacency.seconds[is_retained])),
        (variable_count, variable_count),
    )
    graph += sparse.diags_array(np.full(variable_count, 8.0 * variable_count))
    options: Any = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return np.where(is_hub, variable_count + degrees, spilu(graph, drop_tol=1, fill_factor=1, **options).perm_c)


def _estimate_column_cost_ns(nonzero_count: Operand) -> Operand:
    return 20 + 0.2 * nonzero_count**2


def _compute_fill_pattern(
    adjacency: _Adjacency, permutation: NumpyArray, variable_count: int, budget_ns: float
) -> tuple[NumpyArray, NumpyArray, float]:
    """Return the column starts and row indices of L, and its cost. A column inherits the pattern of its children."""
    variables = np.argsort(permutation).tolist()
    starts = np.searchsorted(adjacency.firsts, np.arange(len(permutation) + 1)).tolist()
    neighbors = permutation[adjacency.seconds].tolist()
    inherited: dict[int, set[int]] = {}
    row_indices: list[int] = []
    ends = [0]
    cost_ns = 0.0
    for column, variable in enumerate(variables):
        pattern = inherited.pop(column, set())
        pattern.update(other for other in neighbors[starts[variable] : starts[variable + 1]] if other > column)
        ordered = sorted(pattern)
        row_indices += [column, *ordered]
        ends.append(len(row_indices))
        if (cost_ns := cost_ns + float(_estimate_column_cost_ns(len(ordered)))) > budget_ns and column < variable_count:
            raise FactorizationCostError(
                variables[max(other for other in [column, *ordered[: len(ordered) // 2]] if other < variable_count)]
            )
        if ordered:
            inherited.setdefault(ordered[0], set()).update(ordered[1:])
    return np.array(ends), np.array(row_indices), cost_ns
