"""The saved format of a posterior: ArviZ's netCDF layout, plus the data needed to restore every draw exactly.

Version 1. The root attribute `sitegraph_format` is the version, and `sitegraph` is JSON that lists the blocks and holds
all metadata. A block that equals its array in the group `posterior` is read from there. Any other, such as a masked or
a weighted one, is stored in the group `sitegraph`, as `values_N` and `mask_N`.

Version 2 adds Python objects to that group, as the JSON bytes of `json_codec.py`: `objects_N` for a block that contains
any, and `objects` for the rest.
"""

import ast
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.draws import Draws, SiteDraws, build_index_table
from ...runtime.errors import Error
from ..base.atomic_write import write_atomically
from .arviz_export import escape_name
from .json_codec import ObjectEncoder, decode_objects

FORMAT_VERSION = 2


class SavedPosterior(NamedTuple):
    blocks: list[SiteDraws]
    arrays: Mapping[str, NumpyArray]
    """The posterior's other arrays, such as its weights."""
    metadata: dict[str, Any]
    groups: Mapping[str, Any]
    """The ArviZ groups that cannot be recomputed without the program."""
    objects: Mapping[str, Any]


def write_posterior(
    path: str | os.PathLike[str],
    tree: Any,
    draws: Draws,
    arrays: Mapping[str, NumpyArray | None],
    metadata: Any,
    objects: Any,
) -> None:
    """Write a posterior to `path`, replacing an existing file atomically. `tree` has the groups for ArviZ."""
    import xarray

    stored_arrays = {name: values for name, values in arrays.items() if values is not None}
    block_entries = []
    encoder = ObjectEncoder()
    stored_arrays["objects"] = encoder(objects)
    exported_arrays = tree["posterior"].data_vars if "posterior" in tree and "log_weights" not in stored_arrays else {}
    for block_index, block in enumerate(block for blocks in draws.blocks.values() for block in blocks):
        entry: dict[str, Any] = {"name": block.name, "shape": block.values.shape}
        if extent := _find_grid_extent(block, exported_arrays) if len(draws.blocks[block.name]) == 1 else None:
            block_entries.append({**entry, "grid": extent[1:]})
            continue
        if block.values.dtype.kind not in "biufUO":
            raise Error(f"cannot save `{block.name}`, whose values are neither real numbers nor strings")
        block_entries.append({**entry, "indices": _format_indices(block), "dtype": block.values.dtype.str})
        if (values := np.ma.getdata(block.values)).dtype == object:
            stored_arrays[f"objects_{block_index}"] = encoder(values)
        else:
            stored_arrays[f"values_{block_index}"] = values
        stored_arrays |= {f"mask_{block_index}": block.values.mask} if np.ma.is_masked(block.values) else {}
    tree["sitegraph"] = xarray.Dataset(
        {name: (f"{name}_entry", np.ravel(values)) for name, values in stored_arrays.items()}
    )
    tree.attrs = {"sitegraph_format": FORMAT_VERSION, "sitegraph": json.dumps({"blocks": block_entries, **metadata})}
    path = Path(path)
    try:
        with write_atomically(path) as file:
            tree.to_netcdf(file, engine="h5netcdf")
    except (OSError, ValueError, RuntimeError) as error:
        raise Error(f"cannot save to {path}: {getattr(error, 'strerror', None) or error}") from None
    if encoder.lossy_type_names:
        type_names = ", ".join(sorted(encoder.lossy_type_names))
        warnings.warn(
            f"{path} has only the repr of the objects of type {type_names}; pickling keeps them", stacklevel=3
        )


def _find_grid_extent(block: SiteDraws, exported_arrays: Mapping[str, Any]) -> list[int] | None:
    """Return [1, *extent] if the indices of `block` form a full grid and its exported array equals it."""
    if escape_name(block.name) != block.name or block.name not in exported_arrays or block.indices.dtype == object:
        return None
    extent = (block.indices.max(axis=0) + 1).tolist()
    is_exported = block.values.dtype != object and np.array_equal(
        exported_arrays[block.name].to_numpy().ravel(), block.values.ravel()
    )
    if np.ma.is_masked(block.values) or not block.values.size or not is_exported:
        return None
    return [1, *extent] if np.array_equal(block.indices, _build_grid_indices(extent)) else None


def _build_grid_indices(extent: list[int]) -> NumpyArray:
    return np.indices(extent).reshape(len(extent), -1).T if extent else np.zeros((1, 0), np.int64)


def _format_indices(block: SiteDraws) -> str:
    rows = [
        tuple(index.item() if isinstance(index, np.generic) else index for index in row)
        for row in block.indices.tolist()
    ]
    try:
        if ast.literal_eval(text := repr(rows)) == rows:
            return text
    except ValueError, SyntaxError:
        pass
    raise Error(f"cannot save `{block.name}`, whose address has an index that is neither a number nor a string")


def read_posterior(path: str | os.PathLike[str]) -> SavedPosterior:
    import xarray

    try:
        with Path(path).open("rb") as file, xarray.open_datatree(file, engine="h5netcdf") as tree:
            if (version := tree.attrs.get("sitegraph_format")) is None:
                raise Error(f"{path} is a netCDF file, but not a posterior that sitegraph saved")
            if version not in range(1, FORMAT_VERSION + 1):
                raise Error(
                    f"{path} has format version {version}, and this sitegraph reads up to {FORMAT_VERSION}; upgrade it"
                )
            metadata = json.loads(tree.attrs["sitegraph"])
            arrays = {str(name): array.to_numpy() for name, array in tree["sitegraph"].data_vars.items()}
            blocks = [
                _read_block(entry, block_index, tree, arrays) for block_index, entry in enumerate(metadata["blocks"])
            ]
            objects = decode_objects(arrays["objects"]) if "objects" in arrays else {}
            groups = {
                name: tree[name].to_dataset().load() for name in ("observed_data", "log_likelihood") if name in tree
            }
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except Error:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the reader
        raise Error(f"{path} is not a saved posterior, or is truncated or corrupt ({error})") from None
    return SavedPosterior(blocks, arrays, metadata, groups, objects)


def _read_block(entry: Mapping[str, Any], block_index: int, tree: Any, arrays: Mapping[str, NumpyArray]) -> SiteDraws:
    name = entry["name"]
    shape = entry["shape"]
    if "grid" in entry:
        return SiteDraws(
            name, _build_grid_indices(entry["grid"]), tree["posterior"].data_vars[name].to_numpy().reshape(shape)
        )
    if (encoded_objects := arrays.get(f"objects_{block_index}")) is not None:
        values = decode_objects(encoded_objects)
    else:
        values = arrays[f"values_{block_index}"].astype(entry["dtype"]).reshape(shape)
    if (mask := arrays.get(f"mask_{block_index}")) is not None:
        values = np.ma.array(values, mask=mask.reshape(shape))
    return SiteDraws(name, build_index_table(ast.literal_eval(entry["indices"])), values)
