"""Reads the states and rewards of a steered process back, as training data."""

from typing import Any

import numpy as np

from ...runtime.errors import Error
from ...runtime.steering import REWARD_SITE_NAME, STATE_SITE_NAME
from .particles import Particle
from .posterior import Posterior


class Trajectory(dict[str, Any]):
    """A dict whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this trajectory has {', '.join(self)}, and no `{name}`")
        return self[name]


def trajectory(particle: Particle) -> Trajectory:
    """`states` has the state after each step. `reward` is None if the particle got weight zero before its end."""
    if not isinstance(particle, Particle):
        raise Error(f"trajectory needs one of `post.particles`, not a {type(particle).__name__}")
    states = particle.get_site_values(STATE_SITE_NAME)
    reward = particle.get_site_values(REWARD_SITE_NAME).get(REWARD_SITE_NAME)
    if not particle.has_site(STATE_SITE_NAME):
        raise Error("there are no trajectories, since the posterior is not that of a program made by `steer`")
    ordered_states = [states[STATE_SITE_NAME, step] for step in range(len(states))]
    return Trajectory(states=list(map(_to_builtin, ordered_states)), reward=_to_builtin(reward))


def _to_builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else np.asarray(value) if np.ma.isMA(value) else value


def trajectories(post: Posterior) -> list[Trajectory]:
    """One for each particle, in order, with its `weight` (they sum to one) and its `log_weight`."""
    pairs = zip(_validate_posterior(post, "trajectories").particles, post.weights.tolist(), strict=True)
    return [
        Trajectory(trajectory(particle), weight=weight, log_weight=particle.log_weight) for particle, weight in pairs
    ]


def draws(post: Posterior, n: int, *, seed: int | None = None) -> list[Trajectory]:
    """`n` trajectories drawn by weight, so that they are unweighted. Each has the `index` of its particle."""
    return [
        Trajectory(trajectory(particle), index=particle.index)
        for particle in _validate_posterior(post, "draws").resample(n, seed=seed)
    ]


def _validate_posterior(post: object, caller: str) -> Posterior:
    if not isinstance(post, Posterior):
        raise Error(f"{caller} needs the posterior that `infer` returns, not a {type(post).__name__}")
    return post
