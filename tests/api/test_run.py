"""`sitegraph run`."""

import os
import select
import signal
import subprocess
import sys

import pytest

import sitegraph as sg
from sitegraph.cli import main

MODELS = """\
from sitegraph import dist, model, observe, sample

@model
def location(y, noise=1.0):
    mu = sample("mu", dist.Normal(0, 1))
    observe("y", dist.Normal(mu, noise), y)

@model
def long():
    for i in range(300):
        sample(("k", i), dist.Poisson(3))
"""
GROUPS = """\
import numpy as np
from sitegraph import dist, model, observe, sample

@model
def groups(county, y, scale, noise):
    alpha = sample("alpha", dist.Normal(np.zeros(county.max() + 1), scale))
    observe("y", dist.Normal(alpha[county], noise), y)
"""
FILES = {
    "groups.py": GROUPS,
    "houses.csv": "Radon survey\nCounty;Y\nAnoka;1,5\nAitkin;10\nAnoka ;4,5\n",
    "prior.json": '{"scale": 1, "noise": 50}',
    "models.py": MODELS,
    "only.py": MODELS[: MODELS.rindex("@model")],
    "none.py": "x = 1\n",
    "syntax.py": "def f(:\n",
    "raises.py": "x = 1 / 0\n",
    "data.json": '{"y": [1, 2, null, 3]}',
    "other.json": '{"z": 1}',
    "negative.json": '{"y": [1], "noise": -2}',
}


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def run(capsys):
    return lambda line: (main(["run", *line.split()]), *capsys.readouterr())


def test_run_prints_summary(run):
    status, out, err = result = run("models.py::location --data data.json --seed 1")
    assert (status, err) == (0, "")
    header, row = (line.split() for line in out.splitlines()[:2])
    cells = dict(zip(header, map(float, row[1:]), strict=True))
    assert cells["mean"] == pytest.approx(1.5, abs=4.5 * cells["mcse"])  # a false-alarm rate of 7e-6
    assert "`y` has 1 missing" in out
    assert run("only.py --data data.json --seed 1") == result


def test_run_with_warnings_exits_with_1(run):
    status, out, err = run("only.py --data data.json --seed 1 --draws 2 --method independence")
    assert status == 1 and out.startswith("warning: ") and "too few" in err


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("absent.py", "absent.py"),
        ("none.py", "no @model"),
        ("syntax.py", "syntax.py:1"),
        ("raises.py", "ZeroDivisionError"),
        ("models.py", "location, long"),
        ("models.py::nope", "`nope`"),
        ("only.py", "--data"),
        ("only.py --data absent.json", "absent.json"),
        ("only.py --data other.json", "`y`"),
        ("only.py --data negative.json", "only.py:6: site `y`"),
        ("only.py --data data.json --data negative.json", "in data.json and in negative.json"),
        ("only.py --data data.json --set nois=2", "did you mean `noise`"),
        ("only.py --data data.json --set noise=1,5", "write a number as 1.5"),
        ("only.py --data data.json --set noise=big", "uses it as a number"),
        ("only.py --data data.json --seed -1", "seed"),
        ("only.py --data data.json --method gibs", "gibs"),
    ],
)
def test_bad_input_exits_with_2(run, line, phrase):
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert err.startswith("sitegraph: error: ") and phrase in err


def test_bad_usage_exits_with_2(run):
    with pytest.raises(SystemExit, match="2"):
        run("only.py --seed one")


def test_run_shows_progress_on_terminal_and_stops_on_sigint():
    termios = pytest.importorskip("termios")
    controller, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with subprocess.Popen(
        [sys.executable, "-m", "sitegraph", "run", "models.py::long", "--draws", "100000"],
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as process:
        try:
            output = b""
            while b"%|" not in output:
                assert select.select([controller], [], [], 120)[0], output
                output += os.read(controller, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        finally:
            process.kill()
            os.close(controller)
            os.close(terminal)


def parse_summary_rows(summary):
    header, *rows = (line.split() for line in summary.splitlines())
    return {row[0]: dict(zip(header, row[1:], strict=False)) for row in rows if row}


def test_run_labels_rows_and_merges_files_with_settings(run):
    status, out, err = run("groups.py --data houses.csv --data prior.json --set noise=1 --seed 1")
    assert (status, err) == (0, "")
    rows = parse_summary_rows(out)
    for label, mean in (("Aitkin", 10 / 2), ("Anoka", (1.5 + 4.5) / 3)):  # the sum over n + 1
        row = rows[f"alpha[{label}]"]
        assert float(row["mean"]) == pytest.approx(mean, abs=4.5 * float(row["mcse"]))  # false alarms: 7e-6 each


def test_explain_and_lint_accept_data_options():
    for command in ("explain", "lint"):
        assert main([command, "groups.py", "--data", "houses.csv", "--set", "scale=1", "--set", "noise=1"]) == 0


def test_out_option_saves_posterior(run):
    assert run("only.py --data data.json --seed 1 --out post.nc")[0] == 0
    assert sg.load("post.nc").query("mu").mean == pytest.approx(1.5, abs=0.036)  # 4.5 standard errors


@pytest.mark.parametrize(("out", "phrase"), [("absent/p.nc", "absent"), (".", "regular file"), ("data.json", "input")])
def test_out_option_is_validated_before_sampling(run, monkeypatch, out, phrase):
    monkeypatch.setattr("sitegraph.inference.infer.infer", lambda *_, **__: pytest.fail("it sampled"))
    status, _, err = run(f"only.py --data data.json --out {out}")
    assert status == 2 and phrase in err


def test_run_prints_summary_after_failed_save(run, tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "removes.py").write_text(f"import os; os.rmdir('results')\n{FILES['only.py']}")
    status, out, err = run("removes.py --data data.json --seed 1 --out results/post.nc")
    assert status == 2 and "mu" in parse_summary_rows(out) and "post.nc" in err
