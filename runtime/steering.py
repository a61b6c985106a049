"""Programs whose target is the distribution of a process times exp(reward), and the per-run `world` object."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np

from .errors import Error, Location
from .execution import ExecutionHandler
from .missing_data import has_nan_reference
from .model import Model, Program
from .resource_limits import validate_integer
from .sites import active_handler, get_caller_location
from .state_copying import copy_and_reseed, find_reachable_generators, get_global_generators

STATE_SITE_NAME, REWARD_SITE_NAME, WEIGHT_SITE_NAME = "steer/state", "steer/reward", "steer/weight"
_STATE_DESCRIPTION = "a state of `steer`"


@dataclass(frozen=True, eq=False)
class SteeredProcess:
    init: Any
    step: Callable[[Any], Any]
    done: Callable[[Any], Any] | None
    value: Callable[[Any], Any] | None
    reward: Callable[[Any], Any] | None
    max_steps: int
    location: Location

    def __deepcopy__(self, _: object) -> Self:
        """Returns `self`, since `step` may hold a simulator or a language model that must be shared."""
        return self


class SteeringState(NamedTuple):
    state: Any
    """It is never modified: each step receives a copy."""
    step_count: int = 0
    potential: float = 0.0
    """The sum of the weights so far: the state's value, or at the end its reward."""
    is_finished: bool = False


def steer(
    init: Any,
    step: Callable[[Any], Any],
    done: Callable[[Any], Any] | None = None,
    value: Callable[[Any], Any] | None = None,
    reward: Callable[[Any], Any] | None = None,
    max_steps: int = 100,
) -> Any:
    """The program that repeats `state = step(state)` until `done(state)`, with the weight exp(`reward(state)`).

    `step` may be random without a site, and runs once for each particle and step. `value(state)` estimates the reward
    to come: it guides resampling, and leaves the target as it is. In a running model this gives the last state.
    """
    location = get_caller_location(1)
    for name, function in {"step": step, "done": done, "value": value, "reward": reward}.items():
        if not callable(function) and (function is not None or name == "step"):
            raise Error(f"the `{name}` of steer must be a function of the state, not {function!r:.60}")
    step_limit = validate_integer("max_steps", max_steps, 1, None)
    process = SteeredProcess(copy_and_reseed(init, _STATE_DESCRIPTION), step, done, value, reward, step_limit, location)
    if active_handler.get() is not None:
        return run_steered_process(process)
    model = Model(run_steered_process)
    model.__name__ = "steer"
    return replace(model(None), args={"process": process}, unmarked_nan_is_missing=has_nan_reference(step))


def run_steered_process(process: SteeredProcess) -> Any:
    current = SteeringState(process.init)
    while not current.is_finished:
        current = take_step(process, current)
    return copy_and_reseed(current.state, _STATE_DESCRIPTION)


def get_steered_process(program: Program) -> SteeredProcess | None:
    """The process of `program`, or None if `steer` did not create `program`."""
    return program.args["process"] if program.model.function is run_steered_process else None


def find_program_generators(program: Program) -> list[Any]:
    """The generators that `program` may use outside any site, except those of its inputs, which each run copies."""
    return find_reachable_generators(program.model.function, get_steered_process(program), get_global_generators())


def take_step(process: SteeredProcess, current: SteeringState) -> SteeringState:
    handler = cast(ExecutionHandler, active_handler.get())
    successor: SteeringState = handler.run_step_once(
        partial(_compute_next_state, handler, process, current), process.location
    )
    log_weight = successor.potential - current.potential if current.potential > -math.inf else 0.0
    handler.factor((WEIGHT_SITE_NAME, current.step_count), log_weight, process.location, True)
    return successor


def _compute_next_state(handler: ExecutionHandler, process: SteeredProcess, current: SteeringState) -> SteeringState:
    state = process.step(copy_and_reseed(current.state, _STATE_DESCRIPTION, handler.rng))
    state_copy = copy_and_reseed(state, _STATE_DESCRIPTION)  # a simulator may write to what it returned
    handler.record_object((STATE_SITE_NAME, current.step_count), state_copy, process.location)
    is_finished = bool(process.done and process.done(state)) or current.step_count + 1 == process.max_steps
    name, score = ("reward", process.reward) if is_finished else ("value", process.value)
    potential = 0.0 if score is None else _validate_score(score(state), name, process)
    if is_finished:
        handler.deterministic(REWARD_SITE_NAME, potential, None, process.location)
    return SteeringState(state_copy, current.step_count + 1, potential, is_finished)


def _validate_score(score: Any, name: str, process: SteeredProcess) -> float:
    try:
        if not isinstance(score, str):
            return float(score.item() if isinstance(score, np.ndarray) else score)
    except TypeError, ValueError:
        pass
    raise process.location.build_error(f"the `{name}` of steer must return a scalar, not {score!r:.60}")


def world() -> Any:
    """This run's own copy of the object that `infer` was given as `world=`."""
    handler = cast(ExecutionHandler | None, active_handler.get())
    if handler is None:
        raise get_caller_location(1).build_error(
            "world() is only for a running model; pass the world to infer, as `world=`"
        )
    return handler.get_world(get_caller_location(1))
