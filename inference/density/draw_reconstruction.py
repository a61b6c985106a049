"""Reconstructs the draws of the model's sites, by address, from a sampler's points.

The eliminated latents are sampled here from their conditionals. Each batch of points has its own generator, so a site's
draws do not depend on when they are computed, and those of a large site can be computed lazily.
"""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial

import numpy as np

from ...analyzer.addresses import compute_addresses, get_active_iterations, has_known_address
from ...analyzer.expressions.evaluator import Evaluator, evaluate_data
from ...analyzer.expressions.nodes import find_latents
from ...analyzer.expressions.tensor import Tensor, get_dimension_axes
from ...analyzer.model_ir import SiteNode
from ...runtime.array_types import NumpyArray
from ...runtime.draws import LazySiteDraws, SiteDraws, get_draw_values, merge_exclusive_draws, stack_draws
from ...runtime.execution import SubstituteHandler, get_recorded_values
from ...runtime.model import Program
from ...runtime.resource_limits import check_result_size
from ...runtime.sites import Address
from ..base.walks import count_site_elements
from ..compiler.passes.simplify import fold_constants
from ..parallel.thread_pool import ThreadPool
from .density import Density

_MAX_EAGER_ELEMENT_COUNT = 2 * 10**6
"""With more elements in the draws of all eliminated sites, those draws are computed lazily."""
_MAX_GROUPED_ELEMENT_COUNT = 10**7
"""A lazy site of at most this many elements is computed together with all other such sites."""
_MAX_EAGER_LABEL_COUNT = 10**5
"""Labels are slow to sample and rarely requested. Unlike Gaussian block draws, they cannot invalidate a plan."""
_BATCH_ELEMENT_COUNT = 2**18
_MAX_BATCH_SIZE = 2000


class DrawReconstructor:
    def __init__(self, density: Density) -> None:
        self.density = density
        self.sites = [site for site in density.recorded_sites if has_expression(site)]
        self.is_complete = len(self.sites) == len(density.recorded_sites)
        """False if a `deterministic` site requires reference execution for each draw."""
        serials = {site.serial for site in self.sites}
        # Unnamed sites on one line share a counter, whatever their kinds.
        unnamed_sites = [
            site
            for site in density.joint.walk.sites
            if site.key is None and site.serial not in serials and has_known_address(site)
        ]
        iterations = {site: _find_recorded_iterations(site) for site in self.sites} | {
            site: get_active_iterations(site) for site in unnamed_sites
        }
        self._addresses = compute_addresses(iterations)
        self._latents = list(density.latent_variables)
        self._samplers = []
        for sampler in density.conditional_samplers:
            self._samplers.append((Evaluator(sampler.inputs, self._latents), sampler.draw))
            self._latents += sampler.latents
        self.truncation_checks = [
            (Evaluator(sampler.inputs, density.latent_variables), sampler.exceeds_truncation)
            for sampler in density.conditional_samplers
            if sampler.exceeds_truncation
        ]
        self._eliminated_sites = find_eliminated_sites(density)
        self._evaluators: dict[tuple[SiteNode, ...], Evaluator] = {}

    @cached_property
    def _log_jacobian(self) -> Evaluator:
        return Evaluator([(fold_constants([self.density.log_jacobian])[0], ())], self.density.latent_variables)

    def compute_log_jacobian(self, point: NumpyArray) -> float:
        return float(self._log_jacobian(self.density.split_points(point[None]))[0][0])

    def compute_log_conditional(self, point: NumpyArray) -> float:
        """Return the conditional log density of the eliminated latents' values in `reconstruct_values(point)`."""
        values, log_prob = self._draw_eliminated_latents(point[None], _create_rng(0, 0))
        if self.density.joint.hoisted_guards:
            log_prob -= Evaluator([(self.density.inactive_log_prior, ())], self._latents)(values)[0][0]
        return float(log_prob)

    def _draw_eliminated_latents(self, points: NumpyArray, rng: np.random.Generator) -> tuple[list[NumpyArray], float]:
        values = self.density.split_points(points)
        log_prob = 0.0
        for evaluate_inputs, draw in self._samplers:
            draws, sampler_log_prob = draw(evaluate_inputs(values, len(points)), len(points), rng)
            values = [*values, *draws]
            log_prob = log_prob + sampler_log_prob
        return values, log_prob

    def has_truncated_mass(self, points: NumpyArray) -> bool:
        """Whether a count has mass at the end of its truncated support, at one of `points`.

        Truncated counts are eliminated last, so their inputs depend on no eliminated latent.
        """
        return any(
            is_truncated(inputs(self.density.split_points(points), len(points)))
            for inputs, is_truncated in self.truncation_checks
        )

    def iter_addresses(self, site: SiteNode) -> Iterator[tuple[Address, int]]:
        """Yield each address of `site`, with the flat index of its iteration."""
        for group in self._addresses[site]:
            yield from zip(group.list_addresses(), group.iterations.tolist(), strict=True)

    def build_empty_draws(self) -> list[SiteDraws]:
        """Return the result of `reconstruct_draws` without values. It may differ if some latents are in branches."""
        return [SiteDraws(name, indices, None) for site in self.sites for name, indices, _ in self._addresses[site]]

    def compute_sampled_values(self, points: NumpyArray, thread_pool: ThreadPool) -> dict[SiteNode, NumpyArray]:
        """Return the values at `points` of the latents that were not eliminated."""
        return self.compute_site_values(
            [site for site in self.sites if site.latent_variable in self.density.joint.remaining_latents],
            points,
            0,
            thread_pool,
        )

    def reconstruct_draws(
        self,
        points: NumpyArray,
        thread_pool: ThreadPool,
        seed: int = 0,
        known: Mapping[SiteNode, NumpyArray] | None = None,
    ) -> list[SiteDraws]:
        """Return the draws of all sites. `seed` seeds the eliminated latents; `known` is `compute_sampled_values` of
        `points`.
        """

        def compute_values(sites: Sequence[SiteNode]) -> dict[SiteNode, NumpyArray]:
            available = {site: values for site, values in (known or {}).items() if site not in self._eliminated_sites}
            pending_sites = [site for site in sites if site not in available]
            return available | (
                self.compute_site_values(pending_sites, points, seed, thread_pool) if pending_sites else {}
            )

        eliminated_sites = [site for site in self.sites if site in self._eliminated_sites]
        # Sites in branches may share addresses, which can be resolved only from their values.
        are_labels = all(latent.kind == "int" for latent in self._latents[len(self.density.latent_variables) :])
        max_eager_count = _MAX_EAGER_LABEL_COUNT if are_labels else _MAX_EAGER_ELEMENT_COUNT
        if (
            len(points) == 1
            or self.density.joint.hoisted_guards
            or len(points) * sum(map(count_site_elements, eliminated_sites)) <= max_eager_count
        ):
            return merge_exclusive_draws(self.as_site_draws(self.sites, compute_values(self.sites)))

        @cache
        def compute_lazily(sites: tuple[SiteNode, ...]) -> dict[SiteNode, NumpyArray]:
            check_draw_memory(len(points), sites)
            with ThreadPool(None) as lazy_pool:
                return self.compute_site_values(sites, points, seed, lazy_pool)

        if not are_labels:  # raise any sampling error now, while a fallback plan is still possible
            self._draw_eliminated_latents(
                points[:: max(len(points) // min(self._batch_size, 50), 1)], np.random.default_rng(seed)
            )
        small_sites = tuple(
            site for site in eliminated_sites if len(points) * count_site_elements(site) <= _MAX_GROUPED_ELEMENT_COUNT
        )
        eager_values = compute_values([site for site in self.sites if site not in self._eliminated_sites])
        blocks: list[SiteDraws] = []
        for site in self.sites:
            if site in eager_values:
                blocks += self.as_site_draws([site], eager_values)
            else:
                group = small_sites if site in small_sites else (site,)
                values = partial(
                    lambda site, group, iterations: _select_iterations(compute_lazily(group)[site], iterations),
                    site,
                    group,
                )
                blocks += [
                    LazySiteDraws(name, indices, partial(values, iterations))
                    for name, indices, iterations in self._addresses[site]
                ]
        return blocks

    def as_site_draws(self, sites: Sequence[SiteNode], values: Mapping[SiteNode, NumpyArray]) -> list[SiteDraws]:
        return [
            SiteDraws(name, indices, _select_iterations(values[site], iterations))
            for site in sites
            for name, indices, iterations in self._addresses[site]
        ]

    def compute_site_values(
        self, sites: Sequence[SiteNode], points: NumpyArray, seed: int, thread_pool: ThreadPool
    ) -> dict[SiteNode, NumpyArray]:
        """Return the values of each of `sites` at `points`, with the shape (draw, iteration, *site shape)."""
        needs_eliminated = not self._eliminated_sites.isdisjoint(sites)
        if (key := tuple(sites)) not in self._evaluators:
            outputs = [(site.value.body, (*site.axes, *get_dimension_axes(site.value.shape))) for site in sites]  # type: ignore[union-attr]
            outputs += [(site.guard, site.axes) for site in sites if site.guard.depends_on_latent]
            outputs = [
                (body, axes)
                for body, (_, axes) in zip(fold_constants([body for body, _ in outputs]), outputs, strict=True)
            ]
            self._evaluators[key] = Evaluator(
                outputs, self._latents if needs_eliminated else self.density.latent_variables
            )
        evaluator = self._evaluators[key]
        batch_size = self._batch_size if needs_eliminated else evaluator.batch_size

        def compute_batch(start: int) -> list[NumpyArray]:
            batch = points[start : start + batch_size]
            rng = _create_rng(seed, start)
            return evaluator(
                self._draw_eliminated_latents(batch, rng)[0] if needs_eliminated else self.density.split_points(batch),
                len(batch),
            )

        columns = gather_batches(compute_batch, len(points), batch_size, thread_pool)
        guards = iter(columns[len(sites) :])
        site_values = {}
        for site, column in zip(sites, columns, strict=False):
            shape = column.shape[1 + len(site.axes) :]
            values = column.reshape(len(points), math.prod(map(len, site.axes)), *shape)
            if site.guard.depends_on_latent:
                is_inactive = ~next(guards).reshape(*values.shape[:2], *[1] * len(shape))
                values = np.ma.array(values, mask=np.broadcast_to(is_inactive, values.shape).copy())
            elif site.missing_mask is not None and shape:
                is_observed = ~evaluate_data(site.missing_mask.body, (*site.axes, *get_dimension_axes(shape))).reshape(
                    values.shape[1:]
                )
                values = np.ma.array(values, mask=np.broadcast_to(is_observed, values.shape).copy())
            site_values[site] = values
        return site_values

    @cached_property
    def _batch_size(self) -> int:
        """The batch size determines the random streams, so it must not depend on the requested sites."""
        largest = max(*(inputs.max_array_size for inputs, _ in self._samplers), *map(count_site_elements, self.sites))
        return int(np.clip(_BATCH_ELEMENT_COUNT // largest, 4 if largest < 2**20 else 1, _MAX_BATCH_SIZE))

    def reconstruct_values(self, point: NumpyArray, thread_pool: ThreadPool) -> dict[Address, NumpyArray]:
        return get_draw_values(self.reconstruct_draws(point[None], thread_pool), 0)


def replay_deterministic_sites(
    program: Program, blocks: Sequence[SiteDraws], draw_count: int, thread_pool: ThreadPool
) -> list[SiteDraws]:
    """Add the `deterministic` sites that have no expression to `blocks`, by reference execution of each draw."""
    thread_pool.start_stage("computing deterministic sites", draw_count)
    draws = []
    for draw in range(draw_count):
        draws.append(get_recorded_values(SubstituteHandler(program, get_draw_values(blocks, draw)).execute_program()))
        thread_pool.progress.add_steps()
    return stack_draws(draws)


def gather_batches(
    compute_batch: Callable[[int], list[NumpyArray]], point_count: int, batch_size: int, thread_pool: ThreadPool
) -> list[NumpyArray]:
    """Write the results of `compute_batch(start)` into arrays of `point_count` rows, without a second copy."""
    columns: list[NumpyArray] = []
    lock = threading.Lock()

    def write_batch(start: int) -> None:
        arrays = compute_batch(start)
        with lock:
            columns.extend(np.empty((point_count, *array.shape[1:]), array.dtype) for array in arrays[len(columns) :])
        for column, array in zip(columns, arrays, strict=True):
            column[start : start + batch_size] = array

    thread_pool.map(write_batch, range(0, point_count, batch_size))
    return columns


def _create_rng(*seeds: int) -> np.random.Generator:
    """SFC64 is the fastest generator of normal variates, which dominate the cost of conditional sampling."""
    return np.random.Generator(np.random.SFC64(seeds))


def _select_iterations(values: NumpyArray, iterations: NumpyArray) -> NumpyArray:
    return values if len(iterations) == values.shape[1] else values[:, iterations]


def find_eliminated_sites(density: Density) -> set[SiteNode]:
    """Return the recorded sites that are, or depend on, eliminated latents."""
    latents = {latent for sampler in density.conditional_samplers for latent in sampler.latents}
    return {
        site
        for site in density.recorded_sites
        if latents and not latents.isdisjoint(find_latents(site.value.body, site.guard))
    }


def check_draw_memory(draw_count: int, sites: Sequence[SiteNode]) -> None:
    sizes = {
        site: count_site_elements(site)
        for site in sites
        if isinstance(site.value, Tensor) and count_site_elements(site) < math.inf
    }
    check_result_size(draw_count, sum(sizes.values()), max(sizes, key=sizes.__getitem__).name if sizes else None)


def has_expression(site: SiteNode) -> bool:
    expressions = (site.value.body, site.guard)
    return (
        isinstance(site.value, Tensor)
        and not any(expression.is_opaque for expression in expressions)
        and has_known_address(site)
    )


def _find_recorded_iterations(site: SiteNode) -> NumpyArray:
    """Return the iterations of `site` that have draws: for an observation, those with missing values."""
    iterations = get_active_iterations(site)
    if site.missing_mask is None:
        return iterations
    missing_mask = evaluate_data(site.missing_mask.body, (*site.axes, *get_dimension_axes(site.missing_mask.shape)))
    has_missing: NumpyArray = np.ravel(missing_mask.any(axis=tuple(range(len(site.axes), missing_mask.ndim))))
    return iterations.compress(has_missing[iterations])
