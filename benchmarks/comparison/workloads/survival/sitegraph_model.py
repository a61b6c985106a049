import numpy as np

from sitegraph import dist, model, observe, sample


@model
def survival(X, ends, t):
    alpha = sample("alpha", dist.Normal(0, 3))
    beta = sample("beta", dist.Normal(0, 1), shape=X.shape[1])
    k = sample("k", dist.Gamma(2, 1))
    observe("t", dist.Censored(dist.Weibull(np.exp(alpha + X @ beta), k), high=ends), t)
