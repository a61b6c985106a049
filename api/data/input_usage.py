"""How a model uses one of its inputs, as read from a walk in which the inputs are unknown."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from ..analyzer.affine_forms import is_exact_read
from ..analyzer.expressions.nodes import (
    ITEM,
    ONE_OF,
    Apply,
    Const,
    Expr,
    Gather,
    Latent,
    OpaqueExpr,
    traverse_postorder,
)
from ..analyzer.expressions.tensor import OpaqueValue
from ..analyzer.graph import get_argument_expressions
from ..analyzer.model_ir import ModelIR, SiteNode, iter_expressions

_ENTRY_PRESERVING_OPERATIONS = (
    *(ITEM, "array", "asarray", "astype", "copy", "flatten", "ravel", "reshape", "squeeze", "list", "tolist"),
    *(".T", ".values", "to_numpy", "to_int", "int", "long", "tensor", "as_tensor", "set", "sorted", "unique"),
)
_VALUE_AGNOSTIC_OPERATIONS = (
    ONE_OF,
    "()",
    "len",
    "length",
    "max",
    "amax",
    "shape",
    "size",
    ".shape",
    ".size",
    ".ndim",
    "is",
    "zip",
)
_CATEGORICAL_FAMILIES = ("Bernoulli", "Categorical", "OrderedLogistic")


@dataclass
class InputUsage:
    """How a model uses one input. Each use is recorded as one site at which it occurs."""

    index_site: SiteNode | None = None
    numeric_site: SiteNode | None = None
    category_site: SiteNode | None = None
    """A site at which it is observed, under a family whose values stand for categories."""
    is_order_invariant: bool = True
    """Whether every such site learns its category probabilities, so that the order of the codes is irrelevant."""
    is_text: bool = False
    """Whether it is compared or joined with a string."""
    call: tuple[str, SiteNode] | None = None
    """A function that receives the input, and that may treat it as text or as numbers."""
    is_address: bool = False
    """Whether its entries name latents, as the keys of a dictionary of them do."""
    is_positional_index: bool = False
    """Whether the input is certainly an integer index. Otherwise it may be a dictionary key."""
    axes: set[Hashable] = field(default_factory=set)
    """The axes that the input indexes. Two inputs that share an axis must share their codes."""


def find_input_usage(name: str, walk: ModelIR) -> InputUsage:
    usage = InputUsage()
    vector_latents = {
        site.latent_variable
        for site in walk.sites
        if isinstance(site.value, OpaqueValue) or site.value.shape or site.loops
    }
    for site in walk.sites:
        arguments = [*iter_expressions(site.dist), site.guard]
        computed = [
            expression
            for expression in site.inputs
            if expression not in site.address_parts or expression is site.value.body
        ]
        nodes = traverse_postorder([*computed, *arguments], predicate=lambda node: node.is_opaque)
        aliases = _find_input_aliases(name, [*nodes, *traverse_postorder(site.address_parts)])
        usage.is_address |= not aliases.isdisjoint(traverse_postorder(site.address_parts)) and site.kind == "latent"
        if site.dist is not None and not aliases.isdisjoint(arguments):
            usage.numeric_site = site
        if site.kind == "observed" and site.value.body in aliases:
            _record_observation(usage, site)
        for node in nodes:
            for axis, array in _iter_indexed_axes(node, aliases):
                usage.index_site = site
                usage.is_positional_index |= array.depends_on_latent and _get_operation_name(array) != ONE_OF
                usage.axes |= {
                    (expression, axis) for expression in (array, *_find_aligned_latents(array, vector_latents))
                }
            if node not in aliases and not aliases.isdisjoint(node.args):
                _record_operation(usage, site, node, [arg for arg in node.args if arg not in aliases])
    return usage


def _get_operation_name(node: Expr) -> str:
    return node.detail.name if isinstance(node, Apply) else str(node.detail) if isinstance(node, OpaqueExpr) else ""


def _find_input_aliases(name: str, nodes: list[Expr]) -> set[Expr]:
    """Those of `nodes` whose entries are entries of the input `name`."""
    aliases: set[Expr] = {OpaqueExpr(name)}
    for node in nodes:
        returns_counts = any(_get_operation_name(arg) in ("return_counts=", "return_index=") for arg in node.args)
        if (
            node.args
            and node.args[0] in aliases
            and _get_operation_name(node) in _ENTRY_PRESERVING_OPERATIONS
            and not returns_counts
        ):
            aliases.add(node)
    return aliases


def _iter_indexed_axes(node: Expr, aliases: set[Expr]) -> Iterator[tuple[int, Expr]]:
    """The axis and the array of each index of `node` that is among `aliases`."""
    if _get_operation_name(node) in (ITEM, "take") and len(node.args) > 1:
        array, key = node.args[:2]
        for axis, component in enumerate(key.args if _get_operation_name(key) == "()" else [key]):
            if component in aliases:
                yield axis, array


def _find_aligned_latents(array: Expr, vector_latents: set[Latent | None]) -> list[Expr]:
    """The latents whose entries align with those of `array`, as `z` does in `mu + sigma * z`."""
    nodes = traverse_postorder(
        [array],
        lambda node: () if _get_operation_name(node) == ITEM else node.args,
        lambda node: node.depends_on_latent,
    )
    reads = (node for node in nodes if isinstance(node, Gather) and node.array in vector_latents)
    return [read.array for read in reads if read.axes or not read.indices]


def _record_observation(usage: InputUsage, site: SiteNode) -> None:
    family = type(site.dist).__name__
    if family in _CATEGORICAL_FAMILIES:
        usage.category_site = site
        usage.is_order_invariant &= family == "Categorical" and all(
            map(is_exact_read, get_argument_expressions(site).values())
        )
    elif not isinstance(site.dist, OpaqueValue):
        usage.numeric_site = site


def _record_operation(usage: InputUsage, site: SiteNode, node: Expr, other_operands: list[Expr]) -> None:
    operation_name = _get_operation_name(node)
    if isinstance(node, Apply):
        if any(_get_operation_name(other).startswith(("'", '"')) for other in other_operands):
            usage.is_text = True
        elif operation_name not in ("equal", "not_equal") or any(
            isinstance(operand, Const) or operand.depends_on_latent for operand in other_operands
        ):
            usage.numeric_site = site
        elif any(not other.is_opaque for other in other_operands):  # `y[group == j]`, in a loop over j
            usage.index_site = site
            usage.is_positional_index = True
    elif operation_name == "bincount":
        usage.index_site = site
        usage.is_positional_index = True
    elif operation_name not in (ITEM, "take", *_VALUE_AGNOSTIC_OPERATIONS):
        usage.call = operation_name, site
