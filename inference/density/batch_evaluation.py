"""Evaluates a program's expressions at a batch of draws, instead of running reference execution for each draw."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...analyzer.addresses import AddressGroup, compute_addresses, get_active_iterations
from ...analyzer.expressions.evaluator import Evaluator
from ...analyzer.expressions.nodes import DTYPES, Axis, Expr, Latent, find_latents
from ...analyzer.expressions.tensor import Tensor, as_tensor, get_dimension_axes
from ...analyzer.model_ir import SiteNode
from ...analyzer.walker import walk_with_result
from ...runtime.array_types import NumpyArray, Operand
from ...runtime.draws import Draws, SiteDraws
from ...runtime.model import Program
from ...runtime.predictive_handler import describe_shape_mismatch
from ..base.compilability import check_integer_overflow, check_static_support, check_unsupported_constructs
from ..base.errors import CompilationError
from ..base.walks import count_site_elements
from ..compiler.passes.simplify import fold_constants
from ..parallel.thread_pool import ThreadPool
from ..rewrites.log_joint import ExpressionOverAxes, get_placeholder_value
from .draw_reconstruction import gather_batches, has_expression

_BATCH_ELEMENT_COUNT = 2**19
LatentValues = dict[Latent, NumpyArray]
"""The values of each latent, with the draws along the first axis."""


class DrawSource(NamedTuple):
    """The iterations `iterations` of a site, whose draws are in the `columns` of `block`."""

    iterations: NumpyArray
    block: SiteDraws
    columns: NumpyArray


class BatchEvaluator:
    """Evaluates the sites and result of `program`. Raises `CompilationError` where reference execution is needed."""

    def __init__(self, program: Program, *, redraws: bool = False) -> None:
        self.model_ir, self.result = walk_with_result(program, resample_observations=redraws)
        check_unsupported_constructs(self.model_ir)
        self.sites = [site for site in self.model_ir.sites if site.kind != "factor"]
        for site in self.sites:
            check_static_support(site)
            check_integer_overflow(site.value.body, *site.inputs, location=site.location)
            if not has_expression(site):
                raise CompilationError(f"`{site.name}` has no expression", site.location)
        check_integer_overflow(self.model_ir.result, location=self.model_ir.location)
        self.sites_by_latent = {site.latent_variable: site for site in self.sites if site.latent_variable is not None}

    @cached_property
    def addresses(self) -> dict[SiteNode, list[AddressGroup]]:
        return compute_addresses({site: get_active_iterations(site) for site in self.sites})

    def find_draw_sources(self, site: SiteNode, draws: Draws) -> Iterator[DrawSource]:
        assert isinstance(site.value, Tensor)
        for name, indices, rows in self.addresses[site]:
            for block in draws.blocks.get(name, ()):
                if block.indices.shape[1] != indices.shape[1]:
                    raise CompilationError(f"`{name}` has a different number of indices in the draws", site.location)
                if np.array_equal(block.indices, indices):
                    source = DrawSource(rows, block, np.arange(len(rows)))
                else:
                    columns_by_index = {tuple(index): column for column, index in enumerate(block.indices.tolist())}
                    columns = np.array([columns_by_index.get(tuple(index), -1) for index in indices.tolist()])
                    source = DrawSource(rows[columns >= 0], block, columns[columns >= 0])
                if len(source.iterations) and site.kind == "latent" and np.ma.is_masked(block.values):
                    raise CompilationError(f"`{name}` is absent from some draws", site.location)
                if len(source.iterations):
                    yield source

    def gather_latent_values(
        self, site: SiteNode, sources: Sequence[DrawSource], draw_indices: NumpyArray
    ) -> NumpyArray:
        """Return the latent of `site` at `draw_indices`, with a placeholder where `sources` have no value."""
        assert site.latent_variable is not None and isinstance(site.value, Tensor)
        shape = (len(draw_indices), int(np.prod([len(axis) for axis in site.axes])), *site.value.shape)
        values = np.full(shape, get_placeholder_value(site.latent_variable), DTYPES[site.latent_variable.kind])
        for rows, block, columns in sources:
            if block.values.shape[2:] != site.value.shape:
                raise site.location.build_error(
                    f"site `{block.name}`: {describe_shape_mismatch(block.values.shape[2:], site.value.shape)}"
                )
            values[:, rows] = np.ma.getdata(block.values)[draw_indices][:, columns]
        return values.reshape(len(draw_indices), *site.latent_variable.shape)

    def evaluate_at_draws(
        self, outputs: Sequence[ExpressionOverAxes], draws: Draws, use: Callable[..., list[NumpyArray]] | None = None
    ) -> list[NumpyArray]:
        """Evaluate `outputs` at each of `draws`, which must contain every latent that `outputs` depend on.

        If `use` is given, each batch is computed by `use(evaluator, latent_values, batch_size)` instead of by the
        evaluator.
        """
        sources = {}
        for latent in find_latents(*(body for body, _ in outputs)):
            site = self.sites_by_latent[latent]
            sources[site] = list(self.find_draw_sources(site, draws))
            # An observation has draws only in the iterations that have missing values.
            if sum(len(source.iterations) for source in sources[site]) < (
                len(get_active_iterations(site)) if site.kind == "latent" else 1
            ):
                raise CompilationError(f"`{site.name}` is absent from the draws", site.location)
        evaluate = build_batch_evaluator(outputs)

        def compute_batch(draw_indices: NumpyArray, _: int) -> list[NumpyArray]:
            latent_values = {
                site.latent_variable: self.gather_latent_values(site, site_sources, draw_indices)
                for site, site_sources in sources.items()
                if site.latent_variable
            }
            return (
                use(evaluate, latent_values, len(draw_indices)) if use else evaluate(latent_values, len(draw_indices))
            )

        return self.map_batches(compute_batch, np.arange(draws.count))

    def map_batches(
        self, compute_batch: Callable[[NumpyArray, int], list[NumpyArray]], draw_indices: NumpyArray
    ) -> list[NumpyArray]:
        """Concatenate the results of `compute_batch(batch, start)` over batches of `draw_indices`."""
        batch_size = int(np.clip(_BATCH_ELEMENT_COUNT // max([1, *map(count_site_elements, self.sites)]), 16, 2000))
        with ThreadPool(None) as thread_pool:
            return gather_batches(
                lambda start: compute_batch(draw_indices[start : start + batch_size], start),
                len(draw_indices),
                batch_size,
                thread_pool,
            )

    def build_site_draws(self, site: SiteNode, values: NumpyArray) -> list[SiteDraws]:
        """Split `values`, of shape (draw, *loop sizes, ...), into one `SiteDraws` for each address name of `site`."""
        values = values.reshape(len(values), int(np.prod([*map(len, site.axes)])), *values.shape[1 + len(site.axes) :])
        return [
            SiteDraws(name, indices, values if len(rows) == values.shape[1] else values[:, rows])
            for name, indices, rows in self.addresses[site]
        ]

    @cached_property
    def result_tensors(self) -> dict[Any, Tensor]:
        """The components of the result that have expressions, by key. The key of a single array is None."""
        result = self.result
        components = (
            result
            if isinstance(result, dict)
            else dict(enumerate(result))
            if isinstance(result, tuple)
            else {None: result}
        )
        return {key: component for key, component in components.items() if isinstance(component, Tensor)}

    def build_results(self, columns: Mapping[Any, NumpyArray], draw_count: int) -> list[Any]:
        """Return the program's result for each draw, from `columns`, the draws of `result_tensors`."""
        result = self.result
        components = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
        if any(component is ... for component in components):
            raise CompilationError("a component of the result has no expression", self.model_ir.location)
        rows = {key: column.tolist() if column.ndim == 1 else column for key, column in columns.items()}

        def get_component(key: Any, draw: int) -> Any:
            return rows[key][draw] if key in rows else None

        if isinstance(result, dict):
            return [{key: get_component(key, draw) for key in result} for draw in range(draw_count)]
        if isinstance(result, tuple):
            return [tuple(get_component(key, draw) for key in range(len(result))) for draw in range(draw_count)]
        return [get_component(None, draw) for draw in range(draw_count)]


def as_evaluator_output(value: Operand, loop_axes: Sequence[Axis] = ()) -> ExpressionOverAxes:
    tensor = as_tensor(value)
    return tensor.body, (*loop_axes, *get_dimension_axes(tensor.shape))


def build_batch_evaluator(outputs: Sequence[ExpressionOverAxes]) -> Callable[[LatentValues, int], list[NumpyArray]]:
    bodies: list[Expr] = fold_constants([body for body, _ in outputs])
    latents = find_latents(*bodies)
    evaluator = Evaluator([(body, axes) for body, (_, axes) in zip(bodies, outputs, strict=True)], latents)
    return lambda latent_values, draw_count: evaluator([latent_values[latent] for latent in latents], draw_count)
