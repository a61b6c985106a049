"""Each request past a limit is refused at once. A missing limit shows as a hang, a crash or a MemoryError."""

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import dist, model, observe, sample

HUGE_SIZE = 10**12


@model
def total(size=1):
    observe("y", dist.Cauchy(sample("x", dist.Normal(0, 1), shape=size).sum(), 1), 1.0)


@model
def loop(count):
    x = sample("x", dist.Normal(0, 1))
    for i in range(count):
        observe(("y", i), dist.Cauchy(x, 1), 1.0)


def build_function_source(*lines):
    return "def f(y):\n" + "".join(f"    {line}\n" for line in lines)


OVER_LIMIT_CASES = {
    "particles may be at most 100,000,000": lambda: sg.infer(total(), "smc", particles=HUGE_SIZE),
    "not compiled, particles may be at most": lambda: sg.infer(sg.steer(0, abs), particles=10**7),
    "chains may be at most 10,000": lambda: sg.infer(total(), chains=10**6),
    "chains × draws may": lambda: sg.infer(total(), chains=100, draws=10**7),
    "chains × particles may": lambda: sg.infer(total(), chains=100, particles=10**7),
    "warmup may": lambda: sg.infer(total(), "mh", warmup=HUGE_SIZE),
    "n may": lambda: sg.infer(total(), seed=1).predictive(HUGE_SIZE),
    "simulations may": lambda: sg.calibrate(total(), HUGE_SIZE),
    "unroll_budget may": lambda: sg.specialize(loop(3), HUGE_SIZE),
    "4,000 draws of `x` would hold": lambda: sg.infer(total(10**6), "mh"),
    "100,000 draws of `x` would hold": lambda: sg.simulate(total(10**5), 10**5),
    r"test_limits.py:\d+: site `x` has 1,000,000,000,000 elements": lambda: sg.explain(total(HUGE_SIZE)),
    r"test_limits.py:\d+: site `y` has": lambda: sg.infer(loop(HUGE_SIZE)),
    "more than 2,000,000 bytes": lambda: sg.analyze(build_function_source(*["x = 1"] * 300_000)),
    "line 2, which is nested more": lambda: sg.analyze(build_function_source("+".join("y" * 9000))),
    "line 3, which is nested more": lambda: sg.analyze(build_function_source("pass", " and ".join("y" * 9000))),
    "line 4, which is nested more": lambda: sg.analyze(
        build_function_source("pass", "pass", "import " + ".".join("y" * 20_000))
    ),
}


@pytest.mark.parametrize("expected_message", OVER_LIMIT_CASES)
def test_request_over_limit_raises_error(expected_message):
    with pytest.raises(sg.Error, match=expected_message):
        OVER_LIMIT_CASES[expected_message]()


def test_insufficient_memory_raises_clear_error(monkeypatch):
    monkeypatch.setattr("sitegraph.inference.fallback_policy.FallbackPolicy.run_attempts", lambda *_: np.empty(10**17))
    with pytest.raises(sg.InferenceError, match=r"too little memory.*Unable to allocate"):
        sg.infer(total())


def test_deeply_nested_model_falls_back_to_interpretation(module_from):
    mean = " and ".join("y" * 9000)
    text = "import sitegraph as sg\n@sg.model\n" + build_function_source(f"sg.sample('x', sg.dist.Normal({mean}, 1))")
    plan = sg.plan(module_from(text).f(1.0))
    assert plan.method == "mh" and "nested more than 2,500 deep" in str(plan.obstacle)
