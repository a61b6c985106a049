from sitegraph import dist, model, observe, sample


@model
def epidemic(size, cases):
    contact = sample("contact", dist.Beta(3, 6))
    recovery = sample("recovery", dist.Beta(2, 12))
    start = sample("start", dist.Beta(2, 500))
    phi = sample("phi", dist.Gamma(2, 0.1))
    susceptible, infected = 1 - start, start
    for day in range(len(cases)):
        new = contact * susceptible * infected
        susceptible, infected = susceptible - new, infected + new - recovery * infected
        observe(("cases", day), dist.NegativeBinomial2(size * new, phi), cases[day])
