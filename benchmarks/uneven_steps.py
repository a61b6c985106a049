"""Barrier SMC, batched SMC and the cascade on steps that sleep for uneven times, each with the same number of threads.

python benchmarks/uneven_steps.py
"""

import math
import statistics
import time
import warnings

import numpy as np

import sitegraph as sg

STEPS, TILT, REPEATS = 20, 0.5, 5
METHODS = ("smc", "batched-smc", "cascade")
SIZES = ((64, 64), (128, 32))
"""Particles, and threads."""
DURATIONS = {
    "1 step in 25 takes 200 ms, the others 4 ms": lambda rng: 0.2 if rng.random() < 0.04 else 0.004,
    "log-normal, median 8 ms, σ = 1.2": lambda rng: 0.008 * rng.lognormal(0, 1.2),
}


def measure_method(method, duration, particles, workers, seed):
    """Seconds, calls of the step, and the error of the log evidence. A random walk is tilted by exp(TILT · its end)."""
    rng, calls = np.random.default_rng(seed), []

    def step(x):
        calls.append(time.sleep(duration(rng)))
        return x + rng.normal()

    program = sg.steer(0.0, step, value=lambda x: TILT * x, reward=lambda x: TILT * x, max_steps=STEPS)
    start = time.perf_counter()
    post = sg.infer(program, method, particles=particles, workers=workers, seed=seed)
    return time.perf_counter() - start, len(calls), post.log_evidence - STEPS * TILT**2 / 2


def main():
    warnings.simplefilter("ignore", sg.InferenceWarning)
    measure_method("smc", lambda _: 0.0, 8, 2, 0)
    print("| step | particles, threads | method | seconds | speed-up | steps taken | error of log evidence |")
    print("|---|---|---|---|---|---|---|")
    for name, duration in DURATIONS.items():
        for particles, workers in SIZES:
            runs = {method: [] for method in METHODS}
            for seed in range(REPEATS):
                for method in METHODS:
                    runs[method].append(measure_method(method, duration, particles, workers, seed))
            barrier = statistics.median(run[0] for run in runs["smc"])
            for method, own in runs.items():
                seconds, calls, errors = zip(*own, strict=True)
                median, error = statistics.median(seconds), math.sqrt(statistics.fmean(e**2 for e in errors))
                cells = f"{median:.2f} | {barrier / median:.1f} | {statistics.median(calls)} | {error:.2f}"
                print(f"| {name} | {particles}, {workers} | {method} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
