"""The distributions. Names, argument order and parameterisation are NumPyro's."""

from .base import FAMILIES, Distribution
from .bounded import Beta, Flat, Uniform
from .composite import Censored, MixtureSameFamily, Ordered, Truncated
from .discrete import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    Categorical,
    DiscreteUniform,
    Geometric,
    NegativeBinomial2,
    OrderedLogistic,
    Poisson,
    ZeroInflatedPoisson,
)
from .multivariate import Dirichlet, GaussianRandomWalk, LKJCholesky, Multinomial, MultivariateNormal, ZeroSumNormal
from .positive import Chi2, Exponential, Gamma, HalfCauchy, HalfNormal, InverseGamma, LogNormal, Pareto, Weibull
from .real import Cauchy, Gumbel, Laplace, Logistic, Normal, StudentT

__all__ = [
    "FAMILIES",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Chi2",
    "Dirichlet",
    "DiscreteUniform",
    "Distribution",
    "Exponential",
    "Flat",
    "Gamma",
    "GaussianRandomWalk",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "InverseGamma",
    "LKJCholesky",
    "Laplace",
    "LogNormal",
    "Logistic",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial2",
    "Normal",
    "Ordered",
    "OrderedLogistic",
    "Pareto",
    "Poisson",
    "StudentT",
    "Truncated",
    "Uniform",
    "Weibull",
    "ZeroInflatedPoisson",
    "ZeroSumNormal",
]
