"""Damaged source, notebooks and data get an answer or a clear error. SITEGRAPH_FUZZ=FIRST:LAST sets the seeds."""

import ast
import contextlib
import copy
import io
import json
import os
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sitegraph as sg
from sitegraph.cli import main
from sitegraph.report.lint.runner import NOT_CHECKED_MARKER

ROOT = Path(__file__).parent.parent
SEEDS = range(*map(int, os.environ.get("SITEGRAPH_FUZZ", "0:15").split(":")))
CASES = [ast.parse(path.read_text("utf-8")) for path in sorted(ROOT.glob("tests/report/lint_cases/*.py"))]
EDGE_VALUES = """None; ...; 0; -1; 2**70; 1e308; 1j; ''; b'a'; (); []; {}; {1}; [[]]; np.nan; np.zeros((0, 2)); True
    lambda: 0; range(3); [*y]; (i for i in y); f'{y!r:>{y}}'; (z := y); y[::0]; y[None, ...]; y @ y; dist; sample; ~y"""
EDGE_STATEMENTS = [
    *("return", "del y", "raise y", "assert y", "y += 1", "y[0], *z = y", "import y.z", "global np", "yield y"),
    *("if y: BODY", "while y: BODY", "for y in y: BODY", "with y as z: BODY", "class C: BODY", "def y(): BODY"),
    *("try: BODY\nexcept y: BODY\nfinally: BODY", "match y:\n case [z, *_]: BODY", "for _ in range(3): BODY"),
]
EDGE_JSON = [
    None,
    True,
    -1,
    1e400,
    10**400,
    "",
    "\ud800",
    "\0",
    [],
    {},
    [[]],
    [None],
    [1, "a"],
    [[1], [1, 2]],
    {"y": 1},
]
EDGE_TEXT = [
    *("\n", "\r", "\0", "\f", "\ufeff", '"', "'''", "\\", ",", ";", "\t", " ", "(", "%", "%%time\n", "!", "?", "="),
    *("NA", "1e999", "-", "1,5", "9" * 30, "é", "\u2028", "²", "٣", "#", "2020-01-01", "true", "_"),
]


def mutate_tree(tree, donors, rng):
    """One or a few parts of the tree are replaced by parts of the donors, or by odd ones."""
    tree = copy.deepcopy(tree)
    parts = [node for donor in donors for node in ast.walk(donor)]
    values = [node for node in parts if isinstance(node, ast.expr)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        places = [(owner, name) for owner in ast.walk(tree) for name, _ in ast.iter_fields(owner)]
        owner, name = rng.choice([place for place in places if is_code_field(*place) and place[1] != "decorator_list"])
        held = getattr(owner, name)
        old = rng.choice(held) if isinstance(held, list) else held
        if isinstance(old, ast.expr):
            odd = ast.parse(rng.choice(EDGE_VALUES.replace("\n", ";").split(";")).strip()).body[0].value
            new = odd if rng.random() < 0.3 else copy.deepcopy(rng.choice(values))
        elif rng.random() < 0.5:
            new = copy.deepcopy(rng.choice([node for node in parts if isinstance(node, ast.stmt)]))
        else:
            new = ast.parse(rng.choice(EDGE_STATEMENTS).replace("BODY", "pass")).body[0]
            for inner in [node for node in ast.walk(new) if isinstance(getattr(node, "body", None), list)]:
                inner.body = [copy.deepcopy(old)]
        setattr(owner, name, [new if item is old else item for item in held] if isinstance(held, list) else new)
    return tree


def is_code_field(owner, name):
    held = getattr(owner, name)
    items = held if isinstance(held, list) else [held]
    is_code = bool(items) and all(isinstance(item, ast.expr | ast.stmt) for item in items)
    return is_code and not isinstance(owner, ast.JoinedStr | ast.FormattedValue)


def generate_source(rng):
    case = rng.choice(CASES)
    imports = [node for node in case.body if isinstance(node, ast.Import | ast.ImportFrom)]
    first, second = (rng.choice([node for node in case.body if isinstance(node, ast.FunctionDef)]) for _ in range(2))
    return ast.unparse(ast.Module([*imports, mutate_tree(first, [first, second], rng)], []))


def corrupt_text(text, rng):
    for _ in range(rng.choice([0, 1, 1, 3, 8])):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(EDGE_TEXT) + text[at + rng.choice([0, 0, 1, 5]) :]
    return text


def mutate_json(value, rng, probability):
    if rng.random() < probability:
        return rng.choice(EDGE_JSON)
    if isinstance(value, dict):
        return {key: mutate_json(item, rng, probability) for key, item in value.items() if rng.random() > probability}
    return [mutate_json(item, rng, probability) for item in value] if isinstance(value, list) else value


def generate_notebook(rng):
    texts = [corrupt_text(text, rng) for text in generate_source(rng).split("\n\n")]
    cells = [{"cell_type": "code", "source": text.splitlines(True)} for text in ["%matplotlib inline", *texts]]
    whole = {"cells": cells, "metadata": {"kernelspec": {"language": "python"}}, "nbformat": 4}
    return json.dumps(mutate_json(whole, rng, rng.choice([0, 0.03]))).encode()


def generate_data(rng):
    columns, kind = {"y": [2.5, 8, -3, 7], "group": ["a", "b", "a", "c"], "n": [1, 2, 3, 4]}, rng.randrange(3)
    if kind == 0:
        rows = [rng.choice(",;\t").join(map(str, row)) for row in [columns, *zip(*columns.values(), strict=True)]]
        text = "\n".join(row.replace(";", ",").replace("\t", ",") if rng.random() < 0.95 else row for row in rows)
        return "csv", corrupt_text(text, rng).encode(rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"]), "replace")
    if kind == 1:
        text = json.dumps(mutate_json(columns, rng, 0.08))
        return "json", (corrupt_text(text, rng) if rng.random() < 0.2 else text).encode()
    kinds = ["f8", "f2", "i1", "u8", "?", "c16", "M8[s]", "S3", "U3", "O", "f8,i8"]
    arrays = {name: np.ones(rng.choice([(4,), (4,), (), (0,), (4, 1)]), rng.choice(kinds)) for name in columns}
    np.savez(file := io.BytesIO(), **arrays)
    content = bytearray(file.getvalue())
    content[rng.randrange(len(content))] ^= rng.choice([0, 0, 1, 255])
    return "npz", bytes(content)


GROUPS = """
from sitegraph import dist, model, observe, sample
@model
def groups(y, group, n):
    observe("y", dist.Normal(sample("mean", dist.Normal(0, 1), shape=group.max() + 1)[group], 1 + n**2), y)
"""


def run_command(command, file, *options):
    """The exit status, stdout and stderr. Status 2 must come with an error that names a file."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        status = main([command, str(file), *map(str, options)])
    output, messages = stdout.getvalue(), stderr.getvalue()
    error = re.search(r"^sitegraph: error: (.*)", messages, re.MULTILINE)
    assert (status == 2) == bool(error), messages
    assert bool(output) == (not error or error[1].startswith("cannot save")), messages
    assert not error or error[1].removeprefix("cannot save to ").startswith(str(file.parent)), messages
    assert NOT_CHECKED_MARKER not in messages
    return status, output, messages


def run_explain(file, rng, *options):
    """The error messages, or None if there is a well-formed explanation."""
    output_format = rng.choice(["text", "json", "dot", "html"])
    status, output, messages = run_command("explain", file, "--format", output_format, *options)
    if status == 2:
        return messages
    assert status == 0
    if output_format == "json":
        assert json.loads(output)
    else:
        assert re.search({"text": r"\w", "dot": r"(?s)^digraph.*}\s*$", "html": r"</html>\s*$"}[output_format], output)
    return None


def run_lint(file, *options):
    """The names of the violated rules, or None after an input error. Every format must report the same status."""
    status, output, _ = run_command("lint", file, "--format", "json", *options)
    text_status, _, _ = run_command("lint", file, *options)
    sarif_status, sarif, _ = run_command("lint", file, "--format", "sarif", *options)
    assert status == text_status == sarif_status
    if status == 2:
        return None
    rules = [finding["rule"] for finding in json.loads(output)]
    assert status == bool(rules)
    assert rules == [result["ruleId"] for result in json.loads(sarif)["runs"][0]["results"]]
    return rules


def is_valid_python(text):
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(text, "<mutant>", "exec")
    except SyntaxError:
        return False
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_source_is_analyzed_unless_python_rejects_it(seed, tmp_path):
    rng, file = random.Random(seed), tmp_path / "m.py"
    file.write_text(text := generate_source(rng), "utf-8")
    error, is_valid = run_explain(file, rng), is_valid_python(text)
    assert ("syntax-error" not in run_lint(file)) == is_valid
    if is_valid and error:
        assert "has no @model" in error and "@model" not in text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_explain_and_lint_report_the_same_damage_to_a_notebook(seed, tmp_path):
    rng, file = random.Random(seed), tmp_path / "m.ipynb"
    file.write_bytes(generate_notebook(rng))
    error, rules = run_explain(file, rng), run_lint(file)
    assert rules is not None
    assert not error or re.search("has no @model|is not a notebook|syntax error", error)
    messages = run_command("explain", file)[2]
    assert ("syntax-error" in rules) == bool(re.search("the cell is skipped|is not a notebook|syntax error", messages))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_data_give_finite_draws_or_an_input_error(seed, tmp_path):
    rng, file = random.Random(seed), tmp_path / "m.py"
    suffix, content = generate_data(rng)
    (data_file := tmp_path / f"data.{suffix}").write_bytes(content)
    file.write_text(GROUPS)
    error, rules = run_explain(file, rng, "--data", data_file), run_lint(file, "--data", data_file)
    status, _, messages = run_command("run", file, "--data", data_file, "--draws", 5, "--out", tmp_path / "post.nc")
    if error or rules is None:
        assert status == 2 and data_file.name in messages
    if status == 2:
        assert not (tmp_path / "post.nc").exists()
    else:
        post = sg.load(tmp_path / "post.nc")
        assert status == bool(post.problems) and np.isfinite(post["mean"]).all()


ROWS = st.lists(
    st.tuples(st.floats(-1e3, 1e3), st.sampled_from(["a", "b", "north east", "é"]), st.integers(-5, 5)),
    min_size=1,
    max_size=6,
)


@given(rows=ROWS, file_format=st.sampled_from([",", ";", "\t", "columns", "records", "npz"]))
def test_valid_data_give_the_exact_evidence_in_every_format(rows, file_format, tmp_path_factory):
    directory, names = tmp_path_factory.mktemp("data"), ["y", "group", "n"]
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    if file_format == "npz":
        np.savez(data_file := directory / "data.npz", **columns)
    elif file_format in ("columns", "records"):
        content = columns if file_format == "columns" else [dict(zip(names, row, strict=True)) for row in rows]
        (data_file := directory / "data.json").write_text(json.dumps(content))
    else:
        lines = [file_format.join(map(str, row)) for row in [names, *rows]]
        (data_file := directory / "data.csv").write_text("\n".join(lines), "utf-8")
    (file := directory / "m.py").write_text(GROUPS)
    options = ["--data", data_file, "--decimal", "point", "--draws", 5, "--out", directory / "post.nc"]
    status, _, messages = run_command("run", file, *options)
    assert status == 0, messages
    y, group, n = map(np.array, columns.values())
    expected = stats.multivariate_normal(cov=(group[:, None] == group) + np.diag((1.0 + n**2) ** 2)).logpdf(y)
    assert sg.load(directory / "post.nc").log_evidence == pytest.approx(expected)
