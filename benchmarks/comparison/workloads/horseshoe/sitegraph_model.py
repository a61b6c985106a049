from sitegraph import dist, model, observe, sample


@model
def horseshoe(X, y):
    alpha = sample("alpha", dist.Normal(0, 5))
    sigma = sample("sigma", dist.HalfNormal(2))
    tau = sample("tau", dist.HalfCauchy(0.1))
    local = sample("local", dist.HalfCauchy(1), shape=X.shape[1])
    beta = sample("beta", dist.Normal(0, tau * local))
    observe("y", dist.Normal(alpha + X @ beta, sigma), y)
