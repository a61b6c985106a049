import numpyro.distributions as dist
from jax import lax
from numpyro import sample


def model(size, cases):
    contact = sample("contact", dist.Beta(3, 6))
    recovery = sample("recovery", dist.Beta(2, 12))
    start = sample("start", dist.Beta(2, 500))
    phi = sample("phi", dist.Gamma(2, 0.1))

    def step(state, _):
        susceptible, infected = state
        new = contact * susceptible * infected
        return (susceptible - new, infected + new - recovery * infected), new

    _, new = lax.scan(step, (1 - start, start), length=len(cases))
    sample("cases", dist.NegativeBinomial2(size * new, phi), obs=cases)
