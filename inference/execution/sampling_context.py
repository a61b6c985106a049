"""A density with what it takes to sample it: its target, its mode search, its draws by site, and its checks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...runtime.array_types import NumpyArray
from ..base.events import Event
from ..base.messages import Code
from ..density.density import Density
from ..density.draw_reconstruction import DrawReconstructor, replay_deterministic_sites
from ..density.target import NumpyTarget, Target
from ..density.verification import DensityVerifier
from ..planning.plan import Plan
from ..posterior.result import InferenceResult
from ..samplers.bridge_sampling import EvidenceEstimate, build_evidence
from ..samplers.coverage import CoverageTester
from ..samplers.tail_probes import find_underflowing_sites
from ..statistics.convergence import ConvergenceReport, check_convergence, is_continuous_scalar
from .attempt import Attempt, Report
from .coverage_check import Coverage, check_coverage, sample_chains
from .failure_evidence import PointSet
from .mode_survey import Survey, survey_density
from .probe_verification import verify_discrete_states, verify_probes
from .run_context import RunContext

_MAX_CHEAP_TRACE_LENGTH = 100
"""A model with fewer sites than this is checked at more draws."""
_COVERAGE_FRACTION = 0.05
_MIN_COVERAGE_BUDGET_NS = 2e6
"""The coverage scan may cost this fraction of the run's evaluations, or this much if that is more."""


def get_sampling_context(context: RunContext, attempt: Attempt) -> SamplingContext:
    """Attempts on the same density share one, and with it the mode search."""
    density = attempt.plan.density
    is_native = attempt.plan.native
    assert density is not None
    model = context.attempt_memo.get(density, partial(SamplingContext, context, density, native=is_native))
    if is_native:
        model.compile_natively()
    return model


class SamplingContext:
    def __init__(self, context: RunContext, density: Density, *, native: bool) -> None:
        self.run_context = context
        self.workers = context.workers
        self.density = density
        self.target: Target = self._build_native_target() if native else NumpyTarget(density)
        self._seed = int(context.spawn_generators(1)[0].integers(2**62))
        self.reconstructor = density.memo.get("reconstructor", lambda: DrawReconstructor(density))
        self.verifier = DensityVerifier(context.program, self.target, self.reconstructor, context.workers)
        self._survey: Survey | None = None
        self._checked_values: tuple[NumpyArray | None, Any] = None, None
        """The points of the last convergence check, and the sites' values at them."""

    def _build_native_target(self) -> Target:
        self.workers.announce_stage("compiling")
        from ..density.native_target import NativeTarget  # importing numba takes longer than a small run

        return NativeTarget(self.density)

    def compile_natively(self) -> None:
        if isinstance(self.target, NumpyTarget):
            self.target = self.verifier.target = self._build_native_target()

    def get_survey(self, attempt: Attempt) -> Survey:
        self._survey = self._survey or survey_density(self.run_context, attempt, self.verifier)
        return self._survey

    def check_convergence(self, points: NumpyArray) -> ConvergenceReport:
        """Check `points`, which is (chain, draw, dimension). Redrawn latents mix as well as they do."""
        continuous_names = {v.site.name for v in self.density.variables if is_continuous_scalar(v.site.dist)}
        self._checked_values = (
            points,
            (values := self.reconstructor.compute_sampled_values(np.concatenate(points), self.workers)),
        )
        return check_convergence(
            self.reconstructor.as_site_draws(list(values), values), len(points), continuous_names, self.workers
        )

    def build_report(
        self,
        attempt: Attempt,
        points: NumpyArray,
        convergence: ConvergenceReport,
        problems: Sequence[Event],
        evaluation_count: int,
        *,
        anchors: PointSet,
        checks_chains: bool = True,
        diverging: NumpyArray | None = None,
        log_evidence: EvidenceEstimate | None = None,
    ) -> Report:
        """Check the coverage of `points`, from a run that began with `target.pop_undefined_counts()`.

        `problems` are the method's own, with those of `convergence`. The run took `evaluation_count` evaluations.
        """
        rejected, fault_points = self.target.pop_undefined_counts()
        draws = np.concatenate(points)
        tester = CoverageTester(
            self.target, draws, convergence.min_ess, self.run_context.spawn_generators(1)[0], self.workers
        )
        budget_ns = max(_COVERAGE_FRACTION * evaluation_count * self.target.cost, _MIN_COVERAGE_BUDGET_NS)
        anchor_points = anchors.convert_points(self.density) if len(anchors.points) else None
        coverage = check_coverage(
            tester,
            attempt.evidence,
            draws[:0] if anchor_points is None else anchor_points,
            budget_ns,
            checks_chains=checks_chains,
        )
        problems = [*problems, *coverage.problems]
        evidence = coverage.evidence
        if underflowing_sites := find_underflowing_sites(self.target, draws, self.workers):
            problems.append(Event(Code.FLOAT_RANGE, underflowing_sites))
        if evidence.regions or any(problem.code is Code.HIGH_R_HAT for problem in problems):
            evidence = replace(evidence, chains=sample_chains(self.density, points))

        def build_result() -> InferenceResult:
            for point in fault_points[:2]:
                self.verifier.run_reference(point)  # the model raises its own exception here
            return self.build_result(attempt.plan, points, rejected, coverage, diverging, log_evidence)

        return Report(problems, build_result, evidence=evidence, r_hat=convergence.r_hat)

    def build_result(
        self,
        plan: Plan,
        points: NumpyArray,
        rejected: Mapping[str, int],
        coverage: Coverage | None = None,
        diverging: NumpyArray | None = None,
        log_evidence: EvidenceEstimate | None = None,
    ) -> InferenceResult:
        """Verify the density against reference execution, and turn `points` into draws by site."""
        self.verifier.check_truncation(draws := np.concatenate(points))
        # A draw at an extreme is the likeliest to have taken a branch that the others did not.
        rows: list[Any] = (
            [len(draws) - 1, draws.max(axis=1).argmax(), draws.min(axis=1).argmin()] if draws.size else [0]
        )
        for row in rows:
            self.verifier.verify_log_density(draws[row])
            if self.verifier.trace_length >= _MAX_CHEAP_TRACE_LENGTH:
                break
        if coverage is not None:
            verify_probes(self.verifier, draws[-1], coverage.scans, coverage.prior_draws)
        verify_discrete_states(self.verifier, draws[-1], self.run_context.spawn_generators(1)[0])
        problems = []
        if self.verifier.has_seen_rounding and (site := self.verifier.find_ill_conditioned_site(draws[-1])):
            problems.append(Event(Code.PRECISION_LOSS, [site]))
        blocks = self.reconstructor.reconstruct_draws(
            draws, self.workers, self._seed, self._checked_values[1] if self._checked_values[0] is points else None
        )
        blocks = (
            blocks
            if self.reconstructor.is_complete
            else replay_deterministic_sites(self.run_context.program, blocks, len(draws), self.workers)
        )
        return InferenceResult(
            plan, blocks, problems, rejected, diverging, build_evidence(self.target, points, self._seed, log_evidence)
        )
