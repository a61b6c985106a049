"""`explain`: reports the site graph, the derived facts, and the plan with its reasons."""

import json
from collections.abc import Sequence
from typing import Any, Self

from rich.text import Text

from ..analyzer.analysis import as_graph
from ..analyzer.expressions.nodes import allocate_serial
from ..analyzer.graph import SiteGraph
from ..inference.planning.plan import ExecutablePlan, Plan
from ..inference.planning.planner import build_plan_from_walk, plan
from ..runtime.errors import Error
from ..runtime.model import Program
from .render_dot import render_dot
from .render_html import STYLE, render_html_fragment, render_html_page
from .render_json import render_json
from .render_text import render_text
from .view_model import ViewModel

FORMATS = ("text", "json", "dot", "html")


class Explanation(str):
    """A plain-text report that `rich` prints in colour and that a notebook displays with its diagram."""

    _view_models: Sequence[ViewModel]
    _text: Text

    def __new__(cls, view_models: Sequence[ViewModel]) -> Self:
        text = Text("\n\n").join(map(render_text, view_models))
        explanation = super().__new__(cls, text.plain)
        explanation._view_models = view_models
        explanation._text = text
        return explanation

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __rich__(self) -> Text:
        return self._text

    def _repr_html_(self) -> str:
        return STYLE + "".join(
            render_html_fragment(view_model, f"sitegraph{allocate_serial()}") for view_model in self._view_models
        )


def build_view_model(subject: Any) -> ViewModel:
    if isinstance(subject, Program | Plan):
        subject_plan = subject if isinstance(subject, Plan) else plan(subject)
        if not isinstance(subject_plan, ExecutablePlan):
            raise Error("a plan that was loaded or pickled has no site graph; explain its program instead")
        return ViewModel(SiteGraph(subject_plan.walk), subject_plan)
    graph = as_graph(subject)
    return ViewModel(graph, build_plan_from_walk(graph.model_ir))


def render_explanation(view_models: Sequence[ViewModel], format: str) -> str:
    if format not in FORMATS:
        raise Error(f"`format` must be one of {', '.join(map(repr, FORMATS))}, got {format!r}")
    if format == "json":
        return json.dumps([render_json(view_model) for view_model in view_models], indent=1)
    if format == "dot":
        return "\n".join(map(render_dot, view_models))
    return render_html_page(view_models) if format == "html" else Explanation(view_models)


def explain(subject: Any, format: str = "text") -> str:
    """Return a report on `subject`: a model, a program, a graph or a plan, such as `post.plan`.

    `format` is "text", "json", "dot" or "html".
    """
    if isinstance(subject, Plan) and not isinstance(subject, ExecutablePlan) and format == "text":
        return repr(subject)  # A loaded or unpickled plan has no site graph.
    return render_explanation([build_view_model(subject)], format)
