"""Validates the method and the options of `infer`."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime.errors import Error
from ..runtime.execution import FORWARD_METHODS, STEER_REPLAY_MESSAGE
from ..runtime.resource_limits import MAX_DRAW_COUNT, validate_integer
from .base.particle_settings import RESAMPLING_SCHEMES
from .execution.attempt import Method
from .methods import get_method, list_method_names

_COMMON_OPTIONS = ("chains", "collapse", "progress")
_AUTO_OPTIONS = ("draws", "warmup", "init", "target_accept")
_MIN_VALUES = {"chains": 1, "draws": 1, "warmup": 0, "particles": 1, "workers": 1, "batch": 2}
_MAX_CHAIN_COUNT = 10**4


def validate_options(name: object, option_values: Mapping[str, Any], is_steered: bool = False) -> Method | None:
    """Return the method `name`, or None for "auto", if it accepts the `option_values` options.

    Under "auto", steering selects SMC, and so does an option of SMC.
    """
    if not isinstance(name, str) or name not in ("auto", *list_method_names()):
        raise Error(f"the method must be one of {', '.join(map(repr, ('auto', *list_method_names())))}, not {name!r}")
    other_options = option_values.keys() - {*_COMMON_OPTIONS, *_AUTO_OPTIONS}
    if name == "auto" and (is_steered or (other_options and not other_options.isdisjoint(get_method("smc").options))):
        name = "smc"
    method = None if name == "auto" else get_method(name)
    _validate_values(name, method.options if method else _AUTO_OPTIONS, option_values, is_steered)
    return method


def _validate_values(method: str, options: Sequence[str], option_values: Mapping[str, Any], is_steered: bool) -> None:
    if "world" not in options and (is_steered or "world" in option_values):
        cause = STEER_REPLAY_MESSAGE if is_steered else "a world's effects happen once"
        raise Error(f"the method {method!r} runs the model again at the same draws, but {cause}; use {FORWARD_METHODS}")
    for name, value in option_values.items():
        if name not in _COMMON_OPTIONS and name not in options:
            hint = "; `particles` sets the size of its population" * (name == "draws")
            valid_options = ", ".join(f"`{option}`" for option in options)
            raise Error(f"`{name}` is not a valid option for method={method!r}{hint}; valid options: {valid_options}")
        if name in _MIN_VALUES:
            validate_integer(name, value, _MIN_VALUES[name], _MAX_CHAIN_COUNT if name == "chains" else MAX_DRAW_COUNT)
        elif requirement := _describe_violation(name, value):
            raise Error(
                f"{name} must {requirement}, not {f'be a {type(value).__name__}' if name == 'init' else repr(value)}"
            )
    if option_values.get("genealogy") and option_values.get("chains", 1) > 1:
        raise Error("runs that are pooled have no history, so `genealogy` needs `chains=1`")


def _describe_violation(name: str, value: object) -> str | None:
    fraction = float(value) if isinstance(value, numbers.Real) else -1
    match name:
        case "collapse" | "genealogy" | "progress" if value not in (True, False, *[None] * (name == "progress")):
            return "be True or False"
        case "target_accept" if not 0 < fraction < 1:
            return "lie between 0 and 1"
        case "threshold" if not 0 <= fraction <= 1:
            return "be a fraction of the particles, from 0 to 1"
        case "resampling" if value not in RESAMPLING_SCHEMES:
            return f"be one of {', '.join(map(repr, RESAMPLING_SCHEMES))}"
        case "init" if not isinstance(value, Mapping):
            return "map site names to values"
    return None
