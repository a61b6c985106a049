import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import signal, stats

from sitegraph.inference.parallel.thread_pool import ThreadPool
from sitegraph.inference.samplers.independence_mh import estimate_pareto_k
from sitegraph.inference.statistics.convergence import check_convergence
from sitegraph.inference.statistics.diagnostics import compute_diagnostics, compute_mcse
from sitegraph.runtime.draws import SiteDraws, build_index_table


def apply_autoregression(noise, coefficient):
    return signal.lfilter([1], [1, -coefficient], noise)


def replace_first_chain(noise, chain):
    return np.concatenate([np.broadcast_to(chain, noise[:1].shape), noise[1:]])


CHAINS = {
    "independent": lambda z: z,
    "autocorrelated": lambda z: apply_autoregression(z, 0.97),
    "antithetic": lambda z: apply_autoregression(z, -0.7),
    "heavy tails": lambda z: np.exp(5 * z),
    "ties": np.round,
    "binary": lambda z: (z > 0.3).astype(float),
    "one chain shifted": lambda z: replace_first_chain(z, z[0] + 3),
    "one chain constant": lambda z: replace_first_chain(z, 0.25),
    "all constant": np.ones_like,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [(4, 500), (3, 101), (2, 9), (2, 4)], ids=str)
@pytest.mark.parametrize("kind", CHAINS)
def test_diagnostics_equal_arviz(kind, shape):
    x = np.stack([CHAINS[kind](z) for z in np.random.default_rng(0).normal(size=(3, *shape))])
    actual = {**compute_diagnostics(x)._asdict(), "mcse": compute_mcse(x)}
    expected = {
        "r_hat": array_stats.rhat(x),
        "ess_bulk": array_stats.ess(x, method="bulk"),
        "ess_tail": array_stats.ess(x, method="tail", prob=(0.05, 0.95)),
        "mcse": array_stats.mcse(x, method="mean"),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-9, err_msg=name)


def test_diagnostics_are_nan_for_short_or_nan_chains():
    x = np.random.default_rng(0).normal(size=(2, 4, 50))
    assert np.isnan([*compute_diagnostics(x[..., :3]), compute_mcse(x[..., :3])]).all()
    x[0, 1, 7] = np.nan
    np.testing.assert_array_equal(np.isnan([*compute_diagnostics(x), compute_mcse(x)]), [[True, False]] * 4)


@pytest.mark.parametrize("k", [-0.2, 0.2, 0.7, 1.2])
def test_pareto_k_recovers_known_shape(k):
    """From m = 3√n excesses the standard error is (1 + k) / √m; 4.5 of them is a false-alarm rate of 7e-6."""
    weights = stats.genpareto(k).rvs(400_000, random_state=np.random.default_rng(0))
    assert estimate_pareto_k(weights) == pytest.approx(k, abs=4.5 * (1 + k) / np.sqrt(3 * np.sqrt(len(weights))))


def diagnose_problems(tested_draws, continuous=("good", "bad")):
    """Return the problems of a posterior in which `tested_draws` is element 11 of one of two otherwise valid sites."""
    rng = np.random.default_rng(1)
    values = np.ma.array(rng.normal(size=(tested_draws.size, 1, 20)))
    values[:, 0, 11] = tested_draws.ravel()
    sites = {
        "good": rng.normal(size=(tested_draws.size, 1)),
        "bad": values if np.ma.is_masked(tested_draws) else values.data,
    }
    blocks = [SiteDraws(name, build_index_table([()]), draws) for name, draws in sites.items()]
    with ThreadPool() as workers:
        return "; ".join(map(str, check_convergence(blocks, len(tested_draws), continuous, workers).problems))


NOISE = np.random.default_rng(0).normal(size=(4, 1000))
DEFECTIVE_DRAWS = {
    "one chain shifted": (replace_first_chain(NOISE, NOISE[0] + 1), "R-hat"),
    "one chain wider": (replace_first_chain(NOISE, NOISE[0] * 4), "R-hat"),
    "one chain stuck": (replace_first_chain(NOISE, 0.0), "R-hat"),
    "a shared drift": (NOISE + np.linspace(0, 2, 1000), "R-hat"),
    "a single chain that drifts": (NOISE[:1] + np.linspace(0, 2, 1000), "R-hat"),
    "a site that one chain never draws": (np.ma.array(NOISE, mask=replace_first_chain(NOISE > 9, True)), "R-hat"),
    "autocorrelated": (apply_autoregression(NOISE, 0.95), "bulk ESS"),
    "constant": (np.ones((4, 1000)), "constant"),
    "infinite": (np.where(NOISE > 3, np.inf, NOISE), "not finite"),
    "NaN": (np.where(NOISE > 3, np.nan, NOISE), "not finite"),
}


@pytest.mark.parametrize("kind", DEFECTIVE_DRAWS)
def test_convergence_check_names_defective_element(kind):
    draws, phrase = DEFECTIVE_DRAWS[kind]
    problems = diagnose_problems(draws)
    assert phrase in problems and "`bad[11]`" in problems and "good" not in problems


def test_convergence_check_accepts_independent_draws():
    assert not diagnose_problems(NOISE)
    assert not diagnose_problems(np.ones((4, 1000)), continuous=()), "a discrete site may be certain"


def test_convergence_check_reports_too_few_draws():
    assert "too few" in diagnose_problems(NOISE[:, :3])
