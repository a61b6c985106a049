"""The names and labels of the sites' axes: from `dims=`, and from the inputs that index them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...analyzer.expressions.evaluator import evaluate_data, sort_axes
from ...analyzer.expressions.nodes import Data, Expr, Gather, Index, Latent, traverse_postorder
from ...analyzer.expressions.tensor import Tensor, UnsupportedError, get_dimension_axes
from ...analyzer.model_ir import ModelIR, SiteNode
from ...runtime.array_types import NumpyArray
from ...runtime.errors import Error
from ...runtime.model import Program
from ...runtime.sites import get_site_name
from ...runtime.trace import Trace
from ..rewrites.table_inlining import inline_tables

Coords = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class AxisLabels:
    names: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """For each site, the name of each axis of its stacked draws, after the draw axis."""
    coords: Coords = field(default_factory=dict)

    def get_labels(self, site: str, axis: int) -> Sequence[Any] | None:
        names = self.names.get(site, ())
        return self.coords.get(names[axis] or "") if axis < len(names) else None

    def to_labeled_key(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        """Convert `("alpha", 0)` to `("alpha", "Aitkin")`.

        A numeric label is prefixed by its axis name, unlike an index.
        """
        indices = list(key[1:])
        for axis, index in enumerate(indices if key[0] in self.names else ()):
            if isinstance(index, int) and 0 <= index < len(labels := self.get_labels(key[0], axis) or ()):
                label = labels[index]
                indices[axis] = (
                    label if isinstance(label, str) and not label.isdecimal() else f"{self.names[key[0]][axis]}={label}"
                )
        return key[0], *indices

    def to_indexed_key(self, key: Any) -> Any:
        """Invert `to_labeled_key`, for string labels."""
        if not isinstance(key, tuple) or not key or key[0] not in self.names:
            return key
        axis_labels = (self.get_labels(key[0], axis) or () for axis in range(len(key) - 1))
        pairs = zip(key[1:], axis_labels, strict=True)
        return key[0], *(
            labels.index(index) if isinstance(index, str) and index in labels else index for index, labels in pairs
        )


def validate_coords(coords: Any) -> Coords:
    """Validate `coords`, and convert the labels to built-in strings or numbers, so that they can be saved."""
    if not isinstance(coords, Mapping | None):
        raise Error(f"coords must map names to lists of labels, not be a {type(coords).__name__}")
    validated = {}
    for name, raw_labels in (coords or {}).items():
        if isinstance(raw_labels, str) or not hasattr(raw_labels, "__iter__"):
            raise Error(f"the coords of `{name}` must be a list of labels, not {raw_labels!r}")
        labels = [label.item() if isinstance(label, np.number | np.bool_) else label for label in raw_labels]
        is_numeric = all(isinstance(label, int | float) for label in labels)
        validated[str(name)] = labels if is_numeric else [str(label) for label in labels]
        if len(set(validated[str(name)])) < len(labels):
            raise Error(f"the coords of `{name}` repeat a label")
    return validated


def infer_axis_labels(trace: Trace, walk: ModelIR | None, program: Program, coords: Coords) -> AxisLabels:
    """Name the axes of each site.

    `dims` apply to the last axes, which for a site in a loop include its address indices.
    """
    names: dict[str, list[str | None]] = {}
    for address, visit in trace.entries.items():
        if (name := get_site_name(address)) not in names:
            axis_count = len(visit.shape) + (0 if isinstance(address, str) else len(address) - 1)
            dims = [visit.dims] if isinstance(visit.dims, str) else [str(dim) for dim in visit.dims or ()]
            names[name] = (
                [*[None] * (axis_count - len(dims)), *dims] if len(dims) <= axis_count else [None] * axis_count
            )
    inputs = {name: np.asarray(program.args[name], object) for name in coords if name in program.args}
    for site, axis, dim in _iter_indexed_axes(walk, inputs) if walk and inputs else ():
        if axis < len(names.get(site, ())):
            names[site][axis] = names[site][axis] or dim
    return AxisLabels({name: site_dims for name, site_dims in names.items() if any(site_dims)}, coords)


def check_axis_labels(trace: Trace, axes: AxisLabels, program: Program) -> None:
    """Raise an error for labels in `axes` that would be dropped or shifted. `trace` is any execution of `program`."""
    used_dims = {dim for site_dims in axes.names.values() for dim in site_dims}
    for name in (
        name
        for name in axes.coords
        if name not in used_dims and name not in program.args and not trace.zero_density_cause
    ):
        raise Error(f"coords has labels for `{name}`, which is neither an input nor among the dims of a site")
    for address, visit in trace.entries.items():
        indices = () if isinstance(address, str) else address[1:]
        for axis, size in enumerate([*(index + 1 if isinstance(index, int) else 0 for index in indices), *visit.shape]):
            if (labels := axes.get_labels(get_site_name(address), axis)) is not None and len(labels) < size:
                dim = axes.names[get_site_name(address)][axis]
                raise visit.build_error(
                    f"it reaches index {size - 1}, but `{dim}` has {len(labels)} labels, counted from 0"
                )


def _iter_indexed_axes(walk: ModelIR, inputs: Mapping[str, NumpyArray]) -> Iterator[tuple[str, int, str]]:
    """Yield (site, axis, input name) where that input indexes the axis.

    Elementwise deterministic sites inherit the name.
    """
    sites_by_latent = {site.latent_variable: site for site in walk.sites if site.latent_variable is not None}
    dims_by_axis: dict[tuple[Latent, int], str] = {}
    for site in walk.sites:
        for read, _ in (
            pair
            for expression in site.inputs
            for pair in _find_latent_reads(expression, _get_sized_axes(expression), sites_by_latent)
        ):
            for axis, index in enumerate(read.indices):
                if dim := next((name for name, codes in inputs.items() if _is_index_input(index, codes)), None):
                    dims_by_axis[read.array, axis] = dim  # type: ignore[index]
    for (latent, axis), dim in dims_by_axis.items():
        yield from (
            (sites_by_latent[latent].name, stacked_axis, dim)
            for stacked_axis in _iter_stacked_axes(sites_by_latent[latent], axis)
        )
    for site in walk.sites:
        if site.kind != "deterministic" or not isinstance(site.value, Tensor):
            continue
        for read, fresh_axes in _find_latent_reads(
            site.value.body, (*site.axes, *get_dimension_axes(site.value.shape)), sites_by_latent
        ):
            for axis, index in enumerate(read.indices):
                if (read.array, axis) in dims_by_axis and isinstance(index, Index) and index.detail in fresh_axes:
                    dim = dims_by_axis[read.array, axis]  # type: ignore[index]
                    yield from (
                        (site.name, stacked_axis, dim)
                        for stacked_axis in _iter_stacked_axes(site, fresh_axes.index(index.detail))
                    )


def _get_sized_axes(expression: Expr) -> Sequence[Any]:
    return () if any(axis.size is None for axis in expression.axes) else sort_axes(expression.axes)


def _find_latent_reads(
    body: Expr, axes: Sequence[Any], latents: Mapping[Latent, SiteNode]
) -> list[tuple[Gather, list[Any]]]:
    try:
        body, fresh_axes = inline_tables(body, axes, latents) if not body.is_opaque else (body, [])
    except UnsupportedError, RecursionError:
        return []
    return [
        (node, fresh_axes) for node in traverse_postorder([body]) if isinstance(node, Gather) and node.array in latents
    ]


def _is_index_input(index: Expr, codes: NumpyArray) -> bool:
    is_read = index.is_data and any(isinstance(node, Data) for node in traverse_postorder([index]))
    if not is_read or any(axis.size is None for axis in index.axes):
        return False
    values = evaluate_data(index, sorted(index.axes, key=lambda axis: axis.serial))
    return values.size == codes.size and np.array_equal(values.ravel(), codes.ravel())


def _iter_stacked_axes(site: SiteNode, axis: int) -> Iterator[int]:
    """Yield the index, in the stacked draws, of the loop or shape `axis` of `site`, if it appears unchanged."""
    address_indices = (site.key or ())[1:]
    if axis >= len(site.axes):
        yield len(address_indices) + axis - len(site.axes)
    else:
        yield from (
            stacked_axis
            for stacked_axis, index in enumerate(address_indices)
            if getattr(index, "body", None) is Index(site.axes[axis])
        )
