import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import sample


def model(x, y):
    amplitude = sample("amplitude", dist.HalfNormal(2))
    length = sample("length", dist.InverseGamma(5, 5))
    sigma = sample("sigma", dist.HalfNormal(1))
    covariance = amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + sigma**2 * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)
