"""Tests the site graphs of NumPyro, Pyro and PyMC models."""

import json
import sys
import textwrap

import numpy as np
import pytest

import sitegraph as sg
from sitegraph.analyzer.dialects.distributions import ForeignDistribution
from sitegraph.analyzer.model_ir import find_untracked_random_calls

MODEL_HEADERS = {
    "numpyro": """import jax, jax.numpy as jnp, numpyro, numpyro.distributions as dist
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
def model(x, y=None):""",
    "pyro": """import pyro, pyro.distributions as dist, torch, torch.nn.functional as F
from pyro import plate, poutine as handlers, sample
def model(x, y=None):""",
    "pymc": """import numpy as np, pymc as pm, pytensor.tensor as pt
def model(x, y=None):
  with pm.Model(coords={"county": ["a", "b", "c"]}) as m:""",
}


def analyze_body(library, body, **known):
    return sg.analyze(f"{MODEL_HEADERS[library]}\n{textwrap.indent(textwrap.dedent(body), '    ')}", known)


def get_reads_by_site(site_graph):
    return {site.name: set(site.reads) for site in site_graph.sites}


@pytest.mark.parametrize("library", ["numpyro", "pyro"])
def test_primitives_create_sites_without_importing_library(library):
    site_graph = analyze_body(
        library,
        f"""
        w = {library}.param("w", 0.0)
        mu = sample("mu", dist.Normal(w, 5.0))
        with plate("groups", 8):
            theta = sample(name="theta", fn=dist.Normal(mu, 2.0))
        best = {library}.deterministic("best", theta[0])
        {library}.factor("pull", -best)
        sample("y", dist.Normal(theta[x], 1.0), obs=y)
        sample("next", dist.Normal(mu, 1.0), obs=None)
        """,
    )
    kinds = ["latent", "latent", "deterministic", "factor", "observed", "latent"]
    assert [site.kind for site in site_graph.sites] == kinds
    assert [set(site.reads) for site in site_graph.sites] == [set(), {"mu"}, {"theta"}, {"theta"}, {"theta"}, {"mu"}]
    assert (site_graph.model_ir.dialect, site_graph.unknown) == (library, ())
    assert not {"numpyro", "pyro", "jax", "torch"} & set(sys.modules)


@pytest.mark.parametrize("library", ["numpyro", "pyro"])
@pytest.mark.parametrize(
    ("contexts", "method_calls", "shape"),
    [
        ("plate('a', 3), plate('b', 2)", "", (2, 3)),
        ("plate('a', 3, dim=-2)", "", (3, 1)),
        ("plate('a', 3, dim=-1), plate('b', 2, dim=-3), plate('c', 4)", "", (2, 4, 3)),
        ("plate('a', 100, subsample_size=5)", "", (5,)),
        ("plate('a', 3)", ".expand([4]).to_event(1)", (3, 4)),
        ("plate('a', 3)", ".expand([2, 4]).to_event()", (3, 2, 4)),
        ("plate('a', 3)", ".expand([3]).expand_by([5])", (5, 3)),
        ("plate('a', len(x))", "", None),
    ],
)
def test_plates_and_expansions_determine_shape(library, contexts, method_calls, shape):
    site_graph = analyze_body(library, f"with {contexts}:\n    sample('z', dist.Normal(0.0, 1.0){method_calls})")
    assert (site_graph.sites["z"].shape, site_graph.unknown) == (shape, ())


def test_plate_broadcasts_observation_or_records_shape_failure():
    body = "with plate('a', 3):\n    sample('y', dist.Normal(x, 1.0), obs=y)"
    assert analyze_body("numpyro", body, x=0.0, y=1.0).model_ir.sites[0].dist.batch_shape == (3,)
    for known in ({"x": np.zeros(2), "y": 1.0}, {"x": 0.0, "y": np.zeros(2)}):
        site_graph = analyze_body("numpyro", body, **known)
        assert ("y" in site_graph.sites, [failure.category for failure in site_graph.model_ir.failures]) == (
            True,
            ["shape"],
        )


def test_handlers_apply_to_enclosed_sites():
    site_graph = analyze_body(
        "numpyro",
        """
        def part():
            return sample("z", dist.Normal(0, 1))
        with handlers.scope(prefix="a"), handlers.scope(prefix="b", divider="."):
            z = part()
        handlers.condition(part, {"z": 1.0})()
        with handlers.mask(mask=z > 0):
            sample("y", dist.Normal(z, 1), obs=y)
        with handlers.block():
            sample("hidden", dist.Normal(0, 1))
        """,
    )
    assert [(site.name, site.kind) for site in site_graph.sites][:2] == [("a/b.z", "latent"), ("z", "observed")]
    assert site_graph.sites["y"].nodes[0].is_masked
    assert not sg.facts(site_graph).conjugate  # The mask also depends on the latent.
    assert [unknown.message for unknown in site_graph.unknown] == ["what `block` does to this site"]


SCAN_MODEL_BODY = """
    drift = sample("drift", dist.Normal(0, 1))
    def step(level, row):
        level = sample("level", dist.Normal(level + drift, 1))
        sample("seen", dist.Normal(level, 1), obs=row["y"])
        return level, 2 * level
    last, path = {scan}(step, 0.0, {{"y": y}})
    sample("total", dist.Normal(path.sum(), 1), obs=x)
"""


@pytest.mark.parametrize("known", [{}, {"y": np.arange(5.0)}])
def test_numpyro_scan_creates_sequential_loop(known):
    site_graph = analyze_body("numpyro", SCAN_MODEL_BODY.format(scan="scan"), x=1.0, **known)
    assert get_reads_by_site(site_graph) == {
        "drift": set(),
        "level": {"drift", "level"},
        "seen": {"level"},
        "total": {"level"},
    }
    assert [(loop.carried, loop.count) for loop in site_graph.loops] == [(["level"], 5 if known else None)]
    assert (site_graph.sites["level"].address, site_graph.unknown) == (("level", "t"), ())


@pytest.mark.parametrize(
    ("body", "transformation"),
    [
        (SCAN_MODEL_BODY.format(scan="jax.lax.scan"), "jax.lax.scan"),
        ("jax.vmap(lambda m: sample('level', dist.Normal(m, 1)))(x)", "jax.vmap"),
    ],
)
def test_jax_transformation_hides_sites(body, transformation):
    site_graph = analyze_body("numpyro", body)
    assert site_graph.sites["level"].nodes[0].opaque_caller == transformation
    assert [unknown.reason for unknown in site_graph.unknown] == ["closure"]


def test_vmap_of_function_without_sites_preserves_dependencies():
    body = "a = sample('a', dist.Normal(0, 1))\nsample('y', dist.Normal(jax.vmap(lambda v: a * v)(x), 1), obs=y)"
    assert (get_reads_by_site(site_graph := analyze_body("numpyro", body))["y"], site_graph.unknown) == ({"a"}, ())


def test_cond_adds_control_dependency():
    site_graph = analyze_body(
        "numpyro",
        """
        on = sample("on", dist.Bernoulli(0.5))
        cond(on, lambda _: sample("z", dist.Normal(0, 1)), lambda _: 0.0, None)
        """,
    )
    assert (site_graph.sites["z"].control, site_graph.model_ir.branches) == ({"on"}, ())


@pytest.mark.parametrize(
    ("library", "code", "formula", "shape"),
    [
        ("numpyro", "jnp.exp(z) + jax.nn.sigmoid(z)", "exp(z) + expit(z)", (3,)),
        ("numpyro", "jnp.zeros(4).at[1].set(z[0])", None, (4,)),
        ("numpyro", "jnp.fft.rfft(z)", "rfft(z)", None),
        ("pyro", "z.exp() * F.softplus(z)", "exp(z) * softplus(z)", (3,)),
        ("pyro", "z.unsqueeze(-1) * torch.ones(3, 2, device=z.device)", None, (3, 2)),
        ("pyro", "torch.cat([z, z], dim=0).sum(dim=0, keepdim=True).float()", None, (1,)),
        ("pyro", "z.repeat(2, 1)", "repeat(z, 2, 1)", None),  # NumPy's `walk_library_loop` has different semantics.
        ("pyro", "z.max(0)[0]", None, None),
        ("pymc", "pm.math.switch(z > 0, pm.math.invlogit(z), pt.sqr(z))", "where(0 < z, expit(z), z * z)", (3,)),
    ],
)
def test_array_function_has_expected_formula_and_shape(library, code, formula, shape):
    if library == "pymc":
        body = f"z = pm.Normal('z', shape=3)\npm.Deterministic('d', {code})"
    else:
        body = f"z = sample('z', dist.Normal(0.0, 1.0).expand([3]))\n{library}.deterministic('d', {code})"
    site = (site_graph := analyze_body(library, body)).sites["d"]
    assert (site.reads, site.shape, site_graph.unknown) == ({"z"}, shape, ())
    assert formula in (None, str(site.args["value"].expr))


@pytest.mark.parametrize(("library", "expected_reads"), [("numpyro", {"a"}), ("pyro", {"a", "b"})])
def test_augmented_assignment_mutates_only_in_pytorch(library, expected_reads):
    body = """
        total = a = sample("a", dist.Normal(0.0, 1.0).expand([2]))
        total += sample("b", dist.Normal(0.0, 1.0))
        sample("y", dist.Normal(a, 1.0), obs=y)
    """
    assert analyze_body(library, body).sites["y"].reads == expected_reads


def test_random_call_is_reported_only_if_site_depends_on_it():
    site_graph = analyze_body(
        "pyro",
        """
        w = pyro.param("w", torch.randn(3))
        sample("y", dist.Normal(w + dist.Normal(0.0, 1.0).sample(), 1.0), obs=y)
        """,
    )
    assert [(unknown.reason, unknown.line) for unknown in site_graph.unknown] == [("random", 6)]
    assert [
        random_call.location.line for random_call in find_untracked_random_calls(*site_graph.model_ir.sites[0].inputs)
    ] == [6]


def test_sequential_plate_carries_site_with_formatted_name():
    site_graph = analyze_body(
        "pyro",
        """
        z = 0.0
        for t in pyro.markov(plate("time", len(y))):
            name = "z_{}".format(t)
            z = sample(name, dist.Normal(z, 1.0))
        """,
    )
    assert [loop.carried for loop in site_graph.loops] == [["z_{t}"]]


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("Normal('z', shape=(2, 3))", (2, 3)),
        ("Normal('z', dims='county')", (3,)),
        ("Normal('z', dims=('county', 'added'))", (3, 2)),
        ("Normal('z', dims='absent')", None),
        ("Dirichlet('z', np.ones(3), shape=(2, 3))", (2, 3)),
        ("Dirichlet('z', np.ones(3), size=2)", (2, 3)),
        ("Normal('z', pm.Data('given', [1, 2]))", (2,)),
    ],
)
def test_pymc_shape_arguments_determine_shape(call, shape):
    site_graph = analyze_body("pymc", f"m.add_coord('added', [1, 2])\npm.{call}")
    assert (site_graph.sites["z"].shape, site_graph.unknown) == (shape, ())


def test_pymc_set_data_makes_shape_unknown():
    body = "pm.Gamma('y', 1, 1, observed=pm.Data('given', [0]))"
    assert analyze_body("pymc", body).sites["y"].shape == (1,)
    assert analyze_body("pymc", body + "\npm.set_data({'given': y})").sites["y"].shape is None


def test_pymc_submodels_potentials_and_lookups_preserve_dependencies():
    site_graph = analyze_body(
        "pymc",
        """
        pm.Normal("a", shape=2, transform=pm.distributions.transforms.ordered)
        with pm.Model("left"):
            b = pm.Normal("b", m["a"][0])
        pm.Potential("p", pm.logp(pm.Normal.dist(b), 1.0))
        pm.CustomDist("y", logp=lambda value: value * b, observed=y)
        if b > 0:
            pm.sample(step=pm.NUTS([b]))
        """,
    )
    assert get_reads_by_site(site_graph) == {"a": set(), "left::b": {"a"}, "p": {"left::b"}, "y": {"left::b"}}
    assert (site_graph.sites["a"].dist, site_graph.sites["y"].family, site_graph.unknown) == (
        "Ordered",
        "CustomDist",
        (),
    )
    assert [branch.location.line for branch in site_graph.model_ir.branches] == [10]


def test_explain_reports_conjugacy_unsupported_family_and_invalid_call():
    text = "p = pm.Beta('p', 1, 1)\npm.Binomial('y', 10, p, observed=y)\n"
    assert "p is conjugate to y (beta-binomial)" in sg.explain(analyze_body("pymc", text))
    site_graph = analyze_body("pymc", text + "pm.Wald('w', p, 1)\npm.Normal('n', sd=1)")
    assert "sitegraph does not support the family of w" in sg.explain(site_graph)
    assert "line 7 has an invalid call: Normal has no argument `sd`" in sg.explain(site_graph)
    (explanation,) = json.loads(sg.explain(site_graph, format="json"))
    assert (explanation["library"], explanation["conjugate"], explanation["sites"][2]["family"]) == ("pymc", [], "Wald")


def test_mask_method_adds_dependency_on_mask():
    body = "z = sample('z', dist.Normal(0, 1))\nsample('y', dist.Normal(0, 1).mask(z > 0), obs=y)"
    site = analyze_body("numpyro", body).sites["y"]
    assert (site.dist, site.reads) == ("Normal", {"z"})


def test_pymc_gaussian_process_adds_sites():
    site_graph = analyze_body(
        "pymc",
        """
        covariance = pm.gp.cov.ExpQuad(1, pm.HalfNormal("lengthscale"))
        pm.gp.Latent(cov_func=covariance).prior("f", x)
        pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", x, y, 1.0)
        """,
    )
    assert [site.kind for site in site_graph.sites] == ["latent", "latent", "observed"]
    assert get_reads_by_site(site_graph) == {"lengthscale": set(), "f": {"lengthscale"}, "y": {"lengthscale"}}
    assert site_graph.unknown == ()


@pytest.mark.parametrize("name", ["batch", "apply_mask"])
def test_replace_fields_rejects_undeclared_field(name):
    distribution = object.__new__(ForeignDistribution)
    with pytest.raises(TypeError, match=f"has no field {name}$"):
        distribution.replace_fields(None, batch_shape=(2,), **{name: None})
