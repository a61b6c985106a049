"""Checks a method's draws for mass that they lack, and against the evidence of earlier attempts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ..base.events import Event
from ..base.messages import Code
from ..density.density import Density
from ..samplers.coverage import TYPICAL_CELL_COUNT, CoverageTester, Scan
from ..samplers.initialization import draw_prior_points
from .failure_evidence import FailureEvidence, PointSet
from .threshold_check import (
    ThresholdSurvey,
    has_hidden_weights,
    survey_thresholds,
)

_MAX_GUARANTEED_SITE_COUNT = 12
"""Up to this many sites get one scan each, whatever `budget_ns` is."""
_MAX_SCANNED_COUNT = 300
_REGRESSION_DRAW_COUNT = 2000
_SHEARED_ELEMENT_COUNT = 10_000
"""Limits the sheared grids times the dimension, since each takes a regression of all coordinates."""
_FINE_GRID_COST = 3
_CHAIN_SAMPLE_SIZE = 40
_NEGLIGIBLE_LOG_MASS = 7.0


class Coverage(NamedTuple):
    problems: list[Event]
    evidence: FailureEvidence
    scans: Sequence[Scan]
    prior_draws: NumpyArray


def check_coverage(
    tester: CoverageTester,
    evidence: FailureEvidence,
    anchors: NumpyArray,
    budget_ns: float,
    *,
    isolated_only: bool = False,
    checks_chains: bool = True,
) -> Coverage:
    """Scan as many coordinates as `budget_ns` allows, and test the regions that the scans or `evidence` point to.

    `anchors` are further points to look near. `isolated_only` suits draws whose own spread is not to be trusted.
    `checks_chains` is false for a method that has itself weighed the regions of `evidence.chains`.
    """
    density = tester.target.density
    prior_draws = draw_prior_points(density, tester.rng)
    suspects = np.concatenate([evidence.get_suspect_points(density), anchors])
    affordable_count = budget_ns / (TYPICAL_CELL_COUNT * (tester.target.cost + density.size))
    min_count = min(len(density.variables), _MAX_GUARANTEED_SITE_COUNT)
    indices = _select_coordinates(density, int(np.clip(affordable_count, min_count, _MAX_SCANNED_COUNT)), tester.rng)
    is_fine = isolated_only or affordable_count > _FINE_GRID_COST * len(indices)
    grids = [tester.build_grid(index, prior_draws, suspects, is_fine=is_fine) for index in indices]
    thresholds = ThresholdSurvey([], [])
    if density.memo.get("has hidden weights", partial(has_hidden_weights, density.joint.walk)):
        # Among correlated coordinates, a threshold is reached only by moving them together.
        draws = tester.draws[-_REGRESSION_DRAW_COUNT:]
        sheared_count = max(_SHEARED_ELEMENT_COUNT // density.size, _MAX_GUARANTEED_SITE_COUNT)
        grids += filter(
            None, [grid.shear_along_draws(draws, density.continuous_size) for grid in grids[:sheared_count]]
        )
        thresholds = survey_thresholds(density, draws)
        grids += thresholds.grids
    scans = tester.scan_coordinates(grids)
    regions = tester.find_isolated_regions(scans, suspects, prior_draws)
    if not isolated_only:
        regions += tester.find_sparse_regions(scans)
        regions += [missed.region for source, missed in evidence.regions if source is density]
    missed_regions = sorted(filter(None, map(tester.test_region, regions)), key=lambda missed: -missed.mass)
    problems = [
        Event(Code.MISSED_MASS, [density.get_site_name(region.grid.index)], fraction=fraction, mass=mass)
        for region, fraction, mass, _ in missed_regions[:1]
    ]
    problems = problems or thresholds.problems
    if checks_chains and not problems:
        names = [name for chain in evidence.get_chain_samples(density) for name in _find_uncovered_sites(tester, chain)]
        problems += [Event(Code.MISSED_CHAIN, names)] * bool(names)
    new_evidence = FailureEvidence(
        regions=tuple((density, missed) for missed in missed_regions),
        is_multiscale=any(scan.is_multiscale for scan in scans if not scan.grid.is_discrete),
    )
    return Coverage(problems, new_evidence, scans, prior_draws)


def sample_chains(density: Density, points: NumpyArray) -> tuple[PointSet, ...]:
    """Return some draws of each chain of `points`, which is (chain, draw, dimension)."""
    step = max(points.shape[1] // _CHAIN_SAMPLE_SIZE, 1)
    return tuple(PointSet(density, chain[::step].copy()) for chain in points)


def _select_coordinates(density: Density, count: int, rng: np.random.Generator) -> NumpyArray:
    """Take `count` coordinates from the sites in turn: each site's last one, and then others at random."""
    if density.size <= count:
        return np.arange(density.size)
    sizes = [variable.stop - variable.start for variable in density.variables]
    ranks = np.concatenate([np.append(1 + rng.permutation(size - 1), 0) for size in sizes if size])
    return np.argsort(ranks + rng.random(density.size))[:count]


def _find_uncovered_sites(tester: CoverageTester, chain: NumpyArray) -> list[str]:
    """Return the sites on which no draw is near the earlier `chain`, unless its region has negligible mass."""
    target = tester.target
    draws = tester.draws
    low, high = np.quantile(chain, [0.1, 0.9], axis=0)
    spreads = draws.std(axis=0)
    indices = np.flatnonzero(~((draws >= low - spreads / 2) & (draws <= high + spreads / 2)).any(axis=0))
    if not len(indices):
        return []
    log_densities = target.compute_log_densities(draws[:: max(len(draws) // _CHAIN_SAMPLE_SIZE, 1)], tester.workers)
    min_spreads = np.where(indices < target.density.continuous_size, 1e-300, 0.4)
    log_volume = np.log((chain.std(axis=0)[indices] + min_spreads) / (spreads[indices] + min_spreads)).sum()
    log_mass = np.median(target.compute_log_densities(chain, tester.workers)) - np.median(log_densities) + log_volume
    if log_mass < -_NEGLIGIBLE_LOG_MASS - log_densities.std():
        return []
    return [target.density.get_site_name(index) for index in indices.tolist()]
