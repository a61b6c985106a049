from types import SimpleNamespace

import numpy as np
import pytest

from sitegraph.inference.posterior import particles, predictive


@pytest.fixture(params=["compiled", "interpreted"])
def engine(request, monkeypatch):
    """Run a test compiled and interpreted. The compiled case may execute the model only a few times, for any draw
    count.
    """
    runs = SimpleNamespace(count=0, is_compiled=request.param == "compiled")

    def count_calls(execute):
        def execute_and_count(self):
            runs.count += 1
            return execute(self)

        return execute_and_count

    for handler_class in (particles.SubstituteHandler, predictive.PredictiveHandler):
        monkeypatch.setattr(handler_class, "execute_program", count_calls(handler_class.execute_program), raising=False)
    if not runs.is_compiled:
        monkeypatch.setattr(particles.DrawExecutions, "batch", None)
        monkeypatch.setattr(predictive, "_MIN_VECTORIZED_RUN_COUNT", np.inf)
    yield runs
    assert runs.count < 30 or not runs.is_compiled
