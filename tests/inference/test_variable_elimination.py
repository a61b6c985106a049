"""Summed latents against brute-force enumeration by reference execution."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import sitegraph as sg
from sitegraph import deterministic, dist, factor, model, observe, sample
from sitegraph.inference.density.draw_reconstruction import DrawReconstructor
from sitegraph.inference.density.native_target import NativeTarget
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool

from .accuracy import assert_mean, infer_without_fallback

Y = np.array([-1.2, 0.4, 2.1, 0.9])
GROUP = np.array([1, 0, 1, 1])
TRANSITIONS = np.array([[0.7, 0.2, 0.1], [0.3, 0.3, 0.4], [0.0, 0.5, 0.5]])


def mixture_as_arrays(u):
    z = sample("z", dist.Categorical(logits=np.array([0.0, u, -u])), shape=4)
    observe("y", dist.Normal(np.array([-1.0, u, 2.0])[z], 1.0), Y)


def mixture_as_a_loop(u):
    for i in range(4):
        z = sample(("z", i), dist.Categorical(logits=np.array([0.0, u, -u])))
        observe(("y", i), dist.Normal([-1.0, u, 2.0][z], 1.0), Y[i])


def chain_with_a_first_step(u):
    z = None
    for t in range(4):
        z = (
            sample(("z", t), dist.Categorical([0.2, 0.3, 0.5]))
            if t == 0
            else sample(("z", t), dist.Categorical(TRANSITIONS[z]))
        )
        observe(("y", t), dist.Normal(u * z, 1.0), Y[t])


def second_order_chain(u):
    z = []
    for t in range(4):
        z.append(sample(("z", t), dist.Bernoulli(logits=0.0 if t < 2 else u * (z[t - 1] - 2 * z[t - 2]))))
        observe(("y", t), dist.Normal(z[t], 0.8), Y[t])


def carried_function_of_a_label(u):
    mean = 0.0
    for t in range(4):
        observe(("y", t), dist.Normal(mean, 1.0), Y[t])
        mean = np.exp(u * sample(("z", t), dist.Bernoulli(0.3)))


def labels_of_groups_and_a_switch(u):
    switch = sample("switch", dist.DiscreteUniform(-1, 2))
    z = sample("z", dist.Bernoulli(0.4), shape=2)
    observe("y", dist.Normal(np.where(np.arange(4) <= switch, u, 0.0) + z[GROUP], 1.0), Y)


def indicators_in_a_sum(u):
    z = sample("z", dist.Binomial(np.array([1, 2, 1]), 0.4))
    observe("y", dist.Normal(TRANSITIONS @ (z * u), 1.0), Y[:3])
    factor("even", np.where(z.sum() % 2 == 0, 0.0, -np.inf))


def label_picks_a_branch(u):
    for i in range(3):
        if sample(("z", i), dist.Bernoulli(0.3)):
            observe(("y", i), dist.StudentT(3.0, u, 2.0), Y[i])
        else:
            observe(("y", i), dist.Normal(0.0, 1.0), Y[i])


def invalid_for_one_value(u):
    z = sample("z", dist.DiscreteUniform(0, 2))
    observe("y", dist.Normal(u, z), Y)


def ring(u):
    z = sample("z", dist.Bernoulli(0.5), shape=4)
    factor("links", u * (z == np.roll(z, 1)) + z * Y)


def labelled_vectors(u):
    for i in range(2):
        z = sample(("z", i), dist.Bernoulli(0.5))
        observe(("y", i), dist.MultivariateNormal(np.array([u, 1.0]) * z, np.eye(2) + 0.3), Y[2 * i : 2 * i + 2])


def build_address_ranges(name, count, values):
    return {(name, i): values for i in range(count)}


def enumerate_vectors(*ranges):
    return [np.array(values) for values in itertools.product(*ranges)]


CASES = {
    mixture_as_arrays: {"z": enumerate_vectors(*[range(3)] * 4)},
    mixture_as_a_loop: build_address_ranges("z", 4, range(3)),
    chain_with_a_first_step: build_address_ranges("z", 4, range(3)),
    second_order_chain: build_address_ranges("z", 4, range(2)),
    carried_function_of_a_label: build_address_ranges("z", 4, range(2)),
    labels_of_groups_and_a_switch: {"switch": range(-1, 3), "z": enumerate_vectors(range(2), range(2))},
    indicators_in_a_sum: {"z": enumerate_vectors(range(2), range(3), range(2))},
    label_picks_a_branch: build_address_ranges("z", 3, range(2)),
    invalid_for_one_value: {"z": range(3)},
    ring: {"z": enumerate_vectors(*[range(2)] * 4)},
    labelled_vectors: build_address_ranges("z", 2, range(2)),
}
parametrize_cases = pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)


@model
def with_a_latent(body):
    body(sample("u", dist.Logistic(0.0, 1.0)))


@model
def with_a_constant(body):
    body(0.7)


def enumerate_log_joint(program, body, fixed_values):
    assignments = [dict(zip(CASES[body], values, strict=True)) for values in itertools.product(*CASES[body].values())]
    return assignments, np.array([sg.log_density(program, assignment | fixed_values) for assignment in assignments])


@parametrize_cases
@pytest.mark.parametrize("target", [NumpyTarget, NativeTarget])
def test_marginal_and_gradient_equal_enumeration(body, target):
    program = with_a_latent(body)
    plan = sg.plan(program)
    assert plan.treatment("z") == "summed", plan.obstacle

    def compute_exact_marginal(u):
        return special.logsumexp(enumerate_log_joint(program, body, {"u": u})[1])

    with ThreadPool() as workers:
        values, gradients = target(plan.density).compute_gradients(np.array([[0.7], [-1.3]]), workers)
    np.testing.assert_allclose(values, [compute_exact_marginal(0.7), compute_exact_marginal(-1.3)], rtol=1e-12)
    np.testing.assert_allclose(
        gradients[:, 0],
        [(compute_exact_marginal(u + 1e-5) - compute_exact_marginal(u - 1e-5)) / 2e-5 for u in (0.7, -1.3)],
        atol=1e-7,
    )


@parametrize_cases
def test_joint_draws_and_evidence_are_exact(body):
    """Each of under 300 cells in all may be off by 5 standard errors: a false alarm in 5,000 seeds."""
    program = with_a_constant(body)
    post = sg.infer(program, seed=1, draws=5000)
    assignments, log_joint = enumerate_log_joint(program, body, {})
    assert (post.plan.method, post.plan.treatment("z")) == ("exact", "exact")
    assert post.log_evidence == pytest.approx(special.logsumexp(log_joint), abs=1e-10)
    columns = {address: post[address].reshape(post.count, -1) for address in CASES[body]}
    for assignment, probability in zip(assignments, special.softmax(log_joint), strict=True):
        match_count = np.all(
            [(columns[address] == value).all(axis=1) for address, value in assignment.items()], axis=0
        ).sum()
        assert abs(match_count - probability * post.count) <= 5 * np.sqrt(probability * post.count) + 2 * (
            probability > 0
        )


def test_label_is_conditional_on_same_draw():
    @model
    def sign():
        x = sample("x", dist.Normal(0.0, 1.0))
        z = sample("z", dist.Bernoulli(logits=30 * x))
        deterministic("agree", (x > 0) == z)

    post = sg.infer(sign(), seed=1)
    assert post["z"].dtype == np.int64
    assert post["agree"].mean() > 0.97


def test_marginal_plus_conditional_equals_joint():
    program = with_a_latent(chain_with_a_first_step)
    density, point = sg.plan(program).density, np.array([0.4])
    recording = DrawReconstructor(density)
    with ThreadPool() as workers:
        marginal = NumpyTarget(density).compute_log_densities(point[None], workers)[0]
        joint = sg.log_density(program, recording.reconstruct_values(point, workers))
    assert joint == pytest.approx(marginal + recording.compute_log_conditional(point))


def test_elimination_handles_ragged_chains_with_skipped_steps():
    lengths, y = [2, 4], np.array([[0.3, 1.8, 0, 0], [2.2, -9, 0.1, 1.0]])

    @model
    def panel():
        for j in range(2):
            z = 0
            for t in range(lengths[j]):
                if y[j, t] < -5:
                    continue
                z = sample(("z", j, t), dist.Categorical(TRANSITIONS[z]))
                observe(("y", j, t), dist.Normal(z, 1.0), y[j, t])

    def run_forward_algorithm(observations):
        probabilities = np.eye(3)[0]
        for value in observations:
            probabilities = probabilities @ TRANSITIONS * np.exp(dist.Normal(np.arange(3), 1).log_prob(value))
        return np.log(probabilities.sum())

    assert sg.infer(panel(), "exact").log_evidence == pytest.approx(
        run_forward_algorithm([0.3, 1.8]) + run_forward_algorithm([2.2, 0.1, 1.0])
    )


def test_elimination_handles_branch_with_local_latents():
    @model
    def either():
        if sample("sloped", dist.Bernoulli(0.3)):
            mean = sample("level", dist.Normal(0, 2)) + sample("slope", dist.Normal(0, 1)) * GROUP
        else:
            mean = np.full(4, sample("level", dist.Normal(1, 1)))
        observe("y", dist.Normal(mean, 1), Y)

    sloped = 0.3 * stats.multivariate_normal(None, np.eye(4) + 4 + np.outer(GROUP, GROUP)).pdf(Y)
    flat = 0.7 * stats.multivariate_normal(np.ones(4), np.eye(4) + 1).pdf(Y)
    post = infer_without_fallback(either(), "exact", draws=500)
    assert post.log_evidence == pytest.approx(np.log(sloped + flat))
    assert_mean(post.chains("sloped"), sloped / (sloped + flat))
    np.testing.assert_array_equal(post["slope"].mask, post["sloped"] == 0)
    assert post.summary()["level"]["mean"] == pytest.approx(post["level"].mean())
    assert_mean((post.chains("level") - (1 + Y.sum()) / 5) * (1 - post.chains("sloped")), 0)
    np.testing.assert_array_equal(post.predictive()["level"], post["level"])


def test_elimination_handles_address_in_latent_iteration():
    @model
    def outlier():
        odd = sample("odd", dist.DiscreteUniform(0, 3))
        for i in range(4):
            observe(("y", i), dist.Normal(sample("shift", dist.Normal(0, 3)) if i == odd else 0.0, 1), Y[i])

    post = infer_without_fallback(outlier(), "exact")
    assert_mean(post.chains("shift") - 0.9 * Y[post.chains("odd")], 0)
    assert not np.ma.is_masked(post["shift"])


def test_branch_with_sampled_latent_is_not_compiled():
    @model
    def either():
        observe("y", dist.Laplace(sample("x", dist.Normal(0, 9)) if sample("on", dist.Bernoulli(0.5)) else 0, 1), Y)

    assert "whether `x` exists" in str(sg.plan(either()).obstacle)


def test_infer_rejects_impossible_data():
    @model
    def impossible():
        observe("y", dist.Binomial(sample("n", dist.DiscreteUniform(0, 2)), 0.5), 3)

    with pytest.raises(sg.Error, match=r"`y`.*3"):
        sg.infer(impossible(), seed=1)


def test_collapse_false_samples_labels():
    assert sg.infer(with_a_constant(invalid_for_one_value), seed=1, collapse=False).plan.treatment("z") == "sampled"
