"""Detects whether a change in the globals that a program reads has changed its behavior since it was fitted."""

from dataclasses import dataclass

import numpy as np

from ...runtime.errors import Error
from ...runtime.model import Program
from ..base.fingerprint import compute_code_digest, compute_value_digest
from ..samplers.trace_mh import draw_initial_trace
from ..samplers.trace_proposals import ChainContext


@dataclass(frozen=True)
class ProgramSnapshot:
    environment_digest: bytes
    execution_digests: tuple[bytes | None, ...]
    """The digests of one seeded execution, which show when a change, such as a new table column, has no effect."""

    def matches_program(self, program: Program) -> bool:
        return (
            compute_code_digest(program) == self.environment_digest
            or _digest_seeded_execution(program) == self.execution_digests
        )


def take_program_snapshot(program: Program) -> ProgramSnapshot | None:
    """Return None if nothing that `program` reads can change, or its own randomness would hide a change."""
    environment_digest = compute_code_digest(program)
    return (
        None if environment_digest is None else ProgramSnapshot(environment_digest, _digest_seeded_execution(program))
    )


def _digest_seeded_execution(program: Program) -> tuple[bytes | None, ...]:
    try:
        with np.errstate(all="ignore"):
            trace = draw_initial_trace(
                ChainContext(program, np.random.default_rng(0), lambda _: False), {}, near_zero=True
            )
            trace.log_density()
    except Error:
        return ()
    return compute_value_digest([float(visit.log_prob) for visit in trace.entries.values()]), compute_value_digest(
        trace.value
    )
