"""Models fitted by SVI and importance sampling, for which label switching and branches are not flagged."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Importance


def mixture(data):
    locs = pyro.sample("locs", dist.Normal(torch.zeros(2), 10.0).to_event(1))
    if locs[0] > 20:
        data = data / 2
    with pyro.plate("data", len(data)):
        pyro.sample("obs", dist.Normal(locs[pyro.sample("z", dist.Categorical(torch.ones(2)))], 1.0), obs=data)


def simple(data):
    locs = pyro.sample("locs", dist.Normal(torch.zeros(2), 10.0).to_event(1))
    pyro.sample("obs", dist.Normal(locs[pyro.sample("z", dist.Categorical(torch.ones(2)))], 1.0), obs=data)


def fit(guide, optimiser, loss):
    return SVI(simple, guide, optimiser, loss), Importance(mixture)
