"""Defects that are detectable only with the data in with_data.json, for each library."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pymc as pm
import pyro
import pyro.distributions as pd
import torch

from sitegraph import dist, model, observe, sample


@model
def in_sitegraph(x, column, codes, counts, short, n, errors):
    a = sample("a", dist.Normal(0, 1), shape=n)
    observe("coded", dist.Normal(a[codes], 1), x)  # expect: index-out-of-range
    observe("recoded", dist.Normal(a[codes - 1], 1), x)
    observe("short", dist.Normal(a[0] * x, 1), short)  # expect: shape-mismatch
    observe("column", dist.Normal(a[0] * x, 1), column)  # expect: accidental-broadcast
    observe("errors", dist.Normal(a[0], errors), x)  # expect: invalid-parameter
    observe("trials", dist.Binomial(codes, 0.5), counts)  # expect: observed-outside-support


@model
def in_sitegraph_loops(x, codes, counts, n):
    a = [sample(("a", k), dist.Normal(0, 1)) for k in range(n)]
    for i in range(len(x)):
        observe(("y", i), dist.Normal(a[codes[i]], 1), x[i])  # expect: index-out-of-range
        observe(("by_code", codes[i]), dist.Normal(0, 1), x[i])  # expect: duplicate-address
        observe(("count", i), dist.Poisson(1), counts[i] - 1)  # expect: observed-outside-support


@model
def covariate_is_known(x, counts):
    a, b = sample("a", dist.Normal(10, 0.5)), sample("b", dist.Normal(0, 0.1))
    observe("small", dist.Poisson(a + b * x), counts)
    observe("large", dist.Poisson(a + 100 * b * x), counts)  # expect: parameter-may-leave-domain


def in_numpyro(x, column, codes, counts, short, n):
    with numpyro.plate("groups", n):
        a = numpyro.sample("a", nd.Normal(0, 1))
    with numpyro.plate("rows", x.shape[0]):
        numpyro.sample("coded", nd.Normal(a[..., codes], 1), obs=x)  # expect: index-out-of-range
        numpyro.sample("taken", nd.Normal(jnp.take(a, codes - 1), 1), obs=x)
        numpyro.sample("ungrouped", nd.Normal(a, 1), obs=x)  # expect: shape-mismatch
        numpyro.sample("short", nd.Normal(0, 1), obs=short)  # expect: shape-mismatch
        numpyro.sample("column", nd.Normal(a[0] * x, 1), obs=column)  # expect: accidental-broadcast
        numpyro.sample("plate_only", nd.Normal(a[0], 1), obs=column)  # expect: accidental-broadcast
        numpyro.sample("binary", nd.Bernoulli(logits=a[0]), obs=counts)  # expect: observed-outside-support
        numpyro.sample("rating", nd.Categorical(logits=a), obs=codes)  # expect: observed-outside-support
        numpyro.sample("size", nd.LogNormal(a[0], 1), obs=counts)  # expect: observed-outside-support


def in_pyro(x, column, codes, counts, n):
    x, codes = torch.as_tensor(x), torch.tensor(codes).long()
    a = pyro.sample("a", pd.Normal(torch.zeros(n), 1.0).to_event(1))
    with pyro.plate("rows", x.size(0)):
        pyro.sample("coded", pd.Normal(a[codes], 1.0), obs=x)  # expect: index-out-of-range
        pyro.sample("ungrouped", pd.Normal(a * x, 1.0), obs=x)  # expect: shape-mismatch
        pyro.sample("squeezed", pd.Normal(a[0] * x, 1.0), obs=column.squeeze(-1))
        pyro.sample("unsqueezed", pd.Normal((a[0] * x).unsqueeze(-1), 1.0), obs=x)  # expect: accidental-broadcast
        pyro.sample("share", pd.Beta(1.0, 1.0), obs=counts)  # expect: observed-outside-support


def in_pymc(x, column, codes, counts, short, n):
    with pm.Model(coords={"group": np.arange(n), "row": range(len(x))}) as built:
        index = pm.Data("index", codes, dims="row")
        a = pm.Normal("a", 0, 1, dims="group")
        pm.Normal("coded", a[index], 1, observed=x, dims="row")  # expect: index-out-of-range
        pm.Normal("recoded", a[index - 1], 1, observed=x, dims="row")
        pm.Normal("short", a[0] * x, 1, observed=short)  # expect: shape-mismatch
        pm.Normal("column", a[0] * column, 1, observed=x)  # expect: accidental-broadcast
        pm.Binomial("trials", n=2, p=0.5, observed=counts)  # expect: observed-outside-support
        pm.NegativeBinomial("whole", mu=1, alpha=1, observed=x)  # expect: observed-outside-support
        pm.Poisson("counts", 1, observed=counts)
    return built
