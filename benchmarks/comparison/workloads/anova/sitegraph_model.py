from sitegraph import dist, model, observe, sample


@model
def anova(rows, columns, row, column, y):
    mean = sample("mean", dist.Normal(0, 10))
    sd_row = sample("sd_row", dist.HalfNormal(1))
    sd_column = sample("sd_column", dist.HalfNormal(1))
    sigma = sample("sigma", dist.HalfNormal(2))
    a = sample("a", dist.ZeroSumNormal(sd_row, (rows,)))
    b = sample("b", dist.ZeroSumNormal(sd_column, (columns,)))
    observe("y", dist.Normal(mean + a[row] + b[column], sigma), y)
