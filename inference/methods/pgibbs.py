"""Particle Gibbs with ancestor sampling."""

from dataclasses import replace
from functools import partial

from ...runtime.errors import Error
from ...runtime.sites import get_site_name
from ..base.errors import DensityMismatchError
from ..base.events import Event
from ..base.messages import Code
from ..base.method_traits import MethodTraits
from ..execution.attempt import Attempt, Method, Report
from ..execution.particle_mcmc import PilotResult, TunedSampler, choose_warmup, run_chains, run_particle_mcmc
from ..execution.run_context import RunContext
from ..particles.compiled.engine import CompiledEngine
from ..particles.particle_mcmc import ChainSamples, run_pgibbs_chain

_COMPILED_PARTICLE_COUNT = 32
_INTERPRETED_PARTICLE_COUNT = 16
_STEP_OVERHEAD_SECONDS = 4e-4


def run_pgibbs(context: RunContext, attempt: Attempt) -> Report:
    def check_engine(engine: CompiledEngine) -> None:
        if not engine.filter_program.can_score_inactive_latents:
            raise DensityMismatchError("a latent that only some runs reach has no prior in the others")

    return run_particle_mcmc(context, attempt, _tune_sampler, collapse=False, check_engine=check_engine)


def _tune_sampler(context: RunContext, pilot: PilotResult) -> TunedSampler:
    engine, paths = pilot.scoring.engine, pilot.draw_paths()
    default_count = _COMPILED_PARTICLE_COUNT if engine.is_compiled else _INTERPRETED_PARTICLE_COUNT
    default_count = max(default_count, pilot.scoring.particle_count * (not engine.has_finite_memory))
    scoring = replace(pilot.scoring, particle_count=context.settings.particles or default_count)
    if scoring.particle_count < 2:
        raise Error("particle Gibbs needs at least 2 particles, as one of them is the last draw")
    root = max(pilot.proposal.main_components, key=lambda core: core.weight).scale if pilot.proposal else None
    chains = [ChainSamples(pilot.starts[[chain]], paths[[chain]], 0.0) for chain in range(context.chains)]

    def advance_chains(draw_count: int, thinning: int, adapts: bool) -> list[ChainSamples]:
        nonlocal chains
        last_draws = [
            chain._replace(unconstrained_values=chain.unconstrained_values[-1:], paths=chain.paths[-1:])
            for chain in chains
        ]
        calls = [partial(run_pgibbs_chain, scoring, root, last, draw_count, thinning, adapts) for last in last_draws]
        chains = run_chains(context, "warming up" if adapts else "sampling", calls, on_threads=engine.is_compiled)
        return chains

    step_seconds = 4 * engine.estimate_filter_seconds(scoring.particle_count) + _STEP_OVERHEAD_SECONDS
    if warmup := choose_warmup(context, step_seconds):
        advance_chains(1, warmup, True)
    advice = (
        Event(Code.GIBBS_MIXING, [get_site_name(static.address) for static in engine.statics])
        if engine.statics
        else None
    )
    return TunedSampler(partial(advance_chains, context.draws, adapts=False), scoring, 1, step_seconds, advice)


METHOD = Method(MethodTraits("pgibbs"), ("particles", "draws", "warmup", "init"), run_pgibbs, retries_when_named=True)
