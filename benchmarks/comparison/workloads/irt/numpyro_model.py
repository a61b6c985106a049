import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import deterministic, sample


def model(y):
    items, people = y.shape
    sd_a = sample("sd_a", dist.HalfNormal(1))
    mu_b = sample("mu_b", dist.Normal(0, 3))
    sd_b = sample("sd_b", dist.HalfNormal(2))
    theta = sample("theta", dist.Normal().expand([people]))
    a = deterministic("a", jnp.exp(sd_a * sample("z", dist.Normal().expand([items]))))
    b = sample("b", dist.Normal(mu_b, sd_b).expand([items]))
    sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)
