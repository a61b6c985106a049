"""Compares the compiled density with reference execution where the compiled density has little or no mass.

Posterior draws cannot reveal a region that the compiled density wrongly excludes. A point where it is too high
attracts draws and is compared there, so continuous probes test only that it is not too low.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...analyzer.expressions import algebra
from ...analyzer.expressions.evaluator import Evaluator
from ...analyzer.expressions.nodes import Apply, Latent, Reduce, traverse_postorder
from ...analyzer.model_ir import SiteNode
from ...runtime import operations as op
from ...runtime.array_types import NumpyArray
from ...runtime.draws import get_draw_values, merge_exclusive_draws
from ...runtime.errors import Error
from ...runtime.execution import SubstituteHandler
from ...runtime.operations import logsumexp
from ...runtime.sites import Address
from ..base.errors import CompilationError, DensityMismatchError
from ..compiler.passes.simplify import simplify_expressions
from ..density.verification import DensityVerifier, is_near_support_bound
from ..rewrites.log_joint import build_log_joint
from ..samplers.coverage import Scan

_MAX_RELEVANT_DEPTH = 50.0
"""In nats below a posterior draw. An excluded point of lower reference density is not evidence of missing mass."""
_MAX_COMPARED_DEPTH = 1000.0
"""In nats. Further down, overflow and cancellation are to be expected on either side."""
_PRIOR_POINT_COUNT = 16
_STATE_PROBE_COUNT = 128
_CHEAP_RUN_COST = 2000
"""Sites, in units of 20, plus the estimated cost of a point. A cheaper model is compared at more points."""


def verify_probes(checker: DensityVerifier, draw: NumpyArray, scans: Sequence[Scan], prior_draws: NumpyArray) -> None:
    """Raise `DensityMismatchError` if reference execution has mass at excluded points of `scans`, or more at
    `prior_draws`.
    """
    target = checker.target
    recording = checker.reconstructor
    workers = checker.thread_pool
    limit = 6 if _is_cheap(checker) else 1
    prior_draws = prior_draws[: _PRIOR_POINT_COUNT if _is_cheap(checker) else 4]
    draw_log_density, *prior_log_densities = target.compute_log_densities(
        np.concatenate([draw[None], prior_draws]), workers
    )
    depths = draw_log_density - np.array(prior_log_densities)
    excluded = [*(point for scan in scans for point in _find_excluded_points(scan))][:limit]
    if excluded := [*excluded, *prior_draws[depths == np.inf][:limit]]:
        # The latents that were integrated out keep their values at `draw`, which gives a lower bound on the density.
        values = recording.reconstruct_values(draw, workers)
        threshold = _run_reference(checker, values) + recording.compute_log_jacobian(draw) - _MAX_RELEVANT_DEPTH
        for point in excluded:
            sampled = recording.compute_sampled_values(point[None], workers)
            moved = values | get_draw_values(recording.as_site_draws(list(sampled), sampled), 0)
            if _run_reference(checker, moved) + recording.compute_log_jacobian(point) > threshold > -math.inf:
                raise DensityMismatchError(
                    "the compiled density is zero at a point where that of reference execution is not"
                )
    finite = np.flatnonzero((depths < np.inf) & _needs_finite_probes(checker))
    for index in dict.fromkeys([*finite[np.argsort(-depths[finite])[:1]], *finite[: int(limit > 1)]]):
        _verify_prior_draw(checker, prior_draws[index], prior_log_densities[index], depths[index])


def _find_excluded_points(scan: Scan) -> Iterator[NumpyArray]:
    """Yield the points of `scan` with density zero that border on a cell of relevant mass."""
    is_relevant = np.pad(scan.log_masses > logsumexp(scan.log_masses) - _MAX_RELEVANT_DEPTH, 1)
    for cell in np.flatnonzero((scan.log_densities == -np.inf) & (is_relevant[:-2] | is_relevant[2:])):
        yield scan.get_point(int(cell))


def _verify_prior_draw(checker: DensityVerifier, point: NumpyArray, log_density: float, depth: float) -> None:
    recording = checker.reconstructor
    # Far from the posterior, a conditional draw or the model itself may fail without any fault of the compiler.
    try:
        values = recording.reconstruct_values(point, checker.thread_pool)
        compiled = log_density - recording.compute_log_jacobian(point) + recording.compute_log_conditional(point)
    except Error:
        return
    reference = _run_reference(checker, values)
    excess = reference - compiled
    if excess > 1e-3 * (1 + abs(depth)) and depth - excess < _MAX_COMPARED_DEPTH:
        _reject_unless_rounding(checker, values, reference, compiled)


def verify_discrete_states(checker: DensityVerifier, draw: NumpyArray, rng: np.random.Generator) -> None:
    """Compare at the ends and the excluded states of finite supports, with the other latents as at `draw`."""
    density = checker.reconstructor.density
    recording = checker.reconstructor
    sites = [site for site in recording.sites if site.latent_variable is not None]
    finite_sites = [site for site in sites if site.latent_variable and _is_finite(site.latent_variable)]
    if not finite_sites or density.joint.hoisted_guards or not _needs_finite_probes(checker):
        return
    leaves = [site.latent_variable for site in sites if site.latent_variable is not None]
    if (evaluator := density.memo.get("original log joint", lambda: _build_log_joint(checker, leaves))) is None:
        return
    count = _STATE_PROBE_COUNT if _is_cheap(checker) else 8
    originals = recording.compute_site_values(sites, draw[None], 0, checker.thread_pool)
    probes = {site: np.ma.array(np.ma.repeat(values, count, axis=0)) for site, values in originals.items()}
    for row in range(1, count):
        site = finite_sites[(row - 1) // 2 % len(finite_sites)]
        _mutate_state(site, probes[site].data[row].reshape(-1), row, len(finite_sites), rng)
    arrays = [probes[site].data.reshape(count, *leaf.shape) for site, leaf in zip(sites, leaves, strict=True)]
    log_joints = np.nan_to_num(evaluator(arrays, count)[0], nan=-np.inf, neginf=-np.inf, posinf=-np.inf)
    _, distinct_rows = np.unique(log_joints[1:], return_index=True)
    excluded_rows = 1 + np.flatnonzero(log_joints[1:] == -np.inf)
    rows = [*excluded_rows[:4], *(1 + distinct_rows[:2]), *range(1, 2 * len(finite_sites) + 1)]
    blocks = merge_exclusive_draws(recording.as_site_draws(sites, probes))
    for row in list(dict.fromkeys(rows))[: min(8, count // 4)]:
        values = get_draw_values(blocks, row)
        reference = _run_reference(checker, values)
        depth = abs(log_joints[0] - reference)
        if abs(reference - log_joints[row]) > 1e-3 * (1 + depth) and reference > log_joints[0] - _MAX_COMPARED_DEPTH:
            _reject_unless_rounding(checker, values, reference, log_joints[row])


def _is_finite(leaf: Latent) -> bool:
    return leaf.kind == "int" and leaf.bounds[1] - leaf.bounds[0] < 2**52 and 0 not in leaf.shape


def _mutate_state(site: SiteNode, values: NumpyArray, row: int, site_count: int, rng: np.random.Generator) -> None:
    """The first rows set each site's `values` to the ends of its support, and later ones change one entry at random."""
    assert site.latent_variable is not None
    low, high = map(int, site.latent_variable.bounds)
    if row <= 2 * site_count:
        values[:] = high if row % 2 else low
    else:
        values[rng.integers(len(values))] = rng.integers(low, high + 1)


def _build_log_joint(checker: DensityVerifier, leaves: Sequence[Latent]) -> Evaluator | None:
    """Return the log joint before any rewrite, as a function of `leaves`."""
    with suppress(CompilationError):
        joint = build_log_joint(checker.reconstructor.density.joint.walk)
        if joint.remaining_latents.keys() <= set(leaves):
            total = algebra.as_expression(0.0)
            for term in simplify_expressions([algebra.reduce_sum(piece.body, piece.axes) for piece in joint.terms]):
                total = algebra.add(total, term)
            return Evaluator([(total, ())], leaves)
    return None


def _is_cheap(checker: DensityVerifier) -> bool:
    return 20 * checker.trace_length + checker.target.cost < _CHEAP_RUN_COST


def _needs_finite_probes(checker: DensityVerifier) -> bool:
    """Whether a run is cheap, or the model has integer, boolean or ordering operations on latents.

    Those can differ from Python's in one region only. Smooth operations that agree at the draws agree elsewhere too.
    """
    if _is_cheap(checker):
        return True
    sites = checker.reconstructor.density.joint.walk.sites
    roots = [root for site in sites for root in (*site.inputs, site.guard, site.value.body)]
    return any(
        node.depends_on_latent
        and isinstance(node, Apply | Reduce)
        and (node.kind != "float" or node.detail in (op.maximum, op.minimum))
        for node in traverse_postorder(roots, predicate=lambda node: node.depends_on_latent)
    )


def _run_reference(checker: DensityVerifier, values: Mapping[Address, Any]) -> float:
    """Return the log joint at `values`, or −inf where the run fails or a latent is within rounding of a bound."""
    try:
        trace = SubstituteHandler(checker.program, values).execute_program()
        return -math.inf if any(map(is_near_support_bound, trace.entries.values())) else trace.log_density()
    except Error:
        return -math.inf


def _reject_unless_rounding(
    checker: DensityVerifier, values: Mapping[Address, Any], reference: float, compiled: float
) -> None:
    """Raise `DensityMismatchError`, unless rounding in reference execution explains its difference from `compiled`."""
    rng = np.random.default_rng(0)
    for scale in (1e-15, 1e-13, 1e-11):
        perturbed = {
            address: value * (1 + scale * rng.normal(size=value.shape)) if value.dtype == float else value
            for address, value in values.items()
        }
        if not 30 * abs(_run_reference(checker, perturbed) - reference) < min(abs(reference - compiled), 1.0):
            return
    if checker.rounding_check.explains_difference(
        SubstituteHandler(checker.program, values).execute_program(), compiled
    ):
        return
    raise DensityMismatchError(
        f"the compiled log density is {compiled:.10g} where reference execution gives {reference:.10g}"
    )
