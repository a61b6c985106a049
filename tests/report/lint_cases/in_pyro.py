"""Lint cases for Pyro."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.nn import PyroModule


def sequential_plate(data):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    for i in pyro.plate("rows", len(data)):
        pyro.sample("obs", dist.Normal(mu, 1.0), obs=data[i])  # expect: duplicate-address
        pyro.sample("obs_%d" % i, dist.Normal(mu + pyro.param("shift", torch.zeros(())), 1.0), obs=data[i])


def parameters():
    pyro.sample("a", dist.Normal(torch.tensor(0.0), torch.tensor(-1.0)))  # expect: invalid-parameter
    pyro.sample("b", dist.Categorical(torch.ones(3)))
    pyro.sample("c", dist.Normal(0.0, std=1.0))  # expect: bad-distribution-call
    pyro.sample("d", dist.Beta(torch.zeros(2), 1.0))  # expect: invalid-parameter


class Regression(PyroModule):
    def forward(self, x, y=None):
        raw = pyro.sample("raw", dist.Normal(0.0, 1.0))
        self.kept = pyro.sample("kept", dist.Normal(0.0, 1.0))
        bias = pyro.sample("bias", dist.Normal(0.0, 1.0))  # expect: unused-latent
        start = pyro.param("start", torch.randn(3))
        with pyro.plate("rows", len(x)):
            pyro.sample("a", dist.Normal(start, raw), obs=y)  # expect: parameter-may-leave-domain
            pyro.sample("b", dist.Normal(x, F.softplus(raw) + raw.exp() + raw.abs() + raw.clamp(min=0.1)), obs=y)
            pyro.sample("c", dist.Bernoulli((raw * x).sigmoid()), obs=y)
            pyro.sample("d", dist.Normal(x + torch.randn_like(x), 1.0), obs=y)  # expect: untracked-randomness
        if raw.item() > 0:  # expect: branch-on-latent
            pyro.sample("f", dist.Normal(raw, 1.0), obs=y)
        if raw.dim() == 0 and raw.size() == ():
            pyro.sample("e", dist.Beta(1.0, 1.0), obs=torch.tensor(1.5))  # expect: observed-outside-support


def minibatch(data):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    rows = torch.randperm(len(data))[:10]
    with pyro.plate("rows", len(data), subsample=rows):
        pyro.sample("obs", dist.Normal(mu, 1.0), obs=data[rows])


def plates():
    with pyro.plate("rows", 4):
        pyro.sample("a", dist.Normal(torch.zeros(3), 1.0))  # expect: shape-mismatch
        pyro.sample("b", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    with pyro.plate("some", 100, subsample_size=5):
        pyro.sample("c", dist.Normal(torch.zeros(5), 1.0))


def mixture(data):
    weights = pyro.sample("weights", dist.Dirichlet(0.5 * torch.ones(2)))
    with pyro.plate("components", 2):
        locs = pyro.sample("locs", dist.Normal(0.0, 10.0))  # expect: label-switching
    with pyro.plate("data", len(data)):
        assignment = pyro.sample("assignment", dist.Categorical(weights))
        pyro.sample("obs", dist.Normal(locs[assignment], 1.0), obs=data)


class Amortised:
    def model(self, x, hint):
        pyro.sample("x", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=x)

    def guide(self, x, hint):
        pyro.sample("z", dist.Normal(hint, 1.0))
