import numpyro.distributions as dist
from numpyro import deterministic, sample


def model(groups, group, x, y):
    mu = sample("mu", dist.Normal(0, 5).expand([2]))
    sd = sample("sd", dist.HalfNormal(2).expand([2]))
    root = sample("root", dist.LKJCholesky(2, 2))
    deterministic("rho", root[1, 0])
    sigma = sample("sigma", dist.HalfNormal(2))
    effects = sample("effects", dist.MultivariateNormal(mu, scale_tril=sd[:, None] * root).expand([groups]))
    sample("y", dist.Normal(effects[group, 0] + effects[group, 1] * x, sigma), obs=y)
