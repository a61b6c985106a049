"""Copies of worlds and of steered states, and the generators that draw random numbers outside any site."""

import copy
import gc
import inspect
import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from .errors import Error
from .missing_data import iter_code_names
from .sources import is_installed

_GENERATOR_TYPES = (np.random.BitGenerator, np.random.RandomState, random.Random)
_IMMUTABLE_TYPES = frozenset({int, float, bool, str, bytes, type(None), np.float64, np.int64})
_MAX_SEARCHED_OBJECT_COUNT = 200_000


def copy_with_generators(value: Any, description: str) -> tuple[Any, list[Any]]:
    if type(value) in _IMMUTABLE_TYPES or (type(value) is tuple and _IMMUTABLE_TYPES.issuperset(map(type, value))):
        return value, []
    if type(value) is list and _IMMUTABLE_TYPES.issuperset(map(type, value)):
        return value.copy(), []
    memo: dict[int, Any] = {}
    try:
        return copy.deepcopy(value, memo), [item for item in memo.values() if isinstance(item, _GENERATOR_TYPES)]
    except Exception as error:
        raise Error(
            f"{description} cannot be copied ({error}); remove shared resources from it, or define `__deepcopy__`"
        ) from None


def copy_and_reseed(value: Any, description: str, rng: np.random.Generator | None = None) -> Any:
    """A deep copy of `value`. With `rng`, its generators are reseeded, as all copies would otherwise draw the same
    numbers.
    """
    clone, generators = copy_with_generators(value, description)
    if generators and rng is not None:
        reseed_generators(generators, int(rng.integers(2**63)))
    return clone


def reseed_generators(generators: Iterable[Any], seed: int) -> None:
    for index, generator in enumerate(generators):
        key = [seed >> 32, seed & 0xFFFFFFFF, index]
        if isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(key).state
        elif isinstance(generator, random.Random):
            generator.seed(seed << 32 | index)
        elif isinstance(bit_generator := generator._bit_generator, np.random.MT19937):
            generator.seed(key)
        else:
            generator.set_state({**type(bit_generator)(key).state, "has_gauss": 0, "gauss": 0.0})


def get_global_generators() -> list[Any]:
    """The generators that the functions of `np.random` and `random` use."""
    return [np.random.random.__self__, random.random.__self__]  # type: ignore[attr-defined]


def get_generator_state(generator: Any) -> Any:
    return generator.getstate() if isinstance(generator, random.Random) else copy.copy(generator.__getstate__())


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.__setstate__(state)


def find_reachable_generators(*roots: Any) -> list[Any]:
    """The generators that are reachable from `roots` through attributes, closures and the user's globals."""
    generators = []
    visited_ids = set[int]()
    queue = list(roots)
    for item in queue:
        if type(item) in _IMMUTABLE_TYPES or id(item) in visited_ids or isinstance(item, random.SystemRandom):
            continue
        visited_ids.add(id(item))
        if isinstance(item, _GENERATOR_TYPES):
            generators.append(item)
        elif len(queue) < _MAX_SEARCHED_OBJECT_COUNT:
            queue += (referent for referent in _get_referents(item) if type(referent) not in _IMMUTABLE_TYPES)
    return generators


def _is_from_user_module(value: Any) -> bool:
    module = inspect.getmodule(value)
    name = getattr(module, "__name__", "__main__")
    file = getattr(module, "__file__", None)
    return name == "__main__" or bool(file and not is_installed(file) and name.partition(".")[0] != "sitegraph")


def _get_referents(value: Any) -> Iterable[Any]:
    if isinstance(value, np.random.Generator):
        return [value.bit_generator]
    if isinstance(value, types.FunctionType):
        identifiers = dict.fromkeys(iter_code_names(value.__code__)) if _is_from_user_module(value) else {}
        referents = [value.__globals__.get(identifier) for identifier in identifiers]
        referents += [
            vars(module).get(identifier)
            for module in referents
            if inspect.ismodule(module) and _is_from_user_module(module)
            for identifier in identifiers
        ]
        return [*referents, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if _is_from_user_module(value) else ()
    return () if isinstance(value, types.ModuleType | types.FrameType | types.CodeType) else gc.get_referents(value)
