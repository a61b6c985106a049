"""The elementwise operations, each declared once: on numpy arrays, in native code, and its derivative.

Formulas are written with these and with numpy calls. Given arrays they compute; given `Symbolic`
values they build the expression that the compiler differentiates.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from .array_types import Operand

type Shape = tuple[int, ...]
type Kind = Literal["bool", "int", "float"]


class Symbolic:
    """An operand whose value is not known yet. The analyzer defines the subclasses."""

    __slots__ = ()

    def apply_primitive(self, operation: Operation | Routine, args: Sequence[Operand]) -> Operand:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    name: str
    implementation: Callable[..., Any] | None
    """None selects the `scipy.special` function called `name`. That module is slow to import."""

    @cached_property
    def compute(self) -> Callable[..., Any]:
        return self.implementation or getattr(importlib.import_module("scipy.special"), self.name)

    def __call__(self, *args: Operand) -> Any:
        """The result is symbolic if any argument is, which the type of the result cannot express."""
        for arg in args:
            if isinstance(arg, Symbolic):
                return arg.apply_primitive(self, args)  # type: ignore[arg-type]
        return self.compute(*args)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Operation(Primitive):
    native: str
    """The source of a scalar call, over the names in `inference.compiler.kernels`."""
    partials: Callable[..., Sequence[Operand]] | None
    """Maps (result, *args) to the partial derivative for each argument; None if it is piecewise constant."""
    kind: Kind | None
    """The dtype kind of the result; None for the promoted kind of the arguments."""


class NativeForm(NamedTuple):
    """How generated code calls a routine: `function(*args, result, scratch, *sizes)`, with row-major pointers."""

    function: str
    """A name in `inference.compiler.kernels`."""
    simd_function: str | None = None
    """The same for a vector of points; None if the routine branches on values."""
    scratch_size: Callable[..., int] = lambda first_shape, *_: math.prod(first_shape)
    """(*argument shapes) to the number of elements of `allocate_scratch`."""
    size_arguments: Callable[..., Sequence[int]] = lambda result_shape, *_: (*result_shape, 1)[:2]
    """(result shape, *argument shapes) to `sizes`. By default, the row and column counts of the result."""


@dataclass(frozen=True, eq=False, repr=False)
class Routine(Primitive):
    """An operation on vectors or matrices, batched over leading axes. Its rules see shapes without those axes."""

    ndim: int
    """The number of trailing axes of each argument that the routine operates on."""
    adjoints: Callable[..., Sequence[Any]]
    """(adjoint of the result, result, *args) to the adjoint of each argument."""
    native: NativeForm
    result_shape: Callable[..., Shape] = lambda *shapes: shapes[-1]
    """(*argument shapes) to the shape of the result."""
    nanoseconds: float | None = None
    """The time of one call, if `implementation` calls a compiled kernel too. Otherwise it is estimated from shapes."""
    prefers_native: bool = False
    """Whether a density that calls it is slow on numpy, as one with a scan is."""


OPERATIONS: dict[str, Operation] = {}


def _declare_operation(
    name: str,
    native: str | None = None,
    partials: Callable[..., Sequence[Operand]] | None = None,
    kind: Kind | None = "float",
    compute: Callable[..., Any] | None = None,
) -> Operation:
    OPERATIONS[name] = Operation(name, compute or getattr(np, name, None), native or name + "({})", partials, kind)
    return OPERATIONS[name]


def _multiply_with_absorbing_zero(a: Operand, b: Operand) -> Operand:
    product = np.multiply(a, b)
    return np.where((a == 0) | (b == 0), 0.0, product) if np.isnan(product).any() else product


def _compute_softplus(x: Operand) -> Operand:
    if np.size(x) < 64:
        return np.logaddexp(0.0, x)
    # np.logaddexp does not vectorise; these passes do, and reuse one buffer.
    if np.max(x) < 700:
        return np.log1p(power := np.exp(x), out=power)
    tail = np.copysign(x, -1.0)
    np.log1p(np.exp(tail, out=tail), out=tail)
    return np.add(tail, np.maximum(x, 0.0), out=tail)


def _compute_gammaln(x: Operand) -> Operand:
    """Uses `math.lgamma` for a small `x`, so that the constants of priors do not cause an import of scipy."""
    if isinstance(x, float | int) and 0 < x < 1e300:
        return np.float64(math.lgamma(x))
    if type(x) is np.ndarray and x.size <= 8 and all(0 < entry < 1e300 for entry in x.flat):
        return np.array(list(map(math.lgamma, x.flat))).reshape(x.shape)[()]
    return importlib.import_module("scipy.special").gammaln(x)


def _differentiate_numerically(function: Callable[[Operand], Operand], x: Operand) -> Operand:
    """A central difference, for shape parameters that have no closed-form derivative."""
    return (function(x * (1 + 1e-5)) - function(x * (1 - 1e-5))) / (2e-5 * x)


def _compute_gammainc_partials(function: Operation, sign: int, a: Operand, x: Operand) -> tuple[Operand, Operand]:
    return _differentiate_numerically(lambda a: function(a, x), a), sign * exp(xlogy(a - 1, x) - x - gammaln(a))


def _compute_betainc_partials(_: Operand, a: Operand, b: Operand, x: Operand) -> tuple[Operand, Operand, Operand]:
    x_partial = exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))
    return (
        _differentiate_numerically(lambda a: betainc(a, b, x), a),
        _differentiate_numerically(lambda b: betainc(a, b, x), b),
        x_partial,
    )


def _compute_betaincc_partials(_: Operand, a: Operand, b: Operand, x: Operand) -> tuple[Operand, Operand, Operand]:
    x_partial = -exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - log_beta(a, b))
    return (
        _differentiate_numerically(lambda a: betaincc(a, b, x), a),
        _differentiate_numerically(lambda b: betaincc(a, b, x), b),
        x_partial,
    )


def _snap_bound(bound: Operand, x: Operand) -> Operand:
    """Decides by value, since a cast to float64 keeps the rounding error and loses the dtype.

    Integers, and multiples of 1/16 such as 0.5, are exact in a narrow type, so they are no evidence of rounding.
    """
    with np.errstate(all="ignore"):
        distance = np.abs(x - bound)
        if not np.any((distance > 0) & (distance < 1e-3 * np.abs(bound))):
            return bound
        # Four ulps cover a function computed in float32, such as the log of data at a detection limit.
        is_rounded = (np.float32(x) == x) & (16 * x % 1 != 0) & (distance < 2.0**-22 * np.abs(bound))
        # A large float32 has few fractional bits, so rounding often makes it a multiple of 1/16.
        is_rounded |= (np.float32(bound) == x) & (x % 1 != 0) & (np.abs(x) > 1024)
        is_rounded |= (np.float16(bound) == x) & (16 * x % 1 != 0)
        is_rounded |= ((np.float32(x) == bound) | (np.float16(x) == bound)) & (16 * bound % 1 != 0)
    return np.where(is_rounded, x, bound)


LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

add = _declare_operation("add", "{} + {}", lambda _, a, b: (1.0, 1.0), None)
subtract = _declare_operation("subtract", "{} - {}", lambda _, a, b: (1.0, -1.0), None)
multiply = _declare_operation("multiply", "{} * {}", lambda _, a, b: (b, a), None)
# A product in which zero absorbs infinity and NaN: 0 · log 0, and the gradient of a branch not taken.
times = _declare_operation("times", "times({}, {})", lambda _, a, b: (b, a), compute=_multiply_with_absorbing_zero)
divide = _declare_operation("divide", "{} / {}", lambda y, a, b: (1 / b, -y * (1 / b)))
floor_divide = _declare_operation("floor_divide", "{} // {}", None, None)
remainder = _declare_operation("remainder", "{} % {}", lambda _, a, b: (1.0, -(a // b)), None)
power: Operation = _declare_operation("power", "{} ** {}", lambda y, a, b: (times(b, a ** (b - 1)), times(y, log(a))))
negative = _declare_operation("negative", "-{}", lambda _, x: (-1.0,), None)
absolute: Operation = _declare_operation("absolute", "abs({})", lambda _, x: (sign(x),), None)
sign: Operation = _declare_operation("sign", kind=None)
floor = _declare_operation("floor")
ceil = _declare_operation("ceil")
rint = _declare_operation("rint")
maximum = _declare_operation("maximum", "maximum({}, {})", lambda _, a, b: (a >= b, a < b), None)
minimum = _declare_operation("minimum", "minimum({}, {})", lambda _, a, b: (a <= b, a > b), None)
where = _declare_operation("where", "select({}, {}, {})", lambda _, c, a, b: (0.0, c, ~c), None)
to_float = _declare_operation("to_float", "float({})", compute=lambda x: np.asarray(x, dtype=np.float64))
to_int = _declare_operation("to_int", "truncate({})", kind="int", compute=lambda x: np.asarray(x).astype(np.int64))

less = _declare_operation("less", "{} < {}", kind="bool")
less_equal = _declare_operation("less_equal", "{} <= {}", kind="bool")
equal = _declare_operation("equal", "{} == {}", kind="bool")
logical_and = _declare_operation("logical_and", "{} & {}", kind="bool")
logical_or = _declare_operation("logical_or", "{} | {}", kind="bool")
logical_not = _declare_operation("logical_not", "not {}", kind="bool")
isnan = _declare_operation("isnan", "math.isnan({})", kind="bool")

sqrt = _declare_operation("sqrt", "math.sqrt({})", lambda y, x: (0.5 / y,))
exp: Operation = _declare_operation("exp", None, lambda y, x: (y,))
log: Operation = _declare_operation("log", None, lambda _, x: (1 / x,))
log1p = _declare_operation("log1p", None, lambda _, x: (1 / (1 + x),))
expm1 = _declare_operation("expm1", None, lambda _, x: (exp(x),))
expit: Operation = _declare_operation(
    "expit", None, lambda y, x: (y * (1 - y),), compute=lambda x: 1 / (1 + np.exp(-x))
)
softplus = _declare_operation("softplus", None, lambda _, x: (expit(x),), compute=_compute_softplus)
logaddexp = _declare_operation("logaddexp", "logaddexp({}, {})", lambda _, a, b: (expit(a - b), expit(b - a)))

sin: Operation = _declare_operation("sin", "math.sin({})", lambda _, x: (cos(x),))
cos: Operation = _declare_operation("cos", "math.cos({})", lambda _, x: (-sin(x),))
tan = _declare_operation("tan", "math.tan({})", lambda y, x: (1 + y * y,))
arcsin = _declare_operation("arcsin", "math.asin({})", lambda _, x: (1 / sqrt(1 - x * x),))
arccos = _declare_operation("arccos", "math.acos({})", lambda _, x: (-1 / sqrt(1 - x * x),))
arctan = _declare_operation("arctan", "math.atan({})", lambda _, x: (1 / (1 + x * x),))
arctan2 = _declare_operation(
    "arctan2", "math.atan2({}, {})", lambda _, a, b: (b / (a * a + b * b), -a / (a * a + b * b))
)
sinh: Operation = _declare_operation("sinh", "math.sinh({})", lambda _, x: (cosh(x),))
cosh: Operation = _declare_operation("cosh", "math.cosh({})", lambda _, x: (sinh(x),))
tanh = _declare_operation("tanh", "math.tanh({})", lambda y, x: (1 - y * y,))
arcsinh = _declare_operation("arcsinh", "math.asinh({})", lambda _, x: (1 / sqrt(x * x + 1),))
arccosh = _declare_operation("arccosh", "math.acosh({})", lambda _, x: (1 / sqrt(x * x - 1),))
arctanh = _declare_operation("arctanh", "math.atanh({})", lambda _, x: (1 / (1 - x * x),))

gammaln: Operation = _declare_operation("gammaln", None, lambda _, x: (psi(x),), compute=_compute_gammaln)
psi: Operation = _declare_operation("psi", None, lambda _, x: (_differentiate_numerically(psi, x),))
# Integers held in floats. They are separate operations so that their range can be estimated.
factorial = _declare_operation(
    "factorial", "rint(exp(gammaln(({}) + 1.0)))", compute=lambda n: np.rint(np.exp(_compute_gammaln(n + 1.0)))
)
comb = _declare_operation(
    "comb",
    "rint(exp(gammaln(({0}) + 1.0) - gammaln(({1}) + 1.0) - gammaln(({0}) - ({1}) + 1.0)))",
    compute=lambda n, k: np.rint(
        np.exp(_compute_gammaln(n + 1.0) - _compute_gammaln(k + 1.0) - _compute_gammaln(n - k + 1.0))
    ),
)
erf = _declare_operation("erf", "math.erf({})", lambda _, x: (2 / math.sqrt(math.pi) * exp(-x * x),))
erfc = _declare_operation("erfc", "math.erfc({})", lambda _, x: (-2 / math.sqrt(math.pi) * exp(-x * x),))
log_ndtr = _declare_operation(
    "log_ndtr", "special_log_ndtr({}, 0)", lambda y, x: (exp(-0.5 * x * x - LOG_SQRT_2PI - y),)
)
ndtri = _declare_operation("ndtri", "special_ndtri({}, 0)", lambda y, x: (exp(0.5 * y * y + LOG_SQRT_2PI),))
gammainc: Operation = _declare_operation(
    "gammainc", "special_gammainc({}, {}, 0)", lambda _, a, x: _compute_gammainc_partials(gammainc, 1, a, x)
)
gammaincc: Operation = _declare_operation(
    "gammaincc", "special_gammaincc({}, {}, 0)", lambda _, a, x: _compute_gammainc_partials(gammaincc, -1, a, x)
)
betainc: Operation = _declare_operation("betainc", "special_betainc({}, {}, {}, 0)", _compute_betainc_partials)
betaincc: Operation = _declare_operation("betaincc", "special_betaincc({}, {}, {}, 0)", _compute_betaincc_partials)
# The bound of a support, replaced by the value where the two differ only by storage in float32 or float16.
# That concerns data alone, so the compiler folds it or keeps the bound.
snap_bound = _declare_operation("snap_bound", "snap_bound({}, {})", lambda _, bound, x: (1.0, 0.0), compute=_snap_bound)


# Like a primitive, each of these returns a tensor for a tensor and an array for an array, so its result is `Any`.
def xlogy(x: Operand, y: Operand) -> Any:
    return times(x, log(y))


def xlog1py(x: Operand, y: Operand) -> Any:
    return times(x, log1p(y))


def betaln(a: Operand, b: Operand) -> Any:
    return gammaln(a) + gammaln(b) - gammaln(a + b)


def log_rising(a: Operand, k: Operand) -> Any:
    """log Γ(a + k) − log Γ(a). For large `a` the two cancel, so Stirling's series is used."""
    series = (a + k - 0.5) * log1p(k / a) + k * (log(a) - 1) - k / (12 * a * (a + k))
    return where(a < 1e5, gammaln(a + k) - gammaln(a), series)


def log_beta(a: Operand, b: Operand) -> Any:
    """`betaln` for positive arguments, which stays accurate where one is much larger than the other."""
    return gammaln(minimum(a, b)) - log_rising(maximum(a, b), minimum(a, b))


def log_expit(x: Operand) -> Any:
    return -softplus(-x)


def log1mexp(x: Operand) -> Any:
    """log(1 − eˣ) for x ≤ 0, accurate at both ends (Mächler 2012)."""
    return where(x > -math.log(2), log(-expm1(x)), log1p(-exp(x)))


def logsumexp(x: Operand, axis: int | Shape | None = None, keepdims: bool = False) -> Any:
    max_value = np.max(x, axis=axis, keepdims=True)
    # Any shift near the maximum prevents overflow, and a rounded one has zero gradient.
    shift = where(abs(max_value) < math.inf, rint(max_value), 0.0)
    total = log(np.sum(exp(x - shift), axis=axis, keepdims=True)) + shift
    return total if keepdims else np.squeeze(total, axis=axis)


def log_softmax(x: Operand, axis: int | Shape | None = None) -> Any:
    return x - logsumexp(x, axis, keepdims=True)
