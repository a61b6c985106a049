"""Tests the output formats of `explain`. Set SITEGRAPH_UPDATE=1 to rewrite the golden files."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import sitegraph as sg
from sitegraph.report.explain import build_view_model, render_explanation

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
MARKUP_SITE_NAME = '</text><script>"&amp;\\N\x1b[31m[red]'
MARKUP_MODEL_SOURCE = f"def f():\n    sample({MARKUP_SITE_NAME!r}, dist.Normal(0, 1))  # </pre><script>\n"


@pytest.mark.parametrize(("format", "suffix"), [("text", "txt"), ("dot", "dot")])
@pytest.mark.parametrize("name", ["hierarchy", "chain"])
def test_explain_matches_golden_file(name, format, suffix):
    view_model = build_view_model((GOLDEN_DIRECTORY / f"{name}.py").read_text())
    view_model = replace(view_model, plan=replace(view_model.plan, events=("(the planner's reasons)",)))
    text = render_explanation([view_model], format) + "\n"
    path = GOLDEN_DIRECTORY / f"{name}.{suffix}"
    if os.environ.get("SITEGRAPH_UPDATE"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


def test_json_format_has_documented_keys():
    (explanation,) = json.loads(sg.explain((GOLDEN_DIRECTORY / "chain.py").read_text(), "json"))
    sites = {site["name"]: site for site in explanation["sites"]}
    assert (sites["y"]["reads"], sites["y"]["control"], sites["y"]["loops"]) == (["level"], ["start"], [9, 11])
    assert [(loop["kind"], loop["carried"]) for loop in explanation["loops"]] == [
        ("sequential", ["level"]),
        ("plate", []),
    ]
    assert sites["tilt"]["escapes"] == explanation["unknown"]
    page = (Path(__file__).parents[2] / "docs" / "explain.md").read_text(encoding="utf-8")
    json_objects = [
        explanation,
        explanation["plan"],
        sites["y"],
        sites["y"]["args"][0],
        *explanation["loops"],
        *explanation["conjugate"],
    ]
    assert [
        key for element in (*json_objects, *explanation["unknown"]) for key in element if f"`{key}`" not in page
    ] == []


def test_explain_with_data_reports_method_and_missing_count(module_from):
    model = module_from((GOLDEN_DIRECTORY / "hierarchy.py").read_text()).hierarchy
    program = model(np.array([0, 3, 3]), np.array([0.0, 1.0, 0.0]), np.array([1.0, np.nan, 0.5]))
    text = sg.explain(program)
    assert f"Plan: {sg.plan(program).method}" in text
    assert "observed, plate of 3, 1 missing" in text
    assert "<svg" in text._repr_html_()


def test_text_and_html_formats_escape_site_names():
    assert "\x1b" not in sg.explain(MARKUP_MODEL_SOURCE)
    assert "[red]" in sg.explain(MARKUP_MODEL_SOURCE)
    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(sg.explain(MARKUP_MODEL_SOURCE, "html"))
    assert "svg" in tags
    assert "script" not in tags


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_dot_format_escapes_site_names():
    process = subprocess.run(
        ["dot", "-Tjson"], input=sg.explain(MARKUP_MODEL_SOURCE, "dot").encode(), capture_output=True, check=True
    )
    (node,) = json.loads(process.stdout)["objects"]
    assert [element["text"] for element in node["_ldraw_"] if "text" in element] == [
        MARKUP_SITE_NAME.replace("\x1b", "\\x1b"),
        "Normal",
    ]


def test_text_format_elides_repeated_sites():
    lines = "".join(
        f"    observe('y{index}', dist.Normal(sample('x{index}', dist.Normal(m, 1)), 1), 0)\n" for index in range(250)
    )
    assert sg.explain("def f():\n    m = sample('m', dist.Normal(0, 1))\n" + lines).count("\n") < 40


def test_explain_of_linear_model_avoids_slow_imports():
    arguments = ["explain", str(GOLDEN_DIRECTORY / "chain.py")]
    code = f"import sys, sitegraph.cli as c; assert c.main({arguments!r}) == 0; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split()
    assert not {b"sympy", b"numba", b"networkx", b"libcst.matchers"}.intersection(modules)


def test_explain_rejects_unknown_format():
    with pytest.raises(sg.Error, match="format"):
        sg.explain(MARKUP_MODEL_SOURCE, "pdf")
