#!/usr/bin/env python3
"""Compares probabilistic-programming systems on the same posteriors. docs/performance.md has the protocol."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median_low

HERE = Path(__file__).resolve().parent
PEERS = Path(os.environ.get("PEERS", "")).resolve()
PEERS_PYTHON = PEERS / "py" / "bin" / "python"

if Path(sys.prefix).resolve() != (PEERS / "py").resolve():  # scoring needs the peers' ArviZ
    if not (PEERS / "py" / "pyvenv.cfg").exists():
        print("compare.py: set PEERS to a directory made by benchmarks/comparison/setup.sh", file=sys.stderr)
        sys.exit(2)
    os.execv(PEERS_PYTHON, [str(PEERS_PYTHON), *sys.argv])

import numpy as np
from arviz_stats.base import array_stats
from inputs import CLASSIC, build_primer, build_reader
from run_backend import BACKENDS, CHAINS, CORES, DRAWS
from wide_inputs import WIDE

PRODUCT = "sitegraph"
SECONDARY_BACKEND = "jags"  # it runs few of the workloads, so it has a column of its own
WORKLOADS = CLASSIC | WIDE
PHASES = ("cold", "warm")
MAX_RHAT = 1.05
MAX_Z = 5  # the largest of 1000 z-scores of a correct sampler is about 3.5


def get_model_path(workload, backend):
    return HERE / "workloads" / workload / BACKENDS[backend][1]


def build_environment(backend):
    env = dict(os.environ)
    if backend in ("stan", "jags"):  # activated here, so that micromamba is not timed
        dump = "import json, os; print(json.dumps(dict(os.environ)))"
        env = json.loads(
            subprocess.check_output(["micromamba", "run", "-p", PEERS / "conda", PEERS_PYTHON, "-c", dump])
        )
    for name in ("PYTHONDONTWRITEBYTECODE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR"):
        env.pop(name, None)
    if backend != PRODUCT:  # the chains already fill the cores
        env["OPENBLAS_NUM_THREADS"] = "1"
    return env


def launch_backend(name, workload, backend, env, directory, seed, timeout_seconds):
    """Runs a backend in `directory`. Returns None if it finished, else its status."""
    directory.mkdir(parents=True, exist_ok=True)
    np.savez(directory / "data.npz", **workload.data)
    (directory / "job.json").write_text(json.dumps({"sizes": workload.sizes, "parameters": list(workload.parameters)}))
    (directory / "sitegraph_cache").mkdir()
    python = os.path.abspath(os.environ["SITEGRAPH_PYTHON"]) if backend == PRODUCT else PEERS_PYTHON
    env = env | {
        "SITEGRAPH_CACHE": str(directory / "sitegraph_cache"),
        "PYTENSOR_FLAGS": f"base_compiledir={directory / 'pytensor'}",
        "TMPDIR": str(directory),
        "BENCHMARK_START_TIME": repr(time.monotonic()),
    }
    command = [python, HERE / "run_backend.py", backend, get_model_path(name, backend), str(seed)]
    with open(directory / "log", "w") as log:
        process = subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        try:
            process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            if not (directory / "cold.npz").exists():
                raise
            process.wait(timeout_seconds)
    except subprocess.TimeoutExpired:
        return f"{'failed' if backend == PRODUCT else 'skipped'}: over {timeout_seconds} s"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if process.returncode:
        tail = (directory / "log").read_text(errors="replace")[-3000:]
        print(f"{backend} on {name}:\n{tail}", file=sys.stderr)
        return f"failed: exit status {process.returncode}"


def score_draws(workload, directory):
    """The figures of a finished backend, with the means and their standard errors over both runs."""
    labels = [p + (str(list(i)) if i else "") for p, shape in workload.parameters.items() for i in np.ndindex(shape)]
    result, runs = {"status": "ok"}, []
    for phase in PHASES:
        with np.load(directory / f"{phase}.npz") as file:
            run = dict(file)
        for name, shape in workload.parameters.items():
            if run[name].shape != (CHAINS, DRAWS, *shape) or not np.isfinite(run[name]).all():
                return {"status": f"failed: {name} is not {(CHAINS, DRAWS, *shape)} finite draws"}
        x = np.concatenate([run[p].reshape(CHAINS, DRAWS, -1) for p in workload.parameters], -1).transpose(2, 0, 1)
        if not np.ptp(x, axis=-1).all():
            return {"status": "failed: a chain never moved"}
        ess, seconds = array_stats.ess(x, method="bulk"), float(run["_seconds"])
        result[phase] = {
            "seconds": seconds,
            "min_ess": float(ess.min()),
            "slowest": labels[ess.argmin()],
            "ess_per_second": float(ess.min() / seconds),
            "max_rhat": float(array_stats.rhat(x).max()),
            "divergences": None if run["_divergences"] < 0 else int(run["_divergences"]),
        }
        runs.append(x)
    both = np.concatenate(runs, axis=1)
    result |= {"labels": labels, "mean": both.mean((1, 2)), "mcse": array_stats.mcse(both)}
    if not all(result[phase]["max_rhat"] <= MAX_RHAT for phase in PHASES):
        result["status"] = "failed: R-hat"
    elif np.array_equal(*runs):
        result["status"] = "failed: the seed changed nothing"
    return result


def check_agreement(results):
    """Fails each backend that disagrees on a posterior mean with most of the other converged peers."""
    references = [r for backend, r in results.items() if backend != PRODUCT and r["status"] == "ok"]
    for r in results.values():
        others = [reference for reference in references if reference is not r]
        if "mean" not in r or not others:
            continue
        scores = [np.abs(r["mean"] - o["mean"]) / np.hypot(r["mcse"], o["mcse"]) for o in others]
        r["max_z"], worst = median_low((float(z.max()), int(z.argmax())) for z in scores)
        if r["status"] == "ok" and not r["max_z"] <= MAX_Z:
            r["status"] = f"failed: disagrees on {r['labels'][worst]}"


def run_comparison(workloads, backends, seed, timeout_seconds, scratch):
    """Yields (workload name, {backend: result})."""
    envs = {backend: build_environment(backend) for backend in backends}
    for backend in backends:
        if get_model_path("primer", backend).exists():
            launch_backend("primer", build_primer(), backend, envs[backend], scratch / "primer" / backend, seed, 600)
    for name, workload in workloads.items():
        results = {}
        for backend in backends:
            if not get_model_path(name, backend).exists():
                continue
            directory, primed = scratch / name / backend, scratch / "primer" / backend / "pytensor"
            if primed.exists():
                shutil.copytree(primed, directory / "pytensor")
            status = launch_backend(name, workload, backend, envs[backend], directory, seed, timeout_seconds)
            results[backend] = {"status": status} if status else score_draws(workload, directory)
            shutil.rmtree(directory)
        check_agreement(results)
        yield name, results


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_metrics(result):
    if "cold" not in result:
        return ["-"] * 8
    cold, warm = result["cold"], result["warm"]
    return [
        f"{cold['seconds']:.2f}",
        f"{warm['seconds']:.3f}",
        f"{cold['min_ess']:.0f} / {warm['min_ess']:.0f}",
        f"{cold['ess_per_second']:.0f}",
        f"{warm['ess_per_second']:.0f}",
        f"{max(cold['max_rhat'], warm['max_rhat']):.3f}",
        "-" if cold["divergences"] is None else f"{cold['divergences']} / {warm['divergences']}",
        f"{result['max_z']:.1f}" if "max_z" in result else "-",
    ]


def format_secondary_ratios(results):
    if SECONDARY_BACKEND not in results or results[SECONDARY_BACKEND]["status"] != "ok":
        return results.get(SECONDARY_BACKEND, {"status": "-"})["status"]
    rates = [[results[c][phase]["ess_per_second"] for c in (PRODUCT, SECONDARY_BACKEND)] for phase in PHASES]
    return " / ".join(f"{product_rate / peer_rate:.1f}" for product_rate, peer_rate in rates)


def report_ratios(table, minima, means):
    """Prints the ratios to the best peer. Returns them, and whether they reach `minima` and the geometric `means`."""
    print()
    print_header("workload", "cold s", "cold ratio", "best peer", "warm s", "warm ratio", "best peer", "ratios to JAGS")
    ratios, missing = {phase: {} for phase in PHASES}, []
    for name, results in table.items():
        peers = {c: r for c, r in results.items() if c not in (PRODUCT, SECONDARY_BACKEND) and r["status"] == "ok"}
        if results[PRODUCT]["status"] != "ok" or not peers:
            print_row(name, *["-", "failed" if results[PRODUCT]["status"] != "ok" else "no peer", "-"] * 2, "-")
            missing.append(name)
            continue
        cells = []
        for phase in PHASES:
            rate, best = max((r[phase]["ess_per_second"], c) for c, r in peers.items())
            ratios[phase][name] = results[PRODUCT][phase]["ess_per_second"] / rate
            cells += [f"{results[PRODUCT][phase]['seconds']:.3g}", f"{ratios[phase][name]:.1f}", best]
        print_row(name, *cells, format_secondary_ratios(results))
    parts = [
        f"{phase} geometric mean {geometric_mean(r.values()):.2f}, minimum {min(r.values()):.2f} ({min(r, key=r.get)})"
        for phase, r in ratios.items()
        if r
    ]
    if missing:
        parts.append(f"no ratio for {', '.join(missing)}")
    print(f"\n{PRODUCT} / best peer, ESS/s: {'; '.join(parts)}")
    return ratios, not missing and all(
        min(r.values()) >= (minima[p] or 0) and geometric_mean(r.values()) >= (means[p] or 0) for p, r in ratios.items()
    )


def build_subset_parser(known):
    def parse_names(text):
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"unknown: {', '.join(unknown)} (known: {', '.join(known)})")
        return names

    return parse_names


def main():
    product = os.environ.get("SITEGRAPH_PYTHON")
    available = [c for c in BACKENDS if c != PRODUCT or product]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--posteriordb", type=Path, metavar="DIRECTORY", help="a checkout, from which the data are read"
    )
    parser.add_argument("--workloads", type=build_subset_parser(WORKLOADS), default=list(CLASSIC), metavar="A,B")
    parser.add_argument("--wide", action="store_const", dest="workloads", const=list(WIDE), help="the simulated ones")
    parser.add_argument("--contestants", type=build_subset_parser(BACKENDS), default=available, metavar="A,B")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    parser.add_argument("--seed", type=int, default=1, help="of the cold run; the warm run takes the next")
    parser.add_argument("--limit", type=int, default=90, metavar="SECONDS", help="for each run")
    parser.add_argument("--min-cold", type=float, metavar="R", help="exit 1 unless every cold ratio reaches R")
    parser.add_argument("--min-warm", type=float, metavar="R", help="exit 1 unless every warm ratio reaches R")
    parser.add_argument("--mean-cold", type=float, metavar="R", help="likewise for the cold ratios' geometric mean")
    parser.add_argument("--mean-warm", type=float, metavar="R", help="likewise for the warm ratios' geometric mean")
    args = parser.parse_args()
    means = {"cold": args.mean_cold, "warm": args.mean_warm}
    minima = {"cold": args.min_cold, "warm": args.min_warm}
    gated = any(minimum is not None for minimum in (*minima.values(), *means.values()))
    if PRODUCT in args.contestants and not (product and os.path.isfile(product)):
        parser.error(f"set SITEGRAPH_PYTHON to the path of an interpreter that has {PRODUCT}")
    if gated and (PRODUCT not in args.contestants or len(args.contestants) < 2):
        parser.error(f"--min-cold and --min-warm need {PRODUCT} (set SITEGRAPH_PYTHON) and a peer")
    read = build_reader(args.posteriordb, parser.error)
    workloads = {name: CLASSIC[name](read) if name in CLASSIC else WIDE[name]() for name in args.workloads}

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, so the running backend stops too
    print_header("workload", "backend", "cold s", "warm s", "min ESS", "cold ESS/s", "warm ESS/s",
           "R-hat", "divergences", "max z", "status")  # fmt: skip
    table, ratios, passed = {}, None, True
    with tempfile.TemporaryDirectory(prefix="comparison-") as scratch:
        for name, results in run_comparison(workloads, args.contestants, args.seed, args.limit, Path(scratch)):
            table[name] = results
            for backend, result in results.items():
                print_row(name, backend, *format_metrics(result), result["status"])
    if PRODUCT in args.contestants:
        ratios, passed = report_ratios(table, minima, means)
    if args.json:
        args.json.write_text(json.dumps({"results": table, "ratios": ratios}, default=np.ndarray.tolist) + "\n")
    return 1 if gated and not passed else 0


if __name__ == "__main__":
    sys.exit(main())
