"""SMC² (Chopin, Jacob and Papaspiliopoulos 2013): a population of static parameters, each with its own filter.

A barrier that would reduce the ESS too far is assimilated in tempered stages (Duan and Fulop 2015). If no other latent
is sampled, each filter has one particle, and this is IBIS (Chopin 2002).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.errors import InferenceError
from ...runtime.operations import logsumexp
from ...runtime.sites import get_site_name
from ..base.events import Event
from ..base.messages import Code
from ..base.particle_settings import ParticleSettings
from ..samplers.student_t_mixture import StudentTComponent, StudentTMixture, fit_student_t_mixture
from ..samplers.tempering import choose_next_temperature, find_temperature_increment
from ..statistics.resampling import draw_parent_indices
from ..statistics.smc_history import SmcHistory
from ..statistics.weight_diagnostics import compute_relative_ess
from .engine import FilterEngine, WeightedPopulation, build_zero_weight_error
from .static_parameters import (
    LikelihoodEstimator,
    ParameterParticles,
    StaticSpace,
    draw_acceptances,
    propose_random_walk,
)

_MIN_FILTER_SIZES = {True: 32, False: 8}
_MAX_FILTER_SIZES = {True: 20_000, False: 200}
"""The limits on a filter's particle count, keyed by `is_compiled`."""
_FILTER_RUNS_PER_PARTICLE = 15
"""The approximate number of filters that each parameter particle runs, including its moves."""
_TARGET_VARIANCE = 1.0
_MAX_VARIANCE = 2.0
_REPLICATE_COUNT = 24
"""The variances are of a filter's log likelihood estimate. The target follows Doucet et al. (2015)."""
_TARGET_JUMP_DISTANCE = 0.7
_MIN_JUMP_DISTANCE = 0.25
"""Mean squared jump distances, relative to that between independent draws."""
_MAX_STAGE_COUNT = 300
_MAX_REFIT_COUNT = 8
_MAX_REFIT_DIMENSION = 12
_MIN_PARTICLES_PER_DIMENSION = 10
"""With fewer particles, a proposal cannot be fitted to the population."""
_MIN_RELATIVE_ESS = 0.05
"""Below this relative ESS, an importance sampling estimate is unreliable."""
_MAX_LOG_EVIDENCE_EXCESS = 4.0
"""An unbiased estimate exceeds the true log evidence by this much in under 2% of runs (Markov's inequality)."""


class _BarrierRecord(NamedTuple):
    barrier: int
    ess: float
    log_mean: float
    ancestors: NumpyArray | None
    """None if the particles were not resampled at this barrier."""


class _FilterTooSmallError(Exception):
    def __init__(self, particle_count: int) -> None:
        self.particle_count = particle_count


class Smc2Sampler:
    def __init__(
        self, estimator: LikelihoodEstimator, particle_count: int, settings: ParticleSettings, rng: np.random.Generator
    ) -> None:
        self.estimator = estimator
        self.settings = settings
        self.rng = rng
        engine = estimator.engine
        surrogate_prior = estimator.surrogate_prior
        points = (
            surrogate_prior.draw_points(rng, particle_count)
            if surrogate_prior
            else estimator.space.unconstrain_values(engine.draw_statics(particle_count, rng), rng)
        )
        self.particles: ParameterParticles = estimator.evaluate_points(points, 0, rng)
        self.log_weights = np.where(self.particles.previous_log_target > -np.inf, 0.0, -np.inf)
        self.has_surrogate_prior = surrogate_prior is not None
        self.has_missed_mass = False
        self._has_ended = False
        self.passed_barrier_count = 0
        self.log_evidence_variance = 0.0
        self.relative_jump_distance = 1.0
        self._step_scale = 1.0
        self.records: list[_BarrierRecord] = []
        self.can_rejuvenate = particle_count >= _MIN_PARTICLES_PER_DIMENSION * estimator.space.dimension

    def run_filters(self, can_resize: bool) -> None:
        """Pass all barriers. With `can_resize`, raise `_FilterTooSmallError` if the filters prove too small."""
        checked_barrier_count = 0
        engine = self.estimator.engine
        while (
            log_mean_weights := self.particles.filters.advance_barriers(1 if engine.has_aligned_barriers else None)
        ).size:
            if (
                is_all_zero := (self.log_weights[:, None] + log_mean_weights.cumsum(axis=1)).max(axis=0) == -np.inf
            ).any():
                self._request_larger_filters(8 * can_resize)
                raise build_zero_weight_error(
                    engine.format_barrier(self.passed_barrier_count + int(is_all_zero.argmax()))
                )
            self.particles.previous_log_target = self.particles.compute_log_target()
            self.particles.last_log_likelihood = log_mean_weights.sum(axis=1)
            self.passed_barrier_count += log_mean_weights.shape[1]
            if can_resize and self.passed_barrier_count >= 2 * checked_barrier_count and self.passed_barrier_count >= 4:
                checked_barrier_count = self.passed_barrier_count
                variance = self.estimate_log_likelihood_variance()
                self._request_larger_filters(2 * variance / _TARGET_VARIANCE * (variance > _MAX_VARIANCE))
            self._assimilate_barrier()
            engine.workers.progress.add_steps()
        self._has_ended = True

    def _evaluate_points(self, points: NumpyArray) -> ParameterParticles:
        """Run filters up to the current barrier; at the end, also over the sites that follow the last barrier."""
        return self.estimator.evaluate_points(points, None if self._has_ended else self.passed_barrier_count, self.rng)

    def _request_larger_filters(self, factor: float) -> None:
        max_count = _MAX_FILTER_SIZES[self.estimator.engine.is_compiled]
        if factor > 1 and self.estimator.particle_count < max_count:
            raise _FilterTooSmallError(min(math.ceil(factor * self.estimator.particle_count), max_count))

    def estimate_log_likelihood_variance(self) -> float:
        """Estimate the variance of the log likelihood so far, from replicate filters at three particles."""
        log_weights = np.where(self.particles.last_log_likelihood > -np.inf, self.log_weights, -np.inf)
        points = self.particles.unconstrained_values[draw_parent_indices(log_weights, 3, "systematic", self.rng)]
        log_targets = self._evaluate_points(np.repeat(points, _REPLICATE_COUNT // 3, axis=0)).compute_log_target()
        variances = np.nan_to_num(log_targets.reshape(3, -1).var(axis=1, ddof=1), nan=2 * _MAX_VARIANCE)
        return float(np.minimum(variances, min(3 * np.median(variances), 8.0)).mean())

    def _assimilate_barrier(self) -> None:
        threshold = self.settings.threshold
        particle_count = len(self.log_weights)
        ess = particle_count * compute_relative_ess(self.log_weights + self.particles.last_log_likelihood)
        inverse_temperature = 0.0
        log_mean = 0.0 if self.records else math.log(np.exp(self.log_weights).mean())  # some priors may be invalid
        ancestors = None
        stage_count = 0
        while inverse_temperature < 1:
            stage_count += 1
            is_last_stage = stage_count >= _MAX_STAGE_COUNT or not self.can_rejuvenate
            inverse_temperature, increment = choose_next_temperature(
                inverse_temperature,
                self.particles.last_log_likelihood,
                0.6 * min(threshold, 0.5),
                self.log_weights,
                is_last_stage=is_last_stage,
            )
            previous_log_total = float(logsumexp(self.log_weights))
            self.log_weights = self.log_weights + np.where(
                self.particles.last_log_likelihood > -np.inf, increment * self.particles.last_log_likelihood, -np.inf
            )
            log_mean += float(logsumexp(self.log_weights)) - previous_log_total
            if compute_relative_ess(self.log_weights) < threshold or inverse_temperature < 1:
                ancestors = self._resample_and_move(inverse_temperature, ancestors)
        self.records.append(_BarrierRecord(self.passed_barrier_count - 1, ess, log_mean, ancestors))

    def _resample_and_move(self, inverse_temperature: float, ancestors: NumpyArray | None) -> NumpyArray:
        particle_count = len(self.log_weights)
        parents = draw_parent_indices(self.log_weights, particle_count, self.settings.resampling, self.rng)
        self.log_evidence_variance += max(1 / compute_relative_ess(self.log_weights) - 1, 0) / particle_count
        self.particles = self.particles.select_rows(parents)
        self.log_weights = np.zeros(particle_count)
        if self.can_rejuvenate:
            self._move_particles(inverse_temperature)
        return parents if ancestors is None else ancestors[parents]

    def finalize_evidence(self) -> tuple[float, float]:
        """Move the particles once more, and return the log evidence and its standard error.

        A mode that had negligible mass until late in the data gets too few particles, which the weights do not reveal.
        Importance sampling around the particles has no such bias, and replaces them if its estimate differs
        significantly or has a much smaller error.
        """
        last_record = self.records[-1]
        particle_count = len(self.log_weights)
        log_evidence = sum(record.log_mean for record in self.records)
        error = math.sqrt(
            self.log_evidence_variance + max(1 / compute_relative_ess(self.log_weights) - 1, 0) / particle_count
        )
        if not (self.settings.threshold and self.estimator.space.dimension and self.can_rejuvenate):
            return log_evidence, error
        new_particles, log_ratios = self._draw_importance_sample()
        shift = float(logsumexp(log_ratios)) - math.log(particle_count) - log_evidence
        relative_ess = compute_relative_ess(log_ratios)
        importance_error = (
            math.sqrt(max(1 / relative_ess - 1, 0) / particle_count) if relative_ess >= _MIN_RELATIVE_ESS else math.inf
        )
        if abs(shift) > 3 * math.hypot(error, importance_error) or 4 * importance_error < error:
            self.particles = new_particles
            self.log_weights = log_ratios
            log_evidence = log_evidence + shift
            error = importance_error
            last_record = last_record._replace(log_mean=last_record.log_mean + shift)
        else:
            self.has_missed_mass = shift > _MAX_LOG_EVIDENCE_EXCESS + 3 * error
        self.records[-1] = last_record._replace(ancestors=self._resample_and_move(1.0, last_record.ancestors))
        return log_evidence, error

    def _draw_importance_sample(self) -> tuple[ParameterParticles, NumpyArray]:
        """Return new particles and their log weights. A proposal of low ESS is refitted to its tempered weights."""
        particle_count = len(self.log_weights)
        proposal = StudentTMixture(self.fit_proposal().main_components, defensive_weight=0.3)
        for _ in range(_MAX_REFIT_COUNT if self.estimator.space.dimension <= _MAX_REFIT_DIMENSION else 1):
            new_particles = self._evaluate_points(proposal.draw_points(self.rng, particle_count))
            log_ratios = new_particles.compute_log_target() - proposal.log_density(new_particles.unconstrained_values)
            if compute_relative_ess(log_ratios) >= 2 * _MIN_RELATIVE_ESS or log_ratios.max() == -np.inf:
                break
            exponent = find_temperature_increment(log_ratios, 1.0, _MIN_RELATIVE_ESS)
            tempered_log_weights = np.where(log_ratios > -np.inf, exponent * log_ratios, -np.inf)
            indices = draw_parent_indices(tempered_log_weights, particle_count, "systematic", self.rng)
            proposal = StudentTMixture(
                _fit_mixture(new_particles.unconstrained_values[indices], self.rng).main_components,
                defensive_weight=0.3,
            )
        return new_particles, log_ratios

    def fit_proposal(self) -> StudentTMixture:
        indices = draw_parent_indices(self.log_weights, len(self.log_weights), "systematic", self.rng)
        return _fit_mixture(self.particles.unconstrained_values[indices], self.rng)

    def _move_particles(self, inverse_temperature: float) -> None:
        """Apply independence steps from a fitted proposal, mixed with random-walk steps if few are accepted."""
        particles = self.particles
        rng = self.rng
        proposal = self.fit_proposal()
        dimension = self.estimator.space.dimension
        start = particles.unconstrained_values.copy()
        acceptance_rate = 1.0
        for step in range(12 if self.estimator.particle_count > 1 else min(12 + 10 * dimension, 300)):
            is_independent = acceptance_rate > 0.2 or step % 4 == 3
            proposed_points = (
                proposal.draw_points(rng, len(start))
                if is_independent
                else propose_random_walk(particles.unconstrained_values, proposal, self._step_scale, rng)
            )
            proposed = self._evaluate_points(proposed_points)
            log_acceptance = proposed.compute_log_target(inverse_temperature) - particles.compute_log_target(
                inverse_temperature
            )
            log_acceptance += (
                proposal.log_density(particles.unconstrained_values) - proposal.log_density(proposed_points)
                if is_independent
                else 0.0
            )
            rows = np.flatnonzero(draw_acceptances(log_acceptance, rng))
            particles.replace_rows(rows, proposed.select_rows(rows))
            if is_independent:
                acceptance_rate = len(rows) / len(start)
            elif self.estimator.particle_count == 1:  # Otherwise the estimator's variance alone keeps acceptance low.
                self._step_scale *= math.exp(len(rows) / len(start) - 0.25)
            self.relative_jump_distance = float(
                np.mean(
                    np.mean((particles.unconstrained_values - start) ** 2, axis=0) / (2 * start.var(axis=0) + 1e-300)
                )
            )
            if self.relative_jump_distance >= _TARGET_JUMP_DISTANCE and step >= 2 * (
                self.estimator.particle_count == 1
            ):
                return


def choose_particle_count(estimator: LikelihoodEstimator, *, is_pilot: bool = False) -> int:
    """Return the default number of parameter particles, which is lower if their filters are slow."""
    min_count, max_count, budget_seconds = (50, 200, 10.0) if is_pilot else (200, 1000, 60.0)
    if not estimator.engine.is_compiled:
        min_count, max_count = (25, 50) if is_pilot else (64, 200)
    max_count = max(max_count, min(20 * estimator.space.dimension, 5 * max_count)) if is_pilot else max_count
    particle_count = budget_seconds / (
        _FILTER_RUNS_PER_PARTICLE * estimator.engine.estimate_filter_seconds(estimator.particle_count) + 1e-9
    )
    return max(
        int(np.clip(particle_count, min_count, max_count)), _MIN_PARTICLES_PER_DIMENSION * estimator.space.dimension
    )


def _fit_mixture(points: NumpyArray, rng: np.random.Generator) -> StudentTMixture:
    if len(np.unique(points[:, 0])) <= 2 * points.shape[1]:  # Too few distinct points to estimate a covariance.
        points = points + 0.05 * (points.std(axis=0) + 0.1) * rng.standard_normal(points.shape)
    return fit_student_t_mixture(points)


def run_pilot(
    engine: FilterEngine, settings: ParticleSettings, rng: np.random.Generator, centre: NumpyArray | None = None
) -> Smc2Sampler:
    """Run a small population, whose `estimator` then has a suitable filter size.

    If all its draws from the prior have zero likelihood, retry from a wide distribution around `centre`, which defaults
    to the prior's median.
    """
    try:
        return run_pilot_around(None, engine, settings, rng)
    except InferenceError as error:
        if not engine.statics:
            raise
        if centre is None:
            centre = np.median(StaticSpace(engine.statics).unconstrain_values(engine.draw_statics(9, rng), rng), axis=0)
        try:
            return run_pilot_around(centre, engine, settings, rng)
        except InferenceError:
            raise error from None


def run_pilot_around(
    centre: NumpyArray | None, engine: FilterEngine, settings: ParticleSettings, rng: np.random.Generator
) -> Smc2Sampler:
    """Run the pilot from a wide distribution around `centre`, or from the prior if `centre` is None."""
    space = StaticSpace(engine.statics)
    surrogate_prior = (
        None
        if centre is None
        else StudentTMixture([StudentTComponent(1.0, centre, 3.0 * np.eye(space.dimension), 4.0)])
    )
    estimator = LikelihoodEstimator(
        engine, space, _MIN_FILTER_SIZES[engine.is_compiled] if engine.has_states else 1, surrogate_prior
    )
    while True:
        particle_count = choose_particle_count(estimator, is_pilot=True) if space.dimension else _REPLICATE_COUNT
        engine.workers.start_stage("sizing the filters", 1)
        sampler = Smc2Sampler(
            estimator, particle_count, replace(settings, threshold=0.5 * bool(space.dimension), genealogy=False), rng
        )
        try:
            sampler.run_filters(engine.has_states)
            break
        except _FilterTooSmallError as error:
            estimator = replace(estimator, particle_count=error.particle_count)
    sampler.finalize_evidence()
    if engine.has_states:
        required_count = (
            estimator.particle_count
            * np.mean([sampler.estimate_log_likelihood_variance() for _ in range(3)])
            / _TARGET_VARIANCE
        )
        filter_size = int(
            np.clip(required_count, _MIN_FILTER_SIZES[engine.is_compiled], _MAX_FILTER_SIZES[engine.is_compiled])
        )
        estimator = replace(estimator, particle_count=filter_size)
    sampler.estimator = replace(estimator, surrogate_prior=None)
    return sampler


def run_smc2_population(
    estimator: LikelihoodEstimator, particle_count: int, settings: ParticleSettings, rng: np.random.Generator
) -> WeightedPopulation:
    engine = estimator.engine
    sampler = Smc2Sampler(estimator, particle_count, settings, rng)
    engine.workers.start_stage("filtering", 1)
    sampler.run_filters(False)
    evidence = sampler.finalize_evidence()
    barriers, ess, log_means, parents = zip(*sampler.records, strict=True)
    resampled = [parent_indices is not None for parent_indices in parents]
    ancestors = (
        np.array(
            [np.arange(particle_count) if parent_indices is None else parent_indices for parent_indices in parents]
        )
        if settings.genealogy
        else None
    )
    is_positive = sampler.log_weights > -np.inf
    particles = sampler.particles.select_rows(np.where(is_positive, np.arange(particle_count), is_positive.argmax()))
    blocks = engine.build_site_draws(
        estimator.space.constrain_values(particles.unconstrained_values)[0],
        particles.filters.draw_paths(),
        int(rng.integers(2**62)),
    )
    names = list(dict.fromkeys(get_site_name(static.address) for static in engine.statics))
    problems = [Event(Code.STUCK_MOVES, names)] * (sampler.relative_jump_distance < _MIN_JUMP_DISTANCE)
    problems += [Event(Code.PARTICLES_MISSED_MASS, names)] * sampler.has_missed_mass
    if (
        engine.has_states
        and (variance := min(sampler.estimate_log_likelihood_variance(), sampler.estimate_log_likelihood_variance()))
        > _MAX_VARIANCE
    ):
        problems.append(Event(Code.NOISY_LIKELIHOOD, names, variance=variance, particle_count=estimator.particle_count))
    if not sampler.can_rejuvenate:
        limit = _MIN_PARTICLES_PER_DIMENSION * estimator.space.dimension
        problems.append(Event(Code.TOO_FEW_PARTICLES, names, limit=limit, particle_count=particle_count))
    return WeightedPopulation(
        blocks,
        sampler.log_weights,
        evidence,
        SmcHistory(ess, resampled, log_means, lambda row: engine.get_barrier_address(barriers[row]), ancestors),
        None,
        names,
        problems,
    )
