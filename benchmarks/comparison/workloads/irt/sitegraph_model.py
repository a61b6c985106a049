from sitegraph import dist, model, observe, sample


@model
def irt(y):
    items, people = y.shape
    sd_a = sample("sd_a", dist.HalfNormal(1))
    mu_b = sample("mu_b", dist.Normal(0, 3))
    sd_b = sample("sd_b", dist.HalfNormal(2))
    theta = sample("theta", dist.Normal(0, 1), shape=people)
    for i in range(items):
        a = sample(("a", i), dist.LogNormal(0, sd_a))
        b = sample(("b", i), dist.Normal(mu_b, sd_b))
        observe(("y", i), dist.Bernoulli(logits=a * (theta - b)), y[i])
