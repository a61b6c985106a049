"""Estimates the running time of expressions, for the planner's choice of method and backend."""

import math

from ....analyzer.expressions.nodes import (
    Apply,
    Call,
    Expr,
    Gather,
    Scan,
    count_elements,
    get_dependencies,
    traverse_postorder,
)
from ....runtime import operations as op


def estimate_numpy_cost(root: Expr) -> int:
    """Estimate the nanoseconds that numpy takes to evaluate `root` at one point of a large batch."""
    return int(sum(map(_estimate_node_cost, _find_latent_dependent_nodes(root)))) + 1


def estimate_routine_cost(root: Expr) -> int:
    """Estimate the nanoseconds of `estimate_numpy_cost` that are spent in precompiled kernels, which compilation cannot
    save.
    """
    return int(sum(_estimate_node_cost(node) for node in _find_latent_dependent_nodes(root) if _is_precompiled(node)))


def estimate_gradient_cost(root: Expr) -> float:
    """Estimate the nanoseconds of a native gradient. A routine's adjoint costs several times its value."""
    return sum(
        _estimate_node_cost(node) * (0.25 if not isinstance(node, Call) else 5 if _is_precompiled(node) else 1.5)
        for node in _find_latent_dependent_nodes(root)
    )


def has_sequential_steps(root: Expr) -> bool:
    """Whether `root` contains a scan or a variable elimination, which are slow on the numpy backend."""
    nodes = traverse_postorder([root], get_dependencies)
    return any(isinstance(node, Scan) or (isinstance(node, Call) and node.detail.prefers_native) for node in nodes)


def _is_precompiled(node: Expr) -> bool:
    """Whether `node` calls a routine that runs a compiled kernel on the numpy backend too."""
    return isinstance(node, Call) and node.detail.nanoseconds is not None


def _find_latent_dependent_nodes(root: Expr) -> list[Expr]:
    return traverse_postorder([root], predicate=lambda node: not node.is_data)


def _estimate_node_cost(node: Expr) -> float:
    if _is_precompiled(node):
        return count_elements(node.axes) * float(node.detail.nanoseconds)
    if isinstance(node, Call):
        element_cost = 5 + (node.detail.ndim - 1) * (node.shape[0] or 0) / 8
        return float(count_elements(node.axes) * math.prod(size or 0 for size in node.shape) * element_cost)
    if isinstance(node, Apply):  # products are mostly summed, which BLAS does
        if node.detail in (op.gammaln, op.psi):
            return 20 * count_elements(node.axes)
        return count_elements(node.axes) * (
            0.1 if node.detail is op.multiply else 0.5 if node.detail.kind is None else 3
        )
    return (
        count_elements(node.axes)
        if isinstance(node, Gather) and any(isinstance(index, Gather) for index in node.indices)
        else 0
    )
