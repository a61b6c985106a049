"""`sitegraph lint` as a command: its inputs, settings, formats and exit statuses."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from sitegraph.cli import main
from sitegraph.report.lint import runner

ROOT = Path(__file__).parents[2]
IMPORTS = "from sitegraph import dist, model, observe, sample\n"
MODEL = """@model
def growth(heights):
    spread = sample("spread", dist.Normal(0, 1))
    observe("height", dist.Normal(170, spread), heights)
"""
DEFECTIVE_SOURCE = IMPORTS + MODEL
DOMAIN_RULE = "parameter-may-leave-domain"


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lint(capsys):
    def run_lint(*arguments, keys=("file",)):
        status = main(["lint", "--format", "json", *arguments])
        findings = json.loads(capsys.readouterr().out)
        assert status == bool(findings)
        return [tuple(map(finding.get, keys)) if keys[1:] else finding[keys[0]] for finding in findings]

    return run_lint


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def build_notebook(*sources, language="python"):
    cells = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    title = {"cell_type": "markdown", "source": "# A title"}
    return json.dumps({"cells": [title, *cells], "metadata": {"kernelspec": {"language": language}}, "nbformat": 4})


def test_text_format_has_location_message_note_and_help(capsys):
    write_files({"growth.py": DEFECTIVE_SOURCE})
    assert main(["lint", "growth.py"]) == 1
    assert capsys.readouterr().out == (
        "growth.py:5:40: warning parameter-may-leave-domain: the scale of `height` can be negative\n"
        '  5 |     observe("height", dist.Normal(170, spread), heights)\n'
        "    |                                        ^^^^^^\n"
        "  note: `spread` has a Normal prior, on line 4\n"
        "  help: give `spread` a positive prior, such as HalfNormal\n"
        "\n1 model in 1 file: 1 warning\n"
    )


def test_directory_search_honours_gitignore_and_skips_non_source(lint):
    included = ["a.py", "src/build.py", "src/keep_gen.py"]
    skipped = ["build/a.py", "src/x_gen.py", "src/old/a.py", ".venv/a.py", "env/a.py", "a.txt"]
    write_files(dict.fromkeys([*included, *skipped], DEFECTIVE_SOURCE))
    write_files({".gitignore": "build/\n*_gen.py\n!\n", "src/.gitignore": "/old\n!keep_gen.py\n", "env/pyvenv.cfg": ""})
    assert lint(".", "a.py", "./src/../a.py") == included
    assert lint("src") == included[1:]
    assert lint("build", "src/x_gen.py") == skipped[:2]


def test_unreadable_file_is_one_finding(lint):
    broken = {"a.py": b"x = '\xff'", "b.py": "def f(:", "c.py": b"x = 1\0", "d.ipynb": "{", "e.ipynb": "[]"}
    write_files({**broken, "f.py": DEFECTIVE_SOURCE})
    assert lint(".", keys=("file", "rule")) == [*((name, "syntax-error") for name in broken), ("f.py", DOMAIN_RULE)]


@pytest.mark.parametrize(("first", "encoding"), [("# coding: latin-1", "latin-1"), ("# é", "utf-8-sig")])
def test_lint_handles_encodings_and_line_endings(lint, first, encoding):
    write_files(
        {"a.py": f"{first}\n{DEFECTIVE_SOURCE}".replace('"height"', '"höhe"').replace("\n", "\r\n").encode(encoding)}
    )
    assert lint("a.py", keys=("line", "column", "message")) == [(6, 38, "the scale of `höhe` can be negative")]


def test_notebook_findings_use_cell_lines_and_skip_magics(lint):
    magics = "%matplotlib inline\n!echo it's \\\n  long\nfiles = !ls\nlen?\npip install x\nif files:\n    %cd x\n"
    python = "from __future__ import annotations\nx = (7\n% 2)"
    cells = magics + IMPORTS, "%%bash\nfor f in *; do", python, "def f(:", "%%time\n" + MODEL
    write_files({"a.ipynb": build_notebook(*cells), "r.ipynb": build_notebook("x <- c(1, 2) %*% y {", language="R")})
    assert lint(".", keys=("cell", "line", "rule", "note")) == [
        (5, 1, "syntax-error", ""),
        (6, 5, DOMAIN_RULE, "`spread` has a Normal prior, on cell 6, line 4"),
    ]


def test_explain_reads_a_notebook(capsys):
    write_files({"a.ipynb": build_notebook("%matplotlib inline\n" + IMPORTS, MODEL)})
    assert main(["explain", "a.ipynb", "--format", "json"]) == 0
    (outline,) = json.loads(capsys.readouterr().out)
    assert [(site["name"], site["cell"], site["line"]) for site in outline["sites"]] == [
        ("spread", 3, 3),
        ("height", 3, 4),
    ]


def test_data_option_enables_value_checks(lint, capsys):
    write_files({"a.py": DEFECTIVE_SOURCE.replace("Normal(170, spread)", "Poisson(spread**2)")})
    write_files(
        {"good.json": '{"heights": [1, null]}', "bad.json": '{"heights": [1, -2], "spare": 0}', "other.json": "{}"}
    )
    assert lint("a.py") == lint("a.py", "--data", "good.json") == []
    assert "-2 at index 1" in lint("a.py", "--data", "bad.json", keys=("message",))[0]
    assert main(["lint", "a.py", "--data", "other.json"]) == 0
    assert "no key of the data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "count"),
    [
        (f")  # sitegraph: ignore[funnel, {DOMAIN_RULE}]", 0),
        (")  # noqa  # sitegraph: ignore", 0),
        (f"\n    )  # sitegraph: ignore[{DOMAIN_RULE}]", 0),
        (")  # sitegraph: ignore[funnel]", 1),
        (')\n    "# sitegraph: ignore"', 1),
        (")\n    # sitegraph: ignore", 1),
    ],
)
def test_ignore_comment_suppresses_its_statement(lint, ending, count):
    write_files({"a.py": DEFECTIVE_SOURCE.removesuffix(")\n") + ending + "\n"})
    assert len(lint("a.py")) == count


def test_command_line_overrides_nearest_settings(lint):
    write_files(dict.fromkeys(["a.py", "old/a.py", "quiet/a.py"], DEFECTIVE_SOURCE))
    write_files({"pyproject.toml": '[tool.sitegraph]\nexclude = ["old"]'})
    write_files({"quiet/pyproject.toml": f'[tool.sitegraph]\nignore = ["{DOMAIN_RULE}"]'})
    assert lint(".") == ["a.py"]
    assert lint(".", "--select", f"funnel,{DOMAIN_RULE}") == ["a.py", "quiet/a.py"]
    assert lint(".", "--ignore", DOMAIN_RULE) == lint(".", "--select", "advice", "--ignore", "could-collapse") == []
    assert lint("old/a.py") == lint("old") == ["old/a.py"]
    entry = next(line for line in (ROOT / ".pre-commit-hooks.yaml").read_text().split("\n") if "entry:" in line)
    assert lint(*shlex.split(entry)[3:], "old/a.py", "a.py") == ["a.py"]


def test_helper_defect_is_reported_once_in_helper_file(lint):
    caller = IMPORTS + "from parts import scale\n@model\ndef m(y):\n    observe('y', dist.Normal(0, scale()), y)"
    write_files(
        {"a.py": caller, "b.py": caller, "parts.py": IMPORTS + "def scale():\n    return sample('s', dist.Gamma(-1))"}
    )
    assert lint("a.py", "b.py", keys=("file", "line")) == lint(".", keys=("file", "line")) == [("parts.py", 3)]


@pytest.mark.parametrize(
    ("arguments", "settings", "phrase"),
    [
        (["lint", "missing.py"], "", "missing.py"),
        (["lint", ".", "--select", "unused-inputs"], "", "did you mean `unused-input`"),
        (["lint", ".", "--data", "missing.json"], "", "missing.json"),
        (["lint", "."], 'ignore = ["nothing"]', "pyproject.toml: there is no rule `nothing`"),
        (["lint", "."], 'select = "funnel"', "list of strings"),
        (["lint", "."], "excludes = []", "`excludes`"),
        (["lint", "."], "exclude = [", "pyproject.toml"),
        (["rule", "nothing"], "", "no rule `nothing`"),
    ],
)
def test_bad_usage_exits_2(arguments, settings, phrase, capsys):
    write_files({"pyproject.toml": f"[tool.sitegraph]\n{settings}"})
    assert main(arguments) == 2
    assert phrase in capsys.readouterr().err


def test_rule_describes_one_rule_or_lists_all(capsys):
    for arguments, phrase in ([], "\nunused-latent "), (["funnel"], "# flagged"):
        assert main(["rule", *arguments]) == 0
        assert phrase in capsys.readouterr().out


SOURCE_WITH_CONTROL_CHARACTERS = DEFECTIVE_SOURCE.replace('"height"', repr("h\n::error::%0A{0}[a](b)\x1b[2J"))


def test_text_and_github_formats_escape_names(capsys):
    write_files({"a,b: c.py": SOURCE_WITH_CONTROL_CHARACTERS})
    main(["lint", "."])
    assert not any(line.startswith("::") or "\x1b" in line for line in capsys.readouterr().out.split("\n"))
    main(["lint", ".", "--format", "github"])
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("::warning file=a%2Cb%3A c.py,line=5,col=")
    assert "`h%0A::error::%250A{0}[a](b)\\x1b[2J`" in line


def test_sarif_points_at_rules_and_files(capsys):
    write_files({"a b.py": SOURCE_WITH_CONTROL_CHARACTERS, "n.ipynb": build_notebook(DEFECTIVE_SOURCE)})
    assert main(["lint", ".", "--format", "sarif"]) == 1
    log = json.loads(capsys.readouterr().out)
    (sarif_run,) = log["runs"]
    locations = [result["locations"][0]["physicalLocation"] for result in sarif_run["results"]]
    assert [(location["artifactLocation"]["uri"], location["region"]["startLine"]) for location in locations] == [
        ("a%20b.py", 5),
        ("n.ipynb", 1),
    ]
    first, second = sarif_run["results"]
    assert sarif_run["tool"]["driver"]["rules"][first["ruleIndex"]]["id"] == first["ruleId"] == DOMAIN_RULE
    assert "{{0}}" in first["message"]["text"]
    assert second["message"]["text"].startswith("cell 2, line 5: ")


def test_parallel_lint_reports_same_findings(lint, monkeypatch):
    write_files({f"{name}.py": DEFECTIVE_SOURCE for name in "cab"})
    monkeypatch.setattr(runner, "_MIN_PARALLEL_SOURCE_BYTES", 0)
    assert lint(".") == ["a.py", "b.py", "c.py"]


def test_lint_runs_no_user_code_and_imports_no_slow_library():
    write_files({"a.py": f"import b, numpyro\nopen('ran', 'w')\n{DEFECTIVE_SOURCE}", "b.py": "open('ran', 'w')"})
    code = "import sys, sitegraph.cli as c; c.main(['lint', '.']); print(*sys.modules)"
    tokens = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split()
    assert b"help:" in tokens
    assert not {b"b", b"sympy", b"numba", b"networkx", b"scipy"}.intersection(tokens)
    assert not Path("ran").exists()
