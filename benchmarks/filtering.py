"""Times a bootstrap filter on stochastic volatility against a hand-vectorised one and the `particles` package.

    python benchmarks/filtering.py [--peer PYTHON]

`--peer` is a Python that has `particles`, which needs an older numpy than ours. All three resample systematically when
the ESS falls below half. Only ours keeps the paths.
"""

import argparse
import json
import subprocess
import time
import tracemalloc
import warnings

import numpy as np

MU, RHO, SIGMA = -1.0, 0.95, 0.3
STATIONARY_SCALE = SIGMA / np.sqrt(1 - RHO**2)
SIZES = [(1000, 1000), (1000, 10_000), (10_000, 1000), (100_000, 100), (100_000, 1000)]


def simulate_returns(steps, seed=0):
    rng, h = np.random.default_rng(seed), np.full(steps, MU)
    for t in range(1, steps):
        h[t] = MU + RHO * (h[t - 1] - MU) + SIGMA * rng.normal()
    return np.exp(h / 2) * rng.normal(size=steps)


def run_numpy_filter(y, count):
    rng, log_evidence = np.random.default_rng(1), 0.0
    h, log_weights, level, grid = (
        MU + STATIONARY_SCALE * rng.standard_normal(count),
        np.zeros(count),
        0.0,
        np.arange(count),
    )
    for t, seen in enumerate(y):
        if t:
            h = MU * (1 - RHO) + RHO * h + SIGMA * rng.standard_normal(count)
        log_weights -= 0.5 * (h + seen * seen * np.exp(-h))
        top = log_weights.max()
        weights = np.exp(log_weights - top)
        total = weights.sum()
        reached = top + np.log(total / count)
        log_evidence, level = log_evidence + reached - level, reached
        if total * total < 0.5 * count * (weights @ weights):
            parents = np.searchsorted(np.cumsum(weights), (grid + rng.random()) * (total / count))
            h, log_weights, level = h[np.minimum(parents, count - 1)], np.zeros(count), 0.0
    return log_evidence - len(y) / 2 * np.log(2 * np.pi)


def run_particles_filter(y, count):
    import particles
    from particles import state_space_models

    bootstrap = state_space_models.Bootstrap(ssm=state_space_models.StochVol(mu=MU, rho=RHO, sigma=SIGMA), data=y)
    run = particles.SMC(fk=bootstrap, N=count, resampling="systematic", collect="off")
    run.run()
    return run.logLt


def measure_best_time(runs, function, *args):
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        log_evidence = function(*args)
        seconds.append(time.perf_counter() - start)
    return min(seconds), float(log_evidence)


def main(peer):
    import sitegraph as sg
    from sitegraph import dist, model, observe, sample

    @model
    def volatility(y):
        h = sample("start", dist.Normal(MU, STATIONARY_SCALE))
        for t in range(len(y)):
            h = sample(("h", t), dist.Normal(MU + RHO * (h - MU), SIGMA))
            observe(("y", t), dist.Normal(0, np.exp(h / 2)), y[t])

    def run_sitegraph_filter(y, count):
        return sg.infer(volatility(y), "smc", particles=count, seed=1).log_evidence

    warnings.simplefilter("ignore", sg.InferenceWarning)  # in so long a run the earliest states have few ancestors
    run_sitegraph_filter(simulate_returns(10), 100)
    print(
        "| particles | steps | 10⁶ particle-steps/s | over numpy | over `particles` | new data, over numpy | peak MB |"
    )
    print("|---|---|---|---|---|---|---|")
    for count, steps in SIZES:
        y = simulate_returns(steps)
        fresh = min(
            measure_best_time(1, run_sitegraph_filter, simulate_returns(steps, seed), count)[0] for seed in (1, 2, 3)
        )
        (own, log_evidence), (plain, theirs) = (
            measure_best_time(5, run_sitegraph_filter, y, count),
            measure_best_time(5, run_numpy_filter, y, count),
        )
        assert abs(log_evidence - theirs) < 10 * np.sqrt(steps / count), (log_evidence, theirs)
        other = np.nan
        if peer:
            other, _ = json.loads(subprocess.check_output([peer, __file__, "--as-peer", str(count), str(steps)]))
        tracemalloc.start()
        run_sitegraph_filter(y, count)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        ratios = f"{plain / own:.1f} | {other / own:.1f} | {plain / fresh:.1f}"
        print(f"| {count:,} | {steps:,} | {count * steps / own / 1e6:.0f} | {ratios} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--peer")
    parser.add_argument("--as-peer", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(
            json.dumps(
                measure_best_time(5, run_particles_filter, simulate_returns(options.as_peer[1]), options.as_peer[0])
            )
        )
    else:
        main(options.peer)
