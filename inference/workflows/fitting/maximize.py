"""`maximize_evidence`: selects a gradient method, runs gradient ascent, and checks convergence."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ....runtime.array_types import NumpyArray
from ....runtime.errors import Error, InferenceWarning
from ....runtime.resource_limits import validate_integer
from ...parallel.executors import as_executor
from ...parallel.thread_pool import ThreadPool
from ..infer_many import derive_seeds
from .adam import Adam
from .objectives import (
    Evaluation,
    EvidenceEstimator,
    FiniteDifferenceObjective,
    Objective,
    ProgramBuilder,
    SymbolicObjective,
)
from .parameters import ParameterLayout

_DEFAULT_RATE = 0.05
_MAX_EXACT_STEP_COUNT = 2000
_DEFAULT_NOISY_STEP_COUNT = 80
_MAX_NOISY_STEP_COUNT = 400
_PLATEAU_STEP_COUNT = 30
_PLATEAU_TOLERANCE = 1e-7
_MIN_GAIN = 0.01
"""The smallest increase in log evidence that counts as progress."""
_MAX_BACKTRACK_COUNT = 10
_MIN_RATE_FRACTION = 1 / 200


class Step(NamedTuple):
    params: Any
    log_evidence: float


@dataclass(frozen=True, eq=False)
class Maximum:
    params: Any
    """The optimal parameters, with the structure of the initial `params`."""
    log_evidence: float
    converged: bool
    """False if the evidence was still increasing along some parameter."""
    gradient: str
    """The gradient method and, if it is not exact, the reason."""
    history: list[Step] = field(repr=False)
    """The initial parameters, and then those after each step."""


class _Iterate(NamedTuple):
    point: NumpyArray
    score: Evaluation
    gradient: NumpyArray


def maximize_evidence(
    build: ProgramBuilder,
    params: Any,
    steps: int | None = None,
    rate: float | None = None,
    *,
    delta: float | None = None,
    seed: int | None = None,
    executor: object = None,
    progress: bool | None = None,
    **infer_options: Any,
) -> Maximum:
    """Maximize the evidence of the program `build(params)` by Adam. `params` is a dict of numbers or arrays.

    A step changes a parameter by at most about `rate`; if `rate` is None, steps accelerate on a long ascent. If `steps`
    is None, the ascent stops when the evidence plateaus. `delta` is the half-width of the central differences of an
    estimated evidence.
    """
    if not callable(build):
        raise Error(f"`build` must be a function from the parameters to a program, got {type(build).__name__}")
    steps = None if steps is None else validate_integer("steps", steps, 0)
    allow_acceleration = rate is None
    rate = _DEFAULT_RATE if rate is None else _validate_positive("rate", rate)
    delta = rate / 2 if delta is None else _validate_positive("delta", delta)
    parameters = ParameterLayout(params)
    pool = as_executor(executor)
    (seed,) = derive_seeds(seed, 1)
    estimator = EvidenceEstimator(build, parameters, infer_options)
    with ThreadPool(progress) as thread_pool:
        initial_score = estimator.estimate_evidence(parameters.initial_point, seed)
        if not math.isfinite(initial_score.log_evidence):
            raise Error(f"the log evidence at the initial parameters is {initial_score.log_evidence}")
        run_adam = partial(
            _run_adam,
            point=parameters.initial_point,
            steps=steps,
            rate=rate,
            allow_acceleration=allow_acceleration,
            thread_pool=thread_pool,
        )
        path, gradient_method = _maximize_with_fallback(
            estimator, initial_score, run_adam, partial(FiniteDifferenceObjective, estimator, seed, delta, pool)
        )
    solution = _select_iterate(path)
    unconverged_names = [parameters.names[index] for index in _find_unconverged(path)]
    problems = list(solution.score.problems)
    if unconverged_names and steps is None:
        problems.append(
            f"{', '.join(unconverged_names[:3])} did not converge in {len(path) - 1} steps; raise `rate` or `steps`"
        )
    if problems:
        warnings.warn(f"the parameters may be wrong: {'; '.join(problems)}", InferenceWarning, stacklevel=2)
    history = [Step(parameters.unflatten_point(iterate.point), iterate.score.log_evidence) for iterate in path]
    return Maximum(
        parameters.unflatten_point(solution.point),
        solution.score.log_evidence,
        not unconverged_names,
        gradient_method,
        history,
    )


def _validate_positive(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise Error(f"`{name}` must be a positive number, got {value!r}")
    return float(value)


def _maximize_with_fallback(
    estimator: EvidenceEstimator,
    initial_score: Evaluation,
    run_adam: Callable[..., list[_Iterate]],
    build_differences: Callable[[bool], FiniteDifferenceObjective],
) -> tuple[list[_Iterate], str]:
    """Return the iterates and the gradient method.

    A faster objective is used only if it matches `infer` at the initial point and at the optimum.
    """

    def run_verified(objective: Objective) -> list[_Iterate]:
        if not _matches_exact_evidence(
            start := objective.evaluate_evidence(estimator.parameters.initial_point), initial_score
        ):
            raise Error("the objective differs from `infer` at the initial point, or its gradient is not finite")
        solution = _select_iterate(path := run_adam(objective, score=start))
        if solution.score.is_exact and not _matches_exact_evidence(
            solution.score, estimator.try_estimate_evidence(solution.point, 0)
        ):
            raise Error("the objective differs from `infer` at the optimum")
        return path

    if not initial_score.is_exact:
        return run_adam(build_differences(False), score=initial_score), "central differences of the estimated evidence"
    try:
        return run_verified(SymbolicObjective(estimator.build, estimator.parameters)), "exact"
    except Exception as error:  # `infer` may succeed where the symbolic objective fails
        gradient_method = f"central differences of the exact evidence, since {error}"
    try:
        return run_verified(build_differences(True)), gradient_method
    except Error:
        return run_adam(build_differences(False), score=initial_score), gradient_method


def _matches_exact_evidence(actual: Evaluation, expected: Evaluation) -> bool:
    return expected.is_exact and math.isclose(actual.log_evidence, expected.log_evidence, rel_tol=1e-7, abs_tol=1e-7)


def _run_adam(
    objective: Objective,
    point: NumpyArray,
    score: Evaluation,
    steps: int | None,
    rate: float,
    allow_acceleration: bool,
    thread_pool: ThreadPool,
) -> list[_Iterate]:
    adam = Adam(len(point))
    step_scales = np.ones(len(point))
    path = list[_Iterate]()
    thread_pool.start_stage("maximizing the evidence", steps or _DEFAULT_NOISY_STEP_COUNT)
    for rate_fraction in (_iter_plateau_schedule if score.is_exact else _iter_decay_schedule)(path, steps):
        path.append(_Iterate(point, score, objective.compute_gradient(point, score)))
        trial_scales = np.minimum(2 * step_scales, 1)
        step = rate_fraction * rate * adam.compute_direction(path[-1].gradient)
        if allow_acceleration and score.is_exact:
            step *= adam.compute_step_multiplier(point, _MIN_GAIN)
        point, score, step_scales = _backtrack_into_domain(objective, point, step, trial_scales)
        adam.reset_momentum(step_scales < trial_scales)
        thread_pool.progress.add_steps()
    return [*path, _Iterate(point, score, path[-1].gradient if path else np.zeros(len(point)))]


def _iter_plateau_schedule(path: Sequence[_Iterate], steps: int | None) -> Iterator[float]:
    """Yield the fraction of the rate for each step, as `path` grows. It halves when the best value stops improving."""
    rate_fraction = 1.0
    best = -math.inf
    stalled_count = 0
    for _ in range(_MAX_EXACT_STEP_COUNT if steps is None else steps):
        yield rate_fraction
        recent = [iterate.score.log_evidence for iterate in path[-_PLATEAU_STEP_COUNT:]]
        best, stalled_count = (recent[-1], 0) if recent[-1] > best else (best, stalled_count + 1)
        if stalled_count == _PLATEAU_STEP_COUNT:
            rate_fraction = rate_fraction / 2
            stalled_count = 0
        if steps is None and (
            rate_fraction < _MIN_RATE_FRACTION
            or (len(recent) == _PLATEAU_STEP_COUNT and np.ptp(recent) < _PLATEAU_TOLERANCE)
        ):
            return


def _iter_decay_schedule(path: Sequence[_Iterate], steps: int | None) -> Iterator[float]:
    """Yield the fraction of the rate for each step. It finally decays to zero, since noise prevents convergence."""
    decay_step_count = (_DEFAULT_NOISY_STEP_COUNT if steps is None else steps) // 2
    yield from [1.0] * ((_DEFAULT_NOISY_STEP_COUNT if steps is None else steps) - decay_step_count)
    while steps is None and len(path) + decay_step_count < _MAX_NOISY_STEP_COUNT and _find_unconverged(path).size:
        yield 1.0
    yield from (remaining_count / decay_step_count for remaining_count in range(decay_step_count, 0, -1))


def _backtrack_into_domain(
    objective: Objective, point: NumpyArray, step: NumpyArray, step_scales: NumpyArray
) -> tuple[NumpyArray, Evaluation, NumpyArray]:
    """Apply `step`, scaled down in the parameters that would leave the domain. Return the point, score and scales."""

    def find_violating_indices(candidates: NumpyArray) -> NumpyArray:
        """Bisect `candidates`. If neither half leaves the domain on its own, return all of them."""
        halves = np.array_split(candidates, 2) if len(candidates) > 1 else []
        proposed = (point + step * step_scales * np.isin(np.arange(len(point)), half) for half in halves)
        violating_halves = [
            half
            for half, trial_point in zip(halves, proposed, strict=True)
            if objective.evaluate_evidence(trial_point).log_evidence == -math.inf
        ]
        return np.concatenate([*map(find_violating_indices, violating_halves)]) if violating_halves else candidates

    step_scales = step_scales.copy()
    for attempt in range(_MAX_BACKTRACK_COUNT + 2):
        if (score := objective.evaluate_evidence(proposed := point + step * step_scales)).log_evidence > -math.inf:
            return proposed, score, np.maximum(step_scales, 4.0**-_MAX_BACKTRACK_COUNT)
        step_scales[
            find_violating_indices(np.arange(len(point))) if attempt < _MAX_BACKTRACK_COUNT else slice(None)
        ] *= 0.25 * (attempt < _MAX_BACKTRACK_COUNT - 1)
    raise Error(f"the evidence could not be recomputed at the previous iterate: {score.problems[0]}")


def _select_iterate(path: Sequence[_Iterate]) -> _Iterate:
    """Return the best iterate, or the last if the evidence is estimated: the maximum of estimates is biased."""
    is_exact = all(iterate.score.is_exact for iterate in path)
    return max(path, key=lambda iterate: iterate.score.log_evidence) if is_exact else path[-1]


def _find_unconverged(path: Sequence[_Iterate]) -> NumpyArray:
    """Return the indices of the parameters with recent gradients of a consistent sign and a gain above `_MIN_GAIN`."""
    recent = path[-max(min(len(path) // 4, _PLATEAU_STEP_COUNT), 3) :]
    gradients = np.array([iterate.gradient for iterate in recent])
    is_steady = np.abs(gradients.mean(axis=0)) * math.sqrt(len(recent)) >= 3 * gradients.std(axis=0)
    gains = gradients.mean(axis=0) * (recent[-1].point - recent[0].point)
    return np.flatnonzero(is_steady & (gains > _MIN_GAIN) | (len(path) == 1))
