"""The points that made an attempt fail. Every later attempt must account for them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ..density.centering_adaptation import reparameterize_points
from ..density.density import Density
from ..samplers.coverage import MissedRegion

_MAX_TAIL_MASS = 0.1
"""A missed region with more mass is no tail that a longer run would fill."""


class PointSet(NamedTuple):
    density: Density
    points: NumpyArray
    """As (point, dimension) of `density`."""

    def convert_points(self, density: Density) -> NumpyArray | None:
        """Return the same values as points of `density`; None if it has a variable that they lack."""
        if density is self.density:
            return self.points
        variables = {variable.site.serial: variable for variable in self.density.variables}
        sources = [variables.get(variable.site.serial) for variable in density.variables]
        if not sources or density.joint.walk is not self.density.joint.walk or None in sources:
            return None
        points = reparameterize_points(density.centering, self.density, self.points)
        points = np.concatenate([points[:, source.start : source.stop] for source in sources if source], axis=1)
        points = points[np.isfinite(points).all(axis=1)]
        return points if len(points) else None


@dataclass(frozen=True)
class FailureEvidence:
    suspects: tuple[PointSet, ...] = ()
    """Single points near which there may be mass: heavy proposals, tail probes, local optima."""
    chains: tuple[PointSet, ...] = ()
    """Some draws of each chain of an attempt whose chains disagreed, or that missed a region."""
    regions: tuple[tuple[Density, MissedRegion], ...] = ()
    """Those that an attempt was shown to have missed."""
    is_multiscale: bool = False
    """Whether some coordinate has a spike or a plateau."""

    def merge_evidence(self, later: FailureEvidence) -> FailureEvidence:
        return FailureEvidence(
            later.suspects + self.suspects,
            later.chains + self.chains,
            later.regions + self.regions,
            later.is_multiscale or self.is_multiscale,
        )

    @property
    def needs_coordinate_jumps(self) -> bool:
        return self.is_multiscale or any(
            missed.region.is_isolated or missed.mass > _MAX_TAIL_MASS for _, missed in self.regions
        )

    def get_region_samples(self, density: Density) -> list[NumpyArray]:
        """Return the draws from each of `regions`, as points of `density`."""
        return _convert_all([PointSet(source, missed.points) for source, missed in self.regions], density)

    def get_chain_samples(self, density: Density) -> list[NumpyArray]:
        return _convert_all(self.chains, density)

    def get_suspect_points(self, density: Density) -> NumpyArray:
        """Return `suspects`, and one point of each of `regions` and `chains`, as points of `density`."""
        samples = [*self.get_region_samples(density), *self.get_chain_samples(density)]
        groups = [*_convert_all(self.suspects, density), *(sample[-1:] for sample in samples)]
        return np.concatenate([np.zeros((0, density.size)), *groups])


def _convert_all(point_sets: list[PointSet] | tuple[PointSet, ...], density: Density) -> list[NumpyArray]:
    return [points for point_set in point_sets if (points := point_set.convert_points(density)) is not None]
