"""Renders an explanation as a Graphviz plate diagram."""

from ..analyzer.model_ir import Loop
from ..inference.posterior.table import escape_control_characters
from ..runtime.sites import format_address
from .view_model import ViewModel, format_loop_annotation, iter_edges

_NODE_ATTRIBUTES = {
    "latent": "shape=ellipse",
    "observed": 'shape=ellipse, style=filled, fillcolor="gray85"',
    "factor": 'shape=box, style=filled, fillcolor="gray85"',
    "deterministic": "shape=box, style=rounded",
}


def _quote_lines(*lines: str) -> str:
    escaped = (
        escape_control_characters(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        for line in lines
        if line
    )
    return '"' + "\\n".join(escaped) + '"'


def render_dot(view_model: ViewModel) -> str:
    lines = [
        f"digraph {_quote_lines(view_model.graph.model)} {{",
        '  graph [fontname="sans", fontsize=10, labelloc=b, labeljust=r, color="gray45", fontcolor="gray30"]',
        '  node [fontname="sans", fontsize=12]',
        "  edge [arrowsize=0.7]",
    ]
    open_cluster_count = 0
    for row_index, (depth, item) in enumerate(view_model.rows):
        lines += ["  " * closed_depth + "}" for closed_depth in range(open_cluster_count, depth, -1)]
        open_cluster_count = depth + isinstance(item, Loop)
        indent = "  " * (depth + 1)
        if isinstance(item, Loop):
            style = "rounded" if item.kind == "plate" else '"rounded,dashed"'
            lines += [
                f"{indent}subgraph cluster_{row_index} {{",
                f"{indent}  label={_quote_lines(item.header, format_loop_annotation(item))}; style={style}",
            ]
            continue
        label = _quote_lines(format_address(item.address), item.dist or "")
        node = f"n{row_index} [label={label}, {_NODE_ATTRIBUTES[item.kind]}]"
        plate = next((note for note in view_model.get_site_annotations(item) if note.startswith("plate")), None)
        lines.append(
            indent
            + (
                f"subgraph cluster_{row_index} {{ label={_quote_lines(plate)}; style=rounded; {node} }}"
                if plate
                else node
            )
        )
    lines += ["  " * closed_depth + "}" for closed_depth in range(open_cluster_count, 0, -1)]
    lines += [
        f"  n{parent} -> n{child}{' [style=dashed]' * is_control}"
        for parent, child, is_control in iter_edges(view_model.rows)
    ]
    return "\n".join([*lines, "}"])
