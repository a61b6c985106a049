"""The content of an explanation, independent of its rendering as text, JSON, DOT or HTML."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..analyzer.conjugacy import Conjugacy
from ..analyzer.expressions.nodes import find_latents
from ..analyzer.expressions.printing import format_expression
from ..analyzer.expressions.tensor import OpaqueValue, Tensor, get_expression
from ..analyzer.facts import Facts, get_independent_axis_sizes
from ..analyzer.graph import Site, SiteGraph
from ..analyzer.model_ir import Loop, UnsupportedConstruct
from ..inference.planning.plan import Plan
from ..runtime.errors import Location
from ..runtime.sites import format_address
from .source_files import Document, DocumentPosition

MAX_LISTED_UNSUPPORTED_COUNT = 25
_MAX_LISTED_NAME_COUNT = 8
_MAX_LINK_COUNT = 3
_MAX_FORMULA_LENGTH = 110


class DiagramRow(NamedTuple):
    """A site or a loop header, nested in `depth` loops."""

    depth: int
    item: Site | Loop


@dataclass(frozen=True)
class ViewModel:
    graph: SiteGraph
    plan: Plan
    document: Document | None = None
    """The model's source file, if it was read as a document. It converts line numbers to notebook cells."""

    @cached_property
    def facts(self) -> Facts:
        return Facts(self.graph)

    @cached_property
    def rows(self) -> list[DiagramRow]:
        rows: list[DiagramRow] = []
        open_loops: tuple[Loop, ...] = ()
        for site in self.graph.source_sites:
            loops = tuple(loop for loop in site.loops if loop.header)
            shared_depth = next(
                (
                    depth
                    for depth, (open_loop, loop) in enumerate(zip(open_loops, loops, strict=False))
                    if open_loop is not loop
                ),
                min(len(open_loops), len(loops)),
            )
            rows += [DiagramRow(depth, loop) for depth, loop in list(enumerate(loops))[shared_depth:]]
            rows.append(DiagramRow(len(loops), site))
            open_loops = loops
        return rows

    def get_site_annotations(self, site: Site) -> list[str]:
        """Return the annotations of `site`: its shape, support, missing count and control dependencies."""
        notes = []
        if site.shape:
            is_plate = len(get_independent_axis_sizes(site.nodes[-1])) == len(site.shape)
            notes.append(f"{'plate of' if is_plate else 'shape'} {' × '.join(map(str, site.shape))}")
        elif site.shape is None and site.nodes[-1].size is not None:
            notes.append("plate")
        if site.kind == "latent" and site.support is not None:
            notes.append(re.sub(r"^an? | \([a-z].*, summing.*\)$", "", self.format_support(site) or ""))
        if self._has_unknown_family(site):
            notes.append("unknown family")
        if site.nodes[-1].is_masked:
            notes.append("masked or scaled")
        if missing_count := self.plan.missing.get(site.name):
            notes.append(f"{missing_count} missing")
        if site.control:
            notes.append(f"conditional on {format_name_list(sorted(map(format_address, site.control)))}")
        return notes

    def format_support(self, site: Site) -> str | None:
        """Return the support of `site` as text, with formulas for symbolic bounds. Unknown bounds are omitted."""
        if site.support is None or "…" not in (text := str(site.support)):
            return None if site.support is None else text
        bounds: list[Any] = [getattr(site.support, name, None) for name in ("low", "high", "total")]
        symbolic_bounds = [bound for bound in bounds if isinstance(bound, Tensor | OpaqueValue) or np.ndim(bound)]
        formulas = [
            format_expression(get_expression(bound), self.graph.model_ir.data_names) for bound in symbolic_bounds
        ]
        if len(formulas) != text.count("…") or any(
            len(bound) > 24 or re.search("…|unknown|size|data", bound) for bound in formulas
        ):
            return "an integer" if site.support.is_discrete else "bounded"
        return text.replace("…", "{}").format(*formulas)

    @property
    def plan_title(self) -> str:
        """The heading of the plan. It names the method only if that cannot change with the data."""
        if self.graph.model_ir.dialect != "sitegraph":
            return "Plan, if it were written for sitegraph"
        is_method_final = self.graph.model_ir.has_concrete_inputs or self.plan.method == "mh"
        return f"Plan: {self.plan.method}" if is_method_final else "Plan, from the source alone"

    @cached_property
    def _deterministic_names(self) -> set[str]:
        return {site.name for site in self.graph.source_sites if site.kind == "deterministic"}

    def iter_argument_formulas(self, site: Site) -> Iterator[str]:
        """Yield `variable = formula` for each argument of `site` whose source text is a variable name."""
        for argument in site.args if site.dist else ():
            formula = str(argument.expr)
            is_informative = (
                argument.form.isidentifier() and argument.reads and not argument.exact and formula != argument.form
            )
            is_readable = len(formula) <= _MAX_FORMULA_LENGTH and not re.search(r"…|(unknown|one_of)\(", formula)
            if (
                is_informative
                and is_readable
                and argument.form not in self._deterministic_names
                and argument.reads != {argument.form}
            ):
                yield f"{argument.form} = {formula}"

    def iter_fact_lines(self) -> Iterator[str]:
        pairs_by_pattern: dict[tuple[str, str], list[Conjugacy]] = {}
        for pair in self.facts.conjugate:
            pairs_by_pattern.setdefault((pair.family, mask_digits(pair.prior)), []).append(pair)
        for pairs in pairs_by_pattern.values():
            for group in [pairs] if len(pairs) > _MAX_LISTED_NAME_COUNT else [[pair] for pair in pairs]:
                children = format_name_list(dict.fromkeys(child for pair in group for child in pair.children))
                condition_text = (
                    f", given {format_name_list(sorted(group[0].given))}" if len(group) == 1 and group[0].given else ""
                )
                verb = "is" if len(group) == 1 else "are"
                priors = format_name_list(pair.prior for pair in group)
                yield f"{priors} {verb} conjugate to {children} ({group[0].family}){condition_text}"
                yield from (
                    _format_link_lines(group[0])
                    if len(group) == 1 and len(self.facts.conjugate) <= 3 * _MAX_LISTED_NAME_COUNT
                    else ()
                )
        unsupported_locations = {construct.location for construct in self.graph.unknown}
        failures = [
            failure
            for failure in self.graph.model_ir.failures
            if failure.category == "call" and failure.location not in unsupported_locations
        ]
        yield from dict.fromkeys(
            f"{self.get_position(failure.location)} has an invalid call: {failure.error}" for failure in failures
        )
        if self.facts.finite:
            yield f"finite support: {format_name_list(self.facts.finite)}"
        for construct in self.graph.unknown[:MAX_LISTED_UNSUPPORTED_COUNT]:
            if construct.reached_by:
                verb = "escapes" if len(construct.reached_by) == 1 else "escape"
                yield f"{format_name_list(sorted(construct.reached_by))} {verb} on {self.format_location(construct)}"

    def format_location(self, construct: UnsupportedConstruct) -> str:
        is_same_file = construct.location.file == self.graph.model_ir.location.file
        return str(self.get_position(construct.location) if is_same_file else construct.location)

    def get_position(self, location: Location) -> DocumentPosition:
        if self.document is not None and location.file == self.document.file:
            return self.document.get_position(location.line)
        return DocumentPosition(None, location.line)

    @property
    def model_location(self) -> str:
        return self.get_position(location := self.graph.model_ir.location).format_with_file(location.file)

    @property
    def reasons(self) -> list[str]:
        if unsupported_names := [site.name for site in self.graph.source_sites if self._has_unknown_family(site)]:
            return [
                f"none: sitegraph does not support the family of {format_name_list(dict.fromkeys(unsupported_names))}"
            ]
        return [
            self.document.convert_line_references(reason) if self.document else reason for reason in self.plan.reasons
        ]

    def _has_unknown_family(self, site: Site) -> bool:
        return self.graph.model_ir.dialect != "sitegraph" and site.kind in ("latent", "observed") and site.dist is None


def _format_link_lines(pair: Conjugacy) -> Iterator[str]:
    for link in pair.links[:_MAX_LINK_COUNT] if pair.family == "normal-affine" else ():
        formula = link.expr.format_affine(pair.prior)
        if (
            link.child != pair.prior
            and formula != pair.prior
            and len(formula) <= _MAX_FORMULA_LENGTH
            and not re.search(r"…|one_of\(", formula)
        ):
            yield f"  {link.parameter} of {link.child} = {formula}"


def format_loop_annotation(loop: Loop) -> str:
    size = "" if loop.count is None else f" of {loop.count}"
    return f"plate{size}" if loop.kind == "plate" else f"sequence{size}, carries {format_name_list(loop.carried)}"


def format_right_hand_side(site: Site) -> str:
    """Return the distribution of `site` without its module prefix, as in `Normal(mu, tau)`."""
    text = re.sub(r"\b(?:\w+\.)+(?=[A-Z]\w*\()", "", site.form) if site.family else site.form
    return text if len(text) <= _MAX_FORMULA_LENGTH else text[:_MAX_FORMULA_LENGTH] + "…"


def get_site_operator(site: Site) -> str:
    return {"factor": "+=", "deterministic": "="}.get(site.kind, "~")


def mask_digits(name: str) -> str:
    """Return a key that is equal for names that differ only in their digits."""
    return re.sub(r"\d+", "#", name)


def format_name_list(names: Iterable[str]) -> str:
    all_names: Sequence[str] = list(names)
    if len(all_names) > _MAX_LISTED_NAME_COUNT:
        return f"{', '.join(all_names[:3])} and {len(all_names) - 3} more"
    return ", ".join(all_names)


def iter_edges(rows: Sequence[DiagramRow]) -> Iterator[tuple[int, int, bool]]:
    """Yield (parent row index, child row index, whether it is only a control dependency) for each edge."""
    sites = {row_index: row.item for row_index, row in enumerate(rows) if isinstance(row.item, Site)}
    row_by_latent = {
        occurrence.latent_variable: row_index for row_index, site in sites.items() for occurrence in site.nodes
    }
    for child, site in sites.items():
        data_parents = {
            row_by_latent[latent]
            for occurrence in site.nodes
            for latent in find_latents(*occurrence.inputs)
            if latent in row_by_latent
        }
        control_parents = {
            row_by_latent[latent]
            for occurrence in site.nodes
            for latent in find_latents(occurrence.guard)
            if latent in row_by_latent
        }
        yield from ((parent, child, parent not in data_parents) for parent in sorted(data_parents | control_parents))
