"""The samplers' interface to a model: the log density and its gradient at a batch of points."""

from collections import Counter

import numpy as np

from ...analyzer.expressions.evaluator import Evaluator
from ...runtime.array_types import NumpyArray
from ..compiler.passes.cost import estimate_numpy_cost, estimate_routine_cost
from ..parallel.thread_pool import ThreadPool
from .density import Density

_MIN_PROGRESS_BATCH_COUNT = 50


class Target:
    name: str
    batch_size: int
    """The number of points per batch."""

    def __init__(self, density: Density) -> None:
        self.density = density
        self.size = density.size
        self.cost = density.memo.get("cost", lambda: estimate_numpy_cost(density.total))
        self.terms = [(term.name, term.is_fault) for term in density.terms]
        self.undefined_counters: list[tuple[NumpyArray, NumpyArray]] = []

    def _evaluate_batch(self, points: NumpyArray, wants_gradient: bool) -> tuple[NumpyArray, NumpyArray]:
        raise NotImplementedError

    def _evaluate_batches(
        self, points: NumpyArray, wants_gradient: bool, thread_pool: ThreadPool
    ) -> list[tuple[NumpyArray, NumpyArray]]:
        """The batches, and therefore the results, do not depend on the number of threads."""
        batches = [points[start : start + self.batch_size] for start in range(0, len(points), self.batch_size)]
        if len(batches) < _MIN_PROGRESS_BATCH_COUNT:
            return thread_pool.map(lambda batch: self._evaluate_batch(batch, wants_gradient), batches)
        return thread_pool.map_with_progress(
            "scoring points", lambda batch: self._evaluate_batch(batch, wants_gradient), batches
        )

    def compute_log_densities(self, points: NumpyArray, thread_pool: ThreadPool) -> NumpyArray:
        """Return the log density at each of `points`: −inf where the density is zero or undefined."""
        return np.concatenate([values for values, _ in self._evaluate_batches(points, False, thread_pool)])

    def compute_raw_gradients(self, points: NumpyArray, thread_pool: ThreadPool) -> tuple[NumpyArray, NumpyArray]:
        """Return the log densities and the gradients at `points`, including non-finite gradients."""
        values, gradients = map(np.concatenate, zip(*self._evaluate_batches(points, True, thread_pool), strict=True))
        return values, gradients

    def compute_gradients(self, points: NumpyArray, thread_pool: ThreadPool) -> tuple[NumpyArray, NumpyArray]:
        """Return the log densities and the gradients at `points`, which are −inf and 0 where either is not finite."""
        values, gradients = self.compute_raw_gradients(points, thread_pool)
        is_finite = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
        return np.where(is_finite, values, -np.inf), np.where(is_finite[:, None], gradients, 0.0)

    def create_undefined_counter(self) -> tuple[NumpyArray, NumpyArray]:
        """Return one thread's count of undefined evaluations for each term, and its buffer for a fault point."""
        self.undefined_counters.append(counter := (np.zeros(len(self.terms), np.int64), np.full(self.size, np.nan)))
        return counter

    def pop_undefined_counts(self) -> tuple[Counter[str], list[NumpyArray]]:
        """Return and reset the counts of undefined evaluations by site, and the fault points."""
        counts: Counter[str] = Counter()
        fault_points = [
            fault_point.copy() for _, fault_point in self.undefined_counters if not np.isnan(fault_point).any()
        ]
        for term_counts, fault_point in self.undefined_counters:
            for term in np.flatnonzero(term_counts):
                counts[self.terms[term][0]] += int(term_counts[term])
            term_counts[:] = 0
            fault_point[:] = np.nan
        return counts, fault_points


class NumpyTarget(Target):
    name = "numpy"

    def __init__(self, density: Density) -> None:
        super().__init__(density)
        routine_nanoseconds = density.memo.get("routine cost", lambda: estimate_routine_cost(density.total))
        self.batch_size = min(self._get_evaluator(False).batch_size, max(2**22 // (routine_nanoseconds + 1), 1))

    def _get_evaluator(self, wants_gradient: bool) -> Evaluator:
        density = self.density

        def build_evaluator() -> Evaluator:
            gradient = density.gradient if wants_gradient else []
            outputs = [density.total, *(term.value for term in density.terms), *gradient]
            return Evaluator([(output, ()) for output in outputs], density.latent_variables)

        return density.memo.get(("evaluator", wants_gradient), build_evaluator)

    def _evaluate_batch(self, points: NumpyArray, wants_gradient: bool) -> tuple[NumpyArray, NumpyArray]:
        evaluator = self._get_evaluator(wants_gradient)
        term_count = len(self.density.terms)
        values, *outputs = evaluator(self.density.split_points(points), len(points))
        if (is_undefined := ~(values < np.inf)).any():
            first_undefined = np.argmax(~(np.stack(outputs[:term_count])[:, is_undefined] < np.inf), axis=0)
            counter, fault_point = self.create_undefined_counter()
            counter += np.bincount(first_undefined, minlength=term_count)
            if self.density.terms[first_undefined.min()].is_fault:
                fault_point[:] = points[is_undefined][first_undefined.argmin()]
        gradients = [output.reshape(len(points), -1) for output in outputs[term_count:]]
        gradient_matrix = np.concatenate(gradients, axis=1) if gradients else np.empty((len(points), 0))
        return np.where(is_undefined, -np.inf, values), gradient_matrix
