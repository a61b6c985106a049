"""The work budget of a walk, and the checks that keep a source-only walk from running unsafe or large computations.

Constant folding is restricted to an allow-list of functions, and to small arguments.
"""

import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..expressions.nodes import allocate_serial
from ..expressions.tensor import TENSOR_RULES, Tensor, UnsupportedError

MAX_ARRAY_SIZE = 10**6
MAX_ITERATION_COUNT = 10**4
"""A source-only walk treats the length of a longer loop as unknown, which needs no arrays of that length."""
MAX_CONCRETE_STEP_COUNT = 200_000
"""The statements that a walk with concrete inputs may run, over all loop passes, before it stops unrolling."""
MAX_SOURCE_STEP_COUNT = 20_000
"""The same limit for a source-only walk."""
MAX_VISIT_COUNT = 2_000_000
"""The heap objects that a source-only walk may visit. Lists that contain one another have exponentially many items."""
WORK_PER_STEP = 8
"""Work is measured in expressions created and objects visited, because statements differ widely in cost."""
MIN_LOOP_QUOTA = 5_000
_MAX_INTEGER_BITS = 4096
_MAX_COMBINATORIAL_ARGUMENT = 1000


class SizeLimitError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("a computation this large")


class LoopQuotaExceeded(BaseException):
    """The outermost loop has exceeded its work quota.

    It is a `BaseException`, so that no rule inside the loop catches it and continues with an opaque value.
    """


class Budget:
    """Counts the work of a walk. Unless `limits_work` is true, only the number of statements is limited."""

    def __init__(self, max_step_count: int, *, limits_work: bool = True) -> None:
        self.max_step_count = max_step_count
        self.limits_work = limits_work
        self._min_remaining_work: float | None = None
        self._min_remaining_visits = -math.inf
        self.reset_counters()

    def reset_counters(self) -> None:
        self.step_count = 0
        self.start_serial = allocate_serial()
        self.remaining_visits: float = MAX_VISIT_COUNT if self.limits_work else math.inf

    @property
    def remaining_work(self) -> float:
        work = allocate_serial() - self.start_serial + (MAX_VISIT_COUNT - self.remaining_visits) / 2
        return WORK_PER_STEP * self.max_step_count - work

    @property
    def is_exhausted(self) -> bool:
        """Whether the walk should stop entering calls and unrolling loops."""
        return self.step_count > self.max_step_count or (self.limits_work and self.remaining_work < 0)

    @property
    def is_over_hard_limit(self) -> bool:
        """Whether the walk should also skip the remaining statements of the active functions."""
        return self.limits_work and self.remaining_work < -WORK_PER_STEP * MAX_SOURCE_STEP_COUNT

    @property
    def has_loop_quota(self) -> bool:
        return self._min_remaining_work is not None

    def check_loop_quota(self) -> None:
        if self._min_remaining_work is not None and self.remaining_work < self._min_remaining_work:
            raise LoopQuotaExceeded

    def charge_visits(self, visit_count: float) -> None:
        """Count completed work, and raise `LoopQuotaExceeded` if it exceeds the quota of the current loop."""
        self.remaining_visits -= visit_count
        if self.remaining_visits < self._min_remaining_visits:
            raise LoopQuotaExceeded

    def reserve_visits(self, visit_count: int) -> None:
        """Count work in advance, or raise `SizeLimitError` if `visit_count` exceeds the remaining visits."""
        if visit_count > max(self.remaining_visits, 1):
            raise SizeLimitError
        self.remaining_visits -= visit_count

    @contextmanager
    def enforce_loop_quota(self) -> Iterator[None]:
        """Raise `LoopQuotaExceeded` inside the block once the work exceeds the budget by half."""
        quota = max(self.remaining_work + WORK_PER_STEP * self.max_step_count / 2, MIN_LOOP_QUOTA)
        self._min_remaining_visits = self.remaining_visits - 2 * quota
        self._min_remaining_work = self.remaining_work - quota
        try:
            yield
        finally:
            self._min_remaining_work = None
            self._min_remaining_visits = -math.inf

    @contextmanager
    def limit_steps(self, max_step_count: int) -> Iterator[None]:
        previous_limit = self.max_step_count
        self.max_step_count = max_step_count
        try:
            yield
        finally:
            self.max_step_count = previous_limit


_SHAPE_CONSTRUCTORS = {np.zeros, np.ones, np.full}
_SQUARE_CONSTRUCTORS = {np.eye, np.identity, np.tri, np.tril_indices, np.triu_indices, np.diag_indices}
_CONSTANT_COST_FUNCTIONS = {len, isinstance, getattr, callable, hasattr, type, operator.is_}
_LINEAR_SIZE_FUNCTIONS = {
    *(abs, divmod, sorted, set, frozenset, str, repr, format, int, float, bool, min, max, sum, any, all, dict.get),
    *(operator.contains, np.float64, np.int64, np.array, np.asarray, np.unique, np.reshape, np.transpose),
    *(np.sum, np.mean, np.std, np.var, np.min, np.max, np.cumsum, np.argsort, np.median, np.nonzero),
    *(np.concatenate, np.stack, np.column_stack),
}
_QUADRATIC_FUNCTIONS = {np.diag, np.sort, np.polyval}
_COMBINATORIAL_FUNCTIONS = {round, math.factorial, math.comb, math.perm, math.prod, math.lcm}
_SCALAR_TYPES = (int, float, bool, np.float64, np.float32, np.int64, np.int32, np.bool_)
_FORMATTER_NAMES = ("mod", "format", "_format_field", "_invoke_method")
"""Matched by name, because the last two are nested functions of the walker."""


def is_foldable(function: Any) -> bool:
    """Return whether `function` is on the allow-list, which includes the analyzer's helpers."""
    module = getattr(function, "__module__", None) or ""
    if isinstance(function, np.ufunc) or module == "math" or module.startswith("sitegraph.analyzer"):
        return True
    if module == "_operator":
        return function.__name__ not in ("call", "attrgetter", "methodcaller", "itemgetter")
    groups = (
        TENSOR_RULES,
        _SHAPE_CONSTRUCTORS,
        _SQUARE_CONSTRUCTORS,
        _CONSTANT_COST_FUNCTIONS,
        _LINEAR_SIZE_FUNCTIONS,
        {np.arange, pow, round},
    )
    return any(function in group for group in groups)


def _collect_leaves(value: Any, max_size: int) -> list[Any]:
    leaves = []
    pending = [value]
    visit_count = 0
    while pending:
        if isinstance(value := pending.pop(), list | tuple | set | frozenset | dict):
            pending += [*value, *(value.values() if isinstance(value, dict) else ())]
        else:
            leaves.append(value)
        if (visit_count := visit_count + 1) + len(pending) > max_size:
            raise SizeLimitError
    return leaves


def _count_elements(leaf: Any) -> int:
    if isinstance(leaf, np.ndarray | Tensor):
        return math.prod(max(size, 1) for size in leaf.shape)  # summing an empty axis leaves the others
    if isinstance(leaf, range):
        return abs(leaf.stop - leaf.start) // abs(leaf.step)
    return len(leaf) if isinstance(leaf, str | bytes) else 1


def check_value_size(value: Any, max_size: int) -> None:
    """Raise `SizeLimitError` if `value`, before it is hashed or converted to an array, exceeds `max_size`."""
    if sum(map(_count_elements, _collect_leaves(value, max_size))) > max_size:
        raise SizeLimitError


def check_call_size(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], max_size: int) -> None:
    """Raise `SizeLimitError` unless the result and the work of the call are bounded by about `max_size` elements."""
    if function in _CONSTANT_COST_FUNCTIONS:
        return
    groups = [_collect_leaves(value, max_size) for value in (*args, *kwargs.values())]
    leaves = [leaf for group in groups for leaf in group]
    if any(callable(leaf) and leaf not in _SCALAR_TYPES for leaf in leaves):
        raise UnsupportedError("a function that is passed as a callback")
    sizes = [max(sum(map(_count_elements, group)), 1) for group in groups]
    if (
        any(_is_costly(function, leaf) for leaf in leaves)
        or _estimate_result_size(function, args, kwargs, sizes, leaves) > max_size
    ):
        raise SizeLimitError


def _is_costly(function: Any, leaf: Any) -> bool:
    """Return whether `leaf` could make one result element large: a long integer, a wide field or an object array."""
    is_numpy = isinstance(function, np.ufunc) or str(getattr(function, "__module__", "")).startswith("numpy")
    if isinstance(leaf, int):
        return leaf.bit_length() > (63 if is_numpy else _MAX_INTEGER_BITS)
    if isinstance(leaf, str | bytes) and is_numpy:  # it may name a dtype
        return len(leaf) > 40 or bool(re.search(r"\d{3}|\d[,)]|\bO\b|object", str(leaf)))
    if isinstance(leaf, str | bytes):
        return getattr(function, "__name__", "") in _FORMATTER_NAMES and bool(
            re.search(r"\d{5}|%.?\*|:[^}]*{", str(leaf))
        )
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biufcU"


def _estimate_result_size(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], sizes: Sequence[int], leaves: Sequence[Any]
) -> float:
    """Return an approximate upper bound on the elements that the call creates. `sizes` are those of its arguments."""
    values = [*args, *kwargs.values()]
    name = getattr(function, "__name__", "")
    integers = [abs(int(leaf)) for leaf in leaves if isinstance(leaf, int | np.integer)]
    arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray | Tensor)]
    if function in (pow, operator.pow, operator.lshift) and all(isinstance(value, int) for value in values):
        bits_per_step = 1 if function is operator.lshift else max(values[0].bit_length() - 1, 0)
        return math.inf if kwargs or values[1] * bits_per_step > _MAX_INTEGER_BITS else 1
    if function in _COMBINATORIAL_FUNCTIONS:
        return math.inf if max([*integers, *sizes], default=0) > _MAX_COMBINATORIAL_ARGUMENT else 1
    if function is np.arange:
        return _compute_arange_length(*args[:3], **kwargs)
    if function in _SHAPE_CONSTRUCTORS:
        return _multiply_integers(args[0] if args else kwargs.get("shape", 0))
    if function in _SQUARE_CONSTRUCTORS:
        return max([*integers, *map(_multiply_integers, arrays)], default=0) ** 2
    if function is operator.getitem:
        row_size = sizes[0] // max(len(values[0]), 1) if isinstance(values[0], np.ndarray) else 1
        return max(sizes[0], row_size * math.prod(map(_count_elements, _collect_leaves(values[1], MAX_ARRAY_SIZE))))
    if function in _LINEAR_SIZE_FUNCTIONS or name in ("_concatenate_strings", "_format_field"):
        return sum(sizes)
    if function in (np.matmul, np.dot, operator.matmul):
        return math.prod(sizes) / (arrays[0].shape[-1] or 1) ** 2 if _are_matrices(values) else math.prod(sizes)
    if (
        isinstance(function, np.ufunc)
        or function in (np.where, np.clip)
        or function.__module__ in ("_operator", "math")
    ):
        if not any(isinstance(value, str | bytes | list | tuple | range) for value in values):
            return math.prod(np.broadcast_shapes(*(getattr(value, "shape", ()) for value in values)))
        if function is not operator.mul:
            return math.prod(sizes) if arrays or isinstance(function, np.ufunc) else sum(sizes)
    # Any other function may repeat each argument by every other argument, and by every count after the first.
    counts = values if function is np.bincount or not _is_array_like(values[0] if values else 0) else values[1:]
    repeats = math.prod(_multiply_integers(count) for count in counts if not isinstance(count, np.ndarray))
    repeats *= max((_find_max_magnitude(count) for count in counts if isinstance(count, np.ndarray)), default=1)
    return math.prod(sizes) * repeats * (sizes[0] if function in _QUADRATIC_FUNCTIONS else 1)


def _is_array_like(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor | list)


def _are_matrices(values: Sequence[Any]) -> bool:
    return all(isinstance(value, np.ndarray | Tensor) and 0 < value.ndim < 3 for value in values)


def _find_max_magnitude(array: Any) -> int:
    return int(np.abs(array).max(initial=1)) if array.dtype.kind in "iu" else 1


def _multiply_integers(shape: Any) -> float:
    """Return the product of the integers in `shape`. A `range` counts as infinite."""
    product = 1.0
    for leaf in _collect_leaves(shape, MAX_ARRAY_SIZE):
        if isinstance(leaf, int | np.integer):
            product *= min(max(abs(int(leaf)), 1), 2**64)
        elif isinstance(leaf, np.ndarray):
            product *= float(np.prod(np.maximum(leaf, 1), dtype=float)) if leaf.dtype.kind in "iu" else 1
        elif isinstance(leaf, Tensor) and leaf.kind == "int" and leaf.is_known:
            product *= _multiply_integers(np.asarray(leaf.compute_value()))
        elif isinstance(leaf, range):
            product = math.inf
    return product


def _compute_arange_length(start: Any = 0, stop: Any = None, step: Any = None, **_: Any) -> float:
    return float(abs((start if stop is None else stop - start) / (1 if step is None else step)))
