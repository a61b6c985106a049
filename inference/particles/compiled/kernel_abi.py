"""The arrays through which Python, the kernels and a model's generated stages exchange data."""

from typing import NamedTuple

import numpy as np

from ....runtime.array_types import NumpyArray

CHUNK_SIZE = 256
"""The number of particles that run a stage together. Their rows stay in the L1 cache."""
WEIGHT, FIXED_DENSITY, KEYS, FIRST_FIXED_VALUE = range(4)
"""The rows of a chunk: a stage's outputs (log weight, log density of fixed values), then its inputs."""
STAGE, COLUMN, WIDTH, OUTPUT_SLOT, VALUE_COUNT, MIN_VALUE, PERIOD, VISIT, COUNT, STRIDE, INACTIVE_FLAG, POSITIONS = (
    range(12)
)
"""The fields of a visit. The stage that reads a fixed value for a latent follows the stage that draws it.

A path has one column per sampled element. An enumerated latent takes `VALUE_COUNT` values starting at `MIN_VALUE`, and
changes once per `PERIOD` combinations of its segment. The kernels fill in `VISIT` to `INACTIVE_FLAG`.
"""


class FilterKernelArguments(NamedTuple):
    """A compiled filter. The state of its particles is an array of (slot, particle)."""

    address: int
    reals: NumpyArray
    ints: NumpyArray
    visits: NumpyArray
    segment_starts: NumpyArray
    """The first visit of each segment, and then the end. Segment 0 holds the statics; each other ends at a barrier."""
    combination_counts: NumpyArray
    """The number of joint values of the latents that each segment enumerates."""
    slot_count: int
    column_count: int
    stage_count: int
    max_width: int
    work_size: int

    def allocate_scratch(self) -> Scratch:
        work = np.zeros(self.work_size + 1)
        rows = np.zeros((FIRST_FIXED_VALUE + max(self.max_width, 1), CHUNK_SIZE))
        state_copy = np.zeros((self.slot_count, CHUNK_SIZE))
        return Scratch(
            work, work.view(np.int64), rows, state_copy, np.zeros((4, CHUNK_SIZE)), np.zeros(self.stage_count, np.int64)
        )


class Scratch(NamedTuple):
    """The work buffers of one thread."""

    work: NumpyArray
    control: NumpyArray
    """The start of `work`, viewed as integers: the fields of the visit that a stage executes."""
    rows: NumpyArray
    state_copy: NumpyArray
    """A copy of a chunk's state."""
    enumeration_rows: NumpyArray
    undefined_counts: NumpyArray
    """For each stage, the number of particles of positive weight to which it gave a weight of NaN or +inf."""


class PathTable(NamedTuple):
    """A path's first `fixed_column_count` columns are read from `table`. `is_recording` writes the others to it."""

    table: NumpyArray
    """The shape is (column, path)."""
    fixed_column_count: int
    is_recording: bool
