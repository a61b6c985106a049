import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from numpyro import deterministic, sample


def model(y):
    mu = sample("mu", dist.Normal(0, 3))
    phi = sample("phi", dist.Beta(20, 1.5))
    sigma = sample("sigma", dist.HalfNormal(1))
    shocks = sigma * sample("z", dist.Normal().expand([len(y)]))
    shocks = shocks.at[0].divide(jnp.sqrt(1 - phi**2))
    h = deterministic("h", mu + lax.scan(lambda last, shock: (phi * last + shock,) * 2, 0.0, shocks)[1])
    sample("y", dist.Normal(0, jnp.exp(h / 2)), obs=y)
