"""Tests each rule on its docstring examples and on lint_cases/, where `# expect: rule` marks every finding."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from sitegraph.data.options import DataOptions
from sitegraph.data.readers import read_data
from sitegraph.report.lint import rule_docs
from sitegraph.report.lint.rules import RULES, resolve_rule_names
from sitegraph.report.lint.runner import NOT_CHECKED_MARKER, lint_file

TEST_DIRECTORY = Path(__file__).parent
IMPORTS = """\
import jax, numpyro, numpy as np, pymc as pm
from sitegraph import dist, model, observe, sample
"""


def collect_findings(path, rules):
    data_path = path.with_suffix(".json")
    inputs = DataOptions([read_data(data_path)]).get_static_inputs if data_path.exists() else None
    report = lint_file(path, frozenset(rules), inputs)
    assert not report.remarks
    return {(finding.position.line, finding.rule) for finding in report.findings}


@pytest.mark.parametrize("path", sorted(TEST_DIRECTORY.glob("lint_cases/*.py")), ids=lambda path: path.stem)
def test_lint_reports_exactly_the_expected_findings(path):
    lines = enumerate(path.read_text("utf-8").split("\n"), 1)
    expected = {(line_number, rule) for line_number, line in lines for rule in re.findall(r"# expect: ([\w-]+)", line)}
    assert sorted(collect_findings(path, resolve_rule_names(["default"]))) == sorted(expected)


@pytest.mark.parametrize("name", RULES)
def test_rule_flags_example_and_accepts_corrected_version(name, tmp_path):
    flagged, corrected = (
        IMPORTS + code for code in re.findall(r"```py\n(.*?)```", RULES[name].documentation, re.DOTALL)
    )
    (line,) = (line_number for line_number, text in enumerate(flagged.split("\n"), 1) if text.endswith("# flagged"))
    for code, expected in ((flagged, {(line, name)}), (corrected, set())):
        (path := tmp_path / "example.py").write_text(code, "utf-8")
        assert collect_findings(path, resolve_rule_names(["default", name])) == expected


def test_rule_reference_matches_declarations():
    path = TEST_DIRECTORY.parents[1] / "docs" / "lint-rules.md"
    if os.environ.get("SITEGRAPH_UPDATE"):
        path.write_text(rule_docs.format_reference_page() + "\n", "utf-8")
    assert path.read_text("utf-8") == rule_docs.format_reference_page() + "\n"


def test_rule_that_raises_is_reported_and_other_rules_still_run(monkeypatch, tmp_path):
    def raise_error(walk):
        raise ValueError("internal failure")

    monkeypatch.setitem(RULES, "duplicate-address", replace(RULES["duplicate-address"], check=raise_error))
    path = tmp_path / "example.py"
    path.write_text(IMPORTS + "@model\ndef f():\n    sample('x', dist.Normal(0, -1))\n", "utf-8")
    report = lint_file(path, resolve_rule_names(["default"]))
    (remark,) = report.remarks
    assert NOT_CHECKED_MARKER in remark
    assert remark.startswith("duplicate-address on ")
    assert remark.endswith("ValueError: internal failure")
    assert [finding.rule for finding in report.findings] == ["invalid-parameter"]
