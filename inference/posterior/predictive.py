"""Prior and posterior predictive draws, on the same inputs or new ones, and under interventions."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...analyzer.analysis import MAX_INSTANCE_SITE_COUNT
from ...analyzer.unrolled_graph import UnrolledGraph
from ...analyzer.walker import walk_with_result
from ...runtime.array_types import NumpyArray
from ...runtime.draws import Draws, SiteDraws, get_draw_values, stack_draws
from ...runtime.errors import Error
from ...runtime.execution import create_seed_sequence, get_recorded_values
from ...runtime.missing_data import annotate_missing_inputs
from ...runtime.model import Program, as_program
from ...runtime.predictive_handler import PredictiveHandler, PredictivePolicy
from ...runtime.resource_limits import check_result_size, translate_memory_error, validate_integer
from ...runtime.sites import Address, format_address, get_site_name, validate_address
from ...runtime.trace import Trace
from ..base.errors import CompilationError
from ..density.batch_evaluation import BatchEvaluator
from ..density.comparison import matches_reference
from ..rewrites.log_joint import build_pointwise_log_prob
from .ancestral_sampling import sample_predictive_batch

_MAX_RETRIES_PER_RUN = 1000
_MIN_VECTORIZED_RUN_COUNT = 50
"""Fewer runs than this are faster by interpreted execution than by analyzing the model."""


class Simulation(Draws):
    """Predictive draws, indexed like a posterior. Observed sites hold their fresh draws."""

    def __init__(
        self, blocks: Sequence[SiteDraws], count: int, values: Callable[[], list[Any]], rejected: int = 0
    ) -> None:
        super().__init__(blocks, count)
        self._values = values
        self.rejected = rejected
        """The number of discarded runs, whose density was zero because a parameter was outside its domain."""

    @cached_property
    def values(self) -> list[Any]:
        """The return value of each run."""
        return self._values()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "values": self.values, "_values": None}


def simulate(program: Program, n: int = 1, *, seed: int | None = None) -> Simulation:
    """`n` runs with every latent and observation drawn from its distribution. Factors are ignored."""
    program = as_program(program, "simulate")
    n = validate_integer("n", n, 1)
    rng = np.random.default_rng(create_seed_sequence(seed))
    with translate_memory_error():
        return sample_predictive(program, Draws([], 1), np.zeros(n, np.int64), {}, (), rng)


def sample_predictive(
    program: Program,
    draws: Draws,
    draw_indices: NumpyArray,
    interventions: Mapping[Any, object],
    hold: Iterable[Address] | Address | None,
    rng: np.random.Generator,
) -> Simulation:
    """Sample one predictive run for each of `draw_indices`, which index `draws`."""
    is_single_address = isinstance(hold, str) or (
        isinstance(hold, tuple) and not all(isinstance(item, str | tuple) for item in hold)
    )
    held_addresses = {validate_address(key) for key in ([hold] if is_single_address else hold or ())}
    interventions = {validate_address(key): value for key, value in interventions.items()}
    replay = PredictivePolicy(
        interventions, _find_downstream_addresses(program, interventions) if interventions else set(), held_addresses
    )
    replay.min_index_counts = {
        name: min(block.indices.shape[1] for block in site_blocks) for name, site_blocks in draws.blocks.items()
    }
    blocks = [block for site_blocks in draws.blocks.values() for block in site_blocks]
    rejected_count = 0

    def execute_run(draw_index: int, completed_count: int) -> Trace:
        nonlocal rejected_count
        held_values = get_draw_values(blocks, draw_index)
        while (
            trace := PredictiveHandler(program, rng, held_values, replay).execute_program()
        ).zero_density_cause is not None:
            # With latents held, a retry would fail again, and omitting the draw would bias the result.
            if held_values or (rejected_count := rejected_count + 1) > _MAX_RETRIES_PER_RUN * (completed_count + 1):
                raise annotate_missing_inputs(trace.zero_density_cause, program.args)
        return trace

    first_trace = execute_run(draw_indices[0], 0)
    sizes = Counter[str]()
    for address, visit in first_trace.entries.items():
        sizes[get_site_name(address)] += getattr(visit.value, "size", 1)
    check_result_size(len(draw_indices), sizes.total(), max(sizes, key=sizes.__getitem__, default=None))
    result = None
    if len(draw_indices) >= _MIN_VECTORIZED_RUN_COUNT and replay.redrawn is not None:
        result = _sample_vectorized(program, draws, draw_indices, replay, first_trace, rng)
    if result is None:
        runs = []
        values = []
        for completed_count, draw_index in enumerate(draw_indices):
            trace = execute_run(draw_index, completed_count) if completed_count else first_trace
            runs.append(get_recorded_values(trace, observed=True))
            values.append(trace.value)
        result = Simulation(stack_draws(runs), len(draw_indices), lambda: values, rejected_count)
    for key in (key for key in (*interventions, *held_addresses) if key not in replay.used_keys):
        description = "an intervention on" if key in interventions else "a `hold` of"
        raise Error(
            f"there is {description} `{format_address(key)}`, but no run has such a site; "
            "a vector is set or held only as a whole"
        )
    return result


def _sample_vectorized(
    program: Program,
    draws: Draws,
    draw_indices: NumpyArray,
    replay: PredictivePolicy,
    first_trace: Trace,
    rng: np.random.Generator,
) -> Simulation | None:
    """Sample all runs at once.

    Return None if the model has no expressions, or differs from reference execution at draw 0.
    """
    observed_names = {
        get_site_name(address) for address, visit in first_trace.entries.items() if visit.kind == "observed"
    }
    if any(
        visit.kind == "latent" and get_site_name(address) in observed_names
        for address, visit in first_trace.entries.items()
    ):
        return None
    try:
        run = BatchEvaluator(program, redraws=True)
        observed_names |= {
            site.name
            for site in run.sites
            if any(address_group.name in observed_names for address_group in run.addresses[site])
        }
        blocks, results = sample_predictive_batch(
            run, draws, draw_indices, replay, observed_names, int(rng.integers(2**62))
        )
    except CompilationError:
        return None

    def replay_draw(draw: int) -> PredictiveHandler:
        """Execute the program with every site set to its value in `draw`."""
        reference = PredictiveHandler(program, rng, {}, PredictivePolicy(get_draw_values(blocks, draw), set(), set()))
        reference.execute_program()
        return reference

    if not _matches_reference_execution(run, blocks, replay_draw(0)):
        return None

    def compute_return_values() -> list[Any]:
        try:
            return run.build_results(results, len(draw_indices))
        except CompilationError:
            return [replay_draw(draw).trace.value for draw in range(len(draw_indices))]

    return Simulation(blocks, len(draw_indices), compute_return_values)


def _matches_reference_execution(
    run: BatchEvaluator, blocks: Sequence[SiteDraws], reference: PredictiveHandler
) -> bool:
    """Whether the first draw of `blocks` has the sites, values and log density of `reference`."""
    reference_values = get_recorded_values(reference.trace, observed=True)
    batch_values = get_draw_values(blocks, 0)
    if reference.trace.zero_density_cause or reference_values.keys() != batch_values.keys():
        return False
    with np.errstate(all="ignore"):
        for address, distribution in reference.replaced_distributions.items():
            reference.trace.entries[address].dist = distribution
        reference.trace.log_density()
        expected = sum(reference.trace.entries[address].log_prob for address in reference.replaced_distributions)
        terms = [build_pointwise_log_prob(site) for site in run.sites_by_latent.values()]
    actual = sum(term.sum() for term in run.evaluate_at_draws(terms, Draws(blocks, 1)))
    return matches_reference(np.float64(actual), np.float64(expected)) and all(
        matches_reference(batch_values[site_address], reference_values[site_address])
        for site_address in reference_values
    )


def _find_downstream_addresses(program: Program, interventions: Collection[Address]) -> set[Address] | None:
    """Return the names and addresses downstream of `interventions`, or None if unanalyzed code may propagate them."""
    walk, _ = walk_with_result(program, resample_observations=True)
    if any(unknown.may_have_side_effects for unknown in walk.unknown):
        return None
    sites = UnrolledGraph(walk, unroll_plates=True, max_site_count=MAX_INSTANCE_SITE_COUNT).sites
    names = {get_site_name(key) for key in interventions}
    downstream: set[Address] = set()

    def is_changed(key: Address) -> bool:
        """A bare name stands for all of its addresses, in the graph as well as among the interventions."""
        return key in downstream or key in interventions or get_site_name(key) in interventions or key in names

    while True:
        previous_count = len(downstream)
        for site in sites:
            if site.kind == "latent" and site.key not in downstream and any(map(is_changed, site.reads | site.control)):
                downstream.add(site.key)
                names.add(site.name)
        if len(downstream) == previous_count:
            return downstream
