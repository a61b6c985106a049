"""Evaluates expressions with numpy for a batch of points, without compilation.

A scalar node becomes an array with one dimension for each of its axes. An array node's shape follows those dimensions.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...runtime import operations as op
from ...runtime.array_types import NumpyArray
from .algebra import decompose_integer_sum, is_apply
from .contraction import build_aligner, build_contraction, find_last_match
from .nodes import (
    DTYPES,
    Apply,
    Array,
    Axis,
    Call,
    Const,
    Data,
    Expr,
    Gather,
    Index,
    Latent,
    MaterializedArray,
    Reduce,
    Scan,
    ScanOutput,
    Scatter,
    ScatterAdd,
    Search,
    count_elements,
    get_dependencies,
    traverse_postorder,
)

Axes = tuple[Axis, ...]
type _Slots = list[Any]
"""The registers of an evaluation: arrays, index keys, step indices and lists of scan states."""
_MAX_BATCH_ELEMENT_COUNT = 2**16
"""The element limit of one temporary array, so that several fit in the L2 cache."""
_MAX_SCAN_BATCH_ELEMENT_COUNT = 2**22
"""The limit for a graph with a scan, where each numpy call must cover many points to amortize its overhead."""


def sort_axes(axes: Iterable[Axis]) -> Axes:
    """Sort `axes` by size, so that the innermost loop is the longest and vectorizes best."""
    return tuple(sorted(axes, key=lambda axis: (len(axis), axis.serial)))


def _is_contraction(node: Expr) -> bool:
    """Whether `node` is a sum of products, which is computed from the factors without storing the products."""
    if not isinstance(node, Reduce) or node.detail[0] != "sum" or node.kind != "float":
        return False
    return is_apply(node.args[0], op.multiply) or is_apply(node.args[0], op.times)


def _get_operands(node: Expr) -> Iterable[Expr]:
    return node.args[0].args if _is_contraction(node) else get_dependencies(node)


class _SlotReference(NamedTuple):
    slot: int
    axes: Axes


class _Step(NamedTuple):
    function: Callable[..., object]
    input_slots: tuple[int, ...]
    slot: int


def _run_steps(steps: Sequence[_Step], slots: _Slots) -> None:
    for function, reads, slot in steps:
        slots[slot] = function(*[slots[read] for read in reads])


class Evaluator:
    """Computes `outputs`, each laid out along its paired axes, at many values of `latents`."""

    def __init__(self, outputs: Sequence[tuple[Expr, Sequence[Axis]]], latents: Sequence[Latent] = ()) -> None:
        nodes = traverse_postorder([node for node, _ in outputs], _get_operands)
        sizes = [
            count_elements(node.axes) * math.prod(getattr(node, "shape", ()))
            for node in nodes
            if node.depends_on_latent or node.free_loop_states
        ]
        max_element_count = (
            _MAX_SCAN_BATCH_ELEMENT_COUNT if any(isinstance(node, Scan) for node in nodes) else _MAX_BATCH_ELEMENT_COUNT
        )
        self.max_array_size = int(max([1, *sizes]))
        """The element count of the largest array, for one point."""
        self.batch_size = int(
            np.clip(max_element_count // self.max_array_size, 8 if self.max_array_size < 2**18 else 1, 4096)
        )
        """The recommended number of points per call."""
        self._point_axis = Axis("point", self.batch_size)
        self._initial_slots: _Slots = [None, 1]  # The slot list itself, and the point count.
        root_scope = _Scope(self._initial_slots, self._point_axis, None)
        self._latent_slots = [root_scope.declare_node(latent, (self._point_axis,)).slot for latent in latents]
        root_scope.compile_nodes(nodes)
        output_references = [(root_scope.find_reference(node), axes) for node, axes in outputs]
        self._outputs = [
            (reference.slot, build_aligner(reference.axes, (self._point_axis, *axes)), (*map(len, axes),))
            for reference, axes in output_references
        ]
        self._steps = _insert_release_steps(
            root_scope.steps, retained_slots={0, 1, *(reference.slot for reference, _ in output_references)}
        )

    def __call__(self, values: Sequence[ArrayLike] = (), point_count: int = 1) -> list[NumpyArray]:
        """The first dimension of each of `values`, and of each result, has length `point_count`."""
        slots = self._initial_slots.copy()
        slots[0] = slots
        slots[1] = point_count
        for slot, value in zip(self._latent_slots, values, strict=True):
            slots[slot] = value
        with np.errstate(all="ignore"):
            _run_steps(self._steps, slots)
        slots[0] = None
        results = []
        for slot, align, sizes in self._outputs:
            value = align(np.asarray(slots[slot]))
            shape = (point_count, *sizes, *value.shape[1 + len(sizes) :])
            results.append(_make_read_only(value) if value.shape == shape else np.broadcast_to(value, shape))
        return results


def _make_read_only(view: NumpyArray) -> NumpyArray:
    view.flags.writeable = False
    return view


def evaluate_data(node: Expr, axes: Sequence[Axis] = ()) -> Any:
    """The values of `node`, which must depend only on data, with one dimension for each of `axes`."""
    if isinstance(node, Const):
        return np.broadcast_to(DTYPES[node.kind](node.detail), tuple(map(len, axes)))
    return Evaluator([(node, axes)])()[0][0, ...]


def _insert_release_steps(steps: Sequence[_Step], retained_slots: set[int]) -> list[_Step]:
    """Release each array after its last use, so that the next one reuses its memory while that is in the cache."""
    last_uses = {
        slot: index for index, step in enumerate(steps) for slot in step.input_slots if slot not in retained_slots
    }
    result = []
    for index, step in enumerate(steps):
        result += [
            step,
            *(_Step(lambda: None, (), slot) for slot in set(step.input_slots) if last_uses.get(slot) == index),
        ]
    return result


class _Scope:
    """Translates nodes into steps, for the entire program or for one iteration of a scan."""

    def __init__(
        self, initial_slots: _Slots, point_axis: Axis, parent: _Scope | None, axis: Axis | None = None
    ) -> None:
        self.initial_slots = initial_slots
        self.point_axis = point_axis
        self.parent = parent
        self.axis = axis
        self.scan_axes: frozenset[Axis] = parent.scan_axes | {axis} if parent and axis else frozenset()
        self.steps: list[_Step] = []
        self.refs: dict[Expr, _SlotReference] = {}
        self.step_index_slot = self.allocate_slot()

    def allocate_slot(self, value: object = None) -> int:
        self.initial_slots.append(value)
        return len(self.initial_slots) - 1

    def declare_node(self, node: Expr, axes: Axes, value: object = None) -> _SlotReference:
        self.refs[node] = _SlotReference(self.allocate_slot(value), axes)
        return self.refs[node]

    def add_step(self, function: Callable[..., object], reads: Iterable[int], axes: Axes) -> _SlotReference:
        self.steps.append(_Step(function, tuple(reads), self.allocate_slot()))
        return _SlotReference(self.steps[-1].slot, axes)

    def find_reference(self, node: Expr) -> _SlotReference:
        """Return the slot of `node`. A node computed before the scan is sliced at the current step."""
        if node not in self.refs:
            assert self.parent is not None, f"{type(node).__name__} has no value"
            ref = self.parent.find_reference(node)
            if self.axis in ref.axes:
                leading_slices = (slice(None),) * ref.axes.index(self.axis)
                remaining_axes = tuple(axis for axis in ref.axes if axis is not self.axis)
                ref = self.add_step(
                    lambda value, step_index: value[(*leading_slices, step_index)],
                    (ref.slot, self.step_index_slot),
                    remaining_axes,
                )
            self.refs[node] = ref
        return self.refs[node]

    def align_reference(self, ref: _SlotReference, axes: Axes) -> int:
        """Return a slot that holds `ref` with its dimensions aligned with `axes`."""
        return ref.slot if ref.axes == axes else self.add_step(build_aligner(ref.axes, axes), [ref.slot], axes).slot

    def align_nodes(self, nodes: Iterable[Expr]) -> tuple[list[int], Axes]:
        refs = [self.find_reference(node) for node in nodes]
        axes = sort_axes({axis for ref in refs for axis in ref.axes})
        return [self.align_reference(ref, axes) if ref.axes else ref.slot for ref in refs], axes

    def build_shape_getter(self, axes: Axes) -> Callable[[int], tuple[int, ...]]:
        return lambda point_count: tuple(point_count if axis is self.point_axis else len(axis) for axis in axes)

    def compile_nodes(self, nodes: Iterable[Expr]) -> None:
        for node in nodes:
            if node not in self.refs:
                self.refs[node] = self._compile_node(node)

    def _compile_node(self, node: Expr) -> _SlotReference:
        match node:
            case Const():
                return self.declare_node(node, (), DTYPES[node.kind](node.detail))
            case Data():
                return self.declare_node(node, (), node.values)
            case Index():
                return self.declare_node(node, (node.detail,), np.arange(len(node.detail)))
            case Apply():
                return self.add_step(node.detail.compute, *self.align_nodes(node.args))
            case Call():
                return self.add_step(node.detail.compute, *self.align_nodes(node.args))
            case Gather():
                return self._compile_gather(node)
            case Reduce():
                return self._compile_reduction(node)
            case MaterializedArray():
                return self._compile_materialization(node)
            case Search():
                keys, *operands = (self.find_reference(arg) for arg in node.args)
                axes = sort_axes({axis for ref in (keys, *operands) for axis in ref.axes})
                return self.add_step(
                    find_last_match, [self.align_reference(ref, axes) for ref in (keys, *operands)], axes
                )
            case Scatter():
                target = self._allocate_zeros(node, node)
                for write in node.args:
                    self._compile_scatter_add(write, target)
                return target
            case Scan():
                return self._compile_scan(node)
            case ScanOutput():
                assert isinstance(node.args[0], Scan)
                scan = self.find_reference(node.args[0])
                state_index = node.args[0].states.index(node.detail)
                return self.add_step(lambda states: states[state_index], [scan.slot], scan.axes)
        raise AssertionError(f"{type(node).__name__} cannot be evaluated")

    def _compile_reduction(self, node: Reduce) -> _SlotReference:
        reduction, reduced_axes = node.detail
        refs = [self.find_reference(arg) for arg in _get_operands(node)]
        output_axes = sort_axes({axis for ref in refs for axis in ref.axes} - reduced_axes)
        if isinstance(node.args[0], Apply) and _is_contraction(node):
            product = node.args[0].detail.compute
            return self.add_step(
                build_contraction(refs[0].axes, refs[1].axes, output_axes, product),
                [ref.slot for ref in refs],
                output_axes,
            )
        dimensions = tuple(dimension for dimension, axis in enumerate(refs[0].axes) if axis in reduced_axes)
        ufunc = np.add if reduction == "sum" else np.maximum
        remaining_axes = tuple(axis for axis in refs[0].axes if axis not in reduced_axes)
        return self.add_step(lambda body: ufunc.reduce(body, dimensions), [refs[0].slot], remaining_axes)

    def _compile_materialization(self, node: MaterializedArray) -> _SlotReference:
        body = self.find_reference(node.args[0])
        free_axes = tuple(axis for axis in body.axes if axis not in node.detail)
        get_shape = self.build_shape_getter(free_axes + node.detail)
        aligned_slot = self.align_reference(body, free_axes + node.detail)
        return self.add_step(
            lambda value, point_count: np.broadcast_to(value, get_shape(point_count)), (aligned_slot, 1), free_axes
        )

    def _compile_access(self, array: _SlotReference, indices: Sequence[Expr]) -> tuple[int, int, Axes, bool]:
        """Return the slots of a view of `array` and of a key, the axes of `view[key]`, and whether that is a view.

        An index that runs contiguously along an axis that nothing else uses becomes a slice, which avoids a copy.
        """
        refs = [self.find_reference(index) for index in indices]
        axis_uses = [axis for ref in (array, *refs) for axis in ref.axes]
        sliced: dict[int, tuple[Axis, slice]] = {}
        advanced: dict[int, _SlotReference] = {}
        for dimension, axis in enumerate(array.axes):
            if axis_uses.count(axis) == 1:
                sliced[dimension] = axis, slice(None)
            else:
                get_shape = self.build_shape_getter((axis,))
                advanced[dimension] = self.add_step(
                    lambda point_count, get_sizes=get_shape: np.arange(*get_sizes(point_count)), [1], (axis,)
                )
        for dimension, (index, ref) in enumerate(zip(indices, refs, strict=True), len(array.axes)):
            terms, start = decompose_integer_sum(index)
            is_contiguous = (
                len(ref.axes) == 1 and terms == {Index(ref.axes[0]): 1} and axis_uses.count(ref.axes[0]) == 1
            )
            if is_contiguous:
                sliced[dimension] = ref.axes[0], slice(start, start + len(ref.axes[0]))
            else:
                advanced[dimension] = ref
        advanced_axes = sort_axes({axis for ref in advanced.values() for axis in ref.axes})
        order, slices = (*advanced, *sliced), tuple(axis_slice for _, axis_slice in sliced.values())
        view = self.add_step(lambda value: value.transpose(order), [array.slot], ())
        slots = [self.align_reference(ref, advanced_axes) if ref.axes else ref.slot for ref in advanced.values()]
        key = self.add_step(lambda *positions: positions + slices, slots, ())
        return view.slot, key.slot, advanced_axes + tuple(axis for axis, _ in sliced.values()), not advanced_axes

    def _compile_gather(self, node: Gather) -> _SlotReference:
        view, key, axes, _ = self._compile_access(self.find_reference(node.array), node.indices)
        return self.add_step(lambda array, key: array[key], (view, key), axes)

    def _allocate_zeros(self, array: Array, owner: Expr) -> _SlotReference:
        varies_by_point = owner.depends_on_latent or any(
            self.point_axis in self.find_reference(state).axes for state in owner.free_loop_states
        )
        axes = sort_axes((owner.axes - self.scan_axes) | ({self.point_axis} if varies_by_point else set()))
        get_shape = self.build_shape_getter(axes)
        dtype = DTYPES[array.kind]
        array_ndim = len(array.shape)
        # The dimensions of `array.shape` are outermost in memory, so that a step writes one contiguous block.
        order = (*range(array_ndim, array_ndim + len(axes)), *range(array_ndim))
        shape = tuple(size or 0 for size in array.shape)
        return self.add_step(
            lambda point_count: np.zeros((*shape, *get_shape(point_count)), dtype).transpose(order), [1], axes
        )

    def _compile_scatter_add(self, write: ScatterAdd, target: _SlotReference) -> None:
        view, key, axes, is_view = self._compile_access(target, write.args[1:])
        value = self.find_reference(write.args[0])
        # An axis that simplification removed from the indices still repeats the addition.
        repeated_axes = sort_axes(write.detail - set(axes))
        get_shape = self.build_shape_getter(repeated_axes + axes)
        dimensions = tuple(range(len(repeated_axes)))

        def add_values(array: NumpyArray, key: Any, value: NumpyArray, point_count: int, _: NumpyArray) -> None:
            value = np.broadcast_to(value, get_shape(point_count)).sum(dimensions) if repeated_axes else value
            if is_view:
                array[key] += value
            else:
                np.add.at(array, key, value)

        self.add_step(add_values, (view, key, self.align_reference(value, repeated_axes + axes), 1, target.slot), ())

    def _compile_scan(self, scan: Scan) -> _SlotReference:
        step_scope = _Scope(self.initial_slots, self.point_axis, self, scan.axis)
        for state in scan.states:
            step_scope.refs[state] = self._allocate_zeros(state, scan)
        for state, write in scan.initial_writes:
            self._compile_scatter_add(write, step_scope.refs[state])
        step_scope.compile_nodes(
            traverse_postorder(
                (arg for _, write in scan.step_writes for arg in write.args), _get_operands, scan.depends_on_state
            )
        )
        for state, write in scan.step_writes:
            step_scope._compile_scatter_add(write, step_scope.refs[state])
        step_indices = range(len(scan.axis))[:: -1 if scan.is_reversed else 1]
        states = [step_scope.refs[state].slot for state in scan.states]
        steps = step_scope.steps
        step_index_slot = step_scope.step_index_slot

        def run_scan(slots: _Slots, *_: object) -> list[NumpyArray]:
            for slots[step_index_slot] in step_indices:
                _run_steps(steps, slots)
            return [slots[state] for state in states]

        outer_slots = (
            {slot for step in steps for slot in step.input_slots} - {step.slot for step in steps} - {step_index_slot}
        )
        return self.add_step(run_scan, (0, *outer_slots, *states), step_scope.refs[scan.states[0]].axes)
