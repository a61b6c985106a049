"""The result of planning: the method, each latent's treatment, and the reasons."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

from ...analyzer.expressions import algebra
from ...analyzer.expressions.evaluator import evaluate_data
from ...analyzer.expressions.tensor import get_dimension_axes
from ...analyzer.model_ir import ModelIR
from ...runtime.errors import UnknownSiteError
from ..base.events import Event
from ..base.messages import Code
from ..base.method_traits import MethodName
from ..density.density import Density
from ..density.density_kernel import emit_density_kernel
from ..rewrites.log_joint import Decision

TREATMENTS = ("collapsed", "summed", "sampled")
_MAX_DECISION_LINE_COUNT = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan:
    """A plan as plain data, which can be saved and pickled."""

    method: str
    native: bool = False
    """Whether the density runs as native code, and not on NumPy or by interpreted execution."""
    events: tuple[Event, ...] = ()
    """Each decision, in order. A posterior's plan ends with the log of the run."""
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    """By the name of each latent. A posterior's plan adds those that only a run revealed."""
    obstacle: Event | None = None
    """Why there is no compiled density, if there is none."""

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple(map(str, self.events))

    @property
    def latents(self) -> tuple[str, ...]:
        return tuple(self.decisions)

    @cached_property
    def source(self) -> str | None:
        """The density and its gradient as the Python that numba compiles; None for a model that does not compile."""
        return None

    @cached_property
    def missing(self) -> Mapping[str, int]:
        """The count of missing observed entries, by site."""
        return {}

    def _get_decision(self, name: str) -> Decision:
        if name not in self.decisions:
            raise UnknownSiteError(
                f"there is no latent site `{name}`; the latents are {', '.join(self.latents) or 'none'}"
            )
        return self.decisions[name]

    def treatment(self, name: str) -> str:
        """Return "exact", "collapsed", "summed" or "sampled" for the latent site `name`."""
        decision = self._get_decision(name)
        return "exact" if self.method == MethodName.EXACT else decision.treatment

    def why(self, name: str) -> str:
        """Return the reason for the treatment of the latent site `name`."""
        return str(self._get_decision(name).reason.replace_sites([name]))

    def append_events(self, *events: Event) -> Self:
        return replace(self, events=(*self.events, *events))

    def attach_walk(self, walk: ModelIR) -> ExecutablePlan:
        """Return this plan with `walk` and no density, as after pickling."""
        return ExecutablePlan(walk=walk, **self._get_attributes())

    def _get_attributes(self) -> dict[str, Any]:
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(Plan)}

    def to_json(self) -> dict[str, Any]:
        """Return the `plan` entry of the saved format, whose decisions omit the site's name."""
        decisions = {
            name: [decision.treatment, self.why(name).removeprefix(f"`{name}` ")]
            for name, decision in self.decisions.items()
        }
        return {
            "method": self.method,
            "native": self.native,
            "reasons": self.reasons,
            "obstacle": self.obstacle and str(self.obstacle),
            "missing": self.missing,
            "decisions": decisions,
        }

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> Plan:
        decisions = {
            name: Decision(treatment, Event(Code.SAVED_DECISION, predicate=predicate))
            for name, (treatment, predicate) in saved["decisions"].items()
        }
        attributes = {
            "method": saved["method"],
            "native": saved["native"],
            "events": tuple(Event(Code.SAVED, message=reason) for reason in saved["reasons"]),
            "decisions": decisions,
            "obstacle": saved["obstacle"] and Event(Code.SAVED, message=saved["obstacle"]),
        }
        return _restore_plan(attributes, None, saved["missing"])

    def __reduce__(self) -> tuple[Any, ...]:
        """Expressions refer to live functions, so an `ExecutablePlan` is unpickled as a `Plan`."""
        return _restore_plan, (self._get_attributes(), self.source, self.missing)

    def __repr__(self) -> str:
        return "\n".join([f"method: {self.method}", *(f"- {reason}" for reason in self.reasons)])


def _restore_plan(attributes: Mapping[str, Any], source: str | None, missing: Mapping[str, int]) -> Plan:
    plan = Plan(**attributes)
    vars(plan).update(source=source, missing=missing)
    return plan


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExecutablePlan(Plan):
    """A plan with the model's expressions, which a method can run."""

    walk: ModelIR
    density: Density | None = None

    @cached_property
    def source(self) -> str | None:
        return emit_density_kernel(self.density).source if self.density and self.density.size else None

    @cached_property
    def missing(self) -> Mapping[str, int]:
        counts: Counter[str] = Counter()
        for site in self.walk.sites:
            if (
                site.missing_mask is not None
                and site.missing_mask.body.is_data
                and all(axis.size is not None for axis in site.axes)
            ):
                is_missing = algebra.logical_and(site.missing_mask.body, site.guard if site.guard.is_data else True)
                counts[site.name] += int(
                    evaluate_data(is_missing, (*site.axes, *get_dimension_axes(site.missing_mask.shape))).sum()
                )
        return dict(counts)


def summarize_decisions(decisions: Mapping[str, Decision]) -> Iterator[Event]:
    """Yield one event for each group of sites that `decisions` treats alike."""
    groups: dict[Decision, list[str]] = {}
    for name, decision in sorted(decisions.items(), key=lambda item: TREATMENTS.index(item[1].treatment)):
        groups.setdefault(decision, []).append(name)
    for decision, names in list(groups.items())[:_MAX_DECISION_LINE_COUNT]:
        yield decision.reason.replace_sites(names)
    if len(groups) > _MAX_DECISION_LINE_COUNT:
        yield Event(Code.MORE_DECISIONS, count=sum(map(len, list(groups.values())[_MAX_DECISION_LINE_COUNT:])))
