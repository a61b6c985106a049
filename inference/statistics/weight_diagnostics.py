"""The effective sample size of a weighted population, and the checks that use it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...runtime.array_types import NumpyArray
from ..base.events import Event
from ..base.messages import Code

_MIN_ESS = 50
_MIN_RELATIVE_ESS = 0.05
_SINGLE_PARTICLE_ESS = 1.5


def compute_weight_ess(log_weights: NumpyArray, group_indices: NumpyArray | None = None) -> float:
    """Return the ESS of the weights. Particles with equal `group_indices` (integers >= 0) count as one."""
    weights = np.exp(log_weights - log_weights.max())
    weights = weights if group_indices is None else np.bincount(group_indices, weights)
    return float(weights.sum() ** 2 / (weights @ weights))


def compute_relative_ess(log_weights: NumpyArray) -> float:
    """Return the ESS of the weights as a fraction of their count, or 0 if every weight is zero."""
    ess = compute_weight_ess(log_weights)
    return 0.0 if math.isnan(ess) else ess / len(log_weights)


def get_min_weight_ess(particle_count: int) -> float:
    return min(_MIN_ESS, _MIN_RELATIVE_ESS * particle_count)


def check_degeneracy(log_weights: NumpyArray, root_ancestors: NumpyArray | None, names: Sequence[str]) -> list[Event]:
    """Report a low ESS of the weights, or else of the ancestors.

    `root_ancestors` are the particles' ancestors in the first generation. They are None unless the descendants of one
    ancestor still share its values of the latents in `names`.
    """
    particle_count = len(log_weights)
    if (ess := compute_weight_ess(log_weights)) < get_min_weight_ess(particle_count):
        return [Event(Code.LOW_WEIGHT_ESS, names, ess=ess, particle_count=particle_count)]
    if root_ancestors is not None and (
        ancestor_ess := compute_weight_ess(log_weights, root_ancestors)
    ) < get_min_weight_ess(particle_count):
        return [Event(Code.PATH_DEGENERACY, names, ess=ancestor_ess, limit=get_min_weight_ess(particle_count))]
    return []


def check_barrier_ess(
    ess: NumpyArray | Sequence[float], particle_count: int, format_barrier: Callable[[int], str]
) -> list[Event]:
    """Report the barrier of lowest `ess` if it is too low, which invalidates the evidence and all earlier draws."""
    if not len(ess) or np.min(ess) >= max(
        get_min_weight_ess(particle_count) / 10, min(get_min_weight_ess(particle_count) / 2, _SINGLE_PARTICLE_ESS)
    ):
        return []
    return [
        Event(
            Code.LOW_STAGE_ESS,
            stage=format_barrier(int(np.argmin(ess))),
            ess=np.min(ess),
            particle_count=particle_count,
        )
    ]


def estimate_log_evidence_variance(log_weights: NumpyArray, root_ancestors: NumpyArray, initial_count: int) -> float:
    """Estimate the variance that the log evidence has gained since a generation of `initial_count` particles.

    The contributions of different `root_ancestors` are treated as independent (after Chan and Lai 2013, and Lee and
    Whiteley 2018). The result is infinite if all particles have the same root ancestor.
    """
    distinct_probability = 1 - 1 / compute_weight_ess(log_weights, root_ancestors)
    return (
        max(math.log((1 - 1 / initial_count) / distinct_probability), 0.0) if distinct_probability > 1e-12 else math.inf
    )
