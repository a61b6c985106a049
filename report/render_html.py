"""Renders an explanation as a self-contained HTML page without scripts, with the diagram beside the source."""

from collections.abc import Iterator, Sequence
from html import escape

from ..analyzer.graph import Site
from ..analyzer.model_ir import Loop
from ..inference.posterior.table import escape_control_characters
from ..runtime.sites import format_address
from .view_model import ViewModel, format_loop_annotation, format_right_hand_side, get_site_operator, iter_edges

_ROW_HEIGHT = 44
_COLUMN_WIDTH = 24
_NODE_RADIUS = 8
_MARGIN = 10
_CHARACTER_WIDTH = 7.4
_MAX_COLUMN_INDEX = 12
_MAX_LABEL_LENGTH = 70
STYLE = """<style>
.sitegraph { color-scheme: light dark; font: 14px/1.5 system-ui, sans-serif; --dim: #777d88; --line: #8884;
  --latent: #1f77d0; --observed: #25945a; --factor: #b04fb5; --deterministic: #c47b1c; }
.sitegraph h1 { font-size: 1.4em; margin: .6em 0 } .sitegraph h2 { font-size: 1.05em; margin: 1.2em 0 .3em }
.sitegraph small { color: var(--dim); font-weight: normal } .sitegraph ul { margin: 0; padding-left: 1.2em }
.sitegraph li.link { list-style: none; font-family: ui-monospace, monospace; font-size: 12px }
.sitegraph .beside { display: flex; flex-wrap: wrap; gap: 2em; align-items: flex-start }
.sitegraph .beside > * { overflow: auto; max-height: 75vh; max-width: 100% }
.sitegraph pre { flex: 1 1 30em; margin: 0; padding: .6em 0; border: 1px solid var(--line); border-radius: 6px;
  font: 12px/1.6 ui-monospace, monospace }
.sitegraph pre > span { display: block; padding-right: 1em; border-left: 3px solid transparent }
.sitegraph pre > span::before { content: attr(data-line); display: inline-block; width: 3em; margin-right: 1em;
  text-align: right; color: var(--dim) }
.sitegraph pre > .site { border-color: var(--kind) } .sitegraph pre > .unknown { background: #f0b40030 }
.sitegraph pre > :target { background: #1f77d030 }
.sitegraph .latent { --kind: var(--latent) } .sitegraph .observed { --kind: var(--observed) }
.sitegraph .factor { --kind: var(--factor) } .sitegraph .deterministic { --kind: var(--deterministic) }
.sitegraph svg text { font: 12px ui-monospace, monospace; fill: CanvasText } .sitegraph svg .note { fill: var(--dim) }
.sitegraph svg .name { fill: var(--kind); font-weight: bold }
.sitegraph svg .node { stroke: var(--kind); stroke-width: 2; fill: Canvas }
.sitegraph svg .observed .node, .sitegraph svg .factor .node { fill: var(--kind) }
.sitegraph svg .plate, .sitegraph svg .sequential { fill: #8881; stroke: var(--dim) }
.sitegraph svg .edge { fill: none; stroke: var(--dim); stroke-width: 1.2 }
.sitegraph svg .sequential, .sitegraph svg .control { stroke-dasharray: 5 3 } .sitegraph marker { fill: var(--dim) }
</style>"""


def _format_tag(name: str, content: str = "", **attributes: object) -> str:
    """Return the element `name` around the markup `content`.

    In the keys of `attributes`, a trailing `_` is removed and any other `_` becomes `-`.
    """
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return f"<{name}{''.join(pairs)}>{content}</{name}>"


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))


def render_html_page(view_models: Sequence[ViewModel]) -> str:
    title = _format_tag("title", _escape_text(", ".join(view_model.graph.model for view_model in view_models)))
    head = _format_tag(
        "head", f'<meta charset="utf-8"><meta name="viewport" content="width=device-width">{title}{STYLE}'
    )
    sections = "\n".join(render_html_fragment(view_model, f"m{index}") for index, view_model in enumerate(view_models))
    body = _format_tag("body", sections, style="margin: 1em 2em")
    return "<!doctype html>\n" + _format_tag("html", head + body, lang="en", style="color-scheme: light dark")


def render_html_fragment(view_model: ViewModel, prefix: str) -> str:
    """Return the HTML section of one model. `prefix` makes its element ids unique on the page."""
    walk = view_model.graph.model_ir
    unsupported_lines = [
        f"{view_model.format_location(entry)}: cannot follow {entry.message}" for entry in walk.unknown
    ]
    sections = (
        ("Facts", list(view_model.iter_fact_lines())),
        (view_model.plan_title, view_model.reasons),
        ("Unknown", unsupported_lines),
    )
    lists = "".join(
        f"<h2>{title}</h2><ul>{''.join(map(_render_list_item, entries))}</ul>" for title, entries in sections if entries
    )
    heading = _format_tag(
        "h1", f"{_escape_text(walk.model)} {_format_tag('small', _escape_text(view_model.model_location))}"
    )
    panels = _format_tag("div", _render_diagram(view_model, prefix)) + _format_tag(
        "pre", "".join(_render_source_lines(view_model, prefix))
    )
    return _format_tag("section", heading + _format_tag("div", panels, class_="beside") + lists, class_="sitegraph")


def _render_list_item(entry: str) -> str:
    return _format_tag("li", _escape_text(entry), class_="link" if entry.startswith(" ") else "")


def _render_source_lines(view_model: ViewModel, prefix: str) -> Iterator[str]:
    """Yield the lines of the top-level definitions in the model's file that contain a site or unsupported code."""
    walk = view_model.graph.model_ir
    file = walk.location.file
    lines = walk.sources.get(walk.location.file, [])
    css_classes = {site.line: f"site {site.kind}" for site in walk.sites if site.location.file == file}
    css_classes |= {
        entry.line: f"{css_classes.get(entry.line, '')} unknown"
        for entry in walk.unknown
        if entry.location.file == file
    }
    definition_starts = [
        line_number
        for line_number, line in enumerate(lines, 1)
        if line[:1].strip()
        and line[0] not in ")]#"
        and not (line_number > 1 and lines[line_number - 2].startswith("@"))
    ]
    for start, stop in zip(definition_starts, [*definition_starts[1:], len(lines) + 1], strict=True):
        if any(line_number in css_classes or line_number == walk.location.line for line_number in range(start, stop)):
            while not lines[stop - 2].strip():
                stop -= 1
            for line_number in range(start, stop):
                text = _escape_text(lines[line_number - 1].rstrip().expandtabs(4)) or " "
                displayed_line = view_model.get_position(walk.location._replace(line=line_number)).line
                yield _format_tag(
                    "span",
                    text,
                    id=f"{prefix}-{line_number}",
                    data_line=displayed_line,
                    class_=css_classes.get(line_number, ""),
                )


def _render_diagram(view_model: ViewModel, prefix: str) -> str:
    """Return an SVG with one row for each site in source order, so that plates nest without overlapping."""
    rows = view_model.rows
    row_edges = list(iter_edges(view_model.rows))
    columns = _assign_columns(len(rows), row_edges)
    inset = _MARGIN * (max((row.depth for row in rows), default=0) + 2)
    centres = [
        (inset + _NODE_RADIUS + _COLUMN_WIDTH * column, _ROW_HEIGHT * row_index + _ROW_HEIGHT // 2 + 4)
        for row_index, column in enumerate(columns)
    ]
    labels = [_format_row_labels(view_model, item) for _, item in rows]
    left = max((x for x, _ in centres), default=0) + 3 * _NODE_RADIUS
    max_label_length = max((max(len(name + statement), len(note)) for name, statement, note in labels), default=0)
    width = round(left + _CHARACTER_WIDTH * max_label_length + inset)
    elements = []
    for index, ((depth, item), (x, y), (name, statement, note)) in enumerate(zip(rows, centres, labels, strict=True)):
        text_elements = _format_tag(
            "text", _format_tag("tspan", _escape_text(name), class_="name") + _escape_text(statement), x=left, y=y - 2
        )
        text_elements += _format_tag("text", _escape_text(note), class_="note", x=left, y=y + 13)
        if isinstance(item, Loop):
            end_index = next(
                (row_index for row_index in range(index + 1, len(rows)) if rows[row_index].depth <= depth), len(rows)
            )
            margin = _MARGIN * depth + 2
            height = _ROW_HEIGHT * (end_index - index) - 3 - 3 * depth
            box = _format_tag(
                "rect", class_=item.kind, x=margin, y=y - 19, width=width - 2 * margin, height=height, rx=8
            )
            elements.append(box + text_elements)
        else:
            node_size = 2 * _NODE_RADIUS
            corner_radius = _NODE_RADIUS if item.kind in ("latent", "observed") else 2
            node = _format_tag(
                "rect",
                class_="node",
                x=x - _NODE_RADIUS,
                y=y - _NODE_RADIUS,
                width=node_size,
                height=node_size,
                rx=corner_radius,
            )
            elements.append(_format_tag("a", node + text_elements, class_=item.kind, href=f"#{prefix}-{item.line}"))
    marker_id = f"{prefix}-arrow"
    arrows = [
        _format_tag(
            "path",
            class_="edge" + " control" * is_control,
            marker_end=f"url(#{marker_id})",
            d=_format_edge_path(centres[parent], centres[child]),
        )
        for parent, child, is_control in row_edges
    ]
    arrowhead = _format_tag("path", d="M0 0 8 4 0 8z")
    marker = _format_tag(
        "marker",
        arrowhead,
        id=marker_id,
        viewBox="0 0 8 8",
        refX=7,
        refY=4,
        markerWidth=6,
        markerHeight=6,
        orient="auto",
    )
    content = marker + "".join(arrows + elements)
    return _format_tag(
        "svg", content, width=width, height=_ROW_HEIGHT * len(rows) + 8, role="img", aria_label="plate diagram"
    )


def _assign_columns(row_count: int, row_edges: Sequence[tuple[int, int, bool]]) -> list[int]:
    """Return the column of each row: to the right of every edge that crosses that row or ends in it."""
    last_child = {parent: child for parent, child, _ in row_edges}
    columns: list[int] = []
    open_rows: list[int] = []
    for row in range(row_count):
        open_rows = [parent for parent in open_rows if last_child[parent] >= row]
        columns.append(min(max((columns[parent] + 1 for parent in open_rows), default=0), _MAX_COLUMN_INDEX))
        open_rows += [row] if row in last_child else []
    return columns


def _format_row_labels(view_model: ViewModel, item: Site | Loop) -> tuple[str, str, str]:
    """Return the name of `item`, the remainder of its first line, and its second line."""
    if isinstance(item, Loop):
        return "", _truncate_label(item.header), _truncate_label(format_loop_annotation(item))
    notes = ", ".join([item.kind, *view_model.get_site_annotations(item)])
    return (
        _truncate_label(format_address(item.address)),
        f" {get_site_operator(item)} {_truncate_label(format_right_hand_side(item))}",
        _truncate_label(notes),
    )


def _truncate_label(text: str) -> str:
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def _format_edge_path(start: tuple[int, int], end: tuple[int, int]) -> str:
    """Return the SVG path of an edge: down the column of `start`, then into `end` from the left.

    If `end` is not below and to the right of `start`, the edge curves around the left side.
    """
    (x0, y0) = start
    (x1, y1) = end
    if y0 == y1:
        return f"M{x0 + 3} {y0 - _NODE_RADIUS} C{x0 + 10} {y0 - 26} {x0 + 28} {y0 - 6} {x0 + _NODE_RADIUS + 1} {y0 - 2}"
    tip_x = x1 - _NODE_RADIUS - 1
    if x1 > x0 and y1 > y0:
        return f"M{x0} {y0 + _NODE_RADIUS} V{y1 - 8} Q{x0} {y1} {x0 + 8} {y1} H{tip_x}"
    control_x = min(x0, x1) - _COLUMN_WIDTH
    return f"M{x0 - _NODE_RADIUS} {y0} C{control_x} {y0} {control_x} {y1} {tip_x} {y1}"
