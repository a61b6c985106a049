"""The log evidence log p(data). If any latent was sampled, it is estimated by bridge sampling."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ...analyzer.model_ir import SiteNode
from ...runtime.array_types import NumpyArray
from ...runtime.distributions import Distribution
from ...runtime.errors import Error
from ...runtime.operations import logsumexp
from ..density.target import Target
from ..parallel.thread_pool import ThreadPool
from ..statistics.diagnostics import MIN_DRAW_COUNT, compute_mcse
from .student_t_mixture import fit_student_t_mixture

_MIN_PROPOSAL_COUNT = 4000
_ERROR_PREFIX = "there is no log evidence: "
_MAX_STANDARD_ERROR = 0.5
"""Above this standard error the two samples barely overlap, and the error estimate itself is unreliable."""


EvidenceEstimate = tuple[float, float]
"""The log evidence, and its standard error."""


class Evidence:
    def __init__(self, source: EvidenceEstimate | Callable[[], EvidenceEstimate] | str) -> None:
        """`source` is the estimate, a function that computes it on first use, or the reason why there is none."""
        self._source = source

    @property
    def estimate(self) -> EvidenceEstimate:
        if callable(self._source):
            try:
                self._source = self._source()
            except Error as error:
                self._source = str(error).removeprefix(_ERROR_PREFIX)
        if isinstance(self._source, str):
            raise Error(_ERROR_PREFIX + self._source)
        return self._source

    def get_estimate_or_reason(self) -> EvidenceEstimate | str:
        """The estimate, or the reason why there is none."""
        try:
            return self.estimate
        except Error as error:
            return str(error).removeprefix(_ERROR_PREFIX)

    def __getstate__(self) -> dict[str, object]:
        """Omit an unevaluated `source`, which references the density."""
        return {"_source": "it was not computed before pickling"} if callable(self._source) else vars(self)


NO_DENSITY_EVIDENCE = Evidence("it needs a compiled density, and this model ran by Metropolis-Hastings over traces")


def find_evidence_obstacle(sites: Iterable[SiteNode]) -> str | None:
    for site in sites:
        if site.kind == "latent" and isinstance(site.dist, Distribution) and not site.dist.is_normalized:
            return f"the prior of `{site.name}` (line {site.line}) is improper or not normalised"
    return None


def pool_evidence_estimates(log_estimates: Sequence[float]) -> EvidenceEstimate:
    """Average independent unbiased estimates of the evidence. With one estimate, the standard error is NaN."""
    log_values = np.array(log_estimates)
    log_mean = float(logsumexp(log_values)) - math.log(len(log_values))
    return log_mean, float(np.exp(log_values - log_mean).std(ddof=1)) / math.sqrt(len(log_values)) if len(
        log_values
    ) > 1 else math.nan


def build_evidence(
    target: Target, points: NumpyArray, seed: int, sampler_estimate: EvidenceEstimate | None = None
) -> Evidence:
    """`points` are the sampler's draws, as (chain, draw, dimension). `sampler_estimate` is the sampler's estimate, if
    any.
    """
    density = target.density
    if reason := find_evidence_obstacle(density.recorded_sites):
        return Evidence(reason)
    if density.discrete_updates:
        return Evidence(f"`{density.variables[-1].site.name}` is discrete and was sampled, not summed out")
    if sampler_estimate or not density.size:
        return Evidence(sampler_estimate or (float(target.compute_log_densities(points[0, :1], ThreadPool())[0]), 0.0))
    if points.shape[1] < 2 * MIN_DRAW_COUNT or points.shape[0] * points.shape[1] < 100:
        return Evidence("there are too few draws to estimate it")
    return Evidence(partial(_run_bridge_sampling, target, points, seed))


def _run_bridge_sampling(target: Target, points: NumpyArray, seed: int) -> EvidenceEstimate:
    """The optimal bridge of Meng and Wong (1996), with the error of Frühwirth-Schnatter (2004).

    The first half of each chain fits the proposal, and the second is compared with it.
    """
    training_chains, held_out_chains = np.array_split(points, 2, axis=1)
    with ThreadPool(None) as workers:
        proposal = fit_student_t_mixture(np.concatenate(training_chains))
        posterior_points = np.concatenate(held_out_chains)
        proposal_points = proposal.draw_points(
            np.random.default_rng([seed, 1, 1]), max(2 * len(posterior_points), _MIN_PROPOSAL_COUNT)
        )
        posterior_log_ratios, proposal_log_ratios = (
            target.compute_log_densities(x, workers) - proposal.log_density(x)
            for x in (posterior_points, proposal_points)
        )
        posterior_fraction = len(posterior_points) / (len(posterior_points) + len(proposal_points))
        log_evidence = float(np.median(posterior_log_ratios))
        for _ in range(200):
            posterior_log_mixture, proposal_log_mixture = (
                np.logaddexp(math.log(posterior_fraction) + x - log_evidence, math.log1p(-posterior_fraction))
                for x in (posterior_log_ratios, proposal_log_ratios)
            )
            numerators = proposal_log_ratios - log_evidence - proposal_log_mixture
            denominators = -posterior_log_mixture
            step = float(logsumexp(numerators) - logsumexp(denominators)) + math.log(
                len(posterior_points) / len(proposal_points)
            )
            log_evidence += step
            if not abs(step) > 1e-8:
                break
        numerators = np.exp(numerators - numerators.max())
        denominators = np.exp(denominators - denominators.max())
        chain_error = float(np.nan_to_num(compute_mcse(denominators.reshape(1, *held_out_chains.shape[:2]))[0]))
        error = math.hypot(
            numerators.std() / numerators.mean() / math.sqrt(len(numerators)), chain_error / denominators.mean()
        )
    if not error < _MAX_STANDARD_ERROR:
        raise Error(f"{_ERROR_PREFIX}too few draws for bridge sampling in {target.size} dimensions; increase `draws`")
    return log_evidence, error
