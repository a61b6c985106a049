"""The records that `lint` produces. Every output format is rendered from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..source_files import DocumentPosition

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    file: str
    position: DocumentPosition
    column: int
    """One-based, in characters."""
    message: str
    source_line: str = ""
    """The unmodified source line."""
    span_length: int = 1
    """The length of the highlighted span that starts at `column`, in characters."""
    note: str = ""
    help: str = ""

    @property
    def sort_key(self) -> tuple[str, int, int, int, str]:
        """The sort key. It is equal for findings of one defect that several models share."""
        return self.file, self.position.cell or 0, self.position.line, self.column, self.rule


@dataclass(frozen=True)
class LintReport:
    findings: Sequence[Finding] = ()
    file_count: int = 1
    model_count: int = 0
    model_with_data_count: int = 0
    remarks: Sequence[str] = ()
    """Messages about checks that were skipped for a reason other than a defect in the code."""
