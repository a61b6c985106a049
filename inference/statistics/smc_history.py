"""The statistics of each barrier in a run of SMC."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from ...runtime.array_types import NumpyArray
from ...runtime.errors import UnknownSiteError
from ...runtime.sites import Address


@dataclass(frozen=True, eq=False)
class Barrier:
    address: Address
    ess: float
    """The ESS of the weights on arrival, before any resampling."""
    resampled: bool
    log_mean_weight: float
    """This barrier's term of the log evidence."""
    ancestors: NumpyArray | None
    """The parent index of each particle after resampling. None without `genealogy=True`."""

    def keys(self) -> list[str]:
        return [name for name in _COLUMNS if getattr(self, name) is not None]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, name: str) -> Any:
        return getattr(self, _validate_column(name, self.keys()))


_COLUMNS = tuple(column.name for column in fields(Barrier))


class SmcHistory(Sequence[Barrier]):
    """`history[t].ess` and `history[t]["ess"]` read one barrier; `history.ess` and `history["ess"]` read all."""

    def __init__(
        self,
        ess: ArrayLike,
        resampled: ArrayLike,
        log_mean_weight: ArrayLike,
        address_at: Callable[[int], Address],
        ancestors: NumpyArray | None = None,
    ) -> None:
        """`address_at` gives the address of a barrier from its index. `ancestors` is of shape (barrier, particle)."""
        self.ess = np.asarray(ess, float)
        self.log_mean_weight = np.asarray(log_mean_weight, float)
        self.resampled = np.asarray(resampled, bool)
        self.ancestors = ancestors
        self._address_at = address_at

    @cached_property
    def address(self) -> list[Address]:
        return [self._address_at(index) for index in range(len(self))]

    def __len__(self) -> int:
        return len(self.ess)

    @overload
    def __getitem__(self, key: int) -> Barrier: ...
    @overload
    def __getitem__(self, key: slice) -> list[Barrier]: ...
    @overload
    def __getitem__(self, key: str) -> Any: ...
    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return getattr(self, _validate_column(key, _COLUMNS if self.ancestors is not None else _COLUMNS[:-1]))
        if isinstance(key, slice):
            return [self[index] for index in range(len(self))[key]]
        t = range(len(self))[key]
        statistics = float(self.ess[t]), bool(self.resampled[t]), float(self.log_mean_weight[t])
        return Barrier(self._address_at(t), *statistics, None if self.ancestors is None else self.ancestors[t])

    def __reduce__(self) -> tuple[Any, ...]:
        return SmcHistory, (self.ess, self.resampled, self.log_mean_weight, self.address.__getitem__, self.ancestors)

    def __repr__(self) -> str:
        return f"<history of {len(self)} barriers, resampled at {self.resampled.sum()}>"


def _validate_column(name: str, columns: Sequence[str]) -> str:
    if name == "ancestors" and name not in columns:
        raise UnknownSiteError("the ancestors are kept only under `genealogy=True`")
    if name not in columns:
        raise UnknownSiteError(f"a history has no `{name}`; it has {', '.join(columns)}")
    return name
