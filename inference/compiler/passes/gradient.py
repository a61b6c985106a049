"""Reverse-mode differentiation. The gradient is again an expression, so both backends evaluate it.

The adjoint of a scalar node has that node's axes. The adjoint of an array is a list of `ScatterAdd`s.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import (
    Apply,
    Array,
    Axis,
    Call,
    Data,
    Expr,
    Gather,
    Latent,
    LoopState,
    MaterializedArray,
    Reduce,
    Scan,
    ScanOutput,
    Scatter,
    get_dependencies,
    traverse_postorder,
)
from ....analyzer.expressions.tensor import Tensor, as_tensor, build_coordinates, get_dimension_axes
from ....runtime import operations as op
from .simplify import fold_constants


def build_gradient(root: Expr, latents: Sequence[Latent]) -> list[Expr]:
    """Return the gradient of the scalar `root`, as one array for each of `latents`."""
    sweep = _ReverseSweep()
    sweep.add_adjoint(root, algebra.as_expression(1.0), frozenset())
    sweep.propagate_adjoints(traverse_postorder([root], get_dependencies, _is_differentiable))
    return fold_constants([Scatter(latent.shape, *sweep.adjoints[latent]) for latent in latents])


def _is_differentiable(node: Expr) -> bool:
    return (node.depends_on_latent or bool(node.free_loop_states)) and (node.kind == "float" or isinstance(node, Scan))


class _ReverseSweep:
    def __init__(self) -> None:
        self.adjoints: defaultdict[Expr, list[Expr]] = defaultdict(list)
        """The contributions to the adjoint of each node."""

    def add_adjoint(self, node: Expr, adjoint: Expr, axes: frozenset[Axis]) -> None:
        """`adjoint` has a value at each combination of `axes`; those that `node` lacks are summed out."""
        if _is_differentiable(node):
            self.adjoints[node].append(algebra.reduce_sum(adjoint, axes - node.axes))

    def add_element_adjoints(self, array: Expr, adjoint: Expr, indices: Sequence[Expr], axes: Iterable[Axis]) -> None:
        assert isinstance(array, Array)
        if _is_differentiable(array):
            self.adjoints[array].append(
                algebra.build_scatter_add(adjoint, indices, array.shape, frozenset(axes) - array.axes)
            )

    def propagate_adjoints(self, nodes: Sequence[Expr]) -> None:
        for node in reversed(nodes):
            if isinstance(node, Scan):
                self._propagate_scan(node)
            elif self.adjoints.get(node) and isinstance(node, Array):
                self._propagate_array(node, Scatter(node.shape, *self.adjoints[node]))
            elif self.adjoints.get(node):
                self._propagate_scalar(node, reduce(algebra.add, self.adjoints[node]))

    def _propagate_scalar(self, node: Expr, adjoint: Expr) -> None:
        if isinstance(node, Gather):
            self.add_element_adjoints(node.array, adjoint, node.indices, node.axes)
        elif isinstance(node, Reduce):
            (body,) = node.args
            operation, reduced_axes = node.detail
            if operation == "max":  # ties divide the adjoint equally
                is_maximum = algebra.equal(body, node)
                adjoint = algebra.where(
                    is_maximum,
                    algebra.apply_operation(op.divide, adjoint, algebra.reduce_sum(is_maximum, reduced_axes)),
                    0.0,
                )
            self.add_adjoint(body, adjoint, body.axes)
        elif isinstance(node, Apply) and node.detail.partials:
            if node.detail is op.multiply and node.args[0] is node.args[1]:
                return self.add_adjoint(
                    node.args[0], _apply_chain_rule(algebra.multiply(2.0, adjoint), node.args[0]), node.axes
                )
            partials = node.detail.partials(*(Tensor((), operand) for operand in (node, *node.args)))
            for arg, partial in zip(node.args, partials, strict=True):
                self.add_adjoint(arg, _apply_chain_rule(adjoint, as_tensor(partial).body), node.axes)
        return None

    def _propagate_array(self, node: Array, adjoint: Array) -> None:
        if isinstance(node, MaterializedArray):
            element = algebra.read_element(adjoint, [algebra.build_index(axis) for axis in node.detail])
            self.add_adjoint(node.args[0], element, node.axes.union(node.detail))
        elif isinstance(node, Scatter):
            self._propagate_puts((adjoint, put) for put in node.args)
        elif isinstance(node, Call):
            results = node.detail.adjoints(*(Tensor.from_array(array) for array in (adjoint, node, *node.args)))  # type: ignore[arg-type]
            for arg, result in zip(node.args, results, strict=True):
                self.add_element_adjoints(
                    arg, result.body, build_coordinates(result.shape), node.axes.union(get_dimension_axes(result.shape))
                )

    def _propagate_puts(self, puts: Iterable[tuple[Array, Expr]], axes: frozenset[Axis] = frozenset()) -> None:
        for adjoint, put in puts:
            element = algebra.read_element(adjoint, put.args[1:])
            self.add_adjoint(put.args[0], element, axes | put.axes | put.detail | adjoint.axes)

    def _propagate_scan(self, scan: Scan) -> None:
        """The adjoint of a scan is a linear scan that runs backwards.

        Its coefficients depend only on the forward histories, so they are computed for all steps at once, outside it.
        """
        histories = {state: ScanOutput(state, scan) for state in scan.states}
        adjoint_states = {
            state: LoopState.create_in_loop(state.axes, f"d_{state.name}", state.shape, "float")
            for state in scan.states
            if state.kind == "float"
        }
        starts = [
            (adjoint_states[state], put) for state in adjoint_states for put in self.adjoints.get(histories[state], ())
        ]
        if not starts:
            return
        step_sweep = _ReverseSweep()
        step_sweep._propagate_puts(
            (adjoint_states[state], put) for state, put in scan.step_writes if state in adjoint_states
        )
        step_sweep.propagate_adjoints(
            [node for node in scan.body if _is_differentiable(node) and node not in histories]
        )
        steps = [(adjoint_states[state], put) for state in adjoint_states for put in step_sweep.adjoints[state]]
        roles = tuple([(state, False) for state, _ in starts] + [(state, True) for state, _ in steps])
        puts = _substitute_histories([put for _, put in starts + steps], histories)
        backward = Scan((scan.axis, True, tuple(adjoint_states.values()), roles), *puts)
        all_histories = histories | {
            adjoint_state: ScanOutput(adjoint_state, backward) for adjoint_state in adjoint_states.values()
        }
        contributions = [
            (node, contribution) for node in scan.frontier for contribution in step_sweep.adjoints.get(node, ())
        ]
        rewritten = _substitute_histories([contribution for _, contribution in contributions], all_histories)
        for (node, _), contribution in zip(contributions, rewritten, strict=True):
            self.adjoints[node].append(contribution)


def _substitute_histories(roots: Sequence[Expr], all_histories: Mapping[LoopState, ScanOutput]) -> list[Expr]:
    """Replace free states in `roots` by `all_histories`. The scans that bind those states are unchanged."""
    cache: dict[Expr, Expr] = dict(all_histories.items())
    return algebra.rewrite_expressions(
        roots, lambda *_: None, lambda node: not node.free_loop_states.isdisjoint(all_histories), cache=cache
    )


def _apply_chain_rule(adjoint: Expr, partial: Expr) -> Expr:
    """Multiply `adjoint` by `partial`, with 0 · NaN = 0, so that an inactive branch contributes nothing."""
    if partial.kind == "bool":
        return algebra.where(partial, adjoint, 0.0)
    is_finite_data = (
        isinstance(partial, Gather) and isinstance(partial.array, Data) and np.isfinite(partial.array.values).all()
    )
    return algebra.apply_operation(
        op.multiply if is_finite_data and partial.axes > adjoint.axes else op.times, adjoint, partial
    )
