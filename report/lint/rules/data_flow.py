"""Warnings about data flow and control flow that differ from the intended model."""

from collections.abc import Iterator, Sequence

from ....analyzer.defects.defect import (
    Defect,
    SourcePosition,
    find_dependent_sites,
    find_escaped_latents,
    format_relative_location,
    get_opaque_label,
    is_scored,
)
from ....analyzer.expressions.nodes import ITEM, Expr, Latent, OpaqueExpr, find_latents, traverse_postorder
from ....analyzer.model_ir import ModelIR, UntrackedRandomCall
from .model_usage import is_gradient_free
from .registry import register_rule

_VALUE_DEPENDENT_OPERATIONS = frozenset(
    {ITEM, "any", "all", "sum", "mean", "max", "min", "item", "float", "bool", "matmul", "dot"}
)
"""The opaque operations whose result always depends on element values, unlike `len`, `.shape` and `is`."""
_ALTERNATIVES_BY_MODULE = {
    "jax.": "scan or cond from numpyro.contrib.control_flow, or a plate",
    "torch.": "a plate",
    "pytensor.": "a vectorised variable, or a CustomDist",
    "concurrent.futures.": "a `for` loop",
    "multiprocessing.": "a `for` loop",
    "threading.": "a `for` loop",
    "joblib.": "a `for` loop",
}
_HIGHER_ORDER_FUNCTIONS = frozenset(
    {"scan", "vmap", "pmap", "map", "fori_loop", "while_loop", "cond", "switch", "associative_scan", "jit"}
    | {
        "submit",
        "imap",
        "imap_unordered",
        "starmap",
        "map_async",
        "apply",
        "apply_async",
        "Thread",
        "Process",
        "delayed",
    }
)


@register_rule("untracked-randomness", "warning")
def check_untracked_randomness(walk: ModelIR) -> Iterator[Defect]:
    """A draw from `numpy.random`, `random`, `scipy.stats` or `torch.rand*` that a site depends on.

    The density then changes at each evaluation, or the draw becomes a constant when the model is compiled. The rule
    does not flag a parameter's initial value, a generator with a constant seed, a plate's minibatch, or a PyMC model
    block, which executes once.

    ```py
    @model
    def lake(depth, celsius):
        error = np.random.normal(0, 0.2, len(depth))  # flagged
        cooling = sample("cooling", dist.HalfNormal(1))
        observe("celsius", dist.Normal(18 - cooling * (depth + error), 0.5), celsius)
    ```

    ```py
    @model
    def lake(depth, celsius):
        error = sample("error", dist.Normal(0, 0.2), shape=len(depth))
        cooling = sample("cooling", dist.HalfNormal(1))
        observe("celsius", dist.Normal(18 - cooling * (depth + error), 0.5), celsius)
    ```
    """
    for site in () if walk.is_static_graph else walk.sites:
        nodes = traverse_postorder(
            [*site.inputs, site.guard], _get_non_index_args if site.plates else lambda node: node.args
        )
        for random_call in (node.detail for node in nodes):
            if isinstance(random_call, UntrackedRandomCall) and not random_call.is_seeded:
                yield Defect(
                    random_call,
                    f"this random draw is not a site, so `{site.name}` changes between executions",
                    "make it a latent, or draw it once outside the model and pass it as an argument",
                    f"`{site.name}` reads it {format_relative_location(site, random_call)}",
                    random_call.text,
                )


def _get_non_index_args(node: Expr) -> Sequence[Expr]:
    """Return the arguments of `node` other than an index. Inside a plate, a random index selects a minibatch."""
    return node.args[:1] if get_opaque_label(node) == ITEM else node.args


@register_rule("unused-latent", "warning")
def check_unused_latent(walk: ModelIR) -> Iterator[Defect]:
    """In a model with observations, a latent that depends on no site and is never read or returned.

    Its posterior equals its prior. The usual cause is a term that was omitted from a formula.

    ```py
    @model
    def milk(herd, litres):
        breed = sample("breed", dist.Normal(28, 5))  # flagged
        offset = sample("offset", dist.Normal(0, 4), shape=6)
        observe("litres", dist.Normal(offset[herd], 3), litres)
    ```

    ```py
    @model
    def milk(herd, litres):
        breed = sample("breed", dist.Normal(28, 5))
        offset = sample("offset", dist.Normal(0, 4), shape=6)
        observe("litres", dist.Normal(breed + offset[herd], 3), litres)
    ```
    """
    if walk.is_guide or not any(map(is_scored, walk.sites)):
        return
    conditions = [raise_condition.condition for raise_condition in walk.raise_conditions] + [
        branch.condition for branch in walk.branches
    ]
    used_names = {
        latent.name for latent, children in find_dependent_sites(walk).items() if children
    } | find_escaped_latents(walk)
    used_names |= {latent.name for latent in find_latents(walk.result, *conditions)}
    used_names |= {
        site.name
        for site in walk.sites
        if any(expression.depends_on_latent for expression in (*site.inputs, site.guard))
    }
    for site in walk.sites:
        if site.kind == "latent" and site.name not in used_names and site.opaque_caller is None:
            yield Defect(
                site,
                f"the latent `{site.name}` is never read, so its posterior equals its prior",
                "use it, or remove it",
            )


@register_rule("unused-input", "warning")
def check_unused_input(walk: ModelIR) -> Iterator[Defect]:
    """A parameter of the model function that the body never reads.

    Often the body reads a global variable instead, so new data have no effect. The rule does not flag `self`, names
    that start with `_`, or a signature that must match a guide, a base class, or a series such as `model_1`, `model_2`,
    `model_3`.

    ```py
    AREA = np.array([38.0, 52.0, 61.0])


    @model
    def rent(area, paid):  # flagged
        rate = sample("rate", dist.Normal(12, 5))
        observe("paid", dist.Normal(rate * AREA, 100), paid)
    ```

    ```py
    @model
    def rent(area, paid):
        rate = sample("rate", dist.Normal(12, 5))
        observe("paid", dist.Normal(rate * area, 100), paid)
    ```
    """
    unused_names = [name for name in walk.unread_inputs if name not in ("self", "cls") and name[0] != "_"]
    # A neural network without observations is a guide, regardless of its name.
    is_network = walk.model.endswith(".forward") and not any(map(is_scored, walk.sites))
    if unused_names and not walk.is_guide and not is_network:
        names = ", ".join(f"`{name}`" for name in unused_names)
        message = f"`{walk.model.partition('@')[0]}` never reads its input{'s' * (len(unused_names) > 1)} {names}"
        yield Defect(
            SourcePosition(walk.location),
            message,
            "use it, remove it, or start its name with `_`",
            highlight_text=unused_names[0],
        )


@register_rule("branch-on-latent", "warning", error_dialects=("pymc",))
def check_branch_on_latent(walk: ModelIR) -> Iterator[Defect]:
    """A Python `if` or `while` on a continuous latent; in PyMC, where it is an error, on any random variable.

    The density is discontinuous where the condition changes, which its gradient does not reflect, and JAX cannot trace
    the branch. PyMC evaluates the condition once, on the symbolic variable instead of its value. The rule does not flag
    a Pyro model that has no observations, or whose file uses importance sampling and no gradient-based sampler.

    ```py
    with pm.Model():
        leaking = pm.Bernoulli("leaking", 0.1)
        expected = 4.8 if leaking == 1 else 3.0  # flagged
        pm.Normal("flow", expected, 0.3, observed=4.5)
    ```

    ```py
    with pm.Model():
        leaking = pm.Bernoulli("leaking", 0.1)
        expected = pm.math.switch(leaking, 4.8, 3.0)
        pm.Normal("flow", expected, 0.3, observed=4.5)
    ```
    """

    def get_value_args(node: Expr) -> Sequence[Expr]:
        return node.args if not isinstance(node, OpaqueExpr) or node.detail in _VALUE_DEPENDENT_OPERATIONS else ()

    is_symbolic = walk.dialect == "pymc"
    if walk.dialect == "pyro" and (is_gradient_free(walk) or not any(map(is_scored, walk.sites))):
        return
    sites = {
        site.latent_variable: site
        for site in walk.sites
        if is_symbolic or (site.kind == "latent" and site.support is not None and not site.support.is_discrete)
    }
    for branch in walk.branches:
        nodes = traverse_postorder([branch.condition], get_value_args, lambda node: node.depends_on_latent)
        for site in [sites[node] for node in nodes if isinstance(node, Latent) and node in sites][:1]:
            description = "the symbol of the random variable" if is_symbolic else "the continuous latent"
            alternative = "pm.math.switch" if is_symbolic else "`where` or a smooth function"
            note = f"`{site.name}` is declared {format_relative_location(site, branch)}"
            yield Defect(branch, f"Python branches on {description} `{site.name}`", f"use {alternative}", note)


@register_rule("hidden-site", "warning")
def check_hidden_site(walk: ModelIR) -> Iterator[Defect]:
    """A site in a function that is passed to `jax.lax.scan`, `jax.vmap`, a thread pool or similar code.

    The model's effect handlers do not record the site, or record it once for all of its calls.

    ```py
    def battery(cycles):
        fade = numpyro.sample("fade", numpyro.distributions.HalfNormal(0.01))

        def advance(health, used):
            health += numpyro.sample("shock", numpyro.distributions.Normal(-fade * used, 0.1))  # flagged
            return health, health

        return jax.lax.scan(advance, 1.0, cycles)
    ```

    ```py
    def battery(cycles):
        fade = numpyro.sample("fade", numpyro.distributions.HalfNormal(0.01))

        def advance(health, used):
            health += numpyro.sample("shock", numpyro.distributions.Normal(-fade * used, 0.1))
            return health, health

        return numpyro.contrib.control_flow.scan(advance, 1.0, cycles)
    ```
    """
    for site in walk.sites:
        callee = site.opaque_caller or ""
        for module_prefix, alternative in _ALTERNATIVES_BY_MODULE.items():
            if callee.startswith(module_prefix) and callee.rpartition(".")[2] in _HIGHER_ORDER_FUNCTIONS:
                yield Defect(site, f"`{callee}` hides the site `{site.name}` from the model", f"use {alternative}")
