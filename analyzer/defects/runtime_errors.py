"""Finds distribution calls, broadcasts and indexing operations that raise, and the sites that depend on them."""

import re
from collections.abc import Collection, Iterator

from ..expressions import algebra
from ..expressions.nodes import Data, Expr, Latent, find_latents, traverse_postorder
from ..expressions.tensor import Tensor
from ..model_ir import FailedOperation, ModelIR, RaiseCondition, SiteNode
from .defect import Defect, describe_first_element, format_relative_location, is_satisfiable, split_conjuncts


def find_invalid_calls(walk: ModelIR) -> Iterator[Defect]:
    for failure in walk.failures:
        if failure.category == "call":
            yield _build_failure_defect(
                walk, failure, "use this library's signature; parameter names differ between libraries"
            )


def find_shape_mismatches(walk: ModelIR) -> Iterator[Defect]:
    for failure in walk.failures:
        if failure.category == "shape" and _is_reachable(failure.guard):
            yield _build_failure_defect(
                walk, failure, "make the shapes compatible, or index the smaller array by each row's group"
            )


def find_out_of_range_indices(walk: ModelIR) -> Iterator[Defect]:
    help_text = "indices start at 0: subtract 1 from codes that start at 1, or enlarge the array"
    for failure in () if walk.has_concrete_inputs else walk.failures:
        if failure.category == "index" and _is_reachable(failure.guard):
            yield _build_failure_defect(walk, failure, help_text)
    for raise_condition in walk.raise_conditions:
        if raise_condition.index is None:
            continue
        index, size, array = raise_condition.index
        # An unknown condition that is loop-invariant cannot exclude only the out-of-range iterations.
        conditions = split_conjuncts(raise_condition.condition)
        required_conditions = {
            condition
            for condition in conditions
            if condition.is_data or walk.has_concrete_inputs or condition.axes or condition.depends_on_latent
        }
        guard = algebra.logical_and(*required_conditions)
        if index.is_data and is_satisfiable(guard) and len(conditions - required_conditions) < 2:
            element = describe_first_element(
                Tensor((), index), Tensor((), guard), sorted(guard.axes, key=lambda axis: axis.serial)
            )
            latents = find_latents(array)
            name = f"`{latents[0].name}`" if len(latents) == 1 else "an array"
            value, _, position = (element or "").partition(" at index ")
            message = f"index {value} is out of range for {name}, of size {size}" + f" (at position {position})" * bool(
                position
            )
            leaves = [node for node in traverse_postorder([index, array]) if isinstance(node, Latent | Data)]
            yield _locate_defect(
                _find_first_dependent(walk, leaves, raise_condition), raise_condition, message, help_text
            )


def _is_reachable(guard: Expr) -> bool:
    """Return whether `guard` is assumed satisfiable: the data allow it, and it has at most one unknown condition.

    Two unknown conditions may be mutually exclusive.
    """
    conditions = split_conjuncts(guard)
    unknown_conditions = [condition for condition in conditions if not condition.is_data]
    return len(unknown_conditions) < 2 and is_satisfiable(
        algebra.logical_and(*conditions.difference(unknown_conditions))
    )


def _find_first_dependent(
    walk: ModelIR, nodes: Collection[Expr], cause: FailedOperation | RaiseCondition
) -> SiteNode | None:
    """Return the first site that depends on all `nodes`.

    A site on the line of `cause` is preferred, because other sites may read the same nodes validly.
    """
    sites = [
        site for site in walk.sites if nodes and set(nodes) <= set(traverse_postorder([*site.inputs, site.value.body]))
    ]
    return next((site for site in sites if site.location == cause.location), sites[0] if sites else None)


def _build_failure_defect(walk: ModelIR, failure: FailedOperation, help_text: str) -> Defect:
    return _locate_defect(
        _find_first_dependent(walk, [failure.result], failure),
        failure,
        _format_broadcast_error(str(failure.error)),
        help_text,
    )


def _format_broadcast_error(error: str) -> str:
    """Return the message `error`, replacing NumPy's broadcast messages, which refer to NumPy's internal arguments."""
    shapes = re.findall(r"\([\d, ]*\)", error) if re.search("objects cannot be|operands could not be", error) else []
    return f"the shapes {' and '.join(shapes)} do not broadcast" if shapes else error.strip()


def _locate_defect(
    site: SiteNode | None, cause: FailedOperation | RaiseCondition, message: str, help_text: str
) -> Defect:
    is_on_other_line = site is not None and site.location != cause.location
    return Defect(
        site or cause,
        message,
        help_text,
        f"the error is raised {format_relative_location(cause, site)}" if site and is_on_other_line else "",
    )
