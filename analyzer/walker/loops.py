"""Loops. A loop is walked once for all its iterations, and unrolled only where that fails."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import libcst as cst

from ..expressions import algebra
from ..expressions.evaluator import evaluate_data, sort_axes
from ..expressions.indexing import is_always_false
from ..expressions.nodes import Axis, Expr, OpaqueExpr, allocate_serial, count_elements, find_latents
from ..expressions.recurrence import ArrayWrite
from ..expressions.tensor import OpaqueValue, as_tensor
from ..model_ir import Loop, SiteNode, UnsupportedCause
from . import resource_limits
from .abstract_values import UNBOUND, Frame, SymbolicList, SymbolicSequence, as_scalar, map_expressions
from .assignment import assign_target
from .containers import as_sequence
from .control_state import Exits
from .heap import try_concretize
from .interpreter import Checkpoint, Walker, register_visitor
from .loop_carried_state import LoopCarriedState
from .pure_calls import evaluate_truth
from .records import WalkRecords
from .source import iter_nodes

_MAX_WIDENING_PASS_COUNT = 12
_MAX_PEELED_COUNT = 3
_PEELABLE_CAUSES = (UnsupportedCause.UNSTABLE_LOOP_TYPE, UnsupportedCause.SHARED_MEMORY_WRITE)
_COUNTING_HEADER = re.compile(r"for .* in (range|enumerate)\(([^,()]|\([^()]*\))*\)")
_INITIAL_WHILE_ITERATION_COUNT = 12
_MAX_WHILE_ITERATION_COUNT = 200_000


@dataclass(frozen=True)
class _LoopBody:
    run_iteration: Callable[[Any], None]
    """Walks one iteration, given its index."""
    run_else: Callable[[], None]
    """Walks the `else` clause, after a loop that did not `break`."""
    record: Loop


def _walk_iteration(walker: Walker, body: _LoopBody, index: Any) -> None:
    entry_guard = walker.guard
    exit_count = len(walker.control.exits)
    continue_count = len(walker.control.exits.continues)
    with walker.override_state(iterations=(*walker.control.iterations, as_tensor(index).body)):
        path = walker.walk_path(lambda: body.run_iteration(index))
    paths = [*walker.control.exits.continues[continue_count:], path]
    del walker.control.exits.continues[continue_count:]
    walker.join_paths(paths, entry_guard, is_exhaustive=len(walker.control.exits) == exit_count)


def _walk_loop(
    walker: Walker, node: cst.CSTNode, target: cst.CSTNode | None, header: str, walk_iterations: Callable[[Loop], None]
) -> None:
    """Create the record of a loop, pass it to `walk_iterations`, and join the paths that break out of the loop."""
    names = tuple(name.value for name in iter_nodes(target, cst.Name)) if target else ()
    record = Loop(
        walker.control.frame.source.get_location(node), walker.control.frame.source.get_column(node), names, header
    )
    walker.records.loops.append(record)
    entry_guard = walker.guard
    return_count = len(walker.control.exits.returns)
    site_count = len(walker.records.sites)

    def walk_and_join() -> None:
        with walker.override_state(exits=Exits(walker.control.exits.returns), loops=(*walker.control.loops, record)):
            path = walker.walk_path(lambda: walk_iterations(record))
            breaks = walker.control.exits.breaks
        record.sites[:] = dict.fromkeys(site.name for site in walker.records.sites[site_count:] if record in site.loops)
        walker.join_paths([*breaks, path], entry_guard, is_exhaustive=len(walker.control.exits.returns) == return_count)

    _walk_with_quota(walker, walk_and_join)


def _walk_with_quota(walker: Walker, walk_loop: Callable[[], None]) -> None:
    """Abandon an outermost loop that exceeds its quota, and invalidate every name that it mentions."""
    if not walker.budget.limits_work or walker.budget.has_loop_quota:
        return walk_loop()
    checkpoint = walker.create_checkpoint()
    node = walker.control.node
    try:
        with walker.budget.enforce_loop_quota():
            return walk_loop()
    except resource_limits.LoopQuotaExceeded:
        walker.restore_checkpoint(checkpoint)
    names = dict.fromkeys(name.value for name in iter_nodes(node, cst.Name)) if node else {}
    values = [value for name in names if (value := walker.lookup_name(name)) is not UNBOUND]
    result = walker.record_unsupported(
        "this loop, because the work limit is exceeded",
        [*values, walker.control.frame],
        may_have_side_effects=True,
        reason="budget",
    )
    for name in _find_assigned_names(node) if isinstance(node, cst.For | cst.While) else ():
        walker.bind_name(name, result)
    if node and any(iter_nodes(node, cst.Return)):
        walker.walk_branches(
            algebra.cast_expression(result.body, "bool"),
            lambda: walker.suspend_path(walker.control.exits.returns, result),
            lambda: None,
        )
    return None


def _find_assigned_names(loop: cst.CSTNode) -> set[str]:
    node_types = (cst.AssignTarget, cst.AugAssign, cst.AnnAssign, cst.For, cst.NamedExpr, cst.AsName, cst.FunctionDef)
    binders: list[Any] = list(iter_nodes(loop, *node_types))
    targets = [getattr(node, "target", None) or node.name for node in binders]
    name_targets = (target for target in targets if not isinstance(target, cst.Subscript | cst.Attribute))
    return {name.value for target in name_targets for name in iter_nodes(target, cst.Name)}


def _build_else_walker(walker: Walker, clause: cst.Else | None) -> Callable[[], None]:
    exits = walker.control.exits
    loops = walker.control.loops  # the clause is outside the loop

    def walk_else() -> None:
        if clause is not None:
            with walker.override_state(exits=exits, loops=loops):
                walker.run_statements([clause.body])

    return walk_else


def walk_for_clause(
    walker: Walker,
    node: cst.For | cst.CompFor,
    iterable: Any,
    walk_body: Callable[[], None],
    clause: cst.Else | None = None,
) -> None:
    items = walker.try_operation([iterable], lambda: as_sequence(walker, iterable))
    items = items if isinstance(items, SymbolicSequence) else as_sequence(walker, items)
    walk_else = _build_else_walker(walker, clause)

    def run_iteration(index: Any) -> None:
        assign_target(walker, node.target, walker.try_operation([items, index], lambda: items.get_item(index)))
        walk_body()

    header = f"for {walker.get_source_text(node.target)} in {walker.get_source_text(node.iter)}"
    checkpoint = walker.create_checkpoint() if isinstance(iterable, list) else None
    _walk_loop(
        walker,
        node.target,
        node.target,
        header,
        lambda record: _walk_counted_loop(walker, _LoopBody(run_iteration, walk_else, record), items.length),
    )
    if checkpoint and _has_changed_length(
        checkpoint.heap.get_slot(iterable, default=iterable), walker.heap.get_slot(iterable, default=iterable)
    ):
        walker.restore_checkpoint(checkpoint)
        walker.add_unsupported_record(
            "a loop over a list whose length changes during the loop", "statement", may_have_side_effects=False
        )
        walker.heap.invalidate_objects([iterable], walker.heap.summarize_entries(iterable), deep=False)
        walk_for_clause(walker, node, iterable, walk_body, clause)


def _has_changed_length(before: Any, after: Any) -> bool:
    def get_length(contents: Any) -> Expr | None:
        if isinstance(contents, SymbolicList):
            return contents.length
        return algebra.as_expression(len(contents)) if isinstance(contents, list) else None

    return (
        get_length(before) is not None and get_length(after) is not None and get_length(before) is not get_length(after)
    )


def _walk_counted_loop(walker: Walker, body: _LoopBody, count: Any) -> None:
    count = try_concretize(count)
    if not walker.policy.has_concrete_inputs and not isinstance(count, OpaqueValue) and _is_too_long(walker, count):
        count = OpaqueValue(OpaqueExpr("length", as_tensor(count).body))
    if not isinstance(count, int):
        return _walk_symbolically(walker, body, 0, count)
    body.record.count = count
    checkpoint = walker.create_checkpoint()
    if count < 2 or walker.policy.unroll_first:
        if _try_unroll(walker, body, count, checkpoint, unconditionally=count < 2):
            return body.run_else()
        walker.restore_checkpoint(checkpoint)
    _walk_symbolically(walker, body, 0, count)
    if not (unknown := walker.get_records_since(checkpoint).unknown) or walker.budget.is_exhausted:
        return None
    # A variable often has its final type only after the first iteration, as when it is initialized to None.
    for peeled_count in range(1, min(_MAX_PEELED_COUNT + 1, count - 1)):
        if not any(record.cause in _PEELABLE_CAUSES for record in unknown):
            break
        walker.restore_checkpoint(checkpoint)
        if _try_unroll(walker, body, peeled_count, checkpoint):
            _walk_symbolically(walker, body, peeled_count, count - peeled_count, checkpoint)
            if not (unknown := walker.get_records_since(checkpoint).unknown):
                return None
    walker.restore_checkpoint(checkpoint)
    if _try_unroll(walker, body, count, checkpoint):
        return body.run_else()
    walker.restore_checkpoint(checkpoint)
    return _walk_symbolically(walker, body, 0, count)


def _is_too_long(walker: Walker, count: Any) -> bool:
    outer_iteration_count = count_elements(axis for axis in walker.control.axes if axis.size is not None)
    return bool(
        as_tensor(count).body.bounds[1] * outer_iteration_count
        > walker.policy.max_array_size / resource_limits.MAX_ARRAY_SIZE * resource_limits.MAX_ITERATION_COUNT
    )


def _try_unroll(
    walker: Walker, body: _LoopBody, count: int, checkpoint: Checkpoint, unconditionally: bool = False
) -> bool:
    """Walk the first `count` iterations one by one, and return whether that succeeded.

    Unless `unconditionally`, it fails at the first unsupported construct or at the unroll limit.
    """
    body.record.carried.clear()
    earlier_latents: set[Any] = set()
    for index in range(count):
        if walker.guard is algebra.FALSE:
            break
        site_count = len(walker.records.sites)
        walker.budget.step_count += 1
        _walk_iteration(walker, body, index)
        _record_carried_sites(body.record, walker.records.sites[site_count:], earlier_latents)
        earlier_latents.update(site.latent_variable for site in walker.records.sites[site_count:])
        is_over_limit = _is_over_unroll_limit(walker, checkpoint)
        if not unconditionally and (is_over_limit or len(walker.records.unknown) > checkpoint.lengths["unknown"]):
            return False
    return True


def _is_over_unroll_limit(walker: Walker, checkpoint: Checkpoint) -> bool:
    return (
        walker.budget.is_exhausted
        or len(walker.records.sites) - checkpoint.lengths["sites"] > walker.policy.max_unrolled_site_count
    )


def _record_carried_sites(
    record: Loop, sites: Sequence[SiteNode], earlier_latents: set[Any], latents: Sequence[Any] | None = None
) -> None:
    if latents is None:
        latents = (
            find_latents(*(expression for site in sites for expression in (*site.inputs, site.guard)))
            if earlier_latents
            else []
        )
    record.carried[:] = dict.fromkeys(
        [*record.carried, *(latent.name for latent in latents if latent in earlier_latents)]
    )


def _walk_symbolically(
    walker: Walker, body: _LoopBody, first_index: int, count: Any, peeled_from: Checkpoint | None = None
) -> None:
    """Walk the body once for `count` iterations, whose indices start at `first_index`."""
    if walker.guard is algebra.FALSE:
        return
    size, limit = _compute_loop_extent(count)
    if size == 0:
        return body.run_else()
    if peeled_from is None:
        body.record.carried.clear()
    body.record.count = None if size is None else size + first_index
    axis = Axis(body.record.bindings[0] if body.record.bindings else "t", size)
    axis.equals_loop_variable = not first_index and bool(_COUNTING_HEADER.fullmatch(body.record.header))
    in_range = algebra.TRUE if limit is None else algebra.less(algebra.build_index(axis), limit)
    # Jumps out of the loop are represented by loop-carried variables.
    flags = Frame(walker.control.frame.source, None, {})
    for name, value in (("running", True), ("returned", False), ("result", UNBOUND)):
        walker.heap.set_slot(flags, name, value)
    checkpoint = walker.create_checkpoint()
    carried = LoopCarriedState(checkpoint.heap, (*walker.control.axes, axis), allocate_serial())

    def walk_iteration() -> None:
        entry_guard = walker.guard
        with walker.override_state(exits=Exits()):
            paths = [
                walker.walk_path(
                    lambda: _walk_iteration(
                        walker, body, as_scalar(algebra.add(algebra.build_index(axis), first_index))
                    )
                )
            ]
            for path in (*walker.control.exits.returns, *walker.control.exits.breaks):
                assert path.heap is not None
                path.heap.set_slot(flags, "running", False)
                paths.append(path._replace(value=None))
            for path in walker.control.exits.returns:
                assert path.heap is not None
                path.heap.set_slot(flags, "returned", True)
                path.heap.set_slot(flags, "result", path.value)
                if size is not None:
                    walker.add_unsupported_record("a `return` inside a loop", "expression", may_have_side_effects=False)
        walker.join_paths(paths, entry_guard, is_exhaustive=True)

    causes: list[Any] = []
    with walker.override_state(axes=(*walker.control.axes, axis)):
        for _ in range(1 if walker.budget.is_exhausted and walker.budget.limits_work else _MAX_WIDENING_PASS_COUNT):
            walker.restore_checkpoint(checkpoint)
            walker.heap = carried.build_body_heap()
            walker.walk_branches(
                algebra.logical_and(in_range, evaluate_truth(walker, walker.heap.get_slot(flags, "running"))),
                walk_iteration,
                lambda: None,
            )
            if not carried.widen_types(walker.heap):
                break
            # An unsupported construct makes the state of the next pass opaque, which would hide its record.
            causes += [
                unknown for unknown in walker.get_records_since(checkpoint).unknown if not unknown.may_have_side_effects
            ]
        else:
            walker.restore_checkpoint(checkpoint)
            walker.add_unsupported_record(
                "a loop whose state does not reach a fixed point",
                "budget",
                True,
                walker.heap.collect_dependencies(*walker.get_local_values()),
            )
            carried.widen_to_top()
            walker.heap = carried.build_body_heap()
            if not (walker.budget.is_exhausted and len(walker.control.axes) > 2):
                walker.walk_branches(in_range, walk_iteration, lambda: None)
    walker.records.unknown += causes
    walker.records.escaping += [algebra.ZERO] * len(causes)
    _close_loop(walker, body.record, carried, checkpoint, peeled_from)
    result = walker.heap.get_slot(flags, "result")
    walker.walk_branches(
        evaluate_truth(walker, walker.heap.get_slot(flags, "returned")),
        lambda: walker.suspend_path(walker.control.exits.returns, result),
        lambda: None,
    )
    if walker.guard is not algebra.FALSE:
        walker.walk_branches(
            evaluate_truth(walker, walker.heap.get_slot(flags, "running")), body.run_else, lambda: None
        )
    return None


def _compute_loop_extent(count: Any) -> tuple[int | None, Expr | None]:
    """Return the size of the loop's axis, and the expression of `count` if it may differ from that size."""
    if isinstance(count, int):
        return count, None
    limit = algebra.cast_expression(count.body, "int")
    if limit.is_data and count_elements(limit.axes) < 2**31:
        return max(int(evaluate_data(limit, sort_axes(limit.axes)).max(initial=0)), 0), limit
    if limit.bounds[1] < 2**20:
        return max(int(limit.bounds[1]), 0), limit
    return None, limit if limit.depends_on_latent or limit.free_loop_states else None


def _close_loop(
    walker: Walker, record: Loop, carried: LoopCarriedState, checkpoint: Checkpoint, peeled_from: Checkpoint | None
) -> None:
    body_records = walker.get_records_since(checkpoint)
    sites = body_records.sites
    if message := carried.solve_placeholders(walker.heap, body_records.writes):
        walker.add_unsupported_record(message, "expression", may_have_side_effects=False)
    site_inputs = [expression for site in sites for expression in (*site.inputs, site.guard)]
    latents = {site.latent_variable for site in walker.get_records_since(peeled_from or checkpoint).sites}
    _record_carried_sites(record, sites, latents, carried.find_carried_latents(site_inputs))
    new_records = walker.get_records_since(checkpoint)
    _resolve_records(new_records, carried)
    walker.records.truncate_lists(checkpoint.lengths)
    walker.records.extend_lists(new_records)
    walker.heap = carried.build_exit_heap(walker.heap)


def _resolve_records(records: WalkRecords, carried: LoopCarriedState) -> None:
    """Replace the placeholders of `carried` in every field of `records` that may read one."""
    resolve = carried.resolve_placeholders
    records.sites = [
        replace(
            site,
            key=map_expressions(site.key, resolve),
            dist=map_expressions(site.dist, resolve),
            value=map_expressions(site.value, resolve),
            missing_mask=map_expressions(site.missing_mask, resolve),
            guard=resolve(site.guard),
            size=map_expressions(site.size, resolve),
            weight=map_expressions(site.weight, resolve),
        )
        for site in records.sites
    ]
    records.faults = [
        replace(fault, condition=resolve(fault.condition), index=map_expressions(fault.index, resolve))
        for fault in records.faults
    ]
    records.failures = [replace(failure, guard=resolve(failure.guard)) for failure in records.failures]
    records.branches = [replace(branch, condition=resolve(branch.condition)) for branch in records.branches]
    records.computed = list(map(resolve, records.computed))
    records.escaping = list(map(resolve, records.escaping))
    records.writes = [
        (owner, ArrayWrite((carried.axis, *write.axes), tuple(map(resolve, write.positions))))
        for owner, write in records.writes
    ]


@register_visitor(cst.For)
def _walk_for(walker: Walker, node: cst.For) -> None:
    walk_for_clause(
        walker, node, walker.evaluate_node(node.iter), lambda: walker.run_statements([node.body]), node.orelse
    )


@register_visitor(cst.While)
def _walk_while(walker: Walker, node: cst.While) -> None:
    walk_else = _build_else_walker(walker, node.orelse)

    def exit_loop() -> None:
        walk_else()
        if walker.guard is not algebra.FALSE:
            walker.suspend_path(walker.control.exits.breaks)

    def run_iteration(_: Any) -> None:
        walker.walk_branches(
            walker.record_branch(evaluate_truth(walker, walker.evaluate_node(node.test))),
            lambda: walker.run_statements([node.body]),
            exit_loop,
        )

    def walk_iterations(record: Loop) -> None:
        checkpoint = walker.create_checkpoint()
        body = _LoopBody(run_iteration, lambda: None, record)
        if _try_unroll_while(walker, body, checkpoint, _INITIAL_WHILE_ITERATION_COUNT):
            return
        depends_only_on_data = all(
            path.guard.is_data
            for path in (*walker.control.exits.breaks, *walker.control.exits.returns[checkpoint.exit_counts[0] :])
        )
        if depends_only_on_data and (
            (walker.policy.has_concrete_inputs and _try_bound_while(walker, run_iteration, record, checkpoint))
            or _try_unroll_while(walker, body, checkpoint, walker.budget.max_step_count // 10)
        ):
            return
        walker.restore_checkpoint(checkpoint)
        walker.add_unsupported_record(
            "a `while` loop whose length is not known in advance",
            "budget" if depends_only_on_data else "expression",
            False,
        )
        _walk_symbolically(walker, body, 0, OpaqueValue(OpaqueExpr("rounds")))

    _walk_loop(walker, node, None, f"while {walker.get_source_text(node.test)}", walk_iterations)


def _try_unroll_while(walker: Walker, body: _LoopBody, checkpoint: Checkpoint, max_iteration_count: int) -> bool:
    """Return whether all paths leave the loop within `max_iteration_count` unrolled iterations."""
    walker.restore_checkpoint(checkpoint)
    body.record.carried.clear()
    earlier_latents: set[Any] = set()
    for index in range(max_iteration_count):
        site_count = len(walker.records.sites)
        _walk_iteration(walker, body, index)
        _record_carried_sites(body.record, walker.records.sites[site_count:], earlier_latents)
        earlier_latents.update(site.latent_variable for site in walker.records.sites[site_count:])
        if walker.guard is algebra.FALSE:
            return True
        is_unbounded = walker.guard is not checkpoint.guard and (
            walker.guard.is_opaque or index >= _INITIAL_WHILE_ITERATION_COUNT
        )
        if is_unbounded or _is_over_unroll_limit(walker, checkpoint):
            break
    return False


def _try_bound_while(
    walker: Walker, run_iteration: Callable[[Any], None], record: Loop, checkpoint: Checkpoint
) -> bool:
    """Return whether the data prove that the loop ends within one of a growing series of iteration counts."""
    unfinished_guards: list[Expr] = []
    body = _LoopBody(run_iteration, lambda: unfinished_guards.append(walker.guard), record)
    iteration_count = 4 * _INITIAL_WHILE_ITERATION_COUNT
    while iteration_count <= _MAX_WHILE_ITERATION_COUNT:
        walker.restore_checkpoint(checkpoint)
        unfinished_guards.clear()
        _walk_symbolically(walker, body, 0, iteration_count)
        if walker.get_records_since(checkpoint).unknown or not all(guard.is_data for guard in unfinished_guards):
            break
        if all(map(is_always_false, unfinished_guards)):
            record.count = None
            return True
        iteration_count *= 4
    return False


def walk_library_loop(walker: Walker, header: str, count: Any, walk_body: Callable[[Any], None]) -> None:
    """Walk the loop that the current library call runs. `walk_body` takes the iteration index."""
    assert walker.control.node is not None
    _walk_loop(
        walker,
        walker.control.node,
        None,
        header,
        lambda record: _walk_counted_loop(walker, _LoopBody(walk_body, lambda: None, record), count),
    )


def walk_unbounded_loop(walker: Walker, walk_body: Callable[[], Any]) -> None:
    """Walk code that an unknown caller runs any number of times."""
    record = Loop(walker.location, 0, (), "")

    def walk_iterations() -> None:
        with walker.override_state(exits=Exits()):
            _walk_symbolically(
                walker, _LoopBody(lambda _: walk_body(), lambda: None, record), 0, OpaqueValue(OpaqueExpr("calls"))
            )

    _walk_with_quota(walker, walk_iterations)


@register_visitor(cst.Break)
def _walk_break(walker: Walker, node: cst.Break) -> None:
    walker.suspend_path(walker.control.exits.breaks)


@register_visitor(cst.Continue)
def _walk_continue(walker: Walker, node: cst.Continue) -> None:
    walker.suspend_path(walker.control.exits.continues)
