"""Particle marginal Metropolis-Hastings."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..base.method_traits import MethodTraits
from ..execution.attempt import RESAMPLING_OPTIONS, Attempt, Method, Report
from ..execution.particle_mcmc import PilotResult, TunedSampler, choose_warmup, run_chains, run_particle_mcmc
from ..execution.run_context import RunContext
from ..particles.particle_mcmc import ChainSamples, run_pmmh_chain
from ..samplers.student_t_mixture import fit_student_t_mixture

_MIN_ACCEPTANCE_RATE = 0.12
"""Below it, random-walk steps alternate with the independent proposals."""


def run_pmmh(context: RunContext, attempt: Attempt) -> Report:
    return run_particle_mcmc(context, attempt, _tune_sampler, collapse=attempt.options.collapse)


def _tune_sampler(context: RunContext, pilot: PilotResult) -> TunedSampler:
    """The first half of the warm-up refits the proposal, and the second measures its acceptance rate."""
    scoring = replace(pilot.scoring, particle_count=context.settings.particles or pilot.scoring.particle_count)
    proposal = pilot.proposal
    starts = pilot.starts
    uses_random_walk = pilot.has_surrogate_prior
    step_seconds = scoring.engine.estimate_filter_seconds(scoring.particle_count)
    half_warmup = choose_warmup(context, step_seconds) // 2
    acceptance_rate = 0.3

    def advance_chains(draw_count: int, thinning: int, keeps_paths: bool) -> list[ChainSamples]:
        nonlocal starts
        arguments = draw_count, thinning, keeps_paths
        calls = [partial(run_pmmh_chain, scoring, proposal, uses_random_walk, start, *arguments) for start in starts]
        chains = run_chains(context, "sampling" if keeps_paths else "warming up", calls)
        starts = np.array([chain.unconstrained_values[-1] for chain in chains])
        return chains

    for refits in (True, False) * (half_warmup > 0):
        chains = advance_chains(half_warmup, 1, False)
        acceptance_rate = float(np.mean([chain.acceptance_rate for chain in chains]))
        points = np.concatenate([chain.unconstrained_values[half_warmup // 4 :] for chain in chains])
        if refits and proposal and len(np.unique(points[:, 0])) > 30 * scoring.space.dimension:
            proposal = fit_student_t_mixture(points)
        uses_random_walk = proposal is not None and acceptance_rate < _MIN_ACCEPTANCE_RATE
    draw = partial(advance_chains, context.draws, keeps_paths=True)
    return TunedSampler(draw, scoring, math.ceil(1 / max(acceptance_rate, 0.1)), step_seconds)


METHOD = Method(
    MethodTraits("pmmh"), (*RESAMPLING_OPTIONS, "draws", "warmup", "init"), run_pmmh, retries_when_named=True
)
