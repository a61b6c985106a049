"""The options of the particle methods."""

from dataclasses import dataclass
from typing import Any

RESAMPLING_SCHEMES = ("systematic", "stratified", "residual", "multinomial")
MAX_STATIC_DIMENSION = 100
"""The maximum dimension of the static parameters. Gradient-free moves do not mix in higher dimensions."""


@dataclass(frozen=True)
class ParticleSettings:
    particles: int | None = None
    """With None, the method chooses the count."""
    resampling: str = "systematic"
    threshold: float = 0.5
    """A population is resampled when its ESS falls below this fraction of its size."""
    genealogy: bool = False
    world: Any = None
    workers: int | None = None
    """The number of interpreted steps that run concurrently."""
    batch: int | None = None
    """The number of particles that batched SMC resamples together at a barrier."""
    runs: int = 1
    """The number of independent populations that are pooled."""
