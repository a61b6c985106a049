import numpy as np

from sitegraph import dist, model, observe, sample


@model
def volatility(y):
    mu = sample("mu", dist.Normal(0, 3))
    phi = sample("phi", dist.Beta(20, 1.5))
    sigma = sample("sigma", dist.HalfNormal(1))
    for t in range(len(y)):
        if t == 0:
            h = sample(("h", t), dist.Normal(mu, sigma / np.sqrt(1 - phi**2)))
        else:
            h = sample(("h", t), dist.Normal(mu + phi * (h - mu), sigma))
        observe(("y", t), dist.Normal(0, np.exp(h / 2)), y[t])
