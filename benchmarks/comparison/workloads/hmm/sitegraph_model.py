import numpy as np

from sitegraph import dist, model, observe, sample


@model
def hmm(y):
    transition = [sample(("transition", k), dist.Dirichlet(np.ones(2))) for k in range(2)]
    mu = sample("mu", dist.Ordered(dist.Normal(np.array([3.0, 10.0]), 1)))
    for t in range(len(y)):
        if t == 0:
            z = sample(("z", t), dist.Categorical([0.5, 0.5]))
        else:
            z = sample(("z", t), dist.Categorical(transition[z]))
        observe(("y", t), dist.Normal(mu[z], 1), y[t])
