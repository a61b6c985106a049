"""Each library's signatures for the families that sitegraph supports. Any other name is an unknown family."""

from collections.abc import Mapping

import numpy as np

from ...runtime import distributions as dist
from ...runtime import operations as op
from .distributions import DistributionSignature, normalise_weights

SignatureTable = Mapping[str, DistributionSignature]


def _build_same_name_signatures(**signatures: str) -> dict[str, DistributionSignature]:
    """Build the signatures of families whose name and parameter names are the same as in sitegraph."""
    return {name: DistributionSignature(dist.FAMILIES[name], signature) for name, signature in signatures.items()}


def _build_truncated_signature(
    base: DistributionSignature, signature: str, low: str = "low", high: str = "high"
) -> DistributionSignature:
    return DistributionSignature(dist.Truncated, signature, d=base, low=low, high=high)


def _build_probs_and_logits_signatures(name: str, other_parameters: str = "") -> dict[str, DistributionSignature]:
    family = dist.FAMILIES[name]
    return {
        name + suffix: DistributionSignature(family, f"{suffix.lower()} {other_parameters}")
        for suffix in ("Probs", "Logits")
    }


_LOCATION_SCALE = "loc=0.0 scale=1.0"
_MATRIX_PARAMETERS = "covariance_matrix? precision_matrix? scale_tril?"
_COMMON_SIGNATURES = {
    **_build_same_name_signatures(
        Bernoulli="probs? logits?",
        Beta="concentration1 concentration0",
        BetaBinomial="concentration1 concentration0 total_count=1",
        Binomial="total_count=1 probs? logits?",
        Chi2="df",
        Dirichlet="concentration",
        OrderedLogistic="predictor cutpoints",
        Pareto="scale alpha",
        Poisson="rate * is_sparse?",
        StudentT=f"df {_LOCATION_SCALE}",
        Weibull="scale concentration",
    ),
    "Geometric": DistributionSignature(
        dist.Geometric, "probs? logits?", probs=("probs", lambda logits: op.expit(logits))
    ),
    "GammaPoisson": DistributionSignature(
        dist.NegativeBinomial2, "concentration rate=1.0", mean=lambda concentration, rate: concentration / rate
    ),
    "NegativeBinomial": DistributionSignature(
        dist.NegativeBinomial2,
        "total_count probs? logits?",
        mean=(
            lambda total_count, probs: total_count * probs / (1 - probs),
            lambda total_count, logits: total_count * np.exp(logits),
        ),
        concentration="total_count",
    ),
    "MixtureSameFamily": DistributionSignature(dist.MixtureSameFamily, "mixing_distribution component_distribution"),
}

NUMPYRO: SignatureTable = {
    **_COMMON_SIGNATURES,
    **_build_same_name_signatures(
        **dict.fromkeys(("Normal", "Cauchy", "Laplace", "Logistic", "Gumbel", "LogNormal"), _LOCATION_SCALE)
    ),
    **_build_same_name_signatures(
        Categorical="probs? logits?",
        DiscreteUniform="low=0 high=1",
        Exponential="rate=1.0",
        Gamma="concentration rate=1.0",
        GaussianRandomWalk="scale=1.0 num_steps=1",
        HalfCauchy="scale=1.0",
        HalfNormal="scale=1.0",
        InverseGamma="concentration rate=1.0",
        LKJCholesky="dimension concentration=1.0 sample_method?",
        Multinomial="total_count=1 probs? logits? * total_count_max?",
        MultivariateNormal=f"loc=0.0 {_MATRIX_PARAMETERS}",
        NegativeBinomial2="mean concentration",
        Uniform="low=0.0 high=1.0",
        ZeroInflatedPoisson="gate rate=1.0",
        ZeroSumNormal="scale event_shape",
    ),
    **_build_probs_and_logits_signatures("Bernoulli"),
    **_build_probs_and_logits_signatures("Binomial", "total_count=1"),
    **_build_probs_and_logits_signatures("Categorical"),
    **_build_probs_and_logits_signatures("Multinomial", "total_count=1 * total_count_max?"),
    "BetaProportion": DistributionSignature(
        dist.Beta,
        "mean concentration",
        concentration1=lambda mean, concentration: mean * concentration,
        concentration0=lambda mean, concentration: (1 - mean) * concentration,
    ),
    "TruncatedNormal": _build_truncated_signature(
        DistributionSignature(dist.Normal, ""), f"{_LOCATION_SCALE} * low? high?"
    ),
    "TruncatedCauchy": _build_truncated_signature(
        DistributionSignature(dist.Cauchy, ""), f"{_LOCATION_SCALE} * low? high?"
    ),
    "TruncatedDistribution": DistributionSignature(dist.Truncated, "base_dist low? high?", d="base_dist"),
}

_NORMALISED_PROBS = {"probs": lambda probs: normalise_weights(probs)}
PYRO: SignatureTable = {
    **_COMMON_SIGNATURES,
    **_build_same_name_signatures(
        **dict.fromkeys(("Normal", "Cauchy", "Laplace", "Logistic", "Gumbel", "LogNormal"), "loc scale")
    ),
    **_build_same_name_signatures(
        Exponential="rate",
        Gamma="concentration rate",
        HalfCauchy="scale",
        HalfNormal="scale",
        InverseGamma="concentration rate",
        MultivariateNormal=f"loc {_MATRIX_PARAMETERS}",
        Uniform="low high",
    ),
    "Categorical": DistributionSignature(dist.Categorical, "probs? logits?", **_NORMALISED_PROBS),
    "Multinomial": DistributionSignature(dist.Multinomial, "total_count=1 probs? logits?", **_NORMALISED_PROBS),
    "GammaPoisson": _COMMON_SIGNATURES["GammaPoisson"].replace_signature("concentration rate"),
    "LKJCholesky": DistributionSignature(dist.LKJCholesky, "dim concentration=1.0", dimension="dim"),
    "MixtureSameFamily": DistributionSignature(
        dist.MixtureSameFamily,
        "mixture_distribution component_distribution",
        mixing_distribution="mixture_distribution",
    ),
    "ZeroInflatedPoisson": DistributionSignature(
        dist.ZeroInflatedPoisson, "rate * gate? gate_logits?", gate=("gate", lambda gate_logits: op.expit(gate_logits))
    ),
}

_SCALE_SOURCES = ("sigma", "sd", lambda tau: 1 / np.sqrt(tau), lambda lam: 1 / np.sqrt(lam), 1.0)
_NORMAL = DistributionSignature(dist.Normal, "mu=0 sigma? tau?", loc="mu", scale=_SCALE_SOURCES)
_LOG_NORMAL = DistributionSignature(dist.LogNormal, "mu=0 sigma? tau?", loc="mu", scale=_SCALE_SOURCES)
_BOUND_SOURCES = {"low": "lower", "high": "upper"}
_BINOMIAL_SOURCES = {"total_count": "n", "probs": "p", "logits": "logit_p"}
_CATEGORICAL_SOURCES = {"total_count": "n", "probs": lambda p: normalise_weights(p), "logits": "logit_p"}

PYMC: SignatureTable = {
    "Normal": _NORMAL,
    "LogNormal": _LOG_NORMAL,
    "Lognormal": _LOG_NORMAL,
    "HalfNormal": DistributionSignature(dist.HalfNormal, "sigma? tau?", scale=_SCALE_SOURCES),
    "TruncatedNormal": _build_truncated_signature(_NORMAL, "mu=0 sigma? * tau? lower? upper?", **_BOUND_SOURCES),
    "StudentT": DistributionSignature(dist.StudentT, "nu mu=0 * sigma? lam?", df="nu", loc="mu", scale=_SCALE_SOURCES),
    "HalfStudentT": DistributionSignature(
        dist.Truncated,
        "nu sigma? lam?",
        d=DistributionSignature(dist.StudentT, "", df="nu", scale=_SCALE_SOURCES),
        low=0.0,
    ),
    "Cauchy": DistributionSignature(dist.Cauchy, "alpha beta", loc="alpha", scale="beta"),
    "HalfCauchy": DistributionSignature(dist.HalfCauchy, "beta", scale="beta"),
    "Laplace": DistributionSignature(dist.Laplace, "mu b", loc="mu", scale="b"),
    "Logistic": DistributionSignature(dist.Logistic, "mu=0.0 s=1.0", loc="mu", scale="s"),
    "Gumbel": DistributionSignature(dist.Gumbel, "mu beta", loc="mu", scale="beta"),
    "Uniform": DistributionSignature(dist.Uniform, "lower=0 upper=1", **_BOUND_SOURCES),
    "Flat": DistributionSignature(dist.Flat, ""),
    "HalfFlat": DistributionSignature(dist.Flat, "", low=0.0),
    "Beta": DistributionSignature(
        dist.Beta,
        "alpha? beta? mu? sigma? nu?",
        concentration1=("alpha", lambda mu, sigma: mu * (mu * (1 - mu) / sigma**2 - 1), lambda mu, nu: mu * nu),
        concentration0=(
            "beta",
            lambda mu, sigma: (1 - mu) * (mu * (1 - mu) / sigma**2 - 1),
            lambda mu, nu: (1 - mu) * nu,
        ),
    ),
    "Exponential": DistributionSignature(dist.Exponential, "lam? * scale?", rate=("lam", lambda scale: 1 / scale, 1.0)),
    "Gamma": DistributionSignature(
        dist.Gamma,
        "alpha? beta? mu? sigma?",
        concentration=("alpha", lambda mu, sigma: (mu / sigma) ** 2),
        rate=("beta", lambda mu, sigma: mu / sigma**2),
    ),
    "InverseGamma": DistributionSignature(
        dist.InverseGamma,
        "alpha? beta? mu? sigma?",
        concentration=("alpha", lambda mu, sigma: 2 + (mu / sigma) ** 2),
        rate=("beta", lambda mu, sigma: mu * (1 + (mu / sigma) ** 2), 1.0),
    ),
    "ChiSquared": DistributionSignature(dist.Chi2, "nu", df="nu"),
    "Weibull": DistributionSignature(dist.Weibull, "alpha beta", concentration="alpha", scale="beta"),
    "Pareto": DistributionSignature(dist.Pareto, "alpha m", scale="m"),
    "Bernoulli": DistributionSignature(dist.Bernoulli, "p? logit_p?", **_BINOMIAL_SOURCES),
    "Binomial": DistributionSignature(dist.Binomial, "n p? logit_p?", **_BINOMIAL_SOURCES),
    "BetaBinomial": DistributionSignature(
        dist.BetaBinomial, "alpha beta n", concentration1="alpha", concentration0="beta", **_BINOMIAL_SOURCES
    ),
    "Categorical": DistributionSignature(dist.Categorical, "p? logit_p?", **_CATEGORICAL_SOURCES),
    "Multinomial": DistributionSignature(dist.Multinomial, "n p", **_CATEGORICAL_SOURCES),
    "DiscreteUniform": DistributionSignature(dist.DiscreteUniform, "lower upper", **_BOUND_SOURCES),
    "Poisson": DistributionSignature(dist.Poisson, "mu", rate="mu"),
    "NegativeBinomial": DistributionSignature(
        dist.NegativeBinomial2,
        "mu? alpha? p? n?",
        mean=("mu", lambda n, p: n * (1 - p) / p),
        concentration=("alpha", "n"),
    ),
    "ZeroInflatedPoisson": DistributionSignature(
        dist.ZeroInflatedPoisson, "psi mu", gate=lambda psi: 1 - psi, rate=("mu", "theta")
    ),
    "OrderedLogistic": DistributionSignature(dist.OrderedLogistic, "eta cutpoints compute_p?", predictor="eta"),
    "Dirichlet": DistributionSignature(dist.Dirichlet, "a", concentration="a"),
    "MvNormal": DistributionSignature(
        dist.MultivariateNormal,
        "mu=0 cov? * tau? chol? lower?",
        loc="mu",
        covariance_matrix="cov",
        precision_matrix="tau",
        scale_tril="chol",
    ),
    "NormalMixture": DistributionSignature(
        dist.MixtureSameFamily,
        "w mu sigma? tau?",
        mixing_distribution=DistributionSignature(dist.Categorical, "", probs="w"),
        component_distribution=_NORMAL,
    ),
    "Mixture": DistributionSignature(
        dist.MixtureSameFamily,
        "w comp_dists",
        mixing_distribution=DistributionSignature(dist.Categorical, "", probs="w"),
        component_distribution="comp_dists",
    ),
    "Truncated": DistributionSignature(dist.Truncated, "dist lower? upper? max_n_steps?", d="dist", **_BOUND_SOURCES),
    "Censored": DistributionSignature(dist.Censored, "dist lower? upper?", d="dist", **_BOUND_SOURCES),
}

_PYMC3_SIGNATURES = {
    **dict.fromkeys(("Normal", "LogNormal", "Lognormal"), "mu=0 sigma? tau? sd?"),
    **dict.fromkeys(("Beta", "Gamma", "InverseGamma"), "alpha? beta? mu? sigma? sd?"),
    "HalfNormal": "sigma? tau? sd?",
    "TruncatedNormal": "mu=0 sigma? tau? lower? upper? * sd?",
    "StudentT": "nu mu=0 lam? sigma? sd?",
    "HalfStudentT": "nu=1 sigma? lam? sd?",
    "Gumbel": "mu=0 beta=1.0",
    "Exponential": "lam",
    "Binomial": "n p",
    "Categorical": "p",
    "ZeroInflatedPoisson": "psi theta",
    "MvNormal": "mu cov? tau? chol? lower?",
    "NormalMixture": "w mu sigma? tau? sd? comp_shape?",
}
PYMC3: SignatureTable = {
    **PYMC,
    **{name: PYMC[name].replace_signature(signature) for name, signature in _PYMC3_SIGNATURES.items()},
}
