"""Gaussian blocks against reference execution, which is exactly quadratic in them, and against mpmath."""

import itertools
import pickle

import mpmath
import numpy as np
import pytest
from scipy import special, stats

import sitegraph as sg
from sitegraph import deterministic, dist, model, observe, sample
from sitegraph.inference.density import draw_reconstruction
from sitegraph.inference.density.native_target import NativeTarget
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool

from .accuracy import assert_marginalization_identity, assert_mean, assert_quantiles_match, infer_without_fallback

rng = np.random.default_rng(0)
X, Y, G, H = rng.normal(size=40), rng.normal(size=40), rng.integers(3, size=40), rng.integers(2, size=40)
WITH_MISSING = [0.3, None, 1.2, -0.4, None]
KERNEL_MATRIX = np.exp(-0.1 * np.subtract.outer(np.arange(9.0), np.arange(9.0)) ** 2)


def crossed(s):
    x = sample("x", dist.Normal(0, s), shape=6)
    observe("y", dist.Normal(x[:3][G] + s * x[3:5][H] + x[5] * X + np.sin(s), 1 + s * H), Y)


def correlated(s):
    x = sample("x", dist.MultivariateNormal(np.array([1.0, s]), np.array([[s, 0.3 * s], [0.3 * s, 1 + s]])), shape=3)
    observe("y", dist.Normal(x[G, 0] + x[G, 1] * X, s), Y)


def by_precision(s):
    x = sample("x", dist.MultivariateNormal(0.0, precision_matrix=s * np.linalg.inv(KERNEL_MATRIX[:3, :3] + np.eye(3))))
    observe("y", dist.MultivariateNormal(x[::-1], scale_tril=np.array([[1, 0, 0], [s, 1, 0], [0, 1, s]])), Y[:3])


def gaussian_process(s):
    x = sample("x", dist.MultivariateNormal(np.full(9, s), s * KERNEL_MATRIX**s + 0.01 * np.eye(9)))
    observe("y", dist.Normal(x[G * 3 + H], 0.5), Y)


def chain_with_missing_values(s):
    x = 0.0
    for t in range(5):
        x = sample(("x", t), dist.Normal(x / s, s if t else 3.0))
        observe(("y", t), dist.Normal(x, 0.5), WITH_MISSING[t])


def vector_recurrence(s):
    state = np.zeros(2)
    for t in range(5):
        state = np.array([[1, 1], [0, 1 / s]]) @ state + s * np.array([0, 1]) * sample(("x", t), dist.Normal(0, 1))
        observe(("y", t), dist.Normal(state[0] + 0.1 * state[1], 0.5), WITH_MISSING[t])


def running_sums(s):
    x = sample("x", dist.GaussianRandomWalk(s, 3), shape=2)
    observe("y", dist.LogNormal(np.cumsum(s * x, axis=1)[H, G], 1.0), np.exp(Y))


def repeated_writes(s):
    x, mean = sample("x", dist.Flat(), shape=2), np.zeros(3)
    np.add.at(mean, [0, 2, 0, 1], x[[0, 0, 0, 1]])
    observe("y", dist.Normal(np.where(s - 1 < X, mean[G], -mean[H]), s), Y)


def observed_difference(s):
    x = sample("x", dist.Normal(0, s), shape=3)
    observe("y", dist.Normal(x[0], 1.0), Y[:2] - x[1:] * s)


SHAPES = {
    crossed: (6,),
    correlated: (3, 2),
    by_precision: (3,),
    gaussian_process: (9,),
    chain_with_missing_values: (5,),
    vector_recurrence: (5,),
    running_sums: (2, 3),
    repeated_writes: (2,),
    observed_difference: (3,),
}
parametrize_blocks = pytest.mark.parametrize("body", SHAPES, ids=lambda body: body.__name__)


@model
def with_latent_scale(body):
    body(sample("s", dist.LogNormal(0, 0.2)))


@model
def with_constant_scale(body):
    body(1.3)


def fit_quadratic(program, shape, fixed_values):
    """Return the log integral, mean and covariance of `x`, from the density at zero and at sums of two unit
    vectors.
    """
    size = int(np.prod(shape))
    basis = np.concatenate([np.eye(size), np.zeros((1, size))])
    log_densities = np.empty((size + 1, size + 1))
    for i, j in itertools.combinations_with_replacement(range(size + 1), 2):
        log_densities[i, j] = log_densities[j, i] = sg.log_density(
            program, {**fixed_values, "x": (basis[i] + basis[j]).reshape(shape)}
        )
    precision = -(log_densities[:-1, :-1] - log_densities[:-1, -1:] - log_densities[-1:, :-1] + log_densities[-1, -1])
    gradient = log_densities[-1, :-1] - log_densities[-1, -1] + precision.diagonal() / 2
    mean = np.linalg.solve(precision, gradient)
    return (
        log_densities[-1, -1] + gradient @ mean / 2 - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2,
        mean,
        np.linalg.inv(precision),
    )


@parametrize_blocks
def test_block_marginal_and_gradient_match_reference(body):
    program = with_latent_scale(body)
    plan = assert_marginalization_identity(program)
    assert plan.treatment("x") == "collapsed", plan.why("x")
    low, middle, high = (fit_quadratic(program, SHAPES[body], {"s": np.exp(u)})[0] + u for u in (0.1999, 0.2, 0.2001))
    for target in [NumpyTarget, NativeTarget][: 1 + (body in (crossed, vector_recurrence))]:
        with ThreadPool() as workers:
            (value,), ((gradient,),) = target(plan.density).compute_gradients(np.array([[0.2]]), workers)
        assert value == pytest.approx(middle, abs=1e-7)
        assert gradient == pytest.approx((high - low) / 2e-4, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("shape", [(3,), (20,), (3, 2)])
def test_block_includes_zero_sum_effects(shape):
    @model
    def contrasts():
        s, mean = sample("s", dist.LogNormal(0, 0.2)), sample("mean", dist.Normal(0, 2))
        x = sample("x", dist.ZeroSumNormal(s * np.array([1.0, 2.0]), shape))
        observe("y", dist.Normal(mean + x.reshape(2, -1)[H, np.arange(40) % np.prod(shape)], s + 1), Y)

    assert assert_marginalization_identity(contrasts()).treatment("x") == "collapsed"


def test_block_handles_long_sum_shared_by_all_rows():
    @model
    def centred():
        x = sample("x", dist.Normal(0, sample("s", dist.LogNormal(0, 0.2))), shape=40)
        observe("y", dist.Normal(x - x.mean(), 0.5), Y)

    assert assert_marginalization_identity(centred()).treatment("x") == "collapsed"


@parametrize_blocks
def test_block_draws_match_exact_joint(body):
    program = with_constant_scale(body)
    post, (log_evidence, mean, covariance) = infer_without_fallback(program), fit_quadratic(program, SHAPES[body], {})
    assert post.plan.method == "exact"
    if body is not repeated_writes:
        assert post.log_evidence == pytest.approx(log_evidence, abs=1e-7)
    whitened = (post.chains("x").reshape(4, 1000, -1) - mean) @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    assert_mean(whitened.sum(axis=-1), 0)
    assert_mean(np.stack([whitened.sum(axis=-1) ** 2, (whitened**2).sum(axis=-1)], axis=-1), len(mean))


@model
def two_levels(x, y, between, within, centred):
    mu, slope = sample("mu", dist.Normal(0, 1e9)), sample("slope", dist.Normal(0, 10))
    effect = sample("effect", dist.Normal(mu if centred else 0, between), shape=3)
    observe("y", dist.Normal(effect[G[: len(y)]] + (0 if centred else mu) + slope * x, within), y)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize(
    ("x", "y", "between", "within"),
    [
        (X, Y + 1e8, 1.0, 1.0),
        (X + 1e8, Y + 1e8, 1.0, 1.0),
        (X, Y, 1e-10, 1.0),
        (X, Y + 1e3, 1e-7, 1.0),
        (X[:3], Y[:3], 1.0, 1e-10),
        (X, G + 2 * X + 1e-7 * Y, 1.0, 1e-7),
    ],
    ids=["y offset", "both offset", "tiny spread", "tiny spread far out", "tiny noise, few rows", "tiny noise"],
)
def test_block_keeps_precision_with_offsets_and_tiny_scales(x, y, between, within, centred):
    post = infer_without_fallback(two_levels(x, y, between, within, centred))
    with mpmath.workdps(80):
        same_group, column = (mpmath.matrix(a.tolist()) for a in (1.0 * np.equal.outer(G, G)[: len(y), : len(y)], x))
        covariance = 1e18 * mpmath.ones(len(y)) + 100 * column * column.T + mpmath.mpf(between) ** 2 * same_group
        covariance += mpmath.mpf(within) ** 2 * mpmath.eye(len(y))
        inverse, observed = covariance**-1, mpmath.matrix(y.tolist())
        log_evidence = -((observed.T * inverse * observed)[0] + mpmath.log(mpmath.det(2 * mpmath.pi * covariance))) / 2
        mean, variance = 100 * (column.T * inverse * observed)[0], 100 - 10**4 * (column.T * inverse * column)[0]
    assert post.plan.method == "exact"
    assert post.log_evidence == pytest.approx(float(log_evidence), abs=1e-5)
    assert_quantiles_match(post.chains("slope") - float(mean), stats.norm(0, float(variance) ** 0.5))


def test_block_handles_scale_far_below_machine_epsilon():
    @model
    def vague():
        spread = sample("spread", dist.Gamma(0.05, 1))
        observe(
            "y", dist.Normal(sample("effect", dist.Normal(sample("mu", dist.Normal(0, 1)), spread), shape=40), 1), Y
        )

    logs = np.linspace(-400, 3, 4031)
    variances = 1 + np.exp(2 * logs)
    likelihood = (
        -19.5 * np.log(variances)
        - 20 * Y.var() / variances
        + stats.norm(0, np.sqrt(1 + variances / 40)).logpdf(Y.mean())
    )
    weights = special.softmax(0.05 * logs - np.exp(logs) + likelihood)
    assert_mean(np.log(infer_without_fallback(vague()).chains("spread")) < -35, weights @ (logs < -35))


def test_block_accepts_discrete_latent_index():
    @model
    def either():
        observe(
            "y", dist.Normal(sample("x", dist.Normal(np.array([0, 3]), 1))[sample("k", dist.Bernoulli(0.5))], 1), 2.0
        )

    assert infer_without_fallback(either()).log_evidence == pytest.approx(
        np.log(stats.norm([0, 3], 2**0.5).pdf(2).mean())
    )


def test_block_excludes_flat_prior_with_discrete_switch():
    @model
    def switched():
        observe("y", dist.Normal(sample("on", dist.Bernoulli(0.5)) * sample("slope", dist.Flat()) * X, 1), Y)

    assert "flat prior" in sg.plan(switched()).why("slope")


def test_infer_warns_of_precision_loss_in_draws():
    @model
    def explosive():
        state = 0.0
        for t in range(40):
            state = 3 * state + sample(("step", t), dist.Normal(0, 1))
            observe(("y", t), dist.Normal(state, 1), Y[t])

    with pytest.warns(sg.InferenceWarning, match="more digits"):
        sg.infer(explosive(), seed=1)


@model
def overdetermined(design):
    intercept, slope = sample("intercept", dist.Flat()), sample("slope", dist.Flat())
    weights = sample("weights", dist.Flat(), shape=design.shape[1])
    observe("y", dist.Normal(intercept + slope * X + design @ weights, sample("noise", dist.HalfNormal(1))), Y)


@pytest.mark.parametrize(
    ("design", "expected_names"),
    [
        (np.eye(3)[G], "`intercept` and `weights`;"),
        (0.1 * X[:, None], "`slope` and `weights`;"),
        (0 * X[:, None], "s `weights`;"),
    ],
)
def test_rank_deficient_block_error_names_sites(design, expected_names):
    with pytest.raises(sg.Error, match=f"improper.*{expected_names}"):
        sg.infer(overdetermined(design), seed=1)


@model
def robust_prior(x, y):
    b = sample("b", dist.Laplace(0, 1), shape=2)
    observe("y", dist.Normal(b[0] + b[1] * x, sample("noise", dist.HalfNormal(1), shape=2)[H]), y)


def test_sufficient_statistics_apply_under_any_prior():
    assert "sufficient statistics" in repr(assert_marginalization_identity(robust_prior(X, Y)))


@model
def level(y, centred):
    spread, state = sample("spread", dist.HalfNormal(1)), 0.0
    for t in range(len(y)):
        if centred:
            state = sample(("x", t), dist.Normal(0.9 * state, spread))
        else:
            state = 0.9 * state + spread * sample(("x", t), dist.Normal(0, 1))
        observe(("y", t), dist.Normal(state, 1), y[t])
    deterministic("last", state)


@pytest.mark.parametrize("centred", [True, False])
def test_chain_cost_is_linear_in_step_count(centred):
    short, long = (NumpyTarget(sg.plan(level(np.sin(np.arange(n)), centred)).density).cost for n in (300, 3000))
    assert 9 < long / short < 11


def test_large_draws_are_lazy_and_reproducible(monkeypatch):
    eager = sg.infer(level(Y, True), seed=1)
    monkeypatch.setattr(draw_reconstruction, "_MAX_EAGER_ELEMENT_COUNT", 100_000)
    monkeypatch.setattr(draw_reconstruction, "_MAX_GROUPED_ELEMENT_COUNT", 100_000)
    lazy = sg.infer(level(Y, True), seed=1)
    assert "values" not in vars(lazy.blocks["x"][0])
    np.testing.assert_array_equal(lazy["last"], eager["last"])
    assert "values" not in vars(lazy.blocks["x"][0])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(lazy))["x"], eager["x"])
    np.testing.assert_array_equal(lazy["x"][:, -1], lazy["last"])
