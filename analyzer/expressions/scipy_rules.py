"""Tensor rules for the functions of `math` and scipy.

They are listed by module and name, and registered only for modules that are already imported, since scipy loads slowly.
"""

import contextlib
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ...runtime import linalg
from ...runtime import operations as op
from . import algebra
from .intervals import may_be_nan
from .reduction_rules import as_square_matrix, solve_system
from .scipy_stats_rules import STATS_RULES, find_frozen_method_rule, ndtr
from .tensor import TENSOR_RULES, Tensor, TensorLike, UnsupportedError, as_tensor


def _solve_triangular(
    a: TensorLike, b: TensorLike, trans: int | str = 0, lower: bool = False, *, check_finite: bool = True
) -> TensorLike:
    a, lower = (as_tensor(a).T, not lower) if trans not in (0, "N") else (a, lower)
    return solve_system(linalg.solve_lower if lower else linalg.solve_upper, a, b)


def _cholesky(a: TensorLike, lower: bool = False, *, check_finite: bool = True) -> TensorLike:
    return linalg.cholesky(as_square_matrix(a)) if lower else linalg.cholesky(as_square_matrix(a).T).T


def _cho_solve(c_and_lower: tuple[TensorLike, bool], b: TensorLike, *, check_finite: bool = True) -> TensorLike:
    lower = as_tensor(c_and_lower[0]) if c_and_lower[1] else as_tensor(c_and_lower[0]).T
    return _solve_triangular(lower.T, _solve_triangular(lower, b, lower=True))


def _logsumexp(a: TensorLike, axis: int | None = None, b: TensorLike = None, keepdims: bool = False) -> TensorLike:
    terms = as_tensor(a).as_kind("float")
    if b is None:
        return op.logsumexp(terms, axis, keepdims)
    weights = as_tensor(b).as_kind("float")
    terms = op.where(weights == 0, -math.inf, terms) if may_be_nan(terms.body) else terms
    if weights.is_known and np.all(weights.compute_value() >= 0):
        return op.logsumexp(terms + op.log(weights), axis, keepdims)
    max_term = np.max(op.where(weights == 0, -math.inf, terms), axis=axis, keepdims=True)
    shift = op.where(abs(max_term) < math.inf, op.rint(max_term), 0.0)
    result = op.log(np.sum(op.times(weights, op.exp(terms - shift)), axis=axis, keepdims=True)) + shift
    return result if keepdims else np.squeeze(result, axis=axis)


def _gamma_sign(x: Tensor) -> TensorLike:
    return op.where((x < 0) & (op.floor(x) % 2 == 1), -1.0, 1.0)


def _gamma(x: Tensor) -> TensorLike:
    return op.where((x < 0) & (op.floor(x) == x), math.nan, _gamma_sign(x)) * op.exp(op.gammaln(x))


def _beta(a: Tensor, b: Tensor) -> TensorLike:
    return _gamma_sign(a) * _gamma_sign(b) * _gamma_sign(a + b) * op.exp(op.betaln(a, b))


def _propagate_nan(formula: Callable[[TensorLike, TensorLike], TensorLike]) -> Callable[[Tensor, Tensor], TensorLike]:
    """`op.xlogy(0, nan)` and `op.xlogy(nan, 1)` are 0, but scipy's are NaN."""

    def apply_rule(x: Tensor, y: Tensor) -> TensorLike:
        result = formula(x, y)
        for operand in (x, y):
            result = op.where(op.isnan(operand), math.nan, result) if may_be_nan(operand.body) else result
        return result

    return apply_rule


def _math_log(x: Tensor, base: TensorLike = math.e) -> TensorLike:
    """Python takes the logarithm of a factorial that is too large for a float."""
    if algebra.is_apply(x.body, op.factorial):
        return op.gammaln(Tensor((), x.body.args[0]) + 1) / op.log(base)
    return op.log(x) / op.log(base)


def _build_iterable_rule(reduction: Callable[..., TensorLike]) -> Callable[..., TensorLike]:
    return lambda iterable: reduction(as_tensor(iterable), axis=0)


def _cast_arguments_to_float(formula: Callable[..., TensorLike]) -> Callable[..., TensorLike]:
    return lambda *args: formula(*(as_tensor(arg).as_kind("float") for arg in args))


def _require_scalars(formula: Callable[..., TensorLike]) -> Callable[..., TensorLike]:
    def apply_rule(*args: TensorLike) -> TensorLike:
        if any(as_tensor(arg).ndim for arg in args):
            raise UnsupportedError("a `math` function of an array")
        return formula(*map(as_tensor, args))

    return apply_rule


_SPECIAL_FORMULAS: dict[str, Callable[..., TensorLike]] = {
    **{name: op.OPERATIONS[name] for name in ("expit", "gammaln", "psi", "erf", "erfc", "log_ndtr", "ndtri")},
    **{name: op.OPERATIONS[name] for name in ("gammainc", "gammaincc", "betainc", "log1p", "expm1", "softplus")},
    "log_expit": op.log_expit,
    "logit": lambda p: op.log(p) - op.log1p(-p),
    "ndtr": ndtr,
    "gamma": _gamma,
    "betaln": op.betaln,
    "beta": _beta,
    "xlogy": _propagate_nan(op.xlogy),
    "xlog1py": _propagate_nan(op.xlog1py),
}
_MATH_AS_NUMPY = "exp expm1 log1p log2 log10 exp2 sqrt cbrt sin cos tan sinh cosh tanh fabs hypot isnan isinf isfinite"
_MATH_FORMULAS: dict[str, Callable[..., TensorLike]] = {
    **{name: getattr(np, name) for name in _MATH_AS_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: lambda x, name=name: getattr(np, name)(x).as_kind("int") for name in ("floor", "ceil", "trunc")},
    "log": _math_log,
    "pow": op.power,
    "radians": np.radians,
    "lgamma": op.gammaln,
    "gamma": _gamma,
    "erf": op.erf,
    "erfc": op.erfc,
    "comb": lambda n, k: op.where(k > n, 0.0, op.comb(n, k)),
    "factorial": op.factorial,
}
_RULES_BY_MODULE: dict[str, dict[str, Callable[..., TensorLike]]] = {
    "math": {
        **{name: _require_scalars(formula) for name, formula in _MATH_FORMULAS.items()},
        "fsum": _cast_arguments_to_float(_build_iterable_rule(np.sum)),
        "prod": _build_iterable_rule(np.prod),
    },
    "scipy.special": {
        **{name: _cast_arguments_to_float(formula) for name, formula in _SPECIAL_FORMULAS.items()},
        "logsumexp": _logsumexp,
        "log_softmax": lambda x, axis=None: op.log_softmax(as_tensor(x), axis),
        "softmax": lambda x, axis=None: op.exp(op.log_softmax(as_tensor(x), axis)),
    },
    "scipy.linalg": {
        "cholesky": _cholesky,
        "cho_factor": lambda a, lower=False: (_cholesky(a, lower), lower),
        "cho_solve": _cho_solve,
        "solve_triangular": _solve_triangular,
        **{name: TENSOR_RULES[getattr(np.linalg, name)] for name in ("solve", "inv", "det")},
    },
    "scipy.stats": STATS_RULES,
}
TENSOR_RULES.method_resolvers.append(find_frozen_method_rule)

FUNCTION_NAMES = tuple(f"{module}.{name}" for module, rules in _RULES_BY_MODULE.items() for name in rules)
MATH_DOMAIN_ERRORS: dict[Any, Callable[[TensorLike], TensorLike]] = {
    **dict.fromkeys((math.sqrt, math.log, math.log2, math.log10), lambda x: x < 0),
    **dict.fromkeys((math.asin, math.acos, math.atanh), lambda x: abs(x) > 1),
    math.log1p: lambda x: x < -1,
}
"""The condition under which a `math` function raises ValueError, while its formula gives NaN."""


def get_special_rule(name: str) -> Callable[..., TensorLike]:
    """Return the rule of `scipy.special.<name>`, for the equivalent functions of other libraries."""
    return _RULES_BY_MODULE["scipy.special"][name]


def register_imported_modules() -> None:
    for module_name, rules in _RULES_BY_MODULE.items():
        if module := sys.modules.get(module_name):
            for name, rule in rules.items():
                with contextlib.suppress(AttributeError):  # the installed version may lack the function
                    TENSOR_RULES[operator.attrgetter(name)(module)] = rule
