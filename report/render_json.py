"""Renders an explanation as JSON. docs/explain.md describes the keys."""

from typing import Any

from ..analyzer.conjugacy import Conjugacy
from ..analyzer.graph import Site
from ..analyzer.model_ir import UnsupportedConstruct
from ..runtime.sites import format_address
from .view_model import ViewModel


def render_json(view_model: ViewModel) -> dict[str, Any]:
    graph = view_model.graph
    facts = view_model.facts
    loop_keys = ("kind", "bindings", "count", "sites", "carried")
    return {
        "model": graph.model,
        "library": graph.model_ir.dialect,
        "file": graph.model_ir.location.file,
        **view_model.get_position(graph.model_ir.location).json_fields,
        "sites": [_serialize_site(site, view_model) for site in graph.source_sites],
        "loops": [
            view_model.get_position(loop.location).json_fields | {key: getattr(loop, key) for key in loop_keys}
            for loop in graph.loops
        ],
        "conjugate": [_serialize_conjugacy(pair) for pair in facts.conjugate],
        "finite": facts.finite,
        "unknown": [_serialize_unsupported(construct, view_model) for construct in graph.unknown],
        "plan": {
            "method": view_model.plan.method,
            "with_data": graph.model_ir.has_concrete_inputs,
            "reasons": view_model.reasons,
        },
    }


def _serialize_site(site: Site, view_model: ViewModel) -> dict[str, Any]:
    return {
        "name": site.name,
        "kind": site.kind,
        **view_model.get_position(site.location).json_fields,
        "address": format_address(site.address),
        "dist": site.dist,
        "family": site.family,
        "shape": site.shape,
        "support": view_model.format_support(site),
        "args": [
            {
                "name": argument.name,
                "form": argument.form,
                "reads": sorted(map(format_address, argument.reads)),
                "exact": argument.exact,
                "expr": str(argument.expr),
            }
            for argument in site.args
        ],
        "reads": sorted(map(format_address, site.reads)),
        "control": sorted(map(format_address, site.control)),
        "loops": [view_model.get_position(loop.location).line for loop in site.loops],
        "escapes": [_serialize_unsupported(construct, view_model) for construct in site.escapes],
        "missing": view_model.plan.missing.get(site.name, 0),
        "treatment": view_model.plan.treatment(site.name) if site.name in view_model.plan.decisions else None,
        "why": view_model.plan.why(site.name) if site.name in view_model.plan.decisions else None,
    }


def _serialize_conjugacy(pair: Conjugacy) -> dict[str, Any]:
    links = [{"child": link.child, "parameter": link.parameter, "expr": str(link.expr)} for link in pair.links]
    return {"prior": pair.prior, "family": pair.family, "given": sorted(pair.given), "links": links}


def _serialize_unsupported(construct: UnsupportedConstruct, view_model: ViewModel) -> dict[str, Any]:
    return {
        "reason": construct.reason,
        "file": construct.location.file,
        **view_model.get_position(construct.location).json_fields,
        "text": construct.text,
        "message": construct.message,
    }
