"""Parses the cells of a column as numbers, booleans or text. Ambiguous cells are errors."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ..runtime.errors import Error

DECIMAL_MARKS = {"point": ".", "comma": ","}
BOOLEAN_LITERALS = {"true": True, "false": False}

_MISSING_MARKERS = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null"])
_NUMERIC_MISSING_MARKERS = _MISSING_MARKERS | {"none", "missing", "n.a.", "-nan", ".", "..", "-", "--", "–", "—", "?"}
"""The additional markers apply only to numeric columns, since in text they may be labels."""
_GROUPING_SPACES = " \u00a0\u202f\u2009'’"


def _compile_number_pattern(mark: str, grouping: str) -> re.Pattern[str]:
    integer_pattern = rf"(?:\d+|[1-9]\d{{0,2}}([{grouping}{_GROUPING_SPACES}])\d{{3}}(?:\1\d{{3}})*)"
    return re.compile(
        rf"[-+−]?(?:(?:{integer_pattern}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|(?a:inf|infinity))", re.I
    )


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_PYTHON_TRANSLATIONS = {
    ".": str.maketrans("−", "-", "," + _GROUPING_SPACES),
    ",": str.maketrans("−,", "-.", "." + _GROUPING_SPACES),
}


def find_valid_decimal_marks(cell: str) -> list[str]:
    """The decimal marks with which `cell` parses as a number: both for `12` and `1,234`, and none for text."""
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]


def find_required_decimal_marks(cells: Iterable[str]) -> dict[str, str]:
    """Maps each decimal mark that one of `cells` requires to the first such cell."""
    cells_by_mark: dict[str, str] = {}
    for cell in cells:
        if ("." in cell or "," in cell) and len(marks := find_valid_decimal_marks(cell)) == 1:
            cells_by_mark.setdefault(marks[0], cell)
    return cells_by_mark


def parse_number(cell: str, mark: str) -> int | float:
    text = cell.translate(_PYTHON_TRANSLATIONS[mark])
    is_integer = text.lstrip("+-").isdecimal() and len(text) <= 20 and abs(float(text)) < 2**63
    return int(text) if is_integer else float(text)


def as_text(cells: Sequence[str], levels: Collection[str] = ()) -> Any:
    """An array of `cells`, with None for each missing-value marker that is not among `levels`."""
    return np.array([None if cell.casefold() in _MISSING_MARKERS and cell not in levels else cell for cell in cells])


def as_values(
    cells: Sequence[str],
    format_position: Callable[[int], str],
    decimal: str | None,
    infer_mark: Callable[[str], str | None],
) -> Any:
    """`format_position` names the cell at an index. `infer_mark` returns the decimal mark for an ambiguous cell."""

    def build_error(cell: str, reason: str) -> Error:
        return Error(f"{format_position(cells.index(cell))} has {cell!r}, {reason}")

    distinct = [cell for cell in dict.fromkeys(cells) if cell.casefold() not in _NUMERIC_MISSING_MARKERS]
    if distinct and all(cell.casefold() in BOOLEAN_LITERALS for cell in distinct):
        return np.array([BOOLEAN_LITERALS.get(cell.casefold(), np.nan) for cell in cells])
    if text_cells := dict.fromkeys(cell for cell in distinct if not find_valid_decimal_marks(cell)):
        numeric = set(distinct).difference(text_cells)
        if sum(cell in text_cells for cell in cells) > sum(cell in numeric for cell in cells):
            return as_text(cells)
        hint = "write a number or leave the cell empty, or if the column holds labels, list them with --levels"
        raise build_error(next(iter(text_cells)), f"which is not a number; {hint}")
    required_marks = find_required_decimal_marks(distinct)
    cell_with_mark = next((cell for cell in distinct if "." in cell or "," in cell), "")
    mark = decimal or next(iter(required_marks), None) or (infer_mark(cell_with_mark) if cell_with_mark else ".")
    if mark is None:
        interpretations = " or ".join(
            str(parse_number(cell_with_mark, candidate)) for candidate in DECIMAL_MARKS.values()
        )
        raise build_error(cell_with_mark, f"which may be {interpretations}; give --decimal point or --decimal comma")
    for other in required_marks.keys() - {mark}:
        evidence = "--decimal" if decimal else f"{required_marks[mark]!r} in the same column"
        raise build_error(required_marks[other], f"whose decimal mark disagrees with {evidence}")
    values = {cell: parse_number(cell, mark) for cell in distinct}
    return np.array([values.get(cell, np.nan) for cell in cells])
