"""Looks for posterior mass that a set of draws lacks, which R-hat and the ESS cannot see.

A scan evaluates one draw's conditional density on a grid along each coordinate. A region that it makes suspect is then
tested: a Gibbs update of many draws must leave the region's fraction unchanged, so a net flow into it is a lower bound
on the mass that is missing. Where the other coordinates differ in that region, the update also shifts them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.operations import log_softmax, logsumexp
from ..density.target import Target
from ..parallel.thread_pool import ThreadPool
from .coordinate_grid import CoordinateGrid, build_gibbs_candidates, build_grid
from .local_search import maximize_mixed

TYPICAL_CELL_COUNT = 45
_MAX_BATCH_POINT_COUNT = 1024
_MAX_BATCH_ELEMENT_COUNT = 2**22
_MIN_MASS = 0.002
"""Less missing mass is ignored, except beyond a valley."""
_CRITICAL_PEAK_MASS = 0.0008
_CRITICAL_VARIANCE_FRACTION = 0.3
"""A peak is critical if it has that mass, and would add this fraction to the variance of the draws."""
_CRITICAL_TAIL_MASS = 0.005
_MIN_OUTLIER_SCORE = 2.5
"""A suspect point is examined if it is this many standard deviations from the draws' mean on some coordinate."""
_MIN_DEVIANCE = 10.0
"""Correct draws underpopulate a region by this much with probability about e⁻¹⁰."""
_SCREENING_FACTOR = 2
"""A region is examined further while this multiple of the estimated missing mass would be significant."""
_MAX_PEAK_DEPTH = 1e6
"""In nats. A secondary peak of a conditional density may rise by any amount once a noise scale adapts to it."""
_MAX_TESTED_REGION_COUNT = 6
_MAX_SHIFTED_REGION_COUNT = 4
_MAX_ANCHOR_COUNT = 4
_TEST_DRAW_COUNTS = (8, 24, 96, 256)
_TEST_BUDGET_NS = 1e9
_MULTISCALE_LOG_RATIO = math.log(200)
"""Of the densities above which 2% and 98% of the mass lie. A normal distribution has a ratio of 15."""


@dataclass(frozen=True, eq=False)
class Region:
    """The points whose coordinate lies in some cells of a grid."""

    grid: CoordinateGrid
    cell_mask: NumpyArray
    is_isolated: bool = False
    """Whether it lies apart from the draws, so that a local sampler cannot be expected to enter it."""
    critical_mass: float = math.inf
    """Missing this much fails at any ESS, since the region is far enough to dominate the moments."""

    def contains(self, points: NumpyArray) -> NumpyArray:
        return np.append(self.cell_mask, False)[self.grid.find_cells(points)]


class MissedRegion(NamedTuple):
    region: Region
    draw_fraction: float
    mass: float
    """A lower bound."""
    points: NumpyArray
    """Approximate draws from the region."""


class Scan(NamedTuple):
    """One draw's conditional density along a coordinate, at one point in each cell."""

    grid: CoordinateGrid
    values: NumpyArray
    log_densities: NumpyArray
    fractions: NumpyArray
    """Of all draws, in each cell."""
    origin: NumpyArray
    """The draw."""

    @property
    def origin_cell(self) -> int:
        return int(self.grid.find_cells(self.origin[None])[0])

    @property
    def log_masses(self) -> NumpyArray:
        return self.log_densities + self.grid.log_widths

    def get_point(self, cell: int) -> NumpyArray:
        return self.grid.move_points(self.origin, self.values[cell])

    @property
    def is_multiscale(self) -> bool:
        """Whether the mass is divided between scales that no single step size suits."""
        order = np.argsort(-self.log_densities)
        cumulative_masses = np.cumsum(np.exp(log_softmax(self.log_masses))[order])
        high, low = self.log_densities[order[np.searchsorted(cumulative_masses[:-1], [0.02, 0.98])]]
        return bool(high - low > _MULTISCALE_LOG_RATIO)


class CoverageTester:
    def __init__(
        self, target: Target, draws: NumpyArray, ess: float, rng: np.random.Generator, workers: ThreadPool
    ) -> None:
        """`draws` is (draw, dimension), and worth at least `ess` independent ones."""
        self.target = target
        self.draws = draws
        self.ess = ess
        self.rng = rng
        self.workers = workers
        self._batch_size = int(np.clip(_MAX_BATCH_ELEMENT_COUNT // target.size, 1, _MAX_BATCH_POINT_COUNT))

    def _evaluate_points(self, points: NumpyArray) -> NumpyArray:
        starts = range(0, len(points), self._batch_size)
        values = np.concatenate(
            [self.target.compute_log_densities(points[i : i + self._batch_size], self.workers) for i in starts]
        )
        if updates := self.target.density.discrete_updates:  # the density clips a discrete coordinate to its bounds
            counts = points[:, self.target.density.continuous_size :]
            values[((counts < updates.low) | (counts > updates.high)).any(axis=1)] = -np.inf
        return values

    def build_grid(
        self, index: int, prior_draws: NumpyArray, anchors: NumpyArray, *, is_fine: bool = False
    ) -> CoordinateGrid:
        updates = self.target.density.discrete_updates
        position = index - self.target.density.continuous_size
        bounds = (updates.low[position], updates.high[position]) if updates and position >= 0 else None
        return build_grid(index, self.draws, prior_draws, anchors[:_MAX_ANCHOR_COUNT], bounds, is_fine=is_fine)

    def scan_coordinates(self, grids: Sequence[CoordinateGrid]) -> list[Scan]:
        scans: list[Scan] = []
        group_size = max(self._batch_size // TYPICAL_CELL_COUNT, 1)
        for start in range(0, len(grids), group_size):
            group = grids[start : start + group_size]
            origins = self.draws[self.rng.integers(len(self.draws), size=len(group))]
            candidates = [
                build_gibbs_candidates(grid, origin[None], self.rng)[0]
                for grid, origin in zip(group, origins, strict=True)
            ]
            ends = np.cumsum([grid.cell_count for grid in group])
            log_densities = np.split(self._evaluate_points(np.concatenate(candidates)), ends[:-1])
            scans += [
                Scan(grid, grid.project_points(points).copy(), values, grid.compute_fractions(self.draws), origin)
                for grid, points, values, origin in zip(group, candidates, log_densities, origins, strict=True)
            ]
        return [scan for scan in scans if np.isfinite(scan.log_densities[scan.origin_cell])]

    def find_sparse_regions(self, scans: Sequence[Scan]) -> list[Region]:
        """Return the regions where `scans` show far more conditional mass than there are draws, heaviest first."""
        ranked = []
        for scan in scans:
            masses = np.exp(log_softmax(scan.log_masses))
            cell_mask = (masses > 10 * scan.fractions) & (scan.fractions < 0.01)
            cell_mask[scan.origin_cell] = False
            region = Region(scan.grid, cell_mask)
            mass = masses[cell_mask].sum()
            if self._is_significant(region, scan.fractions[cell_mask].sum(), _SCREENING_FACTOR * mass):
                ranked.append((mass, region))
        return [region for _, region in sorted(ranked, key=lambda item: -item[0])[:_MAX_TESTED_REGION_COUNT]]

    def find_isolated_regions(
        self, scans: Sequence[Scan], suspects: NumpyArray, prior_draws: NumpyArray
    ) -> list[Region]:
        """Return the regions around secondary peaks of `scans`, and around the `suspects` that lie beyond the draws."""
        peaks = sorted((peak for scan in scans for peak in _find_secondary_peaks(scan)), key=lambda peak: -peak[0])
        regions = [region for _, region, _, _ in peaks if region.grid.weights is not None]
        peaks = [peak for peak in peaks if peak[1].grid.weights is None]
        seeds = list(self._locate_outliers(suspects, prior_draws))
        seeds = [*seeds[:_MAX_SHIFTED_REGION_COUNT], *(peak[1:] for peak in peaks[:_MAX_SHIFTED_REGION_COUNT])]
        if not seeds:
            return regions
        starts = np.array([point for _, peak, origin in seeds for point in (peak, origin)])
        indices = np.repeat([region.grid.index for region, _, _ in seeds], 2)
        optima = maximize_mixed(self.target, starts, self.workers, np.arange(self.target.size) != indices[:, None])
        for (region, _, _), points, log_masses in zip(
            seeds, optima.points.reshape(len(seeds), 2, -1), optima.log_masses.reshape(-1, 2), strict=True
        ):
            shift = points[0] - points[1]
            distance = abs(shift[region.grid.index])
            shift[region.grid.index] = 0.0
            width = max(self.draws[:, region.grid.index].std(), float(region.grid.is_discrete))
            if log_masses[0] - log_masses[1] + np.log(distance / width) > math.log(_CRITICAL_PEAK_MASS) - 3:
                shifted = replace(region, grid=replace(region.grid, direction=None, shift=(region.cell_mask, shift)))
                regions += [region, shifted] if shift.any() else [region]
        return regions

    def _locate_outliers(
        self, suspects: NumpyArray, prior_draws: NumpyArray
    ) -> Iterator[tuple[Region, NumpyArray, NumpyArray]]:
        """For each outlier among `suspects`, yield the tail on its most extreme coordinate, the point, and one draw."""
        if not len(suspects):
            return
        scores = np.nan_to_num((suspects - self.draws.mean(axis=0)) / self.draws.std(axis=0))
        for point, point_scores in zip(suspects, scores, strict=True):
            index = int(np.abs(point_scores).argmax())
            if abs(point_scores[index]) < _MIN_OUTLIER_SCORE:
                continue
            grid = self.build_grid(index, prior_draws, point[None])
            sign = np.sign(point_scores[index])
            values = sign * self.draws[:, index]
            value = sign * point[index]
            far_edges = sign * (grid.edges[1:] if sign > 0 else grid.edges[:-1])
            cell_mask = far_edges > (value + min(np.quantile(values, 0.995), value)) / 2
            is_far = value > values.max() + 2 * np.ptp(values)
            critical_mass = _CRITICAL_TAIL_MASS if is_far else math.inf
            yield Region(grid, cell_mask, is_isolated=is_far, critical_mass=critical_mass), point, self.draws[-1]

    def test_region(self, region: Region) -> MissedRegion | None:
        """Return None unless the draws underpopulate `region`. More draws are updated while it seems that they do."""
        grid = region.grid
        fraction = float(region.contains(self.draws).mean())
        is_on_grid = ((cells := grid.find_cells(self.draws)) >= 0) & (cells < grid.cell_count)
        order = self.rng.permutation(np.flatnonzero(is_on_grid))
        max_count = max(int(_TEST_BUDGET_NS / (grid.cell_count * (self.target.cost + self.target.size))), 32)
        order = order[: min(max_count, _TEST_DRAW_COUNTS[-1])]
        updates: list[tuple[NumpyArray, NumpyArray, NumpyArray]] = []
        flows = np.zeros(0)
        for count in _TEST_DRAW_COUNTS:
            step = max(self._batch_size // grid.cell_count, 1)
            indices = order[len(flows) : count]
            updates += [
                self._update_draws(region, self.draws[indices[i : i + step]]) for i in range(0, len(indices), step)
            ]
            if not updates:
                return None
            flows, inflows, points = map(np.concatenate, zip(*updates, strict=True))
            upper_flow = max(_SCREENING_FACTOR * flows.mean(), flows.mean() + 2 * flows.std() / math.sqrt(len(flows)))
            if not self._is_significant(region, fraction, fraction + upper_flow):
                return None
        # If few of the updated draws began in the region, `flows` understates the variance of the outflow.
        variance = flows.var() + fraction * (fraction * len(flows) < 10)
        mass = fraction + flows.mean() - 3 * math.sqrt(variance / len(flows))
        if not self._is_significant(region, fraction, mass):
            return None
        return MissedRegion(
            region, fraction, mass, points[self.rng.choice(len(points), len(points), p=inflows / inflows.sum())]
        )

    def _is_significant(self, region: Region, fraction: float, mass: float) -> bool:
        """Whether correct draws would seldom put only `fraction` in `region`, if it had `mass`."""
        if not mass > fraction + min(_MIN_MASS, region.critical_mass):
            return False
        deviance = self.ess * (mass - fraction + (fraction * math.log(fraction / mass) if fraction else 0.0))
        return deviance > _MIN_DEVIANCE or mass > region.critical_mass + 4 * fraction

    def _update_draws(self, region: Region, points: NumpyArray) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
        """For each of `points`: the expected change in its indicator, the probability to end in `region`, and where."""
        was_inside = region.contains(points)
        candidates = build_gibbs_candidates(region.grid, points, self.rng)
        log_densities = self._evaluate_points(candidates.reshape(-1, self.target.size)).reshape(candidates.shape[:2])
        log_masses = log_densities + region.grid.log_widths
        inside_log_masses = np.where(region.cell_mask, log_masses, -np.inf)
        probabilities = np.nan_to_num(np.exp(logsumexp(inside_log_masses, axis=1) - logsumexp(log_masses, axis=1)))
        cells = np.argmax(inside_log_masses + self.rng.gumbel(size=log_masses.shape), axis=1)
        return probabilities - was_inside, probabilities, candidates[np.arange(len(points)), cells]


def _find_secondary_peaks(scan: Scan) -> list[tuple[float, Region, NumpyArray, NumpyArray]]:
    """Return each peak's relative log mass, its region, its point and the scanned draw.

    The profile is the mass per unit of log distance from the draw, in which a plateau is a peak too.
    """
    origin_cell = scan.origin_cell
    peaks = []
    profile = scan.log_densities + np.log(np.abs(scan.values - scan.grid.project_points(scan.origin)))
    for cells in (np.arange(origin_cell + 1, scan.grid.cell_count), np.arange(origin_cell)[::-1]):
        heights = profile[cells]
        is_past_valley = np.logical_or.accumulate(heights < np.maximum.accumulate(heights) - 1)
        cells = cells[is_past_valley | (np.maximum.accumulate(heights) == -np.inf)]
        is_rising = profile[cells] > np.minimum.accumulate(profile[cells]) + 0.2
        cells = cells[np.logical_or.accumulate(is_rising) & (scan.fractions[cells] < _MIN_MASS)]
        if not len(cells):
            continue
        peak = int(cells[profile[cells].argmax()])
        if (log_mass := float(profile[peak] - logsumexp(scan.log_masses))) > -_MAX_PEAK_DEPTH:
            mean = scan.fractions @ scan.values
            variance = scan.fractions @ (scan.values - mean) ** 2
            region = Region(
                scan.grid,
                np.isin(np.arange(scan.grid.cell_count), cells),
                is_isolated=True,
                critical_mass=max(
                    _CRITICAL_PEAK_MASS, _CRITICAL_VARIANCE_FRACTION * variance / (scan.values[peak] - mean) ** 2
                ),
            )
            peaks.append((log_mass, region, scan.get_point(peak), scan.origin))
    return peaks
