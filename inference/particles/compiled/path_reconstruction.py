"""Converts paths to the draws of all sites, and verifies the filter against reference execution."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.tensor import UnsupportedError
from ....runtime.array_types import NumpyArray
from ....runtime.draws import LazySiteDraws, SiteDraws
from ....runtime.model import Program
from ...density.density import build_density
from ...density.draw_reconstruction import DrawReconstructor, check_draw_memory, replay_deterministic_sites
from ...density.target import NumpyTarget
from ...density.verification import DensityVerifier
from ...parallel.thread_pool import ThreadPool
from ...rewrites.discrete.variable_elimination import find_finite_sites, sum_out_finite_latents
from ...rewrites.log_joint import LogJoint, get_latent_dependencies
from .filter_compiler import FilterProgram
from .filters import FilterRunner

_MAX_EAGER_ELEMENT_COUNT = 10**5


class PathReconstructor:
    """Reconstructs both the latents that particles sample and those that they marginalize."""

    def __init__(self, program: Program, filter_program: FilterProgram, joint: LogJoint | None = None) -> None:
        """`joint`, if given, is that of `filter_program` with more latents eliminated, which are then redrawn."""
        self.program = program
        self.filter_program = filter_program
        self.is_verified = False
        self.joint = joint or replace(filter_program.joint, terms=(), faults=())
        self.density = replace(
            build_density(self.joint, constrained_space=True), inactive_log_prior=algebra.as_expression(0.0)
        )
        self.recording = DrawReconstructor(self.density)

    @cached_property
    def marginalized(self) -> PathReconstructor:
        """A reconstructor that redraws the finite latents given all others, if they can be summed out entirely."""
        joint = self.filter_program.joint
        finite_latents = find_finite_sites(joint)
        has_dependent_sampler = any(
            get_latent_dependencies(body) & finite_latents.keys()
            for recovery in joint.conditional_samplers
            for body, _ in recovery.inputs
        )
        try:
            return (
                PathReconstructor(self.program, self.filter_program, sum_out_finite_latents(joint))
                if finite_latents and not (joint.hoisted_guards or has_dependent_sampler)
                else self
            )
        except UnsupportedError:
            return self

    def _to_points(self, paths: NumpyArray) -> NumpyArray:
        if self.density.size == paths.shape[1]:
            return paths
        return np.concatenate(
            [paths[:, :0], *(paths[:, self.filter_program.columns[leaf]] for leaf in self.joint.remaining_latents)],
            axis=1,
        )

    def verify_path(self, path: NumpyArray, runner: FilterRunner) -> None:
        """Raise `DensityMismatchError` if the density of `path` differs from reference execution. It runs once per
        program.
        """
        if not self.is_verified:
            target: Any = NumpyTarget(self.density) if self.joint.terms else _PathTarget(runner)
            DensityVerifier(self.program, target, self.recording, runner.workers).verify_log_density(
                self._to_points(path[None])[0]
            )
            self.is_verified = True

    def build_site_draws(self, paths: NumpyArray, seed: int, workers: ThreadPool) -> list[SiteDraws]:
        check_draw_memory(len(paths), self.density.recorded_sites)
        blocks = self.recording.reconstruct_draws(self._to_points(paths), workers, seed)
        return (
            blocks
            if self.recording.is_complete
            else replay_deterministic_sites(self.program, blocks, len(paths), workers)
        )

    @cached_property
    def _empty_site_draws(self) -> list[SiteDraws]:
        return self.recording.build_empty_draws()

    def build_lazy_site_draws(
        self, build_paths: Callable[[ThreadPool], NumpyArray], path_count: int, seed: int, workers: ThreadPool
    ) -> list[SiteDraws]:
        """Return draws that call `build_paths` on first access. Small results are built immediately."""
        if (
            self.joint.hoisted_guards
            or not self.recording.is_complete
            or path_count * self.filter_program.timeline.visit_count < _MAX_EAGER_ELEMENT_COUNT
        ):
            return self.build_site_draws(build_paths(workers), seed, workers)

        @cache
        def get_site_draws() -> list[SiteDraws]:
            check_draw_memory(path_count, self.density.recorded_sites)
            with ThreadPool(None) as pool:
                return self.build_site_draws(build_paths(pool), seed, pool)

        loaders = [
            partial(lambda index: get_site_draws()[index].values, index) for index in range(len(self._empty_site_draws))
        ]
        return [
            LazySiteDraws(block.name, block.indices, load_values)
            for block, load_values in zip(self._empty_site_draws, loaders, strict=True)
        ]


class _PathTarget:
    def __init__(self, runner: FilterRunner) -> None:
        self._runner = runner

    def compute_log_densities(self, paths: NumpyArray, _: ThreadPool) -> NumpyArray:
        return self._runner.score_paths(paths, active_only=True)
