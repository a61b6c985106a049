"""Typed records of a plan's reasons, a run's steps and a result's problems."""

from collections.abc import Iterable, Sequence
from typing import Any

from ...runtime.errors import Location
from .messages import Code

MAX_LISTED_SITE_COUNT = 6


class Event:
    """An immutable record. `str` renders it, and two events are equal if their codes and messages are."""

    def __init__(self, code: Code, sites: Iterable[str] = (), location: Location | None = None, **values: Any) -> None:
        """`values` fill the fields of the template that `code` declares."""
        self.code = code
        self.sites = tuple(dict.fromkeys(sites))
        self.location = location
        self.values = values

    def replace_sites(self, sites: Iterable[str]) -> Event:
        return Event(self.code, sites, self.location, **self.values)

    def __str__(self) -> str:
        if "message" in self.values:  # loaded from a file, which stores the code and the message only
            return Code.SAVED.value.format(**self.values)
        sites = format_site_names(self.sites)
        subject = f"{sites} {'are' if len(self.sites) > 1 else 'is'}"
        line = self.location and self.location.line
        return self.code.value.format(sites=sites, subject=subject, line=line, **self.values)

    def __repr__(self) -> str:
        return f"<{self.code.name}: {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Event) and (self.code, str(self)) == (other.code, str(other))

    def __hash__(self) -> int:
        return hash((self.code, str(self)))


def format_site_names(names: Sequence[str]) -> str:
    """List the first distinct `names`, in backticks."""
    distinct_names = [f"`{name}`" for name in dict.fromkeys(names)]
    suffix = " and others" if len(distinct_names) > MAX_LISTED_SITE_COUNT else ""
    return ", ".join(distinct_names[:MAX_LISTED_SITE_COUNT]) + suffix or "the result"


def select_evidence_problems(problems: Iterable[Event]) -> list[Event]:
    """Return the `problems` that also affect the log evidence."""
    return [problem for problem in problems if problem.code is not Code.PATH_DEGENERACY]
