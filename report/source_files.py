"""Reads a Python file or a Jupyter notebook as a single source text for the walker."""

import ast
import bisect
import json
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..analyzer.walker.modules import read_source
from ..runtime.errors import Error

_MAGIC_PATTERN = re.compile(
    r"""(?P<indent>\s*) (?:
        (?P<timer> %time \s+ (?=\w) )
      | (?P<target> [\w\s,.()\[\]]+ = ) \s* [%!].*
      | [%!?].* | [\w.*]+ \?\?? \s*
      | (?: pip | conda | cd | ls | cat | mkdir | run | time | timeit | matplotlib | load_ext ) \s+ [^\s=(].*
    )""",
    re.VERBOSE,
)
"""Matches IPython syntax. The last alternative lists the most common magics that IPython accepts without `%`."""
_EXECUTING_CELL_MAGIC_PATTERN = re.compile(r"%%(time|capture|prun)\b")
_FUTURE_IMPORT_PATTERN = re.compile(r"^from __future__ import [\w, ]+", re.MULTILINE)


class DocumentPosition(NamedTuple):
    cell: int | None
    """One-based index among all the cells of a notebook. None for a Python file."""
    line: int

    def __str__(self) -> str:
        return f"line {self.line}" if self.cell is None else f"cell {self.cell}, line {self.line}"

    def format_with_file(self, file: str) -> str:
        return f"{file}:{self.line}" if self.cell is None else f"{file}:cell {self.cell}:{self.line}"

    @property
    def json_fields(self) -> dict[str, int]:
        """The fields of this position in JSON output."""
        return {"line": self.line} if self.cell is None else {"cell": self.cell, "line": self.line}


class SyntaxErrorInfo(NamedTuple):
    """A syntax error. `line` refers to the concatenated text of the document."""

    line: int
    column: int
    message: str


@dataclass(frozen=True)
class Document:
    file: str
    lines: Sequence[str]
    """The unmodified source lines."""
    text: str
    """The same lines as valid Python. In a notebook, magics and cells with syntax errors are blank."""
    cells: Sequence[tuple[int, int]] = ()
    """The first line number and the cell number of each code cell."""
    syntax_errors: Sequence[SyntaxErrorInfo] = ()

    def get_position(self, line: int) -> DocumentPosition:
        if not self.cells:
            return DocumentPosition(None, line)
        first_line, cell = self.cells[max(bisect.bisect_right(self.cells, line, key=lambda cell: cell[0]) - 1, 0)]
        return DocumentPosition(cell, line - first_line + 1)

    def convert_line_references(self, message: str) -> str:
        """Return `message` with each "line N" of the concatenated text converted to its cell and line."""
        return re.sub(r"\bline (\d+)", lambda match: str(self.get_position(int(match[1]))), message)


def read_document(path: Path) -> Document:
    if path.suffix == ".ipynb":
        return _read_notebook(path)
    text = read_source(path)
    return Document(
        str(path),
        text.split("\n"),
        text,
        syntax_errors=[syntax_error] if (syntax_error := _find_syntax_error(text)) else [],
    )


def _find_syntax_error(text: str) -> SyntaxErrorInfo | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(text, "", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError as error:
        return SyntaxErrorInfo(error.lineno or 1, max(error.offset or 1, 1), error.msg)
    except (ValueError, RecursionError, MemoryError) as error:
        return SyntaxErrorInfo(1, 1, str(error) or "the code is nested too deeply")
    return None


def _read_notebook(path: Path) -> Document:
    try:
        sources = list(_iter_python_cells(path.read_bytes()))
    except OSError as error:
        raise Error(f"{path}: cannot read the file: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path}: this is not a notebook: {error}") from None
    except LookupError, TypeError, AttributeError:
        raise Error(f"{path}: this is not a notebook in Jupyter's format 4") from None
    original_lines: list[str] = []
    python_lines: list[str] = []
    cells = []
    syntax_errors = []
    for cell_number, source in sources:
        lines = re.split(r"\r\n|\r|\n", source)
        code, syntax_error = _strip_magics(lines)
        syntax_errors += (
            [syntax_error._replace(line=len(original_lines) + min(syntax_error.line, len(lines)))]
            if syntax_error
            else []
        )
        cells.append((len(original_lines) + 1, cell_number))
        original_lines += lines
        python_lines += [""] * len(lines) if syntax_error else code
    # Each cell is compiled separately, so a `__future__` import may occur in any cell.
    return Document(
        str(path),
        original_lines,
        _FUTURE_IMPORT_PATTERN.sub("pass", "\n".join(python_lines)) + "\n",
        cells,
        syntax_errors,
    )


def _iter_python_cells(content: bytes) -> Iterator[tuple[int, str]]:
    notebook = json.loads(content)
    metadata = notebook.get("metadata", {})
    language = (
        metadata.get("kernelspec", {}).get("language") or metadata.get("language_info", {}).get("name") or "python"
    )
    for cell_number, cell in enumerate(notebook["cells"], 1):
        if cell["cell_type"] == "code" and "python" in language.lower():
            yield cell_number, "".join(cell["source"])


def _strip_magics(original_lines: Sequence[str]) -> tuple[list[str], SyntaxErrorInfo | None]:
    """Return `original_lines` with magics replaced by Python, and the remaining syntax error, if any.

    Only a line that fails to parse is treated as a magic, so lines inside brackets or strings are unchanged.
    """
    lines = textwrap.dedent("\n".join(original_lines)).split("\n")
    first_line = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    if first_line.startswith("%%") and not _EXECUTING_CELL_MAGIC_PATTERN.match(first_line):
        return [""] * len(lines), None
    while syntax_error := _find_syntax_error("\n".join(lines) + "\n"):
        error_index = min(syntax_error.line, len(lines)) - 1
        if not (magic := _MAGIC_PATTERN.match(lines[error_index])) or not (
            magic["timer"] or magic.end() == len(lines[error_index])
        ):
            break
        if magic["timer"]:  # `%time` executes its statement, which may be an assignment.
            lines[error_index] = magic["indent"] + lines[error_index][magic.end() :]
            continue
        end = next(
            (index for index in range(error_index, len(lines)) if not lines[index].endswith("\\")), len(lines) - 1
        )
        placeholder = f"{magic['target']} get_ipython()" if magic["target"] else "pass"
        lines[error_index : end + 1] = [magic["indent"] + placeholder, *[""] * (end - error_index)]
    return lines, syntax_error
