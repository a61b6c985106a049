"""Interval bounds on the real-number value of an expression, given its data and the supports of its latents."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ....analyzer.expressions.evaluator import evaluate_data, sort_axes
from ....analyzer.expressions.intervals import (
    CODOMAINS,
    NON_NEGATIVE,
    UNBOUNDED,
    UNIT_INTERVAL,
    Bounds,
    compute_real_bounds,
    join_bounds,
    multiply_bounds,
    normalize_bounds,
)
from ....analyzer.expressions.nodes import Apply, Expr, Gather, MaterializedArray, Reduce, Scatter, count_elements
from ....analyzer.model_ir import SiteNode
from ....runtime import operations as op
from ....runtime.operations import Symbolic
from ....runtime.supports import BoundedSupport, simplex


class Range(NamedTuple):
    """Closed bounds on the entries that are not NaN."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def is_probability(self) -> bool:
        return self.low >= 0 and self.high <= 1


def _get_support_bounds(support: BoundedSupport) -> Bounds:
    endpoints = (support.low, support.high)
    if any(isinstance(endpoint, Symbolic) or not np.size(endpoint) for endpoint in endpoints):
        return UNBOUNDED
    values = np.concatenate([np.ravel(endpoint) for endpoint in endpoints])
    return normalize_bounds(values.min(), values.max())


class RangeAnalysis:
    def __init__(self, sites: Iterable[SiteNode]) -> None:
        self._ranges: dict[Expr, Range] = {}
        for site in sites:
            if site.latent_variable is not None and site.support is simplex:
                self._ranges[site.latent_variable] = Range(*UNIT_INTERVAL)
            elif site.latent_variable is not None and isinstance(site.support, BoundedSupport):
                self._ranges[site.latent_variable] = Range(*_get_support_bounds(site.support))

    def get_range(self, node: Expr) -> Range:
        if node not in self._ranges:
            self._ranges[node] = Range(*self._compute_bounds(node))
        return self._ranges[node]

    def _compute_bounds(self, node: Expr) -> Bounds:
        if node.is_data and count_elements(node.axes) < math.inf:
            values = np.asarray(evaluate_data(node, sort_axes(node.axes)), float)
            values = values[~np.isnan(values)]
            return normalize_bounds(values.min(), values.max()) if values.size else UNBOUNDED
        if node.kind != "float":
            return node.bounds
        match node:
            case Gather(array=MaterializedArray() as table):
                return self.get_range(table.args[0])
            case Gather(array=Scatter() as scatter):
                return NON_NEGATIVE if all(self.get_range(put.args[0]).low >= 0 for put in scatter.args) else UNBOUNDED
            case Gather():
                return self._ranges.get(node.array, UNBOUNDED)
            case Reduce(detail=(reduction, reduced_axes)):
                term_count = count_elements(reduced_axes) if reduction == "sum" else 1
                return multiply_bounds(self.get_range(node.args[0]), (term_count, term_count))
            # Tighter bounds, such as expit(30) < 1, would hide that the result loses precision near the limit.
            case Apply() if node.detail in CODOMAINS:
                return CODOMAINS[node.detail]
            case Apply() if node.detail is op.where:
                return join_bounds(*map(self.get_range, node.args[1:]))
            case Apply():
                return compute_real_bounds(node, [self.get_range(arg) for arg in node.args])
        return UNBOUNDED
