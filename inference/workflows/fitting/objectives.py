"""The log evidence and its gradient at a parameter vector, from an expression or by running `infer`."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ....analyzer.expressions.evaluator import Evaluator, evaluate_data
from ....analyzer.expressions.nodes import Latent
from ....analyzer.expressions.tensor import Tensor
from ....analyzer.model_ir import ModelIR
from ....analyzer.walker import walk_call
from ....runtime.array_types import NumpyArray
from ....runtime.errors import Error
from ....runtime.model import Program
from ...base.events import select_evidence_problems
from ...compiler.passes.gradient import build_gradient
from ...infer import infer_quietly
from ...methods import exact
from ...parallel.executors import Executor, map_tasks
from ...planning.method_selection import PlanOptions
from ...planning.planner import build_plan, build_plan_from_walk
from .parameters import ParameterLayout

ProgramBuilder = Callable[[Any], Program]
_EXACT_OPTIONS = PlanOptions(exact.METHOD.traits)
_MAX_SHRINK_COUNT = 12
_EXACT_DELTA = 1e-5
"""The relative step that balances rounding and truncation error, at about ten correct digits."""


class Evaluation(NamedTuple):
    log_evidence: float
    """−inf outside the parameters' domain."""
    is_exact: bool = True
    problems: Sequence[str] = ()
    """The reasons why `log_evidence` may be wrong or, outside the domain, the error."""


class Objective(Protocol):
    def evaluate_evidence(self, point: NumpyArray) -> Evaluation: ...
    def compute_gradient(self, point: NumpyArray, score: Evaluation) -> NumpyArray: ...


class SymbolicObjective:
    """Walks `build` once with symbolic parameters, so that each step evaluates one expression without planning."""

    def __init__(self, build: ProgramBuilder, parameters: ParameterLayout) -> None:
        """Raises an `Error` with the reason if the evidence has no closed-form expression."""
        latent = Latent("params", parameters.initial_point.shape)

        def walk_builder(unroll_first: bool = False) -> ModelIR:
            return walk_call(
                build,
                lambda wrap_container: parameters.unflatten_point(Tensor.from_array(latent), wrap_container),
                unroll_first=unroll_first,
            )

        plan = build_plan_from_walk(walk_builder(), _EXACT_OPTIONS, lambda: walk_builder(True))
        if plan.density is None or plan.density.size:
            reason = plan.why(plan.density.variables[0].site.name) if plan.density else plan.obstacle
            raise Error(f"with symbolic parameters, {reason}")
        total = plan.density.total
        self._evaluator = Evaluator([(total, ()), (build_gradient(total, [latent])[0], ())], [latent])

    def evaluate_evidence(self, point: NumpyArray) -> Evaluation:
        values, gradients = self._evaluator([point[None]])
        value = values[0]
        self._gradient: NumpyArray = gradients[0]
        if np.isfinite(value) and np.isfinite(self._gradient).all():
            return Evaluation(float(value))
        return Evaluation(-math.inf, problems=["the evidence or its gradient is not finite"])

    def compute_gradient(self, point: NumpyArray, score: Evaluation) -> NumpyArray:
        """Return the gradient at `point`, which must be the argument of the latest call of `score`."""
        return self._gradient


class EvidenceEstimator(NamedTuple):
    """Runs `infer` on the programs that `build` returns."""

    build: ProgramBuilder
    parameters: ParameterLayout
    options: Mapping[str, Any]

    def estimate_evidence(self, point: NumpyArray, seed: int, skip_verification: bool = False) -> Evaluation:
        """With `skip_verification`, an exact evidence comes from the plan, without draws or reference execution."""
        program = self.build(self.parameters.unflatten_point(point))
        if not isinstance(program, Program):
            raise Error(f"`build` must return a program (the result of calling a @model), got {type(program).__name__}")
        if skip_verification and (density := build_plan(program, _EXACT_OPTIONS).density) and not density.size:
            return Evaluation(float(evaluate_data(density.total)))
        posterior = infer_quietly(program, seed=seed, progress=False, **self.options)
        problems = list(map(str, select_evidence_problems(posterior._result.problems)))
        return Evaluation(posterior._result.evidence.estimate[0], posterior.plan.method == "exact", problems)

    def try_estimate_evidence(self, point: NumpyArray, seed: int, skip_verification: bool = False) -> Evaluation:
        try:
            score = self.estimate_evidence(point, seed, skip_verification)
        except (Error, ValueError, ArithmeticError, AssertionError) as error:
            return Evaluation(-math.inf, problems=[str(error)])
        return (
            score
            if math.isfinite(score.log_evidence)
            else Evaluation(-math.inf, problems=["the evidence is not finite"])
        )


class FiniteDifferenceObjective:
    """Central differences. All evaluations of one step share a seed, so that most of their noise cancels."""

    def __init__(
        self, estimator: EvidenceEstimator, seed: int, delta: float, executor: Executor | None, skip_verification: bool
    ) -> None:
        self._estimator = estimator
        self._skip_verification = skip_verification
        self._delta = delta
        self._executor = executor
        self._seeds = itertools.count(seed)
        self._seed = next(self._seeds)
        self._delta_scales = np.ones(len(estimator.parameters.initial_point))

    def evaluate_evidence(self, point: NumpyArray) -> Evaluation:
        return self._estimator.try_estimate_evidence(point, self._seed, self._skip_verification)

    def _compute_log_evidences(self, points: NumpyArray) -> NumpyArray:
        estimator = self._estimator
        seed = self._seed
        skip_verification = self._skip_verification

        def compute_log_evidence(point: NumpyArray) -> float:
            return estimator.try_estimate_evidence(point, seed, skip_verification).log_evidence

        return np.array(map_tasks(self._executor, compute_log_evidence, points))

    def compute_gradient(self, point: NumpyArray, score: Evaluation) -> NumpyArray:
        base_delta = _EXACT_DELTA * np.maximum(np.abs(point), 0.01) if score.is_exact else self._delta
        derivatives = np.zeros(len(point))
        pending = np.arange(len(point))
        for _ in range(_MAX_SHRINK_COUNT):
            deltas = (base_delta * self._delta_scales)[pending]
            offsets = np.zeros((len(pending), len(point)))
            offsets[np.arange(len(pending)), pending] = deltas
            above, below = self._compute_log_evidences(np.concatenate([point + offsets, point - offsets])).reshape(
                2, -1
            )
            is_in_domain = np.isfinite(above) & np.isfinite(below)
            # If one side is outside the domain, as on its boundary, use a one-sided difference.
            one_sided = np.where(np.isfinite(above), above - score.log_evidence, score.log_evidence - below)
            derivatives[pending] = (
                np.where(is_in_domain, (above - below) / 2, np.where(np.isfinite(one_sided), one_sided, 0)) / deltas
            )
            if (
                not (pending := pending[~is_in_domain]).size
                or self._delta_scales[pending].max() < 2.0**-_MAX_SHRINK_COUNT
            ):
                break
            self._delta_scales[pending] /= 4
        self._seed = next(self._seeds)
        self._delta_scales = np.minimum(1.1 * self._delta_scales, 1)
        return derivatives
