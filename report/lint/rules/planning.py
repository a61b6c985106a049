"""Rules that depend on the inference plan."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ....analyzer.defects.defect import Defect, Located, SourcePosition
from ....analyzer.model_ir import ModelIR
from .registry import register_rule

if TYPE_CHECKING:
    from ....inference.planning.plan import Plan

_ACCEPTED_TREATMENTS = {
    "exact": ("exact",),
    "collapsed": ("collapsed", "exact"),
    "summed": ("summed", "exact"),
    "sampled": ("sampled",),
}
_MAX_LISTED_NAME_COUNT = 6


def _build_plan(walk: ModelIR) -> Plan:
    from ....inference.planning.planner import build_plan_from_walk  # Slow, and rarely needed.

    return build_plan_from_walk(walk)


@register_rule("plan-regression", "error")
def check_plan_regression(walk: ModelIR) -> Iterator[Defect]:
    """A treatment that `@model(expect=…)` requires and that the plan does not provide.

    The message includes the planner's reason. An exact solution also satisfies "collapsed" and "summed". The plan is
    derived from the source alone: with the data, `infer` may still skip a rewrite that would be slower.

    ```py
    @model(expect={"lab": "collapsed"})
    def assay(result, error):
        lab_scale = sample("lab_scale", dist.HalfNormal(1))
        lab = sample("lab", dist.Normal(5, lab_scale), shape=len(result))  # flagged
        observe("result", dist.StudentT(4, lab, error), result)
    ```

    ```py
    @model(expect={"lab": "collapsed"})
    def assay(result, error):
        lab_scale = sample("lab_scale", dist.HalfNormal(1))
        lab = sample("lab", dist.Normal(5, lab_scale), shape=len(result))
        observe("result", dist.Normal(lab, error), result)
    ```
    """
    if not walk.expect:
        return
    plan = _build_plan(walk)
    latents = {site.name: site for site in reversed(walk.sites) if site.kind == "latent"}
    for name, expected in walk.expect.items():
        if not isinstance(expected, str):
            continue
        if expected not in _ACCEPTED_TREATMENTS:
            yield Defect(
                SourcePosition(walk.location),
                f"`{expected}` is not a treatment",
                f"expect one of {', '.join(_ACCEPTED_TREATMENTS)}",
            )
        elif name not in latents:
            if not walk.unknown and not any(
                site.address_parts for site in latents.values() if len(site.key or ()) == 1
            ):
                note = f"the latents are {', '.join(reversed(latents)) or 'none'}"
                yield Defect(
                    SourcePosition(walk.location), f"`expect` names `{name}`, which is not a latent site", note=note
                )
        elif any(plan.decisions[each].is_undetermined for each in (plan.latents if expected == "exact" else [name])):
            continue  # the data decide whether a latent is conjugate
        elif (treatment := plan.treatment(name)) not in _ACCEPTED_TREATMENTS[expected]:
            # If a collapsed site is not exact, the cause is another site that is sampled.
            sampled_names = [
                latent_name for latent_name in (name, *plan.latents) if plan.treatment(latent_name) == "sampled"
            ]
            if expected != "exact" or sampled_names:
                reason = plan.why(sampled_names[0] if expected == "exact" else name)
                message = f"`expect` has `{name}` {expected}, but {reason}"
                yield Defect(latents[name], message, f'restore the structure, or expect "{treatment}"')


@register_rule("could-collapse", "warning", is_advice=True)
def check_could_collapse(walk: ModelIR) -> Iterator[Defect]:
    """A model of another library that sitegraph would solve partly or fully in closed form.

    Latents that are integrated out need no sampling, and cannot diverge. `sitegraph explain` prints the full plan.

    ```py
    with pm.Model():
        rate = pm.Beta("rate", 2, 2)  # flagged
        pm.Binomial("sprouted", 48, rate, observed=31)
    ```

    ```py
    @model
    def germination():
        rate = sample("rate", dist.Beta(2, 2))
        observe("sprouted", dist.Binomial(48, rate), 31)
    ```
    """
    if walk.dialect == "sitegraph" or walk.is_guide or not any(site.kind == "observed" for site in walk.sites):
        return
    plan = _build_plan(walk)
    eliminated_sites = {
        site.name: site for site in walk.sites if site.kind == "latent" and plan.treatment(site.name) != "sampled"
    }
    if eliminated_sites:
        names = ", ".join(f"`{name}`" for name in list(eliminated_sites)[:_MAX_LISTED_NAME_COUNT]) + " and others" * (
            len(eliminated_sites) > _MAX_LISTED_NAME_COUNT
        )
        outcome = "solve this model exactly" if plan.method == "exact" else f"integrate or sum out {names}"
        first_site = next(iter(eliminated_sites.values()))
        yield Defect(
            first_site,
            f"sitegraph would {outcome}",
            "`sitegraph explain` prints the full plan",
            plan.why(first_site.name),
        )


@register_rule("slow-path", "warning", is_advice=True)
def check_slow_path(walk: ModelIR) -> Iterator[Defect]:
    """A sitegraph model that cannot be compiled, reported at the line that prevents compilation.

    Its posterior is still correct, but it is sampled by Metropolis-Hastings in interpreted Python, which is practical
    only for tens of latent dimensions.

    ```py
    @model
    def growth(solve, y):
        rate = sample("rate", dist.Normal(0, 1))
        size = solve(rate)  # flagged
        observe("y", dist.Normal(size, 1), y)
    ```

    ```py
    @model
    def growth(y):
        rate = sample("rate", dist.Normal(0, 1))
        size = np.exp(rate)
        observe("y", dist.Normal(size, 1), y)
    ```
    """
    if walk.dialect == "sitegraph" and (compilation_error := _build_plan(walk).obstacle):
        line = (compilation_error.location or walk.location).line
        reason = compilation_error.values["cause"]
        candidates: list[Located] = [*(SourcePosition(unknown.location) for unknown in walk.unknown), *walk.sites]
        position = next(
            (candidate for candidate in candidates if candidate.location.line == line), SourcePosition(walk.location)
        )
        help_text = "use NumPy or functions with available source, and sample the same latents in every execution"
        yield Defect(position, f"`{walk.model}` cannot be compiled: {reason}", help_text)
