"""The log evidence by bridge sampling."""

import pickle

import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample

from .accuracy import MAX_STANDARD_ERROR_COUNT, infer_without_fallback


@model
def rates(y):
    observe("y", dist.Poisson(sample("rate", dist.Gamma(2, 1), shape=len(y))), y)


@pytest.mark.parametrize("size", [1, 8, 80])
def test_bridge_sampling_gives_the_evidence_within_its_error(size):
    y = np.arange(size) % 7
    post = infer_without_fallback(rates(y), collapse=False)
    assert 0 < post.log_evidence_error < 0.1
    assert (
        abs(post.log_evidence - stats.nbinom(2, 0.5).logpmf(y).sum())
        < MAX_STANDARD_ERROR_COUNT * post.log_evidence_error
    )
    assert pickle.loads(pickle.dumps(post)).log_evidence == post.log_evidence


def test_improper_prior_has_no_evidence():
    @model
    def flat():
        observe("y", dist.Normal(sample("x", dist.Flat()), 1), 0.0)

    with pytest.raises(sg.Error, match=r"`x` .* improper"):
        _ = sg.infer(flat(), seed=1).log_evidence
