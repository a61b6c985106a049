"""Expected log predictive density by PSIS-LOO or WAIC (Vehtari, Gelman and Gabry 2017), and comparison of models."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.errors import Error, InferenceWarning
from ...runtime.operations import logsumexp
from ...runtime.sites import format_address
from .likelihood import LogLikelihood
from .table import ResultTable

_MAX_WAIC_VARIANCE = 0.4
_MIN_DRAW_COUNT = 100
_MAX_STACKING_ITERATION_COUNT = 5000


@dataclass(frozen=True, eq=False)
class Elpd:
    kind: str
    pointwise: NumpyArray = field(repr=False)
    p: float
    """The effective number of parameters."""
    labels: Sequence[str] = field(repr=False)
    """The labels of the observed elements."""
    pareto_k: NumpyArray | None = field(default=None, repr=False)
    problem: str | None = None
    data: NumpyArray = field(default_factory=lambda: np.zeros(0), repr=False)

    @property
    def elpd(self) -> float:
        return float(self.pointwise.sum())

    @property
    def se(self) -> float:
        return _compute_sum_standard_error(self.pointwise)

    def __repr__(self) -> str:
        pareto_text = "" if self.pareto_k is None else f", largest Pareto k {np.max(self.pareto_k):.2f}"
        estimates = f"elpd {self.elpd:.1f} ± {self.se:.1f}, p {self.p:.1f}"
        text = f"{self.kind}: {estimates}, {len(self.labels)} entries{pareto_text}"
        return f"warning: {self.problem}\n{text}" if self.problem else text


def _compute_sum_standard_error(terms: NumpyArray) -> float:
    return math.sqrt(len(terms) * terms.var())


def _build_log_likelihood_matrix(terms: LogLikelihood) -> tuple[NumpyArray, list[str]]:
    """Return the log-likelihood as an (element, draw) matrix, and each element's label."""
    values = np.ascontiguousarray(np.asarray(terms).T)
    labels = [format_address(key) for components in terms.iter_components() for key in components.get_keys()]
    if terms.count < _MIN_DRAW_COUNT:
        raise Error(
            f"{terms.count} draws are too few to estimate the predictive density; the minimum is {_MIN_DRAW_COUNT}"
        )
    if not (is_finite := np.isfinite(values).all(axis=1)).all():
        raise Error(
            f"`{labels[is_finite.argmin()]}` is not scored, or has no finite log-likelihood, in some of the draws"
        )
    return values, labels


def _warn_if_unreliable(
    terms: LogLikelihood, statistic_name: str, scores: NumpyArray, limit: float, labels: Sequence[str], advice: str
) -> str | None:
    problem = terms.warning
    if (flagged := np.flatnonzero(scores > limit)).size:
        worst_entries = ", ".join(
            f"`{labels[index]}` ({scores[index]:.2f})" for index in flagged[np.argsort(-scores[flagged])[:3]]
        )
        problem = (
            f"{statistic_name} is above {limit:.2g} for {len(flagged)} of {len(labels)} entries, "
            f"with the largest at {worst_entries}; {advice}"
        )
    if problem:
        warnings.warn(problem, InferenceWarning, stacklevel=4)
    return problem


def compute_loo(terms: LogLikelihood, relative_ess: float) -> Elpd:
    """Estimate the elpd by PSIS-LOO. `relative_ess` is the effective sample size divided by the draw count."""
    from arviz_stats.base import array_stats  # type: ignore[attr-defined]

    values, labels = _build_log_likelihood_matrix(terms)
    log_weights = np.full(values.shape, -math.log(terms.count))
    k = np.zeros(len(values))
    # An entry that no latent affects has equal weights, and no tail to fit.
    for entry in np.flatnonzero(np.ptp(values, axis=1) > 0):
        log_weights[entry], k[entry] = _smooth_log_weights(array_stats, values[entry], relative_ess)
    pointwise = logsumexp(log_weights + values, axis=1)
    p = float(np.sum(logsumexp(values, axis=1) - math.log(terms.count) - pointwise))
    limit = min(1 - 1 / math.log10(terms.count), 0.7)
    advice = "leaving one of those out changes the posterior too much"
    return Elpd(
        "loo",
        pointwise,
        p,
        labels,
        k,
        _warn_if_unreliable(terms, "Pareto k", k, limit, labels, f"{advice} for this estimate"),
        terms.data,
    )


def _smooth_log_weights(array_stats: Any, values: NumpyArray, relative_ess: float) -> tuple[NumpyArray, float]:
    """Return the Pareto-smoothed log weights and k for the log-likelihood `values`, which ArviZ negates itself.

    ArviZ cannot fit a tail of equal weights, as a discrete latent gives. Such weights are bounded, so they are used as
    is.
    """
    try:
        with np.errstate(all="ignore"):
            log_weights, k = array_stats.psislw(values, r_eff=relative_ess)
    except ValueError:
        log_weights = np.nan
    return (log_weights, float(k)) if np.isfinite(log_weights).all() else (-values - logsumexp(-values), 0.0)


def compute_waic(terms: LogLikelihood) -> Elpd:
    values, labels = _build_log_likelihood_matrix(terms)
    variances = values.var(axis=1, ddof=1)
    pointwise = logsumexp(values, axis=1) - math.log(terms.count) - variances
    problem = _warn_if_unreliable(
        terms, "the variance of the log-likelihood", variances, _MAX_WAIC_VARIANCE, labels, "prefer `loo`"
    )
    return Elpd("waic", pointwise, float(variances.sum()), labels, None, problem, terms.data)


def compare(models: Mapping[str, Any] | Sequence[Any], method: str = "loo") -> ResultTable:
    """Ranks posteriors of the same data, or their `compute_loo()` or `compute_waic()`, by name. `weight` is by
    stacking.
    """
    if method not in ("loo", "waic"):
        raise Error(f"the method must be 'loo' or 'waic', not {method!r}")
    if not isinstance(models, Mapping | list | tuple) or len(models) < 2:
        raise Error("compare needs two or more posteriors, as in compare({'flat': first, 'sloped': second})")
    models_by_name = (
        dict(models)
        if isinstance(models, Mapping)
        else {f"model {index}": estimate for index, estimate in enumerate(models)}
    )
    if invalid_names := [
        name
        for name, estimate in models_by_name.items()
        if not isinstance(estimate, Elpd) and not hasattr(estimate, "loo")
    ]:
        raise Error(f"`{invalid_names[0]}` is not a posterior")
    estimates = {
        str(name): estimate if isinstance(estimate, Elpd) else getattr(estimate, method)()
        for name, estimate in models_by_name.items()
    }
    if len({(len(estimate.labels), estimate.kind) for estimate in estimates.values()}) > 1:
        counts = ", ".join(
            f"`{name}` has {len(estimate.labels)} by {estimate.kind}" for name, estimate in estimates.items()
        )
        raise Error(f"the models must score the same observed entries in the same way, but {counts}")
    ranked = sorted(estimates, key=lambda name: -estimates[name].elpd)
    best = estimates[ranked[0]]
    terms = np.stack([_align_pointwise(best, estimates[name]) for name in ranked])
    rows = {}
    for rank, (name, pointwise, weight) in enumerate(zip(ranked, terms, _compute_stacking_weights(terms), strict=True)):
        estimate = estimates[name]
        loss = terms[0] - pointwise
        rows[name] = {"rank": rank, "elpd": estimate.elpd, "se": estimate.se, "p": estimate.p}
        rows[name] |= {
            "elpd_diff": float(loss.sum()),
            "dse": _compute_sum_standard_error(loss),
            "weight": float(weight),
        }
    problems = [f"{name}: {estimates[name].problem}" for name in ranked if estimates[name].problem]
    for name in (name for name in ranked if not np.array_equal(estimates[name].data, best.data)):
        problems.append(f"`{name}` and `{ranked[0]}` observe different values, so their densities are not comparable")
        warnings.warn(problems[-1], InferenceWarning, stacklevel=2)
    return ResultTable(rows, {"rank": "d", "weight": ".2f"}, ".1f", problems)


def _align_pointwise(reference: Elpd, other: Elpd) -> NumpyArray:
    """Return `other.pointwise`, in the order of `reference.labels` if both have the same labels."""
    indices = {name: index for index, name in enumerate(other.labels)}
    return (
        other.pointwise[[indices[name] for name in reference.labels]]
        if indices.keys() == set(reference.labels)
        else other.pointwise
    )


def _compute_stacking_weights(terms: NumpyArray) -> NumpyArray:
    """Compute the stacking weights (Yao et al. 2018) from the (model, element) array `terms`, by EM."""
    densities = np.exp(terms - terms.max(axis=0))
    weights = np.full(len(terms), 1 / len(terms))
    for _ in range(_MAX_STACKING_ITERATION_COUNT):
        weights = weights * (gains := densities @ (1 / (weights @ densities)) / terms.shape[1])
        if gains.max() < 1 + 1e-7:
            break
    return weights
