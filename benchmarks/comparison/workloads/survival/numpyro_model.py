import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, sample


def model(X, ends, t):
    alpha = sample("alpha", dist.Normal(0, 3))
    beta = sample("beta", dist.Normal(0, 1).expand([X.shape[1]]))
    k = sample("k", dist.Gamma(2, 1))
    log_hazard = k * (np.log(t) - alpha - X @ beta)
    factor("t", ((t < ends) * (jnp.log(k) + log_hazard) - jnp.exp(log_hazard)).sum())
