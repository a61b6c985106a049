"""The part of a trace from one barrier to the next. Particles share the segments of their common ancestry."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, overload

from ....runtime.errors import Error
from ....runtime.sites import format_address, get_site_name
from ....runtime.trace import Trace, TraceEntry
from ...samplers.trace_proposals import compute_fresh_log_density


class SteeringStepRecord(NamedTuple):
    """The entry on a replay tape for one step of `steer`, including all sites in that step."""

    result: Any


@dataclass(eq=False, slots=True)
class Segment:
    visits: list[TraceEntry]
    tape: Sequence[TraceEntry | SteeringStepRecord]
    """The entries that a replay must match, in order."""
    seed: int
    unnamed_counts: Mapping[str, int]
    """The number of times that each unnamed site has been executed so far."""
    barrier: TraceEntry | None
    is_last: bool = False
    value: Any = None
    """The model's return value."""
    zero_density_cause: Error | None = None
    stopped_at: TraceEntry | None = None
    log_mass: float = 0.0
    """The log integral of the unnormalized priors in this segment."""
    log_weight: float = 0.0
    previous: Segment | None = field(default=None, repr=False)

    def copy_detached(self) -> Segment:
        """Return a copy without `previous`, since pickling would recurse once for each barrier."""
        return replace(self, previous=None)


def get_lineage(last_segment: Segment | None) -> list[Segment]:
    """Return the segments from the first to `last_segment`."""
    segments = []
    while last_segment is not None:
        segments.append(last_segment)
        last_segment = last_segment.previous
    return segments[::-1]


def build_trace(last_segment: Segment) -> Trace:
    visits = [visit for segment in get_lineage(last_segment) for visit in segment.visits]
    trace = Trace(
        {visit.address: visit for visit in visits},
        last_segment.value,
        last_segment.zero_density_cause,
        last_segment.stopped_at,
    )
    if len(trace.entries) < len(visits):
        raise build_duplicate_address_error(
            next(visit for visit in visits if trace.entries[visit.address] is not visit)
        )
    return trace


def build_duplicate_address_error(visit: TraceEntry) -> Error:
    return visit.build_error(
        "more than one step reached this address; leave the name out, or include the step's index in it"
    )


class LazyTraces(Sequence[Trace]):
    """Builds each trace from its segments on access."""

    def __init__(self, last_segments: Sequence[Segment]) -> None:
        self._last_segments = last_segments

    def __len__(self) -> int:
        return len(self._last_segments)

    @overload
    def __getitem__(self, key: int) -> Trace: ...
    @overload
    def __getitem__(self, key: slice) -> LazyTraces: ...
    def __getitem__(self, key: int | slice) -> Trace | LazyTraces:
        return LazyTraces(self._last_segments[key]) if isinstance(key, slice) else build_trace(self._last_segments[key])

    def __iter__(self) -> Iterator[Trace]:
        return map(build_trace, self._last_segments)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _get_weighted_visits(segment: Segment) -> list[TraceEntry]:
    """Latents are drawn from their priors, so their densities cancel."""
    return [visit for visit in segment.visits if visit.kind == "observed" or visit.kind == "factor"]


def score_segments(segments: Sequence[Segment], undefined_counts: Counter[str]) -> None:
    """Set the log weights of `segments`, with one call per distribution family, and update `undefined_counts`."""
    weighted_visits = list(map(_get_weighted_visits, segments))
    all_visits: Any = dict(enumerate(visit for visits in weighted_visits for visit in visits))
    Trace(all_visits).log_density()
    for segment, visits in zip(segments, weighted_visits, strict=True):
        log_weight = segment.log_mass
        for visit in visits:
            log_weight += visit.log_prob - (
                compute_fresh_log_density(visit) if visit.is_imputed and visit.log_prob > -math.inf else 0.0
            )
        if segment.zero_density_cause or not log_weight < math.inf:
            log_weight = -math.inf
            undefined_visits = [visit for visit in visits if not visit.log_prob < math.inf]
            undefined_counts.update(
                get_site_name(visit.address) for visit in [*undefined_visits, segment.stopped_at][:1] if visit
            )
        segment.log_weight = log_weight


def find_zero_weight_cause(segment: Segment) -> tuple[int, TraceEntry | None, Error | None]:
    """For a `segment` of weight zero, return the number of sites that it passed, the failing site, and the cause."""
    for index, visit in enumerate(segment.visits):
        if visit.kind != "latent" and not math.isfinite(visit.log_prob):
            return index, visit, visit.build_error(problem) if (problem := visit.describe_problem()) else None
    return len(segment.visits), segment.stopped_at or segment.barrier, segment.zero_density_cause


def format_site(visit: TraceEntry | None) -> str:
    return (
        "the end of the model" if visit is None else f"`{format_address(visit.address)}` (line {visit.location.line})"
    )
