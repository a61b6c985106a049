"""A source-only walk runs no user code and folds only small constants. A missing limit hangs or exhausts memory."""

import re
import sys

import pytest

import sitegraph as sg
from sitegraph.analyzer.model_loader import find_model

OVERSIZED_EXPRESSIONS = [
    *("np.zeros(10**12)", "np.zeros(shape=10**12)", "np.full(fill_value=1, shape=10**11)", "np.eye(10**6)"),
    *("9**9**9", "1 << 10**10", "True << 10**10", "pow(base=3, exp=10**9)", "math.factorial(10**8)"),
    *("[0] * 10**10", "'a' * 10**10", "'a'.ljust(10**10)", "'%1000000000d' % 1", "f'{1:1000000000}'"),
    *("list(range(10**12))", "sum(range(10**12))", "sorted(range(10**12))", "[*range(10**12)]", "1.5 in range(10**15)"),
    *("np.arange(stop=10**12)", "np.arange(0, 1, 1e-12)", "np.linspace(0, 1, 10**11)", "np.array(range(10**12))"),
    *("np.ones((10**5, 1)) * np.ones(10**5)", "np.tile(m, 10**11)", "np.repeat(1, 10**11)", "np.bincount([10**11])"),
    *("np.zeros_like(1, shape=10**11)", "np.zeros(5, dtype='S999999999')", "np.power(9, 9**9, dtype='O')"),
    *("np.power(10**30, 10**9)", "np.ones(10**6).tolist()", "np.zeros(3)[range(10**11)]", "np.ones(10**6).sort()"),
    *("dist.Normal(range(10**11), 1)", "observe('q', dist.Normal(0, 1), range(10**11))", "np.load('absent.npy')"),
]
PATHOLOGICAL_STATEMENTS = {
    "long sum": "x = " + " + ".join(["m"] * 2000),
    "long conjunction": "x = " + " and ".join(["m"] * 600),
    "brackets": "x = " + "(" * 90 + "m" + ")" * 90,
    "signs": "x = " + "-" * 300 + "m",
    "long elif": "if m > 0: pass" + "".join(f"\n    elif m > {index}: x = {index}" for index in range(300)),
    "infinite loop": "while True: pass",
    "squaring": "x = 2\n    while True: x = x * x",
    "doubling": "x = [0]\n    for i in range(99): x = [x, x]\n    str(x)",
    "infinite recursion": "def h(n): return h(n + 1) + h(n + 2)\n    h(0)",
    "nested loops": "[[[0 for i in range(9000)] for j in range(9000)] for k in range(9000)]",
    "large site": "sample('q', dist.Normal(0, 1), shape=10**12)",
    "rejected by libcst": "(x): int = [\n1]",
}


def wrap_in_model(code):
    return f"def f(y):\n    m = sample('m', dist.Normal(0, 1))\n    {code}\n    observe('y', dist.Normal(m, 1), y)\n"


@pytest.mark.parametrize("code", OVERSIZED_EXPRESSIONS)
def test_analyze_does_not_fold_large_computation_or_file_read(code):
    graph = sg.analyze(wrap_in_model(f"deterministic('x', {code})"))
    assert graph.sites["y"].reads == {"m"}
    assert "x" in graph.sites
    assert graph.sites["x"].shape is None or {unknown.line for unknown in graph.unknown} == {3}


@pytest.mark.parametrize("name", PATHOLOGICAL_STATEMENTS)
def test_analyze_continues_after_pathological_statement(name):
    text = wrap_in_model(PATHOLOGICAL_STATEMENTS[name])
    recursion_limit = sys.getrecursionlimit()
    graph = sg.analyze(text)
    assert graph.sites["y"].line == text.count("\n")
    assert re.search(r"y +~ Normal\(m, 1\)", sg.explain(graph))
    assert sys.getrecursionlimit() == recursion_limit


@pytest.mark.parametrize(
    ("code", "size"),
    [("2**3", 8), ("len(f'x_{123456}')", 8), ("np.ones((2, 4)).size", 8), ("int(np.arange(5)[1:].sum())", 10)],
)
def test_analyze_folds_small_constants(code, size):
    assert sg.analyze(wrap_in_model(f"sample('x', dist.Normal(0, 1), shape={code})")).sites["x"].shape == (size,)


def test_analyze_parses_user_modules_without_importing(tmp_path):
    write_marker = f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "__init__.py").write_text(write_marker + "from .priors import slope\n")
    (tmp_path / "parts" / "priors.py").write_text(
        write_marker + "import sitegraph as s\ndef slope(m): return s.sample('b', s.dist.Normal(m, 1))\n"
    )
    (tmp_path / "main.py").write_text(
        write_marker + "import parts as p\nfrom sitegraph import *\n"
        f"@model\ndef m(y):\n    {write_marker}    observe('y', dist.Normal(p.slope(sample('a', dist.Flat())), 1), y)\n"
    )
    graph = sg.SiteGraph(find_model(str(tmp_path / "main.py"), "m").walk_model())
    assert {site.name: site.reads for site in graph.sites} == {"a": set(), "b": {"a"}, "y": {"b"}}
    assert not (tmp_path / "ran").exists()
    assert "parts" not in sys.modules


def test_syntax_error_reports_line():
    with pytest.raises(sg.Error, match=":2: syntax error"):
        sg.analyze("def f():\n    g(a=1, a=2)\n")


def test_analyze_continues_after_loop_over_work_limit():
    loop_body = "".join(
        f"\n            v{index} = v{(index + 1) % 60}.f(v{(7 * index) % 60}, m)" for index in range(60)
    )
    initialization = "".join(f"v{index} = y.a{index}()\n    " for index in range(60))
    graph = sg.analyze(
        wrap_in_model(f"{initialization}for i in y:\n        for j in i:{loop_body}\n            m = v0")
    )
    assert [(unknown.line, unknown.reached_by) for unknown in graph.unknown if unknown.reason == "budget"] == [
        (63, {"m"})
    ]
    assert graph.sites["y"].reads == {"m"}
