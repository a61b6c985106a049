"""Renders an explanation as styled text for the terminal."""

import textwrap
from collections.abc import Iterator

from rich.cells import cell_len
from rich.text import Text

from ..analyzer.model_ir import Loop
from ..inference.posterior.table import escape_control_characters
from ..runtime.sites import format_address
from .view_model import (
    MAX_LISTED_UNSUPPORTED_COUNT,
    DiagramRow,
    ViewModel,
    format_loop_annotation,
    format_right_hand_side,
    get_site_operator,
    mask_digits,
)

_STYLES = {"latent": "bold cyan", "observed": "bold green", "factor": "bold magenta", "deterministic": "bold"}
_MAX_STATEMENT_WIDTH = 72
_MAX_REPETITION_COUNT = 6
_MAX_PERIOD_ROW_COUNT = 12


def render_text(view_model: ViewModel) -> Text:
    walk = view_model.graph.model_ir
    lines = [
        Text.assemble(
            (escape_control_characters(walk.model), "bold"),
            (f"  {escape_control_characters(view_model.model_location)}", "dim"),
        ),
        Text(),
    ]
    lines += _render_site_lines(view_model) if view_model.rows else [Text("no sites")]
    unsupported_lines = [
        line
        for entry in walk.unknown[:MAX_LISTED_UNSUPPORTED_COUNT]
        for line in (
            f"{view_model.format_location(entry)}: cannot follow {entry.message}",
            f"    {textwrap.shorten(entry.text, 100)}",
        )
        if line.strip()
    ]
    unsupported_lines += (
        [f"and {len(walk.unknown) - MAX_LISTED_UNSUPPORTED_COUNT} more"]
        if len(walk.unknown) > MAX_LISTED_UNSUPPORTED_COUNT
        else []
    )
    sections = (
        ("Facts", list(view_model.iter_fact_lines()), "bold"),
        (view_model.plan_title, view_model.reasons, "bold"),
        ("Unknown", unsupported_lines, "bold yellow"),
    )
    for title, entries, style in sections:
        lines += (
            [Text(), Text(title, style), *(Text(f"  {escape_control_characters(entry)}") for entry in entries)]
            if entries
            else []
        )
    return Text("\n").join(lines)


def _get_similarity_key(row: DiagramRow) -> object:
    item = row.item
    if isinstance(item, Loop):
        return row.depth, item.kind, mask_digits(item.header)
    return row.depth, item.kind, item.dist, mask_digits(format_address(item.address))


def _elide_repeated_rows(rows: list[DiagramRow]) -> Iterator[DiagramRow | tuple[int, str]]:
    """Yield `rows`, eliding the middle of each long run of rows, or groups of rows, that differ only in digits."""
    similarity_keys = [_get_similarity_key(row) for row in rows]
    start = 0
    while start < len(rows):
        for period in range(1, _MAX_PERIOD_ROW_COUNT + 1):
            stop = start + period
            while similarity_keys[stop : stop + period] == similarity_keys[start : start + period]:
                stop += period
            if stop - start > _MAX_REPETITION_COUNT * period:
                yield from rows[start : start + 2 * period]
                yield rows[start].depth, f"… {stop - start - 3 * period} more like these"
                start = stop - period
                break
        else:
            yield rows[start]
            start += 1


def _render_site_lines(view_model: ViewModel) -> list[Text]:
    rows = list(_elide_repeated_rows(view_model.rows))
    name_widths = [
        2 * depth + cell_len(format_address(item.address)) for depth, item in rows if not isinstance(item, Loop | str)
    ]
    name_width = min(max(name_widths), 30)
    table = []
    for depth, item in rows:
        left = Text.assemble(("│ " * depth, "dim"))
        if isinstance(item, str):
            table.append((left + Text(item, "dim"), Text()))
        elif isinstance(item, Loop):
            table.append(
                (
                    left + escape_control_characters(item.header),
                    Text(escape_control_characters(format_loop_annotation(item)), "blue"),
                )
            )
        else:
            left.append(escape_control_characters(format_address(item.address)), _STYLES[item.kind])
            left.pad_right(name_width - left.cell_len)
            left.append(f" {get_site_operator(item)} {escape_control_characters(format_right_hand_side(item))}")
            table.append(
                (
                    left,
                    Text(
                        escape_control_characters(", ".join([item.kind, *view_model.get_site_annotations(item)])), "dim"
                    ),
                )
            )
            indent = "│ " * depth + " " * (name_width - 2 * depth + 3)
            table += [
                (Text(f"{indent}where {escape_control_characters(line)}", "dim"), Text())
                for line in view_model.iter_argument_formulas(item)
            ]
    width = min(max(left.cell_len for left, right in table if right), _MAX_STATEMENT_WIDTH)
    return [left + " " * max(width + 3 - left.cell_len, 3) + right if right else left for left, right in table]
