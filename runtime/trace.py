"""The record of one run of a model, and its log density."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import operations as op
from .array_types import Operand
from .distributions import Distribution
from .distributions.base import describe_entry, get_trailing_axes
from .errors import Error, Location
from .missing_data import MISSING_CODE_HINT
from .operations import Shape
from .sites import Address, Dims, SiteKind, format_address

_MIN_STACKED_SITE_COUNT = 4


@dataclass(slots=True, eq=False)
class TraceEntry:
    """The record of one site in one run."""

    address: Address
    kind: SiteKind
    location: Location
    dist: Distribution | None = None
    value: Any = None
    """An array or a numpy scalar, unless `is_object`."""
    missing_mask: Operand = None
    """The mask of the missing entries of an observed value; None if there are none."""
    is_imputed: bool = False
    """Whether the missing entries hold latent values, which are scored."""
    log_prob: float = 0.0
    """NaN for an invalid parameter. `Trace.log_density` sets it."""
    dims: Dims = None
    is_object: bool = False
    """Whether the value may be any Python object, as a state of `steer` may."""

    @property
    def is_latent(self) -> bool:
        return self.kind == "latent" or self.is_imputed

    @property
    def shape(self) -> Shape:
        return tuple(getattr(self.value, "shape", ()))

    def get_scored_shape(self) -> Shape:
        assert self.dist is not None
        try:
            return self.dist.get_scored_shape(self.shape)
        except Error as error:
            raise self.build_error(str(error)) from None

    def get_scored_mask(self) -> Operand:
        """The mask of the batch entries that contribute to the log density."""
        if self.missing_mask is None or self.is_imputed:
            return True
        assert self.dist is not None
        return ~np.any(self.missing_mask, axis=get_trailing_axes(len(self.dist.event_shape)))

    def build_error(self, message: str) -> Error:
        return self.location.build_error(f"site `{format_address(self.address)}`: {message}")

    def describe_problem(self) -> str | None:
        """Describes why the density of this site is zero or undefined; None if it is positive and finite."""
        distribution = self.dist
        value = self.value
        scored_mask = self.get_scored_mask()
        if distribution is None:
            is_nonfinite = np.isnan(value) | np.isinf(value) if self.kind == "factor" else np.False_
            return f"the log weight is {describe_entry(value, is_nonfinite)}" if is_nonfinite.any() else None
        event_ndim = len(distribution.event_shape)
        family = type(distribution).__name__
        if parameter_problem := distribution.describe_invalid_parameter(scored_mask):
            return parameter_problem
        if (is_nan := np.isnan(value) & np.expand_dims(scored_mask, get_trailing_axes(event_ndim))).any():
            return f"the value is {describe_entry(value, is_nan)}, which was computed and is not missing data"
        if (is_outside := ~distribution.is_in_support(value) & scored_mask).any():
            description = describe_entry(value, is_outside, event_ndim)
            is_code = self.kind == "observed" and distribution.support.is_discrete and description.split()[0] == "-1"
            hint = f"; {MISSING_CODE_HINT}" if is_code else ""
            return f"the value {description} is outside the support of {family}, which is {distribution.support}{hint}"
        if (has_zero_density := ~np.isfinite(log_prob := distribution.log_prob(value)) & scored_mask).any():
            first_log_prob = np.broadcast_to(log_prob, has_zero_density.shape)[has_zero_density][0]
            description = describe_entry(value, has_zero_density, event_ndim)
            return f"the value {description} has log density {first_log_prob} under {distribution}"
        return None


@dataclass(eq=False)
class Trace:
    entries: dict[Address, TraceEntry] = field(default_factory=dict)
    value: Any = None
    """The return value of the model."""
    zero_density_cause: Error | None = None
    """The reason why the run ended early with density zero; None if it completed."""
    failed_entry: TraceEntry | None = None

    def log_density(self) -> float:
        """The log joint, and −inf where it is undefined. Sites of one family and shape are scored in one call."""
        groups: defaultdict[Hashable, list[TraceEntry]] = defaultdict(list)
        for entry in self.entries.values():
            if entry.dist is not None:
                groups[
                    (entry.dist.get_stacking_key(), entry.value.shape) if entry.missing_mask is None else entry
                ].append(entry)
            elif entry.kind == "factor":
                entry.log_prob = float(entry.value.sum())
        # Incompatible shapes are an error even in a run that has stopped.
        batch_ndims = [len(group[0].get_scored_shape()) for group in groups.values()]
        if self.zero_density_cause:
            return -math.inf
        with np.errstate(all="ignore"):
            for group, batch_ndim in zip(groups.values(), batch_ndims, strict=True):
                try:
                    _score_group(group, batch_ndim)
                except Error as error:
                    raise group[0].build_error(str(error)) from None
        total = sum(entry.log_prob for entry in self.entries.values())
        return total if total < math.inf else -math.inf

    def find_undefined_site(self) -> TraceEntry | None:
        """After `log_density`: the first site whose parameters were invalid, or whose density was NaN or infinite."""
        if self.zero_density_cause:
            return self.failed_entry
        return next((entry for entry in self.entries.values() if not entry.log_prob < math.inf), None)

    def build_zero_density_error(self) -> Error:
        """The error that explains why `log_density` returned −inf."""
        with np.errstate(all="ignore"):
            for entry in self.entries.values():
                if (self.zero_density_cause or not math.isfinite(entry.log_prob)) and (
                    problem := entry.describe_problem()
                ):
                    return entry.build_error(problem)
        return self.zero_density_cause or Error("the log density overflows")


def _score_group(group: list[TraceEntry], batch_ndim: int) -> None:
    if len(group) < _MIN_STACKED_SITE_COUNT:
        for entry in group:
            assert entry.dist is not None
            terms = entry.dist.log_prob(entry.value)
            terms = terms if entry.missing_mask is None else op.where(entry.get_scored_mask(), terms, 0.0)
            entry.log_prob = float(terms.sum() if terms.ndim else terms)
        return
    first = group[0]
    assert first.dist is not None
    padding = (1,) * (batch_ndim + len(first.dist.event_shape) - len(first.shape))
    values = np.array([entry.value for entry in group]).reshape(len(group), *padding, *first.shape)
    terms = first.dist.stack_distributions([entry.dist for entry in group if entry.dist], batch_ndim).log_prob(values)
    for entry, log_prob in zip(group, terms.sum(axis=get_trailing_axes(batch_ndim)).tolist(), strict=True):
        entry.log_prob = log_prob
