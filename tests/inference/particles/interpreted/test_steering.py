"""Steering, worlds, and steps of varying duration."""

import pickle
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import dist, model, observe, sample

from . import reference_values
from .reference_values import FORWARD_METHODS, Y, assert_unbiased, infer_repeatedly

pytestmark = pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")


def build_tilted_walk(steps=4, value=lambda x: 0.8 * x, calls=None):
    """Return a program with log evidence `steps` / 8, whose final state has the mean `steps` / 2."""
    rng = np.random.default_rng(0)
    calls = [] if calls is None else calls

    def step(x):
        calls.append(x)
        return x + rng.normal()

    return sg.steer(0.0, step, value=value, reward=lambda x: 0.5 * x, max_steps=steps)


@pytest.mark.parametrize("method", FORWARD_METHODS)
@pytest.mark.parametrize("value", [None, lambda x: 0.8 * x], ids=["untwisted", "twisted"])
def test_steering_target_does_not_depend_on_value_function(method, value):
    assert_unbiased(infer_repeatedly(build_tilted_walk(value=value), method, particles=24, workers=1), 0.5, None, 2.0)


def test_steering_runs_each_step_once():
    post = sg.infer(build_tilted_walk(calls=(calls := [])), particles=30, threshold=1, seed=1)
    assert post.plan.method == "smc" and len(post.history) == 4
    for particle, trajectory in zip(post.particles, sg.trajectories(post), strict=True):
        assert trajectory.states[-1] == particle.value == particle.trace["steer/state", 3].value
        assert trajectory["reward"] == particle.trace["steer/reward"].value == 0.5 * particle.value
        assert trajectory.log_weight == particle.log_weight and trajectory.states == sg.trajectory(particle).states
    post.summary(), post.query(), post.query(abs), post.to_arviz()
    with pytest.raises(sg.Error, match="cannot be replayed"):
        post.predictive(2)
    assert len(calls) == 120


def test_trajectory_draws_follow_weights():
    post = sg.infer(build_tilted_walk(), particles=50, seed=1)
    trajectories = sg.draws(post, 500, seed=1)
    assert (
        np.abs(np.bincount([trajectory.index for trajectory in trajectories], minlength=50) - 500 * post.weights).max()
        < 1
    )
    assert (
        trajectories[0].states == sg.trajectories(post)[trajectories[0].index].states
        and "weight" not in trajectories[0]
    )
    with pytest.raises(sg.Error, match="no trajectories"):
        sg.draws(sg.infer(reference_values.chain(Y), "smc", particles=5), 1)


@dataclass
class Text:
    words: list = field(default_factory=list)


def append_word(text):
    text.words.append("ab"[sample(dist.Bernoulli(0.5))])
    observe(dist.Bernoulli(0.9), 1)
    return text


def test_steering_supports_object_states_and_sites_in_steps(tmp_path):
    start = Text()
    program = sg.steer(
        start, append_word, lambda t: t.words[-1] == "b", lambda t: len(t.words), lambda t: len(t.words), 3
    )
    posts = infer_repeatedly(program, "smc", threshold=1)
    masses = np.array([0.5, 0.25, 0.25]) * (0.9 * np.e) ** np.arange(1, 4)
    assert_unbiased(posts, np.log(masses.sum()), lambda text: len(text.words), masses @ [1, 2, 3] / masses.sum())
    posts[0].save(tmp_path / "post.nc")
    for post in (posts[0], sg.load(tmp_path / "post.nc"), pickle.loads(pickle.dumps(posts[0]))):
        for trajectory, particle in zip(sg.trajectories(post), posts[0].particles, strict=True):
            words = particle.value.words
            assert [state.words for state in trajectory.states] == [words[: n + 1] for n in range(len(words))]
    assert not start.words


def test_generator_in_state_is_reseeded_per_copy():
    program = sg.steer((0.0, np.random.default_rng(0)), lambda s: (s[0] + s[1].normal(), s[1]), max_steps=2)
    assert len({particle.value[0] for particle in sg.infer(program, particles=20).particles}) == 20


def test_steering_inside_model_is_unbiased():
    rng = np.random.default_rng(0)
    calls = []

    @model
    def drifting():
        drift = sample("drift", dist.Normal(0, 1))
        end = sg.steer(0.0, lambda x: calls.append(x) or x + drift + rng.normal(), value=lambda x: x / 2, max_steps=2)
        observe("y", dist.Normal(end, 1), 2.0)

    assert_unbiased(
        infer_repeatedly(drifting(), "auto", threshold=1), -0.5 * np.log(2 * np.pi * 7) - 2 / 7, "drift", 4 / 7
    )
    assert len(calls) == 30 * 16 * 2


@pytest.mark.parametrize("method", ["mh", "nuts", "tempered", "pmmh", "pgibbs", "smc2", "exact"])
def test_replaying_method_rejects_side_effects_and_suggests_smc(method):
    with pytest.raises(sg.Error, match=r"cannot be replayed; use 'smc'"):
        sg.infer(build_tilted_walk(), method)
    with pytest.raises(sg.Error, match=r"effects happen once; use 'smc'"):
        sg.infer(reference_values.chain(Y), method, world={})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 3}, "`step` of steer must be a function"),
        ({"max_steps": 0}, "max_steps"),
        ({"reward": lambda x: None}, "`reward` of steer must return a scalar"),
        ({"step": lambda x: 1 / x}, r"test_steering.py:\d+: .*ZeroDivisionError"),
        ({"step": lambda x: threading.Lock()}, "cannot be copied"),
        ({"step": lambda x: sample("x", dist.Normal(0, 1))}, "more than one step"),
        ({"step": lambda x: sg.world()}, "there is no world"),
        ({"step": lambda x: x + 1, "value": lambda x: np.log(2.0 - x)}, r"weight zero at `steer/weight\[1\]`"),
    ],
)
def test_steering_errors_name_their_cause(options, message):
    with pytest.raises(sg.Error, match=message):
        sg.infer(sg.steer(**{"init": 0, "step": abs, "max_steps": 3, **options}), particles=4)


class Room:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.path = [0.0]

    def move(self):
        self.path.append(0.8 * self.path[-1] + self.rng.normal())
        return self.path[-1]


@model
def in_a_room(y):
    room = sg.world()
    for t in range(len(y)):
        observe(("y", t), dist.Normal(sg.deterministic(("x", t), room.move()), 1), y[t])


def take_room_step(t):
    observe(("y", t), dist.Normal(sg.deterministic(("x", t), sg.world().move()), 1), Y[t])
    return t + 1


@pytest.mark.parametrize("method", FORWARD_METHODS)
@pytest.mark.parametrize(
    "program", [in_a_room(Y[:3]), sg.steer(0, take_room_step, max_steps=3)], ids=["model", "steer"]
)
def test_world_is_copied_per_particle(method, program):
    room = Room()
    (log_evidence, _, states) = reference_values.solve_chain(Y[:3])
    posts = infer_repeatedly(program, method, 15, world=room, workers=1)
    assert_unbiased(posts, log_evidence, "x", states)
    assert [descriptor.path[1:] for descriptor in posts[0].world_descriptors] == posts[0].query("x").samples.tolist()
    assert room.path == [0.0] and room.rng.random() == Room().rng.random()


def test_world_descriptors_survive_saving_and_pickling(tmp_path):
    class Described(Room):
        def descriptor(self):
            return {"moves": len(self.path) - 1, "last": np.array(self.path[-1:])}

    post = sg.infer(in_a_room(Y), world=Described(), particles=6, chains=2, seed=1)
    post.save(tmp_path / "post.nc")
    assert len(post.world_descriptors) == 12 and post.world_descriptors[0]["moves"] == 5
    assert sg.load(tmp_path / "post.nc").world_descriptors == post.world_descriptors
    assert pickle.loads(pickle.dumps(post)).world_descriptors == post.world_descriptors
    with pytest.warns(UserWarning, match="only the repr .* Generator"):
        sg.infer(in_a_room(Y), world=Room(), particles=2).save(tmp_path / "post.nc")
    assert len(sg.load(tmp_path / "post.nc").world_descriptors[0].path) == 6


@pytest.mark.parametrize("method", ["batched-smc", "cascade"])
@pytest.mark.parametrize("slow", [0, 1])
def test_asynchronous_smc_is_unbiased_when_duration_depends_on_outcome(method, slow):
    rng = np.random.default_rng(0)

    def step(heads):
        flip = int(rng.random() < 0.5)
        time.sleep(0.002 * (flip == slow))
        return heads + flip

    program = sg.steer(0, step, value=float, reward=float, max_steps=3)
    assert_unbiased(
        infer_repeatedly(program, method, 40, particles=12), 3 * np.log((1 + np.e) / 2), None, 3 * np.e / (1 + np.e)
    )


@pytest.mark.parametrize("method", ["batched-smc", "cascade"])
def test_asynchronous_smc_does_not_wait_for_slowest_particle(method):
    first, has_ended = threading.Lock(), threading.Event()

    def step(t):
        if first.acquire(blocking=False):
            assert has_ended.wait(20)
        return t + 1

    post = sg.infer(sg.steer(0, step, reward=lambda t: has_ended.set() or 0.0, max_steps=5), method, particles=16)
    assert post.log_evidence == pytest.approx(0, abs=0.5)


def test_process_pool_preserves_draws_and_reseeds_generators():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for program, options in ((reference_values.chain(Y[:3], True), {}), (in_a_room(Y[:3]), {"world": Room()})):
            local, remote = (
                sg.infer(program, "smc", particles=12, seed=1, executor=executor, **options)
                for executor in (None, pool)
            )
            assert local["x"].tolist() == remote["x"].tolist()
        # The step's generator arrives in the same state with every task.
        assert (
            sg.infer(build_tilted_walk(1), "importance", particles=12, executor=pool).distinct_count("steer/state")
            == 12
        )
        assert sg.infer(build_tilted_walk(1), particles=6, chains=2, executor=pool).distinct_count("steer/state") == 12
        first, second = sg.infer_many([build_tilted_walk(1)] * 2, particles=3, executor=pool)
        assert first.particles[0].value != second.particles[0].value
