"""How an argument depends on sites: exactly, as a + b·x, or as a power.

Affinity is decided on the expression graph, so it holds for every element, through gathers, sums and matrix products.
sympy receives only the small scalar template of a link, and is imported on first use.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ..runtime import linalg
from ..runtime import operations as op
from ..runtime.errors import Error
from ..runtime.sites import Address, get_site_name
from .expressions import algebra
from .expressions.affine_operations import is_affine_operation
from .expressions.algebra import is_apply, is_const
from .expressions.nodes import (
    ITEM,
    ONE_OF,
    Apply,
    Call,
    Const,
    Expr,
    Gather,
    Index,
    Latent,
    LoopState,
    MaterializedArray,
    OpaqueExpr,
    Reduce,
    Scan,
    ScanOutput,
    Scatter,
    ScatterAdd,
    traverse_postorder,
)
from .expressions.printing import PRODUCT_PRECEDENCE, format_expression

_MAX_CASE_COUNT = 128
_MAX_TEMPLATE_NODE_COUNT = 60
_PRODUCTS = ("matmul", "dot")
_REARRANGEMENTS = frozenset(
    {"sum", "mean", "cumsum", "diff", "reshape", "ravel", "flatten", "squeeze", "expand_dims", "transpose", ".T"}
    | {"array", "asarray", "copy", "repeat", "tile", "take", "concatenate", "stack", "column_stack", "broadcast_to"}
)
"""Functions that are linear in their first argument. They appear as opaque labels where shapes are unknown."""


@dataclass(frozen=True)
class Formula:
    """An expression that is printed with the model's variable names."""

    body: Expr
    data_names: Mapping[int, str] = field(default_factory=dict, compare=False, repr=False)

    get_read_addresses: Callable[[Expr], Collection[Address]] | None = field(default=None, compare=False, repr=False)
    """In an unrolled graph, returns the addresses that a subexpression reads."""

    def __repr__(self) -> str:
        return format_expression(self.body, self.data_names)

    def format_affine(self, name: str) -> str:
        """Format as `b · x + a` for the site x called `name`, if that is exact. A matrix product's sum is implied."""
        form = find_affine_form(self.body, [name])
        names = self.data_names
        if form is None or any(
            map(_is_linear_map_placeholder, traverse_postorder([form.constant, *form.terms.values()]))
        ):
            return repr(self)
        terms = []
        for (_, read), coefficient in form.terms.items():
            sign = "-" * is_const(coefficient, -1)
            coefficient_text = (
                sign
                if sign or is_const(coefficient, 1)
                else f"{format_expression(coefficient, names, PRODUCT_PRECEDENCE)} · "
            )
            terms.append(coefficient_text + format_expression(read, names))
        terms += [] if is_const(form.constant, 0) else [format_expression(form.constant, names)]
        return " + ".join(terms).replace("+ -", "- ")


def _is_linear_map_placeholder(node: Expr) -> bool:
    """Whether `find_affine_form` may have substituted `node` for a linear map that has no formula."""
    if not (isinstance(node, OpaqueExpr) and isinstance(node.detail, str)):
        return False
    return node.detail in {*_REARRANGEMENTS, "recurrence"} or node.detail.startswith(("case ", "solve"))


class AffineForm(NamedTuple):
    """`constant` plus each read of a site times its coefficient. A sum over a read applies to that product."""

    constant: Expr
    terms: Mapping[tuple[str, Expr], Expr]

    def map_coefficients(
        self, transform_coefficient: Callable[[Expr], Expr], transform_read: Callable[[Expr], Expr] = lambda read: read
    ) -> AffineForm:
        constant = self.constant if is_const(self.constant, 0) else transform_coefficient(self.constant)
        return _add_forms(
            [
                AffineForm(constant, {}),
                *(
                    AffineForm(_ZERO, {(name, transform_read(site_read)): transform_coefficient(coefficient)})
                    for (name, site_read), coefficient in self.terms.items()
                ),
            ]
        )


_ZERO, _ONE = algebra.as_expression(0.0), algebra.as_expression(1.0)


class _NotAffineError(Exception):
    pass


def _add_forms(forms: Sequence[AffineForm]) -> AffineForm:
    constant = _ZERO
    terms = dict[tuple[str, Expr], Expr]()
    for form in forms:
        constant = algebra.add(constant, form.constant)
        for key, coefficient in form.terms.items():
            terms[key] = algebra.add(terms[key], coefficient) if key in terms else coefficient
    return AffineForm(constant, terms)


def find_dependent_nodes(roots: Sequence[Expr], names: Collection[str | Latent]) -> dict[Expr, None]:
    """The nodes under `roots` that depend on a site in `names`, in postorder. A state counts if its scan does."""
    nodes = traverse_postorder(roots, predicate=lambda node: node.depends_on_latent or node.free_loop_states)
    dependent_nodes: dict[Expr, None] = {}
    states: set[LoopState] = set()
    while True:
        for node in nodes:
            if (
                (isinstance(node, Latent) and (node in names or node.name in names))
                or node in states
                or any(arg in dependent_nodes for arg in node.args)
            ):
                dependent_nodes[node] = None
        if states >= (
            reached_states := {state for node in dependent_nodes if isinstance(node, Scan) for state in node.states}
        ):
            return dependent_nodes
        states = reached_states
        dependent_nodes = {}


def find_affine_form(body: Expr, names: Collection[str | Latent]) -> AffineForm | None:
    """Return `body` as a jointly affine function of the sites in `names`, or None if that cannot be proved."""
    forms: dict[Expr, AffineForm] = {}

    def get_form(node: Expr) -> AffineForm:
        return forms.get(node) or AffineForm(node, {})

    try:
        for node in find_dependent_nodes([body], names):
            forms[node] = _build_form(node, [get_form(arg) for arg in node.args], [arg in forms for arg in node.args])
    except _NotAffineError:
        return None
    return get_form(body)


def _build_form(node: Expr, args: Sequence[AffineForm], is_variable: Sequence[bool]) -> AffineForm:
    def is_only_variable(position: int) -> bool:
        return not any(flag for index, flag in enumerate(is_variable) if index != position)

    def apply_opaque_map(label: str, forms: Sequence[AffineForm]) -> AffineForm:
        """Apply a linear map that has no formula, shown as `label`, to the sum of `forms`."""
        combined = _add_forms(forms)
        return combined.map_coefficients(lambda term: OpaqueExpr(label, *([] if term is _ONE else [term])))

    match node:
        case Latent() | LoopState():
            return AffineForm(_ZERO, {})
        case Gather(array=Latent() as latent) if is_only_variable(0):
            return AffineForm(_ZERO, {(latent.name, node): _ONE})
        case Gather(array=MaterializedArray() as table) if is_only_variable(0):
            substitutions = dict(zip(table.detail, node.indices, strict=True))
            return args[0].map_coefficients(
                lambda term: algebra.substitute_axes(term, substitutions),
                lambda read: algebra.substitute_axes(read, substitutions),
            )
        case Gather() | MaterializedArray() | ScatterAdd() | ScanOutput() if is_only_variable(0):
            return args[0]
        case Scatter() | Scan():
            return apply_opaque_map("sum" if isinstance(node, Scatter) else "recurrence", args)
        case Call() if node.detail in (linalg.cumsum, linalg.solve, linalg.solve_lower) and is_only_variable(
            len(args) - 1
        ):
            return apply_opaque_map(node.detail.name, args[-1:])
        case Reduce(detail=("sum", reduced_axes)):
            return AffineForm(algebra.reduce_sum(args[0].constant, reduced_axes), args[0].terms)
        case Apply() if is_affine_operation(node, is_variable):
            return _build_arithmetic_form(node, args, is_variable)
        case OpaqueExpr(detail=label) if label == ITEM and is_only_variable(0):
            key = node.args[1]
            return args[0].map_coefficients(
                lambda term: term if isinstance(term, Const) else OpaqueExpr(ITEM, term, key),
                lambda read: OpaqueExpr(ITEM, read, key),
            )
        case OpaqueExpr(detail=label) if label in (ONE_OF, "()"):
            forms = [
                arg.map_coefficients(partial(algebra.multiply, OpaqueExpr(f"case {case_number}")))
                for case_number, arg in enumerate(args, 1)
            ]
            return _add_forms(forms) if len(args) > 1 else args[0]
        case OpaqueExpr(detail=label) if label in _PRODUCTS and len(args) == 2 and sum(is_variable) == 1:
            variable_index = is_variable.index(True)
            return args[variable_index].map_coefficients(
                lambda term: (
                    node.args[1 - variable_index]
                    if term is _ONE
                    else OpaqueExpr(label, *[node.args[1 - variable_index], term][:: 1 if variable_index else -1])
                )
            )
        case OpaqueExpr(detail=label) if (
            label in _REARRANGEMENTS
            and is_only_variable(0)
            and all(operand.detail == "axis=" or not str(operand.detail).endswith("=") for operand in node.args)
        ):
            if label not in ("array", "asarray") or len(args) == 1:  # A second argument is a dtype, which may truncate.
                return args[0] if label in ("array", "asarray", "copy") else apply_opaque_map(str(label), args[:1])
    raise _NotAffineError


def _build_arithmetic_form(node: Apply, args: Sequence[AffineForm], is_variable: Sequence[bool]) -> AffineForm:
    operation = node.detail
    if operation in (op.add, op.subtract):
        return _add_forms(
            [
                args[0],
                args[1]
                if operation is op.add
                else args[1].map_coefficients(lambda term: algebra.apply_operation(op.negative, term)),
            ]
        )
    if operation in (op.multiply, op.times):
        return args[is_variable.index(True)].map_coefficients(
            lambda term: algebra.multiply(node.args[is_variable.index(False)], term)
        )
    if operation is op.divide:
        return args[0].map_coefficients(lambda term: algebra.apply_operation(op.divide, term, node.args[1]))
    if operation is op.where:
        condition = node.args[0]
        return _add_forms(
            [
                args[1].map_coefficients(lambda term: algebra.where(condition, term, 0.0)),
                args[2].map_coefficients(lambda term: algebra.where(condition, 0.0, term)),
            ]
        )
    return args[0].map_coefficients(lambda term: algebra.apply_operation(operation, term))


def _strip_identities(node: Expr) -> Expr:
    while is_apply(node, op.to_float) or (
        isinstance(node, OpaqueExpr) and node.detail == ONE_OF and len(node.args) == 1
    ):
        node = node.args[0]
    return node


def is_exact_read(body: Expr) -> bool:
    """Whether `body` is the value of one site, without a gather or slice."""
    node = _strip_identities(body)
    if not (isinstance(node, Gather) and isinstance(node.array, Latent)):
        return False
    return all(
        isinstance(i, Const) or (len(i.axes) == 1 and not any(isinstance(n, Gather) for n in traverse_postorder([i])))
        for i in node.indices
    ) and _reads_entire_site(node)


def _reads_entire_site(node: Gather) -> bool:
    site_dimensions = zip(node.indices[node.array.loop_ndim :], node.array.shape[node.array.loop_ndim :], strict=True)  # type: ignore[attr-defined]
    return all(
        size == 1 or (isinstance(i, Index) and i.detail.size == size and i.detail.is_dimension)
        for i, size in site_dimensions
    )


def enumerate_cases(body: Expr, name: str, elementwise: bool = True) -> Iterator[Expr]:
    """Yield the alternatives for one element of `body`, expanding each conditional that is independent of site `name`.

    If `elementwise` is false, only conditionals that are constant along the last axis are expanded.
    """

    def get_alternatives(node: Expr) -> Sequence[Expr]:
        is_elementwise_choice = (
            node.detail == "()"
            or isinstance(node, Gather)
            or (is_apply(node, op.where) and any(axis.is_dimension for axis in node.args[0].axes))
        )
        return _get_alternatives(node, nodes) if elementwise or not is_elementwise_choice else ()

    pending = [body]
    case_count = 0
    while pending:
        current = pending.pop()
        case_count = case_count + 1
        nodes = find_dependent_nodes([current], [name])
        node = next((candidate for candidate in reversed(nodes) if get_alternatives(candidate)), None)
        if node is None or case_count > _MAX_CASE_COUNT or _is_one_of_several_reads(node, nodes):
            yield current
        else:
            pending += [
                algebra.rewrite_expressions([current], lambda *_: None, nodes.__contains__, cache={node: alternative})[
                    0
                ]
                for alternative in get_alternatives(node)
            ]


def _is_one_of_several_reads(node: Expr, nodes: Collection[Expr]) -> bool:
    """In `r[i] + r[j]` the reads are different elements, so neither can be replaced by an arbitrary element of `r`."""
    if not isinstance(node, Gather) and node.detail != ITEM:
        return False
    *_, root = nodes
    other_nodes = traverse_postorder([root], predicate=lambda other: other in nodes and other is not node)
    return any(isinstance(other, Latent) for other in other_nodes)


def _get_alternatives(node: Expr, nodes: Collection[Expr]) -> Sequence[Expr]:
    if is_apply(node, op.where) and node.args[0] not in nodes:
        return node.args[1:]
    if isinstance(node, OpaqueExpr) and node.detail in (ONE_OF, "()"):
        return node.args
    is_item = isinstance(node, OpaqueExpr) and node.detail == ITEM and not is_site_element(node)
    if (is_item or (isinstance(node, Gather) and isinstance(node.array, MaterializedArray))) and not any(
        a in nodes for a in node.args[1:]
    ):
        return [node.args[0] if is_item else node.args[0].args[0]]
    return ()


def is_site_element(node: Expr) -> bool:
    """Whether `node` is some elements of one site, unchanged."""
    while isinstance(node, OpaqueExpr) and node.detail == ITEM:
        node = node.args[0]
    return isinstance(node, Gather) and isinstance(node.array, Latent)


class SympyConverter:
    """Converts arithmetic to sympy. Other nodes become symbols, so that sympy cannot simplify outside a domain."""

    def __init__(self, data_names: Mapping[int, str], positive: Expr | None = None) -> None:
        """Roots and fractional powers are converted only if `positive` names an element that is known to be
        positive.
        """
        import sympy

        self.sympy = sympy
        self.data_names = data_names
        self.positive = positive
        self._symbols: dict[Expr, Any] = {}
        self._used_names: set[str] = set()

    def get_symbol(self, node: Expr) -> Any:
        if node not in self._symbols:
            name = format_expression(node, self.data_names)
            while name in self._used_names:
                name += "'"
            self._used_names.add(name)
            self._symbols[node] = self.sympy.Symbol(name, **({"positive": True} if node is self.positive else {}))
        return self._symbols[node]

    def convert_expression(self, body: Expr) -> Any:
        converted: dict[Expr, tuple[Any, int]] = {}
        for node in traverse_postorder([body], lambda node: node.args if self._get_rule(node) else ()):
            args = [converted[arg] for arg in node.args] if (rule := self._get_rule(node)) else []
            size = 1 + sum(size for _, size in args)
            if isinstance(node, Const):
                value = float(node.detail)
                converted[node] = self.sympy.Integer(value) if value.is_integer() else self.sympy.Float(value), 1
            elif rule and size <= _MAX_TEMPLATE_NODE_COUNT:
                converted[node] = rule(*(arg for arg, _ in args)), size
            else:
                converted[node] = self.get_symbol(node), 1
        return converted[body][0]

    def _get_rule(self, node: Expr) -> Callable[..., Any] | None:
        if not isinstance(node, Apply):
            return None
        if self.positive is not None and node.detail is op.sqrt:
            return self.sympy.sqrt  # type: ignore[no-any-return]
        if node.detail is op.power and isinstance(exponent := node.args[1], Const):
            exact = self.sympy.Rational(exponent.detail) if abs(exponent.detail) < 100 else None
            return (
                (lambda base, _: base**exact)
                if exact is not None and (self.positive is not None or exact.is_integer)
                else None
            )
        return _SYMPY_ARITHMETIC.get(node.detail)

    @property
    def leaves(self) -> Collection[Expr]:
        return self._symbols.keys()


_SYMPY_ARITHMETIC: dict[op.Operation, Callable[..., Any]] = {
    op.add: lambda a, b: a + b,
    op.subtract: lambda a, b: a - b,
    op.multiply: lambda a, b: a * b,
    op.times: lambda a, b: a * b,
    op.divide: lambda a, b: a / b,
    op.negative: lambda a: -a,
    op.to_float: lambda a: a,
}


def _as_formula(expr: Any) -> Formula:
    formula = getattr(expr, "expr", expr)
    if not isinstance(formula, Formula):
        raise Error(f"expected the `.expr` of a site's argument, not {type(expr).__name__}")
    return formula


def linear(expr: Any, sites: Any) -> tuple[Any, dict[Any, Any]] | None:
    """Return `(as_expression, {site: coef})` in sympy, with `expr = as_expression + Σ coef · site`, or None if that
    cannot be proved.

    A coefficient multiplies the elements that `expr` reads, and a matrix product's sum is implied. Where one site is
    read at several indices, as in `s[i] - s[j]`, each index is a symbol `[i]`, `[j]` in the coefficient.
    """
    formula = _as_formula(expr)
    sites = [sites] if isinstance(sites, str) else list(sites)
    names = [get_site_name(site) if isinstance(site, str | tuple) else site.name for site in sites]
    if (form := find_affine_form(formula.body, names)) is None:
        return None
    converter = SympyConverter(formula.data_names)
    constant = converter.convert_expression(form.constant)
    coefficients = dict.fromkeys(sites, converter.sympy.Integer(0))
    for (name, read), coefficient in form.terms.items():
        owner = next(
            (
                site
                for site, site_name in zip(sites, names, strict=True)
                if site_name == name and _is_read_of(site, read, formula)
            ),
            None,
        )
        if owner is None:  # another iteration of an unrolled site
            constant += converter.convert_expression(coefficient) * converter.get_symbol(read)
            continue
        read_count = sum(
            other_name == name and _is_read_of(owner, other_read, formula) for other_name, other_read in form.terms
        )
        index_symbol = (
            converter.sympy.Symbol(format_expression(read, formula.data_names).removeprefix(name) or "[:]")
            if read_count > 1
            else 1
        )
        coefficients[owner] += converter.convert_expression(coefficient) * index_symbol
    return constant, coefficients


def _is_read_of(site: Any, read: Expr, formula: Formula) -> bool:
    key = site if isinstance(site, str | tuple) else site.key
    return isinstance(key, str) or formula.get_read_addresses is None or key in formula.get_read_addresses(read)


def affine(expr: Any, site: Any) -> tuple[Any, Any] | None:
    """Return `(a, b)` in sympy, with `expr = a + b · site`, or None. See `linear`."""
    decomposition = linear(expr, [site])
    return None if decomposition is None else (decomposition[0], decomposition[1][site])
