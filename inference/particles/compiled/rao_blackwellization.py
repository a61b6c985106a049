"""Chooses the latents that each particle marginalizes, and builds each instruction's effects under that choice.

The planner's rewrites must eliminate the same latents, since those rewrites later draw their values.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ....analyzer.expressions.nodes import Latent, find_latents
from ....analyzer.expressions.tensor import UnsupportedError
from ....analyzer.model_ir import SiteNode
from ....runtime import distributions as dist
from ...base.walks import count_site_elements
from ...rewrites.conjugate import collapse_conjugates
from ...rewrites.gaussian.block import collapse_gaussians
from ...rewrites.gaussian.block_selection import select_block_members
from ...rewrites.log_joint import LogJoint
from .filter_ir import (
    Effects,
    FilterInstruction,
    build_draw_effects,
    build_fixed_effects,
    is_in_barrier_loop,
    iter_site_instructions,
)
from .kalman import MAX_STATE_DIMENSION, Equation, build_equations
from .sufficient_statistics import ConjugateState, can_marginalize
from .symbolic_rng import SymbolicGenerator


@dataclass(frozen=True, eq=False)
class MarginalizationPlan:
    joint: LogJoint
    """Its free latents are the ones that particles draw."""
    instructions: Sequence[FilterInstruction]
    equations: Mapping[FilterInstruction, Equation]
    conjugates: Mapping[FilterInstruction, ConjugateState]
    """Keyed by the instruction of each conjugate parameter, and by those of its children."""

    def build_fixed_effects(self, instruction: FilterInstruction) -> Effects:
        if (conjugate := self.conjugates.get(instruction)) is None:
            return build_fixed_effects(instruction)
        return (
            conjugate.build_prior_effects()
            if conjugate.site is instruction.site
            else build_fixed_effects(instruction, conjugate.score_child)
        )

    def build_draw_effects(self, instruction: FilterInstruction) -> Effects:
        assert instruction.site is not None and isinstance(instruction.site.dist, dist.Distribution)
        conjugate = self.conjugates.get(instruction)
        return (
            conjugate.build_draw_effects(instruction)
            if conjugate
            else build_draw_effects(instruction, instruction.site.dist, SymbolicGenerator())
        )


def marginalize_gaussians(plan: MarginalizationPlan) -> MarginalizationPlan:
    joint = plan.joint
    ineligible = {
        site.latent_variable: "a Kalman filter cannot marginalize it"
        for instruction, site in iter_site_instructions(plan.instructions)
        if site.latent_variable is not None and not _is_kalman_eligible(instruction, site, plan.instructions)
    }
    blocks, _ = select_block_members(
        joint.remaining_latents, joint.sites, joint.unmodified_sites, {**joint.noneliminable_latents, **ineligible}, {}
    )
    members = [site.latent_variable for block in blocks for site in block if site.latent_variable is not None]
    if not members:
        return plan
    joint = _eliminate_latents(joint, members, lambda restricted: collapse_gaussians(restricted, {}, 1, False))
    if not joint.remaining_latents.keys().isdisjoint(members):
        raise UnsupportedError("its Gaussian latents cannot be reconstructed")
    return MarginalizationPlan(joint, *build_equations(plan.instructions, members), {})


def _is_kalman_eligible(
    instruction: FilterInstruction, site: SiteNode, instructions: Sequence[FilterInstruction]
) -> bool:
    is_normal = site.kind == "latent" and isinstance(site.dist, dist.Normal | dist.MultivariateNormal)
    state_dimension = instruction.width if is_in_barrier_loop(instruction, instructions) else count_site_elements(site)
    return is_normal and not site.guard.depends_on_latent and state_dimension <= MAX_STATE_DIMENSION


def marginalize_conjugates(plan: MarginalizationPlan) -> MarginalizationPlan:
    """No site may read two marginalized conjugate parameters, or one and a marginalized Gaussian latent."""
    for instruction, site in list(iter_site_instructions(plan.instructions)):
        if (
            site.latent_variable is None
            or site.latent_variable not in plan.joint.remaining_latents
            or not can_marginalize(instruction, plan.instructions)
        ):
            continue
        children = [
            child
            for child, item in iter_site_instructions(plan.instructions)
            if site.latent_variable in find_latents(*item.inputs)
        ]
        if any(candidate in plan.equations or candidate in plan.conjugates for candidate in (instruction, *children)):
            continue
        if any(child.leaf and not is_in_barrier_loop(child, plan.instructions) for child in children):
            continue  # such a child needs move steps, which need the value of its parent
        joint = _eliminate_latents(plan.joint, [site.latent_variable], lambda item: collapse_conjugates(item, {}))
        if site.latent_variable not in joint.remaining_latents:
            prior_instruction = replace(instruction, leaf=None)
            instructions = [prior_instruction if other is instruction else other for other in plan.instructions]
            conjugates = {**plan.conjugates, **dict.fromkeys([prior_instruction, *children], ConjugateState(site))}
            plan = MarginalizationPlan(joint, instructions, plan.equations, conjugates)
    return plan


def _eliminate_latents(joint: LogJoint, leaves: Sequence[Latent], rewrite: Callable[[LogJoint], LogJoint]) -> LogJoint:
    """Apply `rewrite` with only `leaves` marked as free, so that it eliminates no other latent."""
    result = rewrite(replace(joint, remaining_latents={leaf: joint.remaining_latents[leaf] for leaf in leaves}))
    return replace(
        result,
        remaining_latents={
            leaf: site
            for leaf, site in joint.remaining_latents.items()
            if leaf in result.remaining_latents or leaf not in leaves
        },
    )
