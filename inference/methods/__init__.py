"""One module for each value of `infer`'s `method`, which declares it as `METHOD`. They are imported on first use."""

import importlib
import pkgutil
from functools import cache

from ..execution.attempt import Method


@cache
def list_method_names() -> tuple[str, ...]:
    return tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


def get_method(name: str) -> Method:
    """`name` is one of `list_method_names()`."""
    method: Method = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").METHOD
    return method
