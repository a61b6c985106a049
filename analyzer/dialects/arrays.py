"""Maps the array functions of JAX, PyTorch and PyTensor to their NumPy equivalents.

Every other function of those libraries is treated as pure, and returns an opaque value.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...runtime import operations as op
from ..expressions.nodes import OpaqueExpr
from ..expressions.scipy_rules import get_special_rule
from ..expressions.tensor import TENSOR_RULES, OpaqueValue, Tensor, UnsupportedError, as_tensor, get_expression
from ..model_ir import is_shape_error
from ..walker import purity
from ..walker.abstract_values import NUMBER_TYPES, UNBOUND, BoundMethod
from ..walker.containers import write_array
from ..walker.heap import is_array
from ..walker.interpreter import ExternalName, ForeignObject, Walker
from ..walker.pure_calls import apply_pure
from .registry import ForeignCall, RuleFunction, register_call_rule, walk_pure_call

CONSTANTS = {
    f"{module}.{name}": value
    for module in ("jax.numpy", "torch", "pytensor.tensor")
    for name, value in {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan, "newaxis": None}.items()
}
FunctionTable = Mapping[str, Callable[..., Any]]


def _make_elementwise(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that applies `formula` to each element, even if the shape is unknown."""

    def apply_formula(*args: Any) -> Any:
        if any(isinstance(arg, OpaqueValue) for arg in args):
            return OpaqueValue(formula(*(Tensor((), get_expression(arg)) for arg in args)).body)
        return formula(*map(as_tensor, args))

    return apply_formula


def _make_last_axis_function(name: str) -> Callable[..., Any]:
    return lambda x, axis=-1: get_special_rule(name)(x, axis)


def _make_cast(python_type: type) -> Callable[..., Any]:
    return lambda x: _cast_array(x, python_type)


def _cast_array(x: Any, dtype: Any) -> Any:
    python_type = _to_python_type(dtype)
    return _make_elementwise(lambda element: element.as_kind(python_type.__name__))(x)


def _to_python_type(dtype: Any) -> type:
    name = dtype.dotted.rpartition(".")[2] if isinstance(dtype, ExternalName) else getattr(dtype, "__name__", dtype)
    for python_type, prefixes in ((bool, "bool"), (int, ("int", "uint", "long")), (float, ("float", "double"))):
        if isinstance(name, str) and name.startswith(prefixes):
            return python_type
    raise UnsupportedError("this array dtype")


def _as_symbolic(x: Any, *_: Any, **__: Any) -> Any:
    return x if isinstance(x, OpaqueValue) else as_tensor(x)


def _normalize_shape_args(args: tuple[Any, ...]) -> Any:
    """Return the shape in `args`. PyTorch accepts a shape as one argument or as separate arguments."""
    return args[0] if len(args) == 1 else args


def _expand_tensor(x: Any, *sizes: Any) -> Any:
    if any(isinstance(size, int) and size < 0 for size in np.ravel(np.array(_normalize_shape_args(sizes), object))):
        raise UnsupportedError("a negative size in `expand`")
    return np.broadcast_to(_as_symbolic(x), _normalize_shape_args(sizes))


def _get_size(x: Any, axis: int | None = None) -> Any:
    return as_tensor(x).shape if axis is None else as_tensor(x).shape[axis]


def _create_filled_array(value: float, shape: Any, dtype: type = float) -> Any:
    if any(isinstance(size, OpaqueValue) for size in (shape if isinstance(shape, list | tuple) else [shape])):
        raise UnsupportedError("an unknown size")
    return np.broadcast_to(as_tensor(dtype(value)), shape)


def _make_full_reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` restricted to all axes. With a `dim` argument, PyTorch's version also returns indices."""
    return lambda x: function(_as_symbolic(x))


_NUMPY_FUNCTIONS: FunctionTable = {
    **{
        name: function
        for name, function in vars(np).items()
        if isinstance(function, np.ufunc) or (callable(function) and function in TENSOR_RULES)
    },
    **{name: getattr(np, name) for name in ("zeros", "ones", "arange", "eye", "identity")},
    **{name: getattr(np.linalg, name) for name in ("cholesky", "solve", "inv", "det")},
    "empty": np.zeros,
}
_sigmoid = _make_elementwise(op.expit)
_softplus = _make_elementwise(op.softplus)
_LINK_FUNCTIONS: FunctionTable = {
    **{
        name: _make_elementwise(get_special_rule(name)) for name in ("logit", "erf", "erfc", "gammaln", "ndtr", "xlogy")
    },
    **dict.fromkeys(("sigmoid", "expit", "invlogit"), _sigmoid),
    **dict.fromkeys(("softplus", "log1pexp"), _softplus),
    **dict.fromkeys(("log_sigmoid", "logsigmoid"), _make_elementwise(op.log_expit)),
    "invprobit": _make_elementwise(get_special_rule("ndtr")),
    "relu": _make_elementwise(lambda x: op.maximum(x, 0.0)),
    "logsumexp": lambda x, axis=None, keepdims=False: op.logsumexp(as_tensor(x), axis, keepdims),
    "softmax": _make_last_axis_function("softmax"),
    "log_softmax": _make_last_axis_function("log_softmax"),
    "tanh": np.tanh,
}
_COMPARISONS: FunctionTable = {
    **{"eq": np.equal, "ne": np.not_equal, "neq": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
_PYTENSOR_FUNCTIONS: FunctionTable = {
    **_NUMPY_FUNCTIONS,
    # The default axis of these functions depends on the library version.
    **{
        name: function
        for name, function in _LINK_FUNCTIONS.items()
        if name not in ("softmax", "log_softmax", "logsumexp")
    },
    **_COMPARISONS,
    **{"switch": np.where, "sqr": np.square, "sgn": np.sign, "abs_": np.abs, "matrix_inverse": np.linalg.inv},
    **{"and_": np.logical_and, "or_": np.logical_or, "as_tensor": np.array, "as_tensor_variable": np.array},
    **{"constant": np.array, "stacklists": np.array, "cast": _cast_array},
}
_TORCH_NUMPY_COMMON_NAMES = """
    abs exp expm1 log log1p log2 log10 sqrt square sin cos tan tanh sign floor ceil reciprocal isnan
    isfinite logaddexp maximum minimum where matmul outer einsum sum mean prod cumsum cumprod any all stack squeeze
    zeros_like ones_like full full_like eye arange linspace tril triu clip broadcast_to add cholesky"""
_TORCH_FUNCTIONS: FunctionTable = {
    **{name: _NUMPY_FUNCTIONS[name] for name in _TORCH_NUMPY_COMMON_NAMES.split()},
    **_LINK_FUNCTIONS,
    **_COMPARISONS,
    **{"tensor": np.array, "as_tensor": np.asarray, "from_numpy": np.asarray, "clone": np.copy, "clamp": np.clip},
    **{"cat": np.concatenate, "unsqueeze": np.expand_dims, "transpose": np.swapaxes, "t": np.transpose},
    **{"mul": np.multiply, "div": np.divide, "sub": np.subtract, "neg": np.negative, "pow": np.power},
    **{"mm": np.matmul, "mv": np.matmul, "dot": np.matmul, "lgamma": _LINK_FUNCTIONS["gammaln"], "Size": tuple},
    **{"max": _make_full_reduction(np.max), "min": _make_full_reduction(np.min)},
    **dict.fromkeys(("reshape", "view"), lambda x, *sizes: np.reshape(_as_symbolic(x), _normalize_shape_args(sizes))),
    **dict.fromkeys(
        ("zeros", "empty"), lambda *sizes, dtype=float: _create_filled_array(0, _normalize_shape_args(sizes), dtype)
    ),
    "ones": lambda *sizes, dtype=float: _create_filled_array(1, _normalize_shape_args(sizes), dtype),
}
_TORCH_METHODS: FunctionTable = {
    # The method `x.where(condition, y)` orders its arguments differently from the function.
    **{name: function for name, function in _TORCH_FUNCTIONS.items() if name != "where"},
    **dict.fromkeys(("cpu", "cuda", "detach", "contiguous", "numpy", "requires_grad_"), _as_symbolic),
    **{"float": _make_cast(float), "double": _make_cast(float), "bool": _make_cast(bool)},
    **{"long": _make_cast(int), "int": _make_cast(int), "astype": _cast_array, "expand": _expand_tensor},
    "size": _get_size,
    "dim": lambda x: as_tensor(x).ndim,
    "numel": lambda x: as_tensor(x).size,
    "new_zeros": lambda x, *sizes: _create_filled_array(0, _normalize_shape_args(sizes)),
    "new_ones": lambda x, *sizes: _create_filled_array(1, _normalize_shape_args(sizes)),
}
_NUMPY_KEYWORD_NAMES = {"dim": "axis", "keepdim": "keepdims"}
_IGNORED_KEYWORDS = ("device", "requires_grad")
_NON_MUTATING_METHOD_NAMES = """
    to type type_as expand_as view_as reshape_as permute unbind chunk flip roll gather scatter scatter_add
    index_select masked_fill diag diag_embed bmm rsqrt clamp_min clamp_max new_tensor new_full new_empty argmax std var
    repeat repeat_interleave flatten where dimshuffle eval to_event expand_by mask log_prob cdf icdf apply map agg
    value_counts sort_values reset_index drop pivot factorize rank diff shift query merge assign replace format
    drop_duplicates set_index get_loc get_indexer sel isel ptp searchsorted lower upper norm unflatten"""
_NON_MUTATING_METHODS = frozenset(_NON_MUTATING_METHOD_NAMES.split())
"""The non-mutating methods of tensors, distributions and data frames.

As in sitegraph models, a method of an opaque value is classified by its name.
"""


def _call_numpy_equivalent(call: ForeignCall, functions: FunctionTable) -> Any:
    """Apply the entry of `functions` for `call`, or treat the call as pure if there is none.

    Only shape errors propagate, because a library may accept arguments that NumPy rejects.
    """
    if (function := functions.get(call.name)) and not call.has_unknown_arguments:
        options = {
            _NUMPY_KEYWORD_NAMES.get(name, name): value
            for name, value in call.kwargs.items()
            if name not in _IGNORED_KEYWORDS
        }
        try:
            if options.get("dtype") is not None:
                options["dtype"] = _to_python_type(options["dtype"])
            args = [_to_python_type(arg) if isinstance(arg, ExternalName) else arg for arg in call.args]
            if function is tuple:
                return call.walker.call_function(tuple, args, options)
            is_local_formula = getattr(function, "__module__", None) == __name__  # NumPy has its own rules.
            return apply_pure(call.walker, function, args, options, rule=function if is_local_formula else None)
        except Exception as error:
            if is_shape_error(error):
                raise
    return walk_pure_call(call)


def _register_array_functions(module_pattern: str, functions: FunctionTable) -> None:
    # A trailing underscore marks an in-place PyTorch function.
    @register_call_rule(rf"({module_pattern})\.(\w*[^\W_]|and_|or_|abs_)")
    def walk_array_call(call: ForeignCall) -> Any:
        return _call_numpy_equivalent(call, functions)


_register_array_functions(r"jax\.numpy(\.linalg)?", _NUMPY_FUNCTIONS)
_register_array_functions(r"jax\.(nn|scipy\.special)", _LINK_FUNCTIONS)
_register_array_functions(
    r"(pytensor|aesara|theano)\.tensor(\.([ns]?linalg|extra_ops|nnet|special))?|pymc3?\.math", _PYTENSOR_FUNCTIONS
)
_register_array_functions(r"torch(\.(special|linalg|nn\.functional))?(?!\.(no_grad|enable_grad)$)", _TORCH_FUNCTIONS)
register_call_rule(r"pymc3?\.(invlogit|logit|invprobit)")(lambda call: _call_numpy_equivalent(call, _LINK_FUNCTIONS))
register_call_rule(r"pymc3?\.intX")(lambda call: _call_numpy_equivalent(call, {"intX": _make_cast(int)}))
register_call_rule(r"pymc3?\.floatX")(lambda call: _call_numpy_equivalent(call, {"floatX": _make_cast(float)}))


def get_array_method(walker: Walker, owner: Any, name: str, *, is_torch: bool) -> Any:
    """Return the method `name` of `owner`, an array or an opaque value that is assumed to be one, or UNBOUND."""
    try:
        current_value = walker.heap.get_contents(owner)
    except UnsupportedError:
        return UNBOUND
    is_numeric = isinstance(current_value, (*NUMBER_TYPES, Tensor, np.ndarray))
    if (
        isinstance(owner, ForeignObject)
        or not (is_numeric or isinstance(current_value, OpaqueValue))
        or walker.heap.get_slot(owner, name) is not UNBOUND
    ):
        return UNBOUND
    functions = _TORCH_METHODS if is_torch else {"astype": _cast_array}
    if is_torch and name.endswith("_") and name not in functions:
        return RuleFunction(walker, name, _write_in_place, owner)
    if walker.is_discarded and name in purity.WRITING_METHODS:
        return UNBOUND
    is_numpy_like = hasattr(np.ndarray, name) and (not is_torch or name in ("item", "tolist", "copy"))
    if name in functions or (not is_numpy_like and (is_numeric or name in _NON_MUTATING_METHODS)):
        return RuleFunction(walker, name, lambda call: _call_numpy_equivalent(call, functions), owner)
    return BoundMethod(owner, name) if isinstance(current_value, NUMBER_TYPES) and is_numpy_like else UNBOUND


def _write_in_place(call: ForeignCall) -> Any:
    reads = call.walker.heap.collect_dependencies(*call.operands)
    call.walker.heap.invalidate_objects(call.args[:1], reads, deep=False)
    return OpaqueValue(reads, call.args[:1])


class _JaxIndexUpdate(ForeignObject):
    """JAX's `x.at[key]`."""

    def __init__(self, walker: Walker, array: Any, key: Any = UNBOUND) -> None:
        super().__init__(walker.heap.collect_dependencies(array, key, label="at"))
        self.array = array
        self.key = key

    def get_item(self, walker: Walker, key: Any) -> Any:
        return _JaxIndexUpdate(walker, self.array, key)

    def get_attribute(self, walker: Walker, name: str) -> Any:
        return RuleFunction(walker, name, self._apply_update, self)

    def _apply_update(self, call: ForeignCall) -> Any:
        walker = call.walker
        if call.name in ("set", "add") and len(call.operands) == 2:
            with contextlib.suppress(UnsupportedError, IndexError):  # JAX ignores an out-of-range write.
                copy = np.copy(as_tensor(walker.heap.to_numeric(self.array)))
                write_array(walker, copy, self.key, call.operands[1], accumulate=call.name == "add")
                return copy
        return walk_pure_call(call)


def get_array_attribute(walker: Walker, owner: Any, name: str) -> Any:
    """Return the attribute `name` that foreign arrays have and NumPy arrays lack, or UNBOUND."""
    if isinstance(owner, ForeignObject) or not (
        is_array(owner) or isinstance(owner, (*NUMBER_TYPES, Tensor, OpaqueValue))
    ):
        return UNBOUND
    if name == "data" and not isinstance(owner, OpaqueValue):
        return owner
    return (
        _JaxIndexUpdate(walker, owner)
        if name == "at"
        else OpaqueValue(OpaqueExpr(name))
        if name in ("device", "is_cuda")
        else UNBOUND
    )
