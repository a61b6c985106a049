"""Independence Metropolis-Hastings, from a mixture of Student t distributions fitted around the modes."""

from dataclasses import replace
from functools import partial

from ...runtime.errors import InferenceError
from ..base.events import Event
from ..base.messages import Code
from ..base.method_traits import MethodTraits
from ..execution.attempt import Attempt, Method, Report, Retry
from ..execution.failure_evidence import FailureEvidence, PointSet
from ..execution.run_context import RunContext
from ..execution.sampling_context import get_sampling_context
from ..posterior.result import InferenceResult
from ..samplers.independence_mh import build_importance_sample, fit_proposal, refit_proposal, run_independence_chains


def run_independence(context: RunContext, attempt: Attempt) -> Report:
    """`attempt.state` is a refitted proposal, if there is one."""
    model, (rng,) = get_sampling_context(context, attempt), context.spawn_generators(1)
    survey = model.get_survey(attempt)
    allows_fallback = attempt.options.method is None
    events = [] if attempt.state else survey.events
    if not survey.modes or survey.modes[0].scale is None:
        if allows_fallback:
            return Report([Event(Code.NO_SMOOTH_MODE)], events=events)
        raise InferenceError("method='independence' needs a smooth mode, and none was found; use 'auto' or 'nuts'")
    evaluate_locally = evaluate = partial(model.target.compute_log_densities, thread_pool=context.workers)
    fit = attempt.state or fit_proposal(evaluate_locally, model.target.cost, survey.modes, rng)
    if fit.problem and allows_fallback:
        return Report(
            [fit.problem], events=events, evidence=FailureEvidence((PointSet(model.density, fit.problem_points),))
        )
    if context.executor is not None:
        from ..samplers.remote_evaluation import evaluate_on_executor  # it imports numba

        evaluate = partial(evaluate_on_executor, context.executor, model.target, workers=context.workers)
    model.target.pop_undefined_counts()
    run = run_independence_chains(evaluate, fit, context.chains, context.draws, rng)
    proposed = run.proposed
    count = len(run.proposed.points)
    seconds = 1e-9 * count * model.target.cost
    verdict = model.check_convergence(run.points)
    problems = [*survey.problems, *filter(None, [fit.problem, run.problem]), *verdict.problems]
    report = model.build_report(
        attempt, run.points, verdict, problems, count, anchors=PointSet(model.density, survey.optima)
    )

    def build_result() -> InferenceResult:
        assert report.build_result is not None
        indices = [proposed.log_weights.argmax(), proposed.log_densities.argmax()]
        model.verifier.verify_simd_values(proposed.points[indices], proposed.log_densities[indices])
        return report.build_result()

    def plan_retry(budget_seconds: float) -> Retry | None:
        """A whole run's proposals show the tails far better than the pilot's did."""
        if attempt.state:
            return None
        # An executor's native code rounds differently from NumPy, which would change the fit.
        pilot = (
            proposed
            if context.executor is None
            else build_importance_sample(evaluate_locally, fit.proposal, proposed.points)
        )
        new_fit = replace(fit, proposal=refit_proposal(fit.proposal, pilot), pilot=pilot)
        return Retry("a refitted proposal", new_fit, seconds, is_longer_run=False)

    suspects = (PointSet(model.density, proposed.select_highest_weight_points()),) if run.problem else ()
    return replace(
        report,
        build_result=build_result,
        events=[*events, Event(Code.PROPOSAL_STATISTICS, relative_ess=fit.relative_ess, proposal_count=count)],
        evidence=replace(report.evidence, suspects=suspects),
        seconds=seconds,
        plan_retry=plan_retry,
    )


METHOD = Method(
    MethodTraits("independence", uses_density=True, moves_discrete=False, runs_interpreted=False),
    ("draws", "init"),
    run_independence,
)
