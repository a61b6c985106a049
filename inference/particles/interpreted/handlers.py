"""Handlers that draw from the prior and record segments: one per execution, per step of `steer`, or per barrier."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import greenlet
import numpy as np

from ....runtime import missing_data
from ....runtime.distributions import Distribution, Flat, Ordered
from ....runtime.errors import Error, Location
from ....runtime.execution import ExecutionHandler, ExecutionInterrupt, ZeroDensityError, draw_prior
from ....runtime.model import Program
from ....runtime.operations import Shape
from ....runtime.sites import Address, Dims, format_address
from ....runtime.state_copying import copy_with_generators, reseed_generators
from ....runtime.steering import SteeredProcess, SteeringState, find_program_generators, take_step
from ....runtime.trace import TraceEntry
from ...samplers.trace_proposals import draw_fresh_value
from .trace_segments import Segment, SteeringStepRecord

_SEED_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_thread_local = threading.local()


class NondeterministicReplayError(Error):
    """A replay diverged from the execution that it repeats."""


@dataclass(frozen=True, eq=False)
class PopulationConfig:
    """The configuration that the particles of one population share."""

    program: Program
    unread_locations: frozenset[Location]
    """The observations whose missing values the model never reads."""
    may_be_nondeterministic: bool
    """Whether an execution might depend on anything but the values of its sites."""
    user_generators: Sequence[Any] = ()
    """The user's random generators, which are seeded at the start of each segment."""
    statics: frozenset[Address] = frozenset()
    """The latents whose prior is excluded from a particle's weight, since the caller accounts for it."""
    shared_inputs: frozenset[str] = frozenset()
    """The names of the arrays of which each execution gets a read-only view instead of a copy."""
    allows_interleaving: bool = True
    """Whether executions may stay suspended. If they share an object, such as a global simulator, they may not."""

    def attach_user_generators(self) -> PopulationConfig:
        return (
            replace(self, user_generators=find_program_generators(self.program))
            if self.may_be_nondeterministic
            else self
        )

    def reseed_user_generators(self, seed: int) -> None:
        """Call this in a worker process, where the user's generators arrive in the same state with every task."""
        reseed_generators(self.attach_user_generators().user_generators, seed)

    def is_unread(self, visit: TraceEntry) -> bool:
        return visit.location in self.unread_locations


def _get_seeded_generator(seed: int) -> np.random.Generator:
    """Return the thread's generator, in a state determined by `seed`. A new generator would cost as much as a site."""
    if not hasattr(_thread_local, "rng"):
        _thread_local.rng = np.random.default_rng(0)
        _thread_local.state = _thread_local.rng.bit_generator.state
    _thread_local.state["state"]["state"] = seed * _SEED_MULTIPLIER % 2**128
    _thread_local.rng.bit_generator.state = _thread_local.state
    return _thread_local.rng  # type: ignore[no-any-return]


def _compute_log_mass(distribution: Distribution, batch: Shape) -> float:
    """Return the log integral of an unnormalized `distribution`. Raise `Error` unless its draws follow its density."""
    if isinstance(distribution, Flat) and np.all(distribution.high - distribution.low < math.inf):
        return float(np.sum(np.broadcast_to(np.log(distribution.high - distribution.low), batch)))
    if (
        isinstance(distribution, Ordered)
        and distribution.d.is_normalized
        and distribution.batch_shape[-1:] in ((), (1,))
    ):
        return -math.prod(batch[:-1]) * math.lgamma(batch[-1] + 1)
    raise Error(
        f"this method draws from the prior, but this {type(distribution).__name__} is improper or not normalised; "
        "give the site a proper prior, or use 'tempered', 'nuts' or 'mh'"
    )


class SegmentHandler(ExecutionHandler):
    """Records a complete execution as one segment."""

    def __init__(self, config: PopulationConfig, fixed_values: Mapping[Address, Any]) -> None:
        """The latents in `fixed_values` are not drawn."""
        super().__init__(config.program)
        self.config = config
        self.fixed_values = fixed_values
        self.user_generators = list(config.user_generators)
        self._seed = 0
        self._segment_start = 0
        self._log_mass = 0.0

    def build_entry_point(self) -> Callable[[], Any]:
        inputs = self.program.args
        shared = self.config.shared_inputs
        if not shared:
            return super().build_entry_point()
        bound = replace(self.program, args={**inputs, **dict.fromkeys(shared)}).bind_arguments(fresh=True)
        bound.arguments.update({name: np.broadcast_to(inputs[name], inputs[name].shape) for name in shared})
        return partial(self.program.get_function(), *bound.args, **bound.kwargs)

    def should_impute(self, visit: TraceEntry) -> bool:
        return visit.location not in self.config.unread_locations

    def choose_value(self, visit: TraceEntry, distribution: Distribution, batch: Shape) -> Any:
        fixed_value = self.fixed_values.get(visit.address)
        try:
            if (
                not distribution.is_normalized
                and not visit.is_imputed
                and (fixed_value is None or visit.address not in self.config.statics)
            ):
                self._log_mass += _compute_log_mass(distribution, batch)
            if fixed_value is None:
                return (
                    draw_fresh_value(visit, distribution, batch, self.rng)
                    if visit.is_imputed
                    else draw_prior(distribution, self.rng, batch)
                )
            if fixed_value.shape != batch + distribution.event_shape:
                raise ZeroDensityError("the fixed value has a different shape")
            return fixed_value
        except ZeroDensityError:
            self.trace.failed_entry = visit
            raise

    def run_step_once(self, step: Callable[[], Any], location: Location) -> Any:
        return step()

    def _begin_segment(self, seed: int) -> None:
        self._seed = seed
        self.rng = _get_seeded_generator(seed)

    def _end_segment(self, barrier: TraceEntry | None) -> Segment:
        visits = self.trace.entries
        new_visits = list(itertools.islice(reversed(visits.values()), len(visits) - self._segment_start))[::-1]
        segment = Segment(
            new_visits, new_visits, self._seed, dict(self.unnamed_site_counts), barrier, log_mass=self._log_mass
        )
        self._segment_start = len(visits)
        self._log_mass = 0.0
        return segment

    def _run_to_completion(self) -> Segment:
        trace = self.execute_program()
        last_segment = self._end_segment(None)
        last_segment.is_last = True
        last_segment.value = trace.value
        last_segment.zero_density_cause = trace.zero_density_cause
        last_segment.stopped_at = trace.failed_entry
        return last_segment

    def run_segment(self, seed: int) -> Segment:
        self._begin_segment(seed)
        reseed_generators(self.user_generators, seed)
        return self._run_to_completion()


class SteeringStepHandler(SegmentHandler):
    """Executes one step of a program from `steer`. The segment's value is the `SteeringState` after that step."""

    def __init__(
        self,
        config: PopulationConfig,
        process: SteeredProcess,
        progress: SteeringState,
        previous: Segment | None,
        world: Any,
    ) -> None:
        super().__init__(config, {})
        self._step = partial(take_step, process, progress)
        self.world_copy = world
        self.unnamed_site_counts = dict(previous.unnamed_counts) if previous else {}

    def build_entry_point(self) -> Callable[[], Any]:
        return self._step


class SuspendingHandler(SegmentHandler):
    """Runs in a greenlet that suspends at each barrier. It first replays `past`, comparing sites without scoring."""

    def __init__(self, config: PopulationConfig, fixed_values: Mapping[Address, Any], past: Sequence[Segment]) -> None:
        super().__init__(config, fixed_values)
        self._past = past
        self._depth = 0
        self._steps: list[tuple[int, int, Any]] = []
        self._expected: Any = None

    def run_segment(self, seed: int) -> Segment:
        if self.program.world is not None:
            self.world_copy, generators = copy_with_generators(self.program.world, "the world")
            self.user_generators[:0] = generators
        self._begin_segment(seed)
        self.trace.entries = {visit.address: visit for segment in self._past for visit in segment.visits}
        self._segment_start = len(self.trace.entries)
        self.unnamed_site_counts = dict(self._past[-1].unnamed_counts) if self._past else {}
        self._tape = _iter_tape(self._past, self.user_generators, seed)
        self._expected = next(self._tape, None)
        self._past = ()
        try:
            last_segment = self._run_to_completion()
        except NondeterministicReplayError:
            raise
        except Error as error:
            if self._depth:  # The particle was being discarded.
                raise greenlet.GreenletExit from None
            raise (error if self._expected is None else self._build_mismatch_error()) from error.__cause__
        if self._expected is not None:
            raise self._build_mismatch_error()
        return last_segment

    def _build_mismatch_error(self) -> NondeterministicReplayError:
        visit = self._expected
        description = (
            f"{visit.location}: site `{format_address(visit.address)}`" if isinstance(visit, TraceEntry) else "`steer`"
        )
        return NondeterministicReplayError(
            f"{description}: resampling copies a particle by running the model again with the same values at its "
            "sites, but the replay diverged here, so the model has randomness or state outside its sites. Draw with "
            "`sample`, move that code into the `step` of `sg.steer`, or use method='importance', which makes no copies"
        )

    def _replay_site(self, name: Any, location: Location, distribution: Any, value: Any) -> TraceEntry:
        visit = self._expected
        if not _matches_tape_entry(visit, name, location, distribution, value):
            raise ExecutionInterrupt(self._build_mismatch_error())
        self._expected = next(self._tape, None)
        return visit  # type: ignore[no-any-return]

    def _suspend_execution(self) -> None:
        """A barrier inside a step of `steer` counts with the one after the step."""
        if self._depth:
            return
        segment = self._end_segment(next(reversed(self.trace.entries.values())))
        if self._steps:
            tape = list[TraceEntry | SteeringStepRecord](segment.visits)
            offset = self._segment_start - len(segment.visits)
            for start, end, result in reversed(self._steps):
                tape[start - offset : end - offset] = [SteeringStepRecord(result)]
            segment.tape = tape
            self._steps = []
        parent: Any = greenlet.getcurrent().parent
        self._depth += 1  # An execution that is discarded here and catches GreenletExit is never suspended again.
        self._begin_segment(parent.switch(segment))
        self._depth -= 1
        reseed_generators(self.user_generators, self._seed)

    def sample(self, name: Any, distribution: Any, shape: Any, dims: Dims, location: Location) -> Any:
        if self._expected is None:
            return super().sample(name, distribution, shape, dims, location)
        return self.to_model_value(distribution, self._replay_site(name, location, distribution, None).value)

    def observe(self, name: Any, distribution: Any, value: Any, dims: Dims, location: Location) -> Any:
        if self._expected is not None:
            visit = self._replay_site(name, location, distribution, value)
            return self.to_model_value(distribution, visit.value) if visit.is_imputed else value
        result = super().observe(name, distribution, value, dims, location)
        self._suspend_execution()
        return result

    def factor(self, name: Any, log_weight: Any, location: Location, barrier: bool) -> None:
        if self._expected is not None:
            self._replay_site(name, location, None, log_weight)
            return
        super().factor(name, log_weight, location, barrier)
        if barrier:
            self._suspend_execution()

    def deterministic(self, name: Any, value: Any, dims: Dims, location: Location) -> None:
        if self._expected is None:
            super().deterministic(name, value, dims, location)
        else:
            self._replay_site(name, location, None, value)

    def run_step_once(self, step: Callable[[], Any], location: Location) -> Any:
        if self.program.world is not None:
            raise ExecutionInterrupt(location.build_error(_NESTED_STEER_MESSAGE))
        if (step_record := self._expected) is not None:
            if not isinstance(step_record, SteeringStepRecord):
                raise ExecutionInterrupt(self._build_mismatch_error())
            self._expected = next(self._tape, None)
            return step_record.result
        start = len(self.trace.entries)
        self._depth = self._depth + 1
        try:
            result = step()
        finally:
            self._depth -= 1
        if not self._depth:
            self._steps.append((start, len(self.trace.entries), result))
        return result


_NESTED_STEER_MESSAGE = (
    "`steer` inside a model cannot have a world: the model is replayed on a new copy of it, and the steps are not. "
    "Pass the result of `steer` directly to `infer`, or keep the world in the state"
)


def _iter_tape(
    past: Sequence[Segment], user_generators: Sequence[Any], seed: int
) -> Iterator[TraceEntry | SteeringStepRecord]:
    """The tape is read one entry ahead, so `user_generators` are seeded before the code that precedes a segment."""
    for segment in past:
        if user_generators:
            reseed_generators(user_generators, segment.seed)
        yield from segment.tape
    reseed_generators(user_generators, seed)


def _matches_tape_entry(
    visit: TraceEntry | SteeringStepRecord, name: Any, location: Location, distribution: Any, value: Any
) -> bool:
    if (
        isinstance(visit, SteeringStepRecord)
        or visit.location != location
        or not is_equivalent(distribution, visit.dist)
    ):
        return False
    if name is not None and name != visit.address and name != (visit.address,):
        return False
    if visit.kind == "latent" or visit.is_imputed:
        return True
    return is_equivalent(missing_data.as_observed_array(value) if visit.kind == "observed" else value, visit.value)


def is_equivalent(new: Any, old: Any) -> bool:
    if isinstance(old, Distribution):
        if type(new) is not type(old):
            return False
        new_fields = vars(new)
        old_fields = vars(old)
        try:
            if new_fields == old_fields:
                return True
        except ValueError:  # Some fields are arrays.
            pass
        return all(is_equivalent(new_fields[name], old_fields[name]) for name in old.field_names)
    if new is old or (type(old) is np.float64 and isinstance(new, float) and new == old):
        return True
    try:
        return bool(np.array_equal(new, old) or np.allclose(new, old, rtol=1e-9, atol=0, equal_nan=True))
    except ValueError:
        return False
    except TypeError:  # A non-numeric object may compare equal only to itself.
        return not isinstance(old, str)
