"""The budget of retries, and the evidence that one attempt passes to the next."""

from dataclasses import replace

import numpy as np
import pytest

from sitegraph import dist, model, observe, sample
from sitegraph.inference import fallback_policy
from sitegraph.inference.base.events import Event
from sitegraph.inference.base.messages import Code
from sitegraph.inference.execution.attempt import Retry
from sitegraph.inference.execution.failure_evidence import FailureEvidence, PointSet
from sitegraph.inference.methods import independence, nuts

from .accuracy import get_event_codes, get_problem_codes, infer_capturing_warnings


@model
def square_root(prior_mean):
    observe("y", dist.Normal(sample("root", dist.Normal(prior_mean, 3)) ** 2, 0.3), 4.0)


@pytest.mark.parametrize(("retry_seconds", "expected_count"), [(1.0, 3), (25.0, 2), (61.0, 0)])
def test_retries_share_one_budget(monkeypatch, retry_seconds, expected_count):
    assert fallback_policy.RETRY_BUDGET_SECONDS == 60
    attempts = []

    def run_failing(context, attempt):
        attempts.append(attempt)
        report = nuts.run_nuts(context, replace(attempt, state=None))
        problem = Event(Code.LOW_BULK_ESS, limit=400, components="`root`")
        return replace(report, problems=[problem], plan_retry=lambda _: Retry("more draws", 1, retry_seconds))

    monkeypatch.setattr(nuts, "METHOD", replace(nuts.METHOD, run=run_failing))
    post, warned = infer_capturing_warnings(square_root(40.0), seed=1, warmup=100, draws=50)
    assert warned and len(attempts) == 1 + expected_count
    assert (Code.RETRY in get_event_codes(post)) == bool(expected_count)


@pytest.mark.parametrize(("chain_location", "stands"), [(5.0, True), (0.0, False), (-9.0, False)])
def test_failure_stands_unless_later_draws_cover_earlier_chain(monkeypatch, chain_location, stands):
    """NUTS is made to return draws of one mode only. An earlier chain was at the other, at this one, or at neither."""

    @model
    def two_modes():
        sample("x", dist.MixtureSameFamily(dist.Categorical([0.5, 0.5]), dist.Normal(np.array([0.0, 5.0]), 0.1)))

    def run_disagreeing(context, attempt):
        chain = PointSet(attempt.plan.density, np.random.default_rng(0).normal(chain_location, 0.1, (40, 1)))
        problem = Event(Code.HIGH_R_HAT, limit=1.02, components="`x`")
        return independence.Report([problem], evidence=FailureEvidence(chains=(chain,)))

    monkeypatch.setattr(independence, "METHOD", replace(independence.METHOD, run=run_disagreeing))
    monkeypatch.setattr(nuts, "_select_chain_starts", lambda sampling, *_: np.zeros((4, 1)))
    monkeypatch.setattr(nuts, "_check_mode_coverage", lambda *_: None)
    monkeypatch.setattr("sitegraph.inference.samplers.coverage.CoverageTester.test_region", lambda *_: None)
    monkeypatch.setitem(fallback_policy._RULES, "nuts", ())
    post, _ = infer_capturing_warnings(two_modes(), seed=1, collapse=False)
    assert post.plan.method == "nuts" and (post["x"] < 2).all()
    assert (Code.MISSED_CHAIN in get_problem_codes(post)) == stands
