"""Errors in sitegraph models, and similar valid code that must not be flagged."""

import itertools

import numpy as np

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample


@model
def same_name_twice(y):
    a = sample("a", dist.Normal(0, 1))
    b = sample("a", dist.Normal(0, 1))  # expect: duplicate-address
    observe("y", dist.Normal(a + b, 1), y)


@model
def inner_index_omitted(y):
    for i in range(len(y)):
        for j in range(len(y[i])):
            observe(("y", i), dist.Normal(0, 1), y[i][j])  # expect: duplicate-address


@model
def outer_index_omitted(y):
    for i, row in enumerate(y):
        for j in range(3):
            observe(f"y_{j}", dist.Normal(0, 1), row[j])  # expect: duplicate-address


@model
def two_loops_one_name(y):
    for i in range(len(y)):
        observe(("y", i), dist.Normal(0, 1), y[i])
    for j in range(len(y)):
        observe(("y", j), dist.Normal(0, 2), y[j])  # expect: duplicate-address


@model
def first_step_repeated():
    x = sample(("x", 0), dist.Normal(0, 1))
    for t in range(5):
        x = sample(("x", t), dist.Normal(x, 1))  # expect: duplicate-address


@model
def formatted_name_clashes():
    x = sample("x_2", dist.Normal(0, 1))
    for t in range(4):
        sample(f"x_{t}", dist.Normal(x, 1))  # expect: duplicate-address


@model
def name_in_comprehension(n):
    return [sample("w", dist.Normal(0, 1)) for _ in range(n)]  # expect: duplicate-address


@model
def repeated_in_a_branch(flag):
    x = sample("x", dist.Normal(0, 1))
    if flag:
        sample("x", dist.Normal(x, 1))  # expect: duplicate-address


@model
def rejection_loop():
    while True:
        if sample("heads", dist.Bernoulli(0.5)):  # expect: duplicate-address
            break


@model
def distinct_addresses(y, kind, n):
    x = sample(("x", 0), dist.Normal(0, 1))
    for t in range(1, len(y)):
        x = sample(("x", t), dist.Normal(x, 1))
        observe(dist.Normal(x, 1), y[t])
    for t in range(n):
        if t == 0:
            sample("first", dist.Normal(x, 1))
    for _ in range(1):
        sample("once", dist.Normal(x, 1))
    if kind == "a":
        sample("z", dist.Normal(x, 1))
    if kind == "b":
        sample("z", dist.Normal(x, 2))
    counter = itertools.count()
    count = 0
    for _ in range(n):
        sample(f"c{next(counter)}", dist.Normal(x, 1))
        count += 1
        sample(("d", count), dist.Normal(x, 1))
    for _ in range(n):
        sample("before_break", dist.Normal(x, 1))
        break


@model
def early_return(y, simple):
    if simple:
        return observe("y", dist.Normal(0, 1), y)
    return observe("y", dist.Normal(0, 2), y)


@model
def once_at_a_latent_time(y):
    when = sample("when", dist.DiscreteUniform(0, 9))
    for t in range(10):
        if t == when:
            observe("jump", dist.Normal(0, 1), y)


@model
def bad_calls(y):
    a = sample("a", dist.Normal(mu=0, sigma=1))  # expect: bad-distribution-call
    b = sample("b", dist.Exponential(1, 2))  # expect: bad-distribution-call
    c = sample("c", dist.Beta(2))  # expect: bad-distribution-call
    likelihood = dist.Bernoulli(probs=c, logits=a + b)
    observe("y", likelihood, y)  # expect: bad-distribution-call


@model
def invalid_parameters(y, flag):
    width = 2 - 3
    sample("a", dist.Normal(0, width))  # expect: invalid-parameter
    sample("b", dist.Uniform(5, 1))  # expect: invalid-parameter
    sample("c", dist.Binomial(0.3, 10))  # expect: invalid-parameter
    sample("d", dist.Categorical([0.5, 0.7]))  # expect: invalid-parameter
    sample("e", dist.Normal(y, np.array([1.0, 0.0])))  # expect: invalid-parameter
    s = sample("s", dist.HalfNormal(1))
    sample("f", dist.Normal(0, -s))  # expect: invalid-parameter
    sample("g", dist.Bernoulli(2 + s))  # expect: invalid-parameter
    sample("h", dist.Truncated(dist.Normal(0, -1), low=0))  # expect: invalid-parameter
    sample("i", dist.MultivariateNormal(np.zeros(2), [[1, 2], [2, 1]]))  # expect: invalid-parameter
    sample("j", dist.Binomial(10 * s, 0.5))
    if flag:
        sample("k", dist.Gamma(0, 1))  # expect: invalid-parameter
    for t in range(3):
        sample(("l", t), dist.Normal(0, t))  # expect: invalid-parameter


@model
def valid_parameters(scale):
    sample("a", dist.Normal(0, -scale))
    sample("b", dist.Bernoulli(0))
    sample("c", dist.Poisson(0))
    sample("d", dist.DiscreteUniform(3, 3))
    sample("e", dist.Binomial(sample("n", dist.Poisson(4)), 0.5))
    for t in range(3):
        if t > 0:
            sample(("f", t), dist.Normal(0, t))


@model
def impossible_values(n):
    p = sample("p", dist.Beta(1, 1))
    observe("a", dist.Bernoulli(p), [0, 1, 2])  # expect: observed-outside-support
    observe("b", dist.Poisson(p), 2.5)  # expect: observed-outside-support
    observe("c", dist.Binomial(10, p), 11)  # expect: observed-outside-support
    observe("d", dist.Binomial(n, p), -1)  # expect: observed-outside-support
    observe("e", dist.Uniform(0, p), 1.5)  # expect: observed-outside-support
    for i, value in enumerate([1.0, 0.0]):
        observe(("f", i), dist.LogNormal(p, 1), value)  # expect: observed-outside-support


@model
def possible_values(n):
    p = sample("p", dist.Beta(1, 1))
    observe("a", dist.Poisson(p), [0, np.nan, 2.0])
    observe("b", dist.Binomial(n, p), 11)
    observe("c", dist.Uniform(0, 3 * p), 1.5)
    observe("d", dist.Exponential(p), 0.0)
    for i, value in enumerate([1.0, 0.0]):
        if value > 0:
            observe(("e", i), dist.LogNormal(p, 1), value)
    if sample("z", dist.Bernoulli(p)):
        observe("f", dist.Bernoulli(p), 3)
    else:
        observe("f", dist.Poisson(p), 3)


@model
def shapes(y):
    a = sample("a", dist.Normal(np.zeros(3), 1), shape=4)  # expect: shape-mismatch
    b = sample("b", dist.Normal(0, 1), shape=3)
    observe("c", dist.Normal(b, 1), np.arange(5.0))  # expect: shape-mismatch
    mean = np.ones((5, 2)) @ b
    observe("d", dist.Normal(mean + a, 1), y)  # expect: shape-mismatch
    observe("e", dist.Normal(b, np.ones(2)), y)  # expect: shape-mismatch


@model
def indices(y):
    a = sample("a", dist.Normal(0, 1), shape=3)
    observe("fine", dist.Normal(a[-3] + a[np.array([0, 2])], 1), y)
    observe("constant", dist.Normal(a[3], 1), y)  # expect: index-out-of-range
    mean = 2 * a[np.array([1, 2, 3])]
    observe("codes", dist.Normal(mean, 1), y)  # expect: index-out-of-range
    for i in range(3):
        observe(("next", i), dist.Normal(a[i + 1], 1), y[i])  # expect: index-out-of-range
        if i < 2:
            observe(("guarded", i), dist.Normal(a[i + 1], 1), y[i])


@model
def improper(y):
    top = sample("top", dist.Flat(low=0))  # expect: improper-posterior
    sample("child", dist.Normal(0, top))
    lone = sample("lone", dist.Flat())  # expect: improper-posterior
    observe("y", dist.Normal(0, 1), y)


@model
def proper(y, hook):
    a = sample("a", dist.Flat())
    observe("y", dist.Normal(sample("b", dist.Normal(a, 1)), 1), y)
    factor("c_prior", -sample("c", dist.Flat()) ** 2)
    hook(sample("d", dist.Flat()))
    return sample("e", dist.Flat(0, 1))


@sg.model
def only_a_prior():
    return sample("a", dist.Flat())


@model(expect={"rate": "collapsed", "k": "summed"})
def expect_satisfied_by_exact_plan(y):
    observe("y", dist.Poisson(sample("rate", dist.Gamma(2, 1))), y)
    observe("z", dist.Normal(sample("k", dist.Bernoulli(0.5)), 1), y)


@model(expect={"rate": "collapsed", "mean": "exact", "noise": "sampled"})
def expect_violated(y):
    rate = sample("rate", dist.Gamma(2, 1))  # expect: plan-regression
    mean = sample("mean", dist.Normal(0, 1))  # expect: plan-regression
    observe("y", dist.Poisson(rate + 1), y)
    observe("z", dist.Normal(mean, sample("noise", dist.HalfCauchy(1))), y)


@model(expect={"renamed": "collapsed"})
def expect_names_unknown_site(y):  # expect: plan-regression
    observe("y", dist.Poisson(sample("rate", dist.Gamma(2, 1))), y)


@model
def while_loops(y):
    t = 0
    while t < len(y):
        observe("each", dist.Normal(0, 1), y[t])  # expect: duplicate-address
        observe(("counted", t), dist.Normal(0, 1), y[t])
        if t == 0:
            observe("first", dist.Normal(0, 1), y[t])
        t += 1
    while True:
        t -= 1
        if y[t] > 0:
            observe("last", dist.Normal(0, 1), y[t])
            break
