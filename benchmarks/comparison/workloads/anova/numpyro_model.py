import numpyro.distributions as dist
from numpyro import sample


def model(rows, columns, row, column, y):
    mean = sample("mean", dist.Normal(0, 10))
    sd_row = sample("sd_row", dist.HalfNormal(1))
    sd_column = sample("sd_column", dist.HalfNormal(1))
    sigma = sample("sigma", dist.HalfNormal(2))
    a = sample("a", dist.ZeroSumNormal(sd_row, (rows,)))
    b = sample("b", dist.ZeroSumNormal(sd_column, (columns,)))
    sample("y", dist.Normal(mean + a[row] + b[column], sigma), obs=y)
