"""Lint cases for PyMC."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

d = pd.read_csv("data.csv")

with pm.Model() as names:
    mu = pm.Normal("mu", 0, 1)
    for column in ["a", "b"]:
        pm.Normal("y", mu, 1, observed=d[column])  # expect: duplicate-address
        pm.Normal(f"y_{column}", mu, 1, observed=d[column])

with names:
    pm.Deterministic("mu", 2 * mu)  # expect: duplicate-address

for width in (1, 10):
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, width), 1, observed=d.y)

with pm.Model():
    pm.Normal("a", loc=0)  # expect: bad-distribution-call
    pm.Bernoulli("b", p=0.5, logit_p=0)  # expect: bad-distribution-call
    pm.Normal("c", mu=0, tau=4, shape=3, initval=np.zeros(3))
    pm.Gamma("d", mu=2, sigma=1)
    pm.HalfNormal("e", sigma=-1)  # expect: invalid-parameter
    pm.Uniform("f", lower=1, upper=1)  # expect: invalid-parameter
    pm.Normal("g", 0, tau=-2)  # expect: invalid-parameter
    pm.StudentT("h", 3, 0, sigma=1)
    pm.Exponential("i", scale=2)

with pm.Model():
    a, b = pm.Normal("a", 0, 1), pm.Normal("b", 0, 1)
    eta = pm.Deterministic("eta", a + b * d.x.values)
    pm.Binomial("raw", n=d.n, p=eta, observed=d.y)  # expect: parameter-may-leave-domain
    pm.Binomial("linked", n=d.n, p=pm.math.invlogit(eta), observed=d.y)
    pm.Bernoulli("logit", logit_p=eta, observed=d.y)
    pm.Poisson("rate", pt.exp(eta), observed=d.y)
    pm.Normal("precision", 0, tau=a, observed=d.y)  # expect: parameter-may-leave-domain
    logged = pm.Normal("logged", 0, 1, transform=pm.distributions.transforms.log)
    pm.Normal("kept", 0, logged + pm.TruncatedNormal("cut", 0, 1, lower=0), observed=d.y)
    pm.Geometric("tries", 0.5, observed=[1, 2])
    pm.Bernoulli("coded", 0.5, observed=[1, 2])  # expect: observed-outside-support
    pm.Normal("jittered", a + np.random.normal(), 1, observed=d.y)

with pm.Model(coords={"county": ["a", "b", "c"]}):
    effect = pm.Normal("effect", 0, 1, dims="county")
    pm.Normal("y", effect[[1, 2, 3]], 1, observed=d.y)  # expect: index-out-of-range
    pm.Normal("z", effect, 1, observed=np.arange(4.0))  # expect: shape-mismatch
    pm.Normal("w", effect, 1, shape=2)  # expect: shape-mismatch

with pm.Model() as later:
    slope = pm.Normal("slope", 0, 1)
    spare = pm.HalfFlat("spare")  # expect: improper-posterior
    pm.Normal("x", 0, 1, observed=d.x)

with later:
    pm.Normal("y", slope * d.x, 1, observed=d.y)

with pm.Model():
    k = pm.Poisson("k", 3)
    while k > 0:  # expect: branch-on-latent
        k = k - 1

with pm.Model():
    w = pm.Dirichlet("w", a=np.ones(2))
    means = pm.Normal("means", d.y.mean(), 10, shape=2)  # expect: label-switching
    pm.NormalMixture("y", w=w, mu=means, sigma=1, observed=d.y)

with pm.Model():
    w = pm.Dirichlet("w", a=np.ones(2))
    means = pm.Normal("means", 0, 10, shape=2)  # expect: label-switching
    pm.Mixture("y", w=w, comp_dists=pm.Normal.dist(means, 1), observed=d.y)

with pm.Model():
    w = pm.Dirichlet("w", a=np.ones(2))
    means = pm.Normal("means", 0, 10, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
    pm.NormalMixture("y", w=w, mu=means, sigma=1, observed=d.y)


def build(x, y, prior_scale=1.0):  # expect: unused-input
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", 0, 1) * x, 1, observed=y)
    return model
