"""`executor=` on threads, on processes and on a Dask cluster on loopback. None of the workers can import this file."""

import dataclasses
import linecache
import multiprocessing
import os
import signal
import threading
from concurrent.futures import InterpreterPoolExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client, LocalCluster
from scipy import stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample
from sitegraph.inference.parallel.executors import Executor

pytestmark = pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")  # the runs are short
Y = np.array([0.3, -1.2, 2.5, 0.8, 1.1])
SHIFT = 0.0


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(1) as pool:
        yield pool


@pytest.fixture(scope="module")
def dask():
    network_options = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=2, **network_options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(params=["threads", "processes", "dask"])
def executor(request):
    return request.getfixturevalue(request.param)


def add_shift(x):
    return x + SHIFT


@model
def robust(y):
    centre = sample("centre", dist.Normal(0, 2))
    spread = sample("spread", dist.Normal(1, 1))
    observe("y", dist.StudentT(4, add_shift(centre), spread), y)


@model
def heavy(y):
    observe("y", dist.Cauchy(add_shift(sample("centre", dist.Normal(0, 2))), 1), y)


@pytest.mark.parametrize("method", ["nuts", "independence", "tempered", "mh"])
def test_draws_do_not_depend_on_executor(method, executor, monkeypatch):
    options = {"seed": 3, "chains": 2, "draws": 40} | ({"warmup": 40} if method in ("nuts", "mh") else {})
    local = sg.infer(robust(Y), method, **options)
    submitted = []
    submit = Executor.submit
    monkeypatch.setattr(Executor, "submit", lambda *args: submitted.append(args) or submit(*args))
    remote = sg.infer(robust(Y), method, executor=executor, **options)
    assert submitted
    np.testing.assert_array_equal([remote["centre"], remote["spread"]], [local["centre"], local["spread"]])
    assert (remote.rejected, remote.problems, remote.plan.reasons) == (
        local.rejected,
        local.problems,
        local.plan.reasons,
    )


@model
def volatility(y):
    spread = sample("spread", dist.Uniform(0.1, 1))
    h = 0.0
    for t in range(len(y)):
        h = sample(("h", t), dist.Normal(0.9 * h, spread))
        observe(("y", t), dist.Normal(0, np.exp(h / 2)), y[t])


@pytest.mark.parametrize("options", [{"method": "smc", "particles": 50}, {"method": "pmmh", "draws": 20, "warmup": 20}])
def test_particle_draws_are_identical_on_dask(options, dask):
    local, remote = (
        sg.infer(volatility(Y), seed=1, chains=3, executor=executor, **options) for executor in (None, dask)
    )
    np.testing.assert_array_equal(remote["h"], local["h"])


def test_infer_many_returns_complete_posteriors(executor, monkeypatch):
    monkeypatch.setitem(globals(), "SHIFT", 1.5)  # a worker must see the globals as they are now
    programs = {"low": heavy(Y), "high": heavy(Y + 3)}
    local = sg.infer_many(programs, seed=1)
    remote = sg.infer_many(programs, seed=1, executor=executor)
    grid = np.linspace(-12, 12, 4001)
    for (name, post), y in zip(remote.items(), (Y, Y + 3), strict=True):
        np.testing.assert_array_equal(post["centre"], local[name]["centre"])
        joint = stats.norm.pdf(grid, 0, 2) * stats.cauchy.pdf(y[:, None], grid + 1.5).prod(axis=0)
        assert post.log_evidence == pytest.approx(np.log(np.trapezoid(joint, grid)), abs=0.02)
        assert post.plan.method == "independence" and post.predictive(5)["y"].shape == (5, 5)


@model
def lookup(table):
    x = sample("x", dist.Normal(0, 1))
    observe("y", dist.Normal(x, table["wide" if x > -1.5 else "narrow"]), 0.0)


def test_worker_exception_includes_source_line(executor):
    line = lookup.function.__code__.co_firstlineno + 3
    with pytest.raises(sg.Error, match=rf"(?s)program 1: .*test_executors.py:{line}: .*KeyError.*table\["):
        sg.infer_many([heavy(Y), lookup({"wide": 1.0})], "mh", seed=1, draws=50, warmup=50, executor=executor)


def test_infer_many_reports_warnings_and_errors_per_program(processes):
    @model
    def improper():
        observe("y", dist.Bernoulli(logits=sample("x", dist.Flat())), 1)

    with pytest.warns(sg.InferenceWarning, match="1 of 3 posteriors may be wrong\nprogram 2: .*`x`"):
        programs = [heavy(Y), lookup({}), improper()]
        good, failed, unreliable = sg.infer_many(programs, seed=1, executor=processes, return_errors=True)
    assert not good.problems and isinstance(failed, sg.Error) and unreliable.problems


def test_worker_reads_source_of_notebook_model(processes, monkeypatch):
    cell = "def double(x):\n    return 2 * x\n@sg.model\ndef m():\n"
    cell += "    sg.observe('y', sg.dist.Normal(double(sg.sample('x', sg.dist.Normal(0, 1))), 1), 1.0)\n"
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, cell.splitlines(True), "<cell 1>"))
    exec(compile(cell, "<cell 1>", "exec"), namespace := {"sg": sg, "__name__": "__main__"})
    (post,) = sg.infer_many([namespace["m"]()], executor=processes)
    assert post.plan.method == "exact" and post.log_evidence == pytest.approx(stats.norm.logpdf(1, 0, 5**0.5))


@dataclasses.dataclass
class State:
    steps: int

    def shift(self):
        return SHIFT


def test_result_uses_classes_of_caller(processes, monkeypatch):
    state = Executor(processes).submit(lambda state: State(state.steps + 1), State(1)).result()
    monkeypatch.setitem(globals(), "SHIFT", 7.0)
    assert state == State(2) and state.shift() == 7.0


def build_worker_killing_program(marker):
    """Return a program that kills the first worker that runs it, and creates the file `marker`."""
    caller = os.getpid()

    @model
    def fatal(y):
        if os.getpid() != caller and not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        observe("y", dist.Normal(sample("x", dist.Normal(0, 1)), 1), y)

    return fatal(Y)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "mh", "chains": 2, "draws": 30, "warmup": 30},
        pytest.param({"method": "smc", "particles": 20}, marks=pytest.mark.slow),
        pytest.param({"method": "smc", "particles": 20, "chains": 3}, marks=pytest.mark.slow),
    ],
)
def test_killed_worker_does_not_change_draws(options, dask, tmp_path):
    program = build_worker_killing_program(str(tmp_path / "died"))
    post = sg.infer(program, seed=1, executor=dask, **options)
    assert (tmp_path / "died").exists()
    np.testing.assert_array_equal(post["x"], sg.infer(program, seed=1, **options)["x"])


def test_interpreter_pool_is_rejected():
    with InterpreterPoolExecutor(1) as pool, pytest.raises(sg.Error, match="numpy does not support subinterpreters"):
        sg.infer_many([heavy(Y)], executor=pool)


def test_executor_failures_raise_descriptive_errors(processes):
    with pytest.raises(sg.Error, match=r"executor must be a concurrent\.futures\.Executor or a Dask client, not 4"):
        sg.infer(heavy(Y), executor=4)
    with pytest.raises(sg.Error, match=r"cannot be pickled for the executor's workers: .*lock"):
        Executor(processes).submit(print, threading.Lock())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.raises(sg.InferenceError, match="the executor lost a task: BrokenProcessPool"):
            Executor(pool).submit(os._exit, 1).result()
        with pytest.raises(sg.InferenceError, match="the executor rejected a task"):
            sg.infer_many([heavy(Y)], executor=pool)
