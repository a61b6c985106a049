"""A partition of one coordinate into cells at every scale, and two Markov kernels on it.

The cells follow the quantiles of the draws and of the prior, and grow geometrically beyond the draws. So a narrow
spike and a long plateau both get cells of their own, whether or not a sampler has visited them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...runtime.array_types import NumpyArray

_DRAW_QUANTILES = np.array([0, 0.02, 0.15, 0.35, 0.5, 0.65, 0.85, 0.98, 1])
_PRIOR_QUANTILES = np.array([0, 0.01, 0.05, *np.linspace(0.15, 0.85, 6), 0.95, 0.99, 1])
_TAIL_OFFSETS = np.array([0.1, 0.3, 1, 3, 10, 30, 100, 1e3, 1e4])
"""Beyond the draws, in units of their range."""
_FINE_TAIL_OFFSETS = np.concatenate([np.linspace(0.04, 2, 50), _TAIL_OFFSETS[3:]])
"""Where the density falls steeply, a coarse cell hides a jump."""
_ANCHOR_OFFSETS = np.array([-1e-1, -1e-2, -1e-3, -1e-4, 1e-4, 1e-3, 1e-2, 1e-1])
"""Around an anchor, in units of the range of the draws."""
_ZERO_EDGES = np.array([-1e-2, -1e-4, -1e-6, 1e-6, 1e-4, 1e-2])
"""A spike that a `factor` defines has no prior draws, and is usually at zero."""
_MIN_SHEARED_CORRELATION = 0.4
_SPIKE_OFFSETS = np.array([-256, -64, -16, -4, -1, 1, 4, 16, 64, 256])
_SPIKE_DRAW_COUNT = 5
_MIN_SPIKE_RATIO = 100
"""The prior has a spike where so many consecutive draws are that much closer together than they typically are."""


@dataclass(frozen=True, eq=False)
class CoordinateGrid:
    """Cells of one coordinate, or of a linear combination, and the volume-preserving map that moves between them."""

    index: int
    """The coordinate; with `weights`, the one that counts most."""
    edges: NumpyArray
    """Increasing. Those of a discrete coordinate are half-integers."""
    is_discrete: bool
    weights: NumpyArray | None = None
    """If given, the cells divide the dot product of a point with these."""
    direction: NumpyArray | None = None
    """If given, a point moves by this multiple of the change in its value, and not along its coordinate alone."""
    continuous_count: int = 0
    """With `direction`: the coordinates from this index on are discrete, and move in whole steps."""
    shift: tuple[NumpyArray, NumpyArray] | None = None
    """If given: a mask of cells, and what the other coordinates add on entering those."""

    def shear_along_draws(self, draws: NumpyArray, continuous_count: int) -> CoordinateGrid | None:
        """Return this grid along the regression of `draws` on its coordinate; None if they are hardly correlated."""
        centered = draws - draws.mean(axis=0)
        variances = np.einsum("ij,ij->j", centered, centered)
        direction = centered[:, self.index] @ centered / variances[self.index]
        squared_correlations = np.delete(direction**2 * variances[self.index] / variances, self.index)
        if not (squared_correlations > _MIN_SHEARED_CORRELATION**2).any():
            return None
        return replace(self, direction=direction, continuous_count=continuous_count)

    def project_points(self, points: NumpyArray) -> NumpyArray:
        """Return the value that the cells divide, for `points` whose last axis is the coordinates."""
        return points[..., self.index] if self.weights is None else points @ self.weights

    def move_points(self, points: NumpyArray, values: NumpyArray) -> NumpyArray:
        """Return `points` moved to `values`, whose shape their other axes broadcast to."""
        moved = np.broadcast_to(points, (*np.shape(values), points.shape[-1])).copy()
        old_values = self.project_points(points)
        if self.direction is not None:
            new_offsets, old_offsets = (np.multiply.outer(x, self.direction) for x in (values, old_values))
            for offsets in (new_offsets, old_offsets):
                offsets[..., self.continuous_count :] = np.rint(offsets[..., self.continuous_count :])
            moved += new_offsets - old_offsets
        if self.shift is not None:
            indicators = np.append(self.shift[0], False).astype(int)
            entries = indicators[self._locate_values(values)] - indicators[self._locate_values(old_values)]
            moved += np.multiply.outer(entries, self.shift[1])
        if self.weights is None:
            moved[..., self.index] = values
        return moved

    def _locate_values(self, values: NumpyArray) -> NumpyArray:
        return np.searchsorted(self.edges, values, "right") - 1

    @cached_property
    def log_widths(self) -> NumpyArray:
        return np.log(np.diff(self.edges))

    @property
    def cell_count(self) -> int:
        return len(self.edges) - 1

    def find_cells(self, points: NumpyArray) -> NumpyArray:
        """Return the cell of each row of `points`: −1 or `cell_count` outside the grid."""
        return self._locate_values(self.project_points(points))

    def compute_fractions(self, points: NumpyArray) -> NumpyArray:
        """Return the fraction of `points` in each cell."""
        return np.bincount(self.find_cells(points) + 1, minlength=self.cell_count + 2)[1:-1] / len(points)

    def draw_values(self, cells: NumpyArray, rng: np.random.Generator) -> NumpyArray:
        """Draw one value uniformly from each of `cells`."""
        low = self.edges[cells]
        values = low + (self.edges[cells + 1] - low) * rng.random(cells.shape)
        return np.asarray(np.floor(values + 0.5) if self.is_discrete else values)


def build_grid(
    index: int,
    draws: NumpyArray,
    prior_draws: NumpyArray,
    anchors: NumpyArray,
    bounds: tuple[float, float] | None = None,
    *,
    is_fine: bool = False,
) -> CoordinateGrid:
    """Partition column `index` of `draws`, finely around the rows of `anchors`. A discrete column has `bounds`."""
    values = np.sort(draws[:, index])
    prior_values = np.sort(prior_draws[:, index])
    span = max(values[-1] - values[0], 1.0 if bounds else 1e-12 * (1 + abs(values[0])))
    tail_offsets = _FINE_TAIL_OFFSETS if is_fine else _TAIL_OFFSETS
    anchor_offsets = np.array([-16, -4, -1, 0, 3, 15]) if bounds else span * _ANCHOR_OFFSETS
    edges = np.concatenate(
        [
            _select_quantiles(values, _DRAW_QUANTILES),
            _select_quantiles(prior_values, _PRIOR_QUANTILES),
            values[0] - span * tail_offsets,
            values[-1] + span * tail_offsets,
            (anchors[:, index, None] + anchor_offsets).ravel(),
        ]
    )
    if bounds:
        edges = np.clip(np.floor([*edges, values[0] - 1]) + 0.5, bounds[0] - 0.5, bounds[1] + 0.5)
    else:
        edges[len(_DRAW_QUANTILES) - 1] = np.nextafter(values[-1], np.inf)
        zero_edges = _ZERO_EDGES if prior_values[0] < 0 < prior_values[-1] else _ZERO_EDGES[:0]
        edges = np.concatenate([edges, zero_edges, _find_spike_edges(prior_values)])
    return CoordinateGrid(index, np.unique(edges[np.isfinite(edges)]), bounds is not None)


def build_projection_grid(draws: NumpyArray, responses: NumpyArray, continuous_count: int) -> CoordinateGrid | None:
    """Return a fine grid on the linear regression of `responses` on the continuous coordinates of `draws`."""
    centered = (draws - draws.mean(axis=0))[:, :continuous_count]
    weights, direction = np.zeros((2, draws.shape[1]))
    weights[:continuous_count] = np.linalg.lstsq(centered, responses - responses.mean())[0]
    projections = centered @ weights[:continuous_count]
    if not projections.var() > responses.var() / 4:
        return None
    direction[:continuous_count] = projections @ centered / (projections @ projections)
    values = (draws @ weights)[:, None]
    grid = build_grid(0, values, values, values[:0], is_fine=True)
    index = int(np.argmax(weights * direction))
    return replace(grid, index=index, weights=weights, direction=direction, continuous_count=continuous_count)


def _select_quantiles(sorted_values: NumpyArray, probabilities: NumpyArray) -> NumpyArray:
    indices: NumpyArray = np.rint(probabilities * (len(sorted_values) - 1)).astype(int)
    return sorted_values[indices]


def _find_spike_edges(sorted_values: NumpyArray) -> NumpyArray:
    """Return edges around the densest window of `sorted_values`, if it is far denser than the median window."""
    widths = sorted_values[_SPIKE_DRAW_COUNT:] - sorted_values[:-_SPIKE_DRAW_COUNT]
    if not len(widths):
        return widths
    widths = np.where(widths > 0, widths, np.inf)  # ties are draws that were clipped
    start = int(widths.argmin())
    is_spike = _MIN_SPIKE_RATIO * widths[start] < np.partition(widths, len(widths) // 2)[len(widths) // 2]
    return sorted_values[start] + widths[start] * _SPIKE_OFFSETS if is_spike else widths[:0]


def build_gibbs_candidates(grid: CoordinateGrid, points: NumpyArray, rng: np.random.Generator) -> NumpyArray:
    """Return a copy of each row of `points` in every cell of `grid`, as (point, cell, dimension).

    A point is its own copy in its own cell. Selecting a copy in proportion to its density times the width of its cell
    is then a Gibbs update on auxiliary uniform variables, which leaves the density invariant.
    """
    cells = np.broadcast_to(np.arange(grid.cell_count), (len(points), grid.cell_count))
    is_current = cells == grid.find_cells(points)[:, None]
    values = np.where(is_current, grid.project_points(points)[:, None], grid.draw_values(cells, rng))
    return grid.move_points(points[:, None], values)


def apply_coordinate_jump(
    grid: CoordinateGrid,
    points: NumpyArray,
    log_densities: NumpyArray,
    evaluate: Callable[[NumpyArray], NumpyArray],
    rng: np.random.Generator,
) -> None:
    """Update `points` and `log_densities` in place by an independence Metropolis step on one coordinate.

    Half of the proposals follow the histogram of `points`, and half give every cell the same probability.
    """
    probabilities = grid.compute_fractions(points) + 1 / grid.cell_count
    probabilities /= probabilities.sum()
    # A point outside the grid could not be proposed back, so it stays.
    log_proposals = np.append(np.log(probabilities) - grid.log_widths, -np.inf)
    cells = rng.choice(grid.cell_count, len(points), p=probabilities)
    proposed = grid.move_points(points, grid.draw_values(cells, rng))
    proposed_log_densities = evaluate(proposed)
    log_ratios = proposed_log_densities - log_densities + log_proposals[grid.find_cells(points)] - log_proposals[cells]
    is_accepted = log_ratios > -rng.standard_exponential(len(points))
    points[is_accepted] = proposed[is_accepted]
    log_densities[is_accepted] = proposed_log_densities[is_accepted]
