import numpy as np

from sitegraph import dist, model, observe, sample


@model
def mixture(y):
    mu = sample("mu", dist.Ordered(dist.Normal(np.zeros(2), 2)))
    sigma = sample("sigma", dist.HalfNormal(2), shape=2)
    theta = sample("theta", dist.Beta(5, 5))
    for n in range(len(y)):
        z = sample(("z", n), dist.Categorical([theta, 1 - theta]))
        observe(("y", n), dist.Normal(mu[z], sigma[z]), y[n])
