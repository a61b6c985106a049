"""Builds the sparse design matrix of residuals: each entry of a row is a constant times a factor times a block
variable.

A factor is an element of one short vector, which holds every value that the rows need from the other latents. A
cumulative sum or a linear recurrence of variables gets auxiliary variables and constraints, so that it stays sparse.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....analyzer.affine_forms import find_dependent_nodes
from ....analyzer.expressions import algebra
from ....analyzer.expressions.affine_operations import is_affine_operation
from ....analyzer.expressions.algebra import apply_operation, build_index, substitute_axes
from ....analyzer.expressions.evaluator import evaluate_data, sort_axes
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
    count_elements,
)
from ....analyzer.expressions.tensor import Tensor, UnsupportedError, as_tensor
from ....runtime import linalg
from ....runtime import operations as op
from ....runtime.array_types import NumpyArray
from ...compiler.passes.simplify import is_finite
from ..row_deduplication import find_row_classes, split_product
from .residuals import Residuals

MAX_COEFFICIENT_COUNT = 10**8
_MAX_TERM_COUNT = 3000
_MAX_EXPANDED_SUM_LENGTH = 12
"""A longer sum that all rows share becomes the last element of a cumulative sum, so that it does not fill every
row.
"""
ONE_FACTOR_INDEX = 0
MINUS_ONE_FACTOR_INDEX = 1
"""The factors that are constants."""
CONSTANT_COLUMN = -1
"""The variable index of a term that has no variable."""
_UNIT = algebra.as_expression(1.0)
AxisSubstitution = Mapping[Axis, Expr]


class RowSlots(NamedTuple):
    """Entries as (row, slot). The factors and variables have one row if all rows share them."""

    data: NumpyArray
    factors: NumpyArray
    variables: NumpyArray


class DesignRows(NamedTuple):
    weights: NumpyArray
    """The index of the factor that is each row's precision."""
    groups: NumpyArray
    """Which of the sums of squares each row belongs to."""
    slots: Sequence[RowSlots]


class _LinearTerm(NamedTuple):
    """Summed over `over`."""

    data: Expr
    factor: Expr = _UNIT
    variable: Expr = algebra.as_expression(CONSTANT_COLUMN)
    over: tuple[Axis, ...] = ()


class FactorVector:
    def __init__(self) -> None:
        self.size = 2
        self._segments: list[tuple[int, Expr, Sequence[Axis]]] = [(0, _UNIT, ()), (1, algebra.as_expression(-1.0), ())]
        self._indices: dict[Expr, Expr] = {_UNIT: algebra.as_expression(ONE_FACTOR_INDEX)}

    def register_factor(self, body: Expr) -> Expr:
        """Register `body` as a factor, and return its index in the factor vector, along its axes."""
        if body not in self._indices:
            axes = sort_axes(body.axes)
            classes = find_row_classes(body, axes) if axes else None
            self._segments.append((self.size, classes.body, [classes.axis]) if classes else (self.size, body, axes))
            indices = [build_index(axis) for axis in axes]
            factor_index = (
                algebra.read_element(Data(classes.class_indices), indices)
                if classes
                else algebra.ravel_index(indices, [*map(len, axes)])
            )
            self._indices[body] = algebra.add(factor_index, self.size)
            self.size += int(count_elements(self._segments[-1][2]))
        return self._indices[body]

    def gather_factors(self, factor_indices: NumpyArray) -> Tensor:
        """Return the factors at `factor_indices`, which must all be elements of one expression."""
        start, body, axes = next(segment for segment in reversed(self._segments) if segment[0] <= factor_indices[0])
        indices = np.unravel_index(factor_indices - start, [len(axis) for axis in axes]) if axes else ()
        return Tensor(
            factor_indices.shape,
            substitute_axes(
                body,
                {
                    factor_axis: as_tensor(axis_indices).body
                    for factor_axis, axis_indices in zip(axes, indices, strict=True)
                },
            ),
        )

    def build_vector(self) -> Scatter:
        scatter_adds = []
        for start, body, axes in self._segments:
            flat_index = algebra.ravel_index([build_index(axis) for axis in axes], [len(axis) for axis in axes])
            scatter_adds.append(algebra.build_scatter_add(body, [algebra.add(flat_index, start)], (self.size,), axes))
        return Scatter((self.size,), *scatter_adds)


class DesignMatrixBuilder:
    def __init__(self, existence_masks: Mapping[Latent, NumpyArray], weights: FactorVector | None = None) -> None:
        """`existence_masks` marks the existing elements of each member. `weights` may hold the rows' precisions
        separately.
        """
        self.factors = FactorVector()
        self.size = 0
        self.weights = weights or self.factors
        self.variable_indices: dict[Latent, NumpyArray] = {}
        for latent, mask in existence_masks.items():
            self.variable_indices[latent] = np.where(
                mask, np.cumsum(mask).reshape(mask.shape) - 1 + self.size, CONSTANT_COLUMN
            )
            self.size += int(mask.sum())
        self.constraints: list[DesignRows] = []
        self.multiplier_pairs: list[tuple[NumpyArray, NumpyArray]] = []
        """Each constrained variable, and its multiplier."""
        self._starts: dict[Expr, int] = {}
        self._outer_axes: dict[Expr, Sequence[Axis]] = {}
        self._dependent_nodes: set[Expr] = set()
        self._term_cache: dict[object, list[_LinearTerm]] = {}
        self._coefficient_count = 0.0

    def build_rows(self, residuals: Residuals, group: Expr = algebra.ZERO) -> DesignRows:
        self._dependent_nodes.update(find_dependent_nodes([residuals.body], self.variable_indices))
        data_scale, scale = split_product(residuals.scale)
        weight = apply_operation(op.divide, 1.0, algebra.multiply(scale, scale))
        weight = weight if residuals.scored_mask.is_data else algebra.where(residuals.scored_mask, weight, 0.0)
        terms = [
            linear_term._replace(data=apply_operation(op.divide, linear_term.data, data_scale))
            for linear_term in self._get_terms(residuals.body, {})
        ]
        row_mask = residuals.scored_mask if residuals.scored_mask.is_data else algebra.TRUE
        return self._evaluate_rows(terms, self.weights.register_factor(weight), group, row_mask, residuals.axes)

    def _evaluate_rows(
        self, terms: Sequence[_LinearTerm], weight: Expr, group: Expr, row_mask: Expr, axes: Sequence[Axis]
    ) -> DesignRows:
        self._coefficient_count += sum(count_elements((*axes, *term.over)) for term in terms)
        if self._coefficient_count > MAX_COEFFICIENT_COUNT:
            raise UnsupportedError(f"its block would have more than {MAX_COEFFICIENT_COUNT:,} coefficients")
        mask = evaluate_data(row_mask, axes).ravel()
        row_selection = slice(None) if mask.all() else mask

        def evaluate_table(body: Expr, summed_axes: Sequence[Axis] = (), may_share: bool = False) -> NumpyArray:
            if not body.is_data:
                raise UnsupportedError("another latent determines which of its elements is read")
            if may_share and body.axes.isdisjoint(axes):
                return np.asarray(evaluate_data(body, summed_axes)).reshape(1, -1)
            values: NumpyArray = evaluate_data(body, (*axes, *summed_axes))
            return values.reshape(len(mask), int(count_elements(summed_axes)))[row_selection]

        slots = []
        for term in terms:
            index_tables = [
                evaluate_table(expression, term.over, True)
                for expression in (self.factors.register_factor(term.factor), term.variable)
            ]
            slots.append(RowSlots(evaluate_table(term.data, term.over), *np.broadcast_arrays(*index_tables)))
            if not np.isfinite(slots[-1].data).all():
                raise UnsupportedError("some of the data in its block are not finite")
            if slots[-1].data.size and not slots[-1].data.any() and not is_finite(term.factor):
                raise UnsupportedError("a mean in its block multiplies zero by what may be NaN")
        return DesignRows(evaluate_table(weight)[:, 0], evaluate_table(group)[:, 0], slots)

    def _get_terms(self, node: Expr, substitution: AxisSubstitution) -> list[_LinearTerm]:
        substitution = {axis: position for axis, position in substitution.items() if axis in node.axes}
        if (key := (node, frozenset(substitution.items()))) not in self._term_cache:
            merged_terms: dict[object, _LinearTerm] = {}
            for term in self._expand_node(node, substitution):
                other = merged_terms.get(term[1:])
                merged_terms[term[1:]] = term._replace(data=algebra.add(other.data, term.data)) if other else term
            if len(merged_terms) > _MAX_TERM_COUNT:
                raise UnsupportedError(f"a mean in its block has more than {_MAX_TERM_COUNT} terms")
            self._term_cache[key] = [
                linear_term
                for linear_term in merged_terms.values()
                if not (algebra.is_const(linear_term.data, 0) and is_finite(linear_term.factor))
            ]
        return self._term_cache[key]

    def _expand_node(self, node: Expr, substitution: AxisSubstitution) -> list[_LinearTerm]:
        is_dependent = node in self._dependent_nodes
        if isinstance(node, Gather) and is_dependent:
            if not self._dependent_nodes.isdisjoint(node.indices):
                raise UnsupportedError("it is used as an index")
            return self._expand_element(
                node.array, [substitute_axes(position, substitution) for position in node.indices], substitution
            )
        if isinstance(node, Reduce) and node.detail[0] == "sum" and node.kind == "float" and not node.is_data:
            fresh_axes = {axis: Axis(axis.name, axis.size) for axis in sort_axes(node.detail[1])}
            terms = self._get_terms(
                node.args[0],
                {**substitution, **{old_axis: build_index(new_axis) for old_axis, new_axis in fresh_axes.items()}},
            )
            first, *others = fresh_axes
            is_long = not others and _MAX_EXPANDED_SUM_LENGTH < len(first) <= self.size
            if is_long and not node.axes and any(fresh_axes[first] in term.variable.axes for term in terms):
                return self._expand_element(
                    Call(linalg.cumsum, MaterializedArray((first,), node.args[0])),
                    [algebra.as_expression(len(first) - 1)],
                    {},
                )
            # A sum that reads no variable is expanded only if its factors are then the same in every row.
            if is_dependent or all(term.factor.axes <= {*fresh_axes.values(), *term.over} for term in terms):
                return [_sum_term(term, list(fresh_axes.values())) for term in terms]
        is_arithmetic = isinstance(node, Apply) and node.kind == "float" and not node.is_data
        if is_arithmetic and (expanded_terms := self._expand_arithmetic(node, substitution)) is not None:
            return expanded_terms
        if is_dependent:
            raise UnsupportedError("a mean that reads it goes through a routine that has no sparse form")
        return [_LinearTerm(*split_product(substitute_axes(node, substitution)))]

    def _expand_arithmetic(self, node: Expr, substitution: AxisSubstitution) -> list[_LinearTerm] | None:
        operation = node.detail
        args = node.args
        if not is_affine_operation(node, [arg in self._dependent_nodes for arg in args]):
            return None

        def scale_terms(
            terms: Sequence[_LinearTerm], data: Expr, factor: Expr, scaling_operation: op.Operation = op.multiply
        ) -> list[_LinearTerm]:
            return [
                linear_term._replace(
                    data=apply_operation(scaling_operation, linear_term.data, data),
                    factor=apply_operation(scaling_operation, linear_term.factor, factor),
                )
                for linear_term in terms
            ]

        if operation in (op.add, op.subtract, op.negative):
            last = self._get_terms(args[-1], substitution)
            last = last if operation is op.add else scale_terms(last, algebra.as_expression(-1.0), _UNIT)
            return last if operation is op.negative else self._get_terms(args[0], substitution) + last
        if operation in (op.multiply, op.times, op.divide):
            side = int(operation is not op.divide and (args[1] in self._dependent_nodes or args[0].is_data))
            if args[side] in self._dependent_nodes or args[1 - side].is_data:
                return scale_terms(
                    self._get_terms(args[side], substitution),
                    *split_product(substitute_axes(args[1 - side], substitution)),
                    operation,
                )
        if operation is op.where and (args[0].is_data or node in self._dependent_nodes):
            test = substitute_axes(args[0], substitution)
            terms = []
            for condition, branch in ((test, args[1]), (algebra.logical_not(test), args[2])):
                for term in self._get_terms(branch, substitution):
                    data, factor = (
                        algebra.where(condition, expression, 0.0) for expression in (term.data, term.factor)
                    )
                    terms.append(term._replace(data=data) if test.is_data else term._replace(factor=factor))
            return terms
        return None

    def _expand_element(
        self, array: Array, positions: Sequence[Expr], substitution: AxisSubstitution
    ) -> list[_LinearTerm]:
        if isinstance(array, Latent):
            # Where a discrete latent is the index, every element gets a term, whose factor is 1 or 0.
            latent_indexed_axes = {
                axis_index: Axis("entry", array.shape[axis_index])
                for axis_index, position in enumerate(positions)
                if position.depends_on_latent
            }
            is_selected = algebra.logical_and(
                *(
                    algebra.equal(positions[axis_index], build_index(axis))
                    for axis_index, axis in latent_indexed_axes.items()
                )
            )
            indices = [
                build_index(latent_indexed_axes[axis_index]) if axis_index in latent_indexed_axes else position
                for axis_index, position in enumerate(positions)
            ]
            variable = algebra.read_element(Data(self.variable_indices[array]), indices)
            return [
                _LinearTerm(
                    _UNIT, algebra.cast_expression(is_selected, "float"), variable, tuple(latent_indexed_axes.values())
                )
            ]
        if isinstance(array, MaterializedArray):
            return self._get_terms(array.args[0], {**substitution, **dict(zip(array.detail, positions, strict=True))})
        if isinstance(array, Scatter):
            return [
                term
                for scatter_add in array.args
                for term in self._expand_scatter_add(scatter_add, positions, substitution)
            ]
        if isinstance(array, ScanOutput):
            self._constrain_scan(array.args[0])  # type: ignore[arg-type]
        elif isinstance(array, Call) and array.detail is linalg.cumsum:
            self._constrain_running_sum(array)
        elif not isinstance(array, LoopState):
            raise UnsupportedError("a mean that reads it goes through a routine that has no sparse form")
        key = array.detail if isinstance(array, ScanOutput) else array
        return [
            _LinearTerm(
                _UNIT,
                variable=self._build_variable_index(
                    key,
                    [substitution.get(outer_axis, build_index(outer_axis)) for outer_axis in self._outer_axes[key]],
                    positions,
                ),
            )
        ]

    def _expand_scatter_add(
        self, scatter_add: Expr, positions: Sequence[Expr], substitution: AxisSubstitution
    ) -> Iterator[_LinearTerm]:
        fresh_axes = {axis: Axis(axis.name, axis.size) for axis in sort_axes(scatter_add.detail)}
        substitution = {
            **substitution,
            **{old_axis: build_index(new_axis) for old_axis, new_axis in fresh_axes.items()},
        }
        pairs = zip(scatter_add.args[1:], positions, strict=True)
        is_target = algebra.logical_and(
            *(
                algebra.equal(substitute_axes(target_index, substitution), read_index)
                for target_index, read_index in pairs
            )
        )
        for term in self._get_terms(scatter_add.args[0], substitution):
            yield _sum_term(term._replace(data=algebra.where(is_target, term.data, 0.0)), list(fresh_axes.values()))

    # Auxiliary variables, which are linear functions of the others

    def _declare_auxiliary_variables(self, array: Array, outer_axes: Sequence[Axis]) -> None:
        count = int(count_elements(outer_axes)) * math.prod(array.shape)  # type: ignore[arg-type]
        self._starts[array] = self.size
        self._outer_axes[array] = outer_axes
        self.multiplier_pairs.append((self.size + np.arange(count), self.size + count + np.arange(count)))
        self.size += 2 * count

    def _build_variable_index(self, array: Expr, outer_axes: Sequence[Expr], positions: Sequence[Expr]) -> Expr:
        shape = [*map(len, self._outer_axes[array]), *array.shape]  # type: ignore[attr-defined]
        return algebra.add(algebra.ravel_index([*outer_axes, *positions], shape), self._starts[array])

    def _add_constraint(
        self, array: Array, axes: Sequence[Axis], positions: Sequence[Expr], terms: list[_LinearTerm]
    ) -> None:
        """h = Σ terms. With a multiplier λ, that is (h − Σ terms + λ)² − λ², two rows of precision 1 and −1."""
        outer_axes = self._outer_axes[array]
        variable = self._build_variable_index(array, [build_index(axis) for axis in outer_axes], positions)
        count = int(count_elements(outer_axes)) * math.prod(array.shape)  # type: ignore[arg-type]
        if count_elements((*outer_axes, *axes)) != count:
            raise UnsupportedError("a recurrence that reads it fills only part of its array")
        multiplier = _LinearTerm(_UNIT, variable=algebra.add(variable, count))
        row = [*terms, _LinearTerm(algebra.as_expression(-1.0), variable=variable), multiplier]
        for row_terms, weight in ((row, ONE_FACTOR_INDEX), ([multiplier], MINUS_ONE_FACTOR_INDEX)):
            constraint_rows = self._evaluate_rows(
                row_terms, algebra.as_expression(weight), algebra.ZERO, algebra.TRUE, (*outer_axes, *axes)
            )
            self.constraints.append(constraint_rows)

    def _constrain_running_sum(self, call: Call) -> None:
        if call not in self._starts:
            self._declare_auxiliary_variables(call, outer_axes := sort_axes(call.axes))
            step = Axis("step", call.shape[0])
            previous_index = algebra.clamp_index(algebra.subtract(build_index(step), 1), len(step))
            is_later = algebra.cast_expression(algebra.less(0, build_index(step)), "float")
            previous_term = _LinearTerm(
                is_later,
                variable=self._build_variable_index(call, [build_index(axis) for axis in outer_axes], [previous_index]),
            )
            increment = self._expand_element(call.args[0], [build_index(step)], {})  # type: ignore[arg-type]
            self._add_constraint(call, [step], [build_index(step)], [previous_term, *increment])

    def _constrain_scan(self, scan: Scan) -> None:
        if scan.states[0] not in self._starts:
            if (
                scan.initial_writes
                or len(scan.step_writes) != len(scan.states)
                or any(scan_state.kind != "float" for scan_state in scan.states)
            ):
                raise UnsupportedError("a recurrence that reads it is not linear")
            for state in scan.states:
                self._declare_auxiliary_variables(state, sort_axes(scan.axes))
            for state, scatter_add in scan.step_writes:
                self._add_constraint(
                    state,
                    (scan.axis, *sort_axes(scatter_add.detail)),
                    scatter_add.args[1:],
                    self._get_terms(scatter_add.args[0], {}),
                )


def _sum_term(term: _LinearTerm, axes: Sequence[Axis]) -> _LinearTerm:
    """Sum `term` over `axes`. Its data are summed immediately along the axes that its factor and variable do not
    have.
    """
    varying_axes = [axis for axis in axes if axis in term.factor.axes or axis in term.variable.axes]
    return term._replace(
        data=algebra.reduce_sum(term.data, set(axes) - set(varying_axes)), over=(*term.over, *varying_axes)
    )
