"""The interface between particle methods and a model. A barrier is an observation, or a `factor` marked as one."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.draws import SiteDraws
from ...runtime.errors import InferenceError
from ...runtime.operations import Shape
from ...runtime.sites import Address
from ...runtime.supports import Support
from ..base.events import Event
from ..parallel.thread_pool import ThreadPool
from ..statistics.smc_history import SmcHistory


class StaticParameter(NamedTuple):
    """An unconditional latent that affects all barriers, so that resampling alone would deplete it."""

    address: Address
    shape: Shape
    support: Support
    """Its bounds are constants: a bound that depends on a latent is widened."""


class FilterBatch(Protocol):
    """Independent particle filters that have passed the same barriers, each with fixed static parameters."""

    log_prior: NumpyArray
    """The log prior density of each filter's static parameters."""

    def advance_barriers(self, barrier_count: int | None = None) -> NumpyArray:
        """Pass `barrier_count` barriers, or all if it is None. Return the log mean weights, as (filter, barrier).

        There are fewer columns if the model ends first. Sites after the last barrier count towards it, or as one more
        barrier. The product of the mean weights is an unbiased estimate of the likelihood. A filter whose weights are
        all zero has −inf.
        """

    def select_rows(self, indices: NumpyArray) -> Self:
        """Return copies of the filters at `indices`, which continue independently."""

    def replace_rows(self, rows: NumpyArray, others: Self) -> None:
        """Overwrite the filters at `rows` with `others`."""

    def draw_paths(self) -> NumpyArray:
        """Draw one particle by weight from each finished filter, and return its path as one row of an array."""


class FilterEngine(Protocol):
    """Values of `statics` are arrays of shape (filter, element), with the flattened parameters concatenated."""

    statics: Sequence[StaticParameter]
    has_states: bool
    """Whether any latent besides `statics` is sampled. If not, one particle gives the exact likelihood."""
    is_compiled: bool
    """If False, a step costs about a thousand times more, and the default particle counts are smaller."""
    has_finite_memory: bool
    """Whether a state affects only a few later barriers, so that ancestor sampling needs few particles."""
    has_aligned_barriers: bool
    """If False, filters with different statics score the data at different barriers, and compare only at the end."""
    workers: ThreadPool
    """An unpickled engine gets a new pool."""
    undefined_counts: Counter[str]
    """By site: the count of particles whose density was undefined."""

    def draw_statics(self, count: int, rng: np.random.Generator) -> NumpyArray:
        """Draw `count` rows from the prior, or raise an `Error` that names a site whose prior cannot be sampled."""

    def create_filters(self, statics: NumpyArray, particle_count: int, rng: np.random.Generator) -> FilterBatch: ...

    def run_conditional_smc(
        self, statics: NumpyArray, paths: NumpyArray, particle_count: int, rng: np.random.Generator
    ) -> NumpyArray:
        """Draw new paths given `paths` by conditional SMC, with ancestor sampling if the model allows it."""

    def compute_log_joint(self, statics: NumpyArray, paths: NumpyArray) -> NumpyArray: ...

    def build_site_draws(self, statics: NumpyArray, paths: NumpyArray, seed: int) -> list[SiteDraws]:
        """Return the draws of all sites, given `statics` and `paths`."""

    def estimate_filter_seconds(self, particle_count: int) -> float:
        """Estimate the duration of one complete filter. The estimate must be deterministic."""

    def get_barrier_address(self, index: int) -> Address:
        """Return the address of the barrier at `index`."""

    def format_barrier(self, index: int) -> str:
        """Describe the barrier at `index` for a message, as in "`y[3]` (line 12)"."""


class WeightedPopulation(NamedTuple):
    """The result of one run of a particle method."""

    blocks: Sequence[SiteDraws]
    log_weights: NumpyArray
    evidence: tuple[float, float]
    """The log normalizing constant, and its standard error."""
    history: SmcHistory | None = None
    root_ancestors: NumpyArray | None = None
    """Each particle's ancestor in the first generation. None if the particles have been rejuvenated since."""
    shared_latent_names: Sequence[str] = ()
    """The latents that copies of a particle share."""
    problems: Sequence[Event] = ()


def build_zero_weight_error(barrier: str) -> InferenceError:
    return InferenceError(
        f"every particle has weight zero at {barrier}; use more particles, or check that the model can give that value"
    )
