"""Evaluates a density with its compiled kernels."""

import functools
import math
import threading
from typing import Any

import numpy as np

from ...runtime.array_types import NumpyArray
from ..compiler import kernel_abi
from ..compiler.codegen.emitter import Kernel
from ..compiler.jit import compile_function
from ..compiler.simd_layout import SIMD_WIDTH, allocate_aligned, pack_simd
from ..parallel.thread_pool import ThreadPool
from .density import Density
from .density_kernel import emit_density_kernel, emit_simd_kernel
from .target import Target

_MIN_SIMD_POINT_COUNT = 2000
"""A call with fewer points does not amortize the compilation of the SIMD kernel."""


class NativeTarget(Target):
    name = "native code"

    def __init__(self, density: Density) -> None:
        super().__init__(density)
        self.kernel = density.memo.get("kernel", lambda: emit_density_kernel(density))
        self.batch_size = max(1, 2**22 // max(self.cost, 2**12))
        self._load_kernel()

    def _load_kernel(self) -> None:
        self._address = compile_function(self.kernel.function)
        self._thread_state = threading.local()

    @functools.cached_property
    def _simd_kernel(self) -> Kernel | None:
        return self.density.memo.get("simd kernel", lambda: emit_simd_kernel(self.density))

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy, in this process or another, evaluates points but has no `density`."""
        return self.kernel, self._simd_kernel, self.size, self.cost, self.terms, self.batch_size

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.kernel, self._simd_kernel, self.size, self.cost, self.terms, self.batch_size = state
        self.undefined_counters = []
        self._load_kernel()

    def create_workspace(self) -> kernel_abi.Workspace:
        work = allocate_aligned(self.kernel.work_size + 1)
        counter = self.create_undefined_counter()
        work[:] = 0.0
        fault_term_count = sum(is_fault for _, is_fault in self.terms)
        return kernel_abi.Workspace(
            self._address, self.kernel.reals, self.kernel.ints, work, *counter, fault_term_count
        )

    def _evaluate_batch(self, points: NumpyArray, wants_gradient: bool) -> tuple[NumpyArray, NumpyArray]:
        if not hasattr(self._thread_state, "workspace"):
            self._thread_state.workspace = self.create_workspace()
        values = np.empty(len(points))
        gradients = np.empty((len(points) if wants_gradient else 1, self.size))
        kernel_abi.evaluate_log_densities(
            self._thread_state.workspace, np.ascontiguousarray(points), values, gradients, wants_gradient
        )
        return values, gradients

    def compute_log_densities(self, points: NumpyArray, thread_pool: ThreadPool) -> NumpyArray:
        if len(points) < _MIN_SIMD_POINT_COUNT or (kernel := self._simd_kernel) is None:
            return super().compute_log_densities(points, thread_pool)
        address = compile_function(kernel.function)
        groups = pack_simd(points)
        results = np.empty((len(groups), SIMD_WIDTH))
        chunk_size = min(4 * self.batch_size, math.ceil(len(groups) / thread_pool.thread_count))

        def score_chunk(start: int) -> None:
            work = allocate_aligned(kernel.work_size * SIMD_WIDTH)
            chunk = slice(start, start + chunk_size)
            kernel_abi.evaluate_log_densities_simd(
                address, kernel.reals, kernel.ints, work, groups[chunk], results[chunk]
            )

        thread_pool.map_with_progress("scoring points", score_chunk, range(0, len(groups), chunk_size))
        values = results.ravel()[: len(points)]
        if (
            is_undefined := ~(values < np.inf)
        ).any():  # the scalar kernel raises their precision, or counts them by site
            values[is_undefined] = super().compute_log_densities(points[is_undefined], thread_pool)
        return values
