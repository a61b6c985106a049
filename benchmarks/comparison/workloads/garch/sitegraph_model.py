import numpy as np

from sitegraph import dist, model, observe, sample


@model
def garch(y, sigma1):
    mu = sample("mu", dist.Flat())
    alpha0 = sample("alpha0", dist.Flat(low=0))
    alpha1 = sample("alpha1", dist.Uniform(0, 1))
    beta1 = sample("beta1", dist.Flat(low=0, high=1 - alpha1))
    sigma = sigma1
    for t in range(len(y)):
        observe(("y", t), dist.Normal(mu, sigma), y[t])
        sigma = np.sqrt(alpha0 + alpha1 * (y[t] - mu) ** 2 + beta1 * sigma**2)
