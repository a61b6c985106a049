"""The analyzer's tables, for use by other programs."""

from collections.abc import Mapping
from typing import Any

from .analyzer.conjugacy import PAIRS as CONJUGATE_PAIRS
from .analyzer.expressions.scipy_rules import FUNCTION_NAMES
from .analyzer.expressions.tensor import TENSOR_RULES
from .analyzer.walker.purity import PURE_MODULES
from .runtime.distributions import FAMILIES
from .runtime.supports import Support

SUPPORTS: Mapping[str, Support | None] = {
    name: family.support if isinstance(family.support, Support) else None for name, family in FAMILIES.items()
}
"""The support of each family; None if it depends on the arguments."""

_NUMPY_FUNCTIONS: list[Any] = [f for f in TENSOR_RULES if str(getattr(f, "__module__", "")).startswith("numpy")]
FUNCTIONS_WITH_EXPRESSIONS = tuple(
    sorted({*FUNCTION_NAMES, *(f"{f.__module__}.{f.__name__}" for f in _NUMPY_FUNCTIONS)})
)
"""The pure functions that compile. The other functions of `PURE_MODULES` compile only on data."""

__all__ = ["CONJUGATE_PAIRS", "FAMILIES", "FUNCTIONS_WITH_EXPRESSIONS", "PURE_MODULES", "SUPPORTS"]
