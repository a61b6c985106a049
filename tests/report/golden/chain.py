from sitegraph import dist, factor, model, observe, sample


@model
def chain(y, energy):
    start = sample("start", dist.DiscreteUniform(0, len(y)))
    tilt = sample("tilt", dist.Normal(0, 1))
    level = 0.0
    for t in range(len(y)):
        level = sample(("level", t), dist.Normal(level, 0.1))
        for i in range(3):
            if t >= start:
                observe(("y", t, i), dist.Normal(2 * level, 1), y[t, i])
    factor("energy", energy(tilt))
