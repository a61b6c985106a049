"""Warnings about latents that the data do not identify."""

import itertools
from collections.abc import Iterator, Sequence

from ....analyzer.affine_forms import find_affine_form, find_dependent_nodes, is_exact_read
from ....analyzer.defects.defect import Defect, find_escaped_latents, format_relative_location, get_opaque_label
from ....analyzer.defects.improper_posterior import is_unbounded_flat
from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Const, Expr, traverse_postorder
from ....analyzer.model_ir import ModelIR, SiteNode, get_read_site_names
from ....runtime import operations as op
from ..label_switching import find_exchangeable_components
from .model_usage import is_variational_only
from .registry import register_rule

_MAX_FLAT_LATENT_COUNT = 30
_COMBINATION_NAMES: dict[object, str] = {"product": "product", 1: "sum", -1: "difference"}


@register_rule("unidentified-sum", "warning")
def check_unidentified_sum(walk: ModelIR) -> Iterator[Defect]:
    """Two scalar latents with flat priors, of which the likelihood depends only on the sum or product.

    One can increase without bound while the other compensates.

    ```py
    @model
    def weighbridge(reading):
        error = sample("error", dist.Flat())
        tare = sample("tare", dist.Flat())  # flagged
        observe("reading", dist.Normal(error + tare, 20), reading)
    ```

    ```py
    @model
    def weighbridge(reading):
        error = sample("error", dist.Normal(0, 10))
        tare = sample("tare", dist.Flat())
        observe("reading", dist.Normal(error + tare, 20), reading)
    ```
    """
    scalars = [site for site in walk.sites if getattr(site.value, "shape", None) == () and not site.loops]
    flat_sites = [site for site in scalars if is_unbounded_flat(site) and site.name not in find_escaped_latents(walk)]
    roots = [
        expression for site in walk.sites if site.kind != "deterministic" for expression in (*site.inputs, site.guard)
    ]
    for first, second in itertools.combinations(flat_sites[:_MAX_FLAT_LATENT_COUNT], 2):
        combinations = _find_combinations(roots, (first.name, second.name))
        combination = combinations.pop() if len(combinations) == 1 else None
        # Bounds can make the posterior proper: two positive latents with a known sum are both bounded.
        if combination == "product" or (combination is not None and not all(map(_has_bound, (first, second)))):
            combination_name = _COMBINATION_NAMES.get(combination, "weighted sum")
            message = (
                f"`{first.name}` and `{second.name}` have flat priors, and only their {combination_name} is identified"
            )
            note = f"`{first.name}` is declared {format_relative_location(first, second)}"
            yield Defect(second, message, "remove one of them, or give one a proper prior", note)


def _has_bound(site: SiteNode) -> bool:
    return str(site.support) != "real"


def _find_combinations(roots: Sequence[Expr], names: tuple[str, str]) -> set[object]:
    """Return how the two latents `names` are combined at each of their uses in `roots`.

    Each element is "product", the ratio of their coefficients in a sum, or None for any other use.
    """
    nodes = find_dependent_nodes(roots, names)
    combinations: set[object] = set()
    pending = [root for root in roots if root in nodes]
    visited = set()
    while pending:
        if (node := pending.pop()) in visited:
            continue
        visited.add(node)
        factors = [factor for factor in _iter_factors(node) if factor in nodes]
        if (form := find_affine_form(node, names)) is not None:
            combinations.add(
                _compute_coefficient_ratio(
                    [coefficient for _, coefficient in sorted(form.terms.items(), key=lambda term: term[0][0])]
                )
            )
        elif len(factors) == 2 and all(map(is_exact_read, factors)) and get_read_site_names(*factors) == set(names):
            combinations.add("product")
        else:
            pending += [arg for arg in node.args if arg in nodes]
    return combinations


def _iter_factors(node: Expr) -> Iterator[Expr]:
    if algebra.is_apply(node, op.multiply) and node.args[0] is not node.args[1]:
        for arg in node.args:
            yield from _iter_factors(arg)
    else:
        yield node


def _compute_coefficient_ratio(coefficients: Sequence[Expr]) -> float | None:
    if len(coefficients) != 2:
        return None
    left, right = coefficients
    if isinstance(left, Const) and isinstance(right, Const):
        return left.detail / right.detail if left.detail and right.detail else None
    if any(
        get_opaque_label(node) == "…" for node in traverse_postorder([left, right])
    ):  # Opaque calls on equal arguments may differ.
        return None
    return 1 if left is right else -1 if left is algebra.apply_operation(op.negative, right) else None


@register_rule("label-switching", "warning")
def check_label_switching(walk: ModelIR) -> Iterator[Defect]:
    """Mixture components with exchangeable priors and no ordering constraint.

    The posterior has a copy of each mode for every permutation of the labels, so chains disagree and the summary of a
    single component is meaningless. The rule does not flag a file that fits its models only by SVI.

    ```py
    @model
    def cohorts(length):
        weights = sample("weights", dist.Dirichlet(np.ones(2)))
        mean_length = sample("mean_length", dist.Normal(20, 8), shape=2)  # flagged
        cohort = sample("cohort", dist.Categorical(weights), shape=len(length))
        observe("length", dist.Normal(mean_length[cohort], 3), length)
    ```

    ```py
    @model
    def cohorts(length):
        weights = sample("weights", dist.Dirichlet(np.ones(2)))
        mean_length = sample("mean_length", dist.Ordered(dist.Normal(20, 8)), shape=2)
        cohort = sample("cohort", dist.Categorical(weights), shape=len(length))
        observe("length", dist.Normal(mean_length[cohort], 3), length)
    ```
    """
    for site, mixing_site in () if is_variational_only(walk) else find_exchangeable_components(walk):
        message = f"the mixture components have the same prior for `{site.name}`, so their labels can switch"
        note = f"`{mixing_site.name}` selects the component, {format_relative_location(mixing_site, site)}"
        yield Defect(site, message, f"order `{site.name}`, or give each component a distinct prior", note)
