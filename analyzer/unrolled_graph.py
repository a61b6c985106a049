"""Site graphs with one site per iteration of the unrolled loops.

They are derived from the symbolic IR. Addresses are evaluated along the loop axes, and a site's reads are found on
demand by traversing its expressions with the loop variables bound.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np

from ..runtime import linalg
from ..runtime import operations as op
from ..runtime.array_types import NumpyArray
from ..runtime.sites import Address, get_site_name
from .addresses import (
    AddressGroup,
    compute_addresses,
    get_active_iterations,
    get_execution_order_key,
    has_known_address,
    unravel_iterations,
)
from .expressions import algebra
from .expressions.evaluator import evaluate_data, sort_axes
from .expressions.nodes import (
    Array,
    Axis,
    Expr,
    Gather,
    Latent,
    LoopState,
    MaterializedArray,
    Reduce,
    Scan,
    ScanOutput,
    count_elements,
)
from .graph import NamedSequence, Site, SiteGraph, get_source_key
from .model_ir import Loop, ModelIR, SiteNode

_AxisBindings = tuple[tuple[Axis, int], ...]
"""Pairs of an axis and the index that it is bound to."""


class UnrolledSite(Site):
    def __init__(
        self, graph: UnrolledGraph, source_site: Site, node: SiteNode, address: Address, bindings: _AxisBindings
    ) -> None:
        self._graph = graph
        self.nodes = (node,)
        self.kind = source_site.kind
        self.location = source_site.location
        self._unrolled_graph = graph
        self._bindings = bindings
        self.name = get_site_name(address)
        self.address = address
        self.key = address

    @cached_property
    def iterations(self) -> tuple[int, ...]:  # type: ignore[override]
        site = self.nodes[0]
        pairs = zip(site.loops, site.iterations, strict=True)
        return tuple(
            cast(int, self._specialize_expression(iteration).detail)
            for loop, iteration in pairs
            if self._unrolled_graph.is_unrolled(loop)
        )

    def _specialize_expression(self, body: Expr) -> Expr:
        return algebra.substitute_axes(
            body, {axis: algebra.as_expression(position) for axis, position in self._bindings}
        )

    def _find_read_addresses(self, node: SiteNode, expressions: Sequence[Expr]) -> frozenset[Address]:
        return self._unrolled_graph.find_read_addresses(expressions, self._bindings)


class _SymbolicSite(Site):
    """A site that stays symbolic in an unrolled graph."""

    _graph: UnrolledGraph

    def _find_read_addresses(self, node: SiteNode, expressions: Sequence[Expr]) -> frozenset[Address]:
        return self._graph.find_read_addresses(expressions, ())


class UnrolledGraph(SiteGraph):
    def __init__(self, model_ir: ModelIR, *, unroll_plates: bool, max_site_count: float) -> None:
        """Unroll loops in source order, while the number of unrolled sites is at most `max_site_count`."""
        super().__init__(model_ir)
        self._unrolled_loops: set[Loop] = set()
        for loop in self.loops:
            loop_sites = [site for site in model_ir.sites if loop in map(self.get_merged_loop, site.loops)]
            is_known = all(has_known_address(site) and (unroll_plates or site.guard.is_data) for site in loop_sites)
            if loop_sites and is_known and (unroll_plates or loop.kind == "sequential"):
                self._unrolled_loops.add(loop)
                if (
                    sum(
                        count_elements(self._get_unrolled_axes(site))
                        for site in model_ir.sites
                        if self._get_unrolled_axes(site)
                    )
                    > max_site_count
                ):
                    self._unrolled_loops.remove(loop)
        self.is_complete = all(self.is_unrolled(loop) for site in model_ir.sites for loop in site.loops)
        self._value_cache: dict[Expr, NumpyArray] = {}

    def is_unrolled(self, loop: Loop) -> bool:
        return self.get_merged_loop(loop) in self._unrolled_loops

    def _get_unrolled_axes(self, site: SiteNode) -> list[Axis]:
        pairs = zip(site.loops, site.iterations, strict=True)
        unrolled_axes = {axis for loop, iteration in pairs if self.is_unrolled(loop) for axis in iteration.axes}
        return [axis for axis in site.axes if axis in unrolled_axes]

    @cached_property
    def sites(self) -> NamedSequence[Site]:
        """The sites in execution order."""
        source_sites = {get_source_key(site.nodes[0]): site for site in self.source_sites}
        self._latent_addresses: dict[Expr | None, tuple[list[int], dict[tuple[int, ...], Address]]] = {}
        keyed_sites: list[tuple[tuple[int, ...], Site]] = []
        unrolled_nodes = [site for site in self.model_ir.sites if has_known_address(site) and self._is_split(site)]
        active_iterations = {
            site: get_active_iterations(site)
            for site in unrolled_nodes
            if len(self._get_unrolled_axes(site)) == len(site.axes)
        }
        addresses = compute_addresses(active_iterations)
        for site in unrolled_nodes:
            source_site = source_sites[get_source_key(site)]
            axes = self._get_unrolled_axes(site)
            keys = dict(
                self._iter_addresses(site, addresses[site])
                if site in active_iterations
                else self._iter_partial_addresses(site, source_site, axes)
            )
            self._latent_addresses[site.latent_variable] = [site.axes.index(axis) for axis in axes], keys
            for indices, address in keys.items():
                bindings = tuple(zip(axes, indices, strict=True))
                order_key = get_execution_order_key(
                    site, indices if site in active_iterations else [dict(bindings).get(axis, 0) for axis in site.axes]
                )
                keyed_sites.append((order_key, UnrolledSite(self, source_site, site, address, bindings)))
        for source_site in source_sites.values():
            if symbolic_nodes := [
                site for site in source_site.nodes if site not in active_iterations and site not in unrolled_nodes
            ]:
                keyed_sites.append(
                    (
                        get_execution_order_key(symbolic_nodes[0], [0] * len(symbolic_nodes[0].axes)),
                        _SymbolicSite(self, symbolic_nodes),
                    )
                )
        return NamedSequence((site for _, site in sorted(keyed_sites, key=lambda pair: pair[0])), "site")

    def _is_split(self, site: SiteNode) -> bool:
        return any(map(self.is_unrolled, site.loops)) or (not site.loops and site.key is not None and len(site.key) > 1)

    @staticmethod
    def _iter_addresses(site: SiteNode, groups: Iterable[AddressGroup]) -> Iterator[tuple[tuple[int, ...], Address]]:
        for group in groups:
            yield from zip(unravel_iterations(site, group.iterations), group.list_addresses(), strict=True)

    def _iter_partial_addresses(
        self, site: SiteNode, source_site: Site, axes: Sequence[Axis]
    ) -> Iterator[tuple[tuple[int, ...], Address]]:
        """Yield the indices along `axes` and the address, in which a plate's components remain source text."""
        for indices in itertools.product(*(range(len(axis)) for axis in axes)):
            bindings = {axis: algebra.as_expression(position) for axis, position in zip(axes, indices, strict=True)}
            if algebra.substitute_axes(site.guard, bindings) is algebra.FALSE:
                continue
            components = [
                algebra.substitute_axes(component.body, bindings) if hasattr(component, "body") else None
                for component in (site.key or ())[1:]
            ]
            component_values = [
                text if component is None or component.axes else evaluate_data(component).item()
                for component, text in zip(components, source_site.address[1:], strict=False)
            ]
            yield (
                indices,
                (
                    site.name,
                    *(
                        component_values
                        if any(component is not None and not component.axes for component in components)
                        else (*component_values, *indices)
                    ),
                ),
            )

    def find_read_addresses(self, roots: Sequence[Expr], bindings: _AxisBindings) -> frozenset[Address]:
        """The latents that `roots` read under `bindings`, excluding branches that the data rule out."""
        self.sites  # noqa: B018
        keys: set[Address] = set()
        visited: set[tuple[Expr, _AxisBindings]] = set()
        pending: list[tuple[Expr, _AxisBindings, Mapping[LoopState, Scan]]] = [(root, bindings, {}) for root in roots]
        while pending:
            node, node_bindings, scans = pending.pop()
            node_bindings = tuple(pair for pair in node_bindings if pair[0] in node.axes)
            if not (node.depends_on_latent or node.free_loop_states) or (node, node_bindings) in visited:
                continue
            visited.add((node, node_bindings))
            successors: Iterable[Expr] = node.args
            if (
                algebra.is_apply(node, op.where)
                and (conditions := self._evaluate_node(node.args[0], node_bindings)) is not None
            ):
                successors = [
                    branch
                    for branch, is_taken in zip(node.args[1:], (conditions.any(), not conditions.all()), strict=True)
                    if is_taken
                ]
            elif isinstance(node, Gather):
                successors = node.indices
                array = node.array
                scans = {**scans, **_get_scan_states(node.array)}
                if isinstance(array, Latent):
                    dimensions, addresses = self._latent_addresses.get(array, ([], {(): array.name}))
                    index_tuples = self._enumerate_indices(
                        [node.indices[dimension] for dimension in dimensions], node_bindings
                    )
                    keys.update(
                        addresses.values()
                        if index_tuples is None
                        else (addresses[index_tuple] for index_tuple in index_tuples if index_tuple in addresses)
                    )
                else:
                    pending += [
                        (body, inner_bindings, scans)
                        for body, inner_bindings in self._iter_element_expressions(
                            array, node.indices, node_bindings, scans
                        )
                    ]
            elif isinstance(node, Reduce | MaterializedArray):
                node_bindings = tuple(
                    pair
                    for pair in node_bindings
                    if pair[0] not in (node.detail[1] if isinstance(node, Reduce) else node.detail)
                )
            pending += [(arg, node_bindings, scans) for arg in successors]
        return frozenset(keys)

    def _iter_element_expressions(
        self, array: Array, indices: Sequence[Expr], bindings: _AxisBindings, scans: Mapping[LoopState, Scan]
    ) -> Iterator[tuple[Expr, _AxisBindings]]:
        state = array.detail if isinstance(array, ScanOutput) else array
        if (
            array.detail is linalg.cumsum
            and isinstance(array.args[0], MaterializedArray)
            and (end_indices := self._enumerate_indices(indices, bindings))
        ):
            (axis,) = array.args[0].detail
            (term,) = array.args[0].args
            outer_bindings = tuple(pair for pair in bindings if pair[0] is not axis)
            yield from ((term, (*outer_bindings, (axis, position))) for position in range(max(end_indices)[0] + 1))
            return
        if isinstance(array, MaterializedArray):
            axes = array.detail
            bodies = list(array.args)
        elif isinstance(state, LoopState) and state in scans:
            axes = (scans[state].axis,)
            bodies = [write.args[0] for target, write in scans[state].step_writes if target is state]
        else:
            axes = ()
            bodies = [array]
        outer_bindings = tuple(pair for pair in bindings if pair[0] not in axes)
        index_tuples = self._enumerate_indices(indices[: len(axes)], bindings)
        for index_tuple in [()] if index_tuples is None or len(index_tuples) > 10**4 else index_tuples:
            yield from ((body, outer_bindings + tuple(zip(axes, index_tuple, strict=False))) for body in bodies)

    def _evaluate_node(self, node: Expr, bindings: _AxisBindings) -> NumpyArray | None:
        """The values of `node` along the axes not in `bindings`, or None unless the data determine them."""
        if not node.is_data or count_elements(node.axes) > 10**7:
            return None
        if node not in self._value_cache:
            self._value_cache[node] = evaluate_data(node, sort_axes(node.axes))
        positions = dict(bindings)
        return self._value_cache[node][tuple(positions.get(axis, slice(None)) for axis in sort_axes(node.axes))]

    def _enumerate_indices(self, indices: Sequence[Expr], bindings: _AxisBindings) -> list[tuple[int, ...]] | None:
        columns = [column for index in indices if (column := self._evaluate_node(index, bindings)) is not None]
        if len(columns) < len(indices):
            return None
        return list(
            itertools.product(*(np.unique(column).tolist() if column.ndim else [int(column)] for column in columns))
        )


def _get_scan_states(array: Array) -> dict[LoopState, Scan]:
    return dict.fromkeys(array.args[0].states, array.args[0]) if isinstance(array, ScanOutput) else {}  # type: ignore[attr-defined,arg-type]
