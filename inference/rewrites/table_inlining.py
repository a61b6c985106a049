"""Inlines tabulated subexpressions, so that each read of some latents has explicit indices."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from ...analyzer.expressions import algebra
from ...analyzer.expressions.nodes import (
    Array,
    Axis,
    Expr,
    Gather,
    Index,
    Latent,
    MaterializedArray,
    Reduce,
    Scan,
    ScatterAdd,
    traverse_postorder,
)
from ...analyzer.expressions.tensor import UnsupportedError
from ...runtime import operations as op


def inline_tables(
    body: Expr,
    axes: Sequence[Axis],
    latents: Collection[Latent],
    should_keep: Callable[[MaterializedArray], bool] = lambda _: False,
) -> tuple[Expr, list[Axis]]:
    """Inline the tables in `body` that read `latents`, except those for which `should_keep` is true.

    Return the result and the fresh axes that replace `axes` in it.
    """
    fresh_axes = [Axis(axis.name, axis.size) for axis in axes]
    return _TableInliner(body, latents, should_keep).inline_node(
        body, dict(zip(axes, map(algebra.build_index, fresh_axes), strict=True))
    ), fresh_axes


def find_read_conditions(body: Expr, latents: Collection[Latent]) -> dict[Gather, Expr]:
    """Map each read of `latents` in the inlined `body` to the data condition under which it is used.

    For example, `z[t - 1]` is unused at the first step.
    """
    conditions: defaultdict[Expr, Expr] = defaultdict(lambda: algebra.FALSE, {body: algebra.TRUE})
    reads = {}
    for node in reversed(traverse_postorder([body], predicate=lambda node: node.depends_on_latent)):
        if isinstance(node, Gather) and node.array in latents:
            reads[node] = conditions[node]
        tests = [algebra.TRUE] * len(node.args)
        if algebra.is_apply(node, op.where) and node.args[0].is_data:
            tests[1:] = node.args[0], algebra.logical_not(node.args[0])
        for arg, test in zip(node.args, tests, strict=True):
            conditions[arg] = algebra.logical_or(conditions[arg], algebra.logical_and(conditions[node], test))
    return reads


class _TableInliner:
    """Inlines the tables that read some latents, and gives each sum over them fresh axes.

    Afterwards each axis of a read indexes either the elements of the term or one sum within such an element.
    """

    def __init__(
        self, body: Expr, latents: Collection[Latent], should_keep: Callable[[MaterializedArray], bool]
    ) -> None:
        self._should_keep = should_keep
        self._dependent_nodes: set[Expr] = set()
        for node in traverse_postorder([body], predicate=lambda node: node.depends_on_latent):
            if node in latents or not self._dependent_nodes.isdisjoint(node.args):
                self._dependent_nodes.add(node)
        self._cache: dict[object, Expr] = {}

    def inline_node(self, node: Expr, substitution: Mapping[Axis, Expr]) -> Expr:
        substitution = {axis: index for axis, index in substitution.items() if axis in node.axes}
        key = node, frozenset(substitution.items())
        if key not in self._cache:
            self._cache[key] = self._inline_uncached(node, substitution)
        return self._cache[key]

    def _inline_uncached(self, node: Expr, substitution: Mapping[Axis, Expr]) -> Expr:
        if node not in self._dependent_nodes and not isinstance(node, Array | ScatterAdd):
            return algebra.substitute_axes(node, substitution)
        if isinstance(node, Scan):
            raise UnsupportedError("it enters a recurrence")
        if isinstance(node, Gather) and node.array not in self._dependent_nodes:
            array_axes = [Axis("e", size) for size in node.array.shape]
            element = Gather(None, node.array, *map(Index, array_axes))
            return algebra.substitute_axes(
                element,
                {
                    **substitution,
                    **{
                        array_axis: self.inline_node(array_index, substitution)
                        for array_axis, array_index in zip(array_axes, node.indices, strict=True)
                    },
                },
            )
        if (
            isinstance(node, Gather)
            and isinstance(table := node.array, MaterializedArray)
            and not self._should_keep(table)
        ):
            table_indices = {
                axis: self.inline_node(index, substitution)
                for axis, index in zip(table.detail, node.indices, strict=True)
            }
            return self.inline_node(table.args[0], {**substitution, **table_indices})
        if not isinstance(node, Reduce | MaterializedArray | ScatterAdd):
            return algebra.rebuild_node(node, [self.inline_node(arg, substitution) for arg in node.args])
        fresh_axes = {
            axis: Axis(axis.name, axis.size) for axis in (node.detail[1] if isinstance(node, Reduce) else node.detail)
        }
        args = [
            self.inline_node(
                arg,
                {
                    **substitution,
                    **{old_axis: algebra.build_index(new_axis) for old_axis, new_axis in fresh_axes.items()},
                },
            )
            for arg in node.args
        ]
        if isinstance(node, Reduce):
            return (algebra.reduce_sum if node.detail[0] == "sum" else algebra.reduce_max)(args[0], fresh_axes.values())
        return type(node)(type(node.detail)(fresh_axes.values()), *args)
