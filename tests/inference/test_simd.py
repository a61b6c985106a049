import numpy as np
import pytest
from scipy import special

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample
from sitegraph.analyzer.expressions.evaluator import Evaluator
from sitegraph.inference.density.density_kernel import emit_simd_kernel
from sitegraph.inference.density.native_target import NativeTarget
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool
from sitegraph.inference.rewrites.gaussian import unrolled_factorization
from sitegraph.inference.samplers.independence_mh import ProposalFit, build_importance_sample, run_independence_chains
from sitegraph.inference.samplers.student_t_mixture import StudentTComponent, StudentTMixture

Y = np.random.default_rng(0).normal(size=12)


@model
def functions(y):
    a = sample("a", dist.Normal(0, 1))
    b = sample("b", dist.Gamma(2, 2))
    steps = np.floor(3 * a) // 2 + (a > 0) + abs(int(2 * a)) % 3 + np.sign(a) + (a < b) * np.maximum(a, -b)
    factor("f", np.sin(a) + b**a + special.log_ndtr(a) + special.gammaln(b) + special.psi(b) + np.log1p(b) + steps)
    observe("y", dist.StudentT(3 + b, a, np.sqrt(a + 1)), y)  # undefined below −1


@model
def recurrence_and_labels(y):
    pull = sample("pull", dist.Uniform(0, 1))
    stay = sample("stay", dist.Beta(2, 2))
    state = 0
    level = 0.0
    for t in range(len(y)):
        state = sample(("state", t), dist.Bernoulli(np.where(state, stay, 1 - stay)))
        level = np.tanh(pull * level + 0.3)
        observe(("y", t), dist.Normal(level + state, 1), y[t])


@model
def matrices_and_gaussian_block(y):
    length = sample("length", dist.LogNormal())
    spread = sample("spread", dist.HalfNormal(1))
    x = np.arange(6)
    observe("w", dist.MultivariateNormal(np.zeros(6), np.exp(-abs(x[:, None] - x) / length) + np.eye(6)), y[:6])
    walk = sample("walk", dist.GaussianRandomWalk(spread**4, len(y)))  # small enough to need double-doubles
    observe("y", dist.Normal(walk, 1), y)


@pytest.mark.parametrize("build_program", [functions, recurrence_and_labels, matrices_and_gaussian_block])
def test_simd_kernel_matches_numpy_values(build_program):
    density = sg.plan(build_program(Y)).density
    assert emit_simd_kernel(density) is not None
    points = np.random.default_rng(1).normal(0, 1.5, (2003, density.size))
    numpy_target = NumpyTarget(density)
    with ThreadPool() as thread_pool:
        expected = np.concatenate(
            [numpy_target.compute_log_densities(chunk, thread_pool) for chunk in np.array_split(points, 300)]
        )
        undefined_counts = numpy_target.pop_undefined_counts()[0]
        for target in (numpy_target, NativeTarget(density)):
            np.testing.assert_allclose(target.compute_log_densities(points, thread_pool), expected, rtol=1e-8)
            assert target.pop_undefined_counts()[0] == undefined_counts
    assert bool(undefined_counts) == (build_program is functions)


@pytest.mark.parametrize("build_program", [functions, recurrence_and_labels, matrices_and_gaussian_block])
def test_native_kernel_matches_numpy_gradients(build_program):
    density = sg.plan(build_program(Y)).density
    points = np.random.default_rng(1).normal(0, 0.5, (5, density.size))
    with ThreadPool() as thread_pool:
        actual, expected = (
            target(density).compute_gradients(points, thread_pool)[1] for target in (NativeTarget, NumpyTarget)
        )
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)


def test_log_sum_fusion_preserves_precision_and_infinities():
    x = np.geomspace(1e-310, 1e300, 700)

    @model
    def logs():
        a = sample("a", dist.Normal(0, 1))
        b = sample("b", dist.Normal(0, 1))
        factor("f", np.log(np.maximum(a + 1, 0) * x) + np.log(x + b + 1) + np.logaddexp(b, np.log(x)))
        observe("y", dist.Bernoulli(logits=a * np.log(x)), x > 1)

    density = sg.plan(logs()).density
    assert emit_simd_kernel(density).source.count("*=") == 2
    points = np.random.default_rng(1).normal(0, 1, (2000, 2))
    with ThreadPool() as thread_pool:
        expected = NumpyTarget(density).compute_log_densities(points, thread_pool)
        native = NativeTarget(density)
        np.testing.assert_allclose(native.compute_log_densities(points, thread_pool), expected, rtol=1e-11)
        np.testing.assert_allclose(native.compute_log_densities(points[:50], thread_pool), expected[:50], rtol=1e-11)
    assert 0.2 < np.isinf(expected).mean() < 0.4


@pytest.mark.parametrize("shape", [(60, 1), (12, 12)], ids=["nested", "crossed"])
@pytest.mark.parametrize(
    "max_product_count", [0, unrolled_factorization.MAX_PRODUCT_COUNT], ids=["row-wise", "unrolled"]
)
def test_simd_block_draws_match_scalar_draws(shape, max_product_count, monkeypatch):
    monkeypatch.setattr(unrolled_factorization, "MAX_PRODUCT_COUNT", max_product_count)
    rng = np.random.default_rng(0)
    rows, columns, x = rng.integers(shape[0], size=90), rng.integers(shape[1], size=90), rng.normal(size=90)

    @model
    def effects():
        s = sample("s", dist.HalfNormal(1), shape=3)
        a, b = (sample(name, dist.Normal(s[0], s[1]), shape=size) for name, size in zip("ab", shape, strict=True))
        observe("y", dist.Normal(a[rows] * (x + s[0]) + b[columns], s[2]), 3 + x)

    density = sg.plan(effects()).density
    (recovery,) = density.conditional_samplers
    factors = Evaluator(recovery.inputs, density.latent_variables)(density.split_points(rng.normal(size=(9, 3))), 9)[0]
    solver = recovery.draw.__self__.solver
    noise = rng.normal(size=(9, sum(shape)))
    simd_draws = solver.draw_samples(factors, noise)
    for row in range(9):
        scalar_draws = solver.draw_samples(factors[[row]], noise[[row]])
        np.testing.assert_allclose(simd_draws.columns[row], scalar_draws.columns[0], rtol=1e-8)
        assert simd_draws.log_determinant[row] == pytest.approx(scalar_draws.log_determinant[0])


def test_simd_kernel_rejects_point_dependent_indices():
    @model
    def stepped(y):
        factor("f", y[int(sample("x", dist.Uniform(0, 11)))])

    assert emit_simd_kernel(sg.plan(stepped(Y)).density) is None


def test_independence_mh_is_exact_with_underestimated_weight_bound():
    def compute_log_density(points):
        return -0.5 * (points[:, 0] - 1) ** 2

    rng = np.random.default_rng(2)
    proposal = StudentTMixture([StudentTComponent(1.0, np.zeros(1), np.eye(1) * 1.5, 5.0)])
    fit = ProposalFit(
        proposal, build_importance_sample(compute_log_density, proposal, proposal.draw_points(rng, 500)), 0.5, None
    )
    vars(fit)["rejection_envelope"] = 1.0, 0.5
    x = run_independence_chains(compute_log_density, fit, 4, 25_000, rng).points[..., 0]
    assert (x[:, 1:] == x[:, :-1]).mean() > 0.05
    assert (x.mean(), x.std(), (x > 3).mean()) == pytest.approx((1, 1, special.ndtr(-2)), abs=0.02)  # 5 MCSE
