"""Tensor rules for the methods of the location-scale distributions of `scipy.stats` that serve as link functions."""

import functools
import math
import sys
import types
from collections.abc import Callable

import numpy as np

from ...runtime import operations as op
from .tensor import Tensor, UnsupportedError, as_tensor

type _Formula = Callable[[Tensor], Tensor]
type _Rule = Callable[..., Tensor]


def ndtr(z: Tensor) -> Tensor:
    """The standard normal CDF, in the form that the compiler recognizes when it takes a stable logarithm."""
    cdf: Tensor = 0.5 * op.erfc(-z / math.sqrt(2))
    return cdf


def _standardize(x: object, loc: object, scale: object) -> tuple[Tensor, Tensor]:
    """Return `(x - loc) / scale` and `scale`. Both are NaN where `scale` <= 0, as scipy's results are."""
    if not any(map(_is_wide_or_float, (x, loc))):
        raise UnsupportedError("`x - loc` in a `scipy.stats` function, where both are booleans or narrow integers")
    x, loc, scale = (as_tensor(value).as_kind("float") for value in (x, loc, scale))
    if not (scale.is_known and np.all(scale.compute_value() > 0)):
        scale = op.where(scale > 0, scale, math.nan)
    return (x - loc) / scale, scale


def _is_wide_or_float(value: object) -> bool:
    """Whether `value` promotes a numpy subtraction to a float or to int64, so that the difference does not wrap."""
    dtype = value.reference_type if isinstance(value, Tensor) else getattr(value, "dtype", None)
    kind = as_tensor(value).kind
    return kind == "float" or (kind == "int" and (not isinstance(dtype, np.dtype) or dtype == np.int64))


def _build_symmetric_rules(cdf: _Formula, log_cdf: _Formula, log_pdf: _Formula) -> dict[str, _Rule]:
    """The rule for each method of a symmetric location-scale family, from the formulas of its standard member."""
    formulas: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "cdf": lambda z, _: cdf(z),
        "sf": lambda z, _: cdf(-z),
        "logcdf": lambda z, _: log_cdf(z),
        "logsf": lambda z, _: log_cdf(-z),
        "pdf": lambda z, scale: op.exp(log_pdf(z)) / scale,
        "logpdf": lambda z, scale: log_pdf(z) - op.log(scale),
    }

    def build_rule(formula: Callable[[Tensor, Tensor], Tensor]) -> _Rule:
        return lambda x, loc=0.0, scale=1.0: formula(*_standardize(x, loc, scale))

    return {method: build_rule(formula) for method, formula in formulas.items()}


_FAMILY_RULES = {
    "norm": _build_symmetric_rules(ndtr, op.log_ndtr, lambda z: -0.5 * z * z - op.LOG_SQRT_2PI),
    "logistic": _build_symmetric_rules(op.expit, op.log_expit, lambda z: op.log_expit(z) + op.log_expit(-z)),
}
STATS_RULES = {f"{family}.{method}": rule for family, rules in _FAMILY_RULES.items() for method, rule in rules.items()}
"""The rules by their dotted names within `scipy.stats`."""


def find_frozen_method_rule(method: types.MethodType) -> _Rule | None:
    """The rule for a method of a frozen distribution with scalar parameters, such as `norm(0, 2).cdf`."""
    stats = sys.modules.get("scipy.stats")
    frozen = method.__self__
    if stats is None or type(frozen).__module__ != "scipy.stats._distn_infrastructure":
        return None
    attributes = vars(frozen)
    for family, rules in _FAMILY_RULES.items():
        if type(attributes.get("dist")) is type(getattr(stats, family)) and method.__name__ in rules:
            parameters = dict(zip(("loc", "scale"), attributes["args"], strict=False)) | attributes["kwds"]
            if all(isinstance(value, int | float | np.number) for value in parameters.values()):
                return functools.partial(rules[method.__name__], **parameters)
    return None
