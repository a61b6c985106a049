"""Things go wrong around `infer`. Each time there is a right answer or a clear error, and nothing is lost."""

import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")  # the runs are short

MODEL = """
import numpy as np
import sitegraph as sg

SCALE, SHIFTS = 1.0, np.zeros(1)

def mean(x):
    return x + SHIFTS[0]

@sg.model
def location(y):
    sg.observe("y", sg.dist.Normal(mean(sg.sample("x", sg.dist.Normal(0, SCALE))), 1), y)

"""
SAMPLED_MODEL_SOURCE = """
import numpy as np
import sitegraph as sg

@sg.model
def groups(y):
    scale = sg.sample("scale", sg.dist.HalfNormal(1))
    sg.observe("y", sg.dist.Normal(sg.sample("theta", sg.dist.Normal(0, scale), shape=len(y)), 1), y)

def fit(**options):
    return sg.infer(groups(np.linspace(-3, 3, 9)), "nuts", seed=1, **options)
"""


def evidence(scale=1.0, shift=0.0):
    return pytest.approx(stats.norm.logpdf(2.0, shift, np.hypot(1, scale)))


def start_process(directory, text, **variables):
    (script := directory / f"script_{time.monotonic_ns()}.py").write_text(SAMPLED_MODEL_SOURCE + textwrap.dedent(text))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, script], env=os.environ | {k: str(v) for k, v in variables.items()}, cwd=directory, **pipes
    )


def read_output(process):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    assert (process.returncode, err) == (0, "")
    return out


# Changes under a running program


def test_changed_global_affects_next_run(module_from):
    module = module_from(MODEL)
    program = module.location(2.0)
    assert sg.infer(program, draws=1).log_evidence == evidence()
    module.SCALE = 3.0
    assert sg.infer(program, draws=1).log_evidence == evidence(3.0)
    module.SHIFTS[0] = 1.5
    assert sg.infer(program, draws=1).log_evidence == evidence(3.0, 1.5)
    module.mean = lambda x: x - 1
    assert sg.infer(program, draws=1).log_evidence == evidence(3.0, -1)


def test_posterior_is_not_evaluated_with_later_globals(module_from, tmp_path):
    module = module_from(MODEL)
    post = sg.infer(module.location(2.0), seed=1, draws=50)
    expected = np.asarray(post.log_likelihood())
    module.SHIFTS[0] = 5.0
    for call in (post.loo, post.predictive, lambda: post.particles):
        with pytest.raises(sg.Error, match="that `location` reads has changed since this fit"):
            call()
    post.save(tmp_path / "post.nc")
    assert np.array_equal(sg.load(tmp_path / "post.nc")["x"], post["x"])
    assert post.with_program(module.location(2.0)).predictive()["y"].mean() > 5
    module.mean = module_from(MODEL).mean  # as when a notebook's cell runs again
    assert np.array_equal(post.log_likelihood(), expected)


def test_irrelevant_change_keeps_posterior_usable(module_from):
    module = module_from(
        MODEL.replace("SHIFTS[0]", "TABLE.a[0]") + "import pandas\nTABLE = pandas.DataFrame({'a': [0]})"
    )
    post = sg.infer(module.location(2.0), seed=1, draws=50)
    module.TABLE["fitted"] = post["x"].mean()
    np.testing.assert_allclose(np.asarray(post.log_likelihood())[:, 0], stats.norm.logpdf(2, post["x"]))


def test_model_may_append_to_global_log(module_from):
    module = module_from(MODEL.replace("    return x", "    LOG.append(0)\n    return x") + "LOG = []")
    post = sg.infer(module.location(2.0), seed=1, chains=1, draws=20)
    for _ in range(2):  # the first evaluation appends to LOG again
        np.testing.assert_allclose(np.asarray(post.log_likelihood())[:, 0], stats.norm.logpdf(2, post["x"]))


def test_edit_after_import_does_not_change_model(module_from):
    module = module_from(MODEL)
    Path(module.__file__).write_text("\n\n" + MODEL.replace("x + SHIFTS[0]", "x + 5").replace("(0, SCALE)", "(9, 9)"))
    assert sg.infer(module.location(2.0), draws=1).log_evidence == evidence()


def test_edited_helper_module_runs_as_imported(module_from):
    module, helper = module_from(MODEL), module_from("def mean(x):\n    return x + 1\n")
    module.mean = helper.mean
    Path(helper.__file__).write_text("def mean(x):\n    return x + 50\n")
    post = sg.infer(module.location(2.0), seed=1, chains=2, draws=300, progress=False)
    assert "file has changed" in str(post.plan.obstacle)
    assert abs(post["x"].mean() - 0.5) < 4 * post.summary()["x"]["mcse"]


@pytest.mark.parametrize("test", ["x > 1000", "y[i] > 1000"])
@pytest.mark.parametrize(
    "side_effect",
    ["os.remove(path)", "open(path, 'w')", "pathlib.Path(path).unlink()", "tidy(path)", "max([path], key=tidy)"],
)
def test_planning_skips_side_effects_in_unreachable_branch(side_effect, test, module_from, tmp_path):
    module = module_from(f"""
        import os, pathlib, sitegraph as sg
        def tidy(path):
            os.remove(path)
        @sg.model
        def m(y, path):
            x = sg.sample("x", sg.dist.Normal(0, 1))
            for i in range(len(y)):
                if {test}:
                    {side_effect}
    """)
    (path := tmp_path / "results").write_text("precious")
    sg.plan(module.m(np.zeros(3), str(path)))
    assert path.read_text() == "precious"


def test_planning_evaluates_pure_library_call_in_branch():
    @model
    def switch():
        observe("y", dist.Normal(stats.norm.ppf(0.9) if sample("on", dist.Bernoulli(0.5)) else 0.0, 1), 1.0)

    assert sg.plan(switch()).method == "exact"


# Where a model is typed


def test_command_line_model_is_analyzed_from_source():
    text = MODEL + "print(sg.infer(location(2.0)).log_evidence)"
    assert float(subprocess.run([sys.executable, "-c", text], capture_output=True, timeout=300).stdout) == evidence()


def test_model_runs_in_interactive_interpreter():
    ask = "print(sg.infer(location(2.0)).log_evidence)\n"
    text = f"{MODEL}{ask}def mean(x):\n    return x + 1\n\n{ask}"
    done = subprocess.run([sys.executable, "-i"], input=text, text=True, capture_output=True, timeout=300)
    assert [*map(float, done.stdout.split())] == [evidence(), evidence(shift=1)]


@slow
def test_model_runs_in_jupyter_kernel(tmp_path):
    manager = pytest.importorskip("jupyter_client").KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel()
    client = manager.blocking_client()

    def run(cell):
        said = []
        reply = client.execute_interactive(cell, timeout=300, output_hook=lambda message: said.append(message))
        return reply["content"].get("evalue") or "".join(
            message["content"]["text"] for message in said if message["content"].get("name") == "stdout"
        )

    try:
        client.start_channels()
        client.wait_for_ready(60)
        ask = "print(sg.infer(location(2.0)).log_evidence)"
        assert run("%cd -q .\n" + MODEL) == "" and float(run(ask)) == evidence()
        assert float(run(f"def mean(x):\n    return x + 1\n{ask}")) == evidence(shift=1)
        assert float(run(f"%%time\nSCALE = 2\n{ask}").split()[0]) == evidence(2, 1)
        pool = "ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))"
        cell = f"import multiprocessing\nfrom concurrent.futures import *\nwith {pool} as pool:\n"
        cell += "    print(sg.infer_many([location(2.0)], executor=pool)[0].log_evidence)"
        assert float(run(cell)) == evidence(2, 1)
        assert "2 | return {}[0]" in run(f"def mean(x):\n    return {{}}[0]\n{ask}")
        threading.Timer(8, manager.interrupt_kernel).start()
        assert (
            run(SAMPLED_MODEL_SOURCE + "try:\n    fit(draws=10**7)\nexcept KeyboardInterrupt:\n    print('ok')")
            == "ok\n"
        )
        assert run("print(fit().count)") == "4000\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


# Threads, forks and memory


@model
def spread(y, df):
    scale = sample("scale", dist.HalfNormal(1))
    theta = sample("theta", dist.Normal(0, scale), shape=len(y))
    observe("y", dist.StudentT(df, theta, 1) if df else dist.Normal(theta, 1), y)


def infer_scales(index):
    y = np.random.default_rng(index).normal(0, 2, 6)
    return sg.infer(spread(y, index % 2 * 5), "nuts" if index % 3 else "auto", seed=1, chains=2, draws=50)["scale"]


def test_threads_infer_different_programs_concurrently():
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(infer_scales, [0, 1, 2, 0, 1, 2]))
    np.testing.assert_array_equal(together, [*map(infer_scales, range(3))] * 2)


def test_concurrent_parsing_preserves_warning_filters(module_from):
    modules = [module_from(MODEL + f"UNUSED = {index}\n" * 300) for index in range(12)]
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda module: sg.analyze(module.location).sites, modules))
    assert warnings.filters == filters


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_infers_like_parent():
    expected = [*map(infer_scales, range(3))]

    def child():
        np.testing.assert_array_equal([*map(infer_scales, range(3))], expected)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_repeated_inference_does_not_leak_memory():
    def after(numbers):
        for index in numbers:
            infer_scales(index)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return np.array([resident / 1e6, len(gc.get_objects()), threading.active_count()])

    before = after(range(200))
    growth = after(range(200, 1200)) - before
    print("growth in megabytes, objects and threads:", growth)
    assert (growth < [10, 5000, 1]).all()


# Caches


def test_corrupt_or_stale_cached_kernel_is_recompiled(module_from, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    text = "from sitegraph.inference.compiler.kernels.intrinsics import jit_nogil\n\ndef f(x):\n    return x + 1\n"
    module = module_from(text)

    def was_loaded():
        function = module.jit_nogil(module.f)
        assert function(1) == 2
        return bool(function.stats.cache_hits)

    assert [was_loaded(), was_loaded()] == [False, True]
    (file,) = Path(module.__file__).parent.rglob("*.nbc")
    whole = file.read_bytes()
    for damaged in (b"", whole[:100], whole[:900] + bytes([whole[900] ^ 1]) + whole[901:]):
        file.write_bytes(damaged)
        assert [was_loaded(), was_loaded()] == [False, True]


@slow
def test_cache_may_be_shared_corrupt_full_or_unwritable(tmp_path):
    ask, caches = "print(fit()['scale'].mean())", {"NUMBA_CACHE_DIR": "cache/numba", "SITEGRAPH_CACHE": "cache/own"}
    first, second = map(read_output, [start_process(tmp_path, ask, **caches) for _ in range(2)])
    assert first == second == read_output(start_process(tmp_path, ask, **caches))

    for file in (tmp_path / "cache").rglob("*.*"):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 255
        file.write_bytes(content)
    full = f"import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))\n{ask}"
    assert read_output(start_process(tmp_path, full, **caches)) == first
    assert not list(tmp_path.rglob("*.part"))

    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    nowhere = dict.fromkeys(caches, "file/cache") | {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert read_output(start_process(tmp_path, ask, **nowhere)) == first


# The environment


def test_disabled_numba_jit_gives_the_same_draws(tmp_path, module_from):
    expected = module_from(SAMPLED_MODEL_SOURCE).fit(draws=50)["scale"].mean()
    text = "print(fit(draws=50)['scale'].mean())"
    assert float(read_output(start_process(tmp_path, text, NUMBA_DISABLE_JIT=1, SITEGRAPH_CACHE="cache"))) == expected


def test_python_cpu_count_sets_the_thread_count(tmp_path):
    text = "from sitegraph.inference.parallel.thread_pool import ThreadPool\nprint(ThreadPool().thread_count)"
    assert read_output(start_process(tmp_path, text, PYTHON_CPU_COUNT=37)) == "37\n"


@pytest.mark.skipif(sys.platform != "linux" or os.process_cpu_count() < 2, reason="it needs a threaded OpenBLAS")
@pytest.mark.parametrize("next_run", ["workers.start_stage('stage', 1)", "stack.enter_context(ThreadPool())"])
def test_blas_that_loads_after_the_first_run_is_limited(next_run, tmp_path):
    text = f"""
        import contextlib, sys, threadpoolctl
        from sitegraph.inference.parallel.thread_pool import ThreadPool

        def print_thread_counts():
            print({{pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}})

        with ThreadPool() as workers, contextlib.ExitStack() as stack:
            assert "scipy.linalg" not in sys.modules
            import scipy.linalg
            {next_run}
            print_thread_counts()
        print_thread_counts()
    """
    assert read_output(start_process(tmp_path, text, OPENBLAS_NUM_THREADS=2)) == "{1}\n{2}\n"


# Signals


def test_kill_during_save_keeps_the_old_file_and_the_next_save_removes_the_temporary_file(tmp_path, module_from):
    text = """
        import sys, xarray

        def write_partially(tree, file, **options):
            file.write(b"partial")
            file.flush()
            print("writing", flush=True)
            sys.stdin.read()

        xarray.DataTree.to_netcdf = write_partially
        sg.load("post.nc").save("post.nc")
    """
    post = sg.infer(module_from(MODEL).location(2.0), seed=1, draws=20)
    post.save(tmp_path / "post.nc")
    (unrelated := tmp_path / ".download.part").touch()
    with start_process(tmp_path, text) as process:
        try:
            assert process.stdout.readline() == "writing\n"
            (temporary_path,) = set(tmp_path.glob("*.part")) - {unrelated}
            post.save(tmp_path / "other.nc")
            assert temporary_path.read_bytes() == b"partial", "its writer is alive"
        finally:
            process.kill()
    assert temporary_path.exists()
    assert np.array_equal(sg.load(tmp_path / "post.nc")["x"], post["x"])
    post.save(tmp_path / "other.nc")
    assert list(tmp_path.glob("*.part")) == [unrelated]


INTERRUPT_SCRIPT = """
    import importlib, os, signal, threading
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt_at(module, name, condition=lambda *_: True):
        '''Sends SIGINT to this process once, at the first call of `module.name` whose arguments meet `condition`.'''
        *parents, name = name.split(".")
        owner = importlib.import_module(f"sitegraph.inference.{module}")
        for parent in parents:
            owner = getattr(owner, parent)
        original = getattr(owner, name)

        def interrupt(*args, **options):
            if condition(*args):
                setattr(owner, name, original)
                os.kill(os.getpid(), signal.SIGINT)
            return original(*args, **options)

        setattr(owner, name, interrupt)

    def is_sampling(progress):
        return progress.stage == "warming up" and progress.counters.any()
"""


def test_ctrl_c_stops_compilation_and_sampling_and_later_runs_are_unaffected(tmp_path, module_from):
    text = """
    sampling_hook = ("parallel.progress", "ProgressBar.update_display", is_sampling)
    for hook in [("compiler.llvm.disk_cache", "CacheFiles.save"), sampling_hook]:
        interrupt_at(*hook)
        try:
            fit(warmup=10**7)
        except KeyboardInterrupt:
            print("interrupted")
    for thread in set(threading.enumerate()) - {threading.main_thread()}:
        thread.join(60)
        assert not thread.is_alive()
    print(fit(draws=50)["scale"].mean())
    """
    expected = module_from(SAMPLED_MODEL_SOURCE).fit(draws=50)["scale"].mean()
    printed = read_output(start_process(tmp_path, INTERRUPT_SCRIPT + text, SITEGRAPH_CACHE="cache"))
    assert printed.split() == ["interrupted", "interrupted", str(expected)]
    assert not list(tmp_path.rglob("*.part"))


def test_ctrl_c_ends_the_command_with_status_130(tmp_path):
    (tmp_path / "groups.py").write_text(SAMPLED_MODEL_SOURCE)
    text = """
    from sitegraph.cli import main
    interrupt_at("parallel.progress", "ProgressBar.update_display", is_sampling)
    raise SystemExit(main(["run", "groups.py", "--set", "y=[1,2,3]", "--method", "mh", "--out", "post.nc"]))
    """
    with start_process(tmp_path, INTERRUPT_SCRIPT + text) as process:
        try:
            assert process.communicate(timeout=300) == ("", "sitegraph: interrupted\n")
        finally:
            process.kill()
    assert process.returncode == 130
    assert not (tmp_path / "post.nc").exists()


@slow
def test_ctrl_c_at_random_times_does_not_affect_later_runs(tmp_path):
    text = """
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sg.infer
        waits = []
        for delay in np.random.default_rng(0).uniform(0.05, 2.5, 40):
            began = time.monotonic()
            try:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                fit(warmup=10**7)
            except KeyboardInterrupt:
                waits.append(time.monotonic() - began - delay)
        print(len(waits), max(waits) < 15, fit()["scale"].mean())
    """
    interrupted = read_output(start_process(tmp_path, text, NUMBA_CACHE_DIR="numba", SITEGRAPH_CACHE="own"))
    assert interrupted == "40 True " + read_output(start_process(tmp_path, "print(fit()['scale'].mean())"))
