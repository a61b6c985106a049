"""The exceptions that invalidate a plan."""

from ...runtime.errors import Error, Location


class CompilationError(Exception):
    """The model has no compiled density. `unrolling_helps` is true if an analysis with unrolled loops may succeed."""

    def __init__(self, reason: str, location: Location, *, unrolling_helps: bool = False) -> None:
        super().__init__(reason)
        self.location, self.unrolling_helps = location, unrolling_helps


class DensityMismatchError(Error):
    """The compiled density disagrees with the reference execution of the model."""


class PrecisionLossError(DensityMismatchError):
    """A Gaussian block is too ill-conditioned to solve in a region that has posterior mass."""


class TruncationError(DensityMismatchError):
    """A count has posterior mass outside the truncated support over which it is summed."""
