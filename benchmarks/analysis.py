"""How the analysis scales with the source and with the data.

python benchmarks/analysis.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sitegraph as sg
from sitegraph import dist, model, observe, sample

GROUP = """
    m{n} = sample("m{n}", dist.Normal(mu, 1))
    s{n} = sample("s{n}", dist.HalfNormal(1))
    for i in range(len(y)):
        if x[i] > {n}:
            observe(("y{n}", i), dist.Normal(m{n} + mu * x[i], s{n}), y[i])"""


def generate_source(lines):
    head = 'from sitegraph import *\n\n@model\ndef groups(x, y):\n    mu = sample("mu", dist.Normal(0, 5))'
    return head + "".join(GROUP.format(n=n) for n in range(lines // 5 - 1)) + "\n"


@model
def plate(y):
    mu = sample("mu", dist.Normal(0, 5))
    for i in range(len(y)):
        theta = sample(("theta", i), dist.Normal(mu, 1))
        observe(("y", i), dist.Normal(theta, 1), y[i])


def report_timing(label, function, *args, repeats=3):
    def measure_seconds():
        start = time.perf_counter()
        function(*args)
        return time.perf_counter() - start

    print(f"{label:52}{min(measure_seconds() for _ in range(repeats)):9.3f} s", flush=True)


def run_explain_process(path):
    subprocess.run([sys.executable, "-m", "sitegraph", "explain", path], check=True, capture_output=True)


def main():
    with tempfile.TemporaryDirectory() as directory:
        for lines in (30, 840):
            (path := Path(directory, "groups.py")).write_text(generate_source(lines))
            report_timing(f"sitegraph explain, {lines} lines, whole process", run_explain_process, path)
    for lines in (100, 400, 1600):
        report_timing(f"analyze, {lines} lines", sg.analyze, generate_source(lines))
    rng = np.random.default_rng(0)
    for size in (10, 10**6):
        report_timing(
            f"specialize, a plate of {size:,}", lambda p: len(sg.specialize(p).sites), plate(rng.normal(size=size))
        )
    for sites in (10**4, 10**5):
        program = plate(rng.normal(size=sites // 2))
        report_timing(f"instance, {sites:,} sites", lambda p: len(sg.instance(p).sites), program, repeats=1)
        report_timing(
            "  and the reads of each", lambda p: [site.reads for site in sg.instance(p).sites], program, repeats=1
        )


if __name__ == "__main__":
    main()
