"""The handler of a predictive run: latents are held, intervened on or redrawn, and observations are redrawn."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .array_types import Operand
from .distributions import DiscreteUniform, Distribution, Flat
from .errors import Error, Location
from .execution import ExecutionHandler, PriorHandler, look_up_address, validate_value_shape
from .missing_data import as_observed_array
from .model import Program
from .operations import Shape
from .sites import Address, get_site_name
from .trace import TraceEntry


class PredictivePolicy:
    """Decides whether a predictive run holds, sets or redraws each site."""

    def __init__(self, interventions: Mapping[Any, Operand], redrawn: set[Address] | None, hold: set[Address]) -> None:
        """`redrawn` has names or addresses. None means every site that a run reaches after an intervention."""
        self.interventions = interventions
        self.redrawn = redrawn
        self.hold = hold
        self.used_keys: set[Address] = set()
        """The keys of the interventions and of `hold` that some run has reached."""
        self.min_index_counts: Mapping[str, int] = {}
        """For each name that has draws, the minimum number of indices in its addresses."""

    def get_intervention_value(self, address: Address, shape: Shape) -> Operand | None:
        """The intervention for `address`, or None. A scalar under a name applies to all sites of that name."""
        key = address if address in self.interventions else get_site_name(address)
        if key not in self.interventions:
            return None
        intervention = self.interventions[key]
        if (
            intervention := intervention if np.isscalar(intervention) else look_up_address(self.interventions, address)
        ) is None:
            return None
        self.used_keys.add(key)
        value = as_observed_array(intervention)
        if value.ndim > len(shape) or any(
            value_size not in (1, size) for value_size, size in zip(value.shape[::-1], shape[::-1], strict=False)
        ):
            raise Error(f"the intervention has shape {value.shape}, which does not broadcast to {shape}")
        return np.broadcast_to(value, shape)

    def should_hold(self, address: Address, after_intervention: bool) -> bool:
        keys = {address, get_site_name(address)}
        is_downstream = after_intervention if self.redrawn is None else not keys.isdisjoint(self.redrawn)
        matched_keys = self.hold & (
            keys if isinstance(address, str) else keys | {address[:length] for length in range(len(address))}
        )
        self.used_keys |= matched_keys
        return not is_downstream or bool(matched_keys)


class PredictiveHandler(PriorHandler):
    def __init__(
        self, program: Program, rng: np.random.Generator, held_values: Mapping[Any, Operand], policy: PredictivePolicy
    ) -> None:
        super().__init__(program, rng)
        self.held_values = held_values
        self.policy = policy
        self.replaced_distributions: dict[Address, Distribution] = {}
        """The distributions of the sites that were intervened on."""

    def choose_value(self, entry: TraceEntry, distribution: Distribution, batch_shape: Shape) -> Operand:
        shape = batch_shape + distribution.event_shape
        if (value := self.policy.get_intervention_value(entry.address, shape)) is not None:
            self.replaced_distributions[entry.address] = distribution
            return value
        held_value = look_up_address(self.held_values, entry.address) if entry.kind == "latent" else None
        index_count = 0 if isinstance(entry.address, str) else len(entry.address) - 1
        if entry.kind == "latent" and index_count < self.policy.min_index_counts.get(get_site_name(entry.address), 0):
            raise Error("its draws have more indices in their addresses; index the site as the fitted model does")
        if held_value is None or not self.policy.should_hold(entry.address, bool(self.replaced_distributions)):
            return super().choose_value(entry, distribution, batch_shape)
        try:
            return validate_value_shape(held_value, shape)
        except Error:
            raise Error(describe_shape_mismatch(np.shape(held_value), shape)) from None

    def run_step_once(self, step: Callable[[], Any], location: Location) -> Any:
        """Raises if values are held, since a new step would differ from that of the held draw."""
        return ExecutionHandler.run_step_once(self, step, location) if self.held_values else step()

    def _record_choice(self, entry: TraceEntry, distribution: Distribution, value: Operand) -> Operand:
        """An intervention replaces the distribution of the site, so `value` need not lie in the original support."""
        if entry.address in self.replaced_distributions:
            entry.dist = distribution = (
                DiscreteUniform(-(2**52), 2**52)
                if distribution.support.is_discrete and not np.any(value % 1)
                else Flat()
            )
        return super()._record_choice(entry, distribution, value)


def describe_shape_mismatch(actual_shape: Shape, expected_shape: Shape) -> str:
    return (
        f"its draws have shape {actual_shape}, but this program gives it shape {expected_shape}. "
        "For new groups or steps, use a separate site, or addresses such as ('theta', j)"
    )
