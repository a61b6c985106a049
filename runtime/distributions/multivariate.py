"""Families of vectors and matrices."""

import math

import numpy as np

from .. import linalg
from .. import operations as op
from ..array_types import Operand
from ..errors import Error
from ..operations import Shape, Symbolic
from ..supports import (
    CorrelationCholesky,
    CountVectors,
    LowerTriangular,
    PositiveDefinite,
    ZeroSum,
    extended,
    non_negative_integers,
    positive,
    real,
    simplex,
)
from .base import (
    CompositeDistribution,
    Distribution,
    Rng,
    as_shape,
    declare_parameter,
    get_trailing_axes,
    register_family,
)
from .discrete import CategoryDistribution, log_factorial
from .positive import MIN_NORMAL_FLOAT
from .real import Normal


@register_family
class Dirichlet(Distribution):
    """A simplex whose mean is proportional to `concentration`."""

    concentration: Operand = declare_parameter(positive, event_ndim=1)
    support = simplex

    @property
    def event_shape(self) -> Shape:
        return tuple(self.concentration.shape[-1:])

    def log_density(self, x: Operand) -> Operand:
        a = self.concentration
        return np.sum(op.xlogy(a - 1, x) - op.gammaln(a), axis=-1) + op.gammaln(np.sum(a, axis=-1))

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        # Gamma(a) is Gamma(a + 1) · U^(1/a); in logs this does not underflow for small a.
        a = self.concentration
        size = shape + self.event_shape
        log_gamma_draws = np.log(rng.standard_gamma(a + 1, size)) - rng.standard_exponential(size) / a
        return np.maximum(np.exp(op.log_softmax(log_gamma_draws, axis=-1)), MIN_NORMAL_FLOAT)


@register_family
class MultivariateNormal(Distribution):
    """A Gaussian vector, given by its covariance, its precision, or the covariance's Cholesky factor."""

    loc: Operand = declare_parameter(real, default=0.0, event_ndim=1)
    covariance_matrix: Operand = declare_parameter(PositiveDefinite(), default=None)
    precision_matrix: Operand = declare_parameter(PositiveDefinite(), default=None)
    scale_tril: Operand = declare_parameter(LowerTriangular(), default=None)
    exclusive_parameters = ("covariance_matrix", "precision_matrix", "scale_tril")
    support = real

    def __post_init__(self) -> None:
        if np.isscalar(self.loc) or getattr(self.loc, "ndim", None) == 0:
            self.loc = np.reshape(self.loc, 1)
        super().__post_init__()

    @property
    def event_shape(self) -> Shape:
        loc, matrix = self.arguments.values()
        if matrix.shape[-1] != matrix.shape[-2] or loc.shape[-1] not in (1, matrix.shape[-1]):
            raise Error(
                f"MultivariateNormal's loc of shape {loc.shape} does not match a matrix of shape {matrix.shape}"
            )
        return tuple(matrix.shape[-1:])

    def compute_cholesky_factor(self) -> Operand:
        """The Cholesky factor of whichever matrix was given."""
        _, matrix = self.arguments.values()
        return linalg.cholesky(matrix) if self.scale_tril is None else matrix

    def log_density(self, x: Operand) -> Operand:
        lower = self.compute_cholesky_factor()
        residual = x - self.loc
        log_scale = np.sum(op.log(linalg.get_diagonal(lower)), axis=-1)
        if self.precision_matrix is not None:
            z = (residual[..., None, :] @ lower)[..., 0, :]
            log_scale = -log_scale
        elif lower.ndim == 2 and residual.ndim == 2:  # one solve serves all rows
            z = linalg.solve_lower(lower, residual.T).T
        else:
            z = linalg.solve_lower(lower, residual[..., None])[..., 0]
        return -0.5 * np.sum(z * z, axis=-1) - log_scale - self.event_shape[0] * op.LOG_SQRT_2PI

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        lower = self.compute_cholesky_factor()
        z = rng.standard_normal((*shape, *self.event_shape, 1))
        deviation = (
            lower @ z if self.precision_matrix is None else linalg.solve_upper(linalg.transpose_matrix(lower), z)
        )
        return self.loc + deviation[..., 0]


@register_family
class LKJCholesky(CompositeDistribution):
    """The Cholesky factor of a correlation matrix R with density ∝ det(R) ** (concentration − 1)."""

    dimension: int = 2
    concentration: Operand = declare_parameter(positive, default=1.0)
    support = CorrelationCholesky()

    @property
    def event_shape(self) -> Shape:
        if as_shape(self.dimension) < (2,):
            raise Error(f"the dimension of LKJCholesky must be at least 2, but is {self.dimension}")
        return as_shape((self.dimension, self.dimension))

    def _get_row_beta_parameters(self) -> tuple[Operand, Operand]:
        """The squared length of row i off the diagonal is Beta(i / 2, b) (Lewandowski, Kurowicka and Joe 2009)."""
        rows = np.arange(1, self.dimension)
        return rows / 2, np.expand_dims(self.concentration, -1) + (self.dimension - 1 - rows) / 2

    def log_density(self, x: Operand) -> Operand:
        a, b = self._get_row_beta_parameters()
        log_normalizer = a * math.log(math.pi) - op.log_rising(b, a)
        return np.sum(2 * (b - 1) * op.log(linalg.get_diagonal(x)[..., 1:]) - log_normalizer, axis=-1)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        size = self.dimension
        rows = np.tril(rng.standard_normal((*shape, size, size)), -1)
        rows[..., 0, 0] = 1.0
        diagonal_indices = np.arange(1, size)
        rows[..., diagonal_indices, diagonal_indices] = np.sqrt(
            2 * np.maximum(rng.standard_gamma(self._get_row_beta_parameters()[1], (*shape, size - 1)), MIN_NORMAL_FLOAT)
        )
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@register_family
class Multinomial(CategoryDistribution):
    """Counts of the categories in `total_count` draws."""

    total_count: Operand = declare_parameter(non_negative_integers, default=1)
    probs: Operand = declare_parameter(simplex, default=None)
    logits: Operand = declare_parameter(extended, default=None, event_ndim=1)

    @property
    def support(self) -> CountVectors:
        return CountVectors(self.total_count)

    @property
    def event_shape(self) -> Shape:
        return (self.category_count,)

    def log_density(self, x: Operand) -> Operand:
        return log_factorial(self.total_count) + np.sum(
            op.times(x, self.compute_log_masses()) - log_factorial(x), axis=-1
        )

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        masses = np.exp(op.log_softmax(self.compute_log_masses(), axis=-1))
        return rng.multinomial(op.to_int(self.total_count), masses, shape)


@register_family
class GaussianRandomWalk(CompositeDistribution):
    """The running sum of `num_steps` Normal(0, scale) steps."""

    scale: Operand = declare_parameter(positive, default=1.0)
    num_steps: int = 1
    support = real

    @property
    def event_shape(self) -> Shape:
        return as_shape(self.num_steps)

    def _get_step_distribution(self) -> Normal:
        return Normal(0.0, np.expand_dims(self.scale, -1))

    @staticmethod
    def compute_increments(x: Operand) -> Operand:
        return np.concatenate([x[..., :1], x[..., 1:] - x[..., :-1]], axis=-1)

    def log_density(self, x: Operand) -> Operand:
        return np.sum(self._get_step_distribution().log_density(self.compute_increments(x)), axis=-1)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        return np.cumsum(self._get_step_distribution().draw_samples(rng, shape + self.event_shape), axis=-1)


@register_family
class ZeroSumNormal(CompositeDistribution):
    """Normal(0, scale) entries, conditioned to sum to zero along each axis of `event_shape`."""

    scale: Operand = declare_parameter(positive)
    event_shape: Shape = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.event_shape, Symbolic):
            self.event_shape = as_shape(self.event_shape)
            if not self.event_shape or 0 in self.event_shape:
                raise Error("ZeroSumNormal needs an event_shape with at least one entry")

    @property
    def support(self) -> ZeroSum:
        return ZeroSum(len(self.event_shape))

    def log_density(self, x: Operand) -> Operand:
        degrees_of_freedom = math.prod(self.support.get_unconstrained_shape(self.event_shape))
        sum_of_squares = np.sum(x * x, axis=get_trailing_axes(len(self.event_shape)))
        return -0.5 * sum_of_squares / self.scale**2 - degrees_of_freedom * (op.log(self.scale) + op.LOG_SQRT_2PI)

    def draw_samples(self, rng: Rng, shape: Shape) -> Operand:
        unconstrained = rng.standard_normal(self.support.get_unconstrained_shape(shape + self.event_shape))
        return self.support.constrain(
            unconstrained * np.expand_dims(self.scale, get_trailing_axes(len(self.event_shape)))
        )[0]
