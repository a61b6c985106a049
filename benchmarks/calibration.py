"""Simulation-based calibration of a model for each rewrite and each sampler, and of a sampler broken on purpose.

python benchmarks/calibration.py [--simulations N] [--processes N] [--seed N] [CASE ...]
"""

import argparse
import contextlib
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

import sitegraph as sg
from sitegraph import deterministic, dist, model, observe, sample

RNG = np.random.default_rng(0)
X, GROUP, OTHER = RNG.normal(size=(24, 2)), np.arange(24) % 4, RNG.integers(3, size=24)


@model
def regression(x, y):
    variance = sample("variance", dist.InverseGamma(3, 2))
    slopes = sample("slopes", dist.Normal(0, np.sqrt(variance)), shape=2)
    observe("y", dist.Normal(x @ slopes, np.sqrt(variance)), y)


@model
def crossed(x, y):
    scales = sample("scales", dist.HalfNormal(1), shape=3)
    a, b = sample("a", dist.Normal(0, scales[0]), shape=4), sample("b", dist.Normal(0, scales[1]), shape=3)
    observe("y", dist.Normal(a[GROUP] + b[OTHER] + x @ sample("w", dist.Normal(0, 1), shape=2), scales[2]), y)


@model
def contrasts(y):
    effects = sample("effects", dist.ZeroSumNormal(sample("scale", dist.HalfNormal(1)), (4,)))
    observe("y", dist.Normal(sample("mean", dist.Normal(0, 1)) + effects[GROUP], 1), y)


@model
def drift(y):
    phi, step, x = sample("phi", dist.Uniform(0, 1)), sample("step", dist.LogNormal(-0.5, 0.4)), 0.0
    for t in range(len(y)):
        x = sample(("x", t), dist.Normal(phi * x, step))
        observe(("y", t), dist.Normal(x, 0.5), y[t])


@model
def running_sum(y):
    steps = sample("steps", dist.Normal(0, sample("scale", dist.HalfNormal(1))), shape=len(y))
    observe("y", dist.Normal(deterministic("level", np.cumsum(steps)), 0.5), y)


@model
def conjugates(counts, hits, picks):
    size = sample("size", dist.Gamma(4, 2))
    observe("counts", dist.Poisson(sample("rates", dist.Gamma(size, 1), shape=4)[GROUP]), counts)
    observe("hits", dist.Binomial(10, sample("chance", dist.Beta(size, 2), shape=3)), hits)
    observe("picks", dist.Categorical(sample("shares", dist.Dirichlet(np.ones(3)))), picks)


@model
def hidden_markov(y):
    stay, gap, state = sample("stay", dist.Beta(4, 2)), sample("gap", dist.LogNormal(0.5, 0.3)), 0
    for t in range(len(y)):
        state = sample(("state", t), dist.Bernoulli(stay if state else 1 - stay))
        observe(("y", t), dist.Normal(gap * state, 1), y[t])


@model
def mixture(y):
    means = sample("means", dist.Normal(np.array([-2.0, 2.0]), 0.7))
    labels = sample("labels", dist.Bernoulli(sample("share", dist.Beta(2, 2))), shape=len(y))
    observe("y", dist.Normal(means[labels], 1), y)


@model
def change_point(y):
    when, rates = sample("when", dist.DiscreteUniform(1, len(y) - 1)), sample("rates", dist.Gamma(2, 0.5), shape=2)
    observe("y", dist.Poisson(np.where(np.arange(len(y)) < when, rates[0], rates[1])), y)


@model
def branches(y):
    mean = sample("effect", dist.Normal(0, 2)) if sample("has_effect", dist.Bernoulli(0.5)) else 0.0
    observe("y", dist.Normal(mean, 1), y)
    sample("next", dist.Laplace(mean, 1))


@model
def abundance(seen):
    total = sample("total", dist.Poisson(sample("rate", dist.LogNormal(2.5, 0.4))), shape=3)
    observe("seen", dist.Binomial(total, sample("chance", dist.Beta(6, 6))), seen)


@model
def logistic(x, y):
    observe("y", dist.Bernoulli(logits=x @ sample("w", dist.Normal(0, 1.5), shape=2)), y)


@model
def lasso(x, y):
    mean = x @ sample("w", dist.Laplace(0, 1), shape=2)
    observe("y", dist.Normal(mean, sample("noise", dist.LogNormal(0, 0.5))), y)


@model
def hierarchy(y):
    effects = sample("effects", dist.Normal(sample("mu", dist.Normal(1, 0.5)), sample("tau", dist.HalfNormal(0.7))), 4)
    observe("y", dist.Poisson(np.exp(effects[GROUP])), y)


@model
def two_modes(y):
    observe("y", dist.Normal(sample("x", dist.Normal(0.5, 1.5)) ** 2, 0.3), y)


@model
def volatility(y, has_static=True):
    level, h = sample("level", dist.Normal(0, 0.7)) if has_static else 0.0, 0.0
    for t in range(len(y)):
        h = sample(("h", t), dist.Normal(0.8 * h, 0.5))
        observe(("y", t), dist.Normal(0, np.exp((level + h) / 2)), y[t])


def zeros(count, kind=float):
    return np.zeros(count, kind)


SHORT_RUN_OPTIONS = {"draws": 400}
CHAIN_OPTIONS = {"chains": 2, "draws": 400, "warmup": 200}
CASES = {
    "Gaussian block under a conjugate scale": (regression(X, zeros(24)), SHORT_RUN_OPTIONS),
    "crossed Gaussian effects": (crossed(X, zeros(24)), SHORT_RUN_OPTIONS),
    "effects that sum to zero": (contrasts(zeros(24)), SHORT_RUN_OPTIONS),
    "Gaussian states, with missing values": (drift(np.where(np.arange(12) % 5 == 3, np.nan, 0)), SHORT_RUN_OPTIONS),
    "Gaussian running sum": (running_sum(zeros(40)), SHORT_RUN_OPTIONS),
    "conjugate pairs": (conjugates(zeros(24, int), zeros(3, int), zeros(8, int)), SHORT_RUN_OPTIONS),
    "summed chain": (hidden_markov(zeros(12)), SHORT_RUN_OPTIONS),
    "summed labels": (mixture(zeros(12)), SHORT_RUN_OPTIONS),
    "summed change point": (change_point(zeros(12, int)), SHORT_RUN_OPTIONS),
    "branches and forward draws": (branches(zeros(2)), SHORT_RUN_OPTIONS),
    "summed counts, truncated support": (abundance(zeros(3, int)), SHORT_RUN_OPTIONS),
    "counts with Metropolis updates": (abundance(zeros(3, int)), {"collapse": False, **SHORT_RUN_OPTIONS}),
    "deduplicated rows": (logistic(np.tile(X[:4], (100, 1)), zeros(400, int)), SHORT_RUN_OPTIONS),
    "sufficient statistics": (lasso(np.tile(X, (10, 1)), zeros(240)), SHORT_RUN_OPTIONS),
    "fitted centring": (hierarchy(zeros(24, int)), {"method": "nuts", **SHORT_RUN_OPTIONS}),
    "non-centred chain": (volatility(zeros(10)), {"method": "nuts", **SHORT_RUN_OPTIONS}),
    "independence": (logistic(X, zeros(24, int)), {"method": "independence", **SHORT_RUN_OPTIONS}),
    "nuts": (lasso(X, zeros(24)), {"method": "nuts", "collapse": False, **SHORT_RUN_OPTIONS}),
    "tempered": (two_modes(zeros(2)), {"method": "tempered", "chains": 1}),
    "mh": (branches(zeros(2)), {"method": "mh", **CHAIN_OPTIONS}),
    "importance": (volatility(zeros(5)), {"method": "importance", "particles": 2000}),
    "smc": (volatility(zeros(10), False), {"method": "smc", "particles": 2000}),
    "smc, collapsed states": (drift(zeros(10)), {"method": "smc", "particles": 2000}),
    "smc, summed states": (hidden_markov(zeros(10)), {"method": "smc", "particles": 2000}),
    "batched-smc": (volatility(zeros(5)), {"method": "batched-smc", "particles": 500}),
    "cascade": (volatility(zeros(5)), {"method": "cascade", "particles": 500}),
    "pmmh": (volatility(zeros(10)), {"method": "pmmh", "particles": 50, **CHAIN_OPTIONS}),
    "pgibbs": (volatility(zeros(10)), {"method": "pgibbs", "particles": 20, **CHAIN_OPTIONS}),
    "smc2": (volatility(zeros(10)), {"method": "smc2", "particles": 500}),
}
SLOW_METHODS = ("mh", "batched-smc", "cascade", "pgibbs")
"""They get a quarter of the simulations."""
BROKEN_CASE_NAME = "broken: the density squared"


def patch_squared_density():
    """Samplers see twice the log density. Density verification is off, or it would catch that first."""
    from sitegraph.inference.density.target import Target
    from sitegraph.inference.density.verification import DensityVerifier

    patches, values = contextlib.ExitStack(), Target.compute_log_densities
    patches.enter_context(mock.patch.object(Target, "compute_log_densities", lambda *a, **k: 2 * values(*a, **k)))
    patches.enter_context(mock.patch.object(DensityVerifier, "verify_log_density", lambda *_: None))
    return patches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, BROKEN_CASE_NAME])
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--seed", type=int, default=1)
    asked = parser.parse_args()
    print("| case | simulations | quantities | p | `infer` warned |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(asked.processes) if asked.processes else contextlib.nullcontext() as pool:
        for name in asked.cases:
            program, options = CASES["independence" if name == BROKEN_CASE_NAME else name]
            count = max(asked.simulations // (4 if name in SLOW_METHODS else 1), 10)
            with patch_squared_density() if name == BROKEN_CASE_NAME else contextlib.nullcontext():
                executor = None if name == BROKEN_CASE_NAME else pool
                result = sg.calibrate(program, count, seed=asked.seed, executor=executor, **options)
            cells = name, count, len(result), f"{result.p_value:.2g}", len(result.warnings)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            if not result.passed and name != BROKEN_CASE_NAME:
                print(result, flush=True)


if __name__ == "__main__":
    main()
