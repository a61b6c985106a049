import numpy as np

from sitegraph import dist, model, observe, sample


@model
def gp_regression(x, y):
    amplitude = sample("amplitude", dist.HalfNormal(2))
    length = sample("length", dist.InverseGamma(5, 5))
    sigma = sample("sigma", dist.HalfNormal(1))
    covariance = amplitude**2 * np.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + sigma**2 * np.eye(len(x))
    observe("y", dist.MultivariateNormal(np.zeros(len(x)), covariance), y)
