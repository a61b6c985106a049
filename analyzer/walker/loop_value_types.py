"""The lattice of types for loop-carried values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runtime.operations import Kind, Shape
from ..expressions import algebra
from ..expressions.tensor import Tensor, as_tensor
from .abstract_values import NUMBER_TYPES

_MAX_COMPOSITE_LENGTH = 16


@dataclass(frozen=True)
class InvariantType:
    """The same object in every iteration."""

    identity: int


@dataclass(frozen=True)
class NumericType:
    shape: Shape
    dtype: Kind
    is_shared: bool = False
    """Whether the array may have an alias, in which case a write to it is unsupported."""


@dataclass(frozen=True)
class CompositeType:
    """A short tuple, list or dict, with a type for each item."""

    item_types: tuple[LoopValueType, ...]


@dataclass(frozen=True)
class MutableArrayType(NumericType):
    """The contents of an array that is written in place."""


@dataclass(frozen=True)
class MutableListType(NumericType):
    """The contents of a list that grows or is written at varying indices. `shape` is that of one item."""


@dataclass(frozen=True)
class TopType:
    """A value of which only the dependencies are tracked, and the preexisting objects that it may reference."""

    referenced_ids: frozenset[int]
    was_opaque: bool


LoopValueType = InvariantType | NumericType | CompositeType | TopType


def get_composite_items(value: Any) -> list[Any] | None:
    is_short = isinstance(value, list | tuple | dict) and len(value) <= _MAX_COMPOSITE_LENGTH
    return (list(value.values()) if isinstance(value, dict) else list(value)) if is_short else None


def has_same_structure(first: Any, second: Any) -> bool:
    return (
        type(first) is type(second)
        and len(first) == len(second)
        and (not isinstance(first, dict) or list(first) == list(second))
    )


def join_numeric_types(first: Any, second: Any) -> NumericType | None:
    def iter_tensors() -> Iterator[Tensor]:
        for value in (first, second):
            if isinstance(value, (*NUMBER_TYPES, Tensor)) or (type(value) is np.ndarray and value.dtype.kind in "biuf"):
                yield as_tensor(value)

    tensors = list(iter_tensors())
    if len(tensors) < 2 or tensors[0].shape != tensors[1].shape:
        return None
    return NumericType(tensors[0].shape, algebra.promote_kinds(tensors[0].kind, tensors[1].kind))
