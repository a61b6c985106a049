from sitegraph import dist, model, observe, sample


@model
def ordinal(X, y):
    beta = sample("beta", dist.Normal(0, 2), shape=X.shape[1])
    cuts = sample("cuts", dist.Ordered(dist.Normal(0, 3)), shape=4)
    observe("y", dist.OrderedLogistic(X @ beta, cuts), y)
