"""Tests the discovery and loading of the models in a source file."""

import textwrap

import numpy as np
import pytest

import sitegraph as sg
from sitegraph.analyzer.libraries import has_library_import
from sitegraph.analyzer.model_loader import find_model, find_models

NUMPYRO_IMPORTS = "import numpyro, numpyro.distributions as dist, jax.numpy as jnp, numpy as np\n"
PYMC_IMPORTS = "import pymc as pm, numpy as np\n"


def walk_models(imports, text):
    return {model.name: model.walk_model() for model in find_models("m.py", imports + textwrap.dedent(text))}


def get_site_names(imports, text):
    return {name: [site.name for site in walk.sites] for name, walk in walk_models(imports, text).items()}


def test_find_models_skips_submodels_and_driver_functions():
    text = """
        def prior(): return numpyro.sample("a", dist.Normal())
        def noise(): return numpyro.sample("s", dist.HalfNormal())
        def model(y): numpyro.sample("y", dist.Normal(prior(), noise()), obs=y)
        def both_model(): prior(), noise()
        def make(k):
            def inner(): numpyro.sample("k", dist.Normal(k))
            return inner
        def looped(xs):
            def step(carry, x): return carry, numpyro.sample("s", dist.Normal(x))
            jax.lax.scan(step, 0.0, xs)
        def main():
            model(1), model(2)
            numpyro.infer.NUTS(noise)
    """
    expected = {"noise": ["s"], "model": ["a", "s", "y"], "both_model": ["a", "s"], "make.inner": ["k"]}
    assert get_site_names(NUMPYRO_IMPORTS + "import jax\n", text) == expected | {"looped": ["s"]}


def test_redefined_model_reads_globals_at_its_first_use():
    text = """
        def model(): numpyro.sample("z", dist.Normal().expand([N]))
        N = 2
        run(model)
        N = 3
        def model(): numpyro.sample("z", dist.Normal().expand([N]))
    """
    shapes = {name: walk.sites[0].value.shape for name, walk in walk_models(NUMPYRO_IMPORTS, text).items()}
    assert shapes == {"model": (2,), "model@7": (3,)}


@pytest.mark.parametrize(
    ("script", "shape"),
    [
        ("sizes = [2]\nplot(other)", (2,)),
        ("sizes = [2]\nsizes.append(3)", (2, 3)),
        ("sizes = [2]\nsame = sizes\nsame += [3]", (2, 3)),
        ("sizes = [2]; other = 1\nheld = [sizes]\nheld[0][0] = 4", (4,)),
        ("sizes = [2]\nfor n in range(3):\n    sizes = [n]", (2,)),
        ("sizes = [2]\nunseen(sizes)", None),
        ("sizes = [2]\ndef grow(): sizes.append(3)\ngrow()", None),
        ("sizes = [2]\ndef grow():\n    global sizes\n    sizes = [3]", None),
        ("if __name__ == '__main__':\n    sizes = [5]", (5,)),
    ],
)
def test_pruning_preserves_statements_that_mutate_globals(script, shape):
    models = walk_models(NUMPYRO_IMPORTS, f"{script}\ndef model(): numpyro.sample('z', dist.Normal().expand(sizes))")
    assert sg.SiteGraph(models["model"]).sites["z"].shape == shape


def test_method_model_reads_init_attributes_and_submodules():
    text = """
        import pyro, pyro.distributions as dist, torch.nn as nn
        from pyro.nn import PyroModule, PyroSample
        class Decoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(2, 4)
            def forward(self, z):
                return self.layer(z)
        class Coder(PyroModule):
            def __init__(self):
                super().__init__()
                self.decoder, self.size, self.count = Decoder(), 2, 1
                self.noise = PyroSample(dist.HalfNormal(1.0))
                self.cuda()
            def fit(self):
                self.count = 5
            def model(self, x, for_guide, unused):
                z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([self.size]))
                pyro.sample("n", dist.Normal(0.0, self.noise).expand([self.count]))
                pyro.sample("x", dist.Normal(self.decoder(z), self.noise), obs=x)
            def guide(self, x, for_guide, unused):
                pyro.sample("z", dist.Normal(for_guide, 1.0))
    """
    model, guide = walk_models("", text).values()
    actual = {site.name: (site.shape, site.reads) for site in sg.SiteGraph(model).sites}
    assert actual == {"z": ((2,), set()), "noise": ((), set()), "n": (None, {"noise"}), "x": (None, {"z", "noise"})}
    assert (model.model, model.unknown, model.unread_inputs) == ("Coder.model", (), ("unused",))
    assert (model.is_guide, guide.is_guide) == (False, True)


def test_pymc_blocks_are_grouped_by_model():
    text = """
        first = pm.Model()
        with first:
            a = pm.Normal("a")
        with pm.Model() as second:
            pm.Normal("a")
            unseen()
        bent = bend(a)
        with first:
            pm.Normal("y", bent, observed=[1.0])
        for k in range(3):
            with pm.Model() as second:
                pm.Normal("b", k)
        def build(y):
            with pm.Model() as small:
                pm.Normal("y", observed=y)
            with pm.Model() as large:
                pm.Normal("y", pm.Flat("m"), observed=y)
    """
    expected_names = {
        "first": ["a", "y"],
        "second": ["a"],
        "second@13": ["b"],
        "build.small": ["y"],
        "build.large": ["m", "y"],
    }
    assert get_site_names(PYMC_IMPORTS, text) == expected_names
    models = walk_models(PYMC_IMPORTS, text)
    assert [(construct.text, construct.reached_by) for construct in models["first"].unknown] == [("bend(a)", {"a"})]
    assert {construct.line for construct in models["second"].unknown} == {8}
    assert len(models["second@13"].sites[0].key) == 2  # Each iteration has a distinct `b`.


def test_handler_decorator_applies_to_model():
    text = """
        @unseen
        @numpyro.handlers.scope(prefix="p")
        def f(): numpyro.sample("a", dist.Normal())
    """
    assert get_site_names(NUMPYRO_IMPORTS, text) == {"f": ["p/a"]}


def test_find_models_resolves_star_imports_and_aliases():
    star_imports = "from numpyro import *\nfrom numpyro.distributions import *\n"
    assert get_site_names(star_imports, "def f(): sample('a', Normal(0, 1))") == {"f": ["a"]}
    assert get_site_names(NUMPYRO_IMPORTS, "draw = numpyro.sample\ndef f(): draw('a', dist.Normal())") == {"f": ["a"]}
    assert get_site_names("from random import sample\nimport pyro\n", "def f(): sample('a', 1)") == {}


def test_find_model_binds_inputs_and_defaults():
    text = NUMPYRO_IMPORTS + "def f(n, y=None): numpyro.sample('y', dist.Normal().expand([n]), obs=y)"
    model = find_model("m.py", "f", text)
    assert (model.parameters, model.required_parameters) == (["n", "y"], ["n"])
    assert [model.walk_model(known).sites[0].kind for known in (None, {"n": 2})] == ["observed", "latent"]
    assert model.walk_model({"n": 2, "y": np.ones(2)}).sites[0].value.shape == (2,)
    with pytest.raises(sg.Error, match="has no input `z`; it has n, y"):
        model.walk_model({"z": 1})
    with pytest.raises(sg.Error, match="has no model `g`; it has f"):
        find_model("m.py", "g", text)


def test_sitegraph_model_preserves_expect_and_unused_inputs():
    text = "@model(expect={'a': 'exact'})\ndef f(x): sample('a', dist.Normal())"
    walk = walk_models("from sitegraph import *\n", text)["f"]
    assert (walk.dialect, walk.expect, walk.unread_inputs, walk.location.line) == (
        "sitegraph",
        {"a": "exact"},
        ("x",),
        3,
    )


def test_analyze_reads_foreign_function_from_its_file(module_from):
    module = module_from("def f():\n    import pyro\n    pyro.sample('a', pyro.distributions.Normal(0.0, 1.0))")
    assert sg.analyze(module.f).sites["a"].dist == "Normal"


def test_library_prefilter_matches_only_imports():
    assert all(map(has_library_import, ["import os, pymc3 as pm", "from pyro.nn import X", "x = 1; import numpyro"]))
    assert not any(map(has_library_import, ["import pyrometer", "# like pymc", "import os  # not pyro"]))
