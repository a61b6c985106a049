"""Translates scheduled expressions into a syntax tree of scalar loops.

Sizes, constants and data are arguments, so that new data reuse the compiled code. Every index was proved or forced
in range when its expression was built, and every buffer is laid out here from the same sizes.
"""

import math
from collections import ChainMap, Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ....analyzer.expressions.evaluator import sort_axes
from ....analyzer.expressions.nodes import (
    Apply,
    Array,
    Axis,
    Call,
    Const,
    Data,
    Expr,
    Gather,
    Index,
    MaterializedArray,
    Reduce,
    Scan,
    ScanOutput,
    Scatter,
    get_dependencies,
)
from ....runtime import operations as op
from ....runtime.array_types import NumpyArray
from ....runtime.operations import Kind
from ..passes.log_sum_fusion import LOG_OF_FACTOR, PRODUCT_BLOCK_SIZE
from .buffer_layout import Buffer, MemoryLayout
from .loop_schedule import LoopNest, LoopSchedule, LoopTask, is_inline
from .syntax_tree import (
    Assign,
    Expression,
    For,
    Function,
    FunctionCall,
    Literal,
    Name,
    Operator,
    Parenthesized,
    Statement,
    Subscript,
    build_binary,
    build_call,
    format_expression,
    instantiate_template,
    replace_calls,
    strip_parentheses,
    walk_statements,
    walk_tree,
)

KERNELS_MODULE = f"{__name__.rsplit('.', 2)[0]}.kernels"
"""Exports the functions that generated code calls."""
_MAX_INLINED_WIDTH = 50
"""In characters. A longer expression is assigned to a variable."""
_MAX_PEELED_STATEMENT_COUNT = 20
_ZERO = Literal(0)
_SUM_IDENTITIES: dict[Kind, Expression] = {"float": Literal(0.0), "int": _ZERO, "bool": Literal(False)}
_MAX_IDENTITIES: dict[Kind, Expression] = {**_SUM_IDENTITIES, "float": Literal(-math.inf), "int": Name("MIN_INTEGER")}


@dataclass(frozen=True, eq=False)
class Kernel:
    """A generated function, with its `reals` and `ints` arguments."""

    function: Function
    reals: NumpyArray
    ints: NumpyArray
    work_size: int
    """The number of scratch elements that one thread needs."""

    @property
    def source(self) -> str:
        return self.function.source


class EmitterScope:
    """Emits the loop nests of `schedule`: a whole function, or one step of a scan within `parent`.

    `use_counts` gives the number of uses of each node. Before emitting, the caller binds the leaves in `buffers`, the
    fixed axes in `axis_variables`, and the result arrays in `outputs`.
    """

    def __init__(
        self, memory: MemoryLayout, schedule: LoopSchedule, parent: EmitterScope | None, use_counts: Counter[Expr]
    ) -> None:
        self.memory = memory
        self.schedule = schedule
        self.buffers: ChainMap[object, Buffer] = parent.buffers.new_child() if parent else ChainMap()
        self.axis_variables: dict[Axis, Name] = dict(parent.axis_variables) if parent else {}
        self.outputs: list[tuple[Expr, Buffer]] = []
        self.initializers: list[Statement] = []
        """Reset the accumulators. They must run before the nests."""
        self._use_counts = use_counts
        self._invariants: ChainMap[Expr, Expression] = parent._invariants.new_child() if parent else ChainMap()
        """The nodes that have one value while this scope runs."""
        self._axes: tuple[Axis, ...] = ()
        self._locals: dict[Expr, Expression] = {}
        self._before: list[list[Statement]] = [[]]
        self._after: list[list[Statement]] = [[]]
        """For each loop depth of the current nest, the statements before and after the next inner loop."""
        self._products: dict[Name, Name] = {}
        """The running products of the current nest, each with the sum that receives its log."""

    @classmethod
    def from_nodes(cls, memory: MemoryLayout, nodes: Sequence[Expr], fixed_axes: Iterable[Axis] = ()) -> Self:
        """Schedule `nodes`, which are in postorder. The caller emits the loops over `fixed_axes`."""
        use_counts = Counter(arg for node in nodes for arg in get_dependencies(node))
        return cls(memory, LoopSchedule(nodes, frozenset(fixed_axes)), None, use_counts)

    # Storage

    def _allocate_buffer(self, node: Expr, stem: str, scan: Scan | None = None) -> Buffer:
        """Allocate and bind the buffer of `node`. Its free axes are outermost, unless it is a state of `scan`."""
        shape = node.shape if isinstance(node, Array) else ()
        axes = sort_axes((scan or node).axes - self.schedule.fixed_axes)
        positional = tuple(range(len(shape)))
        dimensions = positional + axes if scan else axes + positional
        sizes = tuple(
            len(dimension) if isinstance(dimension, Axis) else shape[dimension] or 0 for dimension in dimensions
        )
        pointer = self.memory.allocate_scratch(stem, math.prod(sizes), node.kind)
        buffer = self.buffers[(scan, node) if scan else node] = Buffer(pointer, dimensions, sizes, node.kind)
        return buffer

    def _clear_buffer(self, buffer: Buffer) -> None:
        size = self.memory.intern_integer(math.prod(buffer.sizes))
        self.initializers.append(build_call("clear_buffer", buffer.pointer, size))

    def _get_state_buffer(self, scan: Scan, state: Expr) -> Buffer:
        if (scan, state) not in self.buffers:
            self._clear_buffer(self._allocate_buffer(state, getattr(state, "name", ""), scan))
        return self.buffers[scan, state]

    def _get_array_buffer(self, array: Expr) -> Buffer:
        if isinstance(array, ScanOutput):
            return self.buffers[array.args[0], array.detail]
        if array not in self.buffers:
            if isinstance(array, Data):
                pointer = self.memory.add_data(array.values, array.kind)
                dimensions = tuple(range(len(array.shape)))
                self.buffers.maps[-1][array] = Buffer(pointer, dimensions, array.values.shape, array.kind)
            else:
                assert isinstance(array, Scatter)
                self._clear_buffer(self._allocate_buffer(array, "sum"))
        return self.buffers[array]

    def _emit_offset(self, buffer: Buffer, indices: Sequence[Expression]) -> Expression:
        """The row-major offset in `buffer` of the element at `indices` and at the current value of each free axis."""
        offset: Expression = _ZERO
        for dimension, size in zip(buffer.dimensions, buffer.sizes, strict=True):
            index = self.axis_variables[dimension] if isinstance(dimension, Axis) else indices[dimension]
            if offset == _ZERO:
                offset = index
                continue
            if any(
                isinstance(node, Operator | FunctionCall) and len(node.operands) > 1 for node in walk_tree([offset])
            ):
                offset = Parenthesized(offset)
            offset = build_binary(build_binary(offset, "*", self.memory.intern_integer(size)), "+", index)
        return offset

    def _emit_element(self, buffer: Buffer, indices: Sequence[Expression] = ()) -> Subscript:
        return Subscript(buffer.pointer, self._emit_offset(buffer, indices))

    def _emit_load(self, buffer: Buffer, indices: Sequence[Expression] = ()) -> Expression:
        element = self._emit_element(buffer, indices)
        return Parenthesized(build_binary(element, "!=", 0)) if buffer.kind == "bool" else element

    # Values

    def _get_loop_depth(self, axes: frozenset[Axis]) -> int:
        """The number of loops of the current nest that must enclose a value with free `axes`."""
        return max((depth for depth, axis in enumerate(self._axes, 1) if axis in axes), default=0)

    def _assign_variable(self, stem: str, value: Expression, depth: int) -> Name:
        name = self.memory.create_name(stem)
        self._before[depth].append(Assign(name, value))
        return name

    def emit_value(self, node: Expr) -> Expression:
        """The value of `node` in the current iteration. It must be inline, or its nest must have been emitted."""
        if isinstance(node, Const):
            constant = self.memory.intern_constant(node.detail)
            is_negative = isinstance(constant, Literal) and math.copysign(1, constant.value) < 0
            return Parenthesized(constant) if is_negative and not math.isnan(node.detail) else constant
        if isinstance(node, Index):
            return self.axis_variables[node.detail]
        if node not in self._locals and node not in self._invariants:
            value = self._emit_formula(node) if is_inline(node) else self._emit_load(self.buffers[node])
            depth = self._get_loop_depth(node.axes)
            is_inlined = isinstance(node, Apply) or (self._use_counts[node] == 1 and depth == len(self._axes))
            self._locals[node] = value if is_inlined else self._assign_variable("x", value, depth)
        return self._locals.get(node) or self._invariants[node]

    def _emit_formula(self, node: Expr) -> Expression:
        """The expression that computes `node`, a `Gather` or an `Apply`, from its operands."""
        if isinstance(node, Gather):
            if lag := _find_array_lag(node.array):
                return build_call("maximum", build_binary(self.emit_value(node.indices[0]), "-", lag), 0)
            return self._emit_load(self._get_array_buffer(node.array), list(map(self.emit_value, node.indices)))
        template = node.detail.native
        if node.detail in (op.to_int, op.to_float) and node.args[0].kind == "bool":
            template = "select({}, 1, 0)" if node.detail is op.to_int else "select({}, 1.0, 0.0)"
        return instantiate_template(template, list(map(self.emit_value, node.args)))

    # Loops

    def emit_nests(self, nests: Iterable[LoopNest]) -> list[Statement]:
        return [statement for nest in nests for statement in self._emit_nest(nest)]

    def _emit_nest(self, nest: LoopNest) -> list[Statement]:
        if self.memory.is_simd:  # no loop needs to vectorize, so reductions go innermost and accumulate in a register
            reductions = [task.node for task in nest.tasks if isinstance(task.node, Reduce) and task.node.axes]
            nest = replace(
                nest,
                axes=tuple(
                    sorted(nest.axes, key=lambda axis: any(axis in reduction.detail[1] for reduction in reductions))
                ),
            )
        self._axes = nest.axes
        self._locals = {}
        self._products = {}
        self._before = [[] for _ in range(len(nest.axes) + 1)]
        self._after = [[] for _ in range(len(nest.axes) + 1)]
        self.axis_variables |= {axis: self.memory.create_name("i") for axis in nest.axes}
        for task in nest.tasks:
            self._emit_task(task)
        body = [*self._before[-1], *self._after[-1]]
        for depth in reversed(range(len(nest.axes))):
            body = [*self._before[depth], self._emit_loop(nest.axes[depth], body), *self._after[depth]]
        self._axes = ()
        self._locals = {}
        return body

    def _emit_loop(self, axis: Axis, body: Sequence[Statement]) -> For:
        """An innermost loop with running products is split into blocks of `PRODUCT_BLOCK_SIZE` iterations, to prevent
        overflow.
        """
        variable = self.axis_variables[axis]
        size = self.memory.intern_integer(len(axis))
        if not self._products or axis is not self._axes[-1]:
            return For(variable, (size,), body)
        block = self.memory.create_name("block")
        step = self.memory.create_name("j")
        block_start = build_binary(block, "*", PRODUCT_BLOCK_SIZE)
        block_size = build_call("minimum", build_binary(size, "-", block_start), PRODUCT_BLOCK_SIZE)
        block_count = build_binary(
            build_binary(size, "+", PRODUCT_BLOCK_SIZE - 1), ">>", PRODUCT_BLOCK_SIZE.bit_length() - 1
        )
        block_body: list[Statement] = [
            *(Assign(product, self._broadcast_value(Literal(1.0))) for product in self._products),
            For(step, (block_size,), [Assign(variable, build_binary(block_start, "+", step)), *body]),
            *(Assign(total, build_call("log", product), "+") for product, total in self._products.items()),
        ]
        return For(block, (block_count,), block_body)

    def _broadcast_value(self, value: Expression) -> Expression:
        """A variable has the type of its first value, so an accumulator in SIMD code must start as a vector."""
        return build_call("broadcast_lanes", value) if self.memory.is_simd else value

    def _emit_task(self, task: LoopTask) -> None:
        node = task.node
        if task.target is not None:
            self._emit_put(task)
        elif isinstance(node, Reduce):
            self._emit_reduction(node)
        elif isinstance(node, MaterializedArray):
            value = self.emit_value(node.args[0])
            table = self._allocate_buffer(node, "table")
            element = self._emit_element(table, [self.axis_variables[axis] for axis in node.detail])
            self._before[-1].append(Assign(element, value))
        elif isinstance(node, Call):
            self._emit_routine_call(node)
        elif isinstance(node, Scan):
            self._before[-1] += self._emit_scan(node)
        else:
            self._emit_scalar(node)

    def _emit_scalar(self, node: Expr) -> None:
        value = self._emit_formula(node)
        is_shared = node in self.schedule.shared_nodes
        if is_shared or self._use_counts[node] != 1 or len(format_expression(value)) > _MAX_INLINED_WIDTH:
            value = self._assign_variable("v", strip_parentheses(value), -1)
        (self._locals if self._axes else self._invariants)[node] = value
        if is_shared and self._axes:
            buffer = self._allocate_buffer(node, "shared")
            self._before[-1].append(Assign(self._emit_element(buffer), value))

    def _emit_put(self, task: LoopTask) -> None:
        assert task.target is not None
        value, *indices = map(self.emit_value, task.node.args)
        buffers = [buffer for array, buffer in self.outputs if array is task.target]
        if not buffers:
            buffers = [
                self._get_state_buffer(task.scan, task.target) if task.scan else self._get_array_buffer(task.target)
            ]
        # A forward scan writes each element once, and a store without a load shortens its dependency chain.
        symbol = "" if task.scan and not task.scan.is_reversed else "+"
        self._before[-1] += [Assign(self._emit_element(buffer, indices), value, symbol) for buffer in buffers]

    def _emit_reduction(self, node: Reduce) -> None:
        value = self.emit_value(node.args[0])
        depth = self._get_loop_depth(node.axes)
        is_sum = node.detail[0] == "sum"
        identity = (_SUM_IDENTITIES if is_sum else _MAX_IDENTITIES)[node.kind]

        def build_update(total: Name | Subscript, term: Expression) -> Assign:
            return Assign(total, term, "+") if is_sum else Assign(total, build_call("maximum", total, term))

        if depth < len(self._axes):
            accumulator = self._assign_variable("s", self._broadcast_value(identity), depth)
            if node.args[0].detail is LOG_OF_FACTOR:
                product = self.memory.create_name("product")
                self._products[product] = accumulator
                self._before[-1].append(Assign(product, self.emit_value(node.args[0].args[0]), "*"))
            else:
                self._before[-1].append(build_update(accumulator, value))
            value = accumulator
        if not depth:
            self._invariants[node] = value
            return
        result = self._allocate_buffer(node, "sum" if is_sum else "max")
        if node.axes.issuperset(self._axes[:depth]):
            self._after[depth].append(Assign(self._emit_element(result), value))
            return
        if is_sum:
            self._clear_buffer(result)
        else:
            size = self.memory.intern_integer(math.prod(result.sizes))
            self.initializers.append(build_call("fill_buffer", result.pointer, size, identity))
        self._after[depth].append(build_update(self._emit_element(result), value))

    def _emit_routine_call(self, node: Call) -> None:
        native = node.detail.native
        function = native.simd_function if self.memory.is_simd else native.function
        assert function is not None
        buffers = list(map(self._get_array_buffer, node.args))
        buffers.append(self._allocate_buffer(node, node.detail.name))
        pointers = [
            build_call("offset_reals", buffer.pointer, self._emit_offset(buffer, [_ZERO] * len(buffer.sizes)))
            for buffer in buffers
        ]
        scratch = self.memory.allocate_scratch("scratch", native.scratch_size(*node.argument_shapes), "float")
        sizes = native.size_arguments(node.shape, *node.argument_shapes)
        self._before[-1].append(build_call(function, *pointers, scratch, *map(self.memory.intern_integer, sizes)))

    def _emit_scan(self, scan: Scan) -> list[Statement]:
        states: dict[object, Buffer] = {state: self._get_state_buffer(scan, state) for state in scan.states}
        steps = [LoopTask(put, state, scan) for state, put in scan.step_writes]
        use_counts = Counter(arg for task in [*map(LoopTask, scan.body), *steps] for arg in task.operands)
        inner = EmitterScope(
            self.memory, LoopSchedule(scan.body, self.schedule.fixed_axes | {scan.axis}, steps), self, use_counts
        )
        inner.buffers.update(states)
        variable = inner.axis_variables[scan.axis] = self.memory.create_name("t")
        body = inner.emit_nests(inner.schedule.nests)
        size = self.memory.intern_integer(len(scan.axis))
        if not body:
            return []
        body = [*inner.initializers, *body]
        lag = 0
        if sum(1 for _ in walk_statements(body)) <= _MAX_PEELED_STATEMENT_COUNT:
            lag = max(_match_clamped_lag(node, variable) for node in walk_tree(body))
        if not 0 < lag <= len(scan.axis):
            return [_build_scan_loop(variable, _ZERO, size, scan.is_reversed, body)]
        # With the first `lag` steps peeled, the others read at a fixed distance and LLVM keeps the state in a register.
        unclamped_body = replace_calls(
            body, lambda call: Parenthesized(call.operands[0]) if _match_clamped_lag(call, variable) else call
        )
        loops: list[Statement] = [
            _build_scan_loop(variable, _ZERO, Literal(lag), scan.is_reversed, body),
            _build_scan_loop(variable, Literal(lag), size, scan.is_reversed, unclamped_body),
        ]
        return loops[::-1] if scan.is_reversed else loops


def _build_scan_loop(
    variable: Name, start: Expression, stop: Expression, is_reversed: bool, body: Sequence[Statement]
) -> For:
    if is_reversed:
        return For(variable, (build_binary(stop, "-", 1), build_binary(start, "-", 1), Literal(-1)), body)
    return For(variable, (start, stop), body)


def _match_clamped_lag(node: Statement | Expression, variable: Name) -> int:
    """Return k if `node` is `maximum(variable - k, 0)` in integers, with a literal k > 0; otherwise 0."""
    match node:
        case FunctionCall("maximum", (Operator("-", (operand, Literal(int(lag)))), Literal(int(0)))):
            return max(int(lag), 0) if operand == variable else 0
    return 0


def _find_array_lag(array: Expr) -> int:
    """Return k if `array` holds max(i − k, 0), as the index of an earlier step does; otherwise 0."""
    if not isinstance(array, Data) or array.kind != "int" or array.values.ndim != 1 or len(array.values) < 8:
        return 0
    lag = len(array.values) - 1 - int(array.values[-1])
    steps = np.arange(len(array.values))
    return lag if 0 < lag <= 4 and np.array_equal(array.values, np.maximum(steps - lag, 0)) else 0
