"""The properties of an inference method that the planner uses."""

from dataclasses import dataclass
from enum import StrEnum


class MethodName(StrEnum):
    """The methods that the planner or the fallback policy may select. Others run only when requested by name."""

    EXACT = "exact"
    INDEPENDENCE = "independence"
    NUTS = "nuts"
    TEMPERED = "tempered"
    MH = "mh"
    SMC = "smc"
    PMMH = "pmmh"
    PGIBBS = "pgibbs"


@dataclass(frozen=True)
class MethodTraits:
    name: str
    uses_density: bool = False
    """Whether it samples the compiled log density."""
    uses_gradient: bool = False
    is_sampler: bool = True
    """If not, the rewrites must remove every latent."""
    moves_discrete: bool = True
    """If not, every discrete latent must be summed out."""
    always_noncenters: bool = False
    """Whether it needs non-centred hierarchies even with `collapse=False` or `init`."""
    runs_interpreted: bool = True
    """Whether it can run a model that does not compile."""
