"""Times whole processes: the import, the first runs after installation, and `sitegraph run_job` on data of two sizes.

python benchmarks/processes.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODELS = """
import numpy as np
from sitegraph import dist, model, observe, sample

@model
def normal_groups(group, y):
    mu, tau = sample("mu", dist.Normal(0, 2)), sample("tau", dist.HalfNormal(1))
    effect = sample("effect", dist.Normal(mu, tau), shape=group.max() + 1)
    observe("y", dist.Normal(effect[group], 2), y)

@model
def count_groups(group, y):
    mu, tau = sample("mu", dist.Normal(0, 2)), sample("tau", dist.HalfNormal(1))
    effect = sample("effect", dist.Normal(mu, tau), shape=group.max() + 1)
    observe("y", dist.Poisson(np.exp(effect[group])), y)

@model
def not_compiled(y):
    mu, sigma = sample("mu", dist.Normal(0, 5)), sample("sigma", dist.HalfNormal(5))
    observe("y", dist.Normal(eval("mu"), sigma), y)
"""
JOBS = {
    "a Gaussian block": ["normal_groups"],
    "NUTS": ["count_groups"],
    "a model that falls back to interpreted execution": ["not_compiled"],
    "both a block and NUTS": ["normal_groups", "--method", "nuts"],
}


def measure_process_seconds(*arguments, **caches):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=os.environ | caches, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def run_job(job, rows, directory, *, is_first):
    """With an empty cache of models; and of samplers too, if it `is_first`."""
    rng, group = np.random.default_rng(0), np.arange(rows) // 10
    y = rng.poisson(np.exp(1 + 0.5 * rng.normal(size=rows)[group]))
    (data := directory / "data.json").write_text(json.dumps({"group": group.tolist(), "y": y.tolist()}))
    name, *options = JOBS[job]
    caches = {"SITEGRAPH_CACHE": tempfile.mkdtemp(dir=directory)}
    caches |= {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=directory)} if is_first else {}
    command = ["-m", "sitegraph", "run", f"{directory / 'models.py'}::{name}", "--data", data, "--seed", "1", *options]
    return measure_process_seconds(*command, **caches)


def main(directory):
    (directory / "models.py").write_text(MODELS)
    for statement in ("import sitegraph", "from sitegraph import dist, model", "from sitegraph import infer"):
        print(f"`{statement}`: {min(measure_process_seconds('-c', statement) for _ in range(3)):.2f} s")
    print("\n| `sitegraph run` with | first, 1,000 rows | 1,000 rows | 10,000 rows |\n|---|---|---|---|")
    for job in JOBS:
        times = [run_job(job, 1000, directory, is_first=True)]
        times += [min(run_job(job, rows, directory, is_first=False) for _ in range(2)) for rows in (1000, 10_000)]
        print(f"| {job} | {' | '.join(f'{value:.1f}' for value in times)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
