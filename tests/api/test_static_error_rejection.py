"""`infer` rejects, before it samples, exactly the models that lint proves to be erroneous."""

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample
from sitegraph.analyzer.defects import check_defects
from sitegraph.analyzer.walker import walk_program


@model
def improper(y):
    sample("unused", dist.Flat())
    observe("y", dist.Normal(sample("mean", dist.Normal(0, 1)), 1), y)


@model
def negated_scale(y):
    observe("y", dist.Normal(0, -sample("spread", dist.HalfNormal(1))), y)


@pytest.mark.parametrize("method", ["auto", "mh"])
@pytest.mark.parametrize(("invalid_model", "phrase"), [(improper, "`unused` has a flat"), (negated_scale, "at most 0")])
def test_infer_raises_proved_error_with_line(invalid_model, phrase, method):
    with pytest.raises(sg.Error, match=rf"test_static_error_rejection.py:\d+: .*{phrase}"):
        sg.infer(invalid_model(1.0), method)


@model
def conditionally_valid(y, scale, group):
    """Each statement would be an error if every run reached it."""
    mean = sample("mean", dist.Flat(), shape=2)
    observe("unscored_where_missing", dist.Normal(mean[0], scale), y)
    for i in range(len(y)):
        if group[i] < 2:
            observe(("guarded", i), dist.Normal(mean[group[i]], 1), 0.0)
        if group[i] == 1:
            factor("once", -1.0)
    if sample("ruled_out", dist.Bernoulli(0.5)):
        observe("count", dist.Poisson(-1), 1)
    else:
        observe("count", dist.Poisson(1), 1)
    observe("no_rows", dist.Uniform(0, len(y[:0])), y[:0])
    sample("no_entries", dist.Flat(), shape=0)
    for i in range(len(y)):
        observe(("mixed", i if group[i] else "first"), dist.Normal(0, 1), 0.0)
    if len(y) > 5:
        sample("unreachable", dist.Flat())


def test_defect_check_accepts_conditionally_reached_errors():
    program = conditionally_valid(np.array([1.0, np.nan, 0.5]), np.array([1.0, -1.0, 1.0]), np.array([0, 1, 2]))
    assert np.isfinite(sg.log_density(program, {"mean": np.zeros(2), "ruled_out": 0, "no_entries": []}))
    walk = walk_program(program)
    assert not walk.unknown
    check_defects(walk)
