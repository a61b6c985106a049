"""A table of numbers with labeled rows, which renders as text or HTML and converts to pandas."""

import html
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...runtime.errors import UnknownSiteError


class ResultTable(Mapping[str, Mapping[str, float]]):
    """`table["mu"]["sd"]` reads a cell."""

    def __init__(
        self,
        rows: Mapping[str, dict[str, float]],
        column_formats: Mapping[str, str],
        default_format: str,
        problems: Sequence[str],
    ) -> None:
        """`column_formats` has the format specification of each column that does not use `default_format`."""
        self._rows = rows
        self._column_formats = column_formats
        self._default_format = default_format
        self.problems = tuple(problems)

    def __getitem__(self, key: Any) -> Mapping[str, float]:
        if key not in self._rows:
            raise UnknownSiteError(f"the table has no row `{key}`; its rows are {', '.join(self._rows)}")
        return self._rows[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def to_pandas(self) -> Any:
        import pandas

        return pandas.DataFrame.from_dict(self._rows, orient="index")

    def _iter_cell_rows(self) -> Iterator[list[str]]:
        """Yield the header, and then the displayed rows."""
        yield ["", *next(iter(self._rows.values()))]
        for name, row in self._rows.items():
            yield [
                name,
                *(
                    format(value, self._column_formats.get(column, self._default_format))
                    for column, value in row.items()
                ),
            ]

    def _format_footer(self) -> list[str]:
        return []

    def __str__(self) -> str:
        from rich import table
        from rich.console import Console

        header, *rows = ([escape_control_characters(cell) for cell in row] for row in self._iter_cell_rows())
        grid = table.Table("", *(table.Column(name, justify="right") for name in header[1:]), box=None, pad_edge=False)
        for row in rows:
            grid.add_row(*row)
        text = io.StringIO()
        Console(file=text, width=400, markup=False, emoji=False, color_system=None, force_jupyter=False).print(grid)
        warnings = [f"warning: {escape_control_characters(problem)}" for problem in self.problems]
        return "\n".join(
            [
                *warnings,
                *map(str.rstrip, text.getvalue().splitlines()),
                *map(escape_control_characters, self._format_footer()),
            ]
        )

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def wrap_in_tags(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        header, *rows = self._iter_cell_rows()
        body = "".join(f"<tr>{wrap_in_tags('th', row[:1])}{wrap_in_tags('td', row[1:])}</tr>" for row in rows)
        warnings = "".join(f"<p>{wrap_in_tags('strong', [f'warning: {problem}'])}</p>" for problem in self.problems)
        table = f"<table><thead><tr>{wrap_in_tags('th', header)}</tr></thead><tbody>{body}</tbody></table>"
        return f"<div>{warnings}{table}{wrap_in_tags('p', self._format_footer())}</div>"


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters of `text`, so that a name cannot emit terminal control codes."""
    return (
        text
        if text.isprintable()
        else "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    )
