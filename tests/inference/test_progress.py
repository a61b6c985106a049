"""Progress output."""

import os
import subprocess
import sys

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import dist, model, observe, sample

pytestmark = pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")  # the runs are short


@model
def location(y):
    observe("y", dist.Normal(sample("x", dist.Normal(0, 1)), 1), y)


def test_progress_is_shown_on_request(capsys):
    sg.infer(location(np.linspace(0, 1, 50)), "mh", seed=1, draws=30)
    assert capsys.readouterr() == ("", "")
    sg.infer(location(np.linspace(0, 1, 50)), "mh", seed=1, draws=30, progress=True)
    captured = capsys.readouterr()
    assert "%|" in captured.err and not captured.out


def test_first_compilation_is_announced_once_if_progress_is_enabled(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from sitegraph.inference.compiler.kernels import special_functions as f\n"
        "from sitegraph.inference.parallel.thread_pool import ThreadPool\n"
        "for progress, function in ((None, f.sign), (True, f.truncate), (True, f.mantissa)):\n"
        "    print(progress, file=__import__('sys').stderr)\n"
        "    with ThreadPool(progress):\n"
        "        function.compile('(float64,)')\n"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)
    assert [line[:22] for line in process.stderr.splitlines()] == ["None", "True", "sitegraph is compiling", "True"]
