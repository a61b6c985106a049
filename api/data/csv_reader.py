"""Reads a CSV file, and finds the table in it."""

import csv
import io
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..console import print_warning
from ..runtime.errors import Error
from .cell_parsing import as_text, as_values, find_required_decimal_marks, find_valid_decimal_marks
from .fields import DataField, normalize_name

_SAMPLE_LINE_COUNT = 100
"""The number of leading lines in which the separator and the header are detected."""
_SAMPLE_CHARACTER_COUNT = 50_000
"""Sniffing is slow, and a row can be very wide."""
_SUMMARY_ROW_LABELS = ("total", "totals", "grand_total", "subtotal", "sum", "summe", "gesamt", "mean", "average")


class CsvRow(NamedTuple):
    line: int
    cells: list[str]


def read_table(file: str, content: bytes, decimal: str | None) -> CsvTable:
    import chardet
    import clevercsv

    try:
        text = content.decode(chardet.detect(content, max_bytes=len(content) + 1)["encoding"] or "utf-8")
        lines = io.StringIO(text, newline=None).readlines()
        sample = "".join(lines[:_SAMPLE_LINE_COUNT])[:_SAMPLE_CHARACTER_COUNT]
        dialect = clevercsv.Sniffer().sniff(sample, delimiters=[",", ";", "\t", "|"])
    except UnicodeError, clevercsv.Error:
        raise Error(f"{file}: this is not plain text; save the data as CSV in UTF-8") from None
    separator = (dialect and dialect.delimiter) or ","
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    line = 1
    try:
        for cells in reader:
            if lines[line - 1].strip():
                rows.append(CsvRow(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise Error(f"{file}:{line}: this row is not CSV ({error}); look for a stray quotation mark") from None
    if not any(any(row.cells) for row in rows):
        raise Error(f"{file}: the file is empty")
    return CsvTable(file, rows, separator, decimal)


@dataclass(frozen=True)
class CsvTable:
    file: str
    rows: Sequence[CsvRow]
    separator: str
    decimal: str | None

    def list_fields(self, names: Collection[str]) -> list[DataField]:
        header = self._find_header(names)
        rows_after_header = [row for row in self.rows if row.line > header.line]
        if len(header.cells) == 1:
            # With one column, a comma is a decimal comma, and `""` distinguishes a missing value from an empty line.
            body = [CsvRow(row.line, [self.separator.join(row.cells)]) for row in rows_after_header]
        else:
            body = [row for row in rows_after_header if any(row.cells)]
        lines = [row.line for row in body]
        return [
            DataField(self.file, key, partial(self._read_column, header, body, column_index), lines)
            for column_index, key in enumerate(header.cells)
            if key
        ]

    def _find_header(self, names: Collection[str]) -> CsvRow:
        """The row that has most of `names`; among ties, the first of the widest. Titles and notes precede it."""
        expected_names = set(map(normalize_name, names))
        rows = [row for row in self.rows if any(row.cells)][:_SAMPLE_LINE_COUNT]
        # A header can have numbers, such as years, but then no earlier row is as wide.
        widest = max(rows, key=lambda row: len(row.cells))

        def is_text_row(row: CsvRow) -> bool:
            return not any(map(find_valid_decimal_marks, row.cells))

        def score_header(row: CsvRow) -> tuple[int, bool, int]:
            return (
                len(expected_names.intersection(map(normalize_name, row.cells))),
                is_text_row(row),
                sum(map(bool, row.cells)),
            )

        header = max((row for row in rows if row is widest or is_text_row(row)), key=score_header)
        for row, following in itertools.pairwise(rows[: rows.index(header)]):
            if is_text_row(row) and score_header(row)[0] == score_header(header)[0] > 0 and not is_text_row(following):
                raise Error(f"{self.file}: lines {row.line} and {header.line} each start a table; keep one in a file")
        return header

    def _read_column(self, header: CsvRow, body: Sequence[CsvRow], column_index: int, levels: Collection[str]) -> Any:
        self._check_rows(header, body)
        cells = [row.cells[column_index] for row in body]
        if levels:
            return as_text(cells, levels)
        key = header.cells[column_index]
        return as_values(
            cells,
            lambda row: f"{self.file}:{body[row].line}: `{key}`",
            self.decimal,
            partial(self._infer_decimal_mark, body),
        )

    def _check_rows(self, header: CsvRow, body: Sequence[CsvRow]) -> None:
        if not body:
            raise Error(f"{self.file}:{header.line}: there are no rows below the header")
        width = len(header.cells)
        named_column_count = max(column_index for column_index, key in enumerate(header.cells, 1) if key)
        for line, cells in body:
            if len(cells) < named_column_count or any(cells[width:]):
                cause = (
                    "a note or a cut-off row"
                    if len(cells) < named_column_count
                    else f"a {self.separator!r} that needs quotes"
                )
                raise Error(
                    f"{self.file}:{line}: the header on line {header.line} has {named_column_count} columns, "
                    f"but this row has {len(cells)}; look for {cause}"
                )
        last_row = body[-1]
        column_index, first_cell = next(
            ((column_index, cell) for column_index, cell in enumerate(last_row.cells) if cell), (0, "")
        )
        if normalize_name(first_cell.rstrip(":")) in _SUMMARY_ROW_LABELS and all(
            row.cells[column_index:][:1] != [first_cell] for row in body[:-1]
        ):
            raise Error(f"{self.file}:{last_row.line}: the last row, {first_cell!r}, looks like a summary; delete it")
        if width == 1 and last_row.line - body[0].line >= len(body):
            print_warning(f"{self.file}: empty lines between the values are skipped; write NA for a missing value")

    def _infer_decimal_mark(self, body: Sequence[CsvRow], cell: str) -> str | None:
        """The decimal mark for a `cell` such as `1.234`: the one that other columns require, or the separator's
        default.
        """
        default_mark = "," if self.separator == ";" else "."
        required_marks = set(find_required_decimal_marks({cell for row in body for cell in row.cells}))
        # One unusual cell of an unused column must not turn the decimals of an ordinary file into thousands.
        candidates = required_marks | {default_mark} if default_mark in cell else required_marks
        return candidates.pop() if len(candidates) == 1 else None
