"""Single interpreted runs from the prior, which validate the model and `init`."""

import math
from typing import Any

import numpy as np

from ...analyzer.model_ir import ModelIR
from ...runtime.distributions.base import as_float_array
from ...runtime.errors import Error
from ...runtime.execution import SubstituteHandler
from ...runtime.missing_data import annotate_missing_inputs
from ...runtime.sites import Address, format_address, get_site_name
from ...runtime.trace import Trace
from ..base.walks import find_unread_locations
from ..samplers.trace_mh import draw_initial_trace
from ..samplers.trace_proposals import ChainContext
from .run_context import RunContext


def build_chain_contexts(context: RunContext, walk: ModelIR, count: int) -> list[ChainContext]:
    unread_locations = find_unread_locations(walk)
    return [
        ChainContext(context.program, rng, lambda visit: visit.location in unread_locations)
        for rng in context.spawn_generators(count)
    ]


def run_prior(context: RunContext, walk: ModelIR) -> Trace:
    return draw_initial_trace(build_chain_contexts(context, walk, 1)[0], {}, near_zero=False)


def check_prior_run(context: RunContext, walk: ModelIR) -> Error | None:
    """Run the model once, raising its own error if it has one. Return the cause if the run has density zero."""
    trace = run_prior(context, walk)
    return (
        annotate_missing_inputs(trace.build_zero_density_error(), context.program.args)
        if trace.log_density() == -math.inf
        else None
    )


def validate_init(context: RunContext, walk: ModelIR) -> dict[Address, Any]:
    """Return `init` by address, once a run has shown that it fits the model."""
    assert context.init is not None
    for key, value in context.init.items():
        try:
            is_finite = not np.isinf(as_float_array(value)).any() and not np.isnan(as_float_array(value)).all()
        except TypeError, ValueError:
            is_finite = False
        if not is_finite:
            raise Error(f"init must give finite numbers for `{format_address(key)}`, not {value!r}")
    trace = draw_initial_trace(build_chain_contexts(context, walk, 1)[0], context.init, near_zero=True)
    lookup = SubstituteHandler(context.program, context.init).look_up_value
    if trace.zero_density_cause and lookup(next(reversed(trace.entries), "")) is not None:
        raise Error(f"init has density zero: {trace.zero_density_cause}")
    latent_addresses = [address for address, visit in trace.entries.items() if visit.is_latent]
    known_keys = {
        *latent_addresses,
        *map(get_site_name, latent_addresses),
        *(site.name for site in walk.sites if site.latent_variable is not None),
    }
    if unknown_keys := [key for key in context.init if key not in known_keys and not trace.zero_density_cause]:
        raise Error(f"init has a value for `{format_address(unknown_keys[0])}`, which is not a latent site")
    return {address: trace.entries[address].value for address in latent_addresses if lookup(address) is not None}
