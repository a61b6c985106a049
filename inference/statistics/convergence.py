"""Checks the R-hat and the ESS of draws against their limits, and reports the sites that fail."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution
from ...runtime.draws import SiteDraws
from ..base.events import Event
from ..base.messages import Code
from ..parallel.thread_pool import ThreadPool
from .diagnostics import MIN_DRAW_COUNT, compute_diagnostics
from .scalar_components import ScalarComponents, fill_masked_with_minimum, iter_scalar_components

MIN_ESS = 400
MAX_R_HAT = 1.02
"""Among a thousand well-mixed scalars some exceed 1.01 by chance. The ESS limit detects failures below 1.02."""


@dataclass(frozen=True)
class ConvergenceReport:
    problems: tuple[Event, ...]
    ess_shortfall: float
    """The required ESS divided by the lowest ESS, which is at most 1 if the requirement is met."""
    r_hat: float
    min_ess: float = 0.0


def is_continuous_scalar(distribution: object) -> bool:
    """Return whether a latent with this `distribution` cannot be constant in a chain that mixes."""
    return (
        isinstance(distribution, Distribution) and distribution.support.has_bijection and not distribution.event_shape
    )


def check_convergence(
    blocks: Iterable[SiteDraws], chain_count: int, continuous_names: Collection[str], workers: ThreadPool
) -> ConvergenceReport:
    """Diagnose `blocks`. `continuous_names` are the latents that cannot be constant in a chain that mixes."""
    components = [component for block in blocks for component in iter_scalar_components(block)]
    if not components:
        return ConvergenceReport((), 0.0, 1.0)
    draw_count = len(components[0].block.values)
    if draw_count // chain_count < MIN_DRAW_COUNT:
        return ConvergenceReport((Event(Code.TOO_FEW_DRAWS, draw_count=draw_count // chain_count),), 0.0, 1.0)

    def diagnose_group(group: list[ScalarComponents]) -> NumpyArray:
        values = np.concatenate([fill_masked_with_minimum(component.get_values(chain_count)) for component in group])
        is_continuous = np.concatenate(
            [np.full(len(component.columns), component.block.name in continuous_names) for component in group]
        )
        is_degenerate = is_continuous & ((np.ptp(values, axis=(1, 2)) == 0) | ~np.isfinite(values).all(axis=(1, 2)))
        return np.stack([*compute_diagnostics(values), is_degenerate])

    r_hat, bulk_ess, tail_ess, is_degenerate = np.concatenate(
        workers.map(diagnose_group, _group_components(components)), axis=1
    )
    # If the user asked for few draws, the limits are relaxed to what well-mixed chains of that length attain.
    ess_limit = min(MIN_ESS, draw_count / 4)
    r_hat_limit = max(MAX_R_HAT, 1 + 10 * chain_count / draw_count)
    problems = [
        _build_problem(Code.CONSTANT_DRAWS, 0, components, is_degenerate > 0, is_degenerate),
        _build_problem(Code.HIGH_R_HAT, r_hat_limit, components, r_hat > r_hat_limit, r_hat, ".3f"),
        _build_problem(Code.LOW_BULK_ESS, ess_limit, components, bulk_ess < ess_limit, -bulk_ess, ".0f"),
        _build_problem(
            Code.LOW_TAIL_ESS,
            ess_limit / 2,
            components,
            (tail_ess < ess_limit / 2) & (bulk_ess >= ess_limit),
            -tail_ess,
            ".0f",
        ),
    ]
    min_ess = float(np.nan_to_num(np.fmin(bulk_ess, 2 * tail_ess), nan=np.inf).min())
    max_r_hat = float(np.nan_to_num(r_hat, nan=1.0).max())
    return ConvergenceReport(tuple(filter(None, problems)), ess_limit / min_ess, max_r_hat, min(min_ess, draw_count))


def _group_components(components: list[ScalarComponents]) -> list[list[ScalarComponents]]:
    """Small sites are diagnosed together, since each call has a fixed cost."""
    groups: list[list[ScalarComponents]] = [[]]
    for component in components:
        if sum(len(other.columns) for other in groups[-1]) >= 8:
            groups.append([])
        groups[-1].append(component)
    return groups


def _build_problem(
    code: Code,
    limit: float,
    components: list[ScalarComponents],
    is_flagged: NumpyArray,
    severity: NumpyArray,
    format_spec: str | None = None,
) -> Event | None:
    """Return an event that names the element of highest `severity` in each flagged site, or None if there is none."""
    ends = np.cumsum([len(component.columns) for component in components])
    labels: dict[str, str] = {}
    for index in sorted(np.flatnonzero(is_flagged), key=lambda index: -severity[index]):
        component = components[component_index := int(np.searchsorted(ends, index, "right"))]
        if component.block.name not in labels:
            suffix = f" ({abs(severity[index]):{format_spec}})" if format_spec else ""
            labels[component.block.name] = f"`{component.format_label(index - ends[component_index])}`{suffix}"
    description = ", ".join(list(labels.values())[:6]) + (
        f" and {len(labels) - 6} more sites" if len(labels) > 6 else ""
    )
    return Event(code, labels, limit=limit, components=description) if labels else None
