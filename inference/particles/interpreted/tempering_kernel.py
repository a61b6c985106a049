"""The kernel of tempered SMC on traces, whose reference distribution is the prior."""

import math
from functools import partial
from typing import cast

import numpy as np

from ....runtime.array_types import NumpyArray
from ....runtime.trace import Trace
from ...density.verification import build_initialization_error
from ...parallel.executors import map_tasks
from ...samplers.trace_mh import TraceChain, TraceState
from ...samplers.trace_proposals import ChainContext, ProposalHandler, compute_fresh_log_density
from .rejuvenation import compute_jump_probability, fit_block_proposals, sweep_states

_MAX_SWEEP_COUNT = 25
_FINAL_SWEEP_FACTOR = 2


class _TemperedState(TraceState):
    """Its density is the prior times the likelihood to a power. A Cauchy density replaces an improper prior."""

    def __init__(self, trace: Trace, inverse_temperature: float) -> None:
        super().__init__(trace, trace.log_density())
        self.log_prior = (
            sum(map(compute_fresh_log_density, self.latent_entries)) if self.log_density > -math.inf else 0.0
        )
        self.log_ratio = self.log_density - self.log_prior
        self.set_inverse_temperature(inverse_temperature)

    def set_inverse_temperature(self, inverse_temperature: float) -> None:
        is_finite = math.isfinite(self.log_ratio)
        self.log_density = self.log_prior + inverse_temperature * self.log_ratio if is_finite else -math.inf


class _TemperedChain(TraceChain):
    inverse_temperature = 0.0

    def build_state(self, trace: Trace) -> TraceState:
        return _TemperedState(trace, self.inverse_temperature)


class TraceKernel:
    """A `TemperingKernel` with Metropolis-Hastings moves. Each half of the particles has one of `chains`."""

    def __init__(self, context: ChainContext, particle_count: int) -> None:
        self.states = [
            _TemperedState(ProposalHandler(context, Trace(), {}).execute_program(), 0.0) for _ in range(particle_count)
        ]
        if all(state.log_density == -math.inf for state in self.states):
            raise build_initialization_error(self.states[0].trace, context.program)
        self.chains = [_TemperedChain(context, self.states[0]) for _ in range(2)]

    def get_log_ratios(self) -> NumpyArray:
        return np.array([state.log_ratio if state.log_density > -math.inf else -math.inf for state in self.states])

    def move_particles(self, parents: NumpyArray, inverse_temperature: float) -> None:
        states = [self.states[int(parent)] for parent in parents]
        for state in states:
            state.set_inverse_temperature(inverse_temperature)
        groups = parents % 2
        proposals = fit_block_proposals(states, groups, [visit.address for visit in states[0].latent_entries])
        mean_dimension = max(float(np.mean([state.element_count for state in states])), 1.0)
        block_dimension = len(proposals[0].covariance_root) if proposals[0] else 0
        block_probability = 0.85 * min(block_dimension / mean_dimension, 1)
        for chain in self.chains:
            chain.inverse_temperature = inverse_temperature
            chain.has_fixed_addresses = False
            chain.reset_adaptation()
        sweep_count = min(math.ceil(2 + 1.5 * mean_dimension - block_dimension), _MAX_SWEEP_COUNT)
        for _ in range(sweep_count * (1 if inverse_temperature < 1 else _FINAL_SWEEP_FACTOR)):

            def move_chain(
                chain: TraceChain, group: int, jump_probability: float = compute_jump_probability(self.chains)
            ) -> None:
                chain.run_step(proposals[group], block_probability, jump_probability, is_adapting=True)

            moved = sweep_states(self.chains, states, groups, move_chain, partial(map_tasks, None))
            states = cast(list[_TemperedState], moved)  # `_TemperedChain` creates no other kind of state.
        self.states = states
