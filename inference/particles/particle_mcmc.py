"""Particle MCMC (Andrieu, Doucet and Holenstein 2010). A chain is a pure function of its start and its seed."""

import math
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.errors import InferenceError
from ..samplers.student_t_mixture import StudentTMixture
from .static_parameters import LikelihoodEstimator, draw_acceptances, propose_random_walk

_BATCH_PARTICLE_COUNT = 2**19
_MAX_BATCH_SIZE = 200
_MIN_BATCH_SIZE = 8
_CANDIDATE_COUNTS = {True: 32, False: 8}
"""The number of static values that particle Gibbs scores against one path, keyed by `is_compiled`."""


class ChainSamples(NamedTuple):
    """The draws of one chain, after thinning."""

    unconstrained_values: NumpyArray
    paths: NumpyArray
    """Empty if PMMH ran with `keeps_paths=False`."""
    acceptance_rate: float
    step_size: float = 1.0


def run_pmmh_chain(
    estimator: LikelihoodEstimator,
    proposal: StudentTMixture | None,
    uses_random_walk: bool,
    start: NumpyArray,
    draw_count: int,
    thinning: int,
    keeps_paths: bool,
    seed: np.random.SeedSequence,
) -> ChainSamples:
    """Run particle marginal Metropolis-Hastings from `start`.

    Draws from `proposal` are independent of the chain's state, so they are scored in batches. With `uses_random_walk`,
    random-walk steps run between the batches. Without static parameters `proposal` is None, and this is particle
    independent MH.
    """
    rng = np.random.default_rng(seed)
    current = estimator.evaluate_points(start[None], None, rng)
    point_batches = []
    paths = []
    accepted_count = 0
    step = 0
    batch_size = (
        _MIN_BATCH_SIZE
        if uses_random_walk
        else int(np.clip(_BATCH_PARTICLE_COUNT // estimator.particle_count, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
    )
    while step < draw_count * thinning:
        proposal_count = min(batch_size, draw_count * thinning - step)
        proposed = estimator.evaluate_points(
            proposal.draw_points(rng, proposal_count) if proposal else np.zeros((proposal_count, 0)), None, rng
        )
        log_weights = [
            selection.compute_log_target() - (proposal.log_density(selection.unconstrained_values) if proposal else 0.0)
            for selection in (proposed, current)
        ]
        current_log_weight = log_weights[1][0]
        current_index = -1
        draw_indices = []
        for index, threshold in enumerate(log_weights[0] + rng.standard_exponential(proposal_count)):
            if threshold > current_log_weight:
                current_log_weight = log_weights[0][index]
                current_index = index
                accepted_count += 1
            if (step := step + 1) % thinning == 0:
                draw_indices.append(current_index)
        distinct_indices, repeat_counts = np.unique(np.array(draw_indices, int), return_counts=True)
        for source, selection in ((current, distinct_indices < 0), (proposed, distinct_indices >= 0)):
            selected = source.select_rows(np.maximum(distinct_indices[selection], 0))
            point_batches.append(np.repeat(selected.unconstrained_values, repeat_counts[selection], axis=0))
            if keeps_paths and selection.any():
                paths.append(np.repeat(selected.filters.draw_paths(), repeat_counts[selection], axis=0))
        current = current if current_index < 0 else proposed.select_rows(np.array([current_index]))
        for _ in range(_MIN_BATCH_SIZE * uses_random_walk):
            assert proposal is not None
            candidate = estimator.evaluate_points(
                propose_random_walk(current.unconstrained_values, proposal, 1.0, rng), None, rng
            )
            current = (
                candidate
                if draw_acceptances(candidate.compute_log_target() - current.compute_log_target(), rng)[0]
                else current
            )
    return ChainSamples(
        np.concatenate(point_batches),
        np.concatenate(paths) if paths else np.empty((0, 0)),
        accepted_count / max(step, 1),
    )


def run_pgibbs_chain(
    estimator: LikelihoodEstimator,
    covariance_factor: NumpyArray | None,
    previous: ChainSamples,
    draw_count: int,
    thinning: int,
    adapts: bool,
    seed: np.random.SeedSequence,
) -> ChainSamples:
    """Continue particle Gibbs from `previous`. `covariance_factor` is a square root of the statics' covariance.

    It is None without statics. Given the path, the statics are drawn by density from several candidates around
    a common centre (Tjelmeland 2004).
    """
    rng = np.random.default_rng(seed)
    engine = estimator.engine
    space = estimator.space
    point = previous.unconstrained_values[-1:]
    path = previous.paths[-1:]
    step_size = previous.step_size
    candidate_count = _CANDIDATE_COUNTS[engine.is_compiled]
    values = space.constrain_values(point)[0]
    point_batches = []
    paths = []
    accepted_count = 0
    for step in range(1, draw_count * thinning + 1):
        if engine.workers.stop_flag[0]:
            raise InferenceError("the run was interrupted")
        path = engine.run_conditional_smc(values, path, estimator.particle_count, rng) if engine.has_states else path
        if covariance_factor is not None:
            steps = (
                step_size
                * math.exp(rng.uniform(-1.0, 0.5))
                * rng.standard_normal((candidate_count, space.dimension))
                @ covariance_factor.T
            )
            candidates = point + steps - steps[0]
            constrained, log_jacobian = space.constrain_values(candidates)
            log_densities = (
                engine.compute_log_joint(constrained, np.repeat(path, candidate_count, axis=0)) + log_jacobian
            )
            index = int(
                np.argmax(np.nan_to_num(log_densities, nan=-np.inf, neginf=-np.inf) + rng.gumbel(size=candidate_count))
            )
            point = candidates[[index]]
            values = constrained[[index]]
            accepted_count = accepted_count + (index > 0)
            step_size *= math.exp(((index > 0) - (0.6 if candidate_count > 2 else 0.2)) / step**0.6 * adapts)
        if step % thinning == 0:
            point_batches.append(point)
            paths.append(path)
    return ChainSamples(
        np.concatenate(point_batches), np.concatenate(paths), accepted_count / (draw_count * thinning), step_size
    )
