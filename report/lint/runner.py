"""Lints files: reads each one, walks its models, and converts the defects that the rules yield to findings."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...analyzer.defects.defect import Defect
from ...analyzer.libraries import has_library_import
from ...analyzer.model_ir import ModelIR
from ...analyzer.model_loader import DiscoveredModel, find_models
from ...analyzer.walker.source import MAX_SOURCE_BYTES
from ...runtime.errors import Error
from ..source_files import Document, DocumentPosition, read_document
from .files import find_source_files, format_path, to_absolute_path
from .finding import Finding, LintReport, Severity
from .rules import RULES, Rule
from .settings import SettingsResolver
from .suppression import is_suppressed

InputProvider = Callable[[DiscoveredModel], Mapping[str, Any]]
"""Returns the data for the parameters of a model."""
_MIN_PARALLEL_SOURCE_BYTES = 300_000
"""The total source size, in bytes, from which files are linted in a process pool."""
NOT_CHECKED_MARKER = "was not checked"
"""Occurs in every remark about a file, a model or a rule that was skipped."""
_DOTTED_NAME_PATTERN = re.compile(r"[\w.]+")


def lint_paths(
    paths: Sequence[Path], projects: SettingsResolver, inputs: InputProvider | None = None, force_exclude: bool = False
) -> LintReport:
    files = find_source_files(paths, projects, force_exclude)
    rules = [projects.get_settings(file.parent).rules for file in files]
    reports = _map_files(functools.partial(lint_file, inputs=inputs), files, rules)
    # A defect may be in an imported file, which can be excluded or shared with other models.
    unique_findings = {
        finding.sort_key: finding for report in reversed(reports) for finding in reversed(report.findings)
    }
    requested_files = {format_path(file) for file in files}
    findings = [
        finding
        for _, finding in sorted(unique_findings.items())
        if finding.file in requested_files
        or not projects.get_settings((path := to_absolute_path(finding.file)).parent).exclude.match_path(path)
    ]
    model_count = sum(report.model_count for report in reports)
    models_with_data_count = sum(report.model_with_data_count for report in reports)
    remarks = [remark for report in reports for remark in report.remarks]
    remarks += (
        ["no key of the data is the name of a model's parameter"] if inputs and not models_with_data_count else []
    )
    return LintReport(findings, len(files), model_count, models_with_data_count, remarks)


def _map_files(
    check_file: Callable[[Path, frozenset[str]], LintReport], files: list[Path], rules: list[frozenset[str]]
) -> list[LintReport]:
    worker_count = min(os.process_cpu_count() or 1, len(files), 16)
    if worker_count < 2 or sum(map(os.path.getsize, files)) < _MIN_PARALLEL_SOURCE_BYTES:
        return list(map(check_file, files, rules, strict=False))
    import signal
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    pool = ProcessPoolExecutor(worker_count, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_DFL))
    try:
        return list(pool.map(check_file, files, rules, chunksize=1 + len(files) // (64 * worker_count)))
    except BrokenExecutor:
        raise Error("a lint worker process terminated unexpectedly, possibly because it ran out of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def lint_file(path: Path, rules: frozenset[str], inputs: InputProvider | None = None) -> LintReport:
    file = format_path(path)
    if os.path.getsize(path) > MAX_SOURCE_BYTES and path.suffix == ".py":  # Probably generated; not a defect.
        return LintReport(remarks=[f"{file} {NOT_CHECKED_MARKER}: it is larger than {MAX_SOURCE_BYTES:,} bytes"])
    try:
        document = read_document(Path(file))
    except Error as error:
        read_failure = Finding(
            "syntax-error", "error", file, DocumentPosition(None, 1), 1, str(error).removeprefix(f"{file}: ")
        )
        return LintReport([read_failure] if "syntax-error" in rules else [])
    findings = list(_report_syntax_errors(document)) if "syntax-error" in rules else []
    if (document.syntax_errors and not document.cells) or not has_library_import(document.text):
        return LintReport(findings)
    remarks: list[str] = []
    models = []
    with _record_internal_error(remarks, file):
        models = find_models(file, document.text)
    data = [inputs(model) if inputs else {} for model in models]
    for model, known_inputs in zip(models, data, strict=True):
        with _record_internal_error(remarks, f"{file}::{model.name}"):
            findings += _apply_rules(model.walk_model(known_inputs or None), document, rules, remarks)
    return LintReport(findings, 1, len(models), sum(map(bool, data)), remarks)


@contextmanager
def _record_internal_error(remarks: list[str], subject: str) -> Iterator[None]:
    """Append any exception to `remarks`, so that a failure on `subject` does not prevent the remaining checks."""
    try:
        yield
    except Exception as error:
        remarks.append(f"{subject} {NOT_CHECKED_MARKER}: {type(error).__name__}: {error}")


def _report_syntax_errors(document: Document) -> Iterator[Finding]:
    for line, column, message in document.syntax_errors:
        source = document.lines[min(line, len(document.lines)) - 1]
        if not is_suppressed(source, 1, "syntax-error"):
            yield Finding("syntax-error", "error", document.file, document.get_position(line), column, message, source)


def _apply_rules(walk: ModelIR, document: Document, rules: frozenset[str], remarks: list[str]) -> Iterator[Finding]:
    violations: list[tuple[Rule, Severity, Defect]] = []
    for rule in (rule for rule in RULES.values() if rule.name in rules):
        with _record_internal_error(remarks, f"{rule.name} on {document.file}::{walk.model}"):
            severity: Severity = "error" if walk.dialect in rule.error_dialects else rule.severity
            violations += [(rule, severity, defect) for defect in rule.check(walk)]
    error_positions = {
        (defect.position.location, defect.position.column) for _, severity, defect in violations if severity == "error"
    }
    for rule, severity, defect in violations:
        file, line = defect.position.location
        defect_document = (
            document
            if file == document.file
            else Document(format_path(file), walk.sources[file], "\n".join(walk.sources[file]))
        )
        is_superseded = severity == "warning" and (defect.position.location, defect.position.column) in error_positions
        if not is_superseded and not is_suppressed(defect_document.text, line, rule.name):
            yield _build_finding(rule, severity, defect, defect_document)


def _build_finding(rule: Rule, severity: Severity, defect: Defect, document: Document) -> Finding:
    line = defect.position.location.line
    start = defect.position.column
    source = document.lines[line - 1]
    # A site often has the same name as its argument, so matches inside quotes are excluded.
    span_match = (
        re.compile(rf"(?<![\w.\"']){re.escape(defect.highlight_text)}(?![\w\"'])").search(source, start)
        if defect.highlight_text
        else None
    )
    start, end = (
        match.span() if (match := span_match or _DOTTED_NAME_PATTERN.search(source, start)) else (start, start + 1)
    )
    message = document.convert_line_references(defect.message)
    note = document.convert_line_references(defect.note)
    return Finding(
        rule.name,
        severity,
        document.file,
        document.get_position(line),
        start + 1,
        message,
        source,
        end - start,
        note,
        defect.help,
    )
