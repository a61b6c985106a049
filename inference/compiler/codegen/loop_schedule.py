"""Fuses expressions into loop nests.

Nodes with the same axes share one loop nest, at the earliest stage that their inputs allow. Gathers and scatters get
separate nests, because one irregular access prevents vectorization of the whole loop.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ....analyzer.expressions.evaluator import sort_axes
from ....analyzer.expressions.nodes import (
    Array,
    Axis,
    Call,
    Const,
    Expr,
    Gather,
    MaterializedArray,
    Reduce,
    Scan,
    ScanOutput,
    Scatter,
    get_dependencies,
)
from ..passes.simplify import is_affine


@dataclass(frozen=True, eq=False)
class LoopTask:
    """Computes `node`. With a `target`, which is a scatter or a state of `scan`, executes the `ScatterAdd` `node`."""

    node: Expr
    target: Expr | None = None
    scan: Scan | None = None

    @property
    def operands(self) -> Iterable[Expr]:
        return self.node.args if self.target is not None else get_dependencies(self.node)


@dataclass(eq=False)
class LoopNest:
    stage: int
    axes: tuple[Axis, ...]
    """The loop axes, outermost first."""
    tasks: list[LoopTask] = field(default_factory=list)
    predecessors: set[LoopNest] = field(default_factory=set)


def is_inline(node: Expr) -> bool:
    """Whether `node` is cheaper to recompute than to store: a constant, an index, or a strided read."""
    if isinstance(node, Gather):
        return bool(node.axes) and all(map(is_affine, node.indices))
    return isinstance(node, Const) or is_affine(node)


class LoopSchedule:
    """The nests that compute `nodes`, and then the `puts` of a scan's step, within the loops over `fixed_axes`."""

    def __init__(self, nodes: Sequence[Expr], fixed_axes: frozenset[Axis], puts: Sequence[LoopTask] = ()) -> None:
        self.fixed_axes = fixed_axes
        self.producer_nests: dict[Expr, list[LoopNest]] = {}
        """The nests that must have run before a node can be read."""
        self.shared_nodes: set[Expr] = set()
        """The nodes that are read outside their own nest."""
        self._nests: dict[object, LoopNest] = {}
        for node in nodes:
            if is_inline(node) or isinstance(node, ScanOutput):
                self.producer_nests[node] = (
                    self.producer_nests.get(node.args[0], []) if isinstance(node, Gather | ScanOutput) else []
                )
            elif isinstance(node, Scatter):
                self.producer_nests[node] = [self._schedule_task(LoopTask(put, node)) for put in node.args]
            elif isinstance(node, Scan):
                initial_nests = [self._schedule_task(LoopTask(put, state, node)) for state, put in node.initial_writes]
                self.producer_nests[node] = [self._schedule_task(LoopTask(node), initial_nests)]
            elif node.args:
                self.producer_nests[node] = [self._schedule_task(LoopTask(node))]
        for put in puts:
            self._schedule_task(put)
        self.nests = sorted(self._nests.values(), key=lambda nest: nest.stage)

    def _get_iteration_space(self, task: LoopTask) -> tuple[frozenset[Axis], object]:
        """Return the loop axes of `task`, and a key that is equal for the tasks that may be fused with it."""
        node = task.node
        if isinstance(node, Scan | Call):
            return frozenset() if isinstance(node, Scan) else node.axes - self.fixed_axes, node
        axes = node.axes
        indices = node.args[1:] if isinstance(node, Gather) else ()
        if task.target is not None:
            axes = axes | node.detail | task.target.axes - {getattr(task.scan, "axis", None)}
            indices = node.args[1:]
        elif isinstance(node, Reduce | MaterializedArray):
            axes = axes.union(node.detail[1] if isinstance(node, Reduce) else node.detail)
        axes -= self.fixed_axes
        innermost_axes = sort_axes(axes)[-1:]
        return axes, any(not is_affine(index) and not index.axes.isdisjoint(innermost_axes) for index in indices)

    def _schedule_task(self, task: LoopTask, predecessors: Sequence[LoopNest] = ()) -> LoopNest:
        space = self._get_iteration_space(task)
        dependencies = [(nest, False) for nest in predecessors]
        for operand in task.operands:
            is_value = not isinstance(operand, Array | Scan) and not is_inline(operand)
            # A reduction is complete only after its loop; a scalar is available in the same iteration.
            can_fuse = is_value and not isinstance(operand, Reduce)
            dependencies += [
                (nest, can_fuse and self._nests.get((nest.stage, space)) is nest)
                for nest in self.producer_nests.get(operand, ())
            ]
        stage = max((nest.stage + (not can_fuse) for nest, can_fuse in dependencies), default=0)
        nest = self._nests.setdefault((stage, space), LoopNest(stage, sort_axes(space[0])))
        nest.tasks.append(task)
        nest.predecessors.update(predecessor for predecessor, _ in dependencies if predecessor is not nest)
        self.shared_nodes.update(operand for operand in task.operands if self.producer_nests.get(operand) != [nest])
        return nest

    def find_required_nests(self, nodes: Iterable[Expr]) -> set[LoopNest]:
        required = {nest for node in nodes for nest in self.producer_nests.get(node, ())}
        for nest in reversed(self.nests):
            if nest in required:
                required |= nest.predecessors
        return required
