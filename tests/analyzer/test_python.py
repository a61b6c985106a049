"""Python's features against reference execution. Each snippet computes `r` from the latents `a` and `b`."""

import textwrap

import numpy as np
import pytest

import sitegraph as sg
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.runtime.sites import get_site_name

from .test_random_models import AddressSeededHandler, assert_matches_reference, find_dependences

TEMPLATE = """
import collections, contextlib, dataclasses, functools, itertools, math, operator, types, typing
import numpy as np
from sitegraph import deterministic, dist, factor, model, observe, sample

STORE = {{}}

def draw(i, loc=0.0):
    return sample(("z", int(i)), dist.Normal(loc, 1))

def indirect(i, loc):
    return draw(i, loc)

@model
def snippet(y, g):
    a = sample("a", dist.Normal(0, 1))
    b = sample("b", dist.HalfNormal(1))
{}
    observe("r", dist.Normal(r, 1), 0.5)
"""
COMPILED = {
    "match value": "match g[0]:\n case 1 | 2: r = a\n case _: r = b",
    "match guard": "match (a, b):\n case (u, v) if u > 0: r = v\n case _: r = 0",
    "class": "class P:\n def __init__(s, v): s.v = v\n def f(s): return 2 * s.v\nr = P(a).f()",
    "inheritance": "class P:\n def f(s): return s.h()\nclass Q(P):\n def h(s): return a\nr = Q().f()",
    "property": "class P:\n @property\n def v(s): return a\nr = P().v",
    "dataclass": "@dataclasses.dataclass\nclass P:\n u: float\n v: float = 1\nr = P(a).u + P(0, v=b).v",
    "namespace": "p = types.SimpleNamespace(u=0)\nq = p\nq.u = a\nr = p.u",
    "exhausted generator": "def f():\n yield a\n yield from [b, 1]\nr = sum(f())",
    "nonlocal": "r = 0\ndef f():\n nonlocal r\n r = r + a\nf()",
    "late binding": "v = 0\nf = lambda: v\nv = a\nr = f()",
    "default argument": "def f(v, seen=[]):\n seen.append(v)\n return seen[0]\nf(a)\nr = f(0)",
    "recursion": "def f(n): return a if n == 0 else 0.5 * f(n - 1) + b\nr = f(3)",
    "template": "note = t'{a} and {[r := a * b]!r}'",
    "strict map": "r = sum(map(lambda u, v: u * v, [a, b], [1, 2], strict=True))",
    "walrus": "[r := a * v for v in y]",
    "star": "u, *v = [1, a, b]\nr = max(*v)",
    "super init": "class P:\n def __init__(s, v):\n  super().__init__()\n  s.v = v\n"
    "class Q(P):\n def __init__(s): super().__init__(a)\nr = Q().v",
    "super": "class P:\n def f(s): return a\nclass Q(P):\n def f(s): return super().f()\nr = Q().f()",
    "unpacked generator": "u, v = (draw(i, a) for i in range(2))\nr = u * v",
    "shared rows": "m = [[0]] * 2\nm[0][0] = a\nr = m[1][0]",
    "view": "m = np.zeros((2, 2))\nv = m[0]\nv += a\nr = m[0, 1]",
    "map": "r = sum(map(draw, range(len(y))))",
    "reduce": "r = functools.reduce(lambda s, i: draw(i, s), range(len(y)), a)",
    "partial": "r = functools.partial(draw, 0)(a)",
    "global dict": "STORE['v'] = a\nr = STORE['v']",
    "dict by key": "e = {}\nfor k in 'uvw': e[k] = sample(('e', k), dist.Normal(a, 1))\nr = e['v']",
    "dict comprehension": "e = {k: sample(('e', k), dist.Normal(a, 1)) for k in 'uvw'}\nr = sum(e[k] for k in 'uw')",
    "dict as keywords": "for i in range(len(y)):\n p = {}\n for k in ('loc', 'scale'): p[k] = 2 + b * i\n"
    " r = sample(('z', i), dist.Normal(**p))",
    "dict overwritten": "p = {'loc': 0, 'scale': 1}\nfor i in range(len(y)):\n for k in p: p[k] = 2 + b * i\n"
    " r = sample(('z', i), dist.Normal(**p))",
    "where and clip": "r = np.sum(np.where(y > 0, a, np.clip(b, 0.5, None)))",
    "shadowed name": "sum = lambda v: b\nr = sum([a])",
}
UNSUPPORTED = {
    "masked constant": "r = np.ma.masked if a > 99 else b",
    "growing list": "todo = [0.0]\nfor v in todo:\n r = v\n if len(todo) < 2: todo.append(a)",
    "sort key": "r = sorted(y, key=lambda v: (v - a) ** 2)[0]",
    "site in a key": "r = max(range(len(y)), key=draw)",
    "along axis": "r = np.apply_along_axis(lambda v: draw(0, a), 0, y)",
    "vectorize": "r = np.vectorize(lambda v: v * a)(y)[0]",
    "filter": "r = len(list(filter(lambda v: v > a, y)))",
    "accumulate": "r = list(itertools.accumulate(range(3), lambda s, i: draw(i, s), initial=a))[-1]",
    "lazy generator": "v = 0\nit = (v for _ in range(2))\nv = a\nr = next(it)",
    "generator in a loop": "def f():\n for i in range(2): yield draw(i, a)\nfor r in f(): pass",
    "send": "def f():\n v = yield 0\n yield v\nit = f()\nnext(it)\nr = it.send(a)",
    "lazy map": "v = 0\nit = map(lambda _: v, [1])\nv = a\nr = list(it)[0]",
    "exception": "try:\n raise ValueError(a)\nexcept ValueError as e:\n r = e.args[0]",
    "raised in a helper": "def f(v):\n if v > 0: raise KeyError\ntry:\n f(a)\n r = 0\nexcept KeyError:\n r = 1",
    "domain error": "try:\n math.sqrt(a)\n r = 0\nexcept ValueError:\n r = 1",
    "suppressed": "r = 0\nwith contextlib.suppress(ValueError):\n math.sqrt(a)\n r = 1",
    "context": "@contextlib.contextmanager\ndef f():\n yield draw(0, a)\nwith f() as r: pass",
    "operator": "class P:\n def __add__(s, v): return a + v\nr = P() + 1",
    "loop else": "for v in y:\n if v > a:\n  r = v\n  break\nelse:\n r = b",
    "named tuple": "class P(typing.NamedTuple):\n u: float\nr = P(a).u",
    "setattr": "p = types.SimpleNamespace(u=0)\nsetattr(p, 'u', a)\nr = p.u",
    "vars": "p = types.SimpleNamespace(u=0)\nvars(p)['u'] = a\nr = p.u",
    "eval": "r = eval('a')",
    "locals": "r = locals()['a']",
    "deque": "q = collections.deque([0], 1)\nq.append(a)\nr = q[0]",
    "out": "m = np.zeros(1)\nnp.add(a, 1, out=m)\nr = m[0]",
    "positional out": "m = np.zeros(4)\nnp.cumsum(y * a, 0, None, m)\nr = m[0]",
    "flat": "m = np.zeros(2)\nm.flat[0] = a\nr = m[0]",
    "split": "m = np.zeros(len(y))\nnp.split(m, 2)[0][0] = a\nr = m[0]",
    "transposed": "m = np.zeros((2, len(y)))\nm.T[1, 0] = a\nr = m[0, 1]",
    "dict view": "d = {'u': 0}\nv = d.values()\nd['u'] = a\nr = sum(v)",
    "latent key": "d = {}\nd[a > 0] = 1\nr = d.get(True, 0)",
    "set": "s = set()\ns.add(a > 0)\nr = float(True in s)",
    "text": "r = float(f'{a:.3f}')",
    "match mapping": "match {'u': a}:\n case {'u': r}: pass",
    "match class": "match a:\n case float(r): pass",
    "finally": "def f():\n try: return 0\n finally: STORE['v'] = a\nf()\nr = STORE['v']",
    "cached": "@functools.cache\ndef f(i): return draw(i, a)\nr = f(0) + f(0)",
    "random recursion": "def f(n): return n if n > 3 or draw(n) > 0 else f(n + 1)\nr = f(0)",
    "recursive closure": "def f(n): return a if n > 3 else f(n + 1) if y[n] < 5 else 0\nr = f(0)",
    "recursive write": "s = [0]\ndef f(n):\n if n < len(y):\n  f(n + 1)\n if n == 2: s[0] = a\nf(0)\nr = s[0]",
    "while": "r = 0\nwhile r < 3 and draw(r) < 1: r += 1",
    "return in a loop": "def f():\n for v in y:\n  if v > a: return v\n return b\nr = f()",
    "helper of a helper": "r = list(itertools.starmap(indirect, [(0, a)]))[0]",
    "row of unknown size": "m = np.zeros((len(y), 2))\nfor i in range(len(y)):\n"
    " m[i] = 1\n v = m[i]\n m[i, 0] = a\nr = v[0]",
    "pairs": "for r, _ in itertools.combinations([0, a, b], 2): pass",
    "special method with a site": "class P:\n def __getitem__(s, i): return draw(i, a)\nr = P()[0]",
    "class attribute": "class P:\n v = 0\nP.v = a\nr = P().v",
    "function attribute": "def f(): return f.v\nf.v = a\nr = f()",
    "global name": "global G\nG = a\nr = (lambda: G)()",
    "table of functions": "r = [draw, indirect][g[1]](0, a)",
    "functions by name": "r = {'u': draw}['u' * len(y) and 'u'](0, a)",
    "copied": "import copy\nm = [[0]]\nk = copy.copy(m)\nm[0][0] = a\nr = k[0][0]",
    "copied list": "m = [np.zeros(1) for _ in y]\nk = list(m)\nm[0][0] = a\nr = k[0][0]",
    "rows in a loop": "m = np.zeros((len(y), 2))\nfor v in m: v[0] = a\nr = m[0, 0]",
    "zipped rows": "m = [[0] for _ in y]\nfor v, _ in zip(m, y): v[0] = a\nr = m[0][0]",
    "rows of lists": "m = [[0] for _ in range(20)]\nfor i in range(20): m[i][0] = a\nr = m[3][0]",
    "chosen array": "u, v = np.zeros(1), np.zeros(1)\n(u if a > 0 else v)[0] = b\nr = u[0]",
    "chosen name": "u, v = np.zeros(1), np.ones(1)\nm = u if g[0] else v\nm += a\nr = u[0]",
    "largest row": "m = [[0], [1]]\nmax(m)[0] = a\nr = m[1][0]",
    "setdefault": "d = {}\nfor k in g: d.setdefault(k, []).append(a)\nr = d[2][0]",
    "defaultdict": "d = collections.defaultdict(lambda: draw(0, a))\nr = d[g[0]]",
    "deleted": "m = [0, 1, 2]\ndel m[int(a > 0)]\nr = m[0]",
    "spread": "r = (lambda *v: draw(0, v[0]))(*(y * a))",
    "unpacked input": "y[0] = a\nr, *_ = y",
    "later call": "v = 0\nf = functools.cache(lambda: v)\nv = a\nr = f()",
    "bound method": "s = []\nlist(map(s.append, y * a))\nr = s[0]",
}
INPUTS = {"y": np.array([0.3, -1.1, 0.8, -0.2]), "g": np.array([2, 0, 2, 1])}


def build_source(snippet):
    return TEMPLATE.format(textwrap.indent(snippet, "    "))


@pytest.mark.parametrize("name", COMPILED | UNSUPPORTED)
def test_graph_includes_every_executed_site_and_dependence(name, module_from):
    text = build_source((COMPILED | UNSUPPORTED)[name])
    program = module_from(text).snippet(**INPUTS)
    observed_dependences = set(find_dependences(program))
    executed_sites = {get_site_name(address) for address in AddressSeededHandler(program, 0).execute_program().entries}
    for graph_index, graph in enumerate([sg.analyze(text), sg.analyze(program.model), sg.specialize(program, 0)]):
        assert executed_sites <= {site.name for site in graph.sites}, graph_index
        for address, relation, latent in observed_dependences:
            related_names = {
                get_site_name(key)
                for site in graph.sites.by_name[get_site_name(address)]
                for key in getattr(site, relation)
            }
            assert get_site_name(latent) in related_names, (graph_index, address, relation, latent)
        for format in ("text", "json", "dot", "html"):
            explanation = sg.explain(graph, format)
            assert all(name in explanation for name in executed_sites), (graph_index, format)


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_density_matches_reference_execution(name, module_from):
    program = module_from(build_source(COMPILED[name])).snippet(**INPUTS)
    plan = sg.plan(program, collapse=False)
    assert plan.density is not None, plan.obstacle
    assert_matches_reference(program, plan.density, NumpyTarget(plan.density))
