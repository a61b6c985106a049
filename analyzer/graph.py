"""The public view of the site graph."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from ..runtime.distributions import Distribution
from ..runtime.errors import Location, UnknownSiteError
from ..runtime.operations import Shape
from ..runtime.sites import Address, SiteKind, format_address
from ..runtime.supports import Support
from .affine_forms import Formula, is_exact_read
from .expressions import algebra
from .expressions.nodes import Expr
from .expressions.tensor import Tensor, get_expression
from .model_ir import Loop, ModelIR, SiteNode, UnsupportedConstruct, get_read_site_names, iter_expressions

if TYPE_CHECKING:
    import networkx


class NamedSequence[Item](Sequence[Item]):
    """A sequence whose items can also be looked up by name."""

    def __init__(self, items: Iterable[Item], item_label: str) -> None:
        self._items = tuple(items)
        self._item_label = item_label

    @cached_property
    def by_name(self) -> Mapping[Hashable, list[Item]]:
        """The items for each name and key."""
        items_by_name: dict[Hashable, list[Item]] = {}
        for item in self._items:
            for key in {item.name, getattr(item, "key", item.name)}:  # type: ignore[attr-defined]
                items_by_name.setdefault(key, []).append(item)
        return items_by_name

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, key: int | Address) -> Item: ...
    @overload
    def __getitem__(self, key: slice) -> Sequence[Item]: ...
    def __getitem__(self, key: int | Address | slice) -> Item | Sequence[Item]:
        """If several items have the name `key`, return the first."""
        if isinstance(key, int | slice):
            return self._items[key]
        if key not in self.by_name:
            names = ", ".join(list(dict.fromkeys(item.name for item in self._items))[:20])  # type: ignore[attr-defined]
            raise UnknownSiteError(
                f"there is no {self._item_label} `{format_address(key)}`; there are {names or 'none'}"
            )
        return self.by_name[key][0]

    def __contains__(self, key: object) -> bool:
        return key in self.by_name if isinstance(key, str | tuple) else key in self._items

    def __repr__(self) -> str:
        return repr(list(self._items))


@dataclass(frozen=True)
class Argument:
    """A parameter of a site's distribution, or its value."""

    name: str
    form: str
    """The source text."""
    reads: frozenset[Address]
    exact: Address | None
    """The site whose unchanged value is the argument, if there is one."""
    expr: Formula


def get_parameters(distribution: object, prefix: str = "") -> dict[str, Any]:
    """The parameters of `distribution`, including those of nested distributions under dotted names, as in `d.loc`."""
    parameters: dict[str, Any] = {}
    for name, value in distribution.arguments.items() if isinstance(distribution, Distribution) else ():
        parameters |= (
            get_parameters(value, f"{prefix}{name}.") if isinstance(value, Distribution) else {prefix + name: value}
        )
    return parameters


def get_argument_expressions(site: SiteNode) -> dict[str, Expr]:
    values = get_parameters(site.dist) if site.dist is not None else {"value": site.value}
    weight = {"weight": site.weight} if site.weight is not None and site.weight.depends_on_latent else {}
    return {name: get_expression(value) for name, value in values.items()} | weight


class Site:
    """A site statement of the source. In a loop it represents one site per iteration."""

    iterations: tuple[int, ...] | None = None
    """In an unrolled graph, the iteration index of each enclosing unrolled loop."""

    def __init__(self, graph: SiteGraph, nodes: Sequence[SiteNode]) -> None:
        self._graph = graph
        self.nodes = tuple(nodes)
        last_node = nodes[-1]
        self.name: str = last_node.name
        self.kind: SiteKind = last_node.kind
        self.location: Location = last_node.location
        self.address: Address = _build_symbolic_address(last_node)
        """Loop variables and other unknown components appear as their source text."""
        self.key: Address = self.name
        """The site's identifier in `reads` and `control`: its name, or its address once unrolled."""

    @property
    def line(self) -> int:
        return self.location.line

    @property
    def dist(self) -> str | None:
        """The name of the site's family, or None if it has no distribution or an unknown one."""
        distribution = self.nodes[-1].dist
        return type(distribution).__name__ if isinstance(distribution, Distribution) else None

    @property
    def family(self) -> str | None:
        """The family's name in the model's library, even if sitegraph has no such family."""
        return self.nodes[-1].source_text.family or self.dist

    @property
    def form(self) -> str:
        """The source text of the distribution, or of the value if the site has no distribution."""
        return self.nodes[-1].source_text.subject

    @property
    def support(self) -> Support | None:
        return self.nodes[-1].support

    @property
    def shape(self) -> Shape | None:
        """The shape of the value in one iteration, or None if that is unknown or varies."""
        shapes = {site.value.shape if isinstance(site.value, Tensor) else None for site in self.nodes}
        return shapes.pop() if len(shapes) == 1 else None

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(map(self._graph.get_merged_loop, self.nodes[-1].loops))

    def _find_read_addresses(self, node: SiteNode, expressions: Sequence[Expr]) -> frozenset[Address]:
        return get_read_site_names(*expressions)

    def _collect_addresses(self, get_expressions: Any) -> frozenset[Address]:
        return frozenset().union(*(self._find_read_addresses(site, get_expressions(site)) for site in self.nodes))

    @cached_property
    def reads(self) -> frozenset[Address]:
        """The sites that this site's arguments depend on."""
        return self._collect_addresses(lambda site: site.inputs)

    @cached_property
    def control(self) -> frozenset[Address]:
        """The sites that determine whether this site is executed."""
        return self._collect_addresses(lambda site: [site.guard])

    @cached_property
    def escapes(self) -> tuple[UnsupportedConstruct, ...]:
        """The unsupported constructs that the site's value reaches."""
        return tuple(unknown for unknown in self._graph.unknown if self.nodes[0].name in unknown.reached_by)

    @cached_property
    def args(self) -> NamedSequence[Argument]:
        last_node = self.nodes[-1]
        arguments = []
        for name, body in get_argument_expressions(last_node).items():
            reads = self._collect_addresses(
                lambda site, name=name: [get_argument_expressions(site).get(name, algebra.ZERO)]
            )
            expr = Formula(
                self._specialize_expression(body),
                self._graph.model_ir.data_names,
                lambda expression: self._find_read_addresses(last_node, [expression]),
            )
            bodies = [
                self._specialize_expression(get_argument_expressions(site).get(name, algebra.ZERO))
                for site in self.nodes
            ]
            exact = next(iter(reads)) if len(reads) == 1 and all(map(is_exact_read, bodies)) else None
            form = (
                last_node.source_text.subject
                if last_node.dist is None
                else last_node.source_text.arguments.get(name, str(expr))
            )
            arguments.append(Argument(name, form, reads, exact, expr))
        return NamedSequence(arguments, "argument")

    def _specialize_expression(self, body: Expr) -> Expr:
        return body

    def __repr__(self) -> str:
        return f"<{self.kind} site {format_address(self.address)}, line {self.line}>"


def _build_symbolic_address(site: SiteNode) -> Address:
    if site.key is None or len(site.key) == 1:
        return site.name
    texts = (
        site.source_text.address
        if len(site.source_text.address) == len(site.key)
        else [repr(component) for component in site.key]
    )
    is_varying = [bool(site.loops) or any(True for _ in iter_expressions(component)) for component in site.key]
    return (
        site.name,
        *(
            text if is_symbolic and text != repr(component) else component
            for component, text, is_symbolic in list(zip(site.key, texts, is_varying, strict=True))[1:]
        ),
    )


def get_source_key(site: SiteNode) -> Hashable:
    """A key that is equal for all nodes of one site statement, as when a loop is analyzed in segments."""
    return (
        site.name,
        site.location,
        _build_symbolic_address(site),
        site.source_text.subject,
        tuple(map(_get_loop_key, site.loops)),
    )


def _get_loop_key(loop: Loop) -> Hashable:
    return loop.location, loop.column


class SiteGraph:
    def __init__(self, model_ir: ModelIR) -> None:
        self.model_ir = model_ir
        self.model = model_ir.model
        self.unknown = model_ir.unknown
        self._loops: dict[Hashable, Loop] = {}
        for loop in model_ir.loops:
            merged = self._loops.setdefault(_get_loop_key(loop), replace(loop, sites=[], carried=[]))
            merged.sites[:] = dict.fromkeys([*merged.sites, *loop.sites])
            merged.carried[:] = dict.fromkeys([*merged.carried, *loop.carried])
            merged.count = None if loop.count is None or merged.count is None else max(loop.count, merged.count)
        self.loops: tuple[Loop, ...] = tuple(self._loops.values())

    def get_merged_loop(self, loop: Loop) -> Loop:
        return self._loops.get(_get_loop_key(loop), loop)

    @cached_property
    def source_sites(self) -> NamedSequence[Site]:
        """One site per site statement, even if this graph is unrolled."""
        groups: dict[Hashable, list[SiteNode]] = {}
        for site in self.model_ir.sites:
            groups.setdefault(get_source_key(site), []).append(site)
        return NamedSequence((Site(self, group) for group in groups.values()), "site")

    @cached_property
    def sites(self) -> NamedSequence[Site]:
        """The sites in source order, which can also be looked up by name."""
        return self.source_sites

    @cached_property
    def networkx(self) -> networkx.DiGraph[Address]:
        """A node for each site's key, and an edge to it from each site that it reads or is controlled by."""
        return as_networkx(self.sites)

    def children(self, site: Site | Address) -> list[Site]:
        """The sites that read `site` or that it controls. A name selects all sites with that name."""
        self.sites[site.key if isinstance(site, Site) else site]
        parents = [site] if isinstance(site, Site) else self.sites.by_name[site]
        keys = dict.fromkeys(child for parent in parents for child in self.networkx.successors(parent.key))
        parent_keys = {parent.key for parent in parents}
        return [
            child
            for key in keys
            for child in self.sites.by_name[key]
            if child.key == key and not parent_keys.isdisjoint(child.reads | child.control)
        ]

    def __repr__(self) -> str:
        counts = f"{len(self.sites)} sites, {len(self.loops)} loops, {len(self.unknown)} unknown"
        return f"<site graph of {self.model}: {counts}>"


def as_networkx(sites: Iterable[Site]) -> networkx.DiGraph[Address]:
    import networkx

    graph: networkx.DiGraph[Address] = networkx.DiGraph()
    for site in sites:
        graph.add_node(site.key, kind=site.kind, dist=site.dist, line=site.line)
        graph.add_edges_from(((parent, site.key) for parent in sorted(site.reads, key=str)), reads=True)
        graph.add_edges_from(((parent, site.key) for parent in sorted(site.control, key=str)), control=True)
    return graph
