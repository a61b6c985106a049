"""A model as a list of instructions for each particle: draw a site, score one, update a recurrence, check a fault."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Axis, Expr, Latent, find_latents
from ....analyzer.expressions.tensor import Tensor, UnsupportedError, as_tensor, get_dimension_axes
from ....analyzer.model_ir import SiteNode
from ....analyzer.walker.abstract_values import map_expressions
from ....runtime import operations as op
from ....runtime.distributions import Distribution
from ....runtime.errors import Location
from ...base.errors import CompilationError
from ...rewrites.log_joint import LogDensityTerm, LogJoint, build_site_terms, iter_constraint_terms
from ...rewrites.table_inlining import inline_tables
from .recurrences import Recurrence, RecurrenceExtractor
from .symbolic_rng import SymbolicGenerator

ZERO_LOG_WEIGHT = algebra.as_expression(0.0)
FIXED_VALUES = Latent("given", (None,))
"""The elements of a latent whose value is fixed instead of drawn."""
SCORES_INACTIVE = Latent("scores_unmet", ())
"""A latent is drawn even where an execution would skip it. This is 1 if its prior is scored there too."""


class Write(NamedTuple):
    leaf: Latent
    axes: Sequence[Axis]
    value: Expr


class Effects(NamedTuple):
    writes: Sequence[Write] = ()
    log_weight: Expr = ZERO_LOG_WEIGHT
    fixed_log_density: Expr = ZERO_LOG_WEIGHT
    """The log density of a latent whose value is fixed."""

    @property
    def bodies(self) -> list[Expr]:
        return [*(write.value for write in self.writes), self.log_weight, self.fixed_log_density]


@dataclass(frozen=True, eq=False)
class FilterInstruction:
    """It is visited at each position along `axes` at which `guard`, which depends only on data, is true."""

    name: str
    location: Location
    loops: tuple[Axis, ...]
    sort_key: float
    """Orders the instructions within their innermost loop."""
    guard: Expr = algebra.TRUE
    element_axes: tuple[Axis, ...] = ()
    """The dimensions of a site that is processed one element at a time."""
    leaf: Latent | None = None
    """The variable of which each visit sets one row."""
    site: SiteNode | None = None
    recurrence: Recurrence | None = None
    fault: Expr | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.loops, *self.element_axes)

    @property
    def is_barrier(self) -> bool:
        return self.site is not None and (self.site.kind == "observed" or self.site.barrier)

    @property
    def width(self) -> int:
        """The number of elements in one row of `leaf`."""
        return 0 if self.leaf is None else math.prod(size or 0 for size in self.leaf.shape[len(self.axes) :])


def build_instructions(joint: LogJoint, guards: Mapping[SiteNode, Expr]) -> list[FilterInstruction]:
    """`guards` holds the condition of each latent that only some executions reach."""
    sites = [site for site in joint.walk.sites if site.kind != "deterministic"]
    recurrences = RecurrenceExtractor(sites)

    def make_explicit(body: Expr) -> Expr:
        return _inline_loop_tables(recurrences.extract_recurrences(body), recurrences.loop_nests)

    instructions = []
    for site in sites:
        guard = guards.get(site, site.guard)
        leaf = site.latent_variable if site.latent_variable in joint.remaining_latents else None
        explicit_site = replace(
            site, dist=map_expressions(site.dist, make_explicit), value=map_expressions(site.value, make_explicit)
        )
        explicit_site = replace(explicit_site, guard=algebra.TRUE if guard.is_data else make_explicit(guard))
        data_guard = guard if guard.is_data else algebra.TRUE
        instructions.append(
            FilterInstruction(
                site.name, site.location, site.axes, site.serial, data_guard, leaf=leaf, site=explicit_site
            )
        )
    tests = [make_explicit(fault.condition) for fault in joint.faults]
    for leaf, recurrence in recurrences.recurrences.items():
        recurrence = recurrence._replace(body=_inline_loop_tables(recurrence.body, recurrences.loop_nests))
        instructions.append(
            FilterInstruction(
                leaf.name, joint.walk.location, recurrence.loops, math.inf, leaf=leaf, recurrence=recurrence
            )
        )
    sort_keys = {
        instruction.leaf: instruction.sort_key if instruction.site else instruction.loops[-1].serial
        for instruction in instructions
    }
    for fault, test in zip(joint.faults, tests, strict=True):
        loops = max((recurrences.loop_nests.get(axis, ()) for axis in test.axes), key=len, default=())
        has_fault = algebra.less(0, algebra.reduce_sum(test, test.axes.difference(loops)))
        sort_key = max([0, *(sort_keys[leaf] for leaf in find_latents(test))]) + 0.5
        instructions.append(
            FilterInstruction(f"line {fault.location.line}", fault.location, loops, sort_key, fault=has_fault)
        )
    return instructions


def _inline_loop_tables(body: Expr, loops: Mapping[Axis, object]) -> Expr:
    """Inline the tables of `body` over `loops`, which would otherwise compute every iteration in each iteration."""
    return inline_tables(body, (), find_latents(body), should_keep=lambda table: loops.keys().isdisjoint(table.detail))[
        0
    ]


def sum_terms(terms: Sequence[LogDensityTerm]) -> Expr:
    """Sum `terms` over their element dimensions, within one iteration of the loops."""
    totals = (algebra.reduce_sum(body, set(axes).difference(site.axes)) for site, body, axes, _ in terms)
    return reduce(algebra.add, totals, ZERO_LOG_WEIGHT)


Scorer = Callable[[Sequence[LogDensityTerm]], tuple[Expr, Sequence[Write]]]


def score_directly(terms: Sequence[LogDensityTerm]) -> tuple[Expr, Sequence[Write]]:
    return sum_terms(terms), ()


def build_fixed_effects(instruction: FilterInstruction, scorer: Scorer = score_directly) -> Effects:
    """Return the effects of `instruction`, with the value of its latent, if any, read from `FIXED_VALUES`."""
    if instruction.fault is not None:
        return Effects(log_weight=algebra.where(instruction.fault, math.nan, 0.0))
    if instruction.site is None:
        assert instruction.leaf is not None and instruction.recurrence is not None
        return Effects([Write(instruction.leaf, instruction.recurrence.element_axes, instruction.recurrence.body)])
    if instruction.leaf is None:
        log_weight, writes = scorer(build_site_terms(instruction.site, False))
        return Effects(writes, log_weight)
    shape = instruction.site.value.shape  # type: ignore[union-attr]
    x = Tensor(
        shape,
        algebra.read_element(
            FIXED_VALUES, [algebra.ravel_index([*map(algebra.build_index, get_dimension_axes(shape))], shape)]
        ),
    )
    observed_terms, scored_site = _as_observed(instruction.site, x)
    if scored_site.guard is not algebra.TRUE:
        scored_site = replace(
            scored_site, guard=algebra.logical_or(scored_site.guard, algebra.read_element(SCORES_INACTIVE, []))
        )
    log_density, writes = scorer(build_site_terms(scored_site, False))
    return Effects(
        [Write(instruction.leaf, get_dimension_axes(shape), x.body), *writes], sum_terms(observed_terms), log_density
    )


def build_draw_effects(
    instruction: FilterInstruction,
    distribution: Distribution,
    generator: SymbolicGenerator,
    scorer: Scorer = score_directly,
) -> Effects:
    """Return the effects of `instruction`, with its latent drawn from `distribution`."""
    site = instruction.site
    assert site is not None and instruction.leaf is not None and isinstance(site.value, Tensor)
    try:
        x, correction = generator.draw_value(distribution, site.value.shape)
    except UnsupportedError as error:
        raise CompilationError(f"`{site.name}` cannot be drawn natively: {error}", site.location) from None
    x = x.as_kind("float")
    observed_terms, scored_site = _as_observed(site, x)
    axes = get_dimension_axes(x.shape)
    is_scored = algebra.logical_and(scored_site.guard, True if site.missing_mask is None else site.missing_mask.body)
    is_finite = abs(x) < math.inf
    log_weight = algebra.where(is_scored, as_tensor(op.where(is_finite, correction, math.nan)).body, 0.0)
    checks = iter_constraint_terms(
        site, distribution, is_scored, get_dimension_axes(distribution.get_scored_shape(x.shape))
    )
    stored_value = x if is_scored is algebra.TRUE else op.where(is_finite, x, 0.0)
    writes = [Write(instruction.leaf, axes, stored_value.body), *scorer(build_site_terms(scored_site, False))[1]]
    return Effects(writes, sum_terms([*observed_terms, *checks, LogDensityTerm(site, log_weight, axes)]))


def _as_observed(site: SiteNode, x: Tensor) -> tuple[list[LogDensityTerm], SiteNode]:
    """Return the density terms of the observed elements of `site`, and a site that scores `x` in the others."""
    scored_site = replace(site, kind="observed", value=x, latent_variable=None)
    if site.missing_mask is None:
        return [], scored_site
    assert isinstance(site.dist, Distribution)
    if site.dist.event_shape or site.dist.support.event_ndim:
        raise CompilationError(f"the model reads missing vectors of `{site.name}`", site.location)
    return build_site_terms(site, False), replace(scored_site, missing_mask=np.logical_not(site.missing_mask))  # type: ignore[arg-type]


def iter_site_instructions(instructions: Sequence[FilterInstruction]) -> Iterator[tuple[FilterInstruction, SiteNode]]:
    return ((instruction, instruction.site) for instruction in instructions if instruction.site is not None)


def is_in_barrier_loop(instruction: FilterInstruction, instructions: Sequence[FilterInstruction]) -> bool:
    return any(other.is_barrier and other.loops[:1] == instruction.loops[:1] != () for other in instructions)
