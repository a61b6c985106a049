"""Simulated data for models of other shapes, which are compared with NumPyro alone."""

import numpy as np
from inputs import Workload, build_scalar_shapes


def draw_bernoulli(rng, logits):
    return (rng.logistic(size=np.shape(logits)) < logits).astype(int)


def simulate_crossed_logistic():
    rng, n, people, items = np.random.default_rng(1), 4000, 150, 40
    person, item, X = rng.integers(people, size=n), rng.integers(items, size=n), rng.normal(size=(n, 2))
    logits = 0.3 + X @ [0.5, -0.8] + rng.normal(0, 0.8, people)[person] + rng.normal(0, 0.5, items)[item]
    data = {"people": people, "items": items, "person": person, "item": item, "X": X, "y": draw_bernoulli(rng, logits)}
    return Workload(
        data, {}, build_scalar_shapes("alpha", "sd_person", "sd_item") | {"beta": (2,), "u": (people,), "v": (items,)}
    )


def simulate_crossed_normal():
    """At twice this size, NumPyro's memory grows without end."""
    rng, n, people, items = np.random.default_rng(2), 10_000, 1000, 150
    person, item = rng.integers(people, size=n), rng.integers(items, size=n)
    y = rng.normal(3 + rng.normal(0, 0.6, people)[person] + rng.normal(0, 0.4, items)[item])
    data = {"people": people, "items": items, "person": person, "item": item, "y": y}
    return Workload(
        data, {}, build_scalar_shapes("alpha", "sd_person", "sd_item", "sigma") | {"u": (people,), "v": (items,)}
    )


def simulate_horseshoe():
    rng, n, p = np.random.default_rng(3), 200, 40
    X = rng.normal(size=(n, p))
    y = rng.normal(1 + X[:, :4] @ [2.0, -1.5, 1.0, 0.5])
    return Workload({"X": X, "y": y}, {}, build_scalar_shapes("alpha", "sigma", "tau") | {"local": (p,), "beta": (p,)})


def simulate_ordinal():
    rng, n = np.random.default_rng(4), 1500
    X = rng.normal(size=(n, 5))
    y = np.searchsorted([-2.0, -0.5, 0.6, 2.0], X @ rng.normal(0, 0.7, 5) + rng.logistic(size=n))
    return Workload({"X": X, "y": y}, {}, {"beta": (5,), "cuts": (4,)})


def simulate_latent_gp():
    rng, n = np.random.default_rng(5), 40
    x = np.linspace(0, 10, n)
    y = rng.poisson(np.exp(1.5 + np.sin(x)))
    return Workload({"x": x, "y": y}, {}, build_scalar_shapes("mean", "amplitude", "length") | {"f": (n,)})


def simulate_gp_regression():
    rng, n = np.random.default_rng(6), 120
    x = np.sort(rng.uniform(0, 10, n))
    y = rng.normal(np.sin(x) + 0.5 * np.cos(2.3 * x), 0.3)
    return Workload({"x": x, "y": y}, {}, build_scalar_shapes("amplitude", "length", "sigma"))


def simulate_irt():
    rng, people, items = np.random.default_rng(7), 200, 20
    logits = rng.lognormal(0, 0.4, (items, 1)) * (rng.normal(size=people) - rng.normal(0, 1.2, (items, 1)))
    parameters = build_scalar_shapes("sd_a", "mu_b", "sd_b") | {"a": (items,), "b": (items,), "theta": (people,)}
    return Workload({"y": draw_bernoulli(rng, logits)}, {}, parameters)


def simulate_correlated_effects():
    rng, groups, each = np.random.default_rng(8), 40, 10
    group, x = np.repeat(np.arange(groups), each), np.tile(np.linspace(-1, 1, each), groups)
    effects = rng.multivariate_normal([2.0, 1.0], [[1.0, 0.3], [0.3, 0.36]], groups)
    y = rng.normal(effects[group, 0] + effects[group, 1] * x, 0.7)
    parameters = build_scalar_shapes("sigma", "rho") | {"mu": (2,), "sd": (2,), "effects": (groups, 2)}
    return Workload({"groups": groups, "group": group, "x": x, "y": y}, {}, parameters)


def simulate_volatility():
    rng, steps = np.random.default_rng(9), 500
    h = np.full(steps, -1.0)
    for t in range(1, steps):
        h[t] = rng.normal(-1 + 0.95 * (h[t - 1] + 1), 0.25)
    return Workload(
        {"y": rng.normal(0, np.exp(h / 2))}, {}, build_scalar_shapes("mu", "phi", "sigma") | {"h": (steps,)}
    )


def simulate_survival():
    rng, n = np.random.default_rng(10), 1000
    X, ends = rng.normal(size=(n, 4)), rng.uniform(1, 6, n)
    times = np.exp(1 + X @ [0.4, -0.3, 0.0, 0.2]) * rng.weibull(1.5, n)
    return Workload(
        {"X": X, "ends": ends, "t": np.minimum(times, ends)}, {}, build_scalar_shapes("alpha", "k") | {"beta": (4,)}
    )


def simulate_four_clusters():
    rng, n = np.random.default_rng(11), 600
    z = rng.choice(4, n, p=[0.2, 0.3, 0.35, 0.15])
    y = rng.normal(np.array([-6.0, -2.0, 2.0, 6.0])[z], np.array([0.8, 1.0, 0.7, 1.1])[z])
    return Workload({"y": y}, {}, dict.fromkeys(("weights", "mu", "sigma"), (4,)))


def simulate_epidemic():
    rng, days, size = np.random.default_rng(12), 100, 10_000.0
    susceptible, infected, cases = 0.998, 0.002, []
    for _ in range(days):
        new = 0.3 * susceptible * infected
        susceptible, infected = susceptible - new, infected + new - 0.12 * infected
        cases.append(rng.negative_binomial(15, 15 / (15 + size * new)))
    return Workload(
        {"size": size, "cases": np.array(cases)}, {}, build_scalar_shapes("contact", "recovery", "start", "phi")
    )


def simulate_abundance():
    rng, sites = np.random.default_rng(13), 100
    x = rng.normal(size=sites)
    y = rng.binomial(rng.poisson(np.exp(1.5 + 0.5 * x))[:, None], 0.4, (sites, 4))
    return Workload({"x": x, "y": y}, {}, build_scalar_shapes("alpha", "beta", "p"))


def simulate_anova():
    rng, n, rows, columns = np.random.default_rng(14), 1000, 30, 8
    row, column = rng.integers(rows, size=n), rng.integers(columns, size=n)
    y = rng.normal(5 + rng.normal(0, 0.7, rows)[row] + rng.normal(0, 0.4, columns)[column])
    data = {"rows": rows, "columns": columns, "row": row, "column": column, "y": y}
    return Workload(
        data, {}, build_scalar_shapes("mean", "sd_row", "sd_column", "sigma") | {"a": (rows,), "b": (columns,)}
    )


WIDE = {
    "crossed_logistic": simulate_crossed_logistic,
    "crossed_normal": simulate_crossed_normal,
    "horseshoe": simulate_horseshoe,
    "ordinal": simulate_ordinal,
    "latent_gp": simulate_latent_gp,
    "gp_regression": simulate_gp_regression,
    "irt": simulate_irt,
    "correlated_effects": simulate_correlated_effects,
    "volatility": simulate_volatility,
    "survival": simulate_survival,
    "four_clusters": simulate_four_clusters,
    "epidemic": simulate_epidemic,
    "abundance": simulate_abundance,
    "anova": simulate_anova,
}
