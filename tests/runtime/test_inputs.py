"""Category codes of -1, narrow integers, column shapes and imputed indices."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample

LABELS = ["a", "b", None]
Y = np.array([1.0, 2.0, 20.0])
AGE = np.array([100, 20, 120], np.uint8)


@model
def groups(select, group, y=Y):
    observe("y", dist.Normal(select(sample("effect", dist.Normal(0, 10), shape=2), group), 1), y)


def select_after_centering(effect, group):
    group["x"] = group.x - 1
    codes, sign = group["code"], -1
    return sign * effect[codes]


@pytest.mark.parametrize(
    ("select", "codes"),
    [
        (lambda effect, group: effect[group], pd.Categorical(LABELS).codes),
        (lambda effect, group: effect[group], pd.factorize(pd.Series(LABELS))[0]),
        (lambda effect, group: effect[group], [0, 1, -1]),
        (lambda effect, group: np.take(effect, group), np.array([0, 1, -1])),
        (lambda effect, group: effect[group.cat.codes], pd.Series(LABELS, dtype="category")),
        (lambda effect, group: effect[pd.factorize(group)[0]], pd.Series(LABELS)),
        (lambda effect, group: [effect[code] for code in group], np.array([0, 1, -1])),
        (lambda effect, group: [effect[code] * y for code, y in zip(group, Y - 1, strict=True)], np.array([0, 1, -1])),
        (lambda effect, group: effect[group.reshape(-1)], np.array([0, 1, -1])),
        (lambda effect, group: effect[np.array([0, 0, 1]) * 2 + group], np.array([0, 1, -1])),
        (select_after_centering, pd.DataFrame({"code": [0, 1, -1], "x": Y})),
        (lambda effect, group: [effect[group[i]] for i in range(3)], np.array([0, 1, -1])),
    ],
)
def test_missing_code_as_index_is_an_error(select, codes):
    with pytest.raises(sg.Error, match="`group` is the code of a missing category"):
        sg.infer(groups(select, codes), seed=1)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda effect, group: effect[-1] * group, [0, 7, -7]),
        (lambda effect, group: [effect[t - 1] for t in range(3)], [7, 5, 7]),
        (lambda effect, group: np.where(group >= 0, effect[group], 0), [5, 7, 0]),
        (lambda effect, group: effect[group % 2], [5, 7, 7]),
    ],
)
def test_negative_index_in_the_source_counts_from_the_end(select, expected):
    log_prior = stats.norm.logpdf([5, 7], 0, 10).sum()
    log_density = sg.log_density(groups(select, np.array([0, 1, -1])), {"effect": [5, 7]})
    assert log_density == approx(log_prior + stats.norm.logpdf(Y, expected).sum())


@model
def panel(select, group):
    observe("y", dist.Normal(select(sample("effect", dist.Normal(0, 10), shape=(2, 3)), group, np.arange(1, 4)), 1), Y)


def select_by_key(effect, group, t):
    key = group, t - 1
    return effect[key]


@pytest.mark.parametrize(
    "select",
    [
        lambda effect, group, t: effect[group, t - 1],
        lambda effect, group, t: effect[group, -1],
        lambda effect, group, t: effect.ravel()[group * 3 + t - 1],
        lambda effect, group, t: effect.ravel()[(t - 1) + 3 * group],
        lambda effect, group, t: effect[np.repeat(group, len(t) - 2), 0],
        lambda effect, group, t: effect[group.reshape(-1, 1), 0][:, 0],
        lambda effect, group, t: effect[np.where(t - 1 > 0, group, 0), 0],
        select_by_key,
    ],
)
def test_missing_code_beside_a_subtraction_is_an_error(select):
    with pytest.raises(sg.Error, match="`group` is the code of a missing category"):
        sg.infer(panel(select, np.array([0, 1, -1])), seed=1)


def select_after_decrement(effect, group):
    group -= 1
    return effect[group]


@pytest.mark.parametrize("code", [0, -1])
@pytest.mark.parametrize(
    "select",
    [
        lambda effect, group: effect[group - 1],
        lambda effect, group: effect[np.asarray(group).astype(int) - 1],
        lambda effect, group: [effect[code - 1] for code in group],
        lambda effect, group: [effect[group[i] - 1] for i in range(len(group))],
        select_after_decrement,
    ],
)
def test_one_based_code_below_one_is_an_error(select, code):
    with pytest.raises(sg.Error, match="`group` has a code below 1"):
        sg.infer(groups(select, np.array([1, 2, code])), seed=1)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda effect, group: np.where(group > 0, effect[group - 1], 0), [5, 7, 0]),
        (lambda effect, group: effect[np.maximum(group - 1, 0)], [5, 7, 5]),
        (lambda effect, group: effect[(group - 1) % 2], [5, 7, 7]),
        (lambda effect, group: [effect[t - 1] for t in range(len(group))], [7, 5, 7]),
    ],
)
def test_handled_zero_code_is_scored_without_instrumentation(select, expected):
    program = groups(select, np.array([1, 2, 0]))
    log_prior = stats.norm.logpdf([5, 7], 0, 10).sum()
    assert sg.log_density(program, {"effect": [5, 7]}) == approx(log_prior + stats.norm.logpdf(Y, expected).sum())
    assert program.hooks is None


def test_missing_code_as_observation_is_an_error():
    @model
    def shares(codes):
        observe("label", dist.Categorical(sample("p", dist.Dirichlet(np.ones(2)))), codes)

    with pytest.raises(sg.Error, match=r"site `label`.*code of a missing category"):
        sg.infer(shares(pd.Categorical(LABELS).codes), seed=1)


def accumulate_ages(_):
    total = 0
    for age in AGE:
        total += age
        total += age
    return total - 390


def test_overflow_of_a_narrow_array_in_place_is_an_error():
    def subtract(_):
        ages = AGE.copy()
        ages -= 50
        return ages

    with pytest.raises(sg.Error, match="uint8 cannot store -30 at index 1"):
        sg.infer(location(subtract, None), seed=1)


@model
def location(transform, data):
    observe("y", dist.Normal(sample("mu", dist.Normal(0, 1e5)), 1), transform(data))


@pytest.mark.parametrize(
    ("transform", "data"),
    [
        (lambda age: (age - 50) * 3, AGE),
        (lambda age: (age - 50) * 3, AGE.astype(np.int8)),
        (lambda age: (age - 50) * 3, AGE.astype(np.uint64)),
        (lambda age: [(entry - 50) * 3 for entry in age], list(AGE)),
        (lambda data: (data["age"] - 50) * 3, {"age": AGE}),
        (lambda data: (data.age - 50) * 3, pd.DataFrame({"age": AGE})),
        (lambda data: (data.age - 50) * 3, pd.DataFrame({"age": AGE}, dtype="UInt8")),
        (lambda data: (data.age - 50) * 3, SimpleNamespace(age=AGE)),
        (lambda _: (AGE - 50) * 3, None),
        (lambda _: np.full(3, accumulate_ages(None)), None),
        (lambda _: [(AGE[i] - 50) * 3 for i in range(3)], None),
    ],
)
def test_narrow_integers_do_not_wrap(transform, data):
    posterior = sg.infer(location(transform, data), seed=1)
    assert posterior.plan.method == "exact"
    assert posterior["mu"].mean() == approx(90, abs=0.05)


@model
def line(x, y, offset=0.0):
    observe("y", dist.Normal(sample("slope", dist.Normal(0, 10)) * x + offset, 1), y)


@pytest.mark.parametrize("run", [sg.infer, sg.simulate, lambda program: sg.log_density(program, {"slope": 1})])
@pytest.mark.parametrize(
    ("arguments", "shapes"),
    [
        ((Y, Y[:, None]), r"\(3, 1\).*\(3,\)"),
        ((Y[:, None], Y), r"\(3,\).*\(3, 1\)"),
        ((Y[:, None], Y, Y), r"\(3,\).*\(3, 3\)"),
    ],
)
def test_column_broadcast_against_rows_is_an_error(arguments, shapes, run):
    with pytest.raises(sg.Error, match=f"site `y`.*{shapes}"):
        run(line(*arguments))


@pytest.mark.parametrize(
    ("x", "y"), [(Y, 2.0), (Y, np.ones((3, 3))), (Y[:, None], np.ones((3, 3))), (Y[:2], Y[:, None])]
)
def test_other_broadcasts_are_scored(x, y):
    expected = stats.norm.logpdf(1, 0, 10) + stats.norm.logpdf(y, x).sum()
    assert sg.log_density(line(x, y), {"slope": 1}) == approx(expected)


@model
def observed_residual(x, y):
    residual = y - sample("slope", dist.Normal(0, 10)) * x
    observe("residual", dist.Normal(0, 1), residual)


@model
def squared_residual(x, y):
    mean = sample("slope", dist.Normal(0, 10)) * x
    factor("fit", -0.5 * np.sum((np.log(y) - mean) ** 2))


@pytest.mark.parametrize("regression", [observed_residual, squared_residual], ids=repr)
@pytest.mark.parametrize(("x", "y", "name"), [(Y + 1, Y[:, None], "y"), (Y[:, None] + 1, Y, "x")])
def test_residual_of_column_and_row_is_an_error(regression, x, y, name):
    with pytest.raises(sg.Error, match=rf"to \(3, 3\).*Flatten `{name}`"):
        sg.infer(regression(x, y), seed=1)


@model
def scored_by_factor(score, x, y):
    factor("fit", score(sample("slope", dist.Normal(0, 10)), x, y))


@pytest.mark.parametrize("run", [sg.infer, lambda program: sg.log_density(program, {"slope": 1})])
@pytest.mark.parametrize(("x", "y", "name"), [(Y + 1, Y[:, None], "y"), (Y[:, None] + 1, Y, "x")])
@pytest.mark.parametrize(
    "score",
    [
        lambda slope, x, y: dist.Normal(slope * x, 1).log_prob(y),
        lambda slope, x, y: dist.Normal(loc=slope * x, scale=1).log_sf(y).sum(),
        lambda slope, x, y: dist.Truncated(dist.Normal(slope * x, 1), low=0).log_prob(y),
        lambda slope, x, y: stats.norm.logpdf(y, loc=slope * x),
        lambda slope, x, y: stats.norm(slope * x).logpdf(y),
    ],
)
def test_log_prob_of_column_and_row_is_an_error(score, x, y, name, run):
    with pytest.raises(sg.Error, match=rf"to \(3, 3\).*Flatten `{name}`"):
        run(scored_by_factor(score, x, y))


@pytest.mark.parametrize(
    ("score", "y"),
    [
        (lambda slope, x, y: dist.Normal(slope * x, 1).log_prob(y[:, None]), Y),
        (lambda slope, x, y: dist.Normal(slope * x, 1).log_prob(y.ravel()[:, None]), Y[:, None]),
        (lambda slope, x, y: dist.Normal(slope * x[None, :], 1).log_prob(y), Y[:, None]),
    ],
)
def test_log_prob_with_explicit_axis_broadcasts(score, y):
    expected = stats.norm.logpdf(1, 0, 10) + stats.norm.logpdf(Y[:, None], Y + 1).sum()
    assert sg.log_density(scored_by_factor(score, Y + 1, y), {"slope": 1}) == approx(expected)


def test_log_prob_of_two_columns_is_compiled():
    @model
    def regression(x, y):
        factor("fit", dist.Normal(sample("slope", dist.Normal(0, 10)) * x, 1).log_prob(y))

    posterior = sg.infer(regression(Y[:, None], 2 * Y[:, None]), seed=1)
    assert posterior.plan.method != "mh", posterior.plan
    assert posterior["slope"].mean() == approx(2, abs=0.01)


def test_log_prob_outside_a_model_broadcasts():
    assert dist.Normal(Y + 1, 1).log_prob(Y[:, None]) == approx(stats.norm.logpdf(Y[:, None], Y + 1))


def test_outer_difference_is_scored():
    @model
    def repulsion(x, z):
        distances = np.abs(x - x.T) + np.abs(x - x.ravel()) + np.abs(x - z[None, :])
        factor("distances", -sample("rate", dist.Exponential(1)) * distances)

    expected = -1 - 2 * np.abs(Y[:, None] - Y).sum() - np.abs(Y[:, None] - 2 * Y).sum()
    assert sg.log_density(repulsion(Y[:, None], 2 * Y), {"rate": 1}) == approx(expected)


RATES = np.array([0.1, 0.01])
GRADE = np.array([0, 0, 1, 1, np.nan, np.nan, np.nan])
LIFETIME = np.array([5.0, 12.0, 80.0, 150.0, 3.0, 200.0, 25.0])
FAMILIES = [dist.Bernoulli, lambda p: dist.Binomial(1, p), lambda p: dist.Categorical(np.array([1 - p, p]))]


@model
def imputed_vector(family, grades):
    grade = observe("grade", family(sample("share", dist.Beta(2, 2))), grades)
    observe("lifetime", dist.Exponential(RATES[grade]), LIFETIME)


@model
def imputed_loop(family, grades):
    share = sample("share", dist.Beta(2, 2))
    for i in range(len(grades)):
        grade = observe(("grade", i), family(share), grades[i])
        observe(("lifetime", i), dist.Exponential(RATES[grade]), LIFETIME[i])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("variant", [imputed_vector, imputed_loop], ids=repr)
def test_imputed_class_as_index(variant, family):
    grid = np.linspace(0, 1, 2001)[:, None]
    likelihoods = RATES * np.exp(-RATES * LIFETIME[4:, None])
    weights = (grid * (1 - grid))[:, 0] ** 3 * ((1 - grid) * likelihoods[:, 0] + grid * likelihoods[:, 1]).prod(axis=1)
    posterior = sg.infer(variant(family, GRADE), seed=1)
    assert posterior.plan.method != "mh", posterior.plan
    assert posterior["share"].mean() == approx(np.average(grid[:, 0], weights=weights), abs=0.02)


def test_explicit_parameter_column_scores_every_pair():
    @model
    def all_pairs(y):
        observe("y", dist.Normal(sample("mean", dist.Normal(0, 1), shape=2)[:, None], 1), y)

    y = np.array([2.0, 0.5])
    assert sg.infer(all_pairs(y), seed=1)["mean"].mean(axis=0) == pytest.approx([y.sum() / 3] * 2, abs=0.04)
