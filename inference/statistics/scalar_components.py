"""Views draws as a flat list of scalar components, each with a label such as `theta[3]`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.draws import SiteDraws
from ...runtime.sites import format_address

_BATCH_ELEMENT_COUNT = 2**16


class ScalarComponents(NamedTuple):
    """A subset of the scalar components of `block`."""

    block: SiteDraws
    columns: NumpyArray
    """The indices of the components in a flattened draw of `block`."""

    def get_values(self, chain_count: int) -> Any:
        """Return floats of shape (component, chain, draw), as a masked array if `block` holds one."""
        flat = self.block.values.reshape(len(self.block.values), -1)
        selected = flat[:, self.columns[0] : self.columns[-1] + 1]
        selected = selected if selected.shape[1] == len(self.columns) else selected[:, self.columns - self.columns[0]]
        return selected.T.astype(float, order="C").reshape(len(self.columns), chain_count, -1)

    def get_keys(self) -> list[tuple[object, ...]]:
        rows, *element_indices = np.unravel_index(self.columns, self.block.values.shape[1:])
        index_tuples = zip(
            self.block.indices[rows].tolist(), *(indices.tolist() for indices in element_indices), strict=True
        )
        return [(self.block.name, *index_tuple[0], *index_tuple[1:]) for index_tuple in index_tuples]

    def format_label(self, index: int) -> str:
        return format_address(self._replace(columns=self.columns[[index]]).get_keys()[0])


def iter_scalar_components(block: SiteDraws) -> Iterator[ScalarComponents]:
    """Yield batches that fit the CPU cache. Non-numeric blocks and components masked in every draw are skipped."""
    if block.values.dtype.kind not in "biuf":
        return
    columns = np.arange(math.prod(block.values.shape[1:]))
    if np.ma.is_masked(block.values):
        columns = columns[~block.values.mask.all(axis=0).ravel()]
    step = max(_BATCH_ELEMENT_COUNT // len(block.values), 8)
    for start in range(0, len(columns), step):
        yield ScalarComponents(block, columns[start : start + step])


def fill_masked_with_minimum(values: NumpyArray) -> NumpyArray:
    """Rank masked `values` lowest, so that diagnostics detect chains that disagree on how often a site exists."""
    return np.ma.filled(values, np.finfo(float).min / 4)
