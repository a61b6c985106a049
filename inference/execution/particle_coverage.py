"""Checks the draws of a particle method against the joint density.

A filter weighs only the particles that it has. Where a weight is large in a region that none of them reaches, as
behind a threshold, the weights are even and their diagnostics pass.
"""

import math
from dataclasses import replace

import numpy as np

from ...runtime.draws import Draws
from ..base.events import Event
from ..base.messages import Code
from ..density.draw_reconstruction import DrawReconstructor
from ..density.target import NumpyTarget
from ..planning.method_selection import PlanOptions
from ..planning.planner import build_plan
from ..posterior.query import resample_indices
from ..posterior.result import InferenceResult
from ..samplers.bridge_sampling import Evidence
from ..samplers.coverage import CoverageTester
from ..samplers.initialization import set_site_values
from .attempt import Attempt
from .coverage_check import check_coverage
from .run_context import RunContext
from .threshold_check import has_hidden_weights

_DRAW_COUNT = 400
_ASSUMED_ESS = 50
_BUDGET_NS = 1e8
_MAX_PATH_ELEMENT_COUNT = 10**8
"""The check needs the paths of all particles, which a compiled filter otherwise rebuilds only on request."""


def check_particle_coverage(context: RunContext, attempt: Attempt, result: InferenceResult) -> list[Event]:
    walk = attempt.plan.walk
    if (
        attempt.plan.obstacle
        or context.program.world is not None
        or not (attempt.evidence.chains or has_hidden_weights(walk))
    ):
        return []
    # `has_init` keeps the density centred, so that its points are the sites' own values.
    density = build_plan(
        context.program, PlanOptions(collapse=attempt.options.collapse, has_init=True), context.memo
    ).density
    log_weights = np.zeros(context.chains * context.draws) if result.log_weights is None else result.log_weights
    is_checkable = density is not None and 0 < density.size * len(log_weights) <= _MAX_PATH_ELEMENT_COUNT
    chains = attempt.evidence.chains
    if density is None or not is_checkable or len(attempt.evidence.get_chain_samples(density)) < len(chains):
        # If the draws cannot be compared with the chains of a failed attempt, that failure stands.
        return [Event(Code.MISSED_CHAIN, attempt.plan.latents)] if chains else []
    (rng,) = context.spawn_generators(1)
    weights = np.exp(log_weights - log_weights.max())
    blocks = Draws(result.blocks, len(weights)).select_draws(
        resample_indices(weights / weights.sum(), _DRAW_COUNT, rng)
    )
    values = {
        address: np.ma.filled(block.values[:, column].astype(float), np.nan)
        for block in blocks
        if block.values.dtype.kind in "biuf"
        for column, address in enumerate(block.get_addresses())
    }
    reconstructor = density.memo.get("reconstructor", lambda: DrawReconstructor(density))
    points = set_site_values(reconstructor, np.zeros((_DRAW_COUNT, density.size)), values)
    tester = CoverageTester(NumpyTarget(density), points, _ASSUMED_ESS, rng, context.workers)
    return check_coverage(tester, attempt.evidence, points[:0], _BUDGET_NS, isolated_only=True).problems


def mark_evidence_unbounded(result: InferenceResult) -> InferenceResult:
    """The standard error of a run that missed mass bounds nothing, so make it infinite."""
    estimate = result.evidence.get_estimate_or_reason()
    return result if isinstance(estimate, str) else replace(result, evidence=Evidence((estimate[0], math.inf)))
