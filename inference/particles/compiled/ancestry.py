"""The ancestry tree of the current particles. Extinct lineages are pruned (Jacob, Murray and Rubenthaler 2015)."""

import numpy as np

from ....runtime.array_types import NumpyArray


class Ancestry:
    """A generation lasts from one resampling to the next."""

    def __init__(self, particle_count: int) -> None:
        self.barriers: list[int] = []
        """The barrier at which each generation but the last was resampled."""
        self._all_indices = np.arange(particle_count, dtype=np.int32)
        self._indices = [self._all_indices]
        self._parents = [self._all_indices]
        """For each generation: the indices of the particles with descendants, and their parents in the previous one."""
        self._pruned_generation_count = 0

    def append_generations(self, resampling_log: NumpyArray) -> None:
        """Each row of `resampling_log` is a barrier, then the sorted parents. The rows are not copied."""
        self.barriers += resampling_log[:, 0].tolist()
        self._indices += [self._all_indices] * len(resampling_log)
        self._parents += list(resampling_log[:, 1:])

    def prune_extinct_lineages(self) -> None:
        live_indices: NumpyArray = self._all_indices
        for generation in reversed(range(len(self._indices))):
            if generation < self._pruned_generation_count and len(live_indices) == len(self._indices[generation]):
                break
            self._indices[generation] = self._indices[generation][live_indices]
            parents = self._parents[generation][live_indices]
            is_first = np.concatenate([[True], parents[1:] != parents[:-1]])
            live_indices = parents[is_first]
            self._parents[generation] = np.cumsum(is_first, dtype=np.int32) - 1
        else:
            generation = -1
        if generation >= 0:
            self._parents[generation + 1] = live_indices[self._parents[generation + 1]]
        self._pruned_generation_count = len(self._indices)

    @property
    def node_count(self) -> int:
        return sum(map(len, self._indices))

    def trace_lineages(self, particles: NumpyArray) -> NumpyArray:
        """Return the ancestor index of each of `particles` in every generation, as (generation, particle)."""
        lineages = np.empty((len(self._indices), len(particles)), np.int64)
        for generation in reversed(range(len(self._indices))):
            lineages[generation] = self._indices[generation][particles]
            particles = self._parents[generation][particles]
        return lineages

    def find_root_ancestors(self) -> NumpyArray:
        """Return the index of each particle's ancestor in the first generation."""
        indices = self._indices[0]
        for parents in self._parents[1:]:
            indices = indices[parents]
        return indices
