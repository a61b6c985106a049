import numpyro.distributions as dist
from numpyro import deterministic, sample


def model(X, y):
    alpha = sample("alpha", dist.Normal(0, 5))
    sigma = sample("sigma", dist.HalfNormal(2))
    tau = sample("tau", dist.HalfCauchy(0.1))
    local = sample("local", dist.HalfCauchy(1).expand([X.shape[1]]))
    beta = deterministic("beta", tau * local * sample("z", dist.Normal().expand([X.shape[1]])))
    sample("y", dist.Normal(alpha + X @ beta, sigma), obs=y)
