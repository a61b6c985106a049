"""Maps a program's observations to the elements of its inputs, so that simulated data can replace them."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ....runtime.array_types import NumpyArray, Operand
from ....runtime.distributions import Distribution
from ....runtime.errors import Error, Location
from ....runtime.execution import ExecutionHandler
from ....runtime.missing_data import as_observed_array
from ....runtime.model import Program
from ....runtime.operations import Shape
from ....runtime.sites import Address, Dims
from ....runtime.trace import Trace, TraceEntry

_IndexMap = dict[Address, NumpyArray]
"""For each element of an observation, its flat index in one input, or −1."""


def _map_arrays(data: Any, transform: Callable[[NumpyArray], NumpyArray]) -> Any:
    """Apply `transform` to each number and array in `data`. Missing values and integer dtypes are preserved."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        return pandas.DataFrame({name: _map_arrays(column, transform) for name, column in data.items()})
    if pandas and isinstance(data, pandas.Series) and isinstance(data.dtype, np.dtype):
        return pandas.Series(_map_arrays(data.to_numpy(), transform), data.index, name=data.name)
    if type(data) is dict:
        return {key: _map_arrays(item, transform) for key, item in data.items()}
    if type(data) in (list, tuple):
        return type(data)(_map_arrays(item, transform) for item in data)
    if (
        not isinstance(data, int | float | np.generic | np.ndarray)
        or (original := np.asarray(data)).dtype.kind not in "biuf"
    ):
        return data
    transformed = np.where(np.isnan(original), original, transform(original.astype(float)))
    for dtype in {"b": (bool, np.int64), "f": ()}.get(original.dtype.kind, (np.int64,)):
        if (transformed.astype(dtype) == transformed).all():
            transformed = transformed.astype(dtype)
            break
    return (
        np.ma.array(transformed, mask=data.mask)
        if np.ma.isMaskedArray(data)
        else transformed
        if np.ndim(data)
        else transformed.item()
    )


def _flatten_elements(data: Any) -> NumpyArray:
    arrays = [np.zeros(0)]
    _map_arrays(data, lambda values: arrays.append(values.ravel()) or values)  # type: ignore[func-returns-value]
    return np.concatenate(arrays)


def _replace_elements(data: Any, elements: NumpyArray) -> Any:
    offset = 0

    def take_slice(values: NumpyArray) -> NumpyArray:
        nonlocal offset
        offset += values.size
        return elements[offset - values.size : offset].reshape(values.shape)

    return _map_arrays(data, take_slice)


class _ProbeHandler(ExecutionHandler):
    """Replays the trace `template`, and records the value passed to each `observe`."""

    def __init__(self, program: Program, template: Trace) -> None:
        super().__init__(program)
        self._template = template
        self.observed_values = dict[Address, NumpyArray]()

    def choose_value(self, entry: TraceEntry, distribution: Distribution, batch: Shape) -> Operand:
        return self._template.entries[entry.address].value

    def observe(self, name: Any, distribution: Any, value: Operand, dims: Dims, location: Location) -> Operand:
        entry = self._create_entry(name, "observed", location, distribution, dims)
        self.observed_values[entry.address] = as_observed_array(value)
        return self._record_choice(entry, distribution, self._template.entries[entry.address].value)


def _find_input_indices(program: Program, name: str, template: Trace) -> _IndexMap:
    """Find the index in the input `name` of each observed element, with one run for each bit of the index.

    The probe values are 0 and 1, which are valid as nearly any data.
    """
    input_indices = np.arange(len(_flatten_elements(program.args[name])))

    def run_probe(bits: NumpyArray) -> dict[Address, NumpyArray]:
        probe = _ProbeHandler(
            replace(program, args={**program.args, name: _replace_elements(program.args[name], bits)}), template
        )
        with contextlib.suppress(Error):  # the input is a size or another setting, not data
            probe.execute_program()
        return probe.observed_values

    zeros, ones = (run_probe(np.full(len(input_indices), bit)) for bit in (0.0, 1.0))
    copies_input = {
        address: (zeros[address] == 0) & (ones[address] == 1)
        for address in zeros
        if address in ones and zeros[address].shape == ones[address].shape
    }
    index_map = {address: np.where(indices, 0, -1) for address, indices in copies_input.items() if indices.any()}
    for bit in range(len(input_indices).bit_length() if index_map else 0):
        observed_bits = run_probe((input_indices >> bit) % 2.0)
        index_map = {
            address: indices + (observed_bits[address] == 1) * (indices >= 0) * 2**bit
            for address, indices in index_map.items()
            if address in observed_bits
        }
    return index_map


class DataSubstituter:
    def __init__(self, program: Program, template: Trace) -> None:
        """`template` is a trace of `program` whose observations were simulated."""
        self._program = program
        index_maps = {
            name: _find_input_indices(program, name, template)
            for name, value in program.args.items()
            if _flatten_elements(value).size
        }
        self._index_maps = {name: index_map for name, index_map in index_maps.items() if index_map}

    def __call__(self, simulated_values: Mapping[Address, NumpyArray]) -> Program:
        args = dict(self._program.args)
        for name, index_map in self._index_maps.items():
            elements = _flatten_elements(args[name])
            for address, indices in index_map.items():
                if address in simulated_values and np.shape(simulated_values[address]) == indices.shape:
                    is_in_range = (indices >= 0) & (indices < len(elements))
                    elements[indices[is_in_range]] = np.asarray(simulated_values[address])[is_in_range]
            args[name] = _replace_elements(args[name], elements)
        return replace(self._program, args=args)
