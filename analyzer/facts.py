"""Structural properties of a model, derived from its site graph."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ..runtime.distributions import Distribution
from ..runtime.errors import Error
from ..runtime.sites import Address
from ..runtime.supports import CountVectors, Integers, Support
from .conjugacy import Conjugacy, find_conjugacies
from .expressions.algebra import is_const
from .expressions.tensor import Tensor, UnsupportedError, get_expression
from .graph import SiteGraph, as_networkx
from .model_ir import SiteNode, UnsupportedConstruct


@dataclass(frozen=True)
class Plate:
    """Sites that are conditionally independent along one index: a loop, or an axis of a vectorized site."""

    label: str
    size: int | None
    sites: tuple[str, ...]
    line: int


class Facts:
    """Each property is computed on first access. Sites have their source names, even in an unrolled graph."""

    def __init__(self, graph: SiteGraph) -> None:
        self._graph = graph
        self._sites = graph.source_sites
        self.unknown: tuple[UnsupportedConstruct, ...] = graph.unknown

    @cached_property
    def supports(self) -> Mapping[str, Support | None]:
        """The support of each latent or observed site, or None where its distribution is unknown."""
        return {site.name: site.support for site in self._sites if site.kind in ("latent", "observed")}

    @cached_property
    def finite(self) -> tuple[str, ...]:
        """The latents that have finitely many values."""
        latents = [site for site in self._graph.model_ir.sites if site.kind == "latent"]
        infinite_names = {site.name for site in latents if not is_finite_support(site.support)}
        return tuple(dict.fromkeys(site.name for site in latents if site.name not in infinite_names))

    @cached_property
    def plates(self) -> tuple[Plate, ...]:
        loops = [loop for loop in self._graph.loops if loop.sites and loop.kind == "plate"]
        plates = [Plate(", ".join(loop.bindings), loop.count, tuple(loop.sites), loop.line) for loop in loops]
        for site in self._sites:
            sizes = get_independent_axis_sizes(site.nodes[-1])
            plates += [
                Plate(f"axis {axis_index} of {site.name}", size, (site.name,), site.line)
                for axis_index, size in enumerate(sizes)
            ]
        return tuple(sorted(plates, key=lambda plate: plate.line))

    @cached_property
    def conjugate(self) -> tuple[Conjugacy, ...]:
        return tuple(find_conjugacies(self._graph.model_ir))

    @cached_property
    def escapes(self) -> Mapping[str, tuple[UnsupportedConstruct, ...]]:
        return {site.name: site.escapes for site in self._sites if site.escapes}

    @cached_property
    def blankets(self) -> Mapping[str, frozenset[Address]]:
        """The Markov blanket of each latent: parents, children and co-parents. Unsupported code counts as a child."""
        graph = as_networkx(site for site in self._sites if site.kind != "deterministic")
        escaped_groups = [unknown.reached_by for unknown in self.unknown]

        def find_blanket(name: str) -> frozenset[Address]:
            children = set(graph.successors(name))
            co_parents = [
                *(graph.predecessors(child) for child in children),
                *(names for names in escaped_groups if name in names),
            ]
            return frozenset(graph.predecessors(name)).union(children, *co_parents) - {name}

        return {site.name: find_blanket(site.name) for site in self._sites if site.kind == "latent"}

    def __repr__(self) -> str:
        return f"<facts of {self._graph.model}>"


def is_finite_support(support: Support | None) -> bool:
    if isinstance(support, Integers):
        return not any(
            is_const(get_expression(endpoint), sign * math.inf)
            for endpoint, sign in ((support.low, -1), (support.high, 1))
        )
    return isinstance(support, CountVectors)


def get_independent_axis_sizes(site: SiteNode) -> tuple[int | None, ...]:
    """The sizes of the batch axes of a vectorized `site`, excluding an ordered axis."""
    if not isinstance(site.dist, Distribution) or site.support is None:
        return ()
    if not isinstance(site.value, Tensor):
        return (None,) if site.size is not None else ()
    try:
        batch_shape = site.dist.get_scored_shape(site.value.shape)
    except AttributeError, Error, UnsupportedError:  # a parameter's shape is not known
        return ()
    return batch_shape[: len(batch_shape) - max(site.support.event_ndim - len(site.dist.event_shape), 0)]
