"""Gives each recurrence and running sum of a loop an explicit variable in the particle's state."""

from collections.abc import Sequence
from typing import NamedTuple

from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import (
    Axis,
    Call,
    Expr,
    Index,
    Latent,
    LoopState,
    MaterializedArray,
    Reduce,
    Scan,
    ScanOutput,
    find_latents,
)
from ....analyzer.expressions.tensor import UnsupportedError
from ....analyzer.model_ir import SiteNode
from ....runtime import linalg


class Recurrence(NamedTuple):
    """At the end of each iteration of `loops`, the variable's row is `body` along `element_axes`."""

    loops: tuple[Axis, ...]
    element_axes: tuple[Axis, ...]
    body: Expr


class RecurrenceExtractor:
    def __init__(self, sites: Sequence[SiteNode]) -> None:
        self.recurrences: dict[Latent, Recurrence] = {}
        self.loop_nests = {axis: site.axes[: depth + 1] for site in sites for depth, axis in enumerate(site.axes)}
        """For the axis of each sequential loop: the axes of its enclosing loops, followed by itself."""
        self._site_loops = {site.latent_variable: site.axes for site in sites}
        self._leaves = dict[Expr, Latent]()
        self._rewrite_cache = dict[Expr, Expr]()

    def extract_recurrences(self, body: Expr) -> Expr:
        """Return `body` with each recurrence replaced by a read of its variable."""
        return algebra.rewrite_expressions(
            [body], self._rewrite_node, lambda node: not node.is_data, cache=self._rewrite_cache
        )[0]

    def _rewrite_node(self, node: Expr, args: Sequence[Expr]) -> Expr | None:
        if isinstance(node, LoopState | ScanOutput):
            state = node if isinstance(node, LoopState) else node.detail
            element_axes = [Axis("e", size) for size in state.shape[1:]]
            return MaterializedArray(
                (_get_loop_axes(state)[-1], *element_axes),
                _read_variable(self._get_variable(state), (*_get_loop_axes(state), *element_axes)),
            )
        if isinstance(node, Scan):
            if node.initial_writes or node.is_reversed:
                raise UnsupportedError("it has a recurrence that does not belong to a loop")
            for (state, _), update in zip(node.step_writes, args, strict=True):
                element_axes = [index.detail if isinstance(index, Index) else Axis("e", 1) for index in update.args[2:]]
                self._add_recurrence(
                    self._get_variable(state), Recurrence(_get_loop_axes(state), tuple(element_axes), update.args[0])
                )
            return node
        if isinstance(node, Call) and node.detail is linalg.cumsum and args[0].detail[0] in self.loop_nests:
            return self._build_running_sum(args[0])
        if (
            isinstance(node, Reduce)
            and node.detail[0] == "sum"
            and len(loops := node.detail[1] & self.loop_nests.keys()) == 1
        ):
            (axis,) = loops
            if all(
                leaf.serial < axis.serial or axis in self._get_variable_loops(leaf) for leaf in find_latents(args[0])
            ):
                terms = algebra.cast_expression(algebra.reduce_sum(args[0], node.detail[1] - loops), "float")
                return algebra.cast_expression(
                    algebra.read_element(self._build_running_sum(MaterializedArray((axis,), terms)), [len(axis) - 1]),
                    node.kind,
                )
        return None

    def _get_variable_loops(self, leaf: Latent) -> tuple[Axis, ...]:
        return self.recurrences[leaf].loops if leaf in self.recurrences else self._site_loops.get(leaf, ())

    def _get_variable(self, state: LoopState) -> Latent:
        if state not in self._leaves:
            self._leaves[state] = Latent(state.name, (*map(len, _get_loop_axes(state)[:-1]), *state.shape), state.kind)
            self._leaves[state].bounds = state.bounds
        return self._leaves[state]

    def _add_recurrence(self, leaf: Latent, recurrence: Recurrence) -> None:
        self.recurrences.setdefault(leaf, recurrence)
        self.loop_nests |= {axis: recurrence.loops[: depth + 1] for depth, axis in enumerate(recurrence.loops)}

    def _build_running_sum(self, terms: Expr) -> MaterializedArray:
        *outer, axis = loops = self.loop_nests[terms.detail[0]]
        element_axes = tuple(sorted(terms.axes.difference(loops), key=lambda axis: axis.serial))
        leaf = Latent("sum", tuple(map(len, (*loops, *element_axes))))
        step = algebra.build_index(axis)
        previous = algebra.read_element(
            leaf, [*map(algebra.build_index, outer), algebra.subtract(step, 1), *map(algebra.build_index, element_axes)]
        )
        body = algebra.add(algebra.where(algebra.less(0, step), previous, 0.0), terms.args[0])
        self._add_recurrence(leaf, Recurrence(loops, element_axes, body))
        return MaterializedArray((axis,), _read_variable(leaf, (*loops, *element_axes)))


def _get_loop_axes(state: LoopState) -> tuple[Axis, ...]:
    return tuple(sorted(state.axes, key=lambda axis: axis.serial))


def _read_variable(leaf: Latent, axes: Sequence[Axis]) -> Expr:
    return algebra.read_element(leaf, [algebra.build_index(axis) for axis in axes])
