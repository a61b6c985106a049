"""Failure rates of ten power-plant pumps.

The data are from Gaver and O'Muircheartaigh (1987), and the priors from George, Makov and Smith (1993).
"""

from sitegraph import dist, model, observe, sample


@model
def pumps(hours, failures):
    alpha = sample("alpha", dist.Exponential(1))
    beta = sample("beta", dist.Gamma(0.1, 1))
    for i in range(len(hours)):
        rate = sample(("rate", i), dist.Gamma(alpha, beta))
        observe(("failures", i), dist.Poisson(rate * hours[i]), failures[i])
