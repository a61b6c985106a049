"""Finds addresses that occur more than once in one execution."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from datetime import date
from enum import Enum
from numbers import Number

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.sites import Address, format_address, validate_address
from ..addresses import compute_addresses, get_active_iterations, has_known_address
from ..expressions import algebra
from ..expressions.evaluator import evaluate_data
from ..expressions.nodes import Axis, Expr, Index, count_elements, find_latents, traverse_postorder
from ..expressions.tensor import OpaqueValue, Tensor
from ..model_ir import ModelIR, SiteNode, iter_expressions
from ..walker.abstract_values import PhiValue
from .defect import Defect, can_evaluate, format_relative_location, get_opaque_label, is_satisfiable, split_conjuncts

_MAX_ENUMERATED_ADDRESS_COUNT = 10**7
_HASH_MULTIPLIER = 0x5851F42D4C957F2D


def find_duplicate_addresses(walk: ModelIR) -> Iterator[Defect]:
    named_sites = [
        site for site in walk.sites if site.key and site.opaque_caller is None and all(map(_is_comparable, site.key))
    ]
    enumerated_sites = [
        site
        for site in named_sites
        if has_known_address(site)
        and can_evaluate(site.guard)
        and count_elements(site.axes) <= _MAX_ENUMERATED_ADDRESS_COUNT
    ]
    yield from _find_enumerated_duplicates(enumerated_sites)
    if not walk.has_concrete_inputs:
        yield from _find_symbolic_duplicates(
            [site for site in named_sites if _has_deterministic_address(site)], set(enumerated_sites)
        )


def _is_comparable(component: object) -> bool:
    """Return whether the address `component` is a constant, an expression, or a selection among constants."""
    options = (
        component.options
        if isinstance(component, PhiValue)
        else []
        if isinstance(component, Tensor | OpaqueValue)
        else [component]
    )
    return all(issubclass(kind, str | Number | None | date | Enum) for kind in set(map(type, options)))


def _build_defect(site: SiteNode, earlier: SiteNode, address: str) -> Defect:
    message = f"the address `{address}` is reached more than once in one execution"
    if earlier.location != site.location:
        return Defect(
            site,
            message,
            "give each site a unique name",
            f"it is first reached {format_relative_location(earlier, site)}",
        )
    if site.loops:
        loop = site.loops[-1]
        return Defect(site, message, "include every loop variable in the name", f"it is inside `{loop.header}`")
    return Defect(site, message, "use a different name in each call of this function")


def _find_enumerated_duplicates(sites: Sequence[SiteNode]) -> Iterator[Defect]:
    """Find duplicates among `sites`, whose addresses the data determine.

    There may be millions of addresses, so only those with a repeated hash are materialized.
    """
    rows = {site: get_active_iterations(site) for site in sites}
    hashes = {site: _hash_addresses(site)[active_rows] for site, active_rows in rows.items()}
    sorted_hashes = np.sort(np.concatenate([np.zeros(0, np.int64), *hashes.values()]))
    if not len(repeated_hashes := sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]):
        return
    first_sites: dict[Address, SiteNode] = {}
    for site, groups in compute_addresses(
        {site: active_rows[np.isin(hashes[site], repeated_hashes)] for site, active_rows in rows.items()}
    ).items():
        for address in (address for group in groups for address in group.list_addresses()):
            if address in first_sites:
                yield _build_defect(site, first_sites[address], format_address(address))
                break
            first_sites[address] = site


def _hash_addresses(site: SiteNode) -> NumpyArray:
    """Return the hash of the address of `site` in each iteration."""

    def hash_component(component: object) -> int:
        return -1 if isinstance(component, int) and component == -1 else hash(component)  # hash(-1) is -2.

    combined_hashes = np.zeros(int(count_elements(site.axes)), np.int64)
    for component in site.key or ():
        if isinstance(component, PhiValue):
            component_hashes = np.array([*map(hash_component, component.options)], np.int64)[
                evaluate_data(component.position, site.axes).astype(np.int64)
            ]
        else:
            component_hashes = (
                evaluate_data(component.body, site.axes).astype(np.int64)
                if isinstance(component, Tensor)
                else hash_component(component)
            )
        combined_hashes = combined_hashes * _HASH_MULTIPLIER + np.reshape(component_hashes, -1)
    return combined_hashes


def _has_deterministic_address(site: SiteNode) -> bool:
    """Return whether equal expressions imply equal addresses for `site`. An opaque call may be nondeterministic."""
    nodes = traverse_postorder(site.address_parts, predicate=lambda node: node.is_opaque)
    is_deterministic = not any(get_opaque_label(node) == "…" for node in nodes)
    is_reachable = not can_evaluate(site.guard) or is_satisfiable(site.guard)
    return (
        is_deterministic
        and is_reachable
        and not any(component.depends_on_latent or component.free_loop_states for component in site.address_parts)
    )


def _find_symbolic_duplicates(sites: Sequence[SiteNode], enumerated_sites: set[SiteNode]) -> Iterator[Defect]:
    sites_by_key: defaultdict[Hashable, list[tuple[SiteNode, set[Expr]]]] = defaultdict(list)
    for site in sites:
        assert site.key is not None
        key = tuple(
            tuple(_canonicalize_loop_axes(expression, site) for expression in iter_expressions(component))
            or repr(component)
            for component in site.key
        )
        conditions = split_conjuncts(_canonicalize_loop_axes(site.guard, site))
        # Unknown guards may be mutually exclusive, unless the conditions of one are a subset of the other's.
        earlier = [
            other
            for other, other_conditions in sites_by_key[site.name, key]
            if (other_conditions <= conditions or conditions <= other_conditions)
            and not {site, other} <= enumerated_sites
        ]
        if site not in enumerated_sites and _has_loop_invariant_address(site):
            earlier.append(site)
        if earlier:
            yield _build_defect(
                site, earlier[0], site.name if site.address_parts else format_address(validate_address(site.key))
            )
        sites_by_key[site.name, key].append((site, conditions))


def _canonicalize_loop_axes(node: Expr, site: SiteNode) -> Expr:
    """Return `node` over canonical loop axes, so that one expression compares equal in two different loops."""
    canonical_axes = [Axis.get_shared("n", axis.size, ("loop", depth)) for depth, axis in enumerate(site.axes)]
    return algebra.substitute_axes(node, dict(zip(site.axes, map(Index, canonical_axes), strict=True)))


def _has_loop_invariant_address(site: SiteNode) -> bool:
    source_loop_axes = {axis for iteration in site.iterations for axis in iteration.axes}
    # A loop whose exit condition depends only on the site's value can run more than once.
    conditions = [
        condition for condition in split_conjuncts(site.guard) if find_latents(condition) != [site.latent_variable]
    ]
    # Directly under `while t < n`, the two conjuncts are that condition and the flag that the loop is still active.
    if (
        len(site.loops) == 1
        and re.fullmatch(r"while [^<>]*[<>][^<>]*", site.loops[0].header)
        and len(split_conjuncts(site.guard)) == 2
    ):
        conditions = []
    used_axes = {axis for component in (*site.address_parts, *conditions) for axis in component.axes}
    return any(count_elements([axis]) > 1 for axis in source_loop_axes - used_axes)
