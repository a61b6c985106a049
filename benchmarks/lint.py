"""How long `sitegraph lint` takes as a whole process, on one file and on a repository.

python benchmarks/lint.py

The repository has 2,000 files. 200 hold a model each, in the four libraries by turns, and one in ten of those has a
defect. The rest are copies of the standard library's modules of 2 to 20 kB.
"""

import itertools
import json
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

_BY_SAMPLE = """import {arrays} as xp
import {library}
import {library}.distributions as dist


def effect(name, size):
    scale = {library}.sample(f"{{name}}_scale", dist.PRIOR(1.0))
    with {library}.plate(f"{{name}}_levels", size):
        return {library}.sample(name, dist.Normal(0.0, scale))


def visits(x, clinic, n_clinics, count=None):
    base = {library}.sample("base", dist.Normal(0.0, 2.0))
    slope = {library}.sample("slope", dist.Normal(0.0, 1.0))
    rate = xp.exp(base + slope * x + effect("clinic", n_clinics)[clinic])
    with {library}.plate("rows", len(x)):
        {library}.sample("count", dist.Poisson(rate), obs=count)
"""
MODELS = [
    _BY_SAMPLE.format(library="numpyro", arrays="jax.numpy"),
    _BY_SAMPLE.format(library="pyro", arrays="torch"),
    """import pandas as pd
import pymc as pm

d = pd.read_csv("radon.csv")
county, names = pd.factorize(d.county)

with pm.Model(coords={"county": names}) as radon:
    mean = pm.Normal("mean", 0, 5)
    between = pm.PRIOR("between", 1)
    level = pm.Normal("level", mean, between, dims="county")
    slope = pm.Normal("slope", 0, 1)
    noise = pm.Exponential("noise", 1)
    pm.Normal("y", level[county] + slope * d.floor.values, noise, observed=d.log_radon)
    trace = pm.sample()
""",
    """import numpy as np
from sitegraph import dist, model, observe, sample


@model
def volatility(returns):
    step = sample("step", dist.PRIOR(0.1))
    level = sample("start", dist.Normal(0, 1))
    for t in range(len(returns)):
        level = sample(("level", t), dist.Normal(level, step))
        observe(("returns", t), dist.StudentT(5, 0, np.exp(level)), returns[t])
""",
]


def write_repository(root):
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    others = itertools.cycle([path.read_bytes() for path in library if 2_000 < path.stat().st_size < 20_000])
    for number in range(2000):
        (path := root / f"package{number // 50}" / f"module{number}.py").parent.mkdir(exist_ok=True)
        model = MODELS[number // 10 % 4].replace("PRIOR", "Normal" if number % 100 == 0 else "HalfNormal")
        path.write_bytes(next(others) if number % 10 else model.encode())


def report_timing(label, path):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "sitegraph", "lint", path, "--format=json"], capture_output=True)
        times.append(time.perf_counter() - start)
    print(f"{label:56}{min(times):6.2f} s, {len(json.loads(done.stdout))} findings", flush=True)


def main():
    with tempfile.TemporaryDirectory() as directory:
        write_repository(root := Path(directory))
        for number, library in enumerate(("NumPyro", "Pyro", "PyMC", "sitegraph")):
            report_timing(f"one {library} file", root / "package0" / f"module{10 * number}.py")
        lines = sum(path.read_bytes().count(b"\n") for path in root.rglob("*.py"))
        report_timing(f"2,000 files of {lines:,} lines in all, 200 models", root)


if __name__ == "__main__":
    main()
