"""Entry points that build a site graph, from source alone or with the data."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

from ..runtime.errors import Error
from ..runtime.model import Model, Program, as_program, get_signature
from ..runtime.resource_limits import validate_integer
from .facts import Facts
from .graph import SiteGraph
from .model_loader import walk_foreign_function, walk_snippet
from .unrolled_graph import UnrolledGraph
from .walker import walk_function, walk_program

DEFAULT_UNROLL_BUDGET = 1000
MAX_INSTANCE_SITE_COUNT = 5 * 10**6


def analyze(model: Any, known: Mapping[str, Any] | None = None) -> SiteGraph:
    """Build the graph of `model`, which is a model, a function or source text, without running it.

    The inputs are unknown, apart from those in `known`.
    """
    known = dict(known or {})
    if isinstance(model, Program):
        model, known = model.model, {**model.args, **known}
    if isinstance(model, str):
        return SiteGraph(walk_snippet(textwrap.dedent(model), known))
    if inspect.isroutine(model) and (model_ir := walk_foreign_function(model, known)):
        return SiteGraph(model_ir)
    if inspect.ismethod(model):
        receiver_name = next(iter(get_signature(getattr(model.__func__, "function", model.__func__)).parameters))
        model, known = model.__func__, {receiver_name: model.__self__, **known}
    if not callable(model):
        raise Error(f"analyze needs a model, a function or source text, not {type(model).__name__}")
    return SiteGraph(walk_function(model if isinstance(model, Model) else Model(model), known))


def graph_of(model: object) -> SiteGraph | None:
    """Return the cached graph of `model` if it is a `@model`, and otherwise None."""
    if not isinstance(model, Model):
        return None
    if "_graph" not in vars(model):
        vars(model)["_graph"] = analyze(model)
    return vars(model)["_graph"]  # type: ignore[no-any-return]


def specialize(program: Program, unroll_budget: int = DEFAULT_UNROLL_BUDGET) -> SiteGraph:
    """Build the graph of `program` with its inputs known.

    Sequential loops are unrolled while that gives at most `unroll_budget` sites.
    """
    max_site_count = validate_integer("unroll_budget", unroll_budget, 0, MAX_INSTANCE_SITE_COUNT)
    return UnrolledGraph(
        walk_program(as_program(program, "specialize")), unroll_plates=False, max_site_count=max_site_count
    )


def instance(program: Program) -> SiteGraph:
    """Build the graph with one site per address that `program` can visit. A loop of unknown length stays symbolic."""
    model_ir = walk_program(as_program(program, "instance"))
    return UnrolledGraph(model_ir, unroll_plates=True, max_site_count=MAX_INSTANCE_SITE_COUNT)


def facts(graph: Any) -> Facts:
    return Facts(as_graph(graph))


def as_graph(subject: Any) -> SiteGraph:
    if isinstance(subject, SiteGraph):
        return subject
    return SiteGraph(walk_program(subject)) if isinstance(subject, Program) else analyze(subject)
