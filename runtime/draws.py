"""Many joint draws of a model's sites, indexed by name or address."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .array_types import NumpyArray
from .errors import Error, UnknownSiteError
from .operations import Shape
from .sites import Address, format_address, get_site_name

MAX_PADDING_ELEMENT_COUNT = 10**8
"""Stacking raises an error if sparse indices would need more masked padding elements than this."""


@dataclass(frozen=True, eq=False)
class SiteDraws:
    """The draws of the addresses `(name, *indices[i])`, as `values[draw, i]`; masked where a run has none."""

    name: str
    indices: NumpyArray
    """An array of shape (address count, index count), with dtype object if some index is not an integer."""
    values: Any
    """An array or a masked array; None in a block that only lists addresses."""

    def get_addresses(self) -> list[Address]:
        return [(self.name, *row) if row else self.name for row in self.indices.tolist()]


class LazySiteDraws(SiteDraws):
    """A `SiteDraws` whose `values` are computed on first access."""

    def __init__(self, name: str, indices: NumpyArray, compute_values: Callable[[], Any]) -> None:
        vars(self).update(name=name, indices=indices, _make=compute_values)

    @cached_property
    def values(self) -> Any:
        return vars(self)["_make"]()

    def __reduce__(self) -> tuple[object, ...]:
        return SiteDraws, (self.name, self.indices, self.values)


@dataclass(frozen=True, slots=True)
class BoxedObject:
    """Wraps an arbitrary object, so that numpy does not convert it to an array."""

    value: Any


def build_index_table(indices: Sequence[tuple[Hashable, ...]]) -> NumpyArray:
    is_integral = all(
        isinstance(index, int | np.integer) and abs(int(index)) < 2**63 for row in indices for index in row
    )
    table = np.empty((len(indices), len(indices[0])), dtype=np.int64 if is_integral else object)
    for row_index, row in enumerate(indices):
        for column_index, index in enumerate(row):
            table[row_index, column_index] = index
    return table


def stack_draws(runs: Sequence[Mapping[Address, Any]]) -> list[SiteDraws]:
    """Gathers runs that may differ in their sites and shapes. Smaller arrays are padded with masked entries."""
    columns: defaultdict[tuple[Address, int], dict[int, Any]] = defaultdict(dict)
    for run_index, run in enumerate(runs):
        for address, value in run.items():
            columns[address, value.ndim if type(value) is np.float64 else np.ndim(value)][run_index] = value
    groups: defaultdict[tuple[str, int, Shape], list[tuple[tuple[Hashable, ...], NumpyArray]]] = defaultdict(list)
    for (address, _), column in columns.items():
        indices = () if isinstance(address, str) else address[1:]
        values = _stack_values(column, len(runs))
        groups[get_site_name(address), len(indices), values.shape].append((indices, values))
    return [
        SiteDraws(
            name,
            build_index_table([row_indices for row_indices, _ in rows]),
            _drop_empty_mask(np.ma.stack([row_values for _, row_values in rows], axis=1)),
        )
        for (name, *_), rows in groups.items()
    ]


def merge_exclusive_draws(blocks: Sequence[SiteDraws]) -> list[SiteDraws]:
    """Merges the blocks that share an address, as exclusive branches or iterations do. Their draws are disjoint."""
    counts = Counter(
        address for block in blocks if np.ma.isMaskedArray(block.values) for address in block.get_addresses()
    )
    shared_names = {get_site_name(address) for address, count in counts.items() if count > 1}
    merged = [block for block in blocks if block.name not in shared_names]
    columns: defaultdict[tuple[Address, int], list[SiteDraws]] = defaultdict(list)
    for block in (block for block in blocks if block.name in shared_names):
        for address_index, address in enumerate(block.get_addresses()):
            columns[address, block.values.ndim].append(
                SiteDraws(block.name, build_index_table([()]), block.values[:, [address_index]])
            )
    for (address, _), address_blocks in columns.items():
        indices = () if isinstance(address, str) else address[1:]
        merged.append(
            SiteDraws(
                get_site_name(address),
                build_index_table([indices]),
                _stack_blocks(format_address(address), address_blocks)[:, None],
            )
        )
    return merged


def get_draw_values(blocks: Sequence[SiteDraws], draw_index: int) -> dict[Address, Any]:
    """The values of the draw at `draw_index` by address, without the sites that are masked in it."""
    values: dict[Address, Any] = {}
    for block in blocks:
        values.update(zip(block.get_addresses(), block.values[draw_index], strict=True))
    return {
        address: value
        for address, value in values.items()
        if not (isinstance(value, np.ma.MaskedArray) and value.size and np.all(value.mask))
    }


def _stack_boxed_values(values: Mapping[int, Any], run_count: int) -> NumpyArray:
    """Stacks `values` numerically if they have one type, shape and dtype, and as objects otherwise."""
    signatures = {
        (type(value), *((value.shape, value.dtype) if type(value) is np.ndarray else ())) for value in values.values()
    }
    (value_type, *_), *others = signatures
    is_uniform = not others and (value_type in (int, float, bool, np.ndarray) or issubclass(value_type, np.generic))
    if is_uniform and (column := _stack_values(values, run_count)).dtype.kind in "biuf":
        return column
    objects = np.fromiter(map(values.get, range(run_count)), object, run_count)
    return np.ma.array(objects, mask=[run_index not in values for run_index in range(run_count)])


def _stack_values(values: Mapping[int, Any], run_count: int) -> NumpyArray:
    if isinstance(next(iter(values.values())), BoxedObject):
        return _stack_boxed_values({run_index: box.value for run_index, box in values.items()}, run_count)
    shapes = {np.shape(value) for value in values.values()}
    dtype = np.result_type(*{np.asarray(value).dtype for value in values.values()})
    shape: Shape = (run_count, *map(max, zip(*shapes, strict=True)))
    column: NumpyArray = np.ma.array(np.zeros(shape, dtype), mask=True)
    if len(shapes) == 1 and not any(isinstance(value, np.ma.MaskedArray) for value in values.values()):
        column[list(values)] = list(values.values())
    else:
        for run_index, value in values.items():
            index: tuple[int | slice, ...] = (run_index, *(slice(size) for size in np.shape(value)))
            column[index] = value
    return column


def _drop_empty_mask(values: NumpyArray) -> NumpyArray:
    return values if np.ma.is_masked(values) else np.ma.getdata(values)


class Draws:
    """`draws["theta"]` has shape (n, *site_shape), and row i of every site is one joint draw.

    Addresses such as ("theta", j) stack by their integer indices; `draws["theta", 3]` is one of them.
    """

    def __init__(self, blocks: Iterable[SiteDraws], count: int) -> None:
        self.count = count
        self.blocks: dict[str, list[SiteDraws]] = {}
        self._stacks: dict[Address, NumpyArray] = {}
        for block in blocks:
            self.blocks.setdefault(block.name, []).append(block)

    def keys(self) -> list[str]:
        return list(self.blocks)

    def __iter__(self) -> Iterator[str]:
        return iter(self.blocks)

    def __contains__(self, name: object) -> bool:
        return name in self.blocks

    def select_draws(self, draw_indices: ArrayLike | None) -> list[SiteDraws]:
        """Lazy blocks of the draws at `draw_indices`."""
        blocks = [block for site_blocks in self.blocks.values() for block in site_blocks]
        return [
            LazySiteDraws(source.name, source.indices, partial(lambda block: block.values[draw_indices], source))
            for source in blocks
        ]

    def get_cached_stack(self, key: Address) -> Any:
        """`self[key]`, cached, so that reading draws one at a time does not stack the site repeatedly."""
        if key not in self._stacks:
            self._stacks[key] = self[key]
        return self._stacks[key]

    def get_site_blocks(self, name: object) -> list[SiteDraws]:
        if not isinstance(name, str) or name not in self.blocks:
            raise UnknownSiteError(f"there is no site `{name}`; the sites are {', '.join(self.blocks) or 'none'}")
        return self.blocks[name]

    def __getitem__(self, key: Address) -> Any:
        name, prefix = (key[0], key[1:]) if isinstance(key, tuple) and key else (key, ())
        selected_blocks = [
            selected for block in self.get_site_blocks(name) if (selected := _select_by_prefix(block, prefix))
        ]
        if selected_blocks:
            stack = _stack_blocks(format_address(key), selected_blocks)
            # The caller may write to the result.
            return (
                stack.copy()
                if any(np.may_share_memory(stack, selected.values) for selected in selected_blocks)
                else stack
            )
        if any(block.indices.shape[1] < len(prefix) for block in self.get_site_blocks(name)):
            try:  # an entry of a vectorised site, so that looped and vectorised models are indexed alike
                return self[key[:-1]][:, prefix[-1]]
            except IndexError:
                pass
        raise UnknownSiteError(f"no run reached the site `{format_address(key)}`")


def _select_by_prefix(block: SiteDraws, prefix: tuple[Hashable, ...]) -> SiteDraws | None:
    """The draws of `block` whose indices start with `prefix`, with that prefix removed."""
    if not prefix:
        return block
    if len(prefix) > block.indices.shape[1]:
        return None
    rows = np.flatnonzero((block.indices[:, : len(prefix)] == build_index_table([prefix])).all(axis=1))
    if not len(rows):
        return None
    return SiteDraws(block.name, build_index_table(block.indices[rows, len(prefix) :].tolist()), block.values[:, rows])


def _stack_blocks(site_label: str, blocks: list[SiteDraws]) -> NumpyArray:
    if unindexed_blocks := [block for block in blocks if not block.indices.shape[1]]:
        blocks = unindexed_blocks
    hint = f"ask for one address, such as {(blocks[0].name, *blocks[0].indices[0].tolist())!r}"
    if len({(block.indices.shape[1], block.values.ndim) for block in blocks}) > 1:
        raise Error(f"the sites named `{site_label}` differ in their number of indices or axes: {hint}")
    if any(block.indices.dtype == object or (block.indices < 0).any() for block in blocks):
        raise Error(f"the sites named `{site_label}` have indices that are not integers >= 0: {hint}")
    extent = tuple(np.max([block.indices.max(axis=0) + 1 for block in blocks], axis=0).tolist())
    draw_count, _, *site_shape = np.max([block.values.shape for block in blocks], axis=0).tolist()
    shape = (draw_count, *extent, *site_shape)
    element_count = sum(block.values.size for block in blocks)
    if math.prod(shape) - element_count > MAX_PADDING_ELEMENT_COUNT:
        raise Error(f"the indices of `{site_label}` are too sparse to stack into shape {shape}: {hint}")
    if len(blocks) == 1 and math.prod(shape) == element_count and _is_row_major(blocks[0].indices, extent):
        return _drop_empty_mask(blocks[0].values.reshape(shape))
    dtype = np.result_type(*(block.values.dtype for block in blocks))
    if extent and math.prod(shape) == element_count and not any(np.ma.isMaskedArray(block.values) for block in blocks):
        flat_indices = np.concatenate([np.ravel_multi_index(tuple(block.indices.T), extent) for block in blocks])
        if np.array_equal(flat_indices, np.arange(math.prod(extent))):  # as for a loop whose first iteration is peeled
            return np.concatenate([block.values for block in blocks], axis=1, dtype=dtype).reshape(shape)
    stack = np.ma.array(np.zeros(shape, dtype), mask=True)
    for block in blocks:
        index = (slice(None), *block.indices.T, *map(slice, block.values.shape[2:]))
        values = block.values if extent else block.values[:, 0]
        stack[index] = np.ma.where(np.ma.getmaskarray(values), stack[index], values)
    return _drop_empty_mask(stack)


def _is_row_major(indices: NumpyArray, extent: tuple[int, ...]) -> bool:
    return not extent or bool((np.diff(np.ravel_multi_index(tuple(indices.T), extent)) == 1).all())
