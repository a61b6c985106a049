"""Detects from a model's source file which inference algorithms are applied to it."""

import re

from ....analyzer.model_ir import ModelIR

_GRADIENT_SAMPLER_PATTERN = r"\b(NUTS|HMC\w*|MCMC)\("


def _has_source_match(walk: ModelIR, pattern: str) -> bool:
    return any(re.search(pattern, line.partition("#")[0]) for line in walk.sources.get(walk.location.file, ()))


def is_reparameterised(walk: ModelIR) -> bool:
    return _has_source_match(walk, r"Reparam\(")


def is_variational_only(walk: ModelIR) -> bool:
    """Return whether the file uses variational inference, which converges to a single mode, and no MCMC."""
    return _has_source_match(walk, r"(\bSVI|ELBO)\(") and not _has_source_match(walk, _GRADIENT_SAMPLER_PATTERN)


def is_gradient_free(walk: ModelIR) -> bool:
    return _has_source_match(walk, r"\b(Importance|SMCFilter)\(") and not _has_source_match(
        walk, _GRADIENT_SAMPLER_PATTERN
    )
