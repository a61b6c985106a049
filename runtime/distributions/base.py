"""The base class of all distributions. A family declares only its parameters, support, formulas and sampler."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import numpy as np

from .. import operations as op
from ..array_types import Operand
from ..errors import Error
from ..operations import Shape, Symbolic
from ..supports import BoundedSupport, Support

Rng = np.random.Generator


class ParameterDeclaration(NamedTuple):
    domain: Support
    event_ndim: int
    """The number of trailing axes of the parameter that belong to one draw."""


class ParameterRequirement(NamedTuple):
    """The mask `is_satisfied` is true wherever `value`, the parameter called `name`, lies in the domain
    `expected_domain`.
    """

    name: str
    value: Operand
    is_satisfied: Operand
    expected_domain: object


def declare_parameter(domain: Support, *, default: Any = dataclasses.MISSING, event_ndim: int = 0) -> Any:
    declaration = ParameterDeclaration(domain, max(event_ndim, domain.event_ndim))
    return dataclasses.field(default=default, metadata={"parameter": declaration})


def as_float_array(value: Operand) -> Operand:
    """A float64 copy of `value`, so that a later write to `value` does not affect the site."""
    if type(value) is np.float64 or isinstance(value, Symbolic):
        return value
    if isinstance(value, (float, int)):
        return np.float64(value)
    if value is None or isinstance(value, (str, bytes)):
        raise TypeError(f"it is {value!r}")
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.float64), np.nan)[()]
    return np.array(value, dtype=np.float64)[()]


def as_shape(shape: int | Sequence[int]) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Sequence | np.ndarray) else (shape,)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise Error(f"`shape` must consist of non-negative integers, got {shape!r}")
    return tuple(map(int, sizes))


def get_trailing_axes(count: int) -> Shape:
    return tuple(range(-count, 0))


class Distribution:
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]  # `register_family` makes each family a dataclass
    declared_parameters: ClassVar[dict[str, ParameterDeclaration]] = {}
    field_names: ClassVar[tuple[str, ...]] = ()
    exclusive_parameters: ClassVar[tuple[str, ...]] = ()
    """The names of mutually exclusive parameters, of which exactly one must be given."""

    @property
    def support(self) -> Support:
        raise NotImplementedError

    def log_density(self, x: Operand) -> Operand:
        """The log density at `x`, assuming valid parameters and `x` in the support."""
        raise NotImplementedError

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        """One draw for each entry of the batch shape `shape`."""
        raise NotImplementedError

    def compute_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        """log P(X ≤ x) and log P(X > x), assuming `x` in the support and below its upper bound."""
        raise Error(f"{type(self).__name__} has no distribution function")

    @property
    def event_shape(self) -> Shape:
        return ()

    @property
    def is_normalized(self) -> bool:
        """Whether the density integrates to one, and is the density of the values that `draw_samples` returns."""
        return True

    def __post_init__(self) -> None:
        if (
            self.exclusive_parameters
            and sum(getattr(self, name) is not None for name in self.exclusive_parameters) != 1
        ):
            raise Error(f"{type(self).__name__} takes exactly one of {', '.join(self.exclusive_parameters)}")
        for name, declaration in self.declared_parameters.items():
            if (value := getattr(self, name)) is None and name in self.exclusive_parameters:
                continue
            try:
                value = as_float_array(value)
            except (TypeError, ValueError) as error:
                raise Error(f"the {name} of {type(self).__name__} is not numeric: {error}") from None
            if declaration.event_ndim and getattr(value, "ndim", math.inf) < declaration.event_ndim:
                raise Error(f"the {name} of {type(self).__name__} needs {declaration.event_ndim} or more axes")
            setattr(self, name, value)

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that were given, by name: operands, sizes or other distributions."""
        return {name: value for name in self.field_names if (value := getattr(self, name)) is not None}

    @property
    def batch_shape(self) -> Shape:
        shapes = {}
        for name in self.field_names:
            if (value := getattr(self, name)) is not None and type(value) is not np.float64:
                shapes[name] = self._get_argument_batch_shape(name, value)
        try:
            return np.broadcast_shapes(*shapes.values()) if len(shapes) > 1 else next(iter(shapes.values()), ())
        except ValueError:
            description = " and ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
            raise Error(f"the shapes of {type(self).__name__}'s {description} do not broadcast") from None

    def _get_argument_batch_shape(self, name: str, value: Any) -> Shape:
        if name in self.declared_parameters:
            return tuple(value.shape[: value.ndim - self.declared_parameters[name].event_ndim])
        return value.batch_shape if isinstance(value, Distribution) else ()

    def resolve_batch_shape(self, shape: int | Sequence[int] | None) -> Shape:
        """The batch shape of a draw with the requested `shape`, to which the parameters must broadcast."""
        parameter_shape = self.batch_shape
        if shape is None:
            return parameter_shape
        requested_shape = as_shape(shape)
        if len(parameter_shape) > len(requested_shape) or any(
            parameter_size not in (1, size)
            for parameter_size, size in zip(parameter_shape[::-1], requested_shape[::-1], strict=False)
        ):
            raise Error(
                f"{type(self).__name__}'s parameters have shape {parameter_shape}, "
                f"which does not broadcast to {requested_shape}"
            )
        return requested_shape

    def get_scored_shape(self, shape: Shape) -> Shape:
        """The batch shape of the log density of a value of shape `shape`."""
        event_shape = self.event_shape
        parameter_shape = self.batch_shape
        batch_shape = shape[: len(shape) - len(event_shape)]
        if shape[len(batch_shape) :] != event_shape:
            raise Error(
                f"the value has shape {shape}, but one draw of this {type(self).__name__} has shape {event_shape}"
            )
        try:
            return np.broadcast_shapes(batch_shape, parameter_shape) if parameter_shape else batch_shape
        except ValueError:
            raise Error(
                f"the value's shape {shape} and the shape {parameter_shape} "
                f"of {type(self).__name__}'s parameters do not broadcast"
            ) from None

    def iter_requirements(self) -> Iterator[ParameterRequirement]:
        """The constraints on the parameters. The mask of each broadcasts to the batch shape."""
        for name, value in self.arguments.items():
            if isinstance(value, Distribution):
                yield from value.iter_requirements()
            elif declaration := self.declared_parameters.get(name):
                is_satisfied = declaration.domain.contains(value)
                if extra_ndim := declaration.event_ndim - declaration.domain.event_ndim:
                    is_satisfied = np.all(is_satisfied, axis=get_trailing_axes(extra_ndim))
                yield ParameterRequirement(name, value, is_satisfied, declaration.domain)

    def is_in_support(self, x: Operand) -> Operand:
        support = self.support
        is_inside = support.contains(x)
        extra_ndim = len(self.event_shape) - support.event_ndim
        return np.all(is_inside, axis=get_trailing_axes(extra_ndim)) if extra_ndim > 0 else is_inside

    def log_prob(self, x: Operand) -> Any:
        """The log density of each batch entry: −inf outside the support, NaN for an invalid parameter."""
        x = as_float_array(x)
        self.get_scored_shape(x.shape)
        with np.errstate(all="ignore"):
            return self._mask_invalid_entries(x, op.where(self.is_in_support(x), self.log_density(x), -math.inf))

    def log_cdf(self, x: Operand) -> Any:
        """log P(X ≤ x)."""
        return self._compute_log_tail(x, 0)

    def log_sf(self, x: Operand) -> Any:
        """log P(X > x)."""
        return self._compute_log_tail(x, 1)

    def _compute_log_tail(self, x: Operand, tail_index: int) -> Operand:
        x = as_float_array(x)
        if not self.event_shape:
            self.get_scored_shape(x.shape)
        with np.errstate(all="ignore"):
            return self._mask_invalid_entries(x, self.compute_extended_log_tails(x)[tail_index])

    def compute_extended_log_tails(self, x: Operand) -> tuple[Operand, Operand]:
        """`compute_log_tails`, extended to every real `x`."""
        support = self.support
        if not isinstance(support, BoundedSupport) or self.event_shape:
            raise Error(f"{type(self).__name__} has no distribution function")
        log_cdf, log_sf = self.compute_log_tails(op.floor(x) if support.is_discrete else x)
        is_below_support = x <= support.low if support.has_bijection else x < support.low
        is_above_support = x >= support.high
        return (
            op.where(is_below_support, -math.inf, op.where(is_above_support, 0.0, log_cdf)),
            op.where(is_below_support, 0.0, op.where(is_above_support, -math.inf, log_sf)),
        )

    def _mask_invalid_entries(self, x: Operand, result: Operand) -> Operand:
        is_valid = ~op.isnan(x)
        if event_ndim := len(self.event_shape):
            is_valid = np.all(is_valid, axis=get_trailing_axes(event_ndim))
        for requirement in self.iter_requirements():
            is_valid = is_valid & requirement.is_satisfied
        return op.where(is_valid, result, math.nan)[()]

    def describe_invalid_parameter(self, scored_mask: Operand = True) -> str | None:
        """Describes the first parameter entry outside its domain, among the batch entries in `scored_mask`."""
        for name, value, is_satisfied, expected_domain in self.iter_requirements():
            if is_satisfied is not np.True_ and (is_violated := ~is_satisfied & scored_mask).any():
                entry = describe_entry(value, is_violated, max(np.ndim(value) - np.ndim(is_satisfied), 0))
                return f"the {name} of {type(self).__name__} must be {expected_domain}, but is {entry}"
        return None

    def sample(self, rng: Rng, shape: int | Sequence[int] | None = None) -> Any:
        """Independent draws. `shape` is the full batch shape; the parameters broadcast to it."""
        batch_shape = self.resolve_batch_shape(None if shape == () else shape)
        self.get_scored_shape(batch_shape + self.event_shape)  # raises if the parameters have incompatible shapes
        with np.errstate(all="ignore"):
            if problem := self.describe_invalid_parameter():
                raise Error(problem)
            return np.asarray(
                self.draw_samples(rng, batch_shape), dtype=np.int64 if self.support.is_discrete else np.float64
            )[()]

    def get_stacking_key(self) -> tuple[object, ...]:
        """A key that is equal for distributions that `stack_distributions` can combine."""
        return type(self), *[getattr(getattr(self, name), "shape", None) for name in self.declared_parameters]

    def stack_distributions(self, distributions: Sequence[Self], batch_ndim: int) -> Self:
        """One distribution whose new leading axis indexes `distributions`, before `batch_ndim` batch axes."""
        stacked: dict[str, Operand] = {}
        for name, value in self.arguments.items():
            arguments = [getattr(other, name) for other in distributions]
            if isinstance(value, Distribution):
                stacked[name] = value.stack_distributions(arguments, batch_ndim)
            elif name in self.declared_parameters:
                padding = (1,) * (batch_ndim + self.declared_parameters[name].event_ndim - value.ndim)
                stacked[name] = np.array(arguments).reshape(len(distributions), *padding, *value.shape)
        return dataclasses.replace(self, **stacked)

    def is_equal_to(self, other: Distribution) -> bool:
        return self.get_stacking_key() == other.get_stacking_key() and all(
            left.is_equal_to(right) if isinstance(left, Distribution) else np.array_equal(left, right)
            for left, right in zip(self.arguments.values(), other.arguments.values(), strict=True)
        )

    def __repr__(self) -> str:
        arguments = (f"{name}={value}" for name, value in self.arguments.items())
        with np.printoptions(threshold=6, precision=4):
            return f"{type(self).__name__}({', '.join(arguments)})"


class CompositeDistribution(Distribution):
    """A family with arguments that are not arrays: sizes, or other distributions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in dataclasses.fields(self):
            if field.type is Distribution and not isinstance(getattr(self, field.name), Distribution | Symbolic):
                raise Error(f"the {field.name} of {type(self).__name__} must be a distribution")

    def get_stacking_key(self) -> tuple[object, ...]:
        others = (value for name, value in self.arguments.items() if name not in self.declared_parameters)
        return super().get_stacking_key(), *(
            value.get_stacking_key() if isinstance(value, Distribution) else value for value in others
        )


def describe_entry(values: Operand, mask: Operand, event_ndim: int = 0) -> str:
    """Formats the first entry of `values` where `mask` is true, with its index."""
    event_shape = np.shape(values)[np.ndim(values) - event_ndim :]
    batch_shape = np.broadcast_shapes(np.shape(mask), np.shape(values)[: np.ndim(values) - event_ndim])
    index = tuple(map(int, np.unravel_index(np.argmax(np.broadcast_to(mask, batch_shape)), batch_shape)))
    entry = np.broadcast_to(values, batch_shape + event_shape)[index]
    text = np.array2string(entry, threshold=8, precision=6) if event_shape else f"{entry:.12g}".replace("nan", "NaN")
    return text + (f" at index {index[0] if len(index) == 1 else index}" if index else "")


FAMILIES: dict[str, type[Distribution]] = {}


@dataclass_transform(eq_default=False, field_specifiers=(declare_parameter,))
def register_family[Family: type[Distribution]](cls: Family) -> Family:
    """Registers `cls` as a distribution family. Its fields are its constructor arguments, in order."""
    fields = dataclasses.fields(dataclasses.dataclass(eq=False, repr=False, match_args=False)(cls))
    cls.field_names = tuple(field.name for field in fields)
    cls.declared_parameters = {field.name: field.metadata["parameter"] for field in fields if field.metadata}
    FAMILIES[cls.__name__] = cls
    return cls
