import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import deterministic, sample


def model(x, y):
    mean = sample("mean", dist.Normal(0, 2))
    amplitude = sample("amplitude", dist.HalfNormal(1))
    length = sample("length", dist.InverseGamma(5, 7))
    covariance = amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + 1e-6 * jnp.eye(len(x))
    f = deterministic("f", jnp.linalg.cholesky(covariance) @ sample("z", dist.Normal().expand([len(x)])))
    sample("y", dist.Poisson(jnp.exp(mean + f)), obs=y)
