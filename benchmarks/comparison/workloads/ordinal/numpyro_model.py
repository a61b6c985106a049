import jax.numpy as jnp
import numpyro.distributions as dist
from jax import nn
from numpyro import factor, sample
from numpyro.distributions import constraints


def model(X, y):
    beta = sample("beta", dist.Normal(0, 2).expand([X.shape[1]]))
    cuts = sample("cuts", dist.ImproperUniform(constraints.ordered_vector, (), (4,)))
    factor("cuts_prior", dist.Normal(0, 3).log_prob(cuts).sum())
    ends, predictor = jnp.concatenate([jnp.array([-100.0]), cuts, jnp.array([100.0])]), X @ beta
    factor("y", jnp.log(nn.sigmoid(ends[y + 1] - predictor) - nn.sigmoid(ends[y] - predictor)).sum())
