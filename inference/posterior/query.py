"""Weighted moments and quantiles of one quantity."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.errors import Error

QUANTILES = (0.025, 0.5, 0.975)


@dataclass(frozen=True, eq=False, repr=False)
class Query:
    """If a quantity exists in only some draws, the statistics are conditional on its existence."""

    samples: NumpyArray
    weights: NumpyArray

    @cached_property
    def _normalized_weights(self) -> NumpyArray:
        """For each element, the weights of the draws in which it exists, normalized to sum to one."""
        weights = self.weights.reshape(-1, *[1] * (self.samples.ndim - 1)) * ~np.ma.getmask(self.samples)
        with np.errstate(invalid="ignore"):
            return np.asarray(weights / weights.sum(axis=0))

    def _compute_weighted_mean(self, values: NumpyArray) -> NumpyArray:
        # A draw of weight zero may hold an infinity or a NaN.
        return np.sum(
            self._normalized_weights * np.where(self._normalized_weights > 0, np.ma.getdata(values), 0.0), axis=0
        )[()]

    @cached_property
    def mean(self) -> NumpyArray:
        return self._compute_weighted_mean(self.samples)

    @cached_property
    def variance(self) -> NumpyArray:
        return self._compute_weighted_mean((np.ma.getdata(self.samples) - self.mean) ** 2)

    @property
    def sd(self) -> NumpyArray:
        return np.sqrt(self.variance)

    @cached_property
    def quantiles(self) -> dict[float, NumpyArray]:
        """The 2.5, 50 and 97.5% points, by their probabilities."""
        return dict(zip(QUANTILES, self.quantile(QUANTILES), strict=True))

    def quantile(self, q: float | Sequence[float]) -> NumpyArray:
        """Equal weights interpolate, as `np.quantile` does. Unequal ones invert the weighted distribution function."""
        if not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
            raise Error(f"the probability `q` of a quantile must be between 0 and 1, got {q!r}")
        values = np.ma.filled(self.samples.astype(float), np.nan)
        if np.ptp(self.weights) == 0:
            return (np.nanquantile if np.ma.is_masked(self.samples) else np.quantile)(values, q, axis=0)[()]
        # numpy's own weighted `nanquantile` fails on more than one axis, and on an entry that has no weight.
        order = np.argsort(values, axis=0)
        values = np.take_along_axis(values, order, axis=0)
        cumulative_weights = np.cumsum(np.where(np.isnan(values), 0.0, self.weights[order]), axis=0)
        indices = (
            ((cumulative_weights < probability * cumulative_weights[-1]) | (cumulative_weights == 0)).sum(
                axis=0, keepdims=True
            )
            for probability in np.ravel(q)
        )
        points = [np.take_along_axis(values, np.minimum(index, len(values) - 1), axis=0)[0] for index in indices]
        return np.where(cumulative_weights[-1] > 0, points, np.nan).reshape(np.shape(q) + values.shape[1:])[()]

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=8):
            return f"<mean {np.array(self.mean)}, sd {np.array(self.sd)}, from {len(self.weights)} draws>"


def resample_indices(weights: NumpyArray, count: int, rng: np.random.Generator) -> NumpyArray:
    """Draw `count` indices by systematic resampling, in random order.

    With equal weights, repeats are spread evenly.
    """
    order = rng.permutation(len(weights))
    cumulative_weights = np.cumsum(weights[order])
    return rng.permutation(
        order[np.searchsorted(cumulative_weights, (np.arange(count) + rng.random()) / count * cumulative_weights[-1])]
    )
