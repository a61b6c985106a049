"""The common form of all data files: named values, which are parsed only if a model needs them."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DataField:
    """A key of a JSON object, a column of a table, or an array of an archive."""

    origin: str
    key: str
    read: Callable[[Collection[str]], Any]
    """Parses the value. Its argument is the declared levels, which are never parsed as numbers or missing values."""
    lines: Sequence[int] = ()
    """The line number of each entry, if the format has lines."""

    def __str__(self) -> str:
        return f"{self.origin}: `{self.key}`"

    def format_position(self, index: int) -> str:
        return f"{self.origin}:{self.lines[index]}: `{self.key}`" if self.lines else f"{self}, entry {index},"


DataSource = Callable[[Collection[str]], list[DataField]]
"""Returns the fields of a file. Its argument is the model's parameter names, which identify a table's header row."""


def normalize_name(key: str) -> str:
    """Normalizes the case and separators of `key`, so that `Log Radon ` and `log_radon` are equal."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", key).strip().casefold())


def suggest_name(name: str, known_names: Collection[str]) -> str:
    """The hint that ends an error message about a `name` that is not among `known_names`."""
    names_by_normal_form = {normalize_name(known_name): known_name for known_name in known_names}
    matches = difflib.get_close_matches(normalize_name(name), names_by_normal_form, 1)
    matches = matches or [key for key in names_by_normal_form if normalize_name(name) in key.split("_")]
    return (
        f"did you mean `{names_by_normal_form[matches[0]]}`?"
        if matches
        else f"there are {', '.join(list(known_names)[:20]) or 'none'}"
    )
