"""The arguments and resources of one call of `infer`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...runtime.model import Program
from ..base.particle_settings import ParticleSettings
from ..base.program_cache import Memo
from ..parallel.executors import Executor
from ..parallel.thread_pool import ThreadPool

DEFAULT_WARMUP = 400


@dataclass(frozen=True, eq=False, kw_only=True)
class RunContext:
    program: Program
    chains: int
    draws: int
    warmup: int | None
    init: Mapping[Any, Any] | None
    target_accept: float | None
    seeds: np.random.SeedSequence
    workers: ThreadPool
    memo: Memo
    """Shared by all calls on an equal program."""
    settings: ParticleSettings
    executor: Executor | None
    attempt_memo: Memo = field(default_factory=Memo)
    """Shared by the attempts of this call, so its entries may depend on the seed."""

    def spawn_generators(self, count: int) -> list[np.random.Generator]:
        """Each chain has its own, so the draws do not depend on which thread runs it."""
        return [np.random.default_rng(seed) for seed in self.seeds.spawn(count)]
