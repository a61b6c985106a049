"""Assigns offsets in a kernel's argument arrays, and variable names, to its sizes, constants, data and scratch."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from ....analyzer.expressions.nodes import Axis
from ....runtime.array_types import NumpyArray
from ....runtime.operations import Kind
from ..simd_layout import allocate_aligned
from .syntax_tree import Assign, Expression, Literal, Name, Statement, Subscript, build_call

REALS = Name("reals")
INTS = Name("ints")
WORK = Name("work")
"""The parameters that every kernel has: floating-point data, integer data, and scratch memory."""
_LITERAL_REALS = (0.0, 0.5, 1.0, 2.0, math.inf)
_MAX_LITERAL_INTEGER = 4
"""Other numbers are arguments, so that code is compiled once for all data and all hyperparameters."""
_ALIGNMENT = 8


class Buffer(NamedTuple):
    pointer: Name
    dimensions: tuple[Axis | int, ...]
    """Outermost first: a free axis, or the index of one of the array's positional dimensions."""
    sizes: tuple[int, ...]
    kind: Kind


class MemoryLayout:
    """Allocates variable names, and ranges of `reals`, `ints` and `work`.

    The first `reserved_size` elements of `work` are left to the caller. If `is_simd`, each element of `work` is a
    vector with one lane for each point.
    """

    def __init__(self, reserved_size: int, is_simd: bool = False) -> None:
        self.is_simd = is_simd
        self.work_size = reserved_size
        self.prologue: list[Statement] = []
        """Defines the names that the methods have returned."""
        self._integers: list[int] = []
        self._integer_arrays: list[tuple[int, NumpyArray]] = []
        """Each array, with the index in `_integers` that receives its offset."""
        self._real_arrays: list[NumpyArray] = []
        self._real_size = 0
        self._constant_names: dict[str, Name] = {}
        self._counter = itertools.count(1)

    def create_name(self, stem: str) -> Name:
        """Return a unique name. `stem` may be a user's text: only its ASCII letters, digits and `_` are kept."""
        prefix = re.sub("[^A-Za-z0-9_]", "", stem).lstrip("0123456789_") or "v"
        return Name(f"{prefix[:24]}_{next(self._counter)}")

    def _append_integer(self, value: int) -> Subscript:
        self._integers.append(value)
        return Subscript(INTS, Literal(len(self._integers) - 1))

    def _append_reals(self, values: NumpyArray) -> int:
        """Return the offset of `values` in `reals`."""
        offset = self._real_size
        padding = -values.size % _ALIGNMENT
        self._real_arrays += [values.ravel(), np.zeros(padding)]
        self._real_size += values.size + padding
        return offset

    def _define_variable(self, stem: str, value: Expression) -> Name:
        name = self.create_name(stem)
        self.prologue.append(Assign(name, value))
        return name

    def intern_integer(self, value: int) -> Literal | Name:
        if abs(value) <= _MAX_LITERAL_INTEGER:
            return Literal(value if isinstance(value, bool) else int(value))
        if repr(value) not in self._constant_names:
            self._constant_names[repr(value)] = self._define_variable("n", self._append_integer(value))
        return self._constant_names[repr(value)]

    def intern_constant(self, value: bool | int | float) -> Literal | Name:
        if isinstance(value, int):
            return self.intern_integer(value)
        if math.isnan(value) or abs(value) in _LITERAL_REALS:
            return Literal(value)
        if repr(value) not in self._constant_names:
            offset = self._append_integer(self._append_reals(np.array([value])))
            self._constant_names[repr(value)] = self._define_variable("c", Subscript(REALS, offset))
        return self._constant_names[repr(value)]

    def define_pointer(self, stem: str, base: Name, offset: int, kind: Kind = "float") -> Name:
        """Return a variable that points to elements of type `kind`, from `base[offset]`."""
        function = "offset_reals" if kind == "float" else "offset_ints"
        return self._define_variable(stem, build_call(function, base, self._append_integer(offset)))

    def add_data(self, values: NumpyArray, kind: Kind) -> Name:
        """Return a pointer to the kernel's copy of the array `values`."""
        if kind == "float":
            return self.define_pointer("data", REALS, self._append_reals(values))
        self._integer_arrays.append((len(self._integers), values.ravel()))
        return self.define_pointer("data", INTS, 0, kind)

    def allocate_scratch(self, stem: str, size: int, kind: Kind) -> Name:
        """Return a pointer to `size` uninitialized elements of `work`."""
        offset = self.work_size + -self.work_size % _ALIGNMENT
        self.work_size = offset + size
        return self.define_pointer(stem, WORK, offset, kind)

    def pack_reals(self) -> NumpyArray:
        return np.concatenate([*self._real_arrays, np.zeros(1)], out=allocate_aligned(self._real_size + 1))

    def pack_integers(self) -> NumpyArray:
        integers = list(self._integers)
        offset = len(integers)
        for index, values in self._integer_arrays:
            integers[index] = offset
            offset += values.size
        arrays = (values for _, values in self._integer_arrays)
        return np.concatenate([np.array(integers, np.int64), *arrays], dtype=np.int64)
