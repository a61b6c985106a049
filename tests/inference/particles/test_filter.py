import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample
from sitegraph.inference.base.particle_settings import RESAMPLING_SCHEMES
from sitegraph.inference.particles.compiled.ancestry import Ancestry
from sitegraph.inference.statistics.resampling import draw_parent_indices

from ..accuracy import infer_capturing_warnings
from .reference_values import GRID, RETURNS, assert_runs_agree, run_forward_backward, solve_volatility, volatility


@pytest.mark.parametrize("scheme", RESAMPLING_SCHEMES)
def test_resampling_offspring_counts_are_proportional_to_weights(scheme):
    weights = np.array([0, 0.1, 0.33, 0, 0.5, 0.07, 0])
    rng = np.random.default_rng(0)
    with np.errstate(divide="ignore"):
        counts = np.array(
            [np.bincount(draw_parent_indices(np.log(weights), 5, scheme, rng), minlength=7) for _ in range(4000)]
        )
    assert np.all(np.abs(counts.mean(axis=0) - 5 * weights) <= 4.5 * counts.std(axis=0) / 4000**0.5)
    assert np.all(counts.var(axis=0) <= 1.15 * 5 * weights * (1 - weights))


@pytest.mark.parametrize("scheme", RESAMPLING_SCHEMES)
def test_filter_is_unbiased(scheme):
    log_evidence, means = solve_volatility(0.7)
    assert_runs_agree(
        volatility(RETURNS, 0.7), log_evidence, {"h": means}, run_count=60, particles=500, resampling=scheme
    )


def test_evidence_error_matches_standard_deviation_across_seeds():
    posts = [sg.infer(volatility(RETURNS, 0.7), "smc", seed=seed) for seed in range(100)]
    reported_error = np.sqrt(np.mean([post.log_evidence_error**2 for post in posts]))
    assert 0.7 < reported_error / np.std([post.log_evidence for post in posts]) < 1.4


def test_importance_sampling_is_unbiased():
    log_evidence, means = solve_volatility(0.7)
    assert_runs_agree(volatility(RETURNS, 0.7), log_evidence, {"h": means}, "importance", particles=20_000)


def test_history_records_each_barrier():
    post = sg.infer(volatility(RETURNS, 0.7), "smc", seed=1, particles=500, genealogy=True, threshold=0.7)
    history = post.history
    assert [barrier.address for barrier in history] == [("y", t) for t in range(20)]
    assert np.array_equal(history.resampled[:-1], history.ess[:-1] < 350) and history.resampled.any()
    assert history.log_mean_weight.sum() == pytest.approx(post.log_evidence)
    assert history[-1].ess == pytest.approx(post.ess)
    root_ancestors = np.arange(500)
    for ancestors in history.ancestors[::-1]:
        root_ancestors = ancestors[root_ancestors]
    assert post.distinct_count(("h", 0)) == len(set(root_ancestors)) < post.distinct_count(("h", 19)) == 500


def test_filter_draws_are_determined_by_seed():
    first, repeated, other = (sg.infer(volatility(RETURNS, 0.7), "smc", seed=seed)["h"] for seed in (1, 1, 2))
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_independent_runs_are_pooled():
    post = sg.infer(volatility(RETURNS, 0.7), "smc", seed=1, chains=24)
    log_evidence, means = solve_volatility(0.7)
    query = post.query("h")
    assert post.count == 24 * 4000 and abs(post.log_evidence - log_evidence) < 4.5 * post.log_evidence_error
    run_errors = (query.weights[:, None] * (query.samples - means)).reshape(24, 4000, 20).sum(axis=1)
    assert np.all(np.abs(query.mean - means) < 4.5 * run_errors.std(axis=0, ddof=1) * 24**0.5)


def test_filter_warns_about_path_degeneracy():
    post, has_warned = infer_capturing_warnings(volatility(np.tile(RETURNS, 30), 0.7), "smc", seed=1, particles=300)
    assert has_warned and "`h`" in post.problems[0] and post.distinct_count(("h", 0)) < 5


def test_ancestry_prunes_only_extinct_lineages():
    rng = np.random.default_rng(0)
    size = 200
    generations = 3000
    log = np.column_stack([np.arange(generations), np.sort(rng.integers(size, size=(generations, size)), axis=1)])
    pruned = Ancestry(size)
    unpruned = Ancestry(size)
    unpruned.append_generations(log)
    for rows in np.split(log, 100):
        pruned.append_generations(rows)
        pruned.prune_extinct_lineages()
    assert np.array_equal(pruned.trace_lineages(np.arange(size)), unpruned.trace_lineages(np.arange(size)))
    assert np.array_equal(pruned.find_root_ancestors(), unpruned.find_root_ancestors())
    assert pruned.node_count < generations + 4 * size * np.log(size)


@model
def counts(y):
    """A running sum, of which each step reads only the last value."""
    alive = 12
    for t in range(len(y)):
        alive = alive - sample(("deaths", t), dist.Binomial(alive, 0.2)) + sample(("births", t), dist.Poisson(2.0))
        deterministic(("alive", t), alive)
        observe(("y", t), dist.Poisson(alive + 0.5), y[t])


def test_filter_handles_count_state_and_missing_value():
    y = np.array([14, 9, np.nan, 6, 8, 13, 15, 11])
    sizes = np.arange(60)
    transitions = stats.binom.pmf(sizes, sizes[:, None], 0.8) @ stats.poisson.pmf(sizes - sizes[:, None], 2.0)
    likelihoods = np.nan_to_num(stats.poisson.pmf(y[:, None], sizes + 0.5), nan=1.0)
    log_evidence, smoothed = run_forward_backward(transitions[12], transitions, likelihoods)
    assert_runs_agree(counts(y), log_evidence, {"alive": smoothed @ sizes}, particles=1000)


@model
def substeps(y):
    x = np.zeros(len(y) + 1)
    for t in range(len(y)):
        now = x[t]
        for k in range(2):
            now = np.sin(now) + sample(("push", t, k), dist.Logistic(0, 0.4))
        x[t + 1] = deterministic(("x", t), now)
        factor(("pull", t), -0.1 * now**2)
        factor(("seen", t), -(np.abs(now - y[t]) ** 2), barrier=True)


def test_filter_handles_nested_recurrences_and_factors():
    y = np.array([0.5, 1.5, -0.3, 0.2, 1.0])
    step = GRID[1] - GRID[0]
    substep_transitions = stats.logistic.pdf(GRID, np.sin(GRID[:, None]), 0.4) * step
    likelihoods = np.exp(-0.1 * GRID**2 - (GRID - y[:, None]) ** 2)
    log_evidence, smoothed = run_forward_backward(
        (substep_transitions @ substep_transitions)[len(GRID) // 2],
        substep_transitions @ substep_transitions,
        likelihoods,
    )
    post = assert_runs_agree(substeps(y), log_evidence, {"x": smoothed @ GRID}, particles=1000)
    assert post.history.address == [("seen", t) for t in range(5)]


@model
def budgeted(y):
    total = 0
    for t in range(len(y)):
        total += (n := sample(("n", t), dist.Poisson(2.0)))
        observe(("y", t), dist.Binomial(n, 0.5), y[t])
    factor("budget", -0.1 * total)


def test_filter_stores_running_sum_without_its_terms():
    y = np.tile([1, 0, 2, 1], 3)
    tilted_rate = np.exp(-0.1)  # n − y is Poisson(1) before the factor, and Poisson(rest) after
    expected = stats.poisson.logpmf(y, 1).sum() - 0.1 * y.sum() + len(y) * (tilted_rate - 1)
    post = assert_runs_agree(budgeted(y), expected, {"n": y + tilted_rate}, particles=1000)
    assert "state dimension 2" in repr(post.plan)


@model
def jumps(y):
    level = 0.0
    for t in range(len(y)):
        if sample(("jumps", t), dist.Bernoulli(0.3)):
            level = sample(("to", t), dist.StudentT(5, 0.5 * level, 1.0))
        observe(("y", t), dist.Normal(deterministic(("level", t), level), 0.7), y[t])


def test_filter_masks_conditional_latents():
    y = np.array([0.2, 2.1, 1.7, -1.0, -1.4, 0.1])
    grid = np.linspace(-12, 12, 481)
    transitions = 0.7 * np.eye(481) + 0.3 * stats.t.pdf(grid, 5, 0.5 * grid[:, None]) * 0.05
    log_evidence, smoothed = run_forward_backward(transitions[240], transitions, stats.norm.pdf(y[:, None], grid, 0.7))
    post = assert_runs_agree(jumps(y), log_evidence, {"level": smoothed @ grid}, particles=1000)
    assert np.array_equal(np.ma.getmaskarray(post["to"]), post["jumps"] == 0)


@model
def drawn_in_steps(distributions):
    for t in range(2):
        for name, distribution in distributions.items():
            sample((name, t), distribution)
        observe(("y", t), dist.Normal(0, 1), 0.0)


def test_filter_draws_each_family_from_its_distribution():
    cases = {
        "student": (dist.StudentT(3, 1, 2), stats.t(3, 1, 2)),
        "cauchy": (dist.HalfCauchy(2), stats.halfcauchy(0, 2)),
        "laplace": (dist.Laplace(1, 2), stats.laplace(1, 2)),
        "gumbel": (dist.Gumbel(1, 2), stats.gumbel_r(1, 2)),
        "lognormal": (dist.LogNormal(1, 0.5), stats.lognorm(0.5, 0, np.e)),
        "gamma": (dist.Gamma(0.3, 2), stats.gamma(0.3, 0, 0.5)),
        "weibull": (dist.Weibull(2, 3), stats.weibull_min(3, 0, 2)),
        "beta": (dist.Beta(0.4, 3), stats.beta(0.4, 3)),
        "uniform": (dist.Uniform(1, 3), stats.uniform(1, 2)),
        "truncated": (dist.Truncated(dist.Normal(0, 1), 0.5), stats.truncnorm(0.5, np.inf)),
        "binomial": (dist.Binomial(5000, 0.7), stats.binom(5000, 0.7)),
        "poisson": (dist.Poisson(300.0), stats.poisson(300)),
        "geometric": (dist.Geometric(0.2), stats.geom(0.2, -1)),
        "negative": (dist.NegativeBinomial2(6, 2), stats.nbinom(2, 0.25)),
        "die": (dist.DiscreteUniform(1, 6), stats.randint(1, 7)),
        "labels": (dist.Categorical([0.2, 0.5, 0.3]), stats.rv_discrete(values=([0, 1, 2], [0.2, 0.5, 0.3]))),
        "shares": (dist.Dirichlet([1.0, 2.0, 0.5]), stats.beta(2, 1.5)),
        "tallies": (dist.Multinomial(20, [0.2, 0.5, 0.3]), stats.binom(20, 0.5)),
    }
    program = drawn_in_steps({name: distribution for name, (distribution, _) in cases.items()})
    post = sg.infer(program, "importance", seed=1, particles=40_000, collapse=False)
    rng = np.random.default_rng(0)
    assert post.plan.native and abs(post.log_evidence - 2 * stats.norm.logpdf(0)) < 4.5 * post.log_evidence_error
    for name, (_, distribution) in cases.items():
        query = post.query((name, 1))
        x = (query.samples if query.samples.ndim == 1 else query.samples[:, 1])[query.weights > 0]
        ranks = distribution.cdf(x) - (rng.random(len(x)) * distribution.pmf(x) if hasattr(distribution, "pmf") else 0)
        assert stats.kstest(ranks, "uniform").pvalue > 1e-5, name


@model
def bounded(y):
    x = 0.0
    for t in range(len(y)):
        x = sample(("x", t), dist.Uniform(x - 1, x + 1))
        observe(("y", t), dist.Uniform(x - 0.5, x + 0.5), y[t])


@pytest.mark.parametrize("method", ["smc", "importance", "pmmh"])
def test_zero_weight_error_names_barrier(method):
    with pytest.raises(sg.InferenceError, match=r"weight zero at `y\[2\]` \(line \d+\)"):
        sg.infer(bounded([0.1, 0.5, 9.0, 1.0]), method, seed=1)
