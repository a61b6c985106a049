"""Saving and loading posteriors."""

from pathlib import Path

import numpy as np
import pytest
import xarray

import sitegraph as sg
from sitegraph import deterministic, dist, model, sample

from .test_arviz_export import TOWNS, build_program
from .test_query import build_weighted_posterior

SAVED_DIRECTORY = Path(__file__).with_name("saved")


@pytest.fixture(scope="module")
def post():
    return sg.infer(
        build_program(), "nuts", seed=1, target_accept=0.95, coords={"town": TOWNS, "side": ["left", "right"]}
    )


@model
def irregular_sites():
    if sample("chain", dist.Bernoulli(0.5)):
        sample("a/b", dist.Poisson(3), shape=2)
    for key in ("north", -1):
        sample(("keyed", key), dist.Normal(0, 1))
    for j in (0, 2):
        sample(("holes", j), dist.Normal(0, 1))
    deterministic("word", "yes")
    deterministic("flag", True)


def assert_posteriors_equal(loaded, post):
    assert loaded.keys() == post.keys() and loaded.problems == post.problems and loaded.divergences == post.divergences
    assert repr(loaded.plan) == repr(post.plan) == sg.explain(loaded.plan)
    np.testing.assert_array_equal(loaded.log_weights, post.log_weights)
    for name in post:
        for actual, expected in zip(loaded.blocks[name], post.blocks[name], strict=True):
            assert actual.get_addresses() == expected.get_addresses() and actual.values.dtype == expected.values.dtype
            assert actual.values.tolist() == expected.values.tolist()


@pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")
@pytest.mark.parametrize(
    "build_posterior",
    [lambda: sg.infer(irregular_sites(), "mh", seed=1, draws=20, warmup=20), lambda: build_weighted_posterior(200)],
)
def test_save_preserves_masks_weights_and_irregular_addresses(build_posterior, tmp_path):
    (post := build_posterior()).save(tmp_path / "post.nc")
    assert_posteriors_equal(sg.load(tmp_path / "post.nc"), post)


def test_saved_posterior_loads_in_sitegraph_and_xarray(post, tmp_path):
    post.save(path := tmp_path / "post.nc")
    assert_posteriors_equal(loaded := sg.load(path), post)
    assert loaded.log_evidence == post.log_evidence and str(loaded.summary()) == str(post.summary())
    assert loaded.plan.treatment("z") == "collapsed"
    with xarray.open_datatree(path, engine="h5netcdf") as tree:
        assert tree["posterior"].to_dataset().equals(post.to_arviz()["posterior"].to_dataset())
    loaded.save(path)
    assert sg.load(path).to_arviz().children.keys() == post.to_arviz().children.keys()
    with pytest.raises(sg.Error, match="program="):
        loaded.predictive(5)
    np.testing.assert_array_equal(sg.load(path, program=build_program()).predictive(60)["y"], post.predictive(60)["y"])
    with pytest.raises(sg.Error, match="do not fit"):
        sg.load(path, program=irregular_sites())


def test_failed_save_preserves_existing_file(post, tmp_path, monkeypatch):
    def fail_with_full_disk(self, file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (path := tmp_path / "post.nc").write_text("old")
    monkeypatch.setattr(xarray.DataTree, "to_netcdf", fail_with_full_disk)
    with pytest.raises(sg.Error, match="No space"):
        post.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: path.write_bytes((SAVED_DIRECTORY / "version_1.nc").read_bytes()[:9000]), "truncated"),
        (lambda path: path.write_text("x,y"), "not a saved posterior"),
        (
            lambda path: xarray.Dataset({"x": 1}).to_netcdf(path, engine="h5netcdf"),
            "not a posterior that sitegraph saved",
        ),
        (lambda path: xarray.Dataset(attrs={"sitegraph_format": 99}).to_netcdf(path, engine="h5netcdf"), "version 99"),
        (lambda path: None, "cannot read"),
    ],
)
def test_load_rejects_invalid_file(write_file, message, tmp_path):
    write_file(tmp_path / "bad.nc")
    with pytest.raises(sg.Error, match=message):
        sg.load(tmp_path / "bad.nc")


def test_load_reads_format_version_2():
    """It holds 2 particles that took 2 steps, each of which added its number to the state and to the world."""
    post = sg.load(SAVED_DIRECTORY / "version_2.nc")
    assert sg.trajectory(post.particles[1]) == {"states": [(0,), (0, 1)], "reward": 2.0} and post.log_evidence == 2
    assert post.world_descriptors == [{"log": [0, 1]}] * 2 and post.history.address[1] == ("steer/weight", 1)
    assert post.history.log_mean_weight.tolist() == [0, 2] and post.history.ancestors.tolist() == [[0, 1]] * 2


def test_load_reads_format_version_1():
    """It holds 2 chains of 3 draws, with the values 0, 1, 2 and so on."""
    post = sg.load(SAVED_DIRECTORY / "version_1.nc")
    assert post.chains("x").tolist() == [[[0, 1], [2, 3], [4, 5]], [[6, 7], [8, 9], [10, 11]]]
    assert post["k", "north"].tolist() == [None, 1, 2, 3, 4, 5] and post["x", "right"][0] == 1
    with pytest.warns(sg.InferenceWarning, match="a doubt"):
        assert (post.log_evidence, post.log_evidence_error, post.divergences) == (-1.5, 0.25, 1)
    assert post.plan.treatment("x") == "collapsed" and post.problems == ("a doubt",)
