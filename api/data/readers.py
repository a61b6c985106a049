"""Opens a data file, and reads JSON and .npz."""

import io
import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.errors import Error
from .csv_reader import read_table
from .fields import DataField, DataSource

_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".feather", ".npy", ".pkl", ".rds", ".nc", ".gz", ".zip")


def read_data(path: Path, decimal: str | None = None) -> DataSource:
    """The result can be pickled, since `lint` sends it to other processes."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise Error(f"{path}: a {suffix} file cannot be read; save the data as CSV, JSON or .npz")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Error(f"{path}: cannot read the file: {error.strerror}") from None
    if suffix == ".npz":
        return partial(_list_archive_fields, str(path), content, _open_archive(str(path), content).files)
    looks_like_json = content.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"["))
    if suffix == ".json" or (looks_like_json and suffix not in (".csv", ".tsv")):
        return partial(_list_json_fields, str(path), _parse_json_object(str(path), content))
    return read_table(str(path), content, decimal).list_fields


def _parse_json_object(file: str, content: bytes) -> dict[str, Any]:
    try:
        document = json.loads(content, object_pairs_hook=partial(_build_unique_dict, file))
    except json.JSONDecodeError as error:
        raise Error(f"{file}:{error.lineno}:{error.colno}: this is not JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise Error(f"{file}: byte {error.start} is not {error.encoding.upper()}; save the JSON as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{file}: this is not JSON that can be read: {error}") from None
    if isinstance(document, list) and document and all(isinstance(row, dict) for row in document):
        document = {key: [row.get(key) for row in document] for key in {key: None for row in document for key in row}}
    if not isinstance(document, dict):
        raise Error(f"{file}: the data must be an object with a key for each input, or a list of such objects")
    return document


def _build_unique_dict(file: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise Error(f"{file}: the key `{key}` appears twice, with different values")
    return result


def _list_json_fields(file: str, content: dict[str, Any], names: Collection[str]) -> list[DataField]:
    return [create_json_field(file, key, value) for key, value in content.items()]


def create_json_field(origin: str, key: str, value: Any) -> DataField:
    """A field for the JSON `value`, in which lists become arrays and null is missing."""

    def read_value(levels: Collection[str]) -> Any:
        try:
            return _convert_json_value(value, f"{origin}: `{key}`")
        except RecursionError, RuntimeError, ValueError:  # numpy has a limit on dimensions
            raise Error(f"{origin}: `{key}` is nested too deeply") from None

    return DataField(origin, key, read_value)


def _convert_json_value(value: Any, location: str) -> Any:
    if isinstance(value, dict):
        return {key: _convert_json_value(item, f"{location}[{key!r}]") for key, item in value.items()}
    if not isinstance(value, list):
        return value
    cells = np.array(value, dtype=object)
    if any(isinstance(cell, list | dict) for cell in cells.flat):  # ragged, or records
        return [_convert_json_value(item, f"{location}[{index}]") for index, item in enumerate(value)]
    texts = [cell for cell in cells.flat if isinstance(cell, str)]
    if texts and any(isinstance(cell, int | float) for cell in cells.flat):
        raise Error(
            f"{location} mixes numbers with the text {texts[0]!r}; write numbers without quotes, and null if missing"
        )
    if texts and any(cell is None for cell in cells.flat):
        return cells
    array = np.array(value)
    try:
        return array.astype(float) if array.dtype == object else array  # nulls, or integers beyond 64 bits
    except OverflowError:
        raise Error(f"{location} has a number too large to compute with") from None


def _open_archive(file: str, content: bytes) -> np.lib.npyio.NpzFile:
    try:
        return np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # zipfile has no common exception class for corrupt files
        raise Error(f"{file}: this is not a complete .npz file, as numpy.savez writes it: {error}") from None


def _list_archive_fields(file: str, content: bytes, keys: list[str], names: Collection[str]) -> list[DataField]:
    return [DataField(file, key, partial(_read_archive_array, file, content, key)) for key in keys]


def _read_archive_array(file: str, content: bytes, key: str, levels: Collection[str]) -> Any:
    try:
        array = _open_archive(file, content)[key]
        if array.dtype.kind == "S":
            array = np.strings.decode(array, "utf-8")
    except Exception as error:  # zlib and numpy have no common exception class for corrupt data
        if "allow_pickle" in str(error):
            raise Error(
                f"{file}: `{key}` holds Python objects, which are never unpickled; "
                "save it with .astype(float), or .astype(str) if it is text"
            ) from None
        raise Error(f"{file}: `{key}` is not an array that can be read: {error}") from None
    # As wide as JSON's numbers, so that `codes.max() + 1` cannot wrap around.
    if array.dtype.kind in "iuf":
        fits_int64 = array.dtype.kind != "f" and array.max(initial=0) <= np.iinfo(np.int64).max
        array = array.astype(np.int64 if fits_int64 else np.float64)
    return array if array.ndim else array.item()
