"""Verifies a compiled log density against reference execution, which defines the model's semantics."""

import math
from typing import NoReturn

import numpy as np

from ...runtime.array_types import NumpyArray, Operand
from ...runtime.distributions import Distribution
from ...runtime.errors import Error
from ...runtime.execution import SubstituteHandler, ZeroDensityError
from ...runtime.missing_data import annotate_missing_inputs
from ...runtime.model import Program
from ...runtime.operations import Shape
from ...runtime.sites import Address, format_address
from ...runtime.supports import BoundedSupport, real, simplex
from ...runtime.trace import Trace, TraceEntry
from ..base.errors import DensityMismatchError, TruncationError
from ..parallel.thread_pool import ThreadPool
from .comparison import matches_reference
from .draw_reconstruction import DrawReconstructor
from .rounding import RoundingCheck
from .target import Target

_TOLERANCE = 1e-7
_MAX_ROUNDING_ERROR = 0.05


class DensityVerifier:
    def __init__(
        self, program: Program, target: Target, reconstructor: DrawReconstructor, thread_pool: ThreadPool
    ) -> None:
        self.program = program
        self.target = target
        self.reconstructor = reconstructor
        self.thread_pool = thread_pool
        self.trace_length = 0
        self.has_seen_rounding = False
        self.rounding_check = RoundingCheck(program)

    def run_reference(self, point: NumpyArray, relative_noise: float = 0.0) -> tuple[Trace, dict[Address, NumpyArray]]:
        """Run reference execution at `point`, with `relative_noise` on the float values. Model errors propagate."""
        values = self.reconstructor.reconstruct_values(point, self.thread_pool)
        if relative_noise:
            rng = np.random.default_rng(0)
            values = {
                address: value * (1 + relative_noise * rng.normal(size=value.shape)) if value.dtype == float else value
                for address, value in values.items()
            }
        handler = _MismatchRecordingHandler(self.program, values)
        trace = handler.execute_program()
        if handler.mismatch_message:
            raise DensityMismatchError(handler.mismatch_message)
        self.trace_length = len(trace.entries)
        return trace, values

    def verify_log_density(self, point: NumpyArray) -> None:
        trace, values = self.run_reference(point)
        reference = trace.log_density()
        if any(map(is_near_support_bound, trace.entries.values())):
            return
        compiled = float(
            self.target.compute_log_densities(point[None], self.thread_pool)[0]
        ) - self.reconstructor.compute_log_jacobian(point)
        compiled += self.reconstructor.compute_log_conditional(point)  # log p(x, z) = log p(x) + log p(z | x)
        tolerance = _TOLERANCE * (1 + sum(abs(entry.log_prob) for entry in trace.entries.values()))
        if not (
            abs(compiled - reference) <= tolerance < math.inf
            or abs(compiled - reference) <= self._estimate_rounding_error(point, reference)
            or self.rounding_check.explains_difference(trace, compiled)
        ):
            if reference == -math.inf and trace.find_undefined_site():
                raise annotate_missing_inputs(trace.build_zero_density_error(), self.program.args)
            raise DensityMismatchError(
                f"its log density is {compiled:.10g} where reference execution gives {reference:.10g}"
            )
        for address, value in values.items():
            entry = trace.entries.get(address)
            if entry is None or (entry.kind == "deterministic" and not matches_reference(value, entry.value)):
                raise DensityMismatchError(f"it differs from reference execution at `{format_address(address)}`")
        if self.reconstructor.is_complete and (
            missing_addresses := [
                address
                for address, entry in trace.entries.items()
                if entry.kind == "deterministic" and address not in values
            ]
        ):
            raise DensityMismatchError(f"it does not compute `{format_address(missing_addresses[0])}`")

    def verify_simd_values(self, points: NumpyArray, log_densities: NumpyArray) -> None:
        """Compare `log_densities`, from the SIMD kernel, with the scalar kernel that `verify_log_density` verifies at
        `points`.

        The tolerance includes `_MAX_ROUNDING_ERROR`.
        """
        scalar_values = self.target.compute_log_densities(points, self.thread_pool)
        if not np.isclose(log_densities, scalar_values, _TOLERANCE, _MAX_ROUNDING_ERROR).all():
            raise DensityMismatchError("its log density differs between the SIMD and the scalar kernels")

    def check_truncation(self, points: NumpyArray) -> None:
        """Check the truncated supports at the extremes of each coordinate of `points`, and at every 250th point."""
        if self.reconstructor.truncation_checks:
            indices = np.unique([*points.argmin(axis=0), *points.argmax(axis=0), *range(0, len(points), 250)])
            if any(
                self.reconstructor.has_truncated_mass(points[chunk])
                for chunk in np.array_split(indices, len(indices) // 16 + 1)
            ):
                raise TruncationError("a count has mass at the end of its truncated support")

    def _estimate_rounding_error(self, point: NumpyArray, reference: float) -> float:
        """Estimate the rounding error of reference execution at `point`, as from a nearly singular covariance."""
        if not math.isfinite(reference):
            return 0.0
        self.has_seen_rounding = True
        perturbed_point_values = [
            self.run_reference(point * (1 + step) + step)[0].log_density() for step in (1e-13, -1e-13, 1e-11)
        ]
        # An eliminated latent is rounded too, which matters if its scale is tiny relative to its mean.
        perturbed_site_values = [
            self.run_reference(point * (1 + relative_noise), relative_noise)[0].log_density()
            for relative_noise in (5e-16, -1e-15)
        ]
        site_rounding_error = max(
            (abs(value - reference) for value in perturbed_site_values if math.isfinite(value)), default=0.0
        )
        return max(
            min(30 * max(abs(value - reference) for value in perturbed_point_values), _MAX_ROUNDING_ERROR),
            10 * site_rounding_error,
        )

    def find_ill_conditioned_site(self, point: NumpyArray) -> str | None:
        """Return an observation that is sensitive to rounding of the latents at `point`, as after explosive growth."""
        exact_trace, perturbed_trace = (self.run_reference(point, relative_noise)[0] for relative_noise in (0.0, 5e-16))
        for trace in (exact_trace, perturbed_trace):
            trace.log_density()
        observations = [
            (address, entry)
            for address, entry in exact_trace.entries.items()
            if entry.kind == "observed" and address in perturbed_trace.entries
        ]
        return next(
            (
                format_address(address)
                for address, entry in observations
                if 1 < abs(entry.log_prob - perturbed_trace.entries[address].log_prob) < math.inf
            ),
            None,
        )

    def raise_initialization_error(self, point: NumpyArray) -> NoReturn:
        if self.reconstructor.truncation_checks:
            raise TruncationError("a count has mass at the end of its truncated support")
        trace, _ = self.run_reference(point)
        if trace.log_density() == -math.inf:
            raise build_initialization_error(trace, self.program)
        if self.target.compute_log_densities(point[None], self.thread_pool)[0] == -math.inf:
            raise DensityMismatchError("its density is zero where that of reference execution is not")
        raise DensityMismatchError("its gradient is not finite at any initial point")


def build_initialization_error(trace: Trace, program: Program) -> Error:
    cause = annotate_missing_inputs(trace.build_zero_density_error(), program.args)
    summary, _, details = str(cause).partition("\n")
    return Error(f"{summary}; no initial point with a positive density was found\n{details}".strip())


class _MismatchRecordingHandler(SubstituteHandler):
    mismatch_message: str | None = None

    def choose_value(self, entry: TraceEntry, distribution: Distribution, batch: Shape) -> Operand:
        try:
            return super().choose_value(entry, distribution, batch)
        except Error as error:
            self.mismatch_message = f"`{format_address(entry.address)}` differs from reference execution: {error}"
            raise ZeroDensityError(self.mismatch_message) from None


def is_near_support_bound(entry: TraceEntry, relative_tolerance: float = 1e-7) -> bool:
    """Whether a latent is so near a bound that rounding distorts the distance in reference execution only."""
    if entry.dist is None or not entry.is_latent or (support := entry.dist.support) is real or support.is_discrete:
        return False
    bounds = (
        (support.low, support.high)
        if isinstance(support, BoundedSupport) and support.has_bijection
        else (0.0,) * (support is simplex)
    )
    return any(np.any(np.abs(entry.value - bound) < relative_tolerance * np.abs(bound) + 1e-300) for bound in bounds)
