"""Times `infer` on simulated models of several shapes, each at two sizes, in a fresh process with an empty cache.

    python benchmarks/inference.py [MODEL ...]

Cold is from the start of the process to the first posterior; warm is a second run in that process. The last column is
how much longer the warm run takes on ten times the data.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import sitegraph as sg
from sitegraph import dist, model, observe, sample


@model
def logistic(x, y):
    beta = sample("beta", dist.Normal(0, 2), shape=x.shape[1])
    observe("y", dist.Bernoulli(logits=x @ beta), y)


@model
def loop_regression(x, y):
    a, b = sample("a", dist.Normal(0, 5)), sample("b", dist.Normal(0, 5))
    noise = sample("noise", dist.HalfNormal(2))
    for i in range(len(y)):
        observe(("y", i), dist.StudentT(4, a + b * x[i], noise), y[i])


@model
def volatility(y):
    floor, shock = sample("floor", dist.HalfNormal(1)), sample("shock", dist.Beta(2, 4))
    memory, variance = sample("memory", dist.Uniform(0, 1 - shock)), 1.0
    for t in range(len(y)):
        observe(("y", t), dist.Normal(0, np.sqrt(variance)), y[t])
        variance = floor + shock * y[t] ** 2 + memory * variance


@model
def group_counts(group, y):
    mu, tau = sample("mu", dist.Normal(0, 2)), sample("tau", dist.HalfNormal(1))
    effect = sample("effect", dist.Normal(mu, tau), shape=group.max() + 1)
    observe("y", dist.Poisson(np.exp(effect[group])), y)


@model
def mixture(y):
    means, share = sample("means", dist.Ordered(dist.Normal(0, 5)), shape=2), sample("share", dist.Beta(2, 2))
    observe("y", dist.Normal(means[sample("label", dist.Bernoulli(share), shape=len(y))], 1), y)


def simulate_program(name, n):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(n, 8)), rng.normal(size=n)
    if name == "logistic":
        return logistic(x, rng.logistic(size=n) < x @ rng.normal(0, 0.5, 8))
    if name == "loop_regression":
        return loop_regression(x[:, 0], 1 + 2 * x[:, 0] + rng.standard_t(4, n))
    if name == "volatility":
        y, variance = np.zeros(n), 1.0
        for t in range(n):
            y[t] = np.sqrt(variance) * noise[t]
            variance = 0.3 + 0.3 * y[t] ** 2 + 0.4 * variance
        return volatility(y)
    if name == "group_counts":
        group = np.arange(n) // 20
        return group_counts(group, rng.poisson(np.exp(1 + 0.5 * noise[group])))
    return mixture(noise + 4 * (rng.random(n) < 0.3))


SIZES = {"logistic": 5000, "loop_regression": 5000, "volatility": 500, "group_counts": 2000, "mixture": 500}


def measure_inference(name, n, started):
    program = simulate_program(name, n)
    sg.infer(program, seed=1)
    between = time.time()
    post = sg.infer(program, seed=2)
    warm = time.time() - between
    sampled = [site for site in post.keys() if post.plan.treatment(site) == "sampled"]  # noqa: SIM118
    ess = min(row["ess_bulk"] for site in sampled for row in post.summary(site).values())
    print(json.dumps([post.plan.method, between - started, warm, ess]))


def main(names):
    print("| model | rows | method | cold s | warm s | least ESS | warm, over the smaller |\n" + "|---" * 7 + "|")
    for name in names:
        smaller = None
        for n in (SIZES[name], 10 * SIZES[name]):
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, "--one", name, str(n), repr(time.time())]
                output = subprocess.check_output(command, env=os.environ | {"SITEGRAPH_CACHE": cache})
            method, cold, warm, ess = json.loads(output)
            growth = f"{warm / smaller:.1f}" if smaller else ""
            print(f"| {name} | {n:,} | {method} | {cold:.2f} | {warm:.2f} | {ess:.0f} | {growth} |", flush=True)
            smaller = warm


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure_inference(sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
    else:
        main(sys.argv[1:] or SIZES)
