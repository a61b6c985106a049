import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import nn
from numpyro import factor, sample
from scipy.special import gammaln


def model(x, y):
    alpha = sample("alpha", dist.Normal(1, 1))
    beta = sample("beta", dist.Normal(0, 1))
    p = sample("p", dist.Beta(2, 2))
    # The counts are summed out, up to 50 beyond the largest seen at each site.
    animals, seen = y.max(axis=1) + np.arange(50)[:, None], y.sum(axis=1)
    ways = (y.shape[1] - 1) * gammaln(animals + 1) - gammaln(animals[..., None] - y + 1).sum(axis=2)
    log_rate = alpha + beta * x
    totals = nn.logsumexp(ways + animals * (log_rate + y.shape[1] * jnp.log1p(-p)), axis=0)
    factor("y", (totals - jnp.exp(log_rate) + seen * (jnp.log(p) - jnp.log1p(-p))).sum())
