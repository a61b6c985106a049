"""Times what is done with a posterior, beside the inference that made it, and `summary` beside ArviZ's.

python benchmarks/posterior.py
"""

import tempfile
import time
import warnings
from pathlib import Path

import arviz_stats
import numpy as np

import sitegraph as sg
from sitegraph import dist, model, observe, sample


@model
def local_level(y):
    drift, noise, level = sample("drift", dist.HalfNormal(1)), sample("noise", dist.HalfNormal(2)), 0.0
    for t in range(len(y)):
        level = sample(("level", t), dist.Normal(level, drift if t else 10.0))
        observe(("y", t), dist.Normal(level, noise), y[t])
    return level


def measure_seconds(job):
    """The better of two runs, so that imports do not count."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_operations(steps, directory):
    rng = np.random.default_rng(0)
    y = rng.normal(np.cumsum(rng.normal(0, 0.3, steps)))
    post, ahead = sg.infer(local_level(y), seed=1), local_level(np.append(y, [np.nan] * (steps // 10)))
    tree, path = post.to_arviz(log_likelihood=False), Path(directory, "posterior.nc")
    jobs = {
        "`infer`": lambda: sg.infer(local_level(y), seed=1),
        "`summary`": post.summary,
        "ArviZ's `summary`": lambda: arviz_stats.summary(tree),
        "`query` of a function": lambda: post.thinned(1).query(lambda level: level > 0).mean,
        "`predictive`": post.predictive,
        "a forecast, a tenth as long": lambda: post.predictive(program=ahead),
        "`log_likelihood`": post.log_likelihood,
        "`loo`": post.loo,
        "`save`": lambda: post.save(path),
        "`load`": lambda: sg.load(path),
    }
    return {name: measure_seconds(job) for name, job in jobs.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        small, large = (measure_operations(parameters - 2, scratch) for parameters in (100, 1000))
    print("| job | 100 parameters, s | 1,000 parameters, s |\n|---|---|---|")
    for job in small:
        print(f"| {job} | {small[job]:.3f} | {large[job]:.3f} |")
