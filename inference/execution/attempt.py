"""The interface between the fallback policy and a method, which runs once and calls no other method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base.events import Event
from ..base.method_traits import MethodTraits
from ..planning.method_selection import PlanOptions
from ..planning.plan import ExecutablePlan
from ..posterior.result import InferenceResult
from .failure_evidence import FailureEvidence
from .run_context import RunContext

RESAMPLING_OPTIONS = ("particles", "resampling", "threshold")


@dataclass(frozen=True)
class Attempt:
    plan: ExecutablePlan
    options: PlanOptions
    evidence: FailureEvidence = field(default_factory=FailureEvidence)
    """From all earlier attempts."""
    state: Any = None
    """From the `Retry` that this attempt carries out."""


class Retry(NamedTuple):
    """A method's offer to run again."""

    change: str
    """Completes "retry with …"."""
    state: Any
    """The new settings and what warm-up has learned. Only the method reads it."""
    seconds: float
    """An estimate from counted work, never from a clock, so that a seed fixes the draws."""
    is_longer_run: bool = True
    """False if it changes how the method samples, which may help where more draws would not."""


@dataclass(frozen=True)
class Report:
    problems: Sequence[Event]
    build_result: Callable[[], InferenceResult] | None = None
    """It may raise `DensityMismatchError`, and add problems. None if the method stopped early, which only "auto"
    allows.
    """
    events: Sequence[Event] = ()
    evidence: FailureEvidence = field(default_factory=FailureEvidence)
    """What this attempt adds."""
    r_hat: float = 1.0
    seconds: float = 0.0
    """An estimate of the attempt's cost, as in `Retry`."""
    plan_retry: Callable[[float], Retry | None] = lambda budget_seconds: None


@dataclass(frozen=True)
class Method:
    """Each module of `methods/` declares one, as `METHOD`."""

    traits: MethodTraits
    options: tuple[str, ...]
    """The keywords of `infer` that it accepts, besides those that every method does.

    One that accepts `world` never replays a run, so it also accepts a model that calls `steer`.
    """
    run: Callable[[RunContext, Attempt], Report]
    retries_when_named: bool = False
    """Whether a failed run is retried also where `method` names it, and not only under "auto"."""
    draws_are_particles: bool = False
    """Whether each chain's draws are the particles of one run, so that `particles` bounds `draws`."""
