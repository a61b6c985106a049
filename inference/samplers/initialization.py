"""Starting points: some near zero, and some drawn approximately from the prior, since the posterior may be distant."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...analyzer.expressions.nodes import find_latents
from ...analyzer.expressions.tensor import Tensor
from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution, MixtureSameFamily
from ...runtime.errors import Error
from ...runtime.supports import real
from ..density.density import Density, DensityVariable
from ..density.draw_reconstruction import DrawReconstructor
from ..density.target import Target
from ..parallel.thread_pool import ThreadPool
from ..rewrites.noncentering import to_noncentered

_RADII = (2.0, 0.1, 1.0, 5.0, 2.0, 15.0, 2.0, 1000.0)
_MAX_DRAWN_SITE_COUNT = 60
_MAX_RANKED_DIMENSION = 50
_REPAIR_ROUND_COUNT = 80
_PRIOR_POINT_COUNT = 128
_MIXTURE_PRIOR_POINT_COUNT = 2048
_PRIOR_ELEMENT_COUNT = 100_000
_MAX_BOUNDED_COORDINATE = 12.0
"""Vague priors put mass at e⁻¹⁰⁰⁰, from where no search comes back."""


def find_starting_points(
    target: Target, count: int, rng: np.random.Generator, workers: ThreadPool
) -> tuple[NumpyArray, NumpyArray]:
    """Return `count` points with a finite density and gradient, or none; and the first point that was tried."""
    finite_points: list[NumpyArray] = []
    first_points: list[NumpyArray] = []
    for radius in _RADII:
        # Values near zero would soon pull all chains to the discrete values that suit them.
        near_zero_fraction = 0.5 if not target.density.discrete_updates or len(first_points) % 2 else 0.0
        points = draw_initial_points(
            target.density, count * (8 if first_points else 1), rng, radius, near_zero_fraction
        )
        points = _repair_discrete_values(target, points, rng, workers) if target.density.discrete_updates else points
        first_points.append(points[0])
        finite_points += list(points[np.isfinite(target.compute_gradients(points, workers)[0])])
        if 2 * len(finite_points) >= count:
            break
    return np.resize(finite_points, (count if finite_points else 0, target.size)), first_points[0]


def draw_initial_points(
    density: Density, count: int, rng: np.random.Generator, radius: float = _RADII[0], near_zero_fraction: float = 0.5
) -> NumpyArray:
    """Draw `count` points: `near_zero_fraction` of them within `radius` of zero, and the rest from the prior."""
    points = rng.uniform(-radius, radius, (count, density.size))
    first = int(near_zero_fraction * count)
    points[first:] = _draw_from_prior(density, points[first:], rng)
    return points


def draw_prior_points(density: Density, rng: np.random.Generator) -> NumpyArray:
    """Return approximate draws from the prior: for a mixture, enough to show a spike, unless the dimension is large."""
    sites = [variable.site for variable in density.variables]
    has_mixture = any(isinstance(site.dist, MixtureSameFamily) for site in sites) or any(
        leaf.kind == "int" for site in sites for leaf in find_latents(*site.inputs)
    )
    max_count = _MIXTURE_PRIOR_POINT_COUNT if has_mixture else _PRIOR_POINT_COUNT
    return draw_initial_points(
        density, int(np.clip(_PRIOR_ELEMENT_COUNT // density.size, 16, max_count)), rng, near_zero_fraction=0.0
    )


def _draw_from_prior(density: Density, points: NumpyArray, rng: np.random.Generator) -> NumpyArray:
    """Draw each site of `points` given the current values of the others. A chain of sites is drawn in one step."""
    for variable in sorted(density.variables, key=lambda variable: variable.site.serial)[:_MAX_DRAWN_SITE_COUNT]:
        site = variable.site
        assert isinstance(site.dist, Distribution) and isinstance(site.value, Tensor)
        batch = site.value.shape[: site.value.ndim - len(site.dist.event_shape)]
        try:
            distribution = density.evaluate_distribution(variable, points, rng)
            _write_site_values(
                points,
                variable,
                distribution,
                distribution.draw_samples(rng, (len(points), *map(len, site.axes), *batch)),
                _MAX_BOUNDED_COORDINATE,
            )
        except Error, ValueError, OverflowError:
            # This prior cannot be drawn from, and gives no scale, so the points span many scales.
            coordinates = points[:, variable.start : variable.stop]
            pairs = (
                np.geomspace(2, 1000 if has_real_support(variable) else 5, len(points) // 2)[:, None]
                * coordinates[: len(points) // 2]
            )
            coordinates[: 2 * len(pairs)] = np.concatenate([pairs, -pairs])
    return points


def _write_site_values(
    points: NumpyArray, variable: DensityVariable, distribution: Distribution, values: NumpyArray, limit: float = np.inf
) -> None:
    unconstrained = values if distribution.support.is_discrete else distribution.support.unconstrain(values)
    unconstrained = (
        unconstrained
        if distribution.support is real or distribution.support.is_discrete
        else np.clip(unconstrained, -limit, limit)
    )
    if variable.centering is not None:
        unconstrained = to_noncentered(distribution, unconstrained, variable.centering)[0]
    coordinates = points[:, variable.start : variable.stop]
    unconstrained = np.broadcast_to(unconstrained, (len(points), *variable.presence_mask.shape))[
        :, variable.presence_mask
    ].reshape(coordinates.shape)
    np.copyto(coordinates, unconstrained, where=np.isfinite(unconstrained))


def _repair_discrete_values(
    target: Target, points: NumpyArray, rng: np.random.Generator, workers: ThreadPool
) -> NumpyArray:
    """Redraw each discrete coordinate of `points` whose Markov blanket has density zero, from a growing range."""
    assert target.density.discrete_updates is not None
    first = target.density.continuous_size
    low = target.density.discrete_updates.low
    high = target.density.discrete_updates.high
    counts = points[:, first:]
    counts[:] = np.clip(np.rint(counts), low, high)
    for radius in np.geomspace(2, 1e5, _REPAIR_ROUND_COUNT):
        if not (is_invalid := ~np.isfinite(target.compute_raw_gradients(points, workers)[1][:, first:])).any():
            break
        center = np.clip(0, low, high)
        candidates = rng.uniform(np.maximum(low, center - radius), np.minimum(high, center + radius) + 1, counts.shape)
        np.copyto(counts, np.floor(candidates), where=is_invalid & (rng.random(counts.shape) < 0.7))
    return points


def select_distant_points(points: NumpyArray, count: int) -> NumpyArray:
    """Select `count` distant rows of `points` greedily. Distances are between ranks, so no outlier dominates."""
    ranks: NumpyArray = np.stack(
        [np.unique(column, return_inverse=True)[1] for column in points.T[-_MAX_RANKED_DIMENSION:]], axis=1
    )
    ranks = ranks / np.maximum(ranks.max(axis=0), 1)
    indices = [len(points) - 1]
    while len(indices) < count:
        indices.append(int(np.abs(ranks[:, None] - ranks[indices]).sum(axis=2).min(axis=1).argmax()))
    return points[indices]


def set_site_values(
    recording: DrawReconstructor, points: NumpyArray, values_by_address: Mapping[Any, Any]
) -> NumpyArray:
    """`points`, moved so that the sites whose addresses are in `values_by_address` have those values.

    A value may have a first axis with an entry for each point.
    """
    density = recording.density
    points = points.copy()
    sites = {site.serial: site for site in recording.sites}
    for variable in density.variables:
        site = sites[variable.site.serial]
        assert isinstance(site.dist, Distribution) and isinstance(site.value, Tensor)
        values = np.full((len(points), int(np.prod([len(axis) for axis in site.axes])), *site.value.shape), np.nan)
        for address, row in recording.iter_addresses(site):
            values[:, row] = values_by_address.get(address, np.nan)
        distribution = density.evaluate_distribution(variable, points)
        _write_site_values(
            points, variable, distribution, values.reshape(len(points), *map(len, site.axes), *site.value.shape)
        )
    return points


def has_real_support(variable: DensityVariable) -> bool:
    return str(variable.site.support) == str(real)
