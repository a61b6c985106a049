"""Single draws with their traces, and the model's return value at each draw. Both are computed lazily."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution
from ...runtime.draws import Draws, get_draw_values, stack_draws
from ...runtime.errors import Error, UnknownSiteError
from ...runtime.execution import SubstituteHandler, get_recorded_values
from ...runtime.model import Program
from ...runtime.sites import Address
from ...runtime.state_copying import copy_and_reseed
from ...runtime.trace import Trace
from ..base.errors import CompilationError
from ..density.batch_evaluation import BatchEvaluator, as_evaluator_output
from ..density.comparison import RESULT_TOLERANCE, matches_reference


class ParticleTraceEntry(NamedTuple):
    """One site in a trace. A factor and a `deterministic` site have no distribution."""

    value: Any
    dist: Distribution | None
    log_prob: float
    observed: bool


class DrawExecutions:
    """The executions of a program at each of `draws`."""

    def __init__(
        self, draws: Draws, program: Callable[[], Program], traces: Callable[[int], Trace] | None = None
    ) -> None:
        """If `traces` is given, `program` is never executed."""
        self.draws = draws
        self._program = program
        self._traces = traces

    def get_trace(self, draw: int) -> Trace:
        if self._traces:
            return self._traces(draw)
        blocks = [block for site_blocks in self.draws.blocks.values() for block in site_blocks]
        trace = SubstituteHandler(self._program(), get_draw_values(blocks, draw)).execute_program()
        if trace.zero_density_cause:
            raise trace.zero_density_cause
        return trace

    @cached_property
    def batch(self) -> BatchEvaluator | None:
        try:
            return None if self._traces else BatchEvaluator(self._program())
        except CompilationError:
            return None

    @cached_property
    def _result_columns(self) -> dict[Any, NumpyArray]:
        """The result's items at every draw; empty unless their expressions match reference execution."""
        if self.batch is None or not (result_expressions := self.batch.result_tensors):
            return {}
        try:
            columns = dict(
                zip(
                    result_expressions,
                    self.batch.evaluate_at_draws(
                        list(map(as_evaluator_output, result_expressions.values())), self.draws
                    ),
                    strict=True,
                )
            )
        except CompilationError:
            return {}
        reference = self.get_trace(0).value
        pairs = (
            (column[0], reference[key] if isinstance(reference, dict | tuple) else reference)
            for key, column in columns.items()
        )
        return columns if all(matches_reference(*pair, RESULT_TOLERANCE) for pair in pairs) else {}

    @cached_property
    def values(self) -> list[Any]:
        """The return value of each execution."""
        if self.batch is not None and self._result_columns.keys() == self.batch.result_tensors.keys():
            try:
                return self.batch.build_results(self._result_columns, self.draws.count)
            except CompilationError:
                pass
        return [self.get_trace(draw).value for draw in range(self.draws.count)]

    def get_result_draws(self, key: Hashable) -> NumpyArray:
        """Return the draws of the item `key` of the result, or of the whole result if `key` is None."""
        if key in self._result_columns:
            return self._result_columns[key].copy()
        try:
            return stack_values([value if key is None else value[key] for value in self.values])
        except LookupError, TypeError:
            keys = (
                f"; its keys are {', '.join(map(str, first_result))}"
                if isinstance(first_result := self.values[0], Mapping)
                else ""
            )
            sites = ", ".join(self.draws.keys()) or "none"
            raise UnknownSiteError(
                f"`{key}` is no site and no key of the result; the sites are {sites}{keys}"
            ) from None

    def map_results(self, function: Callable[[Any], object]) -> NumpyArray:
        """Apply `function` to each return value, or to each particle if the model returns None."""
        if all(value is None for value in self.values):
            return stack_values([function(Particle(self, draw, 0.0)) for draw in range(self.draws.count)])
        return stack_values([function(_copy_value(value)) for value in self.values])


def _copy_value(value: Any) -> Any:
    """Return a deep copy of `value`, which the caller may modify."""
    if type(value) is dict:
        return {key: _copy_value(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_value, value))
    try:
        return copy_and_reseed(value, "a result")
    except Error:  # the object cannot be copied
        return value


def stack_values(values: Sequence[object]) -> NumpyArray:
    """Stack `values` along a new first axis. Smaller arrays are padded with masked elements, and None is masked."""
    try:
        runs = [{} if value is None else {"value": np.asanyarray(value)} for value in values]
        column: NumpyArray = Draws(stack_draws(runs), len(runs))["value"]  # type: ignore[arg-type]
    except Error, ValueError:
        column = np.empty(0, object)
    if column.dtype.kind not in "biuf":
        raise Error(f"a quantity must be a number or an array of numbers, not {values[0]!r:.60}")
    return column


class Particle:
    """One joint draw. `particle["theta"]` reads a site."""

    def __init__(self, runs: DrawExecutions, draw: int, log_weight: float) -> None:
        self._runs = runs
        self.index = draw
        self.log_weight = log_weight

    def __getitem__(self, site: Address) -> Any:
        return _copy_value(self._runs.draws.get_cached_stack(site)[self.index])

    @property
    def value(self) -> Any:
        """The model's return value."""
        return _copy_value(self._runs.values[self.index] if self._runs.batch else self._trace.value)

    def has_site(self, name: str) -> bool:
        """Whether any draw of the posterior has a site called `name`."""
        return name in self._runs.draws

    def get_site_values(self, name: str) -> dict[Address, Any]:
        """Return the values of this draw's sites called `name`, by address."""
        return {
            address: _copy_value(value)
            for address, value in get_draw_values(self._runs.draws.blocks.get(name, ()), self.index).items()
        }

    @cached_property
    def _trace(self) -> Trace:
        return self._runs.get_trace(self.index)

    @cached_property
    def trace(self) -> dict[Address, ParticleTraceEntry]:
        self._trace.log_density()
        values = get_recorded_values(self._trace, observed=True)
        return {
            address: ParticleTraceEntry(
                _copy_value(
                    visit.value
                    if visit.missing_mask is not None or visit.is_object
                    else values.get(address, visit.value)
                ),
                visit.dist,
                visit.log_prob,
                visit.kind == "observed",
            )
            for address, visit in self._trace.entries.items()
        }

    def __repr__(self) -> str:
        return f"<particle {self.index}>"


class Particles(Sequence[Particle]):
    def __init__(self, runs: DrawExecutions, draws: NumpyArray, log_weights: NumpyArray) -> None:
        self._runs = runs
        self._draws = draws
        self._log_weights = log_weights

    def __len__(self) -> int:
        return len(self._draws)

    @overload
    def __getitem__(self, key: int) -> Particle: ...
    @overload
    def __getitem__(self, key: slice) -> Particles: ...
    def __getitem__(self, key: int | slice) -> Particle | Particles:
        if isinstance(key, slice):
            return Particles(self._runs, self._draws[key], self._log_weights[key])
        return Particle(self._runs, int(self._draws[key]), float(self._log_weights[key]))

    def __iter__(self) -> Iterator[Particle]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self)} particles>"
