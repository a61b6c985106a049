"""The addresses of a site statement over the iterations of its loops."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime.array_types import NumpyArray
from ..runtime.draws import SiteDraws, build_index_table
from ..runtime.sites import Address
from .expressions.evaluator import evaluate_data
from .expressions.tensor import OpaqueValue, Tensor
from .model_ir import SiteNode
from .walker.abstract_values import PhiValue


class AddressGroup(NamedTuple):
    """The addresses `(name, *indices[i])`, each visited in the iteration whose flat index is `iterations[i]`."""

    name: str
    indices: NumpyArray
    iterations: NumpyArray

    def list_addresses(self) -> list[Address]:
        return SiteDraws(self.name, self.indices, None).get_addresses()


def has_known_address(site: SiteNode) -> bool:
    return all(component.is_data for component in site.address_parts) and all(
        axis.size is not None for axis in site.axes
    )


def get_active_iterations(site: SiteNode) -> NumpyArray:
    """The flat indices of the iterations in which an execution may visit `site`."""
    shape = tuple(map(len, site.axes))
    return np.flatnonzero(evaluate_data(site.guard, site.axes) if site.guard.is_data else np.ones(shape, bool))


def compute_addresses(iterations: dict[SiteNode, NumpyArray]) -> dict[SiteNode, list[AddressGroup]]:
    """The addresses of each site in its `iterations`, with several groups where the name varies, as in an f-string."""
    counts = _compute_visit_counts([site for site in iterations if site.key is None], iterations)
    address_groups: dict[SiteNode, list[AddressGroup]] = {}
    for site, site_iterations in iterations.items():
        name, *components = (site.name, counts[site]) if site.key is None else site.key
        columns = (
            components
            if site.key is None
            else [_evaluate_key_component(component, site, site_iterations) for component in components]
        )
        if all(column.dtype.kind == "i" for column in columns) or not len(site_iterations):
            indices = np.stack(columns, axis=1) if columns else np.zeros((len(site_iterations), 0), np.int64)
        else:
            indices = build_index_table(list(zip(*(column.tolist() for column in columns), strict=True)))
        groups: defaultdict[str, list[int]] = defaultdict(list)
        for index, varying_name in enumerate(
            [] if isinstance(name, str) else _evaluate_key_component(name, site, site_iterations)
        ):
            groups[str(varying_name)].append(index)
        varying_groups = [
            AddressGroup(varying_name, indices[group_indices], site_iterations[group_indices])
            for varying_name, group_indices in groups.items()
        ]
        address_groups[site] = varying_groups or (
            [AddressGroup(name, indices, site_iterations)] if len(site_iterations) else []
        )
    return address_groups


def _evaluate_key_component(component: object, site: SiteNode, iterations: NumpyArray) -> NumpyArray:
    if isinstance(component, PhiValue):
        option_indices = evaluate_data(component.position, site.axes).reshape(-1)[iterations]
        values: NumpyArray = build_index_table([(option,) for option in component.options])[option_indices, 0]
    elif isinstance(component, Tensor | OpaqueValue):
        values = evaluate_data(component.body, site.axes).reshape(-1)[iterations]
    else:
        values = build_index_table([(component,)])[np.zeros(len(iterations), int), 0]
    return values


def get_execution_order_key(site: SiteNode, indices: Sequence[int]) -> tuple[int, ...]:
    """A key that sorts site visits in execution order. An axis is created when its loop starts, so its serial orders
    the loop.
    """
    return (
        *(
            key_component
            for axis, position in zip(site.axes, indices, strict=True)
            for key_component in (axis.serial, position)
        ),
        site.serial,
    )


def unravel_iterations(site: SiteNode, iterations: NumpyArray) -> list[tuple[int, ...]]:
    if not site.axes:
        return [()] * len(iterations)
    return list(
        zip(*(column.tolist() for column in np.unravel_index(iterations, tuple(map(len, site.axes)))), strict=True)
    )


def _compute_visit_counts(
    sites: Sequence[SiteNode], iterations: dict[SiteNode, NumpyArray]
) -> dict[SiteNode, NumpyArray]:
    """The index of each visit to `sites`, which are unnamed. Those on one line share a counter."""
    counts = {site: np.zeros(len(iterations[site]), np.int64) for site in sites}
    for name in {site.name for site in sites}:
        same_name_sites = [site for site in sites if site.name == name]
        visits = [
            (get_execution_order_key(site, indices), site_index, row)
            for site_index, site in enumerate(same_name_sites)
            for row, indices in enumerate(unravel_iterations(site, iterations[site]))
        ]
        for count, (_, site_index, row) in enumerate(sorted(visits)):
            counts[same_name_sites[site_index]][row] = count
    return counts
