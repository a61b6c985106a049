"""Loops, `specialize` and `instance`."""

import textwrap
from collections import deque

import numpy as np
import pytest

import sitegraph as sg

from .test_random_models import AddressSeededHandler, find_dependences

DRAW = "sample(('x', i), dist.Normal({}, 1))"
LOOPS = {
    "plate": (f"for i in range(len(y)): {DRAW.format('m')}", []),
    "counter": (f"n = 0\nfor i in range(len(y)):\n n += 1\n {DRAW.format('n')}", []),
    "total": (f"s = 0\nfor i in range(len(y)): s += {DRAW.format('m')}", []),
    "own entry": (
        f"a = np.zeros(len(y))\nfor i in range(len(y)):\n a[i] = {DRAW.format('m')}\n factor(('f', i), a[i])",
        [],
    ),
    "last item": (f"a = []\nfor i in range(len(y)):\n a.append({DRAW.format('m')})\n factor(('f', i), a[-1])", []),
    "comprehension": (f"a = [{DRAW.format('m * v')} for i, v in enumerate(y)]", []),
    "skipping": (f"for i in range(len(y)):\n if y[i] < 0: continue\n {DRAW.format('m')}", []),
    "chain": (f"for i in range(len(y)): m = {DRAW.format('m')}", ["x"]),
    "through a list": (f"a = [m]\nfor i in range(len(y)): a.append({DRAW.format('a[-1]')})", ["x"]),
    "through an array": (f"a = np.zeros(len(y))\nfor i in range(1, len(y)): a[i] = {DRAW.format('a[i - 1]')}", ["x"]),
    "two back": (f"k = 0\nfor i in range(len(y)): k, m = m, {DRAW.format('k')}", ["x"]),
    "running sum": (f"for i in range(len(y)): m = m + {DRAW.format('m')}", ["x"]),
    "break": (f"for i in range(len(y)):\n if {DRAW.format('m')} > 1: break", ["x"]),
    "while": (f"i = 0\nwhile i < len(y):\n m = {DRAW.format('m')}\n i += 1", ["x"]),
}
Y = np.array([0.3, -1.1, 0.8, 0.2, 0.5])


@pytest.fixture
def build_loop_model(module_from):
    header = "import numpy as np\nfrom sitegraph import *\n@model\ndef f(y):\n    m = sample('m', dist.Normal(0, 1))\n"
    return lambda name: module_from(header + textwrap.indent(LOOPS[name][0], "    ")).f


@pytest.mark.parametrize("name", LOOPS)
def test_loop_lists_carried_sites(name, build_loop_model):
    model = build_loop_model(name)
    for graph_index, graph in enumerate(
        [sg.graph_of(model), sg.analyze(model, known={"y": Y}), sg.specialize(model(Y))]
    ):
        assert [loop.carried for loop in graph.loops] == [LOOPS[name][1]], graph_index
        assert not graph.unknown


@pytest.mark.parametrize("name", [name for name in LOOPS if name != "break"])
def test_instance_matches_executed_sites_and_reads(name, build_loop_model):
    program = build_loop_model(name)(Y)
    graph = sg.instance(program)
    assert [site.address for site in graph.sites] == list(AddressSeededHandler(program, 0).execute_program().entries)
    assert {(site.key, "reads", parent) for site in graph.sites for parent in site.reads} == set(
        find_dependences(program)
    )


def test_specialize_unrolls_sequential_loops_within_budget(build_loop_model):
    chain = build_loop_model("chain")(Y)
    assert len(sg.specialize(build_loop_model("plate")(np.zeros(10**6))).sites) == 2
    assert len(sg.specialize(chain, unroll_budget=4).sites) == 2
    graph = sg.specialize(chain, unroll_budget=5)
    site = graph.sites["x", 3]
    assert (site.iterations, site.args["loc"].exact) == ((3,), ("x", 2))
    assert [child.address for child in graph.children(site)] == [("x", 4)]
    assert sg.affine(site.args["loc"].expr, graph.sites["x", 2]) == (0, 1)
    assert sg.affine(site.args["loc"].expr, ("x", 2)) == (0, 1)
    assert sg.affine(site.args["loc"].expr, ("x", 1))[1] == 0
    assert graph.networkx.number_of_edges() == 5


def test_known_inputs_prune_branches():
    text = "def f(wide):\n    if wide: sample('a', dist.Flat())\n    else: sample('b', dist.Flat())\n"
    assert [site.name for site in sg.analyze(text).sites] == ["a", "b"]
    assert [site.name for site in sg.analyze(text, known={"wide": False}).sites] == ["b"]
    with pytest.raises(sg.Error, match="no input `narrow`"):
        sg.analyze(text, known={"narrow": True})


def test_graph_of_caches_graph_for_models_only(build_loop_model):
    model = build_loop_model("plate")
    assert sg.graph_of(model) is sg.graph_of(model)
    assert sg.graph_of(model.function) is None


def test_specialize_does_not_mutate_inputs(module_from):

    program = module_from("from sitegraph import *\n@model\ndef f(q):\n    factor('f', q.popleft())").f(
        deque([1, 2, 3])
    )
    sg.specialize(program)
    assert sg.log_density(program, {}) == 1
