"""The disk cache of compiled kernels."""

import os
import subprocess
import sys

SCRIPT = """
import sitegraph as sg

@sg.model
def location():
    sg.observe("y", sg.dist.Normal(sg.sample("x", sg.dist.Normal(0, 1)), 1), 2.0)

print(sg.infer(location(), "nuts", seed=1)["x"].mean())
"""


def run_script_with_cache(cache, directory):
    (script := directory / "script.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment["SITEGRAPH_CACHE"] = str(cache)
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)
    assert (process.returncode, process.stderr) == (0, "")
    return float(process.stdout)


def test_disk_cache_is_reused_and_optional(tmp_path):
    cache = tmp_path / "cache"

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*") if path.suffix in (".py", ".nbi", ".nbc")}

    expected_mean, files = run_script_with_cache(cache, tmp_path), get_modification_times()
    assert any(path.suffix == ".nbc" for path in files)
    assert run_script_with_cache(cache, tmp_path) == expected_mean
    assert get_modification_times() == files, "the second process compiled again"

    for path in files:
        path.write_bytes(path.read_bytes()[:40])
    assert run_script_with_cache(cache, tmp_path) == expected_mean

    (blocked := tmp_path / "file").touch()  # unlike permissions, this stops root too
    assert run_script_with_cache(blocked / "cache", tmp_path) == expected_mean
