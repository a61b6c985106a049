"""Converts draws to ArviZ's tree of labeled arrays, and plots them with ArviZ."""

import contextlib
import importlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.draws import Draws
from ...runtime.errors import Error
from ...runtime.sites import format_address
from .coordinates import AxisLabels

PLOT_FUNCTION_NAMES = {"trace": "plot_trace_dist", "intervals": "plot_forest", "predictive": "plot_ppc_dist"}


def collect_arrays(draws: Draws) -> dict[str, NumpyArray]:
    """Return the numeric `draws` by name, or by address where a name's sites do not stack.

    Masked elements become NaN.
    """
    arrays = {}
    for name in draws:
        with contextlib.suppress(Error):
            if len({block.indices.shape[1] for block in draws.blocks[name]}) == 1:
                arrays[name] = draws[name]
                continue
        arrays |= {
            format_address(address): block.values[:, column]
            for block in draws.blocks[name]
            for column, address in enumerate(block.get_addresses())
        }
    return {
        name: np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else np.asarray(values)
        for name, values in arrays.items()
        if values.dtype.kind in "biuf"
    }


def escape_name(name: str) -> str:
    """Escape `name`: netCDF reads a slash as a group separator, and ArviZ reserves "chain" and "draw"."""
    return re.sub(r"[/\0]", "∕", name) + "_" * (name.rstrip("_") in ("chain", "draw", "", "."))


def build_dataset(arrays: Mapping[str, NumpyArray], axes: AxisLabels, chain_count: int | None) -> Any:
    """The first axis of `arrays` runs over the draws of `chain_count` chains.

    If that is None, they have no draw axis.
    """
    import xarray

    variables = {}
    coords = dict[str, Any]()
    for name, values in arrays.items():
        shape = values.shape[bool(chain_count) :]
        declared_dims = [*axes.names.get(name, ()), *[None] * len(shape)][: len(shape)]
        dims = []
        for axis_index, (dim, size) in enumerate(zip(declared_dims, shape, strict=True)):
            labels = axes.coords.get(dim or "", range(size))
            labels = labels if len(labels) >= size else range(size)
            # A name that is in use by an array, or by an axis of another length, cannot be reused.
            is_available = (
                dim
                and dim not in arrays
                and escape_name(dim) not in dims
                and len(coords.get(escape_name(dim), labels[:size])) == size
            )
            dims.append(escape_name(dim if dim and is_available else f"{name}_dim_{axis_index}"))
            while dims[-1] in arrays:
                dims[-1] += "_"
            coords[dims[-1]] = np.asarray(labels[:size])
        if chain_count:
            dims = ["chain", "draw", *dims]
            values = values.reshape(chain_count, len(values) // chain_count, *shape)
            coords |= {"chain": np.arange(chain_count), "draw": np.arange(values.shape[1])}
        variables[escape_name(name)] = dims, values
    return xarray.Dataset(variables, coords, {"inference_library": "sitegraph"})


def drop_missing_elements(
    arrays: Mapping[str, NumpyArray], axes: AxisLabels
) -> tuple[dict[str, NumpyArray], AxisLabels]:
    """Flatten each of `arrays` that has missing values and drop those, since NaN propagates in ArviZ's sums."""
    scored_masks = {name: ~np.isnan(values).all(axis=0) for name, values in arrays.items() if np.isnan(values).any()}
    names = {**axes.names, **{name: [f"{name}_entry"] for name in scored_masks}}
    coords = {
        **axes.coords,
        **{f"{name}_entry": np.flatnonzero(scored_mask).tolist() for name, scored_mask in scored_masks.items()},
    }
    return {
        name: terms[:, scored_masks[name]] if name in scored_masks else terms for name, terms in arrays.items()
    }, AxisLabels(names, coords)


def build_data_tree(groups: Mapping[str, Any]) -> Any:
    import xarray

    return xarray.DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})


def import_plotting_library(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Error("plots need more packages: run pip install '.[plot]' in a clone of sitegraph") from None


def plot_data_tree(tree: Any, kind: str, sites: Iterable[str] | None, options: Mapping[str, Any]) -> Any:
    arviz_plots = import_plotting_library("arviz_plots")
    names: Sequence[str] | None = None if sites is None else [escape_name(name) for name in sites]
    default_options: dict[str, Any] = {"combined": True} if kind == "intervals" else {}
    if "backend" not in options:
        default_options |= {"backend": "matplotlib", "figure_kwargs": {"layout": "constrained"}}
    return getattr(arviz_plots, PLOT_FUNCTION_NAMES[kind])(tree, var_names=names, **{**default_options, **options})
