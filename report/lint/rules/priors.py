"""Advice on priors and parameterisations."""

from collections.abc import Iterator

from ....analyzer.affine_forms import is_site_element
from ....analyzer.defects.defect import (
    Defect,
    find_dependent_sites,
    format_relative_location,
    get_family_name,
    iter_parameters,
)
from ....analyzer.expressions.nodes import Const, find_latents
from ....analyzer.expressions.tensor import get_expression
from ....analyzer.model_ir import ModelIR
from ....runtime.distributions import Gamma, InverseGamma, LogNormal, Uniform
from ....runtime.distributions.real import LocationScale
from .model_usage import is_reparameterised
from .registry import register_rule

_MAX_VAGUE_GAMMA_PARAMETER = 0.1


@register_rule("funnel", "warning", is_advice=True)
def check_funnel(walk: ModelIR) -> Iterator[Defect]:
    """A centred hierarchical model in a library that does not reparameterise it automatically.

    With few observations in each group, the posterior narrows to a funnel as the scale decreases, and NUTS diverges
    there. The rule does not flag sitegraph models, which `infer` reparameterises, or a file that uses a `Reparam`.

    ```py
    with pm.Model():
        scale = pm.HalfNormal("scale", 5)
        effect = pm.Normal("effect", 0, scale, shape=3)  # flagged
        pm.Normal("y", effect, 10, observed=[28, 8, -3])
    ```

    ```py
    with pm.Model():
        scale = pm.HalfNormal("scale", 5)
        raw = pm.Normal("raw", 0, 1, shape=3)
        pm.Normal("y", scale * raw, 10, observed=[28, 8, -3])
    ```
    """
    if walk.dialect == "sitegraph" or walk.is_guide or is_reparameterised(walk):
        return
    children = find_dependent_sites(walk)
    for site in walk.sites:
        if (
            site.kind == "latent"
            and site.latent_variable
            and children[site.latent_variable]
            and isinstance(site.dist, LocationScale | LogNormal)
        ):
            is_group = site.loops or getattr(site.value, "shape", None) != ()
            scale_latent_names = [
                latent.name for latent in find_latents(get_expression(site.dist.scale)) if latent.kind == "float"
            ]
            if is_group and scale_latent_names:
                message = f"`{site.name}` is centred, and its scale reads the latent `{scale_latent_names[0]}`"
                yield Defect(site, message, "draw it with a scale of 1, then multiply and shift")


@register_rule("vague-gamma-prior", "warning", is_advice=True)
def check_vague_gamma_prior(walk: ModelIR) -> Iterator[Defect]:
    """A Gamma or InverseGamma prior with both parameters at most 0.1, as in `Gamma(0.001, 0.001)`.

    Such a prior is informative: nearly all its mass is at an extreme, and the posterior can be sensitive to the two
    parameters.

    ```py
    @model
    def noise(y):
        precision = sample("precision", dist.Gamma(0.001, 0.001))  # flagged
        observe("y", dist.Normal(0, precision**-0.5), y)
    ```

    ```py
    @model
    def noise(y):
        scale = sample("scale", dist.HalfNormal(10))
        observe("y", dist.Normal(0, scale), y)
    ```
    """
    for site in walk.sites:
        if site.kind == "latent" and isinstance(site.dist, Gamma | InverseGamma):
            values = [get_expression(parameter.value) for parameter in iter_parameters(site)]
            if all(isinstance(value, Const) and value.detail <= _MAX_VAGUE_GAMMA_PARAMETER for value in values):
                message = f"the {get_family_name(site)} prior of `{site.name}` has nearly all its mass at an extreme"
                yield Defect(site, message, "put a HalfNormal or Exponential prior on the scale itself")


@register_rule("uniform-scale-prior", "warning", is_advice=True)
def check_uniform_scale_prior(walk: ModelIR) -> Iterator[Defect]:
    """A Uniform prior on a scale.

    It favours large scales, and its upper bound truncates the posterior if it is too low.

    ```py
    @model
    def heights(y):
        scale = sample("scale", dist.Uniform(0, 50))  # flagged
        observe("y", dist.Normal(170, scale), y)
    ```

    ```py
    @model
    def heights(y):
        scale = sample("scale", dist.HalfNormal(20))
        observe("y", dist.Normal(170, scale), y)
    ```
    """
    uniform_sites = {
        site.latent_variable: site for site in walk.sites if site.kind == "latent" and isinstance(site.dist, Uniform)
    }
    for child in walk.sites:
        for body in (
            get_expression(parameter.value) for parameter in iter_parameters(child) if parameter.name == "scale"
        ):
            if is_site_element(body) and (site := uniform_sites.get(find_latents(body)[0])):
                note = f"it is the scale of `{child.name}`, {format_relative_location(child, site)}"
                help_text = "use a HalfNormal or Exponential prior"
                yield Defect(site, f"the scale `{site.name}` has a Uniform prior", help_text, note)
