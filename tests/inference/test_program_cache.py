import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import sitegraph as sg
from sitegraph import dist, model, observe, sample
from sitegraph.inference.base import program_cache
from sitegraph.inference.base.fingerprint import compute_fingerprint

from .accuracy import assert_no_plan_fallback

SOURCE_HEADER = """
import collections, dataclasses, functools, os, types, typing
import numpy as np, pandas as pd
from sitegraph import dist, model, observe, pure, sample
"""
MODEL = """
@model
def m():
    observe("y", dist.Normal(sample("x", dist.Normal(0, 100)), 0.01), {})
"""
# What is defined, how the model reads 1 from it, and a change after which it reads 2.
CHANGES = {
    "global": ("c = 1", "c", "c = 2"),
    "array in place": ("c = np.array([0, 1], np.int32)", "c[1]", "c[1] = 2"),
    "nested list": ("c = {'a': [0, 1]}", "c['a'][1]", "c['a'][1] = 2"),
    "helper": ("def f(): return 1", "f()", "f = lambda: 2"),
    "helper's global": ("c = 1\ndef f(): return [c for _ in 'a'][0]", "f()", "c = 2"),
    "closure": ("def g(c): return lambda: c\nf = g(1)", "f()", "f.__closure__[0].cell_contents = 2"),
    "default": ("def f(c=1): return c", "f()", "f.__defaults__ = (2,)"),
    "code": ("def f(): return 1\ndef g(): return 2", "f()", "f.__code__ = g.__code__"),
    "function's attribute": ("def f(): pass\nf.c = 1", "f.c", "f.c = 2"),
    "instance": ("class C: pass\nc = C()\nc.v = 1", "c.v", "c.v = 2"),
    "slot": ("class C: __slots__ = ['v']\nc = C()\nc.v = 1", "c.v", "c.v = 2"),
    "base class": ("class B: v = 1\nclass C(B): pass\nc = C()", "c.v", "B.v = 2"),
    "property": ("v = 1\nclass C:\n  @property\n  def p(self): return v\nc = C()", "c.p", "v = 2"),
    "dataclass": ("@dataclasses.dataclass\nclass C:\n  v: int = 0\nc = C(1)", "c.v", "c.v = 2"),
    "field's factory": (
        "v = 1\n@dataclasses.dataclass\nclass C:\n  k: int = dataclasses.field(default_factory=lambda: v)",
        "C().k",
        "v = 2",
    ),
    "named tuple": ("class C(typing.NamedTuple):\n  v: list\nc = C([1])", "c.v[0]", "c.v[0] = 2"),
    "partial": ("c = [1]\nf = functools.partial(sum, c)", "f()", "c[0] = 2"),
    "module": ("c = types.ModuleType('c')\nc.v = 1", "c.v", "c.v = 2"),
    "wrapper": ("v = 1\n@functools.wraps(np.exp)\ndef f(x): return v", "f(0)", "v = 2"),
    "model's attribute": ("@model\ndef f(): pass\nf.c = 1", "f.c", "f.c = 2"),
    "table in place": ("c = pd.DataFrame({'a': [1]})", "c.a[0]", "c.loc[0, 'a'] = 2"),
    "table's attribute": ("c = pd.DataFrame({'a': [1]})\nc.v = 1", "c.v", "c.v = 2"),
    "function in a table": ("v = 1\ndef f(): return v\nc = pd.Series([f])", "c[0]()", "v = 2"),
    "method without a file": ("v = 1\nexec('class C:\\n def __call__(s): return v')\nf = C()", "f()", "v = 2"),
    "shadowed built-in": ("", "abs(-1)", "abs = lambda x: 2"),
}
UNHASHABLE_CHANGES = {
    "module by name": ("c = types.ModuleType('c')\nc.v = 1", "getattr(c, 'v')", "c.v = 2"),
    "environment": ("os.environ['SG_C'] = '1'", "int(os.environ['SG_C'])", "os.environ['SG_C'] = '2'"),
    "file": ("np.savetxt(p := __file__ + '.txt', [1])", "np.loadtxt(p)", "np.savetxt(p, [2])"),
    "bound method": ("c = {0: 1}\nf = c.get", "f(0)", "c[0] = 2"),
    "subclass": ("class B: pass\nclass C(B): v = 1", "B.__subclasses__()[0].v", "C.v = 2"),
    "declared pure": ("v = 1\n@pure\n@functools.cache\ndef f(): return v", "f()", "v = 2; f.cache_clear()"),
    "deque": ("c = collections.deque([1])", "c[0]", "c[0] = 2"),
}


@pytest.mark.parametrize("case", CHANGES | UNHASHABLE_CHANGES)
def test_cache_misses_after_visible_change(case, module_from, monkeypatch):
    monkeypatch.setitem(os.environ, "SG_C", "")
    definition, read, change = (CHANGES | UNHASHABLE_CHANGES)[case]
    module = module_from(SOURCE_HEADER + definition + MODEL.format(read))
    before = compute_fingerprint(module.m())
    assert (before is None) == (case in UNHASHABLE_CHANGES) and before == compute_fingerprint(module.m())
    first = sg.infer(module.m(), seed=1)
    exec(change, vars(module))
    assert before is None or before != compute_fingerprint(module.m())
    second = sg.infer(module.m(), seed=1)
    assert (first["x"].mean(), second["x"].mean()) == pytest.approx((1, 2), abs=0.01)
    assert_no_plan_fallback(second)


@model
def robust(x, y):
    slope, noise = sample("slope", dist.Normal(0, 5)), sample("noise", dist.HalfNormal(2))
    observe("y", dist.StudentT(4, slope * np.asarray(x), noise), y)


def build_regression_program(seed=0):
    rng = np.random.default_rng(seed)
    return robust(x := rng.normal(size=30), rng.normal(x))


def test_cache_key_depends_on_input_contents():
    x = np.arange(3.0)
    spellings = [x, x + 1, x.astype(int), x[:, None], [0, 1, 2], [0.0, 1.0, 2.0], (0, 1, 2), np.ma.array(x, mask=x > 1)]
    spellings += [pd.Series(x), pd.Series(x, index=[2, 1, 0]), np.array([0, 1, None])]
    keys = [compute_fingerprint(robust(x, y)) for y in spellings]
    assert len(set(keys) - {None}) == len(spellings)
    assert keys == [compute_fingerprint(robust(x, y)) for y in spellings]
    assert compute_fingerprint(robust(x, x)) != compute_fingerprint(robust(x, x.copy()))


def test_mutating_earlier_program_does_not_change_cache():
    program_cache.clear_program_cache()
    expected = sg.infer(build_regression_program(), seed=1)["slope"]
    program_cache.clear_program_cache()
    sg.plan(earlier := build_regression_program())
    earlier.args["x"][:] *= -1
    post = sg.infer(build_regression_program(), seed=1)
    assert np.array_equal(post["slope"], expected) and sg.infer(earlier, seed=1)["slope"].mean() < 0


@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_draws_do_not_depend_on_earlier_or_concurrent_runs(method):
    def run(seed):
        post = sg.infer(build_regression_program(), method, seed=seed)
        return post["slope"].tolist(), post.plan.reasons

    def alone(seed):
        program_cache.clear_program_cache()
        return run(seed)

    expected = [alone(seed) for seed in range(4)]
    assert expected[0] != expected[1] and [run(seed) for seed in range(4)] == expected
    program_cache.clear_program_cache()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == expected


def test_cache_evicts_least_recent_program():
    first = weakref.ref(sg.plan(build_regression_program()))
    assert sg.plan(build_regression_program()) is first()
    for seed in range(program_cache.MAX_CACHED_PROGRAM_COUNT):
        sg.plan(build_regression_program(seed + 1))
    gc.collect()
    assert first() is None
