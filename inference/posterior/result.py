"""What a method returns, from which a `Posterior` is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...runtime.array_types import NumpyArray
from ...runtime.draws import SiteDraws
from ...runtime.trace import Trace
from ..base.events import Event
from ..planning.plan import Plan
from ..samplers.bridge_sampling import NO_DENSITY_EVIDENCE, Evidence
from ..statistics.smc_history import SmcHistory


@dataclass(frozen=True, eq=False)
class InferenceResult:
    plan: Plan
    blocks: Sequence[SiteDraws]
    problems: Sequence[Event]
    rejected: Mapping[str, int] = field(default_factory=dict)
    diverging: NumpyArray | None = None
    """For NUTS: the number of divergent transitions that led to each (chain, draw)."""
    evidence: Evidence = NO_DENSITY_EVIDENCE
    log_weights: NumpyArray | Any = None
    """Only for a population of particles, which is not a set of chains."""
    history: SmcHistory | None = None
    world_descriptors: Sequence[Any] | None = None
    """One for each particle."""
    traces: Sequence[Trace] | None = None
    """One for each particle, if executing the model again at its draws might give a different trace."""
