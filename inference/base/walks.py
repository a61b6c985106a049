"""The cached walk of a program, and what planning reads directly from it."""

import math

from ...analyzer.expressions.nodes import count_elements
from ...analyzer.expressions.tensor import Tensor
from ...analyzer.model_ir import ModelIR, SiteNode, UnsupportedCause
from ...analyzer.walker import walk_program
from ...runtime.errors import Location
from ...runtime.model import Program
from ...runtime.resource_limits import MAX_DRAW_COUNT, MAX_RESULT_ELEMENT_COUNT
from .program_cache import Memo


def get_walk(program: Program, memo: Memo, *, unrolled: bool = False) -> ModelIR:
    """Walk `program`, or take the walk from `memo`. It raises `Error` for a site above the size limit."""
    walk = memo.get("unrolled walk" if unrolled else "walk", lambda: walk_program(program, unroll_first=unrolled))
    for site in walk.sites:
        limit = MAX_DRAW_COUNT if site.kind == "latent" else MAX_RESULT_ELEMENT_COUNT
        if limit < count_site_elements(site) < math.inf:
            raise site.location.build_error(
                f"site `{site.name}` has {count_site_elements(site):,} elements; the limit is {limit:,}"
            )
    return walk


def has_steering(walk: ModelIR) -> bool:
    return any(unknown.cause is UnsupportedCause.STEERING for unknown in walk.unknown)


def find_unread_locations(walk: ModelIR) -> set[Location]:
    """Return the locations of the observations whose missing entries nothing reads."""
    read_locations = {site.location for site in walk.sites if not walk.is_imputation_unused(site)}
    return {site.location for site in walk.sites} - read_locations


def count_site_elements(site: SiteNode) -> float:
    """Return the number of elements of `site` in one run, or infinity if it is unknown."""
    return count_elements(site.axes) * (
        site.value.size if isinstance(site.value, Tensor) else math.inf if site.size else 1
    )
