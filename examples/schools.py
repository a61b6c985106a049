"""Coaching effects in eight schools (Rubin 1981, "Estimation in parallel randomized experiments")."""

from sitegraph import dist, model, observe, sample


@model
def schools(y, sigma):
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    for j in range(len(y)):
        theta = sample(("theta", j), dist.Normal(mu, tau))
        observe(("y", j), dist.Normal(theta, sigma[j]), y[j])
