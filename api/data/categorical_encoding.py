"""Encodes text inputs as integer codes, if the model needs codes and their order is unambiguous."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..console import print_warning
from ..runtime.errors import Error
from .fields import DataField, normalize_name, suggest_name

if TYPE_CHECKING:
    from ..analyzer.model_ir import ModelIR, SiteNode
    from .input_usage import InputUsage

_BINARY_LABEL_PAIRS = (("no", "yes"), ("n", "y"), ("false", "true"))
_MAX_LISTED_LABEL_COUNT = 8


@dataclass(frozen=True)
class ModelInputs:
    values: dict[str, Any]
    labels: dict[str, list[str]]
    """For each input that is encoded as an index, the label of each code."""


def normalize_label(label: str) -> str:
    """`label` in Unicode NFC form, with its whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFC", label).split())


def is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "U" or (value.dtype == object and any(isinstance(cell, str) for cell in value.flat))
    return isinstance(value, str)


def is_integer_valued(value: Any) -> bool:
    """Whether `value` is a float array of integers, such as [1.0, 2.0], which can serve as an index."""
    if not (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        return False
    return bool(np.all((value == np.rint(value)) & (np.abs(value) < 2**53)))


@dataclass(frozen=True)
class _Column:
    name: str
    field: DataField
    shape: tuple[int, ...]
    cells: list[str | None]
    uses: InputUsage

    @property
    def labels(self) -> list[str]:
        return sorted({cell for cell in self.cells if cell is not None})

    def build_error(self, site: SiteNode, use: str) -> Error:
        if not self.labels:
            return Error(f"{self.field} has no values, but the site `{site.name}` ({site.location}) {use}")
        label_list = _format_labels(self.labels, ",")
        hint = f"list them in the order of 0, 1, … as in --levels {self.name}={label_list}"
        return Error(
            f"{self.field} is text, such as {self.labels[0]!r}, but the site `{site.name}` ({site.location}) {use}; "
            f"write numbers, or if these are labels, {hint}"
        )

    def encode_labels(self, levels: Sequence[str]) -> Any:
        codes: dict[str | None, float] = {label: code for code, label in enumerate(levels)}
        if not self.uses.index_site:
            codes[None] = np.nan
        for index, cell in enumerate(self.cells):
            if cell is None and cell not in codes:
                hint = "fill it in or delete the row; a group that is really called NA can be listed with --levels"
                raise Error(
                    f"{self.field.format_position(index)} is missing, but the model uses it as an index; {hint}"
                )
            if cell not in codes:
                location = self.field.format_position(index) if self.shape else self.field
                raise Error(
                    f"{location} has {cell!r}, which is not one of its levels; {suggest_name(str(cell), levels)}"
                )
        array = np.array([codes[cell] for cell in self.cells]).reshape(self.shape)
        return array if self.shape else array.item()


def encode_categorical_inputs(
    values: Mapping[str, Any], fields: Mapping[str, DataField], levels: Mapping[str, Sequence[str]], walk: ModelIR
) -> ModelInputs:
    """Encodes the text among `values` that the model uses as codes. Text that the model handles itself is kept."""
    from .input_usage import find_input_usage

    inputs = ModelInputs(dict(values), {})
    columns = []
    for name, value in values.items():
        if name in levels or is_text(value):
            cells = np.array(value, dtype=object)
            texts = [None if cell is None or cell != cell else normalize_label(str(cell)) for cell in cells.flat]
            columns.append(_Column(name, fields[name], cells.shape, texts, find_input_usage(name, walk)))
        elif is_integer_valued(value) and find_input_usage(name, walk).index_site:
            inputs.values[name] = value.astype(np.int64)
    keys = {key for value in values.values() if isinstance(value, dict) for key in value}
    keys.update(label for column in columns if column.uses.is_address for label in column.labels)
    for group in _group_by_shared_axes(
        [candidate for candidate in columns if candidate.name in levels or _needs_codes(candidate, keys, walk)]
    ):
        declared = {tuple(levels[column.name]) for column in group if column.name in levels}
        if len(declared) > 1:
            names = " and ".join(f"`{column.name}`" for column in group)
            raise Error(f"{names} index the same array, so their --levels must be the same")
        order = list(declared.pop()) if declared else _choose_level_order(group, values)
        for column in group:
            inputs.values[column.name] = column.encode_labels(order)
            if column.uses.index_site and column.shape:
                inputs.labels[column.name] = order
    return inputs


def _needs_codes(column: _Column, keys: Collection[str], walk: ModelIR) -> bool:
    usage = column.uses
    if usage.numeric_site:
        raise column.build_error(usage.numeric_site, "uses it as a number")
    if usage.is_address:
        return False
    if usage.is_text and (usage.is_positional_index or usage.category_site):
        site = usage.category_site or usage.index_site
        assert site
        raise Error(f"{column.field} is needed as codes at {site.location}, but the model also compares it with text")
    if not usage.category_site and (
        not usage.index_site or (not usage.is_positional_index and _is_dictionary_key(column, keys, walk))
    ):
        return False
    if usage.call:
        raise column.build_error(
            usage.call[1], f"gives it to `{usage.call[0]}`, which may treat its codes as quantities"
        )
    return True


def _is_dictionary_key(column: _Column, keys: Collection[str], walk: ModelIR) -> bool:
    """Whether the labels of `column` are keys of a dictionary. `walk` does not distinguish a dictionary from a
    list.
    """
    if column.uses.is_text:
        return True
    source = "\n".join(line for lines in walk.sources.values() for line in lines)
    sites = {site.name for site in walk.sites}

    def is_string_literal(label: str) -> bool:
        colon = r"\s*:" if label in sites else ""
        return bool(re.search(rf"""(["']){re.escape(label)}\1{colon}""", source))

    return all(label in keys or is_string_literal(label) for label in column.labels)


def _group_by_shared_axes(columns: Sequence[_Column]) -> list[list[_Column]]:
    """Groups the `columns` that index one axis: `producer_nests` and `away` in `skill[producer_nests] - skill[away]`
    need the same codes.
    """
    groups: list[list[_Column]] = []
    for column in columns:
        overlapping = [group for group in groups if any(other.uses.axes & column.uses.axes for other in group)]
        groups = [group for group in groups if group not in overlapping]
        groups.append([*(other for group in overlapping for other in group), column])
    return groups


def _choose_level_order(group: Sequence[_Column], values: Mapping[str, Any]) -> list[str]:
    first = group[0]
    order = sorted({label for column in group if column.shape for label in column.labels})
    for column in group:
        site = column.uses.category_site
        if site and type(site.dist).__name__ == "Bernoulli":
            for binary_labels in _BINARY_LABEL_PAIRS:
                if len(group) == 1 and (matched_labels := _match_binary_labels(column.labels, binary_labels)):
                    return matched_labels
        if site and not column.uses.is_order_invariant:
            raise column.build_error(site, f"observes it under {type(site.dist).__name__}, where the order matters")
        if column.uses.index_site and not order:
            raise column.build_error(column.uses.index_site, "uses it as an index")
    if not any(column.uses.axes for column in group):  # so the summary has no axis to show the labels on
        assignments = [f"{code} = {label}" for code, label in enumerate(order)]
        print_warning(f"{first.field} is coded as {_format_labels(assignments, ', ')}")
    _warn_about_ambiguous_levels(group, order, values)
    return order


def _match_binary_labels(labels: Sequence[str], binary_labels: Sequence[str]) -> list[str] | None:
    """`binary_labels` in the letter case of `labels`, or None if `labels` are not a subset of them."""
    labels_by_casefold = {label.casefold(): label for label in labels}
    is_unambiguous = len(labels_by_casefold) == len(labels) and labels_by_casefold.keys() <= set(binary_labels)
    return (
        [labels_by_casefold.get(binary_label, binary_label) for binary_label in binary_labels]
        if is_unambiguous
        else None
    )


def _warn_about_ambiguous_levels(group: Sequence[_Column], order: Sequence[str], values: Mapping[str, Any]) -> None:
    field = group[0].field
    labels_by_normal_form = dict[str, str]()
    for label in order:
        # Only a warning, since the genotypes AA and Aa do differ.
        if (other := labels_by_normal_form.setdefault(normalize_name(label).rstrip("."), label)) != label:
            print_warning(f"{field} has both {other!r} and {label!r}, which count as different groups")
    if group[0].uses.index_site and all(column.shape[:1] != (len(order),) for column in group):
        for name, value in values.items():
            if isinstance(value, np.ndarray) and value.shape[:1] == (len(order),):
                print_warning(
                    f"`{name}` has as many entries as `{field.key}` has groups. If it has one for each, they must be "
                    f"in the order {_format_labels(order, ', ')}; give another order with --levels"
                )


def _format_labels(labels: Sequence[str], separator: str) -> str:
    return separator.join([*labels[:_MAX_LISTED_LABEL_COUNT], "…"] if len(labels) > _MAX_LISTED_LABEL_COUNT else labels)
