from sitegraph import dist, model, observe, sample


@model
def crossed_logistic(people, items, person, item, X, y):
    alpha = sample("alpha", dist.Normal(0, 2))
    beta = sample("beta", dist.Normal(0, 2), shape=X.shape[1])
    sd_person = sample("sd_person", dist.HalfNormal(1))
    sd_item = sample("sd_item", dist.HalfNormal(1))
    u = sample("u", dist.Normal(0, sd_person), shape=people)
    v = sample("v", dist.Normal(0, sd_item), shape=items)
    observe("y", dist.Bernoulli(logits=alpha + X @ beta + u[person] + v[item]), y)
