"""The one loop that runs methods, and decides what follows an attempt that fails.

A failure is either a `Report` with problems, or an exception that shows the plan to be unfit. Every later attempt
receives the evidence of all earlier ones, and retries share one budget.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..runtime.errors import Error, InferenceError
from .base.errors import CompilationError, DensityMismatchError, PrecisionLossError, TruncationError
from .base.events import Event
from .base.messages import Code
from .base.method_traits import MethodName
from .density.target import NumpyTarget
from .execution.attempt import Attempt, Report
from .execution.failure_evidence import FailureEvidence, PointSet
from .execution.mode_survey import find_discrete_optima
from .execution.prior_runs import check_prior_run
from .execution.run_context import RunContext
from .execution.sampling_context import get_sampling_context
from .methods import get_method
from .planning.method_selection import PlanOptions, build_particle_plan, build_trace_mh_plan, switch_to_gradient_sampler
from .planning.plan import ExecutablePlan
from .planning.planner import build_plan_from_walk, build_truncated_plan
from .posterior.result import InferenceResult
from .rewrites.discrete.support_truncation import TRUNCATION_WIDTHS
from .rewrites.noncentering import build_noncentered_weights
from .samplers.initialization import find_starting_points
from .samplers.mode_search import MAX_HESSIAN_DIMENSION

RETRY_BUDGET_SECONDS = 60.0
"""Estimated time, for all retries of one call together. It is at least that of the first attempt."""
MAX_LONGER_RUN_COUNT = 3
_MAX_RETRIED_R_HAT = 1.5
"""If a longer run leaves R-hat above this, a still longer one will not help."""
_TRUNCATION_START_COUNT = 12

_CONVERGENCE = frozenset([Code.CONSTANT_DRAWS, Code.HIGH_R_HAT, Code.LOW_BULK_ESS, Code.LOW_TAIL_ESS])
_MISSED_MODES = frozenset([Code.MISSED_MODE, Code.TOO_MANY_MODES, Code.MISSED_CHAIN, Code.MISSED_MASS])
_HEAVY_WEIGHTS = frozenset([Code.DOMINANT_WEIGHT, Code.HIGH_PARETO_K])
_UNFIT_PROPOSAL = frozenset([Code.NO_SMOOTH_MODE, Code.LOW_PROPOSAL_ESS, Code.HEAVY_TAIL])
_UNFIT_POPULATION = frozenset([Code.FEW_DISTINCT_PARTICLES, Code.NOT_STATIONARY, Code.PROBE_DIVERGENCES])
_RETRIED = _CONVERGENCE | _HEAVY_WEIGHTS | _UNFIT_POPULATION | {Code.DIVERGENCES, Code.MISSED_MASS}
_NEVER_RETRIED = frozenset([Code.IMPROPER, Code.MODE_SEARCH_INCOMPLETE])
"""More draws cannot remove these problems."""


class _Finished(NamedTuple):
    report: Report
    log: list[Event]


class FallbackPolicy:
    def __init__(self, context: RunContext, plan: ExecutablePlan, options: PlanOptions) -> None:
        self.context = context
        self.attempt = Attempt(plan, options)
        self.log: list[Event] = []
        self.budget_seconds: float | None = None
        self.longer_run_count = 0
        self._untruncated_plan = plan
        self._widths = (
            list(TRUNCATION_WIDTHS)
            if options == PlanOptions() and plan.density and plan.density.discrete_updates
            else []
        )
        self._width: int | None = None
        """That of the current attempt, if it truncates the support of counts."""
        self._alternative: _Finished | None = None
        """The failed attempt that stands if the particle method that follows it fails too."""

    def run_attempts(self) -> InferenceResult:
        if self._widths:
            self._truncate_supports()
        while True:
            self._check_plan()
            try:
                report = get_method(self.attempt.plan.method).run(self.context, self.attempt)
                if not self._select_next_attempt(report):
                    return self._build_result(report)
            except (DensityMismatchError, CompilationError) as error:
                self._replace_unfit_plan(error)
            except InferenceError:
                if self._alternative is None:
                    raise
                return self._build_result(Report([]), failed=True)

    def _build_result(self, report: Report, *, failed: bool = False) -> InferenceResult:
        log = [*self.log, *report.events]
        if self._alternative and (failed or report.problems):
            report, log = self._alternative
            self._alternative = None
        assert report.build_result is not None
        result = report.build_result()
        plan = result.plan.append_events(*dict.fromkeys(log))
        return replace(result, plan=plan, problems=[*report.problems, *result.problems])

    def _start(self, event: Event, plan: ExecutablePlan, options: PlanOptions | None = None) -> bool:
        """Make `plan` the next attempt, with the evidence so far."""
        self.log.append(event)
        self.attempt = Attempt(plan, options or self.attempt.options, self.attempt.evidence)
        self.longer_run_count = 0
        return True

    def _check_plan(self) -> None:
        """Raise `Error` if the options request a method that cannot run the current plan."""
        plan = self.attempt.plan
        options = self.attempt.options
        check_method_fits(plan, options)
        if plan.method != MethodName.MH or plan.obstacle is None:
            return
        if (options.method and not options.method.runs_interpreted) or self.context.target_accept is not None:
            # An error in the model is more useful than the fact that it does not compile.
            check_prior_run(self.context, plan.walk)
            request = f"the method {options.method.name!r}" if options.method else "`target_accept`"
            raise Error(f"{request} needs a compiled density, but {plan.obstacle}")
        if options.method:
            events = tuple(event for event in plan.events if event.code is not Code.TRACE_MH)
            self.attempt = replace(self.attempt, plan=replace(plan, method=options.method.name, events=events))

    # After a report

    def _select_next_attempt(self, report: Report) -> bool:
        """Apply the first rule for the method that matches a problem and is possible. False if there is none."""
        attempt = self.attempt
        method = get_method(self.attempt.plan.method)
        if self.budget_seconds is None:
            self.budget_seconds = max(RETRY_BUDGET_SECONDS, report.seconds)
        if attempt.options.method is None:
            rules = _RULES.get(attempt.plan.method, _RETRY_RULES)
        else:
            rules = _RETRY_RULES if method.retries_when_named else ()
        self.attempt = replace(attempt, evidence=attempt.evidence.merge_evidence(report.evidence))
        self.log += [event for event in report.events if event.code in (Code.MODES_FOUND, Code.CENTERING_ADAPTED)]
        for codes, apply_rule in rules:
            cause = next((problem for problem in report.problems if problem.code in codes), None)
            if cause is not None and apply_rule(self, report, cause):
                return True
        return False

    def _retry(self, report: Report, cause: Event) -> bool:
        assert self.budget_seconds is not None
        retry = report.plan_retry(self.budget_seconds)
        if retry is None or retry.seconds > self.budget_seconds:
            return False
        is_futile = self.longer_run_count > 0 and report.r_hat > _MAX_RETRIED_R_HAT
        is_futile |= any(problem.code in _NEVER_RETRIED for problem in report.problems)
        if retry.is_longer_run and (is_futile or self.longer_run_count >= MAX_LONGER_RUN_COUNT):
            return False
        self.budget_seconds -= retry.seconds
        self.longer_run_count += retry.is_longer_run
        self.log.append(Event(Code.RETRY, change=retry.change, cause=cause))
        self.attempt = replace(self.attempt, state=retry.state)
        return True

    def _switch_to_gradient_sampler(self, method: MethodName, cause: Event, *, noncenter: bool) -> bool:
        plan = switch_to_gradient_sampler(self.attempt.plan, method.value, noncenter=noncenter)
        return self._start(Event(Code.METHOD_FALLBACK, method=method.value, cause=cause), plan)

    def _switch_to_nuts(self, report: Report, cause: Event) -> bool:
        return self._switch_to_gradient_sampler(
            MethodName.NUTS, cause, noncenter=self.attempt.options.allows_noncentering
        )

    def _switch_to_jumps(self, report: Report, cause: Event) -> bool:
        """Tempering with coordinate jumps samples spikes and plateaus, for which NUTS has no step size."""
        density = self.attempt.plan.density
        assert density is not None
        if (
            not self.attempt.evidence.needs_coordinate_jumps
            or density.discrete_updates
            or density.size > MAX_HESSIAN_DIMENSION
        ):
            return False
        is_improper = any(problem.code is Code.IMPROPER for problem in report.problems)
        return not is_improper and self._switch_to_gradient_sampler(MethodName.TEMPERED, cause, noncenter=True)

    def _switch_to_tempering(self, report: Report, cause: Event) -> bool:
        """Tempering weighs modes between which NUTS does not pass. Its moves need non-centred hierarchies."""
        model = get_sampling_context(self.context, self.attempt)
        survey = model.get_survey(self.attempt)
        density = model.density
        has_modes = len(survey.modes) > 1 and all(mode.scale is not None for mode in survey.modes)
        if not has_modes or survey.problems or len(density.centering) < len(build_noncentered_weights(density.joint)):
            return False
        return self._switch_to_gradient_sampler(MethodName.TEMPERED, cause, noncenter=False)

    def _switch_to_particles(self, report: Report, cause: Event) -> bool:
        options = self.attempt.options
        if not options.is_unconstrained or any(problem.code in _NEVER_RETRIED for problem in report.problems):
            return False
        if (plan := build_particle_plan(self.attempt.plan, options.collapse, is_fallback=True)) is None:
            return False
        self._alternative = _Finished(report, [*self.log, *report.events])
        return self._start(Event(Code.METHOD_FALLBACK, method=plan.method, cause=cause), plan)

    # After an exception

    def _replace_unfit_plan(self, error: DensityMismatchError | CompilationError) -> None:
        """Give up the rewrite that `error` points to, or else all rewrites, or else compilation."""
        plan = self.attempt.plan
        options = self.attempt.options
        if self._width is not None:
            self.log.append(Event(Code.TRUNCATION_REJECTED, width=self._width, cause=str(error)))
            self._widths = self._widths if isinstance(error, TruncationError) else []
            self._start_next_truncation()
            return
        is_filter = plan.density is None
        may_drop_rewrites = options.collapse and (
            plan.density is None
            or (plan.density.conditional_samplers and not (options.method and not options.method.is_sampler))
        )
        if isinstance(error, CompilationError):
            event = Event(Code.FILTER_NOT_COMPILED, location=error.location, cause=str(error))
            options = replace(options, interprets=True)
        elif isinstance(error, PrecisionLossError) and not options.noncenter_blocks and not is_filter:
            event = Event(Code.NONCENTERED_BLOCKS, cause=str(error))
            options = replace(options, noncenter_blocks=True)
        elif may_drop_rewrites:
            event = Event(Code.REWRITES_DISABLED, cause=str(error))
            options = replace(options, collapse=False)
        elif options.interprets:
            raise error
        else:
            event = Event(Code.COMPILATION_DISABLED, cause=str(error))
            options = replace(options, interprets=True)
        if not is_filter:
            plan = (
                build_trace_mh_plan(plan.walk, event)
                if options.interprets
                else build_plan_from_walk(plan.walk, options)
            )
            self.attempt = replace(self.attempt, evidence=FailureEvidence())  # it is evidence about another density
        self._start(event, plan, options)

    # Counts without an upper bound

    def _truncate_supports(self) -> None:
        """Sum counts over a truncated support, since Metropolis updates mix slowly beside a continuous latent.

        A truncated density cannot show a mode beyond its end, so the whole one is searched first.
        """
        plan = self._untruncated_plan
        workers = self.context.workers
        assert plan.density is not None
        if build_truncated_plan(plan, self.attempt.options, self._widths[0]) is None:
            return
        target = NumpyTarget(plan.density)
        starts = find_starting_points(target, _TRUNCATION_START_COUNT, self.context.spawn_generators(1)[0], workers)[0]
        if len(starts):
            optima = find_discrete_optima(target, starts, workers)
            max_count = np.max(optima[:, plan.density.continuous_size :])
            self._widths = [width for width in self._widths if width > max_count]
            self.attempt = replace(self.attempt, evidence=FailureEvidence((PointSet(plan.density, optima[:3]),)))
        self._start_next_truncation()

    def _start_next_truncation(self) -> None:
        self._width = self._widths.pop(0) if self._widths else None
        plan = build_truncated_plan(self._untruncated_plan, self.attempt.options, self._width) if self._width else None
        self._width = self._width if plan else None
        self.attempt = Attempt(plan or self._untruncated_plan, self.attempt.options, self.attempt.evidence)


_Rule = tuple[Collection[Code], Callable[[FallbackPolicy, Report, Event], bool]]
_RETRY_RULES: tuple[_Rule, ...] = ((_RETRIED, FallbackPolicy._retry),)
_RULES: dict[str, tuple[_Rule, ...]] = {
    MethodName.INDEPENDENCE: (
        ({Code.MISSED_MASS, Code.MODE_SEARCH_INCOMPLETE}, FallbackPolicy._switch_to_jumps),
        (_HEAVY_WEIGHTS, FallbackPolicy._retry),
        (_UNFIT_PROPOSAL | _HEAVY_WEIGHTS | _CONVERGENCE | _MISSED_MODES, FallbackPolicy._switch_to_nuts),
    ),
    MethodName.NUTS: (
        (
            _MISSED_MODES | _CONVERGENCE | {Code.DIVERGENCES, Code.MODE_SEARCH_INCOMPLETE},
            FallbackPolicy._switch_to_jumps,
        ),
        (_MISSED_MODES | _CONVERGENCE, FallbackPolicy._switch_to_tempering),
        (_RETRIED, FallbackPolicy._retry),
        (_RETRIED | _MISSED_MODES, FallbackPolicy._switch_to_particles),
    ),
}
"""For each method under "auto", in order: the problems that a rule answers, and the rule."""


def check_method_fits(plan: ExecutablePlan, options: PlanOptions) -> None:
    """Raise `Error` if `options.method` cannot sample the latents that `plan` leaves."""
    method = options.method
    density = plan.density
    if method is None or density is None:
        return
    if not method.is_sampler and density.variables:
        raise Error(f"the model has no exact plan: {plan.why(density.variables[0].site.name)}")
    if not method.moves_discrete and density.discrete_updates:
        reason = plan.why(density.variables[-1].site.name)
        raise Error(f"the method {method.name!r} cannot move discrete latents, and {reason}")
