"""A symbolic NumPy generator, with which a distribution's `draw` returns an expression of the particle's key."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....analyzer.expressions import algebra
from ....analyzer.expressions.nodes import Axis, Latent
from ....analyzer.expressions.tensor import Tensor, UnsupportedError, as_tensor, get_dimension_axes
from ....runtime import operations as op
from ....runtime.array_types import NumpyArray
from ....runtime.distributions import Distribution, Truncated
from ....runtime.errors import Error
from ....runtime.operations import Operation, Shape

type _Parameter = Tensor | NumpyArray | float
KEY = Latent("key", ())
"""The bits of one particle's key. `salt`, in the generated code, distinguishes the visits between two barriers."""
_TRUNCATION_ATTEMPT_COUNT = 4


def _define_variate(name: str, parameter_count: int = 0) -> Operation:
    return Operation(
        name, None, f"{name}(derive_key(to_bits({{}}), salt + truncate({{}})){', {}' * parameter_count})", None, "float"
    )


_UNIFORM = _define_variate("uniform")
_NORMAL = _define_variate("normal")
_ARCSINE = _define_variate("arcsine")
REJECTION_SAMPLERS = _GAMMA, _POISSON, _BINOMIAL = (
    _define_variate("gamma", 1),
    _define_variate("poisson", 1),
    _define_variate("binomial", 2),
)


class SymbolicGenerator:
    def __init__(self) -> None:
        self._used_counter_count = 0
        self._outer_axes = tuple[Axis, ...]()

    def draw_value(
        self, distribution: Distribution, shape: Shape, outer_axes: Sequence[Axis] = ()
    ) -> tuple[Tensor, Tensor | float]:
        """Draw a value of `shape` at each position along `outer_axes`. Return it with its log importance weights."""
        self._outer_axes = tuple(outer_axes)
        batch_shape = shape[: len(shape) - len(distribution.event_shape)]
        rng = self
        source: Any = distribution.d if isinstance(distribution, Truncated) else distribution
        if not distribution.is_normalized:
            raise UnsupportedError(f"its {type(distribution).__name__} prior is improper or not normalised")
        try:
            x = as_tensor(source.draw_samples(rng, batch_shape))
            if not isinstance(distribution, Truncated):
                return x, 0.0
            for _ in range(_TRUNCATION_ATTEMPT_COUNT - 1):
                x = op.where(distribution.is_in_support(x), x, source.draw_samples(rng, batch_shape))
        except UnsupportedError, Error, AttributeError, TypeError:
            raise UnsupportedError(f"a draw from {type(distribution).__name__} has no symbolic form") from None
        log_acceptance = op.log1mexp(
            _TRUNCATION_ATTEMPT_COUNT * op.log1mexp(op.minimum(distribution.compute_log_normalizer(), 0.0))
        )
        return x, op.where(distribution.is_in_support(x), -log_acceptance, -math.inf)

    def _draw_elementwise(self, variate: Operation, shape: Shape, *parameters: _Parameter) -> Tensor:
        axes = (*self._outer_axes, *get_dimension_axes(shape))
        sizes = [len(axis) for axis in axes]
        counter = algebra.add(
            self._used_counter_count, algebra.ravel_index([algebra.build_index(axis) for axis in axes], sizes)
        )
        self._used_counter_count += math.prod(sizes)
        return as_tensor(variate(Tensor.from_array(KEY), Tensor(shape, counter), *parameters))

    def random(self, shape: Shape) -> Tensor:
        return self._draw_elementwise(_UNIFORM, shape)

    def standard_normal(self, shape: Shape) -> Tensor:
        return self._draw_elementwise(_NORMAL, shape)

    def standard_gamma(self, concentration: _Parameter, shape: Shape) -> Tensor:
        return self._draw_elementwise(_GAMMA, shape, concentration)

    def poisson(self, rate: _Parameter, shape: Shape) -> Tensor:
        return self._draw_elementwise(_POISSON, shape, rate)

    def binomial(self, count: _Parameter, probability: _Parameter, shape: Shape | None = None) -> Tensor:
        return self._draw_elementwise(_BINOMIAL, np.shape(probability) if shape is None else shape, count, probability)

    def uniform(self, low: _Parameter, high: _Parameter, shape: Shape) -> Tensor:
        return as_tensor(low + (high - low) * self.random(shape))

    def integers(self, low: _Parameter, high: _Parameter, shape: Shape, endpoint: bool) -> Tensor:
        return as_tensor(low + op.floor((high - low + endpoint) * self.random(shape)))

    def standard_exponential(self, shape: Shape) -> Tensor:
        return as_tensor(-op.log(self.random(shape)))

    def geometric(self, probability: _Parameter, shape: Shape) -> Tensor:
        return as_tensor(1 + op.floor(self.standard_exponential(shape) / -op.log1p(-probability)))

    def weibull(self, concentration: _Parameter, shape: Shape) -> Tensor:
        return as_tensor(self.standard_exponential(shape) ** (1 / concentration))

    def gumbel(self, loc: _Parameter, scale: _Parameter, shape: Shape) -> Tensor:
        return as_tensor(loc - scale * op.log(self.standard_exponential(shape)))

    def laplace(self, loc: _Parameter, scale: _Parameter, shape: Shape) -> Tensor:
        return as_tensor(loc + scale * op.log(self.random(shape) / self.random(shape)))

    def logistic(self, loc: _Parameter, scale: _Parameter, shape: Shape) -> Tensor:
        return as_tensor(loc + scale * op.log(1 / self.random(shape) - 1))

    def lognormal(self, loc: _Parameter, scale: _Parameter, shape: Shape) -> Tensor:
        return as_tensor(op.exp(loc + scale * self.standard_normal(shape)))

    def standard_cauchy(self, shape: Shape) -> Tensor:
        return as_tensor(self.standard_normal(shape) / self.standard_normal(shape))

    def standard_t(self, df: _Parameter, shape: Shape) -> Tensor:
        """Bailey (1994). It needs no rejection, and so vectorises."""
        return as_tensor(
            op.sqrt(df * (op.exp(2 * self.standard_exponential(shape) / df) - 1))
            * self._draw_elementwise(_ARCSINE, shape)
        )

    def beta(self, a: _Parameter, b: _Parameter, shape: Shape) -> Tensor:
        """Compute in log space, since a Gamma variate of small shape underflows."""
        first, second = (op.log(self.standard_gamma(c + 1, shape)) + op.log(self.random(shape)) / c for c in (a, b))
        return as_tensor(op.expit(first - second))

    def multinomial(self, count: _Parameter, probabilities: Tensor | NumpyArray, shape: Shape) -> Tensor:
        counts = []
        for index in range(np.shape(probabilities)[-1] - 1):
            probability = probabilities[..., index] / op.maximum(np.sum(probabilities[..., index:], axis=-1), 1e-300)
            counts.append(self.binomial(count, op.minimum(probability, 1.0), shape))
            count = count - counts[-1]
        return as_tensor(np.stack([*counts, np.broadcast_to(as_tensor(count), shape)], axis=-1))
