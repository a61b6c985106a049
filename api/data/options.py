"""Gathers a model's inputs from the options `--data`, `--set`, `--levels` and `--decimal`."""

import argparse
import csv
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..runtime.errors import Error
from .categorical_encoding import ModelInputs, encode_categorical_inputs, is_integer_valued, is_text, normalize_label
from .cell_parsing import BOOLEAN_LITERALS, DECIMAL_MARKS, find_valid_decimal_marks, parse_number
from .fields import DataField, DataSource, normalize_name, suggest_name
from .readers import create_json_field, read_data

if TYPE_CHECKING:
    from ..analyzer.model_ir import ModelIR
    from ..analyzer.model_loader import DiscoveredModel


def add_data_options(command: argparse.ArgumentParser) -> None:
    add_argument = command.add_argument_group("data", "--data, --set and --levels may be repeated").add_argument
    add_argument(
        "--data", type=Path, action="append", default=[], metavar="FILE", help="the inputs, as JSON, CSV or .npz"
    )
    for option, value, description in (
        ("--set", "VALUE", "one input, overriding the files"),
        ("--levels", "A,B,...", "an input's labels, in the order of the codes 0, 1, ..."),
    ):
        add_argument(
            option, type=_parse_assignment, action="append", default=[], metavar=f"NAME={value}", help=description
        )
    add_argument("--decimal", choices=DECIMAL_MARKS, help="the decimal mark of the CSV files, where it is ambiguous")


def _parse_assignment(text: str) -> tuple[str, str]:
    name, _, value = map(str.strip, text.partition("="))
    if not (name and value):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value


def load_data_options(options: argparse.Namespace) -> DataOptions | None:
    if not (options.data or options.set or options.levels):
        return None
    return DataOptions(
        [read_data(path, DECIMAL_MARKS.get(options.decimal)) for path in options.data],
        {name: _parse_setting(name, text) for name, text in options.set},
        {name: _parse_levels(name, text) for name, text in options.levels},
    )


def _parse_setting(name: str, text: str) -> Any:
    """Parses `text` as JSON, or else as a number, a boolean or a bare string."""
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        if text[0] in '[{"' or (
            "," in text and all(find_valid_decimal_marks(item.strip()) for item in text.split(","))
        ):
            raise Error(f"--set {name}: cannot read {text!r}; write a number as 1.5 and a list as [1, 5]") from None
    return (
        parse_number(text, ".")
        if "." in find_valid_decimal_marks(text)
        else {**BOOLEAN_LITERALS, "none": None}.get(text.casefold(), text)
    )


def _parse_levels(name: str, text: str) -> list[str]:
    labels = [normalize_label(label) for label in next(csv.reader([normalize_label(text)], skipinitialspace=True))]
    if not all(labels) or len(set(labels)) < len(labels):
        raise Error(f"--levels {name}: a label is empty or repeated")
    return labels


@dataclass(frozen=True)
class DataOptions:
    files: Sequence[DataSource] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def get_static_inputs(self, model: DiscoveredModel, is_only: bool = False) -> dict[str, Any]:
        """The inputs of a `model` that is analyzed and not run. Unless `is_only`, required inputs may be absent."""
        return self.build_inputs(
            model.parameters, model.required_parameters if is_only else None, model.walk_model
        ).values

    def build_inputs(
        self, names: Collection[str], required: Collection[str] | None, walk: Callable[[], ModelIR]
    ) -> ModelInputs:
        """`walk` analyzes the model with unknown inputs. If `required` is None, the data may be for other models."""
        values, fields = self.collect_values(names, required)
        if any(name in self.levels or is_text(value) or is_integer_valued(value) for name, value in values.items()):
            return encode_categorical_inputs(values, fields, self.levels, walk())
        return ModelInputs(values, {})

    def collect_values(
        self, names: Collection[str], required: Collection[str] | None
    ) -> tuple[dict[str, Any], dict[str, DataField]]:
        """The value of each of `names`, with text not yet encoded, and the field that it came from."""
        for option, assignments in (
            (("--set", self.settings), ("--levels", self.levels)) if required is not None else ()
        ):
            for name in (name for name in assignments if name not in names):
                raise Error(f"{option} {name}: the model has no such input; {suggest_name(name, names)}")
        files = [source(names) for source in self.files]
        values = {}
        fields = {}
        for name in names:
            if name in self.settings:
                matches = [create_json_field("--set", name, self.settings[name])]
            else:
                matches = [candidate for file in files for candidate in _find_matching_fields(name, names, file)]
            if matches:
                fields[name], values[name] = (
                    matches[0],
                    _read_consistent_value(name, matches, self.levels.get(name, ())),
                )
            elif name in (required or ()):
                raise _build_missing_input_error(name, names, [candidate for file in files for candidate in file])
        return values, fields


def _find_matching_fields(name: str, names: Collection[str], fields: Sequence[DataField]) -> list[DataField]:
    """The `fields` whose key is `name`; or if there are none, those that match it after normalization."""
    matches = [candidate for candidate in fields if candidate.key == name] or [
        candidate
        for candidate in fields
        if candidate.key not in names and normalize_name(candidate.key) == normalize_name(name)
    ]
    colliding_names = [other for other in names if normalize_name(other) == normalize_name(name)]
    if matches and matches[0].key != name and len(colliding_names) > 1:  # as for the inputs `n` and `N`
        matches = [candidate for candidate in matches if candidate.key.strip() == name]
    for other in (candidate for candidate in matches if candidate.key != matches[0].key):
        raise Error(f"{other.origin}: both `{matches[0].key}` and `{other.key}` could be the input `{name}`")
    return matches


def _read_consistent_value(name: str, matches: Sequence[DataField], levels: Collection[str]) -> Any:
    first, *others = matches
    value = first.read(levels)
    for other in others:
        if not _is_equal(value, other.read(levels)):
            origins = f"in {first.origin}" + (f" and in {other.origin}" if other.origin != first.origin else "")
            raise Error(f"the input `{name}` appears twice {origins}, with different values; rename or remove one")
    return value


def _is_equal(left: Any, right: Any) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_is_equal(left[key], right[key]) for key in left)
    if isinstance(left, list) or isinstance(right, list):  # ragged
        return type(left) is type(right) and len(left) == len(right) and all(map(_is_equal, left, right, strict=False))
    left = np.asarray(left)
    right = np.asarray(right)
    return np.array_equal(left, right, equal_nan=left.dtype.kind == right.dtype.kind == "f")


def _build_missing_input_error(name: str, names: Collection[str], fields: Sequence[DataField]) -> Error:
    if not fields:
        return Error(f"the model needs the input `{name}`: give --data FILE or --set {name}=VALUE")
    files = ", ".join(dict.fromkeys(candidate.origin for candidate in fields))
    other_input_names = set(map(normalize_name, names)) - {normalize_name(name)}
    keys = dict.fromkeys(candidate.key for candidate in fields)
    unused_keys = [key for key in keys if normalize_name(key) not in other_input_names]
    hint = suggest_name(name, unused_keys) if unused_keys else f"give it in another file, or as --set {name}=VALUE"
    return Error(f"{files}: no key or column has the model's input `{name}`; {hint}")
