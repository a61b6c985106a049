"""Sums out the finite latents of a model, which gives one term of the density and exact joint conditional draws."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.evaluator import evaluate_data
from ....analyzer.expressions.nodes import Call, Data, Expr, Latent, Scatter
from ....analyzer.expressions.tensor import UnsupportedError
from ....analyzer.model_ir import SiteNode
from ....runtime.array_types import NumpyArray
from ....runtime.operations import NativeForm, Routine
from ...base.events import Event
from ...base.messages import Code
from ..log_joint import (
    ConditionalSampler,
    Decision,
    LogDensityTerm,
    LogJoint,
    build_existence_mask,
    get_latent_dependencies,
    get_unconstrained_axes,
)
from .elimination_order import build_elimination_program
from .factor_tables import FactorTable, build_factor_table
from .plate_enumeration import are_independent, enumerate_plate

MAX_VARIABLE_COUNT = 200_000
_MAX_PLATE_SITE_COUNT = 20
"""More sites, as from an unrolled loop, are cheaper in one elimination program than as separate expressions."""


def count_support_values(latent: Latent) -> float:
    """Return the number of values of one element of `latent`."""
    return latent.bounds[1] - latent.bounds[0] + 1


def find_finite_sites(joint: LogJoint) -> dict[Latent, SiteNode]:
    """Return the remaining latents of `joint` whose elements each have a fixed, finite range."""
    return {
        latent: site
        for latent, site in joint.remaining_latents.items()
        if latent.kind == "int"
        and 0 < count_support_values(latent) < math.inf
        and not getattr(site.dist, "event_shape", ())
    }


def sum_out_finite_latents(joint: LogJoint) -> LogJoint:
    """Raise `UnsupportedError`, with the reason, if the finite latents of `joint` cannot be summed out."""
    if not (sites := find_finite_sites(joint)):
        return joint
    for latent, reason in joint.noneliminable_latents.items():
        if latent in sites:
            raise UnsupportedError(reason)
    variable_indices, value_counts = assign_variable_indices(sites)
    if len(value_counts) > MAX_VARIABLE_COUNT:
        raise UnsupportedError(f"there are more than {MAX_VARIABLE_COUNT} finite values")
    terms = [term for term in joint.terms if get_latent_dependencies(term.body).isdisjoint(sites)]
    try:
        factors = [
            build_factor_table(term.body, term.axes, variable_indices, np.array([*value_counts, 1]))
            for term in joint.terms
            if not get_latent_dependencies(term.body).isdisjoint(sites)
        ]
    except RecursionError:
        raise UnsupportedError("the expressions that read it are nested too deeply") from None
    samplers = []
    coupled_sites = {}
    for latent, indices in variable_indices.items():
        site_factors = [
            factor for factor in factors if np.isin(factor.variables, indices[indices >= 0], kind="table").any()
        ]
        if (
            len(variable_indices) > _MAX_PLATE_SITE_COUNT
            or not site_factors
            or not are_independent(indices, site_factors)
        ):
            coupled_sites[latent] = sites[latent]
            continue
        totals, sampler = enumerate_plate(latent, indices, site_factors, int(count_support_values(latent)))
        terms += [LogDensityTerm(sites[latent], *total) for total in totals]
        samplers.append(sampler)
        factors = [factor for factor in factors if not any(factor is other for other in site_factors)]
    if coupled_sites or factors:
        log_partition, sampler = _eliminate_jointly(factors, variable_indices, coupled_sites)
        terms.append(LogDensityTerm(next(iter((coupled_sites or sites).values())), log_partition, ()))
        samplers.append(sampler)
    return joint.eliminate_sites(sites.values(), terms, Decision("summed", Event(Code.SUMMED)), *samplers)


def _eliminate_jointly(
    factors: Sequence[FactorTable], original_indices: Mapping[Latent, NumpyArray], sites: Mapping[Latent, SiteNode]
) -> tuple[Expr, ConditionalSampler]:
    """Eliminate `sites` in one program.

    The variables of `factors` follow `original_indices`, which may have more sites.
    """
    variable_indices, value_counts = assign_variable_indices(sites)
    index_mapping = np.full(sum(indices.size for indices in original_indices.values()) + 1, -1)
    for latent, indices in variable_indices.items():
        index_mapping[original_indices[latent]] = indices
    program, starts, length = build_elimination_program(
        [original_factor._replace(variables=index_mapping[original_factor.variables]) for original_factor in factors],
        value_counts,
    )
    scatter_adds = []
    for factor, start in zip(factors, starts, strict=True):
        axes = (factor.assignment_axis, *factor.axes)
        flat_index = algebra.ravel_index([algebra.build_index(axis) for axis in axes], [len(axis) for axis in axes])
        if math.prod(map(len, axes)):
            scatter_adds.append(
                algebra.build_scatter_add(
                    algebra.cast_expression(factor.table, "float"), [algebra.add(flat_index, start)], (length,), axes
                )
            )
    tables = Scatter((length,), *scatter_adds)

    def draw_samples(
        values: Sequence[NumpyArray], point_count: int, rng: np.random.Generator
    ) -> tuple[list[NumpyArray], float]:
        from ...compiler.kernels.elimination import draw_rows  # it imports numba

        rows = np.ascontiguousarray(values[0][: point_count if tables.depends_on_latent else 1])
        samples = np.zeros((point_count, len(value_counts) + 1), np.int64)
        log_probabilities = np.zeros(point_count)
        draw_rows(program, rows, rng.random(samples.shape), samples, log_probabilities)
        return [
            samples[:, indices] + int(latent.bounds[0]) for latent, indices in variable_indices.items()
        ], log_probabilities[0]

    return _build_log_partition(program, tables, length), ConditionalSampler(
        list(variable_indices), [(tables, ())], draw_samples
    )


def assign_variable_indices(sites: Mapping[Latent, SiteNode]) -> tuple[dict[Latent, NumpyArray], list[int]]:
    """Return each element's variable index, or −1 where it is never drawn, and each variable's value count."""
    variable_indices: dict[Latent, NumpyArray] = {}
    value_counts: list[int] = []
    for latent, site in sites.items():
        mask = evaluate_data(build_existence_mask(site), get_unconstrained_axes(site))
        variable_indices[latent] = np.where(mask, np.cumsum(mask).reshape(mask.shape) - 1 + len(value_counts), -1)
        value_counts += [int(min(count_support_values(latent), 2**62))] * int(mask.sum())
    return variable_indices, value_counts


def _build_log_partition(program: NumpyArray, tables: Scatter, length: int) -> Expr:
    # The derivative of the log total by a table's entry is the posterior probability of that entry.
    marginals = Routine(
        "marginals",
        _build_numpy_kernel("marginals"),
        ndim=1,
        adjoints=lambda *_: (),
        native=NativeForm("compute_marginals"),
        nanoseconds=8.0 * length,
    )
    eliminate = Routine(
        "eliminate",
        _build_numpy_kernel("eliminate"),
        ndim=1,
        adjoints=lambda adjoint, result, program_arg, _: (program_arg, adjoint[-1] * marginals(program_arg, result)),
        native=NativeForm("eliminate_variables", simd_function="eliminate_variables"),
        nanoseconds=8.0 * length,
        prefers_native=True,
    )
    return algebra.read_element(Call(eliminate, Data(program), tables), [length - 1])


def _build_numpy_kernel(name: str) -> Callable[[NumpyArray, NumpyArray], NumpyArray]:
    def run_kernel(program: NumpyArray, tables: NumpyArray) -> NumpyArray:
        from ...compiler.kernels import elimination  # it imports numba

        program = np.ascontiguousarray(program[(0,) * (program.ndim - 1)])
        rows = np.ascontiguousarray(tables).reshape(-1, tables.shape[-1])
        elimination.process_rows(name == "marginals", program, rows, results := np.empty_like(rows))
        return results.reshape(tables.shape)

    return run_kernel
