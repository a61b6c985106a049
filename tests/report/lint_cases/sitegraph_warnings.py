"""Warnings in sitegraph models, and similar valid code that must not be flagged."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pool

import numpy as np
from scipy import stats
from scipy.special import expit, softmax

from sitegraph import deterministic, dist, factor, model, observe, sample

JITTER = np.random.normal(size=3)


@model
def parameters_outside_domain(x, y, unit):
    a = sample("a", dist.Normal(0, 1))
    s = sample("s", dist.HalfNormal(1))
    b = sample("b", dist.Normal(0, 0.1))
    observe("scale", dist.Normal(0, a), y)  # expect: parameter-may-leave-domain
    observe("difference", dist.Normal(0, 1 - s), y)  # expect: parameter-may-leave-domain
    observe("probs", dist.Bernoulli(s), y)  # expect: parameter-may-leave-domain
    observe("linear", dist.Bernoulli(0.5 + b * x), y)  # expect: parameter-may-leave-domain
    observe("exp", dist.Binomial(10, np.exp(a + b * x)), y)  # expect: parameter-may-leave-domain
    observe("root", dist.Normal(0, np.sqrt(a)), y)  # expect: parameter-may-leave-domain
    observe("log", dist.Poisson(np.log(s)), y)  # expect: parameter-may-leave-domain
    observe("ends", dist.Uniform(a, s), y)  # expect: parameter-may-leave-domain
    observe("flat", dist.Exponential(sample("f", dist.Flat())), y)  # expect: parameter-may-leave-domain
    observe("unit", dist.Poisson(sample("u", dist.Normal(0, unit))), y)  # expect: parameter-may-leave-domain
    observe("wide", dist.Normal(0, sample("w", dist.Uniform(-1, 5))), y)  # expect: parameter-may-leave-domain
    groups = sample("groups", dist.Normal(s, 1), shape=4)
    observe("grouped", dist.Poisson(groups[x]), y)  # expect: parameter-may-leave-domain
    observe("product", dist.Poisson(x @ groups), y)  # expect: parameter-may-leave-domain
    observe("known", dist.Poisson(np.eye(4) @ groups), y)  # expect: parameter-may-leave-domain
    for i in range(len(y)):
        observe(("loop", i), dist.Poisson(a + b * x[i]), y[i])  # expect: parameter-may-leave-domain


@model
def chain_as_a_rate(y):
    level = 1.0
    for t in range(len(y)):
        level = sample(("level", t), dist.Normal(level, 1))
        observe(("y", t), dist.Poisson(level), y[t])  # expect: parameter-may-leave-domain


@model
def parameters_inside_domain(x, y, centre, spread, link):
    a = sample("a", dist.Normal(0, 1))
    s = sample("s", dist.HalfNormal(1))
    p = sample("p", dist.Beta(2, 2))
    q = sample("q", dist.Uniform(0, 1))
    w = sample("w", dist.Dirichlet(np.ones(3)))
    c = sample("c", dist.Ordered(dist.Normal(0, 1)), shape=2)
    v = sample("v", dist.Normal([0, 10], [1, 0.1]))
    observe("links", dist.Normal(0, abs(a) + a * a + math.exp(a) + a**4 + np.maximum(a, 0.1) + np.hypot(a, 1)), y)
    observe("logistic", dist.Bernoulli(np.exp(a * x) / (1 + np.exp(a * x))), y)
    observe("expit", dist.Bernoulli(0.25 + 0.75 * expit(a * x)), y)
    observe("blend", dist.Bernoulli(p * q + (1 - p) * (1 - q)), y)
    observe("shares", dist.Bernoulli(w[0] + w[1]), y)
    observe("ratio", dist.Bernoulli(s / (s + p)), y)
    observe("decay", dist.Bernoulli(1 - np.exp(-s * x)), y)
    observe("clipped", dist.Bernoulli(np.clip(a * x, 0, 1)), y)
    observe("softmax", dist.Categorical(softmax(v * x)), y)
    observe("gap", dist.Normal(0, c[1] - c[0]), y)
    observe("second", dist.Normal(0, v[1]), y)
    observe("narrow", dist.Normal(0, sample("n", dist.Normal(10, 0.1))), y)
    observe("truncated", dist.Normal(0, sample("t", dist.Truncated(dist.Normal(0, 1), low=0))), y)
    observe("given", dist.Normal(0, sample("g", dist.Normal(centre, spread))), y)
    observe("given_spread", dist.Normal(0, sample("h", dist.Normal(10, spread))), y)
    observe("exposure", dist.Poisson(s * x + p), y)
    observe("offset", dist.Poisson(a + x), y)
    observe("dose", dist.Bernoulli(s * x), y)
    observe("own_link", dist.Poisson(link(a)), y)
    observe("chosen", dist.Normal(0, np.where(a > 0, a, 0.1)), y)
    observe("window", dist.Uniform(a, a + s), y)
    factor("fence", np.where((fenced := sample("fenced", dist.Normal(0, 1))) > 0, 0, -np.inf))
    observe("inside", dist.Normal(0, fenced), y)
    observe("given_ends", dist.Bernoulli(sample("e", dist.Uniform(centre, spread))), y)
    if a > 0:  # expect: branch-on-latent
        observe("guarded", dist.Normal(0, a), y)


@model
def broadcasts():
    x, b = np.arange(3.0), sample("b", dist.Normal(0, 1))
    observe("column", dist.Normal(b * x, 1), x[:, None])  # expect: accidental-broadcast
    observe("column_mean", dist.Normal(b * x[:, None], 1), x)  # expect: accidental-broadcast
    observe("square_mean", dist.Normal(b * x[:, None] + x, 1), x)  # expect: accidental-broadcast
    observe("gaps", dist.Normal(b * x, 1), [[1.0], [np.nan], [2.0]])  # expect: accidental-broadcast
    observe("columns", dist.Normal(b * x[:, None], 1), x[:, None])
    observe("table", dist.Normal(b * x, 1), np.ones((3, 3)))
    observe("table_with_gaps", dist.Normal(b * x, 1), np.where(np.eye(3), np.nan, 1))
    observe("scalar", dist.Normal(b, 1), x[:, None])
    observe("vectors", dist.MultivariateNormal(b * x, np.eye(3)), np.ones((3, 3)))


def noise():
    return random.gauss(0, 1)  # expect: untracked-randomness


@model
def randomness(y):
    rng = np.random.default_rng()
    a = sample("a", dist.Normal(rng.normal(), 1))  # expect: untracked-randomness
    b = stats.norm.rvs()  # expect: untracked-randomness
    c = stats.norm(0, 1).rvs()  # expect: untracked-randomness
    observe("y", dist.Normal(a + b + c + noise(), 1), y)
    observe("fixed", dist.Normal(a + JITTER + np.random.default_rng(1).normal(), 1), y)
    print(np.random.rand())


@model
def unused(y, hook):
    forgotten = sample("forgotten", dist.Normal(0, 1))  # expect: unused-latent
    doubled = 2 * sample("doubled", dist.Normal(0, 1))  # expect: unused-latent
    a = sample("a", dist.Normal(0, 1))
    sample("forecast", dist.Normal(a, 1))
    deterministic("kept", sample("recorded", dist.Normal(0, 1)))
    hook(sample("handed", dist.Normal(0, 1)))
    if sample("switch", dist.Bernoulli(0.5)):
        observe("y", dist.Normal(a, 1), y)
    return {"extra": sample("returned", dist.Normal(0, 1))}


@model
def prior_only():
    sample("a", dist.Normal(0, 1))


@model
def inputs(x, y, weights=None):  # expect: unused-input
    observe("y", dist.Normal(x, 1), y)


@model
def inputs_all_read(x, y, name, _unused, *rest, **options):
    def mean():
        return x

    observe(f"y_{name}", dist.Normal(mean(), 1), y)


@model
def branches(y, flag):
    a = sample("a", dist.Normal(0, 1), shape=len(y))
    k = sample("k", dist.Bernoulli(expit(a[0])))
    if np.sum(a) > 0:  # expect: branch-on-latent
        factor("f", -1.0)
    left = sample("left", dist.HalfNormal(1))
    while left > 1:  # expect: branch-on-latent
        left = left / 2
    if k and flag:
        factor("g", -left)
    if len(a) > 2 and a is not None and a.shape[0] > 1 and a.ndim == 1:
        observe("y", dist.Normal(np.where(a > 0, a, 0), 1), y)


@model
def hidden(y):
    def one(i):
        observe(("a", i), dist.Normal(0, 1), y[i])  # expect: hidden-site

    def two():
        observe("b", dist.Normal(0, 1), y)  # expect: hidden-site

    def three(i):
        observe(("c", i), dist.Normal(0, 1), y[i])  # expect: hidden-site

    def seen(i):
        observe(("d", i), dist.Normal(0, 1), y[i])

    ThreadPoolExecutor().submit(one, 0).result()
    threading.Thread(target=two).start()
    with Pool(2) as pool:
        pool.map(three, range(3))
    list(map(seen, range(3)))


@model
def flat_product(x, y):
    a = sample("a", dist.Flat(low=0))
    b = sample("b", dist.Flat(low=0))  # expect: unidentified-sum
    observe("y", dist.Normal(a * x * b, 1), y)


@model
def flat_difference_under_a_link(x, y):
    a = sample("a", dist.Flat())
    b = sample("b", dist.Flat())  # expect: unidentified-sum
    deterministic("half", a / 2)
    for i in range(len(y)):
        observe(("y", i), dist.Poisson(np.exp(a + x[i] - b)), y[i])


@model
def flat_but_identified(x, y, z):
    a, b, c, d, e = (sample(name, dist.Flat()) for name in "abcde")
    observe("y", dist.Normal(a + b + c + d * x + e * z + sample("f", dist.Normal(0, 1)), 1), y)
    observe("a_alone", dist.Normal(a, 1), z)
    observe("difference", dist.Normal(b - c, 1), z)


@model
def marginal_mixture(y):
    w = sample("w", dist.Dirichlet([2, 2, 2]))
    mu = sample("mu", dist.Normal(0, 5), shape=3)  # expect: label-switching
    sd = sample("sd", dist.HalfNormal(1), shape=3)
    observe("y", dist.MixtureSameFamily(dist.Categorical(w), dist.Normal(mu, sd)), y)


@model
def mixture_of_unknown_size(y, k):
    w = sample("w", dist.Dirichlet(np.ones(k) / k))
    mu = sample("mu", dist.Normal(0, 5), shape=k)  # expect: label-switching
    for i in range(len(y)):
        z = sample(("z", i), dist.Categorical(w))
        observe(("y", i), dist.Poisson(np.exp(mu[z])), y[i])


@model
def mixture_of_scalars(y):
    p = sample("p", dist.Beta(2, 2))
    low = sample("low", dist.Normal(0, 5))  # expect: label-switching
    high = sample("high", dist.Normal(0, 5))
    z = sample("z", dist.Bernoulli(p), shape=len(y))
    observe("y", dist.Normal(np.where(z, high, low), 1), y)


@model
def mixture_in_a_list(y):
    mu = [sample(("mu", k), dist.Normal(0, 5)) for k in range(2)]  # expect: label-switching
    for i in range(len(y)):
        observe(("y", i), dist.Normal(mu[sample(("z", i), dist.Categorical([0.5, 0.5]))], 1), y[i])


def mixed(name, y, means, weights=(0.5, 0.5), scales=np.ones(2)):
    z = sample(f"{name}_z", dist.Categorical(weights), shape=len(y))
    observe(f"{name}_y", dist.Normal(means[z], scales[z]), y)


@model
def identified_mixtures(y, labels, prior_means):
    def iid(name):
        return sample(name, dist.Normal(0, 5), shape=2)

    mixed("a", y, sample("a", dist.Normal([-3, 3], 1)))
    mixed("b", y, iid("b"), weights=[0.9, 0.1])
    mixed("c", y, iid("c"), weights=sample("c_w", dist.Dirichlet([9, 1])))
    mixed("d", y, iid("d"), scales=np.array([1.0, 10.0]))
    mixed("e", y, np.sort(iid("e")))
    mixed("f", y, np.cumsum(np.exp(iid("f"))))
    mixed("g", y, sample("g", dist.Normal(prior_means, 1), shape=2))
    mixed("h", y, h := iid("h"))
    factor("order", np.where(h[0] < h[1], 0, -np.inf))
    mixed("i", y, i := iid("i"))
    observe("labelled", dist.Normal(i[labels], 1), y)
    mixed("j", y, iid("j") + np.array([0, 10]))
    observe("groups", dist.Normal(iid("k")[labels], 1), y)
