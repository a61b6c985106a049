"""Resamples particles that are at different program points: at barriers on different lines, or finished.

Their weights are not comparable, since one may have scored a reward or an observation that another has yet to reach. So
the group at each program point has some offspring reserved regardless of its weight, and a group's offspring divide its
total weight equally.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from ....runtime.array_types import NumpyArray
from ...statistics.resampling import draw_parent_indices
from ...statistics.weight_diagnostics import compute_weight_ess
from .trace_segments import Segment


def get_group_key(segment: Segment) -> Hashable:
    return None if segment.is_last or segment.barrier is None else segment.barrier.location


class ResamplingGroups:
    def __init__(self, log_weights: NumpyArray, group_keys: Sequence[Hashable]) -> None:
        """At least one of `log_weights` must be finite."""
        groups: dict[Hashable, list[int]] = {}
        for index in np.flatnonzero(log_weights > -math.inf).tolist():
            groups.setdefault(group_keys[index], []).append(index)
        self._log_weights = log_weights
        self._groups = list(map(np.array, groups.values()))
        self._log_totals = np.array([np.logaddexp.reduce(log_weights[group]) for group in self._groups])
        max_reserved = max(len(log_weights) // (2 * len(groups)), 1)
        self._reserved_counts = np.array([min(len(group), max_reserved) for group in self._groups])
        self._unreserved_count = len(log_weights) - int(self._reserved_counts.sum())

    def compute_log_offspring_counts(self) -> NumpyArray:
        """Return the log of each particle's expected number of offspring."""
        log_counts = np.full(len(self._log_weights), -math.inf)
        sizes = self._reserved_counts + self._unreserved_count * np.exp(
            self._log_totals - np.logaddexp.reduce(self._log_totals)
        )
        for group, log_total, size in zip(self._groups, self._log_totals, sizes, strict=True):
            log_counts[group] = self._log_weights[group] - log_total + math.log(size)
        return log_counts

    @property
    def ess(self) -> float:
        return compute_weight_ess(self.compute_log_offspring_counts())

    def needs_resampling(self, threshold: float) -> bool:
        return threshold == 1 or self.ess < threshold * len(self._log_weights)

    def draw_parents(self, scheme: str, rng: np.random.Generator) -> tuple[NumpyArray, NumpyArray]:
        """Return the parent indices and the offspring's log weights, which preserve the total weight."""
        sizes = self._reserved_counts + self._unreserved_count
        if len(self._groups) > 1:
            extra_groups = (
                draw_parent_indices(self._log_totals, self._unreserved_count, scheme, rng)
                if self._unreserved_count
                else np.zeros(0, int)
            )
            sizes = self._reserved_counts + np.bincount(extra_groups, minlength=len(self._groups))
        parents = [
            group[draw_parent_indices(self._log_weights[group], int(size), scheme, rng)]
            for group, size in zip(self._groups, sizes, strict=True)
        ]
        return np.concatenate(parents), np.repeat(self._log_totals - np.log(sizes), sizes)
