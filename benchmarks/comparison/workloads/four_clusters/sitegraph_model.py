import numpy as np

from sitegraph import dist, model, observe, sample


@model
def four_clusters(y):
    weights = sample("weights", dist.Dirichlet(np.full(4, 3.0)))
    mu = sample("mu", dist.Ordered(dist.Normal(np.array([-6.0, -2.0, 2.0, 6.0]), 1)))
    sigma = sample("sigma", dist.LogNormal(0, 0.3), shape=4)
    z = sample("z", dist.Categorical(weights), shape=len(y))
    observe("y", dist.Normal(mu[z], sigma[z]), y)
