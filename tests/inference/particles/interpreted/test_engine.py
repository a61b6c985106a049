"""Tempering, particle MCMC and SMC² on models that do not compile."""

import numpy as np
import pytest
from scipy import stats

import sitegraph as sg
from sitegraph import dist, model, observe, sample
from sitegraph.analyzer.walker import walk_program
from sitegraph.inference.base.particle_settings import ParticleSettings
from sitegraph.inference.parallel.thread_pool import ThreadPool
from sitegraph.inference.particles.interpreted.engine import InterpretedEngine
from sitegraph.inference.particles.interpreted.handlers import PopulationConfig

from ...accuracy import assert_mean
from . import reference_values
from .reference_values import Y, assert_average, chain, make_opaque

pytestmark = pytest.mark.filterwarnings("ignore::sitegraph.InferenceWarning")


def build_engine(program) -> InterpretedEngine:
    return InterpretedEngine(
        PopulationConfig(program, frozenset(), True), walk_program(program), ParticleSettings(), ThreadPool()
    )


def test_tempering_estimates_masses_of_two_modes():
    @model
    def two_modes():
        x = sample("x", dist.Normal(0.5, 2))
        observe("y", dist.Normal(make_opaque(abs(x)), 0.1), 3.0)

    post = sg.infer(two_modes(), "tempered", particles=60, seed=1)
    masses = stats.norm.pdf([-3, 3], 0.5, np.hypot(2, 0.1))
    assert post.chains("x").shape == (4, 60) and abs(post.log_evidence - np.log(masses.sum())) < 0.5
    assert_mean(post.chains("x") > 0, masses[1] / masses.sum())


def test_static_detection_excludes_initial_state():
    @model
    def mixed(y):
        top = sample("top", dist.HalfNormal(1))
        scale = sample("scale", dist.Uniform(0, top))
        x = sample("first", dist.Normal(0, 1))
        for t in range(len(y)):
            x = sample(("x", t), dist.Normal(make_opaque(x), scale))
            observe(("y", t), dist.Normal(x, 1), y[t])

    top, scale = build_engine(mixed(np.zeros(9))).statics
    assert (top.address, scale.address, scale.support.high) == ("top", "scale", np.inf)


def test_filters_estimate_the_likelihood_without_bias():
    engine = build_engine(chain(Y, True))
    rng = np.random.default_rng(1)
    filters = engine.create_filters(np.full((100, 1), 0.7), 8, rng)
    first_log_weights = filters.advance_barriers(2)
    remaining_log_weights = filters.select_rows(np.arange(100)).advance_barriers()
    assert remaining_log_weights.shape == (100, 3) and filters.log_prior[0] == pytest.approx(
        stats.norm.logpdf(0.7, 0, 1.5)
    )
    assert_average(
        np.exp(
            first_log_weights.sum(axis=1) + remaining_log_weights.sum(axis=1) - reference_values.solve_chain(Y - 0.7)[0]
        ),
        1,
    )


@pytest.mark.parametrize("program", [chain(Y[:3]), reference_values.until_heads()], ids=["chain", "until heads"])
def test_conditional_smc_preserves_posterior(program):
    engine = build_engine(program)
    rng = np.random.default_rng(1)
    statics = np.zeros((1, len(engine.statics)))
    (filters := engine.create_filters(statics, 20, rng)).advance_barriers()
    paths = filters.draw_paths()
    states = []
    for _ in range(300):
        states.append((paths := engine.run_conditional_smc(statics, paths, 3, rng))[0].states)
    if ("x", 0) in states[0]:
        assert_mean(
            [[[path_states["x", t] for t in range(3)] for path_states in states]],
            reference_values.solve_chain(Y[:3])[2],
        )
    else:
        assert_mean([[len(path_states) - 1 for path_states in states]], reference_values.solve_until_heads()[1])


@pytest.mark.parametrize("method", ["pmmh", "pgibbs", "smc2"])
def test_interpreted_engine_infers_static_parameter_with_states(method, monkeypatch):
    monkeypatch.setattr("sitegraph.inference.fallback_policy.MAX_LONGER_RUN_COUNT", 0)
    options = {"particles": 100} if method == "smc2" else {"particles": 4, "chains": 2, "draws": 80, "warmup": 20}
    post = sg.infer(chain(Y[:2], True), method, seed=1, **options)
    (log_evidence, level, _) = reference_values.solve_chain(Y[:2], True)
    if method == "smc2":
        assert abs(post.log_evidence - log_evidence) < 4.5 * post.log_evidence_error < 1
        assert abs(post.query("level").mean - level) < 4.5 * post.query("level").sd / 6
    else:
        assert_mean(post.chains("level"), level)
