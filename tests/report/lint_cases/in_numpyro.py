"""Lint cases for NumPyro."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan


def block():
    return sample("w", dist.Normal(0, 1))


def scoped(y=None):
    with handlers.scope(prefix="left"):
        a = block()
    b = handlers.scope(block, "right")()
    sample("y", dist.Normal(a + b, 1), obs=y)


def recorded_under_its_own_name(y=None):
    mu = sample("mu", dist.Normal(0, 1))
    numpyro.deterministic("mu", 2 * mu)  # expect: duplicate-address
    sample("y", dist.Normal(mu, 1), obs=y)


def calls(options):
    sample("a", dist.Normal(mu=0, sigma=1))  # expect: bad-distribution-call
    sample("b", dist.Gamma(2, scale=1))  # expect: bad-distribution-call
    sample("c", dist.Categorical(jnp.ones(2) / 2, logits=jnp.zeros(2)))  # expect: bad-distribution-call
    sample("d", dist.Normal(0, 1, validate_args=True))
    sample("e", dist.Normal(**options))
    sample("f", dist.TruncatedNormal(0, 1, low=0))
    sample("g", dist.HalfNormal(0.0))  # expect: invalid-parameter
    sample("h", dist.StudentT(0, 1, 4))  # expect: invalid-parameter
    sample("i", dist.Uniform(high=-1))  # expect: invalid-parameter


def domains(x, y=None):
    with plate("groups", x.shape[1]):
        b = sample("b", dist.Normal(0, 1))
    eta = jnp.dot(x, b)
    with plate("rows", len(x)):
        sample("raw", dist.Bernoulli(eta), obs=y)  # expect: parameter-may-leave-domain
        sample("logits", dist.Bernoulli(logits=eta), obs=y)
        sample("squashed", dist.Bernoulli(jax.scipy.special.expit(eta)), obs=y)
        sample("probit", dist.Bernoulli(dist.Normal(0, 1).cdf(eta)), obs=y)
        sample("scale", dist.Normal(0, sample("c", dist.Cauchy(0, 1))), obs=y)  # expect: parameter-may-leave-domain
        sample("kept", dist.Normal(0, sample("t", dist.TruncatedNormal(0, 1, low=0))), obs=y)
        sample("folded", dist.Normal(0, sample("f", dist.FoldedDistribution(dist.Normal(0, 1)))), obs=y)


def supports():
    rate = sample("rate", dist.Exponential(1))
    counts = jnp.array([3, -1, 2])
    sample("all", dist.Poisson(rate), obs=counts)  # expect: observed-outside-support
    sample("masked", dist.Poisson(rate).mask(counts >= 0), obs=counts)
    with handlers.mask(mask=counts >= 0):
        sample("masked_too", dist.Poisson(rate), obs=counts)


def shapes(y=None):
    a = sample("a", dist.Normal(0, 1).expand([3]))
    with plate("rows", 4):
        sample("y", dist.Normal(a, 1), obs=y)  # expect: shape-mismatch
        sample("events", dist.Normal(a, 1).to_event(1), obs=y)
    with plate("down", 4, dim=-2), plate("across", 3):
        sample("table", dist.Normal(a, 1), obs=y)
    sample("picked", dist.Normal(a[jnp.array([1, 2, 3])], 1), obs=y)  # expect: index-out-of-range
    sample("column", dist.Normal(a, 1), obs=jnp.arange(3.0)[:, None])  # expect: accidental-broadcast


def flow(x, y=None):
    a = sample("a", dist.Normal(0, 1))
    if a > 0:  # expect: branch-on-latent
        x = -x
    x = x + np.random.randn()  # expect: untracked-randomness
    x = x + jax.random.normal(jax.random.PRNGKey(0))
    rows = jax.vmap(lambda row: sample("row", dist.Normal(row, 1)))(x)  # expect: hidden-site
    plain = jax.vmap(lambda row: a * row)(x)

    def step(carry, _):
        return sample("state", dist.Normal(carry, 1)), None

    last, _ = scan(step, a, None, length=5)
    sample("y", dist.Normal(rows + plain + last, 1), obs=y)


def flat(y=None):
    a = sample("a", dist.ImproperUniform(dist.constraints.real, (), ()))
    b = sample("b", dist.ImproperUniform(dist.constraints.real, (), ()))  # expect: unidentified-sum
    c = sample("c", dist.ImproperUniform(dist.constraints.positive, (), ()))  # expect: improper-posterior
    sample("y", dist.Normal(a + b, 1), obs=y)


def mixture(y, k=3):
    w = sample("w", dist.Dirichlet(jnp.ones(k)))
    with plate("components", k):
        mu = sample("mu", dist.Normal(0, 5))  # expect: label-switching
    with plate("rows", len(y)):
        sample("y", dist.MixtureSameFamily(dist.Categorical(w), dist.Normal(mu, 1)), obs=y)


def ordered_mixture(y):
    w = sample("w", dist.Dirichlet(jnp.ones(3)))
    base = dist.Normal(0, 5).expand([3])
    mu = sample("mu", dist.TransformedDistribution(base, dist.transforms.OrderedTransform()))
    with plate("rows", len(y)):
        sample("y", dist.Normal(mu[sample("z", dist.Categorical(w))], 1), obs=y)


def response_forgotten(x, y=None):  # expect: unused-input
    sample("y", dist.Normal(sample("b", dist.Normal(0, 1)) * x, 1))


def vectors(x, y=None):
    b = sample("b", dist.Normal(0, 1).expand([x.shape[1]]))
    pair = sample("pair", dist.MultivariateNormal(jnp.array([0.0, 9.0]), jnp.eye(2)))
    sample("summed", dist.Poisson(jnp.sum(x * b, axis=-1)), obs=y)  # expect: parameter-may-leave-domain
    sample("first", dist.Normal(0, pair[0]), obs=y)  # expect: parameter-may-leave-domain
    sample("second", dist.Normal(0, pair[1]), obs=y)
