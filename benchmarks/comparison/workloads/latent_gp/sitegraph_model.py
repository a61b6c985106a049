import numpy as np

from sitegraph import dist, model, observe, sample


@model
def latent_gp(x, y):
    mean = sample("mean", dist.Normal(0, 2))
    amplitude = sample("amplitude", dist.HalfNormal(1))
    length = sample("length", dist.InverseGamma(5, 7))
    covariance = amplitude**2 * np.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + 1e-6 * np.eye(len(x))
    f = sample("f", dist.MultivariateNormal(np.zeros(len(x)), covariance))
    observe("y", dist.Poisson(np.exp(mean + f)), y)
