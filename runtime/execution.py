"""Reference execution: runs a model's function in the interpreter, which defines its density."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from . import missing_data
from .array_types import Operand
from .distributions import Distribution
from .distributions.base import as_float_array, describe_entry, get_trailing_axes
from .draws import BoxedObject
from .error_attribution import attach_source_context, find_raise_location
from .errors import Error, Location
from .inputs import is_column_vector
from .missing_data import annotate_missing_inputs, can_unmarked_nan_be_missing, compute_missing_mask
from .model import Program, as_program
from .operations import Shape
from .resource_limits import validate_integer
from .sites import Address, Dims, SiteKind, activate_handler, build_default_site_name, validate_address
from .state_copying import copy_and_reseed
from .trace import Trace, TraceEntry

STEER_REPLAY_MESSAGE = "the steps of `steer` are random without a site, so they cannot be replayed"
FORWARD_METHODS = "'smc', 'batched-smc', 'cascade' or 'importance'"


class ExecutionInterrupt(BaseException):
    """Ends a run. It does not derive from `Exception`, so that an `except` clause in the model cannot catch it."""

    def __init__(self, error: Error, *, fatal: bool = True) -> None:
        self.error = error
        self.fatal = fatal


class ZeroDensityError(Error):
    """Raised by `ExecutionHandler.choose_value` when the run has density zero and cannot continue."""


def _is_numerical_error(error: Exception) -> bool:
    """Where numpy's arithmetic gives infinity or NaN, `math.exp` and `np.linalg.cholesky` raise."""
    if isinstance(error, np.linalg.LinAlgError):  # which numpy also raises for a wrong shape
        return not any(word in str(error) for word in ("dimension", "square"))
    return isinstance(error, OverflowError)


class ExecutionHandler:
    """The handler for one run of a program. Subclasses supply the latent values."""

    rng: Any = None
    world_copy: Any = None

    def __init__(self, program: Program) -> None:
        self.program = program
        self.trace = Trace()
        self.unnamed_site_counts: dict[str, int] = {}

    def choose_value(self, entry: TraceEntry, distribution: Distribution, batch_shape: Shape) -> Operand:
        """The value of a latent site; or, for an observation, a full-shape value that supplies its missing entries."""
        raise NotImplementedError

    def should_impute(self, entry: TraceEntry) -> bool:
        """Whether the missing entries of the observation `entry` are imputed as latents, rather than left unscored."""
        return True

    def build_entry_point(self) -> Callable[[], Any]:
        """The function that `execute_program` calls, bound to fresh copies of the inputs."""
        arguments = self.program.bind_arguments(fresh=True)
        return partial(self.program.get_function(), *arguments.args, **arguments.kwargs)

    def execute_program(self) -> Trace:
        entry_point = self.build_entry_point()
        try:
            with activate_handler(self), np.errstate(all="ignore"):
                self.trace.value = entry_point()
        except ExecutionInterrupt as interrupt:
            if interrupt.fatal:
                raise interrupt.error from None
            self.trace.zero_density_cause = interrupt.error
        except Exception as error:
            self._handle_exception(error)
        return self.trace

    def _handle_exception(self, error: Exception) -> None:
        """Raises `error` with source context, unless it is numerical or the run already had density zero."""
        for entry in self.trace.entries.values():
            if (
                entry.kind == "latent"
                and entry.dist is not None
                and np.any(entry.dist.log_prob(entry.value) == -np.inf)
            ):
                self.trace.zero_density_cause = entry.build_error(f"{entry.describe_problem()}")
                return
        if not _is_numerical_error(error):
            raise attach_source_context(error, self.trace) from error
        self.trace.zero_density_cause = attach_source_context(error, self.trace)
        self.trace.failed_entry = TraceEntry(
            build_default_site_name(location := find_raise_location(error)[0]), "factor", location
        )

    def _create_entry(
        self, name: Any, kind: SiteKind, location: Location, distribution: Any = None, dims: Dims = None
    ) -> TraceEntry:
        if name is None:
            default_name = build_default_site_name(location)
            name = default_name, self.unnamed_site_counts.get(default_name, 0)
            self.unnamed_site_counts[default_name] = name[1] + 1
        try:
            entry = TraceEntry(validate_address(name), kind, location, distribution, dims=dims)
        except Error as error:
            raise ExecutionInterrupt(location.build_error(str(error))) from None
        if previous_entry := self.trace.entries.get(entry.address):
            hint = (
                "; in a loop, put the index in the name, as in ('x', i)" if previous_entry.location == location else ""
            )
            raise ExecutionInterrupt(
                entry.build_error(f"this address was already reached on line {previous_entry.location.line}{hint}")
            )
        if kind in ("latent", "observed") and not isinstance(distribution, Distribution):
            raise ExecutionInterrupt(
                entry.build_error(f"expected a distribution from sitegraph.dist, not {distribution!r}")
            )
        return entry

    def _build_interrupt(self, entry: TraceEntry, error: Error) -> ExecutionInterrupt:
        return ExecutionInterrupt(entry.build_error(str(error)), fatal=not isinstance(error, ZeroDensityError))

    def sample(self, name: Any, distribution: Any, shape: Any, dims: Dims, location: Location) -> Operand:
        entry = self._create_entry(name, "latent", location, distribution, dims)
        try:
            value = self.choose_value(entry, distribution, distribution.resolve_batch_shape(shape))
        except Error as error:
            raise self._build_interrupt(entry, error) from None
        return self._record_choice(entry, distribution, value)

    def _record_choice(self, entry: TraceEntry, distribution: Distribution, value: Operand) -> Operand:
        """Records `value` and returns a copy for the model. A value outside the support interrupts the run."""
        entry.value = value = as_float_array(value)
        self.trace.entries[entry.address] = entry
        is_inside = distribution.is_in_support(value)
        if not (is_inside.all() if is_inside.ndim else is_inside):
            raise self._build_interrupt(entry, ZeroDensityError(entry.describe_problem()))
        return self.to_model_value(distribution, value)

    @staticmethod
    def to_model_value(distribution: Distribution, value: Operand) -> Operand:
        if distribution.support.is_discrete:
            return value.astype(np.int64) if value.ndim else int(value)
        return value.copy() if value.ndim else value

    def observe(self, name: Any, distribution: Any, value: Operand, dims: Dims, location: Location) -> Operand:
        entry = self._create_entry(name, "observed", location, distribution, dims)
        try:
            entry.value = observed = missing_data.as_observed_array(value)
            check_observed_shape(distribution, observed.shape, self._has_column_vector)
            if np.isnan(observed).any() if observed.ndim else observed != observed:
                self._record_missing_mask(entry, distribution)
            if entry.is_imputed:
                imputed = self.choose_value(entry, distribution, distribution.get_scored_shape(entry.shape))
                return self._record_choice(entry, distribution, np.where(entry.missing_mask, imputed, entry.value))
        except Error as error:
            raise self._build_interrupt(entry, error) from None
        self.trace.entries[entry.address] = entry
        # The present entries of a column with NaN are floats. They become integers, like the imputed ones.
        if isinstance(value, float) and self.program.hooks and distribution.support.is_discrete and value.is_integer():
            return int(value)
        return value

    def _record_missing_mask(self, entry: TraceEntry, distribution: Distribution) -> None:
        if (missing_mask := missing_data.compute_missing_mask(entry.value, self.program.unmarked_nan_is_missing)).any():
            batch_shape = distribution.get_scored_shape(entry.shape) if entry.shape else distribution.batch_shape
            shape = batch_shape + distribution.event_shape
            entry.value = np.broadcast_to(entry.value, shape)
            entry.missing_mask = np.broadcast_to(missing_mask, shape)
            entry.is_imputed = has_partially_missing_event(distribution, entry.missing_mask) or self.should_impute(
                entry
            )

    def factor(self, name: Any, log_weight: Operand, location: Location, barrier: bool) -> None:
        self._record_value(self._create_entry(name, "factor", location), log_weight, as_float_array)

    def deterministic(self, name: Any, value: Operand, dims: Dims, location: Location) -> None:
        self._record_value(self._create_entry(name, "deterministic", location, dims=dims), value, _copy_value)

    def record_object(self, name: Any, value: Any, location: Location) -> None:
        """Records a `deterministic` site whose `value` is an arbitrary object, without conversion."""
        entry = self._create_entry(name, "deterministic", location)
        entry.value = value
        entry.is_object = True
        self.trace.entries[entry.address] = entry

    def get_world(self, location: Location) -> Any:
        if self.program.world is None:
            raise ExecutionInterrupt(location.build_error("there is no world: pass one to infer, as `world=`"))
        if self.world_copy is None:
            self.world_copy = copy_and_reseed(self.program.world, "the world", self.rng)
        return self.world_copy

    def run_step_once(self, step: Callable[[], Any], location: Location) -> Any:
        """Runs `step`, one step of `steer`. Only a handler that samples forward from the prior supports this."""
        raise ExecutionInterrupt(
            location.build_error(f"{STEER_REPLAY_MESSAGE}, as this needs; infer takes them with {FORWARD_METHODS}")
        )

    def _has_column_vector(self) -> bool:
        """Whether the data or a latent so far have shape (N, 1)."""
        latents = (entry.value for entry in self.trace.entries.values() if entry.is_latent)
        return self.program.has_column_vector or any(map(is_column_vector, latents))

    def _record_value(self, entry: TraceEntry, value: Operand, convert: Callable[[Operand], Operand]) -> None:
        try:
            entry.value = convert(value)
        except (TypeError, ValueError) as error:
            raise ExecutionInterrupt(entry.build_error(f"the value is not a numeric array: {error}")) from None
        self.trace.entries[entry.address] = entry


def _copy_value(value: Operand) -> Operand:
    return value.copy() if np.ma.is_masked(value) else np.array(value)[()]


def check_observed_shape(
    distribution: Distribution, shape: Shape, has_column_vector: Callable[[], bool] = lambda: False
) -> None:
    """Rejects a broadcast that scores each of N observed values against all N rows of the parameters.

    Parameters of shape (N, 1) pass unless `has_column_vector()`, since the model has then added that axis on purpose.
    """
    if not shape or not (parameter_shape := distribution.batch_shape):
        return
    batch_shape = shape[: len(shape) - len(distribution.event_shape)]
    for size, parameter_size in zip_longest(batch_shape[::-1], parameter_shape[::-1], fillvalue=1):
        if size == 1 and parameter_size > 1 and parameter_size in batch_shape:
            if len(batch_shape) < len(parameter_shape) and not has_column_vector():
                continue
            raise Error(
                f"the value has shape {shape} and the parameters of {type(distribution).__name__} have shape "
                f"{parameter_shape}, so each entry would be scored {parameter_size} times. Flatten the column of shape "
                f"({parameter_size}, 1) with np.ravel, or if this is intended, expand the value with np.broadcast_to"
            )


def has_partially_missing_event(distribution: Distribution, missing_mask: Operand) -> bool:
    """Whether an event is only partly missing. Omitting its missing entries needs an integral, so they are latents."""
    event_axes = get_trailing_axes(max(len(distribution.event_shape), distribution.support.event_ndim))
    is_partial = bool((np.any(missing_mask, axis=event_axes) & ~np.all(missing_mask, axis=event_axes)).any())
    if is_partial and distribution.support.event_ndim:
        raise Error(
            f"part of one {type(distribution).__name__} value is missing; it must be all present or all missing"
        )
    return is_partial


def draw_prior(distribution: Distribution, rng: np.random.Generator, batch_shape: Shape) -> Operand:
    if problem := distribution.describe_invalid_parameter():
        raise ZeroDensityError(problem)
    return distribution.draw_samples(rng, batch_shape)


class PriorHandler(ExecutionHandler):
    """Draws every latent, and every observation too, from its distribution."""

    def __init__(self, program: Program, rng: np.random.Generator) -> None:
        super().__init__(program)
        self.rng = rng

    def choose_value(self, entry: TraceEntry, distribution: Distribution, batch_shape: Shape) -> Operand:
        return draw_prior(distribution, self.rng, batch_shape)

    def run_step_once(self, step: Callable[[], Any], location: Location) -> Any:
        return step()

    def observe(self, name: Any, distribution: Any, value: Operand, dims: Dims, location: Location) -> Operand:
        entry = self._create_entry(name, "observed", location, distribution, dims)
        try:
            shape = np.shape(missing_data.as_observed_array(value))
            check_observed_shape(distribution, shape, self._has_column_vector)
            draw = self.choose_value(
                entry, distribution, distribution.get_scored_shape(shape) if shape else distribution.batch_shape
            )
        except Error as error:
            raise self._build_interrupt(entry, error) from None
        return self._record_choice(entry, distribution, draw)


def look_up_address(values: Mapping[Any, Any], address: Address) -> Operand | None:
    """The value for `address`, by its full key or from an array stacked under its name; None if there is none."""
    if address in values or isinstance(address, str) or address[0] not in values:
        return values.get(address)
    entry = values[address[0]]
    try:
        for index in address[1:]:
            if isinstance(index, int | np.integer) and index < 0 and not isinstance(entry, Mapping):
                return None  # it would count from the end, and take another site's value
            entry = entry[index]
    except LookupError, TypeError:
        return None
    return None if entry is np.ma.masked else entry


def validate_value_shape(value: Any, shape: Shape) -> Operand:
    """`value` as floats of shape `shape`, without the masked padding that stacking adds to smaller draws."""
    if np.ma.is_masked(value) and value.ndim == len(shape) and value.shape != shape:
        unpadded = value[tuple(map(slice, shape))]
        value = unpadded if unpadded.count() == value.count() == math.prod(shape) else value
    if (array := missing_data.as_observed_array(value)).shape != shape:
        raise Error(f"the value given for it has shape {array.shape}, not {shape}")
    return array


class SubstituteHandler(ExecutionHandler):
    """Takes latents from `values`."""

    def __init__(self, program: Program, values: Mapping[Any, Operand]) -> None:
        super().__init__(program)
        self.values = values

    def look_up_value(self, address: Address) -> Operand | None:
        return look_up_address(self.values, address)

    def should_impute(self, entry: TraceEntry) -> bool:
        return self.look_up_value(entry.address) is not None

    def choose_value(self, entry: TraceEntry, distribution: Distribution, batch_shape: Shape) -> Operand:
        if (value := self.look_up_value(entry.address)) is None:
            raise Error("no value was given for it")
        return validate_value_shape(value, batch_shape + distribution.event_shape)


def get_recorded_values(trace: Trace, *, observed: bool = False) -> dict[Address, Operand]:
    """The values that a draw stores from `trace`. For an imputed observation, the present entries are masked."""
    values: dict[Address, Operand] = {}
    for address, entry in trace.entries.items():
        if entry.is_object:
            values[address] = BoxedObject(entry.value)
        elif entry.is_latent or entry.kind == "deterministic" or (observed and entry.kind == "observed"):
            value = (
                np.nan_to_num(entry.value).astype(np.int64)
                if entry.dist and entry.dist.support.is_discrete
                else entry.value
            )
            values[address] = (
                np.ma.array(value, mask=~entry.missing_mask) if entry.is_imputed and entry.shape else value
            )
    return values


def create_seed_sequence(seed: int | None) -> np.random.SeedSequence:
    return np.random.SeedSequence(None if seed is None else validate_integer("seed", seed, 0, None))


def log_density(program: Program, values: Mapping[Any, Operand]) -> float:
    """The log joint at `values`, by reference execution: −inf outside a support or a parameter's domain.

    A NaN is an error if it is in a site's value, or if it comes from missing data and reaches a parameter or a factor.
    """
    program = as_program(program, "log_density")
    if not hasattr(values, "keys"):
        raise Error(f"log_density needs values by site name, not a {type(values).__name__}")
    trace = SubstituteHandler(program, values).execute_program()
    if (total := trace.log_density()) == -math.inf:
        unmarked_nan_is_missing = program.unmarked_nan_is_missing or can_unmarked_nan_be_missing(program.args)
        with np.errstate(all="ignore"):
            for entry in trace.entries.values():
                if problem := _describe_data_nan(entry, unmarked_nan_is_missing):
                    raise annotate_missing_inputs(entry.build_error(problem), program.args)
    return total


def _describe_data_nan(entry: TraceEntry, unmarked_nan_is_missing: bool) -> str | None:
    """Describes a NaN at `entry` that is an error in the data, as opposed to a point of density zero."""
    distribution = entry.dist
    scored_mask = entry.get_scored_mask()
    if distribution is None:
        return (
            entry.describe_problem()
            if entry.kind == "factor" and compute_missing_mask(entry.value, unmarked_nan_is_missing).any()
            else None
        )
    for name, value, is_satisfied, _ in distribution.iter_requirements():
        event_ndim = max(np.ndim(value) - np.ndim(is_satisfied), 0)
        missing_mask = (
            np.any(compute_missing_mask(value, unmarked_nan_is_missing), axis=get_trailing_axes(event_ndim))
            & scored_mask
        )
        if missing_mask.any():
            description = describe_entry(value, missing_mask, event_ndim)
            return (
                f"the {name} of {type(distribution).__name__} is {description}, which comes from "
                "a missing value in a predictor, or from a missing observation that was given no value"
            )
    if (
        is_nan := np.isnan(entry.value) & np.expand_dims(scored_mask, get_trailing_axes(len(distribution.event_shape)))
    ).any():
        description = describe_entry(entry.value, is_nan)
        return f"the value given for it is {description}" if entry.is_latent else entry.describe_problem()
    return None
