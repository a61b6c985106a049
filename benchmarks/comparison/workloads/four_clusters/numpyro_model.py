import jax.numpy as jnp
import numpyro.distributions as dist
from jax import nn
from numpyro import factor, sample
from numpyro.distributions import constraints


def model(y):
    weights = sample("weights", dist.Dirichlet(jnp.full(4, 3.0)))
    mu = sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (4,)))
    factor("mu_prior", dist.Normal(jnp.array([-6.0, -2.0, 2.0, 6.0]), 1).log_prob(mu).sum())
    sigma = sample("sigma", dist.LogNormal(0, 0.3).expand([4]))
    parts = jnp.log(weights)[:, None] + dist.Normal(mu[:, None], sigma[:, None]).log_prob(y)
    factor("y", nn.logsumexp(parts, axis=0).sum())
