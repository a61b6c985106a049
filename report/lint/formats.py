"""Renders findings as text, JSON, GitHub annotations or SARIF, escaping user-supplied text in each format."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...inference.posterior.table import escape_control_characters
from .finding import Finding, LintReport
from .rules import RULES

_MAX_SOURCE_WIDTH = 200


def _format_note_and_help(finding: Finding) -> list[str]:
    return [f"{label}: {text}" for label, text in (("note", finding.note), ("help", finding.help)) if text]


def _format_text_lines(finding: Finding) -> list[str]:
    from rich.cells import cell_len

    line = finding.position.line
    location = f"{finding.position.format_with_file(finding.file)}:{finding.column}"
    lines = [f"{location}: {finding.severity} {finding.rule}: {finding.message}"]
    if finding.source_line.strip():
        source = finding.source_line.rstrip().replace("\t", " ")
        start = finding.column - 1
        offset = max(start - _MAX_SOURCE_WIDTH // 2, 0) if len(source) > _MAX_SOURCE_WIDTH else 0
        source = source[offset : offset + _MAX_SOURCE_WIDTH]
        start = start - offset
        prefix_width, span_width = (
            cell_len(escape_control_characters(segment))
            for segment in (source[:start], source[start:][: finding.span_length])
        )
        lines += [f"  {line} | {source}", f"  {' ' * len(str(line))} | {' ' * prefix_width}{'^' * max(span_width, 1)}"]
    return [*lines, *(f"  {entry}" for entry in _format_note_and_help(finding)), ""]


def format_text(report: LintReport) -> str:
    def format_count(noun: str, count: int) -> str:
        return f"{count} {noun}{'s' * (count != 1)}"

    severities = sorted(Counter(finding.severity for finding in report.findings).items())
    finding_counts = " and ".join(format_count(*entry) for entry in severities) or "no findings"
    summary = (
        f"{format_count('model', report.model_count)} in {format_count('file', report.file_count)}: {finding_counts}"
    )
    return "\n".join(
        [
            *(escape_control_characters(line) for finding in report.findings for line in _format_text_lines(finding)),
            summary,
        ]
    )


def format_json(report: LintReport) -> str:
    def build_entry(finding: Finding) -> dict[str, Any]:
        attributes = {name: getattr(finding, name) for name in ("column", "message", "note", "help")}
        return {
            "rule": finding.rule,
            "severity": finding.severity,
            "file": finding.file,
            **finding.position.json_fields,
            **attributes,
        }

    return json.dumps([build_entry(finding) for finding in report.findings], indent=1)


def _format_message_lines(finding: Finding) -> list[str]:
    """Return the message, note and help of `finding`, for formats whose positions refer to the raw file.

    Such positions cannot express a notebook's cell and line, so the message includes them.
    """
    return [
        finding.message if finding.position.cell is None else f"{finding.position}: {finding.message}",
        *_format_note_and_help(finding),
    ]


def format_github(report: LintReport) -> str:
    def escape_text(text: str, special_characters: str) -> str:
        return escape_control_characters(
            re.sub(f"[\r\n{special_characters}]", lambda match: f"%{ord(match[0]):02X}", text)
        )

    def format_command(finding: Finding) -> str:
        position = (
            {"line": finding.position.line, "col": finding.column} if finding.position.cell is None else {"line": 1}
        )
        attributes = {"file": finding.file, **position, "title": f"sitegraph {finding.rule}"}
        properties = ",".join(f"{key}={escape_text(str(value), '%:,')}" for key, value in attributes.items())
        message = "%0A".join(escape_text(line, "%") for line in _format_message_lines(finding))
        return f"::{finding.severity} {properties}::{message}"

    return "\n".join(map(format_command, report.findings))


def format_sarif(report: LintReport) -> str:
    from importlib.metadata import version

    rules = [
        {
            "id": rule.name,
            "shortDescription": {"text": rule.summary},
            "help": {"text": rule.documentation, "markdown": rule.documentation},
            "defaultConfiguration": {"level": rule.severity, "enabled": not rule.is_advice},
        }
        for rule in RULES.values()
    ]
    run = {
        "tool": {"driver": {"name": "sitegraph", "version": version("sitegraph"), "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": [_build_sarif_result(finding) for finding in report.findings],
    }
    schema = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=1)


def _build_sarif_result(finding: Finding) -> dict[str, Any]:
    (cell, line) = finding.position
    path = Path(finding.file)
    region = {"startLine": line, "startColumn": finding.column, "endColumn": finding.column + finding.span_length}
    location = {
        "artifactLocation": {"uri": path.as_uri() if path.is_absolute() else quote(bytes(path))},
        "region": region if cell is None else {"startLine": 1},
    }
    # Braces are placeholders in a SARIF message, and `[text](target)` is a link.
    text = re.sub(r"[{}]", r"\g<0>\g<0>", "\n".join(map(escape_control_characters, _format_message_lines(finding))))
    return {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": finding.severity,
        "message": {"text": text.replace("](", "\\](")},
        "locations": [{"physicalLocation": location}],
        **({} if cell is None else {"properties": finding.position.json_fields}),
    }


FORMATS: Mapping[str, Callable[[LintReport], str]] = {
    "text": format_text,
    "json": format_json,
    "github": format_github,
    "sarif": format_sarif,
}
