"""Classifies functions by their side effects and randomness, to decide which ones the walker may run on data."""

import copy
import functools
import inspect
import itertools
import pickle
import random
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ...runtime.model import get_signature
from ...runtime.sites import activate_handler
from ..expressions.tensor import TENSOR_RULES, UnsupportedError

PURE_MODULES = ("numpy", "math", "operator", "_operator", "scipy.special", "scipy.linalg", "scipy.spatial.distance")
_IMPURE_MODULES = (
    "numpy.random",
    "numpy.testing",
    "numpy.ctypeslib",
    "numpy.lib.format",
    "numpy.f2py",
    "numpy.distutils",
)
IN_PLACE_FUNCTION_NAMES = frozenset(
    {"put", "put_along_axis", "place", "putmask", "copyto", "fill_diagonal", "at", "setitem"}
)
_IMPURE_NAMES = IN_PLACE_FUNCTION_NAMES | {
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "save", "savez", "savez_compressed", "savetxt"),
    *("memmap", "seterr", "seterrcall", "set_printoptions", "setbufsize", "nditer", "delitem", "call", "errstate"),
    *(
        f"i{name}"
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "concat")
    ),
}
_LIBRARIES = frozenset(
    {"numpy", "scipy", "pandas", "sympy", "numba", "jax", "torch", "sklearn", "xarray", "polars", "sitegraph"}
)
_COMPUTATION_MODULES = ("numpy", "scipy", "pandas", "statistics", "bisect", "_bisect", "collections", "itertools")
_RANDOM_FUNCTION_PATTERN = re.compile(r".*\.rvs|torch\.(rand\w*|normal|bernoulli|multinomial|poisson)")

CONTAINER_METHODS = frozenset(
    {"append", "extend", "insert", "pop", "remove", "clear", "reverse", "sort", "fill", "add", "discard"}
    | {"update", "setdefault", "popitem"}
)
WRITING_METHODS = CONTAINER_METHODS | {
    *("resize", "put", "partition", "setflags", "setfield", "byteswap", "tofile", "dump", "sample", "plot"),
    *("to_csv", "to_pickle", "to_json", "to_parquet", "isetitem", "__setitem__"),
    *("to_excel", "to_feather", "to_hdf", "to_html", "to_latex", "to_markdown", "to_orc", "to_sql", "to_stata"),
    *("to_clipboard", "to_string", "to_xml"),
}
ALIASING_METHODS = frozenset(
    {"reshape", "ravel", "squeeze", "transpose", "swapaxes", "view", "diagonal", "to_numpy", "copy"}
    | {"get", "items", "keys", "values", "iterrows", "itertuples", "groupby"}
)
READING_METHODS = ALIASING_METHODS | {
    *("sum", "mean", "std", "var", "min", "max", "prod", "cumsum", "cumprod", "any", "all", "argmax", "argmin"),
    *("argsort", "astype", "flatten", "tolist", "item", "dot", "clip", "round", "repeat", "take", "nonzero"),
    *("index", "count", "unique", "nunique", "median", "isna", "notna", "dropna", "log_prob", "log_cdf", "log_sf"),
    *("to_list", "isnull", "notnull", "fillna", "isin", "quantile", "split", "strip", "startswith", "endswith"),
}

REARRANGING_ITERATORS = (
    *(itertools.product, itertools.combinations, itertools.combinations_with_replacement, itertools.permutations),
    *(itertools.chain, itertools.pairwise, itertools.zip_longest),
)
"""The iterators that only rearrange the items of their arguments."""
_declared_pure: set[Any] = set()


def pure[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare that `function` has no side effects and no randomness, and return it. It also works as a decorator."""
    _declared_pure.add(function)
    return function


def is_declared_pure(function: Any) -> bool:
    return getattr(function, "__hash__", None) is not None and function in _declared_pure


def _get_module_name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(function, np.ufunc) or isinstance(owner, np.ufunc):
        return "" if "vectorized" in (owner or function).__name__ else "numpy"
    if owner is not None and not isinstance(owner, types.ModuleType | type):
        return type(owner).__module__ if type(owner).__module__.endswith(("mtrand", "random", "_generator")) else ""
    return str(getattr(function, "__module__", None) or "")


def _is_in_packages(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


def is_pure(function: Any) -> bool:
    if is_declared_pure(function):
        return True
    module = _get_module_name(function)
    name = getattr(function, "__name__", "")
    if isinstance(function, np.vectorize) or function is np.vectorize or name in _IMPURE_NAMES:
        return False
    has_rule = getattr(function, "__hash__", None) is not None and function in TENSOR_RULES
    return has_rule or (_is_in_packages(module, PURE_MODULES) and not _is_in_packages(module, _IMPURE_MODULES))


def is_safe_to_speculate(function: Any) -> bool:
    """Return whether `function` may be called on an unreachable path. It may still mutate its arguments."""
    name = getattr(function, "__name__", "")
    writes = name in _IMPURE_NAMES or name in WRITING_METHODS or bool(re.search("^to_|save|write|open", name))
    return _is_in_packages(str(getattr(function, "__module__", "")), _COMPUTATION_MODULES) and not writes


def is_random(function: Any) -> bool:
    name = getattr(function, "dotted", None) or f"{_get_module_name(function)}.{getattr(function, '__name__', '')}"
    return _is_in_packages(name, ("numpy.random", "random", "_random", "secrets")) or bool(
        _RANDOM_FUNCTION_PATTERN.fullmatch(name)
    )


def is_library(function: Any) -> bool:
    """Return whether `function` belongs to the standard library or to a library that the walker does not enter."""
    return is_library_module(getattr(function, "__module__", None) or "")


def is_library_module(name: str) -> bool:
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or sys.base_prefix
    return package in _LIBRARIES or (package in sys.stdlib_module_names and file.startswith(sys.base_prefix))


def is_in_place_function(function: Any) -> bool:
    return getattr(function, "__name__", "") in IN_PLACE_FUNCTION_NAMES


def has_output_argument(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    overwrites = any(name == "out" or name.startswith("overwrite") for name in kwargs) or kwargs.get("copy") is False
    return overwrites or any(arg is not None for arg in args[_find_output_position(function) :][:1])


@functools.lru_cache(maxsize=512)
def _find_output_position(function: Any) -> int:
    if isinstance(function, np.ufunc):
        return function.nin
    try:
        parameters = get_signature(function).parameters
        return (
            list(parameters).index("out")
            if parameters["out"].kind is not inspect.Parameter.KEYWORD_ONLY
            else sys.maxsize
        )
    except KeyError, TypeError, ValueError:
        return sys.maxsize


class _SiteReached(BaseException):
    pass


class _SiteRejectingHandler:
    def __getattr__(self, name: str) -> NoReturn:
        raise _SiteReached


def run_if_deterministic(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the result of the call if it reaches no site, mutates no argument and returns the same value twice."""
    if is_random(function):
        raise UnsupportedError("randomness that is not a site")

    def fingerprint_state(*values: Any) -> bytes:
        return _compute_fingerprint([*values, random.getstate(), np.random.get_state()])

    # Copying a built-in method leaves it bound to the original.
    owner = function.__self__ if isinstance(function, types.BuiltinMethodType) else None
    owner = None if isinstance(owner, types.ModuleType) else owner
    try:
        results = []
        for _ in range(2):
            copies: dict[int, Any] = {}
            function_copy, args_copy, kwargs_copy, owner_copy = copy.deepcopy((function, args, kwargs, owner), copies)
            function_copy = function_copy if owner is None else getattr(owner_copy, function.__name__)
            initial_state = fingerprint_state(args_copy, kwargs_copy, owner_copy)
            with activate_handler(_SiteRejectingHandler()), np.errstate(all="ignore"):
                result = function_copy(*args_copy, **kwargs_copy)
                result = materialize_iterator(result) if hasattr(result, "__next__") else result
            if fingerprint_state(args_copy, kwargs_copy, owner_copy) != initial_state:
                raise UnsupportedError("a call with side effects")
            results.append(result)
        if _compute_fingerprint(results[0]) == _compute_fingerprint(results[1]) and results[0] is not None:
            return _restore_originals(
                results[1], {id(copies[id(original)]): original for original in copies.get(id(copies), ())}
            )
    except (_SiteReached, Exception) as error:
        raise UnsupportedError("a call that cannot be evaluated in advance") from error
    raise UnsupportedError("a call that is nondeterministic or returns None")


def _restore_originals(result: Any, originals: Mapping[int, Any]) -> Any:
    """Replace the copies of lists, dicts and arrays in `result` by their `originals`, to preserve aliasing."""
    if type(result) in (list, dict, np.ndarray) and id(result) in originals:
        return originals[id(result)]
    if type(result) is dict:
        return {key: _restore_originals(item, originals) for key, item in result.items()}
    return (
        type(result)(_restore_originals(item, originals) for item in result)
        if type(result) in (list, tuple)
        else result
    )


class _Fingerprinter(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """Functions, modules and classes are identified by name, because many cannot be pickled."""
        is_named = isinstance(value, types.FunctionType | types.ModuleType | type)
        return getattr(value, "__qualname__", value.__name__) if is_named else None


def _compute_fingerprint(value: Any) -> bytes:
    chunks: list[bytes] = []
    _Fingerprinter(types.SimpleNamespace(write=lambda chunk: chunks.append(bytes(chunk))), protocol=4).dump(value)
    return b"".join(chunks)


_MAX_ITERATOR_LENGTH = 10**7
"""An iterator with more items than this is assumed to be infinite."""


def materialize_iterator(iterable: Any) -> list[Any]:
    items = list(itertools.islice(iterable, _MAX_ITERATOR_LENGTH + 1))
    if len(items) > _MAX_ITERATOR_LENGTH:
        raise UnsupportedError("an iterator that does not end")
    return items
