import numpy as np

from sitegraph import dist, model, observe, sample


@model
def abundance(x, y):
    alpha = sample("alpha", dist.Normal(1, 1))
    beta = sample("beta", dist.Normal(0, 1))
    p = sample("p", dist.Beta(2, 2))
    for i in range(len(y)):
        animals = sample(("animals", i), dist.Poisson(np.exp(alpha + beta * x[i])))
        observe(("y", i), dist.Binomial(animals, p), y[i])
