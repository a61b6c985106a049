import numpyro.distributions as dist
from numpyro import sample


def model(people, items, person, item, y):
    alpha = sample("alpha", dist.Normal(0, 5))
    sd_person = sample("sd_person", dist.HalfNormal(1))
    sd_item = sample("sd_item", dist.HalfNormal(1))
    sigma = sample("sigma", dist.HalfNormal(1))
    u = sample("u", dist.Normal(0, sd_person).expand([people]))
    v = sample("v", dist.Normal(0, sd_item).expand([items]))
    sample("y", dist.Normal(alpha + u[person] + v[item], sigma), obs=y)
