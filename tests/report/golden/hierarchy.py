import numpy as np

from sitegraph import deterministic, dist, model, observe, sample


@model
def hierarchy(county, floor, y):
    mu = sample("mu", dist.Normal(0, 5))
    precision = sample("precision", dist.Gamma(2, 2))
    sigma = deterministic("sigma", 1 / np.sqrt(precision))
    alpha = sample("alpha", dist.Normal(mu, 1), shape=85)
    beta = sample("beta", dist.Normal(0, 1))
    mean = alpha[county] - beta * floor
    observe("y", dist.Normal(mean, sigma), y)
