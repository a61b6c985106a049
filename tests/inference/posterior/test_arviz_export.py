"""The export to ArviZ: its data tree, axis labels and plots."""

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import deterministic, dist, model, observe, sample

TOWNS = ["Ayr", "Bath", "Cork"]


@model
def towns(town, y):
    spread = sample("spread", dist.HalfNormal(1))
    effect = deterministic("effect", spread * sample("z", dist.Normal(0, 1), shape=3))
    sample("same_length", dist.Normal(0, 1), shape=3)
    sample("named", dist.Normal(0, 1), shape=2, dims="side")
    for j in range(3):
        sample(("looped", j), dist.Normal(0, 1), dims="town")
    observe("y", dist.Normal(effect[town], 1), y, dims="row")


def build_program():
    return towns(np.array([0, 2, 1, 2]), np.array([0.5, np.nan, -1.0, 2.0]))


@pytest.fixture(scope="module")
def post():
    return sg.infer(
        build_program(), "nuts", seed=1, target_accept=0.95, coords={"town": TOWNS, "side": ["left", "right"]}
    )


def test_labels_come_only_from_dims_and_index_inputs(post):
    assert {"z[Bath]", "effect[Cork]", "looped[Ayr]", "named[right]", "same_length[2]"} <= post.summary().keys()
    np.testing.assert_array_equal(post["effect", "Bath"], post["effect"][:, 1])


def test_to_arviz_has_dimensions_data_and_statistics(post):
    tree = post.to_arviz()
    np.testing.assert_array_equal(tree["posterior"]["effect"].sel(town="Cork"), post.chains("effect")[..., 2])
    np.testing.assert_array_equal(tree["observed_data"]["y"], [0.5, np.nan, -1, 2])
    assert tree["observed_data"]["y"].dims == ("row",) and list(tree["log_likelihood"]["y_entry"]) == [0, 2, 3]
    assert tree["sample_stats"]["diverging"].shape == (4, 1000)


def test_coords_errors_name_the_dimension():
    with pytest.raises(sg.Error, match="`side` has 1 labels"):
        sg.infer(build_program(), seed=1, coords={"side": ["left"]})
    with pytest.raises(sg.Error, match="`twon`"):
        sg.infer(build_program(), seed=1, coords={"twon": TOWNS})


def test_numeric_label_is_distinct_from_index():
    post = sg.infer(towns([0, 2, 1, 2], np.ones(4)), seed=1, coords={"town": [1, 2, 3]})
    assert post.summary()["z[town=2]"] == post.summary()["z", 1]
    assert post.summary()["z", 1]["mean"] == pytest.approx(post["z", 1].mean())


@pytest.mark.parametrize("kind", ["trace", "intervals", "predictive"])
def test_plot_draws_figure(post, kind):
    import matplotlib

    matplotlib.use("agg")
    figure = post.thinned(10).plot(kind, None if kind == "predictive" else "effect").viz["figure"].item()
    assert any(axes.lines or axes.collections for axes in figure.axes)
