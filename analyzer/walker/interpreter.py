"""The core of the walker, an abstract interpreter over libcst trees. The other modules register its visitors."""

import builtins
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import libcst as cst
import numpy as np

from ...runtime import operations as op
from ...runtime.errors import Location
from ...runtime.hooks import Hooks
from ..expressions import algebra
from ..expressions.nodes import Expr, allocate_serial
from ..expressions.nodes import OpaqueExpr as UnknownValue
from ..expressions.tensor import OpaqueValue, Tensor, UnsupportedError
from ..libraries import Library
from ..model_ir import (
    FailedOperation,
    IndexAccess,
    ModelIR,
    RaiseCondition,
    StochasticBranch,
    UnsupportedCause,
    UnsupportedConstruct,
    UnsupportedReason,
    get_read_site_names,
)
from . import resource_limits
from .abstract_values import UNBOUND, Frame, ImmutableOpaque, PhiValue
from .branch_join import BranchJoin
from .control_state import ControlState, Path
from .heap import Heap
from .policies import WalkPolicy
from .records import SourceRegistry, WalkRecords
from .resource_limits import Budget
from .source import Source

VISITORS: dict[object, Callable[..., Any]] = {}


def register_visitor[Visitor: Callable[..., Any]](*node_types: object) -> Callable[[Visitor], Visitor]:
    """Register the decorated function as the visitor that evaluates the nodes of `node_types`."""

    def register_function(visitor: Visitor) -> Visitor:
        VISITORS.update(dict.fromkeys(node_types, visitor))
        return visitor

    return register_function


class ForeignObject(ImmutableOpaque):
    """An object of another library. Where a method returns UNBOUND, the object is treated like any opaque value."""

    iterable: Any = None
    """The sequence that a `for` loop over the object iterates over."""

    def get_attribute(self, walker: Walker, name: str) -> Any:
        return UNBOUND

    def get_item(self, walker: Walker, key: Any) -> Any:
        return UNBOUND

    def walk_call(self, walker: Walker, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return UNBOUND

    def walk_with_block(self, walker: Walker, body: Callable[[Any], None]) -> Any:
        """Walk a `with` block on this object. `body` takes the value that `as` binds."""
        return UNBOUND

    def bind_to_owner(self, walker: Walker, owner: Any, name: str) -> Any:
        """Return the value of reading this object as the attribute `name` of `owner`, like a descriptor."""
        return self

    def __bool__(self) -> bool:
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Make the object callable, as `functools.partial` requires. Only the walker can perform the call."""
        raise UnsupportedError("a function that is passed as a callback")


class ExternalName(ForeignObject):
    """A dotted name that the file `importer` imports, and that the walker has not resolved or cannot resolve."""

    def __init__(self, dotted: str, importer: str) -> None:
        super().__init__(UnknownValue(dotted))
        self.dotted = dotted
        self.importer = importer

    def walk_call(self, walker: Walker, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return walker.dialect.walk_call(walker, self, args, kwargs) if walker.dialect else UNBOUND


class Dialect(Protocol):
    """The semantics of another modelling library and its array libraries.

    A method returns UNBOUND if it has no rule for its arguments.
    """

    @property
    def library(self) -> Library: ...

    def resolve_name(self, name: ExternalName) -> Any:
        """Return the value of `name`, which may be `name` itself."""

    def is_exported(self, dotted: str) -> bool:
        """Return whether a star import binds `dotted`."""

    def walk_call(
        self, walker: Walker, function: ExternalName, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any: ...
    def get_attribute(self, walker: Walker, owner: Any, name: str) -> Any: ...
    def get_method(self, walker: Walker, owner: Any, name: str) -> Any: ...

    def create_subclass(self, walker: Walker, name: str, base: ForeignObject, members: dict[str, Any]) -> Any:
        """Return the value of a user's subclass of `base`.

        After UNBOUND the class is defined normally, with any entries that were added to `members`.
        """


class PathRaised(BaseException):
    """The current path ends in an exception."""


class Checkpoint(NamedTuple):
    heap: Heap
    guard: Expr
    lengths: dict[str, int]
    exit_counts: tuple[int, int, int]
    journal_length: int


class Walker:
    def __init__(self, sources: Mapping[str, list[str]], location: Location, policy: WalkPolicy) -> None:
        self.policy = policy
        self.budget = policy.create_budget()
        self.control = ControlState(Frame(Source(location.file, cst.Module([]), {}, 0), None, {}))
        self.records = WalkRecords()
        self.registry = SourceRegistry(dict(sources))
        self.heap = Heap(self.budget)
        self.guard: Expr = algebra.TRUE
        """The condition under which the current path is taken."""
        self.start_location = location
        self.dialect: Dialect | None = None
        """None for sitegraph's own language."""
        self.hooks: Hooks | None = None
        """The hooks of the program, if it has missing data or narrow integers."""
        self.binds_model = False
        """Whether the next call of a model binds a program, as in a function that builds one."""

    def set_hooks(self, hooks: Hooks | None) -> None:
        """An expression does not preserve the payload of a NaN, so the walker treats every NaN as missing."""
        self.hooks = hooks and replace(hooks, propagation=replace(hooks.propagation, unmarked_nan_is_missing=True))

    @contextmanager
    def override_state(self, **fields: Any) -> Iterator[None]:
        """Override `fields` of the control state inside the block."""
        control = self.control
        previous_values = {name: getattr(control, name) for name in fields}
        for name, value in fields.items():
            setattr(control, name, value)
        try:
            yield
        finally:
            for name, value in previous_values.items():
                setattr(control, name, value)

    @contextmanager
    def isolate_state(self, frame: Frame, budget: Budget, records: WalkRecords) -> Iterator[None]:
        """Walk the block in `frame` with an empty heap, as for the top level of a module. The registry is shared."""
        previous_state = self.control, self.budget, self.records, self.heap, self.guard
        self.control = ControlState(frame)
        self.budget = budget
        self.records = records
        self.heap = Heap(budget)
        self.guard = algebra.TRUE
        try:
            yield
        finally:
            self.control, self.budget, self.records, self.heap, self.guard = previous_state

    # Evaluation

    def evaluate_node(self, node: cst.CSTNode) -> Any:
        outer_node = self.control.node
        self.control.node = node
        try:
            if type(node) not in VISITORS:
                return self.record_unsupported(
                    f"this kind of code ({type(node).__name__})", self.get_local_values(), may_have_side_effects=True
                )
            value = VISITORS[type(node)](self, node)
        except (UnsupportedError, RecursionError) as error:  # the error belongs to no single operation
            if isinstance(error, RecursionError) and not isinstance(node, cst.BaseStatement):
                raise
            return self.record_unsupported(
                _describe_error(error), self.get_local_values(), may_have_side_effects=True, reason="budget"
            )
        finally:
            self.control.node = outer_node
        if self.control.in_try and isinstance(value, Tensor | OpaqueValue):
            self.records.computed.append(value.body)
        return value

    def run_statements(self, statements: Iterable[cst.CSTNode]) -> None:
        for statement in statements:
            if self.guard is algebra.FALSE:
                return
            self.budget.check_loop_quota()
            if self.control.call_stack and self.budget.is_over_hard_limit:
                with self.override_state(node=statement):
                    result = self.record_unsupported(
                        "the rest of this function", [self.control.frame], may_have_side_effects=True, reason="budget"
                    )
                return self.suspend_path(self.control.exits.returns, result)
            self.budget.step_count += 1
            self.control.statement = statement
            self.evaluate_node(statement)

    def call_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return VISITORS[Callable](self, function, args, kwargs)

    def try_operation(
        self, operands: Sequence[Any], operation: Callable[[], Any], *, mutated: Sequence[Any] = ()
    ) -> Any:
        """Run one `operation` of the model.

        If it has no expression, its result and the objects in `mutated` become opaque.
        """
        try:
            return operation()
        except resource_limits.SizeLimitError, MemoryError:
            self.add_unsupported_record(str(resource_limits.SizeLimitError()), "budget", may_have_side_effects=False)
            return self._create_opaque_result(operands, mutated)
        except (UnsupportedError, RecursionError) as error:
            return self.record_unsupported(_describe_error(error), operands, mutated=mutated)
        except Exception as error:
            failure = self.record_failure(error)
            value = self.raise_or_record(f"{type(error).__name__}: {error}", operands, mutated)
            return OpaqueValue(UnknownValue("…", failure.result, value.body), operands)

    def record_failure(self, error: Exception) -> FailedOperation:
        failure = FailedOperation(self.location, self.column, self.guard, error.with_traceback(None))
        if not self.control.in_try:
            self.records.failures.append(failure)
        return failure

    def raise_or_record(self, error: str, operands: Sequence[Any] = (), mutated: Sequence[Any] = ()) -> OpaqueValue:
        """Handle an exception that Python would raise.

        A source-only walk records it and continues, to find the later sites.
        """
        if self.policy.has_concrete_inputs or self.control.in_try:
            raise PathRaised
        return self.record_unsupported(
            f"an operation that fails ({error[:100]})", operands, mutated=mutated, reason="error"
        )

    def record_unsupported(
        self,
        message: str,
        operands: Sequence[Any],
        *,
        may_have_side_effects: bool = False,
        mutated: Sequence[Any] = (),
        reason: UnsupportedReason | None = None,
    ) -> OpaqueValue:
        """Record an unsupported construct, and return an opaque value that depends on `operands`.

        The objects in `mutated` are invalidated. With `may_have_side_effects`, so is all that `operands` reach.
        """
        dependencies = self.heap.collect_dependencies(*operands)
        # An operand that is already opaque has its own record.
        if may_have_side_effects or not (
            any(isinstance(value, OpaqueValue) for value in self.heap.iter_reachable(*operands))
            or any(value.is_opaque for value in dependencies.args)
        ):
            self.add_unsupported_record(
                message,
                reason or ("statement" if may_have_side_effects else "expression"),
                may_have_side_effects,
                dependencies,
            )
        return self._create_opaque_result(
            operands, operands if may_have_side_effects else mutated, deep=may_have_side_effects
        )

    def _create_opaque_result(self, operands: Sequence[Any], mutated: Sequence[Any], deep: bool = False) -> OpaqueValue:
        dependencies = self.heap.collect_dependencies(*operands)
        self.heap.invalidate_objects(mutated, dependencies, operands, deep=deep)
        return OpaqueValue(dependencies, operands)

    def add_unsupported_record(
        self, message: str, reason: UnsupportedReason, may_have_side_effects: bool, dependencies: Expr = algebra.ZERO
    ) -> None:
        text = self.get_source_text(self.control.node)[:200] if self.control.node else ""
        cause = message if isinstance(message, UnsupportedCause) else None
        self.records.unknown.append(
            UnsupportedConstruct(reason, self.location, text, str(message), may_have_side_effects, cause=cause)
        )
        self.records.escaping.append(dependencies if may_have_side_effects else algebra.ZERO)

    def build_model_ir(self, model_name: str, result: Any, records: WalkRecords | None = None) -> ModelIR:
        """Assemble the output of the walk.

        A source-only walk omits the records of values that merely lack an expression, which are too common to list.
        """
        records = records or self.records
        escaped_latents = defaultdict[UnsupportedConstruct, frozenset[str]](frozenset)
        for unknown, dependencies in zip(records.unknown, records.escaping, strict=True):
            if self.policy.has_concrete_inputs or unknown.reason != "expression":
                escaped_latents[unknown] |= get_read_site_names(dependencies)
        unknowns = tuple(replace(unknown, reached_by=names) for unknown, names in escaped_latents.items())
        result_dependencies = self.heap.collect_dependencies(
            result, *(() if self.policy.has_concrete_inputs else self._iter_escaping_writes())
        )
        return ModelIR(
            model_name,
            self.start_location,
            tuple(records.sites),
            tuple(records.loops),
            unknowns,
            tuple(records.faults),
            result_dependencies,
            self.policy.has_concrete_inputs,
            self.registry.lines_by_file,
            self.registry.array_names,
            tuple(records.failures),
            tuple(branch for branch in records.branches if branch.condition.depends_on_latent),
        )

    def _iter_escaping_writes(self) -> Iterator[Any]:
        """Yield the values that were written to inputs and globals, which the caller of the model may read."""
        for (identity, _), value in self.heap.slots.items():
            owner = self.heap.owners[identity]
            if not isinstance(owner, Frame) and (
                isinstance(owner, OpaqueValue) or not self.heap.is_created_after(owner, self.budget.start_serial)
            ):
                yield value

    def get_source_text(self, node: cst.CSTNode) -> str:
        return self.control.frame.source.get_text(node)

    @property
    def location(self) -> Location:
        return self.control.frame.source.get_location(self.control.node) if self.control.node else self.start_location

    @property
    def column(self) -> int:
        return self.control.frame.source.get_column(self.control.node) if self.control.node else 0

    @property
    def is_discarded(self) -> bool:
        """Whether the source discards the value of the current node."""
        return isinstance(self.control.statement, cst.Expr) and self.control.statement.value is self.control.node

    def record_branch(self, test: Expr) -> Expr:
        """Record `test` as the condition of a branch in the source, and return it."""
        if test.depends_on_latent or test.free_loop_states:  # a placeholder may resolve to a latent
            self.records.branches.append(StochasticBranch(self.location, self.column, test))
        return test

    def record_raise_condition(self, test: Expr, index: IndexAccess | None = None) -> None:
        if (condition := algebra.logical_and(self.guard, test)) is not algebra.FALSE:
            self.records.faults.append(
                RaiseCondition(self.location, condition, self.column, None if self.control.in_try else index)
            )

    # Variables

    def lookup_name(self, name: str) -> Any:
        frame: Frame | None = self.control.frame
        while frame is not None and self.control.frame.outer_names.get(name) is not self.control.frame.module:
            value = self.heap.get_slot(frame, name, frame.closure.get(name, UNBOUND))
            if value is not UNBOUND and (frame is self.control.frame or not frame.is_class):
                return value
            frame = frame.parent
        module = self.control.frame.module
        value = self.heap.get_slot(module, name, module.get(name, vars(builtins).get(name, UNBOUND)))
        return module.get("*", UNBOUND) if value is UNBOUND else value  # it may come from a star import

    def resolve_external(self, value: Any) -> Any:
        return VISITORS[ExternalName](self, value) if isinstance(value, ExternalName) else value

    def lookup_in_frame(self, frame: Frame, name: str) -> Any:
        with self.override_state(frame=frame):
            return self.lookup_name(name)

    def bind_name(self, name: str, value: Any, frame: Frame | None = None) -> None:
        frame = frame or self.control.frame
        if isinstance(value, np.ndarray):
            self.heap.owners[id(value)] = value
            self.registry.array_names.setdefault(id(value), name)
        self.heap.set_slot(frame.module if frame.is_module else frame.outer_names.get(name, frame), name, value)

    def get_local_values(self) -> list[Any]:
        return self.heap.get_slot_values(self.control.frame)

    # Paths

    def walk_path(self, walk_body: Callable[[], Any]) -> Path:
        try:
            value = walk_body()
        except PathRaised:
            self.record_raise_condition(algebra.TRUE)
            return Path(self.guard, None)
        return Path(self.guard, self.heap, value)

    def suspend_path(self, pending_paths: list[Path], value: Any = None) -> None:
        """Append the current path to `pending_paths`, and make the code that follows unreachable."""
        pending_paths.append(Path(self.guard, self.heap.copy(), value, self.control.fork_serial, allocate_serial()))
        self.guard = algebra.FALSE

    def join_paths(self, paths: Sequence[Path], entry_guard: Expr, *, is_exhaustive: bool) -> Any:
        """Continue from the join of `paths`, and return their joined value.

        `is_exhaustive` means that together they cover `entry_guard`.
        """
        paths = sorted((path for path in paths if path.guard is not algebra.FALSE), key=lambda path: path.end_serial)
        # A path that raised stays in the guard: inference stops if it is ever taken.
        self.guard = entry_guard if is_exhaustive and paths else algebra.logical_or(*(path.guard for path in paths))
        surviving_paths = [
            (path.guard, path.heap, path.value, path.fork_serial) for path in paths if path.heap is not None
        ]
        if not surviving_paths:
            if paths:
                raise PathRaised
            return None
        _, heap, value, _ = surviving_paths.pop()
        for guard, other_heap, other_value, fork_serial in reversed(surviving_paths):
            join = BranchJoin(_strip_entry_guard(guard, entry_guard), other_heap, heap, fork_serial)
            heap = join.heap
            value = join.join_values(other_value, value)
        self.heap = heap
        return value

    def walk_branches(self, test: Expr, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        if test in (algebra.TRUE, algebra.FALSE):
            return if_true() if test is algebra.TRUE else if_false()
        entry_guard = self.guard
        entry_heap = self.heap
        exit_count = len(self.control.exits)
        fork_serial = allocate_serial()
        paths = []
        for condition, walk_body in ((test, if_true), (algebra.logical_not(test), if_false)):
            self.guard = algebra.logical_and(entry_guard, condition)
            self.heap = entry_heap.copy()
            if self.guard is not algebra.FALSE:
                with self.override_state(fork_serial=fork_serial):
                    paths.append(self.walk_path(walk_body)._replace(fork_serial=fork_serial))
        return self.join_paths(paths, entry_guard, is_exhaustive=len(self.control.exits) == exit_count)

    def walk_each_option(self, choice: PhiValue, walk_body: Callable[[Any], Any], start_index: int = 0) -> Any:
        if start_index == len(choice.options) - 1:
            return walk_body(choice.options[start_index])
        return self.walk_branches(
            algebra.logical_not(choice.position)
            if len(choice.options) == 2
            else algebra.equal(choice.position, start_index),
            lambda: walk_body(choice.options[start_index]),
            lambda: self.walk_each_option(choice, walk_body, start_index + 1),
        )

    # Checkpoints

    def create_checkpoint(self) -> Checkpoint:
        exit_counts = len(self.control.exits.returns), len(self.control.exits.breaks), len(self.control.exits.continues)
        return Checkpoint(self.heap.copy(), self.guard, self.records.lengths, exit_counts, len(self.heap.journal))

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.heap = checkpoint.heap.copy()
        self.guard = checkpoint.guard
        self.records.truncate_lists(checkpoint.lengths)
        for pending_paths, length in zip(vars(self.control.exits).values(), checkpoint.exit_counts, strict=True):
            del pending_paths[length:]

    def get_records_since(self, checkpoint: Checkpoint) -> WalkRecords:
        return self.records.copy_tail(checkpoint.lengths)


def _describe_error(error: UnsupportedError | RecursionError) -> str:
    """Return the message of `error`. One that is an `UnsupportedCause` keeps its type."""
    if isinstance(error, RecursionError):
        return "code that is nested too deeply"
    return next((arg for arg in error.args if isinstance(arg, UnsupportedCause)), str(error))


def _strip_entry_guard(guard: Expr, entry_guard: Expr, depth: int = 50) -> Expr:
    """Remove `entry_guard` from the conjunction `guard`, so that a joined value does not depend on outer branches."""
    if guard is entry_guard:
        return algebra.TRUE
    if depth and algebra.is_apply(guard, op.logical_and):
        return algebra.logical_and(_strip_entry_guard(guard.args[0], entry_guard, depth - 1), guard.args[1])
    return guard
