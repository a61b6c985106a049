"""Times the rewrites on large models, each also at a tenth of its size and in a process of its own.

python benchmarks/planner.py [NAME ...]
"""

import resource
import subprocess
import sys
import time

import numpy as np

import sitegraph as sg
from sitegraph import dist, model, observe, sample


@model
def two_levels(group, x, y, groups):
    mu = sample("mu", dist.Normal(0, 10))
    between, within = sample("between", dist.HalfNormal(2)), sample("within", dist.HalfNormal(2))
    slopes = sample("slopes", dist.Normal(0, 10), shape=x.shape[1])
    intercept = sample("intercept", dist.Normal(mu, between), shape=groups)
    observe("y", dist.Normal(intercept[group] + x @ slopes, within), y)


@model
def hidden_markov(y):
    moves = sample("moves", dist.Dirichlet(np.ones(2)), shape=2)
    means, noise = sample("means", dist.Ordered(dist.Normal(0, 5)), shape=2), sample("noise", dist.HalfNormal(2))
    chances = np.ones(2) / 2
    for t in range(len(y)):
        state = sample(("state", t), dist.Categorical(chances))
        observe(("y", t), dist.Normal(means[state], noise), y[t])
        chances = moves[state]


@model
def local_level(y):
    drift, noise = sample("drift", dist.HalfNormal(1)), sample("noise", dist.HalfNormal(2))
    level = 0.0
    for t in range(len(y)):
        level = sample(("level", t), dist.Normal(level, drift if t else 10.0))
        observe(("y", t), dist.Normal(level, noise), y[t])


def simulate_two_levels(rows, rng):
    group, x = rng.integers(rows // 100, size=rows), rng.normal(size=(rows, 3))
    return two_levels(group, x, rng.normal(5 + rng.normal(size=rows // 100)[group] + x @ [1, 0, -2]), rows // 100)


# The size, the recovered site, and what makes the program.
WORKLOADS = {
    "two-level regression": (10**6, "intercept", simulate_two_levels),
    "hidden Markov model": (
        10**4,
        "state",
        lambda n, rng: hidden_markov(rng.normal(3.0 * (np.cumsum(rng.random(n) < 0.05) % 2))),
    ),
    "local level": (10**4, "level", lambda n, rng: local_level(rng.normal(np.cumsum(rng.normal(0, 0.3, n))))),
}


def run_workload(name, size):
    _, recovered, make = WORKLOADS[name]
    program, start = make(size, np.random.default_rng(0)), time.perf_counter()
    post = sg.infer(program, seed=1)
    inferred = time.perf_counter()
    post[recovered]
    drawn, megabytes = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    sampled = [site for site in post.plan.latents if post.plan.treatment(site) == "sampled"]
    ess = min(row["ess_bulk"] for site in sampled for row in post.summary(site).values())
    cells = (
        f"{size:,}",
        post.plan.method,
        f"{inferred - start:.1f}",
        f"{drawn - start:.1f}",
        f"{megabytes:.0f}",
        f"{ess:,.0f}",
    )
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        run_workload(sys.argv[2], int(sys.argv[3]))
    else:
        print(
            "| model | rows or steps | method | `infer` s | with all draws s | peak MB | least ESS |\n"
            + "|---" * 7
            + "|",
            flush=True,
        )
        for name in sys.argv[1:] or WORKLOADS:
            for size in (WORKLOADS[name][0] // 10, WORKLOADS[name][0]):
                subprocess.run([sys.executable, __file__, "--one", name, str(size)], check=True)
