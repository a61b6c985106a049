"""Rule tables that let the walker interpret NumPyro, Pyro and PyMC by name, without importing them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import libcst as cst

from ..expressions.nodes import OpaqueExpr
from ..expressions.tensor import OpaqueValue
from ..libraries import PACKAGES, Library
from ..walker import purity
from ..walker.abstract_values import UNBOUND, BoundMethod
from ..walker.classes import SourceDefinedObject
from ..walker.interpreter import ExternalName, ForeignObject, Walker
from ..walker.site_recorder import format_name_template
from . import arrays, handlers, pymc, pyro  # Registers their rules.
from .distributions import build_unknown_distribution
from .registry import ForeignCall, RuleFunction, create_pure_object, find_rule_entry, walk_pure_call

_PURE_CONSTRUCTOR_PATTERN = re.compile(
    r"""(torch\.nn(\.modules(\.\w+)?)? | flax\.(linen|nnx) | haiku | equinox\.nn | pyro\.nn(?!\.Pyro))\.[A-Z]\w*
    | jax\.example_libraries\.stax\.\w+
    | scipy\.stats\.\w+
    | (numpyro|pyro|torch|pymc3?)(\.distributions)?\.(transforms|constraints)\..*
    | (numpyro|pyro|torch)\.distributions\.(biject_to|transform_to)
    | (numpyro|pyro)\.infer\.reparam\..*
    | pymc3?\.(fit | gp\.(cov|mean)\..*)""",
    re.VERBOSE,
)
"""Matches the constructors of callable objects that have no sites."""
_PURE_FUNCTION_PATTERN = re.compile(
    r"""(jax | torch | pytensor | aesara | theano | scipy | pandas | xarray | arviz | matplotlib | seaborn | patsy
        | sklearn | einops | optax | tqdm | logging | time | os\.path)\..*(?<!_)
    | (numpyro|pyro)\.(distributions\.util | util | ops | optim | diagnostics)\..*
    | numpyro\.prng_key
    | pyro\.(set_rng_seed | clear_param_store | get_param_store)
    | pymc3?\.((sample|fast_sample|find|compute|plot|model_to)\w* | \w*plot | summary | waic | loo | compare | hpd
        | set_data | draw | logcdf | expand_packed_triangular | Minibatch
        | (sampling|smc|stats|plots|step_methods|variational)\..*)""",
    re.VERBOSE,
)
"""Matches the functions that add no site and do not mutate their arguments."""
_TORCH_MODULE_METHODS = frozenset({"cuda", "cpu", "to", "double", "float", "train", "eval", "register_buffer"})
"""The methods of `torch.nn.Module` that do not change the attributes that the walker tracks."""
_FOREIGN_PACKAGES = frozenset({*PACKAGES, "jax", "torch", "pytensor", "aesara", "theano"}) - {"sitegraph"}


def get_model_library(qualified_name: str) -> Library | None:
    """Return the library in which a call of `qualified_name` marks the caller as a model or submodel, or None."""
    entry = find_rule_entry(qualified_name) if qualified_name.partition(".")[0] in PACKAGES else None
    return PACKAGES[qualified_name.partition(".")[0]] if entry and entry.is_model_primitive else None


def _walk_str_format(call: ForeignCall) -> Any:
    """Walk `str.format`. A non-constant result is labelled like an f-string, which gives a site its display name."""
    walker = call.walker
    text = walker.call_function(BoundMethod(call.args[0], "format"), call.args[1:], call.kwargs)
    has_source_call = isinstance(text, OpaqueValue) and isinstance(walker.control.node, cst.Call)
    return (
        OpaqueValue(OpaqueExpr(f'f"{format_name_template(walker, walker.control.node)}"', text.body))  # type: ignore[arg-type]
        if has_source_call
        else text
    )


@dataclass(frozen=True)
class ForeignDialect:
    """The walker's `Dialect`. A qualified name identifies its own library; `library` selects the array semantics."""

    library: Library
    sets_data: bool = False
    """Whether the file replaces the values of PyMC data containers, whose initial values may then be placeholders."""

    def resolve_name(self, name: ExternalName) -> Any:
        """Resolve `name` if it is in a foreign package.

        Such a package is not walked even if its source is available.
        """
        return (
            arrays.CONSTANTS.get(name.dotted, name) if name.dotted.partition(".")[0] in _FOREIGN_PACKAGES else UNBOUND
        )

    def is_exported(self, qualified_name: str) -> bool:
        return find_rule_entry(qualified_name) is not None

    def walk_call(self, walker: Walker, function: ExternalName, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        call = ForeignCall(walker, function, function.dotted, args, options)
        if purity.is_random(function) or "out" in options:
            return UNBOUND
        if self.sets_data and re.fullmatch(pymc.DATA_CONTAINER_PATTERN, call.qualified_name):
            return walk_pure_call(call)
        if entry := find_rule_entry(call.qualified_name):
            return entry.rule(call)
        if _PURE_CONSTRUCTOR_PATTERN.fullmatch(call.qualified_name) and call.name != "Parameter":
            return create_pure_object(call)
        return walk_pure_call(call) if _PURE_FUNCTION_PATTERN.fullmatch(call.qualified_name) else UNBOUND

    def get_attribute(self, walker: Walker, owner: Any, name: str) -> Any:
        return arrays.get_array_attribute(walker, owner, name)

    def get_method(self, walker: Walker, owner: Any, name: str) -> Any:
        if (
            isinstance(owner, SourceDefinedObject)
            and owner._is_open
            and name in _TORCH_MODULE_METHODS
            and not hasattr(owner, name)
        ):
            return RuleFunction(walker, name, lambda call: owner)
        if isinstance(owner, str) and name == "format":
            return RuleFunction(walker, name, _walk_str_format, owner)
        return arrays.get_array_method(walker, owner, name, is_torch=self.library == "pyro")

    def create_subclass(self, walker: Walker, name: str, base: ForeignObject, members: dict[str, Any]) -> Any:
        qualified_name = getattr(base, "dotted", "")
        if isinstance(base, pymc.CustomFamily) or re.fullmatch(
            rf"{pymc.DISTRIBUTION_MODULE_PATTERN}\.(?!Model$)[A-Z]\w*", qualified_name
        ):
            return pymc.CustomFamily(walker, name)
        if getattr(base, "rule", None) is build_unknown_distribution or re.fullmatch(
            rf"{pyro.DISTRIBUTION_MODULE_PATTERN}\.\w+(?<!Transform)", qualified_name
        ):
            return RuleFunction(walker, name, build_unknown_distribution)
        if qualified_name == "pyro.contrib.forecast.ForecastingModel":
            members |= handlers.build_forecasting_members(walker)
        if "forward" in members:
            members.setdefault("__call__", members["forward"])
        return UNBOUND
