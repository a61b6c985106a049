"""Finds the latents that are conjugate to all of their children, conditional on the other sites.

`PAIRS` lists the named pairs that the site graph reports. The planner proves conjugacy by expansion and accepts more.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..runtime import distributions as dist
from ..runtime import operations as op
from .affine_forms import (
    Formula,
    SympyConverter,
    affine,
    enumerate_cases,
    find_affine_form,
    find_dependent_nodes,
    is_site_element,
)
from .expressions import algebra
from .expressions.algebra import is_const
from .expressions.nodes import ITEM, Expr, Gather, OpaqueExpr
from .expressions.tensor import get_dimension_axis, get_expression
from .graph import get_argument_expressions
from .model_ir import ModelIR, SiteNode, get_read_site_names

LinkShape = Literal["affine", "itself", "itself or its complement", "a multiple", "c / sqrt(x)", "c * sqrt(x)"]


class ConjugatePair(NamedTuple):
    """A child of the family `child` is conjugate to `prior` if the latent enters only `parameter`, in that `shape`."""

    family: str
    prior: str
    child: str
    parameter: str
    shape: LinkShape


PAIRS = (
    ConjugatePair("normal-affine", "Normal", "Normal", "loc", "affine"),
    ConjugatePair("normal-affine", "Normal", "MultivariateNormal", "loc", "affine"),
    ConjugatePair("beta-bernoulli", "Beta", "Bernoulli", "probs", "itself or its complement"),
    ConjugatePair("beta-binomial", "Beta", "Binomial", "probs", "itself or its complement"),
    ConjugatePair("beta-geometric", "Beta", "Geometric", "probs", "itself or its complement"),
    ConjugatePair("gamma-poisson", "Gamma", "Poisson", "rate", "a multiple"),
    ConjugatePair("gamma-exponential", "Gamma", "Exponential", "rate", "a multiple"),
    ConjugatePair("gamma-rate", "Gamma", "Gamma", "rate", "a multiple"),
    ConjugatePair("normal-precision", "Gamma", "Normal", "scale", "c / sqrt(x)"),
    ConjugatePair("normal-variance", "InverseGamma", "Normal", "scale", "c * sqrt(x)"),
    ConjugatePair("dirichlet-categorical", "Dirichlet", "Categorical", "probs", "itself"),
    ConjugatePair("dirichlet-multinomial", "Dirichlet", "Multinomial", "probs", "itself"),
)
_GENERAL_FAMILY_NAMES = {"MultivariateNormal": "Normal", "Exponential": "Gamma", "Chi2": "Gamma"}
"""The family of each prior that specializes or generalizes another. Uniform(0, 1) is likewise treated as Beta."""
_SHAPE_EXPONENTS: Mapping[LinkShape, float] = {"a multiple": 1, "c / sqrt(x)": -0.5, "c * sqrt(x)": 0.5}


@dataclass(frozen=True)
class ConjugateLink:
    """How one child's parameter depends on the latent."""

    child: str
    parameter: str
    expr: Formula
    prior: str

    @property
    def affine(self) -> tuple[Any, Any] | None:
        return affine(self.expr, self.prior)


@dataclass(frozen=True)
class Conjugacy:
    prior: str
    family: str
    """From `PAIRS`, joined by "+" where the children differ; "normal-mean" where every mean is the latent itself."""
    links: tuple[ConjugateLink, ...]
    given: frozenset[str]
    """The other sites that the prior and the children read, or are controlled by."""

    @property
    def children(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(link.child for link in self.links))


def find_conjugacies(walk: ModelIR) -> Iterator[Conjugacy]:
    blocked_names = get_read_site_names(
        *(site.guard for site in walk.sites), *(fault.condition for fault in walk.raise_conditions)
    )
    blocked_names = blocked_names.union(*(unknown.reached_by for unknown in walk.unknown))
    priors: dict[str, list[SiteNode]] = {}
    children: dict[str, list[SiteNode]] = {}
    for site in walk.sites:
        priors.setdefault(site.name, []).append(site)
        for parent in get_read_site_names(*site.inputs) if site.kind != "deterministic" else ():
            children.setdefault(parent, []).append(site)
    for name, prior_sites in priors.items():
        families = {get_prior_family(site) for site in prior_sites}
        if name not in blocked_names and name in children and len(families) == 1:
            match = _match_conjugate_pairs(walk, name, families.pop(), children[name])
            if match:
                expressions = [
                    expression for site in (*prior_sites, *children[name]) for expression in (*site.inputs, site.guard)
                ]
                conditioning_names = get_read_site_names(*expressions) - {name}
                yield Conjugacy(name, *match, conditioning_names)


def get_prior_family(site: SiteNode) -> str | None:
    if isinstance(site.dist, dist.Uniform) and site.kind == "latent":
        is_unit = is_const(get_expression(site.dist.low), 0) and is_const(get_expression(site.dist.high), 1)
        return "Beta" if is_unit else None
    family = type(site.dist).__name__
    return _GENERAL_FAMILY_NAMES.get(family, family) if site.kind == "latent" else None


def _match_conjugate_pairs(
    walk: ModelIR, name: str, prior: str | None, children: Sequence[SiteNode]
) -> tuple[str, tuple[ConjugateLink, ...]] | None:
    families: dict[str, None] = {}
    links = []
    for child in children:
        pair = next(
            (
                candidate
                for candidate in PAIRS
                if candidate.prior == prior and candidate.child == type(child.dist).__name__
            ),
            None,
        )
        arguments = get_argument_expressions(child)
        if pair is None or pair.parameter not in arguments:
            return None
        body = arguments.pop(pair.parameter)
        # A prior that reads its own earlier values is a Gaussian chain; no other family stays conjugate in that case.
        if child.name == name and pair.shape != "affine":
            return None
        if child.kind == "observed" and pair.shape == "affine" and name in get_read_site_names(child.value.body):
            body = algebra.subtract(body, child.value.body)
        elif child.kind == "observed" or child.size is not None:
            arguments["value"] = child.value.body if child.size is None else child.size
        if name in get_read_site_names(*arguments.values(), *child.address_parts) or not _has_shape(
            body, name, pair.shape
        ):
            return None
        is_mean = pair.shape == "affine" and _has_shape(body, name, "itself or its entries")
        families["normal-mean" if is_mean else pair.family] = None
        links.append(ConjugateLink(child.name, pair.parameter, Formula(body, walk.data_names), name))
    if "normal-affine" in families:
        families.pop("normal-mean", None)
    return "+".join(families), tuple(dict.fromkeys(links))


def _has_shape(body: Expr, name: str, shape: str) -> bool:
    if shape == "affine":
        return find_affine_form(body, [name]) is not None
    if shape == "itself":  # individually selected elements would not form a simplex
        return all(
            _is_whole_row(case)
            for case in enumerate_cases(body, name, elementwise=False)
            if name in get_read_site_names(case)
        )
    return all(
        _case_has_shape(case, name, shape) for case in enumerate_cases(body, name) if name in get_read_site_names(case)
    )


def _is_whole_row(case: Expr) -> bool:
    """Whether the last axis of `case` is the last axis of the site that it reads."""
    while isinstance(case, OpaqueExpr) and case.detail == ITEM:
        case, key = case.args
        if key.detail == "()" and not all(index.detail == "None" for index in key.args[-1].args or [key]):
            return False
    if not is_site_element(case) or not isinstance(case, Gather):
        return False
    if len(case.indices) == getattr(case.array, "loop_ndim", 0):  # the site's shape is unknown
        return True
    last_axis = get_dimension_axis(-1, case.array.shape[-1] or 0)
    return case.indices[-1] is algebra.build_index(last_axis) and not any(
        last_axis in leading_index.axes for leading_index in case.indices[:-1]
    )


def _is_simple_multiple(node: Expr, dependent_nodes: Collection[Expr]) -> bool:
    """Whether `node` is an element of the site times independent factors, which can be decided without sympy."""
    while algebra.is_apply(node, op.multiply) and sum(arg in dependent_nodes for arg in node.args) == 1:
        node = next(arg for arg in node.args if arg in dependent_nodes)
    return is_site_element(node)


def _case_has_shape(case: Expr, name: str, shape: str) -> bool:
    dependent_nodes = find_dependent_nodes([case], [name])
    if any(arg in dependent_nodes for node in dependent_nodes if is_site_element(node) for arg in node.args[1:]):
        return False
    if is_site_element(case):
        return shape not in ("c / sqrt(x)", "c * sqrt(x)")
    if shape == "itself or its entries":
        return False
    if shape == "a multiple" and _is_simple_multiple(case, dependent_nodes):
        return True
    outermost = [node for node in dependent_nodes if is_site_element(node)][-1:]
    template = SympyConverter({}, positive=outermost[0]) if outermost else None
    if template is None:
        return False
    expression, x = template.convert_expression(case), template.get_symbol(outermost[0])
    if any(leaf in dependent_nodes for leaf in template.leaves if leaf is not outermost[0]):
        return False
    if shape == "itself or its complement":
        return bool(template.sympy.expand(expression) in (x, 1 - x))
    _, dependent_factor = template.sympy.factor_terms(template.sympy.expand_power_base(expression)).as_independent(
        x, as_Add=False
    )
    return bool(dependent_factor == x ** template.sympy.Rational(_SHAPE_EXPONENTS[shape]))  # type: ignore[index]
