"""Marginalizes a conjugate parameter by sufficient statistics in each particle (Storvik 2002; Fearnhead 2002)."""

from collections.abc import Sequence

import numpy as np

from ....analyzer.conjugacy import get_prior_family
from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Expr, Latent, MaterializedArray, Scatter, find_latents
from ....analyzer.expressions.tensor import Tensor, as_tensor, get_dimension_axes
from ....analyzer.model_ir import SiteNode
from ....analyzer.walker.abstract_values import map_expressions
from ....runtime.distributions import Distribution
from ...base.walks import count_site_elements
from ...rewrites.conjugate import CONJUGATE_FAMILIES, split_by_statistic
from ...rewrites.log_joint import LogDensityTerm, get_latent_dependencies, iter_constraint_terms
from .filter_ir import Effects, FilterInstruction, Write, build_draw_effects, iter_site_instructions, sum_terms
from .symbolic_rng import SymbolicGenerator

MAX_ELEMENT_COUNT = 256


def can_marginalize(instruction: FilterInstruction, instructions: Sequence[FilterInstruction]) -> bool:
    """The prior must be constant across the loops that read the latent, and its latent children unconditional."""
    site = instruction.site
    leaf = instruction.leaf
    if (
        site is None
        or site.kind != "latent"
        or get_prior_family(site) not in CONJUGATE_FAMILIES
        or count_site_elements(site) > MAX_ELEMENT_COUNT
    ):
        return False
    owners = {other.leaf: other for other in instructions}
    if any(owners[parent].loops for parent in find_latents(*site.inputs)) or instruction.guard is not algebra.TRUE:
        return False
    readers = [
        reader
        for _, reader in iter_site_instructions(instructions)
        if leaf in find_latents(*reader.inputs, reader.guard)
    ]
    has_disjoint_loops = all(
        set(reader.axes).isdisjoint(site.axes) and not (reader.latent_variable and reader.missing_mask is not None)
        for reader in readers
    )
    is_unconditional = all(reader.guard is algebra.TRUE for reader in (site, *readers) if reader.kind == "latent")
    return (
        has_disjoint_loops
        and is_unconditional
        and not any(
            other.recurrence and leaf in get_latent_dependencies(other.recurrence.body) for other in instructions
        )
    )


class ConjugateState:
    def __init__(self, site: SiteNode) -> None:
        assert site.latent_variable is not None and isinstance(site.value, Tensor)
        self.site = site
        self.leaf = site.latent_variable
        self.shape = site.value.shape
        self.family = CONJUGATE_FAMILIES[get_prior_family(site)]
        self.statistics = {
            kind: Latent("statistic", site.latent_variable.shape) for kind in self.family.statistic_signs
        }
        self.log_integral = Latent("log_integral", ())
        self._axes = (*site.axes, *get_dimension_axes(self.shape))

    @property
    def variables(self) -> list[Latent]:
        return [*self.statistics.values(), self.log_integral]

    def _read_rows(self, array: Latent | Scatter) -> Tensor:
        return Tensor.from_array(array, *map(algebra.build_index, self.site.axes))

    def build_prior_effects(self) -> Effects:
        distribution = self.site.dist
        assert isinstance(distribution, Distribution)
        return Effects(
            (),
            sum_terms(
                [
                    *iter_constraint_terms(
                        self.site,
                        distribution,
                        algebra.TRUE,
                        get_dimension_axes(distribution.get_scored_shape(self.shape)),
                    )
                ]
            ),
        )

    def score_child(self, child_terms: Sequence[LogDensityTerm]) -> tuple[Expr, list[Write]]:
        """Return the predictive log density of `child_terms`, and the writes that add them to the statistics."""
        other_terms = []
        increments = {kind: list[Expr]() for kind in self.statistics}
        for term in child_terms:
            element_term = term._replace(axes=[axis for axis in term.axes if axis not in term.site.axes])
            remainder, contributions = split_by_statistic(element_term, self.leaf, self.family)
            other_terms += remainder
            for kind, increment, _ in contributions:
                increments[kind].append(increment)
        sums = {
            leaf: self._read_rows(leaf) + self._read_rows(Scatter(leaf.shape, *increments[kind]))
            for kind, leaf in self.statistics.items()
        }
        with np.errstate(all="ignore"):
            log_integrals = as_tensor(self.family.update(self.site.dist, *sums.values())[1])
        log_integral = algebra.reduce_sum(
            log_integrals.body, (*self.site.axes, *get_dimension_axes(log_integrals.shape))
        )
        writes = [Write(leaf, self._axes, total.body) for leaf, total in sums.items()]
        log_integral_change = algebra.subtract(log_integral, algebra.read_element(self.log_integral, []))
        return algebra.add(sum_terms(other_terms), log_integral_change), [
            *writes,
            Write(self.log_integral, (), log_integral),
        ]

    def build_draw_effects(self, child: FilterInstruction) -> Effects:
        """Draw `child` from its predictive distribution, by first drawing the parameter from its posterior."""
        assert child.site is not None
        with np.errstate(all="ignore"):
            posterior, _ = self.family.update(self.site.dist, *map(self._read_rows, self.statistics.values()))
        value, _ = (generator := SymbolicGenerator()).draw_value(posterior, self.shape, self.site.axes)
        table = {self.leaf: MaterializedArray(self._axes, value.body)}
        return build_draw_effects(
            child,
            map_expressions(child.site.dist, lambda body: algebra.replace_arrays([body], table)[0]),
            generator,
            self.score_child,
        )
