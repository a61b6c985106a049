"""The implementation of `FilterEngine` for a compiled filter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ....analyzer.expressions.evaluator import Evaluator
from ....analyzer.expressions.nodes import Latent
from ....analyzer.expressions.tensor import Tensor
from ....analyzer.model_ir import SiteNode
from ....runtime import supports
from ....runtime.array_types import NumpyArray
from ....runtime.draws import SiteDraws
from ....runtime.errors import Error
from ....runtime.model import Program
from ....runtime.sites import Address, format_address
from ...base.errors import CompilationError, DensityMismatchError
from ...base.particle_settings import ParticleSettings
from ...base.program_cache import Memo, get_program_memo
from ...base.walks import get_walk
from ...parallel.thread_pool import ThreadPool
from ...rewrites.barren_nodes import build_conditional_sampler
from ..engine import StaticParameter
from .conditional_smc import run_conditional_sweep
from .emit import count_rejection_samplers
from .filter_compiler import FilterProgram, compile_filter
from .filters import CompiledFilters, FilterRunner
from .kernel_abi import Scratch
from .path_reconstruction import PathReconstructor

_SECONDS_PER_VISIT = 8e-9
_OVERHEAD_PARTICLE_COUNT = 10
"""A visit costs `_SECONDS_PER_VISIT` for each particle, plus a fixed overhead that equals this many particles."""
_VISITS_PER_REJECTION_SAMPLER = 8


def _build_reconstructor(program: Program, collapse: bool, memo: Memo) -> PathReconstructor:
    try:
        filter_program = compile_filter(get_walk(program, memo), collapse)
    except CompilationError as error:
        if not error.unrolling_helps:
            raise
        filter_program = compile_filter(get_walk(program, memo, unrolled=True), collapse)
    return PathReconstructor(program, filter_program)


class CompiledEngine:
    is_compiled = True

    def __init__(
        self, program: Program, collapse: bool, settings: ParticleSettings, workers: ThreadPool, memo: Memo
    ) -> None:
        """Raise `CompilationError` if `program` cannot be compiled to a filter."""
        self.reconstructor = memo.get(("filter", collapse), lambda: _build_reconstructor(program, collapse, memo))
        self.workers = workers
        self._collapse = collapse
        self.filter_program: FilterProgram = self.reconstructor.filter_program
        workers.announce_stage("compiling")
        self.runner = FilterRunner(self.filter_program, settings, workers)
        self.undefined_counts = self.runner.undefined_counts
        self._sites = list(self.filter_program.joint.remaining_latents.values())[: len(self.filter_program.statics)]
        self.statics: Sequence[StaticParameter] = [
            StaticParameter(
                site.name,
                (
                    *[len(self.filter_program.timeline.visits[instruction])] * bool(instruction.loops),
                    *np.shape(site.value),
                ),
                _get_constant_support(site),
            )
            for instruction, site in zip(self.filter_program.statics, self._sites, strict=True)
        ]
        self.has_states = len(self._sites) < len(self.filter_program.joint.remaining_latents)
        self.has_finite_memory = self.filter_program.has_finite_memory
        self.has_aligned_barriers = not self.filter_program.timeline.branching_latents

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _rebuild_engine, (self.reconstructor.program, self._collapse, self.runner.settings)

    def draw_statics(self, count: int, rng: np.random.Generator) -> NumpyArray:
        leaves = list[Latent]()
        values = list[NumpyArray]()
        columns = [np.zeros((count, 0))]
        for instruction, site in zip(self.filter_program.statics, self._sites, strict=True):
            distribution: Any = site.dist
            prior = build_conditional_sampler(site, distribution)
            try:
                if not distribution.is_normalized and any(expression.depends_on_latent for expression in site.inputs):
                    raise Error("it is not normalised, and its parameters are latent")
                values += prior.draw(Evaluator(prior.inputs, leaves)(values, count), count, rng)[0]
            except (
                DensityMismatchError
            ):  # NumPy rejects an invalid parameter, whereas reference execution gives weight zero.
                raise
            except Error as error:
                raise site.location.build_error(
                    f"site `{site.name}`: this method must draw from the prior, but {error}"
                ) from None
            leaves += prior.latents
            columns.append(values[-1][:, self.filter_program.timeline.active_masks[instruction]].reshape(count, -1))
        return np.concatenate(columns, axis=1)

    def create_filters(self, statics: NumpyArray, particle_count: int, rng: np.random.Generator) -> CompiledFilters:
        return CompiledFilters(self.runner, statics, particle_count, rng)

    def run_conditional_smc(
        self, statics: NumpyArray, paths: NumpyArray, particle_count: int, rng: np.random.Generator
    ) -> NumpyArray:
        paths, seeds, runner = _replace_statics(statics, paths), rng.integers(2**63, size=len(paths)), self.runner

        def sweep_rows(scratch: Scratch, rows: range) -> None:
            for row in rows:
                run_conditional_sweep(
                    runner.kernel_arguments,
                    scratch,
                    paths[row],
                    statics.shape[1],
                    particle_count,
                    self.filter_program.horizon,
                    seeds[row],
                )

        runner.run_batches(sweep_rows, len(paths), 1, particle_count * runner.visits_per_barrier * runner.barrier_count)
        return paths

    def compute_log_joint(self, statics: NumpyArray, paths: NumpyArray) -> NumpyArray:
        return self.runner.score_paths(_replace_statics(statics, paths))

    def build_site_draws(self, statics: NumpyArray, paths: NumpyArray, seed: int) -> list[SiteDraws]:
        paths = _replace_statics(statics, paths)
        scores = self.runner.score_paths(paths[:: math.ceil(len(paths) / 16)])
        self.reconstructor.verify_path(paths[math.ceil(len(paths) / 16) * scores.argmax()], self.runner)
        return self.reconstructor.build_site_draws(paths, seed, self.runner.workers)

    def estimate_filter_seconds(self, particle_count: int) -> float:
        rejection_sampler_count = count_rejection_samplers(self.filter_program.kernel)
        visit_count = self.runner.visits_per_barrier + _VISITS_PER_REJECTION_SAMPLER * rejection_sampler_count
        return (
            self.runner.barrier_count * visit_count * (particle_count + _OVERHEAD_PARTICLE_COUNT) * _SECONDS_PER_VISIT
        )

    def get_barrier_address(self, index: int) -> Address:
        return self.filter_program.locate_barrier(index)[0]

    def format_barrier(self, index: int) -> str:
        address, line = self.filter_program.locate_barrier(index)
        return f"`{format_address(address)}` (line {line})"


def _rebuild_engine(program: Program, collapse: bool, settings: ParticleSettings) -> CompiledEngine:
    return CompiledEngine(program, collapse, settings, ThreadPool(), get_program_memo(program))


def _replace_statics(statics: NumpyArray, paths: NumpyArray) -> NumpyArray:
    return np.concatenate([statics, paths[:, statics.shape[1] :]], axis=1)


def _get_constant_support(site: SiteNode) -> supports.Support:
    """Return the support of `site`, without the bounds that vary between executions or iterations."""
    support = site.support
    assert support is not None
    if not isinstance(support, supports.BoundedSupport):
        return (
            support if not any(isinstance(attribute, Tensor) for attribute in vars(support).values()) else supports.real
        )
    infinite_bounds = {"low": -math.inf, "high": math.inf}
    bounds = {field.name: getattr(support, field.name) for field in fields(support) if field.name in infinite_bounds}
    constant_bounds = {
        name: (bound.compute_value() if bound.is_known else infinite_bounds[name])
        for name, bound in bounds.items()
        if isinstance(bound, Tensor)
    }
    return replace(support, **constant_bounds)
